"""The one reader of rows, for all three trainers: whatever the container, it yields dicts, and streams."""

from __future__ import annotations

import ast
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plaintrain import containers, reading, spreadsheets
from plaintrain.messages import UserError
from plaintrain.reading import Skips, is_missing, settings

ENDINGS = {
    "json": ".json .jsonl .ndjson .jl .jsonlines",
    "csv": ".csv .tsv",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .arrows .feather",
    "tar": ".tar .tgz",
}
KINDS = {ending: kind for kind, endings in ENDINGS.items() for ending in endings.split()}
WRAPPINGS = r"(\.txt)?(\.(gz|gzip|zst|zstd|xz|bz2))?$"  # Notepad adds the first
OPENINGS = {"parquet": rb"PAR1\x15", "arrow": rb"ARROW1\0|\xff{4}", "tar": rb"(?s).{257}ustar[\0 ]"}
RIVALS = {  # the fields that a trainer would take before the one that --columns has asked for
    "question": "prompt",
    "caption": "long_caption answer response output",
    "video": "video_path",
}


def kind_by_name(path: Path) -> str | None:
    bare = re.sub(WRAPPINGS, "", path.name.lower())
    return KINDS.get(Path(bare).suffix)


def kind_by_content(path: Path) -> str | None:
    with reading.opened(path) as file:
        start = file.read(512)
    return next((kind for kind, opening in OPENINGS.items() if re.match(opening, start)), None)


def kind_of(path: Path) -> str | None:
    """The container that a file is, if it is one."""
    return kind_by_name(path) or kind_by_content(path)


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", row), with the fields that --columns names under our names."""
    readers = {
        "json": read_json_rows,
        "csv": spreadsheets.read_csv,
        "parquet": containers.read_parquet,
        "arrow": containers.read_arrow,
        "tar": containers.read_tar,
    }
    kind = kind_of(path) if settings.data_version > 1 else "json"
    unseen = {theirs for _, theirs in settings.columns}
    for number, row in readers[kind or "json"](path, skips):
        yield f"{path}, row {number}", rename_columns(row, unseen)
    if unseen:
        reading.warn_of("columns", f"--columns: no row of {path} has a field {min(unseen)!r}")


def rename_columns(row: dict, unseen: set[str]) -> dict:
    """`unseen` loses the names that this row has."""
    if not settings.columns:
        return row
    spellings = {spreadsheets.field_name(name): name for name in row}
    kept = dict(row)
    renamed: dict = {}
    for ours, theirs in settings.columns:
        name = theirs if theirs in row else spellings.get(spreadsheets.field_name(theirs))
        if name is None:
            continue
        unseen.discard(theirs)
        kept.pop(name, None)
        if ours != "ignore" and is_missing(renamed.get(ours)):
            renamed[ours] = row[name]
    for ours in renamed:
        for rival in kept.keys() & RIVALS.get(ours, "").split():
            kept[f"{rival} (replaced)"] = kept.pop(rival)
    return kept | renamed


def unquoted(value: Any) -> Any:
    """A cell can hold a list only as text, in JSON or as pandas prints one. Other values stay as they are."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    for parse in json.loads, ast.literal_eval:
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
        if isinstance(parsed, list | dict) and reading.nesting(parsed) <= reading.DEEPEST_NESTING:
            return parsed
    return value


# ---- JSON ----------------------------------------------------------------------------------------


def read_json_rows(path: Path, skips: Skips) -> Iterator[tuple[int, dict]]:
    """JSON lines, a list, or one object. They are told apart by how they open, whatever the name says."""
    opening = next(reading.read_text(path), "").lstrip()
    if opening and not re.search(r"[\[{]", opening):
        problem = f"{path} is not JSON: it starts with {opening[:40]!r}"
        raise UserError(f"{problem}. A table's name should end in .csv or .tsv; docs/data.md shows the formats")
    is_list = opening.startswith("[")
    is_document = is_list or re.match(r"\{\s*\n", opening)
    pieces = reading.read_text(path)
    if not is_list:
        pieces = itertools.chain("[", pieces, "]")
    rows = enumerate(list_items(pieces, path), 1) if is_document else reading.read_lines(path)
    for number, row in rows:
        with skips.sample(f"{path}, row {number}"):
            if not is_document:
                row = reading.parse_json(row, "the line")
            if not isinstance(row, dict):
                raise UserError("a row should be a JSON object")
            yield number, row


def list_items(pieces: Iterator[str], path: Path) -> Iterator[Any]:
    """The items of a JSON list, which need not fit in memory."""
    text = ""
    at = 0  # of the bracket or comma that comes before the next item
    number = 1
    while not END_OF_LIST.match(text, at):
        try:
            item, at = next_item(text, at)
        except RecursionError:
            raise reading.too_deep(f"{path}, row {number}") from None
        except ValueError as error:  # it is damaged, or it goes on in what has not been read yet
            longer = lengthened(text[at:], pieces, f"{path}, row {number}")
            if longer is None:
                problem = reading.describe_json_error(text, error, is_whole_file=False)
                raise UserError(f"{path}, row {number}: {problem}") from error
            text = longer
            at = 0
            continue
        if reading.nesting(item) >= reading.DEEPEST_NESTING:
            raise reading.too_deep(f"{path}, row {number}")
        yield item
        number += 1
    if any(map(str.strip, itertools.chain([text[at:].partition("]")[2]], pieces))):
        raise UserError(f"{path} goes on after the end of its list; JSON lines should hold an object a line")


DECODER = json.JSONDecoder()
END_OF_LIST = re.compile(r"\s*(\[\s*)?\]")
BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")
AFTER_ITEM = re.compile(r"\s*[\],]")


def next_item(text: str, at: int) -> tuple[Any, int]:
    before = BEFORE_ITEM.match(text, at)
    item, end = DECODER.raw_decode(text, before.end() if before else len(text))
    if not AFTER_ITEM.match(text, end):
        raise json.JSONDecodeError("a comma or the end of the list should follow", text, end)
    return item, end


def lengthened(text: str, pieces: Iterator[str], where: str) -> str | None:
    """To twice its length, so that a long item is parsed only a few times. None if there is no more."""
    if len(text) > reading.LONGEST_LINE:
        raise UserError(
            f"{where} is not valid JSON, or holds more than the {reading.LONGEST_LINE:,} characters allowed"
        )
    wanted = min(2 * len(text), reading.LONGEST_LINE)
    parts = [text]
    size = len(text)
    for piece in pieces:
        parts.append(piece)
        size += len(piece)
        if size > wanted:
            break
    return "".join(parts) if len(parts) > 1 else None
