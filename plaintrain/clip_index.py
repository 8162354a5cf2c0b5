"""A list of clips, read once into a file from which each clip is fetched when it is needed.

A later start only asks the disk whether each file that went into it is as it was, so a long list starts
about as quickly as a short one, and in as little memory.
"""

from __future__ import annotations

import base64
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plaintrain import clip_lists, order
from plaintrain.caching import cached, content_hash, digest, remembered
from plaintrain.cli import Args
from plaintrain.clips import Clip, Crop
from plaintrain.forks import plumbing_files
from plaintrain.messages import noting_warnings, warn
from plaintrain.records import Records, write_record

if TYPE_CHECKING:
    from train_cogvideox import Cache

FACTS = np.dtype([("place", "<i8"), ("window", "<i4"), ("shape", "<i4", 3), ("scores", "<f8", 2)])
SHAPING = (  # the flags that a list's clips depend on, besides any that `read_clip` names
    "train_resolution buckets keep_aspect_ratio allow_switch_hw enable_tiling fps windows stage dpo_weight_alpha "
    "data_root encoding columns data_version skip_limit"
)
ARRAYS = {"poses": (-1, 4, 4), "intrinsics": (4,)}
MARKS_IN_A_RECORD = 1000


class Clips(Sequence):
    """A list of clips, of which memory holds only the `facts`."""

    def __init__(self, facts: np.ndarray, read: Callable[[int], Clip], notes: Path | None = None) -> None:
        self.facts = facts
        self.read = read
        self.notes = notes  # how the names of files about this list begin

    @classmethod
    def of(cls, clips: Sequence[Clip]) -> Clips:
        if isinstance(clips, Clips):
            return clips
        return cls(np.array([facts_of(place, clip) for place, clip in enumerate(clips)], FACTS), clips.__getitem__)

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.facts[index]
        return Clips(chosen, self.read, self.notes) if chosen.ndim else self.read(int(chosen["place"]))

    def __add__(self, others: Sequence[Clip]) -> list[Clip]:
        return [*self, *others]

    def summary(self, work_out: Callable[[Clips], dict]) -> dict:
        """Something that takes a pass over all the clips, and so is kept."""
        if not self.notes:
            return work_out(self)
        places = base64.b64encode(self.facts["place"].tobytes()).decode()
        return remembered(Path(f"{self.notes}-{digest(places)}.json"), lambda: {"is": work_out(self)})["is"]


def facts_of(place: int, clip: Clip) -> tuple:
    scores = [clip.score, clip.rejected.score] if clip.rejected and clip.score is not None else [0, 0]
    return place, clip.window, clip.shape, scores


def to_json(clip: Clip) -> dict:
    arrays = {name: base64.b64encode(getattr(clip, name).astype("<f4").tobytes()).decode() for name in ARRAYS}
    return clip._asdict() | arrays | {"rejected": clip.rejected and to_json(clip.rejected)}


def from_json(stored: dict) -> Clip:
    arrays = {name: np.frombuffer(base64.b64decode(stored[name]), "<f4").reshape(ARRAYS[name]) for name in ARRAYS}
    clip = Clip(**stored)._replace(poses=arrays["poses"].copy(), intrinsics=arrays["intrinsics"].copy())
    rejected = stored["rejected"] and from_json(stored["rejected"])
    return clip._replace(video=Path(clip.video), crop=Crop(*clip.crop), rejected=rejected)


# ---- The file ------------------------------------------------------------------------------------


