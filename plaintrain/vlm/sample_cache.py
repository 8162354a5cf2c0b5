"""Conversations, tokenised once into a file, from which each is fetched when it is needed."""

from __future__ import annotations

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plaintrain import cli
from plaintrain.caching import cached, content_hash, digest, entry, spot_checksum, stamp
from plaintrain.caching.code import code_of, names_used
from plaintrain.caching.extra import pack_extra, unpack_extra
from plaintrain.caching.records import Records, mark_of, write_records
from plaintrain.checkpoints.held_out import choose_held_out, has_old_split, note_groups
from plaintrain.cli import Args
from plaintrain.messages import UserError, raise_if_a_bug, say, show
from plaintrain.order import Groups, seed_from
from plaintrain.reading import Skips
from plaintrain.rows import cards, check_columns, data_files, data_sets, group_keys
from plaintrain.shared_flags import context_of, skip_limit_of
from plaintrain.sources import fingerprints
from plaintrain.vlm import dialects, fields
from plaintrain.vlm.samples import FACTS, Samples, facts_of
from plaintrain.vlm.samples import Sample as Sample
from plaintrain.vlm.subsets import Subset, chosen_rows, subsets_of
from plaintrain.vlm.tiling import Media

if TYPE_CHECKING:
    from train_vlm import Chat

MOST_WATCHED = 4096  # media files, each of which is looked at at every start
UNANSWERED = "it is only a question"  # a key of the `row` of such a sample
SHAPING = (  # the flags that a sample's tokens depend on
    "stage image_target_size video_target_size fps max_frames frames_per_clip "
    "add_media_intro_outro seq_len mask_user_tokens mask_system_tokens data_folder encoding columns"
)
NOT_SHAPING = "model reward max_new_tokens"  # which `Chat` names, but only for a message or under GRPO


class TooLong(fields.Unfit):
    """A sample past --seq-len."""


def check_length(turns: list, seq_len: int) -> None:
    """Before tokenising, which takes some 100 bytes a character. No token is as long as 256 of them."""
    size = sum(len(part) for _, parts in turns for part in parts if isinstance(part, str))
    if size > 256 * seq_len:
        raise TooLong(f"its {size:,} characters are far more than --seq-len {seq_len} holds")


# ---- The file ------------------------------------------------------------------------------------


def to_json(sample: Sample) -> list:
    rejected = sample.rejected and to_json(sample.rejected)
    arrays = sample.tokens.tolist(), sample.trained.tolist()
    return [sample.where, *arrays, sample.media, rejected, sample.row, pack_extra(sample.extra)]


def from_json(
    where: str, tokens: list, trained: list, media: list, rejected: list | None, row: dict | None, extra: Any
) -> Sample:
    planned = []
    for files, side, edge, grid, frames, *rest in media:
        planned.append(Media(tuple(map(Path, files)), side, edge, tuple(grid), tuple(frames), *rest))
    other = from_json(*rejected) if rejected else None
    return Sample(where, np.array(tokens, np.int32), np.array(trained), planned, other, row, extra=unpack_extra(extra))


def media_marks(sample: Sample) -> list[str]:
    """They change when a file that the sample's tokens were planned from does, or a folder of frames."""
    files = [file for media in sample.media for file in media.files]
    files += [media.files[0].parent for media in sample.media if len(media.files) > 1]
    return list(map(mark_of, files))


class Contents:
    """What identifies the samples besides their tokens. Of many media files, an even spread is watched."""

    def __init__(self) -> None:
        self.targets = hashlib.sha256()
        self.files: list[Path] = []
        self.count = 0
        self.spacing = 1

    def add(self, sample: Sample) -> None:
        self.targets.update(sample.trained.astype("<f4").data)
        self.targets.update(repr(sample.row and sample.row.get("answer")).encode())
        self.targets.update(json.dumps(pack_extra(sample.extra)).encode() if sample.extra else b"")
        for file in (file for media in sample.media for file in media.files):
            if self.count % self.spacing == 0:
                self.files.append(file)
            self.count += 1
            if len(self.files) > MOST_WATCHED:
                self.files = self.files[::2]
                self.spacing *= 2

    def identity(self) -> dict:
        return {
            "--data's pictures and videos": fingerprints.of_media(self.files),
            "--data's trained turns and right answers": fingerprints.short(self.targets.hexdigest()),
        }


def content_keys(sample: Sample) -> list:
    """What it must not share with a sample on the other side of the split: a picture, or else its question."""
    ends = [(media.files[0], media.files[-1]) for media in sample.media]  # a video may be a file for each frame
    if ends:
        return [[spot_checksum(file, 1 << 16) for file in dict.fromkeys(files)] for files in ends]
    return [sample.tokens[: sample.last_answer if sample.trained.any() else None].tolist()]


