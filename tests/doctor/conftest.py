import time

import pytest

from gbdist.doctor import child


@pytest.fixture
def stall_in(monkeypatch):
    """Shorten one stage's deadline in these children, counted among those that get that far.

    A test of a stall is then quick, and busy cores cannot make a sound stage look stalled.
    """
    follow, has_message, outcomes = child._follow, child._has_message, []

    def following(process, pipe, outcome, timeout):
        outcomes.append(outcome)
        follow(process, pipe, outcome, timeout)

    def choose(stage, children=(0,)):
        def waiting(pipe, deadline):
            earlier = sum(stage in outcome.stages for outcome in outcomes[:-1])
            is_stalling = outcomes[-1].stage == stage and earlier in children
            return has_message(pipe, time.monotonic() + 1 if is_stalling else deadline)

        monkeypatch.setattr(child, "_follow", following)
        monkeypatch.setattr(child, "_has_message", waiting)

    return choose
