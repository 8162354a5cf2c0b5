"""Pretrain or fine-tune GPT-2.

    python train_gpt2.py                                          a one-minute demo that downloads nothing
    python train_gpt2.py --data book.txt --model tiny --arch modern --optimizer muon --tokenizer char --seq-len 64
    python train_gpt2.py --data book.txt --model openai-community/gpt2
    torchrun --nproc-per-node 8 train_gpt2.py --data "fineweb/*train*.bin" --val-data "fineweb/*val*.bin"
    torchrun --nproc-per-node 8 train_gpt2.py --data corpus.idx --model gpt2-xl --pipeline-stages 4 --grad-accum 16
    python train_gpt2.py --model out/RUN --prompt "Once upon a time"

Data is text files, folders of them, JSONL with a "text" field, or tokens: .bin files (raw uint16, llm.c shards,
nanoGPT folders, Megatron's with their .idx), TFRecords and pickles.

To change it: new text goes in `documents` and new token files in `read_tokens`, a new block in `Block` (its layers
start from `first_value`), and a new loss in `LanguageModel.loss`. On a first reading, take "Model", then "Training".
Shapes: B rows, T tokens a row, C width, H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import glob
import inspect
import itertools
import math
import re
import struct
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain import generation

PRESETS = {  # layers, heads, width, context
    "tiny": (4, 4, 128, 64),
    "gpt2-test": (4, 4, 768, 128),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}
END_OF_TEXT = "<|endoftext|>"


# ---- Flags -----------------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> dist.Args:
    parser = dist.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--input-files", nargs="+", help="files, folders or globs; without it the script is a demo")
    flag("--val-data", nargs="+", help="held-out data (default: the end of --data)")
    flag("--model", help=f"a folder or hub id to load, or from scratch: {' '.join(PRESETS)}")
    flag("--arch", choices=["gpt2", "modern"], default="gpt2", help="modern learns faster from scratch")
    flag("--tokenizer", help="gpt2, byte, char, a tokenizer.json or a hub id (default: the model's own, else gpt2)")
    flag("--seq-len", "--max-len", type=dist.positive, help="tokens per row (default: the model's context)")

    flag = parser.section("data")
    flag("--dataset", choices=["generated", "text", "bin", "mmap", "tfrecord", "pickle"], metavar="FORMAT",
         help="text, bin, mmap, tfrecord or pickle (default: detected), or generated for random tokens")  # fmt: skip
    flag("--stride", type=dist.positive, help="tokens between the starts of windows (default: --seq-len)")
    flag("--val-num", type=dist.count, help="hold out this many windows")
    flag("--eval-task", choices=["wikitext", "lambada"], help="score --model on --val-data as that benchmark does")

    flag = parser.section("model")
    flag("--n-layer", type=dist.positive, help="blocks, in place of the preset's")
    flag("--n-head", type=dist.positive, help="attention heads")
    flag("--n-embd", type=dist.positive, help="width")
    flag("--dropout", type=dist.fraction, default=0.0, help="on embeddings, attention and residuals (default: 0)")
    flag("--doc-attention", type=dist.boolean, help="attend only within a document, never across an end-of-text")
    flag("--loss-chunk", "--serialized-seq-len", type=dist.positive, help="tokens whose logits exist at once")
    flag("--padded-vocab-size", type=dist.positive, help="width of the head's matmuls (default: as suits them)")

    flag = parser.section("sampling")
    flag("--max-new-tokens", type=dist.count, default=200, help="length of a sample; 0 for none during training")
    flag("--temperature", type=dist.amount, default=0.8, help="0 always takes the likeliest token")
    flag("--top-k", type=dist.count, default=50, help="draw from this many likeliest tokens; 0 for all")

    dist.add_shared_flags(parser, team="pipeline")
    add_graphcore_flags(parser)
    args = parser.parse(argv)
    check_flags(args)
    return args


def add_graphcore_flags(parser: dist.Parser) -> None:
    parser.hidden("--checkpoint-input-dir")
    parser.hidden("--enable-sequence-serialized", type=dist.boolean, default=None)
    parser.hidden("--embedding-serialization-factor", type=dist.positive)
    parser.switch("--async-dataloader", false={"num_workers": 0})
    parser.switch("--remap-logit", true="it places logits on an IPU's tiles, and other devices have none")
    parser.refuse("--matmul-proportion", "it shares out an IPU's on-chip memory, and other devices have none")


def check_flags(args: dist.Args) -> None:
    dist.check_pipeline_flags(args)
    if args.compile_only and not args.data:
        args.dataset = "generated"
    args.demo = args.training and not (args.data or args.plan or args.dataset == "generated")
    if args.demo and args.dataset:
        raise dist.UserError(f"--dataset {args.dataset} needs --data")
    if args.eval_task and not (args.eval_only and args.val_data):
        raise dist.UserError("--eval-task needs --eval-only, and the benchmark's file as --val-data")
    args.model = args.checkpoint_input_dir or args.model  # upstream is given both, and the folder wins
    args.num_workers = max(args.num_workers, int(bool(args.async_dataloader)))
    dist.fill_defaults(args, model="tiny" if args.demo else "gpt2", batch_size=12, weight_decay=0.1)
    if not args.training and args.model in PRESETS:
        advice = "give a checkpoint or a hub id (openai-community/gpt2)"
        raise dist.UserError(f"--model {args.model} has random weights; {advice}")
    data_flags, loss_flags = "dataset stride val_num", "doc_attention loss_chunk padded_vocab_size dropout"
    loss_flags += " embedding_serialization_factor enable_sequence_serialized"
    dist.warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (args.model in PRESETS, "as a loaded model keeps its own shape", "arch n_layer n_head n_embd"),
        (args.prompt is None, "with --prompt", f"out_dir {loss_flags} {data_flags}"),
        (not args.eval_only, "with --eval-only", "max_new_tokens temperature top_k dropout"),
        (args.eval_task != "lambada", "on LAMBADA's passages", f"batch_size {data_flags}"),
        (args.dataset != "generated", "with --dataset generated", "data"),
        (not args.val_data, "with --val-data", "val_num"),
        (args.val_num is None, "with --val-num", "val_fraction"),
        (args.enable_sequence_serialized is not False, "with --enable-sequence-serialized false", "loss_chunk"),
        (not args.plan, "with --plan", "doc_attention stride val_num"),
        (not args.eval_task, "with --eval-task", "data doc_attention"),
    )


def choose_defaults(args: dist.Args, config: Config) -> None:
    """What depends on the model, checked against it."""
    if args.resume_training_from_checkpoint and Path(args.model).is_dir():  # not the default for fine-tuning
        dist.remember_flags(args, dist.find_folder(args.model, "--model"), "lr")
    dist.fill_defaults(args, seq_len=config.n_positions, lr=default_lr(args, config))
    if args.seq_len > config.n_positions:
        raise dist.UserError(f"--seq-len {args.seq_len} is more than the model's context of {config.n_positions}")
    if (args.stride or 0) > args.seq_len:
        raise dist.UserError(f"--stride {args.stride} is more than --seq-len {args.seq_len}, so it would skip tokens")
    if (args.padded_vocab_size or config.vocab_size) < config.vocab_size:
        raise dist.UserError(f"--padded-vocab-size must be at least the vocabulary's {config.vocab_size}")
    tokens = args.batch_size * args.seq_len  # Graphcore's two ways to hold fewer logits both come down to a chunk
    if args.enable_sequence_serialized is not None:
        args.loss_chunk = (args.loss_chunk or 128) if args.enable_sequence_serialized else tokens
    if factor := args.embedding_serialization_factor:
        chunk = args.loss_chunk or kernels.default_chunk(config.vocab_size, on_gpu=True)
        args.loss_chunk = max(1, min(chunk, tokens // factor))


def default_lr(args: dist.Args, config: Config) -> float:
    """From scratch, wider models want smaller steps; trained ones want much smaller steps still."""
    narrowness, method = 768 / config.n_embd, dist.OPTIMIZERS["adamw" if args.optimizer == "adam" else args.optimizer]
    rate = {"adamw": 6e-4 * narrowness, "muon": 4e-3 * narrowness**0.5, "lamb": 1e-2, "sgd": 0.1}[method]
    return rate if args.model in PRESETS else rate / (2 if args.lora_rank else 10)


# ---- Model -----------------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Config:
    arch: str
    vocab_size: int
    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    n_inner: int
    eps: float = 1e-5
    rope_theta: float = 10000.0  # this and the soft cap are for the modern architecture
    softcap: float = 0.0
    dropout: float = 0.0


class Batch(NamedTuple):
    tokens: Tensor  # (B, T)
    targets: Tensor  # (B, T): the token that follows each
    weights: Tensor  # (B, T): 1, or 0 for padding
    positions: Tensor  # (B, T)
    cu_seqlens: Tensor | None = None  # where each document starts, with the rows laid end to end


class LanguageModel(nn.Module):
    """What the two architectures share: `embed`, then `blocks`, then `final_norm`, then the `head` matrix."""

    config: Config
    embed: Any  # (tokens, positions) -> (B, T, C)
    blocks: Any
    final_norm: Any
    head: Any  # (V, C)
    first_value: Any  # (name, shape, generator) -> what a layer's weight or bias starts from
    ends: Any  # the layers before the blocks and those after them, for a pipeline to place
    loss_chunk: int | None = None
    padded_vocab_size: int | None = None

    def forward(
        self, batch: Batch, caches: Sequence[kernels.KVCache] | None = None, stage: dist.Stage | None = None,
        x: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """The weighted sum of the batch's losses. With `caches`, the last token's logits (B, V) instead."""
        tokens, positions = batch.tokens, batch.positions
        if batch.cu_seqlens is not None:  # documents are segments of one long row
            tokens, positions = tokens.view(1, -1), positions.view(1, -1)
        dropout = self.config.dropout * self.training
        attend = kernels.attend_within(batch.cu_seqlens, tokens.shape[1], dropout=dropout)
        attends: Sequence[kernels.Attend] = caches or [attend] * len(self.blocks)
        if stage is None:
            x = self.hidden(tokens, positions, attends)
        else:  # in a pipeline, x comes from the stage before, and all but the last hand it on
            x = self.hidden(tokens, positions, attends, stage, x)
            if not stage.last:
                return x.view(*batch.tokens.shape, -1)
        if caches:
            return self.logits(x[:, -1])
        return self.loss(x.flatten(0, 1), batch.targets.flatten(), batch.weights.flatten())

    def loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """sum(weights * cross_entropy(self.logits(x), targets)) for x (B * T, C), never holding all the logits."""
        options: dict[str, Any] = {"chunk": self.loss_chunk, "padded_size": self.padded_vocab_size}
        return kernels.head_loss(x, self.head, targets, weights, softcap=self.config.softcap, **options)

    def hidden(
        self, tokens: Tensor, positions: Tensor, attends: Sequence[kernels.Attend], stage: dist.Stage | None = None,
        x: Any = None,
    ) -> Tensor:  # fmt: skip
        """(B, T) -> (B, T, C). In a pipeline, just one `stage` of the way, from the `x` of the stage before."""
        stage = stage or dist.Stage(range(len(self.blocks)))
        x = self.embed(tokens, positions) if stage.first else x.view(*tokens.shape, -1)
        inputs = self.block_inputs(positions)
        for index in stage.blocks:
            x = self.blocks[index](x, *inputs, attends[index])
        return self.final_norm(x) if stage.last else x

    def block_inputs(self, positions: Tensor) -> tuple:
        """What every block takes besides x and `attend`."""
        return ()

    def logits(self, x: Tensor) -> Tensor:
        return kernels.soft_cap(F.linear(x, self.head).float(), self.config.softcap)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C, Linear = config.n_embd, kernels.TransposedLinear
        self.ln_1, self.ln_2 = kernels.LayerNorm(C, config.eps), kernels.LayerNorm(C, config.eps)
        self.attn = kernels.group(c_attn=Linear(C, 3 * C), c_proj=Linear(C, C))
        self.mlp = kernels.group(c_fc=Linear(C, config.n_inner), c_proj=Linear(config.n_inner, C))
        self.n_head, self.drop = config.n_head, nn.Dropout(config.dropout)

    def forward(self, x: Tensor, attend: kernels.Attend) -> Tensor:
        q, k, v = rearrange(self.attn.c_attn(self.ln_1(x)), "b t (n h d) -> n b t h d", n=3, h=self.n_head).unbind()
        x = x + self.drop(self.attn.c_proj(rearrange(attend(q, k, v), "b t h d -> b t (h d)")))
        return x + self.drop(self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")))


class GPT2(LanguageModel):
    """OpenAI's model, under the tensor names of transformers' GPT2LMHeadModel."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.drop = config, nn.Dropout(config.dropout)
        self.transformer: Any = nn.Module()
        self.transformer.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.transformer.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.transformer.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.transformer.ln_f = kernels.LayerNorm(config.n_embd, config.eps)

    blocks = property(lambda self: self.transformer.h)
    head = property(lambda self: self.transformer.wte.weight)  # tied: one table reads tokens and predicts them
    final_norm = property(lambda self: self.transformer.ln_f)

    @property
    def ends(self) -> list[list[nn.Module]]:
        return [[self.transformer.wte, self.transformer.wpe], [self.transformer.ln_f, self.transformer.wte]]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.drop(kernels.widen(self.transformer.wte(tokens)) + self.transformer.wpe(positions))

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:  # a norm's gain, or a bias
            return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
        # Each block adds to the residual stream twice, so those layers start smaller the more of them there are.
        std = 0.02 / (2 * self.config.n_layer) ** 0.5 if "c_proj" in name else 0.02
        return std * torch.randn(shape, generator=generator)


class ModernBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C, Linear = config.n_embd, functools.partial(nn.Linear, bias=False)
        self.self_attn = kernels.group(**{name: Linear(C, C) for name in ("q_proj", "k_proj", "v_proj", "o_proj")})
        self.mlp = kernels.group(fc1=Linear(C, config.n_inner), fc2=Linear(config.n_inner, C))
        self.n_head, self.eps, self.drop = config.n_head, config.eps, nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: Tensor, attend: kernels.Attend) -> Tensor:
        attn, y = self.self_attn, norm(x, self.eps)
        q, k, v = (rearrange(attn[f"{n}_proj"](y), "b t (h d) -> b t h d", h=self.n_head) for n in "qkv")
        q, k = (norm(kernels.rotate(z, rope), self.eps) for z in (q, k))  # QK-norm bounds the scores
        x = x + self.drop(attn.o_proj(rearrange(attend(q, k, v), "b t h d -> b t (h d)")))
        y = F.relu(self.mlp.fc1(norm(x, self.eps)))
        return x + self.drop(self.mlp.fc2(y * y))


def norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)  # no gain: the next matrix can learn one


class Modern(LanguageModel):
    """What the GPT-2 speedruns arrived at, under the tensor names of transformers' NanoChatForCausalLM."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.drop = config, nn.Dropout(config.dropout)
        self.model: Any = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.model.layers = nn.ModuleList(ModernBlock(config) for _ in range(config.n_layer))
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    blocks = property(lambda self: self.model.layers)
    head = property(lambda self: self.lm_head.weight)
    ends = property(lambda self: [[self.model.embed_tokens], [self.lm_head]])

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.drop(norm(kernels.widen(self.model.embed_tokens(tokens)), self.config.eps))

    def block_inputs(self, positions: Tensor) -> tuple:
        head_dim = self.config.n_embd // self.config.n_head
        return (kernels.rope_table(-positions, head_dim, self.config.rope_theta),)  # NanoChat turns backwards

    def final_norm(self, x: Tensor) -> Tensor:
        return norm(x, self.config.eps)

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:  # a gain or a bias, should a fork add one
            return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
        if name.split(".")[-2] in ("o_proj", "fc2", "lm_head"):  # each block starts as the identity
            return torch.zeros(shape)
        return torch.randn(shape, generator=generator) / shape[1] ** 0.5


# ---- Configs and checkpoints, as transformers has them ---------------------------------------------------------------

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


def preset_config(args: dist.Args, vocab_size: int) -> Config:
    n_layer, n_head, n_embd, context = PRESETS[args.model]
    n_layer, n_head, n_embd = args.n_layer or n_layer, args.n_head or n_head, args.n_embd or n_embd
    modern = args.arch == "modern"
    if n_embd % (n_head * (2 if modern else 1)):
        raise dist.UserError(f"--n-embd {n_embd} must be {'an even' if modern else 'a'} multiple of --n-head {n_head}")
    config = Config(args.arch, vocab_size, n_layer, n_head, n_embd, args.seq_len or context, 4 * n_embd)
    return dataclasses.replace(config, eps=1e-6, softcap=15.0) if modern else config


def config_from_hf(stored: dict, where: object) -> Config:
    arch = "modern" if stored.get("model_type") == "nanochat" else "gpt2"
    for name, value in HF_FIXED[arch].items():
        if stored.get(name, value) != value:
            raise dist.UserError(f"--model {where} has {name} = {stored[name]}; this trainer needs {value}")
    fields = {ours: stored[theirs] for ours, theirs in HF_FIELDS[arch].items() if stored.get(theirs) is not None}
    if missing := {"vocab_size", "n_layer", "n_head", "n_embd", "n_positions"} - set(fields):
        raise dist.UserError(f"--model {where}: config.json lacks {HF_FIELDS[arch][min(missing)]}")
    theta = (stored.get("rope_parameters") or stored).get("rope_theta", Config.rope_theta)
    return Config(arch, rope_theta=theta, **{"n_inner": 4 * fields["n_embd"]} | fields)


def config_to_hf(config: Config, end_of_text: int | None) -> dict:
    stored = HF_FIXED[config.arch] | {theirs: getattr(config, ours) for ours, theirs in HF_FIELDS[config.arch].items()}
    stored |= {"bos_token_id": end_of_text, "eos_token_id": end_of_text, "pad_token_id": None, "dtype": "float32"}
    if config.arch == "gpt2":
        dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout)
        return stored | dropouts | {"architectures": ["GPT2LMHeadModel"]}
    rope = {"rope_type": "default", "rope_theta": config.rope_theta}
    stored["final_logit_softcapping"] = config.softcap or None
    return stored | {"architectures": ["NanoChatForCausalLM"], "rope_parameters": rope}


def open_source(args: dist.Args) -> dist.Source | None:
    """None for a preset, which starts from nothing."""
    try:
        return None if args.model in PRESETS else dist.open_model(args.model, weights=not args.plan)
    except dist.UserError as error:
        presets = "" if "/" in args.model else f"\nThe models that start from scratch are: {' '.join(PRESETS)}"
        raise dist.UserError(f"{error}{presets}") from error


def assemble(config: Config, adapter: dict | None, args: dist.Args) -> LanguageModel:
    """The model on the meta device, where it costs nothing."""
    model = dist.on_meta(lambda: Modern(config) if config.arch == "modern" else GPT2(config), args.seed)
    model.loss_chunk, model.padded_vocab_size = args.loss_chunk, args.padded_vocab_size
    if adapter:
        dist.add_adapters(model, adapter)
    return model


def build_model(
    config: Config, weights: dist.Weights, adapter: dict | None, args: dist.Args, mesh: dist.Mesh, flops: float = 0,
    steps: int = 0,
) -> LanguageModel:  # fmt: skip
    """The values are filled in last, so that each rank makes room for only its shard or its stages."""
    model = assemble(config, adapter, args)
    dist.prepare(model, model.blocks, args, mesh, flops, steps=steps)
    dist.place_stages(model, args, mesh)
    # OpenAI's files omit the prefix, and hold each block's causal mask.
    named = {f"transformer.{name}": read for name, read in weights.items()} | weights
    named = {name: read for name, read in named.items() if not name.endswith((".attn.bias", ".attn.masked_bias"))}
    dist.load_weights(model, named, mesh, args.seed, fresh=None if weights else model.first_value)
    return model


def export(
    folder: Path, model: LanguageModel, vocabulary: Vocabulary, adapter: dict | None, mesh: dist.Mesh | None = None
) -> None:
    end = vocabulary.end_of_text if vocabulary.end_of_text < model.config.vocab_size else None
    dist.save_model(folder, model, config_to_hf(model.config, end), adapter, frozen={}, mesh=mesh)
    if dist.is_first_rank():
        vocabulary.save(folder)


def count_parameters(config: Config) -> tuple[int, int]:
    """Those in the blocks' matrices, and those in one token table."""
    return config.n_layer * config.n_embd * (4 * config.n_embd + 2 * config.n_inner), config.vocab_size * config.n_embd


