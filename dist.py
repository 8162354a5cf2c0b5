"""What must agree across ranks. Nothing here names a model, and one process is simply a world of one rank.

    flags         the parser, and the flags that all trainers share
    ranks         `setup` gives a Mesh: who am I, on what device, and which ranks are my team
    files         text, pictures and videos as people save them; caches; safetensors written a tensor at a time
    models        open a Hugging Face folder; add adapters; recompute, compile, shard; load weights
    long rows     a team shares the tokens of a row: Ulysses and ring attention
    pipelines     a team shares the blocks of a model
    gradients     summed over ranks while backward still runs, then clipped
    optimizer     AdamW, SGD, LAMB and Muon, replicated or sharded
    data order    one shuffled stream, cut the same way for any number of ranks
    the run       its folder, metrics, checkpoints and profile
    planning      a step rehearsed on tensors that have no values, to see which layouts would fit

Each ruled section can be read alone; for one process, those on long rows, pipelines and planning can be skipped.
One rule holds throughout: a step depends on the global batch alone. Each rank divides its summed loss by the weight
of the whole step, and gradients are added, never averaged. To add an optimizer, add a method to `Optimizer`,
name it in OPTIMIZERS and its state in `_state_names`, and give it a rate where a trainer chooses the default --lr.
"""

from __future__ import annotations

import argparse
import bisect
import codecs
import ctypes
import dataclasses
import difflib
import fcntl
import functools
import hashlib
import importlib.util
import io
import itertools
import json
import math
import os
import pickle
import pickletools
import platform
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
import threading
import time
import unicodedata
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TextIO, TypeVar

import numpy as np
import torch
import torch.distributed as comm
from einops import rearrange
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.adamw import adamw
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed from a wheel
    from . import kernels

try:
    from plaintrain import background
except ImportError:
    print(f"error: copy the plaintrain/ folder to {Path(__file__).parent} too, or install plaintrain", file=sys.stderr)
    raise SystemExit(2) from None

if TYPE_CHECKING:
    from PIL.Image import Image

FORMAT_VERSION = 1  # of checkpoints and caches
LONGEST_LINE, DEEPEST_NESTING, MOST_PIXELS = 1 << 28, 100, 300_000_000  # past these, a file is surely not what it seems
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


# ---- Errors and messages ---------------------------------------------------------------------------------------------


class UserError(Exception):
    """Something the user can mend. The message names the flag, or the file and row, and says what to change."""


_cleanup = ExitStack()  # what must be undone when `main` ends, so that it can be called again in the same process


def entrypoint(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Wrap a trainer's `main`: what is not our bug ends in one message and exit status 2, with no traceback."""

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> None:
        try:
            with _cleanup:
                return main(argv)
        except (UserError, OSError) as error:
            message = str(error)
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = "out of memory. Try a smaller --batch-size with more --grad-accum, --recompute, --lora-rank 16, "
            message += "--offload-optimizer or --shard full; --plan estimates what fits"
        if not is_first_rank():
            time.sleep(5)  # usually rank 0 has the same error, and torchrun ends us before we can repeat it
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(2)

    return wrapped


def wait_at_exit(writer: background.Writer) -> None:
    """`main` does not end before the writer has finished. A failed write never hides an earlier error."""

    def wait(earlier: type | None, *_: Any) -> None:
        try:
            writer.wait()
        except UserError as error:
            if earlier is None:
                raise
            warn(str(error))

    _cleanup.push(wait)


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return True
    return error is not None and is_out_of_memory(error.__cause__)  # a pipeline wraps its stages' errors


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, file: TextIO | None = None) -> None:
    """Print once for the whole job, above any progress bar."""
    if is_first_rank():
        file = file or sys.stdout
        encoding = getattr(file, "encoding", None) or "utf-8"  # not every terminal can show every sample
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=file)
        file.flush()


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


def is_watched() -> bool:
    return is_first_rank() and sys.stderr.isatty()


def progress(items: Any, what: str, **options: Any) -> tqdm:
    """A bar with the time left, where a person is watching. A log gets a plain line every half minute instead."""
    if not is_watched():
        has_end = "total" in options or hasattr(items, "__len__")
        line = "{desc}: {n_fmt} of {total_fmt}, {remaining} left" if has_end else "{desc}: {n_fmt} so far"
        options = {"file": PlainLines(), "bar_format": line, "delay": 30, "mininterval": 30, "miniters": 1} | options
        options["position"] = 0  # or a nested one would move the cursor
    return tqdm(items, desc=what, leave=False, dynamic_ncols=is_watched(), **options)


class PlainLines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip() and is_first_rank():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


# ---- Flags -----------------------------------------------------------------------------------------------------------


