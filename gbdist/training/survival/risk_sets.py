"""Cox's partial likelihood over all ranks' rows, with Breslow's rule for ties.

Every rank knows the distinct times of all events. In each round, ranks add up their rows' risks by
the last such time that each row reached, and one all-reduce joins those sums. They have no
rounding, so they don't depend on how the rows are divided. No row travels, and after one sort a
round takes time in proportion to the rows and the distinct times.
"""

import math
from collections.abc import Callable

import numpy as np

from gbdist.backends.protocol import Floats
from gbdist.data.targets import Targets
from gbdist.numerics.arithmetic import exp, log
from gbdist.training.group import Group

_MANTISSA_BITS = 53
# A score further than this below the greatest counts as that far, so that no risk set's sum is 0.
_WIDEST_SPREAD = 300.0


class RiskSets:
    """All ranks make it and call it together. Scores are the local rows' log hazard ratios."""

    def __init__(self, targets: Targets, group: Group) -> None:
        lower, upper = targets.labels
        self._group = group
        self._is_event = upper < np.inf
        self.times = np.unique(group.concatenate(np.unique(lower[self._is_event])))
        # A row is at risk at this many of the times, and an event is at the last of them.
        self._reached = np.searchsorted(self.times, lower, side="right")
        self._weights = np.ones(targets.n_rows) if targets.weights is None else targets.weights
        self._digit_bits = _MANTISSA_BITS - targets.total_rows.bit_length()
        self._events = self._sum_by_time(self._weights * self._is_event, lambda sums: sums)

    def derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        """The hessian is a row's expected events. It bounds the exact one, and needs no weight."""
        _, risks, at_risk = self._risks(scores)
        expected = risks * np.append(0.0, np.cumsum(self._events / at_risk))[self._reached]
        return expected - self._is_event, expected

    def losses(self, scores: Floats) -> Floats:
        """Each row's term of the negative log partial likelihood, before its weight."""
        peak, _, at_risk = self._risks(scores)
        terms = np.append(0.0, log(at_risk))[self._reached] - _below(scores, peak)
        return np.where(self._is_event, terms, 0.0)

    def log_baseline(self, scores: Floats) -> Floats:
        """The logarithm of Breslow's cumulative hazard up to each time, for a score of 0."""
        peak, _, at_risk = self._risks(scores)
        return log(np.cumsum(self._events / at_risk)) - peak

    def _risks(self, scores: Floats) -> tuple[float, Floats, Floats]:
        """The greatest score, the rows' hazard ratios to it, and each risk set's weighted sum."""
        peak = self._group.extremes(scores)[1]
        risks = exp(_below(scores, peak))
        return peak, risks, self._sum_by_time(risks * self._weights, _from_the_end)

    def _sum_by_time(self, values: Floats, combine: Callable[[Floats], Floats]) -> Floats:
        """For each time, the sum over all ranks' rows that left the risk sets there.

        Values are cut into digits so short that doubles add them up exactly. `combine` may add
        the (digits, times) sums further, before the digits are joined.
        """
        least, greatest = self._group.extremes(values[values > 0])
        top, bits = math.frexp(greatest)[1], self._digit_bits
        n_digits = -((math.frexp(least)[1] - _MANTISSA_BITS - top) // bits)
        sums, rest = np.empty((n_digits, len(self.times))), np.ldexp(values, -top)
        for of_digit in sums:
            rest *= 2.0**bits
            digits = np.floor(rest)
            rest -= digits
            of_digit[:] = np.bincount(self._reached, digits, len(self.times) + 1)[1:]
        total = np.zeros(len(self.times))
        for of_digit in combine(self._group.allreduce(sums))[::-1]:
            total = (total + of_digit) * 2.0**-bits
        return np.ldexp(total, top)


def _below(scores: Floats, peak: float) -> Floats:
    return np.maximum(scores - peak, -_WIDEST_SPREAD)


def _from_the_end(sums: Floats) -> Floats:
    return np.cumsum(sums[:, ::-1], axis=1)[:, ::-1]
