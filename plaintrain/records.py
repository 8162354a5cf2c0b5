"""A cache entry of JSON records, each compressed after its length, and then a table of a few facts about each."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from plaintrain.token_streams import unmapped


def write_record(file: BinaryIO, value: Any) -> int:
    """Returns its place."""
    place = file.tell()
    record = zlib.compress(json.dumps(value, default=str).encode(), level=1)
    file.write(len(record).to_bytes(8, "little") + record)
    return place


class Records:
    def __init__(self, path: Path, count: int, facts: np.dtype) -> None:
        self.path = path
        self.data = unmapped(np.memmap(path, np.uint8, "r"))  # a map would end the process if the file were cut
        self.facts = np.asarray(self.data[len(self.data) - count * facts.itemsize :]).view(facts)

    def value_at(self, place: int) -> Any:
        start = place + 8
        size = int.from_bytes(self.data[place:start].tobytes(), "little")
        try:
            return json.loads(zlib.decompress(self.data[start : start + size].tobytes()))
        except zlib.error as error:
            Path(f"{self.path}.json").unlink(missing_ok=True)
            raise OSError(f"{self.path} is damaged; --resume will make it again") from error
