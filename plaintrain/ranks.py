"""Setting a process up: its device and precision, the layout's arithmetic, and finding the others."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as comm
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from plaintrain import backends, debugging, stopping
from plaintrain.cli import Args, unused
from plaintrain.layers import DTYPES
from plaintrain.messages import UserError, cleanup

if TYPE_CHECKING:
    from dist import Mesh

LONGEST_SAVE = 4 * 3600  # seconds

# ---- This process --------------------------------------------------------------------------------


def take_device(args: Args, mesh: Mesh) -> None:
    """Set the mesh's device and dtype, as --device and --dtype say."""
    kind = args.device
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind != "cpu" and not getattr(torch, kind).is_available():
        problem = f"torch {torch.__version__} finds no such device here"
        raise UserError(f"--device {kind}: {problem}; use --device cpu")
    if kind == "mps" and mesh.size > 1:
        raise UserError("--device mps is for one process; leave out torchrun, or use --device cpu")

    if kind == "cuda":
        mesh.device = take_card()
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        mesh.device = torch.device(kind)
        name_cuda_flags(args, "without a GPU" if kind == "cpu" else "on mps")
        keep_freed_memory(args.keep_large_blocks)
        # Triton's interpreter has no bf16, so whoever asks for the interpreter gets fp32.
        has_bf16 = kind == "cpu" and torch.cpu._is_avx512_bf16_supported() and not backends.interpreted
    mesh.dtype = DTYPES.get(args.dtype, torch.bfloat16 if has_bf16 else torch.float32)


def take_card() -> torch.device:
    cards = torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > cards:
        raise UserError(f"there are more ranks than GPUs; use --nproc-per-node {cards}")
    index = int(os.environ.get("LOCAL_RANK", 0)) if cards > 1 else 0  # srun may show each task just its own
    if index >= cards:
        raise UserError(f"there are more tasks on this machine than its {cards} GPUs; start one for each")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def name_cuda_flags(args: Args, reason: str) -> None:
    names = ["allow_tf32", "pin_memory", "enable_half_partials", "offload_optimizer"]
    if not backends.interpreted:
        names += ["kernels", "disable_flash_attn2"]
    unused(args, reason, *names)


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
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        cleanup.callback(torch.use_deterministic_algorithms, was_deterministic)
        torch.use_deterministic_algorithms(True)
    has_more_groups = sequence_size(args) > 1 or args.balance_tiles or (args.replication_factor or 1) > 1
    if args.shard == "full" and has_more_groups and mesh.device.type == "cuda":
        # FSDP's collectives run on streams of its own, where we cannot wait for them. NCCL can put them in order.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if args.compile_cache_dir:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.compile_cache_dir.resolve())
    if mesh.size > 1:
        debugging.keep_breakpoints_to_one_rank(mesh.rank, args.debug_rank)
    backends.switched_off = set()
    if not args.attention_kernel:
        backends.switched_off |= {"attention"}
    if not args.kernels:
        backends.switched_off |= {"attention", "cross_entropy", "gram"}


def keep_freed_memory(large_too: bool = True) -> None:
    """glibc returns large blocks to the system, so each step would fault all its pages in again.

    Keeping those above 32 MB too is fastest, but the gaps that they leave make the process larger.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD: take blocks up to this size from the heap
        mallopt(-4, 0 if large_too else 65536)  # M_MMAP_MAX: with 0, larger ones too
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap


# ---- The layout ----------------------------------------------------------------------------------


def ring_size(args: Args) -> int:
    return max(1, args.seq_parallel_ring_size or 1)  # upstream writes -1 for none


def sequence_size(args: Args) -> int:
    """Ranks that share a sequence. A ring on its own is all of them."""
    if (args.seq_parallel_size or 1) > 1:
        return args.seq_parallel_size
    return ring_size(args)


def check_layout(args: Args, ranks: int) -> tuple[int, int, int]:
    """The ranks that share a batch, those of them in a ring, and the copies of the model."""
    stages = args.pipeline_stages
    ring = ring_size(args)
    team = stages if stages > 1 else sequence_size(args)
    if ranks % team:
        flag = "--pipeline-stages" if stages > 1 else "--seq-parallel-size"
        advice = f"start it with torchrun --nproc-per-node {team}"
        raise UserError(f"{flag} {team} must divide the {ranks} ranks; {advice}")
    if team % ring:
        raise UserError(f"--seq-parallel-ring-size {ring} must divide --seq-parallel-size {team}")
    if ring == 1:
        unused(args, "without --seq-parallel-ring-size", "seq_parallel_ring_type")
    if stages > 1 and args.shard == "full":
        raise UserError(
            "--shard full does not go with --pipeline-stages: it would gather every block again for "
            "each of the many micro-batches that keep a pipeline full; use --shard optimizer"
        )
    if stages == ranks > 1:
        unused(args, "on one pipeline, whose stages have their own state already", "shard")

    pipelines = ranks // stages
    copies = args.replication_factor or (1 if args.shard == "full" else pipelines)
    if ranks % copies or (args.shard != "full" and copies != pipelines):
        raise UserError(f"--replication-factor must be {pipelines} here or, with --shard full, divide the ranks")
    if ranks == 1:
        unused(args, "on one rank", "shard", "timeout", "debug_rank")
    elif args.debug_rank >= ranks:
        raise UserError(f"--debug-rank {args.debug_rank}: the ranks are numbered 0 to {ranks - 1}")
    return team, ring, copies


# ---- The others ----------------------------------------------------------------------------------


def join(mesh: Mesh, timeout: timedelta) -> None:
    """`init_process_group`, in a way that survives torchrun's restarts."""
    store, *_ = next(comm.rendezvous("env://", timeout=timeout))
    # After a restart torchrun's store still holds the addresses of the ranks that died.
    store = comm.PrefixStore(name_this_attempt(store, mesh, timeout), store)
    stopping.watch.board = store
    cleanup.callback(stopping.watch.reset)
    backend = "nccl" if mesh.device.type == "cuda" else "gloo"
    with connecting():
        comm.init_process_group(backend, store=store, rank=mesh.rank, world_size=mesh.size, timeout=timeout)
    cleanup.push(leave)


