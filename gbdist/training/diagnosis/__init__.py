"""After the last round: whether the model is of no use, and why."""

from gbdist.backends.protocol import Trainer
from gbdist.model.forest import Forest
from gbdist.training.binning.columns import Columns
from gbdist.training.diagnosis.divergence import why_it_diverged, why_totals_are_off
from gbdist.training.diagnosis.no_learning import why_nothing_was_learnt
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData


def find_fault(
    forest: Forest, params: TrainParams, data: TrainingData, columns: Columns, trainer: Trainer
) -> str | None:
    """The first fault, with its cause and remedy. All ranks call this, and find the same."""
    if fault := data.objective.find_fault(data.group):
        return fault
    if reason := why_it_diverged(forest, trainer, params, data):
        return f"The fit diverged: {reason}"
    if reason := why_nothing_was_learnt(forest, params, data, columns):
        return f"The model learnt nothing from X: {reason}"
    if reason := why_totals_are_off(forest, params, data):
        return f"The predictions don't add up to the labels: {reason}"
    return None
