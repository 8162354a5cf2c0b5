from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from plaintrain.cli import Args


class Layout(NamedTuple):
    shard: str = "none"
    copies: int = 1  # under --shard full
    recompute: str = ""  # the flag
    sequence: int = 1
    stages: int = 1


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
