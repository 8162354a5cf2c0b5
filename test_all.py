"""Every test. `pytest -m "not slow"` is the quick part; `pytest -k gpt2` picks a section; `-m gpu` needs a card.

Each test compares with something computed another way: a library, float64, one rank, or an unbroken run.
"""

import ast
import functools
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("TRITON_INTERPRET", "0" if DEVICE == "cuda" else "1")  # only heard before Triton's first import
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import dist  # noqa: E402
import kernels  # noqa: E402
import train_gpt2  # noqa: E402

ROOT = Path(__file__).parent
slow = pytest.mark.slow
needs_triton = pytest.mark.skipif(kernels.triton is None, reason="needs Triton")
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Ranks are forked from a server that has done the imports, which saves ten seconds a process.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "test_all"])


# ---- Helpers ---------------------------------------------------------------------------------------------------------


@pytest.fixture(autouse=True)
def on_the_cpu_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif DEVICE != "cuda":
        pytest.skip("needs a CUDA card")
    torch.manual_seed(0)


def words(*parts):
    """Strings are split at spaces; paths and numbers are one word each; lists are taken as they are."""
    split = [part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in parts]
    return [str(word) for part in split for word in part]


def metric(folder, name="loss"):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = [row["step"] for row in rows if name in row]
    assert steps == sorted(set(steps))
    return [row[name] for row in rows if name in row]


def final(folder):
    return dist.checkpoints(folder)[0]


def assert_same_run(ours, reference, tolerance=0.0):
    """Losses and gradient norms agree; with no tolerance, so does every bit of the weights and optimizer state."""
    for name in "loss", "grad_norm", "val_loss", "tokens", "lr":
        assert metric(ours, name) == pytest.approx(metric(reference, name), rel=tolerance, abs=0), (ours.name, name)
    assert metric(ours) and final(ours).name == final(reference).name
    for file in [] if tolerance else final(reference).glob("*.safetensors"):
        assert_close(load_file(final(ours) / file.name), load_file(file), rtol=0, atol=0)


def relative_error(ours, reference):
    return ((ours.double() - reference.double()).abs().max() / reference.double().abs().max()).item()


def refusal(capsys, trainer, argv):
    with pytest.raises(SystemExit) as stopped:
        trainer.main(argv)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def as_rank(rank, size, port, trainer, argv, sabotage):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.cuda.is_available = lambda: False
    torch.set_num_threads(1)
    if sabotage:
        sabotage()
    sys.modules[trainer].main(argv)


