"""Conversations, tokenised once into a file, from which each is fetched when it is needed."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from plaintrain import cli, data_files, dialects, fields, fingerprints
from plaintrain.caching import cached, content_hash, digest, stamp
from plaintrain.cli import Args
from plaintrain.forks import plumbing_files
from plaintrain.messages import UserError, raise_if_a_bug, say
from plaintrain.mixtures import Subset, chosen_rows, subsets_of
from plaintrain.order import split_off
from plaintrain.reading import Skips, settings
from plaintrain.records import Records, write_record
from plaintrain.samples import FACTS, Samples, facts_of
from plaintrain.samples import Packs as Packs
from plaintrain.samples import Sample as Sample
from plaintrain.tiling import Media

if TYPE_CHECKING:
    from train_vlm import Chat

MOST_WATCHED = 4096  # media files, each of which is looked at at every start
UNANSWERED = "it is only a question"  # a key of the `row` of such a sample
SHAPING = (  # the flags that a sample's tokens depend on
    "stage image_target_size video_target_size fps max_frames frames_per_clip "
    "add_media_intro_outro seq_len mask_user_tokens mask_system_tokens data_folder encoding columns data_version"
)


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
    return [sample.where, sample.tokens.tolist(), sample.trained.tolist(), sample.media, rejected, sample.row]


def from_json(where: str, tokens: list, trained: list, media: list, rejected: list | None, row: dict | None) -> Sample:
    planned = []
    for files, side, edge, grid, frames, *rest in media:
        planned.append(Media(tuple(map(Path, files)), side, edge, tuple(grid), tuple(frames), *rest))
    other = from_json(*rejected) if rejected else None
    return Sample(where, np.array(tokens, np.int32), np.array(trained), planned, other, row)


def media_stamp(sample: Sample) -> str | None:
    """Changes when a file that the sample's tokens were planned from does, or a folder of frames."""
    files = [file for media in sample.media for file in media.files]
    files += [media.files[0].parent for media in sample.media if len(media.files) > 1]
    try:
        return digest([stamp(file) for file in files])
    except OSError:
        return None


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
        for file in (file for media in sample.media for file in media.files):
            if self.count % self.spacing == 0:
                self.files.append(file)
            self.count += 1
            if len(self.files) > MOST_WATCHED:
                self.files = self.files[::2]
                self.spacing *= 2

    def notes(self) -> dict:
        watched = list(dict.fromkeys(map(str, self.files)))
        stamps = stamps_of(watched)
        contents = {
            "--data's pictures and videos": fingerprints.of_media(self.files),
            "--data's trained turns and right answers": fingerprints.short(self.targets.hexdigest()),
        }
        return {"watched": watched, "stamps": stamps, "contents": contents}


def stamps_of(files: Sequence[str]) -> str | None:
    try:
        return digest([(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, files)])
    except OSError:
        return None


class SampleFile(Records):
    def __init__(self, path: Path, count: int, chat: Chat) -> None:
        super().__init__(path, count, FACTS)
        self.chat = chat
        self.changed: set[str] = set()

    @staticmethod
    def write(path: Path, subsets: list[Subset], chat: Chat) -> dict:
        skips = Skips()
        unused: set[str] = set()
        failed = []  # the rows that a mended file could bring back
        facts = bytearray()
        contents = Contents()
        with open(path, "wb") as file:
            file.write(b"plaintrain samples\n")
            for number, (where, row, folder, folder_rate) in enumerate(chosen_rows(subsets, skips), 1):
                origin = [where, row, str(folder), folder_rate]
                try:
                    sample = read_row(origin, chat, unused)
                except (UserError, OSError) as error:
                    raise_if_a_bug(error)
                    skips.reasons[where] = str(error)
                    if not isinstance(error, fields.Unfit):  # of those there may be very many
                        failed.append(json.loads(json.dumps(origin, default=str)))
                    continue
                contents.add(sample)
                place = write_record(file, [origin, media_stamp(sample), to_json(sample), number])
                facts += np.array(facts_of(place, sample), FACTS).tobytes()
            file.write(facts)
        count = len(facts) // FACTS.itemsize
        return {"count": count, "skipped": skips.reasons, "failed": failed, "unused": sorted(unused)} | contents.notes()

    def record(self, place: int) -> tuple[list, Sample, bool]:
        """The row that it came from, the sample, and whether its media are still as they were."""
        origin, old_stamp, stored, number = self.value_at(place)
        sample = from_json(*stored)._replace(number=number if settings.data_version > 1 else None)
        return origin, sample, old_stamp == media_stamp(sample)

    def read(self, place: int) -> Sample:
        origin, sample, is_fresh = self.record(place)
        if is_fresh:
            return sample
        if len(self.changed) < 5 and sample.where not in self.changed:
            self.changed.add(sample.where)
            print(f"warning: {sample.where}: its picture or video has been touched, and is read anew", file=sys.stderr)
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
        if not all(is_fresh for *_, is_fresh in map(self.record, places)):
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
    if sample.row and settings.data_version > 1:
        return sample._replace(row=origin[1] | sample.row)  # a reward sees the null fields too
    return sample


