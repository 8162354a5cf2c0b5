"""Videos, pictures and cameras are read as a player or a viewer shows them, or are refused."""

import itertools
import re
import struct
import sys
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, PngImagePlugin
from scipy.spatial.transform import Rotation

import train_cogvideox as cog
from plaintrain.cogvideox import pose_files
from plaintrain.cogvideox.clip_lists import read_list
from plaintrain.decoding import first_frame, picture_size, read_frames, read_picture, video_length
from plaintrain.messages import UserError
from plaintrain.vlm import tiling
from plaintrain.vlm.conversations import Placeholder

import helpers
from helpers import clip_row, llava, open_cog, refusal, slow, write_rows

# ---- Making videos, and playing them ---------------------------------------------------------------------------------


def greys(levels):
    return [np.full((32, 48, 3), round(level), np.uint8) for level in levels]


def counting(count=60):
    """Frame n has brightness 4n."""
    return greys(range(0, 4 * count, 4))


def counted(images):
    return [round(np.asarray(image).mean() / 4) for image in images]


def encode(path, frames, codec="libx264", rate=10, times=None, key_every=20, b_frames=3, prepare=None, **options):
    """`times` are in seconds. `prepare` may change the stream before it opens."""
    options |= {"g": str(key_every), "bf": str(b_frames), "threads": "1"}
    if codec == "libx264":
        options |= {"crf": "8", "sc_threshold": "0", "b_strategy": "0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24" if pixels.itemsize == 1 else "rgb48le")
            if times:
                frame.pts, frame.time_base = round(1000 * times[number]), Fraction(1, 1000)
            if stream.codec_context.colorspace != 2:  # which stands for "not stated"
                coding = {"dst_colorspace": stream.codec_context.colorspace, "dst_color_range": "MPEG"}
                frame = frame.reformat(format=stream.pix_fmt, **coding)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_stream(source, path, start=0, packets=slice(None), **options):
    """As `ffmpeg -ss START -i source -c copy` does: in an MP4, an edit list hides the frames before `start`."""
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(video := old.streams.video[0], opaque=True)
        shift = round(start / video.time_base)
        for packet in [packet for packet in old.demux(video) if packet.size][packets]:
            packet.pts, packet.dts = (None if time is None else time - shift for time in (packet.pts, packet.dts))
            packet.stream = stream
            new.mux(packet)
    return path


