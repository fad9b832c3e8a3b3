"""SHAP values on a GPU. They equal the CPU's bit for bit."""

from typing import Any

import numpy as np

from gbdist.backends.cuda.forest import upload_forest
from gbdist.backends.cuda.launching import UploadBuffer, launch_over, load_kernels
from gbdist.backends.cuda.matrix import chunks
from gbdist.backends.protocol import Floats
from gbdist.data.matrix import Matrix
from gbdist.gpu import Stream
from gbdist.model.forest import Forest
from gbdist.model.shapley import POINTS, ShapResult, shap_plan

# Only rows and outputs run in parallel, so filling a GPU takes more memory than it does to predict.
_CHUNKS_OF_MEMORY = 8


def shap_values(
    stream: Stream, pool: Any, forest: Forest, matrix: Matrix, interactions: bool
) -> Floats:
    """As `Backend.shap_values`. The host's `pool` completes interaction values."""
    plan = shap_plan(forest)
    result = ShapResult(plan, matrix.shape[0], matrix.shape[1], interactions)
    pairs = []
    if len(result.pairs.lower):
        pairs = [stream.to_device(result.pairs.starts), stream.to_device(result.pairs.cells)]
    walk = "add_interactions" if pairs else "add_shap"
    gather, add_sums = load_kernels(stream, "shap", f"gather_slots {walk}").values()
    trees, table_memory = upload_forest(UploadBuffer(stream), forest), UploadBuffer(stream)
    columns = stream.to_device(plan.columns)
    n_outputs, depth = forest.n_outputs, plan.depth
    n_slots, n_cells = len(columns), len(result.places)
    row_bytes = 8 * (n_slots + n_outputs * (n_cells + depth * (1 + POINTS)))

    for table in plan.tables():
        pass_starts = np.searchsorted(table.passes["output"], np.arange(n_outputs + 1))
        tables = table_memory.upload(table.passes, pass_starts, table.entries)
        for rows, raw in chunks(stream, matrix, row_bytes // _CHUNKS_OF_MEMORY):
            by_place = result.sums[rows].transpose(1, 2, 0)
            n_rows = by_place.shape[2]
            values = stream.device.empty(n_slots * n_rows, np.float64)
            launch_over(stream, gather, values.size, raw, columns, np.int64(n_slots), values)
            # Going on from the sums so far keeps the order of additions that the CPU has.
            sums = stream.to_device(by_place[:, result.places])
            states = stream.device.empty(n_outputs * depth * n_rows, np.int64)
            kept = stream.device.empty(states.size * POINTS, np.float64)
            sizes = map(np.int64, (n_rows, n_cells, depth))
            arguments = (trees, *tables, *sizes, values, sums, states, kept, *pairs)
            launch_over(stream, add_sums, n_outputs * n_rows, *arguments)
            by_place[:, result.places] = stream.download(sums)
    return result.finish(pool)
