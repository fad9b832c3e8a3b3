"""An estimator's parameters, checked and turned into a job."""

import functools
import math
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from gbdist._alerts import warn
from gbdist.data.columns import to_level
from gbdist.estimators import aliases
from gbdist.estimators.aliases import ParameterError
from gbdist.model.forest import MAX_DEPTH
from gbdist.model.model import Model, Task
from gbdist.training.job import Job
from gbdist.training.objectives.base import OBJECTIVES
from gbdist.training.params import Parameters

_OWN_OBJECTIVE = {"classification": "log_loss", "ranking": "lambdarank"}
_CALLABLE = "<callable "
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class _Range:
    kind: type
    low: float
    high: float = math.inf
    closed: str = "[]"
    optional: bool = False

    def check(self, name: str, value: Any) -> Any:
        if value is None and self.optional:
            return None
        wanted = Integral if self.kind is int else Real
        if not (isinstance(value, wanted) and not isinstance(value, bool) and self._has(value)):
            _refuse(name, str(self), value)
        return self.kind(value)

    def _has(self, value: Any) -> bool:
        value = value.item() if isinstance(value, np.generic) else value
        if value in (self.low, self.high) and value != math.inf:
            return self.closed[value == self.high] in "[]"
        return bool(self.low < value < min(self.high, sys.float_info.max))

    def __str__(self) -> str:
        noun = "an integer" if self.kind is int else "a number"
        right = ")" if self.high == math.inf else self.closed[1]
        span = f"{self.closed[0]}{self.low}, {self.high}{right}"
        return f"{'None or ' * self.optional}{noun} in {span}"


_SHARE = _Range(float, 0, 1, "(]")
_AMOUNT = _Range(float, 0)
_RANGES = {
    "n_estimators": _Range(int, 1, _INT32),
    "learning_rate": _Range(float, 0, closed="()"),
    "tweedie_power": _Range(float, 1, 2, "()"),
    "huber_delta": _Range(float, 0, closed="()"),
    "max_depth": _Range(int, 1, MAX_DEPTH, optional=True),
    "max_leaves": _Range(int, 2, 2**30, optional=True),
    "max_bin": _Range(int, 2, 2**16),
    "min_child_weight": _AMOUNT,
    "min_samples_leaf": _Range(int, 1, 2**62),
    "reg_lambda": _AMOUNT,
    "reg_alpha": _AMOUNT,
    "gamma": _AMOUNT,
    "subsample": _SHARE,
    "colsample_bytree": _SHARE,
    "colsample_bynode": _SHARE,
    "early_stopping_rounds": _Range(int, 1, _INT32, optional=True),
}


def make_job(task: Task, given: Mapping[str, Any], fitted: Model | None) -> Job:
    """The job for the parameters `given`. `fitted` is the model that a warm start would go on."""
    numbers = {
        name: span.check(name, given[name]) for name, span in _RANGES.items() if name in given
    }
    numbers["max_depth"] = numbers["max_depth"] or MAX_DEPTH
    parameters = Parameters(
        **numbers,
        objective=_objective(given["objective"], task),
        seed=_seed(given["random_state"]),
        quantiles=_quantiles(given.get("quantile", 0.5)),
        metrics=_metrics(given["eval_metric"]),
    )
    _warn_of_idle_quantile(parameters)
    checked = {
        "categorical_features": _categorical(given["categorical_features"]),
        "monotone_constraints": _monotone(given["monotone_constraints"]),
        "interaction_constraints": _interactions(given["interaction_constraints"]),
        "class_weight": _class_weight(given.get("class_weight")),
        "validation_fraction": _Range(float, 0, 1, "()", optional=True).check(
            "validation_fraction", given["validation_fraction"]
        ),
        "callbacks": _callbacks(given["callbacks"]),
        "verbose": None if given["verbose"] is None else _flag("verbose", given["verbose"]),
    }
    seed = None if given["random_state"] is None else parameters.seed
    settings = _plain({**given, "random_state": seed, "callbacks": None})
    previous = fitted if _flag("warm_start", given["warm_start"]) else None
    if previous is not None:
        _check_warm_start(previous, parameters, settings)
    return Job(task, parameters, settings, previous=previous, **checked)


def _refuse(name: str, wanted: str, value: Any, hint: str = "") -> NoReturn:
    raise ParameterError(f"{name} must be {wanted}; got {value!r}. {hint}".rstrip())


