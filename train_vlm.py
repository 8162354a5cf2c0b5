"""Fine-tune SmolVLM (1 or 2; 256M, 500M or 2.2B) on conversations about pictures and videos.

    python train_vlm.py --data chats.json --preview 3             see samples as the model will, loading no weights
    python train_vlm.py --data chats.json --lora-rank 16
    torchrun --nproc-per-node 8 train_vlm.py --data mixture.yaml --data-folder media --shard full
    python train_vlm.py --model out/RUN --image cat.jpg --prompt "What is this?"

Data is a JSON list, JSON lines, or a mixture YAML of such files. A row has either form:

    {"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "Tom"}]}
    {"videos": ["a.mp4"], "messages": [{"role": "user", "content": "<video>Who?"}, {"role": "assistant", ...}]}

To change it: new data goes in `parse_turns`, a new block in `DecoderBlock`, a new loss in `SmolVLM.forward`.
Shapes: B rows, T tokens a row, N tiles, P patches a tile, S tokens a tile, C width, H heads, D head size.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import itertools
import math
import os
import random
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

group = kernels.group
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
PARTS = {"vision_tower": ["vision_model"], "connector": ["connector"], "language_model": ["text_model", "lm_head"]}


# ---- Flags -----------------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> dist.Args:
    parser = dist.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--data-mixture", type=Path, help="conversations as .json or .jsonl, or a mixture .yaml")
    flag("--val-data", type=Path, help="held-out conversations (default: a few from --data)")
    flag("--data-folder", type=Path, help="where pictures and videos are (default: beside the data file)")
    flag("--model", "--model-name-or-path", default=DEFAULT_MODEL, help="a folder, hub id or adapter")
    flag("--preview", type=dist.positive, metavar="N", help="print N samples as the model sees them, and stop")
    flag("--image-target-size", type=dist.positive, help="longest side before tiling; 512 is one tile, and fastest")
    flag("--seq-len", "--model-max-length", type=dist.positive, help="longest sample; past the model's, rope is scaled")
    flag("--stage", choices=["sft"], default="sft", help="sft trains on the given answers")

    flag = parser.section("what trains")
    flag("--tune-vision-tower", type=dist.boolean, default=None, help="a frozen tower runs only once a picture")
    flag("--vision-tower-lr", type=dist.amount, help="above 0 tunes the tower (default: a fifth of --lr, if tuned)")
    flag("--connector-lr", type=dist.amount, help="0 freezes the connector (default: --lr)")
    flag("--language-model-lr", type=dist.amount, help="0 freezes the decoder and its head (default: --lr)")

    flag = parser.section("adapters")
    flag("--use-dora", type=dist.boolean, help="also train the length of each adapted row")
    flag("--lora-apply-modules", nargs="+", help="adapt only layers whose names hold one of these")
    flag("--lora-target-parameters", nargs="+", default=[], help="bare weights to adapt: patch_embedding.weight, ...")
    flag("--lora-mixed-training", type=dist.boolean, help="parts that have no adapter and are not frozen train fully")
    flag("--lora-bias", choices=["none", "all", "lora_only"], default="none", help="biases that train too")
    flag("--bits", type=int, choices=[4, 8, 16], default=16, help="4 or 8 quantises the frozen decoder")
    flag("--quant-type", choices=["nf4", "fp4"], default="nf4", help="the 4-bit code")
    flag("--double-quant", type=dist.boolean, default=True, help="quantise the 4-bit scales too")
    flag("--load-base-model", help="the base of the adapter in --model, if it has moved")
    flag("--merge", type=dist.boolean, help="write --model with its adapter folded in to --out-dir, and stop")

    flag = parser.section("data")
    flag("--fps", type=dist.number(float, 1e-6), help="frames taken a second (default: the model's, 1)")
    flag("--max-frames", type=dist.positive, help="frames, or clips, a video (default: the model's, 64)")
    flag("--frames-per-clip", type=dist.positive, default=1, help="frames averaged into one tile's tokens")
    flag("--video-target-size", type=dist.positive, help="a frame's longest side before it is squeezed into a tile")
    flag("--add-media-intro-outro", type=dist.boolean, default=None, help="words around media (default: video only)")
    flag("--mask-user-tokens", type=dist.boolean, default=True, help="false also trains on what the user says")
    flag("--mask-system-tokens", type=dist.boolean, default=True, help="false also trains on the system turn")
    flag("--loss-reduction", choices=list(LOSS_POWERS), default="token", help="what counts equally; square is between")
    flag("--packed", type=dist.boolean, default=True, help="lay samples end to end instead of padding them")
    flag("--dynamic-batching", "--use-txt-dynamic-batching", type=dist.boolean, help="--batch-size counts full rows")
    flag("--max-seq-len", type=dist.positive, default=2048, help="tokens in such a row")
    flag("--dynamic-batch-buffer-size", type=dist.positive, default=200, help="samples looked at to fill one")
    flag("--feature-cache-gb", type=dist.amount, default=20.0, help="disk for a frozen tower's output; 0 for none")

    flag = parser.section("sampling")
    flag("--image", type=Path, nargs="+", action="extend", default=[], help="pictures for --prompt")
    flag("--video", type=Path, nargs="+", action="extend", default=[], help="videos or frame folders for --prompt")
    flag("--max-new-tokens", type=dist.count, default=100, help="longest answer; 0 for no samples during training")
    flag("--temperature", type=dist.amount, default=0.0, help="0, the default, always takes the likeliest token")
    flag("--top-k", type=dist.count, default=50, help="draw from this many likeliest tokens; 0 for all")

    dist.add_shared_flags(parser)
    args = parser.parse(argv)
    args.training &= not args.merge
    check_flags(args)
    return args


def check_flags(args: dist.Args) -> None:
    if args.merge + args.eval_only + bool(args.preview) + (args.prompt is not None) > 1:
        raise dist.UserError("--merge, --eval-only, --preview and --prompt each do one thing and stop; give one")
    if args.training and not args.data:
        raise dist.UserError("give --data a file of conversations; examples/vlm_tickets.py draws some to try")
    if args.merge and (not args.out_dir or any(args.out_dir.glob("*"))):
        raise dist.UserError("--merge needs an --out-dir that is new or empty")
    if args.dynamic_batching and not args.packed:
        raise dist.UserError("--dynamic-batching packs samples into rows; leave out --packed false")
    for applies, reason, names in [
        (args.prompt is not None, "without --prompt", "image video"),
        (args.prompt is None, "with --prompt", "out_dir data_folder packed mask_user_tokens mask_system_tokens"),
        (args.training, "when nothing is trained", "loss_reduction dynamic_batching tune_vision_tower"),
        (args.training, "when nothing is trained", "vision_tower_lr connector_lr language_model_lr"),
        (args.dynamic_batching, "without --dynamic-batching", "max_seq_len dynamic_batch_buffer_size"),
        (args.bits == 4, "without --bits 4", "quant_type double_quant"),
        (args.temperature, "without --temperature", "top_k"),
        (args.tune_vision_tower is not False, "with --tune-vision-tower false", "vision_tower_lr"),
        (not args.preview, "with --preview", "out_dir steps epochs lr resume"),
        (not args.merge, "with --merge", "data val_data dtype shard"),
    ]:
        if not applies:
            dist.unused(args, reason, *names.split())


def choose_defaults(args: dist.Args, source: dist.Source) -> None:
    """What was not typed comes from the checkpoint's own run, then from the model's files."""
    media = "image_target_size video_target_size fps max_frames frames_per_clip add_media_intro_outro"
    dist.remember_flags(args, source.folders[0], *media.split())
    if source.adapter:
        dist.remember_flags(args, source.folders[0], "seq_len", "bits", "quant_type", "double_quant")
    else:
        dist.unused(args, "as --model is not an adapter", "load_base_model")
    processor = dist.read_json(path) if (path := source.file("preprocessor_config.json")) else {}
    if (path := source.file("processor_config.json")) and not processor:  # newer files nest it
        processor = dist.read_json(path).get("image_processor", {})
    video, (vision, text) = processor.get("video_sampling", {}), read_config(source.config)
    edge = processor.get("size", {}).get("longest_edge", 4 * vision.image_size)
    dist.fill_defaults(args, image_target_size=edge if processor.get("do_image_splitting", True) else vision.image_size)
    dist.fill_defaults(args, video_target_size=args.image_target_size, seq_len=text.max_position_embeddings)
    dist.fill_defaults(args, fps=video.get("fps", 1), max_frames=video.get("max_frames", 64))
    if args.image_target_size > 6 * vision.image_size:
        raise dist.UserError(f"--image-target-size is {6 * vision.image_size} at most: the model can name 6 x 6 tiles")

    lr = 2e-4 if args.lora_rank or source.adapter else 2e-5
    dist.fill_defaults(args, lr=lr, weight_decay=0.0, batch_size=1 if args.dynamic_batching else 4)
    dist.fill_defaults(args, tune_vision_tower=bool(args.vision_tower_lr))
    dist.fill_defaults(args, vision_tower_lr=args.lr / 5, connector_lr=args.lr, language_model_lr=args.lr)


# ---- Model -----------------------------------------------------------------------------------------------------------


def read_config(config: dict) -> tuple[Any, Any]:
    """The tower's and the decoder's settings. The files leave out whatever equals transformers' defaults."""
    if config.get("model_type") not in ("smolvlm", "idefics3"):
        raise dist.UserError(f"--model is a {config.get('model_type')} model; this trainer is for SmolVLM")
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
        raise dist.UserError(f"--model scales its rotary positions by {kind!r}; only linear scaling is supported")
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


class TowerBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        C, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.layer_norm1, self.layer_norm2 = (kernels.LayerNorm(C, config.layer_norm_eps) for _ in range(2))
        self.self_attn = group(**{name: nn.Linear(C, C) for name in ("q_proj", "k_proj", "v_proj", "out_proj")})
        self.mlp = group(fc1=nn.Linear(C, inner), fc2=nn.Linear(inner, C))

    def forward(self, x: Tensor) -> Tensor:
        attn, y = self.self_attn, self.layer_norm1(x).to(kernels.compute_dtype(x))  # (N, P, C)
        q, k, v = (rearrange(attn[f"{n}_proj"](y), "n p (h d) -> n p h d", h=self.heads) for n in "qkv")
        x = x + attn.out_proj(rearrange(kernels.attention(q, k, v), "n p h d -> n p (h d)"))
        return x + self.mlp.fc2(F.gelu(self.mlp.fc1(self.layer_norm2(x)), approximate="tanh"))


class Tower(nn.Module):
    """SigLIP: square tiles of 8-bit pixels (N, 3, side, side) -> (N, P, C). Each tile is seen on its own."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        C, patch = config.hidden_size, config.patch_size
        self.embeddings = group(
            patch_embedding=nn.Conv2d(3, C, patch, stride=patch),
            position_embedding=nn.Embedding((config.image_size // patch) ** 2, C),
        )
        self.encoder = group(layers=nn.ModuleList(TowerBlock(config) for _ in range(config.num_hidden_layers)))
        self.post_layernorm = kernels.LayerNorm(C, config.layer_norm_eps)

    def forward(self, tiles: Tensor) -> Tensor:
        patches = rearrange(self.embeddings.patch_embedding(tiles / 127.5 - 1), "n c y x -> n (y x) c")
        x = kernels.widen(patches).contiguous() + self.embeddings.position_embedding.weight
        for block in self.encoder.layers:
            x = block(x)
        return self.post_layernorm(x).to(patches.dtype)


class Connector(nn.Module):
    """Pixel shuffle: each square of patches becomes one token of the decoder's width. (N, P, C) -> (N, S, C')."""

    def __init__(self, vision: Any, width: int) -> None:
        super().__init__()
        self.square, self.side = vision.scale_factor, math.isqrt(vision.tile_tokens)
        self.modality_projection = group(proj=nn.Linear(vision.hidden_size * self.square**2, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        x = rearrange(x, "n (y dy x dx) c -> n (y x) (dy dx c)", y=self.side, dy=self.square, dx=self.square)
        return self.modality_projection.proj(x)


class DecoderBlock(nn.Module):
    """Llama's block: grouped KV heads, rotary positions, a gated MLP."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        C, inner, self.head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        Q, KV = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        Linear = functools.partial(nn.Linear, bias=False)
        self.input_layernorm, self.post_attention_layernorm = (
            kernels.RMSNorm(C, config.rms_norm_eps) for _ in range(2)
        )
        self.self_attn = group(q_proj=Linear(C, Q), k_proj=Linear(C, KV), v_proj=Linear(C, KV), o_proj=Linear(Q, C))
        self.mlp = group(gate_proj=Linear(C, inner), up_proj=Linear(C, inner), down_proj=Linear(inner, C))

    def forward(self, x: Tensor, rope: Tensor, attend: kernels.Attend) -> Tensor:
        attn, y = self.self_attn, self.input_layernorm(x).to(kernels.compute_dtype(x))  # (B, T, C)
        q, k, v = (rearrange(attn[f"{n}_proj"](y), "b t (h d) -> b t h d", d=self.head_dim) for n in "qkv")
        y = attend(kernels.rotate(q, rope), kernels.rotate(k, rope), v)  # (B, T, H, D)
        x = x + attn.o_proj(rearrange(y, "b t h d -> b t (h d)"))
        y = self.post_attention_layernorm(x).to(y.dtype)
        return x + self.mlp.down_proj(F.silu(self.mlp.gate_proj(y)) * self.mlp.up_proj(y))


