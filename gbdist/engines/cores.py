"""A rank's threads: its share of the affinity mask, the quota and OMP_NUM_THREADS."""

import functools
import math
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from gbdist.training import parameter_checks
from gbdist.training.group import Group

# No machine gains from more, and a typing error must not exhaust the system's threads.
MAX_THREADS = 1024


@dataclass(frozen=True)
class CpuLimits:
    """The cores that one process may use, and the identities that show who shares them."""

    machine: str
    process: str
    cpus: list[int]
    quota: float | None  # In cores.
    quota_group: str | None  # The cgroup that sets it.
    thread_limit: int | None  # OMP_NUM_THREADS, which holds for a process.

    @classmethod
    def here(cls) -> Self:
        quota, quota_group = _own_quota()
        first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        limit = int(first) if first.isdecimal() and int(first) else None
        process = f"{socket.gethostname()}/{os.getpid()}"
        return cls(_machine(), process, sorted(os.sched_getaffinity(0)), quota, quota_group, limit)

    def share(self, ranks: Sequence[Self]) -> int:
        """The cores that this rank gets, which is one of `ranks`."""
        local = [rank for rank in ranks if rank.machine == self.machine]
        claims = Counter(cpu for rank in local for cpu in rank.cpus)
        limits = [sum(1 / claims[cpu] for cpu in self.cpus)]
        if self.quota is not None:
            sharing = sum(rank.quota_group == self.quota_group for rank in local)
            limits.append(math.ceil(self.quota) / sharing)
        if self.thread_limit is not None:
            limits.append(self.thread_limit / sum(rank.process == self.process for rank in local))
        return max(1, math.floor(min(limits) + 1e-9))


def thread_count(n_jobs: int | None, n_workers: int = 1) -> int:
    """The threads for each of `n_workers` that divide this process's cores among them."""
    if n_jobs is not None and parameter_checks.n_jobs("n_jobs", n_jobs) > 0:
        return apply_n_jobs(n_jobs, 1)
    limits = CpuLimits.here()
    return apply_n_jobs(n_jobs, limits.share([limits] * n_workers))


def thread_count_in(group: Group, n_jobs: int | None) -> int:
    """The threads for this rank, given where the others run. A collective, whatever `n_jobs`."""
    ranks = [CpuLimits(**fields) for fields in group.allgather_json(asdict(CpuLimits.here()))]
    return apply_n_jobs(n_jobs, ranks[group.rank].share(ranks))


def apply_n_jobs(n_jobs: int | None, cores: int) -> int:
    """As in scikit-learn: a positive `n_jobs` holds, and a negative one counts down from all."""
    if n_jobs is None:
        return cores
    return min(int(n_jobs) if n_jobs > 0 else max(1, cores + 1 + int(n_jobs)), MAX_THREADS)


def read_quota(proc: Path = Path("/proc/self")) -> tuple[float | None, str | None]:
    """The tightest CPU quota on a process, in cores, and the identity of the cgroup that has it."""
    quotas = []
    for folder in _cgroup_folders(proc):
        # Version 2 writes "max 100000" for no limit, and version 1 a quota of -1.
        words = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            # By inode, since every container sees its own cgroup at the same path.
            quotas.append((int(words[0]) / int(words[1]), str(folder.stat().st_ino)))
    return min(quotas, default=(None, None))


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    """The folders of a process's CPU cgroup and of all its visible ancestors."""
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if system and system[0] in paths:
            own, root = paths[system[0]], mount[3]
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (Path(mount[4]) / part for part in (inside, *inside.parents))


# Read once: predicting a single row asks for it too.
_own_quota = functools.cache(read_quota)


@functools.cache
def _machine() -> str:
    # Containers on one machine have their own host names, but share its cores and its boot.
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip() or socket.gethostname()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
