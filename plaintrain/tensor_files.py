from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.distributed.tensor import DTensor

from plaintrain import background
from plaintrain.caching import FORMAT_VERSION, atomic
from plaintrain.messages import UserError, is_first_rank


def local(x: Tensor) -> Tensor:
    """The part of x that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    """All of x. Every rank must ask."""
    return x.full_tensor() if isinstance(x, DTensor) else x


Weights = dict[str, Callable[[], Tensor]]  # tensors by name, each read from disk only when called for


def read_tensors(*files: Path) -> Weights:
    def read(file: Path, name: str) -> Tensor:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    weights: Weights = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                weights |= {name: functools.partial(read, file, name) for name in list(opened.keys())}
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from error
    return weights


def write_cached(path: Path, **tensors: Tensor) -> None:
    """A small cache entry, written by one rank alone."""
    data = save({name: x.cpu().contiguous() for name, x in tensors.items()}, {"format_version": str(FORMAT_VERSION)})
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], fetch: Callable[[str], Tensor] | None = None, **metadata: str
) -> None:
    """Write safetensors a tensor at a time, so that no rank holds a whole sharded model. Every rank must call.

    `tensors` gives names, shapes and dtypes; `fetch(name)` gives the values, if not simply the tensor made whole.
    """
    codes = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "format_version": str(FORMAT_VERSION), **metadata}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].element_size()), 0  # widest first keeps all aligned
    for name in names:
        x = tensors[name]
        start, end = end, end + x.numel() * x.element_size()
        header[name] = {"dtype": codes[x.dtype], "shape": list(x.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    @torch.no_grad()
    def value(name: str) -> Tensor:
        x = fetch(name) if fetch else whole(tensors[name])
        return x.detach().to(tensors[name].dtype)

    if is_first_rank():
        background.write_or_hold(Path(path), len(text).to_bytes(8, "little") + text, map(value, names), end)
    else:
        for name in names:  # rank 0 may need this rank's shards
            value(name)
