"""CogVideoX's pipelines, adapters and checkpoints, as diffusers and RealCam-I2V have them."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from plaintrain import sources
from plaintrain.caching import hub
from plaintrain.checkpoints import resuming
from plaintrain.cli import Args, unused
from plaintrain.cogvideox.vae import vae_config
from plaintrain.context import context
from plaintrain.lora import rank_and_scale
from plaintrain.messages import UserError
from plaintrain.reading import as_config, check_fixed, parse_json, read_json
from plaintrain.tensor_files import Weights, read_tensors, weight_files

LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
LORA_PREFIX = r"^base_model\.model\.(transformer\.)?|^(transformer\.)?(?=.*lora)"
OWN_LAYERS = (  # of the transformer and the camera branch; see `load_weights`
    r"\.(to_([qkv]|out\.0)|norm(_[qk]|_final|_out|[12])?|(norm([12]|_out)\.|gate_|scale_shift_)linear|linear_[12]"
    r"|(patch_embed|net\.0)\.proj|text_proj|proj_out|(net|mlp)\.[02]|conv|conv_shortcut|emb_projector)\.(base_layer\.)?\w+$"
)
WEIGHT_FILES = {  # of a checkpoint: the file's name, and the prefix of its tensors in our model
    "controlnetxs": ("controlnetxs.safetensors", "control."),
    "lora": ("pytorch_lora_weights.safetensors", ""),
    "sft": ("diffusion_pytorch_model.safetensors", "transformer."),
}
SCHEDULER = {  # what the loss and the sampler take for granted, and diffusers' default for it
    "prediction_type": ("v_prediction", "epsilon"),
    "rescale_betas_zero_snr": (True, False),
    "beta_schedule": ("scaled_linear", "scaled_linear"),
    "num_train_timesteps": (1000, 1000),
    "trained_betas": (None, None),
}
TRANSFORMER_FIXED: dict[str, list] = {  # what diffusers can vary and this model does not
    "flip_sin_to_cos": [True],
    "freq_shift": [0],
    "activation_fn": ["gelu-approximate"],
    "timestep_activation_fn": ["silu", "swish"],
}
REMEMBERED = [  # the flags that a checkpoint is used with, as it was trained with them
    "image_latent_scale",
    "train_resolution",
    "keep_aspect_ratio",
    "allow_switch_hw",
    "enable_tiling",
    "camera_condition_start_timestep",
    "time_sampling_type",
    "time_sampling_mean",
    "time_sampling_std",
    "enable_align_factor",
    "buckets",
    "fps",
    "bits",
    "quant_type",
    "double_quant",
]


@dataclasses.dataclass
class TransformerConfig:
    """Older files leave the newer keys out, so these are diffusers' defaults."""

    num_attention_heads: int = 30
    attention_head_dim: int = 64
    num_layers: int = 30
    in_channels: int = 16  # twice `out_channels` if a picture's latent goes in beside the video's
    out_channels: int = 16
    time_embed_dim: int = 512
    ofs_embed_dim: int | None = None
    text_embed_dim: int = 4096
    max_text_seq_length: int = 226
    patch_size: int = 2
    patch_size_t: int | None = None  # latent frames in a token; only the 1.5 models have it
    patch_bias: bool = True
    norm_eps: float = 1e-5
    sample_frames: int = 49
    sample_height: int = 60  # in latents
    sample_width: int = 90
    use_rotary_positional_embeddings: bool = False
    use_learned_positional_embeddings: bool = False
    spatial_interpolation_scale: float = 1.875
    temporal_interpolation_scale: float = 1.0

    def __post_init__(self) -> None:
        self.width = self.num_attention_heads * self.attention_head_dim
        self.takes_image = self.in_channels == 2 * self.out_channels

    @property
    def rate(self) -> int:
        """The frames a second that it was trained on."""
        return 16 if self.patch_size_t else 8


def transformer_config(stored: dict) -> TransformerConfig:
    check_fixed(stored, TRANSFORMER_FIXED, "transformer")
    return as_config(TransformerConfig, stored)


