"""What a run settles at its start. A change to it in mid-loop would be ignored, or worse, so it stops the run."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.runs.progress import Progress

FLAGS = """
    batch_size batch_tokens grad_accum seq_len stride steps epochs tokens lr weight_decay
    optimizer seed dropout recompute dtype lora_rank
    vision_tower_lr connector_lr language_model_lr tune_vision_tower loss_reduction
    image_target_size video_target_size max_frames fps train_resolution
"""
WAYS = {  # a pattern of names, and what to do instead
    " trains$|tune_": "the optimizer has taken the weights that train. Start another run, with this one as --model",
    "batch|accum": "batches are cut ahead, at one size. Stop the run, and --resume with another --batch-size",
    "seq_len|stride": "samples are numbered by it, and made ahead. Branch with --resume-from and another --seq-len",
    "[._]lr$": "the optimizer has taken it. Shape the rate in `dist.schedule`, or scale `lr_share`",
    "decay": "the optimizer has taken it. Scale `decay` in `dist.Optimizer.step`",
    "": "the run is built on it. To end early, `break`; for another value, stop the run and --resume with its flag",
}


def reason_against(name: str) -> str:
    way = next(way for pattern, way in WAYS.items() if re.search(pattern, name))
    return f"{name} cannot change in mid-run: {way}"


class Guard:
    def __init__(
        self, args: Args, progress: Progress, optimizer: Any, weights: dict[str, Tensor], make: Callable
    ) -> None:
        data = getattr(getattr(make, "func", make), "__self__", None)
        watched = {"args": (args, FLAGS), "run.progress": (progress, "global_batch steps end")}
        watched |= {"optimizer": (optimizer, "lr"), "data": (data, "seq_len stride")}
        self.places = {f"{path}.{name}": (x, name) for path, (x, names) in watched.items() for name in names.split()}
        self.places |= {f"whether {name} trains": (x, "requires_grad") for name, x in weights.items()}
        self.values = self.read()

    def read(self) -> list:
        return [getattr(owner, name, None) for owner, name in self.places.values()]

    def check(self) -> None:
        for name, before, now in zip(self.places, self.values, self.read(), strict=True):
            if before != now:
                raise UserError(reason_against(name))
