"""train_vlm.py: the model against transformers, conversations, the loop, DPO and GRPO."""

import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import dist
import kernels
import train_vlm
from plaintrain import backends
from plaintrain.caching import content_hash
from plaintrain.checkpoints import checkpoints
from plaintrain.checkpoints.probes import Probe
from plaintrain.decoding import picture_size, read_frames, read_picture, video_length
from plaintrain.messages import UserError
from plaintrain.quantized import Quantized
from plaintrain.sources import open_model
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.conversations import without_answer
from plaintrain.vlm.features import ImageFeatures
from plaintrain.vlm.rewards import add_up
from plaintrain.vlm.sample_cache import cached_samples, read_samples, to_json
from plaintrain.vlm.tiling import FrameChoice, load_tiles, pick_frames
from plaintrain.vlm.tuning import part_of

from helpers import (
    DEVICE,
    assert_same_run,
    attention_in_float64,
    final,
    hub,
    llava,
    metric,
    moving_frames,
    open_vlm,
    photo,
    refusal,
    relative_error,
    run_ranks,
    save_video,
    slow,
    stop_and_resume,
    their_vlm,
    their_vlm_inputs,
    vlm_samples,
    words,
    write_rows,
)

# ---- Fixtures --------------------------------------------------------------------------------------------------------


def vlm_logits(ours, sample):
    batch = train_vlm.Loader([[sample]], ours.chat, ours.images, ours.args)([0])
    return ours.model.lm_head(ours.model.hidden(ours.images.look(batch)))


def assert_same_vlm(ours, theirs, chats, tolerance=1e-4):
    for sample in vlm_samples(ours, chats)[1:4]:
        assert relative_error(vlm_logits(ours, sample), theirs(**their_vlm_inputs(sample)).logits) < tolerance


# ---- Against the released model and the libraries --------------------------------------------------------------------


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
        train_vlm.answer_question(ours.model, sample, ours.chat, ours.images, ours.args, dist.Mesh())
        == processor.decode(answer, skip_special_tokens=True).strip()
    )


@slow
def test_vlm_released_model_predicts_as_transformers_on_any_ranks_and_batches(released, scratch, tmp_path):
    ours, theirs, processor = released
    ours.args.image_target_size = 512
    asked = [("What animal is this? One word.", [photo("chelsea.png")]), ("What is 2 + 2?", []), ("Name a tree.", [])]
    data = write_rows(tmp_path / "asked.jsonl", [{"question": q, "images": list(map(str, x))} for q, x in asked])
    expected = []
    for text, images in asked:
        inputs = their_vlm_inputs(sample := ours.chat.question(text, images)) | {"use_cache": True}
        answer = theirs.generate(**inputs, max_new_tokens=6, do_sample=False)[0, len(sample.tokens) :]
        expected.append(processor.decode(answer, skip_special_tokens=True).strip())
    flags = "--eval-only --predict --dtype fp32 --image-target-size 512 --max-new-tokens 6 --cache-dir", scratch
    for ranks, size in (1, 3), (2, 1):
        argv = words(*flags, "--val-data", data, "--batch-size", size, "--out-dir", out := tmp_path / str(ranks))
        run_ranks(ranks, train_vlm, argv)
        lines = (out / "predictions.jsonl").read_text().splitlines()
        assert [json.loads(line)["prediction"] for line in lines] == expected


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
def test_vlm_frame_choice_matches_transformers(length, rate, fps, max_frames):
    from transformers import SmolVLMVideoProcessor
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(total_num_frames=length, fps=rate, duration=length / rate)
    theirs = SmolVLMVideoProcessor().sample_frames(metadata, num_frames=max_frames, fps=fps)
    assert pick_frames(length, rate, FrameChoice(fps, max_frames, per_clip=1)) == list(theirs)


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
    changed = {part_of(name) for name, x in theirs.state_dict().items() if not x.equal(before[name])}
    assert changed == {"connector", "language_model", *["vision_tower"] * bool(flags)}
    assert metric(tmp_path, "val_loss")[1] < metric(tmp_path, "val_loss")[0] and list(tmp_path.glob("samples/*.txt"))


