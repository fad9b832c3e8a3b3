"""A communicator's CUDA stream. It enforces `needs_sync`, and its waits notice a failed group."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gbdist.distributed.nccl.nccl_comm import NcclComm, poll
from gbdist.distributed.timeouts import Deadline
from gbdist.gpu import Device, DeviceArray, Event, Stream

T = TypeVar("T")


class _ThreadState(threading.local):
    deadline: Deadline | None = None


class GroupStream(Stream):
    """A stream that also carries NCCL's kernels.

    A wait ends when the group fails, and fails the group when it times out. It checks the group
    once more at the end, because an aborted collective finishes like any other, with wrong numbers.

    Parameters
    ----------
    device : Device
    timeout : float
    needs_sync : bool
    as_operation : callable
        Runs a wait that began outside any of the communicator's operations as one of them, so
        that it gets a deadline.
    """

    nccl_comm: NcclComm

    def __init__(
        self,
        device: Device,
        timeout: float,
        needs_sync: bool,
        as_operation: Callable[[Callable[[], None]], None],
    ) -> None:
        super().__init__(device, timeout)
        self._needs_sync = needs_sync
        self._as_operation = as_operation
        self._thread = _ThreadState()
        # The last collective's position in the stream, until the host has seen it finish.
        self._unfinished_collective: int | None = None

    def within(self, deadline: Deadline, work: Callable[..., T], *args: Any) -> T:
        """Run `work`, with all its waits on this stream under one operation's deadline."""
        self._thread.deadline = deadline
        try:
            return work(*args)
        finally:
            self._thread.deadline = None

    def collective(self, name: str, uses: object, *args: Any) -> None:
        """Enqueue one of NCCL's collectives, from inside `within`."""
        assert self._thread.deadline is not None
        self._refuse_in_capture("run a collective")
        self._admit(uses)
        self._unfinished_collective = self._position
        self.nccl_comm.enqueue(name, (*args, self.ptr), self._thread.deadline)

    def settle(self) -> None:
        """Under `needs_sync`, wait until no collective of ours is on the stream.

        NCCL's kernels block until their peers run. A call that the driver holds back behind one
        can keep other threads from launching, and one of those may be the peer.
        """
        if self._needs_sync and self._unfinished_collective is not None:
            self.device.call(self._drain)

    def synchronize(self) -> None:
        # Under `needs_sync` little is in flight, and an event would cost three turns at the GIL.
        if self._needs_sync and self._captured is None and self.device.call(self._spin_until_idle):
            self._unfinished_collective = None
            self._check_group()
        else:
            super().synchronize()

    def to_device(self, source: np.ndarray) -> DeviceArray:
        self.settle()  # Before the allocation too.
        return super().to_device(source)

    def _issue(
        self, uses: object, count: int, function: Callable[..., object], args: tuple[Any, ...]
    ) -> None:
        # Before graphs, memsets and copies too, which the driver may run as kernels.
        if self._needs_sync and self._unfinished_collective is not None:
            self._drain()
        super()._issue(uses, count, function, args)

    def _drain(self) -> None:
        # No result is read after this wait, so a short one need not check the group.
        if self._spin_until_idle():
            self._unfinished_collective = None
        else:
            super().synchronize()

    def _check_group(self) -> None:
        deadline = self._thread.deadline
        if deadline is None:
            self._as_operation(self._check_group)
            return
        self.nccl_comm.is_ready(deadline)
        for guard in deadline.guards:
            guard()

    def _block_until(self, event: Event) -> None:
        deadline = self._thread.deadline
        if deadline is None:
            self._as_operation(lambda: self._block_until(event))
            return
        poll(lambda: self.nccl_comm.is_ready(deadline) and event.done, deadline)
        self._check_group()
        if event.position >= (self._unfinished_collective or 0):
            self._unfinished_collective = None
