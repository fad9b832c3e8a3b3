"""Lazy prediction, partition by partition."""

import math
import pickle
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gbdist.engines.dask.partitions import in_whole_rows
from gbdist.engines.lazy import is_lazy


def map_rows(function: Callable[..., Any], X: Any, *more: Any) -> da.Array:
    X = in_whole_rows(X)
    collections = [X, *(_cut_like(X, other) for other in more)]
    # One trial row gives the result's shape and type, and refuses wrong columns at once.
    with warnings.catch_warnings(action="ignore"):
        empty = np.asarray(function(*(_sample_row(each) for each in collections)))[:0]

    blocks = [_blocks(each) for each in collections]
    count = len(blocks[0])
    if any(len(each) != count for each in blocks):
        raise ValueError("X and base_margin must have the same partitions. Repartition one.")
    # The model is a key of its own, so each worker fetches it once for all of its partitions.
    name = f"gbdist-predict-{uuid.uuid4().hex}"
    model = dask.delayed(pickle.loads)(cloudpickle.dumps((function, empty)))
    trailing = (0,) * (empty.ndim - 1)
    layer: dict[Any, Any] = {
        (name, index, *trailing): (_apply, model.key, *(each[index].key for each in blocks))
        for index in range(count)
    }
    inputs = [model, *(each[0] for each in blocks)]
    rows = X.chunks[0] if isinstance(X, da.Array) else (math.nan,) * count
    chunks = (rows, *((length,) for length in empty.shape[1:]))
    return da.Array(HighLevelGraph.from_collections(name, layer, inputs), name, chunks, meta=empty)


def _apply(model: tuple[Callable[..., Any], np.ndarray], X: Any, *more: Any) -> np.ndarray:
    function, empty = model
    return function(X, *more) if X.shape[0] else empty


def _blocks(collection: Any) -> list[Any]:
    delayed = collection.to_delayed()
    return delayed if isinstance(delayed, list) else delayed.ravel().tolist()


def _cut_like(X: Any, other: Any) -> Any:
    other = in_whole_rows(other if is_lazy(other) else da.from_array(np.asarray(other)))
    arrays = isinstance(X, da.Array) and isinstance(other, da.Array)
    if arrays and not math.isnan(X.shape[0] + other.shape[0]):
        if len(X) != len(other):
            raise ValueError(f"X has {len(X)} rows, but base_margin has {len(other)}.")
        return other.rechunk({0: X.chunks[0]})
    return other


def _sample_row(collection: Any) -> Any:
    if isinstance(collection, da.Array):
        return np.zeros((1, *collection.shape[1:]), collection.dtype)
    return collection._meta_nonempty.iloc[:1]
