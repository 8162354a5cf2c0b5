"""--check for train_cogvideox.py: a small random pipeline, and made-up clips."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from plaintrain.cli import Args
from plaintrain.cogvideox.files import OWN_LAYERS, transformer_config
from plaintrain.cogvideox.t5 import T5
from plaintrain.cogvideox.vae import Codec, vae_config
from plaintrain.debugging import check as checker
from plaintrain.decoding import write_video
from plaintrain.layers import group
from plaintrain.parameters import on_meta
from plaintrain.reading import write_json

TRANSFORMER = {
    "num_layers": 6,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "in_channels": 8,
    "out_channels": 4,
    "time_embed_dim": 16,
    "text_embed_dim": 32,
    "max_text_seq_length": 8,
    "patch_size_t": 2,
    "use_rotary_positional_embeddings": True,
}
VAE = {"block_out_channels": [8, 8, 8, 8], "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
TEXT_ENCODER = {"vocab_size": 16, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
FLAGS = "--train-resolution 9x32x48 --lr 1e-3"
MOVES = ["pan-left", "zoom-in", "orbit-right", "turn-left"]


def check(main: Callable, args: Args, architecture: Callable, named_path: Callable) -> Any:
    def prepare(folder: Path) -> checker.Job:
        write_pipeline(folder / "model", architecture)
        flags = ["--model", str(folder / "model"), *FLAGS.split()]
        if args.training_type in (None, "controlnetxs") and not args.lora_rank:
            flags += ["--control-width", "16"]
        flags += ["--dpo-beta", "1e-5"] * (args.stage == "dpo")  # the usual one magnifies rounding
        for flag, count in {"--data": 7, "--val-data": 4}.items() if not args.data else []:
            flags += [flag, write_clips(folder / flag[2:], count, named_path, args.stage == "dpo")]
        return checker.Job(flags, tests={})

    checker.check(main, args, prepare)


def write_pipeline(folder: Path, architecture: Callable) -> None:
    weights = "diffusion_pytorch_model.safetensors"
    transformer = on_meta(lambda: architecture(transformer_config(TRANSFORMER)))
    checker.write_model(folder / "transformer" / weights, TRANSFORMER, transformer, OWN_LAYERS)
    with torch.device("meta"):
        halves = {half: getattr(Codec(vae_config(VAE), half, False, False), half) for half in ("encoder", "decoder")}
        text_encoder = T5(TEXT_ENCODER)
    checker.write_model(folder / "vae" / weights, VAE, group(**halves))
    checker.write_model(folder / "text_encoder/model.safetensors", TEXT_ENCODER, text_encoder)
    for part in "tokenizer", "scheduler":
        (folder / part).mkdir()
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<pad>", "</s>", "?", *MOVES])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    scheduler = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    write_json(folder / "scheduler/scheduler_config.json", scheduler)


def write_clips(folder: Path, count: int, named_path: Callable, as_pairs: bool) -> str:
    folder.mkdir()
    draw = np.random.default_rng(count)
    rows = []
    for number in range(count):
        write_video(folder / f"{number}.mp4", draw.integers(256, size=(9, 32, 48, 3), dtype=np.uint8), 16)
        move = MOVES[number % len(MOVES)]
        camera = {
            "camera_intrinsics": [0.6, 0.9, 0.5, 0.5],
            "camera_extrinsics": named_path(move, 9).inverse().tolist(),
        }
        pair = {"chosen": f"{number}.mp4", "rejected": f"{(number + 1) % count}.mp4"}
        rows.append({"caption": move, "align_factor": 1} | camera | (pair if as_pairs else {"video": f"{number}.mp4"}))
    (folder / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "clips.jsonl")
