"""Bin rows on the host, and score a forest on the bins."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gbdist.backends.cpu import forest as host_forest
from gbdist.backends.cpu.matrix import native_matrix
from gbdist.backends.protocol import Batch, BinnedData, Bins
from gbdist.data.matrix import MatrixSize
from gbdist.model.forest import Forest
from gbdist.numerics import Floats
from gbdist.numerics.extension import as_bytes, native

if TYPE_CHECKING:
    from gbdist.distributed import Communicator

# Python sees Ctrl-C, and a failed peer, only between calls.
_CELLS_PER_CALL = 2**24
# Replay reads back this many cells at a time, but enough rows for every thread to predict some.
_REPLAY_CELLS = 2**20
_REPLAY_ROWS_PER_THREAD = 2**10


def bin_batches(
    pool: Any, batches: Iterable[Batch], bins: Bins, size: MatrixSize, comm: "Communicator | None"
) -> BinnedData:
    storage = native.BinnedMatrix(as_bytes(bins.columns), bins.edges, *size)
    step = size.rows_holding(_CELLS_PER_CALL)
    for matrix, extra_bins in batches:
        raw, n_rows = native_matrix(matrix), matrix.shape[0]
        extra = np.ascontiguousarray(() if extra_bins is None else extra_bins, np.uint8)
        extra = extra.reshape(len(bins.columns) - size.n_columns, n_rows)
        for begin in range(0, n_rows, step):
            storage.append(pool, raw, extra, begin, min(begin + step, n_rows))
            if comm is not None:
                comm.check()
    storage.finish(pool)
    return BinnedData(bins, size, storage)


def replay(pool: Any, n_threads: int, forest: Forest, data: BinnedData, scores: Floats) -> None:
    """Turn bins back into values, some rows at a time, and give those to the usual predictors."""
    size = data.size
    if not size.is_sparse:
        forest, used = _without_unused_columns(forest)
        size = MatrixSize(size.n_rows, len(used))
    step = max(size.rows_holding(_REPLAY_CELLS), _REPLAY_ROWS_PER_THREAD * n_threads)
    for begin in range(0, size.n_rows, step):
        end = min(begin + step, size.n_rows)
        if size.is_sparse:
            values = _read_sparse(pool, data, begin, end)
        else:
            values = np.empty((end - begin, len(used)), order="F")
            data.storage.read_dense(pool, used, begin, end, values.T)
        scores[:, begin:end] = host_forest.predict(pool, forest, values, scores[:, begin:end])


def _without_unused_columns(forest: Forest) -> tuple[Forest, NDArray[np.int32]]:
    """The forest renumbered for a matrix of only the columns that it reads, and those columns."""
    nodes = forest.nodes.copy()
    is_split = nodes["left"] >= 0
    used = np.union1d(nodes["feature"][is_split], [0]).astype(np.int32)
    nodes["feature"][is_split] = np.searchsorted(used, nodes["feature"][is_split])
    return replace(forest, nodes=nodes), used


def _read_sparse(pool: Any, data: BinnedData, begin: int, end: int) -> csr_array:
    starts = np.empty(end - begin + 1, np.int64)
    data.storage.row_starts(begin, starts)
    starts -= starts[0]
    values, columns = np.empty(starts[-1]), np.empty(starts[-1], np.int32)
    data.storage.read_sparse(pool, begin, end, values, columns)
    return csr_array((values, columns, starts), (end - begin, len(data.bins.columns)))
