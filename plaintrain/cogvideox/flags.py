"""train_cogvideox.py's flags: the checks, and the defaults that come from the model."""

import os
import re
from pathlib import Path

from plaintrain.cli import Args, Parser, boolean, fill_defaults, number, unused, warn_unused
from plaintrain.cogvideox.clips import Clip, shapes_of
from plaintrain.cogvideox.files import REMEMBERED, Pipeline, open_given_pipeline
from plaintrain.messages import UserError

MODEL_NAMES = ["cogvideox-t2v", "cogvideox-i2v", "cogvideox1.5-t2v", "cogvideox1.5-i2v"]
DEFAULT_LRS = {"controlnetxs": 4e-5, "lora": 1e-4, "sft": 2e-5}
CAMERA_FLAGS = "camera camera_scale focal_length"
BRANCH_FLAGS = "control_layers control_width enable_align_factor camera_condition_start_timestep"
SAMPLING_FLAGS = "negative_prompt guidance_scale sampling_steps gen_fps"
DPO_FLAGS = "ref_model dpo_beta dpo_weight_alpha dpo_weight_beta"
FULL_SIZE = [81, 768, 1360]  # of the 1.5 models, whose configs give only a cap
LIST_FLAGS = "validation_dir validation_prompts validation_images"


def resolution(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,5}x\d{1,5}x\d{1,5}", text.lower()):
        raise UserError(f"--train-resolution {text} should be frames x height x width, as in 49x480x720")
    return [int(part) for part in text.lower().split("x")]


def frame_rate(text: str) -> float | str | None:
    words = {"all": None, "auto": "auto"}
    return words[text.lower()] if text.lower() in words else number(float, 1e-3, 1000)(text)


def sampling_type(text: str) -> str:
    if re.fullmatch(r"[\d.]+", text):
        raise UserError(f"--time-sampling-type {text} is a number; did you mean --time-sampling-std {text}?")
    return text.lower().replace("-", "_")


def declare(parser: Parser) -> None:
    flag = parser.section("model")
    advice = "stop unless --model is this, as in cogvideox1.5-i2v"
    flag("--model-name", choices=MODEL_NAMES, metavar="NAME", help=advice)
    flag("--model-type", choices=["t2v", "i2v"], help="stop unless --model is this")

    flag = parser.section("sampling")
    flag("--do-validation", type=boolean, default=None, help="make videos, which takes minutes")
    flag("--validation-dir", type=Path, default=Path(), help="where the next two are")
    flag("--validation-prompts", type=Path, help="a prompt a line (default: held-out clips' own)")
    flag("--validation-images", type=Path, help="a picture's path a line, one for each prompt")

    flag = parser.section("speed and memory")
    flag("--quant-type", choices=["nf4", "fp4"], default="nf4", help="the 4-bit code")
    flag("--double-quant", type=boolean, default=True, help="quantise the 4-bit scales too")
    flag("--enable-slicing", type=boolean, help="the VAE and camera encoder take a clip at a time")
    flag("--enable-tiling", type=boolean, help="and a patch at a time; results change a little")
    parser.checks.append(take_prompt_file)


def take_prompt_file(args: Args) -> None:
    """For all other purposes it is --prompt."""
    if args.prompt_file and args.prompt is not None:
        raise UserError("give --prompt or --prompt-file, and not both")
    if args.prompt_file:
        args.prompt = ""


