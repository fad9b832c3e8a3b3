"""One worker's whole cross-validation. The folds take their rounds in turn."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

from gbdist._warnings import redirect_warnings, warn
from gbdist.backends import open_backend
from gbdist.backends.protocol import Backend
from gbdist.data.shard import Shard
from gbdist.model.model import Model
from gbdist.training.agreement import aborting
from gbdist.training.binning.passes import bin_rows
from gbdist.training.booster import Booster
from gbdist.training.boosting import initial_state, run_callbacks
from gbdist.training.context import WorkerContext
from gbdist.training.cv.folds import split_shard
from gbdist.training.diagnosis import find_fault
from gbdist.training.evaluation import Evaluation
from gbdist.training.memory import TRAINING_ADVICE
from gbdist.training.metrics.early_stopping import EarlyStopping
from gbdist.training.params import RunConfig, TrainParams
from gbdist.training.prepare.datasets import prepare
from gbdist.training.prepare.regularization import regularize
from gbdist.training.progress import Observer, RoundState
from gbdist.training.progress_bar import progress_bar
from gbdist.training.tree.forest_builder import ForestBuilder

_EVAL_SET = "validation_0"


class _Fold:
    """A fit that knows only its own training rows, down to its categories and bins."""

    def __init__(
        self, params: TrainParams, shard: Shard, context: WorkerContext, backend: Backend
    ) -> None:
        params, data = regularize(params, prepare(params, shard, context.group, context.device))
        self._params, self.data = params, data
        binned = bin_rows(params, data, backend)
        self.start, self._columns = initial_state(data), binned.columns
        self.evaluation = Evaluation(params, data, self.start, backend)
        self._booster = Booster(params, data, binned, self.start.forest, backend)
        self._builder = ForestBuilder(self.start.forest, binned.columns, data.group)

    def add_round(self, iteration: int) -> dict[str, float]:
        self._builder.add_round(self._booster.grow_round(iteration))
        return self.evaluation.add_round(self._builder.last_round())[_EVAL_SET]

    def find_fault(self) -> str | None:
        forest, trainer = self._builder.forest(0), self._booster.trainer
        params = self._booster.learning_rates.as_constant()
        return find_fault(forest, params, self.data, self._columns, trainer)


def cv_worker(
    params: TrainParams,
    config: RunConfig,
    context: WorkerContext,
    shard: Shard,
    observers: Sequence[Observer] = (),
) -> Model:
    """Train on `params.folds` with the other ranks, and stop all folds by their mean.

    Engines return a model, so the result is one with no trees. Its history has each fold's metrics,
    and its one parameter is the best round.
    """
    group, callbacks = context.group, config.callbacks or ()
    verbose = group.rank == 0 and config.verbose
    stopping = EarlyStopping(params.early_stopping_rounds)
    own = replace(params, early_stopping_rounds=None)
    with aborting(group), TRAINING_ADVICE:
        backend = open_backend(context.device, context.n_threads, group.comm, config.timeout)
        with closing(backend), progress_bar(verbose, params.n_estimators) as bars:
            folds = []
            for number, rows in enumerate(split_shard(params, shard, group)):
                try:
                    # The other folds would say the same of the data, with other counts.
                    with redirect_warnings(lambda _: None) if number else nullcontext():
                        folds.append(_Fold(own, rows, context, backend))
                except (ValueError, TypeError) as error:
                    error.add_note(f"Raised in fold {number}, whose eval set is its held-out rows.")
                    raise
            del rows
            first, any_callbacks = folds[0], group.any(bool(callbacks))
            for iteration in range(params.n_estimators):
                each = [fold.add_round(iteration) for fold in folds]
                means = {name: fold_mean([one[name] for one in each]) for name in each[0]}
                stopping.add(first.evaluation.loss_of([*means.values()][-1]))
                state = RoundState(iteration, group.rank, {_EVAL_SET: means})
                stopped = any_callbacks and group.any(run_callbacks(callbacks, state))
                for observer in (*observers, *bars):
                    observer(state, lambda since: first.start)
                if stopped or stopping.has_stopped:
                    break
            if fault := next(filter(None, (fold.find_fault() for fold in folds)), None):
                warn(fault)
    if stopping.best[0] == math.inf:
        warn(f"The folds' mean {[*means][-1]} was never finite. Choose another eval_metric.")
    history = {f"fold_{n}": fold.evaluation.history(0)[_EVAL_SET] for n, fold in enumerate(folds)}
    forest, link, schema = first.start.forest, first.start.link, first.data.schema
    return Model(
        forest, params.task, link, schema, first.data.classes, {"best": stopping.best[1]}, history
    )


def fold_mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
