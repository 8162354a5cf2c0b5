"""Pretrain or fine-tune GPT-2.

    python train_gpt2.py        a one-minute demo that downloads nothing
    python train_gpt2.py --data book.txt --model tiny --arch modern --optimizer muon --tokenizer char
    python train_gpt2.py --data book.txt --model openai-community/gpt2
    python train_gpt2.py --model out/RUN --prompt "Once upon a time"
    torchrun --nproc-per-node 8 train_gpt2.py --data "web/*train*.bin" --val-data "web/*val*.bin"
    torchrun --nproc-per-node 8 train_gpt2.py --data corpus.idx --pipeline-stages 4 --grad-accum 16

Data is text files, rows with a "text" field (JSON lines, parquet, CSV...), or tokens (.bin, .npy,
Megatron's, TFRecords, pickles); or folders, globs and YAML mixtures of these. See docs/data.md.

On a first reading, take "Model", then `main`. To change it: a new block goes in `Block`, a new loss
in `LanguageModel.loss`, new text in `documents`, and new token files in `read_tokens`.
Shapes: B sequences, T tokens in each, C width, H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import dist  # our dist.py, not torch.distributed
    import kernels
else:  # installed from a wheel
    from . import dist, kernels

from plaintrain import (
    benchmarks,
    cli,
    corpus,
    debugging,
    generation,
    gpt2_files,
    gpt2_flags,
    legacy,
    lora,
    order,
    parameters,
    pipelines,
    reading,
    rows,
    scoring,
    shared_flags,
    sources,
    token_formats,
    token_streams,
)
from plaintrain.cli import Args
from plaintrain.layers import LayerNorm, TransposedLinear, group, widen
from plaintrain.messages import UserError, entrypoint, say
from plaintrain.pipelines import Stage
from plaintrain.sources import Source
from plaintrain.tensor_files import Weights
from plaintrain.token_cache import TokenCache
from plaintrain.vocabularies import Vocabulary, choose_vocabulary

PRESETS = {  # layers, heads, width, context
    "tiny": (4, 4, 128, 64),
    "gpt2-test": (4, 4, 768, 128),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}


# ---- Flags ---------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> Args:
    parser = cli.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--input-files", nargs="+", help="files, folders, globs or a mixture (default: a demo)")
    flag("--val-data", nargs="+", help="held-out data (default: the end of each source of --data)")
    flag("--model", help=f"a folder or hub id to load, or from scratch: {' '.join(PRESETS)}")
    flag("--arch", choices=["gpt2", "modern"], default="gpt2", help="modern learns faster")
    flag("--tokenizer", help="gpt2, byte, char, bpe:N, a tokenizer.json or a hub id (default: the model's, or gpt2)")
    flag("--seq-len", "--max-len", type=cli.positive, help="tokens a sequence (default: the model's context)")

    flag = parser.section("data")
    formats = ["generated", "text", "bin", "npy", "mmap", "tfrecord", "pickle"]
    advice = "text, bin, npy, mmap, tfrecord or pickle (default: detected); generated is random tokens"
    flag("--dataset", choices=formats, metavar="FORMAT", help=advice)
    flag("--token-dtype", choices=token_formats.TOKEN_DTYPES, help="of a bare .bin (default: uint16)")
    flag("--stride", type=cli.positive, help="tokens between windows' starts (default: --seq-len)")
    flag("--val-num", type=cli.count, help="hold out this many windows")
    flag("--eval-task", choices=list(EVAL_TASKS), help="score --val-data as that benchmark does")

    flag = parser.section("model")
    flag("--n-layer", type=cli.positive, help="blocks, in place of the preset's")
    flag("--n-head", type=cli.positive, help="attention heads")
    flag("--n-embd", type=cli.positive, help="width")
    flag("--dropout", type=cli.fraction, default=0.0, help="on embeddings, attention and residuals (default: 0)")
    flag("--doc-attention", type=cli.boolean, help="never attend across an end-of-text")
    flag("--loss-chunk", "--serialized-seq-len", type=cli.positive, help="tokens whose logits exist at once")
    flag("--padded-vocab-size", type=cli.positive, help="width of the head's matmuls")

    flag = parser.section("sampling")
    flag("--max-new-tokens", type=cli.count, default=200, help="a sample's length; 0 for none")
    flag("--temperature", type=cli.amount, default=0.8, help="0 always takes the likeliest token")
    flag("--top-k", type=cli.count, default=50, help="draw from so many likeliest tokens; 0 for all")

    shared_flags.declare(parser, dist.OPTIMIZERS, team="pipeline")
    gpt2_flags.add_graphcore_flags(parser)
    args = parser.parse(argv)
    gpt2_flags.settle(args, PRESETS)
    return args


def choose_defaults(args: Args, config: Config) -> None:
    """What depends on the model."""
    gpt2_flags.recall_lr(args)
    if args.lr is None:
        args.lr = default_lr(args, config)
    cli.fill_defaults(args, seq_len=config.n_positions)
    gpt2_flags.check_against_model(args, config, kernels.default_chunk(config.vocab_size, True))


def default_lr(args: Args, config: Config) -> float:
    """From scratch, wider models want smaller steps. Trained ones want much smaller steps still."""
    narrowness = 768 / config.n_embd
    rates = {"adamw": 6e-4 * narrowness, "muon": 4e-3 * narrowness**0.5, "lamb": 1e-2, "sgd": 0.1}
    rates["adam"] = rates["adamw"]
    rate = rates[dist.OPTIMIZERS.get(args.optimizer, "adamw")]
    if args.model in PRESETS:
        return rate
    if args.lora_rank or args.model_is_adapter:
        return rate / 2
    return rate / 10


# ---- Model ---------------------------------------------------------------------------------------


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
    cu_seqlens: Tensor | None = None  # documents' offsets in the flattened batch, as [0, 5, 12]


class LanguageModel(nn.Module):
    """What the two architectures share: `embed`, then `blocks`, `final_norm` and the `head`."""

    config: Config
    embed: Callable[..., Tensor]  # (tokens, positions) -> (B, T, C)
    blocks: Any
    final_norm: Any
    head: Any  # a matrix (V, C)
    first_value: Callable[..., Tensor]  # (name, shape, generator) -> what one of `own_layers` starts from
    own_layers = ""  # a pattern of names. A layer that it misses starts as torch starts it.
    ends: Any  # the layers before the blocks and those after them, for a pipeline to place
    loss_chunk: int | None = None
    padded_vocab_size: int | None = None
    adapts_head = False  # only for the first release's adapters

    def forward(
        self,
        batch: Batch,
        caches: Sequence[kernels.KVCache] | None = None,
        stage: Stage | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """The batch's summed loss. With `caches`, for sampling, the last token's logits (B, V).

        A pipeline runs just one `stage`, on the `x` that the stage before has returned.
        """
        tokens = batch.tokens
        positions = batch.positions
        if batch.cu_seqlens is not None:  # documents are segments of one long sequence
            tokens = tokens.view(1, -1)
            positions = positions.view(1, -1)
        dropout = self.config.dropout if self.training else 0.0
        attend = kernels.attend_within(batch.cu_seqlens, tokens.shape[1], dropout=dropout)
        attends: Sequence[kernels.Attend] = caches or [attend] * len(self.blocks)

        if stage is None:
            x = self.hidden(tokens, positions, attends)  # (B, T, C)
        else:
            x = self.hidden(tokens, positions, attends, stage, x)
            if not stage.last:
                return x.view(*batch.tokens.shape, -1)
        if caches:
            return self.logits(x[:, -1])
        return self.loss(x.flatten(0, 1), batch.targets.flatten(), batch.weights.flatten())

    def loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """sum(weights * cross_entropy(self.logits(x), targets)), never holding all the logits."""
        # Another loss can start from `self.logits(x)`. It must be a sum, and validation uses it too.
        return kernels.head_loss(
            x,  # (B * T, C)
            self.head,
            targets,
            weights,
            softcap=self.config.softcap,
            chunk=self.loss_chunk,
            padded_size=self.padded_vocab_size,
        )

    def logits(self, x: Tensor) -> Tensor:
        logits = F.linear(x, self.head).float()
        return kernels.soft_cap(logits, self.config.softcap)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Sequence[kernels.Attend],
        stage: Stage | None = None,
        x: Any = None,
    ) -> Tensor:
        """(B, T) -> (B, T, C), by one stage that has every block, unless a pipeline gives another."""
        stage = stage or Stage(range(len(self.blocks)), first=True, last=True)
        x = self.embed(tokens, positions) if stage.first else x.view(*tokens.shape, -1)
        inputs = self.block_inputs(positions)
        for index in stage.blocks:
            x = self.blocks[index](x, *inputs, attends[index])
        if stage.last:
            x = self.final_norm(x)
        return x

    def block_inputs(self, positions: Tensor) -> tuple:
        """What every block takes besides x and `attend`."""
        return ()


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C = config.n_embd
        self.n_head = config.n_head
        self.ln_1 = LayerNorm(C, config.eps)
        self.ln_2 = LayerNorm(C, config.eps)
        self.attn = group(c_attn=TransposedLinear(C, 3 * C), c_proj=TransposedLinear(C, C))
        self.mlp = group(
            c_fc=TransposedLinear(C, config.n_inner),
            c_proj=TransposedLinear(config.n_inner, C),
        )
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, attend: kernels.Attend) -> Tensor:
        # x: (B, T, C). `attend` already knows the mask, or the KV cache.
        qkv = self.attn.c_attn(self.ln_1(x))
        q, k, v = rearrange(qkv, "b t (n h d) -> n b t h d", n=3, h=self.n_head).unbind()
        heads = attend(q, k, v)  # (B, T, H, D)
        mixed = rearrange(heads, "b t h d -> b t (h d)")
        x = x + self.drop(self.attn.c_proj(mixed))

        inner = self.mlp.c_fc(self.ln_2(x))  # (B, T, 4 C)
        inner = F.gelu(inner, approximate="tanh")
        return x + self.drop(self.mlp.c_proj(inner))


class GPT2(LanguageModel):
    """OpenAI's model, under the tensor names of transformers' GPT2LMHeadModel."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.drop = nn.Dropout(config.dropout)
        self.transformer = group(
            wte=nn.Embedding(config.vocab_size, config.n_embd),
            wpe=nn.Embedding(config.n_positions, config.n_embd),
            h=nn.ModuleList(Block(config) for _ in range(config.n_layer)),
            ln_f=LayerNorm(config.n_embd, config.eps),
        )

    blocks = property(lambda self: self.transformer.h)
    final_norm = property(lambda self: self.transformer.ln_f)

    @property
    def head(self) -> Tensor:
        """Tied to the embedding. An adapter on that leaves the head as it was, as in peft."""
        table = self.transformer.wte
        return table.weight if self.adapts_head else lora.base_of(table).weight

    @property
    def ends(self) -> list[list[nn.Module]]:
        parts = self.transformer
        return [[parts.wte, parts.wpe], [parts.ln_f, parts.wte]]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = widen(self.transformer.wte(tokens))  # the residual stream stays in fp32
        return self.drop(x + self.transformer.wpe(positions))

    own_layers = r"\.(wte|wpe|ln_[12f]|c_attn|c_fc|c_proj)\."

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return gain_or_bias(name, shape)
        std = 0.02
        if "c_proj" in name:  # these add to the residual stream, so the more there are, the smaller
            std /= (2 * self.config.n_layer) ** 0.5
        return std * torch.randn(shape, generator=generator)


