"""When more GPUs pay, and when processes do. Only a tree's Python in this model is measured.

A fit costs its start, the upload of the raw rows, and its trees. On the GPUs, a tree costs the work
on rows, which the workers divide; the launches and the split search; and an exchange of histograms
for each level, which grows with their number. Python enqueues that work meanwhile, so the slower
of the two sets the pace. The GPUs' rates are assumptions from data sheets.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

HISTOGRAM_BIN_BYTES = 16  # A gradient and a hessian, as int64.
_RAW_CELL_BYTES = 4
_ROW_STATE_BYTES = 48  # Label, score, derivatives and two row indices.
_LAUNCHES_PER_LEVEL = 6
# Below the root only the smaller sibling is summed, which on average has about this share.
_SMALLER_SIBLING = 0.35
# The partition reads an index twice, writes it once, and fetches a 32-byte sector for one bin.
_PARTITION_ROW_BYTES = 44
# More GPUs must save this share of the time to be taken from whoever else may want them.
_WORTHWHILE = 0.1
# From this size of a level's histograms on, ranks divide the columns: see the CUDA backend.
_SCATTERED_BYTES = 8 << 20


@dataclass(frozen=True)
class Workload:
    rows: int
    columns: int
    trees: int = 100  # Rounds times outputs.
    depth: int = 6
    bins: int = 256


@dataclass(frozen=True)
class Hardware:
    """By default, eight A100-class GPUs to a machine on NVLink, and 100 Gbit/s between machines."""

    bin_updates_per_second: float = 150e9
    memory_bytes_per_second: float = 1.2e12
    upload_bytes_per_second: float = 10e9
    usable_memory: float = 32e9
    launch_seconds: float = 10e-6
    gpus_per_machine: int = 8
    link_bytes_per_second: float = 100e9
    link_hop_seconds: float = 5e-6
    network_bytes_per_second: float = 10e9
    network_hop_seconds: float = 20e-6
    group_start_seconds: float = 1.0  # NCCL's initialization, for each doubling of the ranks.
    # Python for one level of one rank's tree, from benchmarks/host_time. Threads take turns, and
    # also pay for handing over the GIL.
    process_level_seconds: float = 75e-6
    thread_level_seconds: float = 170e-6
    process_start_seconds: float = 0.5  # An estimate: all workers import NumPy and CuPy at once.
    copy_bytes_per_second: float = 1.5e9  # Into shared memory.


TYPICAL = Hardware()


def histogram_bytes(work: Workload) -> float:
    """The bytes that one tree all-reduces: the root, and one sibling of each pair below it."""
    nodes = min(2 ** (work.depth - 1), max(work.rows, 1))
    return nodes * work.columns * work.bins * HISTOGRAM_BIN_BYTES


def _is_scattered(work: Workload) -> bool:
    return histogram_bytes(work) / work.depth >= _SCATTERED_BYTES


def compute_seconds(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> float:
    """One tree's kernels on one worker."""
    rows = work.rows / workers
    updates = rows * work.columns * (1 + _SMALLER_SIBLING * (work.depth - 1))
    moved = rows * (_ROW_STATE_BYTES + _PARTITION_ROW_BYTES * work.depth)
    scanned = 4 * histogram_bytes(work)  # Cleared, subtracted, and both siblings searched.
    if _is_scattered(work):
        scanned *= (1 + 3 / workers) / 4
    return (
        updates / hardware.bin_updates_per_second
        + (moved + scanned) / hardware.memory_bytes_per_second
        + work.depth * _LAUNCHES_PER_LEVEL * hardware.launch_seconds
    )


def exchange_seconds(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> float:
    """One tree's collectives, at the pace of the slowest link that they cross."""
    if workers <= hardware.gpus_per_machine:
        rate, hop = hardware.link_bytes_per_second, hardware.link_hop_seconds
    else:
        rate, hop = hardware.network_bytes_per_second, hardware.network_hop_seconds
    # A ring all-reduce is a reduce-scatter and an all-gather of the same size.
    sent = (1 if _is_scattered(work) else 2) * (workers - 1) / workers * histogram_bytes(work)
    return sent / rate + work.depth * 2 * math.log2(workers) * hop


def host_seconds(
    work: Workload, workers: int, launcher: str, hardware: Hardware = TYPICAL
) -> float:
    """One tree's Python in the busiest interpreter."""
    if launcher == "threads" and workers > 1:
        return work.depth * workers * hardware.thread_level_seconds
    return work.depth * hardware.process_level_seconds


def fit_seconds(
    work: Workload, workers: int, hardware: Hardware = TYPICAL, launcher: str = "threads"
) -> float:
    raw_bytes = work.rows * work.columns * _RAW_CELL_BYTES
    start = hardware.group_start_seconds * math.log2(workers)
    if launcher == "processes":  # The data is copied while the interpreters start.
        start += max(hardware.process_start_seconds, raw_bytes / hardware.copy_bytes_per_second)
    upload = raw_bytes / workers / hardware.upload_bytes_per_second
    tree = compute_seconds(work, workers, hardware) + exchange_seconds(work, workers, hardware)
    return start + upload + work.trees * max(tree, host_seconds(work, workers, launcher, hardware))


def processes_pay(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> bool:
    """Whether the Python that processes save is worth their start."""
    return fit_seconds(work, workers, hardware, "processes") < fit_seconds(work, workers, hardware)


def fewest_workers(work: Workload, hardware: Hardware = TYPICAL) -> int:
    """The GPUs that it takes to hold the bins, by row and by column, and each row's state."""
    cell = 1 if work.bins <= 256 else 2
    needed = work.rows * (2 * cell * work.columns + _ROW_STATE_BYTES)
    return max(1, math.ceil(needed / hardware.usable_memory))


def best_worker_count(
    work: Workload,
    available: int,
    hardware: Hardware = TYPICAL,
    launchers: Collection[str] = ("threads",),
) -> int:
    """The fewest of `available` GPUs that hold the data and come close to the best time."""
    counts = range(min(fewest_workers(work, hardware), available), available + 1)
    seconds = {
        count: min(fit_seconds(work, count, hardware, each) for each in launchers)
        for count in counts
    }
    best = min(seconds.values())
    return min(count for count in counts if seconds[count] * (1 - _WORTHWHILE) <= best)
