"""The ensemble kernel: adaptive steps for many starts, each with its own clock."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..engine.algebra import column_squares, largest, norm_of, select, together, total
from ..engine.blocks import Layout, loop_in_blocks
from ..flows.coordinates import Frame
from ..flows.rules import Flow, Logarithmic, State
from .clock import Clock, Controls, Status
from .solvers import Memory, Solver

# A step's error is also held to this share of its own length. Close to an equilibrium that
# is the binding limit: it stops rattling, and follows a slow escape from a saddle.
_MOTION_TOLERANCE = 3e-3


class _Steering(NamedTuple):
    """What the choice of the next step needs from the last accepted one."""

    h: Any
    log_error: Any
    log_residual: Any
    landing: Any  # the step that should take the residual just past its target


class _Run(NamedTuple):
    state: State
    memory: Memory
    rows: tuple[Array, Array]  # a Clock and a _Steering, in halves that XLA can fuse
    last_step: Any  # of this round
    log_target: Any  # at the start of this round
    sides: Any  # of the singularities, for a logarithmic flow

    def dials(self) -> tuple[Clock, _Steering]:
        rows = [*self.rows[0], *self.rows[1]]
        return Clock(*rows[: len(Clock._fields)]), _Steering(*rows[len(Clock._fields) :])

    def ends(self) -> tuple[State, Array]:
        return self.state, jnp.concatenate(self.rows)[: len(Clock._fields)]

    def busy(self) -> Array:
        clock = self.dials()[0]
        return (clock.status == Status.RUNNING) & (clock.steps < self.last_step)


def advance(
    flow: Flow,
    solver: Solver,
    layout: Layout,
    shared: tuple[Frame, Controls],
    rows: tuple[State, Array],
    count: Any,
) -> tuple[State, Array]:
    """Step each of the first `count` runs until it pauses or fails, or its round ends."""
    frame, controls = shared
    field = jax.jit(functools.partial(frame.velocity, flow), inline=True)  # traced once
    step = functools.partial(_step, flow, solver, frame, controls, field)

    def stretch(run: _Run) -> _Run:
        run = run._replace(memory=solver.observe(field, run.state, run.memory))
        return jax.lax.fori_loop(0, solver.cadence, lambda _, run: step(run), run)

    begin = functools.partial(_begin, flow, solver, frame, controls, field)
    return loop_in_blocks(begin, _Run.busy, stretch, _Run.ends, layout, rows, count)


def _rows(clock: Clock, steering: _Steering) -> tuple[Array, Array]:
    rows = [*clock, *steering]
    return jnp.stack(rows[:8]), jnp.stack(rows[8:])


def _begin(
    flow: Flow, solver: Solver, frame: Frame, controls: Controls, field: Any, block: Any
) -> _Run:
    state, clock = block[0], Clock(*block[1])
    memory = solver.prepare(field, clock.h, state)
    residual, norm, speed = together(
        *map(norm_of, (frame.rule_from(memory.velocity), state, memory.velocity))
    )
    h = 0.04 * jnp.where(norm > 0, norm, 1e-6) / (speed + 1e-30)
    # Beside an equilibrium the velocity says nothing of the time scale.
    fastest = 1 if frame.speeds is None else jnp.concatenate(frame.speeds).max()
    clock = clock.opened(controls, jnp.minimum(h, 0.1 / fastest), residual, norm)
    undefined, sides = ~jnp.isfinite(residual), None
    if isinstance(flow, Logarithmic):
        undefined |= ~(frame.singularity(flow, state) < 0.02 / jnp.finfo(norm.dtype).eps)
        sides = frame.orientation(flow, state)
    clock = clock._replace(
        status=jnp.where(undefined, Status.SINGULAR, clock.status),
        evaluations=clock.evaluations + 1 + solver.warm_up,
    )
    zero = jnp.zeros_like(h)
    rows = _rows(clock, _Steering(zero, zero, jnp.log(clock.residual), zero))
    last_step = clock.steps + controls.round_steps
    return _Run(state, memory, rows, last_step, jnp.log(clock.target), sides)


def _step(
    flow: Flow, solver: Solver, frame: Frame, controls: Controls, field: Any, run: _Run
) -> _Run:
    (clock, last), busy = run.dials(), run.busy()
    h = jnp.minimum(clock.h, solver.longest_step(run.memory.radius))
    h = jnp.minimum(h, controls.t_max - clock.t)
    h = jnp.where(last.landing > 0, jnp.minimum(h, last.landing), h)
    (h,) = together(jnp.where(busy, h, 0))

    new, velocity, error, evaluations = solver.attempt(field, h, run.state, run.memory)
    crossed = jnp.zeros_like(busy)
    if isinstance(flow, Logarithmic):
        crossed = functools.reduce(jnp.logical_or, frame.orientation(flow, new) != run.sides)
    ratio, norm, move, residual = _measure(
        controls.rtol, run.state, new, error, frame.rule_from(velocity), crossed
    )
    accept = busy & (ratio <= 1)
    # Only the choice of step needs the first, and float32 logarithms use SIMD.
    log_error = jnp.log(ratio.astype(jnp.float32)).astype(h.dtype) / 2
    log_error, log_new = together(log_error, jnp.log(residual))

    # A proportional-integral controller holds the step steady at the stability limit.
    growth = jnp.where(accept, 0.2 * last.log_error - 0.8 * log_error, -log_error)
    growth = jnp.exp(growth / solver.error_power)
    # Where the step keeps shrinking, as in an escape, Gustafsson's prediction avoids rejections.
    trend = h / last.h * jnp.exp((last.log_error - 2 * log_error) / solver.error_power)
    growth = jnp.where(accept & (h < last.h) & (h == clock.h), jnp.minimum(growth, trend), growth)
    proposal = h * jnp.clip(0.9 * growth, 0.2, 6)
    proposal = jnp.where(accept & (h < clock.h), jnp.maximum(proposal, h), proposal)

    moved = clock.stepped(controls, h, residual, norm, (last.log_residual, log_new))
    # Aim just past the target, so that the end state is the state at the settle time.
    log_target = jnp.where(moved.target == controls.pause, jnp.log(controls.pause), run.log_target)
    landing = h * (log_new - log_target + 2e-3) / (last.log_residual - log_new)
    steering = _Steering(h, log_error, log_new, landing)
    after, steering = select(accept, (moved, steering), (clock, last))
    after = after._replace(steps=clock.steps + 1, evaluations=clock.evaluations + evaluations)
    after = after.checked_for_stall(flow, controls, norm, move, crossed)._replace(h=proposal)
    state, velocity = select(accept, (new, velocity), (run.state, run.memory.velocity))
    return run._replace(
        state=state,
        memory=run.memory._replace(velocity=velocity),
        rows=_rows(select(busy, after, clock), steering),
    )


def _measure(
    rtol: Array, old: State, new: State, error: State, rule: State, crossed: Array
) -> tuple[Array, ...]:
    """The squared ratio of the error to its allowance; the norm, step length and residual."""
    limits = jnp.finfo(new[0].dtype)
    sums = together(
        *(column_squares(a) for k in (0, 1) for a in (error[k], new[k], new[k] - old[k], rule[k]))
    )
    # Each column is held to its own length, so that a tiny one is followed as well as the rest.
    by_column = [
        largest(errors / (rtol**2 * (lengths + moves) + limits.tiny))
        for errors, lengths, moves, _ in (sums[:4], sums[4:])
    ]
    mistake, length, move, residual = (total(sums[k] + sums[k + 4]) for k in range(4))
    by_motion = mistake / (
        _MOTION_TOLERANCE**2 * move + (2 * limits.eps) ** 2 * length + limits.tiny
    )
    ratio = jnp.clip(jnp.maximum(jnp.maximum(*by_column), by_motion), 1e-12, 1e30)
    sound = jnp.isfinite(mistake + length + move + residual) & ~crossed
    return together(jnp.where(sound, ratio, 1e12), *map(jnp.sqrt, (length, move, residual)))
