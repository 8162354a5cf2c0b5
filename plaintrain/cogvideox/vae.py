"""CogVideoX's causal 3D VAE, under diffusers' tensor names. The camera branch has a thin encoder too.

It shrinks time 4 times and each side 8 times. Frame 0 stands alone, so a picture is a video of one
frame. Long clips go through in chunks; `past` carries each convolution's last two frames along.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plaintrain.layers import group, in_own_dtype
from plaintrain.messages import UserError
from plaintrain.reading import as_config, check_fixed

MOST_ELEMENTS = 2**31 - 1
Norm = Callable[[int], nn.Module]  # from a width


@dataclasses.dataclass
class VaeConfig:
    in_channels: int = 3
    latent_channels: int = 16
    block_out_channels: list[int] = dataclasses.field(default_factory=lambda: [128, 256, 256, 512])
    layers_per_block: int = 3
    norm_num_groups: int = 32
    sample_height: int = 480
    sample_width: int = 720
    scaling_factor: float = 1.15258426
    invert_scale_latents: bool = False

    def __post_init__(self) -> None:
        self.shrink = 2 ** (len(self.block_out_channels) - 1)


def vae_config(stored: dict) -> VaeConfig:
    check_fixed(stored, {"act_fn": ["silu", "swish"], "norm_eps": [1e-6]}, "vae")
    return as_config(VaeConfig, stored)


# ---- Layers --------------------------------------------------------------------------------------


class CausalConv(nn.Module):
    def __init__(self, n_in: int, n_out: int, size: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv3d(n_in, n_out, size, padding=(0, size // 2, size // 2))

    def forward(self, x: Tensor, past: dict) -> Tensor:
        first_frame_twice = x[:, :, :1].expand(-1, -1, 2, -1, -1)
        x = torch.cat([past.get(self, first_frame_twice), x], dim=2)
        past[self] = x[:, :, -2:].clone()  # a view would keep the whole chunk alive
        # Past 2^31 elements, a GPU may leave cuDNN for a convolution that unfolds its whole input.
        channels = max(x.shape[1], self.conv.out_channels)
        at_once = max(1, MOST_ELEMENTS // (x[:, 0, 0].numel() * channels) - 2)  # frames
        parts = [self.conv(x[:, :, start : start + at_once + 2]) for start in range(0, x.shape[2] - 2, at_once)]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def stretch(x: Tensor, size: Sequence[int]) -> Tensor:
    """Nearest-neighbour enlargement to (F, H, W). With an odd F, frame 0 stays one frame."""
    frames, *sides = size
    with in_own_dtype(x):
        if frames % 2 == 0 or frames == 1:
            return F.interpolate(x, tuple(size))
        first = F.interpolate(x[:, :, :1], (1, *sides))
        rest = F.interpolate(x[:, :, 1:], (frames - 1, *sides))
    return torch.cat([first, rest], dim=2)


def average_pairs(x: Tensor) -> Tensor:
    """Half the frames. Of an odd number, frame 0 stays alone."""
    alone = x.shape[2] % 2
    first = x[:, :, :alone]
    pairs = (x[:, :, alone::2] + x[:, :, alone + 1 :: 2]) / 2
    return torch.cat([first, pairs], dim=2)


def each_frame(conv: nn.Module, x: Tensor) -> Tensor:
    frames = conv(rearrange(x, "b c t y x -> (b t) c y x"))
    return rearrange(frames, "(b t) c y x -> b c t y x", b=len(x))


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor, latent: Tensor | None = None) -> Tensor:
        with in_own_dtype(x):
            return F.group_norm(x, self.num_groups, self.weight.to(x), self.bias.to(x), 1e-6)


class LatentNorm(nn.Module):
    """The decoder's norm: the latent itself sets the scale and the shift at each place."""

    def __init__(self, groups: int, C: int, latent_channels: int) -> None:
        super().__init__()
        self.norm_layer = GroupNorm(groups, C)
        self.conv_y = CausalConv(latent_channels, C, size=1)
        self.conv_b = CausalConv(latent_channels, C, size=1)

    def forward(self, x: Tensor, latent: Tensor) -> Tensor:
        # A 1x1 convolution gives the same before enlarging as after, for a tiny share of the work.
        scale = stretch(self.conv_y.conv(latent), x.shape[2:])
        shift = stretch(self.conv_b.conv(latent), x.shape[2:])
        return torch.addcmul(shift, self.norm_layer(x), scale)


