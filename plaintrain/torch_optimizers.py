"""--optimizer torch.optim.NAME or FILE.py:NAME: any torch optimizer, under each layout in which it stays right."""

from __future__ import annotations

import functools
import inspect
import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as comm
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from plaintrain.cli import Args, unused
from plaintrain.messages import UserError
from plaintrain.parameters import grad
from plaintrain.tensor_files import local, my_rows, read_tensors, write_tensors

if TYPE_CHECKING:
    from dist import Optimizer


def find(name: str) -> Any:
    file, _, leaf = name.rpartition(":")
    if file and not Path(file).is_file():
        raise UserError(f"--optimizer {name}: there is no file {file}")
    if file:
        found = runpy.run_path(file).get(leaf)
    else:
        found = {key.lower(): x for key, x in vars(torch.optim).items() if key[0].isupper()}.get(leaf[12:].lower())
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(f"--optimizer {name} is not a subclass of torch.optim.Optimizer")
    return found


def settings_for(kind: type, args: Args) -> dict:
    """Those flags that were typed, and that it has a word for. The rest are its own defaults."""
    takes = inspect.signature(kind).parameters
    settings: dict = {}
    if "betas" in takes and {"beta1", "beta2"} & set(args.given):
        own = dict(zip(["beta1", "beta2"], takes["betas"].default, strict=False))
        settings["betas"] = tuple(getattr(args, name) if name in args.given else own[name] for name in own)
    elif "momentum" in takes and "beta1" in args.given:
        settings["momentum"] = args.beta1
    if "eps" in takes and "eps" in args.given:
        settings["eps"] = args.eps
    words = {"beta1": {"betas", "momentum"}, "beta2": {"betas"}, "eps": {"eps"}, "weight_decay": {"weight_decay"}}
    unused(args, f"as {kind.__name__} has no such setting", *(flag for flag in words if not words[flag] & set(takes)))
    return settings


# ---- Which layouts suit it -----------------------------------------------------------------------


def trial(make: Callable, cuts: Sequence[Sequence[tuple[int, slice]]]) -> Tensor:
    """Two matrices after some steps. Each of `cuts` is one rank's (matrix, rows), which have their own optimizer."""
    generator = torch.Generator().manual_seed(0)
    weights, *grads = torch.randn(6, 2, 4, 3, generator=generator) * torch.rand(6, 2, 4, 1, generator=generator)
    for cut in cuts:
        parts = [nn.Parameter(weights[place]) for place in cut]  # which are views of `weights`
        optimizer = make(parts)
        for g in grads:
            for part, place in zip(parts, cut, strict=True):
                part.grad = g[place].clone()
            optimizer.step()
    return weights


def check_layout(make: Callable, args: Args, ranks: int) -> None:
    """Tried on small tensors: whether it comes to the same when it sees only some tensors, or some rows of each."""
    top, bottom, whole = slice(0, 1), slice(1, 4), slice(4)
    try:
        together = trial(make, [[(0, whole), (1, whole)]])
    except TypeError as error:
        raise UserError(f"--optimizer {args.optimizer} cannot take a plain step() ({error})") from error
    if ranks == 1:
        return
    if args.shard == "full":
        apart = trial(make, [[(0, top), (1, top)], [(0, bottom), (1, bottom)]])
        problem = "it looks at whole tensors, and under --shard full a rank has only some rows; try --shard optimizer"
    elif args.shard == "optimizer" or args.pipeline_stages > 1:
        apart = trial(make, [[(0, whole)], [(1, whole)]])
        problem = "it looks across tensors, so each rank needs all: leave out --shard and --pipeline-stages"
    else:
        return
    if not torch.allclose(apart, together, rtol=1e-5, atol=1e-6):
        raise UserError(f"--optimizer {args.optimizer} would be wrong here: {problem}")


# ---- In dist.Optimizer ---------------------------------------------------------------------------


