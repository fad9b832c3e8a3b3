"""What can be counted without a GPU: reads, launches, allocations, memory and compiled code."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gbdist import GBDistRanker, GBDistRegressor
from gbdist.backends.cuda import matrix as device_matrix
from gbdist.backends.cuda.records import TREE_STORAGE, Argument
from tests.backends.cuda.problems import (
    best_first,
    bytes_in_use,
    cuda,
    grow_levels,
    make_trainer,
    problem,
    start_round,
)
from tests.gpu.nvrtc import compile_report
from tests.ranks import run_ranks

MODULES = [
    "bin",
    "curves",
    "edges",
    "gradients",
    "grow",
    "hash",
    "lambdarank",
    "leaves",
    "metrics",
    "partition",
    "predict",
    "quantiles",
    "split",
]
HISTOGRAMS = [
    (size, weighted, counted) for size in (0, 1, 2) for weighted, counted in np.ndindex(2, 2)
]


@pytest.mark.parametrize("schedule", [None, best_first(20)], ids=["depthwise", "best first"])
@pytest.mark.parametrize("grouped", [False, True], ids=["alone", "nccl"])
def test_the_host_neither_reads_nor_waits_inside_a_tree(emulator, schedule, grouped):
    setup = problem(max_depth=8, schedule=schedule)

    def grow(comm):
        with cuda(0, comm) as backend:
            trainer = make_trainer(backend, setup)
            emulator.counters.reset()
            start_round(trainer, setup, comm)
            grow_levels(trainer, setup, comm=comm)
            assert (emulator.counters.host_reads, emulator.counters.syncs) == (0, 0)
            assert len(trainer.finish_tree(add_to_scores=True).nodes) >= 39
            assert emulator.counters.host_reads == 1

    run_ranks(grow, 1, "nccl", needs_sync=False) if grouped else grow(None)


@pytest.mark.parametrize("depth", [1, 4, 9])
def test_a_level_is_five_launches_whatever_its_width(emulator, depth):
    setup = problem(3000, max_depth=depth, max_bin=8)
    with cuda() as backend:
        trainer = make_trainer(backend, setup)
        emulator.counters.reset()
        start_round(trainer, setup)
        grow_levels(trainer, setup)
        tree = trainer.finish_tree(add_to_scores=True)
    assert len(tree.nodes) > 2 ** (depth - 1)
    assert emulator.counters.launches == 5 * depth + 7


def counts_by_round(emulator, n_columns=40, **parameters):
    """(allocations, host reads) so far, after each round of a whole fit with an eval set."""
    setup, counts = problem(600, n_columns), []
    X, y = setup.matrix, setup.labels
    X[:, 5] = np.arange(600) % 70

    def note(state):
        counts.append((emulator.counters.allocations, emulator.counters.host_reads))

    model = GBDistRegressor(n_estimators=4, device="cuda", callbacks=[note], **parameters)
    model.fit(X, y, eval_set=[(X, y)])
    return np.array(counts)


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_depth": 4, "subsample": 0.5, "colsample_bytree": 0.2, "categorical_features": [5]},
        {"max_depth": 14, "n_columns": 6},
        {"max_leaves": 12},
        {"objective": "huber", "max_depth": 3},
    ],
    ids=str,
)
def test_a_fit_allocates_nothing_after_its_first_round(emulator, parameters):
    allocations = counts_by_round(emulator, **parameters)[:, 0]
    assert len(set(allocations)) == 1


def test_a_round_of_a_fit_reads_its_tree_and_its_metric_and_no_more(emulator):
    assert np.diff(counts_by_round(emulator, n_columns=6, max_depth=8)[:, 1]).tolist() == [2] * 3


def test_a_round_of_lambdarank_reads_only_its_tree(emulator):
    X, counts = np.random.default_rng(0).random((300, 4)), []
    callbacks = [lambda state: counts.append(emulator.counters.host_reads)]
    ranker = GBDistRanker(n_estimators=4, max_depth=3, device="cuda", callbacks=callbacks)
    ranker.fit(X, (3 * X[:, 0]).round(), qid=np.arange(300) // 20)
    assert np.diff(counts).tolist() == [1] * 3


def test_memory_for_each_row_and_its_release(emulator, monkeypatch):
    monkeypatch.setattr(device_matrix, "CHUNK_BYTES", 50_000)
    setup, peaks, before = problem(8000, 28), [], bytes_in_use(emulator)
    for n_rows in (4000, 8000):
        part = replace(setup, matrix=setup.matrix[:n_rows], labels=setup.labels[:n_rows])
        emulator.counters.reset()
        with cuda() as backend:
            trainer = make_trainer(backend, part)
            start_round(trainer, part)
            grow_levels(trainer, part)
            trainer.finish_tree(add_to_scores=True)
        peaks.append(emulator.counters.peak_bytes)
        assert emulator.counters.live_bytes[0] == before
    assert peaks[1] - peaks[0] == 4000 * (32 + 32)  # Its bins, and 32 bytes of state.


def test_a_sparse_matrix_is_never_made_dense(emulator):
    setup = problem(3000, 400, max_bin=4, max_depth=2, sparse=True)
    X = setup.matrix.multiply(np.random.default_rng(0).random((3000, 400)) < 0.01).tocsr()
    X.eliminate_zeros()
    before = bytes_in_use(emulator)
    emulator.counters.reset()
    with cuda() as backend:
        make_trainer(backend, replace(setup, matrix=X))
    assert emulator.counters.peak_bytes - before < 3000 * 400 // 2


def test_finding_the_end_of_a_sparse_chunk_copies_nothing(monkeypatch):
    monkeypatch.setattr(device_matrix, "CHUNK_BYTES", 12_000)
    X = scipy.sparse.eye_array(100_000, format="csr")
    assert X.indptr.dtype == np.int32
    tracemalloc.start()
    try:
        end, (_, peak) = device_matrix._chunk_end(X, 500, 0), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert end == 1500 and peak < X.indptr.nbytes


def test_a_record_is_described_to_cupy_once_and_not_at_each_launch():
    record = Argument.of(TREE_STORAGE)
    first = record.__array_interface__
    record.update(n_slots=3)
    assert record.__array_interface__ is first and first["data"][0] == record.ctypes.data


def histogram_report(variant, target="sm_90"):
    defines = dict(zip(("BIN_BYTES", "WEIGHTED", "COUNTED"), variant, strict=True))
    return compile_report("histogram", target, defines)


def assert_all_in_registers(report):
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report.log)
    assert frames and set(frames) == {("0", "0")}, report.log


@pytest.mark.parametrize("module", MODULES)
def test_no_kernel_spills_registers_or_rounds_unlike_the_host(module):
    report = compile_report(module, "sm_90")
    assert_all_in_registers(report)
    # The emulator runs the host compiler's code, so only this sees NVRTC's. The assembler may fuse
    # operations that lack `.rn`, and `min` and `max` drop a NaN that a comparison would keep.
    operations = set(re.findall(r"\s([a-z][\w.]*)\.f(?:32|64)\s", report.ptx))
    arithmetic = {name for name in operations if not re.match("ld|st|mov|selp|setp|cvt", name)}
    assert operations and not any(".ftz" in name for name in operations)
    assert arithmetic <= {"add.rn", "sub.rn", "mul.rn", "div.rn", "rcp.rn", "neg", "abs"}


def test_packing_histograms_spills_no_registers():
    assert_all_in_registers(compile_report("scatter", "sm_90"))


@pytest.mark.parametrize(
    ("variant", "target"),
    [(variant, "sm_90") for variant in HISTOGRAMS] + [((1, 0, 0), "sm_75"), ((1, 0, 0), "sm_80")],
    ids=str,
)
def test_histograms_use_native_shared_atomics_and_spill_no_registers(variant, target):
    report = histogram_report(variant, target)
    assert_all_in_registers(report)
    # Other atomics on shared memory, or on generic addresses, may be compare-and-swap loops.
    atomics = set(re.findall(r"\b(?:atom|red)\.(\S+)", report.ptx))
    assert atomics == {"shared.add.u32", "global.add.u64"}