def gain_or_bias(name: str, shape: Sequence[int]) -> Tensor:
    return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)


def norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)  # no gain: the next matrix can learn one


class ModernBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        C = config.n_embd
        Linear = functools.partial(nn.Linear, bias=False)
        self.n_head = config.n_head
        self.eps = config.eps
        self.self_attn = group(
            q_proj=Linear(C, C),
            k_proj=Linear(C, C),
            v_proj=Linear(C, C),
            o_proj=Linear(C, C),
        )
        self.mlp = group(fc1=Linear(C, config.n_inner), fc2=Linear(config.n_inner, C))
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: Tensor, attend: kernels.Attend) -> Tensor:
        attn = self.self_attn
        y = norm(x, self.eps)
        q = rearrange(attn.q_proj(y), "b t (h d) -> b t h d", h=self.n_head)
        k = rearrange(attn.k_proj(y), "b t (h d) -> b t h d", h=self.n_head)
        v = rearrange(attn.v_proj(y), "b t (h d) -> b t h d", h=self.n_head)
        q = norm(kernels.rotate(q, rope), self.eps)  # QK-norm bounds the scores
        k = norm(kernels.rotate(k, rope), self.eps)
        mixed = rearrange(attend(q, k, v), "b t h d -> b t (h d)")
        x = x + self.drop(attn.o_proj(mixed))

        inner = F.relu(self.mlp.fc1(norm(x, self.eps)))
        return x + self.drop(self.mlp.fc2(inner * inner))


