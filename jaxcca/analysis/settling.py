"""Take a batch of runs to their limits.

A small residual is not enough: it is also small beside a saddle, and beside the origin.
A run stops at `tol` only near an optimum that is known to attract. Any other goes on
until it leaves again, or until its residual is down to rounding.
"""

from typing import NamedTuple

import jax
import numpy as np

from ..core.precision import EPS
from ..engine.dispatch import run_blocks
from ..flows.coordinates import chart_of
from ..flows.rules import Custom, Flow
from ..integration.batch import Batch
from ..integration.clock import Controls, Status
from ..problems.problem import Problem, solve
from . import outcomes
from .outcomes import DIVERGED, SINGULAR, SUBSPACE, UNSETTLED, Reading

# Float32 carries a run down to this residual; float64 takes it from there.
_FLOAT32_PAUSE = 1e-4
_FLOAT32_STEPS = 2048


class Ends(NamedTuple):
    code: np.ndarray
    x: np.ndarray
    y: np.ndarray
    time: np.ndarray
    rate: np.ndarray
    residual: np.ndarray
    end_time: np.ndarray
    steps: np.ndarray
    evaluations: np.ndarray


def settle(
    flow: Flow, problem: Problem, x0: np.ndarray, y0: np.ndarray, controls: Controls, float32: bool
) -> Ends:
    batch = Batch(flow, chart_of(flow, problem), x0, y0)
    if float32:
        _descend_in_float32(batch, controls)
    return _settle(batch, problem, controls, optimum_attracts(flow, problem, x0.shape[2]))


def optimum_attracts(flow: Flow, problem: Problem, p: int) -> bool:
    """Whether a run pushed off the optimum returns to it. For Euclidean (4a), it may not."""
    key = "attracts", flow, p
    if flow.theory is None or problem.basis.levels[p - 1] == 0:
        return False
    if key not in problem.memo:
        exact, random = solve(problem, p), np.random.default_rng(0)
        x0, y0 = (
            np.sqrt(flow.theory.alpha) * best
            + side.unwhiten @ random.standard_normal(best.shape) * 1e-2 / np.sqrt(best.size)
            for best, side in ((exact.x, problem.basis.x), (exact.y, problem.basis.y))
        )
        tol = 1e-8 * flow.speed(problem)
        batch = Batch(flow, chart_of(flow, problem), x0[None], y0[None])
        ends = _settle(batch, problem, Controls(tol, tol, 1e-6, np.inf, 5000, 0), True)
        problem.memo[key] = bool(ends.code[0] <= SUBSPACE)
    return problem.memo[key]


def _settle(batch: Batch, problem: Problem, controls: Controls, attracts: bool) -> Ends:
    clock, count = batch.clock, len(batch.table)
    code = np.full(count, UNSETTLED, dtype=np.int8)
    x, y = np.empty_like(batch.x), np.empty_like(batch.y)
    while len(rows := batch.running()):
        batch.round(rows, controls)
        rows = rows[
            (clock.status[rows] != Status.RUNNING) | (clock.residual[rows] <= controls.pause)
        ]
        if not len(rows):
            continue
        reading = _read(batch, problem, rows)
        x[rows], y[rows] = reading.x, reading.y
        quiet = (clock.status[rows] != Status.DIVERGED) & (clock.status[rows] != Status.SINGULAR)
        quiet &= clock.residual[rows] <= controls.pause
        arrived = quiet & attracts & outcomes.at_optimum(batch.flow, reading)
        if (doubtful := quiet & ~arrived).any():
            part = jax.tree.map(lambda a, doubtful=doubtful: a[doubtful], reading)
            arrived[doubtful] = _at_rest(batch, problem, rows[doubtful], part, controls)
        code[rows[arrived]] = reading.code[arrived]
        clock.status[rows[arrived]] = Status.PAUSED
    code[clock.status == Status.DIVERGED] = DIVERGED
    code[clock.status == Status.SINGULAR] = SINGULAR
    time, rate = (np.where(code < DIVERGED, a, np.nan) for a in (clock.settled_at, clock.rate))
    counts = (a.astype(np.int64) for a in (clock.steps, clock.evaluations))
    return Ends(code, x, y, time, rate, clock.residual.copy(), clock.t.copy(), *counts)


