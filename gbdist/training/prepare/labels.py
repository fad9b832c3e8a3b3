"""What comes with a rank's rows: checked, and coded by value so that all ranks agree."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gbdist.data.columns import Coded
from gbdist.data.schema import Level, abridge
from gbdist.data.shard import Part
from gbdist.data.vectors import check_weights, finite_numbers, read_classes, read_identifiers
from gbdist.numerics.exact_sums import exact_sum
from gbdist.training.agreement import pool_levels, shared_errors
from gbdist.training.group import Group
from gbdist.training.job import Job
from gbdist.training.objectives.base import check_labels


def check_part(part: Part, job: Job, class_weight: object = None) -> Part:
    """Judge the values, and drop the rows of weight 0. Classes and queries become `Coded`."""
    classifying = job.task == "classification"
    y = read_classes(part.y) if classifying else finite_numbers(part.y, "y")
    weights = None if part.weights is None else check_weights(part.weights)
    if isinstance(class_weight, dict) and isinstance(y, Coded):
        factors = y.translate((class_weight.get(level, 1) for level in y.levels), np.float64)
        weights = factors if weights is None else check_weights(weights * factors)
    if part.qid is None and job.task == "ranking" and len(y):
        raise ValueError("A ranker needs each row's query. Pass qid, and eval_qid for eval sets.")
    part = replace(
        part,
        y=y,
        weights=weights,
        margins=None if part.margins is None else finite_numbers(part.margins, "base_margin"),
        qid=None if part.qid is None else read_identifiers(part.qid, "qid"),
    )
    if weights is not None and not weights.all():
        part = part[np.flatnonzero(weights)]
    if not classifying:
        check_labels(job.parameters, part.y)
    return part


def find_classes(
    parts: Sequence[Part], types: Sequence[np.dtype], job: Job, group: Group
) -> np.ndarray:
    """The classes of all ranks' rows. `types` are those that the local labels came in."""
    if job.previous is not None and job.previous.classes is not None:
        return job.previous.classes
    (levels,) = pool_levels(group, [[part.y for part in parts]])
    with shared_errors(group):
        if len({isinstance(level, str) for level in levels}) > 1:
            raise ValueError(f"y mixes text and numbers: {abridge(levels)}. Make it one type.")
        if len(levels) < 2:
            raise ValueError(
                f"y has only 1 class, {levels[0]!r}, among the rows whose weight is not 0. "
                "A classifier needs at least 2."
            )
        _check_class_weight(job.class_weight, levels)
    names = sorted({"O" if dtype.kind == "T" else dtype.str for dtype in types})
    dtype = np.result_type(*{name for rank in group.allgather_json(names) for name in rank})
    if isinstance(levels[0], str):
        return np.array(levels, object if dtype.kind != "U" else dtype)
    return np.array(levels, None if dtype.kind == "O" else dtype)


def _check_class_weight(class_weight: object, levels: tuple[Level, ...]) -> None:
    """A fold may lack a class, so a stray key counts as a slip only if some class has none."""
    if isinstance(class_weight, dict) and not class_weight.keys() >= set(levels):
        strays = [key for key, weight in class_weight.items() if weight and key not in levels]
        if strays:
            raise ValueError(
                f"class_weight has the keys {abridge(strays)}, but the classes are "
                f"{abridge(levels)}."
            )


def code_classes(part: Part, classes: np.ndarray) -> Part:
    codes = {level: code for code, level in enumerate(classes.tolist())}
    if not codes.keys() >= set(part.y.levels):
        unknown = [level for level in part.y.used_levels() if level not in codes]
        if unknown:
            raise ValueError(
                f"y holds {abridge(unknown)}, but the classes of the training rows are "
                f"{abridge(codes)}."
            )
    return replace(part, y=part.y.recode(codes, np.float64))


def balance_classes(parts: Sequence[Part], n_classes: int, group: Group) -> tuple[Part, ...]:
    """Weight the rows so that every class weighs the same, and all together as much as before."""
    labels = join([part.y for part in parts])
    weights = join([weights_of(part) for part in parts])
    totals = [exact_sum(weights[labels == code], group) for code in range(n_classes)]
    share = sum(totals) / n_classes
    factors = np.array([float(share / total) if total else 0.0 for total in totals])
    return tuple(
        replace(part, weights=weights_of(part) * factors[part.y.astype(np.intp)]) for part in parts
    )


def number_queries(parts: Sequence[Part], group: Group) -> tuple[list[np.ndarray], int]:
    """Each part's queries, numbered from 0 over all ranks, and the count of queries."""
    (levels,) = pool_levels(group, [[part.qid for part in parts]])
    codes = {level: code for code, level in enumerate(levels)}
    return [part.qid.recode(codes, np.float64).astype(np.int64) for part in parts], len(levels)


def weights_of(part: Part) -> NDArray[np.float64]:
    return np.ones(len(part.y)) if part.weights is None else part.weights


def join(arrays: Sequence[np.ndarray], dtype: type = np.float64) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])
