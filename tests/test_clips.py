"""A video trainer's own clips: folders, frame rates, windows, buckets, pictures, a long list, and fewer bits."""

import io
import json
import re
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import train_cogvideox as cog
from plaintrain import quantized
from plaintrain.checkpoints import stored_flags
from plaintrain.cogvideox import clip_lists
from plaintrain.cogvideox.clips import WINDOW, TooShort, cut
from plaintrain.decoding import read_frames, write_video
from plaintrain.messages import UserError
from plaintrain.reading import read_json
from plaintrain.rows import names_a_span

from helpers import (
    assert_same_run,
    clip_row,
    final,
    metric,
    open_cog,
    refusal,
    relative_error,
    run_ranks,
    save_video,
    slow,
    words,
    write_rows,
)

CAPTIONS = {"a": "a red ball", "b": "the quiet room", "test": "café, over the floor"}


@pytest.fixture
def lora(video):
    """The `video` flags for a LoRA, with no held-out data."""

    def flags(out, data, *more):
        argv = video(out, "--lora-rank 2 --steps 2 --data", data, *more)
        at = argv.index("--val-data")
        return argv[:at] + argv[at + 2 :]

    return flags


def copy_videos(source, folder):
    folder.mkdir(parents=True)
    for name, original in zip(CAPTIONS, ("a", "b", "tall"), strict=True):
        shutil.copy(source.parent / f"{original}.mp4", folder / f"{name}.mp4")
    return folder


def write_layout(layout, folder):
    if layout == "beside":
        (folder / "a.txt").write_text(CAPTIONS["a"] + "\r\n", encoding="utf-8-sig")
        (folder / "b.TXT").write_text(CAPTIONS["b"], encoding="utf-16")
        (folder / "test.mp4.txt").write_text(CAPTIONS["test"], encoding="utf-8")
        (folder / "a.info.json").write_text('{"title": "a download\'s notes"}')
        Image.new("RGB", (8, 8)).save(folder / "a.jpg")
    elif layout in ("two files", "videos.txt"):
        (folder / "prompts.txt").write_text("\n\n".join(CAPTIONS.values()), encoding="utf-8")
        (folder / "videos.txt").write_text("".join(f".\\{name}.mp4\r\n" for name in CAPTIONS))
    elif layout == "videofolder":
        lines = [f'{name}.mp4;"{text}"\n' for name, text in CAPTIONS.items()]
        (folder / "metadata.csv").write_text("file_name;text\n" + "".join(lines), encoding="utf-8")
    elif layout == "webdataset":
        with tarfile.open(folder / "shard.tar", "w") as archive:
            for name, text in CAPTIONS.items():
                archive.add(folder / f"{name}.mp4", f"{name}.mp4")
                member = tarfile.TarInfo(f"{name}.txt")
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
    return folder / layout if layout == "videos.txt" else folder


def test_clips_each_layout_gives_the_plain_lists_losses(lora, clips, tmp_path):
    rows = [{"video_path": f"{name}.mp4", "caption": text} for name, text in CAPTIONS.items()]
    cog.main(lora(tmp_path / "plain", write_rows(copy_videos(clips, tmp_path / "list") / "list.jsonl", rows)))
    for layout in "beside", "two files", "videos.txt", "videofolder", "webdataset":
        data = write_layout(layout, copy_videos(clips, tmp_path / layout / "data"))
        cog.main(lora(tmp_path / layout / "out", data))
        assert_same_run(tmp_path / layout / "out", tmp_path / "plain")
        identities = (
            read_json(final(run) / "trainer_state.json") for run in (tmp_path / layout / "out", tmp_path / "plain")
        )
        assert len({state["identity"]["the clips' captions"] for state in identities}) == 1


@pytest.mark.parametrize(("files", "flags", "message"), [
    ({}, "--lora-rank 2", r"a\.mp4: it has no caption; put one in a\.txt"),
    (dict.fromkeys(["a.txt", "b.txt", "test.txt"], "x"), "", "--training-type lora"),
    (dict.fromkeys(["a.txt", "b.txt", "test.txt"], "url\n" + "0.5 " * 19), "--lora-rank 2", "holds poses"),
    ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "one\ntwo\nand more"}, "--lora-rank 2", "2 lines .* prompts.txt 3"),
    ({"videos.txt": "a.mp4"}, "--lora-rank 2", "must lie side by side"),
])  # fmt: skip
def test_clips_a_folder_that_cannot_be_read_says_why(video, clips, tmp_path, capsys, files, flags, message):
    folder = copy_videos(clips, tmp_path / "data")
    for name, text in files.items():
        (folder / name).write_text(text)
    assert re.search(message, refusal(capsys, cog, video(tmp_path / "out", flags, "--data", folder)))


