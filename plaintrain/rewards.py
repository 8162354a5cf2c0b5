"""GRPO's rewards. Each is a function from an answer and its row of the data to a number."""

from __future__ import annotations

import math
import re
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from plaintrain.messages import UserError

Reward = Callable[[str, dict], float]
MARKED_ANSWER = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>(.*?)</answer>", re.DOTALL)


def exact_reward(answer: str, row: dict) -> float:
    """1 if the answer, or what it puts in \\boxed{} or <answer>, is the row's."""
    return float(core_of(answer) == core_of(str(row["answer"])))


def core_of(text: str) -> str:
    """Less any thinking, letter case and full stop."""
    text = text.rpartition("</think>")[2]
    marked = MARKED_ANSWER.findall(text)
    if marked:
        text = "".join(marked[-1])
    return text.strip().rstrip(".").casefold()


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
        return float(np.dot(factors, scores))

    return reward
