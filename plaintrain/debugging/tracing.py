"""Finds the module in which numbers first stop being finite, in one forward and backward pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from plaintrain.parameters import parameters, saved_buffers
from plaintrain.tensor_files import local

FORWARD, BACKWARD, GIVEN = range(3)  # a rank that was only handed bad numbers has the least to say
OUTSIDE = "the code around the model, such as the loss"


class Finding(NamedTuple):
    """Of several ranks' findings, the least is the cause."""

    phase: int
    event: int  # how many calls came before it in that phase
    text: str


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor) and x.is_floating_point()]


def is_bad(value: Any, masks_too: bool = True) -> bool:
    """A mask may rightly hold -inf."""
    locals_ = [local(x.detach()) for x in tensors_in(value)]
    return any((~x.isfinite() if masks_too else x.isnan() | x.isposinf()).any() for x in locals_)


class Tracer:
    """Checks what goes into and comes out of each module. Each node of autograd's graph is noted as the
    work of the module that was running when it was made, and is checked when backward reaches it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.finding: Finding | None = None
        self.running: list[str] = []
        self.nodes: set = set()
        self.events = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for name, module in self.model.named_modules():
                label = f"{name} ({type(module).__name__.removeprefix('FSDP')})" if name else "the model's own forward"
                enter = functools.partial(self.enter, label)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self.leave, prepend=True))
            yield

    def enter(self, label: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if is_recomputing():
            return
        caller = self.running[-1] if self.running else OUTSIDE
        self.claim([args, kwargs], caller)
        if self.is_first(is_bad([args, kwargs], masks_too=False)):
            if self.running:
                self.note(FORWARD, f"in forward, in {caller}, before it calls {label}")
            else:
                self.note(GIVEN, f"in the input of {label}")
        self.running.append(label)

    def leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        if is_recomputing():
            return
        label = self.running.pop()
        self.claim(output, label)
        if self.is_first(is_bad(output, masks_too=not self.running)):
            bad = [name for name, x in module.named_parameters(recurse=False) if is_bad(x)]
            self.note(FORWARD, f"in forward, in {label}" + "".join(f", whose {name} is not finite" for name in bad))

    def end_forward(self, loss: Tensor) -> None:
        self.claim(loss, OUTSIDE)
        if self.is_first(is_bad(loss)):
            self.note(FORWARD, f"in forward, in {OUTSIDE}")

    def claim(self, value: Any, label: str) -> None:
        """The nodes that lead to these tensors, and that no module has claimed yet."""
        todo: list = [x.grad_fn for x in tensors_in(value)]
        while todo:
            node = todo.pop()
            if node is not None and node not in self.nodes and node.next_functions:
                self.nodes.add(node)
                node.register_hook(functools.partial(self.after_node, label, node.name()))
                todo += [earlier for earlier, _ in node.next_functions]

    def after_node(self, label: str, operator: str, made: tuple, given: tuple) -> None:
        if self.is_first(is_bad([made, given])):
            self.note(BACKWARD, f"in backward, in {label}, at {operator}")

    def is_first(self, is_fault: bool) -> bool:
        self.events += 1
        return is_fault and self.finding is None

    def note(self, phase: int, text: str) -> None:
        self.finding = Finding(phase, self.events, text)


def is_recomputing() -> bool:
    """A module that is called within backward."""
    return torch._C._current_graph_task_id() != -1


@dataclasses.dataclass
class Replay:
    """A step that was not finite has changed no weight, so its micro-batches can be run again, under a Tracer."""

    run: Any
    model: nn.Module
    loss: Callable
    name: Callable[[int], str]
    pipeline: Any = None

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
        mesh = self.run.mesh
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
