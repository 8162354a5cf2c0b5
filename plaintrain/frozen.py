"""CogVideoX's VAE and T5 as plain functions, whole on each rank. Dropping one frees its memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from plaintrain import stopping
from plaintrain.cli import Args
from plaintrain.cogvideox_files import Pipeline
from plaintrain.parameters import load_weights
from plaintrain.reading import read_json
from plaintrain.sources import read_weights
from plaintrain.t5 import T5, text_tokenizer
from plaintrain.vae import Codec

if TYPE_CHECKING:
    from dist import Mesh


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