def check_flags(args: Args) -> None:
    has_prompt = args.prompt is not None
    is_dpo = args.stage == "dpo"
    shapes = args.train_resolution or [None]
    args.train_resolution = shapes[0]
    args.buckets = shapes if len(shapes) > 1 else None
    args.preview |= bool(args.depth) and not (has_prompt or args.data or args.eval_only or args.plan)
    if args.preview and not args.data:
        return check_preview(args)
    jobs = [args.merge, args.preview, args.precompute, args.plan, not args.training]
    if (args.merge or args.preview) and sum(jobs) > 1:
        raise UserError("--merge and --preview each do one thing and stop; give no other such flag")
    if args.merge and (not args.out_dir or any(args.out_dir.glob("*")) or os.environ.get("WORLD_SIZE", "1") != "1"):
        raise UserError("--merge runs as one process, and needs an --out-dir that is new or empty")
    args.training &= not args.merge
    if not (has_prompt or args.data or args.eval_only or args.plan or args.check or args.merge):
        raise UserError("give --data a folder or a list of clips; examples/camera_toy.py renders some to try")
    if args.precompute and not args.training:
        raise UserError("--precompute, --eval-only and --prompt each do one thing and stop; give one")
    if is_dpo:  # compiled, the model would round otherwise than its reference, and the loss magnifies that
        fill_defaults(args, compile=False)
    fill_defaults(args, do_validation=bool(args.validation_prompts), batch_size=1, weight_decay=1e-4)
    fill_defaults(args, camera_condition_start_timestep=0)  # until `choose_defaults` has seen the model
    args.keep_large_blocks = False  # on a CPU; beside matmuls this wide, fresh pages cost little
    if args.optimizer == "adam":  # as upstream means it
        args.optimizer = "adamw"
    if args.allow_switch_hw or args.buckets:
        take_one_clip_at_a_time(args)
    warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (has_prompt, "without --prompt", "image depth"),
        (args.depth, "without --depth", "depth_scale shape_until"),
        (not has_prompt, "with --prompt", "fps windows stage"),
        (args.training, "when nothing is trained", "caption_dropout"),
        (not args.training, "in training; --lora-alpha sets it there", "lora_scale"),
        (is_dpo, "without --stage dpo", DPO_FLAGS),
        (not is_dpo, "with --stage dpo", "windows"),
        (args.dpo_weight_alpha, "without --dpo-weight-alpha", "dpo_weight_beta"),
        (not args.plan, "with --plan, which needs no data", "fps windows caption_dropout"),
        (has_prompt or args.do_validation, "without --prompt or --do-validation", SAMPLING_FLAGS),
        (has_prompt or args.do_validation, "with --do-validation false", "validation_prompts"),
        (not has_prompt, "with --prompt", f"data_root enable_align_factor do_validation {LIST_FLAGS}"),
        (has_prompt or args.validation_prompts, "without --validation-prompts", f"{CAMERA_FLAGS} {LIST_FLAGS}"),
        (not args.merge, "with --merge", "data val_data dtype shard"),
        (not args.preview, "with --preview", "steps epochs lr batch_size grad_accum report_to resume val_data"),
        (not args.precompute, "with --precompute", "out_dir steps epochs lr batch_size grad_accum report_to resume"),
        (not args.plan, "with --plan, which needs no data", "data val_data precompute"),
    )


def take_one_clip_at_a_time(args: Args) -> None:
    """Clips of two shapes cannot be stacked. The global batch stays the same."""
    args.grad_accum *= args.batch_size
    args.batch_size = 1


def check_preview(args: Args) -> None:
    """It needs a size, and takes that from a model only if one is named."""
    if not (args.image and args.depth):
        raise UserError("a preview needs --data; or --image, and that picture's --depth")
    args.training = False
    used = "image depth depth_scale preview model adapter load_base_model train_resolution out_dir gen_fps cache_dir"
    used += f" keep_aspect_ratio allow_switch_hw {CAMERA_FLAGS}"
    unused(args, "on a preview", *sorted(set(args.given) - set(used.split())))
    if "model" in args.given:
        pipe = open_given_pipeline(args)
        recall(args, pipe)
        fill_defaults(args, train_resolution=own_size_of(pipe))
    fill_defaults(args, train_resolution=FULL_SIZE)
    if min(args.train_resolution) < 1 or args.train_resolution[1] % 2 or args.train_resolution[2] % 2:
        raise UserError("--train-resolution needs a frame or more, and an even height and width")


def recall(args: Args, pipe: Pipeline) -> None:
    """A checkpoint is used as it was trained, in whatever was not typed."""
    typed = {*args.given, *(["buckets"] if "train_resolution" in args.given else [])}
    for name in REMEMBERED:
        if name in pipe.settings and name not in typed:
            setattr(args, name, pipe.settings[name])
    if args.fps and "gen_fps" not in args.given:
        args.gen_fps = pipe.config.rate if args.fps == "auto" else max(1, round(args.fps))


def own_size_of(pipe: Pipeline) -> list[int]:
    config = pipe.config
    if config.sample_height == 300:
        return FULL_SIZE
    return [config.sample_frames, config.sample_height * pipe.vae.shrink, config.sample_width * pipe.vae.shrink]


def choose_start_timestep(args: Args, pipe: Pipeline) -> None:
    """Under the truncated normal a branch hardly sees a timestep below 600, so a new one is not used there."""
    name = "camera_condition_start_timestep"
    if name not in args.given and not (pipe.addon == "controlnetxs" and name in pipe.settings):
        is_mostly_above = args.time_sampling_type == "truncated_normal" and args.time_sampling_mean > 0.6
        args.camera_condition_start_timestep = 600 if is_mostly_above else 0


