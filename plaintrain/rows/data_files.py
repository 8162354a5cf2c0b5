"""From what --data names to files: globs, the hub, and the split of a folder that a flag means."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from plaintrain import reading
from plaintrain.caching import hub
from plaintrain.cli import Args
from plaintrain.messages import UserError, say

HUB_ADDRESS = re.compile(r"hf:/+datasets/(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/?(?P<inside>.*)")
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


def is_mixture(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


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


def split_named(path: Path) -> str | None:
    """By the first word of its path that names one: val/a.txt, c4-validation.00000.json.gz."""
    words = re.findall("[a-z]+", str(path).lower())
    return next((SPLITS[word] for word in words if word in SPLITS), None)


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


def val_data_of(args: Args, data: Path | None, splits_in: Callable[[Path], Splits]) -> Path | None:
    """--val-data or, unless a share is to be held out, the `data` folder that has a validation split."""
    if args.val_data or args.val_fraction is not None or not data:
        return args.val_data
    return data if has_validation(data, splits_in) else None
