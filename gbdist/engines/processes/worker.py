"""The program of a worker process. It imports no more than training needs."""

import ctypes
import os
import pickle
import signal
import socket
from dataclasses import dataclass
from typing import Any

from gbdist.data.shard import cut_shard
from gbdist.distributed import TCPStore
from gbdist.distributed.network import LOOPBACK
from gbdist.engines.failures import Failure, Outcome
from gbdist.engines.processes.channel import Channel
from gbdist.engines.processes.shared_memory import Parcel
from gbdist.engines.rank import Rank
from gbdist.training.context import WorkerContext

# This process holds one communicator and nothing else uses its GPU, so no launch of ours can keep
# another rank from launching its half of a collective. The host need not wait inside a tree.
NEEDS_SYNC = False

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Orders:
    fit: bytes  # Pickled apart, so that a callable that won't load is an error we can report.
    context: WorkerContext
    data: Parcel  # The whole data set.
    store_port: int
    network: dict[str, Any]


def main(descriptor: int, launcher: int) -> None:
    _die_with(launcher)
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as sock:
        channel = Channel(sock)
        for orders in channel.receive():
            channel.send(_carry_out(orders, channel))


def _die_with(launcher: int) -> None:
    """Have the kernel kill this process when the launcher ends, even if it is frozen by then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        raise SystemExit(1)


def _carry_out(orders: Orders, channel: Channel) -> Outcome:
    context = orders.context
    try:
        os.set_inheritable(orders.data.descriptor, False)
        params, config = pickle.loads(orders.fit)
        shard = cut_shard(orders.data.open(), context.rank, context.world_size)
    except Exception as error:
        error.add_note(
            f"Raised on rank {context.rank} while it loaded the fit's functions and data."
        )
        return Failure.here(context.rank, error)
    keep = channel.send if context.rank == 0 else lambda _: None
    rank = Rank(params, config, context, channel.send, keep)
    with TCPStore(LOOPBACK, orders.store_port, token=orders.network["token"]) as store:
        return rank.run(shard, store, needs_sync=NEEDS_SYNC, **orders.network)
