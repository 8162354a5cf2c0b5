"""--report-to. Each tracker is a function that is given every row's step and values."""

from collections.abc import Callable
from typing import Any

from plaintrain.checkpoints.resuming import stored_form
from plaintrain.cli import Args
from plaintrain.messages import UserError, cleanup, naming


def plot_tracker(metrics: Any, first_step: int, args: Args) -> Callable[[int, dict], None]:
    from matplotlib.figure import Figure

    def plot() -> None:
        figure = Figure(layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        for name, style in ("loss", "-"), ("val_loss", "o-"):
            points = {line["step"]: line[name] for line in metrics.rows if line.get(name) is not None}
            axes.plot(list(points), list(points.values()), style, label=name)
        axes.legend()
        with naming(picture := metrics.path.with_name("curves.png")):
            figure.savefig(picture)

    cleanup.callback(plot)
    return lambda step, values: plot() if "val_loss" in values else None


def tensorboard_tracker(metrics: Any, first_step: int, args: Args) -> Callable[[int, dict], None]:
    from torch.utils.tensorboard import SummaryWriter

    purge_from = first_step + 1 if first_step else None
    board = cleanup.enter_context(SummaryWriter(metrics.path.with_name("tensorboard"), purge_step=purge_from))

    def track(step: int, values: dict) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)

    return track


def wandb_tracker(metrics: Any, first_step: int, args: Args) -> Callable[[int, dict], None]:
    import wandb

    folder = metrics.path.parent
    name = args.sub_tracker_name or folder.name
    # wandb names a folder run-DATE_TIME-ID for each start.
    starts = sorted(path.name.split("run-", 1)[1].split("-", 1) for path in folder.glob("wandb/*run-*_*-*"))
    earlier: dict = {"id": starts[-1][1], "resume": "allow"} if first_step and starts else {}
    try:
        run = wandb.init(project=args.tracker_name, name=name, dir=folder, config=stored_form(args), **earlier)
    except wandb.Error as error:
        raise UserError(f"--report-to wandb: {error}; log in, or set WANDB_MODE=offline") from error
    cleanup.callback(run.finish)
    return lambda step, values: run.log(values, step=step)


TRACKERS = {"plot": plot_tracker, "tensorboard": tensorboard_tracker, "wandb": wandb_tracker}