def start_ranks(size, trainer, argv, sabotage=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    jobs = [(rank, size, port, trainer.__name__, [*argv, "--timeout", "120"], sabotage) for rank in range(size)]
    ranks = [PROCESSES.Process(target=as_rank, args=job) for job in jobs]
    for rank in ranks:
        rank.start()
    return ranks


def exit_codes(ranks):
    for rank in ranks:
        rank.join(300)
        rank.kill()
    return [rank.exitcode for rank in ranks]


def run_ranks(size, trainer, argv):
    assert exit_codes(start_ranks(size, trainer, argv)) == [0] * size


def signal_at_step(step, kind=signal.SIGTERM):
    """A sabotage: the last rank gets a signal in the middle of this step."""
    schedule = dist.schedule

    def signalling(now, *rest):
        if now == step and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            os.kill(os.getpid(), kind)
        return schedule(now, *rest)

    dist.schedule = signalling


def stop_and_resume(trainer, argv, step, ranks=1, then=None):
    """Interrupt a run at `step`, and finish it: as it was, or on `then` = (ranks, more flags)."""
    stopped = start_ranks(ranks, trainer, argv, functools.partial(signal_at_step, step))
    assert exit_codes(stopped) == [128 + signal.SIGTERM] * ranks
    ranks, flags = then or (ranks, "")
    run_ranks(ranks, trainer, words(argv, flags, "--resume"))


def python(*argv, cwd=ROOT, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    done = subprocess.run([sys.executable, *words(*argv)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hub(name):
    try:
        return dist.find_folder(name, "--model")
    except dist.UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


# ---- kernels: attention ----------------------------------------------------------------------------------------------


def attention_in_float64(q, k, v, causal, offsets):
    T, S, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    q, k, v = q.double(), k.double().repeat_interleave(group, 2), v.double().repeat_interleave(group, 2)
    visible = torch.ones(T, S)
    if offsets:
        visible = torch.block_diag(*[torch.ones(n, n) for n in np.diff(offsets)])
    visible = (visible.tril(S - T) if causal else visible).to(q.device)
    scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[3]) + visible.log()
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v), scores.logsumexp(-1)


def check_attention(case, backend, dtype, tolerance, with_lse=True):
    B, T, S, H, H_kv, D, causal, offsets = case
    shapes = (B, T, H, D), (B, S, H_kv, D), (B, S, H_kv, D)
    inputs = [torch.randn(b, h, t, d).to(DEVICE, dtype).transpose(1, 2).requires_grad_() for b, t, h, d in shapes]
    cu_seqlens = offsets and torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    ours = kernels.attention(*inputs, causal=causal, cu_seqlens=cu_seqlens, backend=backend, return_lse=with_lse)
    ours = ours if with_lse else (ours,)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    reference = attention_in_float64(*wide, causal, offsets)[: len(ours)]
    upstream = [torch.randn_like(x) for x in ours]
    ours += torch.autograd.grad(ours, inputs, upstream)
    reference += torch.autograd.grad(reference, wide, [x.double() for x in upstream])
    for a, b in zip(ours, reference, strict=True):
        assert a.shape == b.shape and (a - b).abs().max() <= tolerance * b.abs().max().clamp(min=1)


ATTENTION_CASES = [  # B, T, S, H, H_kv, D, causal, offsets
    (2, 70, 70, 2, 2, 16, True, None),
    (1, 131, 131, 1, 1, 128, False, None),
    (1, 290, 290, 2, 1, 72, True, [0, 1, 1, 20, 290]),
    (1, 150, 150, 3, 1, 64, False, [0, 33, 97, 150]),
    (1, 5, 77, 4, 2, 32, True, None),
    (1, 40, 9, 1, 1, 24, False, None),
    (1, 1, 1, 1, 1, 16, True, None),
]


@needs_triton
@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_kernels_triton_attention_matches_float64(case, dtype, tolerance):
    check_attention(case, "triton", dtype, tolerance)


@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize("with_lse", [False, True])
def test_kernels_torch_attention_matches_float64(case, with_lse):
    check_attention(case, "torch", torch.float32, 1e-5, with_lse)


@given(st.lists(st.integers(0, 150), min_size=1, max_size=5).filter(sum), st.booleans())
def test_kernels_any_packing_matches_float64(lengths, causal):
    T = sum(lengths)
    check_attention((1, T, T, 2, 1, 16, causal, [0, *np.cumsum(lengths).tolist()]), "torch", torch.float32, 1e-5)


class LargestTensor(torch.utils._python_dispatch.TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_kernels_twin_builds_no_square_mask_for_packed_rows():
    q, offsets = torch.randn(1, 2048, 1, 16), torch.arange(0, 2049, 64, dtype=torch.int32)
    ranges = kernels.key_ranges(2048, 2048, True, offsets, q.device)
    with LargestTensor() as largest:
        out, lse = kernels.attention_forward_twin(q, q, q, *ranges)
        kernels.attention_backward_twin(q, q, q, *ranges, out, lse, lse)
        kernels.attention(q, q, q, causal=True, cu_seqlens=offsets, backend="torch")
    assert largest.size == q.numel()


@needs_triton
def test_kernels_triton_attention_skips_tiles_outside_the_mask():
    q, k, v = torch.randn(3, 1, 128, 1, 16, device=DEVICE)
    v[:, 64:] = math.nan  # a tile that was visited and then masked would still give 0 * NaN
    out = kernels.attention(q, k, v, cu_seqlens=torch.tensor([0, 64, 128], dtype=torch.int32), backend="triton")
    assert out[:, :64].isfinite().all()


def test_kernels_attention_refuses_shapes_that_make_no_sense():
    q = torch.zeros(2, 4, 3, 16)
    for k, options in (q[:, :, :2], {}), (q, {"cu_seqlens": torch.tensor([0, 4])}), (q, {"backend": "flash"}):
        with pytest.raises(ValueError):
            kernels.attention(q, k, k, **options)


# ---- kernels: head and loss, Newton-Schulz, compiling ----------------------------------------------------------------

BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def check_head_loss(backend, dtype, softcap, tolerance):
    x, head = (torch.randn(n, 24, device=DEVICE).div(2).requires_grad_() for n in (19, 4321))
    targets, weights = (
        torch.randint(4321, (19,), device=DEVICE),
        torch.rand(19, device=DEVICE) * (torch.arange(19, device=DEVICE) > 2),
    )
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        ours = kernels.head_loss(x, head, targets, weights, softcap=softcap, chunk=8, backend=backend) / 7
    logits = x.double() @ head.double().T
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    reference = F.cross_entropy(logits, targets, reduction="none") @ weights.double() / 7
    grads = [torch.autograd.grad(loss, (x, head)) for loss in (ours, reference)]
    assert max(map(relative_error, (ours, *grads[0]), (reference, *grads[1]))) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "softcap", "tolerance"),
    [(torch.float32, 0, 1e-5), (torch.float32, 2.0, 1e-5), (torch.float16, 15.0, 3e-3)],
)
def test_kernels_head_loss_matches_float64(backend, dtype, softcap, tolerance):
    check_head_loss(backend, dtype, softcap, tolerance)


def test_kernels_head_loss_holds_one_chunk_and_makes_each_logit_once(monkeypatch):
    seen, twin = [], kernels.cross_entropy_twin
    monkeypatch.setattr(kernels, "cross_entropy_twin", lambda z, *rest: seen.append(len(z)) or twin(z, *rest))
    x, head = torch.randn(100, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    kernels.head_loss(x, head, torch.zeros(100).long(), torch.ones(100), chunk=32).backward()
    assert seen == [32, 32, 32, 4]


def test_kernels_head_loss_of_no_tokens_is_zero():
    x, head = torch.randn(0, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    (loss := kernels.head_loss(x, head, torch.zeros(0).long(), torch.ones(0))).backward()
    assert loss == 0 and not head.grad.any()


def check_orthogonalize(shape, backend, dtype, tolerance):
    G = torch.randn(2, *shape, device=DEVICE)
    U, values, Vt = torch.linalg.svd(G.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):  # the iteration is this polynomial, applied to each singular value
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    ours = kernels.orthogonalize(G, dtype=dtype, backend=backend)
    assert relative_error(ours, U * values[:, None] @ Vt) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"), [((70, 100), torch.float32, 1e-4), ((200, 135), torch.float16, 2e-2)]
)
def test_kernels_newton_schulz_matches_float64(backend, shape, dtype, tolerance):
    check_orthogonalize(shape, backend, dtype, tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_compile_without_graph_breaks(backend):
    def everything(q, head, offsets):
        x = kernels.attention(q, q, q, causal=True, cu_seqlens=offsets, backend=backend)
        x = kernels.attention(x, x, x, backend=backend).flatten(2)[0]
        loss = kernels.head_loss(x, head, offsets.new_ones(20).long(), x.new_ones(20), backend=backend)
        return loss, kernels.orthogonalize(head.detach()[None], backend=backend)

    q, head = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(1, 20, 2, 16), (9, 32)])
    results = []
    for function in everything, torch.compile(everything, fullgraph=True, backend="aot_eager"):
        loss, update = function(q, head, torch.tensor([0, 7, 20], dtype=torch.int32, device=DEVICE))
        results.append((loss, update, *torch.autograd.grad(loss, (q, head))))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fault", [lambda x: [x + 1], lambda x: 1 / 0])
def test_kernels_that_fail_their_self_check_give_way_to_the_twin(monkeypatch, fault):
    monkeypatch.setattr(kernels, "can_run_triton", lambda x: True)
    x, twin, sound = torch.ones(3), lambda x: [x], lambda x: [x * 1]
    with pytest.warns(UserWarning, match="self-check"):
        assert kernels.pick(fault, twin, "auto", x, lambda f: f(x)) is twin
    assert kernels.pick(sound, twin, "auto", x, lambda f: f(x)) is sound


def print_compiler_report(arch):
    """Go through the real launchers, but compile for the card instead of running. Needs a process of its own."""
    from triton.backends.compiler import GPUTarget

    target, report = GPUTarget("cuda", arch, 32), []
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: arch, get_current_stream=id)
    kernels.triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*args, **options):
            built = kernel.warmup(*args, grid=grid, **options)
            tensor_cores = re.findall(r"mma\.sync|wgmma|tcgen05\.mma", built.asm["ptx"])
            atomics = bool(re.search(r"\b(atom|red)\.global", built.asm["ptx"]))
            report.append((kernel.__name__, built.metadata.shared, sorted(set(tensor_cores)), atomics))

        return launch

    kernels.triton.JITFunction.__getitem__ = compile_only
    for D in 64, 128:
        q = torch.zeros(1, 1024, 4, D, dtype=torch.bfloat16)
        inputs = q, q[:, :, :2], q[:, :, :2], *kernels.key_ranges(1024, 1024, True, None, q.device)
        out, lse = kernels.attention_forward_triton(*inputs)
        kernels.attention_backward_triton(*inputs, out, lse, lse)
    X = torch.zeros(2, 768, 768, dtype=torch.bfloat16)
    kernels.gram_triton(X, None, 1.0, 0.0)
    kernels.gram_triton(X, X, 2.0, 3.0)
    kernels.cross_entropy_triton(X[0], torch.zeros(768).long(), 700, 15.0)
    print(report)


