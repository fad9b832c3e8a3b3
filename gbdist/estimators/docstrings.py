"""Makes a dataclass of parameters a public estimator, and completes its docstring."""

import inspect
import textwrap
from dataclasses import Field, fields
from typing import TypeVar

from gbdist.estimators.aliases import explaining_unknown_names

EstimatorType = TypeVar("EstimatorType", bound=type)

_ATTRIBUTES = """\
model_ : Model
    The trees. ``model_.fingerprint()`` is a SHA-256 of what determines predictions.
n_features_in_ : int
    The number of columns of X.
feature_names_in_ : ndarray of str
    Their names, if X had any.
n_iter_ : int
    The number of rounds that were trained.
best_iteration_ : int
    The last round that predictions use, from 0.
best_score_ : float
    The last metric on the last eval set in that round, if there was an eval set.
evals_result_ : dict
    ``evals_result_["validation_0"][metric]`` lists the metric after each round.
regularization_ : dict
    The values that the fit used under ``regularization="auto"``; otherwise empty.
feature_importances_ : ndarray of shape (n_features,)
    Each feature's share of the total gain."""


def public_estimator(cls: EstimatorType) -> EstimatorType:
    text = inspect.cleandoc(cls.__doc__ or "")
    parameters = "\n".join(_document(field) for field in fields(cls) if field.metadata)
    cls.__doc__ = text.replace("<parameters>", parameters).replace("<attributes>", _ATTRIBUTES)
    cls.__init__ = explaining_unknown_names(cls.__init__)  # type: ignore[misc]
    cls.__module__ = "gbdist"  # Pickles name it, and so must outlive any move of the class.
    return cls


def _document(field: Field) -> str:
    kind, meaning = field.metadata["doc"].split(": ", 1)
    default = "optional" if field.default is None else f"default={field.default!r}"
    return (
        f"{field.name} : {kind}, {default}\n{textwrap.indent(textwrap.fill(meaning, 90), ' ' * 4)}"
    )