@dataclasses.dataclass
class Pipeline:
    """What --model and --adapter name. Nothing large is loaded yet."""

    name: str  # by which an adapter refers to the base: the pipeline, or a fully tuned checkpoint
    origin: str  # the pipeline's own name
    root: Path  # holds vae/, text_encoder/, tokenizer/ and scheduler/
    stored: dict  # the transformer's config.json
    weights: Weights  # under a Denoiser's names
    addon: str | None = None  # lora or controlnetxs, if the weights hold one
    lora: dict | None = None
    settings: dict = dataclasses.field(default_factory=dict)  # of the run that made the checkpoint
    base_files: Sequence[Path] = ()  # of the transformer's weights
    addon_files: Sequence[Path] = ()
    lora_name: str = ""  # if --model could open the LoRA by one
    has_lora_folded_in: bool = False
    is_as_trained: bool = True  # whether the newest of these weights lie on those that they were trained on

    def __post_init__(self) -> None:
        self.config = transformer_config(self.stored)
        self.vae = vae_config(read_json(self.root / "vae/config.json"))


def prefixed(prefix: str, weights: dict) -> dict:
    return {name[1:] if name.startswith("/") else prefix + name: read for name, read in weights.items()}


def unprefixed(prefix: str, weights: dict) -> dict:
    """What a fork has added outside the part that a file holds is marked by a slash, and keeps its whole name."""
    return {name.removeprefix(prefix) if name.startswith(prefix) else f"/{name}": x for name, x in weights.items()}


def open_given_pipeline(args: Args) -> Pipeline:
    """--model, with --adapter on top."""
    needs_weights = not (args.plan or args.preview)
    strength = 1 if args.training else args.lora_scale
    pipe = open_pipeline(args.model, needs_weights, args.load_base_model, strength=strength)
    if needs_weights:
        read_scheduler(pipe)
    if not pipe.settings:
        unused(args, "as --model is not a checkpoint", "load_base_model")
    if args.adapter:
        under = pipe
        pipe = add_checkpoint(pipe, adapter_path(args.adapter), str(args.adapter), strength)
        if under.addon_files and pipe.addon_files[:-1] == under.addon_files:
            advice = "give the bare base as --model or, to use two LoRAs, --merge the first"
            raise UserError(f"--adapter would replace the {pipe.addon} weights that --model has; {advice}")
    if pipe.addon == "lora" and args.training_type == "controlnetxs" and args.training:  # a new branch, on a LoRA
        pipe = folded(pipe, pipe.lora_name)
    if pipe.has_lora_folded_in and args.training and not pipe.name:
        problem = "a camera branch's checkpoint could not find this LoRA again"
        raise UserError(f"{problem}. Give a LoRA that was trained here as --model, or --merge the LoRA first")
    if pipe.addon and needs_weights:
        is_named = bool(args.load_base_model or args.adapter)
        folder = pipe.addon_files[-1].parent
        pipe.is_as_trained &= resuming.check_base(folder, pipe.base_files, is_named, args.cache_dir)
    return pipe


def adapter_path(given: Path) -> Path:
    """Through `find_folder`, so that a run keeps hold of a checkpoint, even if only its file is named."""
    if given.is_dir() or str(given) in context.places:
        return sources.find_folder(str(given), "--adapter")
    is_in_checkpoint = re.fullmatch(r"checkpoint-\d+", given.parent.name)
    return sources.find_folder(str(given.parent), "--adapter") / given.name if is_in_checkpoint else given


def open_pipeline(
    name: str, weights: bool = True, base: str | None = None, places: dict | None = None, strength: float = 1
) -> Pipeline:
    """A diffusers pipeline, or one of our checkpoints on top of the model that it names, or of `base`."""
    patterns = ["*.json", "*.model"]
    parts = ["transformer", "vae"]
    if weights:
        patterns += ["*.safetensors"]
        parts += ["text_encoder"]
    folder = sources.find_folder(name, "--model", patterns, places)
    if (folder / "plaintrain.json").exists():
        notes = read_json(folder / "plaintrain.json")
        places = {} if base else sources.places_in(folder.parent) | (places or {})
        base = base or hub.at_revision(str(notes.get("base")), notes.get("revision"))
        with sources.finding_the_base(folder):
            under = open_pipeline(base, weights, places=places)
        return add_checkpoint(under, folder, name, strength)
    for part in parts:
        lacks_weights = weights and not any((folder / part).glob("*.safetensors"))
        if lacks_weights or not (folder / part / "config.json").exists():
            raise UserError(f"--model {name} is not a diffusers pipeline: {part}/ lacks its config or weights")
    name = sources.lasting_name(name)
    found = prefixed("transformer.", sources.read_weights(folder / "transformer"))
    config = sources.read_config(folder / "transformer")
    return Pipeline(name, name, folder, config, found, base_files=weight_files(folder / "transformer"))


