"""The emulator holds stream capture to CUDA's rules. These tests call its CuPy directly."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from gbdist import gpu
from gbdist.distributed import MemoryStore, init_process_group
from tests.emulator import graphs, nccl
from tests.emulator.graphs import CUDARuntimeError
from tests.emulator.machine import MisuseError
from tests.emulator.test_kernels import JOB, open_probe


@pytest.fixture
def probe(emulator):
    stream, kernel = open_probe("use_record")
    out, job = stream.to_device(np.zeros(1)), np.zeros(1, JOB)
    stream.synchronize()
    job["out"], raw = out.ptr, stream._handle
    return SimpleNamespace(
        stream=stream,
        raw=raw,
        cuda=stream.device.cuda,
        out=out,
        job=job,
        launch=lambda: kernel.function((1,), (1,), (job, np.int64(7)), 0, raw),
    )


def capture(probe):
    probe.raw.begin_capture()
    probe.launch()
    return probe.raw.end_capture()


def raises(status):
    return pytest.raises(CUDARuntimeError, match=f"error {status}")


def test_nothing_runs_at_capture_and_arguments_are_frozen(probe):
    graph = capture(probe)
    assert probe.stream.download(probe.out)[0] == 0
    probe.job["negate"] = True
    graph.launch(probe.raw)
    assert probe.stream.download(probe.out)[0] == 7


def test_freed_memory_is_caught_even_if_its_address_is_used_again(probe):
    graph, address = capture(probe), probe.out.ptr
    del probe.out.pointer
    successor = probe.stream.device.empty(1, np.float64)
    assert successor.ptr == address
    with pytest.raises(MisuseError, match="was freed"):
        graph.launch(probe.raw)


def test_an_illegal_call_invalidates_the_capture(probe):
    graph, event, runtime = capture(probe), probe.stream.record().handle, probe.cuda.runtime
    for call, refusal in [
        (lambda: runtime.streamWaitEvent(probe.raw.ptr, event.ptr), raises(graphs.ISOLATION)),
        (lambda: runtime.eventRecord(event.ptr, probe.raw.ptr), pytest.raises(MisuseError)),
        (lambda: graph.launch(probe.raw), raises(graphs.UNSUPPORTED)),
    ]:
        probe.raw.begin_capture()
        with refusal:
            call()
        for later in (probe.launch, probe.raw.end_capture):
            with raises(graphs.INVALIDATED):
                later()
    with raises(graphs.ILLEGAL_STATE):
        probe.raw.end_capture()


@pytest.mark.parametrize(
    ("mode", "on_own_thread", "is_allowed"),
    [
        (graphs.GLOBAL, False, False),
        (graphs.THREAD_LOCAL, False, True),
        (graphs.THREAD_LOCAL, True, False),
        (graphs.RELAXED, True, True),
    ],
)
def test_the_mode_decides_who_may_allocate(probe, mode, on_own_thread, is_allowed):
    empty = probe.stream.device.empty
    probe.raw.begin_capture(mode)
    refusal = pytest.raises(gpu.GpuError, match=f"error {graphs.UNSUPPORTED}")
    with nullcontext() if is_allowed else refusal, ThreadPoolExecutor(1) as other:
        empty(1, np.int8) if on_own_thread else other.submit(empty, 1, np.int8).result()
    with nullcontext() if is_allowed else raises(graphs.INVALIDATED):
        probe.raw.end_capture()


def test_instantiating_and_a_first_launch_are_refused_behind_a_collective(probe):
    fresh, uploaded = capture(probe), capture(probe)
    uploaded.upload(probe.raw)
    options = {"rank": 0, "world_size": 1, "store": MemoryStore(), "device": 0, "timeout": 60}
    with init_process_group("nccl", needs_sync=False, **options) as comm:
        array = comm.stream.to_device(np.zeros(1))
        nccl.inject("kernel", delay=nccl.FOREVER)
        comm.allreduce(array)
        try:
            for call in (lambda: capture(probe), lambda: fresh.launch(probe.raw)):
                with pytest.raises(MisuseError, match="behind an unfinished collective"):
                    call()
            uploaded.launch(probe.raw)
        finally:
            comm.abort()
