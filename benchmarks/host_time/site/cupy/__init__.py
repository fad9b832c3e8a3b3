"""A CuPy whose GPUs do nothing, for the fits that the host-time benchmark times."""

from types import SimpleNamespace

from . import cuda

__all__ = ["cuda", "get_default_memory_pool"]
__version__ = "14.2.0"


def get_default_memory_pool() -> SimpleNamespace:
    return SimpleNamespace(free_bytes=lambda: 0)
