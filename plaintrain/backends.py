"""Whether a Triton kernel runs, or its reference in plain torch. A kernel must first match it once."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from plaintrain.context import context

try:
    import triton
except ImportError:
    triton = None

interpreted: bool = triton is not None and triton.knobs.runtime.interpret  # TRITON_INTERPRET=1
_verdicts: dict[tuple, bool] = {}


def can_run_triton(x: Tensor) -> bool:
    if interpreted and x.is_cpu:
        return x.dtype in (torch.float32, torch.float16)  # the interpreter has no bf16
    return triton is not None and x.is_cuda


def allowed(backend: str, name: str) -> str:
    """The backend that was asked for, unless a flag has switched this kernel off."""
    return "torch" if backend == "auto" and name in context.kernels_off else backend


def in_use(names: Iterable[str], like: Tensor) -> list[str]:
    """Those of these kernels that `auto` takes on tensors `like` this one, if they pass their check."""
    return [name for name in names if can_run_triton(like) and name not in context.kernels_off]


def choose(
    kernel: Callable,
    reference: Callable,
    backend: str,
    like: Tensor,
    trial: Callable,
    *variant: Any,
) -> Callable:
    """What runs on tensors `like` this one. `auto` takes the kernel on a GPU, once it has matched.

    `trial(f)` runs f on a small input. `variant` is whatever else makes Triton compile anew.
    """
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if backend == "triton":
        if triton is None:
            raise ValueError("backend='triton' needs the triton package; use backend='auto'")
        return kernel
    if backend == "torch" or not can_run_triton(like):
        return reference
    key = (kernel, like.dtype, like.device, *variant)
    if key not in _verdicts:
        _verdicts[key] = passes_self_check(kernel, reference, like, trial)
    return kernel if _verdicts[key] else reference


def passes_self_check(kernel: Callable, reference: Callable, like: Tensor, trial: Callable) -> bool:
    tolerance = 2e-3 if like.dtype == torch.float32 else 3e-2
    try:
        with torch.autocast(like.device.type, enabled=False):  # or the reference would be rounded too
            found = trial(kernel)
            wanted = trial(reference)
        for ours, right in zip(found, wanted, strict=True):
            error = (ours.float() - right.float()).norm() / right.float().norm()
            if not error < tolerance:
                raise ArithmeticError(f"relative error {error:.1e}")
    except Exception as problem:  # compilers and drivers fail in many ways, and none should end a run
        message = f"{kernel.__name__} failed its self-check ({problem}); using plain torch"
        warnings.warn(message, stacklevel=3)
        return False
    return True


def has_failed(*kernels: Callable) -> bool:
    return any(key[0] in kernels and not verdict for key, verdict in _verdicts.items())


@contextmanager
def changing_shapes() -> Iterator[None]:
    """cuDNN's attention, which torch prefers on newer cards, builds a plan for every new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def noise_like(like: Tensor, *shape: int) -> Tensor:
    """Input for a trial. It has its own generator, so a check never moves the run's random stream."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)


def sdpa_wastes_bf16() -> bool:
    """On a CPU with bf16 instructions but no AMX, torch's attention is as slow in bf16 as in fp32."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def operations_of(function: Callable, x: Tensor, weight: Tensor) -> list:
    """All that function(x) does, with each tensor as a number. On the meta device that costs nothing."""
    numbers = {x: 0, weight: 1}
    operations = []

    def numbered(values: Any) -> Any:
        return tree_map_only(Tensor, lambda x: f"tensor {numbers.setdefault(x, len(numbers))}", values)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            operations.append([operator, numbered([args, kwargs, result])])
            return result

    with Recorder(), suppress(RuntimeError, AttributeError):  # it asks for a value, which a plain head never does
        return [numbered(function(x)), operations]
    return []
