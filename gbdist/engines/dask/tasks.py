"""The tasks that a fit runs on Dask's workers: `open_session` once, then `train`.

A session holds a rank's partitions, and lasts as long as the worker knows the task that opened it.
So however the client releases that task, by ending the fit, by Ctrl-C or by dying, the rank stops
and the memory is freed.
"""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Status, get_worker, secede
from distributed.comm import get_address_host

from gbdist import gpu
from gbdist._warnings import redirect_warnings
from gbdist.data.shard import Part
from gbdist.distributed import DistributedError, MemoryStore, TCPStore
from gbdist.distributed.config import resolve_config
from gbdist.distributed.network import LOOPBACK, Network, split_address
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.cores import CpuLimits
from gbdist.engines.dask import internals
from gbdist.engines.dask.partitions import Piece, keys_of, make_parts, take_over
from gbdist.engines.failures import Failure
from gbdist.engines.protocol import Finished, Message
from gbdist.engines.worker import Worker
from gbdist.gpu import features
from gbdist.training.checkpoint.journal import JournalEntry
from gbdist.training.context import WorkerContext
from gbdist.training.params import RunConfig, TrainParams

# A Dask worker is shared. A second fit or the user's own tasks may bring another communicator
# into this process at any time, and then a launch behind a collective could deadlock.
NEEDS_SYNC = True

_RELEASED = "its Dask client has released it"


@dataclass(frozen=True)
class SessionSpec:
    key: str  # Of the task that opens the session.
    pieces: list[Piece]
    n_datasets: int
    token: str
    serves_store: bool
    wants_gpus: bool
    disabled_features: frozenset[str]  # The client's GBDIST_DISABLE.


@dataclass(frozen=True)
class WorkerResources:
    """What a Dask worker has to train with."""

    address: str
    host: str
    cpu_limits: CpuLimits
    n_threads: int
    gpus: list[str]  # The PCI address of each visible one.
    no_gpu_reason: str
    store: tuple[str, int] | None


class _WorkerSession:
    def __init__(self, spec: SessionSpec, datasets: list[list[Part]], dask_worker: Any) -> None:
        self.spec = spec
        self.datasets = datasets
        self.messages: list[Message] = []
        self.worker: Worker | None = None
        self.is_over = False
        network = resolve_config("tcp", 0, 1, MemoryStore(), None).network
        self.bind, self.advertise = choose_addresses(dask_worker, network)
        self.store = _serve(self.bind, network, spec.token) if spec.serves_store else None

    def end_when_released(self, dask_worker: Any) -> None:
        key, ending = self.spec.key, (Status.closing, Status.closed)
        while internals.knows_task(dask_worker, key) and dask_worker.status not in ending:
            time.sleep(SLICE)
        _sessions.pop(key, None)
        self.is_over = True
        if self.worker is not None:
            self.worker.stop(_RELEASED)
        if self.store is not None:
            self.store.close()


_sessions: dict[str, _WorkerSession] = {}


def count_rows(*partitions: Any) -> list[int]:
    return [partition.shape[0] for partition in partitions]


def open_session(spec: SessionSpec, *partitions: Any) -> WorkerResources:
    worker = get_worker()
    internals.check_running_task(worker, spec.key)
    by_key = dict(zip(keys_of(spec.pieces), partitions, strict=True))
    session = _WorkerSession(spec, make_parts(spec.pieces, spec.n_datasets, by_key), worker)
    _sessions[spec.key] = session
    threading.Thread(
        target=session.end_when_released, args=[worker], name="gbdist-session", daemon=True
    ).start()
    gpus, reason = _visible_gpus() if spec.wants_gpus else ([], "")
    store = (split_address(session.advertise)[0], session.store.port) if session.store else None
    n_threads = internals.thread_count(worker)
    return WorkerResources(
        worker.address, socket.gethostname(), CpuLimits.here(), n_threads, gpus, reason, store
    )


def train(
    key: str, params: TrainParams, config: RunConfig, context: WorkerContext, store: tuple[str, int]
) -> list[Message]:
    """Run the rank, and return its messages. Its rounds are among them only if it failed."""
    # Waiting for peers must not hold one of the worker's threads: with two fits at once, each
    # could take the only thread of a worker that the other needs.
    secede()
    session = _sessions.get(key)
    if session is None or session.worker is not None:  # Dask has run this task again.
        error = DistributedError(f"The Dask worker of rank {context.rank} has lost the fit's rows.")
        return [Failure(context.rank, error)]
    messages, token = session.messages, session.spec.token
    session.worker = Worker(params, config, context)
    if session.is_over:
        session.worker.stop(_RELEASED)
    with redirect_warnings(messages.append), features.disabling(session.spec.disabled_features):
        session.worker.run(
            take_over(session.datasets, params.categorical_features),
            session.store or TCPStore(*store, token=token),
            messages.append,
            needs_sync=NEEDS_SYNC,
            token=token,
            bind_address=session.bind,
            advertise_address=session.advertise,
        )
    if isinstance(messages[-1], Finished):
        return [each for each in messages if not isinstance(each, JournalEntry)]
    return messages


def messages_since(key: str, count: int) -> list[Message]:
    """A running rank's rounds and warnings, but for the first `count`. `train` returns the end."""
    messages = _sessions[key].messages[count:] if key in _sessions else []
    return [each for each in messages if not isinstance(each, Finished | Failure)]


def choose_addresses(worker: Any, network: Network) -> tuple[str, str]:
    """Where to listen and what peers dial: as for Dask itself, unless our variables say else."""
    if worker.address.startswith("inproc://"):
        return LOOPBACK, LOOPBACK
    # With --contact-address, `address` is that one, which this machine may not have. Without, it
    # is one interface of those that the worker listens on, and we need no other.
    is_forwarded = worker.address != worker.listener.contact_address
    bind = get_address_host(worker.listen_address if is_forwarded else worker.address)
    advertise = get_address_host(worker.address)
    return network.bind_address or bind, network.advertise_address or advertise


def _serve(address: str, network: Network, token: str) -> TCPStore:
    """The store is on rank 0's worker, as the workers may have no route to the client."""
    first, last = network.port_range or (0, 0)
    for port in range(first, last):
        with suppress(DistributedError):
            return TCPStore(address, port, is_server=True, token=token)
    return TCPStore(address, last, is_server=True, token=token)


def _visible_gpus() -> tuple[list[str], str]:
    try:
        gpu.require_devices([0])
    except gpu.GpuError as error:
        return [], str(error)
    return [gpu.Device(index).properties.pci_bus_id for index in range(gpu.device_count())], ""
