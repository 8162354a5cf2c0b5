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

from plaintrain.cli import Args
from plaintrain.decoding import is_still, kind_of, picture_size, read_frames, timeline_of, video_length
from plaintrain.messages import UserError, warn

WINDOW = "the window's number"  # a key that a row is given under --windows, from 0


class TooShort(UserError):
    """Expected of a good part of a real data set, so these are counted apart from faults."""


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


class Clip(NamedTuple):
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


def frames_by_time(video: Path, fps: float) -> np.ndarray:
    """The number of the frame that is nearest to each 1 / fps seconds. A frame that is held stands for all its time."""
    timeline = timeline_of(video)
    usual_gap = float(np.median(np.diff(timeline.times, append=timeline.seconds)))
    ticks = np.arange(0, timeline.seconds - 1e-3, 1 / fps)
    return np.searchsorted(timeline.times, ticks + 0.49 * usual_gap, side="right") - 1


def cut(video: Path, facts: dict, poses: Tensor | None, row: dict, args: Args) -> tuple[Crop, list[int]]:
    """A clip's crop, and the numbers of its frames. Where there are `poses`, each frame needs one."""
    shapes = shapes_of(args)
    is_picture = facts["frames"] == 1 and kind_of(video) != "video"
    if is_picture:
        shapes = [[1, *shape[1:]] for shape in shapes]
    by_time = args.fps and not is_picture
    every = frames_by_time(video, args.fps) if by_time else np.arange(facts["frames"])
    usable = every if poses is None else every[every < len(poses)]
    fewest = min(shape[0] for shape in shapes)
    if len(usable) < fewest:
        what = "poses" if len(usable) < len(every) else "frames"
        pace = f" at --fps {args.fps:g}" if by_time else ""
        problem = f"{video.name} has {len(usable)} {what}{pace}"
        raise TooShort(f"{problem}, fewer than the {fewest} frames of --train-resolution")
    shape = nearest_shape([shape for shape in shapes if shape[0] <= len(usable)], facts["size"], args)

    # Windows never overlap. The first opens the video, the last ends it, and the others lie evenly between.
    count = min(args.windows, len(usable) // shape[0])
    starts = np.linspace(0, len(usable) - shape[0], count).astype(int)
    start = starts[min(row.get(WINDOW, 0), count - 1)]
    return Crop.plan(facts["size"], args, shape), usable[start : start + shape[0]].tolist()


def check_rates(clips: Sequence[Clip], own_rate: int, args: Args) -> None:
    """A model has no idea of time but frames, so footage at four times its rate teaches it slow motion."""
    rates = [clip.rate for clip in clips if clip.rate and len(clip.poses) > 1]
    if not rates:
        return
    slowest = min(rates)
    fastest = max(rates)
    if args.fps:
        if slowest < 0.98 * args.fps:
            warn(f"some clips have only {slowest:.4g} frames a second, so --fps {args.fps:g} repeats frames of them")
    elif max(fastest, own_rate) > 1.1 * min(slowest, own_rate):
        span = f"{slowest:.4g}" if fastest < 1.01 * slowest else f"from {slowest:.4g} to {fastest:.4g}"
        problem = f"the clips have {span} frames a second, and this model plays at {own_rate}"
        warn(f"{problem}, so it would learn motion at another speed; --fps {own_rate} takes frames by time")
