"""Which files a path, folder, glob or list stands for, and their Hive partition values."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from gbdist.data.cache.folder import DRAFT_SUFFIX, ENTRY_SUFFIX

_WILDCARD = re.compile(r"[*?[]")
_URI = re.compile(r"[a-zA-Z][\w+.-]*://")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# What a cache_dir holds, and Hadoop's stand-in for a folder in an object store.
_NO_DATA = (DRAFT_SUFFIX, ENTRY_SUFFIX, "_$folder$")
# The folders that mark a table whose log says which of its files count, and what to pass for it.
_TABLE_LOGS = {
    "_delta_log": ("Delta", "polars.scan_delta(path)"),
    ".hoodie": ("Hudi", "the Spark frame that reads it"),
}


class ListedFile(NamedTuple):
    filesystem: Any
    path: str
    partition: dict[str, Any]  # The columns that its folders give, and their values.


def list_files(source: Any) -> list[ListedFile]:
    """A list keeps its order. The files of a folder or glob are sorted by path."""
    is_list = isinstance(source, list | tuple)
    files = []
    for entry in map(os.fspath, source if is_list else [source]):
        filesystem, pattern = _resolve(entry)
        base, paths = _expand(filesystem, pattern)
        if not paths:
            raise FileNotFoundError(
                f"Found no Parquet file at {entry!r}. Check the path. Names that start with '.' "
                "or '_' are passed over."
            )
        # As in pyarrow, only the folders below the one that was named are partitions.
        start = 0 if is_list and base == paths[0] else len(base)
        files += [ListedFile(filesystem, path, _partition_of(path[start:])) for path in paths]
    _parse_integers([file.partition for file in files])
    return files


def _resolve(entry: str) -> tuple[Any, str]:
    if not _URI.match(entry):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(entry))
    filesystem, path = fs.FileSystem.from_uri(entry)
    return filesystem, path.rstrip("/")


def _expand(filesystem: Any, pattern: str) -> tuple[str, list[str]]:
    """The file or folder that was named, which for a glob is its fixed start, and the files."""
    kind, steps = filesystem.get_file_info(pattern).type, pattern.split("/")
    if kind == fs.FileType.File:
        return pattern, [pattern]
    wild = [place for place, step in enumerate(steps) if _WILDCARD.search(step)]
    n_fixed = wild[0] if wild and kind != fs.FileType.Directory else len(steps)
    base, paths, logs = "/".join(steps[:n_fixed]), [], []
    for info in _walk(filesystem, base or "/", steps[n_fixed:]):
        below = info.path[len(base) :].strip("/").split("/")
        if info.base_name in _TABLE_LOGS:
            logs.append(info.path.rpartition("/"))
        elif info.is_file and _matches(below, steps[n_fixed:]) and not any(map(_is_hidden, below)):
            paths.append(info.path)
    for table, _, log in logs:
        if any(path.startswith(f"{table}/") for path in paths):
            name, remedy = _TABLE_LOGS[log]
            raise ValueError(
                f"{table!r} holds a {name} table, whose files include deleted rows. Pass {remedy} "
                "as the source."
            )
    return base, sorted(paths)


def _walk(filesystem: Any, folder: str, pattern: Sequence[str]) -> Iterator[Any]:
    """All entries of the folders in which something could match."""
    at_any_depth = not pattern or pattern[0] == "**"
    for info in filesystem.get_file_info(fs.FileSelector(folder, True, recursive=at_any_depth)):
        yield info
        is_folder = info.type == fs.FileType.Directory
        if is_folder and not at_any_depth and fnmatchcase(info.base_name, pattern[0]):
            yield from _walk(filesystem, info.path, pattern[1:])


def _matches(steps: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path matches, or lies in a folder that does."""
    if not pattern or not steps:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(steps[skip:], pattern[1:]) for skip in range(len(steps)))
    return fnmatchcase(steps[0], pattern[0]) and _matches(steps[1:], pattern[1:])


def _is_hidden(name: str) -> bool:
    is_marker = name.startswith("_") and "=" not in name
    return is_marker or name.startswith(".") or name.endswith(_NO_DATA)


def _partition_of(path: str) -> dict[str, Any]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _parse_integers(partitions: list[dict[str, Any]]) -> None:
    """A column whose values are all whole numbers holds numbers, as in Arrow, polars and Spark."""
    for key in {key for partition in partitions for key in partition}:
        given = [partition for partition in partitions if partition.get(key) is not None]
        if all(_INTEGER.fullmatch(partition[key]) for partition in given):
            for partition in given:
                partition[key] = int(partition[key])


def files_of_dataset(dataset: Any) -> list[ListedFile] | None:
    """The files of a pyarrow dataset; None unless it just reads whole Parquet files as they are."""
    import pyarrow.dataset as ds

    if not isinstance(dataset, ds.FileSystemDataset) or dataset.filesystem is None:
        return None
    plain = ds.ParquetFileFormat()
    if not isinstance(dataset.format, ds.ParquetFileFormat) or not dataset.format.equals(plain):
        return None
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # It has a filter.
        return None
    files = []
    for fragment in fragments:
        values = ds.get_partition_keys(fragment.partition_expression)
        keys = dataset.partitioning.schema.names if values and dataset.partitioning else values
        files.append(
            ListedFile(dataset.filesystem, fragment.path, {k: values.get(k) for k in keys})
        )
    if not files:
        return files
    first = fragments[0]
    stored = first.physical_schema
    is_as_stored = list(dataset.schema)[: len(stored)] == list(stored) and all(
        field.name in files[0].partition and not hasattr(field.type, "index_type")
        for field in list(dataset.schema)[len(stored) :]
    )
    is_whole = all(each.num_row_groups == each.metadata.num_row_groups for each in fragments)
    return files if is_as_stored and is_whole else None
