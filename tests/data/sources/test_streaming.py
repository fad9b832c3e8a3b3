"""A streamed source gives the model and the predictions of the same rows in memory."""

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from gbdist import Dataset, GBDistClassifier, GBDistRanker, GBDistRegressor
from gbdist.data import spill
from gbdist.data.sources import readers
from tests.data.sources.rows import FEATURES, assert_same, make_frame, pieces, write

FRAME, OTHER = make_frame(), make_frame(450, seed=1)
QUICK = {"n_estimators": 3, "max_depth": 3, "device": "cpu", "n_jobs": 1}

pytestmark = pytest.mark.filterwarnings("ignore:The predictions don.t add up")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Files have several batches, and all that a fit keeps goes to disk."""
    monkeypatch.setattr(readers, "_MOST_BATCH_ROWS", 400)
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("train"), pieces(FRAME), row_group_size=500)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write(tmp_path_factory.mktemp("other"), [OTHER]) / "part-0.parquet"


@pytest.fixture(scope="module")
def expected():
    return GBDistRegressor(**QUICK).fit(FRAME[FEATURES], FRAME.y)


SOURCES = {
    "folder": lambda folder: folder,
    "glob": lambda folder: f"{folder}/part-*.parquet",
    "uri": lambda folder: folder.as_uri(),
    "list": lambda folder: sorted(folder.iterdir()),
    "pyarrow": ds.dataset,
    "pyarrow filtered": lambda folder: ds.dataset(folder).filter(ds.field("count") >= 0),
    "pyarrow in memory": lambda _: ds.dataset(pa.Table.from_pandas(FRAME)),
    "lazy": lambda _: pl.from_pandas(FRAME).lazy().filter(pl.col("count") >= 0),
    "pandas batches": lambda _: lambda: iter(pieces(FRAME)),
    "polars batches": lambda _: lambda: map(pl.from_pandas, pieces(FRAME)),
    "arrow batches": lambda _: lambda: pa.Table.from_pandas(FRAME).to_batches(333),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source(name, folder, expected):
    data = Dataset(SOURCES[name](folder), "y", features=FEATURES)
    model = GBDistRegressor(**QUICK).fit(data)
    assert_same(model, expected)


TASKS = {
    "regression": (GBDistRegressor, {"label": "y", "weight": "w", "base_margin": "m"}),
    "classes": (GBDistClassifier, {"label": "kind", "weight": "w"}),
    "ranking": (GBDistRanker, {"label": "grade", "qid": "q"}),
}


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_roles_and_validation(task, held_out, folder, other, tmp_path):
    kind, roles = TASKS[task]

    def fit(train, valid, cache_dir=None, **options):
        model = kind(**QUICK, validation_fraction=0.2 if held_out else None, **options)
        data = Dataset(train, **roles, features=FEATURES, cache_dir=cache_dir)
        return model.fit(data, eval_set=None if held_out else [Dataset(valid, **roles)])

    expected = fit(FRAME, OTHER)
    assert_same(fit(folder, other, tmp_path), expected)
    assert_same(fit(folder, other, n_workers=3), expected)
    assert_same(fit(lambda: pieces(FRAME), lambda: pieces(OTHER), n_workers=2), expected)
