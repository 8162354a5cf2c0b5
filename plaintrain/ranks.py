from __future__ import annotations

import ctypes
import os
import platform
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as comm

from plaintrain.cli import unused
from plaintrain.messages import UserError, _cleanup

if TYPE_CHECKING:
    from dist import Mesh
    from plaintrain.cli import Args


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


def keep_freed_memory(large_too: bool = True) -> None:
    """glibc returns large blocks to the system when freed, so each step would fault all its pages in again.

    Keeping those above 32 MB too is fastest, but the gaps that they leave make the process larger.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD: take blocks up to this size from the heap
        mallopt(-4, 0 if large_too else 65536)  # M_MMAP_MAX: with 0, larger ones too
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
