"""Bin edges that depend on the concatenated rows alone.

A column with few values gets a bin for each, from a pass over all rows. The others get weighted
quantiles of a sample that is drawn by global position. Only the sample leaves its rank, and the
ranks share out its columns. If any rank's rows are on a GPU, the sample stays on the GPUs.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gbdist.backends.cpu.edges import HostEdgeFinder
from gbdist.backends.protocol import Backend, Bins, EdgeFinder, Edges, Integers, Sample, Survey
from gbdist.backends.records import COLUMN
from gbdist.data.device import value_type
from gbdist.data.matrix import DeviceMatrix
from gbdist.data.targets import EncodedRows
from gbdist.numerics.draws import Purpose, draw, key_for
from gbdist.training.group import Group

SAMPLE_ROWS = 2**17
MAX_TOTAL_BINS = 2**31 - 1

_SAMPLE_ROWS_PER_BIN = 64
_WEIGHT_BITS = 30
# Beyond this many bins in all, and in any sample, a column gets bins in proportion to its non-zero
# values. That keeps the histograms of very wide sparse data small.
_ROOMY_BINS = 2**22
_FEWEST_VALUES_SURVEYED = 16


def find_bins(
    train: EncodedRows,
    max_bin: int,
    levels: dict[int, int],
    monotone: tuple[int, ...] | None,
    seed: int,
    group: Group,
    backend: Backend,
) -> Bins:
    """The bins of every column. `levels` has the number of codes of each categorical one."""
    n_columns = train.matrix.shape[1]
    limit = min(max_bin, max(_ROOMY_BINS // n_columns, _FEWEST_VALUES_SURVEYED))
    survey = backend.survey(train.matrix, limit)
    flags = np.stack([survey.has_missing, survey.counts < 0]).astype(np.int64)
    has_missing, has_many = group.allreduce(flags, "max")
    budgets = max_bin - has_missing
    numeric = np.ones(n_columns, bool)
    numeric[list(levels)] = False

    with HostEdgeFinder(backend.n_threads) as finder:
        surveyed = numeric & (has_many == 0)
        few = _own_bins(survey, surveyed, np.minimum(budgets, limit), group, finder)
        remaining = np.setdiff1d(np.flatnonzero(numeric), few.columns)
        parts = [few, _category_edges(levels)]
        if len(remaining):
            sample = _draw_sample(train, max_bin, seed, group)
            share = _share_of_edges(sample, remaining, budgets, group, backend, finder)
            parts.append(_gathered(share, group))
    return _as_bins(parts, has_missing, numeric, monotone)


def _category_edges(levels: dict[int, int]) -> Edges:
    n_bins = np.maximum(np.array(list(levels.values()), np.int64), 1)
    edges = [np.append(np.arange(count - 1) + 0.5, np.inf) for count in n_bins]
    return Edges(np.array(list(levels), np.int64), n_bins, np.concatenate([[], *edges]))


def _own_bins(
    survey: Survey,
    chosen: NDArray[np.bool_],
    limits: Integers,
    group: Group,
    finder: HostEdgeFinder,
) -> Edges:
    """A bin for each value, for those chosen columns whose values are within their limit."""
    owners = np.repeat(np.arange(len(chosen)), np.maximum(survey.counts, 0))
    values = group.concatenate(survey.values[chosen[owners]])
    owners = group.concatenate(owners[chosen[owners]])
    order = np.argsort(owners, kind="stable")
    columns = np.flatnonzero(chosen)
    starts = np.append(np.searchsorted(owners[order], columns), len(owners))
    found = finder.of_ragged(columns, values[order], starts, np.full(len(columns), len(values) + 1))
    fits = found.n_bins <= limits[columns]
    return Edges(columns[fits], found.n_bins[fits], found.edges[np.repeat(fits, found.n_bins)])


def _sample_rows(train: EncodedRows, size: int, seed: int) -> Integers:
    """The local rows among one random row from each of `size` equal stretches of all rows."""
    if train.targets.total_rows <= size:
        return np.arange(train.targets.n_rows)
    bounds = np.arange(size + 1) * train.targets.total_rows // size
    draws = draw(key_for(seed, Purpose.BIN_SAMPLE), np.arange(size)) >> np.uint64(1)
    chosen = bounds[:-1] + draws.astype(np.int64) % np.diff(bounds)
    starts, lengths = train.targets.runs.T
    firsts, ends = np.searchsorted(chosen, starts), np.searchsorted(chosen, starts + lengths)
    shifts = np.cumsum(lengths) - lengths - starts
    rows = [chosen[a:b] + shift for a, b, shift in zip(firsts, ends, shifts, strict=True)]
    return np.concatenate([np.zeros(0, np.int64), *rows])


def _draw_sample(train: EncodedRows, max_bin: int, seed: int, group: Group) -> Sample:
    size = min(train.targets.total_rows, max(SAMPLE_ROWS, _SAMPLE_ROWS_PER_BIN * max_bin))
    rows = _sample_rows(train, size, seed)
    weights = None
    if train.targets.weights is not None:
        # Integers add up alike in any order, and whole weights stay in exact proportion.
        real = group.concatenate(train.targets.weights[rows])
        scaled = np.ldexp(real, _WEIGHT_BITS - np.frexp(real.max())[1])
        weights = np.maximum(np.rint(scaled), 1).astype(np.int64)
    matrix = train.matrix
    own_type = value_type(matrix.array) if isinstance(matrix, DeviceMatrix) else matrix.dtype
    dtype = np.float64 if group.any(not np.can_cast(own_type, np.float32)) else np.float32
    thrifty = size < train.targets.total_rows or matrix.shape[1] * min(max_bin, size) > _ROOMY_BINS
    return Sample([(matrix, rows)], size, matrix.shape[1], weights, dtype, thrifty)


def _share_of_edges(
    sample: Sample,
    columns: Integers,
    budgets: Integers,
    group: Group,
    backend: Backend,
    finder: HostEdgeFinder,
) -> list[Edges]:
    """The edges of this rank's share of the columns."""
    share = slice(group.rank, None, group.size)
    if not isinstance(sample.parts[0][0], np.ndarray | DeviceMatrix):
        return [_sparse_edges(sample, columns[share], budgets, group, finder)]
    own = np.array([finder.n_threads, isinstance(sample.parts[0][0], DeviceMatrix)])
    n_threads, n_on_device = group.allreduce(own).tolist()
    cutter: EdgeFinder = (backend.device_edge_finder() if n_on_device else None) or finder
    step = cutter.columns_at_once(sample, n_threads)
    found = []
    for batch in np.split(columns, range(step, len(columns), step)):
        parts = group.allgather(cutter.copy_columns(sample, batch))
        found.append(cutter.find_edges(sample, parts, batch, share, budgets))
    return found


