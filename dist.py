"""What must agree across ranks. Nothing here names a model, and one process is simply a world of one rank.

    flags         the parser, and the flags that all trainers share
    ranks         `setup` gives a Mesh: who am I, on what device, in which precision
    files         text, pictures and videos as people save them; caches; safetensors written a tensor at a time
    models        open a Hugging Face folder; add adapters; recompute, compile, shard; load weights
    gradients     summed over ranks while backward still runs, then clipped
    optimizer     AdamW, SGD, LAMB and Muon, replicated or sharded
    data order    one shuffled stream, cut the same way for any number of ranks
    the run       its folder, metrics and checkpoints

One rule holds throughout: a step depends on the global batch alone. Each rank divides its summed loss by the weight
of the whole step, and gradients are added, never averaged. To add an optimizer, add a method to `Optimizer`.
"""

from __future__ import annotations

import argparse
import bisect
import codecs
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import importlib.util
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, TypeVar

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
from torch.optim.adamw import adamw
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed from a wheel
    from . import kernels

if TYPE_CHECKING:
    from PIL.Image import Image

FORMAT_VERSION = 1  # of checkpoints and caches
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Args = argparse.Namespace
T = TypeVar("T")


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
        except torch.OutOfMemoryError:
            message = "out of memory. Try a smaller --batch-size with more --grad-accum, --recompute, or --shard full"
        if not is_first_rank():
            time.sleep(5)  # usually rank 0 has the same error, and torchrun ends us before we can repeat it
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(2)

    return wrapped


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, file: TextIO | None = None) -> None:
    """Print once for the whole job, above any progress bar."""
    if is_first_rank():
        tqdm.write(message, file=file or sys.stdout)
        (file or sys.stdout).flush()


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


def progress(items: Iterable | None, what: str, **options: Any) -> tqdm:
    """A bar with the time left, where a person is watching. A log file gets none."""
    shown = is_first_rank() and sys.stderr.isatty()
    return tqdm(items, desc=what, disable=not shown, leave=False, dynamic_ncols=True, **options)


# ---- Flags -----------------------------------------------------------------------------------------------------------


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

    def section(self, title: str) -> Callable[..., None]:
        """Return `flag(name, *other_spellings, **argparse_options)`, which declares flags under this heading."""
        if title not in self.sections:
            self.sections[title] = self.add_argument_group(title)

        def flag(name: str, *spellings: str, **options: Any) -> None:
            self.aliases.update(dict.fromkeys(spellings, name))
            if options.get("type") is boolean:
                options = {"nargs": "?", "const": True, "default": False, "metavar": "BOOL", **options}
            elif "choices" in options:
                options = {"type": str.lower, "metavar": "|".join(map(str, options["choices"])), **options}
            if options.get("default") not in (None, False, []):
                options["help"] += " (default: %(default)s)"
            self.sections[title].add_argument(name, **{"metavar": "X", **options})

        return flag

    def parse(self, argv: list[str] | None) -> Args:
        words, given = [], []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = str(word).partition("=")
            if re.fullmatch(r"--\w[\w-]*", name):
                name = self.aliases.get(name.replace("_", "-"), name.replace("_", "-"))
                given.append(name[2:].replace("-", "_"))
            words.append(name + equals + value)
        args = self.parse_args(words, Args(given=given))
        check_shared_flags(args)
        return args

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def unused(args: Args, reason: str, *names: str) -> None:
    """No flag is ignored in silence: say which of these were typed but cannot apply."""
    if typed := ["--" + name.replace("_", "-") for name in names if name in args.given]:
        warn(f"{', '.join(typed)}: no effect {reason}")