class TorchOptimizer:
    """It is given plain tensors that share their memory with what this rank updates: whole weights, or FSDP's rows."""

    def __init__(self, outer: Optimizer) -> None:
        args = outer.args
        self.outer = outer
        self.mesh = outer.mesh
        kind = find(args.optimizer)
        make = functools.partial(kind, **settings_for(kind, args))
        check_layout(functools.partial(make, lr=0.1), args, self.mesh.size)

        mine = {param.parameter for group in outer.groups.values() for param in group}
        self.params = {name: param for name, param in outer.param_states.items() if param.parameter in mine}
        self.proxies = {name: nn.Parameter(local(param.parameter.detach())) for name, param in self.params.items()}
        decays = "weight_decay" in inspect.signature(kind).parameters
        groups: dict[tuple, dict] = {(param.lr, param.decay): {"params": []} for param in outer.param_states.values()}
        for name, param in self.params.items():
            groups[param.lr, param.decay]["params"].append(self.proxies[name])
        for (lr, decay), group in groups.items():
            group |= {"lr": lr, "weight_decay": decay} if decays else {"lr": lr}
        self.peaks = [lr for lr, _ in groups]
        try:
            self.inner = make(list(groups.values()), lr=outer.lr)
        except ValueError as error:
            raise UserError(f"--optimizer {args.optimizer}: {error}") from error
        self.flag_settings = {"params", "lr", *self.inner.defaults}

    def step(self, lr_share: float, ok: Tensor) -> None:
        if not ok:  # it cannot be told to skip a step, so the host waits for the device here
            return
        for group, peak in zip(self.inner.param_groups, self.peaks, strict=True):
            group["lr"] = peak * lr_share
        for name, param in self.params.items():
            self.proxies[name].data = local(param.parameter)
            self.proxies[name].grad = grad(param.parameter)
        self.inner.step()
        self.inner.zero_grad()

    def save(self, path: Path) -> None:
        """Tensors go by their parameter's name, and plain values into the header. Every rank must call."""
        mesh = self.mesh
        tensors: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        for name, proxy in self.proxies.items():
            for key, value in self.inner.state.get(proxy, {}).items():
                (tensors if isinstance(value, Tensor) else values)[f"{name}/{key}"] = value
        groups = [{k: v for k, v in group.items() if k not in self.flag_settings} for group in self.inner.param_groups]
        outline = {key: (self.whole_shape(key, x), x.dtype, x.is_cpu, mesh.rank) for key, x in tensors.items()}
        outlines: dict = {}
        for their_outline, their_values in reversed(mesh.gather((outline, values))):
            outlines |= their_outline
            values = values | their_values
        on_host = sorted(key for key, (_, _, is_cpu, _) in outlines.items() if is_cpu and mesh.device.type != "cpu")
        try:
            notes = json.dumps({"values": values, "groups": groups, "on_host": on_host})
        except TypeError as error:
            advice = "keep a weight's state as tensors and plain numbers"
            raise UserError(f"--optimizer {self.outer.args.optimizer} cannot be saved ({error}); {advice}") from error

        def fetch(key: str) -> Tensor:
            if key == "counters":
                return self.outer.counters
            shape, dtype, _, holder = outlines[key]
            like = self.parameter_of(key)
            if isinstance(like, DTensor) and shape == like.shape:
                layout: dict = {"shape": like.shape, "stride": like.stride()}
                return DTensor.from_local(tensors[key], like.device_mesh, like.placements, **layout).full_tensor()
            value = tensors[key] if mesh.rank == holder else torch.empty(shape, dtype=dtype)
            if mesh.size > 1:
                comm.broadcast(value := value.to(mesh.device).contiguous(), holder)
            return value

        shapes = {key: torch.empty(outlines[key][0], dtype=outlines[key][1], device="meta") for key in sorted(outlines)}
        write_tensors(path, shapes | {"counters": self.outer.counters}, fetch, notes=notes)

    def parameter_of(self, key: str) -> Tensor:
        return self.outer.param_states[key.partition("/")[0]].parameter

    def whole_shape(self, key: str, x: Tensor) -> tuple:
        like = self.parameter_of(key)
        return tuple(like.shape if x.shape == local(like).shape else x.shape)

    def load(self, path: Path) -> None:
        with safe_open(path, "pt") as opened:
            notes = json.loads(opened.metadata()["notes"])
        stored = read_tensors(path)
        del stored["counters"]
        names = {key.partition("/")[0] for key in [*stored, *notes["values"]]}
        if names and names != set(self.outer.param_states):
            raise UserError(f"--resume: {path.parent} trained other parameters; use the flags that it was made with")
        for key in [*stored, *notes["values"]]:
            name, _, leaf = key.partition("/")
            if name in self.proxies:
                value = (
                    self.my_part(key, stored[key](), key in notes["on_host"]) if key in stored else notes["values"][key]
                )
                self.inner.state[self.proxies[name]][leaf] = value
        for group, extras in zip(self.inner.param_groups, notes["groups"], strict=False):
            group |= extras

    def my_part(self, key: str, value: Tensor, on_host: bool) -> Tensor:
        like = self.parameter_of(key)
        if value.shape == like.shape:
            return my_rows(value, like).to(self.mesh.device, copy=True)
        return value.to("cpu" if on_host else self.mesh.device, copy=True)
