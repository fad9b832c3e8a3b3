"""A warning about the data comes once for a fit, with one text at any number of workers."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import datasets
from gbdist import DataWarning, GBDistClassifier
from tests.data.checks.fits import data_warnings, frame, regressor
from tests.ranks import run_ranks, uneven_shards


def misread_fit():
    """The arguments of a fit that earns four warnings. No small shard would show them all."""
    rows = np.arange(300)
    X = pd.DataFrame(
        {
            "price": [*map(str, rows[1:] / 4), "?"],
            "user": [f"user {row}" for row in rows],
            "size": ["big"] * 150 + ["Big"] * 150,
            "colour": ["red", "green"] * 150,
        }
    )
    y = pd.Series(["yes"] * 100 + ["no"] * 100 + ["No"] * 100, rows[::-1])
    return X, y, X.assign(colour=["red"] * 100 + ["rouge"] * 200), y.set_axis(rows)


def warnings_of(X, y, X_val, y_val, **params):
    model = GBDistClassifier(n_estimators=1, device="cpu", **params)
    return data_warnings(model.fit, X, y, eval_set=[(X_val, y_val)])


def test_one_worker():
    order, classes, columns, held = warnings_of(*misread_fit())
    assert order.startswith("y has the index labels") and "'No', 'no'" in classes
    assert [line.split("'")[1] for line in columns.splitlines()] == ["price", "user", "size"]
    assert held.startswith("In eval_set[0]: Column 'colour'") and "200 of its 300" in held


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_local_workers(launcher):
    found = warnings_of(*misread_fit(), n_workers=2, launcher=launcher)
    assert found == warnings_of(*misread_fit())


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_with_their_own_shards(world_size):
    def fit(comm):
        rows = uneven_shards(300, world_size)[comm.rank]
        X, y, X_val, y_val = (each.iloc[rows] for each in misread_fit())
        model = GBDistClassifier(n_estimators=1, device="cpu")
        model.fit(X, y, eval_set=[(X_val, y_val)], comm=comm)

    with pytest.warns(DataWarning) as caught:
        run_ranks(fit, world_size)
    assert [str(each.message) for each in caught] == warnings_of(*misread_fit())
    assert {each.filename for each in caught} == {__file__}


def test_new_identifiers_in_an_eval_set_and_held_out_rows_are_quiet():
    X = frame([f"shop {row // 10}" for row in range(4000)])
    y = X["x"]
    assert not data_warnings(regressor().fit, X[:3000], y[:3000], eval_set=[(X[3000:], y[3000:])])
    assert not data_warnings(regressor(validation_fraction=0.3).fit, X, y)


@pytest.mark.parametrize("name", ["flight_delays", "adult", "diamonds", "mnist"])
def test_real_data_is_quiet_with_categories_or_plain_text(name):
    X, y = getattr(datasets, name)()
    cut = len(y) * 3 // 4
    text = X.astype(dict.fromkeys(X.select_dtypes("category"), object))
    for each in (X, text):
        model = regressor()
        assert not data_warnings(model.fit, each[:cut], y[:cut], eval_set=[(each[cut:], y[cut:])])
        for rows in (slice(cut, None), slice(-20, None), slice(-1, None)):
            assert not data_warnings(model.predict, each[rows])
