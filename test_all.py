"""Every test. `pytest -m "not slow"` is the quick part; `pytest -k gpt2` picks a section; `-m gpu` needs a card.

Each test compares with something computed another way: a library, float64, one rank, or an unbroken run.
"""

import ast
import functools
import importlib.util
import io
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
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
import train_cogvideox as cog  # noqa: E402
import train_gpt2  # noqa: E402
import train_vlm  # noqa: E402

ROOT = Path(__file__).parent
sys.path.append(str(ROOT / "bench"))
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(size, trainer, argv, sabotage=None):
    port = free_port()
    jobs = [(rank, size, port, trainer.__name__, ["--timeout", "120", *argv], sabotage) for rank in range(size)]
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


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_kernels_a_query_that_sees_no_key_adds_nothing(backend):
    q, k, v = torch.randn(3, 1, 40, 1, 16, device=DEVICE)
    stop = (torch.arange(40, device=DEVICE) - 34).clamp(min=0).int()  # a whole tile of queries sees nothing
    out, lse = kernels.ranged_attention(q, k, v, 0 * stop, stop, backend)
    assert not out[:, :35].any() and (lse[..., :35] < -1e29).all()
    assert_close(
        out[:, 35:].double(), attention_in_float64(q[:, 35:], k[:, :5], v[:, :5], True, None)[0], rtol=0, atol=1e-5
    )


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


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "chunk": 4}])
def test_kernels_token_logprobs_match_float64(options):
    x, head = (torch.randn(rows, 24, requires_grad=True) for rows in (19, 99))
    targets, logits = torch.arange(19), x.double() @ head.double().T
    ours = kernels.token_logprobs(x, head, targets, **options)
    reference = -F.cross_entropy(5 * (logits / 5).tanh() if options else logits, targets, reduction="none")
    grads = [torch.autograd.grad(logp.sin().sum(), (x, head)) for logp in (ours, reference)]
    assert max(map(relative_error, (ours, *grads[0]), (reference, *grads[1]))) < 1e-5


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
    ("shape", "dtype", "tolerance"),
    [
        ((70, 100), torch.float32, 1e-4),
        ((200, 135), torch.float16, 2e-2),
        ((40, 170), torch.float32, 1e-4),
        ((170, 40), torch.float16, 2e-2),
        ((200, 410), torch.float32, 1e-4),
    ],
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
            with tempfile.NamedTemporaryFile() as file:
                file.write(built.asm["cubin"])
                file.flush()
                usage = subprocess.check_output([kernels.triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
            tuned = b"STACK:0 " in usage and "cp.async" in built.asm["ptx"]  # no spills, and loads that run ahead
            report.append((kernel.__name__, built.metadata.shared, sorted(set(tensor_cores)), atomics, tuned))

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
        built = ast.literal_eval(printed.splitlines()[-1])
        assert len(built) == 9
        for name, shared, tensor_cores, atomics, tuned in built:
            assert tuned or arch == 100 or name in ("_cross_entropy_kernel", "_gram_kernel"), (arch, name)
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


def test_dist_a_forks_own_flags_win_over_shared_ones():
    flag = (parser := dist.Parser("")).section("everyday")
    for name in "--data", "--val-data", "--max-steps", "--warmup-ratio", "--bf16":
        flag(name, help="the fork's")
    dist.add_shared_flags(parser)
    args = parser.parse(words("--max-steps a --warmup-ratio b --bf16 c"))
    assert (args.max_steps, args.warmup_ratio, args.bf16, args.steps, args.dtype) == ("a", "b", "c", None, "auto")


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


def test_gpt2_an_older_model_folder_keeps_its_own_tokenizer(small_bpe, text, tmp_path):
    small_bpe.tokenizer.model.save(str(tmp_path))
    found = train_gpt2.load_vocabulary(train_gpt2.parse_args([]), dist.Source("x", [tmp_path], {}, {}), [])
    assert found.encode([("x", text.read_text())]) == small_bpe.encode([("x", text.read_text())])


def test_gpt2_every_format_gives_the_same_tokens(tmp_path):
    documents = ["first one\n", "sécond", "third"]
    tokens = [*documents[0].encode(), 256, *documents[1].encode(), 256, *documents[2].encode()]
    (tmp_path / "folder" / "sub").mkdir(parents=True)
    for name, document in zip(["a.txt", "b.md", "sub/c", ".hidden", "x.png"], [*documents, "no", "\0"], strict=True):
        (tmp_path / "folder" / name).write_text(document, encoding="utf-8")
    (tmp_path / "folder" / "stray.pkl").write_bytes(pickle.dumps({}))
    (tmp_path / "folder" / "events.out").write_bytes(bytes(8) + train_gpt2.masked_crc(bytes(8)))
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
    args = train_gpt2.parse_args(words("--cache-dir", tmp_path))
    assert bytes(train_gpt2.tokenize([path], vocabulary, args).tolist()) == b"abc"
    with monkeypatch.context() as patch:
        patch.delattr(train_gpt2, "whole_words")
        assert bytes(train_gpt2.tokenize([path], vocabulary, args).tolist()) == b"abc"
    time.sleep(0.02)  # a file system's clock ticks coarsely
    path.write_text("xyz")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bytes(train_gpt2.tokenize([path], vocabulary, args).tolist()) == b"xyz"
    monkeypatch.setattr(train_gpt2, "documents", functools.partial(lambda *_: [("here", iter(["new"]))]))
    assert bytes(train_gpt2.tokenize([path], vocabulary, args).tolist()) == b"new"


# ---- gpt2: token formats and benchmarks ------------------------------------------------------------------------------

ARTICLES = [[5, 300, 7, 256], [20000, 1, 256], list(range(100, 160))]


@pytest.fixture(scope="session")
def token_files(scratch):
    """The same tokens in every format. TFRecords come from the tfrecord package."""
    from tfrecord.writer import TFRecordWriter

    (folder := scratch / "formats").mkdir()
    for name in "records", "nanogpt":
        (folder / name).mkdir()
    for name, articles in {"records/data_0": ARTICLES[:1], "records/data_1": ARTICLES[1:], "all": ARTICLES}.items():
        writer = TFRecordWriter(str(folder / f"{name}.tfrecord"))
        for article in articles:
            writer.write({"note": (b"skip me", "byte"), "input_ids": (article, "int"), "score": (0.5, "float")})
        writer.close()
    (folder / "records/data_0.index").write_text("0 70\n")
    shutil.copy(folder / "all.tfrecord", folder / "records-00000-of-00001")
    (folder / "lists.pkl").write_bytes(pickle.dumps(ARTICLES))
    (folder / "arrays.dat").write_bytes(pickle.dumps([np.array(article) for article in ARTICLES]))
    (folder / "oldest.dat").write_bytes(pickle.dumps(ARTICLES, protocol=0))
    tokens = np.concatenate(ARTICLES).astype("<u2")
    for name, part in {"corpus.bin": tokens, "nanogpt/train.bin": tokens, "nanogpt/val.bin": tokens[:9]}.items():
        part.tofile(folder / name)
    index = struct.pack("<9sQBQQ3i3q4q", b"MMIDIDX", 1, 8, 3, 4, 4, 3, 60, 0, 8, 14, 0, 1, 2, 3)
    (folder / "corpus.idx").write_bytes(index)
    return folder


def token_windows(cache, *flags):
    args = train_gpt2.parse_args(words("--seq-len 8 --cache-dir", cache, *flags))
    files, val_files, _ = train_gpt2.choose_files(args)
    return train_gpt2.load_data(files, val_files, None, SimpleNamespace(vocab_size=70001), args)


@pytest.mark.parametrize("name", [
    "corpus", "corpus.idx", "corpus.bin", "corpus.*", "corpus --dataset mmap", "all.tfrecord", "records",
    "records --dataset tfrecord", "records-00000-of-00001", "lists.pkl", "arrays.dat", "oldest.dat --dataset pickle",
    "nanogpt",
])  # fmt: skip
def test_gpt2_each_token_format_gives_the_same_windows(token_files, tmp_path, monkeypatch, name):
    monkeypatch.chdir(token_files)
    (train, _), tokens = token_windows(tmp_path, "--stride 3 --data", name), np.concatenate(ARTICLES).tolist()
    batch = train.batch(list(range(len(train))))
    windows = [row[weights > 0].tolist() for row, weights in zip(batch.targets, batch.weights, strict=True)]
    assert windows == [tokens[start + 1 : start + 9] for start in range(0, 61, 3)]


def write_with_megatron(folder):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for name, dtype, modes in ("narrow", np.uint16, False), ("wide", np.int32, True):
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", dtype, multimodal=modes)
        for article in ARTICLES:
            builder.add_item(torch.tensor(article))
            builder.end_document()
        builder.finalize(f"{folder}/{name}.idx")


@slow
def test_gpt2_reads_what_megatron_core_writes(token_files, tmp_path):
    (writer := PROCESSES.Process(target=write_with_megatron, args=[tmp_path])).start()  # importing it patches torch
    assert exit_codes([writer]) == [0]
    for name in "narrow", "wide":
        assert train_gpt2.map_megatron(tmp_path / f"{name}.idx").tolist() == np.concatenate(ARTICLES).tolist()
    assert (tmp_path / "narrow.idx").read_bytes() == (token_files / "corpus.idx").read_bytes()


@pytest.mark.parametrize(("name", "at", "value", "named"), [
    ("corpus.idx", 3, 0, "corpus.idx, byte 0"), ("corpus.idx", 17, 7, "corpus.idx, byte 17"),
    ("corpus.idx", 54, 9, "corpus.idx, byte 54"), ("corpus.idx", 60, None, "corpus.idx ends at byte 60"),
    ("corpus.idx", 24, 1, "corpus.idx ends at byte 102"), ("corpus.bin", 100, None, "corpus.bin ends at byte 100"),
    ("all.tfrecord", 20, 0, "all.tfrecord, byte 0: .*checksum"), ("all.tfrecord", -9, None, r"byte 1\d\d: .*cut short"),
    ("all.tfrecord", 7, 99, "all.tfrecord, byte 0: .*length"), ("lists.pkl", 40, None, r"lists.pkl, byte \d+"),
])  # fmt: skip
def test_gpt2_a_cut_or_corrupt_token_file_is_refused_with_the_offset(token_files, tmp_path, name, at, value, named):
    shutil.copytree(token_files, tmp_path, dirs_exist_ok=True)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[:at] if value is None else data[:at] + bytes([value]) + data[at + 1 :])
    with pytest.raises(dist.UserError, match=named):
        token_windows(tmp_path, "--data", tmp_path / name)


def test_gpt2_tfrecord_values_may_be_unpacked():
    def field(number, payload):
        return bytes([number * 8 + 2, len(payload)]) + payload

    example = field(1, field(1, field(1, b"input_ids") + field(2, field(3, b"\x08\x05\x08\xac\x02"))))
    from tfrecord.example_pb2 import Example

    assert train_gpt2.example_ids(example) == Example.FromString(example).features.feature["input_ids"].int64_list.value


@settings(max_examples=200)
@given(st.sampled_from(["corpus.idx", "all.tfrecord", "resealed.tfrecord", "lists.pkl", "arrays.dat"]), st.data())
def test_gpt2_damaged_token_files_give_tokens_or_our_own_error(token_files, tmp_path_factory, name, data):
    shutil.copy(token_files / "corpus.bin", folder := tmp_path_factory.mktemp("damaged"))
    if name == "resealed.tfrecord":  # with good checksums, so that the damage reaches the protobuf reader
        example = data.draw(mutated((token_files / "records/data_0.tfrecord").read_bytes()[12:-4]))
        pieces = len(example).to_bytes(8, "little"), example
        (folder / name).write_bytes(b"".join(piece + train_gpt2.masked_crc(piece) for piece in pieces))
    else:
        (folder / name).write_bytes(data.draw(mutated((token_files / name).read_bytes())))
    try:
        assert token_windows(folder, "--tokenizer byte --dataset pickle" * ("arrays" in name), "--data", folder / name)
    except dist.UserError as error:
        assert str(folder) in str(error) or "too few" in str(error)


def test_gpt2_a_pickle_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pkl").write_bytes(pickle.dumps([[1, 2], Foreign()]))
    with pytest.raises(dist.UserError, match=r"names posix\.mkdir"):
        token_windows(tmp_path, "--data a.pkl")
    assert not Path("ran").exists()


def test_gpt2_a_nanogpt_folder_brings_its_characters_and_its_split(text, tmp_path):
    letters = sorted(set(text.read_text()), reverse=True)
    ids = np.array([letters.index(letter) for letter in text.read_text()], "<u2")
    ids[:2000].tofile(tmp_path / "train.bin")
    ids[2000:].tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(letters), "itos": dict(enumerate(letters))}))
    train_gpt2.main(words("--model tiny --n-layer 1 --data", tmp_path, "--out-dir", tmp_path / "out"))
    assert metric(tmp_path / "out", "tokens")[-1] == 1999 and len(metric(tmp_path / "out", "val_loss")) == 2
    assert train_gpt2.stored_vocabulary(str(final(tmp_path / "out"))).tokenizer.decode(ids) == text.read_text()


@given(st.integers(2, 60), st.integers(1, 9), st.data())
def test_gpt2_a_sliding_window_scores_each_token_once(size, seq_len, data):
    stride = data.draw(st.integers(1, seq_len))
    windows = train_gpt2.Windows([("x", np.arange(size))], seq_len, 100, stride=stride, only_new=True)
    batch = windows.batch(list(range(len(windows))))
    assert batch.targets[batch.weights > 0].tolist() == list(range(1, size)) and batch.weights.any(1).all()


@pytest.fixture(scope="session")
def small_gpt2(gpt2, scratch):
    """A checkpoint that has learnt the `text` well enough to guess some words."""
    train_gpt2.main(gpt2(scratch / "small-gpt2", "--steps 120 --lr 0.02 --log-every 50"))
    return final(scratch / "small-gpt2")


def test_gpt2_wikitext_perplexity_is_transformers_under_the_same_window(small_gpt2, tmp_path):
    from transformers import AutoModelForCausalLM

    raw = ' = = Tea = = \n Zoë \'s cat , a dog ( N in 1 @,@ 000 ) sees " rain " ; well @-@ fed . \n'
    (tmp_path / "wiki.txt").write_text(raw, encoding="utf-8")
    flags = "--eval-only --eval-task wikitext --stride 5 --dtype fp32 --val-data", tmp_path / "wiki.txt"
    train_gpt2.main(words("--model", small_gpt2, *flags, "--out-dir", tmp_path))
    tokens = torch.tensor(list(' == Tea ==\nZoë\'s cat, a dog (1 in 1,000) sees "rain"; well-fed.\n'.encode()))
    theirs, loss = AutoModelForCausalLM.from_pretrained(small_gpt2), 0
    for t in range(1, len(tokens)):  # each target, from the first window that reaches it
        start = 5 * max(0, math.ceil((t - 16) / 5))
        loss += F.cross_entropy(theirs(tokens[None, start:t]).logits[0, -1], tokens[t]).item()
    assert metric(tmp_path, "perplexity") == pytest.approx([math.exp(loss / (len(tokens) - 1))], rel=1e-4)
    assert metric(tmp_path, "word_perplexity") == pytest.approx([math.exp(loss / (len(raw.split())))], rel=1e-4)


def test_gpt2_lambada_accuracy_is_transformers(small_gpt2, tmp_path):
    from transformers import AutoModelForCausalLM

    passages = [
        "the cat",
        "a dog",
        "Zoë sees tea.\nthe cat likes rain.",
        "a dog sees tea.",
        "a dog sees hat",
        "the cab",
    ]
    flags = "--eval-only --eval-task lambada --dtype fp32 --val-data"
    data = write_rows(tmp_path / "lambada.jsonl", [{"text": passage} for passage in passages])
    train_gpt2.main(words("--model", small_gpt2, flags, data, "--out-dir", tmp_path))
    theirs, hits = AutoModelForCausalLM.from_pretrained(small_gpt2), []
    for passage in passages:
        tokens = torch.tensor(list(passage.encode()))[-17:]
        hits.append((theirs(tokens[None, :-1]).logits[0].argmax(1) == tokens[1:])[-len(passage.split()[-1]) - 1 :])
    last, whole = np.mean([hit[-1] for hit in hits]), np.mean([hit.all() for hit in hits])
    assert metric(tmp_path, "last_token_accuracy") == [last] and metric(tmp_path, "word_accuracy") == [whole]
    assert 0 < whole < last < 1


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


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ("", (1, 1)),
        ("--recompute", (2, 2)),
        ("--keep-attention", (2, 1)),
        ("--n-layer 3 --keep-attention-layers 1", (4, 3)),
        ("--n-layer 3 --recompute --keep-attention-layers 1", (6, 5)),
        ("--n-layer 3 --recompute-layers 0 --keep-attention-layers 1", (5, 4)),
    ],
)
def test_gpt2_recompute_repeats_what_it_says(flags, passes):
    args = train_gpt2.parse_args(words(flags))
    config = train_gpt2.Config("gpt2", 10, args.n_layer or 1, 2, 32, 8, 32)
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


