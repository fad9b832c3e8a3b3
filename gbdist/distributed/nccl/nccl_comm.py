"""One NCCL communicator, driven through the states of NCCL's non-blocking mode.

Each call leaves it in progress, and is followed by polls until it is ready again or has failed.
Ready means that the work is on the stream, not that it is done. A failure is final, and the only
call that may follow it is `abort`.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn, Self

from gbdist.distributed.errors import DistributedError
from gbdist.distributed.nccl import cupy_layout
from gbdist.distributed.nccl.library import (
    IN_PROGRESS,
    REMOTE_ERROR,
    SUCCESS,
    SYSTEM_ERROR,
    NcclLibrary,
)
from gbdist.distributed.timeouts import Deadline, Expired
from gbdist.gpu import Device
from gbdist.gpu.stream import backoff

_NO_COLOR = -1
# Seconds for the control links to name a dead peer, of which NCCL saw only a broken connection.
_VERDICT_SECONDS = 0.5
# Seconds that closing waits for NCCL before it goes on in the background.
_FINALIZE_SECONDS = 1.0


def poll(ready: Callable[[], object], deadline: Deadline) -> None:
    """Like `Deadline.until`, but eager at first: these waits are on every level of a tree."""
    start = time.monotonic()
    while not ready():
        deadline.check()
        backoff(time.monotonic() - start)


class NcclComm:
    """Calls are made with the GPU current, as NCCL would otherwise open a context on GPU 0."""

    def __init__(self, library: NcclLibrary, device: Device, *, nonblocking: bool) -> None:
        self._library = library
        self._device = device
        self.nonblocking = nonblocking
        self._communicator = cupy_layout.blank_communicator(library.nccl)
        # NCCL is not thread-safe, and an idle owner polls while a caller may start a collective.
        self._lock = threading.Lock()
        # A child from a split, until it is handed over. NCCL may write to it until we abort.
        self.child: Self | None = None
        self._is_splitting = False

    def get_unique_id(self, deadline: Deadline) -> bytes:
        drawn: list[bytes] = []
        nccl = self._library.nccl
        self._check(self._result_of(lambda: drawn.append(nccl.get_unique_id())), deadline)
        return drawn[0]

    def connect(self, unique_id: bytes, rank: int, size: int, deadline: Deadline) -> None:
        if not self.nonblocking:
            self._connect_on_thread(unique_id, rank, size, deadline)
            return
        config = cupy_layout.nonblocking_config(self._library.nccl)
        self._run(deadline, self._communicator.__init__, size, unique_id, rank, config)

    def new_child(self) -> Self:
        self.child = type(self)(self._library, self._device, nonblocking=self.nonblocking)
        return self.child

    def split(self, child: Self, color: int | None, key: int, deadline: Deadline) -> None:
        """Take part in a split. With a color, `child` becomes this rank's new communicator."""
        target = ctypes.addressof(cupy_layout.handle_field(child._communicator))
        split, parent = self._library.cdll.ncclCommSplit, self._communicator.comm
        # The call reports success while the split is still running, and its errors appear on the
        # parent. With no config of its own, the child is non-blocking like the parent.
        self._is_splitting = True
        self._run(deadline, split, parent, _NO_COLOR if color is None else color, key, target, None)
        if color is not None:
            poll(lambda: self.is_ready(deadline) and child._communicator.comm, deadline)
            child._await_ready(deadline)
        self._is_splitting = False

    def enqueue(self, collective: str, args: tuple[int, ...], deadline: Deadline) -> None:
        """Call a collective by CuPy's name, and return once it is on its stream."""
        self._run(deadline, getattr(self._communicator, collective), *args)

    def is_ready(self, deadline: Deadline) -> bool:
        """Tell whether no call is in progress. Raises an error that NCCL met meanwhile."""
        with self._lock:
            result = self._library.result_of(self._communicator.check_async_error)
        return self._check(result, deadline) == SUCCESS

    def finalize(self, deadline: Deadline) -> None:
        """Flush what peers still need, and raise NCCL's errors, which `destroy` would drop.

        NCCL may go on until the peers close too. They may be waiting for this call to return, as
        when one thread closes several ranks, so the rest of that wait is left to `destroy`.
        """
        grace = Deadline(min(deadline.remaining(), _FINALIZE_SECONDS), *deadline.guards)
        with suppress(Expired):
            self._run(grace, self._library.cdll.ncclCommFinalize, self._communicator.comm)

    def destroy(self, deadline: Deadline) -> None:
        """Free a finalized communicator, or abort one that does not get ready."""
        try:
            self._await_ready(deadline)
        except (Expired, DistributedError):
            self.abort()
        else:
            self._device.call(self._communicator.destroy)

    def abort(self) -> None:
        """Stop NCCL's kernels and threads. May never return; nobody else may be in a call."""
        # An abort frees memory, which waits for every kernel on the GPU, the child's too. But until
        # a split has succeeded, the parent's abort is what stops it, and writes to the child.
        if self.child is not None and not self._is_splitting:
            self.child.abort()
        self._device.call(self._communicator.abort)
        if self.child is not None:
            self.child.abort()

    def _run(self, deadline: Deadline, function: Callable[..., Any], *args: Any) -> None:
        with self._lock:
            result = self._result_of(function, *args)
        self._check(result, deadline)
        self._await_ready(deadline)

    def _await_ready(self, deadline: Deadline) -> None:
        poll(lambda: self.is_ready(deadline), deadline)

    def _result_of(self, function: Callable[..., Any], *args: Any) -> int:
        return self._device.call(self._library.result_of, function, *args)

    def _check(self, result: int, deadline: Deadline) -> int:
        if result not in (SUCCESS, IN_PROGRESS):
            self._raise(result, deadline)
        return result

    def _raise(self, result: int, deadline: Deadline) -> NoReturn:
        error = DistributedError(self._library.describe(result))
        if result in (SYSTEM_ERROR, REMOTE_ERROR):
            with suppress(Expired):
                Deadline(_VERDICT_SECONDS, *deadline.guards).sleep(_VERDICT_SECONDS)
        raise error

    def _connect_on_thread(
        self, unique_id: bytes, rank: int, size: int, deadline: Deadline
    ) -> None:
        """Initialize a blocking communicator, which cannot be interrupted, only left behind."""
        fresh = cupy_layout.blank_communicator(self._library.nccl)
        outcome: Future[int] = Future()

        def connect() -> None:
            try:
                outcome.set_result(self._result_of(fresh.__init__, size, unique_id, rank))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=connect, name=f"gbdist-nccl-init-{rank}", daemon=True).start()
        try:
            poll(outcome.done, deadline)
        except BaseException:
            outcome.add_done_callback(lambda _: self._device.call(fresh.abort))
            raise
        self._communicator = fresh
        self._check(outcome.result(), deadline)
        self._await_ready(deadline)  # NCCL_COMM_BLOCKING=0 overrides the mode.
