"""Leaf values for the absolute, quantile and Huber losses, from the residuals of all ranks' rows.

These losses have no useful hessian, so a tree's Newton steps are replaced. A leaf's quantile is
found by radix selection: ranks add up their weights by the next digit of the residuals' ordered
bits, and all pick the same digit. See kernels/common/refit.h.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import Floats, Integers
from gbdist.numerics import arithmetic
from gbdist.numerics.exact_sums import chunks
from gbdist.training.group import Group
from gbdist.training.weights import Weights

# Sign, exponent and 20 bits of mantissa: far finer than a step that the learning rate then shrinks.
LEAF_BITS = 32
_MAX_COUNTS = 1 << 20
_SIGN = np.uint64(1 << 63)


class Residuals(Protocol):
    """The local rows of some nodes. A Trainer is one."""

    def count_residuals(self, prefixes: NDArray[np.uint64], known: int, width: int) -> Integers: ...

    def sum_clipped_residuals(self, centres: Floats, delta: float) -> Integers: ...


@dataclass(frozen=True, eq=False)
class _OneLeaf:
    """Any values, as the residuals of a single node."""

    values: Floats
    weights: Weights

    def count_residuals(self, prefixes: NDArray[np.uint64], known: int, width: int) -> Integers:
        counts = np.zeros((1, 1 << width), np.int64)
        for rows in chunks(len(self.values)):
            counts += arithmetic.count_residuals(
                self.values[rows], self.weights.of_rows(rows), int(prefixes[0]), known, width
            )
        return counts

    def sum_clipped_residuals(self, centres: Floats, delta: float) -> Integers:
        total = arithmetic.sum_clipped_residuals(
            self.values, self.weights.values, float(centres[0]), delta
        )
        return np.array([total], np.int64)


@dataclass(frozen=True)
class LeafRefitter:
    """Finds the constant that suits each node's residuals."""

    quantile: float
    huber_delta: float | None = None

    def leaf_values(
        self, residuals: Residuals, leaves: NDArray[np.bool_], bits: int, upper: bool, group: Group
    ) -> Floats:
        """The value of each node that `leaves` marks, to `bits` bits; 0 for the others.

        Where the quantile falls between two residuals, `upper` says which one to take.
        """
        values, totals = self._select(residuals, leaves, bits, upper, group)
        if self.huber_delta is not None:
            # Friedman's step from the median towards the minimum of Huber's loss.
            clipped = group.allreduce(residuals.sum_clipped_residuals(values, self.huber_delta))
            values[leaves] += self.huber_delta * (clipped[leaves] / np.maximum(totals, 1))
        return values

    def is_coarse(self, values: Floats) -> NDArray[np.bool_]:
        """Which leaf values have few bits, since Huber's step is found in 24 bits of delta.

        So far inside delta the loss is the squared error, and Newton's step is as good.
        """
        return np.abs(values) < (self.huber_delta or 0.0) * 2.0**-12

    def value_of(self, values: Floats, weights: Weights) -> float:
        """The constant that suits one value for each row of each rank, at full precision."""
        one_leaf = _OneLeaf(values, weights)
        return float(self.leaf_values(one_leaf, np.ones(1, bool), 64, False, weights.group)[0])

    def _select(
        self, residuals: Residuals, leaves: NDArray[np.bool_], bits: int, upper: bool, group: Group
    ) -> tuple[Floats, Integers]:
        """Each node's quantile, and each leaf's weight."""
        width = 8 if len(leaves) << 8 <= _MAX_COUNTS else 4
        prefixes = np.zeros(len(leaves), np.uint64)
        for known in range(0, bits, width):
            counts = group.allreduce(residuals.count_residuals(prefixes, known, width)[leaves])
            running = np.cumsum(counts, axis=1)
            if known == 0:
                totals = running[:, -1]
                wanted = self._places(totals, upper)
            digits = np.argmax(running >= wanted[:, None], axis=1)
            chosen = np.arange(len(digits)), digits
            wanted -= running[chosen] - counts[chosen]
            prefixes[leaves] = prefixes[leaves] << np.uint64(width) | digits.astype(np.uint64)
        values = np.zeros(len(leaves))
        values[leaves] = np.where(totals > 0, _nearest_zero(prefixes[leaves], bits), 0.0)
        return values, totals

    def _places(self, totals: Integers, upper: bool) -> Integers:
        """The cumulative weight at which each quantile lies."""
        share = self.quantile * totals
        places = np.floor(share) + 1 if upper else np.ceil(share)
        return np.minimum(np.maximum(places.astype(np.int64), 1), totals)


def _nearest_zero(prefixes: NDArray[np.uint64], bits: int) -> Floats:
    """Of the numbers whose `ordered_key` starts with each prefix, the smallest in magnitude."""
    rest = np.uint64(64 - bits)
    positive = prefixes << rest >= _SIGN
    return np.where(positive, prefixes << rest ^ _SIGN, ~prefixes << rest).view(np.float64)


def set_leaf_values(nodes: np.ndarray, values: Floats, monotone: NDArray[np.int32] | None) -> None:
    """Give a growing tree's leaves these values, within the columns' monotone constraints.

    Inner nodes get the mean of their leaves, by cover.
    """
    inner = np.flatnonzero(nodes["left"] >= 0)
    depths = nodes["depth"][inner]
    levels = [inner[depths == depth] for depth in range(depths.max(initial=-1) + 1)]
    _average_upwards(nodes, values, levels)
    if monotone is not None:
        values = np.clip(values, *_bounds(nodes, values, levels, monotone))
        _average_upwards(nodes, values, levels)
    nodes["value"] = values + 0.0  # Turns -0 into +0, so that equal models have equal bytes.


def _average_upwards(nodes: np.ndarray, values: Floats, levels: list[Integers]) -> None:
    hessians = nodes["sums"]["hessian"]
    for parents in reversed(levels):
        left = nodes["left"][parents]
        share = hessians[left] / hessians[parents]
        values[parents] = share * values[left] + (1 - share) * values[left + 1]


def _bounds(
    nodes: np.ndarray, values: Floats, levels: list[Integers], monotone: NDArray[np.int32]
) -> tuple[Floats, Floats]:
    """Each node's range: a constrained split keeps its sides on either side of its own value."""
    lower, upper = np.full(len(nodes), -math.inf), np.full(len(nodes), math.inf)
    for parents in levels:
        left = nodes["left"][parents]
        direction = monotone[nodes["split"]["column"][parents]]
        middle = np.clip(values[parents], lower[parents], upper[parents])
        for child, side in (left, -direction), (left + 1, direction):
            lower[child] = np.where(side > 0, middle, lower[parents])
            upper[child] = np.where(side < 0, middle, upper[parents])
    return lower, upper
