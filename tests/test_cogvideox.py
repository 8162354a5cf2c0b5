"""train_cogvideox.py: the models against diffusers, cameras, and the loop."""

import json
import math
import os
import re
import shutil
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import dist
import train_cogvideox as cog
from plaintrain import order
from plaintrain.caching import stamp
from plaintrain.cogvideox.clip_lists import read_list, read_npz
from plaintrain.cogvideox.clips import Crop
from plaintrain.cogvideox.files import open_pipeline, transformer_config
from plaintrain.cogvideox.frozen import load_frozen, load_t5, load_vae
from plaintrain.cogvideox.pose_files import read_pose_file
from plaintrain.cogvideox.t5 import T5
from plaintrain.cogvideox.vae import Codec, vae_config
from plaintrain.decoding import read_frames, video_length
from plaintrain.messages import UserError
from plaintrain.parameters import load_weights

from helpers import (
    VARIANTS,
    Foreign,
    assert_same_run,
    clip_row,
    final,
    metric,
    moving_frames,
    mutated,
    open_cog,
    pose_text,
    python,
    refusal,
    relative_error,
    save_video,
    slow,
    words,
    write_npz,
    write_rows,
)

# ---- Fixtures --------------------------------------------------------------------------------------------------------


def their_pipeline(folder):
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(folder)


def assert_same_video(ours, theirs, picture, frames=9):
    """A whole run, from the prompt's text and the picture's file to pixels."""
    prompts, (scene,) = ["", "a red ball in a room " * 2], cog.plan_scenes("", picture, ours.pipe, ours.args)
    with torch.no_grad():
        texts = torch.stack(list(map(load_t5(ours.pipe, ours.mesh), prompts)))
        latent = ours.diffusion.sample(ours.model, scene, texts, torch.Generator().manual_seed(5))
    pixels = load_vae("decoder", ours.pipe, ours.args, ours.mesh)(latent)
    options = {"height": 32, "width": 48, "num_frames": frames, "num_inference_steps": 4, "max_sequence_length": 20}
    options |= {"image": Image.open(picture)} if ours.pipe.config.takes_image else {}
    reference = theirs(
        prompt=prompts[1], generator=torch.Generator().manual_seed(5), output_type="pt", **options
    ).frames
    assert relative_error((pixels.transpose(1, 2) / 2 + 0.5).clamp(0, 1), reference) < 1e-4
    return reference


# ---- Models against diffusers ----------------------------------------------------------------------------------------


@pytest.mark.parametrize("variant", VARIANTS)
def test_cogvideox_transformer_and_sampling_match_diffusers(pipelines, clips, variant):
    ours, theirs = open_cog(pipelines(variant)), their_pipeline(pipelines(variant))
    assert len(list(pipelines(variant).glob("transformer/*.safetensors"))) > 1
    assert_same_video(ours, theirs, clips.parent / "cat.png")
    config, text, t = ours.pipe.config, torch.randn(2, 20, 32), torch.tensor([999, 17])
    for f, h, w in [(4, 4, 6), (2, 4, 6) if variant == "5b-i2v" else (2, 10, 2)]:
        latent, extras = (
            torch.randn(2, f, config.in_channels, h, w),
            {"ofs": torch.tensor([2.0]) if config.ofs_embed_dim else None},
        )
        if config.use_rotary_positional_embeddings:
            extras["image_rotary_emb"] = theirs._prepare_rotary_positional_embeddings(8 * h, 8 * w, f, "cpu")
        assert relative_error(ours.model(latent, text, t), theirs.transformer(latent, text, t, **extras).sample) < 1e-4


