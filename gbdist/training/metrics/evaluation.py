"""The eval sets' metrics, round by round, and the one decision to stop early."""

import math
from collections.abc import Sequence

import numpy as np

from gbdist._alerts import warn
from gbdist.backends.protocol import Backend, Floats
from gbdist.data.targets import EncodedRows
from gbdist.model.forest import Forest
from gbdist.model.model import History
from gbdist.training.group import Group
from gbdist.training.metrics.base import EvalRows, Metric, make_metric, metric_name
from gbdist.training.objectives.base import Objective
from gbdist.training.params import TrainParams
from gbdist.training.progress import BoostingState
from gbdist.training.weights import Weights


class Evaluation:
    """Starts with the rounds of `start` behind it, as if it had seen them grow."""

    def __init__(
        self,
        params: TrainParams,
        objective: Objective,
        evals: Sequence[EncodedRows],
        start: BoostingState,
        group: Group,
        backend: Backend,
    ) -> None:
        self._params = params
        self._objective = objective
        self._evals = evals
        self._group = group
        self._backend = backend
        self._patience = params.early_stopping_rounds if evals else None
        self._restart(start.forest.base_score)
        if evals and start.forest.n_rounds:
            self._catch_up(start)

    def _restart(self, base_score: Floats) -> None:
        self._sets = [
            self._open(f"validation_{index}", data, base_score)
            for index, data in enumerate(self._evals)
        ]
        self._metrics: dict[tuple[str, str], Metric] = {
            (rows.name, metric_name(metric)): make_metric(
                metric, rows, self._params, self._objective
            )
            for rows in self._sets
            for metric in self._params.eval_metric or [self._objective.default_metric]
        }
        self._rounds: list[list[float]] = []  # For each round, the value of each metric.
        self._best = (math.inf, 0)

    def _open(self, name: str, rows: EncodedRows, base_score: Floats) -> EvalRows:
        data = rows.targets
        weights = Weights.of(data, self._group)
        if data.margins is None:
            scores = np.repeat(base_score[:, None], data.n_rows, axis=1)
        else:
            scores = data.margins.copy()
        evaluator = self._backend.evaluator(rows.matrix, data.labels, weights.values, scores)
        return EvalRows(name, data, weights, evaluator, self._group)

    def _catch_up(self, start: BoostingState) -> None:
        """Take over the history if it ends where these sets and metrics stand, else redo it."""
        forest = start.forest
        curves = [start.history.get(name, {}).get(metric, []) for name, metric in self._metrics]
        if all(len(curve) == forest.n_rounds for curve in curves):
            if np.array_equal(self._score(forest), [curve[-1] for curve in curves], equal_nan=True):
                for values in zip(*curves, strict=True):
                    self._record(list(values))
                return
            self._restart(forest.base_score)
        for index in range(forest.n_rounds):
            self.add_round(forest.rounds(index, index + 1))
        if self.has_stopped:
            warn(
                f"No round was added: on this eval set the model was best in round "
                f"{self.best_iteration} of its {forest.n_rounds}, which is early_stopping_rounds "
                "or more ago. Raise early_stopping_rounds, or set it to None."
            )

    def add_round(self, trees: Forest) -> dict[str, dict[str, float]]:
        """Take one round's trees, and return the metrics after them."""
        values = self._score(trees)
        self._record(values)
        latest: dict[str, dict[str, float]] = {rows.name: {} for rows in self._sets}
        for (name, metric), value in zip(self._metrics, values, strict=True):
            latest[name][metric] = value
        return latest

    def _score(self, trees: Forest) -> list[float]:
        for rows in self._sets:
            rows.evaluator.add_trees(trees)
        terms = [metric.local_terms() for metric in self._metrics.values()]
        summed = self._group.allreduce(np.concatenate(terms))
        values = []
        for metric, own in zip(self._metrics.values(), terms, strict=True):
            values.append(metric.value(summed[: len(own)]))
            summed = summed[len(own) :]
        return values

    def _record(self, values: list[float]) -> None:
        deciding = next(reversed(self._metrics.values()))
        loss = -values[-1] if deciding.greater_is_better else values[-1]
        if loss < self._best[0]:  # A tie is no progress, and nor is NaN.
            self._best = (loss, len(self._rounds))
        self._rounds.append(values)

    @property
    def best_iteration(self) -> int | None:
        return self._best[1] if self._patience is not None and self._rounds else None

    @property
    def has_stopped(self) -> bool:
        return self._patience is not None and len(self._rounds) - self._best[1] > self._patience

    def warn_if_blind(self) -> None:
        """Say so if early stopping never had a number to go by."""
        if self.best_iteration is not None and self._best[0] == math.inf:
            name, metric = next(reversed(self._metrics))
            warn(
                f"Early stopping kept only the first round, because {metric} on {name} was "
                f"never finite (last {self._rounds[-1][-1]}). Choose another eval_metric."
            )

    def history(self, since: int) -> History:
        history: History = {rows.name: {} for rows in self._sets}
        for index, (name, metric) in enumerate(self._metrics):
            history[name][metric] = [values[index] for values in self._rounds[since:]]
        return history
