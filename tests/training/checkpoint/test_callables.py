import os
import subprocess
import sys
import textwrap
from functools import partial

import cloudpickle
import numpy as np
import pytest

from gbdist.training.checkpoint import file
from gbdist.training.checkpoint.callables import CallableTracker
from gbdist.training.checkpoint.signature import FitSignature
from tests.engines.support import data, fingerprint, regressor
from tests.training.checkpoint.support import crashed, rerun

X, y = data()

IMPORTS = """
import argparse, dataclasses, enum, functools, logging, pathlib, threading, time, types
import numpy as np, pandas as pd, polars as pl
from functools import partial
from sklearn.metrics import make_scorer, mean_pinball_loss
"""

# Each defines `f`, which depends on the number that replaces VALUE.
SETTINGS = {
    "code": "def f(y, p): return y * VALUE",
    "nested code": "def f(y, p): return [(lambda: v * VALUE)() for v in y]",
    "operator": "f = (lambda y, p: y + p) if VALUE < 0.5 else (lambda y, p: y - p)",
    "keyword": "f = partial(lambda y, p, q, z: y * q, q=VALUE, z=1)",
    "positional": "f = partial(lambda q, y, p: y * q, VALUE)",
    "added keyword": "f = partial(lambda y, q=1: q, **({} if VALUE < 0.5 else {'q': 2}))",
    "closure": "f = (lambda q: lambda y, p: y * q)(VALUE)",
    "default": "def f(y, p, q=VALUE): return y * q",
    "keyword default": "def f(y, p, *, q=VALUE): return y * q",
    "global": "Q = VALUE\ndef f(y, p): return y * Q",
    "helper": "Q = VALUE\ndef g(n): return g(n - 1) if n else Q\ndef f(y, p): return g(3)",
    "text": "MODE = 'VALUE'\ndef f(y, p): return MODE",
    "list": "Q = [1, (2, VALUE)]\ndef f(y, p): return Q",
    "long list": "Q = [1] * 999 + [VALUE]\ndef f(y, p): return Q",
    "set": "Q = {'a', 'b', VALUE}\ndef f(y, p): return y in Q",
    "dict": "Q = {0: 1, 1: VALUE}\ndef f(y, p): return Q[y]",
    "dict of settings": "C = {'q': VALUE, 'n': 0}\ndef f(y, p): return C['q']",
    "unpacked dict": "C = {'q': VALUE, 'n': 0}\ndef f(y, p): return p(C['n'], **C)",
    "iterated dict": "C = {'q': VALUE, 'sum': 0}\ndef f(y, p): return y.sum(C.values())",
    "array": "W = np.full((9, 2), VALUE).T\ndef f(y, p): return y * W",
    "series": "W = pd.Series([1, VALUE])\ndef f(y, p): return y * W",
    "frame": "D = pd.DataFrame({'w': [VALUE], 's': ['a']})\ndef f(y, p): return y * D.w",
    "polars": "D = pl.DataFrame({'w': [VALUE]})\ndef f(y, p): return y * D['w']",
    "namespace": "A = argparse.Namespace(q=VALUE)\ndef g(a): return a.q\ndef f(y, p): return g(A)",
    "vars": "A = argparse.Namespace(q=VALUE)\ndef f(y, p): return p(y, **vars(A))",
    "__dict__": "A = argparse.Namespace(q=VALUE)\ndef f(y, p): return p(y, **A.__dict__)",
    "beside a timer": "Q = 1 + VALUE / 7\ndef f(y, p): return Q, time.perf_counter()",
    "module": "m = types.ModuleType('conf'); m.Q = VALUE\ndef f(y, p): return m.Q",
    "enum": "E = enum.Enum('E', 'a b')\nM = E.a if VALUE < 0.5 else E.b\ndef f(y, p): return M",
    "ufunc": "g = np.sin if VALUE < 0.5 else np.cos\ndef f(y, p): return g(y)",
    "object": """
        class L:
            def __init__(self, q): self._q = q
            @property
            def q(self): return self._q
            def slope(self): return self.q
            def __call__(self, y, p): return self.slope()
        f = L(VALUE)""",
    "slots": """
        @dataclasses.dataclass(slots=True)
        class L:
            q: float
            def __call__(self, y, p): return self.q
        f = L(VALUE)""",
    "method": """
        class L:
            q = VALUE
            def loss(self, y, p): return self.q
        f = L().loss""",
    "super": """
        class Base:
            def __call__(self, y, p): return self.q
        class L(Base):
            def __call__(self, y, p): return super().__call__(y, p)
        f = L(); f.q = VALUE""",
    "decorated": """
        def twice(g): return functools.wraps(g)(lambda *a: 2 * g(*a))
        f = twice(lambda y, p: VALUE)""",
    "vectorized": "g = np.vectorize(lambda v: VALUE)\ndef f(y, p): return g(y)",
    "direction": "def f(y, p): return 0\nf.greater_is_better = VALUE < 0.5",
    "metric": "f = partial(mean_pinball_loss, alpha=VALUE)",
    "scorer": "f = make_scorer(mean_pinball_loss, alpha=VALUE)",
    "scorer's sign": "f = make_scorer(mean_pinball_loss, greater_is_better=VALUE < 0.5)",
    "scorer's function": "f = make_scorer(lambda y, p: VALUE)",
    "key": "def f(y, p): return 0\nf.checkpoint_key = ('v', VALUE)",
}

