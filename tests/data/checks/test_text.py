"""Text that is not really categories gets a warning, and text that is gets none."""

import datetime as dt
import io
import itertools
import string

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest

from gbdist import GBDistClassifier
from tests.data.checks.fits import data_warnings, fit_warnings, frame, regressor

ROWS = 400
RANDOM = np.random.default_rng(0)
AMOUNTS = RANDOM.lognormal(8, 1.5, ROWS).tolist()
TIMES = [dt.datetime(2023, 1, 1) + dt.timedelta(seconds=int(3000 * each)) for each in AMOUNTS]
READERS = {
    "pandas": pd.read_csv,
    "pandas on arrow": lambda file: pd.read_csv(file, dtype_backend="pyarrow"),
    "polars": lambda file: pl.read_csv(file, infer_schema_length=None),
    "arrow": pyarrow.csv.read_csv,
}


def read_csv(cells, reader):
    return READERS[reader](io.BytesIO(frame(cells).to_csv(index=False).encode()))


def drawn(levels, rows=ROWS):
    return np.random.default_rng(1).choice(np.array(levels, object), rows).tolist()


def with_junk(cells, *junk):
    return [*cells[:200], *junk, *cells[200:]]


def in_digits(zero):
    digits = {ord("0") + digit: ord(zero) + digit for digit in range(10)}
    return lambda value: f"{value:.0f}".translate(digits)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("junk", [" ", "?", "-", "#DIV/0!", "see note", "it", "12..5"])
def test_one_junk_cell_among_numbers_is_named(reader, junk):
    (message,) = fit_warnings(read_csv(with_junk(AMOUNTS, junk), reader))
    assert message.startswith("Column 'it' of X holds numbers as text")
    assert f"such as {junk!r} are no numbers" in message and "to_numeric" in message


@pytest.mark.parametrize(
    "numbers",
    [range(1, 6), range(18, 90), range(1950, 2020), range(30_000, 90_000), [0.5, 1, 2, 4, 8]],
)
def test_junk_among_numbers_of_any_spread(numbers):
    (message,) = fit_warnings(frame(with_junk(drawn(numbers), "?")))
    assert "such as '?' are no numbers" in message


def test_round_amounts_of_five_digits_are_not_zip_codes():
    (message,) = fit_warnings(frame(with_junk(drawn(range(30_000, 90_000, 1000)), "?")))
    assert "such as '?' are no numbers" in message


FORMATS = {
    "thousands": ("{:,.2f}".format, "thousands separator"),
    "whole thousands": ("{:,.0f}".format, "thousands separator"),
    "decimal comma": (lambda v: f"{v:.2f}".replace(".", ","), "decimal comma"),
    "german": (lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "."), "decimal comma"),
    "french": (lambda v: f"{v:,.0f}".replace(",", "\u202f"), "thousands separator"),
    "swiss": (lambda v: f"{v:,.2f}".replace(",", "'"), "thousands separator"),
    "lakhs": (lambda v: f"{v % 99 + 1:.0f},12,345", "thousands separator"),
    "dollars": ("${:,.2f}".format, "currency"),
    "debts": ("-${:.2f}".format, "currency"),
    "euros": (lambda v: f"{v:.2f} €".replace(".", ","), "currency"),
    "currency code": ("USD {:.0f}".format, "currency"),
    "percent": (lambda v: f"{v % 100:.1f}%", "unit"),
    "kilograms": ("{:.1f} kg".format, "unit"),
    "area": ("{:.0f} m²".format, "unit"),
    "degrees": (lambda v: f"{v % 60 - 20:.1f}°C", "unit"),
    "abbreviated": (lambda v: f"{v % 99:.1f}{'KM'[v > 3000]}", "unit"),
    "accounting": ("({:.2f})".format, "marks"),
    "minus sign": ("\N{MINUS SIGN}{:.2f}".format, "marks"),
    "trailing minus": ("{:.2f}-".format, "marks"),
    "apostrophe": ("'{:.2f}".format, "marks"),
    "padded": (" {:.0f}".format, "spaces"),
    "arabic": (in_digits("\u0660"), "digits other than"),
    "devanagari": (in_digits("\u0966"), "digits other than"),
    "full width": (in_digits("\uff10"), "digits other than"),
    "plain": ("{:.3f}".format, "astype(float)"),
    "whole": ("{:.0f}".format, "astype(float)"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formatted_numbers_get_the_remedy_of_their_format(name):
    write, remedy = FORMATS[name]
    cells = list(map(write, AMOUNTS))
    (message,) = fit_warnings(frame(cells))
    assert "holds numbers as text" in message and remedy in message
    assert any(repr(cell) in message for cell in cells)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%-m/%-d/%y", "%d.%m.%Y", "%Y/%m/%d", "%Y-%m", "%Y年%m月%d日"),
        *(
            "%b %-d, %Y",
            "%-d %B %Y",
            "%d-%b-%y",
            "%A, %B %d, %Y",
            "%b-%y",
            "%-d. März %Y",
            "%d%b%Y",
        ),
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f+01:00", "%m/%d/%Y %I:%M %p", "%c", "%Y-W%W"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%H:%M", "%-I:%M:%S %p", "%-d days %H:%M:%S", "%-Hh %-Mm"),
    ],
)
def test_dates_and_times_left_as_text(form):
    (message,) = fit_warnings(frame([time.strftime(form) for time in TIMES]))
    assert "holds dates or times as text" in message and "to_datetime" in message


