"""Monotone and interaction constraints, from names to column indices."""

from dataclasses import dataclass

from gbdist.data.schema import Schema, column_label, find_column
from gbdist.training.params import TrainParams


@dataclass(frozen=True)
class Constraints:
    monotone: tuple[int, ...] | None  # For each feature; None if all would be 0.
    interaction_groups: tuple[tuple[int, ...], ...] | None


def find_constraints(params: TrainParams, schema: Schema, n_classes: int) -> Constraints:
    groups = None
    if params.interaction_constraints is not None:
        place = (schema.names, schema.n_features, "interaction_constraints")
        groups = tuple(
            tuple(sorted({find_column(key, *place) for key in keys}))
            for keys in params.interaction_constraints
        )
    monotone = _monotone(params.monotone_constraints, schema)
    if monotone is not None and n_classes > 2:
        raise ValueError(
            f"monotone_constraints needs 2 classes, but y has {n_classes}: the probabilities of "
            "all classes cannot rise together."
        )
    return Constraints(monotone, groups)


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
