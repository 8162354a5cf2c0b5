"""SmolVLM's configs, tokenizer and checkpoints, as transformers has them."""

import dataclasses
import functools
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor, nn

from plaintrain.checkpoints import resuming
from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.parameters import without_paths, write_merged
from plaintrain.reading import as_config, check_fixed, read_json, write_json
from plaintrain.shared_flags import remember_flags
from plaintrain.sources import Source, open_model, read_weights

FULL_PRECISION = {"dtype": "float32", "torch_dtype": "float32"}
EMBEDDING = "model.text_model.embed_tokens.weight"
HEAD = "lm_head.weight"
OWN_LAYERS = (  # see `load_weights`
    r"(lm_head|embed_tokens|embeddings\.(patch|position)_embedding|text_model\.norm|projection\.proj"
    r"|\.(input_|post_|post_attention_)layernorm|\.layer_norm[12]"
    r"|self_attn\.([qkvo]|out)_proj|mlp\.(fc[12]|(gate|up|down)_proj))\.(base_layer\.)?\w+$"
)
LAYOUT_TOKEN = re.compile(r"<(image|end_of_utterance|fake_token_around_image|global-img|row_\d+_col_\d+)>")
# What transformers can vary and this model does not. The first value is the usual one.
TOWER_FIXED: dict[str, list] = {"hidden_act": ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "num_channels": [3]}
DECODER_FIXED: dict[str, list] = {
    "model_type": ["llama", "vllama3", "mistral"],
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "sliding_window": [None],
}
PIXELS_FIXED: dict[str, list] = {
    "image_mean": [[0.5] * 3, 0.5],
    "image_std": [[0.5] * 3, 0.5],
    "do_normalize": [True],
    "do_rescale": [True],
    "rescale_factor": [1 / 255],
    "do_resize": [True],
    "resample": [1],  # Lanczos
}
PROCESSOR_FILES = [
    "tokenizer*.json",
    "*token*_map.json",
    "added_tokens.json",
    "*processor_config.json",
    "chat_template.*",
    "generation_config.json",
]


# ---- Configs -------------------------------------------------------------------------------------
# The files leave out whatever equals transformers' defaults, so those are the defaults here.


