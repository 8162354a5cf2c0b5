"""How a logged number's parts, from micro-batches and from ranks, make one. A bare number is part of a sum."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plaintrain.ranks import Mesh


@dataclasses.dataclass
class Mean:
    """Logged as the mean of its parts, each of which stands for `count` things."""

    value: Any
    count: Any = 1

    def __add__(self, other: "Mean") -> "Mean":
        count = self.count + other.count
        parts = [nothing_if_empty(x.value, x.count) * x.count for x in (self, other)]
        return Mean(sum(parts) / (count + (count == 0)), count)


@dataclasses.dataclass
class Max:
    """Logged as the largest of its parts."""

    value: Any

    def __add__(self, other: "Max") -> "Max":
        return Max(torch.maximum(torch.as_tensor(self.value), torch.as_tensor(other.value)))


def nothing_if_empty(mean: Any, count: Any) -> Any:
    """torch's mean of no numbers is NaN."""
    return torch.where(torch.as_tensor(count) > 0, torch.as_tensor(mean), 0)


def add_up(totals: dict, parts: dict, weight: float) -> dict:
    """`totals` with one more micro-batch. Sums are divided by `weight`; a Mean or a Max is not."""
    totals = dict(totals)
    for name, x in parts.items():
        x = each(x, detached) if isinstance(x, Mean | Max) else detached(x) / weight
        totals[name] = totals[name] + x if name in totals else x
    return totals


def over_ranks(parts: Sequence[dict], mesh: Mesh, weight: float = 1) -> dict[str, float]:
    """All of these, and all of the other ranks', as one. Sums are in double precision. Every rank must call."""
    mine = [{name: each(x, float) for name, x in part.items()} for part in parts]
    totals: dict = {}
    for part in itertools.chain(*mesh.gather(mine)):
        totals = add_up(totals, part, 1)
    return {name: float(x.value) if isinstance(x, Mean | Max) else x / weight for name, x in totals.items()}


def each(x: Any, function: Callable) -> Any:
    return type(x)(*map(function, vars(x).values())) if isinstance(x, Mean | Max) else function(x)


def detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x