def add_shared_flags(parser: Parser) -> None:
    """Call this after the trainer's own flags. Where a default is None, the trainer or `setup` chooses one."""
    flag = parser.section("everyday")
    flag("--out-dir", "--output-dir", "--checkpoint-output-dir", type=Path, help="default: a new folder under out/")
    flag("--steps", "--training-steps", "--train-steps", type=positive, help="length in optimizer steps")
    flag("--epochs", type=amount, help="length in passes over the data (default: 1); with --steps the shorter wins")
    flag("--batch-size", type=positive, help="samples per rank per micro-step")
    flag("--grad-accum", "--gradient-accumulation", "--gradient-accumulation-steps", type=positive, default=1,
         help="micro-steps per optimizer step")  # fmt: skip
    flag("--optimizer", choices=["adamw", "muon", "sgd", "lamb"], default="adamw", help="muon needs the fewest steps")
    flag("--lr", "--learning-rate", type=amount, help="peak learning rate; the default suits the model and optimizer")
    flag("--resume", "--resume-training-from-checkpoint", type=boolean, help="go on from --out-dir's newest checkpoint")
    flag("--eval-only", type=boolean, help="write one val_loss row for --model on --val-data, and stop")
    flag("--prompt", help="generate from --model, and stop")
    flag("--seed", type=number(int, 0, 2**63), default=1234, help="for first weights, data order and noise")

    flag = parser.section("data")
    flag("--val-fraction", type=fraction, help="the share of --data to hold out (default: 5%%, up to a cap)")
    flag("--skip-limit", type=amount, default=0.1, help="stop if more than this share of the samples is unusable")

    flag = parser.section("optimizer")
    flag("--lr-schedule", choices=["constant", "linear", "cosine", "wsd"], default="wsd", help="shape after warm-up")
    flag("--warmup-steps", "--lr-warmup-steps", type=count, help="default: 5%% of the run")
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
    flag("--dtype", "--mixed-precision", "--model-dtype", type=dtype_name, choices=["auto", *DTYPES], default="auto",
         help="of matmuls; auto is bf16 where the hardware has it")  # fmt: skip
    flag("--loss-scaling", type=number(float, 1), help="fp16: a fixed loss scale (default: it adapts)")
    flag("--compile", "--jit-compile", type=boolean, default=None, help="default: on for runs long enough to gain")
    flag("--shard", choices=["none", "optimizer", "full"], default="none", help="what the ranks split between them")
    flag("--replication-factor", type=positive, help="copies of the model; with --shard full, each is sharded")
    flag("--recompute", "--gradient-checkpointing", "--recompute-checkpoint-every-layer", type=boolean,
         help="redo each block in backward instead of storing its activations")  # fmt: skip
    flag("--recompute-layers", "--recompute-checkpoint-layers", type=count, nargs="+", help="only these blocks, from 0")
    flag("--keep-attention", "--recompute-skip-core-attention", type=boolean, help="recompute all but attention")
    flag("--deterministic", "--use-deter-comp", type=boolean, help="repeat bit for bit on a GPU too, a little slower")
    flag("--allow-tf32", type=boolean, help="let fp32 matmuls use a GPU's tensor cores")
    flag("--num-workers", type=count, default=2, help="threads that prepare batches ahead; 0 for none")
    flag("--pin-memory", type=boolean, default=True, help="copy batches to a GPU without making the host wait")
    flag("--cache-dir", "--cache-root", type=Path, help="for prepared data (default: ~/.cache/plaintrain)")
    flag("--timeout", "--nccl-timeout", type=positive, default=1800, help="seconds to wait for another rank")

    flag = parser.section("logs and checkpoints")
    flag("--log-every", "--log-steps", type=positive, default=10, help="steps between rows of metrics.jsonl")
    flag("--eval-every", "--validation-steps", type=count, default=500, help="steps; 0: at the start and end only")
    flag("--save-every", "--save-per-steps", "--checkpointing-steps", type=count, default=500, help="0: at the end")
    flag("--keep-last", "--checkpointing-limit", type=count, default=3, help="checkpoints to keep; 0 keeps all")
    flag("--report-to", choices=["plot", "tensorboard", "wandb"], nargs="+", default=[], help="besides metrics.jsonl")
    flag("--tracker-name", default="plaintrain", help="wandb project")
    flag("--sub-tracker-name", help="wandb run name (default: the folder's name)")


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
    args.training = not args.eval_only and args.prompt is None
    args.cache_dir = args.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plaintrain")
    training_only = "steps epochs grad_accum optimizer lr lr_schedule warmup_steps weight_decay grad_clip beta1 resume "
    training_only += "recompute recompute_layers keep_attention lora_rank log_every eval_every save_every keep_last "
    training_only += "min_lr_ratio decay_fraction beta2 eps lr_scale_modules weight_decay_exclude_modules loss_scaling"
    for applies, reason, names in [
        (args.training, "when nothing is trained", training_only),
        (args.prompt is None, "with --prompt", "data val_data val_fraction skip_limit batch_size report_to"),
        (not args.val_data, "with --val-data", "val_fraction"),
        (args.optimizer == "muon", "without --optimizer muon", "muon_momentum ns_steps matched_adamw_rms"),
        (args.optimizer != "sgd", "with --optimizer sgd", "beta2 eps"),
        (args.lr_schedule == "wsd", "without --lr-schedule wsd", "decay_fraction"),
        (args.lr_schedule != "constant", "with --lr-schedule constant", "min_lr_ratio"),
        (args.lr_scale_modules, "without --lr-scale-modules", "lr_mult"),
        ("lr_mult" in args.given, "without --lr-mult", "lr_scale_modules"),
        ("wandb" in args.report_to, "without --report-to wandb", "tracker_name sub_tracker_name"),
    ]:
        if not applies:
            unused(args, reason, *names.split())


def fill_defaults(args: Args, **defaults: Any) -> None:
    """For defaults that depend on the model or on other flags."""
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


# ---- Ranks -----------------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Mesh:
    rank: int = 0
    size: int = 1
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32  # of matmuls and frozen weights; trained weights stay fp32
    pin_memory: bool = True
    hosts: Any = None  # a gloo group: hosts agree through it without waiting for their GPUs
    shards: DeviceMesh | None = None  # (copies, shards) under --shard full

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def sum(self, value: float) -> float:
        total = torch.tensor(float(value), dtype=torch.float64)
        if self.size > 1:
            comm.all_reduce(total, group=self.hosts)
        return total.item()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            comm.all_gather_object(values, value, group=self.hosts)
        return values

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

    def put(self, batch: Any) -> Any:
        """Move a named tuple's tensors to the device, without making the host wait."""
        tensors = {name: x for name, x in batch._asdict().items() if isinstance(x, Tensor)}
        if self.device.type == "cuda" and self.pin_memory:
            tensors = {name: x.pin_memory() if x.is_cpu else x for name, x in tensors.items()}
        return batch._replace(**{name: x.to(self.device, non_blocking=True) for name, x in tensors.items()})


