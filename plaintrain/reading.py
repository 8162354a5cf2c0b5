"""Text, JSON and file names as people save and type them, and the count of samples that are bad."""

from __future__ import annotations

import codecs
import inspect
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from plaintrain.messages import UserError, warn

if TYPE_CHECKING:
    from dist import Mesh

T = TypeVar("T")

# Past these, a file is surely not what it seems.
LONGEST_LINE = 1 << 28
DEEPEST_NESTING = 100

PIECE = 1 << 16  # characters read at once


def read_text(path: Path) -> Iterator[str]:
    """Stream a text file in pieces: UTF-8, UTF-16 or Windows-1252, with any line ending."""
    advice = "export it as plain text, in UTF-8"
    try:
        with open(path, encoding=text_encoding(path)) as file:
            while piece := file.read(PIECE):
                if "\0" in piece:
                    raise UserError(f"{path} holds zero bytes, so it is not text; {advice}")
                yield piece
    except UnicodeError as error:
        raise UserError(f"{path} is not text, or mixes encodings; {advice}") from error


def text_encoding(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
    has_utf8 = has_other = False
    with open(path, encoding="utf-8", errors="surrogateescape") as file:  # other bytes become U+DCxx
        while piece := file.read(1 << 20):
            if not piece.isascii():
                has_other |= bool(re.search("[\udc80-\udcff]", piece))
                has_utf8 |= bool(re.search("[^\0-\x7f\udc80-\udcff]", piece))
    if has_other and not has_utf8:
        return "cp1252"
    return "utf-8-sig"  # a mix is damaged UTF-8, and fails as such


def is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which is no character, and which no tokenizer takes."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def read_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yield (number, line) for the lines that are not blank."""
    number = 1
    pending: list[str] = []  # the pieces of a line that has not ended yet
    for piece in itertools.chain(read_text(path), ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            line = "".join([*pending, end]).strip()
            pending = []
            if line:
                yield number, line
            number += 1
        pending.append(rest)
        if len(pending) * PIECE > longest:
            raise UserError(f"{path}, row {number}: a line may hold {longest:,} characters at most")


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
    raise UserError(f"{where}: lists and objects may lie {DEEPEST_NESTING} deep at most")


def describe_json_error(text: str, error: ValueError) -> str:
    at = getattr(error, "pos", 0)
    start = max(0, at - 30)
    near = " ".join(text[start : at + 30].split())
    # For one line of a file, the library's "line 1" would mislead.
    reason = str(error) if "\n" in text else getattr(error, "msg", error)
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
    value = parse_json("".join(read_text(path)), path)
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def as_config(kind: type[T], stored: dict) -> T:
    """A config.json as a dataclass. Keys that it has no field for become attributes too."""
    fields = inspect.signature(kind).parameters
    config = kind(**{name: value for name, value in stored.items() if name in fields})
    config.__dict__ = stored | vars(config)
    return config


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", object) from JSON lines or one JSON document, whatever its name says."""
    opening = next(read_text(path), "").lstrip()
    if opening and not re.search(r"[\[{]", opening):
        problem = f"{path} is not JSON: it starts with {opening[:40]!r}"
        raise UserError(f"{problem}. docs/data.md shows the formats")
    is_document = bool(re.match(r"\[|\{\s*\n", opening))
    rows: Iterable[tuple[int, Any]] = read_lines(path)
    if is_document:
        document = parse_json("".join(read_text(path)), path)
        rows = enumerate(document if isinstance(document, list) else [document], 1)
    for number, row in rows:
        where = f"{path}, row {number}"
        with skips.sample(where):
            if not is_document:
                row = parse_json(row, "the line")
            if not isinstance(row, dict):
                raise UserError("a row should be a JSON object")
            yield where, row


# ---- Samples -------------------------------------------------------------------------------------


class Skips:
    """Bad samples among good ones are named and counted. Past `limit`, a share, the run stops."""

    def __init__(self, limit: float = 0.1) -> None:
        self.limit = limit
        self.reasons: dict[str, str] = {}

    @contextmanager
    def sample(self, where: str) -> Iterator[None]:
        """Leave this block early, and note why, if the sample turns out to be bad."""
        try:
            yield
        except (UserError, OSError) as error:
            self.reasons[where] = str(error)

    def share(self, mesh: Mesh) -> Skips:
        """Learn what the other ranks found, so that all come to the same verdict."""
        parts = mesh.gather(self.reasons)
        self.reasons = {where: reason for part in parts for where, reason in part.items()}
        return self

    def report(self, good: int) -> None:
        bad = len(self.reasons)
        if not bad:
            return
        summary = f"{bad} of {bad + good} samples"
        if not good:
            raise UserError(f"{summary} are unusable:{self._listing()}")
        if bad > max(1, self.limit * (bad + good)):
            raise UserError(f"{summary} are unusable, too many for --skip-limit {self.limit}:{self._listing()}")
        warn(f"skipping {summary}:{self._listing()}")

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
