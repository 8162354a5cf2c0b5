from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from plaintrain.caching import atomic
from plaintrain.layers import TransposedLinear
from plaintrain.messages import UserError, warn
from plaintrain.order import generator
from plaintrain.quantized import Quantized, dequantize
from plaintrain.reading import write_json
from plaintrain.tensor_files import local, write_tensors

if TYPE_CHECKING:
    from dist import Mesh
    from plaintrain.tensor_files import Weights


LAYERS = nn.Linear, TransposedLinear, nn.Embedding, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm


def load_weights(
    model: nn.Module, weights: Weights, mesh: Mesh, seed: int, fresh: Callable[..., Tensor] | None = None
) -> None:
    """Give a model built on the meta device its values, a tensor at a time; each rank keeps just its shard.

    A layer that `weights` lacks comes from `fresh(name, shape, generator)`, so first weights do not depend on ranks.
    """
    make_room(model, mesh)
    for name, parameter in model.named_parameters():
        if not mesh.holds(name):
            continue
        value = stored_value(model, name, weights)
        if value is None and (make := first_adapter_value if ".lora_" in name else fresh):
            value = make(name, parameter.shape, generator(seed, name))
        if value is None:
            advice = "If the layer is one that you added, give `load_weights` a `fresh` function for it"
            raise UserError(f"the weights of --model lack {name}; is the folder complete? {advice}")
        if value.shape != parameter.shape:
            raise UserError(f"--model: {name} is {list(value.shape)}, but the config needs {list(parameter.shape)}")
        assign(parameter, value)
    if left := left_over(model, weights):
        warn(f"--model has {len(left)} tensors that this script has no use for, such as {left[0]}. Is it a fork's?")


def make_room(model: nn.Module, mesh: Mesh) -> None:
    """Memory on the device for this rank's parameters. Those of other stages stay on meta."""
    buffers = {name: x.to(mesh.device) for name, x in model.named_buffers(remove_duplicate=False) if not x.is_meta}
    first_names = {x: name for name, x in model.named_parameters()}
    same_as = {name: first_names[x] for name, x in model.named_parameters(remove_duplicate=False)}
    if mesh.homes:
        for layer in {name.rpartition(".")[0] for name in mesh.homes if mesh.holds(name)}:
            model.get_submodule(layer).to_empty(device=mesh.device, recurse=False)
    else:
        model.to_empty(device=mesh.device)
    tied = {name: model.get_parameter(first) for name, first in same_as.items() if name != first}
    for name, value in (buffers | tied).items():  # `to_empty` wipes buffers, and gives tied weights a copy each
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, value)


def left_over(model: nn.Module, weights: Weights) -> list[str]:
    """Stored tensors of the model's blocks that none of its parameters answers to."""
    blocks = set(getattr(model, "blocks", []))
    places = tuple(f"{name}." for name, module in model.named_modules() if module in blocks)
    used = {name.replace(".base_layer", "").replace(".packed", ".weight") for name, _ in model.named_parameters()}
    return [name for name in weights if name.startswith(places) and name.replace(".base_layer", "") not in used]


def stored_value(model: Any, name: str, weights: Weights) -> Tensor | None:
    """A parameter as the files have it, or made from the weight that they have in its place, or as it was written."""
    if read := weights.get(name) or weights.get(name.replace(".base_layer", "")):
        return read()
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    if leaf == "packed" and (weight := stored_value(model, f"{path}.weight", weights)) is not None:
        return layer.quantize(weight)
    if leaf == "lora_magnitude_vector":  # DoRA starts from the lengths that the rows have
        base = layer.base_layer
        quantized = isinstance(base, Quantized)
        weight = stored_value(model, f"{path}.base_layer.{'packed' if quantized else 'weight'}", weights)
        if weight is None:
            raise UserError(f"the weights of --model lack {path}.weight; is the folder complete?")
        return (dequantize(weight, *base.layout) if quantized else layer.rows_first(weight)).float().norm(dim=1)
    return getattr(layer, "as_written", {}).get(leaf)


def first_adapter_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if ".lora_B." in name:  # so a new adapter changes nothing
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=generator) - 1) / math.prod(shape[1:]) ** 0.5


def my_rows(value: Tensor, like: Tensor) -> Tensor:
    """The part of a whole tensor that this rank would hold, were it sharded `like` that one."""
    if not isinstance(like, DTensor):
        return value
    rows = -(-len(value) // like.device_mesh.size(-1))
    return value[rows * like.device_mesh.get_local_rank("shard") :][:rows]


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded."""
    local(target).copy_(my_rows(value, target))


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name, in their resting form: after a forward pass alone, FSDP leaves some gathered copies in their place."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return dict(model.named_parameters())


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parameters(model).items() if parameter.requires_grad}


def peft_name(model: nn.Module, name: str) -> str:
    layer, _, leaf = name.partition(".lora_")
    is_table = leaf and isinstance(model.get_submodule(layer).base_layer, nn.Embedding)
    return f"{layer}.lora_embedding_{leaf[0]}" if is_table else name


def save_merged(folder: Path, model: nn.Module, config: dict) -> None:
    """Write a plain model in which each adapted or quantised layer has become the one weight that does the same."""
    homes = {}  # published name -> the module to ask for it
    for name in parameters(model):
        if ".lora_" not in name:
            layer, _, leaf = name.replace(".packed", ".weight").rpartition(".")
            outer = layer.removesuffix(".base_layer")
            homes[f"{outer}.{leaf}"] = model.get_submodule(outer if leaf == "weight" else layer)

    def fetch(name: str) -> Tensor:
        return getattr(homes[name], name.rpartition(".")[2])

    shapes = {name: torch.empty(fetch(name).shape, device="meta") for name in homes}
    with atomic(folder / "model.safetensors") as partial:
        write_tensors(partial, shapes, fetch)
    write_json(folder / "config.json", config)