@pytest.mark.parametrize(
    "write",
    [
        "user_{}".format,
        "{:07}".format,
        lambda row: f"{hash((row, 1)) % 2**60:x}",
        "The parcel came {} days late, and the box was torn at one of its corners".format,
        lambda row: f"note {row}" if row % 8 == 0 else None,
    ],
)
def test_identifiers_and_free_text(write):
    (message,) = fit_warnings(frame(list(map(write, range(ROWS)))))
    assert "distinct values in" in message and len(message) < 450


@pytest.mark.parametrize(
    "pair",
    [
        ("Red", "red"),
        ("Red", "Red "),
        ("dark red", "dark\xa0red"),
        ("dark red", "Dark_Red"),
        ("Red", "\ufeffRed"),
        (">50K", ">50K."),
        ("7", "7.0"),
        (7, "7"),
        ("Zu\u0308rich", "Z\xfcrich"),
    ],
)
@pytest.mark.parametrize("n_others", [2, 100])
def test_one_value_in_several_spellings(pair, n_others):
    (message,) = fit_warnings(frame([*pair, *(f"other {n}" for n in range(n_others))] * 4))
    assert "spells 1 value(s) in several ways" in message
    assert all(ascii(spelling) in message for spelling in pair)


def test_yes_and_no_in_several_spellings():
    (message,) = fit_warnings(frame(drawn(["Y", "Yes", "true", "No"])))
    assert "'Y', 'Yes', 'true'" in message


