"""A run's bookkeeping, from its start to its end or a stop: its `Progress`, its `RunFolder` and its `StepLog`."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from plaintrain import backends, forks, messages, ranks, stopping
from plaintrain.checkpoints import held_out, resuming, stored_flags
from plaintrain.checkpoints.probes import Probe
from plaintrain.cli import Args
from plaintrain.context import context
from plaintrain.messages import UserError, cleanup, is_watched, naming, say, warn
from plaintrain.order import seed_from
from plaintrain.parameters import parameters, trained
from plaintrain.ranks import Mesh
from plaintrain.runs import guards
from plaintrain.runs.folder import RunFolder
from plaintrain.runs.metrics import StepLog
from plaintrain.runs.progress import Progress
from plaintrain.runs.state import State

if TYPE_CHECKING:
    from dist import Optimizer

MOST_UNSAVED = 30 * 60  # seconds


class Result(NamedTuple):
    """What a trainer's `main` returns."""

    checkpoint: Path | None  # the last one
    metrics: list[dict]  # the rows of metrics.jsonl
    folder: Path


def of_progress(name: str) -> Any:
    def refuse(*_: object) -> None:
        raise UserError(guards.reason_against(f"run.{name}"))

    return property(lambda run: getattr(run.progress, name), refuse)


class BaseRun:
    """The base of `dist.Run`, which adds the batches."""

    shared_files: Sequence[Path]
    last_lr_share: Callable[..., float]
    export: Any = None  # writes the model into a folder. Known before the loop, it lets a stop save in mid-validation.
    load_again: Any = None
    make_batch: Any = None
    is_in_loop = False
    budget: dict | None = None

    def __init__(self, args: Args, mesh: Mesh, samples: int, identity: dict, script: str) -> None:
        """`identity` holds what must not change before a resume. Nothing is written yet."""
        self.args = args
        self.mesh = mesh
        self.script = Path(script)
        self.aids: list[Any] = []  # each has `before_step` and `after_step`; see debugging/
        optimizer = args.optimizer.rpartition(":")[2]  # its file may move
        identity = identity | {"--seed": args.seed, "--optimizer": optimizer, "--overfit": args.overfit}
        identity = resuming.as_stored(identity)
        self.files = RunFolder(args, mesh)
        with ranks.waiting_for_the_disk(mesh, args.timeout):
            self.checkpoint, state = mesh.first(lambda: self.files.inspect(identity, samples))
        # --model may now be the run's own checkpoint, which does not tell what the run began from.
        began_from = {name: x for name, x in state.get("identity", {}).items() if not name.startswith("--")}
        self.identity = began_from | identity
        self.has_old_split = bool(state.get("split_by_position")) and held_out.has_old_split(args)
        global_batch = args.batch_size * args.grad_accum * mesh.dp_size
        self.progress = Progress(
            args, samples, args.batch_tokens // args.seq_len if args.batch_tokens else global_batch, state
        )
        if (before := state.get("schedule", {}).get("batch")) not in (None, self.progress.global_batch):
            say(f"the global batch was {before} samples, and is now {self.progress.global_batch}")
        self.log = StepLog(self.progress, mesh)
        self.state = State(self.checkpoint if args.training else None, mesh)  # a fork's own
        self.saved_step = self.step
        self.saved_time = time.monotonic()

    folder = property(lambda self: self.files.path)
    step = of_progress("step")
    steps = of_progress("steps")
    global_batch = of_progress("global_batch")
    schedule_step = of_progress("schedule_step")
    schedule_steps = of_progress("schedule_steps")
    save_due = of_progress("save_due")
    eval_due = of_progress("eval_due")

    def work_left(self, flops_per_sample: float = 1) -> tuple[float, int]:
        """FLOPs, or by default samples, and steps."""
        return flops_per_sample * (self.progress.end - self.progress.position), self.steps - self.step

    def state_budget(self, weights: int, tokens_a_sample: int, flops_a_token: float) -> None:
        """Print the size of the whole run. Its checkpoints record it."""
        tokens = self.progress.earlier_tokens + self.progress.end * tokens_a_sample
        self.budget = {"weights": weights, "tokens": tokens, "flops": tokens * flops_a_token}
        say(f"budget: {weights:,} weights, {tokens:,} tokens, {self.budget['flops']:.3g} FLOPs")

    # ---- Starting --------------------------------------------------------------------------------

    def start(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        export: Any = None,
        kernels: Sequence[str] = (),
        probe: Probe | None = None,
    ) -> None:
        """Take the folder and restore the optimizer. From here on, a request to stop leads to a save.

        `kernels` are those that the model calls for, for saying which are in use. With a `probe`, a checkpoint is
        refused if this code computes something else than the code that wrote it.
        """
        args = self.args
        self.model = model
        self.probe = probe
        if probe:
            probe.check(self.checkpoint)
        optimizer_file = args.optimizer.rpartition(":")[0] if optimizer else ""
        source_files = [self.script, *self.shared_files, *map(Path, filter(None, [optimizer_file]))]
        self.progress.validated, context.places = self.mesh.first(lambda: self.files.open(self.step, source_files))
        self.files.writer.wait_at_exit()  # while the folder is still locked
        sizes: Counter = Counter()  # of the weights that each of the optimizer's methods takes
        for param in getattr(optimizer, "param_states", {}).values():
            sizes[param.method] += param.parameter.numel()
        say_device(self.mesh, [*kernels, "gram"] if sizes["muon"] else kernels)
        if optimizer is None:
            return
        self.optimizer = optimizer
        self.export = export or self.export
        size = sum(parameter.numel() for parameter in trained(model).values())
        self._say_plan(size, sizes)
        if self.checkpoint:
            optimizer.load(self.checkpoint / "optimizer.safetensors")
            say(f"resuming from {self.checkpoint}{resuming.changed_flags(stored_flags(self.checkpoint), args)}")
        elif args.resume:
            say(f"--resume: {self.folder} has no checkpoint, so the run starts afresh")
        if args.profile and self.mesh.rank == (args.profile_stage or 0):
            from plaintrain.runs.profiles import Profiler

            self.aids.append(Profiler(self.progress, self.folder / "profile", self.mesh))
        end = args.time_limit.end if args.time_limit else math.inf
        stopping.listen(self.mesh, end, checkpoint_bytes=12 * size)  # with AdamW's state
        cleanup.push(self._save_if_stopped)
        self._allow_stops()

    def _say_plan(self, size: int, by_method: Counter) -> None:
        args = self.args
        length = f"{self.steps:,} steps of {self.progress.global_batch} samples"
        say(f"plan:   {length}, {size:,} weights trained, in {self.folder}")
        say("        " + ", ".join(f"{size:,} by {method}" for method, size in by_method.most_common()))
        if self.steps > (args.lr_decay_steps or math.inf) and not self.last_lr_share():
            warn(f"the rate is 0 after --lr-decay-steps {args.lr_decay_steps}; see --min-lr-ratio")
        if self.step == self.steps:
            warn("this run is over. --steps, --epochs and --tokens count from its start, so raise one to go on")
        elif self.steps < 50 and not (args.steps or args.epochs or args.tokens):
            warn("one pass over so little data will teach little; for a longer run, give --epochs or --steps")

    # ---- Steps -----------------------------------------------------------------------------------

    @contextmanager
    def training(self, make: Callable) -> Iterator[None]:
        """Around the loop, whose batches come from `make`."""
        self.guard = guards.Guard(self.args, self.progress, self.optimizer, parameters(self.model), make)
        hidden = not is_watched()
        bar = messages.progress(None, "training", initial=self.step, total=self.steps, unit="step", disable=hidden)
        self.log.bar = cleanup.enter_context(bar)
        cleanup.callback(vars(self).update, load_again=None, make_batch=None)  # they would keep this run in memory
        self.log.start_lap()
        self._end_validation()
        self.is_in_loop = True
        yield
        self.is_in_loop = False
        bar.close()

    @contextmanager
    def next_step(self, mid_round: bool) -> Iterator[None]:
        """Around the loop's body. What follows `log_step` there does not count against the speed."""
        stopping.watch.can_stop = False
        self.step_began = time.monotonic()
        self.step_ended: float | None = None
        self.progress.advance(mid_round)
        self.seed_dropout(self.step)
        for aid in self.aids:
            aid.before_step()
        yield
        self.guard.check()
        if self.step == self.saved_step + 1:
            self.state.as_text()  # so that what cannot be saved shows at once
        if self.step_ended is not None:
            self.log.paused += time.perf_counter() - self.step_ended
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
            self.progress.validated.add(self.step)

    # ---- Metrics ---------------------------------------------------------------------------------

    def log_step(
        self, loss: Tensor, grad_norm: Tensor, lr: float, tokens: int, flops: float = 0, **others: Any
    ) -> None:
        """Count a step. `loss` and `others` are this rank's parts of a sum, the counts its team's.

        One of `others` may instead be a `Mean` or a `Max`.
        Only a step that logs, saves or validates reads anything from the device.
        """
        progress = self.progress
        log = self.log
        if self.mesh.team.me == 0:
            uncounted = 0 if progress.flops else progress.tokens  # a checkpoint may have none of its own
            progress.flops += flops * (1 + uncounted / max(1, tokens))
            progress.tokens += tokens
            log.tokens += tokens
            log.flops += flops
        deadline = stopping.watch.deadline
        deadline.step_seconds = max(deadline.step_seconds, time.monotonic() - self.step_began)
        # All ranks must stop after the same step. If a write has failed, the next `save` says so.
        must_stop = bool(stopping.watch.status() or self.files.writer.has_failed())
        is_overdue = self.args.save_every is None and time.monotonic() - self.saved_time > MOST_UNSAVED
        votes = self.mesh.sum(must_stop + is_overdue / (2 * self.mesh.size))  # two questions in one all-reduce
        progress.stopping = votes >= 1
        progress.is_overdue = votes > 0
        log.bar.update()
        if progress.log_due:
            parts = {"loss": loss, "tokens": progress.tokens, "flops": progress.flops, **others}
            log.unread.append((self.step, {"lr": lr, "grad_norm": grad_norm}, parts))
        may_wait = self.save_due or self.eval_due or bool(log.unread and progress.due(self.args.sync_every))
        for aid in self.aids:
            aid.after_step(grad_norm, may_wait)
        self._allow_stops()
        if may_wait:
            self._check_finite()  # which also waits for the device, before the clock is paused
            log.write(self.files.metrics)
        self.step_ended = time.perf_counter()

    def _check_finite(self) -> None:
        bad = int(self.optimizer.bad_streak)
        if bad >= self.args.patience:
            raise UserError(
                f"the {bad} steps up to step {self.step} had gradients that were not finite. The weights "
                "never took them, and earlier checkpoints stand. Try a lower --lr, or --dtype bf16"
            )

    def log_validation(self, val_loss: float, **others: float) -> None:
        values = {"val_loss": val_loss, **others}
        if self.files.metrics:
            self.files.metrics.write(self.step, values)
            if self.checkpoint and self.step == self.saved_step:
                self.files.writer.submit(self.files.keeper.tidy)  # in its turn: that checkpoint may not be written yet
        say(f"step {self.step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items()))

    def sample_path(self, suffix: str) -> Path:
        (self.folder / "samples").mkdir(exist_ok=True)
        return self.folder / "samples" / f"step-{self.step}{suffix}"

    def write_sample(self, text: str) -> None:
        if self.mesh.rank == 0:
            with naming(path := self.sample_path(".txt")):
                path.write_text(text, encoding="utf-8")

    # ---- Checkpoints, and the end ----------------------------------------------------------------

    def save(self, export: Callable[[Path], None] | None = None) -> None:
        """Write a checkpoint. In mid-run it appears only after this returns. If asked to stop, exit."""
        progress = self.progress
        state = {
            "step": self.step,
            "steps": self.steps,
            "position": progress.position,
            "earlier_tokens": progress.earlier_tokens,
            "tokens": int(self.mesh.sum(progress.tokens)),
            "flops": self.mesh.sum(progress.flops),
            "budget": self.budget,
            "schedule": dict(progress.schedule),
            "identity": self.identity,
            "revisions": dict(context.revisions),
            "flags": resuming.stored_form(self.args),
            "split_by_position": self.has_old_split,
            "learnt": context.learnt,
            "command": self.args.typed,
            "ranks": self.mesh.size,
            "probe": self.probe and self.probe.record(),
        }

        def write(folder: Path) -> None:
            (export or self.export)(folder)
            self.optimizer.save(folder / "optimizer.safetensors")
            self.state.save(folder)

        in_background = self.step < self.steps and not progress.stopping
        with ranks.waiting_for_the_disk(self.mesh, self.args.timeout):
            self.checkpoint = self.files.save(state, write, in_background)
        self.saved_step = self.step
        self.saved_time = time.monotonic()
        if progress.stopping:
            self._exit()

    def _allow_stops(self) -> None:
        """Between two steps, long work may be left unfinished."""
        stopping.watch.can_stop = bool(self.export) and not self.progress.mid_round

    def _save_if_stopped(self, kind: type | None, *_: object) -> None:
        """`Stop` has come out of a validation, or out of GRPO's answers for the next step."""
        if kind is not stopping.Stop:
            return
        stopping.watch.can_stop = False
        self.progress.stopping = True
        metrics = self.files.metrics
        if metrics and self.eval_due:  # so that a resume does all of it again
            metrics.keep([row for row in metrics.rows if row["step"] < self.step or "val_loss" not in row])
        self.log.write(metrics)
        if self.step > self.saved_step:
            self.save()
        with ranks.waiting_for_the_disk(self.mesh, self.args.timeout):
            self.mesh.first(self.files.writer.wait)
        self._exit()

    def _exit(self) -> None:
        done = f"stopped and saved {self.checkpoint}" if self.checkpoint else "stopped before the first step"
        say(f"{done}. To go on, add: --resume --out-dir {shlex.quote(str(self.folder))}")
        raise SystemExit(max(self.mesh.gather(stopping.watch.status())))

    def result(self) -> Result:
        """Every rank must call."""
        rows = self.mesh.first(lambda: self.files.metrics.rows if self.files.metrics else [])
        return Result(self.checkpoint, rows, self.folder)

    def finish(self, *flags: str) -> Result:
        """Say where the result is, and the command that tries it."""
        stopping.watch.can_stop = False
        if self.is_in_loop and self.step > self.saved_step and self.export:  # a fork has left it by `break`
            self.log.write(self.files.metrics)
            self.save()
        self.files.writer.wait()
        if self.args.compile_only:
            say(f"done: one step is compiled, in {os.environ.get('TORCHINDUCTOR_CACHE_DIR')}")
            return self.result()
        if self.mesh.rank == 0:
            self.files.keeper.say_best(last=self.checkpoint)
        forks.say_done(self.checkpoint, self.script, *flags)
        return self.result()


def say_device(mesh: Mesh, kernels: Sequence[str]) -> None:
    name = torch.cuda.get_device_name() if mesh.device.type == "cuda" else mesh.device.type.upper()
    say(f"device: {mesh.size} x {name}, {str(mesh.dtype).removeprefix('torch.')}")
    wanted = {*kernels, "attention"} if mesh.ring.size > 1 else set(kernels)
    names = backends.in_use(sorted(wanted), torch.empty(0, dtype=mesh.dtype, device=mesh.device))
    where = "Triton's interpreter" if backends.interpreted else "Triton"
    say(f"        kernels: {', '.join(names)} in {where}" if names else "        kernels: plain torch")
