"""Fixtures: tiny models and data of each kind, and the flags that train on them."""

import functools
import os
import pickle
import random
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")  # heard at Triton's first import
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # other processes import the tests too
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core, and threads would only spin for the other's
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
pytest.register_assert_rewrite("helpers")

import train_gpt2
import train_vlm
from plaintrain import backends
from plaintrain.checkpoints.probes import Probe
from plaintrain.context import context
from plaintrain.gpt2.vocabularies import Vocabulary, byte_vocabulary
from plaintrain.messages import cleanup
from plaintrain.reading import write_json

from helpers import (
    ARTICLES,
    DEVICE,
    VARIANTS,
    clip_row,
    final,
    llava,
    moving_frames,
    open_vlm,
    photo,
    save_video,
    words,
    write_npz,
    write_rows,
)

# Kernels can be called in the interpreter, but trainers keep the plain path unless a test asks for `interpreter`.
CAN_INTERPRET, backends.interpreted = backends.interpreted, False


@pytest.fixture
def interpreter(monkeypatch):
    """The CPU takes each kernel where a GPU would."""
    if not CAN_INTERPRET:
        pytest.skip("needs Triton, and TRITON_INTERPRET=1")
    monkeypatch.setattr(backends, "interpreted", True)


@pytest.fixture(autouse=True)
def on_the_cpu_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif DEVICE != "cuda":
        pytest.skip("needs a CUDA card")
    torch.manual_seed(0)
    with cleanup:  # as `main` would
        yield
    context.reset()


@pytest.fixture
def unprobed(monkeypatch):
    """For counting the model's passes: saving adds none."""
    monkeypatch.setattr(Probe, "record", lambda self: None)


# ---- GPT-2 -----------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session")
def text(scratch):
    draw = random.Random(0).choice
    lines = [
        f"{draw(['the cat', 'a dog', 'Zoë'])} {draw(['sees', 'likes'])} {draw(['rain', 'tea'])}.\n" for _ in range(150)
    ]
    (scratch / "text.txt").write_text("".join(lines), encoding="utf-8")
    return scratch / "text.txt"


@pytest.fixture(scope="session")
def gpt2(scratch, text):
    """Flags for a small run. Its width and vocabulary do not divide by 3 ranks."""
    small = "--model tiny --n-layer 2 --n-head 2 --n-embd 32 --seq-len 16 --tokenizer byte --dtype fp32 --lr 0.003"
    flags = words(
        small, "--steps 6 --batch-size 6 --log-every 1 --max-new-tokens 3 --data", text, "--cache-dir", scratch
    )
    return lambda out, *more: words(flags, "--out-dir", out, *more)


@pytest.fixture(scope="session")
def small_bpe(text):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator([text.read_text(), "a  b\n\n  ab's \n"] * 3, vocab_size=300, show_progress=False)
    return Vocabulary(Tokenizer.from_str(trainer.to_str()))


@pytest.fixture(scope="session")
def token_files(scratch):
    """The same tokens in every format. TFRecords come from the tfrecord package."""
    from tfrecord.writer import TFRecordWriter

    (folder := scratch / "formats").mkdir()
    for name in "records", "nanogpt":
        (folder / name).mkdir()
    for name, articles in {"records/data_0": ARTICLES[:1], "records/data_1": ARTICLES[1:], "all": ARTICLES}.items():
        writer = TFRecordWriter(str(folder / f"{name}.tfrecord"))
        for article in articles:
            writer.write({"note": (b"skip me", "byte"), "input_ids": (article, "int"), "score": (0.5, "float")})
        writer.close()
    (folder / "records/data_0.index").write_text("0 70\n")
    shutil.copy(folder / "all.tfrecord", folder / "records-00000-of-00001")
    (folder / "lists.pkl").write_bytes(pickle.dumps(ARTICLES))
    (folder / "arrays.dat").write_bytes(pickle.dumps([np.array(article) for article in ARTICLES]))
    (folder / "oldest.dat").write_bytes(pickle.dumps(ARTICLES, protocol=0))
    tokens = np.concatenate(ARTICLES).astype("<u2")
    for name, part in {"corpus.bin": tokens, "nanogpt/train.bin": tokens, "nanogpt/val.bin": tokens[:9]}.items():
        part.tofile(folder / name)
    index = struct.pack("<9sQBQQ3i3q4q", b"MMIDIDX", 1, 8, 3, 4, 4, 3, 60, 0, 8, 14, 0, 1, 2, 3)
    (folder / "corpus.idx").write_bytes(index)
    return folder


@pytest.fixture(scope="session")
def small_gpt2(gpt2, scratch):
    """A checkpoint that has learnt the `text` well enough to guess some words."""
    train_gpt2.main(gpt2(scratch / "small-gpt2", "--steps 120 --lr 0.02 --log-every 50"))
    return final(scratch / "small-gpt2")


# ---- VLM -------------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="session")
def tiny_vlm(scratch):
    """A random SmolVLM saved by transformers: tiles of 32 pixels and 4 tokens, and a tokenizer of bytes."""
    from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

    tokenizer = byte_vocabulary().tokenizer
    markers = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    tokenizer.add_special_tokens(
        ["<image>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *markers]
    )
    shared = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    text = {"model_type": "llama", "vocab_size": 301, "num_key_value_heads": 1, "max_position_embeddings": 512}
    vision = {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    config = SmolVLMConfig(
        vision_config=shared | vision,
        text_config=shared | text | {"initializer_range": 0.2},
        image_token_id=257,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    SmolVLMForConditionalGeneration(config).save_pretrained(folder := scratch / "vlm")
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "preprocessor_config.json", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    )
    return folder


@pytest.fixture(scope="session")
def chats(scratch):
    (folder := scratch / "chats é").mkdir()
    for name, size in {"wide": (24, 60), "square": (40, 40), "tall": (50, 20)}.items():
        Image.fromarray(np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)).save(
            folder / f"{name}.png"
        )
    save_video(folder / "clip.mp4", moving_frames(40))
    return write_rows(folder / "chats.jsonl", [
        llava("<image>\nWhat?", "Noise.", image="wide.png"),
        llava("<image> or <image>?", "Both of them are noise.", "Sure?", "Yes", image=["square.png", "tall.png"]),
        llava("Hello", "Hello to you too, whoever you are."),
        llava("<image><video>And now?", "It brightens.", image="wide.png", video="clip.mp4"),
        llava("1 + 1?", "2"),
        llava("Hm", "Hm."),
    ])  # fmt: skip


@pytest.fixture(scope="session")
def vlm(scratch, tiny_vlm, chats):
    flags = "--dtype fp32 --steps 4 --batch-size 4 --lr 0.003 --log-every 1 --max-new-tokens 2"
    flags = words(flags, "--model", tiny_vlm, "--data", chats, "--val-data", chats, "--cache-dir", scratch)
    return lambda out, *more: words(flags, "--out-dir", out, *more)


@pytest.fixture(scope="session")
def chat(tiny_vlm):
    return lambda *flags: open_vlm(tiny_vlm, *flags).chat


@pytest.fixture(scope="session")
def pairs(chats):
    """Preferences, written in each of the ways that people have them."""
    user, say = {"role": "user", "content": "Hi"}, lambda text: {"role": "assistant", "content": text}
    return write_rows(chats.parent / "pairs.jsonl", [
        llava("<image>What?", image="wide.png", chosen={"from": "gpt", "value": "Noise."}, rejected="A cat, I think."),
        {"instruction": "Add", "input": "1 + 1", "chosen": "2", "rejected": "three"},
        {"chosen": [user, say("Yes?"), user, say("Hello")], "rejected": [user, say("Yes?"), user, say("No")]},
        {"prompt": [user], "images": ["tall.png"], "chosen": [say("Tall")], "rejected": [say("Wide")]},
    ])  # fmt: skip


@pytest.fixture(scope="session")
def tuned_vlm(vlm, scratch):
    train_vlm.main(vlm(scratch / "tuned-vlm", "--tune-vision-tower --steps 2"))
    return final(scratch / "tuned-vlm")


@pytest.fixture(scope="session")
def rewards(scratch):
    (scratch / "rewards.py").write_text(
        "def vowels(answer, row):\n    return sum(map(ord, answer)) % 5 + len(row['answer'])\n"
    )
    return words("--stage grpo --group-size 3 --max-new-tokens 5 --reward", [f"{scratch / 'rewards.py'}:vowels"])


# ---- CogVideoX -------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="session")
def pipelines(scratch):
    """variant -> the folder of a small random pipeline, saved by diffusers in several shards."""
    import diffusers
    import sentencepiece
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    (pieces := scratch / "spiece").mkdir()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 40, "hard_vocab_limit": False}
    sentences = iter(["a red ball in a quiet room", "the camera moves over the floor"] * 5)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=pieces / "spiece", minloglevel=2, **ids
    )

    @functools.cache
    def save(variant):
        torch.manual_seed(0)
        i2v, is_2b = "i2v" in variant, variant == "2b"
        config = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 8 if i2v else 4}
        config |= {
            "out_channels": 4,
            "time_embed_dim": 16,
            "text_embed_dim": 32,
            "max_text_seq_length": 20,
            "sample_frames": 9,
        }
        config |= (
            {"sample_height": 4, "sample_width": 6}
            if variant == "5b-i2v"
            else {"sample_height": 12, "sample_width": 14}
        )
        transformer = diffusers.CogVideoXTransformer3DModel(
            **config | VARIANTS[variant] | {"ofs_embed_dim": 16 if variant == "1.5-i2v" else None}
        )
        vae = diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8, 8, 16, 16), latent_channels=4, layers_per_block=1, norm_num_groups=2,
            sample_height=96, sample_width=80, scaling_factor=0.7, invert_scale_latents="1.5" in variant,
        )  # fmt: skip
        t5 = T5EncoderModel(
            T5Config(
                vocab_size=40,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=3,
                feed_forward_proj="gated-gelu",
                relative_attention_max_distance=12,
            )
        )
        for tensor in [x for model in (transformer, vae, t5) for x in model.state_dict().values()]:
            tensor += 0.02 * torch.randn_like(tensor)  # so that no norm is left at exactly 1 and 0
        scheduler = diffusers.CogVideoXDPMScheduler(
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            timestep_spacing="trailing",
            snr_shift_scale=3.0 if is_2b else 1.0,
        )
        kind = diffusers.CogVideoXImageToVideoPipeline if i2v else diffusers.CogVideoXPipeline
        pipe = kind(
            tokenizer=T5Tokenizer.from_pretrained(pieces, extra_ids=0),
            text_encoder=t5,
            vae=vae,
            transformer=transformer,
            scheduler=scheduler,
        )
        pipe.save_pretrained(folder := scratch / f"cogvideox-{variant}", max_shard_size="100KB")
        if "1.5" in variant:  # as released: only the sentencepiece file
            (folder / "tokenizer" / "tokenizer.json").unlink()
            shutil.copy(pieces / "spiece.model", folder / "tokenizer")
        return folder

    return save


