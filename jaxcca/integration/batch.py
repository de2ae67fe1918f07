"""A batch of runs in progress, advanced in rounds, each start by the solver that suits it."""

from typing import Any

import jax
import numpy as np

from ..core.checks import InputError
from ..engine.blocks import Layout
from ..engine.dispatch import check_cancelled, layout_for, run_blocks, run_kernel
from ..flows.coordinates import Chart
from ..flows.jacobians import spirals_out
from ..flows.rules import Flow
from .choice import SolverChoice
from .clock import Clock, Controls, Status
from .solvers import LongStep5, Rodas4, Solver
from .stepping import advance

# Shorter columns underflow when cubed; in longer ones, rounding swamps S = xᵀAy.
START_RANGE = 1e-30, 1e8


class Batch:
    """Runs from the starts (x0, y0), held in the chart's coordinates."""

    def __init__(self, flow: Flow, chart: Chart, x0: np.ndarray, y0: np.ndarray) -> None:
        self.flow, self.chart = flow, chart
        size = x0[0].size + y0[0].size
        self.layout = layout_for(size)
        self.x, self.y = chart.inward(x0, y0)
        squares = [np.einsum("kij,kij->kj", view, view) for view in (self.x, self.y)]
        self.start_lengths = np.sqrt(squares[0] + squares[1])
        _check_range(squares, (x0, y0))
        self.table = np.zeros((len(x0), len(Clock._fields)))
        self.clock = Clock(*self.table.T)  # views of the table's columns

        self.choice = SolverChoice(len(x0), size, flow.metric)

    def running(self) -> np.ndarray:
        return np.flatnonzero(self.clock.status == Status.RUNNING)

    def round(self, rows: np.ndarray, controls: Controls) -> None:
        """Advance the given runs by a bounded number of steps, each by its fastest solver."""
        for index, chosen in self.choice.assign(rows):
            check_cancelled()
            solver, layout, steps = self.choice.solvers[index]
            self.clock.h[chosen] = self.choice.first_step(index, chosen, self.clock.h[chosen])
            limited = controls._replace(round_steps=steps)
            before = self._advance(chosen, solver, layout, limited, np.float64)
            if isinstance(solver, Rodas4):
                self._undo_false_damping(chosen, *before)
            clocks = Clock(*before[2].T), Clock(*self.table[chosen].T)
            self.choice.learn(index, chosen, *clocks, controls)

    def _undo_false_damping(
        self, rows: np.ndarray, x: np.ndarray, y: np.ndarray, table: np.ndarray
    ) -> None:
        """Long implicit steps damp a growing oscillation, unseen by their error estimate.

        A run that has come to one goes back to the start of its round, though its work counts.
        """
        now, then = Clock(*self.table[rows].T), Clock(*table.T)
        h = np.maximum(now.h, (now.t - then.t) / np.maximum(now.steps - then.steps, 1))
        block = (self.x[rows], self.y[rows]), h
        undo = run_blocks(spirals_out, (self.flow,), Layout(1, 8), self.chart.frame, block)
        table = np.column_stack(then._replace(steps=now.steps, evaluations=now.evaluations))
        self.restart(rows[undo], x[undo], y[undo], table[undo])

    def float32_round(self, rows: np.ndarray, controls: Controls) -> None:
        self._advance(rows, LongStep5(), self.layout, controls, np.float32)

    def restart(self, rows: np.ndarray, x: np.ndarray, y: np.ndarray, table: Any = 0) -> None:
        self.x[rows], self.y[rows], self.table[rows] = x, y, table

    def _advance(
        self, rows: np.ndarray, solver: Solver, layout: Layout, controls: Controls, dtype: type
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return x, y and the table of these runs as they were."""
        x, y, table = (whole.take(rows, axis=0) for whole in (self.x, self.y, self.table))
        given = jax.tree.map(
            lambda a: np.asarray(a, dtype), ((self.chart.frame, controls), ((x, y), table))
        )
        (self.x[rows], self.y[rows]), self.table[rows] = run_kernel(
            advance, (self.flow, solver), layout, *given
        )
        return x, y, table


def _check_range(squares: list[np.ndarray], starts: tuple[np.ndarray, np.ndarray]) -> None:
    low, high = START_RANGE
    for square, start in zip(squares, starts, strict=True):
        outside = ~((square >= low**2) & (square <= high**2))
        if outside.any() and start.swapaxes(1, 2)[outside].any():
            raise InputError(
                f"each column w of a start must be zero or have √(wᵀBw) from {low:g} to {high:g}"
            )