@slow
@needs_triton
def test_kernels_compile_for_real_cards():
    from concurrent.futures import ThreadPoolExecutor

    def report(arch):
        return python(["-c", f"import test_all; test_all.print_compiler_report({arch})"], TRITON_INTERPRET="0")

    cards = {80: (163, "mma.sync"), 90: (227, "wgmma"), 100: (227, "tcgen05.mma")}  # KiB of shared memory a block
    for arch, printed in zip(cards, ThreadPoolExecutor(3).map(report, cards), strict=True):
        limit, instruction = cards[arch]
        assert len(built := ast.literal_eval(printed.splitlines()[-1])) == 9
        for name, shared, tensor_cores, atomics in built:
            assert shared <= limit * 1024 and not atomics, (arch, name)
            assert instruction in tensor_cores or name == "_cross_entropy_kernel", (arch, name)  # it has no matmul


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_kernels_on_a_gpu_in_bf16(backend):  # the interpreter cannot do bf16
    for case in [*ATTENTION_CASES, (1, 4100, 4100, 6, 2, 64, True, [0, 1000, 1003, 4100])]:
        check_attention(case, backend, torch.bfloat16, 2e-2)
    check_head_loss(backend, torch.bfloat16, 15.0, 2e-2)
    check_orthogonalize((768, 3072), backend, torch.bfloat16, 0.15)


@pytest.mark.gpu
def test_kernels_on_a_gpu_reach_past_2_to_the_31_logits():
    logits = torch.zeros(2**15 + 8, 2**16, dtype=torch.bfloat16, device="cuda")
    last = logits[-1].normal_().float()
    losses = kernels.cross_entropy_triton(logits, torch.zeros(len(logits), device="cuda").long(), 2**16, 0.0)
    assert_close(losses[-1], -last.log_softmax(0)[0])


# ---- dist: flags, files, data order ----------------------------------------------------------------------------------


def test_dist_flags_read_underscores_aliases_and_booleans():
    args = train_gpt2.parse_args(words("--grad_accum=3 --learning_rate 0.5 --optimizer AdamW --compile --recompute No"))
    assert (args.grad_accum, args.lr, args.optimizer, args.compile, args.recompute) == (3, 0.5, "adamw", True, False)


def test_dist_a_flag_that_cannot_apply_says_so(capsys):
    dist.setup(train_gpt2.parse_args(words("--ns-steps 3 --loss-scaling 8 --dtype fp32 --shard full")))
    assert re.findall(r"warning: (\S+): no effect", capsys.readouterr().err) == [
        "--ns-steps",
        "--loss-scaling",
        "--shard",
    ]


@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers(0, 5))
def test_dist_each_epoch_has_each_sample_once(size, seed, epoch):
    assert sorted(dist.shuffled(np.arange(size) + epoch * size, size, seed)) == list(range(size))


def test_dist_shuffle_is_even_and_differs_by_epoch_and_seed():
    orders = dist.shuffled(np.arange(100 * 2000), 100, 1).reshape(2000, 100)
    counts = np.stack([np.bincount(column, minlength=100) for column in orders.T])
    assert 0.9 < ((counts - 20) ** 2 / 20).mean() < 1.1  # chi-squared per cell
    assert (orders[0] != orders[1]).any() and (orders[0] != dist.shuffled(np.arange(100), 100, 2)).any()


@given(st.integers(0, 40), st.integers(1, 4), st.integers(1, 5))
def test_dist_ranks_share_a_batch_without_gaps_or_repeats(samples, micro_steps, ranks):
    shares = [s for rank in range(ranks) for s in dist.deal(range(samples), micro_steps, dist.Mesh(rank, ranks))]
    assert sorted(np.concatenate(shares)) == list(range(samples)) and np.ptp([len(share) for share in shares]) <= 1


@given(st.lists(st.floats(0, 100), min_size=1, max_size=30), st.integers(1, 8))
def test_dist_balance_leaves_no_gap_wider_than_one_item(costs, bins):
    assert np.ptp(np.bincount(dist.balance(costs, bins), costs, minlength=bins)) <= max(costs) + 1e-9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_dist_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_bytes("café €\r\n\r\nnaïve\r\n".encode(encoding))
    assert "".join(dist.read_text(tmp_path / "a")) == "café €\n\nnaïve\n"
    assert list(dist.read_lines(tmp_path / "a")) == [(1, "café €"), (3, "naïve")]


