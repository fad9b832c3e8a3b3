"""Describes a fit's callables, so that a checkpoint can tell whether a rerun has the same ones.

A description maps paths, such as "objective > q", to short texts. It covers the code, without its
file and line numbers, and the values that the code can reach: bound arguments, defaults, closures,
globals and attributes. Of an object, a module or a dict of settings, only the entries that the
code names count. Libraries' functions count by their names and closures.

Values that change during the fit, such as counters and logs, are state and not settings. They are
left out, and so are start times. Two descriptions are compared on the paths that both have.
"""

import dis
import hashlib
import inspect
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import pairwise
from numbers import Number
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

Description = dict[str, str]

# Bytecode differs between versions of Python, so each version compares only its own.
CODE = f"code for {sys.implementation.cache_tag}"
SEPARATOR = " > "

_MAX_DEPTH = 24
_MAX_ITEMS = 64  # A larger collection gets one digest.
_LIBRARIES = sys.stdlib_module_names | {"gbdist", "numpy", "scipy", "sklearn"}
_ENTRY_POINTS = {"__call__", "forward", "greater_is_better"}
_READS_ALL_KEYS = {"items", "values", "**"}
_READS_ALL_ATTRIBUTES = {"vars", "__dict__", "asdict", "astuple"}
_TIMERS = {"monotonic", "perf_counter", "default_timer"}
_RECENT_SECONDS = 24 * 3600
_MUTATORS = {"append", "appendleft", "clear", "extend", "insert", "setdefault", "update"}
# These instructions depend on how the source is laid out, and not on what it does.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_SCALARS = (type(None), Number, np.generic, str, bytes, Enum, range, slice)
_SEQUENCES = (list, tuple, set, frozenset)


class CallableTracker:
    """Describes callables by their parameters' names, and learns which values are state."""

    def __init__(self, callables: Mapping[str, Any]) -> None:
        self._callables = callables
        self._state: set[str] = set()
        self._arrays: dict[str, str] = {}  # Their digests, by path.
        self.description = self._describe()
        # A work array changes in every round, so hashing the arrays once more is enough.
        self._arrays.clear()

    def drop_absent_from(self, earlier: Description) -> None:
        """Leave out what an earlier run of this fit found to be state."""
        if earlier:
            self._drop({path for path in self.description.keys() - earlier if CODE not in path})

    def drop_changed(self) -> None:
        """Leave out every value that is no longer what it was at the start."""
        now = self._describe()
        self._drop({path for path, text in self.description.items() if now.get(path) != text})

    def _drop(self, paths: set[str]) -> None:
        self._state |= paths
        inside = tuple(path + SEPARATOR for path in self._state)
        self.description = {
            path: text
            for path, text in self.description.items()
            if path not in self._state and not path.startswith(inside)
        }

    def _describe(self) -> Description:
        description: Description = {}
        for name, function in self._callables.items():
            description |= _Walker(function, self._state, self._arrays).describe(name)
        return description


