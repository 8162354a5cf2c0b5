"""--plan: which layouts would fit, with no weights and no GPU.

A micro-step is run on tensors that have shapes but no values, which shows what is alive at each
moment. What sharding does to weights, gradients and optimizer state is then arithmetic.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from plaintrain.cli import Args, unused
from plaintrain.messages import progress, say
from plaintrain.parameters import grad, trained
from plaintrain.quantized import Quantized
from plaintrain.ranks import Mesh

if TYPE_CHECKING:
    from dist import Optimizer

LAYOUT_FLAGS = """
    shard replication_factor recompute keep_attention recompute_layers keep_attention_layers
    seq_parallel_size seq_parallel_ring_size stage_layers virtual_stages pipeline_stages
"""


class Layout(NamedTuple):
    shard: str = "none"
    copies: int = 1  # under --shard full
    recompute: str = ""  # the flag
    sequence: int = 1
    stages: int = 1


# ---- A dry run -----------------------------------------------------------------------------------


class MemoryTracker(TorchDispatchMode):
    """Counts FLOPs and, after each operator, the bytes of activations, casts and gradients."""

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

    def kind_of(self, x: Tensor) -> str | None:
        return self.kinds.get(id(x.untyped_storage()))

    def __torch_dispatch__(self, operator: Any, types: Any, inputs: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = operator(*inputs, **options)
        if not isinstance(result, Tensor | tuple | list):  # one of very many questions about a tensor
            return result
        is_cast = operator.name() == "aten::_to_copy" and self.kind_of(inputs[0]) == "weights"
        for x in [result] if isinstance(result, Tensor) else result:
            if isinstance(x, Tensor) and self.kind_of(x) is None:
                self.count(x, "casts" if is_cast else "activations")
        flops, scratch = operator_cost(operator, inputs, options, result)
        self.flops += flops
        alive = self.alive
        self.moments.append((alive["activations"] + scratch, alive["casts"], alive["gradients"]))
        return result


def operator_cost(operator: Any, inputs: Any, options: dict, result: Any) -> tuple[float, int]:
    """Its FLOPs, and the bytes that it needs only while it runs."""
    from torch.utils.flop_counter import flop_registry

    if "head_loss" in operator.name():
        return head_loss_cost(inputs[0], inputs[1], *inputs[5:9])
    if "flash_attention" in operator.name():
        is_backward = "backward" in operator.name()
        q, k = inputs[1:3] if is_backward else inputs[:2]  # (B, H, tokens, D)
        matmuls = 5 if is_backward else 2
        is_causal = any(x is True for x in inputs)
        return matmuls * (1 if is_causal else 2) * q.numel() * k.shape[2], 0
    formula = flop_registry.get(getattr(operator, "overloadpacket", None))
    if formula is None:
        return 0, 0
    return formula(*inputs, **options, out_val=result), 0


def head_loss_cost(x: Tensor, head: Tensor, chunk: int, dtype: torch.dtype, *wanted: bool) -> tuple[float, int]:
    N, C = x.shape
    V = len(head)
    chunk = chunk or max(1, 2**28 >> (V - 1).bit_length())  # a GPU's default
    copies = 0 if dtype == torch.float32 else 2 * C  # the rounded head, and a chunk's gradient of it
    return 2 * N * C * V * (1 + sum(wanted)), (min(N, chunk) + copies) * V * dtype.itemsize


class DryRun:
    """One micro-step under a layout, and the sizes of the model's parts in bytes.

    `build(args)` gives the model on the meta device, and the modules that every rank keeps whole.
    `step(model, those modules, mesh)` gives the loss of one full micro-batch.
    """

    def __init__(
        self,
        build: Callable,
        step: Callable,
        layout: Layout,
        args: Args,
        mesh: Mesh,
        *,
        prepare: Callable,
        optimizer: type[Optimizer],
    ) -> None:
        from torch._subclasses import FakeTensorMode

        settings = {
            "recompute": layout.recompute != "",
            "keep_attention": layout.recompute == "--keep-attention",
            "recompute_layers": None,
            "keep_attention_layers": 0,
            "compile": False,
        }
        args = args.but(**settings)
        model, apart = build(args)
        prepare(model, model.blocks, args, mesh)
        self.optimizer = optimizer
        self.measure(model, nn.ModuleList(apart), args, mesh)

        team = dataclasses.replace(mesh.alone, ranks=range(layout.sequence))
        mesh = dataclasses.replace(mesh, size=team.size, team=team, ulysses=team)
        everything = nn.ModuleList([model, *apart])
        with FakeTensorMode(allow_non_fake_inputs=True):
            leave_meta(everything)
            self.tracker = tracker = MemoryTracker(everything.parameters())
            for parameter in trained(model).values():
                parameter.register_post_accumulate_grad_hook(lambda x: tracker.count(grad(x), "gradients"))
            with tracker:
                with mesh.autocast():
                    loss = step(model, apart, mesh)
                loss.backward()

    def measure(self, model: Any, apart: nn.Module, args: Args, mesh: Mesh) -> None:
        def size(tensors: Iterable[Tensor]) -> int:
            return sum(x.numel() * x.itemsize for x in tensors)

        def size_in_use(tensors: Iterable[Tensor]) -> int:  # FSDP gathers in the matmuls' precision
            return sum(x.numel() * min(x.itemsize, mesh.dtype.itemsize) for x in tensors)

        shardable = set(model.parameters()) - set(apart.parameters())
        in_blocks = set(nn.ModuleList(model.blocks).parameters())
        packed = {x.packed: math.prod(x.layout[:2]) for x in model.modules() if isinstance(x, Quantized)}
        self.parameters = sum(packed.get(x, x.numel()) for x in model.parameters())
        self.trained = size(trained(model).values())
        self.shardable = size(shardable)
        self.apart = size(apart.parameters())
        self.in_blocks = size(in_blocks)

        params = self.optimizer.plan(model, model.blocks, args, lambda name: 0).values()
        self.state = size(x.parameter for x in params for _ in self.optimizer._state_names(x))
        self.momenta = size(x.parameter for x in params if x.method == "muon")

        # FSDP holds whole what is outside the blocks, two blocks, and one gradient on its way out.
        rest = shardable - in_blocks
        block = max((set(block.parameters()) for block in model.blocks), key=size)
        leaving = max(size(x for x in part if x.requires_grad) for part in (rest, block))
        self.gathered = size_in_use(rest) + 2 * size_in_use(block) + 2 * leaving

    def memory(self, layout: Layout, ranks: int, between_stages: int, args: Args) -> tuple[float, float, float]:
        """Bytes on the fullest rank at its fullest moment: weights, optimizer state, and the rest."""
        shards = ranks // layout.copies if layout.shard == "full" else 1
        holders = ranks // layout.stages
        elsewhere = self.in_blocks / (self.shardable + self.apart) * (1 - 1 / layout.stages)
        share = (1 - elsewhere) / shards

        state: float = self.state
        if layout.shard == "optimizer":
            state /= holders
        elif shards == 1:  # Muon's momentum has one owner in any case
            state -= self.momenta * (1 - 1 / holders)
        state *= share
        if args.offload_optimizer:
            state = min(state, 2**29)

        activations, casts, gradients = np.array(self.tracker.moments, float).T
        if args.grad_accum * layout.sequence * layout.stages > 1:  # earlier micro-steps' are there
            gradients = np.full_like(gradients, self.trained)
        copies = casts if shards == 1 else self.gathered
        # A pipeline's first rank has 1/n of the blocks, but n micro-batches' activations in flight.
        rest = (activations + share * gradients + copies).max()
        if layout.stages > 1:  # torch keeps a buffer for each micro-batch's input and its gradient
            rest += 2 * args.grad_accum * layout.stages * between_stages
        return share * self.shardable + self.apart, state, rest


def peak_of(model: nn.Module, work: Callable[[], object], mesh: Mesh) -> int:
    """Bytes of a frozen model on the meta device, and of the most that `work` with it holds at once."""
    from torch._subclasses import FakeTensorMode

    model.to(mesh.dtype).requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        leave_meta(model)
        with MemoryTracker(model.parameters()) as tracker, torch.no_grad(), mesh.autocast():
            work()
    return sum(x.nbytes for x in model.parameters()) + max(map(sum, tracker.moments))


def leave_meta(model: nn.Module) -> None:
    """Under FakeTensorMode, this gives parameters that act as the CPU's, and have no values."""
    for layer in model.modules():
        for name, x in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(torch.empty(x.shape, dtype=x.dtype), x.requires_grad))


