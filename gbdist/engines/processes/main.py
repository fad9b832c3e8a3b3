"""The program of a worker process. It imports no more than training needs."""

import ctypes
import os
import pickle
import signal
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from gbdist._warnings import WarningRecord
from gbdist.data.shard import cut_shard
from gbdist.distributed import TCPStore
from gbdist.distributed.network import LOOPBACK
from gbdist.engines.failures import Failure
from gbdist.engines.processes.shared_memory import SharedPickle
from gbdist.engines.protocol import Message
from gbdist.engines.worker import Worker
from gbdist.training.checkpoint.journal import JournalEntry
from gbdist.training.context import WorkerContext

# This process holds one communicator, so no launch of ours can keep another rank from launching
# its half of a collective. The host need not wait inside a tree.
NEEDS_SYNC = False

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class WorkerSpec:
    fit: bytes  # Pickled apart, so that a callable that won't load is an error we can report.
    context: WorkerContext
    data: SharedPickle  # The whole data set.
    store_port: int
    network: dict[str, Any]


def main(descriptor: int, parent: int) -> None:
    # Have the kernel kill this process when the caller ends, even if it is frozen by then.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        raise SystemExit(1)
    os.set_inheritable(descriptor, False)
    # The process is ours alone, so it can record the warnings of the user's functions too.
    with (
        Connection(descriptor) as connection,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for category in (ImportWarning, ResourceWarning):  # Seldom about the fit.
            warnings.simplefilter("ignore", category)
        _run(connection.recv(), connection, caught)


def _run(spec: WorkerSpec, connection: Connection, caught: list[warnings.WarningMessage]) -> None:
    context = spec.context

    def send(message: Message | None) -> None:
        while caught:
            each = caught.pop(0)
            record = WarningRecord(str(each.message), each.category, (each.filename, each.lineno))
            connection.send_bytes(cloudpickle.dumps(record))
        if context.rank == 0 or not isinstance(message, JournalEntry):
            connection.send_bytes(cloudpickle.dumps(message))

    def after_round(*_: object) -> None:
        # None only shows progress, to the fits that wait in the caller for this GPU.
        if caught or context.device is not None:
            send(None)

    try:
        os.set_inheritable(spec.data.descriptor, False)
        params, config = pickle.loads(spec.fit)
        shard = cut_shard(spec.data.load(), context.rank, context.world_size)
    except Exception as error:
        error.add_note(f"Raised on rank {context.rank} while it loaded the fit.")
        send(Failure(context.rank, error))
        return
    with TCPStore(LOOPBACK, spec.store_port, token=spec.network["token"]) as store:
        worker = Worker(params, config, context)
        worker.run(
            shard, store, send, needs_sync=NEEDS_SYNC, observers=[after_round], **spec.network
        )
