"""A checkpoint is scored as its own run scored it, and never on what it has learnt.

Two things see to that. --eval-only recalls the flags that made the run's score. And a checkpoint's `learnt` notes, for
its run and each run before it, where the training part ended. That goes by content, so it holds under any name.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain.checkpoints import resumed_state, stored_notes
from plaintrain.checkpoints.resuming import ADAPTER, as_stored, recall
from plaintrain.cli import Args, Command, as_flag
from plaintrain.context import context
from plaintrain.messages import UserError, say
from plaintrain.order import held_out_groups, split_off
from plaintrain.sources import checkpoints, newest_or_itself

READING_FLAGS = "columns encoding dataset token_dtype data_folder data_root windows"
SPLIT_FLAGS = "val_fraction val_num one_source group_by"
STAGE_FLAGS = {
    "dpo": "ref_model dpo_beta dpo_label_smoothing pref_ftx dpo_weight_alpha dpo_weight_beta "
    "time_sampling_type time_sampling_mean time_sampling_std",
    "grpo": "reward reward_weights group_size temperature top_k max_new_tokens",
}
NOTED_GROUPS = 256


def given_notes(args: Args) -> dict:
    """Those of --adapter or else --model, if that is one of ours on this disk."""
    name = str(getattr(args, "adapter", None) or getattr(args, "checkpoint_input_dir", None) or args.model)
    path = Path(os.path.expanduser(name))
    return stored_notes(path.parent if path.is_file() else context.opened.get(name, newest_or_itself(path)))


def is_resumed(args: Args) -> bool:
    return bool(args.resume and checkpoints(args.out_dir))


def is_same_data(names: Any, stored: Any, by: Callable[[str], str] = os.path.realpath) -> bool:
    ours, theirs = ([by(os.path.normpath(name)) for name in np.ravel(as_stored(x) or [])] for x in (names, stored))
    return ours == theirs


# ---- Scoring again -------------------------------------------------------------------------------


def bearing_on_the_score(before: dict, args: Args) -> list[str]:
    """The names of the flags that still apply, of a run whose flags were `before`."""
    names = []
    scored = args.val_data or args.data
    if any(is_same_data(scored, before.get(name), os.path.basename) for name in ("data", "val_data")):  # it may move
        names += READING_FLAGS.split()
        names += [] if args.val_data else SPLIT_FLAGS.split()
    if is_same_data(args.data, before.get("data")):
        names.append("val_data")
    stage = getattr(args, "stage", "")
    if stage == before.get("stage"):
        names += STAGE_FLAGS.get(stage, "").split()
    return names


def scoring_flags(args: Args) -> Command:
    """For --eval-only: those of the checkpoint's run that bear on its score, as far as the data and stage are its."""
    notes = given_notes(args)
    before = notes.get("flags", {})
    names = bearing_on_the_score(before, args)
    command = {name: words for name, words in notes.get("command", {}).items() if name in names}
    for name, words in command.items():  # a checkpoint may come from anyone
        if any(word.startswith("--") and word.partition("=")[0] != as_flag(name) for word in words):
            raise UserError(f"the checkpoint's record of {as_flag(name)} holds other flags, so it has been changed")
    if ":" in "".join(command.get("reward", [])) and "reward" not in args.given:  # so it must not run code
        raise UserError(f"--model was trained with {' '.join(command['reward'])}; type that again, or another reward")
    began_adapted = "ref_model" in names and notes.get("identity", {}).get(ADAPTER)
    if began_adapted and not (args.ref_model or "ref_model" in command):
        start = before.get("adapter") or before["model"]
        raise UserError(f"this run was held close to {start}, and not to its bare base; give that as --ref-model")
    return recall(command, args)


def has_old_split(args: Args) -> bool:
    """Whether the run, or the model that is scored again, had its held-out part chosen by position alone."""
    state = given_notes(args) if args.eval_only and not args.val_data else resumed_state(args)
    if not state.get("split_by_position"):
        return False
    return is_resumed(args) or is_same_data(args.data, state["flags"].get("data"))


def for_merged(args: Args, ours: dict) -> dict:
    """What a merged model keeps of its adapter's run. `ours` are the flags that it was merged under."""
    notes = given_notes(args)
    recallable = " ".join(["val_data", READING_FLAGS, SPLIT_FLAGS, *STAGE_FLAGS.values()]).split()
    command = {name: words for name, words in notes.get("command", {}).items() if name in recallable}
    looked_up = ["data", "val_data", "stage", "mask_user_tokens", "mask_system_tokens"]
    flags = {name: value for name, value in notes.get("flags", {}).items() if name in looked_up}
    history = {name: notes[name] for name in ("learnt", "split_by_position") if name in notes}
    return {"flags": flags | ours, "command": command} | history


# ---- What has been learnt ------------------------------------------------------------------------


def learnt_before(args: Args) -> list[dict]:
    """A note for each other run that the weights have been through."""
    if state := resumed_state(args):
        runs = state.get("learnt", [])
        return runs[:-1] if is_resumed(args) else runs
    adapter = str(getattr(args, "adapter", None))  # a checkpoint, or a file in one
    folders = [context.opened.get(name) for name in (args.model, adapter, os.path.dirname(adapter))]
    return [run for folder in folders if folder for run in stored_notes(folder).get("learnt", [])]


def note_learnt(note: dict, args: Args) -> None:
    """For this run's checkpoints."""
    context.learnt = [*learnt_before(args), note]


def say_learnt(count: int, what: str) -> None:
    if count:
        advice = "For a full score, split --data as its run did, or give --val-data"
        say(f"data:   not holding out {count:,} {what}, which the checkpoint may have learnt. {advice}")


def note_groups(groups: np.ndarray, args: Args) -> None:
    """The least hashes are held out first, so the least of those that are trained on mark the limit."""
    note_learnt({"groups": np.unique(groups)[:NOTED_GROUPS].tolist(), "group_by": grouping(args)}, args)


def grouping(args: Args) -> str | None:
    return None if args.val_data else args.group_by


def choose_held_out(groups: np.ndarray, rows: np.ndarray, cap: int, args: Args) -> np.ndarray:
    """Whether each sample is held out, from its group's hash and the number of its row."""
    if has_old_split(args):
        _, chosen = split_off(np.unique(rows).tolist(), args.val_fraction, cap, args.training)
        return np.isin(rows, chosen)
    is_held = held_out_groups(groups, args.val_fraction, cap, args.training)
    wanted = is_held.sum()
    for run in learnt_before(args):
        least = np.array(run["groups"], np.uint64)
        is_learnt = np.isin(groups, least)
        if run["group_by"] != grouping(args) and is_learnt.any():  # the same rows, but other hashes
            is_held[:] = False
        elif is_learnt[is_held].any():
            is_held &= ~is_learnt & (groups < least.max())
    say_learnt(wanted - is_held.sum(), "samples")
    if not (args.training or is_held.any()):
        raise UserError("all that could be held out of --data has been trained on; give --val-data")
    return is_held
