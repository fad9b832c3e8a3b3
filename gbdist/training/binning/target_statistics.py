"""Ordered target statistics: numeric stand-ins for a categorical feature with many levels.

A partition split can fit the noise of thousands of levels at once. Instead, each level is described
by the shrunken mean of its labels, and trees cut that number. A row must not see its own label
there, so rows are hashed into buckets by global position, and each sees only earlier buckets (after
Prokhorenkova et al., "CatBoost: unbiased boosting with categorical features", 2018). Ranks add up
integer sums for each bucket and level, so nothing is sorted across ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import Floats, Integers
from gbdist.backends.records import MAX_CATEGORY_BINS, LossKind
from gbdist.data.targets import Targets
from gbdist.numerics.arithmetic import exact_limbs
from gbdist.numerics.draws import Purpose, draw, key_for
from gbdist.numerics.exact_sums import chunks, value_of
from gbdist.numerics.links import apply_link
from gbdist.training.binning.cells import Cells
from gbdist.training.objectives.refit import LeafRefitter
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.weights import RowValues

Bytes = NDArray[np.uint8]

_BY_SIZE, _BY_WIDTH = 128, 128  # The bins of a statistic; see `_edges`.
_MIN_BUCKETS, _MAX_BUCKETS, _MAX_CELLS = 8, 64, 1 << 21
_ROBUST_RANGE = (0.01, 0.99)  # The quantiles at which a robust loss's residuals are clipped.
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
    final: Bytes  # (levels,): from all training rows, for prediction.
    output: int | None = None  # The one output whose trees may use it, or None for all.
    categorical: bool = False  # Whether the bins have no order, so that splits are sets of them.


def encode_features(
    codes: dict[int, np.ndarray], levels: dict[int, int], data: TrainingData, seed: int
) -> tuple[list[Statistic], Bytes | None]:
    """The statistics of the features in `levels`, and the local rows' (statistics, rows) bins.

    Each feature's codes are taken out of `codes`, so that their memory is free for its bins.
    """
    if not levels:
        return [], None
    encoder = _TargetEncoder(data, max(levels.values()), seed)
    statistics, bins, spill = [], [], data.source.spill
    for feature, n_levels in levels.items():
        for statistic, row_bins in encoder.statistics(feature, codes.pop(feature), n_levels):
            if statistic.n_bins > 1:
                statistics.append(statistic)
                bins.append(spill.copy(row_bins))
    if not bins:
        return statistics, None
    return statistics, np.stack(bins, out=spill.empty((len(bins), len(bins[0])), np.uint8))


class _TargetEncoder:
    """Makes the statistics of one training set's features. All ranks must use it alike."""

    def __init__(self, data: TrainingData, most_levels: int, seed: int) -> None:
        train = data.targets
        self._group = data.group
        self.n_buckets = min(max(_MAX_CELLS // most_levels, _MIN_BUCKETS), _MAX_BUCKETS)
        self.buckets = np.empty(train.n_rows, np.uint8)
        key = key_for(seed, Purpose.TARGET_STATISTICS)
        for rows in chunks(train.n_rows):
            bits = draw(key, train.global_rows(rows.start, rows.stop))
            self.buckets[rows] = bits % np.uint64(self.n_buckets)
        # A class's residual is tiny only where the margins already have it right.
        may_widen = data.objective.task != "classification"
        terms = partial(data.weights.fixed_point_terms, n_rows=train.n_rows, may_widen=may_widen)
        # For each target, its exposure and its residuals.
        self._targets = [
            (terms(exposure), list(map(terms, residuals)))
            for residuals, exposure in _responses(data)
        ]
        self._by_output = sum(len(residuals) for _, residuals in self._targets) > 1

    def statistics(
        self, feature: int, codes: np.ndarray, n_levels: int
    ) -> Iterator[tuple[Statistic, Bytes]]:
        """The levels' mean labels and their frequencies, and groups of the well-known ones.

        `codes` are the local rows' levels, from 0 to ``n_levels - 1``. Each statistic comes with
        those rows' bins.
        """
        cells = Cells(self.buckets, self.n_buckets, codes, n_levels, self._group)
        counts = self._group.allreduce(np.bincount(codes, minlength=n_levels))
        unseen = np.flatnonzero(counts == 0)

        def final(level_bins: np.ndarray) -> Bytes:
            bins = level_bins.astype(np.uint8)
            bins[unseen] = bins[-1]  # Unseen is like missing.
            return bins

        def responses() -> Iterator[tuple[_OrderedMeans, RowValues]]:
            for exposure, residuals in self._targets:
                shared = _OrderedMeans(cells, cells.sum(exposure, least=1.0), counts)
                yield from ((shared, each) for each in residuals)

        is_known = np.zeros(n_levels, bool)
        for index, (means, residual) in enumerate(responses()):
            cell_bins, level_bins, prior = means.bins(cells.sum(residual))
            n_bins = int(max(cell_bins.max(), level_bins.max())) + 1
            output = index if self._by_output else None
            statistic = Statistic(feature, n_bins, final(level_bins), output)
            yield statistic, _look_up(cell_bins, cells.of_rows)
            is_known |= means.level_sizes >= _KNOWN_PRIORS * prior
        totals = means.level_sizes
        bins = np.searchsorted(_edges(totals, totals), totals)
        yield Statistic(feature, int(bins.max()) + 1, final(bins)), _look_up(bins, codes)
        for bins in _groups(counts, is_known & (counts >= _KNOWN_ROWS)):
            statistic = Statistic(feature, int(bins.max()) + 1, final(bins), categorical=True)
            yield statistic, _look_up(bins, codes)


def _look_up(bins: np.ndarray, keys: np.ndarray) -> Bytes:
    table, found = bins.astype(np.uint8), np.empty(len(keys), np.uint8)
    for rows in chunks(len(keys)):
        found[rows] = table.take(keys[rows])
    return found


def _responses(data: TrainingData) -> list[tuple[list[RowValues], RowValues]]:
    """The residuals and the exposure of each target."""
    train, objective = data.targets, data.objective
    if objective.task != "survival":
        return [_residuals_and_exposure(data, train.column(k)) for k in range(objective.n_targets)]
    # A censored time is no label to average, so a level's statistic is its first Newton step.
    start = objective.intercept(train, data.weights)
    scores = np.full(train.n_rows, start[0]) + (0.0 if train.margins is None else train.margins[0])
    gradients, hessians = objective.derivatives(train, scores, data.group)
    return [([lambda rows: -gradients[rows]], lambda rows: hessians[rows])]


def _residuals_and_exposure(
    data: TrainingData, train: Targets
) -> tuple[list[RowValues], RowValues]:
    """Each row's label less what was expected, for each class, and how much the row counts."""
    weights, objective = data.weights, data.objective
    labels, link = train.labels, objective.link
    expected = np.broadcast_to(0.0, (objective.n_outputs // objective.n_targets, len(labels)))
    # Margins of a supplied loss need not be on the labels' scale.
    if train.margins is not None and objective.kind != LossKind.SUPPLIED:
        expected = apply_link(link, train.margins)
    elif link in ("identity", "sorted"):
        # From the median, so that the labels' offset takes none of the fixed-point bits.
        expected = np.broadcast_to(LeafRefitter(0.5).value_of(labels, weights), expected.shape)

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
    residuals = labels - expected[len(expected) // 2]
    low, high = (LeafRefitter(q).value_of(residuals, weights) for q in _ROBUST_RANGE)
    return [lambda rows: np.clip(residuals[rows], low, high)], exposure


class _OrderedMeans:
    """The shrunken means of one feature's levels. It holds what all classes' means share."""

    def __init__(self, cells: Cells, sizes: Integers, counts: Integers) -> None:
        """`sizes` is each cell's exposure, and `counts` each level's number of rows."""
        self._cells = cells
        self._sizes = sizes
        running = cells.running_sums(sizes)
        self.level_sizes = level_sizes = running[cells.last]
        self._total = int(level_sizes.sum())
        self._real_sizes, self._running_sizes = sizes.astype(float), running.astype(float)
        self._divisors = np.maximum(level_sizes, 1).astype(float)
        self._n_levels = np.count_nonzero(level_sizes)
        total = float(self._total)
        self._spread = total - _total(level_sizes / total * level_sizes)
        self._common = np.flatnonzero(counts >= _SETTLED_ROWS)
        self._leaks = _SETTLED_LEAK * counts[self._common]

    def bins(self, sums: Integers) -> tuple[Integers, Integers, float]:
        """From the cells' sums: the bin that each cell sees, each level's, and the prior's size."""
        cells = self._cells
        centred = sums - int(sums.sum()) / self._total * self._real_sizes
        running = cells.running_sums(centred)
        prior = self._prior_size(centred, running[cells.last])
        means = running / (self._running_sizes + prior)  # After each cell, and 0 before the first.
        shown = self._shown(prior)
        audience = np.zeros(len(means), np.int64)
        np.add.at(audience, shown, self._sizes)
        bins = np.searchsorted(_edges(means, audience), means)
        return bins[shown], bins[cells.last], prior

    def _shown(self, prior: float) -> Integers:
        """For each cell, the cell whose running mean its rows see: as a rule, the one before.

        A settled level shows every bucket its final mean. Hiding its labels would prevent no
        overfitting, and would blur levels that trees could tell apart.
        """
        cells = self._cells
        is_settled = np.zeros(len(cells.last), bool)
        is_settled[self._common] = prior / (self.level_sizes[self._common] + prior) < self._leaks
        if not is_settled.any():
            return cells.previous
        return np.where(is_settled[cells.levels], cells.last[cells.levels], cells.previous)

    def _prior_size(self, sums: Floats, level_sums: Floats) -> float:
        """How much to shrink: the variance within levels over that between them.

        Both come from a one-way analysis of variance of the cells. A mean so shrunk is calibrated
        however few rows it has seen, so early buckets teach the trees the same as late ones.
        """
        total, n_levels = float(self._total), self._n_levels
        degrees_of_freedom = self._cells.count - n_levels
        if degrees_of_freedom == 0 or n_levels == 1:
            return total
        between = _total(level_sums * level_sums / self._divisors)
        within = _total(sums * sums / self._real_sizes) - between
        noise = max(within, 0.0) / degrees_of_freedom
        signal = (between - (n_levels - 1) * noise) / max(self._spread, 1.0)
        return min(max(noise / signal, 1.0), total) if signal > 0 else total


def _total(values: Floats) -> float:
    return float(value_of(exact_limbs(values.ravel())))


def _edges(values: np.ndarray, sizes: Integers) -> np.ndarray:
    """Cuts midway between the values: some for bins of equal size, and some for bins of equal
    width, which give a rare level with a strong effect a bin of its own."""
    held = np.flatnonzero(sizes > 0)
    order = held[np.argsort(values[held])]
    ordered, running = values[order], np.cumsum(sizes[order])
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
