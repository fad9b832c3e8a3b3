"""Wrong numbers from an emulated GPU are found in the stage that they come from."""

import numpy as np
import pytest

from gbdist import gpu
from gbdist.distributed import NcclDeviceCommunicator
from gbdist.doctor import Problem, stages
from gbdist.doctor.child import Reporter

pytestmark = pytest.mark.usefixtures("emulator")


def stage_of_problem(match, check, *args):
    begun = []
    with pytest.raises(Problem, match=match):
        check(Reporter(lambda kind, value: kind == "stage" and begun.append(value)), *args)
    return begun[-1]


def corrupt_uploads(monkeypatch, is_hit):
    upload = gpu.Stream.upload

    def faulty(stream, target, source):
        upload(stream, target, source[::-1] if is_hit(stream, source) else source)

    monkeypatch.setattr(gpu.Stream, "upload", faulty)


def is_matrix(source):
    return source.dtype == np.float32 and source.ndim == 2


def alter_launches(monkeypatch, name, alter):
    launch = gpu.Stream.launch

    def faulty(stream, kernel, grid, block, args, shared_mem=0):
        if kernel.name == name:
            grid, args = alter(grid, args)
        launch(stream, kernel, grid, block, args, shared_mem)

    monkeypatch.setattr(gpu.Stream, "launch", faulty)


def test_a_wrong_copy(monkeypatch):
    corrupt_uploads(monkeypatch, lambda stream, source: True)
    assert stage_of_problem("back differ.*should be 0", stages.one_gpu, 0) == "copy"


@pytest.mark.parametrize(
    ("kernel", "stage"),
    [
        ("copy_cells", "kernel launch"),
        ("add_trees_compact", "prediction"),
        ("write_results", "prediction"),
    ],
)
def test_a_kernel_that_does_nothing(monkeypatch, kernel, stage):
    alter_launches(monkeypatch, kernel, lambda grid, args: (0, args))
    assert stage_of_problem("differ", stages.one_gpu, 0) == stage


def test_a_wrong_first_tree(monkeypatch):
    corrupt_uploads(monkeypatch, lambda stream, source: is_matrix(source))
    stage = stage_of_problem("first in tree 0, node 0, whose", stages.one_gpu, 0)
    assert stage == "gradients and first tree"


def test_scores_that_miss_their_update(monkeypatch):
    def add_nothing(args):
        return [np.int32(0) if isinstance(arg, np.int32) else arg for arg in args]

    alter_launches(monkeypatch, "finish_tree", lambda grid, args: (grid, add_nothing(args)))
    assert stage_of_problem("first in tree 1", stages.one_gpu, 0) == "later trees"


def test_a_device_array_that_is_read_wrongly(monkeypatch):
    adopt = gpu.Stream.adopt

    def faulty(stream, array):
        view = adopt(stream, array)
        return stream.to_device(2 * stream.download(view)) if is_matrix(view) else view

    monkeypatch.setattr(gpu.Stream, "adopt", faulty)
    stage = stage_of_problem("whose threshold", stages.one_gpu, 0)
    assert stage == "bin edges of a device array"


def test_an_all_reduce_that_does_nothing(monkeypatch):
    comms = set()
    monkeypatch.setattr(NcclDeviceCommunicator, "allreduce", lambda comm, *args: comms.add(comm))
    monkeypatch.setattr(stages, "_on_threads", on_threads_to_the_end)
    try:
        assert stage_of_problem("wrong numbers", stages.across_gpus, [0, 1]) == "all-reduce"
    finally:
        on_threads_to_the_end(lambda comm: comm.close(), comms)


def on_threads_to_the_end(function, items):
    """Leaves no thread running, as this process lives on."""
    with stages.ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def test_a_fit_that_is_wrong_on_the_second_gpu(monkeypatch):
    corrupt_uploads(monkeypatch, lambda stream, source: stream.device.index and is_matrix(source))
    assert stage_of_problem("model differs", stages.across_gpus, [0, 1]) == "fit on threads"
