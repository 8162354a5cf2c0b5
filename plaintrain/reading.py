"""Text, JSON and file names as people save and type them, and the count of samples that are bad."""

import codecs
import inspect
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from plaintrain.context import context
from plaintrain.messages import UserError, is_machine_fault, naming, raise_if_a_bug, warn

T = TypeVar("T")

# Past these, a file is surely not what it seems.
LONGEST_LINE = 1 << 28
DEEPEST_NESTING = 100

MISREAD = "[ðþýÐÞÝ]|[a-z][ŠŽŸ\u201aƒ„\u02c6]"  # mostly Turkish, DOS's or a Mac's letters, taken for Windows-1252
PIECE = 1 << 16  # bytes, and then characters, read at once


def warn_of(topic: str, message: str, most: int = 5) -> None:
    """Each message once, and only a few on a topic, since a folder may hold thousands of such files."""
    earlier = context.warned.setdefault(topic, set())
    if message not in earlier and len(earlier) < most:
        earlier.add(message)
        warn(message)


# ---- Text ----------------------------------------------------------------------------------------


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Each format's library has errors of its own, and few of them name the file."""
    try:
        yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{path} unpacks to more than memory holds; a row may have {LONGEST_LINE:,} bytes") from error
    except Exception as error:
        raise UserError(f"{path} is damaged, cut short or of another format ({error})") from error


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's bytes, whether it is plain, gz, zst, xz or bz2."""
    from xopen import xopen

    with (
        open(path, "rb") as file,
        open(file.fileno(), "rb", closefd=False) as nameless,  # so it goes by content: a browser may unpack a .gz
        naming_faults(path),
        xopen(nameless, "rb", threads=0) as unpacked,
    ):
        yield unpacked


def pieces_of(path: Path) -> Iterator[bytes]:
    with opened(path) as file:
        while piece := file.read(PIECE):
            yield piece


def read_text(path: Path) -> Iterator[str]:
    """Stream a text file in pieces. It may be compressed, and have any line ending."""
    rest = ""
    for text in decode(pieces_of(path), path, context.encoding):
        rest += text
        while len(rest) >= PIECE:  # of one length, so that a text is cut alike in every encoding
            yield rest[:PIECE]
            rest = rest[PIECE:]
    if rest:
        yield rest


def decode(pieces: Iterable[bytes], where: object, encoding: str | None = None) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    texts = decode_as(encoding, pieces) if encoding else decode_as_detected(iter(pieces), where)
    try:
        for text in texts:
            if "\0" in text:
                advice = "export it as plain text or CSV, in UTF-8"
                raise UserError(f"{where} holds zero bytes, so it is not text; {advice}")
            yield newlines.decode(text)
    except UnicodeError as error:
        problem = f"{where} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or mixes encodings"
        raise UserError(f"{problem}; name its own with --encoding, or export it as plain text, in UTF-8") from error
    if last := newlines.decode("", final=True):
        yield last


def decode_as(encoding: str, pieces: Iterable[bytes]) -> Iterator[str]:
    """A code page takes any bytes, and would garble UTF-8, whether that is a whole file or a part of one."""
    pieces = iter(pieces)
    start = next(pieces, b"")
    is_unicode = codecs.lookup(encoding).name.startswith("utf")
    if codecs.lookup(encoding).name == "utf-8" or (is_utf8(start) and not is_unicode):
        yield from codecs.iterdecode(itertools.chain([start], pieces), "utf-8-sig")  # a byte-order mark is not text
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    for piece in itertools.chain([start], pieces):
        if not is_unicode and is_utf8(piece):
            raise UnicodeError("a part of it is in UTF-8")
        yield decoder.decode(piece)
    yield decoder.decode(b"", final=True)


def is_utf8(piece: bytes) -> bool:
    """And more than ASCII. Its ends may cut through a character."""
    text = piece.decode("utf-8", "replace").strip("\ufffd")
    return not text.isascii() and "\ufffd" not in text


def decode_as_detected(pieces: Iterator[bytes], where: object) -> Iterator[str]:
    """ASCII tells a detector nothing, so it is asked at the first piece that is anything else."""
    for piece in pieces:
        if piece.isascii() and b"\0" not in piece:
            yield piece.decode()
        else:
            sample = piece + next(pieces, b"")
            yield from decode_as(detect_encoding(sample, where), itertools.chain([sample], pieces))


