"""A fit's rounds, collected outside the workers so that a restart loses none."""

from dataclasses import dataclass

from gbdist.training.checkpoint.file import Checkpoint


@dataclass(frozen=True, eq=False)
class JournalEntry:
    """The rounds from `first` on, with only their trees and their part of the history."""

    first: int
    segment: Checkpoint

    @property
    def end(self) -> int:
        return self.first + self.segment.n_rounds


class Journal:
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

    def checkpoint(self) -> Checkpoint | None:
        segments = [entry.segment for entry in self._entries]
        return Checkpoint.concatenate(segments) if segments else None
