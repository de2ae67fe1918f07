"""A bounded number of rows on which any weights give the moments that they give on a whole stream.

Rows are kept as they come until the sketch is full. Each later row is added, with a random
sign, to one of those kept (a CountSketch). Unlike a sample, it leaves no row out, so its
error in a correlation is about 1/√rows whatever the tails, the sparsity or the order.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# The first of these (rows, type) that fits in the budget is used, or else the last.
_SIZES = ((8192, "float64"), (8192, "float32"), (4096, "float32"), (4096, "bfloat16"))
_BUDGET_BYTES = 2**28
_TILE_COLUMNS = 1024

Blocks = tuple[np.ndarray, ...]


class Sketch(NamedTuple):
    """One view's centred rows, in a block for each batch, so that an update copies one block.

    Once it is full, a second sketch of a quarter the size is kept too, whose error is
    unrelated: pairs that were chosen and measured on one sketch would take credit for its error.
    """

    seed: int  # the same for both views, which keeps their rows paired
    capacity: int  # in blocks
    dtype: str
    batches: int = 0
    blocks: Blocks = ()
    second: Blocks = ()
    # Short types hold the rows times this, which keeps any units within their range.
    factor: np.ndarray | float = 1.0

    @classmethod
    def empty(cls, columns: int, batch_size: int, seed: int) -> "Sketch":
        """`columns` counts both views."""
        rows, dtype = next(
            (s for s in _SIZES if s[0] * columns * jnp.dtype(s[1]).itemsize <= _BUDGET_BYTES),
            _SIZES[-1],
        )
        return cls(seed, -(-rows // batch_size), dtype)

    def added(self, batches: np.ndarray, inverse_scales: np.ndarray) -> "Sketch":
        blocks, second, factor = list(self.blocks), list(self.second), self.factor
        if self.dtype != "float64":
            if not blocks:
                factor = np.where(inverse_scales[0] > 0, inverse_scales[0], 1)
            batches = np.multiply(batches, factor, out=np.empty(batches.shape, np.float32))
        for number, batch in enumerate(batches, self.batches):
            if number < self.capacity:
                blocks.append(batch.astype(self.dtype))
                continue
            if not second:
                second = [np.zeros_like(blocks[0])] * -(-self.capacity // 4)
                for earlier, block in enumerate(blocks):
                    self._add_second(second, earlier, self._dealt(earlier, block)[1])
            place, dealt = self._dealt(number, batch)
            self._add_second(second, number, dealt)
            dealt += blocks[place]
            blocks[place] = dealt.astype(self.dtype, copy=False)
        count = self.batches + len(batches)
        return self._replace(
            batches=count, blocks=tuple(blocks), second=tuple(second), factor=factor
        )

    def rows(self) -> np.ndarray:
        """The rows held, with the zeros that pad a short batch."""
        return np.concatenate(self.blocks, dtype=np.float64) / self.factor

    def variates(self, weights: np.ndarray, *, second: bool = False) -> np.ndarray:
        blocks = self.second if second else self.blocks
        if self.dtype == "float64":
            return np.concatenate([block @ weights for block in blocks])
        scaled = (weights.T / self.factor).T.astype(np.float32)
        # Short types are widened a tile at a time, which stays in the processor's cache.
        tiles = [slice(k, k + _TILE_COLUMNS) for k in range(0, len(scaled), _TILE_COLUMNS)]
        products = [sum(b[:, t].astype(np.float32) @ scaled[t] for t in tiles) for b in blocks]
        return np.concatenate(products, dtype=np.float64)

    def _dealt(self, number: int, batch: np.ndarray) -> tuple[int, np.ndarray]:
        """The block for this batch, and its rows in a random order with random signs."""
        lap, turn = divmod(number, self.capacity)
        places, orders, signs = _deal(self.seed, lap, self.capacity, len(batch))
        dealt = batch.take(orders[turn], axis=0).astype(
            np.result_type(batch, np.float32), copy=False
        )
        dealt *= signs[turn]
        return places[turn], dealt

    def _add_second(self, second: list[np.ndarray], number: int, dealt: np.ndarray) -> None:
        # Turning the block by a row at each visit parts the rows that meet in the first sketch.
        place, block = number % len(second), np.empty_like(dealt)
        np.add(second[place][:-1], dealt[1:], out=block[1:])
        np.add(second[place][-1], dealt[0], out=block[0])
        second[place] = block.astype(self.dtype, copy=False)


@functools.lru_cache(4)
def _deal(seed: int, lap: int, blocks: int, size: int) -> tuple[np.ndarray, ...]:
    """For each batch of a lap round the sketch: its block, its rows' order and their signs."""
    random = np.random.default_rng([seed, lap])
    orders = random.permuted(np.tile(np.arange(size), (blocks, 1)), axis=1)
    return random.permutation(blocks), orders, random.choice([-1.0, 1.0], (blocks, size, 1))