@pytest.mark.parametrize(
    ("shape", "flags"),
    [((2, 3, 25, 16, 24), "--enable-slicing"), ((1, 3, 1, 16, 16), ""), ((1, 3, 17, 64, 72), "--enable-tiling")],
)
@torch.no_grad()
@slow
def test_cogvideox_vae_matches_diffusers_in_chunks_and_tiles(pipelines, shape, flags):
    ours, theirs = open_cog(pipelines("1.5-i2v"), flags), their_pipeline(pipelines("1.5-i2v")).vae
    theirs.use_tiling = "tiling" in flags
    encode, decode = (load_vae(half, ours.pipe, ours.args, ours.mesh) for half in ("encoder", "decoder"))
    posterior = theirs.encode(pixels := torch.randn(shape)).latent_dist
    assert relative_error(encode(pixels), posterior.parameters) < 1e-4
    assert relative_error(decode(posterior.mean), theirs.decode(posterior.mean).sample) < 1e-4


@pytest.mark.parametrize("variant", ["2b", "1.5-i2v"])  # tokenizer.json, and spiece.model
def test_cogvideox_t5_matches_transformers(pipelines, variant):
    embed, theirs = (
        load_t5(open_pipeline(str(pipelines(variant))), dist.Mesh()),
        their_pipeline(pipelines(variant)),
    )
    for text in "", "a red  ball", "the camera moves over the floor " * 9:
        tokens = theirs.tokenizer(
            text, padding="max_length", max_length=20, truncation=True, return_tensors="pt"
        ).input_ids
        assert relative_error(embed(text), theirs.text_encoder(tokens)[0][0]) < 1e-4


def shapes(model):
    return {name: tuple(x.shape) for name, x in model.state_dict().items()}


def test_cogvideox_full_size_models_have_the_published_names_and_shapes():
    import diffusers
    from transformers import T5Config, T5EncoderModel

    sizes = [1_693_783_872, 5_570_283_072, 5_570_479_680 + 17776 * 3072, 5_570_676_352, 5_571_594_880]
    with torch.device("meta"):
        for (variant, config), size in zip(VARIANTS.items(), sizes, strict=True):
            config = config | ({} if variant == "2b" else {"num_layers": 42, "num_attention_heads": 48})
            config |= {"in_channels": 32 if "i2v" in variant else 16}
            ours = shapes(cog.Transformer(transformer_config(config)))
            assert (
                ours == shapes(diffusers.CogVideoXTransformer3DModel(**config))
                and sum(map(math.prod, ours.values())) == size
            )
        halves = [shapes(Codec(vae_config({}), half)) for half in ("encoder", "decoder")]
        assert halves[0] | halves[1] == shapes(diffusers.AutoencoderKLCogVideoX())
        t5 = {
            "vocab_size": 32128,
            "d_model": 4096,
            "d_ff": 10240,
            "d_kv": 64,
            "num_heads": 64,
            "num_layers": 24,
            "feed_forward_proj": "gated-gelu",
        }
        assert shapes(T5(t5)) | {"encoder.embed_tokens.weight": (32128, 4096)} == shapes(T5EncoderModel(T5Config(**t5)))
        control = shapes(cog.ControlNet(transformer_config(config), 14))
    assert (len(control), sum(map(math.prod, control.values()))) == (688, 71_617_600)
    assert control["down_projectors.13.scale_shift_linear.weight"] == (6144, 128) and control[
        "transformer.patch_embed.proj.weight"
    ] == (128, 1024)


# ---- Cameras ---------------------------------------------------------------------------------------------------------


def test_cogvideox_rays_match_a_worked_value():
    world_to_camera = torch.eye(4).repeat(2, 1, 1)
    world_to_camera[1, 0, 3] = -1
    rays = cog.plucker_rays(
        cog.relative_poses(world_to_camera.numpy(), 2)[None].float(), torch.tensor([[2.0, 2, 2, 1]]), 2, 4
    )
    assert rays[0, :, 1, 0, 0].tolist() == pytest.approx([0, -1.5689, -0.3922, -0.5883, -0.1961, 0.7845], abs=1e-4)


