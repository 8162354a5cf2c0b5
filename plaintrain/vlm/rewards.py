"""GRPO's rewards. Each is a function from an answer and its row of the data to a number."""

import math
import re
import runpy
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain.cli import Args
from plaintrain.messages import UserError, warn
from plaintrain.ranks import Mesh

Reward = Callable[[str, dict], float]
MARK = re.compile(r"\\boxed\s*\{|<answer>(.*?)</answer>|####([^\n]*)$", re.DOTALL)
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?|\.\d+)(e[-+]\d{1,3})?", re.ASCII)
PATIENCE = 20  # steps in which no group's rewards differ, before a warning


def exact_reward(answer: str, row: dict) -> float:
    """1 if the answer, or what it puts in \\boxed{} or <answer> or after ####, is one of the row's."""
    right = [row["answer"], *(row.get("answers") or [])]
    return float(value_of(core_of(answer)) in [value_of(core_of(str(one))) for one in right])


def core_of(text: str) -> str:
    """Less any thinking, letter case and full stop."""
    text = text.rpartition("</think>")[2].strip()
    for mark in reversed(list(MARK.finditer(text))):
        inner = "".join(mark.groups("")) if mark.lastindex else within_braces(text[mark.end() :])
        if inner is not None:
            return core_of(inner)
    return text.rstrip(".").strip().casefold()


def within_braces(text: str) -> str | None:
    """Up to the brace that closes one which was open at its start. LaTeX writes a plain one after a backslash."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return None


def value_of(text: str) -> Decimal | str:
    """7 is 7.0, and 1,000 is 1000. But 007 is a name."""
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else text


def format_reward(answer: str, row: dict) -> float:
    """1 if the answer opens with one <think>...</think>, and then says something."""
    thinks_first = re.match(r"<think>.*</think>\s*\S", answer, re.DOTALL)
    return float(bool(thinks_first) and answer.count("think>") == 2)


def check_answer(row: dict, names: Sequence[str]) -> None:
    if "exact" in names and not isinstance(row["answer"], str | int | float):
        raise UserError('--reward exact needs an "answer" of text or a number, or a last assistant turn')


def find_reward(name: str) -> Reward:
    file, _, function = name.rpartition(":")
    if Path(file).is_file():
        found = runpy.run_path(file).get(function)
    else:
        found = {"exact": exact_reward, "format": format_reward}.get(name)
    if not callable(found):
        raise UserError(f"--reward {name} is not exact, format, or FILE.py:function for a function in a file")
    return found


class Score(float):
    """An answer's reward, which knows the `parts` that it was added up from, before their weights."""

    parts: dict[str, float]


def labels_of(names: Sequence[str]) -> list[str]:
    """Their functions' names, numbered where two are alike."""
    functions = [name.rpartition(":")[2] for name in names]
    return [name if functions.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(functions, 1)]


def add_up(names: Sequence[str], weights: Sequence[float] | None) -> Reward:
    """The weighted sum of all that --reward names."""
    functions = [find_reward(name) for name in names]
    factors = weights or [1.0] * len(names)

    def reward(answer: str, row: dict) -> float:
        scores = [function(answer, row) for function in functions]
        for name, score in zip(names, scores, strict=True):
            is_number = isinstance(score, int | float | np.number | np.bool_)
            if not is_number or not math.isfinite(score):
                raise UserError(f"--reward {name} must return a finite number, but gave {score!r} for {answer!r}")
        total = Score(np.dot(factors, scores))
        total.parts = dict(zip(labels_of(names), map(float, scores), strict=True))
        return total

    return reward


def sums_over(answers: Sequence[Any], args: Args) -> dict[str, float]:
    """Of what is logged as a mean over the drawn answers. They are samples with a `score`, a group after a group."""
    names = labels_of(args.reward) if len(args.reward) > 1 else []
    groups = np.reshape([answer.score for answer in answers], (-1, args.group_size))
    return {
        "reward": groups.sum(),
        **{f"reward_{name}": sum(getattr(x.score, "parts", {}).get(name, 0) for x in answers) for name in names},
        "answer_length": sum(np.count_nonzero(answer.trained) for answer in answers),
        "tied_groups": args.group_size * (groups == groups[:, :1]).all(1).sum(),
    }


def minding_ties(roll_out: Callable, args: Args, mesh: Mesh) -> Callable:
    """`roll_out`, with a warning when its answers have long had nothing to teach."""
    tied_steps = 0

    def watched(prompts: list, step: int) -> list:
        nonlocal tied_steps
        batches = roll_out(prompts, step)
        groups = [batch.rewards.view(-1, args.group_size) for batch in batches]
        differing = mesh.sum(sum(bool((scores != scores[:, :1]).any()) for scores in groups))
        tied_steps = 0 if differing else tied_steps + 1
        if tied_steps == PATIENCE:
            problem = f"for {PATIENCE} steps up to step {step}, each prompt's answers have had equal rewards"
            advice = "If they are all wrong, look at samples/, and see --reward, --max-new-tokens and --temperature"
            warn(f"{problem}, so there is nothing to learn from. {advice}")
        return batches

    return watched
