"""What a checkpoint must match: the parameters, and digests of the data that ignore sharding."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

from gbdist.backends.protocol import Backend
from gbdist.data.matrix import Matrix
from gbdist.data.targets import Targets
from gbdist.model import plain
from gbdist.training.binning.digest import RowDigest
from gbdist.training.group import Group
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData

# Every round is the same in a longer fit, so a finished one can be extended.
_MAY_CHANGE = ("n_estimators", "warm_start")


@dataclass(frozen=True)
class Identity:
    parameters: dict[str, Any]
    data: dict[str, str]

    @classmethod
    def of(
        cls, params: TrainParams, prepared: TrainingData, group: Group, backend: Backend
    ) -> Self:
        """A collective, which gives every rank the same. It lacks X, which binning hashes."""
        parameters = {
            key: value for key, value in params.decisive.items() if key not in _MAY_CHANGE
        }
        schema, classes = prepared.schema, prepared.classes
        data = {
            "the task": params.task,
            "the number of columns": str(schema.n_features),
            "the column names": _digest(schema.names),
            "the categories": _digest(sorted(schema.categories.items())),
            "the classes": _digest(None if classes is None else list(map(repr, classes.tolist()))),
            "the number of eval sets": str(len(prepared.evals)),
            **_describe(None, prepared.targets, group, backend),
            "X": "",
        }
        for index, dataset in enumerate(prepared.evals):
            entries = _describe(dataset.matrix, dataset.targets, group, backend).items()
            data |= {f"{name} in eval_set[{index}]": value for name, value in entries}
        # Through the file's encoding, so that it compares equal to one that was read back.
        return cls(plain.loads(plain.dumps(parameters)), data)

    def with_x(self, digest: str) -> Self:
        return replace(self, data=self.data | {"X": digest})

    def differences(self, earlier: Self) -> list[str]:
        """A phrase for each difference from an earlier fit.

        Parameters such as class_weight change the encoded data too, so they are named alone.
        A parameter that only one side knows has been added or dropped by a release.
        """
        changed = [
            f"{name} (was {earlier.parameters[name]!r}, is {value!r})"
            for name, value in self.parameters.items()
            if earlier.parameters.get(name, value) != value
        ]
        return changed or [
            name
            for name, value in self.data.items()
            if value and earlier.data.get(name, value) != value
        ]


def _digest(value: Any) -> str:
    return hashlib.sha256(plain.dumps(value)).hexdigest()[:16]


def _describe(
    matrix: Matrix | None, targets: Targets, group: Group, backend: Backend
) -> dict[str, str]:
    matrices = {
        "X": matrix,
        "y": targets.labels[:, None],
        "sample_weight": None if targets.weights is None else targets.weights[:, None],
        "base_margin": None if targets.margins is None else targets.margins.T,
        "qid": None if targets.queries is None else targets.queries[:, None],
    }
    entries = {"the number of rows": str(targets.total_rows)}
    for name, values in matrices.items():
        digest = RowDigest(targets, group, backend)
        if values is not None:
            digest.add(values)
        entries[name] = digest.finish()
    return entries
