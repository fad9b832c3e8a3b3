"""Watches a rank's control links, on a thread of its own, for dead, frozen and failed peers.

A link carries heartbeats (zero bytes) and, between them, control messages:

    error    the group has failed; forwarded, so that it reaches ranks with no link to the cause
    goodbye  the sender closed cleanly, after so many collectives
    survey   asks every rank for its last collective; forwarded
    status   the answer, which goes back along the path of the survey

A link that closes with neither an error nor a goodbye means a dead peer. Heartbeats are sent
by a native thread that never takes the GIL, so only a stopped process or a broken network
falls silent.
"""

import selectors
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from gbdist.distributed._pulse import Pulse
from gbdist.distributed.errors import DistributedError
from gbdist.distributed.host.messages import (
    MAX_MESSAGE,
    Message,
    encode_message,
    farewell,
    read_farewell,
    take_message,
)
from gbdist.distributed.state import GroupState
from gbdist.distributed.tcp.links import Link, Peer

# Seconds to wait for peers to hang up first. Closing a socket that has unread heartbeats
# resets it, which could lose our last message.
_LINGER = 0.5
_SURVEY_SECONDS = 1.0

Status = tuple[int, str]  # How many collectives a rank has begun, and the last of them.


@dataclass(eq=False)
class _ControlLink:
    peer: Peer
    sock: socket.socket
    inbox: bytearray = field(default_factory=bytearray)
    silence: float | None = None  # None until its first heartbeat.


class Monitor:
    def __init__(self, state: GroupState, links: list[Link], heartbeat_timeout: float) -> None:
        self._state = state
        self._rank = state.rank
        self._heartbeat_timeout = heartbeat_timeout
        self._links = [_ControlLink(link.peer, link.control) for link in links]
        self._lock = threading.RLock()
        self._leave_by: float | None = None
        self._routes: dict[int, _ControlLink | None] = {}
        self._answers: dict[int, Status] = {}
        self._selector = selectors.PollSelector()
        for link in self._links:
            self._selector.register(link.sock, selectors.EVENT_READ, link)
        strictest = min(heartbeat_timeout, *(link.peer.heartbeat_timeout for link in links))
        self._tick = min(heartbeat_timeout / 5, 0.25)
        self._pulse = Pulse([link.control.fileno() for link in links], min(strictest / 5, 1.0))
        name = f"gbdist-watch-{state.rank}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._state.on_failure.append(lambda error: self._leave(farewell(error, 0)))
        self._thread.start()

    def close(self) -> None:
        self._leave(farewell(None, self._state.sequence))
        if self._thread.is_alive():
            self._thread.join(_LINGER + 1)

    def query_statuses(self) -> dict[int, Status]:
        """Ask every rank for its last collective; those that do not answer soon are left out."""
        size = self._state.world_size
        self._answers[self._rank] = self._status()
        self._routes[self._rank] = None
        self._send({"survey": self._rank}, self._links)
        end = time.monotonic() + _SURVEY_SECONDS
        while len(self._answers) < size and time.monotonic() < end and self._leave_by is None:
            time.sleep(0.005)
        return dict(self._answers)

    def _status(self) -> Status:
        return self._state.sequence, self._state.last_collective

    def _send(self, message: Message, targets: list[_ControlLink]) -> None:
        # One send() puts a small message out whole, so no heartbeat can land inside it.
        frame = encode_message(message)
        with self._lock:
            for link in targets:
                with suppress(OSError):  # Reading will tell what became of it.
                    link.sock.send(frame, socket.MSG_NOSIGNAL)

    def _leave(self, message: Message) -> None:
        with self._lock:
            if self._leave_by is None:
                self._pulse.stop()
                self._send(message, self._links)
                for link in self._links:
                    with suppress(OSError):
                        link.sock.shutdown(socket.SHUT_WR)
                self._leave_by = time.monotonic() + _LINGER

    def _run(self) -> None:
        last = time.monotonic()
        try:
            while self._links and (self._leave_by is None or last < self._leave_by):
                events = self._selector.select(self._tick)
                now = time.monotonic()
                # Time during which we did not run (the GIL was held, or the whole job was
                # suspended) says nothing about the peers.
                self._count_silence(min(now - last, 2 * self._tick), [k.data for k, _ in events])
                last = now
                # Messages before hang-ups: a peer may have died of an error that we can name.
                lost = [(key.data, why) for key, _ in events if (why := self._read(key.data))]
                for link, why in lost:
                    self._lose(link, why)
        finally:
            self._pulse.stop()
            for link in list(self._links):
                self._drop(link)

    def _count_silence(self, seconds: float, heard: list[_ControlLink]) -> None:
        for link in self._links:
            if link in heard:
                link.silence = 0.0
            elif link.silence is not None:
                link.silence += seconds
        for link in list(self._links):
            if (link.silence or 0) > self._heartbeat_timeout:
                self._lose(
                    link,
                    f"has sent no heartbeat for {self._heartbeat_timeout:g} s: it is frozen, or "
                    "the network to it is down",
                )

    def _read(self, link: _ControlLink) -> str | None:
        """Handle what has arrived; return why the link is over, if it is."""
        try:
            data = link.sock.recv(MAX_MESSAGE)
            if not data:
                return "has died: its connection closed without a goodbye"
            link.inbox += data
            while (message := take_message(link.inbox)) is not None:
                self._handle(link, message)
        except BlockingIOError:
            pass
        except OSError as error:
            return f"has died or been cut off: {error.strerror}"
        except ValueError as error:
            return f"broke the protocol: {error}"
        return None

    def _handle(self, sender: _ControlLink, message: Message) -> None:
        match message:
            case {"survey": int(asker)}:
                if asker not in self._routes:
                    self._routes[asker] = sender
                    self._send({"status": [self._rank, *self._status()], "to": asker}, [sender])
                    self._send(message, [other for other in self._links if other is not sender])
            case {"status": [int(rank), int(count), str(call)], "to": int(asker)}:
                self._answers[rank] = count, call
                if route := self._routes.get(asker):
                    self._send(message, [route])
            case _:
                self._state.peer_left(sender.peer.rank, str(sender.peer), read_farewell(message))

    def _lose(self, link: _ControlLink, why: str) -> None:
        if link.peer.rank not in self._state.departed:
            self._state.fail(DistributedError(f"{link.peer} {why}.", [link.peer.rank]))
        self._drop(link)

    def _drop(self, link: _ControlLink) -> None:
        with self._lock:
            self._links = [other for other in self._links if other is not link]
            self._pulse.forget(link.sock.fileno())
            self._selector.unregister(link.sock)
            link.sock.close()
