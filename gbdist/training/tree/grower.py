"""The one loop that grows a tree, on any device and in any group."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gbdist.backends.protocol import Backend, GrownTree, TrainingSetup
from gbdist.training.group import Group
from gbdist.training.tree.exchange import exchange_for


class TreeGrower:
    def __init__(self, setup: TrainingSetup, group: Group, backend: Backend) -> None:
        self.trainer = backend.trainer(setup)
        self._schedule = setup.schedule
        self._exchange = exchange_for(self.trainer, group) if setup.distributed else None

    def grow(
        self, output: int, draws: np.ndarray, columns: NDArray[np.int32], *, add_to_scores: bool
    ) -> GrownTree:
        trainer = self.trainer
        trainer.start_tree(output, draws, columns)
        for width in self._widths():
            trainer.build_histograms(width)
            if self._exchange:
                self._exchange(width)
            trainer.find_splits(width)
            trainer.partition_rows(width)
        return trainer.finish_tree(add_to_scores=add_to_scores)

    def _widths(self) -> Iterator[int]:
        """Bounds on each step's tasks. A GPU is asked only once the schedule no longer knows."""
        if not self.trainer.counts_are_free:
            yield from self._schedule.blind_widths
            if not self._schedule.open_ended:
                return
        yield from iter(self.trainer.live_tasks, 0)
