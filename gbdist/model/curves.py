"""From a survival model's raw scores to the probabilities of outliving some times."""

import numpy as np
from scipy.special import ndtr

from gbdist._resources import CHECKED_BYTES, require_memory
from gbdist.model.model import Model
from gbdist.numerics import Floats
from gbdist.numerics.arithmetic import exp, log, sigmoid


def survival_curves(model: Model, scores: Floats, times: Floats) -> Floats:
    """(rows, times) probabilities, for times that are not negative."""
    if (needed := 24 * len(scores) * len(times)) > CHECKED_BYTES:
        what = f"The curves of {len(scores):,} rows at {len(times):,} times"
        require_memory(needed, what, "Ask for fewer times, or pass X in batches of rows.")
    if model.parameters.get("objective") == "cox":
        if model.baseline is None:
            raise ValueError(
                "This Cox model has no baseline hazard, so it gives no curves. That is estimated "
                "when a fit ends, so an imported model and a callback's state.model lack it. Give "
                "an imported model a round on its training rows, with warm_start=True."
            )
        known, log_hazards = model.baseline.T
        reached = np.append(-np.inf, log_hazards)[np.searchsorted(known, times, side="right")]
        return exp(-exp(scores[:, None] + reached))
    logs = np.where(times > 0, np.where(times < np.inf, log(times), np.inf), -np.inf)
    noise = (logs - scores[:, None]) / model.parameters.get("aft_scale", 1.0)
    distribution = model.parameters.get("aft_distribution", "normal")
    if distribution == "extreme":
        return exp(-exp(noise))
    return sigmoid(-noise) if distribution == "logistic" else ndtr(-noise)