def branch_shape(pipe: Pipeline) -> dict:
    """A stored camera branch sets its own depth and width."""
    if pipe.addon != "controlnetxs":
        return {}
    numbers = {name.split(".")[2] for name in pipe.weights if ".up_projectors." in name}
    return {"control_layers": len(numbers), "control_width": len(pipe.weights["control.emb_projector.weight"]())}


def choose_defaults(args: Args, pipe: Pipeline) -> None:
    """What was not typed comes from the checkpoint, then from the model. Then all is checked."""
    config = pipe.config
    vae = pipe.vae
    recall(args, pipe)
    if args.merge and pipe.addon != "lora":
        raise UserError("--merge needs a LoRA, as --model or --adapter. A camera branch cannot be folded in")
    choose_training_type(args, pipe.addon)
    own_size = own_size_of(pipe)
    is_shaped = {"time_sampling_mean", "time_sampling_std"} & set(args.given)
    fill_defaults(
        args,
        lr=DEFAULT_LRS[args.training_type],
        train_resolution=own_size,
        image_latent_scale=1 / vae.scaling_factor if vae.invert_scale_latents else vae.scaling_factor,
        time_sampling_type="truncated_normal" if args.control and is_shaped else "uniform",
        control_layers=max(1, config.num_layers // 3),
    )
    if args.time_sampling_type == "uniform":
        unused(args, "with uniform timesteps", "time_sampling_mean", "time_sampling_std")
    choose_start_timestep(args, pipe)
    if args.bits < 16 and args.training and args.training_type == "sft":
        raise UserError(f"--bits {args.bits} freezes the transformer; use --training-type lora")
    if args.bits != 4:
        unused(args, "without --bits 4", "quant_type", "double_quant")
    if pipe.addon != "lora" and not args.training and not pipe.has_lora_folded_in:
        unused(args, "without a LoRA", "lora_scale")
    if args.depth and args.prompt is not None and not config.takes_image:
        raise UserError("--depth is that of --image, and this model does not start from a picture")
    if not args.control:
        if args.prompt is not None and "camera" in args.given and not args.depth:
            raise UserError("--camera needs a trained camera branch, as --adapter or --model, or else a --depth")
        unused(args, "without a camera branch", *BRANCH_FLAGS.split(), *([] if args.depth else CAMERA_FLAGS.split()))
        args.camera_condition_start_timestep = 0
    if not config.takes_image:
        unused(args, "on a text-to-video model", "image", "image_latent_scale", "validation_images")
    check_model(args, pipe, own_size)
    unused(args, "as a stored branch keeps its own shape", *branch_shape(pipe))
    vars(args).update(branch_shape(pipe))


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


def for_a_frozen_copy(reference: Pipeline, args: Args) -> Args:
    """The flags that DPO's reference is built with. None of them counts as typed."""
    control = reference.addon == "controlnetxs" or (args.control and not args.ref_model)
    frozen = args.but(training=False, given=[], recompute_layers=None, compile=False, lora_scale=1.0)
    return frozen.but(control=control, **branch_shape(reference))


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

    for shape in shapes_of(args):
        check_shape(shape, pipe, own_size)


def check_shape(shape: list[int], pipe: Pipeline, own_size: list[int]) -> None:
    config = pipe.config
    frames, *size = shape
    step = pipe.vae.shrink * config.patch_size
    size = [max(1, round(side / step)) * step for side in size]
    why = f"frames must be 8n + 1, and height and width multiples of {step}"
    if config.use_learned_positional_embeddings:
        size = own_size[1:]
        why = "frames must be 8n + 1, and this model has positions for one size only"
    nearest = [1 if frames == 1 else max(1, round((frames - 1) / 8)) * 8 + 1, *size]
    if nearest != shape:
        given = "x".join(map(str, shape))
        best = "x".join(map(str, nearest))
        raise UserError(f"--train-resolution {given} cannot work: {why}. The nearest that can is {best}")


def example_flags(clip: Clip, pipe: Pipeline, args: Args) -> list[str]:
    """For trying the result on one of its own clips."""
    flags = []
    if pipe.config.takes_image:
        flags += ["--image", str(clip.video)]
    if args.control:
        flags += ["--camera", "pan-left"]
    prompt = clip.caption[:60]
    return [*flags, f"--prompt={prompt}"] if prompt.startswith("-") else [*flags, "--prompt", prompt]