def mark_of(file: str) -> list | None:
    """Changes whenever the file does, or appears."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class NotIndexed(Exception):
    pass


class Index:
    """That of one list, under one set of flags."""

    def __init__(self, path: Path, flag: str, read_clip: Callable, cache: Cache, args: Args) -> None:
        self.cache = cache
        self.marks: dict[str, Any] = {}  # of the files that went in; True for an entry of the cache
        script = Path(inspect.getfile(read_clip))
        names = {*SHAPING.split(), *re.findall(r"args\.(\w+)", inspect.getsource(read_clip))}
        flags = {name: getattr(args, name, None) for name in names}
        encoders = cache.vae_key, cache.t5_key, cache.pipe.config.max_text_seq_length, cache.pipe.config.rate
        self.file = args.cache_dir / "clips" / f"{digest(path, flag, Path.cwd(), flags, encoders)}.bin"
        code = [content_hash(source) for source in (script, *plumbing_files())]
        self.key = digest(list(map(str, clip_lists.list_files(path, flag, args))), code)

    def watch(self, *files: Path) -> None:
        for file in map(str, files):
            if file not in self.marks:
                self.marks[file] = mark_of(file)

    def notes(self, build: Callable[[Path], dict]) -> dict | None:
        """None if `build` gives up, or if the cache cannot be written to."""
        with suppress(NotIndexed, OSError), cached(self.file, self.key, build, self.is_stale) as notes:
            return notes
        return None

    def find(self) -> dict | None:
        def give_up(_: Path) -> dict:
            raise NotIndexed

        return self.notes(give_up)

    def is_stale(self, notes: dict) -> bool:
        records = Records(self.file, notes["count"], FACTS)
        marks = (pair for place in notes["marks"] for pair in records.value_at(place))
        return not all(os.path.exists(file) if mark is True else mark_of(file) == mark for file, mark in marks)

    def write(self, clips: list[Clip], warnings: list[str]) -> dict | None:
        for side in (side for clip in clips for side in clip.sides):
            self.marks |= {str(self.cache.clip_path(side)): True, str(self.cache.text_path(side.caption)): True}
        marks = list(self.marks.items())
        self.marks = {}

        def build(path: Path) -> dict:
            with open(path, "wb") as file:
                facts = [facts_of(write_record(file, to_json(clip)), clip) for clip in clips]
                starts = range(0, len(marks), MARKS_IN_A_RECORD)
                places = [write_record(file, marks[start : start + MARKS_IN_A_RECORD]) for start in starts]
                file.write(np.array(facts, FACTS).tobytes())
            return {"count": len(clips), "marks": places, "said": warnings, "id": os.urandom(8).hex()}

        return self.notes(build)

    def open(self, notes: dict) -> Clips:
        records = Records(self.file, notes["count"], FACTS)
        return Clips(records.facts, lambda place: from_json(records.value_at(place)), self.file.with_name(notes["id"]))


# ---- Opening the data ----------------------------------------------------------------------------


def open_lists(lists: dict[str, Path], read_clip: Callable, cache: Cache, texts: list[str]) -> Iterator[Clips]:
    """The clips of each flag's list, with all that they need in the cache, and these `texts` too."""
    args = cache.args
    mesh = cache.mesh
    # A program's own reader may depend on anything, so what it gives is not kept.
    is_the_trainers = getattr(read_clip, "__globals__", None) is type(cache).encode.__globals__
    found: list[tuple[Index | None, Any, list[str]]] = []
    for flag, path in lists.items():
        index = Index(path, flag, read_clip, cache, args) if is_the_trainers else None
        notes = mesh.first(index.find) if index else None
        if index and notes:
            for message in notes["said"]:
                warn(message)
            found.append((None, index.open(notes), []))
            continue
        with noting_warnings() as warnings:
            watch = index.watch if index and mesh.rank == 0 else lambda *files: None
            clips = clip_lists.read_list(path, flag, read_clip, cache, args, mesh, watch)
        texts = texts + [clip.caption for clip in clips]
        found.append((index, clips, warnings))
    cache.fill_texts(texts)
    for index, clips, warnings in found:
        notes = mesh.first(functools.partial(index.write, clips, warnings)) if index else None
        yield index.open(notes) if index and notes else Clips.of(clips)


def open_data(read_clip: Callable, cache: Cache, texts: list[str]) -> tuple[Clips, Clips]:
    """The training clips and the held-out ones. A video's windows all go the same way."""
    args = cache.args
    paths = {"--data": args.data, "--val-data": clip_lists.val_data_of(args)}
    given = {flag: path for flag, path in paths.items() if path}
    opened = dict(zip(given, open_lists(given, read_clip, cache, texts), strict=True))
    train = opened.get("--data", Clips.of([]))
    if "--val-data" in opened:
        return train, opened["--val-data"]
    rows = np.cumsum(train.facts["window"] == 0)
    _, held_out = order.split_off(np.unique(rows).tolist(), args.val_fraction, 32, args.training)
    is_held_out = np.isin(rows, held_out)
    return train[~is_held_out], train[is_held_out]


def count_shapes(*lists: Clips) -> dict[tuple, int]:
    shapes, counts = np.unique(np.concatenate([clips.facts["shape"] for clips in lists]), axis=0, return_counts=True)
    return dict(zip(map(tuple, shapes.tolist()), counts.tolist(), strict=True))


def describe(train: Clips, val: Clips, args: Args) -> str:
    counts = {"x".join(map(str, shape)): count for shape, count in count_shapes(train or val).items()}
    sizes = ", ".join(f"{shape} ({count:,})" if len(counts) > 1 else shape for shape, count in counts.items())
    kind = "pairs" if args.stage == "dpo" else "clips"
    return f"{len(train):,} {kind} of {sizes}, {len(val):,} held out, cached in {args.cache_dir}"


def score_frequencies(pairs: Sequence[Clip]) -> np.ndarray:
    """(pairs, 2): the share of all their scores that lie in the same hundredth of the range as each."""
    scores = Clips.of(pairs).facts["scores"]
    counts, edges = np.histogram(scores, bins=100)
    return counts[np.digitize(scores, edges[1:-1])] / scores.size
