"""Which checkpoint a run goes on from, and whether it is still the same run."""

import itertools
import json
import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plaintrain.checkpoints import checked_state, newest_whole_checkpoint, resumed_state, stored_flags, stored_state
from plaintrain.cli import Args, Command, as_flag, unused
from plaintrain.messages import UserError, is_first_rank, say, warn
from plaintrain.order import held_out_share
from plaintrain.ranks import launchers
from plaintrain.reading import read_json
from plaintrain.sources import Source, checkpoints, find_folder, newest_or_itself, open_model, places_in
from plaintrain.sources.fingerprints import of_weights
from plaintrain.tensor_files import weight_files

BASE = "the base's weights"
ADAPTER = "the given adapter's weights"
DERIVED = {"training", "control", "buckets"}  # stored with the flags, but worked out from them
LAYOUT = """
    shard replicated_tensor_sharding replication_factor pipeline_stages stage_layers virtual_stages profile_stage
    seq_parallel_size seq_parallel_ring_size seq_parallel_ring_type debug_rank
"""
RIVALS = [  # flags that say one thing between them. Typing one of them replaces all that were stored.
    LAYOUT,
    "steps epochs tokens",
    "grad_accum batch_tokens",
    "warmup_steps warmup_ratio",
    "val_data val_fraction",
    "val_fraction val_num",
    "model checkpoint_input_dir",
    "dtype bf16 fp16",
]


# ---- Its flags -----------------------------------------------------------------------------------


def recalled_flags(args: Args) -> Command:
    """Those that the run was given, and that are not typed now. Its layout holds only on as many ranks."""
    args = args.but(resume=bool(args.out_dir and (args.resume or args.resume_training_from_checkpoint)))
    if args.prompt is not None or args.plan or args.compile_only:
        return {}
    stored = state = resumed_state(args)
    if args.resume and (args.out_dir / "flags.json").exists():
        stored = read_json(args.out_dir / "flags.json")
    rate = {"lr": ["--lr", str(state["flags"]["lr"])]} if state else {}  # even if it was a default, which may change
    keeps_best = state.get("flags", {}).get("keep_best") and "keep_last" in args.given  # which would switch that off
    command = rate | ({"keep_best": ["--keep-best"]} if keeps_best else {}) | stored.get("command", {})
    launchers.adopt()  # for WORLD_SIZE
    dropped = {"out_dir", "resume", "resume_training_from_checkpoint", "allow_changed_code"}
    if args.resume_from and "data" in args.given and as_stored(args.data) != state.get("flags", {}).get("data"):
        dropped.update(["data_folder", "data_root"])  # where the old data's files may have the same names
    if stored.get("ranks") != int(os.environ.get("WORLD_SIZE", 1)):
        dropped.update(LAYOUT.split())
    if "@" in str(command.get("time_limit")):  # that hour is past
        dropped.add("time_limit")
    if args.resume and not stored and not args.data and (args.out_dir / "metrics.jsonl").exists():
        raise UserError(f"--resume: {args.out_dir} has no checkpoint and no record of its flags; type them again")
    if theirs := sorted(set(state.get("flags", {})) - set(vars(args)) - DERIVED) if "ranks" in state else []:
        problem = f"this run was made by a script that has {', '.join(map(as_flag, theirs))}, and this one does not"
        raise UserError(f"--resume: {problem}. The run's own code is in its source/ folder")
    return recall({name: words for name, words in command.items() if name not in dropped}, args)


def recall(command: Command, args: Args) -> Command:
    """Less what is typed now, in these words or others."""
    rivals = [name for names in map(str.split, RIVALS) if set(names) & set(args.given) for name in names]
    recalled = {name: words for name, words in command.items() if name not in [*args.given, *rivals]}
    launchers.adopt()  # only the first rank should print
    if recalled:
        say(f"flags:  as before, {shlex.join(itertools.chain(*recalled.values()))}")
    return recalled


def changed_flags(before: dict, args: Args) -> str:
    now = stored_form(args)
    typed = {*args.given, *before.get("given", [])} - {"resume", "resume_from", "out_dir"}
    names = [name for name in sorted(typed & set(now) & set(before)) if now[name] != before[name]]
    return "".join(f"\n  {as_flag(name)} was {before[name]} and is now {now[name]}" for name in names)


def as_stored(value: Any) -> Any:
    """As it would come back from a JSON file, for comparing with what has."""
    return json.loads(json.dumps(value, default=str))


def stored_form(args: Args) -> dict:
    """Checkpoints get published, so a default that holds the home folder is left out."""
    left_out = {"typed", "defaults", "cache_dir"} - set(args.given)
    return as_stored({name: value for name, value in vars(args).items() if name not in left_out})


def places_of_inputs(args: Args) -> dict[str, Path]:
    """Where the run that goes on has its models. Another run's newest checkpoint may since have changed, or gone."""
    branched = places_in(newest_or_itself(args.resume_from).parent) if args.resume_from else {}
    return branched | (places_in(args.out_dir) if args.resume else {})


# ---- Its checkpoint ------------------------------------------------------------------------------


def stream_end(args: Args, samples: int, earlier_tokens: int = 0) -> float:
    """Where --epochs or --tokens ends the stream of samples. With neither, nor --steps, a run is one epoch."""
    ends = [args.epochs * samples] if args.epochs else []
    ends += [(args.tokens - earlier_tokens) / args.seq_len] if args.tokens else []
    return min(ends, default=math.inf if args.steps else samples)


