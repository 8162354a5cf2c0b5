"""--check for train_vlm.py: a small random SmolVLM, made-up conversations, and what must be true of its decoder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plaintrain.cli import Args
from plaintrain.debugging import check as checker
from plaintrain.debugging.inspecting import Inspector, fuses_rightly, leak_from_later, misplaced_targets
from plaintrain.parameters import on_meta
from plaintrain.vlm.files import OWN_LAYERS

FLAGS = "--image-target-size 32 --lr 1e-3 --max-new-tokens 8"
SPECIAL = ["<image>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
CONFIG = {
    "model_type": "smolvlm",
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "vision_config": SHAPE | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
    "text_config": SHAPE | {"num_hidden_layers": 4, "num_key_value_heads": 2, "vocab_size": 256 + len(SPECIAL)},
}


def check(main: Callable, args: Args, architecture: Callable) -> Any:
    def prepare(folder: Path) -> checker.Job:
        model = on_meta(lambda: architecture(CONFIG))
        checker.write_model(folder / "model/model.safetensors", CONFIG, model, OWN_LAYERS)
        write_tokenizer(folder / "model/tokenizer.json")
        flags = ["--model", str(folder / "model"), *FLAGS.split()]
        if not args.data:
            flags += ["--data", write_rows(folder, "train", 11, args), "--val-data", write_rows(folder, "val", 5, args)]
        if args.stage == "grpo":  # a random model's answers are never right, and would teach nothing
            (folder / "reward.py").write_text("def length(answer, row):\n    return len(set(answer))\n")
            flags += ["--reward", f"{folder / 'reward.py'}:length", "--group-size", "2"]
        flags += ["--max-seq-len", "128"] * args.dynamic_batching
        alike = {} if args.dynamic_batching else {"Packing changes nothing": f"--packed {not args.packed}"}
        tests: dict = {
            "Later tokens do not change earlier outputs": is_causal,
            "Each target is the next token": aims_ahead,
            "The fused loss is that of `logits`": fuses_rightly,
        }
        return checker.Job(flags, tests, alike)

    checker.check(main, args, prepare)


def write_tokenizer(file: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(file))


def write_rows(folder: Path, name: str, count: int, args: Args) -> str:
    """Answers of many lengths, and some rows with no picture."""
    draw = np.random.default_rng(count)
    rows = []
    for number in range(count):
        answer = "It is noise, I think."[: draw.integers(2, 22)]
        row = {"chosen": answer, "rejected": f"A cat, no. {number}"} if args.stage == "dpo" else {"answer": answer}
        if number % 4 != 3:
            row["image"] = f"{name}-{number}.png"
            Image.fromarray(draw.integers(256, size=(24, 32, 3), dtype=np.uint8)).save(folder / row["image"])
        rows.append(row | {"prompt": f"What is {number}?"})
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / f"{name}.jsonl")


def aims_ahead(inspector: Inspector) -> str:
    batch = inspector.run.make_batch([0, 1])
    return misplaced_targets(batch.tokens.flatten().roll(-1)[batch.trained], batch.targets)


def is_causal(inspector: Inspector) -> str:
    model: Any = inspector.model
    seen: list = []
    hook = model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    inspector.loss(inspector.run.make_batch([0]))  # which gives the batch its pictures
    hook.remove()
    return leak_from_later(model, model.hidden, seen[-1], ["tokens"])
