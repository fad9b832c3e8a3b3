"""The rule that stops a fit early, and chooses its best round."""

import math


class EarlyStopping:
    """`patience` is None if the fit never stops early. It runs from the round `patience_start`."""

    def __init__(self, patience: int | None, patience_start: int = 0) -> None:
        self._patience, self._patience_start = patience, patience_start
        self._n_rounds = 0
        # Each a loss and its round. Predictions end at the first, and patience runs from the
        # second, which is the best since the training rows or parameters last changed.
        self.best = self._recent_best = (math.inf, 0)

    def add(self, loss: float) -> None:
        index = self._n_rounds
        if index == self._patience_start - 1:  # The new rounds must improve on the last old one.
            self._recent_best = (math.inf, index)
        if loss < self._recent_best[0]:  # A tie is no progress, and nor is NaN.
            self._recent_best = (loss, index)
        if loss < self.best[0]:
            self.best = (loss, index)
        self._n_rounds += 1

    @property
    def has_stopped(self) -> bool:
        patience = self._patience
        return patience is not None and self._n_rounds - self._recent_best[1] > patience
