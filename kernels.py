"""Tensor maths for one device. Nothing here knows about ranks, files or flags.

    attention       dense or packed rows, causal or full, grouped KV heads
    head_loss       output head and cross-entropy, a chunk of tokens at a time; `token_logprobs` for other losses
    orthogonalize   Newton-Schulz iteration, the heart of Muon
    small layers    norms, rotary positions, the KV cache, sampling, packing
    LoRA            low-rank adapters, put around a finished model's layers
    Quantized       frozen linear layers held in 4 or 8 bits

Each Triton kernel has a twin in plain torch. The twin runs where there is no GPU, and is the one to read first.
Under TRITON_INTERPRET=1 a CPU takes the kernels too, slowly, and a debugger can step through them.
To add a kernel: write its twin, write the kernel and its launcher, and let `pick` choose between the two.

Shapes: B batch, T query tokens, S key tokens, H heads, D head size, N tokens of all rows, C width, V vocabulary.
"""

# ruff: noqa: F401, F811
from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, nn

from plaintrain.layers import LayerNorm, RMSNorm, TransposedLinear, compute_dtype, group, widen
from plaintrain.lora import LoRA, adapters_off
from plaintrain.quantized import (
    _DECADES,
    CODEBOOKS,
    DYNAMIC8,
    FP4,
    INT8,
    NF4,
    Quantized,
    _codebook,
    _new_codebook,
    _packed_sizes,
    _QuantizedMatmul,
    _uploaded_codebook,
    decode_blocks,
    dequantize,
    encode_blocks,
)

try:
    import triton
    import triton.language as tl

    jit: Callable[[Any], Any] = triton.jit
except ImportError:
    triton = None
    jit = staticmethod  # any harmless decorator: without Triton the kernels are defined but never launched

# transformers needs a PyPI package that is also called `kernels`, and this file hides it. So we lend it our name:
# its submodules are found through our __path__, and names we lack are looked up in its __init__.
if __name__ == "kernels":
    _elsewhere = [folder for folder in sys.path if not Path(folder, "kernels.py").exists()]
    _other = importlib.machinery.PathFinder.find_spec("kernels", _elsewhere)
    if _other and _other.origin and _other.submodule_search_locations:
        __path__ = list(_other.submodule_search_locations)

        def __getattr__(name: str) -> Any:
            if name.startswith("__") and name not in ("__version__", "__all__"):
                raise AttributeError(name)
            return getattr(importlib.import_module("kernels.__init__"), name)


# ---- Kernel or twin --------------------------------------------------------------------------------------------------

_verdicts: dict[tuple, bool] = {}
switched_off: set[str] = set()  # of attention, cross_entropy and gram: for these, `auto` means plain torch
interpreted: bool = triton is not None and triton.knobs.runtime.interpret  # TRITON_INTERPRET=1

# Launch options by kernel, in place of its launcher's own. `bench/gpu.py --sweep` prints the best for your card.
tuned: dict[str, dict[str, int]] = {}


def allowed(backend: str, name: str) -> str:
    return "torch" if backend == "auto" and name in switched_off else backend


def pick(kernel: Callable, twin: Callable, backend: str, like: Tensor, trial: Callable, *variant: Any) -> Callable:
    """Choose what runs on tensors `like` this one. `auto` takes the kernel on a GPU, once it has matched its twin.

    `trial(f)` runs f on a small input; `variant` is whatever else makes Triton compile a different program.
    """
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if backend == "triton" and triton is None:
        raise ValueError("backend='triton' needs the triton package; use backend='auto'")
    if backend != "auto" or not can_run_triton(like):
        return kernel if backend == "triton" else twin
    key = (kernel, like.dtype, like.device, *variant)
    if key not in _verdicts:
        try:
            with torch.autocast(like.device.type, enabled=False):  # or the twin would be rounded too
                results = trial(kernel), trial(twin)
            for ours, reference in zip(*results, strict=True):
                error = (ours.float() - reference.float()).norm() / reference.float().norm()
                if not error < (2e-3 if like.dtype == torch.float32 else 3e-2):
                    raise ArithmeticError(f"relative error {error:.1e}")
            _verdicts[key] = True
        except Exception as problem:  # compilers and drivers fail in many ways, and none should end a run
            warnings.warn(f"{kernel.__name__} failed its self-check ({problem}); using plain torch", stacklevel=2)
            _verdicts[key] = False
    return kernel if _verdicts[key] else twin


def can_run_triton(x: Tensor) -> bool:
    if interpreted and x.is_cpu:
        return x.dtype in (torch.float32, torch.float16)  # the interpreter has no bf16
    return triton is not None and x.is_cuda


def in_use(names: Iterable[str], like: Tensor) -> list[str]:
    """Those of these kernels that `auto` takes on tensors `like` this one, unless their self-check fails."""
    return [name for name in names if can_run_triton(like) and name not in switched_off]


