"""Mixtures: a YAML that lists sources and the part of each to take. And which rows the VLM's --data stands for."""

from __future__ import annotations

import argparse
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from plaintrain import data_files, reading
from plaintrain.cli import amount, number
from plaintrain.containers import with_files
from plaintrain.messages import UserError, progress
from plaintrain.reading import Skips, media_path
from plaintrain.rows import read_rows

T = TypeVar("T")
KEYS = ["json_path", "sampling_strategy", "weight", "path", "source_fps", "modality"]


# ---- The file ------------------------------------------------------------------------------------


def is_mixture(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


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


# ---- The VLM's rows ------------------------------------------------------------------------------


class Subset(NamedTuple):
    path: Path
    folder: Path  # of its media
    strategy: str = "all"
    folder_rate: float = 1  # frames a second, for videos that are folders of frames
    modality: str = ""

    @property
    def shards(self) -> list[tuple[Path, Path]]:
        """Each file, with the folder of its media."""
        return [(self.path, self.folder)]


class ShardedSubset(Subset):
    shards: list[tuple[Path, Path]] = []  # noqa: RUF012  # each instance is given its own


def subset_of(files: list[Path], folder: Path | None, *settings: Any) -> Subset:
    """Without a `folder`, media lie beside each file."""
    subset = ShardedSubset(files[0], folder or files[0].parent, *settings)
    subset.shards = [(file, folder or file.parent) for file in files]
    return subset


def subsets_of(path: Path, flag: str, data_folder: Path | None) -> list[Subset]:
    if is_mixture(path):
        return parse_mixture(path, data_folder, flag)
    files = data_files.row_files(path, flag)
    if not files and path.is_dir():
        rows = 'a metadata.csv with the columns file_name and text, or rows such as {"image": "cat.jpg", "text": "Tom"}'
        raise UserError(f"{flag} {path} is a folder with no file of rows in it; it needs {rows}")
    if not files:
        raise UserError(f"{flag} {path}: there is no such file")
    return [subset_of(files, data_folder)]


def parse_mixture(path: Path, data_folder: Path | None, flag: str = "--data") -> list[Subset]:
    return read_entries(path, lambda entry: parse_entry(entry, path.parent, data_folder, flag))


def parse_entry(entry: Any, beside: Path, data_folder: Path | None, flag: str = "--data") -> Subset:
    check_entry(entry, [key for key in KEYS if key != "weight"])
    files = data_files.row_files(pattern_of(entry, beside), flag)
    if not files:
        raise UserError(f"json_path {entry['json_path']} holds no file of rows")
    rate = 1.0
    if entry.get("source_fps") is not None:
        try:
            rate = number(float, 1e-6)(str(entry["source_fps"]))
        except argparse.ArgumentTypeError as error:
            raise UserError(f"its source_fps {error}") from error
    folder = data_folder
    if entry.get("path"):
        folder = media_path(data_folder or beside, str(entry["path"]))
    return subset_of(files, folder, strategy_of(entry), rate, str(entry.get("modality")))


def chosen_rows(subsets: list[Subset], skips: Skips) -> Iterator[tuple[str, dict, Path, float]]:
    """The arguments of `Chat.read_for_stage`, for each row that the subsets keep."""
    for subset in subsets:
        for where, row, folder in progress(rows_of(subset, skips), f"reading {subset.path.name}"):
            is_typed = subset.modality.lower() == "video" or reading.settings.data_version < 2
            yield where, {"type": subset.modality} | row if is_typed else row, folder, subset.folder_rate


def rows_of(subset: Subset, skips: Skips) -> Iterator[tuple[str, dict, Path]]:
    def read() -> Iterator[tuple[str, dict, Path]]:
        for file, folder in subset.shards:
            yield from ((where, row, folder) for where, row in read_rows(file, skips))

    kept: Any = ((place, where, with_files(row), folder) for place, (where, row, folder) in take(read, subset.strategy))
    if subset.strategy.startswith("random"):
        kept = sorted(kept)
    return ((where, row, folder) for _, where, row, folder in kept)
