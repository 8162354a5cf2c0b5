"""train_vlm.py's flags: SmolVLM's and MindSpeed's spellings, the checks, and the defaults."""

import os

import numpy as np

from plaintrain.cli import Args, Parser, boolean, fill_defaults, positive, warn_unused
from plaintrain.forks import from_here
from plaintrain.messages import UserError
from plaintrain.ranks import sequence_size
from plaintrain.shared_flags import remember_flags
from plaintrain.sources import Source
from plaintrain.vlm.conversations import text_of
from plaintrain.vlm.files import decoder_config, has_tied_head, processor_settings, tower_config, video_settings
from plaintrain.vlm.samples import Sample, Samples

MEDIA_FLAGS = "image_target_size video_target_size fps max_frames frames_per_clip add_media_intro_outro"


def stage_name(text: str) -> str:
    return text.lower().removeprefix("ray_")  # MindSpeed's GRPO runs on Ray


def reduction_name(text: str) -> str:
    return text.lower().replace("none", "token")


def declare(parser: Parser) -> None:
    """Those that only plumbing reads."""
    parser.set_defaults(tied_head=False)  # the model's files say
    flag = parser.section("adapters")
    flag("--use-dora", type=boolean, help="also train the length of each adapted row")
    flag("--lora-apply-modules", nargs="+", help="adapt only layers whose names hold one of these")
    flag("--lora-target-parameters", nargs="+", default=[], help="such as patch_embedding.weight")
    flag("--lora-mixed-training", type=boolean, help="tuned parts with no adapter train fully")
    flag("--lora-bias", choices=["none", "all", "lora_only"], default="none", help="also trained")
    flag("--bits", type=int, choices=[4, 8, 16], default=16, help="4 or 8 quantises the decoder")
    flag("--quant-type", choices=["nf4", "fp4"], default="nf4", help="the 4-bit code")
    flag("--double-quant", type=boolean, default=True, help="quantise the 4-bit scales too")
    flag("--merge", type=boolean, help="write --model with its adapter folded in to --out-dir")

    flag = parser.section("ranks")
    advice = "deal samples by cost, not by count (default: when --packed)"
    flag("--balance-samples", "--use-data-balance", type=boolean, default=None, help=advice)
    advice = "send tiles to other ranks, so that all towers have the same work"
    flag("--balance-tiles", "--encoder-dp-balance", "--use-image-mbs-data-balance", type=boolean, help=advice)
    flag("--hetero-parallel", type=boolean, help="keep tower and connector whole beside a sharded decoder")
    flag("--hetero-encoder-mbs-scale", type=positive, default=1, help="micro-batches that they take at once")

    # The upstream trainers' own.
    for name in "peft-enable", "apply-diagonal-block-attention", "loss-reduction-all-gather":
        parser.hidden(f"--{name}", type=boolean, default=None)
    for name in "--downcast-to-bf16", "--log-tps":
        parser.hidden(name, type=boolean)
    parser.hidden("--padding-side", choices=["right", "left"])
    parser.hidden("--dpo-loss-type", choices=["sigmoid"])
    parser.hidden("--data-balance-sorting-algo", choices=["post_global_balancing_greedy_without_pad"])
    parser.hidden("--mbs-data-balance-sorting-algo", choices=["post_mbs_balancing_greedy_without_pad"])
    for name, reduction in {"token": "token", "square": "square", "per-sample": "sample"}.items():
        parser.switch(f"--calculate-{name}-loss", true={"loss_reduction": reduction})
    parser.switch("--disable-flash-attn2", true={"attention_kernel": False})
    parser.switch("--debug-e2e", true={"log_every": 1, "patience": 1})
    parser.switch("--trust-remote-code", true="only weights and JSON are read, and no model's code is ever run")
    parser.switch("--remove-unused-columns", true="there are no columns")
    parser.refuse("--lora-register-forward-hook", "recompute here is not re-entrant, so adapters need no such hook")
    parser.refuse("--allow-internal-format", "it allows Ascend's own tensor layouts, and other devices have none")
    parser.refuse("--enable-dummy-optimizer", "a part with nothing to train always works")


# ---- Checks --------------------------------------------------------------------------------------


def check_flags(args: Args) -> None:
    args.shapes_change = True  # with every batch
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    is_grpo = args.stage == "grpo"
    args.training &= not args.merge
    check_job(args)
    check_batches(args, ranks)
    check_stage(args)
    fill_defaults(args, temperature=1.0 if is_grpo and args.prompt is None else 0.0)
    fill_defaults(args, balance_samples=args.packed)
    name_unused_flags(args, ranks)
    if is_grpo:
        args.balance_samples = False
    else:
        args.steps_per_rollout = 1
    follow_upstream(args)


