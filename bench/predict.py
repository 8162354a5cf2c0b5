"""SmolVLM2-256M answers questions greedily: --predict beside transformers' `generate`, in batches of the same size.

    python bench/predict.py          8 questions about a photo of one tile each
    python bench/predict.py --text   8 questions of text alone

Ours is timed within the trainer's own `main`. It reads the photos, keeps no features, and writes its files.
The peer's batches are made beforehand. The weights are random, so answers run to their full length.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import torch
import vlm
from torch.nn.utils.rnn import pad_sequence

import dist
import train_vlm
from plaintrain.vlm.samples import Sample
from plaintrain.vlm.tiling import load_tiles

QUESTIONS = 8


def peer_batch(questions: list[Sample], mesh: dist.Mesh) -> dict:
    tokens = [torch.tensor(question.tokens).long() for question in questions]
    pad = functools.partial(pad_sequence, batch_first=True, padding_side="left")
    batch = {"input_ids": pad(tokens), "attention_mask": pad([torch.ones_like(x) for x in tokens])}
    if questions[0].media:
        tiles = torch.stack([load_tiles(question.media[0]) for question in questions])
        batch["pixel_values"] = (tiles / 127.5 - 1).to(mesh.dtype)
    return {name: x.to(mesh.device) for name, x in batch.items()}


def race(predict: Any, options: argparse.Namespace, *given: Any) -> dict:
    """Stands in for `train_vlm.predict`."""
    from transformers import AutoModelForImageTextToText

    _, loader, run, args, mesh = given
    theirs: Any = AutoModelForImageTextToText.from_pretrained(args.model, dtype=mesh.dtype)
    theirs.to(mesh.device)
    questions = [question for (question,) in loader.packs]
    starts = range(0, QUESTIONS, args.batch_size)
    batches = [peer_batch(questions[start : start + args.batch_size], mesh) for start in starts]
    settings = {"max_new_tokens": args.max_new_tokens, "do_sample": False, "eos_token_id": loader.chat.end}

    def generate() -> list[str]:
        answers = [theirs.generate(**batch, **settings)[:, batch["input_ids"].shape[1] :] for batch in batches]
        return [loader.chat.tokenizer.decode(tokens) for some in answers for tokens in some.tolist()]

    scores = predict(*given)  # these two warm up
    expected = generate()
    lines = (run.folder / "predictions.jsonl").read_text().splitlines()
    same = sum(json.loads(line)["prediction"] == text for line, text in zip(lines, expected, strict=True))
    ours, peer = harness.in_turn([lambda: predict(*given), generate], options.steps)
    print(f"{args.max_new_tokens} tokens, in {options.dtype}: the same answer to {same} of {QUESTIONS}")
    print(f"  ours {ours:.2f} s, transformers {peer:.2f} s: {peer / ours:.2f}x as fast, on {harness.hardware()}")
    return scores


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vlm.write_model(folder, options.small)
        (vlm.write_chats if options.text else vlm.write_photos)(folder / "chats.json", QUESTIONS)
        argv = ["--model", folder, "--val-data", folder / "chats.json", "--cache-dir", folder]
        argv += ["--out-dir", folder / "out", "--dtype", options.dtype, "--batch-size", options.batch_size]
        argv += ["--max-new-tokens", 3 if options.small else 32, "--image-target-size", 64 if options.small else 512]
        with mock.patch.object(train_vlm, "predict", functools.partial(race, train_vlm.predict, options)):
            train_vlm.main([*map(str, argv), "--eval-only", "--predict", "--feature-cache-gb", "0"])


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3)
    parser.add_argument("--text", action="store_true")
    parser.add_argument("--batch-size", type=int, default=4)
    run(parser.parse_args())
