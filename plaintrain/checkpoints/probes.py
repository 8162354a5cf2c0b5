"""A checkpoint records what its model computes on one fixed input, so that code which computes otherwise is found out.

An upgrade, or an edit that changes no result, passes. Rounding must pass too, so in half precision only an edit that
moves the outputs by over a tenth of their size shows.
"""

import dataclasses
import filecmp
import inspect
import itertools
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plaintrain.checkpoints import resuming, stored_notes
from plaintrain.cli import Args
from plaintrain.messages import UserError, is_machine_fault
from plaintrain.order import generator
from plaintrain.ranks import Mesh
from plaintrain.reading import warn_of

SIZE = 256  # numbers that are kept
MEANT = "bits quant_type double_quant image_latent_scale downcast_to_bf16 load_base_model"  # to change it


@dataclasses.dataclass
class Probe:
    outputs: Callable[[torch.Generator], Tensor]  # on an input that it draws; the same on every rank
    model: nn.Module
    folder: Path | None  # that of --model
    args: Args
    mesh: Mesh
    is_all_in_model: bool = True  # or it runs a frozen part too, which is held in --dtype

    @property
    def has_convolutions(self) -> bool:
        return any(isinstance(module, nn.modules.conv._ConvNd) for module in self.model.modules())

    def record(self) -> dict | None:
        """Every rank must call. A fork's model may need more than this input, and must be saved all the same."""
        try:
            return self._measure()
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            if is_machine_fault(error):
                raise
            problem = f"`fixed_outputs` fails ({type(error).__name__}: {error})"
            warn_of("probe", f"{problem}, so this run's checkpoints cannot tell if other code opens them", most=1)
            return None

    def check(self, resumed: Path | None = None) -> None:
        """Of the checkpoint that is resumed or, if nothing is trained, of --model."""
        folder = resumed if self.args.training else self.folder
        stored = stored_notes(folder) if folder and not self.args.allow_changed_code else {}
        before = stored.get("probe")
        if not (folder and before) or before["settings"] != self._settings():
            return
        now = self.record() or before | {"outputs": []}  # the checkpoint's code could run it, so this is other code
        theirs, ours = (torch.tensor(each["outputs"], dtype=torch.float64) for each in (before, now))
        gap = ((ours - theirs).norm() / theirs.norm().clamp(min=1e-6)).item() if ours.shape == theirs.shape else 1
        if self.mesh.gather(gap)[0] > (1e-3 if before["is_exact"] and now["is_exact"] else 0.1):
            problem = f"this code does not compute what {folder} was trained with: its outputs differ by {gap:.1%}"
            source = folder.resolve().parent / "source"
            advice = f"The run's own code is in {source if source.is_dir() else 'its source/ folder'}"
            trainer = Path(inspect.getfile(inspect.unwrap(getattr(self.outputs, "func", self.outputs))))
            if (source / trainer.name).is_file() and filecmp.cmp(source / trainer.name, trainer, shallow=False):
                advice += f", but {trainer.name} is unchanged. Does the model depend on a flag, or on an attribute that"
                advice += " the loop sets? A field of Config, or a buffer, would be saved with it"
            meant = "If the change is meant, add --allow-changed-code"
            typed = [words for name, words in stored.get("command", {}).items() if name not in self.args.given]
            left_out = shlex.join(itertools.chain(*typed))
            raise UserError(f"{problem}. {advice}. {meant}" + f". It was also given: {left_out}" * bool(left_out))

    def _settings(self) -> Any:
        draws = torch.randn(32, generator=generator("probe"))[0]  # should a later torch draw another input
        flags = {name: getattr(self.args, name, None) for name in MEANT.split()}
        return resuming.as_stored([flags, round(draws.item(), 2)])

    def _measure(self) -> dict:
        mesh = self.mesh
        has_wide_weights = all(x.element_size() != 2 for x in self.model.parameters()) and not mesh.shards
        is_fp32 = mesh.dtype == torch.float32 or (has_wide_weights and self.is_all_in_model)
        is_fp32 = all(mesh.gather(is_fp32))
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            precision = nullcontext() if is_fp32 else mesh.autocast()
            with torch.no_grad(), precision, torch.compiler.set_stance("force_eager"):
                outputs = self.outputs(generator("probe")).float().flatten()
        finally:
            for module, mode in modes.items():
                module.training = mode
        kept = outputs[torch.linspace(0, len(outputs) - 1, SIZE).long()].nan_to_num(0, 0, 0).tolist()
        has_tf32 = mesh.device.type == "cuda" and (self.args.allow_tf32 or self.has_convolutions)  # cuDNN's default
        is_exact = is_fp32 and not has_tf32
        return {"settings": self._settings(), "is_exact": is_exact, "outputs": [float(f"{x:.6g}") for x in kept]}
