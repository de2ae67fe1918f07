"""The ensemble kernel: adaptive steps for a block of starts, each with its own clock."""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..algebra import column_squares, select, squares, store, total
from ..flows import Flow, Logarithmic, State
from ..frames import Frame
from .solvers import Memory, Solver

# Growth by this factor counts as an escape. Much beyond it, rounding swamps S = xᵀAy.
ESCAPE = 1e6
# The rate is the slope of log r over its last fall by this factor.
RATE_WINDOW = 30.0
# A step's error is also held to this share of its own length. Close to an equilibrium that
# is the binding limit: it stops rattling, and follows a slow escape from a saddle.
_MOTION_TOLERANCE = 3e-3


class Status(enum.IntEnum):
    RUNNING = 0
    PAUSED = 1  # the residual is at its target
    DIVERGED = 2
    SINGULAR = 3
    SPENT = 4  # out of time or steps


class Clock(NamedTuple):
    """The numbers that follow each run. They travel as the rows of one array."""

    status: Any
    t: Any
    h: Any
    residual: Any
    target: Any  # pause at this residual
    settled_at: Any  # when the residual last fell to tol; NaN while it is above
    rate: Any
    anchor_t: Any  # the start of the rate's window
    anchor_log: Any
    bound: Any  # a larger norm counts as an escape
    steps: Any
    evaluations: Any


class Controls(NamedTuple):
    tol: Any
    pause: Any  # the target of a run whose residual is above this
    rtol: Any
    t_max: Any
    max_steps: Any
    round_steps: Any  # return to the caller after this many


class _Carry(NamedTuple):
    state: State
    memory: Memory
    clock: Any  # a Clock's rows, then the controller's own three
    iteration: Any


def advance(
    flow: Flow, solver: Solver, shared: tuple[Frame, Controls], block: tuple[State, Array]
) -> tuple[State, Array]:
    """Step every running lane until it pauses or fails, or the round ends."""
    frame, controls = shared
    state, clock = block[0], Clock(*block[1])
    field = functools.partial(frame.velocity, flow)
    memory = solver.prepare(field, clock.h, state)
    clock = _begin(flow, frame, controls, state, memory, clock)
    sides = frame.orientation(flow, state) if isinstance(flow, Logarithmic) else None

    def step(carry: _Carry) -> _Carry:
        *rows, last_error, log_residual, decay = carry.clock
        clock, running = Clock(*rows), rows[0] == Status.RUNNING
        # Aim just past the target, so that the end state is the state at the settle time.
        landing = (log_residual - jnp.log(clock.target) + 2e-3) / decay
        h = jnp.minimum(clock.h, solver.longest_step(carry.memory))
        h = jnp.minimum(h, controls.t_max - clock.t)
        h = jnp.where(landing > 0, jnp.minimum(h, landing), h)
        h = _stored(jnp.where(running, h, 0))

        new, error, memory = solver.attempt(field, h, carry.state, carry.memory)
        ratio, norm, move, residual = _measure(
            frame, controls.rtol, carry.state, new, error, memory
        )
        crossed = jnp.zeros_like(running)
        if isinstance(flow, Logarithmic):
            crossed = jnp.any(frame.orientation(flow, new) != sides, axis=0)
        sound = jnp.isfinite(ratio + residual) & ~crossed
        log_error = _stored(jnp.log(jnp.where(sound, jnp.maximum(ratio, 1e-12), 1e12)) / 2)
        log_new = _stored(jnp.log(residual))
        accept = running & (log_error <= 0)

        # A proportional-integral controller holds the step steady at the stability limit.
        growth = jnp.where(accept, 0.2 * last_error - 0.8 * log_error, -log_error)
        proposal = h * jnp.clip(0.9 * jnp.exp(growth / solver.error_power), 0.2, 6)
        proposal = _stored(jnp.where(accept & (h < clock.h), jnp.maximum(proposal, h), proposal))

        moved = _record(controls, clock, h, residual, log_residual, log_new)
        moved = moved._replace(status=_status(controls, moved, norm))
        after = select(
            accept,
            (*moved, log_error, log_new, (log_residual - log_new) / h),
            (*clock, last_error, log_residual, decay),
        )
        clock = Clock(*after[:-3])
        clock = clock._replace(
            h=jnp.where(running, proposal, clock.h),
            steps=clock.steps + running,
            evaluations=clock.evaluations + jnp.where(running, memory.evaluations, 0),
        )
        status = _stalled(flow, controls, clock, norm, move, crossed)
        clock = clock._replace(status=jnp.where(running, status, clock.status))
        accept = _stored(accept)
        state, velocity = select(
            accept, (new, memory.velocity), (carry.state, carry.memory.velocity)
        )
        rows = jnp.stack([*clock, *after[-3:]])
        return _Carry(state, memory._replace(velocity=velocity), rows, carry.iteration + 1)

    def unfinished(carry: _Carry) -> Array:
        return (carry.iteration < controls.round_steps) & (carry.clock[0] == Status.RUNNING).any()

    zero = jnp.zeros_like(clock.t)
    rows = jnp.stack([*clock, zero, jnp.log(clock.residual), zero + jnp.nan])
    end = jax.lax.while_loop(unfinished, step, _Carry(state, memory, rows, 0))
    return end.state, end.clock[:-3]


def norm_of(state: State) -> Array:
    return jnp.sqrt(squares(state[0]) + squares(state[1]))


