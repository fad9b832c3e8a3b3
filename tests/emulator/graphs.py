"""Stream capture and CUDA graphs, by the rules of CUDA's programming guide and runtime header.

Work on a stream is an `Operation`: it is checked when it is made, and then either enqueued or, in a
capture, kept for every launch of the graph. Where CUDA allows what would be a hazard for gbdist,
such as an event or a collective inside a capture, that is a `MisuseError`.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.emulator import memory
from tests.emulator.machine import MisuseError, machine

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
ILLEGAL_STATE, UNSUPPORTED, INVALIDATED, ISOLATION, WRONG_THREAD = 401, 900, 901, 905, 908


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        failure = machine.native.error(machine.selected or 0).decode()
        super().__init__(f"cudaErrorLaunchFailure: {failure}" if failure else f"error {status}")


@dataclass
class Operation:
    enqueue: Callable  # Takes the stream. All arguments are fixed in it.
    addresses: list  # Of the device memory that it uses; other numbers do no harm.


@dataclass
class Capture:
    mode: int
    position: int
    thread: int = field(default_factory=threading.get_ident)
    operations: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    is_valid: bool = True

    def invalidate(self, error):
        self.is_valid = False
        raise error

    def forbid_unsafe_call(self):
        """For cudaMalloc and its like, in a thread with the default capture mode."""
        is_own = self.thread == threading.get_ident()
        if self.mode == GLOBAL or (self.mode == THREAD_LOCAL and is_own):
            self.invalidate(CUDARuntimeError(UNSUPPORTED))


def submit(stream, operation):
    if (capture := stream._capture) is None:
        memory.require_ordered(stream, operation.addresses)
        _count("host_calls")
        operation.enqueue(stream)
    elif capture.is_valid:
        capture.operations.append(operation)
        capture.blocks += map(weakref.ref, memory.blocks_at(operation.addresses))
    else:
        raise CUDARuntimeError(INVALIDATED)


def begin_capture(stream, mode):
    machine.require_current(stream.device_id, "The stream")
    if stream._capture is not None:
        raise CUDARuntimeError(ILLEGAL_STATE)
    stream._capture = Capture(
        RELAXED if mode is None else mode, machine.native.enqueued(stream.ptr)
    )
    machine.captures.append(stream._capture)


def end_capture(stream):
    """CuPy instantiates the graph in the same call."""
    machine.require_current(stream.device_id, "The stream")
    capture, stream._capture = stream._capture, None
    if capture is None:
        raise CUDARuntimeError(ILLEGAL_STATE)
    machine.captures[:] = [other for other in machine.captures if other is not capture]
    if capture.mode != RELAXED and capture.thread != threading.get_ident():
        raise CUDARuntimeError(WRONG_THREAD)
    if not capture.is_valid:
        raise CUDARuntimeError(INVALIDATED)
    if machine.native.enqueued(stream.ptr) != capture.position:
        raise MisuseError("A collective was captured, which is not modelled.")
    _require_no_collective(stream.device_id, "Instantiating a graph")
    return Graph(stream.device_id, capture)


class Graph:
    def __init__(self, device, capture):
        self._device, self._operations, self._blocks = device, capture.operations, capture.blocks
        self._is_uploaded = False

    def upload(self, stream=None):
        machine.require_current(self._device, "The graph")
        if stream is None or stream.device_id != self._device:
            raise MisuseError("A graph is put on the default stream or another GPU's.")
        if stream._capture is not None:
            stream._capture.invalidate(CUDARuntimeError(UNSUPPORTED))
        if not self._is_uploaded:
            _require_no_collective(self._device, "Uploading a graph, as its first launch does,")
        self._is_uploaded = True

    def launch(self, stream=None):
        self.upload(stream)
        if any(block() is None for block in self._blocks):
            raise MisuseError("A graph is launched after memory that it uses was freed.")
        _count("host_calls")
        _count("graph_launches")
        for operation in self._operations:
            memory.require_ordered(stream, operation.addresses)
            operation.enqueue(stream)


def _require_no_collective(device, what):
    if machine.native.has_collective(device):
        raise MisuseError(f"{what} may allocate, and so block behind an unfinished collective.")


def _count(name):
    with machine.counters.lock:
        vars(machine.counters)[name] += 1
