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
from torch import Tensor, nn

from plaintrain import backends, stopping
from plaintrain.messages import give_way, is_machine_fault
from plaintrain.ranks import Mesh

Answers = list[list[int]]
STRETCH = 16  # tokens that a GPU draws before the host looks whether all answers have ended


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps them all
    vocab_size: int  # logits past this belong to an embedding's padding
    end: int  # the token that ends an answer,
    other_ends: Sequence[int] = ()  # and any others that do


Read = Callable[[Tensor], Tensor]  # each row's tokens so far (R, n), with n from 0 -> its next logits (R, V)


def draw(
    logits: Tensor,
    advance: Callable[[Tensor], Tensor],
    generators: Sequence[torch.Generator],
    sampling: Sampling,
    mesh: Mesh,
) -> Answers:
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


def draw_by(read: Read, rows: int, generators: Sequence[torch.Generator], sampling: Sampling, mesh: Mesh) -> Answers:
    drawn = torch.empty(rows, 0, dtype=torch.long, device=mesh.device)

    def advance(tokens: Tensor) -> Tensor:
        nonlocal drawn
        drawn = torch.cat([drawn, tokens[:, None]], dim=1)
        return read(drawn)

    return draw(read(drawn), advance, generators, sampling, mesh)


@dataclasses.dataclass
class Decoding:
    """Draws with a KV cache, for as long as that gives what the full pass does. An edit to the model may end that.

    The two are compared on a real answer, since a short one would not show a window. That costs one pass, so it is
    done ever more rarely as the weights move on, and whenever a sequence is much longer than any that was compared.
    """

    is_cached: bool = True
    calls: int = 0
    longest: int = 0

    @backends.changing_shapes()
    def draw(
        self,
        cached: Read,
        full_pass: Read,
        rows: int,
        prompt_length: int,
        generators: Sequence[torch.Generator],
        sampling: Sampling,
        mesh: Mesh,
        room: float = math.inf,
    ) -> Answers:
        """`full_pass` must also take just each prompt's first row. The cache is at its fullest at `room` tokens."""
        if not self.is_cached:
            return draw_by(full_pass, rows, generators, sampling, mesh)
        states = [generator.get_state() for generator in generators]
        fullest: list[Tensor] = []

        def noting(drawn: Tensor) -> Tensor:
            logits = cached(drawn)
            if prompt_length + drawn.shape[1] <= room:
                fullest[:] = [x[:: rows // len(generators)] for x in (drawn, logits)]
            return logits

        try:
            answers = draw_by(noting, rows, generators, sampling, mesh)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            if is_machine_fault(error):
                raise
            problem = f"cached decoding fails ({type(error).__name__}: {error})"
        else:
            drawn, logits = fullest
            if self._agrees(full_pass, drawn, logits, prompt_length, mesh):
                return answers
            problem = "cached decoding does not give what the full pass does"
        give_way(problem, "samples are drawn by the full pass, which is slower")
        self.is_cached = False
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return draw_by(full_pass, rows, generators, sampling, mesh)

    def _agrees(self, full_pass: Read, drawn: Tensor, logits: Tensor, prompt_length: int, mesh: Mesh) -> bool:
        def on_any_rank(fact: bool) -> bool:
            return mesh.sum(fact) > 0 if mesh.shards else fact  # those need each other for every pass

        self.calls += 1
        length = prompt_length + drawn.shape[1]
        if not on_any_rank(self.calls.bit_count() == 1 or length > 1.25 * self.longest):
            return True
        self.longest = max(self.longest, length)
        plain = full_pass(drawn).float()
        is_exact = mesh.dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32
        rounding = 1e-4 if is_exact else 0.05
        return not on_any_rank(bool((logits - plain).norm() > rounding * plain.norm()))


def decoding_of(model: nn.Module) -> Decoding:
    return vars(model).setdefault("_decoding", Decoding())


def in_context(tokens: Tensor, room: int) -> Tensor:
    """The last ones. A context that is full starts again from its second half, so that the cache is seldom refilled."""
    if len(tokens) <= room:
        return tokens
    half = max(1, room // 2)
    return tokens[-(half + (len(tokens) - room - 1) % (room - half + 1)) :]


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
