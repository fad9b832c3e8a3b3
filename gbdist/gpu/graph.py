"""CUDA graphs: a fixed run of kernels that one call enqueues.

They are built node by node through the driver, since CuPy can only capture them from a stream. In
any mode of capture, another thread that waits for the whole GPU, as `torch.cuda.synchronize` does,
gets an error and makes the capture fail too.
"""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any, NamedTuple

import numpy as np

from gbdist.gpu.device import Device, Kernel
from gbdist.gpu.runtime import started_driver


class _KernelNode(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{shape}Dim{axis}", c_uint) for shape in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("kernelParams", POINTER(c_char_p)),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


_HANDLES = POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "cuGraphCreate": [_HANDLES, c_uint],
    "cuGraphAddKernelNode_v2": [_HANDLES, c_void_p, _HANDLES, c_size_t, POINTER(_KernelNode)],
    "cuGraphInstantiateWithFlags": [_HANDLES, c_void_p, c_ulonglong],
    "cuGraphDestroy": [c_void_p],
    "cuGraphUpload": [c_void_p, c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}


class Launch:
    """A launch for a graph, with its arguments as they are now. They are in CuPy's form."""

    def __init__(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: Sequence[Any],
        shared_mem: int,
    ) -> None:
        self.uses = arguments
        values = (c_char_p * len(arguments))(*map(_bytes_of, arguments))
        shape = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3]
        self.node = _KernelNode(kernel.function.ptr, *shape, shared_mem, values)


class GraphPart:
    """One of CUDA's executable graphs. Make and launch it with the GPU current."""

    def __init__(self, device: Device, stream: int, launches: Sequence[Launch]) -> None:
        self.launches = launches  # CUDA keeps only the addresses of the memory that they use.
        self._stream = stream
        # The driver's codes are the runtime's.
        self._check = check = device.cuda.runtime.check_status
        driver, graph, self._handle = _driver(), c_void_p(), c_void_p()
        check(driver.cuGraphCreate(byref(graph), 0))
        try:
            after: tuple[Any, int] = None, 0
            for launch in launches:
                node = c_void_p()
                check(driver.cuGraphAddKernelNode_v2(byref(node), graph, *after, launch.node))
                after = byref(node), 1
            check(driver.cuGraphInstantiateWithFlags(byref(self._handle), graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._handle).atexit = False
        # Or the first launch would do that, perhaps behind a collective.
        check(driver.cuGraphUpload(self._handle, stream))

    def launch(self) -> None:
        """Enqueue the kernels, each after the one before."""
        self._check(_driver().cuGraphLaunch(self._handle, self._stream))


class Graph(NamedTuple):
    """What `Stream.capture` recorded, for that stream's `launch_graph`."""

    stream: int
    parts: Sequence[GraphPart]


def _bytes_of(argument: Any) -> bytes:
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tobytes()
    return bytes(c_void_p(None if argument is None else argument.ptr))


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = started_driver()
    for name, arguments in _SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver
