"""WikiText, LAMBADA and HellaSwag: their files, and their scores as they are published."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaintrain import backends
from plaintrain.cli import Args
from plaintrain.gpt2.corpus import holds_rows
from plaintrain.gpt2.scoring import each_token
from plaintrain.gpt2.vocabularies import Vocabulary
from plaintrain.messages import UserError, say
from plaintrain.pipelines import infer
from plaintrain.ranks import Mesh
from plaintrain.reading import Skips, is_text, read_text
from plaintrain.rows import read_rows, unquoted

# WikiText has spaces around punctuation, which a model of ordinary text does not expect.
WIKITEXT_SPACING = [
    (r" @([-,.])@ ", r"\1"),
    (r" ([:;.!?,])(?= )", r"\1"),
    (r" 's", "'s"),
    (r" ° ", "°"),
    (r" N(?= )", " 1"),
    (r"([(\[{]) +", r"\1"),
    (r" +([)\]}])", r"\1"),
    (r'" ([^"\n]*) "', r'"\1"'),
    (r" ' ([^'\n]*) ' ", r" '\1' "),
    (r"= (?==)", "="),
    (r" ?\n ?", "\n"),
]


def perplexity(loss: float) -> float:
    return torch.tensor(loss).double().exp().item()  # infinite, where math.exp would raise


def whole_text(path: Path) -> Iterator[str]:
    """The hub has WikiText as a row a line, with its blank lines made empty."""
    if not holds_rows(path):
        yield from read_text(path)
        return
    skips = Skips(limit=0)
    for where, row in read_rows(path, skips):
        if not isinstance(row.get("text"), str):
            raise UserError(f'{where} needs a "text" field')
        yield row["text"] or " \n"
    skips.report(good=0)  # with a row missing, the score would not be the published one


class WikiText:
    def __init__(self, files: Sequence[Path], vocabulary: Vocabulary) -> None:
        text = "".join(piece for file in files for piece in whole_text(file))
        self.words = len(text.strip().split(" "))
        for pattern, replacement in WIKITEXT_SPACING:
            text = re.sub(pattern, replacement, text)
        (tokens,) = vocabulary.encode_parts([(str(files[0]), text)])
        tokens = vocabulary.prefix + tokens
        if min(self.words, len(tokens)) < 2:
            raise UserError(f"{files[0]} must hold at least two words")
        self.size = len(tokens)
        self.parts = [(str(files[0]), np.array(tokens))]
        say(f"data:   {self.words:,} words, {self.size:,} tokens")

    def scores(self, loss: float) -> dict[str, float]:
        """From the mean loss of a token. Perplexity by word does not depend on the tokenizer."""
        by_word = loss * (self.size - 1) / (self.words - 1)
        return {"val_loss": loss, "perplexity": perplexity(loss), "word_perplexity": perplexity(by_word)}


class Ending(NamedTuple):
    """How a model took one, given the true token before each of its own."""

    loss: float  # summed
    length: int
    last_is_guessed: bool
    all_are_guessed: bool


class Endings:
    """Contexts with an ending each. They are batched by length, longest first, so that little is padding."""

    scores: Callable[[list[Ending]], dict[str, float]]

    def __init__(self, vocabulary: Vocabulary, seq_len: int, vocab_size: int) -> None:
        self.vocabulary = vocabulary
        self.seq_len = seq_len
        self.vocab_size = vocab_size
        self.sequences: list[tuple[list[int], int]] = []  # the tokens, and how many of them are the ending

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, where: str, start: str, end: str) -> None:
        """A context that is too long loses its start."""
        context, ending = self.vocabulary.encode_joined(where, start, " " + end)
        if not (context and ending) or max(context + ending) >= self.vocab_size:
            raise UserError(f"{where}: a passage needs two words or more, in tokens that --model can read")
        if len(ending) > self.seq_len:
            raise UserError(f"{where}: its ending has {len(ending)} tokens, more than --seq-len {self.seq_len}")
        tokens = self.vocabulary.prefix + context + ending
        self.sequences.append((tokens[-self.seq_len - 1 :], len(ending)))

    @functools.cached_property
    def longest_first(self) -> list[int]:
        return sorted(range(len(self)), key=lambda number: -len(self.sequences[number][0]))

    def batch(self, places: list[int]) -> tuple[list[int], list[Tensor]]:
        """The sequences' numbers, and the fields of a `Batch`. Only the endings have any weight."""
        numbers = [self.longest_first[place] for place in places]
        chosen = [self.sequences[number] for number in numbers] or [([0, 0], 0)]  # others may need this rank's shards
        T = max(len(tokens) for tokens, _ in chosen) - 1
        windows = torch.zeros(len(chosen), T + 1, dtype=torch.long)
        weights = torch.zeros(len(chosen), T)
        for index, (tokens, length) in enumerate(chosen):
            windows[index, : len(tokens)] = torch.tensor(tokens)
            weights[index, len(tokens) - 1 - length : len(tokens) - 1] = 1
        positions = torch.arange(T).repeat(len(chosen), 1)
        return numbers, [windows[:, :-1], windows[:, 1:], weights, positions]

    @backends.changing_shapes()
    def score(self, model: Any, batches: Iterable, make_batch: Callable, args: Args, mesh: Mesh) -> dict[str, float]:
        """`batches` are this rank's share of what `batch` gives. Every rank must call."""
        each = functools.partial(each_token, model)
        results = [(numbers, infer(model, make_batch(*x), args, mesh, score=each)) for numbers, x in batches]
        mine = {}
        for numbers, result in results:
            if result is None or not numbers:
                continue
            lengths = [self.sequences[number][1] for number in numbers]
            for number, (losses, guessed) in zip(numbers, result.cpu().split(lengths, dim=1), strict=True):
                mine[number] = Ending(losses.double().sum().item(), len(losses), bool(guessed[-1]), bool(guessed.all()))
        everyones = mesh.merge(mine)
        return self.scores([everyones[number] for number in range(len(self))])


