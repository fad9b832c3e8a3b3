import warnings

import numpy as np
import pandas as pd

from gbdist import DataWarning, GBDistRegressor


def data_warnings(call, *arguments, **keywords):
    """The texts of the call's `DataWarning`s, each of which must point at the caller's line."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*arguments, **keywords)
    found = [each for each in caught if each.category is DataWarning]
    assert all(each.filename == __file__ for each in found)
    return [str(each.message) for each in found]


def regressor(**params):
    return GBDistRegressor(n_estimators=1, device="cpu", n_jobs=1, **params)


def frame(cells):
    return pd.DataFrame({"x": np.arange(len(cells)), "it": cells})


def fit_warnings(X, **params):
    return data_warnings(regressor(**params).fit, X, np.arange(len(X)))
