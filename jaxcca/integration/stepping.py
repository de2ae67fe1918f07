"""The ensemble kernel: adaptive steps for many starts, each at its own time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core import tolerances as tol
from ..core.types import PerStart, State
from ..engine.algebra import (
    column_squares,
    largest,
    materialize,
    materialize_jointly,
    norm_of,
    select,
    total,
)
from ..engine.blocks import Layout, loop_in_blocks
from ..flows.field import Field
from .record import Controls, RunRecord, Status
from .solvers import Memory, Solver, Velocity


class _Steering(NamedTuple):
    """What the choice of the next step needs from the last accepted one."""

    h: PerStart
    log_error: PerStart
    log_residual: PerStart
    landing: PerStart  # the step that should take the residual just past its target


class _Run(NamedTuple):
    state: State
    memory: Memory
    rows: tuple[Array, Array]  # a RunRecord and a _Steering, in halves that XLA can fuse
    last_step: PerStart  # of this round
    log_target: PerStart  # at the start of this round
    sides: Array  # of the rule's singularities

    def unpacked(self) -> tuple[RunRecord, _Steering]:
        rows = [*self.rows[0], *self.rows[1]]
        return RunRecord(*rows[: len(RunRecord._fields)]), _Steering(
            *rows[len(RunRecord._fields) :]
        )

    def ends(self) -> tuple[State, Array]:
        return self.state, jnp.concatenate(self.rows)[: len(RunRecord._fields)]

    def busy(self) -> Array:
        record = self.unpacked()[0]
        return (record.status == Status.RUNNING) & (record.steps < self.last_step)


def advance(
    solver: Solver,
    layout: Layout,
    shared: tuple[Field, Controls],
    rows: tuple[State, Array],
    count: Array,
) -> tuple[State, Array]:
    """Step each of the first `count` runs until it pauses or fails, or its round ends."""
    field, controls = shared[0].hoisted(), shared[1]
    velocity_at = jax.jit(functools.partial(Field.velocity, field), inline=True)  # traced once
    context = solver, field, controls, velocity_at

    def stretch(run: _Run) -> _Run:
        run = run._replace(memory=solver.observe(velocity_at, run.state, run.memory))
        return jax.lax.fori_loop(0, solver.cadence, lambda _, run: _step(*context, run), run)

    begin = functools.partial(_begin, *context)
    return loop_in_blocks(begin, _Run.busy, stretch, _Run.ends, layout, rows, count)


def _rows(record: RunRecord, steering: _Steering) -> tuple[Array, Array]:
    rows = [*record, *steering]
    return jnp.stack(rows[:8]), jnp.stack(rows[8:])


def _begin(
    solver: Solver,
    field: Field,
    controls: Controls,
    velocity_at: Velocity,
    block: tuple[State, Array],
) -> _Run:
    state, record = block[0], RunRecord(*block[1])
    memory = solver.prepare(velocity_at, record.h, state)
    residual, norm, speed = materialize_jointly(
        *map(norm_of, (field.rule_from(memory.velocity), state, memory.velocity))
    )
    h = tol.FIRST_MOVE * jnp.where(norm > 0, norm, 1e-6) / (speed + 1e-30)
    fastest = 1 if field.speeds is None else jnp.concatenate(field.speeds).max()
    record = record.opened(controls, jnp.minimum(h, tol.FIRST_TIME / fastest), residual, norm)
    undefined = ~jnp.isfinite(residual) | field.is_singular(state)
    record = record._replace(
        status=jnp.where(undefined, Status.SINGULAR, record.status),
        evaluations=record.evaluations + 1 + solver.warm_up,
    )
    zero = jnp.zeros_like(h)
    rows = _rows(record, _Steering(zero, zero, jnp.log(record.residual), zero))
    last_step = record.steps + controls.round_steps
    return _Run(state, memory, rows, last_step, jnp.log(record.target), field.orientation(state))


def _step(
    solver: Solver, field: Field, controls: Controls, velocity_at: Velocity, run: _Run
) -> _Run:
    (record, last), busy = run.unpacked(), run.busy()
    h = jnp.minimum(record.h, solver.longest_step(run.memory.radius))
    h = jnp.minimum(h, controls.t_max - record.t)
    h = jnp.where(last.landing > 0, jnp.minimum(h, last.landing), h)
    (h,) = materialize_jointly(jnp.where(busy, h, 0))

    new, velocity, error, evaluations = solver.attempt(velocity_at, h, run.state, run.memory)
    crossed = jnp.zeros_like(busy)
    if field.program.inverses:
        crossed = functools.reduce(jnp.logical_or, jnp.not_equal(field.orientation(new), run.sides))
    rule, felt = field.rule_from(velocity), None
    if solver.stiff:
        felt = _error_in_rule(field, velocity_at, new, error, run.memory.velocity, velocity)
    ratio, norm, move, residual = _measure(
        field, controls.rtol, run.state, new, error, rule, crossed, felt
    )
    accept = busy & (ratio <= 1)
    # Only the choice of step needs the first, and float32 logarithms use SIMD.
    log_error = jnp.log(ratio.astype(jnp.float32)).astype(h.dtype) / 2
    log_error, log_new = materialize_jointly(log_error, jnp.log(residual))

    # A proportional-integral controller holds the step steady at the stability limit.
    steady = tol.LAST_ERROR_WEIGHT * last.log_error - tol.ERROR_WEIGHT * log_error
    growth = jnp.where(accept, steady, -log_error)
    growth = jnp.exp(growth / solver.error_power)
    # Where the step keeps shrinking, as in an escape, Gustafsson's prediction avoids rejections.
    trend = h / last.h * jnp.exp((last.log_error - 2 * log_error) / solver.error_power)
    growth = jnp.where(accept & (h < last.h) & (h == record.h), jnp.minimum(growth, trend), growth)
    proposal = h * jnp.clip(tol.STEP_SAFETY * growth, tol.STEP_SHRINK, tol.STEP_GROWTH)
    proposal = jnp.where(accept & (h < record.h), jnp.maximum(proposal, h), proposal)

    moved = record.stepped(controls, h, residual, norm, (last.log_residual, log_new))
    # Aim just past the target, so that the end state is the state at the settle time.
    log_target = jnp.where(moved.target == controls.pause, jnp.log(controls.pause), run.log_target)
    landing = h * (log_new - log_target + tol.OVERSHOOT) / (last.log_residual - log_new)
    steering = _Steering(h, log_error, log_new, landing)
    after, steering = select(accept, (moved, steering), (record, last))
    after = after._replace(steps=record.steps + 1, evaluations=record.evaluations + evaluations)
    stuck = False if field.program.polynomial else after.is_stuck(norm, move, crossed)
    after = after.checked_for_end(controls, jnp.asarray(stuck))._replace(h=proposal)
    state, velocity = select(accept, (new, velocity), (run.state, run.memory.velocity))
    return run._replace(
        state=state,
        memory=run.memory._replace(velocity=velocity),
        rows=_rows(select(busy, after, record), steering),
    )


def _error_in_rule(
    field: Field, velocity_at: Velocity, new: State, error: State, before: State, after: State
) -> PerStart:
    """The square of what a step's error does to G, over what the whole step does to it.

    A long step piles up rounding along a symmetry, which nothing damps and which is harmless.
    Measured in the state alone, that would keep every step short.
    """
    perturbed = velocity_at(materialize(tuple(map(jnp.add, new, error))))
    wrong, whole = (
        norm_of(field.rule_from(tuple(map(jnp.subtract, a, after)))) for a in (perturbed, before)
    )
    return (wrong / whole) ** 2


def _measure(
    field: Field,
    rtol: Array,
    old: State,
    new: State,
    error: State,
    rule: State,
    crossed: Array,
    felt: PerStart | None,
) -> tuple[PerStart, ...]:
    """The squared ratio of the error to its allowance; the norm, step length and residual."""
    limits = jnp.finfo(new[0].dtype)
    parts = zip(error, new, map(jnp.subtract, new, old), rule, strict=True)
    sums = materialize_jointly(*(column_squares(a) for part in parts for a in part))
    mistake, length, move, residual = (sum(map(total, sums[k::4])) for k in range(4))
    # Each column is held to its own length, so that a tiny one is followed as well as the rest.
    floor = limits.tiny + ((tol.PART_FLOOR * limits.eps) ** 2 * length if field.program.init else 0)
    by_column = (
        largest(errors / (rtol**2 * (lengths + moves) + floor))
        for errors, lengths, moves in zip(sums[::4], sums[1::4], sums[2::4], strict=True)
    )
    by_motion = mistake / (
        tol.MOTION_TOLERANCE**2 * move + (2 * limits.eps) ** 2 * length + limits.tiny
    )
    if felt is not None:
        by_motion = jnp.fmin(by_motion, felt / tol.MOTION_TOLERANCE**2)
    ratio = jnp.clip(functools.reduce(jnp.maximum, by_column, by_motion), 1e-12, 1e30)
    sound = jnp.isfinite(mistake + length + move + residual) & ~crossed
    return materialize_jointly(
        jnp.where(sound, ratio, 1e12), *map(jnp.sqrt, (length, move, residual))
    )
