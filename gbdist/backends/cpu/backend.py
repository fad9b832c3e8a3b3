"""The CPU's side of the backend protocol."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.cpu import inference
from gbdist.backends.cpu.matrix import native_matrix
from gbdist.backends.cpu.trainer import CpuTrainer
from gbdist.backends.protocol import Floats, Integers, Survey, TrainingSetup, Words
from gbdist.backends.records import EXACT_LIMBS
from gbdist.data.matrix import Matrix
from gbdist.model.forest import Forest
from gbdist.numerics import hashing
from gbdist.numerics.extension import as_bytes, native

if TYPE_CHECKING:
    from gbdist.distributed import Communicator


class CpuBackend:
    def __init__(self, n_threads: int, comm: "Communicator | None" = None) -> None:
        self.n_threads = max(n_threads, 1)
        self.pool = native.ThreadPool(self.n_threads)
        # About the last-level cache. A wide tree then grows depth first, a few nodes at a time,
        # and finds each parent's histogram still in cache.
        self.histogram_budget = max(32, 4 * self.n_threads) << 20
        self._comm = comm

    def survey(self, matrix: Matrix, limit: int) -> Survey:
        has_missing = np.empty(matrix.shape[1], np.bool_)
        counts = np.empty(matrix.shape[1], np.int64)
        values = native.survey(self.pool, native_matrix(matrix), limit, has_missing, counts)
        return Survey(has_missing, counts, values)

    def device_cutter(self) -> None:
        return None

    def to_host(self, matrix: Matrix) -> Any:
        return matrix

    def hash_rows(self, matrix: Matrix, factors: Words) -> Words:
        return hashing.hash_rows(matrix, factors)

    def trainer(self, setup: TrainingSetup) -> CpuTrainer:
        return CpuTrainer(self.pool, setup, self._comm)

    def evaluator(
        self, matrix: Matrix, labels: Floats, weights: Floats | None, scores: Floats
    ) -> "CpuEvaluator":
        return CpuEvaluator(self, matrix, labels, weights, scores)

    def predict(self, forest: Forest, matrix: Matrix, margins: Floats | None = None) -> Floats:
        return inference.predict(self.pool, forest, matrix, margins)

    def apply(self, forest: Forest, matrix: Matrix) -> NDArray[np.int32]:
        return inference.apply(self.pool, forest, matrix)

    def shap_values(self, forest: Forest, matrix: Matrix) -> Floats:
        return inference.shap_values(self.pool, forest, matrix)

    def close(self) -> None:
        self.pool.stop()


class CpuEvaluator:
    def __init__(
        self,
        backend: CpuBackend,
        matrix: Matrix,
        labels: Floats,
        weights: Floats | None,
        scores: Floats,
    ) -> None:
        self._backend = backend
        self._matrix = matrix
        self._labels = labels
        self._weights = weights
        self._scores = np.array(np.broadcast_to(scores, (len(scores), len(labels))), order="C")

    def add_trees(self, forest: Forest) -> None:
        inference.add_scores(self._backend.pool, forest, self._matrix, self._scores)

    def sum_metric(self, metric: np.ndarray, quantiles: Floats) -> Integers:
        limbs = np.zeros((self._backend.n_threads, EXACT_LIMBS), np.int64)
        rows = self._labels, self._weights, self._scores
        native.sum_metric(self._backend.pool, as_bytes(metric), quantiles, *rows, limbs)
        return limbs.sum(axis=0)

    def scores(self) -> Floats:
        return self._scores.copy()
