"""Fits that break, and their reruns."""

import pytest


class Crash(Exception):
    pass


def crash_in(iteration):
    def callback(state):
        if state.iteration == iteration:
            raise Crash

    return callback


def crashed(folder, model, *arguments, iteration=5, **keywords):
    """Leave the checkpoints of a fit that broke in that round."""
    model.set_params(checkpoint_dir=folder, checkpoint_every=2, callbacks=[crash_in(iteration)])
    with pytest.raises(Crash):
        model.fit(*arguments, **keywords)


def rerun(folder, model, *arguments, **keywords):
    """Fit, and return the rounds that it took."""
    rounds = set()
    model.set_params(checkpoint_dir=folder, checkpoint_every=2)
    model.set_params(callbacks=[lambda state: rounds.add(state.iteration)])
    model.fit(*arguments, **keywords)
    return sorted(rounds)


def names(folder):
    return sorted(path.name for path in folder.iterdir())