# ---- gpt2: ranks, kills and forks ------------------------------------------------------------------------------------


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


def fail_on_last_rank(log):
    """A sabotage: the last rank alone meets bad data."""

    def refuse(*_):
        raise dist.UserError("only here")

    if os.environ["RANK"] == "1":
        sys.stderr, train_gpt2.Windows.batch = log.open("w", buffering=1), refuse


@slow
def test_gpt2_an_error_on_one_rank_is_reported_before_the_others_fail(gpt2, tmp_path):
    ranks = start_ranks(2, train_gpt2, gpt2(tmp_path / "out"), functools.partial(fail_on_last_rank, tmp_path / "log"))
    ranks[0].join(120)  # torchrun would end the other rank at this moment
    assert "error: only here" in (tmp_path / "log").read_text() and exit_codes(ranks) == [1, 2]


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
    flags = "--steps 300 --optimizer muon --dropout 0.1 --save-every 2 --eval-every 3 --keep-last 1 --resume"
    run_ranks(1, train_gpt2, gpt2(tmp_path / "whole", flags))
    argv, draw = gpt2(tmp_path / "broken", flags), random.Random(0)
    for point in [("dist.Optimizer", "save"), ("dist", "publish"), ("dist", "checkpoints"), ("dist.shutil", "rmtree")]:
        assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(die_in_second_call, *point))) == [-9]
    for _ in range(20):
        (rank,), metrics = start_ranks(1, train_gpt2, argv), tmp_path / "broken" / "metrics.jsonl"
        written = metrics.stat().st_mtime_ns
        while rank.is_alive() and metrics.stat().st_mtime_ns == written:
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.08))
        rank.kill()
        rank.join()
        assert rank.exitcode == -9
    assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(signal_at_step, 299, signal.SIGINT))) == [130]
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


# ---- vlm: fixtures ---------------------------------------------------------------------------------------------------


def photo(name):
    import skimage.data

    return Path(skimage.data.__file__).parent / name


def moving_frames(count, height=32, width=48):
    """Frame n has brightness 5n, and a red mark in its top left corner."""
    frames = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.full((height, width, 3), 5, np.uint8)
    frames[:, :8, :8] = 255, 0, 0
    return frames


def save_video(path, frames, fps=10, rotation=0):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "10", "g": "7"})
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def llava(*turns, **media):
    return {
        "conversations": [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate(turns)],
        **media,
    }


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="session")
def tiny_vlm(scratch):
    """A random SmolVLM saved by transformers: tiles of 32 pixels and 4 tokens, and a tokenizer of bytes."""
    from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

    tokenizer = train_gpt2.byte_vocabulary().tokenizer
    markers = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    tokenizer.add_special_tokens(
        ["<image>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *markers]
    )
    shared = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    text = {"model_type": "llama", "vocab_size": 301, "num_key_value_heads": 1, "max_position_embeddings": 512}
    vision = {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    config = SmolVLMConfig(
        vision_config=shared | vision,
        text_config=shared | text | {"initializer_range": 0.2},
        image_token_id=257,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    SmolVLMForConditionalGeneration(config).save_pretrained(folder := scratch / "vlm")
    tokenizer.save(str(folder / "tokenizer.json"))
    dist.write_json(
        folder / "preprocessor_config.json", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    )
    return folder


@pytest.fixture(scope="session")
def chats(scratch):
    (folder := scratch / "chats é").mkdir()
    for name, size in {"wide": (24, 60), "square": (40, 40), "tall": (50, 20)}.items():
        Image.fromarray(np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)).save(
            folder / f"{name}.png"
        )
    save_video(folder / "clip.mp4", moving_frames(40))
    return write_rows(folder / "chats.jsonl", [
        llava("<image>\nWhat?", "Noise.", image="wide.png"),
        llava("<image> or <image>?", "Both of them are noise.", "Sure?", "Yes", image=["square.png", "tall.png"]),
        llava("Hello", "Hello to you too, whoever you are."),
        llava("<image><video>And now?", "It brightens.", image="wide.png", video="clip.mp4"),
        llava("1 + 1?", "2"),
        llava("Hm", "Hm."),
    ])  # fmt: skip


@pytest.fixture(scope="session")
def vlm(scratch, tiny_vlm, chats):
    flags = "--dtype fp32 --steps 4 --batch-size 4 --lr 0.003 --log-every 1 --max-new-tokens 2"
    flags = words(flags, "--model", tiny_vlm, "--data", chats, "--val-data", chats, "--cache-dir", scratch)
    return lambda out, *more: words(flags, "--out-dir", out, *more)


def open_vlm(model, *flags, training=False):
    args = train_vlm.parse_args(words("--model", model, "--dtype fp32 --feature-cache-gb 0 --data unread", *flags))
    args.training, source = training, dist.open_model(args.model)
    train_vlm.choose_defaults(args, source)
    config = train_vlm.stretch_context(source.config, args.seq_len)
    model = train_vlm.build_model(
        config, source.weights, train_vlm.plan_adapter(config, source, args), args, dist.Mesh()
    )
    return SimpleNamespace(
        model=model.eval(),
        chat=train_vlm.Chat(source, args),
        sight=train_vlm.Sight(model, args, dist.Mesh()),
        args=args,
    )


def vlm_samples(ours, path):
    return train_vlm.read_samples(path, "--data", ours.chat, ours.args)


def vlm_logits(ours, sample):
    batch = train_vlm.Loader([[sample]], ours.chat, ours.sight, ours.args)([0])
    return ours.model.lm_head(ours.model.hidden(ours.sight.look(batch)))


def their_vlm_inputs(sample):
    inputs = {"input_ids": torch.tensor(sample.tokens).long()[None], "use_cache": False}
    if sample.media:
        inputs["pixel_values"] = torch.cat([train_vlm.load_tiles(media) for media in sample.media])[None] / 127.5 - 1
    return inputs


def their_vlm(folder, **options):
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def assert_same_vlm(ours, theirs, chats, tolerance=1e-4):
    for sample in vlm_samples(ours, chats)[1:4]:
        assert relative_error(vlm_logits(ours, sample), theirs(**their_vlm_inputs(sample)).logits) < tolerance


@pytest.fixture(scope="session")
def chat(tiny_vlm):
    return lambda *flags: open_vlm(tiny_vlm, *flags).chat


# ---- vlm: against the released model and the libraries ---------------------------------------------------------------


@pytest.fixture(scope="module")
def released(scratch):
    from transformers import AutoProcessor

    folder = hub(train_vlm.DEFAULT_MODEL)
    flags = "--max-new-tokens 6 --feature-cache-gb 1 --cache-dir", scratch
    return open_vlm(folder, *flags), their_vlm(folder), AutoProcessor.from_pretrained(folder)


def their_prompt(processor, text, images=(), video=None, edge=2048):
    from transformers.video_utils import load_video

    content = [*[{"type": "image"}] * len(images), *[{"type": "video"}] * bool(video), {"type": "text", "text": text}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    media = (
        {"images": [[Image.open(path) for path in images]], "images_kwargs": {"size": {"longest_edge": edge}}}
        if images
        else {}
    )
    if video:
        frames, metadata = load_video(str(video), backend="pyav")
        media = {"videos": [[frames]], "video_metadata": [[metadata]], "do_sample_frames": True}
    return processor(text=prompt, return_tensors="pt", **media)


@slow
@pytest.mark.parametrize("case", ["photo", "two photos", "video", "text"])
def test_vlm_released_model_matches_transformers(released, tmp_path, case):
    ours, theirs, processor = released
    images = {"photo": [photo("chelsea.png")], "two photos": [photo("coffee.png"), photo("camera.png")]}.get(case, [])
    pan = np.stack([np.asarray(Image.open(photo("chelsea.png")))[:240, 5 * i : 5 * i + 320] for i in range(20)])
    video = save_video(tmp_path / "pan.mp4", pan) if case == "video" else None
    ours.args.image_target_size, text = (
        512,
        "What do you see?\n\nBe brief.",
    )  # each tile costs seconds; see the next test
    sample, inputs = (
        ours.chat.question(text, images, [video] if video else []),
        their_prompt(processor, text, images, video, 512),
    )
    assert sample.tokens.tolist() == inputs.input_ids[0].tolist()
    same_pixels = their_vlm_inputs(sample) | {"use_cache": True}
    if sample.media:
        assert (same_pixels["pixel_values"] - inputs.pixel_values).abs().mean() < 0.5 / 127.5

    with torch.no_grad():
        seen = []
        hook = theirs.model.text_model.norm.register_forward_hook(lambda *call: seen.append(call[2]))
        answer = theirs.generate(**same_pixels, max_new_tokens=6, do_sample=False)[0, len(sample.tokens) :]
        hook.remove()
        assert relative_error(vlm_logits(ours, sample), theirs.lm_head(seen[0])) < 1e-3
    assert (
        train_vlm.generate(ours.model, sample, ours.chat, ours.sight, ours.args, dist.Mesh())
        == processor.decode(answer, skip_special_tokens=True).strip()
    )


@slow
@pytest.mark.parametrize(
    ("size", "edge"),
    [
        ((451, 300), 2048),
        ((32, 32), 2048),
        ((2000, 10), 2048),
        ((480, 640), 1536),
        ((333, 999), 1024),
        ((640, 480), 700),
    ],
)
def test_vlm_tiles_match_the_released_processor(released, tmp_path, size, edge):
    ours, _, processor = released
    Image.open(photo("chelsea.png")).resize(size).save(path := tmp_path / "cat.png")
    ours.args.image_target_size = edge
    sample, inputs = ours.chat.question("Hi", [path]), their_prompt(processor, "Hi", [path], edge=edge)
    assert sample.tokens.tolist() == inputs.input_ids[0].tolist()
    assert (their_vlm_inputs(sample)["pixel_values"] - inputs.pixel_values).abs().mean() < 0.5 / 127.5


@slow
def test_vlm_training_text_is_the_released_chat_template(released):
    ours, _, processor = released
    turns = [
        ("system", "Be kind."),
        ("user", "Hi\n"),
        ("assistant", "User: no\n\n"),
        ("user", " 12 €?"),
        ("assistant", "Yes"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    sample = ours.chat.read("x", {"messages": messages}, Path())
    assert sample.tokens.tolist() == processor.tokenizer.encode(processor.apply_chat_template(messages))
    assert processor.decode(sample.tokens[sample.trained]) == " User: no\n\n<end_of_utterance> Yes<end_of_utterance>"
    assert not {ours.chat.image, ours.chat.end} & set(dict(ours.chat.encode([("<image><end_of_utterance>", True)])))


@given(st.integers(1, 20000), st.sampled_from([1, 10, 23.976, 30]), st.sampled_from([0.5, 1, 4]), st.integers(1, 64))
def test_vlm_frame_choice_and_counts_match_the_libraries(length, rate, fps, max_frames):
    from num2words import num2words
    from transformers import SmolVLMVideoProcessor
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(total_num_frames=length, fps=rate, duration=length / rate)
    theirs = SmolVLMVideoProcessor().sample_frames(metadata, num_frames=max_frames, fps=fps)
    assert train_vlm.choose_frames(
        length, rate, SimpleNamespace(fps=fps, max_frames=max_frames, frames_per_clip=1)
    ) == list(theirs)
    assert train_vlm.in_words(length) == num2words(length) and train_vlm.in_words(max_frames) == num2words(max_frames)


@pytest.mark.parametrize(("kind", "scale_factor", "vision", "text"), [
    ("smolvlm", 4, {"hidden_size": 768, "image_size": 512, "patch_size": 16, "num_attention_heads": 12},
     {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}),
    ("idefics3", 3, {"intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 384, "patch_size": 14},
     {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}),
])  # fmt: skip
def test_vlm_larger_models_have_transformers_names_and_shapes(kind, scale_factor, vision, text):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = {
        "model_type": kind,
        "scale_factor": scale_factor,
        "vision_config": vision,
        "text_config": text | {"model_type": "llama"},
    }
    with torch.device("meta"):
        ours, theirs = (
            train_vlm.SmolVLM(config),
            AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config)),
        )
    assert {n: p.shape for n, p in ours.state_dict().items()} == {n: p.shape for n, p in theirs.state_dict().items()}


@pytest.mark.parametrize("flags", ["", "--seq-len 1024 --tune-vision-tower --optimizer muon"])
def test_vlm_full_checkpoints_open_in_transformers(vlm, tiny_vlm, chats, tmp_path, flags):
    train_vlm.main(vlm(tmp_path, flags))
    theirs = their_vlm(final(tmp_path))
    assert_same_vlm(open_vlm(tmp_path), theirs, chats)
    assert theirs.config.text_config.rope_parameters.get("factor") == (2 if flags else None)
    before = load_file(tiny_vlm / "model.safetensors")
    changed = {train_vlm.part_of(name) for name, x in theirs.state_dict().items() if not x.equal(before[name])}
    assert changed == {"connector", "language_model", *["vision_tower"] * bool(flags)}
    assert metric(tmp_path, "val_loss")[1] < metric(tmp_path, "val_loss")[0] and list(tmp_path.glob("samples/*.txt"))


@pytest.mark.parametrize(("flags", "parts"), [
    ("", {"language_model"}),
    ("--use-dora --lora-alpha 3 --lora-dropout 0.1 --target_modules q_proj,down_proj lm_head", {"language_model"}),
    ("--use-dora --tune-vision-tower --lora-bias all", {"language_model", "vision_tower"}),
    ("--lora-target-modules q_proj --tune-vision-tower --vision-tower-lr 0", {"language_model"}),
    ("--lora-mixed-training --lora-apply-modules text_model", {"language_model", "connector"}),
    ("--lora-target-parameters patch_embedding.weight embed_tokens.weight", {"language_model", "vision_tower"}),
])  # fmt: skip
def test_vlm_adapters_open_in_peft_and_merge(vlm, tiny_vlm, chats, tmp_path, flags, parts):
    from peft import PeftModel

    train_vlm.main(vlm(tmp_path / "run", "--lora-rank 2 --lr 0.02", flags))
    assert set(map(train_vlm.part_of, load_file(final(tmp_path / "run") / "adapter_model.safetensors"))) == parts
    ours = open_vlm(tmp_path / "run")
    assert_same_vlm(ours, PeftModel.from_pretrained(their_vlm(tiny_vlm), final(tmp_path / "run")), chats)
    train_vlm.main(words("--merge --model", tmp_path / "run", "--out-dir", tmp_path / "merged"))
    assert_same_vlm(ours, their_vlm(tmp_path / "merged"), chats)
    first, last = metric(tmp_path / "run", "val_loss")
    assert last < first == pytest.approx(vlm_loss(their_vlm(tiny_vlm), vlm_samples(ours, chats), 0).item(), rel=1e-5)


@pytest.mark.parametrize("options", [
    {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["connector"],
     "rank_pattern": {"fc1": 3}, "alpha_pattern": {"layers.1.self_attn.q_proj": 1}},
    {"target_modules": r".*text_model.*(up|v)_proj", "use_dora": True, "use_rslora": True},
    {"target_modules": ["embed_tokens", "patch_embedding", "k_proj"], "bias": "lora_only"},
    {"target_modules": [], "target_parameters": ["mlp.up_proj.weight", "o_proj.weight"]},
])  # fmt: skip
def test_vlm_opens_pefts_adapters(tiny_vlm, chats, tmp_path, options):
    from peft import LoraConfig, get_peft_model

    theirs = get_peft_model(their_vlm(tiny_vlm), LoraConfig(r=2, lora_alpha=5, **options)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    theirs.save_pretrained(tmp_path)
    assert_same_vlm(open_vlm(tmp_path), theirs, chats)


@pytest.mark.parametrize(
    ("kind", "double", "tolerance"),
    [("nf4", False, 1e-6), ("fp4", False, 1e-6), ("nf4", True, 2e-3), ("fp4", True, 2e-3), ("int8", False, 1e-3)],
)
def test_vlm_quantized_weights_match_bitsandbytes(kind, double, tolerance):
    import bitsandbytes.functional as bnb

    layer = kernels.Quantized(linear := nn.Linear(320, 130), kind, double)
    weight = linear.weight.data.normal_()
    weight = weight.half().float() if kind == "int8" else weight  # their 8-bit code takes only fp16
    layer.packed.data = layer.quantize(weight)
    if kind == "int8":
        theirs = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])
    else:
        theirs = bnb.dequantize_4bit(
            *bnb.quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=double)
        )
    assert (layer.weight - theirs).norm() / theirs.norm() < tolerance
    assert 8 * layer.packed.nbytes / weight.numel() == pytest.approx(
        8.1 if kind == "int8" else 4.15 if double else 4.5, abs=0.01
    )

    x, saved = torch.randn(3, 320, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        ours = layer(x)
    plain = F.linear(x, layer.weight, linear.bias)
    assert_close(
        (ours, torch.autograd.grad(ours.square().sum(), x)), (plain, torch.autograd.grad(plain.square().sum(), x))
    )
    assert saved == [torch.uint8]


@pytest.mark.parametrize(
    "flags", ["--bits 4 --use-dora", "--bits 8", "--bits 4 --quant-type fp4 --double-quant false --dtype bf16"]
)
def test_vlm_quantized_bases_train_reopen_and_merge(vlm, chats, tmp_path, flags):
    train_vlm.main(vlm(tmp_path / "run", "--lora-rank 2 --lr 0.02", flags))
    train_vlm.main(words("--merge --model", tmp_path / "run", "--out-dir", tmp_path / "merged"))
    ours, merged, (first, last) = (
        open_vlm(tmp_path / "run"),
        their_vlm(tmp_path / "merged"),
        metric(tmp_path / "run", "val_loss"),
    )
    assert_same_vlm(ours, merged, chats)
    assert (
        first
        > last
        == pytest.approx(vlm_loss(merged, vlm_samples(ours, chats), 0).item(), rel=1e-2 if "bf16" in flags else 1e-5)
    )


# ---- vlm: media and conversations ------------------------------------------------------------------------------------


def test_vlm_pictures_look_as_a_viewer_shows_them(tmp_path):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :16], upright[8:] = 255, 128
    image, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=exif, quality=100)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    image.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    see_through = Image.fromarray(np.dstack([upright % 255, 255 * (upright[..., 0] < 255).astype(np.uint8)]))
    see_through.save(tmp_path / "alpha.png")
    see_through.quantize().save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        assert dist.picture_size(path) == (32, 16)
        assert np.abs(np.asarray(dist.read_picture(path)).astype(int) - upright).max() <= 2, path.name


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_vlm_video_frames_are_the_chosen_ones_and_upright(tmp_path, name):
    frames, wanted = moving_frames(50), [0, 1, 6, 7, 7, 30, 49]
    save_video(tmp_path / name, np.ascontiguousarray(np.rot90(frames, -1, (1, 2))), rotation=90)
    assert dist.video_length(tmp_path / name) == (50, 10)
    for index, frame in zip(wanted, dist.read_frames(tmp_path / name, wanted), strict=True):
        assert np.abs(np.asarray(frame).astype(int) - frames[index]).mean() < 2.5


def test_vlm_a_frame_folder_reads_like_its_video(chat, chats, tmp_path):
    for number, frame in enumerate(moving_frames(40)):
        Image.fromarray(frame).save(tmp_path / f"frame_{number}.PNG")
    a, b = (
        chat().read("x", llava("Hm?", "So", video=str(path)), Path(), 10)
        for path in (tmp_path, chats.parent / "clip.mp4")
    )
    assert a.tokens.tolist() == b.tokens.tolist() and a.media[0].frames == (0, 13, 26, 39)
    assert (train_vlm.load_tiles(a.media[0]).float() - train_vlm.load_tiles(b.media[0])).abs().mean() < 2.5


def test_vlm_a_clips_frames_are_averaged_after_the_connector(tiny_vlm, chats):
    ours, theirs = open_vlm(tiny_vlm, "--frames-per-clip 2"), their_vlm(tiny_vlm)
    sample = vlm_samples(ours, chats)[3]
    assert "two clips" in ours.chat.show(sample) and "Clip from 00:02 to 00:03:" in ours.chat.show(sample)
    inputs = their_vlm_inputs(sample)
    features = theirs.model.connector(theirs.model.vision_model(inputs.pop("pixel_values")[0]).last_hidden_state)
    features = torch.cat([features[:-4], (features[-4::2] + features[-3::2]) / 2])
    embeddings = theirs.get_input_embeddings()(inputs["input_ids"])
    embeddings[inputs["input_ids"] == ours.chat.image] = features.flatten(0, 1)
    assert relative_error(vlm_logits(ours, sample), theirs(inputs_embeds=embeddings).logits) < 1e-4


def test_vlm_every_way_to_write_a_conversation_gives_the_same_sample(chat, chats):
    import base64

    path, answer = chats.parent / "wide.png", {"role": "Assistant", "content": [{"type": "text", "text": "7"}]}
    inline = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [
        {"type": "image", "path": "wide.png"},
        {"type": "image_url", "image_url": {"url": inline}},
        {"type": "image", "url": path.as_uri()},
    ]
    rows = [llava("<image>\nHow many?", "7", image="wide.png"), llava("How many?", 7, images=[".\\wide.png"])]
    rows += [{"messages": [{"role": "USER", "content": "<video> How many?"}, answer], "images": ["wide.png"]}]
    rows += [llava("How many?", 7, id="other.png", **{key: "wide.png"}) for key in ("image_path", "Photo", "file_name")]
    rows += [{"messages": [{"role": "user", "content": "How many?", "images": ["wide.png"]}, answer]}]
    rows += [{"image": "wide.png", "question": "How many?", "answer": 7}]
    rows += [
        {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "How many?"}]}, answer]}
        for part in parts
    ]
    reader = chat("--cache-dir", chats.parent)
    samples = [reader.read("x", row, chats.parent) for row in rows]
    assert len({(reader.show(sample), dist.content_hash(sample.media[0].files[0])) for sample in samples}) == 1


