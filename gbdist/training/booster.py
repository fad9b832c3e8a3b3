"""One rank's part in growing a round of trees."""

import numpy as np

from gbdist.backends.protocol import Backend, Batch, GrownTree, LossSpec, TrainingRows, TreeSpec
from gbdist.backends.records import RUN
from gbdist.data.dataset import Dataset
from gbdist.data.schema import Schema
from gbdist.data.source import Source
from gbdist.model.forest import Forest
from gbdist.training.binning.columns import Columns, encoded_levels, level_codes, partitioned_levels
from gbdist.training.binning.edges import find_bins
from gbdist.training.binning.replay import training_scores
from gbdist.training.binning.target_statistics import Bytes, Encoder
from gbdist.training.group import Group
from gbdist.training.objectives.base import Objective, call_objective
from gbdist.training.objectives.queries import QueryLayout
from gbdist.training.objectives.refit import LEAF_BITS, set_leaf_values
from gbdist.training.params import Parameters
from gbdist.training.tree import rules
from gbdist.training.tree.grower import TreeGrower
from gbdist.training.tree.schedule import plan_schedule
from gbdist.training.weights import Weights


class Booster:
    """Bins the rows, and then adds rounds to the forest `start`."""

    def __init__(
        self,
        parameters: Parameters,
        objective: Objective,
        schema: Schema,
        train: Dataset,
        weights: Weights,
        start: Forest,
        group: Group,
        backend: Backend,
    ) -> None:
        self._parameters = parameters
        self._objective = objective
        self._labels = train.labels
        self._group = group
        self.columns, extra_bins, buckets = _make_columns(
            parameters, objective, schema, train, weights, group, backend
        )
        bins = self.columns.bins
        self._monotone = bins.columns["monotone"] if any(parameters.monotone or ()) else None
        self._layout = QueryLayout(train, group) if parameters.objective == "lambdarank" else None
        groups = rules.interaction_groups(parameters, self.columns)
        scores = training_scores(start, train, self.columns, buckets, backend)
        source = Source.of(train.matrix)
        batches = (
            Batch(matrix, None if extra_bins is None else extra_bins[:, rows])
            for rows, matrix in source.consume()
        )
        spec = TreeSpec(
            rules.tree_rules(parameters, objective, weights.exponent, groups.shape[1]),
            bins.columns,
            groups,
            plan_schedule(parameters, bins, train.total_rows, group, backend),
            distributed=group.size > 1,
        )
        trainer = backend.trainer(
            backend.bin(batches, bins, source.size),
            TrainingRows(
                train.labels, weights.values, scores, _run_records(train), train.total_rows
            ),
            LossSpec(objective.loss, objective.quantiles, objective.bounds),
            spec,
        )
        self._grower = TreeGrower(trainer, spec, group)
        if self._layout is not None:
            queries = self._layout.for_training(train.labels)
            self._lambdarank = backend.lambdarank(self._grower.trainer, queries)

    def grow_round(self, iteration: int) -> list[GrownTree]:
        """Grow a tree for each output, and add it to the scores."""
        self._compute_derivatives()
        return [self._grow_tree(iteration, output) for output in range(self._objective.n_outputs)]

    def _compute_derivatives(self) -> None:
        trainer, objective = self._grower.trainer, self._objective
        if objective.function is not None:
            derivatives = call_objective(objective.function, self._labels, trainer.scores())
            trainer.supply_derivatives(*derivatives)
        elif self._layout is not None:
            divided = self._layout.has_divided_queries
            shared = self._lambdarank.shared_scores() if divided else np.zeros(0)
            self._lambdarank.supply(self._layout.exchange(shared))
        if objective.bounds is None:
            self._group.allreduce(trainer.measure_derivatives(), "max")
        trainer.round_derivatives()

    def _grow_tree(self, iteration: int, output: int) -> GrownTree:
        objective = self._objective
        draws, columns = rules.draw_tree(
            self._parameters, self.columns, iteration, output, objective.n_outputs
        )
        tree = self._grower.grow(output, draws, columns, add_to_scores=not objective.locators)
        if objective.locators:
            self._refit(tree.nodes, iteration, output)
        if not np.isfinite(tree.nodes["value"]).all():
            raise ValueError(_overflow_message(objective, iteration))
        return tree

    def _refit(self, nodes: np.ndarray, iteration: int, output: int) -> None:
        if np.isnan(nodes["value"][0]):
            return
        trainer = self._grower.trainer
        # Taking turns keeps the medians of small, even leaves from leaning one way.
        values = self._objective.locators[output].locate(
            trainer, nodes["left"] < 0, LEAF_BITS, iteration % 2 == 1, self._group
        )
        set_leaf_values(nodes, self._parameters.learning_rate * values, self._monotone)
        trainer.add_leaf_values(nodes["value"].copy())


def _make_columns(
    parameters: Parameters,
    objective: Objective,
    schema: Schema,
    train: Dataset,
    weights: Weights,
    group: Group,
    backend: Backend,
) -> tuple[Columns, Bytes | None, Bytes | None]:
    """The columns and, if there are target statistics, each row's bins in them and its bucket."""
    levels, seed = partitioned_levels(schema), parameters.seed
    bins = find_bins(train, parameters.max_bin, levels, parameters.monotone, seed, group, backend)
    if not (encoded := encoded_levels(schema)):
        return Columns(bins, schema, []), None, None
    encoder = Encoder(train, weights, objective, max(encoded.values()), seed, group)
    statistics, rows = [], []
    for feature, codes in zip(encoded, level_codes(train.matrix, encoded, backend), strict=True):
        for statistic in encoder.statistics(feature, codes, encoded[feature]):
            statistics.append(statistic)
            rows.append(encoder.bin_rows(statistic, codes))
    return Columns(bins, schema, statistics), np.stack(rows) if rows else None, encoder.buckets


def _run_records(train: Dataset) -> np.ndarray:
    starts, lengths = train.runs[train.runs[:, 1] > 0].T
    records = np.zeros(len(starts), RUN)
    records["local_start"], records["global_start"] = np.cumsum(lengths) - lengths, starts
    return records


def _overflow_message(objective: Objective, iteration: int) -> str:
    if objective.function is not None:
        return (
            f"In round {iteration} the objective returned a gradient or hessian that is not "
            "finite, or a hessian too small to divide by. Return finite gradients and positive "
            "hessians for any raw score."
        )
    return (
        f"The loss overflowed in round {iteration}. Lower learning_rate, or bring the labels and "
        "base_margin to a smaller scale."
    )
