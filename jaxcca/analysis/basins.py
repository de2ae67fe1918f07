"""The geometry of basins of attraction: maps, their uncertainty, and the nearest failure."""

import dataclasses
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from ..core import checks
from ..core.checks import InputError
from ..flows.flow import Flow, checked_states
from ..problems.problem import Problem, solve
from .stability import stability
from .survey import Runs, survey

Pair = tuple[ArrayLike, ArrayLike]


@dataclasses.dataclass(frozen=True)
class BasinMap:
    """Runs from the starts origin + a·first + b·second. Grids are indexed [b, a]."""

    a: np.ndarray
    b: np.ndarray
    runs: Runs
    outcome: np.ndarray
    signs: np.ndarray  # such as "+-|+-", of x's and y's columns; else the outcome
    time: np.ndarray


@dataclasses.dataclass(frozen=True)
class Shock:
    """A perturbation of the optimum that ends in failure, and the start that it gives."""

    size: float  # √(tr δxᵀBδx + tr δyᵀCδy)
    x0: np.ndarray
    y0: np.ndarray
    outcome: str
    starts_tried: int


def basin_map(
    flow: Flow,
    problem: Problem,
    origin: Pair,
    first: Pair | None = None,
    second: Pair | None = None,
    *,
    extent: float | tuple[float, float, float, float] = 3.0,
    size: int = 200,
    seed: int = 0,
    **options: Any,
) -> BasinMap:
    """Survey a size × size grid of starts on a plane. Each of its vectors is a pair (x, y).

    Directions that are not given are random, of length 1 in whitened coordinates.
    `extent` is a half-width, or (a_min, a_max, b_min, b_max). `options` go to `survey`.
    """
    x, y = checked_states(problem, *origin, ndim=2)
    n, p = x.shape
    size = checks.whole_number(size, "size", 2)
    checks.fits_in_memory(
        4 * size**2 * (x.nbytes + y.nbytes), f"a map of size {size:,}", "lower size"
    )
    ends = checks.real_array(extent, "extent")
    ends = ends * [-1, 1, -1, 1] if ends.ndim == 0 else ends
    if ends.shape != (4,) or ends[0] >= ends[1] or ends[2] >= ends[3]:
        raise InputError(f"extent must be positive, or (a_min, a_max, b_min, b_max); got {extent}")
    draws = np.linalg.qr(np.random.default_rng(seed).standard_normal((x.size + y.size, 2)))[0]
    directions = []
    for given, draw in zip((first, second), draws.T.reshape(2, -1, p), strict=True):
        random = problem.basis.x.unwhiten @ draw[:n], problem.basis.y.unwhiten @ draw[n:]
        dx, dy = random if given is None else given
        directions.append(checked_states(problem, dx, dy, ndim=2))
        if directions[-1][0].shape != x.shape:
            raise InputError("the directions must have the shapes of the origin")
    # Cell centres, so that a symmetric extent puts no start on an axis of symmetry.
    a, b = (np.linspace(low, high, 2 * size + 1)[1::2] for low, high in (ends[:2], ends[2:]))
    A, B = (grid.reshape(-1, 1, 1) for grid in np.meshgrid(a, b))
    x0, y0 = (o + A * u + B * v for o, u, v in zip((x, y), *directions, strict=True))
    runs = survey(flow, problem, x0, y0, **options)
    grids = runs.outcome, _sign_patterns(problem, runs), runs.time
    return BasinMap(a, b, runs, *(grid.reshape(size, size) for grid in grids))


def _sign_patterns(problem: Problem, runs: Runs) -> np.ndarray:
    exact = solve(problem, runs.x.shape[2])
    x, y = (
        np.where(np.einsum("kij,ij->kj", ends, covariance @ best) > 0, "+", "-")
        for ends, covariance, best in ((runs.x, problem.B, exact.x), (runs.y, problem.C, exact.y))
    )
    characters = np.hstack([x, np.full((len(x), 1), "|"), y])
    patterns = np.ascontiguousarray(characters).view(f"U{characters.shape[1]}").ravel()
    return np.where(np.isin(runs.outcome, ("canonical", "flipped")), patterns, runs.outcome)


