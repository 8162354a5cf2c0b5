"""Low-rank adapters (LoRA, DoRA), put around a finished model's layers as a peft config says."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plaintrain import backends
from plaintrain.layers import TransposedLinear, compute_dtype, widen
from plaintrain.messages import UserError


class LoRA(nn.Module):
    """base_layer(x) + scale * B A x (arXiv 2106.09685), under peft's tensor names.

    With `dora`, each row of the adapted weight is rescaled to a length of its own (arXiv 2402.09353).
    A convolution or an embedding is run with W + scale * B A in place of its weight.
    """

    lora_A: nn.Conv2d | nn.Linear
    lora_B: nn.Conv2d | nn.Linear

    def __init__(self, base_layer: Any, rank: int, scale: float, dropout: float = 0.0, dora: bool = False) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.scale = self.trained_scale = scale
        self.dropout = nn.Dropout(dropout)
        self.enabled = True
        n_out, n_in, *window = self.rows_first(base_layer.weight).shape
        if window:
            self.lora_A = nn.Conv2d(n_in, rank, (window[0], window[1]), bias=False)
            self.lora_B = nn.Conv2d(rank, n_out, 1, bias=False)
        else:
            self.lora_A = nn.Linear(n_in, rank, bias=False)
            self.lora_B = nn.Linear(rank, n_out, bias=False)
        self.lora_magnitude_vector = nn.Parameter(torch.empty(n_out)) if dora else None

    def rows_first(self, weight: Tensor) -> Tensor:
        if isinstance(self.base_layer, TransposedLinear | nn.Embedding):
            return weight.T
        return weight

    def adapted(self) -> Tensor:
        """W + scale * B A, as (out, in, ...)."""
        W = self.rows_first(self.base_layer.weight)
        BA = self.lora_B.weight.flatten(1) @ self.lora_A.weight.flatten(1)
        return W + self.scale * BA.view(W.shape)

    def gain(self) -> Tensor:
        with torch.no_grad():  # the paper treats the norm as a constant, which saves memory
            length = widen(self.adapted()).norm(dim=1)
        return self.lora_magnitude_vector / length

    @property
    def weight(self) -> Tensor:
        """The weight of one plain layer that does the same."""
        if not self.enabled:
            return self.base_layer.weight
        weight = self.adapted()
        if self.lora_magnitude_vector is not None:
            weight = weight * self.gain()[:, None]
        return self.rows_first(weight)

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return self.base_layer(x)
        if isinstance(self.base_layer, nn.Conv2d | nn.Embedding):
            return torch.func.functional_call(self.base_layer, {"weight": self.weight}, (x,))
        x = x.to(compute_dtype(x))  # once, or autocast would keep a copy for each of the two paths
        y = self.base_layer(x)
        dropped = self.dropout(x)
        update = self.lora_B(self.lora_A(dropped))
        if self.lora_magnitude_vector is None:
            return y.add(update, alpha=self.scale)

        plain = y if dropped is x else self.base_layer(dropped)
        if self.base_layer.bias is not None:
            plain = plain - self.base_layer.bias
        gain = self.gain()
        return (y + (gain - 1) * plain + gain * self.scale * update).to(y.dtype)


def side_by_side(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """[layer(x) for layer in layers]. A small model keeps a GPU waiting for launches, so there they share matmuls."""
    are_alike = len({type(layer) for layer in layers}) == 1
    if not (torch.is_grad_enabled() and backends.can_run_triton(x) and are_alike and all(map(is_plain, layers))):
        return [layer(x) for layer in layers]
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    y = F.linear(x, joined([base.weight for base in bases], compute_dtype(x)))
    if adapters := [layer for layer in layers if isinstance(layer, LoRA)]:
        A = joined([layer.lora_A.weight for layer in adapters], y.dtype)
        B = on_the_diagonal([layer.scale * layer.lora_B.weight for layer in adapters], y.dtype)
        y = torch.addmm(y.flatten(0, -2), F.linear(x, A).flatten(0, -2), B.T).view(y.shape)
    return y.split([base.out_features for base in bases], dim=-1)


def joined(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([matrix.to(dtype) for matrix in matrices])


def on_the_diagonal(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    """torch.block_diag, in a form that compiles to one kernel."""
    widths = [matrix.shape[1] for matrix in matrices]
    return joined([F.pad(x, (sum(widths[:n]), sum(widths[n + 1 :]))) for n, x in enumerate(matrices)], dtype)


def is_plain(layer: Any) -> bool:
    if type(layer) is LoRA:
        is_simple = layer.enabled and layer.lora_magnitude_vector is None and not layer.dropout.p
        return is_simple and not layer._forward_hooks and is_plain(layer.base_layer)
    return type(layer) is nn.Linear and layer.bias is None and not layer._forward_hooks


def adapters_in(model: nn.Module) -> list[LoRA]:
    return [layer for layer in model.modules() if isinstance(layer, LoRA)]


def rescale(model: nn.Module, strength: float) -> None:
    for layer in adapters_in(model):
        layer.scale = strength * layer.trained_scale


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Within this block the model is its base again."""
    were_enabled = {layer: layer.enabled for layer in adapters_in(model)}
    try:
        for adapter in were_enabled:
            adapter.enabled = False
        yield
    finally:
        for adapter, was_enabled in were_enabled.items():
            adapter.enabled = was_enabled


