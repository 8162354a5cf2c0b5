"""From what --data names to files: globs, the hub, and a downloaded data set's paperwork and splits."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from plaintrain import hub, reading, rows
from plaintrain.cli import Args
from plaintrain.messages import UserError, say

HUB_ADDRESS = re.compile(r"hf:/+datasets/(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/?(?P<inside>.*)")
PAPERWORK = re.compile(
    r"(readme|licen[cs]e|citation|changelog|md5sums|sha\d*sums)([-_][a-z]+)?(\.(md|txt|rst|cff|bib))?|.*\.ya?ml"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json|cache-\w+\.arrow|\d+_stats\.json",
    re.IGNORECASE,
)
CARD_KEYS = re.compile(r"^(dataset_info|configs|task_categories|size_categories|pretty_name|license):", re.MULTILINE)
METADATA = [f"metadata.{ending}" for ending in ("csv", "jsonl", "parquet", "tsv")]
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}

Splits = dict[str, list[Path]]  # files under "train", "validation" and "test"


def matches_of(pattern: str | Path) -> list[Path]:
    path = Path(download(str(pattern)) if is_on_hub(pattern) else pattern).expanduser()
    # Megatron's users name just a prefix, and Windows' use backslashes.
    for named in path, Path(f"{path}.idx"), Path(str(path).replace("\\", "/")):
        if named.exists():
            return [named]
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]


def is_on_hub(pattern: object) -> bool:
    return str(pattern).startswith("hf:/")  # a Path keeps only one of the two slashes


def download(address: str) -> str:
    """Fetch just the files that the address names. Returns the same file, folder or glob on this disk."""
    parts = HUB_ADDRESS.fullmatch(address)
    if not parts:
        raise UserError(f"{address} should be hf://datasets/OWNER/NAME, and then perhaps @REVISION and a path or glob")
    inside = parts["inside"].rstrip("/")
    wanted = [inside.replace("**/", "*"), f"{inside}/*"] if inside else None
    excuse = f"{address} cannot be fetched, as"
    folder = hub.snapshot(parts["repo"], excuse, parts["revision"], repo_type="dataset", allow_patterns=wanted)
    return str(folder / inside)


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


# ---- A data set's folder -------------------------------------------------------------------------


def is_paperwork(path: Path) -> bool:
    return bool(PAPERWORK.fullmatch(path.name))


def has_card(folder: Path) -> bool:
    """Whether its README opens with the YAML that the hub gives a data set."""
    readme = folder / "README.md"
    if not readme.is_file():
        return False
    front_matter = re.match(r"---\n(.*?)\n---", reading.read_settings(readme), re.DOTALL)
    return bool(front_matter and CARD_KEYS.search(front_matter[1]))


def split_named(path: Path) -> str | None:
    """By the first word of its path that names one: val/a.txt, c4-validation.00000.json.gz."""
    words = re.findall("[a-z]+", str(path).lower())
    return next((SPLITS[word] for word in words if word in SPLITS), None)


def by_split(folder: Path, files: Sequence[Path]) -> Splits:
    splits: Splits = {}
    for file in files:
        splits.setdefault(split_named(file.relative_to(folder)) or "train", []).append(file)
    return splits


def choose_split(folder: Path, splits: Splits, flag: str) -> list[Path]:
    """The files that this flag means by the folder."""
    order = ["validation", "test", "train"] if flag == "--val-data" else ["train", "validation", "test"]
    present = [split for split in order if split in splits]
    if not present:
        return []
    if flag != "--val-data" and present[0] != "train":
        problem = f"{flag} {folder} has no training split, so its {present[0]} split is used"
        reading.warn_of("splits", f"{problem}, such as {splits[present[0]][0].name}")
    elif flag != "--val-data" and len(present) > 1:
        others = [file.relative_to(folder) for split in present[1:] for file in splits[split]]
        say(f"data:   not training on {len(others)} validation or test files of {folder}, such as {others[0]}")
    return splits[present[0]]


def expand(pattern: str | Path, flag: str, splits_in: Callable[[Path], Splits]) -> list[Path]:
    """A file, a folder, a glob of either, or a place on the hub. `splits_in` lists a folder."""
    files = []
    for match in matches_of(pattern):
        files += choose_split(match, splits_in(match), flag) if match.is_dir() else [match]
    return files


def has_validation(pattern: str | Path, splits_in: Callable[[Path], Splits]) -> bool:
    """Whether this is one folder, with a split to train on and one to validate on."""
    matches = matches_of(pattern)
    return len(matches) == 1 and matches[0].is_dir() and {"train", "validation"} <= splits_in(matches[0]).keys()


def warn_of_held_out_files(files: Sequence[Path], flag: str) -> None:
    """Files that are named one by one are all used, but a glob easily catches too many."""
    named = {split_named(Path(file.name)): file for file in files}
    held_out = named.get("validation") or named.get("test")
    if flag == "--data" and "train" in named and held_out:
        advice = "To leave such files out, give their folder"
        reading.warn_of("splits", f"--data names {held_out} beside training files, so it is trained on. {advice}")


# ---- Files of rows, for the trainers that read nothing else --------------------------------------


def row_splits(folder: Path) -> Splits:
    """Where a metadata file lists the pictures, other tables are only notes on them."""
    files = [file for file in files_below(folder, METADATA) if rows.kind_by_name(file) and not is_paperwork(file)]
    listings = [file for file in files if file.name.lower().startswith("metadata.")]
    shards = [file for file in files if rows.kind_by_name(file) == "tar"]
    beside_shards = {shard.with_suffix(".parquet") for shard in shards}  # img2dataset's copy of a shard's JSON
    return by_split(folder, listings or [file for file in files if file not in beside_shards])


def row_files(pattern: str | Path, flag: str) -> list[Path]:
    """Empty if there is nothing there, or only folders without rows."""
    files = expand(pattern, flag, row_splits)
    if not Path(pattern).is_dir():
        warn_of_held_out_files(files, flag)
    return files


def val_data_of(args: Args) -> Path | None:
    """--val-data or, unless a share is to be held out, the --data folder that has a validation split."""
    if args.val_data or args.val_fraction is not None or not args.data:
        return args.val_data
    return args.data if has_validation(args.data, row_splits) else None
