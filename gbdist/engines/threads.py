"""Runs each rank on a thread of this process. Shards are views, so nothing is copied."""

import ctypes
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gbdist.data.shard import Shard, cut_shard
from gbdist.distributed import MemoryStore
from gbdist.distributed.errors import describe_exception
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.failures import Outcomes, WorkerLost
from gbdist.engines.rank import Rank, local_network
from gbdist.engines.relay import Notice, Repeater
from gbdist.model.model import Model
from gbdist.training.context import WorkerContext
from gbdist.training.params import RunConfig, TrainParams

# This process holds a communicator for each GPU. NCCL's kernels block, and launching one of our
# own behind one can hold a driver lock that another rank needs to launch its half. So every rank
# waits for its stream first.
NEEDS_SYNC = True

# Seconds that stopped ranks get to end by themselves, and again after they have been interrupted.
_UNWIND = 0.6


def fit(
    params: TrainParams, config: RunConfig, contexts: Sequence[WorkerContext], shard: Shard
) -> Model:
    """`shard` is the whole data set, already read."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ranks = [Rank(params, config, context, messages.put) for context in contexts]
    store, network = MemoryStore(), local_network()

    def work(rank: int, rows: Shard) -> None:
        with suppress(KeyboardInterrupt):
            messages.put((rank, ranks[rank].run(rows, store, needs_sync=NEEDS_SYNC, **network)))

    threads = []
    try:
        for rank in range(len(contexts)):
            arguments = rank, cut_shard(shard, rank, len(contexts))
            name = f"gbdist-worker-{rank}"
            threads.append(threading.Thread(target=work, args=arguments, name=name, daemon=True))
            threads[-1].start()
        return _collect(messages, len(contexts))
    except BaseException as error:
        for each in ranks:
            each.stop(describe_exception(error))
        raise
    finally:
        for thread in _join(threads):
            _interrupt(thread)
        _join(threads)


def _join(threads: list[threading.Thread]) -> list[threading.Thread]:
    """Return those that have not ended in time."""
    end = time.monotonic() + _UNWIND
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, end - time.monotonic()))
    return [thread for thread in threads if thread.is_alive()]


def _interrupt(thread: threading.Thread) -> None:
    """Do to a rank that is busy in the user's code what Ctrl-C does to the main thread.

    One that is blocked in a call ends when that returns.
    """
    identity, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, error)


def _collect(messages: queue.SimpleQueue[Any], world_size: int) -> Model:
    outcomes, repeat = Outcomes(world_size), Repeater()
    while not outcomes.are_decided():
        with suppress(queue.Empty):
            message = messages.get(timeout=SLICE)
            if isinstance(message, Notice):
                repeat(message)
            else:
                outcomes.add(*message)
    try:
        return outcomes.model()
    except WorkerLost as lost:
        raise lost.error from lost.error.__cause__
