"""From `Dataset`s to the parts that a fit or a prediction reads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gbdist.data.schema import Schema
from gbdist.data.shard import Part, Shard, naming
from gbdist.data.sources.dataset import Dataset, part_of, roles_of, source_kind
from gbdist.data.sources.kinds import refuse_source
from gbdist.data.sources.readers import FunctionReader, batch_rows, query_batches
from gbdist.data.sources.reuse import cache_of, first_pass
from gbdist.data.sources.roles import ColumnRoles, column_names, data_columns
from gbdist.data.sources.streamed import StreamedPart
from gbdist.data.table import CategoricalFeatures, Table

if TYPE_CHECKING:
    from gbdist.data.sources.listing import ListedFile

STREAMED = ("files", "query", "function")


def open_shard(
    given: Shard, categorical: CategoricalFeatures, known: Schema | None = None
) -> Shard:
    """A part for each `Dataset`, but for one of a Spark or Ray frame, which its engine takes.

    Of files only the footers are read, so each rank can read its own share. Any other streamed
    source has its first pass here, since only that tells how to divide it. `known` is the schema of
    a model to be continued.
    """

    def open_rows(rows: Any, fitted: Sequence[str] | None = None) -> Any:
        if source_kind(rows) == "memory":
            return replace(part_of(rows, fitted), cache=cache_of(rows))
        if isinstance(rows, Part):
            refuse_source(rows.X)
        if source_kind(rows) not in STREAMED:
            return rows
        part = replace(open_source(rows, fitted), cache=cache_of(rows))
        part = replace(part, known_categorical=tuple(known.categories) if known else ())
        return part if part.files else first_pass(rows, part, categorical)

    train = open_rows(*given.train)
    X = getattr(train, "X", None)
    names = X.names if isinstance(X, Table) else column_names(X)
    if source_kind(train) == "spark":
        names = roles_of(train).feature_columns(list(train.source.columns))
    evals = Shard((), given.evals).map(lambda rows: open_rows(rows, names)).evals
    return Shard((train,), evals)


def read_unless_files(shard: Shard, categorical: CategoricalFeatures) -> Shard:
    return shard.map(lambda part: part.read(categorical) if isinstance(part, Part) else part)


def open_source(data: Dataset, fitted: Sequence[str] | None = None) -> StreamedPart:
    """The unread rows of a streamed source. `fitted` has a fit's feature names."""
    source, roles, kind = data.source, roles_of(data), source_kind(data)
    if kind == "files" and (listed := _parquet_files(source)) is not None:
        return _open_parquet(listed, roles, data, fitted)
    if kind != "function":
        columns = source.collect_schema().names() if kind == "query" else source.schema.names
        roles = roles.preferring(fitted, columns)
        candidates = None if kind == "query" else data_columns(source.schema.empty_table())
        roles = roles.listing(columns, candidates)
        wanted: list[Any] = list(dict.fromkeys([*(roles.features or ()), *roles.target_columns]))
        source = partial(query_batches if kind == "query" else _scan, source, wanted)
    names = None if fitted is None else tuple(fitted)
    return StreamedPart(FunctionReader(source), roles, None, data.cache_dir, names)


def _scan(dataset: Any, columns: list[str]) -> Iterator[Any]:
    rows = batch_rows(8 * len(columns))
    return dataset.to_batches(columns, batch_size=rows, batch_readahead=2, fragment_readahead=1)


def _parquet_files(source: Any) -> "list[ListedFile] | None":
    """None for a pyarrow dataset that is more than its Parquet files, and must read itself."""
    if find_spec("pyarrow") is None:
        raise ImportError("Reading Parquet needs pyarrow. Run: pip install 'gbdist[parquet]'")
    from gbdist.data.sources.listing import files_of_dataset, list_files

    return files_of_dataset(source) if hasattr(source, "to_batches") else list_files(source)


def _open_parquet(
    listed: "list[ListedFile]", roles: ColumnRoles, data: Dataset, fitted: Sequence[str] | None
) -> StreamedPart:
    from gbdist.data.sources.parquet import ParquetReader

    reader = ParquetReader.open(listed)
    if not reader.files:
        if data.per_rank:
            return StreamedPart.of(tuple, roles)
        where = f", such as {listed[0].path!r}," if listed else ""
        raise ValueError(f"The source's {len(listed):,} Parquet file(s){where} have no rows.")
    first = reader.files[0]
    for file in reader.layouts():
        with naming(file.name):
            roles = roles.preferring(fitted if file is first else None, file.schema.names)
            roles.feature_columns(file.schema.names)
    default = reader.data_columns() if roles.features is None else None
    with naming(first.name):
        roles = roles.listing(first.schema.names, default)
    types = reader.number_types([*map(str, roles.features or ()), *roles.target_columns])
    return StreamedPart(reader, roles, None, data.cache_dir, number_types=types)
