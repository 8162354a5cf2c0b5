from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as comm
from torch import Tensor, nn

from plaintrain.messages import UserError, warn

if TYPE_CHECKING:
    from dist import Mesh
    from plaintrain.cli import Args


class Stage(NamedTuple):
    blocks: range
    first: bool = True
    last: bool = True


def plan_stages(args: Args, blocks: int) -> list[Stage]:
    """By default as even as can be, with the fewest blocks last, where the head is."""
    n = args.pipeline_stages * args.virtual_stages
    sizes = args.stage_layers or [len(part) for part in np.array_split(range(blocks), n)]
    sizes = sizes * n if len(sizes) == 1 else sizes
    if sum(sizes) != blocks:
        raise UserError(f"--stage-layers (--layers-per-ipu) adds up to {sum(sizes)} blocks; the model has {blocks}")
    starts = [0, *itertools.accumulate(sizes)]
    return [Stage(range(starts[j], starts[j + 1]), j == 0, j == n - 1) for j in range(n)]


def relay(run: Callable[..., Tensor], stages: Sequence[Stage], shape: Sequence[int], mesh: Mesh) -> Tensor | None:
    """Forward only: `run(stage=, x=)` for each stage in turn, where x has this shape. The last rank gets the result."""
    team = mesh.team
    if team.size == 1:
        return run()
    x: Any = None
    for stage in stages[team.me :: team.size]:
        if not stage.first:
            comm.recv(x := torch.empty(shape, device=mesh.device), team.ranks[team.me - 1], team.group)
        x = run(stage=stage, x=x)
        if not stage.last:
            comm.send(x.contiguous(), team.ranks[(team.me + 1) % team.size], team.group)
    return x if team.me == team.size - 1 else None


class Pipeline:
    """Runs a step's micro-batches through the stages, forward and backward, on one of torch's schedules."""

    def __init__(self, model: Any, shape: Sequence[int], args: Args, mesh: Mesh) -> None:
        """`shape` is that of x between any two stages, for every micro-batch."""
        from torch.distributed import pipelining

        self.model, self.mesh, ranks, mine = model, mesh, mesh.team.size, list[Any]()
        stages = plan_stages(args, len(model.blocks))
        x, loss = (torch.empty(size, device="meta", requires_grad=True) for size in (shape, [1]))
        for j in range(mesh.team.me, len(stages), ranks):
            module, stage = nn.Module(), stages[j]
            module.forward = functools.partial(self._forward, stage)
            examples = loss.detach() if stage.first else x, loss if stage.last else x  # what goes in and comes out
            mine.append(pipelining.PipelineStage(module, j, len(stages), mesh.device, *examples, group=mesh.team.group))
        options: dict[str, Any] = {"loss_fn": lambda loss, scale: (loss * scale).sum(), "scale_grads": False}
        if len(mine) == 1 and args.grad_accum >= ranks:  # one forward, one backward: few micro-batches are in flight
            self.schedule: Any = pipelining.Schedule1F1B(mine[0], args.grad_accum, **options)
        elif args.grad_accum % ranks == 0:
            self.schedule = pipelining.ScheduleInterleaved1F1B(mine, args.grad_accum, **options)
        else:
            warn(f"the pipeline will often stand idle; make --grad-accum a multiple of {ranks}, such as {4 * ranks}")
            self.schedule = pipelining.ScheduleLoopedBFS(mine, args.grad_accum, **options)

    def _forward(self, stage: Stage, x: Tensor, number: Tensor) -> Tensor:
        with self.mesh.autocast():  # every member has the batches, so only their numbers go through the schedule
            y = self.model(self.mesh.put(self.batches[int(number)]), stage=stage, x=x)
        if stage.last:
            self.loss += y.detach()
        y = y[None] if stage.last else y
        return y if y.requires_grad else y.detach().requires_grad_()  # a stage may have nothing to train

    def run(self, batches: Sequence[Any], total: float, loss_scale: Tensor) -> Tensor:
        """Add the gradient of the batches' summed loss over `total`. Returns that loss on the last stage, else 0."""
        self.batches, self.loss, n = batches, torch.zeros((), device=self.mesh.device), len(batches)
        # The schedule cuts each of these in n. It insists on an input for the first stage, which ours does not need,
        # and its `target` is how the loss's scale reaches `loss_fn`.
        dummy_input = [torch.zeros(n, device=self.mesh.device)] if self.mesh.team.me == 0 else []
        self.schedule.step(*dummy_input, number=torch.arange(n), target=(loss_scale / total).repeat(n))
        return self.loss / total
