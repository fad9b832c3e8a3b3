"""When more GPUs pay. A model: its constants are assumptions from data sheets, not measurements.

A fit costs its start, the upload of the raw rows, and its trees. A tree costs the work on rows,
which the workers divide; the launches and the split search, which each repeats; and one ring
all-reduce of histograms for each level, which grows with their number.
"""

import math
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


TYPICAL = Hardware()


def histogram_bytes(work: Workload) -> float:
    """The bytes that one tree all-reduces: the root, and one sibling of each pair below it."""
    nodes = min(2 ** (work.depth - 1), max(work.rows, 1))
    return nodes * work.columns * work.bins * HISTOGRAM_BIN_BYTES


def compute_seconds(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> float:
    """One tree's kernels on one worker."""
    rows = work.rows / workers
    updates = rows * work.columns * (1 + _SMALLER_SIBLING * (work.depth - 1))
    moved = rows * (_ROW_STATE_BYTES + _PARTITION_ROW_BYTES * work.depth)
    scanned = 4 * histogram_bytes(work)  # Cleared, subtracted, and both siblings searched.
    return (
        updates / hardware.bin_updates_per_second
        + (moved + scanned) / hardware.memory_bytes_per_second
        + work.depth * _LAUNCHES_PER_LEVEL * hardware.launch_seconds
    )


def exchange_seconds(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> float:
    """One tree's all-reduces, at the pace of the slowest link that they cross."""
    if workers <= hardware.gpus_per_machine:
        rate, hop = hardware.link_bytes_per_second, hardware.link_hop_seconds
    else:
        rate, hop = hardware.network_bytes_per_second, hardware.network_hop_seconds
    sent = 2 * (workers - 1) / workers * histogram_bytes(work)
    return sent / rate + work.depth * 2 * math.log2(workers) * hop


def fit_seconds(work: Workload, workers: int, hardware: Hardware = TYPICAL) -> float:
    start = hardware.group_start_seconds * math.log2(workers)
    upload = work.rows / workers * work.columns * _RAW_CELL_BYTES / hardware.upload_bytes_per_second
    tree = compute_seconds(work, workers, hardware) + exchange_seconds(work, workers, hardware)
    return start + upload + work.trees * tree


def fewest_workers(work: Workload, hardware: Hardware = TYPICAL) -> int:
    """The GPUs that it takes to hold the bins, by row and by column, and each row's state."""
    cell = 1 if work.bins <= 256 else 2
    needed = work.rows * (2 * cell * work.columns + _ROW_STATE_BYTES)
    return max(1, math.ceil(needed / hardware.usable_memory))


def best_worker_count(work: Workload, available: int, hardware: Hardware = TYPICAL) -> int:
    """The fewest of `available` GPUs that hold the data and come close to the best time."""
    counts = range(min(fewest_workers(work, hardware), available), available + 1)
    seconds = {count: fit_seconds(work, count, hardware) for count in counts}
    best = min(seconds.values())
    return min(count for count in counts if seconds[count] * (1 - _WORTHWHILE) <= best)
