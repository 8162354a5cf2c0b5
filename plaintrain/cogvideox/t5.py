"""CogVideoX's text encoder, under the tensor names of transformers' T5EncoderModel, and its tokenizer."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from plaintrain.layers import RMSNorm, group
from plaintrain.messages import UserError
from plaintrain.reading import as_config, check_fixed

END = 1
PADDING = 0


@dataclasses.dataclass
class T5Config:
    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_layers: int
    num_heads: int
    feed_forward_proj: str = "relu"
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6


def t5_block(config: T5Config) -> nn.Module:
    C = config.d_model
    inner = config.num_heads * config.d_kv
    Linear = functools.partial(nn.Linear, bias=False)
    attention = group(q=Linear(C, inner), k=Linear(C, inner), v=Linear(C, inner), o=Linear(inner, C))
    ups = ["wi_0", "wi_1"] if "gated" in config.feed_forward_proj else ["wi"]
    mlp = group(**{name: Linear(C, config.d_ff) for name in ups}, wo=Linear(config.d_ff, C))
    halves = [
        group(SelfAttention=attention, layer_norm=RMSNorm(C, config.layer_norm_epsilon)),
        group(DenseReluDense=mlp, layer_norm=RMSNorm(C, config.layer_norm_epsilon)),
    ]
    return group(layer=nn.ModuleList(halves))


class T5(nn.Module):
    """Tokens (B, L) -> (B, L, C). Padding is not masked, as it was not when CogVideoX trained."""

    def __init__(self, stored: dict) -> None:
        super().__init__()
        check_fixed(stored, {"feed_forward_proj": ["gated-gelu", "relu"]}, "text_encoder")
        self.config = config = as_config(T5Config, stored)
        self.shared = nn.Embedding(config.vocab_size, config.d_model)
        self.encoder = group(
            block=nn.ModuleList(t5_block(config) for _ in range(config.num_layers)),
            final_layer_norm=RMSNorm(config.d_model, config.layer_norm_epsilon),
        )
        first = self.encoder.block[0].layer[0].SelfAttention
        first.relative_attention_bias = nn.Embedding(config.relative_attention_num_buckets, config.num_heads)

    def position_bias(self, places: Tensor) -> Tensor:
        """(H, L, L). Near distances have a bucket each, far ones share, and each direction has a set."""
        offset = places - places[:, None]
        distance = offset.abs()
        half = self.config.relative_attention_num_buckets // 2
        near = half // 2
        reach = self.config.relative_attention_max_distance
        how_far = (distance.clamp(min=1) / near).log() / math.log(reach / near)
        far = (near + (how_far * (half - near)).long()).clamp(max=half - 1)
        bucket = torch.where(distance < near, distance, far) + half * (offset > 0)
        first = self.encoder.block[0].layer[0].SelfAttention
        return first.relative_attention_bias(bucket).permute(2, 0, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.shared(tokens).float()
        bias = self.position_bias(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.encoder.block:
            first, second = block.layer
            x = x + self._attend(first.SelfAttention, first.layer_norm(x), bias)
            x = x + feed_forward(second.DenseReluDense, second.layer_norm(x))
        return self.encoder.final_layer_norm(x)

    def _attend(self, attn: Any, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = (rearrange(attn[name](x), "b l (h d) -> b h l d", d=self.config.d_kv) for name in "qkv")
        heads = F.scaled_dot_product_attention(q, k, v, bias[None].to(q.dtype), scale=1.0)
        return attn.o(rearrange(heads, "b h l d -> b l (h d)"))


def feed_forward(mlp: Any, x: Tensor) -> Tensor:
    if "wi" in mlp:
        return mlp.wo(F.relu(mlp.wi(x)))
    return mlp.wo(F.gelu(mlp.wi_0(x), approximate="tanh") * mlp.wi_1(x))


def text_tokenizer(folder: Path, length: int) -> Callable[[str], Tensor]:
    """Text -> (1, length): its tokens, cut if need be, then the end, then padding."""
    encode = open_encoder(folder)

    def tokenize(text: str) -> Tensor:
        tokens = [*encode(text)[: length - 1], END]
        return torch.tensor([tokens + [PADDING] * (length - len(tokens))])

    return tokenize


def caption_cutter(folder: Path, length: int) -> Callable[[str], str]:
    """Text -> about as much of its start as `text_tokenizer` keeps."""
    encode = open_encoder(folder)

    def kept_of(text: str) -> str:
        if len(encode(text)) < length:
            return text
        return text[: bisect.bisect_left(range(len(text)), length, key=lambda end: len(encode(text[: end + 1])))]

    return kept_of


def open_encoder(folder: Path) -> Callable[[str], list[int]]:
    try:
        return read_encoder(folder)
    except Exception as error:  # the libraries have no narrower class
        raise UserError(f"--model: {folder} needs a readable tokenizer.json or spiece.model ({error})") from error


def read_encoder(folder: Path) -> Callable[[str], list[int]]:
    from sentencepiece import SentencePieceProcessor
    from tokenizers import Tokenizer

    if not (folder / "tokenizer.json").exists():
        return SentencePieceProcessor(model_file=str(folder / "spiece.model")).encode
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
