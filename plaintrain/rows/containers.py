"""Rows from parquet, Arrow and webdataset's tar, and the pictures that lie inside such rows."""

import hashlib
import itertools
import re
import shutil
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from plaintrain import reading
from plaintrain.caching import atomic
from plaintrain.context import context
from plaintrain.decoding import kind_of
from plaintrain.messages import UserError
from plaintrain.reading import Skips

BATCH_BYTES = 1 << 22  # of rows that are Python objects at one time
SOUNDS = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a")


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a row may hold {reading.LONGEST_LINE:,} bytes at most")


# ---- Parquet and Arrow ---------------------------------------------------------------------------


@contextmanager
def seekable(path: Path, opening: bytes) -> Iterator[Any]:
    """These formats keep their index at the end, so one that was compressed as a whole is unpacked first."""
    with open(path, "rb") as file:
        if file.read(len(opening)) == opening:
            with reading.naming_faults(path):
                yield file
            return
    with reading.opened(path) as packed, tempfile.TemporaryFile() as file:
        file.write(packed.read(len(opening)))
        file.seek(0)
        if file.read() != opening:
            raise ValueError(f"it does not open with {opening.decode()}")
        shutil.copyfileobj(packed, file)
        yield file


def read_parquet(path: Path, skips: Skips) -> Iterator[tuple[int, dict]]:
    return enumerate(rows_of(parquet_batches(path), path), 1)