def find_checkpoint(folder: Path, identity: dict, samples: int, args: Args) -> tuple[Path | None, dict]:
    """The checkpoint to go on from, and its state."""
    path, state = newest_whole_checkpoint(folder)
    if not path and args.resume_from and args.training:
        return branch(newest_or_itself(args.resume_from), identity, args)
    if not path:
        return from_input_folder(identity, samples, args)
    if changes := changes_since(state, identity, args):
        way = "--resume-from" if all(map(is_about_data, changes)) else "--model"
        advice = f"Put that back, or start a new run with {way} {path} and another --out-dir."
        raise UserError(f"--resume: {'; '.join(changes.values())}. {advice}{changed_flags(state['flags'], args)}")
    return path, state


def branch(path: Path, identity: dict, args: Args) -> tuple[Path, dict]:
    """--resume-from. Other data is read from its start."""
    if not (path / "trainer_state.json").exists():
        raise UserError(f"--resume-from {path} is neither a checkpoint of ours, nor a run that has one")
    state = checked_state(path)
    changes = changes_since(state, identity, args)
    if others := [change for name, change in changes.items() if not is_about_data(name)]:
        raise UserError(f"--resume-from: {'; '.join(others)}. To take only its weights, use --model {path}")
    before = state["flags"]
    is_split_again = as_stored(args.data) == before.get("data") and not args.val_data
    if is_split_again and (args.val_fraction or 0) > held_out_share(before["val_fraction"]):
        raise UserError("--resume-from: a larger --val-fraction would score what has been trained on; give --val-data")
    return path, state | {"position": 0, "earlier_tokens": state["tokens"]} if changes else state


def from_input_folder(identity: dict, samples: int, args: Args) -> tuple[Path | None, dict]:
    """Graphcore's trainer resumes from its input folder, which need not be its output folder."""
    if not args.resume_training_from_checkpoint or not Path(args.model).is_dir():
        return None, {}
    path = find_folder(args.model, "--model")
    if not stored_flags(path):
        warn(f"{path} holds no optimizer state, so only its weights are taken")
        return None, {}
    state = checked_state(path)
    others = {name: value for name, value in identity.items() if name not in (BASE, ADAPTER)}
    began_with = args.but(model=state["flags"]["model"])  # --model is the checkpoint here
    reason = "; ".join(changes_since(state, others, began_with).values())
    if state["step"] >= (args.steps or math.inf) or state["position"] >= stream_end(args, samples):
        reason = reason or "its run is over"
    if reason:
        warn(f"only the weights of {path} are taken, as {reason}")
        return None, {}
    return path, state


# ---- Its identity --------------------------------------------------------------------------------


def changes_since(state: dict, identity: dict, args: Args) -> dict[str, str]:
    """All that differs, by name. What only one of the two has noted is taken to be the same, unless it is a flag."""
    known = {as_flag(name): value for name, value in stored_form(args).items()} | identity
    changes = {}
    for name, before in state["identity"].items():
        now = known.get(name, before)
        if isinstance(before, dict) and isinstance(now, dict):  # show just the settings that differ
            differing = [key for key in before | now if before.get(key) != now.get(key)]
            before = {key: before.get(key) for key in differing}
            now = {key: now.get(key) for key in differing}
        if before != now:
            changes[name] = f"{name} was {before} and is now {now}"
    return changes


def is_about_data(name: str) -> bool:
    return name.startswith(("--data", "the clips'", "--seed", "--stride", "--seq-len", "--train-resolution"))


def weights_identity(base: Sequence[Path], adapter: Sequence[Path], args: Args) -> dict:
    """The weights that a run began from. Its own checkpoint, given as --model, says nothing about those."""
    if not (base and args.training and is_first_rank()):
        return {}
    own = {path.resolve() for path in checkpoints(args.out_dir)} if args.out_dir else set()
    if any(file.parent.resolve() in own for file in [*base, *adapter]):
        return {}
    return {BASE: of_weights(base, args.cache_dir), ADAPTER: of_weights(adapter, args.cache_dir)}


def source_identity(source: Source | None, args: Args) -> dict:
    *adapters, base = [weight_files(folder) for folder in source.folders] if source else [[]]
    return weights_identity(base, [file for files in adapters for file in files], args)


def open_given_model(args: Args, weights: bool) -> Source:
    """--model. If it is an adapter, on the very base that it was trained on, or else on --load-base-model."""
    source = open_model(args.model, base=args.load_base_model, weights=weights)
    if not source.adapter:
        unused(args, "as --model is not an adapter", "load_base_model")
    elif weights:
        check_base(source.folders[0], weight_files(source.folders[-1]), bool(args.load_base_model), args.cache_dir)
    return source


def check_base(adapter: Path, base: Sequence[Path], is_named: bool, cache_dir: Path) -> bool:
    """An adapter of ours knows the weights that it was trained on. Others are taken only if they were `named`."""
    trained_on = stored_state(adapter).get("identity", {}).get(BASE)
    if not (trained_on and base) or trained_on == of_weights(base, cache_dir):
        return True
    problem = f"{adapter} was trained on other weights than those now in {base[0].parent}"
    if not is_named:
        raise UserError(f"{problem}; say where its base went with --load-base-model, or name these with it to use them")
    warn(problem)
    return False
