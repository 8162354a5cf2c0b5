"""Camera control from nothing, in a toy world of coloured balls before a painted wall.

    python examples/camera_toy.py

1. Renders short clips along known camera paths.
2. Trains a toy VAE on them, and saves it as a diffusers pipeline with a random transformer.
3. Trains that transformer with train_cogvideox.py. Like a real video model, it learns how scenes move from captions
   that often name the move.
4. Trains the camera branch with train_cogvideox.py. From here on the caption is always the same, and names no move.
5. Measures on new scenes whether the camera is followed, and draws paths.png: one picture along every path.
6. Gives the sampler each picture's true depth, and measures what noise shaping does to the error.
7. Tunes the base by DPO, on pairs of clips in which panning left is preferred to panning right.

Given the --out-dir of an interrupted run, it goes on from there.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dist
import train_cogvideox as cog
from plaintrain import order, parameters
from plaintrain.cogvideox import t5, tracking
from plaintrain.cogvideox.files import transformer_config
from plaintrain.cogvideox.vae import Decoder, Encoder, vae_config
from plaintrain.decoding import read_frames, write_video
from plaintrain.layers import group
from plaintrain.messages import progress, say
from plaintrain.ranks import keep_freed_memory
from plaintrain.reading import write_json

FRAMES, H, W, FOCAL, CAPTION = 9, 32, 48, 0.7, "a toy world"
FPS = 16  # that of the 1.5 models, whose shape the toy has
DPO = "--stage dpo --lora-rank 8 --steps 100 --batch-size 8 --lr 1e-3 --dpo-beta 1e-4 --num-workers 0 --log-every 20"
MOVES = ["pan-left", "pan-right", "pan-up", "pan-down", "zoom-in", "zoom-out"]
VAE: dict = {"block_out_channels": [16, 16, 16, 16], "layers_per_block": 1, "latent_channels": 8, "norm_num_groups": 1}
TRANSFORMER = {
    "num_layers": 3, "num_attention_heads": 5, "attention_head_dim": 32, "in_channels": 16, "out_channels": 8,
    "time_embed_dim": 32, "text_embed_dim": 16, "max_text_seq_length": 2, "patch_size_t": 2,
    "use_rotary_positional_embeddings": True, "sample_frames": FRAMES, "sample_height": H // 8, "sample_width": W // 8,
}  # fmt: skip
T5 = {"vocab_size": 9, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}


# ---- The world -------------------------------------------------------------------------------------------------------


def render(scene: int, poses: Tensor) -> Tensor:
    return trace(scene, poses)[0]


def trace(scene: int, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Follow each pixel's ray to the wall and past each ball: (F, H, W, 3) in 8 bits, and the z of what it met."""
    generator = order.generator("scene", scene)

    def between(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator)

    rays = cog.plucker_rays(poses[None].float(), torch.tensor([[FOCAL * W, FOCAL * W, W / 2, H / 2]]), H, W)
    origin, ahead = poses[:, None, None, :3, 3].float(), rearrange(rays[0, 3:], "c f y x -> f y x c")
    on_wall = (origin + ahead * (5 - origin[..., 2:]) / ahead[..., 2:])[..., :2]
    colour = 0.45 + 0.2 * torch.sin(on_wall @ between(-0.9, 0.9, 2, 3) + between(0, 6.3, 3))
    met = torch.full_like(colour[..., :1], 5)
    for depth, side in zip((3.8, 3.4, 3.0), torch.randperm(3, generator=generator) - 1.0, strict=True):
        centre = torch.cat([1.1 * side + between(-0.3, 0.3, 1), between(-0.7, 0.7, 1), torch.tensor([depth])])
        miss = torch.linalg.cross(centre - origin, ahead).norm(dim=-1, keepdim=True)  # how far the ray passes from it
        paint = 0.5 + 0.5 * torch.cos(between(0, 6.3, 1) + torch.tensor([0, 2.1, 4.2]))
        radius = between(0.5, 0.7, 1)
        colour = colour.lerp(paint, torch.sigmoid((radius - miss) / 0.08))
        distance = ((centre - origin) * ahead).sum(-1, keepdim=True) - (radius**2 - miss**2).clamp(min=0).sqrt()
        met = torch.where(miss < radius, origin[..., 2:] + distance * ahead[..., 2:], met)
    return (255 * colour).round().byte(), met[..., 0]


def path_of(scene: int) -> Tensor:
    return cog.named_path(MOVES[scene % len(MOVES)], FRAMES)


def clip_row(scene: int, poses: Tensor, caption: str = CAPTION) -> str:
    camera = {"camera_intrinsics": [FOCAL, FOCAL * W / H, 0.5, 0.5], "camera_extrinsics": poses.inverse().tolist()}
    return json.dumps({"video_path": f"clips/{scene}.mp4", "long_caption": caption, **camera})


