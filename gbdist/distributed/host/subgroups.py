"""Requests for a subgroup, and who ends up in which."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from gbdist.distributed.buffers import abbreviate
from gbdist.distributed.config import as_integer
from gbdist.distributed.errors import describe_exception


@dataclass
class Subgroup:
    """One rank's call of ``split`` or ``new_group``.

    As a context manager it aborts and closes the child if the call ends in an error or is
    cancelled, even if the child had just formed.
    """

    kind: str
    color: int | None
    key: int
    timeout: timedelta
    members: list[int] | None = None
    child: Any = None  # The new communicator, as soon as it exists.

    def terms(self) -> dict[str, Any]:
        members = abbreviate(str(self.members), 200)
        return {"the call": self.kind, "the ranks of the new group": members}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.child is not None:
            self.child.abort(describe_exception(error))
            self.child.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.child is not None:
            self.child.abort(describe_exception(error))
            await self.child.close_async()


def check_members(ranks: Iterable[int], world_size: int) -> list[int]:
    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must be a list of integers; got {ranks!r}.")
    members = sorted(as_integer(rank, "each of ranks") for rank in ranks)
    if not members or len(set(members)) < len(members):
        raise ValueError(f"ranks must name at least one rank, and none twice; got {members}.")
    if members[0] < 0 or members[-1] >= world_size:
        raise ValueError(f"ranks must be from 0 to {world_size - 1}; got {members}.")
    return members


def form_groups(wishes: Sequence[tuple[int | None, int]]) -> list[list[int]]:
    """Given each rank's (color, key), list each group's old ranks in their new order."""
    groups: dict[int, list[int]] = {}
    for rank in sorted(range(len(wishes)), key=lambda rank: wishes[rank][1]):
        if (color := wishes[rank][0]) is not None:
            groups.setdefault(color, []).append(rank)
    return list(groups.values())
