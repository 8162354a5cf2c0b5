"""Nothing in a row vanishes unsaid: a row notes which of its fields were read, and the others are answered for.

Going by what was really read, and not by a list of names, keeps this true of a fork's own `parse_turns`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from plaintrain.messages import UserError
from plaintrain.reading import is_missing, warn_of
from plaintrain.rows import names_a_span

PAIR_FIELDS = ("chosen", "rejected", "rejected_response", "rejected_messages")
PART_OF_THE_QUESTION = re.compile(
    r"(?i)(answer_?|multiple_|mc\d?_)?(choices?|options?|candidates|endings)([ _]?([a-e]|\d|list))?"
    r"|(context|passage|paragraph|hint)s?|input|instruction|(op)?[A-E]|image_?\d"
)
BOOKKEEPING = re.compile(  # of a data set; its words are no part of a conversation
    r"(?i)(.*[^a-z])?(id|uid|uuid|idx|index|key|url|link|path|file|filename|name|source|dataset|split|type"
    r"|licen[cs]e|status|date|time|hash|md5|sha\d*|exif|lang|language|system|message)s?|system.*"
)


class Unfit(UserError):
    """A row that we understand, and must not train on."""


class Row(dict):
    """A dict that notes the keys that are asked for."""

    def __init__(self, fields: Any = (), asked: set | None = None) -> None:
        super().__init__(fields)
        self.asked = set() if asked is None else asked

    def __getitem__(self, key: Any) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def __or__(self, changes: Any) -> Any:
        return Row(super().__or__(changes), self.asked)


def tracked(value: Any) -> Any:
    """With each dict in it a Row. Fields of null or NaN are left out, as tables put them where a row has none."""
    if isinstance(value, list):
        return [tracked(item) for item in value]
    if isinstance(value, dict):
        return Row((key, tracked(item)) for key, item in value.items() if not is_missing(item))
    return value


def peek(row: dict, key: str) -> Any:
    """Looking at a field is not yet using it."""
    return dict.get(row, key)


def unread(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """(name, value) of each field that holds something and was never asked for, such as messages.name."""
    if isinstance(value, list):
        for item in value:
            yield from unread(item, prefix)
    elif isinstance(value, Row):
        for key, item in value.items():
            if key in value.asked:
                yield from unread(item, f"{prefix}{key}.")
            elif item not in ("", [], {}):
                yield f"{prefix}{key}", item


# ---- Answering for the rest ----------------------------------------------------------------------


def check_unread(row: dict, stage: str, has_video: bool = False) -> None:
    """Some fields change what the row means, so that training on the rest would teach something else."""
    for name, value in unread(row):
        last = name.rpartition(".")[2]
        if last in ("tool_calls", "function_call"):
            raise Unfit(f'it calls a tool in "{name}", and SmolVLM\'s chat layout has no place for that')
        if last in ("audio", "audios"):
            raise Unfit(f'it has audio in "{name}", which SmolVLM cannot hear; --columns ignore={last} trains without')
        if PART_OF_THE_QUESTION.fullmatch(name):
            advice = f"write it into the question or, if the answer does not need it, give --columns ignore={name}"
            raise Unfit(f'the model would never see its "{name}"; {advice}')
        if has_video and names_a_span(last, value):
            advice = f"cut the file to that span or, if it is cut already, drop the field (--columns ignore={last})"
            raise Unfit(f'it has "{name}", but a video is always taken whole; {advice}')
        if name in ("label", "kto_tag") and str(value).lower() == "false":
            raise Unfit(f'its answer is labelled bad ("{name}" is false); keep the good rows, or pair them for DPO')
        if name in PAIR_FIELDS and stage == "sft":
            advice = "use --stage dpo"
            if name in ("chosen", "rejected"):
                advice += ", or learn the better answers with --columns completion=chosen ignore=rejected"
            raise Unfit(f'it is a preference pair, with a "{name}" answer; {advice}')


def check_no_other_text(row: dict, answer: Any) -> None:
    """Before a question is made up for a row: its real one may be there, under a name that we do not know."""
    for name, value in unread(row):
        for text in texts_in(value):
            if text != answer and re.search(r"[^\W\d]", text) and not BOOKKEEPING.fullmatch(name):
                advice = f"if that is the question, give --columns question={name}; if not, --columns ignore={name}"
                raise Unfit(f'it has no question that we know, but has text in "{name}"; {advice}')


def texts_in(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str)]


def name_unused(names: Iterable[str]) -> None:
    listed = sorted(names)
    if listed:
        shown = ", ".join(listed[:30]) + (", ..." if len(listed) > 30 else "")
        advice = "--columns OURS=THEIRS puts one to use, and ignore=FIELD drops it"
        warn_of("fields", f"these fields of the data are not used: {shown}. {advice}")
