"""Elementary functions, fixed point, exact sums and random draws."""

import math
from fractions import Fraction

import numpy as np

GRADIENT_BITS = 24
LIMBS = 67

_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_LOG2_E = float.fromhex("0x1.71547652b82fep0")
_WORD = 2**64 - 1


def horner(coefficients, x):
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x):
    x = np.clip(x, -708.0, 709.0)
    k = np.rint(x * _LOG2_E)
    rest = (x - k * _LN2_HIGH) - k * _LN2_LOW
    series = horner([1 / math.factorial(n) for n in range(14)], rest)
    return np.ldexp(series, k.astype(np.int32))


def log(x):
    mantissa, k = np.frexp(x)
    small = 2 * mantissa <= math.sqrt(2)
    mantissa, k = np.where(small, 2 * mantissa, mantissa), k - small
    s = (mantissa - 1) / (mantissa + 1)
    series = horner([1 / n for n in range(1, 22, 2)], s * s)
    return k * _LN2_HIGH + (2 * s * series + k * _LN2_LOW)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softmax(scores):
    """Over the first axis, which is added up in order."""
    powers = exp(scores - scores.max(axis=0))
    return powers / sum(powers)


def fixed_point_exponent(peak):
    """The largest e, up to 1023, for which peak * 2**e is at most 2**GRADIENT_BITS."""
    if peak == 0:
        return 1023
    mantissa, exponent = math.frexp(peak)
    return min(GRADIENT_BITS - exponent + (mantissa == 0.5), 1023)


def nearest(x):
    return np.rint(x).astype(np.int64)


def exact_limbs(terms):
    """The sum in units of 2**-1074 as 32-bit digits, then the count of non-finite terms."""
    finite = np.isfinite(terms)
    total = int(sum(map(Fraction, terms[finite].tolist())) * 2**1074)
    digits = [(abs(total) >> 32 * place) % 2**32 for place in range(LIMBS - 1)]
    return np.array([*(d if total > 0 else -d for d in digits), (~finite).sum()], np.int64)


def draw(key, counter):
    """SplitMix64, for a Python integer or an array of uint64."""
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD
    return x ^ x >> 31


def shuffled_position(key, index, size):
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        high, low = divmod(index, 2**half)
        for turn in range(4):
            high, low = low, high ^ draw(key, turn << 32 | low) % 2**half
        index = high << half | low
        if index < size:
            return index
