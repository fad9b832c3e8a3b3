"""Checks on what callers hand to an NCCL communicator: devices, buffers and kernels."""

import numbers
import re
from typing import Any

import numpy as np

from gbdist import gpu
from gbdist.distributed.buffers import check_array
from gbdist.distributed.config import as_integer
from gbdist.distributed.nccl.collectives import check_reducible
from gbdist.gpu.runtime import load_cupy
from gbdist.gpu.stream import prepare_export


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def parse_device(device: Any) -> int | None:
    """Read an index, "cuda:1", or a device of CuPy or PyTorch. None leaves the choice open."""
    value = getattr(device, "id", device)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if device is None or str(device) == "cuda":
        return None
    if match := re.fullmatch(r"cuda:([0-9]+)", str(device)):
        return int(match[1])
    raise ValueError(f"device must be a GPU's index or a name like 'cuda:0'; got {device!r}.")


def default_device(local_rank: int | None, world_size: int) -> int:
    gpu.require_devices([])
    # CUDA_VISIBLE_DEVICES may show each rank only its own GPU. If a cgroup hides the others
    # instead, NCCL fails to connect. That looks the same here, so its error gives the remedy.
    if gpu.device_count() == 1:
        return 0
    if local_rank is None and world_size > 1:
        raise ValueError("This rank's GPU is unknown. Pass device=, or set LOCAL_RANK.")
    return local_rank or 0


def borrow(
    device: gpu.Device, buffer: Any, *, writable: bool = False, op: str | None = None
) -> gpu.BorrowedArray:
    """View a caller's CUDA array, after the same checks that a host buffer gets."""
    try:
        borrowed = gpu.BorrowedArray(device, buffer)
    except gpu.GpuError as error:
        raise ValueError(str(error)) from None
    like = np.empty(0, borrowed.array.dtype)
    like.flags.writeable = not borrowed.is_read_only
    check_array(like, writable=writable, op=op)
    if op is not None:
        check_reducible(like.dtype, op)
    return borrowed


def wrap_like(result: gpu.DeviceArray, borrowed: gpu.BorrowedArray) -> Any:
    """Return a CuPy array if the argument was one. Other libraries can import ours as it is."""
    if not borrowed.is_foreign:
        return result
    prepare_export(result, borrowed.stream)
    cupy, buffer = load_cupy(), borrowed.original
    return result.device.call(cupy.asarray, result) if isinstance(buffer, cupy.ndarray) else result


def check_dimensions(value: Any, name: str) -> tuple[int, ...]:
    lengths = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(lengths) <= 3:
        raise TypeError(f"{name} must have one to three dimensions; got {value!r}.")
    return tuple(as_integer(length, name) for length in lengths)


def as_kernel(device: gpu.Device, kernel: Any) -> gpu.Kernel:
    """Take one of our kernels, or one that is called like `cupy.RawKernel`."""
    if isinstance(kernel, gpu.Kernel):
        if kernel.device != device:
            raise ValueError(f"{kernel.name} is loaded on {kernel.device}, not on {device}.")
        return kernel
    if not callable(kernel):
        raise TypeError(f"kernel must be a cupy.RawKernel; got {type(kernel).__name__}.")

    def function(grid: Any, block: Any, args: Any, shared_mem: int, stream: Any) -> None:
        kernel(grid, block, tuple(args), shared_mem=shared_mem, stream=stream)

    return gpu.Kernel(getattr(kernel, "name", "a kernel"), device, function)
