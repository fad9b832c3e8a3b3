"""From what went wrong on each rank to the one error that the caller sees.

When a rank fails, the others soon fail too, with a `DistributedError` that is only a symptom. The
cause is an error of any other type if there is one, and else the first word on who was lost.
"""

import math
import pickle
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from gbdist._alerts import warn
from gbdist.distributed import MemoryStore
from gbdist.distributed.errors import DistributedError, describe_exception, name_rank
from gbdist.distributed.membership import resolve_membership
from gbdist.distributed.timeouts import Timeout
from gbdist.model.model import Model

# Seconds that the other ranks get, after a symptom, to report its cause.
_GRACE = 2.0


class RemoteTraceback(Exception):
    """Shows where in a worker process an error was raised."""


@dataclass(frozen=True)
class Failure:
    """One rank's error. It can be sent to another process, whatever the error holds."""

    rank: int
    host: str
    error: BaseException

    @classmethod
    def here(cls, rank: int, error: BaseException) -> Self:
        return cls(rank, socket.gethostname(), error)

    @property
    def is_original(self) -> bool:
        """Whether it comes from the data or the code, so that trying again would not help."""
        return not isinstance(self.error, DistributedError)

    def __reduce__(self) -> tuple[Any, ...]:
        trace = "".join(traceback.format_exception(self.error))
        text = describe_exception(self.error)
        return _rebuild, (self.rank, self.host, _pickles_of(self.error), text, trace)


class WorkerLost(Exception):
    """An attempt ended because a worker died, froze or was cut off. Another may succeed."""

    def __init__(self, error: DistributedError) -> None:
        self.error = error


Outcome = Model | Failure | None


class Outcomes:
    """How the ranks of one attempt have ended so far."""

    def __init__(self, world_size: int) -> None:
        self.pending = set(range(world_size))
        self.failures: list[Failure] = []
        self._model: Model | None = None
        self._decide_at = math.inf

    def add(self, rank: int, outcome: Outcome) -> None:
        self.pending.discard(rank)
        if outcome is None:
            return
        if isinstance(outcome, Model):
            self._model = outcome
        else:
            self.failures.append(outcome)
        is_cause = isinstance(outcome, Failure) and outcome.is_original
        self._decide_within(0 if is_cause else _GRACE)

    def lose(self, error: DistributedError, *, at_once: bool = True) -> None:
        """Record a loss that the launcher has seen for itself, and so can describe best."""
        if lost := self.pending.intersection(error.ranks):
            self.pending -= lost
            self.failures.insert(0, Failure.here(min(lost), error))
            self._decide_within(0 if at_once else _GRACE)

    def _decide_within(self, seconds: float) -> None:
        self._decide_at = min(self._decide_at, time.monotonic() + seconds)

    def are_decided(self) -> bool:
        return not self.pending or time.monotonic() >= self._decide_at

    def model(self) -> Model:
        """The model, or else raise the original error, or else `WorkerLost`."""
        for failure in self.failures:
            if failure.is_original:
                raise _with_origin(failure)
        if self._model is not None:
            return self._model
        assert isinstance(self.failures[0].error, DistributedError)
        raise WorkerLost(self.failures[0].error)


def _with_origin(failure: Failure) -> BaseException:
    """Move the note on an error's rank into its message if that is plain text: logs drop notes."""
    error, note = failure.error, f"Raised on rank {failure.rank}."
    notes = getattr(error, "__notes__", [])
    if note in notes and len(error.args) == 1 and error.args[0] is (text := str(error)):
        error.args = (f"{text}\nRaised on {name_rank(failure.rank, failure.host)}.",)
        if str(error) != text:
            notes.remove(note)
        else:
            error.args = (text,)
    return error


def silence_limit(timeout: Timeout) -> float:
    """The seconds after which a launcher gives up on a frozen worker, as its peers would."""
    membership = resolve_membership("tcp", 0, 1, MemoryStore(), timeout)
    return min(membership.network.heartbeat_timeout, membership.timeout.total_seconds())


class Restarts:
    """Counts a fit's restarts against `max_restarts`."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._used = 0

    def spend(self, lost: WorkerLost, rounds_kept: int) -> None:
        """Announce the next attempt, or raise the loss if none is left."""
        error = lost.error
        if self._used == self._allowed:
            error.add_note(
                f"No restart is left (max_restarts={self._allowed})."
                if self._allowed
                else "To go on after the loss of a worker, set max_restarts."
            )
            raise error from error.__cause__
        self._used += 1
        warn(
            f"Restart {self._used} of {self._allowed}, keeping {rounds_kept} rounds: {error}",
            RuntimeWarning,
        )


def _pickles_of(error: BaseException) -> list[bytes]:
    """Ways to rebuild an error, best first.

    Pickle calls the constructor with `args`, which fails or garbles the message for many classes,
    and attributes may not pickle at all.
    """
    kind = type(error)
    pickles = []
    for recipe in (error, (kind, error.args, vars(error)), (kind, (str(error),), {})):
        try:
            pickles.append(cloudpickle.dumps(recipe))
        except Exception:
            continue
    return pickles


def _rebuild(rank: int, host: str, pickles: list[bytes], text: str, trace: str) -> Failure:
    rebuilt = []
    for payload in pickles:
        try:
            error = pickle.loads(payload)
            if isinstance(error, tuple):
                kind, arguments, attributes = error
                error = kind.__new__(kind)
                error.args, error.__dict__ = arguments, attributes
            rebuilt.append((describe_exception(error) != text, error))
        except Exception:
            continue
    error = min(rebuilt, key=lambda pair: pair[0])[1] if rebuilt else RuntimeError(text)
    error.__cause__ = RemoteTraceback(f"on {name_rank(rank, host)}:\n{trace.rstrip()}")
    return Failure(rank, host, error)
