"""A model's parameters: built without values, filled a tensor at a time, and saved as published."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from plaintrain.caching import atomic, hub
from plaintrain.messages import UserError, is_first_rank, say
from plaintrain.order import generator, seed_from
from plaintrain.parameters.building import is_deferring, stock_value
from plaintrain.parameters.building import on_meta as on_meta
from plaintrain.ranks import Mesh
from plaintrain.reading import write_json
from plaintrain.sources import name_for_others
from plaintrain.tensor_files import Weights, file_of, folder_of, local, my_rows, whole, write_tensors

ADAPTER_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors", "controlnetxs.safetensors")


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name, in their resting form: after a forward pass alone, FSDP leaves some gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return dict(model.named_parameters())


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in parameters(model).items() if x.requires_grad}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a state_dict would hold. The stock models have none."""
    buffers = {}
    for name, x in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(path)._non_persistent_buffers_set:
            buffers[name] = x
    return buffers


def grad(parameter: Tensor) -> Tensor:
    """The part of its gradient that this rank holds."""
    assert parameter.grad is not None
    return local(parameter.grad)


# ---- Building and loading ------------------------------------------------------------------------


@torch.no_grad()
def start_if_real(model: Any) -> None:
    """A model that is made by hand, as in a notebook, starts as training starts it. A trainer's has no values yet."""
    if is_deferring() or next(model.parameters()).is_meta:
        return
    for name, x in model.named_parameters():
        if re.search(model.own_layers, name):
            x.copy_(model.first_value(name, x.shape, torch.default_generator))


def is_adapters(read: Callable) -> bool:
    file = file_of(read)
    return bool(file and file.name in ADAPTER_FILES)


def added_to(model: nn.Module, weights: Weights, own_layers: str) -> list[nn.Parameter]:
    """What a fork adds to a stored base. It starts untrained, so it must train even where the base is frozen."""
    base = {name for name, read in weights.items() if not is_adapters(read)}
    lacking = {name: x for name, x in model.named_parameters() if base and name not in base and x.requires_grad}
    return [x for name, x in lacking.items() if not re.search(own_layers, name) or as_written(model, name) is not None]


def as_written(model: nn.Module, name: str) -> Tensor | None:
    """The value that its constructor gave it, if it is no stock layer's."""
    path, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(path), "as_written", {}).get(leaf)


def load_weights(
    model: nn.Module,
    weights: Weights,
    mesh: Mesh,
    seed: int,
    fresh: Callable[..., Tensor] | None = None,
    own_layers: str = "",
    is_final: bool = False,
) -> None:
    """Give a model on the meta device its values, a tensor at a time. Each rank keeps its shard.

    A layer that `weights` lacks comes from `fresh(name, shape, generator)`, the same on any ranks.
    But one whose name the pattern `own_layers` does not match is a fork's, and starts as torch starts it.
    With `is_final`, as for scoring or sampling, nothing may be new.
    """
    refuse_left_over(model, weights)
    make_room(model, mesh)
    added = []
    for name, parameter in model.named_parameters():
        if not mesh.holds(name):
            continue
        value = stored_value(model, name, weights)
        path, _, leaf = name.rpartition(".")
        if value is None and ".lora_" in name:
            from plaintrain.lora import first_value

            value = first_value(model, name, lambda name: stored_value(model, name, weights), generator(seed, name))
        if value is None and not re.search(own_layers, name):
            value = stock_value(model.get_submodule(path), leaf, seed_from(seed, path))
            added.append(name)
        if value is None and fresh:
            value = fresh(name, parameter.shape, generator(seed, name))
        if value is None:
            advice = "If the layer is one that you added, give it a name that no stock layer has"
            raise UserError(f"the weights of --model lack {name}; is the folder complete? {advice}")
        if parameter.is_floating_point() and (value.itemsize == 1 or not value.is_floating_point()):
            raise UserError(
                f"--model: {name} is stored quantised, as {value.dtype}; give the model that it was made from"
            )
        if value.shape != parameter.shape:
            needed = list(parameter.shape)
            raise UserError(f"--model: {name} is {list(value.shape)}, but the config needs {needed}")
        assign(parameter, value)
    for name, buffer in saved_buffers(model).items():
        if name in weights:
            stored = weights[name]()
            if stored.shape != buffer.shape:
                raise UserError(f"--model: the buffer {name} is {list(stored.shape)}, and not {list(buffer.shape)}")
            assign(buffer, stored)
    if weights and added and is_final:
        raise UserError(f"--model lacks {', '.join(added)}, which this script adds; train them before using them")
    if weights and added:
        say(f"        not in --model, so new: {', '.join(added)}")


def make_room(model: nn.Module, mesh: Mesh) -> None:
    """Memory on the device for this rank's parameters. Those of other stages stay on meta."""
    # `to_empty` wipes buffers and gives tied weights a copy each, so both are noted and put back.
    buffers = {name: x for name, x in model.named_buffers(remove_duplicate=False) if not x.is_meta}
    first_names = {x: name for name, x in model.named_parameters()}
    tied_to = {name: first_names[x] for name, x in model.named_parameters(remove_duplicate=False)}
    if mesh.homes:
        for layer in {name.rpartition(".")[0] for name in mesh.homes if mesh.holds(name)}:
            model.get_submodule(layer).to_empty(device=mesh.device, recurse=False)
    else:
        model.to_empty(device=mesh.device)
    for name, buffer in buffers.items():
        put_back(model, name, buffer.to(mesh.device))
    for name, first in tied_to.items():
        if name != first:
            put_back(model, name, model.get_parameter(first))


