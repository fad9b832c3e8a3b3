"""Tells Dask collections from other data, without importing Dask."""

import sys
from typing import Any


def is_lazy(value: Any) -> bool:
    if not hasattr(type(value), "__dask_graph__") or "dask" not in sys.modules:
        return False
    # Dask's own test spares a frame the building of its graph, which is work for each partition.
    return sys.modules["dask"].is_dask_collection(value)
