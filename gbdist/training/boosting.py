"""The round loop, which every rank of a fit runs in step."""

from collections.abc import Sequence

import numpy as np

from gbdist._alerts import warn
from gbdist.backends.protocol import Backend
from gbdist.data.dataset import Dataset
from gbdist.data.schema import Schema
from gbdist.model.forest import Forest
from gbdist.training.booster import Booster
from gbdist.training.diagnosis import why_nothing_was_learnt
from gbdist.training.group import Group
from gbdist.training.metrics.evaluation import Validation
from gbdist.training.objectives.base import Objective, base_score, objective_of
from gbdist.training.params import Parameters
from gbdist.training.progress import Callback, Observer, Progress, RoundState
from gbdist.training.tree.forest_builder import ForestBuilder
from gbdist.training.weights import Weights


def boost(
    parameters: Parameters,
    schema: Schema,
    train: Dataset,
    evals: Sequence[Dataset],
    group: Group,
    backend: Backend,
    *,
    start: Progress | None = None,
    callbacks: Sequence[Callback] = (),
    observers: Sequence[Observer] = (),
) -> Progress:
    """Train on all ranks' rows until there are `n_estimators` rounds or the fit is stopped.

    Every rank returns the same progress. Going on from a `start` that any group reached on the same
    rows gives what an unbroken fit would.
    """
    objective = objective_of(parameters, ranking=train.queries is not None)
    weights = Weights.of(train, group)
    if start is None:
        start = _beginning(objective, train, weights, group)
    validation = Validation(parameters, objective, evals, start, group, backend)
    booster = Booster(parameters, objective, schema, train, weights, start.forest, group, backend)
    builder = ForestBuilder(start.forest, booster.columns, group)
    any_callbacks = group.any(bool(callbacks))
    stopped = start.stopped

    def progress(since: int = 0) -> Progress:
        forest, history = builder.forest(since), validation.history(since)
        return Progress(forest, objective.link, history, validation.best_iteration, stopped)

    for iteration in range(start.forest.n_rounds, parameters.n_estimators):
        if stopped or validation.has_stopped:
            break
        builder.add_round(booster.grow_round(iteration))
        metrics = validation.add_round(builder.last_round()) if evals else {}
        state = RoundState(iteration, group.rank, metrics)
        if any_callbacks:
            wishes = [bool(callback(state)) for callback in callbacks]
            stopped = group.any(any(wishes))
        for observer in observers:
            observer(state, progress)

    result = progress()
    validation.warn_if_blind()
    if reason := why_nothing_was_learnt(result.forest, parameters, train, booster.columns, group):
        warn(f"The model learnt nothing from X: {reason}")
    return result


def _beginning(objective: Objective, train: Dataset, weights: Weights, group: Group) -> Progress:
    if train.margins is None and train.queries is None:
        score = base_score(objective, train.labels, weights, group)
    else:
        score = np.zeros(objective.n_outputs)
    return Progress(Forest.empty(score), objective.link, {}, None)
