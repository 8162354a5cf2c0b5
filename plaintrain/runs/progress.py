"""Where a run stands, and what is due at this step."""

import math

from plaintrain.checkpoints.resuming import stream_end
from plaintrain.cli import Args
from plaintrain.messages import is_first_rank


class Progress:
    """A run is a stretch of one endless stream of samples, from `position` to `end`. `state` is a checkpoint's."""

    def __init__(self, args: Args, samples: int, global_batch: int, state: dict) -> None:
        self.args = args
        self.samples = samples
        self.global_batch = global_batch
        self.step: int = state.get("step", 0)  # updates done
        self.position: int = state.get("position", 0)
        self.tokens: int = state.get("tokens", 0) if is_first_rank() else 0  # each rank counts its own
        self.flops: float = state.get("flops", 0) if is_first_rank() else 0
        self.earlier_tokens: int = state.get("earlier_tokens", 0)  # of other data, before a --resume-from
        by_epochs = stream_end(args, samples, self.earlier_tokens)
        by_steps = self.position + (args.steps - self.step) * global_batch if args.steps else math.inf
        self.end = max(self.position, math.ceil(min(by_epochs, by_steps)))
        self.steps = self.step + math.ceil((self.end - self.position) / global_batch)

        # An --epochs run keeps the steps that its schedule began with, so another global batch does not move its rate.
        self.schedule = {"samples": self.step * global_batch, "batch": global_batch}
        if by_epochs <= self.end:
            self.schedule |= state.get("schedule", {})
        self.schedule_steps = math.ceil((self.schedule["samples"] + self.end - self.position) / self.schedule["batch"])

        self.step_start = self.position
        self.mid_round = False  # GRPO draws several steps' answers at once
        self.round_start = (self.step, self.position)
        self.validated: set[int] = set()
        self.stopping = False
        self.is_overdue = False  # for a checkpoint, by the clock
        usual = max(500, 100 * math.ceil(self.steps / 2000))  # about 20 in a long run
        self.eval_every = usual if args.eval_every is None else args.eval_every
        self.save_every = usual if args.save_every is None else args.save_every

    def advance(self, mid_round: bool) -> None:
        if not self.mid_round:
            self.round_start = (self.step, self.position)
        self.mid_round = mid_round
        self.step += 1
        self.schedule["samples"] += self.global_batch
        self.step_start = self.position
        self.position = min(self.position + self.global_batch, self.end)

    @property
    def schedule_step(self) -> float:
        """`step`, unless an --epochs run was resumed with another global batch. It goes up to `schedule_steps`."""
        whole, rest = divmod(self.schedule["samples"] - self.global_batch, self.schedule["batch"])
        return 1 + whole + (rest and rest / self.schedule["batch"])

    def due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    @property
    def log_due(self) -> bool:
        return self.step == 1 or self.due(self.args.log_every)

    @property
    def save_due(self) -> bool:
        if self.mid_round or self.args.compile_only:
            return False
        if self.step == self.steps or self.stopping or self.is_overdue:
            return True
        first_step, first_position = self.round_start
        by_steps = passes(self.save_every, first_step, self.step)
        by_epochs = passes((self.args.save_per_epochs or 0) * self.samples, first_position, self.position)
        return by_steps or by_epochs

    @property
    def eval_due(self) -> bool:
        """Also before the first step, so that a fault in validation shows at once."""
        wanted = self.step == 0 or self.due(self.eval_every)
        return wanted and self.step not in self.validated and not self.args.compile_only


def passes(every: int, before: int, now: int) -> bool:
    """Whether a count has reached a multiple of `every` since `before`."""
    return every > 0 and now // every > before // every
