"""Notices a fit whose steps overshot, or whose predictions are far off in total."""

import math
from contextlib import closing

import numpy as np

from gbdist.backends import open_backend
from gbdist.backends.protocol import Floats, Trainer
from gbdist.backends.records import LossKind
from gbdist.data.targets import EncodedRows, Targets
from gbdist.model.forest import Forest
from gbdist.training.binning.summary import sample_rows
from gbdist.training.metrics.base import EvalRows, make_metric, measure
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData

# A leaf that multiplies the odds or the mean by over e ** 3 may have overshot.
_LARGE_LEAF = 3.0
# A shorter fit scores a sample of its rows, so that the check stays a small part of its time.
_ROUNDS_FOR_ALL_ROWS = 100
_LEAST_SAMPLE = 2048
# One that does so by over e ** 10, on less curvature than a single even row has, did overshoot.
_WILD_LEAF = 10.0
_SMALL_CURVATURE = 0.25
_LIMIT_STEPS = (
    "Leaves with small hessians take such steps, as when a class is rare. Set max_delta_step=1, or "
    "raise reg_lambda or min_child_weight."
)
# The step that is still due, in log units or in standard deviations, at which totals are far off.
_FAR_OFF = 0.1


def why_it_diverged(
    forest: Forest, trainer: Trainer, params: TrainParams, data: TrainingData
) -> str | None:
    """None unless the training loss ended above its start, or a leaf overshot. All ranks call it.

    The rows are scored only if the trees give cause for it, so an ordinary fit pays nothing.
    """
    objective, targets = data.objective, data.targets
    has_unknown_link = objective.kind == LossKind.SUPPLIED and objective.link == "identity"
    if (
        objective.task == "ranking"
        or has_unknown_link
        or objective.kind == LossKind.SCALED_LOGISTIC
    ):
        return None  # There is no loss here that a metric could measure.
    values = forest.nodes["value"]
    largest = max(values.max(initial=0), -values.min(initial=0))
    has_large_leaf = objective.link in ("exp", "sigmoid", "softmax") and largest > _LARGE_LEAF
    if not (has_large_leaf or params.learning_rate > 1):
        return None

    size = max(_LEAST_SAMPLE, targets.total_rows * forest.n_rounds // _ROUNDS_FOR_ALL_ROWS)
    rows = sample_rows(targets, size, seed=0)
    weights = None if targets.weights is None else targets.weights[rows]
    labels = targets.labels.take(rows, axis=-1)
    sample = Targets(labels, targets.runs[:0], min(size, targets.total_rows), weights)

    def loss_at(scores: Floats) -> float:
        sampled = np.broadcast_to(scores, (len(scores), targets.n_rows))[:, rows]
        with closing(open_backend(None, 1)) as host:
            no_features = EncodedRows(np.empty((len(rows), 0)), sample)
            scored = EvalRows("the training rows", no_features, sampled, data.group, host)
            metric = make_metric(objective.default_metric, scored, params, objective)
            return measure([metric], data.group)[0]

    first = loss_at(targets.start_scores(forest.base_score))
    last = loss_at(trainer.scores())
    if not last <= 1.05 * first:  # A fit with nothing to learn may drift a little.
        remedy = "Lower learning_rate." if params.learning_rate > 1 else _LIMIT_STEPS
        return (
            f"{objective.default_metric} on the training rows rose from {first:.3g} to {last:.3g}, "
            f"and a leaf moved the raw score by {largest:.3g}. {remedy}"
        )
    # The training rows may gain from such a leaf, but new rows that land in it lose more.
    is_flat = forest.nodes["cover"] + params.reg_lambda < _SMALL_CURVATURE
    if has_large_leaf and (wildest := np.abs(values[is_flat]).max(initial=0)) > _WILD_LEAF:
        return f"a leaf moved the raw score by {wildest:.3g}. {_LIMIT_STEPS}"
    return None


def why_totals_are_off(forest: Forest, params: TrainParams, data: TrainingData) -> str | None:
    """None unless the rounds were too few to make up for margins that lack an intercept.

    The root of each last tree holds the step that all rows together still asked for.
    """
    objective, targets, group = data.objective, data.targets, data.group
    if targets.margins is None or objective.kind == LossKind.SUPPLIED or not forest.n_trees:
        return None
    if params.margin_intercept or not params.learning_rate:
        return None
    roots = forest.nodes.take(forest.tree_starts[-1 - objective.n_outputs : -1])
    output = int(np.abs(roots["value"]).argmax())
    root = roots[output]
    due = root["value"] * (1 / params.learning_rate - 1)
    if objective.link in ("identity", "sorted"):
        residuals = targets.residuals(output if objective.n_targets > 1 else 0)
        mean = group.allreduce(np.array([residuals.sum()]))[0] / targets.total_rows
        residuals -= mean
        squares = group.allreduce(np.array([np.square(residuals, out=residuals).sum()]))[0]
        unit, information = math.sqrt(squares / targets.total_rows), targets.total_rows
    else:
        unit, information = 1.0, root["cover"]
    noise = 3 / math.sqrt(information or 1e-300)  # Of a step from few, or well fitted, rows.
    if params.learning_rate >= 1 or abs(due) <= unit * max(_FAR_OFF, noise):
        return None
    # A step is limited, so its size does not tell how far off they are.
    return (
        f"they are too {'low' if due > 0 else 'high'} on average. With base_margin a fit has no "
        "intercept, and its rounds have not made up for that. Set margin_intercept=True, or train "
        "for more rounds."
    )
