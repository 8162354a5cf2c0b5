"""Fine-tune SmolVLM (1 or 2; 256M, 500M or 2.2B) on conversations about pictures and videos.

    python train_vlm.py --data chats.json --preview 3             see samples as the model will, loading no weights
    python train_vlm.py --data chats.json --lora-rank 16
    torchrun --nproc-per-node 8 train_vlm.py --data mixture.yaml --data-folder media --shard full
    python train_vlm.py --data pairs.json --stage dpo --lora-rank 16
    python train_vlm.py --data questions.json --stage grpo --lora-rank 16 --reward exact my_rewards.py:is_polite
    python train_vlm.py --model out/RUN --image cat.jpg --prompt "What is this?"

Data is a JSON list, JSON lines, or a mixture YAML of such files. A row has one of these forms:

    {"image": "cat.jpg", "question": "Who?", "answer": "Tom"}
    {"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "Tom"}]}
    {"videos": ["a.mp4"], "messages": [{"role": "user", "content": "<video>Who?"}, {"role": "assistant", ...}]}

For DPO the turns are a prompt, and the row adds "chosen" and "rejected". For GRPO it adds the right "answer".

To change it: new data goes in `parse_turns`, a new block in `DecoderBlock`, a new loss beside `sft_loss`.
Shapes: B rows, T tokens a row, N tiles, P patches a tile, S tokens a tile, C width, H heads, D head size.
"""

# ruff: noqa: F401
from __future__ import annotations

import argparse
import base64
import functools
import hashlib
import itertools
import json
import math
import os
import random
import re
import runpy
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain import background, generation, pictures
from plaintrain.conversations import (
    PICTURES,
    ROLES,
    VIDEOS,
    Slot,
    Turn,
    fill_slots,
    is_answer,
    locate,
    media_of,
    messages_of,
    parse_part,
    places_of,
    prompt_turns,
    with_answer,
    without_answer,
)
from plaintrain.mixtures import Subset, chosen_rows, find_subsets, read_mixture, read_subset, select
from plaintrain.rewards import exact_reward, format_reward, load_rewards
from plaintrain.sample_cache import (
    FACTS,
    SHAPING,
    Rows,
    Sample,
    SampleFile,
    Samples,
    facts_of,
    from_json,
    media_stamp,
    read_samples,
    to_json,
    try_reading,
)
from plaintrain.tiling import (
    Loaded,
    Media,
    choose_frames,
    cut_tiles,
    decode,
    fit,
    load_for_device,
    load_tiles,
    plan_picture,
    plan_video,
)
from plaintrain.vlm_files import (
    FULL_PRECISION,
    PROCESSOR_FILES,
    copy_processor,
    open_source,
    read_config,
    stretch_context,
)
from plaintrain.vlm_flags import add_upstream_flags, check_flags, choose_defaults, follow_upstream, name_unused_flags
from plaintrain.vlm_parts import LORA_TARGETS, PARTS, describe, is_tuned, part_of, rate_of

group = kernels.group
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


# ---- Flags -----------------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> dist.Args:
    parser = dist.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--data-mixture", type=Path, help="conversations as .json or .jsonl, or a mixture .yaml")
    flag("--val-data", type=Path, help="held-out conversations (default: a few from --data)")
    flag("--data-folder", type=Path, help="where pictures and videos are (default: beside the data file)")
    flag("--model", "--model-name-or-path", default=DEFAULT_MODEL, help="a folder, hub id or adapter")
    flag("--preview", type=dist.positive, nargs="?", const=3, metavar="N", help="show samples as the model sees them")
    flag("--image-target-size", type=dist.positive, help="longest side before tiling; 512 is one tile, and fastest")
    flag("--seq-len", "--model-max-length", type=dist.positive, help="longest sample; past the model's, rope is scaled")
    flag("--stage", type=lambda name: name.lower().removeprefix("ray_"), choices=list(LOSSES), default="sft",
         help="learn from given answers, from preferences, or from rewards")  # fmt: skip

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
    flag("--loss-reduction", type=lambda name: name.lower().replace("none", "token"), choices=list(LOSS_POWERS),
         default="token", help="what counts equally; square is between")  # fmt: skip
    flag("--packed", type=dist.boolean, default=True, help="lay samples end to end instead of padding them")
    flag("--dynamic-batching", "--use-txt-dynamic-batching", type=dist.boolean, help="--batch-size counts full rows")
    flag("--max-seq-len", type=dist.positive, default=2048, help="tokens in such a row")
    flag("--dynamic-batch-buffer-size", type=dist.positive, default=200, help="samples looked at to fill one")
    flag("--feature-cache-gb", type=dist.amount, default=20.0, help="disk for a frozen tower's output; 0 for none")

    flag = parser.section("sampling")
    flag("--image", type=Path, nargs="+", action="extend", default=[], help="pictures for --prompt")
    flag("--video", type=Path, nargs="+", action="extend", default=[], help="videos or frame folders for --prompt")
    flag("--max-new-tokens", type=dist.count, default=100, help="longest answer; 0 for no samples during training")
    flag("--temperature", type=dist.amount, help="0 always takes the likeliest token (default: 0, or 1 for GRPO)")
    flag("--top-k", type=dist.count, default=50, help="draw from this many likeliest tokens; 0 for all")

    flag = parser.section("DPO and GRPO")
    flag("--ref-model", help="what the model is held close to (default: --model as it starts)")
    flag("--dpo-beta", type=dist.number(float, 1e-9), default=0.1, help="higher stays closer to the reference")
    flag("--dpo-label-smoothing", type=dist.fraction, default=0.0, help="the share of pairs thought to be mislabelled")
    flag("--pref-ftx", type=dist.amount, default=0.0, help="weight of plain training on the chosen answers")
    flag("--reward", nargs="+", default=["exact"], help="exact, format, or FILE.py:function(answer, row); they add up")
    flag("--reward-weights", type=dist.amount, nargs="+", help="one for each (default: 1)")
    flag("--group-size", "--num-generations", type=dist.number(int, 2), default=8, help="answers drawn for a prompt")
    flag("--steps-per-rollout", type=dist.positive, default=1, help="steps whose answers are drawn at one time")
    flag("--clip-range", type=dist.fraction, default=0.2, help="how far a token's odds are pushed within those steps")
    flag("--kl-weight", type=dist.amount, default=0.01, help="pull towards the reference; 0 needs none")

    dist.add_shared_flags(parser, team="sequence")
    flag = parser.section("ranks")
    flag("--balance-samples", "--use-data-balance", type=dist.boolean, default=None,
         help="deal samples by cost, not by count (default: when --packed)")  # fmt: skip
    flag("--balance-tiles", "--encoder-dp-balance", "--use-image-mbs-data-balance", type=dist.boolean,
         help="send tiles to other ranks, so that all towers have the same work")  # fmt: skip
    flag("--hetero-parallel", type=dist.boolean, help="keep tower and connector whole beside a sharded decoder")
    flag("--hetero-encoder-mbs-scale", type=dist.positive, default=1, help="micro-batches that they take at once")
    add_upstream_flags(parser)
    args = parser.parse(argv)
    args.training &= not args.merge
    check_flags(args)
    return args


