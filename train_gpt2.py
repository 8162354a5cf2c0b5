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
in `LanguageModel.loss`, new text in `documents`, and new token files in `read_tokens`. Then run --check.
Shapes: B sequences, T tokens in each, C width, H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import math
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

from plaintrain import cli, debugging, generation, order, parameters, pipelines, reading, rows, shared_flags
from plaintrain.cli import Args
from plaintrain.gpt2 import corpus, flags, scoring, splitting, stock, token_streams
from plaintrain.gpt2.files import under_our_names
from plaintrain.gpt2.inputs import Inputs
from plaintrain.gpt2.token_cache import TokenCache, file_by_file
from plaintrain.gpt2.vocabularies import Vocabulary
from plaintrain.layers import LayerNorm, TransposedLinear, compute_dtype, group, widen
from plaintrain.messages import entrypoint, say
from plaintrain.runs import Result

PRESETS = {  # layers, heads, width, context
    "tiny": (4, 4, 128, 64),
    "gpt2-test": (4, 4, 768, 128),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}
# One dial, as in nanochat: dN is the modern model with N blocks and heads, and Muon.
DEPTHS = {f"d{N}": (N, N, 64 * N, 1024) for N in range(1, 65)}
TOKENS_A_WEIGHT = 20  # its budget (Chinchilla, arXiv 2203.15556)


# ---- Flags ---------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> Args:
    parser = cli.Parser(__doc__)
    flag = parser.section("everyday")
    flag("--data", "--input-files", nargs="+", help="files, folders, globs or a mixture (default: a demo)")
    flag("--val-data", nargs="+", help="held-out data (default: the end of each source of --data)")
    flag("--model", help=f"a folder or hub id to load, or from scratch: {' '.join(PRESETS)} d1 to d64")
    flag("--arch", choices=["gpt2", "modern"], default="gpt2", help="modern learns faster")
    flag("--tokenizer", help="gpt2, byte, char, bpe:N, a tokenizer.json or a hub id (default: the model's, or gpt2)")
    flag("--seq-len", "--max-len", type=cli.positive, help="tokens a sequence (default: the model's context)")
    flag("--tokens", type=cli.large_count, help="the run's length, as in 10B")
    flag("--batch-tokens", type=cli.large_count, help="a step's tokens on all ranks; --batch-size is then a limit")

    flag = parser.section("model")
    flag("--n-layer", type=cli.positive, help="blocks, in place of the preset's")
    flag("--n-head", type=cli.positive, help="attention heads")
    flag("--n-embd", type=cli.positive, help="width")
    flag("--dropout", type=cli.fraction, default=0.0, help="on embeddings, attention and residuals (default: 0)")
    flag("--doc-attention", type=cli.boolean, help="never attend across an end-of-text")

    flag = parser.section("sampling")
    flag("--max-new-tokens", type=cli.count, default=200, help="a sample's length; 0 for none")
    flag("--temperature", type=cli.amount, default=0.8, help="0 always takes the likeliest token")
    flag("--top-k", type=cli.count, default=50, help="draw from so many likeliest tokens; 0 for all")

    flags.declare(parser)  # token formats, benchmarks, and Graphcore's spellings
    shared_flags.declare(parser, dist.OPTIMIZERS, team="pipeline")
    args = parser.parse(argv)
    flags.settle(args, PRESETS, DEPTHS, is_stock=stock.is_stock(globals()))
    return args


