"""Whether the trainer is as it was released. Only then may the demo take the modern model and Muon.

A fork has most likely changed GPT-2 or AdamW, and its demo must run what it has changed.
"""

import inspect
import zlib
from pathlib import Path
from typing import Any

from plaintrain.caching.code import is_library
from plaintrain.context import context

CHECKSUM = 3882767512  # of train_gpt2.py and dist.py; a test gives the new value after an edit


def checksum_of(trainer: dict[str, Any]) -> int:
    files = trainer["__file__"], trainer["dist"].__file__
    return zlib.crc32("".join(Path(file).read_text("utf-8", "replace") for file in files).encode())


def is_stock(trainer: dict[str, Any]) -> bool:
    """`trainer` is its globals. Nothing in them, or in dist's, may have been replaced from outside."""
    values = [*trainer.values(), *vars(trainer["dist"]).values()]
    ours = (trainer["__name__"], trainer["dist"].__name__)
    members = [x for kind in values if inspect.isclass(kind) and kind.__module__ in ours for x in vars(kind).values()]
    defined = [x for x in [*values, *members] if inspect.isfunction(x) or inspect.isclass(x)]
    origins = {str(x.__module__) for x in defined} - set(ours)
    packages = {name.partition(".")[0] for name in origins if not name.startswith(("plaintrain.", "namedtuple_"))}
    is_patched = not all(map(is_library, packages))
    return not (context.script or is_patched) and checksum_of(trainer) == CHECKSUM
