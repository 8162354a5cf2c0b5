"""Everything worth knowing from a few minutes on a GPU, with random weights and no network.

    python bench/gpu.py
    python bench/gpu.py --sweep    other tile sizes for each kernel

First each kernel is checked against float64. Then come attention; each trainer with its loader, and the share of time
that the card is idle; and Muon and each trainer's step beside their peers.
Whatever this machine cannot run is named and passed over. With --small it runs on a CPU too.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable

import cogvideox
import feeding
import gpt2
import harness
import muon
import sweep
import torch
import torch.nn.functional as F
import vlm
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kernels
from plaintrain import backends, order
from plaintrain.layers import DTYPES

DEVICE = harness.DEVICE
OURS = "triton" if DEVICE == "cuda" else "torch"


def offsets_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def heads_first(qkv: tuple[Tensor, ...]) -> list[Tensor]:
    return [x.transpose(1, 2) for x in qkv]


def check(name: str, ours: Callable, exact: Callable, shapes: list[tuple], dtype: torch.dtype, limit: float) -> None:
    """Compare the output, and the gradients if it has any."""
    inputs = [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]
    found, wanted = [ours(*inputs)], [exact(*(x.double() for x in inputs))]
    for results in (found, wanted) if found[0].requires_grad else ():
        results += torch.autograd.grad(results[0].double().square().sum(), inputs)
    error = max(((a.double() - b).norm() / b.norm()).item() for a, b in zip(found, wanted, strict=True))
    print(f"  {name}: relative error {error:.1e}")
    if not error < limit:
        raise SystemExit(f"{name} is wrong here, so its speed is of no interest")


def check_kernels(dtype: torch.dtype) -> None:
    print(f"Against float64, on {harness.hardware()}")
    lengths, limit = [1, 300, 211], 2e-2 if dtype == torch.bfloat16 else 1e-3
    visible = torch.block_diag(*(torch.ones(n, n, device=DEVICE) for n in lengths)).tril().bool()
    targets, weights = torch.arange(300, device=DEVICE), torch.ones(300, device=DEVICE)

    def attention(*qkv: Tensor) -> Tensor:
        q, k, v = heads_first(qkv)
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)

    packed = functools.partial(kernels.attention, causal=True, cu_seqlens=offsets_of(lengths), backend=OURS)
    for D in 64, 128:
        check(f"packed attention, head size {D}", packed, attention, [(1, 512, H, D) for H in (6, 2, 2)], dtype, limit)
    check(
        "head and loss",
        lambda x, head: kernels.head_loss(x / 8, head, targets, weights, backend=OURS),
        lambda x, head: F.cross_entropy(x / 8 @ head.T, targets, reduction="sum"),
        [(300, 64), (5001, 64)], dtype, limit,
    )  # fmt: skip
    ours, exact = (lambda G, b=backend: kernels.orthogonalize(G.detach(), backend=b) for backend in (OURS, "torch"))
    check("Newton-Schulz", ours, exact, [(2, 192, 768)], dtype, 5 * limit)


def attention_contestants(lengths: list[int], packed: bool, causal: bool) -> dict[str, Callable]:
    """Each takes q, k, v as (B, T, H, D). On a packed row SDPA goes a segment at a time."""
    T, offsets = sum(lengths), offsets_of(lengths) if packed else None
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(DEVICE)

    def sdpa(backend: SDPBackend, *qkv: Tensor) -> Tensor:
        parts = zip(*(x.split(lengths, dim=2) for x in heads_first(qkv)), strict=True)
        with sdpa_kernel(backend):
            outs = [F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True) for q, k, v in parts]
        return torch.cat(outs, dim=2) if packed else outs[0]

    def sees(batch: Tensor, head: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return (t >= s) & (segment[t] == segment[s]) if packed else t >= s

    mask = create_block_mask(sees, None, None, T, T, device=DEVICE) if causal else None
    flex: Callable = torch.compile(flex_attention, dynamic=False) if DEVICE == "cuda" else flex_attention
    return {
        "ours": functools.partial(kernels.attention, causal=causal, cu_seqlens=offsets, backend=OURS),
        "SDPA flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
        "SDPA cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "FlexAttention": lambda *qkv: flex(*heads_first(qkv), block_mask=mask, enable_gqa=True),
    }


def time_pass(attend: Callable, qkv: list[Tensor], backward: bool, repeats: int) -> str:
    try:
        inputs = [x.detach().requires_grad_(backward) for x in qkv]
        out = attend(*inputs)
        work: Callable = functools.partial(attend, *inputs)
        if backward:
            work = functools.partial(torch.autograd.grad, out, inputs, out, retain_graph=True)
        work()
        return f"{1e3 * harness.in_turn([work], 5, repeats)[0]:.3f} ms"
    except Exception as error:  # each back end has its own way to refuse a device or a shape
        return f"cannot run ({str(error).strip().splitlines()[0][:60]})"


def time_attention(options: argparse.Namespace) -> None:
    torch._functorch.config.donated_buffer = False  # so that one compiled backward pass can be run many times
    chats = torch.empty(32).log_normal_(5.8, 0.8, generator=order.generator(0)).clamp(20, 2000).int().tolist()
    for name, B, lengths, H, H_kv, D, causal in [
        ("dense causal, as in GPT-2", 16, [1024], 12, 12, 64, True),
        ("dense causal, head size 128", 2, [8192], 16, 16, 128, True),
        ("dense full, as in CogVideoX", 1, [16384], 48, 48, 64, False),
        ("32 packed chats, as in SmolVLM", 1, chats, 9, 3, 64, True),
    ]:
        lengths = [n // 128 + 1 for n in lengths] if options.small else lengths
        qkv = [torch.randn(B, sum(lengths), n, D, dtype=DTYPES[options.dtype], device=DEVICE) for n in (H, H_kv, H_kv)]
        print(f"Attention, {name}: {B} x {sum(lengths)} tokens")
        for who, attend in attention_contestants(lengths, len(lengths) > 1, causal).items():
            forward, backward = (time_pass(attend, qkv, back, 1 if options.small else 10) for back in (False, True))
            print(f"  {who:<14} forward {forward}, backward {backward}", flush=True)


def main() -> None:
    parser = harness.parser(__doc__, steps=9)
    parser.add_argument("--sweep", action="store_true", help="try other tile sizes, and nothing else")
    options, start = parser.parse_args(), time.monotonic()
    if DEVICE != "cuda" and not options.small:
        parser.error("there is no GPU here; add --small to see it run on the CPU")
    if options.sweep and not backends.can_run_triton(torch.empty(0, dtype=DTYPES[options.dtype], device=DEVICE)):
        parser.error("--sweep needs Triton and a GPU, or else TRITON_INTERPRET=1 and --dtype fp32")
    if options.sweep:
        return sweep.run(options)
    check_kernels(DTYPES[options.dtype])
    parts: list[Callable] = [
        time_attention,
        feeding.run,
        muon.run,
        functools.partial(gpt2.run, rows=2 if options.small else 32),
        vlm.run,
        cogvideox.run,
    ]
    for part, seconds_needed in zip(parts, [0, 150, 20, 150, 100, 100], strict=True):
        if time.monotonic() - start + seconds_needed > 480:  # slow compilers must not stretch it past 8 minutes
            print(f"No time is left for bench/{getattr(part, 'func', part).__module__}.py; run it on its own")
            continue
        torch.cuda.empty_cache()
        try:
            part(options)
        except EOFError:  # a contestant's process ended, and has said why
            print("That race did not finish")
    print(f"All this took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