class Resnet(nn.Module):
    def __init__(self, n_in: int, n_out: int, norm: Norm) -> None:
        super().__init__()
        self.norm1 = norm(n_in)
        self.conv1 = CausalConv(n_in, n_out)
        self.norm2 = norm(n_out)
        self.conv2 = CausalConv(n_out, n_out)
        self.conv_shortcut = nn.Conv3d(n_in, n_out, 1) if n_in != n_out else nn.Identity()

    def forward(self, x: Tensor, past: dict, latent: Tensor | None = None) -> Tensor:
        y = F.silu(self.norm1(x, latent))  # one name for all, as each is gigabytes at full size
        y = self.conv1(y, past)
        y = F.silu(self.norm2(y, latent))
        y = self.conv2(y, past)
        return self.conv_shortcut(x) + y


def level(n_in: int, n_out: int, count: int, norm: Norm, **resample: nn.Conv2d | None) -> Any:
    resnets = nn.ModuleList(Resnet(n_out if i else n_in, n_out, norm) for i in range(count))
    resamplers = {name: nn.ModuleList([group(conv=conv)]) for name, conv in resample.items() if conv}
    return group(resnets=resnets, **resamplers)


# ---- The two halves ------------------------------------------------------------------------------


class Encoder(nn.Module):
    """(B, channels, F, H, W) -> the latent's mean and log-variance."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        widths = config.block_out_channels
        norm = functools.partial(GroupNorm, config.norm_num_groups)
        self.conv_in = CausalConv(config.in_channels, widths[0])
        self.down_blocks = nn.ModuleList()
        for i, C in enumerate(widths):
            halve = nn.Conv2d(C, C, 3, stride=2) if i < len(widths) - 1 else None
            n_in = widths[max(0, i - 1)]
            self.down_blocks.append(level(n_in, C, config.layers_per_block, norm, downsamplers=halve))
        self.mid_block = level(widths[-1], widths[-1], 2, norm)
        self.norm_out = norm(widths[-1])
        self.conv_out = CausalConv(widths[-1], 2 * config.latent_channels)

    def forward(self, x: Tensor, past: dict) -> Tensor:
        x = self.conv_in(x, past)
        blocks: list[Any] = [*self.down_blocks, self.mid_block]
        for i, block in enumerate(blocks):
            for resnet in block.resnets:
                x = resnet(x, past)
            if "downsamplers" in block:
                if i < 2:
                    x = average_pairs(x)
                x = each_frame(block.downsamplers[0].conv, F.pad(x, (0, 1, 0, 1)))
        return self.conv_out(F.silu(self.norm_out(x)), past)


class Decoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]
        norm = functools.partial(LatentNorm, config.norm_num_groups, latent_channels=config.latent_channels)
        self.conv_in = CausalConv(config.latent_channels, widths[0])
        self.up_blocks = nn.ModuleList()
        self.mid_block = level(widths[0], widths[0], 2, norm)
        for i, C in enumerate(widths):
            double = nn.Conv2d(C, C, 3, padding=1) if i < len(widths) - 1 else None
            n_in = widths[max(0, i - 1)]
            self.up_blocks.append(level(n_in, C, config.layers_per_block + 1, norm, upsamplers=double))
        self.norm_out = norm(widths[-1])
        self.conv_out = CausalConv(widths[-1], 3)

    def forward(self, latent: Tensor, past: dict) -> Tensor:
        x = self.conv_in(latent, past)
        blocks: list[Any] = [self.mid_block, *self.up_blocks]
        for i, block in enumerate(blocks):
            for resnet in block.resnets:
                x = resnet(x, past, latent)
            if "upsamplers" in block:
                frames, height, width = x.shape[2:]
                if i <= 2:
                    frames = 2 * frames - frames % 2
                x = each_frame(block.upsamplers[0].conv, stretch(x, (frames, 2 * height, 2 * width)))
        return self.conv_out(F.silu(self.norm_out(x, latent)), past)


# ---- Piece by piece ------------------------------------------------------------------------------


class Codec(nn.Module):
    """Runs an `encoder` or a `decoder` piece by piece, to bound its memory.

    The pieces are part of the model: GroupNorm takes its statistics from each.
    """

    def __init__(
        self,
        config: VaeConfig,
        half: str,
        slicing: bool = False,
        tiling: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.slicing = slicing
        self.tiling = tiling
        self.recompute = recompute
        pixels = (config.sample_height // 2, config.sample_width // 2)
        latents = (pixels[0] // config.shrink, pixels[1] // config.shrink)
        if half == "encoder":
            self.encoder = Encoder(config)
            self.chunk = 8  # frames
            self.tile_in = pixels
            self.tile_out = latents
        else:
            self.decoder = Decoder(config)
            self.chunk = 2
            self.tile_in = latents
            self.tile_out = pixels

    def forward(self, x: Tensor) -> Tensor:
        is_large = x.shape[3] > self.tile_in[0] or x.shape[4] > self.tile_in[1]
        run = self.in_tiles if self.tiling and is_large else self.in_chunks
        return torch.cat([run(part) for part in x.split(1 if self.slicing else len(x))])

    def step(self, x: Tensor, past: dict) -> tuple[Tensor, dict]:
        if torch.is_grad_enabled():  # recomputing needs the old one as it was; else that is freed a layer at a time
            past = dict(past)
        return next(self.children())(x, past), past

    def in_chunks(self, x: Tensor) -> Tensor:
        """The first chunk takes the odd frame: 9, 8, 8, ... when encoding."""
        step: Callable = self.step
        if self.recompute and torch.is_grad_enabled():
            step = functools.partial(checkpoint, self.step, use_reentrant=False)
        frames = x.shape[2]
        cuts = list(range(self.chunk + frames % self.chunk, frames, self.chunk))
        past: dict[nn.Module, Tensor] = {}
        outputs = []
        for chunk in x.tensor_split(cuts, dim=2):
            output, past = step(chunk, past)
            outputs.append(output)
        return torch.cat(outputs, dim=2)

    def in_tiles(self, x: Tensor) -> Tensor:
        """Tiles overlap by a sixth of their height and a fifth of their width, and fade there."""
        height, width = self.tile_in
        out_height, out_width = self.tile_out
        down = int(height * 5 / 6)
        across = int(width * 4 / 5)
        kept_height = out_height - out_height // 6
        kept_width = out_width - out_width // 5
        if down * out_height != kept_height * height or across * out_width != kept_width * width:
            raise UserError("--enable-tiling: this VAE's sample size does not cut into whole tiles; leave it out")
        lines = []
        above: list[Tensor] = []
        for top in range(0, x.shape[3], down):
            line: list[Tensor] = []
            for left in range(0, x.shape[4], across):
                tile = self.in_chunks(x[..., top : top + height, left : left + width])
                if above:
                    tile = fade(above[len(line)].mT, tile.mT, out_height - kept_height).mT
                if line:
                    tile = fade(line[-1], tile, out_width - kept_width)
                line.append(tile)
            lines.append(line)
            above = line
        strips = [torch.cat([tile[..., :kept_height, :kept_width] for tile in line], dim=4) for line in lines]
        return torch.cat(strips, dim=3)


def fade(before: Tensor, tile: Tensor, span: int) -> Tensor:
    """Let the tile's first columns rise out of the last columns of the one before."""
    span = min(span, before.shape[-1], tile.shape[-1])
    share = torch.arange(span, device=tile.device).div(span).to(tile.dtype)
    blended = before[..., before.shape[-1] - span :].lerp(tile[..., :span], share)
    return torch.cat([blended, tile[..., span:]], dim=-1)
