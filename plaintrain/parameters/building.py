"""Building a model without its weights, so that no rank holds a whole one, and yet as its constructor says.

A stock layer's weights get no values when it is made. If the constructor goes on to touch one, as `nn.init`
does, that layer is made for real after all, and what becomes of it is noted for `load_weights`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves

from plaintrain.layers import TransposedLinear

M = TypeVar("M", bound=nn.Module)
LAYERS = (nn.Linear, TransposedLinear, nn.Embedding, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
QUESTIONS = {"size", "dim", "numel", "element_size", "is_floating_point", "requires_grad_", "__hash__", "__len__"}


def on_meta(build: Callable[[], M], seed: int = 0) -> M:
    """The model that `build` makes, with its parameters on the meta device, where they cost nothing.

    Whatever it writes out itself, such as a buffer, nn.Parameter(torch.ones(C)) or the result of nn.init,
    is made as written, the same on every rank, and kept in its module's `as_written`.
    """
    with torch.random.fork_rng(devices=[]), Deferral().active() as deferral:
        torch.default_generator.manual_seed(seed)
        model = build()
    hollows: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            if x.is_meta:
                continue
            if x not in deferral.owners:
                vars(module).setdefault("as_written", {})[name] = x.detach()
            hollow = nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad)
            setattr(module, name, hollows.setdefault(x, hollow))
    return model


class Deferral(TorchFunctionMode):
    """Sees every use of a tensor. A layer that waits for its values has one number in place of each weight."""

    def __init__(self) -> None:
        super().__init__()
        self.owners: dict[Tensor, nn.Module] = {}  # of the weights that are still waiting
        self.resets: dict[type, Callable] = {kind: kind.reset_parameters for kind in LAYERS}

    @contextmanager
    def active(self) -> Iterator[Deferral]:
        with ExitStack() as stack:
            for kind in LAYERS:
                stack.callback(setattr, kind, "reset_parameters", self.resets[kind])
                kind.reset_parameters = lambda layer: self.defer(layer)  # type: ignore[method-assign, assignment]
            yield stack.enter_context(self)

    def defer(self, layer: nn.Module) -> None:
        with torch._C.DisableTorchFunction():
            for x in layer.parameters(recurse=False):
                x.data = x.new_zeros(()).expand(x.shape)
                self.owners[x] = layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_question(function):
            for x in tree_leaves([args, kwargs]):
                if isinstance(x, nn.Parameter) and x in self.owners:
                    self.make(self.owners[x])
        return function(*args, **kwargs or {})

    def make(self, layer: nn.Module) -> None:
        for x in layer.parameters(recurse=False):
            if self.owners.pop(x, None) is not None:
                x.data = x.new_empty(x.shape)
        next(reset for kind, reset in self.resets.items() if isinstance(layer, kind))(layer)


def is_deferring() -> bool:
    return any(isinstance(mode, Deferral) for mode in _get_current_function_mode_stack())


def is_question(function: Any) -> bool:
    """Whether it asks about a tensor, as .shape does, and cannot lead to its values."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") not in ("data", "T", "mT")
    return name in QUESTIONS


def stock_value(layer: Any, leaf: str, seed: int) -> Tensor | None:
    """The weight or bias that torch would have started this layer with."""
    if not isinstance(layer, LAYERS):
        return None
    twin: Any = copy.copy(layer)
    twin._parameters = {name: x if x is None else torch.empty(x.shape) for name, x in layer._parameters.items()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        twin.reset_parameters()
    return getattr(twin, leaf)