def _sparse_edges(
    sample: Sample, columns: Integers, budgets: Integers, group: Group, finder: HostEdgeFinder
) -> Edges:
    local: csr_array = sample.parts[0][0][sample.parts[0][1]]
    lengths = group.concatenate(np.diff(local.indptr).astype(np.int64))
    data = group.concatenate(local.data.astype(sample.dtype, copy=False))
    indices = group.concatenate(local.indices.astype(np.int32, copy=False))
    starts = np.append(0, np.cumsum(lengths))
    cells = csr_array((data, indices, starts), (sample.size, local.shape[1])).tocsc()[:, columns]
    cells.eliminate_zeros()
    weights, total = None, sample.size
    if sample.weights is not None:
        weights, total = sample.weights[cells.indices], int(sample.weights.sum())
    return finder.of_ragged(
        columns,
        cells.data,
        cells.indptr,
        budgets[columns],
        weights,
        total,
        limit_by_non_zeros=sample.limit_by_non_zeros,
    )


def _joined(parts: list[Edges]) -> Edges:
    return Edges(
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.n_bins for part in parts]),
        np.concatenate([part.edges for part in parts]),
    )


def _gathered(parts: list[Edges], group: Group) -> Edges:
    local = _joined(parts)
    return Edges(*map(group.concatenate, (local.columns, local.n_bins, local.edges)))


def _as_bins(
    parts: list[Edges],
    has_missing: Integers,
    numeric: NDArray[np.bool_],
    monotone: tuple[int, ...] | None,
) -> Bins:
    found = _joined(parts)
    n_bins = np.empty(len(numeric), np.int64)
    n_bins[found.columns] = found.n_bins
    ends = np.cumsum(n_bins + has_missing)
    if ends[-1] > MAX_TOTAL_BINS:
        raise ValueError(
            f"The columns of X need {ends[-1]:,} bins in all, and the limit is "
            f"{MAX_TOTAL_BINS:,}. Lower max_bin, or use fewer columns."
        )
    offsets = ends - n_bins - has_missing
    shifts = offsets[found.columns] - (np.cumsum(found.n_bins) - found.n_bins)
    edges = np.full(ends[-1], np.inf)
    edges[np.arange(len(found.edges)) + np.repeat(shifts, found.n_bins)] = found.edges

    columns = np.zeros(len(numeric), COLUMN)
    columns["offset"] = offsets
    columns["n_bins"] = n_bins
    columns["has_missing"] = has_missing
    columns["zero_bin"] = np.add.reduceat(edges < 0, offsets, dtype=np.int64)
    columns["categorical"] = ~numeric
    columns["monotone"] = monotone or 0
    return Bins(columns, edges)
