"""How starts are grouped into blocks, and the compiled loops over those blocks.

Outside a block, starts are rows: the first axis. Inside it they are lanes: the last.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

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


class _Queue(NamedTuple):
    rows: tuple[Array, Array]  # packed, and with their numbers
    head: Array
    tail: Array
    ends: PyTree


def layout_on(platform: str, size: int) -> Layout:
    """The layout for starts of `size` numbers each."""
    if platform != "cpu":
        # A million numbers outweigh a kernel's launch; more would only pad small ensembles.
        return Layout(int(np.clip(2 ** int(np.log2(2**21 / size)), 8, 2**15)), 1)
    # A CPU block has to stay in cache. Large starts fill the SIMD units on their own.
    lanes = next((lanes for most, lanes in _CPU_LANES if size <= most), 1)
    return Layout(lanes, int(np.clip(2**15 // (size * lanes), 2, 16)))


def map_blocks(
    function: Callable[[PyTree], PyTree], layout: Layout, rows: PyTree, count: Array
) -> PyTree:
    """Apply `function` to the blocks that hold the first `count` rows."""

    @functools.partial(jax.jit, inline=True)  # traced once, for both its shapes and its use
    def compute(rows: PyTree, first: Array) -> PyTree:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, layout.lanes), rows)
        block = jax.lax.optimization_barrier(jax.tree.map(layout.to_lanes, part))
        return jax.tree.map(layout.to_rows, jax.lax.optimization_barrier(function(block)))

    def body(index: Array, results: PyTree) -> PyTree:
        first = index * layout.lanes
        save = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(save, results, compute(rows, first))

    shapes = compute.eval_shape(rows, 0 * count)
    empty = jax.tree.map(lambda a: jnp.zeros((layout.capacity, *a.shape[1:]), a.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // layout.lanes), body, empty)


def loop_in_blocks(
    begin: Callable[[PyTree], PyTree],
    is_busy: Callable[[PyTree], Array],
    body: Callable[[PyTree], PyTree],
    finish: Callable[[PyTree], PyTree],
    layout: Layout,
    rows: PyTree,
    count: Array,
) -> PyTree:
    """For each of the first `count` rows: `begin`, `body` for as long as it is busy, and `finish`.

    Rows wait in a circular queue. Once half of a block's lanes are idle, the rest go back
    to its end, to fill blocks again. `body` also runs on idle lanes, and all that it
    carries must be of one dtype. `finish` gives back the shapes that `begin` took.
    """
    lane_axis = (layout.lanes,) if layout.lanes > 1 else ()
    forms = []  # what is packed for one start, noted while it is traced

    def pack(block: PyTree) -> Array:
        forms.append(jax.tree.map(lambda a: np.empty(a.shape[: a.ndim - len(lane_axis)]), block))
        return jnp.concatenate([a.reshape(-1, *lane_axis) for a in jax.tree.leaves(block)])

    def unpack(packed: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(forms[0])
        parts = jnp.split(packed, np.cumsum([leaf.size for leaf in leaves[:-1]]))
        shaped = (a.reshape(leaf.shape + lane_axis) for a, leaf in zip(parts, leaves, strict=True))
        return jax.tree.unflatten(structure, shaped)

    def visit(queue: _Queue) -> _Queue:
        first, waiting = queue.head % layout.capacity, queue.tail - queue.head
        packed, origins = (jax.lax.dynamic_slice_in_dim(a, first, layout.lanes) for a in queue.rows)
        real = jnp.arange(layout.lanes) < waiting
        enough = jnp.where(waiting > layout.lanes, layout.lanes // 2, 0)

        def busy(block: PyTree) -> Array:
            return layout.to_rows(is_busy(block)) & real

        block = unpack(layout.to_lanes(packed))
        block = jax.lax.while_loop(lambda block: busy(block).sum() > enough, body, block)
        again = busy(block)
        places = (queue.tail + jnp.cumsum(again) - 1) % layout.capacity

        def put(chosen: Array, index: Array, whole: Array, part: Array) -> Array:
            return whole.at[jnp.where(chosen, index, layout.capacity)].set(part, mode="drop")

        requeued = layout.to_rows(pack(block)), origins
        waiting_rows = jax.tree.map(functools.partial(put, again, places), queue.rows, requeued)
        finished = jax.tree.map(layout.to_rows, finish(block))
        ends = jax.tree.map(functools.partial(put, real & ~again, origins), queue.ends, finished)
        return _Queue(waiting_rows, queue.head + layout.lanes, queue.tail + again.sum(), ends)

    packed = map_blocks(lambda block: pack(begin(block)), layout, rows, count)
    queue = _Queue((packed, jnp.arange(layout.capacity)), 0 * count, count, rows)
    return jax.lax.while_loop(lambda queue: queue.head < queue.tail, visit, queue).ends
