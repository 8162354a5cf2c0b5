"""--check passes the stock trainers and the worked forks, and names the cause of each bug that is planted."""

import re
import shutil
import subprocess

import pytest

import train_cogvideox as cog
import train_gpt2
import train_vlm

from helpers import ROOT, checked, fork, import_fork, python, slow

MODERN = "--arch modern --optimizer muon --doc-attention"


@pytest.mark.parametrize("trainer, flags", [
    (train_gpt2, ""), (train_vlm, "--lora-rank 2 --bits 4"),
    *(pytest.param(*case, marks=slow) for case in [
        (train_gpt2, f"{MODERN} --shard full"), (train_gpt2, "--lora-rank 2 --shard optimizer"),
        (train_vlm, "--tune-vision-tower --loss-reduction square"), (train_vlm, "--stage dpo --lora-rank 2"),
        (train_vlm, "--stage grpo"), (train_vlm, "--dynamic-batching"), (cog, "--shard full"),
        (cog, "--lora-rank 2 --caption-dropout 0.3"), (cog, "--training-type sft --stage dpo --shard optimizer"),
    ]),
], ids=lambda x: getattr(x, "__name__", x))  # fmt: skip
def test_check_passes_the_stock_trainers(capsys, trainer, flags):
    printed, failures = checked(capsys, trainer, flags)
    assert not failures and "edited:" not in printed and "ok    2 ranks equal one" in printed


@slow
@pytest.mark.parametrize("diff", sorted((ROOT / "examples").glob("*.diff")), ids=lambda path: path.stem)
def test_check_passes_each_worked_diff(tmp_path, capsys, diff):
    text = diff.read_text()
    (name,) = re.findall(r"(?m)^\+\+\+ b/(.*)", text)
    assert len(re.findall(r"(?m)^[-+](?![-+]{2} )", text)) < 40
    shutil.copy(ROOT / name, tmp_path)
    subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)
    (tmp_path / name).rename(tmp_path / "forked.py")
    trainer = import_fork(tmp_path)
    (own_flags,) = re.findall(r"--check([^&\n]*)", text)
    for flags in [own_flags, f"{MODERN} --shard full"] if name == "train_gpt2.py" else [own_flags]:
        assert not checked(capsys, trainer, flags)[1]


@slow
@pytest.mark.parametrize("command", ["llama.py --shard full", "moe.py --optimizer muon --shard full", "chat.py"])
def test_check_passes_each_fork_that_patches_from_outside(command):
    assert "ok    2 ranks equal one" in python(f"examples/{command} --check")