# ---- Layouts -------------------------------------------------------------------------------------


def candidate_layouts(args: Args, pipelines: bool) -> list[Layout]:
    nodes = args.simulated_nnodes
    ranks = nodes * args.simulated_nproc_per_node
    shardings = [Layout()]
    if ranks > 1:
        shardings += [Layout("optimizer"), Layout("full")]
    if 1 < nodes < ranks:  # shards within a machine, copies across machines
        shardings.append(Layout("full", nodes))
    layouts = []
    for flag in "", "--keep-attention", "--recompute":
        layouts += [layout._replace(recompute=flag) for layout in shardings]
    for size in 2, 4, 8:
        if args.simulated_nproc_per_node % size:
            continue
        if pipelines:
            layouts += [Layout("optimizer", recompute=flag, stages=size) for flag in ("", "--recompute")]
        else:
            with_fsdp = [layout for layout in shardings if layout.shard == "full"]
            layouts += [layout._replace(recompute="--recompute", sequence=size) for layout in with_fsdp]
    return layouts


def layout_flags(layout: Layout, args: Args) -> str:
    flags = [f"--shard {layout.shard}"]
    if layout.copies > 1:
        flags.append(f"--replication-factor {layout.copies}")
    if layout.recompute:
        flags.append(layout.recompute)
    if layout.stages > 1:
        flags.append(f"--pipeline-stages {layout.stages}")
    if layout.sequence > 1:
        flags.append(f"--seq-parallel-size {layout.sequence}")
    team = layout.sequence * layout.stages
    if team > 1:  # it stands in for several ranks, so more micro-steps keep the global batch
        flags.append(f"--grad-accum {args.grad_accum * team}")
    return " ".join(flags)


