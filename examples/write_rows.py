"""Writes made-up rows as a folder of Parquet files, for examples/cluster.py to train on."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_rows(folder: Path, rows: int, files: int = 16) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        random = np.random.default_rng(number)
        x = random.standard_normal((20, rows), np.float32)
        y = 2 * x[0] * x[1] + x[2] + random.logistic(size=rows) > 0
        columns = {f"x{index}": column for index, column in enumerate(x)}
        pq.write_table(pa.table(columns | {"y": y}), folder / f"{number:03}.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=20_000, help="in each of the 16 files")
    write_rows(**vars(parser.parse_args()))
