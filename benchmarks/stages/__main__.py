"""Account for a whole CPU fit by stage, and set each stage beside its limit.

A fit adds up histograms and searches them in one call. A second fit, run as if it had other ranks,
does the two apart, and its proportions divide that call's time.

The limit of the histograms is their bin updates at the rate that the same kernel reaches on rows
that are in cache. The limit of each other stage is the bytes that it must touch at the rate of a
memory copy, on the same threads.
"""

import argparse
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import report, workloads
from benchmarks.libraries import DEPTH, TREES, classifier
from gbdist.backends.cpu.trainer import CpuTrainer
from gbdist.backends.protocol import TreeSpec
from gbdist.training import booster, worker

STAGES = {
    "binning": ["bin_rows", "__init__"],
    "gradients": ["measure_derivatives", "tally_precision", "round_derivatives"],
    "histograms": ["build_histograms"],
    "split search": ["find_splits"],
    "partition and scores": ["start_tree", "apply_splits", "finish_tree"],
}


def timed_fit(X: Any, y: Any, threads: int, *, apart: bool, **changes: Any) -> tuple[Any, dict]:
    """The fitted estimator, and the seconds of each stage."""
    seconds: Counter = Counter()

    def timed(function: Callable, stage: str) -> Callable:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[stage] += time.perf_counter() - start
            return result

        return call

    def tree_spec(*fields: Any, distributed: bool) -> TreeSpec:
        return TreeSpec(*fields, distributed=apart)

    stage_of = {name: stage for stage, names in STAGES.items() for name in names}
    bin_rows = timed(worker.bin_rows, stage_of.pop("bin_rows"))
    methods = {name: timed(getattr(CpuTrainer, name), stage) for name, stage in stage_of.items()}
    estimator = classifier("gbdist", TREES, threads, X).set_params(**changes)
    with (
        mock.patch.multiple(CpuTrainer, **methods),
        mock.patch.multiple(booster, TreeSpec=tree_spec),
        mock.patch.multiple(worker, bin_rows=bin_rows),
    ):
        timed(estimator.fit, "whole fit")(X, y)
    return estimator, dict(seconds)


def stage_seconds(X: Any, y: Any, threads: int) -> tuple[Any, dict[str, float]]:
    estimator, seconds = timed_fit(X, y, threads, apart=False)
    _, apart = timed_fit(X, y, threads, apart=True)
    fused = seconds["histograms"] + seconds["split search"]
    seconds["histograms"] = fused / (1 + apart["split search"] / apart["histograms"])
    seconds["split search"] = fused - seconds["histograms"]
    seconds["Python"] = seconds["whole fit"] - sum(seconds[stage] for stage in STAGES)
    return estimator, seconds


def copy_rate(threads: int) -> float:
    """Bytes read and written in a second."""
    source, target = np.ones((2, threads, 2**25 // threads))
    with ThreadPoolExecutor(threads) as pool:

        def once() -> float:
            start = time.perf_counter()
            list(pool.map(np.copyto, target, source))
            return 2 * source.nbytes / (time.perf_counter() - start)

        return max(once() for _ in range(5))


def update_rate(threads: int) -> float:
    """Bin updates in a second, for one thread's roots in cache, times the threads."""
    X, y, _, _ = workloads.tall(rows=16_384)
    _, seconds = timed_fit(X, y, 1, apart=True, max_depth=1, n_estimators=1000)
    return threads * 1000 * X.size / seconds["histograms"]


def limits(estimator: Any, X: np.ndarray, copies: float, updates: float) -> dict[str, float]:
    table = estimator.tree_table()
    depth, count = np.asarray(table["depth"]), np.asarray(table["count"])
    # Nodes are breadth first, so siblings follow each other.
    smaller = count[(depth > 0) & (depth < DEPTH)].reshape(-1, 2).min(axis=1)
    rows = TREES * len(X)
    bins = sum(min(len(np.unique(column)), 256) for column in X.T)
    return {
        "binning": X.size * (X.itemsize + 1) / copies,
        "gradients": rows * 24 / copies,  # A label and a score in, two int32 out.
        "histograms": (rows + smaller.sum()) * X.shape[1] / updates,
        "split search": np.sum(depth < DEPTH) * bins * 16 / copies,
        # A row's number in and out and its bin at every level, and its score in and out.
        "partition and scores": (count[depth > 0].sum() * 9 + rows * 16) / copies,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["tall", "wide", "flights"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    copies, updates = copy_rate(threads), update_rate(threads)

    results = {}
    for name in options.workloads:
        X, y = (workloads.load(workloads.cached(name), part) for part in workloads.PARTS[:2])
        estimators, runs = zip(
            *(stage_seconds(X, y, threads) for _ in range(options.repeats)), strict=True
        )
        results[name] = {
            "seconds": {stage: statistics.median(run[stage] for run in runs) for stage in runs[0]},
            "limits": limits(estimators[0], X, copies, updates),
        }

    def cell(result: dict, stage: str) -> str:
        limit = result["limits"].get(stage)
        return f"{result['seconds'][stage]:.2f}" + (f" ({limit:.2f})" if limit else "")

    rows = [
        [stage, *(cell(result, stage) for result in results.values())]
        for stage in [*STAGES, "Python", "whole fit"]
    ]
    rates = {"copied_bytes_per_second": copies, "bin_updates_per_second": updates}
    everything = {"machine": report.machine(["gbdist"]), **rates, "workloads": results}
    table = report.markdown(["seconds (limit)", *results], rows)
    report.publish(report.RESULTS, "stages", everything, table)


if __name__ == "__main__":
    main()