def waiting(layout: Layout, args: Args) -> float:
    """How much longer a step takes for talking and idling. These guesses are good only for ranking."""
    across_machines = args.simulated_nnodes > layout.copies
    sharding = {"none": 1.0, "optimizer": 1.01, "full": 1.15 if across_machines else 1.05}
    bubble = (1 - 1 / layout.stages) / args.grad_accum
    return sharding[layout.shard] * 1.05 ** math.log2(layout.sequence) * (1 + bubble)


class Estimate(NamedTuple):
    time: float  # in FLOPs
    flops: float
    memory: tuple[float, float, float]
    flags: str


def print_plan(dry_run: Callable[[Layout, Args, Mesh], DryRun], args: Args, mesh: Mesh, between_stages: int) -> None:
    """A model that can form a pipeline gives the bytes `between_stages`; any other shards sequences."""
    unused(args, "with --plan, which tries every layout", *LAYOUT_FLAGS.split())
    ranks = args.simulated_nnodes * args.simulated_nproc_per_node
    run_once = functools.cache(lambda layout: dry_run(layout, args, mesh))
    estimates = []
    for layout in progress(candidate_layouts(args, bool(between_stages)), "trying layouts"):
        seen = run_once(Layout(recompute=layout.recompute, sequence=layout.sequence))
        flops = seen.tracker.flops * args.grad_accum * layout.sequence
        memory = seen.memory(layout, ranks, between_stages, args)
        estimates.append(Estimate(flops * waiting(layout, args), flops, memory, layout_flags(layout, args)))

    dtype = str(mesh.dtype).removeprefix("torch.")
    say(f"Estimates for {ranks} GPUs of {args.gpu_memory:g} GB in {dtype}, from shapes alone. Nothing was measured.")
    say(f"{seen.parameters:,} parameters, {seen.trained // 4:,} trained. For each GPU and step, fastest first:\n")
    print_table(sorted(estimates), room=0.9 * args.gpu_memory * 1e9)


def print_table(estimates: list[Estimate], room: float) -> None:
    say(f"{'TFLOP':>9}{'weights':>10}{'optimizer':>10}{'the rest':>10}{'peak GB':>10}  fits  flags")
    best = None
    for _, flops, memory, flags in estimates:
        fits = sum(memory) <= room
        sizes = "".join(f"{size / 1e9:>10.3g}" for size in (*memory, sum(memory)))
        say(f"{flops / 1e12:>9.4g}{sizes}  {'yes' if fits else 'no':<6}{flags}")
        if fits and best is None:
            best = flags
    advice = "none fits; try a smaller --batch-size, --lora-rank, --offload-optimizer, or more GPUs"
    say("\nTo fit, a layout must leave a tenth of the card for the allocator, NCCL and CUDA.")
    say(f"best: {best or advice}")
