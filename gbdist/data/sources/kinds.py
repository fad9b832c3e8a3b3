"""Tells the kinds of source apart, without importing their libraries."""

import os
import sys
from typing import Any, Literal

SourceKind = Literal["memory", "files", "query", "function", "spark", "ray"]

_TYPES: tuple[tuple[str, str, SourceKind], ...] = (
    ("pyarrow.dataset", "Dataset", "files"),
    ("polars", "LazyFrame", "query"),
    ("pyspark.sql", "DataFrame", "spark"),
    ("ray.data", "Dataset", "ray"),
)


def kind_of(source: Any) -> SourceKind:
    """A Dask collection counts as in memory, since it is taken apart as a frame is."""
    if _is_path(source) or (isinstance(source, list | tuple) and source and _is_path(source[0])):
        return "files"
    for module, name, kind in _TYPES:
        if isinstance(source, getattr(sys.modules.get(module), name, ())):
            return kind
    return "function" if callable(source) else "memory"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
