"""Times a trainer beside a peer. Each runs in a process of its own, and they take turns, a step at a time.

Taking turns spreads any drift of the machine over both. Own processes keep peak memory and process settings apart.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dist
from plaintrain.layers import DTYPES
from plaintrain.ranks import keep_freed_memory
from plaintrain.runs.metrics import peak_flops

ROOT = Path(dist.__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


class Step(NamedTuple):
    seconds: float
    peak: int  # bytes, so far
    flops: float = 0  # these are known only for our trainers
    loading: float = 0  # seconds
    saving: float = 0


Steps = Callable[[int], Iterator[dict]]  # a contestant loops over this; each pass is timed, and may fill in a Step


def parser(doc: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=steps, help="timed steps, after one that warms up")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if HAS_BF16 else "fp32")
    parser.add_argument("--compile", choices=["none", "ours", "peer", "both"], default="both", help="who compiles")
    parser.add_argument("--peer-keeps-memory", action="store_true", help="give the peer our allocator setting too")
    parser.add_argument("--small", action="store_true", help="toy sizes, only to see that it runs")
    return parser


def autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=options.dtype == "bf16")


def compile_blocks(blocks: Sequence[torch.nn.Module], options: argparse.Namespace) -> None:
    for block in blocks if options.compile in ("peer", "both") else []:
        block.compile()


def peer_step(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def run_trainer(trainer: Any, argv: list[Any], options: argparse.Namespace, steps: Steps, count: int) -> None:
    """Run the trainer's own `main`, pausing it between steps. It ends before validating or saving.

    Batches are not made ahead, or they would be made during the pauses and cost nothing.
    """
    batches = trainer.dist.Run.batches

    def paced(run: Any, *args: Any) -> Iterator:
        stream, log_step = batches(run, *args), run.log_step

        def noting_flops(notes: dict, *values: Any, **others: Any) -> None:
            notes["flops"] = values[4]
            log_step(*values, **others)

        for notes in steps(count):
            run.log_step = functools.partial(noting_flops, notes)
            start, step = time.perf_counter(), next(stream)
            notes["loading"] = time.perf_counter() - start
            yield step
        raise SystemExit(0)

    trainer.dist.Run.batches, trainer.dist.Run.eval_due = paced, False
    argv = [*argv, "--steps", count + 1, "--dtype", options.dtype, "--compile", options.compile in ("ours", "both")]
    trainer.main([*map(str, argv), "--num-workers", "0", "--val-fraction", "0"])


def most_resident(status: str) -> int:
    """From /proc/self/status. getrusage would also count the process that started this one."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def peak_memory() -> int:
    return (
        torch.cuda.max_memory_allocated() if DEVICE == "cuda" else most_resident(Path("/proc/self/status").read_text())
    )


def _contestant(work: Callable, options: argparse.Namespace, pipe: Connection) -> None:
    def steps(count: int) -> Iterator[dict]:
        pipe.send("ready")
        for _ in range(count):
            pipe.recv()
            start, notes = time.perf_counter(), dict[str, float]()
            yield notes
            wait_for_device()
            pipe.send(Step(time.perf_counter() - start, peak_memory(), **notes))
        pipe.recv()  # even tidying up would disturb the other's last step

    if options.peer_keeps_memory:
        keep_freed_memory()
    with contextlib.redirect_stdout(sys.stderr):
        work(options, steps)


def race(
    ours: Callable, peer: Callable | None, needs: str, options: argparse.Namespace, count: int
) -> list[list[Step]]:
    """Our `count` steps and, if the packages that it `needs` are here, the peer's."""
    missing = [name for name in needs.split() if not importlib.util.find_spec(name)]
    if missing:
        print(f"no peer: {' and '.join(missing)} not installed")
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for work in [ours, peer] if peer and not missing else [ours]:
        pipe, theirs = context.Pipe()
        processes.append(context.Process(target=_contestant, args=(work, options, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(pipe)
    try:
        results: list[list[Step]] = [[] for pipe in pipes if pipe.recv()]
        for number in range(count):
            for name, pipe, steps in zip(["ours", "peer"], pipes, results, strict=False):
                pipe.send("go")
                steps.append(step := pipe.recv())
                print(f"step {number}, {name}: {step.seconds:.3f} s, peak {step.peak / 1e9:.2f} GB", file=sys.stderr)
            options.ceilings = [*getattr(options, "ceilings", []), matmul_speed(options)]
        for pipe in pipes:
            pipe.send("done")
    finally:
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.close()
            process.join()
    return results


def wait_for_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def in_turn(works: Sequence[Callable[[], Any]], rounds: int, repeats: int = 1) -> list[float]:
    """Each one's median seconds a call, in this process. They should be warm already."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, taken in zip(works, times, strict=True):
            wait_for_device()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            wait_for_device()
            taken.append((time.perf_counter() - start) / repeats)
    return [statistics.median(taken) for taken in times]


def run_command(script: Any, *argv: Any) -> tuple[float, int]:
    """A trainer's seconds and peak resident bytes, as a user would start it."""
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    code += "; print(open('/proc/self/status').read())"
    command, start = [sys.executable, "-c", code, str(ROOT / script), *map(str, argv)], time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    return time.perf_counter() - start, most_resident(printed)


def matmul_speed(options: argparse.Namespace) -> float:
    """FLOP/s of one large matmul. It is timed between the steps, as a shared machine's speed drifts."""
    size = 256 if options.small else 4096
    x = torch.randn(size, size, dtype=DTYPES[options.dtype], device=DEVICE)
    return 2 * size**3 / in_turn([functools.partial(torch.mm, x, x.T, out=torch.zeros_like(x))], rounds=1)[0]


def ceiling(options: argparse.Namespace) -> tuple[float, str]:
    """The card's stated peak, or else the best matmul of this run."""
    if peak := peak_flops(dist.Mesh(device=torch.device(DEVICE), dtype=DTYPES[options.dtype])):
        return peak, "MFU"
    return max(options.ceilings), f"of the matmul ceiling of {max(options.ceilings) / 1e9:,.0f} GFLOP/s"


def hardware() -> str:
    if DEVICE == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{name[1] if name else platform.machine()} ({'with' if HAS_BF16 else 'without'} bf16 instructions)"
    return f"{torch.get_num_threads()} threads of {cpu}, torch {torch.__version__}"


def report(what: str, results: list[list[Step]], timed: slice, options: argparse.Namespace) -> None:
    """Steps of the same number do the same work, so speed is the median of their ratios."""
    ours, *peers = [steps[timed] or steps for steps in results]
    (top, name), median = ceiling(options), statistics.median
    print(f"{what}, in {options.dtype} on {hardware()}")
    print(f"  ours: {median(step.seconds for step in ours):.3f} s a step, {ours[-1].peak / 1e9:.2f} GB,", end=" ")
    print(f"{median(step.flops / step.seconds for step in ours) / top:.0%} {name},", end=" ")
    print(f"{median(step.loading / step.seconds for step in ours):.2%} of it loading")
    for peer in peers:
        speed = median(theirs.seconds / step.seconds for step, theirs in zip(ours, peer, strict=True))
        print(f"  peer: {median(step.seconds for step in peer):.3f} s a step, {peer[-1].peak / 1e9:.2f} GB")
        print(f"  {speed:.2f}x as fast, in {ours[-1].peak / peer[-1].peak:.2f}x the memory", flush=True)
