"""A loss that the user gives as a function."""

import math
from collections.abc import Callable

import numpy as np

from gbdist.backends.protocol import Backend, Floats, Trainer
from gbdist.backends.records import LossKind
from gbdist.data.targets import Targets
from gbdist.training.group import Group
from gbdist.training.objectives.base import Objective
from gbdist.training.params import ObjectiveFunction
from gbdist.training.weights import Weights

_MAX_START_TRIALS = 24


class CustomObjective(Objective):
    """It has the outputs, the link and the default metric of `usual`, its task's default loss."""

    kind = LossKind.SUPPLIED

    def __init__(self, function: ObjectiveFunction, usual: Objective) -> None:
        self._function, self._usual = function, usual
        self.task, self.link = usual.task, usual.link
        self.n_outputs, self.default_metric = usual.n_outputs, usual.default_metric

    def base_score(self, targets: Targets, weights: Weights, group: Group) -> Floats:
        if self.task != "regression":
            return self._usual.base_score(targets, weights, group)
        return np.array([_stationary_point(self._function, targets.labels, weights, group)])

    def gradient_source(
        self, trainer: Trainer, targets: Targets, group: Group, backend: Backend
    ) -> Callable[[], None]:
        return lambda: trainer.supply_derivatives(
            *_call(self._function, targets.labels, trainer.scores())
        )

    def overflow_message(self, iteration: int) -> str:
        return (
            f"In round {iteration} the objective returned a gradient or hessian that is not "
            "finite, or a hessian too small to divide by. Return finite gradients and positive "
            "hessians for any raw score."
        )


def _call(function: ObjectiveFunction, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
    """The (outputs, rows) derivatives that the user's function gives for such scores."""
    if len(labels) == 0:
        return scores, scores
    labels = labels.view()
    labels.flags.writeable = False
    given = scores[0] if len(scores) == 1 else scores.T
    result = function(labels, given)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The objective must return a pair (gradient, hessian); got {type(result).__name__}."
        )
    gradients, hessians = (np.asarray(each, np.float64) for each in result)
    if gradients.shape != given.shape or hessians.shape not in (given.shape, ()):
        raise ValueError(
            f"The objective must return a gradient and a hessian of shape {given.shape}, like the "
            f"raw scores; got {gradients.shape} and {hessians.shape}."
        )
    gradients, hessians = (
        np.ascontiguousarray(np.broadcast_to(each, given.shape).T).reshape(scores.shape)
        for each in (gradients, hessians)
    )
    return gradients, hessians


def _stationary_point(
    function: ObjectiveFunction, labels: Floats, weights: Weights, group: Group
) -> float:
    """The constant at which the mean gradient is 0, by Newton's method with step halving.

    The function's link is unknown, so the mean label could be absurd as a raw score.
    """

    def derivatives_at(score: float) -> tuple[float, float]:
        with np.errstate(all="ignore"):  # A trial may overshoot, and is then rejected.
            gradients, hessians = _call(function, labels, np.full((1, len(labels)), score))
        return weights.mean(gradients[0], group), weights.mean(hessians[0], group)

    score, shrinkage = 0.0, 1.0
    gradient, hessian = derivatives_at(score)
    for _ in range(_MAX_START_TRIALS):
        step = -shrinkage * gradient / hessian if hessian > 0 else 0.0
        if not 2.0**-20 * abs(score) < abs(step) < math.inf:
            break
        trial = derivatives_at(score + step)
        if abs(trial[0]) < abs(gradient):
            score, shrinkage, (gradient, hessian) = score + step, 1.0, trial
        else:
            shrinkage /= 2
    return score
