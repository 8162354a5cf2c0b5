"""Files that appear whole or not at all, names for contents, and caches that runs can share."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plaintrain.interrupts import handling_signals, interrupt
from plaintrain.messages import naming, noting_warnings, say, warn

FORMAT_VERSION = 1  # of checkpoints and caches
CHECKED_AT_START = 1 << 25  # bytes of an entry; reading all of a large one would slow every start
ABANDONED_AFTER = 3600  # seconds without a write, for a partial file that has no lock to tell by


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
    with naming(path), open(path, "rb") as file:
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


def checksum(path: Path) -> int:
    value = 0
    for piece in read_bytes(path):
        value = zlib.crc32(piece, value)
    return value


def spot_checksum(path: Path, most: int) -> int:
    """Of all of it or, past `most` bytes, of its size and 64 stretches that run from its start to its end."""
    size = path.stat().st_size
    if size <= most:
        return checksum(path)
    value = zlib.crc32(str(size).encode())
    length = most // 64
    with naming(path), open(path, "rb") as file:
        for number in range(64):
            file.seek((size - length) * number // 63)
            value = zlib.crc32(file.read(length), value)
    return value


# ---- Whole files ---------------------------------------------------------------------------------


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is really on disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def atomic(path: Path, label: str | None = None, sync: bool = True) -> Iterator[Path]:
    """Yield a name to write to. The file appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partials_once(path.parent.absolute())
    partial = path.with_name(f".{label or os.urandom(8).hex()}.partial")
    try:
        with naming(path):
            yield partial
        if sync:
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def keep_copy(path: Path, content: bytes) -> None:
    """Waiting for the disk would cost more than all else, and what a crash has cut shows when it is compared."""
    if not path.exists() or path.read_bytes() != content:
        with atomic(path, sync=False) as partial:
            partial.write_bytes(content)


def lock_of(entry: Path) -> FileLock:
    """Where a disk has no flock, the library falls back to a file that marks the lock by being there."""
    folder = entry.parent / ".locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / entry.name)


def clear_partials(folder: Path) -> None:
    """Delete what killed runs left half written. A large entry's run is dead if nobody holds its lock."""
    for partial in folder.glob(".*.partial"):
        entry = folder / partial.name[1:].removesuffix(".partial")
        with suppress(OSError):  # Timeout is one too
            if Path(f"{entry}.json").exists():
                with lock_of(entry).acquire(blocking=False):
                    partial.unlink()
            elif len(entry.name) == 16 and time.time() > partial.stat().st_mtime + ABANDONED_AFTER:
                partial.unlink()


clear_partials_once = functools.cache(clear_partials)


# ---- Caches --------------------------------------------------------------------------------------


def say_damaged(path: Path) -> None:
    """From any rank, since only one may have seen it."""
    print(f"warning: {path} was damaged, and is made again", file=sys.stderr)


def read_notes(path: Path) -> dict | None:
    """None unless they are as `write_notes` left them. The first release's have no seal."""
    try:
        notes = json.loads(path.read_bytes())
        seal = notes.pop("seal", None)
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return notes if seal in (None, digest(notes)) else None


def write_notes(path: Path, notes: dict) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(notes | {"seal": digest(notes)}))


def remembered(path: Path, find_out: Callable[[], dict]) -> dict:
    """Facts that are slow to find out, kept in a small file."""
    notes = read_notes(path)
    if notes:
        return notes
    if os.path.exists(path):
        say_damaged(path)
    notes = json.loads(json.dumps(find_out() | {"format_version": FORMAT_VERSION}))
    with suppress(OSError):  # a cache that cannot be written to can still be read
        write_notes(path, notes)
    return notes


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
    notes_file = Path(f"{path}.json")
    label = {"format_version": FORMAT_VERSION, "key": key}
    lock = lock_of(path)
    clear_partials(path.parent)
    with handling_signals(interrupt), take_turn(lock):
        notes = read_notes(notes_file)
        is_wanted = notes is not None and label.items() <= notes.items()
        is_usable = path.exists() and is_wanted and is_whole(path, notes or {})
        if path.exists() and not is_usable and (notes is None or is_wanted):
            say_damaged(path)
        if notes is None or not is_usable or is_stale(notes):
            write_notes(notes_file, {})
            with atomic(path, label=path.name) as partial, noting_warnings() as warnings:
                notes = build(partial)
            notes |= label | {"warnings": warnings} | marks_of(path)
            write_notes(notes_file, notes)
        else:
            for message in notes.get("warnings", []):
                warn(message)
        yield notes


def take_turn(lock: FileLock) -> Any:
    try:
        return lock.acquire(timeout=60)
    except Timeout:
        say(f"waiting for another process to fill the cache. If none is, delete {lock.lock_file}", sys.stderr)
        return lock.acquire(poll_interval=0.5)


def marks_of(path: Path) -> dict:
    status = path.stat()
    spots = spot_checksum(path, CHECKED_AT_START)
    whole = checksum(path) if status.st_size > CHECKED_AT_START else spots
    return {"bytes": status.st_size, "written": status.st_mtime_ns, "spots": spots, "crc32": whole}


def is_whole(path: Path, notes: dict) -> bool:
    """By its size and a sample of it. If it has been written to or copied since it was made, by all of it."""
    status = path.stat()
    if status.st_size != notes.get("bytes"):
        return False
    if not {"written", "spots", "crc32"} <= notes.keys():  # the first release noted only the size
        return True
    if status.st_mtime_ns == notes["written"]:
        return spot_checksum(path, CHECKED_AT_START) == notes["spots"]
    if checksum(path) != notes["crc32"]:
        return False
    write_notes(Path(f"{path}.json"), notes | {"written": status.st_mtime_ns})
    return True
