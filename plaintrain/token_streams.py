"""Tokens that stay on disk until a window needs them, and several sources made into one stream."""

from __future__ import annotations

import dataclasses
import functools
import io
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from plaintrain.messages import UserError, naming, say

if TYPE_CHECKING:
    from train_gpt2 import Windows

Parts = list[tuple[str, Any]]  # (where they came from, tokens as an array or a Stretch)
OPEN_FILES = 128  # a process may have as few as 256


@dataclasses.dataclass(eq=False)
class Stretch(np.lib.mixins.NDArrayOperatorsMixin):
    """Slices like an array of tokens, and reads them only when it is made into one."""

    read: Callable[[int, int], np.ndarray]  # (start, stop)
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step is None:
            return Stretch(self.read, self.places[index])
        if isinstance(index, int | np.integer):
            return self.read(self.places[index], self.places[index] + 1)[0]
        return np.asarray(self)[index]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.read(self.places.start, self.places.start + len(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(x) if isinstance(x, Stretch) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


# ---- Files ---------------------------------------------------------------------------------------


def unmapped(tokens: np.ndarray) -> Any:
    """A mapped file as a Stretch. A map holds its file open, and there may be thousands of shards."""
    is_whole_map = isinstance(tokens, np.memmap) and isinstance(tokens.base, mmap.mmap)
    if not is_whole_map or tokens.ndim != 1:
        return tokens
    assert isinstance(tokens, np.memmap)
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


# ---- Several sources -----------------------------------------------------------------------------


def held_out_sizes(sizes: list[int], weights: list[float] | None, total: int, window: int | None) -> list[int]:
    """Each source's part of `total`, by size. Given a `window`, by weight instead, from one window to a 20th."""
    if window and total and len(sizes) > 1:
        shares = np.divide(weights or sizes, sum(weights or sizes))
        return [min(size // 20, max(window, round(total * share))) for size, share in zip(sizes, shares, strict=True)]
    ends = [min(total, sum(sizes)) * int(end) // max(1, sum(sizes)) for end in np.cumsum([0, *sizes])]
    return np.diff(ends).tolist()


def split(sources: Sequence[Windows], held_out: list[int], weights: list[float] | None) -> tuple[Parts, Parts]:
    """(training parts, held-out parts). The end of each source is held out."""
    kept = [source.size - size for source, size in zip(sources, held_out, strict=True)]
    train: Parts = []
    val: Parts = []
    for source, size in zip(sources, kept, strict=True):
        train += source.cut(0, size) if size else []
        val += source.cut(size, source.size) if size < source.size else []
    if weights:
        train = by_weight(sources, kept, weights)
    return train, val


def by_weight(sources: Sequence[Windows], sizes: list[int], weights: list[float]) -> Parts:
    """An epoch is as long as it must be to hold every source whole, and the others repeat to fill their share."""
    shares = [weight / sum(weights) for weight in weights]
    epoch = max(size / share for size, share in zip(sizes, shares, strict=True))
    parts: Parts = []
    for source, size, share in zip(sources, sizes, shares, strict=True):
        where, _ = source.parts[0]
        if not size:
            raise UserError(f"{where} has no tokens left to train on; see --val-fraction and --val-num")
        length = round(epoch * share)
        parts.append((where, Stretch(functools.partial(read_around, source, size), range(length))))
        say(f"data:   {share:.1%} from {where}: {size:,} tokens, {length / size:.2f} times an epoch")
    return parts


def read_around(source: Windows, size: int, start: int, stop: int) -> np.ndarray:
    """From the source's first `size` tokens, repeated without end."""
    pieces = [np.empty(0, np.int64)]
    while start < stop:
        at = start % size
        pieces.append(source.read(at, min(size, at + stop - start)))
        start += len(pieces[-1])
    return np.concatenate(pieces, dtype=np.int64, casting="unsafe")
