"""Which of a folder's files are GPT-2's data."""

import codecs
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from plaintrain import reading, rows
from plaintrain.context import context
from plaintrain.rows import cards, data_files, data_sets


def splits_in(folder: Path, format_of: Callable[[Path], str], dataset: str | None) -> data_files.Splits:
    """Only a data set has splits and paperwork. In a plain folder, README.md and test_io.py are data."""
    kinds = kinds_in(folder, format_of)
    if not is_data_set(folder, kinds):
        return {"train": of_one_kind(folder, kinds, dataset)}
    kinds = {path: kind for path, kind in kinds.items() if not data_sets.is_paperwork(path)}
    tables = {file for files in data_sets.row_splits(folder).values() for file in files}
    has_train_text = any(cards.is_bare(x.relative_to(folder)) for x in text_splits(folder, kinds))
    if has_train_text and all(x.suffix == ".json" and not cards.split_named(x.relative_to(folder)) for x in tables):
        kinds |= dict.fromkeys(tables, "other")  # such as a vocab.json beside train.txt
        tables = set()
    for path, kind in kinds.items():
        if tables and kind in ("text", "other"):
            kinds[path] = "text" if path in tables else "other"
        elif path.suffix == ".py" and path.parent == folder:  # the script that loads it
            kinds[path] = "other"
    return cards.by_name(folder, of_one_kind(folder, kinds, dataset))


def is_data_set(folder: Path, kinds: dict[Path, str]) -> bool:
    """It has the hub's card, or a table to train on, or splits of plain text, or nothing but tables and tokens."""
    found = []
    texts = text_splits(folder, kinds)
    for path, kind in kinds.items():
        is_table = bool(rows.kind_by_name(path))
        if is_table and cards.split_named(path.relative_to(folder)) == "train":
            return True
        if not data_sets.is_paperwork(path) and (is_table or kind != "other"):
            found.append(is_table or path in texts or kind != "text")
    bare = {split for path, split in texts.items() if cards.is_bare(path.relative_to(folder))}
    return data_sets.has_card(folder) or (bool(found) and all(found)) or {"train"} < bare


def text_splits(folder: Path, files: Iterable[Path]) -> dict[Path, str]:
    """The files of plain text that are named for one."""
    texts = [path for path in files if re.search(r"\.(txt|raw|tokens)(\.\w+)?$", path.name.lower())]
    return {path: split for path in texts if (split := cards.split_named(path.relative_to(folder)))}


def kinds_in(folder: Path, format_of: Callable[[Path], str]) -> dict[Path, str]:
    kinds = {}
    for path in data_sets.files_below(folder):
        if path.name != "meta.pkl":
            kind = format_of(path)
            kinds[path] = "other" if kind == "text" and is_binary(path) else kind
    if "tfrecord" in kinds.values():  # Graphcore's writer leaves an index beside each
        kinds = {path: kind for path, kind in kinds.items() if path.suffix != ".index"}
    return kinds


def of_one_kind(folder: Path, kinds: dict[Path, str], dataset: str | None) -> list[Path]:
    # Text and .bin files come first: beside them, an array, a pickle or a log in TFRecord's framing is a stray.
    present = set(kinds.values())
    wanted = {"text", "bin", "mmap"} & present or {"tfrecord", "pickle"} & present or {"npy"}
    if dataset in present:
        wanted = {str(dataset)}
    strays = [path.name for path, kind in kinds.items() if kind not in wanted]
    if strays:
        problem = f"skipping {len(strays)} files in {folder} that are not data of this kind"
        reading.warn_of("strays", f"{problem}, such as {strays[0]}")
    return [path for path, kind in kinds.items() if kind in wanted]


def is_binary(path: Path) -> bool:
    """A tar counts as binary, since in a plain folder it is some backup."""
    if rows.kind_by_name(path) in ("parquet", "arrow"):
        return False
    start = next(reading.pieces_of(path), b"")[:4096]
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or "-16" in str(context.encoding)
    return b"\0" in start and not is_wide
