"""How starts are grouped into blocks, and the compiled loops over those blocks.

Outside a block, starts are rows: the first axis. Inside it they are lanes: the last.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Lanes for starts of up to so many numbers.
_CPU_LANES = (20, 128), (64, 64), (400, 32), (2000, 16)


class Layout(NamedTuple):
    """It depends on the shape of a start alone, so that no count recompiles."""

    lanes: int  # starts that step together; 1 means that a block has no axis for them
    blocks: int  # blocks in one call

    @property
    def capacity(self) -> int:
        return self.lanes * self.blocks

    @property
    def chunk(self) -> int:
        """Starts that a worker takes at once: enough to make its Python overhead small."""
        return self.capacity * min(self.blocks, 8)

    def to_lanes(self, rows: Array) -> Array:
        return jnp.moveaxis(rows, 0, -1) if self.lanes > 1 else rows[0]

    def to_rows(self, block: Array) -> Array:
        return jnp.moveaxis(block, -1, 0) if self.lanes > 1 else block[None]


def layout_on(platform: str, size: int) -> Layout:
    """The layout for starts of `size` numbers each."""
    if platform != "cpu":
        return Layout(int(np.clip(2 ** int(np.log2(2**23 / size)), 8, 2**15)), 1)
    # A CPU block has to stay in cache. Large starts fill the SIMD units on their own.
    lanes = next((lanes for most, lanes in _CPU_LANES if size <= most), 1)
    return Layout(lanes, int(np.clip(2**15 // (size * lanes), 2, 16)))


def map_blocks(function: Callable[[Any], Any], layout: Layout, rows: Any, count: Any) -> Any:
    """Apply `function` to the blocks that hold the first `count` rows."""

    @functools.partial(jax.jit, inline=True)  # traced once, for both its shapes and its use
    def compute(rows: Any, first: Array) -> Any:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, layout.lanes), rows)
        block = jax.lax.optimization_barrier(jax.tree.map(layout.to_lanes, part))
        return jax.tree.map(layout.to_rows, jax.lax.optimization_barrier(function(block)))

    def body(index: Array, results: Any) -> Any:
        first = index * layout.lanes
        save = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(save, results, compute(rows, first))

    shapes = compute.eval_shape(rows, 0 * count)
    empty = jax.tree.map(lambda a: jnp.zeros((layout.capacity, *a.shape[1:]), a.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // layout.lanes), body, empty)


def loop_in_blocks(
    begin: Callable[[Any], Any],
    is_busy: Callable[[Any], Array],
    body: Callable[[Any], Any],
    layout: Layout,
    rows: Any,
    count: Any,
) -> Any:
    """For each of the first `count` rows: `begin`, and then `body` for as long as it is busy.

    Once half of a block's lanes are idle, the rest are put aside to fill blocks again.
    `body` also runs on idle lanes. All that it carries must be of one dtype.
    """
    lane_axis = (layout.lanes,) if layout.lanes > 1 else ()
    forms = []  # what `begin` returns for one start, noted while it is traced

    def pack(block: Any) -> Array:
        forms.append(jax.tree.map(lambda a: np.empty(a.shape[: a.ndim - len(lane_axis)]), block))
        return jnp.concatenate([a.reshape(-1, *lane_axis) for a in jax.tree.leaves(block)])

    def unpack(packed: Array, axis: int) -> Any:
        leaves, structure = jax.tree.flatten(forms[0])
        parts = jnp.split(packed, np.cumsum([a.size for a in leaves[:-1]]), axis)
        return jax.tree.unflatten(
            structure,
            (
                part.reshape(*part.shape[:axis], *leaf.shape, *part.shape[axis + 1 :])
                for part, leaf in zip(parts, leaves, strict=True)
            ),
        )

    def visit(queue: Array, enough: Array, index: Array, pool: tuple[Array, Array]) -> Any:
        chosen = jax.lax.dynamic_slice_in_dim(queue, index * layout.lanes, layout.lanes)
        packed, busy = (a.at[chosen] for a in pool)
        block = unpack(layout.to_lanes(packed.get(mode="promise_in_bounds")), 0)
        real = layout.to_lanes(chosen < count)
        block = jax.lax.while_loop(lambda b: (is_busy(b) & real).sum() > enough, body, block)
        return tuple(
            place.set(layout.to_rows(value), unique_indices=True, mode="promise_in_bounds")
            for place, value in ((packed, pack(block)), (busy, is_busy(block) & real))
        )

    def regroup(pool: tuple[Array, Array]) -> Any:
        waiting = pool[1].sum()
        queue = jnp.sort(jnp.where(pool[1], 0, len(numbers)) + numbers, stable=False) % len(numbers)
        enough = jnp.where(waiting > layout.lanes, layout.lanes // 2, 0)
        visits = -(-waiting // layout.lanes)
        return jax.lax.fori_loop(0, visits, functools.partial(visit, queue, enough), pool)

    numbers = jnp.arange(layout.capacity, dtype=jnp.int32)
    pool = map_blocks(lambda block: pack(begin(block)), layout, rows, count), numbers < count
    return unpack(jax.lax.while_loop(lambda pool: pool[1].any(), regroup, pool)[0], 1)