# ---- Model -----------------------------------------------------------------------------------------------------------


class TowerBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        C, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.layer_norm1, self.layer_norm2 = (kernels.LayerNorm(C, config.layer_norm_eps) for _ in range(2))
        self.self_attn = group(**{name: nn.Linear(C, C) for name in ("q_proj", "k_proj", "v_proj", "out_proj")})
        self.mlp = group(fc1=nn.Linear(C, inner), fc2=nn.Linear(inner, C))
        self.attend: kernels.Attend = kernels.attention

    def forward(self, x: Tensor) -> Tensor:
        attn, y = self.self_attn, self.layer_norm1(x).to(kernels.compute_dtype(x))  # (N, P, C)
        q, k, v = (rearrange(attn[f"{n}_proj"](y), "n p (h d) -> n p h d", h=self.heads) for n in "qkv")
        x = x + attn.out_proj(rearrange(self.attend(q, k, v), "n p h d -> n p (h d)"))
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
        self.input_layernorm = kernels.RMSNorm(C, config.rms_norm_eps)
        self.post_attention_layernorm = kernels.RMSNorm(C, config.rms_norm_eps)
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

    def see(self, tiles: Tensor, helpers: dist.Team) -> Tensor:
        """The stages that train. They run even on no tiles at all: other ranks may need our shards, or our help."""
        stages = self.stages[self.frozen_stages :]
        return helpers.spread(nn.Sequential(*stages), tiles) if stages else tiles

    def embed(self, batch: Batch) -> Tensor:
        """Token embeddings (B, T, C), with the pictures' tokens in the places kept for them."""
        x = kernels.widen(self.model.text_model.embed_tokens(batch.tokens))
        if batch.tiles is None:
            return x
        seen = self.see(batch.tiles, batch.helpers) if batch.features is None else batch.features  # (N, S, C)
        if batch.split:  # each member of the team has looked at some of the pictures
            seen = batch.split.mesh.team.concat(seen)
        if batch.tile_order is not None:
            seen = seen[batch.tile_order]
        if batch.clips:  # the frames of a clip share one tile's worth of tokens
            seen = torch.stack([frames.float().mean(0) for frames in seen.split(batch.clips)])
        x = x.clone()  # were the result a view, the first block would need a compilation of its own
        x.flatten(0, 1).index_copy_(0, batch.image_slots, seen.flatten(0, 1).to(x.dtype))
        return x

    def hidden(self, batch: Batch, caches: Sequence[kernels.Attend] | None = None) -> Tensor:
        decoder, x, positions = self.model.text_model, self.embed(batch), batch.positions
        if batch.split:  # from here on, this rank has only its share of the row
            x, positions = batch.split.take(x), batch.split.take(positions)
        rope = kernels.rope_table(positions / self.text.rope_factor, self.text.head_dim, self.text.rope_theta)
        attends = caches or [batch.make_attend()] * len(decoder.layers)
        for block, attend in zip(decoder.layers, attends, strict=True):
            x = block(x, rope, attend)
        return decoder.norm(x)

    def forward(
        self, batch: Batch, caches: Sequence[kernels.Attend] | None = None, logprobs_at: float | None = None
    ) -> Tensor:
        """The weighted sum of the losses of this rank's tokens.

        With `caches`, one for each layer, the logits (samples, V) after each sample's last token.
        With `logprobs_at`, a temperature, each trained token's log-probability instead.
        """
        x = self.hidden(batch, caches)
        if caches:
            last = x[:, -1] if batch.cu_seqlens is None else x[0, batch.cu_seqlens[1:] - 1]
            return self.lm_head(last)
        # Most tokens are pictures and questions. Only those that predict a trained token go through the head.
        x, targets, weights, shares = x.flatten(0, 1)[batch.trained], batch.targets, batch.weights, batch.trained_split
        if shares:
            targets, weights = shares.take(targets[None])[0], shares.take(weights[None])[0]
        if logprobs_at is None:
            return kernels.head_loss(x, self.lm_head.weight, targets, weights)
        logp = kernels.token_logprobs(x / logprobs_at, self.lm_head.weight, targets)
        return shares.gather(logp[None])[0] if shares else logp


# ---- What trains -----------------------------------------------------------------------------------------------------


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


def assemble(config: dict, adapter: dict | None, args: dist.Args) -> tuple[SmolVLM, list[nn.Module]]:
    """The model on the meta device, where it costs nothing, and those of its parts that are never sharded."""
    model = dist.on_meta(lambda: SmolVLM(config), args.seed)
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
    return model, model.stages if args.hetero_parallel else frozen


def build_model(
    config: dict, weights: dist.Weights, adapter: dict | None, args: dist.Args, mesh: dist.Mesh, flops: float = 0,
    steps: int = 0,
) -> SmolVLM:  # fmt: skip
    """The values are filled in last, so that each rank makes room for only its shard."""
    model, apart = assemble(config, adapter, args)
    unsharded = nn.ModuleList(apart).parameters()
    frozen_blocks = model.model.vision_model.encoder.layers if model.frozen_stages else []
    dist.prepare(model, model.blocks, args, mesh, flops, unsharded, steps, frozen_blocks, dynamic=True)
    dist.load_weights(model, weights, mesh, args.seed)
    return model


def sample_flops(config: dict, facts: np.ndarray, args: dist.Args, adapted: bool) -> np.ndarray:
    """The decoder's matmuls and attention, and the tower's if it is tuned. Frozen weights need no gradient."""
    (V, L), passes, tokens = read_config(config), 4 if adapted else 6, facts["tokens"].astype(float)
    attention = (L.num_attention_heads + L.num_key_value_heads) * 2 * L.head_dim
    per_token = L.num_hidden_layers * L.hidden_size * (passes * (attention + 3 * L.intermediate_size) + 12 * tokens)
    per_tile = tile_flops(V, passes, attention_passes=12) if args.tune_vision_tower else 0.0
    return tokens * per_token + facts["tiles"] * per_tile


