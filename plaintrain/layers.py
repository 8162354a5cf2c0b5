"""torch's layers as mixed precision and the published checkpoints need them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would multiply in. Custom operators have to apply it themselves."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def widen(x: Tensor) -> Tensor:
    """At least fp32, for sums and exponentials."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_own_dtype(x: Tensor) -> AbstractContextManager:
    """A card's autocast would widen the input of a norm or an enlargement, and its result, to fp32."""
    is_widened = x.is_cuda and x.dtype != torch.float32
    return torch.autocast("cuda", enabled=False) if is_widened else nullcontext()


def switch_dropout_off(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0


def group(**members: nn.Module) -> Any:
    """A module that only holds others, to give them their published names."""
    return nn.ModuleDict(members)


class LayerNorm(nn.LayerNorm):
    """For input of any dtype: frozen or sharded weights may be bf16 while the residual is fp32."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input)
        bias = self.bias.to(input)
        with in_own_dtype(input):
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """For input of any dtype, as LayerNorm is."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x), self.eps)


class TransposedLinear(nn.Module):
    """A linear layer whose weight is stored as (in, out), as in GPT-2's published files."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_in, n_out))
        self.bias = nn.Parameter(torch.empty(n_out))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)
