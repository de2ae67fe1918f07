"""A batch of runs in progress, advanced in rounds, each start by the solver that suits it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..core.types import State, States
from ..engine.blocks import Layout
from ..engine.dispatch import check_cancelled
from ..engine.kernels import Static
from ..flows.dynamics import Dynamics
from ..flows.field import Field
from ..flows.jacobians import flattened, jacobian
from .choice import SolverChoice
from .iterating import iterate
from .record import Controls, RunRecord, Status
from .solvers import LongStep5, Rodas4
from .stepping import advance

Rows = Int[np.ndarray, " runs"]
Table = Float[np.ndarray, "runs entries"]  # a RunRecord in each row
_MAP_ROUND = 1024  # iterations
# An oscillation grows if its real part is above the first share of the spectral radius, which
# rounding cannot explain, and turns if its frequency is above the second share of that growth.
_GROWS, _TURNS = 1e-7, 1e-3


class Batch:
    """Runs from the given states, which are in the engine's coordinates and are overwritten."""

    def __init__(self, dynamics: Dynamics, states: States) -> None:
        self.dynamics, self.states = dynamics, tuple(states)
        self.start_lengths = dynamics.lengths(self.states)
        count = len(self.start_lengths)
        self.table = np.zeros((count, len(RunRecord._fields)))
        self.record = RunRecord(*self.table.T)  # views of the table's columns
        self.choice = SolverChoice(
            count, dynamics.size, dynamics.metric, dynamics.program.piecewise_smooth
        )

    def running(self) -> Rows:
        return np.flatnonzero(self.record.status == Status.RUNNING)

    def take(self, rows: Rows) -> States:
        return tuple(whole.take(rows, axis=0) for whole in self.states)

    def put(self, rows: Rows, states: States, table: Table | float = 0) -> None:
        """By default the runs begin afresh."""
        for whole, part in zip(self.states, states, strict=True):
            whole[rows] = part
        self.table[rows] = table

    def round(self, rows: Rows, controls: Controls) -> None:
        """Advance the given runs by a bounded number of steps, each by its fastest solver."""
        if self.dynamics.flow.discrete:
            limited = controls._replace(round_steps=_MAP_ROUND)
            self._advance(rows, iterate, (), self.dynamics.layout, limited)
            return
        for index, chosen in self.choice.assign(rows):
            solver, layout, steps = self.choice.solvers[index]
            self.record.h[chosen] = self.choice.first_step(index, chosen, self.record.h[chosen])
            limited = controls._replace(round_steps=steps)
            states, table = self._advance(chosen, advance, (solver,), layout, limited)
            if isinstance(solver, Rodas4):
                self._undo_false_damping(chosen, states, table)
            records = RunRecord(*table.T), RunRecord(*self.table[chosen].T)
            self.choice.learn(index, chosen, *records, controls)

    def float32_round(self, rows: Rows, controls: Controls) -> None:
        if self.dynamics.flow.discrete:
            self._advance(rows, iterate, (), self.dynamics.layout, controls, np.float32)
        else:
            self._advance(rows, advance, (LongStep5(),), self.dynamics.layout, controls, np.float32)

    def _undo_false_damping(self, rows: Rows, states: States, table: Table) -> None:
        """Long implicit steps damp a growing oscillation, unseen by their error estimate.

        A run that has come to one goes back to the start of its round, though its work counts.
        """
        now, then = RunRecord(*self.table[rows].T), RunRecord(*table.T)
        h = np.maximum(now.h, (now.t - then.t) / np.maximum(now.steps - then.steps, 1))
        undo = self.dynamics.kernels.run_blocks(
            _spirals_out, (), Layout(1, 8), self.dynamics.field, (self.take(rows), h)
        )
        table = np.column_stack(then._replace(steps=now.steps, evaluations=now.evaluations))
        self.put(rows[undo], tuple(a[undo] for a in states), table[undo])

    def _advance(
        self,
        rows: Rows,
        kernel: Callable[..., tuple[State, Array]],
        static: Static,
        layout: Layout,
        controls: Controls,
        dtype: type = np.float64,
    ) -> tuple[States, Table]:
        """Return the states and the table of these runs as they were."""
        check_cancelled()
        dynamics, before = self.dynamics, (self.take(rows), self.table.take(rows, axis=0))
        field = dynamics.field if dtype is np.float64 else dynamics.float32_field
        limits, given = jax.tree.map(lambda a: np.asarray(a, dtype), (controls, before))
        self.put(rows, *dynamics.kernels.run(kernel, static, layout, (field, limits), given))
        return before


def _spirals_out(field: Field, block: tuple[State, Array]) -> Array:
    """Whether an oscillation grows at this state that is too fast for steps of length h."""
    state, h = block
    point = jnp.concatenate([a.ravel() for a in state])
    J = jacobian(flattened(field), point, field.program.piecewise_smooth)
    if field.speeds is not None:  # D^½·J·D^½ has the spectrum of D·J, and is better balanced
        root = jnp.sqrt(jnp.concatenate(field.speeds)).repeat(state[0].shape[1])
        J = root[:, None] * J * root
    values = jnp.linalg.eigvals(J)
    growing = values.real > _GROWS * jnp.abs(values).max()
    turning = jnp.abs(values.imag) > _TURNS * values.real
    return (growing & turning & (h * jnp.abs(values) > 1)).any()
