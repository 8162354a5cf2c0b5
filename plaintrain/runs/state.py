"""`run.state`: a fork's own tensors and counters, which a checkpoint keeps."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as comm
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from plaintrain.messages import UserError
from plaintrain.parameters import assign
from plaintrain.ranks import Mesh
from plaintrain.tensor_files import read_tensors, whole, write_tensors

FILE = "state.safetensors"


class State(dict):
    """Tensors, numbers and text, in lists and dicts. The first rank's are saved, with all shards of a sharded one."""

    def __init__(self, checkpoint: Path | None, mesh: Mesh) -> None:
        self.mesh = mesh
        if not (checkpoint and (checkpoint / FILE).exists()):
            return
        tensors = read_tensors(checkpoint / FILE)

        def restore(value: dict) -> Any:
            if "__tensor__" not in value:
                return value
            return tensors[value["__tensor__"]]().to(mesh.device if value["on_device"] else "cpu", copy=True)

        with safe_open(checkpoint / FILE, "pt") as opened:
            self.update(json.loads(opened.metadata()["values"], object_hook=restore))

    def setdefault(self, name: str, default: Any = None) -> Any:
        """After a resume, the stored values are copied into the tensors of `default`, however those are sharded."""

        def fill(x: Any, stored: Any) -> Any:
            if not isinstance(x, Tensor):
                return stored
            assign(x, stored)
            return x

        if name in self and any(isinstance(x, Tensor) for x in tree_leaves(default)):
            stored = dict(self[name]) if isinstance(default, dict) else self[name]
            self[name] = tree_map(fill, dict(default) if isinstance(default, dict) else default, stored)
        return super().setdefault(name, default)

    def as_text(self) -> tuple[str, dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}

        def note(x: Tensor) -> dict:
            tensors[str(len(tensors))] = x
            return {"__tensor__": str(len(tensors) - 1), "on_device": not (x.is_cpu or isinstance(x, DTensor))}

        values = tree_map_only(Tensor, note, dict(self))
        for name, value in values.items():
            if not is_plain(value):
                allowed = "tensors, numbers and text, in lists or in dicts with text for keys"
                raise UserError(f"run.state[{name!r}] would not come back as it is; a checkpoint holds only {allowed}")
        return json.dumps(values), tensors

    def save(self, folder: Path) -> None:
        """Every rank must call."""
        text, tensors = self.as_text()

        def fetch(name: str) -> Tensor:
            x = tensors[name]
            if not self.mesh.homes:
                return whole(x)
            holder = self.mesh.gather(x.is_meta).index(False)  # in a pipeline, other stages' tensors are on meta
            x = torch.empty_like(x, device=self.mesh.device) if x.is_meta else x.to(self.mesh.device, copy=True)
            comm.broadcast(x, holder)
            return x

        if self:
            write_tensors(folder / FILE, tensors, fetch, values=text)


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(inner) for key, inner in value.items())
    return all(map(is_plain, value)) if isinstance(value, list) else isinstance(value, int | float | str | None)
