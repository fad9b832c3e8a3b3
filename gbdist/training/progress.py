"""How far a fit has come: what it ends with, what it resumes from, and what observers see."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gbdist.model.forest import Forest
from gbdist.model.model import History, Link


@dataclass(frozen=True, eq=False)
class BoostingState:
    """The rounds so far. A fit that goes on from them gives what an unbroken one would."""

    forest: Forest
    link: Link
    history: History
    best_iteration: int | None
    stopped: bool = False  # A callback ended the fit, so resuming adds no round.
    # As in `Model`. Only the state that a fit ends with has a digest, or a baseline.
    patience_start: int = 0
    training_digest: str | None = None
    baseline: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class RoundState:
    """What a callback is given after each round.

    Attributes
    ----------
    iteration : int
        The round that has just ended, from 0.
    rank : int
        The worker on which the callback runs.
    metrics : dict
        ``metrics["validation_0"][name]`` is this round's value, equal on every rank.
    """

    iteration: int
    rank: int
    metrics: dict[str, dict[str, float]]


# The trees and history of the rounds from a given one on. It uses the group, so in any round either
# every rank calls it or none does.
StateSoFar = Callable[[int], BoostingState]
# Run on every rank after each round; a true result on any rank stops all.
Callback = Callable[[RoundState], object]
# Run after each round, the last too, once all ranks have added it and the callbacks have run.
Observer = Callable[[RoundState, StateSoFar], None]
