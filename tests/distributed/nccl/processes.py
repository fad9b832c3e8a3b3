"""NCCL ranks that are processes, on as many GPUs as there are."""

from gbdist import gpu
from gbdist.distributed import FileStore, init_process_group
from tests.gpu.hardware import pose_as_a_host


def join(path, rank, world_size, *, needs_sync=False, timeout=100):
    """Join a group. NCCL reads its settings once, so the process must not change its rank."""
    count = gpu.device_count()
    if world_size > count:
        pose_as_a_host(rank)
    return init_process_group(
        "nccl",
        rank=rank,
        world_size=world_size,
        store=FileStore(path),
        device=rank % count,
        needs_sync=needs_sync,
        timeout=timeout,
    )
