"""Ordinary edits behave as in any PyTorch program, and those that the docs describe apply."""

import functools
import math
import re
import shutil

import pytest
import torch
from torch.testing import assert_close

import dist
import train_cogvideox as cog
import train_gpt2
from plaintrain import cli, parameters, torch_optimizers
from plaintrain.cogvideox import files as cogvideox_files
from plaintrain.cogvideox import flags as cogvideox_flags
from plaintrain.gpt2.files import config_fields
from plaintrain.messages import UserError
from plaintrain.reading import write_json
from plaintrain.sources import open_model, read_weights
from plaintrain.vlm import files as vlm_files

from helpers import (
    ROOT,
    TRAINERS,
    assert_same_run,
    exit_codes,
    final,
    fork,
    import_fork,
    metric,
    open_cog,
    open_vlm,
    refusal,
    run_ranks,
    slow,
    start_ranks,
    words,
)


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
        block = ours.build_model(
            ours.Config(**config_fields(source.config, "")), weights, None, args, dist.Mesh()
        ).blocks[1]
        assert block.gate.tolist() == [7, 7, 7] and block.ramp.tolist() == [0, 1, 2]
    ours.main(gpt2(tmp_path / "fork", "--steps 1"))
    assert "no gradient in the first step: transformer.h.0.gate, transformer.h.1.gate." in capsys.readouterr().err


def test_forks_extra_tensors_are_refused_and_named_by_the_stock_trainer(gpt2, tmp_path, capsys):
    outside = "        self.drop = nn.Dropout(config.dropout)\n        self.transformer"
    edits = (
        additions("self.register_buffer('ramp', torch.arange(3))"),
        (outside, f"        self.extra = nn.Linear(2, 2)\n{outside}"),
    )
    fork(tmp_path, *edits).main(gpt2(tmp_path / "fork", "--steps 1"))
    refused = refusal(capsys, train_gpt2, words("--prompt a --model", tmp_path / "fork"))
    names, advice = re.search("has 4 tensors .* such as (.*)\\. (.*)", refused).groups()
    assert sorted(names.split(", ")) == ["extra.bias", "extra.weight", "transformer.h.0.ramp", "transformer.h.1.ramp"]
    assert advice.endswith(str(tmp_path / "fork/source"))


def test_forks_layers_start_as_in_any_torch_model_and_ours_as_before(small_gpt2, tmp_path):
    lines = [
        "self.stock = nn.Linear(400, 300)",
        "self.table = nn.Embedding(300, 400, padding_idx=1)",
        "self.square = nn.Linear(C, C)",
        "nn.init.orthogonal_(self.square.weight)",
        "self.scaled = nn.Linear(400, self.stock.weight.shape[0])",
        "self.scaled.weight.data.mul_(2)",
        "nn.init.constant_(self.ln_2.weight, 3)",
    ]
    ours, source = fork(tmp_path, additions(*lines)), open_model(str(small_gpt2))
    config = ours.Config(**config_fields(source.config, ""))
    for weights in {}, source.weights:
        model, plain = (x.build_model(config, weights, None, x.parse_args([]), dist.Mesh()) for x in (ours, train_gpt2))
        block, theirs = model.blocks[1], torch.nn.Linear(400, 300)
        for x, like in (
            (block.stock.weight, theirs.weight),
            (block.stock.bias, theirs.bias),
            (block.scaled.weight / 2, theirs.weight),
        ):
            assert (x.std().item(), x.max().item()) == pytest.approx((like.std().item(), 0.05), rel=0.15)
        assert not torch.equal(block.stock.weight, model.blocks[0].stock.weight)
        assert block.table.weight.std().item() == pytest.approx(1, rel=0.02) and not block.table.weight[1].any()
        assert_close(block.square.weight @ block.square.weight.T, torch.eye(32))
        for name, x in plain.state_dict().items():
            assert torch.equal(model.state_dict()[name], x if weights or "ln_2.w" not in name else 3 * x), name


