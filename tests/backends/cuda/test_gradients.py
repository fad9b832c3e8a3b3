"""Every loss gives the CPU backend's derivatives, and so its trees."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from gbdist.backends.protocol import Queries
from gbdist.backends.records import LOSS, LossKind, record
from tests.backends.cuda.problems import (
    assert_equals_cpu,
    assert_same_trees,
    cpu,
    cuda,
    grow_levels,
    make_trainer,
    problem,
    start_round,
)

pytestmark = pytest.mark.usefixtures("gpus")


def with_loss(kind, parameter=0.0, n_outputs=1, labels=np.asarray, bounds=None):
    setup = problem(500, max_depth=3)
    return replace(
        setup,
        labels=labels(setup.labels).astype(np.float64),
        scores=np.random.default_rng(1).standard_normal((n_outputs, 500)),
        loss=record(LOSS, kind=kind, parameter=parameter, n_outputs=n_outputs),
        quantiles=np.linspace(0.2, 0.9, n_outputs),
        bounds=bounds,
    )


@pytest.mark.parametrize(
    "loss",
    [
        (LossKind.QUANTILE, 0, 3, np.asarray, (1.0, 1.0)),
        (LossKind.HUBER, 0.7),
        (LossKind.POISSON, 0, 1, lambda y: y.clip(0).round()),
        (LossKind.GAMMA, 0, 1, lambda y: 0.1 + y * y),
        (LossKind.TWEEDIE, 1.3, 1, lambda y: y.clip(0)),
        (LossKind.LOGISTIC, 0, 1, lambda y: y > 1, (1.0, 0.25)),
        (LossKind.SOFTMAX, 2, 3, lambda y: y.round() % 3, (1.0, 0.5)),
        (LossKind.SOFTMAX, 2, 3, lambda y: y.round() % 3),
    ],
    ids=lambda loss: loss[0].name,
)
def test_each_loss(loss):
    assert all(len(tree.nodes) > 1 for tree in assert_equals_cpu(with_loss(*loss)))


def assert_rounds_agree(setup, supplier_for):
    """`supplier_for(backend, trainer)` makes the function that supplies a round's derivatives."""
    results = []
    for device in (cpu, cuda):
        with device() as backend:
            trainer, trees = make_trainer(backend, setup), []
            supply = supplier_for(backend, trainer)
            for _ in range(2):
                supply()
                start_round(trainer, setup)
                for output in range(len(setup.scores)):
                    grow_levels(trainer, setup, output=output)
                    trees.append(trainer.finish_tree(add_to_scores=True))
            results.append(trees)
    assert_same_trees(results[1], results[0])
    assert all(len(tree.nodes) > 1 for tree in results[0])


def test_supplied_derivatives_have_a_scale_for_each_output():
    setup = with_loss(LossKind.SUPPLIED, n_outputs=2)

    def supply(trainer):
        errors = (trainer.scores() - setup.labels) * [[1e-6], [1e9]]
        trainer.supply_derivatives(errors, 1 + np.abs(errors))

    assert_rounds_agree(setup, lambda backend, trainer: partial(supply, trainer))


def test_lambdarank_with_ties_long_queries_and_rows_of_other_ranks():
    random = np.random.default_rng(2)
    foreign_scores = random.standard_normal(40).round()
    queries = Queries(
        starts=np.array([0, 1, 3, 35, 68, 400, 540]),
        members=random.permutation(540),
        gains=random.integers(4, size=540) / 7,
        discounts=1 / np.log2(np.arange(332) + 2),
        shared_rows=np.array([499, 3, 77]),
        depth=32,
    )
    setup = with_loss(LossKind.SUPPLIED)
    setup = replace(setup, scores=setup.scores.round())

    def supplier_for(backend, trainer):
        lambdarank = backend.lambdarank(trainer, queries)

        def supply():
            expected = trainer.scores()[0, [499, 3, 77]]
            np.testing.assert_array_equal(lambdarank.shared_scores(), expected)
            lambdarank.supply(foreign_scores)

        return supply

    assert_rounds_agree(setup, supplier_for)
