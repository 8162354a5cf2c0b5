"""Errors, messages and progress bars, printed once for a whole job, and how a trainer's `main` ends."""

import errno
import functools
import io
import os
import re
import signal
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch
from tqdm import tqdm

from plaintrain.context import context
from plaintrain.messages.interrupts import guarded_output

# What must be undone when `main` ends, so that it can be called again in the same process.
cleanup = ExitStack()
listeners: list[list[str]] = []  # see `noting_warnings`

PLUMBING = Path(__file__).parent.parent
LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)  # no code's own
OUT_OF_MEMORY = (
    "out of memory. Try a smaller --batch-size with more --grad-accum, --recompute, "
    "--lora-rank 16, --offload-optimizer or --shard full; --plan estimates what fits"
)


class UserError(Exception):
    """Something the user can mend. The message names the flag, or the file and row, and the remedy."""


def entrypoint(main: Callable[[list[str] | None], Any]) -> Callable[..., Any]:
    """Wrap a trainer's `main`: what is not our bug ends in one message and exit status 2.

    As a command, with no `argv`, it returns nothing: `sys.exit(main())` would take a result for a failure.
    """

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> Any:
        try:
            with guarded_output(), cleanup:
                cleanup.callback(context.reset)
                result = main(argv)
            return None if argv is None else result
        except UserError as error:
            message = str(error)
        except OSError as error:
            raise_if_a_bug(error)
            message = str(error)
        except KeyboardInterrupt as interrupt:
            raise SystemExit(128 + getattr(interrupt, "kind", signal.SIGINT)) from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = OUT_OF_MEMORY
        if not is_first_rank():
            # Usually rank 0 has the same error, and torchrun ends us before we can repeat it.
            time.sleep(5)
        show(f"error: {message}", sys.stderr)
        raise SystemExit(2)

    return wrapped


def raise_if_a_bug(error: Exception) -> None:
    """An OSError of the plumbing's is about the user's files. One from a person's own code needs its traceback."""
    if not isinstance(error, OSError) or error.errno in MACHINE_FAULTS or hasattr(error, "is_plumbings"):
        return
    first = error.__cause__ if isinstance(error.__cause__, OSError) else error  # see `naming`
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(first.__traceback__)]
    for file in reversed(files):
        if file.is_relative_to(PLUMBING):
            break
        if not (str(file).startswith("<frozen") or any(map(file.is_relative_to, LIBRARIES))):
            raise error
    vars(error)["is_plumbings"] = True  # which another rank, that gets it with no traceback, cannot tell


def set_until_exit(owner: object, name: str, value: object) -> None:
    """Change a library's setting until `main` ends."""
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """The system names a file that cannot be opened, but not one that fills the disk or fails when it is read."""
    try:
        yield
    except OSError as error:
        if error.filename is not None or str(path) in str(error):
            raise
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from error


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch's CPU allocator raises a bare RuntimeError, so its own name is all there is to go by.
    if type(error) is RuntimeError and "DefaultCPUAllocator" in str(error):
        return True
    return is_out_of_memory(error.__cause__)  # a pipeline wraps its stages' errors


def is_machine_fault(error: BaseException) -> bool:
    """No sample is to blame for a lack of memory or disk."""
    return is_out_of_memory(error) or getattr(error, "errno", None) in MACHINE_FAULTS


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show(message: str, file: TextIO) -> None:
    """From any rank, above any progress bar. It may quote the data, whose terminal codes must stay text."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    tqdm.write(as_text(message).encode(encoding, "backslashreplace").decode(encoding), file=file)
    file.flush()


def as_text(message: str) -> str:
    return CONTROL_CODES.sub(lambda code: repr(code[0])[1:-1], message)


def say(message: str, file: TextIO | None = None) -> None:
    """Print once for the whole job."""
    if is_first_rank():
        show(message, file or sys.stdout)


def give_way(reason: str, slower_way: str) -> None:
    """A fast path no longer computes what the edited plain one does."""
    said = context.warned.setdefault("edits", set())
    if reason not in said:
        say(f"edited: {reason}, so {slower_way}")
    said.add(reason)


def warn(message: str) -> None:
    for heard in listeners:
        heard.append(message)
    say(f"warning: {message}", sys.stderr)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the warnings of this block, on any rank."""
    listeners.append([])
    try:
        yield listeners[-1]
    finally:
        listeners.pop()


def is_watched() -> bool:
    return is_first_rank() and sys.stderr.isatty()


def progress(items: Any, what: str, **options: Any) -> tqdm:
    """A bar with the time left, where a person is watching. A log gets a line every half minute."""
    if not is_watched():
        line = "{desc}: {n_fmt} so far"
        if "total" in options or hasattr(items, "__len__"):
            line = "{desc}: {n_fmt} of {total_fmt}, {remaining} left"
        pace = {"delay": 30, "mininterval": 30, "miniters": 1}
        options = {"file": PlainLines(), "bar_format": line} | pace | options
        options["position"] = 0  # or a nested one would move the cursor
    return tqdm(items, desc=as_text(what), leave=False, dynamic_ncols=is_watched(), **options)


class PlainLines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip() and is_first_rank():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)
