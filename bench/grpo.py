"""SmolVLM2-256M answers questions: a GRPO step, and the generator beside transformers'.

    python bench/grpo.py

A step is the default one, 4 prompts x 8 answers x 100 tokens, with LoRA and a photo of one tile in each prompt.
Its share of "loading" is that of making the batch, and so of drawing the answers.
The generators get prompts of 100 tokens of text. The weights are random, so answers run to their full length.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import harness
import torch
import vlm

import dist
import train_vlm
from plaintrain import order
from plaintrain.sources import open_model
from plaintrain.vlm import flags as vlm_flags

PROMPTS, GROUP = 4, 8


def new_tokens(options: argparse.Namespace) -> int:
    return 3 if options.small else 100


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    folder, out = options.folder, options.folder / "run"
    argv = ["--model", folder, "--data", folder / "chats.json", "--cache-dir", out / "cache", "--out-dir", out]
    argv += ["--stage", "grpo", "--lora-rank", 16, "--batch-size", PROMPTS, "--group-size", GROUP]
    argv += ["--max-new-tokens", new_tokens(options), "--image-target-size", 64 if options.small else 512]
    harness.run_trainer(train_vlm, argv, options, steps, options.steps + 1)


def race_generators(options: argparse.Namespace) -> None:
    from transformers import AutoModelForImageTextToText

    flags = ["--model", options.folder, "--prompt", "a " * 93, "--dtype", options.dtype, "--temperature", 1]
    args = train_vlm.parse_args([*map(str, flags), "--max-new-tokens", str(new_tokens(options))])
    mesh, source = dist.setup(args), open_model(args.model)
    vlm_flags.choose_defaults(args, source)
    model = train_vlm.build_model(source.config, source.weights, None, args, mesh)
    chat = train_vlm.Chat(source, args)
    sampling = train_vlm.sampling_for(chat, args, top_k=0)
    theirs: Any = AutoModelForImageTextToText.from_pretrained(options.folder, dtype=mesh.dtype)
    theirs.to(mesh.device)
    for prompts, count in (PROMPTS, GROUP), (PROMPTS * GROUP, 1):  # in the second, no answers share a prompt
        questions = mesh.put(train_vlm.collate([chat.question(args.prompt)] * prompts, chat.image))
        generators = [order.generator(number) for number in range(prompts)]
        tokens = questions.tokens.view(prompts, -1)
        settings = {"max_new_tokens": args.max_new_tokens, "num_return_sequences": count, "eos_token_id": None}
        settings |= {"do_sample": True, "top_k": 0, "attention_mask": torch.ones_like(tokens)}
        works = [
            functools.partial(train_vlm.answer_all, model, questions, count, generators, sampling, mesh),
            functools.partial(theirs.generate, tokens, **settings),
        ]
        answers, sequences = (work() for work in works)  # this warms them up
        assert max(map(len, answers)) == sequences.shape[1] - tokens.shape[1] == args.max_new_tokens
        seconds = harness.in_turn(works, options.steps)
        print(f"Generating {prompts} x {count} x {args.max_new_tokens} tokens, in {options.dtype}")
        print(f"  ours {seconds[0]:.3f} s, transformers {seconds[1]:.3f} s: {seconds[1] / seconds[0]:.2f}x as fast")


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        options.folder = Path(name)
        vlm.write_model(options.folder, options.small)
        vlm.write_photos(options.folder / "chats.json", PROMPTS * (options.steps + 1))
        results = harness.race(ours, None, "", options, options.steps + 1)
        harness.report("A GRPO step", results, slice(1, None), options)
        race_generators(options)


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3)
    parser.set_defaults(compile="none")
    run(parser.parse_args())
