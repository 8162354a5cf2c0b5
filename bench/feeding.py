"""Does the host keep the card fed? Each trainer's own `main`, loader threads and all, running free.

    python bench/feeding.py

After a warm-up, --steps are timed, and as many again are profiled. The profiler slows the host but not the card, so
the idle share sets the card's busy time in those against the length of the timed ones. The VLM is in its first epoch.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cogvideox
import gpt2
import harness
import torch
import vlm

import dist

WARM_UP = 3  # steps


class Feeding(NamedTuple):
    """Seconds a step."""

    step: float
    loader: float  # for which the loop waited for a batch
    busy: float  # for which the card was at work; 0 if the profiler saw no card


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union: a card's streams overlap."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def busy_seconds(profiler: torch.profiler.profile) -> float:
    events: Any = profiler.events()
    on_card = [event for event in events if event.device_type.name == "CUDA" and not event.is_user_annotation]
    return covered((event.time_range.start, event.time_range.end) for event in on_card) / 1e6


def measure(trainer: str, argv: list, count: int) -> Feeding:
    """In a process of its own. The run is ended before it validates or saves."""
    batches, found = dist.Run.batches, []

    def watched(run: dist.Run, *given: Any) -> Iterator:
        stream, waited = batches(run, *given), 0.0
        for _ in range(WARM_UP):
            yield next(stream)
        harness.wait_for_device()
        start = time.perf_counter()
        for _ in range(count):
            asked = time.perf_counter()
            step = next(stream)
            waited += time.perf_counter() - asked
            yield step
        harness.wait_for_device()
        seconds = time.perf_counter() - start
        with torch.profiler.profile(acc_events=True) as profiler:
            for _ in range(count):
                yield next(stream)
            harness.wait_for_device()
        found.append(Feeding(seconds / count, waited / count, busy_seconds(profiler) / count))
        raise StopAsked

    dist.Run.batches, dist.Run.eval_due = watched, False  # type: ignore[method-assign, assignment]
    with contextlib.suppress(StopAsked), contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(trainer).main([*map(str, argv), "--steps", str(WARM_UP + 2 * count + 1)])
    return found[0]


class StopAsked(Exception):
    pass


def jobs(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, str, list]]:
    """What it is, the trainer, and its flags. Inputs are written as they are needed."""
    yield "GPT-2 124M", "train_gpt2", gpt2.flags(options, rows=2 if options.small else 32)

    photos = 1 if options.small else 4
    vlm.write_model(folder, options.small)
    vlm.write_photos(folder / "chats.json", photos * (WARM_UP + 2 * options.steps + 1), vlm.TWO_MEGAPIXELS)
    argv = ["--model", folder, "--data", folder / "chats.json", "--batch-size", photos, "--lora-rank", vlm.RANK]
    yield f"SmolVLM2-256M, LoRA, {photos} photos of 2 megapixels", "train_vlm", argv

    cogvideox.write_inputs(folder, options)
    yield "CogVideoX LoRA, 2 blocks", "train_cogvideox", cogvideox.flags(options, folder)


def run(options: argparse.Namespace) -> None:
    print(f"Each trainer with its loader, in {options.dtype} on {harness.hardware()}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for what, trainer, argv in jobs(options, folder):
            argv += ["--dtype", options.dtype, "--compile", options.compile in ("ours", "both"), "--val-fraction", 0]
            argv += ["--cache-dir", folder / "cache", "--out-dir", folder / trainer]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                step, loader, busy = process.submit(measure, trainer, argv, options.steps).result()
            idle = f"the card is idle for {max(0, 1 - busy / step):.0%}" if busy else "no device time was recorded"
            print(f"  {what}: {step:.3f} s a step, {loader / step:.0%} of it waiting for a batch; {idle}", flush=True)


if __name__ == "__main__":
    run(harness.parser(__doc__, steps=9).parse_args())