def flops_per_token(config: Config, seq_len: int) -> int:
    """Forward and backward: 6 for each weight in a matmul, plus attention (PaLM, arXiv 2204.02311, appendix B)."""
    return 6 * sum(count_parameters(config)) + 12 * config.n_layer * config.n_embd * seq_len


# ---- Files and text --------------------------------------------------------------------------------------------------


TOKEN_FORMATS = {  # by a file's ending
    ".bin": "bin", ".tfrecord": "tfrecord", ".tfrecords": "tfrecord", ".tfrec": "tfrecord",
    ".pkl": "pickle", ".pickle": "pickle",
}  # fmt: skip
MARKUP = ".csv", ".tsv", ".html", ".htm", ".xml", ".rtf", ".pdf"  # text, but seldom the text that was meant


def find_files(patterns: Sequence[str] | None, flag: str, dataset: str | None = None) -> list[Path]:
    files = []
    for pattern in patterns or []:
        path = Path(pattern).expanduser()
        named = [path, Path(f"{path}.idx"), Path(str(path).replace("\\", "/"))]  # Megatron names just the prefix
        matches = [x for x in named if x.exists()][:1] or map(Path, sorted(glob.glob(str(path), recursive=True)))
        found = [file for match in matches for file in (files_in(match, dataset) if match.is_dir() else [match])]
        if not found:
            raise dist.UserError(f"{flag} {pattern}: no such file, or a folder with nothing to read")
        files += found
    if len({is_tokens(file, dataset) for file in files}) > 1:
        raise dist.UserError(f"{flag} mixes text with token files; name one kind, as in 'folder/*.bin'")
    if not dataset and (marked := [file for file in files if file.suffix.lower() in MARKUP]):
        advice = "Export it as .txt to learn only its words; --dataset text says that you mean it"
        dist.warn(f"{marked[0]} is read as it stands, with its markup or columns. {advice}")
    pairs = {sibling(file, ".idx") for file in files if file.suffix.lower() == ".bin"}
    return [file for file in files if file not in pairs]  # a Megatron pair counts once


