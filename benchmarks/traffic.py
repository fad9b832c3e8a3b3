"""Count the bytes and collectives of a tree at 2 to 16 ranks.

Ranks are threads, and the figures are counts, so they don't depend on the machine's load. The GPU
rows run under emulation. They count the calls that NCCL gets, and assume rings for the bytes sent.
Columns, bins and depth fix those calls, so few rows are enough. The emulated GPUs' histograms are
in the host's memory: `--backends nccl --ranks 8 --columns 2000` takes over 10 GB.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import report, workloads
from benchmarks.libraries import BINS, DEPTH, RATE
from gbdist import GBDistClassifier
from gbdist.distributed.nccl.nccl_comm import NcclComm
from tests.emulator import emulated_gpus
from tests.ranks import run_ranks

EMULATED_ROWS = 4 * BINS  # Enough to fill every bin.
_TYPE_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8)  # By ncclDataType_t.


def ring_bytes(collective: str, nbytes: int, ranks: int) -> float:
    """What a rank sends. NCCL's count is the whole for an all-reduce, and otherwise one part."""
    return (ranks - 1) * nbytes * (2 / ranks if collective == "allReduce" else 1)


@contextmanager
def counting_nccl(ranks: int) -> Iterator[Counter[NcclComm]]:
    """The bytes that each rank's NCCL communicator has sent so far."""
    sent: Counter[Any] = Counter()
    enqueue = NcclComm.enqueue

    def counted(self: NcclComm, collective: str, args: tuple[int, ...], *more: Any) -> None:
        sent[self] += round(ring_bytes(collective, args[2] * _TYPE_BYTES[args[3]], ranks))
        enqueue(self, collective, args, *more)

    with mock.patch.object(NcclComm, "enqueue", counted):
        yield sent


def count(
    backend: str, ranks: int, X: np.ndarray, y: np.ndarray, trees: int, depth: int = DEPTH
) -> dict[str, Any]:
    """The busiest rank's mean traffic in each round but the first, which includes binning."""

    def read(comm: Any) -> tuple[int, int]:
        collectives, sent = comm._traffic()
        return collectives, by_nccl[comm._nccl_comm] if backend == "nccl" else sent

    def fit(comm: Any) -> np.ndarray:
        readings = []
        GBDistClassifier(
            n_estimators=trees + 1,
            max_depth=depth,
            max_bin=BINS,
            learning_rate=RATE,
            n_jobs=1,
            verbose=False,
            callbacks=[lambda state: readings.append(read(comm))],
        ).fit(*(np.array_split(each, ranks)[comm.rank] for each in (X, y)), comm=comm)
        return np.subtract(readings[-1], readings[0]) / trees

    with counting_nccl(ranks) as by_nccl:
        collectives, sent = np.max(run_ranks(fit, ranks, backend, timeout=1800), axis=0)
    # The root's histogram and one of each pair's, with two int64 a bin.
    whole = ring_bytes("allReduce", 2 ** (depth - 1) * X.shape[1] * BINS * 16, ranks)
    figures = {"collectives": collectives, "bytes": sent, "share_of_allreduce": sent / whole}
    return {"backend": backend, "ranks": ranks, **figures}


def traffic_table(counts: list[dict[str, Any]]) -> str:
    names = {"tcp": "CPU, TCP", "nccl": "GPU, NCCL (emulated)"}
    rows = []
    for each in counts:
        figures = each["collectives"], each["bytes"] / 1e6, each["share_of_allreduce"]
        rows.append([names[each["backend"]], str(each["ranks"]), *map(report.number, figures)])
    header = ["collectives a tree", "MB that a rank sends a tree", "share of a full all-reduce"]
    return report.markdown(["exchange", "ranks", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=int, default=[2, 4, 8, 16])
    add("--backends", nargs="+", choices=["tcp", "nccl"], default=["tcp", "nccl"])
    add("--rows", type=int, default=1_000_000, help="of tall, for the CPU")
    add("--columns", type=int, default=28)
    add("--depth", type=int, default=DEPTH)
    add("--trees", type=int, default=20, help="to average over, on the CPU")
    add("--out", type=Path, default=report.RESULTS, help="the folder for the results")
    options = parser.parse_args()

    counts, depth = [], options.depth
    if "tcp" in options.backends:
        X, y, _, _ = workloads.tall(options.rows, options.columns)
        counts += [count("tcp", ranks, X, y, options.trees, depth) for ranks in options.ranks]
    if "nccl" in options.backends:
        X, y, _, _ = workloads.tall(EMULATED_ROWS, options.columns)
        with emulated_gpus(max(options.ranks), memory=80 << 30):
            counts += [count("nccl", ranks, X, y, 1, depth) for ranks in options.ranks]
    settings = {key: getattr(options, key) for key in ("rows", "columns", "trees", "depth")}
    results = {"settings": {**settings, "bins": BINS}, "counts": counts}
    report.publish(options.out, "traffic", results, traffic_table(counts))


if __name__ == "__main__":
    main()
