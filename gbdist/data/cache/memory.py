"""The cache of a `Dataset` that has no `cache_dir`. It lasts as long as the `Dataset`."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbdist.data.cache.protocol import Draft, Entry


class MemoryCache:
    def __init__(self) -> None:
        self._slots: dict[str, tuple[str, Entry]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # Another process starts with an empty one.

    def get(self, slot: str, key: str) -> Entry | None:
        stored, entry = self._slots.get(slot, (None, None))
        return entry if stored == key else None

    @contextmanager
    def draft(self, slot: str, key: str) -> Iterator[Draft]:
        self._slots.pop(slot, None)  # Two sets of bins might not fit.
        draft = _MemoryDraft()
        yield draft
        if draft.entry is not None:
            self._slots[slot] = key, draft.entry


class _MemoryDraft:
    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self.entry: Entry | None = None

    def zeros(self, name: str, n_bytes: int) -> NDArray[np.uint8]:
        try:
            memory = mmap.mmap(-1, max(n_bytes, 1), mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"Can't allocate {n_bytes:,} bytes: {error.strerror}.") from None
        with suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._arrays[name] = array = np.frombuffer(memory, np.uint8, n_bytes)
        return array

    def commit(self, metadata: Any, arrays: Mapping[str, np.ndarray]) -> None:
        self.entry = Entry(metadata, {**self._arrays, **arrays})
