"""Makes the fits of one process take turns on its GPUs.

NCCL may deadlock if two communicators on one GPU run at once, or run in different orders on
different GPUs. So a fit locks its GPUs, from NCCL's initialization to its teardown.

Waiting cannot deadlock. The ranks of a fit agree on one ticket, every GPU serves the oldest ticket
first, and a rank gives its GPU back unless all the other ranks got theirs. The ranks may be in
different processes: they compare notes through an all-gather on the host.
"""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gbdist.distributed.errors import DistributedError, DistributedTimeoutError
from gbdist.distributed.timeouts import SLICE

Allgather = Callable[[np.ndarray], Sequence[np.ndarray]]

# What a rank tells the others after each try, in rising order of importance.
_ACQUIRED, _WAITING, _TIMED_OUT, _DEADLOCKED = range(4)

# Teardowns wait for each other inside NCCL, so they share one ticket, older than any fit's.
_TEARDOWN_TICKET = (0, 0)
# A teardown that lasts longer is waiting for a peer to close, and no longer keeps fits out.
_TEARDOWN_SECONDS = 3.0

_mutex = threading.Lock()
_locks: set["GpuLock"] = set()  # Those that are held or waiting.
_enclosing: ContextVar["GpuLock | None"] = ContextVar("gbdist_gpu_lock", default=None)


def _reset_after_fork() -> None:
    global _mutex
    _mutex = threading.Lock()
    _locks.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def _alone(values: np.ndarray) -> list[np.ndarray]:
    return [values]


def _enclosing_tickets() -> tuple[tuple[int, ...], ...]:
    enclosing = _enclosing.get()
    return enclosing._tickets if enclosing and enclosing._is_held else ()


def is_locked(device: int) -> bool:
    """Whether a fit holds this GPU, other than one whose callback is running this code."""
    enclosing, now = _enclosing.get(), time.monotonic()
    with _mutex:
        held = (lock for lock in _locks if lock._is_held and now <= lock._expires_at)
        return any(device in lock._devices and not lock._encloses(enclosing) for lock in held)


