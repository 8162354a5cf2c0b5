"""The one context: what `main` tells code that cannot be handed it, such as the readers that a fork calls.

`shared_flags.set_context` fills it in from the flags. It is emptied when `main` ends.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


@dataclasses.dataclass
class Context:
    encoding: str | None = None
    columns: Sequence[tuple[str, str]] = ()  # (our name for a field, the data's)
    as_text: bool = False  # --dataset text: only a file's ending can make it rows, and a table's does not
    cache_dir: Path | None = None  # where pictures that lie inside rows are unpacked
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)  # the commit of each download
    opened: dict[str, Path] = dataclasses.field(default_factory=dict)  # the folder that each model's name stood for,
    places: dict[str, Path] = dataclasses.field(default_factory=dict)  # and the one that a run has pinned it to
    learnt: list[dict] = dataclasses.field(default_factory=list)  # see `held_out.note_learnt`
    warned: dict[str, set[str]] = dataclasses.field(default_factory=dict)  # see `reading.warn_of`
    kernels_off: tuple[str, ...] = ()  # for these, `auto` is torch
    skip_pool: Any = None  # see `reading.pooled_skips`
    aid: Callable | None = None  # what --check attaches to a run
    script: Path | None = None  # one that stands in for the trainer

    def reset(self, **values: object) -> None:
        vars(self).update(vars(Context()) | values)


context = Context()
