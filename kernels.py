"""Tensor maths for one device. Nothing here knows about ranks, files or flags.

    attention       dense or packed, causal or full, with grouped KV heads
    head_loss       output head and cross-entropy, a chunk of tokens at a time
    orthogonalize   Newton-Schulz iteration, the heart of Muon
    and last        rotary positions, the KV cache, and packing

Each of the first three appears as its paper has it (`plain_...`, for reading), and then fast.
The fast forms' inner steps, `attention_*`, `cross_entropy_*` and `gram_*`, each come in torch
(`_reference`) and in Triton (`_triton`). A GPU takes the Triton kernel once it has matched its
reference. Under TRITON_INTERPRET=1 a CPU does too, and a debugger can step through it.
To add a kernel: write its reference, the kernel and its launcher, and call `backends.choose`.

Shapes: B batch, T queries, S keys, H heads, D head size, N tokens in all, C width, V vocabulary.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor

try:
    from plaintrain import backends, namesake
    from plaintrain.layers import compute_dtype, widen
    from plaintrain.messages import give_way
except ImportError:
    folder = Path(__file__).parent
    print(f"error: copy the plaintrain/ folder to {folder} too, or install plaintrain", file=sys.stderr)
    raise SystemExit(2) from None

try:
    import triton
    import triton.language as tl

    jit: Callable[[Any], Any] = triton.jit
except ImportError:
    triton = None
    jit = staticmethod  # any harmless decorator: the kernels are then defined, but never launched

OPERATORS = __name__.replace(".", "_")  # the namespace of our custom operators
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, k, v) -> out; it knows the mask already

# Launch options by kernel, in place of its own. `bench/gpu.py --sweep` prints your card's best.
tuned: dict[str, dict[str, int]] = {}


# ---- Attention -----------------------------------------------------------------------------------


def plain_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """softmax(q k^T / sqrt(D)) v (arXiv 1706.03762). `visible` (T, S) says who sees whom."""
    q = q * q.shape[3] ** -0.5
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, tokens, D)
    scores = q @ k.mT  # (B, H, T, S): the memory that the forms below do without
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    out = scores.softmax(-1) @ v
    return out.transpose(1, 2)  # (B, T, H, D)


class Mask(NamedTuple):
    """Query t sees the keys in [first[t], stop[t]), and neither bound ever decreases.

    Causal, full and packed masks all have this form, so two numbers tell which tiles to skip.
    """

    first: Tensor  # (T,)
    stop: Tensor  # (T,)
    seen_by: Tensor  # (2, S): the same from the keys' side, for backward


def key_ranges(T: int, S: int, causal: bool, cu_seqlens: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """A Mask's `first` and `stop`."""
    t = torch.arange(T, dtype=torch.int32, device=device)
    if cu_seqlens is None:
        first = torch.zeros_like(t)
        stop = torch.full_like(t, S)
    else:
        offsets = cu_seqlens.to(t)
        segment = torch.searchsorted(offsets, t, right=True).clamp(max=len(offsets) - 1)
        first = offsets[segment - 1]
        stop = offsets[segment]
    if causal:
        stop = t + (S - T + 1)
    return first, stop


def make_mask(first: Tensor, stop: Tensor, S: int) -> Mask:
    """Key s is seen by the queries with first <= s < stop, which is again one range."""
    keys = torch.arange(S, dtype=torch.int32, device=first.device)
    first_query = torch.searchsorted(stop, keys, right=True, out_int32=True)
    stop_query = torch.searchsorted(first, keys, right=True, out_int32=True)
    return Mask(first, stop, torch.stack([first_query, stop_query]))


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
    """`plain_attention`, fast, for q (B, T, H, D) and k, v (B, S, H_kv, D).

    With `cu_seqlens` (int32 offsets from 0 to T), B is 1 and each segment attends only to itself.
    With `causal` and S > T the queries are the last T positions, as when decoding with a cache.
    With `return_lse` the scores' log-sum-exp (B, H, T) comes second, and has a gradient too.
    `mask` is what `causal` and `cu_seqlens` come to, worked out once for all layers. Given
    without `cu_seqlens` it is a mask of your own, such as a sliding window, which replaces `causal` in every row.
    """
    packed = mask is not None or cu_seqlens is not None
    _check_shapes(q, k, v, causal, cu_seqlens is not None)
    if mask is not None and (len(mask.first), mask.seen_by.shape[1]) != (q.shape[1], k.shape[1]):
        raise ValueError(f"the mask is not one for {q.shape[1]} queries and {k.shape[1]} keys")
    needs_ours = return_lse or (mask is not None and cu_seqlens is None)
    if dropout and (needs_ours or backend == "triton"):
        raise ValueError("only PyTorch's attention has dropout, with no return_lse or mask of your own")
    q, k, v = (x.to(compute_dtype(v)) for x in (q, k, v))
    backend = backends.allowed(backend, "attention")

    if not needs_ours and _suits_sdpa(q, backend, packed, dropout):
        if cu_seqlens is None:
            return _sdpa(q, k, v, causal, dropout)
        return _sdpa_by_segment(q, k, v, cu_seqlens, causal, dropout)
    if mask is None:
        first, stop = key_ranges(q.shape[1], k.shape[1], causal, cu_seqlens, q.device)
        mask = make_mask(first, stop, k.shape[1])
    out, lse = ranged_attention(q, k, v, mask.first, mask.stop, backend, mask.seen_by)
    return (out, lse) if return_lse else out