class Modern(LanguageModel):
    """What the GPT-2 speedruns arrived at, under the names of transformers' NanoChatForCausalLM."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.drop = nn.Dropout(config.dropout)
        self.model = group(
            embed_tokens=nn.Embedding(config.vocab_size, config.n_embd),
            layers=nn.ModuleList(ModernBlock(config) for _ in range(config.n_layer)),
        )
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    blocks = property(lambda self: self.model.layers)
    head = property(lambda self: self.lm_head.weight)
    ends = property(lambda self: [[self.model.embed_tokens], [self.lm_head]])

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = widen(self.model.embed_tokens(tokens))
        return self.drop(norm(x, self.config.eps))

    def block_inputs(self, positions: Tensor) -> tuple:
        head_dim = self.config.n_embd // self.config.n_head
        rope = kernels.rope_table(-positions, head_dim, self.config.rope_theta)  # NanoChat's sign
        return (rope,)

    def final_norm(self, x: Tensor) -> Tensor:
        return norm(x, self.config.eps)

    own_layers = r"(embed_tokens|self_attn\.[qkvo]_proj|mlp\.fc[12]|lm_head)\."

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:  # should a fork add one
            return gain_or_bias(name, shape)
        if name.split(".")[-2] in ("o_proj", "fc2", "lm_head"):  # each block starts as the identity
            return torch.zeros(shape)
        return torch.randn(shape, generator=generator) / shape[1] ** 0.5


# ---- Building it ---------------------------------------------------------------------------------


def preset_config(args: Args, vocab_size: int) -> Config:
    n_layer, n_head, n_embd, context = PRESETS[args.model]
    width = args.n_embd or n_embd
    config = Config(
        arch=args.arch,
        vocab_size=vocab_size,
        n_layer=args.n_layer or n_layer,
        n_head=args.n_head or n_head,
        n_embd=width,
        n_positions=args.seq_len or context,
        n_inner=4 * width,
    )
    gpt2_flags.check_heads(config)
    if config.arch == "modern":
        return dataclasses.replace(config, eps=1e-6, softcap=15.0)
    return config


def config_from_hf(stored: dict, where: object) -> Config:
    return Config(**gpt2_files.config_fields(stored, where))


def assemble(config: Config, adapter: dict | None, args: Args) -> LanguageModel:
    """The model on the meta device, where it costs nothing."""
    architecture = Modern if config.arch == "modern" else GPT2
    model = parameters.on_meta(lambda: architecture(config), args.seed)
    model.loss_chunk = args.loss_chunk
    model.padded_vocab_size = args.padded_vocab_size
    model.adapts_head = args.adapts_head
    if adapter:
        lora.add_adapters(model, adapter)
    return model


def build_model(
    config: Config,
    weights: Weights,
    adapter: dict | None,
    args: Args,
    mesh: dist.Mesh,
    flops: float = 0,
    steps: int = 0,
) -> LanguageModel:
    """The values are filled in last, so that each rank makes room for only its shard or stages."""
    model = assemble(config, adapter, args)
    dist.prepare(model, model.blocks, args, mesh, flops, steps=steps)
    pipelines.place_stages(model, args, mesh)
    fresh = None if weights else model.first_value
    parameters.load_weights(model, gpt2_files.under_our_names(weights), mesh, args.seed, fresh, model.own_layers)
    return model


def count_parameters(config: Config) -> tuple[int, int]:
    """Those in the blocks' matrices, and those in the head."""
    per_block = config.n_embd * (4 * config.n_embd + 2 * config.n_inner)
    return config.n_layer * per_block, config.vocab_size * config.n_embd


