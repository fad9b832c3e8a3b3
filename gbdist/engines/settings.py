"""The parameters that say where a fit runs and how it recovers. None of them changes the model."""

import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from gbdist.distributed.timeouts import Timeout, as_duration

_DEVICES = "'auto', 'cpu', 'cuda', one GPU such as 'cuda:1', or a list of GPUs"


@dataclass(frozen=True)
class Settings:
    """The user's values, as given. Making one raises if any is invalid."""

    device: Any = "auto"
    n_workers: int | None = None
    launcher: str = "threads"
    n_jobs: int | None = None
    timeout: Timeout = None  # None reaches the process group, which knows each backend's default.
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int = 10
    max_restarts: int = 0

    def __post_init__(self) -> None:
        if self.n_workers is not None:
            _check_integer("n_workers", self.n_workers, 1)
        _check_integer("checkpoint_every", self.checkpoint_every, 1)
        _check_integer("max_restarts", self.max_restarts, 0)
        check_n_jobs(self.n_jobs)
        if self.launcher not in ("threads", "processes"):
            raise ValueError(
                f"launcher must be 'threads' or 'processes'; got {self.launcher!r}. For Dask, "
                "pass Dask collections to fit; under torchrun, mpirun or srun, pass comm=."
            )
        if self.timeout is not None:
            as_duration(self.timeout, "timeout")
        folder = self.checkpoint_dir
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise ValueError(f"checkpoint_dir must be the path of a folder; got {folder!r}.")
        gpus = named_gpus(self.device)
        if gpus is not None and self.n_workers not in (None, len(gpus)):
            raise ValueError(
                f"device={self.device!r} names {len(gpus)} GPU(s), but n_workers={self.n_workers} "
                "and each worker needs its own. Leave n_workers out, or use device='cuda'."
            )

    @property
    def folder(self) -> str | None:
        """`checkpoint_dir`, made absolute so that it means the same to every worker."""
        if self.checkpoint_dir is None:
            return None
        return os.path.abspath(os.path.expanduser(self.checkpoint_dir))


def named_gpus(device: Any) -> tuple[int, ...] | None:
    """The GPUs that `device` names, or None for "auto", "cpu" and "cuda"."""
    if isinstance(device, str) and device in ("auto", "cpu", "cuda"):
        return None
    names = device if isinstance(device, list | tuple) else [device]
    found = [re.fullmatch(r"cuda:(\d+)", name) for name in names if isinstance(name, str)]
    gpus = tuple(int(match[1]) for match in found if match)
    if not gpus or len(gpus) < len(names):
        raise ValueError(f"device must be {_DEVICES}; got {device!r}.")
    if len(set(gpus)) < len(gpus):
        raise ValueError(f"device names a GPU twice, but each worker needs its own: {device!r}.")
    return gpus


def check_n_jobs(n_jobs: Any) -> None:
    if n_jobs is not None and (not _is_integer(n_jobs) or n_jobs == 0):
        raise ValueError(
            "n_jobs must be the number of threads for each worker, None or -1 for all cores, "
            f"or -2 for all but one; got {n_jobs!r}."
        )


def _check_integer(name: str, value: Any, lowest: int) -> None:
    if not _is_integer(value) or value < lowest:
        raise ValueError(f"{name} must be an integer of at least {lowest}; got {value!r}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
