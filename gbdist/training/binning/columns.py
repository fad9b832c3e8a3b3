"""The columns that trees are grown on, and what a split on one means for the user's features.

There is a column for each feature and, after those, one for each target statistic. A model knows
nothing of statistics: a cut in one becomes a split on the set of levels below the cut.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import Backend, Bins, Integers
from gbdist.backends.records import COLUMN, MAX_CATEGORY_BINS
from gbdist.data.matrix import DeviceMatrix, Matrix
from gbdist.data.schema import Schema
from gbdist.training.binning.target_statistics import Statistic

_FEW_LEVELS = 32
# Partitions of more levels than that find interactions, but their noise alone outbids most honest
# splits. So they are offered in one round of this many, and target statistics in all.
_PARTITION_PERIOD = 3
_CUTS = 256


def partitioned_levels(schema: Schema) -> dict[int, int]:
    """The bins of each categorical feature's own column: just one if it has too many levels."""
    return {
        feature: len(levels) if 0 < len(levels) <= MAX_CATEGORY_BINS else 1
        for feature, levels in schema.categories.items()
    }


def encoded_levels(schema: Schema) -> dict[int, int]:
    """The features that get statistics, and their levels with one more for missing."""
    return {
        feature: len(levels) + 1
        for feature, levels in sorted(schema.categories.items())
        if len(levels) > _FEW_LEVELS
    }


def level_codes(matrix: Matrix, levels: dict[int, int], backend: Backend) -> Iterator[Integers]:
    """The rows' codes in each of these features in turn. Missing is the last level."""
    if isinstance(matrix, DeviceMatrix):
        columns = (backend.to_host(_device_column(matrix, feature))[:, 0] for feature in levels)
    elif isinstance(matrix, np.ndarray):
        columns = (matrix[:, feature] for feature in levels)
    else:
        chosen = matrix[:, list(levels)].tocsc()
        columns = (chosen[:, [index]].toarray()[:, 0] for index in range(len(levels)))
    for values, n_levels in zip(columns, levels.values(), strict=True):
        yield np.fmin(values, n_levels - 1).astype(np.int32)


def _device_column(matrix: DeviceMatrix, feature: int) -> DeviceMatrix:
    interface = dict(matrix.array.__cuda_array_interface__)
    n_rows, n_columns = interface["shape"]
    size = np.dtype(interface["typestr"]).itemsize
    strides = interface.get("strides") or (n_columns * size, size)
    address, read_only = interface["data"]
    start = address + feature * strides[1] if n_rows else address
    interface.update(shape=(n_rows, 1), strides=strides, data=(start, read_only))
    view = SimpleNamespace(__cuda_array_interface__=interface, owner=matrix.array)
    return DeviceMatrix(view, matrix.rows)


def cut_of(threshold: float) -> tuple[int, int]:
    """The statistic and its last bin on the left, which a forest keeps as the split's threshold."""
    return divmod(int(threshold), _CUTS)


class CategorySet(NamedTuple):
    words: bytes
    n_levels: int
    missing_left: int

    @classmethod
    def of(cls, is_left: NDArray[np.bool_]) -> Self:
        """From the side of each level, and last that of missing values."""
        packed = np.packbits(is_left[:-1], bitorder="little").tobytes()
        return cls(packed + bytes(-len(packed) % 4), len(is_left) - 1, int(is_left[-1]))


class Columns:
    def __init__(self, feature_bins: Bins, schema: Schema, statistics: list[Statistic]) -> None:
        self.statistics = statistics
        self.bins = _with_statistics(feature_bins, statistics)
        self.n_features = schema.n_features
        # The feature that each column stands for.
        self.features = np.arange(len(self.bins.columns), dtype=np.int32)
        self.features[self.n_features :] = [statistic.feature for statistic in statistics]
        records = self.bins.columns
        can_split = records["n_bins"] + records["has_missing"] > 1
        many = list(encoded_levels(schema))
        can_split[many] = records["n_bins"][many] > 1
        self._usable = np.flatnonzero(can_split).astype(np.int32)
        self.usable_features = np.unique(self.features[self._usable])
        outputs = [-1 if each.output is None else each.output for each in statistics]
        self._outputs = np.array([-1] * self.n_features + outputs)[self._usable]
        is_wide = (records["categorical"] != 0) & np.isin(self.features, many)
        self._is_wide_partition = is_wide[self._usable]
        self._sets: dict[float, CategorySet] = {}

    def usable_for(self, iteration: int, output: int) -> NDArray[np.int32]:
        if not self.statistics:
            return self._usable
        resting = self._is_wide_partition & (iteration % _PARTITION_PERIOD != 0)
        return self._usable[((self._outputs < 0) | (self._outputs == output)) & ~resting]

    def describe_splits(self, splits: np.ndarray, nodes: np.ndarray, at: Integers) -> list[bytes]:
        """Write SPLIT records into the forest nodes `at`, and return their category sets."""
        columns = self.bins.columns.take(splits["column"])
        thresholds = self.bins.edges[columns["offset"] + splits["bin"]]
        thresholds[columns["categorical"] != 0] = np.nan
        nodes["threshold"][at] = thresholds
        nodes["feature"][at] = self.features[splits["column"]]
        nodes["missing_left"][at] = splits["missing_left"]
        by_set = np.flatnonzero(np.isnan(thresholds) | (splits["column"] >= self.n_features))
        if len(by_set) == 0:
            return []
        bins_left = splits["categories"].view(f"V{MAX_CATEGORY_BINS // 8}")[:, 0]
        details = splits["column"], columns["n_bins"], thresholds, bins_left, splits["missing_left"]
        found = map(self._category_set, *(detail[by_set].tolist() for detail in details))
        sets, counts, missing_left = zip(*found, strict=True)
        nodes["category_count"][at[by_set]] = counts
        nodes["missing_left"][at[by_set]] = missing_left
        return list(sets)

    def _category_set(
        self, column: int, n_bins: int, threshold: float, bins_left: bytes, missing_left: int
    ) -> CategorySet:
        if column < self.n_features:
            bits = int.from_bytes(bins_left, "little") & ((1 << n_bins) - 1)
            return CategorySet(bits.to_bytes(-(-n_bins // 32) * 4, "little"), n_bins, missing_left)
        statistic = self.statistics[column - self.n_features]
        if not statistic.categorical:
            return self.set_below(threshold)
        is_left = np.unpackbits(np.frombuffer(bins_left, np.uint8), bitorder="little").view(bool)
        return CategorySet.of(is_left[statistic.final])

    def set_below(self, threshold: float) -> CategorySet:
        """The levels on the left of a cut in a statistic."""
        if threshold not in self._sets:
            index, last_bin = cut_of(threshold)
            self._sets[threshold] = CategorySet.of(self.statistics[index].final <= last_bin)
        return self._sets[threshold]


def _with_statistics(bins: Bins, statistics: list[Statistic]) -> Bins:
    """Append the statistics' columns. Their edges are the thresholds that `cut_of` reads."""
    if not statistics:
        return bins
    records = np.zeros(len(statistics), COLUMN)
    records["n_bins"] = [statistic.n_bins for statistic in statistics]
    records["categorical"] = [statistic.categorical for statistic in statistics]
    records["offset"] = len(bins.edges) + np.cumsum(records["n_bins"]) - records["n_bins"]
    edges = [
        np.append(index * _CUTS + np.arange(statistic.n_bins - 1), np.inf)
        for index, statistic in enumerate(statistics)
    ]
    return Bins(np.concatenate([bins.columns, records]), np.concatenate([bins.edges, *edges]))
