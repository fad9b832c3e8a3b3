"""The records of kernels/common/records.h, which describes their fields, as NumPy types."""

from enum import IntEnum
from typing import Any

import numpy as np

from gbdist.numerics import arithmetic

GRADIENT_BITS = 24
EXACT_LIMBS = arithmetic.EXACT_LIMBS
MAX_CATEGORY_BINS = 256
RANKED_DEPTH = 32


def fields(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


RUN = np.dtype(fields("i8", "local_start global_start"))
COLUMN = np.dtype(fields("i4", "offset n_bins has_missing zero_bin categorical monotone"))
SUMS = np.dtype(fields("i8", "gradient hessian count"))
SPLIT = np.dtype(
    [
        ("score", "f8"),
        ("left", SUMS),
        *fields("i4", "column bin missing_left unused"),
        ("categories", "u4", (MAX_CATEGORY_BINS // 32,)),
    ]
)
NODE = np.dtype(
    [
        ("sums", SUMS),
        ("split", SPLIT),
        *fields("f8", "improvement lower upper value gain cover"),
        ("key", "u8"),
        *fields("i4", "parent left depth unused"),
    ]
)
TREE_RULES = np.dtype(
    [
        *fields("f8", "learning_rate reg_lambda reg_alpha gamma min_child_weight"),
        *fields("f8", "max_step category_smoothing"),
        ("min_samples_leaf", "i8"),
        *fields("i4", "max_depth weight_exponent monotone group_words"),
    ]
)
TREE_DRAWS = np.dtype(
    fields("u8", "row_key row_threshold root_key") + fields("i4", "n_columns columns_per_node")
)
LOSS = np.dtype([("parameter", "f8"), *fields("i4", "kind n_outputs")])
METRIC = np.dtype([("parameter", "f8"), *fields("i4", "kind link n_outputs unused")])


class LossKind(IntEnum):
    SQUARED_ERROR = 0
    QUANTILE = 1
    HUBER = 2
    POISSON = 3
    GAMMA = 4
    TWEEDIE = 5
    LOGISTIC = 6
    SOFTMAX = 7
    SUPPLIED = 8


class MetricKind(IntEnum):
    SQUARED = 0
    ABSOLUTE = 1
    PINBALL = 2
    HUBER = 3
    DEVIANCE = 4
    LOG_LOSS = 5
    ERROR = 6


LINKS = {"identity": 0, "exp": 1, "sigmoid": 2, "softmax": 3, "sorted": 4}


def record(dtype: np.dtype, **values: Any) -> np.ndarray:
    """An array of one record, with 0 in the fields that are not given."""
    result = np.zeros(1, dtype)
    for name, value in values.items():
        result[name] = value
    return result
