"""Flags, files, data order and the optimizer, on one rank."""

import functools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import dist
import train_gpt2
from plaintrain import shared_flags
from plaintrain.cli import Parser
from plaintrain.messages import UserError
from plaintrain.order import shuffled
from plaintrain.reading import Skips, read_lines, read_text
from plaintrain.rows import read_rows
from plaintrain.tensor_files import write_tensors

from helpers import mutated, relative_error, words

# ---- Flags, files, data order ----------------------------------------------------------------------------------------


def test_dist_flags_read_underscores_aliases_and_booleans():
    args = train_gpt2.parse_args(words("--grad_accum=3 --learning_rate 0.5 --optimizer AdamW --compile --recompute No"))
    assert (args.grad_accum, args.lr, args.optimizer, args.compile, args.recompute) == (3, 0.5, "adamw", True, False)


def test_dist_a_forks_own_flags_win_over_shared_ones():
    flag = (parser := Parser("")).section("everyday")
    for name in "--data", "--val-data", "--max-steps", "--warmup-ratio", "--bf16":
        flag(name, help="the fork's")
    shared_flags.declare(parser, dist.OPTIMIZERS)
    args = parser.parse(words("--max-steps a --warmup-ratio b --bf16 c"))
    assert (args.max_steps, args.warmup_ratio, args.bf16, args.steps, args.dtype) == ("a", "b", "c", None, "auto")


def test_dist_a_flag_that_cannot_apply_says_so(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path, "--steps 1 --ns-steps 3 --loss-scaling 8 --shard full"))
    named = re.findall(r"warning: (\S+): no effect", capsys.readouterr().err)
    assert sorted(named) == ["--loss-scaling", "--ns-steps", "--shard"]


@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers(0, 5))
def test_dist_each_epoch_has_each_sample_once(size, seed, epoch):
    assert sorted(shuffled(np.arange(size) + epoch * size, size, seed)) == list(range(size))


def test_dist_shuffle_is_even_and_differs_by_epoch_and_seed():
    orders = shuffled(np.arange(100 * 2000), 100, 1).reshape(2000, 100)
    counts = np.stack([np.bincount(column, minlength=100) for column in orders.T])
    assert 0.9 < ((counts - 20) ** 2 / 20).mean() < 1.1  # chi-squared per cell
    assert (orders[0] != orders[1]).any() and (orders[0] != shuffled(np.arange(100), 100, 2)).any()


@given(st.integers(0, 40), st.integers(1, 4), st.integers(1, 5))
def test_dist_ranks_share_a_batch_without_gaps_or_repeats(samples, micro_steps, ranks):
    shares = [s for rank in range(ranks) for s in dist.shard_batch(range(samples), micro_steps, dist.Mesh(rank, ranks))]
    assert sorted(np.concatenate(shares)) == list(range(samples)) and np.ptp([len(share) for share in shares]) <= 1


@given(st.lists(st.floats(0, 100), min_size=1, max_size=30), st.integers(1, 8))
def test_dist_balance_leaves_no_gap_wider_than_one_item(costs, bins):
    assert np.ptp(np.bincount(dist.balance(costs, bins), costs, minlength=bins)) <= max(costs) + 1e-9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_dist_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_bytes("café €\r\n\r\nnaïve\r\n".encode(encoding))
    assert "".join(read_text(tmp_path / "a")) == "café €\n\nnaïve\n"
    assert list(read_lines(tmp_path / "a")) == [(1, "café €"), (3, "naïve")]


@given(mutated(b'{"text": "one"}\n{"text": "tw\\u00f6"}\n'))
def test_dist_damaged_json_gives_rows_or_our_own_error(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("rows") / "a.jsonl").write_bytes(data)
    try:
        assert all(isinstance(row, dict) for _, row in read_rows(path, Skips()))
    except UserError as error:
        assert str(path) in str(error)


def test_dist_our_safetensors_open_in_the_library(tmp_path):
    tensors = {"odd": torch.randn(3).bfloat16(), "turned": torch.randn(2, 5).T, "half": torch.randn(1, 2).half()}
    write_tensors(tmp_path / "x.safetensors", tensors)
    assert_close(load_file(tmp_path / "x.safetensors"), tensors, rtol=0, atol=0)


# ---- Optimizer -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd", "constant"])
def test_dist_schedules_match_transformers(name):
    from transformers import optimization

    args = train_gpt2.parse_args(words("--warmup-steps 4 --decay-fraction 0.5 --lr-schedule", name))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = {
        "linear": optimization.get_linear_schedule_with_warmup(optimizer, 4, 24),
        "cosine": optimization.get_cosine_schedule_with_warmup(optimizer, 4, 24),
        "wsd": optimization.get_wsd_schedule(optimizer, 4, 10, 24, decay_type="linear"),
        "constant": optimization.get_constant_schedule_with_warmup(optimizer, 4),
    }[name].lr_lambdas[0]
    # Theirs spends an update at rate 0 before warming up; ours does not.
    assert [dist.schedule(step, 24, args) for step in range(1, 25)] == pytest.approx(
        [theirs(t) for t in [1, 2, 3, 4, *range(4, 24)]]
    )


