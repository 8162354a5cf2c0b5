"""The command line: argparse with our house rules, and the types that flags have."""

from __future__ import annotations

import argparse
import difflib
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Container
from decimal import Decimal
from typing import Any, NoReturn

from plaintrain.messages import UserError, warn

FLAG = re.compile(r"(--\w[\w-]*)(=|$)")
Command = dict[str, list[str]]  # its words by flag, as {"grad_accum": ["--grad-accum", "4"]}


class Args(argparse.Namespace):
    """The flags. Only `shared_flags` and a wing's flags.py write to them. All other code reads."""

    typed: Command
    defaults: dict  # what each of those would have been
    given: list[str]  # the names of those that were typed, and of what an upstream switch among them stands for

    def but(self, **changes: Any) -> Args:
        return Args(**vars(self) | changes)

    def among(self, names: Container[str]) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in names}


def as_flag(name: str) -> str:
    """grad_accum -> --grad-accum"""
    return "--" + name.replace("_", "-")


def as_name(flag: str) -> str:
    """--grad-accum -> grad_accum"""
    return flag[2:].replace("-", "_")


def is_torch_optimizer(name: str) -> bool:
    """torch.optim.NAME or FILE.py:NAME, and not one of ours."""
    return name.startswith("torch.optim.") or ".py:" in name