def test_forks_every_stock_layer_is_known_as_ours_and_none_is_built_whole(tiny_vlm, pipelines):
    config = train_gpt2.Config("gpt2", 10, 2, 2, 8, 8, 32)
    models = [parameters.on_meta(lambda kind=kind: kind(config)) for kind in (train_gpt2.GPT2, train_gpt2.Modern)]
    patterns = [model.own_layers for model in models] + [vlm_files.OWN_LAYERS] + [cogvideox_files.OWN_LAYERS] * 2
    models += [open_vlm(tiny_vlm).model, open_cog(pipelines("2b")).model]
    args = cog.parse_args(words("--data x --train-resolution 9x32x48 --control-width 16 --model", pipelines("1.5-i2v")))
    cogvideox_flags.choose_defaults(args, pipe := cogvideox_files.open_pipeline(args.model))
    for model, pattern in zip([*models, cog.assemble(pipe, None, args)], patterns, strict=True):
        assert [name for name, _ in model.named_parameters() if not re.search(pattern, name)] == []
        assert not any(hasattr(module, "as_written") for module in model.modules())


RUNNING = "self.register_buffer('mean', torch.zeros(C))", "self.register_buffer('seen', torch.tensor(0))"
CENTRED = (
    "        inner = self.mlp.c_fc(self.ln_2(x))",
    """\
        if self.training:
            self.mean.lerp_(self.ln_1.weight.detach(), 0.5)
            self.seen += 1
        inner = self.mlp.c_fc(self.ln_2(x) - self.mean)""",
)


@slow
def test_forks_buffers_are_saved_with_models_and_adapters_and_from_any_stage(gpt2, small_gpt2, text, tmp_path):
    ours = fork(tmp_path, additions(*RUNNING), CENTRED)
    for name, flags in {"model": "", "adapter": words("--lora-rank 2 --model", small_gpt2)}.items():
        ours.main(gpt2(tmp_path / name, flags, "--val-data", text))
        ours.main(gpt2(tmp_path / f"{name}-again", "--eval-only --model", tmp_path / name, "--val-data", text))
        assert metric(tmp_path / f"{name}-again", "val_loss") == metric(tmp_path / name, "val_loss")[-1:]
    argv = gpt2(tmp_path / "staged", "--pipeline-stages 2")
    assert exit_codes(start_ranks(2, ours, argv, functools.partial(import_fork, tmp_path))) == [0, 0]
    seen = read_weights(final(tmp_path / "staged"))["transformer.h.1.seen"]()
    assert seen.dtype == torch.int64 and seen >= 6


def test_forks_flags_may_be_declared_as_for_any_parser(capsys):
    parser = cli.Parser("")
    flag = parser.section("mine")
    flag("--gamma", type=float, default=2.0)
    flag("--no_bias", action="store_true")
    flag("--experts", type=int, choices=[2, 4])
    flag("--norm", choices=["RMS", "Layer"])
    parser.add_argument("--top_p", type=float)
    for dash in "-_":
        args = parser.parse(words(f"--no{dash}bias --experts 4 --norm RMS --top{dash}p 0.5"))
        assert (args.gamma, args.no_bias, args.experts, args.norm, args.top_p) == (2, True, 4, "RMS", 0.5)
    assert "(default: 2.0)" in parser.format_help()


def test_forks_muon_takes_a_stack_as_it_takes_its_matrices(tmp_path):
    def stepped(shapes, *flags):
        block = torch.nn.ParameterList(x.clone() for x in shapes(weights))
        optimizer = dist.Optimizer(
            block, [block], train_gpt2.parse_args(words("--optimizer muon --lr 0.1", *flags)), dist.Mesh()
        )
        for x, g in zip(block, shapes(grads), strict=True):
            x.grad = g.clone()
        optimizer.step(1, torch.ones(()))
        return optimizer, torch.cat([x.flatten() for x in block])

    weights, grads = torch.randn(2, 3, 5, 4)
    assert_close(stepped(lambda x: [x])[1], stepped(list)[1])
    (tmp_path / "checkpoint-1").mkdir()
    write_json(tmp_path / "checkpoint-1/trainer_state.json", {"format_version": 2, "flags": {"lr": 1}})
    stepped(lambda x: [x], "--optimizer adamw")[0].save(file := tmp_path / "checkpoint-1/optimizer.safetensors")
    stepped(lambda x: [x], "--resume --out-dir", tmp_path)[0].load(file)  # as if it had begun with AdamW


