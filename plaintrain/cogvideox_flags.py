from __future__ import annotations

import re
from typing import TYPE_CHECKING

from plaintrain.cli import Args, fill_defaults, unused
from plaintrain.cogvideox_files import REMEMBERED
from plaintrain.messages import UserError

if TYPE_CHECKING:
    from plaintrain.cogvideox_files import Pipeline


def resolution(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,5}x\d{1,5}x\d{1,5}", text.lower()):
        raise UserError(f"--train-resolution {text} should be frames x height x width, as in 49x480x720")
    return [int(part) for part in text.lower().split("x")]


def sampling_type(text: str) -> str:
    if re.fullmatch(r"[\d.]+", text):
        raise UserError(f"--time-sampling-type {text} is a number; did you mean --time-sampling-std {text}?")
    return text.lower().replace("-", "_")


def choose_defaults(args: Args, pipe: Pipeline) -> None:
    """What was not typed comes from the checkpoint, then from the model's configs. Then check it against them."""
    config, vae = pipe.config, pipe.vae
    for name in set(REMEMBERED) & set(pipe.settings) - set(args.given):
        setattr(args, name, pipe.settings[name])
    if pipe.addon and args.training_type not in (None, pipe.addon):
        raise UserError(f"--training-type {args.training_type} does not fit the {pipe.addon} weights given")
    wanted = args.training_type or ("lora" if args.lora_rank else "controlnetxs")
    args.training_type = pipe.addon or (wanted if args.training else "sft")  # sft: nothing is added to the base
    if args.lora_rank and args.training and args.training_type != "lora":
        raise UserError(f"--lora-rank is for --training-type lora, not {args.training_type}")
    args.lora_rank = args.lora_rank or (128 if args.training_type == "lora" else 0)
    args.control = args.training_type == "controlnetxs"

    own_size = [config.sample_frames, config.sample_height * vae.shrink, config.sample_width * vae.shrink]
    fill_defaults(
        args,
        lr={"controlnetxs": 4e-5, "lora": 1e-4, "sft": 2e-5}[args.training_type],
        train_resolution=[81, 768, 1360] if config.sample_height == 300 else own_size,  # 300 is a cap, not a size
        image_latent_scale=1 / vae.scaling_factor if vae.invert_scale_latents else vae.scaling_factor,
        time_sampling_type="truncated_normal" if args.control else "uniform",
        control_layers=max(1, config.num_layers // 3),
    )
    if args.time_sampling_type == "uniform":
        unused(args, "with uniform timesteps", "time_sampling_mean", "time_sampling_std")
    if not args.control:
        if args.prompt is not None and "camera" in args.given:
            raise UserError("--camera needs a trained camera branch; give it as --adapter or --model")
        flags = "control_layers control_width enable_align_factor camera_condition_start_timestep camera camera_scale"
        unused(args, "without a camera branch", "focal_length", *flags.split())
        args.camera_condition_start_timestep = 0
    if not config.takes_image:
        unused(args, "on a text-to-video model", "image", "image_latent_scale", "validation_images")
    check_model(args, pipe, own_size)


def check_model(args: Args, pipe: Pipeline, own_size: list[int]) -> None:
    config, kind = pipe.config, "i2v" if pipe.config.takes_image else "t2v"
    name = f"cogvideox{'1.5' if config.patch_size_t else ''}-{kind}"
    if args.model_name not in (None, name) or args.model_type not in (None, kind):
        raise UserError(f"--model-name or --model-type does not fit --model, whose config says {name}")
    if args.control and args.control_width % 16:
        raise UserError("--control-width must be a multiple of 16")
    if args.control and args.control_layers > config.num_layers:
        raise UserError(f"--control-layers is {config.num_layers} at most, the depth of --model")
    if args.control and pipe.vae.shrink != 8:
        raise UserError(f"the camera branch shrinks frames 8 times, but this VAE {pipe.vae.shrink} times")

    (frames, *size), step = args.train_resolution, pipe.vae.shrink * config.patch_size
    nearest = [max(1, round((frames - 1) / 8)) * 8 + 1, *(max(1, round(side / step)) * step for side in size)]
    why = f"frames must be 8n + 1, and height and width multiples of {step}"
    if config.use_learned_positional_embeddings:
        nearest[1:], why = own_size[1:], "frames must be 8n + 1, and this model has positions for one size only"
        if args.allow_switch_hw:
            raise UserError("--allow-switch-hw cannot work: this model has positions for one size only")
    if nearest != args.train_resolution:
        given, best = ("x".join(map(str, numbers)) for numbers in (args.train_resolution, nearest))
        raise UserError(f"--train-resolution {given} cannot work: {why}. The nearest that can is {best}")
