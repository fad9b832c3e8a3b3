"""Launch shapes, and device memory that is used again and again."""

from typing import Any

import numpy as np

from gbdist.gpu import DeviceArray, Kernel, Stream

WARP = 32
BLOCK = 256  # kBlock in kernels/cuda/runtime/threads.cuh.
_ALIGNMENT = 16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def load_kernels(stream: Stream, module: str, names: str) -> dict[str, Kernel]:
    """Load kernels ahead of their use, since loading behind a collective could deadlock."""
    loaded = stream.device.load_module(module)
    return {name: loaded.kernel(name) for name in names.split()}


def grid_for(stream: Stream, n_items: int, per_block: int = BLOCK) -> int:
    """The blocks for a grid-stride loop: no more than the items need or the GPU runs at once."""
    properties = stream.device.properties
    resident = properties.sm_count * (properties.max_threads_per_sm // BLOCK)
    return min(ceil_div(n_items, per_block), resident)


def launch_over(stream: Stream, kernel: Kernel, n_items: int, *args: Any) -> None:
    """Launch a kernel that has a grid-stride loop over `n_items`."""
    stream.launch(kernel, grid_for(stream, n_items), BLOCK, args)


class UploadBuffer:
    """Device memory for the small inputs and results of each round. It grows if it must."""

    def __init__(self, stream: Stream, nbytes: int = 0) -> None:
        self._stream = stream
        self._memory = stream.device.empty(nbytes, np.uint8)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self._memory.nbytes:
            nbytes = max(nbytes, 2 * self._memory.nbytes)
            self._memory = self._stream.device.empty(nbytes, np.uint8)

    def upload(self, *arrays: np.ndarray) -> list[DeviceArray]:
        """Flat copies of the arrays, made in one transfer. They last until the next call."""
        starts = np.cumsum([0] + [round_up(array.nbytes, _ALIGNMENT) for array in arrays]).tolist()
        self.reserve(starts[-1])
        packed = np.zeros(starts[-1], np.uint8)
        copies = []
        for start, array in zip(starts, arrays, strict=False):
            place = slice(start, start + array.nbytes)
            packed[place] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            copies.append(self._memory[place].view(array.dtype))
        self._stream.upload(self._memory[: len(packed)], packed)
        return copies
