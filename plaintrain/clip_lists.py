"""Lists of video clips, as RealCam-Vid's .npz or as any rows, and how a clip is cropped to size."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plaintrain import data_files
from plaintrain.cli import Args
from plaintrain.containers import with_files
from plaintrain.decoding import read_frames, video_length
from plaintrain.messages import UserError
from plaintrain.order import my_share
from plaintrain.pickles import unpickle
from plaintrain.reading import Skips, is_missing, is_text, media_path, settings
from plaintrain.rows import kind_by_name, read_rows, rename_columns, unquoted

if TYPE_CHECKING:
    from dist import Mesh
    from train_cogvideox import Cache

CAPTION_KEYS = ["long_caption", "caption", "prompt", "short_caption"]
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
    was_misread: bool | None = None  # by the first release, whose latent is then no use. If None, the cache finds out.


def caption_of(row: dict) -> str:
    caption = next((row[key] for key in CAPTION_KEYS if key in row), None)
    if not is_text(caption):
        raise UserError('it needs a "long_caption" that holds text, or --columns caption=FIELD')
    return str(caption)


def video_of(row: dict, root: Path) -> Path:
    name = row.get("video_path", row.get("video"))
    if name is None:
        raise UserError(f'it needs a "video_path", or --columns video=FIELD; its fields are {list(row)[:9]}')
    return media_path(root, name)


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


def list_files(path: Path, flag: str, args: Args) -> list[Path]:
    if args.data_root and (args.data_root / path).exists():
        path = Path(args.data_root, path)
    files = data_files.row_files(path, flag)
    if not files and path.is_dir():
        wanted = "a metadata.csv with the columns file_name and caption"
        raise UserError(f"{flag} {path} is a folder with no list of clips in it; give the list, or add {wanted}")
    if not files:
        raise UserError(f"{flag} {path}: there is no such file")
    return files


def rows_of(file: Path, faults: Skips) -> Iterator[tuple[str, dict]]:
    is_npz = file.suffix.lower() == ".npz" or (not kind_by_name(file) and zipfile.is_zipfile(file))
    for where, row in read_npz(file) if is_npz else read_rows(file, faults):
        if is_npz:
            row = rename_columns(row, set())
        yield where, in_our_words(row) if settings.data_version > 1 else row


def in_our_words(row: dict) -> dict:
    """Without gaps, with a cell's lists as lists, and with the names that other tools give a clip and its text."""
    row = {key: with_files(value) for key, value in row.items() if not is_missing(value)}
    lists = {key: unquoted(row[key]) for key in ("camera_intrinsics", "camera_extrinsics", "videos") if key in row}
    row |= lists
    files = [row[key] for key in ("file_name", "videos") if key in row]
    if files and not {"video_path", "video"} & row.keys():
        is_one = isinstance(files[0], list) and len(files[0]) == 1
        row["video_path"] = files[0][0] if is_one else files[0]
    if "text" in row and not row.keys() & set(CAPTION_KEYS):
        row["caption"] = row["text"]
    return row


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
    faults = Skips(args.skip_limit)
    short = Skips(limit=1)
    rows = [(where, row, file.parent) for file in list_files(path, flag, args) for where, row in rows_of(file, faults)]
    mine = {}
    for where, row, folder in my_share(rows, f"reading {path.name}", mesh):
        with faults.sample(where):
            try:
                mine[where] = read_clip(where, row, args.data_root or folder, cache, args)
            except TooShort as reason:
                short.reasons[where] = str(reason)
    found = {where: clip for part in mesh.gather(mine) for where, clip in part.items()}
    clips = [found[where] for where, *_ in rows if where in found]
    faults.share(mesh).report(len(rows) - len(faults.reasons))
    short.share(mesh).report(len(clips))
    clips = cache.fill_clips(clips)
    if not clips:
        raise UserError(f"{flag} {path} holds no usable clips")
    return clips
