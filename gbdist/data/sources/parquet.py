"""Reads Parquet files in batches of a bounded size, and divides them among ranks."""

import hashlib
import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import LocalFileSystem

from gbdist.data.cache.checksums import key_of
from gbdist.data.shard import naming
from gbdist.data.sources.listing import ListedFile
from gbdist.data.sources.readers import NamedFrame, batch_rows, require_same_columns
from gbdist.data.sources.roles import index_columns

_FOOTER_THREADS = 16  # They mostly wait for an object store.
_BUFFER_BYTES = 1 << 16  # For each column. Unbuffered, Arrow reads a row group's whole column.
_LEAST_TEXT_BYTES = 32
_HASHED_BYTES = 1 << 12


@dataclass(frozen=True, eq=False)
class ParquetFile:
    """What a file's footer says."""

    listed: ListedFile
    stamp: tuple[int, int | None]  # Its size and modification time.
    digest: str  # Of its footer and its first bytes, so the same for a copy.
    schema: pa.Schema  # With the partition's columns.
    group_rows: tuple[int, ...]
    text_bytes: float  # About what a row's text columns take.

    @property
    def name(self) -> str:
        return repr(self.listed.path)

    @property
    def n_rows(self) -> int:
        return sum(self.group_rows)


@dataclass(frozen=True, eq=False)
class ParquetReader:
    """The rows `start` to `stop` of some files, which all have rows."""

    files: tuple[ParquetFile, ...]
    start: int
    stop: int

    @classmethod
    def open(cls, listed: Sequence[ListedFile]) -> Self:
        schemas: dict[bytes, pa.Schema] = {}
        with ThreadPoolExecutor(min(len(listed), _FOOTER_THREADS) or 1) as pool:
            files = tuple(pool.map(lambda each: _inspect(each, schemas), listed))
        # Writers leave any columns in a file that has no rows.
        files = tuple(file for file in files if file.n_rows)
        return cls(files, 0, sum(file.n_rows for file in files))

    @property
    def n_rows(self) -> int:
        return self.stop - self.start

    @property
    def digest(self) -> str:
        facts = [(file.digest, file.listed.partition) for file in self.files]
        return hashlib.sha256(repr([facts, self.start, self.stop]).encode()).hexdigest()[:16]

    def key(self) -> str:
        """It changes if a file is written to, moved or replaced."""
        files = [(f.listed.path, f.stamp, _local_stamp(f.listed)) for f in self.files]
        return key_of(self.digest, files)

    def layouts(self) -> list[ParquetFile]:
        """The first file with each schema."""
        return list({id(file.schema): file for file in reversed(self.files)}.values())[::-1]

    def data_columns(self) -> list[str]:
        """All columns but a pandas index. Every file must have the same ones."""
        first = self.files[0]
        for file in self.layouts():
            with naming(file.name):
                require_same_columns(_data_columns(file), first.name, _data_columns(first))
        return _data_columns(first)

    def number_types(self, columns: Sequence[str]) -> dict[str, np.dtype]:
        """Those columns that surely hold numbers, and floats that hold them.

        It is an error if a column's types are of different kinds.
        """
        found, layouts = {}, self.layouts()
        for name in columns:
            types = {file.schema.field(name).type for file in layouts} - {pa.null()}
            if len(kinds := set(map(_kind_of, types))) > 1:
                kinds = self._kinds_of_values(name)
                types = {each for each in types if _kind_of(each) in kinds}
            if kinds and kinds <= {"numbers", "dates", "durations", "times of day"}:
                is_narrow = all(t == pa.float32() or t.bit_width <= 16 for t in types)
                found[name] = np.dtype(np.float32 if is_narrow else np.float64)
        return found

    def _kinds_of_values(self, name: str) -> set[str]:
        """At most one. A file in which the column is all null may have any type for it."""
        kinds: dict[str, ParquetFile] = {}
        for file in self.files:
            kind = _kind_of(file.schema.field(name).type)
            if kind not in kinds and _has_values(file, name):
                kinds[kind] = file
        if len(kinds) > 1:
            (kind, first), (other_kind, other), *_ = kinds.items()
            raise ValueError(
                f"In {other.name}: The column {name!r} holds {other_kind} "
                f"({other.schema.field(name).type}), but {kind} ({first.schema.field(name).type}) "
                f"in {first.name}. Write it with one type, or leave it out of features."
            )
        return set(kinds)

    def share(self, rank: int, size: int) -> Self:
        """One of `size` contiguous shares: whole row groups, if there are enough of those."""
        cuts = self.start + self.n_rows * np.arange(size + 1) // size
        ends = np.cumsum([0, *(n_rows for file in self.files for n_rows in file.group_rows)])
        if len(ends) > size:
            cuts = ends[np.searchsorted((ends[:-1] + ends[1:]) / 2, cuts)]
        start, stop = cuts[rank : rank + 2].clip(self.start, self.stop).tolist()
        return replace(self, start=start, stop=stop)

    def frames(self, columns: Sequence[Any] | None) -> Generator[NamedFrame]:
        """Arrow's threads decode one batch ahead of the caller."""
        frames = self._frames(self.data_columns() if columns is None else columns)
        with closing(frames), ThreadPoolExecutor(1, "gbdist-reader") as pool:
            ahead = pool.submit(next, frames, None)
            while (frame := ahead.result()) is not None:
                ahead = pool.submit(next, frames, None)
                yield frame
        pa.default_memory_pool().release_unused()

    def _frames(self, columns: Sequence[str]) -> Generator[NamedFrame]:
        first = 0
        for file in self.files:
            start, stop = max(self.start - first, 0), min(self.stop - first, file.n_rows)
            first += file.n_rows
            if start < stop:
                origin = f"{file.name} (from row {start:,})" if start else file.name
                with _reading(file.listed):
                    for batch in _read(file, columns, start, stop):
                        yield NamedFrame(batch, origin)


