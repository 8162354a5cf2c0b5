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

# ruff: noqa: F401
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

from plaintrain.caching import FORMAT_VERSION, _content_hash, atomic, cached, content_hash, digest, flush, stamp
from plaintrain.checkpoints import (
    Damaged,
    checked_state,
    checkpoints,
    checksum,
    newest_whole_checkpoint,
    publish,
    remember_flags,
    stored_flags,
    writing_checkpoint,
)
from plaintrain.cli import (
    Args,
    amount,
    apply_switch,
    boolean,
    count,
    fill_defaults,
    fraction,
    number,
    positive,
    unused,
    warn_unused,
)
from plaintrain.compiling import blocks_to_recompute, set_compiler_switches
from plaintrain.decoding import (
    check_pixels,
    decoding,
    open_picture,
    open_video,
    picture_size,
    read_frames,
    read_picture,
    video_length,
)
from plaintrain.layers import DTYPES
from plaintrain.lora import adapter_config, add_adapters, ends_with, in_adapter, matching_layers
from plaintrain.messages import (
    PlainLines,
    UserError,
    _cleanup,
    entrypoint,
    is_first_rank,
    is_out_of_memory,
    is_watched,
    progress,
    say,
    wait_at_exit,
    warn,
)
from plaintrain.metrics import PEAK_BF16_FLOPS, Metrics, peak_flops, profile_table
from plaintrain.order import _scramble, generator, hold_out, shuffled
from plaintrain.pickles import ArraysOnly, unpickle
from plaintrain.pipelines import Pipeline, Stage, plan_stages, relay
from plaintrain.planner import Layout, candidate_layouts, layout_flags, waiting
from plaintrain.ranks import check_layout, join, keep_freed_memory, name_this_attempt, ring_size, sequence_size
from plaintrain.reading import (
    DEEPEST_NESTING,
    LONGEST_LINE,
    MOST_PIXELS,
    Skips,
    media_path,
    nesting,
    parse_json,
    read_json,
    read_lines,
    read_rows,
    read_text,
    text_encoding,
    write_json,
)
from plaintrain.shared_flags import add_team_flags, check_pipeline_flags, check_shared_flags, dtype_name, optimizer_name
from plaintrain.sources import MODEL_FILES, Source, find_folder, lasting_name, open_model, read_weights, stored_adapter
from plaintrain.tensor_files import Weights, local, read_tensors, whole, write_cached, write_tensors
from plaintrain.weights import (
    LAYERS,
    assign,
    first_adapter_value,
    left_over,
    load_weights,
    make_room,
    my_rows,
    parameters,
    peft_name,
    save_merged,
    stored_value,
    trained,
)

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


# ---- Errors and messages ---------------------------------------------------------------------------------------------


# ---- Flags -----------------------------------------------------------------------------------------------------------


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


OPTIMIZERS = {  # name: the method of `Optimizer` that does the work
    "adamw": "adamw", "muon": "muon", "sgd": "sgd", "lamb": "lamb", "adam": "adam", "lambnobiascorrection": "lamb",
}  # fmt: skip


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


# ---- Files -----------------------------------------------------------------------------------------------------------


# ---- Pictures and videos ---------------------------------------------------------------------------------------------


# ---- Models: opening and loading -------------------------------------------------------------------------------------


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


# ---- Models: what is done to them from outside -----------------------------------------------------------------------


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


def source_files(script: Path) -> dict[Path, Path]:
    """All that a fork needs, by its place in the fork."""
    files = {Path(file.name): file for file in (script, Path(__file__), Path(kernels.__file__))}
    for module in sorted(Path(background.__file__).parent.glob("*.py")):
        if not re.fullmatch(r"dist|kernels|train_.*", module.stem):  # a wheel keeps these in the folder too
            files[Path("plaintrain", module.name)] = module
    return files


# ---- Metrics and profiles --------------------------------------------------------------------------------------------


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
