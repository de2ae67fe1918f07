"""Figures of basin geometry."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ..analysis.basins import (
    BasinMap,
    Shock,
    basin_entropy,
    basin_map,
    uncertain_shares,
    uncertainty_exponent,
)
from ..analysis.stability import stability
from ..core import checks
from ..flows.flow import Flow
from ..problems.problem import Problem
from .style import BLUE, GREY, OUTCOME_COLOURS, RED, legend, panels, plain


def basins(found: BasinMap, by: str = "outcome") -> Figure:
    """A basin map, coloured by "outcome", "signs" or "time"."""
    checks.one_of(by, "by", ("outcome", "signs", "time"))
    figure, (axes,) = panels(size=(5.5, 5))
    half_a, half_b = (found.a[1] - found.a[0]) / 2, (found.b[1] - found.b[0]) / 2
    edges = found.a[0] - half_a, found.a[-1] + half_a, found.b[0] - half_b, found.b[-1] + half_b
    placing: dict[str, Any] = {
        "origin": "lower",
        "extent": edges,
        "aspect": "auto",
        "interpolation": "nearest",
    }
    if by == "time":
        axes.set_facecolor(GREY)
        figure.colorbar(
            axes.imshow(found.time, **placing), label="settle time (grey: did not settle)"
        )
    else:
        labels, codes = np.unique(getattr(found, by), return_inverse=True)
        # Beside sign patterns, outcomes take greys, so that no colour means two things.
        greys = dict(
            zip(OUTCOME_COLOURS, map(str, np.linspace(0.9, 0, len(OUTCOME_COLOURS))), strict=True)
        )
        named, others = (
            OUTCOME_COLOURS if by == "outcome" else greys,
            matplotlib.color_sequences["tab20"],
        )
        colours = np.array(
            [to_rgb(named.get(label, others[k % 14])) for k, label in enumerate(labels)]
        )
        axes.imshow(colours[codes.reshape(found.time.shape)], **placing)
        for label, colour in zip(labels, colours, strict=True):
            axes.plot([], [], "s", color=colour, label=label)
        legend(figure)
    flow = found.runs.flow
    axes.set(
        xlabel="first direction",
        ylabel="second direction",
        title=plain(f"{flow.name}, {flow.metric}"),
    )
    return figure


def uncertainty(labels: ArrayLike) -> Figure:
    """The power law behind the uncertainty exponent, and the basin entropies by box size."""
    figure, (law, entropy) = panels(2, size=(4, 3.2))
    distances, shares = uncertain_shares(labels)
    law.plot(distances, shares, "o-", color=BLUE)
    law.set(xscale="log", yscale="log" if shares.all() else "linear", xlabel="distance ε, in cells")
    law.set(ylabel="share of pairs that differ", title=f"α = {uncertainty_exponent(labels):.2f}")
    boxes = range(2, 11)
    overall, boundary = np.transpose([basin_entropy(labels, box) for box in boxes])
    entropy.plot(boxes, overall, "o-", color=BLUE, label="basin entropy")
    entropy.plot(boxes, boundary, "s-", color=RED, label="boundary basin entropy")
    entropy.axhline(np.log(2), color=GREY, linestyle="--", label="ln 2")
    entropy.set(xlabel="box size, in cells", ylabel="entropy")
    legend(figure)
    return figure


def shock(flow: Flow, problem: Problem, found: Shock, size: int = 120) -> Figure:
    """The basins on a plane through the optimum and the smallest failure found."""
    solution = stability(flow, problem, found.x0.shape[1])
    x, y = solution.x, solution.y
    towards = (found.x0 - x) / found.size, (found.y0 - y) / found.size
    figure = basins(basin_map(flow, problem, (x, y), towards, extent=2 * found.size, size=size))
    axes = figure.axes[0]
    axes.annotate(
        "", (found.size, 0), (0, 0), arrowprops={"arrowstyle": "->", "color": "white", "lw": 2}
    )
    axes.plot(0, 0, "o", color="white")
    axes.set(
        xlabel=f"towards the smallest failure, at {found.size:.3g}", ylabel="a random direction"
    )
    return figure
