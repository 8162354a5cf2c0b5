"""Finding the files that GPT-2's --data names, and telling text from each format of tokens."""

from __future__ import annotations

import functools
import re
import struct
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from plaintrain import reading, rows
from plaintrain.checkpoints.held_out import has_old_split
from plaintrain.cli import Args, unused
from plaintrain.context import context
from plaintrain.messages import UserError, say, warn
from plaintrain.rows import data_files

TOKEN_FORMATS = {  # by a file's ending
    ".bin": "bin",
    ".npy": "npy",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".tfrec": "tfrecord",
    ".pkl": "pickle",
    ".pickle": "pickle",
}
MARKUP = (".html", ".htm", ".xhtml", ".xml", ".rtf", ".pdf")  # seldom the text that was meant
MOST_SOURCES = 64  # more names than this are a glob that the shell has expanded


class Files(list):
    """Paths, with what a plain list cannot say: the sources that they make up, or one source's settings."""

    sources: Sequence[Files] = ()
    weight: float | None = None  # its share of the tokens
    strategy = "all"  # which of its documents are kept


def sources_of(files: Sequence[Path]) -> Sequence[Sequence[Path]]:
    return getattr(files, "sources", None) or ([files] if files else [])


def name_of(files: Sequence[Path], flag: str) -> str:
    """A source, as messages call it."""
    others = f" and {len(files) - 1} more files" if len(files) > 1 else ""
    return f"{flag} {files[0]}{others}"


def weights_of(files: Sequence[Path]) -> list[float] | None:
    return [source.weight for source in getattr(files, "sources", []) if source.weight] or None


# ---- From flags to files -------------------------------------------------------------------------


def choose_files(args: Args) -> tuple[list[Path], list[Path], Path | None]:
    """The training files, the held-out files, and nanoGPT's meta.pkl if they have one."""
    if args.dataset == "generated":
        return [], find_sources(args.val_data, "--val-data", None), None
    data, own_val_data = own_split(args)
    val_files = find_sources(args.val_data or own_val_data, "--val-data", args.dataset)
    scored = val_files + find_files(args.eval_data, "--eval-data", "text")
    val_names = args.val_data or []
    if has_old_split(args):  # such a run trained on what was typed for both
        scored = [file for file in scored if str(file) not in (data or [])]
    shared = functools.partial(data_files.held_out_among, names=data or [], val_files=scored, val_names=val_names)
    files = demo_files() if is_demo(args) else find_sources(data, "--data", args.dataset, args.one_source, shared)
    rows.check_columns(file for file in files + val_files if not is_tokens(file, args.dataset))
    if weights_of(val_files):
        warn("a mixture's weight has no effect in --val-data, where every token counts once")
    if "token_dtype" in args.given and all(format_of(file, args.dataset) != "bin" for file in files + val_files):
        unused(args, "without a bare .bin file", "token_dtype")
    for file in files + val_files:
        if file.suffix == ".bin" and file.with_name("meta.pkl").exists():
            return files, val_files, file.with_name("meta.pkl")
    return files, val_files, None


def own_split(args: Args) -> tuple[list[str] | None, list[str] | None]:
    """--data, and what stands for --val-data if it is one folder that has held-out files of its own."""
    if len(args.data or []) != 1:
        return args.data, None
    train_bin = Path(args.data[0], "train.bin")
    val_bin = Path(args.data[0], "val.bin")
    if train_bin.is_file() and val_bin.is_file():
        unused(args, "as the folder has a val.bin", "val_fraction")
        return [str(train_bin)], [str(val_bin)]
    is_chosen = args.val_data or args.val_num is not None or args.val_fraction is not None
    splits = functools.partial(splits_in, dataset=args.dataset)
    if not is_chosen and data_files.has_validation(args.data[0], splits):
        return args.data, args.data
    return args.data, None


def is_demo(args: Args) -> bool:
    return args.training and not (args.data or args.plan or args.dataset == "generated")


def demo_files() -> list[Path]:
    """About 150 kB of the standard library: real text that every Python has."""
    library = Path(sysconfig.get_path("stdlib"))
    say(f"No --data or --prompt, so this is a demo: it trains on Python's standard library source in {library}")
    files = []
    total = 0
    for path in sorted(library.glob("[a-z]*.py")):
        size = path.stat().st_size
        if 4_000 < size < 20_000:
            total += size
            if total >= 150_000:
                break
            files.append(path)
    if not files:
        raise UserError("this Python came without its source files; give --data some text")
    return files


def find_sources(
    patterns: Sequence[str] | None, flag: str, dataset: str | None, as_one: bool = False, drop: Callable | None = None
) -> list[Path]:
    """Each name is a source, and so is each entry of a mixture. `drop(files)` gives those to leave out."""

    def find(pattern: str) -> Files:
        return Files(find_files([pattern], flag, dataset))

    patterns = patterns or []
    sources: list[Files] = []
    named: list[Path] = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if data_files.is_mixture(path) and "json_path" in reading.read_settings(path):
            sources += read_mixture(path, find, dataset)
        else:
            sources.append(find(pattern))
            named += sources[-1]
    left_out = drop([file for source in sources for file in source]) if drop else set()
    for files in named, *sources:
        files[:] = [file for file in files if file not in left_out]
    check_one_kind(named, flag, dataset)
    data_files.warn_of_held_out_files([file for file in named if str(file) in patterns], flag)
    if len({source.weight is None for source in sources}) > 1:
        raise UserError(f"{flag}: some sources have a weight and some have none; give each its share of the tokens")
    indexes = indexes_of(named)
    kept = [source for source in sources if source.weight != 0 and not indexes.issuperset(source)]
    if sources and not kept:
        raise UserError(f"{flag}: every source has a weight of 0")
    files = Files(file for source in kept for file in source)
    if not as_one and len(patterns) <= MOST_SOURCES:
        files.sources = kept
    return files


