"""--predict and its page, the command that a run ends with, and what DPO and GRPO compare."""

import functools
import json
import math
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import train_vlm
from plaintrain.vlm import predictions, rewards, scores
from plaintrain.vlm.rewards import exact_reward

from helpers import (
    Page,
    llava,
    metric,
    open_vlm,
    refusal,
    run_ranks,
    slow,
    their_vlm,
    their_vlm_inputs,
    words,
    write_rows,
)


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
    assert scores.edit_distance(a, b) == plain_distance(a, b)


@pytest.mark.parametrize(("answer", "right", "score"), [
    ("Coca Cola", ["coca cola"], 1), ("CocaCola", ["Coca Cola", "Coca Cola Company"], 1 - 1 / 9),
    ("Cola", ["Coca Cola"], 0),  # 5 edits in 9
    ("abcx", ["abcd"], 0.75), ("abxx", ["abcd"], 0), ("", ["a"], 0),
])  # fmt: skip
def test_predictions_anls_as_worked_by_hand(answer, right, score):
    assert scores.anls(answer, right) == pytest.approx(score)


@pytest.mark.parametrize(("answer", "given", "times", "score"), [
    ("red", "red", 0, 0), ("red", "red", 1, 0.3),  # left out once: 0. Otherwise, nine times: 1/3.
    ("red", "red", 2, 0.6), ("red", "red", 3, 0.9), ("red", "red", 4, 1),
    ("Two.", "2", 4, 1), ("The dog", "dog", 2, 0.6), ("dont", "don't", 4, 1), ("1,000", "1000", 4, 1),
    ("t-shirt", "t shirt", 4, 1), ("1.5", "15", 4, 0),
])  # fmt: skip
def test_predictions_vqa_accuracy_as_worked_by_hand(answer, given, times, score):
    assert scores.vqa_accuracy(answer, [given] * times + ["other"] * (10 - times)) == pytest.approx(score)


@pytest.mark.parametrize(("answer", "right", "score"), [
    ("105", "100", 1), ("95", "100", 1), ("105.1", "100", 0), ("100", "95", 0), ("-10.4", "-10", 1), ("10", "-10", 0),
    ("12%", "0.12", 1), ("1,020", "1000", 1), ("0", "0", 1), ("0.001", "0", 0), ("YES", "Yes", 1), ("yes x", "yes", 0),
])  # fmt: skip
def test_predictions_relaxed_accuracy_as_worked_by_hand(answer, right, score):
    assert scores.relaxed_accuracy(answer, [right]) == score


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


def test_predictions_score_against_several_right_answers_and_train_on_the_commonest(infer, tmp_path, monkeypatch):
    vqa = [{"answer": text, "answer_id": n} for n, text in enumerate(["red"] * 2 + ["dark red"] * 8)]
    rows = [{"question": "Colour?", "answers": vqa}, {"question": "Name?", "answers": ["reds", "blue"]}]
    prediction = predictions.Report.prediction
    monkeypatch.setattr(predictions.Report, "prediction", lambda *given: prediction(*given)._replace(text="red"))
    train_vlm.main(infer(write_rows(tmp_path / "several.jsonl", rows), tmp_path / "several"))
    wanted = {"val_exact_match": 0.5, "val_anls": (1 + 0.75) / 2, "val_vqa_accuracy": 0.6, "val_cer": 1 / 7}
    assert {name: metric(tmp_path / "several", name)[0] for name in wanted} == pytest.approx(wanted)
    rows = [{"question": "Colour?", "answer": "dark red"}, {"question": "Name?", "answer": "reds"}]
    train_vlm.main(infer(write_rows(tmp_path / "one.jsonl", rows), tmp_path / "one"))
    assert metric(tmp_path / "one", "val_loss") == metric(tmp_path / "several", "val_loss")
    assert not metric(tmp_path / "one", "val_vqa_accuracy")
    asked = [{"messages": [{"role": "user", "content": row["question"]}], "answers": [row["answer"]]} for row in rows]
    train_vlm.main(infer(write_rows(tmp_path / "asked.jsonl", asked), tmp_path / "asked"))
    assert metric(tmp_path / "asked", "val_loss") == metric(tmp_path / "one", "val_loss")
    odd = [{"question": "A?", "answer": "red", "answers": ["blue"]}, {"question": "B?", "answers": [""] * 10}]
    assert train_vlm.main(infer(write_rows(tmp_path / "odd.jsonl", odd), tmp_path / "odd")).metrics[0]["val_anls"] == 1


def test_predictions_two_rewards_may_have_one_name(tmp_path):
    for number in 1, 2:
        (tmp_path / f"{number}.py").write_text(f"def reward(answer, row):\n    return {number}\n")
    score = train_vlm.rewards.add_up([f"{tmp_path}/{number}.py:reward" for number in (1, 2)], None)("", {})
    assert score == 3 and score.parts == {"reward_1": 1, "reward_2": 2}


def test_predictions_dpo_is_scored_again_alike_when_the_connector_has_adapters(vlm, pairs, tmp_path):
    flags = words("--stage dpo --data", pairs, "--val-data", pairs)
    run = train_vlm.main(vlm(tmp_path / "run", flags, "--steps 2 --lora-rank 2 --lora-target-modules all-linear"))
    again = train_vlm.main(vlm(tmp_path / "again", flags, "--eval-only --model", run.folder))
    assert again.metrics[0] == pytest.approx(run.metrics[-1] | {"step": 0}, rel=1e-5)


def test_predictions_show_grpos_answers_with_each_part_of_their_rewards(vlm, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def odd(answer, row):\n    return row['answer'] != '<b>' and sum(map(ord, answer)) % 7\n"
        "def two(answer, row):\n    return 2\n"
    )
    rows = [{"question": "<script>1</script>", "answer": "<b>"}, {"question": "Why?", "answer": "So"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = "--stage grpo --group-size 4 --max-new-tokens 5 --steps 1 --data", data, "--val-data", data
    named = [f"{tmp_path / 'mine.py'}:{name}" for name in ("odd", "two")]
    row = train_vlm.main(vlm(tmp_path / "out", *flags, "--reward", named, "--reward-weights 1 0.5")).metrics[-1]
    page = Page(tmp_path / "out/predictions-1.html")
    shown = np.array(re.findall(r"reward (\S+), odd (\S+), two (\S+); (\d+) tokens", " ".join(page.texts)), float)
    assert len(shown) == 8 and (shown[:, 0] == shown[:, 1] + 1).all() and not {"script", "b"} & set(page.tags)
    logged = [row[f"val_{name}"] for name in ("reward", "reward_odd", "reward_two", "answer_length")]
    assert logged == pytest.approx(shown.mean(0)) and row["val_tied_groups"] == 0.5
    assert "50% of groups have equal rewards" in "".join(page.texts)
    assert metric(tmp_path / "out", "tied_groups") == [0.5] and metric(tmp_path / "out", "reward_two") == [2]


def test_predictions_show_dpos_pairs_with_their_rewards(vlm, pairs, tmp_path):
    row = train_vlm.main(vlm(tmp_path, "--stage dpo --predict --data", pairs, "--val-data", pairs)).metrics[-1]
    texts = Page(tmp_path / "predictions-4.html").texts
    shown = np.array(re.findall(r"reward (\S+);", " ".join(texts)), float).reshape(4, 2)
    assert shown.mean(0) == pytest.approx([row["val_reward_chosen"], row["val_reward_rejected"]], abs=0.01)
    assert texts.index("A cat, I think.") > texts.index("Noise.") and row["val_reward_margin"] > 0.02


@slow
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
