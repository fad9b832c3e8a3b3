"""The losses that a fit can minimise, each a subclass of `Objective`."""

from gbdist.backends.protocol import Floats
from gbdist.model.model import Task
from gbdist.training.objectives.base import BUILT_IN, Objective
from gbdist.training.objectives.classification import LogLoss
from gbdist.training.objectives.custom import CustomObjective
from gbdist.training.objectives.ranking import LambdaRank
from gbdist.training.objectives.regression import SquaredError
from gbdist.training.params import TrainParams

_DEFAULTS = {default.task: default for default in (SquaredError, LogLoss, LambdaRank)}


def objective_names(task: Task) -> list[str]:
    return [name for name, objective in BUILT_IN.items() if objective.task == task]


def make_objective(params: TrainParams, n_classes: int = 0) -> Objective:
    if isinstance(params.objective, str):
        return BUILT_IN[params.objective](params, n_classes)
    return CustomObjective(params.objective, _DEFAULTS[params.task](params, n_classes))


def check_labels(params: TrainParams, labels: Floats) -> None:
    if isinstance(params.objective, str):
        BUILT_IN[params.objective].check_labels(labels)
