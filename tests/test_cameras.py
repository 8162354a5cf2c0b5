"""Steering a video model: where the camera branch is used, previews and noise shaping from depth, and DPO."""

import json
import math
import re
import runpy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch.testing import assert_close

import train_cogvideox as cog
from plaintrain.checkpoints import stored_flags
from plaintrain.cogvideox import point_clouds
from plaintrain.decoding import video_length
from plaintrain.reading import read_json

from helpers import (
    ROOT,
    assert_same_run,
    clip_row,
    final,
    metric,
    moving_frames,
    open_cog,
    refusal,
    run_ranks,
    save_video,
    slow,
    words,
    write_rows,
)

START = "camera_condition_start_timestep"


@slow
def test_cameras_a_new_branch_is_trained_wherever_it_is_sampled_and_an_old_one_keeps_its_value(video, tmp_path):
    def start_of(name, *flags):
        cog.main(video(tmp_path / name, "--steps 1", *flags))
        value = read_json(final(tmp_path / name) / "plaintrain.json")[START]
        assert value == stored_flags(final(tmp_path / name))[START] == getattr(open_cog(tmp_path / name).args, START)
        return value

    assert start_of("base", "--training-type sft") == start_of("new", "--model", tmp_path / "base") == 0
    assert stored_flags(final(tmp_path / "new"))["time_sampling_type"] == "uniform"
    assert start_of("old", "--time-sampling-type truncated_normal") == 600
    assert start_of("old", "--resume --steps 2") == start_of("further", "--model", tmp_path / "old") == 600


# ---- Depth -----------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def toy():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/camera_toy.py")))


@pytest.mark.parametrize("move", cog.MOVES)
def test_cameras_a_preview_from_true_depth_shows_the_true_frames(toy, move):
    poses = cog.named_path(move, 9)
    pixels, depth = toy.trace(7, poses)
    lens = torch.tensor([toy.FOCAL * toy.W, toy.FOCAL * toy.W, toy.W / 2, toy.H / 2])
    preview = point_clouds.render(pixels[0].permute(2, 0, 1), depth[0], lens, poses)
    errors = (preview.pixels.permute(1, 2, 3, 0).float() - pixels).abs().mean(-1)
    standing_still = (pixels[:1].float() - pixels).abs().mean(-1)
    assert preview.covered[0].all() and not errors[0].any() and preview.covered[-1].float().mean() > 0.5
    assert errors[preview.covered].mean() <= standing_still[preview.covered].mean()

    # A ball's rim is half transparent, so it has no one depth. Leave out the true rims, and those that were carried.
    on_a_ball = (depth < 5).numpy()
    rims = torch.tensor(ndimage.maximum_filter(on_a_ball, (1, 5, 5)) != ndimage.minimum_filter(on_a_ball, (1, 5, 5)))
    carried = point_clouds.render(rims[:1].byte().expand(3, -1, -1), depth[0], lens, poses).pixels[0] == 1
    solid = preview.covered & ~rims & ~carried
    assert solid.float().mean() > 0.3 and errors[solid].mean() < 1.5  # of 255 levels


@given(st.integers(-7, 7), st.integers(-5, 5))
def test_cameras_a_slide_moves_near_points_twice_as_far_as_those_behind_them(across, down):
    image, depth = torch.arange(3 * 12 * 16).view(3, 12, 16), torch.full((12, 16), 4.0)
    depth[4:7, 6:9] = 2
    depth[0, 0] = 0  # not known
    pose = torch.eye(4)
    pose[:2, 3] = torch.tensor([across, down]) * -4 / 10
    preview = point_clouds.render(image, depth, torch.tensor([10.0, 10, 8, 6]), pose[None])
    expected = torch.full((12, 16), -1)
    for distance, shift in (4, 1), (2, 2):
        for y, x in (depth == distance).nonzero().tolist():
            if 0 <= y + shift * down < 12 and 0 <= x + shift * across < 16:
                expected[y + shift * down, x + shift * across] = image[0, y, x]
    assert torch.where(preview.covered[0], preview.pixels[0, 0], -1).equal(expected)


