"""Pictures and videos on disk, read as a viewer or a player shows them."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from plaintrain.decoding import colors
from plaintrain.decoding.timelines import Timeline, Video
from plaintrain.messages import UserError, is_machine_fault, set_until_exit

MOST_PIXELS = 300_000_000  # past this, a file is surely not what it seems
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")
VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".qt", ".wmv", ".flv", ".ogv", ".3gp"),
    *(".3g2", ".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".ts", ".mts", ".m2ts"),
)

EXIF_ORIENTATION = 0x0112
ON_ITS_SIDE = (5, 6, 7, 8)
TIFF_WIDTH = 256
TIFF_HEIGHT = 257
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
PNG_ORIENTATION = (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type exif")  # chunks and texts that can hold it
COLOR_TAGS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}  # primaries, and transfer curve
BT_709 = 1  # FFmpeg's number for it, as a matrix, as primaries and as a transfer curve
LIMITED_RANGE = 1  # levels from 16 to 235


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
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} claims too many pixels, and the limit is {MOST_PIXELS:,}; scale it down") from error
    except Exception as error:
        if is_machine_fault(error):
            raise
        raise UserError(f"cannot read {path} ({error or type(error).__name__})") from error


def first_bytes(path: Path) -> bytes:
    with decoding(path), open(path, "rb") as file:
        return file.read(12)


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        problem = f"{path} claims {width} x {height} pixels, and the limit is {MOST_PIXELS:,}"
        raise UserError(f"{problem}; scale it down")


# ---- Pictures ------------------------------------------------------------------------------------


def read_header(path: Path) -> Image.Image:
    """HEIC is known by its first bytes, since such photos often end in .jpg."""
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        if first_bytes(path)[8:] not in HEIC_BRANDS:
            raise
    try:
        import pillow_heif
    except ImportError:
        raise UserError(
            f"{path} is a HEIC picture; to read those, pip install pillow-heif (the extra `heic`)"
        ) from None
    pillow_heif.register_heif_opener()
    return Image.open(path)


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    if Image.MAX_IMAGE_PIXELS != MOST_PIXELS:  # its own limit is below a 200-megapixel phone's photos
        set_until_exit(Image, "MAX_IMAGE_PIXELS", MOST_PIXELS)
        set_until_exit(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY)  # tools store whole workflows
    with decoding(path), read_header(path) as image:
        check_pixels(path, *image.size)  # Pillow itself only warns, up to twice the limit
        note_color_tag(image, path)
        yield image


def note_color_tag(image: Image.Image, path: Path) -> None:
    """Pillow passes over it in these formats. It goes where a HEIC's is."""
    if image.format in COLOR_TAGS:
        with open(path, "rb") as file:
            tag = re.search(COLOR_TAGS[image.format], file.read(1 << 16), re.DOTALL)
        if tag:
            image.info["nclx_profile"] = {"color_primaries": ord(tag[1]), "transfer_characteristics": ord(tag[2])}


def picture_size(path: Path) -> tuple[int, int]:
    """Width and height as shown, from the header alone."""
    with open_picture(path) as image:
        if image.format == "PNG" and not has_late_orientation(path):
            exif = Image.Image.getexif(image)  # a PNG's own method decodes it, in case more follows the pixels
        else:
            exif = image.getexif()
        width, height = image.size
        if image.format == "TIFF":  # whose `size` has been turned already, in some versions of Pillow
            width = exif[TIFF_WIDTH]
            height = exif[TIFF_HEIGHT]
        if exif.get(EXIF_ORIENTATION) in ON_ITS_SIDE:
            return height, width
        return width, height


def has_late_orientation(path: Path) -> bool:
    """Whether a PNG may be turned by a chunk that follows its pixels."""
    is_late = False
    with open(path, "rb") as file:
        file.seek(8)
        while len(head := file.read(32)) == 32:
            length, kind, text = struct.unpack(">I4s24s", head)
            if is_late and (kind in PNG_ORIENTATION or text.startswith(PNG_ORIENTATION)):
                return True
            is_late = is_late or kind == b"IDAT"
            file.seek(length + 12 - len(head), os.SEEK_CUR)  # length, kind and checksum take 4 bytes each
    return False


