"""Which solver takes each run through its next round.

The choice rests on a run's own history alone, so that its result does not depend on
which other runs share the batch.
"""

import functools

import numpy as np

from ..engine.blocks import Layout
from ..engine.dispatch import current_device, layout_for
from .record import Controls, RunRecord
from .solvers import Chebyshev, LongStep5, Rodas4, Solver

_EXPLICIT, _STABILISED, _DENSE = range(3)
_EXPLICIT_ROUND, _STIFF_ROUND = 192, 24  # steps
# Each solver that is stiffer than the leader may waste this share of a run's work, on trials.
_TRIAL_SHARE = 1 / 5
_FIRST_RISK = 2200  # which puts the first trial after eight explicit rounds
# No stiff solver is tried on a run that looks set to end within this many explicit steps.
_NEARLY_DONE = 3000
# Up to the first size, dense steps are the best cure for an ill-conditioned metric on a CPU.
_SMALL_SIZE, _MAX_DENSE_SIZE = 128, 3000


class SolverChoice:
    """Each run keeps the solver with the best pace: flow time for each unit of work.

    Work is counted in evaluations of the field.
    """

    def __init__(self, count: int, size: int, metric: str, smooth: bool) -> None:
        layout, on_cpu = layout_for(size), current_device().platform == "cpu"
        # Fitted to timings on a CPU. Dense steps take one start at a time, which starves a GPU.
        dense = (600 + 2 * size + size**2 / 50) * (1 if on_cpu else 100)
        self._dense_work = dense if size <= _MAX_DENSE_SIZE else np.inf
        self.solvers = _solvers(layout, int(min(max(self._dense_work / 10, 20), 1000)), smooth)
        # What a trial is expected to waste.
        self._risk = np.array([np.inf, _FIRST_RISK, _STIFF_ROUND * self._dense_work])
        if on_cpu and size <= _SMALL_SIZE and metric == "euclidean":
            self._risk = np.array([np.inf, np.inf, _FIRST_RISK])
        self._work, self._waste, self._pace = np.zeros((3, count, 3))
        self._explicit_step = np.full(count, np.inf)
        self._nearly_done = np.ones(count, dtype=bool)

    def assign(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Each solver's index, with its runs."""
        if self._nearly_done[rows].all():
            return [(_EXPLICIT, rows)]
        leader = self._pace[rows].argmax(axis=1)
        allowance = _TRIAL_SHARE * self._work[rows].sum(axis=1, keepdims=True)
        due = (self._waste[rows] + self._risk < allowance) & (np.arange(3) > leader[:, None])
        choice = np.where(due.any(axis=1), due.argmax(axis=1), leader)
        choice[self._nearly_done[rows]] = _EXPLICIT
        return [(index, rows[choice == index]) for index in np.unique(choice)]

    def first_step(self, index: int, rows: np.ndarray, h: np.ndarray) -> np.ndarray:
        """The step of a stiff solver would be far too long for the explicit one."""
        return np.minimum(h, self._explicit_step[rows]) if index == _EXPLICIT else h

    def learn(
        self, index: int, rows: np.ndarray, before: RunRecord, after: RunRecord, controls: Controls
    ) -> None:
        """Take note of a round."""
        steps, time = np.maximum(after.steps - before.steps, 1), after.t - before.t
        work = (
            self._dense_work * steps if index == _DENSE else after.evaluations - before.evaluations
        )
        if index == _EXPLICIT:
            self._explicit_step[rows] = after.h
            left = np.minimum(_NEARLY_DONE, (controls.max_steps - after.steps) / 2)
            self._nearly_done[rows] = steps * _rounds_to_go(before, after) < left
            # Short steps also use up the budget, and an unsettled run is worse than a slow one.
            work = work * np.where(after.steps > controls.max_steps / 6, 10, 1)
        else:
            pace = self._pace[rows]
            waste = np.maximum(work - time / np.maximum(pace.max(axis=1), 1e-200), 0)
            self._waste[rows, index] += np.where(pace.argmax(axis=1) == index, 0, waste)
        self._work[rows, index] += work
        # A round that was cut short, by a pause or a deadline, says little of the pace.
        # One that was undone says much.
        whole = (steps >= self.solvers[index][2] / 4) | ((index == _DENSE) & (time == 0))
        self._pace[rows[whole], index] = (time / work)[whole]
        if index == _STABILISED:  # a dense step, of the same order, would be longer still
            hope = np.where(whole, 2 * time / steps / self._dense_work, 0)
            self._pace[rows, _DENSE] = np.maximum(self._pace[rows, _DENSE], hope)


@functools.cache  # making them costs a tenth of a small survey
def _solvers(
    layout: Layout, max_stages: int, smooth: bool
) -> tuple[tuple[Solver, Layout, int], ...]:
    """Each solver, with its layout and the steps in its round."""
    # Runs differ widely in their number of stages, and a block waits for the slowest.
    narrow = Layout(-(-layout.lanes // 2), 2 * layout.blocks)
    return (
        (LongStep5(), layout, _EXPLICIT_ROUND),
        (Chebyshev(max_stages), narrow, _STIFF_ROUND),
        (Rodas4(smooth), Layout(1, 8), _STIFF_ROUND),
    )


def _rounds_to_go(before: RunRecord, after: RunRecord) -> np.ndarray:
    """If the residual goes on falling to its target as it did in this round."""
    with np.errstate(all="ignore"):
        fall = np.log(before.residual / after.residual)
        return np.where(fall > 0, np.log(after.residual / after.target) / fall, np.inf)
