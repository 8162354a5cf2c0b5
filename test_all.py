"""Every test: `pytest -n 2 --dist worksteal`, or `pytest test_all.py`.

`-m "not slow"` is the quick part, and `-m gpu` needs a card.
Each test compares with something computed another way: a library, float64, one rank, or an unbroken run.
They lie in tests/, a file a subject:

    kernels, tuned_path, gpu     against float64; trainers through Triton and the compiler; on a card
    dist, layouts, plan          order and optimizers; every layout against one rank; --plan
    gpt2, vlm, cogvideox         each trainer against its library
    scores, predictions          bits per byte, benchmarks, the best checkpoint, comparing runs; --predict and rewards
    elsewhere                    models, adapters and tokenizers mean what they do in transformers and peft
    clips, steering              a video trainer's folders, rates, buckets and bits; cameras, depth and video DPO
    generation, pictures         batched sampling; resizing on a device
    rows, corpus, dialects       containers against the plain file; GPT-2's data; other trainers' conversations
    media                        videos, pictures and cameras, against a plain decode and what was stored
    runs, background             what any run relies on; writing in a thread
    stops, resuming, clusters    signals and the clock; changed inputs and damaged caches; launchers, locks, networks
    strangers, upstream          messy files, limits and faults; the upstream trainers' flags
    forks, installs, release     the docs' edits; wheels and imports; what a release promised
    debugging, examples          planted bugs name themselves; the worked forks
    bench                        the benchmarks still run
"""

import importlib
from pathlib import Path

from conftest import *  # noqa: F403

for file in sorted(Path(__file__).with_name("tests").glob("test_*.py")):
    module = importlib.import_module(file.stem)
    globals().update({name: value for name, value in vars(module).items() if not name.startswith("_")})
