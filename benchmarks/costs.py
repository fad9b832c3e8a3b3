"""Time the jobs whose cost could grow faster than their size, each beside a job that bounds it.

A case is a function that prepares its data and returns the two jobs. They take turns, and a figure
is the median of the repeats.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks import libraries, report
from gbdist import GBDistRegressor


@dataclass(frozen=True)
class Comparison:
    job: Callable[[], object]
    baseline: Callable[[], object]
    baseline_name: str
    calls: int = 1  # How many calls one timing averages.


def one_row_of_many_levels(frame_of: Callable[[list[str], list[str] | None], object]) -> Comparison:
    """`frame_of(values, levels)` has one column: categories of those levels, or text for None."""
    levels = [f"user {index}" for index in range(300_000)]
    train = frame_of(levels[:1000] * 5, levels)
    model = GBDistRegressor(n_estimators=20, device="cpu").fit(train, np.arange(5000) % 1000)
    coded, text = frame_of(levels[7:8], levels), frame_of(levels[7:8], None)
    return Comparison(partial(model.predict, coded), partial(model.predict, text), "as text", 200)


def pandas_category(values: list[str], levels: list[str] | None) -> pd.DataFrame:
    return pd.DataFrame({"user": values if levels is None else pd.Categorical(values, levels)})


def polars_enum(values: list[str], levels: list[str] | None) -> pl.DataFrame:
    return pl.DataFrame({"user": values}, {"user": pl.Enum(levels) if levels else pl.String})


def polars_categorical(values: list[str], levels: list[str] | None) -> pl.DataFrame:
    if levels is None:
        return pl.DataFrame({"user": values})
    return pl.DataFrame({"user": values + levels}, {"user": pl.Categorical}).head(len(values))


def arrow_dictionary(values: list[str], levels: list[str] | None) -> pa.Table:
    return pa.Table.from_pandas(pandas_category(values, levels))


def checkpoints(with_eval_set: bool = False) -> Comparison:
    random = np.random.default_rng(0)
    X, y = random.normal(size=(1000, 10)), random.normal(size=1000)
    fit = partial(GBDistRegressor, n_estimators=4000, learning_rate=0.01, device="cpu")
    rows = {"X": X, "y": y, "eval_set": [(X[:100], y[:100])] if with_eval_set else None}

    def job() -> None:
        with tempfile.TemporaryDirectory() as folder:
            fit(checkpoint_dir=folder, checkpoint_every=10).fit(**rows)

    return Comparison(job, lambda: fit().fit(**rows), "no checkpoints")


def classes_and_levels(n_rows: int, n_classes: int, n_levels: int) -> Comparison:
    """Two rounds on a number and a category, which decides the class of half the rows."""
    random = np.random.default_rng(0)
    codes = random.integers(n_levels, size=n_rows)
    X = pd.DataFrame({"x": random.normal(size=n_rows), "item": pd.Categorical(codes)})
    guesses = random.integers(n_classes, size=n_rows)
    y = np.where(random.random(n_rows) < 0.5, codes % n_classes, guesses)
    ours, theirs = (libraries.classifier(name, 2, -1, X) for name in ("gbdist", "lightgbm"))
    return Comparison(partial(ours.fit, X, y), partial(theirs.fit, X, y), "LightGBM")


CASES: dict[str, Callable[[], Comparison]] = {
    "checkpoints every 10 of 4,000 rounds": checkpoints,
    "checkpoints every 10 of 4,000 rounds, with an eval set": partial(checkpoints, True),
    "one row, pandas category of 300,000 levels": partial(one_row_of_many_levels, pandas_category),
    "one row, polars Enum of 300,000 levels": partial(one_row_of_many_levels, polars_enum),
    "one row, polars Categorical of 300,000 levels": partial(
        one_row_of_many_levels, polars_categorical
    ),
    "one row, Arrow dictionary of 300,000 levels": partial(
        one_row_of_many_levels, arrow_dictionary
    ),
    **{
        "{:,} rows, {:,} classes, {:,} levels".format(*sizes): partial(classes_and_levels, *sizes)
        for sizes in [(50_000, 100, 30_000), (500_000, 100, 300_000), (50_000, 1000, 30_000)]
    },
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="run the cases whose names hold this text")
    add("--repeats", type=int, default=3)
    add("--out", type=Path, default=report.RESULTS, help="the folder for the results")
    return parser.parse_args()


def milliseconds(job: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return 1e3 * (time.perf_counter() - start) / calls


def measure(case: Comparison, repeats: int) -> dict[str, float | str]:
    turns = [
        (milliseconds(case.job, case.calls), milliseconds(case.baseline, case.calls))
        for _ in range(repeats)
    ]
    return {
        "ms": statistics.median(job for job, _ in turns),
        "baseline": case.baseline_name,
        "baseline_ms": statistics.median(baseline for _, baseline in turns),
        "ratio": statistics.median(job / baseline for job, baseline in turns),
    }


def main() -> None:
    options = parse_arguments()
    figures = report.published(options.out, "costs").get("cases", {}) if options.only else {}
    for name, prepare in CASES.items():
        if options.only in name:
            figures[name] = measure(prepare(), options.repeats)
    lines = [
        [name, *(v if isinstance(v, str) else report.number(v) for v in each.values())]
        for name, each in figures.items()
    ]
    results = {
        "machine": report.machine(["gbdist", "lightgbm"]),
        "repeats": options.repeats,
        "cases": figures,
    }
    table = report.markdown(["case", "ms", "baseline", "its ms", "ratio"], lines)
    report.publish(options.out, "costs", results, table)


if __name__ == "__main__":
    main()
