"""One trajectory, through `diffrax.diffeqsolve`."""

import dataclasses
import functools
import warnings
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import checks, precision
from ..core.checks import InputError
from ..engine.algebra import norm_of
from ..flows.coordinates import Dense, Frame, Whitened, apply
from ..flows.rules import Custom, Flow, Logarithmic, State, check_flow, checked_states
from ..problems.problem import Problem
from .clock import ESCAPE
from .solvers import Rodas4

_STOPS = ("", "diverged", "singular", "unsettled")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Path:
    """States at the times `t`, time first. They are NaN after the run has had to stop.

    `stopped` is then "diverged", "singular" or "unsettled" (out of steps), and otherwise "".
    Under jit, vmap or grad it is None.
    """

    t: Any
    x: Any
    y: Any
    stopped: Any = dataclasses.field(default=None, metadata={"static": True})


def checked_times(ts: Any) -> Any:
    ts = precision.checked(ts, "ts")
    if ts.ndim != 1 or len(ts) < 2 or (not precision.is_traced(ts) and (np.diff(ts) <= 0).any()):
        raise InputError("ts must be two or more increasing times, from that of the start")
    return ts


def integrate(
    flow: Flow,
    problem: Problem,
    x0: Any,
    y0: Any,
    ts: Any,
    *,
    solver: diffrax.AbstractSolver | None = None,
    rtol: float = 1e-9,
    dt: float | None = None,
    max_steps: int = 100_000,
    adjoint: diffrax.AbstractAdjoint | None = None,
) -> Path:
    """Follow one start from `ts[0]`, and return its states at the times `ts`.

    `solver` is any diffrax solver. The default is Tsit5, and a Rosenbrock method if that
    runs out of steps. `dt` fixes the step. Gradients reach the start, the problem and
    the times; for forward mode, pass `adjoint=diffrax.ForwardMode()`.
    """
    check_flow(flow)
    x0, y0 = checked_states(problem, x0, y0, ndim=2)
    ts, rtol = checked_times(ts), checks.positive(rtol, "rtol")
    if dt is None and not isinstance(solver, diffrax.AbstractAdaptiveSolver | None):
        raise InputError(f"{type(solver).__name__} has no error estimate, so it needs a step: dt=")
    options = (
        rtol,
        dt if dt is None else checks.positive(dt, "dt"),
        checks.whole_number(max_steps, "max_steps"),
        adjoint or diffrax.RecursiveCheckpointAdjoint(),
    )
    for method in [solver] if solver is not None else [diffrax.Tsit5(), Rodas4()]:
        solve = functools.partial(_solve, flow, method, *options)
        x, y, stop = precision.call(solve, problem, (x0, y0), ts)
        if precision.is_traced(stop):
            return Path(ts, x, y)
        if _STOPS[stop] != "unsettled" or dt is not None or x0.size + y0.size > 1000:
            break
    if stop:
        last = ts[np.isfinite(x).all(axis=(1, 2))].max(initial=ts[0])
        message = f"the run stopped ({_STOPS[stop]}), and its states after t = {last:g} are NaN"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Path(ts, x, y, _STOPS[stop])


@eqx.filter_jit
def _solve(
    flow: Flow,
    solver: diffrax.AbstractSolver,
    rtol: float,
    dt: float | None,
    max_steps: int,
    adjoint: diffrax.AbstractAdjoint,
    problem: Problem,
    start: State,
    ts: Array,
) -> tuple[Array, Array, Array]:
    # Cholesky whitening frees the tolerances of units and, unlike an SVD, is smooth at ties.
    P, Q = (jnp.linalg.cholesky(matrix, upper=True) for matrix in (problem.B, problem.C))
    to_user: Any = tuple(jax.scipy.linalg.solve_triangular(R, jnp.eye(len(R))) for R in (P, Q))
    whitened = Whitened(Dense(to_user[0].T @ problem.A @ to_user[1]))
    frame = (
        Frame(problem, to_user, None) if isinstance(flow, Custom) else Frame(whitened, None, None)
    )
    metric = (P @ P.T, Q @ Q.T) if flow.metric == "euclidean" else None
    start = apply((P, Q), start)
    fixed_frame, fixed_start = jax.lax.stop_gradient((frame, start))
    size, eps = norm_of(fixed_start), jnp.finfo(ts.dtype).eps
    bound = ESCAPE * jnp.maximum(size, 1)

    def field(t: Any, state: State, args: Any) -> State:
        return apply(args[1], args[0].rule(flow, state))

    def trouble(state: State) -> Array:
        state = jax.lax.stop_gradient(state)
        singular = ~jnp.isfinite(norm_of(fixed_frame.rule(flow, state)))
        if isinstance(flow, Logarithmic):
            before, now = (fixed_frame.orientation(flow, s) for s in (fixed_start, state))
            first, closeness = (fixed_frame.singularity(flow, s) for s in (fixed_start, state))
            singular |= (before != now).any() | ~(closeness < jnp.clip(10 * first, 1e7, 0.02 / eps))
        return jnp.where(norm_of(state) > bound, 1, jnp.where(singular, 2, 0))

    controller: Any = diffrax.ConstantStepSize()
    if dt is None:
        rtol = max(rtol, 10 * float(eps))
        atol = rtol * 1e-2 * jnp.where(size > 0, jnp.minimum(size, 1), 1)
        controller = diffrax.PIDController(rtol=rtol, atol=atol, pcoeff=0.3, icoeff=0.4)
        if isinstance(solver, Rodas4):  # its interpolant is poor on stiff modes
            controller = diffrax.ClipStepSizeController(controller, step_ts=ts - ts[0])
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        t0=0.0,
        t1=ts[-1] - ts[0],
        dt0=dt,
        y0=start,
        args=(frame, metric),
        saveat=diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=ts - ts[0]), diffrax.SubSaveAt(t1=True)]),
        stepsize_controller=controller,
        event=diffrax.Event(lambda t, y, args, **_: trouble(y) > 0),
        adjoint=adjoint,
        max_steps=max_steps,
        throw=False,
    )
    saved, last = solution.ys
    stop = trouble((last[0][0], last[1][0]))
    stop = jnp.where((stop > 0) | (solution.result == diffrax.RESULTS.successful), stop, 3)
    reached = jnp.isfinite(solution.ts[0])[:, None, None]
    x, y = (
        jnp.where(reached, W @ jnp.where(reached, path, 0), jnp.nan).at[0].set(W @ first)
        for W, path, first in zip(to_user, saved, start, strict=True)
    )
    return x, y, stop