class GpuLock:
    """One fit's claim on GPUs of this process. Any thread may release it.

    A lock that is made inside another's `held` block, as by a fit in a callback, may use the GPUs
    of the enclosing fit, which stands still meanwhile.

    A wait fails once the fit ahead has reported no progress for `timeout` seconds.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._outer = _enclosing_tickets()
        self._tickets: tuple[tuple[int, ...], ...] = ()  # The enclosing fits', and then its own.
        self._devices: frozenset[int] = frozenset()
        self._is_held: bool = False
        self._is_torn_down = False
        self._progress_at = time.monotonic()
        self._expires_at = math.inf

    @contextmanager
    def held(
        self,
        devices: Collection[int],
        allgather: Allgather = _alone,
        on_wait: Callable[[], object] = lambda: None,
    ) -> Iterator[None]:
        """Run a fit under the lock. If a communicator has acquired it, that one releases it."""
        is_ours = not self._tickets
        if is_ours:
            self.acquire(devices, allgather, on_wait)
        token = _enclosing.set(self)
        try:
            yield
        finally:
            _enclosing.reset(token)
            if is_ours:
                self.release()

    def acquire(
        self, devices: Collection[int], allgather: Allgather, on_wait: Callable[[], object]
    ) -> None:
        """Return once every rank holds its GPUs. `on_wait` runs between tries, and may raise."""
        ticket = allgather(np.array([time.time_ns(), secrets.randbits(63)], np.int64))[0]
        self._wait(tuple(ticket.tolist()), devices, allgather, on_wait)

    def acquire_for_teardown(self, device: int, on_wait: Callable[[], object]) -> None:
        """Go ahead of all waiting fits, with no word to the peers, which may have closed."""
        self._outer = _enclosing_tickets()  # Where the group closes, not where it was opened.
        self._wait(_TEARDOWN_TICKET, [device], _alone, on_wait)
        self._expires_at = time.monotonic() + _TEARDOWN_SECONDS

    def seize_for_teardown(self, device: int) -> None:
        """Keep new fits off the GPU for a moment, without waiting: an abort must never wait."""
        with _mutex:
            if not self._is_held:
                self._tickets, self._devices = (*self._outer, _TEARDOWN_TICKET), frozenset([device])
                self._is_held, self._progress_at = True, time.monotonic()
                self._expires_at = self._progress_at + _TEARDOWN_SECONDS
                _locks.add(self)

    def report_progress(self, *_: object) -> None:
        self._progress_at = time.monotonic()

    def release(self) -> None:
        with _mutex:
            self._is_held = False
            _locks.discard(self)
            self._release_ranks_if_torn_down()

    def release_after_teardown(self) -> None:
        """Release together with the group's other ranks in this process, or in a few seconds.

        NCCL frees all their communicators, on all their GPUs, in the last one's destroy or abort.
        """
        with _mutex:
            self._is_torn_down = True
            self._expires_at = min(self._expires_at, time.monotonic() + _TEARDOWN_SECONDS)
            self._release_ranks_if_torn_down()

    def _release_ranks_if_torn_down(self) -> None:
        ranks = [lock for lock in _locks if lock._is_held and lock._tickets == self._tickets]
        if all(lock._is_torn_down for lock in ranks):
            for lock in ranks:
                lock._is_held = False
                _locks.discard(lock)

    def _wait(
        self,
        ticket: tuple[int, ...],
        devices: Collection[int],
        allgather: Allgather,
        on_wait: Callable[[], object],
    ) -> None:
        self._tickets, self._devices = (*self._outer, ticket), frozenset(devices)
        self._progress_at = started = time.monotonic()
        try:
            while True:
                now = time.monotonic()
                reports = np.array(allgather(np.array(self._try(now, started), np.int64)))
                states, busy_devices, idle_milliseconds = reports.T
                rank = int(states.argmax())
                if states[rank] == _ACQUIRED:
                    self.report_progress()
                    return
                self._is_held = False
                # Those behind us in the queue progress when those ahead of us do.
                self._progress_at = now - idle_milliseconds.max() / 1000
                if states[rank] != _WAITING:
                    where = f" on rank {rank}" if len(reports) > 1 else ""
                    raise _error(states[rank], f"cuda:{busy_devices[rank]}{where}", now - started)
                time.sleep(SLICE)
                on_wait()
        except BaseException:
            self.release()
            raise

    def _try(self, now: float, started: float) -> tuple[int, int, int]:
        """Take the GPUs if they are free. Return the state, a busy GPU, and its idle time in ms."""
        with _mutex:
            _locks.add(self)
            ahead = [other for other in _locks if self._yields_to(other, now)]
            if not ahead:
                self._is_held = True
                return _ACQUIRED, 0, 0
            slowest = min(ahead, key=GpuLock._last_progress)
            idle = max(0, now - slowest._last_progress())
            state = _TIMED_OUT if min(idle, now - started) > self._timeout else _WAITING
            if circular := next(filter(self._may_deadlock_with, ahead), None):
                state, slowest = _DEADLOCKED, circular
            return state, min(self._devices & slowest._devices), int(1000 * idle)

    def _encloses(self, other: "GpuLock | None") -> bool:
        """Whether `other` belongs to the same fit, or to one nested in it."""
        return other is not None and other._tickets[: len(self._tickets)] == self._tickets

    def _yields_to(self, other: "GpuLock", now: float) -> bool:
        if not self._devices & other._devices or other._encloses(self) or other._expires_at < now:
            return False
        return other._is_held or (other._outer == self._outer and other._tickets < self._tickets)

    def _last_progress(self) -> float:
        return max(lock._progress_at for lock in _locks if self._encloses(lock))

    def _may_deadlock_with(self, holder: "GpuLock") -> bool:
        """Whether a nested fit waits on each side. Only nested fits hold GPUs while they wait.

        The younger of the two gives up.
        """
        if not self._outer or holder._tickets[0] == self._tickets[0]:
            return False
        return any(
            lock._outer
            and not lock._is_held
            and holder._encloses(lock)
            and lock._tickets[-1] < self._tickets[-1]
            for lock in _locks
        )


def _error(state: int, gpu: str, waited: float) -> DistributedError:
    if state == _DEADLOCKED:
        return DistributedError(
            f"A fit inside a callback needs {gpu}, but that belongs to a fit whose own callback is "
            "waiting for a GPU, so neither might ever go on. Give a nested fit only GPUs of the "
            "fit that calls it, or device='cpu'."
        )
    return DistributedTimeoutError(
        f"Timed out after {waited:.1f} s waiting for {gpu}. Fits that share a GPU take turns, and "
        "the one ahead has not finished a round within the timeout. If it is only slow, raise "
        "timeout or choose another device. If its callback is waiting for this fit, call this fit "
        "on the callback's own thread. If it failed and NCCL has not let go of the GPU, restart "
        "the process."
    )