def files_in(folder: Path, dataset: str | None = None) -> list[Path]:
    """What is not hidden, less the pictures, indexes and other strays that folders collect."""
    visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}"]
    kinds = {path: format_of(path) for path in visible if path.is_file() and path.name != "meta.pkl"}
    if "tfrecord" in kinds.values():  # Graphcore's writer leaves an index beside each
        kinds = {path: kind for path, kind in kinds.items() if path.suffix != ".index"}
    kinds |= {path: "other" for path, kind in kinds.items() if kind == "text" and is_binary(path)}
    # Text and .bin files come first: beside them, a pickle or a log in TFRecord's framing is a stray.
    wanted = {"text", "bin", "mmap"} & set(kinds.values()) or {"tfrecord", "pickle"}
    if dataset in kinds.values():
        wanted = {str(dataset)}
    if others := [path for path, kind in kinds.items() if kind not in wanted]:
        dist.warn(f"skipping {len(others)} files in {folder} that are not data of this kind, such as {others[0].name}")
    return [path for path, kind in kinds.items() if kind in wanted]


def sibling(path: Path, ending: str) -> Path:
    """The other file of a Megatron pair, in the same letter case."""
    return path.with_suffix(ending.upper() if path.suffix.isupper() else ending)


def format_of(path: Path, dataset: str | None = None) -> str:
    """As --dataset says; else by the file's ending; else by its first bytes."""
    if dataset not in (None, "generated"):
        return str(dataset)
    if path.suffix.lower() in (".bin", ".idx") and all(sibling(path, end).exists() for end in (".bin", ".idx")):
        return "mmap"
    if kind := TOKEN_FORMATS.get(path.suffix.lower()):
        return kind
    with open(path, "rb") as file:
        start = file.read(12)
    if start.startswith(b"MMIDIDX"):
        return "mmap"
    if start[8:] == masked_crc(start[:8]):
        return "tfrecord"
    return "pickle" if re.match(rb"\x80[\x02-\x05]", start) else "text"


def is_tokens(path: Path, dataset: str | None = None) -> bool:
    return format_of(path, dataset) != "text"


def knows_nanogpt(args: dist.Args) -> bool:
    """False only when resuming a run from before nanoGPT's folders were understood: it read them as bare .bin files."""
    resumed = dist.checkpoints(args.out_dir) if args.resume else []
    earlier = dist.stored_flags(resumed[0]) if resumed else {}
    return earlier.get("nanogpt", False) if earlier else True


def choose_files(args: dist.Args) -> tuple[list[Path], list[Path], Path | None]:
    """The training files, the held-out files, and nanoGPT's meta.pkl if they have one."""
    if args.dataset == "generated":
        return [], find_files(args.val_data, "--val-data"), None
    args.nanogpt, data, val_data = knows_nanogpt(args), args.data, args.val_data
    if args.nanogpt and len(data or []) == 1 and all(Path(data[0], f"{x}.bin").is_file() for x in ("train", "val")):
        dist.unused(args, "as the folder has a val.bin", "val_num", "val_fraction")
        data, val_data = [str(Path(data[0], "train.bin"))], val_data or [str(Path(data[0], "val.bin"))]
    files = demo_files() if args.demo else find_files(data, "--data", args.dataset)
    val_files = find_files(val_data, "--val-data", args.dataset)
    metas = [file.with_name("meta.pkl") for file in files + val_files if args.nanogpt and file.suffix == ".bin"]
    return files, val_files, next((meta for meta in metas if meta.exists()), None)


def is_binary(path: Path) -> bool:
    with open(path, "rb") as file:
        return b"\0" in (start := file.read(4096)) and start[:2] not in (b"\xff\xfe", b"\xfe\xff")  # UTF-16's marks


def demo_files() -> list[Path]:
    """About 150 kB of the standard library: real text that every Python has."""
    library = Path(sysconfig.get_path("stdlib"))
    dist.say(f"No --data or --prompt, so this is a demo: it trains on Python's standard library source in {library}")
    files = [path for path in sorted(library.glob("[a-z]*.py")) if 4_000 < path.stat().st_size < 20_000]
    sizes = itertools.accumulate(path.stat().st_size for path in files)
    if not files:
        raise dist.UserError("this Python came without its source files; give --data some text")
    return [path for path, size in zip(files, sizes, strict=True) if size < 150_000]


def documents(files: Sequence[Path], skip_limit: float) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield (where, pieces of its text) for each document: a row of a JSON file, or the whole of any other file."""
    skips, good = dist.Skips(skip_limit), 0
    for path in files:
        if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
            good += 1
            yield str(path), dist.read_text(path)
            continue
        for where, row in dist.read_rows(path, skips):
            if isinstance(text := row.get("text"), str) and not re.search("[\ud800-\udfff]", text):
                good += 1
                yield where, iter([text])
            else:
                skips.reasons[where] = f'needs a "text" field that holds valid text; its fields are {list(row)[:9]}'
    skips.report(good)


def cached(path: Path, files: Sequence[Path], build: Callable[[Path], dict]) -> AbstractContextManager[dict]:
    """What is made of these files is made again when one of them changes, or when a fork edits `documents`."""
    try:
        reader = dist.digest(inspect.getsource(documents))
    except (OSError, TypeError):  # a program has put something there that has no source file
        reader = ""
    return dist.cached(
        path,
        dist.digest([dist.stamp(file) for file in files]),
        build=lambda partial: build(partial) | {"reader": reader},
        is_stale=lambda notes: notes.get("reader", reader) != reader,
    )


def whole_words(pieces: Iterator[str]) -> Iterator[str]:
    """Cut a stream again, just before a space or line break, where a tokenizer would start a new token anyway."""
    rest = ""
    for piece in pieces:
        cut = re.search(r"(?<=\S) \S", piece) or re.search(r"(?<=\S)\n", piece)
        if rest and (cut or len(rest) > 1 << 22):  # text with no break at all must be cut somewhere
            at = cut.start() if cut else 0
            yield rest + piece[:at]
            rest = piece[at:]
        else:
            rest += piece
    yield rest


class Vocabulary:
    """A Hugging Face tokenizer, and the token that separates documents. Bytes and characters are tokenizers too."""

    def __init__(self, tokenizer: Tokenizer, end: str | None = None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        known = [name for name in (end, END_OF_TEXT, "</s>") if name and tokenizer.token_to_id(name) is not None]
        self.tokenizer, self.end = tokenizer, known[0] if known else END_OF_TEXT
        tokenizer.add_special_tokens([self.end])
        self.end_of_text: int = tokenizer.token_to_id(self.end) or 0
        self.size: int = max(tokenizer.get_vocab().values()) + 1

    def encode(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The tokens of each (where, text)."""
        try:
            return [found.ids for found in self.tokenizer.encode_batch_fast([text for _, text in texts], False, False)]
        except Exception as error:  # the library has no narrower class
            for where, text in texts:
                if unknown := [c for c in sorted(set(text)) if self.tokenizer.token_to_id(c) is None]:
                    problem = f"the tokenizer has no token for {', '.join(map(repr, unknown[:20]))}"
                    advice = "take that out, or train a new model with --tokenizer byte"
                    raise dist.UserError(f"{where}: {problem}; {advice}") from error
            raise

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": self.end, "eos_token": self.end}
        dist.write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})


