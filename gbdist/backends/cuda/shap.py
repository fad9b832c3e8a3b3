"""SHAP values on a GPU. They equal the CPU's bit for bit."""

import numpy as np

from gbdist.backends.cuda.forest import upload_forest
from gbdist.backends.cuda.launching import UploadBuffer, launch_over, load_kernels
from gbdist.backends.cuda.matrix import chunks
from gbdist.backends.protocol import Floats
from gbdist.data.matrix import Matrix
from gbdist.gpu import Stream
from gbdist.model.forest import Forest
from gbdist.model.shapley import POINTS, shap_plan

# Only rows and outputs run in parallel, so filling a GPU takes more memory than it does to predict.
_CHUNKS_OF_MEMORY = 8


def shap_values(stream: Stream, forest: Forest, matrix: Matrix) -> Floats:
    """(rows, outputs, columns + 1) contributions to the raw scores, with the bias last."""
    plan = shap_plan(forest)
    result = plan.empty_result(*matrix.shape)
    gather, add_shap = load_kernels(stream, "shap", "gather_slots add_shap").values()
    trees, table_memory = upload_forest(UploadBuffer(stream), forest), UploadBuffer(stream)
    columns = stream.to_device(plan.columns)
    n_outputs, n_slots, depth = forest.n_outputs, len(columns), plan.depth
    row_bytes = 8 * (n_slots + n_outputs * (n_slots + depth * (1 + POINTS)))

    for table in plan.tables():
        pass_starts = np.searchsorted(table.passes["output"], np.arange(n_outputs + 1))
        tables = table_memory.upload(table.passes, pass_starts, table.entries)
        for rows, raw in chunks(stream, matrix, row_bytes // _CHUNKS_OF_MEMORY):
            by_column = result[rows].transpose(1, 2, 0)
            n_rows = by_column.shape[2]
            values = stream.device.empty(n_slots * n_rows, np.float64)
            launch_over(stream, gather, values.size, raw, columns, np.int64(n_slots), values)
            # Going on from the sums so far keeps the order of additions that the CPU has.
            sums = stream.to_device(by_column[:, plan.columns])
            states = stream.device.empty(n_outputs * depth * n_rows, np.int64)
            kept = stream.device.empty(states.size * POINTS, np.float64)
            sizes = map(np.int64, (n_rows, n_slots, depth))
            arguments = (trees, *tables, *sizes, values, sums, states, kept)
            launch_over(stream, add_shap, n_outputs * n_rows, *arguments)
            by_column[:, plan.columns] = stream.download(sums)
    return result
