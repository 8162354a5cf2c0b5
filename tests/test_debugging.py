"""Planted bugs name themselves, and the aids change no result."""

import functools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dist
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import debugging

from helpers import ROOT, TRAINERS, assert_same_run, exit_codes, metric, poison, run_ranks, slow, start_ranks, words

# ---- Planted bugs ----------------------------------------------------------------------------------------------------

BUGS = {
    "forward": lambda y: y * torch.nan,
    "backward": lambda y: y + (y - y.detach()).sqrt(),  # which adds 0, at a slope without end
    "detach": lambda y: y.detach(),
}
MIDDLE = {  # the flags, a layer in the middle, and how samples are named
    "gpt2": ("--n-layer 3", "transformer.h.1.mlp.c_proj", r"text\.txt, from token \d"),
    "vlm": ("--tune-vision-tower", "model.text_model.layers.0.mlp.down_proj", r"chats\.jsonl, row \d"),
    "video": ("--training-type sft", "transformer.transformer_blocks.1.ff.net.2", r"clips\.jsonl, row \d"),
}


def plant(name, bug, log=None, patch=setattr):
    prepare = dist.prepare

    def prepare_with_a_bug(model, *given, **options):
        layer = model.get_submodule(name)

        class Buggy(type(layer)):
            def forward(self, x):
                return BUGS[bug](super().forward(x))

        layer.__class__ = Buggy
        prepare(model, *given, **options)

    patch(dist, "prepare", prepare_with_a_bug)
    patch(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    if log:
        sys.stderr = open(log, "a", buffering=1)  # noqa: SIM115


def assert_named(printed, kind, bug):
    _, layer, sample = MIDDLE[kind]
    if bug == "detach":
        (named,) = re.findall(r"no gradient in the first step: (.*)\. Is", printed)
        block = re.match(r".*?\d\.", layer)[0]
        assert layer.startswith(named.split(", ")[-1]) or layer.rpartition(".")[0] in named, named
        assert all(name.startswith(block) for name in named.split(", ")), named
    else:
        assert re.search(rf"step 1 was not finite.* in {bug}, in {layer} \(Buggy\).*\n  .*{sample}", printed), printed
        assert "no gradient" not in printed


@pytest.mark.parametrize("flags", ["", pytest.param("--recompute", marks=slow), pytest.param("--compile", marks=slow)])
@pytest.mark.parametrize("kind", TRAINERS)
def test_debugging_a_bug_in_a_middle_layer_is_named_by_that_layer(request, tmp_path, monkeypatch, capsys, kind, flags):
    own_flags, layer, _ = MIDDLE[kind]
    for bug in BUGS:
        torch._dynamo.reset()
        with monkeypatch.context() as patch:
            plant(layer, bug, patch=patch.setattr)
            TRAINERS[kind].main(request.getfixturevalue(kind)(tmp_path / bug, own_flags, flags, "--steps 1"))
        assert_named(capsys.readouterr().err, kind, bug)


@slow
@pytest.mark.parametrize(("kind", "flags"), [*[(x, "--shard full") for x in TRAINERS], ("gpt2", "--pipeline-stages 2")])
def test_debugging_a_bug_is_named_on_several_ranks_too(request, tmp_path, kind, flags):
    own_flags, layer, _ = MIDDLE[kind]
    for bug in BUGS:
        argv = request.getfixturevalue(kind)(tmp_path / bug, own_flags, flags, "--steps 2")
        sabotage = functools.partial(plant, layer, bug, log := tmp_path / f"{bug}.log")
        assert exit_codes(start_ranks(2, TRAINERS[kind], argv, sabotage)) == [0, 0]
        assert_named(log.read_text(), kind, bug)


def test_debugging_a_bad_sample_is_named_and_explaining_it_changes_nothing(vlm, tmp_path, monkeypatch, capsys):
    def loss(model, batch, *_):
        is_bad = any(sample.where.endswith("row 5") for sample in batch.samples)
        return {"loss": model(batch) * (torch.nan if is_bad else 1)}

    monkeypatch.setitem(train_vlm.LOSSES, "sft", loss)
    flags = "--batch-size 1 --grad-accum 2 --lora-rank 2 --lora-dropout 0.3"
    train_vlm.main(vlm(tmp_path / "explained", flags))
    found = re.findall(r"in forward, in the code around the model.*\n  .*(row \d)\n(?!  )", capsys.readouterr().err)
    assert found and set(found) == {"row 5"}
    monkeypatch.setattr(debugging, "MOST_EXPLAINED", 0)
    train_vlm.main(vlm(tmp_path / "unexplained", flags))
    weights = [
        load_file(tmp_path / run / "checkpoint-4/adapter_model.safetensors") for run in ("explained", "unexplained")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_debugging_a_fault_in_the_loop_itself_is_not_laid_on_a_layer(gpt2, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {2})
    train_gpt2.main(gpt2(tmp_path))
    assert re.search("step 2 was not finite.* every module was finite, so look at the loop", capsys.readouterr().err)


@pytest.mark.parametrize(("kind", "flags"), [
    ("gpt2", "--arch modern"), ("gpt2", "--dtype fp16 --loss-scaling 1e30 --auto-loss-scaling"),
    ("vlm", "--lora-rank 2 --use-dora"), ("video", ""), ("video", "--lora-rank 2"),
])  # fmt: skip
def test_debugging_a_healthy_run_hears_nothing(request, tmp_path, capsys, kind, flags):
    TRAINERS[kind].main(request.getfixturevalue(kind)(tmp_path, flags, "--steps 1"))
    assert not re.search("not finite|no gradient", capsys.readouterr().err)


# ---- Flags -----------------------------------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize(("kind", "flags"), [
    ("gpt2", "--steps 200"), ("vlm", "--tune-vision-tower --steps 100 --lr 0.01"),
    ("video", "--training-type sft --steps 150 --batch-size 1"),
])  # fmt: skip
def test_debugging_overfit_takes_the_loss_close_to_zero(request, tmp_path, kind, flags):
    TRAINERS[kind].main(request.getfixturevalue(kind)(tmp_path, "--overfit --lr 0.01", flags))
    losses = metric(tmp_path)
    assert losses[-1] < 0.02 * losses[0]


