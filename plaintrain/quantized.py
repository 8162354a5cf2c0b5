from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, nn

from plaintrain.layers import compute_dtype

NF4 = [  # equally likely slices of a normal distribution (QLoRA, arXiv 2305.14314)
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


FP4 = [sign * value / 12 for sign in (-1, 1) for value in (0, 0.0625, 2, 3, 4, 6, 8, 12)]


INT8 = [value / 127 for value in range(-127, 128)]


_DECADES = [(0.1 + 0.9 * (i + 0.5) / 2**e) * 10 ** (e - 6) for e in range(7) for i in range(2**e)]


DYNAMIC8 = [0.0, 1.0, *_DECADES, *(-value for value in _DECADES)]  # for scales: finer near zero (arXiv 2110.02861)


CODEBOOKS: dict[str, list] = {"nf4": sorted(NF4), "fp4": sorted(FP4), "int8": INT8, "dynamic8": sorted(DYNAMIC8)}


# A byte holds two 4-bit codes. Both are looked up at once, as the compiler would keep unpacked codes until backward.
CODEBOOKS |= {f"{kind} pairs": list(itertools.product(CODEBOOKS[kind], repeat=2)) for kind in ("nf4", "fp4")}


@torch.compiler.allow_in_graph  # as one constant; traced, each of its numbers would become a variable
def _new_codebook(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(CODEBOOKS[kind], device=device)


_uploaded_codebook = functools.cache(_new_codebook)


def _codebook(kind: str, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or device.type == "cpu":  # there it may be a stand-in that must not be kept
        return _new_codebook(kind, device)
    return _uploaded_codebook(kind, device)


def encode_blocks(values: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    """Divide each block by its largest magnitude, and name the nearest entry of the codebook: (codes, scales)."""
    blocks = F.pad(values.flatten().float(), (0, -values.numel() % block)).view(-1, block)
    book, scales = _codebook(kind, values.device), blocks.abs().amax(1)
    codes = torch.bucketize(blocks / scales[:, None].clamp(min=1e-30), (book[1:] + book[:-1]) / 2)
    return codes.to(torch.uint8).flatten(), scales


def decode_blocks(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    values = _codebook(kind, codes.device).index_select(0, codes.int())
    return (values.view(len(scales), -1) * scales[:, None]).flatten()


def dequantize(
    packed: Tensor, rows: int, cols: int, kind: str, double: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The weight in bytes made by `Quantized.quantize`. Compiled, this is one pass that writes nothing but `dtype`."""
    floats, scale_codes, codes = packed.split(_packed_sizes(rows, cols, kind, double))
    scales = floats.clone().view(torch.float32)
    if double:
        scales = (decode_blocks(scale_codes, scales[1:], "dynamic8") + scales[0])[: len(codes) // 32]
    book = kind if kind == "int8" else f"{kind} pairs"
    return decode_blocks(codes, scales, book)[: rows * cols].view(rows, cols).to(dtype)


def _packed_sizes(rows: int, cols: int, kind: str, double: bool) -> list[int]:
    """Bytes of fp32 numbers, of coded scales, and of coded weights."""
    if kind == "int8":
        return [4 * rows, 0, rows * cols]
    blocks = math.ceil(rows * cols / 64)
    groups = math.ceil(blocks / 256)
    return [4 + 4 * groups, 256 * groups, 32 * blocks] if double else [4 * blocks, 0, 32 * blocks]


class Quantized(nn.Module):
    """A frozen linear layer in `nf4` or `fp4` (blocks of 64) or `int8` (a scale a row), rounded as bitsandbytes does.

    `double` codes the 4-bit blocks' scales too: 4.13 bits a weight instead of 4.5. Codes and scales share one
    tensor of bytes, so sharding and mixed precision cannot round or separate them.
    """

    def __init__(self, layer: nn.Linear, kind: str, double: bool = True) -> None:
        super().__init__()
        self.layout = layer.out_features, layer.in_features, kind, double and kind != "int8"
        size, self.bias = sum(_packed_sizes(*self.layout)), layer.bias
        self.packed = nn.Parameter(layer.weight.new_empty(size, dtype=torch.uint8), requires_grad=False)

    def quantize(self, weight: Tensor) -> Tensor:
        _, cols, kind, double = self.layout
        codes, scales = encode_blocks(weight, kind, cols if kind == "int8" else 64)
        codes, scale_codes = codes if kind == "int8" else codes[::2] << 4 | codes[1::2], codes[:0]
        if double:  # scales are all positive, so centring them makes use of the codebook's negative half
            scale_codes, outer = encode_blocks(scales - scales.mean(), "dynamic8", 256)
            scales = torch.cat([scales.mean()[None], outer])
        return torch.cat([scales.view(torch.uint8), scale_codes, codes])

    @property
    def weight(self) -> Tensor:
        return dequantize(self.packed, *self.layout)

    def forward(self, x: Tensor) -> Tensor:
        y = _QuantizedMatmul.apply(x.to(compute_dtype(x)), self.packed, self.layout)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """Decodes again in backward. Autograd would keep every decoded weight until then, and nothing would be saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layout: tuple[int, int, str, bool]) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layout = layout
        return x @ dequantize(packed, *layout, x.dtype).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        (packed,) = ctx.saved_tensors
        rows, cols, kind, double = ctx.layout
        return dy @ dequantize(packed, rows, cols, kind, double, dy.dtype), None, None
