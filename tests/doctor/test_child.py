"""A child that stalls or crashes is named and ended."""

import psutil

from gbdist.doctor import child
from tests.distributed.support import eventually
from tests.doctor import faults


def test_the_deadline_covers_the_childs_start():
    outcome = child.run_check(faults.driver_stalls, timeout=0.001)
    assert outcome.stage == "starting Python" and outcome.failure.startswith("stalled")


def test_a_child_that_ignores_the_signal_is_killed_with_its_workers(stall_in, monkeypatch):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    monkeypatch.setattr(child, "_EXIT_SECONDS", 0.2)
    stall_in("driver")
    outcome = child.run_check(faults.stalls_with_a_worker, timeout=120)
    assert outcome.stage == "driver" and outcome.failure.startswith("stalled")
    eventually(lambda: is_gone(int(outcome.findings[0])))


def test_a_crash_comes_with_its_place_and_the_last_output():
    outcome = child.run_check(faults.crashes, timeout=120)
    assert outcome.stage == "second"
    for words in "crashed (Segmentation fault)", "(gpu/runtime.py:", "| a library's last words":
        assert words in outcome.failure
