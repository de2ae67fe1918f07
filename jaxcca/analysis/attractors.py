"""The solution that a rule is drawn to, found by a trial run. Runs beside it may stop early."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..core import tolerances as tol
from ..core.types import Point, States
from ..flows.dynamics import Dynamics
from ..flows.flow import Compiled
from ..integration.batch import Batch, Rows
from ..integration.record import Controls
from ..problems.problem import Problem, solve
from .outcomes import SUBSPACE, UNSETTLED, Labels, label, tied_modes
from .settling import residual_and_response, run_to_rest
from .symmetries import Symmetry, column_symmetry

# A sweep over parameters must not fill the memory with its cells' attractors.
_KEPT_FOR_A_PROBLEM = 64
# The trial has come to rest if each column's residual is within this factor of its target.
_REST_FACTOR = 1e3


@dataclasses.dataclass(frozen=True)
class Attractor:
    """A leading solution to which a run came from a generic start, and its images."""

    order: list[int] | None  # the pair in each column; None if rotations make that immaterial
    sizes: Float[np.ndarray, "3 p"]  # as in Labels
    symmetry: Symmetry
    response: float  # of the residual to a relative change of state

    def arrival(self, batch: Batch, rows: Rows) -> np.ndarray:
        """The outcomes of the quiet runs that are beside it."""
        labels = label(
            batch.dynamics,
            batch.take(rows),
            batch.start_lengths[rows].max(axis=1),
            batch.record.residual[rows] / self.response,
            self.order,
            rotates=self.order is None,
        )
        return np.where(self._is_beside(labels), labels.code, UNSETTLED)

    def _is_beside(self, labels: Labels) -> np.ndarray:
        found, wanted, optimal = labels.sizes, self.sizes, labels.code <= SUBSPACE
        scale = np.stack([wanted[0], wanted[1], np.sqrt(wanted[0] * wanted[1])])
        if self.order is None:  # only the sums are the same in every basis
            found, wanted = found.sum(axis=2, keepdims=True), wanted.sum(axis=1, keepdims=True)
            scale = scale.mean(axis=1, keepdims=True)
        else:
            optimal &= labels.placed
        close = (np.abs(found - wanted) < tol.NEAR * scale).all(axis=2)
        opposed = (np.abs(found[:, 2] + wanted[2]) < tol.NEAR * scale[2]).all(axis=1)
        flips = self.symmetry.flips
        aligned = close[:, 2] | (opposed & (flips == "all")) | (flips == "any")
        return optimal & close[:, 0] & close[:, 1] & aligned


_known: weakref.WeakKeyDictionary[
    Compiled, weakref.WeakKeyDictionary[Problem, dict[Hashable, Attractor | None]]
] = weakref.WeakKeyDictionary()


def attractor_of(dynamics: Dynamics) -> Attractor | None:
    """None if the trial did not settle on a leading solution, or its images cannot be told."""
    flow = dynamics.flow
    # A system's (x, y) does not show where the rest of its state is.
    if flow.stateful or dynamics.problem.basis.levels[dynamics.p - 1] == 0:
        return None
    by_problem = _known.setdefault(flow.compiled, weakref.WeakKeyDictionary())
    known = by_problem.setdefault(dynamics.problem, {})
    key = dynamics.metric, dynamics.p, *(np.asarray(number).tobytes() for number in flow.numbers)
    try:
        return known[key]
    except KeyError:
        if len(known) >= _KEPT_FOR_A_PROBLEM:
            known.clear()
        return known.setdefault(key, _found(dynamics))


def _leading_pairs(dynamics: Dynamics) -> States:
    """The state of the leading pairs in order, at the scale that the rule claims or at 1."""
    exact = solve(dynamics.problem, dynamics.p)
    scale = np.sqrt(dynamics.flow.limit_scale(dynamics.p) or 1)
    return dynamics.inward(scale * exact.x[None], scale * exact.y[None])


class TrialEnd(NamedTuple):
    point: Point
    order: list[int]  # the pair that is largest in each column
    labels: Labels
    response: float


def trial_end(dynamics: Dynamics) -> TrialEnd | None:
    """Where a run from beside the leading pairs settles, if that is a leading solution."""
    batch = Batch(dynamics, dynamics.pushed(_leading_pairs(dynamics), tol.TRIAL_PUSH))
    # Where a rule saturates, its residual shows its scale and its response does not.
    target = tol.TRIAL_RESIDUAL * np.median(np.fmax(*residual_and_response(dynamics, batch.states)))
    ends: list[TrialEnd] = []

    def is_leading(batch: Batch, rows: Rows) -> np.ndarray:
        # A column that is dying out has a small residual too, but not against its response.
        residuals, responses = residual_and_response(dynamics, batch.states)
        if not (residuals < _REST_FACTOR * tol.TRIAL_RESIDUAL * responses).all():
            return np.array([UNSETTLED])
        x = dynamics.chart.canonically(*dynamics.whitened(batch.states))[0][0]
        order = np.abs(x[: dynamics.p]).argmax(axis=0).tolist()
        response = float(np.sqrt(np.mean(responses**2)))
        labels = label(dynamics, batch.states, np.ones(1), residuals.max(axis=1) / response, order)
        if labels.code[0] > SUBSPACE or _remnant(dynamics, x, order, labels) > tol.TRIAL_REMNANT:
            return np.array([UNSETTLED])
        ends.append(TrialEnd(dynamics.join(batch.states)[0], order, labels, response))
        return labels.code

    if 0 < target < np.inf:
        controls = Controls(target, target, tol.TRIAL_RTOL, np.inf, tol.TRIAL_STEPS, 0)
        run_to_rest(batch, controls, is_leading)
    return ends[0] if ends else None


def _remnant(dynamics: Dynamics, x: np.ndarray, order: list[int], labels: Labels) -> float:
    """The largest share of a column of x that lies where the solution has nothing."""
    rho = dynamics.problem.canonical_chart.A[0]
    own = tied_modes(rho, dynamics.p)
    allowed = own[:, order] if labels.placed[0] else own.any(axis=1, keepdims=True)
    return float((np.abs(np.where(allowed, 0, x)) / np.linalg.norm(x, axis=0)).max())


def _found(dynamics: Dynamics) -> Attractor | None:
    if (end := trial_end(dynamics)) is None:
        return None
    symmetry, sizes = column_symmetry(dynamics, end.point), end.labels.sizes[0]
    if symmetry.rotations != "none":
        return Attractor(None, sizes, symmetry, end.response)
    known = symmetry.signs and end.labels.placed[0]
    return Attractor(end.order, sizes, symmetry, end.response) if known else None
