"""train_gpt2.py's flags for formats, benchmarks and Graphcore's spellings; the checks, and the defaults."""

from __future__ import annotations

import math
import os
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING

from plaintrain.checkpoints import resumed_state
from plaintrain.cli import Args, Parser, boolean, count, fill_defaults, positive, warn_unused
from plaintrain.gpt2.corpus import is_demo
from plaintrain.messages import UserError
from plaintrain.shared_flags import remember_flags
from plaintrain.sources import find_folder

if TYPE_CHECKING:
    from train_gpt2 import Config

TOKEN_DTYPES = ["uint8", "uint16", "int16", "uint32", "int32", "int64"]
DEMO = {"arch": "modern", "optimizer": "muon"}
DEMO_TOKENS = 345_600  # 450 steps
DATA_FLAGS = "dataset token_dtype stride val_num one_source"
LOSS_FLAGS = """
    loss_chunk padded_vocab_size dropout
    embedding_serialization_factor enable_sequence_serialized
"""


def declare(parser: Parser) -> None:
    flag = parser.section("data")
    formats = ["generated", "text", "bin", "npy", "mmap", "tfrecord", "pickle"]
    advice = "text, bin, npy, mmap, tfrecord or pickle (default: detected); generated is random tokens"
    flag("--dataset", choices=formats, metavar="FORMAT", help=advice)
    flag("--token-dtype", choices=TOKEN_DTYPES, help="of a bare .bin (default: uint16)")
    flag("--stride", type=positive, help="tokens between windows' starts (default: --seq-len)")
    flag("--val-num", type=count, help="windows to validate on (default in training: at most 10M tokens)")
    flag("--one-source", type=boolean, help="join all of --data, and hold out only the end of the whole")
    flag("--eval-task", choices=["wikitext", "lambada", "hellaswag"], help="score as that benchmark does")
    flag("--eval-data", "--eval-task-data", nargs="+", help="its file, to score at each validation of a training run")

    flag = parser.section("model")
    flag("--loss-chunk", "--serialized-seq-len", type=positive, help="tokens whose logits exist at once")
    flag("--padded-vocab-size", type=positive, help="width of the head's matmuls")

    # Graphcore's own.
    parser.hidden("--checkpoint-input-dir")
    parser.hidden("--enable-sequence-serialized", type=boolean, default=None)
    parser.hidden("--embedding-serialization-factor", type=positive)
    parser.switch("--async-dataloader", false={"num_workers": 0})
    parser.switch("--remap-logit", true="it places logits on an IPU's tiles, and other devices have none")
    parser.refuse("--matmul-proportion", "it shares out an IPU's on-chip memory, and other devices have none")


def settle(args: Args, presets: Container[str], depths: Container[str], is_stock: bool) -> None:
    """Check the flags against each other, and fill in the defaults that need no model."""
    check_pipeline_flags(args)
    if args.compile_only and not args.data:
        args.dataset = "generated"
    if is_demo(args) and args.dataset:
        raise UserError(f"--dataset {args.dataset} needs --data")
    if args.eval_task and not (args.eval_data or (args.eval_only and args.val_data)):
        raise UserError("--eval-task needs the benchmark's file: as --eval-data or, with --eval-only, as --val-data")
    if args.eval_data and not args.eval_task:
        raise UserError("--eval-data needs --eval-task, to say which benchmark it is")
    is_only_a_task = args.eval_task and not args.eval_data
    if args.batch_tokens and "grad_accum" in args.given:
        raise UserError("--batch-tokens works out --grad-accum; give one of the two")
    args.model = args.checkpoint_input_dir or args.model  # upstream gets both, and the folder wins
    if args.async_dataloader:
        args.num_workers = max(args.num_workers, 1)
    fill_defaults(args, model="tiny" if is_demo(args) else "gpt2", batch_size=12, weight_decay=0.1)
    if args.model in depths and args.training:
        unless_typed(args, arch="modern", optimizer="muon")
    if is_demo(args) and not {"model", "arch", "optimizer", "checkpoint_input_dir", "check"} & set(args.given):
        unless_typed(args, **(DEMO if is_stock else {}) | as_resumed(args, "arch", "optimizer"))
    if not args.training and (args.model in presets or args.model in depths):
        advice = "give a checkpoint or a hub id (openai-community/gpt2)"
        raise UserError(f"--model {args.model} has random weights; {advice}")
    warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (args.prompt is None, "with --prompt", f"out_dir eval_task eval_data {LOSS_FLAGS} {DATA_FLAGS}"),
        (not args.eval_only, "with --eval-only", "max_new_tokens temperature top_k dropout"),
        (not is_only_a_task or args.eval_task == "wikitext", f"with --eval-task {args.eval_task}", DATA_FLAGS),
        (args.dataset != "generated", "with --dataset generated", "data"),
        (args.val_num is None, "with --val-num", "val_fraction"),
        (args.enable_sequence_serialized is not False, "with --enable-sequence-serialized false", "loss_chunk"),
        (not args.plan, "with --plan", "doc_attention stride val_num eval_task eval_data"),
        (not is_only_a_task, "with --eval-task", "data doc_attention"),
    )


