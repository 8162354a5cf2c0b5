"""kernels.py against float64 and the libraries."""

import ast
import importlib
import math
import re
import subprocess
import sys
import tempfile
import types
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import kernels
from plaintrain import backends

from helpers import DEVICE, attention_in_float64, needs_triton, python, relative_error, slow

# ---- Attention -------------------------------------------------------------------------------------------------------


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


def test_kernels_reference_builds_no_square_mask_for_packed_rows():
    q, offsets = torch.randn(1, 2048, 1, 16), torch.arange(0, 2049, 64, dtype=torch.int32)
    ranges = kernels.key_ranges(2048, 2048, True, offsets, q.device)
    with LargestTensor() as largest:
        out, lse = kernels.attention_forward_reference(q, q, q, *ranges)
        kernels.attention_backward_reference(q, q, q, *ranges, out, lse, lse)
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


# ---- Head and loss, Newton-Schulz, compiling -------------------------------------------------------------------------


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
    seen, reference = [], kernels.cross_entropy_reference
    monkeypatch.setattr(kernels, "cross_entropy_reference", lambda z, *rest: seen.append(len(z)) or reference(z, *rest))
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
def test_kernels_that_fail_their_self_check_give_way_to_the_reference(monkeypatch, fault):
    monkeypatch.setattr(backends, "can_run_triton", lambda x: True)
    x, reference, sound = torch.ones(3), lambda x: [x], lambda x: [x * 1]
    with pytest.warns(UserWarning, match="self-check"):
        assert backends.choose(fault, reference, "auto", x, lambda f: f(x)) is reference
    assert backends.choose(sound, reference, "auto", x, lambda f: f(x)) is sound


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
        return python(["-c", f"import test_kernels as t; t.print_compiler_report({arch})"], TRITON_INTERPRET="0")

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


# ---- As the papers have them -----------------------------------------------------------------------------------------


def test_kernels_attention_equals_the_plain_form():
    q, k, v = torch.randn(3, 1, 50, 2, 8, dtype=torch.float64)
    visible = torch.block_diag(torch.ones(20, 20), torch.ones(30, 30)).tril().bool()
    offsets = torch.tensor([0, 20, 50], dtype=torch.int32)
    fast, _ = kernels.attention(q, k, v, causal=True, cu_seqlens=offsets, return_lse=True)
    assert_close(fast, kernels.plain_attention(q, k, v, visible))


def test_kernels_head_loss_equals_the_plain_form():
    x, head = (torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (11, 30))
    inputs = x, head, torch.randint(30, [11]), torch.rand(11).double()
    losses = kernels.head_loss(*inputs, chunk=4), kernels.plain_head_loss(*inputs)
    assert_close(*[(loss, *torch.autograd.grad(loss, (x, head))) for loss in losses])


@pytest.mark.parametrize("steps", [1, 4, 5])
@pytest.mark.parametrize("shape", [(8, 8), (8, 40), (40, 8)])
def test_kernels_orthogonalize_equals_the_plain_form(shape, steps):
    G = torch.randn(2, *shape, dtype=torch.float64)
    assert_close(kernels.orthogonalize(G, steps), kernels.plain_orthogonalize(G, steps))


def test_kernels_a_mask_of_ones_own_is_honoured():
    q, k, v = torch.randn(3, 1, 12, 2, 8, dtype=torch.float64)
    stop = torch.arange(1, 13, dtype=torch.int32)
    window = kernels.make_mask((stop - 4).clamp(min=0), stop, 12)
    visible = torch.ones(12, 12).tril().triu(-3).bool()
    assert_close(kernels.attention(q, k, v, mask=window), kernels.plain_attention(q, k, v, visible))


def test_kernels_keep_their_plumbing_when_pypis_package_has_a_module_of_that_name(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("from .backends import theirs")
    (tmp_path / "kernels/backends.py").write_text("theirs = 7")
    with mock.patch.object(kernels, "__path__", [str(tmp_path / "kernels")], create=True), mock.patch.dict(sys.modules):
        sys.modules.pop("kernels.backends", None)
        assert importlib.import_module("kernels.backends").theirs == 7
    assert kernels.backends is backends


def test_kernels_keeps_its_own_names_when_a_module_of_the_package_of_that_name_is_imported(monkeypatch):
    if not hasattr(kernels, "__path__"):
        pytest.skip("needs PyPI's kernels")
    monkeypatch.setattr(kernels, "backends", types.ModuleType("kernels.backends"))
    assert kernels.backends is backends
