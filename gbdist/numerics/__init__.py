"""Host arithmetic that gives the same bits on every machine. It imports nothing else of gbdist."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Words = NDArray[np.uint64]
