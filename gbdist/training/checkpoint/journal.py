"""A fit's rounds, collected outside the workers so that a restart loses none."""

from dataclasses import dataclass, replace

from gbdist.model.forest import Forest
from gbdist.training.checkpoint.file import Checkpoint


@dataclass(frozen=True, eq=False)
class JournalEntry:
    """The rounds from `first` on, with only their trees and their part of the history."""

    first: int
    rounds: Checkpoint

    @property
    def end(self) -> int:
        return self.first + self.rounds.n_rounds


class Journal:
    """A fit's rounds so far, collected outside the rank that may die."""

    def __init__(self) -> None:
        self._entries: list[JournalEntry] = []

    @property
    def n_rounds(self) -> int:
        return self._entries[-1].end if self._entries else 0

    def add(self, entry: JournalEntry) -> None:
        """Entries may come twice, from several ranks or attempts."""
        if entry.first == 0 and entry.end > self.n_rounds:
            self._entries = [entry]
        elif entry.first == self.n_rounds:
            self._entries.append(entry)

    def since(self, n_rounds: int) -> list[JournalEntry]:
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