def test_vlm_an_adapter_keeps_its_stretched_positions_at_a_shorter_length(vlm, tmp_path):
    run = train_vlm.main(vlm(tmp_path / "run", "--seq-len 1024 --lora-rank 2"))
    again = train_vlm.main(vlm(tmp_path / "again", "--eval-only --seq-len 512 --model", run.checkpoint))
    assert again.metrics[-1]["val_loss"] == pytest.approx(run.metrics[-1]["val_loss"], rel=1e-5)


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
    assert set(map(part_of, load_file(final(tmp_path / "run") / "adapter_model.safetensors"))) == parts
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

    layer = Quantized(linear := nn.Linear(320, 130), kind, double)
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


# ---- Media and conversations -----------------------------------------------------------------------------------------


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
        assert picture_size(path) == (32, 16)
        assert np.abs(np.asarray(read_picture(path)).astype(int) - upright).max() <= 2, path.name


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_vlm_video_frames_are_the_chosen_ones_and_upright(tmp_path, name):
    frames, wanted = moving_frames(50), [0, 1, 6, 7, 7, 30, 49]
    save_video(tmp_path / name, np.ascontiguousarray(np.rot90(frames, -1, (1, 2))), rotation=90)
    assert video_length(tmp_path / name) == (50, 10)
    for index, frame in zip(wanted, read_frames(tmp_path / name, wanted), strict=True):
        assert np.abs(np.asarray(frame).astype(int) - frames[index]).mean() < 2.5


def test_vlm_a_frame_folder_reads_like_its_video(chat, chats, tmp_path):
    for number, frame in enumerate(moving_frames(40)):
        Image.fromarray(frame).save(tmp_path / f"frame_{number}.PNG")
    a, b = (
        chat().read("x", llava("Hm?", "So", video=str(path)), Path(), 10)
        for path in (tmp_path, chats.parent / "clip.mp4")
    )
    assert a.tokens.tolist() == b.tokens.tolist() and a.media[0].frames == (0, 13, 26, 39)
    assert (load_tiles(a.media[0]).float() - load_tiles(b.media[0])).abs().mean() < 2.5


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
    assert len({(reader.show(sample), content_hash(sample.media[0].files[0])) for sample in samples}) == 1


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
@example("user", "text", "wide.png")
@example("user", "text", None)
def test_vlm_any_row_gives_a_sample_or_our_own_error(tiny_vlm, chats, role, content, image):
    args = train_vlm.parse_args(words("--data unread --cache-dir", chats.parent))
    vlm_flags.choose_defaults(args, source := open_model(str(tiny_vlm)))
    row = {"messages": [{"role": role, "content": content}, {"role": "gpt", "content": "a"}], "image": image}
    chat = train_vlm.Chat(source, args)
    is_plain = role and isinstance(content, str) and "<" not in content and image in (None, "wide.png")
    try:
        sample = chat.read("x", row, chats.parent)
    except UserError:
        assert not is_plain or (image and role == "system")
        return
    assert role and (sample.tokens == 257).sum() == 4 * sample.tiles
    assert chat.tokenizer.decode(sample.tokens[sample.trained].tolist()) == " a"
    if is_plain:
        assert content in chat.show(sample) and len(sample.media) == bool(image)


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
    (llava("q", "a"), "--data empty", "is a folder with no file of rows"),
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
    ({"ask": "q", "chosen": "a", "rejected": "b"}, "--stage dpo", "row 1: it needs a prompt"),
    (llava("q", chosen="a", rejected="b"), "--stage dpo --eval-only", "needs a --ref-model"),
    (llava("q"), "--stage grpo", 'row 1: --reward exact needs an "answer"'),
    (llava("q", "a"), "--stage grpo --reward gone.py:score", "--reward gone.py:score"),
    (llava("q", "a"), "--connector-lr 0 --language-model-lr 0", "every part is frozen"),
    (llava("q", "a"), "--image-target-size 999", "--image-target-size"),
])  # fmt: skip
def test_vlm_bad_input_names_the_row_or_flag(vlm, chats, tmp_path, monkeypatch, capsys, row, flags, named):
    monkeypatch.chdir(tmp_path)
    Path("m.yaml").write_text("datasets:\n- json_path: a.json\n  sampling_strategy: frist:3\n")
    Path("empty").mkdir()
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