def mutated(data):
    """A strategy: these bytes, with a few overwritten, and perhaps cut short."""

    def apply(edits, length):
        changed = bytearray(data)
        for at, value in edits:
            changed[at] = value
        return bytes(changed[:length])

    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=3)
    return st.builds(apply, edits, st.just(len(data)) | st.integers(0, len(data)))


@given(mutated(b'{"text": "one"}\n{"text": "tw\\u00f6"}\n'))
def test_dist_damaged_json_gives_rows_or_our_own_error(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("rows") / "a.jsonl").write_bytes(data)
    try:
        assert all(isinstance(row, dict) for _, row in dist.read_rows(path, dist.Skips()))
    except dist.UserError as error:
        assert str(path) in str(error)


def test_dist_our_safetensors_open_in_the_library(tmp_path):
    tensors = {"odd": torch.randn(3).bfloat16(), "turned": torch.randn(2, 5).T, "half": torch.randn(1, 2).half()}
    dist.write_tensors(tmp_path / "x.safetensors", tensors)
    assert_close(load_file(tmp_path / "x.safetensors"), tensors, rtol=0, atol=0)


# ---- dist: optimizer -------------------------------------------------------------------------------------------------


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
    def __init__(self, weights, lr, weight_decay):
        self.weights, self.lr, self.decay, self.history = weights, lr, weight_decay, []

    def step(self):
        self.history.append([w.grad.double() for w in self.weights])
        for w, grads in zip(self.weights, zip(*self.history, strict=True), strict=True):
            means = [
                np.average(torch.stack(grads) ** power, 0, beta ** np.arange(len(grads))[::-1])
                for power, beta in [(1, 0.9), (2, 0.95)]
            ]
            update = torch.tensor(means[0] / (means[1] ** 0.5 + 1e-8)) + self.decay * w.data
            w.data -= self.lr * w.data.norm() / update.norm() * update


def small_network(*flags):
    model = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 8))
    args = train_gpt2.parse_args(words("--lr 0.01 --weight-decay 0.1", *flags))
    return model, dist.Optimizer(model, list(model), args, dist.setup(args))


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "muon"])
def test_dist_optimizers_match_others_and_skip_steps_that_are_not_finite(name):
    model, ours = small_network("--dtype fp32 --optimizer", name)
    copies = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
    start = [p.detach().clone() for p in copies]
    adamw = functools.partial(torch.optim.AdamW, betas=(0.9, 0.95))
    vectors = {"sgd": functools.partial(torch.optim.SGD, momentum=0.9), "lamb": LambInFloat64}.get(name, adamw)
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


# ---- gpt2: model and data --------------------------------------------------------------------------------------------


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session")
def text(scratch):
    draw = random.Random(0).choice
    lines = [
        f"{draw(['the cat', 'a dog', 'Zoë'])} {draw(['sees', 'likes'])} {draw(['rain', 'tea'])}.\n" for _ in range(150)
    ]
    (scratch / "text.txt").write_text("".join(lines), encoding="utf-8")
    return scratch / "text.txt"


@pytest.fixture(scope="session")
def gpt2(scratch, text):
    """Flags for a small run. Its width and vocabulary do not divide by 3 ranks."""
    small = "--model tiny --n-layer 2 --n-head 2 --n-embd 32 --seq-len 16 --tokenizer byte --dtype fp32 --lr 0.003"
    flags = words(
        small, "--steps 6 --batch-size 6 --log-every 1 --max-new-tokens 3 --data", text, "--cache-dir", scratch
    )
    return lambda out, *more: words(flags, "--out-dir", out, *more)


def open_gpt2(folder):
    args, source = train_gpt2.parse_args([]), dist.open_model(str(folder))
    config = train_gpt2.config_from_hf(source.config, folder)
    return train_gpt2.build_model(config, source.weights, source.adapter, args, dist.Mesh()).eval()


def gpt2_logits(model, tokens):
    attend = functools.partial(kernels.attention, causal=True)
    return model.logits(model.hidden(tokens, torch.arange(tokens.shape[1])[None], [attend] * len(model.blocks)))


