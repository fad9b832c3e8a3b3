"""One rank of a fit that we launched: join the group, train, and say how it ended."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import cloudpickle

from gbdist.distributed import Communicator, DistributedError, init_process_group_async
from gbdist.distributed.network import LOOPBACK, make_token
from gbdist.distributed.stores import Store
from gbdist.distributed.timeouts import SLICE, Timeout
from gbdist.engines.failures import Failure, Outcome
from gbdist.engines.relay import Notice, relaying_warnings
from gbdist.model.model import Model
from gbdist.training.checkpoint.checkpointer import Entry, Keeper
from gbdist.training.checkpoint.file import Checkpoint
from gbdist.training.progress import Observer, Progress
from gbdist.training.worker import Job, Prepared, Shard, fit_rank


@dataclass(frozen=True)
class Plan:
    """What all ranks of a fit are told alike."""

    job: Job
    timeout: Timeout
    checkpoint_dir: str | None
    checkpoint_every: int
    max_restarts: int

    def pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise TypeError(
                f"The fit can't be sent to other processes: {error}. Each worker gets a copy of "
                "callbacks, objective and eval_metric, so they must not hold locks, open files or "
                "connections. Open those inside the function, or use launcher='threads'."
            ) from error


@dataclass(frozen=True)
class Seat:
    """One rank's place in one attempt."""

    rank: int
    world_size: int
    device: int | None
    n_threads: int
    kept: Checkpoint | None = None  # For rank 0, the rounds of the attempts before.


def local_network() -> dict[str, Any]:
    """Options for ranks on one machine: loopback, whatever the cluster's variables say."""
    return {"token": make_token(), "bind_address": LOOPBACK, "advertise_address": LOOPBACK}


def train(
    plan: Plan,
    seat: Seat,
    shard: Shard,
    comm: Communicator | None,
    report: Callable[[Entry], None] | None = None,
    observers: Sequence[Observer] = (),
) -> Model:
    keeper = Keeper(plan.job, plan.checkpoint_dir, plan.checkpoint_every, seat.kept, report)

    def resume(prepared: Prepared) -> tuple[Progress | None, Sequence[Observer]]:
        start, keeping = keeper.resume(prepared)
        return start, [*keeping, *observers]

    model = fit_rank(
        plan.job, shard, comm, seat.device, seat.n_threads, resume=resume, timeout=plan.timeout
    )
    keeper.finish(model)
    return model


class Rank:
    """`run` blocks a thread that has no event loop, and any other thread may `stop` it."""

    def __init__(
        self,
        plan: Plan,
        seat: Seat,
        warn: Callable[[Notice], None],
        keep: Callable[[Entry], None] | None = None,
    ) -> None:
        """`warn` takes the rank's warnings, and `keep` its rounds if a restart could use them."""
        self._plan = plan
        self._seat = seat
        self._warn = warn
        self._keep = keep if plan.max_restarts else None
        self._lock = threading.Lock()
        self._comm: Communicator | None = None
        self._stopped: str | None = None

    def run(self, shard: Shard, store: Store, *, needs_sync: bool, **network: Any) -> Outcome:
        """Rank 0's model, None on the other ranks, or a failure. Never raises."""
        plan, seat = self._plan, self._seat
        try:
            with relaying_warnings(self._warn):
                if seat.world_size > 1:
                    asyncio.run(self._join(store, needs_sync, network))
                with self._comm or nullcontext():
                    self._check_stop()
                    model = train(plan, seat, shard, self._comm, self._keep, [self._check_stop])
        except BaseException as error:
            return Failure.here(seat.rank, error)
        return model if seat.rank == 0 else None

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
        seat = self._seat
        on_gpu = {} if seat.device is None else {"device": seat.device, "needs_sync": needs_sync}
        joining = asyncio.ensure_future(
            init_process_group_async(
                "nccl" if on_gpu else "tcp",
                rank=seat.rank,
                world_size=seat.world_size,
                store=store,
                timeout=self._plan.timeout,
                **on_gpu | network,
            )
        )
        while not (await asyncio.wait([joining], timeout=SLICE))[0]:
            self._check_stop()  # asyncio.run cancels what we leave, and waits for it.
        with self._lock:
            self._comm = joining.result()