ORDINARY = {
    "words": ["red", "green", "blue", "?", "", " ", "N/A"],
    "zip codes": [f"{code:05}" for code in range(501, 99_000, 700)],
    "western zip codes": ["unknown", *map(str, range(90_001, 96_000, 60))],
    "class codes": list(map(str, range(20))),
    "product codes": list(map(str, range(1000, 9000, 80))),
    "counts": ["0", "1", "2", "3+"],
    "terms": [" 36 months", " 60 months"],
    "ranges": [f"{age}-{age + 4}" for age in range(0, 100, 5)],
    "prefixed": [f"{word}{n}" for word in ("A", "store ", "SKU-") for n in range(30)],
    "seats": [f"{row}{seat}" for row in range(1, 30) for seat in "ABCD"],
    "versions": [f"{a}.{b}.{c}" for a, b, c in itertools.product(range(4), repeat=3)],
    "addresses": [f"10.0.{a}.{b}" for a in range(5) for b in range(95, 110)],
    "streets": [f"{n} {word} St" for n in range(9) for word in string.ascii_uppercase[:9]],
    "grades": [letter + sign for letter in "ABCD" for sign in ("+", "", "-")],
    "letters of both cases": list(string.ascii_letters),
    "codes of both cases": ["".join(pair) for pair in itertools.product("abcdABCD", repeat=2)],
    "bases": list("ACGTNY"),
    "months": [f"{dt.date(2000, month, 1):%B}" for month in range(1, 13)],
    "shifts": ["06:00", "14:00", "22:00"],
    "flags": [True, False, None],
    "answers": ["yes", "no"],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_categories_are_quiet(name):
    assert not fit_warnings(frame(drawn(ORDINARY[name])))


@pytest.mark.parametrize(
    "cells", [with_junk(list(map(str, AMOUNTS)), "?"), list(map(str, TIMES)), drawn(["a", "A"])]
)
def test_declared_categories_are_quiet_and_the_model_is_the_same(cells):
    X, y = frame(cells), np.arange(len(cells))
    declared = X.astype({"it": "category"})
    for each in (declared, pl.from_pandas(declared), pyarrow.table(declared)):
        assert not fit_warnings(each)
    assert not fit_warnings(pl.from_pandas(X).cast({"it": pl.Enum(sorted(set(cells)))}))
    assert not fit_warnings(X, categorical_features=["it"])
    warned = regressor()
    assert data_warnings(warned.fit, X, y)
    assert warned.model_.fingerprint() == regressor().fit(declared, y).model_.fingerprint()


def test_many_misread_columns_share_one_warning():
    X = np.array([AMOUNTS] * 8).T.astype(str)
    (message,) = fit_warnings(X)
    assert message.count("holds numbers as text") == 5 and message.endswith("too: [5, 6, 7].")


def test_a_small_warm_start_does_not_make_a_column_look_like_identifiers():
    X = frame(drawn([f"shop {number}" for number in range(60)]))
    model = regressor(warm_start=True).fit(X, X["x"]).set_params(n_estimators=2)
    assert not data_warnings(model.fit, X[:20], X["x"][:20])


def label_warnings(y):
    model = GBDistClassifier(n_estimators=1, max_depth=1, device="cpu", n_jobs=1)
    return data_warnings(model.fit, np.arange(len(y))[:, None], pd.Series(y))


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (drawn(["yes", "Yes", "no"]), "different classes: 'Yes', 'yes'"),
        (drawn(["<=50K", ">50K", ">50K."]), "different classes: '>50K', '>50K.'"),
        (drawn(["0", "1", "1.0"]), "different classes: '1', '1.0'"),
        (with_junk(drawn(["cat", "dog"]), " ", "nan"), "has ' ', 'nan' in 2 row(s)"),
        (with_junk(drawn(["0", "1"]), "label"), "has 'label' in 1 row(s)"),
        ([f"${amount:.2f}" for amount in AMOUNTS], "use GBDistRegressor"),
        ([f"user {row}" for row in range(50)], "50 classes in 50 rows"),
        (list(range(50)), "50 classes in 50 rows"),
    ],
)
def test_misread_classes(y, expected):
    (message,) = label_warnings(y)
    assert message.startswith("y ") and expected in message


@pytest.mark.parametrize(
    "classes",
    [["+", "-"], ["none", "mild", "unknown"], ["1", "2", "3+"], [f"{n:03}" for n in range(40)]],
)
def test_ordinary_classes_are_quiet(classes):
    assert not label_warnings(drawn(classes))


@pytest.mark.parametrize("last", ["3+", ">2", ">= 3"])
def test_a_rare_open_range_is_a_class(last):
    assert not label_warnings(with_junk(drawn(["0", "1", "2"]), *[last] * 4))


def test_an_error_about_text_among_numbers_names_the_offending_cell():
    X, cells = frame(AMOUNTS), [*map(str, AMOUNTS[1:]), "tbd"]
    with pytest.raises(ValueError, match=r"^y holds text.*such as 'tbd' are no numbers"):
        regressor().fit(X, cells)
    with pytest.raises(ValueError, match=r"^Column 'it' of X.*such as 'tbd' are no numbers"):
        regressor().fit(X, AMOUNTS).predict(frame(cells))