def _inspect(listed: ListedFile, schemas: dict[bytes, pa.Schema]) -> ParquetFile:
    stamp, footer = _stamp(listed), pa.BufferOutputStream()
    with _reading(listed), listed.filesystem.open_input_file(listed.path) as source:
        opened = pq.ParquetFile(source)
        metadata, schema = opened.metadata, opened.schema_arrow
        metadata.write_metadata_file(footer)
        digest = hashlib.sha256(source.read_at(min(_HASHED_BYTES, source.size()), 0))
    digest.update(footer.getvalue())
    # pandas' own record differs from file to file, and only its index columns matter.
    index = sorted(index_columns(schema))
    schema = schema.with_metadata({"index": "\0".join(index)})
    for name, value in listed.partition.items():
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.scalar(value).type))
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    text_bytes = sum(
        max(groups[0].column(j).total_uncompressed_size / groups[0].num_rows, _LEAST_TEXT_BYTES)
        for j in range(metadata.num_columns if groups and groups[0].num_rows else 0)
        if metadata.schema.column(j).physical_type == "BYTE_ARRAY"
    )
    schema = schemas.setdefault(schema.serialize().to_pybytes(), schema)
    rows = tuple(group.num_rows for group in groups)
    return ParquetFile(listed, stamp, digest.hexdigest(), schema, rows, text_bytes)


def _data_columns(file: ParquetFile) -> list[str]:
    index = file.schema.metadata[b"index"].decode().split("\0")
    return [name for name in file.schema.names if not name or name not in index]


def _stamp(listed: ListedFile) -> tuple[int, int | None]:
    info = listed.filesystem.get_file_info(listed.path)
    return info.size, info.mtime_ns


def _local_stamp(listed: ListedFile) -> tuple[int, int] | None:
    """Tools that copy files can restore the modification time, but not the change time."""
    if not isinstance(listed.filesystem, LocalFileSystem):
        return None
    status = os.stat(listed.path)
    return status.st_ino, status.st_ctime_ns


def _read(file: ParquetFile, columns: Sequence[str], start: int, stop: int) -> Iterator[Any]:
    ends = np.cumsum([0, *file.group_rows])
    groups = np.flatnonzero((ends[1:] > start) & (ends[:-1] < stop)).tolist()
    types = [file.schema.field(name).type for name in columns]
    step = batch_rows(sum(4 if each == pa.float32() else 8 for each in types) + file.text_bytes)
    _require_unchanged(file)
    with file.listed.filesystem.open_input_file(file.listed.path) as source:
        opened = pq.ParquetFile(
            source,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            # Spark's timestamps. In nanoseconds, a date such as 9999-12-31 would wrap around.
            coerce_int96_timestamp_unit="us",
        )
        stored, row = set(opened.schema_arrow.names), int(ends[groups[0]])
        for batch in opened.iter_batches(step, groups, [c for c in columns if c in stored]):
            row, first = row + len(batch), row
            if row > start:
                for name in columns:
                    if name not in stored:
                        value = file.listed.partition[name]
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield batch[max(start - first, 0) : stop - first]
            if row >= stop:
                break
    _require_unchanged(file)
    if row < stop:
        raise OSError(f"its footer promises {file.n_rows:,} rows, but they end at {row:,}")


def _require_unchanged(file: ParquetFile) -> None:
    if _stamp(file.listed) != file.stamp:
        raise ValueError(
            f"The file {file.name} was changed or removed while it was being read. Try again when "
            "nothing writes to it."
        )


@contextmanager
def _reading(listed: ListedFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow gives a damaged page as an OSError with no number.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            error.add_note(f"Raised while reading {listed.path!r}.")
            raise
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise ValueError(
            f"Can't read {listed.path!r} as Parquet: {cause}. If it is truncated or damaged, "
            "write it again. To leave it out, pass a glob or a list. For another format, pass a "
            "pyarrow dataset or a polars LazyFrame."
        ) from error


def _kind_of(kind: pa.DataType) -> str:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "numbers"
    if types.is_timestamp(kind) or types.is_date(kind):
        return "dates"
    if types.is_temporal(kind):
        return "durations" if types.is_duration(kind) else "times of day"
    if types.is_nested(kind):
        return "nested values"
    return "booleans" if types.is_boolean(kind) else "text"


def _has_values(file: ParquetFile, name: str) -> bool:
    with _reading(file.listed):
        batches = _read(file, [name], 0, file.n_rows)
        return any(batch.column(0).null_count < len(batch) for batch in batches)
