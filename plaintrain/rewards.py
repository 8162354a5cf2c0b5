from __future__ import annotations

import math
import re
import runpy
from collections.abc import Callable
from pathlib import Path

import numpy as np

from plaintrain.cli import Args
from plaintrain.messages import UserError


def exact_reward(answer: str, row: dict) -> float:
    """1 if the answer, or what it puts in \\boxed{} or <answer>, is the row's, apart from case and a full stop."""

    def core(text: str) -> str:
        text = text.rpartition("</think>")[2]
        marked = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>(.*?)</answer>", text, re.DOTALL)
        return ("".join(marked[-1]) if marked else text).strip().rstrip(".").casefold()

    return float(core(answer) == core(str(row["answer"])))


def format_reward(answer: str, row: dict) -> float:
    """1 if the answer opens with one <think>...</think>, and then says something."""
    return float(bool(re.match(r"<think>.*</think>\s*\S", answer, re.DOTALL)) and answer.count("think>") == 2)


def load_rewards(args: Args) -> Callable[[str, dict], float]:
    """The weighted sum of all that --reward names."""

    def find(name: str) -> Callable:
        file, _, function = name.rpartition(":")
        names = runpy.run_path(file) if Path(file).is_file() else {"exact": exact_reward, "format": format_reward}
        if not callable(found := names.get(function if Path(file).is_file() else name)):
            raise UserError(f"--reward {name} is not exact, format, or FILE.py:function for a function in a file")
        return found

    functions, weights = [find(name) for name in args.reward], args.reward_weights or [1.0] * len(args.reward)

    def reward(answer: str, row: dict) -> float:
        scores = [function(answer, row) for function in functions]
        for name, score in zip(args.reward, scores, strict=True):
            if not isinstance(score, int | float | np.number | np.bool_) or not math.isfinite(score):
                raise UserError(f"--reward {name} must return a finite number, but gave {score!r} for {answer!r}")
        return float(np.dot(weights, scores))

    return reward
