"""What decides the model, after validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# (labels, raw scores) -> (gradients, hessians); scores are (rows,) or (rows, outputs).
ObjectiveFunction = Callable[[Any, Any], tuple[Any, Any]]
# (labels, predictions[, sample_weight]) -> a number; lower is better, unless the function has a
# true `greater_is_better` attribute.
MetricFunction = Callable[..., float]


@dataclass(frozen=True)
class Parameters:
    objective: str | ObjectiveFunction = "squared_error"
    n_classes: int = 0  # 0 unless classifying.
    n_estimators: int = 100  # In all, with those that a resumed fit starts from.
    learning_rate: float = 0.1
    seed: int = 0
    quantiles: tuple[float, ...] = (0.5,)  # Ascending.
    tweedie_power: float = 1.5
    huber_delta: float = 1.0
    max_depth: int = 6  # From 1 to MAX_DEPTH.
    max_leaves: int | None = None  # From 2.
    max_bin: int = 256  # From 2 to 65536, with the bin for NaN.
    min_child_weight: float = 1.0
    min_samples_leaf: int = 1
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bynode: float = 1.0
    monotone: tuple[int, ...] | None = None  # For each feature; 0 for a categorical one.
    interaction_groups: tuple[tuple[int, ...], ...] | None = None
    # None is the objective's own. The last metric on the last eval set decides early stopping.
    metrics: tuple[str | MetricFunction, ...] | None = None
    early_stopping_rounds: int | None = None
