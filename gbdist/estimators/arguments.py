"""The arguments of `fit` that hold rows, as parts and `Dataset`s."""

from collections import Counter
from typing import Any

from gbdist._warnings import DataWarning, warn
from gbdist.data.schema import abridge
from gbdist.data.shard import ARGUMENT_NAMES, Part, Shard
from gbdist.data.sources.dataset import Dataset, roles_of
from gbdist.data.sources.roles import ROLE_NAMES, column_names


def make_shard(
    train: Part, eval_set: Any, weights: Any, margins: Any, qid: Any = None
) -> Shard[Part | Dataset]:
    sets = [] if eval_set is None else eval_set
    is_pair = isinstance(sets, tuple) and len(sets) == 2 and hasattr(sets[0], "shape")
    if is_pair or isinstance(sets, Dataset):
        sets = [sets]
    if isinstance(sets, list | tuple):
        sets = [(each, None) if isinstance(each, Dataset) else each for each in sets]
    if not isinstance(sets, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in sets
    ):
        raise ValueError(
            "eval_set must be a list of (X, y) pairs, as in [(X_val, y_val)], or of Datasets, as "
            "in [gbdist.Dataset('valid.parquet', label='y')]."
        )
    extras = (
        _one_for_each(weights, "sample_weight_eval_set", len(sets)),
        _one_for_each(margins, "base_margin_eval_set", len(sets)),
        _one_for_each(qid, "eval_qid", len(sets)),
    )
    evals = tuple((Part(X, y, *rest),) for (X, y), *rest in zip(sets, *extras, strict=True))
    _check_label_order(train, [part for (part,) in evals])
    return Shard((train,), evals).map(labelled_rows)


def _check_label_order(train: Part, evals: list[Part]) -> None:
    """The columns of y are matched by position, which their names may contradict."""
    expected = _label_names(train)
    for index, names in enumerate(map(_label_names, evals)):
        if names != expected and Counter(names) == Counter(expected):
            warn(
                f"The y of eval_set[{index}] has the columns {abridge(names)}, but the training "
                f"rows have them in the order {abridge(expected)}. They are matched by position, "
                "so put them in one order.",
                DataWarning,
            )


def _label_names(part: Part) -> list[Any]:
    """The names of y's columns, if it is a frame or a `Dataset` lists them."""
    y = part.X.label if isinstance(part.X, Dataset) else part.y
    if isinstance(part.X, Dataset) and isinstance(y, list | tuple):
        return list(roles_of(part.X).targets.get("y", ()))
    shape = getattr(y, "shape", None)
    return (column_names(y) or []) if isinstance(shape, tuple) and len(shape) == 2 else []


def labelled_rows(part: Part) -> Part | Dataset:
    """As `given_rows`, for a use that needs labels."""
    rows = given_rows(part)
    if isinstance(rows, Dataset) and rows.label is None:
        raise ValueError("The Dataset has no label. Name one, as in Dataset(source, label='y').")
    return rows


def given_rows(part: Part) -> Part | Dataset:
    """The arguments as they are or, if X is a `Dataset`, that alone."""
    if not isinstance(part.X, Dataset):
        return part
    for field, role in ROLE_NAMES.items():
        if getattr(part, field) is not None:
            raise ValueError(
                f"X is a Dataset, which brings its own {role}. Leave {ARGUMENT_NAMES[field]} "
                f"out, and pass Dataset(..., {role}=...)."
            )
    return part.X


def _one_for_each(values: Any, name: str, n_sets: int) -> list[Any]:
    if values is None:
        return [None] * n_sets
    if not isinstance(values, list | tuple) or len(values) != n_sets:
        raise ValueError(
            f"{name} must be a list with one array for each of the {n_sets} set(s) in eval_set."
        )
    return list(values)
