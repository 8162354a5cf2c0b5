"""Keys and values for answering many prompts at once, in which a prompt's answers share the one reading of it.

Shapes: P prompts, G answers to each, R = P * G rows, S keys, D head size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from plaintrain.ranks import Mesh

if TYPE_CHECKING:
    from kernels import Attend


class AnswerCache:
    """Every layer's keys and values, a row for each prompt. With two answers, a and b, a row is laid out so:

        prompt prompt prompt (padding up to the longest prompt) a1 b1 a2 b2 a3 b3 ...

    A mask shows each answer the prompt and itself. So a prompt is held once, and read from memory once a token.
    """

    def __init__(self, lengths: Sequence[int], count: int, max_new_tokens: int, mesh: Mesh) -> None:
        self.count = count
        self.longest = max(lengths)
        self.capacity = 16 * math.ceil((self.longest + count * max_new_tokens) / 16)  # a GPU wants aligned masks
        self.filled = self.longest
        self.lengths = mesh.move(torch.tensor(lengths))
        self.positions = mesh.move(torch.tensor(lengths).repeat_interleave(count))  # of each answer's next token
        places = [row * self.capacity + torch.arange(length) for row, length in enumerate(lengths)]
        self.prompt_places = mesh.move(torch.cat(places))
        self.layers: dict[int, Tensor] = {}  # (2, P, capacity, KV heads, D)
        self.masks: dict[int, Tensor] = {}  # by the number of query heads that share a KV head

    def read_prompts(self, attend: Attend, layers: int) -> list[Attend]:
        """Each layer's `Attend` for the packed row of all prompts: it is `attend`, and also remembers."""
        return [functools.partial(self._remember, layer, attend) for layer in range(layers)]

    def read_tokens(self) -> tuple[Tensor, list[Attend]]:
        """For a row (1, R) of every answer's next token: their positions, and each layer's `Attend`."""
        positions = self.positions[None]
        self.positions = self.positions + 1
        self.filled += self.count
        return positions, [functools.partial(self._extend, layer) for layer in self.layers]

    def _remember(self, layer: int, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Zeros, since a mask cannot hide a NaN that was left in memory.
        stored = v.new_zeros(2, len(self.lengths) * self.capacity, *v.shape[2:])
        stored.index_copy_(1, self.prompt_places, torch.cat([k, v]).to(v.dtype))
        self.layers[layer] = stored.unflatten(1, (-1, self.capacity))
        return attend(q, k, v)

    def _extend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        stored = self.layers[layer][:, :, : self.filled]
        stored[:, :, -self.count :] = torch.cat([k, v]).unflatten(1, (-1, self.count))
        keys, values = stored.transpose(2, 3)  # (P, KV heads, S, D)
        # The query heads that share a KV head become rows of one head, as fused attention takes no mask with groups.
        group = q.shape[2] // k.shape[2]
        queries = rearrange(q, "1 (p g) (h n) d -> p h (g n) d", g=self.count, n=group)
        if group not in self.masks:
            self.masks[group] = self._mask(group).to(v.dtype)
        out = F.scaled_dot_product_attention(queries, keys, values, self.masks[group][..., : self.filled])
        return rearrange(out, "p h (g n) d -> 1 (p g) (h n) d", n=group)

    def _mask(self, group: int) -> Tensor:
        """(P, 1, G * group, capacity): 0 where a query may look, and -inf elsewhere."""
        place = torch.arange(self.capacity, device=self.lengths.device)
        answer = torch.arange(self.count * group, device=place.device)[:, None] // group
        in_prompt = place < self.lengths[:, None, None, None]
        in_answer = (place >= self.longest) & ((place - self.longest) % self.count == answer)
        return (in_prompt | in_answer).float().log()
