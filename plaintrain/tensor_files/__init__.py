"""safetensors files, read and written a tensor at a time, whether or not the tensors are sharded."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from torch.distributed.tensor import DTensor

from plaintrain import caching
from plaintrain.messages import UserError, is_first_rank, naming
from plaintrain.reading import read_json
from plaintrain.tensor_files import background

Weights = dict[str, Callable[[], Tensor]]  # tensors by name, each read from disk only when called
WEIGHT_NAMES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
]
DTYPE_CODES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
DTYPE_CODES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
DTYPE_CODES |= {torch.bool: "BOOL", torch.complex64: "C64"}


def local(x: Tensor) -> Tensor:
    """The part of x that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    """All of x. Every rank must ask."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def my_rows(value: Tensor, like: Tensor) -> Tensor:
    """The part of a whole tensor that this rank would hold, were it sharded `like` that one."""
    if not isinstance(like, DTensor):
        return value
    rows = math.ceil(len(value) / like.device_mesh.size(-1))
    start = rows * like.device_mesh.get_local_rank("shard")
    return value[start : start + rows]


def weight_files(folder: Path) -> list[Path]:
    """Those that peft, transformers or diffusers would load. Older shards and variants may lie beside them."""
    for name in ["adapter_model.safetensors"] if (folder / "adapter_config.json").exists() else WEIGHT_NAMES:
        if (folder / name).exists() and name.endswith(".json"):
            return [folder / shard for shard in sorted(set(read_json(folder / name).get("weight_map", {}).values()))]
        if (folder / name).exists():
            return [folder / name]
    others = [file for file in sorted(folder.glob("[!.]*.safetensors")) if file.stem not in ("optimizer", "state")]
    if (folder / "adapter_config.json").exists():
        return []
    if len(others) > 1 and sum(len(read_tensors(file)) for file in others) > len(read_tensors(*others)):
        raise UserError(f"{folder} holds several versions of its weights, such as {others[0].name}; keep one")
    return others


def read_tensors(*files: Path) -> Weights:
    def read(file: Path, name: str) -> Tensor:
        with naming(file), safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    weights: Weights = {}
    for file in files:
        try:
            with naming(file), safe_open(file, "pt") as opened:
                names = list(opened.keys())
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from error
        weights |= {name: functools.partial(read, file, name) for name in names}
    return weights


def file_of(read: Callable) -> Path | None:
    """Where one of `read_tensors`' tensors lies."""
    file = getattr(read, "args", [None])[0]
    return file if isinstance(file, Path) else None


def folder_of(read: Callable) -> Path | None:
    file = file_of(read)
    return file and file.parent


def write_cached(path: Path, **tensors: Tensor) -> None:
    """A cache entry, written by one rank alone."""

    def build(partial: Path) -> None:
        partial.write_bytes(save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}))

    caching.store(path, build)


def read_cached(path: Path) -> dict[str, Tensor] | None:
    """None if it is not there, or was damaged."""
    with suppress(FileNotFoundError), naming(path):
        return load_file(path) if caching.find(path, in_full=True) else None
    return None


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    fetch: Callable[[str], Tensor] | None = None,
    **metadata: str,
) -> None:
    """Every rank must call. The library's writer would need a whole sharded model on one rank.

    `tensors` gives names, shapes and dtypes. `fetch(name)` gives the values, if those do not.
    """

    @torch.no_grad()
    def value(name: str) -> Tensor:
        x = fetch(name) if fetch else whole(tensors[name])
        return x.detach().to(tensors[name].dtype)

    # The widest types go first, which keeps all aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    if is_first_rank():
        header, size = make_header({name: tensors[name] for name in names}, metadata)
        background.write_or_hold(Path(path), header, map(value, names), size)
    else:
        for name in names:  # rank 0 may need this rank's shards
            value(name)


def make_header(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> tuple[bytes, int]:
    """A file's opening bytes, and how many the tensors take after them."""
    metadata = {"format": "pt", "format_version": str(caching.FORMAT_VERSION)} | metadata
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, x in tensors.items():
        start = end
        end += x.numel() * x.element_size()
        entries[name] = {"dtype": DTYPE_CODES[x.dtype], "shape": list(x.shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, end
