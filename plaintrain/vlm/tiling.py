"""Pictures and videos as SmolVLM's square tiles.

A Media is planned from sizes alone. That fixes its tokens, so samples are checked, packed and
balanced before any pixel loads.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from plaintrain.cli import Args
from plaintrain.decoding import is_still, kind_of, picture_size, read_frames, read_picture, video_length
from plaintrain.messages import UserError
from plaintrain.reading import natural_order
from plaintrain.vlm import pictures
from plaintrain.vlm.conversations import Placeholder, find_file

FRAME_NAME = re.compile(r"[^.].*\.(jpe?g|png|webp|bmp)", re.IGNORECASE)  # in a folder of frames
Loaded = Tensor | list[Tensor]  # features, tiles in 8 bits, or whole pictures for the device to cut


class Media(NamedTuple):
    files: tuple[Path, ...]  # one picture, one video, or the chosen frames of a folder or a list
    side: int  # of a tile
    edge: int  # the longest side is first brought to this
    grid: tuple[int, int] = (1, 1)  # a picture's tiles, down and across
    frames: tuple[int, ...] = ()  # a video's chosen frames: n is the one on screen at n / rate seconds
    rate: float = 0  # its frames a second, on average
    length: int = 0  # and all its frames
    per_clip: int = 1

    @property
    def tiles(self) -> int:
        if self.frames:
            return len(self.frames)
        if self.grid == (1, 1):
            return 1
        return math.prod(self.grid) + 1  # and the overview


class FrameChoice(NamedTuple):
    fps: float
    max_frames: int
    per_clip: int


# ---- Planning ------------------------------------------------------------------------------------


def plan_media(placeholder: Placeholder, folder: Path, folder_rate: float, side: int, args: Args) -> Media:
    """A video is named by its file, by a folder of its frames, or by a list of them."""

    def find(name: object) -> Path:
        return find_file(name, folder, from_data=args.prompt is None)

    if placeholder.kind != "video":
        return picture_media(find(placeholder.name), side, args.image_target_size)
    choice = FrameChoice(args.fps, args.max_frames, args.frames_per_clip)
    if not isinstance(placeholder.name, list):
        return video_media(find(placeholder.name), side, args.video_target_size, folder_rate, choice)
    stills = [find(name) for name in placeholder.name]
    check_stills(stills)
    return stills_media(stills, side, args.video_target_size, folder_rate, choice)


def check_stills(stills: list[Path]) -> None:
    if not stills:
        raise UserError("its video is an empty list of frames")
    for path in stills:
        if kind_of(path) == "video":
            raise UserError(f"{path} is a video, but a list within a list of videos holds the frames of one")


def fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """The longest side to `edge`, and the other to an even length, as the released processor does."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return edge, even(int(edge / ratio))
    return even(int(edge * ratio)), edge


def even(length: int) -> int:
    return max(1, length + length % 2)


def picture_media(path: Path, side: int, edge: int) -> Media:
    """It will be stretched to whole tiles: first along its longer side, then along the other."""
    width, height = fit(picture_size(path), edge)
    ratio = width / height
    long = math.ceil(max(width, height) / side)
    if ratio >= 1:
        grid = (max(1, math.ceil(int(long * side / ratio) / side)), long)
    else:
        grid = (long, max(1, math.ceil(int(long * side * ratio) / side)))
    return Media((path,), side, edge, grid)


def video_media(path: Path, side: int, edge: int, folder_rate: float, choice: FrameChoice) -> Media:
    if path.is_dir():
        return stills_media(frames_in(path), side, edge, folder_rate, choice)
    length, rate = video_length(path)
    frames = pick_frames(length, rate, choice)
    return Media((path,), side, edge, (1, 1), tuple(frames), rate, length, choice.per_clip)


def stills_media(stills: list[Path], side: int, edge: int, rate: float, choice: FrameChoice) -> Media:
    """A video whose frames are a file each."""
    frames = pick_frames(len(stills), rate, choice)
    files = tuple(stills[index] for index in frames)
    return Media(files, side, edge, (1, 1), tuple(frames), rate, len(stills), choice.per_clip)


def frames_in(folder: Path) -> list[Path]:
    """In order, so that frame_2 comes before frame_10."""
    files = [x for x in folder.iterdir() if FRAME_NAME.fullmatch(x.name)]
    if not files:
        raise UserError(f"{folder} holds no .jpg or .png frames")
    return sorted(files, key=lambda file: natural_order(file.name))


def pick_frames(length: int, rate: float, choice: FrameChoice) -> list[int]:
    """Evenly spaced, about `fps` a second. A long video loses its first and last second."""
    fps, max_frames, k = choice
    seconds = length / rate
    clips = min(max(1, round(fps * seconds / k)), max_frames, length // k)
    if not clips:
        raise UserError(f"its video has {length} frames, fewer than --frames-per-clip {k}")
    first = 0
    last = length - 1
    if seconds - 2 > max_frames * fps and int(length - rate) > int(rate):
        first = int(rate)
        last = min(last, int(length - rate))
    frames = np.linspace(first, last, k * clips, dtype=int).tolist()
    return sorted(set(frames)) if k == 1 else frames


# ---- Loading -------------------------------------------------------------------------------------


def decode(media: Media) -> Iterator[Image.Image]:
    if media.frames and not is_from_stills(media):
        return read_frames(media.files[0], media.frames, media.rate)
    return map(read_picture, media.files)


def is_from_stills(media: Media) -> bool:
    """Whether a video's frames are a file each. With just one frame, only the file can tell."""
    if len(media.frames) == 1:
        return is_still(media.files[0])
    return len(media.files) > 1


def cut_tiles(media: Media, images: Iterable[pictures.Picture]) -> Tensor:
    """(N, 3, side, side) in 8 bits: a video's frames, or a picture's tiles and then its overview."""
    down, across = media.grid
    side = media.side
    tiles: list[Tensor] = []
    for image in images:
        image = pictures.resize(image, fit(pictures.size_of(image), media.edge))
        image = pictures.resize(image, (across * side, down * side))
        if media.grid != (1, 1):
            pixels = pictures.as_tensor(image)
            tiles.append(rearrange(pixels, "(r y) (c x) rgb -> (r c) y x rgb", r=down, c=across))
        overview = pictures.resize(image, (side, side))
        tiles.append(pictures.as_tensor(overview)[None])
    return rearrange(torch.cat(tiles), "n y x rgb -> n rgb y x")


def load_tiles(media: Media) -> Tensor:
    """With Pillow, on the host."""
    return cut_tiles(media, decode(media))


def load_for_device(media: Media) -> Loaded:
    """Only decode, and leave the rest to the device, unless the pictures are too large for that."""
    images = decode(media)
    first = next(images)
    images = itertools.chain([first], images)
    if pictures.suits_device(first.size, len(media.frames) or 1):
        return [pictures.as_tensor(image) for image in images]
    return cut_tiles(media, images)
