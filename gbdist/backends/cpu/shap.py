"""SHAP values on the CPU."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.cpu.forest import compile_forest, run_interruptibly
from gbdist.data.matrix import Matrix
from gbdist.model.forest import Forest
from gbdist.model.shapley import ShapResult, shap_plan
from gbdist.numerics.extension import as_bytes


def shap_values(
    pool: Any, forest: Forest, matrix: Matrix, interactions: bool = False
) -> NDArray[np.float64]:
    """As `Backend.shap_values`."""
    plan = shap_plan(forest)
    result = ShapResult(plan, matrix.shape[0], matrix.shape[1], interactions)
    for index, table in enumerate(plan.tables()):
        kernel = partial(
            compile_forest(forest).native.add_shap,
            passes=as_bytes(table.passes),
            entries=as_bytes(table.entries),
            pair_starts=result.pairs.starts,
            pair_cells=result.pairs.cells,
            places=result.places,
            width=result.sums.shape[2],
            is_first=index == 0,
        )
        visits = len(table.entries) * (plan.depth if interactions else 1)
        run_interruptibly(kernel, pool, matrix, result.sums, visits)
    return result.finish(pool)
