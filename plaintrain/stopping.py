"""How a run is asked to stop: by a signal, a closed pipe or the clock. And how its ranks agree that it has been.

A request is only noted. The loop heeds it after a step, and long work between two steps at `check` and `poll`.
"""

import dataclasses
import math
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from plaintrain.messages import cleanup, interrupts
from plaintrain.ranks import Mesh

T = TypeVar("T")
OUT_OF_TIME = 124  # the exit status that `timeout` has for this
DISK_SPEED = 100e6  # bytes a second, until a save has been timed


class Stop(BaseException):
    """Raised on every rank at once, and only where the weights are those of a whole step."""


@dataclasses.dataclass
class Deadline:
    """--time-limit, less the time that stopping takes."""

    end: float = math.inf  # by time.time()
    slack: float = 0  # for what Python did before `main`, and for the system's own delays
    step_seconds: float = 0  # of the slowest so far
    save_seconds: float = 0

    def is_near(self) -> bool:
        return time.time() + self.slack + 2 * (self.step_seconds + self.save_seconds) > self.end


@dataclasses.dataclass
class Watch:
    mesh: Any = None
    signal: int = 0
    deadline: Deadline = dataclasses.field(default_factory=Deadline)
    can_stop: bool = False  # whether `Stop` may be raised now. It is the same on all ranks.
    last_look: float = 0  # at the mesh's board

    def reset(self) -> None:
        vars(self).update(vars(Watch()))

    def status(self) -> int:
        """0, or the exit status of the request that this rank knows of."""
        if self.signal:
            return 128 + self.signal
        if interrupts.Output.lost_reader:
            return interrupts.BROKEN_PIPE
        return OUT_OF_TIME if self.deadline.is_near() else 0

    def has_heard(self) -> bool:
        """Of a request to any rank."""
        if self.status():
            return True
        if self.mesh.board is not None and time.monotonic() > self.last_look + 1:
            self.last_look = time.monotonic()
            with suppress(RuntimeError):  # as in `check`
                return self.mesh.board.check(["stop"])
        return False

    def on_signal(self, kind: int, frame: Any) -> None:
        if self.signal == kind == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = kind


watch = Watch()


def listen(mesh: Mesh, end: float, checkpoint_bytes: int) -> None:
    """From here until `main` ends, requests wait to be heeded. The time limit is at `end`."""
    slack = min(300, max(0, end - time.time()) / 20)
    watch.mesh = mesh
    watch.deadline = Deadline(end, slack, save_seconds=checkpoint_bytes / DISK_SPEED)
    cleanup.callback(watch.reset)
    interrupts.Output.goes_on = True
    cleanup.enter_context(interrupts.handling_signals(watch.on_signal))


def check() -> None:
    """Raise `Stop` if any rank has been asked to. Every rank must call."""
    if not watch.can_stop:
        return
    status = watch.status()
    if status and watch.mesh.board is not None:
        with suppress(RuntimeError):  # it lives with the first machine's torchrun, which may be leaving
            watch.mesh.board.set("stop", "")
    if watch.mesh.sum(status):
        raise Stop


def poll_alone() -> None:
    """`check`, for work that not every rank does. The others' next collective must be a `check`."""
    if watch.can_stop and watch.has_heard():
        check()


def poll() -> None:
    """Between two passes of the model. Where ranks share the model or a sequence, they must leave together."""
    if watch.can_stop and (watch.mesh.shards or watch.mesh.team.size > 1):
        check()
    else:
        poll_alone()


def checking(items: Iterable[T]) -> Iterator[T]:
    """With a `check` after each. All ranks must have the same number."""
    for item in items:
        yield item
        check()
