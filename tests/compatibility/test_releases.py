"""Today's code against what each release left in releases/. Those files never change."""

import json
import pickle
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

import gbdist
from tests.compatibility.cases import CONTINUED, FITS, HALF, N_ROUNDS, Case, stop_late, warm_start
from tests.compatibility.signatures import breaks, signature_of

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())


def stored(file):
    """A test's parameters (release, name, expected), for each entry of each release's file."""
    entries = [
        pytest.param(release, name, expected, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, expected in json.loads((release / file).read_text()).items()
    ]
    return pytest.mark.parametrize(("release", "name", "expected"), entries)


def load(folder, file):
    path = folder / file
    return pickle.loads(path.read_bytes()) if file.endswith(".pickle") else gbdist.load_model(path)


@dataclass(frozen=True)
class WithoutNewLevels(Case):
    """Release 0.1.0 treated a warm start's new levels as missing, so here they are missing."""

    def rows(self, seed, n_rows):
        rows, first = super().rows(seed, n_rows), super().rows("first", self.n_rows)
        if seed == "second" and isinstance(X := rows["X"], pd.DataFrame):
            known = first["X"][first["sample_weight"] > 0] if self.weights else first["X"]
            for name in X.select_dtypes("category"):
                X[name] = X[name].where(X[name].isin(known[name]))
        return rows


@stored("fits.json")
def test_a_fit_gives_the_released_bits(release, name, expected):
    case = FITS[name]
    assert case.summary(case.fit(case.estimator())) == expected


@stored("continued.json")
@pytest.mark.parametrize("file", ["model.gbdist", "estimator.pickle"])
def test_a_released_model_predicts_and_can_be_cloned_and_saved(
    release, name, expected, file, tmp_path
):
    case, estimator = CONTINUED[name], load(release / name, file)
    assert case.summary(estimator) == expected["half"]
    assert case.summary(case.fit(clone(estimator).set_params(device="cpu"))) == expected["half"]
    estimator.save_model(tmp_path / "again")
    assert case.summary(warm_start(case, load(tmp_path, "again"), "first")) == expected["first"]


@stored("continued.json")
@pytest.mark.parametrize("rows", ["first", "second"])
@pytest.mark.parametrize("source", ["model.gbdist", "estimator.pickle", "a new fit"])
def test_a_warm_start_gives_the_released_bits(release, name, expected, rows, source):
    case = WithoutNewLevels(**vars(CONTINUED[name]))
    is_new = source == "a new fit"
    half = case.fit(case.estimator(n_estimators=HALF)) if is_new else load(release / name, source)
    assert case.summary(warm_start(case, half, rows)) == expected[rows]


@stored("continued.json")
@pytest.mark.parametrize("n_workers", [1, 2])
def test_a_released_checkpoint_resumes(release, name, expected, n_workers, tmp_path):
    case, rounds = CONTINUED[name], set()
    estimator = case.estimator(
        checkpoint_dir=shutil.copytree(release / name / "checkpoints", tmp_path / "copy"),
        callbacks=[lambda state: rounds.add(state.iteration)],
        n_workers=n_workers,
    )
    assert case.summary(case.fit(estimator)) == expected["first"]
    assert rounds == set(range(HALF, N_ROUNDS))


@stored("continued.json")
def test_a_released_checkpoint_of_a_warm_start_resumes(release, name, expected, tmp_path):
    case, rounds = CONTINUED[name], []
    estimator = warm_start(
        case,
        load(release / name, "estimator.pickle"),
        "second",
        checkpoint_dir=shutil.copytree(release / name / "warm-checkpoints", tmp_path / "copy"),
        callbacks=[lambda state: rounds.append(state.iteration)],
    )
    assert rounds == [N_ROUNDS - 2, N_ROUNDS - 1]
    assert case.summary(estimator) == expected["second, resumed"]


@stored("continued.json")
def test_a_released_checkpoint_of_a_warm_start_survives_another_break(
    release, name, expected, tmp_path
):
    case, half = CONTINUED[name], partial(load, release / name, "estimator.pickle")
    folder = shutil.copytree(release / name / "warm-checkpoints", tmp_path / "copy")
    warm_start(case, half(), "second", checkpoint_dir=folder, callbacks=[lambda state: True])
    resumed = warm_start(case, half(), "second", checkpoint_dir=folder, n_workers=2)
    assert case.summary(resumed) == expected["second, resumed"]


@stored("continued.json")
def test_a_warm_start_on_other_rows_survives_a_break(release, name, expected, tmp_path):
    case = WithoutNewLevels(**vars(CONTINUED[name]))
    half = partial(load, release / name, "estimator.pickle")
    broken = warm_start(case, half(), "second", checkpoint_dir=tmp_path, callbacks=[stop_late])
    resumed = warm_start(case, half(), "second", checkpoint_dir=tmp_path)
    assert broken.n_iter_ < N_ROUNDS and case.summary(resumed) == expected["second"]
    assert (
        case.summary(warm_start(case, broken, "second", checkpoint_dir=None, callbacks=None))
        == expected["second"]
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_released_calls_still_work(release):
    released = json.loads((release / "signatures.json").read_text())
    faults = {name: breaks(old, signature_of(name)) for name, old in released.items()}
    assert not {name: found for name, found in faults.items() if found}


def test_only_additions_with_defaults_keep_a_signature():
    x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "1"]
    z, extra = ["z", "KEYWORD_ONLY", "2"], ["extra", "KEYWORD_ONLY", "3"]
    assert not breaks([x, z], [x, y, extra, z])
    for new in ([x], [y, x, z], [x, [*z[:2], "3"]], [x, z, [*extra[:2], None]], None):
        assert breaks([x, z], new)
