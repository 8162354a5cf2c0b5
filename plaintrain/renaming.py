"""How a top-level file answers to names that it no longer has. legacy.py says which those are."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import sys
import types
import warnings
from typing import Any


class Plumbing:
    """`new.reading` is plaintrain/reading.py, imported only when an old name needs it."""

    def __getattr__(self, name: str) -> Any:
        return importlib.import_module(f"plaintrain.{name}")


new = Plumbing()


def renamings(entries: str) -> dict[str, str]:
    """`a b=c` -> {a: a, b: c}"""
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in entries.split()}


def alias(dotted: str) -> Any:
    """An instance's attribute under another name."""
    *path, name = dotted.split(".")

    def owner(instance: Any) -> Any:
        return functools.reduce(getattr, path, instance)

    return property(lambda self: getattr(owner(self), name), lambda self, value: setattr(owner(self), name, value))


class Namespace:
    """A file's globals as attributes, so that wrappers call whatever a program has put there."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class OldNames:
    """Those of the top-level file whose globals are `names`."""

    def __init__(self, names: dict[str, Any], homes: dict[str, str], imports: str, wrappers: dict) -> None:
        self.names = names
        self.today = Namespace(names)
        self.moved: dict[str, tuple[str, str]] = {}
        for home, entries in homes.items():
            self.moved |= {old: (home, name) for old, name in renamings(entries).items()}
        self.borrowed = {name for name, value in names.items() if is_borrowed(name, value, names)}
        self.imported = {re.findall(r"\w+", entry)[-1]: entry for entry in imports.split()}
        self.wrappers = wrappers
        self.otherwise = names.get("__getattr__")
        self.replaced: dict[str, list] = {}  # what a program's replacements have displaced

    def install(self) -> None:
        self.names |= {"_old_names": self, "__getattr__": self.look_up, "__dir__": self.all}
        module = sys.modules.get(self.names["__name__"])
        if module is not None and vars(module) is self.names:
            module.__class__ = TopLevelFile

    def all(self) -> list[str]:
        return sorted({*self.names, *self.moved, *self.imported, *self.wrappers})

    def look_up(self, name: str) -> Any:
        if name == "__all__":
            return [x for x in self.all() if not x.startswith("_") and not is_plumbing(self.names.get(x))]
        if name in self.moved:
            return getattr(*self.home_of(name))
        if name in self.wrappers:
            return self.wrappers[name]
        if name in self.imported:
            return pkgutil.resolve_name(self.imported[name])
        if self.otherwise:
            return self.otherwise(name)
        raise AttributeError(f"module {self.names['__name__']!r} has no attribute {name!r}")

    def has_moved(self, name: str) -> bool:
        return name in self.moved and name not in self.names  # unless a fork has its own

    def home_of(self, old: str) -> tuple[Any, str]:
        home, name = self.moved[old]
        return self.today if home == "." else getattr(new, home), name

    def replace(self, old: str, value: Any) -> Any:
        """In its home, and wherever it has been imported by name. Returns what was there."""
        home, name = self.home_of(old)
        before = getattr(home, name, None)
        setattr(home, name, value)
        replace_imports(name, before, value)
        return before


class TopLevelFile(types.ModuleType):
    """A module that passes the replacement of a moved name on to its new home."""

    _old_names: OldNames

    def __setattr__(self, name: str, value: Any) -> None:
        old = self._old_names
        if old.has_moved(name):
            old.replaced.setdefault(name, []).append(old.replace(name, value))
            return
        if is_plumbing(old.names.get(name)) and getattr(value, "__name__", "") == f"kernels.{name}":
            return  # a module of PyPI's `kernels` is being imported, and has the name of one of ours
        if name in old.borrowed:
            replace_imports(name, old.names[name], value)
        if name in old.wrappers and value is not old.wrappers[name]:
            warnings.warn(f"{self.__name__} no longer calls {name}, so replacing it changes nothing", stacklevel=2)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        old = self._old_names
        if not old.has_moved(name):
            super().__delattr__(name)
        elif old.replaced.get(name):  # which is how a mock undoes itself
            old.replace(name, old.replaced[name].pop())
        else:
            delattr(*old.home_of(name))


def is_plumbing(value: Any) -> bool:
    """A module of this folder, and not a top-level file as a wheel installs it."""
    return type(value) is types.ModuleType and value.__name__.startswith("plaintrain.")


def is_borrowed(name: str, value: Any, names: dict[str, Any]) -> bool:
    """Whether a top-level file has imported this from the plumbing."""
    home = str(getattr(value, "__module__", ""))
    return name == "DTYPES" or (home.startswith("plaintrain.") and home != names["__name__"])


def replace_imports(name: str, before: Any, value: Any) -> None:
    for module in list(sys.modules.values()):
        if (type(module) is TopLevelFile or is_plumbing(module)) and vars(module).get(name, value) is before:
            vars(module)[name] = value


def add_old_members(names: dict[str, Any], classes: dict[str, str], wrappers: dict) -> dict[str, Any]:
    """Returns the wrappers that are no class's members. A fork may have dropped a class."""
    for owner, entries in classes.items():
        if owner in names:
            rename_members(names[owner], renamings(entries))
    for dotted, value in wrappers.items():
        owner, _, member = dotted.partition(".")
        if member and owner in names:
            setattr(names[owner], member, value)
    return {name: value for name, value in wrappers.items() if "." not in name}


def rename_members(owner: Any, renamed: dict[str, str]) -> None:
    """A subclass that overrides a method or a property under one name does so under both."""
    in_class = {old: name for old, name in renamed.items() if name in vars(owner)}
    for old, name in renamed.items():
        setattr(owner, old, vars(owner)[name] if old in in_class else alias(name))

    def on_subclass(subclass: type) -> None:
        for pair in in_class.items():
            for given, other in pair, pair[::-1]:
                if given in vars(subclass) and other not in vars(subclass):
                    setattr(subclass, other, vars(subclass)[given])

    if in_class:
        owner.__init_subclass__ = classmethod(on_subclass)
