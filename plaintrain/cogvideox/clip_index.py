"""A list of clips, read once into a file from which each clip is fetched when it is needed.

A later start only asks the disk whether each file that went into it is as it was, so a long list starts
about as quickly as a short one, and in as little memory.
"""

from __future__ import annotations

import base64
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from plaintrain import caching
from plaintrain.caching import digest, entry, remembered
from plaintrain.caching.code import code_of, names_used
from plaintrain.caching.extra import pack_extra, unpack_extra
from plaintrain.caching.records import Listing, Records, mark_of, write_records
from plaintrain.checkpoints.held_out import choose_held_out, has_old_split, note_groups
from plaintrain.cli import Args
from plaintrain.cogvideox import clip_folders, clip_lists
from plaintrain.cogvideox.clips import Clip, Crop
from plaintrain.cogvideox.latent_cache import LatentCache
from plaintrain.messages import noting_warnings, warn
from plaintrain.order import Groups, seed_from
from plaintrain.rows import check_columns, data_files
from plaintrain.shared_flags import skip_limit_of

FACTS = np.dtype(
    [
        ("place", "<i8"),
        ("window", "<i4"),
        ("shape", "<i4", 3),
        ("scores", "<f8", 2),
        ("videos", "<u8", 2),  # hashes of the chosen and the rejected one, or twice of the only one
        ("group", "<u8"),
    ]
)
SHAPING = (  # the flags that a list's clips depend on, besides any that `read_clip` names
    "train_resolution buckets keep_aspect_ratio allow_switch_hw enable_tiling fps windows stage dpo_weight_alpha "
    "data_root encoding columns group_by control enable_align_factor"
)
ARRAYS = {"poses": (-1, 4, 4), "intrinsics": (4,)}


class Clips(Listing):
    def __init__(self, facts: np.ndarray, read: Callable[[int], Clip], notes: Path | None = None) -> None:
        super().__init__(facts, read)
        self.notes = notes  # how the names of files about this list begin

    @classmethod
    def of(cls, clips: Sequence[Clip]) -> Clips:
        if isinstance(clips, Clips):
            return clips
        groups = Groups()
        facts = np.array([(place, *facts_of(clip, groups)) for place, clip in enumerate(clips)], FACTS)
        facts["group"] = groups.hashes(facts["group"])
        return cls(facts, clips.__getitem__)

    def summary(self, work_out: Callable[[Clips], dict]) -> dict:
        """Something that takes a pass over all the clips, and so is kept."""
        if not self.notes:
            return work_out(self)
        places = base64.b64encode(self.facts["place"].tobytes()).decode()
        return remembered(Path(f"{self.notes}-{digest(places)}"), lambda: work_out(self))


def facts_of(clip: Clip, groups: Groups) -> tuple:
    scores = [clip.score, clip.rejected.score] if clip.rejected and clip.score is not None else [0, 0]
    videos = [clip.content, (clip.rejected or clip).content]
    return clip.window, clip.shape, scores, list(map(seed_from, videos)), groups.add([*videos, *clip.group])


def to_json(clip: Clip) -> dict:
    arrays = {name: base64.b64encode(getattr(clip, name).astype("<f4").tobytes()).decode() for name in ARRAYS}
    return (
        clip._asdict()
        | arrays
        | {"rejected": clip.rejected and to_json(clip.rejected), "extra": pack_extra(clip.extra)}
    )


def from_json(stored: dict) -> Clip:
    arrays = {name: np.frombuffer(base64.b64decode(stored[name]), "<f4").reshape(ARRAYS[name]) for name in ARRAYS}
    clip = Clip(**stored)._replace(poses=arrays["poses"].copy(), intrinsics=arrays["intrinsics"].copy())
    rejected = stored["rejected"] and from_json(stored["rejected"])
    return clip._replace(
        video=Path(clip.video), crop=Crop(*clip.crop), rejected=rejected, extra=unpack_extra(clip.extra)
    )


# ---- The file ------------------------------------------------------------------------------------