def write_samples(path: Path, subsets: list[Subset], chat: Chat, group_by: str | None) -> dict:
    groups = Groups()
    skips = Skips()
    unused: set[str] = set()
    failed = []  # the rows that a mended file could bring back
    contents = Contents()
    watched: dict[Path, str] = {}

    def records() -> Iterator[tuple[list, tuple]]:
        for number, (where, row, folder, folder_rate) in enumerate(chosen_rows(subsets, skips), 1):
            origin = [where, row, str(folder), folder_rate]
            try:
                sample = read_row(origin, chat, unused)
                keys = content_keys(sample)
                group = groups.add(keys + group_keys(row, group_by))
            except (UserError, OSError) as error:
                skips.note(where, error)
                if not isinstance(error, fields.Unfit):  # of those there may be very many
                    failed.append(json.loads(json.dumps(origin, default=str)))
                continue
            contents.add(sample)
            if len(watched) < 64:  # a tag is text for as long as its file is missing
                watched.update({file: mark_of(file) for file in dialects.tagged_files(row, folder)})
            yield [origin, media_marks(sample), to_json(sample), number], facts_of(sample, seed_from(keys), group)
        watched.update({file: mark_of(file) for file in contents.files})

    write_records(path, records(), FACTS, watched, groups)
    return {
        "skipped": skips.reasons,
        "failed": failed,
        "unused": sorted(unused - {group_by}),
        "contents": contents.identity(),
    }


