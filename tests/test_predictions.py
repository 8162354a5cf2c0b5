"""--predict and its page, the command that a run ends with, and what DPO and GRPO compare."""

import functools
import json
import math
import shlex
import shutil
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import train_vlm
from plaintrain.vlm import predictions, rewards
from plaintrain.vlm.rewards import exact_reward

from helpers import llava, metric, open_vlm, refusal, run_ranks, slow, their_vlm, their_vlm_inputs, words, write_rows


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def plain_distance(a, b):
    @functools.cache
    def rest(i, j):
        if i == len(a) or j == len(b):
            return len(a) - i + len(b) - j
        return min(rest(i + 1, j) + 1, rest(i, j + 1) + 1, rest(i + 1, j + 1) + (a[i] != b[j]))

    return rest(0, 0)


@given(st.text("abé猫", max_size=9), st.text("abé猫", max_size=9))
def test_predictions_edit_distance_is_the_recursive_one(a, b):
    assert predictions.edit_distance(a, b) == plain_distance(a, b)


@pytest.fixture(scope="module")
def infer(tiny_vlm, scratch):
    flags = words("--eval-only --predict --dtype fp32 --max-new-tokens 5 --model", tiny_vlm, "--cache-dir", scratch)
    return lambda data, out, *more: words(flags, "--val-data", data, "--out-dir", out, *more)


@pytest.fixture(scope="module")
def greedy_answers(tiny_vlm, chats):
    """transformers' answers to the last question of each of the `chats`."""
    chat, theirs, answers = open_vlm(tiny_vlm).chat, their_vlm(tiny_vlm), []
    for row in lines_of(chats):
        question = chat.read("", row | {"conversations": row["conversations"][:-1]}, chats.parent, ask=True)
        options = {
            "max_new_tokens": 5,
            "do_sample": False,
            "eos_token_id": chat.end,
            "suppress_tokens": [298, 299, 300],
        }
        drawn = theirs.generate(**their_vlm_inputs(question) | {"use_cache": True}, **options)
        answers.append(chat.tokenizer.decode(drawn[0, len(question.tokens) :].tolist()).strip())
    return answers


@pytest.mark.parametrize(("ranks", "flags"), [
    (1, "--batch-size 1"), (1, "--batch-size 4 --packed false --mask-user-tokens false"),
    pytest.param(2, "--batch-size 2", marks=slow), pytest.param(4, "--shard full --seq-parallel-size 2", marks=slow),
])  # fmt: skip
def test_predictions_are_transformers_greedy_answers_in_order(infer, chats, greedy_answers, tmp_path, ranks, flags):
    argv = infer(chats, tmp_path, flags)
    train_vlm.main(argv) if ranks == 1 else run_ranks(ranks, train_vlm, argv)
    rows, lines = lines_of(chats), lines_of(tmp_path / "predictions.jsonl")
    right = [row["conversations"][-1]["value"] for row in rows]
    assert [line["prediction"] for line in lines] == greedy_answers and len(set(greedy_answers)) > 2
    assert [line["answer"] for line in lines] == right
    assert all(row.items() <= line.items() for row, line in zip(rows, lines, strict=True))
    edits = sum(map(plain_distance, greedy_answers, right))
    assert metric(tmp_path, "val_cer") == [pytest.approx(edits / len("".join(right)))]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_predictions_take_rows_without_answers_and_show_wrong_ones_first_as_text(infer, chats, tmp_path):
    trick = '</td><script>alert("hi")</script> &amp;'
    rows = [
        {"question": "Hello", "id": math.nan},
        {"image": str(chats.parent / "wide.png")},
        {"messages": [{"role": "user", "content": trick}], "video": str(chats.parent / "clip.mp4")},
        {"question": "Last?"},
    ]
    train_vlm.main(infer(write_rows(tmp_path / "bare.jsonl", rows), tmp_path / "bare"))
    bare = lines_of(tmp_path / "bare/predictions.jsonl")
    assert [line["answer"] for line in bare] == [None] * 4 and bare[0]["id"] is None
    assert metric(tmp_path / "bare", "val_loss") == []

    rows[0] = {"question": "Hello", "answer": bare[0]["prediction"] + "."}
    rows[3]["answer"] = "<b>no</b>"
    train_vlm.main(infer(write_rows(tmp_path / "<i>.jsonl", rows), tmp_path / "mixed"))
    mixed = lines_of(tmp_path / "mixed/predictions.jsonl")
    assert [line["prediction"] for line in mixed] == [line["prediction"] for line in bare]
    assert metric(tmp_path / "mixed", "val_exact_match") == [0.5]
    train_vlm.main(infer(write_rows(tmp_path / "two.jsonl", rows[::3]), tmp_path / "two", "--predict false"))
    assert metric(tmp_path / "mixed", "val_loss") == pytest.approx(metric(tmp_path / "two", "val_loss"))

    page = Page(tmp_path / "mixed/predictions.html")
    assert not {"script", "b", "i"} & set(page.tags) and page.tags.count("img") == 3
    order = [
        page.texts.index(text) for text in ("Last?", "<b>no</b>", "<image>What is this?", f"<video>{trick}", "Hello")
    ]
    assert order == sorted(order)


