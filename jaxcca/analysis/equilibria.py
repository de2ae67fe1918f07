"""A rule's equilibria: at chosen canonical pairs, or beside a given state.

They are sought in canonical coordinates. There a covariant rule keeps a state inside the
modes that it occupies, so Newton's method needs only those.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.optimize
from jaxtyping import Int
from numpy.typing import ArrayLike

from ..core import checks
from ..core import tolerances as tol
from ..core.checks import InputError
from ..core.types import Point
from ..flows.dynamics import Dynamics
from ..flows.flow import Flow, check_problem
from ..flows.jacobians import Derivatives, Directions, derivatives, newton
from ..problems.problem import Problem

Indices = Int[np.ndarray, " count"]


def equilibrium(
    flow: Flow, problem: Problem, modes: Sequence[int], signs: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The equilibrium (x, y) whose columns are the canonical pairs `modes`, counted from zero.

    `signs` gives the sign of each column of y against x's. Newton's method finds the scale,
    and whatever else the rule needs, starting from those pairs.
    """
    check_problem(problem)
    pairs = min(problem.A.shape)
    chosen = [checks.whole_number(mode, "each mode", 0) for mode in np.atleast_1d(modes).tolist()]
    if not chosen or max(chosen) >= pairs or len(set(chosen)) < len(chosen):
        raise InputError(f"modes must be distinct numbers from 0 to {pairs - 1}; got {modes}")
    sign = np.ones(len(chosen)) if signs is None else checks.real_array(signs, "signs", ndim=1)
    if len(sign) != len(chosen) or (np.abs(sign) != 1).any():
        raise InputError(f"signs must be one +1 or −1 for each mode; got {signs}")
    dynamics = Dynamics(flow, problem, len(chosen)).canonical
    point = at_modes(dynamics, chosen, sign)
    if point is None:
        empty = not problem.basis.levels[chosen].all()
        cause = "; a rule may be singular on a mode whose correlation is zero" * empty
        raise InputError(
            f"no equilibrium of {flow.name!r} was found near modes {tuple(chosen)}{cause}"
        )
    x, y = dynamics.outward(dynamics.split(point))
    return x[0], y[0]


def at_modes(
    dynamics: Dynamics, modes: Sequence[int], signs: Sequence[int] | np.ndarray
) -> Point | None:
    """The equilibrium at those pairs, in canonical coordinates; None if none is found."""
    n, m = dynamics.problem.A.shape
    pure = np.eye(n)[None, :, list(modes)], np.eye(m)[None, :, list(modes)] * signs

    def at_scales(scales: ArrayLike) -> Directions:
        x, y = (np.reshape(scales, (-1, 1, 1)) * view for view in pure)
        stateful = dynamics.flow.stateful
        return dynamics.join(dynamics.inward(*dynamics.chart.outward(x, y)) if stateful else (x, y))

    claimed = np.sqrt(dynamics.flow.limit_scale(dynamics.p) or 1)
    for scale in itertools.chain([claimed], tol.NEWTON_SCALES, _balance(dynamics, at_scales)):
        (guess,) = at_scales(scale)
        if dynamics.program.covariant:
            # Most such rules leave only the columns' lengths to be found.
            point = newton(dynamics, guess, unit_directions(np.flatnonzero(guess), len(guess)))
            point = refined(dynamics, guess) if point is None else point
        else:
            point = newton(dynamics, guess)
        if point is not None:
            found = dynamics.whitened(dynamics.split(point))
            lengths = np.array([np.linalg.norm(view, axis=1) for view in found])
            along = np.array([(a * b).sum(axis=1) for a, b in zip(found, pure, strict=True)])
            if (along > tol.ALIGNED * lengths).all() and lengths.min() > 1e-6 * scale:
                return _unmixed(dynamics, point, dynamics.join(pure)[0] != 0)
    return None


def _balance(dynamics: Dynamics, at_scales: Callable[[ArrayLike], Directions]) -> Iterator[float]:
    """The scale at which the rule turns from growth to shrinkage, if it does.

    Where a rule saturates, as under a clip, Newton's method has no slope to follow there.
    """

    def growth(scales: ArrayLike) -> np.ndarray:
        here, further = at_scales(scales), at_scales(np.multiply(scales, 1.01))
        return (dynamics.join(dynamics.rule(dynamics.split(here))) * (further - here)).sum(axis=1)

    scales = np.geomspace(min(tol.NEWTON_SCALES), max(tol.NEWTON_SCALES), 20)
    found = growth(scales)
    for k in np.flatnonzero((found[:-1] > 0) & (found[1:] < 0))[:1]:
        yield scipy.optimize.brentq(
            lambda s: np.nan_to_num(growth(s)[0]), scales[k], scales[k + 1], xtol=1e-300, disp=False
        )


