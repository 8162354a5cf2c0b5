"""What a run measures: metrics.jsonl and the trackers of --report-to, its speed, and its profile."""

from __future__ import annotations

import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from plaintrain.caching import atomic
from plaintrain.cli import Args
from plaintrain.messages import UserError, cleanup, naming
from plaintrain.reading import parse_json

if TYPE_CHECKING:
    from dist import Mesh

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
        if "plot" in args.report_to:
            self.trackers.append(self._plot_after_validation)
            cleanup.callback(self.plot)
        if "tensorboard" in args.report_to:
            self.trackers.append(tensorboard_tracker(folder, step))
        if "wandb" in args.report_to:
            self.trackers.append(wandb_tracker(folder, args, step))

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

    def _plot_after_validation(self, step: int, values: dict) -> None:
        if "val_loss" in values:
            self.plot()

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        for name, style in ("loss", "-"), ("val_loss", "o-"):
            points = {line["step"]: line[name] for line in self.rows if line.get(name) is not None}
            axes.plot(list(points), list(points.values()), style, label=name)
        axes.legend()
        with naming(picture := self.path.with_name("curves.png")):
            figure.savefig(picture)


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


def tensorboard_tracker(folder: Path, first_step: int) -> Callable[[int, dict], None]:
    from torch.utils.tensorboard import SummaryWriter

    purge_from = first_step + 1 if first_step else None
    board = cleanup.enter_context(SummaryWriter(folder / "tensorboard", purge_step=purge_from))

    def track(step: int, values: dict) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)

    return track


def wandb_tracker(folder: Path, args: Args, first_step: int = 0) -> Callable[[int, dict], None]:
    import wandb

    name = args.sub_tracker_name or folder.name
    # wandb names a folder run-DATE_TIME-ID for each start.
    starts = sorted(path.name.split("run-", 1)[1].split("-", 1) for path in folder.glob("wandb/*run-*_*-*"))
    earlier: dict = {"id": starts[-1][1], "resume": "allow"} if first_step and starts else {}
    try:
        run = wandb.init(project=args.tracker_name, name=name, dir=folder, config=vars(args), **earlier)
    except wandb.Error as error:
        raise UserError(f"--report-to wandb: {error}; log in, or set WANDB_MODE=offline") from error
    cleanup.callback(run.finish)
    return lambda step, values: run.log(values, step=step)


# ---- Speed ---------------------------------------------------------------------------------------


def peak_flops(mesh: Mesh) -> float | None:
    if mesh.device.type != "cuda" or mesh.dtype == torch.float32:
        return None
    card = torch.cuda.get_device_name(mesh.device)
    names = [name for name in PEAK_BF16_FLOPS if re.search(rf"\b{name}\b", card)]
    if not names or re.search(r"\b(MIG|Laptop|D)\b", card):  # a slice of a card, or a lesser one of the same name
        return None
    return PEAK_BF16_FLOPS[max(names, key=len)] * mesh.size


class Lap:
    """The work of the steps since the last metrics line."""

    def __init__(self, step: int) -> None:
        self.first_step = step
        self.start = time.perf_counter()
        self.paused = 0.0  # seconds of saving and validating, which are not training
        self.tokens = 0
        self.flops = 0.0

    def speed(self, mesh: Mesh) -> dict[str, float]:
        """Every rank must call."""
        seconds = time.perf_counter() - self.start - self.paused
        speed = {"tokens_per_s": mesh.sum(self.tokens) / seconds}
        peak = peak_flops(mesh)
        if peak:
            speed["mfu"] = mesh.sum(self.flops) / seconds / peak
        return speed

    def time_left(self, step: int, steps: int) -> str:
        per_step = (time.perf_counter() - self.start) / max(1, step - self.first_step)
        return tqdm.format_interval((steps - step) * per_step)


# ---- Profiles ------------------------------------------------------------------------------------


def write_profile(profiler: Any, folder: Path, step: int, mesh: Mesh) -> None:
    profiler.stop()
    folder.mkdir(exist_ok=True)
    trace = folder / "trace.json"
    profiler.export_chrome_trace(str(trace))
    table = profile_table(profiler.events(), mesh.device.type == "cuda")
    (folder / "table.txt").write_text(table + "\n", encoding="utf-8")
    tqdm.write(f"step {step} on rank {mesh.rank}; the trace is {trace}\n{table}\n")


def profile_table(events: Sequence[Any], on_gpu: bool) -> str:
    """Milliseconds by block and by operator."""
    events = [event for event in events if event.device_type.name == "CPU"]
    forward, backward, operators = add_up(events, "device_time_total" if on_gpu else "cpu_time_total")
    if on_gpu and not operators.total():  # many containers and clusters hide a card's counters
        notice = "The profiler recorded no device time, so these are the host's."
        return f"{notice}\n{profile_table(events, False)}"
    total = operators.total() or 1
    lines = [f"{'block':<12}{'forward ms':>12}{'backward ms':>13}"]
    lines += [f"{name:<12}{ms:>12.2f}{backward[name]:>13.2f}" for name, ms in forward.items()]
    lines += ["", f"{'operator':<60}{'own ms':>12}{'share':>8}"]
    lines += [f"{name[:59]:<60}{ms:>12.2f}{ms / total:>8.1%}" for name, ms in operators.most_common(12)]
    return "\n".join(lines)


def add_up(events: Sequence[Any], clock: str) -> list[Counter]:
    """Milliseconds of each block's forward and backward, and of each operator itself."""
    forward: Counter = Counter()
    backward: Counter = Counter()
    operators: Counter = Counter()
    block_of = {}  # torch gives a backward node the sequence number of its forward operator

    def claim(event: Any, block: str) -> None:
        block_of[event.sequence_nr] = block
        for child in event.cpu_children:
            claim(child, block)

    for event in events:
        if event.name.startswith("block "):
            forward[event.name] += getattr(event, clock) / 1e3
            claim(event, event.name)
        else:
            operators[event.name] += getattr(event, f"self_{clock}") / 1e3
    for event in events:
        is_backward = event.name.startswith("autograd::engine") and event.sequence_nr >= 0
        if is_backward and event.sequence_nr in block_of:
            backward[block_of[event.sequence_nr]] += getattr(event, clock) / 1e3
    return [forward, backward, operators]
