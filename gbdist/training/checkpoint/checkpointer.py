"""Where a fit starts from, and how it saves its rounds: in checkpoints, and for its engine.

One rank reads and writes the folder, and gives the others what it found. So ranks need no shared
file system, and a rerun may have any number of them.
"""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gbdist.backends.protocol import Backend, BinnedData
from gbdist.model.forest import Forest
from gbdist.training.agreement import shared_errors
from gbdist.training.checkpoint import file
from gbdist.training.checkpoint.file import Checkpoint, Folder
from gbdist.training.checkpoint.identity import Identity
from gbdist.training.checkpoint.journal import JournalEntry
from gbdist.training.context import WorkerContext
from gbdist.training.params import RunConfig, TrainParams
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.progress import BoostingState, RoundState, StateSoFar


class Checkpointer:
    """One rank's part in resuming and saving a fit. Every rank must have one.

    The first rank with a `checkpoint_dir` writes, at its own interval. `report` takes each finished
    round.
    """

    def __init__(
        self,
        params: TrainParams,
        config: RunConfig,
        context: WorkerContext,
        report: Callable[[JournalEntry], None] | None = None,
    ) -> None:
        self._params = params
        self._group = context.group
        self._kept = context.restart_from
        self._path = config.checkpoint_dir and os.fspath(config.checkpoint_dir)
        intervals = self._group.allgather_json(self._path and config.checkpoint_every)
        self._writer = next((rank for rank, every in enumerate(intervals) if every), 0)
        self._every: int | None = intervals[self._writer]
        self._report = report
        self._reported = 0
        self._folder: Folder | None = None
        self._saved: Checkpoint | None = None  # What the folder held, until it has been checked.

    @property
    def is_on(self) -> bool:
        """Whether rounds are saved or reported. If not, nothing is read and no data is hashed."""
        return self._every is not None or self._report is not None

    def load(self, data: TrainingData, backend: Backend) -> BoostingState | None:
        """The rounds to go on from: a checkpoint's, or else a warm start's, or else none.

        A checkpoint of another fit is passed over here, and refused by `resume`.
        """
        group, warm = self._group, None
        if model := self._params.init_model:
            warm = BoostingState(model.forest, model.link, model.history, model.best_iteration)
        if not self.is_on:
            return warm
        self._identity = Identity.of(self._params, data, group, backend)
        found = None
        with shared_errors(group):
            if group.rank == self._writer:
                self._folder = Folder(self._path) if self._path else None
                self._saved = self._folder.newest() if self._folder else None
                found = None if self._mismatch() else self._furthest()
        encoded = b"" if found is None else file.to_bytes(found)
        encoded = group.concatenate(np.frombuffer(encoded, np.uint8)).tobytes()
        return file.from_bytes(encoded).progress if encoded else warm

    def resume(self, binned: BinnedData) -> None:
        """Check that what was loaded belongs to this fit, now that the digest of X is known."""
        if self.is_on:
            assert binned.digest is not None
            self._identity = self._identity.with_x(binned.digest)
            with shared_errors(self._group):
                if self._group.rank == self._writer and (message := self._mismatch()):
                    raise ValueError(message)
            self._saved = None

    def add_round(self, round: RoundState, state: StateSoFar) -> None:
        done = round.iteration + 1
        if self._report is not None:
            news = Checkpoint(self._identity, state(self._reported))
            self._report(JournalEntry(self._reported, news))
            self._reported = done
        if self._every is not None and done % self._every == 0:
            self._write(state())

    def save(self, state: BoostingState) -> None:
        """Write the last checkpoint, from which a rerun ends at once."""
        if self._every is not None:
            with shared_errors(self._group):
                self._write(state)

    def _mismatch(self) -> str | None:
        """Why the folder's checkpoint or the kept rounds can't be resumed, if they can't."""
        if self._saved and (differences := self._differences(self._saved)):
            return (
                f"The checkpoint in {self._path!r} is of another fit, which differs in "
                f"{', '.join(differences)}. To resume, give the same data and parameters; to "
                "start afresh, use another checkpoint_dir or empty this one."
            )
        if self._kept and (differences := self._identity.differences(self._kept.identity)):
            return (
                f"Can't go on after a restart, as the data now differs in "
                f"{', '.join(differences)}. It must be the same each time that it is computed."
            )
        return None

    def _furthest(self) -> Checkpoint | None:
        """The furthest of the folder's checkpoint and the kept rounds, if past a warm start."""
        saved, model = self._saved, self._params.init_model
        if saved and not self._kept:
            # A fit that a callback stopped stays stopped after a restart. A new fit can resume it,
            # as it may have other callbacks.
            saved = replace(saved, progress=replace(saved.progress, stopped=False))
        warm = model.forest.n_rounds if model else 0
        ahead = [each for each in (saved, self._kept) if each and each.n_rounds > warm]
        return max(ahead, key=lambda each: each.n_rounds, default=None)

    def _differences(self, saved: Checkpoint) -> list[str]:
        params = self._params
        differences = self._identity.differences(saved.identity)
        wanted = params.n_estimators
        if wanted < saved.n_rounds:
            differences.append(f"n_estimators (has {saved.n_rounds} rounds, wants {wanted})")
        if params.init_model and not _agree(params.init_model.forest, saved.progress.forest):
            differences.append("the model that warm_start continues")
        return differences

    def _write(self, progress: BoostingState) -> None:
        if self._folder is not None and progress.forest.n_rounds > self._folder.saved_rounds:
            self._folder.save(Checkpoint(self._identity, progress))


def _agree(one: Forest, other: Forest) -> bool:
    """Whether the shorter forest is the beginning of the longer."""
    shared = min(len(one.nodes), len(other.nodes))
    return all(
        np.array_equal(one.nodes[field][:shared], other.nodes[field][:shared], equal_nan=True)
        for field in ("feature", "threshold", "value")
    )
