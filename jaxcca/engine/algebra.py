"""Matrix algebra on the first two axes, with an optional last axis of independent starts.

With starts last ("lanes"), each operation is elementwise across them and compiles to SIMD
code. Batched `matmul` and LAPACK calls on small matrices are many times slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import lane_by_lane

# Past these sizes, library routines win and unrolled code compiles slowly.
_UNROLLED_TERMS = 12
_UNROLLED_ORDER = 8


def store(tree: Any) -> Any:
    """Compute once. XLA would otherwise fuse, and repeat, the work into each of its uses."""
    return jax.lax.optimization_barrier(tree) if jax.tree.leaves(tree)[0].ndim > 2 else tree


def together(*values: Array) -> tuple[Array, ...]:
    """Store values of one shape through one kernel: launches cost more than small sums.

    XLA fuses at most eight.
    """
    return tuple(jax.lax.optimization_barrier(jnp.stack(values)))


def spread(constant: Any, like: Array) -> Any:
    """Give a matrix that all starts share the lane axis of `like`."""
    return constant[..., None] if like.ndim > 2 else constant


def identity(like: Array) -> Array:
    return spread(jnp.eye(like.shape[1], dtype=like.dtype), like)


def T(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def UT(a: Array) -> Array:
    return jnp.where(spread(np.tri(len(a), dtype=bool).T, a), a, 0)


def LT(a: Array) -> Array:
    return jnp.where(spread(np.tri(len(a), dtype=bool), a), a, 0)


def dd(a: Array) -> Array:
    return jnp.where(spread(np.eye(len(a), dtype=bool), a), a, 0)


def diagonal(a: Array) -> Array:
    return jnp.stack([a[j, j] for j in range(len(a))])


def total(a: Array) -> Array:
    """Sum over the first axis."""
    return _sum_of(lambda rows: rows, a)


def _sum_of(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `term(*arrays)` over the first axis, as additions that XLA fuses with it."""
    length = len(arrays[0])
    if arrays[0].ndim < 3 and (arrays[0].ndim == 1 or length > _UNROLLED_TERMS):
        return term(*arrays).sum(0)
    # A long sum goes in stages, which keeps the code short.
    width = 1 if length <= _UNROLLED_TERMS else -(-length // 8)

    def part(first: int) -> Array:
        found = term(*(a[first : first + width] for a in arrays))
        return jnp.pad(found, [(0, width - len(found))] + [(0, 0)] * (found.ndim - 1))

    partial = functools.reduce(jnp.add, map(part, range(0, length, width)))
    return partial[0] if width == 1 else total(store(partial))


def largest(a: Array) -> Array:
    """The maximum over the first axis."""
    unrolled = a.ndim > 1 and len(a) <= _UNROLLED_TERMS
    return functools.reduce(jnp.maximum, a) if unrolled else a.max(0)


def column_squares(a: Array) -> Array:
    return _sum_of(jnp.square, a)


def squares(a: Array) -> Array:
    return total(column_squares(a))


def norm_of(state: tuple[Array, Array]) -> Array:
    return jnp.sqrt(squares(state[0]) + squares(state[1]))


def unit_columns(a: Array) -> Array:
    return store(a / jnp.sqrt(column_squares(a)))


def mul(a: Array, b: Array) -> Array:
    if a.ndim == 2:
        return a @ b
    if b.shape[1] > _UNROLLED_ORDER:
        return jnp.einsum("ikl,kjl->ijl", a, b)
    if len(b) > _UNROLLED_TERMS:
        return _sum_of(lambda left, right: left[:, :, None] * right[:, None], T(a), b)
    return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(len(b))))


def mul_shared(matrix: Any, a: Array) -> Array:
    """The product with a matrix that all starts share."""
    if max(matrix.shape) <= 12:  # too small to repay a library call
        return store(mul(spread(matrix, a), a))
    return store(jnp.tensordot(matrix, a, axes=1))


def inv(a: Array) -> Array:
    return _invert(a)[0]


def determinant_sign(a: Array) -> Array:
    return _invert(a)[1]


def inv_upper(a: Array) -> Array:
    """UT(a)⁻¹, by back substitution."""
    if a.ndim == 2 or len(a) > _UNROLLED_ORDER:
        return inv(UT(a))
    rows: dict[int, Array] = {}
    for i in reversed(range(len(a))):
        rows[i] = (identity(a)[i] - sum(a[i, k] * row for k, row in rows.items())) / a[i, i]
    return store(jnp.stack([rows[i] for i in range(len(a))]))


def _invert(a: Array) -> tuple[Array, Array]:
    """The inverse and the sign of the determinant. The compiler drops whichever is unused."""
    if a.ndim == 2:
        return jnp.linalg.inv(a), jnp.linalg.slogdet(a)[0]
    if len(a) > _UNROLLED_ORDER:
        return lane_by_lane(_invert, a)
    # Gauss-Jordan, where each lane picks its own pivots. Cofactors would be quicker, but
    # lose all accuracy when two singular values are small.
    rows = list(zip(a, jnp.broadcast_to(identity(a), a.shape), strict=True))
    sign = jnp.ones_like(a[0, 0])
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            swap = jnp.abs(rows[i][0][k]) > jnp.abs(rows[k][0][k])
            rows[k], rows[i] = select(swap, (rows[i], rows[k]), (rows[k], rows[i]))
            sign = jnp.where(swap, -sign, sign)
        left, right = store([jnp.stack(half) for half in zip(*rows, strict=True)])
        sign *= jnp.sign(left[k, k])
        reciprocal, is_pivot = 1 / left[k, k], (np.arange(len(a)) == k)[:, None, None]
        left, right = store(
            [
                jnp.where(
                    is_pivot, half[k] * reciprocal, half - left[:, k, None] * reciprocal * half[k]
                )
                for half in (left, right)
            ]
        )
        rows = list(zip(left, right, strict=True))
    return right, sign


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
