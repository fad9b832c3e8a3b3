"""Turns a source's frames into matrices, and checks that every pass gives the same rows."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gbdist._warnings import redirect_warnings
from gbdist.data.columns import CategoricalColumn, Column, as_numbers
from gbdist.data.frames import open_frame
from gbdist.data.schema import column_label
from gbdist.data.shard import naming
from gbdist.data.sources.readers import FrameReader, report_rows
from gbdist.data.sources.roles import ColumnRoles, column_names, select
from gbdist.data.spill import Spill

_SAME_ROWS = (
    "A source must give the same rows in the same order each time: seed any shuffle or sample, "
    "and sort the result of a join or a group_by."
)


class Checksum:
    """Of the rows so far, in order, however they are divided into batches.

    It sees values as float32, since a batch's type may depend on the division.
    """

    def __init__(self) -> None:
        self.n_rows = self.value = 0

    def add(self, *blocks: np.ndarray) -> None:
        words = np.zeros(len(blocks[0]), np.uint32)
        for block in blocks:
            with np.errstate(over="ignore"):
                bits = block.astype(np.float32, copy=False).view(np.uint32)
            factors = np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint32) * np.uint32(0x9E3779B1)
            words = words * np.uint32(3) + np.einsum("ij,j->i", bits, factors)
        self.value = zlib.crc32(words.data, self.value)
        self.n_rows += len(words)


def columns_of(frame: Any, names: Sequence[Any]) -> list[Column]:
    if not names:
        return []
    opened = open_frame(frame if column_names(frame) == names else select(frame, names))
    if opened is None:
        raise TypeError(f"A {type(frame).__name__} is no frame in memory.")
    return list(opened.columns(expect_categories=True))


def stand_in(column: Column) -> np.ndarray:
    """Numbers that change if the column does, for a checksum."""
    if isinstance(column, CategoricalColumn):
        hashes = (
            zlib.crc32(ascii(level).encode()) >> 8
            if isinstance(level, str) or abs(level) > 2**100
            else level
            for level in column.levels
        )
        return column.map_levels(hashes, np.float32)
    with redirect_warnings(lambda _: None):
        return as_numbers(column, "")


def stack(columns: dict[int, np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """A matrix with zeros in the other columns."""
    dtype = np.result_type(np.float32, *{column.dtype for column in columns.values()})
    block = (np.empty if len(columns) == shape[1] else np.zeros)(shape, dtype, "F")
    for index, column in columns.items():
        block[:, index] = column
    return block


@dataclass(eq=False)
class ScannedRows:
    """What the first pass learnt of a source, apart from the columns that it kept.

    It is a `BlockSource`, and makes the later passes.
    """

    reader: FrameReader
    roles: ColumnRoles  # With its features listed.
    names: tuple[str, ...] | None
    # If true, the rows' order is fixed, so a pass may leave columns out. If not, every pass reads
    # all columns, to show that the rows still belong to their labels.
    is_files: bool
    spill: Spill
    n_rows: int = 0
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float32))
    empty_columns: frozenset[int] = frozenset()
    origins: list[tuple[str, int]] = field(default_factory=list)
    digest: str = ""
    key: str = ""
    # For each set of columns that a pass has left out, its checksum by the rows read so far.
    checksums: dict[frozenset[int], dict[int, int]] = field(default_factory=dict)

    def blocks(self, unwanted: Collection[int]) -> Iterator[tuple[slice, np.ndarray]]:
        features, checksum = self.roles.features or (), Checksum()
        skipped = frozenset(unwanted if self.is_files else ())
        wanted = {j: column_label(self.names, j) for j in range(len(features)) if j not in skipped}
        names = [features[index] for index in wanted]
        targets = [] if self.is_files else self.roles.target_columns
        earlier = self.checksums.setdefault(skipped, {})
        with closing(self.reader.frames([*names, *targets])) as frames:
            for frame, origin in frames:
                rows = slice(checksum.n_rows, checksum.n_rows + len(frame))
                with naming(origin):
                    if not self.is_files:
                        self.roles.feature_columns(column_names(frame) or ())
                    numbers = {
                        j: stand_in(column) if j in unwanted else as_numbers(column, wanted[j])
                        for j, column in zip(wanted, columns_of(frame, names), strict=True)
                    }
                    block = stack(numbers, (len(frame), len(features)))
                    checksum.add(block, target_block(columns_of(frame, targets), len(frame)))
                    if rows.stop > self.n_rows:
                        raise ValueError(self._other_count("more"))
                    if earlier.setdefault(rows.stop, checksum.value) != checksum.value:
                        raise ValueError(
                            f"The source gave other rows when it was read again. {_SAME_ROWS}"
                        )
                yield rows, block
                report_rows(rows.stop, self.n_rows)
        if checksum.n_rows < self.n_rows:
            raise ValueError(self._other_count(f"{checksum.n_rows:,}"))

    def _other_count(self, count: str) -> str:
        if count == "0":
            return (
                f"The source gave {self.n_rows:,} rows, and none when it was read again from batch "
                "0, so its iterator can be used only once. Have the function make a fresh iterator "
                "at each call, as a generator function does."
            )
        return (
            f"The source gave {self.n_rows:,} rows, ending with {self.origins[-1][0]}, but other "
            f"rows when it was read again: {count}. {_SAME_ROWS}"
        )


def target_block(columns: Sequence[Column], n_rows: int) -> np.ndarray:
    return stack(dict(enumerate(map(stand_in, columns))), (n_rows, len(columns)))
