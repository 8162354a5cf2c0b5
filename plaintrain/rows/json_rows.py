"""Rows from JSON lines, or from a JSON list that need not fit in memory."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plaintrain import reading
from plaintrain.messages import UserError
from plaintrain.reading import Skips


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
