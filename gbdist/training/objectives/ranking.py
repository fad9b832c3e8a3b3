"""The loss for orders within queries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gbdist.backends.protocol import Backend, Floats, Trainer
from gbdist.backends.records import LossKind
from gbdist.data.targets import Targets
from gbdist.numerics.draws import Purpose, key_for
from gbdist.training.group import Group
from gbdist.training.objectives.base import Objective
from gbdist.training.objectives.queries import QueryLayout
from gbdist.training.parameter_checks import INT32_MAX
from gbdist.training.params import TrainParams
from gbdist.training.weights import Weights


class LambdaRank(Objective):
    name = "lambdarank"
    task = "ranking"
    kind = LossKind.SUPPLIED
    default_metric = "ndcg"
    allows_negative_labels = False

    def __init__(self, params: TrainParams, n_classes: int) -> None:
        self._gain, self._depth = params.ndcg_gain, params.truncation_level or INT32_MAX
        self._regularization: dict[str, Any] = {
            "order_noise": params.order_noise,
            "noise_key": key_for(params.random_state, Purpose.QUERY_ORDER),
            "hessian_factor": params.hessian_factor,
        }

    def intercept(self, targets: Targets, weights: Weights) -> Floats:
        return np.zeros(1)  # A constant changes no order.

    def gradient_source(
        self, trainer: Trainer, targets: Targets, group: Group, backend: Backend
    ) -> Callable[[], None]:
        layout = QueryLayout(targets, group)
        queries = layout.for_training(targets.labels, self._gain, self._depth)
        gradients = backend.lambdarank(trainer, replace(queries, **self._regularization))

        def supply() -> None:
            shared = gradients.shared_scores() if layout.has_divided_queries else np.zeros(0)
            gradients.supply(layout.exchange(shared))

        return supply
