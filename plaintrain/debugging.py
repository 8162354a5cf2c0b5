"""Bugs that name themselves: a step that is not finite, and weights that get no gradient. They attach from outside."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from plaintrain.messages import cleanup, warn
from plaintrain.parameters import parameters, saved_buffers, trained
from plaintrain.tracing import Finding, Tracer
from plaintrain.watching import Watcher

if TYPE_CHECKING:
    from dist import Mesh, Run

MOST_EXPLAINED = 3  # steps in a run; each costs a step's time or more


def attach(run: Run, model: nn.Module, loss: Callable, name: Callable[[int], str], pipeline: Any = None) -> None:
    """After `run.start`. `loss(batch, step)` is a micro-batch's loss, and `name(number)` a sample's origin."""
    run.aids += [Unreached(run, model), Explainer(run, model, loss, name, pipeline)]
    cleanup.callback(run.aids.clear)  # they refer to the run, and such a ring would keep the model in memory
    if run.args.watch:
        run.aids.append(Watcher(run, model))


def keep_breakpoints_to_one_rank(rank: int, chosen: int) -> None:
    """All ranks share one keyboard. The others go on to their next collective, and wait there."""
    if rank != chosen:
        cleanup.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = pass_over_breakpoint


def pass_over_breakpoint(*_: Any, **__: Any) -> None:
    print("another rank passes over a breakpoint(); --debug-rank says which one stops", file=sys.stderr)
    sys.breakpointhook = lambda *_, **__: None


# ---- Weights that get no gradient ----------------------------------------------------------------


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


# ---- Steps that are not finite -------------------------------------------------------------------


@dataclasses.dataclass
class Explainer:
    """Such a step has changed no weight, so its micro-batches can be run again, under a Tracer."""

    run: Run
    model: nn.Module
    loss: Callable
    name: Callable[[int], str]
    pipeline: Any = None
    unread: list[tuple[int, int, Tensor]] = dataclasses.field(default_factory=list)  # step, position, gradient norm
    explained: int = 0

    def before_step(self) -> None:
        pass

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        """A GPU is asked only when the loop waits for it anyway, so by then the weights may be some steps on."""
        run = self.run
        if self.explained == MOST_EXPLAINED:
            return
        self.unread.append((run.step, run.step_start, grad_norm))
        if not (may_wait or grad_norm.is_cpu):
            return
        are_finite = torch.stack([norm for *_, norm in self.unread]).isfinite().tolist()
        suspects = [entry for entry, is_finite in zip(self.unread, are_finite, strict=True) if not is_finite]
        self.unread = []
        is_only_the_scale = suspects and run.optimizer.adaptive and not run.optimizer.bad_streak  # fp16 probes so
        if suspects and not is_only_the_scale:
            step, position, _ = suspects[0]
            self.explained += 1
            warn(f"step {step} was not finite, and changed no weight. {self.explain(step, position)}")

    def explain(self, step: int, position: int) -> str:
        """Every rank must call."""
        run = self.run
        buffers = {x: x.clone() for x in saved_buffers(self.model).values()}
        shares, batches = run.load_again(step, position)
        run.seed_dropout(step)
        if self.pipeline:
            findings = [(self.trace(batches, step), [number for share in shares for number in share])]
        else:
            findings = [(self.trace([batch], step), share) for batch, share in zip(batches, shares, strict=True)]
        for x in parameters(self.model).values():
            x.grad = None
        for x, value in buffers.items():
            x.copy_(value)
        return self.describe([entry for part in run.mesh.gather(findings) for entry in part])

    def trace(self, batches: list, step: int) -> Finding | None:
        mesh: Mesh = self.run.mesh
        tracer = Tracer(self.model)
        with tracer.attached():
            if self.pipeline:
                self.pipeline.run(batches, 1, torch.ones((), device=mesh.device))
                return tracer.finding
            with mesh.autocast():
                loss = self.loss(batches[0], step)
            tracer.end_forward(loss)
            if loss.requires_grad:  # a sum is scaled down to about a mean's size, or fp16 would overflow here too
                (loss / loss.detach().nan_to_num(1, 1, 1).abs().clamp(min=1)).backward()
        return tracer.finding

    def describe(self, findings: list[tuple[Finding | None, list[int]]]) -> str:
        faults = [(finding, share) for finding, share in findings if finding]
        if faults:
            finding, share = min(faults)
            return f"It first went wrong {finding.text}. The samples of that micro-batch:{self.listing(share)}"
        numbers = dict.fromkeys(number for _, share in findings for number in share)
        causes = "the loop's own code, --compile, or a gradient whose norm overflows"
        return f"Run again, every module was finite, so look at {causes}. Its samples:{self.listing(numbers)}"

    def listing(self, numbers: Iterable[int]) -> str:
        names = list(map(self.name, numbers))
        more = [f"... and {len(names) - 32} more"] if len(names) > 32 else []
        return "".join(f"\n  {name}" for name in names[:32] + more)
