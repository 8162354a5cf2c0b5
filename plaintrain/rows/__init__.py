"""The one reader of rows, for all three trainers: whatever the container, it yields dicts, and streams."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from plaintrain import reading
from plaintrain.context import context
from plaintrain.reading import Skips, is_missing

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
    unseen = {theirs for _, theirs in context.columns}
    for number, row in reader_of(kind_of(path))(path, skips):
        yield f"{path}, row {number}", rename_columns(row, unseen)
    if unseen:
        reading.warn_of("columns", f"--columns: no row of {path} has a field {min(unseen)!r}")


def reader_of(kind: str | None) -> Callable[[Path, Skips], Iterator[tuple[int, dict]]]:
    from plaintrain.rows.containers import read_arrow, read_parquet, read_tar
    from plaintrain.rows.json_rows import read_json_rows
    from plaintrain.rows.spreadsheets import read_csv

    readers = {"csv": read_csv, "parquet": read_parquet, "arrow": read_arrow, "tar": read_tar}
    return readers.get(str(kind), read_json_rows)


def rename_columns(row: dict, unseen: set[str]) -> dict:
    """`unseen` loses the names that this row has."""
    if not context.columns:
        return row
    spellings = {reading.field_name(name): name for name in row}
    kept = dict(row)
    renamed: dict = {}
    for ours, theirs in context.columns:
        name = theirs if theirs in row else spellings.get(reading.field_name(theirs))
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
