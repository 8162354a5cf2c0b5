from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from plaintrain.cli import boolean, count, fill_defaults, number, positive, warn_unused
from plaintrain.messages import UserError

if TYPE_CHECKING:
    from dist import Parser
    from plaintrain.cli import Args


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


def optimizer_name(text: str) -> str:
    return re.sub("_torch(_fused)?$", "", text.lower())  # transformers names the implementation too


def dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return {"float32": "fp32", "no": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(name, name)


def check_shared_flags(args: Args) -> None:
    if args.resume and not args.out_dir:
        raise UserError("--resume needs the --out-dir of the run to go on with")
    if args.eval_only and args.prompt is not None:
        raise UserError("--eval-only and --prompt each do one thing and stop; give one of them")
    if args.eval_only and not (args.val_data or args.data):
        raise UserError("--eval-only needs --val-data")
    if args.epochs == 0:
        raise UserError("--epochs must be above 0")
    for report, package in {"plot": "matplotlib", "tensorboard": "tensorboard", "wandb": "wandb"}.items():
        if report in args.report_to and not importlib.util.find_spec(package):
            raise UserError(f"--report-to {report} needs a package that is missing: pip install {package}")
    if args.compile_only and (args.compile is False or args.eval_only or args.prompt is not None):
        raise UserError("--compile-only compiles a training step; leave out --compile false, --eval-only and --prompt")
    args.compile = args.compile_only or args.compile
    if getattr(args, "bf16", None) is False and "dtype" not in args.given:  # as transformers' Trainer reads it
        args.dtype = "fp32"
    args.plan = args.plan or "simulated_nnodes" in args.given or "simulated_nproc_per_node" in args.given
    args.training = not args.eval_only and args.prompt is None
    if args.plan and not args.training:
        raise UserError("--plan is for training; leave out --eval-only and --prompt")
    args.cache_dir = args.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plaintrain")
    training_only = "steps epochs grad_accum optimizer lr lr_schedule warmup_steps weight_decay grad_clip beta1 resume "
    training_only += "recompute recompute_layers keep_attention lora_rank log_every eval_every save_every keep_last "
    training_only += "min_lr_ratio decay_fraction beta2 eps lr_scale_modules weight_decay_exclude_modules loss_scaling "
    training_only += "warmup_ratio lr_decay_steps keep_attention_layers offload_optimizer profile save_per_epochs"
    warn_unused(
        args,
        (args.training, "when nothing is trained", f"{training_only} sync_every compile"),
        (args.prompt is None, "with --prompt", "data val_data val_fraction skip_limit batch_size report_to"),
        (not args.val_data, "with --val-data", "val_fraction"),
        (args.optimizer == "muon", "without --optimizer muon", "muon_momentum ns_steps matched_adamw_rms"),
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
        (not args.plan, "with --plan", "device"),
        (not args.compile_only, "with --compile-only", "out_dir steps epochs resume save_every eval_every keep_last"),
        (args.profile, "without --profile", "profile_stage"),
    )


def check_pipeline_flags(args: Args) -> None:
    """Any two of --pipeline-stages, --virtual-stages and the length of --stage-layers give the third."""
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
