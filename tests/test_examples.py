"""The worked forks. Each changes the trainer for its whole process, so each runs in a process of its own."""

import functools
import json
import runpy
import sys

import pytest
import torch
from torch.testing import assert_close

import train_gpt2
from plaintrain.gpt2.vocabularies import byte_vocabulary

from helpers import ROOT, exit_codes, final, metric, slow, start_ranks, words

EXAMPLES = ROOT / "examples"


def become(script, log):
    sys.stdout = open(log, "w", buffering=1)  # noqa: SIM115
    if script:
        train_gpt2.main = runpy.run_path(script)["main"]


def run_example(name, argv, folder, ranks=1):
    """Returns what it printed."""
    script = None if name == "lion" else str(EXAMPLES / f"{name}.py")
    assert (
        exit_codes(start_ranks(ranks, train_gpt2, argv, functools.partial(become, script, folder / "log")))
        == [0] * ranks
    )
    return (folder / "log").read_text()


FORK_FLAGS = {
    "llama": words("--optimizer muon"),
    "moe": words("--optimizer muon"),
    "lion": ["--optimizer", f"{EXAMPLES / 'lion.py'}:Lion"],
    "chat": words("--seq-len 48 --data", EXAMPLES / "chat.jsonl", "--val-data", EXAMPLES / "chat.jsonl"),
}


def save_logits(model, tokens, path):
    """A sabotage that does its own work."""
    runpy.run_path(str(EXAMPLES / "llama.py"))
    from helpers import gpt2_logits, open_gpt2

    torch.save(gpt2_logits(open_gpt2(model), torch.tensor(tokens)), path)
    sys.exit()


@slow
@pytest.mark.parametrize("tied", [False, True])
def test_examples_llama_gives_transformers_logits_before_and_after_training(gpt2, tmp_path, tied):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=257, num_hidden_layers=2, tie_word_embeddings=tied, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "theirs")
    byte_vocabulary().save(tmp_path / "theirs")
    run_example("llama", gpt2(tmp_path / "ours", "--n-head 4 --model", tmp_path / "theirs"), tmp_path)
    tokens = [list(b"the cat sees rain")]
    for folder in tmp_path / "theirs", final(tmp_path / "ours"):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert type(model) is LlamaForCausalLM and not any(report.values())
        work = functools.partial(save_logits, folder, tokens, tmp_path / "logits.pt")
        assert exit_codes(start_ranks(1, train_gpt2, [], work)) == [0]
        assert_close(torch.load(tmp_path / "logits.pt"), model(torch.tensor(tokens)).logits, rtol=0, atol=1e-4)


@slow
def test_examples_chat_trains_on_answers_alone_and_then_gives_them(gpt2, tmp_path):
    listed = [json.loads(line) for line in (EXAMPLES / "chat.jsonl").read_text().splitlines()]
    train_gpt2.main(gpt2(tmp_path / "base", "--seq-len 48 --n-embd 64 --steps 20"))
    flags = FORK_FLAGS["chat"], "--steps 150 --lr 0.01 --batch-size 8 --log-every 100 --cache-dir", tmp_path
    run_example("chat", gpt2(tmp_path / "chat", *flags, "--n-embd 64 --model", tmp_path / "base"), tmp_path)
    assert metric(tmp_path / "chat", "tokens")[0] < 8 * 48 / 2  # the questions count for nothing
    for row in listed[0], listed[-1]:
        argv = words("--temperature 0 --dtype fp32 --model", tmp_path / "chat", "--prompt", [row["question"]])
        assert run_example("chat", argv, tmp_path) == row["answer"] + "\n"
