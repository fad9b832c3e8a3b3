"""The records of kernels/cuda, whose headers describe their fields, as NumPy types."""

from functools import cached_property
from typing import Any

import numpy as np

from gbdist.backends.records import LOSS, TREE_DRAWS, TREE_RULES, fields
from gbdist.gpu import DeviceArray

_POINTER = "u8"

RAW_MATRIX = np.dtype(
    fields(_POINTER, "values rows row_starts cell_columns")
    + fields("i8", "row_stride column_stride n_rows")
    + fields("i4", "n_columns type")
)
DEVICE_FOREST = np.dtype(
    fields(_POINTER, "nodes tree_starts category_bits") + fields("i4", "n_trees n_outputs")
)
BINNED_ROWS = np.dtype(
    [
        *fields(_POINTER, "words cells row_starts"),
        ("n_rows", "i8"),
        *fields("i4", "row_words bin_bytes"),
    ]
)
INGEST = np.dtype(
    [
        ("matrix", RAW_MATRIX),
        *fields(_POINTER, "extra_bins columns edges"),
        ("first_row", "i8"),
        *fields("i4", "n_extra row_threads"),
    ]
)
CUTTING = np.dtype(
    [
        *fields(_POINTER, "values spare_values row_weights weights spare_weights running_weights"),
        *fields(_POINTER, "budgets n_bins edges"),
        ("most_bins", "i8"),
        *fields("i4", "size thrifty"),
    ]
)
OBJECTIVE = np.dtype(
    [
        ("loss", LOSS),
        *fields(_POINTER, "quantiles labels scores gradients hessians"),
        ("n_rows", "i8"),
    ]
)
RANKING = np.dtype(
    [
        *fields(_POINTER, "starts members gains discounts scores foreign_scores"),
        *fields(_POINTER, "gradients hessians ranked_scores ranked_gains places"),
        *fields("i8", "n_queries n_rows"),
    ]
)
TILING = np.dtype(
    [
        ("rows", BINNED_ROWS),
        ("spans", _POINTER),
        *fields("i4", "n_tiles row_threads shared_bins min_share"),
    ]
)
TREE = np.dtype(
    [
        ("rules", TREE_RULES),
        ("draws", TREE_DRAWS),
        ("rows", BINNED_ROWS),
        *fields(_POINTER, "columns groups tree_columns peaks pairs scores labels runs"),
        *fields(_POINTER, "weights weighted_pairs order"),
        *fields(_POINTER, "criterion progress nodes routes places tasks task_rows waiting"),
        *fields(_POINTER, "free_slots root_sums built slots candidates"),
        ("histogram_size", "i8"),
        *fields("i4", "n_runs n_tree_columns lanes subtract"),
        *fields("i4", "max_width max_leaves max_nodes n_slots"),
    ]
)
PROGRESS = np.dtype(
    [*fields("i4", "n_tasks n_nodes n_chunks n_waiting n_free_slots"), ("unused", "i4", (3,))]
)

# Only kernels look inside these. tree.cuh asserts their sizes.
CRITERION = np.dtype("V64")
TASK = np.dtype("V40")
PLACE = np.dtype("V12")
ROUTE = np.dtype("V16")


class Argument(np.ndarray):
    """One record, for a kernel to take by value, that keeps alive the arrays it points to.

    A stream holds a launch's arguments until it is past it. So even when a fit is dropped with
    work stuck behind a collective, that work's memory is not handed to anyone else.
    """

    targets: dict[str, Any]

    @classmethod
    def of(cls, dtype: np.dtype, **values: Any) -> "Argument":
        """A record with 0, or a null pointer, in the fields that are not given."""
        argument = np.zeros(1, dtype).view(cls)
        argument.targets = {}
        argument.update(**values)
        return argument

    @cached_property
    def __array_interface__(self) -> dict[str, Any]:  # type: ignore[override]
        """CuPy reads this at each launch, and NumPy would describe every field again in Python."""
        return super().__array_interface__

    def update(self, **values: Any) -> None:
        """Set fields for later launches. Replace an array only by another view of it, or when the
        stream is past its uses."""
        for name, value in values.items():
            if isinstance(value, DeviceArray | Argument):
                self.targets[name] = value
            if value is not None:
                self[name] = value.ptr if isinstance(value, DeviceArray) else value
