"""Bin the training rows on the device, and survey a matrix that is there already."""

from dataclasses import dataclass

import numpy as np

from gbdist.backends.cuda.launching import WARP, ceil_div, launch_over, power_of_two_above, round_up
from gbdist.backends.cuda.matrix import CHUNK_BYTES, chunks, resident
from gbdist.backends.cuda.records import BINNED_ROWS, INGEST, Argument
from gbdist.backends.protocol import Survey, TrainingSetup
from gbdist.data.matrix import DeviceMatrix
from gbdist.data.scratch import release_rows
from gbdist.gpu import Stream

WORD_BYTES = 8
SECTOR_WORDS = 4  # Global memory is read 32 bytes at a time.


@dataclass(frozen=True, eq=False)
class Binned:
    record: Argument  # BinnedRows of kernels/cuda/binning/binned.cuh.
    n_rows: int
    bin_bytes: int  # 0 for sparse rows.
    row_words: int  # 0 for sparse rows.
    row_threads: int = 1  # The threads that share a sparse row.


def words_for(n_columns: int, bin_bytes: int) -> int:
    """The words of a dense row: whole sectors if that wastes at most a quarter of them."""
    words = max(ceil_div(n_columns * bin_bytes, WORD_BYTES), 1)
    aligned = round_up(words, SECTOR_WORDS)
    return aligned if 4 * words >= 3 * aligned else words


def allocate_dense(stream: Stream, n_rows: int, n_columns: int, bin_bytes: int) -> Binned:
    row_words = words_for(n_columns, bin_bytes)
    words = stream.device.empty((n_rows, row_words), np.uint64)
    record = Argument.of(
        BINNED_ROWS, words=words, n_rows=n_rows, row_words=row_words, bin_bytes=bin_bytes
    )
    return Binned(record, n_rows, bin_bytes, row_words)


def bin_rows(stream: Stream, setup: TrainingSetup) -> Binned:
    """Bin a chunk of rows at a time, so that the device never holds all raw values of a host."""
    matrix, columns, extra = setup.matrix, setup.bins.columns, setup.extra_bins
    n_extra = len(columns) - matrix.shape[1]
    if not isinstance(matrix, np.ndarray | DeviceMatrix):
        binned = _allocate_sparse(stream, matrix.indptr, n_extra)
    else:
        most_bins = (columns["n_bins"] + columns["has_missing"]).max()
        binned = allocate_dense(stream, matrix.shape[0], len(columns), 1 + int(most_bins > 256))
    name = "bin_dense" if binned.bin_bytes else "bin_sparse"
    kernel = stream.device.load_module("bin").kernel(name)
    ingest = Argument.of(
        INGEST,
        columns=stream.to_device(columns),
        edges=stream.to_device(setup.bins.edges),
        n_extra=n_extra,
        row_threads=binned.row_threads,
    )
    for rows, raw in chunks(stream, matrix, n_extra):
        extra_bins = None if extra is None else stream.to_device(extra[:, rows])
        ingest.update(matrix=raw, extra_bins=extra_bins, first_row=rows.start)
        n_items = (rows.stop - rows.start) * (binned.row_words or binned.row_threads)
        launch_over(stream, kernel, n_items, ingest, binned.record)
        release_rows(matrix, rows.stop)
    return binned


def _allocate_sparse(stream: Stream, indptr: np.ndarray, n_extra: int) -> Binned:
    n_rows = len(indptr) - 1
    row_starts = indptr.astype(np.int64) - indptr[0] + n_extra * np.arange(n_rows + 1)
    n_cells = int(row_starts[-1])
    record = Argument.of(
        BINNED_ROWS,
        cells=stream.device.empty(n_cells, np.uint32),
        row_starts=stream.to_device(row_starts),
        n_rows=n_rows,
    )
    # About four cells a thread, so that rows shorter than the mean leave few threads idle.
    row_threads = min(power_of_two_above(n_cells // (4 * max(n_rows, 1))), WARP)
    return Binned(record, n_rows, 0, 0, row_threads)


def survey(stream: Stream, matrix: DeviceMatrix, limit: int) -> Survey:
    """Only the distinct values of columns that have few come to the host."""
    kernel = stream.device.load_module("bin").kernel("survey_columns")
    raw = resident(stream, matrix)
    n_rows, n_columns = matrix.shape
    set_size = power_of_two_above(2 * min(limit, n_rows) + 2)
    batch = min(max(CHUNK_BYTES // (8 * set_size), 1), n_columns)
    sets = stream.device.empty((batch, set_size), np.uint64)
    tallies = stream.device.empty((2, n_columns), np.int32)
    stream.memset(tallies)
    found = []
    for first in range(0, n_columns, batch):
        size = min(batch, n_columns - first)
        counts, has_missing = (tallies.reshape(-1)[at + first :][:size] for at in (0, n_columns))
        stream.memset(sets)
        sizes = (np.int32(first), np.int32(size), np.int32(limit), np.int64(set_size))
        launch_over(stream, kernel, n_rows * size, raw, *sizes, sets, counts, has_missing)
        entries = stream.download(sets[:size])[stream.download(counts) <= limit]
        found.append((~entries[entries != 0]).view(np.float64))
    distinct, missing = stream.download(tallies).astype(np.int64)
    return Survey(missing != 0, np.where(distinct <= limit, distinct, -1), np.concatenate(found))
