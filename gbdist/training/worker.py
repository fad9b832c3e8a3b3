"""One rank's whole fit, from its raw shard to the model. Every launcher runs this."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from scipy.sparse import issparse

from gbdist import __version__
from gbdist.backends import open_backend
from gbdist.backends.protocol import Backend
from gbdist.data.device import moved_to
from gbdist.data.shard import Part, Shard
from gbdist.model.model import Model
from gbdist.training.agreement import aborting, require_equal, shared_errors
from gbdist.training.boosting import boost
from gbdist.training.group import Group
from gbdist.training.job import Job
from gbdist.training.prepare.datasets import Problem, prepare
from gbdist.training.progress import Observer, Progress
from gbdist.training.progress_bar import progress_bar

if TYPE_CHECKING:
    from gbdist.distributed import Communicator
    from gbdist.distributed.timeouts import Timeout

__all__ = ["Job", "Part", "Prepared", "Resume", "Shard", "fit_rank"]


@dataclass(frozen=True, eq=False)
class Prepared(Problem):
    """A fit that is about to boost."""

    group: Group
    backend: Backend
    start: Progress | None  # The warm start.


# Called on every rank before the first round. It gives the progress to go on from in place of the
# warm start, if there is any, and the observers that will keep the progress to come.
Resume = Callable[[Prepared], tuple[Progress | None, Sequence[Observer]]]


def fit_rank(
    job: Job,
    shard: Shard,
    comm: "Communicator | None",
    device: int | None,
    n_threads: int,
    *,
    resume: Resume | None = None,
    timeout: "Timeout" = None,
) -> Model:
    """Train with the other ranks of `comm`, on GPU `device` or on the CPU, and return the model.

    Bad input on any rank is the same error on all, and leaves `comm` usable. Any other error
    aborts it, so that no rank is left waiting.
    """
    group = Group(comm)
    with aborting(group):
        if group.size > 1:
            require_equal(group, _facts(job, shard))
        problem = prepare(job, shard, group)
        if device is not None:
            problem = _on_gpu(problem, device, group)
        with closing(open_backend(device, n_threads, comm, timeout)) as backend:
            fit = Prepared(**vars(problem), group=group, backend=backend, start=_warm_start(job))
            progress = _boost(job, fit, resume)
    return Model(
        progress.forest,
        job.task,
        progress.link,
        problem.schema,
        problem.classes,
        job.settings,
        progress.history,
        progress.best_iteration,
        trained_on_sparse=issparse(problem.train.matrix),
    )


def _facts(job: Job, shard: Shard) -> dict[str, Any]:
    return {
        "the gbdist version": __version__,
        "the task": job.task,
        "the number of eval sets": len(shard.evals),
        "the model to continue": None if job.previous is None else job.previous.fingerprint(),
        **job.decisive,
    }


def _on_gpu(problem: Problem, device: int, group: Group) -> Problem:
    # The block is a barrier too: work on another rank's GPU could wait behind its collectives.
    with shared_errors(group):
        sets = (problem.train, *problem.evals)
        train, *evals = (replace(data, matrix=moved_to(data.matrix, device)) for data in sets)
    return replace(problem, train=train, evals=tuple(evals))


def _warm_start(job: Job) -> Progress | None:
    model = job.previous
    if model is None:
        return None
    return Progress(model.forest, model.link, model.history, model.best_iteration)


def _boost(job: Job, fit: Prepared, resume: Resume | None) -> Progress:
    resumed, observers = (None, ()) if resume is None else resume(fit)
    verbose = job.verbose if fit.group.rank == 0 else False
    with progress_bar(verbose, fit.parameters.n_estimators) as bars:
        return boost(
            fit.parameters,
            fit.schema,
            fit.train,
            fit.evals,
            fit.group,
            fit.backend,
            start=resumed or fit.start,
            callbacks=job.callbacks,
            observers=[*observers, *bars],
        )
