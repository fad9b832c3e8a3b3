"""From the `Dataset`s of a fit to its parts."""

from typing import Any

from gbdist.data.shard import Part, Shard
from gbdist.data.sources.dataset import part_of, source_kind
from gbdist.data.sources.roles import column_names


def open_shard(given: Shard) -> Shard:
    """A `Dataset` of a Spark or Ray frame stays as it is, for its engine."""
    (train,) = given.train
    train = part_of(train) if source_kind(train) == "memory" else train
    names = column_names(train.X) if isinstance(train, Part) else None

    def open_part(rows: Any) -> Any:
        return part_of(rows, names) if source_kind(rows) == "memory" else rows

    return Shard((train,), given.evals).map(open_part)
