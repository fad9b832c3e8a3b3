"""The one way into a fit. It chooses who runs the ranks, and where."""

from collections.abc import Awaitable

from gbdist._alerts import warn
from gbdist.data.shard import Shard, read_shard
from gbdist.distributed import Communicator
from gbdist.distributed.environment import warn_if_one_of_many
from gbdist.engines import threads
from gbdist.engines.cores import thread_count, thread_count_in
from gbdist.engines.cost_model import Workload
from gbdist.engines.lazy import is_lazy
from gbdist.engines.placement import device_in, place_workers
from gbdist.engines.processes import supervisor
from gbdist.model.model import Model
from gbdist.training.agreement import aborting, shared_errors
from gbdist.training.context import WorkerContext
from gbdist.training.group import Group
from gbdist.training.params import RunConfig, TrainParams
from gbdist.training.worker import train_worker


def fit(
    params: TrainParams, config: RunConfig, shard: Shard, comm: Communicator | None = None
) -> Model | Awaitable[Model]:
    """Train, and return the model; on an asynchronous Dask client, an awaitable of it.

    With `comm`, `shard` is this rank's part of the data set. Without, it is the whole.
    """
    if comm is not None:
        return _fit_in_group(params, config, shard, comm)
    if _holds_collections(shard):
        from gbdist.engines.dask import driver

        return driver.fit(params, config, shard)
    warn_if_one_of_many()
    shard = read_shard(shard, params.categorical_features)
    contexts = _assign_workers(params, config, shard)
    if config.launcher == "processes":
        return supervisor.fit(params, config, contexts, shard)
    if config.max_restarts:
        _warn_of_no_restarts("a thread can't die without its process. Use launcher='processes'")
    if len(contexts) == 1:
        return train_worker(params, config, contexts[0], shard)
    return threads.fit(params, config, contexts, shard)


def _fit_in_group(
    params: TrainParams, config: RunConfig, shard: Shard, comm: Communicator
) -> Model:
    group = Group(comm)
    with aborting(group):
        with shared_errors(group):
            device = device_in(comm, config)
            if _holds_collections(shard):
                raise ValueError(
                    "With comm, each rank passes its own rows, not a Dask collection. To train on "
                    "a Dask cluster, leave comm out."
                )
        if config.max_restarts:
            _warn_of_no_restarts(
                "with comm, whoever started the ranks restarts them. Set checkpoint_dir"
            )
        context = WorkerContext(
            comm.rank, comm.world_size, device, thread_count_in(group, config.n_jobs), group
        )
        return train_worker(params, config, context, shard)


def _holds_collections(shard: Shard) -> bool:
    parts = (part for parts in (shard.train, *shard.evals) for part in parts)
    return any(is_lazy(value) for part in parts for value in vars(part).values())


def _assign_workers(params: TrainParams, config: RunConfig, shard: Shard) -> list[WorkerContext]:
    table = shard.train[0].X
    stored = getattr(table.data, "nnz", table.n_rows * table.n_columns)
    work = Workload(
        rows=table.n_rows,
        columns=max(1, stored // max(table.n_rows, 1)),
        trees=params.n_estimators,
        depth=min(params.max_depth, (params.max_leaves or 2**64).bit_length()),
        bins=params.max_bin,
    )
    devices = place_workers(config, table.data, work)
    n_threads = thread_count(config.n_jobs, len(devices))
    return [
        WorkerContext(rank, len(devices), device, n_threads) for rank, device in enumerate(devices)
    ]


def _warn_of_no_restarts(why: str) -> None:
    warn(f"max_restarts has no effect here: {why}.")
