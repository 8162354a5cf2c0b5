"""Fine-tune SmolVLM (1 or 2; 256M, 500M or 2.2B) on conversations about pictures and videos.

    python train_vlm.py --data chats.json --preview 3        see samples as the model will
    python train_vlm.py --data chats.json --lora-rank 16
    python train_vlm.py --data pairs.json --stage dpo --lora-rank 16
    python train_vlm.py --data questions.json --stage grpo --lora-rank 16 --reward mine.py:is_polite
    python train_vlm.py --model out/RUN --image cat.jpg --prompt "What is this?"
    torchrun --nproc-per-node 8 train_vlm.py --data mixture.yaml --data-folder media --shard full

Data is a JSON list, JSON lines, or a mixture YAML of such files. A row has one of these forms:

    {"image": "cat.jpg", "question": "Who?", "answer": "Tom"}
    {"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>Who?"}, ...]}
    {"videos": ["a.mp4"], "messages": [{"role": "user", "content": "<video>Who?"}, ...]}

For DPO the turns are a prompt, and the row adds "chosen" and "rejected". For GRPO it adds "answer".

On a first reading, take `Batch`, "Model", "Losses", then `main`. To change it: a new block goes
in `DecoderBlock`, a new loss beside `sft_loss`, and new data in `parse_turns`. Then run --check.
Shapes: B sequences, T tokens in each, N tiles, P patches a tile, S tokens a tile, C width,
H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist  # our dist.py, not torch.distributed
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain import cli, debugging, generation, lora, order, parameters, quantized, shared_flags, stopping
from plaintrain.cli import Args
from plaintrain.layers import LayerNorm, RMSNorm, compute_dtype, group, switch_dropout_off, widen
from plaintrain.messages import UserError, entrypoint, say
from plaintrain.reading import Skips
from plaintrain.runs import Result, tallies
from plaintrain.sources import Source
from plaintrain.vlm import answer_cache, conversations, files, flags, predictions, rewards, sample_cache, tiling, tuning
from plaintrain.vlm.conversations import Placeholder, Turn
from plaintrain.vlm.features import ImageFeatures
from plaintrain.vlm.flops import Flops, largest_batch
from plaintrain.vlm.inputs import Inputs
from plaintrain.vlm.samples import Packs, Sample, Samples
from plaintrain.vlm.tiling import Media

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


# ---- Flags ---------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> Args:
    parser = cli.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--data-mixture", type=Path, help="conversations (.json, .jsonl) or a mixture")
    flag("--val-data", type=Path, help="held-out conversations (default: a few from --data)")
    flag("--group-by", metavar="FIELD", help="rows that share it are held out together, as those of a picture are")
    flag("--data-folder", type=Path, help="where the media are (default: beside the data file)")
    flag("--model", "--model-name-or-path", default=DEFAULT_MODEL, help="folder, hub id or adapter")
    flag("--preview", type=cli.positive, nargs="?", const=3, metavar="N", help="show samples as the model sees them")
    flag("--image-target-size", type=cli.positive, help="longest side; 512 is one tile, and fastest")
    flag("--seq-len", "--model-max-length", type=cli.positive, help="longest sample; past the model's, rope is scaled")
    advice = "learn from given answers, from preferences, or from rewards"
    flag("--stage", type=flags.stage_name, choices=list(LOSSES), default="sft", help=advice)

    flag = parser.section("what trains")
    flag("--tune-vision-tower", type=cli.boolean, default=None, help="frozen, it runs once a picture")
    flag("--vision-tower-lr", type=cli.amount, help="above 0 tunes it (default: --lr / 5, if tuned)")
    flag("--connector-lr", type=cli.amount, help="0 freezes the connector (default: --lr)")
    flag("--language-model-lr", type=cli.amount, help="0 freezes decoder and head (default: --lr)")

    flag = parser.section("data")
    flag("--fps", type=cli.number(float, 1e-6), help="frames taken a second (default: the model's, 1)")
    flag("--max-frames", type=cli.positive, help="or clips, of a video (default: the model's, 64)")
    flag("--frames-per-clip", type=cli.positive, default=1, help="averaged into one tile's tokens")
    flag("--video-target-size", type=cli.positive, help="a frame's longest side before it is tiled")
    flag("--add-media-intro-outro", type=cli.boolean, default=None, help="words around media (default: video only)")
    flag("--mask-user-tokens", type=cli.boolean, default=True, help="false trains on them too")
    flag("--mask-system-tokens", type=cli.boolean, default=True, help="false trains on them too")
    options = {"type": flags.reduction_name, "choices": list(LOSS_POWERS), "default": "token"}
    flag("--loss-reduction", **options, help="what counts equally; square is between")
    flag("--packed", type=cli.boolean, default=True, help="lay samples end to end; false pads them")
    flag("--dynamic-batching", "--use-txt-dynamic-batching", type=cli.boolean, help="--batch-size counts full packs")
    flag("--max-seq-len", type=cli.positive, default=2048, help="tokens in such a pack")
    flag("--dynamic-batch-buffer-size", type=cli.positive, default=200, help="samples tried for one")
    flag("--feature-cache-gb", type=cli.amount, default=20.0, help="disk for a frozen tower's output")

    flag = parser.section("sampling")
    flag("--image", type=Path, nargs="+", action="extend", default=[], help="pictures for --prompt")
    flag("--video", type=Path, nargs="+", action="extend", default=[], help="or folders of frames")
    flag("--predict", type=cli.boolean, help="validation also answers every held-out question, and scores that")
    flag("--max-new-tokens", type=cli.count, default=100, help="longest answer; 0 for no samples")
    flag("--temperature", type=cli.amount, help="0 takes the likeliest token (default: 0; GRPO: 1)")
    flag("--top-k", type=cli.count, default=50, help="draw from so many likeliest tokens; 0 for all")

    flag = parser.section("DPO and GRPO")
    flag("--ref-model", help="what the model is held close to (default: --model as it starts)")
    flag("--dpo-beta", type=cli.number(float, 1e-9), default=0.1, help="higher stays closer to it")
    flag("--dpo-label-smoothing", type=cli.fraction, default=0.0, help="share of mislabelled pairs")
    flag("--pref-ftx", type=cli.amount, default=0.0, help="weight of SFT on the chosen answers")
    flag("--reward", nargs="+", default=["exact"], help="exact, format, FILE.py:function; they add up")
    flag("--reward-weights", type=cli.amount, nargs="+", help="one for each (default: 1)")
    flag("--group-size", "--num-generations", type=cli.number(int, 2), default=8, help="answers drawn for a prompt")
    flag("--steps-per-rollout", type=cli.positive, default=1, help="steps' answers drawn at one time")
    flag("--clip-range", type=cli.fraction, default=0.2, help="how far those steps push a token")
    flag("--kl-weight", type=cli.amount, default=0.01, help="pull to the reference; 0 needs none")

    shared_flags.declare(parser, dist.OPTIMIZERS, team="sequence")
    flags.declare(parser)  # adapters, balancing, and the upstream trainers' spellings
    args = parser.parse(argv)
    flags.check_flags(args)
    return args


# ---- Model ---------------------------------------------------------------------------------------
# A picture is cut into tiles. The tower turns each into patches' features, the connector turns those
# into a few tokens, and the decoder reads them where the text has <image> tokens.


class TowerBlock(nn.Module):
    def __init__(self, config: files.TowerConfig) -> None:
        super().__init__()
        C = config.hidden_size
        inner = config.intermediate_size
        self.heads = config.num_attention_heads
        self.layer_norm1 = LayerNorm(C, config.layer_norm_eps)
        self.layer_norm2 = LayerNorm(C, config.layer_norm_eps)
        self.self_attn = group(
            q_proj=nn.Linear(C, C),
            k_proj=nn.Linear(C, C),
            v_proj=nn.Linear(C, C),
            out_proj=nn.Linear(C, C),
        )
        self.mlp = group(fc1=nn.Linear(C, inner), fc2=nn.Linear(inner, C))
        self.attend: kernels.Attend = kernels.attention

    def forward(self, x: Tensor) -> Tensor:
        attn = self.self_attn
        y = self.layer_norm1(x).to(compute_dtype(x))  # (N, P, C), cast once for all three
        q = rearrange(attn.q_proj(y), "n p (h d) -> n p h d", h=self.heads)
        k = rearrange(attn.k_proj(y), "n p (h d) -> n p h d", h=self.heads)
        v = rearrange(attn.v_proj(y), "n p (h d) -> n p h d", h=self.heads)
        mixed = rearrange(self.attend(q, k, v), "n p h d -> n p (h d)")
        x = x + attn.out_proj(mixed)

        inner = F.gelu(self.mlp.fc1(self.layer_norm2(x)), approximate="tanh")
        return x + self.mlp.fc2(inner)


class Tower(nn.Module):
    """SigLIP: tiles of 8-bit pixels (N, 3, side, side) -> (N, P, C). Each tile is seen on its own."""

    def __init__(self, config: files.TowerConfig) -> None:
        super().__init__()
        C = config.hidden_size
        patch = config.patch_size
        self.embeddings = group(
            patch_embedding=nn.Conv2d(3, C, patch, stride=patch),
            position_embedding=nn.Embedding((config.image_size // patch) ** 2, C),
        )
        blocks = [TowerBlock(config) for _ in range(config.num_hidden_layers)]
        self.encoder = group(layers=nn.ModuleList(blocks))
        self.post_layernorm = LayerNorm(C, config.layer_norm_eps)

    def forward(self, tiles: Tensor) -> Tensor:
        patches = self.embeddings.patch_embedding(tiles / 127.5 - 1)
        patches = rearrange(patches, "n c y x -> n (y x) c")
        x = widen(patches).contiguous() + self.embeddings.position_embedding.weight
        for block in self.encoder.layers:
            x = block(x)
        return self.post_layernorm(x).to(patches.dtype)

    def use_plain_attention(self) -> None:
        """Faster on some CPUs, but only for a frozen tower: backward would keep all the scores."""
        for block in self.encoder.layers:
            block.attend = kernels.plain_attention


class Connector(nn.Module):
    """Pixel shuffle: each square of patches becomes one token. (N, P, C) -> (N, S, decoder's C)."""

    def __init__(self, vision: files.TowerConfig, width: int) -> None:
        super().__init__()
        self.square = vision.scale_factor
        self.side = math.isqrt(vision.tile_tokens)
        merged = vision.hidden_size * self.square**2
        self.modality_projection = group(proj=nn.Linear(merged, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        sizes = {"y": self.side, "dy": self.square, "dx": self.square}
        x = rearrange(x, "n (y dy x dx) c -> n (y x) (dy dx c)", **sizes)
        return self.modality_projection.proj(x)


class DecoderBlock(nn.Module):
    """Llama's block: grouped KV heads, rotary positions, a gated MLP."""

    def __init__(self, config: files.DecoderConfig) -> None:
        super().__init__()
        C = config.hidden_size
        inner = config.intermediate_size
        Linear = functools.partial(nn.Linear, bias=False)
        self.head_dim = config.head_dim
        self.input_layernorm = RMSNorm(C, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(C, config.rms_norm_eps)
        self.self_attn = group(
            q_proj=Linear(C, config.num_attention_heads * self.head_dim),
            k_proj=Linear(C, config.num_key_value_heads * self.head_dim),
            v_proj=Linear(C, config.num_key_value_heads * self.head_dim),
            o_proj=Linear(config.num_attention_heads * self.head_dim, C),
        )
        self.mlp = group(
            gate_proj=Linear(C, inner),
            up_proj=Linear(C, inner),
            down_proj=Linear(inner, C),
        )

    def forward(self, x: Tensor, rope: Tensor, attend: kernels.Attend) -> Tensor:
        # x: (B, T, C). `attend` already knows the mask and the ranks, or the KV cache.
        attn = self.self_attn
        y = self.input_layernorm(x).to(compute_dtype(x))
        qkv = lora.side_by_side(y, attn.q_proj, attn.k_proj, attn.v_proj)  # each layer's result
        q, k, v = (rearrange(part, "b t (h d) -> b t h d", d=self.head_dim) for part in qkv)
        heads = attend(kernels.rotate(q, rope), kernels.rotate(k, rope), v)  # (B, T, H, D)
        x = x + attn.o_proj(rearrange(heads, "b t h d -> b t (h d)"))

        y = self.post_attention_layernorm(x).to(heads.dtype)
        gate = F.silu(self.mlp.gate_proj(y))
        return x + self.mlp.down_proj(gate * self.mlp.up_proj(y))


class SmolVLM(nn.Module):
    """Tower, connector and decoder, under the names of transformers' SmolVLM."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.vision = files.tower_config(config)
        self.text = text = files.decoder_config(config)
        decoder = group(
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(DecoderBlock(text) for _ in range(text.num_hidden_layers)),
            norm=RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.model = group(
            vision_model=Tower(self.vision),
            connector=Connector(self.vision, text.hidden_size),
            text_model=decoder,
        )
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.frozen_stages = 0  # so many of `stages` never change, and ImageFeatures runs those
        self.is_fused = True  # whether kernels.head_loss can stand in for `logits`

    # The two that a picture goes through. They have nothing to do with --stage.
    stages = property(lambda self: [self.model.vision_model, self.model.connector])

    @property
    def blocks(self) -> list[nn.Module]:
        blocks = list(self.model.text_model.layers)
        if not self.frozen_stages:
            blocks += self.model.vision_model.encoder.layers
        return blocks

    def forward(
        self,
        batch: Batch,
        caches: Sequence[kernels.Attend] | None = None,
        logprobs_at: float | None = None,
        only_next: bool = False,
    ) -> Tensor:
        """The weighted sum of the losses of this rank's trained tokens.

        With `logprobs_at`, a temperature, each trained token's log-probability instead.
        With `caches` or `only_next`, for sampling, the logits (samples, V) after each sample's last token.
        """
        x = self.hidden(batch, caches)  # (B, T, C)
        if caches or only_next:
            last = x[:, -1] if batch.cu_seqlens is None else x[0, batch.cu_seqlens[1:] - 1]
            return self.logits(last)

        # Most tokens are pictures and questions. Only those before a trained token need the head.
        x = x.flatten(0, 1)[batch.trained]
        targets = batch.targets
        weights = batch.weights
        shards = batch.trained_split
        if shards:  # sequence parallel: this rank has only some of them
            targets = shards.take(targets[None])[0]
            weights = shards.take(weights[None])[0]
        if not self.is_fused:
            logp = -F.cross_entropy(self.logits(x).float() / (logprobs_at or 1), targets, reduction="none")
        elif logprobs_at is None:
            return kernels.head_loss(x, self.lm_head.weight, targets, weights)
        else:
            logp = kernels.token_logprobs(x / logprobs_at, self.lm_head.weight, targets)
        if logprobs_at is None:
            return -(weights * logp).sum()
        return shards.gather(logp[None])[0] if shards else logp

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(x)

    def hidden(self, batch: Batch, caches: Sequence[kernels.Attend] | None = None) -> Tensor:
        x = self.embed(batch)
        positions = batch.positions
        if batch.split:  # sequence parallel: from here on, this rank has only its share
            x = batch.split.take(x)
            positions = batch.split.take(positions)
        positions = positions / self.text.rope_factor
        rope = kernels.rope_table(positions, self.text.head_dim, self.text.rope_theta)
        decoder = self.model.text_model
        attends = caches or [batch.make_attend()] * len(decoder.layers)
        for block, attend in zip(decoder.layers, attends, strict=True):
            x = block(x, rope, attend)
        return decoder.norm(x)

    def embed(self, batch: Batch) -> Tensor:
        """Token embeddings (B, T, C), with the pictures' tokens in the places kept for them."""
        x = widen(self.model.text_model.embed_tokens(batch.tokens))
        if batch.tiles is None:
            return x
        seen = batch.features  # (N, S, C)
        if seen is None:
            seen = self.see(batch.tiles, batch.helpers)
        if batch.split:  # each member of the team has looked at some of the pictures
            seen = batch.split.mesh.team.concat(seen)
        if batch.tile_order is not None:
            seen = seen[batch.tile_order]
        if batch.clips:  # the frames of a clip share one tile's worth of tokens
            seen = torch.stack([frames.float().mean(0) for frames in seen.split(batch.clips)])
        x = x.clone()  # were the result a view, the first block would need its own compilation
        x.flatten(0, 1).index_copy_(0, batch.image_slots, seen.flatten(0, 1).to(x.dtype))
        return x

    def see(self, tiles: Tensor, helpers: dist.RankGroup) -> Tensor:
        """Run the stages that train. On no tiles too, as others may need our shards or our help."""
        stages = self.stages[self.frozen_stages :]
        if not stages:
            return tiles
        return helpers.spread(nn.Sequential(*stages), tiles)


# ---- Building it ---------------------------------------------------------------------------------


def assemble(
    config: dict, adapter: dict | None, args: Args, weights: dict | None = None
) -> tuple[SmolVLM, list[nn.Module]]:
    """The model on the meta device, where it costs nothing, and its parts that are never sharded."""
    model = parameters.on_meta(lambda: SmolVLM(config), args.seed)
    added = parameters.added_to(model, weights or {}, files.OWN_LAYERS)  # by a fork; these train in full
    if args.bits < 16:  # the decoder only: it is most of the weights, and the tower suffers more
        kind = args.quant_type if args.bits == 4 else "int8"
        quantized.quantize_linears(model.model.text_model, kind, args.double_quant, added)
    if adapter:
        lora.add_adapters(model, adapter, added)
    elif args.tied_head and args.training:
        model.lm_head.weight = model.model.text_model.embed_tokens.weight
    if args.stage in ("dpo", "grpo"):  # they compare log-probabilities, which dropout would make differ by chance
        switch_dropout_off(model)
    tuning.freeze(model, args, bool(adapter), added)
    is_own_reference = args.stage == "dpo" and args.eval_only  # which sees the pictures with its adapters off
    changing = lora.adapters_in if is_own_reference else parameters.trained
    frozen = list(itertools.takewhile(lambda stage: not changing(stage), model.stages))
    model.frozen_stages = len(frozen)
    with lora.adapters_off(model):
        model.is_fused = kernels.can_fuse(model.logits, model.lm_head.weight)
    # Whether a frozen stage runs depends on each rank's cache hits, so it cannot be sharded.
    return model, model.stages if args.hetero_parallel else frozen


def build_model(
    config: dict,
    weights: dict,
    adapter: dict | None,
    args: Args,
    mesh: dist.Mesh,
    flops: float = 0,
    steps: int = 0,
    like: SmolVLM | None = None,
) -> SmolVLM:
    """The values are filled in last, so that each rank makes room for only its shard.

    A frozen copy must round its weights `like` the model that it is compared with.
    """
    model, apart = assemble(config, adapter, args, weights)
    whole = nn.ModuleList(apart).parameters()
    frozen_blocks = model.model.vision_model.encoder.layers if model.frozen_stages else []
    unrounded = tuning.tables_trained_in(like, model) if like else []
    dist.prepare(model, model.blocks, args, mesh, flops, whole, steps, frozen_blocks, dynamic=True, unrounded=unrounded)
    is_final = args.eval_only or args.prompt is not None
    parameters.load_weights(model, weights, mesh, args.seed, None, files.OWN_LAYERS, is_final)
    return model


# ---- Conversations to tokens ---------------------------------------------------------------------


def parse_turns(row: dict) -> list[Turn]:
    """Any form of conversation -> [(role, [text or Placeholder, ...]), ...], with files matched up."""
    turns = []
    for message in conversations.messages_of(row):
        turn = conversations.parse_message(message)
        if not conversations.media_of(row) and conversations.media_of(message):
            conversations.fill_placeholders([turn], message)  # Ollama lists files turn by turn
        turns.append(turn)
    if turns[0][0] != "system" and (system := conversations.system_prompt(row)):
        turns.insert(0, ("system", conversations.parse_part(system, "system")))
    return conversations.fill_placeholders(turns, row)


class Chat:
    """SmolVLM's chat layout, written out so that we know which turn each token belongs to.

        <|im_start|>User:<image>...What is this?<end_of_utterance>
        Assistant: A cat.<end_of_utterance>

    A piece is a string, which stays text whatever it spells, or a special token's number.
    """

    def __init__(self, source: Source, args: Args) -> None:
        self.args = args
        self.vision = files.tower_config(source.config)
        self.vocab_size = files.decoder_config(source.config).vocab_size
        self.file = source.file("tokenizer.json")
        self.tokenizer = files.open_tokenizer(self.file, args.model)
        self.image = self.special("<image>")
        self.end = self.special("<end_of_utterance>")

    def special(self, name: str) -> Any:
        """Its number. The first SmolVLM has no tokens for tile markers, and reads them as text."""
        number = self.tokenizer.token_to_id(name)
        return name if number is None else number

    def sample(self, where: str, turns: list[Turn], ask: bool = False) -> Sample:
        """With `ask`, it ends where the assistant is about to speak, just as training shows it."""
        if self.args.add_media_intro_outro:
            self.introduce(turns)
        is_taught = {
            "assistant": True,
            "user": not self.args.mask_user_tokens,
            "system": not self.args.mask_system_tokens,
        }
        pieces = [(self.special("<|im_start|>"), False)]  # each with whether it is trained, or its weight
        media = []
        for role, parts in turns:
            first = parts[0] if parts else ""
            weight = is_taught[role] and getattr(parts, "weight", True)
            pieces.append((f"{role.capitalize()}:", False))
            if not isinstance(first, Media) or first.frames:  # a picture follows the colon directly
                pieces.append((" ", isinstance(first, str) and weight))
            for part in parts:
                if isinstance(part, Media):  # nobody is taught to predict pictures or their markers
                    pieces += [(piece, False) for piece in self.spell(part)]
                    media.append(part)
                else:
                    pieces.append((part, weight))
            pieces += [(self.end, weight), ("\n", False)]
        if ask:
            pieces.append(("Assistant:", False))
        tokens, trained = zip(*self.encode(pieces), strict=True)
        return Sample(where, np.array(tokens, np.int32), np.array(trained), media)

    def encode(self, pieces: list[tuple[Any, bool]]) -> list[tuple[int, bool]]:
        """(piece, trained) -> (token, trained)."""
        tokens: list[tuple[int, bool]] = []
        for is_text, members in itertools.groupby(pieces, lambda pair: isinstance(pair[0], str)):
            run = list(members)
            if not is_text:
                tokens += run
                continue
            # Neighbouring texts are joined first, since a token may span the joint.
            joined = "".join(text for text, _ in run)
            by_character = [trained for text, trained in run for _ in text]
            found = self.tokenizer.encode(joined, add_special_tokens=False)
            for token, (_, end) in zip(found.ids, found.offsets, strict=True):
                tokens.append((token, by_character[end - 1]))
        return tokens

    def tile(self, marker: str) -> list:
        fence = self.special("<fake_token_around_image>")
        return [fence, self.special(marker), *[self.image] * self.vision.tile_tokens]

    def spell(self, media: Media) -> list:
        """A picture's pieces are its tiles, line by line, and then all of it in one tile."""
        overview = [*self.tile("<global-img>"), self.special("<fake_token_around_image>")]
        if media.frames:
            return self.spell_video(media, overview)
        if media.tiles == 1:
            return overview
        pieces = []
        for y in range(1, media.grid[0] + 1):
            for x in range(1, media.grid[1] + 1):
                pieces += self.tile(f"<row_{y}_col_{x}>")
            pieces.append("\n")
        return [*pieces, "\n", *overview]

    def spell_video(self, media: Media, tile: list) -> list:
        """Each frame, or each clip of k frames, is one tile after its time."""
        from num2words import num2words

        k = media.per_clip
        times = ["{:02d}:{:02d}".format(*divmod(int(n / media.rate), 60)) for n in media.frames]
        count = num2words(len(times) // k)
        video = f"{timedelta(seconds=int(media.length / media.rate))} [H:MM:SS] video."
        if k == 1:
            intro = f"You are provided the following series of {count} frames from a {video}\n"
            labels = [f"\nFrame from {time}:" for time in times]
        else:
            intro = f"You are provided the following {count} clips sampled from a {video}"
            intro += " The clips:\n"
            spans = zip(times[::k], times[k - 1 :: k], strict=True)
            labels = [f"\nClip from {start} to {end}:" for start, end in spans]
        pieces = [piece for label in labels for piece in (label, *tile)]
        if self.args.add_media_intro_outro is False:
            return pieces
        return [intro, *pieces, "\n\n"]

    def introduce(self, turns: list[Turn]) -> None:
        """The extra words that SmolVLM2 had around media when it was trained."""
        places = conversations.places_of(Media, turns)
        if not places:
            return
        parts, index = places[-1]
        parts.insert(index + 1, "Now answer the following question: ")
        parts, index = places[0]
        if index == 0 and not parts[0].frames:
            parts.insert(0, "Here are some images: ")

    def read(self, where: str, row: dict, folder: Path, folder_rate: float = 1, ask: bool = False) -> Sample:
        """A row of the data. Its media are planned from their sizes, and no pixel is loaded."""
        return self.read_turns(where, parse_turns(row), folder, folder_rate, ask)

    def read_turns(self, where: str, turns: list[Turn], folder: Path, folder_rate: float, ask: bool) -> Sample:
        turns = [(role, conversations.copy_of(parts)) for role, parts in turns]
        if ask and turns[-1][0] == "assistant":  # which the model is to say
            turns.pop()
        sample_cache.check_length(turns, self.args.seq_len)
        side = self.vision.image_size
        for parts, index in conversations.places_of(Placeholder, turns):
            parts[index] = tiling.plan_media(parts[index], folder, folder_rate, side, self.args)
        sample = self.sample(where, turns, ask)
        files.check_tokens(sample.tokens, self.tokenizer, self.vocab_size)
        if len(sample.tokens) > self.args.seq_len:  # a cut would teach half answers or pictures
            raise sample_cache.TooLong(
                f"its {len(sample.tokens)} tokens are more than --seq-len {self.args.seq_len}; "
                "raise it, or lower --image-target-size or --max-frames"
            )
        if not ask and not sample.trained.any():
            raise UserError("it has no assistant turn, or none of any weight, so nothing in it would be trained")
        return sample

    def read_for_stage(self, where: str, row: dict, folder: Path, folder_rate: float) -> Sample:
        """DPO needs a pair of answers, and GRPO a prompt alone."""
        if self.args.stage == "dpo":
            chosen = self.read(where, conversations.with_answer(row, "chosen"), folder, folder_rate)
            other = self.read(where, conversations.with_answer(row, "rejected"), folder, folder_rate)
            for sample in chosen, other:  # earlier turns are the same in both
                sample.trained[: sample.last_answer] = False
            return chosen._replace(rejected=other)
        if self.args.stage == "grpo":
            row = conversations.without_answer(row)
            rewards.check_answer(row, self.args.reward)
            prompt = self.read(where, row, folder, folder_rate, ask=True)
            if len(prompt.tokens) + self.args.max_new_tokens > self.args.seq_len:
                limit = f"--seq-len {self.args.seq_len}"
                raise sample_cache.TooLong(f"with --max-new-tokens, it could grow past {limit}")
            return prompt._replace(trained=np.zeros_like(prompt.trained), row=row)
        return self.read(where, row, folder, folder_rate)

    def read_question(self, where: str, row: dict, folder: Path, folder_rate: float) -> Sample:
        """For --predict: a conversation up to its last answer, which it may lack. Both are in the sample's `row`."""
        row, turns, answer = conversations.split_off_answer(row, self.args.stage, parse_turns)
        prompt = self.read(where, row, folder, folder_rate, ask=True)
        asked = {"turns": turns, "answer": answer, "answers": row.get("answers")}
        return prompt._replace(trained=np.zeros_like(prompt.trained), row=asked)

    def question(self, prompt: str, images: Sequence[Path] = (), videos: Sequence[Path] = ()) -> Sample:
        row = {
            "messages": [{"role": "user", "content": prompt}],
            "images": [str(path) for path in images],
            "videos": [str(path) for path in videos],
        }
        try:
            return self.read("--prompt", row, Path(), ask=True)
        except UserError as error:
            raise UserError(f"--prompt, with its --image and --video: {error}") from error

    def show(self, sample: Sample) -> str:
        """The sample's text, with what is trained in [[double brackets]]."""
        text = ""
        cuts = np.flatnonzero(np.diff(sample.trained)) + 1
        for places in np.split(np.arange(len(sample.tokens)), cuts):
            piece = self.tokenizer.decode(np.take(sample.tokens, places).tolist(), skip_special_tokens=False)
            weight = sample.trained[places[0]]
            text += f"[[{piece}]]" if weight else piece
            text += f"(x{weight:g})" if weight not in (0, 1) else ""
        text = re.sub("(<image>){2,}", lambda run: f"<image x{run[0].count('<')}>", text)
        if sample.rejected:
            text += f"\nRejected, {self.show(sample.rejected)}"
        if sample.row:
            text += f"\nThe right answer: {sample.row['answer']}"
        sizes = f"{sample.tiles} tiles, {len(sample.tokens)} tokens, {np.count_nonzero(sample.trained)} trained"
        return f"{sample.where}: {sizes}\n{text}"


# ---- Batches -------------------------------------------------------------------------------------

LOSS_POWERS = {"token": 0.0, "square": 0.5, "sample": 1.0}  # each of n tokens weighs n ** -power
NO_SAMPLE = Sample("", np.zeros(1, np.int32), np.zeros(1, bool), [])


class Batch(NamedTuple):
    """Text needs only the first seven fields. The rest are for pictures, many ranks, DPO and GRPO."""

    tokens: Tensor  # (B, T); when packed, B is 1
    positions: Tensor  # (B, T), from 0 in each sample
    cu_seqlens: Tensor | None  # when packed: where each sample starts
    image_slots: Tensor  # which of the B * T places hold picture tokens
    trained: Tensor  # the numbers of the places that predict a trained token,
    targets: Tensor  # those tokens,
    weights: Tensor  # and their weights in the loss
    samples: Sequence[Sample] = ()
    loaded: Sequence[tuple[Media, tiling.Loaded]] = ()  # pixels or cached features, on the host
    tiles: Tensor | None = None  # what ImageFeatures makes of those: the first trained stage's input
    clips: list[int] | None = None  # tiles in each block of picture tokens, if not always one
    owners: Tensor | None = None  # for each trained token, the number of its sample
    tile_order: Tensor | None = None  # if some of `tiles` are used more than once: which goes where
    features: Tensor | None = None  # what the model would make of `tiles`, if that was done ahead
    helpers: dist.RankGroup = dist.RankGroup()  # the ranks that share the work on `tiles`
    split: dist.SequenceShards | None = None  # under --seq-parallel-size: who has which tokens,
    trained_split: dist.SequenceShards | None = None  # and which of the trained ones
    rewards: Tensor | None = None  # for GRPO: each sample's,
    drawn_logp: Tensor | None = None  # and each token's log-probability, if drawn some steps ago

    def make_attend(self) -> kernels.Attend:
        """Causal attention within each sample, wherever its tokens are."""
        if self.split:
            return self.split.attend
        return kernels.attend_within(self.cu_seqlens, self.tokens.shape[1])

    def shard(self, mesh: dist.Mesh) -> Batch:
        """Share the tokens out over the team. `trained` then counts within this rank's share."""
        offsets = [0, self.tokens.shape[1]] if self.cu_seqlens is None else self.cu_seqlens.tolist()
        split = dist.shard_sequence(offsets, causal=True, mesh=mesh)
        trained = self.trained.numpy()
        trained_split = split.among(trained)
        mine = np.searchsorted(split.mine, trained[trained_split.mine])
        return self._replace(split=split, trained_split=trained_split, trained=torch.tensor(mine))


def collate(samples: Sequence[Sample], image_token: int, packed: bool = True, power: float = 0) -> Batch:
    """With no samples, one untrained token: this rank must still take part in the step."""
    present = samples or [NO_SAMPLE]
    sizes = [len(sample.tokens) for sample in present]
    starts = np.cumsum([0, *(sizes if packed else [max(sizes)] * len(sizes))])
    tokens = np.zeros(starts[-1], np.int64)
    positions = np.zeros(starts[-1], np.int64)
    weights = np.zeros(starts[-1], np.float32)
    clips = []
    for sample, start, size in zip(present, starts, sizes, strict=False):
        place = slice(start, start + size)
        tokens[place] = sample.tokens
        positions[place] = np.arange(size)
        weights[place] = sample.trained * max(1, (sample.trained > 0).sum()) ** -power
        for media in sample.media:
            clips += [media.per_clip] * (media.tiles // media.per_clip)
    targets = weights.nonzero()[0]  # never a sample's first, so no prediction crosses a boundary
    is_image = (tokens == image_token) & (weights == 0)  # not one that GRPO happened to draw
    B = 1 if packed else len(present)
    return Batch(
        tokens=torch.tensor(tokens).view(B, -1),
        positions=torch.tensor(positions).view(B, -1),
        cu_seqlens=torch.tensor(starts, dtype=torch.int32) if len(present) > B else None,
        image_slots=torch.tensor(np.flatnonzero(is_image)),
        trained=torch.tensor(targets - 1),
        targets=torch.tensor(tokens[targets]),
        weights=torch.tensor(weights[targets]),
        samples=samples,
        clips=clips if sum(clips) > len(clips) else None,
        owners=torch.tensor(np.searchsorted(starts, targets, side="right") - 1),
    )


def plan_packs(samples: Samples, args: Args) -> Packs:
    """What --batch-size counts: single samples or, with --dynamic-batching, full packs of them."""
    if not args.dynamic_batching or not samples:
        return Packs.of_one_each(samples)
    mixed = samples[order.shuffled(np.arange(len(samples)), len(samples), args.seed)]
    lengths = mixed.facts["tokens"].tolist()
    packs = kernels.pack(lengths, args.max_seq_len, args.dynamic_batch_buffer_size)
    return Packs(mixed[np.concatenate(packs)], np.cumsum([0, *map(len, packs)]))


class Loader:
    """Builds a batch from packs' numbers. A file that fails to decode costs just its sample."""

    def __init__(self, packs: Sequence[list], chat: Chat, images: ImageFeatures, args: Args, power: float = 0) -> None:
        self.packs = packs
        self.chat = chat
        self.images = images
        self.args = args
        self.power = LOSS_POWERS["sample"] if args.stage == "dpo" else power  # an answer weighs 1
        self.size = len(Packs.samples_in(packs))
        self.failed = Skips(args.skip_limit)

    def __call__(self, numbers: list[int]) -> Batch:
        samples = []
        loaded = []
        for sample in itertools.chain(*(self.packs[number] for number in numbers)):
            together = [sample]
            if sample.rejected:  # a pair lies side by side: chosen, then rejected
                together = [sample._replace(rejected=None), sample.rejected]
            try:
                loaded += self.images.load_all(together)
                samples += together
            except UserError as error:
                sample_cache.count_unreadable(self.failed, sample.where, error, self.size)
        return self.collate(samples, loaded)

    def collate(self, samples: list[Sample], loaded: list) -> Batch:
        batch = collate(samples, self.chat.image, self.args.packed, self.power)
        return batch._replace(loaded=loaded)


# ---- Losses --------------------------------------------------------------------------------------
# A loss returns sums over its batch: "loss", and whatever else is to be logged. The loop divides
# them all by the step's total of `batch.weights`. To add one, write it and name it in LOSSES.
# - What is not a sum is logged as `dist.Mean(x)` or `dist.Max(x)`.
# - A new stage gets SFT's samples and no reference. For others, see `Chat.read_for_stage` and
#   `files.needs_reference`.
# - Under --seq-parallel-size every member of a team gets all of `logprobs_at`'s result, so divide
#   a loss that is built on it by the team's size, as `dpo_loss` does.


def sft_loss(model: SmolVLM, batch: Batch, reference: Reference | None, args: Args) -> dict[str, Tensor]:
    """Cross-entropy. It is -(model(batch, logprobs_at=1) * batch.weights).sum(), only faster."""
    return {"loss": model(batch)}


def dpo_loss(model: SmolVLM, batch: Batch, reference: Reference, args: Args) -> dict[str, Tensor]:
    """Make the chosen answer gain on the rejected one, against the reference (arXiv 2305.18290)."""
    reference_logp = reference(batch, temperature=1)
    logp = model(batch, logprobs_at=1)
    chosen, rejected = args.dpo_beta * sum_by_answer(logp - reference_logp, batch)  # the rewards
    margin = chosen - rejected
    losses = -F.logsigmoid(margin)

    # Beyond the paper: allow for mislabelled pairs, and add plain training on the chosen answers.
    smoothing = args.dpo_label_smoothing
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * F.logsigmoid(-margin)
    if args.pref_ftx:
        chosen_logp, _ = sum_by_answer(logp * batch.weights, batch)
        losses = losses - args.pref_ftx * chosen_logp

    scale = 2.0  # the loop divides by the number of answers, which is two a pair
    if batch.split:  # every member of the team has worked out all of this
        scale /= batch.split.mesh.team.size
    per_pair = {"loss": losses, "reward_accuracy": margin > 0, "reward_margin": margin}
    per_pair |= {"reward_chosen": chosen, "reward_rejected": rejected}
    return {name: scale * x.sum() for name, x in per_pair.items()}


def sum_by_answer(per_token: Tensor, batch: Batch) -> Tensor:
    """(trained tokens,) -> (2, pairs): the chosen answers' sums, and the rejected ones'."""
    assert batch.owners is not None
    sums = per_token.new_zeros(len(batch.samples)).index_add(0, batch.owners, per_token)
    return rearrange(sums, "(pair side) -> side pair", side=2)


def grpo_loss(model: SmolVLM, batch: Batch, reference: Reference | None, args: Args) -> dict[str, Tensor]:
    """Favour the answers that scored above the others to their prompt (arXiv 2402.03300).

    The paper averages within each answer first. Here, by default, all tokens weigh the same.
    """
    assert batch.rewards is not None
    reference_logp = reference(batch, args.temperature) if reference else None
    logp = model(batch, logprobs_at=args.temperature)
    drawn_logp = logp.detach() if batch.drawn_logp is None else batch.drawn_logp
    advantage = group_advantages(batch.rewards, args.group_size)[batch.owners]  # for each token

    ratio = (logp - drawn_logp).exp()
    clipped = ratio.clamp(1 - args.clip_range, 1 + args.clip_range)
    losses = torch.maximum(-advantage * ratio, -advantage * clipped)

    # Beyond the paper (arXiv 1912.09729): a bad token that has grown likely cannot swamp the step.
    most_ratio = 3
    losses = torch.where(advantage < 0, losses.minimum(-most_ratio * advantage), losses)
    per_token = {"loss": losses, "clipped": advantage * (ratio - clipped) > 0}  # where the clip stops the gradient
    if reference_logp is not None:
        per_token["kl"] = kl_estimate(logp, reference_logp)
        per_token["loss"] = losses + args.kl_weight * per_token["kl"]
    return {name: (x * batch.weights).sum() for name, x in per_token.items()}


def group_advantages(scores: Tensor, group_size: int) -> Tensor:
    """How far each answer's reward lies above its group's mean, in standard deviations."""
    groups = rearrange(scores, "(prompt answer) -> prompt answer", answer=group_size)
    groups = groups - groups[:, :1]  # equal rewards are now exactly 0; their mean might have been rounded
    above = groups - groups.mean(1, keepdim=True)
    deviation = (above.square().sum(1, keepdim=True) / (group_size - 1)).sqrt()
    return (above / (deviation + 1e-4)).flatten()


def kl_estimate(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """Of the divergence from the reference. It is never negative, and we cap it at 10."""
    gap = (reference_logp - logp).clamp(max=20)  # far past the cap, but exp stays finite
    return (gap.exp() - gap - 1).clamp(max=10)


LOSSES: dict[str, Callable] = {"sft": sft_loss, "dpo": dpo_loss, "grpo": grpo_loss}


class Reference:
    """The model that DPO and GRPO measure against. With no `source`, the model with adapters off."""

    def __init__(self, model: SmolVLM, source: Source | None, args: Args, mesh: dist.Mesh) -> None:
        self.model = model
        self.mesh = mesh
        self.is_base = source is None
        self.images = None
        if source is None:
            lora.check_base_stands_still(model)
            return
        frozen = flags.for_a_frozen_copy(args)
        config = files.stretch_context(source.config, args.seq_len)
        self.model = build_model(config, source.weights, source.adapter, frozen, mesh, like=model)
        tuning.round_where_sharded(model, self.model, mesh.dtype)
        if args.ref_model:  # its tower may see differently
            self.images = ImageFeatures(self.model, frozen, mesh)
        else:  # what is frozen in the model is shared with it
            self.model.frozen_stages = model.frozen_stages
            for name in ["vision_model", "connector"][: model.frozen_stages]:
                self.model.model[name] = model.model[name]

    def __call__(self, batch: Batch, temperature: float) -> Tensor:
        """Each trained token's log-probability."""
        if self.images:
            again = collate(batch.samples, image_token=-1)  # only its tiles are needed
            again = again._replace(loaded=self.images.load_all(batch.samples))
            batch = batch._replace(tiles=self.images.look(again).tiles)
        as_base = lora.adapters_off(self.model) if self.is_base else contextlib.nullcontext()
        with dist.inference(self.model, self.mesh), as_base:
            return self.model(batch._replace(features=None), logprobs_at=temperature)


# ---- Sampling, and GRPO's rollouts ---------------------------------------------------------------


def answer_all(
    model: SmolVLM,
    questions: Batch,
    count: int,
    generators: Sequence[torch.Generator],
    sampling: generation.Sampling,
    mesh: dist.Mesh,
) -> list[list[int]]:
    """`count` answers to each question of a packed batch. Each question has its own generator.

    The questions are read once. After that, one pass through the decoder extends every answer.
    """
    lengths = [len(sample.tokens) for sample in questions.samples] or [questions.tokens.shape[1]]
    cache = answer_cache.AnswerCache(lengths, count, sampling.max_new_tokens, mesh)
    one_each = torch.arange(len(lengths) * count + 1, device=mesh.device)  # samples of one token

    def cached(drawn: Tensor) -> Tensor:
        if drawn.shape[1] == 0:
            attends = cache.read_prompts(questions.make_attend(), len(model.model.text_model.layers))
            return repeat(model(questions, attends), "prompt v -> (prompt answer) v", answer=count)
        positions, attends = cache.read_tokens()
        latest = questions._replace(tokens=drawn[None, :, -1], positions=positions, tiles=None)
        return model(latest._replace(cu_seqlens=one_each), attends)

    def full_pass(drawn: Tensor) -> Tensor:
        by_answer = drawn.unflatten(0, (len(lengths), -1)).unbind(1)  # each (prompts, n)
        logits = [model(mesh.put(continued(questions, tokens)), only_next=True) for tokens in by_answer]
        return rearrange(logits, "answer prompt v -> (prompt answer) v")

    rows = len(lengths) * count
    with dist.inference(model, mesh):
        return generation.decoding_of(model).draw(cached, full_pass, rows, max(lengths), generators, sampling, mesh)


def continued(questions: Batch, answers: Tensor) -> Batch:
    """The same packed questions and pictures, each followed by its row of `answers`."""
    samples = map(Sample.answered, questions.samples or [NO_SAMPLE], answers.tolist())
    longer = collate(list(samples), image_token=-1)
    ends = questions.cu_seqlens[1:] if questions.cu_seqlens is not None else questions.image_slots[:0]
    asked_before = torch.searchsorted(ends.long(), questions.image_slots, right=True)
    slots = questions.image_slots + asked_before * answers.shape[1]
    pictures = {name: getattr(questions, name) for name in ("tiles", "tile_order", "features", "helpers")}
    return longer._replace(image_slots=slots, **pictures)


def sampling_for(chat: Chat, args: Args, top_k: int) -> generation.Sampling:
    known = chat.tokenizer.get_vocab_size()
    return generation.Sampling(args.max_new_tokens, args.temperature, top_k, known, chat.end)


def answer_question(
    model: SmolVLM, question: Sample, chat: Chat, images: ImageFeatures, args: Args, mesh: dist.Mesh
) -> str:
    """Every rank must call, and all draw the same tokens."""
    batch = collate([question], chat.image)._replace(loaded=images.load_all([question]))
    batch = images.look(batch, alone=True)
    generator = order.generator(args.seed, "sample")
    (answer,) = answer_all(model, batch, 1, [generator], sampling_for(chat, args, args.top_k), mesh)
    return chat.tokenizer.decode(answer).strip()


def answer_batch(
    model: SmolVLM,
    loader: Loader,
    prompts: Batch,
    count: int,
    sampling: generation.Sampling,
    step: int | None = None,
) -> list[list[int]]:
    """`count` answers to each of a loader's prompts. Every rank must call."""
    # A rank that has no prompts answers an empty one, since the others may need its shards.
    asked = prompts.samples or [NO_SAMPLE]
    generators = [order.generator(loader.args.seed, step, prompt.row_number) for prompt in asked]
    questions = collate(prompts.samples, loader.chat.image)._replace(loaded=prompts.loaded)
    questions = loader.images.look(questions, alone=True)
    answers = answer_all(model, questions, count, generators, sampling, loader.images.mesh)
    stopping.check()  # a rank that was asked to stop in mid-answer waits for the others here
    return answers[: count * len(prompts.samples)]


def roll_out(model: SmolVLM, loader: Loader, reward: Callable, batches: list[Batch], step: int | None) -> list[Batch]:
    """GRPO's batch builder: each prompt becomes a group of the model's own answers, with rewards.

    Validation has no `step`, so it draws with the same seed each time.
    """
    chat = loader.chat
    args = loader.args
    mesh = loader.images.mesh
    sampling = sampling_for(chat, args, top_k=0)

    def build(prompts: Batch) -> Batch:
        samples = []
        asked = [prompt for prompt in prompts.samples for _ in range(args.group_size)]
        answers = answer_batch(model, loader, prompts, args.group_size, sampling, step)
        for prompt, answer in zip(asked, answers, strict=True):
            said = [token for token in answer if token != chat.end]
            text = chat.tokenizer.decode(said, skip_special_tokens=False).strip()  # such as <think>
            samples.append(prompt.answered(answer)._replace(score=reward(text, prompt.row) if prompt.row else 0.0))
        pixels = dict(prompts.loaded)
        loaded = [(media, pixels[media]) for sample in samples for media in sample.media]
        batch = loader.collate(samples, loaded)._replace(rewards=torch.tensor([float(x.score) for x in samples]))
        if args.steps_per_rollout == 1 or step is None:
            return batch
        with dist.inference(model, mesh):  # the model will have changed when these are trained on
            drawn_logp = model(loader.images.look(batch), logprobs_at=args.temperature)
        return batch._replace(drawn_logp=drawn_logp)

    return [build(prompts) for prompts in batches]


# ---- Evaluation ----------------------------------------------------------------------------------


def held_out_means(model: SmolVLM, data: Loader, loss: Callable, args: Args, mesh: dist.Mesh) -> dict[str, float]:
    """`loss(batch)` gives sums. These are their means over the held-out data's pairs, or else its trained tokens."""
    sums = []
    my_weight = 0.0
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data, len(data.packs), args, mesh):
            if args.stage != "dpo":
                batch = batch._replace(weights=(batch.weights > 0).float())
            sums.append(loss(data.images.look(batch)))
            my_weight += batch.weights.sum().item()
    means = tallies.over_ranks(sums, mesh, mesh.sum_dp(my_weight) or math.nan)
    return {f"val_{name}": mean for name, mean in means.items()}


def plain_loss(model: SmolVLM, batch: Batch) -> dict[str, Tensor]:
    """Cross-entropy, whatever penalty a fork adds to the training loss."""
    team_size = batch.split.mesh.team.size if batch.split else 1  # every member gets all the log-probabilities
    return {"loss": -(model(batch, logprobs_at=1) * batch.weights).sum() / team_size}


def held_out_answers(model: SmolVLM, data: Loader, reward: Callable, args: Args, mesh: dist.Mesh) -> list[Sample]:
    batches = dist.held_out_batches(data, len(data.packs), args, mesh)
    return [answer for prompts in batches for answer in roll_out(model, data, reward, [prompts], None)[0].samples]


def held_out_pairs(model: SmolVLM, data: Loader, reference: Reference, args: Args, mesh: dist.Mesh) -> list[Sample]:
    """The first few, each side with DPO's reward as its `score`."""
    sides = []
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data, min(len(data.packs), predictions.MOST_GROUPS), args, mesh):
            batch = data.images.look(batch)
            gains = sum_by_answer(model(batch, logprobs_at=1) - reference(batch, temperature=1), batch)
            scores = (args.dpo_beta * gains).T.flatten().tolist()
            sides += [side._replace(score=score) for side, score in zip(batch.samples, scores, strict=True)]
    return sides


def held_out_scores(
    model: SmolVLM, val: Loader, reference: Reference | None, reward: Callable | None, run: dist.Run
) -> dict:
    args = val.args
    mesh = val.images.mesh
    if reward:  # GRPO's loss is near 0 however good the answers are, so the reward stands in
        answers = held_out_answers(model, val, reward, args, mesh)
        means = tallies.over_ranks([rewards.sums_over(answers, args)], mesh, mesh.sum(len(answers)) or math.nan)
        predictions.show_groups(answers, args.group_size, val.chat, run, means)
        return {"val_loss": 0.0 - means["reward"]} | {f"val_{name}": mean for name, mean in means.items()}
    if args.stage == "dpo" and args.predict and reference:
        predictions.show_groups(held_out_pairs(model, val, reference, args, mesh), 2, val.chat, run)

    def scores(batch: Batch) -> dict[str, Tensor]:
        own = {} if args.stage == "sft" else LOSSES[args.stage](model, batch, reference, args)
        return own if args.stage == "dpo" else own | plain_loss(model, batch)

    return held_out_means(model, val, scores, args, mesh)


def predict(model: SmolVLM, questions: Loader, run: dist.Run, args: Args, mesh: dist.Mesh) -> dict[str, float]:
    """Answer every question with the likeliest tokens. Write the answers down, and return their scores."""
    greedy = dataclasses.replace(sampling_for(questions.chat, args, top_k=0), temperature=0)
    with predictions.report(run, questions.chat, len(questions.packs)) as report:
        for batch in dist.held_out_batches(questions, len(questions.packs), args, mesh):
            report.add(batch.samples, answer_batch(model, questions, batch, 1, greedy))
    return report.scores()


def validate(model: SmolVLM, val: Loader, reference: Reference | None, reward: Callable | None, run: dist.Run) -> None:
    """Log the held-out scores, and write the model's own last answer to one conversation."""
    args = run.args
    if not val.packs:
        return
    answered = val
    predicted = {}
    if args.predict:
        with_answers, questions = predictions.parts_of(val)  # under --eval-only, a row need not have one
        answered = Loader(with_answers, val.chat, val.images, val.args)
        predicted = predict(model, Loader(questions, val.chat, val.images, val.args), run, args, run.mesh)
    if answered.packs:
        run.log_validation(**held_out_scores(model, answered, reference, reward, run), **predicted)
    if args.training and args.max_new_tokens:
        write_sample(model, answered, run, args)


def write_sample(model: SmolVLM, val: Loader, run: dist.Run, args: Args) -> None:
    failed = set().union(*run.mesh.gather(val.failed.reasons))
    sample = next((pack[0] for pack in val.packs if pack[0].where not in failed), None)
    if sample is None:
        return
    end = sample.last_answer if sample.trained.any() else len(sample.tokens)
    if val.chat.image in sample.tokens[end:]:  # cut there, it would have more tiles than places
        return
    question = sample._replace(tokens=sample.tokens[:end], trained=np.zeros(end, bool))
    answer = answer_question(model, question, val.chat, val.images, args, run.mesh)
    run.write_sample(f"{val.chat.show(sample)}\nThe model: {answer}\n")


def fixed_outputs(model: SmolVLM, mesh: dist.Mesh, generator: torch.Generator) -> Tensor:
    """Logits after a made-up picture and text. A checkpoint records them, and code that gives others is refused."""
    side = model.vision.image_size
    pixels = torch.randint(256, (1, 3, side, side), generator=generator, dtype=torch.uint8)
    tiles = nn.Sequential(*model.stages[: model.frozen_stages])(mesh.move(pixels))
    S = model.vision.tile_tokens
    tokens = torch.randint(model.text.vocab_size, [S + 256], generator=generator).tolist()
    samples = [NO_SAMPLE.answered(tokens[: S + length]) for length in (1, 4, 16, 256)]
    batch = collate(samples, image_token=-1)
    assert batch.cu_seqlens is not None
    slots = (batch.cu_seqlens[:-1, None] + torch.arange(S)).flatten()
    batch = batch._replace(image_slots=slots, tiles=tiles, tile_order=torch.zeros(len(samples), dtype=torch.long))
    stretch = model.text.rope_factor  # a longer --seq-len changes it on purpose, so the positions make up for it
    return model(mesh.put(batch._replace(positions=batch.positions * stretch)), only_next=True)


def sample_means(batches: Sequence[Batch], args: Args, mesh: dist.Mesh) -> dict[str, float]:
    """This rank's part of the logged means that go by samples, whatever the loss weighs."""
    samples = [sample for batch in batches for sample in batch.samples]
    sums = rewards.sums_over(samples, args) if args.stage == "grpo" else {}
    if args.log_tps:
        sums["tokens_per_sample"] = sum(len(sample.tokens) for sample in samples)
    count = mesh.sum(len(samples)) if sums else 0
    return {name: total / max(1, count) for name, total in sums.items()}


# ---- Jobs that train nothing ---------------------------------------------------------------------


def side_job(given: Inputs, args: Args, mesh: dist.Mesh) -> Any:
    """--plan, --merge, --preview or --prompt."""
    if args.plan:
        return plan(given, args, mesh)
    if args.merge:
        if not given.adapter or mesh.size > 1:
            raise UserError("--merge needs an adapter as --model, and runs as one process")
        model = build_model(given.config, given.weights(), given.adapter, args, dist.Mesh())  # on the CPU, in fp32
        probe = given.probe(fixed_outputs, model, dist.Mesh())
        probe.check()
        return given.export_merged(model, probe, __file__)
    chat = Chat(given.source, args)
    if args.preview:
        return sample_cache.preview(chat, args.preview)
    question = chat.question(args.prompt, args.image, args.video)
    model = build_model(given.config, given.weights(), given.adapter, args, mesh)
    given.probe(fixed_outputs, model, mesh).check()
    say(answer_question(model, question, chat, ImageFeatures(model, args, mesh), args, mesh))


def plan(given: Inputs, args: Args, mesh: dist.Mesh) -> None:
    tower = files.tower_config(given.config)
    packs = None
    if args.data:
        packs = plan_packs(sample_cache.open_data(Chat(given.source, args), args)[0], args)
    B, T, tiles, trained = largest_batch(packs, tower.tile_tokens, args)

    def build(args: Args) -> tuple[SmolVLM, list[nn.Module]]:
        model, apart = assemble(given.config, given.adapter, args)
        if given.reference:
            reference, _ = assemble(given.config, None, args)
            apart = [*apart, reference.to(mesh.dtype).requires_grad_(False)]
        return model, apart

    def step(model: SmolVLM, apart: list, mesh: dist.Mesh) -> Tensor:
        side = tower.image_size
        pixels = torch.zeros(tiles // mesh.size, 3, side, side, dtype=torch.uint8)
        frozen = nn.Sequential(*model.stages[: model.frozen_stages])
        with torch.no_grad():
            seen = torch.cat([frozen(part) for part in pixels.split(32)])
        tokens = torch.zeros(B, T, dtype=torch.long)
        slots = torch.arange(len(seen) * mesh.size * tower.tile_tokens)
        places = torch.arange(trained // mesh.size)
        batch = Batch(tokens, tokens, None, slots, places, places, places.float(), tiles=seen)
        if mesh.size > 1:
            batch = batch._replace(split=dist.shard_sequence([0, T], True, mesh))
        return model(batch)

    say(f"micro-batch: {B * T:,} tokens, with {tiles} tiles")
    dist.plan(build, step, args, mesh)


# ---- Training ------------------------------------------------------------------------------------


@entrypoint
def main(argv: list[str] | None = None) -> Result | None:
    # Flags, files and data are all checked before any weights load.
    args = parse_args(argv)
    if args.check:
        from plaintrain.vlm.checking import check

        return check(main, args, SmolVLM)
    shared_flags.set_context(args)  # the readers' --encoding and --columns
    mesh = dist.setup(args)  # this rank, its device, and its groups of other ranks
    given = Inputs(args, SmolVLM)  # what --model and --ref-model name
    if args.plan or args.merge or args.preview or args.prompt is not None:
        return side_job(given, args, mesh)

    # The data, and the run over it. Under --resume, `run` finds the checkpoint.
    reward = rewards.add_up(args.reward, args.reward_weights) if args.stage == "grpo" else None
    chat = Chat(given.source, args)
    samples, val_samples = sample_cache.open_data(chat, args)
    packs = plan_packs(samples, args)  # what is shuffled: a sample each, or with --dynamic-batching more
    run = dist.Run(args, mesh, len(packs), given.identity(packs), __file__)

    # The model. The work that is left only tells whether compiling will pay.
    flops = Flops(given.config, bool(given.adapter), args.tune_vision_tower)
    packs_left, steps_left = run.work_left()
    work = flops.of_run(packs, packs_left, is_cached=args.feature_cache_gb > 0), steps_left
    model = build_model(given.config, given.weights(run.checkpoint), given.adapter, args, mesh, *work)
    say(f"model:  {args.model}\n{tuning.describe(model, args)}")
    reference = Reference(model, given.reference, args, mesh) if files.needs_reference(args) else None
    images = ImageFeatures(model, args, mesh)
    train = Loader(packs, chat, images, args, LOSS_POWERS[args.loss_reduction])
    val_args = args.but(skip_limit=shared_flags.skip_limit_of("--val-data", args))
    val = Loader(Packs.of_one_each(val_samples), chat, images, val_args)
    probe = given.probe(fixed_outputs, model, mesh)  # by which a checkpoint knows the code that made it
    if args.eval_only:
        run.start(model, kernels=flags.kernels_used(args), probe=probe)
        validate(model, val, reference, reward, run)
        return run.result()

    def loss_of(batch: Batch) -> dict[str, Tensor]:
        return LOSSES[args.stage](model, batch, reference, args)  # sums over its trained tokens

    peak_lr = functools.partial(tuning.trained_rate, args=args)  # each part has its own
    optimizer = dist.Optimizer(model, model.blocks, args, mesh, lr=peak_lr)
    gradients = dist.Gradients(model, mesh)
    run.start(model, optimizer, functools.partial(given.export, model), flags.kernels_used(args), probe)
    debugging.attach(run, model, lambda batch, step: loss_of(images.look(batch))["loss"], packs.where)
    if run.eval_due:
        validate(model, val, reference, reward, run)

    costs = flops.of_packs(packs) if args.balance_samples else None  # to even the ranks' work
    # GRPO trains on the model's own answers: before a step, `roll_out` adds them to the prompts.
    rollouts = rewards.minding_ties(functools.partial(roll_out, model, train, reward), args, mesh) if reward else None
    for batches in run.batches(train, costs, rollouts, args.steps_per_rollout):  # one step
        # Ranks hold unequal numbers of answer tokens, so a mean of their means would be skewed.
        my_weight = sum(batch.weights.sum().item() for batch in batches)
        all_weight = mesh.sum_dp(my_weight) or 1  # it is 0 if no sample could be read

        means: dict[str, Any] = sample_means(batches, args, mesh)  # what is to be logged
        # This puts each micro-batch on the device, with its pictures through the frozen tower.
        for number, batch in enumerate(images.look_at_all(batches), 1):
            with mesh.autocast():
                sums = loss_of(batch)
            loss = sums["loss"] / all_weight
            scaled_loss = loss * optimizer.loss_scale  # by 1, except in fp16
            gradients.backward(scaled_loss, last=number == len(batches))
            means = tallies.add_up(means, sums, all_weight)
        gradients.all_reduce()  # sums them over the ranks; the last backward has begun that
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)  # which also unscales
        lr_share = dist.schedule(run.schedule_step, run.schedule_steps, args)
        optimizer.step(lr_share, grad_norm)  # which also drops the gradients

        # Every rank must make these calls. `log_step` adds up the ranks' parts of the loss.
        seen = [sample for batch in batches for sample in batch.samples]
        tokens = sum(len(sample.tokens) for sample in seen)
        lr = optimizer.lr * lr_share
        run.log_step(means.pop("loss"), grad_norm, lr, tokens, flops.of_samples(seen), **means)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save()
        if run.eval_due:
            validate(model, val, reference, reward, run)
    return run.finish("--model", str(run.checkpoint), *flags.example_flags(val_samples or samples))


if __name__ == "__main__":
    main()