@pytest.mark.parametrize(
    ("name", "size"),
    [("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_gpt2_presets_have_the_published_sizes(name, size):
    with torch.device("meta"):
        model = train_gpt2.GPT2(train_gpt2.preset_config(train_gpt2.parse_args(["--model", name]), 50257))
    assert sum(p.numel() for p in model.parameters()) == size


@slow
def test_gpt2_released_weights_give_transformers_logits_and_greedy_text(capsys):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    folder, prompt = hub("openai-community/gpt2"), "The quick brown fox, having read Tolstoy's  café menu,"
    theirs, tokenizer = GPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    assert relative_error(gpt2_logits(open_gpt2(folder), tokens), theirs(tokens).logits) < 1e-4
    train_gpt2.main(
        words("--model openai-community/gpt2 --dtype fp32 --temperature 0 --max-new-tokens 8 --prompt", [prompt])
    )
    assert capsys.readouterr().out == tokenizer.decode(theirs.generate(tokens, max_new_tokens=8)[0]) + "\n"


@pytest.mark.parametrize("flags", ["--arch gpt2 --tokenizer byte", "--arch modern --tokenizer char --optimizer muon"])
def test_gpt2_checkpoints_open_in_transformers(gpt2, text, tmp_path, capsys, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train_gpt2.main(gpt2(tmp_path, flags, "--steps 30 --lr 0.02 --val-fraction 0.1"))
    theirs, report = AutoModelForCausalLM.from_pretrained(final(tmp_path), output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(final(tmp_path))
    tokens = tokenizer(text.read_text(), return_tensors="pt").input_ids
    assert not any(report.values()) and tokenizer.decode(tokens[0]) == text.read_text()
    assert relative_error(gpt2_logits(open_gpt2(tmp_path), tokens[:, :16]), theirs(tokens[:, :16]).logits) < 1e-5

    held_out = tokens[0, int(0.9 * tokens.shape[1]) :]
    logits = torch.cat([theirs(row[None]).logits[0] for row in held_out[:-1].split(16)])
    first, last = metric(tmp_path, "val_loss")
    assert last == pytest.approx(F.cross_entropy(logits, held_out[1:]).item(), rel=1e-5) and last < first / 2

    capsys.readouterr()
    train_gpt2.main(words("--model", tmp_path, "--dtype fp32 --top-k 1 --max-new-tokens 30 --prompt the"))
    greedy = theirs.generate(tokenizer("the", return_tensors="pt").input_ids, max_new_tokens=13)
    assert capsys.readouterr().out.startswith(tokenizer.decode(greedy[0]))  # ours goes on past the context of 16


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_training_follows_transformers_with_torchs_adamw(gpt2, text, tmp_path, arch):
    from transformers import AutoModelForCausalLM

    train_gpt2.main(gpt2(tmp_path / "start", "--arch", arch))
    flags = "--steps 3 --lr 0.003 --lr-schedule constant --weight-decay 0 --val-fraction 0 --log-every 1 --dtype fp32"
    train_gpt2.main(
        words(
            "--model", tmp_path / "start", flags, "--data", text, "--cache-dir", tmp_path, "--out-dir", tmp_path / "on"
        )
    )
    theirs, tokens = (
        AutoModelForCausalLM.from_pretrained(final(tmp_path / "start")),
        torch.tensor(list(text.read_bytes())),
    )
    optimizer, losses = torch.optim.AdamW(theirs.parameters(), 0.003, (0.9, 0.95), weight_decay=0), []
    for numbers in dist.shuffled(np.arange(36), math.ceil((len(tokens) - 1) / 16), 1234).reshape(3, 12):
        rows = [tokens[n * 16 : n * 16 + 17] for n in numbers]
        logits = torch.cat([theirs(row[None, :-1]).logits[0] for row in rows])
        (loss := F.cross_entropy(logits, torch.cat([row[1:] for row in rows]))).backward()
        losses.append(loss.item())
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert metric(tmp_path / "on") == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_adapters_open_in_peft(gpt2, text, tmp_path, arch):
    from peft import AutoPeftModelForCausalLM

    train_gpt2.main(gpt2(tmp_path / "base", "--arch", arch))
    flags = words("--lora-rank 2 --lr 0.05 --steps 4 --data", text, "--cache-dir", tmp_path)
    train_gpt2.main(words("--model", tmp_path / "base", flags, "--out-dir", tmp_path / "lora"))
    tokens, theirs = torch.arange(97, 113)[None], AutoPeftModelForCausalLM.from_pretrained(final(tmp_path / "lora"))
    ours = gpt2_logits(open_gpt2(tmp_path / "lora"), tokens)
    assert relative_error(ours, theirs(tokens).logits) < 1e-5
    assert relative_error(ours, gpt2_logits(open_gpt2(tmp_path / "base"), tokens)) > 1e-4


def test_gpt2_sampling_follows_temperature_and_top_k():
    logits, generator = torch.tensor([0.0, 2.0, 1.0, -1.0]), torch.Generator().manual_seed(0)
    counts = np.bincount([kernels.sample_token(logits, 2.0, 3, generator) for _ in range(3000)], minlength=4)
    assert counts / 3000 == pytest.approx([*(logits[:3] / 2).softmax(0).tolist(), 0], abs=0.03) and not counts[3]


def test_gpt2_padding_ids_are_never_drawn():
    vocabulary, args = train_gpt2.byte_vocabulary(), train_gpt2.parse_args(words("--top-k 0 --max-new-tokens 40"))
    model = train_gpt2.build_model(train_gpt2.Config("gpt2", 5000, 1, 1, 16, 64, 16), {}, None, args, dist.Mesh())
    drawn = []
    model.transformer.wte.register_forward_pre_hook(lambda _, inputs: drawn.append(int(inputs[0].max())))
    train_gpt2.generate(model, vocabulary, "a", args, dist.Mesh())
    assert len(drawn) > 5 and max(drawn) < 257


def test_gpt2_doc_attention_equals_each_document_alone():
    args, tokens = train_gpt2.parse_args([]), np.array([1, 2, 3, 0, 4, 5, 0, 0, 6, 7, 8, 9, 0, 3, 2, 1, 5])
    model = train_gpt2.build_model(train_gpt2.Config("gpt2", 10, 2, 2, 32, 8, 32), {}, None, args, dist.Mesh())
    packed = model(train_gpt2.Windows([("x", tokens)], 8, 10, separator=0).batch([0, 1]))
    spans = (0, 3), (3, 6), (6, 7), (7, 8), (8, 12), (12, 16)
    assert_close(packed, sum(model(train_gpt2.Windows([("x", tokens[a : b + 1])], 8, 10).batch([0])) for a, b in spans))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 9))
def test_gpt2_windows_make_each_token_a_target_once(sizes, seq_len):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    windows = train_gpt2.Windows([("x", part) for part in parts], seq_len, 100)
    batch = windows.batch(list(range(len(windows))))
    real = batch.weights > 0
    assert batch.targets[real].tolist() == list(range(1, sum(sizes))) == (batch.tokens[real] + 1).tolist()


@pytest.fixture(scope="session")
def small_bpe(text):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator([text.read_text(), "a  b\n\n  ab's \n"] * 3, vocab_size=300, show_progress=False)
    return train_gpt2.Vocabulary(Tokenizer.from_str(trainer.to_str()))


@given(st.lists(st.text("ab's \n.ë", min_size=1), max_size=8))
def test_gpt2_streaming_gives_the_tokens_of_the_whole_text(small_bpe, pieces):
    streamed = small_bpe.encode([("x", piece) for piece in train_gpt2.whole_words(iter(pieces))])
    assert [token for ids in streamed for token in ids] == small_bpe.tokenizer.encode("".join(pieces)).ids


def shard_bytes(tokens, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(tokens), *[0] * 253], "<i4").tobytes() + np.array(tokens, dtype).tobytes()


def test_gpt2_every_format_gives_the_same_tokens(tmp_path):
    documents = ["first one\n", "sécond", "third"]
    tokens = [*documents[0].encode(), 256, *documents[1].encode(), 256, *documents[2].encode()]
    (tmp_path / "folder" / "sub").mkdir(parents=True)
    for name, document in zip(["a.txt", "b.md", "sub/c", ".hidden", "x.png"], [*documents, "no", "\0"], strict=True):
        (tmp_path / "folder" / name).write_text(document, encoding="utf-8")
    (tmp_path / "rows.JSONL").write_text("\n\n".join(json.dumps({"text": document}) for document in documents))
    (tmp_path / "list.jsonl").write_text(json.dumps([{"text": document} for document in documents], indent=1))
    np.array(tokens, "<u2").tofile(tmp_path / "raw.bin")
    (tmp_path / "shard_0.bin").write_bytes(shard_bytes(tokens[:7]))
    (tmp_path / "shard_1.bin").write_bytes(shard_bytes(tokens[7:], 20240801, 7, "<u4"))
    args = train_gpt2.parse_args(words("--seq-len 4 --cache-dir", tmp_path / "cache"))
    for name in "folder", "rows.JSONL", "list.jsonl", "raw.bin", "shard_*.bin":
        files = train_gpt2.find_files([str(tmp_path / name)], "--data")
        train, _ = train_gpt2.load_data(files, [], train_gpt2.byte_vocabulary(), SimpleNamespace(vocab_size=257), args)
        assert train.read(0, 100).tolist() == tokens, name


@given(mutated(shard_bytes([1, 2, 3])[:12]), st.integers(1000, 1030))
def test_gpt2_a_damaged_shard_gives_tokens_or_our_own_error(tmp_path_factory, header, size):
    (path := tmp_path_factory.mktemp("shard") / "a.bin").write_bytes(header.ljust(size, b"\0"))
    try:
        assert train_gpt2.map_tokens(path).nbytes in (size, size - 1024)
    except dist.UserError as error:
        assert str(path) in str(error)


def test_gpt2_text_is_tokenized_once_until_it_changes(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("abc")
    vocabulary, status = train_gpt2.byte_vocabulary(), path.stat()
    assert bytes(train_gpt2.tokenize([path], vocabulary, tmp_path).tolist()) == b"abc"
    with monkeypatch.context() as patch:
        patch.delattr(train_gpt2, "documents")
        assert bytes(train_gpt2.tokenize([path], vocabulary, tmp_path).tolist()) == b"abc"
    time.sleep(0.02)  # a file system's clock ticks coarsely
    path.write_text("xyz")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bytes(train_gpt2.tokenize([path], vocabulary, tmp_path).tolist()) == b"xyz"


# ---- gpt2: the loop --------------------------------------------------------------------------------------------------


def test_gpt2_epochs_are_real_and_the_folder_is_as_documented(gpt2, text, tmp_path):
    train_gpt2.main(
        gpt2(tmp_path, "--steps 999 --epochs 2 --batch-size 50 --val-fraction 0 --save-every 1 --keep-last 2")
    )
    assert metric(tmp_path, "tokens")[-1] == 2 * (text.stat().st_size - 1)
    assert len(dist.checkpoints(tmp_path)) == 2 and list(tmp_path.glob("samples/*.txt"))
    assert (tmp_path / "source" / "dist.py").read_bytes() == (ROOT / "dist.py").read_bytes()
    assert dist.read_json(final(tmp_path) / "trainer_state.json")["format_version"] == 1


def test_gpt2_eval_only_repeats_the_last_validation(gpt2, text, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "a", "--val-data", text))
    flags = words("--eval-only --dtype fp32 --batch-size 7 --val-data", text, "--cache-dir", tmp_path)
    train_gpt2.main(words("--model", final(tmp_path / "a"), flags, "--out-dir", tmp_path / "b"))
    assert metric(tmp_path / "b", "val_loss") == pytest.approx(metric(tmp_path / "a", "val_loss")[-1:])


@pytest.mark.parametrize(("flags", "tolerance"), [
    ("--batch-size 1 --grad-accum 6", 1e-5), ("--loss-chunk 5", 1e-5), ("--recompute", 0), ("--keep-attention", 0),
    ("--recompute-layers 1", 0), ("--num-workers 0 --deterministic", 0), ("--doc-attention", 1e-5),
    ("--dtype bf16", 2e-2), ("--dtype fp16 --loss-scaling 1024", 3e-3), pytest.param("--compile", 1e-5, marks=slow),
])  # fmt: skip
def test_gpt2_speed_flags_leave_the_result_alone(gpt2, tmp_path, flags, tolerance):
    train_gpt2.main(gpt2(tmp_path / "plain"))
    train_gpt2.main(gpt2(tmp_path / "other", flags))
    assert_same_run(tmp_path / "other", tmp_path / "plain", tolerance)


@pytest.mark.parametrize(("flags", "passes"), [("", (1, 1)), ("--recompute", (2, 2)), ("--keep-attention", (2, 1))])
def test_gpt2_recompute_repeats_what_it_says(flags, passes):
    config, args = train_gpt2.Config("gpt2", 10, 1, 2, 32, 8, 32), train_gpt2.parse_args(words(flags))
    model = train_gpt2.build_model(config, {}, None, args, dist.Mesh())
    operators = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(str(operator))
            return operator(*args, **kwargs or {})

    with Recorder():
        model(train_gpt2.Windows([("x", np.arange(9))], 8, 10).batch([0])).backward()
    assert (
        operators.count("aten.gelu.default"),
        sum("attention" in op and "backward" not in op for op in operators),
    ) == passes


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_compiles_as_one_graph(arch):
    config, args = train_gpt2.Config(arch, 10, 1, 2, 32, 8, 32), train_gpt2.parse_args([])
    model = train_gpt2.build_model(config, {}, None, args, dist.Mesh())
    batch = train_gpt2.Windows([("x", np.arange(9))], 8, 10, separator=4).batch([0])
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(batch), model(batch))


@pytest.mark.parametrize("flags", ["--optimizer muon --dtype fp16", "--optimizer adamw", "--optimizer lamb"])
def test_gpt2_quiet_steps_never_read_the_device(gpt2, tmp_path, monkeypatch, flags):
    """Meta tensors have no values, so reading one fails where a GPU would have made the host wait."""
    setup, log_step, quiet = dist.setup, dist.Run.log_step, []

    def log_quietly(run, *values):
        run.step += 1  # step 1 always logs
        log_step(run, *values)
        quiet.append(values[0].device.type)
        if len(quiet) == 2:
            raise SystemExit

    monkeypatch.setattr(dist, "setup", lambda args: dist.dataclasses.replace(setup(args), device=torch.device("meta")))
    monkeypatch.setattr(dist.Mesh, "autocast", lambda self: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(kernels, "compute_dtype", lambda x: x.dtype)
    monkeypatch.setattr(dist.Run, "eval_due", False)
    monkeypatch.setattr(dist.Run, "log_step", log_quietly)
    with pytest.raises(SystemExit):
        train_gpt2.main(gpt2(tmp_path, flags, "--log-every 100"))
    assert quiet == ["meta", "meta"]


def poison(monkeypatch, bad_steps, factor=math.nan):
    backward, steps = dist.Gradients.backward, iter(range(1, 1000))
    monkeypatch.setattr(
        dist.Gradients,
        "backward",
        lambda self, loss, last: backward(self, loss * (factor if next(steps) in bad_steps else 1), last),
    )


def test_gpt2_fp16_halves_its_scale_on_overflow(gpt2, tmp_path, monkeypatch):
    poison(monkeypatch, range(1, 7), math.inf)
    train_gpt2.main(gpt2(tmp_path, "--dtype fp16 --steps 9"))
    updates, scale, *_ = load_file(final(tmp_path) / "optimizer.safetensors")["counters"]
    assert (updates, scale) == (3, 2**10) and metric(tmp_path, "val_loss")[1] < metric(tmp_path, "val_loss")[0]


def test_gpt2_a_loss_that_stays_nan_stops_the_run_and_spares_the_checkpoints(gpt2, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, range(4, 100))
    assert "not finite" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--steps 50 --save-every 3"))
    good, later = (load_file(tmp_path / f"checkpoint-{step}" / "model.safetensors") for step in (3, 6))
    assert_close(later, good, rtol=0, atol=0)
    assert metric(tmp_path, "grad_norm")[3:] == [None] * 4


@pytest.mark.parametrize(("flags", "named"), [
    ("--data missing.txt", "--data missing.txt"), ("--batch-size 0", "--batch-size"), ("--lr nan", "--lr"),
    ("--n-head 5", "--n-head 5"), ("--batch 4", "--batch"), ("--model ./nowhere", "--model ./nowhere"),
    ("--lora-rank 4", "--lora-rank"), ("--recompute-layers 2", "--recompute-layers"), ("--prompt hi", "random weights"),
    ("--data foreign.bin", "id 40000, but the model's vocabulary size is 257"), ("--data cut.bin", "cut.bin"),
    ("--data empty.txt", "empty.txt"), ("--data bad.jsonl", "bad.jsonl, row 3"), ("--data mixed.txt", "mixed.txt"),
    ("--tokenizer empty.txt", "--tokenizer"), ("--replication-factor 2", "--replication-factor"),
])  # fmt: skip
def test_gpt2_bad_input_gets_one_message_and_leaves_no_folder(gpt2, tmp_path, monkeypatch, capsys, flags, named):
    monkeypatch.chdir(tmp_path)
    np.array([1, 40000, 2], "<u2").tofile("foreign.bin")
    Path("cut.bin").write_bytes(shard_bytes([1, 2, 3])[:-2])
    Path("empty.txt").touch()
    Path("bad.jsonl").write_text('{"text": "fine"}\n{"body": "x"}\n{"text": \n')
    Path("mixed.txt").write_bytes("é".encode() + b"\xe9 ")
    assert named in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", flags)) and not (tmp_path / "out").exists()


def test_gpt2_one_bad_row_is_named_and_skipped(gpt2, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n' * 5 + "oops\n" + '{"text": "abc"}\n' * 5)
    train_gpt2.main(gpt2(tmp_path / "out", "--epochs 1 --data", tmp_path / "a.jsonl"))
    assert "a.jsonl, row 6" in capsys.readouterr().err and metric(tmp_path / "out", "tokens") == [38]


def test_gpt2_a_character_model_names_a_character_it_lacks(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path, "--tokenizer char"))
    assert "no token for 'Q'" in refusal(capsys, train_gpt2, words("--model", tmp_path, "--prompt aQ"))


def test_gpt2_a_run_is_never_overwritten_or_resumed_as_something_else(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path))
    before = metric(tmp_path)
    assert "--resume" in refusal(capsys, train_gpt2, gpt2(tmp_path))
    assert "the model was" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume --n-layer 3"))
    assert "--data was" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume --data", Path(__file__)))
    with open(tmp_path / ".lock") as lock:
        dist.fcntl.flock(lock, dist.fcntl.LOCK_EX)
        assert "another run" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume"))
    train_gpt2.main(gpt2(tmp_path, "--resume"))
    assert metric(tmp_path) == before


def test_gpt2_a_damaged_checkpoint_gives_way_to_the_one_before(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "whole", "--save-every 2"))
    shutil.copytree(tmp_path / "whole", tmp_path / "hurt")
    with open(final(tmp_path / "hurt") / "model.safetensors", "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"rot")
    train_gpt2.main(gpt2(tmp_path / "hurt", "--resume"))
    assert "checkpoint-6 is damaged" in capsys.readouterr().err
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def test_gpt2_faults_in_saving_and_validating_lose_nothing(gpt2, tmp_path, monkeypatch, capsys):
    train_gpt2.main(gpt2(tmp_path / "whole", "--eval-every 2"))
    argv, evaluate, calls = gpt2(tmp_path / "hurt", "--resume --save-every 2 --eval-every 2"), train_gpt2.evaluate, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train_gpt2, "evaluate", lambda *a: 1 / 0 if calls else calls.append(1) or evaluate(*a))
        train_gpt2.main(argv)
    with monkeypatch.context() as patch:
        patch.setattr(dist.Optimizer, "save", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert "No space left" in refusal(capsys, train_gpt2, argv)
    assert [path.name for path in (tmp_path / "hurt").glob("*checkpoint*")] == ["checkpoint-2"]
    train_gpt2.main(argv)
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


@slow
def test_gpt2_reports_reach_the_real_libraries(gpt2, tmp_path):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_gpt2.main(gpt2(tmp_path, "--report-to plot tensorboard wandb --tracker-name a-project"))
    wandb.teardown()
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(metric(tmp_path))
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    logged = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"a-project" in logged and str(metric(tmp_path)[-1]).encode() in logged


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*self-check")
def test_gpt2_on_a_gpu_follows_the_cpu(gpt2, tmp_path):
    flags = "--arch modern --optimizer muon --doc-attention"
    run_ranks(1, train_gpt2, gpt2(tmp_path / "cpu", flags))
    train_gpt2.main(gpt2(tmp_path / "gpu", flags, "--dtype bf16 --compile"))
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 3e-2)


