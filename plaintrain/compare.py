"""Draw several runs' curves together, and print their best scores beside the flags that differ.

    python -m plaintrain.compare out/adamw out/muon
    python -m plaintrain.compare out/* --by time --metric val_loss --out race.png

Runs that differ only in --seed are one group, with a mean and a standard error.
Time is that of training alone, without starting, saving and validating. Flags are those of a run's newest checkpoint.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain import cli
from plaintrain.checkpoints import HELD_OUT_FLAGS, stored_state
from plaintrain.messages import UserError, entrypoint, naming, say, warn
from plaintrain.runs.metrics import lines_until
from plaintrain.sources import newest_or_itself

USUAL_METRICS = ["val_bpb", "val_loss", "loss"]  # the first that all runs have is drawn
HIGHER_IS_BETTER = re.compile("acc|match|reward|_per_s|mfu|anls|gap|parallax|tracked")
AXES = {"tokens": "tokens", "time": "seconds of training", "step": "step", "flops": "FLOPs"}
NOT_COMPARED = {"out_dir", "resume", "cache_dir", "num_workers", "time_limit", "keep_last", "report_to"}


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
        if by == "flops" and not all("flops" in row for row in logged):
            raise UserError(f"--by flops: {self.folder} has not logged them")
        totals = np.array([0, *(row["flops" if by == "flops" else "tokens"] for row in logged)])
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

    def final(self, metric: str) -> float:
        return [math.nan, *self.values(metric).values()][-1]

    @property
    def last_step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def is_over(self) -> bool:
        return self.last_step >= self.state.get("steps", 0) and self.last_step == self.state.get("step", 0)

    @property
    def held_out(self) -> list[str]:
        """The flags that chose what it was scored on. A fork in another folder has another path to the same file."""
        flags = self.state.get("flags", {})
        names = HELD_OUT_FLAGS if flags.get("val_data") else [*HELD_OUT_FLAGS, "data", "one_source", "group_by"]
        return [Path(str(value)).name for name in names for value in np.ravel(flags.get(name) or "")]

    @functools.cached_property
    def source(self) -> dict[str, str]:
        folder = self.folder / "source"
        return {str(x.relative_to(folder)): x.read_text("utf-8", "replace") for x in sorted(folder.rglob("*.py"))}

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


def groups_of(runs: list[Record]) -> dict[str, list[Record]]:
    """By name. A group's runs have the same code, flags and length, and each its own seed."""
    flags = [name for name in differing_flags(runs) if name != "seed"]
    groups: list[list[Record]] = []

    def setting(run: Record) -> tuple:
        data = run.state.get("identity", {}).get("--data")
        return list(map(run.flag, flags)), data, run.last_step, run.state.get("schedule"), run.source

    for run in runs:
        alike = (x for x in groups if run.state and setting(x[0]) == setting(run))
        group = next((x for x in alike if all(other.flag("seed") != run.flag("seed") for other in x)), None)
        if group is None:
            groups.append(group := [])
        group.append(run)
    names = [name_of(group) for group in groups]
    return {name if names.count(name) == 1 else f"{x[0].folder} etc.": x for name, x in zip(names, groups, strict=True)}


def name_of(group: list[Record]) -> str:
    """As a glob would give them: out/base-*"""
    folders = [str(run.folder) for run in group]
    start = os.path.commonprefix(folders)  # noqa: RUF071 (by characters, as is meant)
    return start if len(group) == 1 else f"{start}*"


def verdicts(groups: dict[str, list[Record]], metric: str) -> Iterator[str]:
    """Each group's final score, and how it stands to the first group's."""
    first_name, first = next(iter(groups.items()))
    base = np.array([run.final(metric) for run in first])
    for name, group in groups.items():
        scores = np.array([run.final(metric) for run in group])
        spread = f" ± {standard_error(scores):.4f} ({len(group)} seeds)" if len(group) > 1 else " (1 seed)"
        line = f"{name}: final {metric} {scores.mean():.4f}{spread}"
        gap = scores.mean() - base.mean()
        if not group[0].is_over:
            yield f"{name}: unfinished, at step {group[0].last_step}"
        elif group is first or math.isnan(gap) or not first[0].is_over:
            yield line
        elif metric.startswith("val_") and group[0].held_out != first[0].held_out:
            yield f"{line}, on other held-out data than {first_name}; to compare them, give both one --val-data"
        elif min(len(group), len(first)) < 2:
            yield f"{line}, {gap:+.4f} from {first_name}; each needs two seeds or more to tell that from noise"
        else:
            noise = noise_between(scores, base)
            verdict = "beyond" if abs(gap) > noise else "within"
            yield f"{line}, {gap:+.4f} from {first_name}, which is {verdict} the noise of ± {noise:.4f}"


