"""CSV and TSV as spreadsheets export them: any separator, a title above the header, empty rows."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from plaintrain import reading
from plaintrain.context import context
from plaintrain.messages import UserError
from plaintrain.reading import Skips, field_name

LONGEST_ROW = 1 << 26  # characters; the csv module holds 4 bytes for each
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text whether quoted or not
HEADER_WITHIN = 50  # lines

# A header is told from a title by having some of these.
KNOWN_FIELDS = """
    text question answer prompt completion query response instruction input output problem solution caption
    conversations messages texts chosen rejected image images video videos file_name video_path long_caption
    short_caption pose_file camera_intrinsics camera_extrinsics
"""


class Header(NamedTuple):
    known: int  # how many of its names we know. The likeliest header sorts last by these three.
    named: int
    earliness: int
    separator: str
    is_spaced: bool  # whether a space follows each separator, as people type them
    names: list[str]

    @property
    def lines_above(self) -> int:
        return -self.earliness


def find_header(path: Path) -> Header | None:
    """Among the first lines, split in each way, the one with the most names that we know."""
    known = {*KNOWN_FIELDS.split(), *(field_name(theirs) for _, theirs in context.columns)}
    candidates = []
    for index, line in enumerate(itertools.islice(reading.all_lines(path, LONGEST_ROW), HEADER_WITHIN)):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True), [])
            names = [field_name(cell) for cell in cells]
            named = sum(map(bool, names))
            is_spaced = f"{separator} " in line
            used = separator if len(cells) > 1 else NO_SEPARATOR
            candidates.append(Header(len(known.intersection(names)), named, -index, used, is_spaced, names))
    return max((header for header in candidates if header.known), default=None)


def checked_header(path: Path) -> Header:
    header = find_header(path)
    if header is None:
        _, first_line = next(reading.read_lines(path), (0, ""))
        problem = f"{path} has no header with a field that we know; it starts with {first_line[:60]!r}"
        raise UserError(f"{problem}. Name its columns in a first row, and say which is which with --columns")
    names = [name for name in header.names if name]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise UserError(f"{path} has two columns named {repeated[0]!r}; rename one")
    return header


def read_csv(path: Path, skips: Skips) -> Iterator[tuple[int, dict]]:
    """Yield (the line that it starts on, row). An empty cell is None."""
    header = checked_header(path)
    names = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
    lines = reading.all_lines(path, LONGEST_ROW)
    *above, _ = itertools.islice(lines, header.lines_above + 1)
    titles = [line for line in above if line.strip(f'{SEPARATORS} "') and not line.startswith("sep=")]
    if titles:
        passed = f"passing over the {len(titles)} lines of text above it, such as {titles[0][:60]!r}"
        reading.warn_of("titles", f"{path}: taking row {len(above) + 1} as the header, and {passed}")

    for number, cells in split_rows(lines, header, path, skips):
        values = [cell if cell.strip() else None for cell in cells]
        if any(values[len(names) :]):
            problem = f"it has {len(cells)} cells, but the header has {len(names)}"
            skips.reasons[f"{path}, row {number}"] = f"{problem}; put text that holds {header.separator!r} in quotes"
        elif any(values):
            yield number, dict(itertools.zip_longest(names, values[: len(names)]))


def is_rows(cell: str, header: Header) -> bool:
    """Many TSVs know no quoting. Then a stray quote and a later one would swallow the rows between them."""
    inner = cell.split("\n")[1:-1]
    return bool(inner) and all(line.strip().count("\t") == len(header.names) - 1 for line in inner)


def split_rows(lines: Iterable[str], header: Header, path: Path, skips: Skips) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header. A quoted cell may run over several lines."""
    first = header.lines_above + 2
    number = first
    size = 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if size > LONGEST_ROW:
                raise UserError(f"{path}, row {number}: a row may hold {LONGEST_ROW:,} characters at most")
            yield line + "\n"

    reader = csv.reader(counted(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    while True:
        number = first + reader.line_num
        size = 0
        limit = csv.field_size_limit(LONGEST_ROW)  # it is the whole process's, so we only borrow it
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f'a cell opens with a quote and does not end with one ({error}); a quote in text is written ""'
            if first + reader.line_num > number + 1:  # there is no telling how many rows it has swallowed
                raise UserError(f"{path}, row {number}: {problem}") from error
            skips.reasons[f"{path}, row {number}"] = problem
            continue
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if header.separator == "\t" and any(is_rows(cell, header) for cell in cells):
            problem = "a cell that opens with a quote runs on over what look like further rows"
            raise UserError(f'{path}, row {number}: {problem}; put such a cell in quotes, and write its own as ""')
        yield number, cells
