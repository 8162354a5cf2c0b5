"""What any run relies on: copies of a model, loss scales, the clock, default rates, and telling files apart."""

import copy
import functools
import shutil
import time
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dist
import train_gpt2
import train_vlm
from plaintrain import decoding, lora
from plaintrain.messages import cleanup, is_out_of_memory
from plaintrain.vlm import tiling
from plaintrain.vlm.conversations import media_of
from plaintrain.vlm.sample_cache import cached_samples

from helpers import TRAINERS, final, llava, metric, moving_frames, open_vlm, refusal, save_video, words, write_rows


@pytest.mark.parametrize("flags", ["--recompute", "--keep-attention", "--compile", "--profile --recompute --compile"])
def test_runs_a_deep_copy_of_a_prepared_model_runs_its_own_weights(monkeypatch, flags):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    config = train_gpt2.Config("gpt2", 10, 2, 2, 8, 8, 32)
    batch = train_gpt2.Windows([("x", torch.arange(9).numpy())], 8, 10).batch([0])
    plain, prepared = (
        train_gpt2.build_model(config, {}, None, train_gpt2.parse_args(words(x)), dist.Mesh()) for x in ("", flags)
    )
    before, clone = prepared(batch), copy.deepcopy(prepared)
    for model in plain, clone:
        model.blocks[1].mlp.c_proj.weight.data[:, 0] = 9
        model(batch).backward()
    assert clone(batch) == plain(batch) != before == prepared(batch)
    torch.testing.assert_close(*[[x.grad for x in model.parameters()] for model in (clone, plain)])
    assert all(x.grad is None for x in prepared.parameters())


@pytest.mark.parametrize("before", ["bf16", "fp32"])
def test_runs_resumed_in_fp16_start_from_the_usual_loss_scale(gpt2, tmp_path, before):
    train_gpt2.main(gpt2(tmp_path / "fresh", "--steps 1 --dtype fp16"))
    train_gpt2.main(gpt2(tmp_path / "run", "--steps 1 --dtype", before))
    train_gpt2.main(gpt2(tmp_path / "run", "--steps 2 --dtype fp16 --resume"))
    for name in "fresh", "run":
        assert load_file(final(tmp_path / name) / "optimizer.safetensors")["counters"][1] in (2**15, 2**16)


@pytest.mark.parametrize("kind", TRAINERS)
def test_runs_that_only_evaluate_say_that_steps_do_not_apply(request, tmp_path, capsys, small_gpt2, text, kind):
    argv = request.getfixturevalue(kind)(tmp_path)
    model = small_gpt2 if kind == "gpt2" else argv[argv.index("--model") + 1]
    data = text if kind == "gpt2" else argv[argv.index("--data") + 1]
    size = "--train-resolution 9x32x48" * (kind == "video")
    flags = words("--eval-only --model", [model], "--val-data", [data], size, "--cache-dir", tmp_path / "cache")
    for name, steps in {"plain": "", "steps": "--steps 5"}.items():
        TRAINERS[kind].main(words(flags, steps, "--out-dir", tmp_path / name))
    assert metric(tmp_path / "steps", "val_loss") == metric(tmp_path / "plain", "val_loss")
    assert "--steps: no effect" in capsys.readouterr().err


