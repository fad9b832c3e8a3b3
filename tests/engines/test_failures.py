import pickle
import threading
import warnings

import pytest

from gbdist.distributed import DistributedError
from gbdist.engines.failures import Failure, Outcomes, WorkerLost
from gbdist.engines.relay import Repeater, relaying_warnings


class NeedsTwo(Exception):
    def __init__(self, what, count):
        super().__init__(f"{count} {what}")
        self.count = count


class Decorates(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


def holding_a_lock():
    error = ValueError("locked")
    error.lock = threading.Lock()
    return error


@pytest.mark.parametrize(
    "error",
    [
        NeedsTwo("rows", 2),
        Decorates("rows"),
        holding_a_lock(),
        OSError(28, "full", "x"),
        KeyError(1),
    ],
    ids=repr,
)
def test_an_error_keeps_its_type_and_message_in_another_process(error):
    arrived = pickle.loads(pickle.dumps(Failure(1, "gpu07", error))).error
    assert (type(arrived), str(arrived)) == (type(error), str(error))
    assert getattr(arrived, "count", None) == getattr(error, "count", None)
    assert "rank 1 (host gpu07)" in str(arrived.__cause__)


def test_an_error_of_a_class_that_only_the_worker_has_arrives_as_text(monkeypatch):
    sent = pickle.dumps(Failure(1, "h", Decorates("rows")))
    monkeypatch.delitem(globals(), "Decorates")
    assert repr(pickle.loads(sent).error) == "RuntimeError('Decorates: bad rows')"


def test_the_cause_wins_over_a_symptom_that_came_first():
    outcomes = Outcomes(3)
    outcomes.add(0, Failure(0, "h", DistributedError("rank 2 aborted", [2])))
    assert not outcomes.are_decided()
    with pytest.raises(WorkerLost):
        outcomes.model()
    outcomes.add(2, Failure(2, "h", KeyError("cause")))
    assert outcomes.are_decided()
    with pytest.raises(KeyError, match="cause"):
        outcomes.model()


def test_only_the_relaying_thread_loses_its_warnings_and_nothing_stays_installed():
    class Local(FutureWarning):
        pass

    notices = []
    with warnings.catch_warnings(record=True, action="always") as shown:
        before = warnings.showwarning, list(warnings.filters)
        with relaying_warnings(notices.append):
            for _ in range(2):
                warnings.warn("ours", Local, stacklevel=1)
            other = threading.Thread(target=warnings.warn, args=["theirs"])
            other.start()
            other.join()
        assert (warnings.showwarning, warnings.filters) == before
        repeat = Repeater()
        for notice in notices:
            repeat(notice)
    seen = [(str(each.message), each.category) for each in shown]
    assert seen == [("theirs", UserWarning), ("ours", FutureWarning)]
