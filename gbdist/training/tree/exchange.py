"""How the ranks' histograms meet, between building them and finding splits."""

from collections.abc import Callable
from functools import partial
from typing import cast

from gbdist.backends.protocol import ReducingTrainer, ScatteringTrainer, Trainer
from gbdist.training.group import Group


def exchange_for(trainer: Trainer, group: Group) -> Callable[[int], None]:
    """The exchange of one step, given its width."""
    if hasattr(trainer, "pack_histograms"):
        return partial(_sum_on_owners, cast(ScatteringTrainer, trainer), group)
    return partial(_sum_everywhere, cast(ReducingTrainer, trainer), group)


def _sum_everywhere(trainer: ReducingTrainer, group: Group, width: int) -> None:
    """One all-reduce, in place. Its size is known beforehand, so the host need not wait for it."""
    group.allreduce(trainer.histograms(width))


def _sum_on_owners(trainer: ScatteringTrainer, group: Group, width: int) -> None:
    """About a quarter of the all-reduce's bytes, and each rank searches only its own columns."""
    bounds = group.allreduce(trainer.histogram_bounds())
    share = group.reduce_scatter(trainer.pack_histograms(bounds))
    trainer.offer_splits(group.concatenate(trainer.search_share(share)))
