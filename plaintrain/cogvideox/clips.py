"""How a clip is cut from a video: which shape it takes, which frames, and which part of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plaintrain.caching.extra import OpenTuple
from plaintrain.cli import Args
from plaintrain.cogvideox.pose_files import numbers
from plaintrain.decoding import is_still, kind_of, picture_size, read_frames, timeline_of, video_length
from plaintrain.decoding.timelines import Timeline
from plaintrain.messages import UserError, warn
from plaintrain.rows import names_a_span

READ_SPANS = ["start_time", "end_time", "video_start", "video_end"]
WINDOW = "the window's number"  # a key that a row is given under --windows, from 0


class TooShort(UserError):
    """A video with fewer frames, or poses, than a clip needs."""


class Crop(NamedTuple):
    """Resize to (full_height, full_width), then keep the middle (height, width)."""

    height: int
    width: int
    full_height: int
    full_width: int

    @classmethod
    def plan(cls, size: Sequence[int], args: Args, shape: Sequence[int] | None = None) -> Crop:
        source_width, source_height = size
        _, H, W = shape or args.train_resolution
        lies_the_other_way = (source_width - source_height) * (W - H) < 0
        if args.allow_switch_hw and lies_the_other_way:
            H, W = W, H
        if not args.keep_aspect_ratio:
            return cls(H, W, H, W)
        full_height = max(H, source_height * W // source_width)
        full_width = max(W, source_width * H // source_height)
        return cls(H, W, full_height, full_width)

    @property
    def corner(self) -> tuple[int, int]:
        return (self.full_width - self.width) // 2, (self.full_height - self.height) // 2

    def pixels(self, image: Image.Image) -> Tensor:
        """(3, H, W) in 8 bits."""
        left, top = self.corner
        resized = image.resize((self.full_width, self.full_height), Image.Resampling.BILINEAR)
        middle = np.array(resized)[top : top + self.height, left : left + self.width]
        return torch.from_numpy(middle).permute(2, 0, 1)

    def intrinsics(self, shares: Tensor) -> Tensor:
        """(fx, fy, cx, cy) as shares of the source's width and height -> in pixels of the crop."""
        in_pixels = shares * torch.tensor([self.full_width, self.full_height] * 2)
        return in_pixels - torch.tensor([0, 0, *self.corner])


class ClipFields(NamedTuple):
    where: str
    video: Path
    caption: str
    crop: Crop
    content: str  # a hash of the video's bytes
    poses: np.ndarray  # (F, 4, 4)
    intrinsics: np.ndarray  # (4,), in pixels of the crop
    frames: Sequence[int] | None = None  # their numbers in the video. If None, the first F.
    rate: float | None = None  # the video's frames a second
    window: int = 0
    rejected: Clip | None = None  # for DPO: a worse clip for the same caption
    score: float | None = None  # and a judge's score of either
    group: Sequence = ()  # its row's value for --group-by
    extra: dict | None = None


class Clip(OpenTuple, ClipFields):  # type: ignore[misc]
    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.poses), self.crop.height, self.crop.width

    @property
    def other_frames(self) -> list[int]:
        """Its frames, unless they are simply the first F."""
        frames = list(self.frames or [])
        return [] if frames == list(range(len(frames))) else frames

    @property
    def sides(self) -> list[Clip]:
        return [self, self.rejected] if self.rejected else [self]


def probe_video(path: Path) -> dict:
    if is_still(path):
        return {"frames": 1, "size": picture_size(path)}
    (first,) = read_frames(path, [0])
    frames, rate = video_length(path)
    return {"frames": frames, "size": first.size, "rate": rate}


# ---- Shapes and frames ---------------------------------------------------------------------------


def shapes_of(args: Args) -> list[list[int]]:
    """Each --train-resolution, as (F, H, W)."""
    return args.buckets or [args.train_resolution]


def nearest_shape(shapes: Sequence[Sequence[int]], size: Sequence[int], args: Args) -> Sequence[int]:
    """One that a video of this width and height fills without being enlarged; then the one that keeps most of it."""

    def misfit(shape: Sequence[int]) -> tuple:
        frames = shape[0]
        H, W = Crop.plan(size, args, shape)[:2]
        zoom = max(W / size[0], H / size[1])
        uncropped = H * W / (zoom**2 * size[0] * size[1])
        # Shapes of one aspect ratio differ a little by rounding to whole patches, which should not decide.
        return frames == 1, zoom > 1, -round(10 * math.log(frames * uncropped)), abs(math.log(zoom))

    return min(shapes, key=misfit)


def usual_gap(timeline: Timeline) -> float:
    """Seconds between frames. A screen recording's mean would count its pauses too."""
    return float(np.median(np.diff(timeline.times, append=timeline.seconds)))


def frames_by_time(timeline: Timeline, fps: float) -> np.ndarray:
    """The number of the frame that is nearest to each 1 / fps seconds. A frame that is held stands for all its time."""
    ticks = np.arange(0, timeline.seconds - 1e-3, 1 / fps)
    return np.searchsorted(timeline.times, ticks + 0.49 * usual_gap(timeline), side="right") - 1