def played(path):
    """A plain decode from the start."""
    with av.open(str(path)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def turned(degrees=0, **flips):
    return lambda stream: stream.set_display_rotation(degrees, **flips)


def with_settings(**values):
    def prepare(stream):
        for name, value in values.items():
            setattr(stream.codec_context, name, value)

    return prepare


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """The same 60 counting frames, stored and cut in many ways."""
    folder = tmp_path_factory.mktemp("recordings")
    for name in "uncut.mp4", "uncut.mkv", "stream.ts", "h264.avi":
        encode(folder / name, counting())
    for name, start in {"trimmed.mp4": 0.5, "trimmed_more.mp4": 1.5, "trimmed_last_key.mp4": 4.3}.items():
        copy_stream(folder / "uncut.mp4", folder / name, start)
    copy_stream(folder / "uncut.mp4", folder / "fragmented.mp4", movflags="frag_keyframe")
    copy_stream(folder / "stream.ts", folder / "joined_late.ts", packets=slice(7, None))
    return folder


FIRST_SHOWN = {
    "uncut.mp4": 0, "uncut.mkv": 0, "stream.ts": 0, "h264.avi": 0, "fragmented.mp4": 0,
    "trimmed.mp4": 5, "trimmed_more.mp4": 15, "trimmed_last_key.mp4": 43, "joined_late.ts": 20,
}  # fmt: skip


def plan_video(chat, path, *flags):
    """The Media, and the second that the model is told each of its frames is from."""
    ours = chat(*flags)
    (media,) = ours.read("x", llava("Hm?", "So", video=str(path)), Path()).media
    labels = re.findall(r"from (\d\d):(\d\d)", "".join(ours.spell_video(media, [])))
    return media, [60 * int(minutes) + int(seconds) for minutes, seconds in labels]


# ---- Which frames, and when ------------------------------------------------------------------------------------------


@pytest.mark.parametrize(("name", "first"), FIRST_SHOWN.items())
def test_media_frames_are_those_that_a_player_shows(recordings, name, first):
    assert video_length(recordings / name) == (60 - first, 10)
    assert counted(read_frames(recordings / name, range(9))) == list(range(first, first + 9))
    media = tiling.video_media(recordings / name, 32, 32, 1, tiling.FrameChoice(1, 64, 1))
    assert counted(tiling.decode(media)) == [first + n for n in media.frames] and first + media.frames[-1] == 59


CODECS = {
    "mp4": "libx264 libx265 mpeg4 libvpx-vp9",
    "mov": "libx264 mpeg4",
    "mkv": "libx264 libx265 mpeg4 libvpx",
    "webm": "libvpx libvpx-vp9",
    "ts": "libx264 libx265 mpeg2video",
    "avi": "libx264 mpeg4",
    "mpg": "mpeg2video",
    "flv": "libx264",
}
OPEN_GROUPS = {"libx264": {"x264-params": "open-gop=1"}}  # HEVC and MPEG-2 and 4 have them without being asked
QUICK = {"libx265": {"x265-params": "log-level=none:pools=none:frame-threads=1:scenecut=0", "preset": "ultrafast"}}
QUICK |= {codec: {"deadline": "realtime"} for codec in ("libvpx", "libvpx-vp9")}


def any_video(draw, folder):
    ending, codec = draw(st.sampled_from([(end, codec) for end in CODECS for codec in CODECS[end].split()]))
    length = draw(st.integers(12, 45))
    key_every = draw(st.sampled_from([5, 1, 2, 3, 8, 13, 100]))
    b_frames = 0 if "vpx" in codec or key_every < 5 else draw(st.sampled_from([2, 0, 1, 3]))
    options = QUICK.get(codec, {}) | (OPEN_GROUPS.get(codec, {}) if draw(st.booleans()) else {})
    scene = np.random.default_rng(0).integers(256, size=(8, 24, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    pan = [np.ascontiguousarray(scene[:, n : n + 128]) for n in range(length)]  # x265 crashes on narrow frames
    whole = encode(folder / f"whole.{ending}", pan, codec, 25, None, key_every, b_frames, **options)

    # A stream copy starts at a key frame, and may end anywhere.
    cut = draw(st.sampled_from(["start", "both ends", "nothing"]))
    if cut == "nothing" or ending == "mpg":
        return whole
    with av.open(str(whole)) as container:
        keys = [n for n, packet in enumerate(container.demux(video=0)) if packet.is_keyframe]
    start = draw(st.integers(0, length - 8))
    stop = draw(st.integers(start + 7, length)) if cut == "both ends" else None
    packets = slice(max(key for key in keys if key <= start), stop)
    if ending not in ("mp4", "mov"):
        return copy_stream(whole, folder / f"cut.{ending}", packets=packets)
    options = {"movflags": "frag_keyframe"} if draw(st.integers(0, 3)) == 3 else {}
    return copy_stream(whole, folder / f"cut.{ending}", start / 25, packets, **options)


def chosen_frames_equal_a_plain_decode(folder, draw):
    path = any_video(draw, folder)
    shown = played(path)
    assert video_length(path)[0] == len(shown)
    some = sorted(draw(st.lists(st.integers(0, len(shown) - 1), min_size=1, max_size=6)))
    for wanted in some, range(len(shown)), [len(shown) - 1]:
        assert list(read_frames(path, wanted)) == [shown[n] for n in wanted]


@slow
@settings(max_examples=60)
@given(st.data())
def test_media_chosen_frames_equal_those_of_a_plain_decode(tmp_path_factory, data):
    chosen_frames_equal_a_plain_decode(tmp_path_factory.mktemp("video"), data.draw)


@pytest.mark.parametrize("ending", ["mp4", "mkv", "ts"])
def test_media_at_a_variable_rate_each_label_is_its_frames_time(chat, tmp_path, ending):
    times = [n / 60 for n in range(120)] + [2 + n / 2 for n in range(16)]  # as a screen recorder writes
    path = encode(tmp_path / f"a.{ending}", greys(20 * time for time in times), rate=60, times=times)
    media, labels = plan_video(chat, path)
    real = [round(np.asarray(image).mean() / 20, 1) for image in tiling.decode(media)]
    on_screen = [max(time for time in times if time <= n / media.rate + 0.001) for n in media.frames]
    assert real == pytest.approx(on_screen, abs=0.1)  # a level of grey is 0.05 s
    assert labels == [int(time) for time in on_screen] == list(range(10))


def test_media_recordings_joined_end_to_end_play_one_after_the_other(recordings, tmp_path):
    (tmp_path / "twice.ts").write_bytes(2 * (recordings / "stream.ts").read_bytes())
    assert video_length(tmp_path / "twice.ts") == (120, 10)
    assert counted(read_frames(tmp_path / "twice.ts", [3, 59, 60, 110], 10)) == [3, 59, 0, 50]


def test_media_a_repeated_stamp_leaves_the_other_frames_their_times(tmp_path):
    times = [0, 0.1, 0.2, 0.3, 0.4, 5, 6]
    source = encode(tmp_path / "a.mkv", counting(7), times=times, b_frames=0)
    with av.open(str(source)) as old, av.open(str(tmp_path / "b.mkv"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in itertools.islice(old.demux(), 7):
            packet.pts = packet.dts = 100 if packet.pts == 200 else packet.pts
            packet.stream = stream
            new.mux(packet)
    assert counted(read_frames(tmp_path / "b.mkv", range(7), rate=1)) == [0, 4, 4, 4, 4, 5, 6]


def test_media_a_download_that_stopped_early_is_refused(recordings, tmp_path):
    whole = copy_stream(recordings / "uncut.mp4", tmp_path / "a.mp4", movflags="faststart").read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[:-400])
    with pytest.raises(UserError, match="cut short"):
        video_length(tmp_path / "a.mp4")
    with pytest.raises(UserError, match="ends after 45 frames"):
        list(read_frames(recordings / "trimmed_more.mp4", [45]))


@pytest.mark.parametrize("ending", ["gif", "webp", "png", "avif"])
def test_media_an_animation_is_a_video_that_keeps_its_times(chat, tmp_path, ending):
    first, *rest = map(Image.fromarray, counting(24))
    path = tmp_path / f"a.{ending}"
    first.save(path, save_all=True, append_images=rest, duration=[50] * 20 + [500] * 4, lossless=True, quality=100)
    media, labels = plan_video(chat, path)
    assert labels == [0, 1, 2] and counted(tiling.decode(media)) == [0, 20, 23]
    assert counted(read_frames(path, range(24))) == list(range(24))


@pytest.mark.parametrize("count", [1, 2, 30])
def test_media_a_list_of_frames_is_a_video_in_the_order_given(chat, tmp_path, count):
    names = [f"{count - n}.tif" for n in range(count)]
    for name, pixels in zip(names, counting(count), strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    args = chat("--max-frames 4").args
    media = tiling.plan_media(Placeholder("video", names), tmp_path, 1, 32, args)
    assert counted(tiling.decode(media)) == list(media.frames) == {1: [0], 2: [0, 1], 30: [1, 10, 19, 29]}[count]
    (tmp_path / "a.mp4").touch()
    faults = {"empty list": [], "no such file": [*names, "b.png"], "not a file name": [names], "a video": ["a.mp4"]}
    for message, bad in faults.items():
        with pytest.raises(UserError, match=message):
            tiling.plan_media(Placeholder("video", bad), tmp_path, 1, 32, args)


# ---- How a frame looks -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize(("ending", "degrees"), [("mp4", 0), ("mp4", 90), ("mkv", 0), ("ts", 0)])
def test_media_wide_pixels_are_stretched_so_that_a_disc_is_round(tmp_path, ending, degrees):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    y, x = np.mgrid[:64, :48]
    disc = (2 * (x - 23.5)) ** 2 + (y - 31.5) ** 2 < 14**2
    path = encode(tmp_path / f"a.{ending}", [np.dstack([255 * disc.astype(np.uint8)] * 3)] * 3, prepare=prepare)
    (frame,) = read_frames(path, [1])
    white = np.asarray(frame)[..., 0] > 128
    assert frame.size == ((64, 96) if degrees else (96, 64)) and white.any(0).sum() == white.any(1).sum() == 28


@pytest.mark.parametrize(("degrees", "is_mirrored"), list(itertools.product([0, 90, 180, 270], [False, True])))
def test_media_a_frame_is_turned_and_mirrored_as_its_file_says(tmp_path, degrees, is_mirrored):
    (marked,) = greys([0])
    marked[:8, :8] = 255
    (frame,) = read_frames(encode(tmp_path / "a.mp4", [marked] * 2, prepare=turned(degrees, hflip=is_mirrored)), [1])
    upright = np.rot90(marked, degrees // 90)
    assert np.array_equal(np.asarray(frame) > 128, (upright[:, ::-1] if is_mirrored else upright) > 128)


def pq_signal(nits):
    share = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * share) / (1 + 18.6875 * share)) ** 78.84375


def hlg_signal(nits):
    """For a screen of 1,000 nits."""
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 / luminance[..., None] ** (1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(("transfer", "signal_of"), [(16, pq_signal), (18, hlg_signal)])
def test_media_hdr_looks_like_the_same_scene_on_an_ordinary_screen(tmp_path, transfer, signal_of):
    # Paper white, sRGB's red in BT.2020's primaries, the grey that is 118 in sRGB, and a lamp.
    nits = 203 * np.array([[1, 1, 1], [0.6274, 0.0691, 0.0164], [0.18] * 3, [4] * 3])
    stripes = (65535 * signal_of(nits)).round().astype(np.uint16)[None].repeat(32, 0).repeat(16, 1)
    hdr = with_settings(pix_fmt="yuv420p10le", color_trc=transfer, color_primaries=9, colorspace=9, color_range=1)
    (frame,) = read_frames(encode(tmp_path / "a.mp4", [stripes] * 2, prepare=hdr), [1])
    white, red, grey, lamp = np.asarray(frame)[16, 8::16].astype(int)
    assert (white > 235).all() and (lamp > white + 8).all() and abs(grey - 118).max() <= 2
    assert red[0] > 235 and red[1:].max() < 20


# ---- Pictures --------------------------------------------------------------------------------------------------------

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))


@pytest.mark.parametrize(("kind", "black", "white"), [
    ("f4", 0, 1), ("f4", 0, 255), ("f4", -3, 900), ("i4", 0, 255), ("i4", 0, 65535), ("i4", 0, 2**31 - 1),
])  # fmt: skip
def test_media_a_float_or_32_bit_tiff_gives_its_ramp(tmp_path, kind, black, white):
    Image.fromarray((black + RAMP * (white - black)).astype(kind)).save(tmp_path / "a.tif")
    assert abs(np.asarray(read_picture(tmp_path / "a.tif")) - 255 * RAMP[..., None]).max() <= 1


def test_media_a_tiffs_sign_is_taken_from_its_header(tmp_path):
    import tifffile

    for kind in np.uint32, np.int32, np.int16:
        limits = np.iinfo(kind)
        tifffile.imwrite(tmp_path / "a.tif", (limits.min + RAMP * (limits.max - limits.min)).astype(kind))
        assert abs(np.asarray(read_picture(tmp_path / "a.tif")) - 255 * RAMP[..., None]).max() <= 1


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("ending", ["tif", "png", "jpg", "webp", "heic"])
def test_media_a_turned_pictures_size_is_that_of_its_pixels(tmp_path, ending):
    import pillow_heif

    stored = np.dstack([255 * RAMP] * 3).astype(np.uint8)
    for orientation, upright in {
        1: stored,
        3: np.rot90(stored, 2),
        6: np.rot90(stored, -1),
        8: np.rot90(stored),
    }.items():
        image = Image.fromarray(stored)
        writer = pillow_heif.from_pillow(image) if ending == "heic" else image
        writer.save(path := tmp_path / f"{orientation}.{ending}", exif=exif_of(orientation).tobytes())
        assert picture_size(path) == upright.shape[1::-1]
        assert abs(np.asarray(read_picture(path)).astype(int) - upright).mean() < 2


def test_media_a_pngs_size_is_known_without_decoding_it(tmp_path, monkeypatch):
    image = Image.new("RGB", (48, 32))
    image.save(tmp_path / "plain.png")
    image.save(tmp_path / "turned.png", exif=exif_of(6))
    plain = (tmp_path / "plain.png").read_bytes()
    chunk = b"eXIf" + exif_of(6).tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "late.png").write_bytes(plain[:-12] + chunk + plain[-12:])  # after the pixels
    assert picture_size(tmp_path / "late.png") == read_picture(tmp_path / "late.png").size == (32, 48)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    assert [picture_size(tmp_path / name) for name in ("plain.png", "turned.png")] == [(48, 32), (32, 48)]


def test_media_an_hdr_heic_is_tone_mapped_too(tmp_path):
    import pillow_heif

    grey = np.full((64, 64, 3), round(65535 * pq_signal(0.18 * 203)), np.uint16)
    colours = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (64, 64), grey.tobytes()).save(tmp_path / "a.heic", quality=-1, **colours)
    assert abs(np.asarray(read_picture(tmp_path / "a.heic")).astype(int) - 118).max() <= 2


def test_media_heic_without_its_library_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")  # phones do give them this ending
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    with pytest.raises(UserError, match=r"a\.jpg is a HEIC picture.*pip install pillow-heif"):
        picture_size(tmp_path / "a.jpg")


# ---- Cameras ---------------------------------------------------------------------------------------------------------


def rigid_motions():
    matrices = np.tile(np.eye(4), (9, 1, 1))
    matrices[:, :3, :3] = Rotation.random(9, 0).as_matrix()
    matrices[:, :3, 3] = np.random.default_rng(0).normal(size=(9, 3))
    return matrices


@pytest.mark.parametrize(("spoil", "message"), [
    (lambda m: m.transpose(0, 2, 1), "last row is not 0 0 0 1"),
    (lambda m: m[:, :3].transpose(0, 2, 1), "transposed"),
    (lambda m: m * [1, -1, 1, 1], "mirrors"),
    (lambda m: m * [1.02, 1.02, 1.02, 1], "scales or shears"),
    (lambda m: np.diag([500, 500, 1, 1]) @ m, "not a rotation"),
])  # fmt: skip
def test_media_a_camera_matrix_that_is_not_rigid_is_refused(spoil, message):
    with pytest.raises(UserError, match=message):
        pose_files.camera_of(clip_row("a.mp4", camera_extrinsics=spoil(rigid_motions())), Path())


def test_media_rounded_camera_matrices_are_still_rigid():
    exact = rigid_motions()
    for matrices in exact.round(3), exact.astype(np.float16), exact[:, :3], exact * [1, -1, -1, 1]:
        assert pose_files.camera_of(clip_row("a.mp4", camera_extrinsics=matrices), Path())[1] is matrices


def test_media_a_mirrored_camera_file_is_refused_for_generating_too(tmp_path):
    (tmp_path / "a.txt").write_text("0 0.5 0.8 0.5 0.5 0 0  -1 0 0 0  0 1 0 0  0 0 1 0\n" * 2)
    with pytest.raises(UserError, match=r"a\.txt holds a matrix that mirrors"):
        cog.poses_along(str(tmp_path / "a.txt"), 9, 1)


# ---- In the trainers -------------------------------------------------------------------------------------------------


@slow
def test_media_transposed_cameras_stop_a_run(video, recordings, tmp_path, capsys):
    row = clip_row(str(recordings / "uncut.mp4"), camera_extrinsics=rigid_motions().transpose(0, 2, 1).tolist())
    argv = video(tmp_path / "out", "--data", write_rows(tmp_path / "a.jsonl", [row]))
    assert "last row is not 0 0 0 1" in refusal(capsys, cog, argv)


@slow
def test_media_a_cut_clip_trains_on_the_frames_after_its_cut(pipelines, recordings, tmp_path):
    ours = open_cog(pipelines("1.5-i2v"), "--cache-dir", tmp_path)
    cache = cog.Cache(ours.pipe, ours.args, ours.mesh)
    seen = []
    encode_clip = cache.encode
    cache.encode = lambda vae, pixels, clip: seen.append(counted(pixels.unbind(1))) or encode_clip(vae, pixels, clip)
    listing = write_rows(tmp_path / "a.jsonl", [clip_row(str(recordings / name)) for name in FIRST_SHOWN])
    read_list([listing], "--data", cog.read_clip, cache, watch=lambda *files: None)
    assert seen == [list(range(first, first + 9)) for first in FIRST_SHOWN.values()]


def test_media_a_cover_is_not_the_video(tmp_path):
    def box(kind, content):
        return (8 + len(content)).to_bytes(4, "big") + kind + content

    film = helpers.save_video(tmp_path / "a.mp4", helpers.moving_frames(12)).read_bytes()
    Image.new("RGB", (48, 32), "green").save(tmp_path / "cover.jpg")
    art = box(b"covr", box(b"data", (13 << 32).to_bytes(8, "big") + (tmp_path / "cover.jpg").read_bytes()))
    handler = box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    tags = box(b"udta", box(b"meta", bytes(4) + handler + box(b"ilst", art)))
    frames, _, index = film.rpartition(b"moov")
    track = index.index(b"trak") - 4  # tags that come before it make the cover the first stream
    (tmp_path / "b.mp4").write_bytes(frames[:-4] + box(b"moov", index[:track] + tags + index[track:]))
    with av.open(str(tmp_path / "b.mp4")) as container:
        assert container.streams.video[0].codec.name == "mjpeg"
    plain, covered = (np.stack(list(read_frames(tmp_path / name, range(12)))) for name in ("a.mp4", "b.mp4"))
    assert (plain == covered).all()


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_media_a_colour_profile_is_applied(tmp_path, ending):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----", 1).replace(b"gXYZ", b"rXYZ", 1).replace(b"----", b"gXYZ", 1)
    for stored, shown in (profile, [200, 30, 90]), (swapped, [30, 200, 90]):  # there, red's primary is green
        Image.new("RGB", (16, 16), (200, 30, 90)).save(tmp_path / f"a.{ending}", icc_profile=stored, quality=100)
        assert read_picture(tmp_path / f"a.{ending}").getpixel((8, 8)) == pytest.approx(shown, abs=3)


@pytest.mark.parametrize("codec, pixels", [("prores_ks", "yuva444p10le"), ("qtrle", "argb"), ("png", "rgba")])
def test_media_a_transparent_video_is_on_white(tmp_path, codec, pixels):
    keyed = np.full((32, 48, 4), [0, 255, 0, 0], np.uint8)
    keyed[16:] = 255, 0, 0, 255
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream(codec, rate=8, width=48, height=32, pix_fmt=pixels)
        for frame in [av.VideoFrame.from_ndarray(keyed, format="rgba") for _ in range(3)] + [None]:
            container.mux(stream.encode(frame))
    (frame,) = read_frames(tmp_path / "a.mov", [1])
    assert frame.getpixel((4, 4)) == (255, 255, 255) and frame.getpixel((4, 28)) == pytest.approx((255, 0, 0), abs=3)


def test_media_a_png_may_hold_a_long_text(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "step " * 400_000, zip=True)
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png", pnginfo=notes)
    assert read_picture(tmp_path / "a.png").getpixel((0, 0)) == (255, 0, 0)


def test_media_unscaled_12_bit_values_are_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="12 of its 16 bits"):
        read_picture(tmp_path / "a.png")


