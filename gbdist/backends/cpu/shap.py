"""SHAP values on the CPU."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.cpu.forest import compile_forest, run_interruptibly
from gbdist.data.matrix import Matrix
from gbdist.model.forest import Forest
from gbdist.model.shapley import shap_plan
from gbdist.numerics.extension import as_bytes


def shap_values(pool: Any, forest: Forest, matrix: Matrix) -> NDArray[np.float64]:
    """(rows, outputs, columns + 1) contributions to the raw scores, with the bias last."""
    plan = shap_plan(forest)
    result = plan.empty_result(*matrix.shape)
    for table in plan.tables():
        passes, entries = as_bytes(table.passes), as_bytes(table.entries)
        kernel = partial(compile_forest(forest).native.add_shap, passes=passes, entries=entries)
        run_interruptibly(kernel, pool, matrix, result, len(table.entries))
    return result
