"""Whether a camera is followed, the page of clips, merging and stacking adapters, lists of prompts, moves in a row."""

import runpy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import train_cogvideox as cog
from plaintrain.cogvideox import tracking
from plaintrain.decoding import read_frames
from plaintrain.reading import read_json, write_json

from helpers import ROOT, Page, clip_row, metric, moving_frames, refusal, save_video, slow, words, write_rows


def sheet(folder, number=0):
    return np.asarray(Image.open(folder / f"samples/video-{number}.png")).astype(int)


@pytest.fixture
def generate(clips, tmp_path):
    """Flags -> the folder of their videos."""

    def run(*flags):
        out = tmp_path / f"videos-{len(list(tmp_path.glob('videos-*')))}"
        small = "--dtype fp32 --sampling-steps 2 --train-resolution 9x32x48 --out-dir", out
        prompt = [] if "--prompt-file" in flags else ["--prompt", "hello"]
        cog.main(words(*small, prompt, "--image", clips.parent / "cat.png", *flags))
        return out

    return run


# ---- Scores ----------------------------------------------------------------------------------------------------------


def test_video_tools_distances_are_opencvs_sampson_distance_and_zero_for_still_points():
    import cv2

    draw = np.random.default_rng(0)
    K = np.array([[300.0, 0, 160], [0, 280, 120], [0, 0, 1]])
    points = draw.uniform([-1, -1, 3], [1, 1, 6], (40, 3))

    def seen(motion):
        image = (points @ motion[:3, :3].T + motion[:3, 3]) @ K.T
        return image[:, :2] / image[:, 2:]

    first = seen(np.eye(4))
    for move in cog.MOVES:
        motion = cog.named_path(move, 2)[1].inverse().numpy()
        assert tracking.distances(first, seen(motion), motion, K)[0] == pytest.approx(0, abs=1e-4), move
    motion = cog.named_path("orbit-left", 2)[1].inverse().numpy()
    fundamental, _ = cv2.findFundamentalMat(first, seen(motion), cv2.FM_8POINT)
    now = seen(motion) + draw.normal(size=(40, 2))
    theirs = [
        cv2.sampsonDistance(np.append(a, 1), np.append(b, 1), fundamental) for a, b in zip(first, now, strict=True)
    ]
    assert tracking.distances(first, now, motion, K)[0] == pytest.approx(np.sqrt(theirs), abs=1e-3)


@pytest.mark.parametrize("move, others", [
    ("pan-left", "pan-right pan-up zoom-in"), ("zoom-in", "zoom-out pan-left"), ("turn-left", "turn-right pan-up"),
])  # fmt: skip
def test_video_tools_a_true_clip_scores_best_on_its_own_path(move, others):
    toy = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/camera_toy.py")))
    pixels = toy.render(7, cog.named_path(move, 9)).permute(3, 0, 1, 2) / 127.5 - 1
    lens = torch.tensor([toy.FOCAL * toy.W, toy.FOCAL * toy.W, toy.W / 2, toy.H / 2])
    right, *wrong = (tracking.score(pixels, cog.named_path(x, 9), lens)["sampson"] for x in [move, *others.split()])
    assert right < 0.5 and 3 * right < min(wrong)


def test_video_tools_a_video_that_falls_apart_says_how_little_was_tracked(capsys):
    texture = torch.rand(3, 1, 8, 12, generator=torch.Generator().manual_seed(0))
    still = (2 * torch.nn.functional.interpolate(texture, scale_factor=4) - 1).repeat(1, 9, 1, 1)
    videos = {"whole": still, "cut": still * (torch.arange(9) < 3)[:, None, None], "blank": still * 0}
    path, lens = cog.named_path("pan-left", 9), torch.tensor([40.0, 40, 24, 16])
    scores = {name: tracking.score(pixels, path, lens) for name, pixels in videos.items()}
    assert [score["tracked"] for score in scores.values()] == [1, 2 / 8, 0]
    assert tracking.report(scores)["tracked"] == pytest.approx(1.25 / 3) and "blank: " in capsys.readouterr().out


def test_video_tools_the_camera_gap_is_the_loss_with_the_cameras_swapped_less_the_true_one(video, clips, tmp_path):
    trained = cog.main(video(tmp_path / "run", "--lr 0.2 --steps 3"))  # enough for the camera to matter
    assert metric(trained.folder, "val_camera_gap")[0] == 0  # a new branch does nothing

    def scores(*moves):
        rows = [clip_row(str(clips.parent / "a.mp4"), move, long_caption="a room") for move in moves]
        flags = "--model", trained.checkpoint, "--val-data", write_rows(tmp_path / f"{moves[0]}.jsonl", rows)
        return cog.main(video(tmp_path / moves[0], "--eval-only", *flags)).metrics[0]

    true, swapped = scores("pan-left", "zoom-in"), scores("zoom-in", "pan-left")
    gap = swapped["val_loss"] - true["val_loss"]
    assert true["val_camera_gap"] == pytest.approx(gap, abs=1e-6) and abs(gap) > 1e-5


