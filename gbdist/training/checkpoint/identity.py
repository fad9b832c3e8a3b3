"""What a checkpoint must match: the parameters, and digests of the data that ignore sharding.

A digest is the sum, modulo 2 ** 64, of a hash of each row's values and global position. It guards
against mistakes, not against an adversary.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gbdist.backends.protocol import Backend, Words
from gbdist.data.matrix import DeviceMatrix, Matrix
from gbdist.data.targets import EncodedRows
from gbdist.model import plain
from gbdist.training.group import Group
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData

# Every round is the same in a longer fit, so a finished one can be extended.
_MAY_CHANGE = ("n_estimators", "warm_start")
# Hashed at a time: few enough to stay in cache, enough to repay the slicing, enough to fill a GPU.
_DENSE_CELLS = 1 << 15
_SPARSE_CELLS = 1 << 22
_DEVICE_ROWS = 1 << 20


@dataclass(frozen=True)
class Identity:
    parameters: dict[str, Any]
    data: dict[str, str]

    @classmethod
    def of(
        cls, params: TrainParams, prepared: TrainingData, group: Group, backend: Backend
    ) -> Self:
        """A collective, which gives every rank the same."""
        parameters = {
            key: value for key, value in params.decisive.items() if key not in _MAY_CHANGE
        }
        schema, classes = prepared.schema, prepared.classes
        data = {
            "the task": params.task,
            "the number of columns": str(schema.n_features),
            "the column names": _digest(schema.names),
            "the categories": _digest(sorted(schema.categories.items())),
            "the classes": _digest(None if classes is None else list(map(repr, classes.tolist()))),
            "the number of eval sets": str(len(prepared.evals)),
            **_describe(prepared.train, group, backend),
        }
        for index, dataset in enumerate(prepared.evals):
            entries = _describe(dataset, group, backend).items()
            data |= {f"{name} in eval_set[{index}]": value for name, value in entries}
        # Through the file's encoding, so that it compares equal to one that was read back.
        return cls(plain.loads(plain.dumps(parameters)), data)

    def differences(self, earlier: Self) -> list[str]:
        """A phrase for each difference from an earlier fit.

        Parameters such as class_weight change the encoded data too, so they are named alone.
        A parameter that only one side knows has been added or dropped by a release.
        """
        changed = [
            f"{name} (was {earlier.parameters[name]!r}, is {value!r})"
            for name, value in self.parameters.items()
            if earlier.parameters.get(name, value) != value
        ]
        return changed or [
            name for name, value in self.data.items() if earlier.data.get(name, value) != value
        ]


def _digest(value: Any) -> str:
    return hashlib.sha256(plain.dumps(value)).hexdigest()[:16]


def _describe(encoded: EncodedRows, group: Group, backend: Backend) -> dict[str, str]:
    dataset = encoded.targets
    margins = dataset.margins
    matrices = {
        "X": encoded.matrix,
        "y": dataset.labels[:, None],
        "sample_weight": None if dataset.weights is None else dataset.weights[:, None],
        "base_margin": None if margins is None else margins.T,
        "qid": None if dataset.queries is None else dataset.queries[:, None],
    }
    sums = np.zeros(len(matrices), np.uint64)
    for index, matrix in enumerate(matrices.values()):
        if matrix is not None:
            for start, hashes in _row_hashes(matrix, group, backend):
                rows = dataset.global_rows(start, start + len(hashes)).astype(np.uint64)
                sums[index : index + 1] += _mix(hashes + _mix(rows + 1)).sum()
    group.allreduce(sums.view(np.int64))
    digests = {name: f"{total:016x}" for name, total in zip(matrices, sums.tolist(), strict=True)}
    return {"the number of rows": str(dataset.total_rows), **digests}


def _row_hashes(matrix: Any, group: Group, backend: Backend) -> Iterator[tuple[int, Words]]:
    n_rows, n_columns = matrix.shape
    factors = _mix(np.arange(1, n_columns + 1, dtype=np.uint64)) | np.uint64(1)
    is_dense, step = isinstance(matrix, np.ndarray), _rows_at_a_time(matrix)
    for start in range(0, n_rows, step):
        if group.comm is not None:
            group.comm.check()
        stop = min(start + step, n_rows)
        rows = matrix[start:stop] if is_dense else matrix[np.arange(start, stop)]
        yield start, backend.hash_rows(rows, factors)


def _rows_at_a_time(matrix: Matrix) -> int:
    if isinstance(matrix, DeviceMatrix):
        return _DEVICE_ROWS
    if isinstance(matrix, np.ndarray):
        return max(1, _DENSE_CELLS // matrix.shape[1])
    return max(1, _SPARSE_CELLS // (matrix.nnz // max(matrix.shape[0], 1) + 1))


def _mix(words: Words) -> Words:
    """SplitMix64's finalizer. Part of the checkpoint format, so it can never change."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    words ^= words >> 31
    return words
