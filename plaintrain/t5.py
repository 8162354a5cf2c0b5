from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from plaintrain.layers import RMSNorm, group
from plaintrain.messages import UserError

T5_DEFAULTS = {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6}


class T5(nn.Module):
    """Tokens (B, L) -> (B, L, C), under the tensor names of transformers' T5EncoderModel. Padding is not masked."""

    def __init__(self, stored: dict) -> None:
        super().__init__()
        self.config = config = SimpleNamespace(**T5_DEFAULTS | stored)
        C, inner, Linear = config.d_model, config.num_heads * config.d_kv, functools.partial(nn.Linear, bias=False)
        norm = functools.partial(RMSNorm, C, config.layer_norm_epsilon)
        ups = ["wi_0", "wi_1"] if "gated" in stored.get("feed_forward_proj", "relu") else ["wi"]

        def block() -> Any:
            attention = group(q=Linear(C, inner), k=Linear(C, inner), v=Linear(C, inner), o=Linear(inner, C))
            mlp = group(**{name: Linear(C, config.d_ff) for name in ups}, wo=Linear(config.d_ff, C))
            halves = group(SelfAttention=attention, layer_norm=norm()), group(DenseReluDense=mlp, layer_norm=norm())
            return group(layer=nn.ModuleList(halves))

        self.shared = nn.Embedding(config.vocab_size, C)
        self.encoder = group(block=nn.ModuleList(block() for _ in range(config.num_layers)), final_layer_norm=norm())
        first = self.encoder.block[0].layer[0].SelfAttention
        first.relative_attention_bias = nn.Embedding(config.relative_attention_num_buckets, config.num_heads)

    def position_bias(self, places: Tensor) -> Tensor:
        """(H, L, L). Near distances have a bucket each, far ones share theirs, and each direction has its own set."""
        offset, half = places - places[:, None], self.config.relative_attention_num_buckets // 2
        near, reach = half // 2, self.config.relative_attention_max_distance
        far = near + ((offset.abs().clamp(min=1) / near).log() / math.log(reach / near) * (half - near)).long()
        bucket = torch.where(offset.abs() < near, offset.abs(), far.clamp(max=half - 1)) + half * (offset > 0)
        return self.encoder.block[0].layer[0].SelfAttention.relative_attention_bias(bucket).permute(2, 0, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        x, bias = self.shared(tokens).float(), self.position_bias(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.encoder.block:
            attn, y = block.layer[0].SelfAttention, block.layer[0].layer_norm(x)
            q, k, v = (rearrange(attn[name](y), "b l (h d) -> b h l d", d=self.config.d_kv) for name in "qkv")
            y = F.scaled_dot_product_attention(q, k, v, bias[None].to(q.dtype), scale=1.0)
            x = x + attn.o(rearrange(y, "b h l d -> b l (h d)"))
            mlp, y = block.layer[1].DenseReluDense, block.layer[1].layer_norm(x)
            x = x + mlp.wo(F.relu(mlp.wi(y)) if "wi" in mlp else F.gelu(mlp.wi_0(y), approximate="tanh") * mlp.wi_1(y))
        return self.encoder.final_layer_norm(x)


def text_tokenizer(folder: Path, length: int) -> Callable[[str], Tensor]:
    """Text -> (1, length): its tokens, cut if need be, then the end (1), then padding (0)."""
    from sentencepiece import SentencePieceProcessor
    from tokenizers import Tokenizer

    try:
        fast = Tokenizer.from_file(str(folder / "tokenizer.json")) if (folder / "tokenizer.json").exists() else None
        pieces = None if fast else SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    except Exception as error:  # the libraries have no narrower class
        raise UserError(f"--model: {folder} needs a readable tokenizer.json or spiece.model ({error})") from error
    if fast:
        fast.no_padding()
        fast.no_truncation()

    def tokenize(text: str) -> Tensor:
        tokens = fast.encode(text, add_special_tokens=False).ids if fast else pieces.encode(text)  # type: ignore[union-attr]
        return torch.tensor([[*tokens[: length - 1], 1, *[0] * length][:length]])

    return tokenize
