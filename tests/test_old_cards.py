"""What only some GPUs would meet, tried with stand-ins for their answers."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dist
import kernels
import train_gpt2
import train_vlm
from plaintrain import backends, lora, ranks
from plaintrain.cogvideox import vae
from plaintrain.messages import UserError

from helpers import refusal, words


@pytest.mark.parametrize("capability, advice", [((7, 0), "cu126"), ((8, 9), None), ((12, 1), None), ((13, 0), "newer")])
def test_old_cards_one_that_torch_has_no_kernels_for_is_named(monkeypatch, capability, advice):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    with pytest.raises(UserError, match=advice) if advice else contextlib.nullcontext():
        ranks.check_architecture(torch.device("cuda"))


def test_old_cards_an_old_driver_does_not_mean_the_cpu(gpt2, tmp_path, monkeypatch, capsys):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert "too old (found version 11040). Install a driver for CUDA 13.0" in refusal(
        capsys, train_gpt2, gpt2(tmp_path)
    )


def test_old_cards_packed_batches_go_to_sdpa_once_our_kernel_has_failed(interpreter, monkeypatch):
    def fails(*_):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(backends, "_verdicts", {})
    monkeypatch.setattr(kernels, "attention_forward_triton", fails)
    q, offsets = torch.randn(1, 9, 2, 16), torch.tensor([0, 4, 9], dtype=torch.int32)
    with pytest.warns(UserWarning, match="self-check"):
        by_reference = kernels.attend_within(offsets, 9)(q, q, q)
    monkeypatch.setattr(kernels, "attention_forward_reference", None)
    assert_close(kernels.attend_within(offsets, 9)(q, q, q), by_reference)


def test_old_cards_changing_shapes_stay_off_cudnn(gpt2, vlm, tmp_path, monkeypatch):
    def noting(q, k, *rest, **options):
        shapes.setdefault(torch.backends.cuda.cudnn_sdp_enabled(), set()).add((q.shape[2], k.shape[2]))
        return sdpa(q, k, *rest, **options)

    shapes, sdpa = {}, torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    train_gpt2.main(gpt2(tmp_path / "gpt2"))
    train_vlm.main(vlm(tmp_path / "vlm"))
    assert shapes[True] == {(16, 16)} and len(shapes[False]) > 5 and torch.backends.cuda.cudnn_sdp_enabled()


def test_old_cards_a_large_convolution_goes_in_pieces(monkeypatch):
    layer, x, sizes = vae.CausalConv(4, 6), torch.randn(2, 4, 9, 5, 5), []
    whole = layer(x, {})
    layer.conv.register_forward_hook(lambda _, inputs, y: sizes.extend([inputs[0].numel(), y.numel()]))
    monkeypatch.setattr(vae, "MOST_ELEMENTS", 1500)
    assert_close(layer(x, {}), whole)
    assert len(sizes) > 2 and max(sizes) <= 1500


def test_old_cards_offloaded_state_fills_its_pinned_blocks(monkeypatch):
    args = train_gpt2.parse_args(words("--model gpt2 --lr 1e-3 --offload-optimizer"))
    model = train_gpt2.assemble(train_gpt2.preset_config(args, 50257), None, args)
    sizes, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda size, pin_memory: sizes.append(size) or zeros(size, device="meta"))
    dist.Optimizer(model, model.blocks, args, dist.Mesh())
    assert sum(sizes) == 2 * 124_439_808 and sum(1 << (size - 1).bit_length() for size in sizes) < 1.1 * sum(sizes)


@pytest.mark.parametrize("ranks_of_lora", [None, [2, 3, 1]])
def test_old_cards_layers_side_by_side_equal_each_alone(interpreter, ranks_of_lora):
    layers = nn.ModuleList(nn.Linear(8, width, bias=False) for width in (8, 4, 4))
    if ranks_of_lora:
        layers = nn.ModuleList(lora.LoRA(x, rank, 1 / rank) for x, rank in zip(layers, ranks_of_lora, strict=True))
    x, results = torch.randn(2, 5, 8), []
    for parts in lora.side_by_side(x, *layers), [layer(x) for layer in layers]:
        results.append([*parts, *torch.autograd.grad(torch.cat(parts, -1).square().sum(), list(layers.parameters()))])
    assert_close(*results)
    assert results[0][0]._base is results[0][1]._base is not None
