"""A long list as one cache entry, in SQLite. Memory holds a few facts about each item, and fetches the rest."""

import copy
import json
import os
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain.caching import notes_file

TABLES = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE items (place INTEGER PRIMARY KEY, json BLOB);
    CREATE TABLE facts (part BLOB);
    CREATE TABLE watched (file BLOB, mark TEXT);
"""


class Listing(Sequence):
    """`facts` has a row for each item, and in it the `place` that `read` fetches the item from."""

    def __init__(self, facts: np.ndarray, read: Callable[[int], Any]) -> None:
        self.facts = facts
        self.read = read

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, index: Any) -> Any:
        """One item by its number or, by a slice or a list of numbers, a shorter list."""
        chosen = self.facts[index]
        if not chosen.ndim:
            return self.read(int(chosen["place"]))
        part = copy.copy(self)
        part.facts = chosen
        return part


def mark_of(file: str | bytes | Path) -> str:
    """Changes whenever the file does, or appears."""
    try:
        status = os.stat(file)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def write_records(path: Path, items: Iterable[tuple[Any, tuple]], kind: np.dtype, watched: dict, groups: Any) -> None:
    """Each item comes with its facts. By their end, `watched` has each file's mark, or None if it need only exist.

    One fact is the item's `group`, which only `groups.hashes` can tell, once it has seen them all.
    """
    facts = bytearray()
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)) as tables, tables:
            tables.executescript(TABLES)
            for place, (item, own_facts) in enumerate(items):
                packed = zlib.compress(json.dumps(item, default=str).encode(), level=1)  # which has a checksum
                tables.execute("INSERT INTO items VALUES (?, ?)", (place, packed))
                facts += np.array((place, *own_facts), kind).tobytes()
            table = np.frombuffer(facts, kind)
            table["group"] = groups.hashes(table["group"])
            parts = ([facts[start : start + 2**20]] for start in range(0, len(facts), 2**20))
            tables.executemany("INSERT INTO facts VALUES (?)", parts)
            tables.executemany("INSERT INTO watched VALUES (?, ?)", ((os.fsencode(f), watched[f]) for f in watched))
    except sqlite3.OperationalError as error:  # such as a full disk
        raise OSError(str(error)) from error


class Records:
    def __init__(self, path: Path, kind: np.dtype) -> None:
        self.path = path
        self.tables = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        self.lock = threading.Lock()  # loader threads share the connection
        weakref.finalize(self, self.tables.close)
        self.facts = np.frombuffer(b"".join(part for (part,) in self.tables.execute("SELECT part FROM facts")), kind)

    def item(self, place: int) -> Any:
        try:
            with self.lock:
                (packed,) = self.tables.execute("SELECT json FROM items WHERE place = ?", [place]).fetchone()
            return json.loads(zlib.decompress(packed))
        except (sqlite3.DatabaseError, zlib.error, TypeError) as error:
            notes_file(self.path).unlink(missing_ok=True)
            raise OSError(f"{self.path} is damaged; --resume will make it again") from error

    def is_fresh(self) -> bool:
        """Whether each watched file is as it was."""
        watched = self.tables.execute("SELECT file, mark FROM watched")
        return all(os.path.exists(file) if mark is None else mark_of(file) == mark for file, mark in watched)
