"""Which levels are one value in several spellings, and which stand for a missing value."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_SAMPLE_SIZE = 64
# What people and spreadsheets write in a cell that has no value, as `fold` gives it.
_GAPS = {"", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "n.a", "nan", "null", "<na>"}
_GAPS |= {"\\n", "#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"}
_TRUE, _FALSE = {"true", "yes", "t", "y", "1"}, {"false", "no", "f", "n", "0"}
_MARKS = b" \t\n\r\f\v\x1c\x1d\x1e\x1f\"'.-_"  # The ASCII characters that `fold` may drop.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WORD_JOINER = re.compile(r"(?<=[^\W\d_]{2})[-_](?=[^\W\d_]{2})")
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0*)?")
_MIXED_CASE = re.compile(r"[a-z][A-Z]")


def fold(level: object, *, keep_case: bool = False) -> str:
    """One text for all spellings of a value: " New_York", "new york"; 7, "007", "7.0"."""
    text = str(level)
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if not text.isalnum():
        text = " ".join(text.split()).strip("\"' ").removesuffix(".")
        if "-" in text or "_" in text:
            text = _WORD_JOINER.sub(" ", text)
    if (text[:1] == "0" or text[-1:] == "0") and (number := _WHOLE_NUMBER.fullmatch(text)):
        return number[1]
    return text if keep_case else text.casefold()


def is_gap(level: object) -> bool:
    return isinstance(level, str) and fold(level) in _GAPS


def is_case_sensitive(levels: Sequence[object]) -> bool:
    """Whether the levels are codes that use both cases as letters, such as "aF" or base 62."""
    texts = [str(level) for level in sample(levels)]
    if len(levels) <= 26:
        return False
    is_code = [len(text) == 1 or bool(_MIXED_CASE.search(text)) for text in texts]
    return sum(is_code) > len(texts) / 8 and all(" " not in text.strip() for text in texts)


def spelling_groups(levels: Sequence[T]) -> list[list[T]]:
    """The levels that share their value with another, grouped by that value."""
    if len(levels) > _SAMPLE_SIZE and _are_plainly_distinct(levels):
        return []
    keep_case = is_case_sensitive(levels)
    keys = [fold(level, keep_case=keep_case) for level in levels]
    distinct = set(keys)
    has_words = any(len(key) > 1 for key in distinct)
    if distinct <= _TRUE | _FALSE and has_words:
        keys = [str(key in _TRUE) for key in keys]
    elif len(distinct) == len(keys):
        return []
    groups: dict[str, list[T]] = {}
    for key, level in zip(keys, levels, strict=True):
        groups.setdefault(key, []).append(level)
    return [group for key, group in groups.items() if key and len(group) > 1]


def _are_plainly_distinct(levels: Sequence[object]) -> bool:
    """Whether ASCII words differ even without case and marks. It is faster than folding each."""
    text = "\0".join(map(str, levels))
    if not text.isascii():
        return False
    bare = b"\0" + text.encode().lower().translate(None, _MARKS)
    # Numbers have more spellings than that.
    return not re.search(rb"\0\d+(?:\0|$)", bare) and len(set(bare.split(b"\0"))) > len(levels)


def sample(items: Sequence[T]) -> Sequence[T]:
    """Evenly spaced items, so that a check costs the same however many there are."""
    return items[:: -(-len(items) // _SAMPLE_SIZE) or 1]


def quote(levels: Iterable[object], limit: int = 3) -> str:
    """The first few cells for a message. Long ones are cut."""
    cells = [repr(level) for level, _ in zip(levels, range(limit), strict=False)]
    return ", ".join(cell if len(cell) <= 50 else f"{cell[:45]}...{cell[-1]}" for cell in cells)


def quote_spellings(levels: Sequence[object]) -> str:
    """As `quote`, but with escapes if the cells would otherwise look the same."""
    looks = {unicodedata.normalize("NFC", repr(level)) for level in levels}
    return quote(levels) if len(looks) == len(levels) else ", ".join(map(ascii, levels[:3]))
