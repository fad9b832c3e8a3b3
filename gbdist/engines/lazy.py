"""Tells Dask collections from other data, without importing Dask."""

from collections.abc import Callable
from typing import Any


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def map_rows(function: Callable[..., Any], X: Any, *more: Any) -> Any:
    """The Dask array of `function` on each partition of X, and on the same rows of `more`."""
    from gbdist.engines.dask import predict

    return predict.map_rows(function, X, *more)
