"""Moves a group's bytes over MPI: data, and the one control message with which a rank leaves."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gbdist.distributed.host.collectives import PIECE, Block, neighbours
from gbdist.distributed.host.messages import MAX_MESSAGE, Message, encode_message, take_message
from gbdist.distributed.mpi.world import WORLD, Address
from gbdist.distributed.timeouts import SLICE, Deadline, Expired

# MPI moves data only while it is being called, so a wait starts by calling without a pause.
_SPIN_SECONDS = 3e-4
_LONGEST_PAUSE = 5e-4
_LINGER = 0.5


class MpiTransport:
    """The `collectives.Transport` of an MPI group. Long waits call ``watch``, which may raise."""

    def __init__(self, rank: int, members: list[Address], watch: Callable[[], None]) -> None:
        self.members = members
        self.awaited: int | None = None
        self._tag = members[rank].tag
        self._watch = watch
        self._inboxes = {peer: bytearray(MAX_MESSAGE) for peer in neighbours(rank, len(members))}
        self._expected = {
            peer: WORLD.comm.Irecv(inbox, members[peer].process, self._tag + 1)
            for peer, inbox in self._inboxes.items()
        }
        self._inbox_lock = threading.Lock()

    def name(self, rank: int) -> str:
        return f"rank {rank}"

    def transfer(
        self,
        target: int,
        outgoing: list[Block],
        source: int,
        incoming: Iterator[memoryview],
        deadline: Deadline,
    ) -> None:
        comm, origin = WORLD.comm, self.members[source].process
        sends = [comm.Isend(p, *self.members[target]) for b in outgoing for p in _pieces(b)]
        receives = []
        try:
            self.awaited = source
            for space in incoming:
                receives = [comm.Irecv(piece, origin, self._tag) for piece in _pieces(space)]
                self._wait(receives, deadline)
            self.awaited = target
            self._wait(sends, deadline)
        except BaseException:
            for request in filter(None, receives):
                request.Cancel()
            WORLD.keep(sends + receives)
            raise

    def new_messages(self) -> list[tuple[int, Message | None]]:
        """Return the control messages that have come since the last call, with their senders."""
        with self._inbox_lock:
            senders = [
                peer for peer, request in self._expected.items() if request and request.Test()
            ]
        return [(peer, take_message(bytearray(self._inboxes[peer]))) for peer in senders]

    def leave(self, message: Message) -> None:
        frame = encode_message(message)
        peers = [self.members[peer] for peer in self._expected]
        sends = [WORLD.comm.Isend(frame, peer.process, peer.tag + 1) for peer in peers]
        with suppress(Expired):
            Deadline(_LINGER).until(lambda: WORLD.mpi.Request.Testall(sends))
        WORLD.keep([*sends, *self._expected.values()])

    def _wait(self, requests: list[Any], deadline: Deadline) -> None:
        done = WORLD.mpi.Request.Testall
        started = time.monotonic()
        while not done(requests):
            waited = time.monotonic() - started
            if waited > SLICE:  # Not sooner: a peer may have failed only after this call.
                self._watch()
                deadline.check()
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 10, _LONGEST_PAUSE))


def _pieces(block: Block) -> list[Block]:
    return [block[start : start + PIECE] for start in range(0, len(block), PIECE)]