def write_clips(folder: Path, train: range, held_out: range) -> None:
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    for scene in progress([*train, *held_out], "rendering"):
        write_video(folder / f"clips/{scene}.mp4", render(scene, path_of(scene)).numpy(), FPS)
    captions = [MOVES[scene % len(MOVES)] if scene % 5 else CAPTION for scene in train]
    rows = [clip_row(scene, path_of(scene), caption) for scene, caption in zip(train, captions, strict=True)]
    (folder / "captioned.jsonl").write_text("\n".join(rows))
    others = [scene + 1 + scene // len(MOVES) % (len(MOVES) - 1) for scene in held_out]  # each wrong move in turn
    for name, scenes, cameras in ("true", held_out, held_out), ("swapped", held_out, others), ("train", train, train):
        rows = [clip_row(scene, path_of(camera)) for scene, camera in zip(scenes, cameras, strict=True)]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))


# ---- A toy pipeline --------------------------------------------------------------------------------------------------


def blurring_vae() -> Any:
    """A VAE that starts as a plain blur, down and up again. From there a few hundred steps are enough."""
    vae = group(encoder=Encoder(vae_config(VAE)), decoder=Decoder(vae_config(VAE)))
    tent = torch.tensor([0.25, 0.5, 0.25])
    for name, parameter in vae.named_parameters():
        values = parameter.data
        if "conv2" in name or "conv_y" in name or "conv_b" in name:  # resnets add nothing yet, and norms' gains are 1
            values.fill_(name.endswith("conv_y.conv.bias"))
            parameter.requires_grad_("conv2" in name or "bias" in name)  # the latent would paint its cells as blocks
        elif "samplers" in name and values.ndim > 1:
            values.copy_(torch.eye(len(values))[:, :, None, None] * tent.outer(tent))
        elif ("conv_in" in name or "conv_out" in name) and values.ndim > 1:  # pass this frame's own pixel on
            values.mul_(0.2)[:, :, -1, 1, 1] += torch.eye(*values.shape[:2])
    vae.encoder.conv_out.conv.bias.data[VAE["latent_channels"] :] = -8  # almost no noise in the latent
    vae.decoder.conv_out.conv.weight.data *= 0.25  # from unit variance to about that of the pixels
    return vae


def train_vae(steps: int) -> tuple[nn.Module, float]:
    """Returns the VAE, and the factor that gives its latents unit variance."""
    vae = blurring_vae()
    trained = list(parameters.trained(vae).values())
    # The trainer's Muon takes matrices, so each convolution is shown to it as one.
    matrices = nn.ParameterList(nn.Parameter(p.data.flatten(1) if p.ndim > 1 else p.data) for p in trained)
    args = cog.parse_args(["--data", "unread", "--optimizer", "muon", "--lr", "1e-3"])
    optimizer = dist.Optimizer(matrices, [matrices], args, dist.Mesh())
    for step in progress(range(1, steps + 1), "training the VAE"):
        frames = 1 if step % 4 == 0 else FRAMES  # lone pictures too: the first frame is encoded as one
        scenes = range(-8 * step, -8 * step + (6 if frames == 1 else 2))
        pixels = torch.stack([render(scene, path_of(scene + step)[:frames]) for scene in scenes]).permute(0, 4, 1, 2, 3)
        pixels = pixels / 127.5 - 1
        latent = cog.draw_latent(vae.encoder(pixels, {}), [order.generator(scene) for scene in scenes]).transpose(1, 2)
        loss = F.mse_loss(vae.decoder(latent, {}), pixels) + 0.01 * latent.mean((0, 2, 3, 4)).square().mean()
        grads = torch.autograd.grad(loss, trained)
        for matrix, grad in zip(matrices, grads, strict=True):
            matrix.grad = grad.reshape(matrix.shape)
        optimizer.step(dist.schedule(step, steps, args), loss)
        if step % 50 == 0:
            say(f"VAE step {step}/{steps}: loss {loss:.4f}")
    return vae, 1 / latent.std().item()


def write_pipeline(folder: Path, vae_steps: int) -> None:
    torch.manual_seed(0)
    vae, scale = train_vae(vae_steps)
    parts = {
        "vae": (vae, VAE | {"scaling_factor": scale}),
        "transformer": (cog.Transformer(transformer_config(TRANSFORMER)), TRANSFORMER),
        "text_encoder": (t5.T5(T5), T5),  # random vectors tell seven captions apart well enough
    }
    for name in *parts, "tokenizer", "scheduler":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, (model, config) in parts.items():
        file = "model.safetensors" if name == "text_encoder" else "diffusion_pytorch_model.safetensors"
        save_file(model.state_dict(), folder / name / file)
        write_json(folder / name / "config.json", config)
    captions = {text: number for number, text in enumerate(["<pad>", "</s>", CAPTION, *MOVES])}
    Tokenizer(models.WordLevel(captions, CAPTION)).save(str(folder / "tokenizer/tokenizer.json"))
    scheduler = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "snr_shift_scale": 1.0}
    write_json(folder / "scheduler/scheduler_config.json", scheduler)


