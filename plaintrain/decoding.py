from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plaintrain.messages import UserError
from plaintrain.reading import MOST_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image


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
        raise UserError(f"{path} claims {width} x {height} pixels, and the limit is {MOST_PIXELS:,}; scale it down")


@contextmanager
def open_picture(path: Path) -> Iterator[Image]:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below what a 200-megapixel phone takes
    with decoding(path), Image.open(path) as image:
        check_pixels(path, *image.size)
        yield image


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height as shown, from the header alone."""
    with open_picture(path) as image:
        return image.size[::-1] if image.getexif().get(0x0112) in (5, 6, 7, 8) else image.size  # turned on its side


def read_picture(path: Path) -> Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with open_picture(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # a needless copy would cost a good part of the decoding
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    with decoding(path), av.open(str(path.resolve()), options={"protocol_whitelist": "file"}) as container:
        if not container.streams.video:
            raise UserError(f"{path} holds no video")
        check_pixels(path, (stream := container.streams.video[0]).width, stream.height)
        yield container, stream


def video_length(path: Path) -> tuple[int, float]:
    """Frames, and frames a second. Nothing is decoded."""
    with open_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        if not frames:
            raise UserError(f"{path} holds no frames")
        return frames, float(stream.average_rate or stream.guessed_rate)


def read_frames(path: Path, wanted: Sequence[int]) -> Iterator[Image]:
    """These frames, in rising order and upright. Decoding jumps to the last key frame before each."""
    with open_video(path) as (container, stream):
        packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.pts is not None and not p.is_discard]
        times, keys = sorted(pts for pts, _ in packets), sorted(pts for pts, is_key in packets if is_key)
        if wanted[-1] >= 1.1 * len(times):  # an edited file may count a few frames that it never shows
            raise UserError(f"{path} ends after {len(times)} frames; it was cut short")
        frame = None
        for target in (times[min(index, len(times) - 1)] for index in wanted):
            key = keys[max(0, bisect.bisect_right(keys, target) - 1)]
            if frame is None or key > frame.pts:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.pts < target:
                if (frame := next(frames, None)) is None:
                    raise UserError(f"{path} is damaged: some of its frames cannot be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)
