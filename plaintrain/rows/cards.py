"""A data set's card: the YAML that opens its README, and says which files make up each split."""

import functools
import glob
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from plaintrain.messages import UserError

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
NUMBERING = r"([-_ ]?(set|data|split|of|\d[\da-f]*|[\da-f]{16}))*"  # as in val-00000-of-00001.parquet
BARE_NAME = re.compile(rf"(?i)({'|'.join(SPLITS)}){NUMBERING}(\..*)?")
TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst")


def split_named(path: Path) -> str | None:
    """By the first word of its path that names one: val/a.txt, c4-validation.00000.json.gz."""
    return next((SPLITS[word] for word in words_of(path) if word in SPLITS), None)


def is_bare(path: Path) -> bool:
    """Whether some part of it is nothing but a split's name."""
    return any(map(BARE_NAME.fullmatch, path.parts))


def words_of(path: Path) -> list[str]:
    return [re.sub("(?<=.)(set|data)$", "", word) for word in re.findall("[a-z]+", str(path).lower())]


def card_of(folder: Path) -> dict:
    readme = folder / "README.md"
    return parse_card(readme.read_bytes(), readme) if os.path.isfile(readme) else {}


@functools.lru_cache(maxsize=8)  # each of a data set's shards asks
def parse_card(content: bytes, readme: Path) -> dict:
    import yaml

    text = content.decode(json.detect_encoding(content), "replace")  # UTF-8 or UTF-16
    front_matter = re.match(r"\s*--- *\r?\n(.*?)\n---", text, re.DOTALL)
    try:
        card = front_matter and yaml.safe_load(front_matter[1])
    except yaml.YAMLError as error:
        if "\nconfigs:" not in text:  # then it is just some notes' heading
            return {}
        raise UserError(f"{readme} opens with a card that is not valid YAML: {error}") from error
    return card if isinstance(card, dict) else {}


def class_names(file: Path) -> dict[str, dict]:
    """Each ClassLabel column's names, by their numbers as text. A JSON or CSV file has them only in its card."""
    place = Path(os.path.abspath(file))
    infos: Any = next((info for folder in place.parents[:3] if (info := card_of(folder).get("dataset_info"))), [])
    infos = [info for info in as_list(infos) if isinstance(info, dict)]
    own = [info for info in infos if info.get("config_name") in [*place.parts[-4:], place.stem]]
    own = own or [info for info in infos if info.get("config_name") == "default"] or infos  # the hub has that in data/
    columns: dict[str, dict] = {}
    for feature in (feature for info in own for feature in as_list(info.get("features"))):
        match feature:
            case {"name": column, "dtype": {"class_label": {"names": list() | dict() as names}}}:
                numbered = enumerate(names) if isinstance(names, list) else names.items()
                by_number = {"-1": None} | {str(number): str(name) for number, name in numbered}
                if columns.setdefault(column, by_number) != by_number:
                    raise UserError(f"{file}: its card has several configs, whose names for {column!r} differ")
    return columns


def patterns_of(folder: Path, name: str | None) -> dict[str, list[str]]:
    """Each split's globs, in the config of this `name` or else the default one, as the datasets library has it."""
    listed = as_list(card_of(folder).get("configs"))
    configs = {str(config.get("config_name", "default")): config for config in listed if isinstance(config, dict)}
    if not (configs or name):
        return {}
    defaults = [key for key, config in configs.items() if config.get("default")] or ["default"]
    name = name or (next(iter(configs)) if len(configs) == 1 else defaults[0])
    if name not in configs:
        choices = ", ".join(itertools.islice(configs, 50)) or "none"
        raise UserError(f"{folder} has no config {name!r}. Add a colon and one of its configs to the name: {choices}")
    files = configs[name].get("data_files")
    if isinstance(files, dict):
        files = [{"split": key, "path": paths} for key, paths in files.items()]
    entries = as_list(files)
    if not all(isinstance(entry, dict) for entry in entries):
        entries = [{"split": "train", "path": entries}]
    start = PurePosixPath(configs[name].get("data_dir") or "")
    by_name = {str(x.get("split")): [str(start / str(path)) for path in as_list(x.get("path"))] for x in entries}
    return under_our_names(by_name, folder) or {"": [str(start / "**")]}


def as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value] if value else []


def under_our_names(splits: dict[str, list[str]], folder: Path) -> dict[str, list[str]]:
    """train_sft is the training split, unless there is a train_gen too. A lone split is, whatever its name."""
    ours = {}
    for kind in "train", "validation", "test":
        alike = [name for name in splits if split_named(Path(name)) == kind]
        if kind in splits or len(alike) == 1:
            ours[kind] = splits[kind if kind in splits else alike[0]]
    if len(splits) == 1 and not ours:
        return {"train": next(iter(splits.values()))}
    if "train" not in ours and len(ours) < len(splits):
        raise UserError(f"{folder} has the splits {', '.join(splits)}; name the files of those that you want")
    return ours


def by_pattern(folder: Path, files: list[Path], patterns: dict[str, list[str]]) -> dict[str, list[Path]]:
    """Those of these files that each split names. A metadata file goes with the pictures below it."""
    splits: dict[str, list[Path]] = {}
    found = {one: glob.glob(one, root_dir=folder, recursive=True) for globs in patterns.values() for one in globs}
    for split, globs in patterns.items():
        matches = {folder / name for one in globs for name in found[one]}
        above = {parent for match in matches if match.suffix.lower() not in TABLES for parent in match.parents}
        chosen = [x for x in files if x in matches or (x.name.startswith("metadata.") and x.parent in above)]
        splits |= {split: chosen} if split else by_name(folder, chosen)
    lacking = [one for one in patterns.get("train", []) if not found[one]]
    if lacking or not splits.get("train", True) or not any(splits.values()):
        example = (lacking or next(iter(patterns.values())))[0]
        raise UserError(f"{folder} lacks the files that its card names, such as {example}")
    return {split: chosen for split, chosen in splits.items() if chosen}


def by_name(folder: Path, files: Sequence[Path], may_ask: bool = True) -> dict[str, list[Path]]:
    """With no card to say. A word such as `dev` names a split only where it cannot just be part of a title."""
    titles = {file: tuple(x for x in words_of(file.relative_to(folder)) if x not in SPLITS) for file in files}
    splits = {file: split_named(file.relative_to(folder)) for file in files}
    twins = Counter(title for title, _ in {(titles[file], splits[file]) for file in files})  # corpus_test and corpus

    def is_sure(file: Path) -> bool:
        return twins[titles[file]] > 1 or is_bare(file.relative_to(folder))

    trained = [file for file in files if splits[file] == "train"]
    has_sure_train = any(is_sure(file) or "train" in words_of(file.relative_to(folder))[1:] for file in trained)
    is_data_set = has_sure_train and None not in splits.values()
    found: dict[str, list[Path]] = {}
    for file, split in splits.items():
        if split in ("validation", "test") and not (is_sure(file) or is_data_set):
            if trained and may_ask:
                raise UserError(f"{file} may or may not be held out; name the files to train on, or a glob of them")
            split = None
        found.setdefault(split or "train", []).append(file)
    return found
