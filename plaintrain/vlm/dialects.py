"""The rows of the Cauldron, FineVision, trl, ms-swift and spreadsheets, put in the forms of conversations.py.

Each step adds a field and takes none away, and passes over a row that is not of its kind.
"""

import os
import re
import statistics
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from plaintrain.decoding import kind_of
from plaintrain.rows import unquoted
from plaintrain.vlm import conversations
from plaintrain.vlm.conversations import ANSWER_KEYS, PROMPT_KEYS, is_answer, prompt_turns, role_of, with_answer
from plaintrain.vlm.fields import Row, Unfit, peek, tracked

LIST_FIELDS = "conversations messages texts history rejected_messages image images video videos answers"
TURN_FIELDS = ["prompt", "completion", "chosen", "rejected"]  # these may also be plain text that looks like JSON
QUESTION_FIELDS = ["prompt", "question", "query", "problem", "instruction", "input", "texts"]
HTML_TAG = r"""<img\s[^<>]{0,200}?\bsrc=["']([^"'<>\n]+)["'][^<>]{0,200}>"""
MARKDOWN_TAG = r"""!\[[^][\n]*\]\(([^"()<>\n]+?)(?: "[^"\n]*")?\)"""
WEB_TAG = re.compile(f"{HTML_TAG}|{MARKDOWN_TAG}")


def prepare(row: dict, folder: Path) -> Row:
    """The row as it would be in JSON, ready to note which fields are read."""
    lists = {key: unquoted(row[key]) for key in LIST_FIELDS.split() if key in row}
    turns = {key: parsed for key in TURN_FIELDS if is_turns(parsed := unquoted(row.get(key)))}
    row = row | lists | turns
    questions = {key: with_web_tags(row[key], folder) for key in row if key in QUESTION_FIELDS or is_turns(row[key])}
    return tracked(row | questions)


def with_web_tags(value: Any, folder: Path) -> Any:
    """In a question, HTML's or Markdown's tag for a picture that is really there stands for it, as Qwen-VL's does."""

    def as_qwens(tag: re.Match) -> str:
        name = tag[1] or tag[2]
        return f"<img>{name}</img>" if kind_of(name) == "image" and os.path.isfile(folder / name) else tag[0]

    if isinstance(value, list):
        return [with_web_tags(item, folder) for item in value]
    if isinstance(value, dict) and role_of(value) in (None, "user"):
        return value | {key: with_web_tags(value[key], folder) for key in value if key != "assistant"}
    return WEB_TAG.sub(as_qwens, value) if isinstance(value, str) else value


def tagged_files(row: dict, folder: Path) -> list[Path]:
    names = ["".join(tag) for text in tree_leaves(row) if isinstance(text, str) for tag in WEB_TAG.findall(text)]
    return [folder / name for name in names if kind_of(name) == "image" and len(name) < 200]


def translate(row: Row, stage: str) -> dict:
    for step in with_answers, with_pairs, with_synonyms, with_history, with_frames:
        row = row | step(row)
    if stage == "dpo":
        return row | with_swift_pair(row)
    return row | with_completion(row)


def is_turns(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def has_any(row: dict, keys: Any) -> bool:
    return any(peek(row, key) not in (None, "", []) for key in keys)


def has_prompt(row: dict) -> bool:
    return has_any(row, [*PROMPT_KEYS, "instruction", "input"])


def exchange(question: Any, answer: Any) -> list[dict]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


# ---- The steps. Each returns the fields to add. --------------------------------------------------


def with_answers(row: dict) -> dict:
    """Several right ones, as in VQAv2, TextVQA and DocVQA. The most common is the one to train on."""
    if peek(row, "answers") in (None, "", []):
        return {}
    given = row["answers"]
    given = given.get("text", given.get("answer", [given])) if isinstance(given, dict) else given
    given = given if isinstance(given, list) else [given]
    listed = [x.get("answer", x.get("text")) if isinstance(x, dict) else x for x in given]
    if not listed or not all(isinstance(x, str | int | float) for x in listed):
        raise Unfit('its "answers" should be a list of texts, or of objects that each have an "answer"')
    answers = [text for x in listed if (text := str(x).strip())]  # a test split's are blank
    if not answers or has_any(row, [*ANSWER_KEYS, "completion", "chosen"]):
        return {"answers": answers}
    added: dict = {"answers": answers, "answer": statistics.mode(answers)}
    for key in "conversations", "messages":
        if isinstance(turns := peek(row, key), list) and is_turns(turns) and not is_answer(turns[-1]):
            added[key] = [*row[key], {"role": "assistant", "content": added["answer"]}]
    return added


def with_pairs(row: dict) -> dict:
    """The Cauldron's and FineVision's "texts": the questions and answers of one conversation."""
    pairs = peek(row, "texts")
    is_pairs = isinstance(pairs, list) and all(isinstance(pair, dict) and "assistant" in pair for pair in pairs)
    if not is_pairs or has_prompt(row):
        return {}
    return {"messages": [turn for pair in row["texts"] for turn in exchange(pair.get("user", ""), pair["assistant"])]}


def with_synonyms(row: dict) -> dict:
    """ms-swift's "query", and the "problem" and "solution" of maths sets."""
    added = {key: "0" for key in ("prompt", "question", "instruction", "input") if peek(row, key) == 0}
    question = next((key for key in ("query", "problem") if key in row), None)
    if question and not has_prompt(row):
        added["question"] = row[question]
    has_answer = has_any(row, [*ANSWER_KEYS, "conversations", "messages", "completion", "chosen", "ground_truth"])
    if "solution" in row and not has_answer:
        added["answer"] = row["solution"]
    return added


def with_history(row: dict) -> dict:
    """The exchanges that came before the question, as [question, answer] pairs or as turns."""
    history = peek(row, "history")
    if not history or not has_prompt(row) or has_any(row, ["conversations", "messages"]):
        return {}
    if is_turns(history) and isinstance(history, list):
        return {"prompt": row["history"] + prompt_turns(row)}
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return {"prompt": [turn for pair in row["history"] for turn in exchange(*pair)] + prompt_turns(row)}
    return {}


def with_frames(row: dict) -> dict:
    """Several pictures under "video" are the frames of one, unless each has a placeholder."""
    names = peek(row, "video") or peek(row, "videos")
    are_frames = isinstance(names, list) and len(names) > 1 and all(kind_of(name) == "image" for name in names)
    if are_frames and str(row).count("<video>") < 2:
        return {"video": [row.get("video") or row["videos"]]}
    return {}


def with_completion(row: dict) -> dict:
    """trl trains on the "completion" alone, and not on the assistant's turns within the prompt."""
    if "completion" not in row or not has_prompt(row) or has_any(row, ANSWER_KEYS):
        return {}
    prompt = prompt_turns(row)
    if not is_turns(prompt) or (is_answer(prompt[-1]) and "prompt" not in row):
        return {}
    untrained = [turn | {"weight": 0} if is_answer(turn) else turn for turn in prompt]
    return {"conversations": with_answer(row | {"conversations": untrained}, "completion")["conversations"]}


def with_swift_pair(row: dict) -> dict:
    """ms-swift writes the conversation with its better answer, and the worse one beside it."""
    key = next((key for key in ("rejected_response", "rejected_messages") if key in row), None)
    if not key or "chosen" in row:
        return {}
    chosen = conversations.messages_of(row)
    rejected = row[key]
    if not is_turns(rejected):
        rejected = {"role": "assistant", "content": rejected}
    turns = rejected if isinstance(rejected, list) else [rejected]
    return {"chosen": chosen, "rejected": chosen[:-1] + turns if is_answer(turns[0]) else turns}
