"""Growing trees on the CPU. The extension holds the state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import (
    BinnedData,
    Floats,
    GrownTree,
    Integers,
    LossSpec,
    ObjectiveBuffers,
    TrainingRows,
    TreeSpec,
)
from gbdist.backends.records import PRECISION_TALLY, SPLIT, TREE_NODE, WIDENING
from gbdist.numerics.extension import as_bytes, native

if TYPE_CHECKING:
    from gbdist.distributed import Communicator

_CHECKSUM_BYTES = 8


class PackedHistograms:
    """The reduce-scatter of a step's histograms; see kernels/cpu/train/histogram/wire.h."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._outgoing = self.room = np.empty(0, np.uint8)

    def start(self) -> None:
        # Messages are far below this bound, and pages that they don't reach take no memory.
        if (most := self._trainer.start_exchange()) > len(self.room):
            self._outgoing, self.room = np.empty((2, 2 * most), np.uint8)

    def pack(self, distance: int) -> NDArray[np.uint8]:
        return self._outgoing[: self._trainer.pack(distance, self._outgoing)]

    def merge(self, distance: int, message: NDArray[np.uint8]) -> None:
        self._trainer.add_packed(distance, message)


class BestSplits:
    """The all-reduce that leaves every rank with the best of all ranks' splits for each node."""

    def __init__(self, trainer: Any, n_nodes: int) -> None:
        self._trainer = trainer
        size = n_nodes * SPLIT.itemsize
        self._ours = np.empty(size + _CHECKSUM_BYTES, np.uint8)
        self.splits, self.room = self._ours[:size], np.empty_like(self._ours)

    def search(self) -> None:
        self._trainer.search_owned(self._ours)

    def pack(self, distance: int) -> NDArray[np.uint8]:
        return self._ours

    def merge(self, distance: int, message: NDArray[np.uint8]) -> None:
        self._trainer.keep_better_splits(self._ours, message)


class CpuTrainer:
    """The extension borrows the arrays that this object keeps."""

    def __init__(
        self,
        pool: Any,
        data: BinnedData,
        rows: TrainingRows,
        loss: LossSpec,
        tree: TreeSpec,
        comm: "Communicator | None",
    ) -> None:
        self._pool = pool
        self._scores = np.require(rows.scores, np.float64, ["C", "W"])
        if self._scores.shape[1] != rows.n_rows:
            self._scores = np.repeat(self._scores, rows.n_rows, axis=1)
        self._derivatives: tuple[Floats, Floats] | None = None
        self._peaks = np.zeros((len(self._scores), 2), np.int64)
        if loss.bounds is not None:
            self._peaks.view(np.float64)[:] = loss.bounds
        self._narrow = as_bytes(np.zeros(len(self._scores), WIDENING))
        self._borrowed = labels, weights, runs, columns, groups = (
            np.ascontiguousarray(rows.labels),
            None if rows.weights is None else np.ascontiguousarray(rows.weights),
            as_bytes(rows.runs),
            as_bytes(tree.columns),
            np.ascontiguousarray(tree.groups),
        )
        plan = tree.schedule
        place = (0, 1) if comm is None else (comm.rank, comm.world_size)
        self._native = native.Trainer(
            pool,
            data.storage,
            labels,
            weights,
            self._scores,
            runs,
            as_bytes(loss.record),
            loss.quantiles,
            as_bytes(tree.rules),
            columns,
            groups,
            native.Schedule(
                plan.max_width, plan.slots, plan.max_leaves, plan.spare_leaves, plan.subtract
            ),
            rows.total_rows,
            native.Ranks(tree.distributed, *place),
        )
        self._probe_rows = rows.probe_rows
        self._packed = PackedHistograms(self._native)

    def supply_derivatives(self, gradients: Floats, hessians: Floats) -> None:
        self._derivatives = (
            np.ascontiguousarray(gradients, np.float64).reshape(self._scores.shape),
            np.ascontiguousarray(hessians, np.float64).reshape(self._scores.shape),
        )
        self._native.supply(*self._derivatives)

    def objective_buffers(self) -> ObjectiveBuffers:
        gradients, hessians = self._derivatives or np.zeros((2, *self._scores.shape))
        self.supply_derivatives(gradients, hessians)
        return ObjectiveBuffers(self._scores, gradients, hessians)

    def measure_derivatives(self) -> Integers:
        self._native.measure(self._peaks)
        return self._peaks

    def tally_precision(self, forms: np.ndarray, check: np.ndarray) -> np.ndarray:
        tallies = np.empty(len(forms), PRECISION_TALLY)
        self._native.tally(self._peaks, as_bytes(forms), as_bytes(check), as_bytes(tallies))
        return tallies

    def round_derivatives(self, forms: np.ndarray | None = None) -> None:
        self._native.round(self._peaks, self._narrow if forms is None else as_bytes(forms))

    def probe_terms(self) -> Integers:
        assert self._probe_rows is not None
        terms = np.empty((len(self._scores), len(self._probe_rows), 2), np.int64)
        self._native.read_terms(self._probe_rows, terms)
        return terms

    def start_tree(self, output: int, draws: np.ndarray, columns: NDArray[np.int32]) -> None:
        self._native.start_tree(output, as_bytes(draws), columns)

    def steps(self) -> Iterator[int]:
        return iter(self._native.n_tasks, 0)

    def build_histograms(self, width: int) -> None:
        self._native.build_histograms()

    def pack_histograms(self, width: int) -> PackedHistograms:
        self._packed.start()
        return self._packed

    def find_splits(self, width: int, sums: PackedHistograms | None) -> BestSplits | None:
        if sums is None:
            return None  # With no other ranks, each histogram was searched as soon as it was built.
        best = BestSplits(self._native, 2 * width)
        best.search()
        return best

    def apply_splits(self, width: int, splits: BestSplits | None) -> None:
        if splits is None:
            self._native.apply_own_splits()
        else:
            self._native.apply_splits(splits.splits)

    def finish_tree(self, *, add_to_scores: bool) -> GrownTree:
        if add_to_scores:
            self._native.add_own_values()
        nodes = np.empty(self._native.n_nodes(), TREE_NODE)
        row_counts = np.empty(len(nodes), np.int64)
        self._native.read_tree(as_bytes(nodes), row_counts)
        return GrownTree(nodes, row_counts)

    def count_residuals(self, prefixes: NDArray[np.uint64], known: int, width: int) -> Integers:
        counts = np.zeros((self._native.n_nodes(), 2**width), np.int64)
        self._native.count_residuals(prefixes, known, width, counts)
        return counts

    def sum_clipped_residuals(self, centres: Floats, delta: float) -> Integers:
        sums = np.zeros(self._native.n_nodes(), np.int64)
        self._native.sum_clipped_residuals(centres, delta, sums)
        return sums

    def add_leaf_values(self, values: Floats) -> None:
        self._native.add_leaf_values(values)

    def scores(self) -> Floats:
        return self._scores.copy()