def _listed(value: Any) -> list[Any] | None:
    """The items of a list, array, index or set, as Python objects; None for anything else."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        return None
    if getattr(value, "ndim", 1) == 0:
        return None
    items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    return [item.item() if isinstance(item, np.generic) else item for item in items]


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_):
        _refuse(name, "True or False", value)
    return int(value) > 0


def _hint(value: Any, aliases: Mapping[str, str]) -> str:
    if not isinstance(value, str):
        return ""
    if value.startswith(_CALLABLE):
        return "A model file holds no code, so give the function again with set_params."
    return f"In gbdist, that is {aliases[value.lower()]!r}." if value.lower() in aliases else ""


def _objective(value: Any, task: Task) -> Any:
    others = [name for name in OBJECTIVES if name not in _OWN_OBJECTIVE.values()]
    names = [_OWN_OBJECTIVE[task]] if task in _OWN_OBJECTIVE else others
    if not (callable(value) or (isinstance(value, str) and value in names)):
        wanted = f"{', '.join(map(repr, names))} or a callable for {task}"
        _refuse("objective", wanted, value, _hint(value, aliases.OBJECTIVES))
    return value


def _metrics(value: Any) -> tuple[Any, ...] | None:
    if value is None:
        return None
    metrics = [value] if (listed := _listed(value)) is None else listed
    if not metrics or not all(callable(each) or isinstance(each, str) for each in metrics):
        _refuse("eval_metric", "None, a metric's name, a callable or a list of those", value)
    for metric in metrics:
        if hint := _hint(metric, aliases.METRICS):
            _refuse("eval_metric", "a callable or one of gbdist's metrics", metric, hint)
    return tuple(metrics)


def _seed(value: Any) -> int:
    if isinstance(value, np.random.RandomState):
        return int(value.randint(_INT32))
    if isinstance(value, np.random.Generator):
        return int(value.integers(_INT32))
    return _Range(int, 0, 2**64 - 1, optional=True).check("random_state", value) or 0


def _quantiles(value: Any) -> tuple[float, ...]:
    levels = [value] if (listed := _listed(value)) is None else listed
    quantiles = tuple(_Range(float, 0, 1, "()").check("quantile", level) for level in levels)
    if not quantiles or any(low >= high for low, high in pairwise(quantiles)):
        _refuse("quantile", "a number or an ascending list of numbers", value)
    return quantiles


def _warn_of_idle_quantile(parameters: Parameters) -> None:
    is_used = parameters.objective == "quantile" or "pinball" in (parameters.metrics or ())
    if parameters.quantiles != (0.5,) and not is_used:
        warn("quantile has no effect without objective='quantile'.")


def _is_key(key: Any) -> bool:
    return isinstance(key, str | Integral) and not isinstance(key, bool)


def _categorical(value: Any) -> Any:
    if isinstance(value, str) and value == "from_dtype":
        return value
    keys = [] if value is None else _listed(value)
    if keys is None or not (all(map(_is_key, keys)) or all(type(key) is bool for key in keys)):
        wanted = "'from_dtype', None, or a list of column names, indices or booleans"
        _refuse("categorical_features", wanted, value)
    return tuple(keys)


def _monotone(value: Any) -> Any:
    if value is None:
        return None
    signs = list(value.values()) if isinstance(value, Mapping) else _listed(value)
    if signs is None or not all(isinstance(sign, Real) and sign in (-1, 0, 1) for sign in signs):
        wanted = "a list with -1, 0 or 1 for each column, or a dict of those by name or index"
        _refuse("monotone_constraints", wanted, value)
    if isinstance(value, Mapping):
        return {_plain(key): int(sign) for key, sign in value.items()}
    return tuple(map(int, signs))


def _interactions(value: Any) -> Any:
    if value is None:
        return None
    groups: Any = _listed(value)
    groups = [None] if groups is None else [_listed(group) for group in groups]
    if not all(group is not None and all(map(_is_key, group)) for group in groups):
        _refuse("interaction_constraints", "a list of lists of column names or indices", value)
    return tuple(map(tuple, groups))


def _class_weight(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    if not isinstance(value, Mapping):
        _refuse("class_weight", "None, 'balanced' or a dict from class to weight", value)
    return {
        to_level(key, "class_weight"): _AMOUNT.check(f"class_weight[{key!r}]", weight)
        for key, weight in value.items()
    }


def _callbacks(value: Any) -> tuple[Callable[..., Any], ...]:
    callbacks = [] if value is None else _listed(value)
    if callbacks is None or not all(map(callable, callbacks)):
        _refuse("callbacks", "None or a list of functions f(state)", value)
    return tuple(callbacks)


def _plain(value: Any) -> Any:
    """The value as data that a model file can hold and ranks can compare."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if (items := _listed(value)) is not None:
        return (tuple if isinstance(value, tuple) else list)(map(_plain, items))
    if callable(value):
        function = value.func if isinstance(value, functools.partial) else value
        return f"{_CALLABLE}{getattr(function, '__name__', type(function).__name__)}>"
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else repr(value)


def _check_warm_start(previous: Model, parameters: Parameters, settings: dict[str, Any]) -> None:
    done = previous.forest.n_rounds
    if parameters.n_estimators < done:
        raise ParameterError(
            f"With warm_start, n_estimators counts all rounds, so it must be at least the {done} "
            f"that the model has; got {parameters.n_estimators}."
        )
    for name in ("objective", *["quantile"] * (parameters.objective == "quantile")):
        before = previous.parameters.get(name, settings[name])
        if np.ravel(before).tolist() != np.ravel(settings[name]).tolist():
            raise ParameterError(
                f"warm_start cannot change {name} from {before!r} to {settings[name]!r}. "
                "Fit anew with warm_start=False, or pass the old raw scores as base_margin."
            )
