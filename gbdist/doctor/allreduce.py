"""Checks and times an all-reduce."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gbdist.distributed import Communicator, MemoryStore, NcclDeviceCommunicator, init_process_group
from gbdist.doctor.findings import Findings, Problem

_TIMEOUT = 60.0


def on_loopback() -> Findings:
    store = MemoryStore()

    def run_rank(rank: int) -> str:
        with init_process_group(
            "tcp", rank=rank, world_size=2, store=store, timeout=_TIMEOUT
        ) as comm:
            return time_allreduce(comm)

    with ThreadPoolExecutor(2) as pool:
        timing, _ = pool.map(run_rank, range(2))
    yield timing


def across_job(backend: str) -> Findings:
    # This process holds one communicator.
    with init_process_group(backend, timeout=_TIMEOUT, needs_sync=False) as comm:
        yield time_allreduce(comm)


def time_allreduce(comm: Communicator) -> str:
    small, large = (_median_seconds(comm, size) for size in (8, 4 << 20))
    return (
        f"{comm.backend}, {comm.world_size} ranks: 8 bytes in {small * 1e6:.0f} us, "
        f"4 MiB in {large * 1e3:.1f} ms"
    )


def _median_seconds(comm: Communicator, size: int) -> float:
    stream = comm.stream if isinstance(comm, NcclDeviceCommunicator) else None
    # Each rank holds the maximum in turn, so a rank that is left out changes the result.
    places = np.arange(size // 8, dtype=np.int64)
    values = np.where(places % comm.world_size == comm.rank, places + 1, 0)
    buffer: Any = values if stream is None else stream.to_device(values)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        comm.allreduce(buffer, "max")
        if stream is not None:
            stream.synchronize()
        seconds.append(time.perf_counter() - start)
    if ((values if stream is None else stream.download(buffer)) != places + 1).any():
        raise Problem(f"The {comm.backend} all-reduce gave wrong numbers. Check the hardware.")
    return statistics.median(seconds)