def read_picture(path: Path) -> Image.Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    with open_picture(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # a copy would cost much of the decoding again
        if colors.is_nearly_black(image):
            raise UserError(f"{path} uses at most 12 of its 16 bits, so it is nearly black; scale it up to 65,535")
        return colors.in_srgb(image)


def is_still(path: Path) -> bool:
    """Whether a file holds a picture that does not move, whatever it is called."""
    with suppress(UserError), open_picture(path) as image:
        if image.format in ("GIF", "PNG", "WEBP", "AVIF"):
            return not getattr(image, "is_animated", False)
        return image.format != "MPEG"  # which Pillow knows, but cannot read
    return False


def first_frame(path: Path) -> Image.Image:
    """A picture, or the one that a video opens with."""
    if kind_of(path) == "video":
        return next(read_frames(path, [0]))
    return read_picture(path)


# ---- Animated WebP, PNG and AVIF -----------------------------------------------------------------


def is_animation(path: Path) -> bool:
    """These are left to Pillow. FFmpeg shows a PNG's clear parts as black, and of the others one frame at most."""
    head = first_bytes(path)
    may_move = head.startswith(b"\x89PNG") or head.endswith((b"WEBP", b"avis"))
    return may_move and not is_still(path)


def animation_pages(image: Any) -> range:
    """A PNG may begin with a picture that is only for viewers that cannot animate."""
    first = 1 if image.info.get("default_image") else 0
    return range(first, getattr(image, "n_frames", 1))


def animation_timeline(path: Path) -> Timeline:
    ends = [0.0]
    with open_picture(path) as image:
        for page in animation_pages(image):
            image.seek(page)
            image.load()  # only then is a WebP frame's duration known
            milliseconds = image.info.get("duration") or 100  # as browsers show a frame that has none
            ends.append(ends[-1] + milliseconds)
    return Timeline(np.array(ends[:-1]) / 1000, ends[-1] / 1000)


def animation_frames(path: Path, wanted: Sequence[int]) -> Iterator[Image.Image]:
    with open_picture(path) as image:
        pages = animation_pages(image)
        for number in wanted:
            if number >= len(pages):
                raise UserError(f"{path} ends after {len(pages)} frames; it was cut short")
            image.seek(pages[number])
            yield colors.in_srgb(ImageOps.exif_transpose(image))


# ---- Videos --------------------------------------------------------------------------------------


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    options = {"protocol_whitelist": "file"}  # a playlist must not reach for the network
    with decoding(path), av.open(str(path.resolve()), options=options) as container:
        covers_last = sorted(container.streams.video, key=lambda x: av.stream.Disposition.attached_pic in x.disposition)
        if not covers_last:
            raise UserError(f"{path} holds no video")
        stream = covers_last[0]
        if "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE")):  # which FFmpeg would drop
            raise UserError(f"{path} is a transparent WebM; export it on a background, or as ProRes 4444")
        check_pixels(path, stream.width, stream.height)
        yield container, stream


def is_mirrored(frame: Any) -> bool:
    """Whether the determinant of its display matrix is negative."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    return a * d < b * c


class Screen:
    """Turns a video's decoded frames into what a player shows. It learns how from any one of them."""

    def __init__(self, video: Video, frame: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self.converter = VideoReformatter()  # one for all frames, as setting it up is slow
        self.is_hdr = frame.color_trc in colors.HDR
        self.rotation = frame.rotation
        self.is_mirrored = is_mirrored(frame)
        self.stretch = float(video.stream.sample_aspect_ratio or 1)  # a pixel's width over its height
        if abs(self.stretch - 1) < 0.01:  # left by scaling to an even size
            self.stretch = 1
        check_pixels(video.path, round(frame.width * self.stretch), frame.height)

    def show(self, frame: Any) -> Image.Image:
        if self.is_hdr:
            signal = self.converter.reformat(frame, format="rgb48le").to_ndarray()
            image = Image.fromarray(colors.tone_map(signal, frame.color_trc, frame.color_primaries))
        elif any(component.is_alpha for component in frame.format.components) or frame.format.has_palette:
            image = colors.on_white(Image.fromarray(self.converter.reformat(frame, format="rgba").to_ndarray()))
        else:
            image = self.converter.reformat(frame, format="rgb24").to_image()
        if not self.is_hdr:
            image = colors.by_its_primaries(image, frame.color_primaries)
        if self.stretch != 1:
            width = max(1, round(image.width * self.stretch))
            image = image.resize((width, image.height), Image.Resampling.BICUBIC)
        if self.is_mirrored:  # the angle is that of the x axis, which this flip leaves alone
            image = ImageOps.flip(image)
        return image.rotate(self.rotation, expand=True) if self.rotation else image


def video_length(path: Path) -> tuple[int, float]:
    """The frames that a player shows, and how many a second on average."""
    if is_animation(path):
        timeline = animation_timeline(path)
        return len(timeline.times), timeline.rate()
    with Video(path, open_video) as video:
        if video.header_is_enough():
            return video.stream.frames, float(video.stream.average_rate)
        if video.is_cut_short():
            raise UserError(f"{path} ends after {len(video.packets)} frames; it was cut short")
        timeline = video.timeline
        return len(timeline.times), timeline.rate(video.stream.average_rate, video.stream.guessed_rate)


def timeline_of(path: Path) -> Timeline:
    if is_animation(path):
        return animation_timeline(path)
    with Video(path, open_video) as video:
        return video.timeline


def read_frames(path: Path, wanted: Sequence[int], rate: float | None = None) -> Iterator[Image.Image]:
    """These frames, in rising order. With a `rate`, each n stands for the frame shown at n / rate seconds."""
    if is_animation(path):
        if rate:
            wanted = frames_on_screen(path, animation_timeline(path), wanted, rate)
        yield from animation_frames(path, wanted)
        return
    with Video(path, open_video) as video:
        if rate:
            wanted = frames_on_screen(path, video.timeline, wanted, rate)
        screen = None
        for frame in video.frames(wanted):
            screen = screen or Screen(video, frame)
            yield screen.show(frame)


def frames_on_screen(path: Path, timeline: Timeline, ticks: Sequence[int], rate: float) -> list[int]:
    if ticks[-1] / rate > 1.1 * timeline.seconds:  # a header's duration may be a little out
        raise UserError(f"{path} ends after {len(timeline.times)} frames; it was cut short")
    return [timeline.on_screen(tick, rate) for tick in ticks]


def write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """frames: (F, H, W, 3) in 8 bits. Its colours are coded and tagged as BT.709: untagged, each player guesses."""
    import av

    with av.open(str(path.resolve()), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate=fps, options={"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT_709
        codec.color_range = LIMITED_RANGE
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            coded = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=LIMITED_RANGE)
            container.mux(stream.encode(coded))
        container.mux(stream.encode())
