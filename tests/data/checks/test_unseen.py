"""Unseen categories get a warning only where new rows would not explain them."""

import pickle
import unicodedata
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.data.checks.fits import data_warnings, frame, regressor

COLOURS = ["Red", "Dark green", "Crème"]
SHOPS = [f"Shop {number}" for number in range(500)]
ZIPS = list(range(10_000, 15_000, 10))


def fitted(levels, repeats=20):
    X = frame(pd.Categorical(levels * repeats))
    return regressor().fit(X, X["x"])


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    "change", [str.upper, " {}".format, '"{}"'.format, lambda s: unicodedata.normalize("NFD", s)]
)
def test_other_spellings_of_known_levels(change, rows):
    cells = [change(colour) for colour in COLOURS[::-1] * 100][:rows]
    for X in (frame(cells), frame(pd.Categorical(cells)), pl.from_pandas(frame(cells))):
        (message,) = data_warnings(fitted(COLOURS).predict, X)
        assert message.startswith("Column 'it' of X is not spelled as in training")
        assert repr(cells[0]) in message or ascii(cells[0]) in message


@pytest.mark.parametrize(
    ("levels", "cells", "expected"),
    [
        (COLOURS, [0, 1, 2], "holds values such as 0, 1, 2, but was trained"),
        (["1", "2"], [1, 2], "numbers for text"),
        ([1, 2], ["1", "2"], "text for numbers"),
        ([True, False], ["True", "False"], "so all count as missing"),
        (["01", "02"], ["1", "2"], "'1', '01'; '2', '02'"),
        (["1", "2"], ["1.0", "2.0"], "'1.0', '1'"),
        ([1, 2, 3], [0, 1, 2] * 5, "from 0 to 2, which look like category codes"),
        (ZIPS, list(range(-1, 50)), "look like category codes"),
        (SHOPS, [shop.lower() for shop in SHOPS[:50]], "50 of its 50 values"),
        (COLOURS, ["Rouge", "Vert", "Crème"] * 5, "never saw, such as 'Rouge', 'Vert', so 10 of"),
    ],
)
def test_other_codings(levels, cells, expected):
    (message,) = data_warnings(fitted(levels).predict, frame(cells))
    assert expected in message


@pytest.mark.parametrize(
    ("levels", "repeats", "cells"),
    [
        (COLOURS, 20, ["Pink"]),
        (COLOURS, 20, ["Pink", "Teal", "Red"]),
        (COLOURS, 20, ["Pink", *COLOURS] * 20),
        (COLOURS, 20, ["RED", *COLOURS * 20]),
        (COLOURS, 20, [None] * 50),
        (COLOURS, 20, [np.nan] * 50),
        (COLOURS, 20, ["", "N/A"] * 50),
        (COLOURS, 20, pd.Categorical(["Red"] * 50, ["RED", "Red", "Pink", 1])),
        (SHOPS[:250], 20, SHOPS[250:]),
        (SHOPS[:40], 1, SHOPS[40:]),
        (list(range(200, 1000)), 20, list(range(200))),
        (list(range(500, 1000)), 1, list(range(500))),
    ],
)
def test_what_new_rows_explain_is_quiet(levels, repeats, cells):
    assert not data_warnings(fitted(levels, repeats).predict, frame(cells))


def test_levels_that_a_warm_start_added_count_as_known():
    model, X = fitted(COLOURS), frame(pd.Categorical([7, 8] * 20))
    model.set_params(warm_start=True, n_estimators=2).fit(X, X["x"])
    assert not data_warnings(model.predict, frame([7, 9]))
    assert data_warnings(model.predict, frame(["RED"]))


def test_a_saved_model_still_knows_that_its_levels_were_identifiers():
    model, X = pickle.loads(pickle.dumps(fitted(SHOPS[:40], 1))), frame(SHOPS[40:])
    assert not data_warnings(model.predict, X)
    # Older files lack the count of rows, so few levels are taken to be all that there are.
    model.model_ = replace(model.model_, schema=replace(model.model_.schema, n_rows=None))
    assert data_warnings(model.predict, X)


@pytest.mark.parametrize("method", ["predict", "apply", "shap_values", "staged_predict"])
def test_every_method_warns_once_and_takes_the_values_as_missing(method):
    call = getattr(fitted(COLOURS), method)
    assert len(data_warnings(call, frame(["RED"] * 20))) == 1
    with pytest.warns(UserWarning):
        assert np.array_equal(list(call(frame(["RED"] * 20))), list(call(frame([None] * 20))))