@pytest.mark.parametrize(("size", "keep"), [((640, 300), True), ((400, 500), True), ((400, 500), False)])
def test_cogvideox_a_point_lies_on_the_ray_of_the_pixel_where_it_is_seen(size, keep):
    world_to_camera = torch.eye(4).double().repeat(2, 1, 1)
    for matrix in world_to_camera:
        matrix[:3, :3], matrix[:3, 3] = cog.rotation(torch.randn(3).double()), torch.randn(3)
    shares, seen = (
        torch.tensor([0.6, 0.9, 0.45, 0.56]),
        torch.tensor([0.5, -0.2, 3, 1]).double(),
    )  # in the second camera
    u, v = ((shares[i] * seen[i] / seen[2] + shares[2 + i]).item() * size[i] for i in range(2))
    spot = np.exp(-((np.arange(size[0]) + 0.5 - u) ** 2 + (np.arange(size[1])[:, None] + 0.5 - v) ** 2) / 200)
    crop = Crop.plan(
        size, SimpleNamespace(train_resolution=[9, 96, 128], allow_switch_hw=False, keep_aspect_ratio=keep)
    )
    brightness = crop.pixels(Image.fromarray((255 * spot).astype(np.uint8)).convert("RGB"))[0].float()
    rays = cog.plucker_rays(
        cog.relative_poses(world_to_camera.numpy())[None].float(), crop.intrinsics(shares)[None], 96, 128
    )
    moment, direction = ((rays[0, :, 1] * brightness).sum((1, 2)) / brightness.sum()).split(3)  # at the spot's centre
    point = (world_to_camera[0] @ world_to_camera[1].inverse() @ seen)[:3].float()
    assert (torch.linalg.cross(point, direction) - moment).norm() < 0.005  # a pixel there is 0.03 wide


@given(st.floats(-3.1, 3.1), st.integers(2, 9))
def test_cogvideox_paths_are_interpolated_with_proper_rotations(angle, frames):
    from scipy.spatial.transform import Rotation, Slerp

    keys = Rotation.from_rotvec([[0.2, 0.1, 0.3]]) * Rotation.from_rotvec(np.outer([0, angle, angle], [0.6, 0, 0.8]))
    poses = torch.eye(4).double().repeat(3, 1, 1)
    poses[:, :3, :3], poses[:, 0, 3] = torch.tensor(keys.as_matrix()), torch.arange(3)
    path, times = cog.interpolate_path(poses, frames), np.linspace(0, 2, frames)
    assert np.allclose(path[:, :3, :3], Slerp([0, 1, 2], keys)(times).as_matrix(), atol=1e-5) and np.allclose(
        path[:, 0, 3], times
    )


def test_cogvideox_named_moves_go_where_they_say():
    def seen(move, point):
        return (cog.named_path(move, 9)[-1].inverse() @ torch.tensor([*point, 1]).double())[:3]

    assert seen("pan-left", (0, 0, 3))[0] > 0 > seen("turn-right", (0, 0, 3))[0] and seen("pan-up", (0, 0, 3))[1] > 0
    assert seen("zoom-in", (0, 0, 3))[2] < 3 and cog.named_path("orbit-left", 9)[-1, 0, 3] < 0
    assert seen("orbit-left", (0, 0, 3)).tolist() == pytest.approx([0, 0, 3], abs=1e-6)


@slow
def test_cogvideox_npz_jsonl_and_pose_files_train_alike(video, clips, tmp_path):
    (tmp_path / "0.txt").write_text("https://example.org/watch\n" + pose_text("orbit-left"))
    (tmp_path / "1.txt").write_text(pose_text("zoom-in", ", "), encoding="utf-16")
    (tmp_path / "2.txt").write_text(pose_text("pan-up", "\t") + "\n\n")
    rows = [
        json.loads(line) | {"pose_file": str(tmp_path / f"{i}.txt"), "camera_extrinsics": None}
        for i, line in enumerate(clips.read_text().splitlines())
    ]
    for name, data in {"jsonl": clips, "npz": "clips.npz", "poses": write_rows(tmp_path / "a.jsonl", rows)}.items():
        cog.main(video(tmp_path / name, "--enable-align-factor --data", data, "--data-root", clips.parent))
        assert_same_run(tmp_path / name, tmp_path / "jsonl", 1e-4)
    cog.main(video(tmp_path / "unaligned"))
    assert metric(tmp_path / "unaligned", "grad_norm") != metric(tmp_path / "jsonl", "grad_norm")


