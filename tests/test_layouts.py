"""Every way to use several ranks gives one rank's result."""

import copy
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

import dist
import train_gpt2
import train_vlm
from plaintrain import tensor_files
from plaintrain.parameters import trained

from helpers import (
    LAYOUT_DATA,
    LAYOUTS,
    RING,
    ROOT,
    TRAINERS,
    assert_same_run,
    attention_in_float64,
    exit_codes,
    final,
    free_port,
    refusal,
    run_ranks,
    slow,
    spread_over,
    start_ranks,
    with_fixtures,
    words,
)


@slow
@pytest.mark.parametrize(("kind", "work", "batch"), LAYOUTS)
def test_layouts_give_one_ranks_losses_and_gradient_norms(request, tmp_path, kind, work, batch):
    argv, data, flags = request.getfixturevalue(kind), LAYOUT_DATA[kind], with_fixtures(request, work)
    TRAINERS[kind].main(argv(tmp_path / "one", data, *flags, "--batch-size", batch))
    for number, (ranks, teams, layout) in enumerate(LAYOUTS[kind, work, batch]):
        run_ranks(ranks, TRAINERS[kind], argv(tmp_path / str(number), data, *flags, spread_over(batch, teams, layout)))
        assert_same_run(tmp_path / str(number), tmp_path / "one", 1e-4)
        made = [sorted(path.name for path in tmp_path.glob(f"{run}/samples/*")) for run in (number, "one")]
        assert made[0] == made[1]


@pytest.mark.parametrize(("kind", "ranks", "flags", "reason"), [
    ("gpt2", 4, "--pipeline-stages 2 --shard full", "gather every block again"),
    ("gpt2", 3, "--pipeline-stages 2", "must divide the 3 ranks"),
    ("gpt2", 4, "--pipeline-stages 2 --replication-factor 4", "must be 2"),
    ("gpt2", 2, "--virtual-stages 2", "add --pipeline-stages"),
    ("gpt2", 2, "--pipeline-stages 2 --layers-per-ipu 1 1 0", "lists 3 stages"),
    ("gpt2", 1, "--layers-per-ipu 3", "adds up to 3 blocks"),
    ("gpt2", 2, "--seq-parallel-size 2", "short enough for one rank"),
    ("vlm", 2, "--pipeline-stages 2", "long rows, not depth"),
    ("vlm", 2, "--seq-parallel-size 2 --packed false", "one packed row"),
    ("vlm", 2, "--seq-parallel-size 2 --stage grpo", "a token at a time"),
    ("video", 4, f"--seq-parallel-size 4 {RING} 3", "must divide --seq-parallel-size"),
    ("video", 2, "--pipeline-stages 2", "long rows, not depth"),
])  # fmt: skip
def test_layouts_that_make_no_sense_are_refused(request, tmp_path, monkeypatch, capsys, kind, ranks, flags, reason):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert reason in refusal(capsys, TRAINERS[kind], request.getfixturevalue(kind)(tmp_path / "out", flags))
    assert not (tmp_path / "out").exists()


@slow
@pytest.mark.parametrize(("kind", "work", "batch", "chain"), [
    ("gpt2", "--optimizer muon --n-layer 4", 12, [
        (2, 2, "--shard full"), (4, 2, "--stage-layers 0 4 --shard optimizer"), (3, 3, "--shard optimizer"),
        (2, 1, "--pipeline-stages 2 --virtual-stages 2"), (3, 3, "--shard full --offload-optimizer"),
        (2, 2, "--shard none"), (1, 1, ""),
    ]),
    ("vlm", "--tune-vision-tower --optimizer lamb", 4, [
        (2, 1, f"{RING} 2"), (2, 2, "--shard full --hetero-parallel"),
        (4, 2, "--shard full --replication-factor 2 --seq-parallel-size 2"), (1, 1, "--offload-optimizer"),
    ]),
    ("video", "--lora-rank 2", 2, [(2, 1, "--seq-parallel-size 2 --shard full"), (2, 2, "--shard optimizer")]),
])  # fmt: skip
def test_layouts_resume_each_others_checkpoints(request, tmp_path, kind, work, batch, chain):
    """Each layout does a step. All write the one format that one rank does, so any can follow any other."""
    argv, flags = request.getfixturevalue(kind), words(work, "--lr-schedule constant --eval-every 1 --resume")
    TRAINERS[kind].main(argv(tmp_path / "whole", flags, "--batch-size", batch, "--steps", len(chain)))
    for step, (ranks, teams, layout) in enumerate(chain, 1):
        run_ranks(
            ranks, TRAINERS[kind], argv(tmp_path / "relay", flags, spread_over(batch, teams, layout), "--steps", step)
        )
        for file in final(tmp_path / "whole").glob("*.safetensors"):
            written = load_file(final(tmp_path / "relay") / file.name)
            assert {n: x.shape for n, x in written.items()} == {n: x.shape for n, x in load_file(file).items()}
    assert_same_run(tmp_path / "relay", tmp_path / "whole", 1e-4)


