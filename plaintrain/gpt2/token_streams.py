"""Tokens that stay on disk until a window needs them."""

from __future__ import annotations

import dataclasses
import functools
import io
import mmap
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from plaintrain.messages import UserError, naming

Parts = list[tuple[str, Any]]  # (where they came from, tokens as an array or a Stretch)
OPEN_FILES = 128  # a process may have as few as 256


@dataclasses.dataclass(eq=False)
class Stretch:
    """Slices like an array of tokens, and reads them only when it is made into one."""

    read: Callable[[int, int], np.ndarray]  # (start, stop)
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> Stretch:
        return Stretch(self.read, self.places[part])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.read(self.places.start, self.places.start + len(self))


class Stream:
    """Parts, end to end."""

    def __init__(self, parts: Parts, vocab_size: int) -> None:
        self.parts = parts
        self.vocab_size = vocab_size
        self.offsets = np.cumsum([0] + [len(tokens) for _, tokens in parts])
        self.size = int(self.offsets[-1])

    def cut(self, start: int, stop: int) -> Parts:
        first, last = np.searchsorted(self.offsets, [start + 1, min(stop, self.size)]).tolist()
        parts = []
        for index in range(first - 1, last):
            where, tokens = self.parts[index]
            offset = self.offsets[index]
            parts.append((where, tokens[max(0, start - offset) : stop - offset]))
        return parts

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [(where, np.asarray(tokens)) for where, tokens in self.cut(start, stop)]
        for where, tokens in parts:
            check_range(tokens, self.vocab_size, where)
        return np.concatenate([tokens for _, tokens in parts])

    def where(self, start: int) -> str:
        part = int(np.searchsorted(self.offsets, start, side="right")) - 1
        return f"{self.parts[part][0]}, from token {start - self.offsets[part]:,}"

    def fingerprint(self) -> str:
        """From 64 stretches, which show other data or a wrong tokenizer without reading it all."""
        starts = range(0, self.size, max(2**16, self.size // 64))
        tokens = np.concatenate([self.read(start, start + 2**16) for start in starts])
        return f"{self.size} tokens (checksum {zlib.crc32(tokens.astype('<u4').tobytes()):08x})"


def check_range(tokens: np.ndarray, vocab_size: int, where: str) -> None:
    low = int(tokens.min(initial=0))
    high = int(tokens.max(initial=0))
    if low < 0 or high >= vocab_size:
        problem = f"{where} holds token id {low or high}, but the model's vocabulary size is {vocab_size}"
        raise UserError(f"{problem}; use the --tokenizer and --model that belong to this data")


# ---- Files ---------------------------------------------------------------------------------------


def mapped(path: Path, dtype: str, size: int) -> np.ndarray:
    return np.memmap(path, dtype, "r") if size else np.empty(0, dtype)  # an empty file cannot be mapped


def unmapped(tokens: np.ndarray) -> Any:
    """A mapped file as a Stretch. A map holds its file open, and there may be thousands of shards."""
    if not (isinstance(tokens, np.memmap) and isinstance(tokens.base, mmap.mmap) and tokens.ndim == 1):
        return tokens
    path = str(tokens.filename)
    read = functools.partial(read_stretch, path, version_of(os.stat(path)), tokens.offset, tokens.dtype)
    return Stretch(read, range(len(tokens)))


def version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class SharedFile(io.FileIO):
    """Nobody knows who reads it last, so it is meant to close when it is dropped."""

    def __del__(self) -> None:
        self.close()


@functools.lru_cache(maxsize=OPEN_FILES)
def handle(path: str, version: tuple[int, int]) -> tuple[BinaryIO, threading.Lock]:
    """It closes when it has dropped out of this cache, and the last thread is done with it."""
    file = SharedFile(path)
    if version_of(os.fstat(file.fileno())) != version:
        file.close()
        raise UserError(f"{path} has changed since the run began; put it back, and --resume")
    return file, threading.Lock()


def read_stretch(
    path: str, version: tuple[int, int], offset: int, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    file, lock = handle(path, version)
    with lock, naming(path):
        file.seek(offset + start * dtype.itemsize)
        tokens = np.fromfile(file, dtype, stop - start)
    if len(tokens) < stop - start:
        raise UserError(f"{path} has been cut short since the run began; put it back, and --resume")
    return tokens
