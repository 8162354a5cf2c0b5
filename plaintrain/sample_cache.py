from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plaintrain.caching import digest, stamp
from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.mixtures import chosen_rows, find_subsets
from plaintrain.reading import Skips
from plaintrain.tiling import Media

if TYPE_CHECKING:
    from plaintrain.mixtures import Subset
    from train_vlm import Chat


class Sample(NamedTuple):
    where: str
    tokens: np.ndarray
    trained: np.ndarray  # for each token, whether the model is taught to predict it
    media: list[Media]
    rejected: Sample | None = None  # for DPO: the same prompt with the worse answer
    row: dict | None = None  # for GRPO: what rewards are given; the tokens are then only a prompt

    @property
    def last_answer(self) -> int:
        """Where the last run of trained tokens starts."""
        return int(np.flatnonzero(np.diff(self.trained.astype(int)) > 0)[-1]) + 1


def read_samples(path: Path, flag: str, chat: Chat, args: Args, first: int | None = None) -> list[Sample]:
    """Every usable conversation, or the `first` few, as tokens and planned media. Nothing is cached."""
    skips, found = Skips(1 if first else args.skip_limit), list[Sample]()  # a few rows say little of the share
    for origin in chosen_rows(find_subsets(path, flag, args), skips):
        with skips.sample(origin[0]):
            found.append(chat.read_for_stage(*origin))
        if len(found) == first:
            break
    skips.report(len(found))
    if not found:
        raise UserError(f"{flag} {path} holds no conversations")
    return found


FACTS = np.dtype([("place", "<i8"), ("tokens", "<i8"), ("tiles", "<i8"), ("checksum", "V32")])


SHAPING = "stage image_target_size video_target_size fps max_frames frames_per_clip add_media_intro_outro seq_len"


SHAPING += " mask_user_tokens mask_system_tokens data_folder"  # the flags that a sample's tokens depend on


def facts_of(place: int, sample: Sample) -> tuple:
    tokens = np.concatenate([sample.tokens, sample.rejected.tokens]) if sample.rejected else sample.tokens
    return place, len(tokens), sum(media.tiles for media in sample.media), hashlib.sha256(tokens.data).digest()


class Samples(Sequence):
    """A list of samples, each fetched from its place by `read` only when it is asked for."""

    def __init__(self, facts: np.ndarray, read: Callable[[int], Sample]) -> None:
        self.facts, self.read = facts, read

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Samples:
        if isinstance(samples, Samples):
            return samples
        return cls(np.array([facts_of(*entry) for entry in enumerate(samples)], FACTS), samples.__getitem__)

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, index: Any) -> Any:
        """One sample by its number or, by a slice or a list of numbers, a shorter list."""
        chosen = self.facts[index]
        return Samples(chosen, self.read) if chosen.ndim else self.read(int(chosen["place"]))


class Rows(Sequence):
    """What an epoch shuffles and --batch-size counts: single samples or, with dynamic batching, full rows of them."""

    def __init__(self, samples: Samples, bounds: np.ndarray) -> None:
        self.samples, self.bounds = samples, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(row := range(len(self))[index], range):
            return [self[number] for number in row]
        return list(self.samples[self.bounds[row] : self.bounds[row + 1]])

    def totals(self, per_sample: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_sample, self.bounds[:-1])


def to_json(sample: Sample) -> list:
    rejected = sample.rejected and to_json(sample.rejected)
    return [sample.where, sample.tokens.tolist(), sample.trained.tolist(), sample.media, rejected, sample.row]


def from_json(where: str, tokens: list, trained: list, media: list, rejected: list | None, row: dict | None) -> Sample:
    planned = [Media(tuple(map(Path, x[0])), x[1], x[2], tuple(x[3]), tuple(x[4]), *x[5:]) for x in media]
    other = from_json(*rejected) if rejected else None
    return Sample(where, np.array(tokens, np.int32), np.array(trained), planned, other, row)


def media_stamp(sample: Sample) -> str | None:
    """Changes when a file that the sample's tokens were planned from does, or its folder of frames."""
    files = [file for media in sample.media for file in media.files]
    files += [media.files[0].parent for media in sample.media if len(media.files) > 1]
    try:
        return digest([stamp(file) for file in files])
    except OSError:
        return None


class SampleFile:
    """Compressed records, each after its length, and then a table of FACTS."""

    def __init__(self, path: Path, count: int, chat: Chat) -> None:
        self.data, self.chat = np.memmap(path, np.uint8, "r"), chat
        self.facts = self.data[len(self.data) - count * FACTS.itemsize :].view(FACTS)

    @staticmethod
    def write(path: Path, subsets: list[Subset], chat: Chat) -> dict:
        skips, failed, facts = Skips(), [], bytearray()
        with open(path, "wb") as file:
            file.write(b"plaintrain samples\n")
            for origin in chosen_rows(subsets, skips):
                if (sample := try_reading(origin, chat, skips)) is None:
                    if "--seq-len" not in skips.reasons[origin[0]]:  # no file can mend that, and there may be many
                        failed.append([*origin[:2], str(origin[2]), origin[3]])
                    continue
                text = json.dumps([origin, media_stamp(sample), to_json(sample)], default=str)
                record = zlib.compress(text.encode(), level=1)
                facts += np.array(facts_of(file.tell(), sample), FACTS).tobytes()
                file.write(len(record).to_bytes(8, "little") + record)
            file.write(facts)
        return {"count": len(facts) // FACTS.itemsize, "skipped": skips.reasons, "failed": failed}

    def record(self, place: int) -> tuple[list, Sample, bool]:
        """The row that it came from, the sample, and whether its media are still as they were."""
        size = int.from_bytes(self.data[place : place + 8].tobytes(), "little")
        try:
            origin, stamp, stored = json.loads(zlib.decompress(self.data[place + 8 :][:size].tobytes()))
        except zlib.error as error:
            raise OSError(f"{self.data.filename} is damaged; delete it, and it will be made again") from error
        return origin, (sample := from_json(*stored)), stamp == media_stamp(sample)

    def read(self, place: int) -> Sample:
        origin, sample, is_fresh = self.record(place)
        return sample if is_fresh else try_reading(origin, self.chat, Skips()) or sample  # the loader will name it

    def is_stale(self, failed: list) -> bool:
        """Whether a bad row has been mended, or a spot check finds changed media."""
        places = self.facts["place"][:: max(1, len(self.facts) // 64)].tolist()
        mended = (try_reading(origin, self.chat, Skips()) for origin in failed)
        return not all(self.record(place)[2] for place in places) or any(mended)


def try_reading(origin: Sequence, chat: Chat, skips: Skips) -> Sample | None:
    where, row, folder, folder_rate = origin
    with skips.sample(where):
        return chat.read_for_stage(where, row, Path(folder), folder_rate)
    return None
