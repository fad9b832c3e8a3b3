"""A loss of one output, applied to each of several targets or labels."""

import numpy as np

from gbdist.backends.protocol import Floats
from gbdist.data.targets import Targets
from gbdist.training.objectives.base import Objective
from gbdist.training.weights import Weights


class SeveralTargets(Objective):
    """Each target has an output, and so trees, of its own."""

    def __init__(self, single: Objective, n_targets: int) -> None:
        if single.n_outputs > 1:
            raise ValueError(
                f"y has {n_targets} targets and quantile has {single.n_outputs} levels, but a "
                "model can have several of only one. Fit a model for each level."
            )
        self._single = single
        self.n_outputs = self.n_targets = n_targets
        self.task, self.kind, self.link = single.task, single.kind, single.link
        self.parameter, self.bounds, self.max_step = (
            single.parameter,
            single.bounds,
            single.max_step,
        )
        self.default_metric, self.refitters = single.default_metric, single.refitters * n_targets

    def intercept(self, targets: Targets, weights: Weights) -> Floats:
        columns = map(targets.column, range(self.n_targets))
        return np.concatenate([self._single.intercept(each, weights) for each in columns])
