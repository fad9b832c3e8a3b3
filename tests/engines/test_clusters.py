"""examples/cluster.py under each job launcher, and ranks that meet through an awkward network."""

import functools
import os
import runpy
import socket
import sys
from contextlib import closing

import pytest

from benchmarks.faults.network import Relays
from gbdist import GBDistClassifier, load_model
from gbdist.distributed import DistributedError, MemoryStore, TCPStore, init_process_group
from tests import checkout
from tests.distributed.support import free_port, in_threads
from tests.engines.support import data, fingerprint, regressor, unbroken

EXAMPLE = checkout.ROOT / "examples" / "cluster.py"
ROWS = 20
SMALL = ["--rows", ROWS]

# Starts the tasks of a job on two machines, with the variables that srun's manual lists.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2
export SLURM_JOB_NODELIST='127.0.0.[1-2]' SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_LOCALID=0
SLURM_PROCID=1 SLURM_NODEID=1 GBDIST_BIND_ADDRESS=127.0.0.2 timeout 100 "$@" &
SLURM_PROCID=0 SLURM_NODEID=0 GBDIST_BIND_ADDRESS=127.0.0.1 timeout 100 "$@"
status=$?
wait $! && exit $status
"""


@functools.cache
def one_process():
    X, y = runpy.run_path(EXAMPLE)["read_blocks"](range(64), ROWS)
    return fingerprint(GBDistClassifier(n_estimators=30, device="cpu").fit(X, y))


def output_of(*command, cwd=checkout.ROOT, **variables):
    return checkout.run(*command, cwd=cwd, PYTHONPATH=checkout.search_path(), **variables).strip()


@pytest.mark.parametrize("backend", ["tcp", "mpi"])
def test_the_example_under_mpirun(backend):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", 200, "-n", 2]
    output = output_of(*mpirun, sys.executable, EXAMPLE, *SMALL, "--backend", backend)
    assert output == f"2 ranks, fingerprint {one_process()}"


@pytest.mark.torchrun
def test_the_example_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3]
    store = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    output = output_of(*torchrun, *store, EXAMPLE, *SMALL)
    assert output == f"3 ranks, fingerprint {one_process()}"


DIES_ONCE = """
import os, signal
from gbdist.distributed import init_process_group
from tests.engines.support import data, fingerprint, regressor, strike

with init_process_group("tcp", timeout=100) as comm:
    X, y = (array[1000 * comm.rank :][:1000] for array in data())
    rounds = []
    callbacks = [lambda state: rounds.append(state.iteration), strike(".", 0, 5)]
    model = regressor(checkpoint_dir="saved", checkpoint_every=2, callbacks=callbacks)
    model.fit(X, y, comm=comm)
    if comm.rank == 0:
        print(rounds, fingerprint(model))
"""


@pytest.mark.torchrun
def test_a_restart_by_torchrun_goes_on_from_the_checkpoint(tmp_path):
    (tmp_path / "train.py").write_text(DIES_ONCE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    options = ["--max-restarts", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    assert output_of(*torchrun, *options, "train.py", cwd=tmp_path) == f"[4, 5, 6, 7] {unbroken()}"


def test_the_batch_file_in_the_environment_of_slurm(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    job = {"SLURM_JOB_ID": os.getpid(), "SLURM_CPUS_PER_TASK": 1, "BACKEND": "tcp", "PATH": path}
    output = output_of("bash", "examples/cluster.sbatch", *SMALL, cwd=tmp_path, **job)
    assert output == f"2 ranks, fingerprint {one_process()}"
    assert fingerprint(load_model(tmp_path / "model.gbdist")) == one_process()
    assert any((tmp_path / "checkpoints" / str(os.getpid())).iterdir())


def fit_half(rank, store, **options):
    group = {"rank": rank, "world_size": 2, "store": store, "timeout": 60}
    with init_process_group("tcp", **group, **options) as comm:
        X, y = (array[1000 * rank :][:1000] for array in data())
        return fingerprint(regressor().fit(X, y, comm=comm))


def test_a_fit_through_addresses_that_differ_from_the_bound_ones():
    store = MemoryStore()
    with closing(Relays(2)) as network:
        places = network.places()
        outcomes = in_threads(lambda rank: fit_half(rank, store, **places[rank].options), [0, 1])
    assert outcomes == [unbroken()] * 2


def test_a_wrong_advertised_address_is_an_error_that_lists_what_was_tried():
    store, options = MemoryStore(), {"bind_address": "127.0.0.1", "advertise_address": "127.0.0.9"}
    for outcome in in_threads(lambda rank: fit_half(rank, store, **options), [0, 1]):
        assert isinstance(outcome, DistributedError)
        assert "tried 127.0.0.9:" in str(outcome) and "advertise_address" in str(outcome)


def test_a_fixed_port_that_is_taken_is_a_clear_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(DistributedError, match=f"port {port} .*in use"):
            TCPStore("127.0.0.1", port, is_server=True)
        monkeypatch.setenv("GBDIST_PORT_RANGE", f"{port}-{port}")
        with pytest.raises(DistributedError, match=f"port {port} .*in use.*Choose other ports"):
            regressor(n_workers=2).fit(*data())