@pytest.mark.parametrize(("row", "written_out"), [
    ({"file_name": "wide.png", "text": "Noise"}, llava("What is this?", "Noise", image="wide.png")),
    ({"image": "clip.mp4", "caption": "Light"}, llava("What is this?", "Light", video="clip.mp4")),
    ({"instruction": "Add", "input": "0 + 0", "output": 0, "file": "sums.txt"}, llava("Add\n0 + 0", "0")),
])  # fmt: skip
def test_vlm_a_short_row_is_the_conversation_that_it_stands_for(chat, chats, row, written_out):
    short, long = (chat().read("x", x, chats.parent) for x in (row, written_out))
    assert chat().show(short) == chat().show(long) and short.media == long.media


@pytest.mark.parametrize(("flags", "trained"), [
    ("", [" It brightens."]),
    ("--mask_user_tokens False", ["And now?", " It brightens."]),
    ("--mask-system-tokens false", [" Be brief.", " It brightens."]),
    ("--mask-user-tokens false --add-media-intro-outro",
     ["Now answer the following question: And now?", " It brightens."]),
    ("--mask-user-tokens false --add-media-intro-outro false", ["And now?", " It brightens."]),
])  # fmt: skip
def test_vlm_preview_marks_what_trains_and_loads_no_weights(tiny_vlm, chats, tmp_path, capsys, flags, trained):
    shutil.copytree(tiny_vlm, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    row = llava(
        "<image><video>And now?", "It brightens.", image="wide.png", video="clip.mp4", system_message="Be brief."
    )
    data = write_rows(tmp_path / "a.json", [row] * 3)
    train_vlm.main(
        words("--preview 1 --model", tmp_path / "model", "--data", data, "--data-folder", chats.parent, flags)
    )
    shown = capsys.readouterr().out
    assert re.findall(r"\[\[([^]]*)<end_of_utterance>]]", shown) == trained and "row 1: 7 tiles" in shown
    assert ("Here are some images: " in shown) == flags.endswith("outro")


def test_vlm_the_generation_prompt_is_a_prefix_of_the_training_text(chat, chats):
    question = chat().question("What now?", videos=[chats.parent / "clip.mp4"])
    sample = chat().read("x", llava("What now?", "Light", video="clip.mp4"), chats.parent)
    assert sample.tokens[: sample.trained.argmax()].tolist() == question.tokens.tolist()


JSON_VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["", "user", "gpt", "text", "image", "video", "<image>", "wide.png", "data:,x", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "text", "image", "url"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.sampled_from(["user", "system", None]), JSON_VALUES, JSON_VALUES)
def test_vlm_any_row_gives_a_sample_or_our_own_error(tiny_vlm, chats, role, content, image):
    args = train_vlm.parse_args(words("--data unread --cache-dir", chats.parent))
    train_vlm.choose_defaults(args, source := dist.open_model(str(tiny_vlm)))
    row = {"messages": [{"role": role, "content": content}, {"role": "gpt", "content": "a"}], "image": image}
    try:
        sample = train_vlm.Chat(source, args).read("x", row, chats.parent)
        assert (sample.tokens == 257).sum() == 4 * sum(media.tiles for media in sample.media)
    except dist.UserError as error:
        assert str(error)


def test_vlm_mixtures_take_what_their_strategies_say(tiny_vlm, tmp_path):
    write_rows(tmp_path / "a.jsonl", [llava("n?", str(n)) for n in range(10)])
    strategies = "all", "first:2", "end:25%", "random:30%", "first:99"
    (tmp_path / "m.YAML").write_text(
        "datasets:\n" + "".join(f"- json_path: a.jsonl\n  sampling_strategy: {s}\n" for s in strategies)
    )
    random.Random(42).shuffle(drawn := list(range(1, 11)))
    rows = [int(sample.where.split()[-1]) for sample in vlm_samples(open_vlm(tiny_vlm), tmp_path / "m.YAML")]
    assert rows == [*range(1, 11), 1, 2, 8, 9, 10, *drawn[:3], *range(1, 11)]


@given(st.lists(st.integers(1, 60), max_size=40), st.integers(1, 50), st.integers(1, 10))
def test_vlm_the_packer_places_each_sample_once_and_within_the_row(lengths, capacity, window):
    rows = kernels.pack(lengths, capacity, window)
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    assert all(len(row) == 1 or sum(lengths[item] for item in row) <= capacity for row in rows)
    assert kernels.pack([3, 4, 2, 1], 6, 4) == [[0, 2, 3], [1]]


@pytest.mark.parametrize(("row", "flags", "named"), [
    (llava("<image>", "a", image="gone.png"), "", "row 1: .*gone.png: there is no such file; --data-folder"),
    ({"image": "wide.png", "label": "noise"}, "", r'row 1: it needs .*"caption".*its fields are .*label'),
    (llava("q", "a"), "--data .", "is a folder; .*--data-folder"),
    (llava("<image>", "a", image="chats.jsonl"), "", "row 1: cannot read .*chats.jsonl"),
    (llava("<video>", "a", video="chats.jsonl"), "", "row 1: cannot read .*chats.jsonl"),
    (llava("<image><image>", "a", image="wide.png"), "", "row 1: it has 2 .* placeholders, but 1"),
    ({"messages": [{"role": "asistant", "content": "a"}]}, "", "row 1: unknown role 'asistant'"),
    (llava("<image>", "a", image="wide.png"), "--seq-len 12", "row 1: its .* tokens are more than --seq-len 12"),
    (llava("only a question"), "", "row 1: it has no assistant turn"),
    (llava("q", "a"), "--data m.yaml", "entry 1: sampling_strategy 'frist:3'"),
    (llava("q", "a"), "--lora-rank 2 --target-modules qproj", "--lora-target-modules qproj matches no layer"),
    (llava("q", "a"), "--bits 4", "--lora-rank"),
    (llava("q", chosen="a"), "--stage dpo", 'row 1: .*"rejected"'),
    ({"query": "q", "chosen": "a", "rejected": "b"}, "--stage dpo", "row 1: it needs a prompt"),
    (llava("q", chosen="a", rejected="b"), "--stage dpo --eval-only", "needs a --ref-model"),
    (llava("q"), "--stage grpo", 'row 1: --reward exact needs an "answer"'),
    (llava("q", "a"), "--stage grpo --reward gone.py:score", "--reward gone.py:score"),
    (llava("q", "a"), "--connector-lr 0 --language-model-lr 0", "every part is frozen"),
    (llava("q", "a"), "--image-target-size 999", "--image-target-size"),
])  # fmt: skip
def test_vlm_bad_input_names_the_row_or_flag(vlm, chats, tmp_path, monkeypatch, capsys, row, flags, named):
    monkeypatch.chdir(tmp_path)
    Path("m.yaml").write_text("datasets:\n- json_path: a.json\n  sampling_strategy: frist:3\n")
    argv = vlm(tmp_path / "out", "--data", write_rows(Path("a.json"), [row]), "--data-folder", chats.parent, flags)
    assert re.search(named, refusal(capsys, train_vlm, argv)) and not (tmp_path / "out").exists()


def test_vlm_a_picture_that_fails_only_when_decoded_costs_just_its_sample(vlm, chats, tmp_path, capsys):
    Image.open(photo("chelsea.png")).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 5000)
    rows = [llava("q", "abc"), llava("r", "de")]
    for name, extra in ("clean", []), ("hurt", [llava("<image>", "a", image="cut.jpg")]):
        data = write_rows(tmp_path / f"{name}.json", rows + extra)
        train_vlm.main(vlm(tmp_path / name, "--batch-size 1 --grad-accum", 2 + len(extra), "--data", data))
    assert re.search("row 3: cannot read .*cut.jpg", capsys.readouterr().err)
    assert_same_run(tmp_path / "hurt", tmp_path / "clean", 1e-5)


# ---- vlm: the loop ---------------------------------------------------------------------------------------------------


def vlm_loss(theirs, samples, power):
    """From transformers' logits, one sample at a time."""
    sums, counts = [], torch.tensor([sample.trained.sum() for sample in samples]).double()
    for sample in samples:
        inputs, trained = their_vlm_inputs(sample), torch.tensor(sample.trained[1:])
        sums.append(
            F.cross_entropy(
                theirs(**inputs).logits[0, :-1][trained], inputs["input_ids"][0, 1:][trained], reduction="sum"
            )
        )
    return (torch.stack(sums) * counts**-power).sum() / (counts ** (1 - power)).sum()


@pytest.mark.parametrize(("mode", "power"), [("token", 0), ("square", 0.5), ("sample", 1)])
@pytest.mark.parametrize(
    "split", ["--batch-size 6", "--batch-size 6 --packed false", "--batch-size 1 --grad-accum 8 --epochs 1"]
)
def test_vlm_a_step_is_the_gradient_of_the_whole_batchs_loss(vlm, tiny_vlm, chats, tmp_path, mode, power, split):
    rates = {"vision_tower": 0.3, "connector": 0.2, "language_model": 0.1}
    flags = [word for part, rate in rates.items() for word in (f"--{part}_lr", rate)]
    train_vlm.main(vlm(tmp_path, "--steps 1 --optimizer sgd --grad-clip 0 --loss-reduction", mode, split, flags))
    theirs, after = their_vlm(tiny_vlm), load_file(final(tmp_path) / "model.safetensors")
    (loss := vlm_loss(theirs, vlm_samples(open_vlm(tiny_vlm), chats), power)).backward()
    assert metric(tmp_path) == pytest.approx([loss.item()], rel=1e-5)
    for name, p in theirs.named_parameters():
        assert_close(after[name], p.data - rates[train_vlm.part_of(name)] * p.grad, rtol=1e-4, atol=1e-6)


def test_vlm_dynamic_batching_fills_rows_and_keeps_the_loss(vlm, tmp_path):
    train_vlm.main(vlm(tmp_path / "plain", "--epochs 1 --batch-size 6"))
    train_vlm.main(
        vlm(tmp_path / "rows", "--epochs 1 --dynamic-batching --max-seq-len 400 --batch-size 1 --grad-accum 2")
    )
    assert_same_run(tmp_path / "rows", tmp_path / "plain", 1e-5)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_vlm_a_frozen_tower_runs_once_a_picture_and_changes_nothing(vlm, tmp_path, monkeypatch, flags):
    tiles, forward = [], train_vlm.Tower.forward
    monkeypatch.setattr(train_vlm.Tower, "forward", lambda self, x: tiles.append(len(x)) or forward(self, x))
    counts = []
    for name, more in [("off", "--feature-cache-gb 0"), ("cold", ""), ("warm", ""), ("other", "--dtype bf16")]:
        train_vlm.main(vlm(tmp_path / name, flags, more, "--cache-dir", tmp_path))
        counts.append(sum(tiles) - sum(counts))
    assert counts[1:] == [15, 0, 15] and counts[0] > 60
    assert_same_run(tmp_path / "cold", tmp_path / "off")
    assert_same_run(tmp_path / "warm", tmp_path / "off")


