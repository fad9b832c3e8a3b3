"""Harrell's concordance index, in n log n time."""

import numpy as np

from gbdist.backends.protocol import Floats, Integers
from gbdist.numerics.arithmetic import exact_limbs
from gbdist.numerics.exact_sums import value_of
from gbdist.numerics.extension import native
from gbdist.training.group import Group
from gbdist.training.metrics.order import whole_weights


class Concordance:
    """Of the pairs of rows whose bounds tell which event came first, the share that are predicted
    in that order. A pair weighs the product of its rows' weights, and a tie counts a half."""

    def __init__(self, bounds: Floats, weights: Floats | None, objective: object) -> None:
        """`bounds` is (rows, 2), and `weights` are positive."""
        lower, upper = bounds.T
        is_censored = lower < upper
        self._sign = 1.0 if objective == "cox" else -1.0  # A long time is a low risk.
        # In this order, the rows that surely outlived a row are the first so many. One that was
        # censored at a time outlived an event at that time.
        self._latest_first = np.lexsort((~is_censored, -lower))
        exact, censored = np.sort(lower[~is_censored]), np.sort(lower[is_censored])
        ends = len(lower) - exact.searchsorted(upper, "right") - censored.searchsorted(upper)
        self._earlier = np.argsort(ends, kind="stable")[np.count_nonzero(ends == 0) :]
        if not len(self._earlier):
            raise ValueError(
                "Concordance needs a row whose event surely came before another row's, and y has "
                "none. Use more rows."
            )
        whole = whole_weights(weights, Group())
        whole = np.ones(len(lower), np.int64) if whole is None else whole
        self._ends, self._weights = ends[self._earlier], whole[self._latest_first]
        self._earlier_weights = whole[self._earlier].astype(np.float64)
        self._all_pairs = self._weigh_pairs(np.cumsum(self._weights)[self._ends - 1])

    def __call__(self, predictions: Floats) -> float:
        ranks = np.unique(self._sign * predictions, return_inverse=True)[1]
        later, own = (ranks[self._latest_first], self._weights, self._ends), ranks[self._earlier]
        lower, not_higher = np.empty((2, len(own)), np.int64)
        native.weigh_lower_ranks(*later, own, lower)
        native.weigh_lower_ranks(*later, own + 1, not_higher)
        return (self._weigh_pairs(lower) + self._weigh_pairs(not_higher)) / (2 * self._all_pairs)

    def _weigh_pairs(self, partners: Integers) -> float:
        return float(value_of(exact_limbs(self._earlier_weights * partners)))
