"""How the first release read pictures and videos, faults and all.

Its runs resume only if their data is read as it was then. And its cache entries serve a new run only if it saw
the pixels that we see, which is found out by reading the file both ways.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from plaintrain import caching, decoding
from plaintrain.caching import content_hash, digest, stamp
from plaintrain.cli import Args
from plaintrain.messages import UserError
from plaintrain.timelines import Video

if TYPE_CHECKING:
    from plaintrain.tiling import Media

Frames = Iterator[Image.Image]
REREAD = "as shown"  # joins the name of a cache entry that the release made from other pixels
NOT_IN_THIS_RUN = "this run began before those were read, and keeps to the data that it had"


def is_old_run(args: Args) -> bool:
    return getattr(args, "data_version", 2) == 1  # a program's own namespace may lack it


def warn_of(path: Path) -> None:
    problem = f"{path} is not read as a viewer or player shows it, since this run reads files as it did when it began"
    decoding.warn_once("an old run", f"{problem}; a new run would read it rightly")


# ---- The release's readers -----------------------------------------------------------------------


def picture_size(path: Path) -> tuple[int, int]:
    with decoding.open_picture(path) as image:
        if image.format == "HEIF":
            raise UserError(f"{path} is a HEIC picture; {NOT_IN_THIS_RUN}")
        if image.getexif().get(decoding.EXIF_ORIENTATION) in decoding.ON_ITS_SIDE:
            return image.height, image.width
        return image.size


def read_picture(path: Path) -> Image.Image:
    with decoding.open_picture(path) as image:
        if image.mode == "F":
            return ImageOps.exif_transpose(image).convert("RGB")
        if image.mode == "I":
            levels = np.asarray(ImageOps.exif_transpose(image)) >> 8
            return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")
    return decoding.read_picture(path)


def video_length(path: Path) -> tuple[int, float]:
    with decoding.open_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        if not frames:
            raise UserError(f"{path} holds no frames")
        return frames, float(stream.average_rate or stream.guessed_rate)


def read_frames(path: Path, wanted: Sequence[int]) -> Frames:
    with decoding.open_video(path) as (container, stream):
        shown = (x for x in container.demux(stream) if x.pts is not None and not x.is_discard)
        packets = sorted((packet.pts, packet.is_keyframe) for packet in shown)
        keys = [pts for pts, is_key in packets if is_key]
        if wanted[-1] >= 1.1 * len(packets):
            raise UserError(f"{path} ends after {len(packets)} frames; it was cut short")
        frame = None
        for index in wanted:
            target, _ = packets[min(index, len(packets) - 1)]
            key = keys[max(0, bisect.bisect_right(keys, target) - 1)]
            if frame is None or key > frame.pts:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.pts < target:
                frame = next(frames, None)
                if frame is None:
                    raise UserError(f"{path} is damaged: some of its frames cannot be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)


def probe_video(path: Path) -> dict:
    (first,) = read_frames(path, [0])
    frames, _ = video_length(path)
    return {"frames": frames, "size": first.size}


def decode(media: Media) -> Frames:
    path = media.files[0]
    is_named_as_a_frame = path.name.lower().endswith((".jpg", ".jpeg", ".png", ".webp", ".bmp"))
    if not media.frames or len(media.files) > 1 or (len(media.frames) == 1 and is_named_as_a_frame):
        return map(read_picture, media.files)
    return read_frames(path, media.frames)


# ---- Whether it saw what we see ------------------------------------------------------------------


def media_differs(media: Media, ours: Callable[[Media], Frames], cache_dir: Path) -> bool:
    """Whether it made other pixels of this plan than `ours` does."""
    if not media.frames or len(media.files) > 1:
        return any(picture_differs(path, stamp(path)) for path in media.files)
    (path,) = media.files

    def compare() -> bool:
        return not is_plain(path, media.frames, media.rate) and frames_differ(decode(media), ours(media))

    return remembered(cache_dir, (content_hash(path), media.frames, media.rate), compare)


def clip_differs(path: Path, content: str, frames: int, cache_dir: Path) -> bool:
    """Whether it made other pixels of a video's first `frames`. `content` is the file's hash."""
    wanted = range(frames)

    def compare() -> bool:
        if is_plain(path, wanted):
            return False
        return frames_differ(read_frames(path, wanted), decoding.read_frames(path, wanted))

    return remembered(cache_dir, (content, frames), compare)


@functools.lru_cache(maxsize=1 << 20)
def picture_differs(path: Path, _stamp: tuple) -> bool:
    with decoding.open_picture(path) as image:
        if image.mode not in ("I", "F"):
            return False
    return frames_differ(map(read_picture, [path]), map(decoding.read_picture, [path]))


def frames_differ(theirs: Frames, ours: Frames) -> bool:
    try:
        return any(a.size != b.size or a.tobytes() != b.tobytes() for a, b in zip(theirs, ours, strict=True))
    except UserError:
        return True


def is_plain(path: Path, wanted: Sequence[int], rate: float | None = None) -> bool:
    """Whether the release surely read these frames rightly. For most videos, this spares decoding them twice."""
    with suppress(UserError), Video(path, decoding.open_video) as video:
        if not video.is_ordinary() or any(packet.is_hidden for packet in video.packets):
            return False
        timeline = video.timeline
        if not timeline.stamps or (rate and any(timeline.on_screen(n, rate) != n for n in wanted)):
            return False
        # It took whatever frame came after a seek, which in some streams is a later one.
        key = timeline.keys[:2][-1]
        _, frame = next(video.numbered(key), (None, None))
        if frame is None or frame.pts != key:
            return False
        screen = decoding.Screen(video, frame)
        return not screen.is_hdr and not screen.is_mirrored and screen.stretch == 1
    return False


def remembered(cache_dir: Path, question: tuple, answer: Callable[[], bool]) -> bool:
    """Kept on disk, so that a run whose cache is full opens no video."""
    path = cache_dir / "files" / f"{digest(REREAD, question)}.json"
    return bool(caching.remembered(path, lambda: {"differs": answer()}).get("differs", True))
