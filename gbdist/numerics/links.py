"""From raw scores to predictions, with the same bits on every machine."""

from collections.abc import Callable

import numpy as np

from gbdist.numerics import Floats
from gbdist.numerics.arithmetic import exp, sigmoid, softmax

_LINKS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda scores: scores,
    "exp": exp,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "sorted": lambda scores: np.sort(scores, axis=0),
}


def apply_link(link: str, scores: Floats) -> Floats:
    """(outputs, rows) predictions from (outputs, rows) raw scores."""
    return _LINKS[link](scores)
