"""Draw several runs' curves together, and print their best scores beside the flags that differ.

    python -m plaintrain.compare out/adamw out/muon
    python -m plaintrain.compare out/* --by time --metric val_loss --out race.png

Time is that of training alone, without starting, saving and validating. Flags are those of a run's newest checkpoint.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import re
from pathlib import Path

import numpy as np

from plaintrain import cli
from plaintrain.checkpoints import stored_state
from plaintrain.messages import UserError, entrypoint, naming, say, warn
from plaintrain.runs.metrics import lines_until
from plaintrain.sources import newest_or_itself

USUAL_METRICS = ["val_bpb", "val_loss", "loss"]  # the first that all runs have is drawn
HIGHER_IS_BETTER = re.compile("acc|match|reward|_per_s|mfu")
AXES = {"tokens": "tokens", "time": "seconds of training", "step": "step"}
NOT_COMPARED = {"out_dir", "resume", "cache_dir"}


@dataclasses.dataclass
class Record:
    """What one run has left behind."""

    folder: Path
    rows: list[dict]
    state: dict

    @classmethod
    def read(cls, folder: Path) -> Record:
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl; give the --out-dir of each run")
        return cls(folder, lines_until(folder / "metrics.jsonl", math.inf), stored_state(newest_or_itself(folder)))

    def values(self, metric: str) -> dict[int, float]:
        """By step."""
        return {row["step"]: row[metric] for row in self.rows if row.get(metric) is not None}

    def progress(self, steps: list[int], by: str) -> np.ndarray:
        """The tokens or seconds up to these steps. Only logged steps have them, so the others lie on a line between."""
        if by == "step":
            return np.array(steps)
        logged = [row for row in self.rows if "tokens" in row]
        totals = np.array([0, *(row["tokens"] for row in logged)])
        if by == "time":
            speeds = [row.get("tokens_per_s") or math.inf for row in logged]
            totals = np.cumsum([0, *(np.diff(totals) / speeds)])
        return np.interp(steps, [0, *(row["step"] for row in logged)], totals)

    def best(self, metric: str) -> str:
        values = self.values(metric)
        if not values:
            return "-"
        choose = max if HIGHER_IS_BETTER.search(metric) else min
        step = choose(values, key=values.__getitem__)
        return f"{values[step]:.4f} at {step}"

    def flag(self, name: str) -> str:
        value = self.state.get("flags", {}).get(name)
        if isinstance(value, list):
            return " ".join(map(str, value)) or "-"
        return "-" if value is None else str(value)


def differing_flags(runs: list[Record]) -> list[str]:
    """Of those that were typed for any of the runs. The others follow from these."""
    known = [run for run in runs if run.state]
    typed = {name for run in known for name in run.state["flags"].get("given", [])} - NOT_COMPARED
    return sorted(name for name in typed if len({run.flag(name) for run in known}) > 1)


def table(runs: list[Record], metric: str) -> str:
    validated = [name for run in runs for row in run.rows if "val_loss" in row for name in row if name != "step"]
    metrics = list(dict.fromkeys([metric, *validated]))
    flags = differing_flags(runs)
    lines = [["run", *(f"best {name}" for name in metrics), "tokens", "seconds", *map(cli.as_flag, flags)]]
    for run in runs:
        last = [max((row["step"] for row in run.rows), default=0)]
        totals = [f"{run.progress(last, by)[0]:,.0f}" for by in ("tokens", "time")]
        lines.append([str(run.folder), *map(run.best, metrics), *totals, *map(run.flag, flags)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def draw(runs: list[Record], metric: str, by: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": AXES[by], "ylabel": metric})
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {path} should end in .png, .svg or .pdf")
    for run in runs:
        values = run.values(metric)
        axes.plot(run.progress(list(values), by), list(values.values()), marker="." if len(values) < 100 else "")
    for label in axes.legend(axes.lines, [str(run.folder) for run in runs]).get_texts():
        label.set_parse_math(False)  # a name with $ in it is still a name
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path):
        figure.savefig(path)


def choose_metric(runs: list[Record], wanted: str | None) -> str:
    shared = [name for name in USUAL_METRICS if all(run.values(name) for run in runs)]
    metric = wanted or next(iter(shared), "val_loss")
    lacking = [str(run.folder) for run in runs if not run.values(metric)]
    if len(lacking) == len(runs):
        logged = sorted({name for run in runs for row in run.rows for name in row} - {"step"})
        raise UserError(f"no run has logged {metric}; --metric can be: {' '.join(logged)}")
    if lacking:
        warn(f"{', '.join(lacking)} logged no {metric}")
    tokenizers = {run.state.get("identity", {}).get("the tokenizer") for run in runs} - {None}
    if metric.endswith("loss") and len(tokenizers) > 1:
        warn(f"these runs have different tokenizers, so their {metric} does not compare; GPT-2's val_bpb does")
    return metric


@entrypoint
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.usage = "python -m plaintrain.compare RUN [RUN ...] [flags]"
    parser.epilog = None
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's --out-dir")
    flag = parser.section("the plot")
    flag("--by", choices=list(AXES), default="tokens", help="what lies along the bottom")
    flag("--metric", help="any field of metrics.jsonl (default: val_bpb if all runs have it, else val_loss)")
    flag("--out", type=Path, default=Path("compare.png"), help="a .png, .svg or .pdf")
    args = parser.parse(argv)

    runs = [Record.read(folder) for folder in args.runs]
    metric = choose_metric(runs, args.metric)
    say(table(runs, metric))
    for run in runs:
        if not run.state:
            warn(f"{run.folder} has no checkpoint, so its flags are not known")
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("the plot needs a package that is missing: pip install matplotlib")
    draw(runs, metric, args.by, args.out)
    say(f"plot: {args.out}")


if __name__ == "__main__":
    main()
