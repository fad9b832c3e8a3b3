"""What MPI has once per process: its start, its end, and our copy of MPI_COMM_WORLD.

Every group lives on that one copy, apart from the user's messages, and is told from other
groups by tags. So making a subgroup needs no MPI_Comm_split, which has no non-blocking form.
"""

import atexit
import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from gbdist.distributed.errors import DistributedError
from gbdist.distributed.executor import close_all
from gbdist.distributed.timeouts import SLICE, Deadline

# Seconds for MPI_Finalize, which waits for every rank, once one of them has proved to be stuck.
_FINALIZE_SECONDS = 10.0


class Address(NamedTuple):
    """Where a member of a group receives: data under ``tag``, control messages under the next."""

    process: int
    tag: int


class World:
    def __init__(self) -> None:
        self.mpi: Any = None
        self.comm: Any = None
        self._joining = threading.Lock()
        self._starting: Future[None] | None = None
        self._copying: Any = None
        self._tag_exchange: tuple[Any, np.ndarray] | None = None
        self._tags = itertools.count(0, 2)
        self._unfinished: list[Any] = []
        self._unfinished_lock = threading.Lock()
        self._has_stuck_peer = False
        self._finalizing, self._finalized = threading.Event(), threading.Event()

    def join(self, deadline: Deadline) -> list[Address]:
        """Wait for every process, and return their addresses in a new group.

        These MPI calls cannot be cancelled, so after a timeout the next call resumes them.
        """
        while not self._joining.acquire(timeout=SLICE):
            deadline.check()
        try:
            self._starting = self._starting or _in_background(self._start)
            deadline.until(self._starting.done)
            self._starting.result()
            if self.mpi.Is_finalized():
                raise DistributedError("MPI has been finalized, and cannot be used again.")
            deadline.until(self._copying.Test)
            self.comm.Set_errhandler(self.mpi.ERRORS_RETURN)
            if self._tag_exchange is None:
                tags = np.full(self.comm.Get_size(), self.new_tag(), np.int64)
                self._tag_exchange = self.comm.Iallgather(self.mpi.IN_PLACE, tags), tags
            request, tags = self._tag_exchange
            deadline.until(request.Test)
            self._tag_exchange = None
            return [Address(*pair) for pair in enumerate(tags.tolist())]
        finally:
            self._joining.release()

    def new_tag(self) -> int:
        return next(self._tags)

    def keep(self, requests: Iterable[Any]) -> None:
        """Hold unfinished requests, and so their buffers, for as long as MPI may use them."""
        with self._unfinished_lock:
            self._unfinished = [r for r in (*self._unfinished, *requests) if not r.Test()]

    def note_stuck_peer(self) -> None:
        """Note that some process is stuck, so that this one does not wait for it at exit."""
        if not self._has_stuck_peer:
            self._has_stuck_peer = True
            _in_background(self._quit_unless_finalized)  # Now, as no thread can start at exit.
            atexit.register(self._finalize)

    def _start(self) -> None:
        mpi = self.mpi = _import_unstarted()
        if not mpi.Is_initialized():
            # This waits for every process, and mpi4py would hold the GIL meanwhile.
            start = ctypes.CDLL(mpi.__file__).MPI_Init_thread
            if status := start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
                raise DistributedError(f"MPI_Init_thread failed with code {status}.")
        if mpi.Is_finalized():
            return
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise DistributedError(
                "MPI was started without MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level at "
                "its default, or use the 'tcp' backend."
            )
        # mpi4py finalizes after Python has freed its objects, and MPI may still be using ours.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.comm, self._copying = mpi.COMM_WORLD.Idup()

    def _finalize(self) -> None:
        close_all()
        if self.comm is not None and not self.mpi.Is_finalized():
            self._finalizing.set()
            ctypes.CDLL(self.mpi.__file__).MPI_Finalize()  # Without the GIL.
            self._finalized.set()

    def _quit_unless_finalized(self) -> None:
        self._finalizing.wait()
        if not self._finalized.wait(_FINALIZE_SECONDS):
            sys.stdout.flush()
            print("gbdist: another MPI process is stuck; ending the job.", file=sys.stderr)
            os._exit(1)  # Makes mpirun stop the others.


WORLD = World()


def _import_unstarted() -> Any:
    try:
        import mpi4py

        settings = mpi4py.rc.initialize, mpi4py.rc.finalize
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        try:
            from mpi4py import MPI
        finally:
            mpi4py.rc.initialize, mpi4py.rc.finalize = settings
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"The 'mpi' backend needs mpi4py and an MPI library ({error}). Install Open MPI or "
            "MPICH, and gbdist with the mpi extra; or use the 'tcp' backend."
        ) from error
    return MPI


def _in_background(function: Callable[[], None]) -> Future[None]:
    """Run a call that may never return, on a thread that cannot keep the process alive."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            function()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gbdist-mpi", daemon=True).start()
    return future