@contextmanager
def connecting() -> Iterator[None]:
    """gloo offers the address that this machine's name has, which on many clusters the others cannot reach."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        advice = "set GLOO_SOCKET_IFNAME to a network interface that all of them reach, such as eth0 or ib0"
        raise UserError(f"the ranks could not connect ({reason}). Beside NCCL they use gloo: {advice}") from error


def host_group(timeout: timedelta) -> Any:
    """Of all ranks' CPUs."""
    with connecting():
        return comm.new_group(backend="gloo", timeout=timeout)


def shares_the_wire(args: Args) -> bool:
    """Whether backward has collectives of its own, on other groups than that of the gradients' all-reduce."""
    return args.shard == "full" or sequence_size(args) > 1 or args.balance_tiles


def leave(error: type | None, *_: Any) -> None:
    # After an error the others may be inside a collective, and leaving would hang or bury our message.
    if error in (None, SystemExit):
        comm.destroy_process_group()


def name_this_attempt(store: Any, mesh: Mesh, timeout: timedelta) -> str:
    """A name that only the ranks now alive know. torchrun's count of restarts differs by machine."""
    mine = os.urandom(8).hex()
    if mesh.rank > 0:
        store.set(f"asker/{mesh.rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.add(f"told/{name}", 1)
        return name

    seconds = timeout.total_seconds()
    deadline = time.monotonic() + seconds
    while store.add(f"told/{mine}", 0) < mesh.size - 1:  # at first, some who asked may be the dead
        if time.monotonic() > deadline:
            raise UserError(f"not all {mesh.size} ranks arrived within --timeout {seconds:.0f}")
        for rank in range(1, mesh.size):
            if store.check([f"asker/{rank}"]):
                asker = store.get(f"asker/{rank}").decode()
                store.set(f"answer/{asker}", mine)
        time.sleep(0.01)
    return mine


def fsdp_grid(mesh: Mesh, copies: int, timeout: timedelta) -> DeviceMesh:
    """The ranks as (copies of the model, shards of each)."""
    names = ("copy", "shard")
    grid = init_device_mesh(mesh.device.type, (copies, mesh.size // copies), mesh_dim_names=names)
    for name in names:  # they were made with torch's own timeout
        set_timeout(timeout, grid.get_group(name))
    return grid


def set_timeout(timeout: timedelta, group: Any) -> None:
    setter = getattr(comm, "set_timeout", None) or comm.distributed_c10d._set_pg_timeout
    setter(timeout, group)


@contextmanager
def waiting_for_the_disk(mesh: Mesh, usual_seconds: float) -> Iterator[None]:
    """Rank 0 alone reads and writes checkpoints. However slow that is, the others must not take it for hung."""
    groups = [] if mesh.hosts is None else [None, mesh.hosts, *(mesh.shards.get_all_groups() if mesh.shards else [])]
    for group in groups:
        set_timeout(timedelta(seconds=usual_seconds + LONGEST_SAVE), group)
    try:
        yield
    finally:
        for group in groups:
            set_timeout(timedelta(seconds=usual_seconds), group)
