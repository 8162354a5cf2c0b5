"""Drawing tokens for many prompts at once, without asking the device for each token.

    draw    the loop: choose a token in every row, and let the model read them all in one pass
    Cache   keys and values of a fixed size, in which a prompt's answers share the one reading of it

Random numbers are drawn beforehand on the host, from a generator for each prompt. So a prompt gets the same answers
alone, in any batch, on any rank and on any device, as far as the logits agree.

Shapes: P prompts, G answers to each, R = P * G rows, V vocabulary, S keys, H heads, D head size.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from plaintrain import stopping

if TYPE_CHECKING:
    from dist import Mesh
    from kernels import Attend

STRETCH = 16  # tokens that a GPU draws before the host looks whether all answers have ended


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps them all
    vocab_size: int  # logits past this belong to an embedding's padding
    end: int  # the token that ends an answer,
    other_ends: Sequence[int] = ()  # and any others that do


def draw(
    logits: Tensor,
    advance: Callable[[Tensor], Tensor],
    generators: Sequence[torch.Generator],
    sampling: Sampling,
    mesh: Mesh,
) -> list[list[int]]:
    """Each row's answer. It ends in an end token, unless it was cut short.

    `logits` (R, V) are for the first tokens, and `advance(tokens)` reads one token a row and gives the next logits.
    """
    count = len(logits) // len(generators)
    look_every = 1 if logits.is_cpu else STRETCH  # on a CPU, looking costs nothing
    drawn = logits.new_empty((len(logits), sampling.max_new_tokens), dtype=torch.long)
    ends = [sampling.end, *sampling.other_ends]
    length = 0
    with mesh.autocast(cache=True):  # the weights stand still, so each is cast once and not for every token
        while length < sampling.max_new_tokens:
            if length > 0:
                logits = advance(drawn[:, length - 1])
            if length % STRETCH == 0:
                noise = mesh.move(gumbel_noise(generators, count, sampling.vocab_size))
            drawn[:, length] = choose(logits, noise[length % STRETCH], sampling)
            length += 1
            is_last = length == sampling.max_new_tokens
            if length % look_every == 0 and not is_last:
                stopping.poll()
                if all_ended(drawn[:, :length], ends, mesh):
                    break
    return [up_to_end(row, ends) for row in drawn[:, :length].tolist()]


def up_to_end(tokens: list[int], ends: Sequence[int]) -> list[int]:
    length = next((place + 1 for place, token in enumerate(tokens) if token in ends), len(tokens))
    return tokens[:length]


def all_ended(drawn: Tensor, ends: Sequence[int], mesh: Mesh) -> bool:
    is_end = torch.stack([drawn == end for end in ends]).any(0)  # (R, tokens so far)
    goes_on = not is_end.any(1).all()
    if mesh.shards:  # while any rank goes on, it needs everyone's shards
        return mesh.sum(goes_on) == 0
    return not goes_on


def gumbel_noise(generators: Sequence[torch.Generator], count: int, vocab_size: int) -> Tensor:
    """What `choose` needs for a stretch of tokens: (STRETCH, R, 2, side), where side^2 covers the vocabulary."""
    side = math.isqrt(vocab_size - 1) + 1
    uniform = torch.cat([torch.rand(STRETCH, count, 2, side, generator=generator) for generator in generators], dim=1)
    exponential = -uniform.clamp(min=1e-20).log()
    return -exponential.log()


def choose(logits: Tensor, noise: Tensor, sampling: Sampling) -> Tensor:
    """One token from each row of logits (R, V).

    The largest of logits + Gumbel noise is a draw from their softmax, and rounding in the logits rarely changes it.
    With the vocabulary laid out as a square, choosing a line and then a token in it needs 2 sqrt(V) numbers, not V.
    """
    logits = logits[:, : sampling.vocab_size].float().nan_to_num()
    if sampling.temperature == 0:
        return logits.argmax(1)
    scores = (logits - logits.amax(1, keepdim=True)) / sampling.temperature
    V, side = scores.shape[1], noise.shape[2]
    if 0 < sampling.top_k < V:
        best, ids = scores.topk(sampling.top_k)
        scores = torch.full_like(scores, -math.inf).scatter(1, ids, best)
    square = F.pad(scores, (0, side * side - V), value=-math.inf).view(-1, side, side)
    line = (square.logsumexp(2) + noise[:, 0]).argmax(1)
    in_line = square.take_along_dim(line[:, None, None], dim=1)[:, 0]  # (R, side)
    place = (in_line + noise[:, 1]).argmax(1)
    return line * side + place


class Cache:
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