def attend_within(cu_seqlens: Tensor | None, T: int, causal: bool = True, **options: Any) -> Attend:
    """`attention` for all the layers of one batch. A packed sequence's mask is made here, once."""
    if cu_seqlens is not None:
        if not torch.compiler.is_compiling():  # so one compiled block serves any number of segments
            torch._dynamo.maybe_mark_dynamic(cu_seqlens, 0)
        first, stop = key_ranges(T, T, causal, cu_seqlens, cu_seqlens.device)
        options["mask"] = make_mask(first, stop, T)
        if backends.has_failed(attention_forward_triton, attention_backward_triton):  # a recompute must choose alike
            options.setdefault("backend", "sdpa")
    return functools.partial(attention, causal=causal, cu_seqlens=cu_seqlens, **options)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, causal: bool, packed: bool) -> None:
    B, T, H, D = q.shape
    S = k.shape[1]
    if k.shape != v.shape or k.shape[0] != B or k.shape[3] != D or H % k.shape[2]:
        wanted = "q (B, T, H, D) and k, v (B, S, a divisor of H, D)"
        raise ValueError(f"want {wanted}; got {q.shape}, {k.shape}, {v.shape}")
    if (packed and (B != 1 or S != T)) or (causal and S < T):
        wanted = "packed rows need B = 1 and S = T, and causal ones S >= T"
        raise ValueError(f"{wanted}; got B={B}, T={T}, S={S}")


def _suits_sdpa(q: Tensor, backend: str, packed: bool, dropout: float) -> bool:
    """Whether to leave this to PyTorch's scaled_dot_product_attention."""
    if backend not in ("auto", "torch"):
        return backend == "sdpa"
    if not packed:  # until a measurement favours our kernel
        return True
    if dropout or backends.allowed("auto", "attention") == "torch":
        return True
    # A segment at a time, the host reads the offsets: that stalls a GPU and breaks a compiled graph.
    if torch.compiler.is_compiling():
        return False
    return backend == "torch" or not backends.can_run_triton(q)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
    if q.numel() == 0:  # cuDNN refuses an empty batch; k and v must still get their gradients
        return q + k.sum() + v.sum()
    T = q.shape[1]
    S = k.shape[1]
    mask = None
    if causal and T != S:  # PyTorch's own causal mask would line the queries up with the first keys
        causal = False
        if T > 1:
            mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    grouped = bool(q.shape[2] != k.shape[2])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped)
    return out.transpose(1, 2)


@torch.compiler.disable
def _sdpa_by_segment(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, causal: bool, dropout: float) -> Tensor:
    lengths = cu_seqlens.diff().tolist()
    segments = zip(*(x.split(lengths, dim=1) for x in (q, k, v)), strict=True)
    with backends.changing_shapes():
        return torch.cat([_sdpa(q, k, v, causal, dropout) for q, k, v in segments], dim=1)


# ---- Attention in tiles --------------------------------------------------------------------------
# Backward needs only each query's log-sum-exp (lse) to make the softmax again, so no scores are kept.