def noise_like(like: Tensor, *shape: int) -> Tensor:
    """Input for a trial, from a generator of its own so that a self-check never moves the run's random stream."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)


# ---- Attention -------------------------------------------------------------------------------------------------------
# Every mask we need has one form: query t sees the keys in [first[t], stop[t]), and neither bound ever decreases.
# So one kernel serves causal, full and packed rows, and it finds the tiles to skip by reading two numbers.


class Mask(NamedTuple):
    first: Tensor  # (T,)
    stop: Tensor  # (T,)
    seen_by: Tensor  # (2, S): the same from the keys' side, for backward


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    dropout: float = 0.0,
    return_lse: bool = False,
    mask: Mask | None = None,
) -> Any:
    """softmax(q k^T / sqrt(D)) v, for q (B, T, H, D) and k, v (B, S, H_kv, D). Returns (B, T, H, D).

    With `cu_seqlens` (int32 offsets from 0 to T), B is 1 and each segment attends only to itself.
    With `causal` and S > T the queries are the last T positions, as when decoding with a cache.
    With `return_lse` the scores' log-sum-exp (B, H, T) comes second, and gradients flow through it too.
    `mask` is what `causal` and `cu_seqlens` come to, if `attend_within` has worked that out for all layers.
    """
    (B, T, H, D), S = q.shape, k.shape[1]
    packed = mask is not None or cu_seqlens is not None
    if k.shape != v.shape or k.shape[0] != B or k.shape[3] != D or H % k.shape[2]:
        raise ValueError(f"want q (B, T, H, D) and k, v (B, S, a divisor of H, D); got {q.shape}, {k.shape}, {v.shape}")
    if (packed and (B != 1 or S != T)) or (causal and S < T):
        raise ValueError(f"packed rows need B = 1 and S = T, and causal ones S >= T; got B={B}, T={T}, S={S}")
    if dropout and (return_lse or backend == "triton"):
        raise ValueError("only PyTorch's attention has dropout: use backend='auto' without return_lse")
    q, k, v = (x.to(compute_dtype(v)) for x in (q, k, v))
    backend = allowed(backend, "attention")

    # Dense rows stay with PyTorch until a measurement favours our kernel. Packed rows can go there a segment at a
    # time, but that reads the offsets on the host, which stalls a GPU and breaks a compiled graph.
    must_use_torch = dropout or "attention" in switched_off
    on_host_is_fine = not torch.compiler.is_compiling() and (backend == "torch" or not can_run_triton(q))
    if backend in ("auto", "torch") and not return_lse and (not packed or on_host_is_fine or must_use_torch):
        if cu_seqlens is None:
            return _sdpa(q, k, v, causal, dropout)
        return _sdpa_by_segment(q, k, v, cu_seqlens, causal, dropout)
    if mask is None:
        mask = make_mask(*key_ranges(T, S, causal, cu_seqlens, q.device), S)
    out, lse = ranged_attention(q, k, v, mask.first, mask.stop, backend, mask.seen_by)
    return (out, lse) if return_lse else out


def attend_within(cu_seqlens: Tensor | None, T: int, causal: bool = True, **options: Any) -> Attend:
    """`attention` for all the layers of one batch. A packed row's mask is made here, once."""
    if cu_seqlens is not None:
        torch._dynamo.maybe_mark_dynamic(cu_seqlens, 0)  # so that one compiled block serves any number of segments
        options["mask"] = make_mask(*key_ranges(T, T, causal, cu_seqlens, cu_seqlens.device), T)
    return functools.partial(attention, causal=causal, cu_seqlens=cu_seqlens, **options)


@torch.compiler.disable
def _sdpa_by_segment(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, causal: bool, dropout: float) -> Tensor:
    lengths = cu_seqlens.diff().tolist()
    segments = zip(*(x.split(lengths, dim=1) for x in (q, k, v)), strict=True)
    return torch.cat([_sdpa(q, k, v, causal, dropout) for q, k, v in segments], dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
    if q.numel() == 0:  # cuDNN refuses an empty batch; k and v must still get their (empty) gradients
        return q + k.sum() + v.sum()
    T, S, mask = q.shape[1], k.shape[1], None
    if causal and T != S:  # PyTorch's own causal mask would line the queries up with the first keys
        causal, mask = False, torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T) if T > 1 else None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped).transpose(1, 2)


def sdpa_wastes_bf16() -> bool:
    """On a CPU with bf16 instructions but no AMX, PyTorch's attention is as slow in bf16 as in fp32."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def attention_by_matmuls(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Full attention as the formula has it, for short rows. Unlike `attention` it rounds the scores to q's dtype."""
    q, k, v = (x.transpose(1, 2) for x in (q * q.shape[3] ** -0.5, k, v))
    return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2)


