"""Teach CogVideoX to follow a camera (RealCam-I2V, arXiv 2502.10059), or tune it with LoRA or in full.

    python train_cogvideox.py --model CogVideoX1.5-5B-I2V --data clips.npz --precompute
    torchrun --nproc-per-node 8 train_cogvideox.py --model CogVideoX1.5-5B-I2V --data clips.npz --recompute
    python train_cogvideox.py --model out/RUN --image room.jpg --prompt "A quiet room" --camera orbit-left

Data is RealCam-Vid's .npz, or JSON lines with the same fields. `lora` and `sft` need only the first two:

    {"video_path": "a.mp4", "long_caption": "...", "camera_intrinsics": [fx, fy, cx, cy], "camera_extrinsics": [...]}

To change it: new data goes in `read_clip`, a new block in `Block` or `SideBlock`, a new loss in `denoising_losses`.
Shapes: B clips; F, H, W frames, height and width in pixels; f, h, w the same in latents; N video tokens; L text
tokens; C width. Pixels are (B, 3, F, H, W) and latents (B, f, channels, h, w), as in diffusers.
"""

# ruff: noqa: F401
from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import mimetypes
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain.clips import LARGEST_LIST, Clip, Crop, TooShort, probe_video, read_npz
from plaintrain.cogvideox_files import (
    LORA_TARGETS,
    REMEMBERED,
    TRANSFORMER_DEFAULTS,
    WEIGHT_FILES,
    Pipeline,
    export,
    plan_adapter,
    prefixed,
    read_torch_file,
    transformer_config,
)
from plaintrain.cogvideox_flags import check_model, choose_defaults, resolution, sampling_type
from plaintrain.poses import numbers, read_pose_file, relative_poses
from plaintrain.scenes import Scene, first_frame, write_video
from plaintrain.t5 import T5, T5_DEFAULTS, text_tokenizer
from plaintrain.vae import (
    VAE_DEFAULTS,
    CausalConv,
    Decoder,
    Encoder,
    GroupNorm,
    LatentNorm,
    Resnet,
    each_frame,
    fade,
    level,
    stretch,
    vae_config,
)

group = kernels.group


# ---- Flags -----------------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> dist.Args:
    parser = dist.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--model", "--model-path", default="zai-org/CogVideoX1.5-5B-I2V", help="a diffusers folder, hub id or run")
    flag("--data", "--metadata-path", type=Path, help="the list of clips, as .npz or .jsonl")
    flag("--val-data", type=Path, help="held-out clips (default: a few from --data)")
    flag("--data-root", type=Path, help="what the list's paths start from (default: beside the list)")
    flag("--training-type", choices=list(WEIGHT_FILES), help="default: controlnetxs, or lora with --lora-rank")
    flag("--train-resolution", "--resolution", type=resolution, metavar="FxHxW", help="default: the model's own")
    flag("--precompute", type=dist.boolean, help="fill the cache of latents and text embeddings, and stop")

    flag = parser.section("data")
    flag("--keep-aspect-ratio", type=dist.boolean, default=True, help="crop the middle; false stretches")
    flag("--allow-switch-hw", type=dist.boolean, help="portrait and landscape clips each keep their orientation")
    flag("--enable-align-factor", type=dist.boolean, help="scale camera paths by each clip's align_factor, to metres")

    flag = parser.section("model")
    flag("--time-sampling-type", type=sampling_type, choices=["uniform", "truncated_normal"],
         help="default: truncated_normal for controlnetxs, as layout is settled while noise is high")  # fmt: skip
    flag("--time-sampling-mean", type=dist.fraction, default=0.8, help="as a share of the 1000 timesteps")
    flag("--time-sampling-std", type=dist.number(float, 1e-6), default=0.075, help="likewise")
    flag("--camera-condition-start-timestep", type=dist.number(int, 0, 1000), default=0, help="no camera below this")
    flag("--image-latent-scale", type=dist.amount, help="of the first frame; default: as diffusers' pipeline has it")
    flag("--control-layers", type=dist.positive, help="blocks of the camera branch (default: a third of the base's)")
    flag("--control-width", type=dist.positive, default=128, help="its width, a multiple of 16")
    flag("--model-name", choices=[f"cogvideox{v}-{kind}" for v in ("", "1.5") for kind in ("t2v", "i2v")],
         metavar="NAME", help="stop unless --model is this, as in cogvideox1.5-i2v")  # fmt: skip
    flag("--model-type", choices=["t2v", "i2v"], help="stop unless --model is this")

    flag = parser.section("sampling")
    flag("--image", type=Path, help="the first frame for --prompt: a picture, or a video that opens with it")
    flag("--camera", nargs="+", default=["zoom-in"], help=f"RealEstate10K pose files, or of: {' '.join(MOVES)}")
    flag("--camera-scale", type=dist.amount, default=1.0, help="how far --camera moves")
    flag("--focal-length", type=dist.number(float, 1e-3), default=0.5, help="of --camera, as a share of the long side")
    flag("--adapter", type=Path, help="a LoRA or camera checkpoint for --model, or RealCam-I2V's .pt")
    flag("--negative-prompt", default="", help="what guidance steers away from")
    flag("--guidance-scale", type=dist.amount, default=6.0, help="1 turns guidance off, and halves the work")
    flag("--sampling-steps", type=dist.number(int, 1, 1001), default=25, help="of the DPM solver")
    flag("--gen-fps", type=dist.positive, default=16, help="frame rate of saved videos")
    flag("--do-validation", type=dist.boolean, default=None, help="make videos when validating, which takes minutes")
    flag("--validation-dir", type=Path, default=Path(), help="where the next two are")
    flag("--validation-prompts", type=Path, help="a prompt a line (default: held-out clips are made again)")
    flag("--validation-images", type=Path, help="a picture's path a line, one for each prompt")

    flag = parser.section("speed and memory")
    flag("--enable-slicing", type=dist.boolean, help="the VAE and camera encoder take one clip at a time")
    flag("--enable-tiling", type=dist.boolean, help="and one patch of it at a time; this changes results a little")

    dist.add_shared_flags(parser, team="sequence")
    args = parser.parse(argv)
    if args.prompt is None and not (args.data or args.eval_only or args.plan):
        parser.error("give --data a list of clips; examples/camera_toy.py renders some to try")
    if args.precompute and not args.training:
        parser.error("--precompute, --eval-only and --prompt each do one thing and stop; give one")
    dist.fill_defaults(args, do_validation=bool(args.validation_prompts), batch_size=1, weight_decay=1e-4)
    args.keep_large_blocks = False  # on a CPU; beside matmuls this wide, fresh pages cost little
    args.optimizer = "adamw" if args.optimizer == "adam" else args.optimizer  # as upstream means it
    if args.allow_switch_hw:  # clips of two shapes cannot be stacked; the global batch, and so the result, is the same
        args.batch_size, args.grad_accum = 1, args.batch_size * args.grad_accum
    cameras = "camera camera_scale focal_length"
    sampling = "negative_prompt guidance_scale sampling_steps gen_fps"
    lists = "validation_dir validation_prompts validation_images"
    dist.warn_unused(
        args,
        (args.prompt is not None, "without --prompt", "image"),
        (args.prompt is not None or args.do_validation, "without --prompt or --do-validation", sampling),
        (args.do_validation or args.prompt is not None, "with --do-validation false", "validation_prompts"),
        (args.prompt is None, "with --prompt", f"data_root enable_align_factor do_validation {lists}"),
        (args.prompt is not None or args.validation_prompts, "without --validation-prompts", f"{cameras} {lists}"),
        (not args.precompute, "with --precompute", "out_dir steps epochs lr batch_size grad_accum report_to resume"),
        (not args.plan, "with --plan, which needs no data", "data val_data precompute"),
    )
    return args


# ---- The transformer -------------------------------------------------------------------------------------------------


