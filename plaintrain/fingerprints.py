"""Short names for what a run is made from, by content: moving a file keeps its name, and changing it does not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plaintrain.caching import content_hash, digest, read_notes, remembered, spot_checksum, stamp
from plaintrain.checkpoints import checkpoints, stored_state
from plaintrain.cli import Args
from plaintrain.messages import UserError, is_first_rank, warn
from plaintrain.tensor_files import read_tensors, tensor_checksum, weight_files

if TYPE_CHECKING:
    from plaintrain.sources import Source

BASE = "the base's weights"
ADAPTER = "the given adapter's weights"


def short(*parts: object) -> str:
    return f"checksum {digest(*parts)[:12]}"


def of_weights(files: Iterable[Path], cache_dir: Path) -> str:
    """However they are cut into files. Each file is read once, and again only when it has been touched."""
    total = 0
    for file in files:
        note = cache_dir / "files" / f"{digest(stamp(file), 'weights')}.json"
        total += remembered(note, functools.partial(sum_of_tensors, file))["sum"]
    return short(total)


def sum_of_tensors(file: Path) -> dict:
    if file.suffix != ".safetensors":
        return {"sum": int(content_hash(file), 16)}
    return {"sum": sum(tensor_checksum(name, read()) for name, read in read_tensors(file).items())}


def of_folder(folder: Path, cache_dir: Path) -> list[str]:
    """The hashes of its files."""
    return [file_facts(file, dict, cache_dir)["content"] for file in sorted(folder.glob("*")) if file.is_file()]


def file_facts(file: Path, probe: Callable[[], dict], cache_dir: Path, *version: str) -> dict:
    """A file's hash as `content`, and what `probe` finds. They are kept until it changes: hashing is slow."""

    def note(*version: str) -> Path:
        return cache_dir / "files" / f"{digest(stamp(file), *version)}.json"

    def find_out() -> dict:
        earlier = read_notes(note()) or {}  # the first release's, whose hash is still good
        return probe() | {"content": earlier.get("content") or content_hash(file)}

    if not file.is_file():
        raise UserError(f"{file}: there is no such file")
    return remembered(note(*version), find_out)


def of_media(files: Sequence[Path]) -> str:
    """Of a long video, 1 MB is read. A file that many rows name is read once."""
    checksums = {file: spot_checksum(file, 1 << 20) for file in set(files) if file.is_file()}
    return short([checksums.get(file) for file in files])


def of_adapter(config: dict | None) -> dict | None:
    """Its settings, less where its base was."""
    return config and {
        key: value for key, value in config.items() if key not in ("base_model_name_or_path", "revision")
    }


def of_layers(base: Sequence[Path], adapter: Sequence[Path], args: Args) -> dict:
    """The part of a run's identity that is the weights which it began from.

    A checkpoint of the run itself, given as --model, says nothing about those: the stored ones then stand.
    """
    if not (base and args.training and is_first_rank()):
        return {}
    own = {path.resolve() for path in checkpoints(args.out_dir)} if args.out_dir else set()
    if any(file.parent.resolve() in own for file in [*base, *adapter]):
        return {}
    return {BASE: of_weights(base, args.cache_dir), ADAPTER: of_weights(adapter, args.cache_dir) if adapter else None}


def of_source(source: Source | None, args: Args) -> dict:
    *adapters, base = [weight_files(folder) for folder in source.folders] if source else [[]]
    return of_layers(base, [file for files in adapters for file in files], args)


def check_base(adapter: Path, base: Sequence[Path], is_named: bool, cache_dir: Path) -> None:
    """An adapter of ours knows the weights that it was trained on. Others are taken only if they were `named`."""
    trained_on = stored_state(adapter).get("identity", {}).get(BASE)
    if not (trained_on and base) or trained_on == of_weights(base, cache_dir):
        return
    problem = f"{adapter} was trained on other weights than those now in {base[0].parent}"
    if not is_named:
        raise UserError(f"{problem}; say where its base went with --load-base-model, or name these with it to use them")
    warn(problem)
