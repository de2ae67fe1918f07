"""Self-contained HTML pages. Figures are embedded, and all text is escaped."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from ..tables.writing import write_atomically


def number(value: Any) -> str:
    """A table cell, for a page or the terminal."""
    if isinstance(value, float | np.floating):
        return "–" if np.isnan(value) else f"{value:.4g}"
    return f"{value:,}" if type(value) in (int, np.int64) else str(value)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def save_figures(folder: Path, figures: Mapping[str, Figure]) -> dict[str, str]:
    """Write each figure under figures/, and return its image as a data address."""
    addresses = {}
    for name, figure in figures.items():
        image = _png(figure)
        write_atomically(folder / "figures" / f"{name}.png", image)
        addresses[name] = "data:image/png;base64," + base64.b64encode(image).decode()
    return addresses


def write_page(path: Path, template: str, **context: Any) -> None:
    loader = jinja2.PackageLoader("jaxcca.reports")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["number"] = number
    write_atomically(path, pages.get_template(template).render(context))
