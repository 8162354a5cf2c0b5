"""The dialects in which people write conversations: LLaVA, OpenAI, Ollama, Alpaca and captions."""

import base64
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from plaintrain.decoding import kind_of
from plaintrain.messages import UserError
from plaintrain.reading import is_text, media_path
from plaintrain.rows import containers
from plaintrain.rows.cards import as_list
from plaintrain.vlm.fields import Unfit, check_no_other_text, peek

ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
PROMPT_KEYS = ["conversations", "messages", "prompt", "question"]
ANSWER_KEYS = ["answer", "response", "output", "caption", "text"]
TAGS = [
    r"<\|vision_start\|><\|(?:image|video)_pad\|><\|vision_end\|>",  # Qwen2-VL's
    r"<Img><ImageHere></Img>|\(<image>\./</image>\)|<image_placeholder>",  # MiniGPT-4's, MiniCPM's and DeepSeek-VL's
    r"<\|?(?:[Ii]mage|[Vv]ideo)(?:[ _-]?\d{1,3})?\|?>",  # <image>, <image 2>, <|image_2|>
    r"<img>[^<>\n]+</img>",
]
TAG = re.compile(f"({'|'.join(TAGS)})")
Turn = tuple[str, list]  # a role, and its parts: text, and Placeholders that later become Media


class Placeholder(NamedTuple):
    """The place of a picture or video in a turn."""

    kind: str  # image or video
    name: Any = None  # None until it is matched with an entry of the row's lists
    number: int | None = None  # which of those, if its tag says


class Parts(list):
    """Those of one turn."""

    weight: float = True  # of its tokens in the loss, if they are trained. A number only where it must be.


def copy_of(parts: Sequence) -> Parts:
    copy = Parts(parts)
    copy.weight = getattr(parts, "weight", True)
    return copy


def first_given(row: dict, keys: Sequence[str]) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)


def places_of(kind: type, turns: list[Turn]) -> list[tuple[list, int]]:
    """Each (parts, i) for which parts[i] is of this kind."""
    return [(parts, i) for _, parts in turns for i, part in enumerate(parts) if isinstance(part, kind)]


def text_of(parts: Sequence) -> str:
    """A turn as one would type it."""
    return "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in parts)


# ---- Turns ---------------------------------------------------------------------------------------


def messages_of(row: dict) -> list[dict]:
    """The row's list of turns. A question with its answer, or a caption, stands for a list of two."""
    messages = row.get("conversations" if "conversations" in row else "messages")
    answer = first_given(row, ANSWER_KEYS) if messages is None else None
    if answer is not None and (prompt_turns(row) or media_of(row)):
        prompt = prompt_turns(row)
        if not prompt:
            check_no_other_text(row, answer)
            prompt = [{"role": "user", "content": "What is this?"}]
        messages = [*prompt, {"role": "assistant", "content": answer}]
    if messages is None and prompt_turns(row):
        raise UserError(f'it has a question, but no "answer"; its filled fields are {list(row)[:9]}, see --columns')
    if not isinstance(messages, list) or not messages or not all(isinstance(x, dict) for x in messages):
        forms = 'a list of turns as "conversations" or "messages", or an "image" with a "caption"'
        raise UserError(f"it needs {forms}, as docs/data.md shows; its fields are {list(row)[:9]}, see --columns")
    return messages


def prompt_turns(row: dict) -> list:
    """The turns before the answer. A row may also give a "prompt", or Alpaca's "instruction"."""
    prompt = next((row[key] for key in PROMPT_KEYS if row.get(key)), None)
    if prompt is None:
        prompt = "\n".join(str(row[key]) for key in ("instruction", "input") if row.get(key))
    if isinstance(prompt, list):
        return prompt
    return [{"role": "user", "content": prompt}] if prompt else []


def speaker_of(message: dict) -> Any:
    return message.get("from" if "from" in message else "role")


def role_of(message: dict) -> str | None:
    return ROLES.get(str(speaker_of(message)).strip().lower())


def content_of(message: dict) -> Any:
    return message.get("value" if "value" in message else "content")


def weight_of(message: dict) -> float:
    """OpenAI calls it "weight", ms-swift "loss" or "loss_scale", and others "loss_weight" or "train"."""
    weight = first_given(message, ["weight", "loss_weight", "loss_scale", "loss", "train"])
    if weight is None:
        return True
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise UserError(f"a turn's weight should be true, false or a number from 0 up; got {weight!r:.80}")
    return bool(weight) if weight in (0, 1) else weight


