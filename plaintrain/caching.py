"""Files that appear whole or not at all, names for contents, and caches that runs can share."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plaintrain.messages import noting_warnings, warn

FORMAT_VERSION = 1  # of checkpoints and caches


def digest(*parts: Any) -> str:
    """A name for these values that is the same in every process."""
    text = json.dumps(parts, default=str, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple:
    """Changes whenever the file does. The change time catches copies that keep the other times."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_bytes(path: Path | str) -> Iterator[bytes]:
    """A file of any size, in pieces."""
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            yield piece


@functools.lru_cache(maxsize=1 << 20)
def _content_hash(path: str, *_stamp: int) -> str:
    found = hashlib.sha256()
    for piece in read_bytes(path):
        found.update(piece)
    return found.hexdigest()


def content_hash(path: Path) -> str:
    """Names a file by its bytes, so that a cache survives moving it and notices editing it."""
    return _content_hash(*stamp(path))


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is really on disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write to. The file appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def cached(
    path: Path,
    key: str,
    build: Callable[[Path], dict],
    is_stale: Callable[[dict], bool] = lambda notes: False,
) -> Iterator[dict]:
    """Yield the notes that `build(file)` returned when it made `path`. A new `key` builds again.

    Ranks and runs that share the folder take turns, so one builds and the rest reuse.
    What `build` warned of is repeated to them. Open the file within the block.
    """

    def label() -> dict:
        return {"format_version": FORMAT_VERSION, "key": key, "bytes": path.stat().st_size}

    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.json", "a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        try:
            notes = json.load(file)
        except ValueError:  # new, or cut short
            notes = {}
        is_there = path.exists() and label().items() <= notes.items()
        if not is_there or is_stale(notes):
            file.truncate(0)
            with atomic(path) as partial, noting_warnings() as warnings:
                notes = build(partial)
            notes |= label() | {"warnings": warnings}
            json.dump(notes, file)
        else:
            for message in notes.get("warnings", []):
                warn(message)
        yield notes
