"""Who this rank is, on what device, and how it passes values and tensors to the others."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as comm
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from plaintrain.messages import UserError, raise_if_a_bug
from plaintrain.tensor_files import whole

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class RankGroup:
    """Some ranks that pass tensors to each other. Without `hosts` nothing moves, as under --plan."""

    ranks: Sequence[int] = (0,)
    me: int = 0  # this rank's place among them
    group: Any = None  # torch's process group for tensors; None means all ranks
    hosts: Any = None  # and one between their CPUs, for Python values

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, value: T) -> list[T]:
        """Every member's Python value, on every member."""
        values = [value] * self.size
        if self.hosts is not None:
            comm.all_gather_object(values, value, group=self.hosts)
        return values

    def send(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Start an all-to-all: sent[i] rows of x go to member i. Call the result to wait for mine."""
        arrivals = x.new_empty(sum(received), *x.shape[1:])
        if self.hosts is None:
            return lambda: arrivals
        x = x.contiguous()
        work: Any = comm.all_to_all_single(arrivals, x, [*received], [*sent], self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arrivals

        return wait

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """An all-to-all with a backward: gradients go back the way that the rows came."""
        if self.size == 1:
            return x
        return _AllToAll.apply(x, self, sent, received)

    def concat(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Every member's rows, in order, on every member. Their `sizes`, if known, save asking."""
        if self.size == 1:
            return x
        copies = torch.cat([x] * self.size)
        return self.exchange(copies, [len(x)] * self.size, sizes or self.gather(len(x)))

    def spread(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """function(x), where each row stands alone, with the members' rows evened out for the work."""
        have = np.cumsum([0, *self.gather(len(x))])
        want = np.arange(self.size + 1) * have[-1] // self.size
        out, back = self._moves(have, want)
        results = function(self.exchange(x, out, back))
        return self.exchange(results, back, out)

    def all_gather(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """`concat` for long vectors, with no backward. The collective needs equal pieces."""
        have = np.cumsum([0, *sizes])
        piece = x.new_empty(math.ceil(have[-1] / self.size))
        sent, received = self._moves(have, want=np.arange(self.size + 1) * len(piece))
        comm.all_to_all_single(piece[: sum(received)], x, received, sent, self.group)
        pieces = x.new_empty(self.size, len(piece))
        comm.all_gather(list(pieces), piece, self.group)
        return pieces.flatten()[: have[-1]]

    def _moves(self, have: np.ndarray, want: np.ndarray) -> tuple[list[int], list[int]]:
        """Member i has rows have[i] to have[i + 1]. How many do I send to each, and receive?"""
        starts = np.maximum(have[:-1, None], want[:-1])
        stops = np.minimum(have[1:, None], want[1:])
        moves = (stops - starts).clip(0)  # (from, to)
        return moves[self.me].tolist(), moves[:, self.me].tolist()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: RankGroup, sent: list, received: list) -> Tensor:
        ctx.send_back = functools.partial(group.send, sent=received, received=sent)
        wait = group.send(x, sent, received)
        return wait()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple:
        wait = ctx.send_back(dx)
        return wait(), None, None, None


@dataclasses.dataclass
class Mesh:
    """The ranks form a grid of (dp_size, team.size). Each data-parallel team has its own batch.

    A team is one rank, or the stages of a pipeline, or the ranks that share out a sequence.
    With 8 ranks and 4 stages, the teams are ranks 0-3 and 4-7, and dp_size is 2.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32  # of matmuls and frozen weights; trained weights stay fp32
    pin_memory: bool = True
    hosts: Any = None  # a gloo group, through which CPUs agree without waiting for their GPUs
    shards: DeviceMesh | None = None  # under FSDP: the ranks as (copies of the model, shards)
    everyone: RankGroup = dataclasses.field(default_factory=RankGroup)
    team: RankGroup = dataclasses.field(default_factory=RankGroup)
    ring: RankGroup = dataclasses.field(default_factory=RankGroup)  # see "Sequence parallel" in dist.py
    ulysses: RankGroup = dataclasses.field(default_factory=RankGroup)  # likewise
    zigzag: bool = True
    homes: dict[str, RankGroup] = dataclasses.field(default_factory=dict)  # see `home`
    overlap: bool = True  # see `dist.Gradients`
    board: Any = None  # a torch Store, through which a rank tells the others without waiting for them

    @property
    def dp_size(self) -> int:
        return self.size // self.team.size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.team.size

    @property
    def alone(self) -> RankGroup:
        return RankGroup([self.rank])

    def home(self, name: str) -> RankGroup:
        """Who holds this parameter: all ranks or, in a pipeline, those of its stage."""
        return self.homes.get(name) or RankGroup(range(self.size), self.rank)

    def holds(self, name: str) -> bool:
        return self.rank in self.home(name).ranks

    def whole(self, name: str, parameter: Tensor) -> Tensor:
        """All of a parameter, from whichever shards or stage hold it. Every rank must ask."""
        if name not in self.homes:
            return whole(parameter)
        value = parameter.detach()
        if not self.holds(name):
            value = torch.empty_like(value, device=self.device)
        comm.broadcast(value, self.homes[name].ranks[0])
        return value

    def autocast(self, cache: bool = False) -> torch.autocast:
        """With `cache`, weights are cast once for the whole block, and the copies kept."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=enabled, cache_enabled=cache)

    def move(self, x: Tensor) -> Tensor:
        """To the device, without making the host wait."""
        on_cuda = self.device.type == "cuda"
        if on_cuda and self.pin_memory and x.is_cpu:
            x = x.pin_memory()
        return x.to(self.device, non_blocking=on_cuda)

    def put(self, batch: Any) -> Any:
        """Move a named tuple's tensors."""
        moved = {name: self.move(x) for name, x in batch._asdict().items() if isinstance(x, Tensor)}
        return batch._replace(**moved)

    def sum(self, value: float) -> float:
        """All-reduce a Python number."""
        total = torch.tensor(float(value), dtype=torch.float64)
        if self.size > 1:
            comm.all_reduce(total, group=self.hosts)
        return total.item()

    def sum_dp(self, value: float) -> float:
        """The sum over data-parallel teams, of what each one's members all know, such as its tokens."""
        return self.sum(value if self.team.me == 0 else 0)

    def sum_losses(self, losses: Sequence[Tensor]) -> float:
        """Add up every rank's numbers in double precision, waiting for the device just once."""
        values = torch.stack(list(losses)).tolist() if losses else []
        return self.sum(sum(values))

    def sum_shards(self, partial: Tensor) -> Tensor:
        """Complete a sum of which this rank has only its FSDP shard's part."""
        if self.shards:
            comm.all_reduce(partial, group=self.shards.get_group("shard"))
        return partial

    def sum_copies(self, shard: Tensor) -> None:
        """Under hybrid sharding: add this up, in place, over the ranks that hold the same shard."""
        assert self.shards is not None
        comm.all_reduce(shard, group=self.shards.get_group("copy"))

    def gather(self, value: T) -> list[T]:
        """Every rank's Python value, on every rank."""
        return RankGroup(range(self.size), self.rank, hosts=self.hosts).gather(value)

    def merge(self, mine: dict) -> dict:
        """All ranks' dicts as one, on every rank."""
        return {key: value for part in self.gather(mine) for key, value in part.items()}

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except (UserError, OSError) as error:
                raise_if_a_bug(error)
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def new_group(self, members: Sequence[int], timeout: timedelta) -> RankGroup:
        """Every rank must call, member or not."""
        me = members.index(self.rank) if self.rank in members else -1
        group = comm.new_group(list(members), timeout)
        hosts = comm.new_group(list(members), timeout, "gloo")
        return RankGroup(members, me, group, hosts)

    def my_group(self, grid: np.ndarray, timeout: timedelta) -> RankGroup:
        """Make a group of each line of this grid of ranks, and return the one that I am in."""
        if grid.shape[1] == 1:
            return self.alone
        groups = [self.new_group(members, timeout) for members in grid.tolist()]
        return next(group for group in groups if group.me >= 0)
