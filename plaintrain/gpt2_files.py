from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_gpt2 import Config


HF_FIELDS = {  # our field: its name in config.json
    "gpt2": {name: name for name in ("vocab_size", "n_layer", "n_head", "n_embd", "n_positions", "n_inner")}
    | {"eps": "layer_norm_epsilon"},
    "modern": {
        "vocab_size": "vocab_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads",
        "n_embd": "hidden_size", "n_positions": "max_position_embeddings", "n_inner": "intermediate_size",
        "eps": "rms_norm_eps", "softcap": "final_logit_softcapping",
    },
}  # fmt: skip


HF_FIXED: dict[str, dict] = {  # what transformers can vary and these models do not
    "gpt2": {
        "model_type": "gpt2", "activation_function": "gelu_new", "tie_word_embeddings": True,
        "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
    },
    "modern": {"model_type": "nanochat", "hidden_act": "relu2", "tie_word_embeddings": False, "attention_bias": False},
}  # fmt: skip


def config_to_hf(config: Config, end_of_text: int | None) -> dict:
    stored = HF_FIXED[config.arch] | {theirs: getattr(config, ours) for ours, theirs in HF_FIELDS[config.arch].items()}
    stored |= {"bos_token_id": end_of_text, "eos_token_id": end_of_text, "pad_token_id": None, "dtype": "float32"}
    if config.arch == "gpt2":
        dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout)
        return stored | dropouts | {"architectures": ["GPT2LMHeadModel"]}
    rope = {"rope_type": "default", "rope_theta": config.rope_theta}
    stored["final_logit_softcapping"] = config.softcap or None
    return stored | {"architectures": ["NanoChatForCausalLM"], "rope_parameters": rope}
