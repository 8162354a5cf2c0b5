from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import torch

from plaintrain.messages import UserError, _cleanup

if TYPE_CHECKING:
    from dist import Mesh
    from plaintrain.cli import Args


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
