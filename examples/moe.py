"""A mixture of experts: each token also goes through one of four MLPs, which a router picks (arXiv 2101.03961).

    python examples/moe.py --optimizer muon

It shows an extra loss term, a buffer, and Muon on stacked weights. The paper's balance term takes the experts'
loads from the micro-batch, so its result depends on how a batch is cut. Here they are the last step's, over all
ranks. For clarity every expert runs on every token. It is not for pipelines: their last stage sees only its own blocks.

Result: the demo's held-out loss ends at 1.54, and at 1.56 without the experts, which is no real gain on so little
text. Each expert keeps 8% to 34% of its block's tokens (one seed, bf16 on a CPU).
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dist
import train_gpt2
from plaintrain import forks
from plaintrain.messages import UserError

EXPERTS = 4
BALANCE = 0.01


class Experts(nn.Module):
    def __init__(self, C: int) -> None:
        super().__init__()
        self.router = nn.Linear(C, EXPERTS, bias=False)
        self.up = nn.Parameter(0.02 * torch.randn(EXPERTS, C, C))  # Muon takes each expert's matrix on its own
        self.down = nn.Parameter(0.02 * torch.randn(EXPERTS, C, C))
        self.load = nn.Buffer(torch.full([EXPERTS], 1 / EXPERTS))  # saved with the weights
        self.counts: Any = 0

    def forward(self, x: Tensor) -> Tensor:
        chances = self.router(x).float().softmax(-1)  # (B, T, E)
        chosen = F.one_hot(chances.argmax(-1), EXPERTS)
        if self.training:
            self.counts = self.counts + chosen.sum((0, 1))
        self.penalty = EXPERTS * (chances * self.load).sum(-1).flatten()  # for favouring the busy; 1 if all are even
        inner = F.gelu(einsum(x, self.up, "b t c, e c i -> b t e i")) * (chances * chosen)[..., None]
        return einsum(inner, self.down, "b t e i, e i c -> b t c")


class Block(train_gpt2.Block):
    def __init__(self, config: train_gpt2.Config) -> None:
        super().__init__(config)
        self.experts = Experts(config.n_embd)

    def forward(self, x: Tensor, attend: Any) -> Tensor:
        x = super().forward(x, attend)
        return x + self.experts(train_gpt2.norm(x, 1e-5))


class GPT2(train_gpt2.GPT2):
    def loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        penalty = sum(block.experts.penalty for block in self.blocks)
        return super().loss(x, targets, weights) + BALANCE * (weights * penalty).sum()


class Optimizer(dist.Optimizer):
    def __init__(self, model: GPT2, blocks: Any, args: Any, mesh: dist.Mesh) -> None:
        if args.pipeline_stages > 1 or args.arch != "gpt2":
            raise UserError("this fork is for --arch gpt2, without --pipeline-stages")
        super().__init__(model, blocks, args, mesh)
        self.experts = [block.experts for block in blocks]

    def step(self, lr_share: float, grad_norm: Tensor) -> None:
        super().step(lr_share, grad_norm)
        for experts in self.experts:  # rank 0's buffers are the ones that are saved, so all must have the same
            counts = self.mesh.everyone.concat(experts.counts[None]).sum(0)
            experts.load.copy_(counts / counts.sum())
            experts.counts = 0


def flops_per_token(config: train_gpt2.Config, *others: Any) -> float:
    return without_experts(config, *others) + 6 * config.n_layer * EXPERTS * 2 * config.n_embd**2


without_experts = train_gpt2.flops_per_token
vars(train_gpt2).update(Block=Block, GPT2=GPT2, flops_per_token=flops_per_token)
vars(dist).update(Optimizer=Optimizer)
main = forks.run_as(__file__, train_gpt2.main)

if __name__ == "__main__":
    main()
