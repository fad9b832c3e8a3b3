"""The errors of groups and stores, and their form on the wire."""

import json
from collections.abc import Iterable
from typing import Any, Self

from gbdist._resources import with_remedy

# An error must fit in one control message. These limit its text, as JSON, and its list of ranks.
_MAX_MESSAGE = 8000
_MAX_RANKS = 512


class DistributedError(RuntimeError):
    """A process group or a store failed.

    Parameters
    ----------
    message : str
        What happened.
    ranks : iterable of int, optional
        The ranks at fault.

    Attributes
    ----------
    ranks : tuple of int
        The ranks at fault, which need not include the one that raises. Empty if unknown.
    """

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)

    def _copy(self) -> Self:
        """Return an equal error to raise, so that threads do not share one traceback."""
        error = type(self)(str(self), self.ranks)
        error.__cause__ = self.__cause__
        return error


class DistributedTimeoutError(DistributedError):
    """A wait on other ranks or on a store passed its deadline."""


class StoreError(DistributedError):
    """The store cannot be used; possibly only a symptom of the death of its host."""


class StoreLost(StoreError):
    """The store's server was there, and has gone."""


class Recoverable(Exception):
    """Carries an error that an operation raises to its caller without failing the group."""

    def __init__(self, error: DistributedError) -> None:
        self.error = error


def encode_error(error: DistributedError) -> dict[str, Any]:
    message = str(error)[:_MAX_MESSAGE]
    while len(json.dumps(message)) > _MAX_MESSAGE:
        message = message[: len(message) // 2]
    return {
        "message": message,
        "ranks": list(error.ranks[:_MAX_RANKS]),
        "timeout": isinstance(error, DistributedTimeoutError),
    }


def decode_error(record: Any) -> DistributedError:
    """Rebuild a peer's error; raise ValueError if the record is not one."""
    match record:
        case {"message": str(message), "ranks": list(ranks), "timeout": bool(timeout)} if all(
            isinstance(rank, int) for rank in ranks
        ):
            return (DistributedTimeoutError if timeout else DistributedError)(message, ranks)
    raise ValueError("malformed error message")


def disagreement(ours: str, theirs: str, ranks: Iterable[int]) -> DistributedError:
    return DistributedError(
        f"Ranks disagree on a collective: {ours}, but {theirs}. Every rank must make the same "
        "calls in the same order.",
        sorted(ranks),
    )


def describe_exception(error: BaseException) -> str:
    text = with_remedy(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def name_rank(rank: int, host: str) -> str:
    return f"rank {rank} (host {host})"


def name_ranks(ranks: Iterable[int], limit: int = 32) -> str:
    """Spell out "rank 1, rank 3", so that a search of the logs for one rank finds it."""
    names = [f"rank {rank}" for rank in ranks]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
