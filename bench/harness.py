"""Times a trainer beside a peer. Each runs in a process of its own, and they take turns, a step at a time.

Taking turns spreads any drift of the machine over both. Own processes keep peak memory and process settings apart.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import platform
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
Steps = Callable[[int], Iterator[int]]  # a contestant loops over this, and each pass of its loop is timed
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parser(doc: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=steps, help="timed steps, after one that warms up")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    return parser


def autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=options.dtype == "bf16")


def run_trainer(trainer: Any, argv: list[Any], steps: Steps, count: int) -> None:
    """Run the trainer's own `main`, pausing it between steps. It ends before validating or saving."""
    import dist

    batches = dist.Run.batches

    def paced(run: Any, *args: Any) -> Iterator:
        stream = batches(run, *args)
        for _ in steps(count):
            yield next(stream)
        raise SystemExit

    dist.Run.batches, dist.Run.eval_due = paced, False  # type: ignore[method-assign, assignment]
    with contextlib.suppress(SystemExit):
        trainer.main([*map(str, argv), "--steps", str(count + 1)])


def _contestant(work: Callable, options: argparse.Namespace, pipe: Connection) -> None:
    def steps(count: int) -> Iterator[int]:
        pipe.send("ready")
        for step in range(count):
            pipe.recv()
            start = time.perf_counter()
            yield step
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            pipe.send(
                (time.perf_counter() - start, torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident)
            )
        pipe.recv()  # even tidying up would disturb the other's last step

    with contextlib.redirect_stdout(sys.stderr):
        work(options, steps)


def race(contestants: dict[str, Callable], options: argparse.Namespace, count: int) -> dict[str, tuple[list, float]]:
    """For each name: the seconds of its `count` steps, and its peak memory in GB."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, work in contestants.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_contestant, args=(work, options, theirs)).start()
        theirs.close()
        pipes[name].recv()
    seconds: dict[str, list] = {name: [] for name in pipes}
    peaks = {}
    for step in range(count):
        for name, pipe in pipes.items():
            pipe.send("go")
            took, peaks[name] = pipe.recv()
            seconds[name].append(took)
            print(f"step {step}, {name}: {took:.2f} s, peak {peaks[name] / 1e9:.2f} GB", file=sys.stderr, flush=True)
    for pipe in pipes.values():
        pipe.send("done")
    print(f"{hardware()}, torch {torch.__version__}, {options.dtype}")
    return {name: (seconds[name], peaks[name] / 1e9) for name in pipes}


def hardware() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    bf16 = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    return f"{torch.get_num_threads()} threads of {name[1] if name else platform.machine()} ({bf16} bf16 instructions)"


def report(what: str, ours: tuple[list, float], peer: tuple[list, float]) -> None:
    a, b = (float(torch.tensor(seconds).quantile(0.5)) for seconds, _ in (ours, peer))
    print(f"{what}: {a:.2f} s against {b:.2f} s a step, {b / a:.2f}x as fast; ", end="")
    print(f"{ours[1]:.2f} GB against {peer[1]:.2f} GB, {ours[1] / peer[1]:.2f}x the memory")