def remember(args: Args, checkpoint: Path) -> None:
    """What gives its outputs their meaning."""
    is_scored_again = args.eval_only and (args.eval_data or not args.eval_task)
    remember_flags(args, checkpoint, "doc_attention", *["seq_len"] * bool(is_scored_again))


def choose_defaults(args: Args, config: Config, lr: float, default_chunk: int) -> None:
    """What depends on the model. Then the flags are checked against it."""
    if args.resume_training_from_checkpoint and Path(args.model).is_dir():  # the rate must not change under that run
        remember_flags(args, find_folder(args.model, "--model"), "lr")
    fill_defaults(args, lr=lr, seq_len=config.n_positions)
    is_modern = config.arch == "modern"  # its rotary positions turn a head's channels in pairs
    if config.n_embd % (config.n_head * (2 if is_modern else 1)):
        multiple = "an even multiple" if is_modern else "a multiple"
        raise UserError(f"--n-embd {config.n_embd} must be {multiple} of --n-head {config.n_head}")
    if args.seq_len > config.n_positions:
        raise UserError(f"--seq-len {args.seq_len} is more than the model's context of {config.n_positions}")
    if (args.stride or 0) > args.seq_len:
        raise UserError(f"--stride {args.stride} is more than --seq-len {args.seq_len}, so it would skip tokens")
    if (args.padded_vocab_size or config.vocab_size) < config.vocab_size:
        raise UserError(f"--padded-vocab-size must be at least the vocabulary's {config.vocab_size}")

    if is_demo(args) and not {"batch_size", "grad_accum"} & set(args.given):  # the same steps on any number of ranks
        unless_typed(args, **{"batch_tokens": args.batch_size * args.seq_len} | as_resumed(args, "batch_tokens"))
    if args.batch_tokens and args.training:
        share_out_the_batch(args)

    # Graphcore's two ways to hold fewer logits both come down to a chunk.
    tokens = args.batch_size * args.seq_len
    if args.enable_sequence_serialized:
        args.loss_chunk = args.loss_chunk or 128
    elif args.enable_sequence_serialized is False:
        args.loss_chunk = tokens
    if args.embedding_serialization_factor:
        share = tokens // args.embedding_serialization_factor
        args.loss_chunk = max(1, min(args.loss_chunk or default_chunk, share))


def choose_length(args: Args, budget: int | None) -> None:
    """Unless one is typed: the model's `budget` of tokens, or the demo's, or else one epoch."""
    if args.training and not (args.steps or args.epochs):
        is_best_demo = is_demo(args) and args.optimizer == "muon" and not {"model", "optimizer"} & set(args.given)
        fill_defaults(args, tokens=DEMO_TOKENS if is_best_demo else budget)


def unless_typed(args: Args, **values: object) -> None:
    vars(args).update({name: value for name, value in values.items() if name not in args.given})


def as_resumed(args: Args, *names: str) -> dict:
    """A run keeps the defaults that it began with."""
    flags = resumed_state(args).get("flags")
    return {name: flags.get(name) for name in names} if flags else {}


def share_out_the_batch(args: Args) -> None:
    """The fewest micro-batches that --batch-size allows. The ranks' shares need not be equal."""
    windows, rest = divmod(args.batch_tokens, args.seq_len)
    if rest:
        nearest = " or ".join(f"{args.seq_len * n}" for n in (windows, windows + 1) if n)
        raise UserError(f"--batch-tokens must be a multiple of --seq-len {args.seq_len}, such as {nearest}")
    planned = args.simulated_nnodes * args.simulated_nproc_per_node
    ranks = planned if args.plan else int(os.environ.get("WORLD_SIZE", 1))
    per_rank = math.ceil(windows / max(1, ranks // args.pipeline_stages))
    args.grad_accum = math.ceil(per_rank / args.batch_size)
    args.batch_size = math.ceil(per_rank / args.grad_accum)


def kernels_used(args: Args) -> list[str]:
    """Sequences of one document, and dropout, are left to PyTorch's attention."""
    task = None if args.eval_data else args.eval_task
    if task in ("lambada", "hellaswag"):
        return []
    has_dropout = args.training and args.dropout
    if args.doc_attention and not has_dropout and not task:
        return ["attention", "cross_entropy"]
    return ["cross_entropy"]


def check_pipeline_flags(args: Args) -> None:
    """Any two of --pipeline-stages, --virtual-stages and --stage-layers' length give the third."""
    listed = len(args.stage_layers or [])
    fill_defaults(args, pipeline_stages=max(1, listed // (args.virtual_stages or 1)))
    fill_defaults(args, virtual_stages=max(1, listed // args.pipeline_stages))
    if listed > 1 and listed != args.pipeline_stages * args.virtual_stages:
        wanted = f"{args.pipeline_stages} ranks x {args.virtual_stages} virtual stages"
        raise UserError(f"--stage-layers (--layers-per-ipu) lists {listed} stages, but there are {wanted}")
    if args.virtual_stages > 1 and args.pipeline_stages == 1:
        raise UserError("--virtual-stages interleaves the stages of several ranks; add --pipeline-stages 2")
    if (args.profile_stage or 0) >= args.pipeline_stages:
        raise UserError(f"--profile-stage: the pipeline's ranks are numbered 0 to {args.pipeline_stages - 1}")
