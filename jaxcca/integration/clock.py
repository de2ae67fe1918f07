"""What is recorded of each run as it goes, and when the run ends."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.algebra import select
from ..flows.rules import Flow, Logarithmic

# Growth by this factor counts as an escape. Much beyond it, rounding swamps S = xᵀAy.
ESCAPE = 1e6
# The rate is the slope of log r over its last fall by this factor.
RATE_WINDOW = 30.0


class Status(enum.IntEnum):
    RUNNING = 0
    PAUSED = 1  # the residual is at its target
    DIVERGED = 2
    SINGULAR = 3
    SPENT = 4  # out of time or steps


class Controls(NamedTuple):
    tol: Any
    pause: Any  # the target of a run whose residual is above this
    rtol: Any
    t_max: Any
    max_steps: Any
    round_steps: Any  # return to the caller after this many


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

    def opened(self, controls: Controls, h: Array, residual: Array, norm: Array) -> "Clock":
        """At the start of a round. A run that has not yet begun is set up, with the step h."""
        fresh = self._replace(
            h=h,
            residual=residual,
            target=jnp.full_like(h, controls.pause),
            settled_at=jnp.where(residual <= controls.tol, self.t, jnp.nan),
            rate=jnp.full_like(h, jnp.nan),
            anchor_log=jnp.log(residual),
            bound=ESCAPE * jnp.maximum(norm, 1),
        )
        return select(self.evaluations == 0, fresh, self)._judged(controls, norm)

    def stepped(
        self, controls: Controls, h: Array, residual: Array, norm: Array, logs: tuple[Array, Array]
    ) -> "Clock":
        """After an accepted step. Between its two `logs`, log r is taken to be linear in t."""
        t = jnp.where(h >= controls.t_max - self.t, controls.t_max, self.t + h)
        (log_old, log_new), log_tol = logs, jnp.log(controls.tol)
        above = residual > controls.tol
        falls = ~above & (self.residual > controls.tol)

        def time_at(level: Array) -> Array:
            return self.t + h * (log_old - level) / (log_old - log_new)

        log_top = jnp.log(RATE_WINDOW * controls.tol)
        enters = (log_old > log_top) & (log_new <= log_top)
        rises = (log_new > log_top) | (log_new > self.anchor_log)
        anchor_t = jnp.where(enters, time_at(log_top), jnp.where(rises, t, self.anchor_t))
        anchor_log = jnp.where(enters, log_top, jnp.where(rises, log_new, self.anchor_log))
        crossing = time_at(log_tol)
        rate = (anchor_log - log_tol) / (crossing - anchor_t)
        return self._replace(
            t=t,
            residual=residual,
            target=jnp.where(residual > controls.pause, controls.pause, self.target),
            settled_at=jnp.where(above, jnp.nan, jnp.where(falls, crossing, self.settled_at)),
            rate=jnp.where(above, jnp.nan, jnp.where(falls, rate, self.rate)),
            anchor_t=anchor_t,
            anchor_log=anchor_log,
        )._judged(controls, norm)

    def checked_for_stall(
        self, flow: Flow, controls: Controls, norm: Array, move: Array, crossed: Array
    ) -> "Clock":
        """End the runs whose time stands still, or whose steps are used up."""
        frozen = self.h < 2 * jnp.finfo(norm.dtype).eps * self.t
        # A slow run on a stiff problem can have a huge t, but it never has a huge residual.
        singular = frozen & (crossed | (self.residual > 1e3 * jnp.maximum(norm, 1)))
        if not isinstance(flow, Logarithmic):
            # Time also stands still in an escape, but there the state keeps moving.
            singular &= (move < 1e-5 * norm) & (flow.theory is None)
        status = jnp.where(self.steps >= controls.max_steps, Status.SPENT, Status.RUNNING)
        status = jnp.where(singular, Status.SINGULAR, status)
        return self._replace(status=jnp.where(self.status == Status.RUNNING, status, self.status))

    def _judged(self, controls: Controls, norm: Array) -> "Clock":
        status = jnp.where(self.t >= controls.t_max, Status.SPENT, Status.RUNNING)
        status = jnp.where(self.residual <= self.target, Status.PAUSED, status)
        escaped = (norm > self.bound) | (self.residual > np.finfo(norm.dtype).max ** 0.4)
        return self._replace(status=jnp.where(escaped, Status.DIVERGED, status).astype(norm.dtype))
