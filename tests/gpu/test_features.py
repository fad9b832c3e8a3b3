"""GBDIST_DISABLE."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gbdist.gpu import features


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", True), (" , ", True), ("nonblocking_nccl", False), (" nonblocking_nccl ,", False)],
)
def test_a_listed_name_is_off(monkeypatch, setting, expected):
    monkeypatch.setenv("GBDIST_DISABLE", setting)
    assert features.is_enabled("nonblocking_nccl") is expected


def test_an_unknown_name_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setenv("GBDIST_DISABLE", "nonblocking_nccl,nccl")
    with pytest.raises(ValueError, match=r"GBDIST_DISABLE .*'nccl'.*nonblocking_nccl"):
        features.is_enabled("nonblocking_nccl")


def test_a_callers_setting_holds_for_one_block_on_one_thread(monkeypatch):
    monkeypatch.delenv("GBDIST_DISABLE", raising=False)
    with features.disabling(["nonblocking_nccl"]), ThreadPoolExecutor(1) as other:
        assert not features.is_enabled("nonblocking_nccl")
        assert other.submit(features.is_enabled, "nonblocking_nccl").result()
    assert features.is_enabled("nonblocking_nccl")


def test_every_name_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "gpus.md").read_text()
    assert [name for name in features.FEATURES if f"| `{name}` |" not in page] == []
