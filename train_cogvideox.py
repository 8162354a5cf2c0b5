"""Teach CogVideoX to follow a camera (RealCam-I2V, arXiv 2502.10059), or tune it by LoRA or in full.

    python train_cogvideox.py --data my_clips --training-type lora --fps 16 --bits 4 --recompute
    python train_cogvideox.py --model CogVideoX1.5-5B-I2V --data clips.npz --precompute
    python train_cogvideox.py --model out/RUN --image room.jpg --prompt "A room" --camera orbit-left
    python train_cogvideox.py --image room.jpg --depth room.npy --camera orbit-left    a path's preview
    torchrun --nproc-per-node 8 train_cogvideox.py --data clips.npz --recompute

Data is a folder of clip.mp4 beside clip.txt, RealCam-Vid's .npz, or rows with its fields. Only the camera
branch needs the last two. For DPO, a row has a "chosen" and a "rejected" video in place of the first.

    {"video_path": "a.mp4", "long_caption": "...",
     "camera_intrinsics": [fx, fy, cx, cy], "camera_extrinsics": [a 4 x 4 matrix a frame]}

A frozen VAE turns each clip into a latent, and a frozen T5 its caption into embeddings, once.
On a first reading, take "Diffusion", `Denoiser`, then `main`. To change it: a new block goes in
`Block` or `SideBlock`, a new loss in `Diffusion.denoising_losses` or `dpo_loss`, and new data in
`read_clip`.
Shapes: B clips; F, H, W frames, height and width in pixels, and f, h, w in latents; N video tokens;
L text tokens; C width. Pixels are (B, 3, F, H, W) and latents (B, f, channels, h, w).
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist  # our dist.py, not torch.distributed
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain import cli, debugging, lora, order, parameters, quantized, shared_flags, stopping
from plaintrain.cli import Args
from plaintrain.cogvideox import (
    clip_index,
    clip_lists,
    clip_page,
    clips,
    files,
    flags,
    frozen,
    point_clouds,
    pose_files,
    scene_files,
    tracking,
)
from plaintrain.cogvideox.clips import Clip, Crop
from plaintrain.cogvideox.files import Pipeline, TransformerConfig
from plaintrain.cogvideox.inputs import Inputs
from plaintrain.cogvideox.latent_cache import LatentCache
from plaintrain.cogvideox.vae import Codec, VaeConfig
from plaintrain.layers import LayerNorm, group, switch_dropout_off
from plaintrain.messages import UserError, entrypoint, progress, say
from plaintrain.runs import Result, tallies

Generators = Sequence[torch.Generator]  # one for each clip of a batch


# ---- Flags ---------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> Args:
    parser = cli.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--model", "--model-path", default="zai-org/CogVideoX1.5-5B-I2V", help="a diffusers folder, hub id or run")
    flag("--data", "--metadata-path", type=Path, help="a folder of clips, or a list of them")
    flag("--val-data", type=Path, help="held-out clips (default: a few from --data)")
    flag("--data-root", type=Path, help="what the list's paths start from (default: beside the list)")
    advice = "default: controlnetxs, the camera branch; or lora with --lora-rank"
    flag("--training-type", choices=["controlnetxs", "lora", "sft"], help=advice)
    options: dict = {"type": flags.resolution, "nargs": "+", "metavar": "FxHxW"}
    flag("--train-resolution", "--resolution", **options, help="a clip takes the nearest (default: the model's own)")
    advice = "frames taken a second, or all; auto thins a faster video towards the model's rate"
    flag("--fps", type=flags.frame_rate, default="auto", help=advice)
    flag("--bits", type=int, choices=[4, 8, 16], default=16, help="4 or 8 quantises the frozen blocks")
    flag("--stage", choices=["sft", "dpo"], default="sft", help="learn from clips, or from pairs of them")
    flag("--merge", type=cli.boolean, help="write --model with its LoRA folded in to --out-dir, and stop")
    flag("--precompute", type=cli.boolean, help="fill the cache of latents and embeddings, and stop")

    flag = parser.section("data")
    flag("--group-by", metavar="FIELD", help="rows that share it are held out together, as those of a video are")
    flag("--windows", type=cli.positive, default=1, help="the most clips to cut from one video")
    flag("--caption-dropout", type=cli.fraction, default=0.0, help="the share of clips that are shown no caption")
    flag("--keep-aspect-ratio", type=cli.boolean, default=True, help="crop the middle; false stretches")
    flag("--allow-switch-hw", type=cli.boolean, help="portrait and landscape clips each stay so")
    flag("--enable-align-factor", type=cli.boolean, help="scale each camera path by it, to metres")

    flag = parser.section("model")
    options = {"type": flags.sampling_type, "choices": ["uniform", "truncated_normal"]}
    advice = "default: uniform. RealCam-I2V's truncated_normal trains a camera branch only while noise is high"
    flag("--time-sampling-type", **options, help=advice)
    flag("--time-sampling-mean", type=cli.fraction, default=0.8, help="a share of the 1000 timesteps")
    flag("--time-sampling-std", type=cli.number(float, 1e-6), default=0.075, help="likewise")
    advice = "no camera below this (default: 600 under the truncated normal, else 0)"
    flag("--camera-condition-start-timestep", type=cli.number(int, 0, 1000), help=advice)
    flag("--image-latent-scale", type=cli.amount, help="of the first frame (default: as diffusers')")
    flag("--control-layers", type=cli.positive, help="the branch's blocks (default: the base's / 3)")
    flag("--control-width", type=cli.positive, default=128, help="its width, a multiple of 16")

    flag = parser.section("sampling")
    flag("--image", type=Path, help="--prompt's first frame: a picture, or a video that opens so")
    flag("--prompt-file", "--prompts", type=Path, help="a prompt a line; --image may then list a picture for each")
    flag("--camera", nargs="+", default=["zoom-in"], help=f"pose files, a+b, or: {' '.join(MOVES)}")
    flag("--camera-scale", type=cli.amount, default=1.0, help="how far --camera moves")
    flag("--focal-length", type=cli.number(float, 1e-3), default=0.5, help="a share of the long side")
    flag("--adapter", type=Path, help="a LoRA or camera checkpoint for --model, or RealCam-I2V's .pt")
    flag("--lora-scale", "--lora-strength", type=cli.amount, default=1.0, help="how strongly a LoRA acts")
    flag("--depth", type=Path, help="--image's, as .npy or a 16-bit PNG: its preview then steers the first steps")
    flag("--depth-scale", type=cli.number(float, 1e-9), help="metres a unit (default: 1, or 0.001 for whole numbers)")
    flag("--shape-until", type=cli.number(int, 0, 1001), default=900, help="the last timestep that it steers")
    flag("--preview", type=cli.boolean, help="write only that preview or, with --data, a page of its clips")
    flag("--negative-prompt", default="", help="what guidance steers away from")
    flag("--guidance-scale", type=cli.amount, default=6.0, help="1 turns it off, and halves the work")
    flag("--sampling-steps", type=cli.number(int, 1, 1001), default=25, help="of the DPM solver")
    flag("--gen-fps", type=cli.positive, default=16, help="frame rate of saved videos, unless the model has its own")

    flag = parser.section("DPO")
    flag("--ref-model", help="what the model is held close to (default: --model as it starts)")
    flag("--dpo-beta", type=cli.number(float, 1e-12), default=0.1, help="higher stays closer to it")
    flag("--dpo-weight-alpha", type=cli.amount, default=0.0, help="above 0, pairs of rare scores weigh more")
    flag("--dpo-weight-beta", type=cli.number(float, 1e-9), help="the frequency that weighs 1 (default: the largest)")

    flags.declare(parser)  # validation videos, and saving memory
    shared_flags.declare(parser, dist.OPTIMIZERS, team="sequence")
    args = parser.parse(argv)
    flags.check_flags(args)
    return args


# ---- The transformer -----------------------------------------------------------------------------


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm (DiT, arXiv 2212.09748): the timestep sets a norm's gain and bias."""
    return torch.addcmul(shift, x, 1 + scale)


