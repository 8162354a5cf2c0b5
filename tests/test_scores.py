"""Bits per byte, HellaSwag, trained tokenizers, the best checkpoint, and comparing runs."""

import json
import math
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import train_gpt2
from plaintrain import compare
from plaintrain.checkpoints import checkpoints
from plaintrain.gpt2 import token_cache
from plaintrain.gpt2.vocabularies import Vocabulary, byte_vocabulary, train_bpe

from helpers import assert_same_run, final, metric, refusal, run_ranks, slow, words, write_rows

DOCUMENTS = ["Zoë aime le café crème.", "猫が魚を食べる。 猫は可愛い 🐈", "naïve  façade\n", "the cat sees tea"] * 3


def llama_tokenizer(texts):
    """As Llama 2's file has it: a space mark opens every text, and unknown characters fall back to their bytes."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    known = learnt["vocab"] | {f"<0x{n:02X}>": len(learnt["vocab"]) + n for n in range(256)}
    tokenizer = Tokenizer(models.BPE(known, list(map(tuple, learnt["merges"])), byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


VOCABULARIES = [  # with the bytes that each adds to a text
    (byte_vocabulary(), 0),
    (Vocabulary(train_bpe(DOCUMENTS, 300)), 0),
    (Vocabulary(llama_tokenizer(["the cat sees the café"])), 1),
]


@given(st.text("the caféë猫🐈\n", min_size=1))
def test_scores_a_texts_tokens_have_as_many_bytes_as_it(text):
    for vocabulary, added in VOCABULARIES:
        (tokens,) = vocabulary.encode([("", text)])
        assert vocabulary.token_bytes[[*tokens, vocabulary.end_of_text]].sum() == len(text.encode()) + added


@pytest.mark.parametrize(("tokenizer", "ranks", "layout"), [
    ("byte", 1, ""), ("char", 1, "--arch modern"), ("bpe:290", 1, ""),
    pytest.param("bpe:290", 2, "--pipeline-stages 2", marks=slow), pytest.param("char", 2, "--shard full", marks=slow),
])  # fmt: skip
def test_scores_bits_per_byte_equal_a_plain_calculation(gpt2, tmp_path, tokenizer, ranks, layout):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    data = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in ["", *DOCUMENTS]])
    argv = gpt2(tmp_path / "out", layout, "--tokenizer", tokenizer, "--data", data, "--val-data", data)
    train_gpt2.main(argv) if ranks == 1 else run_ranks(ranks, train_gpt2, argv)
    theirs, coder = (kind.from_pretrained(final(tmp_path / "out")) for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokens = torch.tensor([token for text in DOCUMENTS for token in [coder.eos_token_id, *coder(text).input_ids]])
    nats = 0
    for start in range(0, len(tokens) - 1, 16):
        window = tokens[start : start + 17]
        logits = theirs(window[None, :-1]).logits[0].double()
        nats += F.cross_entropy(logits, window[1:], ignore_index=coder.eos_token_id, reduction="sum").item()
    size = len("".join(DOCUMENTS).encode())
    assert metric(tmp_path / "out", "val_bpb")[-1] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


# ---- Benchmarks ------------------------------------------------------------------------------------------------------


def made_up_questions(count):
    draw = random.Random(0)
    endings = ["tea.", "rain.", "sees tea.\na dog", "x", "likes rain.", "Zoë"]
    contexts = ["the cat", "a dog sees", "Zoë likes tea.\nthe cat sees rain.\nZoë likes"]
    return [
        {"ind": n, "ctx": draw.choice(contexts), "endings": draw.sample(endings, 4), "label": draw.randrange(4)}
        for n in range(count)
    ]


@pytest.mark.parametrize(("ending", "ranks", "flags"), [
    ("jsonl", 1, "--batch-size 1"), ("parquet", 1, "--batch-size 7"),
    pytest.param("jsonl", 3, "--shard full --batch-size 13", marks=slow),
    pytest.param("jsonl", 2, "--pipeline-stages 2", marks=slow),
])  # fmt: skip
def test_scores_hellaswag_equals_a_plain_loop_over_transformers(small_gpt2, tmp_path, ending, ranks, flags):
    import pyarrow.parquet
    from transformers import AutoModelForCausalLM

    rows = made_up_questions(20)
    data = write_rows(tmp_path / f"val.{ending}", rows)
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([x | {"label": str(x["label"])} for x in rows]), data)
    argv = words("--eval-only --eval-task hellaswag --dtype fp32 --model", small_gpt2, flags, "--val-data", data)
    argv += words("--out-dir", tmp_path)
    train_gpt2.main(argv) if ranks == 1 else run_ranks(ranks, train_gpt2, argv)

    theirs, by_sum, by_mean, right = AutoModelForCausalLM.from_pretrained(small_gpt2), [], [], []
    for row in rows:
        losses = []
        for text in row["endings"]:
            tokens = torch.tensor(list(f"{row['ctx']} {text}".encode()))[-17:]
            each = F.cross_entropy(theirs(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")
            losses.append(each[-len(text.encode()) - 1 :].detach())
        by_sum.append(np.argmin([x.sum() for x in losses]) == row["label"])
        by_mean.append(np.argmin([x.mean() for x in losses]) == row["label"])
        right.append(losses[row["label"]])
    assert metric(tmp_path, "acc") == [np.mean(by_sum)] and metric(tmp_path, "acc_norm") == [np.mean(by_mean)]
    assert by_sum != by_mean and metric(tmp_path, "val_loss") == [pytest.approx(torch.cat(right).mean().item())]


@pytest.mark.parametrize(("change", "message"), [
    ({"label": ""}, "row 2 needs a \"label\" from 0 to 3.*test split"), ({"endings": "tea"}, 'list of "endings"'),
    ({"endings": ["a" * 17] * 4}, "18 tokens, more than --seq-len 16"),
])  # fmt: skip
def test_scores_hellaswag_refuses_a_row_that_it_cannot_score(small_gpt2, tmp_path, capsys, change, message):
    good, other = made_up_questions(2)
    data = write_rows(tmp_path / "test.jsonl", [good, other | change])
    argv = words("--eval-only --eval-task hellaswag --model", small_gpt2, "--val-data", data, "--out-dir", tmp_path)
    assert re.search(message, refusal(capsys, train_gpt2, argv))


def test_scores_lambada_gives_the_last_word_no_second_space(gpt2, tmp_path):
    (tmp_path / "cycle.txt").write_text(cycle := " ".join(["the cat sees the dog ."] * 100))
    llama_tokenizer([cycle]).save(str(tmp_path / "llama.json"))
    flags = "--steps 40 --lr 0.02 --data", tmp_path / "cycle.txt", "--tokenizer", tmp_path / "llama.json"
    train_gpt2.main(gpt2(tmp_path / "run", *flags))
    data = write_rows(tmp_path / "lambada.jsonl", [{"text": "the cat sees the dog"}])
    flags = "--eval-only --eval-task lambada --model", tmp_path / "run", "--val-data", data
    train_gpt2.main(words(*flags, "--out-dir", tmp_path / "score"))
    assert metric(tmp_path / "score", "word_accuracy") == [1]


# ---- bpe:N -----------------------------------------------------------------------------------------------------------


def test_scores_a_trained_bpe_opens_in_transformers_and_encodes_as_training_did(gpt2, tmp_path):
    from transformers import AutoTokenizer

    draw = random.Random(0)
    text = " ".join("".join(draw.choices("abcdeéf猫", k=draw.randint(1, 7))) for _ in range(20_000))
    (tmp_path / "words.txt").write_text(text, encoding="utf-8")
    (tmp_path / "held-out.txt").write_text("xyzzy " * 2000)
    flags = "--tokenizer bpe:4096 --steps 1 --data", tmp_path / "words.txt", "--val-data", tmp_path / "held-out.txt"
    train_gpt2.main(gpt2(tmp_path / "out", *flags, "--cache-dir", tmp_path))
    theirs = AutoTokenizer.from_pretrained(final(tmp_path / "out"))
    cached = [np.fromfile(file, "<u2").tolist() for file in tmp_path.glob("v2/tokens/*.bin")]
    assert len(theirs) == 4096 and theirs(text).input_ids in cached
    assert theirs.decode(theirs("Any 🐈\tat all").input_ids) == "Any 🐈\tat all"
    assert len(theirs("xyzzy").input_ids) == 5  # nothing was learnt from the held-out text


def test_scores_a_bpe_is_trained_once_and_a_resume_takes_the_checkpoints(gpt2, tmp_path, monkeypatch, capsys):
    flags = words("--tokenizer bpe:270 --lr-schedule constant --warmup-steps 0 --eval-every 3 --resume --cache-dir")
    monkeypatch.setattr(token_cache, "train_bpe", training := mock.Mock(wraps=token_cache.train_bpe))
    train_gpt2.main(gpt2(tmp_path / "whole", flags, tmp_path / "cache"))
    train_gpt2.main(gpt2(tmp_path / "broken", flags, tmp_path / "cache", "--steps 3"))
    train_gpt2.main(gpt2(tmp_path / "broken", flags, tmp_path / "empty"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert training.call_count == 1
    argv = gpt2(tmp_path / "more", "--model", tmp_path / "whole", "--tokenizer bpe:280")
    assert "trained on other tokens" in refusal(capsys, train_gpt2, argv)


def test_scores_a_bpe_names_what_is_wrong_with_its_size_or_its_text(gpt2, tmp_path, capsys):
    for name in "bpe", "bpe:", "bpe:100", "bpe:4k", "bpe:99999999999":
        assert "give bpe:N" in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--tokenizer", name))
    data = write_rows(tmp_path / "rows.jsonl", [{"body": "a"}] * 3)
    assert '"text" field' in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--tokenizer bpe:300 --data", data))
    train_gpt2.main(gpt2(tmp_path / "out", "--tokenizer BPE:5000 --steps 1"))
    assert "has only enough text for" in capsys.readouterr().err


# ---- The best checkpoint ---------------------------------------------------------------------------------------------


def train_with_losses(monkeypatch, argv, *losses):
    monkeypatch.setattr(train_gpt2, "evaluate", lambda *_, left=list(losses): left.pop(0))
    train_gpt2.main(words(argv, "--save-every 1 --eval-every 1 --max-new-tokens 0"))


@pytest.mark.parametrize(("flags", "kept", "best"), [
    ("", [6, 5, 4, 2], 2), ("--keep-last 1", [6], None), ("--keep-last 1 --keep-best", [6, 2], 2),
    ("--keep-best false", [6, 5, 4], None), ("--keep-last 0 --keep-best", [6, 5, 4, 3, 2, 1], 2),
])  # fmt: skip
def test_scores_the_best_checkpoint_is_spared_and_linked(gpt2, tmp_path, monkeypatch, capsys, flags, kept, best):
    train_with_losses(monkeypatch, gpt2(tmp_path, flags), 0.5, 3.0, 1.0, math.nan, 2.0, 4.0, 5.0)
    assert [path.name for path in checkpoints(tmp_path)] == [f"checkpoint-{step}" for step in kept]
    assert [link.readlink() for link in tmp_path.glob("best")] == ([Path(f"checkpoint-{best}")] if best else [])
    assert (f"best: {tmp_path / 'checkpoint-2'}, with a val_loss of 1.0000" in capsys.readouterr().out) == bool(best)


def test_scores_the_best_outlasts_a_resume_until_it_is_beaten(gpt2, tmp_path, monkeypatch):
    flags = "--keep-last 1 --keep-best --resume --steps"
    train_with_losses(monkeypatch, gpt2(tmp_path, flags, 2), 9.0, 1.0, 2.0)
    train_with_losses(monkeypatch, gpt2(tmp_path, flags, 3), 3.0)
    assert (tmp_path / "best").resolve() == checkpoints(tmp_path)[1] == tmp_path / "checkpoint-1"
    train_with_losses(monkeypatch, gpt2(tmp_path, flags, 4), 0.5)
    assert [(tmp_path / "best").resolve()] == checkpoints(tmp_path) == [tmp_path / "checkpoint-4"]


def test_scores_the_best_outlasts_another_keep_last_and_another_held_out_set(gpt2, text, tmp_path, monkeypatch):
    (twin := tmp_path / "other.txt").write_text("Other words.")
    tmp_path /= "run"
    train_with_losses(monkeypatch, gpt2(tmp_path, "--steps 2 --val-data", text), 9.0, 1.0, 2.0)
    train_with_losses(monkeypatch, gpt2(tmp_path, "--resume --steps 3 --keep-last 1"), 3.0)
    assert checkpoints(tmp_path) == [tmp_path / "checkpoint-3", tmp_path / "checkpoint-1"]
    train_with_losses(monkeypatch, gpt2(tmp_path, "--resume --steps 5 --val-data", twin), 0.1, 0.2)
    assert [path.name[-1] for path in checkpoints(tmp_path)] == ["5", "4", "1"]
    assert (tmp_path / "best").resolve() == tmp_path / "checkpoint-4"


def test_scores_a_folder_called_best_is_left_alone(gpt2, tmp_path, monkeypatch, capsys):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/mine.txt").write_text("kept")
    train_with_losses(monkeypatch, gpt2(tmp_path, "--keep-last 1 --keep-best --steps 3"), 9.0, 1.0, 2.0, 3.0)
    assert (tmp_path / "best/mine.txt").exists() and (tmp_path / "checkpoint-1").exists()
    assert capsys.readouterr().err.count("cannot be made a link") == 1


# ---- Comparing runs --------------------------------------------------------------------------------------------------


def test_scores_compare_draws_the_curves_and_lists_only_flags_that_differ(gpt2, tmp_path, monkeypatch, capsys):
    from matplotlib.figure import Figure

    monkeypatch.chdir(tmp_path)
    runs = [Path("_a $^$"), Path("b")]
    train_gpt2.main(gpt2(runs[0], "--eval-every 2"))
    train_gpt2.main(gpt2(runs[1], "--eval-every 2 --tokenizer char --log-every 3 --seed 1234"))
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, path: figures.append(self.axes[0]) or savefig(self, path))
    capsys.readouterr()

    compare.main(words(*runs))
    header, _, second, *_ = (re.split("  +", line) for line in capsys.readouterr().out.splitlines())
    cells = dict(zip(header, second, strict=True))
    assert header[-3:] == ["seconds", "--log-every", "--tokenizer"] and cells["--tokenizer"] == "char"
    assert cells["best val_bpb"] == f"{min(metric(runs[1], 'val_bpb')):.4f} at 6" and Path("compare.png").exists()
    for run, line, label in zip(runs, figures[0].lines, figures[0].get_legend().get_texts(), strict=True):
        assert line.get_xdata() == pytest.approx([0, 192, 384, 576], abs=16) and label.get_text() == run.name
        assert list(line.get_ydata()) == metric(run, "val_bpb")

    shutil.rmtree(final(runs[0]))
    compare.main(words(*runs, "--by time --metric loss --out plots/time.svg"))
    seconds = np.cumsum(np.diff([0, *metric(runs[0], "tokens")]) / metric(runs[0], "tokens_per_s"))
    assert figures[1].lines[0].get_xdata() == pytest.approx(seconds) and "no checkpoint" in capsys.readouterr().err
    assert "--metric can be" in refusal(capsys, compare, words(*runs, "--metric typo"))
    assert "no metrics.jsonl" in refusal(capsys, compare, ["plots"])
