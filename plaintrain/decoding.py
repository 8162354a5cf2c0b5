"""Pictures and videos on disk, read as a viewer or a player shows them."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from plaintrain.messages import UserError

MOST_PIXELS = 300_000_000  # past this, a file is surely not what it seems
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")
VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".qt", ".wmv", ".flv", ".ogv", ".3gp"),
    *(".3g2", ".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".ts", ".mts", ".m2ts"),
)

EXIF_ORIENTATION = 0x0112
ON_ITS_SIDE = (5, 6, 7, 8)


def kind_of(name: Any) -> str | None:
    """Whether a file's name says `image` or `video`. It may say neither."""
    lowered = str(name).lower()
    if lowered.endswith(VIDEOS):
        return "video"
    if lowered.endswith(PICTURES):
        return "image"
    return None


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Decoders fail in many ways, and few of them name the file."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such file")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path} ({error or type(error).__name__})") from error


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        problem = f"{path} claims {width} x {height} pixels, and the limit is {MOST_PIXELS:,}"
        raise UserError(f"{problem}; scale it down")


# ---- Pictures ------------------------------------------------------------------------------------


class PillowsLimit:
    """It is below a 200-megapixel phone's photos, and is the whole process's. So we only borrow it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.borrowers = 0
        self.value: int | None = None

    @contextmanager
    def lifted(self) -> Iterator[int | None]:
        """Yields the limit as the program set it."""
        with self.lock:
            if not self.borrowers:
                self.value = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = None
            self.borrowers += 1
        try:
            yield self.value
        finally:
            with self.lock:
                self.borrowers -= 1
                if not self.borrowers:
                    Image.MAX_IMAGE_PIXELS = self.value


pillows_limit = PillowsLimit()


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    with decoding(path):
        with pillows_limit.lifted() as limit:
            image = Image.open(path)  # which reads just the header
        is_large = limit is not None and image.width * image.height > limit
        with image, pillows_limit.lifted() if is_large else nullcontext():
            check_pixels(path, *image.size)
            yield image


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height as shown, from the header alone."""
    with open_picture(path) as image:
        if image.getexif().get(EXIF_ORIENTATION) in ON_ITS_SIDE:
            return image.height, image.width
        return image.size


def read_picture(path: Path) -> Image.Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    with open_picture(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # a copy would cost much of the decoding again
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            levels = (np.asarray(image) >> 8).clip(0, 255)
            image = Image.fromarray(levels.astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def first_frame(path: Path) -> Image.Image:
    """A picture, or the one that a video opens with."""
    if kind_of(path) == "video":
        return next(read_frames(path, [0]))
    return read_picture(path)


# ---- Videos --------------------------------------------------------------------------------------


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    options = {"protocol_whitelist": "file"}  # a playlist must not reach for the network
    with decoding(path), av.open(str(path.resolve()), options=options) as container:
        if not container.streams.video:
            raise UserError(f"{path} holds no video")
        stream = container.streams.video[0]
        check_pixels(path, stream.width, stream.height)
        yield container, stream


def video_length(path: Path) -> tuple[int, float]:
    """Frames, and frames a second. Nothing is decoded."""
    with open_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        if not frames:
            raise UserError(f"{path} holds no frames")
        return frames, float(stream.average_rate or stream.guessed_rate)


def frame_times(container: Any, stream: Any) -> tuple[list[int], list[int]]:
    """When each frame is shown, and when each key frame is."""
    times = []
    key_times = []
    for packet in container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            times.append(packet.pts)
            if packet.is_keyframe:
                key_times.append(packet.pts)
    return sorted(times), sorted(key_times)


def read_frames(path: Path, wanted: Sequence[int]) -> Iterator[Image.Image]:
    """These frames, in rising order and upright. Decoding jumps to the key frame before each."""
    with open_video(path) as (container, stream):
        times, key_times = frame_times(container, stream)
        if wanted[-1] >= 1.1 * len(times):  # an edited file may count a few that it never shows
            raise UserError(f"{path} ends after {len(times)} frames; it was cut short")
        frame = None
        for index in wanted:
            target = times[min(index, len(times) - 1)]
            key = key_times[max(0, bisect.bisect_right(key_times, target) - 1)]
            if frame is None or key > frame.pts:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.pts < target:
                frame = next(frames, None)
                if frame is None:
                    raise UserError(f"{path} is damaged: some of its frames cannot be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)


def write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """frames: (F, H, W, 3) in 8 bits."""
    import av

    with av.open(str(path.resolve()), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate=fps, options={"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
