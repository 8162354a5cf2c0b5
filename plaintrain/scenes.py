from __future__ import annotations

import mimetypes
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from plaintrain.decoding import read_frames, read_picture


class Scene(NamedTuple):
    """One video to make."""

    prompt: str
    image: Tensor  # (3, H, W) in 8 bits; for a text-to-video model it only gives the size
    poses: Tensor
    intrinsics: Tensor


def first_frame(path: Path) -> Image.Image:
    if (mimetypes.guess_type(path.name)[0] or "").startswith("video/"):
        return next(read_frames(path, [0]))
    return read_picture(path)


def write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """frames: (F, H, W, 3) in 8 bits."""
    import av

    with av.open(str(path.resolve()), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate=fps, options={"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
