from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from plaintrain.caching import digest
from plaintrain.messages import UserError

if TYPE_CHECKING:
    from dist import T
    from plaintrain.cli import Args


def generator(*parts: Any) -> torch.Generator:
    """A random stream that depends on these values alone: not on the rank, nor on what was drawn before."""
    return torch.Generator().manual_seed(int(digest(*parts)[:15], 16))


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The samples at these positions of an endless stream, in which each epoch is a new permutation of range(size).

    The permutation is a small cipher (a Feistel network) and not a table, so it takes no memory or time to set up,
    any position can be looked up directly, and no library's update can change it.
    """
    epoch, x = np.divmod(np.asarray(positions, dtype=np.uint64), np.uint64(size))
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask, keys = (np.uint64(1) << half) - np.uint64(1), _scramble(epoch + np.uint64(int(digest(seed)[:15], 16)))
    todo = np.ones(len(x), dtype=bool)
    while todo.any():  # the cipher permutes a power of 4; applying it again brings a stray value back below `size`
        left, right = x[todo] >> half, x[todo] & mask
        for turn in np.arange(6, dtype=np.uint64):
            left, right = right, left ^ (_scramble(_scramble(keys[todo] + turn) + right) & mask)
        x[todo] = (left << half) | right
        todo = x >= size
    return x.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing step."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def hold_out(samples: Sequence[T], args: Args, cap: int) -> tuple[list[T], list[T]]:
    """Split off a small part for validation. It does not depend on --seed, so runs stay comparable."""
    size = min(len(samples) // 20, cap) if args.val_fraction is None else round(len(samples) * args.val_fraction)
    held = set(shuffled(np.arange(size), len(samples), seed=0).tolist())
    train, val = [x for i, x in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]
    if not (train if args.training else val):
        raise UserError(f"no samples are left to {'train' if args.training else 'validate'} on; see --val-fraction")
    return train, val
