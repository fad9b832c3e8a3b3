"""A fit on Dask, as the client runs it: find the partitions, hand them to ranks, and train.

The supervisor calls in from another thread, and the work runs on the event loop of the client.
"""

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from dask.core import flatten
from distributed import Client
from distributed.comm import CommClosedError

from gbdist._alerts import WarningRecord
from gbdist.data.shard import Shard
from gbdist.distributed import DistributedError
from gbdist.distributed.network import make_token
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.dask import partitions
from gbdist.engines.dask.cluster import POLL, Cluster, new_key
from gbdist.engines.dask.partitions import Key
from gbdist.engines.dask.placement import assign_workers
from gbdist.engines.dask.tasks import SessionSpec, WorkerResources
from gbdist.engines.protocol import Send
from gbdist.engines.worker import pickle_fit
from gbdist.gpu import features
from gbdist.training.checkpoint.file import Checkpoint
from gbdist.training.parameter_checks import named_gpus
from gbdist.training.params import RunConfig, TrainParams

T = TypeVar("T")

# Seconds between copies of the newest rounds to the client. They matter only if every worker is
# lost at once, as a survivor hands in all of its rounds.
_COPY_INTERVAL = 1.0

_NOT_ENCRYPTED = WarningRecord(
    "This Dask cluster uses TLS, but gbdist's own traffic between its workers is not encrypted. It "
    "includes a sample of the rows. Train on a trusted network, or with n_workers=1."
)