def test_predictions_leave_training_as_it_was_in_every_stage(vlm, pairs, rewards, tmp_path):
    stages = {"sft": [], "dpo": words("--stage dpo --data", pairs, "--val-data", pairs), "grpo": rewards}
    for stage, flags in stages.items():
        for name in "true", "false":
            train_vlm.main(vlm(tmp_path / stage / name, flags, "--steps 2 --predict", name))
        for name in "grad_norm", "val_loss":
            assert metric(tmp_path / stage / "true", name) == metric(tmp_path / stage / "false", name)
        assert len(metric(tmp_path / stage / "true", "val_exact_match")) == 2
    answers = {
        stage: [x["answer"] for x in lines_of(tmp_path / stage / "true/predictions-2.jsonl")] for stage in stages
    }
    assert answers["dpo"] == ["Noise.", "2", "Hello", "Tall"] and answers["grpo"] == answers["sft"]


def test_predictions_say_when_there_is_nothing_to_answer(tiny_vlm, chats, tmp_path, capsys):
    flags = words("--predict --steps 1 --model", tiny_vlm, "--cache-dir", tmp_path, "--out-dir", tmp_path / "out")
    assert "--eval-only" in refusal(capsys, train_vlm, words(flags, "--val-data", chats))
    train_vlm.main(words(flags, "--data", chats))
    assert "--predict: no effect as nothing is held out" in capsys.readouterr().err


@pytest.mark.parametrize("question", ['<image>Is it $HOME\'s "best"?', "-1 or 1?<image>"])
def test_predictions_the_last_line_asks_a_held_out_picture_its_own_question(vlm, chats, tmp_path, capsys, question):
    rows = [llava("Hello", "Hi"), llava(question, "Yes", image=str(chats.parent / "tall.png"))]
    train_vlm.main(vlm(tmp_path / "out", "--steps 1 --predict --val-data", write_rows(tmp_path / "val.jsonl", rows)))
    _, _, *argv = shlex.split(capsys.readouterr().out.rpartition("try:")[2])
    train_vlm.main(words(argv, "--dtype fp32 --max-new-tokens 2"))
    assert capsys.readouterr().out == lines_of(tmp_path / "out/predictions-1.jsonl")[1]["prediction"] + "\n"
    assert argv[-1].endswith(question.removeprefix("<image>"))


# ---- Rewards and references ------------------------------------------------------------------------------------------


@pytest.mark.parametrize(("answer", "right", "reward"), [
    ("7", 7.0, 1), ("7.0", 7, 1), ("7.", "7.00", 1), ("1,000", 1000, 1), (".5", 0.5, 1), ("0.0000001", 1e-7, 1),
    ("12", "2 * 6 = 12\n#### 12", 1), ("So\n#### 1,200\n", "1200", 1), ("2", "2 * 6 = 12\n#### 12", 0),
    ("007", "7", 0), ("1,2", "12", 0), ("-7", 7, 0), ("12345678901234567891", "12345678901234567890", 0),
])  # fmt: skip
def test_predictions_exact_compares_numbers_by_value(answer, right, reward):
    assert exact_reward(answer, {"answer": right}) == reward


