"""Metrics that the user gives: functions, and scikit-learn's metrics and scorers."""

from functools import partial
from typing import Any

import numpy as np

from gbdist.backends.protocol import Floats
from gbdist.training.parameter_checks import required_arguments
from gbdist.training.params import MetricFunction

# scikit-learn's metrics that take predicted classes, and not probabilities.
_OF_CLASSES = frozenset(
    [
        *("accuracy_score", "balanced_accuracy_score", "cohen_kappa_score", "f1_score"),
        *("fbeta_score", "hamming_loss", "jaccard_score", "matthews_corrcoef"),
        *("precision_score", "recall_score", "zero_one_loss"),
    ]
)


def metric_name(metric: str | MetricFunction) -> str:
    if isinstance(metric, str):
        return metric
    if _is_scorer(metric):
        prefix = "neg_" if getattr(metric, "_sign", 1) < 0 else ""
        return prefix + metric_name(getattr(metric, "_score_func", "score"))
    function = _unwrapped(metric)
    return getattr(function, "__name__", type(function).__name__)


class CustomMetric:
    """Calls the user's metric. Its name and direction are final after the first call."""

    def __init__(self, function: MetricFunction, classes: np.ndarray | None) -> None:
        self._function = function
        self._classes = classes
        self.name = metric_name(function)
        self.greater_is_better = _greater_is_better(function)
        self.takes_queries = "qid" in required_arguments(function)

    def __call__(
        self, labels: Floats, predictions: Floats, weights: Floats | None, **more: Any
    ) -> float:
        function, classes = self._function, self._classes
        options = more if weights is None else {"sample_weight": weights, **more}
        if _is_scorer(function):
            y = labels if classes is None else classes[labels.astype(np.intp)]
            return float(function(_estimator_for(classes, labels), predictions, y, **options))
        if _is_from_sklearn(function) and self.name in _OF_CLASSES and classes is not None:
            labels, predictions = (
                classes[labels.astype(np.intp)],
                classes[_likeliest(predictions, labels)],
            )
        result: Any = function(labels, predictions, **options)
        match result:
            case (str(name), value, bool() | np.bool_() as greater_is_better):
                self.name, result, self.greater_is_better = name, value, bool(greater_is_better)
        try:
            return float(result)
        except (TypeError, ValueError):
            raise TypeError(
                f"The eval_metric {self.name!r} must return one number, or "
                f"(name, value, higher_is_better); got {type(result).__name__}."
            ) from None


def _greater_is_better(metric: MetricFunction) -> bool:
    for function in (metric, _unwrapped(metric)):
        if hasattr(function, "greater_is_better"):
            return bool(function.greater_is_better)
    # scikit-learn's convention: scorers and functions named *_score are to be maximised.
    is_score = metric_name(metric).endswith(("_score", "_corrcoef"))
    return _is_scorer(metric) or (_is_from_sklearn(metric) and is_score)


def _unwrapped(metric: MetricFunction) -> MetricFunction:
    return _unwrapped(metric.func) if isinstance(metric, partial) else metric


def _is_from_sklearn(metric: MetricFunction) -> bool:
    return str(getattr(_unwrapped(metric), "__module__", "")).startswith("sklearn.metrics")


def _is_scorer(metric: MetricFunction) -> bool:
    return type(metric).__module__.startswith("sklearn.metrics")


def _likeliest(probabilities: Floats, labels: Floats) -> np.ndarray:
    if probabilities.shape == labels.shape:  # Two classes, or several labels.
        return (probabilities > 0.5).astype(np.intp)
    return probabilities.argmax(axis=1)


def _estimator_for(classes: np.ndarray | None, labels: Floats) -> Any:
    """An estimator for a scorer to call. Its X is the predictions, which are known already."""
    # Imported here, since workers load scikit-learn only if the user's code does.
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    class KnownValues(RegressorMixin, BaseEstimator):
        def predict(self, values: Floats) -> Floats:
            return values

    class KnownProbabilities(ClassifierMixin, BaseEstimator):
        classes_ = np.tile(np.asarray(classes), (*labels.shape[1:], 1))

        def predict(self, shares: Floats) -> np.ndarray:
            return np.asarray(classes)[_likeliest(shares, labels)]

        def predict_proba(self, shares: Floats) -> Floats:
            return np.column_stack([1 - shares, shares]) if shares.ndim == 1 else shares

    return KnownValues() if classes is None else KnownProbabilities()
