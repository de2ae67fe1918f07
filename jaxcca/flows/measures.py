"""Functions of a state. Each takes one state or a stack, and works under jit and grad."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.checks import InputError
from ..problems.problem import Problem
from .rules import Flow, at_states, precondition, velocity


def residual(flow: Flow, problem: Problem, x: Any, y: Any) -> Any:
    """r = √(tr GxᵀB⁻¹Gx + tr GyᵀC⁻¹Gy): free of the data's units, the same in both metrics."""
    return at_states(_residual, flow, problem, x, y)


def lyapunov(flow: Flow, problem: Problem, x: Any, y: Any) -> Any:
    """V = ¼ tr (xᵀBx − αI)² + ¼ tr (yᵀCy − αI)², where αI is the flow's limit of xᵀBx."""
    return at_states(_lyapunov, flow, problem, x, y)


def lyapunov_derivative(flow: Flow, problem: Problem, x: Any, y: Any) -> Any:
    """V̇ along the flow, in the flow's metric."""
    return at_states(_lyapunov_derivative, flow, problem, x, y)


def omega1_margin(problem: Problem, x: Any, y: Any) -> Any:
    """The least eigenvalue of S + Sᵀ over its Frobenius norm: positive exactly inside Ω₁."""
    return at_states(_omega1_margin, None, problem, x, y)


def in_omega1(problem: Problem, x: Any, y: Any) -> Any:
    """Whether S + Sᵀ is positive definite, where S = xᵀAy."""
    return omega1_margin(problem, x, y) > 0


def captured(problem: Problem, x: Any, y: Any) -> Any:
    """The canonical correlations between the spans of x and of y, in descending order."""
    return at_states(_captured, None, problem, x, y)


def span_correlations(S: Array, x_gram: Array, y_gram: Array) -> Array:
    for gram in (x_gram, y_gram):
        S = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(gram), S, lower=True).T
    return jnp.linalg.svd(S, compute_uv=False)


def _captured(_: None, problem: Problem, x: Array, y: Array) -> Array:
    return span_correlations(x.T @ problem.A @ y, x.T @ problem.B @ x, y.T @ problem.C @ y)


def _residual(flow: Flow, problem: Problem, x: Array, y: Array) -> Array:
    G = flow.rule(problem, x, y)
    return jnp.sqrt(sum(map(jnp.vdot, G, precondition(problem, *G))))


def _lyapunov(flow: Flow, problem: Problem, x: Array, y: Array) -> Array:
    alpha = flow.limit_scale(x.shape[1])
    if alpha is None:
        raise InputError(f"V needs the α of xᵀBx → αI, and flow {flow.name!r} has none")
    limit = alpha * jnp.eye(x.shape[1], dtype=x.dtype)
    excess = jnp.stack([x.T @ problem.B @ x - limit, y.T @ problem.C @ y - limit])
    return jnp.sum(excess**2) / 4


def _lyapunov_derivative(flow: Flow, problem: Problem, x: Array, y: Array) -> Array:
    along = velocity(flow, problem, x, y)
    return jax.jvp(lambda x, y: _lyapunov(flow, problem, x, y), (x, y), along)[1]


def _omega1_margin(_: None, problem: Problem, x: Array, y: Array) -> Array:
    S = x.T @ problem.A @ y
    size = jnp.linalg.norm(S + S.T)
    return jnp.linalg.eigvalsh(S + S.T)[0] / jnp.where(size > 0, size, 1)