@given(mutated(pose_text("pan-up")[:230].encode()), st.data())
def test_cogvideox_damaged_lists_and_pose_files_give_data_or_our_own_error(tmp_path_factory, text, data):
    import zipfile

    folder = tmp_path_factory.mktemp("damaged")
    (folder / "a.txt").write_bytes(text)
    member = zipfile.ZipFile(write_npz(folder / "a.npz", [clip_row("a.mp4", poses=1)])).read("arr_0.npy")
    with zipfile.ZipFile(folder / "b.npz", "w") as archive:
        archive.writestr("arr_0.npy", data.draw(mutated(member)))
    for read, name in (read_pose_file, "a.txt"), (read_npz, "b.npz"):
        try:
            assert list(read(folder / name))
        except UserError as error:
            assert name in str(error)


def fresh_control(config, **options):
    control = cog.ControlNet(config, 2, 32, **options)
    load_weights(control, {}, dist.Mesh(), 0, control.first_value)
    return control


def camera(move="pan-left"):
    return cog.Camera(cog.named_path(move, 9)[None].float(), torch.tensor([[24.0, 24, 24, 16]]), [order.generator(0)])


@pytest.mark.parametrize("variant", ["5b-i2v", "1.5-i2v"])
def test_cogvideox_a_fresh_branch_leaves_the_base_unchanged(pipelines, variant):
    base = open_cog(pipelines(variant)).model
    inputs = torch.randn(1, 4 if "1.5" in variant else 3, 8, 4, 6), torch.randn(1, 20, 32), torch.tensor([800])
    assert cog.Denoiser(base.transformer, fresh_control(base.config))(*inputs, camera()).equal(base(*inputs))


def test_cogvideox_camera_encoder_is_diffusers_encoder_and_recomputes_exactly():
    from diffusers.models.autoencoders.autoencoder_kl_cogvideox import CogVideoXEncoder3D

    ours = fresh_control(transformer_config({"num_attention_heads": 1}), recompute=True).vae_encoder
    theirs = CogVideoXEncoder3D(6, 32, block_out_channels=(8, 16, 16, 32), layers_per_block=1, norm_num_groups=2)
    theirs.load_state_dict(ours.encoder.state_dict())
    first, carried = theirs((rays := torch.randn(1, 6, 17, 16, 16))[:, :, :9])
    reference = torch.cat([first, theirs(rays[:, :, 9:], conv_cache=carried)[0]], dim=2)
    grads = [
        torch.autograd.grad(y.square().sum(), m.conv_in.conv.weight)[0]
        for y, m in [(ours(rays), ours.encoder), (reference, theirs)]
    ]
    assert relative_error(ours(rays), reference) < 1e-4 and relative_error(*grads) < 1e-4


# ---- The loop --------------------------------------------------------------------------------------------------------


def test_cogvideox_timesteps_follow_their_distributions():
    from scipy import stats

    args, generator = cog.parse_args(words("--data x --camera-condition-start-timestep 700")), order.generator(0)
    for kind, law in {
        "uniform": stats.uniform(700, 300),
        "truncated_normal": stats.truncnorm(-4 / 3, 8 / 3, 800, 75),
    }.items():
        args.time_sampling_type = kind
        draws = np.array([cog.draw_timestep(generator, args) for _ in range(2000)])
        assert stats.kstest(draws + 0.5, law.cdf).pvalue > 0.01 and 700 <= draws.min() < draws.max() <= 999