def attention_forward_reference(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _attention_outputs(q)
    q, k, v = _heads_first(q.shape[2], q, k, v)
    for t, s, scores in _score_tiles(q, k, first, stop):
        lse[:, :, t] = scores.logsumexp(-1).clamp(min=-1e30)
        p = (scores - lse[:, :, t, None]).exp_()
        out[:, t] = (p @ v[:, :, s]).transpose(1, 2)
    return out, lse


def attention_backward_reference(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor, delta: Tensor
) -> tuple[Tensor, ...]:
    dtype = q.dtype
    group = q.shape[2] // k.shape[2]
    q, k, v, dout = _heads_first(q.shape[2], q, k, v, dout)
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
    for t, s, scores in _score_tiles(q, k, first, stop):
        p = (scores - lse[:, :, t, None]).exp_()
        dp = dout[:, :, t] @ v[:, :, s].mT
        dscores = p * (dp - delta[:, :, t, None]) * q.shape[-1] ** -0.5
        dq[:, :, t] = dscores @ k[:, :, s]
        dk[:, :, s] += dscores.mT @ q[:, :, t]
        dv[:, :, s] += p.mT @ dout[:, :, t]
    dk = dk.unflatten(1, (-1, group)).sum(2)  # a KV head collects from its query heads
    dv = dv.unflatten(1, (-1, group)).sum(2)
    return tuple(x.transpose(1, 2).to(dtype).contiguous() for x in (dq, dk, dv))


def _heads_first(H: int, *tensors: Tensor) -> list[Tensor]:
    """(B, T, H or H_kv, D) -> (B, H, T, D), in fp32."""
    return [widen(x).transpose(1, 2).repeat_interleave(H // x.shape[2], dim=1) for x in tensors]


def _score_tiles(q: Tensor, k: Tensor, first: Tensor, stop: Tensor) -> Iterator[tuple]:
    """Yield (128 queries, the keys that any of them sees, the masked scores between the two)."""
    firsts = first.tolist()
    stops = stop.tolist()
    for start in range(0, len(firsts), 128):
        t = slice(start, min(start + 128, len(firsts)))
        s = slice(firsts[t.start], stops[t.stop - 1])
        keys = torch.arange(s.start, s.stop, device=q.device)
        hidden = (keys < first[t, None]) | (keys >= stop[t, None])
        scores = (q[:, :, t] @ k[:, :, s].mT).mul_(q.shape[-1] ** -0.5)
        yield t, s, scores.masked_fill_(hidden, -math.inf)


# As custom operators, both passes work with autograd, and torch.compile leaves them whole.


@torch.library.custom_op(f"{OPERATORS}::attention", mutates_args=())
def ranged_attention(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, backend: str, seen_by: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the lse. A query that sees no key gets zeros and a huge negative number."""

    def trial(forward: Callable) -> tuple[Tensor, ...]:
        return forward(*_trial_inputs(q, k))

    forms = (attention_forward_triton, attention_forward_reference)
    forward = backends.choose(*forms, backend, q, trial, q.shape[2:], k.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return forward(q, k, v, first, stop)


@torch.library.custom_op(f"{OPERATORS}::attention_grads", mutates_args=())
def ranged_attention_grads(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor,
    delta: Tensor, backend: str, seen_by: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    def trial(backward: Callable) -> tuple[Tensor, ...]:
        inputs = _trial_inputs(q, k)
        out, lse = attention_forward_reference(*inputs)
        return backward(*inputs, out, lse, torch.ones_like(lse))

    forms = (attention_backward_triton, attention_backward_reference)
    backward = backends.choose(*forms, backend, q, trial, q.shape[2:], k.shape[2])
    if backward is attention_backward_triton:  # the reference walks the queries alone
        backward = functools.partial(backward, seen_by=seen_by)
    with torch.autocast(q.device.type, enabled=False):
        return backward(q, k, v, first, stop, dout, lse, delta)


def _trial_inputs(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    T = 400
    heads = [q.shape[2], k.shape[2], k.shape[2]]
    qkv = backends.noise_like(q, 1, T, sum(heads), q.shape[3]).split(heads, dim=2)
    return *qkv, *key_ranges(T, T, True, torch.tensor([0, 37, T]), q.device)


def _attention_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    B, T, H = q.shape[:3]
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty((B, H, T), dtype=wide)


def _attention_save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.backend, seen_by = inputs
    ctx.save_for_backward(*tensors, seen_by, *output)


def _attention_backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple:
    *inputs, seen_by, out, lse = ctx.saved_tensors
    # dscores = p * (dp - delta), where delta is one number a query. lse's gradient only shifts it.
    delta = (widen(dout) * widen(out)).sum(-1).transpose(1, 2) - dlse  # (B, H, T)
    grads = ranged_attention_grads(*inputs, dout, lse, delta, ctx.backend, seen_by)
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


ranged_attention.register_fake(_attention_outputs)
ranged_attention.register_autograd(_attention_backward, setup_context=_attention_save)
ranged_attention_grads.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))


# ---- Attention in Triton -------------------------------------------------------------------------
# FlashAttention-2 (arXiv 2307.08691). A program owns OWN tokens of one head, and walks the other
# side STEP tokens at a time. Nobody else writes its tokens, so results repeat bit for bit.
# Scores are kept in base 2, because exp2 is the instruction that the hardware has.
# sq, sk and so on are strides. D_PAD is D, rounded up to a power of two.


@jit
def _tile(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor,
    D: tl.constexpr, D_PAD: tl.constexpr,
) -> tuple:  # fmt: skip
    """Pointers to x[batch, rows, head, :], and which exist. 64-bit, as x may pass 2^31 elements."""
    d = tl.arange(0, D_PAD)
    x += tl.program_id(2).to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    pointers = x + rows.to(tl.int64)[:, None] * strides[1] + d[None, :]
    return pointers, (rows < count)[:, None] & (d < D)[None, :]


@jit
def _load(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor,
    D: tl.constexpr, D_PAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, exists = _tile(x, strides, head, rows, count, D, D_PAD)
    return tl.load(pointers, exists, other=0.0)


@jit
def _store(
    x: tl.tensor, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, count: tl.tensor,
    value: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    pointers, exists = _tile(x, strides, head, rows, count, D, value.shape[1])
    tl.store(pointers, value.to(x.dtype.element_ty), exists)


@jit
def _ranges(First: tl.tensor, Stop: tl.tensor, rows: tl.tensor, count: tl.tensor, STEP: tl.constexpr) -> tuple:
    """What these rows see, and the walk in three legs: a masked edge, unmasked tiles, an edge."""
    first = tl.load(First + tl.minimum(rows, count - 1))
    stop = tl.load(Stop + tl.minimum(rows, count - 1))
    start = tl.min(first)
    inner_start = start + tl.cdiv(tl.max(first) - start, STEP) * STEP
    inner_stop = inner_start + tl.maximum(tl.min(stop) - inner_start, 0) // STEP * STEP
    return first[:, None], stop[:, None], (start, inner_start, inner_stop, tl.max(stop))


@jit
def _forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Lse: tl.tensor,
    First: tl.tensor, Stop: tl.tensor, sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, so: tl.tuple,
    T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr, SCALE: tl.constexpr,
    D: tl.constexpr, D_PAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634
    LN_2: tl.constexpr = 0.6931471805599453
    head = tl.program_id(1)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries have most work, so they go first
    t = tile * OWN + tl.arange(0, OWN)
    first, stop, legs = _ranges(First, Stop, t, T, STEP)
    q = _load(Q, sq, head, t, T, D, D_PAD)
    # The running softmax. `top` starts finite, so that a fully masked tile gives 0 and not NaN.
    top = tl.full([OWN], -1e30, tl.float32)  # the largest score so far
    total = tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, D_PAD], tl.float32)
    for leg in tl.static_range(3):
        for start in range(legs[leg], legs[leg + 1], STEP):
            s = start + tl.arange(0, STEP)
            k = _load(K, sk, head // GROUP, s, S, D, D_PAD)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * LOG2_E)
            if leg != 1:
                visible = (s[None, :] >= first) & (s[None, :] < stop)
                scores = tl.where(visible, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            p = tl.exp2(scores - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            v = _load(V, sv, head // GROUP, s, S, D, D_PAD)
            out = tl.dot(p.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
            total = total * shrink + tl.sum(p, 1)
            top = new_top
    total = tl.maximum(total, 1e-30)  # 0 if the query saw no key
    _store(Out, so, head, t, T, out / total[:, None], D)
    row = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * T
    tl.store(Lse + row + t, (top + tl.log2(total)) * LN_2, t < T)


@jit
def _dq_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    DQ: tl.tensor, First: tl.tensor, Stop: tl.tensor,
    sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, sdo: tl.tuple, sdq: tl.tuple,
    T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr, SCALE: tl.constexpr,
    D: tl.constexpr, D_PAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634
    head = tl.program_id(1)
    t = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN + tl.arange(0, OWN)
    first, stop, legs = _ranges(First, Stop, t, T, STEP)
    q = _load(Q, sq, head, t, T, D, D_PAD)
    dout = _load(DOut, sdo, head, t, T, D, D_PAD)
    row = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * T
    lse = tl.load(Lse + row + t, t < T, other=0.0)
    delta = tl.load(Delta + row + t, t < T, other=0.0)
    dq = tl.zeros([OWN, D_PAD], tl.float32)
    for leg in tl.static_range(3):
        for start in range(legs[leg], legs[leg + 1], STEP):
            s = start + tl.arange(0, STEP)
            k = _load(K, sk, head // GROUP, s, S, D, D_PAD)
            v = _load(V, sv, head // GROUP, s, S, D, D_PAD)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            p = tl.exp2((scores - lse[:, None]) * LOG2_E)
            if leg != 1:
                p = tl.where((s[None, :] >= first) & (s[None, :] < stop), p, 0.0)
            dp = tl.dot(dout, tl.trans(v), input_precision="ieee")
            dscores = p * (dp - delta[:, None])
            dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    _store(DQ, sdq, head, t, T, dq * SCALE, D)


@jit
def _dkv_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, First: tl.tensor, Stop: tl.tensor,
    sq: tl.tuple, sk: tl.tuple, sv: tl.tuple, sdo: tl.tuple, sdk: tl.tuple,
    T: tl.tensor, S: tl.tensor, GROUP: tl.constexpr, SCALE: tl.constexpr,
    D: tl.constexpr, D_PAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634
    kv_head = tl.program_id(1)
    s = tl.program_id(0) * OWN + tl.arange(0, OWN)
    first, stop, legs = _ranges(First, Stop, s, S, STEP)  # here: the queries that see each key
    k = _load(K, sk, kv_head, s, S, D, D_PAD)
    v = _load(V, sv, kv_head, s, S, D, D_PAD)
    dk = tl.zeros([OWN, D_PAD], tl.float32)
    dv = tl.zeros([OWN, D_PAD], tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        row = (tl.program_id(2) * tl.num_programs(1) * GROUP + head).to(tl.int64) * T
        for leg in tl.static_range(3):
            for start in range(legs[leg], legs[leg + 1], STEP):
                t = start + tl.arange(0, STEP)
                q = _load(Q, sq, head, t, T, D, D_PAD)
                dout = _load(DOut, sdo, head, t, T, D, D_PAD)
                lse = tl.load(Lse + row + t, t < T, other=0.0)
                delta = tl.load(Delta + row + t, t < T, other=0.0)
                scores = tl.dot(k, tl.trans(q), input_precision="ieee") * SCALE  # (keys, queries)
                p = tl.exp2((scores - lse[None, :]) * LOG2_E)
                if leg != 1:
                    p = tl.where((t[None, :] >= first) & (t[None, :] < stop), p, 0.0)
                dv = tl.dot(p.to(dout.dtype), dout, dv, input_precision="ieee")
                dp = tl.dot(v, tl.trans(dout), input_precision="ieee")
                dscores = p * (dp - delta[None, :])
                dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")
    _store(DK, sdk, kv_head, s, S, dk * SCALE, D)
    _store(DV, sdk, kv_head, s, S, dv, D)


def _launch_attention(name: str, owned: Tensor, step: int, tensors: list, strided: list) -> None:
    """One program for each tile, head and batch entry of `owned`. `tensors` opens with q and k."""
    kernel = {"forward": _forward_kernel, "dq": _dq_kernel, "dkv": _dkv_kernel}[name]
    B, tokens, heads, D = owned.shape
    q, k = tensors[:2]
    if D > 128 or q.dtype == torch.float64:
        limits = "head sizes up to 128, in fp32 or less"
        raise ValueError(f"the Triton kernel takes {limits}; got {D} in {q.dtype}")
    # Tiles are sized to fit registers and shared memory.
    options = {"OWN": 128, "STEP": step, "num_warps": 8, "num_stages": 2 if D > 64 else 3}
    if q.dtype == torch.float32:
        options |= {"OWN": 32, "STEP": 32}
    options |= tuned.get(name, {})
    sizes = {"GROUP": q.shape[2] // k.shape[2], "D": D, "D_PAD": max(16, triton.next_power_of_2(D))}
    strides = [x.stride()[:3] for x in strided]
    grid = (triton.cdiv(tokens, options["OWN"]), heads, B)
    kernel[grid](*tensors, *strides, q.shape[1], k.shape[1], SCALE=D**-0.5, **sizes, **options)


def _heads_contiguous(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def attention_forward_triton(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = _heads_contiguous(q, k, v)
    out, lse = _attention_outputs(q)
    _launch_attention("forward", q, 64, [q, k, v, out, lse, first, stop], [q, k, v, out])
    return out, lse


def attention_backward_triton(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, dout: Tensor, lse: Tensor,
    delta: Tensor, seen_by: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    strided = _heads_contiguous(q, k, v, dout)
    inputs = [*strided, lse.contiguous(), delta.contiguous()]
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _launch_attention("dq", q, 32, [*inputs, dq, first, stop], [*strided, dq])
    if seen_by is None:
        seen_by = make_mask(first, stop, k.shape[1]).seen_by
    step = 32 if k.shape[3] <= 64 else 16
    _launch_attention("dkv", k, step, [*inputs, dk, dv, *seen_by.contiguous()], [*strided, dk])
    return dq, dk, dv


# ---- Head and loss -------------------------------------------------------------------------------


def plain_head_loss(x: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of cross-entropies, for x (N, C), head (V, C), targets and weights (N,)."""
    logits = x @ head.T  # (N, V): the largest tensor of a step
    losses = F.cross_entropy(logits, targets, reduction="none")
    return (weights * losses).sum()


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
    """`plain_head_loss`, with the logits of only `chunk` tokens in memory at once.

    Their gradient is just softmax - one_hot, so each chunk goes back through the head on the spot.
    That is before an fp16 loss scale is known: keep the weights near 1, and divide the result.
    `softcap` is as in `soft_cap`. The head's matmuls are padded to `padded_size` columns.
    `weights` get no gradient. There is no ignore_index: give a real target, and a weight of 0.
    """
    options = (softcap, chunk or 0, compute_dtype(x))
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, head)]
    backend = backends.allowed(backend, "cross_entropy")
    loss, *_ = _head_loss(x, head, targets, weights, *options, *wanted, backend, padded_size or 0)
    return loss


def token_logprobs(
    x: Tensor, head: Tensor, targets: Tensor, *, softcap: float = 0.0, chunk: int | None = None
) -> Tensor:
    """log p(target) for each token, (N,), in the same small memory. For losses of other shapes."""
    options = (softcap, chunk or 0, compute_dtype(x))
    backend = backends.allowed("auto", "cross_entropy")
    return _TokenLogprobs.apply(x, head, targets, options, backend)


class _TokenLogprobs(torch.autograd.Function):
    """Each token's weight in the loss is known only in backward, so the logits are made again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, options: tuple, backend: str) -> Tensor:
        ctx.save_for_backward(x, head, targets)
        ctx.options = options
        ctx.backend = backend
        ones = x.new_ones(len(x))
        *_, losses = _head_loss(x, head, targets, ones, *options, False, False, backend, 0)
        return -losses

    @staticmethod
    def backward(ctx: Any, dlogp: Tensor) -> tuple:
        want_dx, want_dhead = ctx.needs_input_grad[:2]
        _, dx, dhead, _ = _head_loss(*ctx.saved_tensors, -dlogp, *ctx.options, want_dx, want_dhead, ctx.backend, 0)
        dx = dx * -dlogp[:, None] if want_dx else None
        dhead = dhead[: len(ctx.saved_tensors[1])] if want_dhead else None
        return dx, dhead, None, None, None


def soft_cap(logits: Tensor, softcap: float) -> Tensor:
    """Squash logits to within ±softcap. 0 leaves them alone."""
    if not softcap:
        return logits
    return softcap * torch.tanh(logits / softcap)


def can_fuse(logits: Callable[[Tensor], Tensor], head: Tensor, softcap: float = 0.0) -> bool:
    """Whether `head_loss` can stand in for a model's `logits`, which may have been edited."""
    x = head.new_empty(2, head.shape[1])
    plain = backends.operations_of(lambda x: soft_cap(F.linear(x, head), softcap), x, head)
    is_plain = backends.operations_of(logits, x, head) == plain
    if not is_plain:
        give_way("`logits` is not what the fused loss computes", "the loss goes through it, which takes more memory")
    return is_plain


def default_chunk(V: int, on_gpu: bool, dtype: torch.dtype | None = None) -> int:
    """A power of two, so that it usually divides a batch and leaves no thin last chunk."""
    most_logits = 2**28 if on_gpu else 2**25
    if on_gpu and dtype == torch.bfloat16:  # in fp16, a sum over so many tokens could overflow
        most_logits *= 4
    return max(1, most_logits >> (V - 1).bit_length())


@torch.library.custom_op(f"{OPERATORS}::head_loss", mutates_args=())
def _head_loss(
    x: Tensor, head: Tensor, targets: Tensor, weights: Tensor, softcap: float, chunk: int,
    dtype: torch.dtype, want_dx: bool, want_dhead: bool, backend: str, padded_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The weighted sum, the gradient of x before its weights, that of the head, and each token's own loss."""
    _, dx, dhead, losses = _head_loss_outputs(x, head, chunk, dtype, want_dx, want_dhead, padded_size)
    V = len(head)
    chunk = chunk or default_chunk(V, x.is_cuda, dtype)
    head = _pad_head(head, dtype, padded_size)
    cross_entropy_ = _choose_cross_entropy(head, V, softcap, backend)
    # The weights go on the narrow side of each matmul: here for the head's gradient, and in backward for x's.
    weighted = torch.mul(x, weights[:, None], out=torch.empty_like(x, dtype=dtype)) if want_dhead else x
    x = x.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), chunk):
            part = slice(start, start + chunk)
            logits = x[part] @ head.T  # (chunk, V)
            losses[part] = cross_entropy_(logits, targets[part], V, softcap)
            # `logits` now holds its own gradient.
            if want_dx:
                torch.mm(logits, head, out=dx[part])
            if want_dhead and dtype == dhead.dtype:
                dhead.addmm_(logits.T, weighted[part])
            elif want_dhead:
                dhead += logits.T @ weighted[part]
            del logits  # or it would still be there while the next chunk's are made
    return (losses * weights).sum().to(losses.dtype), dx, dhead, losses


def _padded_size(head: Tensor, dtype: torch.dtype, size: int) -> int:
    """Tensor cores and bf16 matmuls want round sizes."""
    if not size and (head.is_cuda or backends.can_run_triton(head) or dtype == torch.bfloat16):
        size = 64 * math.ceil(len(head) / 64)
    return max(size, len(head))


def _pad_head(head: Tensor, dtype: torch.dtype, size: int) -> Tensor:
    """Padding a copy keeps it out of checkpoints."""
    size = _padded_size(head, dtype, size)
    if size == len(head):
        return head.to(dtype)
    padded = head.new_empty(size, head.shape[1], dtype=dtype)
    padded[: len(head)] = head
    padded[len(head) :] = 0
    return padded


def _choose_cross_entropy(head: Tensor, V: int, softcap: float, backend: str) -> Callable:
    def trial(function: Callable) -> tuple[Tensor, ...]:
        logits = 3 * backends.noise_like(head, 8, len(head))
        targets = torch.arange(8, device=head.device) % V
        return function(logits, targets, V, softcap), logits

    forms = (cross_entropy_triton, cross_entropy_reference)
    return backends.choose(*forms, backend, head, trial, V, softcap)


def _head_loss_outputs(
    x: Tensor, head: Tensor, chunk: int, dtype: torch.dtype, want_dx: bool, want_dhead: bool, padded_size: int
) -> tuple:
    wide = torch.promote_types(x.dtype, torch.float32)
    # Each chunk's share of dhead is rounded anyway, so a few can be added up in bf16 at little more loss.
    is_few = dtype == torch.bfloat16 and len(x) <= 4 * (chunk or default_chunk(len(head), x.is_cuda, dtype))
    shape = (_padded_size(head, dtype, padded_size), head.shape[1])
    dx = x.new_empty(x.shape if want_dx else 0, dtype=dtype)
    dhead = x.new_zeros(shape if want_dhead else 0, dtype=dtype if is_few else wide)
    return x.new_empty((), dtype=wide), dx, dhead, x.new_empty(len(x), dtype=wide)


def _head_loss_save(ctx: Any, inputs: tuple, output: tuple) -> None:
    x, head, _, weights, *_ = inputs
    _, dx, dhead, losses = output
    ctx.save_for_backward(dx, dhead, weights)
    ctx.dtype = x.dtype
    ctx.V = len(head)
    ctx.mark_non_differentiable(dx, dhead, losses)
    ctx.set_materialize_grads(False)


def _head_loss_backward(ctx: Any, dloss: Tensor, *_: object) -> tuple:
    dx, dhead, weights = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        grads[0] = dx.to(ctx.dtype) * (weights * dloss).to(ctx.dtype)[:, None]
    if ctx.needs_input_grad[1]:
        grads[1] = dhead[: ctx.V] * dloss.view(1, 1)  # which widens it too
    return tuple(grads)


_head_loss.register_fake(lambda x, head, *rest: _head_loss_outputs(x, head, *(rest[n] for n in (3, 4, 5, 6, 8))))
_head_loss.register_autograd(_head_loss_backward, setup_context=_head_loss_save)


def cross_entropy_reference(logits: Tensor, targets: Tensor, V: int, softcap: float) -> Tensor:
    """Return each token's loss over the first V columns, and overwrite `logits` with its gradient."""
    losses = []
    at_once = max(1, 2**19 // V) if logits.is_cpu else len(logits)  # what stays in a CPU's cache
    parts = zip(logits[:, :V].split(at_once), targets[:, None].split(at_once), strict=True)
    for part, target in parts:
        z = soft_cap(widen(part), softcap)
        logp = z.log_softmax(-1)
        loss = -logp.gather(1, target)
        grad = logp.exp_().scatter_(1, target, torch.expm1(-loss))  # softmax - one_hot
        if softcap:
            grad.mul_(1 - (z / softcap) ** 2)
        part.copy_(grad)
        losses.append(loss)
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
    Logits: tl.tensor, Targets: tl.tensor, Losses: tl.tensor, V: tl.tensor, width: tl.tensor,
    SOFTCAP: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)  # a chunk may pass 2^31 logits
    Logits += token * width
    target = tl.load(Targets + token)
    top = -1e30
    total = 0.0
    picked = 0.0
    for start in range(0, V, STEP):  # the first pass finds the loss, by a running softmax
        v = start + tl.arange(0, STEP)
        z = _capped(tl.load(Logits + v, v < width, other=0.0), SOFTCAP)
        z = tl.where(v < V, z, -float("inf"))
        new_top = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
        top = new_top
        picked += tl.sum(tl.where(v == target, z, 0.0))
    lse = top + tl.log(total)
    tl.store(Losses + token, lse - picked)
    for start in range(0, width, STEP):  # the second writes the gradient
        v = start + tl.arange(0, STEP)
        z = _capped(tl.load(Logits + v, v < width, other=0.0), SOFTCAP)
        grad = tl.exp(z - lse) - tl.where(v == target, 1.0, 0.0)
        if SOFTCAP != 0:
            grad *= 1 - z * z / (SOFTCAP * SOFTCAP)
        tl.store(Logits + v, tl.where(v < V, grad, 0.0).to(Logits.dtype.element_ty), v < width)


def cross_entropy_triton(logits: Tensor, targets: Tensor, V: int, softcap: float) -> Tensor:
    N, width = logits.shape
    losses = logits.new_empty(N, dtype=torch.float32)
    options = {"STEP": 4096, "num_warps": 8} | tuned.get("cross_entropy", {})
    _cross_entropy_kernel[(N,)](logits, targets.contiguous(), losses, V, width, softcap, **options)
    return losses


# ---- Newton-Schulz -------------------------------------------------------------------------------

# Keller Jordan's. They give up convergence for speed: singular values settle in [0.68, 1.13].
NS_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def plain_orthogonalize(G: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in G (count, rows, cols) towards 1."""
    a, b, c = NS_COEFFICIENTS
    X = G / (G.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now none is above 1
    for _ in range(steps):
        A = X @ X.mT
        X = a * X + (b * A + c * A @ A) @ X
    return X


def orthogonalize(G: Tensor, steps: int = 5, *, dtype: torch.dtype | None = None, backend: str = "auto") -> Tensor:
    """`plain_orthogonalize`, doing half of each symmetric product, and two steps at a time."""
    a, b, c = NS_COEFFICIENTS
    backend = backends.allowed(backend, "gram")

    def gram(X: Tensor, Y: Any = None, alpha: float = 1.0, add: Any = None, beta: float = 0.0) -> Tensor:
        return _gram(X, add, alpha, beta, backend, Y)  # alpha X Y^T + beta add, where Y defaults to X

    is_tall = G.shape[1] > G.shape[2]
    X = G.mT if is_tall else G  # so that X X^T is the smaller square
    X = X / (widen(X).norm(dim=(1, 2), keepdim=True) + 1e-7)
    X = X.to(dtype or G.dtype).contiguous()
    is_wide = X.shape[2] >= 2 * X.shape[1]
    while steps:
        A = gram(X)  # X X^T
        P = gram(A, alpha=c, add=A, beta=b)  # b A + c A^2, so that a step is X <- (a + P) X
        if is_wide and steps > 1:
            X = torch.baddbmm(X, _two_steps(A, P, gram), X, beta=a * a)
            steps -= 2
        else:
            X = torch.baddbmm(X, P, X, beta=a)
            steps -= 1
    return X.mT if is_tall else X


def _two_steps(A: Tensor, P: Tensor, gram: Callable) -> Tensor:
    """R such that this step and the next are X <- (a^2 + R) X, from the small squares alone.

    This is Gram Newton-Schulz (Zhang, Amsel, Chen and Dao). Over more steps, rounding would grow.
    All these squares are polynomials in A, so their products are symmetric too.
    """
    a, b, c = NS_COEFFICIENTS
    A = gram(P, A, add=A, beta=a)  # (a + P) A
    A = gram(A, P, add=A, beta=a)  # (a + P) A (a + P), which is X X^T after the first step
    Q = gram(A, alpha=c, add=A, beta=b)  # the second step's P
    return gram(Q, P, add=P + Q, beta=a)  # (a + Q)(a + P) - a^2


@torch.library.custom_op(f"{OPERATORS}::gram", mutates_args=())
def _gram(X: Tensor, add: Tensor | None, alpha: float, beta: float, backend: str, Y: Tensor | None = None) -> Tensor:
    def trial(function: Callable) -> list[Tensor]:
        x = backends.noise_like(X, 2, 272, 80) / 8
        return [function(x, None if add is None else x @ x.mT, alpha, beta, Y=2 * x)]

    gram = backends.choose(gram_triton, gram_reference, backend, X, trial, add is None)
    return gram(X, add, alpha, beta, Y=Y)


_gram.register_fake(lambda X, *_: X.new_empty(len(X), X.shape[1], X.shape[1]))


def gram_reference(
    X: Tensor, add: Tensor | None, alpha: float, beta: float, band: int = 192, Y: Tensor | None = None
) -> Tensor:
    """alpha X Y^T + beta add, where Y is X unless given. Both are symmetric, so half is mirrored."""
    out = X.new_empty(len(X), X.shape[1], X.shape[1])
    if Y is None:
        Y = X
    if add is None:
        add = out
        beta = 0  # so it is not read
    if X.shape[1] <= band or not X.is_cpu:  # there, many small calls cost more than they save
        return torch.baddbmm(add, X, Y.mT, alpha=alpha, beta=beta)
    for x, y, addend, square in zip(X, Y, add, out, strict=True):  # a bmm would copy each slice
        for start in range(0, len(x), band):
            cols = slice(start, start + band)
            part = torch.addmm(addend[start:, cols], x[start:], y[cols].T, alpha=alpha, beta=beta)
            square[start:, cols] = part
            square[cols, start + band :] = part[band:].T
    return out


@jit
def _gram_kernel(
    X: tl.tensor, Y: tl.tensor, Add: tl.tensor, Out: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) > tl.program_id(0):  # a tile above the diagonal is written by its mirror
        return
    matrix = tl.program_id(2).to(tl.int64) * rows
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    X += matrix * cols
    Y += matrix * cols
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, cols, STEP):
        c = start + tl.arange(0, STEP)
        left = tl.load(X + (i * cols + c[None, :]), (i < rows) & (c[None, :] < cols), other=0.0)
        right = tl.load(Y + (j * cols + c[:, None]), (j < rows) & (c[:, None] < cols), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    total *= alpha
    exists = (i < rows) & (j < rows)
    if Add is not None:
        addend = tl.load(Add + matrix * rows + (i * rows + j), exists, other=0.0)
        total += beta * addend.to(tl.float32)
    out = total.to(Out.dtype.element_ty)
    tl.store(Out + matrix * rows + (i * rows + j), out, exists)
    if tl.program_id(1) < tl.program_id(0):
        tl.store(Out + matrix * rows + (j * rows + i), out, exists)


def gram_triton(X: Tensor, add: Tensor | None, alpha: float, beta: float, Y: Tensor | None = None) -> Tensor:
    count, rows, cols = X.shape
    X = X.contiguous()
    Y = X if Y is None else Y.contiguous()
    if add is not None:
        add = add.contiguous()
    options = {"TILE": 128, "STEP": 64, "num_warps": 8, "num_stages": 3}
    if X.dtype == torch.float32:
        options |= {"TILE": 64, "STEP": 32}
    options |= tuned.get("gram", {})
    out = X.new_empty(count, rows, rows)
    tiles = triton.cdiv(rows, options["TILE"])
    _gram_kernel[(tiles, tiles, count)](X, Y, add, out, rows, cols, alpha, beta, **options)
    return out


# ---- Rotary positions, the KV cache, and packing -------------------------------------------------


def rope_table(positions: Tensor, dim: int, theta: float) -> Tensor:
    """Cosines and sines for RoPE (arXiv 2104.09864): (..., T) -> (2, ..., T, 1, dim / 2)."""
    frequencies = 1 / theta ** (torch.arange(0, dim, 2, device=positions.device) / dim)
    angles = positions[..., None, None].float() * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) of x (B, T, H, D) by its angle."""
    cos, sin = rope
    a, b = x.chunk(2, dim=-1)
    turned = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    return turned.to(x.dtype)


class KVCache:
    """An `Attend` for one layer that remembers keys and values, so that each token is read once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.length == 0:
            self.k, self.v = v.new_empty(2, len(v), self.capacity, *v.shape[2:])
        start = self.length
        self.length += k.shape[1]
        self.k[:, start : self.length] = k
        self.v[:, start : self.length] = v
        return attention(q, self.k[:, : self.length], self.v[:, : self.length], causal=True)


def pack(lengths: list[int], capacity: int, window: int) -> list[list[int]]:
    """Group items into packs of at most `capacity`. An item longer than that gets one to itself.

    A pack takes the oldest item, then each of the next `window` that fits, so order is roughly kept.
    """
    arrivals = iter(range(len(lengths)))
    waiting = list(itertools.islice(arrivals, window))
    packs = []
    while waiting:
        taken = [waiting[0]]
        room = capacity - lengths[waiting[0]]
        left = []
        for item in waiting[1:]:
            if lengths[item] <= room:
                taken.append(item)
                room -= lengths[item]
            else:
                left.append(item)
        packs.append(taken)
        waiting = left + list(itertools.islice(arrivals, window - len(left)))
    return packs


namesake.share_name(globals())  # transformers needs a PyPI package that is called `kernels` too
