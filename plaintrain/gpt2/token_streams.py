"""Sources of tokens, which stay on disk until a window needs them, as a stream to train on and one held out."""

from __future__ import annotations

import dataclasses
import functools
import io
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from plaintrain import order
from plaintrain.cli import Args
from plaintrain.gpt2 import corpus
from plaintrain.messages import UserError, naming, say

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


# ---- Holding out, and mixing sources -------------------------------------------------------------


def split(
    files: Sequence[Path], val_files: Sequence[Path], read_source: Callable, cut: Callable, args: Args
) -> tuple[Parts, Parts]:
    """Without `val_files`, the end of each source is held out. `cut(parts)` makes the trainer's `Windows`."""

    def read(files: Sequence[Path], flag: str) -> tuple[Any, list[Stream]]:
        """All of them as windows, and each source alone."""
        sources = enumerate(corpus.sources_of(files))
        each = [read_source(source, flag, is_first=n == 0) for n, source in sources]
        whole = cut([part for parts in each for part in parts])
        if files and not len(whole):
            raise UserError(f"{flag} {files[0]} gives {whole.size} tokens; there must be at least 2")
        if files:
            whole.stream.fingerprint()  # for its check of the ids
        return whole, [Stream(parts, whole.vocab_size) for parts in each]

    whole, sources = read(files, "--data")
    given, _ = read(val_files, "--val-data")
    if args.dataset == "generated":
        tokens = torch.randint(1, whole.vocab_size, [2**20], generator=order.generator(args.seed))
        whole = cut([("--data", tokens.numpy())])
        sources = [whole.stream]
    weights = corpus.weights_of(files)
    total = 0 if val_files else held_out_size(whole, args)
    least = args.seq_len + 1 if args.val_num is None and args.val_fraction is None else None
    sizes = [source.size for source in sources]
    held_out = share_out(total, sizes, weights, least)
    kept = [size - held for size, held in zip(sizes, held_out, strict=True)]
    train: Parts = []
    val: Parts = list(given.parts)
    for source, size in zip(sources, kept, strict=True):
        train += source.cut(0, size) if size else []
        val += source.cut(size, source.size) if size < source.size else []
    if weights:
        train = by_weight(sources, kept, weights)
    if not len(cut(train if args.training else val)):
        purpose = "train" if args.training else "validate"
        raise UserError(f"too few tokens to {purpose} on; see --val-fraction and --val-num")
    train_size, val_size = (sum(len(tokens) for _, tokens in parts) for parts in (train, val))
    say(f"data:   {train_size:,} tokens to train on, {val_size:,} held out, in windows of {args.seq_len}")
    return train, val


def held_out_size(data: Any, args: Args) -> int:
    """In tokens. By default 5%, up to a million, and none of under 20 windows."""
    if args.val_num is not None:
        return args.val_num * args.seq_len + (args.val_num > 0)
    if args.val_fraction is not None:
        return data.size - int(data.size * (1 - args.val_fraction))
    if args.dataset == "generated":  # there is nothing to learn, so one window will do
        return args.seq_len + 1
    if len(data) < 20:
        return 0
    return min(data.size // 20, 2**20)


def share_out(total: int, sizes: list[int], weights: list[float] | None, window: int | None) -> list[int]:
    """Each source's part of `total`, by size. Given a `window`, by weight instead, from one window to a 20th."""
    if window and total and len(sizes) > 1:
        shares = np.divide(weights or sizes, sum(weights or sizes))
        return [min(size // 20, max(window, round(total * share))) for size, share in zip(sizes, shares, strict=True)]
    ends = [min(total, sum(sizes)) * int(end) // max(1, sum(sizes)) for end in np.cumsum([0, *sizes])]
    return np.diff(ends).tolist()


def by_weight(sources: Sequence[Stream], sizes: list[int], weights: list[float]) -> Parts:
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


def read_around(source: Stream, size: int, start: int, stop: int) -> np.ndarray:
    """From the source's first `size` tokens, repeated without end."""
    pieces = [np.empty(0, np.int64)]
    while start < stop:
        at = start % size
        pieces.append(source.read(at, min(size, at + stop - start)))
        start += len(pieces[-1])
    return np.concatenate(pieces, dtype=np.int64, casting="unsafe")
