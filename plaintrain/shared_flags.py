"""The flags that all trainers share, and the checks on them."""

import argparse
import codecs
import importlib.util
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from plaintrain import cli
from plaintrain.checkpoints import held_out, resumed_state, resuming, stored_flags
from plaintrain.cli import Args, Parser, amount, boolean, count, fraction, is_torch_optimizer, number, positive
from plaintrain.context import context
from plaintrain.layers import DTYPES
from plaintrain.messages import UserError, cleanup, raise_if_a_bug
from plaintrain.ranks import launchers

REPORT_PACKAGES = {"plot": "matplotlib", "tensorboard": "tensorboard", "wandb": "wandb"}
TRAINING_ONLY = """
    steps epochs grad_accum optimizer lr lr_schedule warmup_steps weight_decay grad_clip beta1 resume
    recompute recompute_layers keep_attention lora_rank log_every eval_every save_every keep_last
    min_lr_ratio decay_fraction beta2 eps lr_scale_modules weight_decay_exclude_modules loss_scaling
    warmup_ratio lr_decay_steps keep_attention_layers offload_optimizer profile save_per_epochs
    sync_every compile time_limit overfit watch keep_best resume_from tokens batch_tokens
"""
WITHOUT_A_FLAG = {  # what these settings are in a trainer that has no flag for them
    "plan": False,
    "pipeline_stages": 1,
    "virtual_stages": 1,
    "stage_layers": None,
    "profile_stage": None,
    "seq_parallel_size": 1,
    "seq_parallel_ring_size": 1,
    "balance_tiles": False,
    "attention_kernel": True,
    "keep_large_blocks": True,  # see `ranks.keep_freed_memory`
    "shapes_change": False,  # see `backends.changing_shapes`
    "tokens": None,
    "batch_tokens": None,
    "patience": 5,  # steps in a row that are not finite, before the run stops
}


def declare(parser: Parser, optimizers: Iterable[str], team: str | None = None) -> None:
    """Call this after the trainer's own flags. Where a default is None, the trainer chooses one.

    `team` says how this trainer's ranks can share one batch: as a `pipeline`, or along a `sequence`.
    A trainer that gives it must also answer --plan.
    """
    add_everyday_flags(parser, optimizers)
    add_optimizer_flags(parser)
    add_adapter_flags(parser)
    add_speed_flags(parser)
    add_rank_flags(parser, team)
    add_output_flags(parser)
    add_debugging_flags(parser)
    add_upstream_switches(parser)
    parser.set_defaults(**{name: x for name, x in WITHOUT_A_FLAG.items() if cli.as_flag(name) not in parser.aliases})
    parser.recall = lambda args: held_out.scoring_flags(args) if args.eval_only else resuming.recalled_flags(args)
    parser.checks.append(check_shared_flags)


def add_everyday_flags(parser: Parser, optimizers: Iterable[str]) -> None:
    flag = parser.section("everyday")
    flag("--out-dir", "--output-dir", "--checkpoint-output-dir", type=Path, help="default: a new folder under out/")
    flag("--steps", "--training-steps", "--train-steps", "--max-steps", type=positive, help="length in optimizer steps")
    flag("--epochs", "--num-train-epochs", type=amount, help="passes over the data (default: 1, or as --steps needs)")
    flag("--batch-size", "--per-device-train-batch-size", type=positive, help="samples per rank per micro-step")
    flag("--grad-accum", "--gradient-accumulation", "--gradient-accumulation-steps", type=positive, default=1,
         help="micro-steps per optimizer step")  # fmt: skip
    flag("--optimizer", "--optim", type=optimizer_name, choices=OptimizerNames(optimizers), default="adamw",
         metavar="NAME", help="adamw, muon (fewest steps), sgd, lamb, torch.optim.NAME or FILE.py:NAME")  # fmt: skip
    flag("--lr", "--learning-rate", type=amount, help="peak rate; the default suits adamw and muon")
    flag("--resume", type=boolean, help="go on from --out-dir's newest checkpoint, with that run's flags")
    flag("--resume-from", type=Path, metavar="CHECKPOINT", help="branch from it into a new run; the data may differ")
    flag("--eval-only", type=boolean, help="write one val_loss row for --model on --val-data, and stop")
    flag("--prompt", help="generate from --model, and stop")
    flag("--seed", type=number(int, 0, 2**63), default=1234, help="for first weights, data order and noise")

    flag = parser.section("data")
    flag("--val-fraction", type=fraction, help="the share of --data to hold out (default: 5%%, up to a cap)")
    flag("--skip-limit", type=amount, default=0.01, help="stop if over one sample, and over this share, is unusable")
    advice = "which field is the text, question, answer, image, video, caption...; ignore=FIELD drops one"
    flag("--columns", type=column_pair, nargs="+", action="extend", default=[], metavar="OURS=THEIRS", help=advice)
    flag("--encoding", type=encoding_name, help="of text files, as cp1251 (default: UTF-8, UTF-16 or Windows-1252)")


