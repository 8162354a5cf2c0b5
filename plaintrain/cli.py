from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any, ClassVar

from plaintrain.messages import UserError, warn


class Args(argparse.Namespace):
    """The flags. Those that only some trainers declare, or that a stored run may lack, fall back to these values."""

    FALLBACKS: ClassVar = {
        "plan": False, "profile": False, "profile_stage": None, "compile_only": False, "compile_cache_dir": None,
        "warmup_ratio": None, "lr_decay_steps": None, "auto_loss_scaling": None, "offload_optimizer": False,
        "pipeline_stages": 1, "virtual_stages": 1, "stage_layers": None,
        "seq_parallel_size": 1, "seq_parallel_ring_size": 1,
        "kernels": True, "attention_kernel": True, "enable_half_partials": None, "keep_attention_layers": None,
        "sync_every": 1, "save_per_epochs": None, "resume_training_from_checkpoint": None,
        "device": "auto",
        "keep_large_blocks": True,  # see `keep_freed_memory`
        "patience": 5,  # steps in a row that are not finite, before the run stops
    }  # fmt: skip

    def __getattr__(self, name: str) -> Any:
        if name not in self.FALLBACKS:
            raise AttributeError(name)
        return self.FALLBACKS[name]


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for numbers from `low` up to, but not including, `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        bounds = f"at least {low}" + (f" and below {high}" if high < math.inf else "")
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number of {bounds}")

    return parse


count, positive, amount, fraction = number(int, 0), number(int, 1), number(float, 0), number(float, 0, 1)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower()[0] in "ty1"


def apply_switch(args: Args, typed: str, meaning: dict | str) -> None:
    if isinstance(meaning, str):
        raise UserError(f"{typed} is refused: {meaning}; leave it out")
    for name, value in meaning.items():
        if isinstance(value, list):
            value = [*getattr(args, name), *value]
        elif getattr(args, name) != value:
            unused(args, f"with {typed}", name)
        setattr(args, name, value)
        args.given.append(name)


def unused(args: Args, reason: str, *names: str) -> None:
    """No flag is ignored in silence: say which of these were typed but cannot apply."""
    if typed := ["--" + name.replace("_", "-") for name in names if name in args.given]:
        warn(f"{', '.join(typed)}: no effect {reason}")


def warn_unused(args: Args, *rules: tuple[Any, str, str]) -> None:
    """Each rule is (whether they apply, why they would not, the flags' names)."""
    for applies, reason, names in rules:
        if not applies:
            unused(args, reason, *names.split())


def fill_defaults(args: Args, **defaults: Any) -> None:
    """For defaults that depend on the model or on other flags."""
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