def frames_in_span(video: Path, row: dict, count: int) -> np.ndarray:
    """The numbers of all its frames, or of those from the row's `start_time` to its `end_time`, in seconds."""
    start, end = row.get("start_time"), row.get("end_time")
    if other := [name for name in row if names_a_span(name, row[name]) and name not in READ_SPANS]:
        advice = f"give seconds as start_time and end_time or, if the video is cut already, --columns ignore={other[0]}"
        raise UserError(f"it has {other[0]!r}, which is not read; {advice}")
    if (start is None and end is None) or count == 1:
        return np.arange(count)
    timeline = timeline_of(video)
    start = 0 if start is None else numbers(start, "start_time").item()
    end = timeline.seconds if end is None else numbers(end, "end_time").item()
    if not 0 <= start < end <= timeline.seconds + 0.5:
        advice = "If it is cut already, give --columns ignore=start_time ignore=end_time"
        raise UserError(
            f"{video.name} lasts {timeline.seconds:.4g} s, so it has no span from {start:g} to {end:g}. {advice}"
        )
    return np.flatnonzero((timeline.times > start - 1e-3) & (timeline.times < end - 1e-3))


def thinned(timeline: Timeline, frames: np.ndarray, rate: int, needed: int) -> np.ndarray:
    """Of a faster video's frames, `rate` a second or, if that leaves too few, the `needed` number. None twice."""
    is_faster = usual_gap(timeline) < 1 / (1.1 * rate)
    if not is_faster:
        return frames
    at_rate = np.intersect1d(frames_by_time(timeline, rate), frames)
    if len(at_rate) >= needed:
        return at_rate
    return frames[np.linspace(0, len(frames) - 1, needed).round().astype(int)]


def cut(video: Path, facts: dict, poses: Tensor | None, row: dict, args: Args, rate: int = 0) -> tuple[Crop, list[int]]:
    """A clip's crop, and the numbers of its frames, of which each needs one of any `poses`. `rate` is the model's."""
    shapes = shapes_of(args)
    count = facts["frames"]
    is_picture = count == 1 and kind_of(video) != "video"
    if is_picture:
        shapes = [[1, *shape[1:]] for shape in shapes]
    every = frames_in_span(video, row, count)
    by_time = args.fps not in (None, "auto") and not is_picture
    if by_time:
        timed = frames_by_time(timeline_of(video), args.fps)
        every = timed[np.isin(timed, every)]
    usable = every if poses is None else every[every < len(poses)]
    fewest = min(shape[0] for shape in shapes)
    if len(usable) < fewest:
        what = "poses" if len(usable) < len(every) else "frames"
        pace = f" at --fps {args.fps:g}" if by_time else ""
        problem = f"{video.name} has {len(usable)} {what}{pace}"
        raise TooShort(f"{problem}, fewer than the {fewest} frames of --train-resolution")
    if poses is not None and not is_picture and not count - max(2, count / 20) <= len(poses) <= count * 4 / 3:
        raise UserError(f"{video.name} has {count} frames, but {len(poses)} poses; each frame needs its own")
    lengths = [shape[0] for shape in shapes if 1 < shape[0] <= len(usable)]
    if args.fps == "auto" and rate and lengths:
        usable = thinned(timeline_of(video), usable, rate, needed=min(lengths))
    shape = nearest_shape([shape for shape in shapes if shape[0] <= len(usable)], facts["size"], args)

    # Windows never overlap. The first opens the video, the last ends it, and the others lie evenly between.
    count = min(args.windows, len(usable) // shape[0])
    starts = np.linspace(0, len(usable) - shape[0], count).astype(int)
    start = starts[min(row.get(WINDOW, 0), count - 1)]
    return Crop.plan(facts["size"], args, shape), usable[start : start + shape[0]].tolist()


def check_rates(clips: Sequence[Clip], own_rate: int, args: Args) -> None:
    """A model has no idea of time but frames, so footage at four times its rate teaches it slow motion."""
    cuts = [(clip.rate, sorted(set(clip.frames or []))) for clip in clips]
    rates = [rate * (len(taken) - 1) / (taken[-1] - taken[0]) for rate, taken in cuts if rate and len(taken) > 1]
    if args.fps in (None, "auto"):
        if off := [rate for rate in rates if not 0.8 < rate / own_rate < 1.25]:
            span = f"from {min(off):.3g} to {max(off):.3g}" if max(off) > 1.01 * min(off) else f"{off[0]:.3g}"
            problem = f"{len(off):,} clips have {span} frames a second"
            warn(f"{problem}, and will move at another speed at this model's {own_rate}")
    elif rates and min(rates) < 0.8 * args.fps:
        warn(f"some clips have only {min(rates):.4g} frames a second, so --fps {args.fps:g} repeats frames of them")