def test_vlm_a_frozen_tower_may_attend_by_matmuls_and_one_that_trains_does_not(vlm, tmp_path, monkeypatch):
    errors, by_matmuls = [], kernels.attention_by_matmuls

    def checked(q, k, v):
        errors.append(relative_error(out := by_matmuls(q, k, v), attention_in_float64(q, k, v, False, None)[0]))
        return out

    monkeypatch.setattr(kernels, "sdpa_wastes_bf16", lambda: True)
    monkeypatch.setattr(kernels, "attention_by_matmuls", checked)
    flags = "--dtype bf16 --steps 1 --feature-cache-gb 0"
    train_vlm.main(vlm(tmp_path / "trains", flags, "--tune-vision-tower"))
    assert not errors
    train_vlm.main(vlm(tmp_path / "frozen", flags))
    assert DEVICE == "cuda" or 0 < max(errors) < 2e-2
    assert metric(tmp_path / "frozen") == pytest.approx(metric(tmp_path / "trains"), rel=1e-2)


@slow
def test_vlm_the_feature_cache_keeps_its_cap_and_notices_changes(vlm, chats, tmp_path):
    shutil.copytree(chats.parent, tmp_path / "data")
    flags = words("--data-folder", tmp_path / "data", "--cache-dir", tmp_path)
    train_vlm.main(vlm(tmp_path / "first", flags, "--tune-vision-tower --steps 1"))
    train_vlm.main(vlm(tmp_path / "fill", flags))
    Image.open(tmp_path / "data/wide.png").rotate(180).save(tmp_path / "data/wide.png")
    for number, change in enumerate(
        [[], ["--model", tmp_path / "first"], "--video-target-size 20 --feature-cache-gb 2e-5"]
    ):
        train_vlm.main(vlm(tmp_path / f"cached{number}", flags, change))
        train_vlm.main(vlm(tmp_path / f"plain{number}", flags, change, "--feature-cache-gb 0"))
        assert_same_run(tmp_path / f"cached{number}", tmp_path / f"plain{number}")
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("features/*")) <= 2e4


@slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, "--lora-rank 2 --lora-dropout 0.2 --bits 4 --dtype bf16 --shard full"), (1, "--optimizer muon")],
)
def test_vlm_resuming_is_exact_with_packing(vlm, tmp_path, ranks, flags):
    flags += " --dynamic-batching --max-seq-len 150 --batch-size 1 --steps 6"
    run_ranks(ranks, train_vlm, vlm(tmp_path / "whole", flags))
    stop_and_resume(train_vlm, vlm(tmp_path / "broken", flags), 3, ranks)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("flags", ["--tune-vision-tower --batch-size 1", "--lora-rank 2 --bits 4 --compile"])
def test_vlm_on_a_gpu_follows_the_cpu(vlm, tmp_path, flags):
    run_ranks(1, train_vlm, vlm(tmp_path / "cpu", flags, "--compile false"))
    train_vlm.main(vlm(tmp_path / "gpu", flags, "--dtype bf16"))
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 5e-2)


def test_vlm_conversations_are_tokenised_once_until_something_changes(vlm, chats, tmp_path, monkeypatch):
    shutil.copytree(chats.parent, tmp_path / "data")
    rows = [llava("<image>", "a", image="wide.png"), llava("<image>", "b", image="late.png"), llava("c", "d")]
    args = train_vlm.parse_args(vlm(tmp_path, "--data", write_rows(tmp_path / "data/a.json", rows)))
    train_vlm.choose_defaults(args, source := dist.open_model(args.model))
    chat, reads = train_vlm.Chat(source, args), []
    read = chat.read
    monkeypatch.setattr(chat, "read", lambda where, *rest: reads.append(where[-1]) or read(where, *rest))

    def check(expected_reads):
        reads.clear()
        cached = list(map(train_vlm.to_json, train_vlm.cached_samples(args.data, "--data", chat, args)))
        assert "".join(reads) == expected_reads
        assert cached == list(map(train_vlm.to_json, train_vlm.read_samples(args.data, "--data", chat, args)))

    check("123")
    check("2")  # only the bad row is tried again
    shutil.copy(tmp_path / "data/tall.png", tmp_path / "data/late.png")
    check("2123")
    check("")
    shutil.copy(tmp_path / "data/square.png", tmp_path / "data/wide.png")
    check("123")
    args.image_target_size = 32
    check("123")


# ---- vlm: DPO and GRPO -----------------------------------------------------------------------------------------------


@pytest.fixture(scope="session")
def pairs(chats):
    """Preferences, written in each of the ways that people have them."""
    user, say = {"role": "user", "content": "Hi"}, lambda text: {"role": "assistant", "content": text}
    return write_rows(chats.parent / "pairs.jsonl", [
        llava("<image>What?", image="wide.png", chosen={"from": "gpt", "value": "Noise."}, rejected="A cat, I think."),
        {"instruction": "Add", "input": "1 + 1", "chosen": "2", "rejected": "three"},
        {"chosen": [user, say("Yes?"), user, say("Hello")], "rejected": [user, say("Yes?"), user, say("No")]},
        {"prompt": [user], "images": ["tall.png"], "chosen": [say("Tall")], "rejected": [say("Wide")]},
    ])  # fmt: skip


@pytest.fixture(scope="session")
def tuned_vlm(vlm, scratch):
    train_vlm.main(vlm(scratch / "tuned-vlm", "--tune-vision-tower --steps 2"))
    return final(scratch / "tuned-vlm")


@pytest.fixture(scope="session")
def rewards(scratch):
    (scratch / "rewards.py").write_text(
        "def vowels(answer, row):\n    return sum(map(ord, answer)) % 5 + len(row['answer'])\n"
    )
    return words("--stage grpo --group-size 3 --max-new-tokens 5 --reward", [f"{scratch / 'rewards.py'}:vowels"])


def their_logprobs(theirs, sample, temperature=1.0):
    inputs, trained = their_vlm_inputs(sample), torch.tensor(sample.trained[1:])
    if sample.media:  # by hand, since a drawn answer may hold the picture token
        features = theirs.model.connector(
            theirs.model.vision_model(inputs.pop("pixel_values")[0].double()).last_hidden_state
        )
        embeddings = theirs.get_input_embeddings()(inputs["input_ids"]).clone()
        embeddings[0, (sample.tokens == 257) & ~sample.trained] = features.flatten(0, 1)
        logits = theirs(inputs_embeds=embeddings, use_cache=False).logits
    else:
        logits = theirs(**inputs).logits
    return -F.cross_entropy(
        logits[0, :-1][trained] / temperature, inputs["input_ids"][0, 1:][trained], reduction="none"
    )


def assert_sgd_step(folder, theirs, loss, lr):
    loss.backward()
    after = load_file(folder / "model.safetensors")
    for name, p in theirs.named_parameters():
        assert_close(after[name], (p.data - lr * p.grad).float(), rtol=1e-4, atol=2e-6)


SGD = "--optimizer sgd --beta1 0 --grad-clip 0 --lr-schedule constant --lr 0.1 --vision-tower-lr 0.1"


def test_vlm_dpo_loss_and_gradient_match_the_formula_in_float64(vlm, tiny_vlm, tuned_vlm, pairs, tmp_path):
    flags = (
        "--stage dpo --dpo-beta 0.3 --dpo-label-smoothing 0.1 --pref-ftx 0.2 --steps 1 --batch-size 2 --grad-accum 2"
    )
    train_vlm.main(vlm(tmp_path, SGD, flags, "--ref-model", tuned_vlm, "--data", pairs, "--val-data", pairs))
    theirs, reference = (their_vlm(folder).double() for folder in (tiny_vlm, tuned_vlm))
    ours, losses, margins = open_vlm(tiny_vlm, "--stage dpo"), [], []
    for pair in vlm_samples(ours, pairs):
        good, bad = (
            their_logprobs(theirs, x).sum() - their_logprobs(reference, x).sum() for x in (pair, pair.rejected)
        )
        margins.append((0.3 * (good - bad)).item())
        p = torch.sigmoid(0.3 * (good - bad))
        losses.append(-0.9 * p.log() - 0.1 * (1 - p).log() - 0.2 * their_logprobs(theirs, pair).mean())
    assert_sgd_step(final(tmp_path), theirs, loss := torch.stack(losses).mean(), 0.1)
    for name, value in {
        "loss": loss.item(),
        "reward_margin": np.mean(margins),
        "reward_accuracy": np.mean(np.greater(margins, 0)),
    }.items():
        assert [metric(tmp_path, name)[0], metric(tmp_path, f"val_{name}")[0]] == pytest.approx([value] * 2, rel=1e-4)
    shown = "".join(map(ours.chat.show, vlm_samples(ours, pairs)))
    answers = ["Noise.", "A cat, I think.", "2", "three", "Hello", "No", "Tall", "Wide"]
    assert re.findall(r"\[\[ ([^]]*)<end_of_utterance>]]", shown) == answers


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --use-dora", "--lora-rank 2 --lora-mixed-training"])
def test_vlm_dpo_starts_at_ln_2_and_keeps_its_reference_over_a_resume(
    vlm, tiny_vlm, pairs, tmp_path, monkeypatch, flags
):
    flags = words(flags, "--stage dpo --lr 0.01 --lr-schedule constant --data", pairs, "--val-data", pairs)
    train_vlm.main(vlm(tmp_path / "named", flags, "--ref-model", tiny_vlm))
    for more in "--steps 2", "--resume":
        train_vlm.main(vlm(tmp_path / "broken", flags, more))
    losses = metric(tmp_path / "broken")
    assert losses[0] == pytest.approx(math.log(2)) and losses[-1] < 0.6
    assert losses == pytest.approx(metric(tmp_path / "named"), rel=1e-4)

    tiles, forward = [], train_vlm.Tower.forward
    monkeypatch.setattr(train_vlm.Tower, "forward", lambda self, x: tiles.append(len(x)) or forward(self, x))
    monkeypatch.setattr(dist.Run, "eval_due", False)
    train_vlm.main(vlm(tmp_path / "once", flags, "--steps 1 --feature-cache-gb 0"))
    assert sum(tiles) == 6  # two pictures of three tiles, for both answers and both models


def test_vlm_grpo_loss_and_gradient_match_the_formula_in_float64(vlm, tiny_vlm, rewards, tmp_path, monkeypatch):
    seen, grpo_loss = [], train_vlm.grpo_loss
    monkeypatch.setitem(train_vlm.LOSSES, "grpo", lambda *given: seen.append(given[1]) or grpo_loss(*given))
    flags = words(SGD, rewards, "--steps-per-rollout 2 --temperature 0.7 --kl-weight 0.3 --lr-schedule constant")
    for steps in 1, 2:
        train_vlm.main(vlm(tmp_path / str(steps), flags, "--steps", steps))
    theirs, start = (their_vlm(folder).double() for folder in (final(tmp_path / "1"), tiny_vlm))
    samples, chat, losses, ratios = seen[-1].samples, open_vlm(tiny_vlm).chat, [], []
    scores = [
        sum(map(ord, chat.tokenizer.decode(x.tokens[x.trained]).strip())) % 5 + len(x.row["answer"]) for x in samples
    ]
    for number, sample in enumerate(samples):  # the second step's answers were drawn before the first update
        group = scores[number // 3 * 3 :][:3]
        A = (scores[number] - np.mean(group)) / (np.std(group, ddof=1) + 1e-6)
        logp, old = their_logprobs(theirs, sample, 0.7), their_logprobs(start, sample, 0.7).detach()
        for q in (logp - old).exp():
            gain = min(A * q, A * q.clamp(0.8, 1.2))
            losses.append(-max(gain, 3 * A * q**0) if A < 0 else -gain)
            losses[-1] = losses[-1] + 0.3 * (1 / q + q.log() - 1).clamp(max=10)
            ratios.append(q.item())
    assert_sgd_step(final(tmp_path / "2"), theirs, loss := torch.stack(losses).mean(), 0.1)
    assert metric(tmp_path / "2")[1] == pytest.approx(loss.item(), rel=1e-4) and len(samples) == 12
    assert metric(tmp_path / "2", "reward")[1] == pytest.approx(np.mean(scores))
    assert 0 < metric(tmp_path / "2", "clipped")[1] == pytest.approx(np.mean(np.abs(np.subtract(ratios, 1)) > 0.2))


def test_vlm_a_group_shares_one_prompt_pass_and_draws_as_transformers_would(tiny_vlm, chats):
    ours, theirs, shapes = open_vlm(tiny_vlm, "--stage grpo --max-new-tokens 4"), their_vlm(tiny_vlm), []
    prompt = vlm_samples(ours, chats)[0]
    question = ours.sight.look(train_vlm.Loader([[prompt]], ours.chat, ours.sight, ours.args)([0]))
    ours.model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].tokens.shape)))
    answers = train_vlm.draw_answers(ours.model, question, 5, 0, dist.generator(1), ours.chat, ours.args, dist.Mesh())
    assert shapes == [(1, len(prompt.tokens)), (5, 1), (5, 1), (5, 1)]
    generator, known = dist.generator(1), ours.chat.tokenizer.get_vocab_size()
    for n in range(4):
        so_far = [prompt._replace(tokens=np.array([*prompt.tokens, *answer[:n]])) for answer in answers]
        logits = torch.stack([theirs(**their_vlm_inputs(sample)).logits[0, -1, :known] for sample in so_far])
        assert kernels.sample_tokens(logits, 1.0, 0, generator) == [answer[n] for answer in answers]


@pytest.mark.parametrize(("answer", "exact", "form"), [
    ("Four.", 1, 0), ("fourteen", 0, 0), ("<think>five?</think> four", 1, 1), ("<think>four</think>", 0, 0),
    ("<think>a</think> So \\boxed{4} or \\boxed{four}", 1, 1), ("Hm <think>a</think><answer> four </answer>", 1, 0),
])  # fmt: skip
def test_vlm_built_in_rewards(answer, exact, form):
    reward = train_vlm.load_rewards(SimpleNamespace(reward=["exact", "format"], reward_weights=[0.9, 0.1]))
    typed = llava("2 + 2?", [{"type": "text", "text": "four"}])
    for row in llava("2 + 2?", "four"), typed, {"prompt": "2 + 2?", "reward_model": {"ground_truth": "four"}}:
        assert reward(answer, train_vlm.without_answer(row)) == pytest.approx(0.9 * exact + 0.1 * form)


@slow
def test_vlm_grpo_stops_only_between_rollouts_and_resumes_exactly(vlm, rewards, tmp_path):
    flags = words(rewards, "--steps-per-rollout 2 --lora-rank 2 --lr 0.05 --batch-size 1 --shard full")
    run_ranks(2, train_vlm, vlm(tmp_path / "whole", flags))
    stop_and_resume(train_vlm, vlm(tmp_path / "broken", flags), 1, ranks=2)
    assert [path.name for path in dist.checkpoints(tmp_path / "broken")] == ["checkpoint-4", "checkpoint-2"]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


# ---- cogvideox: fixtures ---------------------------------------------------------------------------------------------

ROTARY, V15 = {"use_rotary_positional_embeddings": True}, {"patch_size_t": 2, "patch_bias": False}
VARIANTS = {
    "2b": {},
    "5b": ROTARY,
    "5b-i2v": ROTARY | {"use_learned_positional_embeddings": True},
    "1.5": ROTARY | V15,
    "1.5-i2v": ROTARY | V15 | {"ofs_embed_dim": 512},
}


@pytest.fixture(scope="session")
def pipelines(scratch):
    """variant -> the folder of a small random pipeline, saved by diffusers in several shards."""
    import diffusers
    import sentencepiece
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    (pieces := scratch / "spiece").mkdir()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 40, "hard_vocab_limit": False}
    sentences = iter(["a red ball in a quiet room", "the camera moves over the floor"] * 5)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=pieces / "spiece", minloglevel=2, **ids
    )

    @functools.cache
    def save(variant):
        torch.manual_seed(0)
        i2v, is_2b = "i2v" in variant, variant == "2b"
        config = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 8 if i2v else 4}
        config |= {
            "out_channels": 4,
            "time_embed_dim": 16,
            "text_embed_dim": 32,
            "max_text_seq_length": 20,
            "sample_frames": 9,
        }
        config |= (
            {"sample_height": 4, "sample_width": 6}
            if variant == "5b-i2v"
            else {"sample_height": 12, "sample_width": 14}
        )
        transformer = diffusers.CogVideoXTransformer3DModel(
            **config | VARIANTS[variant] | {"ofs_embed_dim": 16 if variant == "1.5-i2v" else None}
        )
        vae = diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8, 8, 16, 16), latent_channels=4, layers_per_block=1, norm_num_groups=2,
            sample_height=96, sample_width=80, scaling_factor=0.7, invert_scale_latents="1.5" in variant,
        )  # fmt: skip
        t5 = T5EncoderModel(
            T5Config(
                vocab_size=40,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=3,
                feed_forward_proj="gated-gelu",
                relative_attention_max_distance=12,
            )
        )
        for tensor in [x for model in (transformer, vae, t5) for x in model.state_dict().values()]:
            tensor += 0.02 * torch.randn_like(tensor)  # so that no norm is left at exactly 1 and 0
        scheduler = diffusers.CogVideoXDPMScheduler(
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            timestep_spacing="trailing",
            snr_shift_scale=3.0 if is_2b else 1.0,
        )
        kind = diffusers.CogVideoXImageToVideoPipeline if i2v else diffusers.CogVideoXPipeline
        pipe = kind(
            tokenizer=T5Tokenizer.from_pretrained(pieces, extra_ids=0),
            text_encoder=t5,
            vae=vae,
            transformer=transformer,
            scheduler=scheduler,
        )
        pipe.save_pretrained(folder := scratch / f"cogvideox-{variant}", max_shard_size="100KB")
        if "1.5" in variant:  # as released: only the sentencepiece file
            (folder / "tokenizer" / "tokenizer.json").unlink()
            shutil.copy(pieces / "spiece.model", folder / "tokenizer")
        return folder

    return save


