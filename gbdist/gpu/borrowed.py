"""Other libraries' arrays, by way of the CUDA array interface."""

from typing import Any

import numpy as np

from gbdist.gpu.array import DeviceArray
from gbdist.gpu.device import Device, device_of
from gbdist.gpu.errors import GpuError
from gbdist.gpu.event import Event, record_event


class BorrowedArray:
    """A view of a CUDA array, and what it takes to use it in the right order.

    Make it on the thread that handed the array over: CuPy names that thread's current stream.

    Attributes
    ----------
    array : DeviceArray
        The view, which keeps the original alive.
    ready : Event or None
        The point that the producer's stream must reach before the array is used.
    is_foreign, is_read_only : bool
    """

    def __init__(self, device: Device, array: Any) -> None:
        location = device_of(array)
        if location not in (None, device):
            raise GpuError(f"The array is on {location}, but is needed on {device}. Move it.")
        self.array: DeviceArray = array
        self.ready: Event | None = None
        self.is_foreign = not isinstance(array, DeviceArray)
        self.is_read_only = False
        self._stream: int | None = None
        if self.is_foreign:
            # CuPy names the current GPU's stream, whichever GPU the array is on.
            self._borrow(device, array, device.call(lambda: array.__cuda_array_interface__))

    def _borrow(self, device: Device, owner: object, interface: dict[str, Any]) -> None:
        if interface.get("mask") is not None:
            raise ValueError("Masked CUDA arrays are not supported. Fill the gaps with NaN.")
        cuda = device.cuda
        address, self.is_read_only = interface["data"]
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(address, 0, owner, device.index), 0)
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and all(name for name, *_ in interface.get("descr") or [("",)]):
            dtype = np.dtype(interface["descr"])
        shape, strides = interface["shape"], interface.get("strides")
        self.array = DeviceArray(device, pointer, shape, dtype, strides)
        # PyTorch names no stream, nor does Numba for the default one, which ours do not wait for.
        self._stream = interface.get("stream") or cuda.runtime.streamLegacy
        self.ready = record_event(device, self._stream)

    def release(self, event: Event) -> None:
        """Make the producer's stream wait for `event`. The host does not wait."""
        if self._stream is not None:
            device = self.array.device
            device.call(device.cuda.runtime.streamWaitEvent, self._stream, event.handle.ptr)
