"""An older `trainer_state.json` as today's. No other code knows that there were other formats.

Two releases wrote format 1. The flags of bf73ac3's runs have a `data_version` of 1, or none.
"""

import math

from plaintrain.cli import as_flag


def upgrade(state: dict) -> dict:
    flags = state["flags"]
    identity = dict(state.get("identity", {}))
    has_first_readers = flags.get("data_version", 1) < 2
    command = {name: words_of(name, flags) for name in [*flags["given"], *pinned(flags)] if flags.get(name) is not None}
    if has_first_readers and isinstance(flags.get("data"), list) and len(flags["data"]) > 1:
        command["one_source"] = ["--one-source"]

    # These two held a folder's path. Where no checksum stands beside them, the flags that gave them must not change.
    if identity.pop("the adapter", None) and "the adapter's settings" not in identity and flags["lora_rank"]:
        identity |= {as_flag(name): flags[name] for name in ("model", "lora_rank", "lora_alpha", "lora_target_modules")}
    if identity.pop("the reference", None) and "the reference's weights" not in identity:
        identity |= {as_flag(name): flags[name] for name in ("model", "ref_model")}

    per_rank = flags["batch_size"] * flags["grad_accum"]  # the number of ranks was not noted
    batch = per_rank * math.ceil(state["position"] / max(1, state["step"]) / per_rank)
    return state | {
        "schedule": state.get("schedule", {"samples": state["step"] * batch, "batch": batch}),
        "identity": identity,
        "command": command,
        "lacks_bos": has_first_readers,  # GPT-2 was trained without what its tokenizer puts around a text
        "lora_changes_head": flags.get("adapts_head", True),  # a LoRA on GPT-2's embedding, that is
    }


def pinned(flags: dict) -> list[str]:
    """CogVideoX's that were worked out from each other, or whose default is no longer the same."""
    names = ["batch_size", "grad_accum"] if "training_type" in flags else []
    return [*names, "camera_condition_start_timestep"] if flags.get("training_type") == "controlnetxs" else names


def words_of(name: str, flags: dict) -> list[str]:
    """A stored flag, as it would be typed."""
    value = flags[name]
    if name == "train_resolution":
        value = ["x".join(map(str, shape)) for shape in flags.get("buckets") or [value]]
    if name == "columns":
        value = map("=".join, value)
    if isinstance(value, list | map):
        return [as_flag(name), *map(str, value)]
    return [as_flag(name)] if value is True else [f"{as_flag(name)}={value}"]
