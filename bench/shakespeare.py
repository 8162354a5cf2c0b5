"""Time to a validation loss of 1.90 on Tiny Shakespeare by characters, start-up and tokenising included.

    python bench/shakespeare.py shakespeare.txt

The baseline is nanoGPT's CPU recipe, run by train_gpt2.py; its model has biases here, which nanoGPT's has not.
Each run is a whole command, from an empty cache to the checkpoint. Loss is over all of the last tenth of the text.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import harness

SHARED = "--model tiny --tokenizer char --val-fraction 0.1 --eval-every 0 --save-every 0 --max-new-tokens 0"
RECIPES = {
    "ours": "--arch modern --optimizer muon --n-layer 2 --n-embd 96 --seq-len 48 --batch-size 24 --steps 220 "
    "--lr 0.02 --muon-momentum 0.8 --weight-decay 0",
    "nanoGPT's": "--seq-len 64 --batch-size 12 --steps 2000 --lr 1e-3 --warmup-steps 100 --lr-schedule cosine "
    "--min-lr-ratio 0.1 --beta2 0.99 --dtype fp32 --compile false",
}


def train(text: Path, recipe: str, seed: int) -> tuple[float, float]:
    """Seconds, and the final validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        paths = ["--data", text, "--cache-dir", folder, "--out-dir", folder, "--seed", seed]
        seconds, _ = harness.run_command("train_gpt2.py", *f"{SHARED} {recipe}".split(), *paths)
        return seconds, json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options, times = parser.parse_args(), {name: list[float]() for name in RECIPES}
    for seed in range(options.seeds):
        for name, recipe in RECIPES.items():
            seconds, loss = train(options.text, recipe, seed)
            times[name].append(seconds)
            print(
                f"seed {seed}, {name}: {loss:.3f} after {seconds:.1f} s{', short of 1.90' * (loss > 1.9)}", flush=True
            )
    ours, baseline = map(statistics.median, times.values())
    print(f"{ours:.1f} s against {baseline:.1f} s: {baseline / ours:.1f}x sooner, on {harness.hardware()}")
