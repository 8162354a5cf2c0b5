"""Files that appear whole or not at all, names for contents, and the cache that runs share.

An entry of the cache is a file, and beside it sealed notes that hold its checksum. `store` makes one, and `find`
checks one. Its name or its key says all that it was made from: the inputs, the flags, and `code_of` its readers.
"""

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

from plaintrain.messages import naming, noting_warnings, say, show, warn
from plaintrain.messages.interrupts import handling_signals, interrupt

FORMAT_VERSION = 2  # of checkpoints and caches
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


def lock_file(path: Path) -> Path:
    return path.parent / ".locks" / path.name


def clear_partials(folder: Path) -> None:
    """Delete what killed runs left half written. A large entry's run is dead if nobody holds its lock."""
    for partial in folder.glob(".*.partial"):
        label = partial.name[1:].removesuffix(".partial")
        with suppress(OSError):  # Timeout is one too
            if lock_file(folder / label).exists():
                with FileLock(lock_file(folder / label)).acquire(blocking=False):
                    partial.unlink()
            elif len(label) == 16 and time.time() > partial.stat().st_mtime + ABANDONED_AFTER:
                partial.unlink()


clear_partials_once = functools.cache(clear_partials)


# ---- The cache -----------------------------------------------------------------------------------


def entry(cache_dir: Path, kind: str, *made_from: Any, suffix: str = "") -> Path:
    return cache_dir / f"v{FORMAT_VERSION}" / kind / (digest(*made_from) + suffix)


def notes_file(path: Path) -> Path:
    return Path(f"{path}.json")


def write_notes(path: Path, notes: dict) -> None:
    with atomic(notes_file(path), sync=False) as partial:
        partial.write_text(json.dumps(notes | {"seal": digest(notes)}))


def store(path: Path, build: Callable[[Path], dict | None], label: str | None = None) -> dict:
    """Make an entry. `build(file)` writes it, and may return notes of its own."""
    with atomic(path, label, sync=False) as partial:
        notes = build(partial) or {}
        status = partial.stat()
        notes |= {"bytes": status.st_size, "written": status.st_mtime_ns, "crc32": checksum(partial)}
        if status.st_size > CHECKED_AT_START:  # what a crash has cut from a smaller one shows in `find`
            flush(partial)
            notes["spots"] = spot_checksum(partial, CHECKED_AT_START)
    write_notes(path, notes)
    return notes


def find(path: Path, in_full: bool = False) -> dict | None:
    """An entry's notes. None if it is not there, or was damaged and is now gone."""
    try:
        notes = json.loads(notes_file(path).read_bytes())
        if notes.pop("seal") == digest(notes) and ("crc32" not in notes or is_whole(path, notes, in_full)):
            return notes
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    with suppress(OSError):  # whoever deletes it says so, of all the threads and ranks that have seen it
        notes_file(path).unlink()
        show(f"warning: {path} was damaged, and is made again", sys.stderr)
    return None


def is_whole(path: Path, notes: dict, in_full: bool) -> bool:
    """A large entry is only sampled, unless it has been written to or copied since it was made."""
    if in_full or "spots" not in notes:
        return checksum(path) == notes["crc32"]
    written = path.stat().st_mtime_ns
    if written == notes["written"]:
        return spot_checksum(path, CHECKED_AT_START) == notes["spots"]
    if checksum(path) != notes["crc32"]:
        return False
    write_notes(path, notes | {"written": written})
    return True


def is_there(path: Path) -> bool:
    """Unchecked."""
    return path.exists() and notes_file(path).exists()


def key_there(path: Path) -> str | None:
    """That of the entry which `cached` has left, unchecked."""
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(notes_file(path).read_bytes()).get("key") if path.exists() else None
    return None


def remembered(path: Path, find_out: Callable[[], dict]) -> dict:
    """An entry that is only its notes: facts that are slow to find out."""
    notes = find(path)
    if notes is None:
        notes = json.loads(json.dumps(find_out()))
        with suppress(OSError):  # a cache that cannot be written to can still be read
            write_notes(path, notes)
    return notes


@contextmanager
def cached(
    path: Path,
    key: str,
    build: Callable[[Path], dict],
    is_stale: Callable[[dict], bool] = lambda notes: False,
    wait: bool = True,
) -> Iterator[dict]:
    """Yield the notes that `build(file)` returned when it made `path`. A new `key` builds again.

    Ranks and runs that share the folder take turns, so one builds and the rest reuse.
    What `build` warned of is repeated to them. Open the file within the block. Without `wait`, a turn that
    is taken raises filelock's Timeout.
    """

    def build_noting(partial: Path) -> dict:
        with noting_warnings() as warnings:
            return build(partial) | {"format_version": FORMAT_VERSION, "key": key, "warnings": warnings}

    clear_partials(path.parent)
    with handling_signals(interrupt), take_turn(lock_file(path)) if wait else FileLock(lock_file(path), timeout=0):
        notes = find(path)
        if notes and notes.get("key") == key and not is_stale(notes):
            for message in notes["warnings"]:
                warn(message)
        else:
            notes = store(path, build_noting, label=path.name)
        yield notes


def take_turn(file: Path) -> Any:
    """Where a disk has no flock, the library falls back to a file that marks the lock by being there."""
    lock = FileLock(file)
    try:
        return lock.acquire(timeout=60)
    except Timeout:
        say(f"waiting for another process to fill the cache. If none is, delete {file}", sys.stderr)
        return lock.acquire(poll_interval=0.5)