# ---- Types ---------------------------------------------------------------------------------------


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for numbers from `low` up to, but not including, `high`."""
    noun = "whole number" if kind is int else "number"
    wanted = f"a {noun} of at least {low}"
    if high < math.inf:
        wanted += f" and below {high}"

    def parse(text: str) -> Any:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = number(int, 0)
positive = number(int, 1)
amount = number(float, 0)
fraction = number(float, 0, 1)


def large_count(text: str) -> int:
    """10B, 512k, 1.5e9 or 524,288."""
    parts = re.fullmatch(r"(?i)(\d{1,3}(?:,\d{3})+|\d[\d_]*(?:\.\d+)?(?:e\d\d?)?)([kmbgt]?)", text.strip())
    powers = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
    value = Decimal(re.sub("[,_]", "", parts[1])).scaleb(powers[parts[2].lower()]) if parts else Decimal(0)
    if value < 1 or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, as in 524288, 512k or 10B")
    return int(value)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "t", "yes", "y", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "0"):
        return False
    raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")


# ---- The parser ----------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """argparse with the house rules. The result's `given` lists the flags that were really typed."""

    def __init__(self, doc: str | None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(
            usage="%(prog)s [flags]",
            description=doc,
            epilog="The upstream trainers' own spellings work too: see docs/upstream.md.",
            allow_abbrev=False,
            formatter_class=functools.partial(layout, max_help_position=34, width=120),
        )
        self.aliases: dict[str, str] = {}  # each spelling, and the flag that it means
        self.sections: dict[str, Any] = {}
        self.switches: dict[str, dict] = {}
        self.refusals: dict[str, str] = {}
        self.recall: Callable[[Args], Command] = lambda args: {}  # what of an earlier command still holds
        self.checks: list[Callable[[Args], None]] = []  # `parse` ends with these

    def section(self, title: str) -> Callable[..., None]:
        """Return `flag(name, *other_spellings, **argparse_options)`, which declares flags here."""
        if title not in self.sections:
            self.sections[title] = self.add_argument_group(title)
        return functools.partial(self._declare, self.sections[title])

    def _declare(self, section: Any, /, name: str, *spellings: str, **options: Any) -> None:
        name, *others = (word.replace("_", "-") for word in (name, *spellings))
        if name in self.aliases:  # the trainer's own flags come first, and win over shared ones
            return
        self.aliases = dict.fromkeys([name, *others], name) | self.aliases
        if options.get("type") is boolean:
            options = {"nargs": "?", "const": True, "default": False, "metavar": "BOOL"} | options
        elif "choices" in options:
            choices = "|".join(map(str, options["choices"]))
            are_words = all(isinstance(choice, str) and choice == choice.lower() for choice in options["choices"])
            options = {"type": str.lower if are_words else None, "metavar": choices} | options
        has_default = options.get("default") not in (None, False, [])
        if has_default and options.get("help") != argparse.SUPPRESS:
            options["help"] = f"{options.get('help', '')} (default: %(default)s)".lstrip()
        if options.get("action", "store") in ("store", "append", "extend"):  # the others take no value
            options = {"metavar": "X"} | options
        section.add_argument(name, **options)

    def hidden(self, name: str, *spellings: str, **options: Any) -> None:
        """A flag that exists for an upstream trainer's sake, and would only crowd --help."""
        self.section("everyday")(name, *spellings, help=argparse.SUPPRESS, **options)

    def switch(self, name: str, true: dict | str | None = None, false: dict | str | None = None) -> None:
        """An upstream on/off flag. Each position stands for settings of ours, or a refusal's reason."""
        if name not in self.aliases:
            self.hidden(name, type=boolean, default=None)
            self.switches[name] = {True: true, False: false}

    def refuse(self, name: str, reason: str) -> None:
        self.refusals[name] = reason

    def parse(self, argv: list[str] | None) -> Args:
        words = [self._respell(str(word)) for word in (sys.argv[1:] if argv is None else argv)]
        args = self._read(words)
        if recalled := self.recall(args):
            args = self._read([*itertools.chain(*recalled.values()), *words])
        for name, meanings in self.switches.items():
            position = getattr(args, as_name(name))
            apply_switch(args, f"{name} {str(position).lower()}", meanings.get(position) or {})
        for check in self.checks:
            check(args)
        return args

    def _respell(self, word: str) -> str:
        """A flag in its preferred spelling."""
        flag, equals, value = word.partition("=")
        if not FLAG.match(word):
            return word
        as_declared = {name.replace("_", "-"): name for name in self._option_string_actions}  # by `add_argument`
        flag = flag.replace("_", "-")
        flag = self.aliases.get(flag) or as_declared.get(flag, flag)
        if flag in self.refusals:
            raise UserError(f"{word} is refused: {self.refusals[flag]}; leave it out")
        return flag + equals + value

    def _read(self, words: list[str]) -> Args:
        known, unknown = self.parse_known_args(words)
        if unknown:
            raise UserError(f"unrecognized arguments: {' '.join(unknown)} ({self._hint(unknown)})")
        typed: Command = {}
        current: list[str] = []
        for word in words:
            if flag := FLAG.match(word):
                current = typed.setdefault(as_name(flag[1]), [])
            current.append(word)
        defaults = {name: self.get_default(name) for name in typed}
        return Args(**vars(known), typed=typed, defaults=defaults, given=list(typed))

    def _hint(self, unknown: list[str]) -> str:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        similar = []
        for flag in flags:
            similar += difflib.get_close_matches(flag, self.aliases, n=1)
        return f"did you mean {' and '.join(similar)}?" if similar else "see --help"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def apply_switch(args: Args, typed: str, meaning: dict | str) -> None:
    if isinstance(meaning, str):
        raise UserError(f"{typed} is refused: {meaning}; leave it out")
    for name, value in meaning.items():
        if isinstance(value, list):
            value = [*getattr(args, name), *value]
        elif getattr(args, name) != value:
            unused(args, f"with {typed}", name)
        setattr(args, name, value)
        args.given.append(name)


# ---- Flags that cannot apply ---------------------------------------------------------------------


def unused(args: Args, reason: str, *names: str) -> None:
    """No flag is ignored in silence: say which of these were typed but cannot apply."""
    typed = [as_flag(name) for name in names if name in args.given]
    if typed:
        warn(f"{', '.join(typed)}: no effect {reason}")


def warn_unused(args: Args, *rules: tuple[Any, str, str]) -> None:
    """Each rule is (whether they apply, why they would not, the flags' names)."""
    for applies, reason, names in rules:
        if not applies:
            unused(args, reason, *names.split())


def fill_defaults(args: Args, **defaults: Any) -> None:
    """For defaults that depend on the model or on other flags."""
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
