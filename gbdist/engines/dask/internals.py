"""Every use of an interface that Dask does not document, each with the reason for it.

If a release of Dask changes one, the fit fails with an error that says so.
tests/engines/dask/test_internals.py checks each against the installed release.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import distributed

from gbdist.distributed import DistributedError


async def last_heartbeats(client: Any) -> dict[str, float]:
    """When each worker last reported. `Client.scheduler_info` gives a coroutine only a cache."""
    with _relying_on("the scheduler's identity request"):
        reply = await _request(client, "identity")
        workers = reply["workers"]
        if len(workers) < reply.get("n_workers", 0):
            raise KeyError("some workers are left out")
        return {address: float(facts["last_seen"]) for address, facts in workers.items()}


async def fetch(client: Any, key: str) -> bytes | None:
    """A finished task's result, or None if its worker has just gone. It is safe to cancel.

    `Client.gather` is not. It fetches in batches, through a task that all of its callers share.
    Cancelling one caller cancels the batch, and if that had not started, every later one too.
    """
    with _relying_on("the scheduler's gather request"):
        reply = await _request(client, "gather", keys=[key])
        return None if reply["status"] == "error" else bytes(reply["data"][key])


async def evict(client: Any, address: str, seconds: float) -> None:
    """Restart a worker, or remove it if it has no nanny, which `Client.restart_workers` refuses."""
    with _relying_on("the scheduler's restart_workers request"):
        reply = await _request(
            client,
            "restart_workers",
            workers=[address],
            timeout=seconds,
            wait_for_workers=False,
            on_error="return",
            stimulus_id=f"gbdist-frozen-{uuid.uuid4().hex}",
        )
        dict(reply)  # A request that the scheduler does not know gets None.


def knows_task(worker: Any, key: str) -> bool:
    """Whether a task is running or its result is wanted. `Worker.data` shows only the second."""
    with _relying_on("Worker.state.tasks"):
        return key in worker.state.tasks


def check_running_task(worker: Any, key: str) -> None:
    """Call this from the task `key`, since a wrong `knows_task` would stop every fit."""
    with _relying_on("Worker.state.tasks"):
        worker.state.tasks[key]


def thread_count(worker: Any) -> int:
    """`Worker.nthreads` is deprecated in favour of this."""
    with _relying_on("Worker.state.nthreads"):
        return int(worker.state.nthreads)


async def _request(client: Any, name: str, **arguments: Any) -> Any:
    if client.scheduler is None:
        raise DistributedError("Lost the Dask scheduler: the client has closed.")
    try:
        return await getattr(client.scheduler, name)(**arguments)
    except (OSError, RuntimeError) as error:  # A closing client's pool raises RuntimeError.
        raise DistributedError(f"Lost the Dask scheduler: {error!r}.") from error


@contextmanager
def _relying_on(interface: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"gbdist relies on {interface}, which has changed in distributed "
            f"{distributed.__version__} ({error!r}). Upgrade gbdist, or install an older dask and "
            "distributed on the client, the scheduler and the workers."
        ) from error
