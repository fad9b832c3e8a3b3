"""CuPy's real binding, over the NCCL that does nothing."""

from cupy_backends.cuda.libs.nccl import *  # noqa: F403
