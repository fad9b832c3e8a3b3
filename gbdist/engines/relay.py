"""Brings the warnings of all ranks to the caller's thread, once each, where its filters apply."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_lock = threading.Lock()
_senders: dict[int, Callable[["Notice"], None]] = {}  # By thread.
# Hidden by Python unless asked for, and seldom about the fit.
_NOISE = (ImportWarning, ResourceWarning)


@dataclass(frozen=True)
class Notice:
    """A warning as text, so that reading it imports nothing."""

    message: str
    lineage: tuple[tuple[str, str], ...]  # Module and name of its class and of each base.
    filename: str
    lineno: int

    @property
    def category(self) -> type[Warning]:
        found = (getattr(sys.modules.get(module), name, None) for module, name in self.lineage)
        return next(kind for kind in found if isinstance(kind, type) and issubclass(kind, Warning))


class Repeater:
    """Issues each warning once for a fit, however many ranks and attempts give it."""

    def __init__(self) -> None:
        self._seen: set[Notice] = set()

    def __call__(self, notice: Notice) -> None:
        if notice not in self._seen:
            self._seen.add(notice)
            warnings.warn_explicit(notice.message, notice.category, notice.filename, notice.lineno)


@contextmanager
def relaying_warnings(send: Callable[[Notice], None]) -> Iterator[None]:
    """Give this thread's warnings to `send`, and leave other threads' alone.

    `warnings.catch_warnings` would take those of every thread, and two that overlap would restore
    each other's state.
    """
    with _lock:
        if not isinstance(warnings.showwarning, _Hook):
            warnings.showwarning = _Hook(warnings.showwarning)
        warnings.simplefilter("always", _Relayed)
        _senders[threading.get_ident()] = send
    try:
        yield
    finally:
        with _lock:
            del _senders[threading.get_ident()]
            if not _senders:
                _uninstall()


def _uninstall() -> None:
    if isinstance(warnings.showwarning, _Hook):
        warnings.showwarning = warnings.showwarning.previous
    filters: Any = warnings.filters
    filters[:] = [entry for entry in filters if entry[2] is not _Relayed]


class _OnRelayingThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return threading.get_ident() in _senders and not issubclass(category, _NOISE)


class _Relayed(Warning, metaclass=_OnRelayingThread):
    """As a filter's category, matches what is issued on a relaying thread."""


class _Hook:
    def __init__(self, previous: Callable[..., None]) -> None:
        self.previous = previous

    def __call__(
        self,
        message: Any,
        category: Any,
        filename: Any,
        lineno: Any,
        file: Any = None,
        line: Any = None,
    ) -> None:
        if issubclass(category, _Relayed):
            lineage = tuple((kind.__module__, kind.__name__) for kind in category.__mro__)
            _senders[threading.get_ident()](Notice(str(message), lineage, filename, lineno))
        else:
            self.previous(message, category, filename, lineno, file, line)
