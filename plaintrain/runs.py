"""Where a run stands, and its folder: what is due, metrics, checkpoints, and stopping when asked."""

from __future__ import annotations

import math
import os
import shlex
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from plaintrain import backends, background, forks, hub, ranks, resuming, stopping
from plaintrain.checkpoints import Keeper, checkpoints, publish, stored_flags, writing_checkpoint
from plaintrain.cli import Args
from plaintrain.interrupts import handling_signals, interrupt
from plaintrain.messages import UserError, cleanup, is_watched, naming, progress, say, warn
from plaintrain.metrics import Lap, Metrics, write_profile
from plaintrain.order import seed_from
from plaintrain.parameters import trained

if TYPE_CHECKING:
    from dist import Mesh, Optimizer


class RunFolder:
    """The base of `dist.Run`, which adds the batches."""

    shared_files: Sequence[Path]
    last_lr_share: Callable[..., float]
    export: Any = None  # what `save` is given. Set before `start`, it lets a stop save in the midst of validation.
    load_again: Any = None
    schedule_steps = 0  # see `schedule_step`

    def __init__(self, args: Args, mesh: Mesh, samples: int, identity: dict, script: str) -> None:
        """`identity` holds what must not change before a resume. Nothing is written yet."""
        self.args = args
        self.mesh = mesh
        self.samples = samples
        self.script = Path(script)
        self.kernels: Sequence[str] | None = None  # those that the model calls for, for `start` to say
        self.save_in_background = False  # if so, a mid-run checkpoint appears after `save` returns
        self.aids: list[Any] = []  # see debugging.py
        self.writer = background.Writer(mesh.device)
        optimizer = args.optimizer.rpartition(":")[2]  # its file may move
        self.identity = resuming.as_stored(identity | {"--seed": args.seed, "--optimizer": optimizer})
        self.identity["--overfit"] = args.overfit
        new_name = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
        self.folder: Path = args.out_dir or Path("out", new_name)
        if args.compile_only:  # a run of one step that leaves nothing behind
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            args.steps = 1
        self.locked = False
        with ranks.waiting_for_the_disk(mesh, args.timeout):
            self.folder, self.checkpoint, state = mesh.first(self._inspect)
        self.identity = state.get("identity", {}) | self.identity  # --model may now be the run's own checkpoint

        self.step: int = state.get("step", 0)  # updates done
        self.position: int = state.get("position", 0)  # in the stream of samples
        self.tokens = state.get("tokens", 0) if mesh.rank == 0 else 0  # each rank counts its own
        self.global_batch = args.batch_size * args.grad_accum * mesh.dp_size
        self.end = self._find_end()
        self.steps = self.step + math.ceil((self.end - self.position) / self.global_batch)
        self.saved_step = self.step

        self.schedule_samples, self.schedule_batch = resuming.schedule_clock(state, self.global_batch)
        if self.end < resuming.stream_end(args, samples):  # --steps ends the run, so its share is that of the steps
            self.schedule_samples = self.step * self.global_batch
            self.schedule_batch = self.global_batch
        self.schedule_steps = math.ceil((self.schedule_samples + self.end - self.position) / self.schedule_batch)

        self.stopping = False
        self.mid_round = False  # GRPO draws several steps' answers at once
        self.round_start = (self.step, self.position)
        self.unread: list[tuple[int, dict, dict]] = []  # metrics that wait for --sync-every
        self.profiler: Any = None
        self.step_began = time.monotonic()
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
        lock = FileLock(self.folder / ".lock")
        cleanup.enter_context(handling_signals(interrupt))  # without flock, a sudden end would leave it locked
        try:
            cleanup.enter_context(lock.acquire(blocking=False))
        except Timeout:
            problem = f"another run is writing to --out-dir {self.folder}; stop it, or name another"
            raise UserError(f"{problem}. If it was killed on a disk without flock, delete {lock.lock_file}") from None
        self.locked = True

    def _open(self) -> set[int]:
        """Returns the steps that have been validated."""
        if not self.locked:
            self._lock()
            if (self.folder / "metrics.jsonl").exists():
                raise UserError(f"another run took --out-dir {self.folder} while this one was starting")
        shutil.rmtree(self.folder / ".checkpoint.partial", ignore_errors=True)  # left by a run that was killed
        for partial in [*self.folder.glob(".*.partial"), *self.folder.glob("s*/**/.*.partial")]:
            partial.unlink()
        self.metrics = Metrics(self.folder, self.step, self.args)
        self.keeper = Keeper(self.folder, self.metrics.val_losses, self.args.keep_last, self.args.keep_best)
        self.keeper.link_best()
        forks.keep_source(self.folder / "source", [self.script, *self.shared_files], self.step)
        return {line["step"] for line in self.metrics.rows if "val_loss" in line}

    def start(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Take the folder and restore the optimizer. From here on, a request to stop leads to a save."""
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
        stopping.listen(self.mesh, self._deadline(model))
        cleanup.push(self._save_if_stopped)
        self._allow_stops()

    def _deadline(self, model: nn.Module) -> stopping.Deadline | None:
        if not self.args.deadline:
            return None
        slack = min(300, max(0, self.args.deadline - time.time()) / 20)
        size = 12 * sum(parameter.numel() for parameter in trained(model).values())  # with AdamW's state
        return stopping.Deadline(self.args.deadline, slack, save_seconds=size / stopping.DISK_SPEED)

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
        sizes: Counter = Counter()
        for param in getattr(self.optimizer, "param_states", {}).values():
            sizes[param.method] += param.parameter.numel()
        say("        " + ", ".join(f"{size:,} by {method}" for method, size in sizes.most_common()))
        if self.steps > (args.lr_decay_steps or math.inf) and not self.last_lr_share():
            warn(f"the rate is 0 after --lr-decay-steps {args.lr_decay_steps}; see --min-lr-ratio")
        if self.step == self.steps:
            warn("this run is over. --steps and --epochs count from its start, so raise one to train it further")
        elif self.steps < 50 and not (args.steps or args.epochs):
            warn("one pass over so little data will teach little; for a longer run, give --epochs or --steps")

    # ---- Steps -----------------------------------------------------------------------------------

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the loop."""
        hidden = not is_watched()
        bar = progress(None, "training", initial=self.step, total=self.steps, unit="step", disable=hidden)
        self.bar = cleanup.enter_context(bar)
        cleanup.callback(setattr, self, "load_again", None)  # it refers to this run, and so would keep it in memory
        self.lap = Lap(self.step)
        self._end_validation()
        self.profiled_step = min(self.step + 3, self.steps) if self.args.profile else None
        yield
        self.bar.close()

    @contextmanager
    def next_step(self, mid_round: bool) -> Iterator[None]:
        """Around the loop's body. What follows `log_step` there does not count against the speed."""
        if not self.mid_round:
            self.round_start = (self.step, self.position)
        self.mid_round = mid_round
        stopping.watch.can_stop = False
        self.step_began = time.monotonic()
        self.step += 1
        self.schedule_samples += self.global_batch
        self.step_start = self.position
        self.position = min(self.position + self.global_batch, self.end)
        self.seed_dropout(self.step)
        for aid in self.aids:
            aid.before_step()
        if self.step == self.profiled_step and self.mesh.rank == (self.args.profile_stage or 0):
            self.profiler = torch.profiler.profile(acc_events=True)
            self.profiler.start()
        self.step_ended = None
        yield
        if self.step_ended is not None:
            self.lap.paused += time.perf_counter() - self.step_ended
        self._end_validation()

    def seed_dropout(self, step: int) -> None:
        """It restarts from the step's own seed, so a checkpoint need not hold any random state."""
        seed = seed_from(self.args.seed, step, self.mesh.rank)
        if self.mesh.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _end_validation(self) -> None:
        if self.eval_due:
            stopping.check()  # a rank that has left its sample unfinished waits for the others here
            self.validated.add(self.step)

    @property
    def schedule_step(self) -> float:
        """`step`, unless an --epochs run was resumed with another global batch. It goes up to `schedule_steps`."""
        whole, rest = divmod(self.schedule_samples - self.global_batch, self.schedule_batch)
        return 1 + whole + (rest and rest / self.schedule_batch)

    def due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    @property
    def log_due(self) -> bool:
        return self.step == 1 or self.due(self.args.log_every)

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
        if deadline := stopping.watch.deadline:
            deadline.step_seconds = max(deadline.step_seconds, time.monotonic() - self.step_began)
        # All ranks must stop after the same step. If a write has failed, the next `save` says so.
        self.stopping = self.mesh.sum(stopping.watch.status() or self.writer.has_failed()) > 0
        self.bar.update()
        if self.log_due:
            parts = {"loss": loss, "tokens": self.tokens, **others}
            self.unread.append((self.step, {"lr": lr, "grad_norm": grad_norm}, parts))
        may_wait = self.save_due or self.eval_due or bool(self.unread and self.due(self.args.sync_every))
        for aid in self.aids:
            aid.after_step(grad_norm, may_wait)
        self._allow_stops()
        if may_wait:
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
            if self.checkpoint and self.step == self.saved_step:
                self.writer.submit(self.keeper.tidy)  # in its turn, as that checkpoint may not be written yet
        say(f"step {self.step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items()))

    def sample_path(self, suffix: str) -> Path:
        (self.folder / "samples").mkdir(exist_ok=True)
        return self.folder / "samples" / f"step-{self.step}{suffix}"

    def write_sample(self, text: str) -> None:
        with naming(path := self.sample_path(".txt")):
            path.write_text(text, encoding="utf-8")

    # ---- Checkpoints -----------------------------------------------------------------------------

    def save(self, export: Callable[[Path], None]) -> None:
        """Write a checkpoint, with the model's files from `export(folder)`. If asked to stop, exit."""
        with ranks.waiting_for_the_disk(self.mesh, self.args.timeout):
            self._write_checkpoint(export)
        if self.stopping:
            self._exit()

    def _write_checkpoint(self, export: Callable[[Path], None]) -> None:
        began = time.monotonic()
        self.mesh.first(self.writer.wait)  # for the one before
        partial = self.folder / ".checkpoint.partial"
        path = self.folder / f"checkpoint-{self.step}"
        state = {
            "step": self.step,
            "position": self.position,
            "tokens": int(self.mesh.sum(self.tokens)),
            "schedule": {"samples": self.schedule_samples, "batch": self.schedule_batch},
            "identity": self.identity,
            "revisions": dict(hub.commits),
            "flags": dict(vars(self.args)),
        }
        in_background = self.save_in_background and self.step < self.steps and not self.stopping
        room = background.spare_memory() if in_background else 0
        snapshot = background.Snapshot(partial, room, self.mesh.pin_memory)

        def seal() -> None:
            with writing_checkpoint(partial, path):
                publish(partial, path, state | {"checksums": snapshot.write()}, keep_last=0)
                self.keeper.tidy()
            if deadline := stopping.watch.deadline:
                deadline.save_seconds = max(deadline.save_seconds, time.monotonic() - began)

        with writing_checkpoint(partial, path), snapshot:
            if self.mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
            export(partial)
            self.optimizer.save(partial / "optimizer.safetensors")
        self.mesh.first(lambda: self.writer.submit(seal) if snapshot.held else seal())
        self.checkpoint = path
        self.saved_step = self.step

    # ---- Ending ----------------------------------------------------------------------------------

    def _allow_stops(self) -> None:
        """Between two steps, long work may be left unfinished."""
        stopping.watch.can_stop = bool(self.export) and not self.mid_round

    def _save_if_stopped(self, kind: type | None, *_: object) -> None:
        """`Stop` has come out of a validation, or out of GRPO's answers for the next step."""
        if kind is not stopping.Stop:
            return
        stopping.watch.can_stop = False
        self.stopping = True
        if self.mesh.rank == 0 and self.eval_due:  # so that a resume does all of it again
            rows = self.metrics.rows
            self.metrics.keep([row for row in rows if row["step"] < self.step or "val_loss" not in row])
        self._write_lines()
        if self.step > self.saved_step:
            self.save(self.export)
        with ranks.waiting_for_the_disk(self.mesh, self.args.timeout):
            self.mesh.first(self.writer.wait)
        self._exit()

    def _exit(self) -> None:
        done = f"stopped and saved {self.checkpoint}" if self.checkpoint else "stopped before the first step"
        say(f"{done}. To go on, add: --resume --out-dir {shlex.quote(str(self.folder))}")
        raise SystemExit(max(self.mesh.gather(stopping.watch.status())))

    def finish(self, *flags: str) -> None:
        """Say where the result is, and the command that tries it."""
        stopping.watch.can_stop = False
        self.writer.wait()
        if self.args.compile_only:
            say(f"done: one step is compiled, in {os.environ.get('TORCHINDUCTOR_CACHE_DIR')}")
        else:
            if self.mesh.rank == 0:
                self.keeper.say_best(last=self.checkpoint)
            forks.say_done(self.checkpoint, self.script, *flags)


def passes(every: int, before: int, now: int) -> bool:
    """Whether a count has reached a multiple of `every` since `before`."""
    return every > 0 and now // every > before // every
