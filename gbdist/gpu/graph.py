"""CUDA graphs: a fixed run of kernels, memsets and copies that one call enqueues."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gbdist.gpu.device import Device


class StreamCall(NamedTuple):
    """A CuPy call that enqueues one operation, and the memory that the operation uses."""

    uses: object
    function: Callable[..., object]
    args: tuple[Any, ...]


class GraphPart(NamedTuple):
    """One of CuPy's graphs. CUDA keeps only the addresses of what its calls use."""

    handle: Any
    calls: Sequence[StreamCall]


class Graph(NamedTuple):
    """What `Stream.capture` recorded, for that stream's `launch_graph`."""

    stream: int
    parts: Sequence[GraphPart]


def instantiate(device: Device, stream: Any, calls: Sequence[StreamCall]) -> GraphPart:
    """Capture these calls from an idle CuPy stream. The GPU must be current."""
    # The other modes would make allocations fail: on every thread of the process, or on this one,
    # where the garbage collector may free memory at any moment.
    stream.begin_capture(device.cuda.runtime.streamCaptureModeRelaxed)
    try:
        for call in calls:
            call.function(*call.args)
    except BaseException:
        with suppress(device.cuda.runtime.CUDARuntimeError):  # An error invalidates the capture.
            stream.end_capture()
        raise
    handle = stream.end_capture()
    handle.upload(stream)  # Or the first launch would do that, perhaps behind a collective.
    return GraphPart(handle, calls)
