"""A process group over TCP, and the steps by which any group or subgroup on a store forms."""

import dataclasses
import socket
from contextlib import ExitStack, suppress
from typing import Any, Self

from gbdist import __version__
from gbdist.distributed.collectives import Collectives, neighbours
from gbdist.distributed.communicator import Communicator
from gbdist.distributed.errors import (
    DistributedError,
    DistributedTimeoutError,
    StoreError,
    disagreement,
    name_ranks,
)
from gbdist.distributed.handshake import derive_secret
from gbdist.distributed.lifecycle import INITIALIZATION, Recoverable
from gbdist.distributed.membership import Membership
from gbdist.distributed.network import is_wildcard, listen, split_address
from gbdist.distributed.owner import Operation
from gbdist.distributed.rendezvous import Meeting, Record
from gbdist.distributed.stores import PrefixStore, Store
from gbdist.distributed.subgroups import Subgroup, form_groups
from gbdist.distributed.tcp.links import Link, Peer, connect
from gbdist.distributed.tcp.monitor import Monitor, Status
from gbdist.distributed.tcp.wire import TcpWire, await_verdict
from gbdist.distributed.timeouts import Deadline, Expired


class _OutOfStep(DistributedError):
    """A peer has gone on without a subgroup. That fails the group, unless the attempt to make
    the subgroup had failed before, which the peer may simply have heard first."""


