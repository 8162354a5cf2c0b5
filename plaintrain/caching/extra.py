"""Fields that a fork adds to a clip or a conversation, and how they pass through the cache."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class OpenTuple:
    """Beside a NamedTuple whose last field is `extra`: a fork may give it fields of its own, and read them by name."""

    _fields: tuple[str, ...]
    _asdict: Callable[[], dict]
    extra: Any

    def __init_subclass__(cls) -> None:
        cls.__signature__ = inspect.signature(cls.__bases__[-1])  # type: ignore[attr-defined]

    def __new__(cls, *values: Any, **fields: Any) -> Any:
        own = {name: fields.pop(name) for name in list(fields) if name not in cls._fields}
        if own:
            fields["extra"] = {**(fields.get("extra") or {}), **own}
        return super().__new__(cls, *values, **fields)

    def __getattr__(self, name: str) -> Any:
        if name not in (self.extra or ()):
            advice = f"one that the trainer makes up lacks a fork's fields, so use getattr(x, {name!r}, DEFAULT)"
            raise AttributeError(f"this {type(self).__name__} has no field {name!r}; {advice}")
        return self.extra[name]

    def _replace(self, **changes: Any) -> Any:
        return type(self)(**self._asdict() | changes)


def pack_extra(value: Any) -> Any:
    """A fork's own fields as JSON, from which they come back as they were."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        kind = "tensor" if isinstance(value, Tensor) else "array"
        return {"": kind, "values": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, Path):
        return {"": "path", "values": str(value)}
    if isinstance(value, tuple):
        return {"": "tuple", "values": pack_extra(list(value))}
    if isinstance(value, dict) and all(isinstance(key, str) and key for key in value):
        return {key: pack_extra(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(pack_extra, value))
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"a field must hold numbers, text or arrays, or lists or dicts of those; not {value!r:.80}")
    return value


def unpack_extra(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(unpack_extra, stored))
    if not isinstance(stored, dict):
        return stored
    if "" not in stored:
        return {key: unpack_extra(inner) for key, inner in stored.items()}
    if stored[""] == "tensor":
        return torch.tensor(stored["values"], dtype=getattr(torch, stored["dtype"]))
    if stored[""] == "array":
        return np.array(stored["values"], stored["dtype"])[()]
    return Path(stored["values"]) if stored[""] == "path" else tuple(unpack_extra(stored["values"]))
