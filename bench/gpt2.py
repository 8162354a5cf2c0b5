"""A GPT-2 124M step of 4 x 1024 tokens: train_gpt2.py beside transformers, with SDPA and fused AdamW.

    python bench/gpt2.py

Both start from random weights and read random tokens.
"""

import argparse
import tempfile

import harness
import torch

V = 50257


def shape(options: argparse.Namespace) -> tuple[int, dict[str, int]]:
    """Tokens a row, and what differs from GPT-2 124M."""
    return (32, {"n_layer": 1, "n_embd": 24}) if options.small else (1024, {})


def flags(options: argparse.Namespace, rows: int) -> list:
    T, changes = shape(options)
    argv = ["--model", "gpt2", "--dataset", "generated", "--batch-size", rows, "--seq-len", T]
    return argv + [f"--{name}={value}" for name, value in changes.items()]


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    import train_gpt2

    with tempfile.TemporaryDirectory() as folder:
        argv = [*flags(options, options.rows), "--out-dir", folder]
        harness.run_trainer(train_gpt2, argv, options, steps, options.steps + 1)


def peer(options: argparse.Namespace, steps: harness.Steps) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    T, changes = shape(options)
    config = GPT2Config.from_dict({"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "use_cache": False} | changes)
    model = GPT2LMHeadModel(config).to(harness.DEVICE)  # SDPA is its default
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    harness.compile_blocks([model], options)  # as a whole, so that its loss is compiled too
    for _ in steps(options.steps + 1):
        tokens = torch.randint(V, (options.rows, T), device=harness.DEVICE)
        with harness.autocast(options):
            loss = model(input_ids=tokens, labels=tokens).loss
        harness.peer_step(loss, optimizer)


def run(options: argparse.Namespace, rows: int = 4) -> None:
    options.rows = rows
    results = harness.race(ours, peer, "transformers", options, options.steps + 1)
    harness.report(f"GPT-2 124M, {rows} x {shape(options)[0]} tokens", results, slice(1, None), options)


if __name__ == "__main__":
    run(harness.parser(__doc__, steps=3).parse_args())
