from __future__ import annotations

from typing import TYPE_CHECKING

from plaintrain.cli import Args
from plaintrain.weights import trained

if TYPE_CHECKING:
    from train_vlm import SmolVLM


LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


PARTS = {"vision_tower": ["vision_model"], "connector": ["connector"], "language_model": ["text_model", "lm_head"]}


def part_of(name: str) -> str:
    return next(part for part, modules in PARTS.items() if set(modules) & set(name.split(".")))


def rate_of(name: str, args: Args) -> float:
    return getattr(args, f"{part_of(name)}_lr")


def is_tuned(part: str, args: Args) -> bool:
    return getattr(args, f"{part}_lr") > 0 and (part != "vision_tower" or args.tune_vision_tower)


def describe(model: SmolVLM, args: Args) -> str:
    lines = []
    for part in PARTS:
        sizes = {name: p.numel() for name, p in trained(model).items() if part_of(name) == part}
        how = "adapters" if any(".lora_" in name for name in sizes) else "weights"
        state = f"{sum(sizes.values()):,} {how} trained at {getattr(args, f'{part}_lr'):g}" if sizes else "frozen"
        stored = f", held in {args.bits} bits" if part == "language_model" and args.bits < 16 else ""
        lines.append(f"        {part.replace('_', ' ')}: {state}{stored}")
    return "\n".join(lines)