class Index:
    """That of one list, under one set of flags."""

    def __init__(self, path: Path, flag: str, read_clip: Callable, cache: LatentCache) -> None:
        args = cache.args
        self.cache = cache
        self.marks: dict[Path, str | None] = {}  # of the files that went in
        flags = args.among({*SHAPING.split(), *names_used(read_clip)})
        encoders = cache.vae_key, cache.t5_key, cache.pipe.config.max_text_seq_length, cache.pipe.config.rate
        code = code_of(read_clip, clip_lists.read_list, cache.video_facts)
        self.file = entry(args.cache_dir, "clips", path, flag, Path.cwd(), flags, encoders, code)
        self.files = clip_lists.list_files(path, flag, args)
        self.key = digest(self.files, skip_limit_of(flag, args), bool(args.val_data))

    def watch(self, *files: Path) -> None:
        for file in files if self.cache.mesh.rank == 0 else []:
            if file not in self.marks:
                self.marks[file] = mark_of(file)

    def find(self) -> dict | None:
        notes = caching.find(self.file)
        return notes if notes and notes["key"] == self.key and Records(self.file, FACTS).is_fresh() else None

    def write(self, clips: list[Clip], warnings: list[str]) -> dict | None:
        """None if the cache cannot be written to."""
        for side in (side for clip in clips for side in clip.sides):
            self.marks |= dict.fromkeys([self.cache.clip_path(side), self.cache.text_path(side.caption)])

        def build(path: Path) -> dict:
            groups = Groups()
            write_records(path, ((to_json(clip), facts_of(clip, groups)) for clip in clips), FACTS, self.marks, groups)
            return {"key": self.key, "warnings": warnings, "id": os.urandom(8).hex()}

        with suppress(OSError):
            return caching.store(self.file, build)
        return None

    def open(self, notes: dict) -> Clips:
        records = Records(self.file, FACTS)
        return Clips(records.facts, lambda place: from_json(records.item(place)), self.file.with_name(notes["id"]))


# ---- Opening the data ----------------------------------------------------------------------------


def open_lists(lists: dict[str, Path], read_clip: Callable, cache: LatentCache, texts: list[str]) -> dict[str, Clips]:
    """The clips of each flag's list, with all that they need in the cache, and these `texts` too."""
    opened = {}
    read = {}
    indexes = {flag: Index(path, flag, read_clip, cache) for flag, path in lists.items()}
    check_columns(file for index in indexes.values() for file in index.files if not clip_folders.is_ours(file))
    for flag, index in indexes.items():
        if notes := cache.mesh.first(index.find):
            for message in notes["warnings"]:
                warn(message)
            opened[flag] = index.open(notes)
        else:
            with noting_warnings() as warnings:
                read[flag] = index, clip_lists.read_list(index.files, flag, read_clip, cache, index.watch), warnings
    cache.fill_texts(texts + [clip.caption for _, clips, _ in read.values() for clip in clips])  # T5 loads just once
    for flag, (index, clips, warnings) in read.items():
        notes = cache.mesh.first(functools.partial(index.write, clips, warnings))
        opened[flag] = index.open(notes) if notes else Clips.of(clips)
    return opened


def open_data(read_clip: Callable, cache: LatentCache, texts: list[str]) -> tuple[Clips, Clips]:
    """The training clips and the held-out ones. All clips of one video go the same way."""
    args = cache.args
    data = args.data and clip_lists.from_root(args.data, args)
    paths = {"--data": args.data, "--val-data": data_files.val_data_of(args, data, clip_folders.splits_in)}
    opened = open_lists({flag: path for flag, path in paths.items() if path}, read_clip, cache, texts)
    train = opened.get("--data", Clips.of([]))
    if val := opened.get("--val-data"):  # which may list some of the same videos
        if args.training and not has_old_split(args):
            is_chosen, is_rejected = np.isin(train.facts["videos"], val.facts["videos"]).T
            train = data_files.less_shared(train, is_chosen | is_rejected, "clips")
    else:
        is_held_out = choose_held_out(train.facts["group"], np.cumsum(train.facts["window"] == 0), 32, args)
        val = train[is_held_out]
        train = train[~is_held_out]
    note_groups(train.facts["group"], args)
    return train, val


def other_cameras(val: Sequence[Clip], train: Sequence[Clip]) -> dict[int, np.ndarray]:
    """By a held-out clip's number: the poses of the next that takes another path, or else of a training clip."""
    paths = [clip.poses for clip in val]
    spare = [clip.poses for clip in train[:64]]
    others = {}
    for number, path in enumerate(paths):
        for other in [*paths[number + 1 : number + 64], *paths[:64], *spare]:
            if other.shape == path.shape and not np.allclose(other, path, atol=1e-3):
                others[number] = other
                break
    return others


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