# ---- gpt2: ranks, kills and installing -------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize(("flags", "layouts"), [
    ("--optimizer adamw", [(ranks, shard) for ranks in (2, 3) for shard in ("none", "optimizer", "full")]),
    ("--optimizer muon --arch modern", [(2, "none"), (3, "optimizer"), (2, "full"), (3, "full")]),
    ("--optimizer lamb --recompute", [(2, "optimizer"), (3, "full"), (4, "full --replication-factor 2")]),
    ("--optimizer sgd --doc-attention", [(2, "full")]),
])  # fmt: skip
def test_gpt2_ranks_and_shards_give_one_ranks_losses(gpt2, tmp_path, flags, layouts):
    flags += " --epochs 0.3 --steps 99"  # 49 windows: the last step has one, so some ranks have none
    train_gpt2.main(gpt2(tmp_path / "one", flags, "--batch-size 12"))
    for number, (ranks, shard) in enumerate(layouts):
        split = "--batch-size", 6 // ranks, "--grad-accum", 12 // ranks // (6 // ranks)
        run_ranks(ranks, train_gpt2, gpt2(tmp_path / str(number), flags, "--shard", shard, *split))
        assert_same_run(tmp_path / str(number), tmp_path / "one", 1e-4)


@slow
def test_gpt2_sharding_in_bf16_follows_one_rank(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "one", "--dtype bf16 --optimizer muon"))
    run_ranks(2, train_gpt2, gpt2(tmp_path / "two", "--dtype bf16 --optimizer muon --shard full --batch-size 3"))
    assert_same_run(tmp_path / "two", tmp_path / "one", 2e-2)