def their_pipeline(folder):
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(folder)


def clip_row(video, move="orbit-left", poses=12, **changes):
    row = {"video_path": video, "long_caption": f"the camera moves {move}", "camera_intrinsics": [0.5, 0.8, 0.5, 0.5]}
    return row | {"camera_extrinsics": cog.named_path(move, poses).inverse().tolist(), "align_factor": 2.0} | changes


def write_npz(path, rows):
    arrays = [{key: np.float32(v) if isinstance(v, list | float) else v for key, v in row.items()} for row in rows]
    np.savez(path, np.array(arrays))
    return path


@pytest.fixture(scope="session")
def clips(scratch):
    (folder := scratch / "clips").mkdir()
    for name, (frames, *size) in {
        "a": (12, 36, 64),
        "b": (9, 40, 48),
        "tall": (10, 60, 40),
        "short": (5, 32, 48),
    }.items():
        save_video(
            folder / f"{name}.mp4", np.random.default_rng(size).integers(256, size=(frames, *size, 3), dtype=np.uint8)
        )
    Image.open(photo("chelsea.png")).resize((48, 32)).save(folder / "cat.png")
    (folder / "prompts.txt").write_text("a red ball\n")
    (folder / "images.txt").write_text("cat.png\n")
    rows = [clip_row("a.mp4"), clip_row("b.mp4", "zoom-in"), clip_row("tall.mp4", "pan-up")]
    write_npz(folder / "clips.npz", rows)
    return write_rows(folder / "clips.jsonl", rows)


@pytest.fixture(scope="session")
def video(scratch, pipelines, clips):
    flags = (
        "--dtype fp32 --steps 3 --batch-size 2 --lr 0.01 --log-every 1 --train-resolution 9x32x48 --control-width 16"
    )
    flags = words(flags, "--model", pipelines("1.5-i2v"), "--data", clips, "--val-data", clips, "--cache-dir", scratch)
    return lambda out, *more: words(flags, "--out-dir", out, *more)


def open_cog(folder, *flags):
    args, mesh = (
        cog.parse_args(words("--model", folder, "--prompt x --train-resolution 9x32x48 --sampling-steps 4", *flags)),
        dist.Mesh(),
    )
    pipe = (
        cog.add_checkpoint(cog.open_pipeline(args.model), args.adapter)
        if args.adapter
        else cog.open_pipeline(args.model)
    )
    cog.choose_defaults(args, pipe)
    model = cog.build_model(pipe, cog.plan_adapter(pipe, args), args, mesh).eval()
    return SimpleNamespace(args=args, pipe=pipe, mesh=mesh, model=model, diffusion=cog.Diffusion(pipe, args, mesh))


def assert_same_video(ours, theirs, picture, frames=9):
    """A whole run, from the prompt's text and the picture's file to pixels."""
    prompts, (scene,) = ["", "a red ball in a room " * 2], cog.plan_scenes("", picture, ours.pipe, ours.args)
    with torch.no_grad():
        texts = torch.stack(list(map(cog.load_t5(ours.pipe, ours.mesh), prompts)))
        latent = ours.diffusion.sample(ours.model, scene, texts, torch.Generator().manual_seed(5))
    pixels = cog.load_vae("decoder", ours.pipe, ours.args, ours.mesh)(latent)
    options = {"height": 32, "width": 48, "num_frames": frames, "num_inference_steps": 4, "max_sequence_length": 20}
    options |= {"image": Image.open(picture)} if ours.pipe.config.takes_image else {}
    reference = theirs(
        prompt=prompts[1], generator=torch.Generator().manual_seed(5), output_type="pt", **options
    ).frames
    assert relative_error((pixels.transpose(1, 2) / 2 + 0.5).clamp(0, 1), reference) < 1e-4
    return reference


# ---- cogvideox: models against diffusers -----------------------------------------------------------------------------


@pytest.mark.parametrize("variant", VARIANTS)
def test_cogvideox_transformer_and_sampling_match_diffusers(pipelines, clips, variant):
    ours, theirs = open_cog(pipelines(variant)), their_pipeline(pipelines(variant))
    assert len(list(pipelines(variant).glob("transformer/*.safetensors"))) > 1
    assert_same_video(ours, theirs, clips.parent / "cat.png")
    config, text, t = ours.pipe.config, torch.randn(2, 20, 32), torch.tensor([999, 17])
    for f, h, w in [(4, 4, 6), (2, 4, 6) if variant == "5b-i2v" else (2, 10, 2)]:
        latent, extras = (
            torch.randn(2, f, config.in_channels, h, w),
            {"ofs": torch.tensor([2.0]) if config.ofs_embed_dim else None},
        )
        if config.use_rotary_positional_embeddings:
            extras["image_rotary_emb"] = theirs._prepare_rotary_positional_embeddings(8 * h, 8 * w, f, "cpu")
        assert relative_error(ours.model(latent, text, t), theirs.transformer(latent, text, t, **extras).sample) < 1e-4


@pytest.mark.parametrize(
    ("shape", "flags"),
    [((2, 3, 25, 16, 24), "--enable-slicing"), ((1, 3, 1, 16, 16), ""), ((1, 3, 17, 64, 72), "--enable-tiling")],
)
@torch.no_grad()
@slow
def test_cogvideox_vae_matches_diffusers_in_chunks_and_tiles(pipelines, shape, flags):
    ours, theirs = open_cog(pipelines("1.5-i2v"), flags), their_pipeline(pipelines("1.5-i2v")).vae
    theirs.use_tiling = "tiling" in flags
    encode, decode = (cog.load_vae(half, ours.pipe, ours.args, ours.mesh) for half in ("encoder", "decoder"))
    posterior = theirs.encode(pixels := torch.randn(shape)).latent_dist
    assert relative_error(encode(pixels), posterior.parameters) < 1e-4
    assert relative_error(decode(posterior.mean), theirs.decode(posterior.mean).sample) < 1e-4


@pytest.mark.parametrize("variant", ["2b", "1.5-i2v"])  # tokenizer.json, and spiece.model
def test_cogvideox_t5_matches_transformers(pipelines, variant):
    embed, theirs = (
        cog.load_t5(cog.open_pipeline(str(pipelines(variant))), dist.Mesh()),
        their_pipeline(pipelines(variant)),
    )
    for text in "", "a red  ball", "the camera moves over the floor " * 9:
        tokens = theirs.tokenizer(
            text, padding="max_length", max_length=20, truncation=True, return_tensors="pt"
        ).input_ids
        assert relative_error(embed(text), theirs.text_encoder(tokens)[0][0]) < 1e-4


def shapes(model):
    return {name: tuple(x.shape) for name, x in model.state_dict().items()}


def test_cogvideox_full_size_models_have_the_published_names_and_shapes():
    import diffusers
    from transformers import T5Config, T5EncoderModel

    sizes = [1_693_783_872, 5_570_283_072, 5_570_479_680 + 17776 * 3072, 5_570_676_352, 5_571_594_880]
    with torch.device("meta"):
        for (variant, config), size in zip(VARIANTS.items(), sizes, strict=True):
            config = config | ({} if variant == "2b" else {"num_layers": 42, "num_attention_heads": 48})
            config |= {"in_channels": 32 if "i2v" in variant else 16}
            ours = shapes(cog.Transformer(cog.transformer_config(config)))
            assert (
                ours == shapes(diffusers.CogVideoXTransformer3DModel(**config))
                and sum(map(math.prod, ours.values())) == size
            )
        halves = [shapes(cog.Codec(cog.vae_config({}), half)) for half in ("encoder", "decoder")]
        assert halves[0] | halves[1] == shapes(diffusers.AutoencoderKLCogVideoX())
        t5 = {
            "vocab_size": 32128,
            "d_model": 4096,
            "d_ff": 10240,
            "d_kv": 64,
            "num_heads": 64,
            "num_layers": 24,
            "feed_forward_proj": "gated-gelu",
        }
        assert shapes(cog.T5(t5)) | {"encoder.embed_tokens.weight": (32128, 4096)} == shapes(
            T5EncoderModel(T5Config(**t5))
        )
        control = shapes(cog.ControlNet(cog.transformer_config(config), 14))
    assert (len(control), sum(map(math.prod, control.values()))) == (688, 71_617_600)
    assert control["down_projectors.13.scale_shift_linear.weight"] == (6144, 128) and control[
        "transformer.patch_embed.proj.weight"
    ] == (128, 1024)


# ---- cogvideox: cameras ----------------------------------------------------------------------------------------------


def test_cogvideox_rays_match_a_worked_value():
    world_to_camera = torch.eye(4).repeat(2, 1, 1)
    world_to_camera[1, 0, 3] = -1
    rays = cog.plucker_rays(
        cog.relative_poses(world_to_camera.numpy(), 2)[None].float(), torch.tensor([[2.0, 2, 2, 1]]), 2, 4
    )
    assert rays[0, :, 1, 0, 0].tolist() == pytest.approx([0, -1.5689, -0.3922, -0.5883, -0.1961, 0.7845], abs=1e-4)


@pytest.mark.parametrize(("size", "keep"), [((640, 300), True), ((400, 500), True), ((400, 500), False)])
def test_cogvideox_a_point_lies_on_the_ray_of_the_pixel_where_it_is_seen(size, keep):
    world_to_camera = torch.eye(4).double().repeat(2, 1, 1)
    for matrix in world_to_camera:
        matrix[:3, :3], matrix[:3, 3] = cog.rotation(torch.randn(3).double()), torch.randn(3)
    shares, seen = (
        torch.tensor([0.6, 0.9, 0.45, 0.56]),
        torch.tensor([0.5, -0.2, 3, 1]).double(),
    )  # in the second camera
    u, v = ((shares[i] * seen[i] / seen[2] + shares[2 + i]).item() * size[i] for i in range(2))
    spot = np.exp(-((np.arange(size[0]) + 0.5 - u) ** 2 + (np.arange(size[1])[:, None] + 0.5 - v) ** 2) / 200)
    crop = cog.Crop.plan(
        size, SimpleNamespace(train_resolution=[9, 96, 128], allow_switch_hw=False, keep_aspect_ratio=keep)
    )
    brightness = crop.pixels(Image.fromarray((255 * spot).astype(np.uint8)).convert("RGB"))[0].float()
    rays = cog.plucker_rays(
        cog.relative_poses(world_to_camera.numpy())[None].float(), crop.intrinsics(shares)[None], 96, 128
    )
    moment, direction = ((rays[0, :, 1] * brightness).sum((1, 2)) / brightness.sum()).split(3)  # at the spot's centre
    point = (world_to_camera[0] @ world_to_camera[1].inverse() @ seen)[:3].float()
    assert (torch.linalg.cross(point, direction) - moment).norm() < 0.005  # a pixel there is 0.03 wide


@given(st.floats(-3.1, 3.1), st.integers(2, 9))
def test_cogvideox_paths_are_interpolated_with_proper_rotations(angle, frames):
    from scipy.spatial.transform import Rotation, Slerp

    keys = Rotation.from_rotvec([[0.2, 0.1, 0.3]]) * Rotation.from_rotvec(np.outer([0, angle, angle], [0.6, 0, 0.8]))
    poses = torch.eye(4).double().repeat(3, 1, 1)
    poses[:, :3, :3], poses[:, 0, 3] = torch.tensor(keys.as_matrix()), torch.arange(3)
    path, times = cog.interpolate_path(poses, frames), np.linspace(0, 2, frames)
    assert np.allclose(path[:, :3, :3], Slerp([0, 1, 2], keys)(times).as_matrix(), atol=1e-5) and np.allclose(
        path[:, 0, 3], times
    )


def test_cogvideox_named_moves_go_where_they_say():
    def seen(move, point):
        return (cog.named_path(move, 9)[-1].inverse() @ torch.tensor([*point, 1]).double())[:3]

    assert seen("pan-left", (0, 0, 3))[0] > 0 > seen("turn-right", (0, 0, 3))[0] and seen("pan-up", (0, 0, 3))[1] > 0
    assert seen("zoom-in", (0, 0, 3))[2] < 3 and cog.named_path("orbit-left", 9)[-1, 0, 3] < 0
    assert seen("orbit-left", (0, 0, 3)).tolist() == pytest.approx([0, 0, 3], abs=1e-6)


def pose_text(move, separator=" "):
    rows = [
        [t, 0.5, 0.8, 0.5, 0.5, 0, 0, *m[:3].flatten().tolist()]
        for t, m in enumerate(cog.named_path(move, 12).inverse())
    ]
    return "\n".join(separator.join(map(str, row)) for row in rows)


@slow
def test_cogvideox_npz_jsonl_and_pose_files_train_alike(video, clips, tmp_path):
    (tmp_path / "0.txt").write_text("https://example.org/watch\n" + pose_text("orbit-left"))
    (tmp_path / "1.txt").write_text(pose_text("zoom-in", ", "), encoding="utf-16")
    (tmp_path / "2.txt").write_text(pose_text("pan-up", "\t") + "\n\n")
    rows = [
        json.loads(line) | {"pose_file": str(tmp_path / f"{i}.txt"), "camera_extrinsics": None}
        for i, line in enumerate(clips.read_text().splitlines())
    ]
    for name, data in {"jsonl": clips, "npz": "clips.npz", "poses": write_rows(tmp_path / "a.jsonl", rows)}.items():
        cog.main(video(tmp_path / name, "--enable-align-factor --data", data, "--data-root", clips.parent))
        assert_same_run(tmp_path / name, tmp_path / "jsonl", 1e-4)
    cog.main(video(tmp_path / "unaligned"))
    assert metric(tmp_path / "unaligned", "grad_norm") != metric(tmp_path / "jsonl", "grad_norm")


@given(mutated(pose_text("pan-up")[:230].encode()), st.data())
def test_cogvideox_damaged_lists_and_pose_files_give_data_or_our_own_error(tmp_path_factory, text, data):
    import zipfile

    folder = tmp_path_factory.mktemp("damaged")
    (folder / "a.txt").write_bytes(text)
    member = zipfile.ZipFile(write_npz(folder / "a.npz", [clip_row("a.mp4", poses=1)])).read("arr_0.npy")
    with zipfile.ZipFile(folder / "b.npz", "w") as archive:
        archive.writestr("arr_0.npy", data.draw(mutated(member)))
    for read, name in (cog.read_pose_file, "a.txt"), (cog.read_npz, "b.npz"):
        try:
            assert list(read(folder / name))
        except dist.UserError as error:
            assert name in str(error)


def fresh_control(config, **options):
    control = cog.ControlNet(config, 2, 32, **options)
    dist.load_weights(control, {}, dist.Mesh(), 0, control.first_value)
    return control


def camera(move="pan-left"):
    return cog.Camera(cog.named_path(move, 9)[None].float(), torch.tensor([[24.0, 24, 24, 16]]), [dist.generator(0)])


@pytest.mark.parametrize("variant", ["5b-i2v", "1.5-i2v"])
def test_cogvideox_a_fresh_branch_leaves_the_base_unchanged(pipelines, variant):
    base = open_cog(pipelines(variant)).model
    inputs = torch.randn(1, 4 if "1.5" in variant else 3, 8, 4, 6), torch.randn(1, 20, 32), torch.tensor([800])
    assert cog.Denoiser(base.transformer, fresh_control(base.config))(*inputs, camera()).equal(base(*inputs))