def put_back(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, value)


def left_over(model: nn.Module, weights: Weights) -> list[str]:
    """Stored tensors that nothing in the model answers to.

    Published files have some to spare, such as a tied head, so there only an adapter's and the blocks' count.
    """

    def plain(name: str) -> str:
        return name.replace(".base_layer", "").replace(".packed", ".weight")

    blocks = set(getattr(model, "blocks", []))
    places = tuple(f"{name}." for name, module in model.named_modules() if module in blocks)
    names = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    known = {plain(name) for name, _ in names}
    used = {read for name, read in weights.items() if plain(name) in known}
    unused = {read: name for name, read in weights.items() if read not in used}  # one tensor may have two names
    unused = {read: name for read, name in unused.items() if not name.endswith("inv_freq")}  # which is worked out
    if not unused:
        return []
    ours = {folder for folder in set(map(folder_of, unused)) if folder and (folder / "trainer_state.json").exists()}
    within = {read: name for name, read in weights.items() if name.startswith(places) or "lora" in name}
    return [within.get(read, name) for read, name in unused.items() if read in within or folder_of(read) in ours]


def refuse_left_over(model: nn.Module, weights: Weights) -> None:
    left = left_over(model, weights)
    if not left:
        return
    folder = folder_of(weights[left[0]])
    source = folder and folder.parent / "source"
    advice = f"The code that it was trained with is in {source}" if source and source.is_dir() else "Is it a fork's?"
    shown = ", ".join(left[:20])
    raise UserError(f"--model has {len(left)} tensors that this script has no use for, such as {shown}. {advice}")


def stored_value(model: Any, name: str, weights: Weights) -> Tensor | None:
    """A parameter as the files have it, or made from what they have instead, or as it was written."""
    read = weights.get(name) or weights.get(name.replace(".base_layer", ""))
    if read:
        return read()
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    if leaf == "packed":
        weight = stored_value(model, f"{path}.weight", weights)
        return None if weight is None else layer.quantize(weight)
    return as_written(model, name)


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded."""
    local(target).copy_(my_rows(value, target))


# ---- Saving --------------------------------------------------------------------------------------


def save_model(
    folder: Path,
    model: nn.Module,
    config: dict,
    adapter: dict | None,
    frozen: Weights,
    mesh: Mesh | None = None,
) -> None:
    """Write the weights as transformers would or, with an `adapter`, as peft would. On every rank.

    What did not train is copied from `frozen`, its files, since the model may hold it rounded.
    """

    def base_lacks(name: str) -> bool:
        """A fork's own layer, or a frozen table that peft has stored beside the factors."""
        read = frozen.get(name) or frozen.get(name.replace(".base_layer", "").replace(".packed", ".weight"))
        return is_adapters(read) if read else bool(frozen) and named[name].is_floating_point()

    buffers = saved_buffers(model)
    named = parameters(model) | buffers
    ours = {name: name for name in named}  # the published name, and ours
    if adapter:
        from plaintrain.lora import in_adapter, peft_name, spelled_out

        kept = [name for name in named if in_adapter(name, adapter) or name in buffers or base_lacks(name)]
        ours = {peft_name(model, name): name for name in kept}
        base = str(adapter.get("base_model_name_or_path"))
        origin = {"base_model_name_or_path": name_for_others(base), "revision": hub.commit_of(base)}
        config = spelled_out(adapter, model) | origin

    def fetch(published: str) -> Tensor:
        name = ours[published]
        if name in frozen and name not in buffers and not named[name].requires_grad:
            return frozen[name]()
        return mesh.whole(name, named[name]) if mesh else whole(named[name])

    prefix = "adapter_" if adapter else ""
    shapes = {published: torch.empty(named[name].shape, device="meta") for published, name in ours.items()}
    shapes |= {published: buffers[name] for published, name in ours.items() if name in buffers}  # in their own types
    write_tensors(folder / f"{prefix}model.safetensors", shapes, fetch)
    if is_first_rank():
        write_json(folder / f"{prefix}config.json", without_paths(config))


def write_merged(file: Path, model: nn.Module, rename: Callable[[dict], dict] = dict) -> None:
    """Write a plain model, in which each adapted or quantised layer has become one weight."""
    homes = {}  # a published name, and the module to ask for it
    for name in parameters(model):
        if ".lora_" not in name:
            layer, _, leaf = name.replace(".packed", ".weight").rpartition(".")
            outer = layer.removesuffix(".base_layer")
            homes[f"{outer}.{leaf}".lstrip(".")] = model.get_submodule(outer if leaf == "weight" else layer)

    buffers = saved_buffers(model)

    def fetch(name: str) -> Tensor:
        return buffers[name] if name in buffers else getattr(homes[name], name.rpartition(".")[2])

    shapes = {name: torch.empty(fetch(name).shape, device="meta") for name in homes} | buffers
    with atomic(file) as partial:
        ours = rename({name: name for name in shapes})
        write_tensors(partial, rename(shapes), lambda stored: fetch(ours[stored]))


def without_paths(config: dict) -> dict:
    """Libraries note where they loaded a model from, which a published checkpoint should not pass on."""
    kept = {name: value for name, value in config.items() if name != "_name_or_path"}
    return {name: without_paths(value) if isinstance(value, dict) else value for name, value in kept.items()}
