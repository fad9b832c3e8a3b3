"""Ordered target statistics: numeric stand-ins for a categorical feature with many levels.

A partition split can fit the noise of thousands of levels at once. Instead, each level is described
by the shrunken mean of its labels, and trees cut that number. A row must not see its own label
there, so rows are hashed into buckets by global position, and each sees only earlier buckets (after
Prokhorenkova et al., "CatBoost: unbiased boosting with categorical features", 2018). Ranks add up
integer sums for each bucket and level, so nothing is sorted across ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import Floats, Integers
from gbdist.backends.records import MAX_CATEGORY_BINS, LossKind
from gbdist.data.targets import Targets
from gbdist.numerics.arithmetic import exact_limbs
from gbdist.numerics.draws import Purpose, draw, key_for
from gbdist.numerics.exact_sums import chunks, value_of
from gbdist.numerics.links import apply_link
from gbdist.training.group import Group
from gbdist.training.objectives.base import Objective
from gbdist.training.objectives.refit import LabelResiduals, LeafRefitter
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.weights import RowValues, Weights

Bytes = NDArray[np.uint8]

_BY_SIZE, _BY_WIDTH = 128, 128  # The bins of a statistic; see `_edges`.
_MIN_BUCKETS, _MAX_BUCKETS, _MAX_CELLS = 8, 64, 1 << 21
_ROBUST_TAIL = 0.01
# A level is settled when fitting its own labels could add at most this share to its rows' loss.
_SETTLED_LEAK, _SETTLED_ROWS = 0.002, 8
# A level is well known when it has this many rows, and this many times the prior's weight.
_KNOWN_ROWS, _KNOWN_PRIORS = 20, 3
_MAX_GROUPS, _MAX_GROUPED_LEVELS = 8, 1 << 16


@dataclass(frozen=True, eq=False)
class Statistic:
    """A bin for each level of a feature; the last level stands for missing."""

    feature: int
    n_bins: int
    ordered: Bytes  # (buckets, levels): what the training rows of each bucket see.
    final: Bytes  # (levels,): from all training rows, for prediction.
    output: int | None = None  # The one output whose trees may use it, or None for all.
    categorical: bool = False  # Whether the bins have no order, so that splits are sets of them.


def encode_features(
    codes: dict[int, np.ndarray],
    levels: dict[int, int],
    data: TrainingData,
    seed: int,
    group: Group,
) -> tuple[list[Statistic], Bytes | None]:
    """The statistics of the features in `levels`, and the local rows' (statistics, rows) bins.

    Each feature's codes are taken out of `codes`, so that their memory is free for its bins.
    """
    if not levels:
        return [], None
    encoder = _TargetEncoder(data, max(levels.values()), seed, group)
    statistics, bins = [], []
    for feature, n_levels in levels.items():
        own = codes.pop(feature)
        for statistic in encoder.statistics(feature, own, n_levels):
            statistics.append(statistic)
            bins.append(encoder.bin_rows(statistic, own))
    return statistics, np.stack(bins) if bins else None


class _TargetEncoder:
    """Makes the statistics of one training set's features. All ranks must use it alike."""

    def __init__(self, data: TrainingData, most_levels: int, seed: int, group: Group) -> None:
        train = data.targets
        self._group = group
        self.n_buckets = min(max(_MAX_CELLS // most_levels, _MIN_BUCKETS), _MAX_BUCKETS)
        self.buckets = np.empty(train.n_rows, np.uint8)
        key = key_for(seed, Purpose.TARGET_STATISTICS)
        for rows in chunks(train.n_rows):
            bits = draw(key, train.global_rows(rows.start, rows.stop))
            self.buckets[rows] = bits % np.uint64(self.n_buckets)
        residuals, exposure = _residuals_and_exposure(train, data.weights, data.objective, group)
        # A class's residual is tiny only where the margins already have it right.
        may_widen = data.objective.task != "classification"
        self._exposure, *self._residuals = (
            data.weights.fixed_point_terms(values, train.n_rows, group, may_widen=may_widen)
            for values in (exposure, *residuals)
        )

    def statistics(self, feature: int, codes: np.ndarray, n_levels: int) -> list[Statistic]:
        """The levels' mean labels and their frequencies, and groups of the well-known ones.

        `codes` are the local rows' levels, from 0 to ``n_levels - 1``.
        """
        sizes = self._sum_cells(codes, n_levels, self._exposure, least=1.0)
        totals = sizes.sum(axis=0)
        counts = self._group.allreduce(np.bincount(codes, minlength=n_levels))

        def statistic(bins: np.ndarray, **details: Any) -> Statistic:
            """From one row of bins, or from one for each bucket and one for after the last."""
            narrow = np.broadcast_to(bins.astype(np.uint8), (self.n_buckets + 1, n_levels))
            final = np.where(counts > 0, narrow[-1], narrow[-1, -1])  # Unseen is like missing.
            return Statistic(feature, int(bins.max()) + 1, narrow[:-1], final, **details)

        found, least_prior = [], math.inf
        for output, residual in enumerate(self._residuals):
            means, prior = _running_means(self._sum_cells(codes, n_levels, residual), sizes, counts)
            bins = np.searchsorted(_edges(means[:-1], sizes), means)
            found.append(statistic(bins, output=output if len(self._residuals) > 1 else None))
            least_prior = min(least_prior, prior)
        found.append(statistic(np.searchsorted(_edges(totals, totals), totals)))
        is_known = (counts >= _KNOWN_ROWS) & (totals >= _KNOWN_PRIORS * least_prior)
        found += [statistic(bins, categorical=True) for bins in _groups(counts, is_known)]
        return [each for each in found if each.n_bins > 1]

    def bin_rows(self, statistic: Statistic, codes: np.ndarray) -> Bytes:
        bins = np.empty(len(codes), np.uint8)
        for rows in chunks(len(codes)):
            bins[rows] = statistic.ordered[self.buckets[rows], codes[rows]]
        return bins

    def _sum_cells(
        self, codes: np.ndarray, n_levels: int, terms: RowValues, least: float = -math.inf
    ) -> Integers:
        """(buckets, levels) sums of the rows' fixed-point terms."""
        sums = np.zeros(self.n_buckets * n_levels, np.int64)
        for rows in chunks(len(codes)):
            cells = self.buckets[rows] * np.int64(n_levels) + codes[rows]
            np.add.at(sums, cells, np.maximum(terms(rows), least).astype(np.int64))
        return self._group.allreduce(sums).reshape(self.n_buckets, n_levels)


def _residuals_and_exposure(
    train: Targets, weights: Weights, objective: Objective, group: Group
) -> tuple[list[RowValues], RowValues]:
    """Each row's label less what was expected, for each class, and how much the row counts."""
    labels, link = train.labels, objective.link
    expected = np.broadcast_to(0.0, (objective.n_outputs, len(labels)))
    # Margins of a supplied loss need not be on the labels' scale.
    if train.margins is not None and objective.kind != LossKind.SUPPLIED:
        expected = apply_link(link, train.margins)
    elif link in ("identity", "sorted"):
        # From the median, so that the labels' offset takes none of the fixed-point bits.
        expected = np.broadcast_to(_quantile(labels, 0.5, weights, group), expected.shape)

    def exposure(rows: slice) -> Floats:
        by_margins = link == "exp" and train.margins is not None
        return expected[0, rows] if by_margins else np.ones(len(labels[rows]))

    def of_class(label: int) -> RowValues:
        return lambda rows: (labels[rows] == label) - expected[label, rows]

    if link == "softmax":
        return [of_class(label) for label in range(objective.n_outputs)], exposure
    if not objective.refitters:
        return [lambda rows: labels[rows] - expected[0, rows]], exposure
    # A loss that ignores outliers must not meet them here.
    residuals = labels - expected[objective.n_outputs // 2]
    low, high = (_quantile(residuals, q, weights, group) for q in (_ROBUST_TAIL, 1 - _ROBUST_TAIL))
    return [lambda rows: np.clip(residuals[rows], low, high)], exposure


def _quantile(values: Floats, share: float, weights: Weights, group: Group) -> float:
    return LeafRefitter(share).value_of_labels(LabelResiduals(values, weights), group)


def _running_means(sums: Integers, sizes: Integers, counts: Integers) -> tuple[Floats, float]:
    """Each level's shrunken mean before each bucket and after the last, and the prior's size."""
    overall = int(sums.sum()) / int(sizes.sum())
    centred = sums - overall * sizes
    prior = _prior_size(centred, sizes)
    means = np.zeros((len(sums) + 1, sums.shape[1]))
    means[1:] = np.cumsum(centred, axis=0) / (np.cumsum(sizes, axis=0) + prior)
    # A settled level shows every bucket its final mean. Hiding its labels would prevent no
    # overfitting, and would blur levels that trees could tell apart.
    shrinkage = prior / (sizes.sum(axis=0) + prior)
    settled = (shrinkage < _SETTLED_LEAK * counts) & (counts >= _SETTLED_ROWS)
    means[:, settled] = means[-1, settled]
    return means, prior


def _prior_size(sums: Floats, sizes: Integers) -> float:
    """How much to shrink: the variance within levels over that between them, by a one-way analysis
    of variance of the cells. A mean so shrunk is calibrated however few rows it has seen, so the
    early buckets teach the trees the same as the late ones."""
    level_sums, level_sizes = np.cumsum(sums, axis=0)[-1], sizes.sum(axis=0)
    total, n_levels = float(level_sizes.sum()), np.count_nonzero(level_sizes)
    degrees_of_freedom = np.count_nonzero(sizes) - n_levels
    between = _total(level_sums * level_sums / np.maximum(level_sizes, 1))
    within = _total(sums * sums / np.maximum(sizes, 1)) - between
    if degrees_of_freedom == 0 or n_levels == 1:
        return total
    noise = max(within, 0.0) / degrees_of_freedom
    spread = total - _total(level_sizes / total * level_sizes)
    signal = (between - (n_levels - 1) * noise) / max(spread, 1.0)
    return min(max(noise / signal, 1.0), total) if signal > 0 else total


def _total(values: Floats) -> float:
    return float(value_of(exact_limbs(values.ravel())))


def _edges(values: np.ndarray, sizes: Integers) -> np.ndarray:
    """Cuts midway between the values: some for bins of equal size, and some for bins of equal
    width, which give a rare level with a strong effect a bin of its own."""
    held = sizes > 0
    order = np.argsort(values[held])
    ordered, running = values[held][order], np.cumsum(sizes[held][order])
    by_size = ordered[np.searchsorted(running, running[-1] * (np.arange(1, _BY_SIZE) / _BY_SIZE))]
    by_width = ordered[0] + (ordered[-1] - ordered[0]) * (np.arange(1, _BY_WIDTH) / _BY_WIDTH)
    # A value that fills several bins is cut off on both sides.
    repeated = by_size[1:][by_size[1:] == by_size[:-1]]
    gaps = np.union1d(
        np.searchsorted(ordered, np.append(np.unique(by_size), by_width), side="right"),
        np.searchsorted(ordered, repeated),
    )
    gaps = gaps[(gaps > 0) & (gaps < len(ordered))]
    return np.unique(ordered[gaps - 1] / 2 + ordered[gaps] / 2)


def _groups(counts: Integers, is_known: NDArray[np.bool_]) -> Iterator[Integers]:
    """Categorical columns in which the commonest well-known levels have bins of their own, and
    all others share bin 0. No mean shows how a level interacts with other features."""
    if not MAX_CATEGORY_BINS + 1 < len(counts) <= _MAX_GROUPED_LEVELS:
        return  # The feature's own column serves, or else each split's set would be too large.
    known, size = np.flatnonzero(is_known), MAX_CATEGORY_BINS - 1
    chosen = known[np.argsort(-counts[known], kind="stable")][: _MAX_GROUPS * size]
    if 2 * counts[chosen].sum() < counts.sum():
        return
    for members in np.split(chosen, range(size, len(chosen), size)):
        bins = np.zeros(len(counts), np.int64)
        bins[members] = np.arange(1, len(members) + 1)
        yield bins
