"""A fit that overshoots, or misses its totals, says so, and the remedy that it names works."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from gbdist import GBDistClassifier, GBDistRegressor

pytestmark = pytest.mark.filterwarnings("error")

LIKE_LIGHTGBM = {"max_leaves": 31, "max_depth": None, "min_samples_leaf": 20}
LIKE_LIGHTGBM |= {"min_child_weight": 1e-3, "reg_lambda": 0, "n_estimators": 50}


def rare_class(n_rows, offset, seed, slope=1.5):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 5))
    return X, random.random(n_rows) < expit(offset + slope * X[:, 0] + X[:, 1] * X[:, 2])


@pytest.mark.parametrize("n_workers", [1, 2])
def test_unbounded_steps_on_a_rare_class_point_to_max_delta_step(n_workers):
    train, (X, y) = rare_class(30_000, -12, 0, 4), rare_class(30_000, -12, 1, 4)
    with pytest.warns(UserWarning, match="diverged.*max_delta_step=1") as caught:
        wild = GBDistClassifier(**LIKE_LIGHTGBM, n_workers=n_workers).fit(*train)
    assert len(caught) == 1
    tame = GBDistClassifier(**LIKE_LIGHTGBM, max_delta_step=1).fit(*train)
    losses = [log_loss(y, model.predict_proba(X)) for model in (tame, wild)]
    assert losses[0] < log_loss(y, np.full(len(y), y.mean())) < losses[1]


def test_a_large_leaf_that_is_right_is_no_warning():
    X = np.arange(200_000.0)[:, None] // 1200
    model = GBDistClassifier(n_estimators=3).fit(X, X[:, 0] == 0)
    assert model.model_.forest.nodes["value"].max() > 10


def test_a_learning_rate_that_diverges_is_named():
    X, _ = rare_class(500, 0, 0)
    with pytest.warns(UserWarning, match="diverged: rmse.*Lower learning_rate"):
        GBDistRegressor(learning_rate=2.5, n_estimators=10).fit(X, X[:, 0])


@pytest.mark.parametrize("objective", ["squared_error", "absolute_error", "poisson"])
def test_max_delta_step_bounds_every_leaf(objective):
    X, _ = rare_class(500, 0, 0)
    model = GBDistRegressor(objective=objective, max_delta_step=0.25, learning_rate=0.5)
    values = model.fit(X, np.exp(X[:, 0])).model_.forest.nodes["value"]
    assert np.abs(values).max() == 0.125


def focal(y, raw):
    """The exact derivatives of -(1 - p) ** 2 * log(p), where p is that of the true class."""
    sign = 2 * y - 1
    p = expit(sign * raw)
    q, logarithm = 1 - p, -np.logaddexp(0, -sign * raw)
    return sign * q**2 * (2 * p * logarithm - q), p * q**2 * (5 * q + 2 * logarithm * (q - 2 * p))


def test_negative_hessians_are_named_and_the_remedy_works():
    def floored(y, raw):
        gradient, hessian = focal(y, raw)
        return gradient, np.maximum(hessian, abs(gradient))

    train, (X, y) = rare_class(10_000, -5, 0), rare_class(10_000, -5, 1)
    with pytest.warns(UserWarning, match=r"negative hessians.*maximum\(hessian, abs") as caught:
        GBDistClassifier(objective=focal, n_estimators=20, n_workers=2).fit(*train)
    assert len(caught) == 1
    mended, usual = (GBDistClassifier(objective=f).fit(*train) for f in (floored, "log_loss"))
    areas = [roc_auc_score(y, model.decision_function(X)) for model in (mended, usual)]
    assert areas[0] > areas[1] - 0.02


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (
            lambda y, raw: (np.clip(raw - y, -0.1, 0.1), 1.0 * (abs(raw - y) < 0.1)),
            "hessians were 0",
        ),
        (lambda y, raw: (raw - y, 0.01), "gradients grew.*hessians are too small"),
        (lambda y, raw: (y - raw, 1.0), "gradients grew.*wrong sign"),
    ],
)
def test_other_unsound_derivatives_are_named(objective, words):
    X, _ = rare_class(2000, 0, 0)
    with pytest.warns(UserWarning, match=words):
        GBDistRegressor(objective=objective, n_estimators=40).fit(X, 10 * X[:, 0])


def test_hessians_of_zero_are_an_error_that_names_them():
    X, _ = rare_class(200, 0, 0)
    with pytest.raises(ValueError, match="a hessian too small to divide by"):
        GBDistRegressor(objective=lambda y, raw: (raw - y, 0.0)).fit(X, X[:, 0])


def with_offsets(objective):
    random = np.random.default_rng(0)
    X, offset = random.normal(size=(6000, 3)), np.log(random.uniform(0.1, 2, 6000))
    score = offset + 0.4 * X[:, 0] - 2.5
    y = {
        "poisson": random.poisson(np.exp(score)),
        "gamma": random.gamma(5, np.exp(score) / 5),
        "tweedie": random.gamma(random.poisson(5 * np.exp(score)), 0.2),
        "log_loss": random.random(6000) < expit(score),
    }.get(objective, score + 0.3 * random.normal(size=6000))
    return X, y, offset


@pytest.mark.parametrize(
    "objective", ["poisson", "gamma", "tweedie", "log_loss", "squared_error", "absolute_error"]
)
def test_margins_without_an_intercept_warn_and_with_one_add_up(objective):
    X, y, offset = with_offsets(objective)
    kind = GBDistClassifier if objective == "log_loss" else GBDistRegressor
    model = kind(objective=objective, learning_rate=0.02, n_estimators=40, max_depth=3)
    with pytest.warns(UserWarning, match="too high.*margin_intercept=True") as caught:
        model.set_params(n_workers=2).fit(X, y, base_margin=offset)
    assert len(caught) == 1
    model.set_params(margin_intercept=True).fit(X, y, base_margin=offset)
    predict = model.predict_proba if objective == "log_loss" else model.predict
    predictions = predict(X, base_margin=offset).reshape(len(y), -1)[:, -1]
    assert predictions.sum() / y.sum() == pytest.approx(1, abs=0.05)


def test_margins_that_the_rounds_make_up_for_are_no_warning():
    X, y, offset = with_offsets("poisson")
    model = GBDistRegressor(objective="poisson", max_depth=2).fit(X, y, base_margin=offset)
    assert model.predict(X, base_margin=offset).sum() / y.sum() == pytest.approx(1, abs=0.05)


def test_the_intercepts_of_several_classes_give_their_shares():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(500, 2)), random.choice(3, 500, p=[0.7, 0.25, 0.05])
    margins, weights = random.normal(size=(500, 3)), random.uniform(0.5, 2, 500)
    model = GBDistClassifier(margin_intercept=True, n_estimators=2)
    model.fit(X, y, weights, base_margin=margins)
    first = next(model.staged_predict_proba(X, base_margin=margins))
    np.testing.assert_allclose(weights @ first, np.bincount(y, weights), rtol=1e-5)