# ---- The loop --------------------------------------------------------------------------------------------------------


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
        assert_close(after[name], p.data - rates[part_of(name)] * p.grad, rtol=1e-4, atol=1e-6)


def test_vlm_dynamic_batching_fills_rows_and_keeps_the_loss(vlm, tmp_path):
    train_vlm.main(vlm(tmp_path / "plain", "--epochs 1 --batch-size 6"))
    train_vlm.main(
        vlm(tmp_path / "rows", "--epochs 1 --dynamic-batching --max-seq-len 400 --batch-size 1 --grad-accum 2")
    )
    assert_same_run(tmp_path / "rows", tmp_path / "plain", 1e-5)


@slow
@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_vlm_a_frozen_tower_runs_once_a_picture_and_changes_nothing(vlm, tmp_path, monkeypatch, flags):
    tiles, run_frozen = [], ImageFeatures.run_frozen
    monkeypatch.setattr(ImageFeatures, "run_frozen", lambda self, x: tiles.append(len(x)) or run_frozen(self, x))
    counts = []
    for name, more in [("off", "--feature-cache-gb 0"), ("cold", ""), ("warm", ""), ("other", "--dtype bf16")]:
        train_vlm.main(vlm(tmp_path / name, flags, more, "--cache-dir", tmp_path))
        counts.append(sum(tiles) - sum(counts))
    assert counts[1:] == [15, 0, 15] and counts[0] > 60
    assert_same_run(tmp_path / "cold", tmp_path / "off")
    assert_same_run(tmp_path / "warm", tmp_path / "off")


def test_vlm_a_frozen_tower_may_attend_by_matmuls_and_one_that_trains_does_not(vlm, tmp_path, monkeypatch):
    errors, by_matmuls = [], kernels.plain_attention

    def checked(q, k, v):
        errors.append(relative_error(out := by_matmuls(q, k, v), attention_in_float64(q, k, v, False, None)[0]))
        return out

    monkeypatch.setattr(backends, "sdpa_wastes_bf16", lambda: True)
    monkeypatch.setattr(kernels, "plain_attention", checked)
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
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("v2/features/*.safetensors")) <= 2e4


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


def test_vlm_conversations_are_tokenised_once_until_something_changes(vlm, chats, tmp_path, monkeypatch):
    shutil.copytree(chats.parent, tmp_path / "data")
    rows = [llava("<image>", "a", image="wide.png"), llava("<image>", "b", image="late.png"), llava("c", "d")]
    args = train_vlm.parse_args(vlm(tmp_path, "--data", write_rows(tmp_path / "data/a.json", rows)))
    vlm_flags.choose_defaults(args, source := open_model(args.model))
    chat, reads = train_vlm.Chat(source, args), []
    read = chat.read
    monkeypatch.setattr(chat, "read", lambda where, *rest: reads.append(where[-1]) or read(where, *rest))

    def check(expected_reads):
        reads.clear()
        cached = list(map(to_json, cached_samples(args.data, "--data", chat, args)))
        assert "".join(reads) == expected_reads
        assert cached == list(map(to_json, read_samples(args.data, "--data", chat, args)))

    check("123")
    check("2")  # only the bad row is tried again
    shutil.copy(tmp_path / "data/tall.png", tmp_path / "data/late.png")
    check("2123")
    check("")
    shutil.copy(tmp_path / "data/square.png", tmp_path / "data/wide.png")
    check("123")
    args.image_target_size = 32
    check("123")


# ---- DPO and GRPO ----------------------------------------------------------------------------------------------------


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


@slow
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
    monkeypatch.setattr(Probe, "record", lambda self: None)
    train_vlm.main(vlm(tmp_path / "once", flags, "--steps 1 --feature-cache-gb 0"))
    assert sum(tiles) == 6  # two pictures of three tiles, for both answers and both models


