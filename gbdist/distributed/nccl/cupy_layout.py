"""All that gbdist assumes about the private layout of CuPy's NCCL objects.

CuPy has no way to ask for a non-blocking communicator, and its `commSplit` hands NCCL a stack
address that a non-blocking split writes to after the call has returned. So we set the flag in the
config's C struct, and aim the split at the handle field of a communicator object.
"""

import ctypes
import sys
from typing import Any

_MAGIC = 0xCAFEBEEF
_UNSET = -(2**31)
_WORD = ctypes.sizeof(ctypes.c_void_p)


class _ConfigHead(ctypes.Structure):
    """The start of `ncclConfig_t`, to which NCCL only ever appends."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    )


def find_mismatch(nccl: Any) -> str | None:
    """Say how CuPy's objects differ from what the functions below assume, if they do."""
    if sys.implementation.name != "cpython":
        return "this Python is not CPython"
    room = nccl.NcclConfig.__basicsize__ - object.__basicsize__
    if room < ctypes.sizeof(_ConfigHead):
        return "NcclConfig is too small to hold NCCL's config"
    config = nccl.NcclConfig()
    head = _head_of(config)
    found = (head.size, head.magic, head.version, head.blocking)
    if found != (room, _MAGIC, nccl.get_build_version(), _UNSET):
        return "NcclConfig does not start with NCCL's config"
    if not _handle_is_last(nccl):
        return "NcclCommunicator does not end with NCCL's handle"
    return None


def nonblocking_config(nccl: Any) -> Any:
    config = nccl.NcclConfig()
    _head_of(config).blocking = 0
    return config


def blank_communicator(nccl: Any) -> Any:
    """Make an object with a null handle, which we keep even if its `__init__` then raises.

    CuPy raises on ncclInProgress, which is the normal result of a non-blocking initialization.
    """
    return nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)


def handle_field(communicator: Any) -> ctypes.c_void_p:
    """View the place where a communicator object keeps its `ncclComm_t`."""
    end = id(communicator) + type(communicator).__basicsize__
    return ctypes.c_void_p.from_address(end - _WORD)


def _head_of(config: Any) -> _ConfigHead:
    return _ConfigHead.from_address(id(config) + object.__basicsize__)


def _handle_is_last(nccl: Any) -> bool:
    probe = blank_communicator(nccl)
    field = handle_field(probe)
    if type(probe).__basicsize__ < object.__basicsize__ + _WORD or field.value or probe.comm:
        return False
    try:
        field.value = _MAGIC
        return bool(probe.comm == _MAGIC)
    finally:
        field.value = None  # Or the probe would destroy that "handle" when it is dropped.
