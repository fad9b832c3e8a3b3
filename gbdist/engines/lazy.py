"""Tells Dask collections from other data, without importing Dask."""

from typing import Any


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None