def read_mixture(path: Path, find: Callable[[str], Files], dataset: str | None) -> list[Files]:
    from plaintrain.rows import mixtures

    def parse(entry: Any) -> Files:
        mixtures.check_entry(entry, ["json_path", "weight", "sampling_strategy"])
        source = find(str(mixtures.pattern_of(entry, path.parent)))
        source.weight = mixtures.weight_of(entry)
        source.strategy = mixtures.strategy_of(entry)
        has_documents = not is_tokens(source[0], dataset) and (len(source) > 1 or holds_rows(source[0]))
        if source.strategy != "all" and not has_documents:
            problem = f"sampling_strategy picks among rows or text files, and {source[0]} is one stream"
            raise UserError(f"{problem}; use weight")
        return source

    return mixtures.read_entries(path, parse)


def find_files(patterns: Sequence[str] | None, flag: str, dataset: str | None = None) -> list[Path]:
    files = []
    for pattern in patterns or []:
        found = data_files.expand(pattern, flag, functools.partial(splits_in, dataset=dataset))
        if not found:
            raise UserError(f"{flag} {pattern}: no such file, or a folder with nothing to read")
        if not dataset:
            refuse_markup(found, pattern)
        files += found
    check_one_kind(files, flag, dataset)
    indexes = indexes_of(files)
    return [file for file in files if file not in indexes]


def splits_in(folder: Path, dataset: str | None = None) -> data_files.Splits:
    from plaintrain.gpt2 import folders

    return folders.splits_in(folder, format_of, dataset)


def indexes_of(files: Sequence[Path]) -> set[Path]:
    """A Megatron pair counts once."""
    return {sibling(file, ".idx") for file in files if file.suffix.lower() == ".bin"}


def check_one_kind(files: Sequence[Path], flag: str, dataset: str | None) -> None:
    if len({is_tokens(file, dataset) for file in files}) > 1:
        raise UserError(f"{flag} mixes text with token files; name one kind, as in 'folder/*.bin'")


def refuse_markup(files: Sequence[Path], pattern: str) -> None:
    for file in files:
        if is_tokens(file) or holds_rows(file):
            continue
        if rows.kind_of(file) == "csv":
            problem = "is a table with no `text` column. Name that column, as in --columns text=body"
        elif re.sub(rows.WRAPPINGS, "", file.name.lower()).endswith(MARKUP):
            problem = "would be learnt with its markup. Export it as .txt to learn only its words"
        elif data_files.is_mixture(Path(pattern)):
            problem = "is no mixture: each source needs a json_path"
        else:
            continue
        raise UserError(f"{file} {problem}. To train on it as it stands, add --dataset text")


# ---- A file --------------------------------------------------------------------------------------


def format_of(path: Path, dataset: str | None = None) -> str:
    """As --dataset says; else by the file's ending; else by its first bytes."""
    if dataset not in (None, "generated"):
        return str(dataset)
    ending = path.suffix.lower()
    if ending in (".bin", ".idx") and sibling(path, ".bin").exists() and sibling(path, ".idx").exists():
        return "mmap"
    if ending in TOKEN_FORMATS:
        return TOKEN_FORMATS[ending]
    with open(path, "rb") as file:
        start = file.read(12)
    if start.startswith(b"MMIDIDX"):
        return "mmap"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start[6:8] == b"\0\0" and start[8:] == masked_crc(start[:8]):  # a length, and its checksum
        return "tfrecord"
    if re.match(rb"\x80[\x02-\x05]", start):
        return "pickle"
    return "text"


def is_tokens(path: Path, dataset: str | None = None) -> bool:
    return format_of(path, dataset) != "text"


def holds_rows(path: Path) -> bool:
    """Whether a file is many documents, and not one. A CSV is if it has a column of text."""
    kind = rows.kind_of(path)
    if kind != "csv":
        return kind is not None
    if context.as_text:
        return False
    from plaintrain.rows.spreadsheets import find_header

    header = find_header(path)
    is_named = any(ours == "text" for ours, _ in context.columns)
    return is_named or bool(header and "text" in header.names)


def sibling(path: Path, ending: str) -> Path:
    """The other file of a Megatron pair, in the same letter case."""
    return path.with_suffix(ending.upper() if path.suffix.isupper() else ending)


def masked_crc(data: bytes) -> bytes:
    """TFRecord's checksum: CRC-32C, turned by 15 bits, plus a constant."""
    import google_crc32c

    crc = google_crc32c.value(bytes(data))
    turned = crc >> 15 | crc << 17
    return struct.pack("<I", (turned + 0xA282EAD8) & 0xFFFFFFFF)
