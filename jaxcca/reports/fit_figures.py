"""Figures of a fitted CCA."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ..core.checks import InputError
from ..estimators.base import TwoViews
from ..estimators.linear import CCA
from ..problems.views import paired_rows
from .style import BLUE, GREY, RED, legend, line_style, panels, plain

_MAX_POINTS, _MAX_PAIRS, _MAX_LOADINGS = 5000, 4, 25


def constraint_ellipse(model: TwoViews, X: ArrayLike, Y: ArrayLike) -> Figure:
    """For views of two columns: the weights w with wᵀCov·w = 1, and the fitted ones among them."""
    figure, axes = panels(2, size=(4, 4))
    angles = np.linspace(0, 2 * np.pi, 200)
    for panel, (label, rows, weights, names) in zip(axes, _planes(model, X, Y), strict=True):
        variances, directions = np.linalg.eigh(np.cov(rows.T))
        half_axes = directions / np.sqrt(variances)
        panel.plot(*half_axes @ [np.cos(angles), np.sin(angles)], color=GREY, label="unit variance")
        for half in half_axes.T:
            panel.plot(*np.outer(half, [-1, 1]), ":", color=GREY, label="principal axes")
        for k, w in enumerate(weights.T):
            panel.plot([0, w[0]], [0, w[1]], markevery=[1], label=f"pair {k + 1}", **line_style(k))
        panel.set(title=label, xlabel=f"weight of {names[0]}", ylabel=f"weight of {names[1]}")
        panel.set_aspect("equal", "datalim")
    legend(figure)
    return figure


def directions(model: TwoViews, X: ArrayLike, Y: ArrayLike) -> Figure:
    """For views of two columns: the rows, with the directions of CCA and of PCA."""
    figure, axes = panels(2, size=(4, 4))
    for panel, (label, rows, weights, names) in zip(axes, _planes(model, X, Y), strict=True):
        _scatter(panel, rows)
        middle, reach = rows.mean(axis=0), 2 * rows.std(axis=0).max()
        principal = np.linalg.eigh(np.cov(rows.T))[1][:, ::-1]
        for method, vectors, colour in (("CCA", weights, BLUE), ("PCA", principal, RED)):
            for k, w in enumerate(vectors.T):
                ends = middle[:, None] + np.outer(w / np.linalg.norm(w), [-reach, reach])
                panel.plot(*ends, ["-", "--"][k], color=colour, label=f"{method} {k + 1}")
        panel.set(title=label, xlabel=names[0], ylabel=names[1])
        panel.set_aspect("equal", "datalim")
    legend(figure)
    return figure


def variates(model: TwoViews, X: ArrayLike, Y: ArrayLike) -> Figure:
    """Each of the first four Y variates against its X variate."""
    u, v = (np.asarray(part)[:, :_MAX_PAIRS] for part in model.transform(X, Y))
    figure, axes = panels(u.shape[1], _MAX_PAIRS, (3, 3))
    for k, panel in enumerate(axes):
        _scatter(panel, np.column_stack([u[:, k], v[:, k]]))
        title = f"pair {k + 1}: r = {np.corrcoef(u[:, k], v[:, k])[0, 1]:.3f}"
        panel.set(title=title, xlabel="X variate", ylabel="Y variate")
    return figure


def loadings(model: CCA) -> Figure:
    """The correlations of columns with their view's first four variates; the 25 largest."""
    views = (model.x_loadings_, model.x_names_), (model.y_loadings_, model.y_names_)
    height = min(_MAX_LOADINGS, max(len(names) for _, names in views))
    figure, axes = panels(2, size=(4.5, 1.5 + 0.25 * height))
    for panel, label, (values, names) in zip(axes, "XY", views, strict=True):
        values = values[:, :_MAX_PAIRS]
        shown = np.sort(np.argsort(-np.abs(values).max(axis=1))[:_MAX_LOADINGS])
        for k, column in enumerate(values[shown].T):
            panel.plot(
                column, range(len(shown)), linestyle="", label=f"pair {k + 1}", **line_style(k)
            )
        panel.axvline(0, color=GREY, linewidth=1)
        panel.set_yticks(range(len(shown)), [plain(names[j]) for j in shown])
        panel.set(title=label, xlabel="loading", xlim=(-1.05, 1.05), ylim=(len(shown) - 0.5, -0.5))
        panel.grid(axis="y", alpha=0.3)
    legend(figure)
    return figure


def isolines(model: TwoViews, X: ArrayLike, Y: ArrayLike) -> Figure:
    """For views of two columns: the contours of each variate, as a function of a new point."""
    planes = list(_planes(model, X, Y))
    grids = []
    for _, rows, _, _ in planes:
        margin = 0.4 * np.ptp(rows, axis=0).max()
        spans = np.linspace(rows.min(axis=0) - margin, rows.max(axis=0) + margin, 80)
        grids.append(np.meshgrid(*spans.T))
    points = [np.column_stack([a.ravel() for a in grid]) for grid in grids]
    if hasattr(model, "feature_names_in_"):
        points[0] = pd.DataFrame(points[0], columns=model.feature_names_in_)
    heights = [np.asarray(part)[:, :_MAX_PAIRS] for part in model.transform(*points)]
    pairs = heights[0].shape[1]
    figure, axes = panels(2 * pairs, pairs, (3, 2.9))
    for index, panel in enumerate(axes):
        side, k = divmod(index, pairs)
        label, rows, _, names = planes[side]
        height = heights[side][:, k].reshape(grids[side][0].shape)
        top = np.abs(height).max()
        panel.contour(*grids[side], height, 15, cmap="coolwarm", vmin=-top, vmax=top, linewidths=1)
        _scatter(panel, rows)
        panel.set(title=f"{label}, pair {k + 1}", xlabel=names[0], ylabel=names[1], aspect="equal")
    return figure


def _planes(
    model: TwoViews, X: ArrayLike, Y: ArrayLike
) -> Iterator[tuple[str, np.ndarray, np.ndarray, list[str]]]:
    for label, rows, weights, names in zip(
        "XY",
        paired_rows(X, Y),
        (model.x_weights_, model.y_weights_),
        (model.x_names_, model.y_names_),
        strict=True,
    ):
        if rows.shape[1] != 2:
            raise InputError(
                f"this figure needs views of two columns, and {label} has {rows.shape[1]}"
            )
        yield label, rows, weights, list(map(plain, names))


def _scatter(axes: Axes, points: np.ndarray) -> None:
    shown = points[:: -(-len(points) // _MAX_POINTS)]
    few = len(shown) <= 50
    axes.plot(*shown.T, "o", color="black", markersize=4 if few else 1.5, alpha=1 if few else 0.4)
    for k, point in enumerate(shown if len(shown) <= 10 else ()):
        axes.annotate(str(k + 1), tuple(point), xytext=(4, 4), textcoords="offset points")