class DaskEngine:
    def __init__(self, params: TrainParams, config: RunConfig, shard: Shard) -> None:
        try:
            self._client = Client.current()
        except ValueError:
            raise ValueError(
                "Training on Dask collections needs a dask.distributed client. Make one first, as "
                "with Client(), or compute the collections and pass the results."
            ) from None
        pickle_fit(params, config)  # Refuses what can't be sent, before any work is done.
        self._params = params
        self._config = config
        self._datasets = [partitions.fields_of(part) for (part,) in (shard.train, *shard.evals)]
        self._disabled_features = features.disabled()
        self._loop = self._client.loop.asyncio_loop
        self._cluster = Cluster(self._client, config.timeout, may_restart=config.max_restarts > 0)
        self._futures: list[Any] = []  # Dask's, for the present attempt's tasks.
        self._relays: list[asyncio.Task[None]] = []  # They pass the ranks' messages on.
        self._checked_at = 0.0
        self._is_cancelled = False

    def call_or_await(self, fit: Callable[[], T]) -> T | Awaitable[T]:
        """Call `fit`, which blocks. For an asynchronous client, await it on another thread."""
        if not self._client.asynchronous:
            return fit()
        outcome: Future[T] = Future()
        context = contextvars.copy_context()

        def run() -> None:
            try:
                outcome.set_result(context.run(fit))
            except BaseException as error:
                outcome.set_exception(error)

        async def result() -> T:
            outcome.set_running_or_notify_cancel()
            threading.Thread(target=run, name="gbdist-supervisor", daemon=True).start()
            try:
                return await asyncio.wrap_future(outcome)
            finally:
                self._is_cancelled = True

        return result()

    def start(self, restart_from: Checkpoint | None, send: Send) -> int:
        self._cluster.ranks = []
        self._call(self._start(restart_from, send))
        return len(self._cluster.ranks)

    def check(self, ranks: Collection[int]) -> None:
        if time.monotonic() > self._checked_at + POLL:
            self._checked_at = time.monotonic()
            self._call(self._check([self._cluster.ranks[rank] for rank in ranks]))

    def stop(self, error: BaseException | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._release)
        if isinstance(error, DistributedError) and error.ranks:
            with suppress(DistributedError):
                self._call(self._cluster.evict_if_silent(error.ranks))

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the client's loop. Ctrl-C, or cancelling the awaited fit, cancels it."""
        future: Future[T] = Future()
        try:
            if self._loop.is_closed():
                work.close()
            else:
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
            while not (self._is_cancelled or self._loop.is_closed()):
                if wait([future], SLICE).done or future.cancelled():
                    return future.result()
            raise CancelledError
        except Exception as error:
            is_running = self._client.status == "running"
            if is_running and not isinstance(error, CancelledError | CommClosedError):
                raise
            raise DistributedError(
                "Dask gave up the fit's tasks. The client has closed or lost its scheduler, or "
                f"scattered data has died with its worker: {error}"
            ) from error
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                future.cancel()

    async def _start(self, restart_from: Checkpoint | None, send: Send) -> None:
        cluster = self._cluster
        sessions, resources = await self._open_sessions()
        if len(sessions) > 1 and any(each.startswith(("tls:", "wss:")) for each in cluster.ranks):
            send(_NOT_ENCRYPTED)
        for context in assign_workers(resources, self._config):
            rank = context.rank
            context = replace(context, restart_from=None if rank else restart_from)
            arguments = sessions[rank], self._params, self._config, context, resources[0].store
            future = self._submit(cluster.ranks[rank], "train", arguments)
            self._relays.append(asyncio.create_task(self._relay_result(future, send)))
        if self._config.max_restarts:
            self._relays.append(asyncio.create_task(self._relay_rounds(sessions[0], send)))

    async def _check(self, needed: Collection[str]) -> None:
        for relay in self._relays:
            if relay.done():
                relay.result()
        await self._cluster.check(needed)

    def _release(self) -> None:
        """Releasing the tasks ends the workers' sessions."""
        for relay in self._relays:
            if not relay.cancel() and not relay.cancelled():
                relay.exception()  # Or asyncio would log it.
        for future in self._futures:
            future.release()
        self._relays, self._futures = [], []

    async def _open_sessions(self) -> tuple[list[str], list[WorkerResources]]:
        """Choose the ranks and hand each its partitions, which Dask is then free to forget."""
        cluster = self._cluster
        # Off the loop: optimizing a frame can itself compute something, and wait for it.
        layout, futures = await cluster.watching(
            asyncio.to_thread(partitions.compute, self._client, self._datasets)
        )
        holders = await cluster.watching(self._locate(futures))
        pieces = partitions.cut_pieces(layout, await self._count_rows(futures, holders))
        gpus = named_gpus(self._config.device)
        shares = partitions.assign(pieces, holders, len(gpus) if gpus else self._config.n_workers)
        # With no rows at all, one rank says so in the usual words.
        shares = shares or {next(iter(holders.values()))[0]: []}
        cluster.ranks, token, opening = list(shares), make_token(), []
        for rank, (address, own) in enumerate(shares.items()):
            spec = SessionSpec(
                key=new_key("open_session"),
                pieces=own,
                n_datasets=len(self._datasets),
                token=token,
                serves_store=rank == 0,
                wants_gpus=self._config.device != "cpu",
                disabled_features=self._disabled_features,
            )
            inputs = (futures[key] for key in partitions.keys_of(own))
            opening.append(self._submit(address, "open_session", (spec,), *inputs, key=spec.key))
        return [future.key for future in opening], await cluster.results(opening, cluster.ranks)

    async def _locate(self, futures: dict[Key, Any]) -> dict[Key, Sequence[str]]:
        """Wait until every partition is in memory, and say where. Raises a partition's error."""
        while True:
            await self._cluster.wait(futures.values())
            holders = await self._client.who_has(list(futures.values()))
            if all(holders.get(key) for key in futures):
                return holders
            await asyncio.sleep(POLL)  # A worker has just died, and Dask is computing them again.

    async def _count_rows(
        self, futures: dict[Key, Any], holders: dict[Key, Sequence[str]]
    ) -> dict[Key, int]:
        held: dict[str, list[Key]] = {}
        for key in futures:
            held.setdefault(holders[key][0], []).append(key)
        counting = [
            self._submit(address, "count_rows", (), *(futures[key] for key in keys))
            for address, keys in held.items()
        ]
        counts = await self._cluster.results(counting, held)
        return dict(zip(flatten(list(held.values())), flatten(counts), strict=True))

    async def _relay_result(self, future: Any, send: Send) -> None:
        for message in await self._cluster.result(future):
            send(message)

    async def _relay_rounds(self, session: str, send: Send) -> None:
        cluster, count = self._cluster, 0
        while True:
            await asyncio.sleep(_COPY_INTERVAL)
            future = cluster.submit(cluster.ranks[0], "messages_since", (session, count))
            try:
                for message in await cluster.result(future):
                    send(message)
                    count += 1
            finally:
                future.release()

    def _submit(self, *arguments: Any, **keywords: Any) -> Any:
        self._futures.append(self._cluster.submit(*arguments, **keywords))
        return self._futures[-1]
