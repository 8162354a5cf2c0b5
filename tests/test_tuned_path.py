"""The path that a GPU takes, run on the CPU: trainers through the Triton kernels, and their blocks compiled."""

import collections
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dist
import kernels
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import backends
from plaintrain.cli import Args
from plaintrain.compiling import should_compile
from plaintrain.quantized import Quantized
from plaintrain.runs.profiles import profile_table
from plaintrain.sources import open_model
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.sample_cache import open_data

from helpers import RING, TRAINERS, assert_same_run, exit_codes, metric, refusal, slow, start_ranks, words

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
ATTENTION = {"_forward_kernel", "_dq_kernel", "_dkv_kernel"}


def count_launches(patch):
    """Launches by kernel, apart from those of the self-checks."""
    from triton.runtime.interpreter import InterpretedFunction

    launches, run = collections.Counter(), InterpretedFunction.run

    def counted(kernel, *given, **options):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "trial":
            frame = frame.f_back
        launches.update([] if frame else [kernel.fn.__name__])
        return run(kernel, *given, **options)

    patch(InterpretedFunction, "run", counted)
    return launches


@pytest.fixture
def launches(interpreter, monkeypatch):
    return count_launches(monkeypatch.setattr)


# ---- Through the kernels ---------------------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16 --loss-scaling 256", 1e-2)])
def test_tuned_path_gpt2_learns_through_all_five_kernels(gpt2, text, tmp_path, launches, capsys, dtype, tolerance):
    documents = tmp_path / "documents.jsonl"  # a line each, so that rows hold several
    documents.write_text("".join(f'{{"text": "{line}"}}\n' for line in text.read_text().splitlines()))
    flags = "--arch modern --optimizer muon --doc-attention --n-layer 1 --steps 4 --lr 0.02 --val-num 2 --dtype", dtype
    train_gpt2.main(gpt2(tmp_path / "plain", *flags, "--data", documents, "--kernels false"))
    printed = capsys.readouterr()
    assert not launches and "kernels: plain torch" in printed.out and not printed.err
    train_gpt2.main(gpt2(tmp_path / "triton", *flags, "--data", documents))
    assert set(launches) == ATTENTION | {"_cross_entropy_kernel", "_gram_kernel"}
    assert "kernels: attention, cross_entropy, gram in Triton's interpreter" in capsys.readouterr().out
    assert_same_run(tmp_path / "triton", tmp_path / "plain", tolerance)
    assert metric(tmp_path / "triton")[-1] < metric(tmp_path / "triton")[0] - 0.5


@slow
def test_tuned_path_vlm_learns_packed_rows_through_the_kernels(vlm, chats, tmp_path, launches, capsys, monkeypatch):
    monkeypatch.setattr(dist.Run, "eval_due", False)
    flags = "--steps 2 --batch-size 6 --image-target-size 32 --max-frames 1"  # each step has all the data
    train_vlm.main(vlm(tmp_path / "plain", flags, "--kernels false"))
    masks, key_ranges = [], kernels.key_ranges
    monkeypatch.setattr(kernels, "key_ranges", lambda T, *rest: masks.append(T) or key_ranges(T, *rest))
    train_vlm.main(vlm(tmp_path / "triton", flags))
    with_probe = {"_forward_kernel": 3 * 2}  # the checkpoint runs the model once more
    assert launches == dict.fromkeys(ATTENTION, 2 * 2) | with_probe | {"_cross_entropy_kernel": 2}
    assert len([T for T in masks if T != 400]) == 3  # one a batch, not one a layer; 400 is the self-check's
    assert "kernels: attention, cross_entropy in Triton" in capsys.readouterr().out
    assert_same_run(tmp_path / "triton", tmp_path / "plain", 1e-4)
    assert metric(tmp_path / "triton")[1] < metric(tmp_path / "triton")[0]


def interpret_and_record(folder):
    """A sabotage: this rank takes the kernels, and leaves a file for each that it launched."""
    backends.interpreted = True
    launches = count_launches(setattr)
    dist.Run.finish = lambda *_: [Path(folder, name + os.environ["RANK"]).touch() for name in launches]
    dist.Run.eval_due = False