class TcpCommunicator(Communicator):
    """Host buffers over TCP. A device backend adds its data path through the hooks below."""

    backend = "tcp"

    @classmethod
    def _create(cls, membership: Membership, **options: Any) -> Self:
        """Make a communicator that has yet to be opened. Never blocks."""
        communicator = cls.__new__(cls)
        communicator._configure(membership, **options)
        return communicator

    def _configure(self, membership: Membership, *args: Any, **options: Any) -> None:
        self._prepare(membership.rank, membership.world_size, membership.timeout)
        self._membership = membership
        self._group_id = ""
        self._links: dict[int, Link] = {}
        self._monitor: Monitor | None = None
        self._holdings = ExitStack()

    # Hooks for a device backend.

    def _terms(self) -> Record:
        """What all ranks must agree on."""
        return {
            "the gbdist version": __version__,
            "backend": self.backend,
            "world_size": self.world_size,
        }

    def _child_options(self) -> dict[str, Any]:
        """The keywords with which to configure a subgroup."""
        return {}

    def _enter_thread(self) -> None:
        """Prepare a new owner thread."""

    def _setup(self, meeting: Meeting, deadline: Deadline) -> None:
        """Initialize the device path, between the two barriers."""

    def _split(
        self, child: Self | None, place: Record, meeting: Meeting, deadline: Deadline
    ) -> None:
        """Give ``child`` its device path, between the two barriers. Runs on every rank."""

    # Forming groups.

    def _initialize(self, deadline: Deadline) -> None:
        self._holdings.enter_context(self._membership.store._held())
        self._meet(self._membership.store, None, deadline)

    def _divide(self, subgroup: Subgroup, deadline: Deadline) -> Self | None:
        store = PrefixStore(self._group_id, self._membership.store)
        return self._meet(store, subgroup, deadline)

    def _meet(self, store: Store, subgroup: Subgroup | None, deadline: Deadline) -> Self | None:
        """Form this group, or a subgroup of it: barrier, links, device path, barrier."""
        place = member = None
        with ExitStack() as stack:
            ends_store = subgroup is None and store._serving
            meeting = Meeting(store, self.rank, self.world_size, deadline, ends_store=ends_store)
            stack.callback(meeting.close)
            try:
                listener, place = self._join(meeting, subgroup, stack, deadline)
                steps = deadline.guarded(meeting.glance)
                if place["color"] is not None:
                    member = self._adopt_child(subgroup, place) if subgroup else self
                    meeting.watch_also(member._guard)
                    steps = steps.guarded(member._guard)
                    group_id = f"{meeting.attempt}.{place['color']}"
                    member._link(group_id, place, listener, steps, stack.enter_context(ExitStack()))
                if subgroup is None:
                    self._setup(meeting, steps)
                else:
                    self._split(member, place, meeting, steps)
                meeting.barrier()
                return member
            except Exception as error:
                failure = meeting.fail(self._diagnose(error, meeting, deadline))
                if member is not None:
                    member._fail(failure)
                if subgroup and place is None and not isinstance(failure, _OutOfStep):
                    raise Recoverable(failure) from None  # Nothing has touched this group yet.
                self._fail(failure)
                if subgroup is None:
                    self._error = failure  # The store's word goes before a hang-up that it caused.
                raise self._refusal() from failure.__cause__

    def _join(
        self, meeting: Meeting, subgroup: Subgroup | None, stack: ExitStack, deadline: Deadline
    ) -> tuple[socket.socket | None, Record]:
        """Pass the first barrier. Return where our peers will call, and our place."""
        color, key = (subgroup.color, subgroup.key) if subgroup else (0, 0)
        card: Record = {"color": color, "key": key}
        listener = None
        try:
            if subgroup is None:
                self._enter_thread()
            if color is not None and self.world_size > 1:
                listener, card["peer"] = self._listen(stack, deadline)
        except Exception as error:
            meeting.decline(self._attribute(error, INITIALIZATION))
            raise
        terms = self._terms() | (subgroup.terms() if subgroup else {})
        return listener, meeting.join(terms, card, _assign_places, self._expect_quiet)

    def _diagnose(self, error: Exception, meeting: Meeting, deadline: Deadline) -> DistributedError:
        if isinstance(error, Expired):
            return meeting.explain_timeout(error)
        if isinstance(error, StoreError):
            if self._monitor is not None:
                with suppress(DistributedError):
                    await_verdict(deadline)  # A rank may have died, and the store with it.
            return self._error or error
        if meeting.is_failure(error):
            assert isinstance(error, DistributedError)
            return error
        return self._error or self._attribute(error, INITIALIZATION)

    def _listen(self, stack: ExitStack, deadline: Deadline) -> tuple[socket.socket, Record]:
        network = self._membership.network
        bind, advertise = self._membership.addresses(deadline)
        listener = stack.enter_context(listen(bind, network.port_range, network.token))
        address, port = listener.getsockname()[:2]
        if advertise is not None:
            address, mapped_port = split_address(advertise)
            port = mapped_port or port
        elif is_wildcard(address):
            address = self._host
        return listener, {
            "host": self._host,
            "address": address,
            "port": port,
            "heartbeat_timeout": network.heartbeat_timeout,
        }

    def _adopt_child(self, subgroup: Subgroup, place: Record) -> Self:
        membership = dataclasses.replace(
            self._membership, rank=place["rank"], world_size=place["size"], timeout=subgroup.timeout
        )
        child = self._create(membership, **self._child_options())
        child._holdings.enter_context(membership.store._held())
        child._start_owner()
        subgroup.child = child
        child._call(Operation(INITIALIZATION, lambda _: child._enter_thread(), counted=False))
        return child

    def _link(
        self,
        group_id: str,
        place: Record,
        listener: socket.socket | None,
        deadline: Deadline,
        on_failure: ExitStack,
    ) -> None:
        self._group_id = group_id
        network = self._membership.network
        links = {}
        if listener is not None:
            peers = [Peer(**peer) for peer in place["peers"]]
            secret = derive_secret(network.token, group_id)
            links = connect(self.rank, peers, listener, secret, deadline, on_failure)
        with self._state_lock:
            if self._error is not None:  # Too late for _release to find these.
                raise self._refusal()
            on_failure.pop_all()
            self._links = links
            if links:
                self._monitor = Monitor(
                    self.rank,
                    list(links.values()),
                    network.heartbeat_timeout,
                    self._fail,
                    self._status,
                )
                self._monitor.start()
        wire = TcpWire(self._name(), links)
        self._collectives = Collectives(self.rank, self.world_size, wire, lambda: self._sequence)

    def _expect_quiet(self) -> None:
        """Until all ranks have asked for a subgroup, none may close or start a collective."""
        if self._monitor is None:
            return
        try:
            self._monitor.check_departures(self._sequence + 1)
            for link in self._links.values():
                with suppress(OSError):
                    if link.data.recv(1, socket.MSG_PEEK):
                        raise disagreement(
                            f"{self._name()} called split or new_group",
                            f"{link.peer} called another",
                            [self.rank, link.peer.rank],
                        )
        except DistributedError as error:
            raise _OutOfStep(str(error), error.ranks) from None

    # Failing and closing.

    def _status(self) -> Status:
        return self._sequence, self._last_collective

    def _guard(self) -> None:
        super()._guard()
        if self._monitor is not None and self._monitor.departed:
            try:
                self._monitor.check_departures(self._sequence)
            except DistributedError as error:
                self._fail(error)
                raise

    def _announce(self, error: DistributedError) -> None:
        if self._monitor is not None:
            self._monitor.announce(error)

    def _explain_timeout(self, description: str, waited: float) -> DistributedError:
        monitor = self._monitor
        statuses = monitor.survey(self.world_size) if monitor else {0: self._status()}
        ranks_at: dict[Status | None, list[int]] = {}
        for rank in range(self.world_size):
            ranks_at.setdefault(statuses.get(rank), []).append(rank)
        report = "; ".join(
            f"{name_ranks(ranks)}: " + (f"{at[1]} (number {at[0]})" if at else "no answer")
            for at, ranks in ranks_at.items()
        )
        late = [r for at, rs in ranks_at.items() if not at or at[0] < self._sequence for r in rs]
        return DistributedTimeoutError(
            f"Timed out after {waited:.1f} s in {description} on {self._name()}"
            + (f", waiting for {name_ranks(sorted(late))}" if late else "")
            + f". Last operations: {report}.",
            sorted(late),
        )

    def _release(self, failed: bool) -> None:
        if self._monitor is not None:
            self._monitor.close()
        for link in self._links.values():
            link.data.close()
        self._holdings.close()


def _assign_places(cards: list[Record]) -> list[Record]:
    """Tell each rank its group, its rank there, and how to reach its neighbours."""
    places: list[Record] = [{"color": None}] * len(cards)
    all_have_color = all(card["color"] is not None for card in cards)
    for color, members in enumerate(form_groups([(card["color"], card["key"]) for card in cards])):
        size = len(members)
        for rank, member in enumerate(members):
            peers = [{"rank": n, **cards[members[n]]["peer"]} for n in neighbours(rank, size)]
            places[member] = {"color": color, "rank": rank, "size": size, "peers": peers}
            places[member]["all_have_color"] = all_have_color
    return places