def test_video_tools_a_lone_held_out_clip_borrows_a_training_clips_camera(video, clips, tmp_path):
    def alone(move):
        return write_rows(tmp_path / f"{move}.jsonl", [clip_row(str(clips.parent / "a.mp4"), move, long_caption="a")])

    trained = cog.main(video(tmp_path / "run", "--lr 0.05 --steps 4 --val-data", alone("turn-left")))
    flags = "--eval-only --model", trained.checkpoint, "--val-data", alone("zoom-in")  # the first training clip's
    gap = cog.main(video(tmp_path / "other", *flags)).metrics[0]["val_loss"] - trained.metrics[-1]["val_loss"]
    assert trained.metrics[-1]["val_camera_gap"] == pytest.approx(gap, abs=1e-6) and abs(gap) > 1e-5


def test_video_tools_a_validation_video_has_the_true_clip_on_its_right(video, tmp_path):
    save_video(tmp_path / "a.mp4", moving_frames(9))
    data = write_rows(tmp_path / "one.jsonl", [clip_row("a.mp4", poses=9)])
    flags = "--steps 1 --sampling-steps 2 --do-validation --data", data, "--val-data", data
    result = cog.main(video(tmp_path / "out", *flags))
    ours = np.asarray(Image.open(next(result.folder.glob("samples/*.png"))))
    assert (ours[:32, 48:96] == np.asarray(next(iter(read_frames(tmp_path / "a.mp4", [0]))))).all()


# ---- The page of clips -----------------------------------------------------------------------------------------------


def test_video_tools_the_preview_shows_clips_and_where_captions_are_cut_as_text(video, clips, tmp_path, capsys):
    long = "<script>alert(1)</script> " + "a red ball " * 20
    rows = [clip_row(str(clips.parent / "a.mp4"), long_caption=caption) for caption in ("a", long)]
    argv = video(
        tmp_path / "out", "--data", write_rows(tmp_path / "<i>.jsonl", rows), "--cache-dir", tmp_path / "cache"
    )
    cog.main([*argv, "--preview"])
    page = Page(tmp_path / "out/preview.html")
    assert not {"script", "i"} & set(page.tags) and (page.tags.count("img"), page.tags.count("svg")) == (12, 2)
    assert long.strip() in "".join(page.texts) and long.strip() not in page.texts
    assert "1 of 2 captions are cut" in capsys.readouterr().out and not list(tmp_path.glob("cache/**/*.safetensors"))
    cog.main(words(argv, "--steps 1"))  # the page is in no run's way
    assert "1 of 2 captions are cut" in capsys.readouterr().err


# ---- Adapters --------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def lora(video, scratch):
    return cog.main(video(scratch / "video-lora", "--lora-rank 2 --lora-alpha 8 --lr 0.05")).checkpoint


def test_video_tools_merging_equals_diffusers_fusing(lora, pipelines, generate, tmp_path, capsys):
    from diffusers import CogVideoXImageToVideoPipeline, CogVideoXTransformer3DModel

    cog.main(words("--merge --model", lora, "--out-dir", tmp_path / "merged"))
    theirs = CogVideoXImageToVideoPipeline.from_pretrained(pipelines("1.5-i2v"), text_encoder=None, tokenizer=None)
    theirs.load_lora_weights(lora)
    theirs.fuse_lora()
    theirs.unload_lora_weights()
    ours = CogVideoXTransformer3DModel.from_pretrained(tmp_path / "merged")
    assert_close(ours.state_dict(), theirs.transformer.state_dict())
    assert abs(sheet(generate("--model", tmp_path / "merged")) - sheet(generate("--model", lora))).max() <= 1
    assert "new or empty" in refusal(capsys, cog, words("--merge --model", lora, "--out-dir", tmp_path / "merged"))
    assert "needs a LoRA" in refusal(
        capsys, cog, words("--merge --model", pipelines("1.5-i2v"), "--out-dir", tmp_path / "x")
    )


