"""A process group of the processes that mpirun started."""

import json
from typing import Self

import numpy as np

from gbdist import __version__
from gbdist.distributed.collectives import Collectives
from gbdist.distributed.communicator import Communicator
from gbdist.distributed.environment import read_job, warn_if_alone_in_group
from gbdist.distributed.errors import DistributedError, DistributedTimeoutError
from gbdist.distributed.lifecycle import INITIALIZATION
from gbdist.distributed.membership import as_integer
from gbdist.distributed.mpi.wire import MpiWire
from gbdist.distributed.mpi.world import WORLD, Address
from gbdist.distributed.notices import check_departures, parting_notice, read_parting
from gbdist.distributed.rendezvous import check_terms, timed_out
from gbdist.distributed.subgroups import Subgroup, form_groups
from gbdist.distributed.timeouts import Deadline, Timeout, resolve_timeout


class MpiCommunicator(Communicator):
    """Host buffers over MPI. Naming and stopping a dead rank is left to mpirun."""

    backend = "mpi"

    def __init__(self, rank: int | None, world_size: int | None, timeout: Timeout) -> None:
        job = read_job()
        if world_size is None and job.world_size == 1:
            warn_if_alone_in_group(job)
        self._stated_rank = None if rank is None else as_integer(rank, "rank")
        self._job = job if world_size is None else None
        self._stated_size = (
            job.world_size if world_size is None else as_integer(world_size, "world_size")
        )
        self._wire: MpiWire | None = None
        self._departed: dict[int, int] = {}
        self._prepare(job.rank or 0, self._stated_size or 1, resolve_timeout("mpi", timeout))

    def _initialize(self, deadline: Deadline) -> None:
        members = WORLD.join(deadline)
        rank, size = WORLD.comm.Get_rank(), len(members)
        self._link(rank, members)
        if size == 1 and self._job is not None and self._job.has_peers:
            library = WORLD.mpi.get_vendor()[0]
            raise DistributedError(
                f"This process is {self._job}, but MPI made it rank 0 of 1: the library that "
                f"mpi4py loaded ({library}) does not work with that launcher. Use the library's "
                "own mpirun, build mpi4py with the launcher's mpicc, or use the 'tcp' backend."
            )
        if self._stated_rank not in (None, rank) or self._stated_size not in (None, size):
            raise DistributedError(
                f"MPI made this process rank {rank} of {size}, but rank={self._stated_rank} and "
                f"world_size={self._stated_size} were expected. Leave both out, and start the "
                "job with the mpirun of the MPI library that mpi4py loads."
            )
        self._agree(f"{INITIALIZATION} of gbdist {__version__}", deadline)

    def _link(self, rank: int, members: list[Address]) -> None:
        self.rank, self.world_size = rank, len(members)
        self._wire = MpiWire(rank, members, self._poll)
        self._collectives = Collectives(rank, len(members), self._wire, lambda: self._sequence)

    def _divide(self, subgroup: Subgroup, deadline: Deadline) -> Self | None:
        assert self._wire is not None
        self._sequence += 1
        card = [subgroup.terms(), subgroup.color, subgroup.key, WORLD.new_tag()]
        text = np.frombuffer(json.dumps(card).encode(), np.uint8)
        cards = self._collectives.allgather(subgroup.kind, text, deadline)
        terms, colors, keys, tags = zip(*(json.loads(c.tobytes()) for c in cards), strict=True)
        check_terms(terms)
        for ranks in form_groups(list(zip(colors, keys, strict=True))):
            if self.rank in ranks:
                members = [Address(self._wire.members[r].process, tags[r]) for r in ranks]
                child = subgroup.child = type(self)(None, None, subgroup.timeout)
                child._link(ranks.index(self.rank), members)
                child._start_owner()
                return child
        return None

    def _poll(self) -> None:
        if self._wire is not None and not WORLD.mpi.Is_finalized():
            for peer, notice in self._wire.notices():
                match read_parting(notice):
                    case DistributedError() as error:
                        self._fail(error)
                    case count:
                        self._departed[peer] = count
            check_departures(self._departed, self._wire.name, self.rank, self._sequence)

    def _announce(self, error: DistributedError) -> None:
        """Left to `_release`, which follows at once on the thread that may call MPI."""

    def _explain_timeout(self, description: str, waited: float) -> DistributedError:
        awaited = None if self._wire is None else self._wire.awaited
        problem = (
            "some process did not arrive, and MPI does not tell which"
            if awaited is None
            else f"it was waiting for rank {awaited}, which may in turn be waiting for another"
        )
        if description.startswith(INITIALIZATION):
            return timed_out(waited, f"MPI, in {self._name()}", problem, ())
        return DistributedTimeoutError(
            f"Timed out after {waited:.1f} s in {description} on {self._name()}: {problem}."
        )

    def _release(self, failed: bool) -> None:
        if isinstance(self._error, DistributedTimeoutError):
            WORLD.distrust()
        if self._wire is not None and not WORLD.mpi.Is_finalized():
            self._wire.leave(parting_notice(self._error, self._sequence))