class SmolVLM(nn.Module):
    """Tower, connector and decoder, under the tensor names of transformers' SmolVLMForConditionalGeneration."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.vision, self.text = vision, text = read_config(config)
        decoder = group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(DecoderBlock(text) for _ in range(text.num_hidden_layers)),
            norm=kernels.RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.model = group(
            vision_model=Tower(vision), connector=Connector(vision, text.hidden_size), text_model=decoder
        )
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.frozen_stages = 0  # how many of `stages` never change, and so have been run before `forward`

    stages = property(lambda self: [self.model.vision_model, self.model.connector])

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.model.text_model.layers, *([] if self.frozen_stages else self.model.vision_model.encoder.layers)]

    def embed(self, batch: Batch) -> Tensor:
        """Token embeddings (B, T, C), with the pictures' tokens in the places kept for them."""
        x, seen = kernels.widen(self.model.text_model.embed_tokens(batch.tokens)), batch.tiles
        if seen is None:
            return x
        # This runs even on no tiles at all: with sharded weights, every rank must walk through the same layers.
        for stage in self.stages[self.frozen_stages :]:
            seen = stage(seen)
        if batch.clips:  # the frames of a clip share one tile's worth of tokens
            seen = torch.stack([frames.float().mean(0) for frames in seen.split(batch.clips)])
        return x.flatten(0, 1).index_copy(0, batch.image_slots, seen.flatten(0, 1).to(x.dtype)).view_as(x)

    def hidden(self, batch: Batch, caches: Sequence[kernels.KVCache] | None = None) -> Tensor:
        decoder, x = self.model.text_model, self.embed(batch)
        rope = kernels.rope_table(batch.positions / self.text.rope_factor, self.text.head_dim, self.text.rope_theta)
        attend = functools.partial(kernels.attention, causal=True, cu_seqlens=batch.cu_seqlens)
        for index, block in enumerate(decoder.layers):
            x = block(x, rope, caches[index] if caches else attend)
        return decoder.norm(x)

    def forward(self, batch: Batch, caches: Sequence[kernels.KVCache] | None = None) -> Tensor:
        """The weighted sum of the batch's losses. With `caches`, the last token's logits (B, V) instead."""
        x = self.hidden(batch, caches)
        if caches:
            return self.lm_head(x[:, -1])
        # Most tokens are pictures and questions. Only those that predict a trained token go through the head.
        return kernels.head_loss(x.flatten(0, 1)[batch.trained], self.lm_head.weight, batch.targets, batch.weights)


# ---- What trains -----------------------------------------------------------------------------------------------------


def part_of(name: str) -> str:
    return next(part for part, modules in PARTS.items() if set(modules) & set(name.split(".")))


def rate_of(name: str, args: dist.Args) -> float:
    return getattr(args, f"{part_of(name)}_lr")


def is_tuned(part: str, args: dist.Args) -> bool:
    return getattr(args, f"{part}_lr") > 0 and (part != "vision_tower" or args.tune_vision_tower)


def plan_adapter(config: dict, source: dist.Source, args: dist.Args) -> dict | None:
    """The adapter's peft config, with each layer spelled out: `q_proj` alone would match the tower's too."""
    adapter = dist.adapter_config(args, source, [] if args.lora_target_parameters else LORA_TARGETS)
    if source.adapter or not adapter:
        if args.training and not adapter and (args.use_dora or args.bits < 16):
            raise dist.UserError("--use-dora and --bits 4 or 8 train through adapters; add --lora-rank 16")
        flags = "use_dora lora_apply_modules lora_target_parameters lora_mixed_training lora_bias"
        dist.unused(args, "as no new adapter is made", *flags.split())
        return adapter
    with torch.device("meta"):
        model = SmolVLM(config)
    layers = []
    for ending in adapter["target_modules"]:
        found = dist.matching_layers(model, ending, "--lora-target-modules")
        if args.lora_apply_modules:
            found = [name for name in found if any(word in name for word in args.lora_apply_modules)]
        else:  # a name that only the tower has is surely meant for it
            found = [name for name in found if is_tuned(part_of(name), args)] or found
        if not found and args.lora_target_modules:
            raise dist.UserError(f"--lora-target-modules {ending} matches no layer within --lora-apply-modules")
        layers += found
    for ending in args.lora_target_parameters:
        layers += dist.matching_layers(model, ending.removesuffix(".weight"), "--lora-target-parameters")
    if not (layers := sorted({name for name in layers if rate_of(name, args) > 0})):
        raise dist.UserError("no layer is left to adapt; check --lora-apply-modules, and which parts have a rate of 0")

    plain = [part for part in PARTS if is_tuned(part, args) and part not in map(part_of, layers)]
    if not args.lora_mixed_training:
        dist.unused(args, "on a part with no adapter, without --lora-mixed-training", *(f"{part}_lr" for part in plain))
    in_full = [module for part in plain for module in PARTS[part]] if args.lora_mixed_training else []
    if args.bits < 16 and "text_model" in in_full:
        raise dist.UserError(f"--bits {args.bits} freezes the decoder; adapt it too, or add --language-model-lr 0")
    extras = {"use_dora": args.use_dora, "bias": args.lora_bias, "modules_to_save": in_full or None}
    return adapter | extras | {"target_modules": layers, "task_type": None}


def build_model(
    config: dict, weights: dist.Weights, adapter: dict | None, args: dist.Args, mesh: dist.Mesh, flops: float = 0
) -> SmolVLM:
    """Build on the meta device, which costs nothing, and fill in the values only once the model is sharded."""
    with torch.device("meta"):
        model = SmolVLM(config)
    if args.bits < 16:  # the decoder only: it is most of the weights, and the tower's features suffer more
        kind = args.quant_type if args.bits == 4 else "int8"
        for name, layer in list((decoder := model.model.text_model).named_modules()):
            if isinstance(layer, nn.Linear):
                decoder.set_submodule(name, kernels.Quantized(layer, kind, args.double_quant))
    if adapter:
        dist.add_adapters(model, adapter)
    for name, parameter in model.named_parameters():
        if not args.training or not (rate_of(name, args) if adapter else is_tuned(part_of(name), args)):
            parameter.requires_grad_(False)
    frozen = list(itertools.takewhile(lambda stage: not dist.trained(stage), model.stages))
    model.frozen_stages = len(frozen)
    if args.training and not dist.trained(model):
        raise dist.UserError("every part is frozen; give --connector-lr or --language-model-lr a rate above 0")
    # Whether a frozen stage runs depends on each rank's cache hits, so it cannot be sharded.
    dist.prepare(model, model.blocks, args, mesh, flops, apart=nn.ModuleList(frozen).parameters())
    dist.load_weights(model, weights, mesh, args.seed)
    return model


def describe(model: SmolVLM, args: dist.Args) -> str:
    lines = []
    for part in PARTS:
        sizes = {name: p.numel() for name, p in dist.trained(model).items() if part_of(name) == part}
        how = "adapters" if any(".lora_" in name for name in sizes) else "weights"
        state = f"{sum(sizes.values()):,} {how} trained at {getattr(args, f'{part}_lr'):g}" if sizes else "frozen"
        stored = f", held in {args.bits} bits" if part == "language_model" and args.bits < 16 else ""
        lines.append(f"        {part.replace('_', ' ')}: {state}{stored}")
    return "\n".join(lines)