def test_vlm_grpo_loss_and_gradient_match_the_formula_in_float64(vlm, tiny_vlm, rewards, tmp_path, monkeypatch):
    seen, grpo_loss = [], train_vlm.grpo_loss
    monkeypatch.setitem(train_vlm.LOSSES, "grpo", lambda *given: seen.append(given[1]) or grpo_loss(*given))
    flags = words(SGD, rewards, "--steps-per-rollout 2 --temperature 0.7 --kl-weight 0.3 --lr-schedule constant")
    for steps in 1, 2:
        train_vlm.main(vlm(tmp_path / str(steps), flags, "--steps", steps))
    theirs, start = (their_vlm(folder).double() for folder in (final(tmp_path / "1"), tiny_vlm))
    samples, chat, losses, stopped = seen[-1].samples, open_vlm(tiny_vlm).chat, [], []
    said = [chat.tokenizer.decode(x.tokens[x.trained], False).removesuffix("<end_of_utterance>") for x in samples]
    scores = [sum(map(ord, text.strip())) % 5 + len(x.row["answer"]) for text, x in zip(said, samples, strict=True)]
    for number, sample in enumerate(samples):  # the second step's answers were drawn before the first update
        group = scores[number // 3 * 3 :][:3]
        A = (scores[number] - np.mean(group)) / (np.std(group, ddof=1) + 1e-4)
        logp, old = their_logprobs(theirs, sample, 0.7), their_logprobs(start, sample, 0.7).detach()
        for q in (logp - old).exp():
            gain = min(A * q, A * q.clamp(0.8, 1.2))
            losses.append(-max(gain, 3 * A * q**0) if A < 0 else -gain)
            losses[-1] = losses[-1] + 0.3 * (1 / q + q.log() - 1).clamp(max=10)
            stopped.append(bool((q < 0.8 and A < 0) or (q > 1.2 and A > 0)))
    assert_sgd_step(final(tmp_path / "2"), theirs, loss := torch.stack(losses).mean(), 0.1)
    assert metric(tmp_path / "2")[1] == pytest.approx(loss.item(), rel=1e-4) and len(samples) == 12
    assert metric(tmp_path / "2", "reward")[1] == pytest.approx(np.mean(scores))
    assert 0 < metric(tmp_path / "2", "clipped")[1] == pytest.approx(np.mean(stopped))


@pytest.mark.parametrize(("answer", "exact", "form"), [
    ("Four.", 1, 0), ("fourteen", 0, 0), ("<think>five?</think> four", 1, 1), ("<think>four</think>", 0, 0),
    ("<think>a</think> So \\boxed{4} or \\boxed{four}", 1, 1), ("Hm <think>a</think><answer> four </answer>", 1, 0),
])  # fmt: skip
def test_vlm_built_in_rewards(answer, exact, form):
    reward = add_up(["exact", "format"], [0.9, 0.1])
    typed = llava("2 + 2?", [{"type": "text", "text": "four"}])
    for row in llava("2 + 2?", "four"), typed, {"prompt": "2 + 2?", "reward_model": {"ground_truth": "four"}}:
        assert reward(answer, without_answer(row)) == pytest.approx(0.9 * exact + 0.1 * form)


@slow
def test_vlm_grpo_stops_only_between_rollouts_and_resumes_exactly(vlm, rewards, tmp_path):
    flags = words(rewards, "--steps-per-rollout 2 --lora-rank 2 --lr 0.05 --batch-size 1 --shard full")
    run_ranks(2, train_vlm, vlm(tmp_path / "whole", flags))
    stop_and_resume(train_vlm, vlm(tmp_path / "broken", flags), 1, ranks=2)
    assert [path.name for path in checkpoints(tmp_path / "broken")] == ["checkpoint-4", "checkpoint-2"]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_vlm_all_linear_adapts_the_layers_that_peft_does(vlm, tiny_vlm, tmp_path):
    import peft

    flags = "--lora-rank 2 --lora-target-modules all-linear --tune-vision-tower --steps 1"
    saved = train_vlm.main(vlm(tmp_path, flags)).checkpoint
    theirs = peft.get_peft_model(their_vlm(tiny_vlm), peft.LoraConfig(r=2, target_modules="all-linear"))
    stored = load_file(saved / "adapter_model.safetensors")
    assert stored.keys() == peft.get_peft_model_state_dict(theirs).keys()
    opened = peft.PeftModel.from_pretrained(their_vlm(tiny_vlm), saved)
    assert_close(peft.get_peft_model_state_dict(opened), stored)