def test_cogvideox_camera_encoder_is_diffusers_encoder_and_recomputes_exactly():
    from diffusers.models.autoencoders.autoencoder_kl_cogvideox import CogVideoXEncoder3D

    ours = fresh_control(cog.transformer_config({"num_attention_heads": 1}), recompute=True).vae_encoder
    theirs = CogVideoXEncoder3D(6, 32, block_out_channels=(8, 16, 16, 32), layers_per_block=1, norm_num_groups=2)
    theirs.load_state_dict(ours.encoder.state_dict())
    first, carried = theirs((rays := torch.randn(1, 6, 17, 16, 16))[:, :, :9])
    reference = torch.cat([first, theirs(rays[:, :, 9:], conv_cache=carried)[0]], dim=2)
    grads = [
        torch.autograd.grad(y.square().sum(), m.conv_in.conv.weight)[0]
        for y, m in [(ours(rays), ours.encoder), (reference, theirs)]
    ]
    assert relative_error(ours(rays), reference) < 1e-4 and relative_error(*grads) < 1e-4


# ---- cogvideox: the loop ---------------------------------------------------------------------------------------------


def test_cogvideox_timesteps_follow_their_distributions():
    from scipy import stats

    args, generator = cog.parse_args(words("--data x --camera-condition-start-timestep 700")), dist.generator(0)
    for kind, law in {
        "uniform": stats.uniform(700, 300),
        "truncated_normal": stats.truncnorm(-4 / 3, 8 / 3, 800, 75),
    }.items():
        args.time_sampling_type = kind
        draws = np.array([cog.draw_timestep(generator, args) for _ in range(2000)])
        assert stats.kstest(draws + 0.5, law.cdf).pvalue > 0.01 and 700 <= draws.min() < draws.max() <= 999


def test_cogvideox_the_loss_is_diffusers_v_prediction_on_a_front_padded_latent(pipelines, clips, tmp_path):
    ours, theirs = open_cog(pipelines("1.5-i2v"), "--cache-dir", tmp_path), their_pipeline(pipelines("1.5-i2v"))
    cache, calls = cog.Cache(ours.pipe, ours.args, ours.mesh), []
    found = cog.read_clips(clips, "--data", cache, ours.args, ours.mesh)
    cache.fill_texts([clip.caption for clip in found])
    ours.model.register_forward_hook(lambda _, inputs, v: calls.append((*inputs, v)))
    losses = ours.diffusion.denoising_losses(ours.model, batch := cache.batch(found, [0, 1]), "seed")
    (x, _, t, _, v), clean = calls[0], batch.latents[:, [0, 0, 1, 2]]
    noisy, image = x.chunk(2, dim=2)
    a = theirs.scheduler.alphas_cumprod[t].view(-1, 1, 1, 1, 1)
    eps = ((noisy - a.sqrt() * clean) / (1 - a).sqrt()).float()
    assert_close(losses, (v - theirs.scheduler.get_velocity(clean, eps, t)).square().mean((1, 2, 3, 4)))
    assert 0.9 < eps.std() < 1.1 and image[:, 0].any() and not image[:, 1:].any()
    pixels = torch.stack([found[0].crop.pixels(frame) for frame in dist.read_frames(found[0].video, range(9))], 1)[None]
    posterior = theirs.vae.encode(pixels / 127.5 - 1).latent_dist
    assert_close(
        batch.latents[:1], 0.7 * posterior.sample(dist.generator(found[0].content)).transpose(1, 2), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("1.5-i2v", "--lora-rank 4 --lora-alpha 2"),
        ("2b", "--training-type lora --lora-rank 2"),
        ("5b-i2v", "--training-type sft"),
    ],
)
def test_cogvideox_lora_and_sft_output_opens_in_diffusers(video, pipelines, clips, tmp_path, variant, flags):
    from diffusers import CogVideoXTransformer3DModel

    data = write_rows(tmp_path / "no-poses.jsonl", [{"video_path": str(clips.parent / "a.mp4"), "caption": "a room"}])
    cog.main(video(tmp_path / "run", flags, "--model", pipelines(variant), "--data", data))
    theirs, picture = their_pipeline(pipelines(variant)), clips.parent / "cat.png"
    before = assert_same_video(open_cog(pipelines(variant)), theirs, picture)
    if "sft" in flags:
        theirs.transformer = CogVideoXTransformer3DModel.from_pretrained(final(tmp_path / "run"))
    else:
        theirs.load_lora_weights(final(tmp_path / "run"))
        assert_same_video(open_cog(pipelines(variant), "--adapter", tmp_path / "run"), theirs, picture)
    assert relative_error(assert_same_video(open_cog(tmp_path / "run"), theirs, picture), before) > 1e-3


def test_cogvideox_generates_from_checkpoints_and_from_upstreams_pt(video, pipelines, clips, tmp_path):
    cog.main(video(tmp_path / "run", "--image-latent-scale 1 --lr 0.05 --steps 4"))
    torch.save({"module": load_file(final(tmp_path / "run") / "controlnetxs.safetensors")}, tmp_path / "upstream.pt")
    (tmp_path / "path.txt").write_text(pose_text("pan-left"))
    flags = words(
        "--dtype fp32 --sampling-steps 3 --prompt hello --image", clips.parent / "cat.png", "--out-dir", tmp_path
    )
    cog.main(words(flags, "--model", tmp_path / "run", "--camera pan-left zoom-in"))
    base = words(flags, "--model", pipelines("1.5-i2v"), "--train-resolution 9x32x48 --enable-tiling false")
    cog.main(words(base, "--adapter", tmp_path / "upstream.pt", "--camera", tmp_path / "path.txt"))
    sheets = [np.asarray(Image.open(tmp_path / "samples" / f"video-{n}.png")).astype(int) for n in range(3)]
    assert np.abs(sheets[0] - sheets[2]).max() <= 1 < np.abs(sheets[0] - sheets[1]).max()
    assert dist.video_length(tmp_path / "samples" / "video-0.mp4") == (9, 16) and sheets[0].shape == (96, 144, 3)


def test_cogvideox_the_cache_is_filled_once_and_training_holds_no_t5_or_decoder(video, clips, tmp_path, monkeypatch):
    shutil.copytree(clips.parent, tmp_path / "data")
    flags, built = words("--cache-dir", tmp_path, "--data-root", tmp_path / "data"), []
    load, step = cog.load_frozen, dist.Optimizer.step
    monkeypatch.setattr(
        cog, "load_frozen", lambda build, *rest: load(lambda: built.append(weakref.ref(m := build())) or m, *rest)
    )

    def checked_step(*args):
        assert [list(dict(model().named_children())) for model in built if model()] == [["encoder"]]
        step(*args)

    monkeypatch.setattr(dist.Optimizer, "step", checked_step)
    cog.main(video(tmp_path / "cold", flags, "--do-validation --sampling-steps 1"))
    stamps = {file: dist.stamp(file) for file in tmp_path.glob("latents/*")}
    (lost := min(stamps)).unlink()
    cog.main(video(tmp_path / "none", flags, "--precompute"))
    assert [file for file in stamps if dist.stamp(file) != stamps[file]] == [lost] and not (tmp_path / "none").exists()
    cog.main(video(tmp_path / "warm", flags))
    assert_same_run(tmp_path / "warm", tmp_path / "cold")
    save_video(tmp_path / "data" / "a.mp4", moving_frames(12))
    for more, files in ("", 4), ("--allow-switch-hw", 5), ("--keep-aspect-ratio false", 7):
        cog.main(video(tmp_path / "none", flags, "--precompute", more))
        assert len(list(tmp_path.glob("latents/*"))) == files
    assert {load_file(file)["latent"].shape[2:] for file in tmp_path.glob("latents/*")} == {(4, 6), (6, 4)}


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--batch-size 1 --grad-accum 2", 1e-4),
        ("--recompute --enable-slicing", 1e-4),
        ("--keep-attention", 1e-5),
        ("--dtype bf16", 5e-2),
    ],
)
@slow
def test_cogvideox_speed_flags_leave_the_result_alone(video, tmp_path, flags, tolerance):
    # AdamW's first step is the gradient's sign, so under bf16 it would turn rounding near zero into whole steps.
    optimizer = "--optimizer sgd --lr 1" * ("bf16" in flags)
    cog.main(video(tmp_path / "plain", optimizer))
    cog.main(video(tmp_path / "other", optimizer, flags))
    assert_same_run(tmp_path / "other", tmp_path / "plain", tolerance)


class Foreign:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(("row", "flags", "named"), [
    (clip_row("a.mp4"), "--train-resolution 12x40x50", "nearest that can is 9x32x48"),
    (clip_row("a.mp4"), "--train-resolution 17x64x64 --model 5b-i2v", "one size only.* is 17x32x48"),
    (clip_row("a.mp4", camera_extrinsics=[[[math.nan] * 4] * 4] * 9), "", "row 1: camera_extrinsics .* not finite"),
    (clip_row("a.mp4", camera_extrinsics=[[[0] * 4] * 4] * 9), "", "row 1: .* not a rotation"),
    (clip_row("a.mp4", camera_intrinsics=[500, 500, 320, 180]), "", "row 1: camera_intrinsics"),
    (clip_row("a.mp4", poses=8), "", "row 1: a.mp4 has 8 poses, fewer than the 9 frames"),
    (clip_row("short.mp4"), "", "row 1: short.mp4 has 5 frames"),
    (clip_row("prompts.txt"), "", "row 1: .*prompts.txt"),
    (clip_row("a.mp4", extra=Foreign()), "", "names posix.mkdir"),
    ({"video_path": "a.mp4", "caption": "x"}, "", "row 1: .*--training-type lora"),
    (clip_row("a.mp4"), "--time_sampling_type 0.075", "--time-sampling-std"),
    (clip_row("a.mp4"), "--model_name cogvideox-i2v", "cogvideox1.5-i2v"),
    (clip_row("a.mp4"), "--prompt hi --camera pan-left", "--adapter"),
])  # fmt: skip
def test_cogvideox_bad_input_gets_a_clear_message(
    video, pipelines, clips, tmp_path, monkeypatch, capsys, row, flags, named
):
    monkeypatch.chdir(tmp_path)
    flags = [pipelines(word) if word in VARIANTS else word for word in flags.split()]
    argv = video(tmp_path / "out", "--data", write_npz(tmp_path / "a.npz", [row]), "--data-root", clips.parent, flags)
    assert re.search(named, refusal(capsys, cog, argv)) and os.listdir() == ["a.npz"]


def test_cogvideox_short_clips_are_counted_and_named(video, clips, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [clip_row("short.mp4"), clip_row("a.mp4"), clip_row("b.mp4", poses=3)])
    cog.main(video(tmp_path / "out", "--precompute --data", data, "--data-root", clips.parent))
    printed = capsys.readouterr()
    assert re.search(r"2 of 3 .*row 1: short.mp4.*row 3: b.mp4", printed.err, re.DOTALL) and "1 clips" in printed.out


@slow
@pytest.mark.parametrize(("flags", "shard"), [
    ("--allow-switch-hw --recompute --optimizer muon --do-validation --sampling-steps 2", "full"),
    ("--training-type sft", "optimizer"), ("--lora-rank 2 --keep-attention", "full"),
])  # fmt: skip
def test_cogvideox_two_ranks_equal_one_and_resuming_is_exact(video, tmp_path, flags, shard):
    flags += " --steps 9 --epochs 2.3"  # 7 clips: in the last step one rank has none
    cog.main(video(tmp_path / "one", flags))
    run_ranks(2, cog, video(tmp_path / "two", flags, "--batch-size 1 --shard", shard))
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)
    stop_and_resume(cog, video(tmp_path / "broken", flags, "--batch-size 1 --shard", shard), 2, ranks=2)
    assert_same_run(tmp_path / "broken", tmp_path / "two")


@slow
def test_cogvideox_upstreams_two_launches_run_under_torchrun(pipelines, clips, tmp_path):
    flags = """--model_name cogvideox1.5-i2v --model_type i2v --training_type controlnetxs --keep_aspect_ratio
        --time_sampling_type truncated_normal --time_sampling_mean 0.8 --time_sampling_std 0.075 --report_to wandb
        --tracker_name project --sub_tracker_name run --train_steps 2 --batch_size 1 --gradient_accumulation_steps 1
        --learning_rate 4e-5 --weight_decay 1e-4 --mixed_precision bf16 --gradient_checkpointing --enable_slicing
        --enable_tiling --seed 42 --num_workers 1 --pin_memory --nccl_timeout 1800 --checkpointing_steps 100
        --checkpointing_limit 100 --do_validation --validation_steps 100 --validation_prompts prompts.txt
        --validation_images images.txt --gen_fps 8 --metadata_path clips.npz --enable_align_factor --allow_switch_hw
        --train_resolution 9x32x48 --camera_condition_start_timestep 600 --sampling-steps 2"""
    flags = words(
        flags, "--model_path", pipelines("1.5-i2v"), "--output_dir", tmp_path / "out", "--cache_root", tmp_path
    )
    launch = words("-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 train_cogvideox.py", flags)
    python(launch, "--data_root", clips.parent, "--validation_dir", clips.parent, "--precompute")
    stamps = sorted(map(dist.stamp, tmp_path.glob("*/*.safetensors")))
    python(launch, "--data_root", clips.parent, "--validation_dir", clips.parent)
    assert len(stamps) == 8 and stamps == sorted(map(dist.stamp, tmp_path.glob("*/*.safetensors")))
    assert len(metric(tmp_path / "out")) == 2 and dist.video_length(tmp_path / "out/samples/step-2-0.mp4") == (9, 8)


@pytest.mark.gpu
def test_cogvideox_on_a_gpu_follows_the_cpu(video, tmp_path):
    run_ranks(1, cog, video(tmp_path / "cpu"))
    cog.main(video(tmp_path / "gpu", "--dtype bf16 --compile --keep-attention --do-validation"))
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 5e-2)


# ---- layouts: every way to use several ranks -------------------------------------------------------------------------

GPT2_DATA = "--n-layer 4 --epochs 0.3 --steps 99"  # 49 windows: the last step has one, so some ranks have none
VLM_DATA = "--epochs 2.2 --steps 99"  # 14 conversations, half of them only text
VIDEO_DATA = "--epochs 2.3 --steps 99"  # 7 clips
RING = "--seq-parallel-ring-size"
LAYOUTS = {  # (trainer, what is trained, global batch): [(ranks, teams, layout)]
    ("gpt2", "--optimizer adamw", 12): [
        (2, 2, "--shard none"), (3, 3, "--shard optimizer --offload-optimizer"), (3, 3, "--shard full"),
        (2, 1, "--pipeline-stages 2"), (4, 1, "--layers-per-ipu 0 3 0 1"), (2, 1, "--pipeline-stages 2 --grad-accum 1"),
        (4, 2, "--ipus-per-replica 2 --virtual-stages 2 --replication-factor 2"),
    ],
    ("gpt2", "--optimizer muon --arch modern", 12): [
        (2, 2, "--shard none"), (3, 3, "--shard optimizer"), (3, 3, "--shard full --offload-optimizer"),
        (4, 2, "--stage-layers 1 3 --shard optimizer"),
    ],
    ("gpt2", "--optimizer lamb --recompute", 12): [
        (2, 2, "--shard optimizer"), (3, 3, "--shard full"), (4, 4, "--shard full --replication-factor 2"),
        (4, 2, "--pipeline-stages 2 --shard optimizer"),
    ],
    ("gpt2", "--optimizer sgd --doc-attention", 12): [
        (2, 2, "--shard full"), (2, 1, "--pipeline-stages 2 --stage-layers 0 1 2 1 --grad-accum 3"),
    ],
    ("gpt2", "--lora-rank 2 --model SMALL", 12): [(2, 1, "--layers-per-ipu 0 2")],  # a stage with nothing to train
    ("vlm", "--tune-vision-tower --loss-reduction square", 4): [
        (2, 2, "--balance-samples false"), (2, 2, "--shard full --balance-tiles"), (2, 1, "--seq-parallel-size 2"),
        (3, 1, f"{RING} 3 --seq-parallel-ring-type ring_varlen --recompute"),
        (4, 1, f"--seq-parallel-size 4 {RING} 2 --shard full --keep-attention"),
        (4, 2, "--seq-parallel-size 2 --shard full --hetero-parallel --balance-tiles --hetero-encoder-mbs-scale 2"),
        (1, 1, "--grad-accum 4 --hetero-encoder-mbs-scale 3"),
    ],
    ("vlm", "--optimizer muon --recompute --frames-per-clip 2", 4): [
        (2, 2, "--shard optimizer --balance-tiles --feature-cache-gb 0"), (2, 2, "--shard full --hetero-parallel"),
        (4, 2, f"{RING} 2 --shard optimizer --feature-cache-gb 0"),
    ],
    ("vlm", "--lora-rank 2 --use-dora --bits 4 --lora-mixed-training --keep-attention", 4): [
        (2, 2, "--shard full"), (4, 1, "--seq-parallel-size 4 --shard full --replication-factor 2"),
    ],
    ("vlm", "--stage dpo --data PAIRS --val-data PAIRS", 4): [
        (2, 2, "--shard full"), (4, 1, f"--seq-parallel-size 4 {RING} 2"),
    ],
    ("vlm", "GRPO --ref-model TUNED", 4): [
        (2, 2, "--shard none --balance-tiles"), (2, 2, "--shard full --grad-accum 1"),
    ],
    ("video", "--do-validation --sampling-steps 2", 2): [
        (2, 1, "--seq-parallel-size 2 --recompute"), (4, 1, f"--seq-parallel-size 4 {RING} 2 --shard full"),
    ],
    ("video", "--training-type sft", 2): [(3, 1, f"{RING} 3 --shard optimizer --grad-accum 1")],
}  # fmt: skip
TRAINERS = {"gpt2": train_gpt2, "vlm": train_vlm, "video": cog}