def parquet_batches(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    with seekable(path, b"PAR1") as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # or whole columns would be read
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            check_swelling(group, f"{path}, row group {index + 1}")
            at_once = rows_at_once(group.num_rows, group.total_byte_size)
            for batch in table.iter_batches(at_once, [index], use_threads=False):
                yield batch.replace_schema_metadata(table.schema_arrow.metadata)


def check_swelling(group: Any, where: str) -> None:
    """Only a column's total is known before it is unpacked. Real text and pictures never shrink 20-fold."""
    for column in map(group.column, range(group.num_columns)):
        size = column.total_uncompressed_size
        if size > reading.LONGEST_LINE * max(1, group.num_rows):
            raise too_large(where)
        if size > max(reading.LONGEST_LINE, 20 * column.total_compressed_size):
            raise too_large(f"{where}, whose {column.path_in_schema!r} swells to {size:,} bytes")


def rows_at_once(rows: int, size: int) -> int:
    return min(256, 1 + BATCH_BYTES * rows // max(1, size))


def read_arrow(path: Path, skips: Skips) -> Iterator[tuple[int, dict]]:
    return enumerate(rows_of(arrow_batches(path), path), 1)


def arrow_batches(path: Path) -> Iterator[Any]:
    """The stream format, in which the datasets library saves, or the file format, which Feather is."""
    from pyarrow import ipc

    with reading.opened(path) as file:
        is_stream = file.read(6) != b"ARROW1"
    if is_stream:
        with reading.opened(path) as file:
            yield from ipc.open_stream(file)
    else:
        with seekable(path, b"ARROW1") as file:
            table = ipc.open_file(file)
            yield from map(table.get_batch, range(table.num_record_batches))


def rows_of(batches: Iterable[Any], path: Path) -> Iterator[dict]:
    for batch in batches:
        notes = reading.parse_json((batch.schema.metadata or {}).get(b"huggingface", b"{}").decode(), path)
        features = notes.get("info", {}).get("features") or {}
        at_once = rows_at_once(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, at_once):
            some = batch.slice(start, at_once)
            if some.nbytes > reading.LONGEST_LINE + BATCH_BYTES:
                raise too_large(str(path))
            with reading.naming_faults(path):
                names = some.schema.names
                columns = [python_values(some.column(n), features.get(name)) for n, name in enumerate(names)]
            yield from (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


def python_values(column: Any, feature: Any) -> list:
    """Dates and decimals come as text, as they would from JSON."""
    from pyarrow import types

    if types.is_timestamp(column.type) or types.is_date(column.type) or types.is_decimal(column.type):
        column = column.cast("string")
    values = column.to_pylist()
    return [with_names(value, feature) for value in values] if "ClassLabel" in str(feature) else values


def with_names(value: Any, feature: Any) -> Any:
    """The datasets library stores a ClassLabel as its number, or as -1 where it is not known."""
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [with_names(item, inner) for item in value]
    if isinstance(value, dict):
        inner = feature["feature"] if "_type" in feature and "feature" in feature else feature
        return {name: with_names(item, inner.get(name, {})) for name, item in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if value >= 0 else None
    return value


# ---- webdataset ----------------------------------------------------------------------------------


def read_tar(path: Path, skips: Skips) -> Iterator[tuple[int, dict]]:
    """Neighbours whose names agree up to the first dot are one row: KEY.jpg, KEY.txt, KEY.json."""
    recent: deque[str] = deque(maxlen=256)
    by_key = itertools.groupby(tar_members(path), lambda member: re.sub(r"\.[^/]*$", "", member[0]))
    for number, (key, members) in enumerate(by_key, 1):
        if key in recent:
            raise UserError(f"{path}: the files of {key} do not lie together; pack them with tar --sort=name")
        recent.append(key)
        where = f"{path}, row {number}"
        files = {}
        size = 0
        for name, content in members:
            files[name.removeprefix(key)] = content
            size += len(content)
            if size > reading.LONGEST_LINE:
                raise too_large(where)
        with skips.sample(where):
            yield number, row_from_files(files, f"{path}, {key}")


def tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with reading.opened(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep a note of each
            if member.size > reading.LONGEST_LINE:
                raise too_large(f"{path}, {member.name}")
            is_hidden = PurePosixPath(member.name).name.startswith(".")  # macOS adds one for each file
            if member.isfile() and not is_hidden:
                yield member.name, archive.extractfile(member).read()  # type: ignore[union-attr]


def row_from_files(files: dict[str, bytes], where: str) -> dict:
    """`files` are by their endings, such as .jpg or .question.txt."""
    listed: dict = {}
    fields: dict = {}
    for ending, content in sorted(files.items(), key=lambda file: reading.natural_order(file[0])):
        label, _, kind = ending.lower().lstrip(".").rpartition(".")
        medium = "audio" if f".{kind}" in SOUNDS else kind_of(ending)
        if medium:
            fields.setdefault(f"{medium}s", []).append({"bytes": content, "path": f"file{ending}"})
        elif kind == "json":
            stored = reading.parse_json("".join(reading.decode([content], where + ending)), where + ending)
            listed |= stored if isinstance(stored, dict) else {label or kind: stored}
        elif kind in ("txt", "text", "md", "cls"):
            text = "".join(reading.decode([content], where + ending, context.encoding))
            is_caption = len(files) > 1  # an editor ends its one line with a break
            fields[label or ("label" if kind == "cls" else "text")] = text.rstrip("\n") if is_caption else text
        else:
            fields[label or kind] = f"{len(content)} bytes"  # so that it is named among the unused fields
    for medium in "image", "video":  # the JSON may still name the files as they were before packing
        if f"{medium}s" in fields:
            listed.pop(medium, None)
    return listed | fields


# ---- Pictures inside rows ------------------------------------------------------------------------


def with_files(value: Any) -> Any:
    """A row whose pictures are all names of files. In parquet one is {bytes, path}, or bare bytes.

    Training wants them one at a time in any order, and these formats give up a picture only with hundreds of
    its neighbours. So each goes to the cache as the rows stream by, and is read from there when a batch needs it.
    """
    if isinstance(value, bytes):
        return unpack(value, "")
    if isinstance(value, list):
        return [with_files(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None):
        return unpack(value["bytes"], str(value["path"])) if value["bytes"] else value["path"]
    return {name: with_files(item) for name, item in value.items()}


def unpack(content: bytes, old_name: str) -> str:
    """Named by its content, so that a picture in many rows is stored once."""
    name = hashlib.sha256(content).hexdigest()[:32]
    ending = Path(old_name).suffix.lower() if kind_of(old_name) else ""
    folder = context.cache_dir or Path(tempfile.gettempdir())
    path = folder.absolute() / "inline" / name[:2] / f"{name}{ending}"
    if not path.exists() or path.read_bytes() != content:  # which also shows what a crash has cut
        with atomic(path, sync=False) as partial:
            partial.write_bytes(content)
    return str(path)
