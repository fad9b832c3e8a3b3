"""Process groups that never hang: collectives over TCP, NCCL and MPI.

Every wait has a deadline, and a failure on one rank becomes an error on every rank that
names it. Nothing here knows about trees.
"""

from gbdist.distributed.communicator import Communicator
from gbdist.distributed.errors import DistributedError, DistributedTimeoutError
from gbdist.distributed.group import init_process_group, init_process_group_async
from gbdist.distributed.nccl import NcclDeviceCommunicator
from gbdist.distributed.stores import FileStore, MemoryStore, Store, TCPStore
from gbdist.distributed.timeouts import default_timeout

__all__ = [
    "Communicator",
    "DistributedError",
    "DistributedTimeoutError",
    "FileStore",
    "MemoryStore",
    "NcclDeviceCommunicator",
    "Store",
    "TCPStore",
    "default_timeout",
    "init_process_group",
    "init_process_group_async",
]