# ---- Time and shapes -------------------------------------------------------------------------------------------------


def film(path, rate, seconds, size=(32, 48)):
    """One scene at any rate: it brightens by 60 levels a second, while the camera slides by 1."""
    times = np.arange(round(rate * seconds)) / rate
    save_video(
        path, np.ones((1, *size, 3), np.uint8) * (20 + 60 * times).round().astype(np.uint8)[:, None, None, None], rate
    )
    extrinsics = np.tile(np.eye(4), (len(times), 1, 1))
    extrinsics[:, 0, 3] = -times
    extrinsics[:, 1, 3] = -(times**2)
    return clip_row(path.name, camera_extrinsics=extrinsics.tolist())


def open_clips(pipelines, data, *flags):
    files = "--model", pipelines("1.5-i2v"), "--data", data, "--cache-dir", data.parent / "cache"
    args = cog.parse_args(words(*files, "--train-resolution 9x32x48", *flags))
    pipe = cog.files.open_given_pipeline(args)
    cog.flags.choose_defaults(args, pipe)
    cache = cog.Cache(pipe, args, cog.dist.Mesh())
    train, val, _ = cog.load_data(cache, args, cache.mesh)
    return SimpleNamespace(train=train, val=val, cache=cache, args=args)


def seconds_shown(cache, clip):
    return (cache.pixels(clip).float().mean((0, 2, 3)).numpy() - 20) / 60


@pytest.mark.parametrize(("fps", "slack"), [(6, 0), (8, 0.5)])  # in frames: at 8, the nearest is not on the tick
def test_clips_films_at_24_30_and_60_give_the_same_frames_and_poses(pipelines, tmp_path, capsys, fps, slack):
    rows = [film(tmp_path / f"{rate}.mp4", rate, 1.5) for rate in (24, 30, 60)]
    found = open_clips(pipelines, write_rows(tmp_path / "a.jsonl", rows), "--fps", fps)
    assert len(found.train) == 3 and "frames a second" not in capsys.readouterr().err
    for clip in found.train:
        assert clip.poses[:, 0, 3] == pytest.approx(np.arange(9) / fps, abs=slack / clip.rate + 1e-6)
        assert seconds_shown(found.cache, clip) == pytest.approx(clip.poses[:, 0, 3], abs=2 / 60)


def test_clips_rates_that_differ_draw_a_warning_at_every_start(pipelines, tmp_path, capsys):
    rows = {rate: film(tmp_path / f"{rate}.mp4", rate, 1) for rate in (10, 16, 60)}
    for rates, flags, warning in [
        ([16], "", None),
        ([16, 60], "", None),
        ([60], "--fps all", "have 60 frames a second.*this model's 16"),
        ([10, 60], "--fps all", "from 10 to 60"),
        ([10], "--fps 16", "repeats frames"),
    ]:
        data = write_rows(tmp_path / "a.jsonl", [rows[rate] for rate in rates])
        for _ in "cold", "warm":
            open_clips(pipelines, data, flags)
            said = re.sub("warning: .* captions are cut.*", "", capsys.readouterr().err)
            assert len(re.findall(warning, said)) == 1 if warning else "warning" not in said


def test_clips_windows_spread_over_a_video_and_are_held_out_together(pipelines, tmp_path):
    rows = [film(tmp_path / "long.mp4", 16, 3), film(tmp_path / "short.mp4", 16, 1.25)]
    found = open_clips(pipelines, write_rows(tmp_path / "a.jsonl", rows), "--windows 3 --val-fraction 0.5")
    by_video = {part[0].video.name: list(part) for part in (found.train, found.val)}
    for name, starts in {"long.mp4": [0, 19, 39], "short.mp4": [0, 11]}.items():
        for clip, start in zip(by_video[name], starts, strict=True):
            times = (start + np.arange(9)) / 16
            assert seconds_shown(found.cache, clip) == pytest.approx(times, abs=2 / 60)
            assert clip.poses[:, 1, 3] == pytest.approx(times**2 - times[0] ** 2, abs=1e-5)
    assert len(list(tmp_path.glob("cache/v2/latents/*.safetensors"))) == 5


SHAPES = st.tuples(st.sampled_from([1, 9, 17, 49]), st.sampled_from([32, 64, 96]), st.sampled_from([32, 64, 96]))


