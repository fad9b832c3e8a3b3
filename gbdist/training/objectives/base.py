"""What the round loop asks of a loss."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from gbdist.backends.protocol import Backend, Floats, LossSpec, Trainer
from gbdist.backends.records import LOSS, LossKind, record
from gbdist.data.targets import Targets
from gbdist.model.model import Link, Task
from gbdist.training.group import Group
from gbdist.training.objectives.refit import LeafRefitter
from gbdist.training.params import TrainParams
from gbdist.training.weights import Weights

# Stands in for a mean of 0, whose logarithm is no score to start from.
LEAST_MEAN = 2.0**-52

BUILT_IN: dict[str, type["Objective"]] = {}


class Objective:
    """A loss: its labels, its starting score, its gradients, and how its leaves get their values.

    A subclass that sets `name` can be chosen by that name. Its arithmetic is the case `kind` of
    kernels/common/losses.h.
    """

    name: ClassVar[str]
    task: Task = "regression"
    kind: LossKind
    link: Link = "identity"
    default_metric: str
    allows_negative_labels = True
    n_outputs = 1  # The raw scores of a row, and so the trees of a round.
    parameter = 0.0  # The loss's own constant, for the kernels.
    # Bounds on the gradient and the hessian at any score. Without them, each round measures both.
    bounds: tuple[float, float] | None = None
    max_step = math.inf  # Of a leaf, before the learning rate.
    child_weight = 1.0  # The hessian that a min_child_weight of 1 stands for.
    # One for each output, if leaves get their values from the residuals and not by Newton's step.
    refitters: tuple[LeafRefitter, ...] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            BUILT_IN[cls.name] = cls

    def __init__(self, params: TrainParams, n_classes: int) -> None:
        """`n_classes` is 0 unless classifying."""

    @classmethod
    def check_labels(cls, labels: Floats) -> None:
        """Raise ValueError if the loss is not defined for one of these finite labels."""
        if not cls.allows_negative_labels and (least := labels.min(initial=0)) < 0:
            raise ValueError(
                f"objective={cls.name!r} needs labels that are not negative, but y holds {least}. "
                "Remove those rows, or shift the labels."
            )

    def intercept(self, targets: Targets, weights: Weights) -> Floats:
        """The best constant raw score of each output, over all ranks' rows.

        If the rows have margins, it is the best constant to add to those.
        """
        return np.array([weights.mean(targets.residuals())])

    def gradient_source(
        self, trainer: Trainer, targets: Targets, group: Group, backend: Backend
    ) -> Callable[[], None]:
        """What to call before each round, so that `trainer` has the derivatives at its scores.

        The trainer computes them itself unless `kind` is SUPPLIED.
        """
        return lambda: None

    def find_fault(self, group: Group) -> str | None:
        """After the last round, what was wrong with the derivatives. All ranks call it."""
        return None

    def overflow_message(self, iteration: int) -> str:
        return (
            f"The loss overflowed in round {iteration}. Lower learning_rate, or bring the labels "
            "and base_margin to a smaller scale."
        )

    @property
    def spec(self) -> LossSpec:
        loss = record(LOSS, parameter=self.parameter, kind=self.kind, n_outputs=self.n_outputs)
        return LossSpec(loss, self.quantiles, self.bounds)

    @property
    def quantiles(self) -> Floats:
        return np.array([each.quantile for each in self.refitters] or [0.5] * self.n_outputs)
