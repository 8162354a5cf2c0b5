"""The flags of the upstream trainers."""

import dataclasses
import math
import os
import re
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dist
import kernels
import train_gpt2
import train_vlm
from plaintrain import backends
from plaintrain.checkpoints import checkpoints
from plaintrain.ranks import set_switches

from helpers import (
    ROOT,
    TRAINERS,
    assert_same_run,
    final,
    metric,
    needs_triton,
    open_gpt2,
    open_vlm,
    parser_of,
    poison,
    python,
    refusal,
    run_ranks,
    slow,
    token_windows,
    vlm_samples,
    words,
)

# docs/upstream.md lists them. Each is an alias, is refused, or has its effect shown: here, or in its trainer's section.

ALIASES = {  # upstream's words = ours, or nothing if they come to the defaults
    "gpt2": """--max-len 9 = --seq-len 9; --model gpt2-test --checkpoint-input-dir a = --model a
        --checkpoint-output-dir a = --out-dir a; --custom-ops false = --kernels false; --input-files a = --data a
        --serialized-seq-len 9 = --loss-chunk 9; --async-dataloader false = --num-workers 0
        --async-dataloader true --num-workers 0 = --num-workers 1; --training-steps 2 = --steps 2
        --learning-rate 0.1 = --lr 0.1; --lr-warmup 0.2 = --warmup-ratio 0.2; --lr-warmup-steps 1 = --warmup-steps 1
        --log-steps 1 = --log-every 1; --save-per-steps 1 = --save-every 1; --gradient-accumulation 2 = --grad-accum 2
        --use-wandb true --report-to plot = --report-to plot wandb; --layers-per-ipu 0 4 = --stage-layers 0 4
        --device-iterations 4 = --sync-every 4; --ipus-per-replica 2 = --pipeline-stages 2
        --recompute-checkpoint-every-layer true = --recompute; --recompute-checkpoint-layers 0 = --recompute-layers 0
        --resume-training-from-checkpoint true --out-dir a = --resume --out-dir a
        --optimizer-state-offchip true = --offload-optimizer; --replicated-tensor-sharding true = --shard optimizer
        --executable-cache-dir a = --compile-cache-dir a; --profile-subgraph-seg = --profile
        --virtual-pipeline-model-parallel-size 2 --ipus-per-replica 2 = --virtual-stages 2 --pipeline-stages 2
        --simulated-nnodes 2 = --plan --simulated-nnodes 2; --remap-logit false =""",
    "vlm": """--lora-target-parameters a = --lora-rank 8 --lora-target-parameters a; --bf16 False = --dtype fp32
        --lora-r 4 = --lora-rank 4; --lora-target-modules q_proj = --lora-rank 8 --lora-target-modules q_proj
        --use-deter-comp = --deterministic; --jit-compile = --compile; --encoder-dp-balance = --balance-tiles
        --calculate-per-sample-loss = --loss-reduction sample; --calculate-square-loss = --loss-reduction square
        --loss_reduction sample --calculate-token-loss =; --loss_reduction none =
        --optimizer adam =; --optimizer sgd --optim adamw_torch =; --stage ray_grpo = --stage grpo
        --use-data-balance false = --balance-samples false; --use-image-mbs-data-balance = --balance-tiles
        --use-data-balance --data_balance_sorting_algo post_global_balancing_greedy_without_pad =
        --balance-tiles --mbs_data_balance_sorting_algo post_mbs_balancing_greedy_without_pad = --balance-tiles
        --use-txt-dynamic-batching = --dynamic-batching; --stage dpo --dpo-loss-type sigmoid = --stage dpo
        --model_name_or_path a = --model a; --data_mixture a = --data a; --model_dtype torch.bfloat16 = --dtype bf16
        --model_max_length 9 = --seq-len 9; --peft_enable True = --lora-rank 64; --bf16 True = --dtype bf16
        --peft_enable False --lora_rank 8 =; --padding_side right --packed False = --packed false
        --peft_enable --lora_rank 2 --target_modules a = --lora-rank 2 --lora-target-modules a; --fp16 = --dtype fp16
        --apply_diagonal_block_attention True =; --loss_reduction_all_gather True =
        --trust_remote_code False --remove_unused_columns False =; --num_train_epochs 2 = --epochs 2
        --per_device_train_batch_size 2 = --batch-size 2; --lr_scheduler_type cosine = --lr-schedule cosine
        --logging_steps 2 = --log-every 2; --max_steps 2 = --steps 2; --max_grad_norm 2 = --grad-clip 2""",
    "video": """--model_path a = --model a; --output_dir a = --out-dir a; --train_steps 2 = --steps 2
        --gradient_accumulation_steps 2 = --grad-accum 2; --mixed_precision bf16 = --dtype bf16
        --gradient_checkpointing = --recompute; --nccl_timeout 9 = --timeout 9; --checkpointing_steps 9 = --save-every 9
        --checkpointing_limit 9 = --keep-last 9; --validation_steps 9 = --eval-every 9; --cache_root a = --cache-dir a
        --metadata_path a = --data a; --recompute-skip-core-attention = --keep-attention
        --recompute-num-layers-skip-core-attention 1 = --keep-attention-layers 1""",
}
ONLY_READ_BY_THE_PARSER = """given checkpoint_input_dir async_dataloader use_wandb resume_training_from_checkpoint
    bf16 fp16 replicated_tensor_sharding remap_logit calculate_per_sample_loss calculate_square_loss
    calculate_token_loss
    data_balance_sorting_algo mbs_data_balance_sorting_algo dpo_loss_type peft_enable padding_side trust_remote_code
    apply_diagonal_block_attention loss_reduction_all_gather remove_unused_columns typed defaults"""