def test_runs_do_not_count_validating_or_saving_against_their_speed(gpt2, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def takes(seconds, owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: now.append(now.pop() + seconds) or function(*given))

    takes(2, dist.Optimizer, "step")
    takes(100, train_gpt2, "evaluate")
    takes(1000, dist.Optimizer, "save")
    train_gpt2.main(gpt2(tmp_path, "--steps 8 --log-every 4 --eval-every 2 --save-every 3"))
    tokens = np.diff([0, *metric(tmp_path, "tokens")])
    assert metric(tmp_path, "tokens_per_s") == pytest.approx(tokens / [2 * 1, 2 * 3, 2 * 4])


def test_runs_adapters_stay_off_until_the_outermost_block_ends():
    layer, x = lora.LoRA(torch.nn.Linear(3, 3), rank=2, scale=1), torch.ones(3)
    with lora.adapters_off(layer):
        with lora.adapters_off(layer):
            pass
        assert torch.equal(layer(x), layer.base_layer(x))
    assert not torch.equal(layer(x), layer.base_layer(x))


def test_runs_an_adapter_given_as_the_model_trains_at_an_adapters_rate(small_gpt2, text, tmp_path):
    def rates(name, *flags):
        shared = "--steps 1 --lr-schedule constant --max-new-tokens 0 --log-every 1 --data", text
        train_gpt2.main(words(*shared, "--cache-dir", tmp_path, "--out-dir", tmp_path / name, *flags))
        return metric(tmp_path / name, "lr")

    (new,) = rates("new", "--lora-rank 2 --model", small_gpt2)
    assert rates("on", "--model", tmp_path / "new") == [new]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_runs_leave_pillows_limit_as_the_program_set_it(tmp_path, monkeypatch, name):
    Image.new("RGB", (50, 40), "red").save(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(), cleanup:  # as in `main`
        warnings.simplefilter("error")
        assert decoding.read_picture(tmp_path / name).getcolors() == [(2000, (255, 0, 0))]
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / name)


def test_runs_a_row_comes_back_with_its_file_whatever_that_is_called(tiny_vlm, chats, tmp_path):
    ours = open_vlm(tiny_vlm, "--cache-dir", tmp_path)
    data = write_rows(tmp_path / "a.json", [llava("a", "b"), llava("a", "b", image="--seq-len.png")])
    assert len(cached_samples(data, "--data", ours.chat, ours.args)) == 1
    shutil.copy(chats.parent / "wide.png", tmp_path / "--seq-len.png")
    assert len(cached_samples(data, "--data", ours.chat, ours.args)) == 2


def test_runs_tell_errors_and_files_apart_by_kind_and_not_by_their_words(small_gpt2, tmp_path, capsys):
    assert not is_out_of_memory(RuntimeError("no sample named can't allocate memory.png"))
    assert "did you mean" not in refusal(capsys, train_gpt2, ["--steps", "unrecognized --step"])
    for name in "plain.txt", "a, row b.txt":
        (tmp_path / name).write_text("the cat sees tea\na dog likes rain\n")
        flags = "--eval-only --eval-task lambada --model", small_gpt2, "--val-data", tmp_path / name
        train_gpt2.main(words(*flags, "--out-dir", tmp_path / name[0]))
    assert metric(tmp_path / "a", "val_loss") == metric(tmp_path / "p", "val_loss")


def test_runs_tokenise_conversations_again_after_an_edit_to_a_reader(tiny_vlm, chats, tmp_path, monkeypatch):
    def entries():
        tokens = [x.tokens.tolist() for x in cached_samples(chats, "--data", ours.chat, ours.args)]
        return tokens, {file.stat().st_ino for file in tmp_path.glob("v2/samples/*.json")}

    ours = open_vlm(tiny_vlm, "--cache-dir", tmp_path)
    stock = entries()
    monkeypatch.setattr(train_vlm, "sft_loss", lambda *_: None)
    assert entries() == stock
    with monkeypatch.context() as patch:  # two calls away from `parse_turns`
        patch.setattr("plaintrain.vlm.conversations.content_of", lambda message: message["value"] + "!")
        assert entries()[0] != stock[0]
    assert entries()[0] == stock[0] and stock[1] < entries()[1]


@pytest.mark.parametrize("name", ["a.MKV", "a.m4v", "a.mpg", "a.ts", "a.flv"])
def test_runs_tell_a_video_from_a_picture_in_one_way(tmp_path, name):
    path = save_video(tmp_path / "a.mp4", moving_frames(3)).rename(tmp_path / name)
    assert media_of({"image": name})[0].kind == "video"
    assert [x.kind for x in media_of({"file_path": name})] == ["video"] * (name != "a.ts")  # or TypeScript
    assert decoding.first_frame(path).size == (48, 32)


@pytest.mark.parametrize(("name", "frames"), [("a.png", (0, 3)), ("a.gif", (3,))])
def test_runs_a_moving_picture_given_as_a_video_yields_its_frames(tmp_path, name, frames):
    first, *rest = (Image.fromarray(frame) for frame in moving_frames(4))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=1000)
    media = tiling.Media((tmp_path / name,), side=32, edge=48, frames=frames)
    assert [frame.getpixel((20, 20)) for frame in tiling.decode(media)] == [(5 * n,) * 3 for n in frames]
