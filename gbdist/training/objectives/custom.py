"""A loss that the user gives as a function."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gbdist.backends.protocol import Backend, Floats, Trainer
from gbdist.backends.records import LossKind
from gbdist.data.targets import Targets
from gbdist.training.group import Group
from gbdist.training.objectives.base import Objective
from gbdist.training.objectives.newton import stationary_scores
from gbdist.training.params import ObjectiveFunction
from gbdist.training.weights import Weights

_WATCHED_ROWS = 1 << 14  # Of each rank, evenly spaced, so that watching costs little.
_DIVERGED = 10.0  # The growth of the gradients over a fit that no sound loss shows.


class CustomObjective(Objective):
    """It has the outputs, the link and the default metric of `usual`, its task's default loss."""

    kind = LossKind.SUPPLIED

    def __init__(self, function: ObjectiveFunction, usual: Objective) -> None:
        self._function, self._usual = function, usual
        self._watch = _DerivativeWatch()
        self.task, self.link = usual.task, usual.link
        self.n_targets = usual.n_targets
        self.n_outputs, self.default_metric = usual.n_outputs, usual.default_metric

    def intercept(self, targets: Targets, weights: Weights) -> Floats:
        if self.task != "regression":
            return self._usual.intercept(targets, weights)
        # The function's link is unknown, so the mean label could be absurd as a raw score.
        derivatives_at = partial(_call, self._function, targets.labels)
        return stationary_scores(derivatives_at, np.zeros(self.n_outputs), targets, weights)

    def gradient_source(
        self, trainer: Trainer, targets: Targets, group: Group, backend: Backend
    ) -> Callable[[], None]:
        def supply() -> None:
            gradients, hessians = _call(self._function, targets.labels, trainer.scores())
            self._watch.add_round(gradients, hessians)
            trainer.supply_derivatives(gradients, hessians)

        return supply

    def find_fault(self, group: Group) -> str | None:
        return self._watch.find_fault(group)

    def overflow_message(self, iteration: int) -> str:
        return (
            f"In round {iteration} the objective returned a gradient or hessian that is not "
            "finite, or a hessian too small to divide by. Return finite gradients and positive "
            "hessians for any raw score."
        )


class _DerivativeWatch:
    """Notices hessians that make Newton's steps unsound."""

    def __init__(self) -> None:
        self._least_hessian = math.inf
        # The absolute gradients of the sampled rows: of all, and of those with no curvature.
        self._totals = np.zeros(2)
        self._first_size: float | None = None
        self._last_size = 0.0

    def add_round(self, gradients: Floats, hessians: Floats) -> None:
        rows = slice(None, None, 1 + gradients.shape[1] // _WATCHED_ROWS)
        sizes, hessians = np.abs(gradients[:, rows]), hessians[:, rows]
        self._least_hessian = min(self._least_hessian, hessians.min(initial=math.inf))
        self._last_size = float(sizes.sum())
        self._totals += self._last_size, sizes[hessians <= 0].sum()
        if self._first_size is None:
            self._first_size = self._last_size

    def find_fault(self, group: Group) -> str | None:
        sums = np.array([*self._totals, self._first_size or 0.0, self._last_size])
        total, flat, first, last = group.allreduce(sums)
        least = group.allreduce(np.array([self._least_hessian]), "min")[0]
        if least < 0:
            cause = f"The objective returned negative hessians, down to {least:.3g}"
        elif flat > total / 2:
            cause = "The objective's hessians were 0 for most of its gradients"
        elif last > _DIVERGED * first > 0:
            cause = (
                f"The objective's gradients grew {last / first:.3g}-fold, as when its hessians are "
                "too small or its gradients have the wrong sign"
            )
        else:
            return None
        return (
            f"{cause}, so the leaves' steps are unsound. Return a positive stand-in such as "
            "numpy.maximum(hessian, abs(gradient)), or limit the steps with max_delta_step."
        )


def _call(function: ObjectiveFunction, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
    """The (outputs, rows) derivatives that the user's function gives for such scores."""
    if scores.size == 0:
        return scores, scores
    labels = labels.T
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
