"""Count the bytes and collectives of a tree at 2 to 16 ranks.

Ranks are threads, and the figures are their communicators' own counts, so they don't depend on the
machine's load. The GPU rows run under emulation. They count the buffers given to NCCL, and assume a
ring for the bytes sent. Columns, bins and depth fix those buffers, so few rows are enough.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report, workloads
from benchmarks.libraries import BINS, DEPTH, RATE
from gbdist import GBDistClassifier
from gbdist.engines import cost_model
from tests.emulator import emulated_gpus
from tests.ranks import run_ranks

EMULATED_ROWS = 4000  # Enough to fill every bin.


def _ring_share(ranks: int) -> float:
    """What a rank sends in a ring all-reduce, for each byte of the buffer."""
    return 2 * (ranks - 1) / ranks


def count(backend: str, ranks: int, X: np.ndarray, y: np.ndarray, trees: int) -> dict[str, Any]:
    """The busiest rank's mean traffic in each round but the first, which includes binning."""

    def fit(comm: Any) -> np.ndarray:
        readings = []
        GBDistClassifier(
            n_estimators=trees + 1,
            max_depth=DEPTH,
            max_bin=BINS,
            learning_rate=RATE,
            n_jobs=1,
            verbose=False,
            callbacks=[lambda state: readings.append(comm._traffic())],
        ).fit(*(np.array_split(each, ranks)[comm.rank] for each in (X, y)), comm=comm)
        return np.subtract(readings[-1], readings[0]) / trees

    collectives, sent = np.max(run_ranks(fit, ranks, backend, timeout=1800), axis=0)
    if backend == "nccl":
        sent *= _ring_share(ranks)
    return {"backend": backend, "ranks": ranks, "collectives": collectives, "bytes": sent}


def traffic_table(counts: list[dict[str, Any]], columns: int) -> str:
    whole = cost_model.histogram_bytes(cost_model.Workload(2**DEPTH, columns, 1, DEPTH, BINS))
    names = {"tcp": "CPU, TCP", "nccl": "GPU, NCCL (emulated)"}
    rows = []
    for each in counts:
        ring = _ring_share(each["ranks"]) * whole
        figures = each["collectives"], each["bytes"] / 1e6, ring / 1e6
        rows.append([names[each["backend"]], str(each["ranks"]), *map(report.number, figures)])
    header = ["collectives a tree", "MB that a rank sends a tree", "MB in the GPU cost model"]
    return report.markdown(["exchange", "ranks", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=int, default=[2, 4, 8, 16])
    add("--backends", nargs="+", choices=["tcp", "nccl"], default=["tcp", "nccl"])
    add("--rows", type=int, default=1_000_000, help="of tall, for the CPU")
    add("--columns", type=int, default=28)
    add("--trees", type=int, default=20, help="to average over, on the CPU")
    add("--out", type=Path, default=report.RESULTS, help="the folder for the results")
    options = parser.parse_args()

    X, y, _, _ = workloads.tall(options.rows, options.columns)
    counts = []
    if "tcp" in options.backends:
        counts += [count("tcp", ranks, X, y, options.trees) for ranks in options.ranks]
    if "nccl" in options.backends:
        few = X[:EMULATED_ROWS], y[:EMULATED_ROWS]
        with emulated_gpus(max(options.ranks)):
            counts += [count("nccl", ranks, *few, trees=1) for ranks in options.ranks]
    settings = {key: getattr(options, key) for key in ("rows", "columns", "trees")}
    results = {"settings": {**settings, "depth": DEPTH, "bins": BINS}, "counts": counts}
    tables = traffic_table(counts, options.columns)
    report.publish(options.out, "traffic", results, tables)


if __name__ == "__main__":
    main()