def check_base_stands_still(model: nn.Module) -> None:
    """Only then can the model with its adapters off be a reference."""
    if others := [name for name, x in model.named_parameters() if x.requires_grad and ".lora_" not in name]:
        raise UserError(f"{others[0]} trains beside the adapters, so the reference needs a copy; give --ref-model")


# ---- peft's configs ------------------------------------------------------------------------------


def ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def matching_layers(model: nn.Module, ending: str, flag: str) -> list[str]:
    """The layers with a weight matrix whose names end so."""
    layers = []
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim > 1:
            layers.append(name)
    found = [name for name in layers if ends_with(name, ending)]
    if ending == "all-linear":  # peft's word, which leaves out the head
        others = nn.Embedding | nn.modules.conv._ConvNd
        found = [name for name in layers if name != "lm_head" and not isinstance(model.get_submodule(name), others)]
    if not found:
        known = " ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UserError(f"{flag} {ending} matches no layer with a weight matrix; those end in: {known}")
    return found


def add_adapters(model: nn.Module, config: dict, spared: Iterable[Tensor] = ()) -> None:
    """Wrap the layers that a peft config names, and freeze all else but `spared`. The model never knows."""
    dora = config.get("use_dora", False)
    names = []
    for ending in config["target_modules"]:
        names += matching_layers(model, ending, "--lora-target-modules")
    for name in dict.fromkeys(names):
        layer = model.get_submodule(name)
        if dora and isinstance(layer, nn.Conv2d | nn.Embedding):
            raise UserError(f"--use-dora is for linear layers, and {name} is not one")
        rank, scale = rank_and_scale(name, config)
        with torch.device("meta"):
            adapter = LoRA(layer, rank, scale, config.get("lora_dropout", 0.0), dora)
        model.set_submodule(name, adapter)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(in_adapter(name, config) or parameter in set(spared))


def spelled_out(config: dict, model: nn.Module) -> dict:
    """For saving: peft takes all-linear only on its own, and not in a list."""
    adapted = [name for name, layer in model.named_modules() if isinstance(layer, LoRA)]
    return config | {"target_modules": adapted} if "all-linear" in config["target_modules"] else config


def rank_and_scale(layer: str, config: dict) -> tuple[int, float]:
    rank = setting_for(layer, config.get("rank_pattern"), config["r"])
    alpha = setting_for(layer, config.get("alpha_pattern"), config["lora_alpha"])
    return rank, alpha / rank**0.5 if config.get("use_rslora") else alpha / rank


def setting_for(layer: str, exceptions: dict | None, usual: Any) -> Any:
    for pattern, value in (exceptions or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return usual


def in_adapter(name: str, config: dict) -> bool:
    """Whether this parameter belongs to the adapter, and not to its base."""
    if ".lora_" in name:
        return True
    if any(f".{part}." in f".{name}" for part in config.get("modules_to_save") or []):
        return True
    biases = {"all": "bias", "lora_only": "base_layer.bias"}.get(config.get("bias", "none"))
    return biases is not None and ends_with(name, biases)


# ---- Loading and saving --------------------------------------------------------------------------


def first_value(model: Any, name: str, stored: Callable[[str], Any], generator: torch.Generator) -> Tensor:
    """Of a new adapter's parameter, such that the adapter changes nothing. `stored(name)` gives one of the base's."""
    shape = model.get_parameter(name).shape
    if ".lora_B." in name:
        return torch.zeros(shape)
    if ".lora_A." in name:
        return (2 * torch.rand(shape, generator=generator) - 1) / math.prod(shape[1:]) ** 0.5
    path = name.rpartition(".")[0]  # DoRA starts from the lengths that the rows of its base layer have
    adapter = model.get_submodule(path)
    is_quantized = hasattr(adapter.base_layer, "packed")
    weight = stored(f"{path}.base_layer.{'packed' if is_quantized else 'weight'}")
    if weight is None:
        raise UserError(f"the weights of --model lack {path}.weight; is the folder complete?")
    if is_quantized:
        weight = adapter.base_layer.unpack(weight)
    return adapter.rows_first(weight).float().norm(dim=1)


def peft_name(model: nn.Module, name: str) -> str:
    layer, _, leaf = name.partition(".lora_")
    if leaf and isinstance(model.get_submodule(layer).base_layer, nn.Embedding):
        name = f"{layer}.lora_embedding_{leaf[0]}"
    return f"base_model.model.{name}"
