"""Categories that training never saw, in numbers that new rows would not explain.

Such values count as missing. That is right for a new customer or a rare colour, and ruinous if the
whole column is now spelled or coded differently.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gbdist._warnings import DataWarning, warn
from gbdist.data.checks.spelling import (
    fold,
    is_case_sensitive,
    is_gap,
    quote,
    quote_spellings,
    sample,
)
from gbdist.data.columns import CategoricalColumn
from gbdist.data.schema import Level, Schema, abridge, column_label, sort_levels

# Fewer rows than this may all have new levels by chance.
_FEWEST_ROWS = 10
# A column is taken to have shown all its levels if they are so few, and had so many rows each.
_MOST_LEVELS = 100
_FEWEST_ROWS_EACH = 5
# The share of a batch from which other spellings of known levels are reported.
SUSPICIOUS_SHARE = 0.1
_MOST_DESCRIBED = 5  # Columns in one warning.


def count_levels(columns: Iterable[CategoricalColumn]) -> Counter[Level]:
    """The number of rows of each level that occurs."""
    counts: Counter[Level] = Counter()
    for column in columns:
        rows = np.bincount(column.codes[column.codes >= 0], minlength=len(column.levels))
        for code in np.flatnonzero(rows).tolist():
            counts[column.levels[code]] += int(rows[code])
    return counts


def count_unseen(column: CategoricalColumn, known: Mapping[Level, int]) -> int:
    """The number of rows whose level is not among those known."""
    if all(map(known.__contains__, column.levels)):
        return 0
    is_unseen = np.array([level not in known for level in column.levels] + [False])
    return int(np.count_nonzero(is_unseen[column.codes]))


def diagnose_unseen(counts: Mapping[Level, int], schema: Schema, index: int) -> str | None:
    """The rest of a sentence about a column with these rows of each level, or None."""
    known, codes = schema.categories[index], schema.codes[index]
    unseen = sort_levels(
        level for level in counts if level not in codes and level not in schema.missing_values
    )
    if not known or not unseen:
        return None
    n_rows, n_unseen = sum(counts.values()), sum(map(counts.__getitem__, unseen))
    cells = [level for level in sample(unseen) if not is_gap(level)]
    # The rows of those unseen levels that were not sampled are estimated from those that were.
    scale = n_unseen / sum(map(counts.__getitem__, sample(unseen))) / n_rows

    def share(levels: Iterable[Level]) -> float:
        return scale * sum(map(counts.__getitem__, levels))

    if share(cells) < SUSPICIOUS_SHARE:
        return None
    trained = f"was trained on values such as {quote(known)}"
    effect = f"so {n_unseen:,} of its {n_rows:,} values count as missing"
    if _is_other_type(counts, known):
        return (
            f"holds values such as {quote(cells)}, but {trained}, so all count as missing. Pass "
            "the categories as they were in training: not their codes, nor numbers for text or "
            "text for numbers."
        )
    repeats = schema.n_rows is None or schema.n_rows >= _FEWEST_ROWS_EACH * len(known)
    is_complete = repeats and len(known) <= _MOST_LEVELS
    if repeats and n_rows >= _FEWEST_ROWS and _are_positions(list(counts), known):
        return (
            f"holds numbers from {min(counts)} to {max(counts)}, which look like category codes, "
            f"but {trained}, {effect}. Pass the values, not their codes."
        )
    if spellings := _known_spellings(schema, index, n_rows):
        respelled = [level for level in cells if fold(level) in spellings]
        least = SUSPICIOUS_SHARE if is_complete else 0.5
        if share(respelled) >= least and (n_rows >= _FEWEST_ROWS or not is_case_sensitive(known)):
            pairs = (quote_spellings([cell, spellings[fold(cell)]]) for cell in respelled[:3])
            return (
                f"is not spelled as in training, {effect}. Here and in training it has: "
                f"{'; '.join(pairs)}. Clean the text in the same way for both."
            )
    if is_complete and n_rows >= _FEWEST_ROWS and share(cells) > 0.5:
        return (
            f"holds mostly values that training never saw, such as {quote(cells)}, {effect}. It "
            f"{trained}. Pass the categories as they were in training, or fit on rows that have "
            "the new ones."
        )
    return None


def _is_other_type(levels: Iterable[Level], known: Sequence[Level]) -> bool:
    """Whether one side has only text and the other only numbers."""
    types = {isinstance(level, str) for level in levels}
    return not any(isinstance(level, str) in types for level in known)


def _known_spellings(schema: Schema, index: int, n_rows: int) -> dict[str, Level]:
    """Empty if folding all known levels would cost far more than the batch does."""
    return schema.spellings(index) if len(schema.codes[index]) <= _MOST_LEVELS * n_rows else {}


def _are_positions(levels: Sequence[Level], known: Sequence[Level]) -> bool:
    """Whether the levels are positions in `known`, as pandas' ``cat.codes`` are, with -1 for NaN.

    New identifiers can be small numbers too, so either every position must occur, or all known
    levels must be far larger.
    """
    if not all(type(level) is int and -1 <= level < len(known) for level in levels):
        return False
    are_all = len(set(levels) - {-1}) == len(known) > 1
    return are_all or all(isinstance(level, str) or level >= 2 * len(known) for level in known)


def check_unseen(categories: Mapping[int, CategoricalColumn], schema: Schema) -> None:
    """Warn if a batch to predict has categories that were probably meant as known ones."""
    findings = {}
    for index, column in categories.items():
        if _may_be_misread(column, schema, index):
            findings[index] = diagnose_unseen(count_levels([column]), schema, index)
    if findings:
        warn_of_columns(findings, schema)


def _may_be_misread(column: CategoricalColumn, schema: Schema, index: int) -> bool:
    """A quick test, which spares a few rows with a new level the whole diagnosis."""
    codes = schema.codes[index]
    if len(column) >= _FEWEST_ROWS:
        return count_unseen(column, codes) > 0
    if not (unseen := [level for level in column.levels if level not in codes]):
        return False
    spellings = _known_spellings(schema, index, len(column))
    return any(
        fold(level) in spellings or _is_other_type([level], schema.categories[index])
        for level in unseen
    )


def warn_of_columns(findings: Mapping[int, str | None], schema: Schema, prefix: str = "") -> None:
    """One warning for all columns about which something was found."""
    columns = [index for index, finding in findings.items() if finding]
    lines = [f"{column_label(schema.names, j)} {findings[j]}" for j in columns[:_MOST_DESCRIBED]]
    if others := columns[_MOST_DESCRIBED:]:
        names = others if schema.names is None else [schema.names[index] for index in others]
        lines.append(f"Check these columns too: {abridge(names, 30)}.")
    if lines:
        warn(prefix + "\n".join(lines), DataWarning)
