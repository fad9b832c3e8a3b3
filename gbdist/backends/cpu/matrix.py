"""A host matrix as the extension takes it; see kernels/cpu/runtime/matrix.h."""

from typing import Any

import numpy as np

from gbdist.data.matrix import DeviceMatrix, Matrix
from gbdist.numerics.extension import native


def native_matrix(matrix: Matrix) -> Any:
    if isinstance(matrix, DeviceMatrix):
        raise ValueError(
            "X is in GPU memory, but this work runs on the CPU. "
            'Use device="cuda", or copy X to the host first.'
        )
    if isinstance(matrix, np.ndarray):
        return native.Matrix.dense(matrix)
    return native.Matrix.sparse(
        np.ascontiguousarray(matrix.data),
        np.ascontiguousarray(matrix.indptr, np.int64),
        np.ascontiguousarray(matrix.indices, np.int32),
        matrix.shape[1],
    )