def read_scheduler(pipe: Pipeline) -> tuple[float, float, float]:
    """The first and last beta, and the shift of the signal-to-noise ratio."""
    config = read_json(pipe.root / "scheduler/scheduler_config.json")
    for name, (needed, default) in SCHEDULER.items():
        if config.get(name, default) != needed:
            raise UserError(
                f"--model's scheduler has {name} = {config.get(name, default)}; this trainer needs {needed}"
            )
    return config.get("beta_start", 0.00085), config.get("beta_end", 0.012), config.get("snr_shift_scale", 3)


# ---- Checkpoints and adapters --------------------------------------------------------------------


def add_checkpoint(pipe: Pipeline, path: Path, name: str | None = None, strength: float = 1) -> Pipeline:
    """Lay a checkpoint over the base: one of our folders, a diffusers LoRA, or RealCam-I2V's .pt."""
    path = sources.newest_or_itself(path)
    file = weight_file(path)
    settings = dict(pipe.settings)
    if file.with_name("plaintrain.json").exists():
        settings |= {"fps": None, "buckets": None} | read_json(file.with_name("plaintrain.json"))
    if name and file.suffix == ".safetensors":
        sources.check_checksums(file.parent)
    stored = read_tensors(file) if file.suffix == ".safetensors" else read_torch_file(file)
    kind = kind_of_weights(stored, file)
    if file.suffix != ".safetensors" and kind != "lora":  # upstream trained with 0.7, but its demo uses 1
        settings |= {"image_latent_scale": 1.0, "enable_tiling": True, "camera_condition_start_timestep": 600}
        settings |= {"time_sampling_type": "truncated_normal", "fps": None}
    if kind == "lora":  # peft and diffusers' own transformer each save these under another prefix
        stored = {re.sub(LORA_PREFIX, "transformer.", key): x for key, x in stored.items()}
    if kind == "lora" and pipe.has_lora_folded_in:
        raise UserError(f"--adapter {path}: the camera branch of --model has its LoRA already")
    if (pipe.addon, kind) == ("controlnetxs", "lora"):
        weights = pipe.weights | stored
        both = dataclasses.replace(pipe, weights=weights, lora=read_lora_config(file, weights), addon_files=[])
        both = folded(both, "", strength)
        return dataclasses.replace(both, addon=pipe.addon, addon_files=pipe.addon_files, is_as_trained=False)
    if (pipe.addon, kind) == ("lora", "controlnetxs"):
        pipe = folded(pipe, pipe.lora_name, strength)
    if pipe.addon not in (None, kind):
        raise UserError(f"--adapter {path} cannot go on top of the {pipe.addon} weights of --model")
    weights = pipe.weights | prefixed(WEIGHT_FILES[kind][1], stored)
    pipe = dataclasses.replace(pipe, weights=weights, settings=settings)
    if kind == "sft":
        return dataclasses.replace(pipe, name=name or str(path), base_files=[file])
    lora = read_lora_config(file, weights) if kind == "lora" else None
    lora_name = name if name and (path / "plaintrain.json").exists() else ""
    return dataclasses.replace(pipe, addon=kind, lora=lora, addon_files=[*pipe.addon_files, file], lora_name=lora_name)


def folded(pipe: Pipeline, name: str, strength: float = 1) -> Pipeline:
    """With its LoRA added into the base's weights as they are read, so that a camera branch can go on top."""
    config = pipe.lora or {}
    if config.get("use_dora"):
        raise UserError("a DoRA cannot go with a camera branch as it is; --merge it first")

    def read(layer: str) -> torch.Tensor:
        _, scale = rank_and_scale(layer, config)
        W, A, B = (pipe.weights[f"transformer.{layer}.{part}weight"]().float() for part in ("", "lora_A.", "lora_B."))
        return W + strength * scale * (B.flatten(1) @ A.flatten(1)).view(W.shape)

    if lacking := [x for x in config["target_modules"] if f"transformer.{x}.weight" not in pipe.weights]:
        raise UserError(f"the LoRA has a layer that --model lacks: {lacking[0]}")
    weights = {key.replace(".base_layer", ""): x for key, x in pipe.weights.items() if ".lora_" not in key}
    weights |= {f"transformer.{layer}.weight": functools.partial(read, layer) for layer in config["target_modules"]}
    base = {"name": name, "weights": weights, "base_files": [*pipe.base_files, *pipe.addon_files]}
    plain: dict = base | {"addon": None, "lora": None, "addon_files": [], "has_lora_folded_in": True}
    return dataclasses.replace(pipe, **plain, is_as_trained=strength == 1)


