from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch._dynamo
from torch import Tensor, nn

from plaintrain.cli import unused
from plaintrain.layers import TransposedLinear, compute_dtype, widen
from plaintrain.messages import UserError
from plaintrain.quantized import Quantized

if TYPE_CHECKING:
    from plaintrain.cli import Args
    from plaintrain.sources import Source


class LoRA(nn.Module):
    """base_layer(x) + scale * B A x (arXiv 2106.09685), under peft's tensor names.

    With `dora`, each output row of the adapted weight is rescaled to a length of its own (arXiv 2402.09353).
    A layer that is not linear (a convolution, an embedding) is run with W + scale * B A in place of its weight.
    """

    def __init__(self, base_layer: Any, rank: int, scale: float, dropout: float = 0.0, dora: bool = False) -> None:
        super().__init__()
        self.base_layer, self.scale, self.dropout, self.enabled = base_layer, scale, nn.Dropout(dropout), True
        n_out, n_in, *window = self.rows_first(base_layer.weight).shape
        if window:
            self.lora_A: nn.Conv2d | nn.Linear = nn.Conv2d(n_in, rank, (window[0], window[1]), bias=False)
            self.lora_B: nn.Conv2d | nn.Linear = nn.Conv2d(rank, n_out, 1, bias=False)
        else:
            self.lora_A, self.lora_B = nn.Linear(n_in, rank, bias=False), nn.Linear(rank, n_out, bias=False)
        self.lora_magnitude_vector = nn.Parameter(torch.empty(n_out)) if dora else None

    def rows_first(self, weight: Tensor) -> Tensor:
        return weight.T if isinstance(self.base_layer, TransposedLinear | nn.Embedding) else weight

    def adapted(self) -> Tensor:
        """W + scale * B A, as (out, in, ...)."""
        W = self.rows_first(self.base_layer.weight)
        return W + self.scale * (self.lora_B.weight.flatten(1) @ self.lora_A.weight.flatten(1)).view(W.shape)

    def gain(self) -> Tensor:
        with torch.no_grad():  # the paper treats the norm as a constant, which saves its memory in backward
            length = widen(self.adapted()).norm(dim=1)
        return self.lora_magnitude_vector / length

    @property
    def weight(self) -> Tensor:
        """The weight of one plain layer that does the same."""
        if not self.enabled:
            return self.base_layer.weight
        return self.rows_first(self.adapted() * (1 if self.lora_magnitude_vector is None else self.gain()[:, None]))

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return self.base_layer(x)
        if not isinstance(self.base_layer, nn.Linear | TransposedLinear | Quantized):
            return torch.func.functional_call(self.base_layer, {"weight": self.weight}, (x,))
        x = x.to(compute_dtype(x))  # once, or autocast would make and keep a copy for each of the two paths
        y, dropped = self.base_layer(x), self.dropout(x)
        update = self.lora_B(self.lora_A(dropped) * self.scale)
        if self.lora_magnitude_vector is None:
            return y + update
        plain = y if dropped is x else self.base_layer(dropped)
        plain = plain if self.base_layer.bias is None else plain - self.base_layer.bias
        gain = self.gain()
        return (y + (gain - 1) * plain + gain * update).to(y.dtype)


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Within this block the model is its base again."""
    adapters = [layer for layer in model.modules() if isinstance(layer, LoRA)]
    try:
        for adapter in adapters:
            adapter.enabled = False
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def adapter_config(args: Args, source: Source | None, default_targets: list[str]) -> dict | None:
    """peft's description of the adapter: the one --model already has, a new one from the flags, or None."""
    flags = "lora_alpha", "lora_dropout", "lora_target_modules"
    if source and source.adapter:
        unused(args, "as --model is an adapter, which keeps its own shape", "lora_rank", *flags)
        return source.adapter | {"base_model_name_or_path": source.name}
    if not args.lora_rank or not args.training:
        unused(args, "without --lora-rank", *flags)
        return None
    if source is None:
        raise UserError("--lora-rank adapts a trained model; give --model a folder or hub id")
    targets = [name for word in args.lora_target_modules or default_targets for name in word.split(",") if name]
    alpha = 2 * args.lora_rank if args.lora_alpha is None else args.lora_alpha
    return {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": source.name, "r": args.lora_rank,
        "lora_alpha": alpha, "lora_dropout": args.lora_dropout, "target_modules": targets, "bias": "none",
    }  # fmt: skip


def ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def matching_layers(model: nn.Module, ending: str, flag: str) -> list[str]:
    """The layers with a weight matrix whose names end so."""
    layers = [name for name, layer in model.named_modules() if getattr(getattr(layer, "weight", None), "ndim", 0) > 1]
    if not (found := [name for name in layers if ends_with(name, ending)]):
        known = " ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UserError(f"{flag} {ending} matches no layer with a weight matrix; those end in: {known}")
    return found


def add_adapters(model: nn.Module, config: dict) -> None:
    """Wrap the layers that a peft config names, and freeze what it does not. The model's own code never knows."""

    def setting(layer: str, name: str, exceptions: str) -> Any:
        special = config.get(exceptions) or {}
        return next((special[key] for key in special if re.fullmatch(rf"(.*\.)?({key})", layer)), config[name])

    dora, dropout = config.get("use_dora", False), config.get("lora_dropout", 0.0)
    matches = [matching_layers(model, ending, "--lora-target-modules") for ending in config["target_modules"]]
    for name in dict.fromkeys(itertools.chain(*matches)):
        layer, rank = model.get_submodule(name), setting(name, "r", "rank_pattern")
        if dora and isinstance(layer, nn.Conv2d | nn.Embedding):
            raise UserError(f"--use-dora is for linear layers, and {name} is not one")
        scale = setting(name, "lora_alpha", "alpha_pattern") / (rank**0.5 if config.get("use_rslora") else rank)
        with torch.device("meta"):
            model.set_submodule(name, LoRA(layer, rank, scale, dropout, dora))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(in_adapter(name, config))


def in_adapter(name: str, config: dict) -> bool:
    """Whether this parameter belongs to the adapter, and not to its base."""
    biases = {"all": "bias", "lora_only": "base_layer.bias"}.get(config.get("bias", "none"))
    in_full = any(f".{part}." in f".{name}" for part in config.get("modules_to_save") or [])
    return ".lora_" in name or in_full or bool(biases and ends_with(name, biases))
