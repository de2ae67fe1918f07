"""The verdict at the solution that a rule really has."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..core.checks import InputError
from ..core.types import Point
from ..flows.dynamics import Dynamics
from ..flows.flow import Flow
from ..problems.problem import Problem
from .attractors import trial_end
from .equilibria import at_modes, refined
from .linearization import DENSE_ORDER, Linearization, linearize_at

# Enough to sort eight columns from any order.
_MAX_ARRANGEMENTS = 300
# The pair in each column, and the sign of y against x there.
Arrangement = tuple[tuple[int, ...], tuple[int, ...]]


class _Candidate(NamedTuple):
    arrangement: Arrangement
    point: Point
    found: Linearization


def stability(flow: Flow, problem: Problem, p: int) -> Linearization:
    """`linearize` at the rule's own solution, whether that is stable or not.

    That is the leading p pairs, in the order, signs and scale that the rule prefers: the ones
    at which it is stable, or else least unstable. The result's `x` and `y` are that solution.
    """
    found = at_solution(Dynamics(flow, problem, p))
    if found is None:
        raise InputError(
            f"no equilibrium of {flow.name!r} was found at the leading {p} pair(s), in any order"
        )
    return found


def at_solution(dynamics: Dynamics) -> Linearization | None:
    canonical, best = dynamics.canonical, _least_unstable(dynamics)
    if best and best.found.verdict != "unstable":
        return best.found
    if best and dynamics.program.covariant and canonical is not dynamics:
        # The Euclidean metric can upset a solution, but the Riemannian one shows which it is.
        preferred = _least_unstable(canonical)
        if preferred and preferred.found.verdict != "unstable":
            return linearize_at(dynamics, preferred.point)
    # The solution may mix the pairs, or lie where Newton's method did not look.
    if (end := trial_end(dynamics)) is not None:
        point = refined(canonical, dynamics.to_canonical(end.point))
        if point is not None and (found := linearize_at(dynamics, point)).verdict != "unstable":
            return found
    return best.found if best else None


def disagreement(verdict: str, optimal: int, starts: int) -> str:
    """How a verdict and the outcomes of random starts contradict each other, if they do."""
    if verdict.startswith("stable") and starts and not optimal:
        return f"the solution is {verdict}, but none of {starts:,} runs reached it"
    if verdict in ("unstable", "no equilibrium") and optimal:
        said = "the solution is unstable" if verdict == "unstable" else "no equilibrium was found"
        return f"{said}, but {optimal:,} of {starts:,} runs settled on the leading pairs"
    return ""


def _least_unstable(dynamics: Dynamics) -> _Candidate | None:
    """Swap or flip columns for as long as that removes growing directions."""
    order, ones = tuple(range(dynamics.p)), (1,) * dynamics.p
    opposed = (-1,) * dynamics.p
    waiting: Iterator[Arrangement] = itertools.product((order, order[::-1]), (ones, opposed))
    budget = _MAX_ARRANGEMENTS if dynamics.size <= DENSE_ORDER else 4
    tried: set[Arrangement] = set()
    best, canonical = None, dynamics.canonical
    while len(tried) < budget and (arrangement := next(waiting, None)):
        if arrangement in tried:
            continue
        tried.add(arrangement)
        if (point := at_modes(canonical, *arrangement)) is None:
            continue
        found = linearize_at(dynamics, point)
        if found.verdict != "unstable":
            return _Candidate(arrangement, point, found)
        if best is None or found.instability < best.found.instability:
            best = _Candidate(arrangement, point, found)
            waiting = itertools.chain(waiting, _neighbours(arrangement))
    return best


def _neighbours(arrangement: Arrangement) -> Iterator[Arrangement]:
    modes, signs = arrangement
    for j in range(len(modes)):
        yield modes, (*signs[:j], -signs[j], *signs[j + 1 :])
    for i, j in itertools.combinations(range(len(modes)), 2):
        swapped = list(modes)
        swapped[i], swapped[j] = modes[j], modes[i]
        yield tuple(swapped), signs
