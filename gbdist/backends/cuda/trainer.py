"""Growing trees on a GPU. kernels/cuda/train/tree.cuh describes the state on the device.

A step is five launches whatever its width, and reads nothing back. Everything is loaded and
allocated by the time the first tree has started, but for what an unweighted fit needs for the wide
form of derivatives, which comes with its first use.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.cuda.gradients import Gradients
from gbdist.backends.cuda.histograms import HistogramBuilder
from gbdist.backends.cuda.launching import (
    BLOCK,
    WARP,
    UploadBuffer,
    grid_for,
    launch_over,
    load_kernels,
    round_up,
)
from gbdist.backends.cuda.nodes import NodeStore
from gbdist.backends.cuda.records import CRITERION, TASK, TREE, Argument
from gbdist.backends.protocol import (
    BinnedData,
    Floats,
    GrownTree,
    Integers,
    LocalHistograms,
    LossSpec,
    ObjectiveBuffers,
    TrainingRows,
    TreeSpec,
)
from gbdist.backends.records import SPLIT, WIDENING
from gbdist.gpu import DeviceArray, Kernel, Stream

_KERNELS = {
    "grow": "start_tree init_root open_all open_best",
    "partition": "sample_rows partition_rows",
    "split": "scan_columns choose_splits",
    "leaves": "finish_tree count_residuals sum_clipped_residuals add_leaf_values",
}
_CHUNK_ROWS = 8 * BLOCK  # kChunkRows in tree.cuh.
_ROOT_SUMS = 4  # Three sums, and one int64 that keeps the histograms after them aligned.
_SCAN_WARPS_PER_SM = 16  # As many as the kernel's 128 registers a thread let run at once.
_REFIT_BYTES = 9 << 20  # Holds the 2 ** 20 counts that a refit keeps to, if its tree allows.


class CudaTrainer:
    def __init__(
        self, stream: Stream, data: BinnedData, rows: TrainingRows, loss: LossSpec, spec: TreeSpec
    ) -> None:
        self._stream = stream
        self._gradients = Gradients(stream, rows, loss)
        self._n_rows = len(rows.labels)
        self._kernels: dict[str, Kernel] = {}
        for module, names in _KERNELS.items():
            self._kernels |= load_kernels(stream, module, names)
        self._schedule = schedule = spec.schedule
        self._scan_warps = _SCAN_WARPS_PER_SM * stream.device.properties.sm_count
        # Only nodes with grandchildren keep a histogram, and none of those is above another.
        self._n_slots = min(schedule.slots, 2 ** int(spec.rules["max_depth"].item()) // 4)
        self._n_slots *= schedule.subtract
        self._per_task = 1 if schedule.subtract else 2
        self._make_builder = partial(HistogramBuilder, stream, data, spec)
        self._builder = self._make_builder(weighted=rows.weights is not None)
        self._forms = self._narrow = np.zeros(len(rows.scores), WIDENING)
        step_size = schedule.max_width * self._per_task * self._builder.largest_size
        self._built = stream.device.empty(_ROOT_SUMS + step_size, np.int64)
        stream.memset(self._built)
        self._tree = self._allocate_tree(rows, spec)
        self._tree.update(rows=data.storage.record)
        self._nodes = NodeStore(stream, spec, rows.total_rows, self._tree)
        self._uploads = UploadBuffer(stream)
        self._at_root = False
        self._n_nodes = 0

    def supply_derivatives(self, gradients: Floats, hessians: Floats) -> None:
        self._gradients.supply(gradients, hessians)

    def objective_buffers(self) -> ObjectiveBuffers:
        return self._gradients.buffers()

    def measure_derivatives(self) -> DeviceArray:
        return self._gradients.measure()

    def tally_precision(self, forms: np.ndarray, check: np.ndarray) -> np.ndarray:
        return self._gradients.tally(forms, check)

    def round_derivatives(self, forms: np.ndarray | None = None) -> None:
        if forms is not None and not self._builder.weighted:
            # With no collective in flight, loading and allocating have nothing to deadlock against.
            self._stream.synchronize()
            self._builder = self._make_builder(weighted=True)
            self._tree.update(weighted_pairs=self._stream.device.empty((self._n_rows, 2), np.int64))
        self._forms = self._narrow if forms is None else forms
        self._gradients.round(forms)

    def start_tree(self, output: int, draws: np.ndarray, columns: NDArray[np.int32]) -> None:
        gradients, own = self._gradients, slice(output, output + 1)
        self._tree.update(
            draws=draws,
            form=self._forms[own],
            peaks=gradients.peaks[own],
            pairs=gradients.pairs[own],
            scores=gradients.scores[own],
        )
        self._builder.choose_columns(self._tree, columns)
        self._nodes.start()
        self._at_root = True
        self._on_tree("start_tree", 1, WARP)
        self._on_chunks("sample_rows", 1)

    def steps(self) -> Iterator[int]:
        yield from self._schedule.known_widths
        while self._schedule.open_ended and (width := self._live_tasks()):
            yield width

    def build_histograms(self, width: int) -> None:
        self._builder.build(self._tree)

    def histogram_bounds(self) -> None:
        """Histograms travel in full width, so that the host knows their size without a wait."""

    def pack_histograms(self, width: int, bounds: DeviceArray | None) -> LocalHistograms:
        # The root's sums travel in front of its histogram.
        start, count = (0, 1) if self._at_root else (_ROOT_SUMS, width * self._per_task)
        end = _ROOT_SUMS + count * self._builder.size
        return LocalHistograms(self._built[start:end], scatter=False)

    def find_splits(self, width: int, sums: DeviceArray | None) -> None:
        # The all-reduce is in place, so `sums` is where the kernels already look.
        if self._at_root:
            self._on_tree("init_root", 1, 1)
            self._at_root = False
        # Each warp of the search gives one candidate for each node of its task.
        warps = min(max(self._scan_warps // width, 1), self._builder.n_columns)
        self._on_tree("scan_columns", (warps, width), WARP)
        self._on_tree("choose_splits", 2 * width, WARP, np.int32(warps))

    def apply_splits(self, width: int, splits: DeviceArray | None) -> None:
        self._nodes.expect(width)
        max_leaves, max_width = self._schedule.max_leaves, self._schedule.max_width
        name, threads = ("open_best", max_leaves) if max_leaves else ("open_all", 2 * width)
        self._on_tree(name, 1, min(round_up(threads, WARP), BLOCK))
        self._on_chunks("partition_rows", min(2 * width, max_width))

    def finish_tree(self, *, add_to_scores: bool) -> GrownTree:
        self._on_rows("finish_tree", np.int32(add_to_scores))
        grown = self._nodes.read()
        self._n_nodes = len(grown.nodes)
        return grown

    def count_residuals(self, prefixes: NDArray[np.uint64], known: int, width: int) -> Integers:
        size, digit = self._n_nodes << width, (np.int32(known), np.int32(width))
        sums = self._sum_residuals("count_residuals", prefixes, size, *digit)
        return sums.reshape(self._n_nodes, -1)

    def sum_clipped_residuals(self, centres: Floats, delta: float) -> Integers:
        name = "sum_clipped_residuals"
        return self._sum_residuals(name, centres, self._n_nodes, np.float64(delta))

    def add_leaf_values(self, values: Floats) -> None:
        self._on_rows("add_leaf_values", *self._uploads.upload(values))

    def scores(self) -> Floats:
        return self._stream.download(self._gradients.scores)

    def _sum_residuals(self, name: str, by_node: np.ndarray, size: int, *more: object) -> Integers:
        self._uploads.reserve(_REFIT_BYTES)
        given, sums = self._uploads.upload(by_node, np.zeros(size, np.int64))
        self._on_rows(name, given, sums, *more)
        return self._stream.download(sums)

    def _live_tasks(self) -> int:
        return 1 if self._at_root else self._nodes.live_tasks()

    def _on_tree(self, name: str, grid: int | tuple[int, int], block: int, *args: object) -> None:
        self._stream.launch(self._kernels[name], grid, block, (self._tree, *args))

    def _on_rows(self, name: str, *args: object) -> None:
        launch_over(self._stream, self._kernels[name], self._n_rows, self._tree, *args)

    def _on_chunks(self, name: str, n_tasks: int) -> None:
        """A block for each chunk of rows that there may be; each task can end in a short one."""
        n_chunks = min(self._n_rows // _CHUNK_ROWS + n_tasks, self._n_rows)
        self._on_tree(name, grid_for(self._stream, n_chunks, 1), BLOCK)

    def _allocate_tree(self, rows: TrainingRows, spec: TreeSpec) -> Argument:
        stream, empty = self._stream, self._stream.device.empty
        width = spec.schedule.max_width
        weights = self._gradients.weights
        return Argument.of(
            TREE,
            rules=spec.rules,
            columns=stream.to_device(spec.columns),
            groups=stream.to_device(spec.groups),
            labels=self._gradients.labels,
            runs=stream.to_device(rows.runs),
            n_runs=len(rows.runs),
            weights=weights,
            weighted_pairs=None if weights is None else empty((self._n_rows, 2), np.int64),
            order=empty((2, self._n_rows), np.int32),
            criterion=empty(1, CRITERION),
            tasks=empty(width, TASK),
            task_rows=empty((width, 2), np.int32),
            # The stack is sorted by depth, and one step's children are all it has of any depth.
            waiting=empty(2 * width * int(spec.rules["max_depth"].item()), np.int32),
            free_slots=empty(self._n_slots, np.int32),
            root_sums=self._built,
            built=self._built[_ROOT_SUMS:],
            slots=empty((self._n_slots, self._builder.largest_size), np.int64),
            lanes=self._builder.lanes,
            candidates=empty(2 * max(self._scan_warps, width), SPLIT),
            subtract=spec.schedule.subtract,
            max_width=width,
            max_leaves=spec.schedule.max_leaves,
            n_slots=self._n_slots,
        )
