"""An optimizer's state on disk, where it has no layout, and in host memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as comm
from torch import Tensor, nn

from plaintrain.checkpoints import resumed_checkpoint, stored_flags
from plaintrain.cli import Args, as_flag
from plaintrain.messages import UserError, warn
from plaintrain.tensor_files import local, my_rows, read_tensors, write_tensors

if TYPE_CHECKING:
    from dist import Optimizer, ParamState


def names_matching(names: Iterable[str], args: Args, flag: str) -> set[str]:
    """The parameters whose names hold one of this flag's words, in any letter case."""
    found: set[str] = set()
    for word in getattr(args, flag):
        matches = {name for name in names if word.lower() in name.lower()}
        if not matches:
            warn(f"{as_flag(flag)} {word} matches no trained parameter")
        found |= matches
    return found


def is_stack(model: nn.Module, name: str, args: Args) -> bool:
    """Whether a weight is several matrices. A run that began with AdamW for it keeps that, so that it can resume."""
    owner = model.get_submodule(name.rpartition(".")[0])
    if model.get_parameter(name).ndim != 3 or isinstance(owner, nn.Conv1d | nn.ConvTranspose1d):
        return False
    resumed = resumed_checkpoint(args)
    with suppress(UserError, OSError):
        return not resumed or f"{name}.exp_avg" not in read_tensors(resumed / "optimizer.safetensors")
    return True


@contextmanager
def visiting(states: list[list[Tensor]], device: torch.device) -> Iterator[list[list[Tensor]]]:
    """Offloaded state, on the device for the length of the block. The host waits for neither trip."""
    visitors = [[x.to(device, non_blocking=True, copy=True) for x in kind] for kind in states]
    yield visitors
    for home, visitor in zip(itertools.chain(*states), itertools.chain(*visitors), strict=True):
        home.copy_(visitor, non_blocking=True)


def stored_names(optimizer: Optimizer) -> dict[str, ParamState]:
    """Such as wte.weight.exp_avg, for the state of all ranks together."""
    params = optimizer.param_states.items()
    return {f"{name}.{key}": param for name, param in params for key in optimizer._state_names(param)}


def save(optimizer: Optimizer, path: Path) -> None:
    """Every rank must call."""
    if optimizer.theirs:
        return optimizer.theirs.save(path)
    mesh = optimizer.mesh
    params = stored_names(optimizer)

    def fetch(stored_name: str) -> Tensor:
        if stored_name == "counters":
            return optimizer.counters
        param = params[stored_name]
        name, _, key = stored_name.rpartition(".")
        if param.state and not optimizer.args.offload_optimizer:
            value = param.state[key]
        else:
            value = torch.empty_like(param.parameter, device=mesh.device, requires_grad=False)
            if param.state:  # it is read through the device, so that its last write has finished
                local(value).copy_(param.state[key], non_blocking=True)
        if param.owner is None:
            return mesh.whole(name, value)
        comm.broadcast(value, param.owner)
        return value

    shapes = {stored_name: param.parameter for stored_name, param in params.items()}
    write_tensors(path, shapes | {"counters": optimizer.counters}, fetch)


def load(optimizer: Optimizer, path: Path) -> None:
    stored = read_tensors(path)
    if optimizer.theirs:
        optimizer.theirs.load(path)
    elif set(stored) != {*stored_names(optimizer), "counters"}:
        problem = f"{path.parent} trained other parameters"
        raise UserError(f"--resume: {problem}; use the flags that it was made with")
    first_scale = optimizer.loss_scale.clone()
    optimizer.counters.copy_(stored["counters"]())
    # A run in another dtype never had a loss scale: its 1 is no finding about overflows.
    was_fp16 = stored_flags(path.parent).get("dtype", "fp16") == "fp16"
    if not (optimizer.adaptive and was_fp16):
        optimizer.loss_scale.copy_(first_scale)
    for name, param in optimizer.param_states.items():
        for key, state in param.state.items():
            value = stored[f"{name}.{key}"]()
            local(state).copy_(my_rows(value, param.parameter))