@pytest.mark.parametrize("kind", ALIASES)
def test_upstream_aliases_mean_what_our_flags_do(kind):
    def meaning(flags):
        args = vars(TRAINERS[kind].parse_args(words("--data x", flags)))
        return {name: value for name, value in args.items() if name not in ONLY_READ_BY_THE_PARSER.split()}

    for pair in re.split(r"[;\n]", ALIASES[kind]):
        theirs, _, ours = pair.strip().partition(" =")
        assert meaning(theirs) == meaning(ours), pair
        assert not ours or meaning(ours) != meaning(""), f"{pair} would hold if the flag were ignored"


@pytest.mark.parametrize(("kind", "flags", "reason"), [
    ("gpt2", "--matmul-proportion 0.2 0.2", "on-chip memory"), ("gpt2", "--remap-logit true", "IPU's tiles"),
    ("vlm", "--lora-register-forward-hook norm", "not re-entrant"), ("vlm", "--allow-internal-format", "Ascend"),
    ("vlm", "--enable-dummy-optimizer", "always works"), ("vlm", "--trust-remote-code", "only weights and JSON"),
    ("vlm", "--trust_remote_code True", "only weights and JSON"), ("vlm", "--padding_side left", "right-padded"),
    ("vlm", "--apply_diagonal_block_attention False --packed True", "never see each other"),
    ("vlm", "--loss_reduction_all_gather False", "several ranks"),
    ("vlm", "--remove_unused_columns True", "no columns"),
])  # fmt: skip
def test_upstream_refusals_give_their_reason(capsys, monkeypatch, kind, flags, reason):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert re.search(
        f"{flags.split()[0].replace('_', '.')}.* is refused.*{reason}",
        refusal(capsys, TRAINERS[kind], words("--data x", flags)),
    )


@slow
@pytest.mark.parametrize(("kind", "context", "changes"), [
    ("gpt2", "--optimizer muon", "--seed 1; --weight-decay 0.5; --lr-schedule cosine; --muon-momentum 0.5; "
     "--ns-steps 2; --matched-adamw-rms 0.4; --stride 8"),
    ("vlm", "--lora-rank 2 --steps 2", "--lora-alpha 1; --lora-dropout 0.5; --fps 0.5; --max_frames 3; "
     "--downcast-to-bf16; --video_target_size 8; --image_target_size 32"),
    ("vlm", "--dynamic-batching --max-seq-len 150 --batch-size 1 --steps 2",
     "--dynamic-batch-buffer-size 1; --max-seq-len 400"),
    pytest.param("video", "--steps 1", "--time_sampling_mean 0.3; --time_sampling_std 0.3; --seed 42", marks=slow),
])  # fmt: skip
def test_upstream_settings_reach_the_result(request, tmp_path, kind, context, changes):
    argv = request.getfixturevalue(kind)
    TRAINERS[kind].main(argv(tmp_path / "again", context))  # so that only the changes can be what differs
    losses = {tuple(metric(tmp_path / "again"))}
    for number, change in enumerate(["", *changes.split(";")]):
        TRAINERS[kind].main(argv(tmp_path / str(number), context, change))
        losses.add(tuple(metric(tmp_path / str(number))))
        assert len(losses) == number + 1, change