class SampleFile(Records):
    def __init__(self, path: Path, chat: Chat) -> None:
        super().__init__(path, FACTS)
        self.chat = chat
        self.changed: set[str] = set()

    def record(self, place: int) -> tuple[list, Sample, bool]:
        """The row that it came from, the sample, and whether its media are still as they were."""
        origin, marks, stored, number = self.item(place)
        sample = from_json(*stored)._replace(number=number)
        return origin, sample, marks == media_marks(sample)

    def read(self, place: int) -> Sample:
        origin, sample, is_fresh = self.record(place)
        if is_fresh:
            return sample
        if len(self.changed) < 5 and sample.where not in self.changed:
            self.changed.add(sample.where)
            show(f"warning: {sample.where}: its picture or video has been touched, and is read anew", sys.stderr)
        fresh = try_reading(origin, self.chat, Skips()) or sample  # the loader will name a bad one
        return fresh._replace(number=sample.number)

    def ask(self, place: int) -> Sample:
        """Its row as a question. Few are ever needed so, and those are not stored."""
        origin, sample, _ = self.record(place)
        try:
            question = read_as(self.chat.read_question, origin, self.chat, set())
        except (UserError, OSError) as error:
            raise_if_a_bug(error)
            return sample._replace(row=None)
        return question._replace(row={"given": origin[1], "place": place, **(question.row or {})})

    def is_stale(self, failed: list) -> bool:
        """Whether a spot check finds changed media, or a bad row has been mended."""
        places = self.facts["place"][:: max(1, len(self.facts) // 64)].tolist()
        if not self.is_fresh() or not all(is_fresh for *_, is_fresh in map(self.record, places)):
            return True
        return any(try_reading(origin, self.chat, Skips()) for origin in failed)


def read_row(origin: Sequence, chat: Chat, unused: set[str]) -> Sample:
    """`unused` gains the names of the fields that the sample does without."""
    try:
        sample = read_as(chat.read_for_stage, origin, chat, unused)
    except UserError as error:
        if isinstance(error, fields.Unfit) or not takes_questions(chat.args):
            raise
        return read_as(chat.read_question, origin, chat, unused)._replace(row={UNANSWERED: True})
    if sample.row:
        return sample._replace(row=origin[1] | sample.row)  # a reward sees the null fields too
    return sample


def takes_questions(args: Args) -> bool:
    """Whether a row may lack its answer."""
    return args.predict and args.eval_only


def read_as(read: Callable[..., Sample], origin: Sequence, chat: Chat, unused: set[str]) -> Sample:
    where, given, folder, folder_rate = origin
    stage = chat.args.stage
    row = dialects.prepare(given, Path(folder))
    try:
        sample = read(where, dialects.translate(row, stage), Path(folder), folder_rate)
    except UserError:
        fields.check_unread(row, stage)  # which may well be the cause
        raise
    fields.check_unread(row, stage, has_video=any(media.frames for media in sample.media))
    has_own_reward = stage == "grpo" and any(":" in name for name in chat.args.reward)  # it may read any field
    if not has_own_reward and len(unused) < 1000:
        unused.update(name for name, _ in fields.unread(row))
    return sample


def try_reading(origin: Sequence, chat: Chat, skips: Skips, unused: set[str] | None = None) -> Sample | None:
    with skips.sample(origin[0]):
        return read_row(origin, chat, set() if unused is None else unused)
    return None


# ---- Opening the data ----------------------------------------------------------------------------


def cached_samples(path: Path, flag: str, chat: Chat, args: Args, held_out: Path | None = None) -> Samples:
    """Every usable conversation. Editing the data, or the code that reads it, makes them afresh."""
    subsets = subsets_of(path, flag, args.data_folder)
    if held_out:
        val_files = [file for subset in subsets_of(held_out, "--val-data", args.data_folder) for file in subset.files]
        shared = data_files.held_out_among([file for x in subsets for file in x.files], [path], val_files, [held_out])
        kept = [x._replace(files=[file for file in x.files if file not in shared]) for x in subsets]
        subsets = [subset for subset in kept if subset.files]
    group_by = args.group_by if flag == "--data" and not held_out else None
    names = {*SHAPING.split(), *names_used(type(chat))} - set(NOT_SHAPING.split())
    shaping: list = [args.among(names), vars(chat.vision), chat.vocab_size, group_by]
    if args.stage == "grpo":
        shaping += [args.reward, args.max_new_tokens]
    if takes_questions(args):
        shaping.append(UNANSWERED)
    files = [file for subset in subsets for file in subset.files]
    code = code_of(type(chat), write_samples)
    file = entry(args.cache_dir, "samples", path, files, Path.cwd(), shaping, content_hash(Path(str(chat.file))), code)
    key = digest(subsets, list(map(stamp, files)), list(map(cards.class_names, files)))
    build = functools.partial(write_samples, subsets=subsets, chat=chat, group_by=group_by)
    with cached(file, key, build, is_stale=lambda notes: SampleFile(file, chat).is_stale(notes["failed"])) as notes:
        stored = SampleFile(file, chat)
    skips = Skips(skip_limit_of(flag, args))
    skips.reasons = notes["skipped"]
    skips.report(len(stored.facts))
    fields.name_unused(notes["unused"])
    if not len(stored.facts):
        raise UserError(f"{flag} {path} holds no conversations")
    return Samples(stored.facts, stored.read, notes["contents"], stored.ask)


def read_samples(path: Path, flag: str, chat: Chat, args: Args, first: int | None = None) -> list[Sample]:
    """Every usable conversation, or the `first` few. Nothing is cached."""
    skips = Skips(1 if first else args.skip_limit)  # a few rows say little of the share
    found: list[Sample] = []
    unused: set[str] = set()
    with context_of(args):
        for origin in chosen_rows(subsets_of(path, flag, args.data_folder), skips):
            if sample := try_reading(origin, chat, skips, unused):
                found.append(sample)
            if len(found) == first:
                break
    skips.report(len(found))
    fields.name_unused(unused)
    if not found:
        raise UserError(f"{flag} {path} holds no conversations")
    return found


def files_of(args: Args) -> Iterator[Path]:
    for flag, path in {"--data": args.data, "--val-data": args.val_data}.items():
        for subset in subsets_of(path, flag, args.data_folder) if path and args.columns else []:
            yield from subset.files


def preview(chat: Chat, count: int) -> None:
    check_columns(files_of(chat.args))
    for sample in read_samples(chat.args.data, "--data", chat, chat.args, count):
        say(chat.show(sample))


def repeats_of(val: Samples, train: Samples) -> np.ndarray:
    """Whether each training sample has a held-out one's tokens and pictures."""
    keys = ["checksum", "content"]
    scored = set(val.facts[keys].tolist())
    is_repeat = np.isin(train.facts["content"], val.facts["content"])  # few of a large set pass this
    is_repeat[is_repeat] = [key in scored for key in train.facts[keys][is_repeat].tolist()]
    return is_repeat


def open_data(chat: Chat, args: Args) -> tuple[Samples, Samples]:
    """The training samples and the held-out ones."""
    if args.debug_e2e and args.data:
        preview(chat, 3)
    check_columns(files_of(args))
    train = cached_samples(args.data, "--data", chat, args, args.val_data) if args.data else Samples.of([])
    if val_data := data_files.val_data_of(args, args.data, data_sets.row_splits):
        val = cached_samples(val_data, "--val-data", chat, args)
        if args.training and not has_old_split(args):
            train = data_files.less_shared(train, repeats_of(val, train), "conversations")
    else:
        is_held_out = choose_held_out(train.facts["group"], np.arange(len(train)), 256, args)
        val = train[is_held_out]
        train = train[~is_held_out]
    note_groups(train.facts["group"], args)
    tiles = train.facts["tiles"]
    sizes = f"{np.count_nonzero(tiles):,} with pictures or video; "
    sizes += f"{tiles.sum():,} tiles, {train.facts['tokens'].sum():,} tokens"
    say(f"data:   {len(train):,} conversations ({sizes}), {len(val):,} held out")
    if not len(val):
        cli.unused(args, "as nothing is held out; see --val-data and --val-fraction", "predict")
    return train, val


def count_unreadable(failed: Skips, where: str, error: Exception, total: int) -> None:
    """For a file that fails only when it is decoded, in mid-run."""
    if where not in failed.reasons:
        failed.note(where, error)
        failed.check(total)
        show(f"warning: skipping {where}: {error}", sys.stderr)  # from any rank: only this one saw it
