from __future__ import annotations

import codecs
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plaintrain.messages import UserError, warn

if TYPE_CHECKING:
    from dist import Mesh


LONGEST_LINE, DEEPEST_NESTING, MOST_PIXELS = 1 << 28, 100, 300_000_000  # past these, a file is surely not what it seems


def read_text(path: Path) -> Iterator[str]:
    """Stream a text file in pieces, however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ending."""
    advice = "export it as plain text, in UTF-8"
    try:
        with open(path, encoding=text_encoding(path)) as file:
            while piece := file.read(1 << 16):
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
    with open(path, encoding="utf-8", errors="surrogateescape") as file:  # bytes that are not UTF-8 become U+DCxx
        while piece := file.read(1 << 20):
            if not piece.isascii():
                has_other |= bool(re.search("[\udc80-\udcff]", piece))
                has_utf8 |= bool(re.search("[^\0-\x7f\udc80-\udcff]", piece))
    return "cp1252" if has_other and not has_utf8 else "utf-8-sig"  # a mix is damaged UTF-8, and fails as such


def read_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yield (number, line) for the lines that are not blank."""
    row, pending = 0, list[str]()
    for piece in itertools.chain(read_text(path), ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            row, line, pending = row + 1, "".join([*pending, end]).strip(), []
            if line:
                yield row, line
        pending.append(rest)
        if len(pending) << 16 > longest:
            raise UserError(f"{path}, row {row + 1}: a line may hold {longest:,} characters at most")


def parse_json(text: str, where: object) -> Any:
    try:
        if nesting(value := json.loads(text)) <= DEEPEST_NESTING:
            return value
    except ValueError as error:
        at = getattr(error, "pos", 0)
        near = " ".join(text[max(0, at - 30) : at + 30].split())
        reason = str(error) if "\n" in text else getattr(error, "msg", error)  # "line 1" would not be the file's line
        has_spare_comma = re.search(r",\s*([]}]|$)", text[max(0, at - 30) : at + 1])
        advice = "; is there a comma too many?" if has_spare_comma else ""
        raise UserError(f"{where}: not valid JSON near {near!r} ({reason}){advice}") from error
    except RecursionError:
        pass
    raise UserError(f"{where}: lists and objects may lie {DEEPEST_NESTING} deep at most")


def nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]:
        depth, level = depth + 1, list(itertools.chain.from_iterable(level))
    return depth


def read_json(path: Path) -> dict:
    if not isinstance(value := parse_json("".join(read_text(path)), path), dict):
        raise UserError(f"{path} should hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", object) from JSON lines or from one JSON document, whatever the file's name says."""
    opening = next(read_text(path), "").lstrip()
    if opening and not re.search(r"[\[{]", opening):
        raise UserError(f"{path} is not JSON: it starts with {opening[:40]!r}. docs/data.md shows the formats")
    document = bool(re.match(r"\[|\{\s*\n", opening))
    rows: Iterable[tuple[int, Any]] = read_lines(path)
    if document:
        value = parse_json("".join(read_text(path)), path)
        rows = enumerate(value if isinstance(value, list) else [value], 1)
    for row, value in rows:
        where = f"{path}, row {row}"
        with skips.sample(where):
            value = value if document else parse_json(value, "the line")
            if not isinstance(value, dict):
                raise UserError("a row should be a JSON object")
            yield where, value


class Skips:
    """Bad samples among good ones are named and counted. Past `limit`, a share of all samples, the run stops."""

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
        self.reasons = {where: reason for part in mesh.gather(self.reasons) for where, reason in part.items()}
        return self

    def report(self, good: int) -> None:
        entries = itertools.pairwise([("", ""), *self.reasons.items()])
        lines = [f"{where}: {'the same' if reason == last else reason}" for (_, last), (where, reason) in entries]
        listing = "\n  ".join(["", *lines[:20], *[f"... and {len(lines) - 20} more"] * (len(lines) > 20)])
        summary = f"{len(lines)} of {len(lines) + good} samples"
        if lines and not good:
            raise UserError(f"{summary} are unusable:{listing}")
        if len(lines) > max(1, self.limit * (len(lines) + good)):
            raise UserError(f"{summary} are unusable, too many for --skip-limit {self.limit}:{listing}")
        if lines:
            warn(f"skipping {summary}:{listing}")


def media_path(folder: Path, name: Any) -> Path:
    """A file named in a data row, which may have been typed by hand or written on another system."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise UserError(f"{name!r} is not a file name")
    if re.match(r"https?://", name):
        raise UserError(f"{name} is a web address; download the file and give its path")
    tidy = name.strip().replace("\\", "/")
    spellings = name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)  # macOS splits é
    return next((folder / spelling for spelling in spellings if (folder / spelling).exists()), folder / tidy)
