from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from plaintrain.caching import atomic, digest
from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.reading import media_path

if TYPE_CHECKING:
    pass


ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


PICTURES = ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic"


VIDEOS = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"


class Slot(NamedTuple):
    """The place of a picture or video in a turn."""

    kind: str  # image or video
    name: Any = None  # None until it is matched with an entry of the row's lists


Turn = tuple[str, list]  # a role, and its parts: text, and Slots that later become Media


def places_of(kind: type, turns: list[Turn]) -> list[tuple[list, int]]:
    """Each (parts, i) for which parts[i] is of this kind."""
    return [(parts, i) for _, parts in turns for i, part in enumerate(parts) if isinstance(part, kind)]


def messages_of(row: dict) -> list[dict]:
    """The row's list of turns. A question with its answer, or a caption, stands for a list of two."""
    messages = row.get("conversations", row.get("messages"))
    answers = [row[key] for key in ("answer", "response", "output", "caption", "text") if row.get(key) is not None]
    if messages is None and answers and (prompt_turns(row) or media_of(row)):
        prompt = prompt_turns(row) or [{"role": "user", "content": "What is this?"}]
        messages = [*prompt, {"role": "assistant", "content": answers[0]}]
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        forms = 'a list of turns as "conversations" or "messages", or an "image" with a "caption"'
        raise UserError(f"it needs {forms}, as docs/data.md shows; its fields are {list(row)[:9]}")
    return messages


def parse_part(part: Any, role: str) -> list:
    if isinstance(part, dict) and part.get("type") == "text":
        part = part.get("text")
    elif isinstance(part, dict) and part.get("type") in ("image", "image_url", "video", "video_url"):
        if role != "user":
            raise UserError(f"the {role} turn holds a picture or video; only the user's turns can")
        name = part.get(part["type"]) or part.get("path") or part.get("url")
        return [Slot(part["type"][:5], name.get("url") if isinstance(name, dict) else name)]
    if isinstance(part, int | float):  # an answer typed without its quotes
        part = str(part)
    if not isinstance(part, str) or re.search("[\ud800-\udfff]", part):
        raise UserError(f"a turn should hold text, or parts of type text, image or video; got {part!r:.80}")
    pieces = re.split(r"\s*<(image|video)>\s*", part) if role == "user" else [part]
    return [Slot(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]


def media_of(row: dict) -> list[Slot]:
    """The files under "image" and "video" or, failing those, under a field such as "photo" or "file_name"."""

    def listed(value: Any) -> list:
        return value if isinstance(value, list) else [value] if value else []

    pictures, videos = (listed(row.get(kind) or row.get(kind + "s")) for kind in ("image", "video"))
    if not pictures and not videos:
        others = [listed(row[key]) for key in row if re.search("(?i)im(age|g)|photo|pic|video|file|path", key)]
        pictures = next((names for names in others if names and str(names[0]).lower().endswith(PICTURES + VIDEOS)), [])
    all_videos = str(row.get("type")).lower() == "video"  # LLaVA rows may file a video under "image"
    kinds = ["video" if all_videos or str(name).lower().endswith(VIDEOS) else "image" for name in pictures]
    return [*map(Slot, kinds, pictures), *(Slot("video", name) for name in videos)]


def fill_slots(turns: list[Turn], row: dict) -> list[Turn]:
    files = media_of(row)
    empty = [(parts, i) for parts, i in places_of(Slot, turns) if not parts[i].name]
    questions = [parts for role, parts in turns if role == "user"]
    if files and questions and not empty:  # no placeholders at all: the media open the conversation
        questions[0][:0] = files
    elif len(empty) != len(files):
        raise UserError(f"it has {len(empty)} <image> or <video> placeholders, but {len(files)} files")
    for parts, index in empty:  # the next file of that kind or, as the two spellings get mixed up, of the other
        parts[index] = next((file for file in files if file.kind == parts[index].kind), files[0])
        files.remove(parts[index])
    return turns


def prompt_turns(row: dict) -> list:
    """The turns before the answer. Besides a conversation, a row may give a "prompt", or Alpaca's "instruction"."""
    turns = next((row[key] for key in ("conversations", "messages", "prompt", "question") if row.get(key)), None)
    turns = turns or "\n".join(str(row[key]) for key in ("instruction", "input") if row.get(key)) or []
    return turns if isinstance(turns, list) else [{"role": "user", "content": turns}]


def is_answer(turn: Any) -> bool:
    return isinstance(turn, dict) and ROLES.get(str(turn.get("from", turn.get("role"))).strip().lower()) == "assistant"


def with_answer(row: dict, key: str) -> dict:
    """A preference row as one conversation. Its answer is text, a turn, or a list of turns, perhaps with the prompt."""
    if (answer := row.get(key)) is None:
        raise UserError(f'--stage dpo needs a "{key}" answer in it')
    prompt = prompt_turns(row)
    if not isinstance(answer, list | dict):
        answer = {"role": "assistant", "content": answer}
    turns = answer if isinstance(answer, list) else [answer]
    if not turns or not is_answer(turns[-1]):
        raise UserError(f'its "{key}" should end in a turn of the assistant')
    if not prompt and is_answer(turns[0]):
        raise UserError('it needs a prompt: "messages", "conversations", "prompt", "question" or "instruction"')
    return row | {"conversations": prompt + turns if is_answer(turns[0]) else turns}


def without_answer(row: dict) -> dict:
    """A row for GRPO: just the prompt, and the right "answer" under that name, if it is anywhere."""
    turns, nested = list(prompt_turns(row)), row.get("reward_model")
    last = turns.pop() if turns and is_answer(turns[-1]) else {}
    found = [row.get(key) for key in ("answer", "ground_truth", "solution")]
    found += [nested.get("ground_truth") if isinstance(nested, dict) else None, last.get("value", last.get("content"))]
    answer = next((answer for answer in found if answer is not None), None)
    if isinstance(answer, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in answer):
        answer = "".join(text for part in answer for text in parse_part(part, "assistant"))
    return row | {"conversations": turns, "answer": answer}


def locate(name: Any, folder: Path, args: Args) -> Path:
    """A row names media by a path, a file:// address, or a data: address that holds the bytes themselves."""
    if isinstance(name, str) and name.startswith("data:"):
        if not (path := args.cache_dir / "inline" / digest(name)).exists():
            with atomic(path) as partial:
                try:
                    partial.write_bytes(base64.b64decode(name.partition(",")[2]))
                except ValueError as error:
                    raise UserError(f"its data: address is not valid base64 ({error})") from error
        return path
    path = media_path(folder, unquote(name[7:]) if str(name).startswith("file://") else name)
    if not path.exists() and args.prompt is None:
        raise UserError(f"{path}: there is no such file; --data-folder says where paths start")
    return path
