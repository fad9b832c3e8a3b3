"""The record of a run on real GPUs: the machine, the code, and what each stage found."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.gpu_check.stage import Outcome
from gbdist import gpu
from gbdist.distributed.nccl.library import NcclLibrary
from gbdist.gpu import compiler
from tests.checkout import ROOT
from tests.emulator.switch import SETTINGS

Record = dict[str, Any]

_GPU_CODE = ("kernels/common", "kernels/cuda", "gbdist/gpu", "gbdist/backends/cuda")
_GPU_CODE += ("gbdist/distributed/nccl",)


def is_emulated() -> bool:
    return SETTINGS in os.environ


def code_digest() -> str:
    """Changes whenever the code that runs on or drives a GPU does."""
    files = (path for folder in _GPU_CODE for path in (ROOT / folder).rglob("*.*"))
    paths = sorted(path for path in files if "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def resume(path: Path, commit: str | None) -> Record:
    """Start a record, with the stages of the one at `path` if that is of the same set-up."""
    setup = {
        "card": gpu.Device(0).properties.name,
        "gpus": gpu.device_count(),
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "versions": _versions(),
        "commit": commit or _first_line("git", "describe", "--always", "--dirty", "--abbrev=40"),
        "gpu_code": code_digest(),
    }
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # Not by commit, which writing the record itself changes.
    same = all(earlier.get(name) == value for name, value in setup.items() if name != "commit")
    return setup | {part: earlier[part] if same else {} for part in ("tests", "stages", "timings")}


def add(record: Record, name: str, outcome: Outcome) -> None:
    record["stages"][name] = {
        "passed": not outcome.problems,
        "seconds": outcome.seconds,
        "problems": outcome.problems,
        "notes": outcome.notes,
        "tests": outcome.tests,
    }
    record["tests"] = {
        kind: sum(stage["tests"].get(kind, 0) for stage in record["stages"].values())
        for kind in ("passed", "failed", "skipped")
    }
    record["timings"].pop(name, None)
    if outcome.timings:
        record["timings"][name] = outcome.timings


def write(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def _versions() -> dict[str, Any]:
    cuda = gpu.Device(0).cuda
    versions = {
        "python": platform.python_version(),
        "cuda_driver": cuda.runtime.driverGetVersion(),
        "nvrtc": "{}.{}".format(*compiler.load_nvrtc().getVersion()),
    }
    for library in ("gbdist", "cupy", "numpy", "xgboost"):
        try:
            versions[library] = report.version(library)
        except metadata.PackageNotFoundError:
            versions[library] = None
    try:
        versions["nccl"] = NcclLibrary().nccl.get_version()
    except gpu.GpuError:
        versions["nccl"] = None
    return versions


def _first_line(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return "unknown"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else "unknown"