@dataclasses.dataclass
class TowerConfig:
    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    layer_norm_eps: float = 1e-6
    image_size: int = 224  # a tile's side
    patch_size: int = 32
    scale_factor: int = 2  # the connector merges squares of so many patches a side

    def __post_init__(self) -> None:
        self.tile_tokens = (self.image_size // self.patch_size // self.scale_factor) ** 2


@dataclasses.dataclass
class DecoderConfig:
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0  # by default, one for each head
    head_dim: int = 0  # by default, the heads share the width out
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048
    rope_theta: float = 10000
    rope_factor: float = 1  # positions are divided by this

    def __post_init__(self) -> None:
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads


def check_model_type(config: dict) -> None:
    if config.get("model_type") not in ("smolvlm", "idefics3"):
        raise UserError(f"--model is a {config.get('model_type')} model; this trainer is for SmolVLM")


def tower_config(config: dict) -> TowerConfig:
    check_model_type(config)
    stored = {"scale_factor": config.get("scale_factor", 2)} | config["vision_config"]
    check_fixed(stored, TOWER_FIXED, "vision_config")
    return as_config(TowerConfig, stored)


def decoder_config(config: dict) -> DecoderConfig:
    check_model_type(config)
    stored = config["text_config"]
    check_fixed(stored, DECODER_FIXED, "text_config")
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear"):
        raise UserError(f"--model scales its rotary positions by {kind!r}; only linear scaling is supported")
    decoder = as_config(DecoderConfig, stored)
    decoder.rope_theta = rope.get("rope_theta", decoder.rope_theta)
    decoder.rope_factor = rope.get("factor", 1)
    return decoder


def stretch_context(config: dict, seq_len: int) -> dict:
    """Reach past the model's own length by slowing all rotations (arXiv 2306.15595)."""
    text = decoder_config(config)
    factor = math.ceil(seq_len / text.max_position_embeddings)
    if factor == 1:
        return config
    rope = {"rope_type": "linear", "factor": float(factor * text.rope_factor), "rope_theta": text.rope_theta}
    changes = {
        "rope_scaling": rope,  # the older name
        "rope_parameters": rope,
        "max_position_embeddings": factor * text.max_position_embeddings,
    }
    return config | {"text_config": config["text_config"] | changes}


# ---- Opening -------------------------------------------------------------------------------------


def open_source(args: Args, is_checked: bool = False) -> Source:
    if is_checked:
        source = open_model(args.model, base=args.load_base_model)
    else:
        source = resuming.open_given_model(args, weights=not (args.preview or args.plan))
    if source.adapter and not is_checked:
        remember_flags(args, source.folders[0], "downcast_to_bf16")
    check_fixed(processor_settings(source), PIXELS_FIXED, "processor's config")
    file = source.file("chat_template.jinja") or source.file("chat_template.json")
    template = file.read_bytes() if file else b""
    if b"endfor" in template and b"<end_of_utterance>" not in template:
        raise UserError(f"{file} is not SmolVLM's chat layout, which `Chat` writes out; edit that, and delete the file")
    give_tied_head(source)
    if source.adapter and EMBEDDING in source.weights:
        source.config = with_vocab_size(source.config, len(source.weights[EMBEDDING]()))
    if args.downcast_to_bf16:
        source.weights = {name: functools.partial(via_bf16, read) for name, read in source.weights.items()}
    return source


def has_tied_head(source: Source) -> bool:
    """Whether the head is the embedding. As in transformers, it is not if the files hold a head of its own."""
    return bool(source.config.get("tie_word_embeddings")) and HEAD not in read_weights(source.folders[-1])


def give_tied_head(source: Source) -> None:
    """It gets the base's table, which is what it stays in peft when an adapter changes the embedding."""
    if not has_tied_head(source):
        return
    adapter = source.adapter or {}
    names = [*adapter.get("target_modules", []), *(adapter.get("modules_to_save") or [])]
    if adapter.get("ensure_weight_tying") and any(name.endswith(("embed_tokens", "lm_head")) for name in names):
        raise UserError(f"{source.folders[0]} has ensure_weight_tying, which this trainer does not honour; merge it")
    if table := read_weights(source.folders[-1]).get(EMBEDDING):
        source.weights = {HEAD: table} | source.weights


def with_vocab_size(config: dict, size: int) -> dict:
    """An adapter that was trained with added tokens holds larger tables than its base's config says."""
    if size == decoder_config(config).vocab_size:
        return config
    return config | {"vocab_size": size, "text_config": config["text_config"] | {"vocab_size": size}}


def via_bf16(read: Callable[[], Tensor]) -> Tensor:
    return read().bfloat16().float()


def processor_settings(source: Source, part: str = "image_processor") -> dict:
    """Of the first folder that has any. In a folder, transformers takes the newer file's before the older ones'."""
    older = ["video_preprocessor_config.json"] * (part == "video_processor") + ["preprocessor_config.json"]
    for folder in source.folders:
        files = [folder / name for name in ["processor_config.json", *older] if (folder / name).exists()]
        for file in files:
            if settings := read_json(file).get(part) if file.name not in older else read_json(file):
                return settings
    return {}


def video_settings(source: Source) -> dict:
    """As our flags name them. The released models have `video_sampling`, beside which transformers takes `size`."""
    stored = processor_settings(source, "video_processor")
    sampling = stored.get("video_sampling") or {}
    settings = {"fps": stored.get("fps", 1), "max_frames": stored.get("num_frames", 64)}
    if "video_processor_type" in stored and "size" in stored:
        settings["video_target_size"] = stored["size"].get("longest_edge")
    return settings | {name: sampling[name] for name in ("fps", "max_frames") if name in sampling}


def open_tokenizer(file: Path | None, model: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library has no narrower class
        raise UserError(f"--model {model} has no readable tokenizer.json ({error})") from error
    tokenizer = with_own_tokens_plain(tokenizer)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # so that a user's text stays text
    tokenizer.post_processor = None  # it would trim spaces from the tokens' offsets
    return tokenizer


def with_own_tokens_plain(tokenizer: Tokenizer) -> Tokenizer:
    """Special tokens that came after the chat layout's were added by a person, to be written in the data."""
    added = tokenizer.get_added_tokens_decoder()
    last = max((number for number, token in added.items() if LAYOUT_TOKEN.fullmatch(token.content)), default=math.inf)
    if not any(token.special and number > last for number, token in added.items()):
        return tokenizer
    stored = json.loads(tokenizer.to_str())
    for token in stored["added_tokens"]:
        token["special"] = token["special"] and token["id"] <= last
    return Tokenizer.from_str(json.dumps(stored))


def check_tokens(tokens: np.ndarray, tokenizer: Tokenizer, vocab_size: int) -> None:
    highest = int(tokens.max())
    if highest >= vocab_size:
        problem = f"it has the token {tokenizer.id_to_token(highest)}, number {highest}, but the model has {vocab_size}"
        raise UserError(f"{problem}; after adding tokens, call resize_token_embeddings and save the model again")


def needs_reference(args: Args) -> bool:
    if args.stage == "grpo":
        return bool(args.kl_weight and args.training)
    return args.stage == "dpo" and (args.training or args.eval_only)


def open_reference(source: Source, adapter: dict | None, args: Args) -> Source | None:
    """Where the reference's weights are: in --model or --ref-model, never in this run's checkpoints.

    None if there is no reference, or if it is the model with its adapters off, and needs no copy.
    """
    if not needs_reference(args):
        return None
    if args.ref_model:
        other = open_model(args.ref_model, "--ref-model", weights=not (args.plan or args.preview))
        if input_sizes(other.config) != input_sizes(source.config):
            raise UserError(f"--ref-model {args.ref_model} has other tiles or another vocabulary than --model")
        give_tied_head(other)
        return other
    only_adapters = adapter and not adapter.get("modules_to_save") and adapter.get("bias", "none") == "none"
    if args.eval_only and not only_adapters:
        raise UserError("--eval-only --stage dpo needs a --ref-model to measure --model against")
    if only_adapters and (args.eval_only or not source.adapter):
        return None
    return source


def input_sizes(config: dict) -> tuple[int, int, int]:
    tower = tower_config(config)
    return tower.image_size, tower.tile_tokens, decoder_config(config).vocab_size


# ---- Saving --------------------------------------------------------------------------------------


def as_saved(config: dict, is_tied: bool) -> dict:
    if config.get("tie_word_embeddings") and not is_tied:  # or some versions of transformers would drop the head
        untied = {"tie_word_embeddings": False}
        config = config | untied | {"text_config": config["text_config"] | untied}
    return config | FULL_PRECISION


def save_processor(folder: Path, source: Source, args: Args) -> None:
    """So that transformers prepares pictures and videos for the checkpoint as it was trained."""
    for origin, pattern in itertools.product(reversed(source.folders), PROCESSOR_FILES):
        for file in origin.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    image = processor_settings(source) | {"size": {"longest_edge": args.image_target_size}}
    image |= {"do_image_splitting": True} if args.image_target_size > tower_config(source.config).image_size else {}
    video = {"fps": args.fps, "num_frames": args.max_frames, "size": {"longest_edge": args.video_target_size}}
    sampling = {"fps": args.fps, "max_frames": args.max_frames, "video_size": video["size"]}
    video = processor_settings(source, "video_processor") | video
    for settings in image, video:
        settings |= {"video_sampling": sampling} if "video_sampling" in settings else {}
    video = {"video_processor_type": "SmolVLMVideoProcessor"} | video
    newer = read_json(folder / "processor_config.json") if (folder / "processor_config.json").exists() else {}
    if "image_processor" in newer:
        write_json(folder / "processor_config.json", newer | {"image_processor": image, "video_processor": video})
    else:
        write_json(folder / "preprocessor_config.json", image)
        write_json(folder / "video_preprocessor_config.json", video)


def save_merged(folder: Path, model: nn.Module, config: dict) -> None:
    write_merged(folder / "model.safetensors", model)
    write_json(folder / "config.json", without_paths(config))
