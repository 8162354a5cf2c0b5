"""Which checkpoint a run goes on from, and whether it is still the same run."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from plaintrain import fingerprints
from plaintrain.checkpoints import checked_state, newest_whole_checkpoint, stored_flags
from plaintrain.cli import Args, as_flag
from plaintrain.messages import UserError, warn
from plaintrain.sources import find_folder

# These hold a folder's path, so they count only where a checkpoint lacks what is named beside them.
BY_CONTENT = {"the adapter": "the adapter's settings", "the reference": "the reference's weights"}


def as_stored(value: Any) -> Any:
    """As it would come back from a JSON file, for comparing with what has."""
    return json.loads(json.dumps(value, default=str))


def stream_end(args: Args, samples: int) -> float:
    """Where --epochs ends the stream of samples. With neither it nor --steps, a run is one epoch."""
    if args.epochs:
        return args.epochs * samples
    return math.inf if args.steps else samples


def from_own_folder(folder: Path, identity: dict, args: Args) -> tuple[Path | None, dict]:
    """The checkpoint to go on from, and its state."""
    path, state = newest_whole_checkpoint(folder)
    change = change_since(state, identity)
    if change:
        advice = f"Use the same flags, or start a new run with --model {path} and another --out-dir."
        raise UserError(f"--resume: {change}. {advice}{changed_flags(state.get('flags', {}), args)}")
    return path, state


def from_elsewhere(identity: dict, samples: int, args: Args) -> tuple[Path | None, dict]:
    """Graphcore's trainer resumes from its input folder, which need not be its output folder."""
    if not args.resume_training_from_checkpoint or not Path(args.model).is_dir():
        return None, {}
    path = find_folder(args.model, "--model")
    if not stored_flags(path):
        warn(f"{path} holds no optimizer state, so only its weights are taken")
        return None, {}
    state = checked_state(path)
    others = {name: value for name, value in identity.items() if name not in (fingerprints.BASE, fingerprints.ADAPTER)}
    reason = change_since(state, others)  # --model is the checkpoint here, and not what its run began from
    if state["step"] >= (args.steps or math.inf) or state["position"] >= stream_end(args, samples):
        reason = reason or "its run is over"
    if reason:
        warn(f"only the weights of {path} are taken, as {reason}")
        return None, {}
    return path, state


def change_since(state: dict, identity: dict) -> str | None:
    """All that differs. What a checkpoint has not noted is taken to be the same."""
    stored = state.get("identity", {})
    changes = []
    for name, now in identity.items():
        before = stored.get(name, now)
        if before == now or BY_CONTENT.get(name) in stored.keys() & identity.keys():
            continue
        if isinstance(before, dict) and isinstance(now, dict):  # show just the settings that differ
            differing = [key for key in before | now if before.get(key) != now.get(key)]
            before = {key: before.get(key) for key in differing}
            now = {key: now.get(key) for key in differing}
        shown = "the adapter" if name == BY_CONTENT["the adapter"] else name
        changes.append(f"{shown} was {before} and is now {now}")
    return "; ".join(changes) or None


def schedule_clock(state: dict, global_batch: int) -> tuple[int, int]:
    """(samples by which the schedule has advanced, samples in one of its steps).

    A run keeps the steps that its schedule began with, so that another global batch does not move its rate.
    """
    if "schedule" in state:
        return state["schedule"]["samples"], state["schedule"]["batch"]
    step = state.get("step", 0)
    if step and math.ceil(state["position"] / global_batch) != step:  # the first release did not note its batch
        global_batch = math.ceil(state["position"] / step)
    return step * global_batch, global_batch


def changed_flags(before: dict, args: Args) -> str:
    """A resumed run takes only the flags that it is given now, and one is easily forgotten."""
    now = as_stored(vars(args))
    typed = {*now.get("given", []), *before.get("given", [])} - {"resume", "out_dir"}
    lines = ""
    for name in sorted(typed & set(now) & set(before)):
        if now[name] != before[name]:
            lines += f"\n  {as_flag(name)} was {before[name]} and is now {now[name]}"
    return lines
