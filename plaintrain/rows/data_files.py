"""From what --data names to files: globs, the hub, and the split of a folder that a flag means."""

import functools
import glob
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain import reading
from plaintrain.caching import FORMAT_VERSION
from plaintrain.cli import Args, unused
from plaintrain.context import context
from plaintrain.messages import UserError, say
from plaintrain.rows import cards

Splits = dict[str, list[Path]]  # files under "train", "validation" and "test"


def matches_of(pattern: str | Path) -> list[Path]:
    if is_on_hub(pattern):
        from plaintrain.rows.hub_files import download

        pattern = download(str(pattern))
    path = Path(pattern).expanduser()
    # Megatron's users name just a prefix, and Windows' use backslashes.
    for named in path, Path(f"{path}.idx"), Path(str(path).replace("\\", "/")):
        if named.exists() or config_of(named)[1]:
            return [named]
    start = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    is_skipped = functools.cache(is_our_output)

    def is_data(match: Path) -> bool:
        below = [match.relative_to(start), *match.relative_to(start).parents[:-1]]
        return not any(is_skipped(start / inner) for inner in below)

    return list(filter(is_data, map(Path, sorted(glob.glob(str(path), recursive=True)))))


def config_of(path: Path) -> tuple[Path, str | None]:
    """FOLDER:NAME is one of the configs that a data set's card lists."""
    folder, _, name = str(path).rpartition(":")
    return (Path(folder), name) if folder and not path.exists() and Path(folder).is_dir() else (path, None)


def is_our_output(folder: Path) -> bool:
    """A run, a checkpoint, generated videos or the cache. They are data only if they are named themselves."""
    is_run = (folder / "metrics.jsonl").exists() and (folder / "source").is_dir()
    caches = [context.cache_dir / name for name in (f"v{FORMAT_VERSION}", "inline")] if context.cache_dir else []
    is_model = (folder / "trainer_state.json").exists() or (folder / "plaintrain.json").exists()
    is_samples = folder.name == "samples" and (folder.parent.name == "out" or (folder / "video-0.png").exists())
    is_ours = is_run or is_model or is_samples or (folder / "tokens" / ".locks").is_dir()
    return is_ours or folder.resolve() in map(Path.resolve, caches)


def each_once(files: Iterable[Path]) -> list[Path]:
    """Under its first name, however many links lead to it."""
    by_place: dict[Path, Path] = {}
    for file in files:
        by_place.setdefault(file.resolve(), file)
    return list(by_place.values())


def is_on_hub(pattern: object) -> bool:
    return str(pattern).startswith("hf:/")  # a Path keeps only one of the two slashes


def is_mixture(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def choose_split(folder: Path, splits: Splits, flag: str) -> list[Path]:
    """The files that this flag means by the folder."""
    order = ["validation", "test", "train"] if flag == "--val-data" else ["train", "validation", "test"]
    present = [split for split in order if split in splits]
    if not present:
        return []
    if flag != "--val-data" and present == ["validation", "test"]:
        raise UserError(f"{flag} {folder} has a validation and a test split, but none to train on; name its files")
    if flag != "--val-data" and present[0] != "train":
        problem = f"{flag} {folder} has no training split, so its {present[0]} split is used"
        reading.warn_of("splits", f"{problem}, such as {splits[present[0]][0].name}")
    elif flag != "--val-data" and len(present) > 1:
        others = [file.relative_to(folder) for split in present[1:] for file in splits[split]]
        say(f"data:   not training on {len(others)} validation or test files of {folder}, such as {others[0]}")
    return splits[present[0]]


def splits_of(path: Path, splits_in: Callable[[Path], Splits]) -> Splits | None:
    """Of a folder: as its card says or, failing that, as `splits_in` lists it."""
    folder, config = config_of(path)
    if not folder.is_dir():
        return None
    patterns = cards.patterns_of(folder, config)
    splits = splits_in(folder)
    return cards.by_pattern(folder, sorted(itertools.chain(*splits.values())), patterns) if patterns else splits


def expand(pattern: str | Path, flag: str, splits_in: Callable[[Path], Splits]) -> list[Path]:
    """A file, a folder, a glob of either, or a place on the hub. `splits_in` lists a folder."""
    files = []
    for match in matches_of(pattern):
        splits = splits_of(match, splits_in)
        files += [match] if splits is None else choose_split(config_of(match)[0], splits, flag)
    return each_once(files)


def held_out_among(files: list[Path], names: Sequence, val_files: Iterable[Path], val_names: Sequence) -> set[Path]:
    """Those files of --data that --val-data names. Only if all of --data's `names` are typed for both is that meant."""
    held_out = {file.resolve() for file in val_files}
    shared = [file for file in files if file.resolve() in held_out]
    if not shared:
        return set()
    if {Path(name).resolve() for name in names} <= {Path(name).resolve() for name in val_names}:
        say(f"data:   {names[0]} is both --data and --val-data, so the scores are those of what is trained on")
        return set()
    if len(shared) == len(files):
        raise UserError(f"--data {names[0]} holds nothing but files of --val-data, such as {shared[0]}")
    say(f"data:   not training on {len(shared)} files of --data that --val-data names, such as {shared[0]}")
    return set(shared)


def leaves_out(count: int, is_most: bool, what: str) -> bool:
    """Whether training loses so many samples that a given set holds too. If that is most of them, it must be meant."""
    if count and is_most:
        say(f"data:   {count:,} {what} are both trained on and scored")
    elif count:
        say(f"data:   not training on {count:,} {what} that are held out too")
    return bool(count) and not is_most


def less_shared(train: Any, is_shared: np.ndarray, what: str) -> Any:
    count = int(is_shared.sum())
    return train[~is_shared] if leaves_out(count, 2 * count > len(train), what) else train


def has_validation(pattern: str | Path, splits_in: Callable[[Path], Splits]) -> bool:
    """Whether this is one folder, with a split to train on and one to validate on."""
    matches = matches_of(pattern)
    return len(matches) == 1 and {"train", "validation"} <= set(splits_of(matches[0], splits_in) or [])


def warn_of_held_out_files(files: Sequence[Path], flag: str) -> None:
    """Files that are named one by one are all used, but a glob easily catches too many."""
    named = {cards.split_named(Path(file.name)): file for file in files}
    held_out = named.get("validation") or named.get("test")
    if flag == "--data" and "train" in named and held_out:
        advice = "To leave such files out, give their folder"
        reading.warn_of("splits", f"--data names {held_out} beside training files, so it is trained on. {advice}")


def val_data_of(args: Args, data: Path | None, splits_in: Callable[[Path], Splits]) -> Path | None:
    """--val-data or, unless a share is to be held out, the `data` folder that has a validation split."""
    if args.val_data or args.val_fraction is not None or not data:
        return args.val_data
    if not has_validation(data, splits_in):
        return None
    unused(args, "on a folder's own validation split; --val-fraction splits it anew", "group_by")
    return data
