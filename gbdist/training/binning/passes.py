"""From a rank's raw training rows to bins, in two passes. No later stage can reach the raw rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gbdist.backends.protocol import Backend, Batch, BinnedData, Bins
from gbdist.numerics import Floats
from gbdist.training.binning.columns import Columns, encoded_levels, partitioned_levels
from gbdist.training.binning.digest import RowDigest
from gbdist.training.binning.edges import find_bins
from gbdist.training.binning.replay import Replay
from gbdist.training.binning.summary import Summary
from gbdist.training.binning.target_statistics import encode_features
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.progress import BoostingState


@dataclass(frozen=True, eq=False)
class BinningResult:
    data: BinnedData
    columns: Columns
    scores: Floats | None  # (outputs, rows), if the fit has a start. Its trainer keeps them.
    holds_last_round: bool = False  # Whether the start's last trees split only between these bins.


def bin_rows(
    params: TrainParams,
    data: TrainingData,
    backend: Backend,
    start: BoostingState | None = None,
    *,
    with_digest: bool = False,
) -> BinningResult:
    """Consume `data.source`, and score its rows under the trees that the fit starts from."""
    levels = encoded_levels(data.schema)
    feature_bins, codes = _first_pass(params, data, levels, backend)
    # Only these depend on the labels. Their columns follow the features'.
    statistics, extra_bins = encode_features(codes, levels, data, params.random_state)
    columns = Columns(feature_bins, data.schema, statistics)
    replay = Replay(start.forest, columns, data.targets, backend) if start else None
    digest = RowDigest(data.targets, data.group, backend) if with_digest else None

    def last_pass() -> Iterator[Batch]:
        for rows, matrix in data.source.consume():
            batch = Batch(matrix, None if extra_bins is None else extra_bins[:, rows])
            if digest:
                digest.add(matrix, rows.start)
            if replay:
                replay.add(batch, rows)
            yield batch

    binned = backend.bin(last_pass(), columns.bins, data.source.size)
    if digest:
        binned = replace(binned, digest=digest.finish())
    if replay is None:
        return BinningResult(binned, columns, None)
    return BinningResult(binned, columns, replay.finish(binned), replay.ends_on_bins)


def _first_pass(
    params: TrainParams, data: TrainingData, levels: dict[int, int], backend: Backend
) -> tuple[Bins, dict[int, np.ndarray]]:
    """The features' bins, and the rows' codes in the features of `levels`."""
    schema, targets, max_bin = data.schema, data.targets, params.max_bin
    summary = Summary.of(data.source, targets, max_bin, params.random_state, levels, backend)
    bins = find_bins(summary, targets, max_bin, partitioned_levels(schema), data.group, backend)
    return bins, summary.codes