def test_cogvideox_the_loss_is_diffusers_v_prediction_on_a_front_padded_latent(pipelines, clips, tmp_path):
    ours, theirs = open_cog(pipelines("1.5-i2v"), "--cache-dir", tmp_path), their_pipeline(pipelines("1.5-i2v"))
    cache, calls = cog.Cache(ours.pipe, ours.args, ours.mesh), []
    found = read_list([clips], "--data", cog.read_clip, cache, watch=lambda *files: None)
    cache.fill_texts([clip.caption for clip in found])
    ours.model.register_forward_hook(lambda _, inputs, v: calls.append((*inputs, v)))
    losses = ours.diffusion.denoising_losses(ours.model, batch := cache.batch(found, [0, 1]), "seed")
    (x, _, t, _, v), clean = calls[0], batch.latents[:, [0, 0, 1, 2]]
    noisy, image = x.chunk(2, dim=2)
    a = theirs.scheduler.alphas_cumprod[t].view(-1, 1, 1, 1, 1)
    eps = ((noisy - a.sqrt() * clean) / (1 - a).sqrt()).float()
    assert_close(losses, (v - theirs.scheduler.get_velocity(clean, eps, t)).square().mean((1, 2, 3, 4)))
    assert 0.9 < eps.std() < 1.1 and image[:, 0].any() and not image[:, 1:].any()
    pixels = torch.stack([found[0].crop.pixels(frame) for frame in read_frames(found[0].video, range(9))], 1)[None]
    posterior = theirs.vae.encode(pixels / 127.5 - 1).latent_dist
    assert_close(
        batch.latents[:1], 0.7 * posterior.sample(order.generator(found[0].content)).transpose(1, 2), rtol=0, atol=1e-4
    )


@slow
@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("1.5-i2v", "--lora-rank 4 --lora-alpha 2"),
        ("2b", "--training-type lora --lora-rank 2"),
        ("5b-i2v", "--training-type sft"),
    ],
)
def test_cogvideox_lora_and_sft_output_opens_in_diffusers(video, pipelines, clips, tmp_path, variant, flags):
    from diffusers import CogVideoXTransformer3DModel

    data = write_rows(tmp_path / "no-poses.jsonl", [{"video_path": str(clips.parent / "a.mp4"), "caption": "a room"}])
    cog.main(video(tmp_path / "run", flags, "--model", pipelines(variant), "--data", data))
    theirs, picture = their_pipeline(pipelines(variant)), clips.parent / "cat.png"
    before = assert_same_video(open_cog(pipelines(variant)), theirs, picture)
    if "sft" in flags:
        theirs.transformer = CogVideoXTransformer3DModel.from_pretrained(final(tmp_path / "run"))
    else:
        theirs.load_lora_weights(final(tmp_path / "run"))
        assert_same_video(open_cog(pipelines(variant), "--adapter", tmp_path / "run"), theirs, picture)
    assert relative_error(assert_same_video(open_cog(tmp_path / "run"), theirs, picture), before) > 1e-3


def test_cogvideox_generates_from_checkpoints_and_from_upstreams_pt(video, pipelines, clips, tmp_path):
    training = "--lr 0.2 --steps 3"  # enough for the path to show in 8 bits
    cog.main(video(tmp_path / "run", training, "--image-latent-scale 1 --time-sampling-type truncated_normal"))
    torch.save({"module": load_file(final(tmp_path / "run") / "controlnetxs.safetensors")}, tmp_path / "upstream.pt")
    (tmp_path / "path.txt").write_text(pose_text("pan-left"))
    flags = words(
        "--dtype fp32 --sampling-steps 3 --prompt hello --image", clips.parent / "cat.png", "--out-dir", tmp_path
    )
    cog.main(words(flags, "--model", tmp_path / "run", "--camera pan-left zoom-in"))
    base = words(flags, "--model", pipelines("1.5-i2v"), "--train-resolution 9x32x48 --enable-tiling false")
    cog.main(words(base, "--adapter", tmp_path / "upstream.pt", "--camera", tmp_path / "path.txt"))
    sheets = [np.asarray(Image.open(tmp_path / "samples" / f"video-{n}.png")).astype(int) for n in range(3)]
    assert np.abs(sheets[0] - sheets[2]).max() <= 1 < np.abs(sheets[0] - sheets[1]).max()
    assert video_length(tmp_path / "samples" / "video-0.mp4") == (9, 16) and sheets[0].shape == (96, 144, 3)