def takes_questions(args: Args) -> bool:
    """Whether a row may lack its answer."""
    return args.predict and args.eval_only


def read_as(read: Callable[..., Sample], origin: Sequence, chat: Chat, unused: set[str]) -> Sample:
    where, given, folder, folder_rate = origin
    if settings.data_version < 2:
        return read(where, given, Path(folder), folder_rate)
    stage = chat.args.stage
    row = dialects.prepare(given)
    try:
        sample = read(where, dialects.translate(row, stage), Path(folder), folder_rate)
    except UserError:
        fields.check_unread(row, stage)  # which may well be the cause
        raise
    fields.check_unread(row, stage)
    has_own_reward = stage == "grpo" and any(":" in name for name in chat.args.reward)  # it may read any field
    if not has_own_reward and len(unused) < 1000:
        unused.update(name for name, _ in fields.unread(row))
    return sample


def try_reading(origin: Sequence, chat: Chat, skips: Skips, unused: set[str] | None = None) -> Sample | None:
    with skips.sample(origin[0]):
        return read_row(origin, chat, set() if unused is None else unused)
    return None


# ---- Opening the data ----------------------------------------------------------------------------


def cached_samples(path: Path, flag: str, chat: Chat, args: Args) -> Samples:
    """Every usable conversation. Editing the data, the trainer or plaintrain/ makes them afresh."""
    subsets = subsets_of(path, flag, args.data_folder)
    shaping: list = [[getattr(args, name) for name in SHAPING.split()], vars(chat.vision), chat.vocab_size]
    if args.stage == "grpo":
        shaping += [args.reward, args.max_new_tokens]
    if takes_questions(args):
        shaping.append(UNANSWERED)
    shards = [shard for subset in subsets for shard in subset.shards]
    name = digest(path, shards, Path.cwd(), shaping, content_hash(Path(str(chat.file))))
    file = args.cache_dir / "samples" / f"{name}.bin"
    code = [content_hash(source) for source in (chat.source_file, *plumbing_files())]
    key = digest(subsets, [stamp(file) for file, _ in shards], code)

    def is_stale(notes: dict) -> bool:
        if stamps_of(notes["watched"]) != notes["stamps"]:
            return True
        return SampleFile(file, notes["count"], chat).is_stale(notes["failed"])

    with cached(file, key, lambda partial: SampleFile.write(partial, subsets, chat), is_stale) as notes:
        stored = SampleFile(file, notes["count"], chat)
    skips = Skips(args.skip_limit)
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
    for origin in chosen_rows(subsets_of(path, flag, args.data_folder), skips):
        sample = try_reading(origin, chat, skips, unused)
        if sample:
            found.append(sample)
        if len(found) == first:
            break
    skips.report(len(found))
    fields.name_unused(unused)
    if not found:
        raise UserError(f"{flag} {path} holds no conversations")
    return found


def open_data(chat: Chat, args: Args) -> tuple[Samples, Samples]:
    """The training samples and the held-out ones."""
    train = cached_samples(args.data, "--data", chat, args) if args.data else Samples.of([])
    if val_data := data_files.val_data_of(args):
        val = cached_samples(val_data, "--val-data", chat, args)
    else:
        kept, held_out = split_off(range(len(train)), args.val_fraction, 256, args.training)
        val = train[held_out]
        train = train[kept]
    tiles = train.facts["tiles"]
    sizes = f"{np.count_nonzero(tiles):,} with pictures or video; "
    sizes += f"{tiles.sum():,} tiles, {train.facts['tokens'].sum():,} tokens"
    say(f"data:   {len(train):,} conversations ({sizes}), {len(val):,} held out")
    if not len(val):
        cli.unused(args, "as nothing is held out; see --val-data and --val-fraction", "predict")
    return train, val


def count_unreadable(failed: set[str], where: str, error: Exception, total: int, limit: float) -> None:
    """For a file that fails only when it is decoded, in mid-run."""
    if where in failed:
        return
    failed.add(where)
    problem = f"{where}: {error}. That makes {len(failed)} of {total} samples unreadable"
    if len(failed) > max(total > 1, limit * total):
        raise UserError(f"{problem}, too many for --skip-limit {limit}")
    print(f"warning: skipping {problem}", file=sys.stderr)  # from any rank: only this one saw it
