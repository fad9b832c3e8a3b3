"""The rows of the `rows` fixture, and their model."""

import functools

import pandas as pd

from gbdist import Dataset
from tests.engines.support import data, fingerprint, regressor


def in_memory():
    X, y = data()
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@functools.cache
def expected_fingerprint():
    return fingerprint(regressor().fit(Dataset(in_memory(), "y")))
