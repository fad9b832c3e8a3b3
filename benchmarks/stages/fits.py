"""Fits whose time is divided among their stages, on real cores or on simulated ones."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from gbdist.backends.cpu.trainer import CpuTrainer
from gbdist.backends.protocol import TreeSpec
from gbdist.numerics.extension import native
from gbdist.training import booster, worker

STAGES = {
    "binning": ["bin_rows", "__init__"],
    "gradients": ["measure_derivatives", "tally_precision", "round_derivatives"],
    "histograms": ["build_histograms"],
    "split search": ["find_splits"],
    "partition and scores": ["start_tree", "apply_splits", "finish_tree"],
}
ROWS = [*STAGES, "Python", "whole fit"]


def _metered_fit(
    estimator: Any, X: Any, y: Any, meter: Callable[[], Any], *, apart: bool = False
) -> dict[str, Any]:
    """How far `meter` moved in each stage. Python is whatever is in no other."""
    moved: dict[str, Any] = defaultdict(float)

    def metered(function: Callable, stage: str) -> Callable:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = meter()
            result = function(*arguments, **keywords)
            moved[stage] += meter() - start
            return result

        return call

    def tree_spec(*fields: Any, **keywords: Any) -> TreeSpec:
        return replace(TreeSpec(*fields, **keywords), distributed=apart)

    stage_of = {name: stage for stage, names in STAGES.items() for name in names}
    bin_rows = metered(worker.bin_rows, stage_of.pop("bin_rows"))
    methods = {name: metered(getattr(CpuTrainer, name), stage) for name, stage in stage_of.items()}
    with (
        mock.patch.multiple(CpuTrainer, **methods),
        mock.patch.multiple(booster, TreeSpec=tree_spec),
        mock.patch.multiple(worker, bin_rows=bin_rows),
    ):
        metered(estimator.fit, "whole fit")(X, y)
    moved["Python"] = moved["whole fit"] - sum(moved[stage] for stage in STAGES)
    return {row: moved[row] for row in ROWS}


def stage_seconds(estimator: Any, X: Any, y: Any) -> dict[str, float]:
    """A fit adds up histograms and searches them in one call.

    A second fit, run as if it had other ranks, does the two apart, and its proportions divide that
    call's time.
    """
    seconds = _metered_fit(estimator, X, y, time.perf_counter)
    apart = _metered_fit(estimator, X, y, time.perf_counter, apart=True)
    fused = seconds["histograms"] + seconds["split search"]
    seconds["histograms"] = fused / (1 + apart["split search"] / apart["histograms"])
    seconds["split search"] = fused - seconds["histograms"]
    return seconds


def simulated_seconds(estimator: Any, X: Any, y: Any) -> dict[str, dict[str, float]]:
    """Each stage of a fit whose threads are simulated on one core; see thread_pool.h.

    `serial` is the time outside parallel loops, `work` the time in them, and `span` the time in
    them if each thread had a core. The split search is part of the histograms.
    """
    pools, make_pool = [], native.ThreadPool

    def simulated_pool(n_threads: int) -> Any:
        pools.append(make_pool(n_threads, simulated=True))
        return pools[-1]

    def meter() -> np.ndarray:
        loops = work = span = 0
        for more in [pool.simulation() for pool in pools]:
            loops, work, span = loops + more[0], work + more[1], span + more[2]
        return np.array([loops, time.perf_counter() - work, work, span])

    with mock.patch.object(native, "ThreadPool", simulated_pool):
        moved = _metered_fit(estimator, X, y, meter)
    moved["histograms"] += moved.pop("split search")
    names = "loops", "serial", "work", "span"
    return {row: dict(zip(names, sums.tolist(), strict=True)) for row, sums in moved.items()}
