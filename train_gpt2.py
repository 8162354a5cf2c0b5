"""Pretrain or fine-tune GPT-2.

    python train_gpt2.py                                          a one-minute demo that downloads nothing
    python train_gpt2.py --data book.txt --model tiny --arch modern --optimizer muon --tokenizer char --seq-len 64
    python train_gpt2.py --data book.txt --model openai-community/gpt2
    torchrun --nproc-per-node 8 train_gpt2.py --data "fineweb/*train*.bin" --val-data "fineweb/*val*.bin"
    python train_gpt2.py --model out/RUN --prompt "Once upon a time"

Data is text files, folders of them, JSONL with a "text" field, or .bin files of tokens (raw uint16, llm.c shards).

To change it: new data goes in `documents`, a new block in `Block`, a new loss in `LanguageModel.forward`.
Shapes: B rows, T tokens a row, C width, H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import glob
import itertools
import re
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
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
    flag("--model", "--checkpoint-input-dir", help=f"a folder or hub id to load, or from scratch: {' '.join(PRESETS)}")
    flag("--arch", choices=["gpt2", "modern"], default="gpt2", help="modern learns faster from scratch")
    flag("--tokenizer", help="gpt2, byte, char, a tokenizer.json or a hub id (default: the model's own, else gpt2)")
    flag("--seq-len", "--max-len", type=dist.positive, help="tokens per row (default: the model's context)")

    flag = parser.section("model")
    flag("--n-layer", type=dist.positive, help="blocks, in place of the preset's")
    flag("--n-head", type=dist.positive, help="attention heads")
    flag("--n-embd", type=dist.positive, help="width")
    flag("--dropout", type=dist.fraction, default=0.0, help="on embeddings, attention and residuals (default: 0)")
    flag("--doc-attention", type=dist.boolean, help="attend only within a document, never across an end-of-text")
    flag("--loss-chunk", "--serialized-seq-len", type=dist.positive, help="tokens whose logits exist at once")

    flag = parser.section("sampling")
    flag("--max-new-tokens", type=dist.count, default=200, help="length of a sample; 0 for none during training")
    flag("--temperature", type=dist.amount, default=0.8, help="0 always takes the likeliest token")
    flag("--top-k", type=dist.count, default=50, help="draw from this many likeliest tokens; 0 for all")

    dist.add_shared_flags(parser)
    args = parser.parse(argv)
    args.demo = args.training and not args.data
    dist.fill_defaults(args, model="tiny" if args.demo else "gpt2", batch_size=12, weight_decay=0.1)
    if not args.training and args.model in PRESETS:
        parser.error(f"--model {args.model} has random weights; give a checkpoint or a hub id (openai-community/gpt2)")
    if args.model not in PRESETS:
        dist.unused(args, "as a loaded model keeps its own shape", "arch", "n_layer", "n_head", "n_embd")
    if args.prompt is not None:
        dist.unused(args, "with --prompt", "out_dir", "doc_attention", "loss_chunk", "dropout")
    if args.eval_only:
        dist.unused(args, "with --eval-only", "max_new_tokens", "temperature", "top_k", "dropout")
    return args


def default_lr(args: dist.Args, config: Config) -> float:
    """From scratch, wider models want smaller steps; trained ones want much smaller steps still."""
    narrowness = 768 / config.n_embd
    rate = {"adamw": 6e-4 * narrowness, "muon": 4e-3 * narrowness**0.5, "lamb": 1e-2, "sgd": 0.1}[args.optimizer]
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
    """What the two architectures share. Each has `blocks`, a `head` matrix, and `hidden`, which leads up to it."""

    config: Config
    blocks: Any
    head: Any
    hidden: Any
    loss_chunk: int | None = None

    def forward(self, batch: Batch, caches: Sequence[kernels.KVCache] | None = None) -> Tensor:
        """The weighted sum of the batch's losses. With `caches`, the last token's logits (B, V) instead."""
        tokens, positions = batch.tokens, batch.positions
        if caches:
            return self.logits(self.hidden(tokens, positions, caches)[:, -1])
        if batch.cu_seqlens is not None:  # documents are segments of one long row
            tokens, positions = tokens.view(1, -1), positions.view(1, -1)
        dropout = self.config.dropout * self.training
        attend = functools.partial(kernels.attention, causal=True, cu_seqlens=batch.cu_seqlens, dropout=dropout)
        x = self.hidden(tokens, positions, [attend] * len(self.blocks)).flatten(0, 1)  # (B * T, C)
        targets, weights = batch.targets.flatten(), batch.weights.flatten()
        return kernels.head_loss(x, self.head, targets, weights, softcap=self.config.softcap, chunk=self.loss_chunk)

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

    def hidden(self, tokens: Tensor, positions: Tensor, attends: Sequence[kernels.Attend]) -> Tensor:
        x = self.drop(kernels.widen(self.transformer.wte(tokens)) + self.transformer.wpe(positions))  # (B, T, C)
        for block, attend in zip(self.blocks, attends, strict=True):
            x = block(x, attend)
        return self.transformer.ln_f(x)

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))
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

    def hidden(self, tokens: Tensor, positions: Tensor, attends: Sequence[kernels.Attend]) -> Tensor:
        config = self.config
        rope = kernels.rope_table(-positions, config.n_embd // config.n_head, config.rope_theta)  # NanoChat's direction
        x = self.drop(norm(kernels.widen(self.model.embed_tokens(tokens)), config.eps))  # (B, T, C)
        for block, attend in zip(self.blocks, attends, strict=True):
            x = block(x, rope, attend)
        return norm(x, config.eps)

    def first_value(self, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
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


def build_model(
    config: Config, weights: dist.Weights, adapter: dict | None, args: dist.Args, mesh: dist.Mesh, flops: float = 0
) -> LanguageModel:
    """Build on the meta device, which costs nothing, and fill in the values only once the model is sharded."""
    with torch.device("meta"):
        model = Modern(config) if config.arch == "modern" else GPT2(config)
    model.loss_chunk = args.loss_chunk
    if adapter:
        dist.add_adapters(model, adapter)
    dist.prepare(model, model.blocks, args, mesh, flops)
    named = {f"transformer.{name}": read for name, read in weights.items()} | weights  # OpenAI's files omit the prefix
    dist.load_weights(model, named, mesh, args.seed, fresh=None if weights else model.first_value)
    return model


def export(folder: Path, model: LanguageModel, vocabulary: Vocabulary, adapter: dict | None) -> None:
    end = vocabulary.end_of_text if vocabulary.end_of_text < model.config.vocab_size else None
    dist.save_model(folder, model, config_to_hf(model.config, end), adapter, frozen={})
    if dist.is_first_rank():
        vocabulary.save(folder)


def count_parameters(config: Config) -> tuple[int, int]:
    """Those in the blocks' matrices, and those in one token table."""
    return config.n_layer * config.n_embd * (4 * config.n_embd + 2 * config.n_inner), config.vocab_size * config.n_embd


