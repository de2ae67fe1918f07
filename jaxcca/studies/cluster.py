"""Tasks on a Dask cluster. Workers need no shared disk: data goes out and parts come back."""

import importlib.metadata
import itertools
from collections.abc import Iterable, Iterator
from types import ModuleType

from ..core.checks import InputError
from ..engine.dispatch import become_worker
from .study import Study
from .tasks import Part, Piece, compute, environment

Finished = tuple[int, Part, dict[str, str]]


def compute_remotely(
    address: str, study: Study, modules: list[ModuleType], tasks: Iterable[tuple[int, list[Piece]]]
) -> Iterator[Finished]:
    try:
        import cloudpickle
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: install jaxcca with its [dask] extra") from None
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        # A task, unlike scattered data, is run again if the worker that holds it dies.
        shared = client.submit(_unpack, cloudpickle.dumps(study))
        version, waiting = importlib.metadata.version("jaxcca"), iter(tasks)
        pending = distributed.as_completed(loop=client.loop)

        def top_up() -> None:
            room = 4 * max(1, sum(client.nthreads().values())) - pending.count()
            for task, pieces in itertools.islice(waiting, max(room, 0)):
                pending.add(client.submit(_compute, shared, task, pieces, version, pure=False))

        top_up()
        for future in pending:
            try:
                yield future.result()
            except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
                raise OSError(f"the Dask cluster lost a task: {error}") from None
            top_up()


def _unpack(payload: bytes) -> list[Study]:
    import cloudpickle

    return [cloudpickle.loads(payload)]


def _compute(shared: list[Study], task: int, pieces: list[Piece], version: str) -> Finished:
    become_worker()
    used = environment()
    if used["jaxcca"] != version:
        raise InputError(f"a worker has jaxcca {used['jaxcca']}, and this machine has {version}")
    return task, compute(shared[0], pieces), used
