"""The one rule for "the reader has changed": a cache entry is named by the code that makes it.

That is the functions as they are in memory, so an edit counts whether it was made in their file or from outside.
An edit to a comment does not count, nor one to code that they never mention, such as the model's or the loop's.
"""

import functools
import importlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from plaintrain.caching import digest

# These have no say in what a reader gives, or hold state that changes as it reads.
NO_SAY = ("plaintrain.messages", "plaintrain.caching", "plaintrain.backends", "plaintrain.context")
PLUMBING = r"plaintrain\.(?!train_)"


def code_of(*readers: object) -> str:
    """A name for these functions and classes, and for all that they mention, and so on, short of libraries."""
    return digest(follow(readers, {}))


def names_used(*readers: object) -> set[str]:
    """What a trainer's or a fork's part of that code names. Flags and fields of these names have a say too."""
    seen: dict[int, Any] = {}
    follow(readers, seen)
    own = [x for x in seen.values() if isinstance(x, FunctionType) and not re.match(PLUMBING, x.__module__)]
    return {name for x in own for name in [*names_in(x), *x.__code__.co_consts] if isinstance(name, str)}


def follow(readers: object, seen: dict[int, Any]) -> Any:
    """Their description. `seen` gains all that they lead to."""

    def describe(x: Any) -> Any:
        if isinstance(x, str | bytes | int | float | Path | np.ndarray | Tensor):
            return repr(x)
        if isinstance(x, set | frozenset):
            return sorted(map(repr, x))
        if isinstance(x, FunctionType | type) and (id(x) in seen or not is_followed(x)):
            return x.__name__
        if isinstance(x, MethodType) and id(x.__func__) in seen:
            return x.__name__
        if id(x) in seen and not isinstance(x, tuple | CodeType):  # which cannot lead back to themselves
            return None
        seen[id(x)] = x
        return [describe(part) for part in parts_of(x)]

    return describe(readers)


def is_followed(x: object) -> bool:
    module = x.__name__ if isinstance(x, ModuleType) else str(getattr(x, "__module__", ""))
    return not module.startswith(NO_SAY) and not is_library(module.partition(".")[0])


@functools.cache
def is_library(package: str) -> bool:
    """Python's own, or one that lies where pip has left its records."""
    module = sys.modules.get(package)
    place = next(iter(getattr(module, "__path__", [])), None) or getattr(module, "__file__", None)
    is_installed = package not in ("plaintrain", "kernels") and place and any(Path(place).parent.glob("*.dist-info"))
    return package in sys.stdlib_module_names or bool(is_installed)


def parts_of(x: Any) -> Iterable:
    """What decides its behaviour. Of a library's object, nothing is known."""
    if isinstance(x, FunctionType):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *mentioned_by(x)]
    if isinstance(x, CodeType):
        return [x.co_code, x.co_names, x.co_consts]
    if isinstance(x, type):
        return [*x.__bases__, *(member for name, member in vars(x).items() if callable(member) or name[:2] != "__")]
    if isinstance(x, MethodType):  # with the other methods that it calls
        siblings = [name for name in names_in(x) if isinstance(getattr(type(x.__self__), name, None), FunctionType)]
        return [x.__func__, *(getattr(x.__self__, name) for name in siblings)]
    if isinstance(x, classmethod | staticmethod | property | functools.partial | re.Pattern):
        return [getattr(x, name, None) for name in ("__func__", "fget", "func", "args", "keywords", "pattern")]
    if isinstance(x, dict | list | tuple):
        return x.items() if isinstance(x, dict) else x
    if hasattr(type(x), "cache_info"):
        return [x.__wrapped__]
    return [type(x), getattr(x, "__dict__", None)] if is_followed(type(x)) else []


def mentioned_by(function: FunctionType) -> list:
    """Its closure and the globals that it names, and what it names within those that are modules."""
    names = names_in(function)
    found = [cell.cell_contents for cell in function.__closure__ or [] if cell != CellType()]
    found += [function.__globals__[name] for name in names if name in function.__globals__]
    late = [importlib.import_module(name) for name in names if name.startswith("plaintrain.")]  # imported within it
    found = [x for x in found if not any(x is module for module in late)] + late  # and only then its package's globals
    spaces = [vars(x) for x in found if isinstance(x, ModuleType | SimpleNamespace) and is_followed(x)]
    found += [space[name] for space in spaces for name in names if name in space]
    return [x for x in found if not isinstance(x, ModuleType)]


def names_in(function: Any) -> list[str]:
    """The globals and attributes that its code names."""
    codes = [function.__code__] if hasattr(function, "__code__") else []
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return [name for code in codes for name in code.co_names if name[:2] != "__"]
