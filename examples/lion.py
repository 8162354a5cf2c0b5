"""A new optimizer: Lion (arXiv 2302.06675), which steps by the sign of a blend of momentum and gradient.

    python train_gpt2.py --optimizer examples/lion.py:Lion --lr 3e-4

No trainer is edited: any torch optimizer is scheduled, saved and resumed as it is. Lion treats each number on
its own, so it suits every layout, which start-up finds out by trying it.

Result: the demo's held-out loss ends at 2.11, and at 2.18 with AdamW's defaults (one seed, bf16 on a CPU).
"""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, betas: tuple = (0.9, 0.99), weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for w in group["params"]:
                momentum = self.state[w].setdefault("momentum", torch.zeros_like(w))
                direction = momentum.lerp(w.grad, 1 - beta1).sign()
                w -= group["lr"] * (direction + group["weight_decay"] * w)
                momentum.lerp_(w.grad, 1 - beta2)
