"""--watch: the size of each layer's output, gradient and update, in layers.jsonl and layers.png."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from plaintrain.caching import atomic
from plaintrain.debugging.tracing import tensors_in
from plaintrain.messages import cleanup
from plaintrain.parameters import grad, trained
from plaintrain.runs.metrics import append_lines, lines_until, rewrite_lines
from plaintrain.tensor_files import local

if TYPE_CHECKING:
    from dist import Run

TITLES = {"activation": "output (RMS)", "gradient": "gradient (RMS)", "update": "update / weight"}


def layers_of(model: Any) -> dict[str, nn.Module]:
    """Each block as a whole and, outside the blocks, each module that has trained weights of its own."""
    blocks = set(model.blocks)
    inside = {module for block in blocks for module in block.modules()}
    layers = {}
    for name, module in model.named_modules():
        is_trained = any(x.requires_grad for x in module.parameters(recurse=False))
        if module in blocks or (is_trained and module not in inside):
            layers[name or "model"] = module
    return layers


class Watcher:
    """On a logged step it hooks the layers, and stands in for `optimizer.step`. On the others it is not there."""

    def __init__(self, run: Run, model: Any) -> None:
        self.run = run
        self.model = model
        self.layers = layers_of(model)
        self.hooks: list = []
        self.sums: dict[tuple[str, str], list] = defaultdict(list)  # by layer and kind: (sum of squares, count)
        self.path = run.folder / "layers.jsonl"
        if run.mesh.rank == 0:
            self.rows = lines_until(self.path, run.step)
            rewrite_lines(self.path, self.rows)
            cleanup.callback(self.draw)

    def before_step(self) -> None:
        if self.run.progress.log_due:
            for name, layer in self.layers.items():
                self.hooks.append(layer.register_forward_hook(functools.partial(self.on_output, name)))
            optimizer = self.run.optimizer
            vars(optimizer)["step"] = functools.partial(self.watched_step, optimizer.step)

    def add(self, layer: str, kind: str, x: Tensor) -> None:
        self.sums[layer, kind].append((x.detach().float().square().sum(), x.numel()))

    def on_output(self, name: str, layer: nn.Module, args: tuple, output: Any) -> None:
        if layer.training:  # a reference may be this very model
            for x in tensors_in(output):
                self.add(name, "activation", x)

    @torch.no_grad()
    def watched_step(self, step: Any, lr_share: float, grad_norm: Tensor) -> None:
        clip = self.run.args.grad_clip
        unclip = (grad_norm / clip).clamp(min=1) if clip else 1
        held = {name: x for name, x in trained(self.model).items() if self.run.mesh.holds(name)}
        before = {name: local(x).clone() for name, x in held.items()}
        for name, x in held.items():
            self.add(self.layer_of(name), "gradient", grad(x) * unclip)
        step(lr_share, grad_norm)
        for name, x in held.items():
            self.add(self.layer_of(name), "weight", before[name])
            self.add(self.layer_of(name), "update", local(x) - before[name])

    def layer_of(self, name: str) -> str:
        while name and name not in self.layers:
            name = name.rpartition(".")[0]
        return name or "model"

    def after_step(self, grad_norm: Tensor, may_wait: bool) -> None:
        if not self.hooks:
            return
        while self.hooks:
            self.hooks.pop().remove()
        del vars(self.run.optimizer)["step"]
        mine = {key: np.array([[float(x), n] for x, n in parts]).sum(0) for key, parts in self.sums.items()}
        self.sums.clear()
        everyones = self.run.mesh.gather(mine)
        if self.run.mesh.rank == 0:
            self.write([self.row(name, everyones) for name in self.layers])

    def row(self, name: str, everyones: list[dict]) -> dict:
        """A copy on another rank counts in both the sum and the count, so any layout gives the same."""

        def rms(kind: str) -> float:
            squares, count = sum((sums.get((name, kind), 0) for sums in everyones), np.zeros(2)).tolist()
            return math.sqrt(squares / count) if count else math.nan

        sizes = {"activation": rms("activation"), "gradient": rms("gradient")}
        sizes["update"] = rms("update") / (rms("weight") or math.nan)
        return {"step": self.run.step, "layer": name} | {k: x if math.isfinite(x) else None for k, x in sizes.items()}

    def write(self, rows: list[dict]) -> None:
        self.rows += rows
        append_lines(self.path, rows)
        if self.run.eval_due:
            self.draw()

    def draw(self) -> None:
        if self.rows:
            draw(self.rows, self.path.with_suffix(".png"))


def draw(rows: list[dict], path: Path) -> None:
    """A line for each layer, from dark at the model's start to light at its end."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    by_layer: dict[str, list[dict]] = defaultdict(list)
    for row in rows:
        by_layer[row["layer"]].append(row)
    figure = Figure((12, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, subplot_kw={"xlabel": "step", "yscale": "log"})
    for axes, (kind, title) in zip(panels, TITLES.items(), strict=True):
        axes.set_title(title)
        for number, (name, own) in enumerate(by_layer.items()):
            values = [row[kind] or math.nan for row in own]
            color = colormaps["viridis"](0.95 * number / max(1, len(by_layer) - 1))
            axes.plot([row["step"] for row in own], values, ".-", color=color, label=name, markersize=3)
    figure.legend(handles=panels[0].lines[:: math.ceil(len(by_layer) / 16)], loc="outside right upper", fontsize=8)
    with atomic(path) as partial:
        figure.savefig(partial, format="png")
