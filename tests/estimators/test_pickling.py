"""A fitted estimator can be saved, whatever functions its parameters hold."""

import copy
import pickle

import joblib
import pytest
from numpy.testing import assert_array_equal

from gbdist import GBDistRegressor
from gbdist.estimators import pickling
from tests.estimators.problems import fingerprint, regression

X, Y = regression(60)


def test_lambdas_are_saved_whole(tmp_path):
    model = GBDistRegressor(
        objective=lambda y, raw: (raw - y, 1.0),
        eval_metric=["mae", lambda y, p: abs(y - p).max()],
        callbacks=[lambda state: state.iteration == 2],
    )
    joblib.dump(model.fit(X, Y, eval_set=[(X, Y)]), tmp_path / "model")
    loaded = joblib.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert fingerprint(loaded.fit(X, Y, eval_set=[(X, Y)])) == fingerprint(model)
    assert loaded.evals_result_ == model.evals_result_ and loaded.n_iter_ == 3


def test_a_function_that_holds_an_open_file_is_saved_by_name(tmp_path):
    with (tmp_path / "log").open("w") as log:
        model = GBDistRegressor(n_estimators=2, callbacks=[lambda state: print(state, file=log)])
        loaded = pickle.loads(pickle.dumps(model.fit(X, Y)))
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match=r"callbacks.*give the function again"):
        loaded.fit(X, Y)


def test_a_function_that_no_longer_loads_does_not_cost_the_model(monkeypatch):
    model = GBDistRegressor(n_estimators=2, callbacks=[lambda state: None]).fit(X, Y)
    monkeypatch.setattr(pickling.cloudpickle, "dumps", lambda function: b"of another Python")
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_very_functions(duplicate):
    callbacks = [lambda state: None]
    model = GBDistRegressor(n_estimators=2, callbacks=callbacks).fit(X, Y)
    assert duplicate(model).callbacks == model.callbacks == callbacks
