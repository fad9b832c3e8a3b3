"""The benchmark of fits from Parquet gives both libraries the same job."""

import pyarrow as pa
import pytest

from benchmarks import large_data


def test_both_libraries_reach_the_same_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(large_data, "_FILE_CELLS", 5000)
    monkeypatch.setattr(pa, "set_cpu_count", lambda _: None)
    folder = large_data.write_files(3000, 5, tmp_path)
    job = {"folder": folder, "cache": str(tmp_path), "columns": 5, "rounds": 3, "threads": 1}
    ours, theirs = (large_data.fit_here(job | {"library": each}) for each in large_data.TRAINERS)
    assert ours["log_loss"] == pytest.approx(theirs["log_loss"], rel=0.01)
    fits = {"gbdist": ours | {"own_mb": 1}, "xgboost": None}
    table = large_data.table([{"shape": (3000, 5), "cap_mb": 100, "fits": fits}])
    assert "| xgboost | killed |" in table
