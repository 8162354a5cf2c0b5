"""A tokenised conversation, and lists of them of which memory holds only a few facts about each.

Those are all that shuffling, packing and balancing need. So a large data set starts as quickly as a small one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plaintrain.caching.extra import OpenTuple
from plaintrain.caching.records import Listing
from plaintrain.vlm.tiling import Media

FACTS = np.dtype(
    [("place", "<i8"), ("tokens", "<i8"), ("tiles", "<i8"), ("checksum", "V32"), ("content", "<u8"), ("group", "<u8")]
)


class SampleFields(NamedTuple):
    where: str  # such as "chats.json, row 7"
    tokens: np.ndarray
    trained: np.ndarray  # for each token, whether the model is taught to predict it; or its turn's weight
    media: list[Media]
    rejected: Sample | None = None  # for DPO: the same prompt with the worse answer
    row: dict | None = None  # for GRPO's rewards, or --predict; the tokens are then only a prompt
    number: int | None = None  # its place among the data's rows, from 1
    extra: dict | None = None


class Sample(OpenTuple, SampleFields):  # type: ignore[misc]
    @property
    def last_answer(self) -> int:
        """Where the last run of trained tokens starts."""
        rises = np.flatnonzero(np.diff(self.trained.astype(bool).astype(int)) > 0)
        return int(rises[-1]) + 1

    def answered(self, answer: list[int]) -> Sample:
        """A prompt with these tokens after it, which alone are trained."""
        tokens = np.array([*self.tokens, *answer], np.int32)
        return self._replace(tokens=tokens, trained=np.arange(len(tokens)) >= len(self.tokens))

    @property
    def tiles(self) -> int:
        return sum(media.tiles for media in self.media)

    @property
    def row_number(self) -> str:
        """What seeds its random draws: the same in every container, and another in each shard."""
        return str(self.number or self.where.rpartition(" ")[2])


def facts_of(sample: Sample, content: int = 0, group: int = 0) -> tuple:
    """`content` is a hash of its own pictures, and `group` one that it shares with the rows that it must stay with."""
    tokens = sample.tokens
    if sample.rejected:
        tokens = np.concatenate([tokens, sample.rejected.tokens])
    return len(tokens), sample.tiles, hashlib.sha256(tokens.data).digest(), content, group


class Samples(Listing):
    def __init__(
        self, facts: np.ndarray, read: Callable, contents: dict | None = None, ask: Callable | None = None
    ) -> None:
        super().__init__(facts, read)
        self.contents = contents or {}  # what a resume must match, besides their tokens
        self.ask = ask or (lambda place: read(place)._replace(row=None))

    def as_questions(self) -> Samples:
        """Each as `Chat.read_question` has it, or with no `row` if that cannot be had."""
        return Samples(self.facts, self.ask)

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Samples:
        if isinstance(samples, Samples):
            return samples
        facts = [(place, *facts_of(sample)) for place, sample in enumerate(samples)]
        return cls(np.array(facts, FACTS), samples.__getitem__)


class Packs(Sequence):
    """What an epoch shuffles: lists of samples. Pack i is samples[bounds[i] : bounds[i + 1]]."""

    def __init__(self, samples: Samples, bounds: np.ndarray) -> None:
        self.samples = samples
        self.bounds = bounds

    @classmethod
    def of_one_each(cls, samples: Samples) -> Packs:
        return cls(samples, np.arange(len(samples) + 1))

    @staticmethod
    def samples_in(packs: Sequence[list]) -> Samples:
        """Of these, or of a program's own lists."""
        if isinstance(packs, Packs):
            return packs.samples
        return Samples.of([sample for pack in packs for sample in pack])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return list(self.samples[self.bounds[chosen] : self.bounds[chosen + 1]])

    def where(self, number: int) -> str:
        return "; ".join(sample.where for sample in self[number])

    def totals(self, per_sample: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_sample, self.bounds[:-1])
