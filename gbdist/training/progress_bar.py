"""The progress bar, which one rank shows."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

from gbdist.training.progress import Observer, RoundState, StateSoFar

_PATIENCE = 3.0  # Seconds before a fit that was not asked for a bar shows one.


@contextmanager
def progress_bar(verbose: bool | None, n_rounds: int) -> Iterator[list[Observer]]:
    """The observers that draw a bar on stderr; none if it is not wanted."""
    if not (verbose or (verbose is None and _on_terminal())):
        yield []
        return
    not_before = time.monotonic() + (0 if verbose else _PATIENCE)
    bar = None

    def show(state: RoundState, _: StateSoFar) -> None:
        nonlocal bar
        # The last metric of the last eval set is the one that decides early stopping.
        values = [item for metrics in state.metrics.values() for item in metrics.items()]
        text = "{}={:.5g}".format(*values[-1]) if values else ""
        if bar is not None:
            bar.set_postfix_str(text, refresh=False)
            bar.update(state.iteration + 1 - bar.n)
        elif time.monotonic() >= not_before:
            bar = stack.enter_context(_open(n_rounds, state.iteration + 1, text))

    with ExitStack() as stack:
        yield [show]


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


def _open(total: int, done: int, text: str) -> Any:
    from tqdm import tqdm

    class Quiet(tqdm):
        # By default tqdm leaves a monitor thread and a semaphore behind.
        monitor_interval = 0

    Quiet.set_lock(RLock())
    return Quiet(
        total=total,
        initial=done,
        desc="gbdist",
        unit="round",
        postfix=text,
        miniters=1,
        smoothing=0.1,
    )
