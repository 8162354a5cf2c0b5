"""Resizing pictures as Pillow's Lanczos filter does, with Pillow itself or on a GPU.

Resizing a photo takes a CPU several times as long as decoding it. But along each axis a filter is a matrix, so to a GPU
it is two matmuls. Rounded where Pillow rounds, their result is within 2 of its 255 levels.
"""

import functools
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Picture = Image.Image | Tensor  # in RGB; a tensor is (H, W, 3) in 8 bits, on any device
PILLOW = tuple(map(int, Image.__version__.split(".")[:2]))
LONGEST_SIDE = 8192  # past these two, the matrices and the pixels would take too much of a GPU's memory
MOST_PIXELS = 2**27


def as_tensor(picture: Picture) -> Tensor:
    return picture if isinstance(picture, Tensor) else torch.from_numpy(np.array(picture))


def size_of(picture: Picture) -> tuple[int, int]:
    """Width and height."""
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, Tensor) else picture.size


def suits_device(size: tuple[int, int], frames: int = 1) -> bool:
    """Whether so many pictures of this size should be resized as tensors."""
    return max(size) <= LONGEST_SIDE and math.prod(size) * frames <= MOST_PIXELS


def resize(picture: Picture, size: tuple[int, int]) -> Picture:
    """To this width and height. The result is of the same kind, and in the same place."""
    if not isinstance(picture, Tensor):
        return picture.resize(size, Image.Resampling.LANCZOS)
    if size_of(picture) == size:
        return picture
    x = picture.permute(2, 0, 1).to(torch.float32, memory_format=torch.contiguous_format)  # (3, H, W)
    with torch.autocast(x.device.type, enabled=False):
        if height_goes_first(size_of(picture), size):
            x = to_width(to_height(x, size[1]), size[0])
        else:
            x = to_height(to_width(x, size[0]), size[1])
    return x.to(torch.uint8).permute(1, 2, 0)


def height_goes_first(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """As the installed Pillow orders its two passes. At a sharp corner, the other order is many levels away."""
    narrower, shorter = old[0] - new[0], old[1] - new[1]
    if PILLOW >= (13, 0):
        return shorter > max(0, 2 * narrower)
    return PILLOW >= (12, 2) and shorter > 0 and old[1] > 100 * old[0]


def to_width(x: Tensor, width: int) -> Tensor:
    return x if width == x.shape[2] else to_levels(x @ lanczos_matrix(x.shape[2], width, x.device).T)


def to_height(x: Tensor, height: int) -> Tensor:
    return x if height == x.shape[1] else to_levels(lanczos_matrix(x.shape[1], height, x.device) @ x)


def to_levels(x: Tensor) -> Tensor:
    """Pillow holds 8 bits between its passes, which also cuts off what the filter overshoots at edges."""
    return x.add_(0.5).floor_().clamp_(0, 255)


@functools.lru_cache(maxsize=12)
def lanczos_matrix(old: int, new: int, device: torch.device) -> Tensor:
    """(new, old): each old pixel's weight in each new one."""
    # Pixels' centres, on a line that is 2 * old * new long. They are whole numbers there, so nothing is rounded yet.
    old_centres = (2 * torch.arange(old, dtype=torch.int32, device=device) + 1) * new
    new_centres = (2 * torch.arange(new, dtype=torch.int32, device=device) + 1) * old
    distance = (old_centres - new_centres[:, None]) / (2 * max(old, new))  # in pixels of the coarser picture
    weights = distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)
    return weights / weights.sum(1, keepdim=True)
