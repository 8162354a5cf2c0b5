"""SmolVLM2-256M LoRA steps on 13-tile photos: train_vlm.py beside transformers + peft, training the same adapters.

    python bench/vlm.py

A photo a step. One step warms up, --steps more finish the first epoch, and as many again are timed in the second.
"""

import argparse
import json
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch
from PIL import Image

MODEL, RANK = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 64
QUESTION, ANSWER = "What is in this picture?", "A field of soft colours, with no clear object anywhere in it."


def ours(options: argparse.Namespace, steps: harness.Steps) -> None:
    import train_vlm

    folder = options.folder
    argv = ["--model", MODEL, "--data", folder / "chats.json", "--cache-dir", folder, "--out-dir", folder / "out"]
    argv += ["--lora-rank", RANK, "--batch-size", 1, "--dtype", options.dtype, "--val-fraction", 0]
    harness.run_trainer(train_vlm, argv, steps, 2 * options.steps + 1)


def peer(options: argparse.Namespace, steps: harness.Steps) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor

    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*\.[qkvo]_proj")
    model, processor = get_peft_model(base, lora).to(harness.DEVICE).train(), AutoProcessor.from_pretrained(MODEL)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, batches = torch.optim.AdamW(trained, 2e-4, fused=True), []
    for photo in sorted(options.folder.glob("*.jpg")):  # prepared beforehand, as if by perfect loader workers
        text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant: {ANSWER}<end_of_utterance>\n"
        batch = processor(text=text, images=[Image.open(photo)], return_tensors="pt").to(harness.DEVICE)
        batch["labels"] = batch.input_ids.clone()
        batch["labels"][:, : -len(processor.tokenizer.encode(f" {ANSWER}")) - 2] = batch["labels"][:, -1] = -100
        batches.append(batch)
    for step in steps(2 * options.steps + 1):
        with harness.autocast(options):
            loss = model(**batches[step % len(batches)], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    options = harness.parser(__doc__, steps=2).parse_args()
    with tempfile.TemporaryDirectory() as name:
        options.folder, photos = Path(name), options.steps + 1
        for number in range(photos):
            blobs = np.random.default_rng(number).integers(256, size=(6, 9, 3), dtype=np.uint8)
            Image.fromarray(blobs).resize((451, 300)).save(options.folder / f"{number}.jpg")
        turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
        rows = [{"image": f"{number}.jpg", "conversations": turns} for number in range(photos)]
        (options.folder / "chats.json").write_text(json.dumps(rows))
        results = harness.race({"ours": ours, "transformers + peft": peer}, options, 2 * photos - 1).values()
    harness.report("first epoch", *((seconds[1:photos], peak) for seconds, peak in results))
    harness.report("later epochs", *((seconds[photos:], peak) for seconds, peak in results))
