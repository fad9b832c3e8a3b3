"""The connections between ranks.

Rank r is linked to r ± 1, r ± 2, r ± 4, ... around the ring: about 2 log2(n) peers, which
is all that the collectives need. Each pair has a data link and a control link, so that
heartbeats and errors never queue behind a large buffer.
"""

import selectors
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass

from gbdist._resources import is_out_of_files
from gbdist.distributed.errors import DistributedError, name_rank
from gbdist.distributed.handshake import Acceptor, Handshake
from gbdist.distributed.network import dial, format_address
from gbdist.distributed.timeouts import SLICE, Deadline, Expired

_DATA, _CONTROL = 0, 1


@dataclass(frozen=True)
class Peer:
    rank: int
    host: str
    address: str
    port: int
    heartbeat_timeout: float

    def __str__(self) -> str:
        return name_rank(self.rank, self.host)


@dataclass(frozen=True)
class Link:
    peer: Peer
    data: socket.socket
    control: socket.socket


def connect(
    rank: int,
    peers: list[Peer],
    listener: socket.socket,
    secret: bytes,
    deadline: Deadline,
    on_failure: ExitStack,
) -> dict[int, Link]:
    """Dial the lower ranks and admit the higher, with all handshakes running at once.

    Closing the sockets is left to ``on_failure``, so that the caller can publish an error first. A
    peer that saw the hang-up before the error would blame the network.
    """
    by_claim = {2 * peer.rank + channel: peer for peer in peers for channel in (_DATA, _CONTROL)}
    ready: dict[int, socket.socket] = {}
    selector = on_failure.enter_context(selectors.DefaultSelector())
    acceptor = Acceptor(listener, secret, selector, clients_retry=False)
    on_failure.enter_context(closing(acceptor))
    try:
        for claim, peer in by_claim.items():
            if peer.rank < rank:
                try:
                    sock = on_failure.enter_context(dial(peer.address, peer.port, deadline))
                    handshake = Handshake(sock, secret, 2 * rank + claim % 2)
                except OSError as error:
                    raise _unreachable(rank, peer, error) from None
                selector.register(sock, selectors.EVENT_READ, (claim, handshake))
        while len(ready) < len(by_claim):
            deadline.check()
            for key, _ in selector.select(SLICE):
                if key.data is not acceptor:
                    claim, handshake = key.data
                    try:
                        if handshake.advance():
                            selector.unregister(handshake.sock)
                            ready[claim] = handshake.sock
                    except OSError as error:
                        raise _unreachable(rank, by_claim[claim], error) from None
                elif accepted := acceptor.handle(key.fileobj):
                    if accepted.claim in by_claim and accepted.claim not in ready:
                        ready[accepted.claim] = on_failure.enter_context(accepted.sock)
                    else:
                        accepted.sock.close()
    except Expired:
        absent = {peer.rank: peer for claim, peer in by_claim.items() if claim not in ready}
        listed = (f"{p} at {format_address(p.address, p.port)}" for p in absent.values())
        raise Expired(f"rank {rank} has no connection to {', '.join(listed)}") from None
    acceptor.close()
    selector.close()
    return {p.rank: Link(p, ready[2 * p.rank + _DATA], ready[2 * p.rank + _CONTROL]) for p in peers}


def _unreachable(rank: int, peer: Peer, error: OSError) -> Exception:
    if is_out_of_files(error):  # This rank is at fault, and not its peer.
        return error
    return DistributedError(
        f"{peer} cannot be reached at {format_address(peer.address, peer.port)} from rank {rank}: "
        f"{error}. If it is alive, check its bind_address, advertise_address and port_range.",
        [peer.rank],
    )