@pytest.fixture
def scene(toy, tmp_path):
    pixels, depth = toy.trace(7, cog.named_path("static", 1))
    Image.fromarray(pixels[0].numpy()).save(tmp_path / "a.png")
    np.save(tmp_path / "depth.npy", depth[0].numpy().round(3))
    return words("--image", tmp_path / "a.png", "--train-resolution 9x32x48 --camera pan-left --out-dir", tmp_path)


def test_cameras_a_preview_needs_no_model_and_takes_metres_or_millimetres(scene, tmp_path, monkeypatch):
    monkeypatch.delattr(cog.files, "open_pipeline")
    metres = np.load(tmp_path / "depth.npy")
    Image.fromarray((1000 * metres).round().astype(np.uint16).repeat(2, 0).repeat(2, 1)).save(tmp_path / "depth.png")
    np.save(tmp_path / "centimetres.npy", 100 * metres[None].astype(float))
    for name, flags in ("depth.npy", ""), ("depth.png", "--preview"), ("centimetres.npy", "--depth-scale 0.01"):
        cog.main(words(scene, flags, "--depth", tmp_path / name))
    sheets = [np.asarray(Image.open(tmp_path / f"samples/video-{n}-preview.png")) for n in range(3)]
    assert all((sheet != sheets[0]).mean() < 0.002 for sheet in sheets) and (sheets[0][-32:, -48:-46] == 128).all()
    assert video_length(tmp_path / "samples/video-0-preview.mp4") == (9, 16)


@pytest.mark.parametrize(("depth", "message"), [
    (np.ones((32, 48), np.uint8), "16-bit PNG of millimetres"), (np.ones((32, 48, 3)), r"shape \[32, 48, 3\]"),
    (np.ones((48, 32)), "32 x 48, which is not the shape of --image"), (np.full((32, 48), np.nan), "no distance"),
    (np.array([{}]), "cannot read"),
])  # fmt: skip
def test_cameras_a_depth_that_is_not_metric_or_not_the_pictures_is_refused(scene, tmp_path, capsys, depth, message):
    np.save(tmp_path / "bad.npy", depth)
    assert re.search(message, refusal(capsys, cog, words(scene, "--depth", tmp_path / "bad.npy")))


@torch.no_grad()
def test_cameras_shaping_puts_the_noised_preview_where_it_is_covered_in_the_first_steps(pipelines, scene, tmp_path):
    flags = "--camera-scale 0.6 --guidance-scale 1 --sampling-steps 25 --depth", tmp_path / "depth.npy"
    ours, seen = open_cog(pipelines("1.5-i2v"), scene, *flags), []
    (shaped,) = cog.plan_scenes("", tmp_path / "a.png", ours.pipe, ours.args)
    covered = np.stack([ndimage.binary_erosion(x, np.ones((5, 5)), border_value=1) for x in shaped.preview.covered])
    mask = torch.zeros(4, 4, 6, dtype=bool)  # the first frame and its copy are left alone
    mask[2:] = torch.tensor(covered[1:].reshape(2, 4, 4, 8, 6, 8).mean((1, 3, 5)) > 0.9)
    assert 0.3 < mask[2:].float().mean() < 0.9

    def model(inputs, *_, **__):
        seen.append(inputs[0, :, :4])
        return torch.zeros_like(inputs[:, :, :4])

    model.config = ours.model.config
    for one in shaped, shaped._replace(preview=None):
        ours.diffusion.sample(model, one, torch.zeros(2, 20, 32), torch.Generator().manual_seed(0))
    for step in range(25):  # this model moves each cell alone, so the others must stay as they were
        assert (seen[step] != seen[25 + step]).any(1).equal(mask) or step > 20

    generator = cog.order.generator(ours.args.seed, "shaping")
    known = 0.7 * cog.draw_latent(ours.diffusion.encode(shaped.preview.pixels[None] / 127.5 - 1), [generator])
    for x, t in zip(seen, [999, 959, 919, 879], strict=False):
        a = ours.diffusion.a[t].float()
        noisy = a.sqrt() * known[0, [0, 0, 1, 2]] + (1 - a).sqrt() * torch.randn(4, 4, 4, 6, generator=generator)
        assert torch.allclose(x * mask[:, None], noisy * mask[:, None], atol=1e-5) == (t >= 900)


