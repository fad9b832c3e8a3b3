"""A model in the JSON format of XGBoost 3.1 and later, which stores float32."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbdist._warnings import warn
from gbdist.data.schema import Level
from gbdist.export._common import (
    codes_against_missing,
    constant_round,
    name_features,
    warn_if_finer_than_float32,
)
from gbdist.model.container import FilePath, write_atomically
from gbdist.model.forest import Forest
from gbdist.model.model import Model, fitted_model

_VERSION = [3, 1, 0]
_NO_PARENT = 2**31 - 1  # What XGBoost writes for a root.
_INT64_CATEGORIES = 15  # XGBoost's code for that type of category.
_MAX_CATEGORIES = 2**24
_LARGEST = np.finfo(np.float32).max
_ROUNDING_TO_REPORT = 1e-3  # Float32's step over the largest leaf value, above which we warn.
_RESERVED_IN_NAMES = re.compile(r"[\[\]<\x00-\x1f]")
# XGBoost clips a base probability at 1e-6, and float32 blurs one that is near 1.
_BASE_RANGES = {"sigmoid": (-13.0, 3.0), "exp": (-80.0, 80.0)}
_SPARSE_DIFFERS = (
    "The model was trained on a sparse matrix, whose unstored cells are 0 to gbdist but missing to "
    "XGBoost. Give XGBoost dense rows."
)
_NOT_BINARY_JSON = (
    "The file is JSON text, but XGBoost reads a name that ends in .ubj as binary JSON, and will "
    "refuse it. End the name with .json."
)
_QUANTILES_MAY_CROSS = (
    "XGBoost 3.2 doesn't put quantiles in order, so they may cross. Use XGBoost 3.4 or later, or "
    "sort each row of its predictions."
)


def to_xgboost(estimator: Any, path: FilePath, *, category_names: bool = True) -> None:
    """Write a fitted estimator, up to its best round, as an XGBoost model in JSON.

    XGBoost 3.1 and later read the file. For float32 input its trees choose the same leaves, and
    predictions agree to float32's precision. Classes become their positions in ``classes_``.

    Parameters
    ----------
    estimator : GBDistRegressor, GBDistClassifier, GBDistRanker or GBDistSurvival
    path : str or path-like
        XGBoost goes by the extension, so end it with ``.json``. It is written atomically.
    category_names : bool, default=True
        Whether to store the categories, so that XGBoost matches those of a frame by value. If not,
        give each as its position in ``estimator.model_.schema.categories``. Treelite needs False.

    Raises
    ------
    ValueError
        If a number in the model is beyond float32's range.

    Warns
    -----
    UserWarning
        For each way in which XGBoost would predict differently: thresholds that collide in
        float32, scores too fine for it, sparse input, `missing`, names and categories that it
        can't store, or what only its newer versions get right.

    Examples
    --------
    >>> to_xgboost(estimator, "model.json")  # doctest: +SKIP
    >>> booster = xgboost.Booster(model_file="model.json")  # doctest: +SKIP
    """
    model = fitted_model(estimator)
    warn_if_finer_than_float32(
        model,
        "XGBoost rounds its input to float32, so rows with such values will get other predictions. "
        "Subtract an offset from those columns and train again, or use to_onnx.",
    )
    differences = [_SPARSE_DIFFERS] if model.trained_on_sparse else []
    if (missing := model.schema.missing) is not None:
        differences.append(
            f"The model takes {missing!r} for a missing value, which XGBoost's file can't say. "
            f"Give missing={missing!r} to its DMatrix or estimator, or replace that value with NaN."
        )
    if model.link == "sorted":
        differences.append(_QUANTILES_MAY_CROSS)
    if os.fspath(path).lower().endswith(".ubj"):
        differences.append(_NOT_BINARY_JSON)
    document = _document(model, category_names, differences)
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    for difference in differences:
        warn(difference)
    write_atomically(path, text.encode())


def _document(model: Model, category_names: bool, differences: list[str]) -> dict[str, Any]:
    _check_scores(model, differences)
    _check_category_counts(model)
    (base_score, forest), schema = _split_base_score(model), model.schema
    n_classes = forest.n_outputs if model.link == "softmax" else 0
    kind = {"regression": "regressor", "classification": "classifier", "ranking": "ranker"}
    attributes = {
        "scikit_learn": json.dumps({"_estimator_type": kind.get(model.task, "regressor")}),
        "gbdist_fingerprint": model.fingerprint(),
    }
    types = ["c" if schema.categories.get(key) else "float" for key in range(schema.n_features)]
    trees = {
        "cats": _dictionaries(_stored_levels(model, differences) if category_names else []),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(forest.n_trees)},
        "iteration_indptr": list(range(0, forest.n_trees + 1, forest.n_outputs)),
        "tree_info": list(range(forest.n_outputs)) * forest.n_rounds,
        "trees": list(_trees(forest, schema.n_features)),
    }
    learner = {
        "attributes": attributes,
        "feature_names": _feature_names(model, differences),
        "feature_types": types if schema.categories else [],
        "gradient_booster": {"name": "gbtree", "model": trees},
        "learner_model_param": {
            "base_score": json.dumps(base_score),
            "boost_from_average": "0",
            "num_class": str(n_classes),
            "num_feature": str(schema.n_features),
            "num_target": str(1 if n_classes else forest.n_outputs),
        },
        "objective": _objective(model),
    }
    return {"learner": learner, "version": _VERSION}


def _check_scores(model: Model, differences: list[str]) -> None:
    nodes = model.best_forest.nodes
    step = np.abs(nodes["value"][nodes["feature"] < 0]).max(initial=0)
    size = step + np.abs(model.forest.base_score).max()
    if not size < _LARGEST:
        raise ValueError(
            f"The model's scores reach {size:.3g}, and XGBoost's float32 ends at {_LARGEST:.3g}. "
            "Scale the labels down and train again, or use to_onnx."
        )
    spacing = float(np.spacing(np.float32(size)))
    if model.link in ("identity", "sorted") and 0 < step * _ROUNDING_TO_REPORT < spacing:
        differences.append(
            f"XGBoost adds scores in float32, which near {size:.3g} moves in steps of "
            f"{spacing:.3g}, but no leaf adds more than {step:.3g}. Its predictions will be "
            "coarser. Centre and scale the labels and train again, or use to_onnx."
        )


def _split_base_score(model: Model) -> tuple[list[float], Forest]:
    """The base score after the link, as XGBoost stores it, and the trees that go with it.

    What that form can't hold accurately moves into the leaves of the first round.
    """
    forest = model.best_forest
    low, high = _BASE_RANGES.get(model.link, (-np.inf, np.inf))
    base = forest.base_score.clip(low, high)
    rest = forest.base_score - base
    if not forest.n_trees:
        forest = constant_round(rest)
    elif rest.any():
        nodes, trees = forest.nodes.copy(), forest.node_trees()
        nodes["value"] += np.where(trees < forest.n_outputs, rest[trees % forest.n_outputs], 0)
        forest = replace(forest, nodes=nodes)
    if model.link in _BASE_RANGES:
        base = np.exp(base) if model.link == "exp" else 1 / (1 + np.exp(-base))
    return _floats(base), forest


def _objective(model: Model) -> dict[str, Any]:
    """An XGBoost objective with the model's link, and with its loss if XGBoost has that."""
    name, n_outputs = model.parameters.get("objective"), model.forest.n_outputs
    if model.link == "softmax":
        return {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(n_outputs)}}
    if model.link == "sigmoid":
        kind = "reg" if model.classes is None else "binary"
        return {"name": f"{kind}:logistic", "reg_loss_param": {}}
    if name == "cox":
        return {"name": "survival:cox"}
    if name == "aft":
        noise = {
            "aft_loss_distribution": model.parameters.get("aft_distribution", "normal"),
            "aft_loss_distribution_scale": str(model.parameters.get("aft_scale", 1.0)),
        }
        return {"name": "survival:aft", "aft_loss_param": noise}
    if model.link == "exp" and name == "gamma":
        return {"name": "reg:gamma", "reg_loss_param": {}}
    if model.link == "exp" and name == "tweedie":
        power = {"tweedie_variance_power": str(model.parameters.get("tweedie_power", 1.5))}
        return {"name": "reg:tweedie", "tweedie_regression_param": power}
    if model.link == "exp":
        return {"name": "count:poisson", "poisson_regression_param": {}}
    if model.link == "sorted" or (name == "quantile" and n_outputs == 1):
        given = model.parameters.get("quantile")
        quantiles = {"quantile_alpha": json.dumps(sorted(np.ravel(given or 0.5).tolist()))}
        return {"name": "reg:quantileerror", "quantile_loss_param": quantiles}
    if name == "absolute_error":
        return {"name": "reg:absoluteerror"}
    if model.task == "ranking":
        return {"name": "rank:ndcg", "lambdarank_param": {"ndcg_exp_gain": "0"}}
    return {"name": "reg:squarederror", "reg_loss_param": {}}