def flops_per_token(config: Config, seq_len: int) -> int:
    """Forward and backward: 6 a weight, plus attention (PaLM, arXiv 2204.02311, appendix B)."""
    return 6 * sum(count_parameters(config)) + 12 * config.n_layer * config.n_embd * seq_len


# ---- Text to windows -----------------------------------------------------------------------------


def documents(files: Sequence[Path], skip_limit: float) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield (where, pieces of its text) for each row of a table, and each other file whole."""
    skips = reading.Skips(skip_limit)
    good = 0
    for path in files:
        if not corpus.holds_rows(path):
            good += 1
            yield str(path), reading.read_text(path)
            continue
        for where, row in rows.read_rows(path, skips):
            if reading.is_text(row.get("text")):
                good += 1
                yield where, iter([row["text"]])
            else:
                need = 'needs a "text" field that holds valid text, or --columns text=FIELD'
                skips.reasons[where] = f"{need}; its fields are {list(row)[:9]}"
    skips.report(good)


def token_cache(args: Args) -> TokenCache:
    """Text is tokenised once, into a file that is then mapped into memory."""
    return TokenCache(args.cache_dir, documents, args.skip_limit)


def load_vocabulary(args: Args, source: Source | None, files: Sequence[Path], meta: Path | None = None) -> Vocabulary:
    return choose_vocabulary(args, source, files, meta, token_cache(args))


def tokenize(files: Sequence[Path], vocabulary: Vocabulary, args: Args) -> np.ndarray:
    return token_cache(args).tokenize(files, vocabulary)


def read_tokens(path: Path, args: Args) -> np.ndarray:
    """A token file's records end to end. Formats that cannot be mapped are converted first."""
    kind = corpus.format_of(path, args.dataset)
    if kind == "bin":
        return token_formats.map_tokens(path, args.token_dtype)
    if kind == "npy":
        return token_formats.map_npy(path)
    if kind == "mmap":
        return token_formats.map_megatron(path)
    read = token_formats.read_tfrecord if kind == "tfrecord" else token_formats.read_pickle
    return token_cache(args).convert(path, kind, read(path))


