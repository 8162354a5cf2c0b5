"""GPT-2's and the modern model's configs and checkpoints, as transformers has them."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from plaintrain.checkpoints import resuming, stored_state
from plaintrain.cli import Args, unused
from plaintrain.messages import UserError
from plaintrain.reading import read_json
from plaintrain.sources import Source, read_weights
from plaintrain.tensor_files import Weights

if TYPE_CHECKING:
    from train_gpt2 import Config

LORA_TARGETS = {"gpt2": ["c_attn"], "modern": ["q_proj", "v_proj"]}
HF_FIELDS = {  # our field, and its name in config.json
    "gpt2": {
        "vocab_size": "vocab_size",
        "n_layer": "n_layer",
        "n_head": "n_head",
        "n_embd": "n_embd",
        "n_positions": "n_positions",
        "n_inner": "n_inner",
        "eps": "layer_norm_epsilon",
    },
    "modern": {
        "vocab_size": "vocab_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_embd": "hidden_size",
        "n_positions": "max_position_embeddings",
        "n_inner": "intermediate_size",
        "eps": "rms_norm_eps",
        "softcap": "final_logit_softcapping",
    },
}
HF_CLASSES = {"gpt2": "GPT2LMHeadModel", "modern": "NanoChatForCausalLM"}
HF_FIXED: dict[str, dict] = {  # what transformers can vary and these models do not
    "gpt2": {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    "modern": {
        "model_type": "nanochat",
        "hidden_act": "relu2",
        "tie_word_embeddings": False,
        "attention_bias": False,
    },
}
HF_DEFAULTS: dict[str, dict] = {  # what a config.json means by leaving these out, where that is not Config's default
    "gpt2": {},
    "modern": {"rms_norm_eps": 1e-6, "final_logit_softcapping": 15.0},
}
TABLE = "transformer.wte"
OWN_FIELDS = "plaintrain"  # in config.json: the fields of a fork's `Config` that transformers has no name for


def open_unless_preset(args: Args, presets: Collection[str]) -> Source | None:
    if args.model in presets:
        unused(args, "as --model is not an adapter", "load_base_model")
        return None
    try:
        source = resuming.open_given_model(args, weights=not args.plan)
    except UserError as error:
        if "/" in args.model:
            raise
        named = re.sub(" d2 .* d", " to d", " ".join(presets))
        raise UserError(f"{error}\nThe models that start from scratch are: {named}") from error
    if source.config.get("model_type") == "gpt2":
        check_head(source, args.model)
        if source.adapter and changes_head(source.folders[0]):
            return merged(source, args)
        if source.adapter:
            check_adapter(source.folders[0], args)
    return source


def check_head(source: Source, name: str) -> None:
    """GPT-2's head is its embedding here. Elsewhere a file or an adapter can part the two."""
    weights = under_our_names(source.weights)
    table = weights.get(f"{TABLE}.base_layer.weight") or weights.get(f"{TABLE}.weight")
    heads = [read for key, read in weights.items() if key.startswith("lm_head.")]
    adapter = source.adapter or {}
    if not heads and any(part.endswith("wte") for part in adapter.get("modules_to_save") or []):
        heads = [under_our_names(read_weights(source.folders[-1]))[f"{TABLE}.weight"]]  # peft leaves it the base's
    if table and not all(torch.equal(read().float(), table().float()) for read in heads):
        raise UserError(f"--model {name} has an lm_head that differs from its wte, and this GPT-2 ties the two")


def check_adapter(folder: Path, args: Args) -> None:
    """Settings that peft applies to GPT-2's tied table, or to its transposed weights, in another way than we would."""
    stored = read_json(folder / "adapter_config.json")
    saves_table = any(part.endswith(("wte", "lm_head")) for part in stored.get("modules_to_save") or [])
    adapts_table = f"{TABLE}.lora_A.weight" in under_our_names(read_weights(folder))
    refused = {
        "target_parameters": stored.get("target_parameters"),
        "ensure_weight_tying": stored.get("ensure_weight_tying") and adapts_table,
        "wte in modules_to_save": saves_table and args.training,
    }
    for name, applies in refused.items():
        if applies:
            raise UserError(f"{folder} has {name}, which this trainer does not honour; merge it with peft first")


