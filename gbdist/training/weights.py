"""Row weights, on a scale that suits integer sums."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from gbdist.backends.protocol import Floats, Integers
from gbdist.backends.records import GRADIENT_BITS
from gbdist.data.targets import Targets
from gbdist.numerics.arithmetic import fixed_point_weights
from gbdist.numerics.exact_sums import binary_exponent, exact_sum, weighted_mean
from gbdist.training.group import Group

_SUM_BITS = 62


@dataclass(frozen=True, eq=False)
class Weights:
    """The user's weights times ``2 ** exponent``.

    Small weights are scaled up to a mean of 1, so that weighting loses no bits of a fixed-point
    derivative. Large ones are scaled down only as far as 64-bit sums need: whole weights then stay
    whole, and a weight of k adds exactly what k copies of the row would.
    """

    values: Floats | None  # None if every row has weight 1.
    exponent: int
    total: Fraction  # Over all ranks, after scaling.

    @classmethod
    def of(cls, data: Targets, group: Group) -> Self:
        if data.weights is None:
            return cls(None, 0, Fraction(data.total_rows))
        total = exact_sum(data.weights, group)
        wanted = max(0, -binary_exponent(total / data.total_rows))
        exponent = min(wanted, _SUM_BITS - GRADIENT_BITS - 1 - binary_exponent(total))
        values = np.ldexp(data.weights, exponent) if exponent else data.weights
        return cls(values, exponent, total * Fraction(2) ** exponent)

    def of_rows(self, rows: slice) -> Floats | None:
        return None if self.values is None else self.values[rows]

    def fixed_point(self, rows: slice) -> Integers | np.int64:
        """What these rows count for, in units of ``2 ** -GRADIENT_BITS``."""
        if self.values is None:
            return np.int64(1 << GRADIENT_BITS)
        return fixed_point_weights(self.values[rows])

    def mean(self, values: Floats, group: Group) -> float:
        """The weighted mean of one value for each row of each rank."""
        return weighted_mean(values, self.values, self.total, group)
