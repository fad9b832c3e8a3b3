"""One rank of a fit that we launched: join the group, train, and say how it ended."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import cloudpickle

from gbdist.data.shard import Shard
from gbdist.distributed import Communicator, DistributedError, init_process_group_async
from gbdist.distributed.network import LOOPBACK, make_token
from gbdist.distributed.stores import Store
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.failures import Failure, Outcome
from gbdist.engines.relay import Notice, relaying_warnings
from gbdist.training.checkpoint.journal import JournalEntry
from gbdist.training.context import WorkerContext
from gbdist.training.group import Group
from gbdist.training.params import RunConfig, TrainParams
from gbdist.training.worker import train_worker


def pickle_fit(params: TrainParams, config: RunConfig) -> bytes:
    try:
        return cloudpickle.dumps((params, config))
    except Exception as error:
        raise TypeError(
            f"The fit can't be sent to other processes: {error}. Each worker gets a copy of "
            "callbacks, objective and eval_metric, so they must not hold locks, open files or "
            "connections. Open those inside the function, or use launcher='threads'."
        ) from error


def local_network() -> dict[str, Any]:
    """Options for ranks on one machine: loopback, whatever the cluster's variables say."""
    return {"token": make_token(), "bind_address": LOOPBACK, "advertise_address": LOOPBACK}


class Rank:
    """`run` blocks a thread that has no event loop, and any other thread may `stop` it."""

    def __init__(
        self,
        params: TrainParams,
        config: RunConfig,
        context: WorkerContext,
        warn: Callable[[Notice], None],
        keep: Callable[[JournalEntry], None] | None = None,
    ) -> None:
        """`warn` takes the rank's warnings, and `keep` its rounds if a restart could use them."""
        self._params = params
        self._config = config
        self._context = context
        self._warn = warn
        self._keep = keep if config.max_restarts else None
        self._lock = threading.Lock()
        self._comm: Communicator | None = None
        self._stopped: str | None = None

    def run(self, shard: Shard, store: Store, *, needs_sync: bool, **network: Any) -> Outcome:
        """Rank 0's model, None on the other ranks, or a failure. Never raises."""
        context = self._context
        try:
            with relaying_warnings(self._warn):
                if context.world_size > 1:
                    asyncio.run(self._join(store, needs_sync, network))
                with self._comm or nullcontext():
                    self._check_stop()
                    joined = replace(context, group=Group(self._comm))
                    model = train_worker(
                        self._params, self._config, joined, shard, self._keep, [self._check_stop]
                    )
        except BaseException as error:
            return Failure.here(context.rank, error)
        return model if context.rank == 0 else None

    def stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = reason
            if self._comm is not None:
                self._comm.abort(reason)

    def _check_stop(self, *_: object) -> None:
        if self._stopped is not None:
            raise DistributedError(f"The fit was stopped: {self._stopped}.")

    async def _join(self, store: Store, needs_sync: bool, network: dict[str, Any]) -> None:
        """Initialize by the awaitable form, as that is the one that can be cancelled."""
        context = self._context
        on_gpu = (
            {} if context.device is None else {"device": context.device, "needs_sync": needs_sync}
        )
        joining = asyncio.ensure_future(
            init_process_group_async(
                "nccl" if on_gpu else "tcp",
                rank=context.rank,
                world_size=context.world_size,
                store=store,
                timeout=self._config.timeout,
                **on_gpu | network,
            )
        )
        while not (await asyncio.wait([joining], timeout=SLICE))[0]:
            self._check_stop()  # asyncio.run cancels what we leave, and waits for it.
        with self._lock:
            self._comm = joining.result()