class Args(argparse.Namespace):
    """The flags. Those that only some trainers declare, or that a stored run may lack, fall back to these values."""

    FALLBACKS: ClassVar = {
        "plan": False, "profile": False, "profile_stage": None, "compile_only": False, "compile_cache_dir": None,
        "warmup_ratio": None, "lr_decay_steps": None, "auto_loss_scaling": None, "offload_optimizer": False,
        "pipeline_stages": 1, "virtual_stages": 1, "stage_layers": None,
        "seq_parallel_size": 1, "seq_parallel_ring_size": 1,
        "kernels": True, "attention_kernel": True, "enable_half_partials": None, "keep_attention_layers": None,
        "sync_every": 1, "save_per_epochs": None, "resume_training_from_checkpoint": None,
        "device": "auto",
        "keep_large_blocks": True,  # see `keep_freed_memory`
        "patience": 5,  # steps in a row that are not finite, before the run stops
    }  # fmt: skip

    def __getattr__(self, name: str) -> Any:
        if name not in self.FALLBACKS:
            raise AttributeError(name)
        return self.FALLBACKS[name]


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for numbers from `low` up to, but not including, `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        bounds = f"at least {low}" + (f" and below {high}" if high < math.inf else "")
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number of {bounds}")

    return parse


count, positive, amount, fraction = number(int, 0), number(int, 1), number(float, 0), number(float, 0, 1)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower()[0] in "ty1"


class Parser(argparse.ArgumentParser):
    """argparse with the house rules. The result's `given` lists the flags that the user really typed."""

    def __init__(self, doc: str | None) -> None:
        formatter = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=34, width=120)
        super().__init__(usage="%(prog)s [flags]", description=doc, allow_abbrev=False, formatter_class=formatter)
        self.aliases: dict[str, str] = {}
        self.sections: dict[str, Any] = {}
        self.switches: dict[str, dict] = {}
        self.refusals: dict[str, str] = {}
        self.epilog = "The flags of the upstream trainers work too, under their own spellings: see docs/upstream.md."

    def section(self, title: str) -> Callable[..., None]:
        """Return `flag(name, *other_spellings, **argparse_options)`, which declares flags under this heading."""
        if title not in self.sections:
            self.sections[title] = self.add_argument_group(title)

        def flag(name: str, *spellings: str, **options: Any) -> None:
            if name in self.aliases:  # the trainer's own flags come first, and win over shared ones
                return
            self.aliases = dict.fromkeys([name, *spellings], name) | self.aliases
            if options.get("type") is boolean:
                options = {"nargs": "?", "const": True, "default": False, "metavar": "BOOL", **options}
            elif "choices" in options:
                options = {"type": str.lower, "metavar": "|".join(map(str, options["choices"])), **options}
            if options.get("default") not in (None, False, []) and options["help"] != argparse.SUPPRESS:
                options["help"] += " (default: %(default)s)"
            self.sections[title].add_argument(name, **{"metavar": "X", **options})

        return flag

    def hidden(self, name: str, *spellings: str, **options: Any) -> None:
        """A flag that exists for an upstream trainer's sake, and would only crowd --help."""
        self.section("everyday")(name, *spellings, help=argparse.SUPPRESS, **options)

    def switch(self, name: str, true: dict | str | None = None, false: dict | str | None = None) -> None:
        """An upstream on/off flag. Each position stands for some of our settings, or is refused for a reason."""
        if name not in self.aliases:
            self.hidden(name, type=boolean, default=None)
            self.switches[name] = {True: true, False: false}

    def refuse(self, name: str, reason: str) -> None:
        self.refusals[name] = reason

    def parse(self, argv: list[str] | None) -> Args:
        words, given = [], []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = str(word).partition("=")
            if re.fullmatch(r"--\w[\w-]*", name):
                name = self.aliases.get(name.replace("_", "-"), name.replace("_", "-"))
                if name in self.refusals:
                    raise UserError(f"{word} is refused: {self.refusals[name]}; leave it out")
                given.append(name[2:].replace("-", "_"))
            words.append(name + equals + value)
        args = Args(**vars(self.parse_args(words)), given=given)
        for name, meanings in self.switches.items():
            position = getattr(args, name[2:].replace("-", "_"))
            apply_switch(args, f"{name} {str(position).lower()}", meanings.get(position) or {})
        check_shared_flags(args)
        return args

    def error(self, message: str) -> NoReturn:
        unknown = re.findall(r" (--[\w-]+)", message) if message.startswith("unrecognized") else []
        similar = [name for word in unknown for name in difflib.get_close_matches(word, self.aliases, n=1)]
        raise UserError(f"{message} ({'did you mean ' + ' and '.join(similar) + '?' if similar else 'see --help'})")


def apply_switch(args: Args, typed: str, meaning: dict | str) -> None:
    if isinstance(meaning, str):
        raise UserError(f"{typed} is refused: {meaning}; leave it out")
    for name, value in meaning.items():
        if isinstance(value, list):
            value = [*getattr(args, name), *value]
        elif getattr(args, name) != value:
            unused(args, f"with {typed}", name)
        setattr(args, name, value)
        args.given.append(name)


def unused(args: Args, reason: str, *names: str) -> None:
    """No flag is ignored in silence: say which of these were typed but cannot apply."""
    if typed := ["--" + name.replace("_", "-") for name in names if name in args.given]:
        warn(f"{', '.join(typed)}: no effect {reason}")


def warn_unused(args: Args, *rules: tuple[Any, str, str]) -> None:
    """Each rule is (whether they apply, why they would not, the flags' names)."""
    for applies, reason, names in rules:
        if not applies:
            unused(args, reason, *names.split())


def add_shared_flags(parser: Parser, team: str | None = None) -> None:
    """Call this after the trainer's own flags. Where a default is None, the trainer or `setup` chooses one.

    `team` says how this trainer's ranks can work on the same samples: as a `pipeline`, or by sharing a `sequence`.
    A trainer that gives it must also answer --plan.
    """
    flag = parser.section("everyday")
    flag("--out-dir", "--output-dir", "--checkpoint-output-dir", type=Path, help="default: a new folder under out/")
    flag("--steps", "--training-steps", "--train-steps", "--max-steps", type=positive, help="length in optimizer steps")
    flag("--epochs", "--num-train-epochs", type=amount, help="passes over the data (default: 1, or as --steps needs)")
    flag("--batch-size", "--per-device-train-batch-size", type=positive, help="samples per rank per micro-step")
    flag("--grad-accum", "--gradient-accumulation", "--gradient-accumulation-steps", type=positive, default=1,
         help="micro-steps per optimizer step")  # fmt: skip
    flag("--optimizer", "--optim", type=optimizer_name, choices=list(OPTIMIZERS), default="adamw",
         metavar="adamw|muon|sgd|lamb", help="muon needs the fewest steps")  # fmt: skip
    flag("--lr", "--learning-rate", type=amount, help="peak learning rate; the default suits the model and optimizer")
    flag("--resume", type=boolean, help="go on from --out-dir's newest checkpoint")
    flag("--eval-only", type=boolean, help="write one val_loss row for --model on --val-data, and stop")
    flag("--prompt", help="generate from --model, and stop")
    flag("--seed", type=number(int, 0, 2**63), default=1234, help="for first weights, data order and noise")

    flag = parser.section("data")
    flag("--val-fraction", type=fraction, help="the share of --data to hold out (default: 5%%, up to a cap)")
    flag("--skip-limit", type=amount, default=0.1, help="stop if over one sample, and over this share, is unusable")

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

    flag = parser.section("adapters")
    flag("--lora-rank", "--lora-r", type=count, default=0, help="above 0: freeze the model and train low-rank adapters")
    flag("--lora-alpha", type=amount, help="adapters are scaled by alpha / rank (default: twice the rank)")
    flag("--lora-dropout", type=fraction, default=0.0, help="dropout on the adapters' input")
    flag("--lora-target-modules", "--target-modules", nargs="+", help="endings of the layer names to adapt")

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

    flag = parser.section("ranks")
    flag("--shard", choices=["none", "optimizer", "full"], default="none", help="what the ranks split between them")
    flag("--replication-factor", type=positive, help="copies of the model; with --shard full, each is sharded")
    flag("--timeout", "--nccl-timeout", type=positive, default=1800, help="seconds to wait for another rank")
    if team:
        add_team_flags(parser, team)

    flag = parser.section("logs and checkpoints")
    flag("--log-every", "--log-steps", "--logging-steps", type=positive, default=10, help="steps between metrics rows")
    flag("--eval-every", "--validation-steps", type=count, default=500, help="steps; 0: at the start and end only")
    flag("--save-every", "--save-per-steps", "--checkpointing-steps", type=count, default=500, help="0: at the end")
    flag("--save-per-epochs", type=positive, help="also save after every so many passes over the data")
    flag("--keep-last", "--checkpointing-limit", type=count, default=3, help="checkpoints to keep; 0 keeps all")
    flag("--sync-every", "--device-iterations", type=positive, default=1, help="rows wait for a multiple of this step")
    flag("--report-to", choices=["plot", "tensorboard", "wandb"], nargs="+", default=[], help="besides metrics.jsonl")
    flag("--tracker-name", default="plaintrain", help="wandb project")
    flag("--sub-tracker-name", help="wandb run name (default: the folder's name)")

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


OPTIMIZERS = {  # name: the method of `Optimizer` that does the work
    "adamw": "adamw", "muon": "muon", "sgd": "sgd", "lamb": "lamb", "adam": "adam", "lambnobiascorrection": "lamb",
}  # fmt: skip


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


def fill_defaults(args: Args, **defaults: Any) -> None:
    """For defaults that depend on the model or on other flags."""
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


# ---- Ranks -----------------------------------------------------------------------------------------------------------


@dataclasses.dataclass(eq=False)
class Team:
    """Some ranks that pass tensors to each other. Without `hosts` it only rehearses, as --plan does: nothing moves."""

    ranks: Sequence[int] = (0,)
    me: int = 0  # this rank's place among them
    group: Any = None  # for tensors; to torch, None means all ranks
    hosts: Any = None  # for Python values

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.hosts is not None:
            comm.all_gather_object(values, value, group=self.hosts)
        return values

    def send(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Start sending sent[i] rows of x to member i. Call the result to wait for the received[i] rows from each."""
        arrivals = x.new_empty(sum(received), *x.shape[1:])
        if self.hosts is None:
            return lambda: arrivals
        x, sent, received = x.contiguous(), list(sent), list(received)
        transfer: Any = comm.all_to_all_single(arrivals, x, received, sent, self.group, async_op=True)

        def wait() -> Tensor:
            transfer.wait()
            return arrivals

        return wait

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send and wait. Gradients go back the way that the rows came."""
        return x if self.size == 1 else _Exchange.apply(x, self, sent, received)

    def concat(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Every member's rows, in order, on every member. Their `sizes`, if known, save asking."""
        if self.size == 1:
            return x
        return self.exchange(torch.cat([x] * self.size), [len(x)] * self.size, sizes or self.gather(len(x)))

    def spread(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """function(x), where it treats each row on its own, with all members' rows evened out for the work."""
        have = np.cumsum([0, *self.gather(len(x))])
        out, back = self.moves(have, want=np.arange(self.size + 1) * have[-1] // self.size)
        return self.exchange(function(self.exchange(x, out, back)), back, out)

    def moves(self, have: np.ndarray, want: np.ndarray) -> tuple[list[int], list[int]]:
        """With all rows end to end, member i has have[i] to have[i + 1]. How many do I send to each, and receive?"""
        moves = (np.minimum(have[1:, None], want[1:]) - np.maximum(have[:-1, None], want[:-1])).clip(0)  # (from, to)
        return moves[self.me].tolist(), moves[:, self.me].tolist()

    def all_gather(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """`concat` for long vectors, with no gradient. The collective needs equal pieces, so they are evened first."""
        have = np.cumsum([0, *sizes])
        piece = x.new_empty(math.ceil(have[-1] / self.size))
        sent, received = self.moves(have, want=np.arange(self.size + 1) * len(piece))
        comm.all_to_all_single(piece[: sum(received)], x, received, sent, self.group)
        pieces = x.new_empty(self.size, len(piece))
        comm.all_gather(list(pieces), piece, self.group)
        return pieces.flatten()[: have[-1]]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: Team, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        ctx.team, ctx.sizes = team, (received, sent)
        return team.send(x, sent, received)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return ctx.team.send(grad, *ctx.sizes)(), None, None, None


@dataclasses.dataclass
class Mesh:
    rank: int = 0
    size: int = 1
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32  # of matmuls and frozen weights; trained weights stay fp32
    pin_memory: bool = True
    hosts: Any = None  # a gloo group: hosts agree through it without waiting for their GPUs
    shards: DeviceMesh | None = None  # (copies, shards) under --shard full
    everyone: Team = dataclasses.field(default_factory=Team)
    team: Team = dataclasses.field(default_factory=Team)  # the neighbouring ranks that work on the same samples
    ring: Team = dataclasses.field(default_factory=Team)  # where they share a sequence, the team is a grid of
    ulysses: Team = dataclasses.field(default_factory=Team)  # ring.size rows and ulysses.size columns
    zigzag: bool = True
    homes: dict[str, Team] = dataclasses.field(default_factory=dict)  # in a pipeline: who holds each parameter

    @property
    def teams(self) -> int:
        return self.size // self.team.size

    @property
    def team_number(self) -> int:
        return self.rank // self.team.size

    def home(self, name: str) -> Team:
        return self.homes.get(name) or Team(range(self.size), self.rank)

    def holds(self, name: str) -> bool:
        return self.rank in self.home(name).ranks

    def whole(self, name: str, parameter: Tensor) -> Tensor:
        """All of a parameter, from whichever shards or stage hold it. Every rank must ask."""
        if name not in self.homes:
            return whole(parameter)
        value = parameter.detach() if self.holds(name) else torch.empty_like(parameter, device=self.device)
        comm.broadcast(value, self.homes[name].ranks[0])
        return value

    def autocast(self, cache: bool = False) -> torch.autocast:
        """With `cache`, weights are cast once for the whole block, at the price of keeping the copies."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=cache)

    def sum(self, value: float) -> float:
        total = torch.tensor(float(value), dtype=torch.float64)
        if self.size > 1:
            comm.all_reduce(total, group=self.hosts)
        return total.item()

    def sum_teams(self, value: float) -> float:
        """Add up something that all members of a team know, such as the size of their batch."""
        return self.sum(value * (self.team.me == 0))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return Team(range(self.size), self.rank, hosts=self.hosts).gather(value)

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
        outcome: Any = None
        try:
            outcome = work() if self.rank == 0 else None
        except (UserError, OSError) as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome

    def sum_shards(self, partial: Tensor) -> Tensor:
        """Complete a sum of which this rank has only its shard's part."""
        if self.shards:
            comm.all_reduce(partial, group=self.shards.get_group("shard"))
        return partial

    def sum_copies(self, shard: Tensor) -> None:
        """Under hybrid sharding: add this up, in place, over the ranks that hold the same shard."""
        assert self.shards is not None
        comm.all_reduce(shard, group=self.shards.get_group("copy"))

    def move(self, x: Tensor) -> Tensor:
        """To the device, without making the host wait."""
        on_cuda = self.device.type == "cuda"
        if on_cuda and self.pin_memory and x.is_cpu:
            x = x.pin_memory()
        return x.to(self.device, non_blocking=on_cuda)

    def put(self, batch: Any) -> Any:
        """Move a named tuple's tensors."""
        return batch._replace(**{name: self.move(x) for name, x in batch._asdict().items() if isinstance(x, Tensor)})


def setup(args: Args) -> Mesh:
    """Join the other ranks, if torchrun started any, and set this process up for speed."""
    if args.plan:  # the machine that it is planned for is not this one
        return Mesh(dtype=DTYPES.get(args.dtype, torch.bfloat16))
    mesh = Mesh(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), pin_memory=args.pin_memory)
    choose_device(args, mesh)
    set_switches(args, mesh)
    team, ring, copies = check_layout(args, mesh.size)
    if mesh.size == 1:
        unused(args, "on one rank", "shard", "timeout")
        return mesh
    timeout = timedelta(seconds=args.timeout)
    if not comm.is_initialized():
        join(mesh, timeout)
    mesh.hosts, ranks = comm.new_group(backend="gloo", timeout=timeout), np.arange(mesh.size)
    # A group of its own, since its exchanges in backward would cross those of the gradients.
    mesh.everyone = Team(range(mesh.size), mesh.rank, comm.new_group(timeout=timeout), mesh.hosts)
    mesh.team = my_team(ranks.reshape(-1, team), mesh, timeout)
    if sequence_size(args) > 1:  # ranks that swap heads send most, so they are the closest neighbours
        mesh.ulysses = my_team(ranks.reshape(-1, team // ring), mesh, timeout)
        mesh.ring = my_team(rearrange(ranks, "(n ring u) -> (n u) ring", ring=ring, u=team // ring), mesh, timeout)
        mesh.zigzag = args.seq_parallel_ring_type == "zigzag_ring_varlen"
    if args.shard == "full":
        grid = copies, mesh.size // copies
        mesh.shards = init_device_mesh(mesh.device.type, grid, mesh_dim_names=("copy", "shard"))
        set_timeout = getattr(comm, "set_timeout", None) or comm.distributed_c10d._set_pg_timeout  # its older name
        for name in "copy", "shard":  # they were made with torch's own timeout
            set_timeout(timeout, mesh.shards.get_group(name))
    return mesh


def choose_device(args: Args, mesh: Mesh) -> None:
    kind = args.device
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind != "cpu" and not getattr(torch, kind).is_available():
        raise UserError(f"--device {kind}: torch {torch.__version__} finds no such device here; use --device cpu")
    if kind == "mps" and mesh.size > 1:
        raise UserError("--device mps is for one process; leave out torchrun, or use --device cpu")
    if kind == "cuda":
        mesh.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (cards := torch.cuda.device_count()):
            raise UserError(f"there are more ranks than GPUs; use --nproc-per-node {cards}")
        torch.cuda.set_device(mesh.device)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        mesh.device = torch.device(kind)
        cuda_only = ["allow_tf32", "pin_memory", "enable_half_partials", "offload_optimizer"]
        if not kernels.interpreted:
            cuda_only += ["kernels", "disable_flash_attn2"]
        unused(args, "without a GPU" if kind == "cpu" else "on mps", *cuda_only)
        keep_freed_memory(args.keep_large_blocks)
        # Triton's interpreter has no bf16, so whoever asks for the interpreter gets fp32.
        has_bf16 = kind == "cpu" and torch.cpu._is_avx512_bf16_supported() and not kernels.interpreted
    mesh.dtype = DTYPES.get(args.dtype, torch.bfloat16 if has_bf16 else torch.float32)


def set_switches(args: Args, mesh: Mesh) -> None:
    """Settings of the whole process."""
    matmul = torch.backends.cuda.matmul
    if mesh.device.type == "cuda":
        matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.allow_tf32
    if args.enable_half_partials is not None:
        matmul.allow_fp16_reduced_precision_reduction = args.enable_half_partials
        matmul.allow_bf16_reduced_precision_reduction = args.enable_half_partials
    if mesh.dtype == torch.float32 and mesh.device.type == "cuda":
        unused(args, "in fp32", "enable_half_partials")
    if mesh.dtype != torch.float16:
        unused(args, "without --dtype fp16", "loss_scaling", "auto_loss_scaling")
    if args.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        _cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
    if args.compile_cache_dir:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.compile_cache_dir.resolve())
    kernels.switched_off = set() if args.attention_kernel else {"attention"}
    kernels.switched_off |= set() if args.kernels else {"attention", "cross_entropy", "gram"}


def ring_size(args: Args) -> int:
    return max(1, args.seq_parallel_ring_size or 1)  # upstream writes -1 for none


def sequence_size(args: Args) -> int:
    """Ranks that share a row. A ring on its own is the whole team."""
    return args.seq_parallel_size if (args.seq_parallel_size or 1) > 1 else ring_size(args)


def check_layout(args: Args, ranks: int) -> tuple[int, int, int]:
    """The size of a team, the size of its ring, and the number of copies of the model."""
    stages, ring = args.pipeline_stages, ring_size(args)
    team, flag = (stages, "--pipeline-stages") if stages > 1 else (sequence_size(args), "--seq-parallel-size")
    if ranks % team:
        raise UserError(f"{flag} {team} must divide the {ranks} ranks; start it with torchrun --nproc-per-node {team}")
    if team % ring:
        raise UserError(f"--seq-parallel-ring-size {ring} must divide --seq-parallel-size {team}")
    if ring == 1:
        unused(args, "without --seq-parallel-ring-size", "seq_parallel_ring_type")
    if stages > 1 and args.shard == "full":
        reason = "it would gather every block again for each of the many micro-batches that keep a pipeline full"
        raise UserError(f"--shard full does not go with --pipeline-stages: {reason}; use --shard optimizer")
    if stages == ranks > 1:
        unused(args, "on one pipeline, whose stages have their own state already", "shard")
    copies = args.replication_factor or (1 if args.shard == "full" else ranks // stages)
    if ranks % copies or (args.shard != "full" and copies != ranks // stages):
        raise UserError(f"--replication-factor must be {ranks // stages} here or, with --shard full, divide the ranks")
    return team, ring, copies


def join(mesh: Mesh, timeout: timedelta) -> None:
    store, *_ = next(comm.rendezvous("env://", timeout=timeout))
    # After a restart torchrun's store still holds the addresses of the ranks that died.
    store = comm.PrefixStore(name_this_attempt(store, mesh, timeout), store)
    backend = "nccl" if mesh.device.type == "cuda" else "gloo"
    comm.init_process_group(backend, store=store, rank=mesh.rank, world_size=mesh.size, timeout=timeout)
    # Not after an error: the others may be inside a collective, and leaving it would hang or bury our message.
    _cleanup.push(lambda kind, *_: comm.destroy_process_group() if kind in (None, SystemExit) else None)


def name_this_attempt(store: Any, mesh: Mesh, timeout: timedelta) -> str:
    """A name that only the ranks now alive know. torchrun's count of restarts will not do: each machine has its own."""
    mine, deadline = os.urandom(8).hex(), time.monotonic() + timeout.total_seconds()
    if mesh.rank > 0:
        store.set(f"asker/{mesh.rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.add(f"told/{name}", 1)
        return name
    while store.add(f"told/{mine}", 0) < mesh.size - 1:  # at first, some of those who asked may be the dead
        if time.monotonic() > deadline:
            raise UserError(f"not all {mesh.size} ranks arrived within --timeout {timeout.total_seconds():.0f}")
        for key in (f"asker/{rank}" for rank in range(1, mesh.size)):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", mine)
        time.sleep(0.01)
    return mine


def new_team(ranks: Sequence[int], mesh: Mesh, timeout: timedelta) -> Team:
    """Every rank must call, members or not."""
    groups = [comm.new_group(list(ranks), timeout, backend) for backend in (None, "gloo")]
    return Team(ranks, ranks.index(mesh.rank) if mesh.rank in ranks else -1, *groups)


def my_team(rows: np.ndarray, mesh: Mesh, timeout: timedelta) -> Team:
    """Make a team of each row of ranks, and return the one that this rank is in."""
    if rows.shape[1] == 1:
        return Team([mesh.rank])
    teams = [new_team(row, mesh, timeout) for row in rows.tolist()]
    return next(team for team in teams if team.me >= 0)


def keep_freed_memory(large_too: bool = True) -> None:
    """glibc returns large blocks to the system when freed, so each step would fault all its pages in again.

    Keeping those above 32 MB too is fastest, but the gaps that they leave make the process larger.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD: take blocks up to this size from the heap
        mallopt(-4, 0 if large_too else 65536)  # M_MMAP_MAX: with 0, larger ones too
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap


def digest(*parts: Any) -> str:
    """A name for these values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:32]


def generator(*parts: Any) -> torch.Generator:
    """A random stream that depends on these values alone: not on the rank, nor on what was drawn before."""
    return torch.Generator().manual_seed(int(digest(*parts)[:15], 16))


def balance(costs: Sequence[float], bins: int) -> list[int]:
    """Give each item a bin, so that the loads come out about even: dearest first, each into the lightest bin."""
    loads, choice = [0.0] * bins, [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        choice[item] = loads.index(min(loads))
        loads[choice[item]] += costs[item]
    return choice


def read_sum(parts: Sequence[Tensor]) -> float:
    """Add up numbers that are on the device, in double precision, waiting for it once."""
    return float(sum(torch.stack(list(parts)).tolist())) if parts else 0.0


def local(x: Tensor) -> Tensor:
    """The part of x that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    """All of x. Every rank must ask."""
    return x.full_tensor() if isinstance(x, DTensor) else x


# ---- Files -----------------------------------------------------------------------------------------------------------


def read_text(path: Path) -> Iterator[str]:
    """Stream a text file in pieces, however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ending."""
    advice = "export it as plain text, in UTF-8"
    try:
        with open(path, encoding=text_encoding(path)) as file:
            while piece := file.read(1 << 16):
                if "\0" in piece:
                    raise UserError(f"{path} holds zero bytes, so it is not text; {advice}")
                yield piece
    except UnicodeError as error:
        raise UserError(f"{path} is not text, or mixes encodings; {advice}") from error


def text_encoding(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
    has_utf8 = has_other = False
    with open(path, encoding="utf-8", errors="surrogateescape") as file:  # bytes that are not UTF-8 become U+DCxx
        while piece := file.read(1 << 20):
            if not piece.isascii():
                has_other |= bool(re.search("[\udc80-\udcff]", piece))
                has_utf8 |= bool(re.search("[^\0-\x7f\udc80-\udcff]", piece))
    return "cp1252" if has_other and not has_utf8 else "utf-8-sig"  # a mix is damaged UTF-8, and fails as such


def read_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yield (number, line) for the lines that are not blank."""
    row, pending = 0, list[str]()
    for piece in itertools.chain(read_text(path), ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            row, line, pending = row + 1, "".join([*pending, end]).strip(), []
            if line:
                yield row, line
        pending.append(rest)
        if len(pending) << 16 > longest:
            raise UserError(f"{path}, row {row + 1}: a line may hold {longest:,} characters at most")


def parse_json(text: str, where: object) -> Any:
    try:
        if nesting(value := json.loads(text)) <= DEEPEST_NESTING:
            return value
    except ValueError as error:
        at = getattr(error, "pos", 0)
        near = " ".join(text[max(0, at - 30) : at + 30].split())
        reason = str(error) if "\n" in text else getattr(error, "msg", error)  # "line 1" would not be the file's line
        has_spare_comma = re.search(r",\s*([]}]|$)", text[max(0, at - 30) : at + 1])
        advice = "; is there a comma too many?" if has_spare_comma else ""
        raise UserError(f"{where}: not valid JSON near {near!r} ({reason}){advice}") from error
    except RecursionError:
        pass
    raise UserError(f"{where}: lists and objects may lie {DEEPEST_NESTING} deep at most")


def nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]:
        depth, level = depth + 1, list(itertools.chain.from_iterable(level))
    return depth


def read_json(path: Path) -> dict:
    if not isinstance(value := parse_json("".join(read_text(path)), path), dict):
        raise UserError(f"{path} should hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", object) from JSON lines or from one JSON document, whatever the file's name says."""
    opening = next(read_text(path), "").lstrip()
    if opening and not re.search(r"[\[{]", opening):
        raise UserError(f"{path} is not JSON: it starts with {opening[:40]!r}. docs/data.md shows the formats")
    document = bool(re.match(r"\[|\{\s*\n", opening))
    rows: Iterable[tuple[int, Any]] = read_lines(path)
    if document:
        value = parse_json("".join(read_text(path)), path)
        rows = enumerate(value if isinstance(value, list) else [value], 1)
    for row, value in rows:
        where = f"{path}, row {row}"
        with skips.sample(where):
            value = value if document else parse_json(value, "the line")
            if not isinstance(value, dict):
                raise UserError("a row should be a JSON object")
            yield where, value


class ArraysOnly(pickle.Unpickler):
    """A pickle may call whatever it can name. This one can name only what rebuilds numpy arrays and numbers."""

    class Array(np.ndarray):
        def __setstate__(self, state: Any) -> None:
            if math.prod(state[1]) > len(state[4]):  # numpy would make room for the claim before looking
                raise UserError(f"an array claims the shape {state[1]}, which is more than it holds")
            super().__setstate__(state)

    @staticmethod
    def array_from_bytes(data: bytes, dtype: np.dtype, shape: tuple, order: Any) -> np.ndarray:
        return np.frombuffer(data, dtype).reshape(shape, order=order)

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.ndarray": "ndarray",  # only ever passed along; the real class can be made to read any address
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: self.Array(0),
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
            "numpy.core.numeric._frombuffer": self.array_from_bytes,
        }
        if (key := f"{module.replace('._core', '.core')}.{name}") not in allowed:
            raise UserError(f"it names {module}.{name}, which could run code; only plain data and arrays are read")
        return allowed[key]


def unpickle(data: bytes, where: object) -> Any:
    """Plain data and numpy arrays. A dry run comes first, since the real reader believes any size it is told."""
    stream = io.BytesIO(data)
    try:
        for operation, argument, _ in pickletools.genops(stream):
            if operation.name.endswith(("PUT", "FRAME")) and argument > len(data):  # type: ignore[operator]
                raise ValueError(f"it claims a size of {argument}")
        return ArraysOnly(stream := io.BytesIO(data)).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{where}, byte {stream.tell()}: cannot be read as a pickle ({error})") from error


class Skips:
    """Bad samples among good ones are named and counted. Past `limit`, a share of all samples, the run stops."""

    def __init__(self, limit: float = 0.1) -> None:
        self.limit = limit
        self.reasons: dict[str, str] = {}

    @contextmanager
    def sample(self, where: str) -> Iterator[None]:
        """Leave this block early, and note why, if the sample turns out to be bad."""
        try:
            yield
        except (UserError, OSError) as error:
            self.reasons[where] = str(error)

    def share(self, mesh: Mesh) -> Skips:
        """Learn what the other ranks found, so that all come to the same verdict."""
        self.reasons = {where: reason for part in mesh.gather(self.reasons) for where, reason in part.items()}
        return self

    def report(self, good: int) -> None:
        entries = itertools.pairwise([("", ""), *self.reasons.items()])
        lines = [f"{where}: {'the same' if reason == last else reason}" for (_, last), (where, reason) in entries]
        listing = "\n  ".join(["", *lines[:20], *[f"... and {len(lines) - 20} more"] * (len(lines) > 20)])
        summary = f"{len(lines)} of {len(lines) + good} samples"
        if lines and not good:
            raise UserError(f"{summary} are unusable:{listing}")
        if len(lines) > max(1, self.limit * (len(lines) + good)):
            raise UserError(f"{summary} are unusable, too many for --skip-limit {self.limit}:{listing}")
        if lines:
            warn(f"skipping {summary}:{listing}")


def stamp(path: Path) -> tuple:
    """Changes whenever the file does. The change time also catches copies that keep the old modification time."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is really on disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write to. The file appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def cached(
    path: Path, key: str, build: Callable[[Path], dict], is_stale: Callable[[dict], bool] = lambda notes: False
) -> Iterator[dict]:
    """Yield the notes that `build(file)` returned when it made `path`, building again if `key` has changed.

    Ranks and runs that share the folder take turns, so one builds and the rest reuse. Open the file in the block.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.json", "a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        try:
            notes = json.load(file)
        except ValueError:  # new, or cut short
            notes = {}
        found = notes.get("format_version"), notes.get("key"), notes.get("bytes")
        if not path.exists() or found != (FORMAT_VERSION, key, path.stat().st_size) or is_stale(notes):
            file.truncate(0)
            with atomic(path) as partial:
                notes = build(partial)
            notes |= {"format_version": FORMAT_VERSION, "key": key, "bytes": path.stat().st_size}
            json.dump(notes, file)
        yield notes


Weights = dict[str, Callable[[], Tensor]]  # tensors by name, each read from disk only when called for


def read_tensors(*files: Path) -> Weights:
    def read(file: Path, name: str) -> Tensor:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    weights: Weights = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                weights |= {name: functools.partial(read, file, name) for name in list(opened.keys())}
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from error
    return weights


def write_cached(path: Path, **tensors: Tensor) -> None:
    """A small cache entry, written by one rank alone."""
    data = save({name: x.cpu().contiguous() for name, x in tensors.items()}, {"format_version": str(FORMAT_VERSION)})
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], fetch: Callable[[str], Tensor] | None = None, **metadata: str
) -> None:
    """Write safetensors a tensor at a time, so that no rank holds a whole sharded model. Every rank must call.

    `tensors` gives names, shapes and dtypes; `fetch(name)` gives the values, if not simply the tensor made whole.
    """
    codes = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "format_version": str(FORMAT_VERSION), **metadata}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].element_size()), 0  # widest first keeps all aligned
    for name in names:
        x = tensors[name]
        start, end = end, end + x.numel() * x.element_size()
        header[name] = {"dtype": codes[x.dtype], "shape": list(x.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    @torch.no_grad()
    def value(name: str) -> Tensor:
        x = fetch(name) if fetch else whole(tensors[name])
        return x.detach().to(tensors[name].dtype)

    if is_first_rank():
        background.write_or_hold(Path(path), len(text).to_bytes(8, "little") + text, map(value, names), end)
    else:
        for name in names:  # rank 0 may need this rank's shards
            value(name)


# ---- Pictures and videos ---------------------------------------------------------------------------------------------


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Decoders fail in many ways, and few of them name the file."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such file")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path} ({error or type(error).__name__})") from error


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise UserError(f"{path} claims {width} x {height} pixels, and the limit is {MOST_PIXELS:,}; scale it down")


@contextmanager
def open_picture(path: Path) -> Iterator[Image]:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below what a 200-megapixel phone takes
    with decoding(path), Image.open(path) as image:
        check_pixels(path, *image.size)
        yield image


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height as shown, from the header alone."""
    with open_picture(path) as image:
        return image.size[::-1] if image.getexif().get(0x0112) in (5, 6, 7, 8) else image.size  # turned on its side


def read_picture(path: Path) -> Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with open_picture(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # a needless copy would cost a good part of the decoding
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    with decoding(path), av.open(str(path.resolve()), options={"protocol_whitelist": "file"}) as container:
        if not container.streams.video:
            raise UserError(f"{path} holds no video")
        check_pixels(path, (stream := container.streams.video[0]).width, stream.height)
        yield container, stream


def video_length(path: Path) -> tuple[int, float]:
    """Frames, and frames a second. Nothing is decoded."""
    with open_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        if not frames:
            raise UserError(f"{path} holds no frames")
        return frames, float(stream.average_rate or stream.guessed_rate)


def read_frames(path: Path, wanted: Sequence[int]) -> Iterator[Image]:
    """These frames, in rising order and upright. Decoding jumps to the last key frame before each."""
    with open_video(path) as (container, stream):
        packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.pts is not None and not p.is_discard]
        times, keys = sorted(pts for pts, _ in packets), sorted(pts for pts, is_key in packets if is_key)
        if wanted[-1] >= 1.1 * len(times):  # an edited file may count a few frames that it never shows
            raise UserError(f"{path} ends after {len(times)} frames; it was cut short")
        frame = None
        for target in (times[min(index, len(times) - 1)] for index in wanted):
            key = keys[max(0, bisect.bisect_right(keys, target) - 1)]
            if frame is None or key > frame.pts:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.pts < target:
                if (frame := next(frames, None)) is None:
                    raise UserError(f"{path} is damaged: some of its frames cannot be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)


def media_path(folder: Path, name: Any) -> Path:
    """A file named in a data row, which may have been typed by hand or written on another system."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise UserError(f"{name!r} is not a file name")
    if re.match(r"https?://", name):
        raise UserError(f"{name} is a web address; download the file and give its path")
    tidy = name.strip().replace("\\", "/")
    spellings = name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)  # macOS splits é
    return next((folder / spelling for spelling in spellings if (folder / spelling).exists()), folder / tidy)


@functools.lru_cache(maxsize=1 << 20)
def _content_hash(path: str, *_stamp: int) -> str:
    found = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            found.update(piece)
    return found.hexdigest()


def content_hash(path: Path) -> str:
    """Names a file by its bytes, so that a cache survives moving it and notices editing it."""
    return _content_hash(*stamp(path))


# ---- Models: opening and loading -------------------------------------------------------------------------------------


MODEL_FILES = "*.json", "*.jinja", "merges.txt", "*model*.safetensors"


def find_folder(name: str, flag: str, patterns: Sequence[str] = MODEL_FILES) -> Path:
    """A local folder, the newest checkpoint of a run's folder, or a download from the Hugging Face hub."""
    if (path := Path(name).expanduser()).is_dir():
        return next(iter(checkpoints(path)), path)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or ("/" in name and path.parent.is_dir()):
        raise UserError(f"{flag} {name}: there is no such folder")
    from huggingface_hub import snapshot_download, utils

    if not is_watched():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["onnx/*"]))
    except Exception as error:  # the hub has many ways to say no
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{flag} {name}: no such folder, and the Hugging Face hub says: {reason}") from error


@dataclasses.dataclass
class Source:
    """What --model names: a model's folder, and perhaps an adapter for it."""

    name: str  # by which an adapter's config refers to this model
    folders: list[Path]  # the adapter's, if any, then the model's
    config: dict
    weights: Weights
    adapter: dict | None = None  # peft's adapter_config.json

    def file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).exists()), None)


def open_model(name: str, flag: str = "--model", base: str | None = None, weights: bool = True) -> Source:
    """Find a model, or an adapter and its `base`, and read the config. No weights are loaded yet."""
    folder = find_folder(name, flag) if weights else find_folder(name, flag, MODEL_FILES[:-1])
    found = read_weights(folder)
    if (folder / "adapter_config.json").exists():
        adapter = stored_adapter(read_json(folder / "adapter_config.json"), found, folder)
        source = open_model(base or str(adapter.get("base_model_name_or_path")), f"the base of {flag}", None, weights)
        return Source(source.name, [folder, *source.folders], source.config, source.weights | found, adapter)
    if not (folder / "config.json").exists():
        raise UserError(f"{flag} {name} has no config.json; give a Hugging Face model folder or a checkpoint")
    if weights and not found:
        raise UserError(f"{flag} {name} has no .safetensors weights; save it again with save_pretrained")
    return Source(lasting_name(name, folder), [folder], read_json(folder / "config.json"), found)


def lasting_name(name: str, folder: Path) -> str:
    """A hub id as it is; a folder by a path that works from anywhere."""
    return str(folder.resolve()) if Path(name).expanduser().is_dir() else name


def stored_adapter(config: dict, weights: Weights, where: Path) -> dict:
    """peft has many ways to choose layers. The tensors say which they came to."""
    exotic = ["lora_bias", "layer_replication", "trainable_token_indices", "alora_invocation_tokens", "use_qalora"]
    changes_base = re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights")))
    if config.get("peft_type", "LORA") != "LORA" or changes_base or any(config.get(name) for name in exotic):
        raise UserError(f"{where} is a kind of adapter other than plain LoRA or DoRA; merge it with peft first")
    layers = sorted(name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight"))
    others = dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"])
    return config | others | {"target_modules": layers}


def read_weights(folder: Path | None) -> Weights:
    """The model or adapter tensors in a folder, in one file or many, without the prefix that peft adds."""
    files = sorted(folder.glob("*.safetensors")) if folder else []
    weights = read_tensors(*(file for file in files if file.name != "optimizer.safetensors" and file.name[0] != "."))
    names = [name.removeprefix("base_model.model.") for name in weights]
    names = [re.sub(r"lora_embedding_(.)$", r"lora_\1.weight", name) for name in names]  # undoes `peft_name`
    return dict(zip(names, weights.values(), strict=True))


def stored_flags(folder: Path) -> dict:
    """The flags that a checkpoint was made with; none if it is not one of ours, or is damaged."""
    try:
        return dict(read_json(folder / "trainer_state.json")["flags"])
    except (UserError, OSError, LookupError, TypeError, ValueError):
        return {}


def remember_flags(args: Args, folder: Path, *names: str) -> None:
    """A checkpoint is best used as it was trained: these flags default to the values it was made with."""
    stored = stored_flags(folder)
    vars(args).update({name: stored[name] for name in names if name in stored and name not in args.given})


LAYERS = nn.Linear, kernels.TransposedLinear, nn.Embedding, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm


def on_meta(build: Callable[[], M], seed: int = 0) -> M:
    """The model that `build` makes, with its parameters on the meta device, where they cost nothing.

    The weights of LAYERS never get values here. What a model writes out itself, such as a buffer or
    nn.Parameter(torch.ones(C)), is made as written, the same on every rank, and kept for `load_weights`.
    """

    def hollow(parameter: Any) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    def on_new_parameter(owner: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return hollow(parameter) if isinstance(owner, LAYERS) else parameter

    with register_module_parameter_registration_hook(on_new_parameter), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.is_meta:
                vars(module).setdefault("as_written", {})[name] = parameter.detach()
                setattr(module, name, hollow(parameter))
    return model


def load_weights(
    model: nn.Module, weights: Weights, mesh: Mesh, seed: int, fresh: Callable[..., Tensor] | None = None
) -> None:
    """Give a model built on the meta device its values, a tensor at a time; each rank keeps just its shard.

    A layer that `weights` lacks comes from `fresh(name, shape, generator)`, so first weights do not depend on ranks.
    """
    make_room(model, mesh)
    for name, parameter in model.named_parameters():
        if not mesh.holds(name):
            continue
        value = stored_value(model, name, weights)
        if value is None and (make := first_adapter_value if ".lora_" in name else fresh):
            value = make(name, parameter.shape, generator(seed, name))
        if value is None:
            advice = "If the layer is one that you added, give `load_weights` a `fresh` function for it"
            raise UserError(f"the weights of --model lack {name}; is the folder complete? {advice}")
        if value.shape != parameter.shape:
            raise UserError(f"--model: {name} is {list(value.shape)}, but the config needs {list(parameter.shape)}")
        assign(parameter, value)
    if left := left_over(model, weights):
        warn(f"--model has {len(left)} tensors that this script has no use for, such as {left[0]}. Is it a fork's?")


def make_room(model: nn.Module, mesh: Mesh) -> None:
    """Memory on the device for this rank's parameters. Those of other stages stay on meta."""
    buffers = {name: x.to(mesh.device) for name, x in model.named_buffers(remove_duplicate=False) if not x.is_meta}
    first_names = {x: name for name, x in model.named_parameters()}
    same_as = {name: first_names[x] for name, x in model.named_parameters(remove_duplicate=False)}
    if mesh.homes:
        for layer in {name.rpartition(".")[0] for name in mesh.homes if mesh.holds(name)}:
            model.get_submodule(layer).to_empty(device=mesh.device, recurse=False)
    else:
        model.to_empty(device=mesh.device)
    tied = {name: model.get_parameter(first) for name, first in same_as.items() if name != first}
    for name, value in (buffers | tied).items():  # `to_empty` wipes buffers, and gives tied weights a copy each
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, value)


def left_over(model: nn.Module, weights: Weights) -> list[str]:
    """Stored tensors of the model's blocks that none of its parameters answers to."""
    blocks = set(getattr(model, "blocks", []))
    places = tuple(f"{name}." for name, module in model.named_modules() if module in blocks)
    used = {name.replace(".base_layer", "").replace(".packed", ".weight") for name, _ in model.named_parameters()}
    return [name for name in weights if name.startswith(places) and name.replace(".base_layer", "") not in used]


def stored_value(model: Any, name: str, weights: Weights) -> Tensor | None:
    """A parameter as the files have it, or made from the weight that they have in its place, or as it was written."""
    if read := weights.get(name) or weights.get(name.replace(".base_layer", "")):
        return read()
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    if leaf == "packed" and (weight := stored_value(model, f"{path}.weight", weights)) is not None:
        return layer.quantize(weight)
    if leaf == "lora_magnitude_vector":  # DoRA starts from the lengths that the rows have
        base = layer.base_layer
        quantized = isinstance(base, kernels.Quantized)
        weight = stored_value(model, f"{path}.base_layer.{'packed' if quantized else 'weight'}", weights)
        if weight is None:
            raise UserError(f"the weights of --model lack {path}.weight; is the folder complete?")
        return (kernels.dequantize(weight, *base.layout) if quantized else layer.rows_first(weight)).float().norm(dim=1)
    return getattr(layer, "as_written", {}).get(leaf)


def first_adapter_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if ".lora_B." in name:  # so a new adapter changes nothing
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=generator) - 1) / math.prod(shape[1:]) ** 0.5


def my_rows(value: Tensor, like: Tensor) -> Tensor:
    """The part of a whole tensor that this rank would hold, were it sharded `like` that one."""
    if not isinstance(like, DTensor):
        return value
    rows = -(-len(value) // like.device_mesh.size(-1))
    return value[rows * like.device_mesh.get_local_rank("shard") :][:rows]


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded."""
    local(target).copy_(my_rows(value, target))


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name, in their resting form: after a forward pass alone, FSDP leaves some gathered copies in their place."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return dict(model.named_parameters())


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parameters(model).items() if parameter.requires_grad}


def save_model(
    folder: Path, model: nn.Module, config: dict, adapter: dict | None, frozen: Weights, mesh: Mesh | None = None
) -> None:
    """Write the weights as transformers would or, with an `adapter` config, as peft would. Every rank must call.

    What did not train is copied from `frozen`, the files it came from, since the model may hold it rounded.
    """
    named = {name: x for name, x in parameters(model).items() if not adapter or in_adapter(name, adapter)}
    ours = {"base_model.model." + peft_name(model, name) if adapter else name: name for name in named}

    def fetch(published: str) -> Tensor:
        name, x = ours[published], named[ours[published]]
        return frozen[name]() if name in frozen and not x.requires_grad else (mesh or Mesh()).whole(name, x)

    shapes = {published: torch.empty(named[name].shape, device="meta") for published, name in ours.items()}
    write_tensors(folder / ("adapter_model.safetensors" if adapter else "model.safetensors"), shapes, fetch)
    if is_first_rank():
        write_json(folder / ("adapter_config.json" if adapter else "config.json"), adapter or config)


def peft_name(model: nn.Module, name: str) -> str:
    layer, _, leaf = name.partition(".lora_")
    is_table = leaf and isinstance(model.get_submodule(layer).base_layer, nn.Embedding)
    return f"{layer}.lora_embedding_{leaf[0]}" if is_table else name


def save_merged(folder: Path, model: nn.Module, config: dict) -> None:
    """Write a plain model in which each adapted or quantised layer has become the one weight that does the same."""
    homes = {}  # published name -> the module to ask for it
    for name in parameters(model):
        if ".lora_" not in name:
            layer, _, leaf = name.replace(".packed", ".weight").rpartition(".")
            outer = layer.removesuffix(".base_layer")
            homes[f"{outer}.{leaf}"] = model.get_submodule(outer if leaf == "weight" else layer)

    def fetch(name: str) -> Tensor:
        return getattr(homes[name], name.rpartition(".")[2])

    shapes = {name: torch.empty(fetch(name).shape, device="meta") for name in homes}
    with atomic(folder / "model.safetensors") as partial:
        write_tensors(partial, shapes, fetch)
    write_json(folder / "config.json", config)


# ---- Models: what is done to them from outside -----------------------------------------------------------------------


def adapter_config(args: Args, source: Source | None, default_targets: list[str]) -> dict | None:
    """peft's description of the adapter: the one --model already has, a new one from the flags, or None."""
    flags = "lora_alpha", "lora_dropout", "lora_target_modules"
    if source and source.adapter:
        unused(args, "as --model is an adapter, which keeps its own shape", "lora_rank", *flags)
        return source.adapter | {"base_model_name_or_path": source.name}
    if not args.lora_rank or not args.training:
        unused(args, "without --lora-rank", *flags)
        return None
    if source is None:
        raise UserError("--lora-rank adapts a trained model; give --model a folder or hub id")
    targets = [name for word in args.lora_target_modules or default_targets for name in word.split(",") if name]
    alpha = 2 * args.lora_rank if args.lora_alpha is None else args.lora_alpha
    return {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": source.name, "r": args.lora_rank,
        "lora_alpha": alpha, "lora_dropout": args.lora_dropout, "target_modules": targets, "bias": "none",
    }  # fmt: skip


def ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def matching_layers(model: nn.Module, ending: str, flag: str) -> list[str]:
    """The layers with a weight matrix whose names end so."""
    layers = [name for name, layer in model.named_modules() if getattr(getattr(layer, "weight", None), "ndim", 0) > 1]
    if not (found := [name for name in layers if ends_with(name, ending)]):
        known = " ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UserError(f"{flag} {ending} matches no layer with a weight matrix; those end in: {known}")
    return found


def add_adapters(model: nn.Module, config: dict) -> None:
    """Wrap the layers that a peft config names, and freeze what it does not. The model's own code never knows."""

    def setting(layer: str, name: str, exceptions: str) -> Any:
        special = config.get(exceptions) or {}
        return next((special[key] for key in special if re.fullmatch(rf"(.*\.)?({key})", layer)), config[name])

    dora, dropout = config.get("use_dora", False), config.get("lora_dropout", 0.0)
    matches = [matching_layers(model, ending, "--lora-target-modules") for ending in config["target_modules"]]
    for name in dict.fromkeys(itertools.chain(*matches)):
        layer, rank = model.get_submodule(name), setting(name, "r", "rank_pattern")
        if dora and isinstance(layer, nn.Conv2d | nn.Embedding):
            raise UserError(f"--use-dora is for linear layers, and {name} is not one")
        scale = setting(name, "lora_alpha", "alpha_pattern") / (rank**0.5 if config.get("use_rslora") else rank)
        with torch.device("meta"):
            model.set_submodule(name, kernels.LoRA(layer, rank, scale, dropout, dora))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(in_adapter(name, config))


def in_adapter(name: str, config: dict) -> bool:
    """Whether this parameter belongs to the adapter, and not to its base."""
    biases = {"all": "bias", "lora_only": "base_layer.bias"}.get(config.get("bias", "none"))
    in_full = any(f".{part}." in f".{name}" for part in config.get("modules_to_save") or [])
    return ".lora_" in name or in_full or bool(biases and ends_with(name, biases))


def prepare(
    model: nn.Module, blocks: Sequence[nn.Module], args: Args, mesh: Mesh, flops: float = 0, apart: Iterable = (),
    steps: int = 0, frozen_blocks: Sequence[nn.Module] = (), dynamic: bool | None = None,
) -> None:  # fmt: skip
    """Recompute, compile and shard each block, in that order. Parameter names stay as they are.

    `flops` and `steps` are those of the whole run, and tell whether compiling will pay for itself.
    `apart` are parameters that every rank keeps whole. `frozen_blocks` are only compiled.
    With `dynamic`, one compilation serves rows of any length.
    """
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.dtype == torch.float32 and parameter.ndim > 1:
            parameter.data = parameter.data.to(mesh.dtype)  # autocast would only round it again at every use
    chosen = blocks_to_recompute(args, len(blocks))
    compiled = should_compile(args, mesh, flops, block_passes=steps and steps * args.grad_accum * len(blocks))
    if compiled:
        set_compiler_switches(mesh)
    else:
        unused(args, "as nothing is compiled", "compile_cache_dir")
    for index, block in enumerate(blocks):
        if index in chosen:
            block.forward = recomputed(block.forward, keep_attention=chosen[index])
        if compiled:  # a block at a time: the blocks are alike, so one compilation serves them all
            block.forward = torch.compile(block.forward, dynamic=dynamic)
        if args.profile:
            block.forward = torch.profiler.record_function(f"block {index}")(block.forward)
    for block in frozen_blocks if compiled else []:
        block.forward = torch.compile(block.forward, dynamic=dynamic)
    if mesh.shards:
        policy = MixedPrecisionPolicy(mesh.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        unsharded = set(apart)
        if torch.__version__ < "2.13":  # older FSDP cannot shard integers, such as quantised weights
            unsharded |= {parameter for parameter in model.parameters() if not parameter.is_floating_point()}
        for module in [*(block for block in blocks if set(block.parameters()) - unsharded), model]:
            sharded = fully_shard(module, mesh=mesh.shards["shard"], mp_policy=policy, ignored_params=unsharded)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            if mesh.shards.size(0) > 1:  # hybrid sharding; `Gradients` puts this off until a step's end
                sharded.set_all_reduce_hook(mesh.sum_copies)


def set_compiler_switches(mesh: Mesh) -> None:
    # Only sizes vary, never a norm's epsilon. Sizes 0 and 1, and inputs with no gradient, get graphs of their own.
    _cleanup.enter_context(torch._dynamo.config.patch(specialize_float=True, recompile_limit=32))
    if mesh.device.type == "cpu":  # just under 1, it redoes norms and activations in backward, but no matmul
        _cleanup.enter_context(importlib.import_module("torch._functorch.config").patch(activation_memory_budget=0.99))


def blocks_to_recompute(args: Args, blocks: int) -> dict[int, bool]:
    """For each block that is recomputed, whether it keeps its attention."""
    if kept := args.keep_attention_layers:
        full = args.recompute_layers or range(blocks - kept if args.recompute else 0)
        start = max(full, default=-1) + 1
        chosen = dict.fromkeys(full, False) | dict.fromkeys(range(start, start + kept), True)
    else:
        every = range(blocks) if args.recompute or args.keep_attention else []
        chosen = dict.fromkeys(args.recompute_layers or every, args.keep_attention)
    if (last := max(chosen, default=0)) >= blocks:
        flag = "--keep-attention-layers" if kept else "--recompute-layers"
        raise UserError(f"{flag} reaches block {last}, but the blocks are numbered 0 to {blocks - 1}")
    return chosen


def should_compile(args: Args, mesh: Mesh, flops: float, block_passes: int = 0) -> bool:
    """Unless --compile says, whether the run is long enough. The speeds are guesses, good to a factor of a few."""
    on_gpu = mesh.device.type == "cuda"
    compiler = shutil.which(os.environ.get("CC", "gcc") if on_gpu else os.environ.get("CXX", "g++"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    possible = compiler is not None and has_headers and (kernels.triton is not None or not on_gpu)
    if args.compile and not possible:
        raise UserError("--compile needs Python's headers, and g++ on a CPU or gcc and Triton on a GPU")
    if args.compile is not None:
        return args.compile
    if on_gpu:  # however small a block is, the host takes some 3 ms to launch its operators one by one
        is_long = flops / mesh.size / 1e14 + block_passes * 3e-3 > 60
    else:
        is_long = mesh.device.type == "cpu" and flops / mesh.size / 1e11 > 900
    return possible and is_long


def recomputed(forward: Callable, keep_attention: bool) -> Callable:
    def policy(ctx: Any, operator: Any, *inputs: Any, **options: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if "attention" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    options: dict[str, Any] = {}
    if keep_attention:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)

    def run(*inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*inputs)
        return checkpoint(forward, *inputs, use_reentrant=False, **options)

    return run


@contextmanager
def inference(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    """No dropout, no gradients, and no compiling: shapes vary too much here for that to pay."""
    was_training = model.training
    model.eval()
    with torch.no_grad(), mesh.autocast(), torch.compiler.set_stance("force_eager"):
        yield
    model.train(was_training)


# ---- Long rows -------------------------------------------------------------------------------------------------------
# Each member of a team keeps some of a row's tokens. Only attention looks at other tokens, so only it must talk:
#   Ulysses (arXiv 2309.14509)  swap "my tokens, all heads" for "all tokens, my heads", attend, and swap back
#   ring (arXiv 2310.01889)     keep the queries, pass keys and values round, and merge the partial results
# The two combine: Ulysses within each row of the team's grid, and a ring down each column.


def split_row(offsets: Sequence[int], causal: bool, mesh: Mesh) -> Split:
    """Share out a row whose samples start at these `offsets`; the last is the row's length."""
    lengths, R = np.diff(offsets), mesh.ring.size
    into_sample = (np.arange(offsets[-1]) + 0.5 - np.repeat(offsets[:-1], lengths)) / np.repeat(lengths, lengths)
    piece = (into_sample * 2 * R).astype(int)
    # Late tokens see more keys. Zigzag gives each rank an early and a late piece of every sample, to even the work.
    holder = np.minimum(piece, 2 * R - 1 - piece) if mesh.zigzag and causal else piece // 2
    places = [part for r in range(R) for part in np.array_split(np.flatnonzero(holder == r), mesh.ulysses.size)]
    return Split(places, offsets, causal, mesh)


class Split:
    """Who has which tokens of a row. Shares may be uneven, so nothing is padded."""

    def __init__(self, places: list[np.ndarray], offsets: Sequence[int], causal: bool, mesh: Mesh) -> None:
        self.places, self.offsets, self.causal, self.mesh = places, offsets, causal, mesh
        self.mine, U = places[mesh.team.me], mesh.ulysses.size
        self.sizes = [len(part) for part in places[mesh.ring.me * U :][:U]]  # of the ranks that swap heads with me
        self.cu_seqlens = self.put(offsets).int() if len(offsets) > 2 else None
        self.held = [np.concatenate(places[r * U :][:U]) for r in range(mesh.ring.size)]  # once heads are swapped

    @functools.cached_property
    def ranges(self) -> list[list[Tensor]]:
        """The mask, for each ring rank's keys. Places rise, so there too a query sees one unbroken range of keys."""
        T, held = self.offsets[-1], [self.put(places).int() for places in self.held]
        queries = held[self.mesh.ring.me]
        bounds = [x[queries] for x in kernels.key_ranges(T, T, self.causal, self.cu_seqlens, queries.device)]
        return [[torch.searchsorted(keys, bound, out_int32=True) for bound in bounds] for keys in held]

    @functools.cached_property
    def masks(self) -> list[kernels.Mask]:
        """`ranges`, with what backward needs as well."""
        pairs = zip(self.ranges, self.held, strict=True)
        return [kernels.make_mask(first, stop, len(keys)) for (first, stop), keys in pairs]

    @functools.cached_property
    def attend_to_row(self) -> kernels.Attend:
        """With no ring, a rank has the whole row of its heads."""
        return kernels.attend_within(self.cu_seqlens, self.offsets[-1], self.causal)

    def put(self, places: Any) -> Tensor:
        return self.mesh.move(torch.as_tensor(places))

    def take(self, x: Tensor, start: int = 0) -> Tensor:
        """My tokens of x (B, tokens, ...), which is the stretch of the row from `start` on."""
        return x[:, self.put(self.mine[(self.mine >= start) & (self.mine < start + x.shape[1])] - start)]

    def gather(self, x: Tensor) -> Tensor:
        """The whole row (B, tokens, ...) from everyone's share."""
        order = self.put(np.concatenate(self.places).argsort())
        return self.mesh.team.concat(x.transpose(0, 1), [len(part) for part in self.places])[order].transpose(0, 1)

    def among(self, places: np.ndarray) -> Split:
        """Who has which of just these tokens, which are numbered anew from 0."""
        shares = [np.flatnonzero(np.isin(places, part)) for part in self.places]
        return Split(shares, [0, len(places)], self.causal, self.mesh)

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A `kernels.Attend` for my tokens, over everyone's."""
        team, U, (_, T, H, _) = self.mesh.ulysses, self.mesh.ulysses.size, q.shape
        q, k, v = (x.to(kernels.compute_dtype(v)) for x in (q, k, v))
        if k.shape[2] % U:  # such as 9 heads on 3 KV heads: give each its own KV head, and add empty ones
            k, v = (x.repeat_interleave(H // x.shape[2], dim=2) for x in (k, v))
            q, k, v = (nn.functional.pad(x, (0, 0, 0, -H % U)) for x in (q, k, v))
        by_head = [rearrange(x, "b t (u h) d -> (u t) b h d", u=U) for x in (q, k, v)]
        q, k, v = (team.exchange(x, [T] * U, self.sizes).transpose(0, 1) for x in by_head)  # (B, all tokens, H / U, D)
        has_ring = self.mesh.ring.size > 1
        out = _RingAttention.apply(q, k, v, self) if has_ring else self.attend_to_row(q, k, v)
        out = team.exchange(out.transpose(0, 1), self.sizes, [T] * U)
        return rearrange(out, "(u t) b h d -> b t (u h) d", u=U)[:, :, :H]

    def pass_on(self, x: Tensor, origin: int) -> Callable[[], Tensor]:
        """Hand rank `origin`'s rows to the next rank of the ring, and get those of the rank before `origin`."""
        ring = self.mesh.ring
        sent, received = [0] * ring.size, [0] * ring.size
        sent[(ring.me + 1) % ring.size], received[ring.me - 1] = len(x), len(self.held[origin - 1])
        return ring.send(x, sent, received)

    def circle(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each rank's (number, keys, values), mine first. The next ones travel while these are in use."""
        ring, kv = self.mesh.ring, rearrange([k, v], "n b t h d -> t n b h d")
        for turn in range(ring.size):
            origin = (ring.me - turn) % ring.size
            arrival = self.pass_on(kv, origin) if turn < ring.size - 1 else None
            yield origin, kv[:, 0].transpose(0, 1), kv[:, 1].transpose(0, 1)
            kv = arrival() if arrival else kv


class _RingAttention(torch.autograd.Function):
    """Autograd would keep every rank's keys for backward. Here they go round a second time instead."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, split: Split) -> Tensor:
        ctx.split, ctx.backend = split, kernels.allowed("auto", "attention")
        out = torch.zeros_like(q, dtype=torch.float32)
        lse = torch.full_like(out[..., 0].mT, -1e30)  # (B, H, T)
        for origin, keys, values in split.circle(k, v):
            if q.numel() and keys.numel():
                part, part_lse = kernels.ranged_attention(q, keys, values, *split.ranges[origin], ctx.backend)
                share = (part_lse - lse).sigmoid()  # of the softmax's sum so far, the share that these keys have
                out, lse = out.lerp(part.float(), share.mT[..., None]), lse.logaddexp(part_lse)
        ctx.save_for_backward(q, k, v, out := out.to(q.dtype), lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple:
        (q, k, v, out, lse), split = ctx.saved_tensors, ctx.split
        per_query = dout, lse, (dout.float() * out).sum(-1).mT
        dq, dkv = torch.zeros_like(q, dtype=torch.float32), lse.new_zeros(k.shape[1], 2, len(k), *k.shape[2:])
        for origin, keys, values in split.circle(k, v):
            if q.numel() and keys.numel():
                first, stop, seen_by = split.masks[origin]
                grads = kernels.ranged_attention_grads(q, keys, values, first, stop, *per_query, ctx.backend, seen_by)
                dq += grads[0]
                dkv += rearrange(list(grads[1:]), "n b t h d -> t n b h d")
            dkv = split.pass_on(dkv, origin)()  # it follows its keys, and after the last turn it is home
        return dq, dkv[:, 0].transpose(0, 1), dkv[:, 1].transpose(0, 1), None


# ---- Pipelines -------------------------------------------------------------------------------------------------------
# The model is cut into stages, and stage j lives on member j mod size of each team. The model's part is to take
# `stage` and `x`: it embeds if the stage is the first, starts from x if not, and returns x unless it is the last.


class Stage(NamedTuple):
    blocks: range
    first: bool = True
    last: bool = True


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


def plan_stages(args: Args, blocks: int) -> list[Stage]:
    """By default as even as can be, with the fewest blocks last, where the head is."""
    n = args.pipeline_stages * args.virtual_stages
    sizes = args.stage_layers or [len(part) for part in np.array_split(range(blocks), n)]
    sizes = sizes * n if len(sizes) == 1 else sizes
    if sum(sizes) != blocks:
        raise UserError(f"--stage-layers (--layers-per-ipu) adds up to {sum(sizes)} blocks; the model has {blocks}")
    starts = [0, *itertools.accumulate(sizes)]
    return [Stage(range(starts[j], starts[j + 1]), j == 0, j == n - 1) for j in range(n)]


def place_stages(model: Any, args: Args, mesh: Mesh) -> None:
    """Note who holds each parameter. A tied weight is among both of the model's `ends`, so two stages hold it."""
    stages, members = plan_stages(args, len(model.blocks)), dict[Tensor, set[int]]()
    if len(stages) == 1:
        return
    for j, stage in enumerate(stages):
        layers = [model.blocks[i] for i in stage.blocks]
        layers += (model.ends[0] if stage.first else []) + (model.ends[1] if stage.last else [])
        for parameter in nn.ModuleList(layers).parameters():
            members.setdefault(parameter, set()).add(j % mesh.team.size)

    @functools.cache
    def team_of(*places: int) -> Team:
        ranks = [rank for rank in range(mesh.size) if rank % mesh.team.size in places]
        return new_team(ranks, mesh, timedelta(seconds=args.timeout))

    mesh.homes = {name: team_of(*sorted(members[parameter])) for name, parameter in model.named_parameters()}


def relay(run: Callable[..., Tensor], stages: Sequence[Stage], shape: Sequence[int], mesh: Mesh) -> Tensor | None:
    """Forward only: `run(stage=, x=)` for each stage in turn, where x has this shape. The last rank gets the result."""
    team = mesh.team
    if team.size == 1:
        return run()
    x: Any = None
    for stage in stages[team.me :: team.size]:
        if not stage.first:
            comm.recv(x := torch.empty(shape, device=mesh.device), team.ranks[team.me - 1], team.group)
        x = run(stage=stage, x=x)
        if not stage.last:
            comm.send(x.contiguous(), team.ranks[(team.me + 1) % team.size], team.group)
    return x if team.me == team.size - 1 else None


class Pipeline:
    """Runs a step's micro-batches through the stages, forward and backward, on one of torch's schedules."""

    def __init__(self, model: Any, shape: Sequence[int], args: Args, mesh: Mesh) -> None:
        """`shape` is that of x between any two stages, for every micro-batch."""
        from torch.distributed import pipelining

        self.model, self.mesh, ranks, mine = model, mesh, mesh.team.size, list[Any]()
        stages = plan_stages(args, len(model.blocks))
        x, loss = (torch.empty(size, device="meta", requires_grad=True) for size in (shape, [1]))
        for j in range(mesh.team.me, len(stages), ranks):
            module, stage = nn.Module(), stages[j]
            module.forward = functools.partial(self._forward, stage)
            examples = loss.detach() if stage.first else x, loss if stage.last else x  # what goes in and comes out
            mine.append(pipelining.PipelineStage(module, j, len(stages), mesh.device, *examples, group=mesh.team.group))
        options: dict[str, Any] = {"loss_fn": lambda loss, scale: (loss * scale).sum(), "scale_grads": False}
        if len(mine) == 1 and args.grad_accum >= ranks:  # one forward, one backward: few micro-batches are in flight
            self.schedule: Any = pipelining.Schedule1F1B(mine[0], args.grad_accum, **options)
        elif args.grad_accum % ranks == 0:
            self.schedule = pipelining.ScheduleInterleaved1F1B(mine, args.grad_accum, **options)
        else:
            warn(f"the pipeline will often stand idle; make --grad-accum a multiple of {ranks}, such as {4 * ranks}")
            self.schedule = pipelining.ScheduleLoopedBFS(mine, args.grad_accum, **options)

    def _forward(self, stage: Stage, x: Tensor, number: Tensor) -> Tensor:
        with self.mesh.autocast():  # every member has the batches, so only their numbers go through the schedule
            y = self.model(self.mesh.put(self.batches[int(number)]), stage=stage, x=x)
        if stage.last:
            self.loss += y.detach()
        y = y[None] if stage.last else y
        return y if y.requires_grad else y.detach().requires_grad_()  # a stage may have nothing to train

    def run(self, batches: Sequence[Any], total: float, loss_scale: Tensor) -> Tensor:
        """Add the gradient of the batches' summed loss over `total`. Returns that loss on the last stage, else 0."""
        self.batches, self.loss, n = batches, torch.zeros((), device=self.mesh.device), len(batches)
        # The schedule cuts each of these in n. It insists on an input for the first stage, which ours does not need,
        # and its `target` is how the loss's scale reaches `loss_fn`.
        dummy_input = [torch.zeros(n, device=self.mesh.device)] if self.mesh.team.me == 0 else []
        self.schedule.step(*dummy_input, number=torch.arange(n), target=(loss_scale / total).repeat(n))
        return self.loss / total


# ---- Gradients -------------------------------------------------------------------------------------------------------


class Gradients:
    """Adds each gradient up over the ranks that hold it, bucket by bucket, while backward is still at work.

    For the parameters that it shards, FSDP does that itself within each copy of the model. Copies meet once a step.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, bucket_size: int = 2**23) -> None:
        """A bucket holds at least `bucket_size` numbers, and more in a large model: a collective has a fixed cost."""
        named = {name: parameter for name, parameter in trained(model).items() if mesh.holds(name)}
        self.mesh, self.parameters = mesh, list(named.values())
        self.buckets: list[list[Tensor]] = []
        self.groups: list[Any] = []  # each bucket's ranks
        self.ready: set[Tensor] = set()
        self.sent: list[Any] = []
        self.last_micro_step = False
        bucket_size = max(bucket_size, min(sum(p.numel() for p in self.parameters) // 6, 2**26))
        for name, parameter in reversed(named.items()):  # about the order in which backward reaches them
            if (home := mesh.home(name)).size > 1 and not isinstance(parameter, DTensor):
                joins = self.buckets and self.groups[-1] is home.group
                if not joins or sum(p.numel() for p in self.buckets[-1]) >= bucket_size:
                    self.buckets.append([])
                    self.groups.append(home.group)
                self.buckets[-1].append(parameter)
                parameter.register_post_accumulate_grad_hook(self._on_ready)
        shards = [p.device_mesh.size(-1) if isinstance(p, DTensor) else 1 for p in self.parameters]
        copies = [mesh.home(name).size // count for name, count in zip(named, shards, strict=True)]
        self.copies = torch.tensor(copies, device=mesh.device)  # how many ranks hold the very same values
        self.hybrid: list[Tensor] = []  # the parameters that have both shards and copies
        self.copies_meet_later = False
        if mesh.shards and mesh.shards.size(0) > 1:
            self.hybrid = [p for p in self.parameters if isinstance(p, DTensor)]
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.set_all_reduce_hook(self._on_shard_ready)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add this micro-step's gradient. After the `last` one, every rank has the gradient of the global batch."""
        self.last_micro_step = last
        if not last and all(p.grad is None for p in self.hybrid):  # what has been summed must not be summed again
            self.copies_meet_later = True
        if loss.requires_grad:  # a micro-batch may touch nothing that trains
            loss.backward()
        if last:
            self.finish()

    def finish(self) -> None:
        """Send what has not gone yet, and wait for all of it."""
        self.last_micro_step = True
        for parameter in self.parameters:
            if parameter.grad is None:  # unused here, but perhaps not on another rank
                parameter.grad = torch.zeros_like(parameter)
            if parameter not in self.ready:
                self._on_ready(parameter)
        for transfer in self.sent:
            transfer.wait()
        if self.copies_meet_later:
            self._sum_copies()
        self.ready, self.sent = set(), []
        self.last_micro_step = self.copies_meet_later = False

    def _on_shard_ready(self, shard: Tensor) -> None:
        """FSDP has summed a block's gradient within this copy. With one micro-step, the copies can meet at once."""
        if not self.copies_meet_later:
            self.mesh.sum_copies(shard)

    @torch.no_grad()
    def _sum_copies(self) -> None:
        grads = [grad(parameter) for parameter in self.hybrid]
        for bucket in kernels.pack([g.numel() for g in grads], 2**26, len(grads)):
            flat = torch.cat([grads[i].flatten() for i in bucket])
            self.mesh.sum_copies(flat)
            unflatten_into([grads[i] for i in bucket], flat)

    def _on_ready(self, parameter: Tensor) -> None:
        if self.last_micro_step:
            self.ready.add(parameter)
        # Strictly in order, so that the ranks' collectives match even if their batches used different parameters.
        while len(self.sent) < len(self.buckets) and self.ready.issuperset(bucket := self.buckets[len(self.sent)]):
            flat = torch.cat([grad(p).flatten() for p in bucket])
            for p, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
                p.grad = part.view_as(p)
            self.sent.append(comm.all_reduce(flat, group=self.groups[len(self.sent)], async_op=True))

    @torch.no_grad()
    def clip(self, max_norm: float, loss_scale: Tensor) -> Tensor:
        """Undo the loss scale and clip, in one pass. Returns the norm before clipping, still on the device."""
        grads = [grad(parameter) for parameter in self.parameters] or [torch.zeros_like(loss_scale)]
        squares = torch.stack(torch._foreach_norm(grads)).square()
        if self.mesh.shards or self.mesh.homes:  # no rank has all of the gradient
            comm.all_reduce(squares := (squares / self.copies).sum())
        norm = squares.sum().sqrt() / loss_scale
        shrink = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1
        torch._foreach_mul_(grads, shrink / loss_scale)
        return norm


def grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return local(parameter.grad)


def unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([x.numel() for x in tensors])
    torch._foreach_copy_(tensors, [part.view_as(x) for part, x in zip(parts, tensors, strict=True)])


# ---- Optimizer -------------------------------------------------------------------------------------------------------


def schedule(step: int, steps: int, args: Args) -> float:
    """The share of the peak learning rate for update `step`, counted from 1."""
    steps = args.lr_decay_steps or steps
    warmup = steps // 20 if args.warmup_ratio is None else int(steps * args.warmup_ratio)
    warmup = warmup if args.warmup_steps is None else args.warmup_steps
    if step <= warmup:
        return step / warmup
    done = min(1, (step - 1 - warmup) / max(1, steps - warmup))
    shape = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / max(args.decay_fraction, 1e-9)),  # warm up, stay, decay
    }[args.lr_schedule]
    return args.min_lr_ratio + (1 - args.min_lr_ratio) * shape


@dataclasses.dataclass
class Slot:
    """One trained tensor and what the optimizer knows about it."""

    parameter: Tensor
    method: str
    lr: float
    decay: float
    owner: int | None = None  # the one rank that keeps its state and updates it; None if each rank does its part
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # on the host, only this rank's shard


class Optimizer:
    """Every method, under every layout. State goes by parameter name, so a checkpoint fits any layout.

    A step whose gradient is not finite must change nothing, yet asking would make the host wait for the GPU.
    So `ok`, a 0 or 1 that stays on the device, multiplies every change.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], args: Args, mesh: Mesh, lr: Callable | None = None
    ) -> None:
        """Muon takes the matrices inside `blocks`. `lr(name)` gives a parameter's peak rate, if not --lr."""
        lr = lr or (lambda name: args.lr)
        self.args, self.mesh, self.slots = args, mesh, self._plan(model, blocks, args, lr)
        self.lr = max(map(lr, self.slots))  # the one that is logged
        self.shards = mesh.shards  # of the group that is being updated, for methods that need whole tensors
        self._choose_owners()
        self.groups: dict[tuple, list[Slot]] = {}  # this rank's work; one call updates a whole group
        for name, slot in self.slots.items():
            if mesh.holds(name) and slot.owner in (None, mesh.rank):
                slot.state = {key: self._zeros(slot.parameter) for key in self._state_names(slot)}
                shape, sharded = slot.parameter.shape if slot.method == "muon" else (), type(slot.parameter) is DTensor
                self.groups.setdefault((slot.method, slot.lr, slot.decay, shape, sharded), []).append(slot)
        scale = (args.loss_scaling or 2.0**16) if mesh.dtype == torch.float16 else 1.0
        adaptive = not args.loss_scaling if args.auto_loss_scaling is None else args.auto_loss_scaling
        self.adaptive = mesh.dtype == torch.float16 and adaptive
        self.counters = torch.tensor([0.0, scale, 0.0, 0.0], device=mesh.device)
        self.updates, self.loss_scale, self.good_streak, self.bad_streak = self.counters

    def _choose_owners(self) -> None:
        """Muon's iteration and, under --shard optimizer, all the work is shared among a parameter's holders."""
        shared: dict[tuple, tuple[Team, list[Slot]]] = {}
        for name, slot in self.slots.items():
            home = self.mesh.home(name)
            wanted = self.args.shard == "optimizer" or slot.method == "muon"
            if wanted and home.size > 1 and not isinstance(slot.parameter, DTensor):
                shared.setdefault(tuple(home.ranks), (home, []))[1].append(slot)
        self.buckets: list[tuple[Team, list[Slot]]] = []  # of the weights that their owners hand round after a step
        for home, slots in shared.values():
            sizes = [slot.parameter.numel() for slot in slots]
            for slot, choice in zip(slots, balance(sizes, home.size), strict=True):
                slot.owner = home.ranks[choice]
            if self.mesh.rank in home.ranks:
                self.buckets += [(home, [slots[i] for i in part]) for part in kernels.pack(sizes, 2**27, len(sizes))]

    def _zeros(self, like: Tensor) -> Tensor:
        if self.args.offload_optimizer:
            return torch.zeros(local(like).shape, pin_memory=like.is_cuda)
        return torch.zeros_like(like)

    @staticmethod
    def _plan(model: nn.Module, blocks: Sequence[nn.Module], args: Args, lr: Callable) -> dict[str, Slot]:
        named, slots, wanted = trained(model), {}, OPTIMIZERS.get(args.optimizer, args.optimizer)
        hidden = {parameter for block in blocks for parameter in block.parameters()}

        def matching(flag: str) -> set[str]:
            for word in getattr(args, flag):
                if not any(word.lower() in name.lower() for name in named):
                    warn(f"--{flag.replace('_', '-')} {word} matches no trained parameter")
            return {name for name in named for word in getattr(args, flag) if word.lower() in name.lower()}

        undecayed, scaled = matching("weight_decay_exclude_modules"), matching("lr_scale_modules")
        for name, p in named.items():
            # Muon is made for full matrices between hidden layers: not tables, heads, vectors or low-rank factors.
            suits_muon = p in hidden and p.ndim == 2 and ".lora_" not in name
            method = "adamw" if wanted == "muon" and not suits_muon else wanted
            decay = args.weight_decay if p.ndim > 1 and name not in undecayed else 0.0
            slots[name] = Slot(p, method, lr(name) * (args.lr_mult if name in scaled else 1), decay)
        if not any(slot.method == wanted for slot in slots.values()):
            warn("--optimizer muon: no full matrix of a block is trained, so AdamW does all the work")
        return slots

    @staticmethod
    def _state_names(slot: Slot) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] if slot.method in ("adamw", "adam", "lamb") else ["momentum"]

    @torch.no_grad()
    def step(self, lr_share: float, grad_norm: Tensor) -> None:
        """Update the weights at this share of their peak rates, and drop the gradients."""
        ok = grad_norm.isfinite().float()
        for (method, lr, decay, shape, sharded), slots in self.groups.items():
            self.shards = self.mesh.shards if sharded else None
            sizes = [slot.parameter.numel() for slot in slots]
            # State that lives on the host visits the device a part at a time.
            for part in kernels.pack(sizes, 2**26, 1 << 10) if self.args.offload_optimizer else [range(len(slots))]:
                self._update([slots[i] for i in part], method, lr * lr_share, decay, ok, *shape)
        for slot in self.slots.values():
            slot.parameter.grad = None
        for home, slots in self.buckets:
            self._gather_weights(home, slots)
        self._count(ok)

    def _gather_weights(self, home: Team, slots: list[Slot]) -> None:
        """Each rank has updated the weights that it owns. Now every rank gets all of them, as one long vector."""
        owned = [[slot.parameter.data for slot in slots if slot.owner == rank] for rank in home.ranks]
        sizes = [sum(w.numel() for w in weights) for weights in owned]
        mine = torch.cat([slots[0].parameter.new_empty(0), *(w.flatten() for w in owned[home.me])])
        unflatten_into(list(itertools.chain(*owned)), home.all_gather(mine, sizes))

    def _update(self, slots: list[Slot], method: str, *settings: Any) -> None:
        weights, grads = [local(slot.parameter) for slot in slots], [grad(slot.parameter) for slot in slots]
        kept = [[local(slot.state[name]) for slot in slots] for name in self._state_names(slots[0])]
        away = self.args.offload_optimizer
        states = [[x.to(self.mesh.device, non_blocking=True, copy=away) for x in kind] for kind in kept]
        if method != "adamw":  # its fused kernel skips a bad step; the others multiply by `ok`, and 0 * NaN is NaN
            for g in grads:
                g.nan_to_num_(0, 0, 0)
        getattr(self, method)(weights, grads, *states, *settings)
        if away:
            for home, visitor in zip(itertools.chain(*kept), itertools.chain(*states), strict=True):
                home.copy_(visitor, non_blocking=True)

    def _count(self, ok: Tensor) -> None:
        self.updates += ok
        self.good_streak.add_(1).mul_(ok)
        # While an fp16 scale can still fall, an overflow is the scale's fault and not a sign of divergence.
        self.bad_streak.add_(self.loss_scale <= 1 if self.adaptive else 1).mul_(1 - ok)
        if self.adaptive:  # halve on overflow, double after 2000 good steps
            self.loss_scale.mul_(torch.where(ok > 0, 1.0 + (self.good_streak % 2000 == 0), 0.5)).clamp_(min=1)

    def adamw(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        if ok.is_mps and not ok:  # Apple's kernel cannot skip a step itself
            return
        skip = None if ok.is_mps else 1 - ok
        adamw(
            ws, gs, means, squares, [], list(self.updates.repeat(len(ws))), fused=True, found_inf=skip, amsgrad=False,
            beta1=self.args.beta1, beta2=self.args.beta2, lr=lr, weight_decay=decay, eps=self.args.eps, maximize=False,
        )  # fmt: skip

    def adam(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """The original, in which decay is part of the gradient."""
        torch._foreach_add_(gs, ws, alpha=decay)
        self.adamw(ws, gs, means, squares, lr, 0.0, ok)

    def sgd(self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor) -> None:
        for w, g, momentum in zip(ws, gs, momenta, strict=True):
            momentum.lerp_(g.add_(w, alpha=decay).add_(momentum, alpha=self.args.beta1), ok)
            w.addcmul_(momentum, ok, value=-lr)

    def lamb(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """Adam's direction, with each tensor's step sized to that tensor's own norm (arXiv 1904.00962)."""
        beta1, beta2 = self.args.beta1, self.args.beta2
        t = math.inf if self.args.optimizer == "lambnobiascorrection" else self.updates + 1
        for w, g, mean, square in zip(ws, gs, means, squares, strict=True):
            mean.lerp_(g, (1 - beta1) * ok)
            square.lerp_((g * ok).square_(), (1 - beta2) * ok)
            g.copy_(mean / (1 - beta1**t) / ((square / (1 - beta2**t)).sqrt_() + self.args.eps)).add_(w, alpha=decay)
        norms = torch.stack(torch._foreach_norm(ws + gs))
        w_norms, g_norms = (self.mesh.sum_shards(norms.square()).sqrt() if self.shards else norms).chunk(2)
        for w, g, trust in zip(ws, gs, torch.where(w_norms * g_norms > 0, w_norms / g_norms, 1.0), strict=True):
            w.addcmul_(g, trust * ok, value=-lr)

    def muon(
        self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor, rows: int, cols: int
    ) -> None:
        """Nesterov momentum, orthogonalised, and scaled to the size of an AdamW update (arXiv 2502.16982)."""
        keep, mu = 1 - lr * decay * ok, self.args.muon_momentum
        budget = 2**20 if self.mesh.device.type == "cpu" else 2**25  # a CPU is fastest on what stays in its cache
        at_once = max(1, budget // (rows * cols)) * (self.shards.size(1) if self.shards else 1)
        for start in range(0, len(ws), at_once):
            some = slice(start, start + at_once)
            for g, momentum in zip(gs[some], momenta[some], strict=True):
                momentum.mul_(1 - (1 - mu) * ok).addcmul_(g, ok)
                g.add_(momentum, alpha=mu).mul_(ok)
            for w, update in zip(ws[some], self._orthogonalize(torch.stack(gs[some]), rows), strict=True):
                w.mul_(keep).add_(update, alpha=-lr * self.args.matched_adamw_rms * max(rows, cols) ** 0.5)

    def _orthogonalize(self, G: Tensor, rows: int) -> Tensor:
        """G is (matrices, my rows, cols). Sharded ranks swap their rows of all matrices for all rows of a few."""
        run = functools.partial(kernels.orthogonalize, steps=self.args.ns_steps, dtype=self.mesh.dtype)
        if not self.shards:
            return run(G)
        group, ranks, (matrices, held, _) = self.shards.get_group("shard"), self.shards.size(1), G.shape

        def swap(x: Tensor) -> Tensor:
            comm.all_to_all_single(received := x.new_empty(x.shape), x.contiguous(), group=group)
            return received

        # Zeros even the pieces out. They stay zero and do not affect the rest.
        G = nn.functional.pad(G, (0, 0, 0, -(-rows // ranks) - held, 0, -matrices % ranks))
        mine = run(rearrange(swap(G), "(rank m) r c -> m (rank r) c", rank=ranks))
        return swap(rearrange(mine, "m (rank r) c -> (rank m) r c", rank=ranks))[:matrices, :held]

    def save(self, path: Path) -> None:
        slots = {f"{name}.{key}": slot for name, slot in self.slots.items() for key in self._state_names(slot)}

        def fetch(name: str) -> Tensor:
            if name == "counters":
                return self.counters
            slot, (parameter, _, key) = slots[name], name.rpartition(".")
            if slot.state and not self.args.offload_optimizer:
                value = slot.state[key]
            else:
                value = torch.empty_like(slot.parameter, device=self.mesh.device, requires_grad=False)
                if slot.state:  # state on the host is read through the device, so that its last write has finished
                    local(value).copy_(slot.state[key], non_blocking=True)
            if slot.owner is None:
                return self.mesh.whole(parameter, value)
            comm.broadcast(value, slot.owner)
            return value

        write_tensors(path, {name: slot.parameter for name, slot in slots.items()} | {"counters": self.counters}, fetch)

    def load(self, path: Path) -> None:
        stored = read_tensors(path)
        expected = {f"{name}.{key}" for name, slot in self.slots.items() for key in self._state_names(slot)}
        if set(stored) != expected | {"counters"}:
            raise UserError(f"--resume: {path.parent} trained other parameters; use the flags that it was made with")
        scale = self.loss_scale.clone()
        self.counters.copy_(stored["counters"]())
        if not self.adaptive:
            self.loss_scale.copy_(scale)
        for name, slot in self.slots.items():
            for key, state in slot.state.items():
                local(state).copy_(my_rows(stored[f"{name}.{key}"](), slot.parameter))


# ---- Data order ------------------------------------------------------------------------------------------------------


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The samples at these positions of an endless stream, in which each epoch is a new permutation of range(size).

    The permutation is a small cipher (a Feistel network) and not a table, so it takes no memory or time to set up,
    any position can be looked up directly, and no library's update can change it.
    """
    epoch, x = np.divmod(np.asarray(positions, dtype=np.uint64), np.uint64(size))
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask, keys = (np.uint64(1) << half) - np.uint64(1), _scramble(epoch + np.uint64(int(digest(seed)[:15], 16)))
    todo = np.ones(len(x), dtype=bool)
    while todo.any():  # the cipher permutes a power of 4; applying it again brings a stray value back below `size`
        left, right = x[todo] >> half, x[todo] & mask
        for turn in np.arange(6, dtype=np.uint64):
            left, right = right, left ^ (_scramble(_scramble(keys[todo] + turn) + right) & mask)
        x[todo] = (left << half) | right
        todo = x >= size
    return x.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing step."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def hold_out(samples: Sequence[T], args: Args, cap: int) -> tuple[list[T], list[T]]:
    """Split off a small part for validation. It does not depend on --seed, so runs stay comparable."""
    size = min(len(samples) // 20, cap) if args.val_fraction is None else round(len(samples) * args.val_fraction)
    held = set(shuffled(np.arange(size), len(samples), seed=0).tolist())
    train, val = [x for i, x in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]
    if not (train if args.training else val):
        raise UserError(f"no samples are left to {'train' if args.training else 'validate'} on; see --val-fraction")
    return train, val


def deal(samples: Sequence[int], micro_steps: int, mesh: Mesh, costs: np.ndarray | None = None) -> list[list[int]]:
    """This team's share of a global batch, for each micro-step. A short batch leaves some shares empty.

    Given the cost of every sample there is, shares are even in cost and not in number. No rank needs to ask another.
    """
    if costs is None:
        mine = samples[mesh.team_number :: mesh.teams]
        return [list(mine[i::micro_steps]) for i in range(micro_steps)]

    def split(items: Sequence[int], bins: int) -> list[list[int]]:
        choices = balance([float(costs[item]) for item in items], bins)
        return [[item for item, choice in zip(items, choices, strict=True) if choice == i] for i in range(bins)]

    return split(split(samples, mesh.teams)[mesh.team_number], micro_steps)


def prefetch(work: Callable[[Any], T], jobs: Iterable, workers: int) -> Iterator[T]:
    """map(work, jobs), running ahead in threads: decoders and copies let go of the interpreter lock."""
    if not workers:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(workers) as pool:
        ahead: deque = deque()
        for job in jobs:
            ahead.append(pool.submit(work, job))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def my_share(jobs: Sequence[T], what: str, mesh: Mesh) -> Iterator[T]:
    """This rank's part of some long work. Ranks meet after every round, so none waits long enough to time out."""
    for start in progress(range(0, len(jobs), mesh.size), what):
        yield from jobs[start + mesh.rank : start + mesh.rank + 1]
        mesh.sum(0)


def held_out_batches(make: Callable[[list[int]], T], size: int, args: Args, mesh: Mesh) -> Iterable[T]:
    """Each sample once, in order. All ranks get the same number of batches, as sharded models need."""
    at_once = args.batch_size * mesh.teams
    shares = [deal(range(start, min(start + at_once, size)), 1, mesh)[0] for start in range(0, size, at_once)]
    return progress(prefetch(make, shares, args.num_workers), "validating", total=len(shares))


# ---- Checkpoints -----------------------------------------------------------------------------------------------------


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def checksum(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while piece := file.read(1 << 22):
            value = zlib.crc32(piece, value)
    return value


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


def checked_state(path: Path) -> dict:
    try:
        state = read_json(path / "trainer_state.json")
        is_newer = state["format_version"] > FORMAT_VERSION
        checksums = {} if is_newer else state["checksums"]
        for name, value in checksums.items():
            if checksum(path / name) != value:
                raise UserError(f"{name} has changed")
    except (UserError, FileNotFoundError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer plaintrain; upgrade to resume it")
    return state


def newest_whole_checkpoint(folder: Path) -> tuple[Path | None, dict]:
    """Its path and state. Damaged ones on the way are set aside under another name, never deleted."""
    for path in checkpoints(folder):
        try:
            return path, checked_state(path)
        except Damaged as damage:
            aside = path.rename(path.with_name(f"damaged-{path.name}-{os.urandom(2).hex()}"))
            warn(f"{damage}. It is now {aside.name}; going on from before it")
    return None, {}


def publish(partial: Path, path: Path, state: dict, keep_last: int) -> None:
    """Seal a finished checkpoint. One rename makes it appear, and only then may older ones go.

    Files whose `checksums` the state already has are not read back.
    """
    known = state.get("checksums", {})
    names = sorted(str(file.relative_to(partial)) for file in partial.rglob("*.safetensors") if file.is_file())
    sums = {name: known[name] if name in known else checksum(partial / name) for name in names}
    write_json(partial / "trainer_state.json", {"format_version": FORMAT_VERSION, **state, "checksums": sums})
    for written in [*partial.rglob("*"), partial]:
        flush(written)
    partial.rename(path)
    flush(path.parent)
    for old in checkpoints(path.parent)[keep_last:] if keep_last else []:
        shutil.rmtree(old.rename(partial))  # renamed first, so that a half-deleted one is never taken for whole


@contextmanager
def writing_checkpoint(partial: Path, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"could not write {path} ({error}). Earlier checkpoints stand: --resume") from error


def source_files(script: Path) -> dict[Path, Path]:
    """All that a fork needs, by its place in the fork."""
    files = {Path(file.name): file for file in (script, Path(__file__), Path(kernels.__file__))}
    for module in sorted(Path(background.__file__).parent.glob("*.py")):
        if not re.fullmatch(r"dist|kernels|train_.*", module.stem):  # a wheel keeps these in the folder too
            files[Path("plaintrain", module.name)] = module
    return files


# ---- Metrics and profiles --------------------------------------------------------------------------------------------

PEAK_BF16_FLOPS = {"H100 PCIe": 756e12, "H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}


def peak_flops(mesh: Mesh) -> float | None:
    card = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else ""
    known = [peak for name, peak in PEAK_BF16_FLOPS.items() if name in card and "NVL" not in card]
    return known[0] * mesh.size if known and mesh.dtype != torch.float32 else None


class Metrics:
    """metrics.jsonl and the trackers of --report-to. Rank 0 alone has one."""

    def __init__(self, folder: Path, step: int, args: Args) -> None:
        self.path, self.rows = folder / "metrics.jsonl", []
        if self.path.exists():  # steps after the checkpoint will be done again, and a kill may have cut the last row
            lines = [line for line in self.path.read_text().splitlines() if line.endswith("}")]
            self.rows = [row for line in lines if (row := parse_json(line, self.path))["step"] <= step]
        with atomic(self.path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.trackers: list[Callable[[int, dict], Any]] = []
        if "plot" in args.report_to:
            self.trackers.append(lambda step, values: self.plot() if "val_loss" in values else None)
            _cleanup.callback(self.plot)
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            board = _cleanup.enter_context(SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None))
            self.trackers.append(lambda step, values: [board.add_scalar(*item, step) for item in values.items()])
        if "wandb" in args.report_to:
            import wandb

            name = args.sub_tracker_name or folder.name
            try:
                run = wandb.init(project=args.tracker_name, name=name, dir=folder, config=vars(args))
            except wandb.Error as error:
                raise UserError(f"--report-to wandb: {error}; log in, or set WANDB_MODE=offline") from error
            _cleanup.callback(run.finish)
            self.trackers.append(lambda step, values: run.log(values, step=step))

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step, **dict.fromkeys(values), **finite})  # JSON has no NaN, so those are null
        with open(self.path, "a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        for tracker in self.trackers:
            tracker(step, finite)

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        for name, style in ("loss", "-"), ("val_loss", "o-"):
            rows = [row for row in self.rows if row.get(name) is not None]
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], style, label=name)
        axes.legend()
        figure.savefig(self.path.with_name("curves.png"))


def profile_table(events: Sequence[Any], on_gpu: bool) -> str:
    """Milliseconds by block and by operator. torch gives a backward node the number of its forward operator."""
    overall = "device_time_total" if on_gpu else "cpu_time_total"
    times: dict[str, Counter] = {"forward": Counter(), "backward": Counter(), "operator": Counter()}
    events, block_of = [event for event in events if event.device_type.name == "CPU"], {}

    def claim(event: Any, block: str) -> None:
        block_of[event.sequence_nr] = block
        for child in event.cpu_children:
            claim(child, block)

    for event in events:
        if event.name.startswith("block "):
            times["forward"][event.name] += getattr(event, overall) / 1e3
            claim(event, event.name)
        else:
            times["operator"][event.name] += getattr(event, f"self_{overall}") / 1e3
    for event in events:
        if event.name.startswith("autograd::engine") and event.sequence_nr >= 0 and event.sequence_nr in block_of:
            times["backward"][block_of[event.sequence_nr]] += getattr(event, overall) / 1e3
    if on_gpu and not times["operator"].total():  # many containers and clusters keep a card's counters to themselves
        return f"The profiler recorded no device time, so these are the host's.\n{profile_table(events, False)}"
    total = times["operator"].total() or 1
    lines = [f"{'block':<12}{'forward ms':>12}{'backward ms':>13}"]
    lines += [f"{name:<12}{ms:>12.2f}{times['backward'][name]:>13.2f}" for name, ms in times["forward"].items()]
    lines += ["", f"{'operator':<60}{'own ms':>12}{'share':>8}"]
    lines += [f"{name[:59]:<60}{ms:>12.2f}{ms / total:>8.1%}" for name, ms in times["operator"].most_common(12)]
    return "\n".join(lines)


# ---- The run ---------------------------------------------------------------------------------------------------------


class Run:
    """Where a run stands, and its folder: what is due at this step, metrics, checkpoints, and stopping on a signal."""

    def __init__(
        self, args: Args, mesh: Mesh, samples: int, identity: dict, script: str, uses: Sequence[str] | None = None,
        save_in_background: bool = False,
    ) -> None:  # fmt: skip
        """`identity` holds what must not change between a checkpoint and its resumption. Nothing is written yet.

        `uses` names the kernels that the model calls for. With `save_in_background`, a checkpoint before the last
        appears some time after `save` has returned.
        """
        self.args, self.mesh, self.samples, self.script = args, mesh, samples, Path(script)
        self.uses, self.save_in_background = uses, save_in_background
        self.writer = background.Writer(mesh.device)
        self.identity = json.loads(json.dumps(identity | {"--seed": args.seed, "--optimizer": args.optimizer}))
        self.folder: Path = args.out_dir or Path("out", time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex())
        if args.compile_only:  # a run of one step that leaves nothing behind
            self.folder, args.steps = Path(_cleanup.enter_context(tempfile.TemporaryDirectory())), 1
        self.folder, self.checkpoint, state = mesh.first(self._inspect)
        self.step, self.position, self.tokens = (state.get(name, 0) for name in ("step", "position", "tokens"))
        self.tokens *= mesh.rank == 0  # each rank counts its own, and they are added up when needed
        self.global_batch = args.batch_size * args.grad_accum * mesh.teams
        epochs = args.epochs or (math.inf if args.steps else 1)
        by_steps = self.position + (args.steps - self.step) * self.global_batch if args.steps else math.inf
        self.end = max(self.position, math.ceil(min(epochs * samples, by_steps)))  # a position in the sample stream
        self.steps = self.step + math.ceil((self.end - self.position) / self.global_batch)
        self.signal, self.stopping, self.mid_round, self.round_start = 0, False, False, (self.step, self.position)
        self.unread: list[tuple[int, dict, dict]] = []  # rows that wait for --sync-every
        self.profiler: Any = None

    def _inspect(self) -> tuple[Path, Path | None, dict]:
        if not (self.folder / "metrics.jsonl").exists() and not checkpoints(self.folder):
            self.locked = False
            return self.folder, *self._resume_from_elsewhere()
        if not (self.args.resume and self.args.training):
            raise UserError(f"--out-dir {self.folder} already holds a run; add --resume to go on, or name another")
        self._lock()
        path, state = newest_whole_checkpoint(self.folder)
        if change := self._change_since(state):
            advice = f"Use the same flags, or start a new run with --model {path} and another --out-dir."
            raise UserError(f"--resume: {change}. {advice}{self._changed_flags(state.get('flags', {}))}")
        return self.folder, path, state

    def _change_since(self, state: dict) -> str | None:
        for name, now in self.identity.items():
            if (before := state.get("identity", {}).get(name, now)) != now:
                if isinstance(before, dict) and isinstance(now, dict):  # show just the settings that differ
                    differing = [key for key in before | now if before.get(key) != now.get(key)]
                    before, now = ({key: side.get(key) for key in differing} for side in (before, now))
                return f"{name} was {before} and is now {now}"
        return None

    def _resume_from_elsewhere(self) -> tuple[Path | None, dict]:
        """Graphcore's trainer resumes from its input folder, which need not be its output folder."""
        if not self.args.resume_training_from_checkpoint or not Path(self.args.model).is_dir():
            return None, {}
        if not stored_flags(path := find_folder(self.args.model, "--model")):
            warn(f"{path} holds no optimizer state, so only its weights are taken")
            return None, {}
        state = checked_state(path)
        length = self.args.epochs or (math.inf if self.args.steps else 1)
        is_over = state["step"] >= (self.args.steps or math.inf) or state["position"] >= length * self.samples
        if reason := self._change_since(state) or (is_over and "its run is over"):
            warn(f"only the weights of {path} are taken, as {reason}")
            return None, {}
        return path, state

    def _lock(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:  # the system drops the lock when the process ends, however it ends
            fcntl.flock(_cleanup.enter_context((self.folder / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to --out-dir {self.folder}; stop it, or name another") from None
        self.locked = True

    def _open(self) -> set[int]:
        if not self.locked:
            self._lock()
            if (self.folder / "metrics.jsonl").exists():
                raise UserError(f"another run took --out-dir {self.folder} while this one was starting")
        self.metrics = Metrics(self.folder, self.step, self.args)
        for place, file in source_files(self.script).items():
            copy = self.folder / "source" / place
            if copy.exists() and copy.read_bytes() != file.read_bytes():  # edited since the run began: keep both
                copy = self.folder / "source" / f"from-step-{self.step}" / place
            with atomic(copy) as partial:
                partial.write_bytes(file.read_bytes())
        return {row["step"] for row in self.metrics.rows if "val_loss" in row}

    def start(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Take the folder and restore the optimizer. From here on SIGTERM and Ctrl-C wait for the end of the step."""
        self.validated = self.mesh.first(self._open)
        wait_at_exit(self.writer)  # while the folder is still locked
        device = torch.cuda.get_device_name() if self.mesh.device.type == "cuda" else self.mesh.device.type.upper()
        say(f"device: {self.mesh.size} x {device}, {str(self.mesh.dtype).removeprefix('torch.')}")
        if self.uses is not None:
            say(f"        kernels: {self._kernels(optimizer)}")
        if optimizer is None:
            return
        self.optimizer, size = optimizer, sum(p.numel() for p in trained(model).values())
        say(f"plan:   {self.steps:,} steps of {self.global_batch} samples, {size:,} weights trained, in {self.folder}")
        if self.steps > (self.args.lr_decay_steps or math.inf) and not schedule(self.steps, self.steps, self.args):
            warn(f"the rate is 0 after --lr-decay-steps {self.args.lr_decay_steps}; see --min-lr-ratio")
        if self.step == self.steps:
            warn("this run is over. --steps and --epochs count from its start, so raise one to train it further")
        elif self.steps < 50 and not (self.args.steps or self.args.epochs):
            warn("one pass over so little data will teach little; for a longer run, give --epochs or --steps")
        if self.checkpoint:
            optimizer.load(self.checkpoint / "optimizer.safetensors")
            say(f"resuming from {self.checkpoint}{self._changed_flags(stored_flags(self.checkpoint))}")
        if threading.current_thread() is threading.main_thread():
            for kind in signal.SIGTERM, signal.SIGINT:
                _cleanup.callback(signal.signal, kind, signal.signal(kind, self._on_signal))

    def _kernels(self, optimizer: Optimizer | None) -> str:
        wanted = set(self.uses or [])
        if self.mesh.ring.size > 1:
            wanted.add("attention")
        if optimizer and any(slot.method == "muon" for slot in optimizer.slots.values()):
            wanted.add("gram")
        like = torch.empty(0, dtype=self.mesh.dtype, device=self.mesh.device)
        if not (names := kernels.in_use(sorted(wanted), like)):
            return "plain torch"
        return f"{', '.join(names)} in Triton" + ("'s interpreter" if kernels.interpreted else "")

    def _changed_flags(self, before: dict) -> str:
        """A resumed run takes only the flags that it is given now, and one is easily forgotten."""
        now = json.loads(json.dumps(vars(self.args), default=str))
        typed = {*now.get("given", []), *before.get("given", [])} - {"resume", "out_dir"}
        changed = [name for name in sorted(typed & set(now) & set(before)) if now[name] != before[name]]
        return "".join(f"\n  --{name.replace('_', '-')} was {before[name]} and is now {now[name]}" for name in changed)

    def _on_signal(self, kind: int, frame: Any) -> None:
        if self.signal == kind == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = kind

    def batches(
        self, make: Callable[[list[int]], T], costs: np.ndarray | None = None, renew: Callable | None = None,
        every: int = 1,
    ) -> Iterator[list[T]]:  # fmt: skip
        """For each step that is left, this rank's micro-batches, built by `make(sample numbers)`.

        With each sample's `costs`, they are balanced. `renew(micro-batches, step)` is for data that the model itself
        makes: it runs on `every` steps' batches at once, and no checkpoint falls within such a round.
        """

        def build(start: int) -> list[T]:
            samples = shuffled(np.arange(start, min(start + self.global_batch, self.end)), self.samples, self.args.seed)
            return [make(share) for share in deal(samples.tolist(), self.args.grad_accum, self.mesh, costs)]

        bar = progress(None, "training", initial=self.step, total=self.steps, unit="step", disable=not is_watched())
        self.bar = _cleanup.enter_context(bar)
        self._restart_clock()
        self.profiled_step = min(self.step + 3, self.steps) if self.args.profile else None
        stream = prefetch(build, range(self.position, self.end, self.global_batch), self.args.num_workers)
        while ahead := deque(itertools.islice(stream, every)):
            if renew:
                ahead = deque(renew(batches, step) for step, batches in enumerate(ahead, self.step + 1))
            while ahead:
                self._begin_step(mid_round=len(ahead) > 1)
                yield ahead.popleft()
        self.bar.close()

    def _begin_step(self, mid_round: bool) -> None:
        if not self.mid_round:
            self.round_start = self.step, self.position
        self.step, self.position = self.step + 1, min(self.position + self.global_batch, self.end)
        self.mid_round = mid_round
        # Dropout restarts from the step's own seed, so a checkpoint need not hold any random state.
        seed = generator(self.args.seed, self.step, self.mesh.rank).initial_seed()
        (torch.cuda.manual_seed if self.mesh.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        if self.step == self.profiled_step and self.mesh.rank == (self.args.profile_stage or 0):
            self.profiler = torch.profiler.profile(acc_events=True)
            self.profiler.start()

    def _restart_clock(self) -> None:
        self.clock, self.clock_step, self.recent_tokens, self.recent_flops = time.perf_counter(), self.step, 0, 0.0

    def due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    @property
    def save_due(self) -> bool:
        if self.mid_round or self.args.compile_only:
            return False
        (step, position), every, epochs = self.round_start, self.args.save_every, self.args.save_per_epochs
        by_steps = every and self.step // every > step // every
        by_epochs = epochs and self.position // (epochs * self.samples) > position // (epochs * self.samples)
        return bool(by_steps or by_epochs or self.step == self.steps or self.stopping)

    @property
    def eval_due(self) -> bool:
        """Also before the first step, so that a fault in validation shows at once and not hours later."""
        wanted = self.step == 0 or self.due(self.args.eval_every)
        return wanted and self.step not in self.validated and not self.args.compile_only

    def log_step(
        self, loss: Tensor, grad_norm: Tensor, lr: float, tokens: int, flops: float = 0, **others: Tensor | float
    ) -> None:
        """Count a step. `loss` and `others` are this rank's parts of a sum; `tokens` and `flops` are its team's.

        Only a step that logs or saves reads anything from the device.
        """
        if self.profiler:
            self._write_profile()
        if self.mesh.team.me == 0:
            self.tokens, self.recent_tokens = self.tokens + tokens, self.recent_tokens + tokens
            self.recent_flops += flops
        # All ranks must stop after the same step. If a checkpoint failed, the `save` that is now due will say so.
        self.stopping = self.mesh.sum(self.signal or self.writer.has_failed()) > 0
        self.bar.update()
        if self.step == 1 or self.due(self.args.log_every):
            parts = {"loss": loss, "tokens": self.tokens, **others}
            self.unread.append((self.step, {"lr": lr, "grad_norm": grad_norm}, parts))
        if self.save_due or (self.unread and (self.due(self.args.sync_every) or self.eval_due)):
            self._check_finite()
            self._write_rows()

    def _check_finite(self) -> None:
        if (bad := int(self.optimizer.bad_streak)) >= self.args.patience:
            advice = "The weights never took them, and earlier checkpoints stand. Try a lower --lr, or --dtype bf16"
            raise UserError(f"the {bad} steps up to step {self.step} had gradients that were not finite. {advice}")

    def _write_rows(self) -> None:
        if not self.unread:
            return
        own = [[float(part) for part in parts.values()] for *_, parts in self.unread]
        sums, seconds = np.sum(self.mesh.gather(own), axis=0).tolist(), time.perf_counter() - self.clock
        speed = {"tokens_per_s": self.mesh.sum(self.recent_tokens) / seconds}
        if peak := peak_flops(self.mesh):
            speed["mfu"] = self.mesh.sum(self.recent_flops) / seconds / peak
        for (step, known, parts), values in zip(self.unread, sums, strict=True):
            row = dict(zip(parts, values, strict=True)) | {name: float(x) for name, x in known.items()} | speed
            if self.mesh.rank == 0:
                self.metrics.write(step, row | {"tokens": int(row["tokens"])})
        shown = "".join(f"{name} {row[name]:.4f}, " for name in parts if name != "tokens")
        self.bar.set_postfix_str(summary := f"{shown}{speed['tokens_per_s']:,.0f} tokens/s")
        if self.bar.disable:
            left = (self.steps - self.step) * seconds / max(1, self.step - self.clock_step)
            say(f"step {step}/{self.steps}: {summary}, {tqdm.format_interval(left)} left")
        self.unread = []
        self._restart_clock()

    def _write_profile(self) -> None:
        self.profiler.stop()
        (folder := self.folder / "profile").mkdir(exist_ok=True)
        self.profiler.export_chrome_trace(str(folder / "trace.json"))
        table, self.profiler = profile_table(self.profiler.events(), self.mesh.device.type == "cuda"), None
        (folder / "table.txt").write_text(table + "\n", encoding="utf-8")
        tqdm.write(f"step {self.step} on rank {self.mesh.rank}; the trace is {folder / 'trace.json'}\n{table}\n")

    def log_validation(self, val_loss: float, **others: float) -> None:
        if self.mesh.rank == 0:
            self.metrics.write(self.step, {"val_loss": val_loss, **others})
        say(f"step {self.step}: val_loss {val_loss:.4f}" + "".join(f", {k} {v:.4f}" for k, v in others.items()))

    def sample_path(self, suffix: str) -> Path:
        (self.folder / "samples").mkdir(exist_ok=True)
        return self.folder / "samples" / f"step-{self.step}{suffix}"

    def save(self, export: Callable[[Path], None]) -> None:
        """Write a checkpoint, with the model's files from `export(folder)`. If a signal asked for it, exit."""
        self.mesh.first(self.writer.wait)  # for the one before
        partial, path = self.folder / ".checkpoint.partial", self.folder / f"checkpoint-{self.step}"
        state = {"step": self.step, "position": self.position, "tokens": int(self.mesh.sum(self.tokens))}
        state |= {"identity": self.identity, "flags": dict(vars(self.args))}
        in_background = self.save_in_background and self.step < self.steps and not self.stopping
        room = background.spare_memory() if in_background else 0
        snapshot = background.Snapshot(partial, room, self.mesh.pin_memory)

        def seal() -> None:
            with writing_checkpoint(partial, path):
                publish(partial, path, state | {"checksums": snapshot.write()}, self.args.keep_last)

        with writing_checkpoint(partial, path), snapshot:
            if self.mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed while saving
                partial.mkdir()
            export(partial)
            self.optimizer.save(partial / "optimizer.safetensors")
        self.mesh.first(lambda: self.writer.submit(seal) if snapshot.held else seal())
        self.checkpoint = path
        if self.stopping:
            say(f"stopped and saved {path}. To go on, add: --resume --out-dir {shlex.quote(str(self.folder))}")
            raise SystemExit(128 + max(self.mesh.gather(self.signal)))

    def finish(self, *flags: str) -> None:
        """Say where the result is, and the command that tries it."""
        self.writer.wait()
        if self.args.compile_only:
            say(f"done: one step is compiled, in {os.environ.get('TORCHINDUCTOR_CACHE_DIR')}")
            return
        say_done(self.checkpoint, self.script, *flags)


def say_done(result: Path | None, script: str | Path, *flags: str) -> None:
    is_activated = shutil.which("python") == str(Path(sys.executable).with_name("python"))
    python = "python" if is_activated else from_here(sys.executable)
    start = ["-m", f"{__package__}.{Path(script).stem}"] if __package__ else [from_here(script)]
    say(f"done: {result}\ntry:  {shlex.join([python, *start, *flags])}")


def from_here(path: str | Path) -> str:
    """As one would type it: from the working folder if it lies within that, and in full if not."""
    path = Path(path).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


# ---- Planning --------------------------------------------------------------------------------------------------------
# A micro-step is rehearsed on tensors that have shapes but no values, which shows what is alive at each moment.
# What sharding does to weights, gradients and optimizer state is then arithmetic.


class Layout(NamedTuple):
    shard: str = "none"
    copies: int = 1  # under --shard full
    recompute: str = ""  # the flag
    sequence: int = 1
    stages: int = 1


class Tally(TorchDispatchMode):
    """Follows a rehearsal: its FLOPs and, after each operator, the bytes of activations, casts and gradients."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.kinds = {id(x.untyped_storage()): "weights" for x in weights}
        self.alive: Counter = Counter()
        self.moments: list[tuple[int, int, int]] = []
        self.flops = 0.0

    def count(self, x: Tensor, kind: str) -> None:
        storage = x.untyped_storage()
        if id(storage) in self.kinds:
            self.forget(id(storage), storage.nbytes())
        else:
            weakref.finalize(storage, self.forget, id(storage), storage.nbytes())
        self.kinds[id(storage)] = kind
        self.alive[kind] += storage.nbytes()

    def forget(self, key: int, size: int) -> None:
        self.alive[self.kinds.pop(key)] -= size

    def __torch_dispatch__(self, operator: Any, types: Any, inputs: Any = (), options: Any = None) -> Any:
        result, name = operator(*inputs, **options or {}), operator.name()
        if not isinstance(result, Tensor | tuple | list):  # a question about a tensor, of which there are very many
            return result
        is_cast = name == "aten::_to_copy" and self.kinds.get(id(inputs[0].untyped_storage())) == "weights"
        for x in [result] if isinstance(result, Tensor) else result:
            if isinstance(x, Tensor) and id(x.untyped_storage()) not in self.kinds:
                self.count(x, "casts" if is_cast else "activations")
        flops, scratch = operator_cost(operator, inputs, options or {}, result)
        self.flops += flops
        self.moments.append((self.alive["activations"] + scratch, self.alive["casts"], self.alive["gradients"]))
        return result


def operator_cost(operator: Any, inputs: Any, options: dict, result: Any) -> tuple[float, int]:
    """Its FLOPs, and the bytes that it needs only while it runs."""
    from torch.utils.flop_counter import flop_registry

    if "head_loss" in operator.name():
        (N, C), V, (chunk, dtype, *wanted) = inputs[0].shape, len(inputs[1]), inputs[5:9]
        logits, copies = min(N, chunk or kernels.default_chunk(V, on_gpu=True)), 2 * C * (dtype != torch.float32)
        return 2 * N * C * V * (1 + sum(wanted)), (logits + copies) * V * dtype.itemsize
    if "flash_attention" in operator.name():  # backward has five matmuls to forward's two
        is_backward, is_causal = "backward" in operator.name(), any(x is True for x in inputs)
        q, k = inputs[1:3] if is_backward else inputs[:2]  # (B, H, tokens, D)
        return (5 if is_backward else 2) * (1 if is_causal else 2) * q.numel() * k.shape[2], 0
    formula = flop_registry.get(getattr(operator, "overloadpacket", None))
    return formula(*inputs, **options, out_val=result) if formula else 0, 0


class Rehearsal:
    """One micro-step of `build()`'s model, and the sizes of its parts in bytes."""

    def __init__(self, build: Callable, step: Callable, layout: Layout, args: Args, mesh: Mesh) -> None:
        from torch._subclasses import FakeTensorMode

        settings = {"recompute": layout.recompute != "", "keep_attention": layout.recompute == "--keep-attention"}
        args = Args(**vars(args) | settings | {"compile": False, "recompute_layers": None, "keep_attention_layers": 0})
        team = Team(range(layout.sequence))
        model, apart = build(args)
        prepare(model, model.blocks, args, mesh)
        self.measure(model, nn.ModuleList(apart), args, mesh)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for layer in (everything := nn.ModuleList([model, *apart])).modules():
                for name, x in list(layer.named_parameters(recurse=False)):
                    setattr(layer, name, nn.Parameter(torch.empty(x.shape, dtype=x.dtype), x.requires_grad))
            self.tally = tally = Tally(everything.parameters())
            for parameter in trained(model).values():
                parameter.register_post_accumulate_grad_hook(lambda p: tally.count(grad(p), "gradients"))
            with tally:
                with mesh.autocast():
                    loss = step(model, apart, dataclasses.replace(mesh, size=team.size, team=team, ulysses=team))
                loss.backward()

    def measure(self, model: Any, apart: nn.Module, args: Args, mesh: Mesh) -> None:
        def size(tensors: Iterable[Tensor], in_use: bool = False) -> int:  # FSDP gathers in the matmuls' precision
            return sum(x.numel() * (min(x.itemsize, mesh.dtype.itemsize) if in_use else x.itemsize) for x in tensors)

        everything, in_blocks = set(model.parameters()), set(nn.ModuleList(model.blocks).parameters())
        shardable, slots = everything - set(apart.parameters()), Optimizer._plan(model, model.blocks, args, lambda _: 0)
        self.parameters, self.trained = sum(x.numel() for x in everything), size(trained(model).values())
        self.shardable, self.apart, self.in_blocks = size(shardable), size(apart.parameters()), size(in_blocks)
        self.state = sum(size([slot.parameter]) * len(Optimizer._state_names(slot)) for slot in slots.values())
        self.momenta = size(slot.parameter for slot in slots.values() if slot.method == "muon")
        # FSDP holds whole what is outside the blocks, two blocks, and the gradient of one of those on its way out.
        rest, block = shardable - in_blocks, max((set(block.parameters()) for block in model.blocks), key=size)
        leaving = max(size(x for x in part if x.requires_grad) for part in (rest, block))
        self.gathered = size(rest, in_use=True) + 2 * size(block, in_use=True) + 2 * leaving

    def memory(self, layout: Layout, ranks: int, between_stages: int, args: Args) -> tuple[float, float, float]:
        """Bytes on the fullest rank at its fullest moment: weights, optimizer state, and all the rest."""
        shards, holders = ranks // layout.copies if layout.shard == "full" else 1, ranks // layout.stages
        share = (1 - self.in_blocks / (self.shardable + self.apart) * (1 - 1 / layout.stages)) / shards
        state = self.state - self.momenta * (1 - 1 / holders) * (shards == 1)
        state = share * (self.state / holders if layout.shard == "optimizer" else state)
        activations, casts, gradients = np.array(self.tally.moments, float).T
        if args.grad_accum * layout.sequence * layout.stages > 1:  # the earlier micro-steps' are there throughout
            gradients = np.full_like(gradients, self.trained)
        # A pipeline's first rank has 1/n of the blocks but n micro-batches in flight, so its activations stay the same.
        rest = (activations + share * gradients + (casts if shards == 1 else self.gathered)).max()
        if layout.stages > 1:  # torch keeps a buffer for each micro-batch's input, and one for its gradient
            rest += 2 * args.grad_accum * layout.stages * between_stages
        return share * self.shardable + self.apart, min(state, 2**29) if args.offload_optimizer else state, rest


def candidate_layouts(args: Args, pipelines: bool) -> list[Layout]:
    nodes, ranks = args.simulated_nnodes, args.simulated_nnodes * args.simulated_nproc_per_node
    sharding = [Layout(), *[Layout("optimizer"), Layout("full")] * (ranks > 1)]
    sharding += [Layout("full", nodes)] * (1 < nodes < ranks)  # shards within a machine, copies across machines
    layouts = [x._replace(recompute=flag) for flag in ("", "--keep-attention", "--recompute") for x in sharding]
    for size in (size for size in (2, 4, 8) if args.simulated_nproc_per_node % size == 0):
        if pipelines:
            layouts += [Layout("optimizer", recompute=flag, stages=size) for flag in ("", "--recompute")]
        else:
            layouts += [x._replace(recompute="--recompute", sequence=size) for x in sharding if x.shard == "full"]
    return layouts


def layout_flags(layout: Layout, args: Args) -> str:
    """A team takes the place of several ranks, so more micro-steps keep the global batch the same."""
    team, flags = layout.sequence * layout.stages, [f"--shard {layout.shard}"]
    if layout.copies > 1:
        flags += [f"--replication-factor {layout.copies}"]
    if layout.recompute:
        flags += [layout.recompute]
    if team > 1:
        flags += [f"--{'pipeline-stages' if layout.stages > 1 else 'seq-parallel-size'} {team}"]
        flags += [f"--grad-accum {args.grad_accum * team}"]
    return " ".join(flags)


def waiting(layout: Layout, args: Args) -> float:
    """How much longer a step takes for talking and idling. These are guesses, good only for ranking."""
    across = args.simulated_nnodes > layout.copies
    sharding = {"none": 1.0, "optimizer": 1.01, "full": 1.15 if across else 1.05}[layout.shard]
    return sharding * 1.05 ** math.log2(layout.sequence) * (1 + (1 - 1 / layout.stages) / args.grad_accum)


def plan(build: Callable, step: Callable, args: Args, mesh: Mesh, between_stages: int = 0) -> None:
    """Print what each layout would need, and the flags of the fastest that fits.

    `build(args)` gives the model on the meta device, and the modules that every rank keeps whole, in it or beside it.
    `step(model, those modules, mesh)` gives the loss of one full micro-batch.
    A model that can form a pipeline gives the bytes that pass `between_stages`; any other shares its rows.
    """
    layout_names = "shard replication_factor recompute keep_attention recompute_layers keep_attention_layers "
    layout_names += "seq_parallel_size seq_parallel_ring_size stage_layers virtual_stages pipeline_stages"
    unused(args, "with --plan, which tries every layout", *layout_names.split())
    ranks, room, rows = args.simulated_nnodes * args.simulated_nproc_per_node, 0.9 * args.gpu_memory * 1e9, []
    rehearse = functools.cache(lambda layout: Rehearsal(build, step, layout, args, mesh))
    for layout in progress(candidate_layouts(args, bool(between_stages)), "rehearsing"):
        seen = rehearse(Layout(recompute=layout.recompute, sequence=layout.sequence))
        flops = seen.tally.flops * args.grad_accum * layout.sequence
        memory = seen.memory(layout, ranks, between_stages, args)
        rows.append((flops * waiting(layout, args), flops, memory, layout_flags(layout, args)))
    dtype = str(mesh.dtype).removeprefix("torch.")
    say(f"Estimates for {ranks} GPUs of {args.gpu_memory:g} GB in {dtype}, from shapes alone. Nothing was measured.")
    say(f"{seen.parameters:,} parameters, {seen.trained // 4:,} trained. For each GPU and step, fastest first:\n")
    say(f"{'TFLOP':>9}{'weights':>10}{'optimizer':>10}{'the rest':>10}{'peak GB':>10}  fits  flags")
    for _, flops, parts, flags in sorted(rows):
        sizes = "".join(f"{size / 1e9:>10.3g}" for size in (*parts, sum(parts)))
        say(f"{flops / 1e12:>9.4g}{sizes}  {'yes' if sum(parts) <= room else 'no':<6}{flags}")
    best = next((flags for _, _, parts, flags in sorted(rows) if sum(parts) <= room), None)
    advice = "none fits; try a smaller --batch-size, --lora-rank, --offload-optimizer, or more GPUs"
    say(f"\nTo fit, a layout must leave a tenth of the card for the allocator, NCCL and CUDA.\nbest: {best or advice}")
