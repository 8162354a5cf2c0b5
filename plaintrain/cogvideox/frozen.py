"""CogVideoX's VAE and T5 as plain functions, whole on each rank. Dropping one frees its memory."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from plaintrain import stopping
from plaintrain.cli import Args
from plaintrain.cogvideox.files import Pipeline
from plaintrain.cogvideox.t5 import T5, text_tokenizer
from plaintrain.cogvideox.vae import Codec
from plaintrain.messages import say
from plaintrain.parameters import load_weights
from plaintrain.planner import peak_of
from plaintrain.ranks import Mesh
from plaintrain.reading import read_json
from plaintrain.sources import read_weights


def load_frozen(build: Callable[[], nn.Module], folder: Path, mesh: Mesh) -> Callable[[Tensor], Tensor]:
    with torch.device("meta"):
        model = build().to(mesh.dtype).requires_grad_(False)
    weights = read_weights(folder)
    if "encoder.embed_tokens.weight" in weights:  # T5's embedding has two names; files keep either
        weights.setdefault("shared.weight", weights["encoder.embed_tokens.weight"])
    load_weights(model, weights, mesh, seed=0)

    def run(x: Tensor) -> Tensor:
        with torch.no_grad(), mesh.autocast():
            return model(mesh.move(x))

    return run


def load_vae(half: str, pipe: Pipeline, args: Args, mesh: Mesh) -> Callable[[Tensor], Tensor]:
    def build() -> Codec:
        codec = Codec(pipe.vae, half, args.enable_slicing, args.enable_tiling)
        if half == "decoder":  # a long video takes minutes, in many chunks
            codec.decoder.register_forward_pre_hook(lambda *_: stopping.poll_alone())
        return codec

    return load_frozen(build, pipe.root / "vae", mesh)


def load_t5(pipe: Pipeline, mesh: Mesh) -> Callable[[str], Tensor]:
    """Text -> (L, C)."""
    tokenize = text_tokenizer(pipe.root / "tokenizer", pipe.config.max_text_seq_length)
    folder = pipe.root / "text_encoder"
    dtype = mesh.dtype
    if dtype == torch.float16:  # T5 overflows it
        mesh = dataclasses.replace(mesh, dtype=torch.float32)
    t5 = load_frozen(lambda: T5(read_json(folder / "config.json")), folder, mesh)
    return lambda text: t5(tokenize(text))[0].to(dtype)


def say_cache_estimate(pipe: Pipeline, shape: Sequence[int], args: Args, mesh: Mesh) -> None:
    """For --plan. The two encoders are never on the device together, nor beside the transformer."""
    frames, H, W = shape
    with torch.device("meta"):
        vae = Codec(pipe.vae, "encoder", args.enable_slicing, args.enable_tiling)

    def encode() -> None:
        pixels = torch.zeros(1, 3, frames, H, W, dtype=torch.uint8) / 127.5 - 1
        vae(pixels[:, :, :17])  # every later chunk is as the second

    line = f"filling the cache: {peak_of(vae, encode, mesh) / 1e9:.3g} GB for the VAE"
    line += "" if args.enable_tiling else " (less with --enable-tiling)"
    if (pipe.root / "text_encoder/config.json").exists():
        with torch.device("meta"):
            t5 = T5(read_json(pipe.root / "text_encoder/config.json"))
        width = 2 if mesh.dtype == torch.bfloat16 else 4
        line += f", and then {sum(x.numel() for x in t5.parameters()) * width / 1e9:.3g} GB for T5's weights"
    say(line)