def tile_flops(V: Any, passes: int = 2, attention_passes: int = 4) -> float:
    """The tower's work on one tile; by default, forward only."""
    patches = (V.image_size // V.patch_size) ** 2
    per_patch = V.hidden_size * (passes * (4 * V.hidden_size + 2 * V.intermediate_size) + attention_passes * patches)
    return float(patches * V.num_hidden_layers * per_patch)


def run_flops(config: dict, facts: np.ndarray, epochs: float, args: dist.Args, adapted: bool) -> float:
    """All the work of a run. A frozen tower is often most of it, although the feature cache spares later epochs."""
    trained = sample_flops(config, facts, args, adapted).sum() * epochs
    if args.tune_vision_tower:
        return trained
    looks = min(1, epochs) if args.feature_cache_gb else epochs
    return trained + looks * facts["tiles"].sum() * tile_flops(read_config(config)[0])


def count_flops(config: dict, samples: Sequence[Sample], args: dist.Args, adapted: bool) -> float:
    sizes = [(0, len(sample.tokens), sum(media.tiles for media in sample.media), b"") for sample in samples]
    return float(sample_flops(config, np.array(sizes, FACTS), args, adapted).sum())


def export(
    folder: Path, model: SmolVLM, config: dict, adapter: dict | None, source: dist.Source, args: dist.Args
) -> None:
    dist.save_model(folder, model, config | FULL_PRECISION, adapter, frozen=source.weights)
    if dist.is_first_rank():
        copy_processor(folder, source, args)


# ---- Pictures and videos ---------------------------------------------------------------------------------------------
# A Media is planned from sizes alone. That fixes its tokens, so samples are checked and packed before any pixel loads.


class Sight:
    """Turns media into what the trained part of the model starts from, running the frozen stages once a picture.

    Their output is kept on disk, named by the file's bytes, the stages' weights and every setting that shapes it.
    """

    def __init__(self, model: SmolVLM, args: dist.Args, mesh: dist.Mesh) -> None:
        self.stages, self.mesh, self.folder = model.stages[: model.frozen_stages], mesh, args.cache_dir / "features"
        self.helpers = mesh.everyone if args.balance_tiles else mesh.team  # the ranks that share the tower's work
        self.model, self.at_once = model, args.hetero_encoder_mbs_scale if len(self.stages) < 2 else 1
        if len(self.stages) == 2:
            dist.unused(args, "as tower and connector are frozen", "hetero_encoder_mbs_scale", "hetero_parallel")
        if self.stages and mesh.device.type == "cpu" and mesh.dtype == torch.bfloat16 and kernels.sdpa_wastes_bf16():
            for block in self.stages[0].encoder.layers:  # only while frozen: it would keep all scores for backward
                block.attend = kernels.attention_by_matmuls
        V, self.started = model.vision, time.time()
        tile = 3, V.image_size, V.image_size
        shapes = tile, ((V.image_size // V.patch_size) ** 2, V.hidden_size), (V.tile_tokens, model.text.hidden_size)
        self.no_pixels = torch.zeros(0, *tile, dtype=torch.uint8, device=mesh.device)
        self.writer = background.Writer(mesh.device, mesh.pin_memory)
        dtype = mesh.dtype if self.stages else torch.uint8
        self.nothing = torch.zeros(0, *shapes[len(self.stages)], dtype=dtype, device=mesh.device)
        self.enabled = bool(self.stages and args.feature_cache_gb and args.prompt is None)
        if not self.enabled:
            if args.feature_cache_gb:
                dist.unused(args, "with --prompt, or while the tower trains", "feature_cache_gb")
            return
        dist.wait_at_exit(self.writer)
        weights = hashlib.sha256()
        for parameter in nn.ModuleList(self.stages).parameters():
            weights.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        scales = [layer.scale for layer in nn.ModuleList(self.stages).modules() if isinstance(layer, kernels.LoRA)]
        self.key = dist.FORMAT_VERSION, weights.hexdigest(), scales, vars(V), mesh.dtype, mesh.device.type
        self.folder.mkdir(parents=True, exist_ok=True)
        listed = mesh.first(lambda: [(file.stat(), file) for file in self.folder.glob("*.safetensors")])
        self.older = sorted(((status.st_mtime, status.st_size, file) for status, file in listed), reverse=True)
        self.room = args.feature_cache_gb * 1e9 - sum(size for _, size, _ in self.older)

    @property
    def resizes_on_device(self) -> bool:
        return self.mesh.device.type != "cpu"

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

    def load(self, media: Media) -> Loaded:
        """In a loader thread: stored features or, failing that, pixels."""
        if (features := self.stored(media)) is not None:
            return features
        return load_for_device(media) if self.resizes_on_device else load_tiles(media)

    def load_all(self, samples: Sequence[Sample]) -> list[tuple[Media, Loaded]]:
        load = functools.cache(self.load)
        return [(media, load(media)) for sample in samples for media in sample.media]

    def look(self, batch: Batch, alone: bool = False) -> Batch:
        """In the main thread: put the batch on the device, with `tiles` ready for the model.

        A picture that the batch holds many times is looked at once. Unless `alone`, every rank must call.
        """
        team, helpers = (dist.Team(), dist.Team()) if alone else (self.mesh.team, self.helpers)
        distinct = dict(batch.loaded)
        if len(distinct) < len(batch.loaded):
            starts = dict(zip(distinct, np.cumsum([0, *(media.tiles for media in distinct)]), strict=False))
            order = [starts[media] + tile for media, _ in batch.loaded for tile in range(media.tiles)]
            batch = batch._replace(tile_order=torch.tensor(order))
        if team.size > 1:
            batch = split_batch(batch, self.mesh)
        mine = list(distinct.items())[len(distinct) * team.me // team.size : len(distinct) * (team.me + 1) // team.size]
        return self.mesh.put(batch._replace(tiles=self.features(dict(mine), helpers), helpers=helpers, loaded=()))

    def features(self, loaded: dict[Media, Loaded], helpers: dist.Team) -> Tensor:
        """All of these end to end, with the frozen stages run on those that are still pixels."""
        ready = {media: self.upload(media, x) for media, x in loaded.items()}
        new = {media: x for media, x in ready.items() if x.dtype == torch.uint8}
        if self.stages and (new or helpers.size > 1):
            pixels = torch.cat([self.no_pixels, *new.values()])
            made = helpers.spread(self.run_frozen, pixels).split([media.tiles for media in new])
            for media, x in zip(new, made, strict=True):
                ready[media] = x
                if self.enabled:
                    self.writer.store(media, x, functools.partial(self.store, media))
        return torch.cat([self.nothing, *ready.values()])

    def upload(self, media: Media, x: Loaded) -> Tensor:
        """Features or tiles, on the device."""
        if isinstance(x, list) or x.dtype == torch.uint8:  # an earlier step may have made its features meanwhile
            features = self.writer.unwritten.get(media)
            if features is not None or (features := self.stored(media)) is not None:
                return self.mesh.move(features)
        return cut_tiles(media, map(self.mesh.move, x)) if isinstance(x, list) else self.mesh.move(x)

    def run_frozen(self, tiles: Tensor) -> Tensor:
        stages = nn.Sequential(*self.stages).eval()
        with torch.no_grad(), self.mesh.autocast():  # a few tiles at a time bounds the memory
            return torch.cat([stages(part) for part in tiles.split(1 if tiles.is_cpu else 32)])

    def compute(self, media: Media, tiles: Loaded) -> Tensor:
        """One picture's or video's features, for a program that has no batch. They are stored when it returns."""
        features = self.features({media: tiles}, dist.Team())
        self.writer.wait()
        return features

    def look_at_all(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """`look` at each. With --hetero-encoder-mbs-scale, the stages that train take several batches in one pass."""
        for start in range(0, len(batches), self.at_once):
            some = [self.look(batch) for batch in batches[start : start + self.at_once]]
            if len(some) > 1:
                tiles: list[Any] = [batch.tiles for batch in some]
                with self.mesh.autocast():
                    parts = backward_once(self.model.see(torch.cat(tiles), self.helpers), list(map(len, tiles)))
                some = [batch._replace(features=part) for batch, part in zip(some, parts, strict=True)]
            yield from some


def backward_once(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Cut x into parts for separate backward passes. Only the last goes on through x, with all their gradients."""
    collector = x.detach().requires_grad_()
    x.register_hook(lambda grad: grad + collector.grad)
    return [*collector.split(sizes)[:-1], x.split(sizes)[-1]]


# ---- Conversations ---------------------------------------------------------------------------------------------------


def parse_turns(row: dict) -> list[Turn]:
    """Read any form of conversation, and give each placeholder its file."""
    turns = []
    for message in messages_of(row):
        speaker = message.get("from", message.get("role"))
        if not (role := ROLES.get(str(speaker).strip().lower())):
            raise dist.UserError(f"unknown role {speaker!r}; use one of {', '.join(ROLES)}")
        content = message.get("value", message.get("content"))
        parts = content if isinstance(content, list) else [content]
        turns.append((role, [piece for part in parts for piece in parse_part(part, role)]))
        if media_of(message) and not media_of(row):  # Ollama lists them turn by turn
            fill_slots(turns[-1:], message)
    system = [text for key, text in row.items() if re.fullmatch("system(.?(message|prompt))?", key.lower()) and text]
    if system and turns[0][0] != "system":
        turns.insert(0, ("system", parse_part(system[0], "system")))
    return fill_slots(turns, row)


# ---- Tokens ----------------------------------------------------------------------------------------------------------


NO_SAMPLE = Sample("", np.zeros(1, np.int32), np.zeros(1, bool), [])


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
        self.args, (self.vision, _), self.file = args, read_config(source.config), source.file("tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(self.file))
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
            labels = [f"\nClip from {times[i]} to {times[i + k - 1]}:" for i in range(0, len(times), k)]
        pieces = [piece for label in labels for piece in (label, *overview)]
        return pieces if self.args.add_media_intro_outro is False else [intro, *pieces, "\n\n"]

    def introduce(self, turns: list[Turn]) -> None:
        """The extra words that SmolVLM2 had around media when it was trained."""
        if places := places_of(Media, turns):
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
            problem = f"its {len(sample.tokens)} tokens are more than --seq-len {self.args.seq_len}"
            raise dist.UserError(f"{problem}; raise it, or lower --image-target-size or --max-frames")
        if not ask and not sample.trained.any():
            raise dist.UserError("it has no assistant turn, so nothing in it would be trained")
        return sample

    def read_for_stage(self, where: str, row: dict, folder: Path, folder_rate: float) -> Sample:
        if self.args.stage == "dpo":
            pair = [self.read(where, with_answer(row, key), folder, folder_rate) for key in ("chosen", "rejected")]
            for sample in pair:  # earlier turns are the same in both, and say nothing about the preference
                sample.trained[: sample.last_answer] = False
            return pair[0]._replace(rejected=pair[1])
        if self.args.stage == "grpo":
            row = without_answer(row)
            if not isinstance(row["answer"], str | int | float) and "exact" in self.args.reward:
                raise dist.UserError('--reward exact needs an "answer" of text or a number, or a last assistant turn')
            sample = self.read(where, row, folder, folder_rate, ask=True)
            if len(sample.tokens) + self.args.max_new_tokens > self.args.seq_len:
                raise dist.UserError(f"with --max-new-tokens, it could grow past --seq-len {self.args.seq_len}")
            return sample._replace(trained=np.zeros_like(sample.trained), row=row)
        return self.read(where, row, folder, folder_rate)

    def question(self, prompt: str, images: Sequence[Path] = (), videos: Sequence[Path] = ()) -> Sample:
        media = {"images": [*map(str, images)], "videos": [*map(str, videos)]}
        row = {"messages": [{"role": "user", "content": prompt}], **media}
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
        text += f"\nRejected, {self.show(sample.rejected)}" if sample.rejected else ""
        text += f"\nThe right answer: {sample.row['answer']}" if sample.row else ""
        return f"{sample.where}: {tiles} tiles, {len(sample.tokens)} tokens, {sample.trained.sum()} trained\n{text}"


# ---- Data ------------------------------------------------------------------------------------------------------------


# ---- Samples on disk -------------------------------------------------------------------------------------------------
# Conversations are tokenised once, into a file. Memory holds only a few facts about each, which is all that shuffling,
# packing and balancing need, so a large data set starts as quickly as a small one.


def cached_samples(path: Path, flag: str, chat: Chat, args: dist.Args) -> Samples:
    """Every usable conversation. Editing the data or this trainer makes them afresh."""
    subsets, skips = find_subsets(path, flag, args), dist.Skips(args.skip_limit)
    settings: tuple = [getattr(args, name) for name in SHAPING.split()], vars(chat.vision)
    if args.stage == "grpo":
        settings += "exact" in args.reward, args.max_new_tokens
    name = dist.digest(path, Path.cwd(), settings, dist.content_hash(Path(str(chat.file))))
    key = dist.digest(subsets, [dist.stamp(subset.path) for subset in subsets], dist.content_hash(Path(__file__)))
    file = args.cache_dir / "samples" / f"{name}.bin"
    with dist.cached(
        file,
        key,
        build=lambda partial: SampleFile.write(partial, subsets, chat),
        is_stale=lambda notes: SampleFile(file, notes["count"], chat).is_stale(notes["failed"]),
    ) as notes:
        stored, skips.reasons = SampleFile(file, notes["count"], chat), notes["skipped"]
    skips.report(len(stored.facts))
    if not len(stored.facts):
        raise dist.UserError(f"{flag} {path} holds no conversations")
    return Samples(stored.facts, stored.read)


def open_data(chat: Chat, args: dist.Args) -> tuple[Samples, Samples]:
    train = cached_samples(args.data, "--data", chat, args) if args.data else Samples.of([])
    if args.val_data:
        val = cached_samples(args.val_data, "--val-data", chat, args)
    else:
        train, val = (train[numbers] for numbers in dist.hold_out(range(len(train)), args, cap=256))
    tiles, tokens = (train.facts[name].sum() for name in ("tiles", "tokens"))
    sizes = f"{np.count_nonzero(train.facts['tiles']):,} with pictures or video; {tiles:,} tiles, {tokens:,} tokens"
    dist.say(f"data:   {len(train):,} conversations ({sizes}), {len(val):,} held out")
    return train, val


def load_data(chat: Chat, args: dist.Args) -> tuple[list[Sample], list[Sample]]:
    """The same as plain lists, for a program that wants to change them."""
    train, val = open_data(chat, args)
    return list(train), list(val)


def plan_rows(samples: Sequence[Sample], args: dist.Args) -> Rows:
    samples = Samples.of(samples)
    if not args.dynamic_batching or not samples:
        return Rows(samples, np.arange(len(samples) + 1))
    mixed = samples[dist.shuffled(np.arange(len(samples)), len(samples), args.seed)]
    rows = kernels.pack(mixed.facts["tokens"].tolist(), args.max_seq_len, args.dynamic_batch_buffer_size)
    return Rows(mixed[np.concatenate(rows)], np.cumsum([0, *map(len, rows)]))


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
    loaded: Sequence[tuple[Media, Loaded]] = ()  # pixels or stored features, which `Sight.look` turns into `tiles`
    tiles: Tensor | None = None
    clips: list[int] | None = None  # how many tiles go into each block of picture tokens, if not always one
    owners: Tensor | None = None  # for each trained token, the number of its sample
    tile_order: Tensor | None = None  # if some of `tiles` are used more than once: which goes where
    features: Tensor | None = None  # what the model would make of `tiles`, if that has been done ahead
    helpers: dist.Team = dist.Team()  # the ranks that share the work on `tiles`
    split: dist.Split | None = None  # under --seq-parallel-size: who has which tokens,
    trained_split: dist.Split | None = None  # and which of the trained ones
    rewards: Tensor | None = None  # for GRPO: each sample's,
    drawn_logp: Tensor | None = None  # and each token's log-probability when it was drawn, if that was steps ago

    def make_attend(self) -> kernels.Attend:
        """Causal attention within each sample, wherever its tokens are."""
        return self.split.attend if self.split else kernels.attend_within(self.cu_seqlens, self.tokens.shape[1])


def collate(samples: Sequence[Sample], image_token: int, packed: bool = True, power: float = 0) -> Batch:
    """With no samples, a batch of one untrained token: this rank must still take part in the step."""
    rows = samples or [NO_SAMPLE]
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
        image_slots=torch.tensor(np.flatnonzero((tokens == image_token) & (weights == 0))),  # not a drawn one
        trained=torch.tensor(targets - 1),
        targets=torch.tensor(tokens[targets]),
        weights=torch.tensor(weights[targets]),
        samples=samples,
        clips=clips if sum(clips) > len(clips) else None,
        owners=torch.tensor(np.searchsorted(starts, targets, side="right") - 1),
    )


def split_batch(batch: Batch, mesh: dist.Mesh) -> Batch:
    """Share the row's tokens out over the team. `trained` then counts within this rank's share."""
    offsets = [0, batch.tokens.shape[1]] if batch.cu_seqlens is None else batch.cu_seqlens.tolist()
    split, trained = dist.split_row(offsets, True, mesh), batch.trained.numpy()
    shares = split.among(trained)
    mine = torch.tensor(np.searchsorted(split.mine, trained[shares.mine]))
    return batch._replace(split=split, trained_split=shares, trained=mine)


class Loader:
    """Builds batches from row numbers. A file that fails only now, when it is decoded, costs just its sample."""

    def __init__(self, rows: Sequence[list], chat: Chat, sight: Sight, args: dist.Args, power: float = 0) -> None:
        self.rows, self.chat, self.sight, self.args, self.failed = rows, chat, sight, args, set[str]()
        self.size = len(rows.samples) if isinstance(rows, Rows) else sum(map(len, rows))
        self.power = LOSS_POWERS["sample"] if args.stage == "dpo" else power  # so under DPO each answer weighs 1

    def __call__(self, numbers: list[int]) -> Batch:
        samples, loaded = [], []
        for sample in (sample for number in numbers for sample in self.rows[number]):
            together = [sample._replace(rejected=None), sample.rejected] if sample.rejected else [sample]
            try:
                loaded += self.sight.load_all(together)
                samples += together
            except dist.UserError as error:
                self.skip(sample, error)
        return self.collate(samples, loaded)

    def collate(self, samples: list[Sample], loaded: list) -> Batch:
        return collate(samples, self.chat.image, self.args.packed, self.power)._replace(loaded=loaded)

    def skip(self, sample: Sample, error: Exception) -> None:
        if sample.where not in self.failed:
            self.failed.add(sample.where)
            problem = f"{sample.where}: {error}. That makes {len(self.failed)} of {self.size} samples unreadable"
            if len(self.failed) > max(self.size > 1, self.args.skip_limit * self.size):
                raise dist.UserError(f"{problem}, too many for --skip-limit {self.args.skip_limit}")
            print(f"warning: skipping {problem}", file=sys.stderr)  # from any rank: only this one has seen it


# ---- Losses ----------------------------------------------------------------------------------------------------------
# A loss takes (model, batch, reference, args) and returns sums over the batch: "loss", and whatever else is to be
# logged. The loop divides them all by the weight of the step. To add one, write it and name it in LOSSES.


def sft_loss(model: SmolVLM, batch: Batch, reference: Reference | None, args: dist.Args) -> dict[str, Tensor]:
    """Cross-entropy: -(model(batch, logprobs_at=1) * batch.weights).sum(), fused so that it is faster."""
    return {"loss": model(batch)}


def dpo_loss(model: SmolVLM, batch: Batch, reference: Any, args: dist.Args) -> dict[str, Tensor]:
    """Make the chosen answer gain on the rejected one, both measured against the reference (arXiv 2305.18290)."""
    reference_logp, logp = reference(batch, temperature=1), model(batch, logprobs_at=1)

    def by_sample(x: Any) -> Tensor:  # (2, pairs): the sums over chosen answers, and over rejected ones
        return x.new_zeros(len(batch.samples)).index_add(0, batch.owners, x).view(len(batch.samples) // 2, 2).T

    chosen, rejected = args.dpo_beta * by_sample(logp - reference_logp)  # the rewards that the model implies
    margin, smoothing = chosen - rejected, args.dpo_label_smoothing
    losses = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
    losses = losses - args.pref_ftx * by_sample(logp * batch.weights)[0]
    # The loop divides by the number of answers, two a pair. And every member of a team has worked out all of this.
    scale = 2 / (batch.split.mesh.team.size if batch.split else 1)
    parts = {"loss": losses, "reward_accuracy": margin > 0, "reward_margin": margin}
    return {name: scale * x.sum() for name, x in parts.items()}


def grpo_loss(model: SmolVLM, batch: Any, reference: Reference | None, args: dist.Args) -> dict[str, Tensor]:
    """Favour the answers that scored above the others to the same prompt (arXiv 2402.03300), weighing tokens alike."""
    reference_logp = reference(batch, args.temperature) if reference else None
    logp = model(batch, logprobs_at=args.temperature)
    rewards = batch.rewards.view(len(batch.rewards) // args.group_size, args.group_size)
    above = rewards - rewards.mean(1, keepdim=True)
    deviation = (above.square().sum(1, keepdim=True) / (args.group_size - 1)).sqrt()
    advantage = (above / (deviation + 1e-6)).flatten()[batch.owners]  # of each token's answer

    ratio = (logp - (logp.detach() if batch.drawn_logp is None else batch.drawn_logp)).exp()
    clipped = ratio.clamp(1 - args.clip_range, 1 + args.clip_range)
    losses = torch.maximum(-advantage * ratio, -advantage * clipped)
    bound = -3 * advantage  # dual clipping (arXiv 1912.09729): a bad token that has grown likely cannot swamp the step
    losses = torch.where(advantage < 0, losses.minimum(bound), losses)
    parts = {"loss": losses, "clipped": ratio != clipped}
    if reference_logp is not None:
        gap = (reference_logp - logp).clamp(max=20)  # far past the cap below, but exp stays finite
        parts["kl"] = (gap.exp() - gap - 1).clamp(max=10)  # an estimate of the divergence that is never negative
        parts["loss"] = losses + args.kl_weight * parts["kl"]
    return {name: (x * batch.weights).sum() for name, x in parts.items()}


LOSSES = {"sft": sft_loss, "dpo": dpo_loss, "grpo": grpo_loss}


def open_reference(source: dist.Source, adapter: dict | None, args: dist.Args) -> dist.Source | None:
    """Where the reference's weights are: in --model or --ref-model, never in a checkpoint of this run.

    None if it needs no copy, because it is the model with its adapters off, or because there is no reference.
    """
    if not needs_reference(args):
        return None
    if not args.ref_model:
        only_adapters = adapter and not adapter.get("modules_to_save") and adapter.get("bias", "none") == "none"
        if args.eval_only and not only_adapters:
            raise dist.UserError("--eval-only --stage dpo needs a --ref-model to measure --model against")
        return None if only_adapters and (args.eval_only or not source.adapter) else source
    other = dist.open_model(args.ref_model, "--ref-model", weights=not (args.plan or args.preview))
    both = read_config(source.config), read_config(other.config)
    if len({(V.image_size, V.tile_tokens, L.vocab_size) for V, L in both}) > 1:
        raise dist.UserError(f"--ref-model {args.ref_model} has other tiles or another vocabulary than --model")
    return other


def needs_reference(args: dist.Args) -> bool:
    if args.stage == "grpo":
        return bool(args.kl_weight and args.training)
    return args.stage == "dpo" and (args.training or args.eval_only)


class Reference:
    """The model that DPO and GRPO measure against."""

    def __init__(self, model: SmolVLM, source: dist.Source | None, args: dist.Args, mesh: dist.Mesh) -> None:
        self.model, self.mesh, self.is_base, self.sight = model, mesh, source is None, None
        if source is None:
            return
        frozen = dist.Args(**vars(args) | {"training": False, "given": [], "recompute_layers": None, "compile": False})
        config = stretch_context(source.config, args.seq_len)
        self.model = build_model(config, source.weights, source.adapter, frozen, mesh)
        if args.ref_model:  # its tower may see differently
            self.sight = Sight(self.model, frozen, mesh)
        else:
            self.model.frozen_stages = model.frozen_stages
            for name in ["vision_model", "connector"][: model.frozen_stages]:
                self.model.model[name] = model.model[name]

    def __call__(self, batch: Batch, temperature: float) -> Tensor:
        """Each trained token's log-probability."""
        if self.sight:
            again = collate(batch.samples, -1)._replace(loaded=self.sight.load_all(batch.samples))
            batch = batch._replace(tiles=self.sight.look(again).tiles)
        with dist.inference(self.model, self.mesh), kernels.adapters_off(self.model if self.is_base else nn.Module()):
            return self.model(batch._replace(features=None), logprobs_at=temperature)


# ---- Sampling and rewards --------------------------------------------------------------------------------------------


def answer_all(
    model: SmolVLM, questions: Batch, count: int, top_k: int, generators: Sequence[torch.Generator], chat: Chat,
    args: dist.Args, mesh: dist.Mesh,
) -> list[list[int]]:  # fmt: skip
    """`count` answers to each question of a packed row, one group after another. Each question has a generator.

    The questions are read once. After that, one pass through the decoder adds a token to every answer.
    """
    lengths = [len(sample.tokens) for sample in questions.samples] or [questions.tokens.shape[1]]
    cache = generation.Cache(lengths, count, args.max_new_tokens, mesh)
    one_each = torch.arange(len(lengths) * count + 1, device=mesh.device)  # as `cu_seqlens`: samples of one token

    def advance(tokens: Tensor) -> Tensor:
        positions, attends = cache.read_tokens()
        latest = questions._replace(tokens=tokens[None], positions=positions, cu_seqlens=one_each, tiles=None)
        return model(latest, attends)

    known = chat.tokenizer.get_vocab_size()
    sampling = generation.Sampling(args.max_new_tokens, args.temperature, top_k, known, chat.end)
    with dist.inference(model, mesh):
        logits = model(questions, cache.read_prompts(questions.make_attend(), len(model.model.text_model.layers)))
        logits = repeat(logits, "p v -> (p g) v", g=count)
        return generation.draw(logits, advance, generators, sampling, mesh)


def draw_answers(
    model: SmolVLM, question: Batch, count: int, top_k: int, generator: torch.Generator, chat: Chat, args: dist.Args,
    mesh: dist.Mesh,
) -> list[list[int]]:  # fmt: skip
    """`count` answers to one question. Each ends in the end token, unless it was cut short."""
    return answer_all(model, question._replace(samples=()), count, top_k, [generator], chat, args, mesh)


def generate(model: SmolVLM, question: Sample, chat: Chat, sight: Sight, args: dist.Args, mesh: dist.Mesh) -> str:
    """The assistant's answer. Every rank must call, and all draw the same tokens."""
    batch = sight.look(collate([question], chat.image)._replace(loaded=sight.load_all([question])), alone=True)
    (answer,) = draw_answers(model, batch, 1, args.top_k, dist.generator(args.seed, "sample"), chat, args, mesh)
    return chat.tokenizer.decode(answer).strip()


def roll_out(model: SmolVLM, loader: Loader, reward: Callable, batches: list[Batch], step: int | None) -> list[Batch]:
    """GRPO's batch builder: each prompt becomes a group of the model's own answers, with their rewards.

    Validation has no `step`, so it draws with the same seed each time.
    """
    chat, sight, args, mesh = loader.chat, loader.sight, loader.args, loader.sight.mesh

    def answers_to(prompts: Batch) -> list[list[int]]:
        # A rank that has no prompts answers an empty one, since the others may need its shards.
        rows = [prompt.where.rpartition(" ")[2] for prompt in prompts.samples or [NO_SAMPLE]]
        generators = [dist.generator(args.seed, step, row) for row in rows]  # the same on any rank
        questions = sight.look(collate(prompts.samples, chat.image)._replace(loaded=prompts.loaded), alone=True)
        return answer_all(model, questions, args.group_size, 0, generators, chat, args, mesh)

    def build(prompts: Batch) -> Batch:
        samples, rewards, loaded = [], [], dict(prompts.loaded)
        asked = [prompt for prompt in prompts.samples for _ in range(args.group_size)]
        for prompt, answer in zip(asked, answers_to(prompts), strict=False):
            tokens = np.concatenate([prompt.tokens, answer], dtype=np.int32)
            samples.append(prompt._replace(tokens=tokens, trained=np.arange(len(tokens)) >= len(prompt.tokens)))
            rewards.append(reward(chat.tokenizer.decode(answer).strip(), prompt.row) if prompt.row else 0)
        batch = loader.collate(samples, [(media, loaded[media]) for sample in samples for media in sample.media])
        batch = batch._replace(rewards=torch.tensor(rewards))
        if args.steps_per_rollout == 1 or step is None:
            return batch
        with dist.inference(model, mesh):
            return batch._replace(drawn_logp=model(sight.look(batch), logprobs_at=args.temperature))

    return [build(prompts) for prompts in batches]


def sample_means(batches: Sequence[Batch], args: dist.Args, mesh: dist.Mesh) -> dict[str, float]:
    """This rank's part of the means that are taken over samples, whatever the loss weighs."""
    sums = {}
    if args.stage == "grpo":
        sums["reward"] = sum(batch.rewards.sum().item() for batch in batches if batch.rewards is not None)
    if args.log_tps:
        sums["tokens_per_sample"] = sum(len(sample.tokens) for batch in batches for sample in batch.samples)
    count = mesh.sum(sum(len(batch.samples) for batch in batches)) if sums else 0
    return {name: total / max(1, count) for name, total in sums.items()}


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def held_out_means(model: SmolVLM, data: Loader, loss: Callable, args: dist.Args, mesh: dist.Mesh) -> dict[str, float]:
    """`loss(batch)` gives sums; these are their means over the held-out data."""
    sums, weight = dict[str, list[Tensor]](), 0.0
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data, len(data.rows), args, mesh):
            for name, x in loss(data.sight.look(batch)).items():
                sums.setdefault(name, []).append(x)
            weight += batch.weights.sum().item()
    weight = mesh.sum_teams(weight) or math.nan
    return {f"val_{name}": mesh.sum(dist.read_sum(parts)) / weight for name, parts in sums.items()}


def evaluate(model: SmolVLM, data: Loader, args: dist.Args, mesh: dist.Mesh) -> float:
    """The mean cross-entropy of the trained tokens."""
    return held_out_means(model, data, lambda batch: {"loss": model(batch)}, args, mesh)["val_loss"]


def held_out_reward(model: SmolVLM, data: Loader, reward: Callable, args: dist.Args, mesh: dist.Mesh) -> float:
    rewards: list[Any] = []
    for prompts in dist.held_out_batches(data, len(data.rows), args, mesh):
        rewards += [batch.rewards for batch in roll_out(model, data, reward, [prompts], None)]
    return mesh.sum(torch.cat(rewards).sum().item()) / (mesh.sum(sum(map(len, rewards))) or math.nan)


def validate(
    model: SmolVLM, val: Loader, run: dist.Run, args: dist.Args, mesh: dist.Mesh, reference: Reference | None = None,
    reward: Callable | None = None,
) -> None:  # fmt: skip
    """Log the held-out scores, and write the model's own last answer to one held-out conversation."""
    if not val.rows:
        return
    if reward:  # GRPO's own loss is near 0 however good the answers are, so the reward's negative stands in
        mean = held_out_reward(model, val, reward, args, mesh)
        run.log_validation(-mean if mean else 0.0, val_reward=mean)
    elif args.stage == "sft":  # plain cross-entropy, whatever a fork makes of `sft_loss`
        run.log_validation(evaluate(model, val, args, mesh))
    else:
        loss = functools.partial(LOSSES[args.stage], model, reference=reference, args=args)
        run.log_validation(**held_out_means(model, val, loss, args, mesh))
    failed = set().union(*mesh.gather(val.failed))
    sample = next((row[0] for row in val.rows if row[0].where not in failed), None)
    if sample and args.training and args.max_new_tokens:
        end = sample.last_answer if sample.trained.any() else len(sample.tokens)
        if val.chat.image not in sample.tokens[end:]:
            question = sample._replace(tokens=sample.tokens[:end], trained=np.zeros(end, bool))
            answer = generate(model, question, val.chat, val.sight, args, mesh)
            if mesh.rank == 0:
                run.sample_path(".txt").write_text(f"{val.chat.show(sample)}\nThe model: {answer}\n", encoding="utf-8")


# ---- Training --------------------------------------------------------------------------------------------------------


def identity(
    config: dict, adapter: dict | None, rows: Sequence[list], args: dist.Args, reference: dist.Source | None = None
) -> dict:
    """What must be the same when a run is resumed."""
    samples = rows.samples if isinstance(rows, Rows) else Samples.of([sample for row in rows for sample in row])
    checksum = dist.digest([digest.hex() for digest in samples.facts["checksum"].tolist()])
    model = {"the model": dist.digest(config), "the adapter": dist.digest(adapter), "--bits": args.bits}
    if args.stage != "sft":
        model |= {"the reference": reference and str(reference.folders[0].resolve())}
    return {"--stage": args.stage} | model | {"--data": f"{len(rows)} rows (checksum {checksum[:8]})"}


def kernels_used(args: dist.Args) -> list[str]:
    """A row of one sample is left to PyTorch's attention. GRPO always packs its prompts."""
    is_packed = args.packed and (args.batch_size > 1 or args.dynamic_batching or args.stage != "sft")
    packs_prompts = args.stage == "grpo" and args.batch_size > 1
    return ["attention", "cross_entropy"] if is_packed or packs_prompts else ["cross_entropy"]


def plan(config: dict, adapter: dict | None, source: dist.Source, args: dist.Args, mesh: dist.Mesh) -> None:
    """For the longest rows of --data or, without it, for full rows that are three quarters pictures."""
    V, B = read_config(config)[0], args.batch_size
    T = args.max_seq_len if args.dynamic_batching else args.seq_len
    tiles, trained = B * T * 3 // 4 // V.tile_tokens, B * T // 4
    if args.data:
        rows = plan_rows(open_data(Chat(source, args), args)[0], args)
        longest = [sample for row in rows.totals(rows.samples.facts["tokens"]).argsort()[-B:] for sample in rows[row]]
        facts, trained = Samples.of(longest).facts, sum(int(sample.trained.sum()) for sample in longest)
        T, tiles = math.ceil(facts["tokens"].sum() / B), int(facts["tiles"].sum())
    if args.stage == "grpo":
        B, T, trained = B * args.group_size, T + args.max_new_tokens, B * args.group_size * args.max_new_tokens

    def build(args: dist.Args) -> tuple[SmolVLM, list[nn.Module]]:
        model, apart = assemble(config, adapter, args)
        if open_reference(source, adapter, args):
            apart = [*apart, assemble(config, None, args)[0].to(mesh.dtype).requires_grad_(False)]
        return model, apart

    def step(model: SmolVLM, _: Any, mesh: dist.Mesh) -> Tensor:
        pixels = torch.zeros(tiles // mesh.size, 3, V.image_size, V.image_size, dtype=torch.uint8)
        with torch.no_grad():
            seen = torch.cat([nn.Sequential(*model.stages[: model.frozen_stages])(part) for part in pixels.split(32)])
        row, slots = torch.zeros(B, T, dtype=torch.long), torch.arange(len(seen) * mesh.size * V.tile_tokens)
        places = torch.arange(trained // mesh.size)
        split = dist.split_row([0, T], True, mesh) if mesh.size > 1 else None
        return model(Batch(row, row, None, slots, places, places, places.float(), tiles=seen, split=split))

    dist.say(f"micro-batch: {B * T:,} tokens, with {tiles} tiles")
    dist.plan(build, step, args, mesh)


def merge(config: dict, adapter: dict | None, source: dist.Source, args: dist.Args, mesh: dist.Mesh) -> None:
    if not adapter or mesh.size > 1:
        raise dist.UserError("--merge needs an adapter as --model, and runs as one process")
    model = build_model(config, source.weights, adapter, args, dist.Mesh())  # on the CPU, in fp32
    dist.save_merged(args.out_dir, model, config | FULL_PRECISION)
    copy_processor(args.out_dir, source, args)
    dist.say_done(args.out_dir, __file__, "--model", str(args.out_dir), "--prompt", "Hello")


def example_flags(samples: Samples) -> list[str]:
    """For trying the result on one of its own pictures."""
    some = samples[np.flatnonzero(samples.facts["tiles"])[:20]]
    picture = next((str(media.files[0]) for sample in some for media in sample.media if not media.frames), None)
    return ["--image", picture, "--prompt", "What is this?"] if picture else ["--prompt", "Hello"]


@dist.entrypoint
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    mesh = dist.setup(args)
    source = open_source(args)
    choose_defaults(args, source)
    config = stretch_context(source.config, args.seq_len)
    adapter = plan_adapter(config, source, args)
    if args.plan:
        return plan(config, adapter, source, args, mesh)
    if args.merge:
        return merge(config, adapter, source, args, mesh)
    chat = Chat(source, args)
    if args.preview or (args.debug_e2e and args.data):
        dist.say("\n".join(map(chat.show, read_samples(args.data, "--data", chat, args, args.preview or 3))))
    if args.preview:
        return None
    if args.prompt is not None:
        question = chat.question(args.prompt, args.image, args.video)
        model = build_model(config, source.weights, adapter, args, mesh)
        return dist.say(generate(model, question, chat, Sight(model, args, mesh), args, mesh))

    reward = load_rewards(args) if args.stage == "grpo" else None
    reference_source = open_reference(source, adapter, args)
    samples, val_samples = open_data(chat, args)
    rows = plan_rows(samples, args)
    fixed = identity(config, adapter, rows, args, reference_source)
    run = dist.Run(args, mesh, len(rows), fixed, __file__, kernels_used(args), save_in_background=True)
    costs = rows.totals(sample_flops(config, rows.samples.facts, args, adapted=bool(adapter)))
    work = run_flops(config, rows.samples.facts, (run.end - run.position) / max(1, len(rows)), args, bool(adapter))
    weights = source.weights | dist.read_weights(run.checkpoint)
    model = build_model(config, weights, adapter, args, mesh, work, run.steps - run.step)
    dist.say(f"model:  {args.model}\n{describe(model, args)}")
    reference = Reference(model, reference_source, args, mesh) if needs_reference(args) else None
    sight = Sight(model, args, mesh)
    train = Loader(rows, chat, sight, args, LOSS_POWERS[args.loss_reduction])
    val = Loader(Rows(val_samples, np.arange(len(val_samples) + 1)), chat, sight, args)
    if args.eval_only:
        run.start(model)
        return validate(model, val, run, args, mesh, reference, reward)

    optimizer = dist.Optimizer(model, model.blocks, args, mesh, lr=lambda name: rate_of(name, args))
    gradients = dist.Gradients(model, mesh)
    run.start(model, optimizer)
    if run.eval_due:
        validate(model, val, run, args, mesh, reference, reward)

    rollouts = functools.partial(roll_out, model, train, reward) if reward else None  # GRPO makes its own answers
    for batches in run.batches(train, costs if args.balance_samples else None, rollouts, args.steps_per_rollout):
        # Ranks hold unequal numbers of answer tokens, so averaging their means would skew the gradient.
        total = mesh.sum_teams(sum(batch.weights.sum().item() for batch in batches)) or 1
        means: dict[str, Any] = sample_means(batches, args, mesh)
        for number, batch in enumerate(sight.look_at_all(batches), 1):
            with mesh.autocast():
                sums = LOSSES[args.stage](model, batch, reference, args)
            gradients.backward(sums["loss"] / total * optimizer.loss_scale, last=number == len(batches))
            for name, x in sums.items():
                means[name] = means.get(name, 0) + x.detach() / total
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)
        lr_share = dist.schedule(run.step, run.steps, args)
        optimizer.step(lr_share, grad_norm)

        seen = [sample for batch in batches for sample in batch.samples]
        tokens, flops = sum(len(sample.tokens) for sample in seen), count_flops(config, seen, args, bool(adapter))
        run.log_step(means.pop("loss"), grad_norm, optimizer.lr * lr_share, tokens, flops, **means)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(lambda folder: export(folder, model, config, adapter, source, args))
        if run.eval_due:
            validate(model, val, run, args, mesh, reference, reward)
    run.finish("--model", str(run.checkpoint), *example_flags(val_samples or samples))


if __name__ == "__main__":
    main()
