"""Runs a communicator's operations one at a time, under a deadline, on a thread of its own.

An operation is a plain blocking function, written once. A blocking call waits for its future,
and an ``_async`` call awaits it. Neither relies on the thread to come back, since it may be stuck
in NCCL, MPI or the system.
"""

import asyncio
import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, Protocol, TypeVar

from gbdist.distributed.errors import (
    DistributedError,
    DistributedTimeoutError,
    Recoverable,
    describe_exception,
)
from gbdist.distributed.state import INITIALIZATION, GroupState
from gbdist.distributed.timeouts import SLICE, Deadline, Expired

T = TypeVar("T")

# Seconds that the thread gets, past a deadline, to find out which ranks were late.
_OVERTIME = 3.0
# Seconds that it gets, after a failure, to stop using the caller's buffer.
_UNWIND = 1.5
# Seconds to wait for it to end. An abort inside NCCL may never return.
_JOIN = 2.0
_IDLE_POLL = 0.1


@dataclass(slots=True)
class Operation(Generic[T]):
    """One call on a communicator, validated and ready to run."""

    description: str
    run: Callable[[Deadline], T]
    # Whether it is a collective, which every rank must make in the same order.
    counted: bool = True
    # Whether a blocking caller may run it on its own thread when the executor is idle. That
    # saves two thread switches, which cost more than a small all-reduce does.
    inline: bool = False
    # Seconds, if not the group's timeout.
    timeout: float | None = None


class ExecutorHooks(Protocol):
    """What an executor needs from its communicator."""

    timeout: timedelta

    def _poll(self) -> None:
        """Raise if the group has failed in the background. Called between operations."""

    def _explain_timeout(self, description: str, waited: float) -> DistributedError:
        """Say which ranks kept an operation waiting."""

    def _finish(self, deadline: Deadline) -> None:
        """Complete the work in flight, before a clean close."""

    def _release(self) -> None:
        """Free everything. Called once, last, even after a failed initialization."""