def load_vocabulary(
    args: dist.Args, source: dist.Source | None, files: Sequence[Path], meta: Path | None = None
) -> Vocabulary:
    own = source.file("tokenizer.json") if source else None
    if own and args.tokenizer in (None, "char"):  # a model's characters are its own, not those of today's data
        vocabulary = stored_vocabulary(str(own))
        if args.tokenizer and vocabulary.tokenizer.pre_tokenizer:
            raise dist.UserError("--tokenizer char: --model was trained on other tokens; leave the flag out")
        return vocabulary
    if source and not args.tokenizer:
        if (words := source.file("vocab.json")) and (merges := source.file("merges.txt")):  # the older layout
            return byte_level(models.BPE.from_file(str(words), str(merges)), split_words=True)
        dist.warn("--model has no tokenizer files, so GPT-2's is used; give --tokenizer if that is wrong")
    if meta and args.tokenizer in (None, "char"):
        return nanogpt_vocabulary(meta)
    if not (args.tokenizer or files) and args.training:  # random tokens need GPT-2's size, but no download
        return Vocabulary(Tokenizer(models.WordLevel({str(n): n for n in range(50256)}, "0")))
    name = args.tokenizer or ("byte" if args.demo and not source else "gpt2")
    if name == "byte":
        return byte_vocabulary()
    if name == "char":
        return char_vocabulary(files, args)
    return stored_vocabulary("openai-community/gpt2" if name == "gpt2" else name)


def stored_vocabulary(name: str) -> Vocabulary:
    path = Path(name)
    path = path if path.is_file() else dist.find_folder(name, "--tokenizer", ["tokenizer*.json"]) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower class
        raise dist.UserError(f"--tokenizer {name}: cannot read {path} as a tokenizer.json ({error})") from error
    settings = path.with_name("tokenizer_config.json")
    end = dist.read_json(settings).get("eos_token") if settings.exists() else None
    return Vocabulary(tokenizer, end.get("content") if isinstance(end, dict) else end)


def byte_vocabulary() -> Vocabulary:
    """Byte n is token n. The library spells bytes as letters: printable ones as themselves, the rest from U+0100."""
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    spare = map(chr, itertools.count(256))
    spellings = {chr(n) if chr(n) in letters else next(spare): n for n in range(256)}
    return byte_level(models.BPE(spellings, []), split_words=False)


def byte_level(model: models.BPE, split_words: bool) -> Vocabulary:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    tokenizer.decoder = decoders.ByteLevel()
    return Vocabulary(tokenizer)


def char_tokenizer(characters: Sequence[str]) -> Tokenizer:
    # Naming an unknown-token that does not exist makes a new character an error, and not a silent gap.
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(characters)}, [], unk_token="<unknown>"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def nanogpt_vocabulary(path: Path) -> Vocabulary:
    meta = dist.unpickle(path.read_bytes(), path)
    try:
        return Vocabulary(char_tokenizer([meta["itos"][n] for n in range(len(meta["itos"]))]))
    except (LookupError, TypeError, ValueError) as error:
        raise dist.UserError(f'{path} should hold "itos", each id\'s character; or give a --tokenizer') from error


def char_vocabulary(files: Sequence[Path], args: dist.Args) -> Vocabulary:
    if not files or any(map(is_tokens, files)):
        raise dist.UserError("--tokenizer char takes its characters from text; give text as --data")

    def build(path: Path) -> dict:
        seen: set[str] = set()
        for _, pieces in documents(files, args.skip_limit):
            for piece in pieces:
                seen.update(piece)
        path.write_text(char_tokenizer(sorted(seen)).to_str(), encoding="utf-8")
        return {}

    path = args.cache_dir / "tokens" / f"{dist.digest([file.resolve() for file in files])}.chars"
    with cached(path, files, build):
        return Vocabulary(Tokenizer.from_file(str(path)))


# ---- Token files -----------------------------------------------------------------------------------------------------


def cached_tokens(name: str, files: Sequence[Path], dtype: str, pieces: Iterator, args: dist.Args) -> np.ndarray:
    """The tokens that `pieces` makes of these files, written once and then mapped from the cache."""

    def build(path: Path) -> dict:
        with open(path, "wb") as out:
            out.writelines(np.asarray(piece, dtype).tobytes() for piece in pieces)
        return {"dtype": dtype}

    path = args.cache_dir / "tokens" / f"{name}.bin"
    with cached(path, files, build) as notes:
        return np.memmap(path, notes["dtype"], "r") if notes["bytes"] else np.empty(0, dtype)


def tokenize(files: Sequence[Path], vocabulary: Vocabulary, args: dist.Args) -> np.ndarray:
    """The documents' tokens, with an end-of-text between each two."""

    def texts() -> Iterator[tuple[str, str]]:
        for number, (where, pieces) in enumerate(documents(files, args.skip_limit)):
            if number:
                yield where, vocabulary.end
            yield from ((where, text) for text in whole_words(pieces))

    def pieces() -> Iterator[list[int]]:
        stream, size = texts(), sum(file.stat().st_size for file in files)
        with dist.progress(None, "tokenizing", total=size, unit="B", unit_scale=True) as bar:
            while some := list(itertools.islice(stream, 64)):  # enough to keep the tokenizer's threads busy
                yield from vocabulary.encode(some)
                bar.update(sum(len(text) for _, text in some))

    name = dist.digest([file.resolve() for file in files], vocabulary.tokenizer.to_str(), vocabulary.end)
    return cached_tokens(name, files, "<u2" if vocabulary.size <= 2**16 else "<u4", pieces(), args)


def read_tokens(path: Path, args: dist.Args) -> np.ndarray:
    """A token file's records end to end. Formats that cannot be mapped as they are get converted into the cache."""
    if (kind := format_of(path, args.dataset)) in ("bin", "mmap"):
        return map_tokens(path) if kind == "bin" else map_megatron(path)
    records = read_tfrecord(path) if kind == "tfrecord" else read_pickle(path)
    return cached_tokens(dist.digest(path.resolve(), kind), [path], "<u4", records, args)


def map_tokens(path: Path) -> np.ndarray:
    """An llm.c shard if the file opens with its magic number; otherwise bare uint16, as nanoGPT writes them."""
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in (20240520, 20240801):
        width = {(20240520, 1): 2, (20240801, 7): 4}.get((header[0], header[1]))
        if not width:
            raise dist.UserError(f"{path} is an llm.c shard of unknown version {header[1]}")
        if header[2] <= 0 or size != 1024 + width * header[2]:
            raise dist.UserError(f"{path}: its header promises {header[2]} tokens, but it ends at byte {size}")
        return np.memmap(path, f"<u{width}", "r", offset=1024)
    if size == 0 or size % 2:
        raise dist.UserError(f"{path} ends at byte {size}, so it is not a file of uint16 tokens, or it was cut short")
    return np.memmap(path, "<u2", "r")


