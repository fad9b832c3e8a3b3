"""The folder that holds a fit's two newest checkpoints.

Each file is complete in itself, and its name gives its number of rounds. A save appends the missing
segments to the older file, and then renames it. The rename is the commit: until then the name
still gives the old number, and a reader stops there. The newer file is never touched, and each
round is written twice in all.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gbdist._warnings import GBDistRuntimeWarning, warn
from gbdist.model.container import NewerFormatError, sync_folder, write_atomically
from gbdist.training.checkpoint import file
from gbdist.training.checkpoint.file import Checkpoint
from gbdist.training.checkpoint.lock import DirectoryLock

_NAME = re.compile(r"checkpoint-(\d+)\.gbdist")
_TEMPORARY_PREFIX = ".gbdist-checkpoint-"


@dataclass(frozen=True)
class _OwnFile:
    """A checkpoint that this writer made. It appends to no other."""

    path: Path
    n_segments: int
    status: os.stat_result


class CheckpointDirectory:
    """Files of other names are left alone."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.saved_rounds = 0  # Of the newest checkpoint that is known to be good.
        self._lock: DirectoryLock | None = None
        self._segments: list[bytes] = []
        self._own: list[_OwnFile] = []  # At most two, the older first.

    def open(self, fit_id: str, lease: float, check: Callable[[], None]) -> Checkpoint | None:
        """Lock the folder, prove that it can be written, and return its newest checkpoint."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = DirectoryLock(self.path, fit_id, lease, check)
            newest = self._read_newest()
            write_atomically(self.path / f"{_TEMPORARY_PREFIX}probe.tmp", b"\0", _TEMPORARY_PREFIX)
            for path in self.path.glob(f"{_TEMPORARY_PREFIX}*.tmp"):  # Also those that kills left.
                path.unlink(missing_ok=True)
        except OSError as error:
            raise self.explain("Can't use", error) from None
        return newest

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    @property
    def is_resumable(self) -> bool:
        """Whether the folder is still this fit's, and has its last checkpoint."""
        return self._is_locked() and os.path.exists(self._path_of(self.saved_rounds))

    def add(self, segment: Checkpoint) -> None:
        """Take the rounds that follow those of the last call. The first call starts at round 0."""
        self._segments.append(file.to_bytes(segment))

    def save(self, n_rounds: int) -> None:
        """Write all that was added, and only then remove checkpoints older than the one before."""
        if n_rounds <= self.saved_rounds:
            return
        if not self._is_locked():
            raise OSError("it was removed, or another fit took it over while this one was frozen")
        path = self._path_of(n_rounds)
        if not (len(self._own) == 2 and self._extend(self._own.pop(0), path)):
            write_atomically(path, b"".join(self._segments), _TEMPORARY_PREFIX)
        self._own.append(_OwnFile(path, len(self._segments), path.stat()))
        previous, self.saved_rounds = self.saved_rounds, n_rounds
        for rounds, old in self._files():
            if rounds < previous:
                with suppress(OSError):
                    old.unlink()

    def explain(self, what: str, error: OSError) -> OSError:
        message = f"{what} checkpoint_dir={str(self.path)!r}: {error.strerror or error}. "
        if self.is_resumable:
            message += (
                "Free some space or mend the folder, and run the fit again: it goes on from its "
                f"checkpoint of {self.saved_rounds} rounds, which is intact."
            )
        else:
            message += "Name a folder that you can write to, and that has free space."
        return OSError(error.errno, message) if error.errno else OSError(message)

    def _extend(self, older: _OwnFile, path: Path) -> bool:
        """Turn the older checkpoint into the new one.

        It fails if someone has changed that file, and on mounted object stores that can't append.
        """
        try:
            with open(older.path, "r+b") as stream:
                status = os.fstat(stream.fileno())
                if (status.st_ino, status.st_size) != (older.status.st_ino, older.status.st_size):
                    return False
                stream.seek(status.st_size)
                stream.writelines(self._segments[older.n_segments :])
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(older.path, path)
        except OSError:
            return False
        sync_folder(self.path)
        return True

    def _read_newest(self) -> Checkpoint | None:
        """The newest checkpoint that is intact. Each damaged one on the way is a warning."""
        faults, found = [], None
        for rounds, path in sorted(self._files(), reverse=True):
            try:
                found = file.load(path, rounds)
                break
            except NewerFormatError:
                raise
            except ValueError as error:
                faults.append(str(error).removesuffix(" Use another copy."))
        self.saved_rounds = 0 if found is None else found.n_rounds
        step = f"the checkpoint of {self.saved_rounds} rounds" if found else "the beginning"
        for fault in faults:
            warn(f"{fault} Starting from {step}.", GBDistRuntimeWarning)
        return found

    def _is_locked(self) -> bool:
        return self._lock is not None and self._lock.is_held

    def _path_of(self, n_rounds: int) -> Path:
        return self.path / f"checkpoint-{n_rounds:06}.gbdist"

    def _files(self) -> list[tuple[int, Path]]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return [(int(match[1]), self.path / match[0]) for match in matches]