@pytest.fixture(scope="session")
def clips(scratch):
    (folder := scratch / "clips").mkdir()
    for name, (frames, *size) in {
        "a": (12, 36, 64),
        "b": (9, 40, 48),
        "tall": (10, 60, 40),
        "short": (5, 32, 48),
    }.items():
        save_video(
            folder / f"{name}.mp4", np.random.default_rng(size).integers(256, size=(frames, *size, 3), dtype=np.uint8)
        )
    Image.open(photo("chelsea.png")).resize((48, 32)).save(folder / "cat.png")
    (folder / "prompts.txt").write_text("a red ball\n")
    (folder / "images.txt").write_text("cat.png\n")
    rows = [clip_row("a.mp4"), clip_row("b.mp4", "zoom-in"), clip_row("tall.mp4", "pan-up")]
    write_npz(folder / "clips.npz", rows)
    return write_rows(folder / "clips.jsonl", rows)


@pytest.fixture(scope="session")
def video(scratch, pipelines, clips):
    flags = (
        "--dtype fp32 --steps 3 --batch-size 2 --lr 0.01 --log-every 1 --train-resolution 9x32x48 --control-width 16"
    )
    flags = words(flags, "--model", pipelines("1.5-i2v"), "--data", clips, "--val-data", clips, "--cache-dir", scratch)
    return lambda out, *more: words(flags, "--out-dir", out, *more)