@slow
def test_tuned_path_cogvideox_rings_go_through_the_kernels(video, tmp_path, interpreter, monkeypatch):
    monkeypatch.setattr(dist.Run, "eval_due", False)
    flags = "--steps 2 --batch-size 1 --lora-rank 2"
    cog.main(video(tmp_path / "plain", flags))
    record = functools.partial(interpret_and_record, tmp_path)
    assert exit_codes(start_ranks(2, cog, video(tmp_path / "ring", flags, RING, 2), record)) == [0, 0]
    assert {path.name for path in tmp_path.glob("_*")} == {name + rank for name in ATTENTION for rank in "01"}
    assert_same_run(tmp_path / "ring", tmp_path / "plain", 1e-4)


def test_tuned_path_the_interpreter_takes_fp32_by_default_and_leaves_bf16_alone(gpt2, tmp_path, launches, capsys):
    train_gpt2.main(gpt2(tmp_path / "bf16", "--steps 1 --dtype bf16 --val-num 1"))
    assert not launches and "kernels: plain torch" in capsys.readouterr().out
    train_gpt2.main(gpt2(tmp_path / "auto", "--steps 1 --batch-size 1 --dtype auto --val-num 1"))
    assert set(launches) == {"_cross_entropy_kernel"} and "kernels: cross_entropy in" in capsys.readouterr().out


# ---- Compiled --------------------------------------------------------------------------------------------------------


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that `--compile` makes. A graph break is an error, and no C++ is built."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True, backend=counter))
    monkeypatch.setattr(dist.Run, "eval_due", False)
    yield counter.graphs
    torch._dynamo.reset()


@pytest.fixture
def references_for_kernels(interpreter, monkeypatch):
    """What is compiled is as on a GPU. Within our operators, which the compiler never opens, references run."""
    monkeypatch.setattr(backends, "choose", lambda kernel, reference, *_: reference)


def calls_our_attention(graph):
    return "kernels.attention" in "".join(part.code for part in graph.modules() if hasattr(part, "code"))


