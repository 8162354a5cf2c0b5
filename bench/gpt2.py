"""A GPT-2 124M step of 4 x 1024 tokens: train_gpt2.py beside transformers, both compiled, with fused AdamW.

python bench/gpt2.py
"""

import argparse
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch

B, T, V = 4, 1024, 50257


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    from tokenizers import Tokenizer, models

    import train_gpt2

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.random.default_rng(0).integers(V, size=64 * T + 1, dtype=np.uint16).tofile(folder / "tokens.bin")
        vocabulary = {str(n): n for n in range(V - 1)}  # GPT-2's size with the end-of-text, and nothing to download
        Tokenizer(models.WordLevel(vocabulary)).save(str(folder / "tokenizer.json"))
        argv = ["--model", "gpt2", "--data", folder / "tokens.bin", "--tokenizer", folder / "tokenizer.json"]
        argv += ["--batch-size", B, "--dtype", options.dtype, "--compile", "--out-dir", folder / "out"]
        harness.run_trainer(train_gpt2, [*argv, "--val-fraction", 0], steps, options.steps + 1)


def peer(options: argparse.Namespace, steps: harness.Steps) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    if options.peer_keeps_memory:
        import dist

        dist.keep_freed_memory()
    config = GPT2Config(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, use_cache=False)  # SDPA is its default
    model = GPT2LMHeadModel(config).to(harness.DEVICE)
    optimizer, compiled = torch.optim.AdamW(model.parameters(), 6e-4, fused=True), torch.compile(model)
    for _ in steps(options.steps + 1):
        tokens = torch.randint(V, (B, T), device=harness.DEVICE)
        with harness.autocast(options):
            loss = compiled(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3)
    parser.add_argument("--peer-keeps-memory", action="store_true", help="give the peer our allocator setting too")
    options = parser.parse_args()
    results = harness.race({"ours": ours, "transformers": peer}, options, options.steps + 1)
    harness.report("GPT-2 124M", *((seconds[1:], peak) for seconds, peak in results.values()))
