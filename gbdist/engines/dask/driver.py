"""A fit on Dask, as the client runs it: find the partitions, stage them, train, and try again.

It is one coroutine, which a blocking client runs on its own event loop.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from distributed import Client, futures_of
from distributed.comm import CommClosedError

from gbdist.data.shard import Part, Shard
from gbdist.distributed import DistributedError
from gbdist.distributed.network import make_token
from gbdist.engines.dask import partitions
from gbdist.engines.dask.cluster import POLL, Cluster
from gbdist.engines.dask.partitions import FIELDS, Key, Layout, Piece
from gbdist.engines.dask.seating import seat_workers
from gbdist.engines.dask.worker import Offer, Report, Staging
from gbdist.engines.failures import Outcomes, Restarts, WorkerLost
from gbdist.engines.lazy import is_lazy
from gbdist.engines.rank import pickle_fit
from gbdist.engines.relay import Repeater
from gbdist.model.model import Model
from gbdist.training.checkpoint.journal import Journal
from gbdist.training.parameter_checks import named_gpus
from gbdist.training.params import RunConfig, TrainParams

# Seconds between copies of the newest rounds to the client. They matter only if every worker is
# lost at once, as a survivor hands in all of its rounds.
_COPY_INTERVAL = 1.0


def fit(params: TrainParams, config: RunConfig, shard: Shard) -> Model | Awaitable[Model]:
    try:
        client = Client.current()
    except ValueError:
        raise ValueError(
            "Training on Dask collections needs a dask.distributed client. Make one first, as "
            "with Client(), or compute the collections and pass the results."
        ) from None
    pickle_fit(params, config)  # Refuses what can't be sent, before any work is done.
    return client.sync(_Driver(client, params, config, shard).run)


class _Driver:
    def __init__(
        self, client: Client, params: TrainParams, config: RunConfig, shard: Shard
    ) -> None:
        self._client = client
        self._params = params
        self._config = config
        self._datasets = [_fields(part) for (part,) in (shard.train, *shard.evals)]
        self._cluster = Cluster(client, config.timeout, may_restart=config.max_restarts > 0)
        self._journal = Journal()
        self._repeat = Repeater()
        self._tasks: list[Any] = []  # The futures of the present attempt's own tasks.
        self._name = ""

    async def run(self) -> Model:
        restarts = Restarts(self._config.max_restarts)
        while True:
            self._name, self._cluster.ranks = uuid.uuid4().hex, []
            try:
                return await self._train(await self._stage())
            except WorkerLost as lost:
                restarts.spend(lost, self._journal.n_rounds)
            except (CancelledError, CommClosedError) as error:
                raise DistributedError(
                    "Dask gave up the fit's tasks. The client has closed or lost its scheduler, or "
                    f"scattered data has died with its worker: {error}"
                ) from error
            finally:
                while self._tasks:
                    self._tasks.pop().release()  # Which ends the workers' sessions.

    async def _stage(self) -> list[Offer]:
        """Hand each worker its partitions. Dask then forgets those that only we asked for."""
        cluster = self._cluster
        # Off the loop: optimizing a frame can itself compute something, and wait for it.
        layout, futures = await cluster.watching(
            asyncio.to_thread(_compute, self._client, self._datasets)
        )
        holders = await cluster.watching(self._locate(futures))
        pieces = partitions.cut_pieces(layout, await self._count_rows(futures, holders))
        gpus = named_gpus(self._config.device)
        shares = partitions.assign(pieces, holders, len(gpus) if gpus else self._config.n_workers)
        # With no rows at all, one rank says so in the usual words.
        shares = shares or {next(iter(holders.values()))[0]: []}
        cluster.ranks, token = list(shares), make_token()
        staged = [self._stage_rank(*each, futures, token) for each in enumerate(shares.values())]
        return await cluster.watching(cluster.results(staged), cluster.ranks)

    async def _locate(self, futures: dict[Key, Any]) -> dict[Key, Sequence[str]]:
        """Wait until every partition is in memory, and say where. Raises a partition's error."""
        while True:
            await self._cluster.settled(list(futures.values()))
            holders = await self._cluster.ask("who_has", keys=list(futures))
            if all(holders.get(key) for key in futures):
                return holders
            await asyncio.sleep(POLL)  # A worker has just died, and Dask is making up for it.

    async def _count_rows(
        self, futures: dict[Key, Any], holders: dict[Key, Sequence[str]]
    ) -> dict[Key, int]:
        held: dict[str, list[Key]] = {}
        for key in futures:
            held.setdefault(holders[key][0], []).append(key)
        counting = [
            self._submit(address, "count_rows", index, (), *(futures[key] for key in keys))
            for index, (address, keys) in enumerate(held.items())
        ]
        counts = await self._cluster.watching(self._cluster.results(counting), held)
        return dict(zip(flatten(list(held.values())), flatten(counts), strict=True))

    def _stage_rank(self, rank: int, pieces: list[Piece], futures: dict, token: str) -> Any:
        wants_gpus = self._config.device != "cpu"
        key = self._key("stage", rank)
        staging = Staging(key, pieces, len(self._datasets), token, rank == 0, wants_gpus)
        inputs = (futures[key] for key in partitions.keys_of(pieces))
        return self._submit(self._cluster.ranks[rank], "stage", rank, (staging,), *inputs)

    async def _train(self, offers: list[Offer]) -> Model:
        cluster, running = self._cluster, {}
        for context in seat_workers(offers, self._config):
            context = replace(
                context, restart_from=None if context.rank else self._journal.checkpoint()
            )
            arguments = (
                self._key("stage", context.rank),
                self._params,
                self._config,
                context,
                offers[0].store,
            )
            future = self._submit(cluster.ranks[context.rank], "train", context.rank, arguments)
            running[context.rank] = asyncio.ensure_future(cluster.result(future))
        copying = asyncio.ensure_future(self._copy_rounds())
        try:
            return await self._collect(running)
        finally:
            for task in (copying, *running.values()):
                task.cancel()

    async def _collect(self, running: dict[int, asyncio.Task[Report]]) -> Model:
        cluster, outcomes = self._cluster, Outcomes(len(running))
        while not outcomes.are_decided():
            waiting = {running[rank]: rank for rank in outcomes.pending}
            done, _ = await asyncio.wait(waiting, timeout=POLL, return_when="FIRST_COMPLETED")
            for task in done:
                report = task.result()
                for entry in report.entries:
                    self._journal.add(entry)
                for notice in report.notices:
                    self._repeat(notice)
                outcomes.add(waiting[task], report.outcome)
            try:
                if not done:
                    await cluster.check([cluster.ranks[rank] for rank in outcomes.pending])
            except WorkerLost as lost:
                # Survivors are about to hand in their rounds, which may be more than we have.
                outcomes.lose(lost.error, at_once=not self._config.max_restarts)
        try:
            return outcomes.model()
        except WorkerLost as lost:
            await cluster.evict_if_silent(outcomes.pending.intersection(lost.error.ranks))
            raise

    async def _copy_rounds(self) -> None:
        while self._config.max_restarts:
            await asyncio.sleep(_COPY_INTERVAL)
            arguments = self._key("stage", 0), self._journal.n_rounds
            key = self._key("rounds_since", time.monotonic_ns())
            future = self._cluster.submit(self._cluster.ranks[0], key, "rounds_since", arguments)
            try:
                for entry in await self._cluster.result(future):
                    self._journal.add(entry)
            finally:
                future.release()

    def _key(self, task: str, number: int) -> str:
        return f"gbdist-{task}-{self._name}{number}"

    def _submit(self, address: str, task: str, number: int, arguments: tuple, *inputs: Any) -> Any:
        future = self._cluster.submit(address, self._key(task, number), task, arguments, *inputs)
        self._tasks.append(future)
        return future


