"""Short names for what a run is made from, by content: moving a file keeps its name, and changing it does not."""

import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from plaintrain.caching import content_hash, digest, entry, remembered, spot_checksum, stamp
from plaintrain.messages import UserError
from plaintrain.tensor_files import read_tensors


def short(*parts: object) -> str:
    return f"checksum {digest(*parts)[:12]}"


def of_weights(files: Sequence[Path], cache_dir: Path) -> str | None:
    """However they are cut into files. Each file is read once, and again only when it has been touched."""
    total = 0
    for file in files:
        note = entry(cache_dir, "files", stamp(file), "weights")
        total += remembered(note, functools.partial(sum_of_tensors, file))["sum"]
    return short(total) if files else None


def sum_of_tensors(file: Path) -> dict:
    if file.suffix != ".safetensors":
        return {"sum": int(content_hash(file), 16)}
    return {"sum": sum(tensor_checksum(name, read()) for name, read in read_tensors(file).items())}


def tensor_checksum(name: str, x: Tensor) -> int:
    """Those of several tensors can be added up, in any order."""
    crc = zlib.crc32(x.flatten().view(torch.uint8).numpy().data)
    return int(digest(name, x.dtype, x.shape, crc), 16)


def of_folder(folder: Path, cache_dir: Path) -> list[str]:
    """The hashes of its files."""
    return [file_facts(file, dict, cache_dir)["content"] for file in sorted(folder.glob("*")) if file.is_file()]


def file_facts(file: Path, probe: Callable[[], dict], cache_dir: Path, code: str = "") -> dict:
    """A file's hash as `content`, and what `probe` finds. They are kept until it changes, or the probe's `code`."""
    if not file.is_file():
        raise UserError(f"{file}: there is no such file")
    note = entry(cache_dir, "files", stamp(file), code)
    return remembered(note, lambda: probe() | {"content": content_hash(file)})


def of_media(files: Sequence[Path]) -> str:
    """Of a long video, 1 MB is read. A file that many rows name is read once."""
    checksums = {file: spot_checksum(file, 1 << 20) for file in set(files) if file.is_file()}
    return short([checksums.get(file) for file in files])


def of_adapter(config: dict | None) -> dict | None:
    """Its settings, less where its base was."""
    return config and {
        key: value for key, value in config.items() if key not in ("base_model_name_or_path", "revision")
    }
