"""Figures for users. Each function returns a Matplotlib figure."""

from .reports.basin_figures import basins, shock, uncertainty
from .reports.fit_figures import constraint_ellipse, directions, isolines, loadings, variates

__all__ = [
    "basins",
    "constraint_ellipse",
    "directions",
    "isolines",
    "loadings",
    "shock",
    "uncertainty",
    "variates",
]