def add_optimizer_flags(parser: Parser) -> None:
    flag = parser.section("optimizer")
    flag("--lr-schedule", "--lr-scheduler-type", choices=["constant", "linear", "cosine", "wsd"], default="wsd",
         help="shape after warm-up")  # fmt: skip
    flag("--warmup-steps", "--lr-warmup-steps", type=count, help="default: 5%% of the run")
    flag("--warmup-ratio", "--lr-warmup", type=fraction, help="the same as a share of the schedule")
    flag("--lr-decay-steps", type=positive, help="the step at which the schedule ends (default: the last)")
    flag("--decay-fraction", type=fraction, default=0.6, help="wsd: the last part of the run, where the rate falls")
    flag("--min-lr-ratio", type=fraction, default=0.0, help="where the schedule ends, as a share of --lr (default: 0)")
    flag("--weight-decay", type=amount, help="for matrices; vectors never decay")
    flag("--grad-clip", "--max-grad-norm", type=amount, default=1.0, help="largest gradient norm; 0 turns it off")
    flag("--beta1", type=fraction, default=0.9, help="memory of the gradient's mean; SGD's momentum")
    flag("--beta2", type=fraction, default=0.95, help="memory of the gradient's square")
    flag("--eps", "--epsilon", type=number(float, 1e-30), default=1e-8, help="added to AdamW's and LAMB's denominator")
    flag("--muon-momentum", type=fraction, default=0.95, help="Nesterov momentum")
    flag("--ns-steps", type=positive, default=5, help="Newton-Schulz iterations")
    flag("--matched-adamw-rms", type=amount, default=0.2, help="size of Muon's update, so that AdamW's --lr suits it")
    flag("--weight-decay-exclude-modules", nargs="+", default=[], help="parts of parameter names that get no decay")
    flag("--lr-scale-modules", nargs="+", default=[], help="parts of parameter names whose rate is scaled")
    flag("--lr-mult", type=amount, default=1.0, help="the scale for --lr-scale-modules")


def add_adapter_flags(parser: Parser) -> None:
    flag = parser.section("adapters")
    flag("--lora-rank", "--lora-r", type=count, default=0, help="above 0: freeze the model and train low-rank adapters")
    flag("--lora-alpha", type=amount, help="adapters are scaled by alpha / rank (default: twice the rank)")
    flag("--lora-dropout", type=fraction, default=0.0, help="dropout on the adapters' input")
    flag("--lora-target-modules", "--target-modules", nargs="+", help="endings of layers' names, or all-linear")
    flag("--load-base-model", help="the base of the adapter in --model, if it has moved")


def add_speed_flags(parser: Parser) -> None:
    flag = parser.section("speed and memory")
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="auto is cuda if there is a card")
    flag("--dtype", "--mixed-precision", "--model-dtype", type=dtype_name, choices=["auto", *DTYPES], default="auto",
         help="of matmuls; auto is bf16 where the hardware has it")  # fmt: skip
    flag("--loss-scaling", type=number(float, 1), help="fp16: a fixed loss scale (default: it adapts)")
    flag("--compile", "--jit-compile", type=boolean, default=None, help="default: on for runs long enough to gain")
    flag("--compile-only", type=boolean, help="compile one step into the cache, and stop")
    flag("--compile-cache-dir", "--executable-cache-dir", type=Path, help="default: torch's own")
    flag("--kernels", "--custom-ops", type=boolean, default=True, help="false: plain torch in place of our Triton")
    flag("--recompute", "--gradient-checkpointing", "--recompute-checkpoint-every-layer", type=boolean,
         help="redo each block in backward instead of storing its activations")  # fmt: skip
    flag("--recompute-layers", "--recompute-checkpoint-layers", type=count, nargs="+", help="only these blocks, from 0")
    flag("--keep-attention", "--recompute-skip-core-attention", type=boolean, help="recompute all but attention")
    flag("--keep-attention-layers", "--recompute-num-layers-skip-core-attention", type=count, metavar="N",
         help="do so in just N blocks, after the fully recomputed ones")  # fmt: skip
    flag("--offload-optimizer", "--optimizer-state-offchip", type=boolean, help="keep its state in host memory")
    flag("--deterministic", "--use-deter-comp", type=boolean, help="repeat bit for bit on a GPU too, a little slower")
    flag("--allow-tf32", type=boolean, help="let fp32 matmuls use a GPU's tensor cores")
    flag("--num-workers", type=count, default=2, help="threads that prepare batches ahead; 0 for none")
    flag("--pin-memory", type=boolean, default=True, help="copy batches to a GPU without making the host wait")
    flag("--cache-dir", "--cache-root", type=Path, help="for prepared data (default: ~/.cache/plaintrain)")
    flag("--profile", "--profile-subgraph-seg", type=boolean, help="time the third step by block and by operator")


