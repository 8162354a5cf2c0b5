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

# ruff: noqa: F401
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
from plaintrain.benchmarks import WIKITEXT_SPACING
from plaintrain.corpus import (
    MARKUP,
    TOKEN_FORMATS,
    choose_files,
    demo_files,
    files_in,
    find_files,
    format_of,
    is_binary,
    is_tokens,
    knows_nanogpt,
    whole_words,
)
from plaintrain.gpt2_files import HF_FIELDS, HF_FIXED, config_to_hf
from plaintrain.gpt2_flags import add_graphcore_flags
from plaintrain.token_formats import (
    CRC32C,
    checked_ids,
    example_ids,
    map_megatron,
    map_tokens,
    masked_crc,
    proto_fields,
    read_pickle,
    read_tfrecord,
    sibling,
    varint,
)
from plaintrain.vocabularies import (
    END_OF_TEXT,
    Vocabulary,
    byte_level,
    byte_vocabulary,
    char_tokenizer,
    nanogpt_vocabulary,
    stored_vocabulary,
)

PRESETS = {  # layers, heads, width, context
    "tiny": (4, 4, 128, 64),
    "gpt2-test": (4, 4, 768, 128),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}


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