def map_megatron(path: Path) -> np.ndarray:
    """The .bin holds bare tokens. The .idx gives their type, and each sequence's length and place."""
    index, data = sibling(path, ".idx"), sibling(path, ".bin")
    if not (index.is_file() and data.is_file()):
        raise dist.UserError(f"{path}: Megatron's format needs both {index.name} and {data.name}")
    header, size = np.fromfile(index, np.uint8, count=34).tobytes(), index.stat().st_size
    if len(header) < 34 or header[:17] != b"MMIDIDX\0\0" + struct.pack("<Q", 1):
        raise dist.UserError(f"{index}, byte 0: this is not the header of a Megatron mmap index of version 1")
    code, sequences, documents = struct.unpack("<BQQ", header[17:])
    if not (dtype := {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.get(code)):
        raise dist.UserError(f"{index}, byte 17: type code {code} is not one for whole numbers")
    if size - (needed := 34 + 12 * sequences + 8 * documents) not in (0, sequences) or not sequences:  # maybe modes
        raise dist.UserError(f"{index} ends at byte {size}, but its {sequences} sequences need {needed}")
    lengths, end = np.memmap(index, "<i4", "r", 34, (sequences,)), 0
    places = np.memmap(index, "<i8", "r", 34 + 4 * sequences, (sequences,))
    for start in range(0, sequences, 1 << 20):  # a million at a time, as there may be billions
        sizes = lengths[start : start + (1 << 20)].astype(np.int64) * np.dtype(dtype).itemsize
        wrong = (places[start : start + len(sizes)] != end + sizes.cumsum() - sizes) | (sizes < 0)
        if wrong.any():
            at = 34 + 4 * sequences + 8 * (start + wrong.argmax())
            raise dist.UserError(f"{index}, byte {at}: a sequence does not start where the one before it ends")
        end += int(sizes.sum())
    if end != data.stat().st_size or not end:
        raise dist.UserError(f"{data} ends at byte {data.stat().st_size}, but {index.name} promises {end}")
    return np.memmap(data, dtype, "r")


def checked_ids(ids: Any, where: str) -> np.ndarray:
    is_flat = isinstance(ids, np.ndarray) or (isinstance(ids, list | tuple) and all(map(np.isscalar, ids)))
    found = np.asarray(ids if is_flat else None)
    if found.ndim != 1 or (found.size and (found.dtype.kind not in "iu" or found.min() < 0 or found.max() >> 31)):
        raise dist.UserError(f"{where} is not a list of token ids")
    return found


def read_pickle(path: Path) -> Iterator[np.ndarray]:
    """A list of articles, each a list of ids that already ends in an end-of-text."""
    articles = dist.unpickle(path.read_bytes(), path)
    if not (isinstance(articles, list | tuple) or np.ndim(articles)):
        raise dist.UserError(f"{path} should hold a list of articles, each a list of token ids")
    for number, article in enumerate(articles, 1):
        yield checked_ids(article, f"{path}, article {number}")


CRC32C = [functools.reduce(lambda x, _: x >> 1 ^ 0x82F63B78 * (x & 1), range(8), byte) for byte in range(256)]


def masked_crc(data: bytes) -> bytes:
    """TFRecord's checksum: CRC-32C (not zlib's), turned by 15 bits, plus a constant."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC32C[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read_tfrecord(path: Path) -> Iterator[np.ndarray]:
    """Each record is a length, its checksum, a tf.train.Example, and that one's checksum."""
    size = path.stat().st_size
    with open(path, "rb") as file, dist.progress(None, path.name, total=size, unit="B", unit_scale=True) as bar:
        while header := file.read(12):
            where, length = f"{path}, byte {file.tell() - len(header)}", int.from_bytes(header[:8], "little")
            if header[8:] != masked_crc(header[:8]) or length + 4 > size - file.tell():
                raise dist.UserError(f"{where}: the record's length is damaged, or the file was cut short")
            if masked_crc(example := file.read(length)) != file.read(4):
                raise dist.UserError(f"{where}: the record does not match its checksum")
            try:
                ids = example_ids(example)
            except (ValueError, LookupError, TypeError) as error:
                raise dist.UserError(f'{where}: the record has no readable "input_ids" list of integers') from error
            yield checked_ids(ids, where)
            bar.update(length + 16)


def example_ids(example: bytes) -> list[int]:
    """Example.features (1) maps (1) names (1) to features (2); an int64_list (3) has values (1), packed or not."""
    features = {entry[1][0]: entry[2][0] for entry in map(proto_fields, proto_fields(proto_fields(example)[1][0])[1])}
    ids = []
    for value in proto_fields(proto_fields(features[b"input_ids"])[3][0]).get(1, []):
        stream = iter(b"" if isinstance(value, int) else value)
        ids += [value] if isinstance(value, int) else [varint(first, stream) for first in stream]
    return ids


def proto_fields(message: bytes) -> dict[int, list]:
    """A protobuf message's values by field number: integers, or bytes for all else."""
    fields, stream = dict[int, list](), iter(message)
    for first in stream:
        number, kind = divmod(varint(first, stream), 8)
        if kind == 0:
            value: Any = varint(next(stream, 128), stream)
        else:
            size = varint(next(stream, 128), stream) if kind == 2 else {1: 8, 5: 4}[kind]
            if len(value := bytes(itertools.islice(stream, min(size, len(message))))) < size:
                raise ValueError("the message ends within a field")
        fields.setdefault(number, []).append(value)
    return fields


def varint(byte: int, rest: Iterator[int]) -> int:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        byte = next(rest, 128)
    raise ValueError("a number does not end")


# ---- Windows ---------------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Windows:
    """A stream of tokens, kept in mapped files, as rows of `seq_len`. Every token but the first is a target."""

    parts: list[tuple[str, np.ndarray]]  # (where it came from, tokens)
    seq_len: int
    vocab_size: int
    separator: int | None = None  # if given, attention does not cross this token
    stride: int | None = None  # below seq_len, windows overlap
    only_new: bool = False  # and then, whether a target that the window before had is only context

    def __post_init__(self) -> None:
        self.offsets = np.cumsum([0] + [len(tokens) for _, tokens in self.parts])
        self.size = int(self.offsets[-1])

    def __len__(self) -> int:
        past_first = max(0, self.size - 1 - self.seq_len)
        return 1 + math.ceil(past_first / (self.stride or self.seq_len)) if self.size > 1 else 0

    def cut(self, start: int, stop: int) -> list[tuple[str, np.ndarray]]:
        first, last = np.searchsorted(self.offsets, [start + 1, min(stop, self.size)]).tolist()
        spans = zip(self.parts[first - 1 : last], self.offsets[first - 1 : last], strict=True)
        return [(where, tokens[max(0, start - offset) : stop - offset]) for (where, tokens), offset in spans]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = self.cut(start, stop)
        for where, tokens in parts:
            low, high = int(tokens.min(initial=0)), int(tokens.max(initial=0))
            if low < 0 or high >= self.vocab_size:
                problem = f"{where} holds token id {low or high}, but the model's vocabulary size is {self.vocab_size}"
                raise dist.UserError(f"{problem}; use the --tokenizer and --model that belong to this data")
        return np.concatenate([tokens for _, tokens in parts])

    def fingerprint(self) -> str:
        """Read 64 evenly spread stretches. That finds a wrong tokenizer, or other data, without reading it all."""
        stretches = [self.read(start, start + 2**16) for start in range(0, self.size, max(2**16, self.size // 64))]
        return f"{self.size} tokens (checksum {zlib.crc32(np.concatenate(stretches).astype('<u4').tobytes()):08x})"

    def batch(self, numbers: list[int], at_least: int = 1) -> Batch:
        """These windows as rows, and padding up to `at_least`: with none, this rank must still join in the step."""
        B, T, stride = max(at_least, len(numbers)), self.seq_len, self.stride or self.seq_len
        rows, weights = np.zeros((B, T + 1), np.int64), np.zeros((B, T), np.float32)
        for row, number in enumerate(numbers):
            window = self.read(number * stride, number * stride + T + 1)
            already_scored = T - stride if self.only_new and number > 0 else 0
            rows[row, : len(window)] = window
            weights[row, already_scored : len(window) - 1] = 1
        tokens, targets = torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())
        batch = Batch(tokens, targets, torch.from_numpy(weights), torch.arange(T).repeat(B, 1))
        if self.separator is None:
            return batch
        # A document opens with its separator, from which its first word is predicted, as when sampling.
        opens = (tokens == self.separator) | (batch.positions == 0)
        cu_seqlens = F.pad(opens.flatten().nonzero()[:, 0], (0, 1), value=B * T).int()
        opened_at = (batch.positions * opens).cummax(1).values
        return batch._replace(positions=batch.positions - opened_at, cu_seqlens=cu_seqlens)


def held_out_size(data: Windows, args: dist.Args) -> int:
    if args.val_num is not None:
        return args.val_num * args.seq_len + (args.val_num > 0)
    if args.val_fraction is not None:
        return data.size - int(data.size * (1 - args.val_fraction))
    if args.dataset == "generated":  # there is nothing to learn, so a token amount will do
        return args.seq_len + 1
    return min(data.size // 20, 2**20) if len(data) >= 20 else 0


def load_data(
    files: Sequence[Path], val_files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: dist.Args
) -> tuple[Windows, Windows]:
    """Training and held-out windows."""

    def windows(files: Sequence[Path], flag: str) -> Windows:
        parts = []
        if args.dataset == "generated" and flag == "--data":
            parts = [(flag, torch.randint(1, config.vocab_size, [2**20], generator=dist.generator(args.seed)).numpy())]
        elif files and is_tokens(files[0], args.dataset):
            parts = [(str(path), read_tokens(path, args)) for path in files]
        elif files:
            parts = [(f"{flag} {files[0]}", tokenize(files, vocabulary, args))]
        found = Windows(parts, args.seq_len, config.vocab_size, vocabulary.end_of_text if args.doc_attention else None)
        if files and not len(found):
            raise dist.UserError(f"{flag} {files[0]} gives {found.size} tokens; there must be at least 2")
        if files:
            found.fingerprint()  # for its check of the ids
        return found

    train, val = windows(files, "--data"), windows(val_files, "--val-data")
    if not val_files:
        split = max(0, train.size - held_out_size(train, args))
        held_out = train.cut(split, train.size) if split < train.size else []
        train, val = dataclasses.replace(train, parts=train.cut(0, split)), dataclasses.replace(train, parts=held_out)
    train.stride = args.stride
    if args.eval_only:  # during training, validation keeps to consecutive windows, which cost least
        val.stride, val.only_new = args.stride, True
    if not len(train if args.training else val):
        purpose = "train" if args.training else "validate"
        raise dist.UserError(f"too few tokens to {purpose} on; see --val-fraction and --val-num")
    dist.say(f"data:   {train.size:,} tokens to train on, {val.size:,} held out, in rows of {args.seq_len}")
    return train, val


# ---- Evaluation and sampling -----------------------------------------------------------------------------------------


def infer(model: LanguageModel, batch: Batch, args: dist.Args, mesh: dist.Mesh, caches: Any = None) -> Tensor | None:
    """model(batch, caches), through a pipeline's stages if need be. Then only the last rank of a team has it."""
    run, shape = functools.partial(model, mesh.put(batch), caches), (*batch.tokens.shape, model.config.n_embd)
    return dist.relay(run, dist.plan_stages(args, len(model.blocks)), shape, mesh)


def evaluate(model: LanguageModel, data: Windows, args: dist.Args, mesh: dist.Mesh) -> float:
    losses = []
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data.batch, len(data), args, mesh):
            if (loss := infer(model, batch, args, mesh)) is not None:
                losses.append(loss)
    return mesh.sum(dist.read_sum(losses)) / (data.size - 1)


def logits_after(
    model: LanguageModel, unseen: Tensor, caches: Sequence[kernels.KVCache], args: dist.Args, mesh: dist.Mesh
) -> Tensor:
    """Read tokens (T,) that follow those in the caches. Every rank gets the logits (1, V) of the one after them."""
    x, start = unseen[None], caches[0].length
    positions = torch.arange(start, start + len(unseen), device=mesh.device)[None]
    batch = Batch(tokens=x, targets=x, weights=x, positions=positions)  # no loss is taken
    logits = infer(model, batch, args, mesh, caches)
    for cache in caches:  # those of other ranks' blocks only keep count
        cache.length = start + len(unseen)
    if logits is None:  # in a pipeline, only the last rank has them
        logits = torch.empty(0, model.config.vocab_size, device=mesh.device)
    return mesh.team.concat(logits, sizes=[0] * (mesh.team.size - 1) + [1])


def next_logits(
    model: LanguageModel, unseen: list[int], caches: Sequence[kernels.KVCache], args: dist.Args, mesh: dist.Mesh
) -> Tensor:
    """`logits_after` on the host: (V,)."""
    return logits_after(model, torch.tensor(unseen), caches, args, mesh)[0].cpu()


def generate(model: LanguageModel, vocabulary: Vocabulary, prompt: str, args: dist.Args, mesh: dist.Mesh) -> str:
    """Continue the prompt. All ranks draw the same tokens, so a sharded model stays in step."""
    config, end = model.config, vocabulary.end_of_text
    opening = vocabulary.encode([("--prompt", prompt)])[0] or [min(end, config.vocab_size - 1)]
    if max(opening) >= config.vocab_size:
        raise dist.UserError(f"--prompt has token id {max(opening)}, but the vocabulary size is {config.vocab_size}")
    context = mesh.move(torch.tensor(opening[-config.n_positions :]))
    caches = [kernels.KVCache(config.n_positions) for _ in model.blocks]

    def advance(token: Tensor) -> Tensor:
        nonlocal context, caches
        context = torch.cat([context, token])
        if len(context) > config.n_positions:  # start again from its second half
            context = context[-max(1, config.n_positions // 2) :]
            caches = [kernels.KVCache(config.n_positions) for _ in model.blocks]
        return logits_after(model, context[caches[0].length :], caches, args, mesh)

    sampling = generation.Sampling(args.max_new_tokens, args.temperature, args.top_k, vocabulary.size, end)
    with dist.inference(model, mesh):
        logits = logits_after(model, context, caches, args, mesh)
        (drawn,) = generation.draw(logits, advance, [dist.generator(args.seed, "sample")], sampling, mesh)
    tokens = (opening if prompt else []) + [token for token in drawn if token != end]
    return vocabulary.tokenizer.decode(tokens, skip_special_tokens=False)


def validate(
    model: LanguageModel, val: Windows, vocabulary: Vocabulary, run: dist.Run, args: dist.Args, mesh: dist.Mesh
) -> None:
    """Log the held-out loss and write a sample that continues the held-out text. The last sample is also printed."""
    if len(val):
        run.log_validation(evaluate(model, val, args, mesh))
    if args.training and args.max_new_tokens:
        opening = vocabulary.tokenizer.decode(val.read(0, 16).tolist()) if len(val) else ""
        text = generate(model, vocabulary, opening, args, mesh)
        if mesh.rank == 0:
            run.sample_path(".txt").write_text(text, encoding="utf-8")
        if run.step == run.steps:
            dist.say(f"sample:\n{text}\n")


# ---- Published benchmarks --------------------------------------------------------------------------------------------

WIKITEXT_SPACING = [  # WikiText has spaces around punctuation, which a model of ordinary text does not expect
    (r" @([-,.])@ ", r"\1"), (r" ([:;.!?,])(?= )", r"\1"), (r" 's", "'s"), (r" ° ", "°"), (r" N(?= )", " 1"),
    (r"([(\[{]) +", r"\1"), (r" +([)\]}])", r"\1"), (r'" ([^"\n]*) "', r'"\1"'), (r" ' ([^'\n]*) ' ", r" '\1' "),
    (r"= (?==)", "="), (r" ?\n ?", "\n"),
]  # fmt: skip


def wikitext(files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: dist.Args) -> Callable:
    """Read the text, and return what scores a model on it. Perplexity by word does not depend on the tokenizer."""
    text = "".join(piece for file in files for piece in dist.read_text(file))
    words = len(text.strip().split(" "))
    for pattern, replacement in WIKITEXT_SPACING:
        text = re.sub(pattern, replacement, text)
    tokens = np.array(vocabulary.encode([(str(files[0]), text)])[0])
    if min(words, len(tokens)) < 2:
        raise dist.UserError(f"--val-data {files[0]} must hold at least two words")
    data = Windows([(str(files[0]), tokens)], args.seq_len, config.vocab_size, stride=args.stride, only_new=True)
    dist.say(f"data:   {words:,} words, {data.size:,} tokens, in {len(data):,} windows of {args.seq_len}")

    def score(model: LanguageModel, mesh: dist.Mesh) -> dict[str, float]:
        loss = evaluate(model, data, args, mesh)
        by_token, by_word = torch.tensor([loss, loss * (data.size - 1) / (words - 1)]).double().exp().tolist()
        return {"val_loss": loss, "perplexity": by_token, "word_perplexity": by_word}

    return score


def lambada(files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: dist.Args) -> Callable:
    """Read the passages, and return what scores a model on their last words, given the true tokens before each."""
    passages = []
    for where, pieces in documents(files, args.skip_limit):
        lines = "".join(pieces).strip()
        for text in [lines] if ", row " in where else filter(str.strip, lines.splitlines()):
            start, _, word = text.strip().rpartition(" ")
            context, answer = vocabulary.encode([(where, start), (where, " " + word)])
            if not context or len(answer) > args.seq_len or max(context + answer) >= config.vocab_size:
                raise dist.UserError(f"{where}: a passage needs two words or more, in tokens that --model can read")
            passages.append((context[len(answer) - args.seq_len - 1 :], answer))
    if not passages:
        raise dist.UserError(f"--val-data {files[0]} holds no passages")

    def score(model: LanguageModel, mesh: dist.Mesh) -> dict[str, float]:
        loss, last_right, all_right = 0.0, 0, 0
        with dist.inference(model, mesh):
            for context, answer in dist.progress(passages, "LAMBADA"):
                caches = [kernels.KVCache(len(context) + len(answer)) for _ in model.blocks]
                readings = [context, *([token] for token in answer[:-1])]
                logits = torch.stack([next_logits(model, unseen, caches, args, mesh) for unseen in readings])
                loss += F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
                guesses = logits.argmax(1).tolist()
                last_right, all_right = last_right + (guesses[-1] == answer[-1]), all_right + (guesses == answer)
        scores = {"val_loss": loss / sum(len(answer) for _, answer in passages)}
        scores["word_perplexity"] = torch.tensor(loss / len(passages)).double().exp().item()
        return scores | {"last_token_accuracy": last_right / len(passages), "word_accuracy": all_right / len(passages)}

    return score


# ---- Training --------------------------------------------------------------------------------------------------------


def identity(config: Config, adapter: dict | None, train: Windows, args: dist.Args) -> dict:
    """What must be the same when a run is resumed."""
    data = {"--data": len(train) and train.fingerprint(), "--seq-len": args.seq_len}
    return {"the model": vars(config), "the adapter": adapter, **data, "--stride": args.stride or args.seq_len}


def kernels_used(args: dist.Args) -> list[str]:
    """Rows of one document, and dropout, are left to PyTorch's attention."""
    has_dropout = args.training and args.dropout
    return ["attention", "cross_entropy"] if args.doc_attention and not has_dropout else ["cross_entropy"]


def plan(config: Config, adapter: dict | None, args: dist.Args, mesh: dist.Mesh) -> None:
    def step(model: LanguageModel, *_: Any) -> Tensor:
        tokens = torch.zeros(args.batch_size, args.seq_len, dtype=torch.long)
        return model(Batch(tokens, tokens, tokens.float(), tokens))

    between_stages = 4 * args.batch_size * args.seq_len * config.n_embd  # x, in fp32
    dist.plan(lambda args: (assemble(config, adapter, args), []), step, args, mesh, between_stages)


def example_prompt(train: Windows, vocabulary: Vocabulary) -> str:
    """The data's first word, which the tokenizer is sure to know."""
    word = re.search(r"\w+", vocabulary.tokenizer.decode(train.read(0, 64).tolist()))
    return word[0] if word else ""


@dist.entrypoint
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    mesh = dist.setup(args)
    files, val_files, meta = choose_files(args)
    source = open_source(args)
    vocabulary = load_vocabulary(args, source, files + val_files, meta)
    config = config_from_hf(source.config, args.model) if source else preset_config(args, vocabulary.size)
    choose_defaults(args, config)
    adapter = dist.adapter_config(args, source, ["c_attn"] if config.arch == "gpt2" else ["q_proj", "v_proj"])
    weights = source.weights if source else {}
    if args.plan:
        return plan(config, adapter, args, mesh)
    if args.prompt is not None:
        model = build_model(config, weights, adapter, args, mesh)
        return dist.say(generate(model, vocabulary, args.prompt, args, mesh))
    dist.say(f"model:  {args.model} ({config.arch}), {config.n_layer} layers of width {config.n_embd}")
    if args.eval_task:
        score = {"wikitext": wikitext, "lambada": lambada}[args.eval_task](val_files, vocabulary, config, args)
        run = dist.Run(args, mesh, 0, {}, __file__, uses=["cross_entropy"] if args.eval_task == "wikitext" else [])
        model = build_model(config, weights, adapter, args, mesh)
        run.start(model)
        return run.log_validation(**score(model, mesh))

    train, val = load_data(files, val_files, vocabulary, config, args)
    fixed = identity(config, adapter, train, args)
    run = dist.Run(args, mesh, len(train), fixed, __file__, kernels_used(args), save_in_background=True)
    flops = flops_per_token(config, args.seq_len)
    config, weights = dataclasses.replace(config, dropout=args.dropout), weights | dist.read_weights(run.checkpoint)
    work = flops * args.seq_len * (run.end - run.position)
    model = build_model(config, weights, adapter, args, mesh, work, run.steps - run.step)
    if args.eval_only:
        run.start(model)
        return validate(model, val, vocabulary, run, args, mesh)

    optimizer, gradients = dist.Optimizer(model, model.blocks, args, mesh), dist.Gradients(model, mesh)
    pipeline, make_batch = None, train.batch
    if args.pipeline_stages > 1:  # what passes between stages must always have the same shape
        pipeline = dist.Pipeline(model, (args.batch_size, args.seq_len, config.n_embd), args, mesh)
        make_batch = functools.partial(train.batch, at_least=args.batch_size)
    run.start(model, optimizer)
    if run.eval_due:
        validate(model, val, vocabulary, run, args, mesh)

    for batches in run.batches(make_batch):
        # The last batch of the data is short, so a mean of the ranks' means would favour some tokens over others.
        tokens = int(sum(batch.weights.sum() for batch in batches))
        total = mesh.sum_teams(tokens)
        step_loss = torch.zeros((), device=mesh.device)
        if pipeline is None:
            for batch in batches:
                with mesh.autocast():
                    loss = model(mesh.put(batch)) / total
                gradients.backward(loss * optimizer.loss_scale, last=batch is batches[-1])
                step_loss += loss.detach()
        else:  # the same, with the micro-batches in flight together
            step_loss += pipeline.run(batches, total, optimizer.loss_scale)
            gradients.finish()
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)
        lr_share = dist.schedule(run.step, run.steps, args)
        optimizer.step(lr_share, grad_norm)

        run.log_step(step_loss, grad_norm, optimizer.lr * lr_share, tokens, flops * tokens)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(lambda folder: export(folder, model, vocabulary, adapter, mesh))
        if run.eval_due:
            validate(model, val, vocabulary, run, args, mesh)
    run.finish("--model", str(run.checkpoint), "--prompt", example_prompt(train, vocabulary))


if __name__ == "__main__":
    main()