def weight_file(path: Path) -> Path:
    for file in path, *(path / name for name, _ in WEIGHT_FILES.values()), path / "adapter_model.safetensors":
        if file.is_file():
            return file
    raise UserError(f"--adapter {path}: there is no such file, or the folder holds no adapter")


def kind_of_weights(weights: Weights, file: Path) -> str:
    if any(".lora_" in name for name in weights):
        return "lora"
    if "emb_projector.weight" in weights:
        return "controlnetxs"
    if "proj_out.weight" in weights:
        return "sft"
    raise UserError(f"{file} holds neither a LoRA, a camera branch, nor a CogVideoX transformer")


def read_torch_file(file: Path) -> Weights:
    try:
        stored = torch.load(file, "cpu", weights_only=True)
        tensors = stored.get("module", stored)  # DeepSpeed's name for the model
        return {name: x.detach for name, x in tensors.items()}
    except Exception as error:  # torch.load fails in many ways
        raise UserError(f"--adapter {file} is not a file of plain tensors ({type(error).__name__})") from error


def read_lora_config(file: Path, weights: Weights) -> dict:
    """From the file's metadata, or peft's config beside it. With neither, each layer has scale 1, as in diffusers."""
    metadata: dict = {}
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
    stored = parse_json(metadata.get("lora_adapter_metadata", "{}"), file)
    if not stored and file.stem == "adapter_model":
        stored = read_json(file.with_name("adapter_config.json"))
    factors = {
        name.removeprefix("transformer."): read for name, read in weights.items() if name.endswith(".lora_A.weight")
    }
    ranks = {re.escape(name.removesuffix(".lora_A.weight")): len(read()) for name, read in factors.items()}
    rank = max(ranks.values(), default=1)
    config: dict = {"r": rank, "lora_alpha": rank}
    if not stored and min(ranks.values(), default=1) < rank:
        config |= {"rank_pattern": ranks, "alpha_pattern": ranks}
    config |= {name.removeprefix("transformer."): value for name, value in stored.items()}
    layers = {name.removeprefix("transformer."): read for name, read in weights.items()}
    return sources.stored_adapter(config, layers, file)


def plan_adapter(pipe: Pipeline, args: Args) -> dict | None:
    """The LoRA's peft config, if there is one."""
    adapter = sources.adapter_config(args, pipe.name, pipe.lora, LORA_TARGETS)
    return adapter and adapter | {"task_type": None}


def needs_frozen_copy(pipe: Pipeline, args: Args) -> bool:
    """Whether DPO's reference is a second model. If not, it is the model with its adapters off."""
    is_lora = args.training_type == "lora"
    if args.eval_only and not (is_lora or args.ref_model):
        raise UserError("--eval-only --stage dpo needs a --ref-model to measure --model against")
    return bool(args.ref_model) or not is_lora or bool(pipe.addon and not args.eval_only)


def open_reference(pipe: Pipeline, args: Args) -> Pipeline | None:
    """Where the reference's weights are: in --model or --ref-model, never in this run's checkpoints."""
    if args.stage != "dpo" or not needs_frozen_copy(pipe, args):
        return None
    if not args.ref_model:
        return pipe
    other = open_pipeline(args.ref_model, not args.plan)
    inputs = ["in_channels", "out_channels", "patch_size", "patch_size_t", "text_embed_dim", "max_text_seq_length"]
    if other.vae != pipe.vae or any(getattr(other.config, name) != getattr(pipe.config, name) for name in inputs):
        raise UserError(f"--ref-model {args.ref_model} takes other latents or texts than --model")
    if other.addon == "controlnetxs" and not args.control:
        raise UserError(f"--ref-model {args.ref_model} has a camera branch, and this run reads no cameras")
    return other