def spread_over(batch, teams, layout):
    """Flags that keep the global batch the same: by default, two micro-steps."""
    micro_steps = int(re.search(r"--grad-accum (\d+)|$", layout)[1] or 2 - batch // teams % 2)
    return words(layout, "--batch-size", batch // teams // micro_steps, "--grad-accum", micro_steps)


@slow
@pytest.mark.parametrize(("kind", "work", "batch"), LAYOUTS)
def test_layouts_give_one_ranks_losses_and_gradient_norms(request, tmp_path, kind, work, batch):
    named = {"SMALL": "small_gpt2", "PAIRS": "pairs", "GRPO": "rewards", "TUNED": "tuned_vlm"}
    flags = [request.getfixturevalue(named[word]) if word in named else word for word in work.split()]
    argv, data = request.getfixturevalue(kind), {"gpt2": GPT2_DATA, "vlm": VLM_DATA, "video": VIDEO_DATA}[kind]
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


def attend_in_shares(ring, kind):
    """A sabotage that does its own work: SmolVLM's head counts against float64, on rows too short for some ranks."""
    args = train_vlm.parse_args(words("--data unread --seq-parallel-size", os.environ["WORLD_SIZE"], RING, ring))
    args.seq_parallel_ring_type = kind
    mesh = dist.setup(args)
    for H, H_kv, causal, offsets in (9, 3, True, [0, 1, 38, 45]), (15, 5, True, [0, 3]), (8, 4, False, [0, 31]):
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, offsets[-1], heads, 16, requires_grad=True) for heads in (H, H_kv, H_kv))
        split, reference = dist.split_row(offsets, causal, mesh), attention_in_float64(q, k, v, causal, offsets)[0]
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
        team=dist.Team(range(ring * ulysses)), ring=dist.Team(range(ring)), ulysses=dist.Team(range(ulysses))
    )
    split = dist.split_row([0, *np.cumsum(lengths).tolist()], True, mesh)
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
    script = f"import test_all as t; t.die_once_at_step({str(tmp_path / 'killed')!r}, 4); t.train_gpt2.main()"
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --local-addr 127.0.0.1"
    torchrun += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --no-python"
    command = words([sys.executable], torchrun, [sys.executable, "-c", script], gpt2(tmp_path / "broken", flags))
    # One thread a rank, as in the unbroken run: torchrun sets no limit for a lone process, and threads reorder sums.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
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


# ---- --plan and --profile --------------------------------------------------------------------------------------------


def record_peak_memory(path):
    """A sabotage: the CPU allocator's own record of the most bytes that tensors held at once."""

    def measuring(main, argv):
        with torch.profiler.profile(profile_memory=True) as profiler:
            main(argv)
        profiler.export_chrome_trace(trace := f"{path}{os.environ['RANK']}.json")
        events = [e for e in json.loads(Path(trace).read_text())["traceEvents"] if e.get("name") == "[memory]"]
        mapped = {file.stat().st_size for file in path.parent.rglob("*.safetensors")}  # it counts these too
        alive, peak = {}, 0
        for event in sorted(events, key=lambda event: event["ts"]):
            start, size = event["args"]["Addr"], event["args"]["Bytes"]
            # What gloo frees in its own threads is not recorded, and shows only when the place is used again.
            alive = {at: n for at, n in alive.items() if at + n <= start or at >= start + abs(size)}
            if size > 0 and size not in mapped:
                alive[start] = size
                peak = max(peak, sum(alive.values()))
        Path(trace).unlink()
        Path(trace.removesuffix(".json")).write_text(str(peak))

    for trainer in TRAINERS.values():
        trainer.main = functools.partial(measuring, trainer.main)


def planned(capsys, trainer, argv):
    """flags -> (TFLOP, peak GB, whether it fits), and the best flags."""
    capsys.readouterr()
    trainer.main(words(argv, "--plan"))
    printed = capsys.readouterr().out
    assert printed.count("Estimates") == 1
    rows = re.findall(r"^ *(\S+)(?: +\S+){3} +(\S+)  (yes|no) +(--.*)$", printed, re.MULTILINE)
    return {flags: (float(work), float(peak), fits) for work, peak, fits, flags in rows}, printed.rpartition("best: ")[
        2
    ].strip()


@slow
@pytest.mark.parametrize(("kind", "flags", "ranks", "layout"), [
    ("gpt2", "--n-embd 256 --n-layer 4 --seq-len 256 --batch-size 4", 1, "--shard none"),
    ("gpt2", "--n-embd 256 --n-layer 8 --seq-len 128 --batch-size 8 --grad-accum 2", 2, "--shard full --recompute"),
    ("vlm", "--lora-rank 4 --batch-size 6 --image-target-size 128 --seq-len 1024", 1, "--shard none"),
    ("video", "--train-resolution 9x256x256 --lora-rank 4 --model T2V", 1, "--shard none"),
])  # fmt: skip
def test_plan_is_within_15_percent_of_the_allocators_peak(request, tmp_path, capsys, kind, flags, ranks, layout):
    flags = [request.getfixturevalue("pipelines")("1.5") if word == "T2V" else word for word in flags.split()]
    argv = request.getfixturevalue(kind)(tmp_path, flags, "--steps 2 --num-workers 0")
    if kind == "video":  # the estimate is for training, not for filling the cache
        cog.main(words(argv, "--precompute"))
    estimate = planned(capsys, TRAINERS[kind], words(argv, "--simulated-nproc-per-node", ranks))[0][layout][1]
    sabotage = functools.partial(record_peak_memory, tmp_path / "peak")
    assert exit_codes(start_ranks(ranks, TRAINERS[kind], words(argv, layout), sabotage)) == [0] * ranks
    measured = max(int(path.read_text()) for path in tmp_path.glob("peak*")) / 1e9
    print(f"{kind} {layout}: {estimate} GB estimated, {measured:.3g} measured")
    assert estimate == pytest.approx(measured, rel=0.15)


def test_plan_counts_flops_and_picks_the_fastest_layout_that_fits(capsys):
    flags = words("--n-layer 2 --batch-size 64 --simulated-nnodes 2 --simulated-nproc-per-node 2")
    rows, best = planned(capsys, train_gpt2, flags)
    matmuls, causal_attention = 6 * (2 * 12 * 768 + 50257) * 768, 7 * 2 * 768 * 1024
    assert best == "--shard none" and rows[best][0] == pytest.approx(65536 * (matmuls + causal_attention) / 1e12, 1e-3)
    rows, smaller = planned(capsys, train_gpt2, words(flags, "--gpu-memory", 0.95 * rows[best][1]))
    assert rows[best][2] == "no" and smaller == next(flags for flags, row in rows.items() if row[2] == "yes")


def test_profile_times_each_block_and_changes_nothing(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "plain"))
    train_gpt2.main(gpt2(tmp_path / "timed", "--profile --recompute"))
    assert_same_run(tmp_path / "timed", tmp_path / "plain")
    table, trace = (
        (tmp_path / "timed/profile/table.txt").read_text(),
        dist.read_json(tmp_path / "timed/profile/trace.json"),
    )
    blocks = re.findall(r"^(block \d) +(\S+) +(\S+)$", table, re.MULTILINE)
    in_trace = {event["name"]: event["dur"] / 1e3 for event in trace["traceEvents"] if "dur" in event}
    assert table in capsys.readouterr().out and "aten::" in table and len(blocks) == 2
    for name, forward, backward in blocks:
        assert float(forward) == pytest.approx(in_trace[name], abs=0.01) and float(backward) > 0


# ---- upstream flags --------------------------------------------------------------------------------------------------
# docs/upstream.md lists them. Each is an alias, is refused, or has its effect shown: here, or in its trainer's section.

ALIASES = {  # upstream's words = ours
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
        --simulated-nnodes 2 = --plan --simulated-nnodes 2; --remap-logit false = --arch gpt2""",
    "vlm": """--lora-target-parameters a = --lora-rank 8 --lora-target-parameters a; --bf16 False = --dtype fp32
        --lora-r 4 = --lora-rank 4; --lora-target-modules q_proj = --lora-rank 8 --lora-target-modules q_proj
        --use-deter-comp = --deterministic; --jit-compile = --compile; --encoder-dp-balance = --balance-tiles
        --calculate-per-sample-loss = --loss-reduction sample; --calculate-square-loss = --loss-reduction square
        --loss_reduction sample --calculate-token-loss = --loss-reduction token; --loss_reduction none = --stage sft
        --optimizer adam = --optimizer adamw; --optim adamw_torch = --optimizer adamw; --stage ray_grpo = --stage grpo
        --use-data-balance false = --balance-samples false; --use-image-mbs-data-balance = --balance-tiles
        --use-data-balance --data_balance_sorting_algo post_global_balancing_greedy_without_pad = --balance-samples
        --balance-tiles --mbs_data_balance_sorting_algo post_mbs_balancing_greedy_without_pad = --balance-tiles
        --use-txt-dynamic-batching = --dynamic-batching; --stage dpo --dpo-loss-type sigmoid = --stage dpo
        --model_name_or_path a = --model a; --data_mixture a = --data a; --model_dtype torch.bfloat16 = --dtype bf16
        --model_max_length 9 = --seq-len 9; --peft_enable True = --lora-rank 64; --bf16 True = --dtype bf16
        --peft_enable False --lora_rank 8 = --lora-rank 0; --padding_side right --packed False = --packed false
        --peft_enable --lora_rank 2 --target_modules a = --lora-rank 2 --lora-target-modules a; --fp16 = --dtype fp16
        --apply_diagonal_block_attention True = --packed; --loss_reduction_all_gather True = --stage sft
        --trust_remote_code False --remove_unused_columns False = --stage sft; --num_train_epochs 2 = --epochs 2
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
    apply_diagonal_block_attention loss_reduction_all_gather remove_unused_columns"""


@pytest.mark.parametrize("kind", ALIASES)
def test_upstream_aliases_mean_what_our_flags_do(kind):
    for pair in re.split(r"[;\n]", ALIASES[kind]):
        theirs, ours = (vars(TRAINERS[kind].parse_args(words("--data x", side))) for side in pair.split(" = "))
        assert {name for name in ours if theirs[name] != ours[name]} <= set(ONLY_READ_BY_THE_PARSER.split()), pair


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
    argv, losses = request.getfixturevalue(kind), set()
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
    seen, twin = [], kernels.cross_entropy_twin
    monkeypatch.setattr(kernels, "cross_entropy_twin", lambda z, *rest: seen.append(z.shape) or twin(z, *rest))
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
    assert [path.name for path in dist.checkpoints(tmp_path)] == [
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
    matmul = SimpleNamespace()
    names = ["allow_tf32", *(f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))]
    assert all(hasattr(torch.backends.cuda.matmul, name) for name in names)
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
    args = train_gpt2.parse_args(words("--allow-tf32", on, "--enable-half-partials", on, "--pin_memory", on))
    dist.set_switches(args, dist.Mesh(device=torch.device("cuda")))
    assert [getattr(matmul, name) for name in names] == [on] * 3
    pinned, mesh = [], dist.dataclasses.replace(dist.setup(args), device=torch.device("cuda"))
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
    monkeypatch.setattr(kernels, "switched_off", set())
    monkeypatch.setattr(kernels, "can_run_triton", lambda x: True)
    monkeypatch.setattr(
        kernels, "pick", lambda kernel, twin, backend, *_: chosen.add((kernel.__name__, backend)) or twin
    )
    train_vlm.main(vlm(tmp_path, "--steps 1 --optimizer muon", flags))
    assert {
        re.sub("(_forward|_backward)?_triton", "", name) for name, backend in chosen if backend == "auto"
    } == launched


@pytest.mark.parametrize(("workers", "in_main_thread"), [(0, True), (1, False)])
def test_upstream_num_workers_moves_loading_to_threads(gpt2, tmp_path, monkeypatch, workers, in_main_thread):
    where, batch, threading = set(), train_gpt2.Windows.batch, dist.threading
    note = lambda: where.add(threading.current_thread() is threading.main_thread())  # noqa: E731
    monkeypatch.setattr(train_gpt2.Windows, "batch", lambda *given: note() or batch(*given))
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


def test_upstream_every_flag_in_the_docs_is_in_a_test():
    tables = (ROOT / "docs/upstream.md").read_text(encoding="utf-8").partition("## ")[2].partition("## accelerate")[0]
    listed, tested = (re.findall(r"--[a-z][\w-]+", x.replace("_", "-")) for x in (tables, Path(__file__).read_text()))
    assert len(set(listed)) > 150 and not set(listed) - set(tested)


# ---- strangers: messy files, limits and faults -----------------------------------------------------------------------

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n\n").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_strangers_files_as_people_save_them_give_the_clean_files_result(
    tiny_vlm, pipelines, clips, tmp_path, saved_as
):
    (media := tmp_path / "mes données").mkdir()
    shutil.copy(clips.parent / "cat.png", media / "é t é.PNG")
    shutil.copy(clips.parent / "a.mp4", media / "é.MP4")
    ours, video = open_vlm(tiny_vlm), open_cog(pipelines("1.5-i2v"), "--cache-dir", tmp_path)
    video.args.control = video.args.do_validation = True

    def read_all(folder, save, slash, role, ending, number):
        (folder := tmp_path / folder).mkdir()
        up, turns = (
            f"..{slash}{media.name}{slash}",
            [{"from": role("human"), "value": "Café <|im_start|>?"}, {"from": role("gpt"), "value": "Oui"}],
        )
        dump = functools.partial(json.dumps, ensure_ascii=False)
        as_lines, as_list = (lambda rows: "\n".join(map(dump, rows))), functools.partial(dump, indent=1)
        rows = as_lines if folder.name == "clean" else as_list  # whatever the name says
        for name, content in {
            "text.jsonl": rows([{"text": "café"}, {"text": "naïve"}]),
            "chats.jsonl": rows([{"conversations": turns, "image": up + "é t é.PNG"}] * 2),
            "mix.yaml": f"datasets:\n- json_path: {ending('chats.jsonl')}\n  source_fps: {number}\n",
            "poses.txt": pose_text("pan-up", " " if folder.name == "clean" else ", "),
            "clips.jsonl": rows([{"video_path": up + "é.MP4", "caption": "café", "pose_file": ending("poses.txt")}]),
            "prompts.txt": "un café\n",
            "images.txt": up + "é t é.PNG\n",
        }.items():
            (folder / ending(name)).write_bytes(save(content))
        video.args.validation_prompts, video.args.validation_images = (
            folder / ending(n) for n in ("prompts.txt", "images.txt")
        )
        (scene,) = cog.listed_scenes(video.pipe, video.args)
        (clip,) = cog.read_clips(
            folder / ending("clips.jsonl"), "", cog.Cache(video.pipe, video.args, video.mesh), video.args, video.mesh
        )
        texts = ["".join(pieces) for _, pieces in train_gpt2.documents([folder / ending("text.jsonl")], 0)]
        chats = [
            (x.tokens.tolist(), dist.content_hash(*x.media[0].files))
            for x in vlm_samples(ours, folder / ending("mix.yaml"))
        ]
        return texts, chats, scene.prompt, scene.image.tolist(), clip.caption, clip.content, clip.poses.tolist()

    clean = read_all("clean", str.encode, "/", str.lower, str.lower, 2)
    assert read_all("messy", SAVED_AS[saved_as], "\\", str.upper, str.upper, '"2"') == clean
    assert clean[0] == ["café", "naïve"] and clean[1][0][0].count(ours.chat.special("<|im_start|>")) == 1


@pytest.mark.parametrize(("on_disk", "typed"), [("é", "e\u0301"), ("e\u0301", "é"), ("a/b", " a\\b "), (" a", " a")])
def test_strangers_a_file_is_found_however_its_name_was_typed(tmp_path, on_disk, typed):
    (tmp_path / on_disk).mkdir(parents=True)
    assert dist.media_path(tmp_path, typed).samefile(tmp_path / on_disk)


def test_strangers_a_pose_file_survives_a_spreadsheet(tmp_path):
    (tmp_path / "clean.txt").write_text(pose_text("orbit-left"))
    quoted = [f'"{line}"' for line in pose_text("orbit-left", '";"').splitlines()]
    (tmp_path / "sheet.csv").write_text("\n".join([*quoted[:3], ";;;", *quoted[3:]]))
    assert_close(cog.read_pose_file(tmp_path / "sheet.csv"), cog.read_pose_file(tmp_path / "clean.txt"))


def test_strangers_a_terminal_without_unicode_gets_escapes():
    dist.say("Zoë", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert terminal.buffer.getvalue() == b"Zo\\xeb\n"


def refuse_under_a_memory_cap(folder):
    """A sabotage that does its own work, with 1 GB to spare."""
    import resource
    import zipfile
    import zlib

    with open(folder / "line.jsonl", "wb") as file:
        file.writelines([b"a" * 2**20] * 260)
    (folder / "deep.json").write_text("[" * 101 + "]" * 101)
    (folder / "deeper.json").write_text("[" * 10**6)
    laughs = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60))
    (folder / "laughs.yaml").write_text(f"a0: &a0 x\n{laughs}datasets:\n- json_path: *a60\n")
    Image.new("1", (1, 1)).save(folder / "vast.png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 1, 0, 0, 0, 0)
    png = (folder / "vast.png").read_bytes()
    (folder / "vast.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    (folder / "memo.pkl").write_bytes(b"\x80\x04]r\xff\xff\xff\x7f.")
    (folder / "bytes.pkl").write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".")
    member = zipfile.ZipFile(write_npz(folder / "a.npz", [{}])).read("arr_0.npy")
    member = member[:128] + pickle.dumps(np.array([{}]), 3).replace(b"(K\x01K\x01\x85", b"(K\x01J\xff\xff\xff\x7f\x85")
    with zipfile.ZipFile(folder / "shape.npz", "w") as archive:
        archive.writestr("arr_0.npy", member)
    (folder / "vast.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")

    used = 4096 * int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
    for name, read, message in [
        ("line.jsonl", dist.read_lines, "268,435,456 characters at most"),
        ("deep.json", dist.read_json, "100 deep at most"),
        ("deeper.json", dist.read_json, "100 deep at most"),
        ("laughs.yaml", lambda path: train_vlm.read_mixture(path, None), "a single value"),
        ("vast.png", dist.read_picture, "limit is 300,000,000"),
        ("memo.pkl", train_gpt2.read_pickle, "claims a size"),
        ("bytes.pkl", train_gpt2.read_pickle, "only 1 remain"),
        ("shape.npz", cog.read_npz, "claims the shape"),
        ("vast.safetensors", dist.read_tensors, "is damaged"),
    ]:
        with pytest.raises(dist.UserError, match=f"{name}.*{message}"):
            list(read(folder / name))
    (folder / "line.jsonl").unlink()
    os._exit(0)


@slow
def test_strangers_vast_claims_are_refused_under_a_memory_cap(tmp_path):
    assert exit_codes(start_ranks(1, train_gpt2, [], functools.partial(refuse_under_a_memory_cap, tmp_path))) == [0]


def test_strangers_a_200_megapixel_photo_is_within_the_limit(tmp_path):
    Image.new("1", (16320, 12240)).save(tmp_path / "phone.tif", compression="group4")
    assert dist.picture_size(tmp_path / "phone.tif") == (16320, 12240)


MIXTURE = b"datasets:\n- json_path: chats.jsonl\n  path: .\n  sampling_strategy: random:50%\n  source_fps: 2\n"


@settings(max_examples=150)
@given(st.sampled_from(["m.yaml", "sft", "dpo", "grpo"]), st.data())
def test_strangers_damaged_mixtures_and_rows_give_samples_or_our_own_error(tiny_vlm, chats, pairs, kind, data):
    path = chats.with_name("damaged.yaml" if kind == "m.yaml" else "damaged.json")
    path.write_bytes(data.draw(mutated({"m.yaml": MIXTURE, "dpo": pairs.read_bytes()}.get(kind, chats.read_bytes()))))
    args = train_vlm.parse_args(words("--data", path, "--stage", "sft" if kind == "m.yaml" else kind))
    train_vlm.choose_defaults(args, source := dist.open_model(str(tiny_vlm)))
    try:
        assert train_vlm.read_samples(path, "--data", train_vlm.Chat(source, args), args)
    except dist.UserError as error:
        assert "damaged" in str(error)


def limit_file_size(size):
    """A sabotage: writes past this size fail, as they do on a full disk."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    save = dist.Run.save

    def save_on_a_full_disk(*given):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        save(*given)

    dist.Run.save = save_on_a_full_disk


@slow
def test_strangers_a_full_disk_under_two_ranks_loses_nothing(gpt2, tmp_path):
    flags = "--batch-size 3 --shard full --lr-schedule constant --eval-every 3 --keep-last 1 --resume"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", flags))
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags, "--steps 3"))
    ranks = start_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags), functools.partial(limit_file_size, 200_000))
    assert exit_codes(ranks)[0] == 2 and [path.name for path in tmp_path.glob("hurt/*checkpoint*")] == ["checkpoint-3"]
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