def sinusoid(values: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): cosines, then sines."""
    cos, sin = kernels.rope_table(values, width, 10000)
    return torch.cat([cos, sin], dim=-1)[..., 0, :]


class TimeEmbedding(nn.Module):
    def __init__(self, n_in: int, width: int) -> None:
        super().__init__()
        self.n_in = n_in
        self.linear_1 = nn.Linear(n_in, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, t: Tensor) -> Tensor:
        inner = F.silu(self.linear_1(sinusoid(t, self.n_in)))
        return self.linear_2(inner)[:, None]  # (B, 1, width)


class Attention(nn.Module):
    """Every token sees every other, across all frames."""

    def __init__(self, C: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.to_q = nn.Linear(C, C)
        self.to_k = nn.Linear(C, C)
        self.to_v = nn.Linear(C, C)
        self.to_out = nn.Sequential(nn.Linear(C, C))
        self.norm_q = LayerNorm(head_dim, 1e-6)
        self.norm_k = LayerNorm(head_dim, 1e-6)

    def forward(self, x: Tensor, rope: Tensor | None, attend: kernels.Attend = kernels.attention) -> Tensor:
        q = rearrange(self.to_q(x), "b n (h d) -> b n h d", d=self.head_dim)
        k = rearrange(self.to_k(x), "b n (h d) -> b n h d", d=self.head_dim)
        v = rearrange(self.to_v(x), "b n (h d) -> b n h d", d=self.head_dim)
        q = self.norm_q(q)
        k = self.norm_k(k)
        if rope is not None:  # CogVideoX pairs neighbours. Reordering q and k alike keeps q . k
            q = kernels.rotate(rearrange(q, "b n h (d pair) -> b n h (pair d)", pair=2), rope)
            k = kernels.rotate(rearrange(k, "b n h (d pair) -> b n h (pair d)", pair=2), rope)
        mixed = rearrange(attend(q, k, v), "b n h d -> b n (h d)")
        return self.to_out(mixed)


class FeedForward(nn.Module):
    at_once = 8192  # tokens. The inner layer is the widest tensor there is, and backward needs two more like it.

    def __init__(self, C: int) -> None:
        super().__init__()
        self.net = group(**{"0": group(proj=nn.Linear(C, 4 * C)), "2": nn.Linear(4 * C, C)})

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.at_once:
            return torch.cat([self.forward(part) for part in x.split(self.at_once, dim=1)], dim=1)
        inner = F.gelu(self.net["0"].proj(x), approximate="tanh")
        return self.net["2"](inner)


class Block(nn.Module):
    """Text and video share the layers, but the timestep shifts, scales and gates each its own way."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        C = config.width
        time = config.time_embed_dim
        self.norm1 = group(linear=nn.Linear(time, 6 * C), norm=LayerNorm(C, config.norm_eps))
        self.norm2 = group(linear=nn.Linear(time, 6 * C), norm=LayerNorm(C, config.norm_eps))
        self.attn1 = Attention(C, config.attention_head_dim)
        self.ff = FeedForward(C)

    def forward(
        self,
        text: Tensor,
        video: Tensor,
        time: Tensor,
        rope: Tensor | None,
        attend: kernels.Attend = kernels.attention,
    ) -> tuple[Tensor, Tensor]:
        attention = functools.partial(self.attn1, rope=rope, attend=attend)
        text, video = gated_residual(attention, self.norm1, text, video, time)
        text, video = gated_residual(self.ff, self.norm2, text, video, time)
        return text, video