# ---- Was the camera followed? ----------------------------------------------------------------------------------------


def movement(frames: np.ndarray) -> str:
    """From the pixels alone: the move, or standing still, that best warps the first frame into the last."""
    first, last = (torch.tensor(frame).permute(2, 0, 1)[None].float() for frame in frames[[0, -1]])
    errors = {}
    for move in ["static", *MOVES]:
        for depth in np.linspace(2.5, 7, 10).tolist():  # of an imagined flat scene
            x, y, z = cog.MOVES[move][0]
            zoom, reach = 1 - z / depth, 2 * FOCAL / depth
            warp = torch.tensor([[[zoom, 0, x * reach], [0, zoom, y * reach * W / H]]])
            grid = F.affine_grid(warp, [1, 3, H, W], align_corners=False)
            squares = (F.grid_sample(first, grid, align_corners=False) - last).square().mean(1)
            errors[move, depth] = squares[grid.abs().amax(-1) < 0.95].mean().item()  # where the two frames overlap
    return min(errors, key=errors.__getitem__)[0]


def make_videos(folder: Path, scene: int, moves: list[str], out: Path, model: str = "control", *more: Any) -> list:
    out.mkdir(exist_ok=True)
    pixels, depth = trace(scene, path_of(scene))
    Image.fromarray(pixels[0].numpy()).save(picture := out / f"{scene}.png")
    np.save(out / f"{scene}.npy", depth[0].numpy())
    flags = ["--model", folder / model, "--image", picture, "--out-dir", out / str(scene), *more]
    flags += ["--camera", *moves, "--focal-length", FOCAL] if model == "control" or more else []
    cog.main([*map(str, flags), "--prompt", CAPTION, "--guidance-scale", "1"])
    videos = [out / str(scene) / f"samples/video-{n}.mp4" for n in range(len(moves))]
    return [np.stack(list(map(np.asarray, read_frames(video, range(FRAMES))))) for video in videos]


def draw_paths(videos: list[np.ndarray], path: Path) -> None:
    """A column for each move, with frames 0, 4 and 8 from top to bottom."""
    frames = np.pad(np.stack(videos)[:, ::4], [(0, 0), (0, 0), (1, 0), (0, 1), (0, 0)], constant_values=255)
    grid = Image.fromarray(rearrange(frames, "move f y x c -> (f y) (move x) c"))
    sheet = Image.new("RGB", (3 * grid.width, 3 * grid.height + 22), "white")
    sheet.paste(grid.resize((3 * grid.width, 3 * grid.height), Image.Resampling.NEAREST), (0, 22))
    for column, move in enumerate(MOVES):
        ImageDraw.Draw(sheet).text((3 * (W + 1) * column + 4, 3), move, "black", font_size=15)
    sheet.save(path)


