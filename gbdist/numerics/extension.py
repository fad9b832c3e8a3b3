"""The compiled extension, built from kernels/cpu and kernels/common."""

import importlib
from typing import Any

import numpy as np

try:
    native: Any = importlib.import_module("gbdist.numerics._native")
except ModuleNotFoundError as error:
    raise ImportError(
        f"gbdist's compiled extension is not beside {__file__}. In a checkout, the source folder "
        "hides an installed gbdist: run Python from another folder, or install the checkout "
        "with `pip install -e .`."
    ) from error


def as_bytes(records: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(records).view(np.uint8)
