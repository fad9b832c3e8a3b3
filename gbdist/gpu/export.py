"""Hands a result to the user as a CuPy array."""

from typing import Any

from gbdist.gpu.array import DeviceArray
from gbdist.gpu.borrowed import BorrowedArray
from gbdist.gpu.runtime import load_cupy
from gbdist.gpu.stream import prepare_export


def to_cupy(array: DeviceArray, given: Any = None) -> Any:
    """A CuPy array that owns the memory of `array`, which must be complete.

    The user may drop it while it is still being read on the default stream, on CuPy's current
    one, or on that of the CUDA array `given`. Its memory is not reused before those are past it.
    """
    device = array.device
    exported = device.call(load_cupy().asarray, array)
    for each in (exported,) if given is None else (exported, given):
        prepare_export(array, BorrowedArray(device, each).stream)
    return exported
