"""What a compiled training step would ask of a GPU, counted with none: kernel launches, and bytes outside matmuls.

    python bench/launches.py gpt2 --batch-size 64       GPT-2 124M on sequences of 1024
    python bench/launches.py vlm --lora-rank 16         SmolVLM2-256M's decoder on 4 packed samples of 500 tokens

Other flags go to the trainer. Its model, loss, clipping and optimizer run on fake tensors, which have only shapes. Each
graph that the compiler is handed goes through Inductor's own passes and fusion, as for an H100, and is then counted
kernel by kernel, at these fixed shapes; so is each operator outside the graphs.
A kernel's bytes are those of the tensors that it reads and
writes, each once. Matmuls and attention count as launches, and not as bytes.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import harness  # noqa: F401
import numpy as np
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, graph, ir, scheduler
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vlm import SMOLVLM_256M

import dist
import kernels
import train_gpt2
import train_vlm
from plaintrain import backends, compiling, planner
from plaintrain.vlm.samples import Sample

H100 = SimpleNamespace(
    name="H100", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=80 << 30,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    L2_cache_size=50 << 20, shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
)  # fmt: skip
MATMULS = ("mm", "matmul", "attention")  # parts of operators' names
FREE = ("empty", "detach", "alias", "_unsafe_view", "device", "lift_fresh", "_local_scalar", "record_function")
Kernel = tuple[str, int, int]  # its name, launches and bytes


class Count(TorchDispatchMode):
    """By the part of the step, and by kernel."""

    def __init__(self, options: dict) -> None:
        super().__init__()
        self.options = options  # Inductor's
        self.launches: Counter = Counter()
        self.bytes: Counter = Counter()
        self.part = ""
        self.is_in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, part: str, name: str, launches: int, size: int) -> None:
        self.launches[part, name] += launches
        self.bytes[part, name] += size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name == "head_loss":  # a loop over chunks, whose operators count one by one
            with self, mock.patch.object(self, "part", "head"):
                return kernels._head_loss._init_fn(*args)
        result = operator(*args, **kwargs or {})
        if not (self.is_in_graph or operator.is_view or any(word in name for word in FREE)):
            self.add(self.part, *operator_kernel(name, args, result))
        return result

    def cross_entropy(self, logits: Tensor, *_: object) -> Tensor:
        self.add("head", "cross_entropy", 1, 2 * logits.nbytes)  # it overwrites them with their gradient
        return logits.new_empty(len(logits), dtype=torch.float32)

    def compile(self, module: fx.GraphModule, inputs: list) -> Callable:
        fused = fused_kernels(module, inputs, self.options)

        def run(*inputs: Any) -> Any:
            for kernel in fused:
                self.add("compiled", *kernel)
            with mock.patch.object(self, "is_in_graph", True):
                return module(*inputs)

        return make_boxed_func(run)


def operator_kernel(name: str, args: Any, result: Any) -> Kernel:
    if any(word in name for word in MATMULS):
        return name, {"attention_grads": 2}.get(name, 3 if "attention" in name and "backward" in name else 1), 0
    read = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    written = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
    if name in ("embedding", "index"):  # only the rows that are picked
        read = written
    elif name in ("copy_", "zero_", "fill_") or "zeros" in name or "_like" in name:
        read = read[1:]
    elif name == "_fused_adamw_":  # weights and both moments
        written = [*args[0], *args[2], *args[3]]
    elif name.startswith("_foreach") and name.endswith("_"):
        written = args[0]
    lists = [len(x) for x in args if isinstance(x, list | tuple) and name.startswith(("_foreach", "_fused"))]
    launches = -(-max(lists) // (36 if "adam" in name else 110)) if lists else 1  # tensors that fit a launch
    return name, launches, sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in [*read, *written])


@contextlib.contextmanager
def as_if_on_a_card() -> Iterator[None]:
    answers = {"is_available": True, "get_device_properties": H100, "get_device_capability": (9, 0)}
    answers |= {"current_device": 0, "device_count": 1, "_lazy_init": None, "is_bf16_supported": True}
    answers["_get_device_properties"] = H100
    stand_ins = {name: mock.Mock(return_value=x) for name, x in answers.items()}
    with mock.patch.multiple(torch.cuda, create=True, **stand_ins), mock.patch.object(scheduler, "has_triton"):
        yield


def fused_kernels(module: fx.GraphModule, inputs: list, options: dict) -> list[Kernel]:
    """Autograd needs a real card, so a graph is traced on the CPU, and only then moved."""
    twin = fx.GraphModule(module, fx.Graph())
    twin.graph.output(twin.graph.graph_copy(module.graph, {}))
    for node in twin.graph.nodes:
        node.meta = {}
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    twin.recompile()
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.utils._python_dispatch._disable_current_modes(), torch._guards.tracing(None), as_if_on_a_card():
        with fake:
            moved = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0") for x in inputs]
        FakeTensorProp(twin, fake).propagate_dont_convert_inputs(*moved)
        with V.set_fake_mode(fake), torch._inductor.config.patch(layout_optimization=False, **options):
            compile_fx._recursive_post_grad_passes(twin, is_inference=False)
            lowered = graph.GraphLowering(twin, example_inputs=moved)
            with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]), V.set_debug_handler(mock.MagicMock()):
                lowered.run(*moved)
                lowered.init_wrapper_code()
                nodes = scheduler.Scheduler(lowered.operations).nodes
                return [kernel for node in nodes if (kernel := node_kernel(node))]


def node_kernel(node: Any) -> Kernel | None:
    if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return None
    if not isinstance(node, scheduler.ExternKernelSchedulerNode):
        origins = {
            str(x.target).split(".")[1]
            for inner in node.get_nodes()
            for x in inner.node.origins
            if "." in str(x.target)
        }
        return "+".join(sorted(origins))[:70], 1, node.get_read_write_buffers_sizes()
    name = str(node.node.op_overload or node.node.python_kernel_name).split(".")[1]
    if any(word in name for word in MATMULS):
        return operator_kernel(name, [], [])
    return name, 1, node.get_read_write_buffers_sizes()


def gpt2_step(flags: list[str]) -> tuple:
    args = train_gpt2.parse_args(["--data", "none", "--lr", "6e-4", "--seq-len", "1024", *flags])
    config = train_gpt2.preset_config(args, 50257)
    tokens = np.zeros(args.batch_size * args.seq_len + 1, np.int64)
    windows = train_gpt2.Windows([("", tokens)], args.seq_len, config.vocab_size)
    return train_gpt2.assemble(config, None, args), args, windows.batch(list(range(args.batch_size)))


def vlm_step(flags: list[str]) -> tuple:
    rates = "--lr 2e-4 --connector-lr 0 --language-model-lr 2e-4 --vision-tower-lr 0 --weight-decay 0"
    args = train_vlm.parse_args(["--data", "none", *rates.split(), *flags]).but(tied_head=False)
    layers = [f"text_model.layers.{n}.self_attn.{x}_proj" for n in range(30) for x in "qkvo"]
    adapter = {"r": args.lora_rank, "lora_alpha": 1, "target_modules": layers} if args.lora_rank else None
    model, _ = train_vlm.assemble(SMOLVLM_256M, adapter, args)
    sample = Sample("", np.ones(500, np.int32), np.arange(500) >= 400, [])
    return model, args, train_vlm.collate([sample] * 4, image_token=-1)


def count_step(trainer: str, flags: list[str]) -> Count:
    model, args, batch = {"gpt2": gpt2_step, "vlm": vlm_step}[trainer]([*flags, "--compile", "true"])
    mesh = dist.Mesh(dtype=torch.bfloat16)
    count = Count(compiling.inductor_options(on_gpu=True, dynamic=trainer == "vlm"))
    partition = functools.partial(min_cut_rematerialization_partition, compiler="inductor")
    backend = aot_autograd(fw_compiler=count.compile, decompositions=select_decomp_table(), partition_fn=partition)
    real_compile = torch.compile
    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (torch, "compile", lambda function, **_: real_compile(function, backend=backend, dynamic=False)),
            (compiling, "start_compiler", lambda *_: True),
            (backends, "can_run_triton", lambda _: True),
            (kernels, "_choose_cross_entropy", lambda *_: count.cross_entropy),
            (kernels, "default_chunk", lambda V, _, dtype, chunk=kernels.default_chunk: chunk(V, True, dtype)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        dist.prepare(model, model.blocks, args, mesh, methods=["start_stream"] * (trainer == "gpt2"))
        fake = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        planner.leave_meta(model)
        batch = batch._replace(**{k: fake.from_tensor(x) for k, x in batch._asdict().items() if isinstance(x, Tensor)})
        optimizer = dist.Optimizer(model, model.blocks, args, mesh)
        gradients = dist.Gradients(model, mesh)
        for _ in "compiling", "counted":
            count.launches.clear()
            count.bytes.clear()
            with count:
                count.part = "not compiled"
                with mesh.autocast():
                    loss = model(batch) / batch.tokens.numel()
                gradients.backward(loss * optimizer.loss_scale, last=True)
                count.part = "optimizer"
                gradients.all_reduce()
                optimizer.step(1.0, gradients.clip(1.0, optimizer.loss_scale))
    return count


def main() -> None:
    trainer, *flags = sys.argv[1:]
    count = count_step(trainer, flags)
    print(f"{'launches':>8} {'GB':>7}")
    for part in dict.fromkeys(part for part, _ in count.launches):
        keys = sorted((key for key in count.launches if key[0] == part), key=lambda key: -count.bytes[key])
        print(
            f"{sum(count.launches[key] for key in keys):8,} {sum(count.bytes[key] for key in keys) / 1e9:7.2f}  {part}"
        )
        for key in keys:
            if count.bytes[key] > count.bytes.total() / 1000 or count.launches[key] > count.launches.total() / 100:
                print(f"{count.launches[key]:8,} {count.bytes[key] / 1e9:7.2f}      {key[1]}")
    print(f"{count.launches.total():8,} {count.bytes.total() / 1e9:7.2f}  in all")


if __name__ == "__main__":
    main()
