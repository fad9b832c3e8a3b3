"""The accelerated failure time loss. A likelihood is its negative logarithm and two derivatives."""

import numpy as np

from gbdist.backends.records import NOISES
from tests.reference.arithmetic import exp, horner, log, sigmoid

_MILLS = [
    *(1.8932190633079808, -1.5237709108197213, 0.97040955494957),
    *(-0.46754096304091164, 0.15139176010326283, -0.01890044972214641),
    *(-0.008722272144123801, 0.004087843918402531, 0.00033412183712044907),
    *(-0.0005792083185721293, -4.410615226725489e-06, 8.791741250509708e-05),
    *(1.1122646507525738e-06, -1.4535078586656409e-05, -8.053945445377999e-07),
    *(2.254795112498364e-06, 1.5032269907856568e-07, -2.2377733128248818e-07),
]


def _at(noise, z):
    if noise == NOISES["normal"]:
        return np.array([0.5 * z * z + float.fromhex("0x1.d67f1c864beb5p-1"), z, np.ones_like(z)])
    if noise == NOISES["extreme"]:
        return np.array([exp(z) - z, exp(z) - 1, exp(z)])
    power = exp(-np.abs(z))
    total = 1 + power
    slope = np.where(z < 0, power - 1, 1 - power) / total
    return np.array([np.abs(z) + 2 * log(total), slope, 2 * power / (total * total)])


def _tail(noise, z, above):
    """The logarithm of the probability beyond z, and the density over that probability."""
    if noise == NOISES["extreme"]:
        power = exp(z)
        share = np.where(power < 1e-5, 1 - 0.5 * power, (1 - exp(-power)) / power)
        below = np.where(power > 700, 0, [z + log(share), exp(-power) / share])
        return np.where(above, [-power, power], below)
    x = np.where(above, z, -z)
    size = np.abs(x)
    if noise == NOISES["logistic"]:
        return -x.clip(0) - log(1 + exp(-size)), sigmoid(x)
    loss, ratio = _at(noise, x)[0], horner(_MILLS, (size - 4) / (size + 4)) / (size + 4)
    most = 1 - exp(-loss) * ratio
    return np.where(x >= 0, [log(ratio) - loss, 1 / ratio], [log(most), exp(-loss) / most])


def _between(noise, low, high):
    narrow = _at(noise, 0.5 * (low + high))
    narrow[0] -= log((high - low).clip(2.0**-52))
    above = low + high > 0
    inner, outer = np.where(above, [low, high], [high, low])
    (log_tail, hazard), (log_cut, cut_hazard) = (_tail(noise, z, above) for z in (inner, outer))
    is_cut = np.isfinite(outer) & (log_cut - log_tail > -700)
    share = exp(log_cut - log_tail)
    kept = np.where(is_cut, 1 - share, 1)
    density = hazard - np.where(is_cut, share * cut_hazard, 0)
    cut_bend = np.where(is_cut, share * cut_hazard * _at(noise, outer)[1], 0)
    bend, sign = hazard * _at(noise, inner)[1] - cut_bend, np.where(above, 1, -1)
    slope = sign * density / kept
    wide = [-log_tail - log(kept), slope, (slope * slope - sign * bend / kept).clip(0)]
    return np.where(high - low < 1e-4, narrow, wide)


@np.errstate(all="ignore")  # Both sides of each choice are computed.
def aft(noise, scale, lower, upper, scores):
    log_lower = np.where(lower > 0, log(lower), -np.inf)
    log_upper = np.where(upper < np.inf, log(upper), np.inf)
    if noise == NOISES["extreme"]:
        scores = np.maximum(scores, log_lower - 16 * scale)
    low, high = (log_lower - scores) / scale, (log_upper - scores) / scale
    exact = _at(noise, low)
    exact[0] += log(scale) + log_lower
    loss, slope, curvature = np.where(lower == upper, exact, _between(noise, low, high))
    found = [loss, -slope / scale, curvature / (scale * scale)]
    return np.where((lower == 0) & (upper == np.inf), 0, found)
