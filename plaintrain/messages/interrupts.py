"""What reaches a process from outside: signals, and output that nobody reads any more."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

SIGNALS = ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"]
BROKEN_PIPE = 128 + 13  # the exit status after SIGPIPE


@contextmanager
def handling_signals(handler: Callable) -> Iterator[None]:
    """Those that ask a process to end. One that was ignored at the start, as under nohup, stays ignored."""
    kinds = [getattr(signal, name) for name in SIGNALS if hasattr(signal, name)]
    with ExitStack() as undo:
        for kind in kinds if threading.current_thread() is threading.main_thread() else []:
            if signal.getsignal(kind) != signal.SIG_IGN:
                earlier = signal.signal(kind, handler)
                undo.callback(signal.signal, kind, earlier or signal.SIG_DFL)
        yield


class Interrupted(KeyboardInterrupt):
    def __init__(self, kind: int) -> None:
        self.kind = kind


def interrupt(kind: int, frame: Any) -> None:
    """A handler for when there is nothing to save, but a lock to give back and a partial file to delete."""
    raise Interrupted(kind)


class Output:
    """stdout or stderr. When its terminal or pipe is closed, a run must still be able to save."""

    lost_reader = False  # as after `| head`
    goes_on = False  # whether someone is watching `lost_reader`. If not, we end at once, as any program would.

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self.unless_closed():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self.unless_closed():
            self.stream.flush()

    @contextmanager
    def unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # the second is a terminal's, and SIGHUP speaks for it
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
            Output.lost_reader |= error.errno == errno.EPIPE
            if Output.lost_reader and not Output.goes_on:
                raise SystemExit(BROKEN_PIPE) from None


@contextmanager
def guarded_output() -> Iterator[None]:
    out, err = (stream and Output(stream) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
            yield
    finally:
        Output.lost_reader = Output.goes_on = False