def is_answer(turn: Any) -> bool:
    return isinstance(turn, dict) and role_of(turn) == "assistant"


def parse_message(message: dict) -> Turn:
    role = role_of(message)
    if not role:
        raise UserError(f"unknown role {speaker_of(message)!r}; use one of {', '.join(ROLES)}")
    content = content_of(message)
    parts = content if isinstance(content, list) else [content]
    if role == "assistant" and len(parts) > 1 and all(isinstance(part, str | int | float) for part in parts):
        raise Unfit(f"an answer in it is a list of {len(parts)} texts; give each a row of its own")  # as in COCO
    parsed = Parts(piece for part in parts for piece in parse_part(part, role))
    parsed.weight = weight_of(message)
    return role, parsed


def system_prompt(row: dict) -> Any:
    """From a field such as "system" or "system_prompt"."""
    for key in row:
        if re.fullmatch("system(.?(message|prompt))?", key.lower()) and row[key]:
            return row[key]
    return None


def parse_part(part: Any, role: str) -> list:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("image", "image_url", "video", "video_url"):
        if role != "user":
            raise UserError(f"the {role} turn holds a picture or video; only the user's turns can")
        name = part.get(kind) or part.get("path") or part.get("url") or part.get("value")  # the last is LLaMA-Factory's
        if isinstance(name, dict):
            name = name.get("url")
        return [Placeholder(str(kind).removesuffix("_url"), name, None if name else part.get("index"))]
    if kind == "text":
        part = part["text"] if "text" in part else part.get("value") or part
    if isinstance(part, int | float):  # an answer typed without its quotes
        part = str(part)
    if not is_text(part):
        raise UserError(f"a turn should hold text, or parts of type text, image or video; got {part!r:.80}")
    pieces: list = TAG.split(part) if role == "user" else [part]
    for index in range(1, len(pieces), 2):  # a placeholder swallows the white space around it
        pieces[index - 1] = pieces[index - 1].rstrip()
        pieces[index + 1] = pieces[index + 1].lstrip()
        pieces[index] = parse_tag(pieces[index])
    return [piece for piece in pieces if piece]


def parse_tag(tag: str) -> Placeholder:
    if tag.startswith("<img>"):  # Qwen-VL's, which holds the file's name
        return Placeholder("image", tag.removeprefix("<img>").removesuffix("</img>").strip())
    number = re.search(r"\d+", tag)
    return Placeholder("video" if "video" in tag.lower() else "image", number=number and int(number[0]))


# ---- Their files ---------------------------------------------------------------------------------


def is_surely_media(name: Any) -> bool:
    is_perhaps_typescript = str(name).lower().endswith((".ts", ".mts"))
    return kind_of(name) is not None and not is_perhaps_typescript


def media_of(row: dict) -> list[Placeholder]:
    """The files under "image" and "video" or, failing those, under a field such as "photo"."""
    pictures = as_list(row.get("image") or row.get("images"))
    videos = as_list(row.get("video") or row.get("videos"))
    columns = {int(found[1]): key for key in row if (found := re.fullmatch(r"(?i)image[ _]?(\d+)", key))}
    if columns and not pictures:  # MMMU's
        return [Placeholder("image", row[key], number) for number, key in sorted(columns.items())]
    if not pictures and not videos:
        others = [key for key in row if re.search("(?i)im(age|g)|photo|pic|video|file|path", key)]
        usable = (key for key in others if any(map(is_surely_media, as_list(peek(row, key))[:1])))
        pictures = as_list(row.get(next(usable, "image")))
    all_are_videos = str(peek(row, "type")).lower() == "video" and row["type"]  # LLaVA may file one under "image"
    files = []
    for name in pictures:
        is_video = all_are_videos or kind_of(name) == "video"
        files.append(Placeholder("video" if is_video else "image", name))
    return files + [Placeholder("video", name) for name in videos]


def fill_placeholders(turns: list[Turn], row: dict) -> list[Turn]:
    places = places_of(Placeholder, turns)
    files = fill_numbered([(parts, i) for parts, i in places if parts[i].number is not None], media_of(row))
    empty = [(parts, i) for parts, i in places if not parts[i].name]
    named = [parts[i].name for parts, i in places if parts[i].name]
    if len(files) != len(empty):  # a turn's own files may be listed beside it too
        named += [os.path.normpath(name) for name in named if isinstance(name, str)]
        files = [file for file in files if file.name not in named]
    questions = [parts for role, parts in turns if role == "user"]
    if files and questions and not places:  # the media open the conversation
        questions[0][:0] = files
    elif len(empty) != len(files):
        raise UserError(f"it has {len(empty)} <image> or <video> placeholders, but {len(files)} files for them")
    for parts, index in empty:  # the next file of that kind or, as people mix them up, of the other
        parts[index] = next((file for file in files if file.kind == parts[index].kind), files[0])
        files.remove(parts[index])
    return turns


