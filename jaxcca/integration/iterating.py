"""The ensemble kernel for maps. Time counts iterations, and the residual is the next step."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..core.types import PerStart, State
from ..engine.algebra import materialize, norm_of, select
from ..engine.blocks import Layout, loop_in_blocks
from ..flows.field import Field
from .record import Controls, RunRecord, Status


class _Run(NamedTuple):
    state: State
    image: State  # the next state
    record: RunRecord
    last_step: PerStart  # of this round


def iterate(
    layout: Layout, shared: tuple[Field, Controls], rows: tuple[State, Array], count: Array
) -> tuple[State, Array]:
    """Iterate each of the first `count` runs until it pauses or fails, or its round ends."""
    field, controls = shared[0].hoisted(), shared[1]

    def measured(state: State) -> tuple[State, PerStart, PerStart]:
        image = materialize(field.image(state))
        return image, norm_of(list(map(jnp.subtract, image, state))), norm_of(state)

    def begin(block: tuple[State, Array]) -> _Run:
        state, record = block[0], RunRecord(*block[1])
        image, residual, norm = measured(state)
        record = record.opened(controls, jnp.ones_like(norm), residual, norm)
        record = record._replace(evaluations=record.evaluations + 1)
        return _Run(state, image, _if_defined(record), record.steps + controls.round_steps)

    def busy(run: _Run) -> Array:
        return (run.record.status == Status.RUNNING) & (run.record.steps < run.last_step)

    def step(run: _Run) -> _Run:
        before, (image, residual, norm) = run.record, measured(run.image)
        logs = jnp.log(before.residual), jnp.log(residual)
        after = before.stepped(controls, before.h, residual, norm, logs)
        # A new crossing of `tol` is placed between two iterations, and counts from the later.
        stayed = (residual <= controls.tol) & (before.residual <= controls.tol)
        rounded = jnp.minimum(jnp.floor(after.settled_at) + 1, after.t)
        after = after._replace(
            settled_at=jnp.where(stayed, before.settled_at, rounded),
            steps=before.steps + 1,
            evaluations=before.evaluations + 1,
        )
        after = _if_defined(after.checked_for_end(controls, jnp.asarray(False)))
        return select(busy(run), _Run(run.image, image, after, run.last_step), run)

    def ends(run: _Run) -> tuple[State, Array]:
        return run.state, jnp.stack(run.record)

    return loop_in_blocks(begin, busy, step, ends, layout, rows, count)


def _if_defined(record: RunRecord) -> RunRecord:
    singular = jnp.isnan(record.residual) & (record.status != Status.DIVERGED)
    return record._replace(status=jnp.where(singular, Status.SINGULAR, record.status))