def measure(folder: Path, out: Path, shared: list[str]) -> list[str]:
    lines = []
    for name in "true", "swapped":
        flags = ["--model", folder / "control", "--val-data", folder / f"{name}.jsonl", "--out-dir", out / name]
        (row,) = cog.main([*shared, "--eval-only", *map(str, flags)]).metrics
        lines.append(f"{name} cameras: val_loss {row['val_loss']:.4f}, val_camera_gap {row['val_camera_gap']:.4f}")
    scenes = range(1_000_002, 1_000_032)  # each move five times
    commands = [MOVES[scene % len(MOVES)] for scene in scenes]
    videos = [make_videos(folder, scene, [move], out)[0] for scene, move in zip(scenes, commands, strict=True)]
    blind = [make_videos(folder, scene, ["static"], out / "base", "base")[0] for scene in scenes]  # as a new branch is
    others = [MOVES[(scene + 1 + scene // len(MOVES) % (len(MOVES) - 1)) % len(MOVES)] for scene in scenes]
    draw_paths(make_videos(folder, 2_000_003, MOVES, out), folder / "paths.png")
    return [
        *lines,
        f"moved as commanded: {sum(map(str.__eq__, map(movement, videos), commands))} of {len(commands)} videos",
        f"the trained branch, on its path: {tracked(videos, commands)}",
        f"the trained branch, on a wrong path: {tracked(videos, others)}",
        f"an untrained branch, on its path: {tracked(blind, commands)}",
        f"one picture along every path: {folder / 'paths.png'}",
    ]


def tracked(videos: list[np.ndarray], moves: list[str]) -> str:
    """The trainer's scores of a generated video, as means."""
    lens = torch.tensor([FOCAL * W, FOCAL * W, W / 2, H / 2])
    scores = []
    for video, move in zip(videos, moves, strict=True):
        pixels = rearrange(torch.tensor(video), "f y x c -> c f y x") / 127.5 - 1
        score = tracking.score(pixels, cog.named_path(move, FRAMES), lens)
        if score is None:
            return "not scored without opencv-python-headless"
        scores.append(score)
    return ", ".join(f"{name} {np.nanmean([x[name] for x in scores]):.2f}" for name in ("sampson", "parallax"))


def squared_errors(folder: Path, out: Path, model: str, shape_until: int | None) -> np.ndarray:
    """Each video's mean against the true one, on 30 new scenes."""
    place = out / f"{model}-{shape_until}"
    errors = []
    for scene in range(3_000_000, 3_000_030):
        shaping = [] if shape_until is None else ["--depth", place / f"{scene}.npy", "--shape-until", shape_until]
        (video,) = make_videos(folder, scene, [MOVES[scene % len(MOVES)]], place, model, *shaping)
        errors.append(np.square(video - render(scene, path_of(scene)).numpy().astype(float)).mean())
    return np.array(errors)


def measure_shaping(folder: Path, out: Path) -> list[str]:
    lines = []
    for model in "control", "base":
        plain = squared_errors(folder, out, model, None)
        lines.append(f"root mean squared error of the {model} model: {plain.mean() ** 0.5:.1f} of 255 levels")
        for until in 900, 0:
            shaped = squared_errors(folder, out, model, until)
            wins = (shaped < plain).sum()
            lines.append(f"  shaped until timestep {until}: {shaped.mean() ** 0.5:.1f}, and less in {wins} of 30")
    return lines


# ---- Preferences -----------------------------------------------------------------------------------------------------


def write_pairs(path: Path, scenes: range) -> None:
    rows = []
    for scene in scenes:
        row = {"chosen": f"clips/{scene}-pan-left.mp4", "rejected": f"clips/{scene}-pan-right.mp4"}
        for name, move in zip(row.values(), ("pan-left", "pan-right"), strict=True):
            write_video(path.parent / name, render(scene, cog.named_path(move, FRAMES)).numpy(), FPS)
        rows.append(json.dumps(row | {"caption": CAPTION}))
    path.write_text("\n".join(rows))


def learn_a_preference(folder: Path, out: Path, shared: list[str]) -> list[str]:
    write_pairs(folder / "pairs.jsonl", range(1000, 1200))
    write_pairs(folder / "held-out-pairs.jsonl", range(1200, 1300))
    files = ["--model", folder / "base", "--data", folder / "pairs.jsonl", "--out-dir", out / "dpo"]
    files += ["--val-data", folder / "held-out-pairs.jsonl"]
    cog.main([*shared, *map(str, files), *DPO.split()])
    last = json.loads((out / "dpo/metrics.jsonl").read_text().splitlines()[-1])
    return [f"after DPO, the chosen clip has the higher reward in {last['val_reward_accuracy']:.0%} of held-out pairs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out-dir", type=Path, default=Path("out", time.strftime("camera-%Y%m%d-%H%M%S")))
    folder = parser.parse_args().out_dir
    keep_freed_memory()
    if not (folder / "train.jsonl").exists():
        write_clips(folder, train=range(900), held_out=range(900, 960))
    if not (folder / "pipeline/scheduler/scheduler_config.json").exists():
        write_pipeline(folder / "pipeline", vae_steps=300)

    shared = ["--cache-dir", str(folder / "cache"), "--dtype", "fp32"]
    branch = "--control-width 32 --control-layers 3"
    for name, start, data, flags in [
        ("base", "pipeline", "captioned", "--training-type sft --steps 1500 --batch-size 12 --lr 6e-3"),
        ("control", "base", "train", f"{branch} --steps 1200 --batch-size 8 --lr 3e-3"),
    ]:
        flags += " --optimizer muon --weight-decay 0.05 --num-workers 0 --log-every 100 --resume"
        files = ["--model", folder / start, "--data", folder / f"{data}.jsonl", "--out-dir", folder / name]
        cog.main([*shared, *map(str, files), "--val-fraction", "0", *flags.split()])
    (out := folder / time.strftime("results-%H%M%S")).mkdir()
    results = [*measure(folder, out, shared), *measure_shaping(folder, out), *learn_a_preference(folder, out, shared)]
    print("", *results, sep="\n")


if __name__ == "__main__":
    main()
