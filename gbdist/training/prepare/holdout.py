"""The rows that `validation_fraction` sets aside, whatever the shards.

The rows of each class (or all rows, or the queries) are numbered in global order and cut into
blocks of 1 / fraction. One drawn member of each whole block is held out, so every class gives its
share, rounded down, and keeps a row to train on.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gbdist.numerics.draws import Purpose, draw, key_for
from gbdist.training.agreement import count_before
from gbdist.training.group import Group
from gbdist.training.prepare.labels import CheckedPart, number_queries

Integers = NDArray[np.int64]
Parts = tuple[CheckedPart, ...]


def hold_out_rows(
    parts: Sequence[CheckedPart],
    classes: np.ndarray | None,
    fraction: float,
    seed: int,
    group: Group,
) -> tuple[Parts, Parts]:
    """The parts to train on and those to validate on."""
    n_strata = 1 if classes is None else len(classes)
    strata = [
        np.zeros(len(p), np.int64) if classes is None else p.labels(classes).astype(np.int64)
        for p in parts
    ]
    counts = np.array([np.bincount(each, minlength=n_strata) for each in strata], np.int64)
    counts = counts.reshape(len(parts), n_strata)
    before, totals = count_before(group, [part.position for part in parts], counts)
    masks = []
    for stratum, local, earlier in zip(strata, counts, before, strict=True):
        order = np.argsort(stratum, kind="stable")
        ordinals = np.empty_like(order)
        ordinals[order] = np.arange(len(order)) + np.repeat(earlier - local.cumsum() + local, local)
        masks.append(_is_held(ordinals, stratum, totals, fraction, seed))
    return _divide(parts, masks)


def hold_out_queries(
    parts: Sequence[CheckedPart], fraction: float, seed: int, group: Group
) -> tuple[Parts, Parts]:
    numbers, n_queries = number_queries(parts, group)
    queries = np.arange(n_queries)
    is_held = _is_held(queries, np.zeros_like(queries), np.array([n_queries]), fraction, seed)
    return _divide(parts, [is_held[each] for each in numbers])


def _is_held(
    ordinals: Integers, strata: Integers, totals: Integers, fraction: float, seed: int
) -> NDArray[np.bool_]:
    def start_of(blocks: np.ndarray) -> np.ndarray:
        return np.ceil(blocks / fraction)

    blocks = np.floor(ordinals * fraction)
    # Rounding can put a row on a boundary one block off.
    blocks = blocks + (start_of(blocks + 1) <= ordinals) - (start_of(blocks) > ordinals)
    start, stop = start_of(blocks), start_of(blocks + 1)
    bits = draw(key_for(seed, Purpose.VALIDATION), blocks.astype(np.int64) * len(totals) + strata)
    chosen = start + np.floor((bits >> np.uint64(11)) * 2.0**-53 * (stop - start))
    return (ordinals == chosen) & (stop <= totals[strata])


def _divide(
    parts: Sequence[CheckedPart], masks: Sequence[NDArray[np.bool_]]
) -> tuple[Parts, Parts]:
    pairs = list(zip(parts, masks, strict=True))
    kept = tuple(part[np.flatnonzero(~mask)] for part, mask in pairs if not mask.all())
    return kept, tuple(part[np.flatnonzero(mask)] for part, mask in pairs if mask.any())
