"""Tells the data that lives on a cluster from other data, without importing an engine."""

import sys
from typing import Any

from gbdist.data.sources.dataset import source_kind


def is_lazy(value: Any) -> bool:
    """Whether it is a Dask collection, or a `Dataset` of a Spark or Ray frame."""
    if not hasattr(type(value), "__dask_graph__") or "dask" not in sys.modules:
        return source_kind(value) in ("spark", "ray")
    # Dask's own test spares a frame the building of its graph, which is work for each partition.
    return sys.modules["dask"].is_dask_collection(value)
