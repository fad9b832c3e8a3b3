"""Imports point one way, and cost nothing that the user did not ask for."""

import ast
import sys
from importlib.util import resolve_name

import pytest

from tests.checkout import ROOT, run

# What each part of gbdist may import. The rest is at the top, and nothing here may import it.
BELOW = {
    "numerics": set(),
    "gpu": set(),
    "data": {"gpu"},
    "distributed": {"gpu"},
    "model": {"data"},
    "backends": {"model", "data", "distributed", "gpu"},
}
BELOW["training"] = {"backends"} | BELOW["backends"]
BELOW["engines"] = {"training"} | BELOW["training"]
BELOW["estimators"] = {"engines"} | BELOW["engines"]

PARTS = {path.stem for path in (ROOT / "gbdist").iterdir()}
OPTIONAL = {"cupy", "dask", "distributed", "matplotlib", "mpi4py", "onnx", "torch"}


def imported_names(path):
    """Everything that a file imports, also within functions and for annotations."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", BELOW)
def test_imports_point_down(part):
    files = list((ROOT / "gbdist" / part).rglob("*.py"))
    assert files
    above = PARTS - BELOW[part] - {part, "_alerts", "numerics"}
    forbidden = (*(f"gbdist.{name}." for name in above), "gbdist.GBDist", "tests.", "benchmarks.")
    assert not [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in imported_names(path)
        if f"{name}.".startswith(forbidden)
    ]


def test_the_oracle_shares_only_declarations_with_the_backends():
    files = (ROOT / "tests" / "reference").glob("*.py")
    modules = {name.rpartition(".")[0] for path in files for name in imported_names(path)}
    assert {name for name in modules if name.startswith("gbdist")} == {
        "gbdist.backends.protocol",
        "gbdist.backends.records",
    }


def test_cpu_use_loads_no_optional_package():
    script = """if True:
        import sys
        import gbdist, gbdist.distributed, numpy
        X = numpy.eye(20)
        gbdist.GBDistRegressor(n_estimators=2, n_workers=2, device="cpu").fit(X, X[0]).predict(X)
        print(*sys.modules)
    """
    loaded = set(run(sys.executable, "-c", script).split())
    assert "gbdist.backends.cpu" in loaded and not loaded & OPTIONAL
