from __future__ import annotations

import glob
import itertools
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from plaintrain.checkpoints import checkpoints, stored_flags
from plaintrain.cli import Args, unused
from plaintrain.messages import UserError, say, warn
from plaintrain.token_formats import masked_crc, sibling

TOKEN_FORMATS = {  # by a file's ending
    ".bin": "bin", ".tfrecord": "tfrecord", ".tfrecords": "tfrecord", ".tfrec": "tfrecord",
    ".pkl": "pickle", ".pickle": "pickle",
}  # fmt: skip


MARKUP = ".csv", ".tsv", ".html", ".htm", ".xml", ".rtf", ".pdf"  # text, but seldom the text that was meant


def find_files(patterns: Sequence[str] | None, flag: str, dataset: str | None = None) -> list[Path]:
    files = []
    for pattern in patterns or []:
        path = Path(pattern).expanduser()
        named = [path, Path(f"{path}.idx"), Path(str(path).replace("\\", "/"))]  # Megatron names just the prefix
        matches = [x for x in named if x.exists()][:1] or map(Path, sorted(glob.glob(str(path), recursive=True)))
        found = [file for match in matches for file in (files_in(match, dataset) if match.is_dir() else [match])]
        if not found:
            raise UserError(f"{flag} {pattern}: no such file, or a folder with nothing to read")
        files += found
    if len({is_tokens(file, dataset) for file in files}) > 1:
        raise UserError(f"{flag} mixes text with token files; name one kind, as in 'folder/*.bin'")
    if not dataset and (marked := [file for file in files if file.suffix.lower() in MARKUP]):
        advice = "Export it as .txt to learn only its words; --dataset text says that you mean it"
        warn(f"{marked[0]} is read as it stands, with its markup or columns. {advice}")
    pairs = {sibling(file, ".idx") for file in files if file.suffix.lower() == ".bin"}
    return [file for file in files if file not in pairs]  # a Megatron pair counts once


def files_in(folder: Path, dataset: str | None = None) -> list[Path]:
    """What is not hidden, less the pictures, indexes and other strays that folders collect."""
    visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}"]
    kinds = {path: format_of(path) for path in visible if path.is_file() and path.name != "meta.pkl"}
    if "tfrecord" in kinds.values():  # Graphcore's writer leaves an index beside each
        kinds = {path: kind for path, kind in kinds.items() if path.suffix != ".index"}
    kinds |= {path: "other" for path, kind in kinds.items() if kind == "text" and is_binary(path)}
    # Text and .bin files come first: beside them, a pickle or a log in TFRecord's framing is a stray.
    wanted = {"text", "bin", "mmap"} & set(kinds.values()) or {"tfrecord", "pickle"}
    if dataset in kinds.values():
        wanted = {str(dataset)}
    if others := [path for path, kind in kinds.items() if kind not in wanted]:
        warn(f"skipping {len(others)} files in {folder} that are not data of this kind, such as {others[0].name}")
    return [path for path, kind in kinds.items() if kind in wanted]


def format_of(path: Path, dataset: str | None = None) -> str:
    """As --dataset says; else by the file's ending; else by its first bytes."""
    if dataset not in (None, "generated"):
        return str(dataset)
    if path.suffix.lower() in (".bin", ".idx") and all(sibling(path, end).exists() for end in (".bin", ".idx")):
        return "mmap"
    if kind := TOKEN_FORMATS.get(path.suffix.lower()):
        return kind
    with open(path, "rb") as file:
        start = file.read(12)
    if start.startswith(b"MMIDIDX"):
        return "mmap"
    if start[8:] == masked_crc(start[:8]):
        return "tfrecord"
    return "pickle" if re.match(rb"\x80[\x02-\x05]", start) else "text"


def is_tokens(path: Path, dataset: str | None = None) -> bool:
    return format_of(path, dataset) != "text"


def knows_nanogpt(args: Args) -> bool:
    """False only when resuming a run from before nanoGPT's folders were understood: it read them as bare .bin files."""
    resumed = checkpoints(args.out_dir) if args.resume else []
    earlier = stored_flags(resumed[0]) if resumed else {}
    return earlier.get("nanogpt", False) if earlier else True


def choose_files(args: Args) -> tuple[list[Path], list[Path], Path | None]:
    """The training files, the held-out files, and nanoGPT's meta.pkl if they have one."""
    if args.dataset == "generated":
        return [], find_files(args.val_data, "--val-data"), None
    args.nanogpt, data, val_data = knows_nanogpt(args), args.data, args.val_data
    if args.nanogpt and len(data or []) == 1 and all(Path(data[0], f"{x}.bin").is_file() for x in ("train", "val")):
        unused(args, "as the folder has a val.bin", "val_num", "val_fraction")
        data, val_data = [str(Path(data[0], "train.bin"))], val_data or [str(Path(data[0], "val.bin"))]
    files = demo_files() if args.demo else find_files(data, "--data", args.dataset)
    val_files = find_files(val_data, "--val-data", args.dataset)
    metas = [file.with_name("meta.pkl") for file in files + val_files if args.nanogpt and file.suffix == ".bin"]
    return files, val_files, next((meta for meta in metas if meta.exists()), None)


def is_binary(path: Path) -> bool:
    with open(path, "rb") as file:
        return b"\0" in (start := file.read(4096)) and start[:2] not in (b"\xff\xfe", b"\xfe\xff")  # UTF-16's marks


def demo_files() -> list[Path]:
    """About 150 kB of the standard library: real text that every Python has."""
    library = Path(sysconfig.get_path("stdlib"))
    say(f"No --data or --prompt, so this is a demo: it trains on Python's standard library source in {library}")
    files = [path for path in sorted(library.glob("[a-z]*.py")) if 4_000 < path.stat().st_size < 20_000]
    sizes = itertools.accumulate(path.stat().st_size for path in files)
    if not files:
        raise UserError("this Python came without its source files; give --data some text")
    return [path for path, size in zip(files, sizes, strict=True) if size < 150_000]


def whole_words(pieces: Iterator[str]) -> Iterator[str]:
    """Cut a stream again, just before a space or line break, where a tokenizer would start a new token anyway."""
    rest = ""
    for piece in pieces:
        cut = re.search(r"(?<=\S) \S", piece) or re.search(r"(?<=\S)\n", piece)
        if rest and (cut or len(rest) > 1 << 22):  # text with no break at all must be cut somewhere
            at = cut.start() if cut else 0
            yield rest + piece[:at]
            rest = piece[at:]
        else:
            rest += piece
    yield rest
