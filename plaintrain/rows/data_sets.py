"""A downloaded data set's folder: which of its files only describe it, and which hold each split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from plaintrain import reading, rows
from plaintrain.rows.data_files import Splits, split_named

PAPERWORK = re.compile(
    r"(readme|licen[cs]e|citation|changelog|md5sums|sha\d*sums)([-_][a-z]+)?(\.(md|txt|rst|cff|bib))?|.*\.ya?ml"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json|cache-\w+\.arrow|\d+_stats\.json",
    re.IGNORECASE,
)
CARD_KEYS = re.compile(r"^(dataset_info|configs|task_categories|size_categories|pretty_name|license):", re.MULTILINE)
METADATA = [f"metadata.{ending}" for ending in ("csv", "jsonl", "parquet", "tsv")]


def files_below(folder: Path, stop_at: Sequence[str] = ()) -> list[Path]:
    """In name order, less hidden ones. A file in `stop_at` stands for its whole folder, which is not listed."""
    standing_for_all = [folder / name for name in stop_at if (folder / name).is_file()]
    if standing_for_all:
        return standing_for_all[:1]
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            files += files_below(folder / entry.name, stop_at)
        elif entry.is_file():
            files.append(folder / entry.name)
    return files


def is_paperwork(path: Path) -> bool:
    return bool(PAPERWORK.fullmatch(path.name))


def has_card(folder: Path) -> bool:
    """Whether its README opens with the YAML that the hub gives a data set."""
    readme = folder / "README.md"
    if not readme.is_file():
        return False
    front_matter = re.match(r"---\n(.*?)\n---", reading.read_settings(readme), re.DOTALL)
    return bool(front_matter and CARD_KEYS.search(front_matter[1]))


def by_split(folder: Path, files: Sequence[Path]) -> Splits:
    splits: Splits = {}
    for file in files:
        splits.setdefault(split_named(file.relative_to(folder)) or "train", []).append(file)
    return splits


def row_splits(folder: Path) -> Splits:
    """Where a metadata file lists the pictures, other tables are only notes on them."""
    files = [file for file in files_below(folder, METADATA) if rows.kind_by_name(file) and not is_paperwork(file)]
    listings = [file for file in files if file.name.lower().startswith("metadata.")]
    shards = [file for file in files if rows.kind_by_name(file) == "tar"]
    beside_shards = {shard.with_suffix(".parquet") for shard in shards}  # img2dataset's copy of a shard's JSON
    return by_split(folder, listings or [file for file in files if file not in beside_shards])
