"""Refuses a fit that can't fit in memory, before Linux grants the memory and then kills it.

Only what the fit is sure to touch is counted, against limits that hold whatever else runs, so no
fit that could succeed is refused. A GPU refuses an allocation at once, and needs no such check.
"""

from collections import Counter
from collections.abc import Sequence

from gbdist._resources import (
    CHECKED_BYTES,
    MemoryLimit,
    MemoryShortage,
    ShortageAdvice,
    describe_excess,
    memory_limits,
)
from gbdist._warnings import GBDistRuntimeWarning, warn
from gbdist.backends.protocol import Schedule
from gbdist.data.targets import Targets
from gbdist.training.agreement import shared_errors
from gbdist.training.group import Group

ROWS_REMEDY = (
    "Memory grows with rows x columns, and with rows x classes. Use fewer of them, or spread the "
    "rows over more machines."
)
BINS_REMEDY = "Lower max_bin, or use fewer columns, or fewer workers on each machine."
TRAINING_ADVICE = ShortageAdvice("training", ROWS_REMEDY)

_SCORE_BYTES = 8
_DERIVATIVE_BYTES = 8
_BIN_BYTES = 16


def check_scores(
    train: Targets, evals: Sequence[Targets], outputs: int, on_host: bool, group: Group
) -> None:
    """Each row has a score for each output, and a training row its derivatives too."""
    costs = [(train, _SCORE_BYTES + _DERIVATIVE_BYTES), *((each, _SCORE_BYTES) for each in evals)]
    if outputs == 1 or outputs * sum(s.total_rows * cost for s, cost in costs) <= CHECKED_BYTES:
        return
    excess = _find_excess(on_host * outputs * sum(s.n_rows * cost for s, cost in costs), group)
    with shared_errors(group):
        if excess:
            raise MemoryShortage(
                f"The scores of {sum(s.total_rows for s, _ in costs):,} rows x {outputs:,} classes "
                f"or quantiles need at least {excess}. If y holds ids or a quantity, choose "
                "another target or use GBDistRegressor. Otherwise merge rare classes, use fewer "
                "rows, or spread them over more machines."
            )


def check_histograms(n_bins: int, schedule: Schedule, on_host: bool, group: Group) -> None:
    """Every rank holds whole histograms: at least one, and more as its trees grow deeper."""
    one, most = n_bins * _BIN_BYTES, schedule.slots + schedule.max_width
    if one * most * group.size <= CHECKED_BYTES:
        return
    excess = _find_excess(on_host * one, group)
    with shared_errors(group):
        if excess:
            raise MemoryShortage(
                f"The histograms of {n_bins:,} bins need at least {excess}. {BINS_REMEDY}"
            )
    if excess := _find_excess(on_host * one * most, group):
        warn(
            f"The fit may run out of memory: a full tree's histograms of {n_bins:,} bins take "
            f"{excess}. {BINS_REMEDY}",
            GBDistRuntimeWarning,
        )


def _find_excess(needed: int, group: Group) -> str | None:
    """Describe the first limit that the ranks under it exceed together. All get the same answer."""
    ranks = group.allgather_json([needed, memory_limits()])
    totals: Counter[str] = Counter()
    for size, limits in ranks:
        totals.update({holder: size for holder, _, _ in limits})
    for rank, (_, limits) in enumerate(ranks):
        for limit in map(MemoryLimit._make, limits):
            if totals[limit.holder] > limit.size:
                where = f" where rank {rank} runs" if group.size > 1 else ""
                return describe_excess(totals[limit.holder], limit) + where
    return None