def flops_per_token(config: Config, seq_len: int) -> int:
    """Forward and backward: 6 for each weight in a matmul, plus attention (PaLM, arXiv 2204.02311, appendix B)."""
    return 6 * sum(count_parameters(config)) + 12 * config.n_layer * config.n_embd * seq_len


# ---- Text ------------------------------------------------------------------------------------------------------------


def find_files(patterns: Sequence[str] | None, flag: str) -> list[Path]:
    files = []
    for pattern in patterns or []:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        found = [file for match in matches for file in (files_in(match) if match.is_dir() else [match])]
        if not found:
            raise dist.UserError(f"{flag} {pattern}: no such file, or a folder with nothing to read")
        files += found
    if len({is_tokens(file) for file in files}) > 1:
        raise dist.UserError(f"{flag} mixes text with .bin token files; name one kind, as in 'folder/*.bin'")
    return files


def files_in(folder: Path) -> list[Path]:
    """What is not hidden, less the pictures and archives that folders collect."""
    visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}"]
    files = [path for path in visible if path.is_file()]
    others = {path for path in files if not is_tokens(path) and is_binary(path)}
    if others:
        dist.warn(f"skipping {len(others)} files in {folder} that are not text, such as {min(others).name}")
    return [path for path in files if path not in others]


