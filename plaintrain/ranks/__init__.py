"""Setting a process up: its device and precision, and the layout's arithmetic."""

import ctypes
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as comm

from plaintrain import backends
from plaintrain.cli import Args, unused
from plaintrain.context import context
from plaintrain.layers import DTYPES
from plaintrain.messages import UserError, cleanup, set_until_exit
from plaintrain.ranks import launchers
from plaintrain.ranks.mesh import Mesh as Mesh
from plaintrain.ranks.mesh import RankGroup as RankGroup

OLDER_BUILD = "torch's build for CUDA 12.6 (cu126), which still has the V100"
LONGEST_SAVE = 4 * 3600  # seconds

# ---- This process --------------------------------------------------------------------------------


def take_device(args: Args, mesh: Mesh) -> None:
    """Set the mesh's device and dtype, as --device and --dtype say."""
    kind = args.device
    if kind in ("auto", "cuda") and not torch.cuda.is_available() and torch.version.cuda:
        check_driver()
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, about the next
        torch.cuda.set_device(device)
    check_architecture(device)
    return device


def check_driver() -> None:
    """With too old a driver, torch only says that there is no card, and the run would crawl on the CPU."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError as error:
        problem = f"there is a GPU, but torch {torch.__version__} cannot start it: {str(error).partition('.')[0]}"
        advice = f"Install a driver for CUDA {torch.version.cuda}, or {OLDER_BUILD}; or give --device cpu"
        raise UserError(f"{problem}. {advice}") from error


def check_architecture(device: torch.device) -> None:
    """A kernel runs on later cards of its own generation. PTX, the `compute` form, runs on any later one."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    older = [(form, int(high)) for form, high, low in built if (int(high), int(low)) <= (major, minor)]
    if built and not any(form == "compute" or high == major for form, high in older):
        problem = f"torch {torch.__version__} has no kernels for this {torch.cuda.get_device_name(device)}"
        raise UserError(f"{problem} (sm_{major}{minor}). Install {'a newer torch' if older else OLDER_BUILD}")


def name_cuda_flags(args: Args, reason: str) -> None:
    names = ["allow_tf32", "pin_memory", "enable_half_partials", "offload_optimizer"]
    if not backends.interpreted:
        names += ["kernels", "disable_flash_attn2"]
    unused(args, reason, *names)


def set_switches(args: Args, mesh: Mesh) -> None:
    """torch's settings, which are the whole process's. They are put back when `main` ends."""
    matmul = torch.backends.cuda.matmul
    if mesh.device.type == "cuda":
        set_until_exit(matmul, "allow_tf32", args.allow_tf32)
        set_until_exit(torch.backends.cudnn, "allow_tf32", args.allow_tf32)
    if args.shapes_change:
        cleanup.enter_context(backends.changing_shapes())
    if args.enable_half_partials is not None:
        set_until_exit(matmul, "allow_fp16_reduced_precision_reduction", args.enable_half_partials)
        set_until_exit(matmul, "allow_bf16_reduced_precision_reduction", args.enable_half_partials)
    if mesh.dtype == torch.float32 and mesh.device.type == "cuda":
        unused(args, "in fp32", "enable_half_partials")
    if mesh.dtype != torch.float16:
        unused(args, "without --dtype fp16", "loss_scaling", "auto_loss_scaling")
    if args.deterministic:
        launchers.set_variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
    has_more_groups = sequence_size(args) > 1 or args.balance_tiles or (args.replication_factor or 1) > 1
    if args.shard == "full" and has_more_groups and mesh.device.type == "cuda":
        # FSDP's collectives run on streams of its own, where we cannot wait for them. NCCL can put them in order.
        launchers.set_variable("NCCL_LAUNCH_ORDER_IMPLICIT", os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "1"))
    if args.compile_cache_dir:
        launchers.set_variable("TORCHINDUCTOR_CACHE_DIR", str(args.compile_cache_dir.resolve()))
    if not args.kernels:
        set_until_exit(context, "kernels_off", ("attention", "cross_entropy", "gram"))
    elif not args.attention_kernel:
        set_until_exit(context, "kernels_off", ("attention",))
    if mesh.size > 1 and mesh.rank != args.debug_rank:  # all ranks share one keyboard
        set_until_exit(sys, "breakpointhook", pass_over_breakpoint)


def pass_over_breakpoint(*_: Any, **__: Any) -> None:
    print("another rank passes over a breakpoint(); --debug-rank says which one stops", file=sys.stderr)
    sys.breakpointhook = lambda *_, **__: None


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


def shares_the_wire(args: Args) -> bool:
    """Whether backward has collectives of its own, on other groups than that of the gradients' all-reduce."""
    return args.shard == "full" or sequence_size(args) > 1 or args.balance_tiles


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
