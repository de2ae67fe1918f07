"""Share work among the cores or devices."""

import collections
import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ..core.progress import progress_bar
from .blocks import Layout, layout_on

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


def current_device() -> jax.Device:
    return getattr(_worker, "device", None) or local_devices()[0]


def local_devices() -> list[jax.Device]:
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def layout_for(size: int) -> Layout:
    return layout_on(current_device().platform, size)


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
    work: Callable[..., PyTree],
    arrays: Sequence[np.ndarray],
    layout: Layout,
    label: str | None = None,
) -> PyTree:
    """Share the arrays' rows among the workers, and join the results. Working memory is bounded."""
    count, workers = len(arrays[0]), worker_count()
    chunks = workers * -(-count // (workers * layout.chunk))
    size = layout.lanes * -(-count // (chunks * layout.lanes))
    parts = [slice(first, first + size) for first in range(0, count, size)]
    joined: list[np.ndarray] = []
    with progress_bar(label if len(parts) > 1 else None, count) as advance:
        results = in_parallel(lambda part: work(*(array[part] for array in arrays)), parts)
        for result, part in zip(results, parts, strict=True):
            found, structure = jax.tree.flatten(result)
            joined = joined or [np.empty((count, *a.shape[1:]), a.dtype) for a in found]
            for whole, piece in zip(joined, found, strict=True):
                whole[part] = piece
            advance(len(found[0]))
    return jax.tree.unflatten(structure, joined)