@slow
def test_cogvideox_the_cache_is_filled_once_and_training_holds_no_t5_or_decoder(video, clips, tmp_path, monkeypatch):
    shutil.copytree(clips.parent, tmp_path / "data")
    flags, built = words("--cache-dir", tmp_path, "--data-root", tmp_path / "data"), []
    load, step = load_frozen, dist.Optimizer.step
    monkeypatch.setattr(
        "plaintrain.cogvideox.frozen.load_frozen",
        lambda build, *rest: load(lambda: built.append(weakref.ref(m := build())) or m, *rest),
    )

    def checked_step(*args):
        assert [list(dict(model().named_children())) for model in built if model()] == [["encoder"]]
        step(*args)

    monkeypatch.setattr(dist.Optimizer, "step", checked_step)
    cog.main(video(tmp_path / "cold", flags, "--do-validation --sampling-steps 1"))
    stamps = {file: stamp(file) for file in tmp_path.glob("v2/latents/*.safetensors")}
    (lost := min(stamps)).unlink()
    cog.main(video(tmp_path / "none", flags, "--precompute"))
    assert [file for file in stamps if stamp(file) != stamps[file]] == [lost] and not (tmp_path / "none").exists()
    cog.main(video(tmp_path / "warm", flags))
    assert_same_run(tmp_path / "warm", tmp_path / "cold")
    save_video(tmp_path / "data" / "a.mp4", moving_frames(12))
    for more, files in ("", 4), ("--allow-switch-hw", 5), ("--keep-aspect-ratio false", 7):
        cog.main(video(tmp_path / "none", flags, "--precompute", more))
        assert len(list(tmp_path.glob("v2/latents/*.safetensors"))) == files
    assert {load_file(file)["latent"].shape[2:] for file in tmp_path.glob("v2/latents/*.safetensors")} == {
        (4, 6),
        (6, 4),
    }


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--batch-size 1 --grad-accum 2", 1e-4),
        ("--recompute --enable-slicing", 1e-4),
        ("--keep-attention", 1e-5),
        ("--dtype bf16", 5e-2),
    ],
)
@slow
def test_cogvideox_speed_flags_leave_the_result_alone(video, tmp_path, flags, tolerance):
    # AdamW's first step is the gradient's sign, so under bf16 it would turn rounding near zero into whole steps.
    optimizer = "--optimizer sgd --lr 1" * ("bf16" in flags)
    cog.main(video(tmp_path / "plain", optimizer))
    cog.main(video(tmp_path / "other", optimizer, flags))
    assert_same_run(tmp_path / "other", tmp_path / "plain", tolerance)


