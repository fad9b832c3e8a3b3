"""Where a fit starts from, and how it keeps its rounds: in checkpoints, and for a launcher.

One rank reads and writes the folder, and gives the others what it found. So ranks need no shared
file system, and a rerun may have any number of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gbdist.model.forest import Forest
from gbdist.model.model import Model
from gbdist.training.agreement import shared_errors
from gbdist.training.checkpoint import file as checkpoint_file
from gbdist.training.checkpoint.file import Checkpoint, Folder
from gbdist.training.checkpoint.identity import Identity
from gbdist.training.group import Group
from gbdist.training.progress import Observer, Progress, ProgressSoFar, RoundState
from gbdist.training.worker import Job, Prepared


@dataclass(frozen=True, eq=False)
class Entry:
    """The rounds from `first` on, with only their trees and their part of the history."""

    first: int
    rounds: Checkpoint

    @property
    def end(self) -> int:
        return self.first + self.rounds.n_rounds


class Journal:
    """A fit's rounds so far, collected outside the rank that may die."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    @property
    def n_rounds(self) -> int:
        return self._entries[-1].end if self._entries else 0

    def add(self, entry: Entry) -> None:
        """Entries may come twice, from several ranks or attempts."""
        if entry.first == 0 and entry.end > self.n_rounds:
            self._entries = [entry]
        elif entry.first == self.n_rounds:
            self._entries.append(entry)

    def since(self, n_rounds: int) -> list[Entry]:
        return [entry for entry in self._entries if entry.end > n_rounds]

    def checkpoint(self) -> Checkpoint | None:
        if not self._entries:
            return None
        parts = [entry.rounds.progress for entry in self._entries]
        history = {
            name: {m: [value for part in parts for value in part.history[name][m]] for m in metrics}
            for name, metrics in parts[0].history.items()
        }
        forest = Forest.concatenate([part.forest for part in parts])
        progress = replace(parts[-1], forest=forest, history=history)
        return replace(self._entries[-1].rounds, progress=progress)


class Keeper:
    """One rank's part in resuming and keeping a fit. Every rank must have one.

    Parameters
    ----------
    folder, every
        Where checkpoints go, and how many rounds apart. The first rank with a folder decides.
    kept
        The rounds of an earlier attempt. Rank 0's count.
    report
        Takes each round as it is kept. All ranks have one, or none.
    """

    def __init__(
        self,
        job: Job,
        folder: str | None,
        every: int,
        kept: Checkpoint | None = None,
        report: Callable[[Entry], None] | None = None,
    ) -> None:
        self._job = job
        self._path = folder
        self._every = None if folder is None else int(every)
        self._kept = kept
        self._report = report
        self._reported = 0
        self._stopped = False
        self._group = Group()
        self._folder: Folder | None = None

    def resume(self, prepared: Prepared) -> tuple[Progress | None, Sequence[Observer]]:
        """The hook for `fit_rank`."""
        group = self._group = prepared.group
        intervals = group.allgather_json(self._every)
        writer = next((rank for rank, every in enumerate(intervals) if every), None)
        if writer is None and self._report is None:
            return None, ()
        self._every = None if writer is None else intervals[writer]
        self._identity = Identity.of(self._job, prepared)
        with shared_errors(group):
            if group.rank == writer and self._path is not None:
                self._folder = Folder(self._path)
            found = self._find_start(prepared) if group.rank == (writer or 0) else None
        data = b"" if found is None else checkpoint_file.to_bytes(found)
        data = group.concatenate(np.frombuffer(data, np.uint8)).tobytes()
        return (checkpoint_file.from_bytes(data).progress if data else None), [self._observe]

    def finish(self, model: Model) -> None:
        """Write the last checkpoint, from which a rerun ends at once."""
        if self._every is not None:
            last = Progress(model.forest, model.link, model.history, model.best_iteration)
            with shared_errors(self._group):
                self._save(replace(last, stopped=self._stopped))

    def _find_start(self, prepared: Prepared) -> Checkpoint | None:
        """The furthest of the folder's checkpoint and the kept rounds, if past a warm start."""
        candidates = []
        if self._folder is not None and (saved := self._folder.newest()) is not None:
            if differences := self._differences(saved, prepared):
                raise ValueError(
                    f"The checkpoint in {self._path!r} is of another fit, which differs in "
                    f"{', '.join(differences)}. To resume, give the same data and parameters; to "
                    "start afresh, use another checkpoint_dir or empty this one."
                )
            # A callback's stop holds across a restart. To a rerun it was a pause, as before a time
            # limit: callbacks are not among the things that a checkpoint must match.
            stopped = saved.progress.stopped and self._kept is not None
            candidates.append(replace(saved, progress=replace(saved.progress, stopped=stopped)))
        if self._kept is not None:
            if differences := self._identity.differences(self._kept.identity):
                raise ValueError(
                    f"Can't go on after a restart, as the data now differs in "
                    f"{', '.join(differences)}. It must be the same each time that it is computed."
                )
            candidates.append(self._kept)
        warm = 0 if prepared.start is None else prepared.start.forest.n_rounds
        furthest = max(candidates, key=lambda candidate: candidate.n_rounds, default=None)
        return furthest if furthest is not None and furthest.n_rounds > warm else None

    def _differences(self, saved: Checkpoint, prepared: Prepared) -> list[str]:
        differences = self._identity.differences(saved.identity)
        wanted = prepared.parameters.n_estimators
        if wanted < saved.n_rounds:
            differences.append(f"n_estimators (has {saved.n_rounds} rounds, wants {wanted})")
        if prepared.start is not None and not _agree(prepared.start.forest, saved.progress.forest):
            differences.append("the model that warm_start continues")
        return differences

    def _observe(self, state: RoundState, progress: ProgressSoFar) -> None:
        done = state.iteration + 1
        if self._report is not None:
            news = progress(self._reported)
            self._report(Entry(self._reported, Checkpoint(self._identity, news)))
            self._reported, self._stopped = done, news.stopped
        if self._every is not None and done % self._every == 0:
            self._save(progress())

    def _save(self, progress: Progress) -> None:
        if self._folder is not None and progress.forest.n_rounds > self._folder.saved_rounds:
            self._folder.save(Checkpoint(self._identity, progress))


def _agree(one: Forest, other: Forest) -> bool:
    """Whether the shorter forest is the beginning of the longer."""
    shared = min(len(one.nodes), len(other.nodes))
    return all(
        np.array_equal(one.nodes[field][:shared], other.nodes[field][:shared], equal_nan=True)
        for field in ("feature", "threshold", "value")
    )
