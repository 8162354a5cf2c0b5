from __future__ import annotations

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

from plaintrain import pictures
from plaintrain.cli import Args
from plaintrain.decoding import picture_size, read_frames, read_picture, video_length
from plaintrain.messages import UserError


class Media(NamedTuple):
    files: tuple[Path, ...]  # one picture, one video, or the chosen frames of a folder
    side: int  # of a tile
    edge: int  # the longest side is first brought to this
    grid: tuple[int, int] = (1, 1)  # a picture's rows and columns of tiles
    frames: tuple[int, ...] = ()  # a video's chosen frames
    rate: float = 0  # its frames a second
    length: int = 0  # and all its frames
    per_clip: int = 1

    @property
    def tiles(self) -> int:
        return len(self.frames) or math.prod(self.grid) + (self.grid != (1, 1))


def fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Bring the longest side to `edge`, and the other to an even length. Rounding follows the released processor."""
    ratio = size[0] / size[1]
    short = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
    short = max(1, short + short % 2)
    return (edge, short) if ratio >= 1 else (short, edge)


def plan_picture(path: Path, side: int, args: Args) -> Media:
    """The picture will be stretched to whole tiles: first along its longer side, then along the other."""
    width, height = fit(picture_size(path), args.image_target_size)
    long, ratio = math.ceil(max(width, height) / side), width / height
    short = max(1, math.ceil(int(long * side / ratio if ratio >= 1 else long * side * ratio) / side))
    return Media((path,), side, args.image_target_size, (short, long) if ratio >= 1 else (long, short))


def choose_frames(length: int, rate: float, args: Args) -> list[int]:
    """Evenly spaced frames, about --fps a second. A long video loses its first and last second."""
    seconds, k = length / rate, args.frames_per_clip
    wanted = k * min(max(1, round(args.fps * seconds / k)), args.max_frames, length // k)
    if not wanted:
        raise UserError(f"its video has {length} frames, fewer than --frames-per-clip {k}")
    first, last = 0, length - 1
    if seconds - 2 > args.max_frames * args.fps and int(length - rate) > int(rate):
        first, last = int(rate), min(last, int(length - rate))
    frames = np.linspace(first, last, wanted, dtype=int).tolist()
    return sorted(set(frames)) if k == 1 else frames


def plan_video(path: Path, side: int, folder_rate: float, args: Args) -> Media:
    if not path.is_dir():
        files, (length, rate) = [path], video_length(path)
    else:  # frame_2 comes before frame_10
        files = [file for file in path.iterdir() if re.fullmatch(r"[^.].*\.(jpe?g|png|webp|bmp)", file.name.lower())]
        files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
        if not files:
            raise UserError(f"{path} holds no .jpg or .png frames")
        length, rate = len(files), folder_rate
    frames = choose_frames(length, rate, args)
    files = [files[index] for index in frames] if path.is_dir() else files
    return Media(tuple(files), side, args.video_target_size, (1, 1), tuple(frames), rate, length, args.frames_per_clip)


Loaded = Tensor | list[Tensor]  # features, tiles in 8 bits, or whole pictures that the device is to cut into tiles


def decode(media: Media) -> Iterator[Image.Image]:
    is_file = media.frames and media.files[0].suffix.lower() not in (".jpg", ".jpeg", ".png", ".webp", ".bmp")
    return read_frames(media.files[0], media.frames) if is_file else map(read_picture, media.files)


def cut_tiles(media: Media, images: Iterable[pictures.Picture]) -> Tensor:
    """(N, 3, side, side) in 8 bits: a video's frames, or a picture's tiles by rows and then all of it in one."""
    (rows, cols), side = media.grid, media.side
    tiles: list[Tensor] = []
    for image in images:
        image = pictures.resize(image, fit(pictures.size_of(image), media.edge))
        image = pictures.resize(image, (cols * side, rows * side))
        if media.grid != (1, 1):
            tiles.append(rearrange(pictures.as_tensor(image), "(r y) (c x) rgb -> (r c) y x rgb", r=rows, c=cols))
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
