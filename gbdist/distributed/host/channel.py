"""The interface between a communicator and the network."""

from collections.abc import Callable
from typing import Any, Protocol

from gbdist.distributed.errors import DistributedError
from gbdist.distributed.host.collectives import Collectives
from gbdist.distributed.host.subgroups import Subgroup
from gbdist.distributed.state import GroupState
from gbdist.distributed.timeouts import Deadline

# Given a subgroup's channel, makes and starts its communicator.
Adopt = Callable[[Any], None]


class Channel(Protocol):
    """A rank's connections to its peers, which carry host arrays and news of failures.

    It sends the peers any failure that is recorded in ``state``, and records theirs there.
    Making one never blocks. Its methods are called by the communicator's executor.
    """

    state: GroupState
    collectives: Collectives  # Exists once the channel is open.

    def open(self, deadline: Deadline) -> None:
        """Join the group, and return once every rank has."""

    def split(self, subgroup: Subgroup, adopt: Adopt, deadline: Deadline) -> None:
        """Form a subgroup. If this rank is a member, pass its new channel to ``adopt``."""

    def poll(self) -> None:
        """Take in the peers' news, if no thread does that already."""

    def explain_timeout(self, description: str, waited: float) -> DistributedError:
        """Say which ranks kept an operation waiting."""

    def close(self) -> None:
        """Tell the peers that this rank is leaving, and free everything."""