def fill_numbered(places: list[tuple[list, int]], files: list[Placeholder]) -> list[Placeholder]:
    """Tags count each kind from 1, or from 0 if one says so. Returns the files that none of them takes."""
    first = min([1, *(parts[i].number for parts, i in places)])
    by_tag = {}
    for kind in "image", "video":
        for number, file in enumerate([file for file in files if file.kind == kind], first):
            by_tag[kind, number if file.number is None else file.number] = file._replace(number=None)
    tags = [(parts[i].kind, parts[i].number) for parts, i in places]
    for (parts, i), tag in zip(places, tags, strict=True):
        if tag not in by_tag:
            raise UserError(f"it has a tag for {tag[0]} {tag[1]}, but no such file among its {len(files)}")
        parts[i] = by_tag[tag]
    if not tags:
        return [file._replace(number=None) for file in files]
    return [file for tag, file in by_tag.items() if tag not in tags]


def find_file(name: Any, folder: Path, from_data: bool) -> Path:
    """Media are named by a path, a file:// address, or a data: address that holds the bytes."""
    if isinstance(name, str) and name.startswith("data:"):
        try:
            return Path(containers.unpack(base64.b64decode(name.partition(",")[2]), ""))
        except ValueError as error:
            raise UserError(f"its data: address is not valid base64 ({error})") from error
    if isinstance(name, str) and name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    path = media_path(folder, name)
    if from_data and not path.exists():
        raise UserError(f"{path}: there is no such file; --data-folder says where paths start")
    return path


# ---- Rows for DPO, GRPO and --predict ------------------------------------------------------------


def with_answer(row: dict, key: str) -> dict:
    """A preference row as one conversation. An answer is text, a turn, or turns with their prompt."""
    answer = row.get(key)
    if answer is None:
        raise UserError(f'--stage dpo needs a "{key}" answer in it')
    if not isinstance(answer, list | dict):
        answer = {"role": "assistant", "content": answer}
    turns = answer if isinstance(answer, list) else [answer]
    if not turns or not is_answer(turns[-1]):
        raise UserError(f'its "{key}" should end in a turn of the assistant')
    if len(turns) > 1 and all(map(is_answer, turns)):
        raise UserError(f'its "{key}" is a list of {len(turns)} answers; give each a row of its own')
    if key != "completion" and weight_of(turns[-1]) != 1:
        raise UserError(f'its "{key}" answer has a weight, but DPO compares whole answers')
    if is_answer(turns[0]):
        if not prompt_turns(row):
            raise UserError('it needs a prompt: "messages", "conversations", "prompt", "question" or "instruction"')
        turns = prompt_turns(row) + turns
    return row | {"conversations": turns}


def without_answer(row: dict) -> dict:
    """A row for GRPO: just the prompt, and the right "answer" under that name, if it is anywhere."""
    turns = list(prompt_turns(row))
    last_turn = turns.pop() if turns and is_answer(turns[-1]) else {}
    answer = first_given(row, ["answer", "ground_truth", "solution"])
    if answer is None and isinstance(row.get("reward_model"), dict):
        answer = row["reward_model"].get("ground_truth")
    if answer is None:
        answer = content_of(last_turn)
    if isinstance(answer, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in answer):
        answer = "".join(text for part in answer for text in parse_part(part, "assistant"))
    return row | {"conversations": turns, "answer": answer}


def split_off_answer(row: dict, stage: str, parse: Callable[[dict], list[Turn]]) -> tuple[dict, list[Turn], str | None]:
    """The row as one conversation, the turns before its last answer, and that answer: of a pair, the chosen one."""
    if stage == "grpo":
        row = without_answer(row)
    elif stage == "dpo" and "chosen" in row:
        row = with_answer(row, "chosen")
    is_unanswered = first_given(row, ANSWER_KEYS) is None
    whole = row | {"answer": ""} if is_unanswered else row
    turns = list(parse(whole))
    answer = text_of(turns.pop()[1]) if turns[-1][0] == "assistant" else ""
    if not turns:
        raise UserError("it has an answer, but no question")
    beside = None if answer else without_answer(row)["answer"]
    if isinstance(beside, str | int | float):
        answer = str(beside)
    return whole, turns, answer.strip() or None
