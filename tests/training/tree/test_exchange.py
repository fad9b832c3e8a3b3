"""The collectives of a step, and the messages in which CPU ranks send their histograms."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from gbdist.backends import open_backend
from gbdist.backends.cpu.trainer import BestSplits, PackedHistograms
from gbdist.backends.protocol import LocalHistograms
from gbdist.distributed import DistributedError
from gbdist.training.group import Group
from gbdist.training.tree.exchange import find_global_splits
from tests.backends.cpu.test_trainer import grow
from tests.backends.cuda.problems import assert_same_trees, draws_for, make_trainer, problem, shard
from tests.ranks import run_ranks, uneven_shards


def test_histograms_that_are_not_scattered_are_summed_on_every_rank():
    def step(comm):
        local = LocalHistograms(np.arange(6) * (comm.rank + 1), scatter=False)
        trainer = SimpleNamespace(pack_histograms=lambda _: local, find_splits=lambda _, sums: sums)
        return find_global_splits(trainer, Group(comm), 1)

    np.testing.assert_array_equal(run_ranks(step, 3), [6 * np.arange(6)] * 3)


def grow_on_ranks(setup, world_size, **sampling):
    """The trees, with the row counts of all ranks. The ranks differ in their threads."""

    def run(comm):
        rows = uneven_shards(setup.total_rows, world_size)[comm.rank]
        with closing(open_backend(None, 1 + comm.rank % 3, comm)) as backend:
            trees, _ = grow(backend, shard(setup, rows), Group(comm), **sampling)
        return [replace(tree, row_counts=comm.allreduce(tree.row_counts)) for tree in trees]

    return run_ranks(run, world_size)


@pytest.mark.parametrize("world_size", [2, 3, 6, 7, 11])
@pytest.mark.parametrize(
    "shape",
    [
        {"n_columns": 6, "max_bin": 3},
        {"n_columns": 70, "max_bin": 70, "weights": [2**-20, 1, 2**20], "min_samples_leaf": 5},
        {"n_columns": 40, "max_bin": 300, "sparse": True},
    ],
    ids=["fewer columns than ranks", "counts and wide sums", "sparse"],
)
def test_packed_histograms_add_up_in_any_world(world_size, shape):
    setup = problem(500, **shape)
    with closing(open_backend(None, 1)) as backend:
        expected, _ = grow(backend, setup, bytree=0.7)
    for trees in grow_on_ranks(setup, world_size, bytree=0.7):
        assert_same_trees(trees, expected)


def test_a_step_takes_two_collectives():
    setup = problem(500, max_depth=4)

    def run(comm):
        with closing(open_backend(None, 1, comm)) as backend:
            grow(backend, shard(setup, uneven_shards(500, 5)[comm.rank]), Group(comm), trees=1)
        return comm._traffic().collectives

    assert run_ranks(run, 5) == [1 + 2 * 4] * 5  # One is for the scale of the derivatives.


@pytest.mark.parametrize("min_samples_leaf", [0, 5])
def test_a_damaged_message_is_refused_or_stays_within_its_bins(min_samples_leaf):
    setup = replace(problem(300, min_samples_leaf=min_samples_leaf), distributed=True)

    def root_of(rank):
        backend = open_backend(None, 1, Mock(rank=rank, world_size=2))
        trainer = make_trainer(backend, setup)
        trainer.measure_derivatives()
        trainer.round_derivatives()
        trainer.start_tree(0, *draws_for(setup, 0))
        trainer.build_histograms(1)
        return trainer, trainer.pack_histograms(1)

    (_sender, theirs), (_receiver, ours) = root_of(1), root_of(0)
    message = theirs.pack(1).copy()
    ours.merge(1, message)
    for size in range(len(message)):
        with pytest.raises(ValueError, match="malformed histograms"):
            ours.merge(1, message[:size].copy())
    refused = 0
    for at in range(len(message)):
        damaged = message.copy()
        damaged[at] ^= 0xFF
        try:
            ours.merge(1, damaged)
        except ValueError:
            refused += 1
    assert 0 < refused < len(message) / 4  # The other bytes are sums, which TCP checks.


@pytest.mark.parametrize("reduction", [PackedHistograms, BestSplits])
def test_a_short_message_fails_the_group_and_names_its_sender(reduction, monkeypatch):
    pack = reduction.pack
    monkeypatch.setattr(reduction, "pack", lambda self, distance: pack(self, distance)[:-1])
    with pytest.raises(DistributedError, match=r"rank \d.* broke the protocol: malformed"):
        grow_on_ranks(problem(300), 2)
