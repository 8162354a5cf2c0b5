"""Which parts of SmolVLM train, at what rate, and which of their layers get adapters."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from plaintrain.cli import Args, unused
from plaintrain.lora import matching_layers
from plaintrain.messages import UserError
from plaintrain.parameters import parameters, trained
from plaintrain.sources import Source, adapter_config

LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
PARTS = {  # as the flags name them, and their modules
    "vision_tower": ["vision_model"],
    "connector": ["connector"],
    "language_model": ["text_model", "lm_head"],
}
ADAPTER_FLAGS = "use_dora lora_apply_modules lora_target_parameters lora_mixed_training lora_bias"


def part_of(name: str) -> str:
    """What a fork adds outside the three goes with the language model."""
    return next((part for part, modules in PARTS.items() if set(modules) & set(name.split("."))), "language_model")


def rate_of(name: str, args: Args) -> float:
    return getattr(args, f"{part_of(name)}_lr")


def trained_rate(name: str, args: Args) -> float:
    """A fork's new layer trains even in a part that does not."""
    return rate_of(name, args) or args.lr


def is_tuned(part: str, args: Args) -> bool:
    if part == "vision_tower" and not args.tune_vision_tower:
        return False
    return getattr(args, f"{part}_lr") > 0


def freeze(model: nn.Module, args: Args, adapted: bool, spared: Iterable[Tensor] = ()) -> None:
    """Whatever is not to train, or `spared`. An adapter trains wherever it is, unless its part's rate is 0."""
    if not args.training:
        model.requires_grad_(False)
        return
    for name, parameter in model.named_parameters():
        trains = rate_of(name, args) > 0 if adapted else is_tuned(part_of(name), args)
        if not trains and parameter not in set(spared):
            parameter.requires_grad_(False)
    if not trained(model):
        raise UserError("every part is frozen; give --connector-lr or --language-model-lr a rate above 0")


def tables_trained_in(model: nn.Module, copy: nn.Module) -> list[torch.Tensor]:
    """The copy's embeddings, where the model trains its own. Autocast rounds a matmul's weights, but never those."""
    names = trained(model)
    tables = [(name, layer) for name, layer in copy.named_modules() if isinstance(layer, nn.Embedding)]
    return [layer.weight for name, layer in tables if f"{name}.weight" in names]


def round_where_sharded(model: nn.Module, copy: nn.Module, dtype: torch.dtype) -> None:
    """FSDP rounds all that it gathers, gains and biases too. A copy's tower is frozen, and so is never sharded."""
    sharded = {name for name, x in parameters(model).items() if isinstance(x, DTensor)}
    for name, x in parameters(copy).items():
        if name in sharded and x.is_floating_point() and not isinstance(x, DTensor):
            x.copy_(x.to(dtype))


def choose_adapter(build: Callable[[], nn.Module], source: Source, args: Args) -> dict | None:
    """A peft config with each layer spelled out: `q_proj` alone would match the tower's too."""
    adapter = adapter_config(args, source.name, source.adapter, [] if args.lora_target_parameters else LORA_TARGETS)
    if args.training and not adapter and (args.use_dora or args.bits < 16):
        raise UserError("--use-dora and --bits 4 or 8 train through adapters; add --lora-rank 16")
    if source.adapter or not adapter:
        unused(args, "as no new adapter is made", *ADAPTER_FLAGS.split())
        return adapter
    with torch.device("meta"):
        model = build()
    layers = layers_to_adapt(model, adapter["target_modules"], args)
    return adapter | {
        "use_dora": args.use_dora,
        "bias": args.lora_bias,
        "modules_to_save": modules_in_full(layers, args) or None,
        "target_modules": layers,
        "task_type": None,
    }


def layers_to_adapt(model: nn.Module, endings: list[str], args: Args) -> list[str]:
    layers = []
    for ending in endings:
        found = matching_layers(model, ending, "--lora-target-modules")
        if args.lora_apply_modules:
            found = [name for name in found if any(word in name for word in args.lora_apply_modules)]
        else:  # a name that only the tower has is surely meant for it
            found = [name for name in found if is_tuned(part_of(name), args)] or found
        if not found and args.lora_target_modules:
            raise UserError(f"--lora-target-modules {ending} matches no layer within --lora-apply-modules")
        layers += found
    for ending in args.lora_target_parameters:
        layers += matching_layers(model, ending.removesuffix(".weight"), "--lora-target-parameters")
    layers = sorted({name for name in layers if rate_of(name, args) > 0})
    if not layers:
        raise UserError("no layer is left to adapt; check --lora-apply-modules, and which parts have a rate of 0")
    return layers


def modules_in_full(adapted_layers: list[str], args: Args) -> list[str]:
    """Under --lora-mixed-training, those of the parts that are tuned and have no adapter."""
    adapted_parts = set(map(part_of, adapted_layers))
    parts = [part for part in PARTS if is_tuned(part, args) and part not in adapted_parts]
    if not args.lora_mixed_training:
        rates = [f"{part}_lr" for part in parts]
        unused(args, "on a part with no adapter, without --lora-mixed-training", *rates)
        return []
    if args.bits < 16 and "language_model" in parts:
        raise UserError(f"--bits {args.bits} freezes the decoder; adapt it too, or add --language-model-lr 0")
    return [module for part in parts for module in PARTS[part]]


def describe(model: nn.Module, args: Args) -> str:
    """A line for each part."""
    lines = []
    for part in PARTS:
        sizes = {name: x.numel() for name, x in trained(model).items() if part_of(name) == part}
        state = "frozen"
        if sizes:
            what = "adapters" if any(".lora_" in name for name in sizes) else "weights"
            state = f"{sum(sizes.values()):,} {what} trained at {getattr(args, f'{part}_lr') or args.lr:g}"
        if part == "language_model" and args.bits < 16:
            state += f", held in {args.bits} bits"
        lines.append(f"        {part.replace('_', ' ')}: {state}")
    return "\n".join(lines)
