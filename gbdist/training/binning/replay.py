"""The training rows' scores under a forest, exactly as they were when its last tree was grown."""

import math

import numpy as np

from gbdist.backends.protocol import Backend, Floats
from gbdist.data.dataset import Dataset
from gbdist.model.forest import Forest
from gbdist.training.binning.columns import CategorySet, Columns, cut_of
from gbdist.training.binning.target_statistics import Bytes
from gbdist.training.tree.forest_builder import category_sets, with_sets


def training_scores(
    forest: Forest, train: Dataset, columns: Columns, buckets: Bytes | None, backend: Backend
) -> Floats:
    """(outputs, rows), or (outputs, 1) if all rows have the same; a new array.

    While training, a cut in a target statistic stood for another set of levels in each bucket of
    rows, so each bucket is scored by a forest of its own.
    """
    if forest.n_trees == 0:
        return (forest.base_score[:, None] if train.margins is None else train.margins).copy()
    if buckets is None or not _was_grown_on(forest, columns):
        return backend.predict(forest, train.matrix, train.margins)
    scores = np.empty((forest.n_outputs, train.n_rows))
    sets = category_sets(forest)
    for bucket in np.unique(buckets).tolist():
        rows = np.flatnonzero(buckets == bucket)
        margins = None if train.margins is None else train.margins.take(rows, axis=1)
        as_grown = _as_seen_by(bucket, forest, sets, columns)
        scores[:, rows] = backend.predict(as_grown, train.matrix[rows], margins)
    return scores


def _was_grown_on(forest: Forest, columns: Columns) -> bool:
    """Whether these statistics give the forest's sets. After a change of data they don't."""
    splits = forest.nodes[forest.nodes["category_count"] > 0]
    thresholds, features = splits["threshold"].tolist(), splits["feature"].tolist()
    return all(
        0 <= threshold < math.inf
        and (index := cut_of(threshold)[0]) < len(columns.statistics)
        and columns.statistics[index].feature == feature
        and columns.set_below(threshold).words == words
        for threshold, feature, words in zip(
            thresholds, features, category_sets(forest), strict=True
        )
        if not math.isnan(threshold)
    )


def _as_seen_by(bucket: int, forest: Forest, sets: list[bytes], columns: Columns) -> Forest:
    nodes = forest.nodes.copy()
    splits = np.flatnonzero(nodes["category_count"] > 0)
    is_cut = ~np.isnan(nodes["threshold"][splits])
    cuts, which = np.unique(nodes["threshold"][splits[is_cut]], return_inverse=True)
    own = [
        CategorySet.of(columns.statistics[index].ordered[bucket] <= last_bin)
        for index, last_bin in map(cut_of, cuts)
    ]
    nodes["missing_left"][splits[is_cut]] = np.array([each.missing_left for each in own])[which]
    seen = np.array(sets, object)
    seen[is_cut] = np.array([each.words for each in own], object)[which]
    return with_sets(forest.base_score, nodes, np.diff(forest.tree_starts), seen.tolist())
