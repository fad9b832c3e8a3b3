"""Whole fits and prediction: beside XGBoost on the same card, and on each count of GPUs."""

import contextlib
import importlib.util
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from sklearn.metrics import log_loss

from benchmarks import libraries, report, workloads
from benchmarks.gpu_check.record import is_emulated
from benchmarks.gpu_check.stage import Outcome, Stage, StageError
from gbdist import gpu
from gbdist.backends.cuda.trainer import CudaTrainer
from gbdist.gpu.runtime import load_cupy
from tests.gpu.arrays import to_host

SIZES: dict[str, dict[str, int]] = {
    "tall": {"rows": 10_000_000},
    "wide": {"rows": 400_000, "columns": 2_000},
    "flights": {},
}
REPEATS = 3
_FEW_ROWS = 2_000  # For the first fit of a process, and for everything under emulation.

Figures = dict[str, Any]


def prepare(workload: str) -> str:
    """Return the folder of a workload's files."""
    size = SIZES[workload]
    if size and is_emulated():
        size = {"rows": _FEW_ROWS, "columns": min(size.get("columns", 28), 40)}
    try:
        return str(workloads.cached(workload, **size))
    except FileNotFoundError as error:
        raise StageError(str(error)) from None


def load(data: str) -> list[np.ndarray]:
    rows = _FEW_ROWS if is_emulated() else None
    return [workloads.load(Path(data), part)[:rows] for part in workloads.PARTS]


def classifier(library: str, X: np.ndarray, **where: Any) -> Any:
    trees = 2 if is_emulated() else libraries.TREES
    # XGBoost cannot use an emulated GPU, and its CPU is as good for a rehearsal.
    device = "cpu" if library == "xgboost" and is_emulated() else "cuda:0"
    estimator = libraries.classifier(library, trees, None, X)
    return estimator.set_params(**{"device": device} | where)


def beside_xgboost(stage: Stage, workload: str) -> Outcome:
    outcome, data = Outcome(), prepare(workload)
    names = ["gbdist", "xgboost"]
    if not _has_xgboost():
        outcome.problems.append(
            "XGBoost with CUDA is not installed: install xgboost, not xgboost-cpu"
        )
        names.remove("xgboost")
    jobs = {
        f"{name} from {source}": {"library": name, "data": data, "on_device": source == "device"}
        for source in ("host", "device")
        for name in names
    }
    timings = outcome.timings = _in_turn(stage, jobs)
    if "xgboost" in names:
        for source in ("host", "device"):
            ours, theirs = timings[f"gbdist from {source}"], timings[f"xgboost from {source}"]
            ours["speed_over_xgboost"] = theirs["fit_s"] / ours["fit_s"]
            ours["loss_over_xgboost"] = ours["log_loss"] / theirs["log_loss"]
            if theirs["device_mb"]:
                ours["memory_over_xgboost"] = ours["device_mb"] / theirs["device_mb"]
    return _concluded(outcome)


def scaling(stage: Stage) -> Outcome:
    """Each count of GPUs as threads (`needs_sync=True`) and as processes (False)."""
    job = {"library": "gbdist", "data": prepare("tall")}
    # A lone rank has no collectives, so the waits of needs_sync are put in by hand.
    jobs = {"1 GPU": job, "1 GPU, a wait on each level": job | {"wait_each_level": True}}
    for count in range(2, gpu.device_count() + 1):
        for launcher in ("threads", "processes"):
            where = {"device": [f"cuda:{index}" for index in range(count)], "launcher": launcher}
            jobs[f"{count} GPUs, {launcher}"] = job | where
    repeats = REPEATS if len(jobs) <= 4 else 1  # To stay within the stage's limit on 8 GPUs.
    outcome = Outcome(timings=_in_turn(stage, jobs, repeats))
    for figures in outcome.timings.values():
        figures["speed_over_one_gpu"] = outcome.timings["1 GPU"]["fit_s"] / figures["fit_s"]
    return _concluded(outcome)