def sinusoid(values: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): cosines, then sines."""
    return torch.cat(list(kernels.rope_table(values, width, 10000)), dim=-1)[..., 0, :]


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, x, 1 + scale)


class TimeEmbedding(nn.Module):
    def __init__(self, n_in: int, width: int) -> None:
        super().__init__()
        self.n_in, self.linear_1, self.linear_2 = n_in, nn.Linear(n_in, width), nn.Linear(width, width)

    def forward(self, t: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(sinusoid(t, self.n_in))))[:, None]  # (B, 1, width)


class Attention(nn.Module):
    """Every token sees every other, across all frames."""

    def __init__(self, C: int, head_dim: int) -> None:
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(C, C) for _ in range(3))
        self.to_out, self.head_dim = nn.Sequential(nn.Linear(C, C)), head_dim
        self.norm_q, self.norm_k = (kernels.LayerNorm(head_dim, 1e-6) for _ in range(2))

    def forward(self, x: Tensor, rope: Tensor | None, attend: kernels.Attend = kernels.attention) -> Tensor:
        projections = self.to_q, self.to_k, self.to_v
        q, k, v = (rearrange(project(x), "b n (h d) -> b n h d", d=self.head_dim) for project in projections)
        q, k = self.norm_q(q), self.norm_k(k)
        if rope is not None:  # CogVideoX pairs neighbouring channels. Reordering q and k alike keeps their product.
            q, k = (kernels.rotate(rearrange(z, "b n h (d pair) -> b n h (pair d)", pair=2), rope) for z in (q, k))
        return self.to_out(rearrange(attend(q, k, v), "b n h d -> b n (h d)"))


class FeedForward(nn.Module):
    def __init__(self, C: int) -> None:
        super().__init__()
        self.net: Any = nn.ModuleDict({"0": group(proj=nn.Linear(C, 4 * C)), "2": nn.Linear(4 * C, C)})

    def forward(self, x: Tensor) -> Tensor:
        return self.net["2"](F.gelu(self.net["0"].proj(x), approximate="tanh"))


class Block(nn.Module):
    """Text and video share the layers, but the timestep shifts, scales and gates each in its own way."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        C, time = config.width, config.time_embed_dim
        self.norm1, self.norm2 = (
            group(linear=nn.Linear(time, 6 * C), norm=kernels.LayerNorm(C, config.norm_eps)) for _ in range(2)
        )
        self.attn1, self.ff = Attention(C, config.attention_head_dim), FeedForward(C)

    def forward(
        self, text: Tensor, video: Tensor, time: Tensor, rope: Tensor | None, attend: kernels.Attend = kernels.attention
    ) -> tuple[Tensor, Tensor]:
        for ada, layer in (self.norm1, lambda x: self.attn1(x, rope, attend)), (self.norm2, self.ff):
            shift, scale, gate, text_shift, text_scale, text_gate = ada.linear(F.silu(time)).chunk(6, dim=-1)
            x = [modulate(ada.norm(text), text_shift, text_scale), modulate(ada.norm(video), shift, scale)]
            y = layer(torch.cat(x, dim=1))  # (B, L + N, C)
            text, video = text.addcmul(text_gate, y[:, : text.shape[1]]), video.addcmul(gate, y[:, text.shape[1] :])
        return text, video


def patch_layer(channels: int, width: int, config: Any) -> nn.Module:
    p, frames = config.patch_size, config.patch_size_t
    if frames:
        return nn.Linear(channels * frames * p * p, width)
    return nn.Conv2d(channels, width, p, stride=p, bias=config.patch_bias)


def to_tokens(latent: Tensor, layer: Any, config: Any) -> Tensor:
    """(B, f, channels, h, w) -> (B, N, C). A convolution whose stride is its size is a linear layer on patches."""
    sizes = {"dt": config.patch_size_t or 1, "dy": config.patch_size, "dx": config.patch_size}
    patches = rearrange(latent, "b (t dt) c (y dy) (x dx) -> b (t y x) (c dt dy dx)", **sizes)
    bias = getattr(layer, "base_layer", layer).bias
    return F.linear(patches, layer.weight.flatten(1), bias)