def check_job(args: Args) -> None:
    jobs = sum([args.merge, args.eval_only, args.plan, bool(args.preview), args.prompt is not None])
    if jobs > 1:
        raise UserError("--merge, --eval-only, --plan, --preview and --prompt each do one thing and stop; give one")
    if (args.image or args.video) and not (jobs or args.data):
        raise UserError("--image and --video need a --prompt: the question")
    if args.predict and args.training and not (args.data or args.check):
        raise UserError("--predict without --data needs --eval-only, and the questions as --val-data")
    if args.predict and not args.max_new_tokens:
        raise UserError("--predict needs --max-new-tokens above 0")
    if args.training and not (args.data or args.plan or args.check):
        raise UserError("give --data a file of conversations; examples/vlm_tickets.py draws some to try")
    if args.merge and (not args.out_dir or any(args.out_dir.glob("*"))):
        raise UserError("--merge needs an --out-dir that is new or empty")


def check_batches(args: Args, ranks: int) -> None:
    if args.dynamic_batching and not args.packed:
        raise UserError("--dynamic-batching fills packed sequences; leave out --packed false")
    if sequence_size(args) > 1 and not args.packed:
        raise UserError("--seq-parallel-size shares out one packed row; leave out --packed false")
    if args.padding_side == "left":
        raise UserError("--padding_side left is refused: training samples are packed or right-padded")
    if args.apply_diagonal_block_attention is False and args.packed:
        reason = "samples never see each other"
        raise UserError(f"--apply_diagonal_block_attention false is refused with --packed: {reason}")
    if args.loss_reduction_all_gather is False and ranks > 1:
        reason = "the loss is always weighed over all of them"
        raise UserError(f"--loss_reduction_all_gather false is refused on several ranks: {reason}")


def check_stage(args: Args) -> None:
    if args.stage == "grpo" and sequence_size(args) > 1:
        reason = "answers grow a token at a time, which cannot be shared"
        raise UserError(f"--seq-parallel-size does not go with --stage grpo: {reason}")
    if args.stage == "grpo" and 0 in (args.temperature, args.max_new_tokens):
        need = "--temperature and --max-new-tokens must be above 0"
        raise UserError(f"--stage grpo compares different answers, so {need}")
    if len(args.reward_weights or args.reward) != len(args.reward):
        raise UserError("--reward-weights needs one for each --reward")
    if args.dpo_label_smoothing > 0.5:
        raise UserError("--dpo-label-smoothing is 0.5 at most")


def name_unused_flags(args: Args, ranks: int) -> None:
    is_dpo = args.stage == "dpo"
    is_grpo = args.stage == "grpo"
    grpo_flags = "reward reward_weights group_size steps_per_rollout clip_range kl_weight"
    warn_unused(  # (when the flags apply, why they otherwise do not, the flags)
        args,
        (args.prompt is not None, "without --prompt", "image video"),
        (args.prompt is None, "with --prompt", "out_dir data_folder packed mask_user_tokens mask_system_tokens stage"),
        (args.training, "when nothing is trained", "loss_reduction dynamic_batching tune_vision_tower log_tps"),
        ((args.training or args.eval_only) and not (args.plan or args.preview), "without validation", "predict"),
        (not args.eval_only or is_grpo, "with --eval-only; --predict takes the likeliest token", "temperature"),
        (not (args.lora_dropout and (is_dpo or is_grpo)), "as dropout is off under DPO and GRPO", "lora_dropout"),
        (args.training, "when nothing is trained", "vision_tower_lr connector_lr language_model_lr"),
        (args.dynamic_batching, "without --dynamic-batching", "max_seq_len dynamic_batch_buffer_size"),
        (args.bits == 4, "without --bits 4", "quant_type double_quant"),
        (args.temperature, "without --temperature", "top_k"),
        (args.tune_vision_tower is not False, "with --tune-vision-tower false", "vision_tower_lr"),
        (not args.preview, "with --preview", "out_dir steps epochs lr resume"),
        (not args.merge, "with --merge", "data val_data dtype shard"),
        (args.peft_enable is not False, "with --peft_enable false", "lora_rank"),
        (is_dpo, "without --stage dpo", "dpo_beta dpo_label_smoothing dpo_loss_type pref_ftx"),
        (not is_dpo, "with --stage dpo, where each pair counts equally", "loss_reduction"),
        (is_grpo, "without --stage grpo", grpo_flags),
        (not is_grpo, "with --stage grpo, which draws from the whole vocabulary", "top_k"),
        (not is_grpo, "with --stage grpo, where lengths are not known beforehand", "balance_samples"),
        (not is_grpo or args.steps_per_rollout > 1, "without --steps-per-rollout above 1", "clip_range"),
        (is_dpo or (is_grpo and args.kl_weight), "without --stage dpo, or grpo with a --kl-weight", "ref_model"),
        (args.training or not is_grpo, "when only rewards are measured", "ref_model kl_weight steps_per_rollout"),
        (args.stage == "sft", "as only the last answer is trained", "mask_user_tokens mask_system_tokens"),
        (ranks > 1, "on one rank", "balance_tiles"),
        (ranks * args.grad_accum > 1, "on one rank without --grad-accum", "balance_samples"),
        (args.balance_samples, "with --balance-samples false", "data_balance_sorting_algo"),
        (args.balance_tiles, "without --use-image-mbs-data-balance", "mbs_data_balance_sorting_algo"),
        (args.shard == "full" or args.plan, "without --shard full, as the tower is whole anyway", "hetero_parallel"),
        (args.grad_accum > 1, "without --grad-accum", "hetero_encoder_mbs_scale"),
    )