def count_flops(config: dict, samples: Sequence[Sample], args: dist.Args, adapted: bool) -> float:
    """The decoder's matmuls and attention, and the tower's if it is tuned. Frozen weights need no gradient."""
    (V, L), passes = read_config(config), 4 if adapted else 6
    attention = (L.num_attention_heads + L.num_key_value_heads) * 2 * L.head_dim
    per_token = L.num_hidden_layers * L.hidden_size * passes * (attention + 3 * L.intermediate_size)
    patches = (V.image_size // V.patch_size) ** 2
    per_patch = V.hidden_size * (passes * (4 * V.hidden_size + 2 * V.intermediate_size) + 12 * patches)
    tiles = sum(media.tiles for sample in samples for media in sample.media) * args.tune_vision_tower
    sizes = [len(sample.tokens) for sample in samples]
    decoder = sum(n * (per_token + 12 * L.num_hidden_layers * L.hidden_size * n) for n in sizes)
    return decoder + tiles * patches * V.num_hidden_layers * per_patch


FULL_PRECISION = {"dtype": "float32", "torch_dtype": "float32"}
PROCESSOR_FILES = ["tokenizer*.json", "*token*_map.json", "added_tokens.json", "*processor_config.json"]
PROCESSOR_FILES += ["chat_template.*", "generation_config.json"]


def copy_processor(folder: Path, source: dist.Source, args: dist.Args) -> None:
    """So that transformers prepares pictures for the checkpoint at the size it was trained on."""
    for origin, pattern in itertools.product(reversed(source.folders), PROCESSOR_FILES):
        for file in origin.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    for file in folder.glob("*processor_config.json"):
        settings = dist.read_json(file)
        if "size" in (pictures := settings.get("image_processor", settings)) and "video" not in file.name:
            pictures["size"] = {"longest_edge": args.image_target_size}
            dist.write_json(file, settings)


def export(
    folder: Path, model: SmolVLM, config: dict, adapter: dict | None, source: dist.Source, args: dist.Args
) -> None:
    dist.save_model(folder, model, config | FULL_PRECISION, adapter, frozen=source.weights)
    if dist.is_first_rank():
        copy_processor(folder, source, args)


# ---- Pictures and videos ---------------------------------------------------------------------------------------------
# A Media is planned from sizes alone. That fixes its tokens, so samples are checked and packed before any pixel loads.


class Media(NamedTuple):
    files: tuple[Path, ...]  # one picture, one video, or the chosen frames of a folder
    side: int  # of a tile
    edge: int  # the longest side is first brought to this
    grid: tuple[int, int] = (1, 1)  # a picture's rows and columns of tiles
    frames: tuple[int, ...] = ()  # a video's chosen frames
    rate: float = 0  # its frames a second
    length: int = 0  # and all its frames
    per_clip: int = 1

    @property
    def tiles(self) -> int:
        return len(self.frames) or math.prod(self.grid) + (self.grid != (1, 1))


def fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Bring the longest side to `edge`, and the other to an even length. Rounding follows the released processor."""
    ratio = size[0] / size[1]
    short = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
    short = max(1, short + short % 2)
    return (edge, short) if ratio >= 1 else (short, edge)


def plan_picture(path: Path, side: int, args: dist.Args) -> Media:
    """The picture will be stretched to whole tiles: first along its longer side, then along the other."""
    width, height = fit(dist.picture_size(path), args.image_target_size)
    long, ratio = math.ceil(max(width, height) / side), width / height
    short = max(1, math.ceil(int(long * side / ratio if ratio >= 1 else long * side * ratio) / side))
    return Media((path,), side, args.image_target_size, (short, long) if ratio >= 1 else (long, short))


def choose_frames(length: int, rate: float, args: dist.Args) -> list[int]:
    """Evenly spaced frames, about --fps a second. A long video loses its first and last second."""
    seconds, k = length / rate, args.frames_per_clip
    wanted = k * min(max(1, round(args.fps * seconds / k)), args.max_frames, length // k)
    if not wanted:
        raise dist.UserError(f"its video has {length} frames, fewer than --frames-per-clip {k}")
    first, last = 0, length - 1
    if seconds - 2 > args.max_frames * args.fps and int(length - rate) > int(rate):
        first, last = int(rate), min(last, int(length - rate))
    frames = np.linspace(first, last, wanted, dtype=int).tolist()
    return sorted(set(frames)) if k == 1 else frames


def plan_video(path: Path, side: int, folder_rate: float, args: dist.Args) -> Media:
    if not path.is_dir():
        files, (length, rate) = [path], dist.video_length(path)
    else:  # frame_2 comes before frame_10
        files = [file for file in path.iterdir() if re.fullmatch(r"[^.].*\.(jpe?g|png|webp|bmp)", file.name.lower())]
        files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
        if not files:
            raise dist.UserError(f"{path} holds no .jpg or .png frames")
        length, rate = len(files), folder_rate
    frames = choose_frames(length, rate, args)
    files = [files[index] for index in frames] if path.is_dir() else files
    return Media(tuple(files), side, args.video_target_size, (1, 1), tuple(frames), rate, length, args.frames_per_clip)


def load_tiles(media: Media) -> Tensor:
    """(N, 3, side, side) in 8 bits: a video's frames, or a picture's tiles by rows and then all of it in one."""
    (rows, cols), side, tiles = media.grid, media.side, []
    is_file = media.frames and media.files[0].suffix.lower() not in (".jpg", ".jpeg", ".png", ".webp", ".bmp")
    for image in dist.read_frames(media.files[0], media.frames) if is_file else map(dist.read_picture, media.files):
        image = image.resize(fit(image.size, media.edge), Image.Resampling.LANCZOS)
        image = image.resize((cols * side, rows * side), Image.Resampling.LANCZOS)
        if media.grid != (1, 1):
            tiles += list(rearrange(np.asarray(image), "(r y) (c x) rgb -> (r c) y x rgb", r=rows, c=cols))
        tiles.append(np.asarray(image.resize((side, side), Image.Resampling.LANCZOS)))
    return rearrange(torch.from_numpy(np.stack(tiles)), "n y x rgb -> n rgb y x")


class Sight:
    """Turns media into what the trained part of the model starts from, running the frozen stages once a picture.

    Their output is kept on disk, named by the file's bytes, the stages' weights and every setting that shapes it.
    """

    def __init__(self, model: SmolVLM, args: dist.Args, mesh: dist.Mesh) -> None:
        self.stages, self.mesh, self.folder = model.stages[: model.frozen_stages], mesh, args.cache_dir / "features"
        V, self.started = model.vision, time.time()
        tile = 3, V.image_size, V.image_size
        shapes = tile, ((V.image_size // V.patch_size) ** 2, V.hidden_size), (V.tile_tokens, model.text.hidden_size)
        self.nothing = torch.zeros(0, *shapes[len(self.stages)], device=mesh.device)
        self.enabled = bool(self.stages and args.feature_cache_gb and args.prompt is None)
        if not self.enabled:
            if args.feature_cache_gb:
                dist.unused(args, "with --prompt, or while the tower trains", "feature_cache_gb")
            return
        weights = hashlib.sha256()
        for parameter in nn.ModuleList(self.stages).parameters():
            weights.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        scales = [layer.scale for layer in nn.ModuleList(self.stages).modules() if isinstance(layer, kernels.LoRA)]
        self.key = dist.FORMAT_VERSION, weights.hexdigest(), scales, vars(V), mesh.dtype, mesh.device.type
        self.folder.mkdir(parents=True, exist_ok=True)
        listed = mesh.first(lambda: [(file.stat(), file) for file in self.folder.glob("*.safetensors")])
        self.older = sorted(((status.st_mtime, status.st_size, file) for status, file in listed), reverse=True)
        self.room = args.feature_cache_gb * 1e9 - sum(size for _, size, _ in self.older)

    def path(self, media: Media) -> Path:
        contents = [dist.content_hash(file) for file in media.files]
        return self.folder / f"{dist.digest(self.key, contents, media._replace(files=()))}.safetensors"

    def stored(self, media: Media) -> Tensor | None:
        try:
            if self.enabled:
                os.utime(path := self.path(media))  # recently used
                return dist.read_tensors(path)["features"]()
        except (OSError, dist.UserError):  # not there, or damaged: it will be made again
            pass
        return None

    def store(self, media: Media, features: Tensor) -> None:
        """Make room by dropping what this run has not used. Past that, keep what we have: it all comes round again."""
        needed = (features.nbytes + 256) * self.mesh.size  # every rank is filling the same folder
        try:
            while self.room < needed and self.older:
                _, size, file = self.older.pop()
                if not file.exists() or file.stat().st_mtime < self.started:
                    file.unlink(missing_ok=True)
                    self.room += size
            if self.room >= needed:
                dist.write_cached(self.path(media), features=features)
                self.room -= needed
        except OSError as error:
            dist.warn(f"no more features will be cached in {self.folder} ({error})")
            self.room, self.older = 0, []

    def load(self, media: Media) -> Tensor:
        """In a loader thread: stored features or, failing that, pixels."""
        return load_tiles(media) if (features := self.stored(media)) is None else features

    def look(self, batch: Batch) -> Batch:
        """In the main thread: put the batch on the device, with `tiles` ready for the model."""
        seen = []
        for media, x in batch.loaded:
            if self.stages and x.dtype == torch.uint8:  # perhaps an earlier step has stored it since it was loaded
                x = self.compute(media, x) if (features := self.stored(media)) is None else features
            seen.append(x.to(self.mesh.device, non_blocking=True))
        return self.mesh.put(batch._replace(tiles=torch.cat(seen) if seen else self.nothing, loaded=(), samples=()))

    def compute(self, media: Media, tiles: Tensor) -> Tensor:
        stages = nn.Sequential(*self.stages).eval()
        with torch.no_grad(), self.mesh.autocast():  # a few tiles at a time bounds the memory
            parts = tiles.to(self.mesh.device).split(1 if self.mesh.device.type == "cpu" else 32)
            features = torch.cat([stages(part) for part in parts])
        if self.enabled:
            self.store(media, features)
        return features


# ---- Conversations ---------------------------------------------------------------------------------------------------

ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


class Slot(NamedTuple):
    """The place of a picture or video in a turn."""

    kind: str  # image or video
    name: Any = None  # None until it is matched with an entry of the row's lists


Turn = tuple[str, list]  # a role, and its parts: text, and Slots that later become Media


def parse_turns(row: dict) -> list[Turn]:
    """Read either form of conversation, and give each placeholder its file."""
    messages = row.get("conversations", row.get("messages"))
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        raise dist.UserError('it needs "conversations" or "messages": a list of turns')
    turns = []
    for message in messages:
        speaker = message.get("from", message.get("role"))
        if not (role := ROLES.get(str(speaker).strip().lower())):
            raise dist.UserError(f"unknown role {speaker!r}; use one of {', '.join(ROLES)}")
        content = message.get("value", message.get("content"))
        parts = content if isinstance(content, list) else [content]
        turns.append((role, [piece for part in parts for piece in parse_part(part, role)]))
    system = [text for key, text in row.items() if re.fullmatch("system(.?(message|prompt))?", key.lower()) and text]
    if system and turns[0][0] != "system":
        turns.insert(0, ("system", parse_part(system[0], "system")))
    return fill_slots(turns, row)


def parse_part(part: Any, role: str) -> list:
    if isinstance(part, dict) and part.get("type") == "text":
        part = part.get("text")
    elif isinstance(part, dict) and part.get("type") in ("image", "image_url", "video", "video_url"):
        if role != "user":
            raise dist.UserError(f"the {role} turn holds a picture or video; only the user's turns can")
        name = part.get(part["type"]) or part.get("path") or part.get("url")
        return [Slot(part["type"][:5], name.get("url") if isinstance(name, dict) else name)]
    if isinstance(part, int | float):  # an answer typed without its quotes
        part = str(part)
    if not isinstance(part, str) or re.search("[\ud800-\udfff]", part):
        raise dist.UserError(
            f"a turn's content should be text, or parts of type text, image or video; got {part!r:.80}"
        )
    pieces = re.split(r"\s*<(image|video)>\s*", part) if role == "user" else [part]
    return [Slot(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]


def fill_slots(turns: list[Turn], row: dict) -> list[Turn]:
    def listed(kind: str) -> list[Slot]:
        value = row.get(kind) or row.get(kind + "s") or []
        is_video = kind == "video" or str(row.get("type")).lower() == "video"  # LLaVA rows may file it under "image"
        return [Slot("video" if is_video else kind, name) for name in (value if isinstance(value, list) else [value])]

    files = listed("image") + listed("video")
    empty = [
        (parts, i) for _, parts in turns for i, part in enumerate(parts) if isinstance(part, Slot) and not part.name
    ]
    questions = [parts for role, parts in turns if role == "user"]
    if files and questions and not empty:  # no placeholders at all: the media open the conversation
        questions[0][:0] = files
    elif len(empty) != len(files):
        raise dist.UserError(f"it has {len(empty)} <image> or <video> placeholders, but {len(files)} files")
    for parts, index in empty:  # the next file of that kind or, as the two spellings get mixed up, of the other
        parts[index] = next((file for file in files if file.kind == parts[index].kind), files[0])
        files.remove(parts[index])
    return turns


def locate(name: Any, folder: Path, args: dist.Args) -> Path:
    """A row names media by a path, a file:// address, or a data: address that holds the bytes themselves."""
    if isinstance(name, str) and name.startswith("data:"):
        if not (path := args.cache_dir / "inline" / dist.digest(name)).exists():
            with dist.atomic(path) as partial:
                try:
                    partial.write_bytes(base64.b64decode(name.partition(",")[2]))
                except ValueError as error:
                    raise dist.UserError(f"its data: address is not valid base64 ({error})") from error
        return path
    return dist.media_path(folder, unquote(name[7:]) if str(name).startswith("file://") else name)


# ---- Tokens ----------------------------------------------------------------------------------------------------------


class Sample(NamedTuple):
    where: str
    tokens: np.ndarray
    trained: np.ndarray  # for each token, whether the model is taught to predict it
    media: list[Media]


def in_words(n: int) -> str:
    """As the released processor spells a count: 21 is twenty-one, 101 is one hundred and one."""
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    small += " seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
    if n < 100:
        names = small.split()
        return names[n] if n < 20 else names[18 + n // 10] + (f"-{names[n % 10]}" if n % 10 else "")
    size, unit = (100, "hundred") if n < 1000 else (1000, "thousand")
    rest = ((" and " if n % size < 100 else ", ") + in_words(n % size)) if n % size else ""
    return f"{in_words(n // size)} {unit}{rest}"


class Chat:
    """SmolVLM's chat layout, written out so that we know which turn each token belongs to.

    A turn is a list of strings, which stay text whatever they spell, and numbers, which are special tokens.
    """

    def __init__(self, source: dist.Source, args: dist.Args) -> None:
        self.args, (self.vision, _) = args, read_config(source.config)
        try:
            self.tokenizer = Tokenizer.from_file(str(source.file("tokenizer.json")))
        except Exception as error:  # the library has no narrower class
            raise dist.UserError(f"--model {args.model} has no readable tokenizer.json ({error})") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True
        self.tokenizer.post_processor = None  # it would trim spaces from the offsets that `encode` reads
        self.image, self.end = self.special("<image>"), self.special("<end_of_utterance>")

    def special(self, name: str) -> Any:
        """Its number. The first SmolVLM has no tokens for the tile markers, and reads them as text."""
        number = self.tokenizer.token_to_id(name)
        return name if number is None else number

    def tile(self, marker: str) -> list:
        fence = self.special("<fake_token_around_image>")
        return [fence, self.special(marker), *[self.image] * self.vision.tile_tokens]

    def spell(self, media: Media) -> list:
        overview = [*self.tile("<global-img>"), self.special("<fake_token_around_image>")]
        if not media.frames:
            pieces, (rows, cols) = [], media.grid
            for row, col in itertools.product(range(1, rows + 1), range(1, cols + 1)):
                pieces += self.tile(f"<row_{row}_col_{col}>") + ["\n"] * (col == cols)
            return overview if media.tiles == 1 else [*pieces, "\n", *overview]
        times = ["{:02d}:{:02d}".format(*divmod(int(frame / media.rate), 60)) for frame in media.frames]
        k, duration = media.per_clip, f"{timedelta(seconds=int(media.length / media.rate))} [H:MM:SS] video."
        if k == 1:
            intro = f"You are provided the following series of {in_words(len(times))} frames from a {duration}\n"
            labels = [f"\nFrame from {when}:" for when in times]
        else:
            intro = f"You are provided the following {in_words(len(times) // k)} clips sampled from a {duration}"
            intro += " The clips:\n"
            labels = [
                f"\nClip from {start} to {stop}:" for start, stop in zip(times[::k], times[k - 1 :: k], strict=True)
            ]
        pieces = [piece for label in labels for piece in (label, *overview)]
        return pieces if self.args.add_media_intro_outro is False else [intro, *pieces, "\n\n"]

    def introduce(self, turns: list[Turn]) -> None:
        """The extra words that SmolVLM2 had around media when it was trained."""
        places = [(parts, i) for _, parts in turns for i, part in enumerate(parts) if isinstance(part, Media)]
        if places:
            (first, at), (last, end) = places[0], places[-1]
            last.insert(end + 1, "Now answer the following question: ")
            if at == 0 and not first[0].frames:
                first.insert(0, "Here are some images: ")

    def encode(self, pieces: list[tuple[Any, bool]]) -> list[tuple[int, bool]]:
        """(text or special token, trained) -> (token, trained)."""
        tokens: list[tuple[int, bool]] = []
        for is_text, members in itertools.groupby(pieces, lambda piece: isinstance(piece[0], str)):
            run = list(members)
            if is_text:  # neighbouring texts are joined first, since a token may span the joint
                found = self.tokenizer.encode("".join(text for text, _ in run), add_special_tokens=False)
                by_character = [trained for text, trained in run for _ in text]
                run = [(token, by_character[end - 1]) for token, (_, end) in zip(found.ids, found.offsets, strict=True)]
            tokens += run
        return tokens

    def sample(self, where: str, turns: list[Turn], ask: bool = False) -> Sample:
        """With `ask`, it ends where the assistant is about to speak: an exact prefix of what training shows."""
        args, pieces = self.args, [(self.special("<|im_start|>"), False)]
        if args.add_media_intro_outro:
            self.introduce(turns)
        taught = {"assistant": True, "user": not args.mask_user_tokens, "system": not args.mask_system_tokens}
        for role, parts in turns:
            first = parts[0] if parts else ""
            pieces.append((f"{role.capitalize()}:", False))
            if not isinstance(first, Media) or first.frames:  # only a picture follows the colon directly
                pieces.append((" ", taught[role] and isinstance(first, str)))
            for part in parts:  # nobody is taught to predict pictures, their markers or their timestamps
                pieces += [(x, False) for x in self.spell(part)] if isinstance(part, Media) else [(part, taught[role])]
            pieces += [(self.end, taught[role]), ("\n", False)]
        tokens, trained = zip(*self.encode(pieces + [("Assistant:", False)] * ask), strict=True)
        media = [part for _, parts in turns for part in parts if isinstance(part, Media)]
        return Sample(where, np.array(tokens, np.int32), np.array(trained), media)

    def read(self, where: str, row: dict, folder: Path, folder_rate: float = 1, ask: bool = False) -> Sample:
        def plan(slot: Slot) -> Media:
            path, side = locate(slot.name, folder, self.args), self.vision.image_size
            if slot.kind == "video":
                return plan_video(path, side, folder_rate, self.args)
            return plan_picture(path, side, self.args)

        turns = [(role, [plan(p) if isinstance(p, Slot) else p for p in parts]) for role, parts in parse_turns(row)]
        sample = self.sample(where, turns, ask)
        if len(sample.tokens) > self.args.seq_len:  # cutting would teach half answers, or split a picture
            advice = "raise it, or lower --image-target-size or --max-frames"
            raise dist.UserError(
                f"its {len(sample.tokens)} tokens are more than --seq-len {self.args.seq_len}; {advice}"
            )
        if not ask and not sample.trained.any():
            raise dist.UserError("it has no assistant turn, so nothing in it would be trained")
        return sample

    def question(self, prompt: str, images: Sequence[Path] = (), videos: Sequence[Path] = ()) -> Sample:
        row = {
            "messages": [{"role": "user", "content": prompt}],
            "images": [*map(str, images)],
            "videos": [*map(str, videos)],
        }
        try:
            return self.read("--prompt", row, Path(), ask=True)
        except dist.UserError as error:
            raise dist.UserError(f"--prompt, with its --image and --video: {error}") from error

    def show(self, sample: Sample) -> str:
        """The sample's text, with what is trained in [[double brackets]] and runs of picture tokens counted."""
        text = ""
        for trained, run in itertools.groupby(zip(sample.trained, sample.tokens, strict=True), lambda pair: pair[0]):
            piece = self.tokenizer.decode([int(token) for _, token in run], skip_special_tokens=False)
            text += f"[[{piece}]]" if trained else piece
        text = re.sub("(<image>){2,}", lambda run: f"<image x{run[0].count('<')}>", text)
        tiles = sum(media.tiles for media in sample.media)
        return f"{sample.where}: {tiles} tiles, {len(sample.tokens)} tokens, {sample.trained.sum()} trained\n{text}"


# ---- Data ------------------------------------------------------------------------------------------------------------


class Subset(NamedTuple):
    path: Path
    folder: Path  # of its media
    strategy: str = "all"
    folder_rate: float = 1  # frames a second, for videos that are folders of frames
    modality: str = ""


def read_mixture(path: Path, args: dist.Args) -> list[Subset]:
    import yaml

    try:
        content = yaml.safe_load("".join(dist.read_text(path)))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise dist.UserError(f"{path} is not valid YAML: {error}") from error
    lists = content.values() if isinstance(content, dict) else [content]
    entries = [entry for entries in lists if isinstance(entries, list) for entry in entries]
    if not entries:
        raise dist.UserError(f"{path} should list datasets, each with a json_path")
    subsets = []
    for number, entry in enumerate(entries, 1):
        try:
            subsets.append(read_subset(entry, path.parent, args))
        except (dist.UserError, dist.argparse.ArgumentTypeError) as error:
            raise dist.UserError(f"{path}, entry {number}: {error}") from error
    return subsets


def read_subset(entry: Any, beside: Path, args: dist.Args) -> Subset:
    if not isinstance(entry, dict) or "json_path" not in entry:
        raise dist.UserError("it needs a json_path")
    choices = [dist.media_path(folder, entry["json_path"]) for folder in (beside, Path())]
    if not (file := next((choice for choice in choices if choice.is_file()), None)):
        raise dist.UserError(f"json_path {entry['json_path']}: there is no such file")
    strategy = str(entry.get("sampling_strategy") or "all").lower().replace(" ", "")
    if not re.fullmatch(r"all|(first|end|random):(\d+|\d*\.?\d+%)", strategy):
        raise dist.UserError(f"sampling_strategy {strategy!r} is not all, first:K, end:K or random:K (K as 500 or 20%)")
    root = args.data_folder or (beside if entry.get("path") else file.parent)
    rate = dist.number(float, 1e-6)(str(entry.get("source_fps", 1)))
    folder = dist.media_path(root, str(entry.get("path") or "."))
    return Subset(file, folder, strategy, rate, str(entry.get("modality")))


def select(rows: list, strategy: str) -> list:
    how, _, amount = strategy.partition(":")
    if how == "all":
        return rows
    keep = max(1, math.ceil(len(rows) * Fraction(amount[:-1]) / 100)) if "%" in amount else int(amount)
    if how == "random":  # a fixed seed, as in SmolVLM's own recipe: the mixture file alone decides the subset
        random.Random(42).shuffle(rows := list(rows))
    return rows[max(0, len(rows) - keep) :] if how == "end" else rows[:keep]


def read_samples(path: Path, flag: str, chat: Chat, args: dist.Args, first: int | None = None) -> list[Sample]:
    """Every usable conversation, or the `first` few, as tokens and planned media."""
    if not path.is_file():
        raise dist.UserError(f"{flag} {path}: there is no such file")
    is_mixture, skips = path.suffix.lower() in (".yaml", ".yml"), dist.Skips(args.skip_limit)

    def samples() -> Iterator[Sample]:
        for subset in read_mixture(path, args) if is_mixture else [Subset(path, args.data_folder or path.parent)]:
            rows = select(list(dist.read_rows(subset.path, skips)), subset.strategy)
            for where, row in dist.progress(rows, f"reading {subset.path.name}"):
                with skips.sample(where):
                    yield chat.read(where, {"type": subset.modality} | row, subset.folder, subset.folder_rate)

    found = list(itertools.islice(samples(), first))
    skips.report(len(found))
    if not found:
        raise dist.UserError(f"{flag} {path} holds no conversations")
    return found


def load_data(chat: Chat, args: dist.Args) -> tuple[list[Sample], list[Sample]]:
    train = read_samples(args.data, "--data", chat, args) if args.data else []
    if args.val_data:
        val = read_samples(args.val_data, "--val-data", chat, args)
    else:
        train, val = dist.hold_out(train, args, cap=256)
    tiles, tokens = sum(m.tiles for s in train for m in s.media), sum(len(sample.tokens) for sample in train)
    dist.say(f"data:   {len(train):,} conversations ({tiles:,} tiles, {tokens:,} tokens), {len(val):,} held out")
    return train, val


def plan_rows(samples: list[Sample], args: dist.Args) -> list[list[Sample]]:
    """What an epoch shuffles and --batch-size counts: single samples or, with dynamic batching, full rows."""
    if not args.dynamic_batching or not samples:
        return [[sample] for sample in samples]
    mixed = [samples[index] for index in dist.shuffled(np.arange(len(samples)), len(samples), args.seed)]
    rows = kernels.pack([len(sample.tokens) for sample in mixed], args.max_seq_len, args.dynamic_batch_buffer_size)
    return [[mixed[index] for index in row] for row in rows]


# ---- Batches ---------------------------------------------------------------------------------------------------------

LOSS_POWERS = {"token": 0.0, "square": 0.5, "sample": 1.0}  # each of a sample's n trained tokens weighs n ** -power


class Batch(NamedTuple):
    tokens: Tensor  # (B, T); when packed, B is 1
    positions: Tensor  # (B, T), from 0 in each sample
    cu_seqlens: Tensor | None  # when packed: where each sample starts
    image_slots: Tensor  # which of the B * T places hold picture tokens
    trained: Tensor  # which places predict a trained token,
    targets: Tensor  # those tokens,
    weights: Tensor  # and their weights in the loss
    samples: Sequence[Sample] = ()
    loaded: Sequence[tuple[Media, Tensor]] = ()  # pixels or stored features, which `Sight.look` turns into `tiles`
    tiles: Tensor | None = None
    clips: list[int] | None = None  # how many tiles go into each block of picture tokens, if not always one


def collate(samples: Sequence[Sample], image_token: int, packed: bool = True, power: float = 0) -> Batch:
    """With no samples, a batch of one untrained token: this rank must still take part in the step."""
    rows = samples or [Sample("", np.zeros(1, np.int32), np.zeros(1, bool), [])]
    sizes = [len(sample.tokens) for sample in rows]
    starts = np.cumsum([0, *(sizes if packed else [max(sizes)] * len(sizes))])
    (tokens, positions), weights = np.zeros((2, starts[-1]), np.int64), np.zeros(starts[-1], np.float32)
    for sample, start, size in zip(rows, starts, sizes, strict=False):
        place = slice(start, start + size)
        tokens[place], positions[place] = sample.tokens, np.arange(size)
        weights[place] = sample.trained * max(1, sample.trained.sum()) ** -power
    targets = weights.nonzero()[0]  # never a sample's first token, so nothing is predicted across a boundary
    clips = [media.per_clip for sample in rows for media in sample.media for _ in range(media.tiles // media.per_clip)]
    B = 1 if packed else len(rows)
    return Batch(
        tokens=torch.tensor(tokens).view(B, -1),
        positions=torch.tensor(positions).view(B, -1),
        cu_seqlens=torch.tensor(starts, dtype=torch.int32) if len(rows) > B else None,
        image_slots=torch.tensor(np.flatnonzero(tokens == image_token)),
        trained=torch.tensor(targets - 1),
        targets=torch.tensor(tokens[targets]),
        weights=torch.tensor(weights[targets]),
        samples=samples,
        clips=clips if sum(clips) > len(clips) else None,
    )


class Loader:
    """Builds batches from row numbers. A file that fails only now, when it is decoded, costs just its sample."""

    def __init__(self, rows: list[list[Sample]], chat: Chat, sight: Sight, args: dist.Args, power: float = 0) -> None:
        self.rows, self.chat, self.sight, self.args, self.power = rows, chat, sight, args, power
        self.size, self.failed = sum(map(len, rows)), set[str]()

    def __call__(self, numbers: list[int]) -> Batch:
        samples, loaded = [], []
        for sample in (sample for number in numbers for sample in self.rows[number]):
            try:
                loaded += [(media, self.sight.load(media)) for media in sample.media]
                samples.append(sample)
            except dist.UserError as error:
                self.skip(sample, error)
        return collate(samples, self.chat.image, self.args.packed, self.power)._replace(loaded=loaded)

    def skip(self, sample: Sample, error: Exception) -> None:
        if sample.where not in self.failed:
            self.failed.add(sample.where)
            problem = f"{sample.where}: {error}. That makes {len(self.failed)} of {self.size} samples unreadable"
            if len(self.failed) > max(self.size > 1, self.args.skip_limit * self.size):
                raise dist.UserError(f"{problem}, too many for --skip-limit {self.args.skip_limit}")
            print(f"warning: skipping {problem}", file=sys.stderr)  # from any rank: only this one has seen it


# ---- Evaluation and sampling -----------------------------------------------------------------------------------------


def evaluate(model: SmolVLM, data: Loader, args: dist.Args, mesh: dist.Mesh) -> float:
    total, tokens = torch.zeros((), dtype=torch.float64, device=mesh.device), 0
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data, len(data.rows), args, mesh):
            total += model(data.sight.look(batch))
            tokens += len(batch.targets)
    return mesh.sum(total.item()) / (mesh.sum(tokens) or math.nan)


def generate(model: SmolVLM, question: Sample, chat: Chat, sight: Sight, args: dist.Args, mesh: dist.Mesh) -> str:
    """The assistant's answer. All ranks draw the same tokens, so a sharded model stays in step."""
    loaded = [(media, sight.load(media)) for media in question.media]
    batch, answer = sight.look(collate([question], chat.image)._replace(loaded=loaded)), list[int]()
    caches = [kernels.KVCache(len(question.tokens) + args.max_new_tokens) for _ in model.model.text_model.layers]
    generator, known = dist.generator(args.seed, "sample"), chat.tokenizer.get_vocab_size()
    with dist.inference(model, mesh):
        for _ in range(args.max_new_tokens):
            logits = model(batch, caches)[0, :known].nan_to_num()
            if (token := kernels.sample_token(logits, args.temperature, args.top_k, generator)) == chat.end:
                break
            answer.append(token)
            positions = batch.positions[:, -1:] + 1
            batch = batch._replace(tokens=torch.full_like(positions, token), positions=positions, tiles=None)
    return chat.tokenizer.decode(answer).strip()


def validate(model: SmolVLM, val: Loader, run: dist.Run, args: dist.Args, mesh: dist.Mesh) -> None:
    """Log the held-out loss, and write the model's own last answer to one held-out conversation."""
    if not val.rows:
        return
    run.log_validation(evaluate(model, val, args, mesh))
    failed = set().union(*mesh.gather(val.failed))
    sample = next((row[0] for row in val.rows if row[0].where not in failed), None)
    if sample and args.training and args.max_new_tokens:
        last_answer = np.diff(sample.trained.astype(int)).nonzero()[0][-2] + 1
        if val.chat.image not in sample.tokens[last_answer:]:
            question = sample._replace(tokens=sample.tokens[:last_answer], trained=np.zeros(last_answer, bool))
            answer = generate(model, question, val.chat, val.sight, args, mesh)
            if mesh.rank == 0:
                run.sample_path(".txt").write_text(f"{val.chat.show(sample)}\nThe model: {answer}\n", encoding="utf-8")


# ---- Training --------------------------------------------------------------------------------------------------------


def identity(config: dict, adapter: dict | None, rows: list[list[Sample]], args: dist.Args) -> dict:
    """What must be the same when a run is resumed."""
    checksum = dist.digest([hashlib.sha256(sample.tokens.data).hexdigest() for row in rows for sample in row])
    model = {"the model": dist.digest(config), "the adapter": dist.digest(adapter), "--bits": args.bits}
    return model | {"--data": f"{len(rows)} rows (checksum {checksum[:8]})"}


def merge(config: dict, adapter: dict | None, source: dist.Source, args: dist.Args, mesh: dist.Mesh) -> None:
    if not adapter or mesh.size > 1:
        raise dist.UserError("--merge needs an adapter as --model, and runs as one process")
    model = build_model(config, source.weights, adapter, args, dist.Mesh())  # on the CPU, in fp32
    dist.save_merged(args.out_dir, model, config | FULL_PRECISION)
    copy_processor(args.out_dir, source, args)
    dist.say(f"done: {args.out_dir}")


@dist.entrypoint
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    mesh = dist.setup(args)
    source = dist.open_model(args.model, base=args.load_base_model, weights=not args.preview)
    choose_defaults(args, source)
    config, chat = stretch_context(source.config, args.seq_len), Chat(source, args)
    adapter = plan_adapter(config, source, args)
    if args.preview:
        dist.say("\n".join(map(chat.show, read_samples(args.data, "--data", chat, args, args.preview))))
        return
    if args.merge:
        merge(config, adapter, source, args, mesh)
        return
    if args.prompt is not None:
        question = chat.question(args.prompt, args.image, args.video)
        model = build_model(config, source.weights, adapter, args, mesh)
        dist.say(generate(model, question, chat, Sight(model, args, mesh), args, mesh))
        return

    samples, val_samples = load_data(chat, args)
    rows = plan_rows(samples, args)
    run = dist.Run(args, mesh, len(rows), identity(config, adapter, rows, args), __file__)
    flops = functools.partial(count_flops, config, args=args, adapted=bool(adapter))
    work = flops(samples) * (run.end - run.position) / max(1, len(rows))
    model = build_model(config, source.weights | dist.read_weights(run.checkpoint), adapter, args, mesh, work)
    dist.say(f"model:  {args.model}\n{describe(model, args)}")
    sight = Sight(model, args, mesh)
    train = Loader(rows, chat, sight, args, LOSS_POWERS[args.loss_reduction])
    val = Loader([[sample] for sample in val_samples], chat, sight, args)
    if args.eval_only:
        run.start(model)
        validate(model, val, run, args, mesh)
        return

    optimizer = dist.Optimizer(model, model.blocks, args, mesh, lr=lambda name: rate_of(name, args))
    gradients = dist.Gradients(model, mesh)
    run.start(model, optimizer)
    if run.eval_due:
        validate(model, val, run, args, mesh)

    for batches in run.batches(train):
        # Ranks hold unequal numbers of answer tokens, so averaging their means would skew the gradient.
        total = mesh.sum(sum(batch.weights.sum().item() for batch in batches)) or 1
        step_loss = torch.zeros((), device=mesh.device)
        for batch in batches:
            with mesh.autocast():
                loss = model(sight.look(batch)) / total
            gradients.backward(loss * optimizer.loss_scale, last=batch is batches[-1])
            step_loss += loss.detach()
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)
        lr_share = dist.schedule(run.step, run.steps, args)
        optimizer.step(lr_share, grad_norm)

        seen = [sample for batch in batches for sample in batch.samples]
        run.log_step(step_loss, grad_norm, optimizer.lr * lr_share, sum(len(s.tokens) for s in seen), flops(seen))
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(lambda folder: export(folder, model, config, adapter, source, args))
        if run.eval_due:
            validate(model, val, run, args, mesh)
    picture = next((str(m.files[0]) for s in val_samples + samples for m in s.media if not m.frames), None)
    inputs = ["--image", picture, "--prompt", "What is this?"] if picture else ["--prompt", "Hello"]
    run.finish("--model", str(run.checkpoint), *inputs)


if __name__ == "__main__":
    main()
