"""A checkpoint, and its file. docs/model-file.md describes the format.

A file is a series of segments. Each has the layout of a model file, checksum included, and holds
the rounds that follow those of the one before. So a file can grow without being written again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, get_args

from gbdist.model.container import Contents, FileFormat
from gbdist.model.file import forest_sections, read_forest, read_history
from gbdist.model.forest import Forest
from gbdist.model.model import History, Link
from gbdist.model.tree_checks import require
from gbdist.training.checkpoint.signature import FitSignature
from gbdist.training.progress import BoostingState

CHECKPOINT_FORMAT = FileFormat("checkpoint", b"GBDISTCP", 2)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that a fit needs to go on: scores are replayed from the trees, and draws have no state.

    As a segment, it has only some rounds' trees and history.
    """

    signature: FitSignature
    state: BoostingState

    @property
    def n_rounds(self) -> int:
        return self.state.forest.n_rounds

    @classmethod
    def concatenate(cls, segments: Sequence[Self]) -> Self:
        """Join the trees and histories of consecutive segments. All else is the last one's."""
        history: History = {}
        for segment in segments:
            for name, metrics in segment.state.history.items():
                for metric, values in metrics.items():
                    history.setdefault(name, {}).setdefault(metric, []).extend(values)
        forest = Forest.concatenate([segment.state.forest for segment in segments])
        last = segments[-1]
        return replace(last, state=replace(last.state, forest=forest, history=history))


def to_bytes(segment: Checkpoint) -> bytes:
    signature, state = segment.signature, segment.state
    metadata = {
        "parameters": signature.parameters,
        "callables": signature.callables,
        "data": signature.data,
        "learns_new_levels": signature.learns_new_levels,
        "link": state.link,
        "history": state.history,
        "best_iteration": state.best_iteration,
        "stopped": state.stopped,
        "patience_start": state.patience_start,
    }
    return CHECKPOINT_FORMAT.encode(metadata, forest_sections(state.forest))


def from_bytes(data: bytes) -> Checkpoint:
    return _decode(CHECKPOINT_FORMAT.decode(data), "The data")


def load(path: Path, n_rounds: int) -> Checkpoint:
    """Read the segments of the first `n_rounds`. What follows is from a save that was cut short."""
    source, found = repr(str(path)), 0
    segments: list[Checkpoint] = []
    for contents in CHECKPOINT_FORMAT.read_series(path):
        segments.append(_decode(contents, source))
        if segments[-1].state.forest.n_outputs != segments[0].state.forest.n_outputs:
            raise CHECKPOINT_FORMAT.invalid(source, "its segments are of different fits")
        if (found := found + segments[-1].n_rounds) >= n_rounds:
            break
    else:
        raise ValueError(f"{source} is truncated: it has {found} of its {n_rounds} rounds.")
    if not 0 <= (segments[-1].state.best_iteration or 0) < max(found, 1):
        raise CHECKPOINT_FORMAT.invalid(source, "its best round doesn't exist")
    return Checkpoint.concatenate(segments)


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
                callables = contents.metadata.get("callables", {})  # Version 1 has none.
                require(isinstance(callables, dict), "its callables must have names")
                start = contents.metadata.get("patience_start", 0)
                require(type(start) is int and start >= 0, "its patience has no first round")
                forest = read_forest(contents)
                state = BoostingState(forest, link, read_history(history), best, stopped, start)
                learns = contents.metadata.get("learns_new_levels") is True
                return Checkpoint(FitSignature(parameters, data, callables, learns), state)
        raise ValueError("its metadata is incomplete")
    except ValueError as error:
        raise CHECKPOINT_FORMAT.invalid(source, error) from None
