"""Other scores of a language model than its loss: bits per byte, and each token's own.

Both are given to the model as its `score`. So they need no pass of their own, and work wherever the
last hidden states are: on a pipeline's last stage, or while FSDP has the head gathered.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plaintrain.gpt2.vocabularies import Vocabulary
from plaintrain.ranks import Mesh

if TYPE_CHECKING:
    from train_gpt2 import LanguageModel

CHUNK = 256  # tokens whose logits exist at once


def each_token(model: LanguageModel, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """(2, targets that have a weight): each one's cross-entropy, and whether it was the likeliest token."""
    scored = weights > 0
    parts = []
    for some_x, some_targets in zip(x[scored].split(CHUNK), targets[scored].split(CHUNK), strict=True):
        logits = model.logits(some_x)
        losses = F.cross_entropy(logits, some_targets, reduction="none")
        parts.append(torch.stack([losses, logits.argmax(1) == some_targets]))
    return torch.cat(parts, dim=1)


class BitCount:
    """The loss and the UTF-8 bytes of the targets. Special tokens stand for no text, and count in neither."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary, mesh: Mesh) -> None:
        self.model = model
        self.mesh = mesh
        padding = max(0, model.config.vocab_size - vocabulary.size)
        self.token_bytes = mesh.move(torch.from_numpy(np.pad(vocabulary.token_bytes, (0, padding))))
        self.nats: list[Tensor] = []
        self.bytes: list[Tensor] = []

    def loss(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        loss = self.model.cross_entropy(x, targets, weights)
        sizes = self.token_bytes[targets]
        special_weights = weights * (sizes == 0)  # they are few, so their share is cheap to find again
        special_losses, _ = each_token(self.model, x, targets, special_weights)
        self.nats.append(loss - (special_losses * special_weights[special_weights > 0]).sum())
        self.bytes.append((sizes * weights).sum())
        return loss

    def bits_per_byte(self) -> dict[str, float]:
        """Every rank must call. Made-up tokens have no bytes, and so no such score."""
        nats = self.mesh.sum_losses(self.nats)
        size = self.mesh.sum_losses(self.bytes)
        return {"val_bpb": nats / (math.log(2) * size)} if size else {}