class Executor:
    def __init__(self, communicator: ExecutorHooks, state: GroupState) -> None:
        self.communicator = communicator
        self._state = state
        self._queue: queue.SimpleQueue[tuple[Operation[Any], Future[Any]] | None]
        self._queue = queue.SimpleQueue()
        self._unfinished = 0
        self._turn = threading.Lock()  # Held by the thread that is running an operation.
        self._running: tuple[Operation[Any], Deadline] | None = None
        name = f"gbdist-rank-{state.rank}"
        # The caller's context holds its GBDIST_DISABLE, and says where its warnings go.
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._run], name=name, daemon=True
        )
        state.on_failure.append(lambda error: self._queue.put(None))

    def start(self) -> None:
        _started.add(self)
        self._thread.start()

    def open(self, initialize: Callable[[Deadline], None]) -> None:
        try:
            self.start()
            self.call(Operation(INITIALIZATION, initialize, counted=False))
        except BaseException as error:
            self._state.abort(describe_exception(error))
            self._join(_UNWIND)
            raise

    async def open_async(self, initialize: Callable[[Deadline], None]) -> None:
        try:
            self.start()
            await self.call_async(Operation(INITIALIZATION, initialize, counted=False))
        except DistributedError:
            await self._join_async(_UNWIND)
            raise

    def call(self, operation: Operation[T]) -> T:
        self._state.check_process()
        if operation.inline and self._is_idle():
            with self._turn:
                return self._perform(operation)
        future = self._submit(operation)
        try:
            _wait(future, self._supervise)
        except BaseException as error:
            self._abandon(operation, error)
            self._join(0 if isinstance(error, DistributedError) else _UNWIND)
            raise
        return future.result()

    async def call_async(self, operation: Operation[T]) -> T:
        self._state.check_process()
        future = self._submit(operation)
        try:
            await _wait_async(future, self._supervise)
        except BaseException as error:
            self._abandon(operation, error)
            if not isinstance(error, DistributedError | GeneratorExit):
                await self._join_async(_UNWIND)
            raise
        return future.result()

    def close(self) -> None:
        try:
            with self._closing() as operation:
                if operation:
                    self.call(operation)
        finally:
            self._join(_JOIN)

    async def close_async(self) -> None:
        try:
            with self._closing() as operation:
                if operation:
                    await self.call_async(operation)
        finally:
            await self._join_async(_JOIN)

    # On the caller's thread.

    @contextmanager
    def _closing(self) -> Iterator[Operation[None] | None]:
        """Yield the operation that closes an open group, and drop errors that cost us nothing."""
        # The caller's context says whether a fit's callback is closing, and so may use its GPU.
        state, context = self._state, copy_context()

        def run(deadline: Deadline) -> None:
            context.run(self.communicator._finish, deadline)
            with state.lock:
                state.closed = True
                self._queue.put(None)

        try:
            is_ours = state.is_open and os.getpid() == state.pid
            yield Operation("close", run, counted=False) if is_ours else None
        except DistributedError as error:
            lost_work = state.rank in error.ranks or isinstance(error, DistributedTimeoutError)
            if lost_work and not state.closed:
                raise

    def _is_idle(self) -> bool:
        return not self._unfinished and not self._turn.locked()

    def _submit(self, operation: Operation[T]) -> Future[T]:
        future: Future[T] = Future()
        with self._state.lock:
            if not self._state.is_open:
                raise self._state.final_error()
            self._unfinished += 1
            self._queue.put((operation, future))
        return future

    def _supervise(self) -> None:
        """Keep the caller's deadline even if the executor's thread is stuck."""
        state = self._state
        if state.error is not None:
            if time.monotonic() > state.failed_at + _UNWIND:
                raise state.final_error()
        elif (running := self._running) and running[1].remaining() < -_OVERTIME:
            operation, deadline = running
            starting = not operation.counted and operation.description.startswith(INITIALIZATION)
            what = "initializing process group" if starting else f"in {operation.description}"
            message = (
                f"Timed out {what} after {deadline.elapsed():.1f} s: {state.name} is stuck "
                "in a call to the system or to a library."
            )
            state.fail(DistributedTimeoutError(message, [state.rank]))
            raise state.final_error()

    def _abandon(self, operation: Operation[Any], error: BaseException) -> None:
        # The peers are, or will be, halfway through it, so the group cannot go on.
        self._state.abort(f"{operation.description} was interrupted by {describe_exception(error)}")

    def _join(self, seconds: float) -> None:
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    async def _join_async(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < end:
            await asyncio.sleep(0.002)

    # On the executor's thread, except for an inline operation.

    def _run(self) -> None:
        while self._step():
            pass
        try:
            with self._turn:
                self.communicator._release()
        finally:
            _started.discard(self)

    def _step(self) -> bool:
        """Run the next operation, or poll if none comes. Return False once told to stop."""
        try:
            task = self._queue.get(timeout=_IDLE_POLL)
        except queue.Empty:
            self._poll()
            return True
        if task is None:
            return False
        operation, future = task
        try:
            with self._turn:
                result, error = self._perform(operation), None
        except BaseException as raised:
            error = raised
        with self._state.lock:
            self._unfinished -= 1
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        return True

    def _poll(self) -> None:
        state = self._state
        try:
            if state.is_open:
                self.communicator._poll()
        except Exception as error:
            state.fail(state.blame_self(error, state.last_collective))

    def _perform(self, operation: Operation[T]) -> T:
        state = self._state
        state.check()
        deadline = Deadline(
            operation.timeout or self.communicator.timeout.total_seconds(), state.check
        )
        try:
            self._running = operation, deadline
            if operation.counted:
                state.last_collective = operation.description
                state.sequence += 1
            return operation.run(deadline)
        except Recoverable as recoverable:
            raise recoverable.error from None
        except Expired:
            state.fail(
                self.communicator._explain_timeout(operation.description, deadline.elapsed())
            )
        except Exception as error:
            state.fail(state.blame_self(error, operation.description))
        except BaseException as error:
            self._abandon(operation, error)
            raise
        finally:
            self._running = None
        raise state.final_error()


def _wait(future: Future[Any], supervise: Callable[[], None]) -> None:
    """Block until ``future`` is done or ``supervise`` raises. Signals get through."""
    while True:
        try:
            future.exception(SLICE)
            return
        except TimeoutError:
            supervise()


async def _wait_async(future: Future[Any], supervise: Callable[[], None]) -> None:
    """Like `_wait`, but yields to the event loop, and uses no executor."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set_result, None)

    future.add_done_callback(wake)
    while True:
        await asyncio.wait([done], timeout=4 * SLICE)
        if future.done():
            return
        supervise()


# Held only so that a program that ends without close() does not look like a crash to peers
# that are still in its last collective. Nothing looks a group up here.
_started: set[Executor] = set()
os.register_at_fork(after_in_child=_started.clear)


@atexit.register
def close_all() -> None:
    uncaught = getattr(sys, "last_value", None)
    for executor in list(_started):
        if uncaught is not None and not hasattr(sys, "ps1"):
            executor._state.abort(describe_exception(uncaught))
        elif not executor._is_idle():
            executor._state.abort("the process exited in the middle of an operation")
    for executor in list(_started):
        executor.close()
