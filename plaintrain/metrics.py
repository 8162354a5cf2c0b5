from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from plaintrain.caching import atomic
from plaintrain.messages import UserError, _cleanup
from plaintrain.reading import parse_json

if TYPE_CHECKING:
    from dist import Mesh
    from plaintrain.cli import Args


PEAK_BF16_FLOPS = {"H100 PCIe": 756e12, "H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}


def peak_flops(mesh: Mesh) -> float | None:
    card = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else ""
    known = [peak for name, peak in PEAK_BF16_FLOPS.items() if name in card and "NVL" not in card]
    return known[0] * mesh.size if known and mesh.dtype != torch.float32 else None


class Metrics:
    """metrics.jsonl and the trackers of --report-to. Rank 0 alone has one."""

    def __init__(self, folder: Path, step: int, args: Args) -> None:
        self.path, self.rows = folder / "metrics.jsonl", []
        if self.path.exists():  # steps after the checkpoint will be done again, and a kill may have cut the last row
            lines = [line for line in self.path.read_text().splitlines() if line.endswith("}")]
            self.rows = [row for line in lines if (row := parse_json(line, self.path))["step"] <= step]
        with atomic(self.path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.trackers: list[Callable[[int, dict], Any]] = []
        if "plot" in args.report_to:
            self.trackers.append(lambda step, values: self.plot() if "val_loss" in values else None)
            _cleanup.callback(self.plot)
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            board = _cleanup.enter_context(SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None))
            self.trackers.append(lambda step, values: [board.add_scalar(*item, step) for item in values.items()])
        if "wandb" in args.report_to:
            import wandb

            name = args.sub_tracker_name or folder.name
            try:
                run = wandb.init(project=args.tracker_name, name=name, dir=folder, config=vars(args))
            except wandb.Error as error:
                raise UserError(f"--report-to wandb: {error}; log in, or set WANDB_MODE=offline") from error
            _cleanup.callback(run.finish)
            self.trackers.append(lambda step, values: run.log(values, step=step))

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step, **dict.fromkeys(values), **finite})  # JSON has no NaN, so those are null
        with open(self.path, "a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        for tracker in self.trackers:
            tracker(step, finite)

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        for name, style in ("loss", "-"), ("val_loss", "o-"):
            rows = [row for row in self.rows if row.get(name) is not None]
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], style, label=name)
        axes.legend()
        figure.savefig(self.path.with_name("curves.png"))


def profile_table(events: Sequence[Any], on_gpu: bool) -> str:
    """Milliseconds by block and by operator. torch gives a backward node the number of its forward operator."""
    overall = "device_time_total" if on_gpu else "cpu_time_total"
    times: dict[str, Counter] = {"forward": Counter(), "backward": Counter(), "operator": Counter()}
    events, block_of = [event for event in events if event.device_type.name == "CPU"], {}

    def claim(event: Any, block: str) -> None:
        block_of[event.sequence_nr] = block
        for child in event.cpu_children:
            claim(child, block)

    for event in events:
        if event.name.startswith("block "):
            times["forward"][event.name] += getattr(event, overall) / 1e3
            claim(event, event.name)
        else:
            times["operator"][event.name] += getattr(event, f"self_{overall}") / 1e3
    for event in events:
        if event.name.startswith("autograd::engine") and event.sequence_nr >= 0 and event.sequence_nr in block_of:
            times["backward"][block_of[event.sequence_nr]] += getattr(event, overall) / 1e3
    if on_gpu and not times["operator"].total():  # many containers and clusters keep a card's counters to themselves
        return f"The profiler recorded no device time, so these are the host's.\n{profile_table(events, False)}"
    total = times["operator"].total() or 1
    lines = [f"{'block':<12}{'forward ms':>12}{'backward ms':>13}"]
    lines += [f"{name:<12}{ms:>12.2f}{times['backward'][name]:>13.2f}" for name, ms in times["forward"].items()]
    lines += ["", f"{'operator':<60}{'own ms':>12}{'share':>8}"]
    lines += [f"{name[:59]:<60}{ms:>12.2f}{ms / total:>8.1%}" for name, ms in times["operator"].most_common(12)]
    return "\n".join(lines)
