"""Bugs that name themselves: a step that is not finite, and weights that get no gradient. They attach from outside."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from plaintrain.context import context
from plaintrain.messages import cleanup, warn
from plaintrain.parameters import trained

if TYPE_CHECKING:
    from dist import Run

MOST_EXPLAINED = 3  # steps in a run; each costs a step's time or more


def attach(run: Run, model: nn.Module, loss: Callable, name: Callable[[int], str], pipeline: Any = None) -> None:
    """After `run.start`. `loss(batch, step)` is a micro-batch's loss, and `name(number)` a sample's origin."""
    run.aids += [Unreached(run, model), Explainer(run, (model, loss, name, pipeline))]
    cleanup.callback(run.aids.clear)  # they refer to the run, and such a ring would keep the model in memory
    if context.aid:
        run.aids.append(context.aid(run, model, loss))
    if run.args.watch:
        from plaintrain.debugging.watching import Watcher

        run.aids.append(Watcher(run, model))


class Unreached:
    """A gradient of zeros is not this fault: LoRA's first step has many. So we note which ones backward reaches."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self.mesh = run.mesh
        self.names = list(trained(model))
        self.reached: set[str] = set()
        self.hooks = [x.register_post_accumulate_grad_hook(self.noting(name)) for name, x in trained(model).items()]

    def noting(self, name: str) -> Callable[[Tensor], None]:
        return lambda x: self.reached.add(name) if x.grad is not None else None

    def before_step(self) -> None:
        pass

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        if not self.hooks:
            return
        while self.hooks:
            self.hooks.pop().remove()
        missed = set(self.names).difference(*self.mesh.gather(self.reached))
        if missed:
            causes = "Is a layer unused, or is there a detach or no_grad after it?"
            problem = f"{len(missed)} trainable tensors got no gradient in the first step"
            warn(f"{problem}: {in_brief(missed, self.names)}. {causes}")


def in_brief(some: set[str], names: Sequence[str]) -> str:
    """By the largest modules that hold none of the other `names`. A long list keeps its end, where a cut would be."""
    mixed = {prefix for name in names if name not in some for prefix in prefixes(name)}
    mixed |= {prefix for name in names for prefix in prefixes(name) if name.removeprefix(prefix)[1:2].isdigit()}
    wholes = (next(prefix for prefix in prefixes(name) if prefix not in mixed) for name in names if name in some)
    listed = list(dict.fromkeys(wholes))
    return ", ".join(listed if len(listed) <= 30 else [*listed[:5], "...", *listed[-25:]])


def prefixes(name: str) -> list[str]:
    """h.0.weight -> h, h.0, h.0.weight"""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


@dataclasses.dataclass
class Explainer:
    run: Run
    replay: tuple  # the arguments of `Replay`
    unread: list[tuple[int, int, Tensor]] = dataclasses.field(default_factory=list)  # step, position, gradient norm
    explained: int = 0

    def before_step(self) -> None:
        pass

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        """A GPU is asked only when the loop waits for it anyway, so by then the weights may be some steps on."""
        run = self.run
        if self.explained == MOST_EXPLAINED:
            return
        self.unread.append((run.step, run.progress.step_start, grad_norm))
        if not (may_wait or grad_norm.is_cpu):
            return
        are_finite = torch.stack([norm for *_, norm in self.unread]).isfinite().tolist()
        suspects = [entry for entry, is_finite in zip(self.unread, are_finite, strict=True) if not is_finite]
        self.unread = []
        is_only_the_scale = suspects and run.optimizer.adaptive and not run.optimizer.bad_streak  # fp16 probes so
        if suspects and not is_only_the_scale:
            from plaintrain.debugging.tracing import Replay

            step, position, _ = suspects[0]
            cause = Replay(run, *self.replay).explain(step, position)
            self.explained += 1
            warn(f"step {step} was not finite, and changed no weight. {cause}")
