"""From an idea to a verdict: the demo, --model dN, a run from Python, benchmarks in training, and groups of seeds."""

import json
import math
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close

import dist
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import compare, forks
from plaintrain.checkpoints import stored_flags, stored_state
from plaintrain.gpt2 import stock

from helpers import assert_same_run, fork, metric, refusal, run_ranks, slow, words, write_rows

# ---- The demo --------------------------------------------------------------------------------------------------------


def test_experiments_the_stock_trainer_knows_itself():
    checksum = stock.checksum_of(vars(train_gpt2))
    assert checksum == stock.CHECKSUM, f"after an edit to train_gpt2.py or dist.py, set stock.CHECKSUM = {checksum}"


def test_experiments_only_the_stock_demo_takes_the_modern_model(tmp_path, monkeypatch):
    def chosen(trainer, flags=""):
        args = trainer.parse_args(words(flags))
        return args.arch, args.optimizer

    assert chosen(train_gpt2) == chosen(train_gpt2, "--steps 5 --lr 0.1") == ("modern", "muon")
    for flags in "--model tiny", "--arch gpt2", "--optimizer adamw", "--data book.txt":
        assert chosen(train_gpt2, flags) == ("gpt2", "adamw")
    assert chosen(fork(tmp_path, ('approximate="tanh"', 'approximate="none"'))) == ("gpt2", "adamw")
    for owner, name in (train_gpt2.Block, "forward"), (dist, "schedule"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: 1)
            assert chosen(train_gpt2) == ("gpt2", "adamw")


@slow
def test_experiments_the_demo_learns_the_same_on_eight_ranks_as_on_one(tmp_path, capsys):
    flags = words("--tokens 7680 --dtype fp32 --log-every 1 --max-new-tokens 0 --cache-dir", tmp_path, "--out-dir")
    train_gpt2.main(words(flags, tmp_path / "one"))
    assert "from random weights; OpenAI's trained model is --model openai-community/gpt2" in capsys.readouterr().out
    run_ranks(8, train_gpt2, words(flags, tmp_path / "eight"))
    assert_same_run(tmp_path / "eight", tmp_path / "one", tolerance=1e-3)


# ---- One dial --------------------------------------------------------------------------------------------------------


def test_experiments_a_depth_gives_the_shape_and_the_budget(text, tmp_path, capsys, monkeypatch):
    flags = words("--model d1 --tokenizer byte --seq-len 32 --dtype fp32 --log-every 1 --data", text, "--out-dir")
    result = train_gpt2.main(words(flags, tmp_path / "short", "--steps 3"))
    assert stored_flags(result.checkpoint).items() >= {"arch": "modern", "optimizer": "muon"}.items()
    weights = 12 * 64**2 + 2 * 257 * 64
    a_step = 12 * 32 * (6 * (weights - 257 * 64) + 12 * 64 * 32)  # looking up an embedding is free
    assert metric(result.folder, "flops") == pytest.approx([a_step, 2 * a_step, 3 * a_step])
    assert stored_state(result.checkpoint)["budget"] == {"weights": weights, "tokens": 3 * 384, "flops": 3 * a_step}

    monkeypatch.setattr(dist.Run, "start", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train_gpt2.main(words(flags, tmp_path / "whole"))
    assert f"budget: {weights:,} weights, {20 * weights:,} tokens" in capsys.readouterr().out


# ---- From Python -----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("trainer, kind", [(train_gpt2, "gpt2"), (train_vlm, "vlm"), (cog, "video")])
def test_experiments_main_returns_the_run_and_a_command_returns_nothing(request, tmp_path, monkeypatch, trainer, kind):
    argv = request.getfixturevalue(kind)
    result = forks.run_as(__file__, trainer.main)(argv(tmp_path / "run", "--steps 2"))
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert result.checkpoint == tmp_path / "run/checkpoint-2" and result.metrics == rows
    first, second = metric(result.folder, "flops")
    assert 0 < first < second
    monkeypatch.setattr(sys, "argv", ["train", *argv(tmp_path / "command", "--eval-only")])
    if trainer is not train_gpt2:  # its preset cannot be scored
        assert trainer.main() is None and metric(tmp_path / "command", "val_loss")


@pytest.mark.parametrize("flags", ["--dropout 0.1", "--arch modern"])
def test_experiments_a_loaded_model_gives_transformers_logits(gpt2, tmp_path, flags):
    from transformers import AutoModelForCausalLM

    result = train_gpt2.main(gpt2(tmp_path, flags))
    model, vocabulary = train_gpt2.load(tmp_path)
    tokens = torch.tensor([vocabulary.tokenizer.encode(text).ids for text in ("the cat", "a dog s")])
    assert_close(model(tokens), AutoModelForCausalLM.from_pretrained(result.checkpoint)(tokens).logits)


def test_experiments_a_loaded_model_keeps_documents_apart_if_it_was_trained_so(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path, "--doc-attention"))
    model, vocabulary = train_gpt2.load(tmp_path)
    tokens = torch.tensor([[1, 2, 3, vocabulary.end_of_text, 4, 5]])
    assert_close(model(tokens)[:, 3:], model(tokens[:, 3:]))