def default_lr(args: Args, config: Config, given: Inputs) -> float:
    """From scratch, wider models want smaller steps. Trained ones want much smaller steps still."""
    narrowness = 768 / config.n_embd
    rates = {"adamw": 6e-4 * narrowness, "muon": 4e-3 * narrowness**0.5, "lamb": 1e-2, "sgd": 0.1}
    rates["adam"] = rates["adamw"]
    rate = rates[dist.OPTIMIZERS.get(args.optimizer, "adamw")]
    if given.source is None:
        return rate
    return rate / 2 if given.adapter else rate / 10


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
    is_fused = True  # whether kernels.head_loss can stand in for `logits`
    loss_chunk: int | None = None
    padded_vocab_size: int | None = None
    separator: int | None = None  # of the documents in bare tokens, after training with --doc-attention

    def forward(
        self,
        batch: Batch | Tensor,
        caches: Sequence[kernels.KVCache] | None = None,
        stage: pipelines.Stage | None = None,
        x: Any = None,
        score: Callable | None = None,
    ) -> Tensor:
        """The batch's summed `loss`, or another `score`. With `caches`, for sampling, the last token's logits (B, V).

        A pipeline runs just one `stage`, on the `x` that the stage before has returned.
        Bare tokens (B, T) give all their logits (B, T, V).
        """
        if isinstance(batch, Tensor):
            places = torch.arange(batch.shape[1], device=batch.device).expand(batch.shape)
            whole = separate_documents(Batch(batch, batch, batch, places), self.separator)
            logits = self.forward(whole, score=lambda x, *_: self.logits(x))
            return logits.unflatten(0, batch.shape)
        tokens = batch.tokens
        positions = batch.positions
        if batch.cu_seqlens is not None:  # documents are segments of one long sequence
            tokens = tokens.view(1, -1)
            positions = positions.view(1, -1)
        dropout = self.config.dropout if self.training else 0.0
        attend = kernels.attend_within(batch.cu_seqlens, tokens.shape[1], dropout=dropout)
        attends: Sequence[kernels.Attend] = caches or [attend] * len(self.blocks)

        stage = stage or pipelines.Stage(range(len(self.blocks)))  # one stage that has every block
        x = self.start_stream(tokens, positions, None if stage.first else x)  # (B, T, C)
        shared = self.block_inputs(positions)
        for index in stage.blocks:
            x = self.blocks[index](x, *shared, attends[index])
        if not stage.last:
            return x.float().view(*batch.tokens.shape, -1)
        x = self.final_norm(x)
        if caches:
            return self.logits(x[:, -1])
        return (score or self.loss)(x.flatten(0, 1), batch.targets.flatten(), batch.weights.flatten())

    def start_stream(self, tokens: Tensor, positions: Tensor, x: Tensor | None) -> Tensor:
        """The residual stream. Training in bf16 keeps it in bf16 too, as llm.c does, and moves a sixth fewer bytes."""
        x = self.embed(tokens, positions) if x is None else x.view(*tokens.shape, -1)
        is_narrow = self.training and compute_dtype(x) == torch.bfloat16
        return x.bfloat16() if is_narrow else x

    def loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """What is trained. Another loss, or a penalty, goes here: it must be a sum over the weighted tokens."""
        return self.cross_entropy(x, targets, weights)

    def cross_entropy(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The plain measure, which validation reports. Its fused form never holds all the logits."""
        if not self.is_fused:
            return (weights * F.cross_entropy(self.logits(x), targets, reduction="none")).sum()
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
        parameters.start_if_real(self)

    blocks = property(lambda self: self.transformer.h)
    final_norm = property(lambda self: self.transformer.ln_f)

    @property
    def head(self) -> Tensor:
        """Tied to the embedding. An adapter on that leaves the head as it was, as in peft."""
        table = self.transformer.wte
        return getattr(table, "base_layer", table).weight

    @property
    def ends(self) -> list[list[nn.Module]]:
        parts = self.transformer
        return [[parts.wte, parts.wpe], [parts.ln_f, parts.wte]]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = widen(self.transformer.wte(tokens))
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
        parameters.start_if_real(self)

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


def make_config(given: Inputs, args: Args) -> Config:
    """That of --model, if it is a stored one, or else a preset's."""
    from_flags = functools.partial(preset_config, vocab_size=given.vocabulary.size)
    return given.stored_config(Config, from_flags) if given.source else from_flags(args)


def preset_config(args: Args, vocab_size: int) -> Config:
    n_layer, n_head, n_embd, context = (PRESETS | DEPTHS)[args.model]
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
    if config.arch == "modern":
        return dataclasses.replace(config, eps=1e-6, softcap=15.0)
    return config


def assemble(config: Config, adapter: dict | None, args: Args, weights: dict | None = None) -> LanguageModel:
    """The model on the meta device, where it costs nothing."""
    architecture = Modern if config.arch == "modern" else GPT2
    model = parameters.on_meta(lambda: architecture(config), args.seed)
    model.loss_chunk = args.loss_chunk
    model.padded_vocab_size = args.padded_vocab_size
    model.is_fused = kernels.can_fuse(model.logits, model.head, config.softcap)  # keep this after such settings
    if adapter:
        from plaintrain.lora import add_adapters

        add_adapters(model, adapter, spared=parameters.added_to(model, weights or {}, model.own_layers))
    return model


def build_model(
    config: Config, weights: dict, adapter: dict | None, args: Args, mesh: dist.Mesh, flops: float = 0, steps: int = 0
) -> LanguageModel:
    """The values are filled in last, so that each rank makes room for only its shard or stages."""
    weights = under_our_names(weights)
    model = assemble(config, adapter, args, weights)
    dist.prepare(model, model.blocks, args, mesh, flops, steps=steps, methods=["start_stream"])
    pipelines.place_stages(model, args, mesh)
    fresh = None if weights else model.first_value
    is_final = args.eval_only or args.prompt is not None
    parameters.load_weights(model, weights, mesh, args.seed, fresh, model.own_layers, is_final)
    return model


def load(path: str | Path) -> tuple[LanguageModel, Vocabulary]:
    """A run, a checkpoint or a hub id, for use from Python: on the CPU, in fp32, and with dropout off."""
    args = parse_args(["--model", str(path), "--prompt", ""])
    with shared_flags.context_of(args):
        given = Inputs(args, {}, documents)
        model = build_model(make_config(given, args), given.weights(), given.adapter, args, dist.Mesh())
        given.probe(fixed_outputs, model, dist.Mesh()).check()
    model.separator = given.vocabulary.end_of_text if args.doc_attention else None
    return model.eval(), given.vocabulary


def count_weights(config: Config, args: Args) -> int:
    return sum(x.numel() for x in assemble(config, None, args).parameters())


def flops_per_token(config: Config, seq_len: float, is_adapted: bool = False) -> float:
    """Forward and backward: 6 a weight, or 4 a frozen one, plus attention (PaLM, arXiv 2204.02311, appendix B)."""
    C = config.n_embd
    weights = config.n_layer * C * (4 * C + 2 * config.n_inner) + config.vocab_size * C
    return (4 if is_adapted else 6) * weights + 12 * config.n_layer * C * seq_len


def flops_of(batch: Batch, config: Config, is_adapted: bool) -> float:
    rows = batch.positions[batch.weights.any(1)]
    spans = 2 * rows.float().mean(1) + 1  # --seq-len, or the length of a token's document on average
    return rows.shape[1] * sum(flops_per_token(config, span, is_adapted) for span in spans.tolist())


# ---- Text to windows -----------------------------------------------------------------------------


@file_by_file  # so ranks share the files out. Delete this line if your edit looks across files, as for duplicates.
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


def read_tokens(path: Path, args: Args) -> np.ndarray:
    """A token file's records end to end. Formats that cannot be mapped are converted first."""
    from plaintrain.gpt2.token_formats import open_token_file

    return open_token_file(path, args)  # .bin, .npy, Megatron's, TFRecords or pickles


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
        self.stream = token_streams.Stream(self.parts, self.vocab_size)
        self.size = self.stream.size
        self.read = self.stream.read  # (start, stop) -> tokens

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
        return separate_documents(batch, self.separator)

    def where(self, number: int) -> str:
        return self.stream.where(number * (self.stride or self.seq_len))


def separate_documents(batch: Batch, separator: int | None) -> Batch:
    """A document opens with its separator, from which its first word is predicted, as in sampling."""
    if separator is None:
        return batch
    opens = (batch.tokens == separator) | (batch.positions == 0)  # (B, T)
    starts = opens.flatten().nonzero()[:, 0]
    cu_seqlens = F.pad(starts, (0, 1), value=opens.numel()).int()
    opened_at = (batch.positions * opens).cummax(1).values
    return batch._replace(positions=batch.positions - opened_at, cu_seqlens=cu_seqlens)


def load_data(
    files: Sequence[Path], val_files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: Args
) -> tuple[Windows, Windows]:
    """Training and held-out windows. Without `val_files`, the end of each source is held out."""
    separator = vocabulary.end_of_text if args.doc_attention else None
    cut = functools.partial(Windows, seq_len=args.seq_len, vocab_size=config.vocab_size, separator=separator)
    cache = TokenCache(args, documents)  # text is tokenised once
    train, val = splitting.split(files, val_files, vocabulary, cache, read_tokens, cut)
    val_stride = args.stride if args.eval_only else None  # consecutive windows cost least
    return cut(train, stride=args.stride), cut(val, stride=val_stride, only_new=True)


# ---- Evaluation and sampling ---------------------------------------------------------------------


def evaluate(model: LanguageModel, data: Windows, args: Args, mesh: dist.Mesh, score: Callable | None = None) -> float:
    """The mean cross-entropy of every target, whatever penalty or weighting the training loss has."""
    losses = []
    targets = 0

    def note(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:  # in a pipeline, only the last stage comes here
        losses.append((score or model.cross_entropy)(x, targets, (weights > 0).float()))
        return losses[-1]

    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data.batch, len(data), args, mesh):
            targets += int((batch.weights > 0).sum())
            pipelines.infer(model, batch, args, mesh, score=note)
    return mesh.sum_losses(losses) / (mesh.sum_dp(targets) or math.nan)


def task_scores(model: LanguageModel, task: Any, args: Args, mesh: dist.Mesh) -> dict[str, float]:
    """Those of --eval-task."""
    if args.eval_task == "wikitext":
        stride = args.stride if args.eval_only else None
        windows = Windows(task.parts, args.seq_len, model.config.vocab_size, stride=stride, only_new=True)
        return task.scores(evaluate(model, windows, args, mesh))
    with dist.inference(model, mesh):  # the others ask how likely each ending is, after its context
        batches = dist.held_out_batches(task.batch, len(task), args, mesh)
        return task.score(model, batches, Batch, args, mesh)


def generate(model: LanguageModel, vocabulary: Vocabulary, prompt: str, args: Args, mesh: dist.Mesh) -> str:
    """Continue the prompt. All ranks draw the same tokens, so a sharded model stays in step."""
    room = model.config.n_positions
    opening = vocabulary.opening(prompt, model.config.vocab_size, args.doc_attention)
    start = mesh.move(torch.tensor(opening[-room:]))
    caches: list[kernels.KVCache] = []

    def read(drawn: Tensor, is_cached: bool) -> Tensor:
        """The next logits (1, V), after the prompt and these tokens (1, n)."""
        context = generation.in_context(torch.cat([start, drawn[0]]), room)
        if is_cached and (not caches or caches[0].length >= len(context)):  # the context has begun anew
            caches[:] = [kernels.KVCache(room) for _ in model.blocks]
        positions = torch.arange(caches[0].length if is_cached else 0, len(context), device=mesh.device)[None]
        unseen = context[positions]
        batch = Batch(unseen, unseen, unseen, positions)
        return pipelines.next_logits(model, batch, caches if is_cached else None, args, mesh)

    cached = functools.partial(read, is_cached=True)
    full_pass = functools.partial(read, is_cached=False)
    end, *other_ends = vocabulary.stops
    sampling = generation.Sampling(args.max_new_tokens, args.temperature, args.top_k, vocabulary.size, end, other_ends)
    generators = [order.generator(args.seed, "sample")]
    with dist.inference(model, mesh):
        (drawn,) = generation.decoding_of(model).draw(
            cached, full_pass, 1, len(start), generators, sampling, mesh, room
        )
    shown = opening[len(vocabulary.prefix) :] if prompt else []
    return vocabulary.decode(shown + [token for token in drawn if token not in vocabulary.stops])


def fixed_outputs(model: LanguageModel, args: Args, mesh: dist.Mesh, generator: torch.Generator) -> Tensor:
    """Some logits for made-up tokens. A checkpoint records them, and code that gives others is refused."""
    T = min(model.config.n_positions, 1024)
    tokens = torch.randint(model.config.vocab_size, (1, T), generator=generator)
    batch = Batch(tokens, tokens, torch.ones(1, T), torch.arange(T)[None])
    places = torch.linspace(0, T - 1, 32).long()
    logits = pipelines.infer(model, batch, args, mesh, score=lambda x, *_: model.logits(x[places]))
    return pipelines.from_last_stage(logits, (len(places), model.config.vocab_size), mesh)


def validate(model: LanguageModel, val: Windows, vocabulary: Vocabulary, run: dist.Run, task: Any = None) -> None:
    """Log the held-out loss, and write a sample that continues the held-out text."""
    scores = {}
    if len(val):
        bits = scoring.BitCount(model, vocabulary, run.mesh)  # bits per byte compare across tokenizers
        scores["val_loss"] = evaluate(model, val, run.args, run.mesh, bits.loss)
        scores |= bits.bits_per_byte()
    if task is not None:
        of_task = task_scores(model, task, run.args, run.mesh)
        scores |= {"task_loss": of_task.pop("val_loss"), **of_task}
    if scores:
        run.log_validation(**{"val_loss": math.nan} | scores)
    if run.args.training and run.args.max_new_tokens:
        opening = vocabulary.tokenizer.decode(val.read(0, 16).tolist()) if len(val) else ""
        text = generate(model, vocabulary, opening, run.args, run.mesh)
        run.write_sample(text)
        if run.step == run.steps:
            say(f"sample:\n{text}\n")


# ---- Jobs that train nothing ---------------------------------------------------------------------


def side_job(config: Config, given: Inputs, args: Args, mesh: dist.Mesh) -> Any:
    """--plan, --prompt or --eval-task."""
    if args.plan:
        return plan(config, given.adapter, args, mesh)
    if args.prompt is not None:
        model = build_model(config, given.weights(), given.adapter, args, mesh)
        given.probe(fixed_outputs, model, mesh).check()
        return say(generate(model, given.vocabulary, args.prompt, args, mesh))
    task = given.open_task(documents, config)
    run = dist.Run(args, mesh, 0, {}, __file__)  # with nothing to train on, or to resume
    model = build_model(config, given.weights(), given.adapter, args, mesh)
    run.start(model, kernels=flags.kernels_used(args), probe=given.probe(fixed_outputs, model, mesh))
    run.log_validation(**task_scores(model, task, args, mesh))
    return run.result()


def plan(config: Config, adapter: dict | None, args: Args, mesh: dist.Mesh) -> None:
    def build(args: Args) -> tuple[LanguageModel, list]:
        return assemble(config, adapter, args), []

    def step(model: LanguageModel, *_: object) -> Tensor:
        tokens = torch.zeros(args.batch_size, args.seq_len, dtype=torch.long)
        return model(Batch(tokens, tokens, tokens.float(), tokens))

    between_stages = 4 * args.batch_size * args.seq_len * config.n_embd  # bytes of x, in fp32
    dist.plan(build, step, args, mesh, between_stages)


# ---- Training ------------------------------------------------------------------------------------


@entrypoint
def main(argv: list[str] | None = None) -> Result | None:
    # Flags, files and data are all checked before any weights load.
    args = parse_args(argv)
    if args.check:
        from plaintrain.gpt2.checking import check

        return check(main, args)
    shared_flags.set_context(args)  # the readers' --encoding and --columns
    mesh = dist.setup(args)  # this rank, its device, and its groups of other ranks
    given = Inputs(args, PRESETS | DEPTHS, documents)  # what --model, --tokenizer and --data name
    config = make_config(given, args)
    flags.choose_defaults(args, config, default_lr(args, config, given), kernels.default_chunk(config.vocab_size, True))
    size = count_weights(config, args)
    flags.choose_length(args, TOKENS_A_WEIGHT * size if args.model in DEPTHS else None)
    if args.plan or args.prompt is not None or (args.eval_task and not args.eval_data):
        return side_job(config, given, args, mesh)

    # The data, and the run over it. Under --resume, `run` finds the checkpoint.
    say(given.describe(config))
    train, val = load_data(given.files, given.val_files, given.vocabulary, config, args)
    task = given.open_task(documents, config)  # None without --eval-task
    run = dist.Run(args, mesh, len(train), given.identity(config, train.stream), __file__)

    # The model. The work that is left only tells whether compiling will pay.
    config = dataclasses.replace(config, dropout=args.dropout)  # a resume may change this
    token_flops = flops_per_token(config, args.seq_len, bool(given.adapter))
    work = run.work_left(token_flops * args.seq_len)
    model = build_model(config, given.weights(run.checkpoint), given.adapter, args, mesh, *work)
    probe = given.probe(fixed_outputs, model, mesh)  # by which a checkpoint knows the code that made it
    if args.eval_only:
        run.start(model, kernels=flags.kernels_used(args), probe=probe)
        validate(model, val, given.vocabulary, run, task)
        return run.result()

    def loss_of(batch: Batch, step: int) -> Tensor:
        return model(mesh.put(batch))  # summed over its tokens; `put` moves it to the device

    run.state_budget(size, args.seq_len, token_flops)
    optimizer = dist.Optimizer(model, model.blocks, args, mesh)
    gradients = dist.Gradients(model, mesh)
    pipeline = pipelines.make(model, args, mesh)  # None without --pipeline-stages
    run.start(model, optimizer, functools.partial(given.export, model, mesh), flags.kernels_used(args), probe)
    debugging.attach(run, model, loss_of, train.where, pipeline)
    if run.eval_due:
        validate(model, val, given.vocabulary, run, task)

    keeps_shape = pipeline or mesh.device.type == "cuda"  # where a short last batch would be compiled anew
    make_batch = functools.partial(train.batch, at_least=args.batch_size if keeps_shape else 1)
    for batches in run.batches(make_batch):  # one step: this rank's --grad-accum micro-batches
        # The data's last batch is short, so a mean of the ranks' means would favour some tokens.
        my_tokens = int(sum(batch.weights.sum() for batch in batches))  # padding weighs 0
        all_tokens = mesh.sum_dp(my_tokens) or 1  # over the data-parallel ranks

        step_loss = torch.zeros((), device=mesh.device)
        if pipeline is None:
            for batch in batches:
                with mesh.autocast():
                    loss = loss_of(batch, run.step) / all_tokens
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
        flops = sum(flops_of(batch, config, bool(given.adapter)) for batch in batches)
        run.log_step(step_loss, grad_norm, lr, my_tokens, flops)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save()
        if run.eval_due:
            validate(model, val, given.vocabulary, run, task)
    return run.finish("--model", str(run.checkpoint), "--prompt", given.first_word(train.stream))


if __name__ == "__main__":
    main()
