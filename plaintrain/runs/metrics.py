"""What a run measures: the rows of metrics.jsonl, and its speed."""

import json
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from plaintrain.caching import atomic
from plaintrain.cli import Args
from plaintrain.messages import naming, say
from plaintrain.ranks import Mesh
from plaintrain.reading import parse_json
from plaintrain.runs.progress import Progress
from plaintrain.runs.tallies import over_ranks

PEAK_BF16_FLOPS = {  # without sparsity, and with sums in fp32
    "A100": 312e12,
    "A800": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165.2e12,
    "H100 80GB HBM3": 989e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H800": 989e12,
    "H800 PCIe": 756e12,
    "H800 NVL": 835e12,
    "H200": 989e12,
    "H200 NVL": 835e12,
    "GH200": 989e12,
    "B200": 2250e12,
}


class Metrics:
    """metrics.jsonl and the trackers of --report-to. Rank 0 alone has one."""

    def __init__(self, folder: Path, step: int, args: Args) -> None:
        self.path = folder / "metrics.jsonl"
        self.keep(lines_until(self.path, step))
        self.trackers: list[Callable[[int, dict], Any]] = []
        if args.report_to:
            from plaintrain.runs.trackers import TRACKERS

            self.trackers = [TRACKERS[name](self, step, args) for name in dict.fromkeys(args.report_to)]

    def keep(self, rows: list[dict]) -> None:
        self.rows = rows
        rewrite_lines(self.path, rows)

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        line = {"step": step, **dict.fromkeys(values), **finite}  # JSON has no NaN: those are null
        self.rows.append(line)
        append_lines(self.path, [line])
        for tracker in self.trackers:
            tracker(step, finite)

    def val_losses(self) -> dict[int, float]:
        return {row["step"]: row["val_loss"] for row in self.rows if row.get("val_loss") is not None}


def append_lines(path: Path, rows: list[dict]) -> None:
    with naming(path), open(path, "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def rewrite_lines(path: Path, rows: list[dict]) -> None:
    with atomic(path) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines_until(path: Path, step: float) -> list[dict]:
    """Steps after the checkpoint will be done again, and a kill may have cut the last line."""
    if not path.exists():
        return []
    whole = [text for text in path.read_text().splitlines() if text.endswith("}")]
    lines = [parse_json(text, path) for text in whole]
    return [line for line in lines if line["step"] <= step]


def peak_flops(mesh: Mesh) -> float | None:
    if mesh.device.type != "cuda" or mesh.dtype == torch.float32:
        return None
    card = torch.cuda.get_device_name(mesh.device)
    names = [name for name in PEAK_BF16_FLOPS if re.search(rf"\b{name}\b", card)]
    if not names or re.search(r"\b(MIG|Laptop|D)\b", card):  # a slice of a card, or a lesser one of the same name
        return None
    return PEAK_BF16_FLOPS[max(names, key=len)] * mesh.size


class StepLog:
    """Rows wait here, with their numbers still on the device, until the loop has to wait for it anyway."""

    def __init__(self, progress: Progress, mesh: Mesh) -> None:
        self.progress = progress
        self.mesh = mesh
        self.unread: list[tuple[int, dict, dict]] = []  # the step, what all ranks know, and this one's parts of sums
        self.bar: Any = None
        self.start_lap()

    def start_lap(self) -> None:
        """A speed is that of the steps since the last row."""
        self.first_step = self.progress.step
        self.began = time.perf_counter()
        self.paused = 0.0  # seconds of saving and validating, which are not training
        self.tokens = 0
        self.flops = 0.0

    def speed(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.began - self.paused
        speed = {"tokens_per_s": self.mesh.sum(self.tokens) / seconds}
        if peak := peak_flops(self.mesh):
            speed["mfu"] = self.mesh.sum(self.flops) / seconds / peak
        return speed

    def time_left(self) -> str:
        per_step = (time.perf_counter() - self.began) / max(1, self.progress.step - self.first_step)
        return tqdm.format_interval((self.progress.steps - self.progress.step) * per_step)

    def write(self, metrics: Metrics | None) -> None:
        """Every rank must call."""
        if not self.unread:
            return
        lines = [over_ranks([parts], self.mesh) for *_, parts in self.unread]
        speed = self.speed()
        for (step, known, _), line in zip(self.unread, lines, strict=True):
            line |= {name: float(value) for name, value in known.items()} | speed
            if metrics:
                metrics.write(step, line | {"tokens": int(line["tokens"])})

        shown = [name for name in self.unread[-1][2] if name not in ("tokens", "flops")]
        summary = "".join(f"{name} {line[name]:.4f}, " for name in shown)
        summary += f"{speed['tokens_per_s']:,.0f} tokens/s"
        self.bar.set_postfix_str(summary)
        if self.bar.disable:
            say(f"step {step}/{self.progress.steps}: {summary}, {self.time_left()} left")
        self.unread = []
        self.start_lap()
