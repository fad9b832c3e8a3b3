"""The one way into a fit. It chooses who runs the ranks, and where."""

from collections.abc import Awaitable

from gbdist._alerts import warn
from gbdist.distributed import Communicator
from gbdist.distributed.environment import warn_if_one_of_many
from gbdist.engines import threads
from gbdist.engines.cores import thread_count, thread_count_in
from gbdist.engines.cost_model import Workload
from gbdist.engines.lazy import is_lazy
from gbdist.engines.placement import device_in, place_workers
from gbdist.engines.processes import supervisor
from gbdist.engines.rank import Plan, Seat, train
from gbdist.engines.settings import Settings
from gbdist.model.model import Model
from gbdist.training.agreement import aborting, shared_errors
from gbdist.training.group import Group
from gbdist.training.worker import Job, Shard


def fit(
    job: Job, shard: Shard, settings: Settings, comm: Communicator | None = None
) -> Model | Awaitable[Model]:
    """Train, and return the model; on an asynchronous Dask client, an awaitable of it.

    With `comm`, `shard` is this rank's part of the data set. Without, it is the whole.
    """
    restarts = int(settings.max_restarts)
    plan = Plan(job, settings.timeout, settings.folder, settings.checkpoint_every, restarts)
    if comm is not None:
        return _fit_in_group(plan, shard, settings, comm)
    if _holds_collections(shard):
        from gbdist.engines.dask import driver

        return driver.fit(plan, shard, settings)
    warn_if_one_of_many()
    shard = shard.read(job.categorical_features)
    seats = _seat_workers(job, shard, settings)
    if settings.launcher == "processes":
        return supervisor.fit(plan, seats, shard)
    if restarts:
        _warn_of_no_restarts("a thread can't die without its process. Use launcher='processes'")
    if len(seats) == 1:
        return train(plan, seats[0], shard, None)
    return threads.fit(plan, seats, shard)


def _fit_in_group(plan: Plan, shard: Shard, settings: Settings, comm: Communicator) -> Model:
    group = Group(comm)
    with aborting(group):
        with shared_errors(group):
            device = device_in(comm, settings)
            if _holds_collections(shard):
                raise ValueError(
                    "With comm, each rank passes its own rows, not a Dask collection. To train on "
                    "a Dask cluster, leave comm out."
                )
        if settings.max_restarts:
            _warn_of_no_restarts(
                "with comm, whoever started the ranks restarts them. Set checkpoint_dir"
            )
        seat = Seat(comm.rank, comm.world_size, device, thread_count_in(group, settings.n_jobs))
        return train(plan, seat, shard, comm)


def _holds_collections(shard: Shard) -> bool:
    parts = (part for parts in (shard.train, *shard.evals) for part in parts)
    return any(is_lazy(value) for part in parts for value in vars(part).values())


def _seat_workers(job: Job, shard: Shard, settings: Settings) -> list[Seat]:
    table, parameters = shard.train[0].X, job.parameters
    stored = getattr(table.data, "nnz", table.n_rows * table.n_columns)
    work = Workload(
        rows=table.n_rows,
        columns=max(1, stored // max(table.n_rows, 1)),
        trees=parameters.n_estimators,
        depth=min(parameters.max_depth, (parameters.max_leaves or 2**64).bit_length()),
        bins=parameters.max_bin,
    )
    devices = place_workers(settings, table.data, work)
    n_threads = thread_count(settings.n_jobs, len(devices))
    return [Seat(rank, len(devices), device, n_threads) for rank, device in enumerate(devices)]


def _warn_of_no_restarts(why: str) -> None:
    warn(f"max_restarts has no effect here: {why}.")
