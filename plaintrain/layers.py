from __future__ import annotations

from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, nn


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype autocast would multiply in. Custom operators have to apply it themselves."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def widen(x: Tensor) -> Tensor:
    """At least fp32, for sums and exponentials."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def group(**members: nn.Module) -> Any:
    """A module that only holds others, to give them their published names."""
    return nn.ModuleDict(members)


class LayerNorm(nn.LayerNorm):
    """Takes its input in any dtype: frozen or sharded weights may be bf16 while the residual stream stays fp32."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight.to(input), self.bias.to(input), self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x), self.eps)


class TransposedLinear(nn.Module):
    """A linear layer whose weight is stored as (in, out), as in GPT-2's published files."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(n_in, n_out)), nn.Parameter(torch.empty(n_out))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
