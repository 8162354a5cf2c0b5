"""--plan's estimate beside a measured step: LoRA of rank 128 on a few 4-bit blocks of CogVideoX-5B, at 49x480x720.

    python bench/video_memory.py

The weights are random. The measure is the most that torch's allocator held at once, as the estimate is.
On a CPU the two blocks take some minutes.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import cogvideox
import harness
import torch

import train_cogvideox

FIVE_B = {"patch_size_t": None, "patch_bias": True, "ofs_embed_dim": None, "in_channels": 16}
FIVE_B |= {"sample_height": 60, "sample_width": 90}


def estimate(flags: list[str]) -> float:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train_cogvideox.main([*flags, "--plan"])
    (gigabytes,) = re.findall(r"(\S+)  (?:yes|no) +--shard none --recompute$", printed.getvalue(), re.MULTILINE)
    return float(gigabytes)


def measure(flags: list[str]) -> float:
    if harness.DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        train_cogvideox.main(flags)
        return torch.cuda.max_memory_allocated() / 1e9
    with torch.profiler.profile(profile_memory=True) as profiler:
        train_cogvideox.main(flags)
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e9


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=1)
    parser.add_argument("--blocks", type=int, default=2)
    options = parser.parse_args()
    # With fewer tokens, the peak would be the quantising of a weight at the start, and not the step.
    shape = (17, 384, 384) if options.small else (49, 480, 720)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        heads = 4 if options.small else 48
        cogvideox.write_pipeline(folder, FIVE_B | {"num_layers": options.blocks, "num_attention_heads": heads})
        cogvideox.write_clip(folder, shape, fps=8)
        shared = ["--model", name, "--train-resolution", "x".join(map(str, shape)), "--dtype", options.dtype]
        shared += ["--lora-rank", "128", "--bits", "4"]
        data = ["--data", str(folder / "clips.jsonl"), "--cache-dir", str(folder / "cache")]
        train_cogvideox.main([*shared, *data, "--precompute"])
        run = ["--recompute", "--compile", "false", "--steps", str(options.steps), "--out-dir", str(folder / "out")]
        planned = estimate(shared)
        measured = measure([*shared, *data, *run, "--num-workers", "0"])
    print(f"estimated {planned:.3g} GB, measured {measured:.3g} GB: {planned / measured:.2f}x, on {harness.hardware()}")
