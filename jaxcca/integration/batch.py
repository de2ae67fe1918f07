"""A batch of runs in progress, advanced in rounds, each start by the solver that suits it."""

import jax
import numpy as np

from ..blocks import Layout, check_cancelled, layout_for, run_blocks
from ..checks import InputError
from ..flows import Flow
from ..frames import Chart, apply
from .solvers import Chebyshev, Rodas4, Solver, UnrolledTsit5
from .stepping import Clock, Controls, Status, advance

# Beyond this range of column lengths, cubes and squared norms leave float64's range.
START_RANGE = 1e-30, 1e30
# Each solver that is not in the lead may take this share of a run's work, to prove itself.
_TRIAL_SHARE = 1 / 8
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
        dense_step = 20 * size + size**2 / 12
        stages = int(np.clip(dense_step / 5, 20, 1000))
        self._solvers: list[tuple[Solver, Layout, int, float]] = [
            (UnrolledTsit5(), self.layout, 256, 0.0),
            (Chebyshev(stages), self.layout, 24, 24 * 40.0),
            (Rodas4(), Layout(1, 8), 24, 24 * dense_step if size <= _MAX_DENSE_SIZE else np.inf),
        ]
        self._work = np.zeros((len(x0), 3))
        self._pace = np.zeros((len(x0), 3))  # flow time per unit of work, in the latest round
        self._step = np.zeros((len(x0), 3))
        self._last = np.zeros(len(x0), dtype=int)

    def running(self) -> np.ndarray:
        return np.flatnonzero(self.clock.status == Status.RUNNING)

    def used_implicit(self, rows: np.ndarray) -> np.ndarray:
        return self._work[rows, 2] > 0

    def round(self, rows: np.ndarray, controls: Controls) -> None:
        """Advance the given runs by a bounded number of steps."""
        choice = self._choose(rows)
        for index, (solver, layout, steps, trial) in enumerate(self._solvers):
            chosen = rows[choice == index]
            if not len(chosen):
                continue
            check_cancelled()
            before = Clock(*self.table[chosen].T)
            if index == 0:  # the step of a stiff solver would be far too long
                returning = chosen[self._last[chosen] != 0]
                self.clock.h[returning] = np.minimum(self.clock.h, self._step[:, 0])[returning]
            self._advance(chosen, solver, layout, controls._replace(round_steps=steps), np.float64)
            after = Clock(*self.table[chosen].T)
            work = after.evaluations - before.evaluations
            if isinstance(solver, Rodas4):
                work = trial / steps * np.maximum(after.steps - before.steps, 1)
            self._work[chosen, index] += work
            # A round that was cut short, by a pause or a deadline, says little of the pace.
            whole = after.steps - before.steps >= steps / 4
            self._pace[chosen[whole], index] = ((after.t - before.t) / work)[whole]
            self._step[chosen, index], self._last[chosen] = after.h, index

    def float32_round(self, rows: np.ndarray, controls: Controls) -> None:
        self._advance(rows, UnrolledTsit5(), self.layout, controls, np.float32)

    def restart(self, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        self.x[rows], self.y[rows], self.table[rows] = x, y, 0

    def _choose(self, rows: np.ndarray) -> np.ndarray:
        work = self._work[rows]
        trials = np.array([trial for *_, trial in self._solvers])
        due = work + trials < _TRIAL_SHARE * work.sum(axis=1, keepdims=True)
        due[:, 0] &= self._pace[rows, 0] > 1e-2 * self._pace[rows].max(axis=1)
        return np.where(due.any(axis=1), due.argmax(axis=1), self._pace[rows].argmax(axis=1))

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