def basin_entropy(labels: ArrayLike, box: int = 5) -> tuple[float, float]:
    """The basin entropy and boundary basin entropy of a grid (Daza and others, 2016).

    They are the mean Gibbs entropy of the labels in a box of `box` × `box` cells, over all
    boxes and over those with more than one label. The second above ln 2 implies a fractal.
    Where `box` does not divide the grid, the last boxes are smaller, and count by their area.
    """
    codes, box = _codes(labels), checks.whole_number(box, "box", 2)
    if box > min(codes.shape):
        raise InputError(f"box = {box} is larger than the grid, of shape {codes.shape}")
    down, across = (np.arange(length) // box for length in codes.shape)
    boxes, kinds = np.add.outer(down * (across[-1] + 1), across), codes.max() + 1
    cells = np.bincount(boxes.ravel())
    found, counts = np.unique(boxes * kinds + codes, return_counts=True)
    entropy = np.bincount(found // kinds, scipy.special.entr(counts / cells[found // kinds]))
    boundary = np.average(entropy, weights=cells * (entropy > 0)) if entropy.any() else 0.0
    return float(np.average(entropy, weights=cells)), float(boundary)


def uncertain_shares(labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Distances ε, in cells, and the share of pairs ε apart whose labels differ."""
    codes = _codes(labels)
    if min(codes.shape) < 32:
        raise InputError(f"a grid of at least 32 × 32 is needed; got {codes.shape}")
    distances = np.unique(np.geomspace(1, min(codes.shape) // 16, 12).round().astype(int))
    shares = [
        np.mean([(grid[k:] != grid[:-k]).mean() for grid in (codes, codes.T)]) for k in distances
    ]
    return distances, np.array(shares)


def uncertainty_exponent(labels: ArrayLike) -> float:
    """The α in f(ε) ∝ ε^α: 1 for a smooth boundary, less for a fractal, NaN if there is none."""
    distances, shares = uncertain_shares(labels)
    return float(np.polyfit(np.log(distances), np.log(shares), 1)[0]) if shares.all() else np.nan


def _codes(labels: ArrayLike) -> np.ndarray:
    grid = np.asarray(labels)
    if grid.ndim != 2:
        raise InputError("labels must be a 2-D grid, such as a basin map's outcome or signs")
    return np.unique(grid, return_inverse=True)[1].reshape(grid.shape)


def smallest_failure(
    flow: Flow,
    problem: Problem,
    p: int,
    *,
    max_size: float = 10.0,
    rounds: int = 150,
    population: int = 256,
    seed: int = 0,
    **options: Any,
) -> Shock | None:
    """The smallest perturbation found after which a run misses the leading subspace.

    Random shocks grow until one fails; then failing shocks are repeatedly jittered and
    shrunk. The size is thus an upper bound. None means that none up to `max_size` failed.
    """
    chart, n, solution = problem.canonical_chart, problem.n, stability(flow, problem, p)
    optimum = np.vstack(chart.inward(solution.x, solution.y))
    random, tried = np.random.default_rng(seed), 0
    population = checks.whole_number(population, "population", 8)

    def unit(stack: np.ndarray) -> np.ndarray:
        return stack / np.linalg.norm(stack, axis=(1, 2), keepdims=True)

    def noise() -> np.ndarray:
        return unit(random.standard_normal((population, *optimum.shape)))

    def failing(shocks: np.ndarray) -> tuple[np.ndarray, Shock | None]:
        nonlocal tried
        tried += len(shocks)
        x0, y0 = chart.outward(*np.split(optimum + shocks, [n], axis=1))
        runs = survey(flow, problem, x0, y0, progress=False, **options)
        sizes = np.where(runs.optimal, np.inf, np.linalg.norm(shocks, axis=(1, 2)))
        k = sizes.argmin()
        shock = Shock(float(sizes[k]), x0[k], y0[k], str(runs.outcome[k]), tried)
        return shocks[~runs.optimal], None if runs.optimal.all() else shock

    for radius in checks.positive(max_size, "max_size") * np.geomspace(1e-3, 1, 19):
        failed, best = failing(radius * noise())
        if best is not None:
            break
    else:
        return None
    jitter = 0.5
    for _ in range(checks.whole_number(rounds, "rounds")):
        # The mean of failing shocks points more squarely at the boundary than any one does.
        parents = unit(np.concatenate([failed, unit(failed).mean(axis=0, keepdims=True)]))
        picks = np.minimum(random.integers(2 * len(failed), size=population), len(failed))
        radii = best.size * (1 - jitter / 2 * random.uniform(size=(population, 1, 1)) ** 2)
        found, better = failing(radii * unit(parents[picks] + jitter * noise()))
        if better is not None:
            best, failed = better, found[np.argsort(np.linalg.norm(found, axis=(1, 2)))[:16]]
        jitter = min(0.5, jitter * (1.2 if len(found) > population / 5 else 0.7))
    return dataclasses.replace(best, starts_tried=tried)
