"""Lists of video clips, as RealCam-Vid's .npz or as JSON, and how a clip is cropped to size."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plaintrain.cli import Args
from plaintrain.decoding import read_frames, video_length
from plaintrain.messages import UserError
from plaintrain.order import my_share
from plaintrain.pickles import unpickle
from plaintrain.reading import Skips, is_text, read_rows

if TYPE_CHECKING:
    from dist import Mesh
    from train_cogvideox import Cache

LARGEST_LIST = 1 << 32  # bytes once unzipped: 100,000 clips of 300 poses take under half of this


class TooShort(UserError):
    """Expected of a good part of a real data set, so these are counted apart from faults."""


class Crop(NamedTuple):
    """Resize to (full_height, full_width), then keep the middle (height, width)."""

    height: int
    width: int
    full_height: int
    full_width: int

    @classmethod
    def plan(cls, size: Sequence[int], args: Args) -> Crop:
        source_width, source_height = size
        _, H, W = args.train_resolution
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


def caption_of(row: dict) -> str:
    keys = ["long_caption", "caption", "prompt", "short_caption"]
    caption = next((row[key] for key in keys if key in row), None)
    if not is_text(caption):
        raise UserError('it needs a "long_caption" that holds text')
    return str(caption)


def probe_video(path: Path) -> dict:
    (first,) = read_frames(path, [0])
    frames, _ = video_length(path)
    return {"frames": frames, "size": first.size}


def read_npz(path: Path) -> Iterator[tuple[str, dict]]:
    """RealCam-Vid's list: one pickled array of dicts."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                np.lib.format.read_array_header_1_0(file)
            else:
                np.lib.format.read_array_header_2_0(file)
            if archive.infolist()[0].file_size > LARGEST_LIST:
                raise UserError(f"it unzips to more than {LARGEST_LIST:,} bytes; save the list as JSON lines")
            rows = unpickle(file.read(), "its array").tolist()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} cannot be read as a list of clips: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path} should hold one array of dicts, a dict for each clip")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def read_list(
    path: Path | None,
    flag: str,
    read_clip: Callable[..., Clip],
    cache: Cache,
    args: Args,
    mesh: Mesh,
) -> list[Clip]:
    """A list's usable clips, with their latents in the cache. The ranks share the work."""
    if path is None:
        return []
    if args.data_root and (args.data_root / path).exists():
        path = Path(args.data_root, path)
    if not path.is_file():
        raise UserError(f"{flag} {path}: there is no such file")
    faults = Skips(args.skip_limit)
    short = Skips(limit=1)
    is_npz = zipfile.is_zipfile(path) or path.suffix.lower() == ".npz"
    rows = list(read_npz(path) if is_npz else read_rows(path, faults))
    mine = {}
    for where, row in my_share(rows, f"reading {path.name}", mesh):
        with faults.sample(where):
            try:
                mine[where] = read_clip(where, row, args.data_root or path.parent, cache, args)
            except TooShort as reason:
                short.reasons[where] = str(reason)
    found = {where: clip for part in mesh.gather(mine) for where, clip in part.items()}
    clips = [found[where] for where, _ in rows if where in found]
    faults.share(mesh).report(len(rows) - len(faults.reasons))
    short.share(mesh).report(len(clips))
    clips = cache.fill_clips(clips)
    if not clips:
        raise UserError(f"{flag} {path} holds no usable clips")
    return clips