@slow
def test_video_tools_a_branch_on_a_lora_equals_one_on_the_merged_model(video, lora, generate, tmp_path, capsys):
    cog.main(words("--merge --model", lora, "--out-dir", tmp_path / "merged"))
    flags = "--training-type controlnetxs --lr 0.05 --model"
    on_lora = cog.main(video(tmp_path / "on-lora", flags, lora))
    on_merged = cog.main(video(tmp_path / "on-merged", flags, tmp_path / "merged"))
    assert metric(on_lora.folder) == pytest.approx(metric(on_merged.folder), rel=1e-4)
    assert abs(sheet(generate("--model", on_lora.folder)) - sheet(generate("--model", on_merged.folder))).max() <= 1

    branch = cog.main(video(tmp_path / "branch", "--lr 0.05")).checkpoint  # one that has never met the LoRA
    wanted = sheet(generate("--model", tmp_path / "merged", "--adapter", branch))
    for first, second in (lora, branch), (branch, lora):
        assert abs(sheet(generate("--model", first, "--adapter", second)) - wanted).max() <= 1
    assert min(abs(sheet(generate("--model", alone)) - wanted).max() for alone in (lora, branch)) > 1

    weakened = sheet(generate("--model", on_lora.folder, "--lora-scale 0"))
    assert abs(weakened - sheet(generate("--model", on_lora.folder))).max() > 1
    steps = [video(tmp_path / x, "--steps 1 --model", on_lora.folder, "--lora-scale", x) for x in ("1", "0.3")]
    assert metric(cog.main(steps[0]).folder) == metric(cog.main(steps[1]).folder)  # in training it has no say
    for pair, cause in ((branch, lora), "could not find this LoRA"), ((on_lora.folder, lora), "its LoRA already"):
        assert cause in refusal(capsys, cog, video(tmp_path / "out", "--model", pair[0], "--adapter", pair[1]))


def test_video_tools_a_run_keeps_hold_of_an_adapter_that_is_named_by_its_file(video, lora, tmp_path):
    given = shutil.copytree(lora, tmp_path / "other/checkpoint-3") / "pytorch_lora_weights.safetensors"
    unbroken = cog.main(video(tmp_path / "a", "--steps 2 --save-every 1 --adapter", given))
    shutil.rmtree(tmp_path / "other")
    shutil.rmtree(unbroken.checkpoint)
    assert cog.main(words("--resume --out-dir", unbroken.folder)).metrics[-1] == unbroken.metrics[-1]


# ---- Prompts and paths -----------------------------------------------------------------------------------------------


def test_video_tools_a_file_of_prompts_gives_what_each_gives_alone(pipelines, generate, tmp_path):
    (tmp_path / "prompts.txt").write_text("hello\r\n\r\na red ball\r\n", encoding="utf-8-sig")
    both = generate("--model", pipelines("1.5-i2v"), "--prompt-file", tmp_path / "prompts.txt")
    for number, prompt in enumerate(["hello", "a red ball"]):
        assert (sheet(both, number) == sheet(generate("--model", pipelines("1.5-i2v"), "--prompt", [prompt]))).all()
    assert (sheet(both, 0) != sheet(both, 1)).any() and len(list(both.glob("samples/*.mp4"))) == 2


def test_video_tools_moves_in_a_row_each_start_where_the_last_ended():
    turn, zoom = cog.named_path("turn-left", 5), cog.named_path("zoom-in", 5)
    poses = cog.poses_along("Turn_Left + zoom-in", 9, 1.0)
    assert_close(poses, torch.cat([turn, turn[-1] @ zoom[1:]]))
    assert poses[-1, 0, 3] < 0  # it has gone the way that it then faced


# ---- Other libraries' files ------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "more, is_pickle", [({"modules_to_save": ["proj_out"]}, False), ({"bias": "all"}, False), ({}, True)]
)
def test_video_tools_pefts_adapters_merge_as_in_peft(pipelines, tmp_path, more, is_pickle):
    from diffusers import CogVideoXTransformer3DModel
    from peft import LoraConfig, get_peft_model

    base = CogVideoXTransformer3DModel.from_pretrained(pipelines("1.5-i2v") / "transformer")
    theirs = get_peft_model(base, LoraConfig(r=2, lora_alpha=8, target_modules=["to_q", "to_v"], **more))
    for x in theirs.parameters():
        x.data += x.requires_grad * torch.randn_like(x) / 10
    theirs.save_pretrained(adapter := tmp_path / "adapter", safe_serialization=not is_pickle)
    given = adapter / "adapter_model.bin" if is_pickle else adapter
    cog.main(words("--merge --model", pipelines("1.5-i2v"), "--adapter", given, "--out-dir", tmp_path / "merged"))
    ours = CogVideoXTransformer3DModel.from_pretrained(tmp_path / "merged")
    assert_close(ours.state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.parametrize("part, name, value", [
    ("transformer", "freq_shift", 1), ("vae", "act_fn", "relu"), ("text_encoder", "feed_forward_proj", "gated-silu"),
])  # fmt: skip
def test_video_tools_a_setting_that_is_not_built_is_refused(video, pipelines, tmp_path, capsys, part, name, value):
    file = shutil.copytree(pipelines("1.5-i2v"), tmp_path / "model") / part / "config.json"
    write_json(file, read_json(file) | {name: value})
    assert f"{name} = {value}" in refusal(capsys, cog, video(tmp_path / "out", "--model", tmp_path / "model"))
