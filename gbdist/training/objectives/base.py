"""The losses that a fit can minimise: their kernels' settings, labels and starting scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gbdist.backends.protocol import Floats
from gbdist.backends.records import LOSS, LossKind, record
from gbdist.model.model import Link
from gbdist.numerics.arithmetic import log
from gbdist.numerics.exact_sums import chunks
from gbdist.training.group import Group
from gbdist.training.objectives.refit import Labels, Locator
from gbdist.training.params import ObjectiveFunction, Parameters
from gbdist.training.weights import Weights

# Under a log link a Newton step has no bound: a leaf of small gamma labels could ask for any.
_MAX_LOG_STEP = 1.0
# Stands in for a mean of 0, whose logarithm is no score to start from.
_LEAST_MEAN = 2.0**-52
_MAX_START_TRIALS = 24


@dataclass(frozen=True, eq=False)
class Objective:
    kind: LossKind
    link: Link
    metric: str  # The one to report when the user names none.
    n_outputs: int = 1
    parameter: float = 0.0
    bounds: tuple[float, float] | None = None  # On any gradient and hessian.
    max_step: float = math.inf
    child_weight: float = 1.0  # The hessian that a min_child_weight of 1 stands for.
    locators: tuple[Locator, ...] = ()  # One for each output, if leaves are refitted.
    function: ObjectiveFunction | None = None

    @property
    def loss(self) -> np.ndarray:
        return record(LOSS, parameter=self.parameter, kind=self.kind, n_outputs=self.n_outputs)

    @property
    def quantiles(self) -> Floats:
        return np.array([each.quantile for each in self.locators] or [0.5] * self.n_outputs)


def _quantile(quantiles: tuple[float, ...], metric: str) -> Objective:
    link: Link = "sorted" if len(quantiles) > 1 else "identity"
    locators = tuple(map(Locator, quantiles))
    return Objective(
        LossKind.QUANTILE, link, metric, len(quantiles), bounds=(1.0, 1.0), locators=locators
    )


def _huber(delta: float) -> Objective:
    locators = (Locator(0.5, delta),)
    return Objective(LossKind.HUBER, "identity", "huber", parameter=delta, locators=locators)


def _log_link(kind: LossKind, metric: str, power: float = 0.0) -> Objective:
    return Objective(kind, "exp", metric, parameter=power, max_step=_MAX_LOG_STEP)


def _log_loss(n_classes: int) -> Objective:
    if n_classes <= 2:
        return Objective(LossKind.LOGISTIC, "sigmoid", "log_loss", bounds=(1.0, 0.25))
    # The diagonal of the hessian understates the curvature, as all classes step at once. This is
    # Friedman's factor; XGBoost's is 2, and min_child_weight keeps the meaning that it has there.
    factor = n_classes / (n_classes - 1)
    bounds = (1.0, factor / 4)
    return Objective(
        LossKind.SOFTMAX, "softmax", "log_loss", n_classes, factor, bounds, child_weight=factor / 2
    )


_BUILT_IN: dict[str, Callable[[Parameters], Objective]] = {
    "squared_error": lambda p: Objective(LossKind.SQUARED_ERROR, "identity", "rmse"),
    "absolute_error": lambda p: _quantile((0.5,), "mae"),
    "huber": lambda p: _huber(p.huber_delta),
    "quantile": lambda p: _quantile(p.quantiles, "pinball"),
    "poisson": lambda p: _log_link(LossKind.POISSON, "poisson_deviance"),
    "gamma": lambda p: _log_link(LossKind.GAMMA, "gamma_deviance"),
    "tweedie": lambda p: _log_link(LossKind.TWEEDIE, "tweedie_deviance", p.tweedie_power),
    "log_loss": lambda p: _log_loss(p.n_classes),
    "lambdarank": lambda p: Objective(LossKind.SUPPLIED, "identity", "ndcg"),
}
OBJECTIVES = tuple(_BUILT_IN)


def objective_of(parameters: Parameters, *, ranking: bool = False) -> Objective:
    if isinstance(parameters.objective, str):
        return _BUILT_IN[parameters.objective](parameters)
    usual = "log_loss" if parameters.n_classes else "lambdarank" if ranking else "squared_error"
    like = _BUILT_IN[usual](parameters)
    return Objective(
        LossKind.SUPPLIED, like.link, like.metric, like.n_outputs, function=parameters.objective
    )


def n_outputs(parameters: Parameters) -> int:
    """The raw scores of a row, and so the trees of a round."""
    return objective_of(parameters).n_outputs


def link_of(parameters: Parameters) -> Link:
    return objective_of(parameters).link


def check_labels(parameters: Parameters, labels: Floats, name: str = "y") -> None:
    """Raise ValueError if the objective is not defined for one of these finite labels."""
    objective, least = parameters.objective, labels.min(initial=math.inf)
    if objective == "gamma" and least <= 0:
        raise ValueError(
            f"objective='gamma' needs positive labels, but {name} holds {least}. "
            "For labels that can be 0, use objective='tweedie'."
        )
    if objective in ("poisson", "tweedie", "lambdarank") and least < 0:
        raise ValueError(
            f"objective={objective!r} needs labels that are not negative, but {name} holds "
            f"{least}. Remove those rows, or shift the labels."
        )


def call_objective(
    function: ObjectiveFunction, labels: Floats, scores: Floats
) -> tuple[Floats, Floats]:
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


def base_score(objective: Objective, labels: Floats, weights: Weights, group: Group) -> Floats:
    """The best constant raw score of each output, for all but rankers."""
    if objective.link in ("sigmoid", "softmax"):
        logs = log(_class_shares(labels, weights, max(objective.n_outputs, 2), group))
        return logs if objective.link == "softmax" else logs[1:] - logs[:1]
    if objective.function is not None:
        return np.array([_stationary_point(objective.function, labels, weights, group)])
    if objective.locators:
        rows = Labels(labels, weights)
        return np.array([locator.of_labels(rows, group) for locator in objective.locators])
    mean = weights.mean(labels, group)
    return log(np.array([mean or _LEAST_MEAN])) if objective.link == "exp" else np.array([mean])


def _class_shares(labels: Floats, weights: Weights, n_classes: int, group: Group) -> Floats:
    totals = np.zeros(n_classes, np.int64)
    for rows in chunks(len(labels)):
        np.add.at(totals, labels[rows].astype(np.intp), weights.fixed_point(rows))
    group.allreduce(totals)
    return np.maximum(totals / totals.sum(), _LEAST_MEAN)


def _stationary_point(
    function: ObjectiveFunction, labels: Floats, weights: Weights, group: Group
) -> float:
    """The constant at which the mean gradient is 0, by Newton's method with step halving.

    The function's link is unknown, so the mean label could be absurd as a raw score.
    """

    def derivatives_at(score: float) -> tuple[float, float]:
        with np.errstate(all="ignore"):  # A trial may overshoot, and is then rejected.
            gradients, hessians = call_objective(function, labels, np.full((1, len(labels)), score))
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
