from __future__ import annotations

import functools
import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TextIO

import torch
from tqdm import tqdm

from plaintrain import background


class UserError(Exception):
    """Something the user can mend. The message names the flag, or the file and row, and says what to change."""


_cleanup = ExitStack()  # what must be undone when `main` ends, so that it can be called again in the same process


def entrypoint(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Wrap a trainer's `main`: what is not our bug ends in one message and exit status 2, with no traceback."""

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> None:
        try:
            with _cleanup:
                return main(argv)
        except (UserError, OSError) as error:
            message = str(error)
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = "out of memory. Try a smaller --batch-size with more --grad-accum, --recompute, --lora-rank 16, "
            message += "--offload-optimizer or --shard full; --plan estimates what fits"
        if not is_first_rank():
            time.sleep(5)  # usually rank 0 has the same error, and torchrun ends us before we can repeat it
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(2)

    return wrapped


def wait_at_exit(writer: background.Writer) -> None:
    """`main` does not end before the writer has finished. A failed write never hides an earlier error."""

    def wait(earlier: type | None, *_: Any) -> None:
        try:
            writer.wait()
        except UserError as error:
            if earlier is None:
                raise
            warn(str(error))

    _cleanup.push(wait)


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return True
    return error is not None and is_out_of_memory(error.__cause__)  # a pipeline wraps its stages' errors


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, file: TextIO | None = None) -> None:
    """Print once for the whole job, above any progress bar."""
    if is_first_rank():
        file = file or sys.stdout
        encoding = getattr(file, "encoding", None) or "utf-8"  # not every terminal can show every sample
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=file)
        file.flush()


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


def is_watched() -> bool:
    return is_first_rank() and sys.stderr.isatty()


def progress(items: Any, what: str, **options: Any) -> tqdm:
    """A bar with the time left, where a person is watching. A log gets a plain line every half minute instead."""
    if not is_watched():
        has_end = "total" in options or hasattr(items, "__len__")
        line = "{desc}: {n_fmt} of {total_fmt}, {remaining} left" if has_end else "{desc}: {n_fmt} so far"
        options = {"file": PlainLines(), "bar_format": line, "delay": 30, "mininterval": 30, "miniters": 1} | options
        options["position"] = 0  # or a nested one would move the cursor
    return tqdm(items, desc=what, leave=False, dynamic_ncols=is_watched(), **options)


class PlainLines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip() and is_first_rank():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)
