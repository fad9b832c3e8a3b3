"""The tasks that a fit runs on Dask's workers: `stage` once, then `train`.

Staging takes the partitions over and opens a session. The session lasts as long as the worker
knows the staging task's key. So however the client lets go of it, by ending the fit, by Ctrl-C or
by dying, the rank stops and the memory is freed.
"""

import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker, secede
from distributed.comm import get_address_host
from distributed.core import Status

from gbdist import gpu
from gbdist.data.shard import Part
from gbdist.distributed import DistributedError, MemoryStore, TCPStore
from gbdist.distributed.membership import resolve_membership
from gbdist.distributed.network import LOOPBACK, Network, split_address
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.cores import Allowance
from gbdist.engines.dask.partitions import Piece, keys_of, make_parts, take_over
from gbdist.engines.failures import Failure, Outcome
from gbdist.engines.rank import Rank
from gbdist.engines.relay import Notice, relaying_warnings
from gbdist.gpu import features
from gbdist.training.checkpoint.journal import Journal, JournalEntry
from gbdist.training.context import WorkerContext
from gbdist.training.params import RunConfig, TrainParams

# A Dask worker is shared. A second fit or the user's own tasks may bring another communicator
# into this process at any time, and then a launch behind a collective could deadlock.
NEEDS_SYNC = True

_RELEASED = "its Dask client has let go of it"


@dataclass(frozen=True)
class Staging:
    key: str  # Of the staging task.
    pieces: list[Piece]
    n_datasets: int
    token: str
    serves_store: bool
    wants_gpus: bool
    disabled_features: frozenset[str] = field(default_factory=features.disabled)  # The client's.


@dataclass(frozen=True)
class Offer:
    """What a staged worker has to train with."""

    host: str
    allowance: Allowance
    n_threads: int
    gpus: list[str]  # The PCI address of each visible one.
    no_gpu_reason: str
    store: tuple[str, int] | None


@dataclass(frozen=True)
class Report:
    outcome: Outcome
    notices: list[Notice]
    entries: list[JournalEntry]  # After a failure, the rounds of this attempt.


class _Session:
    def __init__(self, staging: Staging, datasets: list[list[Part]], worker: Any) -> None:
        self.datasets = datasets
        self.journal = Journal()
        self.rank: Rank | None = None
        self.is_over = False
        self.token = staging.token
        self.disabled_features = staging.disabled_features
        network = resolve_membership("tcp", 0, 1, MemoryStore(), None).network
        self.bind, self.advertise = _addresses(worker, network)
        self.store = _serve(self.bind, network, self.token) if staging.serves_store else None

    def end_with(self, key: str, worker: Any) -> None:
        while key in worker.state.tasks and worker.status not in (Status.closing, Status.closed):
            time.sleep(SLICE)
        _sessions.pop(key, None)
        self.is_over = True
        if self.rank is not None:
            self.rank.stop(_RELEASED)
        if self.store is not None:
            self.store.close()


_sessions: dict[str, _Session] = {}


def count_rows(*partitions: Any) -> list[int]:
    return [partition.shape[0] for partition in partitions]


def stage(staging: Staging, *partitions: Any) -> Offer:
    worker = get_worker()
    by_key = dict(zip(keys_of(staging.pieces), partitions, strict=True))
    session = _Session(staging, make_parts(staging.pieces, staging.n_datasets, by_key), worker)
    _sessions[staging.key] = session
    arguments = staging.key, worker
    threading.Thread(
        target=session.end_with, args=arguments, name="gbdist-fit", daemon=True
    ).start()
    gpus, reason = _visible_gpus() if staging.wants_gpus else ([], "")
    host = split_address(session.advertise)[0]
    store = None if session.store is None else (host, session.store.port)
    return Offer(socket.gethostname(), Allowance.here(), worker.state.nthreads, gpus, reason, store)


def train(
    key: str,
    params: TrainParams,
    config: RunConfig,
    context: WorkerContext,
    store_address: tuple[str, int],
) -> Report:
    # Waiting for peers must not hold one of the worker's threads: with two fits at once, each
    # could take the only thread of a worker that the other needs.
    secede()
    notices: list[Notice] = []
    session = _sessions.get(key)
    if session is None or session.rank is not None:  # Dask has run this task again.
        error = DistributedError(f"The Dask worker of rank {context.rank} has lost the fit's rows.")
        return Report(Failure.here(context.rank, error), [], [])
    session.rank = Rank(params, config, context, notices.append, session.journal.add)
    if session.is_over:
        session.rank.stop(_RELEASED)
    with relaying_warnings(notices.append):
        shard = take_over(session.datasets, params.categorical_features)
    with features.disabling(session.disabled_features):
        outcome = session.rank.run(
            shard,
            session.store or TCPStore(*store_address, token=session.token),
            needs_sync=NEEDS_SYNC,
            token=session.token,
            bind_address=session.bind,
            advertise_address=session.advertise,
        )
    return Report(
        outcome, notices, session.journal.since(0) if isinstance(outcome, Failure) else []
    )


def rounds_since(key: str, n_rounds: int) -> Sequence[JournalEntry]:
    session = _sessions.get(key)
    return [] if session is None else session.journal.since(n_rounds)


def _addresses(worker: Any, network: Network) -> tuple[str, str]:
    """Where to listen and what peers dial: as for Dask itself, unless our variables say else."""
    if worker.address.startswith("inproc://"):
        return LOOPBACK, LOOPBACK
    own = get_address_host(worker.address)
    advertise = network.advertise_address or get_address_host(
        worker.contact_address or worker.address
    )
    return network.bind_address or own, advertise


def _serve(address: str, network: Network, token: str) -> TCPStore:
    """The store is on rank 0's worker, as the workers may have no route to the client."""
    first, last = network.port_range or (0, 0)
    for port in range(first, last):
        try:
            return TCPStore(address, port, is_server=True, token=token)
        except DistributedError:
            continue
    return TCPStore(address, last, is_server=True, token=token)


def _visible_gpus() -> tuple[list[str], str]:
    try:
        gpu.require_devices([0])
    except gpu.GpuError as error:
        return [], str(error)
    return [gpu.Device(index).properties.pci_bus_id for index in range(gpu.device_count())], ""
