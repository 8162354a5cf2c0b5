"""Checkpoint folders: finding them, telling whole ones from damaged ones, and sealing new ones."""

from __future__ import annotations

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plaintrain.caching import FORMAT_VERSION, flush, read_bytes
from plaintrain.cli import Args
from plaintrain.messages import UserError, warn
from plaintrain.reading import read_json, write_json


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def newest_or_itself(folder: Path) -> Path:
    """A run's folder stands for its newest checkpoint."""
    return next(iter(checkpoints(folder)), folder)


def stored_flags(folder: Path) -> dict:
    """The flags that a checkpoint was made with; none if it is not one of ours, or is damaged."""
    try:
        return dict(read_json(folder / "trainer_state.json")["flags"])
    except (UserError, OSError, LookupError, TypeError, ValueError):
        return {}


def resumed_flags(args: Args) -> dict:
    """Those of the run that --resume goes on with; none for a new run."""
    if not args.resume:
        return {}
    return next(filter(None, map(stored_flags, [*checkpoints(args.out_dir), args.out_dir])), {})


def remember_flags(args: Args, folder: Path, *names: str) -> None:
    """A checkpoint is best used as it was trained: these flags default to its values."""
    stored = stored_flags(folder)
    for name in names:
        if name in stored and name not in args.given:
            setattr(args, name, stored[name])


def checksum(path: Path) -> int:
    value = 0
    for piece in read_bytes(path):
        value = zlib.crc32(piece, value)
    return value


def checked_state(path: Path) -> dict:
    try:
        state = read_json(path / "trainer_state.json")
        if state["format_version"] <= FORMAT_VERSION:
            for name, value in state["checksums"].items():
                if checksum(path / name) != value:
                    raise UserError(f"{name} has changed")
            return state
    except (UserError, FileNotFoundError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    raise UserError(f"{path} was written by a newer plaintrain; upgrade to resume it")


def newest_whole_checkpoint(folder: Path) -> tuple[Path | None, dict]:
    """Its path and state. Damaged ones on the way are set aside, never deleted."""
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
    checksums = {}
    for file in sorted(partial.rglob("*.safetensors")):
        name = str(file.relative_to(partial))
        if file.is_file():
            checksums[name] = known[name] if name in known else checksum(file)
    state = {"format_version": FORMAT_VERSION, **state, "checksums": checksums}
    write_json(partial / "trainer_state.json", state)
    for written in [*partial.rglob("*"), partial]:
        flush(written)
    partial.rename(path)
    flush(path.parent)
    if keep_last:
        for old in checkpoints(path.parent)[keep_last:]:
            # Renamed first, so that a half-deleted one is never taken for whole.
            shutil.rmtree(old.rename(partial))


@contextmanager
def writing_checkpoint(partial: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"could not write {path} ({error}). Earlier checkpoints stand: --resume") from error
