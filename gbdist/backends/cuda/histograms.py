"""How histograms are laid out, and how building them is spread over a GPU.

The layout depends only on the bins and the tree's columns, so it is the same on every rank. The
tiling depends on the GPU and on the local rows, and changes nothing but speed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.cuda.binning import WORD_BYTES, BinnedRows, allocate_dense, words_for
from gbdist.backends.cuda.launching import WARP, ceil_div, launch_over, power_of_two_above
from gbdist.backends.cuda.records import TILING, Argument
from gbdist.backends.protocol import BinnedData, TreeSpec
from gbdist.gpu import Kernel, Properties, Stream

# At the kernel's 64 registers a thread, this many fill a multiprocessor.
_THREADS_PER_SM = 1024
_RESERVED_SHARED_BYTES = 1024  # What the driver takes for each resident block.
# Fewer rows than this are not worth another block's flush.
MIN_SHARE = 1024
# A sparse row's cells are all over the histogram, so shared memory can only hold a small one.
_SPARSE_SHARED_BINS = 4096


@dataclass(frozen=True)
class TilePlan:
    """The shape of a launch of `build_histograms`; see Tiling in histogram.cu."""

    count: int
    row_threads: int
    shared_bins: int
    shared_bytes: int
    block: int
    grid: int


def plan_tiles(properties: Properties, rows: BinnedRows, n_bins: int, planes: int) -> TilePlan:
    """Take the widest tile, up to a column for each lane, whose `n_bins` fit in shared memory."""
    cells = properties.shared_memory_per_block // (4 * planes)
    if rows.bin_bytes:
        word_bins = WORD_BYTES // rows.bin_bytes
        row_threads = min(power_of_two_above(rows.row_words), WARP // word_bins)
        while row_threads > 1 and row_threads * word_bins * n_bins > cells:
            row_threads //= 2
        count, n_columns = ceil_div(rows.row_words, row_threads), row_threads * word_bins
    else:
        count, n_columns, row_threads = 1, 1, rows.row_threads
        n_bins = n_bins if n_bins <= cells else _SPARSE_SHARED_BINS
    shared_bins = min(n_bins, cells // n_columns)
    shared_bytes = 4 * planes * n_columns * shared_bins
    # With two blocks on a multiprocessor, one sums rows while the other flushes.
    per_sm = 1 + (2 * (shared_bytes + _RESERVED_SHARED_BYTES) <= properties.shared_memory_per_sm)
    # Many tiles seldom divide the resident blocks; a few waves make the last one's gap small.
    blocks = properties.sm_count * per_sm * min(count, 4)
    shares = min(max(blocks // count, 1), ceil_div(rows.n_rows, MIN_SHARE))
    block = _THREADS_PER_SM // per_sm
    return TilePlan(count, row_threads, shared_bins, shared_bytes, block, count * shares)


class _HistogramLaunch(NamedTuple):
    """Rows to build histograms from, and how."""

    rows: BinnedRows
    tiles: TilePlan
    kernel: Kernel
    tiling: Argument


class HistogramBuilder:
    def __init__(self, stream: Stream, data: BinnedData, spec: TreeSpec, *, weighted: bool) -> None:
        self._stream = stream
        rows, columns = data.storage, data.bins.columns
        self._offsets = columns["offset"]
        self._sizes = columns["n_bins"] + columns["has_missing"]
        self._n_extra = len(columns) - data.size.n_columns
        counted = bool(spec.rules["min_samples_leaf"].item())
        self.lanes = 2 + counted
        self.weighted = (
            weighted  # Whether rows' terms are int64, as weights and the wide form need.
        )
        self._planes = self.lanes + 2 * weighted
        defines = {"BIN_BYTES": rows.bin_bytes, "WEIGHTED": weighted, "COUNTED": counted}
        self._module = stream.device.load_module("histogram", defines)
        self._compact = self._module.kernel("compact_columns")
        self._tree_columns = stream.device.empty((len(columns), 3), np.int32)
        # A tile may reach past the last column, by less than two warps.
        self._spans = stream.device.empty((len(columns) + 2 * WARP, 2), np.int32)
        self._source = self._whole = self._copy = self._source_for(rows)
        self._chosen: NDArray[np.int32] | None = None
        self.largest_size = self.lanes * int(self._sizes.sum())
        self.size = 0  # The int64 of one of the present tree's histograms.
        self.n_columns = 0  # The columns in it.

    def choose_columns(self, tree: Argument, chosen: NDArray[np.int32]) -> None:
        """Lay out the histograms of the next tree."""
        if self._chosen is None:
            # Trees draw equally many features, so only their extra columns make a difference.
            self._reserve_copy(len(chosen) + self._n_extra)
        elif np.array_equal(chosen, self._chosen):
            return
        self._chosen = chosen.copy()
        copy = self._copy.rows
        fits = len(chosen) * copy.bin_bytes <= copy.row_words * WORD_BYTES
        self._source = self._copy if fits else self._whole
        entries, spans, n_bins = (self._dense if copy.bin_bytes else self._sparse)(chosen)
        self.n_columns, self.size = len(entries), self.lanes * n_bins
        self._stream.upload(self._tree_columns[: len(entries)], entries.astype(np.int32))
        self._stream.upload(self._spans[: len(spans)], spans)
        tree.update(
            tree_columns=self._tree_columns, n_tree_columns=self.n_columns, histogram_size=self.size
        )
        if self._source is not self._whole:
            launch_over(
                self._stream, self._compact, copy.n_rows * copy.row_words, tree, copy.record
            )

    def build(self, tree: Argument) -> None:
        _, tiles, kernel, tiling = self._source
        self._stream.launch(kernel, tiles.grid, tiles.block, (tree, tiling), tiles.shared_bytes)

    def _reserve_copy(self, n_columns: int) -> None:
        rows = self._whole.rows
        # A copy costs a pass over the rows, and has to win that back over the tree's levels.
        if rows.bin_bytes and 3 * words_for(n_columns, rows.bin_bytes) <= 2 * rows.row_words:
            self._stream.synchronize()  # The peaks' all-reduce may be in flight.
            copy = allocate_dense(self._stream, rows.n_rows, n_columns, rows.bin_bytes)
            self._copy = self._source_for(copy)

    def _source_for(self, rows: BinnedRows) -> _HistogramLaunch:
        n_bins = int(self._sizes.max() if rows.bin_bytes else self._sizes.sum())
        tiles = plan_tiles(self._stream.device.properties, rows, n_bins, self._planes)
        tiling = Argument.of(
            TILING,
            rows=rows.record,
            spans=self._spans,
            n_tiles=tiles.count,
            row_threads=tiles.row_threads,
            shared_bins=tiles.shared_bins,
            min_share=MIN_SHARE,
        )
        kernel = self._module.kernel("build_histograms", tiles.shared_bytes)
        return _HistogramLaunch(rows, tiles, kernel, tiling)

    def _dense(self, chosen: NDArray[np.int32]) -> tuple[np.ndarray, np.ndarray, int]:
        sizes, positions = self._sizes[chosen], np.arange(len(chosen))
        offsets = np.cumsum(sizes) - sizes
        spans = np.zeros(self._spans.shape, np.int32)
        places = chosen if self._source is self._whole else positions
        spans[places] = np.column_stack([offsets, sizes])
        return np.column_stack([chosen, offsets, positions]), spans, int(sizes.sum())

    def _sparse(self, chosen: NDArray[np.int32]) -> tuple[np.ndarray, np.ndarray, int]:
        n_bins = int(self._sizes.sum())
        positions = np.full(len(self._sizes), -1)
        positions[chosen] = np.arange(len(chosen))
        entries = np.column_stack([np.arange(len(positions)), self._offsets, positions])
        return entries, np.array([[0, n_bins]], np.int32), n_bins
