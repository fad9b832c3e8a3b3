"""One rank's part in growing a round of trees."""

import numpy as np

from gbdist.backends.protocol import Backend, Batch, GrownTree, LossSpec, TrainingRows, TreeSpec
from gbdist.backends.records import RUN
from gbdist.data.source import Source
from gbdist.data.targets import Targets
from gbdist.model.forest import Forest
from gbdist.training.binning.columns import Columns, encoded_levels, level_codes, partitioned_levels
from gbdist.training.binning.edges import find_bins
from gbdist.training.binning.replay import training_scores
from gbdist.training.binning.target_statistics import Bytes, Encoder
from gbdist.training.group import Group
from gbdist.training.objectives.refit import LEAF_BITS, set_leaf_values
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.tree import rules
from gbdist.training.tree.grower import TreeGrower
from gbdist.training.tree.schedule import plan_schedule
from gbdist.training.weights import Weights


class Booster:
    """Bins the rows, and then adds rounds to the forest `start`."""

    def __init__(
        self,
        params: TrainParams,
        data: TrainingData,
        weights: Weights,
        start: Forest,
        group: Group,
        backend: Backend,
    ) -> None:
        objective, constraints, train = data.objective, data.constraints, data.train.targets
        self._params = params
        self._objective = objective
        self._group = group
        self.columns, extra_bins, buckets = _make_columns(params, data, weights, group, backend)
        bins = self.columns.bins
        self._monotone = bins.columns["monotone"] if constraints.monotone else None
        groups = rules.interaction_groups(constraints, self.columns)
        scores = training_scores(start, data.train, self.columns, buckets, backend)
        source = Source.of(data.train.matrix)
        batches = (
            Batch(matrix, None if extra_bins is None else extra_bins[:, rows])
            for rows, matrix in source.consume()
        )
        spec = TreeSpec(
            rules.tree_rules(params, objective, constraints, weights.exponent, groups.shape[1]),
            bins.columns,
            groups,
            plan_schedule(params, bins, train.total_rows, group, backend),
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
        self._supply_gradients = objective.gradient_source(trainer, train, group, backend)

    def grow_round(self, iteration: int) -> list[GrownTree]:
        """Grow a tree for each output, and add it to the scores."""
        self._compute_derivatives()
        return [self._grow_tree(iteration, output) for output in range(self._objective.n_outputs)]

    def _compute_derivatives(self) -> None:
        trainer, objective = self._grower.trainer, self._objective
        self._supply_gradients()
        if objective.bounds is None:
            self._group.allreduce(trainer.measure_derivatives(), "max")
        trainer.round_derivatives()

    def _grow_tree(self, iteration: int, output: int) -> GrownTree:
        objective = self._objective
        draws, columns = rules.draw_tree(
            self._params, self.columns, iteration, output, objective.n_outputs
        )
        tree = self._grower.grow(output, draws, columns, add_to_scores=not objective.refitters)
        if objective.refitters:
            self._refit(tree.nodes, iteration, output)
        if not np.isfinite(tree.nodes["value"]).all():
            raise ValueError(objective.overflow_message(iteration))
        return tree

    def _refit(self, nodes: np.ndarray, iteration: int, output: int) -> None:
        if np.isnan(nodes["value"][0]):
            return
        trainer = self._grower.trainer
        # Taking turns keeps the medians of small, even leaves from leaning one way.
        values = self._objective.refitters[output].leaf_values(
            trainer, nodes["left"] < 0, LEAF_BITS, iteration % 2 == 1, self._group
        )
        set_leaf_values(nodes, self._params.learning_rate * values, self._monotone)
        trainer.add_leaf_values(nodes["value"].copy())


def _make_columns(
    params: TrainParams,
    data: TrainingData,
    weights: Weights,
    group: Group,
    backend: Backend,
) -> tuple[Columns, Bytes | None, Bytes | None]:
    """The columns and, if there are target statistics, each row's bins in them and its bucket."""
    schema, train, monotone = data.schema, data.train, data.constraints.monotone
    levels, seed = partitioned_levels(schema), params.random_state
    bins = find_bins(train, params.max_bin, levels, monotone, seed, group, backend)
    if not (encoded := encoded_levels(schema)):
        return Columns(bins, schema, []), None, None
    encoder = Encoder(train.targets, weights, data.objective, max(encoded.values()), seed, group)
    statistics, rows = [], []
    for feature, codes in zip(encoded, level_codes(train.matrix, encoded, backend), strict=True):
        for statistic in encoder.statistics(feature, codes, encoded[feature]):
            statistics.append(statistic)
            rows.append(encoder.bin_rows(statistic, codes))
    return Columns(bins, schema, statistics), np.stack(rows) if rows else None, encoder.buckets


def _run_records(train: Targets) -> np.ndarray:
    starts, lengths = train.runs[train.runs[:, 1] > 0].T
    records = np.zeros(len(starts), RUN)
    records["local_start"], records["global_start"] = np.cumsum(lengths) - lengths, starts
    return records
