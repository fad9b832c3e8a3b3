"""From a rank's raw shard to data sets that depend only on all ranks' rows put together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gbdist._alerts import warn
from gbdist.data.dataset import Dataset
from gbdist.data.encoding import encode
from gbdist.data.matrix import DeviceMatrix
from gbdist.data.schema import Schema
from gbdist.data.shard import Part, Shard, naming_eval_set
from gbdist.data.table import MAX_ROWS
from gbdist.data.vectors import check_margins
from gbdist.training.agreement import count_before, shared_errors
from gbdist.training.group import Group
from gbdist.training.job import Job
from gbdist.training.metrics.base import check_metrics
from gbdist.training.objectives.base import n_outputs
from gbdist.training.params import Parameters
from gbdist.training.prepare import labels
from gbdist.training.prepare import schema as layout
from gbdist.training.prepare.holdout import hold_out_queries, hold_out_rows

MAX_TOTAL_ROWS = 2**38 - 1
MAX_OUTPUTS = 2**16


@dataclass(frozen=True, eq=False)
class Problem:
    """What there is to boost on one rank."""

    parameters: Parameters
    schema: Schema
    classes: np.ndarray | None
    train: Dataset
    evals: tuple[Dataset, ...]


@dataclass(frozen=True)
class _Census:
    """What the parts of one data set have, over all ranks."""

    weighted: bool
    sparse: bool
    has_margins: bool


def prepare(job: Job, shard: Shard, group: Group) -> Problem:
    """Check and encode the shard. Bad input on any rank raises on all, through `shared_errors`."""
    with shared_errors(group):
        _check_validation(job, len(shard.evals))
        shard = shard.read(job.categorical_features)
        label_types = [part.y.dtype for part in shard.train if len(part.y)]
        shard = _checked(shard, job)
    censuses = _take_census(shard, group)
    parameters, classes = job.parameters, None
    if job.task == "classification":
        classes = labels.find_classes(shard.train, label_types, job, group)
        parameters = replace(parameters, n_classes=len(classes))
        with shared_errors(group):
            _check_output_count(len(classes), "classes")
            shard = shard.map(lambda part: labels.code_classes(part, classes))
        if job.class_weight == "balanced":
            shard = replace(shard, train=labels.balance_classes(shard.train, len(classes), group))
            censuses[0] = replace(censuses[0], weighted=True)
    if job.validation_fraction is not None:
        shard = _hold_out(shard, parameters, job.validation_fraction, job.task, group)
        censuses *= 2
    if job.previous is None:
        schema = layout.find_schema([part.X for part in shard.train], group)
    else:
        schema = job.previous.schema
    with shared_errors(group):
        parameters = layout.constrain(parameters, job, schema)
        _check_outputs(parameters, job)
        shard = shard.map(lambda part: layout.conform(part, schema))
    train, *evals = (
        _assemble(parts, census, schema, parameters, job, group)
        for parts, census in zip((shard.train, *shard.evals), censuses, strict=True)
    )
    return Problem(parameters, schema, classes, train, tuple(evals))


def _check_validation(job: Job, n_eval_sets: int) -> None:
    if job.validation_fraction is not None and n_eval_sets:
        raise ValueError("Pass eval_set or set validation_fraction, but not both.")
    has_none = job.validation_fraction is None and not n_eval_sets
    if job.parameters.early_stopping_rounds is not None and has_none:
        raise ValueError(
            "early_stopping_rounds needs rows to validate on. Pass eval_set=[(X_val, y_val)] to "
            "fit, or set validation_fraction."
        )


def _checked(shard: Shard, job: Job) -> Shard:
    """Only the parts that have rows left, in order of position."""

    def keep(parts: Sequence[Part], class_weight: object = None) -> tuple[Part, ...]:
        checked = (labels.check_part(part, job, class_weight) for part in parts if len(part.y))
        kept = sorted((p for p in checked if len(p.y)), key=lambda part: part.position or 0)
        if (n_rows := sum(len(part.y) for part in kept)) > MAX_ROWS:
            raise ValueError(
                f"This rank has {n_rows:,} rows, and the limit is {MAX_ROWS:,}. Use more workers."
            )
        return tuple(kept)

    train, evals = keep(shard.train, job.class_weight), []
    for index, parts in enumerate(shard.evals):
        with naming_eval_set(index):
            evals.append(keep(parts))
    return Shard(train, tuple(evals))


def _take_census(shard: Shard, group: Group) -> list[_Census]:
    local = [[_describe(part) for part in parts] for parts in (shard.train, *shard.evals)]
    ranks = group.allgather_json(local)
    with shared_errors(group):
        train, *evals = (
            [(rank, facts) for rank, parts in enumerate(by_rank) for facts in parts]
            for by_rank in zip(*ranks, strict=True)
        )
        censuses = [_census(train)]
        for index, parts in enumerate(evals):
            with naming_eval_set(index):
                censuses.append(_census(parts))
    if group.rank == 0 and censuses[0].has_margins and not all(c.has_margins for c in censuses):
        warn(
            "The training rows have a base_margin and an eval set has none, so its scores start "
            "from 0. Pass base_margin_eval_set."
        )
    return censuses


def _describe(part: Part) -> dict[str, Any]:
    return {
        "rows": len(part.y),
        "weights": part.weights is not None,
        "margins": part.margins is not None,
        "sparse": issparse(part.X.data),
        "device": isinstance(part.X.data, DeviceMatrix),
    }


def _census(parts: Sequence[tuple[int, dict[str, Any]]]) -> _Census:
    def ranks(fact: str, value: bool = True) -> list[int]:
        return [rank for rank, facts in parts if facts[fact] == value]

    n_rows = sum(facts["rows"] for _, facts in parts)
    if n_rows == 0:
        raise ValueError(
            "Found 0 sample(s) while a minimum of 1 is required: X is empty, or every row's "
            "weight is zero."
        )
    if n_rows > MAX_TOTAL_ROWS:
        raise ValueError(f"X has {n_rows:,} rows in all, and the limit is {MAX_TOTAL_ROWS:,}.")
    if ranks("margins") and ranks("margins", False):
        raise ValueError(
            f"base_margin is given on rank {ranks('margins')[0]}, but not on rank "
            f"{ranks('margins', False)[0]}. Give it for all rows or for none."
        )
    if ranks("sparse") and ranks("device"):
        raise ValueError(
            f"X is sparse on rank {ranks('sparse')[0]}, but a dense device array on rank "
            f"{ranks('device')[0]}. Give every shard the same form."
        )
    return _Census(*(bool(ranks(fact)) for fact in ("weights", "sparse", "margins")))


def _hold_out(
    shard: Shard, parameters: Parameters, fraction: float, task: str, group: Group
) -> Shard:
    if task == "ranking":
        train, held = hold_out_queries(shard.train, fraction, parameters.seed, group)
    else:
        train, held = hold_out_rows(
            shard.train, parameters.n_classes, fraction, parameters.seed, group
        )
    any_held = group.any(bool(held))
    with shared_errors(group):
        if not any_held:
            raise ValueError(
                f"validation_fraction={fraction} of so little data is less than one "
                f"{'query' if task == 'ranking' else 'row'}. Raise it, or pass eval_set."
            )
    return Shard(train, (held,))


def _check_output_count(count: int, what: str) -> None:
    if count > MAX_OUTPUTS:
        raise ValueError(f"There are {count:,} {what}, and the limit is {MAX_OUTPUTS:,}.")


def _check_outputs(parameters: Parameters, job: Job) -> None:
    _check_output_count(len(parameters.quantiles), "quantiles")
    check_metrics(parameters, ranking=job.task == "ranking")


def _assemble(
    parts: Sequence[Part],
    census: _Census,
    schema: Schema,
    parameters: Parameters,
    job: Job,
    group: Group,
) -> Dataset:
    lengths = np.array([len(part.y) for part in parts], np.int64)[:, None]
    starts, (total_rows,) = count_before(group, [part.position for part in parts], lengths)
    queries = None
    if job.task == "ranking":
        queries = labels.join(labels.number_queries(parts, group)[0], np.int64)
    with shared_errors(group):
        weights = margins = None
        if census.weighted:
            weights = labels.join([labels.weights_of(part) for part in parts])
        if census.has_margins:
            width = n_outputs(parameters)
            blocks = [check_margins(part.margins, width) for part in parts]
            margins = np.hstack([np.empty((width, 0)), *blocks])
        matrix = encode([part.X for part in parts], schema, sparse=census.sparse)
    runs = _merge_runs(starts[:, 0], lengths[:, 0])
    y = labels.join([part.y for part in parts])
    return Dataset(matrix, y, runs, int(total_rows), weights, margins, queries)


def _merge_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    runs: list[list[int]] = []
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        if runs and sum(runs[-1]) == start:
            runs[-1][1] += length
        else:
            runs.append([start, length])
    return np.array(runs, np.int64).reshape(-1, 2)
