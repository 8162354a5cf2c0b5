from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from plaintrain.layers import group

VAE_DEFAULTS = {
    "in_channels": 3, "latent_channels": 16, "block_out_channels": [128, 256, 256, 512], "layers_per_block": 3,
    "norm_num_groups": 32, "sample_height": 480, "sample_width": 720, "scaling_factor": 1.15258426,
    "invert_scale_latents": False,
}  # fmt: skip


def vae_config(stored: dict) -> Any:
    config = SimpleNamespace(**VAE_DEFAULTS | stored)
    config.shrink = 2 ** (len(config.block_out_channels) - 1)
    return config


class CausalConv(nn.Module):
    def __init__(self, n_in: int, n_out: int, size: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv3d(n_in, n_out, size, padding=(0, size // 2, size // 2))

    def forward(self, x: Tensor, past: dict) -> Tensor:
        before = past[self] if self in past else x[:, :, :1].expand(-1, -1, 2, -1, -1)  # the first frame, twice
        x = torch.cat([before, x], dim=2)
        past[self] = x[:, :, -2:].clone()  # a view would keep the whole chunk alive
        return self.conv(x)


def stretch(x: Tensor, size: Sequence[int]) -> Tensor:
    """Nearest-neighbour enlargement to (F, H, W). With an odd F, frame 0 stays one frame."""
    if size[0] % 2 == 0 or size[0] == 1:
        return F.interpolate(x, tuple(size))
    first, rest = F.interpolate(x[:, :, :1], (1, *size[1:])), F.interpolate(x[:, :, 1:], (size[0] - 1, *size[1:]))
    return torch.cat([first, rest], dim=2)


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor, latent: Tensor | None = None) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight.to(x), self.bias.to(x), 1e-6)


class LatentNorm(nn.Module):
    """The decoder's norm: the latent itself sets the scale and the shift at each place."""

    def __init__(self, groups: int, C: int, latent_channels: int) -> None:
        super().__init__()
        self.norm_layer = GroupNorm(groups, C)
        self.conv_y, self.conv_b = (CausalConv(latent_channels, C, size=1) for _ in range(2))

    def forward(self, x: Tensor, latent: Tensor) -> Tensor:
        # A 1x1 convolution gives the same before enlarging as after, for a tiny share of the work.
        scale, shift = (stretch(layer.conv(latent), x.shape[2:]) for layer in (self.conv_y, self.conv_b))
        return torch.addcmul(shift, self.norm_layer(x), scale)


class Resnet(nn.Module):
    def __init__(self, n_in: int, n_out: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(n_in), CausalConv(n_in, n_out)
        self.norm2, self.conv2 = norm(n_out), CausalConv(n_out, n_out)
        self.conv_shortcut = nn.Conv3d(n_in, n_out, 1) if n_in != n_out else nn.Identity()

    def forward(self, x: Tensor, past: dict, latent: Tensor | None = None) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x, latent)), past)
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(y, latent)), past)


def level(n_in: int, n_out: int, count: int, norm: Callable[[int], nn.Module], **resample: nn.Conv2d | None) -> Any:
    resnets = nn.ModuleList(Resnet(n_out if i else n_in, n_out, norm) for i in range(count))
    resamplers = {name: nn.ModuleList([group(conv=conv)]) for name, conv in resample.items() if conv}
    return group(resnets=resnets, **resamplers)


def each_frame(conv: nn.Module, x: Tensor) -> Tensor:
    return rearrange(conv(rearrange(x, "b c t y x -> (b t) c y x")), "(b t) c y x -> b c t y x", b=len(x))


class Encoder(nn.Module):
    """(B, channels, F, H, W) -> the latent's mean and log-variance. At a quarter of the width it reads cameras."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        widths, norm = config.block_out_channels, functools.partial(GroupNorm, config.norm_num_groups)
        self.conv_in, self.down_blocks = CausalConv(config.in_channels, widths[0]), nn.ModuleList()
        for i, C in enumerate(widths):
            halve = nn.Conv2d(C, C, 3, stride=2) if i < len(widths) - 1 else None
            self.down_blocks.append(level(widths[max(0, i - 1)], C, config.layers_per_block, norm, downsamplers=halve))
        self.mid_block, self.norm_out = level(widths[-1], widths[-1], 2, norm), norm(widths[-1])
        self.conv_out = CausalConv(widths[-1], 2 * config.latent_channels)

    def forward(self, x: Tensor, past: dict) -> Tensor:
        x = self.conv_in(x, past)
        blocks: list[Any] = [*self.down_blocks, self.mid_block]
        for i, block in enumerate(blocks):
            for resnet in block.resnets:
                x = resnet(x, past)
            if "downsamplers" in block:
                if i < 2:  # average pairs of frames
                    alone = x.shape[2] % 2
                    x = torch.cat([x[:, :, :alone], (x[:, :, alone::2] + x[:, :, alone + 1 :: 2]) / 2], dim=2)
                x = each_frame(block.downsamplers[0].conv, F.pad(x, (0, 1, 0, 1)))
        return self.conv_out(F.silu(self.norm_out(x)), past)


class Decoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]
        norm = functools.partial(LatentNorm, config.norm_num_groups, latent_channels=config.latent_channels)
        self.conv_in, self.up_blocks = CausalConv(config.latent_channels, widths[0]), nn.ModuleList()
        self.mid_block = level(widths[0], widths[0], 2, norm)
        for i, C in enumerate(widths):
            double = nn.Conv2d(C, C, 3, padding=1) if i < len(widths) - 1 else None
            self.up_blocks.append(level(widths[max(0, i - 1)], C, config.layers_per_block + 1, norm, upsamplers=double))
        self.norm_out, self.conv_out = norm(widths[-1]), CausalConv(widths[-1], 3)

    def forward(self, latent: Tensor, past: dict) -> Tensor:
        x = self.conv_in(latent, past)
        blocks: list[Any] = [self.mid_block, *self.up_blocks]
        for i, block in enumerate(blocks):
            for resnet in block.resnets:
                x = resnet(x, past, latent)
            if "upsamplers" in block:
                frames, height, width = x.shape[2:]
                frames = 2 * frames - frames % 2 if i <= 2 else frames
                x = each_frame(block.upsamplers[0].conv, stretch(x, (frames, 2 * height, 2 * width)))
        return self.conv_out(F.silu(self.norm_out(x, latent)), past)


def fade(before: Tensor, tile: Tensor, span: int) -> Tensor:
    """Let the tile's first columns rise out of the last columns of the one before."""
    span = min(span, before.shape[-1], tile.shape[-1])
    share = torch.arange(span, device=tile.device).div(span).to(tile.dtype)
    return torch.cat([before[..., before.shape[-1] - span :].lerp(tile[..., :span], share), tile[..., span:]], dim=-1)