@dataclasses.dataclass
class Windows:
    """One stream of tokens, cut into windows of `seq_len`. Every token but the first is a target."""

    parts: list[tuple[str, np.ndarray]]  # (where it came from, its tokens)
    seq_len: int
    vocab_size: int
    separator: int | None = None  # if given, attention does not cross this token
    stride: int | None = None  # below seq_len, windows overlap
    only_new: bool = False  # and then, whether to score only targets that the last window did not

    def __post_init__(self) -> None:
        self.offsets = np.cumsum([0] + [len(tokens) for _, tokens in self.parts])
        self.size = int(self.offsets[-1])

    def __len__(self) -> int:
        if self.size < 2:
            return 0
        past_first = max(0, self.size - 1 - self.seq_len)
        return 1 + math.ceil(past_first / (self.stride or self.seq_len))

    def batch(self, numbers: list[int], at_least: int = 1) -> Batch:
        """These windows, padded to `at_least`: a rank with none must still take part in the step."""
        B = max(at_least, len(numbers))
        T = self.seq_len
        stride = self.stride or T
        windows = np.zeros((B, T + 1), np.int64)
        weights = np.zeros((B, T), np.float32)
        for index, number in enumerate(numbers):
            window = self.read(number * stride, number * stride + T + 1)
            windows[index, : len(window)] = window
            already_scored = T - stride if self.only_new and number > 0 else 0
            weights[index, already_scored : len(window) - 1] = 1
        batch = Batch(
            tokens=torch.from_numpy(windows[:, :-1].copy()),
            targets=torch.from_numpy(windows[:, 1:].copy()),
            weights=torch.from_numpy(weights),
            positions=torch.arange(T).repeat(B, 1),
        )
        if self.separator is None:
            return batch
        return separate_documents(batch, self.separator)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [(where, np.asarray(tokens)) for where, tokens in self.cut(start, stop)]
        for where, tokens in parts:
            token_formats.check_range(tokens, self.vocab_size, where)
        return np.concatenate([tokens for _, tokens in parts])

    def cut(self, start: int, stop: int) -> list[tuple[str, np.ndarray]]:
        """The `parts` of this stretch of the stream."""
        first, last = np.searchsorted(self.offsets, [start + 1, min(stop, self.size)]).tolist()
        parts = []
        for index in range(first - 1, last):
            where, tokens = self.parts[index]
            offset = self.offsets[index]
            parts.append((where, tokens[max(0, start - offset) : stop - offset]))
        return parts

    def where(self, number: int) -> str:
        start = number * (self.stride or self.seq_len)
        part = int(np.searchsorted(self.offsets, start, side="right")) - 1
        return f"{self.parts[part][0]}, from token {start - self.offsets[part]:,}"

    def fingerprint(self) -> str:
        """From 64 stretches, which show other data or a wrong tokenizer without reading it all."""
        starts = range(0, self.size, max(2**16, self.size // 64))
        tokens = np.concatenate([self.read(start, start + 2**16) for start in starts])
        return f"{self.size} tokens (checksum {zlib.crc32(tokens.astype('<u4').tobytes()):08x})"


def separate_documents(batch: Batch, separator: int) -> Batch:
    """A document opens with its separator, from which its first word is predicted, as in sampling."""
    opens = (batch.tokens == separator) | (batch.positions == 0)  # (B, T)
    starts = opens.flatten().nonzero()[:, 0]
    cu_seqlens = F.pad(starts, (0, 1), value=opens.numel()).int()
    opened_at = (batch.positions * opens).cummax(1).values
    return batch._replace(positions=batch.positions - opened_at, cu_seqlens=cu_seqlens)


def read_source(files: Sequence[Path], flag: str, is_first: bool, vocabulary: Vocabulary, args: Args) -> list:
    """The `parts` of one source. Their tokens stay on disk."""
    if corpus.is_tokens(files[0], args.dataset):
        return [(str(path), token_streams.unmapped(read_tokens(path, args))) for path in files]
    where = corpus.name_of(files, flag)
    tokens = token_streams.unmapped(tokenize(files, vocabulary, args))
    if is_first:
        return [(where, tokens)]
    return [(where, np.array(vocabulary.separator, np.int64)), (where, tokens)]


def load_data(
    files: Sequence[Path],
    val_files: Sequence[Path],
    vocabulary: Vocabulary,
    config: Config,
    args: Args,
) -> tuple[Windows, Windows]:
    """Training and held-out windows. Without `val_files`, the end of each source is held out."""
    separator = vocabulary.end_of_text if args.doc_attention else None

    def as_windows(parts: list[tuple[str, np.ndarray]]) -> Windows:
        return Windows(parts, args.seq_len, config.vocab_size, separator)

    def read(files: Sequence[Path], flag: str) -> tuple[Windows, list[Windows]]:
        """All of them as one stream, and each source alone."""
        sources = enumerate(corpus.sources_of(files))
        each = [as_windows(read_source(source, flag, n == 0, vocabulary, args)) for n, source in sources]
        whole = as_windows([part for source in each for part in source.parts])
        if files and not len(whole):
            raise UserError(f"{flag} {files[0]} gives {whole.size} tokens; there must be at least 2")
        if files:
            whole.fingerprint()  # for its check of the ids
        return whole, each

    whole, each = read(files, "--data")
    val, _ = read(val_files, "--val-data")
    if args.dataset == "generated":
        tokens = torch.randint(1, config.vocab_size, [2**20], generator=order.generator(args.seed))
        whole = as_windows([("--data", tokens.numpy())])
        each = [whole]
    weights = corpus.weights_of(files)
    held_out = [0] * len(each) if val_files else gpt2_flags.held_out_parts(each, whole, weights, args)
    train_parts, val_parts = token_streams.split(each, held_out, weights)
    train = as_windows(train_parts)
    if not val_files:
        val = as_windows(val_parts)
    train.stride = args.stride
    if args.eval_only:  # during training, validation keeps to consecutive windows, which cost least
        val.stride = args.stride
        val.only_new = True
    gpt2_flags.report_sizes(train, val, args.training)
    return train, val


# ---- Evaluation and sampling ---------------------------------------------------------------------


def infer(model: LanguageModel, batch: Batch, args: Args, mesh: dist.Mesh, caches: Any = None) -> Tensor | None:
    """model(batch, caches). Through a pipeline, only the last stage's rank gets the result."""
    forward = functools.partial(model, mesh.put(batch), caches)
    stages = pipelines.plan_stages(args, len(model.blocks))
    return pipelines.relay(forward, stages, (*batch.tokens.shape, model.config.n_embd), mesh)


def evaluate(model: LanguageModel, data: Windows, args: Args, mesh: dist.Mesh) -> float:
    """The mean loss of every target."""
    losses = []
    targets = 0
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data.batch, len(data), args, mesh):
            targets += int(batch.weights.sum())
            loss = infer(model, batch, args, mesh)
            if loss is not None:
                losses.append(loss)
    return mesh.sum_losses(losses) / (mesh.sum_dp(targets) or math.nan)


def logits_after(model: LanguageModel, unseen: Tensor, caches: list, args: Args, mesh: dist.Mesh) -> Tensor:
    """Read tokens (T,) that follow those in the caches. Every rank gets the next logits (1, V)."""
    tokens = unseen[None]
    start = caches[0].length
    positions = torch.arange(start, start + len(unseen), device=mesh.device)[None]
    batch = Batch(tokens, targets=tokens, weights=tokens, positions=positions)  # no loss is taken
    logits = infer(model, batch, args, mesh, caches)
    for cache in caches:  # those of other stages' blocks only keep count
        cache.length = start + len(unseen)
    if logits is None:
        logits = torch.empty(0, model.config.vocab_size, device=mesh.device)
    from_last_stage = [0] * (mesh.team.size - 1) + [1]
    return mesh.team.concat(logits, sizes=from_last_stage)


def generate(model: LanguageModel, vocabulary: Vocabulary, prompt: str, args: Args, mesh: dist.Mesh) -> str:
    """Continue the prompt. All ranks draw the same tokens, so a sharded model stays in step."""
    room = model.config.n_positions
    end, *other_ends = ends = vocabulary.stops
    opening = vocabulary.opening(prompt, model.config.vocab_size)
    context = mesh.move(torch.tensor(opening[-room:]))
    caches = [kernels.KVCache(room) for _ in model.blocks]

    def advance(token: Tensor) -> Tensor:
        nonlocal context, caches
        context = torch.cat([context, token])
        if len(context) > room:  # start again from its second half
            context = context[-max(1, room // 2) :]
            caches = [kernels.KVCache(room) for _ in model.blocks]
        return logits_after(model, context[caches[0].length :], caches, args, mesh)

    sampling = generation.Sampling(args.max_new_tokens, args.temperature, args.top_k, vocabulary.size, end, other_ends)
    generator = order.generator(args.seed, "sample")
    with dist.inference(model, mesh):
        logits = logits_after(model, context, caches, args, mesh)
        (drawn,) = generation.draw(logits, advance, [generator], sampling, mesh)
    tokens = [token for token in drawn if token not in ends]
    shown = opening[len(vocabulary.prefix) :] if prompt else []
    return vocabulary.decode(shown + tokens)


def validate(
    model: LanguageModel,
    val: Windows,
    vocabulary: Vocabulary,
    run: dist.Run,
    args: Args,
    mesh: dist.Mesh,
) -> None:
    """Log the held-out loss, and write a sample that continues the held-out text."""
    if len(val):
        with scoring.counting_bits(model, vocabulary, mesh) as count:
            val_loss = evaluate(model, val, args, mesh)
        run.log_validation(val_loss, **count.bits_per_byte())  # which compares across tokenizers
    if not (args.training and args.max_new_tokens):
        return
    opening = vocabulary.tokenizer.decode(val.read(0, 16).tolist()) if len(val) else ""
    text = generate(model, vocabulary, opening, args, mesh)
    if mesh.rank == 0:
        run.write_sample(text)
    if run.step == run.steps:
        say(f"sample:\n{text}\n")


def wikitext(files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: Args) -> Callable:
    """Read the benchmark, and return what scores a model on it."""
    text = benchmarks.WikiText(files, vocabulary)
    data = Windows(text.parts, args.seq_len, config.vocab_size, stride=args.stride, only_new=True)
    say(f"data:   {text.words:,} words, {data.size:,} tokens, in {len(data):,} windows of {args.seq_len}")
    return lambda model, mesh: text.scores(evaluate(model, data, args, mesh))


def lambada(files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: Args) -> Callable:
    texts = documents(files, args.skip_limit)
    task = benchmarks.Lambada(files, texts, vocabulary, args.seq_len, config.vocab_size)
    return functools.partial(score_endings, task=task, args=args)


def hellaswag(files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: Args) -> Callable:
    task = benchmarks.HellaSwag(files, vocabulary, args.seq_len, config.vocab_size)
    return functools.partial(score_endings, task=task, args=args)


def score_endings(model: LanguageModel, mesh: dist.Mesh, task: benchmarks.Endings, args: Args) -> dict[str, float]:
    """For a benchmark that asks how likely each of its endings is, after its context."""
    with dist.inference(model, mesh), scoring.token_by_token(model):
        batches = dist.held_out_batches(task.batch, len(task), args, mesh)
        results = [(numbers, infer(model, Batch(*tensors), args, mesh)) for numbers, tensors in batches]
    return task.scores(task.by_ending(results, mesh))


EVAL_TASKS = {"wikitext": wikitext, "lambada": lambada, "hellaswag": hellaswag}


# ---- Training ------------------------------------------------------------------------------------


def plan(config: Config, adapter: dict | None, args: Args, mesh: dist.Mesh) -> None:
    def build(args: Args) -> tuple[LanguageModel, list]:
        return assemble(config, adapter, args), []

    def step(model: LanguageModel, *_: object) -> Tensor:
        tokens = torch.zeros(args.batch_size, args.seq_len, dtype=torch.long)
        return model(Batch(tokens, tokens, tokens.float(), tokens))

    between_stages = 4 * args.batch_size * args.seq_len * config.n_embd  # bytes of x, in fp32
    dist.plan(build, step, args, mesh, between_stages)


def example_prompt(train: Windows, vocabulary: Vocabulary) -> str:
    """The data's first word, which the tokenizer is sure to know."""
    word = re.search(r"\w+", vocabulary.tokenizer.decode(train.read(0, 64).tolist()))
    return word[0] if word else ""


@entrypoint
def main(argv: list[str] | None = None) -> None:
    # Everything is checked before any weights load.
    args = parse_args(argv)
    mesh = dist.setup(args)  # this rank, its device, and its groups of other ranks
    files, val_files, nanogpt_meta = corpus.choose_files(args)
    source = gpt2_files.open_unless_preset(args, PRESETS)
    vocabulary = load_vocabulary(args, source, gpt2_flags.tokenizer_files(args, files, val_files), nanogpt_meta)
    if source:
        config = config_from_hf(source.config, args.model)
        weights = source.weights  # each is read from disk only in build_model
    else:
        config = preset_config(args, vocabulary.size)
        weights = {}
    args.model_is_adapter = bool(source and source.adapter)
    choose_defaults(args, config)
    adapter = lora.adapter_config(args, source, gpt2_files.LORA_TARGETS[config.arch])

    # The jobs that train nothing.
    if args.plan:
        return plan(config, adapter, args, mesh)
    if args.prompt is not None:
        model = build_model(config, weights, adapter, args, mesh)
        return say(generate(model, vocabulary, args.prompt, args, mesh))
    say(f"model:  {args.model} ({config.arch}), {config.n_layer} layers of width {config.n_embd}")
    if args.eval_task:
        score = EVAL_TASKS[args.eval_task](val_files, vocabulary, config, args)
        run = dist.Run(args, mesh, 0, {}, __file__)  # with nothing to train on, or to resume
        run.kernels = gpt2_flags.kernels_used(args)
        model = build_model(config, weights, adapter, args, mesh)
        run.start(model)
        return run.log_validation(**score(model, mesh))

    # The data, and the run over it. Under --resume, `run` finds the checkpoint.
    train, val = load_data(files, val_files, vocabulary, config, args)
    identity = gpt2_files.identity(config, adapter, train, args, source, vocabulary)  # what a resume must match
    run = dist.Run(args, mesh, len(train), identity, __file__)  # it keeps a copy of this file
    run.kernels = gpt2_flags.kernels_used(args)
    run.save_in_background = True

    # The model and its optimizer. The work that is left only tells whether compiling will pay.
    config = dataclasses.replace(config, dropout=args.dropout)  # a resume may change this
    weights = weights | sources.read_weights(run.checkpoint)
    token_flops = flops_per_token(config, args.seq_len)
    run_flops = token_flops * args.seq_len * (run.end - run.position)
    model = build_model(config, weights, adapter, args, mesh, run_flops, run.steps - run.step)
    if args.eval_only:
        run.start(model)
        return validate(model, val, vocabulary, run, args, mesh)
    optimizer = dist.Optimizer(model, model.blocks, args, mesh)
    gradients = dist.Gradients(model, mesh)
    gradients.auto_reduce = False  # the loop calls all_reduce itself
    pipeline = None
    make_batch: Callable = train.batch
    if args.pipeline_stages > 1:  # what passes between stages must always have the same shape
        shape = (args.batch_size, args.seq_len, config.n_embd)
        pipeline = pipelines.Pipeline(model, shape, args, mesh)
        make_batch = functools.partial(train.batch, at_least=args.batch_size)
    run.export = lambda folder: gpt2_files.export(folder, model, vocabulary, adapter, mesh, source)
    run.start(model, optimizer)
    debugging.attach(run, model, lambda batch, step: model(mesh.put(batch)), train.where, pipeline)
    if run.eval_due:
        validate(model, val, vocabulary, run, args, mesh)

    for batches in run.batches(make_batch):  # one step: this rank's --grad-accum micro-batches
        # The data's last batch is short, so a mean of the ranks' means would favour some tokens.
        my_tokens = int(sum(batch.weights.sum() for batch in batches))  # padding weighs 0
        all_tokens = mesh.sum_dp(my_tokens) or 1  # over the data-parallel ranks

        step_loss = torch.zeros((), device=mesh.device)
        if pipeline is None:
            for batch in batches:
                with mesh.autocast():
                    loss_sum = model(mesh.put(batch))  # `put` moves it to the device
                loss = loss_sum / all_tokens
                scaled_loss = loss * optimizer.loss_scale  # by 1, except in fp16
                gradients.backward(scaled_loss, last=batch is batches[-1])
                step_loss += loss.detach()
        else:  # the same forward and backward, with the micro-batches in flight together
            step_loss += pipeline.run(batches, all_tokens, optimizer.loss_scale)
        gradients.all_reduce()  # sums them over the ranks; the last backward has begun that
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)  # which also unscales
        lr_share = dist.schedule(run.schedule_step, run.schedule_steps, args)
        optimizer.step(lr_share, grad_norm)  # which also drops the gradients

        # Every rank must make these calls. `log_step` adds up the ranks' parts of the loss.
        lr = optimizer.lr * lr_share
        run.log_step(step_loss, grad_norm, lr, my_tokens, token_flops * my_tokens)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(run.export)
        if run.eval_due:
            validate(model, val, vocabulary, run, args, mesh)
    run.finish("--model", str(run.checkpoint), "--prompt", example_prompt(train, vocabulary))


legacy.keep_old_names(globals(), "train_gpt2")

if __name__ == "__main__":
    main()