@slow
@pytest.mark.parametrize(("kind", "flags", "count"), [
    ("gpt2", "--doc-attention", 2),
    ("gpt2", "--doc-attention --arch modern --keep-attention", 2),
    ("vlm", "--lora-rank 2 --bits 4 --recompute --feature-cache-gb 0", 3),  # block 0's input needs no gradient
    ("vlm", "--tune-vision-tower", 2),
])  # fmt: skip
def test_tuned_path_blocks_compile_once_and_whole_for_rows_of_any_length(
    request, tmp_path, references_for_kernels, graphs, kind, flags, count
):
    argv = request.getfixturevalue(kind)
    if kind == "gpt2":  # documents of many lengths, so that batches hold different numbers of them
        (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{"ab" * (n % 11)}c"}}\n' for n in range(99)))
        flags = words(flags, "--data", tmp_path / "a.jsonl")
    for name in "true", "false":
        TRAINERS[kind].main(argv(tmp_path / name, flags, "--compile", name))
    assert len(graphs) == count and sum(map(calls_our_attention, graphs)) == count - 1  # not the embedding, or tower
    assert_same_run(tmp_path / "true", tmp_path / "false", 1e-4)


@slow
def test_tuned_path_cogvideox_blocks_compile_whole(video, tmp_path, references_for_kernels, graphs, monkeypatch):
    cog.main(video(tmp_path / "plain", "--steps 2"))
    monkeypatch.setitem(kernels.attention.__kwdefaults__, "backend", "triton")  # on one rank, dense rows do not ask
    cog.main(video(tmp_path / "compiled", "--steps 2 --compile --keep-attention"))
    assert len(graphs) >= 2 and all(map(calls_our_attention, graphs))
    assert_same_run(tmp_path / "compiled", tmp_path / "plain", 1e-4)


@slow
def test_tuned_path_the_compiler_fuses_dequantising_and_keeps_no_decoded_weight():
    from torch._inductor.utils import run_and_get_code

    linear = torch.nn.Linear(192, 320, bias=False)
    layer = Quantized(linear, "nf4")
    layer.packed.data = layer.quantize(linear.weight.detach())
    x, saved = torch.randn(7, 192, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y, (code, *_) = run_and_get_code(torch.compile(layer, fullgraph=True), x)
    assert sum(saved) < 1.2 * layer.packed.nbytes
    assert "dequantize" not in code and not [line for line in code.splitlines() if is_wide_buffer(line, 320 * 192)]
    results = [(out, *torch.autograd.grad(out.float().square().sum(), x)) for out in (y, layer(x))]
    torch.testing.assert_close(*results)


@slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_tuned_path_a_compiled_chain_of_quantised_layers_keeps_only_their_packed_bytes(kind):
    linears = [torch.nn.Linear(256, 256, bias=False) for _ in range(2)]
    layers = [Quantized(linear, kind) for linear in linears]
    for layer, linear in zip(layers, linears, strict=True):
        layer.packed.data = layer.quantize(linear.weight.detach())
    chain = torch.compile(torch.nn.Sequential(layers[0], torch.nn.SiLU(), layers[1]), fullgraph=True, dynamic=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        chain(torch.randn(3, 256, dtype=torch.bfloat16, requires_grad=True))
    assert sum(saved) < 1.2 * sum(layer.packed.nbytes for layer in layers)


def is_wide_buffer(line, size):
    """Whether this line of the compiler's output makes room for a whole weight in 32 bits."""
    if "= empty_strided_cpu(" not in line:
        return False
    shape, _, dtype = eval(line.partition("empty_strided_cpu")[2])
    return dtype.itemsize >= 4 and torch.Size(shape).numel() >= size


@pytest.mark.parametrize(("device", "flops", "passes", "compiled"), [
    ("cuda", 1e13, 100, False), ("cuda", 1e16, 100, True), ("cuda", 1e13, 30 * 1000, True),
    ("cpu", 1e13, 30 * 1000, False), ("cpu", 1e15, 0, True), ("mps", 1e16, 30 * 1000, False),
])  # fmt: skip
def test_tuned_path_a_gpu_compiles_unless_the_run_is_short(monkeypatch, device, flops, passes, compiled):
    monkeypatch.setattr("plaintrain.compiling.can_compile", lambda on_gpu: True)
    assert should_compile(Args(compile=None), dist.Mesh(device=torch.device(device)), flops, passes) == compiled


def test_tuned_path_the_choice_to_compile_counts_a_frozen_tower_and_the_launches(vlm, tmp_path, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    asked = []
    monkeypatch.setattr(
        "plaintrain.compiling.should_compile", lambda *given, block_passes: asked.append((given[2], block_passes))
    )
    for name, flags in {"cached": "", "uncached": "--feature-cache-gb 0"}.items():
        train_vlm.main(vlm(tmp_path / name, flags, "--steps 2 --batch-size 3 --grad-accum 2"))  # two epochs
    args = train_vlm.parse_args(vlm(tmp_path))
    vlm_flags.choose_defaults(args, source := open_model(args.model))
    tiles = open_data(train_vlm.Chat(source, args), args)[0].facts["tiles"].sum()
    blocks = torch.nn.Sequential(*train_vlm.SmolVLM(source.config).model.vision_model.encoder.layers)
    for block in blocks:
        block.attend = kernels.plain_attention
    with FlopCounterMode(display=False) as counter:
        blocks(torch.zeros(tiles, 16, 24))
    assert asked[1][0] - asked[0][0] == counter.get_total_flops() and asked[0][1] == 2 * 2 * 2


# ---- Devices and profiles --------------------------------------------------------------------------------------------


def test_tuned_path_device_cpu_passes_a_card_by(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert dist.setup(train_gpt2.parse_args(gpt2(tmp_path, "--device CPU"))).device == torch.device("cpu")


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_tuned_path_a_device_that_is_not_there_is_refused(request, tmp_path, capsys, monkeypatch, kind, device):
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    argv = request.getfixturevalue(kind)(tmp_path / "out", "--device", device)
    assert f"--device {device}: torch" in refusal(capsys, TRAINERS[kind], argv) and not (tmp_path / "out").exists()


def test_tuned_path_a_profile_with_no_device_time_gives_the_hosts():
    with torch.profiler.profile(acc_events=True) as profiler, torch.profiler.record_function("block 0"):
        torch.ones(64, 64) @ torch.ones(64, 64)
    notice, _, table = profile_table(profiler.events(), on_gpu=True).partition("\n")
    assert "no device time" in notice and "aten::mm" in table and table == profile_table(profiler.events(), False)
    assert "operator" in profile_table([], on_gpu=True)
