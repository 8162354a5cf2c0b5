"""Which rows the VLM's --data stands for: those of a file, a folder, or a mixture's entries."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.cli import number
from plaintrain.messages import UserError, progress
from plaintrain.reading import Skips, media_path
from plaintrain.rows import data_files, data_sets, hub_files, kind_by_name, read_rows
from plaintrain.rows.containers import with_files
from plaintrain.rows.data_files import is_mixture
from plaintrain.rows.mixtures import KEYS, check_entry, pattern_of, read_entries, strategy_of, take


class Subset(NamedTuple):
    files: list[Path]
    folder: Path | None  # of its media, unless they lie beside each file
    strategy: str = "all"
    folder_rate: float = 1  # frames a second, for videos that are folders of frames
    modality: str = ""


def subsets_of(path: Path, flag: str, data_folder: Path | None) -> list[Subset]:
    if is_mixture(path):
        return read_entries(path, lambda entry: parse_entry(entry, path.parent, data_folder, flag))
    files = row_files(path, flag)
    if not files and path.is_dir():
        rows = 'a metadata.csv with the columns file_name and text, or rows such as {"image": "cat.jpg", "text": "Tom"}'
        raise UserError(f"{flag} {path} is a folder with no file of rows in it; it needs {rows}")
    if not files:
        raise UserError(f"{flag} {path}: there is no such file")
    return [Subset(files, data_folder)]


def parse_entry(entry: Any, beside: Path, data_folder: Path | None, flag: str) -> Subset:
    check_entry(entry, [key for key in KEYS if key != "weight"])
    files = row_files(pattern_of(entry, beside), flag)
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
    return Subset(files, folder, strategy_of(entry), rate, str(entry.get("modality")))


def chosen_rows(subsets: list[Subset], skips: Skips) -> Iterator[tuple[str, dict, Path, float]]:
    """The arguments of `Chat.read_for_stage`, for each row that the subsets keep."""
    for subset in subsets:
        for where, row, folder in progress(rows_of(subset, skips), f"reading {subset.files[0].name}"):
            is_typed = subset.modality.lower() == "video"
            yield where, {"type": subset.modality} | row if is_typed else row, folder, subset.folder_rate


def rows_of(subset: Subset, skips: Skips) -> Iterator[tuple[str, dict, Path]]:
    def read() -> Iterator[tuple[str, dict, Path]]:
        for file in subset.files:
            yield from ((where, row, subset.folder or file.parent) for where, row in read_rows(file, skips))

    kept: Any = ((place, where, with_files(row), folder) for place, (where, row, folder) in take(read, subset.strategy))
    if subset.strategy.startswith("random"):
        kept = sorted(kept)
    return ((where, row, folder) for _, where, row, folder in kept)


def row_files(pattern: str | Path, flag: str) -> list[Path]:
    """Empty if there is nothing there, or only folders without rows."""
    files = data_files.expand(pattern, flag, data_sets.row_splits)
    if data_files.is_on_hub(pattern):
        listings = [file for file in files if kind_by_name(file) in ("json", "csv") or file.stem == "metadata"]
        hub_files.fetch_listed(str(pattern), ((x.parent, row) for x in listings for _, row in read_rows(x, Skips())))
    if not Path(pattern).is_dir():
        data_files.warn_of_held_out_files(files, flag)
    return files