def _stored(value: Array) -> Array:
    return store(value[None, None])[0, 0]


def _begin(
    flow: Flow, frame: Frame, controls: Controls, state: State, memory: Memory, clock: Clock
) -> Clock:
    """Read the residual at the start of a round, and set up runs that have not yet begun."""
    residual, norm = norm_of(frame.rule_from(memory.velocity)), norm_of(state)
    h = 0.01 * jnp.where(norm > 0, norm, 1e-6) / (norm_of(memory.velocity) + 1e-30)
    # Beside an equilibrium the velocity says nothing of the time scale.
    fastest = 1 if frame.speeds is None else jnp.concatenate(frame.speeds).max()
    fresh = clock._replace(
        h=jnp.minimum(h, 0.1 / fastest),
        residual=residual,
        target=jnp.full_like(h, controls.pause),
        settled_at=jnp.where(residual <= controls.tol, clock.t, jnp.nan),
        rate=jnp.full_like(h, jnp.nan),
        anchor_log=jnp.log(residual),
        bound=ESCAPE * jnp.maximum(norm, 1),
    )
    clock = select(clock.evaluations == 0, fresh, clock)
    undefined = ~jnp.isfinite(residual)
    if isinstance(flow, Logarithmic):
        undefined |= ~(frame.singularity(flow, state) < 0.02 / jnp.finfo(norm.dtype).eps)
    status = jnp.where(undefined, Status.SINGULAR, _status(controls, clock, norm))
    return clock._replace(
        status=status.astype(norm.dtype), evaluations=clock.evaluations + memory.evaluations
    )


def _measure(
    frame: Frame, rtol: Array, old: State, new: State, error: State, memory: Memory
) -> list[Array]:
    """The squared ratio of the error to its allowance; the norm, step length and residual."""
    limits = jnp.finfo(new[0].dtype)
    rule = frame.rule_from(memory.velocity)
    parts = [
        [column_squares(a) for a in (error[k], new[k], new[k] - old[k], rule[k])] for k in (0, 1)
    ]
    errors, lengths, moves, residuals = store(
        [jnp.stack(views) for views in zip(*parts, strict=True)]
    )
    # Each column is held to its own length, so that a tiny one is followed as well as the rest.
    by_column = (errors / (rtol**2 * (lengths + moves) + limits.tiny)).max(axis=(0, 1))
    mistake, length, move, residual = (
        total(a[0] + a[1]) for a in (errors, lengths, moves, residuals)
    )
    by_motion = mistake / (
        _MOTION_TOLERANCE**2 * move + (2 * limits.eps) ** 2 * length + limits.tiny
    )
    sizes = map(jnp.sqrt, (length, move, residual))
    return [_stored(value) for value in (jnp.maximum(by_column, by_motion), *sizes)]


def _record(
    controls: Controls, clock: Clock, h: Array, residual: Array, log_old: Array, log_new: Array
) -> Clock:
    """The clock after an accepted step. Between steps, log r is taken to be linear in t."""
    t = jnp.where(h >= controls.t_max - clock.t, controls.t_max, clock.t + h)
    log_tol, above = jnp.log(controls.tol), residual > controls.tol
    falls = ~above & (clock.residual > controls.tol)
    crossing = clock.t + h * (log_old - log_tol) / (log_old - log_new)
    rate = (clock.anchor_log - log_tol) / (crossing - clock.anchor_t)
    reanchor = (residual > RATE_WINDOW * controls.tol) | (log_new > clock.anchor_log)
    return clock._replace(
        t=t,
        residual=residual,
        target=jnp.where(residual > controls.pause, controls.pause, clock.target),
        settled_at=jnp.where(above, jnp.nan, jnp.where(falls, crossing, clock.settled_at)),
        rate=jnp.where(above, jnp.nan, jnp.where(falls, rate, clock.rate)),
        anchor_t=jnp.where(reanchor, t, clock.anchor_t),
        anchor_log=jnp.where(reanchor, log_new, clock.anchor_log),
    )


def _status(controls: Controls, clock: Clock, norm: Array) -> Array:
    status = jnp.where(clock.t >= controls.t_max, Status.SPENT, Status.RUNNING)
    status = jnp.where(clock.residual <= clock.target, Status.PAUSED, status)
    escaped = (norm > clock.bound) | (clock.residual > np.finfo(norm.dtype).max ** 0.4)
    return jnp.where(escaped, Status.DIVERGED, status).astype(norm.dtype)


def _stalled(
    flow: Flow, controls: Controls, clock: Clock, norm: Array, move: Array, crossed: Array
) -> Array:
    """The status once runs have ended whose time stands still or whose steps are used up."""
    frozen = clock.h < 2 * jnp.finfo(norm.dtype).eps * clock.t
    # A slow run on a stiff problem can have a huge t, but it never has a huge residual.
    singular = frozen & (crossed | (clock.residual > 1e3 * jnp.maximum(norm, 1)))
    if not isinstance(flow, Logarithmic):
        # Time also stands still in an escape, but there the state keeps moving.
        singular &= (move < 1e-5 * norm) & (flow.theory is None)
    status = jnp.where(clock.steps >= controls.max_steps, Status.SPENT, Status.RUNNING)
    status = jnp.where(singular, Status.SINGULAR, status)
    return jnp.where(clock.status == Status.RUNNING, status, clock.status)