@given(st.lists(SHAPES, min_size=1, max_size=4), st.integers(2, 120), st.integers(20, 99), st.integers(1, 5))
def test_clips_any_cut_fits_its_video_and_windows_never_overlap(shapes, length, side, windows):
    args = SimpleNamespace(buckets=shapes, fps=None, windows=windows, allow_switch_hw=False, keep_aspect_ratio=True)
    facts, used = {"frames": length, "size": (side, 70)}, set()
    long_enough = [shape for shape in shapes if shape[0] <= length]
    if not long_enough:
        with pytest.raises(TooShort):
            cut(Path("a.mp4"), facts, None, {}, args)
        return
    for window in range(windows):
        crop, frames = cut(Path("a.mp4"), facts, None, {WINDOW: window}, args)
        assert (len(frames), crop.height, crop.width) in long_enough and frames[-1] < length
        used.add(tuple(frames))
    assert len({n for frames in used for n in frames}) == len(used) * len(frames)
    assert len(used) == min(windows, length // len(frames))
    if any(F > 1 and H <= 70 and side >= W for F, H, W in long_enough):
        assert len(frames) > 1 and crop.height <= 70 and crop.width <= side


@pytest.fixture
def mixed(tmp_path):
    """Long and short, wide and tall, and a picture that lies on its side."""
    (folder := tmp_path / "mixed").mkdir()
    for name, seconds, size in ("long", 1.25, (64, 96)), ("short", 0.75, (64, 96)), ("tall", 1.25, (96, 64)):
        film(folder / f"{name}.mp4", 16, seconds, size)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (96, 64), "red").save(folder / "still.jpg", exif=exif)
    for name in "long", "short", "tall", "still":
        (folder / f"{name}.txt").write_text(name)
    return folder


BUCKETS = "--train-resolution 9x32x48 17x32x48 9x48x32 9x128x192"


def test_clips_go_to_the_nearest_shape_that_they_fill_and_train_in_any_batch(lora, pipelines, mixed, tmp_path):
    found = open_clips(pipelines, mixed, "--lora-rank 2", BUCKETS)
    shapes = {clip.caption: clip.shape for clip in found.train}
    assert shapes == {"long": (17, 32, 48), "short": (9, 32, 48), "tall": (9, 48, 32), "still": (1, 48, 32)}
    cog.main(lora(tmp_path / "four", mixed, BUCKETS, "--batch-size 4"))
    cog.main(lora(tmp_path / "one", mixed, BUCKETS, "--batch-size 1 --grad-accum 4"))
    assert_same_run(tmp_path / "four", tmp_path / "one")
    assert metric(tmp_path / "four", "tokens")[0] == (3 + 2 + 2 + 1) * 6

    cog.main(lora(tmp_path / "single", mixed, "--batch-size 4"))  # and the picture is then a second shape
    notes = read_json(final(tmp_path / "single") / "plaintrain.json")
    assert notes["train_resolution"] == [9, 32, 48] and "buckets" not in notes


def test_clips_a_checkpoint_of_one_shape_does_not_take_its_bases_buckets(pipelines, mixed, tmp_path):
    common = words("--steps 1 --dtype fp32 --data", mixed, "--cache-dir", tmp_path, "--out-dir")
    cog.main(words(common, tmp_path / "base", "--training-type sft", BUCKETS, "--model", pipelines("1.5-i2v")))
    cog.main(words(common, tmp_path / "lora", "--lora-rank 2 --train-resolution 9x32x48 --model", tmp_path / "base"))
    flags = stored_flags(cog.main(words(common, tmp_path / "more", "--model", tmp_path / "lora")).checkpoint)
    assert flags["train_resolution"] == [9, 32, 48] and not flags["buckets"]


@slow
def test_clips_buckets_and_caption_dropout_agree_on_two_ranks(lora, mixed, tmp_path):
    flags = BUCKETS, "--windows 2 --caption-dropout 0.5 --steps 3 --bits 4"
    cog.main(lora(tmp_path / "one", mixed, *flags, "--batch-size 4"))
    run_ranks(2, cog, lora(tmp_path / "two", mixed, *flags, "--shard full --cache-dir", tmp_path / "cold"))
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)


