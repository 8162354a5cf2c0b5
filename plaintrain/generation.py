"""Drawing tokens for many prompts at once, without asking the device for each token.

Random numbers are drawn beforehand on the host, from a generator for each prompt. So a prompt gets the same answers
alone, in any batch, on any rank and on any device, as far as the logits agree.

Shapes: P prompts, G answers to each, R = P * G rows, V vocabulary.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from plaintrain import stopping
from plaintrain.ranks import Mesh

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
