"""Run a function of one block of starts over many blocks, on all cores or devices."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ..core.precision import float64
from ..core.progress import progress_bar
from .blocks import Layout, layout_on, map_blocks

Item = TypeVar("Item")
Result = TypeVar("Result")

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_multi_thread_eigen": False,  # each core already has a block of its own
    # Some versions of XLA drop algebra.store's barriers before fusion, at 50 times the cost.
    # The second pass sends a tiny loop to an emitter that fails on those barriers.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
}
_worker = threading.local()


def current_device() -> Any:
    return getattr(_worker, "device", None) or local_devices()[0]


def local_devices() -> list[Any]:
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def layout_for(size: int) -> Layout:
    return layout_on(current_device().platform, size)


@functools.lru_cache(maxsize=256)
def compiled(
    kernel: Callable[..., Any], static: tuple[Any, ...], layout: Layout, platform: str
) -> Any:
    bound = functools.partial(kernel, *static, layout)
    return jax.jit(bound, compiler_options=_CPU_OPTIONS if platform == "cpu" else None)


def run_blocks(
    function: Callable[..., Any], static: tuple[Any, ...], layout: Layout, shared: Any, rows: Any
) -> Any:
    """`function(*static, shared, block)` for every row of a pytree of NumPy arrays."""
    return run_kernel(_each_block, (function, static), layout, shared, rows)


def _each_block(
    function: Callable[..., Any], static: Any, layout: Layout, shared: Any, rows: Any, count: Any
) -> Any:
    return map_blocks(functools.partial(function, *static, shared), layout, rows, count)


def run_kernel(
    kernel: Callable[..., Any], static: tuple[Any, ...], layout: Layout, shared: Any, rows: Any
) -> Any:
    """`kernel(*static, layout, shared, rows, count)`, on a layout's capacity of rows at a time."""
    device = current_device()
    kernel = compiled(kernel, static, layout, device.platform)
    count = len(jax.tree.leaves(rows)[0])

    def padded(first: int, array: np.ndarray) -> np.ndarray:
        part = array[first : first + layout.capacity]
        if len(part) == layout.capacity:
            return part
        full = np.empty((layout.capacity, *part.shape[1:]), part.dtype)
        full[: len(part)] = part
        # Spare lanes repeat a real start, so they finish when it does.
        full[len(part) : len(part) + -len(part) % layout.lanes] = part[-1]
        return full

    results = []
    with float64(), jax.default_device(device):
        for first in range(0, count, layout.capacity):
            used = min(layout.capacity, count - first)
            found = kernel(shared, jax.tree.map(functools.partial(padded, first), rows), used)
            results.append(jax.tree.map(lambda a, used=used: np.asarray(a)[:used], found))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def worker_count() -> int:
    """One worker for each accelerator, or for each core."""
    devices = local_devices()
    if devices[0].platform != "cpu":
        return len(devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(len(devices), cores or 1)


def become_worker() -> None:
    """Keep this thread's work on this thread, where another scheduler owns the cores."""
    _worker.device = current_device()


def check_cancelled() -> None:
    """End a worker's task early once nobody waits for it, as after Ctrl-C."""
    if getattr(_worker, "cancelled", None) and _worker.cancelled.is_set():
        raise concurrent.futures.CancelledError


def in_parallel(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None = None,
    lookahead: int = 4,
) -> Iterator[Result]:
    """Yield results in order, from threads that each own a device. Nested calls run inline."""
    if hasattr(_worker, "device") or (isinstance(items, list) and len(items) == 1):
        yield from map(function, items)
        return
    workers = workers or worker_count()
    devices, cancelled = collections.deque(local_devices() * workers), threading.Event()

    def claim_device() -> None:
        _worker.device, _worker.cancelled = devices.popleft(), cancelled

    pool = concurrent.futures.ThreadPoolExecutor(workers, initializer=claim_device)
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lookahead * workers:  # bounds the memory held by finished results
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def in_chunks(
    work: Callable[..., Sequence[np.ndarray]],
    arrays: Sequence[np.ndarray],
    layout: Layout,
    label: str | None = None,
) -> list[np.ndarray]:
    """Share the arrays' rows among the workers, and join the results. Working memory is bounded."""
    count, workers = len(arrays[0]), worker_count()
    chunks = workers * -(-count // (workers * layout.chunk))
    size = layout.lanes * -(-count // (chunks * layout.lanes))
    parts = [slice(first, first + size) for first in range(0, count, size)]
    joined: list[np.ndarray] = []
    with progress_bar(label if len(parts) > 1 else None, count) as advance:
        results = in_parallel(lambda part: work(*(array[part] for array in arrays)), parts)
        for found, part in zip(results, parts, strict=True):
            joined = joined or [np.empty((count, *a.shape[1:]), a.dtype) for a in found]
            for whole, piece in zip(joined, found, strict=True):
                whole[part] = piece
            advance(len(found[0]))
    return joined
