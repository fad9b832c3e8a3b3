"""The records of kernels/common/records.h, which describes their fields, as NumPy types.

The constants and enums here repeat those of kernels/common. A test compares their values.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from gbdist.backends.layouts import struct_dtype
from gbdist.numerics import arithmetic

GRADIENT_BITS = 24
EXACT_LIMBS = arithmetic.EXACT_LIMBS
MAX_CATEGORY_BINS = 256

_HEADER = "common/records.h"
RUN = struct_dtype(_HEADER, "Run")
COLUMN = struct_dtype(_HEADER, "Column")
WIDENING = struct_dtype(_HEADER, "Widening")
PRECISION_CHECK = struct_dtype(_HEADER, "PrecisionCheck")
PRECISION_TALLY = struct_dtype(_HEADER, "PrecisionTally")
SUMS = struct_dtype(_HEADER, "Sums")
SPLIT = struct_dtype(_HEADER, "Split")
TREE_NODE = struct_dtype(_HEADER, "TreeNode")
TREE_RULES = struct_dtype(_HEADER, "TreeRules")
TREE_DRAWS = struct_dtype(_HEADER, "TreeDraws")
LOSS = struct_dtype(_HEADER, "Loss")
METRIC = struct_dtype(_HEADER, "Metric")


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
    EXPECTILE = 9
    SCALED_LOGISTIC = 10
    AFT = 11


class MetricKind(IntEnum):
    SQUARED = 0
    ABSOLUTE = 1
    PINBALL = 2
    HUBER = 3
    DEVIANCE = 4
    LOG_LOSS = 5
    ERROR = 6
    PERCENTAGE = 7
    CROSS_ENTROPY = 8
    EXPECTILE = 9
    AFT = 10


LINKS = {"identity": 0, "exp": 1, "sigmoid": 2, "softmax": 3, "sorted": 4}
NOISES = {"normal": 0, "logistic": 1, "extreme": 2}


def record(dtype: np.dtype, **values: Any) -> np.ndarray:
    """An array of one record, with 0 in the fields that are not given."""
    result = np.zeros(1, dtype)
    for name, value in values.items():
        result[name] = value
    return result
