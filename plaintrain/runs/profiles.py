"""--profile: where one step's time goes, by block and by operator."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from plaintrain.ranks import Mesh
from plaintrain.runs.progress import Progress


class Profiler:
    """One of a run's `aids`. It records the third step, by which all is compiled and warm."""

    def __init__(self, progress: Progress, folder: Path, mesh: Mesh) -> None:
        self.progress = progress
        self.folder = folder
        self.mesh = mesh
        self.step = min(progress.step + 3, progress.steps)
        self.recorder = torch.profiler.profile(acc_events=True)

    def before_step(self) -> None:
        if self.progress.step == self.step:
            self.recorder.start()

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        if self.progress.step != self.step:
            return
        self.recorder.stop()
        self.folder.mkdir(exist_ok=True)
        trace = self.folder / "trace.json"
        self.recorder.export_chrome_trace(str(trace))
        table = profile_table(self.recorder.events(), self.mesh.device.type == "cuda")
        (self.folder / "table.txt").write_text(table + "\n", encoding="utf-8")
        tqdm.write(f"step {self.step} on rank {self.mesh.rank}; the trace is {trace}\n{table}\n")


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