class LambInFloat64:
    def __init__(self, weights, lr, weight_decay, corrected=True):
        self.weights, self.lr, self.decay, self.history, self.corrected = weights, lr, weight_decay, [], corrected

    def step(self):
        self.history.append([w.grad.double() for w in self.weights])
        for w, grads in zip(self.weights, zip(*self.history, strict=True), strict=True):
            means = [
                np.average(torch.stack(grads) ** power, 0, beta ** np.arange(len(grads))[::-1])
                * (1 if self.corrected else 1 - beta ** len(grads))
                for power, beta in [(1, 0.9), (2, 0.95)]
            ]
            update = torch.tensor(means[0] / (means[1] ** 0.5 + 1e-8)) + self.decay * w.data
            w.data -= self.lr * w.data.norm() / update.norm() * update


def small_network(*flags):
    model = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 8))
    args = train_gpt2.parse_args(words("--lr 0.01 --weight-decay 0.1", *flags))
    return model, dist.Optimizer(model, list(model), args, dist.setup(args))


@pytest.mark.parametrize(
    "name", ["adamw", "sgd", "lamb", "muon", "Adam", "LAMBNoBiasCorrection", "lamb --offload-optimizer"]
)
def test_dist_optimizers_match_others_and_skip_steps_that_are_not_finite(name):
    model, ours = small_network("--dtype fp32 --optimizer", name)
    copies = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
    start = [p.detach().clone() for p in copies]
    adamw = functools.partial(torch.optim.AdamW, betas=(0.9, 0.95))
    vectors = {
        "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
        "lamb": LambInFloat64,
        "LAMBNoBiasCorrection": functools.partial(LambInFloat64, corrected=False),
        "Adam": functools.partial(torch.optim.Adam, betas=(0.9, 0.95)),
    }.get(name.split()[0], adamw)
    matrices = functools.partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw") if name == "muon" else vectors
    theirs = [matrices(copies[::2], lr=0.01, weight_decay=0.1), vectors(copies[1::2], lr=0.01, weight_decay=0)]
    for step in range(6):
        for p, copy in zip(model.parameters(), copies, strict=True):
            copy.grad = torch.randn_like(p)
            p.grad = copy.grad * {2: math.inf, 3: math.nan}.get(step, 1)
        ours.step(1.0, model[0].weight.grad.norm())
        for optimizer in theirs if step not in (2, 3) else []:
            optimizer.step()
    for p, copy, before in zip(model.parameters(), copies, start, strict=True):
        assert relative_error(p - before, copy - before) < (0.05 if name == "muon" else 1e-4)  # their Muon is bf16


def test_dist_groups_by_name_and_clipping(capsys):
    flags = "--optimizer sgd --weight-decay-exclude-modules 0.WEIGHT nothing --lr-scale-modules 1. --lr-mult 3"
    model, optimizer = small_network("--dtype fp32", flags)
    assert "nothing matches no trained parameter" in capsys.readouterr().err
    gradients, before = dist.Gradients(model, optimizer.mesh), [p.detach().clone() for p in model.parameters()]
    gradients.backward(8 * sum(p.sum() for p in model.parameters()), last=True)
    gradients.all_reduce()
    norm = gradients.clip(2.0, torch.tensor(8.0))
    assert norm == pytest.approx(428**0.5)
    optimizer.step(0.5, norm)
    for p, old, lr, decay in zip(model.parameters(), before, [0.005, 0.005, 0.015, 0.015], [0, 0, 0.1, 0], strict=True):
        assert_close(p.data, old - lr * (2 / norm + decay * old))


def test_dist_gradients_travel_before_backward_ends(monkeypatch):
    model, events = nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in range(3)]), []
    monkeypatch.setattr(dist.comm, "all_reduce", lambda *_, **__: events.append("send") or SimpleNamespace(wait=list))
    model[0].weight.register_hook(lambda grad: events.append("first layer"))
    gradients = dist.Gradients(model, dist.Mesh(0, 2), bucket_size=16)
    for last in False, True:
        gradients.backward(model(torch.ones(4)).sum(), last)
    assert events == ["first layer", "send", "send", "first layer", "send"]


def test_dist_a_loop_that_never_reduces_its_gradients_is_stopped():
    model = torch.nn.Linear(2, 1)
    for follow in lambda x: x.clip(1, torch.ones(())), lambda x: x.backward(model.weight.sum(), last=True):
        gradients = dist.Gradients(model, dist.Mesh())
        gradients.backward(model.weight.sum(), last=True)
        with pytest.raises(UserError, match=r"must call gradients\.all_reduce"):
            follow(gradients)
