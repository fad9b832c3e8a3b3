"""Plain Python data to strict JSON and back, with its types kept.

A value that JSON can't express becomes an object with one key that starts with ``$``.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_NESTING = 32

_TAGS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "$tuple": (list, tuple),
    "$dict": (list, dict),
    "$float": (str, float),
    "$bytes": (str, bytes.fromhex),
}


def dumps(value: Any) -> bytes:
    """Encode None, booleans, numbers, text, bytes, and lists, tuples and dicts of them.

    NumPy's scalars and arrays come back as Python's numbers and lists. Anything else is a
    TypeError.
    """
    return json.dumps(_tagged(value, 0), allow_nan=False, separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    """Decode what `dumps` made. Whatever is wrong with `text`, the error is a ValueError."""
    try:
        return _untagged(json.loads(text.decode()), 0)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"data is nested more than {MAX_NESTING} deep")


def _tagged(value: Any, depth: int) -> Any:
    _check_nesting(depth)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return [_tagged(item, depth + 1) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": _tagged(list(value), depth + 1)}
    if not isinstance(value, dict):
        raise TypeError(
            f"A {type(value).__name__} can't be saved: gbdist's files hold only numbers, text, "
            "and lists, tuples and dicts of them."
        )
    if all(isinstance(key, str) and key not in _TAGS for key in value):
        return {key: _tagged(item, depth + 1) for key, item in value.items()}
    return {"$dict": _tagged([list(pair) for pair in value.items()], depth + 1)}


def _untagged(value: Any, depth: int) -> Any:
    _check_nesting(depth)
    if isinstance(value, list):
        return [_untagged(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) != 1 or (tag := next(iter(value))) not in _TAGS:
        return {key: _untagged(item, depth + 1) for key, item in value.items()}
    kind, build = _TAGS[tag]
    if not isinstance(value[tag], kind):
        raise ValueError(f"{tag} must hold a {kind.__name__}")
    return build(_untagged(value[tag], depth + 1))
