"""A new architecture: Llama, with grouped keys and values, RMSNorm and SwiGLU. It takes the modern model's place.

    python examples/llama.py                                  from scratch, on the demo's text
    python examples/llama.py --model LLAMA --data book.txt    a folder of transformers' LlamaForCausalLM

Attributes have transformers' names, so its checkpoints load, and ours open there, with no renaming.

Result: its logits are transformers' to 1e-4. The demo's held-out loss ends at 1.75, and at 2.18 for GPT-2, which has
three quarters of the weights (one seed, bf16 on a CPU).
"""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import kernels
import train_gpt2
from plaintrain import forks
from plaintrain.gpt2 import files as gpt2_files
from plaintrain.layers import RMSNorm, group, widen


@dataclasses.dataclass
class Config(train_gpt2.Config):
    n_kv_head: int = 0
    tied: bool = False

    def __post_init__(self) -> None:
        self.arch = "modern"
        self.softcap = 0.0
        self.n_kv_head = self.n_kv_head or self.n_head


class LlamaBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C = config.n_embd
        self.head_dim = C // config.n_head
        KV = config.n_kv_head * self.head_dim
        self.input_layernorm = RMSNorm(C, config.eps)
        self.post_attention_layernorm = RMSNorm(C, config.eps)
        self.self_attn = linears(q_proj=(C, C), k_proj=(C, KV), v_proj=(C, KV), o_proj=(C, C))
        self.mlp = linears(gate_proj=(C, config.n_inner), up_proj=(C, config.n_inner), down_proj=(config.n_inner, C))

    def forward(self, x: Tensor, rope: Tensor, attend: kernels.Attend) -> Tensor:
        y = self.input_layernorm(x)
        q, k, v = (self.self_attn[f"{name}_proj"](y).unflatten(2, (-1, self.head_dim)) for name in "qkv")
        heads = attend(kernels.rotate(q, rope), kernels.rotate(k, rope), v)  # (B, T, H, D)
        x = x + self.self_attn.o_proj(rearrange(heads, "b t h d -> b t (h d)"))
        y = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(F.silu(self.mlp.gate_proj(y)) * self.mlp.up_proj(y))


def linears(**sizes: tuple[int, int]) -> Any:
    return group(**{name: nn.Linear(n_in, n_out, bias=False) for name, (n_in, n_out) in sizes.items()})


class Llama(train_gpt2.Modern):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model.norm = RMSNorm(config.n_embd, config.eps)
        if config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    final_norm = property(lambda self: self.model.norm)  # type: ignore[assignment]
    ends = property(lambda self: [[self.model.embed_tokens], [self.model.norm, self.lm_head]])

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.drop(widen(self.model.embed_tokens(tokens)))

    def block_inputs(self, positions: Tensor) -> tuple:
        return super().block_inputs(-positions)  # Llama turns the other way


def flops_per_token(config: Config, seq_len: float, is_adapted: bool = False) -> float:
    C = config.n_embd
    per_block = C * (2 * C + 2 * C * config.n_kv_head / config.n_head + 3 * config.n_inner)
    weights = config.n_layer * per_block + config.vocab_size * C
    return (4 if is_adapted else 6) * weights + 12 * config.n_layer * C * seq_len


vars(train_gpt2).update(Config=Config, Modern=Llama, ModernBlock=LlamaBlock, flops_per_token=flops_per_token)
gpt2_files.HF_FIELDS["modern"] |= {"n_kv_head": "num_key_value_heads", "tied": "tie_word_embeddings"}
gpt2_files.HF_FIXED["modern"] = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}
gpt2_files.HF_CLASSES["modern"] = "LlamaForCausalLM"
main = forks.run_as(__file__, train_gpt2.main)

if __name__ == "__main__":
    main()
