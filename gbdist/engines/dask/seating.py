"""The device and the threads of each Dask worker in a fit."""

from collections.abc import Sequence
from dataclasses import replace

from gbdist.engines.cores import apply_n_jobs
from gbdist.engines.dask.worker import Offer
from gbdist.gpu import GpuError
from gbdist.training.context import WorkerContext
from gbdist.training.parameter_checks import named_gpus
from gbdist.training.params import RunConfig


def seat_workers(offers: Sequence[Offer], config: RunConfig) -> list[WorkerContext]:
    # Dask sets OMP_NUM_THREADS to 1 by itself; a worker's thread count is the user's wish.
    allowances = [replace(offer.allowance, thread_limit=None) for offer in offers]
    contexts = []
    for rank, device in enumerate(_devices(offers, config)):
        cores = min(offers[rank].n_threads, allowances[rank].share(allowances))
        contexts.append(
            WorkerContext(rank, len(offers), device, apply_n_jobs(config.n_jobs, cores))
        )
    return contexts


def _devices(offers: Sequence[Offer], config: RunConfig) -> Sequence[int | None]:
    """Give each worker the first of its GPUs that no other has.

    That is its own under dask-cuda, which puts a different GPU first for each worker.
    """
    named = named_gpus(config.device)
    taken: set[tuple[str, str]] = set()
    devices = []
    for rank, offer in enumerate(offers):
        free = {
            index: (offer.allowance.machine, address)
            for index, address in enumerate(offer.gpus)
            if (offer.allowance.machine, address) not in taken
        }
        device = next((index for index in named or free if index in free), None)
        if device is None:
            if config.device in ("auto", "cpu"):
                return [None] * len(offers)
            reason = offer.no_gpu_reason or (
                f"It sees {len(offer.gpus)}, which other workers have or device doesn't name. "
                "Start one worker for each GPU, or lower n_workers."
            )
            raise GpuError(
                f"device={config.device!r} needs a GPU for each Dask worker, but rank {rank} "
                f"(host {offer.host}) has none. {reason}"
            )
        taken.add(free[device])
        devices.append(device)
    return devices