# Each defines an `f` whose results don't depend on VALUE.
NOT_SETTINGS = {
    "docstring": "def f(y, p):\n    'VALUE'\n    return y",
    "unused global": "Q = VALUE\ndef f(y, p): return y",
    "unused option": "A = argparse.Namespace(q=1, workers=VALUE)\ndef f(y, p): return A.q",
    "unused key": "C = {'q': 1, 'workers': VALUE}\ndef f(y, p): return C['q']",
    "own path": "__file__ = 'VALUE'\ndef f(y, p): print(__file__)",
    "log file": "P = pathlib.Path('VALUE')\ndef f(y, p): return P.name and y",
    "logger": "L = logging.getLogger('VALUE'); K = threading.Lock()\ndef f(y, p): L.info(K)",
    "start time": "T = time.time() // 1 - VALUE - 1e-5\ndef f(y, p): print(time.time() - T)",
    "timer": "T = time.monotonic() // 1 - VALUE - 1e-5\ndef f(y, p): print(time.monotonic() - T)",
    "global counter": "n = VALUE\ndef f(y, p):\n    global n\n    if y is None: n += 1",
    "rare log": "log = [VALUE]\ndef f(y, p):\n    if y is None: log.append(p)",
    "counter": "n = [VALUE]\ndef f(y, p): n[0] += 1",
    "counter by key": "C = {'q': 1, 'n': VALUE}\ndef f(y, p): C['n'] += C['q']",
    "cache": "C = {0: VALUE}\ndef f(y, p): C[len(C)] = y",
    "work array": "W = np.full(3, VALUE)\ndef f(y, p): W[:] = y",
    "attribute": """
        class L:
            def __call__(self, y, p): self.calls += 1
        f = L(); f.calls = VALUE""",
    "nonlocal": """
        def make(n):
            def f(y, p):
                nonlocal n
                n += 1
            return f
        f = make(VALUE)""",
    "key": "Q = VALUE\ndef f(y, p): return Q\nf.checkpoint_key = 1",
}


def define(source, value, filename="script.py", blank_lines=0):
    source = IMPORTS + "\n" * blank_lines + textwrap.dedent(source).replace("VALUE", str(value))
    scope = {"__name__": "__main__"}
    exec(compile(source, filename, "exec"), scope)
    return scope["f"]


def changes(earlier, later, call=False):
    first = CallableTracker({"f": earlier})
    if call:
        earlier(1, 2)
    first.drop_changed()
    second = FitSignature({}, {}, CallableTracker({"f": later}).description)
    return second.differences(FitSignature({}, {}, first.description))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_is_seen_and_a_moved_or_pickled_copy_is_the_same(name):
    function = define(SETTINGS[name], 0.1)
    assert changes(function, define(SETTINGS[name], 0.9))
    assert not changes(function, define(SETTINGS[name], 0.1, "elsewhere/moved.py", 7))
    assert not changes(function, cloudpickle.loads(cloudpickle.dumps(function)))


