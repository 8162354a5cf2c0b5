"""Finding the files that GPT-2's --data names, and telling text from each format of tokens."""

from __future__ import annotations

import codecs
import glob
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from plaintrain.checkpoints import resumed_flags
from plaintrain.cli import Args, unused
from plaintrain.messages import UserError, say, warn
from plaintrain.token_formats import masked_crc, sibling

TOKEN_FORMATS = {  # by a file's ending
    ".bin": "bin",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".tfrec": "tfrecord",
    ".pkl": "pickle",
    ".pickle": "pickle",
}
MARKUP = (".csv", ".tsv", ".html", ".htm", ".xml", ".rtf", ".pdf")  # seldom the text that was meant


def choose_files(args: Args) -> tuple[list[Path], list[Path], Path | None]:
    """The training files, the held-out files, and nanoGPT's meta.pkl if they have one."""
    if args.dataset == "generated":
        return [], find_files(args.val_data, "--val-data"), None
    args.nanogpt = knows_nanogpt(args)
    data = args.data
    val_data = args.val_data
    if args.nanogpt and len(data or []) == 1:
        train_bin = Path(data[0], "train.bin")
        val_bin = Path(data[0], "val.bin")
        if train_bin.is_file() and val_bin.is_file():
            unused(args, "as the folder has a val.bin", "val_num", "val_fraction")
            data = [str(train_bin)]
            val_data = val_data or [str(val_bin)]
    files = demo_files() if args.demo else find_files(data, "--data", args.dataset)
    val_files = find_files(val_data, "--val-data", args.dataset)
    for file in files + val_files:
        if args.nanogpt and file.suffix == ".bin" and file.with_name("meta.pkl").exists():
            return files, val_files, file.with_name("meta.pkl")
    return files, val_files, None


def knows_nanogpt(args: Args) -> bool:
    """False only when resuming a run that read nanoGPT's folder as bare .bin files."""
    earlier = resumed_flags(args)
    return earlier.get("nanogpt", False) if earlier else True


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


def find_files(patterns: Sequence[str] | None, flag: str, dataset: str | None = None) -> list[Path]:
    files = []
    for pattern in patterns or []:
        found = []
        for match in matches_of(pattern):
            found += files_in(match, dataset) if match.is_dir() else [match]
        if not found:
            raise UserError(f"{flag} {pattern}: no such file, or a folder with nothing to read")
        files += found
    if len({is_tokens(file, dataset) for file in files}) > 1:
        raise UserError(f"{flag} mixes text with token files; name one kind, as in 'folder/*.bin'")
    marked_up = [file for file in files if file.suffix.lower() in MARKUP]
    if marked_up and not dataset:
        advice = "Export it as .txt to learn only its words; --dataset text says that you mean it"
        warn(f"{marked_up[0]} is read as it stands, with its markup or columns. {advice}")
    indexes = {sibling(file, ".idx") for file in files if file.suffix.lower() == ".bin"}
    return [file for file in files if file not in indexes]  # a Megatron pair counts once


def matches_of(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    # Megatron's users name just a prefix, and Windows' use backslashes.
    for named in path, Path(f"{path}.idx"), Path(str(path).replace("\\", "/")):
        if named.exists():
            return [named]
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]


def files_in(folder: Path, dataset: str | None = None) -> list[Path]:
    """What is not hidden, less the pictures, indexes and other strays that folders collect."""
    kinds = {}
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden and path.name != "meta.pkl":
            kind = format_of(path)
            kinds[path] = "other" if kind == "text" and is_binary(path) else kind
    if "tfrecord" in kinds.values():  # Graphcore's writer leaves an index beside each
        kinds = {path: kind for path, kind in kinds.items() if path.suffix != ".index"}
    # Text and .bin files come first: beside them, a pickle or a log in TFRecord's framing is a stray.
    wanted = {"text", "bin", "mmap"} & set(kinds.values()) or {"tfrecord", "pickle"}
    if dataset in kinds.values():
        wanted = {str(dataset)}
    strays = [path.name for path, kind in kinds.items() if kind not in wanted]
    if strays:
        warn(f"skipping {len(strays)} files in {folder} that are not data of this kind, such as {strays[0]}")
    return [path for path, kind in kinds.items() if kind in wanted]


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
    if start[6:8] == b"\0\0" and start[8:] == masked_crc(start[:8]):  # a length, and its checksum
        return "tfrecord"
    if re.match(rb"\x80[\x02-\x05]", start):
        return "pickle"
    return "text"


def is_tokens(path: Path, dataset: str | None = None) -> bool:
    return format_of(path, dataset) != "text"


def holds_rows(path: Path) -> bool:
    """Whether a text file is many documents, and not one."""
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def is_binary(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(4096)
    return b"\0" in start and not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
