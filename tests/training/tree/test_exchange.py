"""The exchange runs the collectives that a trainer asks for, whatever the trainer is."""

import numpy as np
import pytest

from gbdist.backends.protocol import LocalHistograms
from gbdist.training.group import Group
from gbdist.training.tree.exchange import find_global_splits
from tests.ranks import run_ranks


class EchoTrainer:
    """Its candidate splits are the sums that it was given."""

    def __init__(self, rank, bounded, scatter):
        self.rank, self.bounded, self.scatter = rank, bounded, scatter

    def histogram_bounds(self):
        return np.array([self.rank + 1]) if self.bounded else None

    def pack_histograms(self, width, bounds):
        self.bounds = bounds
        return LocalHistograms(np.arange(6) * (self.rank + 1), self.scatter)

    def find_splits(self, width, sums):
        self.searched = sums.copy()
        return sums


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("scatter", [False, True])
def test_every_rank_ends_with_the_candidates_of_all_columns(bounded, scatter):
    totals = 6 * np.arange(6)

    def step(comm):
        trainer = EchoTrainer(comm.rank, bounded, scatter)
        np.testing.assert_array_equal(find_global_splits(trainer, Group(comm), 1), totals)
        own = np.split(totals, 3)[comm.rank] if scatter else totals
        np.testing.assert_array_equal(trainer.searched, own)
        assert trainer.bounds == (6 if bounded else None)

    run_ranks(step, 3)