def is_tokens(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def is_binary(path: Path) -> bool:
    with open(path, "rb") as file:
        return b"\0" in (start := file.read(4096)) and start[:2] not in (b"\xff\xfe", b"\xfe\xff")  # UTF-16's marks


def demo_files() -> list[Path]:
    """About 150 kB of the standard library: real text that every Python has."""
    library = Path(sysconfig.get_path("stdlib"))
    dist.say(f"No --data, so this is a demo: a tiny model learns from Python's standard library source in {library}")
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
                skips.reasons[where] = 'needs a "text" field that holds valid text'
    skips.report(good)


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
                    advice = "remove it, or train with --tokenizer byte"
                    raise dist.UserError(f"{where}: the tokenizer has no token for {unknown[0]!r}; {advice}") from error
            raise

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": self.end, "eos_token": self.end}
        dist.write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})


def load_vocabulary(args: dist.Args, source: dist.Source | None, files: Sequence[Path]) -> Vocabulary:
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


def char_vocabulary(files: Sequence[Path], args: dist.Args) -> Vocabulary:
    if not files or any(map(is_tokens, files)):
        raise dist.UserError("--tokenizer char takes its characters from text; give text as --data")

    def build(path: Path) -> dict:
        seen: set[str] = set()
        for _, pieces in documents(files, args.skip_limit):
            for piece in pieces:
                seen.update(piece)
        # Naming an unknown-token that does not exist makes a new character an error, and not a silent gap.
        tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(seen))}, [], unk_token="<unknown>"))
        tokenizer.decoder = decoders.Fuse()
        path.write_text(tokenizer.to_str(), encoding="utf-8")
        return {}

    path = args.cache_dir / "tokens" / f"{dist.digest([file.resolve() for file in files])}.chars"
    with dist.cached(path, dist.digest([dist.stamp(file) for file in files]), build):
        return Vocabulary(Tokenizer.from_file(str(path)))


# ---- Tokens ----------------------------------------------------------------------------------------------------------


def tokenize(files: Sequence[Path], vocabulary: Vocabulary, args: dist.Args) -> np.ndarray:
    """The documents' tokens with an end-of-text between each two, made once and then mapped from the cache."""
    dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"

    def texts() -> Iterator[tuple[str, str]]:
        for number, (where, pieces) in enumerate(documents(files, args.skip_limit)):
            if number:
                yield where, vocabulary.end
            yield from ((where, text) for text in whole_words(pieces))

    def build(path: Path) -> dict:
        stream, size = texts(), sum(file.stat().st_size for file in files)
        with open(path, "wb") as out, dist.progress(None, "tokenizing", total=size, unit="B", unit_scale=True) as bar:
            while some := list(itertools.islice(stream, 64)):  # enough to keep the tokenizer's threads busy
                out.writelines(np.array(ids, dtype).tobytes() for ids in vocabulary.encode(some))
                bar.update(sum(len(text) for _, text in some))
        return {"dtype": dtype}

    name = dist.digest([file.resolve() for file in files], vocabulary.tokenizer.to_str(), vocabulary.end)
    path = args.cache_dir / "tokens" / f"{name}.bin"
    with dist.cached(path, dist.digest([dist.stamp(file) for file in files]), build) as notes:
        return np.memmap(path, notes["dtype"], "r") if notes["bytes"] else np.empty(0, dtype)


def map_tokens(path: Path) -> np.ndarray:
    """An llm.c shard if the file opens with its magic number; otherwise bare uint16, as nanoGPT writes them."""
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=3).tolist()
    if path.with_suffix(".idx").exists():
        raise dist.UserError(f"{path} has a Megatron .idx beside it; that format is not supported")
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