@pytest.mark.parametrize(("flags", "shape"), [
    ("--enable-sequence-serialized true", (128, 257)),
    ("--enable-sequence-serialized --serialized-seq-len 7", (7, 257)),
    ("--enable-sequence-serialized false --serialized-seq-len 7", (160, 257)),
    ("--embedding-serialization-factor 4", (40, 257)), ("--padded-vocab-size 320", (160, 320)),
])  # fmt: skip
def test_upstream_ways_to_shape_the_logits_leave_the_result_alone(gpt2, tmp_path, monkeypatch, flags, shape):
    train_gpt2.main(gpt2(tmp_path / "plain", "--batch-size 10"))
    seen, reference = [], kernels.cross_entropy_reference
    monkeypatch.setattr(
        kernels, "cross_entropy_reference", lambda z, *rest: seen.append(z.shape) or reference(z, *rest)
    )
    train_gpt2.main(gpt2(tmp_path / "other", "--batch-size 10", flags))
    assert_same_run(tmp_path / "other", tmp_path / "plain", 1e-5)
    assert max(seen) == shape and open_gpt2(tmp_path / "other").head.shape == (257, 32)


def test_upstream_schedule_holdout_and_saving_flags(gpt2, text, tmp_path, capsys):
    flags = "--lr 1 --optimizer sgd --lr-schedule linear --lr-warmup 0.34 --lr-decay-steps 6 --val-num 4 --epochs 3"
    train_gpt2.main(gpt2(tmp_path, flags, "--steps 99 --batch-size 60 --save-per-epochs 1 --keep-last 0"))
    assert (
        metric(tmp_path, "lr") == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0])
        and "65 held out" in capsys.readouterr().out
    )
    windows = math.ceil((text.stat().st_size - 66) / 16)
    assert [path.name for path in checkpoints(tmp_path)] == [
        f"checkpoint-{math.ceil(n * windows / 60)}" for n in (3, 2, 1)
    ]


def test_upstream_device_iterations_put_off_reading_the_device_and_nothing_else(gpt2, tmp_path, monkeypatch):
    train_gpt2.main(gpt2(tmp_path / "plain"))
    steps, check = [], dist.Run._check_finite
    monkeypatch.setattr(dist.Run, "_check_finite", lambda run: steps.append(run.step) or check(run))
    train_gpt2.main(gpt2(tmp_path / "other", "--device-iterations 4"))
    assert_same_run(tmp_path / "other", tmp_path / "plain")
    assert steps == [4, 6]


def test_upstream_resumes_from_the_input_folder_into_another(gpt2, tmp_path):
    for name, steps in ("whole", 6), ("half", 3):
        train_gpt2.main(gpt2(tmp_path / name, "--lr-schedule constant --steps", steps))
    flags = "--lr-schedule constant --resume-training-from-checkpoint true --checkpoint-input-dir", tmp_path / "half"
    train_gpt2.main(gpt2(tmp_path / "rest", *flags))
    assert metric(tmp_path / "rest") == metric(tmp_path / "whole")[3:]


def test_upstream_generated_tokens_are_uniform_and_need_no_files(tmp_path):
    train, _ = token_windows(tmp_path, "--dataset generated")
    tokens = train.read(0, train.size)
    assert (tokens.min(), tokens.max()) == (1, 70000) and tokens.mean() == pytest.approx(35000, rel=0.01)


@pytest.mark.parametrize(("flags", "scale"), [("--auto-loss-scaling true", 512), ("", 1024)])
def test_upstream_loss_scaling_adapts_only_when_asked(gpt2, tmp_path, monkeypatch, flags, scale):
    poison(monkeypatch, [2], math.inf)
    train_gpt2.main(gpt2(tmp_path, "--dtype fp16 --loss-scaling 1024 --steps 3", flags))
    assert load_file(final(tmp_path) / "optimizer.safetensors")["counters"][1] == scale


@pytest.mark.parametrize("on", [True, False])
def test_upstream_gpu_switches_reach_torch(monkeypatch, on):
    names = ["allow_tf32", *(f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))]
    assert all(hasattr(torch.backends.cuda.matmul, name) for name in names)
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul := SimpleNamespace(**dict.fromkeys(names)))
    args = train_gpt2.parse_args(words("--allow-tf32", on, "--enable-half-partials", on, "--pin_memory", on))
    set_switches(args, dist.Mesh(device=torch.device("cuda")))
    assert [getattr(matmul, name) for name in names] == [on] * 3
    pinned, mesh = [], dataclasses.replace(dist.setup(args), device=torch.device("cuda"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x) or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *_, **__: x)
    mesh.put(train_gpt2.Batch(*torch.zeros(4, 1)))
    assert len(pinned) == 4 * on