def changes_head(folder: Path) -> bool:
    """Whether it is an adapter on the embedding that was trained as one on the tied head too."""
    return bool(stored_state(folder).get("lora_changes_head")) and f"{TABLE}.lora_A.weight" in read_weights(folder)


def merged(source: Source, args: Args) -> Source:
    """A plain model that does the same. Each of GPT-2's matrices is stored as (in, out)."""
    from plaintrain.lora import rank_and_scale

    weights = under_our_names(source.weights)
    adapter = source.adapter or {}

    def merge(layer: str) -> Tensor:
        _, scale = rank_and_scale(layer, adapter)
        update = weights[f"{layer}.lora_B.weight"]() @ weights[f"{layer}.lora_A.weight"]()
        return weights[f"{layer}.weight"]().float() + scale * update.T

    unused(args, "as --model is an adapter that opens merged, so all of it trains", "lora_rank")
    changed = {f"{layer}.weight": functools.partial(merge, layer) for layer in adapter["target_modules"]}
    replaced = [weights[name] for name in changed]
    others = {name: read for name, read in weights.items() if ".lora_" not in name and read not in replaced}
    return dataclasses.replace(source, weights=others | changed, adapter=None)


def config_fields(stored: dict, where: object) -> dict:
    """A config.json as the arguments of `Config`."""
    arch = "modern" if stored.get("model_type") == HF_FIXED["modern"]["model_type"] else "gpt2"
    for name, value in HF_FIXED[arch].items():
        if stored.get(name, value) != value:
            raise UserError(f"--model {where} has {name} = {stored[name]}; this trainer needs {value}")
    names = HF_FIELDS[arch]
    stored = HF_DEFAULTS[arch] | stored
    fields = {ours: stored[theirs] for ours, theirs in names.items() if stored.get(theirs) is not None}
    missing = {"vocab_size", "n_layer", "n_head", "n_embd", "n_positions"} - set(fields)
    if missing:
        raise UserError(f"--model {where}: config.json lacks {names[min(missing)]}")
    scaling = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        raise UserError(f"--model {where} scales its rotary positions, which this trainer does not")
    rope = stored.get("rope_parameters") or stored
    if "rope_theta" in rope:
        fields["rope_theta"] = rope["rope_theta"]
    return {"arch": arch, "n_inner": 4 * fields["n_embd"]} | fields | stored.get(OWN_FIELDS, {})


def own_fields(checkpoint: Path) -> dict:
    """Those that a fork's `Config` had there, beyond the stock ones."""
    config = stored_state(checkpoint).get("identity", {}).get("the model", {})
    stock = {"arch", "rope_theta", "dropout", *HF_FIELDS["modern"]}
    return {name: value for name, value in config.items() if name not in stock}


def config_to_hf(config: Config, end_of_text: int | None) -> dict:
    stored = dict(HF_FIXED[config.arch])
    stored |= {theirs: getattr(config, ours) for ours, theirs in HF_FIELDS[config.arch].items()}
    stored |= {"bos_token_id": end_of_text, "eos_token_id": end_of_text, "pad_token_id": None}
    stored["dtype"] = "float32"
    stored["architectures"] = [HF_CLASSES[config.arch]]
    if config.arch == "gpt2":
        stored |= dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout)
        stored["n_ctx"] = config.n_positions  # its older name, which llama.cpp's converter asks for
    else:
        stored["final_logit_softcapping"] = config.softcap or None
        stored["rope_parameters"] = {"rope_type": "default", "rope_theta": config.rope_theta}
    known = config_fields(stored, "") | {"dropout": config.dropout}
    idle = {"rope_theta": 10000.0, "softcap": 0.0}  # stock fields that an architecture may have no use for
    own = {name: x for name, x in dataclasses.asdict(config).items() if (idle | known).get(name, ...) != x}
    return stored | {OWN_FIELDS: own} if own else stored


def under_our_names(weights: Weights) -> Weights:
    """OpenAI's files omit the prefix, and hold each block's causal mask."""
    named = {f"transformer.{name}": read for name, read in weights.items()} | weights
    masks = (".attn.bias", ".attn.masked_bias")
    return {name: read for name, read in named.items() if not name.endswith(masks)}
