"""The loss for classes."""

import numpy as np

from gbdist.backends.protocol import Floats
from gbdist.backends.records import LossKind
from gbdist.data.targets import Targets
from gbdist.numerics.arithmetic import log
from gbdist.numerics.exact_sums import chunks
from gbdist.training.group import Group
from gbdist.training.objectives.base import LEAST_MEAN, Objective
from gbdist.training.params import TrainParams
from gbdist.training.weights import Weights


class LogLoss(Objective):
    """One output for two classes, and otherwise one for each."""

    name = "log_loss"
    task = "classification"
    default_metric = "log_loss"

    def __init__(self, params: TrainParams, n_classes: int) -> None:
        if n_classes <= 2:
            self.kind, self.link, self.bounds = LossKind.LOGISTIC, "sigmoid", (1.0, 0.25)
            return
        self.kind, self.link, self.n_outputs = LossKind.SOFTMAX, "softmax", n_classes
        # All classes step at once, so the hessian's diagonal understates the curvature. It is
        # scaled by Friedman's factor. XGBoost's factor is 2, and min_child_weight is scaled so
        # that it means what it does there.
        self.parameter = factor = n_classes / (n_classes - 1)
        self.bounds, self.child_weight = (1.0, factor / 4), factor / 2

    def base_score(self, targets: Targets, weights: Weights, group: Group) -> Floats:
        totals = np.zeros(max(self.n_outputs, 2), np.int64)
        for rows in chunks(targets.n_rows):
            np.add.at(totals, targets.labels[rows].astype(np.intp), weights.fixed_point(rows))
        group.allreduce(totals)
        logs = log(np.maximum(totals / totals.sum(), LEAST_MEAN))
        return logs if self.link == "softmax" else logs[1:] - logs[:1]
