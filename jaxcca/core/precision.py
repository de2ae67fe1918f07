"""Float64 arithmetic that neither needs nor changes JAX's global settings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .checks import InputError, real_array

EPS = float(np.finfo(np.float64).eps)


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Thread-local settings for all of the package's JAX work. Also a decorator."""
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),  # a GPU would round float32 to TF32
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def checked(value: Any, name: str) -> Any:
    """`real_array`, for a value that may be a tracer."""
    if not is_traced(value):
        return real_array(value, name)
    if jnp.iscomplexobj(value):
        raise InputError(f"{name} is complex; only real input is supported")
    return jnp.asarray(value)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Run in float64 and return NumPy arrays, which stay float64 whatever JAX's flag says.

    Inside a caller's jit, vmap or grad the caller has already fixed the precision.
    """
    if is_traced(args):
        return function(*jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype=float), args))
    with float64():
        result = function(*args)
    return result if is_traced(result) else jax.tree.map(lambda a: np.array(a)[()], result)
