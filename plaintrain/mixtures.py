"""Which rows the VLM's --data stands for: one file's, or the parts of several that a YAML lists."""

from __future__ import annotations

import argparse
import math
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.cli import number
from plaintrain.messages import UserError, progress
from plaintrain.reading import Skips, media_path, read_rows, read_text


class Subset(NamedTuple):
    path: Path
    folder: Path  # of its media
    strategy: str = "all"
    folder_rate: float = 1  # frames a second, for videos that are folders of frames
    modality: str = ""


def subsets_of(path: Path, flag: str, data_folder: Path | None) -> list[Subset]:
    if path.is_dir():
        rows = 'a file of rows such as {"image": "cat.jpg", "caption": "Tom"}'
        raise UserError(f"{flag} {path} is a folder; give {rows}, and --data-folder {path}")
    if not path.is_file():
        raise UserError(f"{flag} {path}: there is no such file")
    if path.suffix.lower() in (".yaml", ".yml"):
        return parse_mixture(path, data_folder)
    return [Subset(path, data_folder or path.parent)]


def parse_mixture(path: Path, data_folder: Path | None) -> list[Subset]:
    import yaml

    text = "".join(read_text(path))
    try:
        content = yaml.safe_load(text)
    except Exception as error:  # besides its own errors, the library lets those of int() through
        raise UserError(f"{path} is not valid YAML: {error}") from error
    lists = content.values() if isinstance(content, dict) else [content]
    entries = [entry for entries in lists if isinstance(entries, list) for entry in entries]
    if not entries:
        raise UserError(f"{path} should list datasets, each with a json_path")
    subsets = []
    for position, entry in enumerate(entries, 1):
        try:
            subsets.append(parse_entry(entry, path.parent, data_folder))
        except UserError as error:
            raise UserError(f"{path}, entry {position}: {error}") from error
    return subsets


def parse_entry(entry: Any, beside: Path, data_folder: Path | None) -> Subset:
    if not isinstance(entry, dict) or "json_path" not in entry:
        raise UserError("it needs a json_path")
    for key in "json_path", "path", "sampling_strategy", "source_fps", "modality":
        if isinstance(entry.get(key), list | dict):  # by aliases, a small file can spell a vast one
            raise UserError(f"its {key} should be a single value")
    file = media_path(beside, entry["json_path"])
    if not file.is_file():
        file = media_path(Path(), entry["json_path"])
    if not file.is_file():
        raise UserError(f"json_path {entry['json_path']}: there is no such file")

    strategy = str(entry.get("sampling_strategy") or "all").lower().replace(" ", "")
    if not re.fullmatch(r"all|(first|end|random):(\d+|\d*\.?\d+%)", strategy):
        known = "all, first:K, end:K or random:K (K as 500 or 20%)"
        raise UserError(f"sampling_strategy {strategy!r} is not {known}")
    rate = 1.0
    if entry.get("source_fps") is not None:
        try:
            rate = number(float, 1e-6)(str(entry["source_fps"]))
        except argparse.ArgumentTypeError as error:
            raise UserError(f"its source_fps {error}") from error
    root = data_folder or (beside if entry.get("path") else file.parent)
    folder = media_path(root, str(entry.get("path") or "."))
    return Subset(file, folder, strategy, rate, str(entry.get("modality")))


def select(rows: list, strategy: str) -> list:
    how, _, amount = strategy.partition(":")
    if how == "all":
        return rows
    keep = max(1, math.ceil(len(rows) * Fraction(amount[:-1]) / 100)) if "%" in amount else int(amount)
    if how == "end":
        return rows[max(0, len(rows) - keep) :]
    if how == "random":  # a fixed seed, as in SmolVLM's own recipe: the file alone decides
        rows = list(rows)
        random.Random(42).shuffle(rows)
    return rows[:keep]


def chosen_rows(subsets: list[Subset], skips: Skips) -> Iterator[tuple[str, dict, Path, float]]:
    """The arguments of `Chat.read_for_stage`, for each row that the subsets keep."""
    for subset in subsets:
        rows = read_rows(subset.path, skips)
        kept = rows if subset.strategy == "all" else select(list(rows), subset.strategy)
        for where, row in progress(kept, f"reading {subset.path.name}"):
            yield where, {"type": subset.modality} | row, subset.folder, subset.folder_rate
