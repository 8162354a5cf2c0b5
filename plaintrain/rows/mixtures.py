"""Mixtures: a YAML that lists sources and the part of each to take."""

import argparse
import difflib
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

from plaintrain import reading
from plaintrain.cli import amount
from plaintrain.messages import UserError
from plaintrain.reading import media_path
from plaintrain.rows import data_files

T = TypeVar("T")
KEYS = ["json_path", "sampling_strategy", "weight", "path", "source_fps", "modality"]


# ---- The file ------------------------------------------------------------------------------------


def read_entries(path: Path, parse: Callable[[Any], T]) -> list[T]:
    import yaml

    text = reading.read_settings(path)
    try:
        content = yaml.safe_load(text)
    except Exception as error:  # besides its own errors, the library lets those of int() through
        raise UserError(f"{path} is not valid YAML: {error}") from error
    lists = content.values() if isinstance(content, dict) else [content]
    entries = [entry for entries in lists if isinstance(entries, list) for entry in entries]
    if not entries:
        raise UserError(f"{path} should list datasets, each with a json_path")
    parsed = []
    for position, entry in enumerate(entries, 1):
        try:
            parsed.append(parse(entry))
        except UserError as error:
            raise UserError(f"{path}, entry {position}: {error}") from error
    return parsed


def check_entry(entry: Any, heeded: list[str]) -> None:
    if not isinstance(entry, dict) or "json_path" not in entry:
        raise UserError("it needs a json_path")
    for key in KEYS:
        if isinstance(entry.get(key), list | dict):  # by aliases, a small file can spell a vast one
            raise UserError(f"its {key} should be a single value")
    for key in entry:
        if key not in (*heeded, "name") and not str(key).startswith("_"):
            known = f"this trainer reads {', '.join(heeded)}"
            if difflib.get_close_matches(str(key), ["weight", "sampling_strategy"], cutoff=0.8):
                raise UserError(f"its {key!r} would have no effect: {known}")
            reading.warn_of("keys", f"a mixture's {key!r} has no effect: {known}")


def pattern_of(entry: dict, beside: Path) -> Path:
    """From beside the mixture or, failing that, from the working folder."""
    name = entry["json_path"]
    if data_files.is_on_hub(name):
        return Path(name)
    for pattern in media_path(beside, name), media_path(Path(), name):
        if data_files.matches_of(pattern):
            return pattern
    raise UserError(f"json_path {name}: there is no such file")


def strategy_of(entry: dict) -> str:
    strategy = str(entry.get("sampling_strategy") or "all").lower().replace(" ", "")
    if not re.fullmatch(r"all|(first|end|random):(\d+|\d*\.?\d+%)", strategy):
        known = "all, first:K, end:K or random:K (K as 500 or 20%)"
        raise UserError(f"sampling_strategy {strategy!r} is not {known}")
    return strategy


def weight_of(entry: dict) -> float | None:
    weight = entry.get("weight")
    if weight is None:
        return None
    try:
        return amount(str(weight).removesuffix("%")) / (100 if "%" in str(weight) else 1)
    except argparse.ArgumentTypeError as error:
        raise UserError(f"its weight {error}") from error


# ---- Taking a part -------------------------------------------------------------------------------


def select(rows: list, strategy: str) -> list:
    how, _, size = strategy.partition(":")
    if how == "all":
        return rows
    keep = max(1, math.ceil(len(rows) * Fraction(size[:-1]) / 100)) if "%" in size else int(size)
    if how == "end":
        return rows[max(0, len(rows) - keep) :]
    if how == "random":  # a fixed seed, as in SmolVLM's own recipe: the file alone decides
        rows = list(rows)
        random.Random(42).shuffle(rows)
    return rows[:keep]


def take(read: Callable[[], Iterator[T]], strategy: str) -> Iterator[tuple[int, T]]:
    """Stream the rows that `select` would keep, each with its place in that list. `read` is called twice."""
    if strategy == "all":
        return enumerate(read())
    numbers: Any = range(sum(1 for _ in read()))
    places = {number: place for place, number in enumerate(select(numbers, strategy))}
    rows = itertools.islice(read(), max(places, default=-1) + 1)
    return ((places[number], row) for number, row in enumerate(rows) if number in places)
