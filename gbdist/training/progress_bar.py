"""The progress bars of reading and of boosting, which one rank shows."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

from gbdist.data.sources.readers import ReadObserver, observing_reads
from gbdist.training.group import Group
from gbdist.training.progress import Observer, RoundState, StateSoFar

_PATIENCE = 3.0  # Seconds before a fit that was not asked for a bar shows one.


@contextmanager
def progress_bar(verbose: bool | None, n_rounds: int) -> Iterator[list[Observer]]:
    """The observers that draw a bar on stderr; none if it is not wanted."""
    if not _is_wanted(verbose):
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
            options = {"desc": "gbdist", "unit": "round", "postfix": text}
            bar = stack.enter_context(_open(n_rounds, state.iteration + 1, **options))

    with ExitStack() as stack:
        yield [show]


@contextmanager
def reading_progress(
    verbose: bool | None, group: Group, also: ReadObserver | None = None
) -> Iterator[ReadObserver]:
    """Draw a bar for each of this thread's passes over a streamed source.

    A pass also ends here, after a batch, if the group has failed. `also` is told the same, and
    the observer that this gives can be told of passes elsewhere.
    """
    is_wanted, not_before = _is_wanted(verbose), time.monotonic() + (0 if verbose else _PATIENCE)
    bar = None

    def show(done: int, total: int | None) -> None:
        nonlocal bar
        if group.comm is not None:
            group.comm.check()
        if also is not None:
            also(done, total)
        if bar is not None:
            bar.total = total
            bar.update(done - bar.n)
        elif is_wanted and time.monotonic() >= not_before:
            options = {"desc": "gbdist: reading", "unit": " rows", "unit_scale": True}
            bar = stack.enter_context(_open(total, done, leave=False, **options))
        if done == total:
            bar = None
            stack.close()

    with ExitStack() as stack, observing_reads(show):
        yield show


def _is_wanted(verbose: bool | None) -> bool:
    return _on_terminal() if verbose is None else verbose


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


def _open(total: int | None, done: int, **options: Any) -> Any:
    from tqdm import tqdm

    class Quiet(tqdm):
        # By default tqdm leaves a monitor thread and a semaphore behind.
        monitor_interval = 0

    Quiet.set_lock(RLock())
    return Quiet(total=total, initial=done, miniters=1, smoothing=0.1, **options)
