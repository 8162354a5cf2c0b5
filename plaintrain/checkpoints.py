from __future__ import annotations

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from plaintrain.caching import FORMAT_VERSION, flush
from plaintrain.messages import UserError, warn
from plaintrain.reading import read_json, write_json

if TYPE_CHECKING:
    from plaintrain.cli import Args


def stored_flags(folder: Path) -> dict:
    """The flags that a checkpoint was made with; none if it is not one of ours, or is damaged."""
    try:
        return dict(read_json(folder / "trainer_state.json")["flags"])
    except (UserError, OSError, LookupError, TypeError, ValueError):
        return {}


def remember_flags(args: Args, folder: Path, *names: str) -> None:
    """A checkpoint is best used as it was trained: these flags default to the values it was made with."""
    stored = stored_flags(folder)
    vars(args).update({name: stored[name] for name in names if name in stored and name not in args.given})


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def checksum(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while piece := file.read(1 << 22):
            value = zlib.crc32(piece, value)
    return value


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


def checked_state(path: Path) -> dict:
    try:
        state = read_json(path / "trainer_state.json")
        is_newer = state["format_version"] > FORMAT_VERSION
        checksums = {} if is_newer else state["checksums"]
        for name, value in checksums.items():
            if checksum(path / name) != value:
                raise UserError(f"{name} has changed")
    except (UserError, FileNotFoundError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer plaintrain; upgrade to resume it")
    return state


def newest_whole_checkpoint(folder: Path) -> tuple[Path | None, dict]:
    """Its path and state. Damaged ones on the way are set aside under another name, never deleted."""
    for path in checkpoints(folder):
        try:
            return path, checked_state(path)
        except Damaged as damage:
            aside = path.rename(path.with_name(f"damaged-{path.name}-{os.urandom(2).hex()}"))
            warn(f"{damage}. It is now {aside.name}; going on from before it")
    return None, {}


def publish(partial: Path, path: Path, state: dict, keep_last: int) -> None:
    """Seal a finished checkpoint. One rename makes it appear, and only then may older ones go.

    Files whose `checksums` the state already has are not read back.
    """
    known = state.get("checksums", {})
    names = sorted(str(file.relative_to(partial)) for file in partial.rglob("*.safetensors") if file.is_file())
    sums = {name: known[name] if name in known else checksum(partial / name) for name in names}
    write_json(partial / "trainer_state.json", {"format_version": FORMAT_VERSION, **state, "checksums": sums})
    for written in [*partial.rglob("*"), partial]:
        flush(written)
    partial.rename(path)
    flush(path.parent)
    for old in checkpoints(path.parent)[keep_last:] if keep_last else []:
        shutil.rmtree(old.rename(partial))  # renamed first, so that a half-deleted one is never taken for whole


@contextmanager
def writing_checkpoint(partial: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"could not write {path} ({error}). Earlier checkpoints stand: --resume") from error
