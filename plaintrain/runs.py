"""Where a run stands, and its folder: what is due, metrics, checkpoints, and stopping on a signal."""

from __future__ import annotations

import fcntl
import math
import os
import shlex
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from plaintrain import backends, background, forks, resuming
from plaintrain.checkpoints import checkpoints, publish, stored_flags, writing_checkpoint
from plaintrain.cli import Args
from plaintrain.messages import UserError, cleanup, is_watched, progress, say, warn
from plaintrain.metrics import Lap, Metrics, write_profile
from plaintrain.order import seed_from
from plaintrain.parameters import trained

if TYPE_CHECKING:
    from dist import Mesh, Optimizer


class RunFolder:
    """The base of `dist.Run`, which adds the batches."""

    shared_files: Sequence[Path]
    last_lr_share: Callable[..., float]

    def __init__(self, args: Args, mesh: Mesh, samples: int, identity: dict, script: str) -> None:
        """`identity` holds what must not change before a resume. Nothing is written yet."""
        self.args = args
        self.mesh = mesh
        self.samples = samples
        self.script = Path(script)
        self.kernels: Sequence[str] | None = None  # those that the model calls for, for `start` to say
        self.save_in_background = False  # if so, a mid-run checkpoint appears after `save` returns
        self.writer = background.Writer(mesh.device)
        self.identity = resuming.as_stored(identity | {"--seed": args.seed, "--optimizer": args.optimizer})
        new_name = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
        self.folder: Path = args.out_dir or Path("out", new_name)
        if args.compile_only:  # a run of one step that leaves nothing behind
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            args.steps = 1
        self.locked = False
        self.folder, self.checkpoint, state = mesh.first(self._inspect)

        self.step: int = state.get("step", 0)  # updates done
        self.position: int = state.get("position", 0)  # in the stream of samples
        self.tokens = state.get("tokens", 0) if mesh.rank == 0 else 0  # each rank counts its own
        self.global_batch = args.batch_size * args.grad_accum * mesh.dp_size
        self.end = self._find_end()
        self.steps = self.step + math.ceil((self.end - self.position) / self.global_batch)

        self.signal = 0
        self.stopping = False
        self.mid_round = False  # GRPO draws several steps' answers at once
        self.round_start = (self.step, self.position)
        self.unread: list[tuple[int, dict, dict]] = []  # metrics that wait for --sync-every
        self.profiler: Any = None
        self.step_ended: float | None = None

    def _find_end(self) -> int:
        end = resuming.stream_end(self.args, self.samples)
        if self.args.steps:
            end = min(end, self.position + (self.args.steps - self.step) * self.global_batch)
        return max(self.position, math.ceil(end))

    # ---- Starting --------------------------------------------------------------------------------

    def _inspect(self) -> tuple[Path, Path | None, dict]:
        if not (self.folder / "metrics.jsonl").exists() and not checkpoints(self.folder):
            return self.folder, *resuming.from_elsewhere(self.identity, self.samples, self.args)
        if not (self.args.resume and self.args.training):
            advice = "add --resume to go on, or name another"
            raise UserError(f"--out-dir {self.folder} already holds a run; {advice}")
        self._lock()
        return self.folder, *resuming.from_own_folder(self.folder, self.identity, self.args)

    def _lock(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        file = cleanup.enter_context((self.folder / ".lock").open("w"))
        try:  # the system drops the lock when the process ends, however it ends
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = f"another run is writing to --out-dir {self.folder}"
            raise UserError(f"{problem}; stop it, or name another") from None
        self.locked = True

    def _open(self) -> set[int]:
        """Returns the steps that have been validated."""
        if not self.locked:
            self._lock()
            if (self.folder / "metrics.jsonl").exists():
                raise UserError(f"another run took --out-dir {self.folder} while this one was starting")
        self.metrics = Metrics(self.folder, self.step, self.args)
        forks.keep_source(self.folder / "source", [self.script, *self.shared_files], self.step)
        return {line["step"] for line in self.metrics.rows if "val_loss" in line}

    def start(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Take the folder and restore the optimizer. SIGTERM and Ctrl-C now wait for a step's end."""
        self.validated = self.mesh.first(self._open)
        self.writer.wait_at_exit()  # while the folder is still locked
        self._say_device(optimizer)
        if optimizer is None:
            return
        self.optimizer = optimizer
        self._say_plan(model)
        if self.checkpoint:
            optimizer.load(self.checkpoint / "optimizer.safetensors")
            changes = resuming.changed_flags(stored_flags(self.checkpoint), self.args)
            say(f"resuming from {self.checkpoint}{changes}")
        if threading.current_thread() is threading.main_thread():
            for kind in signal.SIGTERM, signal.SIGINT:
                earlier = signal.signal(kind, self._on_signal)
                cleanup.callback(signal.signal, kind, earlier)

    def _say_device(self, optimizer: Optimizer | None) -> None:
        mesh = self.mesh
        name = torch.cuda.get_device_name() if mesh.device.type == "cuda" else mesh.device.type.upper()
        say(f"device: {mesh.size} x {name}, {str(mesh.dtype).removeprefix('torch.')}")
        if self.kernels is None:
            return
        wanted = set(self.kernels)
        if mesh.ring.size > 1:
            wanted.add("attention")
        if any(param.method == "muon" for param in getattr(optimizer, "param_states", {}).values()):
            wanted.add("gram")
        names = backends.in_use(sorted(wanted), torch.empty(0, dtype=mesh.dtype, device=mesh.device))
        where = "Triton's interpreter" if backends.interpreted else "Triton"
        say(f"        kernels: {', '.join(names)} in {where}" if names else "        kernels: plain torch")

    def _say_plan(self, model: nn.Module) -> None:
        args = self.args
        size = sum(parameter.numel() for parameter in trained(model).values())
        length = f"{self.steps:,} steps of {self.global_batch} samples"
        say(f"plan:   {length}, {size:,} weights trained, in {self.folder}")
        if self.steps > (args.lr_decay_steps or math.inf) and not self.last_lr_share():
            warn(f"the rate is 0 after --lr-decay-steps {args.lr_decay_steps}; see --min-lr-ratio")
        if self.step == self.steps:
            warn("this run is over. --steps and --epochs count from its start, so raise one to train it further")
        elif self.steps < 50 and not (args.steps or args.epochs):
            warn("one pass over so little data will teach little; for a longer run, give --epochs or --steps")

    def _on_signal(self, kind: int, frame: Any) -> None:
        if self.signal == kind == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = kind

    # ---- Steps -----------------------------------------------------------------------------------

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the loop."""
        hidden = not is_watched()
        bar = progress(None, "training", initial=self.step, total=self.steps, unit="step", disable=hidden)
        self.bar = cleanup.enter_context(bar)
        self.lap = Lap(self.step)
        self.profiled_step = min(self.step + 3, self.steps) if self.args.profile else None
        yield
        self.bar.close()

    @contextmanager
    def next_step(self, mid_round: bool) -> Iterator[None]:
        """Around the loop's body. What follows `log_step` there does not count against the speed."""
        if not self.mid_round:
            self.round_start = (self.step, self.position)
        self.mid_round = mid_round
        self.step += 1
        self.position = min(self.position + self.global_batch, self.end)
        # Dropout restarts from the step's own seed, so a checkpoint need not hold any random state.
        seed = seed_from(self.args.seed, self.step, self.mesh.rank)
        if self.mesh.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        if self.step == self.profiled_step and self.mesh.rank == (self.args.profile_stage or 0):
            self.profiler = torch.profiler.profile(acc_events=True)
            self.profiler.start()
        self.step_ended = None
        yield
        if self.step_ended is not None:
            self.lap.paused += time.perf_counter() - self.step_ended

    def due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    @property
    def save_due(self) -> bool:
        if self.mid_round or self.args.compile_only:
            return False
        if self.step == self.steps or self.stopping:
            return True
        first_step, first_position = self.round_start
        by_steps = passes(self.args.save_every, first_step, self.step)
        by_epochs = passes((self.args.save_per_epochs or 0) * self.samples, first_position, self.position)
        return by_steps or by_epochs

    @property
    def eval_due(self) -> bool:
        """Also before the first step, so that a fault in validation shows at once."""
        wanted = self.step == 0 or self.due(self.args.eval_every)
        return wanted and self.step not in self.validated and not self.args.compile_only

    # ---- Metrics ---------------------------------------------------------------------------------

    def log_step(
        self, loss: Tensor, grad_norm: Tensor, lr: float, tokens: int, flops: float = 0, **others: Tensor | float
    ) -> None:
        """Count a step. `loss` and `others` are this rank's parts of a sum, the counts its team's.

        Only a step that logs, saves or validates reads anything from the device.
        """
        if self.profiler:
            write_profile(self.profiler, self.folder / "profile", self.step, self.mesh)
            self.profiler = None
        if self.mesh.team.me == 0:
            self.tokens += tokens
            self.lap.tokens += tokens
            self.lap.flops += flops
        # All ranks must stop after the same step. If a write has failed, the next `save` says so.
        self.stopping = self.mesh.sum(self.signal or self.writer.has_failed()) > 0
        self.bar.update()
        if self.step == 1 or self.due(self.args.log_every):
            parts = {"loss": loss, "tokens": self.tokens, **others}
            self.unread.append((self.step, {"lr": lr, "grad_norm": grad_norm}, parts))
        if self.save_due or self.eval_due or (self.unread and self.due(self.args.sync_every)):
            self._check_finite()  # which also waits for the device, before the clock is paused
            self._write_lines()
        self.step_ended = time.perf_counter()

    def _check_finite(self) -> None:
        bad = int(self.optimizer.bad_streak)
        if bad >= self.args.patience:
            raise UserError(
                f"the {bad} steps up to step {self.step} had gradients that were not finite. The weights "
                "never took them, and earlier checkpoints stand. Try a lower --lr, or --dtype bf16"
            )

    def _write_lines(self) -> None:
        if not self.unread:
            return
        mine = [[float(part) for part in parts.values()] for *_, parts in self.unread]
        sums = np.sum(self.mesh.gather(mine), axis=0).tolist()
        speed = self.lap.speed(self.mesh)
        for (step, known, parts), values in zip(self.unread, sums, strict=True):
            line = dict(zip(parts, values, strict=True))
            line |= {name: float(value) for name, value in known.items()} | speed
            if self.mesh.rank == 0:
                self.metrics.write(step, line | {"tokens": int(line["tokens"])})

        summary = "".join(f"{name} {line[name]:.4f}, " for name in parts if name != "tokens")
        summary += f"{speed['tokens_per_s']:,.0f} tokens/s"
        self.bar.set_postfix_str(summary)
        if self.bar.disable:
            say(f"step {step}/{self.steps}: {summary}, {self.lap.time_left(self.step, self.steps)} left")
        self.unread = []
        self.lap = Lap(self.step)

    def log_validation(self, val_loss: float, **others: float) -> None:
        values = {"val_loss": val_loss, **others}
        if self.mesh.rank == 0:
            self.metrics.write(self.step, values)
        say(f"step {self.step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items()))

    def sample_path(self, suffix: str) -> Path:
        (self.folder / "samples").mkdir(exist_ok=True)
        return self.folder / "samples" / f"step-{self.step}{suffix}"

    # ---- Checkpoints -----------------------------------------------------------------------------

    def save(self, export: Callable[[Path], None]) -> None:
        """Write a checkpoint, with the model's files from `export(folder)`. After a signal, exit."""
        self.mesh.first(self.writer.wait)  # for the one before
        partial = self.folder / ".checkpoint.partial"
        path = self.folder / f"checkpoint-{self.step}"
        state = {
            "step": self.step,
            "position": self.position,
            "tokens": int(self.mesh.sum(self.tokens)),
            "identity": self.identity,
            "flags": dict(vars(self.args)),
        }
        in_background = self.save_in_background and self.step < self.steps and not self.stopping
        room = background.spare_memory() if in_background else 0
        snapshot = background.Snapshot(partial, room, self.mesh.pin_memory)

        def seal() -> None:
            with writing_checkpoint(partial, path):
                publish(partial, path, state | {"checksums": snapshot.write()}, self.args.keep_last)

        with writing_checkpoint(partial, path), snapshot:
            if self.mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # left by a run killed while saving
                partial.mkdir()
            export(partial)
            self.optimizer.save(partial / "optimizer.safetensors")
        self.mesh.first(lambda: self.writer.submit(seal) if snapshot.held else seal())
        self.checkpoint = path
        if self.stopping:
            say(f"stopped and saved {path}. To go on, add: --resume --out-dir {shlex.quote(str(self.folder))}")
            raise SystemExit(128 + max(self.mesh.gather(self.signal)))

    def finish(self, *flags: str) -> None:
        """Say where the result is, and the command that tries it."""
        self.writer.wait()
        if self.args.compile_only:
            say(f"done: one step is compiled, in {os.environ.get('TORCHINDUCTOR_CACHE_DIR')}")
        else:
            forks.say_done(self.checkpoint, self.script, *flags)


def passes(every: int, before: int, now: int) -> bool:
    """Whether a count has reached a multiple of `every` since `before`."""
    return every > 0 and now // every > before // every