def time_fit(
    library: str, data: str, on_device: bool = False, wait_each_level: bool = False, **where: Any
) -> Figures:
    """One process's figures. A small fit comes first, and takes the costs of first use."""
    X, y, X_test, y_test = load(data)
    estimator = classifier(library, X, **where)
    device = gpu.Device(0)
    few = X[:_FEW_ROWS]
    if on_device and not (library == "xgboost" and is_emulated()):
        X, X_test, few = (_to_cupy(device, rows) for rows in (X, X_test, few))
    # After the context and the data, and before either library's pools hold anything.
    free = _free_memory(device)
    first, second = (_seconds(estimator.fit, few, y[:_FEW_ROWS]) for _ in range(2))
    waits = _wait_on_each_level() if wait_each_level else contextlib.nullcontext()
    with waits, _free_memory_samples(device) as samples:
        figures: Figures = {"fit_s": _seconds(estimator.fit, X, y)}
    figures |= {"first_use_s": first - second, "device_mb": (free - min(samples)) / 1e6}
    figures["log_loss"] = log_loss(y_test, _to_numpy(estimator.predict_proba(X_test)))
    figures["predict_ms"] = 1e3 * _seconds(estimator.predict_proba, X_test)
    if library == "gbdist":
        figures["fingerprint"] = estimator.model_.fingerprint()
    return figures


def _in_turn(stage: Stage, jobs: dict[str, Figures], repeats: int = REPEATS) -> dict[str, Figures]:
    """Medians over fresh processes. The first of them finds no compiled kernel on disk."""
    runs: dict[str, list[Figures]] = {name: [] for name in jobs}
    for _ in range(1 if is_emulated() else repeats):
        for name, job in jobs.items():
            runs[name] += stage.call(time_fit, job, GBDIST_CACHE_DIR=str(stage.folder / "cache"))
    compiling = next(iter(runs.values()))[0]["first_use_s"]
    medians = {
        name: {key: statistics.median_low(run[key] for run in found) for key in found[0]}
        | {"runs": len(found)}
        for name, found in runs.items()
    }
    next(iter(medians.values()))["first_use_with_compilation_s"] = compiling
    return medians


def _concluded(outcome: Outcome) -> Outcome:
    fingerprints = {figures.get("fingerprint") for figures in outcome.timings.values()} - {None}
    if len(fingerprints) > 1:
        outcome.problems.append("gbdist's fits gave different models")
    keys = {key: None for figures in outcome.timings.values() for key in figures}
    rows = [
        [key, *(report.number(f[key], 4) if key in f else "" for f in outcome.timings.values())]
        for key in keys
        if key not in ("fingerprint", "runs")
    ]
    print(report.markdown(["", *outcome.timings], rows))
    return outcome


def _has_xgboost() -> bool:
    if importlib.util.find_spec("xgboost") is None:
        return False
    return is_emulated() or bool(importlib.import_module("xgboost").build_info()["USE_CUDA"])


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _to_cupy(device: gpu.Device, values: np.ndarray) -> Any:
    stream = gpu.Stream(device, timeout=60)
    array = stream.to_device(values)
    stream.synchronize()
    return device.call(load_cupy().asarray, array)


def _to_numpy(values: Any) -> np.ndarray:
    return to_host(values) if gpu.is_device_array(values) else values


def _free_memory(device: gpu.Device) -> int:
    """The driver's count, which sees every library's allocator."""
    return device.call(device.cuda.runtime.memGetInfo)[0]


@contextlib.contextmanager
def _free_memory_samples(device: gpu.Device) -> Iterator[list[int]]:
    def watch() -> None:
        while not done.wait(0.005):
            samples.append(_free_memory(device))

    samples, done = [_free_memory(device)], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def _wait_on_each_level() -> contextlib.AbstractContextManager:
    find_splits = CudaTrainer.find_splits

    def wait_first(trainer: CudaTrainer, *step: Any) -> Any:
        trainer._stream.synchronize()
        return find_splits(trainer, *step)

    return mock.patch.object(CudaTrainer, "find_splits", wait_first)