@pytest.mark.parametrize(("row", "flags", "named"), [
    (clip_row("a.mp4"), "--train-resolution 12x40x50", "nearest that can is 9x32x48"),
    (clip_row("a.mp4"), "--train-resolution 17x64x64 --model 5b-i2v", "one size only.* is 17x32x48"),
    (clip_row("a.mp4", camera_extrinsics=[[[math.nan] * 4] * 4] * 9), "", "row 1: camera_extrinsics .* not finite"),
    (clip_row("a.mp4", camera_extrinsics=[[[0] * 4] * 4] * 9), "", "row 1: .* not a rotation"),
    (clip_row("a.mp4", camera_intrinsics=[500, 500, 320, 180]), "", "row 1: camera_intrinsics"),
    (clip_row("a.mp4", poses=8), "", "row 1: a.mp4 has 8 poses, fewer than the 9 frames"),
    (clip_row("short.mp4"), "", "row 1: short.mp4 has 5 frames"),
    (clip_row("prompts.txt"), "", "row 1: .*prompts.txt"),
    (clip_row("a.mp4", extra=Foreign()), "", "names posix.mkdir"),
    ({"video_path": "a.mp4", "caption": "x"}, "", "row 1: .*--training-type lora"),
    (clip_row("a.mp4"), "--time_sampling_type 0.075", "--time-sampling-std"),
    (clip_row("a.mp4"), "--model_name cogvideox-i2v", "cogvideox1.5-i2v"),
    (clip_row("a.mp4"), "--prompt hi --camera pan-left", "--adapter"),
])  # fmt: skip
def test_cogvideox_bad_input_gets_a_clear_message(
    video, pipelines, clips, tmp_path, monkeypatch, capsys, row, flags, named
):
    monkeypatch.chdir(tmp_path)
    flags = [pipelines(word) if word in VARIANTS else word for word in flags.split()]
    argv = video(tmp_path / "out", "--data", write_npz(tmp_path / "a.npz", [row]), "--data-root", clips.parent, flags)
    assert re.search(named, refusal(capsys, cog, argv)) and os.listdir() == ["a.npz"]


def test_cogvideox_short_clips_are_counted_and_named(video, clips, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [clip_row("short.mp4"), clip_row("a.mp4"), clip_row("b.mp4", poses=3)])
    argv = video(tmp_path / "out", "--precompute --data", data, "--data-root", clips.parent)
    assert "2 of 3 samples are unusable, too many for --skip-limit 0.01" in refusal(capsys, cog, argv)
    cog.main(words(argv, "--skip-limit 0.7"))
    printed = capsys.readouterr()
    assert re.search(r"2 of 3 .*row 1: short.mp4.*row 3: b.mp4", printed.err, re.DOTALL) and "1 clips" in printed.out
    assert "too many for --skip-limit" in refusal(capsys, cog, argv)  # though the list is now in the cache


@slow
def test_cogvideox_upstreams_two_launches_run_under_torchrun(pipelines, clips, tmp_path):
    flags = """--model_name cogvideox1.5-i2v --model_type i2v --training_type controlnetxs --keep_aspect_ratio
        --time_sampling_type truncated_normal --time_sampling_mean 0.8 --time_sampling_std 0.075 --report_to wandb
        --tracker_name project --sub_tracker_name run --train_steps 2 --batch_size 1 --gradient_accumulation_steps 1
        --learning_rate 4e-5 --weight_decay 1e-4 --mixed_precision bf16 --gradient_checkpointing --enable_slicing
        --enable_tiling --seed 42 --num_workers 1 --pin_memory --nccl_timeout 1800 --checkpointing_steps 100
        --checkpointing_limit 100 --do_validation --validation_steps 100 --validation_prompts prompts.txt
        --validation_images images.txt --gen_fps 8 --metadata_path clips.npz --enable_align_factor --allow_switch_hw
        --train_resolution 9x32x48 --camera_condition_start_timestep 600 --sampling-steps 2"""
    flags = words(
        flags, "--model_path", pipelines("1.5-i2v"), "--output_dir", tmp_path / "out", "--cache_root", tmp_path
    )
    launch = words("-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 train_cogvideox.py", flags)
    python(launch, "--data_root", clips.parent, "--validation_dir", clips.parent, "--precompute")
    stamps = sorted(map(stamp, tmp_path.glob("v2/*/*.safetensors")))
    python(launch, "--data_root", clips.parent, "--validation_dir", clips.parent)
    assert len(stamps) == 8 and stamps == sorted(map(stamp, tmp_path.glob("v2/*/*.safetensors")))
    assert len(metric(tmp_path / "out")) == 2 and video_length(tmp_path / "out/samples/step-2-0.mp4") == (9, 8)
