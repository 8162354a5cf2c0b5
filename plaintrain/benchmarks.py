"""WikiText and LAMBADA: their files, and their scores as they are published."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plaintrain.corpus import holds_rows
from plaintrain.messages import UserError, progress
from plaintrain.reading import Skips, read_text
from plaintrain.rows import read_rows
from plaintrain.vocabularies import Vocabulary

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
            raise UserError(f"--val-data {files[0]} must hold at least two words")
        self.size = len(tokens)
        self.parts = [(str(files[0]), np.array(tokens))]

    def scores(self, loss: float) -> dict[str, float]:
        """From the mean loss of a token. Perplexity by word does not depend on the tokenizer."""
        by_word = loss * (self.size - 1) / (self.words - 1)
        return {"val_loss": loss, "perplexity": perplexity(loss), "word_perplexity": perplexity(by_word)}


class Lambada:
    """The last word of each passage is to be guessed, a token at a time, given the true ones before."""

    def __init__(
        self,
        files: Sequence[Path],
        documents: Iterable,
        vocabulary: Vocabulary,
        seq_len: int,
        vocab_size: int,
    ) -> None:
        self.passages = []
        for where, text in read_passages(files, documents):
            start, _, word = text.strip().rpartition(" ")
            context, answer = vocabulary.encode_parts([(where, start), (where, " " + word)])
            if not context or len(answer) > seq_len or max(context + answer) >= vocab_size:
                raise UserError(f"{where}: a passage needs two words or more, in tokens that --model can read")
            room = seq_len + 1 - len(answer)
            self.passages.append(((vocabulary.prefix + context)[-room:], answer))
        if not self.passages:
            raise UserError(f"--val-data {files[0]} holds no passages")

    def scores(self, answer_logits: Callable[[list[int], list[int]], Tensor]) -> dict[str, float]:
        """`answer_logits(context, answer)` gives the logits for each token of the answer."""
        loss = 0.0
        last_right = 0
        all_right = 0
        for context, answer in progress(self.passages, "LAMBADA"):
            logits = answer_logits(context, answer).cpu()
            loss += F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
            guesses = logits.argmax(1).tolist()
            last_right += guesses[-1] == answer[-1]
            all_right += guesses == answer
        count = len(self.passages)
        return {
            "val_loss": loss / sum(len(answer) for _, answer in self.passages),
            "word_perplexity": perplexity(loss / count),
            "last_token_accuracy": last_right / count,
            "word_accuracy": all_right / count,
        }


def read_passages(files: Sequence[Path], documents: Iterable) -> Iterator[tuple[str, str]]:
    """A passage is a row of a table, or a line of plain text."""
    plain_files = {str(file) for file in files if not holds_rows(file)}
    for where, pieces in documents:
        text = "".join(pieces).strip()
        is_a_row = where not in plain_files and re.search(r", row \d+$", where)
        passages = [text] if is_a_row else filter(str.strip, text.splitlines())
        for passage in passages:
            yield where, passage