@slow
@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
def test_gpt2_sigterm_saves_and_resuming_is_exact(gpt2, tmp_path, shard):
    flags = "--optimizer muon --dropout 0.1 --batch-size 3 --shard", shard
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", *flags))
    stop_and_resume(train_gpt2, gpt2(tmp_path / "broken", *flags), step=3, ranks=2)
    assert (tmp_path / "broken" / "checkpoint-3").exists()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@slow
@pytest.mark.parametrize(
    ("before", "then"),
    [
        ("full", (3, "--batch-size 2 --shard optimizer")),
        ("optimizer", (3, "--batch-size 2 --shard full")),
        ("none", (1, "--batch-size 6")),
    ],
)
def test_gpt2_resumes_on_other_ranks(gpt2, tmp_path, before, then):
    train_gpt2.main(gpt2(tmp_path / "whole", "--optimizer muon"))
    stop_and_resume(
        train_gpt2, gpt2(tmp_path / "broken", "--optimizer muon --batch-size 3 --shard", before), 3, 2, then
    )
    assert_same_run(tmp_path / "broken", tmp_path / "whole", 1e-4)


def die_in_second_call(owner, name):
    """A sabotage: SIGKILL, just as this function is called for the second time."""
    owner, calls = functools.reduce(getattr, owner.split(".")[1:], dist), []
    function = getattr(owner, name)

    def dying(*args, **options):
        calls.append(1)
        return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 2 else function(*args, **options)

    setattr(owner, name, dying)


