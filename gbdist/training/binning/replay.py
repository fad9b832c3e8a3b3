"""The training rows' scores under a forest, exactly as they were when its last tree was grown."""

import numpy as np

from gbdist.backends.protocol import Backend, Floats
from gbdist.data.targets import EncodedRows
from gbdist.model.forest import Forest
from gbdist.training.binning.columns import CategorySet, Columns
from gbdist.training.binning.target_statistics import Bytes
from gbdist.training.tree.forest_builder import category_sets, with_sets


def training_scores(
    forest: Forest, train: EncodedRows, columns: Columns, buckets: Bytes | None, backend: Backend
) -> Floats:
    """(outputs, rows), or (outputs, 1) if all rows have the same; a new array.

    While training, a cut in a target statistic stood for another set of levels in each bucket of
    rows, so each bucket is scored by a forest of its own.
    """
    if forest.n_trees == 0:
        return (
            forest.base_score[:, None] if train.targets.margins is None else train.targets.margins
        ).copy()
    if buckets is None or len(columns.cuts_that_hold(forest)) == 0:
        return backend.predict(forest, train.matrix, train.targets.margins)
    scores = np.empty((forest.n_outputs, train.targets.n_rows))
    sets = category_sets(forest)
    for bucket in np.unique(buckets).tolist():
        rows = np.flatnonzero(buckets == bucket)
        margins = (
            None if train.targets.margins is None else train.targets.margins.take(rows, axis=1)
        )
        as_grown = _as_seen_by(bucket, forest, sets, columns)
        scores[:, rows] = backend.predict(as_grown, train.matrix[rows], margins)
    return scores


def _as_seen_by(bucket: int, forest: Forest, sets: list[bytes], columns: Columns) -> Forest:
    nodes, at = forest.nodes.copy(), forest.statistic_cuts["node"]
    cuts, which = np.unique(forest.statistic_cuts[["statistic", "last_bin"]], return_inverse=True)
    own = [
        CategorySet.of(columns.statistics[index].ordered[bucket] <= last_bin)
        for index, last_bin in cuts.tolist()
    ]
    nodes["missing_left"][at] = np.array([each.missing_left for each in own])[which]
    seen, places = np.array(sets, object), np.flatnonzero(nodes["category_count"]).searchsorted(at)
    seen[places] = np.array([each.words for each in own], object)[which]
    return with_sets(forest.base_score, nodes, np.diff(forest.tree_starts), seen.tolist())
