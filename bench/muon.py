"""A Muon step on the 48 matrices of GPT-2 124M: dist.Optimizer beside torch.optim.Muon, in turn.

    python bench/muon.py

torch's always iterates in bf16. With --dtype fp32 its cast is switched off, so that both work at one precision.
"""

import argparse
import contextlib
import functools
from unittest import mock

import harness
import torch
from torch import Tensor, nn

import dist
import train_gpt2


def gradient(like: Tensor) -> Tensor:
    """As in training, a few directions are far stronger than the rest: singular values fall as 1 / rank."""
    n = min(like.shape)
    U, V = (torch.linalg.qr(torch.randn(size, n, device=like.device))[0] for size in like.shape)
    return (U / torch.arange(1, n + 1, device=like.device)) @ V.T


def distance_from_orthogonal(update: Tensor, G: Tensor) -> float:
    """One minus the cosine between the update and the exact answer, U V^T."""
    U, _, Vt = torch.linalg.svd(G.double(), full_matrices=False)
    return 1 - torch.cosine_similarity(update.flatten().double(), (U @ Vt).flatten(), dim=0).item()


def run(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    C, layers = (16, 1) if options.small else (768, 12)
    shapes = [(C, 3 * C), (C, C), (C, 4 * C), (4 * C, C)]
    models = [
        nn.ParameterList(torch.zeros(shape, device=harness.DEVICE) for shape in shapes * layers) for _ in range(2)
    ]
    grads = [gradient(matrix) for matrix in list(models[0])[:4]] * layers
    args = train_gpt2.parse_args(["--optimizer", "muon", "--lr", "0.01", "--dtype", options.dtype])
    ours, one = dist.Optimizer(models[0], [models[0]], args, dist.setup(args)), torch.ones((), device=harness.DEVICE)
    theirs = torch.optim.Muon(models[1].parameters(), 0.01, adjust_lr_fn="match_rms_adamw")

    def step(model: nn.ParameterList) -> None:
        for matrix, G in zip(model, grads, strict=True):
            matrix.grad = G.clone()
        if model is models[0]:
            return ours.step(1.0, one)
        with (
            mock.patch.object(Tensor, "bfloat16", Tensor.clone) if options.dtype == "fp32" else contextlib.nullcontext()
        ):
            theirs.step()

    errors = []
    for model in models:  # from zero weights, the first step is the update itself
        step(model)
        errors.append(max(distance_from_orthogonal(-model[i].data, grads[i]) for i in range(4)))
    a, b = harness.in_turn([functools.partial(step, model) for model in models], options.steps)
    print(f"Muon step, in {options.dtype} on {harness.hardware()}")
    print(f"  ours {a:.4f} s, torch {b:.4f} s: {b / a:.2f}x as fast")
    print(f"  1 - cosine with the exact answer, on the worst matrix: ours {errors[0]:.4f}, torch {errors[1]:.4f}")


if __name__ == "__main__":
    run(harness.parser(__doc__, steps=3).parse_args())
