"""On a card: every stage, optimizer, dtype and layout, and resuming. Ranks share a card if there are too few."""

import math
import multiprocessing
import os
import re
import signal
import sys
import warnings

import pytest
import torch

import dist
import train_gpt2

from helpers import (
    LAYOUT_DATA,
    LAYOUTS,
    TRAINERS,
    assert_same_run,
    exit_codes,
    free_port,
    metric,
    signal_at_step,
    spread_over,
    with_fixtures,
    words,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*self-check")]
JOBS = [
    ("gpt2", "--optimizer adamw"),
    ("gpt2", "--optimizer muon --arch modern --doc-attention"),
    ("gpt2", "--optimizer sgd --recompute --grad-accum 2"),
    ("gpt2", "--optimizer lamb --offload-optimizer --pin-memory false"),
    ("gpt2", "--optimizer adam --lora-rank 2 --model SMALL"),
    ("vlm", "--tune-vision-tower --optimizer muon"),
    ("vlm", "--lora-rank 2 --use-dora --bits 4 --keep-attention"),
    ("vlm", "--lora-rank 2 --bits 8 --packed false --frames-per-clip 2"),
    ("vlm", "--stage dpo --data PAIRS --val-data PAIRS"),
    ("vlm", "GRPO --steps-per-rollout 2 --lora-rank 2"),
    ("video", "--do-validation --sampling-steps 2 --keep-attention"),
    ("video", "--lora-rank 2"),
    ("video", "--training-type sft --optimizer muon"),
]
DTYPES = {"fp32": 5e-3, "bf16": 5e-2, "fp16 --loss-scaling 64": 5e-2}  # in fp32 too, a GPU's tiles are not Pillow's


@pytest.fixture
def job(request, tmp_path, kind, work):
    """Flags for a run of this name. It has a cache of its own, so that the frozen models run in each."""
    argv, flags = request.getfixturevalue(kind), with_fixtures(request, work)
    return lambda name, *more: argv(tmp_path / name, *flags, "--cache-dir", tmp_path / f"{name}-cache", *more)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "work"), JOBS)
def test_gpu_follows_the_cpu(job, tmp_path, kind, work, dtype):
    TRAINERS[kind].main(job("gpu", "--device cuda --dtype", dtype))
    if "GRPO" in work and dtype != "fp32":  # rounding soon draws another token, and from there the runs part
        assert all(map(math.isfinite, metric(tmp_path / "gpu", "grad_norm")))
        return
    TRAINERS[kind].main(job("cpu", "--device cpu"))
    names = ["reward", "val_reward", "grad_norm"] if "GRPO" in work else ["loss", "val_loss", "grad_norm"]
    for name in names:
        assert metric(tmp_path / "gpu", name) == pytest.approx(metric(tmp_path / "cpu", name), rel=DTYPES[dtype]), name


@pytest.mark.parametrize(("kind", "work"), [JOBS[1], JOBS[5], JOBS[6], JOBS[10]])
def test_gpu_compiled_follows_eager(job, tmp_path, kind, work):
    torch._dynamo.reset()
    for compiled in "true", "false":
        TRAINERS[kind].main(job(compiled, "--dtype bf16 --compile", compiled))
    assert_same_run(tmp_path / "true", tmp_path / "false", 5e-2)


@pytest.mark.parametrize(("kind", "work"), JOBS)
def test_gpu_resumes_bit_for_bit_from_a_checkpoint_written_in_the_background(job, tmp_path, kind, work):
    flags = "--dtype bf16 --deterministic --steps 4 --save-every 2"
    for name in "whole", "broken":
        TRAINERS[kind].main(job(name, flags))
    (tmp_path / "broken/checkpoint-4").rename(tmp_path / "gone")
    TRAINERS[kind].main(job("broken", flags, "--resume"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("kind", "work"), [job for job in JOBS if not re.search("GRPO|pin-memory", job[1])])
def test_gpu_a_step_that_logs_nothing_never_waits(job, monkeypatch, kind, work):
    log_step, steps = dist.Run.log_step, []

    def watched(run, *values, **others):
        log_step(run, *values, **others)
        steps.append(run.step)
        torch.cuda.set_sync_debug_mode("error" if run.step < 3 else "default")  # for steps 2 and 3

    monkeypatch.setattr(dist.Run, "log_step", watched)
    try:
        TRAINERS[kind].main(job("run", "--dtype bf16 --steps 4 --log-every 99"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps == [1, 2, 3, 4]


def test_gpu_profile_names_every_block(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path, "--profile --dtype bf16"))
    assert all(f"block {n}" in (tmp_path / "profile/table.txt").read_text() for n in range(2))


# ---- Over NCCL -------------------------------------------------------------------------------------------------------


def as_gpu_rank(rank, size, port, trainer, argv, stop_at):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(LOCAL_RANK=str(rank % torch.cuda.device_count()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if size > torch.cuda.device_count():  # NCCL refuses two ranks on one card, unless it takes them for two machines
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    warnings.filterwarnings("error", ".*self-check")
    if stop_at:
        signal_at_step(stop_at)
    sys.modules[trainer].main(argv)


def run_on_cards(size, trainer, argv, stop_at=None):
    """The ranks' exit codes. They are started afresh, since CUDA does not survive a fork."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    jobs = [(rank, size, port, trainer.__name__, words("--timeout 120", argv), stop_at) for rank in range(size)]
    ranks = [context.Process(target=as_gpu_rank, args=job) for job in jobs]
    for rank in ranks:
        rank.start()
    return exit_codes(ranks)


@pytest.mark.parametrize(
    ("kind", "work", "batch", "ranks", "teams", "layout"), [(*key, *one) for key in LAYOUTS for one in LAYOUTS[key]]
)
def test_gpu_layouts_give_one_ranks_result(job, tmp_path, kind, work, batch, ranks, teams, layout):
    TRAINERS[kind].main(job("one", LAYOUT_DATA[kind], "--batch-size", batch))
    argv = job("many", LAYOUT_DATA[kind], spread_over(batch, teams, layout))
    assert run_on_cards(ranks, TRAINERS[kind], argv) == [0] * ranks
    assert_same_run(tmp_path / "many", tmp_path / "one", 1e-3)


@pytest.mark.parametrize(("first", "second"), [("full", "optimizer"), ("optimizer", "full")])
def test_gpu_ranks_stop_on_a_signal_and_resume_in_another_layout(gpt2, tmp_path, first, second):
    flags = "--optimizer muon --save-every 2"
    train_gpt2.main(gpt2(tmp_path / "one", flags))
    argv = gpt2(tmp_path / "two", flags, "--batch-size 3 --resume --shard")
    assert run_on_cards(2, train_gpt2, [*argv, first], stop_at=3) == [128 + signal.SIGTERM] * 2
    assert run_on_cards(2, train_gpt2, [*argv, second]) == [0, 0]
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-3)