def _fields(part: Part) -> dict[str, Any]:
    fields = {field: value for field in FIELDS if (value := getattr(part, field)) is not None}
    for field, value in fields.items():
        if np.isscalar(value) or getattr(value, "shape", None) == ():
            raise ValueError(f"On Dask, {FIELDS[field]} needs a value for each row; got {value!r}.")
    return fields


def _compute(client: Client, datasets: list[dict[str, Any]]) -> tuple[Layout, dict[Key, Any]]:
    """Start computing every field, and return the keys and the futures of their partitions.

    Collections of a kind go together, so that X and y share the work that they have in common. Two
    runs of one shuffle need not even give the same order.
    """
    kinds: dict[tuple[bool, bool], dict[int, Any]] = {}
    for value in (value for dataset in datasets for value in dataset.values()):
        kind = is_lazy(value), isinstance(value, da.Array)
        kinds.setdefault(kind, {})[id(value)] = _as_collection(value)
    keys, futures = {}, {}
    for collections in kinds.values():
        persisted = client.persist(list(collections.values()))
        for identity, collection in zip(collections, persisted, strict=True):
            own = {future.key: future for future in futures_of(collection)}
            keys[identity] = sorted(own)  # A key is a name and the partition's index.
            futures.update(own)
    return [{field: keys[id(value)] for field, value in each.items()} for each in datasets], futures


def _as_collection(value: Any) -> Any:
    if is_lazy(value):
        return partitions.in_whole_rows(value)
    # In the graph and not scattered, so that Dask can make up for its loss.
    return dask.delayed(value if hasattr(value, "shape") else np.asarray(value), traverse=False)