def mean_loss(endings: Sequence[Ending]) -> float:
    return sum(ending.loss for ending in endings) / sum(ending.length for ending in endings)


class Lambada(Endings):
    """The last word of each passage is to be guessed."""

    def __init__(
        self, files: Sequence[Path], documents: Iterable, vocabulary: Vocabulary, seq_len: int, vocab_size: int
    ) -> None:
        super().__init__(vocabulary, seq_len, vocab_size)
        for where, text in read_passages(files, documents):
            start, _, word = text.strip().rpartition(" ")
            self.add(where, start, word)
        if not self:
            raise UserError(f"{files[0]} holds no passages")

    def scores(self, words: list[Ending]) -> dict[str, float]:
        return {
            "val_loss": mean_loss(words),
            "word_perplexity": perplexity(fmean(word.loss for word in words)),
            "last_token_accuracy": fmean(word.last_is_guessed for word in words),
            "word_accuracy": fmean(word.all_are_guessed for word in words),
        }


class HellaSwag(Endings):
    """Of each context's endings, the right one should be the likeliest. The scores are llm.c's."""

    def __init__(self, files: Sequence[Path], vocabulary: Vocabulary, seq_len: int, vocab_size: int) -> None:
        super().__init__(vocabulary, seq_len, vocab_size)
        self.questions: list[tuple[slice, int]] = []  # its endings among all of them, and the right one's number
        skips = Skips(limit=0)
        for where, row in (entry for file in files for entry in read_rows(file, skips)):
            context, endings, label = parse_question(where, row)
            self.questions.append((slice(len(self), len(self) + len(endings)), label))
            for ending in endings:
                self.add(where, context, ending)
        skips.report(good=0)  # with a row missing, the score would not be the published one
        if not self:
            raise UserError(f"{files[0]} holds no rows")

    def scores(self, endings: list[Ending]) -> dict[str, float]:
        def accuracy(cost: Callable[[Ending], float]) -> float:
            costs = np.array([cost(ending) for ending in endings])
            return fmean(costs[span].argmin() == label for span, label in self.questions)

        return {
            "val_loss": mean_loss([endings[span][label] for span, label in self.questions]),
            "acc": accuracy(lambda ending: ending.loss),
            "acc_norm": accuracy(lambda ending: ending.loss / ending.length),
        }


def parse_question(where: str, row: dict) -> tuple[str, list[str], int]:
    """The hub's copy has each label as text, and the authors' as a number."""
    endings = unquoted(row.get("endings"))
    if not (is_text(row.get("ctx")) and isinstance(endings, list) and len(endings) > 1 and all(map(is_text, endings))):
        raise UserError(f'{where} needs a "ctx" and a list of "endings"; its fields are {list(row)[:9]}')
    label = str(row.get("label")).strip().removesuffix(".0")
    if label not in map(str, range(len(endings))):
        advice = "HellaSwag's test split has none, so give the validation split"
        raise UserError(f'{where} needs a "label" from 0 to {len(endings) - 1}; {advice}')
    return row["ctx"], endings, int(label)


def read_passages(files: Sequence[Path], documents: Iterable) -> Iterator[tuple[str, str]]:
    """A passage is a row of a table, or a line of plain text."""
    plain_files = {str(file) for file in files if not holds_rows(file)}
    for where, pieces in documents:
        text = "".join(pieces).strip()
        is_a_row = where not in plain_files and re.search(r", row \d+$", where)
        passages = [text] if is_a_row else filter(str.strip, text.splitlines())
        for passage in passages:
            yield where, passage


def open_task(args: Args, files: Sequence[Path], vocabulary: Vocabulary, documents: Callable, vocab_size: int) -> Any:
    if args.eval_task == "wikitext":
        return WikiText(files, vocabulary)
    if args.eval_task == "lambada":
        return Lambada(files, documents(files, 0), vocabulary, args.seq_len, vocab_size)
    return HellaSwag(files, vocabulary, args.seq_len, vocab_size)