class _Walker:
    """Visits all that one callable can reach."""

    def __init__(self, root: Any, skipped: set[str], arrays: dict[str, str]) -> None:
        self._root = root
        self._skipped = skipped
        while isinstance(root, partial):
            root = root.func
        self._package = str(getattr(root, "__module__", "")).partition(".")[0]
        self._names = set(_ENTRY_POINTS)  # The attributes and keys that the code may look up.
        self._assigned: set[str] = set()  # The variables that it assigns or appends to.
        self._arrays = arrays

    def describe(self, path: str) -> Description:
        # A function that is found late may name an attribute of an object that was seen early.
        known = None
        while known != (known := (len(self._names), len(self._assigned))):
            self._description: Description = {}
            self._visited: dict[int, tuple[str, Any]] = {}
            self._visit(path, self._root, 0)
        return self._description

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if path in self._skipped or depth > _MAX_DEPTH or self._is_start_time(value):
            return
        if _is_array(value):
            if path not in self._arrays:
                self._arrays[path] = f"array {_array_digest(value)}"
            self._description[path] = self._arrays[path]
        elif isinstance(value, _SCALARS):
            # Text may be a secret, so a checkpoint holds only its digest.
            is_text = isinstance(value, str | bytes)
            self._description[path] = f"text {_digest(value)}" if is_text else _canonical(value)
        elif id(value) in self._visited:
            self._description[path] = f"the same as {self._visited[id(value)][0]}"
        else:
            if not isinstance(value, tuple | frozenset):  # Equal constants may or may not be one.
                self._visited[id(value)] = path, value
            self._description[path], parts = self._take_apart(value)
            for name, part in parts.items():
                self._visit(f"{path}{SEPARATOR}{name}", part, depth + 1)

    def _is_start_time(self, value: Any) -> bool:
        """Whether the value is a recent reading of a clock that the code reads too.

        A rerun has another, as when a metric logs the time that has passed.
        """
        if type(value) is not float or value == round(value, 4):
            return False
        if "time" in self._names and 0 <= time.time() - value < _RECENT_SECONDS:
            return True
        # Timers count from the machine's start, so a day back could reach ordinary small numbers.
        now = time.perf_counter()
        is_recent = 0 <= now - value < min(_RECENT_SECONDS, now / 2)
        return is_recent and not self._names.isdisjoint(_TIMERS)

    def _take_apart(self, value: Any) -> tuple[str, Mapping[Any, Any]]:
        """What kind of thing the value is, and its parts by name."""
        if _is_a(value, "DataFrame"):
            value = {name: value[name] for name in value.columns}
        if isinstance(value, dict | MappingProxyType):
            items = dict(value)
            named = {key: items[key] for key in sorted(self._names) if key in items}
            if named:
                return "a dict", named if self._names.isdisjoint(_READS_ALL_KEYS) else items
            return _collection(items)
        if isinstance(value, _SEQUENCES):
            is_set = isinstance(value, set | frozenset)
            return _collection(dict(enumerate(sorted(value, key=_canonical) if is_set else value)))
        if (key := inspect.getattr_static(value, "checkpoint_key", None)) is not None:
            return "a callable with a checkpoint_key", {"checkpoint_key": _resolve(value, key)}
        if isinstance(value, partial):
            bound: dict[Any, Any] = dict(enumerate(value.args)) | dict(
                sorted(value.keywords.items())
            )
            own = self._attributes(value, ["greater_is_better"])
            return f"a partial of {list(bound)}", {**bound, **own, "func": value.func}
        if isinstance(value, MethodType):
            return "a method", {"func": value.__func__, "self": value.__self__}
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType | type):
            name = value.__name__
            if self._is_library(name if isinstance(value, ModuleType) else value.__module__):
                return name, {}
            return "a module or class", self._attributes(value, self._names)
        if callable(value) and self._is_library(type(value).__module__):
            return self._library_callable(value)
        names = self._names
        if not names.isdisjoint(_READS_ALL_ATTRIBUTES):
            names = names | set(getattr(value, "__dict__", ()))
        parts = self._attributes(value, names)
        if "super" in self._names:
            parts |= {f"base {n}": base for n, base in enumerate(type(value).__mro__[1:-1])}
        return "an object", parts

    def _function(self, function: FunctionType) -> tuple[str, Mapping[Any, Any]]:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        if self._is_library(function.__globals__.get("__name__", "")):
            wrapped = getattr(function, "__wrapped__", None)
            return function.__name__, {"func": wrapped} if wrapped else variables
        facts = _CodeFacts.of(code)
        self._names |= facts.names
        self._assigned |= facts.assigned
        variables |= {
            name: function.__globals__[name]
            for name in facts.globals
            if name in function.__globals__ and not name.startswith("__")
        }
        arguments = reversed(code.co_varnames[: code.co_argcount])
        variables |= zip(arguments, reversed(function.__defaults__ or ()), strict=False)
        variables |= function.__kwdefaults__ or {}
        settings = {k: v for k, v in sorted(variables.items()) if k not in self._assigned}
        return "a function", {
            CODE: facts.digest,
            **settings,
            **self._attributes(function, vars(function).keys() & self._names),
        }

    def _library_callable(self, value: Any) -> tuple[str, Mapping[Any, Any]]:
        """A ufunc, a cached or compiled function, a scorer of scikit-learn, and the like."""
        attributes = dict(getattr(value, "__dict__", {}))
        if "__wrapped__" in attributes:
            attributes = {"func": attributes["__wrapped__"]}
        attributes.pop("__signature__", None)  # A ufunc caches it when it is first inspected.
        if "_kwargs" in attributes:  # All of a scorer's keywords count, whatever the code names.
            attributes["_kwargs"] = partial(dict, **attributes["_kwargs"])
        return str(getattr(value, "__name__", type(value).__name__)), attributes

    def _attributes(self, value: Any, names: Any) -> dict[str, Any]:
        """Those of these attributes that the value has. No property is run."""
        found, missing = {}, object()
        for name in sorted(set(names) - self._assigned):
            if name in _ENTRY_POINTS or not name.startswith("__"):
                attribute = inspect.getattr_static(value, name, missing)
                if attribute is not missing and not inspect.ismethodwrapper(attribute):
                    found[name] = _resolve(value, attribute)
        return found

    def _is_library(self, module: str) -> bool:
        """Installed packages are, but for the one that the callable itself comes from."""
        package = module.partition(".")[0]
        file = str(getattr(sys.modules.get(package), "__file__", ""))
        is_installed = "site-packages" in file or "dist-packages" in file
        return package in _LIBRARIES or (
            is_installed and package not in (self._package, "__main__")
        )


