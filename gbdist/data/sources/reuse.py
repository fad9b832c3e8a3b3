"""What a `Dataset` keeps from one fit to the next. It goes when the `Dataset` does."""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from gbdist.data.cache.checksums import key_of
from gbdist.data.cache.folder import FolderCache
from gbdist.data.cache.memory import MemoryCache
from gbdist.data.cache.protocol import Cache
from gbdist.data.shard import Part
from gbdist.data.sources.dataset import Dataset, roles_of, source_kind
from gbdist.data.sources.streamed import StreamedPart
from gbdist.data.spill import local_folder
from gbdist.data.table import CategoricalFeatures

_caches: WeakKeyDictionary[Dataset, MemoryCache] = WeakKeyDictionary()
_first_passes: WeakKeyDictionary[Dataset, tuple[str, Part]] = WeakKeyDictionary()


def cache_of(data: Dataset) -> Cache:
    if data.cache_dir is None:
        return _caches.setdefault(data, MemoryCache())
    folder = Path(local_folder(data.cache_dir)).absolute()
    return FolderCache(folder, ascii([_name(data.source), roles_of(data)]))


def _name(source: Any) -> Any:
    """What tells a source from others, and stays the same when its rows change."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, list | tuple) and isinstance(source[0], str | os.PathLike):
        return os.fspath(source[0])
    return getattr(source, "__qualname__", type(source).__name__)


def first_pass(data: Dataset, part: StreamedPart, categorical: CategoricalFeatures) -> Part:
    """Read a source that is not Parquet files, and so has no stamp to show that it has changed.

    A function promises the same rows for as long as its `Dataset` lives. A lazy frame or a pyarrow
    dataset promises nothing, so each fit reads it once, and finds its bins by checksum.
    """
    if source_kind(data) != "function":
        return part.read(categorical)
    known = part.known_categorical
    keys = [key_of(categorical, part.fitted, each) for each in ((), known)]
    key, read = _first_passes.get(data, (None, None))
    if read is None or key not in keys or not read.X.categories.keys() >= set(known):
        read = part.read(categorical)
        _first_passes[data] = keys[-1], read
    return read
