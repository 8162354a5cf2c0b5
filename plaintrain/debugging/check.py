"""--check: the trainer as edited, compared with itself when the same thing is computed in another way.

Each way is a small run of its real `main`. Every run is a forked process, so that it has the edits that were made from
outside too, and none of what another run has left in memory.
"""

import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import nn

from plaintrain.cli import Args, as_name, unused
from plaintrain.context import context
from plaintrain.debugging.inspecting import Inspector, Test
from plaintrain.messages import UserError, say
from plaintrain.reading import read_json, write_json
from plaintrain.runs.metrics import lines_until
from plaintrain.tensor_files import write_tensors

SETTINGS = """
    --device cpu --dtype fp32 --compile false --steps 4 --batch-size 6 --grad-accum 1 --warmup-steps 2 --eps 1e-6
    --log-every 1 --save-every 2 --eval-every 2 --keep-last 0 --timeout 60
"""
NOT_FOR_A_CHECK = """
    model out_dir cache_dir epochs tokens batch_tokens resume resume_from time_limit report_to dropout lora_dropout
    ref_model adapter bf16 fp16 eval_task eval_data
    pipeline_stages stage_layers virtual_stages seq_parallel_size seq_parallel_ring_size replication_factor
"""
LEFT_OUT = [*NOT_FOR_A_CHECK.split(), *map(as_name, re.findall(r"--\S+", SETTINGS))]  # of the typed flags
TIMES = re.compile(r"(_s|seconds|time|mfu)$")  # logged fields that differ from run to run
SUMS = "A loss must be a sum over its samples, which the loop divides by the weight of the whole step"
SPLIT_ADVICE = {  # by the first field that differs when a batch is split
    "loss": f"{SUMS}; and a random draw must be seeded by step and sample, as with order.generator",
    "grad_norm": "The losses agree, so look between `backward` and `clip`: gradients are added, once",
    "val_loss": "Look at how validation adds up its batches, and at what the loop changes after `optimizer.step`",
    "": "A logged number is summed over ranks and micro-batches, unless it is a dist.Mean(x) or a dist.Max(x)",
}
RESUME_ADVICE = {"": "Keep what the loop carries from step to step in `run.state`, and seed random draws by `run.step`"}
LOAD_ADVICE = "What the model computes with must be a parameter, a buffer or a field of its config"


@dataclasses.dataclass
class Job:
    """A wing's small job."""

    flags: list[str]  # its model and made-up data
    tests: dict[str, Test]  # what is true of this model, and how to test that from within a run
    alike: dict[str, str] = dataclasses.field(default_factory=dict)  # claims, and flags that must change nothing


def check(main: Callable, args: Args, prepare: Callable[[Path], Job]) -> None:
    """Prints a line for each claim, and exits with status 1 if one fails. `prepare(folder)` writes the job's inputs."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--check starts its own ranks; run it with python, and not torchrun")
    unused(args, "with --check, which makes its own small run", *LEFT_OUT)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = prepare(folder)
        flags = [*job.flags, *typed_flags(args)]
        say(f"checking with {shlex.join(flags).replace(f'{folder}/', '')}")
        runs = Runs(main, [*SETTINGS.split(), "--cache-dir", str(folder / "cache"), *flags], folder)
        failures = [report(claim, problem) for claim, problem in findings(runs, job, args.shard)]
    if any(failures):
        raise SystemExit(1)


def typed_flags(args: Args) -> list[str]:
    """Those that every run gets: a fork's own, and those that choose the architecture, the optimizer or the stage."""
    kept = [words for name, words in args.typed.items() if name not in (*LEFT_OUT, "check", "shard")]
    return list(itertools.chain(*kept))


def report(claim: str, problem: str) -> bool:
    say(f"FAIL  {claim}\n      " + problem.replace("\n", "\n      ") if problem else f"ok    {claim}")
    return bool(problem)


