"""SmolVLM2-256M steps: train_vlm.py beside transformers, on the same samples in the same order.

    python bench/vlm.py          LoRA of rank 64 (the peer's from peft), on one 13-tile photo a step
    python bench/vlm.py --text   all of the decoder, on 8 text chats of log-normal length a step

The weights are random and each word is a token, so nothing is downloaded. The peer's batches are made beforehand.
With photos, one step warms up, --steps more finish the first epoch, and as many again are timed in the second.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import train_vlm
from plaintrain.layers import DTYPES
from plaintrain.order import shuffled
from plaintrain.reading import write_json
from plaintrain.sources import open_model
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.sample_cache import read_samples
from plaintrain.vlm.tiling import load_tiles

RANK, CHATS = 64, 8
TWO_MEGAPIXELS = 1732, 1155
SMOLVLM_256M: dict[str, Any] = {
    "model_type": "smolvlm", "scale_factor": 4, "image_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False,
    "vision_config": {"hidden_size": 768, "image_size": 512, "patch_size": 16, "num_attention_heads": 12},
    "text_config": {
        "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49280, "max_position_embeddings": 8192,
    },
}  # fmt: skip
SMALL = {"hidden_size": 36, "intermediate_size": 16, "num_hidden_layers": 1}


def write_model(folder: Path, small: bool) -> None:
    config: dict[str, Any] = SMOLVLM_256M | {
        "vision_config": SMOLVLM_256M["vision_config"] | (SMALL | {"image_size": 64} if small else {}),
        "text_config": SMOLVLM_256M["text_config"] | (SMALL | {"vocab_size": 64} if small else {}),
    }
    save_file(train_vlm.SmolVLM(config).state_dict(), folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config)
    markers = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    frames = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
    names = ["<pad>", "word", "<image>", *frames, *markers]
    names += [f"word{number}" for number in range(len(names), config["text_config"]["vocab_size"])]  # to draw from
    tokenizer = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<image>", *frames, *markers])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_chats(path: Path, count: int) -> None:
    """The median is 200 tokens, the longest 2,000 at most, and the answer is two thirds of each."""
    lengths = np.random.default_rng(0).lognormal(np.log(200), 0.8, count).clip(20, 2000).astype(int)
    with open(path, "w") as file:
        for n in lengths - 7:  # the roles and their markers take the rest
            turns = [{"from": "human", "value": "a " * (n // 3)}, {"from": "gpt", "value": "a " * (n - n // 3)}]
            print(json.dumps({"conversations": turns}), file=file)


def write_photos(path: Path, count: int, size: tuple[int, int] = (451, 300)) -> None:
    """Blobs with some grain, at a camera's quality: a file then takes about 2 bits a pixel, as a real photo does."""
    grain = np.random.default_rng(0).normal(0, 5, (size[1], size[0], 1))
    for number in range(count):
        blobs = np.random.default_rng(number).integers(256, size=(6, 9, 3), dtype=np.uint8)
        pixels = np.array(Image.fromarray(blobs).resize(size)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path.with_name(f"{number}.jpg"), quality=90)
    turns = [{"from": "human", "value": "<image>" + "a " * 10}, {"from": "gpt", "value": "a " * 14}]
    path.write_text(json.dumps([{"image": f"{number}.jpg", "conversations": turns} for number in range(count)]))


def flags(options: argparse.Namespace) -> list[str]:
    folder = options.folder
    argv = ["--model", folder, "--data", folder / "chats.json", "--cache-dir", folder, "--out-dir", folder / "out"]
    return [*map(str, argv + (["--batch-size", CHATS] if options.text else ["--batch-size", 1, "--lora-rank", RANK]))]


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    harness.run_trainer(train_vlm, flags(options), options, steps, options.count)


def padded_batches(options: argparse.Namespace) -> list[dict]:
    args = train_vlm.parse_args(flags(options))
    vlm_flags.choose_defaults(args, source := open_model(args.model))
    samples, batches = read_samples(args.data, "--data", train_vlm.Chat(source, args), args), []
    for numbers in shuffled(np.arange(len(samples)), len(samples), args.seed).reshape(-1, args.batch_size):
        rows = [samples[number] for number in numbers]
        tokens, trained = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(row, name)) for row in rows], batch_first=True)
            for name in ("tokens", "trained")
        )
        # Padding on the right needs no mask under causal attention, which lets the peer use SDPA's fastest path.
        batch = {"input_ids": tokens.long(), "labels": tokens.long().where(trained, -100)}
        if not options.text:
            batch["pixel_values"] = load_tiles(rows[0].media[0])[None] / 127.5 - 1
        batches.append({name: x.to(harness.DEVICE) for name, x in batch.items()})
    return batches


def peer(options: argparse.Namespace, steps: harness.Steps) -> None:
    from transformers import AutoModelForImageTextToText

    dtype = torch.float32 if options.text else DTYPES[options.dtype]  # weights that train stay fp32, as ours do
    model: Any = AutoModelForImageTextToText.from_pretrained(options.folder, dtype=dtype, attn_implementation="sdpa")
    harness.compile_blocks([*model.model.text_model.layers, *model.model.vision_model.encoder.layers], options)
    if not options.text:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=RANK, target_modules=r".*text_model.*\.[qkvo]_proj"))
    trained = [parameter for parameter in model.to(harness.DEVICE).train().parameters() if parameter.requires_grad]
    optimizer, batches = torch.optim.AdamW(trained, 2e-5, fused=True), padded_batches(options)
    for number, _ in enumerate(steps(options.count)):
        with harness.autocast(options):
            loss = model(**batches[number % len(batches)], use_cache=False).loss
        harness.peer_step(loss, optimizer)


def run(options: argparse.Namespace, text: bool = False) -> None:
    with tempfile.TemporaryDirectory() as name:
        options.folder, options.text, epoch = Path(name), text, options.steps + 1
        options.count = epoch if text else 2 * epoch - 1
        write_model(options.folder, options.small)
        (write_chats if text else write_photos)(options.folder / "chats.json", epoch * (CHATS if text else 1))
        results = harness.race(ours, peer, "transformers" if text else "transformers peft", options, options.count)
    harness.report(f"SmolVLM2-256M, {'text chats' if text else 'LoRA, first epoch'}", results, slice(1, epoch), options)
    if not text:
        harness.report("SmolVLM2-256M, LoRA, later epochs", results, slice(epoch, None), options)


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3)
    parser.add_argument("--text", action="store_true")
    parser.set_defaults(compile="none")
    options = parser.parse_args()
    run(options, options.text)
