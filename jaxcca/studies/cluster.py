"""Tasks on a Dask cluster. Workers need no shared disk: data goes out and parts come back."""

import concurrent.futures
import importlib.metadata
import itertools
import queue
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from ..core.checks import InputError
from ..engine.dispatch import become_worker
from .study import Study
from .tasks import Part, Piece, compute, environment

if TYPE_CHECKING:
    import distributed

Finished = tuple[int, Part, dict[str, str]]
Tasks = Iterable[tuple[int, list[Piece]]]

_POLL_SECONDS = 2


def compute_remotely(address: str, study: Study, tasks: Tasks) -> Generator[Finished, None, None]:
    try:
        import distributed

        from .shipping import pack
    except ImportError:
        raise InputError("--scheduler needs Dask: install jaxcca with its [dask] extra") from None
    payload = pack(study)
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            yield from _results(client, payload, iter(tasks))
        except InputError:
            raise
        except (distributed.KilledWorker, concurrent.futures.CancelledError) as error:
            raise OSError(f"the Dask cluster lost a task: {error}") from None
        except Exception as error:  # another machine may raise anything
            raise OSError(
                f"the Dask cluster failed: {type(error).__name__}: {error}. Check that the "
                "scheduler and the workers are up, with this release of jaxcca"
            ) from error


def _results(client: "distributed.Client", payload: bytes, waiting: Tasks) -> Iterator[Finished]:
    # A task, unlike scattered data, is run again if the worker that holds it dies.
    # It stays bytes, because Dask's own pickling would round JAX's arrays to float32.
    shared = client.submit(bytes, payload)
    version, idle = importlib.metadata.version("jaxcca"), False
    pending: set[distributed.Future] = set()
    done: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
    while True:
        threads = sum(client.nthreads().values())
        for task, pieces in itertools.islice(waiting, max(4 * max(1, threads) - len(pending), 0)):
            future = client.submit(_compute, shared, task, pieces, version, pure=False)
            future.add_done_callback(done.put)
            pending.add(future)
        if not pending:
            return
        # Jobs may wait in a queue for hours, so having no workers is not an error.
        if not threads and not idle:
            print(
                f"The Dask scheduler has no workers; waiting. "
                f"Start one with: dask worker {client.scheduler.address}",
                file=sys.stderr,
            )
        idle = not threads
        try:
            future = done.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        pending.remove(future)
        yield future.result()


def _compute(payload: bytes, task: int, pieces: list[Piece], version: str) -> Finished:
    from .shipping import unpack

    become_worker()
    used = environment()
    if used["jaxcca"] != version:
        raise InputError(f"a worker has jaxcca {used['jaxcca']}, and this machine has {version}")
    return task, compute(unpack(payload), pieces), used