def findings(runs: "Runs", job: Job, shard: str) -> Iterator[tuple[str, str]]:
    """(a claim, what is wrong with it or nothing)"""
    inspector = functools.partial(Inspector, job.tests, runs.folder / "found.json")
    crashes = runs.finish(runs.start("whole"), runs.start("inspected", aid=inspector))
    yield "It trains, validates and saves", crashes
    if crashes:
        return
    for line in re.findall("(?m)^edited: .*", runs.log("whole")):
        say(f"      {line}")
    found = read_json(runs.folder / "found.json")
    yield from found["claims"].items()
    if (margin := runs.fields("whole").get((1, "reward_margin"))) is not None:  # DPO's
        problem = (
            f"The first step's reward_margin is {margin:.3g}.\nNoise or dropout in training must be off under DPO."
        )
        yield "The model starts as its reference", problem if abs(margin) > 1e-4 else ""
    for claim, flags in job.alike.items():
        yield claim, runs.finish(runs.start("alike", flags)) or runs.difference("alike", SPLIT_ADVICE)
        shutil.rmtree(runs.folder / "alike", ignore_errors=True)

    whole = runs.folder / "whole"
    shutil.copytree(whole, runs.folder / "resumed", ignore=shutil.ignore_patterns("checkpoint-4", "best"))
    reference = ["--ref-model", str(runs.folder / "model")] if "dpo" in runs.flags else []
    loaded = runs.start("loaded", shlex.join(["--eval-only", "--model", str(whole), *reference]))
    resumed = runs.start("resumed", "--resume")
    yield "Saved and loaded, the model gives the same loss", runs.finish(loaded) or runs.reloaded()
    yield "A resumed run equals the unbroken one", runs.finish(resumed) or runs.difference("resumed", RESUME_ADVICE)
    parts = runs.start("accumulated", "--batch-size 2 --grad-accum 3")
    yield "Accumulation equals one batch", runs.finish(parts) or runs.difference("accumulated", SPLIT_ADVICE)
    ranks = runs.start("ranks", f"--batch-size 3 --shard {shard}", ranks=2)
    yield "2 ranks equal one", runs.finish(ranks) or runs.difference("ranks", SPLIT_ADVICE)
    say(f"\n{found['table']}")


@dataclasses.dataclass
class Runs:
    main: Callable
    flags: list[str]
    folder: Path

    def start(self, name: str, flags: str = "", ranks: int = 1, aid: Callable | None = None) -> list:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}

        def run(rank: int) -> None:
            os.environ.update(place, RANK=str(rank), LOCAL_RANK=str(rank), CUDA_VISIBLE_DEVICES="")
            os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
            torch.set_num_threads(1)
            context.aid = aid
            sys.stdout = sys.stderr = open(self.folder / f"{name}.log", "a", buffering=1, encoding="utf-8")  # noqa: SIM115
            os.dup2(sys.stdout.fileno(), 2)
            self.main([*self.flags, *shlex.split(flags), "--out-dir", str(self.folder / name)])

        processes = [multiprocessing.get_context("fork").Process(target=run, args=[n], name=name) for n in range(ranks)]
        for process in processes:
            process.start()
        return processes

    def finish(self, *started: list) -> str:
        """The last words of the first that fails. Its fellow ranks would wait for it in vain."""
        running = list(itertools.chain(*started))
        while running:
            wait([process.sentinel for process in running])
            ended = [process for process in running if not process.is_alive()]
            failed = [process for process in ended if process.exitcode]
            running = [process for process in running if process not in ended]
            if failed:
                for process in running:
                    process.kill()
                    process.join()
                last_lines = re.sub("(?m)^warning: .*no effect.*\n", "", self.log(failed[0].name)).splitlines()[-8:]
                return "\n".join(["The run stopped:", *last_lines]).replace(f"{self.folder}/", "")
        return ""

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text("utf-8", "replace")

    def fields(self, name: str) -> dict[tuple[int, str], float]:
        rows = lines_until(self.folder / name / "metrics.jsonl", math.inf)
        logged = {(row["step"], field): x for row in rows for field, x in row.items() if not TIMES.search(field)}
        return {place: math.nan if x is None else x for place, x in logged.items()}

    def difference(self, name: str, advice: dict[str, str]) -> str:
        """The first logged field that is not the plain run's. After the first update, rounding has room to grow."""
        plain = self.fields("whole")
        other = self.fields(name)
        for step, field in plain | other:
            one, two = (run.get((step, field), math.nan) for run in (plain, other))
            if not math.isclose(one, two, rel_tol=2e-5 if step <= 1 else 1e-3, abs_tol=1e-5):
                where_to_look = advice.get(field, advice[""])
                return f"At step {step}, {field} is {two:.6g}, and in the plain run {one:.6g}.\n{where_to_look}."
        return ""

    def reloaded(self) -> str:
        trained = self.fields("whole").get((4, "val_loss"), math.nan)
        loaded = self.fields("loaded").get((0, "val_loss"), math.nan)
        if math.isclose(trained, loaded, rel_tol=2e-5, abs_tol=1e-5):
            return ""
        return f"val_loss is {loaded:.6g}, and before it was saved {trained:.6g}.\n{LOAD_ADVICE}."


def write_model(file: Path, config: dict, model: nn.Module, own_layers: str = "") -> None:
    """Random weights for the stock layers alone, so that a fork's own are new, as on a published model."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, x in model.named_parameters():
        noise = torch.randn(x.shape, generator=generator)
        if re.search(own_layers, f".{name}"):
            weights[name] = noise / x[0].numel() ** 0.5 if x.ndim > 1 else name.endswith("weight") + noise / 10
    file.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(file, weights)
    write_json(file.with_name("config.json"), config)