def record_collectives(path, step):
    """A sabotage: rank 0 lists the collectives of one whole step, each with the ranks that took part."""
    calls, log_step = [], dist.Run.log_step

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                group = next(x for x in args if isinstance(x, torch.ScriptObject))
                calls.append(dist.comm.get_process_group_ranks(dist.comm.ProcessGroup.unbox(group)))
            return NotImplemented if dist.DTensor in types else operator(*args, **kwargs or {})

    def recording(run, *values, recorder=Recorder()):  # noqa: B008
        log_step(run, *values)
        if run.step == step - 1:
            recorder.__enter__()
        elif run.step == step:
            recorder.__exit__(None, None, None)
            path.write_text(json.dumps(calls))

    if os.environ["RANK"] == "0":
        dist.Run.log_step = recording


def collectives_of_a_step(ranks, argv, folder):
    record = functools.partial(record_collectives, folder / "calls.json", 2)
    assert exit_codes(start_ranks(ranks, train_gpt2, words(argv, "--steps 3 --log-every 9"), record)) == [0] * ranks
    return json.loads((folder / "calls.json").read_text())


@slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_layouts_a_sharded_optimizer_makes_few_collectives(gpt2, tmp_path, optimizer):
    argv = gpt2(tmp_path / "run", "--n-layer 12 --shard optimizer --grad-accum 2 --optimizer", optimizer)
    assert 3 <= len(collectives_of_a_step(3, argv, tmp_path)) <= 15


@slow
def test_layouts_hybrid_copies_meet_once_a_step(gpt2, tmp_path):
    argv = gpt2(tmp_path / "run", "--shard full --replication-factor 2 --grad-accum 3")
    calls = collectives_of_a_step(4, argv, tmp_path)
    assert calls.count([0, 2]) == 1 and calls.count([0, 1]) > 3 * 3


def sum_over_copies_in_every_order():
    """A sabotage that does its own work: plain backward passes, and a block that the last micro-step leaves out."""
    args = train_gpt2.parse_args(words("--shard full --replication-factor 2 --dtype fp32"))
    mesh = dist.setup(args)

    class Two(torch.nn.Sequential):
        def forward(self, x, blocks):
            return functools.reduce(lambda y, block: block(y), list(self)[:blocks], x).square().sum()

    torch.manual_seed(0)
    model, whole = (Two(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)) for _ in range(2))
    model.load_state_dict(whole.state_dict())
    dist.prepare(model, list(model), args, mesh)
    gradients, inputs = dist.Gradients(model, mesh), torch.randn(3, 4, 1, 3)
    for micro_steps in [(2, False), (1, True)], [(2, None), (2, False), (2, True)], [(2, True)], [(2, None)] * 2:
        for x, (blocks, last) in zip(inputs, micro_steps, strict=False):
            loss = model(x[mesh.rank], blocks)
            loss.backward() if last is None else gradients.backward(loss, last)
            whole(x, blocks).backward()
        gradients.all_reduce()
        assert_close(
            [tensor_files.whole(p.grad) for p in trained(model).values()], [p.grad for p in whole.parameters()]
        )
        model.zero_grad()
        whole.zero_grad()
    mesh.sum(0)
    os._exit(0)


@slow
def test_layouts_hybrid_gradients_are_summed_exactly_once():
    assert exit_codes(start_ranks(4, train_gpt2, [], sum_over_copies_in_every_order)) == [0] * 4


def attend_in_shares(ring, kind):
    """A sabotage that does its own work: SmolVLM's head counts against float64, on rows too short for some ranks."""
    args = train_vlm.parse_args(words("--data unread --seq-parallel-size", os.environ["WORLD_SIZE"], RING, ring))
    args.seq_parallel_ring_type = kind
    mesh = dist.setup(args)
    for H, H_kv, causal, offsets in (9, 3, True, [0, 1, 38, 45]), (15, 5, True, [0, 3]), (8, 4, False, [0, 31]):
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, offsets[-1], heads, 16, requires_grad=True) for heads in (H, H_kv, H_kv))
        split, reference = dist.shard_sequence(offsets, causal, mesh), attention_in_float64(q, k, v, causal, offsets)[0]
        ours = split.attend(*map(split.take, (q, k, v)))
        assert_close(split.gather(ours).double(), reference, rtol=0, atol=1e-5)
        grads = [torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (ours, reference)]
        assert_close(*([split.take(x) for x in three] for three in grads), rtol=0, atol=1e-4)
    mesh.sum(0)
    os._exit(0)