def add_rank_flags(parser: Parser, team: str | None) -> None:
    flag = parser.section("ranks")
    flag("--shard", choices=["none", "optimizer", "full"], default="none", help="what the ranks split between them")
    flag("--replication-factor", type=positive, help="copies of the model; with --shard full, each is sharded")
    flag("--timeout", "--nccl-timeout", type=positive, default=1800, help="seconds to wait for another rank")
    if team:
        add_team_flags(parser, team)


def add_output_flags(parser: Parser) -> None:
    flag = parser.section("logs and checkpoints")
    flag("--log-every", "--log-steps", "--logging-steps", type=positive, default=10, help="steps between metrics rows")
    advice = "steps; 0: at the ends only (default: 500, or a 20th of the run)"
    flag("--eval-every", "--validation-steps", type=count, help=advice)
    advice = "0: at the end (default: the same, and after 30 minutes)"
    flag("--save-every", "--save-per-steps", "--checkpointing-steps", type=count, help=advice)
    flag("--save-per-epochs", type=positive, help="also save after every so many passes over the data")
    flag("--keep-last", "--checkpointing-limit", type=count, default=3, help="checkpoints to keep; 0 keeps all")
    advice = "spare the one of least val_loss, and link it as `best` (default: unless --keep-last is typed)"
    flag("--keep-best", type=boolean, default=None, help=advice)
    advice = "save and stop in time for this: minutes, H:MM:SS, D-HH:MM:SS, or @ and a Unix time"
    flag("--time-limit", type=TimeLimit, help=advice)
    flag("--sync-every", "--device-iterations", type=positive, default=1, help="rows wait for a multiple of this step")
    flag("--report-to", choices=["plot", "tensorboard", "wandb"], nargs="+", default=[], help="besides metrics.jsonl")
    flag("--tracker-name", default="plaintrain", help="wandb project")
    flag("--sub-tracker-name", help="wandb run name (default: the folder's name)")


def add_debugging_flags(parser: Parser) -> None:
    flag = parser.section("debugging")
    flag("--check", type=boolean, help="test this file, as edited, on a small model and made-up data, and stop")
    advice = "score, sample or resume a checkpoint although this code computes something else than its own did"
    flag("--allow-changed-code", type=boolean, help=advice)
    flag("--overfit", type=boolean, help="train on the first batch again and again, by default for 300 steps")
    flag("--watch", type=boolean, help="each layer's output, gradient and update, in layers.jsonl and layers.png")
    flag("--debug-rank", type=count, default=0, help="the one rank that stops at a breakpoint() (default: 0)")


def add_upstream_switches(parser: Parser) -> None:
    parser.hidden("--enable-half-partials", type=boolean, default=None)
    parser.hidden("--auto-loss-scaling", type=boolean, default=None)
    parser.switch("--resume-training-from-checkpoint", true={"resume": True})
    parser.switch("--replicated-tensor-sharding", true={"shard": "optimizer"})
    parser.switch("--use-wandb", true={"report_to": ["wandb"]})
    parser.switch("--bf16", true={"dtype": "bf16"})
    parser.switch("--fp16", true={"dtype": "fp16"})


