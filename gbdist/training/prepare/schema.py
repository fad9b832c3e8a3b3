"""The one set of columns and dictionaries that all ranks' parts are encoded by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gbdist.data.encoding import check_columns
from gbdist.data.schema import Schema, abridge, column_label, find_column
from gbdist.data.shard import Part
from gbdist.data.table import Table
from gbdist.training.agreement import pool_levels, shared_errors
from gbdist.training.group import Group
from gbdist.training.job import Job
from gbdist.training.params import Parameters


def find_schema(tables: Sequence[Table], group: Group) -> Schema:
    """The schema of all ranks' training rows, of which there must be some."""
    local = {(t.n_columns, t.names, tuple(t.categories)): None for t in tables}
    layouts: list[Any] = [
        (rank, *layout)
        for rank, layouts in enumerate(group.allgather_json(list(local)))
        for layout in layouts
    ]
    _, n_columns, names, _ = layouts[0]
    owners = {column: rank for rank, _, _, columns in layouts for column in columns}
    with shared_errors(group):
        for other in layouts[1:]:
            _require_same_columns(layouts[0], other)
        for table in tables:
            _require_same_types(table, owners)
    columns = sorted(owners)
    pieces = [[t.categories[j] for t in tables if j in t.categories] for j in columns]
    categories = dict(zip(columns, pool_levels(group, pieces), strict=True))
    return Schema(n_columns, None if names is None else tuple(names), categories)


def _require_same_columns(first: tuple[Any, ...], other: tuple[Any, ...]) -> None:
    (rank, count, names, _), (other_rank, other_count, other_names, _) = first, other
    if (count, names) == (other_count, other_names):
        return
    if count != other_count or None in (names, other_names):
        found = [
            f"{n} columns " + ("with no names" if each is None else f"named {abridge(each)}")
            for n, each in ((count, names), (other_count, other_names))
        ]
    else:
        index = next(j for j in range(count) if names[j] != other_names[j])
        found = [f"{each[index]!r} as column {index}" for each in (names, other_names)]
    raise ValueError(
        f"X has {found[0]} on rank {rank}, but {found[1]} on rank {other_rank}. "
        "Every shard needs the same columns in the same order."
    )


def _require_same_types(table: Table, owners: dict[int, int]) -> None:
    for index, rank in owners.items():
        if index not in table.categories and not table.is_missing(index):
            raise ValueError(
                f"{column_label(table.names, index)} holds numbers here, but categories on rank "
                f"{rank}. Give it one type in every shard, or name it in categorical_features."
            )


def conform(part: Part, schema: Schema) -> Part:
    check_columns(schema, "the model", part.X.names, part.X.n_columns)
    return replace(part, X=part.X.with_categories(schema.categories))


def constrain(parameters: Parameters, job: Job, schema: Schema) -> Parameters:
    """The parameters with the job's constraints, by column index."""
    groups = None
    if job.interaction_constraints is not None:
        place = (schema.names, schema.n_features, "interaction_constraints")
        groups = tuple(
            tuple(sorted({find_column(key, *place) for key in keys}))
            for keys in job.interaction_constraints
        )
    monotone = _monotone(job.monotone_constraints, schema)
    if monotone is not None and parameters.n_classes > 2:
        raise ValueError(
            f"monotone_constraints needs 2 classes, but y has {parameters.n_classes}: the "
            "probabilities of all classes cannot rise together."
        )
    return replace(parameters, monotone=monotone, interaction_groups=groups)


def _monotone(
    constraints: dict[str | int, int] | tuple[int, ...] | None, schema: Schema
) -> tuple[int, ...] | None:
    if constraints is None:
        return None
    if isinstance(constraints, dict):
        place = (schema.names, schema.n_features, "monotone_constraints")
        by_index = {find_column(key, *place): sign for key, sign in constraints.items()}
        constraints = tuple(by_index.get(index, 0) for index in range(schema.n_features))
    if len(constraints) != schema.n_features:
        raise ValueError(
            f"monotone_constraints has {len(constraints)} values, but X has {schema.n_features} "
            "columns. Give one for each, or a dict of the constrained columns."
        )
    for index in schema.categories:
        if constraints[index]:
            raise ValueError(
                f"{column_label(schema.names, index)} is categorical, so it has no order for "
                "monotone_constraints to follow."
            )
    return constraints if any(constraints) else None