BLOCK = "        self.ln_2 = LayerNorm(C, config.eps)\n"
MIXED = "        x = x + self.drop(self.attn.c_proj(mixed))\n"
ATTEND = "        attend = kernels.attend_within(batch.cu_seqlens, tokens.shape[1], dropout=dropout)\n"
LOSS = "        return self.cross_entropy(x, targets, weights)\n"
LOG = "lr, my_tokens, flops)"
SFT = '    return {"loss": model(batch)}\n'
BUGS = {  # name: (the trainer, a claim that must fail, words of its explanation, the edits)
    "no causal mask": (
        train_gpt2,
        "Later tokens",
        "mask",
        [("tokens.shape[1], dropout=", "tokens.shape[1], False, dropout=")],
    ),
    "a shift the wrong way": (
        train_gpt2,
        "Later tokens",
        "place 31",
        [(MIXED, "@@        x = x + x.roll(-1, 1) / 100\n")],
    ),
    "a leak in training alone": (
        train_gpt2,
        "Later tokens",
        "mean",
        [(MIXED, "@@        x = x - self.training * x.mean(1, keepdim=True)\n")],
    ),
    "targets that are not shifted": (
        train_gpt2,
        "Each target",
        "shift by one",
        [("windows[:, 1:]", "windows[:, :-1]")],
    ),
    "answers that are not shifted": (train_vlm, "Each target", "shift by one", [("(targets - 1)", "(targets)")]),
    "logits that change too late": (
        train_vlm,
        "The fused loss",
        "in `assemble`",
        [("    peak_lr = ", "    model.logits = lambda x: model.lm_head(x) / 2\n@@")],
    ),
    "documents that see each other": (
        train_gpt2,
        "Packing",
        "cu_seqlens",
        [(ATTEND, "        attend = kernels.attend_within(None, tokens.shape[1])\n")],
    ),
    "a mean for a sum": (train_gpt2, "Accumulation", "sum over its samples", [(LOSS, LOSS[:-1] + " / len(x)\n")]),
    "a penalty on padding": (
        train_gpt2,
        "Padding",
        "nothing but padding",
        [(LOSS, LOSS[:-1] + " + x.square().sum() / 1e3\n")],
    ),
    "a penalty in validation": (
        train_gpt2,
        "Validation's loss",
        "belongs in `loss`",
        [("return kernels.head_loss(", "return 1.1 * kernels.head_loss(")],
    ),
    "each rank's own mean": (train_gpt2, "2 ranks", "loss is", [("mesh.sum_dp(my_tokens) or 1", "my_tokens or 1")]),
    "clipping before the ranks meet": (
        train_gpt2,
        "It trains",
        "all_reduce",
        [("        gradients.all_reduce()  #", "        #")],
    ),
    "a stray detach": (
        train_gpt2,
        "Every weight",
        "c_attn",
        [("self.attn.c_proj(mixed))", "self.attn.c_proj(mixed.detach()))")],
    ),
    "layers in a plain list": (
        train_gpt2,
        "Every weight",
        "ModuleList",
        [(BLOCK, "@@        self.more = [nn.Linear(C, C)]\n"), (MIXED, "@@        x = x + self.more[0](x)\n")],
    ),
    "a scale that is not saved": (
        train_gpt2,
        "Saved and loaded",
        "a buffer",
        [
            (
                "        lr = optimizer.lr * lr_share\n",
                "@@        model.config.eps = 0.1\n        model.transformer.ln_f.eps = 0.1\n",
            )
        ],
    ),
    "a counter outside run.state": (
        train_gpt2,
        "A resumed run",
        "run.state",
        [
            ("    debugging.attach(", "    count = itertools.count()\n@@"),
            (LOG, "lr, my_tokens, flops, n=dist.Max(next(count)))"),
            ("import math\n", "@@import itertools\n"),
        ],
    ),
    "a norm that is summed": (
        train_gpt2,
        "2 ranks",
        "dist.Mean",
        [(LOG, "lr, my_tokens, flops, head=model.head.detach().norm())")],
    ),
    "a looped model": (
        train_gpt2,
        "Counted FLOPs",
        "mfu",
        [("for index in stage.blocks:", "for index in [*stage.blocks] * 3:")],
    ),
    "a maximum that is summed": (
        train_vlm,
        "Accumulation",
        "dist.Max",
        [(SFT, '    return {"loss": model(batch), "worst": -model(batch, logprobs_at=1).min()}\n')],
    ),
    "noise that the reference lacks": (
        train_vlm,
        "The model starts",
        "off under DPO",
        [("return decoder.norm(x)", "@@ * (1 + self.training / 10)")],
    ),
    "a decoder that sees ahead": (
        train_vlm,
        "Later tokens",
        "mask",
        [("self.tokens.shape[1])\n\n    def shard", "self.tokens.shape[1], False)\n\n    def shard")],
    ),
    "noise by rank": (
        cog,
        "Accumulation",
        "seeded by step and sample",
        [("model.config).shape, generators)", "@@ + torch.randn(1)")],
    ),
}


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=[slow] * (number > 0)) for number, bug in enumerate(BUGS)])
def test_check_fails_a_planted_bug_and_says_where_to_look(tmp_path, capsys, bug):
    trainer, claim, words, edits = BUGS[bug]
    _, failures = checked(capsys, fork(tmp_path, *edits, of=trainer), "--stage dpo" * ("reference" in bug))
    (explanation,) = (text for failed, text in failures.items() if failed.startswith(claim))
    assert words in explanation