def _feature_names(model: Model, differences: list[str]) -> list[str]:
    names = model.schema.names or ()
    refused = [index for index, name in enumerate(names) if _RESERVED_IN_NAMES.search(name)]
    if refused:
        differences.append(
            f"XGBoost can't store the feature names {name_features(model, refused)}, so the file "
            "has none, and XGBoost will take the columns in the order they come."
        )
    return [] if refused else list(names)


def _check_category_counts(model: Model) -> None:
    too_many = [key for key, each in model.schema.categories.items() if len(each) > _MAX_CATEGORIES]
    if too_many:
        raise ValueError(
            f"XGBoost takes {_MAX_CATEGORIES} categories in a column, and "
            f"{name_features(model, too_many)} have more. Use to_onnx."
        )


def _stored_levels(model: Model, differences: list[str]) -> list[tuple[Any, ...]]:
    """The levels to store for each feature, or an empty list if no feature is categorical."""
    categories = model.schema.categories
    if not categories:
        return []
    stored = [_storable(categories.get(key, ())) for key in range(model.schema.n_features)]
    # Without names the model was trained on an array, whose numbers XGBoost reads as codes.
    as_codes = [
        key
        for key, levels in categories.items()
        # By identity, since the codes (0, 1) would compare equal to the levels (False, True).
        if (stored[key] is not levels if model.schema.names else levels != _codes(levels))
    ]
    if as_codes:
        differences.append(
            f"XGBoost can't look up the categories of {name_features(model, as_codes)} by value. "
            "Give it their positions in estimator.model_.schema.categories instead."
        )
    beyond_ascii = [key for key in categories if not "".join(map(str, stored[key])).isascii()]
    if beyond_ascii:
        differences.append(
            "XGBoost 3.2 misreads a pandas column with text beyond ASCII, as in "
            f"{name_features(model, beyond_ascii)}. Use XGBoost 3.4 or later, or give it an array "
            "of the positions in estimator.model_.schema.categories."
        )
    return stored