def beside(dynamics: Dynamics, x: np.ndarray, y: np.ndarray, start: Point | None = None) -> Point:
    """The equilibrium at or close to the user's (x, y), in canonical coordinates.

    For a system, the rest of the state is sought too, from `start` or from what `init` gives.
    """
    flow, given = dynamics.flow, dynamics.join(dynamics.chart.inward(x[None], y[None]))[0]
    point = dynamics.join(dynamics.inward(x[None], y[None]))[0] if start is None else start
    if flow.stateful and start is None:
        point = _with_readout(dynamics, point, given)
    residual = np.linalg.norm(dynamics.join(dynamics.rule(dynamics.split(point))))
    if not np.isfinite(residual):
        raise InputError(f"{flow.name} is not defined at this state: it is singular there")
    if (found := refined(dynamics, point)) is not None:
        reached = dynamics.join(dynamics.whitened(dynamics.split(found)))[0]
        if np.linalg.norm(reached - given) <= tol.BESIDE * max(float(np.linalg.norm(given)), 1):
            return found
    raise InputError(
        f"(x, y) is not at or beside an equilibrium of {flow.name}: its residual is "
        f"{residual:.2g}. Use equilibrium(), stability(), or the end state of a run that settled"
    )


def refined(dynamics: Dynamics, point: Point) -> Point | None:
    """By Newton's method, unless it is an equilibrium already."""
    core = core_entries(dynamics, point)
    if core is not None:
        point = np.bincount(core, point[core], len(point))
    G, (response,), _ = derivatives(dynamics, point, point[None])
    if np.linalg.norm(G) <= 16 * tol.EPS * np.linalg.norm(response):
        return point
    return newton(dynamics, point, None if core is None else unit_directions(core, len(point)))


def core_entries(dynamics: Dynamics, point: Point) -> Indices | None:
    """For a covariant rule: the entries of the pairs that hold the state, at least p of them.

    None for another rule, or if the state has a part outside all pairs.
    """
    if not dynamics.program.covariant or dynamics.chart.speeds is not None:
        return None
    (n, m), p = dynamics.problem.A.shape, dynamics.p
    pairs, W = min(n, m), point.reshape(-1, p)
    weight = np.linalg.norm(W, axis=1) / (np.linalg.norm(W) or 1)
    if np.append(weight[pairs:n], weight[n + pairs :]).max(initial=0) > tol.EMPTY_MODE:
        return None
    paired = np.hypot(weight[:pairs], weight[n : n + pairs])
    modes = np.sort(np.argsort(-paired, kind="stable")[: max(p, (paired > tol.EMPTY_MODE).sum())])
    return np.arange(W.size).reshape(W.shape)[np.concatenate([modes, n + modes])].ravel()


def _unmixed(dynamics: Dynamics, point: Point, own: np.ndarray) -> Point:
    """In a system's own coordinates, Newton's method can drift along a symmetry. Turn it back.

    `own` marks the entries of the whitened (x, y) that belong to the pairs that were sought.
    """
    for _ in range(3 * dynamics.flow.stateful):  # each time, the angle left is about squared
        pair = dynamics.join(dynamics.whitened(dynamics.split(point)))[0]
        mixed = np.abs(pair[~own]).max(initial=0) > tol.SYMMETRY_ACCURACY * np.abs(pair).max()
        turned = refined(dynamics, _with_readout(dynamics, point, pair * own)) if mixed else None
        if turned is None:
            break
        point = turned
    return point


def unit_directions(entries: Indices, size: int) -> Directions:
    directions = np.zeros((len(entries), size))
    directions[np.arange(len(entries)), entries] = 1
    return directions


def _with_readout(dynamics: Dynamics, point: Point, wanted: Point) -> Point:
    """A system's state that is closest to rest while its whitened readout is `wanted`."""
    n, m = dynamics.problem.A.shape

    def whitened(flat: np.ndarray) -> np.ndarray:
        x, y = np.split(flat.reshape(-1, n + m, dynamics.p), [n], axis=1)
        return dynamics.join(dynamics.chart.inward(x, y))

    def both(point: Point) -> Derivatives:
        rule, read = (derivatives(dynamics, point, of=method) for method in ("rule", "readout"))
        value = np.append(rule.value, whitened(read.value)[0] - wanted)
        return Derivatives(value, np.hstack([rule.along, whitened(read.along)]))

    found = scipy.optimize.least_squares(
        lambda point: np.nan_to_num(both(point).value, nan=1e100),
        point,
        lambda point: np.nan_to_num(both(point).along.T),
        method="lm",
        max_nfev=tol.NEWTON_STEPS * 5,
    )
    return found.x
