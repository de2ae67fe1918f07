"""Derivatives of a flow in whitened coordinates, at W = [x; y], flattened row by row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.checks import fits_in_memory
from ..core.precision import EPS, float64
from .coordinates import Frame
from .rules import Flow, State


def _rule(flow: Flow, frame: Frame, n: int, W: Array) -> Array:
    return jnp.vstack(frame.rule(flow, (W[:n], W[n:])))


@functools.partial(jax.jit, static_argnums=2)
def _dense(flow: Flow, frame: Frame, n: int, W: Array) -> tuple[Array, Array]:
    J, G = jax.jacfwd(lambda W: (_rule(flow, frame, n, W),) * 2, has_aux=True)(W)
    return G.ravel(), J.reshape(W.size, W.size)


@functools.partial(jax.jit, static_argnums=2)
def _along(flow: Flow, frame: Frame, n: int, W: Array, directions: Array) -> tuple[Array, Array]:
    G, linear = jax.linearize(functools.partial(_rule, flow, frame, n), W)
    return G, jax.vmap(linear)(directions)


@float64()
def rule_jacobian(flow: Flow, frame: Frame, W: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """G and its Jacobian."""
    fits_in_memory(64 * W.size**2, f"a Jacobian of order {W.size:,}", "use a smaller problem")
    G, J = _dense(flow, frame, n, W)
    return np.asarray(G), np.asarray(J)


@float64()
def rule_derivatives(
    flow: Flow, frame: Frame, W: np.ndarray, n: int, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """G, and its derivative along each of a stack of directions."""
    G, changes = _along(flow, frame, n, W, directions)
    return np.asarray(G), np.asarray(changes)


def root_speeds(frame: Frame, W: Any) -> Any:
    """The diagonal D^½, where the velocity is D·G."""
    if frame.speeds is None:
        return np.ones(W.size)
    arrays = frame.speeds[0].__array_namespace__()  # NumPy's or JAX's
    return arrays.concat(frame.speeds).repeat(W.shape[1]) ** 0.5


def velocity_jacobian(flow: Flow, frame: Frame, W: np.ndarray, n: int) -> np.ndarray:
    """D^½·J·D^½, which has the spectrum of D·J and is better balanced."""
    root = root_speeds(frame, W)
    return root[:, None] * rule_jacobian(flow, frame, W, n)[1] * root


def spirals_out(flow: Flow, frame: Frame, block: tuple[State, Array]) -> Array:
    """Whether an oscillation grows at this state that is too fast for steps of length h."""
    (x, y), h = block
    W = jnp.vstack([x, y])
    root = root_speeds(frame, W)
    values = jnp.linalg.eigvals(root[:, None] * _dense(flow, frame, len(x), W)[1] * root)
    growing = values.real > 1e-7 * jnp.abs(values).max()
    return (growing & (jnp.abs(values.imag) > 1e-3 * values.real) & (h * jnp.abs(values) > 1)).any()


def newton(
    flow: Flow, frame: Frame, W: np.ndarray, n: int, rounding: float, free: np.ndarray | None = None
) -> np.ndarray | None:
    """An equilibrium near W, moving only the entries `free`; None if none is found."""
    W = W.copy()
    free = np.arange(W.size) if free is None else free
    previous = np.inf
    for _ in range(60):
        G, J = rule_jacobian(flow, frame, W, n)
        if not np.isfinite(J).all() or not np.isfinite(G).all():
            return None
        residual, scale = np.linalg.norm(G), np.abs(J).max() * max(np.linalg.norm(W), 1e-8)
        if residual <= 4 * EPS * scale or previous / 2 <= residual <= rounding * scale:
            return W
        # Least squares, because symmetries make J singular.
        W.ravel()[free] -= np.linalg.lstsq(J[np.ix_(free, free)], G[free], rcond=1e-13)[0]
        previous = float(residual)
    return None
