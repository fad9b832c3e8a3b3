"""Starts the workers, watches them, and starts them again after a loss.

A restart replaces every worker, not only the lost one: a fresh process needs no recovery from an
aborted collective, and the data is still in shared memory.
"""

import os
import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gbdist.data.matrix import DeviceMatrix
from gbdist.data.shard import Shard
from gbdist.distributed import DistributedError, TCPStore
from gbdist.distributed.errors import name_rank
from gbdist.distributed.network import LOOPBACK
from gbdist.distributed.timeouts import SLICE
from gbdist.engines.failures import Outcomes, Restarts, WorkerLost, silence_limit
from gbdist.engines.processes import shared_memory
from gbdist.engines.processes.child import Child
from gbdist.engines.processes.worker import Orders
from gbdist.engines.rank import local_network, pickle_fit
from gbdist.engines.relay import Notice, Repeater
from gbdist.model.model import Model
from gbdist.training.checkpoint.journal import Journal, JournalEntry
from gbdist.training.context import WorkerContext
from gbdist.training.params import RunConfig, TrainParams

# Seconds that workers get, after a fit, to flush their files and exit by themselves.
_FAREWELL = 2.0


def fit(
    params: TrainParams, config: RunConfig, contexts: Sequence[WorkerContext], shard: Shard
) -> Model:
    """`shard` is the whole data set, already read."""
    _refuse_device_arrays(shard)
    pickled = pickle_fit(params, config)
    journal, repeat, restarts = Journal(), Repeater(), Restarts(config.max_restarts)
    memory, data = shared_memory.create(), None
    try:
        while True:
            network = local_network()
            store = TCPStore(LOOPBACK, 0, is_server=True, token=network["token"])
            try:
                with store, _children(memory, contexts) as children:
                    data = data or shared_memory.pack(shard, memory)  # While they start.
                    for context, child in zip(contexts, children, strict=True):
                        context = replace(
                            context, restart_from=None if context.rank else journal.checkpoint()
                        )
                        child.channel.send(Orders(pickled, context, data, store.port, network))
                    return _supervise(children, journal, repeat, silence_limit(config.timeout))
            except WorkerLost as lost:
                restarts.spend(lost, journal.n_rounds)
    finally:
        os.close(memory)


def _refuse_device_arrays(shard: Shard) -> None:
    parts = [part for parts in (shard.train, *shard.evals) for part in parts]
    if any(isinstance(part.X.data, DeviceMatrix) for part in parts):
        raise ValueError(
            "launcher='processes' shares host memory with its workers, but X is on a GPU. Use "
            "launcher='threads', or copy X to the host."
        )


@contextmanager
def _children(memory: int, contexts: Sequence[WorkerContext]) -> Iterator[list[Child]]:
    children: list[Child] = []
    with ExitStack() as stack:
        try:
            for context in contexts:
                children.append(Child(memory, context.n_threads))
                stack.callback(children[-1].close)
            yield children
            end = time.monotonic() + _FAREWELL
            for child in children:
                child.wait(end - time.monotonic())
        finally:
            for child in children:
                child.kill()


def _supervise(children: list[Child], journal: Journal, repeat: Repeater, patience: float) -> Model:
    outcomes, host = Outcomes(len(children)), socket.gethostname()
    stopped_for = [0.0] * len(children)
    while not outcomes.are_decided():
        waited = _wait_for_news([children[rank] for rank in outcomes.pending])
        for rank in sorted(outcomes.pending):
            child = children[rank]
            death = child.cause_of_death()  # Before reading, so that no last word is missed.
            child.channel.flush()
            for message in child.channel.receive():
                if isinstance(message, Notice):
                    repeat(message)
                elif isinstance(message, JournalEntry):
                    journal.add(message)
                else:
                    outcomes.add(rank, message)
            # The ranks' heartbeats only begin once all have met, and a lone worker has none.
            stopped_for[rank] = stopped_for[rank] + waited if child.is_stopped() else 0
            if stopped_for[rank] > patience:
                death = f"is frozen: it has been stopped for {patience:g} s"
            if death is not None:
                outcomes.lose(DistributedError(f"{name_rank(rank, host)} {death}.", [rank]))
    return outcomes.model()


def _wait_for_news(children: list[Child]) -> float:
    """Return the seconds waited, less any for which this process was suspended too."""
    poller, started = select.poll(), time.monotonic()
    channels = [child.channel for child in children]
    for channel in channels:
        if channel.is_open:
            poller.register(channel.sock, select.POLLIN | select.POLLOUT * channel.has_unsent)
    # A closed channel is a process that is about to be seen dead.
    poller.poll(1000 * SLICE if all(channel.is_open for channel in channels) else 2)
    return min(time.monotonic() - started, 2 * SLICE)
