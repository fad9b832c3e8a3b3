"""Checks a machine by using it. Each check yields findings, or raises an error with a remedy."""

import fcntl
import functools
import ipaddress
import os
import platform
import socket
import statistics
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from gbdist import __version__, gpu
from gbdist.distributed import Communicator, MemoryStore, NcclDeviceCommunicator, init_process_group
from gbdist.distributed.environment import read_job
from gbdist.distributed.errors import describe_exception
from gbdist.distributed.nccl.library import NcclLibrary
from gbdist.distributed.network import resolve_token
from gbdist.gpu import compiler
from gbdist.gpu.runtime import load_cupy

_TIMEOUT = 60.0
_PACKAGES = ("numpy", "scipy", "scikit-learn", "narwhals", "dask", "mpi4py", "onnx", "matplotlib")
_SIOCGIFADDR = 0x8915

Findings = Iterator[str]


class Problem(Exception):
    """Something that the user should fix."""


def run(job_backend: str | None = None) -> int:
    """Print the report, and return the exit status: 1 if there is something to fix."""
    checks: dict[str, Callable[[], Findings]] = {
        "Versions": _versions,
        "CPU": _cpu,
        "GPUs": _gpus,
        "CUDA kernels": _kernel,
        "Interfaces": _interfaces,
        "Launcher": _launcher,
        "All-reduce": functools.partial(_across_job, job_backend) if job_backend else _locally,
    }
    lines, problems = [f"gbdist doctor on {socket.gethostname()}"], []
    for title, check in checks.items():
        lines.append(title)
        try:
            for finding in check():
                lines.append(f"  {finding}")
        except Exception as error:
            problems.append(f"  {title}: {error}")
            lines.append(f"  FAILED: {describe_exception(error)}")
    lines += ["To fix", *problems] if problems else ["Nothing to fix."]
    print("\n".join(lines) + "\n", end="")  # In one piece, as a job's ranks share a terminal.
    return 1 if problems else 0


def _versions() -> Findings:
    yield f"gbdist {__version__}, Python {platform.python_version()}, {platform.platform()}"
    for name in _PACKAGES:
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            yield f"{name} is not installed"


def _cpu() -> Findings:
    # Imported here, where a missing extension is a finding.
    from gbdist.engines.cores import thread_count
    from gbdist.numerics.extension import native

    yield f"{native.instruction_set()} kernels"
    yield f"a fit uses {thread_count(None)} of {os.cpu_count()} cores"


def _gpus() -> Findings:
    try:
        gpu.require_devices([0])
    except gpu.GpuError as error:
        if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise
        yield f"none, so fits run on the CPU. {error}"
        return
    for index in range(gpu.device_count()):
        card = gpu.Device(index).properties
        major, minor = card.compute_capability
        yield f"cuda:{index} {card.name}, sm_{major}{minor}, {card.total_memory / 2**30:.0f} GiB"
    library = NcclLibrary()
    major, rest = divmod(library.nccl.get_version(), 10000)
    yield f"NCCL {major}.{rest // 100}.{rest % 100}"
    if obstacle := library.obstacle_to_nonblocking():
        raise Problem(f"NCCL would run in blocking mode, because {obstacle}.")


def _kernel() -> Findings:
    try:
        yield f"CuPy {load_cupy().__version__}"
        yield "NVRTC {}.{}".format(*compiler.load_nvrtc().getVersion())
    except gpu.GpuError as error:
        if gpu.device_count():
            raise
        yield f"not compiled. {error}"
        return
    start = time.perf_counter()
    if gpu.device_count():
        gpu.Device(0).load_module("bitwise")
        done = "compiled a kernel and loaded it on cuda:0"
    else:
        compiler.compile_sources(
            compiler.read_sources("bitwise"), compiler.options_for("sm_80", {})
        )
        done = "compiled a kernel for sm_80"
    yield f"{done} in {time.perf_counter() - start:.2f} s"


def _interfaces() -> Findings:
    addresses: dict[str, list[str]] = {name: [] for _, name in socket.if_nameindex()}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name, found in addresses.items():
            with suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found.append(socket.inet_ntoa(reply[20:24]))
    with suppress(OSError):
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            addresses.setdefault(name, []).append(str(ipaddress.IPv6Address(int(digits, 16))))
    for name, found in addresses.items():
        if found:
            yield f"{name}: {', '.join(found)}"


def _launcher() -> Findings:
    job = read_job()
    yield f"{job.launcher}, rank {job.rank} of {job.world_size}" if job.launcher else "none found"
    if resolve_token(None):
        yield "GBDIST_TOKEN is set"
    elif job.single_host is False:
        raise Problem("This job spans several machines. Set GBDIST_TOKEN to one secret on all.")
    else:
        yield "GBDIST_TOKEN is not set, so groups listen on loopback only"


def _locally() -> Findings:
    yield _on_threads("tcp", [{}, {}])
    if count := gpu.device_count():
        # Ranks on threads are several communicators in one process.
        yield _on_threads("nccl", [{"device": i, "needs_sync": True} for i in range(count)])


def _on_threads(backend: str, options: list[dict[str, Any]]) -> str:
    join = functools.partial(
        init_process_group, backend, world_size=len(options), store=MemoryStore(), timeout=_TIMEOUT
    )

    def run_rank(rank: int) -> str:
        with join(rank=rank, **options[rank]) as comm:
            return _time_allreduce(comm)

    with ThreadPoolExecutor(len(options)) as pool:
        return next(pool.map(run_rank, range(len(options))))


def _across_job(backend: str) -> Findings:
    # This process holds one communicator.
    with init_process_group(backend, timeout=_TIMEOUT, needs_sync=False) as comm:
        yield _time_allreduce(comm)


def _time_allreduce(comm: Communicator) -> str:
    small, large = (_median_seconds(comm, size) for size in (8, 4 << 20))
    return (
        f"{comm.backend}, {comm.world_size} ranks: 8 bytes in {small * 1e6:.0f} us, "
        f"4 MiB in {large * 1e3:.1f} ms"
    )


def _median_seconds(comm: Communicator, size: int) -> float:
    stream = comm.stream if isinstance(comm, NcclDeviceCommunicator) else None
    values = np.full(size // 8, comm.rank + 1, np.int64)
    buffer: Any = values if stream is None else stream.to_device(values)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        comm.allreduce(buffer, "max")
        if stream is not None:
            stream.synchronize()
        seconds.append(time.perf_counter() - start)
    if ((values if stream is None else stream.download(buffer)) != comm.world_size).any():
        raise Problem(f"The {comm.backend} all-reduce gave wrong numbers. Check the hardware.")
    return statistics.median(seconds)