def test_clips_a_dropped_caption_is_the_empty_one(lora, clips, tmp_path):
    rows = [json.loads(line) | {"long_caption": ""} for line in clips.read_text().splitlines()]
    cog.main(lora(tmp_path / "blank", write_rows(tmp_path / "a.jsonl", rows), "--data-root", clips.parent))
    cog.main(lora(tmp_path / "dropped", clips, "--caption-dropout 0.999999"))
    assert_same_run(tmp_path / "dropped", tmp_path / "blank")
    batch = cog.Batch(None, None, torch.ones(2000, 1), None, None, list(range(2000)))
    assert cog.drop_captions(batch, torch.zeros(1), 0.2, "seed").texts.mean() == pytest.approx(0.8, abs=0.03)


# ---- A long list -----------------------------------------------------------------------------------------------------


def test_clips_a_warm_start_reads_no_row_until_a_file_changes(pipelines, tmp_path, monkeypatch):
    rows = [film(tmp_path / "a.mp4", 16, 1), film(tmp_path / "b.mp4", 16, 1), clip_row("late.mp4", poses=16)]
    data, reads = write_rows(tmp_path / "a.jsonl", rows), mock.Mock(wraps=clip_lists.rows_of)
    monkeypatch.setattr(clip_lists, "rows_of", reads)

    def start(*flags):
        reads.reset_mock()
        return [(*x[:5], x.poses.tolist()) for x in open_clips(pipelines, data, *flags).train], reads.called

    cold, _ = start()
    assert start() == (cold, False) and len(cold) == 2
    assert start("--enable-align-factor")[0] != cold and start() == (cold, False)
    next(tmp_path.glob("cache/v2/texts/*.safetensors")).unlink()
    assert start() == (cold, True) and len(list(tmp_path.glob("cache/v2/texts/*.safetensors"))) == 1
    film(tmp_path / "late.mp4", 16, 1)
    assert len(start()[0]) == 3
    film(tmp_path / "a.mp4", 16, 1, (64, 96))
    assert start()[0][0] != cold[0]
    for index in set(tmp_path.glob("cache/v2/clips/*")) - set(tmp_path.glob("cache/v2/clips/*.json")):
        index.write_bytes(index.read_bytes()[::-1])
    assert start()[0][1] == cold[1] and not start()[1]


def test_clips_a_programs_own_reader_is_called_at_every_start(pipelines, tmp_path, monkeypatch):
    data, read_clip = write_rows(tmp_path / "a.jsonl", [film(tmp_path / "a.mp4", 16, 1)]), cog.read_clip
    open_clips(pipelines, data)
    for text in "one", "two":
        monkeypatch.setattr(cog, "read_clip", lambda *given, text=text: read_clip(*given)._replace(caption=text))
        assert open_clips(pipelines, data).train[0].caption == text


# ---- Fewer bits, and what is written ---------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize(("bits", "kind", "flags"), [(4, "nf4", "--lora-rank 2"), (8, "int8", "")])
def test_clips_a_quantised_base_trains_as_its_rounded_weights_do(video, pipelines, tmp_path, capsys, bits, kind, flags):
    shutil.copytree(pipelines("1.5-i2v"), rounded := tmp_path / "rounded")
    for file in rounded.glob("transformer/*.safetensors"):
        weights = load_file(file)
        for name, x in weights.items():
            if name.startswith("transformer_blocks") and x.ndim == 2:
                layer = quantized.Quantized(torch.nn.Linear(*x.shape[::-1]), kind)
                weights[name] = quantized.dequantize(layer.quantize(x), *layer.layout).contiguous()
        save_file(weights, file)
    cog.main(video(tmp_path / "plain", flags, "--model", rounded))
    cog.main(video(tmp_path / "bits", flags, "--recompute --bits", bits))
    assert_same_run(tmp_path / "bits", tmp_path / "plain", 1e-4)
    assert open_cog(tmp_path / "bits").args.bits == bits
    assert "--training-type lora" in refusal(capsys, cog, video(tmp_path / "sft", "--training-type sft --bits", bits))


def test_clips_the_feed_forward_gives_the_same_in_pieces():
    layer, x = cog.FeedForward(8).double(), torch.randn(2, 11, 8).double().requires_grad_()
    whole = layer(x)
    layer.at_once = 4
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])] for y in (layer(x), whole)))