@dataclasses.dataclass
class Windows:
    """A stream of tokens, kept in mapped files, as rows of `seq_len`. Each token but the first is a target once."""

    parts: list[tuple[str, np.ndarray]]  # (where it came from, tokens)
    seq_len: int
    vocab_size: int
    separator: int | None = None  # if given, attention does not cross this token

    def __post_init__(self) -> None:
        self.offsets = np.cumsum([0] + [len(tokens) for _, tokens in self.parts])
        self.size = int(self.offsets[-1])

    def __len__(self) -> int:
        return max(0, -(-(self.size - 1) // self.seq_len))

    def cut(self, start: int, stop: int) -> list[tuple[str, np.ndarray]]:
        first, last = np.searchsorted(self.offsets, [start + 1, min(stop, self.size)]).tolist()
        spans = zip(self.parts[first - 1 : last], self.offsets[first - 1 : last], strict=True)
        return [(where, tokens[max(0, start - offset) : stop - offset]) for (where, tokens), offset in spans]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = self.cut(start, stop)
        for where, tokens in parts:
            if (largest := tokens.max(initial=0)) >= self.vocab_size:
                problem = f"{where} holds token id {largest}, but the model's vocabulary size is {self.vocab_size}"
                raise dist.UserError(f"{problem}; use the --tokenizer and --model that belong to this data")
        return np.concatenate([tokens for _, tokens in parts])

    def fingerprint(self) -> str:
        """Read 64 evenly spread stretches. That finds a wrong tokenizer, or other data, without reading it all."""
        stretches = [self.read(start, start + 2**16) for start in range(0, self.size, max(2**16, self.size // 64))]
        return f"{self.size} tokens (checksum {zlib.crc32(np.concatenate(stretches).astype('<u4').tobytes()):08x})"

    def batch(self, numbers: list[int]) -> Batch:
        """These windows as rows. With none, one row of padding, so that this rank still joins in the step."""
        B, T = max(1, len(numbers)), self.seq_len
        rows, weights = np.zeros((B, T + 1), np.int64), np.zeros((B, T), np.float32)
        for row, number in enumerate(numbers):
            window = self.read(number * T, number * T + T + 1)
            rows[row, : len(window)], weights[row, : len(window) - 1] = window, 1
        tokens, targets = torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())
        batch = Batch(tokens, targets, torch.from_numpy(weights), torch.arange(T).repeat(B, 1))
        if self.separator is None:
            return batch
        # A document opens with its separator, from which its first word is predicted, as when sampling.
        opens = (tokens == self.separator) | (batch.positions == 0)
        cu_seqlens = F.pad(opens.flatten().nonzero()[:, 0], (0, 1), value=B * T).int()
        opened_at = (batch.positions * opens).cummax(1).values
        return batch._replace(positions=batch.positions - opened_at, cu_seqlens=cu_seqlens)


def load_data(
    files: Sequence[Path], val_files: Sequence[Path], vocabulary: Vocabulary, config: Config, args: dist.Args
) -> tuple[Windows, Windows]:
    """Training and held-out windows."""

    def windows(files: Sequence[Path], flag: str) -> Windows:
        parts = [(str(path), map_tokens(path)) for path in files if is_tokens(path)]
        if files and not parts:
            parts = [(f"{flag} {files[0]}", tokenize(files, vocabulary, args))]
        found = Windows(parts, args.seq_len, config.vocab_size, vocabulary.end_of_text if args.doc_attention else None)
        if files and not len(found):
            raise dist.UserError(f"{flag} {files[0]} gives {found.size} tokens; there must be at least 2")
        if files:
            found.fingerprint()
        return found

    train, val = windows(files, "--data"), windows(val_files, "--val-data")
    if not val_files:
        by_default = min(train.size // 20, 2**20) if len(train) >= 20 else 0
        split = train.size - by_default if args.val_fraction is None else int(train.size * (1 - args.val_fraction))
        held_out = train.cut(split, train.size) if split < train.size else []
        train, val = dataclasses.replace(train, parts=train.cut(0, split)), dataclasses.replace(train, parts=held_out)
    if not len(train if args.training else val):
        raise dist.UserError(f"too few tokens to {'train' if args.training else 'validate'} on; see --val-fraction")
    dist.say(f"data:   {train.size:,} tokens to train on, {val.size:,} held out, in rows of {args.seq_len}")
    return train, val


# ---- Evaluation and sampling -----------------------------------------------------------------------------------------


def evaluate(model: LanguageModel, data: Windows, args: dist.Args, mesh: dist.Mesh) -> float:
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)
    with dist.inference(model, mesh):
        for batch in dist.held_out_batches(data.batch, len(data), args, mesh):
            total += model(mesh.put(batch))
    return mesh.sum(total.item()) / (data.size - 1)


def generate(model: LanguageModel, vocabulary: Vocabulary, prompt: str, args: dist.Args, mesh: dist.Mesh) -> str:
    """Continue the prompt. All ranks draw the same tokens, so a sharded model stays in step."""
    config, generator = model.config, dist.generator(args.seed, "sample")
    tokens = vocabulary.encode([("--prompt", prompt)])[0] or [min(vocabulary.end_of_text, config.vocab_size - 1)]
    if max(tokens) >= config.vocab_size:
        raise dist.UserError(f"--prompt has token id {max(tokens)}, but the vocabulary size is {config.vocab_size}")
    known, unseen = len(tokens), tokens[-config.n_positions :]
    caches = [kernels.KVCache(config.n_positions) for _ in model.blocks]
    with dist.inference(model, mesh):
        for _ in range(args.max_new_tokens):
            if caches[0].length == config.n_positions:  # the context is full: start again from its second half
                unseen = tokens[-max(1, config.n_positions // 2) :]
                caches = [kernels.KVCache(config.n_positions) for _ in model.blocks]
            x = torch.tensor([unseen], device=mesh.device)
            positions = caches[0].length + torch.arange(len(unseen), device=mesh.device)[None]
            logits = model(Batch(x, x, x, positions), caches)[0, : vocabulary.size]  # a padded table's rest is no text
            unseen = [kernels.sample_token(logits.nan_to_num(), args.temperature, args.top_k, generator)]
            if unseen == [vocabulary.end_of_text]:
                break
            tokens += unseen
    return vocabulary.tokenizer.decode(tokens if prompt else tokens[known:], skip_special_tokens=False)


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


# ---- Training --------------------------------------------------------------------------------------------------------


@dist.entrypoint
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    mesh = dist.setup(args)
    files = demo_files() if args.demo else find_files(args.data, "--data")
    val_files = find_files(args.val_data, "--val-data")
    source = None if args.model in PRESETS else dist.open_model(args.model)
    vocabulary = load_vocabulary(args, source, files + val_files)
    config = config_from_hf(source.config, args.model) if source else preset_config(args, vocabulary.size)
    dist.fill_defaults(args, seq_len=config.n_positions, lr=default_lr(args, config))
    if args.seq_len > config.n_positions:
        raise dist.UserError(f"--seq-len {args.seq_len} is more than the model's context of {config.n_positions}")
    adapter = dist.adapter_config(args, source, ["c_attn"] if config.arch == "gpt2" else ["q_proj", "v_proj"])
    weights = source.weights if source else {}
    if args.prompt is not None:
        dist.say(generate(build_model(config, weights, adapter, args, mesh), vocabulary, args.prompt, args, mesh))
        return

    dist.say(f"model:  {args.model} ({config.arch}), {config.n_layer} layers of width {config.n_embd}")
    train, val = load_data(files, val_files, vocabulary, config, args)
    identity = {"the model": vars(config), "the adapter": adapter, "--seq-len": args.seq_len}
    run = dist.Run(args, mesh, len(train), identity | {"--data": len(train) and train.fingerprint()}, __file__)
    flops = flops_per_token(config, args.seq_len)
    config, weights = dataclasses.replace(config, dropout=args.dropout), weights | dist.read_weights(run.checkpoint)
    model = build_model(config, weights, adapter, args, mesh, flops * args.seq_len * (run.end - run.position))
    if args.eval_only:
        run.start(model)
        validate(model, val, vocabulary, run, args, mesh)
        return

    optimizer, gradients = dist.Optimizer(model, model.blocks, args, mesh), dist.Gradients(model, mesh)
    run.start(model, optimizer)
    if run.eval_due:
        validate(model, val, vocabulary, run, args, mesh)

    for batches in run.batches(train.batch):
        # The last batch of the data is short, so a mean of the ranks' means would favour some tokens over others.
        tokens = int(sum(batch.weights.sum() for batch in batches))
        total = mesh.sum(tokens)
        step_loss = torch.zeros((), device=mesh.device)
        for batch in batches:
            with mesh.autocast():
                loss = model(mesh.put(batch)) / total
            gradients.backward(loss * optimizer.loss_scale, last=batch is batches[-1])
            step_loss += loss.detach()
        grad_norm = gradients.clip(args.grad_clip, optimizer.loss_scale)
        lr_share = dist.schedule(run.step, run.steps, args)
        optimizer.step(lr_share, grad_norm)

        run.log_step(step_loss, grad_norm, optimizer.lr * lr_share, tokens, flops * tokens)
        if run.save_due:  # before validating, so that a fault there costs nothing
            run.save(lambda folder: export(folder, model, vocabulary, adapter))
        if run.eval_due:
            validate(model, val, vocabulary, run, args, mesh)
    run.finish("--model", str(run.checkpoint), "--prompt", "def " if args.demo else "The")


if __name__ == "__main__":
    main()