def add_team_flags(parser: Parser, team: str) -> None:
    flag = parser.section("ranks")
    flag("--plan", type=boolean, help="estimate each layout's memory with no weights and no GPU, and stop")
    flag("--simulated-nnodes", type=positive, default=1, help="machines to plan for")
    flag("--simulated-nproc-per-node", type=positive, default=1, help="GPUs in each")
    flag("--gpu-memory", type=number(float, 1e-6), default=80.0, metavar="GB", help="of each of those")
    if team == "pipeline":
        flag("--pipeline-stages", "--ipus-per-replica", type=positive, help="ranks that share one copy's blocks")
        flag("--stage-layers", "--layers-per-ipu", type=count, nargs="+", help="blocks in each stage (default: even)")
        flag("--virtual-stages", "--virtual-pipeline-model-parallel-size", type=positive, help="stages a rank holds")
        flag("--profile-stage", type=count, help="whose time --profile records (default: 0)")
        parser.refuse("--seq-parallel-size", "this model's rows are short enough for one rank; see --pipeline-stages")
    else:
        flag("--seq-parallel-size", type=number(int, -1), help="ranks that share each row's tokens")
        flag("--seq-parallel-ring-size", type=number(int, -1), help="how many of them form a ring; the rest swap heads")
        flag("--seq-parallel-ring-type", choices=["zigzag_ring_varlen", "ring_varlen"], default="zigzag_ring_varlen",
             metavar="X", help="ring_varlen gives later ranks more causal work")  # fmt: skip
        parser.refuse("--pipeline-stages", "this model's memory goes to long rows, not depth; see --seq-parallel-size")


class OptimizerNames(list):
    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or is_torch_optimizer(str(name))


def optimizer_name(text: str) -> str:
    if is_torch_optimizer(text):
        return text
    return re.sub("_torch(_fused)?$", "", text.lower())  # transformers names the implementation too


def dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    spellings = {"float32": "fp32", "no": "fp32", "bfloat16": "bf16", "float16": "fp16"}
    return spellings.get(name, name)


class TimeLimit(str):
    def __init__(self, text: str) -> None:
        self.end = time.time() + seconds_left(text)


def seconds_left(limit: str) -> float:
    """A length is written as for Slurm, but for its M:SS, which people take for hours and minutes."""
    if re.fullmatch(r"@\d+", limit):
        return int(limit[1:]) - time.time()
    if re.fullmatch(r"\d+(\.\d+)?", limit):
        return 60 * float(limit)
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", limit)
    if not parts:
        raise argparse.ArgumentTypeError(f"{limit!r} is not minutes, H:MM:SS, D-HH:MM:SS, or @ and a Unix time")
    return sum(int(part) * unit for part, unit in zip(parts.groups("0"), (86400, 3600, 60, 1), strict=True))


