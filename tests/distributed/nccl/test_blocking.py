"""The check on CuPy's private layout, and the blocking mode that is used where it fails."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from gbdist.distributed import DistributedTimeoutError
from gbdist.distributed.nccl import cupy_layout
from gbdist.distributed.nccl.library import NcclLibrary
from tests.distributed.nccl.support import assert_all_blame, sum_of_ranks
from tests.ranks import rank_outcomes, run_ranks


def split_and_sum(comm):
    with comm.split(comm.rank % 2) as child:
        assert comm.split(None) is None
        return sum_of_ranks(child), sum_of_ranks(comm)


@pytest.fixture
def unknown_layout(monkeypatch):
    monkeypatch.setattr(cupy_layout, "_MAGIC", 0xDEADBEEF)
    with pytest.warns(RuntimeWarning, match="blocking mode, because NcclConfig does not start"):
        yield


def test_the_installed_cupy_has_the_layout(gpus):
    assert NcclLibrary().obstacle_to_nonblocking() is None


def test_other_layouts_are_noticed(gpus):
    nccl = NcclLibrary().nccl

    class Longer(nccl.NcclCommunicator):
        __slots__ = ("extra",)

    for replaced, reason in [
        ({"NcclConfig": object}, "too small"),
        ({"get_build_version": lambda: 1}, "does not start"),
        ({"NcclCommunicator": Longer}, "does not end"),
    ]:
        assert reason in cupy_layout.find_mismatch(SimpleNamespace(**vars(nccl) | replaced))


def test_the_fallback_splits_by_a_fresh_init(faults, unknown_layout):
    splits, inits = faults.count("ncclCommSplit"), faults.count("blocking inits")
    assert run_ranks(split_and_sum, 3, "nccl") == [(3, 6), (1, 6), (3, 6)]
    assert (faults.count("ncclCommSplit"), faults.count("blocking inits")) == (splits, inits + 6)


def test_one_rank_in_blocking_mode_is_enough_to_split_that_way(faults, monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(
        cupy_layout, "find_mismatch", lambda nccl: None if next(calls) else "a change"
    )
    with pytest.warns(RuntimeWarning, match="because a change"):
        assert run_ranks(split_and_sum, 3, "nccl") == [(3, 6), (1, 6), (3, 6)]


def test_nccls_variable_for_blocking_mode_is_respected(faults, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.warns(RuntimeWarning, match="NCCL_COMM_BLOCKING=1"):
        assert run_ranks(split_and_sum, 2, "nccl") == [(1, 3), (1, 3)]


def test_the_fallback_keeps_the_deadline_and_frees_a_late_communicator(faults, unknown_layout):
    run_ranks(sum_of_ranks, 2, "nccl")  # So that nothing is compiled under the short deadline.
    faults.inject("init", device=1, delay=faults.FOREVER)
    for error in rank_outcomes(sum_of_ranks, 2, "nccl", timeout=1.5):
        assert isinstance(error, DistributedTimeoutError)
        assert "Timed out initializing process group" in str(error)
    stuck = [thread for thread in threading.enumerate() if "nccl-init" in thread.name]
    assert stuck and all(thread.daemon for thread in stuck)


def test_the_fallback_reports_errors(faults, unknown_layout):
    faults.inject("init", error=faults.CUDA_ERROR)
    assert_all_blame(rank_outcomes(sum_of_ranks, 1, "nccl"), 0, "unhandled cuda error")
