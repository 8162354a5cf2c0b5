"""Which blocks are recomputed, whether compiling will pay, and how either is put onto a block."""

import importlib
import os
import shutil
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from plaintrain import backends
from plaintrain.cli import Args, unused
from plaintrain.messages import UserError, cleanup, warn
from plaintrain.ranks import Mesh


def wrap_forward(block: nn.Module, wrapper: Callable[[Callable], Callable], name: str = "forward") -> None:
    """Replace a block's forward, or another method, by `wrapper(forward)`. Its parameters keep their names.

    The block stays the first argument of what is wrapped, so a `copy.deepcopy` runs its own weights.
    """
    forward = getattr(block, name)
    if isinstance(forward, types.MethodType) and forward.__self__ is block:
        setattr(block, name, types.MethodType(wrapper(forward.__func__), block))
    else:  # a program has put something of its own there
        setattr(block, name, wrapper(forward))


def blocks_to_recompute(args: Args, blocks: int) -> dict[int, bool]:
    """For each block that is recomputed, whether it keeps its attention."""
    kept = args.keep_attention_layers
    if kept:
        in_full = args.recompute_layers or range(blocks - kept if args.recompute else 0)
        start = max(in_full, default=-1) + 1
        chosen = dict.fromkeys(in_full, False) | dict.fromkeys(range(start, start + kept), True)
    else:
        every = range(blocks if args.recompute or args.keep_attention else 0)
        chosen = dict.fromkeys(args.recompute_layers or every, args.keep_attention)
    last = max(chosen, default=0)
    if last >= blocks:
        flag = "--keep-attention-layers" if kept else "--recompute-layers"
        raise UserError(f"{flag} reaches block {last}, but the blocks are numbered 0 to {blocks - 1}")
    return chosen


def can_compile(on_gpu: bool) -> bool:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if on_gpu:
        return backends.triton is not None and bool(shutil.which(os.environ.get("CC", "gcc")))
    return bool(shutil.which(os.environ.get("CXX", "g++")))


def should_compile(args: Args, mesh: Mesh, flops: float, block_passes: int = 0) -> bool:
    """Unless --compile says, whether the run is long enough. The speeds are rough guesses."""
    on_gpu = mesh.device.type == "cuda"
    if args.compile and not can_compile(on_gpu):
        raise UserError("--compile needs Python's headers, and g++ on a CPU or gcc and Triton on a GPU")
    if args.compile is not None:
        return args.compile
    if on_gpu:  # however small a block is, the host takes some 3 ms to launch its operators
        seconds = flops / mesh.size / 1e14 + block_passes * 3e-3
        would_pay = seconds > 60
        if would_pay and not can_compile(on_gpu):
            warn("this run would be faster compiled, which needs Python's headers (python3-dev), gcc and Triton")
            return False
        return would_pay
    seconds = flops / mesh.size / 1e11
    return mesh.device.type == "cpu" and can_compile(on_gpu) and seconds > 900


def inductor_options(on_gpu: bool, dynamic: bool | None) -> dict:
    """Short packed sequences leave a GPU waiting for the host, so independent small kernels share a launch."""
    return {"combo_kernels": True} if on_gpu and dynamic else {}


def start_compiler(args: Args, mesh: Mesh, flops: float, block_passes: int) -> bool:
    """Set the compiler up, if it is to be used, and say whether it is."""
    if not should_compile(args, mesh, flops, block_passes=block_passes):
        unused(args, "as nothing is compiled", "compile_cache_dir")
        return False
    # Only sizes vary, never a norm's epsilon. Sizes 0 and 1, and inputs that need no gradient, each
    # get a graph of their own.
    cleanup.enter_context(torch._dynamo.config.patch(specialize_float=True, recompile_limit=32))
    if mesh.device.type == "cpu":  # just under 1, backward redoes norms and activations but no matmul
        config = importlib.import_module("torch._functorch.config")
        cleanup.enter_context(config.patch(activation_memory_budget=0.99))
    return True