def column_pair(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if not (ours.strip() and theirs.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} should be our name for a field, = and the data's, as text=body")
    return ours.strip().lower(), theirs.strip()


def encoding_name(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is no encoding that Python knows, such as cp1251") from None
    return codecs.lookup(text).name


# ---- Checks --------------------------------------------------------------------------------------


def check_shared_flags(args: Args) -> None:
    """Refuse what cannot work, and settle what follows from the rest, such as `args.training`."""
    launchers.adopt()  # before any warning, which only the first rank should print
    args.training = not args.eval_only and args.prompt is None
    if "simulated_nnodes" in args.given or "simulated_nproc_per_node" in args.given:
        args.plan = True
    refuse_conflicts(args)
    if args.compile_only:
        args.compile = True
        args.steps = 1
    if args.overfit and not (args.steps or args.epochs or args.tokens):
        args.steps = 300
    if args.training and is_torch_optimizer(args.optimizer):
        from plaintrain.torch_optimizers import find

        find(args.optimizer)  # so that a slip shows before the weights load
    if args.bf16 is False and "dtype" not in args.given:
        args.dtype = "fp32"  # as transformers' Trainer reads it
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cli.fill_defaults(args, keep_best="keep_last" not in args.given, cache_dir=Path(caches, "plaintrain"))
    name_unused_flags(args)


def remember_flags(args: Args, folder: Path, *names: str) -> None:
    """A checkpoint is best used as it was trained: these flags default to its values."""
    stored = stored_flags(folder)
    for name in names:
        if name in stored and name not in args.given:
            setattr(args, name, stored[name])


def refuse_conflicts(args: Args) -> None:
    if args.resume and not args.out_dir:
        raise UserError("--resume needs the --out-dir of the run to go on with")
    if args.out_dir and (args.out_dir / "trainer_state.json").exists():
        advice = "name its run's folder or, to go on from just there, give it as --resume-from"
        raise UserError(f"--out-dir {args.out_dir} is a checkpoint; {advice}")
    if args.eval_only and args.prompt is not None:
        raise UserError("--eval-only and --prompt each do one thing and stop; give one of them")
    if args.eval_only and not (args.val_data or args.data):
        raise UserError("--eval-only needs --val-data")
    if args.epochs == 0:
        raise UserError("--epochs must be above 0")
    for report, package in REPORT_PACKAGES.items():
        if report in args.report_to and not importlib.util.find_spec(package):
            raise UserError(f"--report-to {report} needs a package that is missing: pip install {package}")
    if args.watch and not importlib.util.find_spec("matplotlib"):
        raise UserError("--watch needs a package that is missing: pip install matplotlib")
    if is_torch_optimizer(args.optimizer) and (args.plan or args.offload_optimizer):
        raise UserError(f"--plan and --offload-optimizer must know an optimizer's state, so not {args.optimizer}")
    if args.compile_only and (args.compile is False or not args.training):
        advice = "leave out --compile false, --eval-only and --prompt"
        raise UserError(f"--compile-only compiles a training step; {advice}")
    if (args.plan or args.check) and not args.training:
        raise UserError("--plan and --check are for training; leave out --eval-only and --prompt")


def name_unused_flags(args: Args) -> None:
    cli.warn_unused(
        args,
        (args.training, "when nothing is trained", TRAINING_ONLY),
        (args.prompt is None, "with --prompt", "data val_data val_fraction skip_limit batch_size report_to"),
        (args.prompt is None, "with --prompt", "columns encoding"),
        (not args.val_data, "with --val-data", "val_fraction group_by"),
        (args.optimizer != "sgd", "with --optimizer sgd", "beta2 eps"),
        (args.lr_schedule == "wsd", "without --lr-schedule wsd", "decay_fraction"),
        (args.lr_schedule != "constant", "with --lr-schedule constant", "min_lr_ratio"),
        (args.warmup_steps is None, "with --warmup-steps", "warmup_ratio"),
        (args.lr_scale_modules, "without --lr-scale-modules", "lr_mult"),
        ("lr_mult" in args.given, "without --lr-mult", "lr_scale_modules"),
        ("wandb" in args.report_to, "without --report-to wandb", "tracker_name sub_tracker_name"),
        (args.plan, "without --plan", "gpu_memory"),
        (not args.plan, "with --plan", "out_dir steps epochs lr resume report_to profile compile kernels timeout"),
        (not args.plan, "with --plan", "deterministic loss_scaling dropout log_every eval_every save_every keep_last"),
        (not args.plan, "with --plan", "device time_limit overfit watch keep_best"),
        (not args.compile_only, "with --compile-only", "keep_best"),
        (not args.compile_only, "with --compile-only", "out_dir steps epochs resume save_every eval_every keep_last"),
        (args.profile, "without --profile", "profile_stage"),
    )


# ---- The context ---------------------------------------------------------------------------------


def set_context(args: Args) -> None:
    """Tell the readers of --encoding and --columns, until `main` ends."""
    cleanup.enter_context(context_of(args))


@contextmanager
def context_of(args: Args) -> Iterator[None]:
    before = dict(vars(context))
    vars(context).update(encoding=args.encoding, columns=args.columns, cache_dir=args.cache_dir)
    context.revisions = resumed_state(args).get("revisions", {})
    context.places = resuming.places_of_inputs(args)
    context.opened = {}
    try:
        yield
    except OSError as error:
        raise_if_a_bug(error)
        file = Path(str(error.filename)).absolute()  # a folder that cannot be made is named by its first missing part
        cache = args.cache_dir.absolute()
        if error.filename and (file.is_relative_to(cache) or cache.is_relative_to(file)):
            raise UserError(f"{error}; prepared data goes there, unless --cache-dir names another folder") from error
        raise
    finally:
        context.reset(**before)


def skip_limit_of(flag: str, args: Args) -> float:
    """A score over a given --val-data is one over all of it. A file that is also --data is as usable as there."""
    names = args.val_data if isinstance(args.val_data, list) else [args.val_data]
    is_given = flag == "--val-data" and args.val_data and (args.val_data != args.data or Path(names[0]).is_dir())
    return 0 if is_given and not held_out.has_old_split(args) else args.skip_limit
