"""The part of --check that looks into a run as it is about to take its first step."""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from plaintrain.debugging import in_brief
from plaintrain.parameters import parameters, trained
from plaintrain.reading import write_json
from plaintrain.tensor_files import read_tensors

if TYPE_CHECKING:
    from dist import Run

STEPS = range(1, 5)  # that are tried, as a fork may leave layers out at random
Test = Callable[["Inspector"], str]  # returns what is wrong, or nothing


class Inspector:
    def __init__(self, tests: dict[str, Test], file: Path, run: Run, model: nn.Module, loss: Callable) -> None:
        self.tests = tests | {
            "Padding changes nothing, nor do a sample's neighbours": samples_stand_alone,
            "Every weight that should train gets a gradient, and is saved": weights_are_looked_after,
        }
        self.file = file
        self.run = run
        self.model = model
        self.loss = lambda batch, step=1: loss(batch, step)

    def before_step(self) -> None:
        with torch.no_grad():  # a layer that starts at zero would hide all that is before it
            for x in trained(self.model).values():
                x += torch.randn_like(x) * (0.5 / x[0].numel() ** 0.5 if x.ndim > 1 else 0.1)
        _, self.batches = self.run.load_again(1, 0)
        self.loss(self.batches[0])  # which may tell the model something that it needs, such as the step
        self.saved = self.saved_weights()
        self.claims = {claim: self.outcome_of(test) for claim, test in self.tests.items()}
        self.counted = max(map(self.count_flops, STEPS))
        self.model.zero_grad()

    def outcome_of(self, test: Test) -> str:
        try:
            return test(self)
        except Exception as error:  # such as the `min` of a batch that is only padding, which a real run meets too
            *_, last_frame = (x for x in traceback.extract_tb(error.__traceback__) if "site-packages" not in x.filename)
            place = f"{Path(last_frame.filename).name}, line {last_frame.lineno}"
            return f"Trying it fails at {place}: {type(error).__name__}: {error}"
        finally:
            self.model.train()

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        claimed = self.run.log.flops
        problem = f"The step took {self.counted:,.0f}, and the loop logs {claimed:,.0f}, so `mfu` would be wrong."
        advice = "Bring the count that goes into `run.log_step` up to date."
        agree = abs(self.counted / max(1, claimed) - 1) < 0.2
        self.claims["Counted FLOPs agree with those claimed"] = "" if agree else f"{problem}\n{advice}"
        write_json(self.file, {"claims": self.claims, "table": self.table()})
        raise SystemExit(0)

    def saved_weights(self) -> set[str]:
        """By their values, since a file has other names for them."""
        folder = self.file.with_name("exported")
        folder.mkdir()
        self.run.export(folder)
        stored = {read().float().numpy().tobytes() for read in read_tensors(*folder.glob("*.safetensors")).values()}
        return {name for name, x in parameters(self.model).items() if x.detach().float().numpy().tobytes() in stored}

    def count_flops(self, step: int) -> float:
        with sdpa_kernel(SDPBackend.MATH), FlopCount() as count:
            for batch in self.batches:
                count.is_backward = False
                loss = self.loss(batch, step)
                count.is_backward = True
                if loss.requires_grad:
                    loss.backward()
        return count.total

    def table(self) -> str:
        """Alike weights of all blocks share a line."""
        states = self.run.optimizer.param_states
        lines = defaultdict(list)
        for name, x in parameters(self.model).items():
            how = f"{states[name].method} at {states[name].lr:.3g}" if name in states else "frozen"
            shape = " x ".join(map(str, x.shape)) or "1"
            lines[re.sub(r"\.\d+\.", ".*.", name, count=1), shape, how, "yes" if name in self.saved else "no"].append(
                name
            )
        rows: list[tuple] = [("weight", "shape", "trained by", "saved")]
        rows += [(names[0] if len(names) == 1 else name, *cells) for (name, *cells), names in lines.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class FlopCount(TorchDispatchMode):
    """The matmuls that are trained through: not a frozen tower's or reference's."""

    total = 0.0
    is_backward = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not (self.is_backward or any(getattr(x, "requires_grad", False) for x in tree_leaves(args))):
            return result
        name = operator.overloadpacket.__name__
        if operator.overloadpacket in flop_registry and "convolution" not in name:
            self.total += flop_registry[operator.overloadpacket](*args, **kwargs or {}, out_val=result)
        elif name in ("attention", "attention_grads"):  # ours, of kernels.py
            q, k, _, first, stop, *_ = args
            keys = min(2 * (stop - first).float().mean().item(), k.shape[1])  # a causal mask saves nothing, by custom
            self.total += (4 if name == "attention" else 8) * q.numel() * keys
        elif name == "head_loss":
            x, head, *_, want_dx, want_dhead, _, _ = args
            self.total += 2 * len(x) * head.numel() * (1 + want_dx + want_dhead)
        return result


# ---- What is true of every model -----------------------------------------------------------------


@torch.no_grad()
def samples_stand_alone(inspector: Inspector) -> str:
    def loss_of(*numbers: int) -> float:
        torch.manual_seed(0)
        return float(inspector.loss(inspector.run.make_batch(list(numbers))))

    advice = "A loss must be a weighted sum. Nothing may depend on the batch: no mean, length or random draw over it."
    if padding := loss_of():
        return f"A batch of nothing but padding has a loss of {padding:.6g}.\n{advice}"
    count = inspector.run.progress.samples
    numbers = [0, count // 2, count - 1]  # the last is short
    together = loss_of(*numbers)
    alone = sum(map(loss_of, numbers))
    if not abs(together - alone) <= 5e-6 * abs(alone) + 1e-5:
        return f"Three samples have a loss of {together:.7g} together, and of {alone:.7g} one at a time.\n{advice}"
    return ""


def weights_are_looked_after(inspector: Inspector) -> str:
    named = trained(inspector.model)
    reached = set().union(*(leaves_of(inspector.loss(batch, step)) for batch in inspector.batches for step in STEPS))
    if strays := [x for x in reached - set(named.values()) if isinstance(x, nn.Parameter)]:
        problem = f"{len(strays)} weights, such as one of shape {list(strays[0].shape)}, are no part of the model"
        advice = "Make layers in __init__, and keep a list of them in nn.ModuleList."
        return f"{problem}, so are never set, trained or saved.\n{advice}"
    if missed := {name for name, x in named.items() if x not in reached}:
        return f"These get no gradient: {in_brief(missed, list(named))}.\nIs one unused, or is there a detach after it?"
    if unsaved := set(named) - inspector.saved:
        return (
            f"These are not saved: {in_brief(unsaved, list(named))}.\nLook at the `export` that `run.start` is given."
        )
    return ""


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that its backward pass would reach."""
    seen = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


# ---- What is true of a language model ------------------------------------------------------------


@torch.no_grad()
def leak_from_later(model: nn.Module, outputs: Callable[[Any], Tensor], batch: Any, fields: Iterable[str]) -> str:
    """`outputs(batch)` is (B, T, ...). From some place on, the tokens in these `fields` are changed."""
    T = batch.tokens.shape[1]
    for is_training in False, True:
        model.train(is_training)
        for cut in T - 1, T - 2, T // 2, T // 3:
            changed = {name: getattr(batch, name).clone() for name in fields}
            for name, tokens in changed.items():
                start = cut - 1 if name == "targets" else cut
                tokens[:, start:] = (tokens[:, start:] + 1) % 100
            both = []
            for each in batch, batch._replace(**changed):
                torch.manual_seed(0)
                both.append(outputs(each)[:, :cut])
            if gap := relative_gap(*both):
                problem = (
                    f"Changing the tokens from place {cut} on moves the outputs before it by {gap:.2g} of their size."
                )
                return f"{problem}\nLook at the mask, and at any shift, convolution or mean along the sequence."
    return ""


def misplaced_targets(following: Tensor, targets: Tensor) -> str:
    """`following` are the tokens that come after the trained places."""
    wrong = (following != targets).float().mean()
    return f"{wrong:.0%} of the targets are not.\nLook at where the batch is made: they shift by one." if wrong else ""


@torch.no_grad()
def fuses_rightly(inspector: Inspector) -> str:
    model: Any = inspector.model

    def loss_with(is_fused: bool) -> Tensor:
        model.is_fused = is_fused
        torch.manual_seed(0)
        return inspector.loss(inspector.batches[0])

    was_fused = model.is_fused
    plain = loss_with(False)
    ours = loss_with(was_fused)
    problem = f"The loss is {ours:.6g}, and through `logits` {plain:.6g}."
    advice = "Set what `logits` depends on in the constructor or in `assemble`, before the two are compared."
    return f"{problem}\n{advice}" if relative_gap(plain, ours) else ""


def relative_gap(ours: Tensor, plain: Tensor) -> float:
    """0 if it is only rounding."""
    gap = ((ours - plain).abs().max() / plain.abs().max().clamp(min=1e-20)).item()
    return 0 if gap < 2e-5 else gap
