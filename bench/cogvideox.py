"""A LoRA step at CogVideoX1.5-5B's width: train_cogvideox.py beside diffusers + peft, both recomputing their blocks.

    python bench/cogvideox.py

Two blocks with random weights, rank 128, 2,880 video tokens and 226 of text. Ours also reads its cache, draws
noise and encodes the first frame (with a small VAE); the peer is handed its inputs ready made.
Ours recomputes all but attention (--keep-attention), which diffusers has no setting for.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import harness
import numpy as np
import torch

from plaintrain.cogvideox.files import transformer_config
from plaintrain.cogvideox.t5 import T5
from plaintrain.cogvideox.vae import Codec, vae_config
from plaintrain.decoding import write_video
from plaintrain.reading import write_json

RANK = 128
CONFIG = {
    "num_layers": 2, "num_attention_heads": 48, "in_channels": 32, "patch_size_t": 2, "patch_bias": False,
    "ofs_embed_dim": 512, "use_rotary_positional_embeddings": True, "sample_height": 96, "sample_width": 170,
}  # fmt: skip


def size(options: argparse.Namespace) -> tuple[int, int, int]:
    return (17, 32, 32) if options.small else (17, 480, 512)  # 6 padded latent frames of 60 x 64


def write_pipeline(folder: Path, changes: dict) -> None:
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models

    import train_cogvideox as cog

    stored = CONFIG | changes
    vae = {"block_out_channels": [4, 4, 4, 4], "layers_per_block": 1, "norm_num_groups": 1}
    t5 = {
        "vocab_size": 3,
        "d_model": transformer_config(stored).text_embed_dim,
        "d_kv": 8,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 1,
    }
    for name, model, config in [
        ("transformer", cog.Transformer(transformer_config(stored)), stored),
        ("vae", Codec(vae_config(vae), "encoder"), vae),
        ("text_encoder", T5(t5), t5),
    ]:
        (folder / name).mkdir(parents=True)
        save_file(model.bfloat16().state_dict(), folder / name / "diffusion_pytorch_model.safetensors")
        write_json(folder / name / "config.json", config)
    for name in "tokenizer", "scheduler":
        (folder / name).mkdir()
    Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "?": 2}, "?")).save(str(folder / "tokenizer/tokenizer.json"))
    scheduler = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    write_json(folder / "scheduler/scheduler_config.json", scheduler)


def write_clip(folder: Path, shape: Sequence[int], fps: int = 16) -> None:
    write_video(folder / "clip.mp4", np.random.default_rng(0).integers(256, size=(*shape, 3), dtype="u1"), fps)
    (folder / "clips.jsonl").write_text(json.dumps({"video_path": "clip.mp4", "caption": "noise"}))


def write_inputs(folder: Path, options: argparse.Namespace) -> None:
    write_pipeline(folder, {"num_attention_heads": 2} if options.small else {})
    write_clip(folder, size(options))


def flags(options: argparse.Namespace, folder: Path) -> list:
    argv = ["--model", folder, "--data", folder / "clips.jsonl", "--lora-rank", RANK, "--keep-attention"]
    return [*argv, "--train-resolution", "x".join(map(str, size(options)))]


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    import train_cogvideox

    folder = options.folder
    argv = [*flags(options, folder), "--cache-dir", folder / "cache", "--out-dir", folder / "out"]
    harness.run_trainer(train_cogvideox, argv, options, steps, options.steps + 1)


def peer(options: argparse.Namespace, steps: harness.Steps) -> None:
    from diffusers import CogVideoXTransformer3DModel
    from diffusers.models.embeddings import get_3d_rotary_pos_embed
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    dtype, device = torch.bfloat16 if options.dtype == "bf16" else torch.float32, torch.device(harness.DEVICE)
    model = CogVideoXTransformer3DModel.from_pretrained(options.folder / "transformer", torch_dtype=dtype).to(device)
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    cast_training_params(model.train(), torch.float32)
    model.enable_gradient_checkpointing()
    harness.compile_blocks(model.transformer_blocks, options)
    _, H, W = size(options)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    rope = get_3d_rotary_pos_embed(64, None, (H // 16, W // 16), 3, grid_type="slice", max_size=(48, 85), device=device)
    latent, text = (
        torch.randn(shape, dtype=dtype, device=device) for shape in [(1, 6, 32, H // 8, W // 8), (1, 226, 4096)]
    )
    t, ofs = torch.tensor([800], device=device), torch.tensor([2.0], device=device)
    for _ in steps(options.steps + 1):
        with harness.autocast(options):
            v = model(latent, text, t, ofs=ofs, image_rotary_emb=rope).sample
        harness.peer_step((v.float() - latent[:, :, :16]).square().mean(), optimizer)


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        options.folder = Path(name)
        write_inputs(options.folder, options)
        results = harness.race(ours, peer, "diffusers peft", options, options.steps + 1)
    harness.report("CogVideoX LoRA, 2 blocks", results, slice(1, None), options)


if __name__ == "__main__":
    run(harness.parser(__doc__, steps=3).parse_args())
