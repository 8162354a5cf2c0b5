"""train_cogvideox.py's flags: the checks, and the defaults that come from the model."""

from __future__ import annotations

import re

from plaintrain.cli import Args, fill_defaults, unused, warn_unused
from plaintrain.clip_lists import Clip
from plaintrain.cogvideox_files import REMEMBERED, Pipeline
from plaintrain.messages import UserError

MODEL_NAMES = ["cogvideox-t2v", "cogvideox-i2v", "cogvideox1.5-t2v", "cogvideox1.5-i2v"]
DEFAULT_LRS = {"controlnetxs": 4e-5, "lora": 1e-4, "sft": 2e-5}
CAMERA_FLAGS = "camera camera_scale focal_length"
BRANCH_FLAGS = "control_layers control_width enable_align_factor camera_condition_start_timestep"
SAMPLING_FLAGS = "negative_prompt guidance_scale sampling_steps gen_fps"
LIST_FLAGS = "validation_dir validation_prompts validation_images"


def resolution(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,5}x\d{1,5}x\d{1,5}", text.lower()):
        raise UserError(f"--train-resolution {text} should be frames x height x width, as in 49x480x720")
    return [int(part) for part in text.lower().split("x")]


def sampling_type(text: str) -> str:
    if re.fullmatch(r"[\d.]+", text):
        raise UserError(f"--time-sampling-type {text} is a number; did you mean --time-sampling-std {text}?")
    return text.lower().replace("-", "_")


def check_flags(args: Args) -> None:
    has_prompt = args.prompt is not None
    if not (has_prompt or args.data or args.eval_only or args.plan):
        raise UserError("give --data a list of clips; examples/camera_toy.py renders some to try")
    if args.precompute and not args.training:
        raise UserError("--precompute, --eval-only and --prompt each do one thing and stop; give one")
    fill_defaults(args, do_validation=bool(args.validation_prompts), batch_size=1, weight_decay=1e-4)
    args.keep_large_blocks = False  # on a CPU; beside matmuls this wide, fresh pages cost little
    if args.optimizer == "adam":  # as upstream means it
        args.optimizer = "adamw"
    if args.allow_switch_hw:  # clips of two shapes cannot be stacked; the global batch is the same
        args.grad_accum *= args.batch_size
        args.batch_size = 1
    warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (has_prompt, "without --prompt", "image"),
        (has_prompt or args.do_validation, "without --prompt or --do-validation", SAMPLING_FLAGS),
        (has_prompt or args.do_validation, "with --do-validation false", "validation_prompts"),
        (not has_prompt, "with --prompt", f"data_root enable_align_factor do_validation {LIST_FLAGS}"),
        (has_prompt or args.validation_prompts, "without --validation-prompts", f"{CAMERA_FLAGS} {LIST_FLAGS}"),
        (not args.precompute, "with --precompute", "out_dir steps epochs lr batch_size grad_accum report_to resume"),
        (not args.plan, "with --plan, which needs no data", "data val_data precompute"),
    )


def choose_defaults(args: Args, pipe: Pipeline) -> None:
    """What was not typed comes from the checkpoint, then from the model. Then all is checked."""
    config = pipe.config
    vae = pipe.vae
    for name in REMEMBERED:
        if name in pipe.settings and name not in args.given:
            setattr(args, name, pipe.settings[name])
    choose_training_type(args, pipe.addon)
    own_size = [config.sample_frames, config.sample_height * vae.shrink, config.sample_width * vae.shrink]
    is_only_a_cap = config.sample_height == 300  # in the 1.5 models
    fill_defaults(
        args,
        lr=DEFAULT_LRS[args.training_type],
        train_resolution=[81, 768, 1360] if is_only_a_cap else own_size,
        image_latent_scale=1 / vae.scaling_factor if vae.invert_scale_latents else vae.scaling_factor,
        time_sampling_type="truncated_normal" if args.control else "uniform",
        control_layers=max(1, config.num_layers // 3),
    )
    if args.time_sampling_type == "uniform":
        unused(args, "with uniform timesteps", "time_sampling_mean", "time_sampling_std")
    if not args.control:
        if args.prompt is not None and "camera" in args.given:
            raise UserError("--camera needs a trained camera branch; give it as --adapter or --model")
        unused(args, "without a camera branch", *BRANCH_FLAGS.split(), *CAMERA_FLAGS.split())
        args.camera_condition_start_timestep = 0
    if not config.takes_image:
        unused(args, "on a text-to-video model", "image", "image_latent_scale", "validation_images")
    check_model(args, pipe, own_size)


def choose_training_type(args: Args, addon: str | None) -> None:
    """`addon` is what the given weights hold besides the base, if anything."""
    if addon and args.training_type not in (None, addon):
        raise UserError(f"--training-type {args.training_type} does not fit the {addon} weights given")
    if addon:
        args.training_type = addon
    elif not args.training:
        args.training_type = "sft"  # nothing is added to the base
    fill_defaults(args, training_type="lora" if args.lora_rank else "controlnetxs")
    if args.training_type == "lora":
        args.lora_rank = args.lora_rank or 128
    elif args.lora_rank and args.training:
        raise UserError(f"--lora-rank is for --training-type lora, not {args.training_type}")
    args.control = args.training_type == "controlnetxs"


def check_model(args: Args, pipe: Pipeline, own_size: list[int]) -> None:
    config = pipe.config
    kind = "i2v" if config.takes_image else "t2v"
    name = f"cogvideox1.5-{kind}" if config.patch_size_t else f"cogvideox-{kind}"
    if args.model_name not in (None, name) or args.model_type not in (None, kind):
        raise UserError(f"--model-name or --model-type does not fit --model, whose config says {name}")
    if args.control and args.control_width % 16:
        raise UserError("--control-width must be a multiple of 16")
    if args.control and args.control_layers > config.num_layers:
        raise UserError(f"--control-layers is {config.num_layers} at most, the depth of --model")
    if args.control and pipe.vae.shrink != 8:
        raise UserError(f"the camera branch shrinks frames 8 times, but this VAE {pipe.vae.shrink} times")
    if args.allow_switch_hw and config.use_learned_positional_embeddings:
        raise UserError("--allow-switch-hw cannot work: this model has positions for one size only")

    frames, *size = args.train_resolution
    step = pipe.vae.shrink * config.patch_size
    size = [max(1, round(side / step)) * step for side in size]
    why = f"frames must be 8n + 1, and height and width multiples of {step}"
    if config.use_learned_positional_embeddings:
        size = own_size[1:]
        why = "frames must be 8n + 1, and this model has positions for one size only"
    nearest = [max(1, round((frames - 1) / 8)) * 8 + 1, *size]
    if nearest != args.train_resolution:
        given = "x".join(map(str, args.train_resolution))
        best = "x".join(map(str, nearest))
        raise UserError(f"--train-resolution {given} cannot work: {why}. The nearest that can is {best}")


def example_flags(clip: Clip, pipe: Pipeline, args: Args) -> list[str]:
    """For trying the result on one of its own clips."""
    flags = []
    if pipe.config.takes_image:
        flags += ["--image", str(clip.video)]
    if args.control:
        flags += ["--camera", "pan-left"]
    return [*flags, "--prompt", clip.caption[:60]]
