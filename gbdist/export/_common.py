"""What the two exports have to find out about a model."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gbdist._warnings import warn
from gbdist.data.schema import abridge
from gbdist.model.forest import NODE, Forest
from gbdist.model.model import Model


def codes_against_missing(forest: Forest) -> list[NDArray[np.int64]]:
    """For each category split, the codes that go to the other side than missing values do.

    Both formats send a listed code one way and any other value the other way. Listing these codes
    therefore keeps unknown codes with the missing values.
    """
    sets, indices = forest.distinct_sets()
    lefts = map(forest.left_categories, sets)
    codes = [(np.flatnonzero(left), np.flatnonzero(~left)) for left in lefts]
    sides = forest.nodes["missing_left"][forest.nodes["category_count"] > 0]
    return [codes[index][side] for index, side in zip(indices, sides, strict=True)]


def name_features(model: Model, features: Iterable[int]) -> str:
    labels = model.feature_labels
    return abridge(labels[feature] for feature in sorted(set(features)))


def warn_if_finer_than_float32(model: Model, consequence: str) -> None:
    """Warn of splits that float32 input can't follow.

    Training makes a threshold a float32 whenever one separates the values on its two sides. So any
    other threshold lies between values that are equal in float32, unless it lies just where their
    rounding changes, as those of a model from XGBoost do.
    """
    nodes = model.best_forest.nodes
    splits = nodes[(nodes["feature"] >= 0) & (nodes["category_count"] == 0)]
    with np.errstate(over="ignore"):
        thresholds = splits["threshold"]
        rounded, after = np.stack([thresholds, np.nextafter(thresholds, np.inf)]).astype(np.float32)
        fine = splits[(rounded != thresholds) & (rounded == after)]
    if len(fine):
        warn(
            f"{len(fine)} of {len(splits)} splits, on {name_features(model, fine['feature'])}, "
            "separate values that collide in float32, such as those around "
            f"{float(fine['threshold'][0])!r}. {consequence}"
        )


def constant_round(values: NDArray[np.float64]) -> Forest:
    """A tree of one leaf for each output."""
    leaves = np.zeros(len(values), NODE)
    leaves["value"], leaves["cover"], leaves["feature"], leaves["left"] = values, 1, -1, -1
    return Forest(np.zeros(len(values)), leaves, np.arange(len(values) + 1), np.zeros(0, np.uint32))
