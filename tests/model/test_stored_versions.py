"""A file of each format version must open and predict the same for ever. Never write one again.

Beside each are its fingerprint, and some rows with the results that it gave when it was new.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gbdist
from gbdist.model.file import MODEL_FORMAT, forest_sections
from tests.compatibility.cases import CONTINUED, HALF


@pytest.mark.parametrize("version", range(1, MODEL_FORMAT.version + 1))
def test_a_stored_model_opens_and_predicts_the_same(version):
    path = Path(__file__).parent / f"model-v{version}.gbdist"
    expected = json.loads(path.with_suffix(".json").read_text())
    estimator, X = gbdist.load_model(path), pd.DataFrame(expected["X"])
    assert MODEL_FORMAT.read(path).version == version
    assert estimator.model_.fingerprint() == expected["fingerprint"]
    assert estimator.predict(X).tolist() == expected["labels"]
    assert estimator.predict(X, output_margin=True).tolist() == expected["raw_scores"]
    assert estimator.evals_result_ == expected["history"]
    assert estimator.feature_names_in_.tolist() == ["size", "colour"]
    assert (estimator.best_iteration_, estimator.n_iter_) == (2, 3 + 1)
    assert estimator.class_weight == {"low": 2.0}


@pytest.mark.parametrize("name", ["regressor", "classifier", "ranker"])
def test_the_cuts_in_version_1_thresholds_become_those_of_a_new_fit(name):
    path = Path(__file__).parents[1] / "compatibility/releases/0.1.0" / name / "model.gbdist"
    case, old = CONTINUED[name], gbdist.load_model(path).model_.forest
    new = case.fit(case.estimator(n_estimators=HALF)).model_.forest
    assert len(old.statistic_cuts) > 0 and forest_sections(old) == forest_sections(new)
    assert np.isnan(old.nodes["threshold"][old.nodes["category_count"] > 0]).all()
