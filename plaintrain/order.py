"""Data order and randomness that do not depend on the ranks, and loading ahead in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from plaintrain.caching import digest
from plaintrain.messages import UserError, progress
from plaintrain.ranks import Mesh

T = TypeVar("T")


def seed_from(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def generator(*parts: Any) -> torch.Generator:
    """A random stream that depends on these values alone: not on the rank, nor on earlier draws."""
    return torch.Generator().manual_seed(seed_from(*parts))


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The samples at these positions of an endless stream, each epoch a permutation of range(size).

    The permutation is a small cipher (a Feistel network) and not a table. So it takes no memory or
    time to set up, any position can be looked up directly, and no library's update can change it.
    """
    epochs, x = np.divmod(np.asarray(positions, dtype=np.uint64), np.uint64(size))
    keys = _scramble(epochs + np.uint64(seed_from(seed)))
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    # The cipher permutes a power of 4. Applying it again brings a stray value back below `size`.
    todo = np.ones(len(x), dtype=bool)
    while todo.any():
        x[todo] = _encipher(x[todo], keys[todo], half_bits)
        todo = x >= size
    return x.astype(np.int64)


def _encipher(x: np.ndarray, keys: np.ndarray, half_bits: np.uint64) -> np.ndarray:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = x >> half_bits
    right = x & mask
    for turn in np.arange(6, dtype=np.uint64):
        mixed = _scramble(_scramble(keys + turn) + right) & mask
        left, right = right, left ^ mixed
    return (left << half_bits) | right


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing step."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def split_off(samples: Sequence[T], fraction: float | None, cap: int, training: bool) -> tuple[list[T], list[T]]:
    """(train, held out). By default 5% are held out, up to `cap`, and --seed has no say in which."""
    size = min(len(samples) // 20, cap)
    if fraction is not None:
        size = round(len(samples) * fraction)
    held = set(shuffled(np.arange(size), len(samples), seed=0).tolist())
    train = [sample for number, sample in enumerate(samples) if number not in held]
    val = [samples[number] for number in sorted(held)]
    if training and not train:
        raise UserError("no samples are left to train on; see --val-fraction")
    if not training and not val:
        raise UserError("no samples are left to validate on; see --val-fraction")
    return train, val


def held_out_share(fraction: float | None) -> float:
    """--val-fraction, or its default before any cap."""
    return 0.05 if fraction is None else fraction


def held_out_groups(groups: np.ndarray, fraction: float | None, cap: int, training: bool) -> np.ndarray:
    """Whether each row is held out, given a 64-bit hash that rows share if they must stay together.

    The least hashes go, so that as the data grows, nothing that has been trained on is held out later.
    With no `fraction`, that is 5% up to `cap` rows, and none of under 20.
    """
    hashes, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_held = hashes / 2.0**64 < held_out_share(fraction)
    fits = np.ones(len(hashes), bool)
    if fraction is None:
        fits = sizes <= max(cap, sizes.min(initial=len(groups)))
        is_held &= fits & (np.cumsum(sizes * fits) <= cap) & (len(groups) >= 20)
    wanted = len(groups) // 20 if fraction is None else round(len(groups) * fraction)
    if wanted and not is_held.any():  # a small set still gets both parts
        is_held[fits.argmax()] = True
    if len(hashes) > 1 or training:
        is_held[-1:] &= not is_held.all()
    if fraction and wanted and not is_held.any():
        raise UserError("--val-fraction: all rows share a picture, a video or their --group-by; give --val-data")
    if not training and not is_held.any():
        raise UserError("no samples are left to validate on; see --val-fraction")
    return is_held[places]


class Groups:
    """Keys that come together in one row, such as its pictures, make one group of all their rows."""

    def __init__(self) -> None:
        self.joined: dict[int, int] = {}  # a key, and a lesser one of its group

    def least(self, key: int) -> int:
        path = []
        while key in self.joined:
            path.append(key)
            key = self.joined[key]
        self.joined.update(dict.fromkeys(path, key))
        return key

    def add(self, keys: Iterable) -> int:
        """Returns a number that `hashes` will take to the row's group."""
        first, *others = sorted({self.least(seed_from(key)) for key in keys})
        self.joined.update(dict.fromkeys(others, first))
        return first

    def hashes(self, numbers: np.ndarray) -> np.ndarray:
        return _scramble(np.array([self.least(number) for number in numbers.tolist()], np.uint64))


def prefetch(work: Callable[[Any], T], jobs: Iterable, workers: int) -> Iterator[T]:
    """map(work, jobs), running ahead in threads: decoders and copies let go of Python's lock."""
    if not workers:
        yield from map(work, jobs)
        return
    with loader_threads(workers) as pool:
        ahead: deque = deque()
        for job in jobs:
            ahead.append(pool.submit(work, job))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


@contextmanager
def loader_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Each keeps torch to one thread: with more threads than cores, OpenMP's fall asleep after every operator."""

    def keep_to_one() -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(1)

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(count, initializer=keep_to_one) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)  # which is also what new threads start with


def my_share(jobs: Sequence[T], what: str, mesh: Mesh) -> Iterator[T]:
    """This rank's part of some long work. Ranks meet after every round, so that none times out."""
    for start in progress(range(0, len(jobs), mesh.size), what):
        if start + mesh.rank < len(jobs):
            yield jobs[start + mesh.rank]
        mesh.sum(0)
