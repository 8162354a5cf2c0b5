"""Pipeline parallelism: the model is cut into stages, and stage j is on member j mod size of a team.

The model's part is to take `stage` and `x`. It embeds if the stage is the first, starts from x if
not, and returns x unless it is the last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as comm
from torch import Tensor, nn

from plaintrain.cli import Args
from plaintrain.messages import UserError, warn
from plaintrain.ranks import Mesh, RankGroup


class Stage(NamedTuple):
    blocks: range
    first: bool = True
    last: bool = True


def plan_stages(args: Args, blocks: int) -> list[Stage]:
    """By default as even as can be, with the fewest blocks last, where the head is."""
    count = args.pipeline_stages * args.virtual_stages
    sizes = args.stage_layers or [len(part) for part in np.array_split(range(blocks), count)]
    if len(sizes) == 1:
        sizes = sizes * count
    if sum(sizes) != blocks:
        problem = f"--stage-layers (--layers-per-ipu) adds up to {sum(sizes)} blocks"
        raise UserError(f"{problem}; the model has {blocks}")
    starts = [0, *itertools.accumulate(sizes)]
    return [Stage(range(starts[j], starts[j + 1]), j == 0, j == count - 1) for j in range(count)]


def place_stages(model: Any, args: Args, mesh: Mesh) -> None:
    """Note who holds each parameter. A tied weight is at both `ends`, so two stages hold it."""
    stages = plan_stages(args, len(model.blocks))
    if len(stages) == 1:
        return
    holders: dict[Tensor, set[int]] = {}
    for number, stage in enumerate(stages):
        layers = [model.blocks[index] for index in stage.blocks]
        if stage.first:
            layers += model.ends[0]
        if stage.last:
            layers += model.ends[1]
        for x in [*nn.ModuleList(layers).parameters(), *nn.ModuleList(layers).buffers()]:
            holders.setdefault(x, set()).add(number % mesh.team.size)

    @functools.cache
    def group_of(*members: int) -> RankGroup:
        ranks = [rank for rank in range(mesh.size) if rank % mesh.team.size in members]
        return mesh.new_group(ranks, timedelta(seconds=args.timeout))

    everywhere = set(range(mesh.team.size))  # for what a fork adds outside the blocks
    mesh.homes = {name: group_of(*sorted(holders.get(x, everywhere))) for name, x in model.named_parameters()}
    mesh.homes |= {name: group_of(*sorted(holders[x])) for name, x in model.named_buffers() if x in holders}


def infer(model: Any, batch: Any, args: Args, mesh: Mesh, **options: Any) -> Tensor | None:
    """model(batch, **options), forward only. Through a pipeline, just the last stage's rank gets the result."""
    forward = functools.partial(model, mesh.put(batch), **options)
    team = mesh.team
    if team.size == 1:
        return forward()
    x: Any = None
    for stage in plan_stages(args, len(model.blocks))[team.me :: team.size]:
        if not stage.first:
            x = torch.empty(*batch.tokens.shape, model.config.n_embd, device=mesh.device)
            comm.recv(x, team.ranks[team.me - 1], team.group)
        x = forward(stage=stage, x=x)
        if not stage.last:
            comm.send(x.contiguous(), team.ranks[(team.me + 1) % team.size], team.group)
    return x if team.me == team.size - 1 else None


def next_logits(model: Any, batch: Any, caches: list | None, args: Args, mesh: Mesh) -> Tensor:
    """Read tokens that follow those in the caches, or else all of them. Every rank gets the next logits (1, V)."""
    if caches:
        length = caches[0].length + batch.tokens.shape[1]
        logits = infer(model, batch, args, mesh, caches=caches)
        for cache in caches:  # those of other stages' blocks only keep count
            cache.length = length
    else:
        logits = infer(model, batch, args, mesh, score=lambda x, *_: model.logits(x[-1:]))
    return from_last_stage(logits, (1, model.config.vocab_size), mesh)


def from_last_stage(x: Tensor | None, shape: tuple[int, int], mesh: Mesh) -> Tensor:
    mine = torch.empty(0, shape[1], device=mesh.device) if x is None else x.float()
    return mesh.team.concat(mine, sizes=[0] * (mesh.team.size - 1) + [shape[0]])


def make(model: Any, args: Args, mesh: Mesh) -> Pipeline | None:
    if args.pipeline_stages == 1:
        return None
    return Pipeline(model, (args.batch_size, args.seq_len, model.config.n_embd), args, mesh)


class Pipeline:
    """Runs a step's micro-batches through the stages, forward and backward, on a torch schedule."""

    def __init__(self, model: Any, shape: Sequence[int], args: Args, mesh: Mesh) -> None:
        """`shape` is that of x between any two stages, for every micro-batch."""
        self.model = model
        self.mesh = mesh
        stages = plan_stages(args, len(model.blocks))
        numbers = range(mesh.team.me, len(stages), mesh.team.size)
        mine = [self._torch_stage(stages, number, shape) for number in numbers]
        self.schedule = choose_schedule(mine, args.grad_accum, mesh.team.size)

    def _torch_stage(self, stages: list[Stage], number: int, shape: Sequence[int]) -> Any:
        from torch.distributed.pipelining import PipelineStage

        stage = stages[number]
        module = nn.Module()
        module.forward = functools.partial(self._forward, stage)
        x = torch.empty(shape, device="meta", requires_grad=True)
        loss = torch.empty(1, device="meta", requires_grad=True)
        goes_in = loss.detach() if stage.first else x
        comes_out = loss if stage.last else x
        group = self.mesh.team.group
        return PipelineStage(module, number, len(stages), self.mesh.device, goes_in, comes_out, group=group)

    def _forward(self, stage: Stage, x: Tensor, number: Tensor) -> Tensor:
        batch = self.batches[int(number)]  # every member has the batches, so only numbers travel
        with self.mesh.autocast():
            y = self.model(self.mesh.put(batch), stage=stage, x=x)
        if stage.last:
            self.loss += y.detach()
            y = y[None]
        if not y.requires_grad:  # a stage may have nothing to train
            y = y.detach().requires_grad_()
        return y

    def run(self, batches: Sequence[Any], total: float, loss_scale: Tensor) -> Tensor:
        """Add the gradient of the summed loss over `total`. The last stage returns that loss, others 0."""
        self.batches = batches
        self.loss = torch.zeros((), device=self.mesh.device)
        # The schedule cuts each of its inputs into micro-batches. It insists on one for the first
        # stage, which ours does not need, and its `target` is how the scale reaches `loss_fn`.
        count = len(batches)
        dummy_input = [torch.zeros(count, device=self.mesh.device)] if self.mesh.team.me == 0 else []
        scales = (loss_scale / total).repeat(count)
        self.schedule.step(*dummy_input, number=torch.arange(count), target=scales)
        return self.loss / total


def choose_schedule(stages: list, micro_batches: int, ranks: int) -> Any:
    """One forward, one backward (1F1B) keeps few micro-batches in flight, where there are enough."""
    from torch.distributed import pipelining

    options: dict[str, Any] = {"loss_fn": lambda loss, scale: (loss * scale).sum(), "scale_grads": False}
    if len(stages) == 1 and micro_batches >= ranks:
        return pipelining.Schedule1F1B(stages[0], micro_batches, **options)
    if micro_batches % ranks == 0:
        return pipelining.ScheduleInterleaved1F1B(stages, micro_batches, **options)
    warn(f"the pipeline will often stand idle; make --grad-accum a multiple of {ranks}, such as {4 * ranks}")
    return pipelining.ScheduleLoopedBFS(stages, micro_batches, **options)