def watched(folder):
    return [json.loads(line) for line in (folder / "layers.jsonl").read_text().splitlines()]


def test_debugging_watch_gives_the_sizes_that_the_checkpoints_imply(gpt2, tmp_path, monkeypatch):
    def rms(step, other=None):
        weights = [load_file(tmp_path / f"run/checkpoint-{n}/model.safetensors") for n in (step, other or step)]
        parts = [x - weights[1][name] * bool(other) for name, x in weights[0].items() if ".h.1." in name]
        return torch.cat([x.flatten() for x in parts]).square().mean().sqrt().item()

    flags = "--optimizer sgd --beta1 0 --weight-decay 0 --lr 1 --grad-clip 0.5 --lr-schedule constant --save-every 1"
    train_gpt2.main(gpt2(tmp_path / "plain", flags, "--log-every 3"))
    outputs, forward = [], train_gpt2.Block.forward
    monkeypatch.setattr(train_gpt2.Block, "forward", lambda *x: outputs.append(forward(*x)) or outputs[-1])
    train_gpt2.main(gpt2(tmp_path / "run", flags, "--log-every 3 --watch"))
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    rows = [row for row in watched(tmp_path / "run") if row["layer"] == "transformer.h.1"]
    activation = [x for x in outputs if x.requires_grad][-1].square().mean().sqrt().item()
    gradient = rms(6, 5) * metric(tmp_path / "run", "grad_norm")[-1] / 0.5
    sizes = [rows[-1][kind] for kind in ("activation", "gradient", "update")]
    assert sizes == pytest.approx([activation, gradient, rms(6, 5) / rms(5)], rel=1e-3)
    assert [row["step"] for row in rows] == [1, 3, 6] and (tmp_path / "run/layers.png").read_bytes()[1:4] == b"PNG"


@slow
@pytest.mark.parametrize(("kind", "flags"), [
    ("gpt2", "--pipeline-stages 2"), ("gpt2", "--shard full"), ("vlm", "--recompute"), ("video", "--shard full"),
])  # fmt: skip
def test_debugging_watch_gives_the_same_on_any_layout(request, tmp_path, kind, flags):
    argv = request.getfixturevalue(kind)
    TRAINERS[kind].main(argv(tmp_path / "one", "--watch --steps 2 --batch-size 2"))
    run_ranks(2, TRAINERS[kind], argv(tmp_path / "two", "--watch --steps 2 --batch-size", 1 + ("pipe" in flags), flags))
    one, two = ([[row["activation"], row["gradient"]] for row in watched(tmp_path / run)] for run in ("one", "two"))
    assert np.allclose(np.array(two, float), np.array(one, float), rtol=1e-2, atol=1e-7, equal_nan=True)


# ---- A person's own code ---------------------------------------------------------------------------------------------


@pytest.mark.parametrize(("kind", "owner", "name"), [
    ("gpt2", train_gpt2, "documents"), ("gpt2", dist, "schedule"), ("gpt2", dist.Optimizer, "save"),
    ("vlm", train_vlm, "parse_turns"), ("video", cog, "read_clip"),
])  # fmt: skip
def test_debugging_an_oserror_in_own_code_keeps_its_traceback(request, tmp_path, monkeypatch, kind, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: (tmp_path / "mine.txt").read_text())
    with pytest.raises(FileNotFoundError, match=r"mine\.txt") as caught:
        TRAINERS[kind].main(request.getfixturevalue(kind)(tmp_path / "run", "--steps 1 --cache-dir", tmp_path))
    assert "<lambda>" in [entry.name for entry in caught.traceback]


@slow
@pytest.mark.parametrize(("launcher", "flags", "rank"), [("", "", 0), ("--nproc-per-node 2", "--debug-rank 1", 1)])
def test_debugging_a_breakpoint_stops_one_rank(gpt2, tmp_path, launcher, flags, rank):
    marker = "        gradients.all_reduce()"
    (tmp_path / "mine.py").write_text(
        (ROOT / "train_gpt2.py").read_text().replace(marker, f"        breakpoint()\n{marker}")
    )
    torchrun = launcher and f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 {launcher}"
    command = words([sys.executable], torchrun, tmp_path / "mine.py", gpt2(tmp_path / "run", "--steps 2", flags))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    typed = "p 'at', mesh.rank, run.step\nc\n" * 2
    done = subprocess.run(command, input=typed, env=environment, capture_output=True, text=True, timeout=120)
    assert re.findall(r"\('at', (\d), (\d)\)", done.stdout) == [(str(rank), "1"), (str(rank), "2")], done.stderr
    assert len(metric(tmp_path / "run")) == 2
