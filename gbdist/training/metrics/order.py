"""Metrics of the rows' order by score. Tied rows share their places, as in scikit-learn."""

import math
from collections.abc import Callable

import numpy as np

from gbdist.backends.protocol import Floats, Integers
from gbdist.numerics.arithmetic import exact_limbs
from gbdist.numerics.exact_sums import binary_exponent, exact_sum, value_of
from gbdist.numerics.extension import native
from gbdist.training.group import Group

# From the weights of the positive and negative rows at or above each distinct score, descending.
CurveArea = Callable[[Integers, Integers], float]


def roc_area(positives: Integers, negatives: Integers) -> float:
    heights = positives - np.diff(positives, prepend=0) / 2
    return _area(np.diff(negatives, prepend=0), heights / positives[-1])


def average_precision(positives: Integers, negatives: Integers) -> float:
    return _area(np.diff(positives, prepend=0), positives / (positives + negatives))


def _area(widths: Integers, heights: Floats) -> float:
    return float(value_of(exact_limbs(widths * heights)) / int(widths.sum()))


class OneAgainstRest:
    """An area under a curve; with over two classes, its mean over those that occur."""

    def __init__(self, area: CurveArea, labels: Floats, weights: Floats | None) -> None:
        self._area = area
        self._labels = labels
        self._classes = np.unique(labels).astype(int).tolist()
        self._weights = None
        if weights is not None:
            # As integers, their sums don't depend on how a sort orders tied rows.
            scaled = np.ldexp(weights, 61 - binary_exponent(exact_sum(weights, Group())))
            self._weights = np.maximum(scaled.astype(np.int64), 1)

    def __call__(self, probabilities: Floats) -> float:
        if probabilities.ndim == 1:
            return self._of_class(1, probabilities)
        areas = [self._of_class(label, probabilities[:, label]) for label in self._classes]
        return math.fsum(areas) / len(areas)

    def _of_class(self, label: int, scores: Floats) -> float:
        order = np.argsort(scores)[::-1]
        ordered = scores[order]
        ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
        is_positive = (self._labels == label)[order]
        if self._weights is None:
            positives, everything = np.cumsum(is_positive)[ends], ends + 1
        else:
            weights = self._weights[order]
            positives, everything = np.cumsum(weights * is_positive)[ends], np.cumsum(weights)[ends]
        return self._area(positives, everything - positives)


def discounted_gains(scores: Floats, gains: Floats, discounts: Floats, queries: Integers) -> Floats:
    """Each query's DCG. `queries` ascend from 0, and `discounts` are by place within each."""
    starts = np.flatnonzero(np.diff(queries, prepend=-1, append=-2))
    totals = np.empty(len(starts) - 1)
    arrays = (np.ascontiguousarray(each, np.float64) for each in (scores, gains, discounts))
    native.discounted_gains(*arrays, starts, totals)
    return totals
