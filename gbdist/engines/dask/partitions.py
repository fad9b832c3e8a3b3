"""Which rows of which partitions each worker trains on.

A partition of X stays where it is. Labels, weights and the like are small, may be partitioned
otherwise, and come to it.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, futures_of

from gbdist.data.shard import ARGUMENT_NAMES, Part
from gbdist.engines.lazy import is_lazy
from gbdist.engines.remote.shares import choose_owners

Key = Any
# For the training set and then each eval set, the keys of each field's partitions, in order.
Layout = list[dict[str, list[Key]]]


@dataclass(frozen=True)
class Piece:
    """Consecutive rows that lie within one partition of every field."""

    dataset: int  # 0 for the training set.
    position: int
    n_rows: int
    sources: dict[str, tuple[Key, int]]  # For each field, the partition and the first row in it.


def fields_of(part: Part) -> dict[str, Any]:
    fields = {
        field: value for field in ARGUMENT_NAMES if (value := getattr(part, field)) is not None
    }
    for field, value in fields.items():
        if np.isscalar(value) or getattr(value, "shape", None) == ():
            name = ARGUMENT_NAMES[field]
            raise ValueError(f"On Dask, {name} needs a value for each row; got {value!r}.")
    return fields


def compute(client: Client, datasets: list[dict[str, Any]]) -> tuple[Layout, dict[Key, Any]]:
    """Start computing every field, and return the keys and the futures of their partitions.

    Collections of a kind go together, so that X and y share the work that they have in common. Two
    runs of one shuffle need not even give the same order.
    """
    kinds: dict[tuple[bool, bool], dict[int, Any]] = {}
    for value in (value for dataset in datasets for value in dataset.values()):
        kind = is_lazy(value), isinstance(value, da.Array)
        kinds.setdefault(kind, {})[id(value)] = _as_collection(value)
    keys, futures = {}, {}
    for collections in kinds.values():
        persisted = client.persist(list(collections.values()))
        for identity, collection in zip(collections, persisted, strict=True):
            own = {future.key: future for future in futures_of(collection)}
            keys[identity] = sorted(own)  # A key is a name and the partition's index.
            futures.update(own)
    return [{field: keys[id(value)] for field, value in each.items()} for each in datasets], futures


def _as_collection(value: Any) -> Any:
    if is_lazy(value):
        return in_whole_rows(value)
    # In the graph and not scattered, so that Dask can load it again if a worker dies.
    return dask.delayed(value if hasattr(value, "shape") else np.asarray(value), traverse=False)


def in_whole_rows(collection: Any) -> Any:
    """The collection with no chunk boundary between columns."""
    if isinstance(collection, da.Array) and any(len(axis) > 1 for axis in collection.chunks[1:]):
        return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection


def cut_pieces(layout: Layout, lengths: Mapping[Key, int]) -> list[Piece]:
    pieces = []
    for dataset, fields in enumerate(layout):
        bounds = {f: [0, *accumulate(lengths[key] for key in keys)] for f, keys in fields.items()}
        for field, ends in bounds.items():
            if ends[-1] != bounds["X"][-1]:
                where = f"In eval_set[{dataset - 1}]: " if dataset else ""
                n_rows, name = bounds["X"][-1], ARGUMENT_NAMES[field]
                raise ValueError(f"{where}X has {n_rows} rows, but {name} has {ends[-1]}.")
        for start, stop in pairwise(sorted(set().union(*bounds.values()))):
            places = {field: bisect_right(ends, start) - 1 for field, ends in bounds.items()}
            sources = {f: (fields[f][at], start - bounds[f][at]) for f, at in places.items()}
            pieces.append(Piece(dataset, start, stop - start, sources))
    return pieces


def assign(
    pieces: Sequence[Piece], holders: Mapping[Key, Sequence[str]], limit: int | None
) -> dict[str, list[Piece]]:
    """The pieces of each worker that gets any, in rank order. Only `limit` makes X move."""
    held: Counter[str] = Counter()
    sizes: Counter[Key] = Counter()
    for piece in pieces:
        key = piece.sources["X"][0]
        sizes[key] += piece.n_rows
        held.update(dict.fromkeys(holders[key], piece.n_rows))
    owners = choose_owners(sizes, holders, [worker for worker, _ in held.most_common(limit)])
    shares: dict[str, list[Piece]] = {}
    for piece in pieces:
        shares.setdefault(owners[piece.sources["X"][0]], []).append(piece)
    return shares


def keys_of(pieces: Sequence[Piece]) -> list[Key]:
    return list({key: None for piece in pieces for key, _ in piece.sources.values()})


def make_parts(
    pieces: Sequence[Piece], n_datasets: int, partitions: Mapping[Key, Any]
) -> list[list[Part]]:
    """The parts of the training set, and of each eval set."""
    datasets: list[list[Part]] = [[] for _ in range(n_datasets)]
    for piece in pieces:
        fields: dict[str, Any] = {"y": None} | {
            field: _rows(partitions[key], start, piece.n_rows)
            for field, (key, start) in piece.sources.items()
        }
        datasets[piece.dataset].append(
            Part(**fields, position=piece.position, first_row=piece.position)
        )
    return datasets


def _rows(partition: Any, start: int, count: int) -> Any:
    if count == partition.shape[0]:
        return partition
    return getattr(partition, "iloc", partition)[start : start + count]