@pytest.mark.parametrize("kind, arch", [(train_gpt2.GPT2, "gpt2"), (train_gpt2.Modern, "modern")])
def test_experiments_a_model_made_in_a_notebook_starts_as_training_starts_it(kind, arch):
    config = train_gpt2.Config(arch, 500, 2, 2, 64, 32, 256)
    model = kind(config)
    tokens, targets = torch.randint(500, (2, 8, 32))
    assert F.cross_entropy(model(tokens).mT, targets).item() == pytest.approx(math.log(500), abs=0.1)
    args = train_gpt2.parse_args(["--model", "tiny"])
    trainers = train_gpt2.build_model(config, {}, None, args, dist.Mesh()).state_dict()
    for name, x in model.state_dict().items():
        assert x.std().item() == pytest.approx(trainers[name].std().item(), rel=0.1), name
    with torch.device("meta"):
        assert all(x.is_meta for x in kind(train_gpt2.Config(arch, 10**6, 2, 2, 10**5, 32, 10**5)).parameters())


# ---- A benchmark in training -----------------------------------------------------------------------------------------


@pytest.mark.parametrize("task", ["hellaswag", "lambada", "wikitext"])
def test_experiments_a_task_scores_in_training_as_it_does_afterwards(gpt2, tmp_path, task):
    rows = [{"ctx": "the cat", "endings": ["tea.", "rain.", "x", "Zoë"], "label": n % 4} for n in range(5)]
    data = write_rows(tmp_path / "task.jsonl", rows if task == "hellaswag" else [{"text": "the cat sees rain"}])
    if task == "wikitext":
        (data := tmp_path / "task.txt").write_text("the cat sees rain . a dog likes tea .")
    during = train_gpt2.main(gpt2(tmp_path / "with", "--eval-every 3 --eval-task", task, "--eval-data", data))
    train_gpt2.main(gpt2(tmp_path / "without", "--eval-every 3"))
    assert_same_run(tmp_path / "with", tmp_path / "without")
    flags = "--eval-only --dtype fp32 --eval-task", task, "--val-data", data, "--out-dir", tmp_path / "after"
    (after,) = train_gpt2.main(words(*flags, "--model", during.checkpoint)).metrics
    after |= {"task_loss": after.pop("val_loss"), "step": 6}
    assert {name: during.metrics[-1][name] for name in after} == pytest.approx(after) and len(after) > 2
    assert len(metric(during.folder, "task_loss")) == 3


def test_experiments_a_task_and_its_file_come_together(gpt2, text, tmp_path, capsys):
    assert "--eval-data" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--eval-task hellaswag"))
    assert "--eval-task" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--eval-data", text))