def setup(args: Args) -> Mesh:
    """Join the other ranks, if torchrun started any, and set this process up for speed."""
    mesh = Mesh(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), pin_memory=args.pin_memory)
    if torch.cuda.is_available():
        mesh.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (cards := torch.cuda.device_count()):
            raise UserError(f"there are more ranks than GPUs; use --nproc-per-node {cards}")
        torch.cuda.set_device(mesh.device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.allow_tf32
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        unused(args, "without a GPU", "allow_tf32", "pin_memory")
        keep_freed_memory()
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
    mesh.dtype = DTYPES.get(args.dtype, torch.bfloat16 if has_bf16 else torch.float32)
    if mesh.dtype != torch.float16:
        unused(args, "without --dtype fp16", "loss_scaling")
    if args.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        _cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)

    copies = args.replication_factor or (1 if args.shard == "full" else mesh.size)
    if mesh.size % copies or (args.shard != "full" and copies != mesh.size):
        raise UserError(f"--replication-factor must be the {mesh.size} ranks or, with --shard full, divide them")
    if mesh.size == 1:
        unused(args, "on one rank", "shard", "timeout")
        return mesh
    timeout = timedelta(seconds=args.timeout)
    if not comm.is_initialized():
        store, *_ = next(comm.rendezvous("env://", timeout=timeout))
        # After a restart torchrun's store still holds the addresses of the ranks that died.
        store = comm.PrefixStore("attempt" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = "nccl" if mesh.device.type == "cuda" else "gloo"
        comm.init_process_group(backend, store=store, rank=mesh.rank, world_size=mesh.size, timeout=timeout)
        # Not after an error: the others may be inside a collective, and leaving it would hang or bury our message.
        _cleanup.push(lambda kind, *_: comm.destroy_process_group() if kind in (None, SystemExit) else None)
    mesh.hosts = comm.new_group(backend="gloo", timeout=timeout)
    if args.shard == "full":
        grid = copies, mesh.size // copies
        mesh.shards = init_device_mesh(mesh.device.type, grid, mesh_dim_names=("copy", "shard"))
    return mesh


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system when freed, so each step would fault all its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take large blocks from the heap too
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


def local(x: Tensor) -> Tensor:
    """The part of x that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    """All of x. Every rank must ask."""
    return x.full_tensor() if isinstance(x, DTensor) else x


# ---- Files -----------------------------------------------------------------------------------------------------------


def read_text(path: Path) -> Iterator[str]:
    """Stream a text file in pieces, however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ending."""
    encoding = text_encoding(path)
    try:
        with open(path, encoding=encoding) as file:
            while piece := file.read(1 << 16):
                if "\0" in piece:
                    raise UserError(f"{path} holds zero bytes, so it is not text; if it should be, save it as UTF-8")
                yield piece
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding} text; save it as UTF-8") from error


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


def read_lines(path: Path, longest: int = 1 << 28) -> Iterator[tuple[int, str]]:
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
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON ({error})") from error


def read_json(path: Path) -> dict:
    if not isinstance(value := parse_json("".join(read_text(path)), path), dict):
        raise UserError(f"{path} should hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_rows(path: Path, skips: Skips) -> Iterator[tuple[str, dict]]:
    """Yield ("file, row n", object) from JSON lines or from one JSON document, whatever the file's name says."""
    opening = next(read_text(path), "").lstrip()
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
        lines = [f"{where}: {reason}" for where, reason in self.reasons.items()]
        listing = "\n  ".join(["", *lines[:20], *[f"... and {len(lines) - 20} more"] * (len(lines) > 20)])
        summary = f"{len(lines)} of {len(lines) + good} samples"
        if lines and (not good or len(lines) > max(1, self.limit * (len(lines) + good))):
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
def cached(path: Path, key: str, build: Callable[[Path], dict]) -> Iterator[dict]:
    """Yield the notes that `build(file)` returned when it made `path`, building again only if `key` has changed.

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
        if not path.exists() or found != (FORMAT_VERSION, key, path.stat().st_size):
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
    with open(path if is_first_rank() else os.devnull, "wb") as file, torch.no_grad():
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            x = fetch(name) if fetch else whole(tensors[name])
            if is_first_rank():
                file.write(x.detach().to("cpu", tensors[name].dtype).flatten().view(torch.uint8).numpy().data)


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


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height as shown, from the header alone."""
    from PIL import Image

    with decoding(path), Image.open(path) as image:
        return image.size[::-1] if image.getexif().get(0x0112) in (5, 6, 7, 8) else image.size  # turned on its side


def read_picture(path: Path) -> Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with decoding(path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    with decoding(path), av.open(str(path.resolve()), options={"protocol_whitelist": "file"}) as container:
        if not container.streams.video:
            raise UserError(f"{path} holds no video")
        yield container, container.streams.video[0]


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
    """A file named in a data row, which may have been written on Windows."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise UserError(f"{name!r} is not a file name")
    if re.match(r"https?://", name):
        raise UserError(f"{name} is a web address; download the file and give its path")
    return folder / name if (folder / name).exists() else folder / name.replace("\\", "/")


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
    from huggingface_hub import snapshot_download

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


def remember_flags(args: Args, folder: Path, *names: str) -> None:
    """A checkpoint is best used as it was trained: these flags default to the values it was made with."""
    if (path := folder / "trainer_state.json").exists():
        stored = read_json(path).get("flags", {})
        vars(args).update({name: stored[name] for name in names if name in stored and name not in args.given})


def load_weights(
    model: nn.Module, weights: Weights, mesh: Mesh, seed: int, fresh: Callable[..., Tensor] | None = None
) -> None:
    """Give a model built on the meta device its values, a tensor at a time; each rank keeps just its shard.

    A tensor that `weights` lacks comes from `fresh(name, shape, generator)`, so first weights do not depend on ranks.
    """
    model.to_empty(device=mesh.device)
    for name, parameter in model.named_parameters():
        value = stored_value(model, name, weights)
        if value is None and (make := first_adapter_value if ".lora_" in name else fresh):
            value = make(name, parameter.shape, generator(seed, name))
        if value is None:
            raise UserError(f"the weights of --model lack {name}; is the folder complete?")
        if value.shape != parameter.shape:
            raise UserError(f"--model: {name} is {list(value.shape)}, but the config needs {list(parameter.shape)}")
        assign(parameter, value)


def stored_value(model: Any, name: str, weights: Weights) -> Tensor | None:
    """A parameter as the files have it, or made from the weight that they have in its place."""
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
    return None


def first_adapter_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if ".lora_B." in name:  # so a new adapter changes nothing
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=generator) - 1) / math.prod(shape[1:]) ** 0.5


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded by rows."""
    if isinstance(target, DTensor):
        rows = -(-len(value) // target.device_mesh.size(1))
        value = value[rows * target.device_mesh.get_local_rank("shard") :][:rows]
    local(target).copy_(value)


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name, in their resting form: after a forward pass alone, FSDP leaves some gathered copies in their place."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return dict(model.named_parameters())


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parameters(model).items() if parameter.requires_grad}


def save_model(folder: Path, model: nn.Module, config: dict, adapter: dict | None, frozen: Weights) -> None:
    """Write the weights as transformers would or, with an `adapter` config, as peft would. Every rank must call.

    What did not train is copied from `frozen`, the files it came from, since the model may hold it rounded.
    """
    if adapter:
        kept = {name: x for name, x in parameters(model).items() if in_adapter(name, adapter)}
        tensors = {"base_model.model." + peft_name(model, name): x for name, x in kept.items()}
        write_tensors(folder / "adapter_model.safetensors", tensors)
    else:
        named = parameters(model)
        shapes = {name: torch.empty(x.shape, device="meta") for name, x in named.items()}
        write_tensors(
            folder / "model.safetensors", shapes, lambda n: whole(named[n]) if named[n].requires_grad else frozen[n]()
        )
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
    model: nn.Module, blocks: Sequence[nn.Module], args: Args, mesh: Mesh, flops: float = 0, apart: Iterable = ()
) -> None:
    """Recompute, compile and shard each block, in that order. Parameter names stay as they are.

    `flops` is the work of the whole run, which tells whether compiling will pay for itself.
    `apart` are frozen parameters that every rank keeps whole.
    """
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.dtype == torch.float32 and parameter.ndim > 1:
            parameter.data = parameter.data.to(mesh.dtype)  # autocast would only round it again at every use
    chosen = args.recompute_layers or (range(len(blocks)) if args.recompute or args.keep_attention else [])
    if max(chosen, default=0) >= len(blocks):
        raise UserError(f"--recompute-layers {max(chosen)}: the blocks are numbered 0 to {len(blocks) - 1}")
    compiled = should_compile(args, mesh, flops)
    for index, block in enumerate(blocks):
        if index in chosen:
            block.forward = recomputed(block.forward, args.keep_attention)
        if compiled:  # a block at a time: the blocks are alike, so one compilation serves them all
            block.forward = torch.compile(block.forward)
    if mesh.shards:
        policy = MixedPrecisionPolicy(mesh.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        unsharded = set(apart)
        if torch.__version__ < "2.13":  # older FSDP cannot shard integers, such as quantised weights
            unsharded |= {parameter for parameter in model.parameters() if not parameter.is_floating_point()}
        for module in [*blocks, model]:
            sharded = fully_shard(module, mesh=mesh.shards, mp_policy=policy, ignored_params=unsharded)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)


def should_compile(args: Args, mesh: Mesh, flops: float) -> bool:
    on_gpu = mesh.device.type == "cuda"
    compiler = shutil.which(os.environ.get("CC", "gcc") if on_gpu else os.environ.get("CXX", "g++"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    possible = compiler is not None and has_headers and (kernels.triton is not None or not on_gpu)
    if args.compile and not possible:
        raise UserError("--compile needs Python's headers, and g++ on a CPU or gcc and Triton on a GPU")
    seconds = flops / mesh.size / (1e14 if on_gpu else 1e11)  # rough speeds; compiling takes about a minute
    return possible and seconds > (120 if on_gpu else 900) if args.compile is None else args.compile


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


# ---- Gradients -------------------------------------------------------------------------------------------------------


class Gradients:
    """Adds the ranks' gradients up, bucket by bucket, while backward is still at work on earlier layers.

    Under --shard full FSDP does that itself, and only the norm is left to us.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, bucket_size: int = 2**23) -> None:
        self.mesh, self.parameters = mesh, list(trained(model).values())
        self.buckets: list[list[Tensor]] = []
        self.ready: set[Tensor] = set()
        self.sent: list[Any] = []
        self.last_micro_step = False
        if mesh.size > 1 and not mesh.shards:
            for parameter in reversed(self.parameters):  # about the order in which backward reaches them
                if not self.buckets or sum(p.numel() for p in self.buckets[-1]) >= bucket_size:
                    self.buckets.append([])
                self.buckets[-1].append(parameter)
                parameter.register_post_accumulate_grad_hook(self._on_ready)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add this micro-step's gradient. After the `last` one, every rank has the gradient of the global batch."""
        self.last_micro_step = last
        if loss.requires_grad:  # a micro-batch may touch nothing that trains
            loss.backward()
        if last:
            for parameter in self.parameters:
                if parameter.grad is None:  # unused here, but perhaps not on another rank
                    parameter.grad = torch.zeros_like(parameter)
                if parameter not in self.ready:
                    self._on_ready(parameter)
            for transfer in self.sent:
                transfer.wait()
            self.ready, self.sent = set(), []

    def _on_ready(self, parameter: Tensor) -> None:
        if self.last_micro_step:
            self.ready.add(parameter)
        # Strictly in order, so that the ranks' collectives match even if their batches used different parameters.
        while len(self.sent) < len(self.buckets) and self.ready.issuperset(bucket := self.buckets[len(self.sent)]):
            flat = torch.cat([grad(p).flatten() for p in bucket])
            for p, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
                p.grad = part.view_as(p)
            self.sent.append(comm.all_reduce(flat, async_op=True))

    @torch.no_grad()
    def clip(self, max_norm: float, loss_scale: Tensor) -> Tensor:
        """Undo the loss scale and clip, in one pass. Returns the norm before clipping, still on the device."""
        grads = [grad(parameter) for parameter in self.parameters]
        norm = self.mesh.sum_shards(torch.stack(torch._foreach_norm(grads)).square().sum()).sqrt() / loss_scale
        shrink = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1
        torch._foreach_mul_(grads, shrink / loss_scale)
        return norm


def grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return local(parameter.grad)


# ---- Optimizer -------------------------------------------------------------------------------------------------------


def schedule(step: int, steps: int, args: Args) -> float:
    """The share of the peak learning rate for update `step`, counted from 1."""
    warmup = steps // 20 if args.warmup_steps is None else args.warmup_steps
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / max(1, steps - warmup)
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
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class Optimizer:
    """All four methods, under every --shard. State goes by parameter name, so a checkpoint fits any layout.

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
        if mesh.size > 1 and not mesh.shards:
            owned = [slot for slot in self.slots.values() if args.shard == "optimizer" or slot.method == "muon"]
            for slot, owner in zip(owned, balance([slot.parameter.numel() for slot in owned], mesh.size), strict=True):
                slot.owner = owner
        self.groups: dict[tuple, list[Slot]] = {}  # this rank's work; one call updates a whole group
        for slot in self.slots.values():
            if slot.owner in (None, mesh.rank):
                slot.state = {name: torch.zeros_like(slot.parameter) for name in self._state_names(slot)}
                shape = slot.parameter.shape if slot.method == "muon" else ()
                self.groups.setdefault((slot.method, slot.lr, slot.decay, shape), []).append(slot)
        scale = (args.loss_scaling or 2.0**16) if mesh.dtype == torch.float16 else 1.0
        self.adaptive = mesh.dtype == torch.float16 and not args.loss_scaling
        self.counters = torch.tensor([0.0, scale, 0.0, 0.0], device=mesh.device)
        self.updates, self.loss_scale, self.good_streak, self.bad_streak = self.counters

    @staticmethod
    def _plan(model: nn.Module, blocks: Sequence[nn.Module], args: Args, lr: Callable) -> dict[str, Slot]:
        named, slots = trained(model), {}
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
            method = "adamw" if args.optimizer == "muon" and not suits_muon else args.optimizer
            decay = args.weight_decay if p.ndim > 1 and name not in undecayed else 0.0
            slots[name] = Slot(p, method, lr(name) * (args.lr_mult if name in scaled else 1), decay)
        if not any(slot.method == args.optimizer for slot in slots.values()):
            warn("--optimizer muon: no full matrix of a block is trained, so AdamW does all the work")
        return slots

    @staticmethod
    def _state_names(slot: Slot) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] if slot.method in ("adamw", "lamb") else ["momentum"]

    @torch.no_grad()
    def step(self, lr_share: float, grad_norm: Tensor) -> None:
        """Update the weights at this share of their peak rates, and drop the gradients."""
        ok = grad_norm.isfinite().float()
        for (method, lr, decay, shape), slots in self.groups.items():
            weights, grads = [local(slot.parameter) for slot in slots], [grad(slot.parameter) for slot in slots]
            states = [[local(slot.state[name]) for slot in slots] for name in self._state_names(slots[0])]
            for g in grads if method != "adamw" else []:
                g.nan_to_num_(0, 0, 0)  # since 0 * NaN is NaN
            getattr(self, method)(weights, grads, *states, lr * lr_share, decay, ok, *shape)
        owned = [slot for slot in self.slots.values() if slot.owner is not None]
        transfers: list[Any] = [comm.broadcast(slot.parameter.data, slot.owner, async_op=True) for slot in owned]
        for transfer in transfers:
            transfer.wait()
        for slot in self.slots.values():
            slot.parameter.grad = None
        self._count(ok)

    def _count(self, ok: Tensor) -> None:
        self.updates += ok
        self.good_streak.add_(1).mul_(ok)
        # While an fp16 scale can still fall, an overflow is the scale's fault and not a sign of divergence.
        self.bad_streak.add_(self.loss_scale <= 1 if self.adaptive else 1).mul_(1 - ok)
        if self.adaptive:  # halve on overflow, double after 2000 good steps
            self.loss_scale.mul_(torch.where(ok > 0, 1.0 + (self.good_streak % 2000 == 0), 0.5)).clamp_(min=1)

    def adamw(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        adamw(
            ws, gs, means, squares, [], list(self.updates.repeat(len(ws))), fused=True, found_inf=1 - ok, amsgrad=False,
            beta1=self.args.beta1, beta2=self.args.beta2, lr=lr, weight_decay=decay, eps=self.args.eps, maximize=False,
        )  # fmt: skip

    def sgd(self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor) -> None:
        for w, g, momentum in zip(ws, gs, momenta, strict=True):
            momentum.lerp_(g.add_(w, alpha=decay).add_(momentum, alpha=self.args.beta1), ok)
            w.addcmul_(momentum, ok, value=-lr)

    def lamb(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """Adam's direction, with each tensor's step sized to that tensor's own norm (arXiv 1904.00962)."""
        beta1, beta2, t = self.args.beta1, self.args.beta2, self.updates + 1
        for w, g, mean, square in zip(ws, gs, means, squares, strict=True):
            mean.lerp_(g, (1 - beta1) * ok)
            square.lerp_((g * ok).square_(), (1 - beta2) * ok)
            g.copy_(mean / (1 - beta1**t) / ((square / (1 - beta2**t)).sqrt_() + self.args.eps)).add_(w, alpha=decay)
        w_norms, g_norms = self.mesh.sum_shards(torch.stack(torch._foreach_norm(ws + gs)).square()).sqrt().chunk(2)
        for w, g, trust in zip(ws, gs, torch.where(w_norms * g_norms > 0, w_norms / g_norms, 1.0), strict=True):
            w.addcmul_(g, trust * ok, value=-lr)

    def muon(
        self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor, rows: int, cols: int
    ) -> None:
        """Nesterov momentum, orthogonalised, and scaled to the size of an AdamW update (arXiv 2502.16982)."""
        keep, mu = 1 - lr * decay * ok, self.args.muon_momentum
        for g, momentum in zip(gs, momenta, strict=True):
            momentum.mul_(1 - (1 - mu) * ok).addcmul_(g, ok)
            g.add_(momentum, alpha=mu).mul_(ok)
        at_once = max(1, 2**25 // (rows * cols)) * (self.mesh.shards.size(1) if self.mesh.shards else 1)
        for start in range(0, len(ws), at_once):
            updates = self._orthogonalize(torch.stack(gs[start : start + at_once]), rows)
            for w, update in zip(ws[start : start + at_once], updates, strict=True):
                w.mul_(keep).add_(update, alpha=-lr * self.args.matched_adamw_rms * max(rows, cols) ** 0.5)

    def _orthogonalize(self, G: Tensor, rows: int) -> Tensor:
        """G is (matrices, my rows, cols). Sharded ranks swap their rows of all matrices for all rows of a few."""
        run = functools.partial(kernels.orthogonalize, steps=self.args.ns_steps, dtype=self.mesh.dtype)
        if not self.mesh.shards:
            return run(G)
        group, ranks, (matrices, my_rows, _) = self.mesh.shards.get_group("shard"), self.mesh.shards.size(1), G.shape

        def swap(x: Tensor) -> Tensor:
            comm.all_to_all_single(received := x.new_empty(x.shape), x.contiguous(), group=group)
            return received

        # Zeros even the pieces out. They stay zero and do not affect the rest.
        G = nn.functional.pad(G, (0, 0, 0, -(-rows // ranks) - my_rows, 0, -matrices % ranks))
        mine = run(rearrange(swap(G), "(rank m) r c -> m (rank r) c", rank=ranks))
        return swap(rearrange(mine, "m (rank r) c -> (rank m) r c", rank=ranks))[:matrices, :my_rows]

    def save(self, path: Path) -> None:
        slots = {f"{name}.{key}": slot for name, slot in self.slots.items() for key in self._state_names(slot)}

        def fetch(name: str) -> Tensor:
            if name == "counters":
                return self.counters
            slot = slots[name]
            value = whole(slot.state[name.rpartition(".")[2]]) if slot.state else torch.empty_like(slot.parameter)
            if slot.owner is not None:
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
                assign(state, stored[f"{name}.{key}"]())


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


def hold_out(samples: list[T], args: Args, cap: int) -> tuple[list[T], list[T]]:
    """Split off a small part for validation. It does not depend on --seed, so runs stay comparable."""
    size = min(len(samples) // 20, cap) if args.val_fraction is None else round(len(samples) * args.val_fraction)
    held = set(shuffled(np.arange(size), len(samples), seed=0).tolist())
    train, val = [x for i, x in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]
    if not (train if args.training else val):
        raise UserError(f"no samples are left to {'train' if args.training else 'validate'} on; see --val-fraction")
    return train, val


def deal(samples: Sequence[int], micro_steps: int, mesh: Mesh) -> list[list[int]]:
    """This rank's share of a global batch, for each micro-step. A short batch leaves some shares empty."""
    return [list(samples[i * mesh.size + mesh.rank :: micro_steps * mesh.size]) for i in range(micro_steps)]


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
    at_once = args.batch_size * mesh.size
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


def newest_whole_checkpoint(folder: Path) -> tuple[Path | None, dict]:
    """Its path and state. Damaged ones on the way are set aside under another name, never deleted."""
    for path in checkpoints(folder):
        try:
            state = read_json(path / "trainer_state.json")
            if state["format_version"] > FORMAT_VERSION:
                break
            damaged = [name for name, value in state["checksums"].items() if checksum(path / name) != value]
            if not damaged:
                return path, state
            reason = f"{damaged[0]} has changed"
        except (UserError, FileNotFoundError, KeyError, TypeError) as error:
            reason = str(error)
        aside = path.rename(path.with_name(f"damaged-{path.name}-{os.urandom(2).hex()}"))
        warn(f"{path} is damaged ({reason}). It is now {aside.name}; going on from before it")
    else:
        return None, {}
    raise UserError(f"{path} was written by a newer plaintrain; upgrade to resume it")


def publish(partial: Path, path: Path, state: dict, keep_last: int) -> None:
    """Seal a finished checkpoint. One rename makes it appear, and only then may older ones go."""
    files = sorted(file for file in partial.rglob("*") if file.is_file())
    sums = {str(file.relative_to(partial)): checksum(file) for file in files if file.suffix == ".safetensors"}
    write_json(partial / "trainer_state.json", {"format_version": FORMAT_VERSION, **state, "checksums": sums})
    for written in [*partial.rglob("*"), partial]:
        flush(written)
    partial.rename(path)
    flush(path.parent)
    for old in checkpoints(path.parent)[keep_last:] if keep_last else []:
        shutil.rmtree(old.rename(partial))  # renamed first, so that a half-deleted one is never taken for whole


# ---- Metrics ---------------------------------------------------------------------------------------------------------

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


# ---- The run ---------------------------------------------------------------------------------------------------------


class Run:
    """Where a run stands, and its folder: what is due at this step, metrics, checkpoints, and stopping on a signal."""

    def __init__(self, args: Args, mesh: Mesh, samples: int, identity: dict, script: str) -> None:
        """`identity` holds what must not change between a checkpoint and its resumption. Nothing is written yet."""
        self.args, self.mesh, self.samples, self.script = args, mesh, samples, Path(script)
        self.identity = json.loads(json.dumps(identity | {"--seed": args.seed, "--optimizer": args.optimizer}))
        self.folder: Path = args.out_dir or Path("out", time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex())
        self.folder, self.checkpoint, state = mesh.first(self._inspect)
        self.step, self.position, self.tokens = (state.get(name, 0) for name in ("step", "position", "tokens"))
        self.tokens *= mesh.rank == 0  # each rank counts its own, and they are added up when needed
        self.global_batch = args.batch_size * args.grad_accum * mesh.size
        epochs = args.epochs or (math.inf if args.steps else 1)
        by_steps = self.position + (args.steps - self.step) * self.global_batch if args.steps else math.inf
        self.end = max(self.position, math.ceil(min(epochs * samples, by_steps)))  # a position in the sample stream
        self.steps = self.step + math.ceil((self.end - self.position) / self.global_batch)
        self.signal, self.stopping = 0, False

    def _inspect(self) -> tuple[Path, Path | None, dict]:
        if not (self.folder / "metrics.jsonl").exists() and not checkpoints(self.folder):
            self.locked = False
            return self.folder, None, {}
        if not (self.args.resume and self.args.training):
            raise UserError(f"--out-dir {self.folder} already holds a run; add --resume to go on, or name another")
        self._lock()
        path, state = newest_whole_checkpoint(self.folder)
        for name, now in self.identity.items():
            if (before := state.get("identity", {}).get(name, now)) != now:
                advice = f"Use the same flags, or start a new run with --model {path} and another --out-dir"
                raise UserError(f"--resume: {name} was {before} and is now {now}. {advice}")
        return self.folder, path, state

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
        for file in self.script, Path(__file__), Path(kernels.__file__):
            copy = self.folder / "source" / file.name
            if copy.exists() and copy.read_bytes() != file.read_bytes():  # edited since the run began: keep both
                copy = copy.parent / f"from-step-{self.step}" / file.name
            with atomic(copy) as partial:
                partial.write_bytes(file.read_bytes())
        return {row["step"] for row in self.metrics.rows if "val_loss" in row}

    def start(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Take the folder and restore the optimizer. From here on SIGTERM and Ctrl-C wait for the end of the step."""
        self.validated = self.mesh.first(self._open)
        device = torch.cuda.get_device_name() if self.mesh.device.type == "cuda" else "CPU"
        say(f"device: {self.mesh.size} x {device}, {str(self.mesh.dtype).removeprefix('torch.')}")
        if optimizer is None:
            return
        self.optimizer, size = optimizer, sum(p.numel() for p in trained(model).values())
        say(f"plan:   {self.steps:,} steps of {self.global_batch} samples, {size:,} weights trained, in {self.folder}")
        if self.checkpoint:
            optimizer.load(self.checkpoint / "optimizer.safetensors")
            say(f"resuming from {self.checkpoint}")
        if threading.current_thread() is threading.main_thread():
            for kind in signal.SIGTERM, signal.SIGINT:
                _cleanup.callback(signal.signal, kind, signal.signal(kind, self._on_signal))

    def _on_signal(self, kind: int, frame: Any) -> None:
        if self.signal == kind == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = kind

    def batches(self, make: Callable[[list[int]], T]) -> Iterator[list[T]]:
        """For each step that is left, this rank's micro-batches, built by `make(sample numbers)`."""

        def build(start: int) -> list[T]:
            samples = shuffled(np.arange(start, min(start + self.global_batch, self.end)), self.samples, self.args.seed)
            return [make(share) for share in deal(samples.tolist(), self.args.grad_accum, self.mesh)]

        self.bar = _cleanup.enter_context(progress(None, "training", initial=self.step, total=self.steps, unit="step"))
        self.clock, self.recent_tokens, self.recent_flops = time.perf_counter(), 0, 0.0
        for batches in prefetch(build, range(self.position, self.end, self.global_batch), self.args.num_workers):
            self.step, self.position = self.step + 1, min(self.position + self.global_batch, self.end)
            # Dropout restarts from the step's own seed, so a checkpoint need not hold any random state.
            seed = generator(self.args.seed, self.step, self.mesh.rank).initial_seed()
            (torch.cuda.manual_seed if self.mesh.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
            yield batches
        self.bar.close()

    def due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    @property
    def save_due(self) -> bool:
        return self.due(self.args.save_every) or self.stopping

    @property
    def eval_due(self) -> bool:
        """Also before the first step, so that a fault in validation shows at once and not hours later."""
        return (self.step == 0 or self.due(self.args.eval_every)) and self.step not in self.validated

    def log_step(self, loss: Tensor, grad_norm: Tensor, lr: float, tokens: int, flops: float = 0) -> None:
        """Count this rank's part of a step. Only a step that logs or saves reads anything from the device."""
        self.tokens, self.recent_tokens = self.tokens + tokens, self.recent_tokens + tokens
        self.recent_flops += flops
        self.stopping = self.mesh.sum(self.signal) > 0  # all ranks must stop after the same step
        self.bar.update()
        if not (self.step == 1 or self.due(self.args.log_every) or self.save_due):
            return
        if (bad := int(self.optimizer.bad_streak)) >= 5:
            advice = "The weights never took them, and earlier checkpoints stand. Try a lower --lr, or --dtype bf16"
            raise UserError(f"the {bad} steps up to step {self.step} had gradients that were not finite. {advice}")
        if self.step == 1 or self.due(self.args.log_every):
            own = [loss.item(), self.tokens, self.recent_tokens, self.recent_flops]
            total_loss, total, recent, recent_flops = map(sum, zip(*self.mesh.gather(own), strict=True))
            seconds, peak = time.perf_counter() - self.clock, peak_flops(self.mesh)
            row = {"loss": total_loss, "lr": lr, "grad_norm": grad_norm.item(), "tokens": total}
            row |= {"tokens_per_s": recent / seconds} | ({"mfu": recent_flops / seconds / peak} if peak else {})
            self.clock, self.recent_tokens, self.recent_flops = time.perf_counter(), 0, 0.0
            self._write(row)
            summary = f"loss {total_loss:.4f}, {row['tokens_per_s']:,.0f} tokens/s"
            self.bar.set_postfix_str(summary)
            if self.bar.disable:
                left = (self.steps - self.step) * seconds / (1 if self.step == 1 else self.args.log_every)
                say(f"step {self.step}/{self.steps}: {summary}, {tqdm.format_interval(left)} left")

    def _write(self, values: dict[str, float]) -> None:
        if self.mesh.rank == 0:
            self.metrics.write(self.step, values)

    def log_validation(self, val_loss: float, **others: float) -> None:
        self._write({"val_loss": val_loss, **others})
        say(f"step {self.step}: val_loss {val_loss:.4f}" + "".join(f", {k} {v:.4f}" for k, v in others.items()))

    def sample_path(self, suffix: str) -> Path:
        (self.folder / "samples").mkdir(exist_ok=True)
        return self.folder / "samples" / f"step-{self.step}{suffix}"

    def save(self, export: Callable[[Path], None]) -> None:
        """Write a checkpoint, with the model's files from `export(folder)`. If a signal asked for it, exit."""
        partial, path = self.folder / ".checkpoint.partial", self.folder / f"checkpoint-{self.step}"
        state = {"step": self.step, "position": self.position, "tokens": int(self.mesh.sum(self.tokens))}
        state |= {"identity": self.identity, "flags": vars(self.args)}
        try:
            if self.mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed while saving
                partial.mkdir()
            export(partial)
            self.optimizer.save(partial / "optimizer.safetensors")
            self.mesh.first(lambda: publish(partial, path, state, self.args.keep_last))
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(f"could not write {path} ({error}). Earlier checkpoints stand: --resume") from error
        self.checkpoint = path
        if self.stopping:
            say(f"stopped and saved {path}. To go on, add: --resume --out-dir {shlex.quote(str(self.folder))}")
            raise SystemExit(128 + max(self.mesh.gather(self.signal)))

    def finish(self, *flags: str) -> None:
        """Say where the result is, and the command that tries it."""
        command = ["python", "-m", f"{__package__}.{self.script.stem}"] if __package__ else ["python", self.script.name]
        say(f"done: {self.checkpoint}\ntry:  {shlex.join([*command, *flags])}")
