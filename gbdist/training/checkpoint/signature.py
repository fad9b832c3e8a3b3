"""What a rerun must match: the parameters, and digests of the data that ignore its sharding."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from gbdist.backends.protocol import Backend
from gbdist.data.targets import Targets
from gbdist.model import plain
from gbdist.training.binning.digest import digest_rows
from gbdist.training.checkpoint.callables import CODE, SEPARATOR, Description
from gbdist.training.group import Group
from gbdist.training.parameter_checks import to_plain
from gbdist.training.params import TrainParams
from gbdist.training.prepare.datasets import TrainingData
from gbdist.training.tree.learning_rate import continues

# Every round is the same in a longer fit, so a finished one can be extended.
_MAY_CHANGE = ("n_estimators", "warm_start")
_MOST_NAMED = 5


@dataclass(frozen=True)
class FitSignature:
    parameters: dict[str, Any]  # With callables by name.
    data: dict[str, str]
    callables: Description = field(default_factory=dict)
    learns_new_levels: bool = True  # False in a fit that release 0.1.0 began.

    @classmethod
    def of(cls, params: TrainParams, prepared: TrainingData, backend: Backend) -> Self:
        """A collective, which gives every rank the same. It lacks the features: see `with_x`."""
        parameters = {
            key: value for key, value in params.decisive.items() if key not in _MAY_CHANGE
        }
        schema, classes, group = prepared.schema, prepared.classes, prepared.group
        data = {
            "the task": params.task,
            "the number of columns": str(schema.n_features),
            "the column names": _digest(schema.names),
            "the categories": _digest(sorted(schema.categories.items())),
            "the classes": _digest(None if classes is None else list(map(repr, classes.tolist()))),
            "the number of eval sets": str(len(prepared.evals)),
            **_row_digests(prepared.targets, group, backend),
        }
        for index, dataset in enumerate(prepared.evals):
            entries = _row_digests(dataset.targets, group, backend)
            data |= {f"{name} in eval_set[{index}]": value for name, value in entries.items()}
        # Through the file's encoding, so that it compares equal to one that was read back.
        return cls(plain.loads(plain.dumps(parameters)), data)

    def with_x(self, digest: str, prepared: TrainingData, backend: Backend) -> Self:
        """A collective, for after binning, which hashes X and reads any rows held out of it."""
        data = self.data | {"X": digest}
        for index, rows in enumerate(prepared.evals):
            own = digest_rows(rows.matrix, rows.targets, prepared.group, backend)
            data[f"X in eval_set[{index}]"] = own
        return replace(self, data=data)

    def differences(self, earlier: Self) -> list[str]:
        """A phrase for each difference from an earlier fit.

        Parameters such as class_weight change the encoded data too, so they are named alone.
        A parameter that the earlier fit lacks is newer than its release, which behaved as the
        default does.
        """
        defaults = {
            each.name: to_plain(each.default) for each in fields(TrainParams) if each.metadata
        }
        before = self.parameters | defaults | earlier.parameters
        changed = [
            f"{name} (was {before[name]!r}, is {value!r})"
            for name, value in self.parameters.items()
            if before[name] != value and not continues(name, before[name], value)
        ]
        return (changed or self.changed_callables(earlier)) or [
            name
            for name, value in self.data.items()
            if value and earlier.data.get(name, value) != value
        ]

    def changed_callables(self, earlier: Self) -> list[str]:
        changed = [
            f"the code of {path.rpartition(SEPARATOR)[0]}"
            if path.endswith(CODE)
            else f"{path} (was {earlier.callables[path]}, is {text})"
            for path, text in self.callables.items()
            if earlier.callables.get(path, text) != text
        ]
        return changed[:_MOST_NAMED]


def callables_of(params: TrainParams) -> dict[str, Any]:
    """The callables among the parameters that decide the model, by name."""
    found = {}
    for each in fields(params):
        if callable(value := getattr(params, each.name)):
            found[each.name] = value
        elif isinstance(value, list | tuple):
            found |= {f"{each.name}[{i}]": item for i, item in enumerate(value) if callable(item)}
    return found


def _digest(value: Any) -> str:
    return hashlib.sha256(plain.dumps(value)).hexdigest()[:16]


def _row_digests(targets: Targets, group: Group, backend: Backend) -> dict[str, str]:
    matrices = {
        "y": np.atleast_2d(targets.labels).T,
        "sample_weight": None if targets.weights is None else targets.weights[:, None],
        "base_margin": None if targets.margins is None else targets.margins.T,
        "qid": None if targets.queries is None else targets.queries[:, None],
        "extra": targets.extra,
    }
    digests = {name: digest_rows(each, targets, group, backend) for name, each in matrices.items()}
    return {"the number of rows": str(targets.total_rows), "X": "", **digests}
