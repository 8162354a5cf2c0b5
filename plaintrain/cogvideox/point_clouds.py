"""A picture with its depth is a cloud of coloured points, and can be looked at from elsewhere along a camera's path."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from plaintrain import decoding
from plaintrain.cogvideox.clips import Crop
from plaintrain.messages import UserError, progress, say

NEAREST = 1e-3  # metres; what is closer than this is behind the lens
WIDEST = 4  # pixels a side that one point may cover. Nearer than that allows, a surface has holes.
UNSEEN = 128  # the grey of what no point covers
NOTHING = torch.iinfo(torch.int64).max


class Preview(NamedTuple):
    pixels: Tensor  # (3, F, H, W) in 8 bits
    covered: Tensor  # (F, H, W)


def read_depth(path: Path, scale: float | None) -> np.ndarray:
    """(H, W) in metres along the camera's axis, and 0 where it is not known. Whole numbers are millimetres."""
    if path.suffix.lower() == ".npy":
        with decoding.decoding(path):
            stored = np.load(path, mmap_mode="r").squeeze()
    else:
        with decoding.open_picture(path) as image:
            stored = np.asarray(ImageOps.exif_transpose(image))
    if stored.ndim != 2 or stored.dtype.kind not in "fiu" or stored.dtype.itemsize == 1:
        found = f"it has {stored.dtype} values in the shape {list(stored.shape)}"
        raise UserError(f"--depth {path} should be a .npy of metres or a 16-bit PNG of millimetres; {found}")
    decoding.check_pixels(path, *stored.shape)
    depth = np.asarray(stored, np.float32) * (scale or (1 if stored.dtype.kind == "f" else 1e-3))
    is_known = np.isfinite(depth) & (depth > NEAREST)
    if not is_known.any():
        raise UserError(f"--depth {path} has no distance above {NEAREST} m; see --depth-scale")
    near, far = np.percentile(depth[is_known], [1, 99])
    say(f"depth:  {near:.3g} to {far:.3g} m, known for {is_known.mean():.0%} of the picture")
    return np.where(is_known, depth, np.float32(0))


def cropped_depth(path: Path, scale: float | None, size: tuple[int, int], crop: Crop) -> Tensor:
    """For a picture of this width and height. A blend of near and far would float between them, so none is made."""
    depth = read_depth(path, scale)
    height, width = depth.shape
    if abs(math.log(width / height * size[1] / size[0])) > 0.03 + 1 / min(depth.shape):
        problem = f"--depth {path} is {width} x {height}"
        raise UserError(f"{problem}, which is not the shape of --image, {size[0]} x {size[1]}")
    resized = Image.fromarray(depth).resize((crop.full_width, crop.full_height), Image.Resampling.NEAREST)
    left, top = crop.corner
    return torch.from_numpy(np.array(resized)[top : top + crop.height, left : left + crop.width])


def lift(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """depth * K^-1 (u, v, 1) for each pixel's centre: (3, H * W), in the first camera's axes."""
    fx, fy, cx, cy = intrinsics.tolist()
    H, W = depth.shape
    x = (torch.arange(W) + 0.5 - cx) / fx
    y = (torch.arange(H)[:, None] + 0.5 - cy) / fy
    return torch.stack([x * depth, y * depth, depth]).flatten(1)


def pixels_within(centre: Tensor, reach: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The start and stop of the pixels whose middles lie within reach."""
    start = (centre - reach - 0.5).ceil().clamp(0, size)
    stop = (centre + reach + 0.5).floor().clamp(0, size)
    return start.long(), stop.long()


def nearest_points(points: Tensor, pose: Tensor, intrinsics: Tensor, H: int, W: int) -> Tensor:
    """(H, W): the number of the point that each pixel of this camera sees, or -1.

    A point is the square of its own pixel, and grows as the camera nears it.
    """
    fx, fy, cx, cy = intrinsics.tolist()
    to_camera = pose.inverse().float()
    x, y, z = to_camera[:3, :3] @ points + to_camera[:3, 3:]
    (numbers,) = ((z > NEAREST) & (points[2] > 0)).nonzero().T
    z = z[numbers]
    reach = (0.55 * points[2, numbers] / z).clamp(max=WIDEST / 2)  # a little over half, so that squares meet
    top, bottom = pixels_within(fy * y[numbers] / z + cy, reach, H)
    left, right = pixels_within(fx * x[numbers] / z + cx, reach, W)

    # A positive float's bits rise with it, so the least of (distance, number) as one integer is the nearest point.
    keys = z.view(torch.int32).long() << 32 | numbers
    screen = torch.full([H * W + 1], NOTHING)  # its last place takes what misses
    corners = top * W + left
    heights = bottom - top
    widths = right - left
    for down, across in itertools.product(*(range(int(x.max()) if len(x) else 0) for x in (heights, widths))):
        places = torch.where((heights > down) & (widths > across), corners + (down * W + across), H * W)
        screen.scatter_reduce_(0, places, keys, "amin")
    return torch.where(screen == NOTHING, -1, screen & 0xFFFFFFFF)[:-1].view(H, W)


def render(image: Tensor, depth: Tensor, intrinsics: Tensor, poses: Tensor) -> Preview:
    """The picture (3, H, W) as each of the `poses` would see it."""
    points = lift(depth, intrinsics)
    colours = torch.cat([image.flatten(1), torch.full([3, 1], UNSEEN, dtype=image.dtype)], dim=1)
    frames = []
    covered = []
    for pose in progress(poses, "rendering the preview"):
        seen = nearest_points(points, pose, intrinsics, *depth.shape)
        frames.append(colours[:, seen])
        covered.append(seen >= 0)
    return Preview(torch.stack(frames, dim=1), torch.stack(covered))
