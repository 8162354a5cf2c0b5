"""--check for train_gpt2.py: a small job, and what must be true of a language model."""

import json
import random
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plaintrain.cli import Args
from plaintrain.debugging import check as checker
from plaintrain.debugging.inspecting import Inspector, fuses_rightly, leak_from_later, misplaced_targets, relative_gap
from plaintrain.messages import say

FLAGS = "--model tiny --n-embd 64 --seq-len 32 --tokenizer byte --max-new-tokens 40"
WORDS = ["rain", "tea", "the ferry", "at six", "Zoë", "sees", "and", "a long afternoon"]


def check(main: Callable, args: Args) -> Any:
    def prepare(folder: Path) -> checker.Job:
        flags = FLAGS.split()
        if re.fullmatch(r"d\d+", args.model):
            flags += ["--arch", args.arch, "--optimizer", args.optimizer]
        if not args.data:
            flags += [
                "--data",
                write_rows(folder / "train.jsonl", 35),
                "--val-data",
                write_rows(folder / "val.jsonl", 9),
            ]
        if args.lora_rank:  # which needs a base
            base = checker.Runs(main, [*checker.SETTINGS.split(), *flags, "--cache-dir", str(folder / "cache")], folder)
            base.finish(base.start("base", shlex.join([*checker.typed_flags(args), "--lora-rank", "0"])))
            flags += ["--model", str(folder / "base")]
        tests: dict = {
            "Later tokens do not change earlier outputs": is_causal,
            "Each target is the next token": aims_ahead,
            "The fused loss is that of `logits`": fuses_rightly,
            "Packing changes nothing": packs_alike,
            "Validation's loss is the cross-entropy of `logits`": scores_plainly,
        }
        return checker.Job(flags, tests)

    checker.check(main, args, prepare)
    if args.arch == "gpt2" and "arch" not in args.given:
        say("\nThat was --arch gpt2. If you have edited the other model, check again with --arch modern.")


def write_rows(path: Path, count: int) -> str:
    """With the fields that a fork for chats would look for, too."""
    draw = random.Random(count)
    pairs = [(draw.choice(WORDS), " ".join(draw.choices(WORDS[:-1], k=draw.randint(1, 2)))) for _ in range(count)]
    rows = [{"text": f"{question}? {answer}", "question": question, "answer": answer} for question, answer in pairs]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def logits_of(model: Any, batch: Any) -> Tensor:
    """(B, T, V), whatever a fork's `forward` adds to its score."""
    found = []

    def note(x: Tensor, *_: Tensor) -> Tensor:
        found.append(model.logits(x))
        return x.sum()

    model(batch, score=note)
    return found[0].unflatten(0, batch.tokens.shape)


def is_causal(inspector: Inspector) -> str:
    model = inspector.model
    return leak_from_later(
        model, lambda x: logits_of(model, x), inspector.run.make_batch([0, 1]), ["tokens", "targets"]
    )


def aims_ahead(inspector: Inspector) -> str:
    batch = inspector.run.make_batch([0, 1])
    is_trained = batch.weights[:, :-1] > 0
    return misplaced_targets(batch.tokens[:, 1:][is_trained], batch.targets[:, :-1][is_trained])


@torch.no_grad()
def packs_alike(inspector: Inspector) -> str:
    rows = inspector.run.make_batch([0, 1, 2])
    B, T = rows.tokens.shape
    rows = rows._replace(positions=torch.arange(T).repeat(B, 1), cu_seqlens=None)
    packed = rows._replace(cu_seqlens=T * torch.arange(B + 1, dtype=torch.int32))
    model = inspector.model.eval()
    gap = relative_gap(logits_of(model, packed), logits_of(model, rows))
    problem = (
        f"Under --doc-attention, documents that lie end to end move each other's logits by {gap:.2g} of their size."
    )
    advice = "To use that flag, stop whatever looks back at `batch.cu_seqlens`; `block_inputs` can pass positions on."
    return f"{problem}\n{advice}" if gap else ""


@torch.no_grad()
def scores_plainly(inspector: Inspector) -> str:
    model: Any = inspector.model
    x = torch.randn(16, model.config.n_embd)
    targets = torch.arange(16)
    model.eval()
    ours = model.cross_entropy(x, targets, torch.ones(16))
    plain = F.cross_entropy(model.logits(x), targets, reduction="sum")
    problem = f"`cross_entropy` gives {ours:.6g} where that is {plain:.6g}, so val_loss compares with no other run's."
    return f"{problem}\nA penalty or a weighting belongs in `loss`." if relative_gap(ours, plain) else ""
