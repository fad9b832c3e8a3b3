"""Warns when NCCL communicators share a process without `needs_sync`, which can deadlock."""

import os
import threading
import weakref

from gbdist._alerts import warn
from gbdist.distributed.lifecycle import Lifecycle

ADVICE = (
    "This process holds several NCCL communicators, and one has needs_sync=False. A kernel that "
    "is launched behind a collective can then deadlock them. Pass needs_sync=True to all of them, "
    "or give each its own process."
)

# Held from `warn_if_unsafe` to `register`, so that threads that start together see one another.
LOCK = threading.RLock()
# Each communicator's needs_sync. Held only for the warning: nothing looks a group up here.
_flags: weakref.WeakKeyDictionary[Lifecycle, bool] = weakref.WeakKeyDictionary()
at_risk: weakref.WeakSet[Lifecycle] = weakref.WeakSet()
os.register_at_fork(after_in_child=_flags.clear)


def warn_if_unsafe(needs_sync: bool) -> None:
    """Call this before a new communicator holds anything, as a warning may be raised."""
    if _unsafe_company(needs_sync):
        warn(ADVICE, RuntimeWarning)


def register(communicator: Lifecycle, needs_sync: bool) -> None:
    if others := _unsafe_company(needs_sync):
        at_risk.update([communicator, *others])
    _flags[communicator] = needs_sync


def _unsafe_company(needs_sync: bool) -> list[Lifecycle]:
    """The open communicators, if a new one with this flag could deadlock with them."""
    with LOCK:
        others = {c: flag for c, flag in _flags.items() if c._error is None and not c._closed}
    return [] if needs_sync and all(others.values()) else list(others)