def standard_error(scores: np.ndarray) -> Any:
    return scores.std(0, ddof=1) / math.sqrt(len(scores))


def noise_between(a: np.ndarray, b: np.ndarray) -> float:
    """Half of Welch's 95% interval for the difference of the means."""
    shares = [standard_error(x) ** 2 for x in (a, b)]
    if not sum(shares):
        return 0.0
    freedom = sum(shares) ** 2 / (shares[0] ** 2 / (len(a) - 1) + shares[1] ** 2 / (len(b) - 1))
    students_t = np.polyval([3.0, 2.556, 2.823, 2.372, 1.96], 1 / freedom)  # its series, to 1% from 2 degrees on
    return float(students_t * math.sqrt(sum(shares)))


def source_changes(groups: dict[str, list[Record]], in_full: bool) -> Iterator[str]:
    (first_name, (first, *_)), *others = groups.items()
    for name, (run, *_) in others:
        theirs = dict(run.source)
        gone, new = first.source.keys() - theirs.keys(), theirs.keys() - first.source.keys()
        if len(gone) == len(new) == 1:  # a copy of the trainer, under another name
            theirs[gone.pop()] = theirs.pop(new.pop())
        files = sorted(x for x in first.source | theirs if first.source.get(x) != theirs.get(x))
        if files:
            more = f" and {len(files) - 9} more" if len(files) > 9 else ""
            yield f"{name}: its source differs from that of {first_name} in {', '.join(files[:9])}{more}"
        for file in files if in_full else []:
            before, after = (source.get(file, "").splitlines() for source in (first.source, theirs))
            yield from difflib.unified_diff(before, after, f"a/{file}", f"b/{file}", lineterm="")


def table(runs: list[Record], metric: str) -> str:
    validated = [name for run in runs for row in run.rows if "val_loss" in row for name in row if name != "step"]
    metrics = list(dict.fromkeys([metric, *validated]))
    flags = differing_flags(runs)
    lines = [["run", *(f"best {name}" for name in metrics), "tokens", "seconds", *map(cli.as_flag, flags)]]
    for run in runs:
        totals = [f"{run.progress([run.last_step], by)[0]:,.0f}" for by in ("tokens", "time")]
        lines.append([str(run.folder), *map(run.best, metrics), *totals, *map(run.flag, flags)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def draw(groups: dict[str, list[Record]], metric: str, by: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": AXES[by], "ylabel": metric})
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {path} should end in .png, .svg or .pdf")
    for group in groups.values():
        steps = sorted(set.intersection(*(set(run.values(metric)) for run in group)))
        places = np.mean([run.progress(steps, by) for run in group], axis=0)
        curves = np.array([[values[step] for step in steps] for values in (run.values(metric) for run in group)])
        (line,) = axes.plot(places, curves.mean(0), marker="." if len(steps) < 100 else "")
        if len(group) > 1:  # the band holds all of its seeds
            axes.fill_between(places, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.25, linewidth=0)
    later = [x for line in axes.lines for x in np.asarray(line.get_ydata())[1:]]
    if len(later) > 4 * len(groups):  # an untrained model's score would flatten the rest
        axes.set_ylim(min(later) - np.ptp(later) / 10 - 1e-9, max(later) + np.ptp(later) / 10 + 1e-9)
    for label in axes.legend(axes.lines, list(groups)).get_texts():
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
    flag = parser.section("the code")
    flag("--diff", type=cli.boolean, help="show how each group's source/ differs from the first's")
    args = parser.parse(argv)

    runs = [Record.read(folder) for folder in args.runs]
    metric = choose_metric(runs, args.metric)
    groups = groups_of(runs)
    say("\n".join([table(runs, metric), "", *verdicts(groups, metric), *source_changes(groups, args.diff)]))
    for run in runs:
        if not run.state:
            warn(f"{run.folder} has no checkpoint, so its flags are not known")
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("the plot needs a package that is missing: pip install matplotlib")
    draw(groups, metric, args.by, args.out)
    say(f"plot: {args.out}")


if __name__ == "__main__":
    main()
