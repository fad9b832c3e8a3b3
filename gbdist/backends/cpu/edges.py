"""Bin edges from samples of columns, by the rule of kernels/common/edges.h."""

from typing import Self

import numpy as np

from gbdist.backends.cpu.matrix import native_matrix
from gbdist.backends.protocol import Edges, Integers, Sample
from gbdist.numerics.extension import native

_BATCH_CELLS = 2**21
_WIDEST_BATCH = 128  # Columns; a batch grows to this to give every thread of every rank one.


class EdgeFinder:
    """Holds the threads that find edges on the host, whatever device trains. It is a Cutter."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._pool = native.ThreadPool(n_threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.stop()

    def batch_width(self, sample: Sample, n_threads: int) -> int:
        return max(_BATCH_CELLS // sample.size, min(n_threads, _WIDEST_BATCH))

    def copy_columns(self, sample: Sample, columns: Integers) -> np.ndarray:
        result: np.ndarray = np.empty((len(columns), len(sample.rows)), sample.dtype)
        native.copy_columns(self._pool, native_matrix(sample.matrix), sample.rows, columns, result)
        return result

    def cut(
        self,
        sample: Sample,
        parts: list[np.ndarray],
        columns: Integers,
        share: slice,
        budgets: Integers,
    ) -> Edges:
        parts = [part.reshape(len(columns), -1)[share] for part in parts]
        values = parts[0] if len(parts) == 1 else np.hstack(parts)
        starts = np.arange(len(values) + 1) * sample.size
        weights = None if sample.weights is None else np.tile(sample.weights, len(values))
        own = columns[share]
        return self.of_ragged(own, values, starts, budgets[own], weights, thrifty=sample.thrifty)

    def of_ragged(
        self,
        columns: Integers,
        values: np.ndarray,
        starts: Integers,
        budgets: Integers,
        weights: Integers | None = None,
        total_weight: int = 0,
        *,
        thrifty: bool = False,
    ) -> Edges:
        """What a column's weights lack of `total_weight` belongs to the value 0."""
        n_bins = np.empty(len(columns), np.int64)
        edges = native.find_edges(
            self._pool, values, weights, starts, total_weight, budgets, thrifty, n_bins
        )
        return Edges(columns, n_bins, edges)
