"""Count the bytes and collectives of a tree at 2 to 16 ranks, and tabulate the cost model.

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
MODEL_GPUS = (1, 2, 4, 8, 16, 32, 64)
MODEL_SHAPES = [(10**power, 28) for power in range(6, 11)] + [(400_000, 2000), (10**8, 500)]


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


def model_table() -> str:
    """Modelled seconds for 100 trees. A cell is empty where the rows don't fit."""
    rows = []
    for shape in MODEL_SHAPES:
        work = cost_model.Workload(*shape, trees=100, depth=DEPTH, bins=BINS)
        seconds = [
            report.number(cost_model.fit_seconds(work, gpus), 2)
            if gpus >= cost_model.fewest_workers(work)
            else ""
            for gpus in MODEL_GPUS
        ]
        best = cost_model.best_worker_count(work, MODEL_GPUS[-1])
        rows.append([f"{work.rows:,} x {work.columns:,}", *seconds, str(best)])
    gpus = [f"{count} GPU{'s' * (count > 1)}" for count in MODEL_GPUS]
    return report.markdown(["modelled seconds", *gpus, "GPUs that pay"], rows)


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
    tables = f"{traffic_table(counts, options.columns)}\n{model_table()}"
    report.publish(options.out, "traffic", results, tables)


if __name__ == "__main__":
    main()
