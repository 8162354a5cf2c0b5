from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from plaintrain.caching import FORMAT_VERSION
from plaintrain.cli import Args, unused
from plaintrain.lora import adapter_config
from plaintrain.messages import UserError, is_first_rank
from plaintrain.reading import read_json, write_json
from plaintrain.sources import Source
from plaintrain.tensor_files import Weights, write_tensors
from plaintrain.vae import vae_config
from plaintrain.weights import parameters, trained

if TYPE_CHECKING:
    from train_cogvideox import Denoiser


LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


WEIGHT_FILES = {  # of a checkpoint: the file's name, and the prefix that its tensors have in our model
    "controlnetxs": ("controlnetxs.safetensors", "control."),
    "lora": ("pytorch_lora_weights.safetensors", ""),
    "sft": ("diffusion_pytorch_model.safetensors", "transformer."),
}


REMEMBERED = ["image_latent_scale", "train_resolution", "keep_aspect_ratio", "allow_switch_hw", "enable_tiling"]


REMEMBERED += ["camera_condition_start_timestep", "time_sampling_type", "time_sampling_mean", "time_sampling_std"]


REMEMBERED += ["enable_align_factor"]


TRANSFORMER_DEFAULTS = {  # older config files leave the newer keys out
    "num_attention_heads": 30, "attention_head_dim": 64, "num_layers": 30, "in_channels": 16, "out_channels": 16,
    "time_embed_dim": 512, "ofs_embed_dim": None, "text_embed_dim": 4096, "max_text_seq_length": 226,
    "patch_size": 2, "patch_size_t": None, "patch_bias": True, "norm_eps": 1e-5,
    "sample_frames": 49, "sample_height": 60, "sample_width": 90,
    "use_rotary_positional_embeddings": False, "use_learned_positional_embeddings": False,
    "spatial_interpolation_scale": 1.875, "temporal_interpolation_scale": 1.0,
}  # fmt: skip


def transformer_config(stored: dict) -> Any:
    config = SimpleNamespace(**TRANSFORMER_DEFAULTS | stored)
    config.width = config.num_attention_heads * config.attention_head_dim
    config.takes_image = config.in_channels == 2 * config.out_channels
    return config


@dataclasses.dataclass
class Pipeline:
    """What --model and --adapter name. Nothing large is loaded yet."""

    name: str  # by which an adapter refers to the base: the pipeline, or a fully tuned checkpoint of it
    origin: str  # the pipeline's own name
    root: Path  # holds vae/, text_encoder/, tokenizer/ and scheduler/
    stored: dict  # the transformer's config.json
    weights: Weights  # under a Denoiser's names
    addon: str | None = None  # lora or controlnetxs, if the weights hold one
    lora: dict | None = None
    settings: dict = dataclasses.field(default_factory=dict)  # of the run that made the checkpoint

    def __post_init__(self) -> None:
        self.config = transformer_config(self.stored)
        self.vae = vae_config(read_json(self.root / "vae/config.json"))


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: read for name, read in weights.items()}


def read_torch_file(file: Path) -> Weights:
    try:
        stored = torch.load(file, "cpu", weights_only=True)
        tensors = stored.get("module", stored)  # DeepSpeed's name for the model
        return {name: x.detach for name, x in tensors.items()}
    except Exception as error:  # torch.load fails in many ways
        raise UserError(f"--adapter {file} is not a file of plain tensors ({type(error).__name__})") from error


def plan_adapter(pipe: Pipeline, args: Args) -> dict | None:
    """The LoRA's peft config, if there is one. A stored camera branch sets its own depth and width."""
    if pipe.addon == "controlnetxs":
        unused(args, "as a stored branch keeps its own shape", "control_layers", "control_width")
        args.control_width = len(pipe.weights["control.emb_projector.weight"]())
        args.control_layers = len({name.split(".")[2] for name in pipe.weights if ".up_projectors." in name})
    adapter = adapter_config(args, Source(pipe.name, [], {}, {}, pipe.lora), LORA_TARGETS)
    return adapter and adapter | {"task_type": None}


def export(folder: Path, model: Denoiser, pipe: Pipeline, adapter: dict | None, args: Args) -> None:
    file, prefix = WEIGHT_FILES[args.training_type]
    named = parameters(model) if args.training_type == "sft" else trained(model)
    # Without its alpha in the file, diffusers would use the adapter at another strength than it was trained at.
    notes = {"lora_adapter_metadata": json.dumps(prefixed("transformer.", adapter))} if adapter else {}
    write_tensors(folder / file, {name.removeprefix(prefix): x for name, x in named.items()}, None, **notes)
    if is_first_rank():
        base = pipe.origin if args.training_type == "sft" else pipe.name
        settings = {name: getattr(args, name) for name in REMEMBERED if args.control or "sampling" not in name}
        write_json(folder / "plaintrain.json", {"format_version": FORMAT_VERSION, "base": base, **settings})
        if args.training_type == "sft":
            write_json(folder / "config.json", pipe.stored)
