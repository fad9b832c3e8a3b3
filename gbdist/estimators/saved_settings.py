"""The settings in a model file that tell where its author's fit ran. A new fit doesn't use them.

A loaded estimator still shows them among its parameters. Each is an equal value of a marked type,
so the mark follows it through `clone`, `get_params` and pickling, and any new value replaces it.
"""

from collections.abc import Mapping
from typing import Any

from gbdist import engines
from gbdist._warnings import warn
from gbdist.training.params import RunConfig

_DEFAULTS = {
    name: getattr(RunConfig, name)
    for name in [
        "checkpoint_dir",
        "device",
        "n_workers",
        "launcher",
        "n_jobs",
        "timeout",
        "max_restarts",
    ]
}


class FromFile:
    """Pickles name this class's subclasses, so they must stay where they are."""


class SavedStr(FromFile, str): ...


class SavedInt(FromFile, int): ...


class SavedFloat(FromFile, float): ...


class SavedList(FromFile, list[Any]): ...


class SavedTuple(FromFile, tuple[Any, ...]): ...


_MARKED = {str: SavedStr, int: SavedInt, float: SavedFloat, list: SavedList, tuple: SavedTuple}


def mark(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A file's parameters, for the estimator that it is loaded into."""
    marked = dict(parameters)
    for name, default in _DEFAULTS.items():
        if (value := parameters.get(name, default)) != default:
            marked[name] = _MARKED[type(value)](value) if type(value) in _MARKED else default
    return marked


def for_new_fit(parameters: Mapping[str, Any], has_comm: bool) -> dict[str, Any]:
    """The parameters, with defaults in place of the settings that came from a file."""
    saved = {name: parameters[name] for name in _DEFAULTS if isinstance(parameters[name], FromFile)}
    result = {**parameters, **{name: _DEFAULTS[name] for name in saved}}
    # These two only hold a fit back, and a program may count on that.
    if saved.get("device") == "cpu" and not has_comm:
        result["device"] = "cpu"
    if isinstance(saved.get("n_jobs"), int):
        result["n_jobs"] = min(int(saved["n_jobs"]), engines.thread_count(None))
    missed = [
        f"{name}={saved[name]!r}"
        for name in ("checkpoint_dir", "device")
        if name in saved and (name, saved[name]) != ("device", "cpu")
    ]
    if missed:
        warn(
            f"This fit does not use {' or '.join(missed)}, which came from a model file. Give "
            "your own value with set_params, or the default to silence this."
        )
    return result
