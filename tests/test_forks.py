"""The edits that the docs describe."""

import functools
import importlib.util
import math
import re
import sys

import pytest

import dist
import train_gpt2
from plaintrain.sources import open_model, read_weights

from helpers import (
    ROOT,
    assert_same_run,
    exit_codes,
    final,
    metric,
    open_gpt2,
    slow,
    start_ranks,
)


def fork(folder, *edits):
    """train_gpt2.py with each (old, new) text replaced, as a module."""
    source = (ROOT / "train_gpt2.py").read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "forked.py").write_text(source)
    return import_fork(folder)


def import_fork(folder):
    spec = importlib.util.spec_from_file_location("forked", folder / "forked.py")
    sys.modules["forked"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_forks_the_worked_one_applies_as_the_docs_give_it(gpt2, tmp_path):
    hunks = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/step.md").read_text(), re.DOTALL)
    edits = [["".join(re.findall(rf"(?m)^[ {side}](.*\n)", hunk)) for side in "-+"] for hunk in hunks]
    focal, flags = fork(tmp_path, *edits), "--arch modern --loss-chunk 8"
    train_gpt2.main(gpt2(tmp_path / "plain", flags))
    for gamma in 0, 2:
        focal.main(gpt2(tmp_path / str(gamma), flags, "--gamma", gamma))
    assert_same_run(tmp_path / "0", tmp_path / "plain", 1e-4)
    assert metric(tmp_path / "0", "plain") == pytest.approx(metric(tmp_path / "plain"), rel=1e-4)
    # An untrained head gives each of the 257 tokens the same chance.
    assert metric(tmp_path / "2")[0] == pytest.approx((256 / 257) ** 2 * math.log(257))


def additions(*lines):
    """An edit that adds these to GPT-2's block."""
    last = "        self.ln_2 = LayerNorm(C, config.eps)\n"
    return last, last + "".join(f"        {line}\n" for line in lines)


def test_forks_new_tensors_start_as_written(gpt2, tmp_path, capsys):
    lines = "self.gate = nn.Parameter(torch.empty(3))", "nn.init.constant_(self.gate, 7)"
    ours = fork(tmp_path, additions(*lines, "self.register_buffer('ramp', torch.arange(3))"))
    train_gpt2.main(gpt2(tmp_path / "plain", "--steps 1"))
    args, source = ours.parse_args([]), open_model(str(tmp_path / "plain"))
    for weights in {}, source.weights:
        block = ours.build_model(ours.config_from_hf(source.config, ""), weights, None, args, dist.Mesh()).blocks[1]
        assert block.gate.tolist() == [7, 7, 7] and block.ramp.tolist() == [0, 1, 2]
    ours.main(gpt2(tmp_path / "fork", "--steps 1"))
    assert not capsys.readouterr().err
    open_gpt2(tmp_path / "fork")
    assert "2 tensors that this script has no use for, such as transformer.h.0.gate" in capsys.readouterr().err


@slow
def test_forks_new_and_tied_tensors_train_alike_in_every_layout(gpt2, tmp_path):
    lines = "self.gate = nn.Parameter(torch.rand(C))", "self.register_buffer('ramp', torch.rand(C))"
    gated = "self.mlp.c_fc(self.ln_2(x))", "self.mlp.c_fc(self.ln_2(x) * self.gate + self.ramp)"
    ours = fork(tmp_path, additions(*lines, "self.ln_2.weight = self.ln_1.weight"), gated)
    ours.main(gpt2(tmp_path / "one"))
    assert not any("ln_2.weight" in name for name in read_weights(final(tmp_path / "one")))
    for name, flags in {"sharded": "--shard full", "staged": "--pipeline-stages 2 --grad-accum 2"}.items():
        argv = gpt2(tmp_path / name, "--batch-size 3", flags)
        assert exit_codes(start_ranks(2, ours, argv, functools.partial(import_fork, tmp_path))) == [0, 0]
        assert_same_run(tmp_path / name, tmp_path / "one", 1e-4)


def test_forks_text_that_is_read_another_way_is_tokenised_again(gpt2, text, tmp_path):
    ours = fork(
        tmp_path, ("yield str(path), reading.read_text(path)", "yield '', map(str.upper, reading.read_text(path))")
    )
    (tmp_path / "upper.txt").write_text(text.read_text().upper())
    flags = "--tokenizer char --steps 1 --cache-dir", tmp_path
    train_gpt2.main(gpt2(tmp_path / "warm", *flags))
    ours.main(gpt2(tmp_path / "fork", *flags))
    train_gpt2.main(gpt2(tmp_path / "upper", *flags, "--data", tmp_path / "upper.txt"))
    assert_same_run(tmp_path / "fork", tmp_path / "upper")
