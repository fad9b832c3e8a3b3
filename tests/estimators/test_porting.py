"""Three typical scripts, each run as it is and again after at most three edits."""

import pytest
from sklearn.metrics import log_loss

PRELUDE = """
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X.columns = X.columns.str.replace(" ", "_")
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
"""

XGBOOST = """
from xgboost import XGBClassifier

model = XGBClassifier(
    n_estimators=300,
    max_depth=3,
    learning_rate=0.2,
    objective="binary:logistic",
    eval_metric=["aucpr", "logloss"],
    early_stopping_rounds=10,
    tree_method="hist",
    n_jobs=1,
)
model.fit(X_train, y_train, eval_set=[(X_test, y_test)], verbose=10)
best, score = model.best_iteration, model.best_score
shares = model.predict_proba(X_test, iteration_range=(0, best + 1))[:, 1]
strongest = X.columns[model.feature_importances_.argmax()]
model.save_model("model.json")
"""
XGBOOST_EDITS = {
    "import XGBClassifier\n": "import XGBClassifier\nfrom gbdist import from_xgboost\n",
    "model.fit(": "model = from_xgboost(model).fit(",
    "best_iteration, model.best_score": "best_iteration_, model.best_score_",
}

LIGHTGBM = """
import lightgbm as lgb

model = lgb.LGBMClassifier(
    n_estimators=300, num_leaves=7, min_child_samples=10, colsample_bytree=0.8, n_jobs=1
)
model.fit(
    X_train,
    y_train,
    eval_set=[(X_test, y_test)],
    eval_metric="binary_logloss", callbacks=[lgb.early_stopping(10), lgb.log_evaluation(10)],
)
best = model.best_iteration_
shares = model.predict_proba(X_test)[:, 1]
accuracy = model.score(X_test, y_test)
"""
LIGHTGBM_EDITS = {
    "import lightgbm as lgb\n": "import lightgbm as lgb\nfrom gbdist import from_lightgbm\n",
    "model.fit(": "model = from_lightgbm(model, early_stopping_rounds=10).fit(",
    'eval_metric="binary_logloss", callbacks=[lgb.early_stopping(10), lgb.log_evaluation(10)]': (
        "verbose=10"
    ),
}

NATIVE = """
import xgboost as xgb

params = {"objective": "binary:logistic", "eta": 0.2, "max_depth": 3, "nthread": 1}
train, test = xgb.DMatrix(X_train, y_train), xgb.DMatrix(X_test, y_test)
model = xgb.train(params, train, 300, evals=[(test, "test")], early_stopping_rounds=10)
best = model.best_iteration
shares = model.predict(test, iteration_range=(0, best + 1))
"""
NATIVE_EDITS = {
    "import xgboost as xgb": "import gbdist",
    NATIVE[NATIVE.index("train, test =") : NATIVE.index("best =")]: (
        "model = gbdist.from_xgboost(params, n_estimators=300, early_stopping_rounds=10)\n"
        "model.fit(X_train, y_train, eval_set=[(X_test, y_test)], verbose=10)\n"
    ),
    "best_iteration\nshares = model.predict(test, iteration_range=(0, best + 1))": (
        "best_iteration_\nshares = model.predict_proba(X_test)[:, 1]"
    ),
}


def results_of(script):
    scope = {}
    exec(PRELUDE + script, scope)
    return scope


@pytest.mark.filterwarnings("error::gbdist.GBDistWarning")
@pytest.mark.parametrize(
    ("script", "edits"),
    [(XGBOOST, XGBOOST_EDITS), (LIGHTGBM, LIGHTGBM_EDITS), (NATIVE, NATIVE_EDITS)],
    ids=["XGBClassifier", "LGBMClassifier", "xgb.train"],
)
def test_a_script_takes_three_edits_and_does_as_well(script, edits, tmp_path, monkeypatch, capsys):
    """An edit replaces one stretch of at most two lines."""
    monkeypatch.chdir(tmp_path)
    theirs = results_of(script)
    assert len(edits) <= 3
    for old, new in edits.items():
        assert script.count(old) == 1 and len(old.splitlines()) <= 2 >= len(new.splitlines())
        script = script.replace(old, new)
    ours = results_of(script)

    model = ours["model"]
    assert type(model).__name__ == "GBDistClassifier"
    assert model.n_iter_ == ours["best"] + 11 < 300
    assert "gbdist: round 10/300" in capsys.readouterr().err
    loss, their_loss = (log_loss(each["y_test"], each["shares"]) for each in (ours, theirs))
    assert loss == pytest.approx(model.best_score_) and loss < 1.25 * their_loss
