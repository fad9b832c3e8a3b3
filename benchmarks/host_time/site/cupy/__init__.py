"""A CuPy whose GPUs do nothing, for the fits that the host-time benchmark times."""

from . import cuda

__all__ = ["cuda", "get_default_memory_pool"]
__version__ = "14.2.0"


def get_default_memory_pool() -> cuda.MemoryPool:
    return cuda.default_pool