@given(st.floats(-1e6, 1e6, width=32), st.integers(2, 16))
def test_predictions_equal_rewards_have_no_advantage_at_all(reward, size):
    assert not train_vlm.group_advantages(torch.full([2 * size], reward), size).any()


def test_predictions_flat_rewards_give_no_gradient_and_a_warning(vlm, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rewards, "PATIENCE", 2)
    (tmp_path / "flat.py").write_text("def tenth(answer, row):\n    return 0.1\n")
    flags = "--stage grpo --steps 3 --batch-size 1 --val-fraction 0 --reward", [f"{tmp_path / 'flat.py'}:tenth"]
    train_vlm.main(vlm(tmp_path / "out", *flags))
    assert metric(tmp_path / "out", "grad_norm") == [0, 0, 0]
    assert capsys.readouterr().err.count("for 2 steps up to step 2, each prompt's answers have had equal rewards") == 1


@pytest.mark.parametrize("tags_come_first", [False, True])
def test_predictions_rewards_see_special_tags(vlm, tiny_vlm, tmp_path, monkeypatch, tags_come_first):
    shutil.copytree(tiny_vlm, model := tmp_path / "model")
    stored = (model / "tokenizer.json").read_text()
    if tags_come_first:  # among the chat layout's own tokens
        stored = stored.replace("<row_6_col_4>", "<think>").replace("<row_6_col_5>", "</think>")
    tokenizer = Tokenizer.from_str(stored)
    tokenizer.add_special_tokens(["<think>", "</think>"])
    tokenizer.save(str(model / "tokenizer.json"))
    said = tokenizer.encode(" <think>a</think>7<end_of_utterance>").ids
    monkeypatch.setattr(train_vlm, "answer_all", lambda model, batch, count, *_: [said] * count * len(batch.samples))
    data = write_rows(tmp_path / "sums.jsonl", [{"prompt": "3 + 4?", "answer": 7.0}])
    flags = "--stage grpo --steps 1 --reward exact format --model", model, "--data", data, "--val-data", data
    train_vlm.main(vlm(tmp_path / "out", *flags))
    assert metric(tmp_path / "out", "reward") == [2]


def test_predictions_dropout_is_off_where_log_probabilities_are_compared(vlm, pairs, rewards, tmp_path, capsys):
    train_vlm.main(vlm(tmp_path / "sft", "--lora-rank 2 --lora-dropout 0.5 --lr 0.1 --steps 2"))
    flags = words("--steps 2 --lr 1e-30 --model", tmp_path / "sft")
    train_vlm.main(vlm(tmp_path / "dpo", flags, "--stage dpo --lora-dropout 0 --data", pairs, "--val-data", pairs))
    assert metric(tmp_path / "dpo")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert "--lora-dropout" not in capsys.readouterr().err
    train_vlm.main(vlm(tmp_path / "grpo", flags, rewards, "--steps-per-rollout 2"))
    assert metric(tmp_path / "grpo", "kl") == metric(tmp_path / "grpo", "clipped") == [0, 0]


@pytest.mark.parametrize(("ranks", "flags"), [
    (1, ""), (1, "--tune-vision-tower"), (1, "--lora-rank 2 --lora-mixed-training --lora-target-modules fc1"),
    pytest.param(2, "--shard full --tune-vision-tower", marks=slow),
])  # fmt: skip
def test_predictions_dpo_starts_at_ln_2_in_bf16(vlm, pairs, tmp_path, ranks, flags):
    argv = vlm(tmp_path, flags, "--stage dpo --dtype bf16 --steps 1 --data", pairs, "--val-data", pairs)
    train_vlm.main(argv) if ranks == 1 else run_ranks(ranks, train_vlm, argv)
    assert metric(tmp_path) == [pytest.approx(math.log(2), abs=1e-7)]
    assert metric(tmp_path, "reward_accuracy") == metric(tmp_path, "reward_margin") == [0]
