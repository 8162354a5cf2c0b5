"""Folders of clips as other trainers have them: clip.mp4 beside clip.txt, and CogVideo's prompts.txt and videos.txt."""

import re
from collections.abc import Iterator
from pathlib import Path

from plaintrain import reading
from plaintrain.decoding import kind_of
from plaintrain.messages import UserError
from plaintrain.reading import Skips
from plaintrain.rows import cards, data_sets
from plaintrain.rows.data_files import Splits

CAPTION_ENDINGS = [".txt", ".TXT", ".Txt", ".caption"]
LIST_NAME = re.compile(r"(?i)(video|prompt|image)s?\.txt")
LONGEST_CAPTION = 1 << 20  # bytes; the model reads 226 tokens
POSE_LINE = re.compile(r"^([-+.\de]+[ ,\t]+){18}[-+.\de]+\s*$", re.MULTILINE)


def splits_in(folder: Path) -> Splits:
    """Its tables, if it has any; else its videos.txt; else its videos and pictures, each of which is then a row."""
    files = data_sets.files_below(folder, data_sets.METADATA)
    media = [file for file in files if kind_of(file)]
    stems = {stem_of(file) for file in media}
    tables = data_sets.row_splits(folder)
    if any(stem_of(file) not in stems for split in tables.values() for file in split) or (tables and not media):
        return tables  # and not just notes on a clip each, such as clip.info.json
    lists = [file for file in files if role_of(file) == "video" and stem_of(file) not in stems]
    if not lists and tables and not any(map(caption_file, media)):
        return tables
    videos = {file.with_suffix("") for file in media if kind_of(file) == "video"}
    clips = [file for file in media if kind_of(file) == "video" or file.with_suffix("") not in videos]  # no thumbnails
    chosen = lists or clips
    # By their folders alone, which are often topics: test.mp4 and stress_test/ are just clips.
    by_name = cards.by_name(folder, sorted({file.parent for file in chosen}), may_ask=False)
    split_of = {inner: split for split, folders in by_name.items() for inner in folders}
    return {split: [file for file in chosen if split_of[file.parent] == split] for split in by_name}


def stem_of(file: Path) -> tuple[Path, str]:
    return file.parent, file.name.partition(".")[0]


def is_ours(file: Path) -> bool:
    return bool(role_of(file) or kind_of(file))


def read_from(file: Path) -> list[Path]:
    """All that its rows are, or could be, read from."""
    return list(lists_beside(file).values()) if role_of(file) else caption_names(file)


def rows_of(file: Path, faults: Skips) -> Iterator[tuple[str, dict]]:
    if role_of(file):
        yield from aligned_rows(file)
        return
    row = None
    with faults.sample(str(file)):
        row = {"video_path": str(file.absolute()), "caption": read_caption(file)}
    if row:
        yield str(file), row


# ---- clip.mp4 and clip.txt -----------------------------------------------------------------------


def caption_names(clip: Path) -> list[Path]:
    return [clip.with_name(name + ending) for name in (clip.name, clip.stem) for ending in CAPTION_ENDINGS]


def caption_file(clip: Path) -> Path | None:
    return next(filter(Path.is_file, caption_names(clip)), None)


def read_caption(clip: Path) -> str:
    file = caption_file(clip)
    if not file:
        raise UserError(f"it has no caption; put one in {clip.stem}.txt beside it, or list the clips in a metadata.csv")
    if file.stat().st_size > LONGEST_CAPTION:
        raise UserError(f"{file.name} has over {LONGEST_CAPTION:,} bytes, which is no caption")
    caption = "".join(reading.read_text(file)).strip()
    if POSE_LINE.search(caption[:4096]):
        raise UserError(f'{file.name} holds poses, and no caption; list the clips, and name it as their "pose_file"')
    return caption


# ---- prompts.txt and videos.txt ------------------------------------------------------------------


def role_of(file: Path) -> str | None:
    """video, prompt or image, if it is such a list."""
    name = LIST_NAME.fullmatch(file.name)
    return name[1].lower() if name else None


def lists_beside(file: Path) -> dict[str | None, Path]:
    return {role_of(other): other for other in [*sorted(file.parent.iterdir()), file] if role_of(other)}


def aligned_rows(file: Path) -> Iterator[tuple[str, dict]]:
    """The n-th video has the n-th prompt, not counting blank lines."""
    lists = lists_beside(file)
    if not {"video", "prompt"} <= lists.keys():
        raise UserError(f"{file}: prompts.txt and videos.txt must lie side by side, with a line for each clip")
    videos = list(reading.read_lines(lists["video"]))
    prompts = list(reading.read_lines(lists["prompt"]))
    if len(videos) != len(prompts):
        counts = f"{lists['video']} has {len(videos)} lines of text, but {lists['prompt'].name} {len(prompts)}"
        raise UserError(f"{counts}; each clip needs a prompt, on one line")
    if "image" in lists:
        reading.warn_of("images.txt", f"{lists['image']} is not used: each clip starts from its own first frame")
    for (number, video), (_, prompt) in zip(videos, prompts, strict=True):
        yield f"{lists['video']}, row {number}", {"video_path": video.strip('"'), "caption": prompt}