@needs_triton
@pytest.mark.parametrize(("flags", "launched"), [
    ("", {"attention", "cross_entropy", "gram"}), ("--disable_flash_attn2 True", {"cross_entropy", "gram"}),
    ("--custom-ops false", set()),
])  # fmt: skip
def test_upstream_flags_switch_our_kernels_off(vlm, tmp_path, monkeypatch, flags, launched):
    chosen = set()
    monkeypatch.setattr(backends, "can_run_triton", lambda x: True)
    monkeypatch.setattr(
        backends, "choose", lambda kernel, reference, backend, *_: chosen.add((kernel.__name__, backend)) or reference
    )
    train_vlm.main(vlm(tmp_path, "--steps 1 --optimizer muon", flags))
    assert {
        re.sub("(_forward|_backward)?_triton", "", name) for name, backend in chosen if backend == "auto"
    } == launched


@pytest.mark.parametrize(("workers", "in_main_thread"), [(0, True), (1, False)])
def test_upstream_num_workers_moves_loading_to_threads(gpt2, tmp_path, monkeypatch, workers, in_main_thread):
    where, batch = set(), train_gpt2.Windows.batch
    note = lambda: where.add(threading.current_thread() is threading.main_thread())  # noqa: E731
    monkeypatch.setattr(train_gpt2.Windows, "batch", lambda *given, **named: note() or batch(*given, **named))
    train_gpt2.main(gpt2(tmp_path, "--num_workers", workers))
    assert where == {in_main_thread}


def test_upstream_vlm_logging_debugging_and_moved_bases(vlm, tiny_vlm, chats, tmp_path, monkeypatch, capsys):
    shutil.copytree(tiny_vlm, tmp_path / "base")
    train_vlm.main(vlm(tmp_path / "run", "--log-tps --batch-size 6 --lora-rank 2 --model", tmp_path / "base"))
    lengths = [len(sample.tokens) for sample in vlm_samples(open_vlm(tiny_vlm), chats)]
    assert metric(tmp_path / "run", "tokens_per_sample") == pytest.approx([np.mean(lengths)] * 4)
    (tmp_path / "base").rename(tmp_path / "moved")
    train_vlm.main(
        vlm(tmp_path / "again", "--eval-only --model", tmp_path / "run", "--load-base-model", tmp_path / "moved")
    )
    assert metric(tmp_path / "again", "val_loss") == pytest.approx(metric(tmp_path / "run", "val_loss")[-1:])
    poison(monkeypatch, [2])
    with pytest.raises(SystemExit):
        train_vlm.main(vlm(tmp_path / "debugged", "--debug_e2e True --log-every 100"))
    printed = capsys.readouterr()
    assert "[[ Noise." in printed.out and "up to step 2 had gradients that were not finite" in printed.err


@slow
def test_upstream_compile_only_fills_the_cache_and_writes_no_run(tmp_path):
    flags = (
        "--model tiny --n-layer 1 --seq-len 8 --tokenizer byte --compile-only --executable-cache-dir",
        tmp_path / "cache",
    )
    python(ROOT / "train_gpt2.py", *flags, cwd=tmp_path)
    assert os.listdir(tmp_path) == ["cache"] and list(tmp_path.glob("cache/*/*.so"))


@slow
def test_upstream_profile_stage_picks_whose_blocks_are_timed(gpt2, tmp_path):
    run_ranks(
        2, train_gpt2, gpt2(tmp_path, "--n-layer 3 --layers-per-ipu 1 2 --profile-subgraph-seg --profile-stage 1")
    )
    assert re.findall(r"block \d", (tmp_path / "profile/table.txt").read_text()) == ["block 1", "block 2"]


def test_upstream_every_flag_in_the_docs_is_taken_or_refused_by_name():
    tables = (ROOT / "docs/upstream.md").read_text(encoding="utf-8").partition("## ")[2].partition("## accelerate")[0]
    listed = set(re.findall(r"--[a-z][\w-]+", tables.replace("_", "-")))
    parsers = [parser_of(trainer) for trainer in TRAINERS.values()]
    known = {flag for parser in parsers for flag in [*parser.aliases, *parser.refusals]}
    assert len(listed) > 150 and not listed - known
