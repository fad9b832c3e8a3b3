"""Fitted estimators of every objective, explained and served by the other tools."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from gbdist import GBDistClassifier, GBDistRanker, GBDistRegressor
from gbdist.export import to_onnx, to_xgboost
from tests.export.test_onnx import run
from tests.export.versions import expecting_warnings, predictions_of

pytestmark = pytest.mark.filterwarnings("error")

N = 1500
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "tenths": rng.integers(30, size=N) / 10,
        "gaps": np.where(rng.random(N) < 0.3, np.nan, rng.normal(size=N).astype(np.float32)),
        "few": pd.Categorical(rng.choice(["a", "b", "c", None], N)),
        "many": pd.Categorical(rng.integers(300, size=N) * 7),
    }
)
SIGNAL = np.sin(X.tenths) + X.gaps.isna() + (X.few == "b") + X.many.cat.codes % 2 + rng.random(N)
GRADES = np.digitize(SIGNAL, [2, 3])


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        *(
            pytest.param(GBDistRegressor(objective=name), SIGNAL, id=name)
            for name in ("squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie")
        ),
        pytest.param(
            GBDistRegressor(objective="quantile", quantile=[0.45, 0.5]), SIGNAL, id="quantiles"
        ),
        pytest.param(GBDistClassifier(subsample=0.7), GRADES > 0, id="binary"),
        pytest.param(
            GBDistClassifier(learning_rate=1, early_stopping_rounds=1), GRADES, id="multiclass"
        ),
        pytest.param(GBDistRanker(), GRADES, id="ranking"),
    ],
)
def test_other_tools_agree(estimator, y, tmp_path):
    more = {"qid": np.arange(N) // 10} if isinstance(estimator, GBDistRanker) else {}
    if estimator.early_stopping_rounds:
        more["eval_set"] = [(X, y[::-1])]
    estimator.set_params(n_estimators=8, n_jobs=1).fit(X, y, **more)
    assert (estimator.best_iteration_ + 1 < estimator.n_iter_) == ("eval_set" in more)
    raw, values = estimator.predict(X, output_margin=True), estimator.shap_values(X[:100])
    expected = getattr(estimator, "predict_proba", estimator.predict)(X)
    assert_allclose(values.sum(axis=-1), raw[:100], atol=1e-12)

    rows = X.assign(few=X.few.cat.codes).to_numpy(np.float64)
    *_, predictions, raw_score = run(to_onnx(estimator), rows).values()
    assert_array_equal(raw_score, raw)
    assert_allclose(predictions, expected, rtol=1e-12)

    with expecting_warnings(estimator.model_):
        to_xgboost(estimator, tmp_path / "model.json")
    booster = xgboost.Booster({"nthread": 1}, model_file=tmp_path / "model.json")
    is_binary = estimator.model_.link == "sigmoid"
    assert_allclose(
        predictions_of(booster, estimator.model_, X),
        expected[:, 1] if is_binary else expected,
        atol=1e-5,
    )
    matrix = xgboost.DMatrix(X[:100], enable_categorical=True, nthread=1)
    assert_allclose(booster.predict(matrix, pred_contribs=True), values, atol=1e-5)
    pairs = booster.predict(matrix, pred_interactions=True)
    assert_allclose(estimator.shap_interaction_values(X[:100]), pairs, atol=1e-5)


def test_one_split_between_timestamps_is_noticed(tmp_path):
    times = 1.7e9 + np.arange(60.0)[:, None]
    estimator = GBDistRegressor(n_estimators=1, max_depth=1).fit(times, np.arange(60) >= 30)
    with pytest.warns(UserWarning, match=r"1 of 1 splits, on \['x0'\].*collide in float32"):
        to_xgboost(estimator, tmp_path / "model.json")
    assert_array_equal(run(to_onnx(estimator), times)["prediction"], estimator.predict(times))


def test_training_on_a_sparse_matrix_is_noticed(tmp_path):
    estimator = GBDistRegressor(n_estimators=1).fit(csr_array(np.eye(4)), np.arange(4))
    with pytest.warns(UserWarning, match="trained on a sparse matrix"):
        to_xgboost(estimator, tmp_path / "model.json")
