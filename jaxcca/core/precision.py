"""Float64 arithmetic that neither needs nor changes JAX's global settings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from .checks import InputError, real_array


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


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def checked(value: ArrayLike, name: str) -> Any:
    """`real_array`, for a value that may be a tracer."""
    if not is_traced(value):
        return real_array(value, name)
    if jnp.iscomplexobj(value):
        raise InputError(f"{name} is complex; only real input is supported")
    return jnp.asarray(value, dtype=float)


def dtype_for(arguments: PyTree) -> np.dtype:
    """The precision in which `call` works on these arguments."""
    return jnp.result_type(float) if is_traced(arguments) else np.dtype(np.float64)


def call(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Run in float64 and return NumPy arrays, which stay float64 whatever JAX's flag says.

    Inside a caller's jit, vmap or grad the caller has already fixed the precision.
    """
    if is_traced(args):
        with jax.default_matmul_precision("highest"):
            return function(*jax.tree.map(_in_default_precision, args))
    with float64():
        result = function(*args)
    return result if is_traced(result) else jax.tree.map(lambda a: np.array(a)[()], result)


def _in_default_precision(leaf: ArrayLike) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array
