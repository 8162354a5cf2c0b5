"""How ranks train one model together, in the order of a step. One process is a world of one rank.

    mesh                who am I, on what device, and with which ranks do I share a batch
    build and shard     recompute, compile and FSDP, applied to a finished model from outside
    batches             one shuffled stream, cut the same way for any number of ranks
    gradients           DDP: all-reduced while backward still runs, then clipped
    optimizer           AdamW, SGD, LAMB and Muon; replicated, or with ZeRO-1
    sequence parallel   Ulysses and ring attention; skip this on a first reading

One rule holds throughout: a step depends on the global batch alone. Each rank divides its summed
loss by the weight of the whole step, and gradients are added, never averaged.

On a first reading, take "Gradients" and "Optimizer". `Mesh` is in plaintrain/ranks/. `comm` is torch.distributed.
To change how gradients meet: `Gradients._send_next_bucket` or, under FSDP, `apply_fsdp`.
To add an optimizer: give any torch one as --optimizer FILE.py:NAME (examples/lion.py). Or add a
method to `Optimizer`, and name it in OPTIMIZERS and its state in `_state_names`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as comm
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed from a wheel
    from . import kernels

from plaintrain import backends, compiling, order, ranks, runs, stopping
from plaintrain.checkpoints import optimizer_state
from plaintrain.cli import Args, is_torch_optimizer, unused
from plaintrain.layers import DTYPES, compute_dtype
from plaintrain.messages import UserError, progress, warn
from plaintrain.parameters import grad, trained
from plaintrain.ranks import Mesh as Mesh
from plaintrain.ranks import RankGroup as RankGroup
from plaintrain.runs.tallies import Max as Max
from plaintrain.runs.tallies import Mean as Mean
from plaintrain.tensor_files import local

T = TypeVar("T")


# ---- Mesh ----------------------------------------------------------------------------------------


def setup(args: Args) -> Mesh:
    """Take a device, and join the other ranks, if torchrun started any."""
    if args.plan:  # the machine that it is planned for is not this one
        return Mesh(dtype=DTYPES.get(args.dtype, torch.bfloat16))
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    mesh = Mesh(rank, size, pin_memory=args.pin_memory)
    ranks.take_device(args, mesh)
    ranks.set_switches(args, mesh)
    team_size, ring_size, copies = ranks.check_layout(args, size)
    if size == 1:
        return mesh

    from plaintrain.ranks import joining

    timeout = timedelta(seconds=args.timeout)
    if not comm.is_initialized():
        joining.join(mesh, timeout)
    mesh.hosts = joining.host_group(timeout)
    mesh.overlap = not ranks.shares_the_wire(args)
    mesh.everyone = RankGroup(range(size), rank, comm.new_group(timeout=timeout), mesh.hosts)
    mesh.team = mesh.my_group(np.arange(size).reshape(-1, team_size), timeout)
    if ranks.sequence_size(args) > 1:  # Ulysses sends most, so its ranks are the closest neighbours
        grid = np.arange(size).reshape(-1, ring_size, team_size // ring_size)
        mesh.ulysses = mesh.my_group(rearrange(grid, "dp ring u -> (dp ring) u"), timeout)
        mesh.ring = mesh.my_group(rearrange(grid, "dp ring u -> (dp u) ring"), timeout)
        mesh.zigzag = args.seq_parallel_ring_type == "zigzag_ring_varlen"
    if args.shard == "full":
        mesh.shards = joining.fsdp_grid(mesh, copies, timeout)
    return mesh


# ---- Build and shard -----------------------------------------------------------------------------


def prepare(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    args: Args,
    mesh: Mesh,
    flops: float = 0,
    apart: Iterable = (),
    steps: int = 0,
    frozen_blocks: Sequence[nn.Module] = (),
    dynamic: bool | None = None,
    unrounded: Iterable = (),
    methods: Sequence[str] = (),
) -> None:
    """Recompute, compile and shard each block, in that order. Parameter names stay as they are.

    `flops` and `steps` are those of the whole run, and tell whether compiling will pay for itself.
    `apart` are parameters that every rank keeps whole. `frozen_blocks`, and these `methods`, are only compiled.
    With `dynamic`, one compilation serves sequences of any length. Frozen matrices are
    held in the dtype of the matmuls, but for those that are `unrounded`.
    """
    for parameter in set(model.parameters()) - set(unrounded):
        if not parameter.requires_grad and parameter.dtype == torch.float32 and parameter.ndim > 1:
            parameter.data = parameter.data.to(mesh.dtype)  # or autocast would round it at each use

    for index, keep_attention in compiling.blocks_to_recompute(args, len(blocks)).items():
        recompute = functools.partial(recomputed, keep_attention=keep_attention)
        compiling.wrap_forward(blocks[index], recompute)

    block_passes = steps and steps * args.grad_accum * len(blocks)
    if compiling.start_compiler(args, mesh, flops, block_passes):
        options = compiling.inductor_options(mesh.device.type == "cuda", dynamic)
        for block in [*blocks, *frozen_blocks]:  # they are alike, so one compilation serves many
            compiling.wrap_forward(block, functools.partial(torch.compile, dynamic=dynamic, options=options))
        for name in methods:
            compiling.wrap_forward(model, torch.compile, name)

    if args.profile:
        for index, block in enumerate(blocks):
            compiling.wrap_forward(block, torch.profiler.record_function(f"block {index}"))

    if mesh.shards:
        apply_fsdp(model, blocks, set(apart), mesh)


def recomputed(forward: Callable, keep_attention: bool) -> Callable:
    """Activation checkpointing: keep only the inputs, and run `forward` again during backward."""

    def policy(ctx: object, operator: object, *inputs: object, **options: object) -> CheckpointPolicy:
        if "attention" in str(operator):
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    options: dict[str, Any] = {}
    if keep_attention:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)

    def run(*inputs: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*inputs, **keywords)
        return checkpoint(forward, *inputs, use_reentrant=False, **options, **keywords)

    return run


def apply_fsdp(model: nn.Module, blocks: Sequence[nn.Module], apart: set, mesh: Mesh) -> None:
    """Each rank keeps a slice of every weight, and a block's are all-gathered while it runs."""
    assert mesh.shards is not None
    if torch.__version__ < "2.13":  # older FSDP cannot shard integers, such as quantised weights
        apart = apart | {x for x in model.parameters() if not x.is_floating_point()}
    policy = MixedPrecisionPolicy(mesh.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units = [block for block in blocks if set(block.parameters()) - apart]
    for module in [*units, model]:
        unit = fully_shard(module, mesh=mesh.shards["shard"], mp_policy=policy, ignored_params=apart)
        unit.set_gradient_divide_factor(1.0)  # added, not averaged
        unit.set_force_sum_reduction_for_comms(True)
        if mesh.shards.size(0) > 1:  # hybrid sharding; `Gradients` puts this off to a step's end
            unit.set_all_reduce_hook(mesh.sum_copies)


@contextmanager
def inference(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    """No dropout, no gradients, and no compiling: shapes vary too much here for that to pay."""
    was_training = model.training
    model.eval()
    with torch.no_grad(), mesh.autocast(), torch.compiler.set_stance("force_eager"):
        yield
    model.train(was_training)


def plan(build: Callable, step: Callable, args: Args, mesh: Mesh, between_stages: int = 0) -> None:
    """--plan: print what each layout would need, and the flags of the fastest that fits."""
    from plaintrain import planner

    dry_run = functools.partial(planner.DryRun, build, step, prepare=prepare, optimizer=Optimizer)
    planner.print_plan(dry_run, args, mesh, between_stages)


# ---- Batches -------------------------------------------------------------------------------------


class Run(runs.BaseRun):
    """A run is a stretch of one endless, shuffled stream of samples, in global batches.

    Its base class keeps the books: metrics (`log_step`), checkpoints (`save`), and resuming.
    """

    shared_files = (Path(__file__), Path(kernels.__file__))  # kept in source/ with the trainer

    def batches(
        self,
        make: Callable[[list[int]], T],
        costs: np.ndarray | None = None,
        renew: Callable | None = None,
        every: int = 1,
    ) -> Iterator[list[T]]:
        """For each step that is left, this rank's micro-batches, built by `make(sample numbers)`.

        It advances `step`, which in the loop's body is the number of the update, from 1.
        With each sample's `costs`, they are balanced. `renew(micro-batches, step)` is for data that
        the model itself makes. It runs for `every` steps at once, with no checkpoint between them.
        """

        progress = self.progress

        def shares(start: int) -> list[list[int]]:
            if self.args.overfit:
                start = 0
            positions = np.arange(start, min(start + progress.global_batch, progress.end))
            samples = order.shuffled(positions, progress.samples, self.args.seed).tolist()
            return shard_batch(samples, self.args.grad_accum, self.mesh, costs)

        def load(start: int) -> list[T]:
            return [make(share) for share in shares(start)]

        def load_again(step: int, start: int) -> tuple[list, list]:
            return shares(start), renew(load(start), step) if renew else load(start)

        self.load_again = load_again  # for finding out why a step was not finite
        self.make_batch = lambda numbers: renew([make(numbers)], 1)[0] if renew else make(numbers)  # for --check
        starts = range(progress.position, progress.end, progress.global_batch)
        stream = order.prefetch(load, starts, self.args.num_workers)
        with self.training(make):
            while ahead := deque(itertools.islice(stream, every)):
                if renew:
                    ahead = deque(map(renew, ahead, itertools.count(self.step + 1)))
                while ahead:
                    with self.next_step(mid_round=len(ahead) > 1):
                        yield ahead.popleft()

    def last_lr_share(self) -> float:
        return schedule(self.schedule_steps, self.schedule_steps, self.args)


def shard_batch(
    samples: Sequence[int], micro_steps: int, mesh: Mesh, costs: np.ndarray | None = None
) -> list[list[int]]:
    """This team's share of a global batch, for each micro-step. A short batch leaves some empty.

    Given every sample's cost, shares are even in cost and not in number. No rank asks another.
    """
    if costs is None:
        mine = samples[mesh.dp_rank :: mesh.dp_size]
        return [list(mine[start::micro_steps]) for start in range(micro_steps)]

    def split(items: Sequence[int], bins: int) -> list[list[int]]:
        shares: list[list[int]] = [[] for _ in range(bins)]
        choices = balance([float(costs[item]) for item in items], bins)
        for item, choice in zip(items, choices, strict=True):
            shares[choice].append(item)
        return shares

    mine = split(samples, mesh.dp_size)[mesh.dp_rank]
    return split(mine, micro_steps)


def balance(costs: Sequence[float], bins: int) -> list[int]:
    """Give each item a bin, so that the loads are about even: dearest first, into the lightest."""
    loads = [0.0] * bins
    choices = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        lightest = loads.index(min(loads))
        choices[item] = lightest
        loads[lightest] += costs[item]
    return choices


def held_out_batches(make: Callable[[list[int]], T], size: int, args: Args, mesh: Mesh) -> Iterable[T]:
    """Each sample once, in order. All ranks get the same number of batches, as FSDP needs."""
    at_once = args.batch_size * mesh.dp_size
    shares = []
    for start in range(0, size, at_once):
        shares += shard_batch(range(start, min(start + at_once, size)), 1, mesh)
    batches = order.prefetch(make, shares, args.num_workers)
    return progress(stopping.checking(batches), "validating", total=len(shares))


# ---- Gradients -----------------------------------------------------------------------------------


def plain_all_reduce(model: nn.Module) -> None:
    """DDP, for reading: after backward, add each gradient up over the ranks. We train with the next."""
    for parameter in trained(model).values():
        comm.all_reduce(grad(parameter))


class Gradients:
    """`plain_all_reduce`, in large buckets that set off while backward is still at work.

    NCCL may deadlock if two groups' collectives are in flight at once. So where backward has its own,
    `mesh.overlap` is off, and the buckets wait for its end.

    FSDP adds up the gradients of what it shards by itself. Hybrid sharding is FSDP within each of
    several copies of the model, and DDP between them: skip `hybrid` and `copies` on a first reading.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, bucket_size: int = 2**23) -> None:
        held = {name: x for name, x in trained(model).items() if mesh.holds(name)}
        self.mesh = mesh
        self.parameters = list(held.values())
        self.buckets, self.groups = make_buckets(held, mesh, bucket_size)
        self.last_micro_step = False
        self.ready: set[Tensor] = set()  # parameters whose gradients are complete on this rank
        self.sent: list[Any] = []  # an all-reduce for each bucket that has set off
        for parameter in itertools.chain(*self.buckets):
            parameter.register_post_accumulate_grad_hook(self._on_ready)

        copies = [mesh.home(name).size // count_shards(x) for name, x in held.items()]
        self.copies = torch.tensor(copies, device=mesh.device)  # ranks with the very same values
        self.hybrid: list[Tensor] = []  # the parameters that have both shards and copies
        self.copies_meet_later = False
        if mesh.shards and mesh.shards.size(0) > 1:
            self.hybrid = [x for x in self.parameters if isinstance(x, DTensor)]
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.set_all_reduce_hook(self._on_shard_ready)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add a micro-batch's gradient. During the `last` one, finished buckets already set off."""
        self._check_reduced()
        self.last_micro_step = last
        if not last and all(x.grad is None for x in self.hybrid):
            self.copies_meet_later = True  # once a step, and not once a micro-batch
        if loss.requires_grad:  # a micro-batch may touch nothing that trains
            loss.backward()

    def all_reduce(self) -> None:
        """Send what has not set off yet, and wait. Then every rank has the global batch's gradient."""
        for parameter in self.parameters:
            if parameter.grad is None:  # unused here, but perhaps not on another rank
                parameter.grad = torch.zeros_like(parameter)
        while len(self.sent) < len(self.buckets):
            self._send_next_bucket()
        for transfer in self.sent:
            transfer.wait()
        if self.copies_meet_later:
            self._sum_copies()
        self.ready = set()
        self.sent = []
        self.last_micro_step = self.copies_meet_later = False

    def _check_reduced(self) -> None:
        if self.last_micro_step:
            raise UserError("the loop must call gradients.all_reduce() after a step's last gradients.backward()")

    def _send_next_bucket(self) -> None:
        bucket = self.buckets[len(self.sent)]
        group = self.groups[len(self.sent)]
        if self.sent and group is not self.groups[len(self.sent) - 1]:  # a pipeline has several
            for transfer in self.sent:
                transfer.wait()
        flat = flatten([grad(parameter) for parameter in bucket])
        for parameter, view in zip(bucket, unflatten(flat, bucket), strict=True):
            parameter.grad = view  # so the sum arrives where the optimizer looks
        self.sent.append(comm.all_reduce(flat, group=group, async_op=True))

    def _on_ready(self, parameter: Tensor) -> None:
        if not (self.last_micro_step and self.mesh.overlap):
            return
        self.ready.add(parameter)
        # Strictly in order, so that collectives match even if ranks used different parameters.
        for bucket in self.buckets[len(self.sent) :]:
            if not self.ready.issuperset(bucket):
                break
            self._send_next_bucket()

    def _on_shard_ready(self, shard: Tensor) -> None:
        """FSDP has summed a block's gradient within this copy of the model."""
        if shard.is_cuda:  # FSDP made it on another stream, and would reuse its memory while this one is at work
            shard.record_stream(torch.cuda.current_stream())
        if not self.copies_meet_later:
            self.mesh.sum_copies(shard)

    @torch.no_grad()
    def _sum_copies(self) -> None:
        grads = [grad(parameter) for parameter in self.hybrid]
        for bucket in in_packs(grads, [x.numel() for x in grads], 2**26):
            flat = flatten(bucket)
            self.mesh.sum_copies(flat)
            torch._foreach_copy_(bucket, unflatten(flat, bucket))

    @torch.no_grad()
    def clip(self, max_norm: float, loss_scale: Tensor) -> Tensor:
        """Undo the loss scale and clip. Returns the norm before clipping, still on the device."""
        self._check_reduced()
        grads = [grad(parameter) for parameter in self.parameters] or [torch.zeros_like(loss_scale)]
        squares = torch.stack(torch._foreach_norm(grads)).square()
        if self.mesh.shards or self.mesh.homes:  # no rank has all of the gradient
            squares = (squares / self.copies).sum()
            comm.all_reduce(squares)
        norm = squares.sum().sqrt() / loss_scale
        shrink = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1
        torch._foreach_mul_(grads, shrink / loss_scale)
        return norm


def make_buckets(named: dict[str, Tensor], mesh: Mesh, size: int) -> tuple[list[list[Tensor]], list]:
    """The parameters to all-reduce, about as backward reaches them, and each bucket's ranks."""
    total = sum(parameter.numel() for parameter in named.values())
    size = max(size, min(total // 6, 2**26))  # a collective has a fixed cost, so few are best
    buckets: list[list[Tensor]] = []
    groups: list[Any] = []
    room = 0
    for name, parameter in reversed(named.items()):
        home = mesh.home(name)
        if home.size == 1 or isinstance(parameter, DTensor):
            continue
        if room <= 0 or home.group is not groups[-1]:
            buckets.append([])
            groups.append(home.group)
            room = size
        buckets[-1].append(parameter)
        room -= parameter.numel()
    return buckets, groups


def count_shards(x: Tensor) -> int:
    return x.device_mesh.size(-1) if isinstance(x, DTensor) else 1


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors])


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([x.numel() for x in like])
    return [part.view_as(x) for part, x in zip(parts, like, strict=True)]


def in_packs(items: Sequence[T], sizes: list[int], capacity: int) -> list[list[T]]:
    packs = kernels.pack(sizes, capacity, window=len(sizes))
    return [[items[index] for index in pack] for pack in packs]


# ---- Optimizer -----------------------------------------------------------------------------------

OPTIMIZERS = {  # each --optimizer, and the method of `Optimizer` that does its work
    "adamw": "adamw",
    "muon": "muon",
    "sgd": "sgd",
    "lamb": "lamb",
    "adam": "adam",  # for GPT-2; in the other two it means adamw, as it does upstream
    "lambnobiascorrection": "lamb",
}


def schedule(step: float, steps: int, args: Args) -> float:
    """The share of the peak learning rate for update `step`, counted from 1. Runs give their `schedule_step`."""
    steps = args.lr_decay_steps or steps
    if args.warmup_steps is not None:
        warmup = args.warmup_steps
    elif args.warmup_ratio is not None:
        warmup = int(steps * args.warmup_ratio)
    else:
        warmup = steps // 20
    if step <= warmup:
        return step / warmup

    done = min(1, max(0, step - 1 - warmup) / max(1, steps - warmup))
    shapes = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / max(args.decay_fraction, 1e-9)),  # warm up, stay, decay
    }
    return args.min_lr_ratio + (1 - args.min_lr_ratio) * shapes[args.lr_schedule]