@slow
def test_strangers_of_two_runs_given_one_folder_one_is_refused(gpt2, tmp_path):
    run_ranks(1, train_gpt2, gpt2(tmp_path / "alone"))
    rivals = [rank for _ in range(2) for rank in start_ranks(1, train_gpt2, gpt2(tmp_path / "shared"))]
    assert sorted(exit_codes(rivals)) == [0, 2]
    assert_same_run(tmp_path / "shared", tmp_path / "alone")


@slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_strangers_two_runs_fill_one_cache(request, tmp_path, kind):
    argv = request.getfixturevalue(kind)
    run_ranks(1, TRAINERS[kind], argv(tmp_path / "alone", "--cache-dir", tmp_path / "own"))
    both = [
        start_ranks(1, TRAINERS[kind], argv(tmp_path / name, "--cache-dir", tmp_path / "shared"))[0] for name in "ab"
    ]
    assert exit_codes(both) == [0, 0] and not list(tmp_path.rglob("*.partial"))
    for name in "ab":
        assert_same_run(tmp_path / name, tmp_path / "alone")


@pytest.mark.parametrize(("kind", "change", "named"), [
    ("vlm", "--image-target-size 32", "--data was"), ("vlm", "--lora-rank 2", "the adapter was"),
    ("vlm", "--stage grpo", "--stage was"), ("video", "--train-resolution 9x32x32", "--train-resolution was"),
])  # fmt: skip
def test_strangers_a_resume_with_a_changed_model_or_data_is_refused(request, tmp_path, capsys, kind, change, named):
    TRAINERS[kind].main(argv := request.getfixturevalue(kind)(tmp_path, "--steps 1 --resume"))
    assert named in refusal(capsys, TRAINERS[kind], words(argv, change)) and len(dist.checkpoints(tmp_path)) == 1


@slow
def test_strangers_a_bad_sample_on_one_rank_costs_just_that_sample(vlm, tmp_path):
    Image.open(photo("chelsea.png")).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 5000)
    rows = [llava("q", "abc"), llava("<image>", "a", image="cut.jpg")]
    train_vlm.main(vlm(tmp_path / "clean", "--batch-size 1 --data", write_rows(tmp_path / "a.json", rows[:1])))
    flags = "--batch-size 1 --shard full --balance-tiles --data", write_rows(tmp_path / "b.json", rows)
    run_ranks(2, train_vlm, vlm(tmp_path / "hurt", *flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "clean", 1e-4)


def raise_on_last_rank(step):
    schedule = dist.schedule
    dist.schedule = lambda now, *rest: 1 / 0 if (now, os.environ["RANK"]) == (step, "1") else schedule(now, *rest)


@slow
def test_strangers_an_exception_on_one_rank_ends_all_and_loses_nothing(gpt2, tmp_path):
    flags = "--pipeline-stages 2 --grad-accum 2 --save-every 2 --resume"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", flags))
    assert exit_codes(
        start_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags), functools.partial(raise_on_last_rank, 4))
    ) == [1, 1]
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def test_strangers_with_no_network_local_work_runs_and_a_download_says_why_not(gpt2, tmp_path, monkeypatch, capsys):
    def unreachable(*_, **__):
        raise OSError(101, "Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    monkeypatch.setattr(torch.cuda, "_lazy_init", unreachable)  # nor does the CPU path touch CUDA
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    train_gpt2.main(gpt2(tmp_path / "local"))
    assert "--model nobody/nothing: no such folder, and the Hugging Face hub" in refusal(
        capsys, train_gpt2, gpt2(tmp_path / "out", "--model nobody/nothing")
    )


@pytest.mark.parametrize(
    "fail", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: (_ for _ in ()).throw(torch.OutOfMemoryError())]
)
def test_strangers_out_of_memory_names_the_flags_that_help(gpt2, tmp_path, monkeypatch, capsys, fail):
    monkeypatch.setattr(dist.Gradients, "clip", lambda *_: fail())
    assert re.search("out of memory.*--batch-size.*--recompute.*--plan", refusal(capsys, train_gpt2, gpt2(tmp_path)))


@slow
def test_strangers_resuming_needs_no_more_memory_than_starting(gpt2, tmp_path):
    for steps in 2, 4:
        argv = gpt2(tmp_path / "run", "--n-embd 256 --num-workers 0 --resume --steps", steps)
        assert exit_codes(
            start_ranks(1, train_gpt2, argv, functools.partial(record_peak_memory, tmp_path / str(steps)))
        ) == [0]
    assert int((tmp_path / "40").read_text()) <= 1.001 * int((tmp_path / "20").read_text())


def test_strangers_a_log_gets_plain_lines_and_a_terminal_a_bar(gpt2, tmp_path, monkeypatch, capsys):
    list(dist.progress(range(2), "work", delay=0, mininterval=0))
    train_gpt2.main(gpt2(tmp_path / "log", "--max-new-tokens 0"))
    printed = capsys.readouterr()
    assert re.search(r"^work: 1 of 2, \S+ left$", printed.err, re.MULTILINE) and "\r" not in printed.out + printed.err
    assert re.search(
        r"model: .*\ndata: .*\ndevice: .*\nplan: +6 steps of 6 .*step 5/6: .* left.*done: .*try: ",
        printed.out,
        re.DOTALL,
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train_gpt2.main(gpt2(tmp_path / "watched"))
    assert re.search(r"\rtraining: .*/6 \[.*<", capsys.readouterr().err)


@slow
def test_strangers_all_three_commands_train_from_a_wheel_under_torchrun(request, tmp_path):
    python("-m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir", tmp_path, ROOT)
    python("-m pip install --quiet --no-deps --target", tmp_path / "site", *tmp_path.glob("*.whl"))
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "plaintrain"}
    for kind, command in {
        "gpt2": words("-m plaintrain.train_gpt2"),
        "vlm": words("--no-python", tmp_path / "site/bin/plaintrain-vlm"),
        "video": words("--no-python", tmp_path / "site/bin/plaintrain-cogvideox"),
    }.items():
        argv, torchrun = (
            request.getfixturevalue(kind),
            "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1",
        )
        python(
            torchrun, command, argv(tmp_path / kind, "--batch-size 1"), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")
        )
        TRAINERS[kind].main(argv(tmp_path / f"{kind}-one", "--batch-size 2"))
        assert_same_run(tmp_path / kind, tmp_path / f"{kind}-one", 1e-4)


@pytest.mark.parametrize("kind", TRAINERS)
def test_strangers_the_command_that_a_run_prints_works(request, tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    TRAINERS[kind].main(request.getfixturevalue(kind)(Path("my run"), "--steps 1"))
    interpreter, script, *flags = shlex.split(capsys.readouterr().out.partition("try: ")[2])
    assert Path(shutil.which(interpreter)).parent == Path(sys.executable).parent and script == TRAINERS[kind].__file__
    TRAINERS[kind].main(words(flags, "--sampling-steps 2" if kind == "video" else "--max-new-tokens 2"))
    printed = capsys.readouterr()
    assert printed.out and not printed.err


@pytest.mark.parametrize(("name", "content", "flags", "named"), [
    ("a.txt", "abc", "--epoch 2 --learning_rat 1", "did you mean --epochs and --learning-rate?"),
    ("a.txt", "abc", "--model .", "start from scratch are: tiny"),
    ("a.docx", "PK\3\4\0", "", "export it as plain text"),
    ("a.json", "title,body\na,b", "", "is not JSON: it starts with 'title,body"),
    ("a.json", '[{"text": "a"},\n]', "", "a comma too many"),
    ("a.jsonl", '{"body": "a"}\n{"body": "b"}', "", "its fields are ['body']\n  a.jsonl, row 2: the same"),
])  # fmt: skip
def test_strangers_a_slip_is_named_with_its_remedy(gpt2, tmp_path, monkeypatch, capsys, name, content, flags, named):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(content)
    assert named in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--data", name, flags))


def test_strangers_a_run_that_will_disappoint_says_so(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("title,body\n" * 50)
    argv = words("--model tiny --tokenizer byte --max-new-tokens 0 --resume --data", tmp_path / "a.csv")
    argv = words(argv, "--out-dir", tmp_path / "run", "--cache-dir", tmp_path)
    train_gpt2.main(argv)
    assert re.search("a.csv is read as it stands.*\n.*so little data", capsys.readouterr().err)
    train_gpt2.main(words(argv, "--dataset text"))
    assert re.fullmatch("warning: this run is over.*\n", capsys.readouterr().err)
    refused = refusal(capsys, train_gpt2, words(argv, "--n-layer 2"))
    assert "the model was {'n_layer': 4} and is now {'n_layer': 2}" in refused and "--n-layer was" in refused


def test_strangers_a_resume_names_the_flags_that_changed(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path, "--steps 1 --grad-clip 0.5"))
    train_gpt2.main(gpt2(tmp_path, "--steps 2 --resume"))
    changes = re.findall(r"--(\S+) was (\S+) and is now (\S+)", capsys.readouterr().out)
    assert changes == [("grad-clip", "0.5", "1.0"), ("steps", "1", "2")]


# ---- forks -----------------------------------------------------------------------------------------------------------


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
    last = "        self.n_head, self.drop = config.n_head, nn.Dropout(config.dropout)\n"
    return last, last + "".join(f"        {line}\n" for line in lines)


def test_forks_new_tensors_start_as_written(gpt2, tmp_path, capsys):
    lines = "self.gate = nn.Parameter(torch.empty(3))", "nn.init.constant_(self.gate, 7)"
    ours = fork(tmp_path, additions(*lines, "self.register_buffer('ramp', torch.arange(3))"))
    train_gpt2.main(gpt2(tmp_path / "plain", "--steps 1"))
    args, source = ours.parse_args([]), dist.open_model(str(tmp_path / "plain"))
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
    assert not any("ln_2.weight" in name for name in dist.read_weights(final(tmp_path / "one")))
    for name, flags in {"sharded": "--shard full", "staged": "--pipeline-stages 2 --grad-accum 2"}.items():
        argv = gpt2(tmp_path / name, "--batch-size 3", flags)
        assert exit_codes(start_ranks(2, ours, argv, functools.partial(import_fork, tmp_path))) == [0, 0]
        assert_same_run(tmp_path / name, tmp_path / "one", 1e-4)


def test_forks_text_that_is_read_another_way_is_tokenised_again(gpt2, text, tmp_path):
    ours = fork(tmp_path, ("yield str(path), dist.read_text(path)", "yield '', map(str.upper, dist.read_text(path))"))
    (tmp_path / "upper.txt").write_text(text.read_text().upper())
    flags = "--tokenizer char --steps 1 --cache-dir", tmp_path
    train_gpt2.main(gpt2(tmp_path / "warm", *flags))
    ours.main(gpt2(tmp_path / "fork", *flags))
    train_gpt2.main(gpt2(tmp_path / "upper", *flags, "--data", tmp_path / "upper.txt"))
    assert_same_run(tmp_path / "fork", tmp_path / "upper")


# ---- bench -----------------------------------------------------------------------------------------------------------


@slow
def test_bench_the_gpu_command_runs_every_part_on_a_cpu():
    printed = python("bench/gpu.py --small --steps 1 --compile none --dtype fp32")
    assert (
        printed.count("relative error") == 4 and len(re.findall(r"ours +forward \S+ ms, backward \S+ ms", printed)) == 4
    )
    assert len(re.findall(r"FlexAttention +forward \S+ ms", printed)) == 4 and printed.count("x as fast") == 5
