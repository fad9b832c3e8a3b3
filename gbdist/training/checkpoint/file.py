"""Checkpoints on disk: their format, and the folder that holds the two newest."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from gbdist._alerts import GBDistRuntimeWarning, warn
from gbdist.model.container import Contents, FileFormat, NewerFormatError, write_atomically
from gbdist.model.file import forest_sections, forest_version, read_forest, read_history
from gbdist.model.model import Link
from gbdist.model.tree_checks import require
from gbdist.training.checkpoint.identity import Identity
from gbdist.training.progress import BoostingState

CHECKPOINT_FORMAT = FileFormat("checkpoint", b"GBDISTCP", 2)

_NAME = re.compile(r"checkpoint-(\d+)\.gbdist")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that it takes to go on: scores are replayed from the trees, and draws have no state."""

    identity: Identity
    progress: BoostingState

    @property
    def n_rounds(self) -> int:
        return self.progress.forest.n_rounds


def to_bytes(checkpoint: Checkpoint) -> bytes:
    identity, progress = checkpoint.identity, checkpoint.progress
    metadata = {
        "parameters": identity.parameters,
        "data": identity.data,
        "link": progress.link,
        "history": progress.history,
        "best_iteration": progress.best_iteration,
        "stopped": progress.stopped,
        "patience_start": progress.patience_start,
    }
    forest = progress.forest
    return CHECKPOINT_FORMAT.encode(metadata, forest_sections(forest), forest_version(forest))


def from_bytes(data: bytes) -> Checkpoint:
    return _decode(CHECKPOINT_FORMAT.decode(data), "The data")


def load(path: Path) -> Checkpoint:
    return _decode(CHECKPOINT_FORMAT.read(path), repr(str(path)))


def _decode(contents: Contents, source: str) -> Checkpoint:
    try:
        match contents.metadata:
            case {
                "parameters": dict(parameters),
                "data": dict(data),
                "link": link,
                "history": history,
                "best_iteration": None | int() as best,
                "stopped": bool(stopped),
            } if link in get_args(Link):
                forest = read_forest(contents)
                require(best is None or 0 <= best < forest.n_rounds, "its best round doesn't exist")
                start = contents.metadata.get("patience_start", 0)
                require(type(start) is int and start >= 0, "its patience has no first round")
                progress = BoostingState(forest, link, read_history(history), best, stopped, start)
                return Checkpoint(Identity(parameters, data), progress)
        raise ValueError("its metadata is incomplete")
    except ValueError as error:
        raise CHECKPOINT_FORMAT.invalid(source, error) from None


class Folder:
    """One fit's checkpoints. Files of other names are left alone."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.saved_rounds = 0  # Of the newest checkpoint that is known to be good.
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._failure(
                "Can't use", error, "Name a folder that you can write to."
            ) from None

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is intact. Each damaged one on the way is a warning."""
        faults, found = [], None
        for _, path in sorted(self._files(), reverse=True):
            try:
                found = load(path)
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

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and only then remove those older than the one before it."""
        path = self.path / f"checkpoint-{checkpoint.n_rounds:06}.gbdist"
        try:
            write_atomically(path, to_bytes(checkpoint))
        except OSError as error:
            start = f"its checkpoint of {self.saved_rounds} rounds" if self.saved_rounds else ""
            remedy = "Free some space or mend the folder, and run the fit again"
            remedy += f": it goes on from {start}, which is intact." if start else "."
            raise self._failure("Can't write a checkpoint to", error, remedy) from None
        for rounds, old in self._files():
            if rounds < self.saved_rounds:
                with suppress(FileNotFoundError):
                    old.unlink()
        self.saved_rounds = checkpoint.n_rounds

    def _files(self) -> list[tuple[int, Path]]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return [(int(match[1]), self.path / match[0]) for match in matches]

    def _failure(self, what: str, error: OSError, remedy: str) -> OSError:
        message = f"{what} checkpoint_dir={str(self.path)!r}: {error.strerror}. {remedy}"
        return OSError(error.errno, message)
