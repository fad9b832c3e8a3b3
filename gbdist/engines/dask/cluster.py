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
from gbdist.engines.dask import internals
from gbdist.engines.failures import WorkerLost, freeze_timeout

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
        self._may_restart = may_restart
        self._timeout = resolve_timeout("tcp", timeout).total_seconds()
        self._freeze_timeout = freeze_timeout(timeout)
        self._heartbeats: dict[str, float] = {}
        self._silence: dict[str, float] = {}  # The seconds since each worker's last heartbeat.
        self._refreshed_at = self._had_workers_at = time.monotonic()

    def submit(self, address: str, task: str, arguments: tuple, *inputs: Any, key: str = "") -> Any:
        """Run a function of `dask.tasks` on one worker. Read its future with `result`."""
        payload, key = cloudpickle.dumps(arguments), key or new_key(task)
        where = {"workers": [address], "allow_other_workers": False}
        return self.client.submit(_runner(), task, payload, *inputs, key=key, priority=100, **where)

    async def result(self, future: Any) -> Any:
        """What a task returned or raised. It is safe to cancel, which `await future` is not."""
        while True:
            await self.wait([future])
            if (payload := await internals.fetch(self.client, future.key)) is not None:
                return cloudpickle.loads(payload)
            await asyncio.sleep(POLL)  # Its worker has just gone, which `check` will report.

    async def results(self, futures: Sequence[Any], needed: Collection[str]) -> list[Any]:
        async def gather() -> list[Any]:
            return await asyncio.gather(*map(self.result, futures))

        return await self.watching(gather(), needed)

    @staticmethod
    async def wait(futures: Collection[Any]) -> None:
        """Wait for tasks without fetching their results, and raise the first one's error."""
        for future in futures:
            await future.exception()
            if future.status in ("error", "cancelled"):
                await future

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
        await self._refresh()
        for address in needed:
            if address not in self._heartbeats:
                raise self._loss(address, "has died or left the cluster")
        limit = max(self._freeze_timeout, _SHORTEST_SILENCE)
        for address in needed or self._heartbeats:
            if self._silence[address] > limit:
                loss = self._loss(address, f"is frozen: it has not reported for {limit:g} s")
                # A worker that is no rank of ours may only be busy with the user's other work.
                if address in self.ranks or self._may_restart:
                    await self._evict(address)
                else:
                    loss.error.add_note(f"To replace it: client.restart_workers([{address!r}])")
                raise loss
        if time.monotonic() - self._had_workers_at > self._timeout:
            raise DistributedTimeoutError(
                f"Timed out after {self._timeout:g} s waiting for a Dask worker to join."
            )

    async def evict_if_silent(self, blamed: Collection[int]) -> None:
        """Remove the ranks that their peers blame, if the scheduler has not heard from them."""
        for rank, address in enumerate(self.ranks):
            if rank in blamed and self._silence.get(address, 0) > self._freeze_timeout:
                await self._evict(address)

    async def _refresh(self) -> None:
        try:
            heartbeats = await asyncio.wait_for(
                internals.last_heartbeats(self.client), self._timeout
            )
        except TimeoutError:
            raise DistributedError(
                f"Lost the Dask scheduler: it has not answered for {self._timeout:g} s."
            ) from None
        now = time.monotonic()
        waited = min(now - self._refreshed_at, 4 * POLL)  # Not counting a stall of our own.
        self._silence = {
            address: self._silence[address] + waited if self._heartbeats.get(address) == at else 0
            for address, at in heartbeats.items()
        }
        self._heartbeats, self._refreshed_at = heartbeats, now
        if heartbeats:
            self._had_workers_at = now

    async def _evict(self, address: str) -> None:
        """Do now what Dask would after its worker-ttl, so that the partitions are computed anew."""
        with suppress(DistributedError, TimeoutError):
            async with asyncio.timeout(_EVICTION_SECONDS + self._timeout):
                await internals.evict(self.client, address, _EVICTION_SECONDS)
        self._silence[address] = 0

    def _loss(self, address: str, why: str) -> WorkerLost:
        if address not in self.ranks:
            return WorkerLost(DistributedError(f"The Dask worker {address} {why}."))
        rank = self.ranks.index(address)
        return WorkerLost(DistributedError(f"rank {rank} (Dask worker {address}) {why}.", [rank]))


def new_key(task: str) -> str:
    return f"gbdist-{task}-{uuid.uuid4().hex}"


def _runner() -> Callable[..., bytes]:
    """A task that imports gbdist only when it runs.

    Dask unpickles tasks on the event loops of the scheduler and the worker, which the import would
    stall. A nested function is pickled by value, and all else of ours travels as bytes.
    """

    def gbdist_task(name: str, payload: bytes, *partitions: Any) -> bytes:
        import cloudpickle

        from gbdist.engines.dask import tasks

        return cloudpickle.dumps(getattr(tasks, name)(*cloudpickle.loads(payload), *partitions))

    return gbdist_task
