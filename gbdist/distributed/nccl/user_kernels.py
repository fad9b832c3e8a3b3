"""The launch of a caller's kernel, as an operation of an NCCL communicator."""

from collections.abc import Sequence
from typing import Any

from gbdist import gpu
from gbdist.distributed.executor import Operation
from gbdist.distributed.nccl import arguments
from gbdist.distributed.nccl.stream import GroupStream
from gbdist.gpu.stream import Dimensions, kernel_arguments


def plan_launch(
    stream: GroupStream,
    kernel: Any,
    grid: Dimensions,
    block: Dimensions,
    args: Sequence[Any],
    shared: int,
) -> tuple[Operation[gpu.Event], list[gpu.BorrowedArray]]:
    """The operation, and the caller's arrays, which go to `release` once it has run."""
    loaded = arguments.as_kernel(stream.device, kernel)
    grid = arguments.check_dimensions(grid, "grid")
    block = arguments.check_dimensions(block, "block")
    borrowed_args = {
        index: arguments.borrow(stream.device, arg)
        for index, arg in enumerate(args)
        if gpu.is_device_array(arg)
    }
    values = [
        borrowed_args[index].array if index in borrowed_args else arg
        for index, arg in enumerate(args)
    ]
    kernel_arguments(values)

    def steps() -> gpu.Event:
        for borrowed in borrowed_args.values():
            if borrowed.ready is not None:
                stream.after(borrowed.ready)
        stream.launch(loaded, grid, block, values, shared)
        if any(borrowed.needs_host_wait for borrowed in borrowed_args.values()):
            stream.synchronize()
        return stream.record()

    # CuPy loads a kernel at its first launch, which can block, so that is left to the executor.
    operation = Operation(
        f"the launch of {loaded.name}",
        lambda deadline: stream.within(deadline, steps),
        counted=False,
        inline=loaded is kernel,
    )
    return operation, list(borrowed_args.values())


def release(borrowed_args: list[gpu.BorrowedArray], launched: gpu.Event) -> None:
    for borrowed in borrowed_args:
        borrowed.release(launched)
