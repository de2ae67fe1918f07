"""Take a batch of runs to their limits.

A small residual is not enough: it is also small beside a saddle, and beside the origin.
A run stops at `tol` only beside a solution that is known to attract. Any other goes on
until it leaves again, or until its residual is down to rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from ..core import tolerances as tol
from ..core.types import States
from ..flows.dynamics import Dynamics
from ..integration.batch import Batch, Rows
from ..integration.record import Controls, Status
from .outcomes import DIVERGED, SADDLE, SINGULAR, SPURIOUS, SUBSPACE, UNSETTLED, PerRun, label

PerColumn = Float[np.ndarray, "runs columns"]
Mask = Bool[np.ndarray, " runs"]
# Gives the outcome of each of some quiet runs that may stop now, and UNSETTLED for the others.
Arrival = Callable[[Batch, Rows], np.ndarray]


class Ends(NamedTuple):
    code: np.ndarray
    states: States
    time: PerRun
    rate: PerRun
    residual: PerRun
    end_time: PerRun
    steps: np.ndarray
    evaluations: np.ndarray


def settle(
    dynamics: Dynamics,
    states: States,
    controls: Controls,
    arrival: Arrival | None,
    float32: bool = False,
) -> Ends:
    """The states are overwritten."""
    batch = Batch(dynamics, states)
    if float32:
        _descend_in_float32(batch, controls)
    record, code = batch.record, run_to_rest(batch, controls, arrival)
    if len(resting := np.flatnonzero(code == SADDLE)):
        code[resting[_attracts(dynamics, batch.take(resting), controls, arrival)]] = SPURIOUS
    time, rate = (np.where(code < DIVERGED, a, np.nan) for a in (record.settled_at, record.rate))
    counts = (a.astype(np.int64) for a in (record.steps, record.evaluations))
    return Ends(code, batch.states, time, rate, record.residual.copy(), record.t.copy(), *counts)


def run_to_rest(batch: Batch, controls: Controls, arrival: Arrival | None) -> np.ndarray:
    """Each run's outcome, with every other point of full rank called a saddle."""
    record = batch.record
    code = np.full(len(batch.table), UNSETTLED, dtype=np.int8)
    while len(rows := batch.running()):
        batch.round(rows, controls)
        failed = (record.status[rows] == Status.DIVERGED) | (record.status[rows] == Status.SINGULAR)
        # On a very ill-conditioned problem, rounding can hold the residual above its target.
        floor = min(batch.dynamics.rounding, tol.LABEL_RESIDUAL)
        spent = record.steps[rows] >= controls.max_steps
        quiet = rows[~failed & (record.residual[rows] <= np.maximum(controls.pause, floor * spent))]
        if arrival and len(quiet):
            code[quiet] = arrival(batch, quiet)
        if len(doubtful := quiet[code[quiet] == UNSETTLED]):
            code[doubtful] = _at_rest(batch, doubtful, controls)
        record.status[quiet[code[quiet] != UNSETTLED]] = Status.PAUSED
    code[record.status == Status.DIVERGED] = DIVERGED
    code[record.status == Status.SINGULAR] = SINGULAR
    return code


def residual_and_response(dynamics: Dynamics, states: States) -> tuple[PerColumn, PerColumn]:
    """For each column: its residual, and the residual's response to a relative change of state.

    The second is the scale against which the first is small or large.
    """
    both = map(np.concatenate, zip(states, dynamics.pushed(states, tol.NUDGE), strict=True))
    found, count = dynamics.rule(tuple(both)), len(states[0])
    here, change = tuple(G[:count] for G in found), tuple(G[count:] - G[:count] for G in found)
    return dynamics.lengths(here), dynamics.lengths(change) / tol.NUDGE


def _at_rest(batch: Batch, rows: Rows, controls: Controls) -> np.ndarray:
    """The outcomes of those of these quiet runs that can go no further. The others are sent on."""
    record, dynamics, states = batch.record, batch.dynamics, batch.take(rows)
    residual, lengths = record.residual[rows], dynamics.lengths(states)
    residuals, response = residual_and_response(dynamics, states)
    # The least residual that arithmetic can show. A map's step has the rounding of its state.
    floors = (response + lengths * dynamics.flow.discrete) * dynamics.rounding
    if dynamics.problem.basis.levels[dynamics.p - 1] == 0:
        floors = np.maximum(floors, tol.POWER_LAW_REST * response.max(axis=1, keepdims=True))
    vanished = lengths <= tol.VANISHED * batch.start_lengths[rows]
    resting = ((residuals <= floors) | vanished).all(axis=1) | (residual == 0)

    # A run that the budget stops while it descends to an optimum has still arrived.
    spent = (record.steps[rows] >= controls.max_steps) | (record.t[rows] >= controls.t_max)
    relative = residual / np.fmax(np.linalg.norm(response, axis=1), 1e-300)
    descending = spent & (relative <= tol.DESCENDED) & (record.settled_at[rows] > 0)
    code = np.full(len(rows), UNSETTLED)
    if len(ended := np.flatnonzero(resting | descending)):
        start_size = batch.start_lengths[rows[ended]].max(axis=1)
        slack = np.minimum(relative[ended], tol.DESCENDED)
        found = label(dynamics, batch.take(rows[ended]), start_size, slack).code
        code[ended] = np.where(resting[ended] | (found <= SUBSPACE), found, UNSETTLED)

    # Pause again once the column that is furthest above its floor should have reached it.
    excess = np.where(vanished, 0, residuals / np.fmax(floors, 1e-300)).max(axis=1)
    record.target[rows] = residual / (2 * np.fmax(excess, 1))
    record.status[rows] = np.where(spent, Status.SPENT, Status.RUNNING)
    return code


def _attracts(
    dynamics: Dynamics, states: States, controls: Controls, arrival: Arrival | None
) -> Mask:
    """Whether a run that is pushed off each of these points of rest stays beside it."""
    batch = Batch(dynamics, dynamics.pushed(states, tol.REST_PUSH, seed=1))
    budget = max(controls.max_steps, tol.TRIAL_STEPS)
    run_to_rest(batch, controls._replace(t_max=np.inf, max_steps=budget), arrival)
    moved = dynamics.lengths(jax.tree.map(np.subtract, batch.states, states))
    near = (moved < tol.REST_LEFT * dynamics.lengths(states)).all(axis=1)
    # A large part of a system's state must not hide a turn of its (x, y).
    for before, after in zip(*map(dynamics.whitened, (states, batch.states)), strict=True):
        turn, length = (np.linalg.norm(a, axis=1) for a in (after - before, before))
        near &= (turn < tol.REST_LEFT * length).all(axis=1)
    return near & (batch.record.status != Status.SINGULAR)


def _descend_in_float32(batch: Batch, controls: Controls) -> None:
    """Do the bulk of the work in float32. A run that does not go smoothly starts again."""
    record, starts = batch.record, tuple(a.copy() for a in batch.states)
    rough = controls._replace(
        pause=max(controls.pause, tol.FLOAT32_RESIDUAL),
        rtol=max(controls.rtol, tol.RTOL),
        round_steps=tol.FLOAT32_STEPS,
    )
    lengths = batch.start_lengths
    in_range = ((lengths >= 1 / tol.FLOAT32_RANGE) & (lengths <= tol.FLOAT32_RANGE)).all(axis=1)
    if in_range.any():
        batch.float32_round(np.flatnonzero(in_range), rough)
    again = np.flatnonzero((record.status != Status.PAUSED) | (record.t == 0))
    record.status[:], record.target[:] = Status.RUNNING, controls.pause
    batch.put(again, tuple(a[again] for a in starts))