def detect_encoding(sample: bytes, where: object) -> str:
    """Unicode, or Windows-1252 if the library finds that about as likely as any. Its other guesses are often wrong."""
    import chardet

    is_wide = b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    as_utf8 = sample.decode("utf-8", "replace")
    if not is_wide and 3 * len(re.findall("[^\0-\x7f\ufffd]", as_utf8)) >= as_utf8.count("\ufffd"):
        return "utf-8"  # in which a stray byte is then refused
    telling = sample if is_wide else b" ".join(word for word in sample.split() if not word.isascii())
    guesses = chardet.detect_all(telling, True, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
    best = guesses[0]
    if is_wide:
        return str(best["encoding"]) if str(best["encoding"]).startswith("utf") else "utf-8"
    likely = [guess["encoding"] or "ascii" for guess in guesses if guess["confidence"] >= best["confidence"] / 2]
    western = telling.decode("cp1252", "replace")
    if any(telling.decode(name, "replace") == western for name in likely) and not re.search(MISREAD, western):
        return "cp1252"
    raise UserError(f"{where} is not Unicode, and may be in {likely[0]}; say with --encoding, or export it as UTF-8")


def is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which is no character, and which no tokenizer takes."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def is_missing(value: Any) -> bool:
    """A gap in a table is null or, from pandas, NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def all_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[str]:
    """Without their line breaks."""
    number = 1
    pending: list[str] = []  # the pieces of a line that has not ended yet
    size = 0
    for piece in itertools.chain(read_text(path), ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*pending, end])
            pending = []
            size = 0
            number += 1
        pending.append(rest)
        size += len(rest)
        if size > longest:
            raise UserError(f"{path}, row {number}: a line may hold {longest:,} characters at most")


def read_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yield (number, line) for the lines that are not blank."""
    for number, line in enumerate(all_lines(path, longest), 1):
        if stripped := line.strip():
            yield number, stripped


def read_settings(path: Path) -> str:
    """A config or a mixture, whole. --encoding is for the data, and not for these."""
    with naming(path):
        return "".join(decode([path.read_bytes()], path))


# ---- JSON ----------------------------------------------------------------------------------------


def parse_json(text: str, where: object) -> Any:
    try:
        value = json.loads(text)
        if nesting(value) <= DEEPEST_NESTING:
            return value
    except ValueError as error:
        raise UserError(f"{where}: {describe_json_error(text, error)}") from error
    except RecursionError:
        pass
    raise too_deep(where)


def too_deep(where: object) -> UserError:
    return UserError(f"{where}: lists and objects may lie {DEEPEST_NESTING} deep at most")


def describe_json_error(text: str, error: ValueError, is_whole_file: bool = True) -> str:
    at = getattr(error, "pos", 0)
    start = max(0, at - 30)
    near = " ".join(text[start : at + 30].split())
    # For a part of a file, the library's line number would mislead.
    reason = str(error) if is_whole_file and "\n" in text else getattr(error, "msg", error)
    message = f"not valid JSON near {near!r} ({reason})"
    if re.search(r",\s*([]}]|$)", text[start : at + 1]):
        message += "; is there a comma too many?"
    return message


def nesting(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [x for x in level if isinstance(x, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth


def read_json(path: Path) -> dict:
    value = parse_json(read_settings(path), path)
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    with naming(path):
        path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def check_fixed(stored: dict, fixed: dict[str, list], where: str) -> None:
    for name, values in fixed.items():
        if stored.get(name, values[0]) not in values:
            raise UserError(f"--model has {name} = {stored[name]} in its {where}; this trainer needs {values[0]}")


def as_config(kind: type[T], stored: dict) -> T:
    """A config.json as a dataclass. Keys that it has no field for become attributes too."""
    fields = inspect.signature(kind).parameters
    config = kind(**{name: value for name, value in stored.items() if name in fields})
    config.__dict__ = stored | vars(config)
    return config


# ---- Samples -------------------------------------------------------------------------------------


@contextmanager
def pooled_skips() -> Iterator[dict]:
    """For one file of several. The limit holds for all of them together, so what `Skips` reports is only collected."""
    context.skip_pool = {"good": 0, "skipped": {}}
    try:
        yield context.skip_pool
    finally:
        context.skip_pool = None


class Skips:
    """Bad samples among good ones are named and counted. Past `limit`, a share, the run stops."""

    def __init__(self, limit: float = 0.01) -> None:
        self.limit = limit
        self.reasons: dict[str, str] = {}

    @contextmanager
    def sample(self, where: str) -> Iterator[None]:
        """Leave this block early, and note why, if the sample turns out to be bad."""
        try:
            yield
        except (UserError, OSError) as error:
            self.note(where, error)

    def note(self, where: str, error: Exception) -> None:
        raise_if_a_bug(error)
        if is_machine_fault(error):
            raise error
        self.reasons[where] = str(error)

    def check(self, total: int) -> None:
        """One bad sample among good ones passes, unless the limit is 0."""
        bad = len(self.reasons)
        summary = f"{bad} of {total} samples are unusable"
        if bad and bad >= total:
            raise UserError(f"{summary}:{self._listing()}")
        if bad and not self.limit:
            raise UserError(
                f"{summary}, and none may be missing from --val-data or under --skip-limit 0:{self._listing()}"
            )
        if bad > max(1, self.limit * total):
            raise UserError(f"{summary}, too many for --skip-limit {self.limit}:{self._listing()}")

    def report(self, good: int) -> None:
        bad = len(self.reasons)
        if context.skip_pool is not None and (good or bad < 100):  # or the other files are surely as bad
            context.skip_pool["good"] += good
            context.skip_pool["skipped"] |= self.reasons
            return
        self.check(bad + good)
        if bad:
            warn(f"skipping {bad} of {bad + good} samples:{self._listing()}")

    def _listing(self, most: int = 20) -> str:
        listing = ""
        last = None
        for where, reason in itertools.islice(self.reasons.items(), most):
            listing += f"\n  {where}: {'the same' if reason == last else reason}"
            last = reason
        if len(self.reasons) > most:
            listing += f"\n  ... and {len(self.reasons) - most} more"
        return listing


def media_path(folder: Path, name: Any) -> Path:
    """A file named in the data, which may have been typed by hand or written on another system."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise UserError(f"{name!r} is not a file name")
    if re.match(r"https?://", name):
        raise UserError(f"{name} is a web address; download the file and give its path")
    tidy = name.strip().replace("\\", "/")
    composed = unicodedata.normalize("NFC", tidy)
    decomposed = unicodedata.normalize("NFD", tidy)  # macOS splits é in two
    for spelling in name, tidy, composed, decomposed:
        if (folder / spelling).exists():
            return folder / spelling
    return folder / tidy


def natural_order(name: str) -> str:
    """A key by which frame_2 comes before frame_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def field_name(cell: str) -> str:
    """Video Path -> video_path"""
    return re.sub(r"[\s-]+", "_", str(cell).strip().lower())