def _dictionaries(stored: list[tuple[Any, ...]]) -> dict[str, Any]:
    """The tables with which XGBoost turns a frame's categories into the model's codes."""
    return {
        "enc": [_encode_levels(levels) for levels in stored],
        "feature_segments": np.cumsum([0, *map(len, stored)]).tolist() if stored else [],
        "sorted_idx": [code for levels in stored for code in _search_order(levels)],
    }


def _storable(levels: tuple[Level, ...]) -> tuple[Any, ...]:
    """The levels if XGBoost has a type for them, and otherwise their codes."""
    is_text = all(isinstance(level, str) for level in levels)
    is_whole = all(type(level) is int and -(2**63) <= level < 2**63 for level in levels)
    return levels if is_text or is_whole else _codes(levels)


def _codes(levels: tuple[Level, ...]) -> tuple[int, ...]:
    return tuple(range(len(levels)))


def _search_order(levels: tuple[Any, ...]) -> list[int]:
    """The codes in the order of XGBoost's binary search, which compares text as signed bytes."""
    keys: list[Any] = [
        memoryview(level.encode()).cast("b").tolist() if isinstance(level, str) else level
        for level in levels
    ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _encode_levels(levels: tuple[Any, ...]) -> dict[str, Any]:
    if levels and isinstance(levels[0], int):
        return {"type": _INT64_CATEGORIES, "values": levels}
    texts = [level.encode() for level in levels]
    return {
        "offsets": np.cumsum([0, *map(len, texts)]).tolist() if texts else [],
        "values": np.frombuffer(b"".join(texts), np.int8).tolist(),
    }


def _trees(forest: Forest, n_features: int) -> Iterator[dict[str, Any]]:
    sets = iter(codes_against_missing(forest))
    for index in range(forest.n_trees):
        nodes = forest.tree(index)
        listed = {node: next(sets) for node in np.flatnonzero(nodes["category_count"]).tolist()}
        size = {"num_nodes": str(len(nodes)), "num_deleted": "0", "size_leaf_vector": "1"}
        yield {
            "id": index,
            "tree_param": {"num_feature": str(n_features), **size},
            **_node_arrays(nodes, listed),
        }


def _node_arrays(nodes: np.ndarray, listed: dict[int, NDArray[np.int64]]) -> dict[str, Any]:
    """One tree's arrays. `listed` has each category split's codes, from `codes_against_missing`.

    XGBoost sends a row right if its code is listed, or if its value is not below the condition.
    Some of our splits can be written so only with their children exchanged.
    """
    inner, has_set = nodes["feature"] >= 0, nodes["category_count"] > 0
    missing_left = nodes["missing_left"] != 0
    conditions = np.where(has_set, np.float32(0), _float32_above(nodes["threshold"]))
    exchanged = inner & np.where(has_set, ~missing_left, nodes["threshold"] == np.inf)
    conditions[exchanged & ~has_set] = -np.inf
    for node in [node for node, codes in listed.items() if not len(codes)]:
        del listed[node]  # XGBoost has no empty set. All rows go one way, which becomes the right.
        conditions[node], exchanged[node] = -np.inf, missing_left[node]

    order, firsts = np.arange(len(nodes)), nodes["left"][exchanged]
    order[firsts], order[firsts + 1] = firsts + 1, firsts
    nodes, inner = nodes[order], inner[order]
    parents = np.full(len(nodes), _NO_PARENT)
    parents[nodes["left"][inner] + [[0], [1]]] = np.flatnonzero(inner)
    sets = dict(sorted((int(order[node]), codes.tolist()) for node, codes in listed.items()))
    sizes = [len(codes) for codes in sets.values()]
    return {
        "left_children": nodes["left"].tolist(),
        "right_children": np.where(inner, nodes["left"] + 1, -1).tolist(),
        "parents": parents.tolist(),
        "split_indices": nodes["feature"].clip(min=0).tolist(),
        "split_conditions": _floats(np.where(inner, conditions[order], nodes["value"])),
        "default_left": (missing_left ^ exchanged)[order].astype(int).tolist(),
        "split_type": [int(node in sets) for node in range(len(nodes))],
        "categories": [code for codes in sets.values() for code in codes],
        "categories_nodes": list(sets),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "base_weights": _finite_floats(nodes["value"]),
        "loss_changes": _finite_floats(nodes["gain"]),
        "sum_hessian": _finite_floats(nodes["cover"]),
    }


def _float32_above(thresholds: np.ndarray) -> NDArray[np.float32]:
    """The least float32 above each: ``x < it`` and ``x <= threshold`` agree for any float32 x."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, nearest, np.nextafter(nearest, np.inf))


def _floats(values: np.ndarray) -> list[float]:
    """Rounded to float32, with the few digits that this takes. XGBoost misreads longer ones."""
    return list(map(float, values.astype(np.float32).astype(str).tolist()))


def _finite_floats(values: np.ndarray) -> list[float]:
    return _floats(np.nan_to_num(values).clip(-_LARGEST, _LARGEST))
