"""Loads NCCL through CuPy, adds the few calls that CuPy lacks, and explains NCCL's errors."""

import ctypes
import importlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gbdist.distributed.nccl import cupy_layout
from gbdist.gpu import GpuError
from gbdist.gpu.runtime import INSTALL_HINT, load_cupy

# Before 2.27 a non-blocking call kept its state in the calling thread, and we call from several.
MINIMUM_VERSION = (2, 27, 3)

# Values of ncclResult_t.
SUCCESS, SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 0, 2, 6, 7

_HANDLE = ctypes.c_void_p
_SIGNATURES = {
    "ncclCommFinalize": (ctypes.c_int, [_HANDLE]),
    "ncclCommSplit": (ctypes.c_int, [_HANDLE, ctypes.c_int, ctypes.c_int, _HANDLE, _HANDLE]),
    "ncclGetErrorString": (ctypes.c_char_p, [ctypes.c_int]),
    "ncclGetLastError": (ctypes.c_char_p, [_HANDLE]),
}

# What to do when NCCL's last warning has these words.
_REMEDIES = {
    "invalid device ordinal": (
        "The ranks on a machine must be allowed to open each other's GPUs. Under SLURM, ask for "
        "--gpus-per-node, not --gpus-per-task or --gpu-bind."
    ),
    "shared memory segment": "NCCL needs room in /dev/shm. In Docker, pass --shm-size=1g.",
    "connect to": "If that peer is alive, set NCCL_SOCKET_IFNAME to an interface that reaches it.",
}


class NcclLibrary:
    """Loads NCCL, or raises a `GpuError` that says how to get a version that will do.

    Attributes
    ----------
    nccl : module
        `cupy.cuda.nccl`.
    cdll : ctypes.CDLL
        The copy of NCCL that CuPy has loaded.
    version : tuple of int
        Its major, minor and patch numbers.
    """

    def __init__(self) -> None:
        load_cupy()
        self.nccl = importlib.import_module("cupy.cuda.nccl")
        if not self.nccl.available:
            raise GpuError(f"Several GPUs need NCCL, which CuPy could not load: {INSTALL_HINT}.")
        major, rest = divmod(self.nccl.get_version(), 10000)
        self.version = (major, *divmod(rest, 100))
        if self.version < MINIMUM_VERSION:
            needed, found = (".".join(map(str, each)) for each in (MINIMUM_VERSION, self.version))
            raise GpuError(
                f"Several GPUs need NCCL {needed} or later, found {found}, which can hang. Upgrade "
                "nvidia-nccl-cu12 or nvidia-nccl-cu13, whichever is installed, and any package "
                "that pins it or loads its own copy first, such as PyTorch."
            )
        self.cdll = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.cdll, name)
            function.restype, function.argtypes = result, arguments

    def obstacle_to_nonblocking(self) -> str | None:
        """Say what rules out NCCL's non-blocking mode, and how to mend it, if anything does."""
        value, source = _read_setting("NCCL_COMM_BLOCKING")
        if re.match(r"\s*\+?(0x)?0*1\b", value):  # NCCL parses it with strtoll.
            return f"NCCL_COMM_BLOCKING=1 is set in {source} (remove it)"
        if mismatch := cupy_layout.find_mismatch(self.nccl):
            return f"{mismatch} (use CuPy 14.2, or a newer gbdist)"
        return None

    def result_of(self, function: Callable[..., int | None], *args: Any) -> int:
        """Call NCCL, through CuPy or directly, and return its `ncclResult_t`."""
        try:
            return function(*args) or SUCCESS
        except self.nccl.NcclError as error:
            return int(error.status)
        except KeyError as error:
            # CuPy fails to look up the name of ncclInProgress, and of every later code.
            return int(error.args[0])

    def describe(self, result: int) -> str:
        text = self.cdll.ncclGetErrorString(result).decode(errors="replace")
        warning = self.cdll.ncclGetLastError(None).decode(errors="replace").strip()
        last = f" NCCL's last warning in this process: {warning}" if warning else ""
        remedies = "".join(f". {remedy}" for words, remedy in _REMEDIES.items() if words in warning)
        return f"NCCL error {result}: {text}.{last}{remedies}"


def _read_setting(name: str) -> tuple[str, str]:
    """Return the value that NCCL will find for a variable, or "", and where it is set.

    NCCL takes the first that it finds in the environment, the user's file and the system's. It
    reads the files only during initialization, which is too late for us to ask it.
    """
    if name in os.environ:
        return os.environ[name], "the environment"
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (user_file, "/etc/nccl.conf"):
        with suppress(OSError):
            if found := re.search(f"^{name}=(.*)", Path(path).read_text(errors="replace"), re.M):
                return found[1], path
    return "", ""