def plain_zero1_step(parameters: Sequence[Tensor], update: Callable, mesh: Mesh) -> None:
    """ZeRO-1 (arXiv 1910.02054): each weight has an owner, who alone keeps its optimizer state.

    This is for reading. `Optimizer` trains, with `_choose_owners` and `_gather_weights`.
    """
    for index, parameter in enumerate(parameters):
        owner = index % mesh.size
        if mesh.rank == owner:
            update(parameter)
        comm.broadcast(parameter.data, owner)


@dataclasses.dataclass
class ParamState:
    """One trained tensor, and what the optimizer knows about it."""

    parameter: Tensor
    method: str
    lr: float
    decay: float
    owner: int | None = None  # the one rank that updates it; None if each rank does its own part
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # such as the momentum


class Optimizer:
    """Every method, under every layout. State goes by name, so a checkpoint fits any layout.

    A step whose gradient is not finite must change nothing, yet asking would make the host wait
    for the GPU. So `ok`, a 0 or 1 that stays on the device, multiplies every change.
    """

    theirs: Any = None  # for --optimizer torch.optim.NAME or FILE.py:NAME, it does the work of a method

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        args: Args,
        mesh: Mesh,
        lr: Callable | None = None,
    ) -> None:
        """Muon takes the matrices in `blocks`. `lr(name)` is a parameter's peak rate, if not --lr."""
        lr = lr or (lambda name: args.lr)
        self.args = args
        self.mesh = mesh
        self.param_states = self.plan(model, blocks, args, lr)
        self.lr = max(map(lr, self.param_states))  # the one that is logged
        self.shards = mesh.shards  # while a method runs: the FSDP grid of its weights, if any
        self.buckets = self._choose_owners()
        self.groups = self._make_groups()
        if is_torch_optimizer(args.optimizer):
            from plaintrain.torch_optimizers import TorchOptimizer

            self.theirs = TorchOptimizer(self)
            self.groups = {}

        # In fp16 small gradients would round to 0, so the loss is scaled up. Otherwise the scale is 1.
        is_fp16 = mesh.dtype == torch.float16
        scale = (args.loss_scaling or 2.0**16) if is_fp16 else 1.0
        self.adaptive = is_fp16 and not args.loss_scaling
        if args.auto_loss_scaling is not None:
            self.adaptive = is_fp16 and args.auto_loss_scaling
        self.counters = torch.tensor([0.0, scale, 0.0, 0.0], device=mesh.device)
        # These four are views of it, so they must be changed in place.
        self.updates, self.loss_scale, self.good_streak, self.bad_streak = self.counters

    @torch.no_grad()
    def step(self, lr_share: float, grad_norm: Tensor) -> None:
        """Update the weights at this share of their peak rates, and drop the gradients."""
        ok = grad_norm.isfinite().float()
        if self.theirs:
            self.theirs.step(lr_share, ok)
        for (method, lr, decay, shape, is_sharded), group in self.groups.items():
            for part in self._parts(group):
                self.shards = self.mesh.shards if is_sharded else None
                self._update(part, getattr(self, method), lr * lr_share, decay, ok, *shape[-2:])
        for param in self.param_states.values():
            param.parameter.grad = None
        for home, bucket in self.buckets:  # ZeRO-1
            self._gather_weights(home, bucket)
        self._count(ok)

    # A method gets lists of weights, of gradients and of each kind of state, and then lr, decay and
    # `ok`. It works in place, on this rank's shards under FSDP, and multiplies each change by `ok`.

    def adamw(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """w -= lr * (mean / sqrt(square) + decay * w) (arXiv 1711.05101), by torch's fused kernel."""
        if ok.is_mps and not ok:  # Apple's kernel cannot skip a step itself
            return
        skip = None if ok.is_mps else 1 - ok
        steps = list(self.updates.repeat(len(ws)))
        adamw(
            ws, gs, means, squares, [], steps, lr=lr, weight_decay=decay, eps=self.args.eps,
            beta1=self.args.beta1, beta2=self.args.beta2, fused=True, found_inf=skip,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def adam(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """The original, in which decay is part of the gradient."""
        torch._foreach_add_(gs, ws, alpha=decay)
        self.adamw(ws, gs, means, squares, lr, 0.0, ok)

    def sgd(self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor) -> None:
        for w, g, momentum in zip(ws, gs, momenta, strict=True):
            g.add_(w, alpha=decay)
            new_momentum = g.add_(momentum, alpha=self.args.beta1)
            momentum.lerp_(new_momentum, ok)
            w.addcmul_(momentum, ok, value=-lr)

    def lamb(self, ws: list, gs: list, means: list, squares: list, lr: float, decay: float, ok: Tensor) -> None:
        """Adam's direction, with each tensor's step sized to its own norm (arXiv 1904.00962)."""
        beta1 = self.args.beta1
        beta2 = self.args.beta2
        t = math.inf if self.args.optimizer == "lambnobiascorrection" else self.updates + 1
        for w, g, mean, square in zip(ws, gs, means, squares, strict=True):
            mean.lerp_(g, (1 - beta1) * ok)
            square.lerp_((g * ok).square_(), (1 - beta2) * ok)
            size = (square / (1 - beta2**t)).sqrt_() + self.args.eps
            g.copy_(mean / (1 - beta1**t) / size)  # from here on, g holds the update
            g.add_(w, alpha=decay)
        norms = torch.stack(torch._foreach_norm(ws + gs))
        if self.shards:
            norms = self.mesh.sum_shards(norms.square()).sqrt()
        w_norms, g_norms = norms.chunk(2)
        trusts = torch.where(w_norms * g_norms > 0, w_norms / g_norms, 1.0)
        for w, g, trust in zip(ws, gs, trusts, strict=True):
            w.addcmul_(g, trust * ok, value=-lr)

    def muon(
        self, ws: list, gs: list, momenta: list, lr: float, decay: float, ok: Tensor, rows: int, cols: int
    ) -> None:
        """Nesterov momentum, orthogonalised, and scaled to AdamW's size (arXiv 2502.16982)."""
        if ws[0].ndim == 3:  # a stack, as of experts: each matrix goes on its own. FSDP cuts between them.
            ws, gs, momenta = ([matrix for stack in xs for matrix in stack] for xs in (ws, gs, momenta))
            self.shards = None
        mu = self.args.muon_momentum
        keep = 1 - lr * decay * ok
        step_size = lr * self.args.matched_adamw_rms * max(rows, cols) ** 0.5
        budget = 2**20 if self.mesh.device.type == "cpu" else 2**25  # what stays in a CPU's cache
        at_once = max(1, budget // (rows * cols))
        if self.shards:
            at_once *= self.shards.size(1)
        for start in range(0, len(ws), at_once):
            some = slice(start, start + at_once)
            for g, momentum in zip(gs[some], momenta[some], strict=True):
                momentum.mul_(1 - (1 - mu) * ok).addcmul_(g, ok)  # momentum = mu * momentum + g
                g.add_(momentum, alpha=mu).mul_(ok)
            updates = self._orthogonalize(torch.stack(gs[some]), rows)
            for w, update in zip(ws[some], updates, strict=True):
                w.mul_(keep).add_(update, alpha=-step_size)

    def _orthogonalize(self, G: Tensor, rows: int) -> Tensor:
        """G is (matrices, my rows, cols). FSDP ranks swap a part of each for the whole of a few."""
        if not self.shards:
            return kernels.orthogonalize(G, self.args.ns_steps, dtype=self.mesh.dtype)
        group = self.shards.get_group("shard")
        size = group.size()
        matrices, held, _ = G.shape

        def swap(x: Tensor) -> Tensor:
            received = x.new_empty(x.shape)
            comm.all_to_all_single(received, x.contiguous(), group=group)
            return received

        # Zeros even the pieces out. They stay zero, and do not affect the rest.
        G = F.pad(G, (0, 0, 0, math.ceil(rows / size) - held, 0, -matrices % size))
        mine = rearrange(swap(G), "(rank m) r c -> m (rank r) c", rank=size)
        mine = kernels.orthogonalize(mine, self.args.ns_steps, dtype=self.mesh.dtype)
        updates = swap(rearrange(mine, "m (rank r) c -> (rank m) r c", rank=size))
        return updates[:matrices, :held]

    # Who updates what, and how.

    @staticmethod
    def plan(model: nn.Module, blocks: Sequence[nn.Module], args: Args, lr: Callable) -> dict:
        """Each trained parameter's ParamState, by name."""
        named = trained(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        tables = {x.weight for x in model.modules() if isinstance(x, nn.Embedding)}
        undecayed = optimizer_state.names_matching(named, args, "weight_decay_exclude_modules")
        scaled = optimizer_state.names_matching(named, args, "lr_scale_modules")
        wanted = OPTIMIZERS.get(args.optimizer, args.optimizer)
        params = {}
        for name, parameter in named.items():
            param = params[name] = ParamState(parameter, wanted, lr(name), args.weight_decay)
            # Muon is made for full hidden matrices: not embeddings, heads, vectors or LoRA factors.
            is_matrix = parameter.ndim == 2 or optimizer_state.is_stack(model, name, args)
            suits_muon = parameter in in_blocks and parameter not in tables and is_matrix and ".lora_" not in name
            if wanted == "muon" and not suits_muon:
                param.method = "adamw"
            if parameter.ndim < 2 or name in undecayed:
                param.decay = 0.0
            if name in scaled:
                param.lr *= args.lr_mult
        if wanted != "muon":
            unused(args, "without --optimizer muon", "muon_momentum", "ns_steps", "matched_adamw_rms")
        if not any(param.method == wanted for param in params.values()):
            warn("--optimizer muon: no full matrix of a block is trained, so AdamW does all the work")
        return params

    @staticmethod
    def _state_names(param: ParamState) -> list[str]:
        if param.method in ("adamw", "adam", "lamb"):
            return ["exp_avg", "exp_avg_sq"]
        return [] if is_torch_optimizer(param.method) else ["momentum"]

    def _choose_owners(self) -> list[tuple[RankGroup, list[ParamState]]]:
        """`plain_zero1_step`'s owners, balanced by size.

        Muon is expensive, so its matrices have owners without ZeRO-1 too, unless FSDP shards them.
        Returns the buckets of weights that are handed round after a step.
        """
        by_home: dict[tuple, list[str]] = {}
        for name, param in self.param_states.items():
            home = self.mesh.home(name)
            has_owner = self.args.shard == "optimizer" or param.method == "muon"
            if has_owner and home.size > 1 and not isinstance(param.parameter, DTensor):
                by_home.setdefault(tuple(home.ranks), []).append(name)
        buckets = []
        for names in by_home.values():
            home = self.mesh.home(names[0])
            params = [self.param_states[name] for name in names]
            sizes = [param.parameter.numel() for param in params]
            for param, choice in zip(params, balance(sizes, home.size), strict=True):
                param.owner = home.ranks[choice]
            if self.mesh.rank in home.ranks:
                buckets += [(home, bucket) for bucket in in_packs(params, sizes, 2**27)]
        return buckets

    def _gather_weights(self, home: RankGroup, bucket: list[ParamState]) -> None:
        """`plain_zero1_step`'s broadcasts, as one all-gather."""
        owned: list[list[Tensor]] = [[] for _ in home.ranks]
        for param in bucket:
            owned[home.ranks.index(param.owner)].append(param.parameter.data)
        sizes = [sum(weight.numel() for weight in weights) for weights in owned]
        mine = flatten(owned[home.me] or [bucket[0].parameter.new_empty(0)])
        weights = list(itertools.chain(*owned))
        torch._foreach_copy_(weights, unflatten(home.all_gather(mine, sizes), weights))

    def _make_groups(self) -> dict[tuple, list[ParamState]]:
        """Make the state of what this rank updates. One call of a method takes a whole group."""
        groups: dict[tuple, list[ParamState]] = {}
        for name, param in self.param_states.items():
            if self.mesh.holds(name) and param.owner in (None, self.mesh.rank):
                x = param.parameter
                shape = x.shape if param.method == "muon" else ()  # Muon stacks its matrices
                key = (param.method, param.lr, param.decay, shape, isinstance(x, DTensor))
                groups.setdefault(key, []).append(param)
        slots = [(param, key) for param in itertools.chain(*groups.values()) for key in self._state_names(param)]
        for (param, name), zeros in zip(slots, self._zeros([param.parameter for param, _ in slots]), strict=True):
            param.state[name] = zeros
        return groups

    def _zeros(self, like: list[Tensor]) -> list[Tensor]:
        if not self.args.offload_optimizer:
            return [torch.zeros_like(x) for x in like]
        # Pinned memory comes in powers of two, so tensors share blocks of such a size.
        sizes = [local(x).numel() for x in like]
        zeros: dict[int, Tensor] = {}
        for pack in kernels.pack(sizes, 1 << max([2**26 - 1, *sizes]).bit_length(), window=len(sizes)):
            block = torch.zeros(sum(sizes[n] for n in pack), pin_memory=like[0].is_cuda)
            zeros.update(zip(pack, unflatten(block, [local(like[n]) for n in pack]), strict=True))
        return [zeros[n] for n in range(len(like))]

    def _parts(self, group: list[ParamState]) -> list[list[ParamState]]:
        """State that lives on the host visits the device a part at a time."""
        if not self.args.offload_optimizer:
            return [group]
        return in_packs(group, [param.parameter.numel() for param in group], 2**26)

    def _update(self, params: list[ParamState], method: Callable, *settings: object) -> None:
        weights = [local(param.parameter) for param in params]
        grads = [grad(param.parameter) for param in params]
        if params[0].method != "adamw":  # its kernel skips a bad step; to the others, 0 * NaN is NaN
            for g in grads:
                g.nan_to_num_(0, 0, 0)
        keys = self._state_names(params[0])
        states = [[local(param.state[key]) for param in params] for key in keys]
        if self.args.offload_optimizer:
            with optimizer_state.visiting(states, self.mesh.device) as visitors:
                method(weights, grads, *visitors, *settings)
        else:
            method(weights, grads, *states, *settings)

    def _count(self, ok: Tensor) -> None:
        self.updates += ok
        self.good_streak.add_(1).mul_(ok)
        # While an fp16 scale can still fall, an overflow is its fault and no sign of divergence.
        counts_as_bad = self.loss_scale <= 1 if self.adaptive else 1
        self.bad_streak.add_(counts_as_bad).mul_(1 - ok)
        if self.adaptive:  # halve on an overflow, and double after 2000 good steps
            growth = 1.0 + (self.good_streak % 2000 == 0)
            self.loss_scale.mul_(torch.where(ok > 0, growth, 0.5)).clamp_(min=1)

    def save(self, path: Path) -> None:
        optimizer_state.save(self, path)

    def load(self, path: Path) -> None:
        optimizer_state.load(self, path)


# ---- Sequence parallel ---------------------------------------------------------------------------
# Each member of a team keeps some of a sequence's tokens. Only attention looks at the others:
#   Ulysses (arXiv 2309.14509)  swap "my tokens, all heads" for "all tokens, my heads", and back
#   ring (arXiv 2310.01889)     keep the queries, pass keys and values round, merge the results
# The two combine: Ulysses along one side of the team's grid, and a ring along the other.


def shard_sequence(offsets: Sequence[int], causal: bool, mesh: Mesh) -> SequenceShards:
    """Share out a packed sequence whose samples start at `offsets`; the last is its length."""
    R = mesh.ring.size
    lengths = np.diff(offsets)
    starts = np.repeat(offsets[:-1], lengths)
    how_far = (np.arange(offsets[-1]) + 0.5 - starts) / np.repeat(lengths, lengths)  # 0 to 1
    piece = (how_far * 2 * R).astype(int)  # each sample is cut into 2 R pieces
    holder = piece // 2
    if mesh.zigzag and causal:  # late tokens see more keys, so a rank gets one early and one late
        holder = np.minimum(piece, 2 * R - 1 - piece)
    places = []
    for r in range(R):
        places += np.array_split(np.flatnonzero(holder == r), mesh.ulysses.size)
    return SequenceShards(places, offsets, causal, mesh)


class SequenceShards:
    """Who has which tokens of a sequence. Shares may be uneven, so nothing is padded."""

    def __init__(self, places: list[np.ndarray], offsets: Sequence[int], causal: bool, mesh: Mesh) -> None:
        self.places = places  # each member's tokens
        self.offsets = offsets
        self.causal = causal
        self.mesh = mesh
        self.mine = places[mesh.team.me]
        U = mesh.ulysses.size
        by_ring = [places[r * U : (r + 1) * U] for r in range(mesh.ring.size)]
        self.sizes = [len(part) for part in by_ring[mesh.ring.me]]  # of those I swap heads with
        self.held = [np.concatenate(parts) for parts in by_ring]  # once heads are swapped
        self.cu_seqlens = self.put(offsets).int() if len(offsets) > 2 else None

    def put(self, places: Any) -> Tensor:
        return self.mesh.move(torch.as_tensor(places))

    def take(self, x: Tensor, start: int = 0) -> Tensor:
        """My tokens of x (B, tokens, ...), which is the stretch of the sequence from `start` on."""
        within = (self.mine >= start) & (self.mine < start + x.shape[1])
        return x[:, self.put(self.mine[within] - start)]

    def gather(self, x: Tensor) -> Tensor:
        """The whole sequence (B, tokens, ...) from everyone's share."""
        sizes = [len(part) for part in self.places]
        in_order = self.put(np.concatenate(self.places).argsort())
        joined = self.mesh.team.concat(x.transpose(0, 1), sizes)
        return joined[in_order].transpose(0, 1)

    def among(self, places: np.ndarray) -> SequenceShards:
        """Who has which of just these tokens, which are numbered anew from 0."""
        shares = [np.flatnonzero(np.isin(places, part)) for part in self.places]
        return SequenceShards(shares, [0, len(places)], self.causal, self.mesh)

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A `kernels.Attend` for my tokens, over everyone's."""
        ulysses = self.mesh.ulysses
        U = ulysses.size
        _, T, H, _ = q.shape
        q, k, v = (x.to(compute_dtype(v)) for x in (q, k, v))
        if k.shape[2] % U:  # such as 9 heads on 3 KV heads: give each its own, and add empty ones
            k, v = (x.repeat_interleave(H // x.shape[2], dim=2) for x in (k, v))
            q, k, v = (F.pad(x, (0, 0, 0, -H % U)) for x in (q, k, v))
        by_head = [rearrange(x, "b t (u h) d -> (u t) b h d", u=U) for x in (q, k, v)]
        swapped = [ulysses.exchange(x, [T] * U, self.sizes) for x in by_head]
        q, k, v = (x.transpose(0, 1) for x in swapped)  # (B, all tokens, H / U, D)
        if self.mesh.ring.size > 1:  # noqa: SIM108
            out = _RingAttention.apply(q, k, v, self)
        else:
            out = self.attend_to_all(q, k, v)
        out = ulysses.exchange(out.transpose(0, 1), self.sizes, [T] * U)
        return rearrange(out, "(u t) b h d -> b t (u h) d", u=U)[:, :, :H]

    @functools.cached_property
    def attend_to_all(self) -> kernels.Attend:
        return kernels.attend_within(self.cu_seqlens, self.offsets[-1], self.causal)

    @functools.cached_property
    def masks(self) -> list[kernels.Mask]:
        """My queries' mask over each ring rank's keys. Places rise, so each sees one range there too."""
        T = self.offsets[-1]
        held = [self.put(places).int() for places in self.held]
        queries = held[self.mesh.ring.me]
        bounds = kernels.key_ranges(T, T, self.causal, self.cu_seqlens, queries.device)
        masks = []
        for keys in held:
            first, stop = (torch.searchsorted(keys, x[queries], out_int32=True) for x in bounds)
            masks.append(kernels.make_mask(first, stop, len(keys)))
        return masks

    def pass_on(self, x: Tensor, origin: int) -> Callable[[], Tensor]:
        """Hand ring rank `origin`'s tokens to the next rank, and get those of `origin - 1`."""
        ring = self.mesh.ring
        sent = [0] * ring.size
        sent[(ring.me + 1) % ring.size] = len(x)
        received = [0] * ring.size
        received[ring.me - 1] = len(self.held[origin - 1])
        return ring.send(x, sent, received)

    def circle(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each ring rank's (number, keys, values), mine first, while the next ones travel."""
        ring = self.mesh.ring
        kv = rearrange([k, v], "n b t h d -> t n b h d")
        for turn in range(ring.size):
            origin = (ring.me - turn) % ring.size
            arrival = self.pass_on(kv, origin) if turn < ring.size - 1 else None
            yield origin, kv[:, 0].transpose(0, 1), kv[:, 1].transpose(0, 1)
            if arrival:
                kv = arrival()


class _RingAttention(torch.autograd.Function):
    """Autograd would keep every rank's keys for backward. Here they go round a second time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, shards: SequenceShards) -> Tensor:
        ctx.shards = shards
        ctx.backend = backends.allowed("auto", "attention")
        out = torch.zeros_like(q, dtype=torch.float32)
        lse = torch.full_like(out[..., 0].mT, -1e30)  # (B, H, T)
        for origin, keys, values in shards.circle(k, v):
            if q.numel() and keys.numel():
                first, stop, _ = shards.masks[origin]
                part, part_lse = kernels.ranged_attention(q, keys, values, first, stop, ctx.backend)
                share = (part_lse - lse).sigmoid()  # that these keys have of the softmax so far
                out = out.lerp(part.float(), share.mT[..., None])
                lse = lse.logaddexp(part_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple:
        q, k, v, out, lse = ctx.saved_tensors
        delta = (dout.float() * out).sum(-1).mT
        dq = torch.zeros_like(q, dtype=torch.float32)
        dkv = lse.new_zeros(k.shape[1], 2, len(k), *k.shape[2:])
        for origin, keys, values in ctx.shards.circle(k, v):
            if q.numel() and keys.numel():
                first, stop, seen_by = ctx.shards.masks[origin]
                inputs = (q, keys, values, first, stop, dout, lse, delta)
                dq_part, *dkv_part = kernels.ranged_attention_grads(*inputs, ctx.backend, seen_by)
                dq += dq_part
                dkv += rearrange(dkv_part, "n b t h d -> t n b h d")
            dkv = ctx.shards.pass_on(dkv, origin)()  # it follows its keys, and ends up at home
        return dq, dkv[:, 0].transpose(0, 1), dkv[:, 1].transpose(0, 1), None