def test_cameras_depth_steers_a_model_that_has_no_branch(pipelines, scene, tmp_path):
    flags = words(scene, "--prompt hello --sampling-steps 2 --model", pipelines("1.5-i2v"))
    for move in "pan-left", "pan-right":
        cog.main(words(flags, "--depth", tmp_path / "depth.npy", "--camera", move))
    left, right = ((tmp_path / f"samples/video-{n}.png").read_bytes() for n in range(2))
    assert left != right and len(list(tmp_path.glob("samples/*-preview.mp4"))) == 2


# ---- DPO -------------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def dpo(video, clips):
    scores = [(0.9, 0.1), (0.9, 0.5), (0.9, 0.1)]
    names = [("a.mp4", "b.mp4"), ("b.mp4", "tall.mp4"), ("a.mp4", "tall.mp4")]
    rows = [
        clip_row(None, chosen=chosen, rejected=rejected, score=high, score_rejected=low)
        for (chosen, rejected), (high, low) in zip(names, scores, strict=True)
    ]
    data = write_rows(clips.with_name("pairs.jsonl"), rows)
    return lambda out, *more: video(out, "--stage dpo --dpo-beta 1e-4 --data", data, "--val-data", data, *more)


@pytest.mark.parametrize("flags", [
    "--lora-rank 2 --lora-dropout 0.5 --bits 4", "--training-type sft --dtype bf16", "--caption-dropout 0.5",
])  # fmt: skip
def test_cameras_dpo_starts_at_ln_2(dpo, tmp_path, flags):
    cog.main(dpo(tmp_path, flags, "--dpo-beta 0.1 --steps 1"))
    assert [*metric(tmp_path), metric(tmp_path, "val_loss")[0]] == pytest.approx([math.log(2)] * 2, abs=1e-7)
    assert metric(tmp_path, "grad_norm")[0] > 0


def test_cameras_dpo_equals_a_plain_calculation_in_float64(dpo, pipelines, tmp_path, monkeypatch):
    from diffusers import CogVideoXTransformer3DModel, DiffusionPipeline

    flags = words("--training-type sft --batch-size 3 --dpo-weight-alpha 0.5 --lr 1e-3 --model", pipelines("2b"))
    flags += words("--lr-schedule constant --warmup-steps 0 --resume")
    cog.main(dpo(tmp_path, flags, "--steps 1"))
    tuned = CogVideoXTransformer3DModel.from_pretrained(final(tmp_path)).double()
    seen, losses, forward = [], cog.Diffusion.denoising_losses, cog.Denoiser.forward
    monkeypatch.setattr(cog.Diffusion, "denoising_losses", lambda *x: seen.append(x[2]) or losses(*x))
    monkeypatch.setattr(cog.Denoiser, "forward", lambda *x, **y: seen.append(x[1:4]) or forward(*x, **y))
    cog.main(dpo(tmp_path, flags, "--steps 2"))

    batch, (noisy, texts, t) = seen[1:3]  # after the pass that knows the checkpoint's code
    theirs, clean = DiffusionPipeline.from_pretrained(pipelines("2b")), batch.latents.double()
    a = theirs.scheduler.alphas_cumprod[t].view(-1, 1, 1, 1, 1).double()
    eps = (noisy - a.sqrt() * clean) / (1 - a).sqrt()
    assert t[::2].equal(t[1::2]) and len(set(t.tolist())) == 3 and not clean[0].equal(clean[1])
    assert_close(eps[::2], eps[1::2], rtol=0, atol=1e-3)
    errors = [
        (model(noisy.double(), texts.double(), t).sample - (a.sqrt() * eps - (1 - a).sqrt() * clean)).square()
        for model in (tuned, theirs.transformer.double())
    ]
    gain = (errors[0] - errors[1]).mean((1, 2, 3, 4))
    margin = -1e-4 * 2000 * t[::2] * (gain[::2] - gain[1::2])
    weights = torch.tensor([(3 / math.sqrt(3 * count)) ** 0.5 for count in (2, 1, 2)])[batch.numbers[::2]]
    loss = (weights * (1 + (-margin).exp()).log()).mean()
    loss.backward()
    assert margin.abs().max() > 0.1 and metric(tmp_path)[1] == pytest.approx(loss.item(), rel=1e-3)
    assert metric(tmp_path, "reward_margin")[1] == pytest.approx(margin.mean().item(), rel=1e-3)
    norm = torch.cat([x.grad.flatten() for x in tuned.parameters()]).norm().item()
    assert metric(tmp_path, "grad_norm")[1] == pytest.approx(norm, rel=1e-3)