def test_media_display_p3_that_a_heic_names_by_its_number_is_converted_too(tmp_path):
    import pillow_heif

    heic = pillow_heif.from_pillow(Image.new("RGB", (32, 32), (93, 197, 82)))
    heic.save(tmp_path / "a.heic", quality=-1, save_nclx_profile=True, color_primaries=12)
    assert first_frame(tmp_path / "a.heic").getpixel((9, 9)) == pytest.approx((23, 200, 61), abs=12)


def with_color_tag(path, primaries, transfer, pixels):
    if path.suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        Image.fromarray(pixels).save(path, pnginfo=chunks)
    elif path.suffix == ".avif":  # Pillow writes sRGB's numbers
        Image.fromarray(pixels).save(path, quality=100)
        tag = b"nclx" + bytes([0, primaries, 0, transfer])
        path.write_bytes(re.sub(b"(?s)nclx....", lambda _: tag, path.read_bytes(), count=1))
    else:
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate=8, width=32, height=32)
            stream.codec_context.color_primaries = primaries
            stream.codec_context.color_trc = transfer
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")), *stream.encode()])
    return path


@pytest.mark.parametrize("name", ["a.png", "a.avif", "a.mp4"])
@pytest.mark.parametrize("primaries, transfer, stored, shown", [
    (1, 13, (93, 197, 82), (93, 197, 82)),
    (12, 13, (93, 197, 82), (23, 200, 61)),  # Display P3, as Little CMS converts it
    (9, 1, (208, 74, 34), (255, 0, 0)),  # by BT.2087, sRGB's red is 0.627, 0.069 and 0.016 of BT.2020's light
    (9, 16, (97, 97, 97), (100, 100, 100)),  # by BT.2408, PQ's 38% is 26 nits, an eighth of white
])  # fmt: skip
def test_media_colors_that_are_named_by_their_numbers_are_converted(tmp_path, name, primaries, transfer, stored, shown):
    path = with_color_tag(tmp_path / name, primaries, transfer, np.full((32, 32, 3), stored, np.uint8))
    assert first_frame(path).getpixel((9, 9)) == pytest.approx(shown, abs=12)