@pytest.mark.parametrize("name", NOT_SETTINGS)
def test_state_and_unrelated_values_are_not_compared(name):
    assert not changes(define(NOT_SETTINGS[name], 0.1), define(NOT_SETTINGS[name], 0.9), call=True)


def test_the_layout_of_the_source_does_not_count():
    tight = "def f(y, p):\n    for v in y:\n        if v: return max(v, p, key=abs)"
    loose = """
        def f(y,
              p):
            # A comment.
            for v in y:
                pass
                if v:
                    return max(
                        v, p, key=abs
                    )"""
    assert not changes(define(tight, 0), define(loose, 0))


DESCRIBE_ALL = """
from tests.training.checkpoint.test_callables import SETTINGS, CallableTracker, define
print(sorted(CallableTracker({k: define(v, 0.1) for k, v in SETTINGS.items()}).description.items()))
"""


def test_another_process_describes_them_alike():
    here = CallableTracker({name: define(source, 0.1) for name, source in SETTINGS.items()})
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    there = subprocess.check_output(
        [sys.executable, "-c", DESCRIBE_ALL], env=environment, text=True
    )
    assert there.strip() == str(sorted(here.description.items()))


def test_a_cached_function_counts_by_its_code():
    source = "g = functools.cache(lambda: VALUE)\ndef f(y, p): return g()"
    assert changes(define(source, 1), define(source, 2), call=True)
    assert not changes(define(source, 1), define(source, 1), call=True)


def test_text_is_not_stored():
    function = define("TOKEN = 'a secret'\ndef f(y, p): return TOKEN", 0)
    assert "secret" not in str(CallableTracker({"f": function}).description)


def pinball_of(calls):
    def pinball(y, raw, q):
        calls["n"] += 1
        calls["rows"] = len(y)
        return np.where(y > raw, -q, 1 - q), np.ones_like(y)

    return pinball


def test_another_quantile_is_refused_and_the_same_one_resumes_anywhere(tmp_path):
    def estimator(q, **more):
        return regressor(objective=partial(pinball, q=q), **more)

    pinball = pinball_of({"n": 0, "rows": 0})
    crashed(tmp_path, estimator(0.1), X, y, iteration=3)
    with pytest.raises(ValueError, match=r"objective > q \(was 0.1, is 0.9\).*checkpoint_key"):
        rerun(tmp_path, estimator(0.9), X, y)
    crashed(tmp_path, estimator(0.1), X, y)  # This run leaves "rows" as it finds it.
    pinball = pinball_of({"n": 0, "rows": 0})
    model = estimator(0.1, launcher="processes", n_workers=2, checkpoint_dir=tmp_path).fit(X, y)
    assert fingerprint(model) == fingerprint(estimator(0.1).fit(X, y))
    assert rerun(tmp_path, estimator(0.1), X, y) == []


def test_a_metric_with_other_code_is_refused(tmp_path):
    rows = {"X": X, "y": y, "eval_set": [(X, y)]}
    crashed(tmp_path, regressor(eval_metric=["mae", lambda y, p: abs(y - p).max()]), **rows)
    with pytest.raises(ValueError, match=r"the code of eval_metric\[1\]"):
        rerun(tmp_path, regressor(eval_metric=["mae", lambda y, p: abs(y - p).min()]), **rows)


def test_a_version_1_checkpoint_knows_only_the_name_and_resumes(tmp_path):
    model = regressor(objective=partial(pinball_of({"n": 0}), q=0.1))
    crashed(tmp_path, model, X, y, iteration=3)
    path = tmp_path / "checkpoint-000002.gbdist"
    contents = file.CHECKPOINT_FORMAT.read(path)
    del contents.metadata["callables"]
    path.write_bytes(file.CHECKPOINT_FORMAT.encode(contents.metadata, contents.sections, 1))
    assert rerun(tmp_path, model, X, y) == [2, 3, 4, 5, 6, 7]