@slow
def test_cameras_dpos_reference_is_the_model_as_it_began(dpo, video, pipelines, tmp_path, capsys):
    flags = words("--lora-rank 2 --lr-schedule constant --warmup-steps 0")
    cog.main(dpo(tmp_path / "off", flags))
    cog.main(dpo(tmp_path / "named", flags, "--ref-model", pipelines("1.5-i2v")))
    assert_same_run(tmp_path / "named", tmp_path / "off", 1e-5)
    shutil.copytree(final(tmp_path / "off"), tuned := tmp_path / "tuned")
    cog.main(dpo(tmp_path / "scored", "--eval-only --model", tuned))
    assert metric(tmp_path / "scored", "val_loss") == metric(tmp_path / "off", "val_loss")[1:]

    cog.main(dpo(tmp_path / "whole", flags, "--model", tuned))
    for steps in 2, 3:
        cog.main(dpo(tmp_path / "broken", flags, "--model", tuned, "--resume --steps", steps))
    losses = metric(tmp_path / "whole")
    assert losses == metric(tmp_path / "broken") and losses[0] == pytest.approx(math.log(2)) != losses[2]
    argv = dpo(tmp_path / "broken", flags, "--resume --steps 4 --model", final(tmp_path / "broken"))
    assert "the reference's weights" in refusal(capsys, cog, argv)
    assert "use --stage dpo" in refusal(capsys, cog, dpo(tmp_path / "sft", "--stage sft"))
    assert '"rejected" video' in refusal(capsys, cog, video(tmp_path / "plain", "--stage dpo"))


def test_cameras_dpo_takes_mindspeeds_rows_and_brings_a_pair_to_one_shape(dpo, clips, tmp_path):
    save_video(tmp_path / "long.mp4", moving_frames(20))
    row = {"file": str(tmp_path / "long.mp4"), "file_rejected": str(clips.with_name("tall.mp4")), "captions": "a ball"}
    (data := tmp_path / "data.jsonl").write_text(json.dumps(row))
    for name, shapes in ("one", "9x32x48"), ("two", "17x32x48 9x32x48"):
        cog.main(dpo(tmp_path / name, "--lora-rank 2 --batch-size 1 --train-resolution", shapes, "--data", data))
    assert_same_run(tmp_path / "two", tmp_path / "one")


@slow
@pytest.mark.parametrize(
    "flags", ["--lora-rank 2 --batch-size 1", "--shard full --batch-size 1", "--seq-parallel-size 2"]
)
def test_cameras_dpo_agrees_on_one_rank_and_two(dpo, tmp_path, flags):
    shared = "--epochs 1.6 --steps 9 --lr 1e-3", "--lora-rank 2" * ("lora" in flags)  # the last step has one pair
    cog.main(dpo(tmp_path / "one", *shared))
    run_ranks(2, cog, dpo(tmp_path / "two", *shared, flags))
    assert_same_run(tmp_path / "two", tmp_path / "one", 2e-3)