def _read(batch: Batch, problem: Problem, rows: np.ndarray) -> Reading:
    flow, p = batch.flow, batch.x.shape[2]
    slack = 1e-6 + 30 * batch.clock.residual[rows] / flow.speed(problem)
    # Where rotations are a symmetry, the residual says nothing of the angle.
    rotates = flow.theory is not None and flow.theory.rotations != "none"
    limits = batch.start_lengths[rows].max(axis=1), slack, np.where(rotates, 1e-6, slack)
    block = (batch.x[rows], batch.y[rows]), np.stack(limits, axis=1)
    return run_blocks(outcomes.read, (), batch.layout, outcomes.scene_of(batch.chart, p), block)


def _at_rest(
    batch: Batch, problem: Problem, rows: np.ndarray, reading: Reading, controls: Controls
) -> np.ndarray:
    """Which of these quiet runs can go no further. The others are sent on."""
    clock, flow = batch.clock, batch.flow
    state = batch.x[rows], batch.y[rows]
    found = run_blocks(outcomes.stirring, (flow,), batch.layout, batch.chart.frame, state)
    residuals, response = found[:, 0], found[:, 1]
    # The cap lets a push of 1e-9 off a saddle be seen on any problem. A custom rule
    # changes coordinates in each evaluation, and cannot get below the rounding of that.
    rounding = problem.basis.rounding
    floors = response * (rounding if isinstance(flow, Custom) else min(rounding, 3e4 * EPS))
    if problem.basis.levels[floors.shape[1] - 1] == 0:
        # No equilibrium has full rank, and a spare column dies out only as a power of t.
        floors = np.maximum(floors, 1e-9 * response.max(axis=1, keepdims=True))
    vanished = np.hypot(*np.split(reading.lengths, 2, axis=1)) <= 1e-14 * batch.start_lengths[rows]
    resting = ((residuals <= floors) | vanished).all(axis=1) | (clock.residual[rows] == 0)

    # A run that the budget stops while it descends to an optimum has still arrived.
    spent = (clock.steps[rows] >= controls.max_steps) | (clock.t[rows] >= controls.t_max)
    descended = clock.residual[rows] <= 1e-4 * np.linalg.norm(response, axis=1)
    resting |= spent & descended & (clock.settled_at[rows] > 0) & (reading.code <= SUBSPACE)

    # Pause again once the column that is furthest above its floor should have reached it.
    excess = np.where(vanished, 0, residuals / np.maximum(floors, 1e-300)).max(axis=1)
    clock.target[rows] = clock.residual[rows] / (2 * np.maximum(excess, 1))
    clock.status[rows] = np.where(spent, Status.SPENT, Status.RUNNING)
    return resting


def _descend_in_float32(batch: Batch, controls: Controls) -> None:
    """Do the bulk of the work in float32. A run that does not go smoothly starts again."""
    clock, x0, y0 = batch.clock, batch.x.copy(), batch.y.copy()
    pause = max(controls.pause, _FLOAT32_PAUSE)
    rough = controls._replace(
        pause=pause, rtol=max(controls.rtol, 1e-5), round_steps=_FLOAT32_STEPS
    )
    in_range = np.abs(np.log10(batch.start_lengths + 1e-300)).max(axis=1) <= 3
    if in_range.any():
        batch.float32_round(np.flatnonzero(in_range), rough)
    smooth = (clock.status == Status.PAUSED) & (clock.t > 0)
    clock.status[:], clock.target[:] = Status.RUNNING, controls.pause
    batch.restart(np.flatnonzero(~smooth), x0[~smooth], y0[~smooth])