def test_clips_a_loras_strength_is_diffusers(video, pipelines, tmp_path):
    from diffusers import DiffusionPipeline

    cog.main(video(tmp_path, "--lora-rank 2 --lr 0.1 --model", pipelines("2b")))
    theirs = DiffusionPipeline.from_pretrained(pipelines("2b"))
    theirs.load_lora_weights(final(tmp_path))
    inputs = torch.randn(1, 3, 4, 4, 6), torch.randn(1, 20, 32), torch.tensor([500])
    half = theirs.transformer(*inputs, attention_kwargs={"scale": 0.5}).sample
    assert relative_error(open_cog(tmp_path, "--lora-scale 0.5").model(*inputs), half) < 1e-4
    assert relative_error(open_cog(tmp_path).model(*inputs), half) > 1e-3


def test_clips_a_written_video_is_coded_and_tagged_as_bt_709(tmp_path):
    r, g, b = colour = np.array([200, 40, 90])
    write_video(tmp_path / "a.mp4", np.full((3, 32, 32, 3), colour, np.uint8), 8)
    with av.open(tmp_path / "a.mp4") as container:
        frame = next(container.decode())
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
    assert frame.to_ndarray()[0, 0] == pytest.approx(16 + 219 / 255 * (0.2126 * r + 0.7152 * g + 0.0722 * b), abs=1)
    assert np.abs(np.asarray(next(read_frames(tmp_path / "a.mp4", [0]))) - colour).max() <= 3


@pytest.mark.parametrize("rate, seconds, taken", [
    (8, 2, range(9)), (16, 1, range(9)), (32, 1, range(0, 18, 2)), (48, 1, range(0, 27, 3)),
    (60, 1, [0, 4, 7, 11, 15, 19, 22, 26, 30]), (50, 0.34, range(0, 17, 2)), (60, 0.15, range(9)),
])  # fmt: skip
def test_clips_a_faster_video_is_thinned_to_the_models_rate_as_far_as_it_lasts(
    pipelines, tmp_path, rate, seconds, taken
):
    data = write_rows(tmp_path / "a.jsonl", [film(tmp_path / "a.mp4", rate, seconds)])
    (clip,) = open_clips(pipelines, data).train
    assert list(clip.frames or range(9)) == list(taken)
    assert clip.poses[:, 0, 3].tolist() == pytest.approx([frame / rate for frame in taken], abs=1e-5)
    (every,) = open_clips(pipelines, data, "--fps all").train
    assert list(every.frames or range(9)) == list(range(9))


def test_clips_a_rows_span_is_where_its_frames_come_from(pipelines, tmp_path):
    row = film(tmp_path / "a.mp4", 8, 3.5)
    (clip,) = open_clips(
        pipelines, write_rows(tmp_path / "a.jsonl", [row | {"start_time": 2, "end_time": "3.5"}])
    ).train
    assert list(clip.frames) == list(range(16, 25))
    for span, message in ({"start_time": 30, "end_time": 32}, "no span from 30"), ({"start_frame": 4}, "start_frame"):
        with pytest.raises(UserError, match=message):
            open_clips(pipelines, write_rows(tmp_path / "b.jsonl", [row | span]))


@pytest.mark.parametrize("poses", [12, 48])
def test_clips_poses_at_another_rate_than_the_frames_are_refused(pipelines, tmp_path, poses):
    film(tmp_path / "a.mp4", 16, 1.5)
    with pytest.raises(UserError, match=f"24 frames, but {poses} poses"):
        open_clips(pipelines, write_rows(tmp_path / "a.jsonl", [clip_row("a.mp4", poses=poses)]))


def test_clips_a_screen_recording_is_thinned_whatever_its_pauses(pipelines, tmp_path):
    import av

    with av.open(str(tmp_path / "a.mp4"), "w") as container:  # 2 s at 60 frames a second, and then 6 s at one
        stream = container.add_stream("libx264", rate=60, width=48, height=32)
        for tick in [*range(120), *range(120, 480, 60)]:
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 48, 3), np.uint8), format="rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    data = write_rows(tmp_path / "a.jsonl", [{"video": "a.mp4", "caption": "a"}])
    (clip,) = open_clips(pipelines, data, "--lora-rank 2").train
    assert clip.frames == pytest.approx(np.arange(9) * 60 / 16, abs=0.51)


@pytest.mark.parametrize("name", ["startTime", "start_ms", "span_start", "timestamp"])
def test_clips_a_span_under_another_name_is_refused(pipelines, clips, tmp_path, name):
    assert names_a_span("timestamps", "00:01-00:05")
    data = write_rows(tmp_path / "a.jsonl", [clip_row(str(clips.parent / "a.mp4")) | {name: [0, 1]}])
    with pytest.raises(UserError, match="start_time and end_time"):
        open_clips(pipelines, data)