class _CodeFacts:
    """What a function's bytecode says, with that of the functions nested in it."""

    def __init__(self, code: CodeType) -> None:
        self.names: set[str] = set()
        self.globals: set[str] = set()
        self.assigned: set[str] = set()
        self._free = code.co_freevars
        self.digest = _digest(list(self._read(code)))

    @staticmethod
    @lru_cache(256)
    def of(code: CodeType) -> "_CodeFacts":
        return _CodeFacts(code)

    def _read(self, code: CodeType) -> Iterator[Any]:
        steps = [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]
        offsets = [step.offset for step in steps]
        self.names.update(code.co_names)
        yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for step in steps:
            argument = step.argval
            if step.opcode in dis.hasconst:
                argument = code.co_consts[step.arg or 0]
                constants = argument if isinstance(argument, tuple) else [argument]
                self.names.update(each for each in constants if isinstance(each, str))
            elif step.opcode in dis.hasjrel:
                argument = int(np.searchsorted(offsets, argument))
            elif step.opname in ("DICT_MERGE", "DICT_UPDATE"):
                self.names.add("**")
            elif step.opname == "LOAD_GLOBAL":
                self.globals.add(argument)
            elif step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_DEREF" and argument in self._free
            ):
                self.assigned.add(argument)
            if isinstance(argument, CodeType):
                argument = list(self._read(argument))
            yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument
        for target, call in pairwise(steps):
            is_method = call.opname in ("LOAD_METHOD", "LOAD_ATTR") and call.argval in _MUTATORS
            if is_method and target.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
                self.assigned.add(target.argval)


def _resolve(owner: Any, attribute: Any) -> Any:
    """The function behind a property or a static method, or the value in a slot."""
    if isinstance(attribute, MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, attribute.__name__, None)
    if isinstance(attribute, staticmethod | classmethod):
        return attribute.__func__
    return attribute.fget if isinstance(attribute, property) else attribute


def _collection(items: dict[Any, Any]) -> tuple[str, Mapping[Any, Any]]:
    if len(items) > _MAX_ITEMS:
        return f"{len(items)} items {_digest(items)}", {}
    keys = sorted(items, key=_canonical)
    return f"{len(items)} items {_digest(keys)}", dict(enumerate(items[key] for key in keys))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_a(value, "Series")


def _is_a(value: Any, class_name: str) -> bool:
    """Whether the value is of that class of pandas or polars, neither of which this imports."""
    modules = (sys.modules.get("pandas"), sys.modules.get("polars"))
    return any(isinstance(value, getattr(module, class_name, ())) for module in modules)


def _array_digest(value: Any) -> str:
    array = np.asarray(value)
    if array.dtype.hasobject:
        return _digest(array.tolist())
    cells = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _digest([array.dtype.str, array.shape, hashlib.sha256(cells.data).hexdigest()])


def _digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:12]


def _canonical(value: Any, depth: int = 0) -> str:
    """Plain data as text that is the same in every process. Anything else is "?"."""
    if isinstance(value, _SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if _is_array(value):
        return _array_digest(value)
    if depth > 8 or not isinstance(value, (dict, *_SEQUENCES)):
        return "?"
    items = list(value.items() if isinstance(value, dict) else value)
    texts = [_canonical(item, depth + 1) for item in items]
    return f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]"
