"""A run's folder: taking it, finding the checkpoint to go on from, and writing new ones."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from plaintrain import forks, stopping
from plaintrain.caching import FORMAT_VERSION, atomic
from plaintrain.checkpoints import Keeper, publish, resuming, writing_checkpoint
from plaintrain.cli import Args
from plaintrain.context import context
from plaintrain.messages import UserError, cleanup, say
from plaintrain.messages.interrupts import handling_signals, interrupt
from plaintrain.ranks import Mesh
from plaintrain.reading import write_json
from plaintrain.runs.metrics import Metrics
from plaintrain.sources import HELD, checkpoints, places_in
from plaintrain.tensor_files import background


class RunFolder:
    """Rank 0 alone holds its lock, its `metrics` and its `keeper`."""

    metrics: Metrics | None = None
    keeper: Keeper

    def __init__(self, args: Args, mesh: Mesh) -> None:
        self.args = args
        self.mesh = mesh
        new_name = mesh.first(lambda: time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex())
        self.path: Path = args.out_dir or Path("out", new_name)
        if args.compile_only:  # a run of one step that leaves nothing behind
            self.path = mesh.first(lambda: Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        self.is_locked = False
        self.writer = background.Writer(mesh.device)

    def inspect(self, identity: dict, samples: int) -> tuple[Path | None, dict]:
        """The checkpoint to go on from, and its state."""
        if (self.path / "metrics.jsonl").exists() or checkpoints(self.path):
            if not (self.args.resume and self.args.training):
                raise UserError(f"--out-dir {self.path} already holds a run; add --resume to go on, or name another")
            self.lock()
        return resuming.find_checkpoint(self.path, identity, samples, self.args)

    def lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        cleanup.enter_context(handling_signals(interrupt))  # without flock, a sudden end would leave it locked
        try:
            cleanup.enter_context(lock.acquire(blocking=False))
        except Timeout:
            problem = f"another run is writing to --out-dir {self.path}; stop it, or name another"
            raise UserError(f"{problem}. If it was killed on a disk without flock, delete {lock.lock_file}") from None
        self.is_locked = True

    def open(self, step: int, source_files: list[Path]) -> tuple[set[int], dict[str, Path]]:
        """Returns the steps that have been validated, and where the run's models now are."""
        args = self.args
        if not self.is_locked:
            self.lock()
            if (self.path / "metrics.jsonl").exists():
                raise UserError(f"another run took --out-dir {self.path} while this one was starting")
        shutil.rmtree(self.path / ".checkpoint.partial", ignore_errors=True)  # left by a run that was killed
        for partial in [*self.path.glob(".*.partial"), *self.path.glob("s*/**/.*.partial")]:
            partial.unlink()
        places = self.hold_inputs() if args.training else {}
        stored = {name: x.relative_to(self.path) if x.parent == self.path / HELD else x for name, x in places.items()}
        notes = {"format_version": FORMAT_VERSION, "command": args.typed, "ranks": self.mesh.size, "places": stored}
        with atomic(self.path / "flags.json") as partial:
            write_json(partial, notes)
        self.metrics = Metrics(self.path, step, args)
        self.keeper = Keeper(self.path, self.metrics.val_losses, args.keep_last, args.keep_best)
        self.keeper.link_best()
        if edited := forks.keep_source(self.path / "source", source_files, step):
            say(f"edited since the run began: {', '.join(edited[:9])}. The code that it began with is in its source/")
        return {line["step"] for line in self.metrics.rows if "val_loss" in line}, places

    def hold_inputs(self) -> dict[str, Path]:
        """Another run may delete a checkpoint that this one began from, so its files are linked into this folder."""
        places = places_in(self.path)
        for name, folder in context.opened.items():
            folder = folder.resolve()
            if not folder.is_relative_to(self.path.resolve()):
                is_checkpoint = re.match(r"checkpoint-\d+", folder.name)
                places[name] = self.link(folder) if is_checkpoint else folder
        return places | {str(x): x for x in places.values() if x.parent == self.path / HELD}  # see `name_for_others`

    def link(self, folder: Path) -> Path:
        """A hard link costs no space while the original is there. Across disks it has to be a copy."""

        def link_or_copy(file: str, copy: str) -> None:
            try:
                os.link(file, copy)
            except OSError:
                shutil.copyfile(file, copy)

        held = self.path / HELD / f"{folder.name}-{os.urandom(2).hex()}"
        shutil.copytree(folder, held, ignore=shutil.ignore_patterns("optimizer.*"), copy_function=link_or_copy)
        return held

    def save(self, state: dict, write: Callable[[Path], None], in_background: bool) -> Path:
        """A checkpoint, of the files that `write(folder)` makes. Every rank must call."""
        began = time.monotonic()
        self.mesh.first(self.writer.wait)  # for the one before
        partial = self.path / ".checkpoint.partial"
        path = self.path / f"checkpoint-{state['step']}"
        room = background.spare_memory() if in_background else 0
        snapshot = background.Snapshot(partial, room, self.mesh.pin_memory)
        deadline = stopping.watch.deadline

        def seal() -> None:
            with writing_checkpoint(partial, path):
                publish(partial, path, state, known=snapshot.write())
                self.keeper.tidy()  # only now may older ones go
            deadline.save_seconds = max(deadline.save_seconds, time.monotonic() - began)

        with writing_checkpoint(partial, path), snapshot:
            if self.mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
            write(partial)
        self.mesh.first(lambda: self.writer.submit(seal) if snapshot.held else seal())
        return path