@slow
def test_gpt2_killed_at_any_moment_equals_the_unbroken_run(gpt2, tmp_path):
    flags = "--steps 60 --optimizer muon --dropout 0.1 --save-every 2 --eval-every 3 --keep-last 1 --resume"
    run_ranks(1, train_gpt2, gpt2(tmp_path / "whole", flags))
    argv, draw = gpt2(tmp_path / "broken", flags), random.Random(0)
    for point in [("dist.Optimizer", "save"), ("dist", "publish"), ("dist", "checkpoints"), ("dist.shutil", "rmtree")]:
        assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(die_in_second_call, *point))) == [-9]
    for _ in range(12):
        (rank,), metrics = start_ranks(1, train_gpt2, argv), tmp_path / "broken" / "metrics.jsonl"
        written = metrics.stat().st_mtime_ns
        while rank.is_alive() and metrics.stat().st_mtime_ns == written:
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.2))
        rank.kill()
        rank.join()
    assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(signal_at_step, 59, signal.SIGINT))) in (
        [130],
        [0],
    )
    run_ranks(1, train_gpt2, argv)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@slow
def test_gpt2_three_files_are_a_fork_that_needs_no_triton_and_spares_transformers(tmp_path):
    for name in "train_gpt2.py", "dist.py", "kernels.py":
        shutil.copy(ROOT / name, tmp_path)
    script = "import sys; sys.modules['triton'] = None; import train_gpt2; train_gpt2.main(['--steps', '20'])"
    script += "; from transformers import GPT2LMHeadModel as M; import glob; M.from_pretrained(*glob.glob('out/*/ch*'))"
    assert "this is a demo" in python(["-c", script], cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    first, last = metric(next(tmp_path.glob("out/*")), "val_loss")
    assert last < first - 1


@slow
def test_gpt2_trains_from_a_wheel_under_torchrun(gpt2, tmp_path):
    python("-m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir", tmp_path, ROOT)
    python("-m pip install --quiet --no-deps --target", tmp_path / "site", *tmp_path.glob("*.whl"))
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "plaintrain"}
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --no-python"
    command = tmp_path / "site" / "bin" / "plaintrain-gpt2"
    python(torchrun, command, gpt2(tmp_path / "two", "--batch-size 3"), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    train_gpt2.main(gpt2(tmp_path / "one"))
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)
