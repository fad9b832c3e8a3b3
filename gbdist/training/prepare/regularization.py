"""The values that ``regularization="auto"`` gives a fit, from its data's size, shape and task.

The constants were chosen on the tuning sets of benchmarks/problems.py. They decide the model, so a
release may not change them. The rules use only operations that round alike on every machine.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gbdist.training.objectives.ranking import LambdaRank
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData


def regularize(params: TrainParams, data: TrainingData) -> tuple[TrainParams, TrainingData]:
    """The parameters to train with, and the data with an objective that follows them.

    All ranks call it.
    """
    if params.regularization is None:
        return params, data
    values: dict[str, Any] = _choose(data)
    for name in values:
        if getattr(params, name) != getattr(TrainParams, name):
            values[name] = getattr(params, name)
    params = replace(params, **values, regularized=values)
    if isinstance(data.objective, LambdaRank):
        data = replace(data, objective=LambdaRank(params, 0))
    return params, data


def _choose(data: TrainingData) -> dict[str, float]:
    rows, n_features = _informative_rows(data), data.schema.n_features
    # From 1 with no rows to 0 with a million, where every value is the default again.
    strength = max(0.0, (1 / math.sqrt(1 + rows / 10_000) - 0.1) / 0.9)
    thresholds = 8 + int(rows / 250)
    values = {
        "subsample": round(20 - 7 * strength * strength) / 20,
        "reg_lambda": 1.0,
        "min_child_weight": 1.0,
        "split_noise": 3 * strength * n_features / (n_features + 8),
        "partition_penalty": 0.95 * math.sqrt(strength),
        "thresholds_per_node": thresholds if thresholds <= 128 else 0,
        "depth_shrinkage": 0.5 * strength,
        "gain_shrinkage": 6 * strength,
    }
    if data.objective.task == "classification":
        # A shrunken tree can afford small leaves, and nearly separable classes need them.
        values |= {"reg_lambda": 1 / (1 + 2 * strength), "min_child_weight": 1 / (1 + 4 * strength)}
    elif isinstance(data.objective, LambdaRank):
        # NDCG is a noisy measure, and stops a fit that learns slowly long before its best.
        values |= {
            "reg_lambda": 1 / (1 + 4 * strength),
            "min_child_weight": 1 / (1 + 4 * strength),
            "depth_shrinkage": 0.3 * strength,
            "gain_shrinkage": 3.6 * strength,
            "order_noise": 8 * strength,
            "hessian_factor": 1 - 0.6 * strength,
        }
    return {name: round(value, 2) for name, value in values.items()}


def _informative_rows(data: TrainingData) -> float:
    """About how many rows of an ordinary regression would tell as much as the training rows."""
    objective, labels, n_rows = data.objective, data.targets.labels, data.targets.total_rows
    if objective.task == "ranking":
        return n_rows / 4
    if labels.ndim > 1:
        return n_rows
    if data.classes is not None:
        counts = np.bincount(labels.astype(np.intp), minlength=len(data.classes))
        commonest = int(data.group.allreduce(counts).max())
        return min(n_rows, 4 * (n_rows - commonest) / max(len(counts) - 1, 1))
    if objective.link == "exp":
        return min(n_rows, 4 * int(data.group.allreduce(np.array([np.count_nonzero(labels)]))[0]))
    return n_rows