@slow
@pytest.mark.parametrize(("ranks", "ring", "kind"), [
    (2, 1, "ring_varlen"), (4, 1, "ring_varlen"), (2, 2, "ring_varlen"), (4, 4, "zigzag_ring_varlen"),
    (4, 2, "zigzag_ring_varlen"),
])  # fmt: skip
def test_layouts_attend_with_smolvlms_heads(ranks, ring, kind):
    assert exit_codes(start_ranks(ranks, train_vlm, [], functools.partial(attend_in_shares, ring, kind))) == [0] * ranks


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 3))
def test_layouts_zigzag_places_each_token_once_and_evens_the_causal_work(lengths, ring, ulysses):
    mesh = dist.Mesh(
        team=dist.RankGroup(range(ring * ulysses)),
        ring=dist.RankGroup(range(ring)),
        ulysses=dist.RankGroup(range(ulysses)),
    )
    split = dist.shard_sequence([0, *np.cumsum(lengths).tolist()], True, mesh)
    keys_seen = np.concatenate([np.arange(1, n + 1) for n in lengths])
    assert sorted(np.concatenate(split.places)) == list(range(sum(lengths)))
    assert np.ptp([keys_seen[places].sum() for places in split.held]) <= 2 * sum(lengths)


def test_layouts_balancing_brings_the_heaviest_of_8_ranks_near_the_bound():
    import balance

    figures = balance.heaviest_over_bound(steps=20)
    assert figures["balanced"].max() < 1.05 and figures["dealt in turn"].mean() > 1.2


def die_once_at_step(marker, step):
    schedule = dist.schedule

    def dying(now, *rest):
        if now == step and os.environ["RANK"] == "1" and not os.path.exists(marker):
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return schedule(now, *rest)

    dist.schedule = dying


@slow
def test_layouts_two_machines_restart_after_a_kill_and_end_as_the_unbroken_run(gpt2, tmp_path):
    flags = "--batch-size 3 --optimizer muon --dropout 0.1 --shard full --save-every 2 --resume --timeout 60"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", flags))
    script = f"import test_layouts as t; t.die_once_at_step({str(tmp_path / 'killed')!r}, 4); t.train_gpt2.main()"
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --local-addr 127.0.0.1"
    torchrun += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --no-python"
    command = words([sys.executable], torchrun, [sys.executable, "-c", script], gpt2(tmp_path / "broken", flags))
    # One thread a rank, as in the unbroken run: torchrun sets no limit for a lone process, and threads reorder sums.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    agents = [subprocess.Popen(command, cwd=ROOT, env=environment) for _ in range(2)]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0] and (tmp_path / "killed").exists()
    finally:
        for agent in agents:
            agent.terminate()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def hang_on_last_rank():
    if os.environ["RANK"] == "1":
        dist.schedule = lambda *_: time.sleep(600)


@slow
def test_layouts_a_rank_that_hangs_ends_the_others_wait(gpt2, tmp_path):
    ranks = start_ranks(2, train_gpt2, gpt2(tmp_path, "--timeout 4"), hang_on_last_rank)
    ranks[0].join(100)
    ranks[1].kill()
    assert exit_codes(ranks) == [1, -9]


def compare_with_the_plain_forms():
    """A sabotage that does its own work: two steps of DDP and ZeRO-1, fast and as the papers have them."""
    args = train_gpt2.parse_args(words("--timeout 60 --dtype fp32 --shard optimizer --lr 0.1 --weight-decay 0"))
    mesh = dist.setup(args)
    torch.manual_seed(0)
    fast = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    plain = copy.deepcopy(fast)
    gradients, optimizer = dist.Gradients(fast, mesh, bucket_size=8), dist.Optimizer(fast, [], args, mesh)
    adamws = {x: torch.optim.AdamW([x], 0.1, (0.9, 0.95), weight_decay=0) for x in plain.parameters()}
    for x in torch.randn(2, mesh.size, 5)[:, mesh.rank]:
        gradients.backward(fast(x).square().sum(), last=True)
        gradients.all_reduce()
        plain(x).square().sum().backward()
        dist.plain_all_reduce(plain)
        torch.testing.assert_close(*[[x.grad for x in model.parameters()] for model in (fast, plain)])
        optimizer.step(1, torch.ones(()))
        dist.plain_zero1_step(list(plain.parameters()), lambda x: adamws[x].step(), mesh)
        plain.zero_grad()
        torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    mesh.sum(0)
    os._exit(0)


@slow
def test_layouts_ddp_and_zero1_equal_their_plain_forms():
    assert exit_codes(start_ranks(3, train_gpt2, [], compare_with_the_plain_forms)) == [0, 0, 0]