# ---- Any torch optimizer ---------------------------------------------------------------------------------------------

COUNTING = """
import torch
class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["turn"] = group.get("turn", 0) + 1
            for w in group["params"]:
                self.state[w]["total"] = self.state[w].get("total", 0.0) + w.grad.abs().sum().item()
                w.data -= group["lr"] * w.grad * group["turn"] / (1 + self.state[w]["total"])
class Global(torch.optim.SGD):
    def step(self):
        weights = [w for group in self.param_groups for w in group["params"]]
        for w in weights:
            w.data -= w.grad / sum(x.grad.norm() for x in weights)
"""


def test_forks_torchs_adamw_by_name_gives_our_adamws_run(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "ours"))
    train_gpt2.main(gpt2(tmp_path / "theirs", "--optimizer torch.optim.AdamW --beta2 0.95"))
    assert_same_run(tmp_path / "theirs", tmp_path / "ours", 1e-5)
    assert re.search(r"([\d,]+) weights trained.*\n +\1 by torch.optim.AdamW", capsys.readouterr().out)
    for name, message in {
        "torch.optim.LBFGS": "plain step",
        "torch.optim.Adom": "not a subclass",
        "a.py:B": "no file",
    }.items():
        assert message in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--optimizer", name))


@slow
@pytest.mark.parametrize(("kind", "name", "layout"), [
    ("gpt2", "torch.optim.Adafactor", "--shard optimizer"), ("gpt2", "FILE:Counting", "--pipeline-stages 2"),
    ("vlm", "torch.optim.NAdam", "--shard full"),
    ("video", "torch.optim.RMSprop --beta1 0.5 --lr 1e-4", "--shard none"),
])  # fmt: skip
def test_forks_any_optimizer_resumes_exactly_and_on_other_ranks(request, tmp_path, kind, name, layout):
    def argv(out, ranks=1):
        flags = "--resume --steps 4 --save-every 2 --batch-size", 2 // ranks, "--optimizer"
        return request.getfixturevalue(kind)(tmp_path / out, *flags, name.replace("FILE", str(tmp_path / "mine.py")))

    (tmp_path / "mine.py").write_text(COUNTING)
    TRAINERS[kind].main(argv("whole"))
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-4"))
    TRAINERS[kind].main(argv("resumed"))
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    run_ranks(2, TRAINERS[kind], words(argv("relay", 1 if "pipeline" in layout else 2), layout))
    shutil.rmtree(tmp_path / "relay/checkpoint-4")
    TRAINERS[kind].main(argv("relay"))
    assert_same_run(tmp_path / "relay", tmp_path / "whole", 1e-3)


@pytest.mark.parametrize(("name", "flags", "refused"), [
    ("torch.optim.Adafactor", "--shard full", "looks at whole tensors"),
    ("FILE:Global", "--shard optimizer", "across tensors"),
    ("FILE:Global", "--pipeline-stages 2", "across tensors"), ("FILE:Counting", "--shard full", "whole tensors"),
])  # fmt: skip
def test_forks_a_layout_under_which_an_optimizer_is_wrong_is_refused(tmp_path, name, flags, refused):
    (tmp_path / "mine.py").write_text(COUNTING)
    args = train_gpt2.parse_args(words(flags, "--optimizer", name.replace("FILE", str(tmp_path / "mine.py"))))
    with pytest.raises(UserError, match=refused):
        torch_optimizers.check_layout(functools.partial(torch_optimizers.find(args.optimizer), lr=0.1), args, 2)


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
