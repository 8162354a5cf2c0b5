from __future__ import annotations

import functools
import itertools
import math
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.reading import read_json, write_json
from plaintrain.sources import Source, open_model

if TYPE_CHECKING:
    pass


def read_config(config: dict) -> tuple[Any, Any]:
    """The tower's and the decoder's settings. The files leave out whatever equals transformers' defaults."""
    if config.get("model_type") not in ("smolvlm", "idefics3"):
        raise UserError(f"--model is a {config.get('model_type')} model; this trainer is for SmolVLM")
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    vision |= {"image_size": 224, "patch_size": 32, "scale_factor": config.get("scale_factor", 2)}
    text = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
    text |= {"max_position_embeddings": 2048, "rope_theta": 10000, "vocab_size": 32000}
    V = SimpleNamespace(**{"layer_norm_eps": 1e-6} | vision | config["vision_config"])
    L = SimpleNamespace(**{"rms_norm_eps": 1e-6} | text | config["text_config"])
    V.tile_tokens = (V.image_size // V.patch_size // V.scale_factor) ** 2
    L.head_dim = vars(L).get("head_dim") or L.hidden_size // L.num_attention_heads
    L.num_key_value_heads = vars(L).get("num_key_value_heads") or L.num_attention_heads
    rope = vars(L).get("rope_parameters") or vars(L).get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "linear"):
        raise UserError(f"--model scales its rotary positions by {kind!r}; only linear scaling is supported")
    L.rope_theta, L.rope_factor = rope.get("rope_theta", L.rope_theta), rope.get("factor", 1)
    return V, L


def stretch_context(config: dict, seq_len: int) -> dict:
    """Reach past the model's own length by slowing all rotations (position interpolation, arXiv 2306.15595)."""
    _, text = read_config(config)
    if (factor := math.ceil(seq_len / text.max_position_embeddings)) == 1:
        return config
    rope = {"rope_type": "linear", "factor": float(factor * text.rope_factor), "rope_theta": text.rope_theta}
    changes = {"rope_scaling": rope, "rope_parameters": rope}  # the older name and the newer
    changes["max_position_embeddings"] = factor * text.max_position_embeddings
    return config | {"text_config": config["text_config"] | changes}


def open_source(args: Args) -> Source:
    source = open_model(args.model, base=args.load_base_model, weights=not (args.preview or args.plan))
    if args.downcast_to_bf16:
        stored = source.weights
        source.weights = {name: functools.partial(lambda n: stored[n]().bfloat16().float(), name) for name in stored}
    return source


FULL_PRECISION = {"dtype": "float32", "torch_dtype": "float32"}


PROCESSOR_FILES = ["tokenizer*.json", "*token*_map.json", "added_tokens.json", "*processor_config.json"]


PROCESSOR_FILES += ["chat_template.*", "generation_config.json"]


def copy_processor(folder: Path, source: Source, args: Args) -> None:
    """So that transformers prepares pictures for the checkpoint at the size it was trained on."""
    for origin, pattern in itertools.product(reversed(source.folders), PROCESSOR_FILES):
        for file in origin.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    for file in folder.glob("*processor_config.json"):
        settings = read_json(file)
        if "size" in (processor := settings.get("image_processor", settings)) and "video" not in file.name:
            processor["size"] = {"longest_edge": args.image_target_size}
            write_json(file, settings)
