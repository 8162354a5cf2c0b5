from __future__ import annotations

import os
from typing import TYPE_CHECKING

from plaintrain.checkpoints import remember_flags
from plaintrain.cli import Args, boolean, fill_defaults, unused, warn_unused
from plaintrain.messages import UserError
from plaintrain.ranks import sequence_size
from plaintrain.reading import read_json
from plaintrain.sources import Source
from plaintrain.vlm_files import read_config

if TYPE_CHECKING:
    import dist


def add_upstream_flags(parser: dist.Parser) -> None:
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


def check_flags(args: Args) -> None:
    is_grpo, ranks = args.stage == "grpo", int(os.environ.get("WORLD_SIZE", 1))
    jobs = args.merge + args.eval_only + args.plan + bool(args.preview) + (args.prompt is not None)
    for wrong, message in [
        (jobs > 1, "--merge, --eval-only, --plan, --preview and --prompt each do one thing and stop; give one"),
        ((args.image or args.video) and not (jobs or args.data), "--image and --video need a --prompt: the question"),
        (args.training and not (args.data or args.plan),
         "give --data a file of conversations; examples/vlm_tickets.py draws some to try"),
        (args.merge and (not args.out_dir or any(args.out_dir.glob("*"))),
         "--merge needs an --out-dir that is new or empty"),
        (args.dynamic_batching and not args.packed, "--dynamic-batching fills packed rows; leave out --packed false"),
        (sequence_size(args) > 1 and not args.packed,
         "--seq-parallel-size shares out one packed row; leave out --packed false"),
        (sequence_size(args) > 1 and is_grpo,
         "--seq-parallel-size does not go with --stage grpo: answers grow a token at a time, which cannot be shared"),
        (is_grpo and 0 in (args.temperature, args.max_new_tokens),
         "--stage grpo compares different answers, so --temperature and --max-new-tokens must be above 0"),
        (len(args.reward_weights or args.reward) != len(args.reward), "--reward-weights needs one for each --reward"),
        (args.dpo_label_smoothing > 0.5, "--dpo-label-smoothing is 0.5 at most"),
        (args.padding_side == "left", "--padding_side left is refused: training rows are packed or right-padded"),
        (args.apply_diagonal_block_attention is False and args.packed,
         "--apply_diagonal_block_attention false is refused with --packed: samples never see each other"),
        (args.loss_reduction_all_gather is False and ranks > 1,
         "--loss_reduction_all_gather false is refused on several ranks: the loss is always weighed over all of them"),
    ]:  # fmt: skip
        if wrong:
            raise UserError(message)
    fill_defaults(args, temperature=float(is_grpo and args.prompt is None), balance_samples=args.packed)
    name_unused_flags(args, ranks)
    args.balance_samples &= not is_grpo
    args.steps_per_rollout = args.steps_per_rollout if is_grpo else 1
    follow_upstream(args)


def name_unused_flags(args: Args, ranks: int) -> None:
    is_dpo, is_grpo = args.stage == "dpo", args.stage == "grpo"
    grpo_flags = "reward reward_weights group_size steps_per_rollout clip_range kl_weight"
    warn_unused(
        args,
        (args.prompt is not None, "without --prompt", "image video"),
        (args.prompt is None, "with --prompt", "out_dir data_folder packed mask_user_tokens mask_system_tokens stage"),
        (args.training, "when nothing is trained", "loss_reduction dynamic_batching tune_vision_tower log_tps"),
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
    args.optimizer = "adamw" if args.optimizer == "adam" else args.optimizer  # as MindSpeed means it
    args.hetero_parallel |= args.hetero_encoder_mbs_scale > 1  # they then run apart from the decoder's forward pass


def choose_defaults(args: Args, source: Source) -> None:
    """What was not typed comes from the checkpoint's own run, then from the model's files."""
    media = "image_target_size video_target_size fps max_frames frames_per_clip add_media_intro_outro"
    remember_flags(args, source.folders[0], *media.split())
    if source.adapter:
        remember_flags(args, source.folders[0], "seq_len", "bits", "quant_type", "double_quant")
    else:
        unused(args, "as --model is not an adapter", "load_base_model")
    processor = read_json(path) if (path := source.file("preprocessor_config.json")) else {}
    if (path := source.file("processor_config.json")) and not processor:  # newer files nest it
        processor = read_json(path).get("image_processor", {})
    video, (vision, text) = processor.get("video_sampling", {}), read_config(source.config)
    edge = processor.get("size", {}).get("longest_edge", 4 * vision.image_size)
    fill_defaults(args, image_target_size=edge if processor.get("do_image_splitting", True) else vision.image_size)
    fill_defaults(args, video_target_size=args.image_target_size, seq_len=text.max_position_embeddings)
    fill_defaults(args, fps=video.get("fps", 1), max_frames=video.get("max_frames", 64))
    if args.image_target_size > 6 * vision.image_size:
        raise UserError(f"--image-target-size is {6 * vision.image_size} at most: the model can name 6 x 6 tiles")

    lr = 2e-4 if args.lora_rank or source.adapter else 2e-5
    fill_defaults(args, lr=lr, weight_decay=0.0, batch_size=1 if args.dynamic_batching else 4)
    fill_defaults(args, tune_vision_tower=bool(args.vision_tower_lr))
    fill_defaults(args, vision_tower_lr=args.lr / 5, connector_lr=args.lr, language_model_lr=args.lr)