def gated_residual(layer: Callable, ada: Any, text: Tensor, video: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """x + gate * layer(modulate(norm(x))), for text (B, L, C) and video (B, N, C) together."""
    controls = ada.linear(F.silu(time))  # (B, 1, 6 C)
    shift, scale, gate, text_shift, text_scale, text_gate = controls.chunk(6, dim=-1)
    text_in = modulate(ada.norm(text), text_shift, text_scale)
    video_in = modulate(ada.norm(video), shift, scale)
    y = layer(torch.cat([text_in, video_in], dim=1))  # (B, L + N, C)
    L = text.shape[1]
    return text.addcmul(text_gate, y[:, :L]), video.addcmul(gate, y[:, L:])


def patch_layer(channels: int, width: int, config: TransformerConfig) -> nn.Module:
    p = config.patch_size
    if config.patch_size_t:
        return nn.Linear(channels * config.patch_size_t * p * p, width)
    return nn.Conv2d(channels, width, p, stride=p, bias=config.patch_bias)


def patch_sizes(config: TransformerConfig) -> dict[str, int]:
    """The latent frames, height and width that make one token."""
    return {"dt": config.patch_size_t or 1, "dy": config.patch_size, "dx": config.patch_size}


def to_tokens(latent: Tensor, layer: Any, config: TransformerConfig) -> Tensor:
    """(B, f, channels, h, w) -> (B, N, C). A convolution that never overlaps is a linear layer."""
    pattern = "b (t dt) c (y dy) (x dx) -> b (t y x) (c dt dy dx)"
    patches = rearrange(latent, pattern, **patch_sizes(config))
    bias = getattr(layer, "base_layer", layer).bias
    return F.linear(patches, layer.weight.flatten(1), bias)


def pad_front(latent: Tensor, config: TransformerConfig) -> Tensor:
    """The 1.5 models take latent frames in pairs, so an odd count gets a copy of the first."""
    missing = -latent.shape[1] % (config.patch_size_t or 1)
    return torch.cat([latent[:, :missing], latent], dim=1)


def token_places(shape: Sequence[int], config: TransformerConfig, device: torch.device) -> tuple[Tensor, list[int]]:
    """Each video token's (t, y, x) as (N, 3), and the size of that grid."""
    _, f, _, h, w = shape
    grid = [f // (config.patch_size_t or 1), h // config.patch_size, w // config.patch_size]
    axes = [torch.arange(size, device=device).float() for size in grid]
    return torch.cartesian_prod(*axes), grid


def video_rope(
    shape: Sequence[int],
    head_dim: int,
    text_tokens: int,
    config: TransformerConfig,
    device: torch.device,
) -> Tensor:
    """A quarter of each head turns with time, the rest with height and width. Text does not turn."""
    places, (_, down, across) = token_places(shape, config, device)
    if not config.patch_size_t:  # the 1.0 models fit any grid into the one they were trained on
        own_down = config.sample_height // config.patch_size
        own_across = config.sample_width // config.patch_size
        zoom = min(own_down / down, own_across / across)
        places[:, 1] = centre_within(places[:, 1], down, own_down, zoom)
        places[:, 2] = centre_within(places[:, 2], across, own_across, zoom)
    t, y, x = F.pad(places, (0, 0, text_tokens, 0)).T
    tables = [
        kernels.rope_table(t, head_dim // 4, 10000),
        kernels.rope_table(y, head_dim // 8 * 3, 10000),
        kernels.rope_table(x, head_dim // 8 * 3, 10000),
    ]
    return torch.cat(tables, dim=-1)


def centre_within(places: Tensor, size: int, room: int, zoom: float) -> Tensor:
    """Places from range(size), zoomed into the middle of range(room), as diffusers rounds them."""
    start = round((room - round(zoom * size)) / 2)
    last = (start + round(zoom * size)) * (size - 1) / size
    return start + places * (last - start) / max(1, size - 1)


class Transformer(nn.Module):
    """Under the names of diffusers' CogVideoXTransformer3DModel. `Denoiser` runs its blocks."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        C = config.width
        time = config.time_embed_dim
        self.patch_embed = group(
            proj=patch_layer(config.in_channels, C, config),
            text_proj=nn.Linear(config.text_embed_dim, C),
        )
        if config.use_learned_positional_embeddings:
            per_frame = config.sample_height * config.sample_width // config.patch_size**2
            tokens = config.max_text_seq_length + latent_frames(config.sample_frames) * per_frame
            zeros = torch.zeros(1, tokens, C)
            self.patch_embed.pos_embedding = nn.Parameter(zeros, requires_grad=False)
        self.time_embedding = TimeEmbedding(C, time)
        ofs = config.ofs_embed_dim
        self.ofs_embedding = TimeEmbedding(ofs, ofs) if ofs else None
        self.transformer_blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm_final = LayerNorm(C, config.norm_eps)
        self.norm_out = group(linear=nn.Linear(time, 2 * C), norm=LayerNorm(C, config.norm_eps))
        self.proj_out = nn.Linear(C, config.out_channels * math.prod(patch_sizes(config).values()))

    def embed(self, latent: Tensor, text: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The first block's inputs: text, video, time and rope."""
        config = self.config
        L = text.shape[1]
        text = self.patch_embed.text_proj(text)
        video = to_tokens(latent, self.patch_embed.proj, config)

        # The 2B model adds fixed positions, the 5B ones rotate, and 5B-I2V adds learned ones too.
        is_learned = config.use_learned_positional_embeddings
        if is_learned and 4 * latent.shape[1] - 3 == config.sample_frames:
            positions = self.patch_embed.pos_embedding.to(video.dtype)
            text = text + positions[:, :L]
            video = video + positions[:, L:]
        elif is_learned or not config.use_rotary_positional_embeddings:
            video = video + self.fixed_positions(latent).to(video.dtype)
        rope = None
        if config.use_rotary_positional_embeddings:
            rope = video_rope(latent.shape, config.attention_head_dim, L, config, t.device)

        time = self.time_embedding(t)
        if self.ofs_embedding is not None:  # a second condition, which everyone keeps at 2
            time = time + self.ofs_embedding(torch.full_like(t, 2))
        return text, video, time, rope

    def fixed_positions(self, latent: Tensor) -> Tensor:
        """(N, C), with sines before cosines."""
        config = self.config
        places, _ = token_places(latent.shape, config, latent.device)
        t, y, x = places.T
        parts = [
            sinusoid(t / config.temporal_interpolation_scale, config.width // 4),
            sinusoid(x / config.spatial_interpolation_scale, config.width // 8 * 3),
            sinusoid(y / config.spatial_interpolation_scale, config.width // 8 * 3),
        ]
        return torch.cat([part.roll(part.shape[-1] // 2, -1) for part in parts], dim=-1)

    def unembed(
        self,
        video: Tensor,
        time: Tensor,
        shape: Sequence[int],
        split: dist.SequenceShards | None = None,
    ) -> Tensor:
        """(B, N, C) -> a latent of the input's frames, height and width."""
        shift, scale = self.norm_out.linear(F.silu(time)).chunk(2, dim=-1)
        video = self.norm_out.norm(self.norm_final(video))
        patches = self.proj_out(modulate(video, shift, scale))
        if split:
            patches = split.gather(patches)
        p = self.config.patch_size
        sizes = patch_sizes(self.config) | {"y": shape[3] // p, "x": shape[4] // p}
        return rearrange(patches, "b (t y x) (c dt dy dx) -> b (t dt) c (y dy) (x dx)", **sizes)


# ---- Latents and noise ---------------------------------------------------------------------------


def latent_frames(frames: int) -> int:
    """The VAE keeps frame 0 alone, so that a picture is a video too, and merges the rest in fours."""
    return (frames + 3) // 4


def noise(shape: Sequence[int], generators: Generators, device: torch.device) -> Tensor:
    """Each clip has its own generator, so its noise is the same in any batch and on any rank."""
    draws = [torch.randn(shape[1:], generator=generator) for generator in generators]
    return torch.stack(draws).to(device)


def noise_on(mesh: dist.Mesh, shape: Sequence[int], generators: Generators) -> Tensor:
    """`noise`, brought to the device without making the host wait."""
    return mesh.move(noise(shape, generators, torch.device("cpu")))


def draw_latent(moments: Tensor, generators: Generators, mesh: dist.Mesh | None = None) -> Tensor:
    """An encoder's mean and log-variance -> a latent (B, f, channels, h, w)."""
    mesh = mesh or dist.Mesh(device=moments.device)
    mean, log_variance = moments.float().chunk(2, dim=1)
    deviation = (log_variance.clamp(-30, 20) / 2).exp()
    latent = mean + deviation * noise_on(mesh, mean.shape, generators)
    return latent.transpose(1, 2)


# ---- Cameras -------------------------------------------------------------------------------------
# OpenCV's axes: x right, y down, z ahead. A pose is camera-to-world, (4, 4), and the world is the
# first frame's camera.

MOVES = {  # where the camera goes, and how far it turns right in radians
    "static": ((0, 0, 0), 0),
    "pan-left": ((-1, 0, 0), 0),
    "pan-right": ((1, 0, 0), 0),
    "pan-up": ((0, -1, 0), 0),
    "pan-down": ((0, 1, 0), 0),
    "zoom-in": ((0, 0, 1), 0),
    "zoom-out": ((0, 0, -1), 0),
    "turn-left": ((0, 0, 0), -0.35),
    "turn-right": ((0, 0, 0), 0.35),
    "orbit-left": ((0, 0, 0), 0.35),
    "orbit-right": ((0, 0, 0), -0.35),
}


def plucker_rays(poses: Tensor, intrinsics: Tensor, height: int, width: int) -> Tensor:
    """Each pixel's line of sight, as (origin x direction, direction). This is all the model is told.

    poses (B, F, 4, 4), and intrinsics (B, 4) in pixels -> (B, 6, F, H, W).
    """
    fx, fy, cx, cy = intrinsics.T[:, :, None, None]
    x = (torch.arange(width, device=poses.device) + 0.5 - cx) / fx
    y = (torch.arange(height, device=poses.device)[:, None] + 0.5 - cy) / fy
    towards = torch.stack(torch.broadcast_tensors(x, y, torch.ones_like(x)), dim=1)
    direction = F.normalize(towards, dim=1)  # (B, 3, H, W), in the camera's own axes
    turn = poses[..., :3, :3]
    origin = poses[..., :3, 3:]
    with torch.autocast(poses.device.type, enabled=False):  # both halves are linear in `direction`
        to_ray = torch.cat([torch.linalg.cross(origin, turn, dim=2), turn], dim=2)  # (B, F, 6, 3)
        return torch.einsum("bfij,bjyx->bifyx", to_ray, direction)


def relative_poses(world_to_camera: Any, scale: float = 1, name: str = "camera_extrinsics") -> Tensor:
    """World-to-camera matrices (F, 3 or 4, 4) -> poses, with distances multiplied by `scale`."""
    matrices = pose_files.checked_matrices(world_to_camera, name)  # (F, 4, 4)
    poses = matrices[0] @ matrices.inverse()
    poses[:, :3, 3] *= scale
    return poses


def rotation(vector: Tensor) -> Tensor:
    """The turn about this axis, by its length in radians."""
    skew = torch.linalg.cross(torch.eye(3).to(vector), vector[None])
    return torch.linalg.matrix_exp(skew)


def named_path(name: str, frames: int, scale: float = 1) -> Tensor:
    """(frames, 4, 4). An orbit turns about a point 3 units ahead, other moves about the camera."""
    goal, turn = MOVES[name]
    pivot = torch.tensor([0, 0, 3 if name.startswith("orbit") else 0]).double()
    poses = torch.eye(4).double().repeat(frames, 1, 1)
    for pose, done in zip(poses, torch.linspace(0, scale, frames).double(), strict=True):
        pose[:3, :3] = rotation(done * torch.tensor([0, turn, 0]).double())
        pose[:3, 3] = done * torch.tensor(goal) + pivot - pose[:3, :3] @ pivot
    return poses


def moves_in_a_row(names: Sequence[str], frames: int, scale: float = 1) -> Tensor:
    """Each takes an equal share of the time, and starts where the camera then is and as it then faces."""
    if len(names) == 1:
        return named_path(names[0], frames, scale)
    poses = torch.eye(4).double().repeat(frames, 1, 1)
    for number, name in enumerate(names):
        done = (torch.linspace(0, len(names), frames) - number).clamp(0, 1)
        poses = poses @ torch.stack([named_path(name, 2, scale * share)[1] for share in done.tolist()])
    return poses


def interpolate_path(poses: Tensor, frames: int) -> Tensor:
    """Evenly spaced poses. A blend of two rotations is no rotation, so turns go about their axis."""
    result = poses[:1].repeat(frames, 1, 1)
    places = torch.linspace(0, len(poses) - 1, frames).tolist()
    for pose, place in zip(result, places, strict=True):
        before = poses[math.floor(place)]
        after = poses[math.ceil(place)]
        share = place % 1
        turn = before[:3, :3].T @ after[:3, :3]
        axis = torch.linalg.svd(turn - torch.eye(3)).Vh[-1]  # what the turn leaves alone
        twice_sine = axis @ (turn - turn.T)[[2, 0, 1], [1, 2, 0]]
        angle = torch.atan2(twice_sine, turn.trace() - 1)
        pose[:3, :3] = before[:3, :3] @ rotation(share * angle * axis)
        pose[:3, 3] = before[:3, 3].lerp(after[:3, 3], share)
    return result


def poses_along(camera: str, frames: int, scale: float) -> Tensor:
    """What one --camera names: a move, several in a row, or a file of poses."""
    moves = [move.strip() for move in camera.lower().replace("_", "-").split("+")]
    if set(moves) <= set(MOVES):
        return moves_in_a_row(moves, frames, scale)
    if not Path(camera).is_file():
        raise UserError(f"--camera {camera} is neither a pose file nor one of: {' '.join(MOVES)}")
    _, matrices = pose_files.read_pose_file(Path(camera))
    pose_files.check_rigid(matrices, camera)
    return interpolate_path(relative_poses(matrices, scale, camera), frames)


class Camera:
    """A batch's poses. The model leaves their latent here, so a sampler's steps encode them once."""

    def __init__(
        self, poses: Tensor, intrinsics: Tensor, generators: Generators, mesh: dist.Mesh | None = None
    ) -> None:
        self.poses = poses
        self.intrinsics = intrinsics
        self.generators = generators  # for the latent's noise
        self.mesh = mesh
        self.latent: Tensor | None = None


# ---- ControlNet-XS -------------------------------------------------------------------------------
# A thin second transformer (arXiv 2312.06573) carries the camera. Before each of the base's first
# blocks it reads the video tokens, takes one step of its own, and writes back. Its writes start at
# zero, so training starts from the base's own behaviour.


class Projector(nn.Module):
    """From the base's width to the branch's, or back."""

    def __init__(self, n_in: int, n_out: int, width: int) -> None:
        super().__init__()
        self.scale_shift_linear = nn.Linear(width, 2 * n_in)
        self.gate_linear = nn.Linear(width, n_out)
        self.norm = LayerNorm(n_in)
        inner = 4 * width
        self.mlp = nn.Sequential(nn.Linear(n_in, inner), nn.GELU("tanh"), nn.Linear(inner, n_out))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.scale_shift_linear(F.silu(time)).chunk(2, dim=-1)  # the weights' order
        gate = self.gate_linear(F.silu(time))
        return gate * self.mlp(modulate(self.norm(x), shift, scale))


class SideBlock(nn.Module):
    """A `Block` with no text."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.norm1 = group(linear=nn.Linear(C, 3 * C), norm=LayerNorm(C))
        self.norm2 = group(linear=nn.Linear(C, 3 * C), norm=LayerNorm(C))
        self.attn1 = Attention(C, head_dim=16)
        self.ff = FeedForward(C)

    def forward(self, side: Tensor, time: Tensor, rope: Tensor, attend: kernels.Attend = kernels.attention) -> Tensor:
        shift, scale, gate = self.norm1.linear(F.silu(time)).chunk(3, dim=-1)
        y = modulate(self.norm1.norm(side), shift, scale)
        side = side.addcmul(gate, self.attn1(y, rope, attend))

        shift, scale, gate = self.norm2.linear(F.silu(time)).chunk(3, dim=-1)
        y = modulate(self.norm2.norm(side), shift, scale)
        return side.addcmul(gate, self.ff(y))


class ControlNet(nn.Module):
    """Under the tensor names of RealCam-I2V's released weights."""

    def __init__(self, config: TransformerConfig, layers: int, C: int = 128, **codec_options: bool) -> None:
        super().__init__()
        self.config = config
        # The rays go through the VAE's own encoder, at a quarter of its width.
        encoder = VaeConfig(
            in_channels=6,
            latent_channels=C,
            block_out_channels=[C // 4, C // 2, C // 2, C],
            layers_per_block=1,
            norm_num_groups=C // 16,
            sample_height=768,
            sample_width=1360,
        )
        self.vae_encoder = Codec(encoder, "encoder", **codec_options)
        self.emb_projector = nn.Linear(config.time_embed_dim, C)
        self.transformer = group(
            patch_embed=group(proj=patch_layer(C, C, config)),
            camera_condition_gft_beta_embedding=TimeEmbedding(C, C),
            transformer_blocks=nn.ModuleList(SideBlock(C) for _ in range(layers)),
        )
        self.down_projectors = nn.ModuleList(Projector(config.width, C, C) for _ in range(layers))
        self.up_projectors = nn.ModuleList(Projector(C, config.width, C) for _ in range(layers))

    def embed(self, camera: Camera, time: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The first side block's inputs: side, time and rope."""
        if camera.latent is None:
            rays = plucker_rays(camera.poses, camera.intrinsics, 8 * shape[3], 8 * shape[4])
            latent = draw_latent(self.vae_encoder(rays), camera.generators, camera.mesh)
            camera.latent = pad_front(latent, self.config)
        side = to_tokens(camera.latent, self.transformer.patch_embed.proj, self.config)
        beta = time.new_ones(1)  # an input that the released weights expect, and that is always 1
        time = self.emb_projector(time) + self.transformer.camera_condition_gft_beta_embedding(beta)
        return side, time, video_rope(shape, 16, 0, self.config, time.device)

    @staticmethod
    def first_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if name.endswith("conv_out.conv.bias"):  # upstream's variance of 1 drowns the camera
            return torch.tensor([0.0, -8.0]).repeat_interleave(shape[0] // 2)
        if len(shape) == 1:  # a gain or a bias
            return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
        if re.search(r"scale_shift_linear|gate_linear|norm\d\.linear|embedding\.linear_2", name):
            return torch.zeros(shape)
        uniform = 2 * torch.rand(shape, generator=generator) - 1
        if len(shape) == 2:
            return uniform * (6 / sum(shape)) ** 0.5  # Xavier
        return uniform * math.prod(shape[1:]) ** -0.5


class Denoiser(nn.Module):
    """The base and, perhaps, the camera branch: (noisy latent, text, timestep, camera) -> v."""

    def __init__(self, transformer: Transformer, control: ControlNet | None) -> None:
        super().__init__()
        self.transformer = transformer
        self.control = control
        self.config = transformer.config

    @property
    def blocks(self) -> list[nn.Module]:
        blocks = list(self.transformer.transformer_blocks)
        if self.control:
            blocks += self.control.transformer.transformer_blocks
        return blocks

    def forward(
        self,
        latent: Tensor,
        text: Tensor,
        t: Tensor,
        camera: Camera | None = None,
        mesh: dist.Mesh | None = None,
    ) -> Tensor:
        """Given a `mesh`, its team shares the tokens out between the first layer and the last."""
        text, video, time, rope = self.transformer.embed(latent, text, t)
        control = self.control if camera else None
        if control and camera:
            side, side_time, side_rope = control.embed(camera, time, latent.shape)

        base_attend: kernels.Attend = kernels.attention
        side_attend = base_attend
        video_shards = None
        if mesh and mesh.team.size > 1:  # the base attends over text and video, the branch over video
            L = text.shape[1]
            N = video.shape[1]
            shards = dist.shard_sequence([0, L + N], causal=False, mesh=mesh)
            video_shards = shards.among(np.arange(L, L + N))
            text = shards.take(text)
            video = video_shards.take(video)
            if rope is not None:
                rope = shards.take(rope)
            if control:
                side = video_shards.take(side)
                side_rope = video_shards.take(side_rope)
            base_attend = shards.attend
            side_attend = video_shards.attend

        for i, block in enumerate(self.transformer.transformer_blocks):
            if control and i < len(control.up_projectors):
                side_block = control.transformer.transformer_blocks[i]
                side = side + control.down_projectors[i](video, side_time)  # read
                side = side_block(side, side_time, side_rope, side_attend)
                video = video + control.up_projectors[i](side, side_time)  # write back
            text, video = block(text, video, time, rope, base_attend)
        return self.transformer.unembed(video, time, latent.shape, video_shards).float()


# ---- Building it ---------------------------------------------------------------------------------


def assemble(pipe: Pipeline, adapter: dict | None, args: Args) -> Denoiser:
    """The model on the meta device, where it costs nothing."""
    options = {
        "slicing": args.enable_slicing,
        "tiling": args.enable_tiling,
        "recompute": bool(args.recompute or args.keep_attention or args.keep_attention_layers),
    }

    def build() -> Denoiser:
        control = None
        if args.control:
            control = ControlNet(pipe.config, args.control_layers, args.control_width, **options)
        return Denoiser(Transformer(pipe.config), control)

    model = parameters.on_meta(build, args.seed)
    added = parameters.added_to(model, pipe.weights, files.OWN_LAYERS)  # by a fork; these train in full
    if args.bits < 16:  # the blocks are nearly all of the weights
        kind = args.quant_type if args.bits == 4 else "int8"
        quantized.quantize_linears(model.transformer.transformer_blocks, kind, args.double_quant, added)
    if adapter:
        lora.add_adapters(model.transformer, adapter, added)
    if args.stage == "dpo":  # or model and reference would differ by chance
        switch_dropout_off(model)
    if not args.training:
        model.requires_grad_(False)
        lora.rescale(model, args.lora_scale)
    elif args.control:
        for parameter in set(model.transformer.parameters()) - set(added):
            parameter.requires_grad_(False)
    return model


def build_model(
    pipe: Pipeline, adapter: dict | None, args: Args, mesh: dist.Mesh, flops: float = 0, steps: int = 0
) -> Denoiser:
    """The values are filled in last, so that each rank makes room for only its shard."""

    def fresh(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if not name.startswith("control.") or pipe.addon:
            raise UserError(f"the weights of --model or --adapter lack {name}; are they complete?")
        return ControlNet.first_value(name, shape, generator)

    model = assemble(pipe, adapter, args)
    # FSDP slices a weight's first dimension, and this one's is 1.
    whole = [x for name, x in model.named_parameters() if name.endswith("pos_embedding")]
    dist.prepare(model, model.blocks, args, mesh, flops, whole, steps)
    is_final = args.eval_only or args.prompt is not None
    parameters.load_weights(model, pipe.weights, mesh, args.seed, fresh, files.OWN_LAYERS, is_final)
    return model


def count_tokens(pipe: Pipeline, args: Args, shape: Sequence[int] | None = None) -> tuple[int, float]:
    """A clip's video tokens, and the FLOPs of the blocks' forward and backward pass over it."""
    config = pipe.config
    frames, height, width = shape or args.train_resolution
    per_frame = height * width // (pipe.vae.shrink * config.patch_size) ** 2
    N = math.ceil(latent_frames(frames) / (config.patch_size_t or 1)) * per_frame
    tokens = N + config.max_text_seq_length
    per_weight = 6 if args.training_type == "sft" else 4  # frozen weights need no gradient
    per_token = config.width * (per_weight * 12 * config.width + 12 * tokens)
    flops = config.num_layers * tokens * per_token
    if args.control:  # a narrow block, and the projectors that read from the base and write back
        W = args.control_width
        flops += args.control_layers * N * W * (6 * (12 * W + 2 * config.width) + 12 * N)
    return N, flops


# ---- Clips ---------------------------------------------------------------------------------------


def read_clip(where: str, row: dict, root: Path, cache: Cache, args: Args) -> Clip:
    """One row of the list. Its first F frames at --fps are the ones that train, unless --windows says otherwise."""
    video = clip_lists.video_of(row, root)
    caption = clip_lists.caption_of(row)
    lens = torch.ones(4)  # fx, fy, cx, cy, as shares of the video's width and height
    path = None  # a pose for each of the video's frames
    if args.control:
        lens, extrinsics = pose_files.camera_of(row, root)
        scale = pose_files.align_factor_of(row) if args.enable_align_factor else 1
        path = relative_poses(extrinsics, scale)
    facts = cache.video_facts(video)
    crop, frames = clips.cut(video, facts, path, row, args, cache.pipe.config.rate)
    poses = torch.eye(4).repeat(len(frames), 1, 1)
    if path is not None:  # the world is the camera of the clip's own first frame
        poses = path[frames[0]].inverse() @ path[frames]
    return Clip(
        where=where,
        video=video,
        caption=caption,
        crop=crop,
        content=facts["content"],
        poses=poses.float().numpy(),
        intrinsics=crop.intrinsics(lens).float().numpy(),
        frames=frames,
        rate=facts.get("rate"),
    )


class Batch(NamedTuple):
    latents: Tensor  # (B, f, channels, h, w), already scaled
    images: Tensor  # (B, 3, H, W): the first frames, in 8 bits
    texts: Tensor  # (B, L, C)
    poses: Tensor  # (B, F, 4, 4)
    intrinsics: Tensor  # (B, 4)
    numbers: list[int]  # of the clips, and each twice for DPO's pairs; empty if the batch is only padding


class Cache(LatentCache):
    """What goes into the cache of latents and text embeddings, and what comes out."""

    def encode(self, vae: Callable, pixels: Tensor, clip: Clip) -> Tensor:
        """(3, F, H, W) in 8 bits -> a latent of about unit variance, drawn once and for all."""
        moments = vae(self.mesh.move(pixels[None]) / 127.5 - 1)
        (latent,) = draw_latent(moments, [order.generator(clip.content)], self.mesh)
        return latent * self.pipe.vae.scaling_factor

    def batch(self, clips: Sequence[Clip], numbers: list[int]) -> Batch:
        """With no numbers, one clip of weight 0: this rank must still take part in the step."""
        # A pair lies side by side: chosen, then rejected.
        chosen = [side for number in numbers or [0] for side in clips[number].sides]
        stored = [self.stored(clip) for clip in chosen]
        return Batch(
            latents=torch.stack([tensors["latent"] for tensors in stored]),
            images=torch.stack([tensors["image"] for tensors in stored]),
            texts=torch.stack([self.text(clip.caption) for clip in chosen]),
            poses=torch.from_numpy(np.stack([clip.poses for clip in chosen])),
            intrinsics=torch.from_numpy(np.stack([clip.intrinsics for clip in chosen])),
            numbers=np.repeat(numbers, len(chosen[0].sides)).tolist(),
        )


def load_data(cache: Cache, args: Args, mesh: dist.Mesh) -> tuple[Sequence[Clip], Sequence[Clip], list[Scene]]:
    """Training clips, held-out clips, and the scenes to make when validating, all of them cached."""
    scenes = listed_scenes(cache.pipe, args)
    texts = [""] if args.caption_dropout else []  # besides the captions
    if args.do_validation:
        texts += [args.negative_prompt, *(scene.prompt for scene in scenes)]
    train, val = clip_index.open_data(read_clip, cache, texts)
    if len(clip_index.count_shapes(train, val)) > 1:
        flags.take_one_clip_at_a_time(args)
    if args.do_validation and not scenes:
        scenes = [scene_of(clip, cache) for clip in (val or train)[: mesh.dp_size]]
    say(f"data:   {clip_index.describe(train, val, args)}")
    return train, val, scenes


def drop_captions(batch: Batch, blank: Tensor, share: float, *seed: Any) -> Batch:
    """Guidance compares with what the model makes of no caption, so that is trained too (arXiv 2207.12598)."""
    texts = batch.texts.clone()
    for text, number in zip(texts, batch.numbers, strict=False):
        if torch.rand((), generator=order.generator(*seed, number, "caption")) < share:
            text.copy_(blank)
    return batch._replace(texts=texts)


# ---- Diffusion -----------------------------------------------------------------------------------
# At timestep t, with a the share of signal,    noisy = sqrt(a) * clean + sqrt(1 - a) * noise
# and the model predicts                            v = sqrt(a) * noise - sqrt(1 - a) * clean
# That still means something at a = 0, where predicting the noise would not (arXiv 2305.08891).


def signal_shares(pipe: Pipeline) -> Tensor:
    """a for each of the 1000 timesteps, in float64."""
    beta_start, beta_end, shift = files.read_scheduler(pipe)
    betas = torch.linspace(beta_start**0.5, beta_end**0.5, 1000, dtype=torch.float64) ** 2
    a = (1 - betas).cumprod(0)
    a = a / (shift + (1 - shift) * a)  # divides the signal-to-noise ratio by `shift`
    root = a.sqrt()
    root = (root - root[-1]) * root[0] / (root[0] - root[-1])  # so that the last is exactly 0
    return root**2


def draw_timestep(generator: torch.Generator, args: Args) -> int:
    u = torch.rand((), generator=generator, dtype=torch.float64)
    low = args.camera_condition_start_timestep / 1000
    if args.time_sampling_type == "uniform":
        return int(1000 * (low + u * (1 - low)))
    # A normal, cut to [low, 1]: its inverse CDF at a point between those of the two bounds.
    mean = args.time_sampling_mean
    std = args.time_sampling_std
    below, above = torch.special.ndtr((torch.tensor([low, 1.0]).double() - mean) / std)
    share = mean + std * torch.special.ndtri(below.lerp(above, u))
    return int((1000 * share).clamp(args.camera_condition_start_timestep, 999))


def generators_of(batch: Batch, *seed: Any) -> Generators:
    """The two clips of a pair have one number, and so get the same timestep and noise."""
    return [order.generator(*seed, number) for number in batch.numbers or [0] * len(batch.latents)]


class Diffusion:
    """What training and sampling share: the noise levels, and how the first frame is shown."""

    def __init__(self, pipe: Pipeline, args: Args, mesh: dist.Mesh) -> None:
        self.pipe = pipe
        self.args = args
        self.mesh = mesh
        self.a = signal_shares(pipe)
        self.encode = frozen.load_vae("encoder", pipe, args, mesh) if pipe.config.takes_image else None

    def denoising_losses(self, model: Denoiser, batch: Batch, *seed: Any) -> Tensor:
        """What is trained: each clip's mean squared error on v. Its noise depends on `seed` and its number alone."""
        mesh = self.mesh
        generators = generators_of(batch, *seed)
        t = torch.tensor([draw_timestep(generator, self.args) for generator in generators])
        eps = noise_on(mesh, pad_front(batch.latents, model.config).shape, generators)
        v, target = self.predict(model, batch, t, eps, generators)
        losses = (v - target).square().flatten(1).mean(1)

        weight = 1 if batch.numbers else 0  # a batch of padding counts for nothing
        return losses * (weight / mesh.team.size)  # every member of a team has the whole of v

    def predict(
        self, model: Denoiser, batch: Batch, t: Tensor, eps: Tensor, generators: Generators
    ) -> tuple[Tensor, Tensor]:
        """What the model makes of the clips under this noise, and what it should. Validation shares this."""
        mesh = self.mesh
        a = self.a[t].view(-1, 1, 1, 1, 1)
        signal = mesh.move(a.sqrt().float())
        sigma = mesh.move((1 - a).sqrt().float())

        clean = pad_front(batch.latents.float(), model.config)
        noisy = signal * clean + sigma * eps
        target = signal * eps - sigma * clean

        picture = self.condition(self.roughen(batch.images, generators), clean.shape, generators)
        camera = Camera(batch.poses, batch.intrinsics, generators, mesh)
        inputs = torch.cat([noisy, picture], dim=2)
        return model(inputs, batch.texts, mesh.move(t), camera, mesh=mesh), target

    def roughen(self, images: Tensor, generators: Generators) -> Tensor:
        """A little noise on the picture keeps the model from just copying it into every frame."""
        strength = (-3 + 0.5 * noise_on(self.mesh, (len(images), 1, 1, 1), generators)).exp()
        return images / 127.5 - 1 + strength * noise_on(self.mesh, images.shape, generators)

    def condition(self, pixels: Tensor, like: Sequence[int], generators: Generators) -> Tensor:
        """Channels to go beside a latent of this shape: the picture's latent, and then zeros."""
        B, f, channels, h, w = like
        if self.encode is None:  # a text-to-video model
            return torch.zeros(B, f, 0, h, w, device=self.mesh.device)
        first = draw_latent(self.encode(pixels[:, :, None]), generators, self.mesh)
        first = first * self.args.image_latent_scale
        return torch.cat([first, first.new_zeros(B, f - 1, channels, h, w)], dim=1)

    def sample(self, model: Denoiser, scene: Scene, texts: Tensor, generator: torch.Generator) -> Tensor:
        """A latent for the VAE's decoder, from pure noise. `texts` is (negative prompt, prompt)."""
        args = self.args
        mesh = self.mesh
        vae = self.pipe.vae
        f = latent_frames(len(scene.poses))
        h, w = (side // vae.shrink for side in scene.image.shape[1:])
        shape = (1, f + -f % (model.config.patch_size_t or 1), vae.latent_channels, h, w)
        picture = self.condition(mesh.move(scene.image[None]) / 127.5 - 1, shape, [generator])
        poses = mesh.move(scene.poses[None].float())
        intrinsics = mesh.move(scene.intrinsics[None].float())
        camera = Camera(poses, intrinsics, [order.generator(args.seed)], mesh)
        texts = mesh.move(texts[1:] if args.guidance_scale == 1 else texts)

        def predict(x: Tensor, t: int) -> Tensor:
            """Classifier-free guidance: v_negative + scale * (v_prompt - v_negative)."""
            inputs = torch.cat([x, picture], dim=2).expand(len(texts), -1, -1, -1, -1)
            times = torch.full((len(texts),), t, device=mesh.device)
            steering = camera if t >= args.camera_condition_start_timestep else None
            v = model(inputs, texts, times, steering, mesh=mesh)
            return v[:1] + args.guidance_scale * (v[-1:] - v[:1])

        steer = self.shaping(scene.preview) if scene.preview else None
        x = dpm_solve(predict, lambda: noise_on(mesh, shape, [generator]), self.a, args.sampling_steps, steer)
        return x[:, -f:].transpose(1, 2) / vae.scaling_factor

    def shaping(self, preview: point_clouds.Preview) -> Callable[[Tensor, int], Tensor]:
        """RealCam-I2V's noise shaping: while the layout is settled, x is the noised preview where that is known."""
        assert self.encode is not None
        mesh = self.mesh
        config = self.pipe.config
        generators = [order.generator(self.args.seed, "shaping")]
        moments = self.encode(mesh.move(preview.pixels[None]) / 127.5 - 1)
        known = pad_front(draw_latent(moments, generators, mesh) * self.pipe.vae.scaling_factor, config)
        mask = pad_front(mesh.move(covered_cells(preview.covered, self.pipe.vae.shrink)), config)

        def steer(x: Tensor, t: int) -> Tensor:
            if t < self.args.shape_until:
                return x
            a = self.a[t]
            noisy = a.sqrt() * known + (1 - a).sqrt() * noise_on(mesh, known.shape, generators)
            return torch.where(mask, noisy, x)

        return steer


def covered_cells(covered: Tensor, shrink: int) -> Tensor:
    """Pixels (F, H, W) -> the latent's cells (1, f, 1, h, w) that lie well within them. The picture gives frame 0."""
    holes = F.max_pool2d((~covered)[:, None].float(), 5, stride=1, padding=2)  # widened, as their rims are ragged
    by_frame = 1 - F.avg_pool2d(holes, shrink)  # (F, 1, h, w)
    later = rearrange(by_frame[1:], "(f dt) c h w -> f dt c h w", dt=4).mean(1)
    return torch.cat([torch.zeros_like(by_frame[:1]), later])[None] > 0.9


def dpm_solve(
    predict: Callable, draw_noise: Callable, shares: Tensor, steps: int, steer: Callable | None = None
) -> Tensor:
    """DPM-Solver++ (2M, SDE; arXiv 2211.01095). `predict(x, t)` gives v, and `shares` are the a's.

    `steer(x, t)` may change x before each step.
    """
    x = draw_noise()
    stride = 1000 // steps
    last_clean = last_a = None
    for t in progress([round(1000 - i * 1000 / steps) - 1 for i in range(steps)], "sampling"):
        stopping.poll()  # a run that is asked to stop does not wait for its sample
        if steer:
            x = steer(x, t)
        a = shares[t]
        # As in diffusers, this is not quite the next t's if `steps` does not divide 1000.
        next_a = shares[t - stride] if t >= stride else shares.new_ones(())
        gap = (next_a.logit() - a.logit()) / 2  # the step's length in log(signal / noise)
        clean = a.sqrt() * x - (1 - a).sqrt() * predict(x, t)
        aim = clean
        fresh = draw_noise()
        if last_a is not None and next_a < 1:  # second order: go on the way the estimate is moving
            aim = clean + (clean - last_clean) * gap / (a.logit() - last_a.logit())
            fresh = draw_noise()  # diffusers draws twice too, so a seed gives the same video
        kept = ((1 - next_a) / (1 - a)).sqrt() * (-gap).exp()
        renewed = 1 - (-2 * gap).exp()
        x = kept * x + next_a.sqrt() * renewed * aim + ((1 - next_a) * renewed).sqrt() * fresh
        last_clean = clean
        last_a = a
    return x


# ---- Losses --------------------------------------------------------------------------------------
# An objective gives sums over its batch: "loss", and whatever else is to be logged. The loop divides
# them all by the step's clips. What is not a sum is logged as `dist.Mean(x)` or `dist.Max(x)`.

Objective = Callable[..., dict[str, Tensor]]  # of (batch, *seed)
DPO_SCALE = 2000  # MindSpeed-MM's, from a mean error to something like a log-probability


def dpo_loss(errors: Tensor, reference_errors: Tensor, t: Tensor, beta: float) -> dict[str, Tensor]:
    """Denoise each pair's chosen clip better than the rejected one, against the reference (arXiv 2311.12908)."""
    rewards = -beta * DPO_SCALE * t * (errors - reference_errors)
    chosen, rejected = rearrange(rewards, "(pair side) -> side pair", side=2)
    margin = chosen - rejected
    return {"loss": -F.logsigmoid(margin), "reward_accuracy": margin > 0, "reward_margin": margin}


def pair_weights(pairs: Sequence[Clip], args: Args) -> Tensor:
    """Pairs whose scores are rare weigh more (arXiv 2412.14167). At an alpha of 0, all weigh 1."""
    frequencies = torch.from_numpy(clip_index.score_frequencies(pairs)).float()  # (pairs, 2)
    usual = args.dpo_weight_beta or frequencies.max()
    return (usual / frequencies.prod(1).sqrt().clamp(min=1e-3)) ** args.dpo_weight_alpha


def make_objective(
    model: Denoiser,
    diffusion: Diffusion,
    reference: Denoiser | None = None,
    weights: Tensor | None = None,
) -> Objective:
    """Under DPO with no `reference`, that is the model with its adapters off."""
    args = diffusion.args
    mesh = diffusion.mesh
    if args.stage == "dpo" and not reference:
        lora.check_base_stands_still(model)

    def sft(batch: Batch, *seed: Any) -> dict[str, Tensor]:
        return {"loss": diffusion.denoising_losses(model, batch, *seed).sum()}

    def dpo(batch: Batch, *seed: Any) -> dict[str, Tensor]:
        team = mesh.team.size  # each member has worked out all of this, and logs its share
        with dist.inference(reference or model, mesh), lora.adapters_off(model):
            reference_errors = team * diffusion.denoising_losses(reference or model, batch, *seed)
        errors = team * diffusion.denoising_losses(model, batch, *seed)
        t = torch.tensor([draw_timestep(generator, args) for generator in generators_of(batch, *seed)])
        per_pair = dpo_loss(errors, reference_errors, mesh.move(t), args.dpo_beta)
        if weights is not None and batch.numbers:
            per_pair["loss"] = per_pair["loss"] * mesh.move(weights[batch.numbers[::2]])
        scale = 2 / team if batch.numbers else 0  # a pair is two clips, and padding none
        return {name: scale * x.sum() for name, x in per_pair.items()}

    return dpo if args.stage == "dpo" else sft


def build_reference(pipe: Pipeline, args: Args, mesh: dist.Mesh) -> Denoiser:
    args = flags.for_a_frozen_copy(pipe, args)
    return build_model(pipe, files.plan_adapter(pipe, args), args, mesh)


# ---- Evaluation and sampling ---------------------------------------------------------------------


class Scene(NamedTuple):
    """One video to make."""

    prompt: str
    image: Tensor  # (3, H, W) in 8 bits; for a text-to-video model it only gives the size
    poses: Tensor
    intrinsics: Tensor
    preview: point_clouds.Preview | None = None  # with --depth: the picture alone, as seen along the path
    truth: Callable[[], Tensor] | None = None  # of a held-out clip: reads its own pixels (3, F, H, W)


def plan_scenes(prompt: str, picture: Path | None, pipe: Pipeline | None, args: Args) -> list[Scene]:
    """One for each --camera. A picture does not say what lens took it, so --focal-length does."""
    frames, height, width = args.train_resolution
    image = scene_files.opening_picture(picture, not pipe or pipe.config.takes_image, (width, height))
    crop = Crop.plan(image.size, args)
    focal = args.focal_length * max(image.size)
    intrinsics = crop.intrinsics(torch.tensor([focal / image.width, focal / image.height, 0.5, 0.5]))
    paths = [poses_along(camera, frames, args.camera_scale) for camera in args.camera]
    scenes = [Scene(prompt, crop.pixels(image), poses, intrinsics) for poses in paths]
    if not args.depth or args.training or args.eval_only:
        return scenes
    depth = point_clouds.cropped_depth(args.depth, args.depth_scale, image.size, crop)
    return [x._replace(preview=point_clouds.render(x.image, depth, intrinsics, x.poses)) for x in scenes]


def listed_scenes(pipe: Pipeline, args: Args) -> list[Scene]:
    scenes = []
    for prompt, picture in scene_files.validation_prompts(args):
        scenes += plan_scenes(prompt, picture, pipe, args)
    return scenes


def scene_of(clip: Clip, cache: Cache) -> Scene:
    batch = cache.batch([clip], [0])
    truth = functools.partial(cache.pixels, clip)
    return Scene(clip.caption, batch.images[0], batch.poses[0], batch.intrinsics[0], truth=truth)


def generate(model: Denoiser, diffusion: Diffusion, scenes: list[Scene], embed: Callable, names: list[Path]) -> dict:
    """Make each scene's video, at its name, and return how they follow their cameras. The ranks share them out."""
    args = diffusion.args
    mesh = diffusion.mesh
    scores = {}
    for start in range(0, len(scenes), mesh.dp_size):
        number = start + mesh.dp_rank
        # A rank with nothing left still runs the model, since others may need its shards.
        scene = scenes[min(number, len(scenes) - 1)]
        with dist.inference(model, mesh):
            texts = torch.stack([embed(args.negative_prompt), embed(scene.prompt)])
            latent = diffusion.sample(model, scene, texts, torch.Generator().manual_seed(args.seed))
        if number < len(scenes) and mesh.team.me == 0:
            (pixels,) = frozen.load_vae("decoder", diffusion.pipe, args, mesh)(latent)  # then freed
            scene_files.save_video(names[number], pixels, args.gen_fps, beside=scene.truth and scene.truth())
            if model.control or scene.preview:
                scores[names[number].name] = tracking.score(pixels, scene.poses, scene.intrinsics)
    stopping.check()  # a rank that was asked to stop in mid-video waits for the others here
    return tracking.report(mesh.merge(scores))


def plain_errors(
    model: Denoiser, diffusion: Diffusion, val: Sequence[Clip], others: dict[int, np.ndarray], batch: Batch, *seed: Any
) -> dict[str, Tensor]:
    """Sums of the mean squared error, however training weighs it. The held-out clips share out the timesteps evenly.

    If the camera is followed, the error is larger with the poses of `others`: by the `camera_gap`.
    """
    mesh = diffusion.mesh
    low = diffusion.args.camera_condition_start_timestep
    numbers = batch.numbers or [0]
    shape = pad_front(batch.latents, model.config).shape[1:]
    rounds = min(4, math.ceil(16 / len(val)))  # a small set takes each clip at several timesteps

    def error(batch: Batch) -> Tensor:
        errors = []
        for k in range(rounds):
            shares = (k + (torch.tensor(numbers) + 0.5) / len(val)) / rounds
            t = (low + shares * (1000 - low)).long()
            generators = generators_of(batch, *seed, k)
            eps = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
            v, target = diffusion.predict(model, batch, t, mesh.move(eps), generators)
            errors.append((v - target).square().flatten(1).mean(1).sum())
        return torch.stack(errors).mean() * bool(batch.numbers) / mesh.team.size

    loss = error(batch)
    if not others:
        return {"loss": loss}
    poses = torch.from_numpy(np.stack([others.get(number, val[number].poses) for number in numbers]))
    gap = error(batch._replace(poses=mesh.move(poses))) - loss
    return {"loss": loss, "camera_gap": gap * len(val) / len(others)}


def fixed_outputs(model: Denoiser, diffusion: Diffusion, generator: torch.Generator) -> Tensor:
    """The error on a made-up clip. A checkpoint records it, and code that gives another is refused."""
    config = model.config
    shrink = diffusion.pipe.vae.shrink
    h, w = (config.sample_height, config.sample_width) if config.use_learned_positional_embeddings else (4, 4)
    made_up = {
        "latents": torch.randn(1, latent_frames(9), config.out_channels, h, w, generator=generator),
        "images": torch.randint(256, (1, 3, h * shrink, w * shrink), generator=generator),
        "texts": torch.randn(1, config.max_text_seq_length, config.text_embed_dim, generator=generator),
        "poses": named_path("orbit-left", 9)[None].float(),
        "intrinsics": shrink * torch.tensor([[w, w, w / 2, h / 2]]),
        "numbers": [0],
    }
    batch = Batch._make(map(made_up.get, Batch._fields))
    eps = diffusion.mesh.move(torch.randn(pad_front(batch.latents, config).shape, generator=generator))
    v, target = diffusion.predict(model, diffusion.mesh.put(batch), torch.tensor([700]), eps, [generator])
    return v - target


def validate(
    model: Denoiser,
    diffusion: Diffusion,
    val: Sequence[Clip],
    scenes: list[Scene],
    cache: Cache,
    run: dist.Run,
    reference: Denoiser | None = None,
    train: Sequence[Clip] = (),
) -> None:
    """Log the held-out scores, at the same noise and timesteps each time, and make the scenes."""
    mesh = diffusion.mesh
    means = {}
    if val:
        others = clip_index.other_cameras(val, train) if model.control else {}
        objective: Objective = functools.partial(plain_errors, model, diffusion, val, others)
        if diffusion.args.stage == "dpo" or run.has_old_split:  # these draw their timesteps, as in training
            objective = make_objective(model, diffusion, reference)
        make_batch = functools.partial(cache.batch, val)
        with dist.inference(model, mesh):
            batches = dist.held_out_batches(make_batch, len(val), diffusion.args, mesh)
            sums = [objective(mesh.put(batch), "validation") for batch in batches]
        means = tallies.over_ranks(sums, mesh, len(val) * len(val[0].sides))
    names = [run.sample_path(f"-{number}") for number in range(len(scenes))]
    scores = generate(model, diffusion, scenes, cache.text, names)
    if val or not any(scene.truth for scene in scenes):  # with nothing held out, those are training clips
        means |= scores
    if means:
        run.log_validation(**{"val_loss": math.nan} | {f"val_{name}": mean for name, mean in means.items()})


# ---- Jobs that train nothing ---------------------------------------------------------------------


def start_videos(pipe: Pipeline | None, args: Args, mesh: dist.Mesh) -> tuple[list[Scene], list[Path]]:
    """The scenes that the flags ask for, and their names. Any previews are written at once."""
    scenes = [scene for asked in scene_files.prompts_of(args) for scene in plan_scenes(*asked, pipe, args)]
    folder = (args.out_dir or Path("out")) / "samples"
    names = mesh.first(lambda: scene_files.unused_names(folder, len(scenes)))
    mesh.first(lambda: scene_files.save_previews(names, scenes, args.gen_fps))
    return scenes, names


def side_job(args: Args, mesh: dist.Mesh) -> Any:
    """--preview, --merge, --plan, --prompt or --precompute."""
    if args.preview and args.data:
        clip_page.write(read_clip, Cache(Inputs(args).pipe, args, mesh))
    elif args.preview:
        start_videos(None, args, mesh)
    elif args.merge:
        given = Inputs(args)
        model = build_model(given.pipe, given.adapter, args, dist.Mesh())  # on the CPU, in fp32
        probe = given.probe(fixed_outputs, model, Diffusion(given.pipe, args, dist.Mesh()))
        probe.check()
        given.export_merged(model, probe, __file__)
    elif args.plan:
        plan(Inputs(args), args, mesh)
    elif args.prompt is not None:
        answer_prompt(Inputs(args), args, mesh)
    else:
        load_data(Cache(Inputs(args).pipe, args, mesh), args, mesh)


def answer_prompt(given: Inputs, args: Args, mesh: dist.Mesh) -> None:
    pipe = given.pipe
    scenes, names = start_videos(pipe, args, mesh)
    cache = Cache(pipe, args, mesh)
    cache.fill_texts([args.negative_prompt, *(scene.prompt for scene in scenes)])  # first: T5 is nearly as large
    model = build_model(pipe, given.adapter, args, mesh)
    diffusion = Diffusion(pipe, args, mesh)
    given.probe(fixed_outputs, model, diffusion).check()
    generate(model, diffusion, scenes, cache.text, names)
    for name in names:
        say(f"done: {name}.mp4, {name}.png")


def plan(given: Inputs, args: Args, mesh: dist.Mesh) -> None:
    pipe = given.pipe
    config = pipe.config
    B = args.batch_size * (2 if args.stage == "dpo" else 1)
    frames, H, W = largest = max(clips.shapes_of(args), key=lambda shape: count_tokens(pipe, args, shape))
    reference = given.reference

    def build(args: Args) -> tuple[Denoiser, list[nn.Module]]:
        apart: list[nn.Module] = []  # frozen, and whole on every rank
        if config.takes_image:
            with torch.device("meta"):
                apart.append(Codec(pipe.vae, "encoder", args.enable_slicing, args.enable_tiling))
        if reference:
            apart.append(assemble(reference, None, flags.for_a_frozen_copy(reference, args)))
        return assemble(pipe, given.adapter, args), [part.to(mesh.dtype).requires_grad_(False) for part in apart]

    def step(model: Denoiser, apart: list[nn.Module], mesh: dist.Mesh) -> Tensor:
        if config.takes_image:
            apart[0](torch.zeros(B, 3, 1, H, W))
        size = (H // pipe.vae.shrink, W // pipe.vae.shrink)
        latent = torch.zeros(B, latent_frames(frames), config.in_channels, *size)
        text = torch.zeros(B, config.max_text_seq_length, config.text_embed_dim, dtype=mesh.dtype)
        camera = Camera(torch.zeros(B, frames, 4, 4), torch.ones(B, 4), [torch.Generator()] * B)
        return model(pad_front(latent, config), text, torch.zeros(B), camera, mesh).square().mean()

    say(f"micro-batch: {B} x {count_tokens(pipe, args, largest)[0]:,} video tokens")
    frozen.say_cache_estimate(pipe, largest, args, mesh)
    dist.plan(build, step, args, mesh)


# ---- Training ------------------------------------------------------------------------------------


def work_in(batches: Sequence[Batch], pipe: Pipeline, args: Args) -> tuple[int, float]:
    """Their video tokens and FLOPs."""
    shapes = [(batch.poses.shape[1], *batch.images.shape[2:]) for batch in batches for _ in batch.numbers]
    counts = [count_tokens(pipe, args, shape) for shape in shapes]
    return sum(tokens for tokens, _ in counts), sum(flops for _, flops in counts)


@entrypoint
def main(argv: list[str] | None = None) -> Result | None:
    # Flags, files and data are all checked before the transformer's weights load.
    args = parse_args(argv)
    if args.check:
        from plaintrain.cogvideox.checking import check

        return check(main, args, Transformer, named_path)
    shared_flags.set_context(args)  # the readers' --encoding and --columns
    mesh = dist.setup(args)  # this rank, its device, and its groups of other ranks
    if args.preview or args.merge or args.plan or args.precompute or args.prompt is not None:
        return side_job(args, mesh)
    given = Inputs(args)  # what --model, --adapter and --ref-model name
    pipe = given.pipe

    # The data, and the run over it. Under --resume, `run` finds the checkpoint.
    cache = Cache(pipe, args, mesh)
    train, val, scenes = load_data(cache, args, mesh)  # scenes: videos to make when validating
    say(f"model:  {args.model} ({args.training_type}), {pipe.config.num_layers} layers")
    run = dist.Run(args, mesh, len(train), given.identity(train), __file__)

    # The model. The work that is left only tells whether compiling will pay.
    resumed = files.add_checkpoint(pipe, run.checkpoint) if run.checkpoint else pipe
    work = run.work_left(count_tokens(pipe, args)[1])
    model = build_model(resumed, given.adapter, args, mesh, *work)
    reference = build_reference(given.reference, args, mesh) if given.reference else None
    diffusion = Diffusion(pipe, args, mesh)
    probe = given.probe(fixed_outputs, model, diffusion)  # by which a checkpoint knows the code that made it
    if args.eval_only:
        run.start(model, probe=probe)
        validate(model, diffusion, val, scenes, cache, run, reference, train)
        return run.result()
    weights = pair_weights(train, args) if args.stage == "dpo" else None
    objective = make_objective(model, diffusion, reference, weights)
    blank = cache.text("") if args.caption_dropout else None

    def loss_of(batch: Batch, step: int) -> dict[str, Tensor]:
        """The seed, the step and the clip decide the noise, not the rank. To overfit, it must stand still."""
        seed = (args.seed, 1 if args.overfit else step)
        if blank is not None:
            batch = drop_captions(batch, blank, args.caption_dropout, *seed)
        return objective(mesh.put(batch), *seed)

    optimizer = dist.Optimizer(model, model.blocks, args, mesh)
    gradients = dist.Gradients(model, mesh)
    run.start(model, optimizer, functools.partial(given.export, model), probe=probe)
    debugging.attach(run, model, lambda batch, step: loss_of(batch, step)["loss"], lambda n: train[n].where)
    if run.eval_due:
        validate(model, diffusion, val, scenes, cache, run, reference, train)

    make_batch = functools.partial(cache.batch, train)
    for batches in run.batches(make_batch):  # one step: this rank's --grad-accum micro-batches
        # The data's last batch is short, so a mean of the ranks' means would favour some clips.
        my_clips = sum(len(batch.numbers) for batch in batches)
        all_clips = mesh.sum_dp(my_clips)

        means: dict[str, Any] = {}  # what is to be logged
        for batch in batches:
            with mesh.autocast():
                sums = loss_of(batch, run.step)
            loss = sums["loss"] / all_clips
            scaled_loss = loss * optimizer.loss_scale  # by 1, except in fp16
            gradients.backward(scaled_loss, last=batch is batches[-1])
            means = tallies.add_up(means, sums, all_clips)
        gradients.all_reduce()  # sums them over the ranks; the last backward has begun that
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)  # which also unscales
        lr_share = dist.schedule(run.schedule_step, run.schedule_steps, args)
        optimizer.step(lr_share, grad_norm)  # which also drops the gradients

        # Every rank must make these calls. `log_step` adds up the ranks' parts of the loss.
        lr = optimizer.lr * lr_share
        tokens, flops = work_in(batches, pipe, args)
        run.log_step(means.pop("loss"), grad_norm, lr, tokens, flops, **means)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save()
        if run.eval_due:
            validate(model, diffusion, val, scenes, cache, run, reference, train)
    example = flags.example_flags((val or train)[0], pipe, args)
    return run.finish("--model", str(run.checkpoint), *example)


if __name__ == "__main__":
    main()
