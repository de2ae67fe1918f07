"""A batch of runs in progress, advanced in rounds, each start by the solver that suits it."""

import jax
import numpy as np

from ..blocks import Layout, check_cancelled, layout_for, run_blocks
from ..checks import InputError
from ..flows import Flow
from ..frames import Chart, apply
from .solvers import Chebyshev, LongStep5, Rodas4, Solver
from .stepping import Clock, Controls, Status, advance

# Shorter columns underflow when cubed; in longer ones, rounding swamps S = xᵀAy.
START_RANGE = 1e-30, 1e8
# Each stiff solver that is not in the lead may take this share of a run's work, to prove itself.
_TRIAL_SHARE = 1 / 5
_EXPLICIT, _DENSE = 0, 2
_EXPLICIT_ROUND, _STIFF_ROUND = 192, 24  # steps
_MAX_DENSE_SIZE = 3000


class Batch:
    """Runs from the starts (x0, y0), held in the chart's coordinates.

    A start's solvers are chosen from its own history alone, so its result does not
    depend on which other starts share the batch.
    """

    def __init__(self, flow: Flow, chart: Chart, x0: np.ndarray, y0: np.ndarray) -> None:
        self.flow, self.chart = flow, chart
        size = x0[0].size + y0[0].size
        self.layout = layout_for(size)
        self.x, self.y = run_blocks(apply, (), self.layout, chart.from_user, (x0, y0))
        squares = [np.einsum("kij,kij->kj", view, view) for view in (self.x, self.y)]
        self.start_lengths = np.sqrt(squares[0] + squares[1])
        _check_range(squares, (x0, y0))
        self.table = np.zeros((len(x0), len(Clock._fields)))
        self.clock = Clock(*self.table.T)  # views of the table's columns

        # Work is counted in evaluations of the field; a dense step is priced by its flops.
        self._dense_work = 20 * size + size**2 / 12 if size <= _MAX_DENSE_SIZE else np.inf
        self._solvers: list[tuple[Solver, Layout, int]] = [
            (LongStep5(), self.layout, _EXPLICIT_ROUND),
            (Chebyshev(int(np.clip(self._dense_work / 5, 20, 1000))), self.layout, _STIFF_ROUND),
            (Rodas4(), Layout(1, 8), _STIFF_ROUND),
        ]
        self._work = np.zeros((len(x0), 3))
        self._trial_work = np.zeros((len(x0), 3))
        self._pace = np.zeros((len(x0), 3))  # flow time per unit of work, in the latest round
        self._explicit_step = np.full(len(x0), np.inf)

    def running(self) -> np.ndarray:
        return np.flatnonzero(self.clock.status == Status.RUNNING)

    def used_implicit(self, rows: np.ndarray) -> np.ndarray:
        return self._work[rows, _DENSE] > 0

    def round(self, rows: np.ndarray, controls: Controls) -> None:
        """Advance the given runs by a bounded number of steps, each by its fastest solver."""
        leader = self._pace[rows].argmax(axis=1)
        price = _STIFF_ROUND * np.array([np.inf, 30, self._dense_work])
        allowance = _TRIAL_SHARE * self._work[rows].sum(axis=1, keepdims=True)
        due = (self._trial_work[rows] + price < allowance) & (np.arange(3) != leader[:, None])
        choice = np.where(due.any(axis=1), due.argmax(axis=1), leader)
        for index in np.unique(choice):
            check_cancelled()
            chosen = rows[choice == index]
            work = self._timed_round(chosen, index, controls)
            self._work[chosen, index] += work
            self._trial_work[chosen, index] += work * (leader[choice == index] != index)

    def _timed_round(self, rows: np.ndarray, index: int, controls: Controls) -> np.ndarray:
        solver, layout, steps = self._solvers[index]
        if index == _EXPLICIT:  # the step of a stiff solver would be far too long
            self.clock.h[rows] = np.minimum(self.clock.h[rows], self._explicit_step[rows])
        before = self.table[rows]
        self._advance(rows, solver, layout, controls._replace(round_steps=steps), np.float64)
        gained = Clock(*(self.table[rows] - before).T)
        work = (
            self._dense_work * np.maximum(gained.steps, 1)
            if index == _DENSE
            else gained.evaluations
        )
        # A round that was cut short, by a pause or a deadline, says little of the pace.
        whole = gained.steps >= steps / 4
        self._pace[rows[whole], index] = (gained.t / work)[whole]
        if index == _EXPLICIT:
            self._explicit_step[rows] = self.clock.h[rows]
        return work

    def float32_round(self, rows: np.ndarray, controls: Controls) -> None:
        self._advance(rows, LongStep5(), self.layout, controls, np.float32)

    def restart(self, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        self.x[rows], self.y[rows], self.table[rows] = x, y, 0

    def _advance(
        self, rows: np.ndarray, solver: Solver, layout: Layout, controls: Controls, dtype: type
    ) -> None:
        shared, block = jax.tree.map(
            lambda a: np.asarray(a, dtype),
            ((self.chart.frame, controls), ((self.x[rows], self.y[rows]), self.table[rows])),
        )
        (self.x[rows], self.y[rows]), self.table[rows] = run_blocks(
            advance, (self.flow, solver), layout, shared, block
        )


def _check_range(squares: list[np.ndarray], starts: tuple[np.ndarray, np.ndarray]) -> None:
    low, high = START_RANGE
    for square, start in zip(squares, starts, strict=True):
        outside = ~((square >= low**2) & (square <= high**2))
        if outside.any() and start.swapaxes(1, 2)[outside].any():
            raise InputError(
                f"each column w of a start must be zero or have √(wᵀBw) from {low:g} to {high:g}"
            )
