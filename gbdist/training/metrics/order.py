"""Metrics of the rows' order by score. Tied rows share their places, as in scikit-learn."""

import math
from collections.abc import Sequence

import numpy as np

from gbdist.backends.gpu_protocol import Curve
from gbdist.backends.protocol import Floats, Integers
from gbdist.numerics.arithmetic import exact_limbs
from gbdist.numerics.exact_sums import binary_exponent, exact_sum, value_of
from gbdist.numerics.extension import native
from gbdist.training.group import Group


def whole_weights(weights: Floats | None, group: Group) -> Integers | None:
    """As integers, their sums don't depend on how a sort orders tied rows."""
    if weights is None:
        return None
    scaled = np.ldexp(weights, 61 - binary_exponent(exact_sum(weights, group)))
    return np.maximum(scaled.astype(np.int64), 1)


def mean_area(
    curve: Curve, limbs: Sequence[Integers] | Integers, positives: Sequence[int], total: int
) -> float:
    """From each class's sum of `curve_term` and its weight, and the weight of all rows."""
    widths = [own if curve == Curve.PRECISION else total - own for own in positives]
    areas = [float(value_of(each) / width) for each, width in zip(limbs, widths, strict=True)]
    return math.fsum(areas) / len(areas)


class OneAgainstRest:
    """An area under a curve; with over two classes, its mean over those that occur."""

    def __init__(self, curve: Curve, labels: Floats, weights: Floats | None) -> None:
        self._curve = curve
        self._labels = labels
        self._classes = np.unique(labels).astype(int).tolist()
        self._weights = whole_weights(weights, Group())
        self._total = len(labels) if self._weights is None else int(self._weights.sum())

    def __call__(self, probabilities: Floats) -> float:
        if probabilities.ndim == 1:
            found = [self._of_class(1, probabilities)]
        else:
            found = [self._of_class(label, probabilities[:, label]) for label in self._classes]
        limbs, positives = zip(*found, strict=True)
        return mean_area(self._curve, limbs, positives, self._total)

    def _of_class(self, label: int, scores: Floats) -> tuple[Integers, int]:
        """The sum of the curve's terms, and the class's weight."""
        order = np.argsort(scores)[::-1]
        ordered = scores[order]
        ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
        is_positive = (self._labels == label)[order]
        if self._weights is None:
            positives, everything = np.cumsum(is_positive)[ends], ends + 1
        else:
            weights = self._weights[order]
            positives, everything = np.cumsum(weights * is_positive)[ends], np.cumsum(weights)[ends]
        terms = np.empty(len(ends))
        native.curve_terms(self._curve, positives, everything - positives, terms)
        return exact_limbs(terms), int(positives[-1])


def discounted_gains(scores: Floats, gains: Floats, discounts: Floats, queries: Integers) -> Floats:
    """Each query's DCG. `queries` ascend from 0, and `discounts` are by place within each."""
    starts = np.flatnonzero(np.diff(queries, prepend=-1, append=-2))
    totals = np.empty(len(starts) - 1)
    arrays = (np.ascontiguousarray(each, np.float64) for each in (scores, gains, discounts))
    native.discounted_gains(*arrays, starts, totals)
    return totals


def average_precisions(
    scores: Floats, is_relevant: np.ndarray, starts: Integers, depth: int | None
) -> Floats:
    """Of each query, whose rows are ``starts[q]:starts[q + 1]``; 0 if none is relevant.

    Rows that tie have the precision after the last of them, and share their places within `depth`.
    """
    n_queries, depth = len(starts) - 1, min(depth or len(scores), len(scores))
    queries = np.repeat(np.arange(n_queries), np.diff(starts))
    order = np.lexsort((-scores, queries))
    ordered, found = scores[order], np.append(0, np.cumsum(is_relevant[order]))
    is_bound = np.ones(len(scores) + 1, bool)
    is_bound[1:-1] = ordered[1:] != ordered[:-1]
    is_bound[starts] = True
    bounds = np.flatnonzero(is_bound)
    begins, ends = bounds[:-1], bounds[1:]
    firsts = starts[queries[begins]]
    precisions = (found[ends] - found[firsts]) / (ends - firsts)
    within = (np.minimum(ends, firsts + depth) - begins).clip(0) / (ends - begins)
    terms = (found[ends] - found[begins]) * within * precisions
    totals = np.bincount(queries[begins], terms, n_queries)
    return totals / np.minimum(np.diff(found[starts]), depth).clip(1)