def follow_upstream(args: Args) -> None:
    """Where an upstream flag stands for more than one setting of ours."""
    wants_lora = args.peft_enable or args.lora_target_modules or args.lora_target_parameters
    if args.peft_enable is False:
        args.lora_rank = 0
    elif wants_lora and "lora_rank" not in args.given:
        args.lora_rank = 64 if args.peft_enable else 8  # SmolVLM's default, and MindSpeed's
    if args.optimizer == "adam":  # as MindSpeed means it
        args.optimizer = "adamw"
    if args.hetero_encoder_mbs_scale > 1:  # they then run apart from the decoder's forward pass
        args.hetero_parallel = True


# ---- What follows from the flags -----------------------------------------------------------------


def choose_defaults(args: Args, source: Source) -> None:
    """What was not typed comes from the checkpoint's own run, then from the model's files."""
    remember_flags(args, source.folders[0], *MEDIA_FLAGS.split())
    if args.eval_only:  # which tokens its val_loss is over
        remember_flags(args, source.folders[0], "mask_user_tokens", "mask_system_tokens")
    if source.adapter:
        remember_flags(args, source.folders[0], "seq_len", "bits", "quant_type", "double_quant")

    args.tied_head = has_tied_head(source)
    processor = processor_settings(source)
    side = tower_config(source.config).image_size
    edge = side
    if processor.get("do_image_splitting", True):
        size = processor.get("size") or {"longest_edge": 4 * side}
        edge = size.get("longest_edge") or args.image_target_size
        if not edge:
            raise UserError(f"--model's processor has the size {size}, and no longest_edge; give --image-target-size")
    fill_defaults(args, image_target_size=edge, **video_settings(source))
    fill_defaults(
        args,
        video_target_size=args.image_target_size,
        seq_len=decoder_config(source.config).max_position_embeddings,
        lr=2e-4 if args.lora_rank or source.adapter else 2e-5,
        weight_decay=0.0,
        batch_size=1 if args.dynamic_batching else 4,
        tune_vision_tower=bool(args.vision_tower_lr),
    )
    fill_defaults(args, vision_tower_lr=args.lr / 5, connector_lr=args.lr, language_model_lr=args.lr)
    if args.image_target_size > 6 * side:
        raise UserError(f"--image-target-size is {6 * side} at most: the model can name 6 x 6 tiles")


def for_a_frozen_copy(args: Args) -> Args:
    """The flags that a reference model is built with. None of them counts as typed."""
    return args.but(training=False, given=[], recompute_layers=None, compile=False)


def kernels_used(args: Args) -> list[str]:
    """A sequence of one sample is left to PyTorch's attention. GRPO always packs its prompts."""
    has_several = args.batch_size > 1 or args.dynamic_batching or args.stage != "sft"
    packs_prompts = args.stage == "grpo" and args.batch_size > 1
    if (args.packed and has_several) or packs_prompts:
        return ["attention", "cross_entropy"]
    return ["cross_entropy"]


def example_flags(samples: Samples) -> list[str]:
    """For trying the result on one of these samples, best one with a picture, and its own first question."""
    numbers = np.argsort(samples.facts["tiles"] == 0, kind="stable")[:20]
    candidates = [flags_that_ask(question) for question in samples[numbers].as_questions() if question.row]
    typable = [flags for flags in candidates if flags and is_typable(flags[-1])]
    if typable:
        return min(typable, key=lambda flags: ("--image" not in flags, "--video" not in flags, "\n" in flags[-1]))
    for sample in samples[np.flatnonzero(samples.facts["tiles"])[:20]]:
        for media in sample.media:
            if not media.frames:
                return ["--image", str(media.files[0]), "--prompt", "What is this?"]
    return ["--prompt", "Hello"]


def flags_that_ask(question: Sample) -> list[str] | None:
    assert question.row is not None
    parts: list = next((parts for role, parts in question.row["turns"] if role == "user"), [])
    flags = []
    for media in question.media[: sum(not isinstance(part, str) for part in parts)]:
        if len(media.files) > 1:
            return None  # a list of frames
        flags += ["--video" if media.frames else "--image", from_here(media.files[0])]
    is_one_leading = len(flags) == 2 and not isinstance(parts[0], str)  # where --prompt would put it anyway
    text = text_of(parts[1:] if is_one_leading else parts)
    return [*flags, f"--prompt={text}"] if text.startswith("-") else [*flags, "--prompt", text]


def is_typable(text: str) -> bool:
    return 0 < len(text) <= 500 and text.replace("\n", "").isprintable()
