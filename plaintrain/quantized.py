"""Frozen linear layers held in 4 or 8 bits, rounded as bitsandbytes rounds them."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plaintrain.layers import compute_dtype

# Equally likely slices of a normal distribution (QLoRA, arXiv 2305.14314).
NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
FP4 = [sign * value / 12 for sign in (-1, 1) for value in (0, 0.0625, 2, 3, 4, 6, 8, 12)]
INT8 = [value / 127 for value in range(-127, 128)]
# For scales: finer near zero (arXiv 2110.02861).
_DECADES = [(0.1 + 0.9 * (i + 0.5) / 2**e) * 10 ** (e - 6) for e in range(7) for i in range(2**e)]
DYNAMIC8 = [0.0, 1.0, *_DECADES, *(-value for value in _DECADES)]

CODEBOOKS: dict[str, list] = {
    "nf4": sorted(NF4),
    "fp4": sorted(FP4),
    "int8": INT8,
    "dynamic8": sorted(DYNAMIC8),
    # A byte's two 4-bit codes are looked up at once, so nothing needs unpacking.
    "nf4 pairs": list(itertools.product(sorted(NF4), repeat=2)),
    "fp4 pairs": list(itertools.product(sorted(FP4), repeat=2)),
}


@torch.compiler.allow_in_graph  # as one constant; traced, each of its numbers would be a variable
def _new_codebook(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(CODEBOOKS[kind], device=device)


_uploaded_codebook = functools.cache(_new_codebook)


def _codebook(kind: str, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or device.type == "cpu":
        return _new_codebook(kind, device)  # perhaps a tensor with no values, which must not be kept
    return _uploaded_codebook(kind, device)


def encode_blocks(values: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    """Divide each block by its largest magnitude, and name the nearest entries: (codes, scales)."""
    padded = F.pad(values.flatten().float(), (0, -values.numel() % block))
    blocks = padded.view(-1, block)
    scales = blocks.abs().amax(1)
    book = _codebook(kind, values.device)
    midpoints = (book[1:] + book[:-1]) / 2
    codes = torch.bucketize(blocks / scales[:, None].clamp(min=1e-30), midpoints)
    return codes.to(torch.uint8).flatten(), scales


def decode_blocks(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    values = _codebook(kind, codes.device).index_select(0, codes.int())
    return (values.view(len(scales), -1) * scales[:, None]).flatten()


def dequantize(
    packed: Tensor, rows: int, cols: int, kind: str, double: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The weight that `Quantized.quantize` packed. Compiled, this is one pass that writes `dtype`."""
    floats, scale_codes, codes = packed.split(_packed_sizes(rows, cols, kind, double))
    scales = floats.clone().view(torch.float32)
    if double:
        centred = decode_blocks(scale_codes, scales[1:], "dynamic8")
        scales = (centred + scales[0])[: len(codes) // 32]
    book = kind if kind == "int8" else f"{kind} pairs"
    values = decode_blocks(codes, scales, book)
    return values[: rows * cols].view(rows, cols).to(dtype)


def _packed_sizes(rows: int, cols: int, kind: str, double: bool) -> list[int]:
    """Bytes of fp32 numbers, of coded scales, and of coded weights."""
    if kind == "int8":
        return [4 * rows, 0, rows * cols]
    blocks = math.ceil(rows * cols / 64)
    if not double:
        return [4 * blocks, 0, 32 * blocks]
    groups = math.ceil(blocks / 256)
    return [4 + 4 * groups, 256 * groups, 32 * blocks]


class Quantized(nn.Module):
    """A frozen linear layer in `nf4` or `fp4` (blocks of 64) or `int8` (a scale a row).

    `double` codes the 4-bit blocks' scales too: 4.13 bits a weight instead of 4.5. Codes and scales
    share one tensor of bytes, so sharding and mixed precision cannot round or separate them.
    """

    def __init__(self, layer: nn.Linear, kind: str, double: bool = True) -> None:
        super().__init__()
        self.layout = (layer.out_features, layer.in_features, kind, double and kind != "int8")
        self.bias = layer.bias
        packed = layer.weight.new_empty(sum(_packed_sizes(*self.layout)), dtype=torch.uint8)
        self.packed = nn.Parameter(packed, requires_grad=False)

    def quantize(self, weight: Tensor) -> Tensor:
        _, cols, kind, double = self.layout
        if kind == "int8":
            codes, scales = encode_blocks(weight, kind, cols)
        else:
            codes, scales = encode_blocks(weight, kind, 64)
            codes = codes[::2] << 4 | codes[1::2]
        scale_codes = codes[:0]
        if double:  # scales are positive, so centring them makes use of the codebook's other half
            scale_codes, outer = encode_blocks(scales - scales.mean(), "dynamic8", 256)
            scales = torch.cat([scales.mean()[None], outer])
        return torch.cat([scales.view(torch.uint8), scale_codes, codes])

    def unpack(self, packed: Tensor) -> Tensor:
        return dequantize(packed, *self.layout)

    weight = property(lambda self: self.unpack(self.packed))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(compute_dtype(x))
        if torch.compiler.is_compiling():  # the compiler would merge the two decodings, and keep one
            y = checkpoint(self._matmul, x, use_reentrant=False)
        else:
            y = _QuantizedMatmul.apply(x, self.packed, self.layout)
        if self.bias is None:
            return y
        return y + self.bias.to(y.dtype)

    def _matmul(self, x: Tensor) -> Tensor:
        return x @ dequantize(self.packed, *self.layout, x.dtype).T


class _QuantizedMatmul(torch.autograd.Function):
    """Decodes again in backward. Autograd would keep every decoded weight, and save no memory."""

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


def quantize_linears(module: nn.Module, kind: str, double: bool, spared: Iterable[Tensor] = ()) -> None:
    """Swap each linear layer whose weight is not `spared`. Its values are rounded when they are loaded."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear) and layer.weight not in set(spared):
            module.set_submodule(name, Quantized(layer, kind, double))
