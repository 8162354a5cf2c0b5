"""An older `trainer_state.json` as today's. No other code knows that there were other formats.

Two releases wrote format 1. The flags of bf73ac3's runs have a `data_version` of 1, or none.
"""

import math
from typing import Any

from plaintrain.cli import as_flag


def upgrade(state: dict) -> dict:
    flags = state["flags"]
    identity = dict(state.get("identity", {}))
    has_first_readers = flags.get("data_version", 1) < 2
    per_rank = flags["batch_size"] * flags["grad_accum"]  # the number of ranks was not noted
    typed = {name: flags.get(name) for name in flags["given"]}
    if "batch_size" in typed and "grad_accum" not in typed:  # CogVideoX may have moved the one into the other
        typed["batch_size"] = per_rank
    typed |= {name: flags[name] for name in ("skip_limit", "eval_every", "save_every")}  # defaults have changed
    if "video_target_size" in flags:  # the processor's own were not read
        typed |= {name: flags[name] for name in ("fps", "max_frames", "video_target_size")}
    if "training_type" in flags:
        typed |= {"fps": flags.get("fps") or "all", "skip_limit": 1}  # clips that were too short did not count
    if flags.get("training_type") == "controlnetxs":
        typed |= {name: flags[name] for name in ("camera_condition_start_timestep", "time_sampling_type")}
    if "train_resolution" in typed:
        typed["train_resolution"] = ["x".join(map(str, x)) for x in flags.get("buckets") or [flags["train_resolution"]]]
    if has_first_readers and isinstance(flags.get("data"), list) and len(flags["data"]) > 1:
        typed["one_source"] = True

    # These two held a folder's path. Where no checksum stands beside them, the flags that gave them must not change.
    if identity.pop("the adapter", None) and "the adapter's settings" not in identity and flags["lora_rank"]:
        identity |= {as_flag(name): flags[name] for name in ("model", "lora_rank", "lora_alpha", "lora_target_modules")}
    if identity.pop("the reference", None) and "the reference's weights" not in identity:
        identity |= {as_flag(name): flags[name] for name in ("model", "ref_model")}

    batch = per_rank * math.ceil(state["position"] / max(1, state["step"]) / per_rank)
    return state | {
        "schedule": state.get("schedule", {"samples": state["step"] * batch, "batch": batch}),
        "identity": identity,
        "command": {name: words_of(name, value) for name, value in typed.items() if value is not None},
        "split_by_position": True,
        "lacks_bos": has_first_readers,  # GPT-2 was trained without what its tokenizer puts around a text
        "lora_changes_head": flags.get("adapts_head", True),  # a LoRA on GPT-2's embedding, that is
    }


def words_of(name: str, value: Any) -> list[str]:
    """A stored flag, as it would be typed."""
    if isinstance(value, list):
        return [as_flag(name), *map("=".join if name == "columns" else str, value)]
    return [as_flag(name)] if value is True else [f"{as_flag(name)}={value}"]