# ---- Groups of seeds -------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (2, 6), (20, 30)])
def test_experiments_the_noise_is_scipys_welch_interval(sizes):
    a, b = (np.random.default_rng(n).normal(0, 1 + n, size) for n, size in enumerate(sizes))
    interval = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert compare.noise_between(a, b) == pytest.approx((interval.high - interval.low) / 2, rel=0.02)


def test_experiments_compare_groups_seeds_and_tells_a_gain_from_noise(gpt2, tmp_path, monkeypatch, capsys):
    from matplotlib.figure import Figure

    monkeypatch.chdir(tmp_path)
    for name, flags in {"base": "", "slow": "--lr 1e-5"}.items():
        for seed in 1, 2, 3:
            train_gpt2.main(gpt2(f"{name}-{seed}", flags, "--seed", seed))
    for seed in 1, 2, 3:  # as a fork that has changed only a comment
        source = shutil.copytree(tmp_path / f"base-{seed}", tmp_path / f"fork-{seed}", symlinks=True) / "source/dist.py"
        source.write_text(source.read_text() + "# mine\n")
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, path: figures.append(self.axes[0]))
    capsys.readouterr()
    compare.main([*sorted(path.name for path in tmp_path.iterdir()), "--by", "flops", "--diff"])
    said = capsys.readouterr().out

    curves = np.array([metric(tmp_path / f"base-{seed}", "val_bpb") for seed in (1, 2, 3)])
    assert f"base-*: final val_bpb {curves[:, -1].mean():.4f} ± {stats.sem(curves[:, -1]):.4f} (3 seeds)" in said
    assert re.search(r"fork-\*: .* within the noise", said) and re.search(r"slow-\*: .* beyond the noise", said)
    assert said.count("its source differs") == 1 and "base-* in dist.py\n" in said and "\n+# mine\n" in said
    (axes,) = figures
    assert len(axes.lines) == len(axes.collections) == 3 and axes.lines[0].get_ydata() == pytest.approx(curves.mean(0))
    assert axes.lines[0].get_xdata()[-1] == pytest.approx(metric(tmp_path / "base-1", "flops")[-1])


def test_experiments_compare_gives_no_verdict_on_scores_of_other_text(gpt2, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "0.1", "0.2":
        for seed in 1, 2:
            train_gpt2.main(gpt2(f"{name}-{seed}", "--steps 1 --val-fraction", name, "--seed", seed))
    capsys.readouterr()
    compare.main(["0.1-1", "0.1-2", "0.2-1", "0.2-2"])
    said = capsys.readouterr().out
    assert "on other held-out data than 0.1-*" in said and "noise" not in said
    for seed in 1, 2:
        train_gpt2.main(
            gpt2(f"far-{seed}", "--steps 1 --val-fraction 0.1 --data", shutil.copy(text, "."), "--seed", seed)
        )
    compare.main(["0.1-1", "0.1-2", "far-1", "far-2"])
    assert "within the noise" in capsys.readouterr().out


def test_experiments_compare_gives_no_verdict_on_unfinished_runs(gpt2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in 1, 2, 3:
        train_gpt2.main(gpt2(f"run-{seed}", "--save-every 2 --eval-every 2 --seed", seed))
    shutil.rmtree("run-3/checkpoint-6")
    rows = (tmp_path / "run-3/metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "run-3/metrics.jsonl").write_text("".join(row for row in rows if json.loads(row)["step"] <= 4))
    copy = (tmp_path / "run-3/source/train_gpt2.py").rename(tmp_path / "run-3/source/mine.py")
    copy.write_text(copy.read_text() + "# mine\n")
    capsys.readouterr()
    compare.main(["run-1", "run-2", "run-3", "--diff"])
    said = capsys.readouterr().out
    assert "(2 seeds)" in said and "run-3: unfinished, at step 4" in said and "noise" not in said
    assert re.findall(r"(?m)^[-+](?![-+]).*", said) == ["+# mine"]
