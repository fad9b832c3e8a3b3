"""A local Ray, beside Ray Train's XGBoost trainer. Every run has a fresh cluster.

Ray Train's workers take their CPUs before the data is read, and then Ray Data needs others. So the
cluster offers twice the workers' CPUs to both libraries. XGBoost gets a QuantileDMatrix of NumPy
rows, which is cheaper than the DMatrix of a pandas frame in Ray's examples.
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import ray
import ray.data
from sklearn.metrics import log_loss

import gbdist
from benchmarks import libraries, loopback
from benchmarks.engines.data import COLUMNS, held_out_rows

ROWS = 10_000_000
REPEATS = 1
SMALL_STORE = 200 << 20  # For the tests and the fault campaign.


@contextmanager
def local_ray(n_cpus: int, **settings: Any) -> Iterator[None]:
    """A quiet Ray of one node, which leaves no files."""
    assert loopback.is_inside(), "Start Ray only under `python -m benchmarks.loopback`."
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    quiet = {"include_dashboard": False, "logging_level": logging.ERROR, "log_to_driver": False}
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        for tries_left in reversed(range(3)):
            try:
                ray.init("local", num_cpus=n_cpus, _temp_dir=folder, **quiet | settings)
                break
            except Exception as error:  # A node gives its agents a fixed time, even on busy cores.
                if not tries_left or "timed out during startup" not in str(error):
                    raise
        try:
            yield
        finally:
            ray.shutdown()


def rank_actors() -> dict[str, int]:
    """The process id, or 0 until it has one, of each of gbdist's actors that is not dead."""
    actors = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
    return {each["Name"]: each["Pid"] for each in actors if each["Name"].startswith("gbdist-")}


def _fit_gbdist(rows: Any, options: argparse.Namespace, folder: str) -> Any:
    model = libraries.classifier("gbdist", options.rounds, options.threads, None)
    model.set_params(n_workers=options.workers).fit(gbdist.Dataset(rows, label="y"))
    return lambda X: model.predict_proba(X)[:, 1]


def _fit_xgboost(rows: Any, options: argparse.Namespace, folder: str) -> Any:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    model = libraries.classifier("xgboost", options.rounds, options.threads, None)
    settings, rounds, columns = model.get_xgb_params(), options.rounds, COLUMNS

    def train() -> None:  # Nested, so that workers need not import this module.
        import xgboost

        shard = ray.train.get_dataset_shard("train").iter_batches(batch_size=None)
        parts = [(np.column_stack([each[name] for name in columns]), each["y"]) for each in shard]
        X, y = map(np.concatenate, zip(*parts, strict=True))
        del parts
        how = {name: settings[key] for name, key in [("max_bin", "max_bin"), ("nthread", "n_jobs")]}
        matrix = xgboost.QuantileDMatrix(X, y, **how)
        booster = xgboost.train(settings, matrix, rounds)
        # Once, at the end: Ray's callback would report every round.
        with tempfile.TemporaryDirectory() as saved:
            booster.save_model(os.path.join(saved, RayTrainReportCallback.CHECKPOINT_NAME))
            is_first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if is_first else None)

    scaling = ScalingConfig(
        num_workers=options.workers, resources_per_worker={"CPU": options.threads}
    )
    trainer = XGBoostTrainer(
        train,
        datasets={"train": rows},
        scaling_config=scaling,
        run_config=RunConfig(storage_path=folder),
    )
    booster = RayTrainReportCallback.get_model(trainer.fit().checkpoint)
    return lambda X: booster.inplace_predict(np.asarray(X))


def measure(library: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    import ray.train.xgboost

    n_cpus = 2 * options.workers * options.threads
    # By default, eight new processes read the files' footers, which takes seconds on a few cores.
    footers = mock.patch.dict(os.environ, RAY_DATA_PARQUET_FOOTER_NUM_ACTORS="1")
    with footers, local_ray(n_cpus), tempfile.TemporaryDirectory() as results:
        # Both libraries find Ray Data's own actors started, and its workers warm.
        ray.data.range(n_cpus, override_num_blocks=n_cpus).materialize()
        fit = {"gbdist": _fit_gbdist, "xgboost": _fit_xgboost}[library]
        started = time.perf_counter()
        predict = fit(ray.data.read_parquet(str(folder)), options, results)
        seconds = time.perf_counter() - started
    test = held_out_rows()
    return {"seconds": seconds, "log_loss": log_loss(test["y"], predict(test[COLUMNS]))}
