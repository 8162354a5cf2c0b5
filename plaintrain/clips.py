from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plaintrain.cli import Args
from plaintrain.decoding import read_frames, video_length
from plaintrain.messages import UserError
from plaintrain.pickles import unpickle


class Crop(NamedTuple):
    """Resize to (full_height, full_width), then keep the middle (height, width)."""

    height: int
    width: int
    full_height: int
    full_width: int

    @classmethod
    def plan(cls, size: Sequence[int], args: Args) -> Crop:
        (source_width, source_height), (_, H, W) = size, args.train_resolution
        if args.allow_switch_hw and (source_width - source_height) * (W - H) < 0:
            H, W = W, H
        if not args.keep_aspect_ratio:
            return cls(H, W, H, W)
        return cls(H, W, max(H, source_height * W // source_width), max(W, source_width * H // source_height))

    @property
    def corner(self) -> tuple[int, int]:
        return (self.full_width - self.width) // 2, (self.full_height - self.height) // 2

    def pixels(self, image: Image.Image) -> Tensor:
        """(3, H, W) in 8 bits."""
        (left, top), image = self.corner, image.resize((self.full_width, self.full_height), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)[top : top + self.height, left : left + self.width]).permute(2, 0, 1)

    def intrinsics(self, shares: Tensor) -> Tensor:
        """(fx, fy, cx, cy) as shares of the source's width and height -> in pixels of the crop."""
        return shares * torch.tensor([self.full_width, self.full_height] * 2) - torch.tensor([0, 0, *self.corner])


LARGEST_LIST = 1 << 32  # bytes once unzipped: 100,000 clips of 300 poses in fp32 take under half of this


def read_npz(path: Path) -> Iterator[tuple[str, dict]]:
    """RealCam-Vid's list: one pickled array of dicts."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
            if archive.infolist()[0].file_size > LARGEST_LIST:
                raise UserError(f"it unzips to more than {LARGEST_LIST:,} bytes; save the list as JSON lines")
            rows = unpickle(file.read(), "its array").tolist()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} cannot be read as a list of clips: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path} should hold one array of dicts, a dict for each clip")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


class Clip(NamedTuple):
    where: str
    video: Path
    caption: str
    crop: Crop
    content: str  # a hash of the video's bytes
    poses: np.ndarray  # (F, 4, 4)
    intrinsics: np.ndarray  # (4,), in pixels of the crop


class TooShort(UserError):
    """Expected of a good part of a real data set, so these are counted apart from faults."""


def probe_video(path: Path) -> dict:
    (first,) = read_frames(path, [0])
    return {"frames": video_length(path)[0], "size": first.size}