def key_ranges(T: int, S: int, causal: bool, cu_seqlens: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each query, the first key it sees and the first one after that which it does not."""
    t = torch.arange(T, dtype=torch.int32, device=device)
    if cu_seqlens is None:
        first, stop = torch.zeros_like(t), torch.full_like(t, S)
    else:
        offsets = cu_seqlens.to(t)
        segment = torch.searchsorted(offsets, t, right=True).clamp(max=len(offsets) - 1)
        first, stop = offsets[segment - 1], offsets[segment]
    return first, t + (S - T + 1) if causal else stop


def make_mask(first: Tensor, stop: Tensor, S: int) -> Mask:
    """Key s is seen by the queries with first <= s < stop, which is again one range."""
    keys = torch.arange(S, dtype=torch.int32, device=first.device)
    seen_by = [torch.searchsorted(bound, keys, right=True, out_int32=True) for bound in (stop, first)]
    return Mask(first, stop, torch.stack(seen_by))


@torch.library.custom_op(f"{__name__.replace('.', '_')}::attention", mutates_args=())
def ranged_attention(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, backend: str, seen_by: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. A query that sees no key gets zeros and a huge negative number."""

    def trial(forward: Callable) -> tuple[Tensor, ...]:
        return forward(*_trial_inputs(q, k))

    forward = pick(attention_forward_triton, attention_forward_twin, backend, q, trial, q.shape[2:], k.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return forward(q, k, v, first, stop)


@torch.library.custom_op(f"{__name__.replace('.', '_')}::attention_grads", mutates_args=())
def ranged_attention_grads(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor, delta: Tensor,
    backend: str, seen_by: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    def trial(backward: Callable) -> tuple[Tensor, ...]:
        inputs = _trial_inputs(q, k)
        out, lse = attention_forward_twin(*inputs)
        return backward(*inputs, out, lse, torch.ones_like(lse))

    backward = pick(attention_backward_triton, attention_backward_twin, backend, q, trial, q.shape[2:], k.shape[2])
    if backward is attention_backward_triton:  # the twin walks the queries alone
        backward = functools.partial(backward, seen_by=seen_by)
    with torch.autocast(q.device.type, enabled=False):
        return backward(q, k, v, first, stop, dout, lse, delta)


def _trial_inputs(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    T, H, H_kv = 400, q.shape[2], k.shape[2]
    qkv = noise_like(q, 1, T, H + 2 * H_kv, q.shape[3]).split([H, H_kv, H_kv], dim=2)
    return *qkv, *key_ranges(T, T, True, torch.tensor([0, 37, T]), q.device)


def _attention_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    B, T, H, _D = q.shape
    return q.new_empty(q.shape), q.new_empty((B, H, T), dtype=torch.promote_types(q.dtype, torch.float32))


def _attention_save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:5], inputs[6], *output)
    ctx.backend = inputs[5]


def _attention_backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple:
    *inputs, seen_by, out, lse = ctx.saved_tensors
    # d scores = p * (dp - delta), where delta is one number a query. The gradient of lse only shifts it.
    delta = (widen(dout) * widen(out)).sum(-1).transpose(1, 2) - dlse  # (B, H, T)
    grads = ranged_attention_grads(*inputs, dout, lse, delta, ctx.backend, seen_by)
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


ranged_attention.register_fake(_attention_outputs)
ranged_attention.register_autograd(_attention_backward, setup_context=_attention_save)
ranged_attention_grads.register_fake(lambda q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))


def _score_tiles(q: Tensor, k: Tensor, first: Tensor, stop: Tensor, rows: int = 128) -> Any:
    """Yield (queries, keys, masked scores (B, H, queries, keys)), over just the keys these queries can see."""
    firsts, stops = first.tolist(), stop.tolist()
    for start in range(0, len(firsts), rows):
        t = slice(start, min(start + rows, len(firsts)))
        s = slice(firsts[t.start], stops[t.stop - 1])
        keys = torch.arange(s.start, s.stop, device=q.device)
        hidden = (keys < first[t, None]) | (keys >= stop[t, None])
        yield t, s, (q[:, :, t] @ k[:, :, s].mT).mul_(q.shape[-1] ** -0.5).masked_fill_(hidden, -math.inf)


def _heads_first(H: int, *tensors: Tensor) -> list[Tensor]:
    return [widen(x).transpose(1, 2).repeat_interleave(H // x.shape[2], dim=1) for x in tensors]  # (B, H, T, D)


def attention_forward_twin(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _attention_outputs(q)
    q, k, v = _heads_first(q.shape[2], q, k, v)
    for t, s, scores in _score_tiles(q, k, first, stop):
        lse[:, :, t] = scores.logsumexp(-1).clamp(min=-1e30)
        out[:, t] = ((scores - lse[:, :, t, None]).exp_() @ v[:, :, s]).transpose(1, 2)
    return out, lse


def attention_backward_twin(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor, delta: Tensor
) -> tuple[Tensor, ...]:
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q, k, v, dout = _heads_first(q.shape[2], q, k, v, dout)
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
    for t, s, scores in _score_tiles(q, k, first, stop):
        p = (scores - lse[:, :, t, None]).exp_()
        dscores = p * (dout[:, :, t] @ v[:, :, s].mT - delta[:, :, t, None]) * q.shape[-1] ** -0.5
        dq[:, :, t] = dscores @ k[:, :, s]
        dk[:, :, s] += dscores.mT @ q[:, :, t]
        dv[:, :, s] += p.mT @ dout[:, :, t]
    dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dk, dv))  # a KV head collects from its query heads
    return tuple(x.transpose(1, 2).to(dtype).contiguous() for x in (dq, dk, dv))


# ---- Attention in Triton ---------------------------------------------------------------------------------------------
# FlashAttention-2 (arXiv 2307.08691). A program owns OWN rows of one head and walks the other side STEP rows at a
# time. Nobody else writes its rows, so there are no atomics and the results repeat bit for bit.
# Scores are kept in base 2, because exp2 is the instruction the hardware has.


@jit
def _tile(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor, D: tl.constexpr,
    D_PAD: tl.constexpr,
) -> tuple:  # fmt: skip
    """Pointers to x[batch, rows, head, :] and the mask of those that exist. 64-bit, as x may pass 2^31 elements."""
    d = tl.arange(0, D_PAD)
    x += tl.program_id(2).to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return x + rows.to(tl.int64)[:, None] * strides[1] + d[None, :], (rows < count)[:, None] & (d < D)[None, :]


@jit
def _load(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor, D: tl.constexpr,
    D_PAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, exists = _tile(x, strides, head, rows, count, D, D_PAD)
    return tl.load(pointers, exists, other=0.0)


@jit
def _store(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor, value: tl.tensor,
    D: tl.constexpr,
) -> None:  # fmt: skip
    pointers, exists = _tile(x, strides, head, rows, count, D, value.shape[1])
    tl.store(pointers, value.to(x.dtype.element_ty), exists)


@jit
def _ranges(First: tl.tensor, Stop: tl.tensor, rows: tl.tensor, count: tl.tensor, STEP: tl.constexpr) -> tuple:
    """What these rows see, and the walk over it in three legs: a masked edge, tiles all rows see whole, an edge."""
    first, stop = tl.load(First + tl.minimum(rows, count - 1)), tl.load(Stop + tl.minimum(rows, count - 1))
    start = tl.min(first)
    inner_start = start + tl.cdiv(tl.max(first) - start, STEP) * STEP
    inner_stop = inner_start + tl.maximum(tl.min(stop) - inner_start, 0) // STEP * STEP
    return first[:, None], stop[:, None], (start, inner_start, inner_stop, tl.max(stop))


@jit
def _forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Lse: tl.tensor, First: tl.tensor, Stop: tl.tensor,
    sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, so: tl.tuple, T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr,
    SCALE: tl.constexpr, D: tl.constexpr, D_PAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    t = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN + tl.arange(0, OWN)  # late queries have most work: go first
    first, stop, legs = _ranges(First, Stop, t, T, STEP)
    q = _load(Q, sq, head, t, T, D, D_PAD)
    top = tl.full([OWN], -1e30, tl.float32)  # largest score so far; finite, so a fully masked tile gives 0, not NaN
    total = tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, D_PAD], tl.float32)
    for leg in tl.static_range(3):
        for start in range(legs[leg], legs[leg + 1], STEP):
            s = start + tl.arange(0, STEP)
            k = _load(K, sk, head // GROUP, s, S, D, D_PAD)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * 1.4426950408889634)
            if leg != 1:
                scores = tl.where((s[None, :] >= first) & (s[None, :] < stop), scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            p, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            v = _load(V, sv, head // GROUP, s, S, D, D_PAD)
            out = tl.dot(p.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
            top, total = new_top, total * shrink + tl.sum(p, 1)
    total = tl.maximum(total, 1e-30)  # 0 if the query saw no key
    _store(Out, so, head, t, T, out / total[:, None], D)
    row = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * T
    tl.store(Lse + row + t, (top + tl.log2(total)) * 0.6931471805599453, t < T)


@jit
def _dq_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, DQ: tl.tensor,
    First: tl.tensor, Stop: tl.tensor, sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, sdo: tl.tuple, sdq: tl.tuple,
    T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr, D_PAD: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    t = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN + tl.arange(0, OWN)
    first, stop, legs = _ranges(First, Stop, t, T, STEP)
    q, dout = _load(Q, sq, head, t, T, D, D_PAD), _load(DOut, sdo, head, t, T, D, D_PAD)
    row = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * T
    lse, delta = tl.load(Lse + row + t, t < T, other=0.0), tl.load(Delta + row + t, t < T, other=0.0)
    dq = tl.zeros([OWN, D_PAD], tl.float32)
    for leg in tl.static_range(3):
        for start in range(legs[leg], legs[leg + 1], STEP):
            s = start + tl.arange(0, STEP)
            k, v = _load(K, sk, head // GROUP, s, S, D, D_PAD), _load(V, sv, head // GROUP, s, S, D, D_PAD)
            p = tl.exp2((tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE - lse[:, None]) * 1.4426950408889634)
            if leg != 1:
                p = tl.where((s[None, :] >= first) & (s[None, :] < stop), p, 0.0)
            dscores = p * (tl.dot(dout, tl.trans(v), input_precision="ieee") - delta[:, None])
            dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    _store(DQ, sdq, head, t, T, dq * SCALE, D)


@jit
def _dkv_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, DK: tl.tensor,
    DV: tl.tensor, First: tl.tensor, Stop: tl.tensor, sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, sdo: tl.tuple,
    sdk: tl.tuple, T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr,
    D_PAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, s = tl.program_id(1), tl.program_id(0) * OWN + tl.arange(0, OWN)
    first, stop, legs = _ranges(First, Stop, s, S, STEP)  # here: the queries that see each key
    k, v = _load(K, sk, kv_head, s, S, D, D_PAD), _load(V, sv, kv_head, s, S, D, D_PAD)
    dk, dv = tl.zeros([OWN, D_PAD], tl.float32), tl.zeros([OWN, D_PAD], tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        row = (tl.program_id(2) * tl.num_programs(1) * GROUP + head).to(tl.int64) * T
        for leg in tl.static_range(3):
            for start in range(legs[leg], legs[leg + 1], STEP):
                t = start + tl.arange(0, STEP)
                q, dout = _load(Q, sq, head, t, T, D, D_PAD), _load(DOut, sdo, head, t, T, D, D_PAD)
                lse, delta = tl.load(Lse + row + t, t < T, other=0.0), tl.load(Delta + row + t, t < T, other=0.0)
                scores = tl.dot(k, tl.trans(q), input_precision="ieee") * SCALE  # (keys, queries)
                p = tl.exp2((scores - lse[None, :]) * 1.4426950408889634)
                if leg != 1:
                    p = tl.where((t[None, :] >= first) & (t[None, :] < stop), p, 0.0)
                dv = tl.dot(p.to(dout.dtype), dout, dv, input_precision="ieee")
                dscores = p * (tl.dot(v, tl.trans(dout), input_precision="ieee") - delta[None, :])
                dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")
    _store(DK, sdk, kv_head, s, S, dk * SCALE, D)
    _store(DV, sdk, kv_head, s, S, dv, D)


def _launch_attention(name: str, owned: Tensor, step: int, tensors: list[Tensor], strided: list[Tensor]) -> None:
    """One program for each tile of rows, head and batch entry of `owned`. `tensors` opens with q and k."""
    kernel = {"forward": _forward_kernel, "dq": _dq_kernel, "dkv": _dkv_kernel}[name]
    (B, rows, heads, D), q, k = owned.shape, tensors[0], tensors[1]
    if D > 128 or q.dtype == torch.float64:
        raise ValueError(f"the Triton kernel takes head sizes up to 128, in fp32 or less; got {D} in {q.dtype}")
    own, step = (32, 32) if q.dtype == torch.float32 else (128, step)  # sized to fit registers and shared memory
    options = {"OWN": own, "STEP": step, "num_warps": 8, "num_stages": 2 if D > 64 else 3} | tuned.get(name, {})
    kernel[(triton.cdiv(rows, options["OWN"]), heads, B)](
        *tensors, *(x.stride()[:3] for x in strided), q.shape[1], k.shape[1],
        GROUP=q.shape[2] // k.shape[2], SCALE=D**-0.5, D=D, D_PAD=max(16, triton.next_power_of_2(D)), **options,
    )  # fmt: skip


def _rows_contiguous(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def attention_forward_triton(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = _rows_contiguous(q, k, v)
    out, lse = _attention_outputs(q)
    _launch_attention("forward", q, 64, [q, k, v, out, lse, first, stop], [q, k, v, out])
    return out, lse


def attention_backward_triton(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor, delta: Tensor,
    seen_by: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs, per_query = _rows_contiguous(q, k, v, dout), [lse.contiguous(), delta.contiguous()]
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _launch_attention("dq", q, 32, [*inputs, *per_query, dq, first, stop], [*inputs, dq])
    if seen_by is None:
        seen_by = make_mask(first, stop, k.shape[1]).seen_by
    step = 32 if k.shape[3] <= 64 else 16
    _launch_attention("dkv", k, step, [*inputs, *per_query, dk, dv, *seen_by.contiguous()], [*inputs, dk])
    return dq, dk, dv


# ---- Head and loss ---------------------------------------------------------------------------------------------------
# All logits at once are the largest tensor of a step (N x V), and their gradient is just softmax - one_hot. So each
# chunk's logits turn into their gradient on the spot and go back through the head before the next chunk is made.


def head_loss(
    x: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    softcap: float = 0.0,
    chunk: int | None = None,
    backend: str = "auto",
    padded_size: int | None = None,
) -> Tensor:
    """sum(weights * cross_entropy(x @ head.T, targets)), for x (N, C), head (V, C), targets and weights (N,).

    Keep the weights near 1 and divide the result: the gradient is made here, before an fp16 loss scale is known.
    `softcap` squashes logits to softcap * tanh(logits / softcap). `chunk` is the tokens whose logits exist at once.
    `padded_size` is the width of the head's matmuls; what lies past V is masked.
    """
    wanted = [torch.is_grad_enabled() and t.requires_grad for t in (x, head)]
    options = softcap, chunk or 0, compute_dtype(x), *wanted, allowed(backend, "cross_entropy"), padded_size or 0
    return _head_loss(x, head, targets, weights, *options)[0]


def token_logprobs(
    x: Tensor, head: Tensor, targets: Tensor, *, softcap: float = 0.0, chunk: int | None = None
) -> Tensor:
    """log p(target) for each token, (N,), for any loss that needs just that. One more pass through the head."""
    options = softcap, chunk or 0, compute_dtype(x)
    return _TokenLogprobs.apply(x, head, targets, options, allowed("auto", "cross_entropy"))


class _TokenLogprobs(torch.autograd.Function):
    """Each token's weight in the loss is known only in backward, so the logits are made again there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, options: tuple, backend: str) -> Tensor:
        ctx.save_for_backward(x, head, targets)
        ctx.options, ctx.backend = options, backend
        return -_head_loss(x, head, targets, x.new_ones(len(x)), *options, False, False, backend, 0)[3]

    @staticmethod
    def backward(ctx: Any, dlogp: Tensor) -> tuple:
        wanted = ctx.needs_input_grad[:2]
        grads = _head_loss(*ctx.saved_tensors, -dlogp, *ctx.options, *wanted, ctx.backend, 0)[1:3]
        return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), None, None, None


def default_chunk(V: int, on_gpu: bool) -> int:
    """A power of two, so that it usually divides a batch and leaves no thin last chunk."""
    return max(1, 2 ** (28 if on_gpu else 25) >> (V - 1).bit_length())


@torch.library.custom_op(f"{__name__.replace('.', '_')}::head_loss", mutates_args=())
def _head_loss(
    x: Tensor, head: Tensor, targets: Tensor, weights: Tensor, softcap: float, chunk: int, dtype: torch.dtype,
    want_dx: bool, want_dhead: bool, backend: str, padded_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The weighted sum, its gradients, and each token's own loss."""
    loss, dx, dhead, losses = _head_loss_outputs(x, head, targets, weights, softcap, chunk, dtype, want_dx, want_dhead)
    V, head, chunk = len(head), head.to(dtype), chunk or default_chunk(len(head), x.is_cuda)
    # Tensor cores and a CPU's bf16 matmuls want round sizes. Padding this copy keeps the padding out of checkpoints.
    if (x.is_cuda or can_run_triton(head) or dtype == torch.bfloat16) and not padded_size:
        padded_size = 64 * math.ceil(V / 64)
    if padded_size > V:
        head = F.pad(head, (0, 0, 0, padded_size - V))

    def trial(function: Callable) -> tuple[Tensor, ...]:
        logits = 3 * noise_like(head, 8, len(head))
        return function(logits, torch.arange(8, device=x.device) % V, V, softcap), logits

    cross_entropy_ = pick(cross_entropy_triton, cross_entropy_twin, backend, head, trial, V, softcap)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            logits = x[rows].to(dtype) @ head.T  # (chunk, V)
            losses[rows] = cross_entropy_(logits, targets[rows], V, softcap)
            loss += (losses[rows] * weights[rows]).sum()
            # `logits` now holds its own gradient. The weights go on the narrow side, which saves a pass over it.
            if want_dx:
                dx[rows] = (logits @ head) * weights[rows, None]
            if want_dhead:
                weighted = (x[rows] * weights[rows, None]).to(dtype)
                if dtype == dhead.dtype:
                    dhead.addmm_(logits[:, :V].T, weighted)
                else:
                    dhead += (logits.T @ weighted)[:V]
            del logits  # or it would still be there while the next chunk's are made
    return loss, dx, dhead, losses


def _head_loss_outputs(x: Tensor, head: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    wide, (want_dx, want_dhead) = torch.promote_types(x.dtype, torch.float32), rest[5:7]
    shapes = (), x.shape if want_dx else (0,), head.shape if want_dhead else (0,), x.shape[:1]
    return tuple(x.new_zeros(shape, dtype=wide) for shape in shapes)


def _head_loss_save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*output[1:3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _head_loss_backward(ctx: Any, dloss: Tensor, *_: Any) -> tuple:
    grads = [grad * dloss if ctx.needs_input_grad[i] else None for i, grad in enumerate(ctx.saved_tensors)]
    return *grads, *[None] * 9


_head_loss.register_fake(_head_loss_outputs)
_head_loss.register_autograd(_head_loss_backward, setup_context=_head_loss_save)


def soft_cap(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def cross_entropy_twin(logits: Tensor, targets: Tensor, V: int, softcap: float) -> Tensor:
    """Return each row's loss over its first V columns, and overwrite `logits` with the gradient of that loss."""
    losses = []
    rows = max(1, 2**19 // V) if logits.is_cpu else len(logits)  # a CPU is fastest on slices that stay in its cache
    for part, target in zip(logits[:, :V].split(rows), targets[:, None].split(rows), strict=True):
        z = soft_cap(widen(part), softcap)
        logp = z.log_softmax(-1)
        losses.append(-logp.gather(1, target))
        grad = logp.exp_().scatter_(1, target, torch.expm1(-losses[-1]))
        part.copy_(grad.mul_(1 - (z / softcap) ** 2) if softcap else grad)
    logits[:, V:] = 0
    return torch.cat(losses)[:, 0]


@jit
def _capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    z = logits.to(tl.float32)
    if SOFTCAP != 0:
        z = SOFTCAP * (2 * tl.sigmoid(z * (2 / SOFTCAP)) - 1)  # tanh
    return z


@jit
def _cross_entropy_kernel(
    Logits: tl.tensor, Targets: tl.tensor, Losses: tl.tensor, V: tl.tensor, width: tl.tensor, SOFTCAP: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)  # a chunk may pass 2^31 logits
    Logits += row * width
    target = tl.load(Targets + row)
    top, total, picked = -1e30, 0.0, 0.0
    for start in range(0, V, STEP):
        v = start + tl.arange(0, STEP)
        z = tl.where(v < V, _capped(tl.load(Logits + v, v < width, other=0.0), SOFTCAP), -float("inf"))
        new_top = tl.maximum(top, tl.max(z))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
        picked += tl.sum(tl.where(v == target, z, 0.0))
    lse = top + tl.log(total)
    tl.store(Losses + row, lse - picked)
    for start in range(0, width, STEP):
        v = start + tl.arange(0, STEP)
        z = _capped(tl.load(Logits + v, v < width, other=0.0), SOFTCAP)
        grad = tl.exp(z - lse) - tl.where(v == target, 1.0, 0.0)
        if SOFTCAP != 0:
            grad *= 1 - z * z / (SOFTCAP * SOFTCAP)
        tl.store(Logits + v, tl.where(v < V, grad, 0.0).to(Logits.dtype.element_ty), v < width)


def cross_entropy_triton(logits: Tensor, targets: Tensor, V: int, softcap: float) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    options = {"STEP": 4096, "num_warps": 8} | tuned.get("cross_entropy", {})
    _cross_entropy_kernel[(len(logits),)](logits, targets.contiguous(), losses, V, logits.shape[1], softcap, **options)
    return losses


# ---- Newton-Schulz ---------------------------------------------------------------------------------------------------


def orthogonalize(G: Tensor, steps: int = 5, *, dtype: torch.dtype | None = None, backend: str = "auto") -> Tensor:
    """Push every singular value of each matrix in G (count, rows, cols) towards 1, keeping the singular vectors.

    The coefficients are Keller Jordan's. They give up convergence for speed: values settle between 0.68 and 1.13.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = G.shape[1] > G.shape[2]
    X = G.mT if tall else G  # so that X X^T is the smaller square
    X = (X / (widen(X).norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype or G.dtype).contiguous()
    backend, is_wide = allowed(backend, "gram"), X.shape[2] >= 2 * X.shape[1]
    while steps:
        A = _gram(X, None, 1.0, 0.0, backend)
        P, gain, steps = _gram(A, A, c, b, backend), a, steps - 1  # a step is X <- (a + P) X, with P = bA + cA^2
        if is_wide and steps:
            # The next step can be worked out on the small squares, and both applied to X at once (Gram Newton-Schulz,
            # Zhang, Amsel, Chen and Dao). More than two at a time would let rounding errors in A grow.
            # All these squares are polynomials in A, so their products are symmetric too.
            A = _gram(P, A, 1.0, a, backend, A)
            A = _gram(A, A, 1.0, a, backend, P)  # X X^T as it is after the first step
            Q = _gram(A, A, c, b, backend)
            P, gain, steps = _gram(Q, P + Q, 1.0, a, backend, P), a * a, steps - 1  # (a + Q)(a + P) = a^2 + this
        X = torch.baddbmm(X, P, X, beta=gain)
    return X.mT if tall else X


@torch.library.custom_op(f"{__name__.replace('.', '_')}::gram", mutates_args=())
def _gram(X: Tensor, add: Tensor | None, alpha: float, beta: float, backend: str, Y: Tensor | None = None) -> Tensor:
    def trial(function: Callable) -> list[Tensor]:
        x = noise_like(X, 2, 272, 80) / 8
        return [function(x, None if add is None else x @ x.mT, alpha, beta, Y=2 * x)]

    return pick(gram_triton, gram_twin, backend, X, trial, add is None)(X, add, alpha, beta, Y=Y)


_gram.register_fake(lambda X, *_: X.new_empty(len(X), X.shape[1], X.shape[1]))


def gram_twin(
    X: Tensor, add: Tensor | None, alpha: float, beta: float, band: int = 192, Y: Tensor | None = None
) -> Tensor:
    """alpha * X Y^T + beta * add, where Y is X unless given. Both terms must be symmetric: half is just mirrored."""
    out, Y = X.new_empty(len(X), X.shape[1], X.shape[1]), X if Y is None else Y
    addends, beta = (out, 0) if add is None else (add, beta)  # with a beta of 0 they are not read
    if X.shape[1] <= band or not X.is_cpu:  # there, many small calls would cost more than they save
        return torch.baddbmm(addends, X, Y.mT, alpha=alpha, beta=beta)
    for x, y, addend, square in zip(X, Y, addends, out, strict=True):  # a batched matmul would copy each slice
        for start in range(0, len(x), band):
            cols, below = slice(start, start + band), slice(start, None)
            part = torch.addmm(addend[below, cols], x[below], y[cols].T, alpha=alpha, beta=beta)
            square[below, cols], square[cols, start + band :] = part, part[band:].T
    return out


@jit
def _gram_kernel(
    X: tl.tensor, Y: tl.tensor, Add: tl.tensor, Out: tl.tensor, rows: tl.tensor, cols: tl.tensor, alpha: tl.tensor,
    beta: tl.tensor, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # The result is symmetric, so only tiles on and below the diagonal are computed: half the work of a matmul.
    if tl.program_id(1) > tl.program_id(0):
        return
    matrix = tl.program_id(2).to(tl.int64) * rows
    i, j = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, cols, STEP):
        c = start + tl.arange(0, STEP)
        left = tl.load(X + matrix * cols + (i * cols + c[None, :]), (i < rows) & (c[None, :] < cols), other=0.0)
        right = tl.load(Y + matrix * cols + (j * cols + c[:, None]), (j < rows) & (c[:, None] < cols), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    total *= alpha
    exists = (i < rows) & (j < rows)
    if Add is not None:
        total += beta * tl.load(Add + matrix * rows + (i * rows + j), exists, other=0.0).to(tl.float32)
    out = total.to(Out.dtype.element_ty)
    tl.store(Out + matrix * rows + (i * rows + j), out, exists)
    if tl.program_id(1) < tl.program_id(0):
        tl.store(Out + matrix * rows + (j * rows + i), out, exists)


def gram_triton(X: Tensor, add: Tensor | None, alpha: float, beta: float, Y: Tensor | None = None) -> Tensor:
    count, rows, cols = X.shape
    inputs = [x if x is None else x.contiguous() for x in (X, X if Y is None else Y, add)]
    out, (tile, step) = X.new_empty(count, rows, rows), (64, 32) if X.dtype == torch.float32 else (128, 64)
    options = {"TILE": tile, "STEP": step, "num_warps": 8, "num_stages": 3} | tuned.get("gram", {})
    tiles = triton.cdiv(rows, options["TILE"])
    _gram_kernel[(tiles, tiles, count)](*inputs, out, rows, cols, alpha, beta, **options)
    return out


# ---- Small layers ----------------------------------------------------------------------------------------------------

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, k, v) -> out; it already knows the mask and the cache


def rope_table(positions: Tensor, dim: int, theta: float) -> Tensor:
    """Cosines and sines for rotary positions (arXiv 2104.09864): (..., T) -> (2, ..., T, 1, dim / 2)."""
    frequencies = 1 / theta ** (torch.arange(0, dim, 2, device=positions.device) / dim)
    angles = positions[..., None, None].float() * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) of x (B, T, H, D) by its angle."""
    (cos, sin), (a, b) = rope, x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class KVCache:
    """An `Attend` for one layer that remembers keys and values, so each new token costs one row of attention."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.length == 0:
            self.k, self.v = v.new_empty(2, len(v), self.capacity, *v.shape[2:])
        start, self.length = self.length, self.length + k.shape[1]
        self.k[:, start : self.length], self.v[:, start : self.length] = k, v
        return attention(q, self.k[:, : self.length], self.v[:, : self.length], causal=True)

    def branch(self, rows: int) -> None:
        """Let this many rows go on from the one that has been read so far."""
        self.k, self.v = (x.expand(rows, -1, -1, -1).contiguous() for x in (self.k, self.v))


def sample_tokens(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> list[int]:
    """Draw from each row of logits (B, V). Temperature 0 takes the likeliest token; top_k 0 keeps them all."""
    if temperature == 0:
        return logits.argmax(1).tolist()
    best, ids = logits.float().topk(min(top_k or logits.shape[1], logits.shape[1]))
    drawn = torch.multinomial((best / temperature).softmax(1).cpu(), 1, generator=generator)
    return ids.gather(1, drawn.to(ids.device))[:, 0].tolist()


def sample_token(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    return sample_tokens(logits[None], temperature, top_k, generator)[0]


def pack(lengths: list[int], capacity: int, window: int) -> list[list[int]]:
    """Group items into rows of at most `capacity` tokens. An item longer than that gets a row to itself.

    A row takes the oldest item, then each of the next `window` that still fits, so the order is roughly kept.
    """
    rows, arrivals = [], iter(range(len(lengths)))
    waiting: list[int] = []
    while waiting := waiting + list(itertools.islice(arrivals, window - len(waiting))):
        row, left, room = waiting[:1], list[int](), capacity - lengths[waiting[0]]
        for item in waiting[1:]:
            fits = lengths[item] <= room
            (row if fits else left).append(item)
            room -= lengths[item] * fits
        rows.append(row)
        waiting = left
    return rows


# ---- Low-rank adapters -----------------------------------------------------------------------------------------------


# ---- Quantised linears -----------------------------------------------------------------------------------------------
