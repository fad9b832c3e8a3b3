"""What is tried after a failure, and what the report then advises."""

import pytest

from gbdist.doctor import Problem, gpus, stages
from gbdist.doctor.child import Outcome
from gbdist.gpu import features
from tests.doctor import faults


@pytest.fixture
def checks(emulator, monkeypatch):
    # One mechanism, so that the number of retries does not grow with gbdist's.
    monkeypatch.setattr(features, "FEATURES", {"nonblocking_nccl": ""})
    checks = gpus.GpuChecks(timeout=120)
    list(checks.survey())
    return checks


@pytest.mark.gpus(1)
def test_the_setting_that_avoids_a_stall_is_named(checks, stall_in, monkeypatch):
    monkeypatch.setattr(stages, "one_gpu", faults.passes)
    monkeypatch.setattr(stages, "across_gpus", faults.nonblocking_init_stalls)
    stall_in("NCCL init", children=(0, 2))
    list(checks.nccl()), list(checks.each())
    with pytest.raises(Problem, match='On cuda:0, the stage "NCCL init" stalled') as raised:
        list(checks.together())
    assert str(raised.value).endswith("This stage passes with GBDIST_DISABLE=nonblocking_nccl.")


@pytest.mark.gpus(1)
def test_an_unsound_nccl_is_named_and_not_used(checks, monkeypatch):
    monkeypatch.setattr(stages, "nccl_library", faults.old_nccl)
    monkeypatch.setattr(stages, "one_gpu", faults.passes)
    with pytest.raises(Problem, match=r"found 2\.26\.5.*Upgrade"):
        list(checks.nccl())
    assert list(checks.each()) == ["cuda:0 passed: nothing much"]
    assert next(checks.together()).startswith("not tried")


@pytest.mark.gpus(3)
def test_a_gpu_that_fails_is_left_out_of_the_group(checks, monkeypatch):
    monkeypatch.setattr(stages, "one_gpu", faults.second_gpu_fails)
    monkeypatch.setattr(stages, "across_gpus", faults.passes)
    list(checks.nccl())
    with pytest.raises(Problem, match=r'On cuda:1, the stage "context" failed.*\n +No setting'):
        list(checks.each())
    assert list(checks.together()) == ["cuda:0, cuda:2 passed: nothing much"]


@pytest.mark.gpus(1)
def test_a_passing_fault_is_not_blamed_on_a_mechanism(checks, monkeypatch, tmp_path):
    monkeypatch.setattr(stages, "one_gpu", faults.fails_once)
    monkeypatch.setenv("FAULT_MARKER", str(tmp_path / "failed"))
    with pytest.raises(Problem, match="comes and goes"):
        list(checks.each())


@pytest.mark.parametrize(
    ("passes", "advice"),
    [
        (lambda off: "c" in off, "with GBDIST_DISABLE=a,c."),
        (lambda off: bool(off), "with GBDIST_DISABLE=a,b or with GBDIST_DISABLE=a,c."),
        (lambda off: len(off) == 2, "with GBDIST_DISABLE=a,b,c."),
    ],
)
def test_advice_with_several_mechanisms(monkeypatch, passes, advice):
    def run_check(check, *, timeout, disable):
        return Outcome(failure=None if passes(disable) else "stalled.")

    monkeypatch.setattr(features, "FEATURES", dict.fromkeys("abc"))
    monkeypatch.setenv("GBDIST_DISABLE", "a")
    monkeypatch.setattr(gpus, "run_check", run_check)
    assert gpus.GpuChecks(1)._retry(Outcome(failure="stalled."), None).endswith(advice)


@pytest.mark.gpus(1)
def test_the_ranks_of_a_job_leave_the_gpus_alone(checks, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for section in (checks.each, checks.together):
        (finding,) = section()
        assert "Run doctor as one process" in finding


@pytest.mark.gpus(1)
def test_blocking_mode_is_a_problem_unless_it_was_chosen(checks, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.raises(Problem, match="blocking mode, because NCCL_COMM_BLOCKING=1"):
        list(checks.nccl())
    monkeypatch.setenv("GBDIST_DISABLE", "nonblocking_nccl")
    assert next(checks.nccl()).startswith("NCCL 2.")
