from __future__ import annotations

import argparse
import math
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from plaintrain import cli
from plaintrain.cli import Args
from plaintrain.messages import UserError, progress
from plaintrain.reading import Skips, media_path, read_rows, read_text

if TYPE_CHECKING:
    pass


class Subset(NamedTuple):
    path: Path
    folder: Path  # of its media
    strategy: str = "all"
    folder_rate: float = 1  # frames a second, for videos that are folders of frames
    modality: str = ""


def read_mixture(path: Path, args: Args) -> list[Subset]:
    import yaml

    text = "".join(read_text(path))
    try:
        content = yaml.safe_load(text)
    except Exception as error:  # besides its own errors, the library lets those of int() and the like through
        raise UserError(f"{path} is not valid YAML: {error}") from error
    lists = content.values() if isinstance(content, dict) else [content]
    entries = [entry for entries in lists if isinstance(entries, list) for entry in entries]
    if not entries:
        raise UserError(f"{path} should list datasets, each with a json_path")
    subsets = []
    for number, entry in enumerate(entries, 1):
        try:
            subsets.append(read_subset(entry, path.parent, args))
        except UserError as error:
            raise UserError(f"{path}, entry {number}: {error}") from error
    return subsets


def read_subset(entry: Any, beside: Path, args: Args) -> Subset:
    if not isinstance(entry, dict) or "json_path" not in entry:
        raise UserError("it needs a json_path")
    for key in "json_path", "path", "sampling_strategy", "source_fps", "modality":
        if isinstance(entry.get(key), list | dict):  # by its aliases, a small YAML file can spell a vast one
            raise UserError(f"its {key} should be a single value")
    choices = [media_path(folder, entry["json_path"]) for folder in (beside, Path())]
    if not (file := next((choice for choice in choices if choice.is_file()), None)):
        raise UserError(f"json_path {entry['json_path']}: there is no such file")
    strategy = str(entry.get("sampling_strategy") or "all").lower().replace(" ", "")
    if not re.fullmatch(r"all|(first|end|random):(\d+|\d*\.?\d+%)", strategy):
        raise UserError(f"sampling_strategy {strategy!r} is not all, first:K, end:K or random:K (K as 500 or 20%)")
    root = args.data_folder or (beside if entry.get("path") else file.parent)
    fps = entry.get("source_fps")
    try:
        rate = 1.0 if fps is None else cli.number(float, 1e-6)(str(fps))
    except argparse.ArgumentTypeError as error:
        raise UserError(f"its source_fps {error}") from error
    folder = media_path(root, str(entry.get("path") or "."))
    return Subset(file, folder, strategy, rate, str(entry.get("modality")))


def select(rows: list, strategy: str) -> list:
    how, _, amount = strategy.partition(":")
    if how == "all":
        return rows
    keep = max(1, math.ceil(len(rows) * Fraction(amount[:-1]) / 100)) if "%" in amount else int(amount)
    if how == "random":  # a fixed seed, as in SmolVLM's own recipe: the mixture file alone decides the subset
        random.Random(42).shuffle(rows := list(rows))
    return rows[max(0, len(rows) - keep) :] if how == "end" else rows[:keep]


def find_subsets(path: Path, flag: str, args: Args) -> list[Subset]:
    if path.is_dir():
        advice = f'give a file of rows such as {{"image": "cat.jpg", "caption": "Tom"}}, and --data-folder {path}'
        raise UserError(f"{flag} {path} is a folder; {advice}")
    if not path.is_file():
        raise UserError(f"{flag} {path}: there is no such file")
    is_mixture = path.suffix.lower() in (".yaml", ".yml")
    return read_mixture(path, args) if is_mixture else [Subset(path, args.data_folder or path.parent)]


def chosen_rows(subsets: list[Subset], skips: Skips) -> Iterator[tuple[str, dict, Path, float]]:
    """The arguments of `Chat.read_for_stage`, for each row that the subsets keep."""
    for subset in subsets:
        rows = read_rows(subset.path, skips)
        kept = rows if subset.strategy == "all" else select(list(rows), subset.strategy)
        for where, row in progress(kept, f"reading {subset.path.name}"):
            yield where, {"type": subset.modality} | row, subset.folder, subset.folder_rate
