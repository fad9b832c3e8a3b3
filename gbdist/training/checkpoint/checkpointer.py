"""Where a fit starts from, and how it saves its rounds: in checkpoints, and for its engine.

One rank reads and writes the folder, and gives the others what it found. So ranks need no shared
file system, and a rerun may have any number of them.
"""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gbdist.backends.protocol import Backend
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
        config: RunConfig,
        context: WorkerContext,
        report: Callable[[JournalEntry], None] | None = None,
    ) -> None:
        self._group = context.group
        self._kept = context.restart_from
        self._path = config.checkpoint_dir and os.fspath(config.checkpoint_dir)
        intervals = self._group.allgather_json(self._path and config.checkpoint_every)
        self._writer = next((rank for rank, every in enumerate(intervals) if every), 0)
        self._every: int | None = intervals[self._writer]
        self._report = report
        self._reported = 0
        self._folder: Folder | None = None

    def resume(
        self, params: TrainParams, data: TrainingData, backend: Backend
    ) -> BoostingState | None:
        """The rounds to go on from: a checkpoint's, or else a warm start's, or else none."""
        group, model = self._group, params.init_model
        warm = (
            None
            if model is None
            else BoostingState(model.forest, model.link, model.history, model.best_iteration)
        )
        if self._every is None and self._report is None:
            return warm
        self._identity = Identity.of(params, data, group, backend)
        found = None
        with shared_errors(group):
            if group.rank == self._writer:
                self._folder = Folder(self._path) if self._path else None
                found = self._find_start(params)
        encoded = b"" if found is None else file.to_bytes(found)
        encoded = group.concatenate(np.frombuffer(encoded, np.uint8)).tobytes()
        return file.from_bytes(encoded).progress if encoded else warm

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

    def _find_start(self, params: TrainParams) -> Checkpoint | None:
        """The furthest of the folder's checkpoint and the kept rounds, if past a warm start."""
        candidates = []
        if self._folder is not None and (saved := self._folder.newest()) is not None:
            if differences := self._differences(saved, params):
                raise ValueError(
                    f"The checkpoint in {self._path!r} is of another fit, which differs in "
                    f"{', '.join(differences)}. To resume, give the same data and parameters; to "
                    "start afresh, use another checkpoint_dir or empty this one."
                )
            # A fit that a callback stopped stays stopped after a restart. A new fit can resume it,
            # as it may have other callbacks.
            stopped = saved.progress.stopped and self._kept is not None
            candidates.append(replace(saved, progress=replace(saved.progress, stopped=stopped)))
        if self._kept is not None:
            if differences := self._identity.differences(self._kept.identity):
                raise ValueError(
                    f"Can't go on after a restart, as the data now differs in "
                    f"{', '.join(differences)}. It must be the same each time that it is computed."
                )
            candidates.append(self._kept)
        warm = 0 if params.init_model is None else params.init_model.forest.n_rounds
        furthest = max(candidates, key=lambda candidate: candidate.n_rounds, default=None)
        return furthest if furthest is not None and furthest.n_rounds > warm else None

    def _differences(self, saved: Checkpoint, params: TrainParams) -> list[str]:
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
