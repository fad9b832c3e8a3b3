"""Runs tasks on chosen Dask workers, and never waits for one that is gone or frozen.

Dask would keep such a task until the worker came back.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import cloudpickle

from gbdist.distributed import DistributedError, DistributedTimeoutError
from gbdist.distributed.timeouts import Timeout, resolve_timeout
from gbdist.engines.failures import WorkerLost, silence_limit

T = TypeVar("T")

POLL = 0.25
# Workers report to the scheduler every 0.5 to 5 s, depending on their number.
_SHORTEST_SILENCE = 6.0
_EVICTION_SECONDS = 10.0


class Cluster:
    """One fit's view of the workers. Its methods run on the client's event loop."""

    def __init__(self, client: Any, timeout: Timeout, may_restart: bool) -> None:
        self.client = client
        self.ranks: list[str] = []  # The workers of the present attempt, once they are chosen.
        self.workers: dict[str, Any] = {}
        self._may_restart = may_restart
        self._timeout = resolve_timeout("tcp", timeout).total_seconds()
        self._patience = silence_limit(timeout)
        self._silence: dict[str, float] = {}
        self._looked_at = self._populated_at = time.monotonic()

    def submit(self, address: str, key: str, task: str, arguments: tuple, *futures: Any) -> Any:
        """Run a function of `dask.worker` there. Read its future with `result`."""
        payload = cloudpickle.dumps(arguments)
        where = {"workers": [address], "allow_other_workers": False}
        return self.client.submit(
            _runner(), task, payload, *futures, key=key, priority=100, **where
        )

    async def result(self, future: Any) -> Any:
        """What a task returned or raised. It is safe to cancel, which `await future` is not.

        A client fetches results in batches, through a task that all of its callers share.
        Cancelling one caller cancels the batch, and if that had not started, every later one too.
        """
        while True:
            await self.settled([future])
            reply = await self.ask("gather", keys=[future.key])
            if reply["status"] == "OK":
                return cloudpickle.loads(reply["data"][future.key])
            await asyncio.sleep(POLL)  # Its worker has just gone, which `check` will report.

    @staticmethod
    async def settled(futures: Sequence[Any]) -> None:
        """Wait for tasks without fetching their results, and raise the first one's error."""
        for future in futures:
            await future.exception()
            if future.status in ("error", "cancelled"):
                await future

    async def ask(self, request: str, within: float | None = None, **arguments: Any) -> Any:
        """The scheduler's answer. With no limit in seconds, `check` must run meanwhile.

        That suits a request that waits on a worker, since `check` can tell whose fault it is.
        """
        try:
            async with asyncio.timeout(within):
                return await getattr(self.client.scheduler, request)(**arguments)
        # A closing client's pool raises RuntimeError, and a closed one's scheduler is None.
        except (OSError, RuntimeError, AttributeError) as error:
            raise DistributedError(f"Lost the Dask scheduler: {error!r}.") from error

    async def results(self, futures: Sequence[Any]) -> list[Any]:
        return await asyncio.gather(*map(self.result, futures))

    async def watching(self, work: Awaitable[T], needed: Collection[str] = ()) -> T:
        """Await `work`, unless one of the `needed` workers is lost first."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL))[0]:
                await self.check(needed)
            return task.result()
        finally:
            task.cancel()

    async def check(self, needed: Collection[str]) -> None:
        """Raise `WorkerLost` for a needed worker; with none named, for any that is frozen."""
        await self.look()
        for address in needed:
            if address not in self.workers:
                raise self._loss(address, "has died or left the cluster")
        limit = max(self._patience, _SHORTEST_SILENCE)
        for address in needed or self.workers:
            if self._silence[address] > limit:
                loss = self._loss(address, f"is frozen: it has not reported for {limit:g} s")
                # Unless it is ours, it may only be busy with the user's other work.
                if address in self.ranks or self._may_restart:
                    await self._evict(address)
                else:
                    loss.error.add_note(f"To replace it: client.restart_workers([{address!r}])")
                raise loss
        if time.monotonic() - self._populated_at > self._timeout:
            raise DistributedTimeoutError(
                f"Timed out after {self._timeout:g} s waiting for a Dask worker to join."
            )

    async def look(self) -> None:
        workers = (await self.ask("identity", within=self._timeout))["workers"]
        now = time.monotonic()
        waited = min(now - self._looked_at, 4 * POLL)  # Not counting a stall of our own.
        self._silence = {
            address: self._silence[address] + waited
            if address in self.workers and self.workers[address]["last_seen"] == facts["last_seen"]
            else 0
            for address, facts in workers.items()
        }
        self.workers, self._looked_at = workers, now
        if workers:
            self._populated_at = now

    async def evict_if_silent(self, ranks: Collection[int]) -> None:
        """Remove those of the ranks that their peers blame whom the scheduler misses too."""
        for address in (self.ranks[rank] for rank in ranks):
            if self._silence.get(address, 0) > self._patience:
                await self._evict(address)

    async def _evict(self, address: str) -> None:
        """Do now what Dask would after its worker-ttl, so that the partitions are computed anew."""
        with suppress(DistributedError):
            await self.ask(
                "restart_workers",
                within=_EVICTION_SECONDS + self._timeout,
                workers=[address],
                timeout=_EVICTION_SECONDS,
                wait_for_workers=False,
                on_error="return",
                stimulus_id=f"gbdist-frozen-{uuid.uuid4().hex}",
            )

    def _loss(self, address: str, why: str) -> WorkerLost:
        if address not in self.ranks:
            return WorkerLost(DistributedError(f"The Dask worker {address} {why}."))
        rank = self.ranks.index(address)
        return WorkerLost(DistributedError(f"rank {rank} (Dask worker {address}) {why}.", [rank]))


def _runner() -> Callable[..., bytes]:
    """A task that imports gbdist only when it runs.

    Dask unpickles tasks on the event loops of the scheduler and the worker, which the import would
    stall. A nested function is pickled by value, and all else of ours travels as bytes.
    """

    def gbdist_task(name: str, payload: bytes, *partitions: Any) -> bytes:
        import cloudpickle

        from gbdist.engines.dask import worker

        return cloudpickle.dumps(getattr(worker, name)(*cloudpickle.loads(payload), *partitions))

    return gbdist_task
