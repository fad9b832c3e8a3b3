"""This process's NCCL communicators, kept to warn if several are open without `needs_sync`."""

import os
import threading
import weakref

from gbdist._warnings import GBDistRuntimeWarning, warn
from gbdist.distributed.state import GroupState

ADVICE = (
    "This process holds several NCCL communicators, and one has needs_sync=False. A kernel that "
    "is launched behind a collective can then deadlock them. Pass needs_sync=True to all of them, "
    "or give each its own process."
)

# Held from `warn_if_unsafe` to `register`, so that threads that start together see one another.
LOCK = threading.RLock()
# Each communicator's needs_sync. It serves only the warning; no group is looked up here.
_needs_sync: weakref.WeakKeyDictionary[GroupState, bool] = weakref.WeakKeyDictionary()
# Those that may deadlock, and so add ADVICE to their timeouts.
at_risk: weakref.WeakSet[GroupState] = weakref.WeakSet()
os.register_at_fork(after_in_child=_needs_sync.clear)


def warn_if_unsafe(needs_sync: bool) -> None:
    """Call this before a new communicator allocates anything, as warnings may be errors."""
    if _conflicts(needs_sync):
        warn(ADVICE, GBDistRuntimeWarning)


def register(group: GroupState, needs_sync: bool) -> None:
    if others := _conflicts(needs_sync):
        at_risk.update([group, *others])
    _needs_sync[group] = needs_sync


def _conflicts(needs_sync: bool) -> list[GroupState]:
    """The open communicators, if a new one with this flag could deadlock with them."""
    with LOCK:
        others = {c: on for c, on in _needs_sync.items() if c.is_open}
    return [] if needs_sync and all(others.values()) else list(others)
