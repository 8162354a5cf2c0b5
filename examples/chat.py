"""Chat tuning: pretrain, then train on answers only, then talk to it.

    python train_gpt2.py --out-dir out/base
    python examples/chat.py --model out/base --data examples/chat.jsonl --val-fraction 0 \\
        --steps 200 --lr 3e-3 --out-dir out/chat
    python examples/chat.py --model out/chat --prompt "What does len do?" --temperature 0

A document is a question, a tab, and the answer. The tab is the whole chat template: only what follows it has any
weight in the loss. The end-of-text after the answer is trained too, which is how the model learns to stop.

Result: it gives all 8 answers word for word. That is memory, and not skill: the model has under a million weights.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train_gpt2
from plaintrain import forks, reading, rows
from plaintrain.messages import UserError


def documents(files: Sequence[Path], skip_limit: float) -> Iterator[tuple[str, Iterator[str]]]:
    skips = reading.Skips(skip_limit)
    listed = [entry for path in files for entry in rows.read_rows(path, skips)]
    skips.report(len(listed))
    yield "the start", iter([])  # so that the first question has an end-of-text before it too
    for where, row in listed:
        if not (row.get("question") and row.get("answer")):
            raise UserError(f'{where} needs a "question" and an "answer"')
        yield where, iter([f"{row['question']}\t{row['answer']}"])
    yield "the end", iter([])  # and the last answer one after it


def load_data(files: Any, val_files: Any, vocabulary: Any, config: Any, args: Any) -> tuple:
    (tab,) = vocabulary.encode_parts([("the template", "\t")])[0]
    end = vocabulary.end_of_text

    class Chats(train_gpt2.Windows):
        """A window for each conversation. It opens with the end-of-text before the question, as a prompt will."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.anywhere = stock.Windows(self.parts, self.seq_len, self.vocab_size, stride=1)
            self.starts: Any = np.flatnonzero(self.read(0, self.size)[:-1] == end) if self.size else []

        def __len__(self) -> int:
            return len(self.starts)

        def batch(self, numbers: list[int], at_least: int = 1) -> train_gpt2.Batch:
            batch = self.anywhere.batch([self.starts[number] for number in numbers], at_least)
            is_past_tab = (batch.tokens == tab).cumsum(1) > 0
            is_first_chat = (batch.tokens == end).cumsum(1) == 1
            return batch._replace(weights=batch.weights * is_past_tab * is_first_chat)

    vars(train_gpt2).update(Windows=Chats)
    return stock.load_data(files, val_files, vocabulary, config, args)


def generate(model: Any, vocabulary: Any, prompt: str, args: Any, mesh: Any) -> str:
    question = prompt.partition("\t")[0]
    return stock.generate(model, vocabulary, f"{vocabulary.end}{question}\t", args, mesh).partition("\t")[2]


stock = SimpleNamespace(**vars(train_gpt2))
vars(train_gpt2).update(documents=documents, load_data=load_data, generate=generate)
main = forks.run_as(__file__, train_gpt2.main)

if __name__ == "__main__":
    main()
