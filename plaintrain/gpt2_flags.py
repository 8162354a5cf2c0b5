"""train_gpt2.py's flags: Graphcore's spellings, the checks, and what follows from them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plaintrain.checkpoints import remember_flags, resumed_flags
from plaintrain.cli import Args, Parser, boolean, fill_defaults, positive, warn_unused
from plaintrain.messages import UserError, say
from plaintrain.pipelines import check_pipeline_flags
from plaintrain.reading import settings
from plaintrain.sources import find_folder
from plaintrain.token_streams import held_out_sizes
from plaintrain.vocabularies import bpe_size

if TYPE_CHECKING:
    from train_gpt2 import Config, Windows

DATA_FLAGS = "dataset token_dtype stride val_num"
LOSS_FLAGS = """
    doc_attention loss_chunk padded_vocab_size dropout
    embedding_serialization_factor enable_sequence_serialized
"""


def add_graphcore_flags(parser: Parser) -> None:
    parser.hidden("--checkpoint-input-dir")
    parser.hidden("--enable-sequence-serialized", type=boolean, default=None)
    parser.hidden("--embedding-serialization-factor", type=positive)
    parser.switch("--async-dataloader", false={"num_workers": 0})
    parser.switch("--remap-logit", true="it places logits on an IPU's tiles, and other devices have none")
    parser.refuse("--matmul-proportion", "it shares out an IPU's on-chip memory, and other devices have none")


def settle(args: Args, presets: Container[str]) -> None:
    """Check the flags against each other, and fill in the defaults that need no model."""
    check_pipeline_flags(args)
    settings.csv_as_text = args.dataset == "text"
    if args.compile_only and not args.data:
        args.dataset = "generated"
    args.demo = args.training and not (args.data or args.plan or args.dataset == "generated")
    if args.demo and args.dataset:
        raise UserError(f"--dataset {args.dataset} needs --data")
    if args.eval_task and not (args.eval_only and args.val_data):
        raise UserError("--eval-task needs --eval-only, and the benchmark's file as --val-data")
    args.model = args.checkpoint_input_dir or args.model  # upstream gets both, and the folder wins
    if args.async_dataloader:
        args.num_workers = max(args.num_workers, 1)
    fill_defaults(args, model="tiny" if args.demo else "gpt2", batch_size=12, weight_decay=0.1)
    if not args.training and args.model in presets:
        advice = "give a checkpoint or a hub id (openai-community/gpt2)"
        raise UserError(f"--model {args.model} has random weights; {advice}")
    warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (args.model in presets, "as a loaded model keeps its own shape", "arch n_layer n_head n_embd"),
        (args.prompt is None, "with --prompt", f"out_dir {LOSS_FLAGS} {DATA_FLAGS}"),
        (not args.eval_only, "with --eval-only", "max_new_tokens temperature top_k dropout"),
        (args.eval_task in (None, "wikitext"), f"with --eval-task {args.eval_task}", DATA_FLAGS),
        (args.dataset != "generated", "with --dataset generated", "data"),
        (not args.val_data, "with --val-data", "val_num"),
        (args.val_num is None, "with --val-num", "val_fraction"),
        (args.enable_sequence_serialized is not False, "with --enable-sequence-serialized false", "loss_chunk"),
        (not args.plan, "with --plan", "doc_attention stride val_num"),
        (not args.eval_task, "with --eval-task", "data doc_attention"),
    )


def tokenizer_files(args: Args, files: list[Path], val_files: list[Path]) -> list[Path]:
    """Characters must cover the held-out text too. A BPE covers any text, and should learn nothing from that."""
    return files if bpe_size(args.tokenizer) else files + val_files


def recall_lr(args: Args) -> None:
    """Where a run goes on, a default rate must not change under it."""
    if args.resume_training_from_checkpoint and Path(args.model).is_dir():
        remember_flags(args, find_folder(args.model, "--model"), "lr")
    earlier = resumed_flags(args)
    if args.model_is_adapter and "lr" not in earlier.get("given", []):  # once, the default was lower
        fill_defaults(args, lr=earlier.get("lr"))


def check_heads(config: Config) -> None:
    """Rotary positions turn a head's channels in pairs."""
    is_modern = config.arch == "modern"
    if config.n_embd % (config.n_head * (2 if is_modern else 1)):
        multiple = "an even multiple" if is_modern else "a multiple"
        raise UserError(f"--n-embd {config.n_embd} must be {multiple} of --n-head {config.n_head}")


def check_against_model(args: Args, config: Config, default_chunk: int) -> None:
    if args.seq_len > config.n_positions:
        raise UserError(f"--seq-len {args.seq_len} is more than the model's context of {config.n_positions}")
    if (args.stride or 0) > args.seq_len:
        raise UserError(f"--stride {args.stride} is more than --seq-len {args.seq_len}, so it would skip tokens")
    if (args.padded_vocab_size or config.vocab_size) < config.vocab_size:
        raise UserError(f"--padded-vocab-size must be at least the vocabulary's {config.vocab_size}")

    # Graphcore's two ways to hold fewer logits both come down to a chunk.
    tokens = args.batch_size * args.seq_len
    if args.enable_sequence_serialized:
        args.loss_chunk = args.loss_chunk or 128
    elif args.enable_sequence_serialized is False:
        args.loss_chunk = tokens
    if args.embedding_serialization_factor:
        share = tokens // args.embedding_serialization_factor
        args.loss_chunk = max(1, min(args.loss_chunk or default_chunk, share))


def held_out_size(data: Windows, args: Args) -> int:
    """In tokens. By default 5%, up to a million, and none of under 20 windows."""
    if args.val_num is not None:
        return args.val_num * args.seq_len + (args.val_num > 0)
    if args.val_fraction is not None:
        return data.size - int(data.size * (1 - args.val_fraction))
    if args.dataset == "generated":  # there is nothing to learn, so one window will do
        return args.seq_len + 1
    if len(data) < 20:
        return 0
    return min(data.size // 20, 2**20)


def held_out_parts(sources: Sequence[Windows], whole: Windows, weights: list[float] | None, args: Args) -> list[int]:
    """How many tokens each source gives to be held out."""
    is_default = args.val_num is None and args.val_fraction is None
    window = args.seq_len + 1 if is_default else None
    return held_out_sizes([source.size for source in sources], weights, held_out_size(whole, args), window)


def report_sizes(train: Windows, val: Windows, training: bool) -> None:
    if not len(train if training else val):
        purpose = "train" if training else "validate"
        raise UserError(f"too few tokens to {purpose} on; see --val-fraction and --val-num")
    say(f"data:   {train.size:,} tokens to train on, {val.size:,} held out, in windows of {train.seq_len}")


def kernels_used(args: Args) -> list[str]:
    """Sequences of one document, and dropout, are left to PyTorch's attention."""
    if args.eval_task in ("lambada", "hellaswag"):
        return []
    has_dropout = args.training and args.dropout
    if args.doc_attention and not has_dropout and not args.eval_task:
        return ["attention", "cross_entropy"]
    return ["cross_entropy"]
