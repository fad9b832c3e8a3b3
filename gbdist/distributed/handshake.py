"""Mutual challenge and response, the first bytes on every store and peer socket.

    both:      MAGIC, a random challenge
    dialler:   an 8-byte claim, HMAC(secret, "dial" + challenges + claim)
    listener:  HMAC(secret, "accept" + challenges + claim), or zeros to refuse

The secret never travels, a recorded answer is useless later, and the listener proves nothing
to an unknown client. Every message has a fixed size and no step blocks, so a silent client costs
one socket and no time.
"""

import hmac
import secrets
import selectors
import socket
import time

from gbdist._resources import is_out_of_files
from gbdist.distributed.network import adopt

MAGIC = b"gbdist\x00\x01"  # The last byte is the version of all our wire formats.
# Seconds for which a listener may be out of descriptors, as others may be about to close.
_STARVED_SECONDS = 2.0
_CHALLENGE = 32
_CLAIM = 8
_PROOF = 32
_MAX_PENDING = 128


class Refused(ConnectionError):
    """The other side holds another secret, or does not speak our protocol."""


class Handshake:
    """One side of a handshake: the dialler's if there is a ``claim``, else the listener's."""

    def __init__(self, sock: socket.socket, secret: bytes, claim: int | None = None) -> None:
        self.sock = sock
        self.claim = claim or 0
        self._dialling = claim is not None
        self._secret = secret
        self._mine = secrets.token_bytes(_CHALLENGE)
        self._theirs = b""
        self._received = b""
        sock.sendall(MAGIC + self._mine)

    def advance(self) -> bool:
        """Read what has arrived; return whether both sides are proven, or raise OSError."""
        if not self._theirs:
            greeting = self._read(len(MAGIC) + _CHALLENGE)
            if not MAGIC.startswith((greeting or self._received)[: len(MAGIC)]):
                raise Refused("it is not gbdist, or is a version with another protocol")
            if not greeting:
                return False
            self._theirs = greeting[len(MAGIC) :]
            if self._dialling:
                self.sock.sendall(self.claim.to_bytes(_CLAIM) + self._proof(b"dial"))
        answer = self._read(_PROOF if self._dialling else _CLAIM + _PROOF)
        if not answer:
            return False
        if self._dialling:
            proven = hmac.compare_digest(answer, self._proof(b"accept"))
        else:
            self.claim = int.from_bytes(answer[:_CLAIM])
            proven = hmac.compare_digest(answer[_CLAIM:], self._proof(b"dial"))
            self.sock.sendall(self._proof(b"accept") if proven else bytes(_PROOF))
        if not proven:
            raise Refused("the token is wrong or missing; give the same token= or GBDIST_TOKEN")
        return True

    def _proof(self, role: bytes) -> bytes:
        challenges = self._mine + self._theirs if self._dialling else self._theirs + self._mine
        return hmac.digest(self._secret, role + challenges + self.claim.to_bytes(_CLAIM), "sha256")

    def _read(self, size: int) -> bytes:
        """Return exactly ``size`` bytes, or none yet. Never reads past the handshake."""
        try:
            data = self.sock.recv(size - len(self._received))
        except BlockingIOError:
            return b""
        if not data:
            raise ConnectionError("the connection closed during the handshake")
        self._received += data
        if len(self._received) < size:
            return b""
        message, self._received = self._received, b""
        return message


class Acceptor:
    """Accepts and authenticates clients in the caller's selector, as its sockets' ``data``.

    Out of descriptors, it drops a client in mid-handshake if ``clients_retry``, and else raises.
    """

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        selector: selectors.BaseSelector,
        *,
        clients_retry: bool = True,
    ) -> None:
        self._clients_retry = clients_retry
        self._listener = listener
        self._secret = secret
        self._selector = selector
        self._pending: dict[object, Handshake] = {}
        # Since when, and why, no client has been accepted.
        self._starved: tuple[float, OSError] | None = None
        selector.register(listener, selectors.EVENT_READ, self)

    def check(self) -> None:
        """Raise if descriptors stay too few to admit a waiting client. Any thread may call this."""
        if (starved := self._starved) and time.monotonic() - starved[0] > _STARVED_SECONDS:
            raise starved[1]

    def handle(self, sock: object) -> Handshake | None:
        """Serve a readable socket; return its handshake if that has just succeeded."""
        if sock is self._listener:
            self._accept()
        elif handshake := self._pending.get(sock):
            try:
                if handshake.advance():
                    self._selector.unregister(handshake.sock)
                    return self._pending.pop(sock)
            except OSError:
                self._drop(handshake)
        return None

    def close(self) -> None:
        for handshake in list(self._pending.values()):
            self._drop(handshake)

    def _accept(self) -> None:
        if len(self._pending) >= _MAX_PENDING:
            self._drop_oldest()
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors: free one, and do not spin.
            if is_out_of_files(error):
                if not self._clients_retry:
                    raise
                self._starved = self._starved or (time.monotonic(), error)
            self._drop_oldest()
            time.sleep(0.01)
            return
        self._starved = None
        try:
            self._pending[sock] = Handshake(adopt(sock), self._secret)
        except OSError:
            sock.close()
        else:
            self._selector.register(sock, selectors.EVENT_READ, self)

    def _drop_oldest(self) -> None:
        if self._pending:
            self._drop(next(iter(self._pending.values())))

    def _drop(self, handshake: Handshake) -> None:
        del self._pending[handshake.sock]
        self._selector.unregister(handshake.sock)
        handshake.sock.close()


def derive_secret(token: str | None, purpose: str) -> bytes:
    return hmac.digest((token or "").encode(errors="surrogateescape"), purpose.encode(), "sha256")
