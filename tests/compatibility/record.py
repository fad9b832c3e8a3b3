"""Pins the installed release, in a new folder under releases/ that the tests then find.

Run it in tests/, with the Python that has the release: `python -m compatibility.record`.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import gbdist

from .cases import CONTINUED, FITS, HALF, stop_halfway, stop_late, warm_start
from .signatures import public_signatures


def record_files(case, folder):
    """Write a half-trained model in each kind of file, and return what they must lead to."""
    folder.mkdir()
    half = case.fit(case.estimator(n_estimators=HALF))
    half.save_model(folder / "model.gbdist")
    pickled = pickle.dumps(half, protocol=5)
    (folder / "estimator.pickle").write_bytes(pickled)
    case.fit(case.estimator(checkpoint_dir=folder / "checkpoints", callbacks=[stop_halfway]))
    warm = folder / "warm-checkpoints"
    warm_start(case, pickle.loads(pickled), "second", checkpoint_dir=warm, callbacks=[stop_late])
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(warm, Path(scratch) / "copy")
        resumed = warm_start(case, pickle.loads(pickled), "second", checkpoint_dir=copy)
    return {
        "half": case.summary(half),
        "first": case.summary(warm_start(case, pickle.loads(pickled), "first")),
        "second": case.summary(warm_start(case, pickle.loads(pickled), "second")),
        # Unlike "second" only in 0.1.0, whose restart of such a fit ignored its target statistics.
        "second, resumed": case.summary(resumed),
    }


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    folder = Path(__file__).parent / "releases" / gbdist.__version__
    folder.mkdir(parents=True)  # A pinned release is never overwritten.
    fits = {name: case.summary(case.fit(case.estimator())) for name, case in FITS.items()}
    write_json(folder / "fits.json", fits)
    continued = {name: record_files(case, folder / name) for name, case in CONTINUED.items()}
    write_json(folder / "continued.json", continued)
    write_json(folder / "signatures.json", public_signatures())
    print(f"Pinned {gbdist.__file__} in {folder}")


if __name__ == "__main__":
    main()
