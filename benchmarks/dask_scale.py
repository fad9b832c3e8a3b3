"""Train from Parquet through Dask, beside xgboost.dask: time, and each worker's peak memory.

Every run has a fresh cluster, and is timed from the lazy frame to the model, reading included.
"""

import argparse
import importlib
import re
import statistics
import time
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client
from sklearn.metrics import log_loss

from benchmarks import libraries, report, workloads

COLUMNS = [f"x{index}" for index in range(28)]
FILE_ROWS = 250_000
# What a worker imports in any case, loaded before the clock starts.
MODULES = {"gbdist": "gbdist.engines.dask.tasks", "xgboost": "xgboost.dask"}
FOLDER = Path(__file__).resolve().parents[1] / "build" / "parquet"


def rows_of(seed: int, rows: int) -> pd.DataFrame:
    """Rows like those of the tall workload."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, len(COLUMNS)), np.float32)
    y = workloads._signal(X) + random.logistic(size=rows) > 0
    return pd.DataFrame(X, columns=COLUMNS).assign(y=y.astype(np.int8))


def write_files(rows: int) -> Path:
    folder, step = FOLDER / str(rows), min(FILE_ROWS, -(-rows // 16))
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for index, start in enumerate(range(0, rows, step)):
            frame = rows_of(1 + index, min(step, rows - start))
            frame.to_parquet(partial / f"{index:05}.parquet", use_dictionary=False)
        partial.rename(folder)
    return folder


def _estimator(library: str, options: argparse.Namespace) -> Any:
    model = libraries.classifier(library, options.trees, options.threads, None)
    if library == "xgboost":
        from xgboost.dask import DaskXGBClassifier

        return DaskXGBClassifier(**model.get_params())
    return model


def _status_mb() -> Any:
    def status_mb(name: str) -> float:  # Nested, so that workers need not import this module.
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{name}:\s*(\d+) kB", status)[0]) * 1024 / 1e6

    return status_mb


def measure(library: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    shape = {"n_workers": options.workers, "threads_per_worker": options.threads, "memory_limit": 0}
    with Client(**shape, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        for name in ("dask.dataframe", "pyarrow.parquet", MODULES[library]):
            client.run(lambda name: importlib.import_module(name).__name__, name)
        model = _estimator(library, options)
        idle = client.run(_status_mb(), "VmRSS")
        started = time.perf_counter()
        frame = dd.read_parquet(folder)
        # Dask would otherwise merge the partitions of y alone, which xgboost.dask refuses.
        with dask.config.set({"optimization.tune.active": library != "xgboost"}):
            model.fit(frame[COLUMNS], frame["y"])
        seconds = time.perf_counter() - started
        peak = client.run(_status_mb(), "VmHWM")
        test = rows_of(0, 50_000)
        lazy = model.predict_proba(dd.from_pandas(test[COLUMNS], npartitions=2))
        loss = log_loss(test["y"], np.asarray(lazy.compute()))
    peaks, idles = ([megabytes[worker] for worker in peak] for megabytes in (peak, idle))
    return {"seconds": seconds, "peak_mb": peaks, "idle_mb": idles, "log_loss": loss}


def table(runs: dict[str, list[dict[str, Any]]], share_mb: float) -> str:
    seconds = {
        name: statistics.median(run["seconds"] for run in each) for name, each in runs.items()
    }
    rows = []
    for library, each in runs.items():
        worst = max(each, key=lambda run: max(run["peak_mb"]))
        rows.append(
            [
                library,
                report.number(seconds[library]),
                f"{seconds['xgboost'] / seconds[library]:.2f}" if "xgboost" in runs else "",
                ", ".join(map(report.number, worst["peak_mb"])),
                report.number(statistics.mean(worst["idle_mb"])),
                f"{max(worst['peak_mb']) / share_mb:.2f}",
                f"{worst['log_loss']:.4f}",
            ]
        )
    header = ["library", "seconds", "times XGBoost's speed", "each worker's peak, MB"]
    header += [
        "of that, idle",
        f"largest peak over the raw share of {share_mb:,.0f} MB",
        "log loss",
    ]
    return report.markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--trees", type=int, default=libraries.TREES)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--libraries", nargs="+", choices=MODULES, default=list(MODULES))
    parser.add_argument("--out", type=Path, default=report.RESULTS)
    options = parser.parse_args()

    folder = write_files(options.rows)
    runs: dict[str, list[dict[str, Any]]] = {library: [] for library in options.libraries}
    for _ in range(options.repeats):
        for library, each in runs.items():
            each.append(measure(library, folder, options))
            print(library, each[-1], flush=True)
    settings = {name: getattr(options, name) for name in ("rows", "trees", "workers", "threads")}
    results = {"machine": report.machine(runs), "settings": settings, "runs": runs}
    share_mb = options.rows * len(COLUMNS) * 4 / options.workers / 1e6
    report.publish(options.out, "dask_scale", results, table(runs, share_mb))


if __name__ == "__main__":
    main()
