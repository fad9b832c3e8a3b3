"""What a cache offers.

A *slot* names a result, such as one rank's bins, and holds one entry. A *key* sums up all that the
result depends on. An entry with a new key replaces the old one, so a cache does not grow as the
data or the parameters change.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Entry(NamedTuple):
    metadata: Any  # What JSON can hold.
    arrays: Mapping[str, np.ndarray]  # Nobody may write to them.


class Draft(Protocol):
    """An entry that is being made. Unless it is committed, its slot stays as it was."""

    def zeros(self, name: str, n_bytes: int) -> NDArray[np.uint8]:
        """An array of the entry, to be filled in place."""

    def commit(self, metadata: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """Add these arrays too, and publish the entry."""


class Cache(Protocol):
    def get(self, slot: str, key: str) -> Entry | None:
        """None unless the slot holds a sound entry with this key."""

    def draft(self, slot: str, key: str) -> AbstractContextManager[Draft]: ...


def put(cache: Cache, slot: str, key: str, entry: Entry) -> None:
    with cache.draft(slot, key) as draft:
        draft.commit(*entry)
