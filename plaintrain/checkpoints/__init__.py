"""Checkpoint folders: finding them, telling whole ones from damaged ones, sealing new ones and deleting old."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from plaintrain.caching import FORMAT_VERSION, checksum, flush
from plaintrain.cli import Args
from plaintrain.messages import UserError, raise_if_a_bug, say, warn
from plaintrain.reading import read_json, write_json
from plaintrain.sources import checkpoints as checkpoints
from plaintrain.sources import newest_or_itself

HELD_OUT_FLAGS = ["val_data", "val_fraction", "val_num"]


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


def read_state(folder: Path) -> dict:
    from plaintrain.checkpoints.upgrade import upgrade

    state = read_json(folder / "trainer_state.json")
    return upgrade(state) if state["format_version"] < FORMAT_VERSION else state


def stored_state(folder: Path) -> dict:
    """Unchecked; empty if it is not a checkpoint of ours, or cannot be read."""
    try:
        return read_state(folder)
    except (UserError, OSError, KeyError, TypeError, AttributeError):
        return {}


def stored_notes(folder: Path) -> dict:
    """A checkpoint's state, or the little of one that a merged model has."""
    if (folder / "plaintrain.json").exists() and not (folder / "trainer_state.json").exists():
        return read_json(folder / "plaintrain.json")
    return stored_state(folder)


def stored_flags(folder: Path) -> dict:
    """Those that it was made with; none if it is not one of ours, or is damaged."""
    return stored_notes(folder).get("flags", {})


def resumed_checkpoint(args: Args) -> Path | None:
    """The one that --resume or --resume-from will go on from, unchecked."""
    folders = checkpoints(args.out_dir) if args.resume else []
    if args.resume_from:
        folders.append(newest_or_itself(args.resume_from))
    return next(filter(stored_flags, folders), None)


def resumed_state(args: Args) -> dict:
    folder = resumed_checkpoint(args)
    return stored_state(folder) if folder else {}


def checked_state(path: Path) -> dict:
    try:
        state = read_state(path)
        if state["format_version"] <= FORMAT_VERSION:
            for name, value in state["checksums"].items():
                if checksum(path / name) != value:
                    raise UserError(f"{name} has changed")
            return state
    except (UserError, FileNotFoundError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    raise UserError(f"{path} was written by a newer plaintrain; upgrade to resume it")


def newest_whole_checkpoint(folder: Path) -> tuple[Path | None, dict]:
    """Its path and state. Damaged ones that are newer are set aside, never deleted."""
    damaged: dict[Path, Damaged] = {}
    for path in checkpoints(folder):
        try:
            state = checked_state(path)
        except Damaged as damage:
            damaged[path] = damage
            continue
        for newer, reason in damaged.items():
            aside = newer.rename(newer.with_name(f"damaged-{newer.name}-{os.urandom(2).hex()}"))
            warn(f"{reason}. It is now {aside.name}; going on from before it")
        return path, state
    if damaged:
        listing = "".join(f"\n  {reason}" for reason in damaged.values())
        advice = "Nothing was changed. Put a whole one back or, to start afresh, name another --out-dir"
        raise UserError(f"--resume: every checkpoint is damaged. {advice}{listing}")
    return None, {}


def publish(partial: Path, path: Path, state: dict, known: dict[str, int]) -> None:
    """Seal a finished checkpoint. One rename makes it appear. Files whose checksums are `known` are not read back."""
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


@dataclasses.dataclass
class Keeper:
    """Which of a run's checkpoints stay: the newest few and, with `keep_best`, that of least held-out loss."""

    folder: Path
    val_losses: Callable[[], dict[int, float]]  # by step
    keep_last: int  # 0 keeps all
    keep_best: bool = False
    can_link: bool = True

    def scores(self) -> dict[Path, float]:
        """Of those whose step was validated, newest first."""
        scores = {self.folder / f"checkpoint-{step}": loss for step, loss in self.val_losses().items()}
        return {path: scores[path] for path in checkpoints(self.folder) if path in scores}

    def bests(self) -> list[Path]:
        """One for each held-out set that the run has had, as their scores do not compare. The newest set's is first."""
        scores = self.scores() if self.keep_best else {}
        by_set: dict[str, list[Path]] = {}
        for path in scores:
            flags = stored_flags(path)
            by_set.setdefault(str([flags.get(name) for name in HELD_OUT_FLAGS]), []).append(path)
        return [min(paths, key=scores.__getitem__) for paths in by_set.values()]

    def best(self) -> Path | None:
        return next(iter(self.bests()), None)

    def tidy(self) -> None:
        self.link_best()  # first, so that the link never leads nowhere
        self.delete_old()

    def delete_old(self) -> None:
        bests = self.bests()
        for old in checkpoints(self.folder)[self.keep_last :] if self.keep_last else []:
            if old not in bests:  # renamed first, so that a half-deleted one is never taken for whole
                shutil.rmtree(old.rename(self.folder / ".checkpoint.partial"))

    def link_best(self) -> None:
        link = self.folder / "best"
        best = self.best()
        if link.is_symlink() and not (best and link.resolve() == best.resolve()):
            link.unlink()
        if best and self.can_link and not link.is_symlink():
            try:
                link.symlink_to(best.name, target_is_directory=True)  # relative, so that the run can be moved
            except OSError as error:  # some disks have no links, and some ways of copying turn one into a folder
                warn(f"{link} cannot be made a link ({error.strerror}). The best checkpoint is kept all the same")
                self.can_link = False

    def say_best(self, last: Path | None) -> None:
        best = self.best()
        if best and best != last:
            say(f"best: {best}, with a val_loss of {self.scores()[best]:.4f}")


@contextmanager
def writing_checkpoint(partial: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise_if_a_bug(error)
        raise UserError(f"could not write {path} ({error}). Earlier checkpoints stand: --resume") from error
