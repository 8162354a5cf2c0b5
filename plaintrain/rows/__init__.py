"""The one reader of rows, for all three trainers: whatever the container, it yields dicts, and streams."""

import ast
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from plaintrain import reading
from plaintrain.context import context
from plaintrain.messages import UserError
from plaintrain.reading import Skips, is_missing
from plaintrain.rows.cards import class_names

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
JSON_ROWS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*" ?:|\[\s*"[^\n]*?",\s*"')  # objects, or a list of texts
COLUMN = r'"?[A-Za-z_][\w.-]*(?: [\w.-]+){0,2}(?<!\.)"?'  # its name
PRINTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")  # and a gap, with no comma
SPAN_END = re.compile(
    r"(?i)(video|clip|time|frame|span|segment)_?(start|end)|(start|end)_?(time(stamp)?|frame|idx|m?s|sec(onds)?)?"
    r"|timestamps"
)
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
        start = file.read(1 << 16)
    kind = next((kind for kind, opening in OPENINGS.items() if re.match(opening, start)), None)
    if kind or context.as_text:
        return kind
    text = start.replace(b"\0", b"").decode("ascii", "ignore").strip()  # near enough, in any encoding
    if JSON_ROWS.match(text):
        return "json"
    return "csv" if is_table(text) else None


def is_table(text: str) -> bool:
    """Whether it opens with a line of bare names, and each of the next lines has as many cells."""
    header = re.match(rf"(?:{COLUMN})?([,;\t|])({COLUMN}\1)*{COLUMN}\r?\n", text)
    if not header:
        return bool(re.match(r"sep=.\r?\n", text))  # Excel's
    lines = list(filter(None, itertools.islice(csv.reader(io.StringIO(text, None), delimiter=header[1]), 20)))
    return len({len(cells) for cells in lines[: max(2, len(lines) - 1)]}) == 1  # the last may be cut short


def kind_of(path: Path) -> str | None:
    """The container that a file is, if it is one."""
    return kind_by_name(path) or kind_by_content(path)


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", row), with the fields that --columns names under our names."""
    kind = kind_of(path)
    classes = class_names(path)
    for number, row in reader_of(kind)(path, skips):
        for column in classes.keys() & row.keys():
            if kind == "csv" or not isinstance(row[column], str):  # a text is a name already, except in a cell
                row[column] = classes[column].get(str(row[column]).removesuffix(".0"), row[column])
        yield f"{path}, row {number}", rename_columns(row)


def reader_of(kind: str | None) -> Callable[[Path, Skips], Iterator[tuple[int, dict]]]:
    from plaintrain.rows.containers import read_arrow, read_parquet, read_tar
    from plaintrain.rows.json_rows import read_json_rows
    from plaintrain.rows.spreadsheets import read_csv

    readers = {"csv": read_csv, "parquet": read_parquet, "arrow": read_arrow, "tar": read_tar}
    return readers.get(str(kind), read_json_rows)


def rename_columns(row: dict) -> dict:
    if not context.columns:
        return row
    spellings = {reading.field_name(name): name for name in row}
    kept = dict(row)
    renamed: dict = {}
    for ours, theirs in context.columns:
        name = theirs if theirs in row else spellings.get(reading.field_name(theirs))
        if name is None:
            continue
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
    for parse in json.loads, parse_printed:
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
        if isinstance(parsed, list | dict) and reading.nesting(parsed) <= reading.DEEPEST_NESTING:
            return parsed
    return value


def parse_printed(text: str) -> Any:
    """As Python prints a list, or as numpy does, with no commas."""
    with_commas = PRINTED_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text)
    return ast.literal_eval(with_commas)


def names_a_span(name: str, value: Any) -> bool:
    """Whether this field picks out a part of a video."""
    if SPAN_END.fullmatch(name):
        return True
    may_be_one = re.fullmatch(r"(?i)(time_?stamp|segment|span|frame_idx|cut)s?", name)
    return bool(may_be_one) and isinstance(unquoted(value), list)


def group_keys(row: dict, field: str | None) -> list:
    """What --group-by adds to the keys that keep a row with others."""
    if field is None:
        return []
    values = [row[name] for name in row if reading.field_name(name) == reading.field_name(field)]
    if not values or is_missing(values[0]):
        raise UserError(f"it has no {field!r} for --group-by; its fields are {list(row)[:9]}")
    return [["group", str(values[0]).strip().casefold().removesuffix(".0")]]


def check_columns(files: Iterable[Path]) -> None:
    """A slip in --columns would leave another field to be trained on. Mostly the first row settles it."""
    unseen = {reading.field_name(theirs): theirs for ours, theirs in context.columns if ours != "ignore"}
    tables = [file for file in files if unseen and kind_of(file)]
    names: list = []
    for _, row in (entry for file in tables if unseen for entry in reader_of(kind_of(file))(file, Skips())):
        names = names or list(row)
        for name in row:
            unseen.pop(reading.field_name(name), None)
        if not unseen:
            return
    if names:
        raise UserError(f"--columns: no row has a field {min(unseen.values())!r}; those of {tables[0]} are {names[:9]}")