def token_places(shape: Sequence[int], config: Any, device: torch.device) -> tuple[Tensor, list[int]]:
    """Each video token's (t, y, x) as (N, 3), and the size of that grid."""
    grid = [shape[1] // (config.patch_size_t or 1), shape[3] // config.patch_size, shape[4] // config.patch_size]
    return torch.cartesian_prod(*(torch.arange(n, device=device).float() for n in grid)), grid


def video_rope(shape: Sequence[int], head_dim: int, text_tokens: int, config: Any, device: torch.device) -> Tensor:
    """A quarter of each head turns with time, the rest with height and width. Text tokens do not turn."""
    places, (_, rows, cols) = token_places(shape, config, device)
    if not config.patch_size_t:  # the 1.0 models fit any grid into the middle of the one they were trained on
        own = config.sample_height // config.patch_size, config.sample_width // config.patch_size
        zoom = min(own[0] / rows, own[1] / cols)
        for axis, n, room in (1, rows, own[0]), (2, cols, own[1]):
            start = round((room - round(zoom * n)) / 2)
            last = (start + round(zoom * n)) * (n - 1) / n
            places[:, axis] = start + places[:, axis] * (last - start) / max(1, n - 1)
    places = F.pad(places, (0, 0, text_tokens, 0))
    widths = head_dim // 4, head_dim // 8 * 3, head_dim // 8 * 3
    return torch.cat([kernels.rope_table(axis, width, 10000) for axis, width in zip(places.T, widths, strict=True)], -1)


class Transformer(nn.Module):
    """Under the tensor names of diffusers' CogVideoXTransformer3DModel."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, C, time = config, config.width, config.time_embed_dim
        self.patch_embed = group(
            proj=patch_layer(config.in_channels, C, config), text_proj=nn.Linear(config.text_embed_dim, C)
        )
        if config.use_learned_positional_embeddings:
            per_frame = config.sample_height * config.sample_width // config.patch_size**2
            tokens = (config.sample_frames + 3) // 4 * per_frame
            table = torch.zeros(1, config.max_text_seq_length + tokens, C)
            self.patch_embed.pos_embedding = nn.Parameter(table, requires_grad=False)
        self.time_embedding = TimeEmbedding(C, time)
        self.ofs_embedding = TimeEmbedding(config.ofs_embed_dim, config.ofs_embed_dim) if config.ofs_embed_dim else None
        self.transformer_blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm_final = kernels.LayerNorm(C, config.norm_eps)
        self.norm_out = group(linear=nn.Linear(time, 2 * C), norm=kernels.LayerNorm(C, config.norm_eps))
        self.proj_out = nn.Linear(C, config.out_channels * (config.patch_size_t or 1) * config.patch_size**2)

    def embed(self, latent: Tensor, text: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The inputs of the first block."""
        config, L = self.config, text.shape[1]
        text, video = self.patch_embed.text_proj(text), to_tokens(latent, self.patch_embed.proj, config)
        if config.use_learned_positional_embeddings and 4 * latent.shape[1] - 3 == config.sample_frames:
            table = self.patch_embed.pos_embedding.to(video.dtype)
            text, video = text + table[:, :L], video + table[:, L:]
        elif config.use_learned_positional_embeddings or not config.use_rotary_positional_embeddings:
            video = video + self.fixed_positions(latent).to(video.dtype)
        time = self.time_embedding(t)
        if self.ofs_embedding is not None:  # a second condition, which everyone keeps at 2
            time = time + self.ofs_embedding(torch.full_like(t, 2))
        if not config.use_rotary_positional_embeddings:
            return text, video, time, None
        return text, video, time, video_rope(latent.shape, config.attention_head_dim, L, config, t.device)

    def fixed_positions(self, latent: Tensor) -> Tensor:
        """The table that models without rotary positions add: (N, C), with sines before cosines."""
        config, space = self.config, self.config.spatial_interpolation_scale
        t, y, x = token_places(latent.shape, config, latent.device)[0].T
        axes = t / config.temporal_interpolation_scale, x / space, y / space
        widths = config.width // 4, config.width // 8 * 3, config.width // 8 * 3
        return torch.cat([sinusoid(axis, n).roll(n // 2, -1) for axis, n in zip(axes, widths, strict=True)], -1)

    def unembed(self, video: Tensor, time: Tensor, shape: Sequence[int], split: dist.Split | None = None) -> Tensor:
        p, shift_and_scale = self.config.patch_size, self.norm_out.linear(F.silu(time)).chunk(2, dim=-1)
        patches = self.proj_out(modulate(self.norm_out.norm(self.norm_final(video)), *shift_and_scale))
        patches = split.gather(patches) if split else patches
        sizes = {"y": shape[3] // p, "x": shape[4] // p, "dt": self.config.patch_size_t or 1, "dy": p, "dx": p}
        return rearrange(patches, "b (t y x) (c dt dy dx) -> b (t dt) c (y dy) (x dx)", **sizes)


# ---- The causal 3D VAE -----------------------------------------------------------------------------------------------
# It shrinks time 4 times and each side 8 times. Frame 0 stands alone, so that a picture is a video of one frame.
# Long clips go through in chunks of time; `past` carries each convolution's last two frames to the next chunk.


class Codec(nn.Module):
    """Runs an `encoder` or a `decoder` piece by piece, to bound its memory.

    The pieces are part of the model: GroupNorm takes its statistics from each, so other pieces give other numbers.
    """

    def __init__(
        self, config: Any, half: str, slicing: bool = False, tiling: bool = False, recompute: bool = False
    ) -> None:
        super().__init__()
        self.add_module(half, Encoder(config) if half == "encoder" else Decoder(config))
        self.slicing, self.tiling, self.recompute = slicing, tiling, recompute
        pixels = config.sample_height // 2, config.sample_width // 2
        latents = pixels[0] // config.shrink, pixels[1] // config.shrink
        self.chunk, self.tile_in, self.tile_out = (8, pixels, latents) if half == "encoder" else (2, latents, pixels)

    def forward(self, x: Tensor) -> Tensor:
        tiled = self.tiling and (x.shape[3] > self.tile_in[0] or x.shape[4] > self.tile_in[1])
        run = self.in_tiles if tiled else self.in_chunks
        return torch.cat([run(part) for part in x.split(1 if self.slicing else len(x))])

    def step(self, x: Tensor, past: dict) -> tuple[Tensor, dict]:
        past = dict(past)  # recomputing needs the old one as it was
        return next(self.children())(x, past), past

    def in_chunks(self, x: Tensor) -> Tensor:
        """The first chunk takes the odd frame: 9, 8, 8, ... when encoding."""
        outputs, past, frames = [], dict[nn.Module, Tensor](), x.shape[2]
        step = dist.recomputed(self.step, keep_attention=False) if self.recompute else self.step
        for chunk in x.tensor_split(list(range(self.chunk + frames % self.chunk, frames, self.chunk)), dim=2):
            output, past = step(chunk, past)
            outputs.append(output)
        return torch.cat(outputs, dim=2)

    def in_tiles(self, x: Tensor) -> Tensor:
        """Tiles overlap by a sixth of their height and a fifth of their width, and fade into each other there."""
        (height, width), (out_height, out_width) = self.tile_in, self.tile_out
        down, across, fade_y, fade_x = int(height * 5 / 6), int(width * 4 / 5), out_height // 6, out_width // 5
        if down * out_height != (out_height - fade_y) * height or across * out_width != (out_width - fade_x) * width:
            raise dist.UserError("--enable-tiling: this VAE's sample size does not cut into whole tiles; leave it out")
        rows: list[list[Tensor]] = []
        for top in range(0, x.shape[3], down):
            row: list[Tensor] = []
            for left in range(0, x.shape[4], across):
                tile = self.in_chunks(x[..., top : top + height, left : left + width])
                tile = fade(rows[-1][len(row)].mT, tile.mT, fade_y).mT if rows else tile
                row.append(fade(row[-1], tile, fade_x) if row else tile)
            rows.append(row)
        kept = [[tile[..., : out_height - fade_y, : out_width - fade_x] for tile in row] for row in rows]
        return torch.cat([torch.cat(row, dim=4) for row in kept], dim=3)


def noise(shape: Sequence[int], generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    """Each clip draws from its own generator, so its noise is the same in any batch and on any rank."""
    draws = [torch.randn(shape[1:], generator=generator) for generator in generators]
    return torch.stack(draws).to(device)


def noise_on(mesh: dist.Mesh, shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    """`noise`, brought to the device without making the host wait."""
    return mesh.move(noise(shape, generators, torch.device("cpu")))


def draw_latent(moments: Tensor, generators: Sequence[torch.Generator], mesh: dist.Mesh | None = None) -> Tensor:
    """An encoder's output -> a latent (B, f, channels, h, w)."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    deviation = (log_variance.clamp(-30, 20) / 2).exp()
    latent = mean + deviation * noise_on(mesh or dist.Mesh(device=mean.device), mean.shape, generators)
    return latent.transpose(1, 2)


def pad_front(latent: Tensor, config: Any) -> Tensor:
    """The 1.5 models take latent frames in pairs, so an odd count gets a copy of the first."""
    return torch.cat([latent[:, : -latent.shape[1] % (config.patch_size_t or 1)], latent], dim=1)


# ---- The T5 text encoder ---------------------------------------------------------------------------------------------


# ---- Cameras ---------------------------------------------------------------------------------------------------------
# OpenCV's axes: x right, y down, z ahead. A pose is camera-to-world, and the world is the first frame's camera.

MOVES = {  # name: (where the camera goes, how far it turns right in radians)
    "static": ((0, 0, 0), 0), "pan-left": ((-1, 0, 0), 0), "pan-right": ((1, 0, 0), 0), "pan-up": ((0, -1, 0), 0),
    "pan-down": ((0, 1, 0), 0), "zoom-in": ((0, 0, 1), 0), "zoom-out": ((0, 0, -1), 0),
    "turn-left": ((0, 0, 0), -0.35), "turn-right": ((0, 0, 0), 0.35),
    "orbit-left": ((0, 0, 0), 0.35), "orbit-right": ((0, 0, 0), -0.35),
}  # fmt: skip


def rotation(vector: Tensor) -> Tensor:
    """The turn about this axis, by its length in radians."""
    return torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3).to(vector), vector[None]))


def named_path(name: str, frames: int, scale: float = 1) -> Tensor:
    """(frames, 4, 4). An orbit turns about a point 3 units ahead, and the other moves about the camera itself."""
    (goal, turn), poses = MOVES[name], torch.eye(4).double().repeat(frames, 1, 1)
    pivot = torch.tensor([0, 0, 3.0 * name.startswith("orbit")]).double()
    for pose, done in zip(poses, torch.linspace(0, scale, frames).double(), strict=True):
        pose[:3, :3] = rotation(done * torch.tensor([0, turn, 0]).double())
        pose[:3, 3] = done * torch.tensor(goal) + pivot - pose[:3, :3] @ pivot
    return poses


def interpolate_path(poses: Tensor, frames: int) -> Tensor:
    """Evenly spaced poses along a path. A blend of two rotations is no rotation, so turns go about their axis."""
    result = poses[:1].repeat(frames, 1, 1)
    for pose, place in zip(result, torch.linspace(0, len(poses) - 1, frames).tolist(), strict=True):
        a, b, share = poses[int(place)], poses[math.ceil(place)], place % 1
        turn = a[:3, :3].T @ b[:3, :3]
        axis = torch.linalg.svd(turn - torch.eye(3))[2][-1]  # the direction that the turn leaves alone
        angle = torch.atan2(axis @ (turn - turn.T)[[2, 0, 1], [1, 2, 0]], turn.trace() - 1)
        pose[:3, :3], pose[:3, 3] = a[:3, :3] @ rotation(share * angle * axis), a[:3, 3].lerp(b[:3, 3], share)
    return result


def camera_path(name: str, args: dist.Args) -> Tensor:
    frames = args.train_resolution[0]
    if (move := name.lower().replace("_", "-")) in MOVES:
        return named_path(move, frames, args.camera_scale)
    if not Path(name).is_file():
        raise dist.UserError(f"--camera {name} is neither a pose file nor one of: {' '.join(MOVES)}")
    return interpolate_path(relative_poses(read_pose_file(Path(name))[1], args.camera_scale, name), frames)


def plucker_rays(poses: Tensor, intrinsics: Tensor, height: int, width: int) -> Tensor:
    """Each pixel's line of sight as (origin x direction, direction): (B, F, 4, 4), (B, 4) -> (B, 6, F, H, W)."""
    fx, fy, cx, cy = intrinsics.T[:, :, None, None]
    x = (torch.arange(width, device=poses.device) + 0.5 - cx) / fx
    y = (torch.arange(height, device=poses.device)[:, None] + 0.5 - cy) / fy
    ahead = F.normalize(torch.stack(torch.broadcast_tensors(x, y, torch.ones_like(x)), dim=1), dim=1)  # (B, 3, H, W)
    turn, origin = poses[..., :3, :3], poses[..., :3, 3:]
    with torch.autocast(poses.device.type, enabled=False):  # both halves are linear in the camera's own direction
        return torch.einsum("bfij,bjyx->bifyx", torch.cat([torch.linalg.cross(origin, turn, dim=2), turn], 2), ahead)


# ---- ControlNet-XS ---------------------------------------------------------------------------------------------------
# A thin second transformer (arXiv 2312.06573) carries the camera. Before each of the base's first blocks it reads
# the video tokens, takes one step of its own, and writes back. Its writes start at zero, so it starts as a no-op.


class Projector(nn.Module):
    def __init__(self, n_in: int, n_out: int, width: int) -> None:
        super().__init__()
        self.scale_shift_linear, self.gate_linear = nn.Linear(width, 2 * n_in), nn.Linear(width, n_out)
        self.norm = kernels.LayerNorm(n_in)
        self.mlp = nn.Sequential(nn.Linear(n_in, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, n_out))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.scale_shift_linear(F.silu(time)).chunk(2, dim=-1)
        return self.gate_linear(F.silu(time)) * self.mlp(modulate(self.norm(x), shift, scale))


class SideBlock(nn.Module):
    def __init__(self, C: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (group(linear=nn.Linear(C, 3 * C), norm=kernels.LayerNorm(C)) for _ in range(2))
        self.attn1, self.ff = Attention(C, 16), FeedForward(C)

    def forward(self, side: Tensor, time: Tensor, rope: Tensor, attend: kernels.Attend = kernels.attention) -> Tensor:
        for ada, layer in (self.norm1, lambda x: self.attn1(x, rope, attend)), (self.norm2, self.ff):
            shift, scale, gate = ada.linear(F.silu(time)).chunk(3, dim=-1)
            side = side.addcmul(gate, layer(modulate(ada.norm(side), shift, scale)))
        return side


class Camera:
    """The poses of a batch. The model leaves their latent here, so that a sampler's many steps encode them once."""

    def __init__(
        self, poses: Tensor, intrinsics: Tensor, generators: Sequence[torch.Generator], mesh: dist.Mesh | None = None
    ) -> None:
        self.poses, self.intrinsics = poses, intrinsics
        self.generators, self.mesh = generators, mesh  # for the latent's noise
        self.latent: Tensor | None = None


class ControlNet(nn.Module):
    """Under the tensor names of RealCam-I2V's released weights."""

    def __init__(self, config: Any, layers: int, C: int = 128, **codec_options: bool) -> None:
        super().__init__()
        encoder = {"in_channels": 6, "latent_channels": C, "block_out_channels": [C // 4, C // 2, C // 2, C]}
        encoder |= {"layers_per_block": 1, "norm_num_groups": C // 16, "sample_height": 768, "sample_width": 1360}
        self.config, self.vae_encoder = config, Codec(vae_config(encoder), "encoder", **codec_options)
        self.emb_projector = nn.Linear(config.time_embed_dim, C)
        self.transformer = group(
            patch_embed=group(proj=patch_layer(C, C, config)),
            camera_condition_gft_beta_embedding=TimeEmbedding(C, C),  # for guidance-free training; its input stays 1
            transformer_blocks=nn.ModuleList(SideBlock(C) for _ in range(layers)),
        )
        self.down_projectors = nn.ModuleList(Projector(config.width, C, C) for _ in range(layers))
        self.up_projectors = nn.ModuleList(Projector(C, config.width, C) for _ in range(layers))

    def embed(self, camera: Camera, time: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs of the first side block."""
        if camera.latent is None:
            rays = plucker_rays(camera.poses, camera.intrinsics, 8 * shape[3], 8 * shape[4])
            camera.latent = pad_front(draw_latent(self.vae_encoder(rays), camera.generators, camera.mesh), self.config)
        side = to_tokens(camera.latent, self.transformer.patch_embed.proj, self.config)
        time = self.emb_projector(time) + self.transformer.camera_condition_gft_beta_embedding(time.new_ones(1))
        return side, time, video_rope(shape, 16, 0, self.config, time.device)

    @staticmethod
    def first_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if name.endswith("conv_out.conv.bias"):  # upstream starts the latent's variance at 1, which drowns the camera
            return torch.tensor([0.0, -8.0]).repeat_interleave(shape[0] // 2)
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))
        if re.search(r"scale_shift_linear|gate_linear|norm\d\.linear|embedding\.linear_2", name):
            return torch.zeros(shape)
        bound = (6 / sum(shape)) ** 0.5 if len(shape) == 2 else math.prod(shape[1:]) ** -0.5  # Xavier for linear layers
        return bound * (2 * torch.rand(shape, generator=generator) - 1)


class Denoiser(nn.Module):
    """The base and, perhaps, the camera branch: (noisy latent, text, timestep, camera) -> v."""

    def __init__(self, transformer: Transformer, control: ControlNet | None) -> None:
        super().__init__()
        self.transformer, self.control, self.config = transformer, control, transformer.config

    @property
    def blocks(self) -> list[nn.Module]:
        side = self.control.transformer.transformer_blocks if self.control else []
        return [*self.transformer.transformer_blocks, *side]

    def forward(
        self, latent: Tensor, text: Tensor, t: Tensor, camera: Camera | None = None, mesh: dist.Mesh | None = None
    ) -> Tensor:
        """Given a `mesh`, its team shares the tokens between the first layer and the last."""
        text, video, time, rope = self.transformer.embed(latent, text, t)
        L, N, row, frames = text.shape[1], video.shape[1], None, None
        if control := (self.control if camera else None):
            side, side_time, side_rope = control.embed(camera, time, latent.shape)  # type: ignore[arg-type]
        if mesh and mesh.team.size > 1:  # the base attends over text and video, and the branch over the video alone
            row = dist.split_row([0, L + N], False, mesh)
            frames = row.among(np.arange(L, L + N))
            text, video, rope = row.take(text), frames.take(video), rope if rope is None else row.take(rope)
            if control:
                side, side_rope = frames.take(side), frames.take(side_rope)
        attend, side_attend = ([split.attend] if split else [] for split in (row, frames))
        for i, block in enumerate(self.transformer.transformer_blocks):
            if control and i < len(control.up_projectors):
                side = side + control.down_projectors[i](video, side_time)
                side = control.transformer.transformer_blocks[i](side, side_time, side_rope, *side_attend)
                video = video + control.up_projectors[i](side, side_time)
            text, video = block(text, video, time, rope, *attend)
        return self.transformer.unembed(video, time, latent.shape, frames).float()


# ---- Pipelines and checkpoints, as diffusers has them ----------------------------------------------------------------


def open_pipeline(name: str, weights: bool = True) -> Pipeline:
    """A diffusers pipeline, or one of our checkpoints on top of the model that it names."""
    folder = dist.find_folder(name, "--model", ["*.json", *["*.safetensors", "*.model"] * weights])
    if (folder / "plaintrain.json").exists():
        base = str(dist.read_json(folder / "plaintrain.json").get("base"))
        return add_checkpoint(open_pipeline(base, weights), folder)
    for part in "transformer", "vae", *["text_encoder"] * weights:
        if not (folder / part / "config.json").exists() or (weights and not any((folder / part).glob("*.safetensors"))):
            raise dist.UserError(f"--model {name} is not a diffusers pipeline: {part}/ lacks its config or weights")
    name, found = dist.lasting_name(name, folder), prefixed("transformer.", dist.read_weights(folder / "transformer"))
    return Pipeline(name, name, folder, dist.read_json(folder / "transformer/config.json"), found)


def add_checkpoint(pipe: Pipeline, path: Path) -> Pipeline:
    """Lay a checkpoint over the base: one of our folders, a diffusers LoRA, or RealCam-I2V's .pt."""
    path = next(iter(dist.checkpoints(path)), path)
    files = [path / name for name, _ in WEIGHT_FILES.values()] if path.is_dir() else [path]
    if not (file := next((file for file in files if file.is_file()), None)):
        raise dist.UserError(f"--adapter {path}: there is no such file, or the folder holds no adapter")
    notes = file.with_name("plaintrain.json")
    settings = pipe.settings | (dist.read_json(notes) if notes.exists() else {})
    if file.suffix == ".safetensors":
        weights = dist.read_tensors(file)
    else:  # upstream trained with 0.7, but its demo, which people have seen, uses 1
        weights, settings = read_torch_file(file), settings | {"image_latent_scale": 1.0, "enable_tiling": True}
    is_lora = any(".lora_" in name for name in weights)
    kind = "lora" if is_lora else "controlnetxs" if "emb_projector.weight" in weights else "sft"
    if kind == "sft" and "proj_out.weight" not in weights:
        raise dist.UserError(f"{file} holds neither a LoRA, a camera branch, nor a CogVideoX transformer")
    weights = pipe.weights | prefixed(WEIGHT_FILES[kind][1], weights)
    if pipe.addon not in (None, kind):
        raise dist.UserError(f"--adapter {path} cannot go on top of the {pipe.addon} weights of --model")
    if kind == "sft":
        return dataclasses.replace(pipe, name=str(file.parent.resolve()), weights=weights, settings=settings)
    lora = read_lora_config(file, weights) if is_lora else None
    return dataclasses.replace(pipe, weights=weights, addon=kind, lora=lora, settings=settings)


def read_lora_config(file: Path, weights: dist.Weights) -> dict:
    """From the file's metadata. A file that has none is used at scale 1, as diffusers would."""
    with dist.safe_open(file, "pt") as opened:
        stored = dist.parse_json((opened.metadata() or {}).get("lora_adapter_metadata", "{}"), file)
    ranks = [len(read()) for name, read in weights.items() if name.endswith("lora_A.weight")]
    config = {"r": max(ranks, default=1), "lora_alpha": max(ranks, default=1)}
    config |= {name.removeprefix("transformer."): value for name, value in stored.items()}
    layers = {name.removeprefix("transformer."): read for name, read in weights.items()}
    return dist.stored_adapter(config, layers, file)


def assemble(pipe: Pipeline, adapter: dict | None, args: dist.Args) -> Denoiser:
    """The model on the meta device, where it costs nothing."""
    recompute = bool(args.recompute or args.keep_attention or args.keep_attention_layers)
    options = {"slicing": args.enable_slicing, "tiling": args.enable_tiling, "recompute": recompute}

    def build() -> Denoiser:
        control = ControlNet(pipe.config, args.control_layers, args.control_width, **options) if args.control else None
        return Denoiser(Transformer(pipe.config), control)

    model = dist.on_meta(build, args.seed)
    if adapter:
        dist.add_adapters(model.transformer, adapter)
    if not args.training:
        model.requires_grad_(False)
    elif args.control:
        model.transformer.requires_grad_(False)
    return model


def build_model(
    pipe: Pipeline, adapter: dict | None, args: dist.Args, mesh: dist.Mesh, flops: float = 0, steps: int = 0
) -> Denoiser:
    """The values are filled in last, so that each rank makes room for only its shard."""
    model = assemble(pipe, adapter, args)

    def fresh(name: str, *rest: Any) -> Tensor:
        if not name.startswith("control.") or pipe.addon:
            raise dist.UserError(f"the weights of --model or --adapter lack {name}; are they complete?")
        return ControlNet.first_value(name, *rest)

    tables = [parameter for name, parameter in model.named_parameters() if name.endswith("pos_embedding")]
    dist.prepare(model, model.blocks, args, mesh, flops, tables, steps)  # one long row cannot be shared out by rows
    dist.load_weights(model, pipe.weights, mesh, args.seed, fresh)
    return model


def load_frozen(build: Callable[[], nn.Module], folder: Path, mesh: dist.Mesh) -> Callable[[Tensor], Tensor]:
    """A helper model, whole on each rank, as a function. Its memory is freed when the function is dropped."""
    with torch.device("meta"):
        model = build().to(mesh.dtype).requires_grad_(False)
    weights = dist.read_weights(folder)
    if "encoder.embed_tokens.weight" in weights:  # T5's table has two names, and files keep either
        weights.setdefault("shared.weight", weights["encoder.embed_tokens.weight"])
    dist.load_weights(model, weights, mesh, seed=0)

    def run(x: Tensor) -> Tensor:
        with torch.no_grad(), mesh.autocast():
            return model(mesh.move(x))

    return run


def load_vae(half: str, pipe: Pipeline, args: dist.Args, mesh: dist.Mesh) -> Callable[[Tensor], Tensor]:
    return load_frozen(lambda: Codec(pipe.vae, half, args.enable_slicing, args.enable_tiling), pipe.root / "vae", mesh)


def load_t5(pipe: Pipeline, mesh: dist.Mesh) -> Callable[[str], Tensor]:
    """Text -> (L, C)."""
    tokenize = text_tokenizer(pipe.root / "tokenizer", pipe.config.max_text_seq_length)
    folder = pipe.root / "text_encoder"
    safe = dataclasses.replace(mesh, dtype=torch.float32) if mesh.dtype == torch.float16 else mesh  # T5 overflows fp16
    t5 = load_frozen(lambda: T5(dist.read_json(folder / "config.json")), folder, safe)
    return lambda text: t5(tokenize(text))[0].to(mesh.dtype)


def count_tokens(pipe: Pipeline, args: dist.Args) -> tuple[int, float]:
    """A clip's video tokens, and the FLOPs of the base's forward and backward pass over it."""
    (frames, height, width), config = args.train_resolution, pipe.config
    per_frame = height * width // (pipe.vae.shrink * config.patch_size) ** 2
    tokens = math.ceil((frames + 3) // 4 / (config.patch_size_t or 1)) * per_frame
    n, passes = tokens + config.max_text_seq_length, 6 if args.training_type == "sft" else 4
    return tokens, config.num_layers * n * config.width * (passes * 12 * config.width + 12 * n)


# ---- Clips -----------------------------------------------------------------------------------------------------------


ArraysOnly = dist.ArraysOnly  # all that a list's pickle may name


def read_clip(where: str, row: dict, root: Path, cache: Cache, args: dist.Args) -> Clip:
    frames, video = args.train_resolution[0], dist.media_path(root, row.get("video_path", row.get("video")))
    captions = [row[key] for key in ("long_caption", "caption", "prompt", "short_caption") if key in row]
    if not captions or not isinstance(captions[0], str) or re.search("[\ud800-\udfff]", captions[0]):
        raise dist.UserError('it needs a "long_caption" that holds text')
    poses, shares = torch.eye(4).repeat(frames, 1, 1), torch.ones(4)
    if args.control:
        if "pose_file" in row:
            shares, extrinsics = read_pose_file(dist.media_path(root, row["pose_file"]))
        elif "camera_extrinsics" in row:
            shares = numbers(row.get("camera_intrinsics"), "camera_intrinsics").flatten()
            extrinsics = row["camera_extrinsics"]
        else:
            raise dist.UserError('it has no "camera_extrinsics" or "pose_file"; --training-type lora and sft need none')
        if len(shares) != 4 or shares[:2].min() <= 0 or shares[2:].max() > 2:
            raise dist.UserError("camera_intrinsics should be fx, fy, cx, cy, divided by the video's width and height")
        scale = numbers(row.get("align_factor"), "align_factor").mean().item() if args.enable_align_factor else 1
        if len(poses := relative_poses(extrinsics, scale)) < frames:
            raise TooShort(f"{video.name} has {len(poses)} poses, fewer than the {frames} frames of --train-resolution")
    facts = cache.facts(video, lambda: probe_video(video))
    if facts["frames"] < frames:
        raise TooShort(f"{video.name} has {facts['frames']} frames, fewer than the {frames} of --train-resolution")
    crop = Crop.plan(facts["size"], args)
    camera = poses[:frames].float().numpy(), crop.intrinsics(shares).float().numpy()
    return Clip(where, video, str(captions[0]), crop, facts["content"], *camera)


def read_clips(path: Path | None, flag: str, cache: Cache, args: dist.Args, mesh: dist.Mesh) -> list[Clip]:
    """The usable clips of a list, with their latents in the cache. The ranks share the looking and the encoding."""
    if path is None:
        return []
    path = args.data_root / path if args.data_root and (args.data_root / path).exists() else path
    if not path.is_file():
        raise dist.UserError(f"{flag} {path}: there is no such file")
    faults, short = dist.Skips(args.skip_limit), dist.Skips(limit=1)
    is_npz = zipfile.is_zipfile(path) or path.suffix.lower() == ".npz"
    rows = list(read_npz(path) if is_npz else dist.read_rows(path, faults))
    found = {}
    for where, row in dist.my_share(rows, f"reading {path.name}", mesh):
        with faults.sample(where):
            try:
                found[where] = read_clip(where, row, args.data_root or path.parent, cache, args)
            except TooShort as reason:
                short.reasons[where] = str(reason)
    found = {where: clip for part in mesh.gather(found) for where, clip in part.items()}
    clips = [found[where] for where, _ in rows if where in found]
    faults.share(mesh).report(len(rows) - len(faults.reasons))
    short.share(mesh).report(len(clips))
    if not (clips := cache.fill_clips(clips)):
        raise dist.UserError(f"{flag} {path} holds no usable clips")
    return clips


class Cache:
    """Latents and text embeddings on disk, each named by its content, the weights that made it, and the settings."""

    def __init__(self, pipe: Pipeline, args: dist.Args, mesh: dist.Mesh) -> None:
        self.pipe, self.args, self.mesh = pipe, args, mesh

        def key(*parts: str) -> str:
            files = sorted(file for part in parts for file in (pipe.root / part).glob("*") if file.is_file())
            return dist.digest(dist.FORMAT_VERSION, mesh.dtype, [self.facts(file, dict)["content"] for file in files])

        self.vae_key, self.t5_key = mesh.first(lambda: (key("vae"), key("text_encoder", "tokenizer")))

    def facts(self, file: Path, probe: Callable[[], dict]) -> dict:
        """A file's hash and what `probe` finds, kept until the file changes: hashing a data set takes a long time."""
        if not file.is_file():
            raise dist.UserError(f"{file}: there is no such file")
        if not (path := self.args.cache_dir / "files" / f"{dist.digest(dist.stamp(file))}.json").exists():
            facts = probe() | {"content": dist.content_hash(file), "format_version": dist.FORMAT_VERSION}
            with dist.atomic(path) as partial:
                dist.write_json(partial, facts)
        return dist.read_json(path)

    def clip_path(self, clip: Clip) -> Path:
        key = dist.digest(self.vae_key, clip.content, clip.crop, self.args.train_resolution[0], self.args.enable_tiling)
        return self.args.cache_dir / "latents" / f"{key}.safetensors"

    def text_path(self, text: str) -> Path:
        key = dist.digest(self.t5_key, text, self.pipe.config.max_text_seq_length)
        return self.args.cache_dir / "texts" / f"{key}.safetensors"

    def missing(self, items: Sequence[Any], path: Callable[[Any], Path]) -> list:
        return self.mesh.first(lambda: list({path(item): item for item in items if not path(item).exists()}.values()))

    def fill_clips(self, clips: list[Clip]) -> list[Clip]:
        """Encode the clips that the cache lacks. Returns those that could be decoded."""
        if not (todo := self.missing(clips, self.clip_path)):
            return clips
        encode, faults = load_vae("encoder", self.pipe, self.args, self.mesh), dist.Skips(self.args.skip_limit)

        def decode(clip: Clip) -> tuple[Clip, Tensor | None]:
            with faults.sample(clip.where):
                frames = dist.read_frames(clip.video, range(self.args.train_resolution[0]))
                return clip, torch.stack([clip.crop.pixels(frame) for frame in frames], dim=1)  # (3, F, H, W)
            return clip, None

        mine = dist.my_share(todo, "encoding clips", self.mesh)
        for clip, pixels in dist.prefetch(decode, mine, self.args.num_workers):
            if pixels is not None:
                moments = encode(self.mesh.move(pixels[None]) / 127.5 - 1)
                latent = draw_latent(moments, [dist.generator(clip.content)], self.mesh)
                latent = (latent[0] * self.pipe.vae.scaling_factor).to(self.mesh.dtype)
                dist.write_cached(self.clip_path(clip), latent=latent, image=pixels[:, 0])
        faults.share(self.mesh).report(len(clips) - len(faults.reasons))
        stored = [self.clip_path(clip).exists() for clip in clips]
        if len(set(self.mesh.gather(sum(stored)))) > 1:
            raise dist.UserError("the ranks see different files in --cache-dir; name a folder that all machines share")
        return list(itertools.compress(clips, stored))

    def fill_texts(self, texts: list[str]) -> None:
        if todo := self.missing(texts, self.text_path):
            embed = load_t5(self.pipe, self.mesh)
            for text in dist.my_share(todo, "encoding captions", self.mesh):
                dist.write_cached(self.text_path(text), text=embed(text))

    def text(self, text: str) -> Tensor:
        return dist.read_tensors(self.text_path(text))["text"]()

    def batch(self, clips: Sequence[Clip], numbers: list[int]) -> Batch:
        """With no numbers, one clip of weight 0, so that this rank still joins in the step."""
        chosen = [clips[number] for number in numbers or [0]]
        stored = [dist.read_tensors(self.clip_path(clip)) for clip in chosen]
        return Batch(
            torch.stack([tensors["latent"]() for tensors in stored]),
            torch.stack([tensors["image"]() for tensors in stored]),
            torch.stack([self.text(clip.caption) for clip in chosen]),
            torch.from_numpy(np.stack([clip.poses for clip in chosen])),
            torch.from_numpy(np.stack([clip.intrinsics for clip in chosen])),
            numbers,
        )


class Batch(NamedTuple):
    latents: Tensor  # (B, f, channels, h, w), already scaled
    images: Tensor  # (B, 3, H, W): the first frames, in 8 bits
    texts: Tensor  # (B, L, C)
    poses: Tensor  # (B, F, 4, 4)
    intrinsics: Tensor  # (B, 4)
    numbers: list[int]  # of the clips; empty if the batch is only padding


# ---- Diffusion -------------------------------------------------------------------------------------------------------
# At timestep t a clip is sqrt(a) * clean + sqrt(1 - a) * noise. The model predicts v = sqrt(a) * noise -
# sqrt(1 - a) * clean, which still means something at a = 0, where predicting the noise would not (arXiv 2305.08891).


def signal_shares(pipe: Pipeline) -> Tensor:
    """a for each timestep, in float64, ending at exactly 0."""
    config = dist.read_json(pipe.root / "scheduler/scheduler_config.json")
    if config.get("prediction_type") != "v_prediction" or not config.get("rescale_betas_zero_snr"):
        dist.warn("--model's scheduler is not v-prediction with zero terminal SNR, which is what this trainer uses")
    ends = config.get("beta_start", 0.00085) ** 0.5, config.get("beta_end", 0.012) ** 0.5
    k = config.get("snr_shift_scale", 3)
    a = (1 - torch.linspace(*ends, 1000, dtype=torch.float64) ** 2).cumprod(0)
    root = (a / (k + (1 - k) * a)).sqrt()
    return ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2


def draw_timestep(generator: torch.Generator, args: dist.Args) -> int:
    low, u = args.camera_condition_start_timestep / 1000, torch.rand((), generator=generator, dtype=torch.float64)
    if args.time_sampling_type == "uniform":
        return int(1000 * (low + u * (1 - low)))
    mean, std = args.time_sampling_mean, args.time_sampling_std
    below, above = torch.special.ndtr((torch.tensor([low, 1.0]).double() - mean) / std)
    share = mean + std * torch.special.ndtri(below.lerp(above, u))  # the normal's inverse CDF, within the bounds
    return int((1000 * share).clamp(args.camera_condition_start_timestep, 999))


class Diffusion:
    """What training and sampling must share: the noise levels, and how the first frame reaches the model."""

    def __init__(self, pipe: Pipeline, args: dist.Args, mesh: dist.Mesh) -> None:
        self.pipe, self.args, self.mesh, self.a = pipe, args, mesh, signal_shares(pipe)
        self.encode = load_vae("encoder", pipe, args, mesh) if pipe.config.takes_image else None
        self.sharing = {"mesh": mesh} if mesh.team.size > 1 else {}  # for the model, under --seq-parallel-size

    def condition(self, pixels: Tensor, like: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
        """Channels to go beside a latent of this shape: the picture's latent in slot 0, and zeros after it."""
        if self.encode is None:
            return torch.zeros(like[0], like[1], 0, *like[3:], device=self.mesh.device)
        first = draw_latent(self.encode(pixels[:, :, None]), generators, self.mesh) * self.args.image_latent_scale
        return torch.cat([first, first.new_zeros(like[0], like[1] - 1, *like[2:])], dim=1)

    def denoising_losses(self, model: Denoiser, batch: Batch, *seed: Any) -> Tensor:
        """Each clip's mean squared error on v. Its noise and timestep depend on `seed` and the clip's number alone."""
        mesh = self.mesh
        generators = [dist.generator(*seed, number) for number in batch.numbers or [0]]
        t = torch.tensor([draw_timestep(generator, self.args) for generator in generators])
        a = self.a[t].view(-1, 1, 1, 1, 1)
        signal, rest = (mesh.move(x.sqrt().float()) for x in (a, 1 - a))
        clean = pad_front(batch.latents.float(), model.config)
        eps = noise_on(mesh, clean.shape, generators)
        # A little noise on the picture keeps the model from just copying it into every frame.
        blur = (-3 + 0.5 * noise_on(mesh, (len(t), 1, 1, 1), generators)).exp()
        pixels = batch.images / 127.5 - 1 + blur * noise_on(mesh, batch.images.shape, generators)
        x = torch.cat([signal * clean + rest * eps, self.condition(pixels, clean.shape, generators)], dim=2)
        camera = Camera(batch.poses, batch.intrinsics, generators, mesh)
        v = model(x, batch.texts, mesh.move(t), camera, **self.sharing)
        share = bool(batch.numbers) / mesh.team.size  # every member of a team has the whole of v
        return (v - (signal * eps - rest * clean)).square().flatten(1).mean(1) * share

    def sample(self, model: Denoiser, scene: Scene, texts: Tensor, generator: torch.Generator) -> Tensor:
        """Denoise with DPM-Solver++ (2M, SDE; arXiv 2211.01095). `texts` is (negative prompt, prompt)."""
        args, vae, mesh, steps = self.args, self.pipe.vae, self.mesh, self.args.sampling_steps
        frames, size = (args.train_resolution[0] + 3) // 4, [side // vae.shrink for side in scene.image.shape[1:]]
        shape = 1, frames + -frames % (model.config.patch_size_t or 1), vae.latent_channels, *size
        image = self.condition(mesh.move(scene.image[None]) / 127.5 - 1, shape, [generator])
        x = noise_on(mesh, shape, [generator])
        poses, intrinsics = (mesh.move(values[None].float()) for values in (scene.poses, scene.intrinsics))
        camera = Camera(poses, intrinsics, [dist.generator(args.seed)], mesh)
        texts = mesh.move(texts[1:] if args.guidance_scale == 1 else texts)
        before = None  # the last step's estimate and its a
        for t in dist.progress([round(1000 - i * 1000 / steps) - 1 for i in range(steps)], "sampling"):
            latents = torch.cat([x, image], dim=2).expand(len(texts), -1, -1, -1, -1)
            times = torch.full((len(texts),), t, device=mesh.device)
            steered = t >= args.camera_condition_start_timestep
            v = model(latents, texts, times, camera if steered else None, **self.sharing)
            v = v[:1] + args.guidance_scale * (v[-1:] - v[:1])

            a, a_next = self.a[t], self.a[t - 1000 // steps] if t >= 1000 // steps else self.a.new_ones(())
            gap = (a_next.logit() - a.logit()) / 2  # the step's length in log(signal / noise)
            aim = clean = a.sqrt() * x - (1 - a).sqrt() * v
            fresh = noise_on(mesh, shape, [generator])
            if before and a_next < 1:  # second order: go on a little in the direction that the estimate is moving
                aim = clean + (clean - before[0]) * gap / (a.logit() - before[1].logit())
                fresh = noise_on(mesh, shape, [generator])  # diffusers draws twice too, so a seed gives the same video
            kept, renewed = ((1 - a_next) / (1 - a)).sqrt() * (-gap).exp(), 1 - (-2 * gap).exp()
            x = kept * x + a_next.sqrt() * renewed * aim + ((1 - a_next) * renewed).sqrt() * fresh
            before = clean, a
        return x[:, -frames:].transpose(1, 2) / vae.scaling_factor  # ready for the decoder


# ---- Evaluation and sampling -----------------------------------------------------------------------------------------


def plan_scenes(prompt: str, picture: Path | None, pipe: Pipeline, args: dist.Args) -> list[Scene]:
    """One for each --camera. A picture does not say what lens took it, so --focal-length stands in."""
    if pipe.config.takes_image and picture is None:
        raise dist.UserError("this model starts from a picture: give --image, or --validation-images")
    blank = Image.new("RGB", (args.train_resolution[2], args.train_resolution[1]))
    image = first_frame(picture) if picture and pipe.config.takes_image else blank
    crop, focal = Crop.plan(image.size, args), args.focal_length * max(image.size)
    intrinsics = crop.intrinsics(torch.tensor([focal / image.width, focal / image.height, 0.5, 0.5]))
    return [Scene(prompt, crop.pixels(image), camera_path(name, args), intrinsics) for name in args.camera]


def listed_scenes(pipe: Pipeline, args: dist.Args) -> list[Scene]:
    if not args.do_validation or not args.validation_prompts:
        return []
    prompts = [line for _, line in dist.read_lines(args.validation_dir / args.validation_prompts)]
    pictures: list[Any] = [None] * len(prompts)
    if args.validation_images:
        listing = args.validation_dir / args.validation_images
        pictures = [dist.media_path(listing.parent, line) for _, line in dist.read_lines(listing)]
    if len(pictures) != len(prompts):
        raise dist.UserError(f"--validation-prompts has {len(prompts)} lines, but --validation-images {len(pictures)}")
    return [scene for pair in zip(prompts, pictures, strict=True) for scene in plan_scenes(*pair, pipe, args)]


def scene_of(clip: Clip, cache: Cache) -> Scene:
    batch = cache.batch([clip], [0])
    return Scene(clip.caption, batch.images[0], batch.poses[0], batch.intrinsics[0])


def generate(model: Denoiser, diffusion: Diffusion, scenes: list[Scene], embed: Callable, names: list[Path]) -> None:
    """Make each scene's video and a contact sheet of it, at its name. The teams make different scenes."""
    args, mesh = diffusion.args, diffusion.mesh
    for start in range(0, len(scenes), mesh.teams):
        # A rank with nothing left still runs the model, since it may hold shards that the others need.
        scene = scenes[min(number := start + mesh.team_number, len(scenes) - 1)]
        with dist.inference(model, mesh):
            texts = torch.stack([embed(args.negative_prompt), embed(scene.prompt)])
            latent = diffusion.sample(model, scene, texts, torch.Generator().manual_seed(args.seed))
        if number < len(scenes) and mesh.team.me == 0:
            pixels = load_vae("decoder", diffusion.pipe, args, mesh)(latent)[0].float()  # loaded for just this long
            frames = rearrange((127.5 * (pixels + 1)).round().clamp(0, 255).byte(), "c f y x -> f y x c").cpu().numpy()
            name, shown = names[number], frames[np.linspace(0, len(frames) - 1, 9).round().astype(int)]
            write_video(name.with_suffix(".mp4"), frames, args.gen_fps)
            Image.fromarray(rearrange(shown, "(r n) y x c -> (r y) (n x) c", r=3)).save(name.with_suffix(".png"))


def validate(
    model: Denoiser, diffusion: Diffusion, val: list[Clip], scenes: list[Scene], cache: Cache, run: dist.Run
) -> None:
    args, mesh = diffusion.args, diffusion.mesh
    if val:
        losses = []
        with dist.inference(model, mesh):
            for batch in dist.held_out_batches(functools.partial(cache.batch, val), len(val), args, mesh):
                losses.append(diffusion.denoising_losses(model, mesh.put(batch), "validation").sum())
        run.log_validation(mesh.sum(dist.read_sum(losses)) / len(val))
    generate(model, diffusion, scenes, cache.text, [run.sample_path(f"-{i}") for i in range(len(scenes))])


def answer_prompt(pipe: Pipeline, adapter: dict | None, args: dist.Args, mesh: dist.Mesh) -> None:
    scenes, folder = plan_scenes(args.prompt, args.image, pipe, args), (args.out_dir or Path("out")) / "samples"
    folder.mkdir(parents=True, exist_ok=True)
    unused = (folder / f"video-{n}" for n in itertools.count() if not any(folder.glob(f"video-{n}.*")))
    names = mesh.first(lambda: list(itertools.islice(unused, len(scenes))))
    prompts = [args.negative_prompt, args.prompt]
    texts = dict(zip(prompts, list(map(load_t5(pipe, mesh), prompts)), strict=True))  # T5 is gone after this line
    generate(build_model(pipe, adapter, args, mesh), Diffusion(pipe, args, mesh), scenes, texts.get, names)
    dist.say("\n".join(f"done: {name}.mp4, {name}.png" for name in names))


# ---- Training --------------------------------------------------------------------------------------------------------


def load_data(cache: Cache, args: dist.Args, mesh: dist.Mesh) -> tuple[list[Clip], list[Clip], list[Scene]]:
    """Training clips, held-out clips, and the scenes to make when validating, with all that they need cached."""
    scenes = listed_scenes(cache.pipe, args)
    train = read_clips(args.data, "--data", cache, args, mesh)
    val = read_clips(args.val_data, "--val-data", cache, args, mesh)
    if not args.val_data:
        train, val = dist.hold_out(train, args, cap=32)
    prompts = [args.negative_prompt, *(scene.prompt for scene in scenes)] if args.do_validation else []
    cache.fill_texts([clip.caption for clip in train + val] + prompts)
    if args.do_validation and not scenes:
        scenes = [scene_of(clip, cache) for clip in (val or train)[: mesh.teams]]
    size = "x".join(map(str, args.train_resolution))
    dist.say(f"data:   {len(train):,} clips of {size}, {len(val):,} held out, cached in {args.cache_dir}")
    return train, val, scenes


def identity(pipe: Pipeline, adapter: dict | None, clips: list[Clip], args: dist.Args) -> dict:
    """What must be the same when a run is resumed."""
    checksum = dist.digest([(clip.content, clip.caption) for clip in clips])
    return {
        "the model": dist.digest(pipe.stored),
        "the adapter": dist.digest(adapter),
        "--training-type": args.training_type,
        "--image-latent-scale": args.image_latent_scale,
        "--train-resolution": args.train_resolution,
        "--data": f"{len(clips)} clips (checksum {checksum[:8]})",
    }


def plan(pipe: Pipeline, adapter: dict | None, args: dist.Args, mesh: dist.Mesh) -> None:
    config, B, (frames, H, W) = pipe.config, args.batch_size, args.train_resolution

    def build(args: dist.Args) -> tuple[Denoiser, list[nn.Module]]:
        with torch.device("meta"):
            vae = Codec(pipe.vae, "encoder", args.enable_slicing, args.enable_tiling).to(mesh.dtype)
        return assemble(pipe, adapter, args), [vae.requires_grad_(False)] * config.takes_image

    def step(model: Denoiser, vaes: list[nn.Module], mesh: dist.Mesh) -> Tensor:
        pixels = torch.zeros(B, 3, 1, H, W)
        for vae in vaes:
            vae(pixels)
        latent = torch.zeros(B, (frames + 3) // 4, config.in_channels, H // pipe.vae.shrink, W // pipe.vae.shrink)
        text = torch.zeros(B, config.max_text_seq_length, config.text_embed_dim, dtype=mesh.dtype)
        camera = Camera(torch.zeros(B, frames, 4, 4), torch.ones(B, 4), [torch.Generator()] * B)
        return model(pad_front(latent, config), text, torch.zeros(B), camera, mesh).square().mean()

    dist.say(f"micro-batch: {B} x {count_tokens(pipe, args)[0]:,} video tokens")
    dist.plan(build, step, args, mesh)


def example_flags(clip: Clip, pipe: Pipeline, args: dist.Args) -> list[str]:
    """For trying the result on one of its own clips."""
    image = ["--image", str(clip.video)] if pipe.config.takes_image else []
    camera = ["--camera", "pan-left"] if args.control else []
    return [*image, *camera, "--prompt", clip.caption[:60]]


@dist.entrypoint
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    mesh = dist.setup(args)
    pipe = open_pipeline(args.model, weights=not args.plan)
    pipe = add_checkpoint(pipe, args.adapter) if args.adapter else pipe
    choose_defaults(args, pipe)
    adapter = plan_adapter(pipe, args)
    if args.plan:
        return plan(pipe, adapter, args, mesh)
    if args.prompt is not None:
        return answer_prompt(pipe, adapter, args, mesh)

    cache = Cache(pipe, args, mesh)
    train, val, scenes = load_data(cache, args, mesh)
    if args.precompute:
        return None

    dist.say(f"model:  {args.model} ({args.training_type}), {pipe.config.num_layers} layers")
    run = dist.Run(args, mesh, len(train), identity(pipe, adapter, train, args), __file__, [], save_in_background=True)
    tokens, flops = count_tokens(pipe, args)
    resumed = add_checkpoint(pipe, run.checkpoint) if run.checkpoint else pipe
    model = build_model(resumed, adapter, args, mesh, flops * (run.end - run.position), run.steps - run.step)
    diffusion = Diffusion(pipe, args, mesh)
    if args.eval_only:
        run.start(model)
        return validate(model, diffusion, val, scenes, cache, run)

    optimizer, gradients = dist.Optimizer(model, model.blocks, args, mesh), dist.Gradients(model, mesh)
    run.start(model, optimizer)
    if run.eval_due:
        validate(model, diffusion, val, scenes, cache, run)

    for batches in run.batches(functools.partial(cache.batch, train)):
        # The last batch of the data is short, so a mean of the ranks' means would favour some clips over others.
        clips = sum(len(batch.numbers) for batch in batches)
        total = mesh.sum_teams(clips)
        step_loss = torch.zeros((), device=mesh.device)
        for batch in batches:
            with mesh.autocast():
                loss = diffusion.denoising_losses(model, mesh.put(batch), args.seed, run.step).sum() / total
            gradients.backward(loss * optimizer.loss_scale, last=batch is batches[-1])
            step_loss += loss.detach()
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)
        lr_share = dist.schedule(run.step, run.steps, args)
        optimizer.step(lr_share, grad_norm)

        run.log_step(step_loss, grad_norm, optimizer.lr * lr_share, tokens * clips, flops * clips)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(lambda folder: export(folder, model, pipe, adapter, args))
        if run.eval_due:
            validate(model, diffusion, val, scenes, cache, run)
    run.finish("--model", str(run.checkpoint), *example_flags((val or train)[0], pipe, args))


if __name__ == "__main__":
    main()
