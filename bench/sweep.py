"""Tile sizes for this card: `python bench/gpu.py --sweep`. It ends with a line to put in kernels.py.

Each setting needs a compilation, so one option is varied at a time, from the best so far. A setting counts only if
its result matches the reference's. The shapes are GPT-2's, with heads of 64; larger heads may need smaller tiles.
"""

import argparse
import functools
from collections.abc import Callable, Sequence

import harness
import torch
from torch import Tensor

import kernels
from plaintrain.layers import DTYPES

LAUNCH = {"num_warps": [4, 8], "num_stages": [2, 3, 4]}
ATTENTION = {"OWN": [64, 128], "STEP": [32, 64, 128], **LAUNCH}
CHOICES = {
    "forward": ATTENTION,
    "dq": ATTENTION,
    "dkv": ATTENTION,
    "cross_entropy": {"STEP": [2048, 4096, 8192, 16384], "num_warps": [4, 8, 16, 32]},
    "gram": {"TILE": [64, 128], "STEP": [32, 64, 128], **LAUNCH},
}
Work = Callable[[], Sequence[Tensor]]


def contests(options: argparse.Namespace) -> dict[str, list[Work]]:
    """For each kernel: a call of it, and the same call of its reference."""
    T, H, rows, V, width = (40, 1, 2, 100, 20) if options.small else (16384, 12, 4096, 50304, 768)
    randn = functools.partial(torch.randn, dtype=DTYPES[options.dtype], device=harness.DEVICE)
    q, k, v, dout = randn(4, 1, T, H, 64)
    offsets = torch.tensor([0, *range(T // 40, T, T // 16), T], device=q.device)
    inputs = q, k, v, *kernels.key_ranges(T, T, True, offsets, q.device)
    out, lse = kernels.attention_forward_reference(*inputs)
    per_query = dout, lse, (dout.float() * out).sum(-1).mT.contiguous()
    logits, targets, X = randn(rows, V), torch.arange(rows, device=q.device), randn(H, width, 4 * width)

    def cross_entropy(function: Callable) -> list[Tensor]:
        gradient = logits.clone()  # it is overwritten; the copy costs every setting the same
        return [function(gradient, targets, V, 0.0), gradient]

    def gram(function: Callable) -> list[Tensor]:
        return [function(X, None, 1.0, 0.0)]

    forward = kernels.attention_forward_triton, kernels.attention_forward_reference
    backward = kernels.attention_backward_triton, kernels.attention_backward_reference
    backwards: list[Work] = [functools.partial(f, *inputs, *per_query) for f in backward]
    losses = kernels.cross_entropy_triton, kernels.cross_entropy_reference
    return {
        "forward": [functools.partial(f, *inputs) for f in forward],
        "dq": backwards,  # backward launches both kernels, of which one is varied
        "dkv": backwards,
        "cross_entropy": [functools.partial(cross_entropy, f) for f in losses],
        "gram": [functools.partial(gram, f) for f in (kernels.gram_triton, kernels.gram_reference)],
    }


def time_setting(name: str, setting: dict, work: Work, wanted: Sequence[Tensor], options: argparse.Namespace) -> float:
    """Seconds, or infinity if the setting cannot be used."""
    kernels.tuned[name] = setting
    try:
        for ours, theirs in zip(work(), wanted, strict=True):
            error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
            if not error < (2e-2 if options.dtype == "bf16" else 1e-3):
                raise ArithmeticError(f"relative error {error:.1e}")
    except Exception as problem:  # too much shared memory, or one of a compiler's many ways to fail
        print(f"  {name} {setting}: cannot be used ({str(problem).strip()[:60]})")
        return float("inf")
    (seconds,) = harness.in_turn([work], *((1, 1) if options.small else (5, 10)))
    print(f"  {name} {setting or 'as it is'}: {1e3 * seconds:.3f} ms", flush=True)
    return seconds


def run(options: argparse.Namespace) -> None:
    print(f"Tile sizes, in {options.dtype} on {harness.hardware()}")
    for name, (work, reference) in contests(options).items():
        best, wanted = dict(kernels.tuned.get(name, {})), reference()
        fastest = time_setting(name, best, work, wanted, options)
        for option, values in CHOICES[name].items():
            for value in values[:1] if options.small else values:
                setting = best | {option: value}
                seconds = time_setting(name, setting, work, wanted, options)
                if seconds < 0.98 * fastest:  # less than that is noise
                    best, fastest = setting, seconds
        kernels.tuned[name] = best
    print(f"tuned: dict[str, dict[str, int]] = {kernels.tuned}")
