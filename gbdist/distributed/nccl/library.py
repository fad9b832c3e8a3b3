"""CuPy's NCCL binding, the few calls that it lacks, and NCCL's results as plain numbers."""

import ctypes
import importlib
import os
from collections.abc import Callable
from typing import Any

from gbdist.distributed.nccl import cupy_layout
from gbdist.gpu import GpuError
from gbdist.gpu.runtime import INSTALL_HINT, load_cupy

SUCCESS, SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 0, 2, 6, 7

_HANDLE = ctypes.c_void_p
_SIGNATURES = {
    "ncclCommFinalize": (ctypes.c_int, [_HANDLE]),
    "ncclCommSplit": (ctypes.c_int, [_HANDLE, ctypes.c_int, ctypes.c_int, _HANDLE, _HANDLE]),
    "ncclGetErrorString": (ctypes.c_char_p, [ctypes.c_int]),
    "ncclGetLastError": (ctypes.c_char_p, [_HANDLE]),
}


class NcclLibrary:
    """Loads NCCL, or raises a `GpuError` that says how to get it.

    Attributes
    ----------
    nccl : module
        `cupy.cuda.nccl`.
    cdll : ctypes.CDLL
        The copy of NCCL that CuPy has loaded.
    """

    def __init__(self) -> None:
        load_cupy()
        self.nccl = importlib.import_module("cupy.cuda.nccl")
        if not self.nccl.available:
            raise GpuError(f"Several GPUs need NCCL, which CuPy could not load: {INSTALL_HINT}.")
        self.cdll = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.cdll, name)
            function.restype, function.argtypes = result, arguments

    def obstacle_to_nonblocking(self) -> str | None:
        """Say what rules out NCCL's non-blocking mode, and how to mend it, if anything does."""
        if os.environ.get("NCCL_COMM_BLOCKING") == "1":
            return "NCCL_COMM_BLOCKING=1 is set (unset it)"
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
        return f"NCCL error {result}: {text}.{last}"
