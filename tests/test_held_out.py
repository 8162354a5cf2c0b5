"""Nothing that is scored has been trained on, nor learnt by the tokenizer."""

import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_clips import open_clips
from test_corpus import texts_of
from tokenizers import Tokenizer

import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain.cogvideox import clip_folders
from plaintrain.messages import UserError
from plaintrain.order import Groups, held_out_groups
from plaintrain.reading import write_json
from plaintrain.vlm.sample_cache import open_data

from helpers import clip_row, final, metric, open_vlm, refusal, save_video, words, write_rows


def hashes_of(rows):
    groups = Groups()
    return groups.hashes(np.array([groups.add(keys) for keys in rows], np.uint64))


@given(st.lists(st.lists(st.integers(0, 150), min_size=1, max_size=2), min_size=20, max_size=80), st.floats(0.05, 0.9))
def test_held_out_rows_share_no_key_with_the_others_and_both_parts_have_some(rows, fraction):
    hashes = hashes_of(rows)
    if len(set(hashes)) == 1:
        with pytest.raises(UserError, match="all rows share"):
            held_out_groups(hashes, fraction, 8, training=True)
        return
    for is_held in (held_out_groups(hashes, share, 8, training=True) for share in (fraction, None)):
        train, val = ({key for n in np.flatnonzero(part) for key in rows[n]} for part in (~is_held, is_held))
        assert train and val and not train & val


@pytest.mark.parametrize("fraction", [None, 0.2])
def test_held_out_as_the_data_grows_no_trained_row_is_held_out_later(fraction):
    keys = list(range(4000))
    trained = set()
    for size in 100, 300, 1000, 4000:
        rows = random.Random(size).sample(keys[:size], size)
        is_held = held_out_groups(hashes_of([key] for key in rows), fraction, 32, training=True)
        assert not trained & set(np.array(rows)[is_held])
        trained |= set(np.array(rows)[~is_held])
    assert is_held.sum() == (pytest.approx(800, rel=0.1) if fraction else 32)


@pytest.fixture
def split_vlm(tiny_vlm, tmp_path):
    def split(data, *flags):
        ours = open_vlm(tiny_vlm, "--cache-dir", tmp_path / ".cache", "--data", data, *flags, training=True)
        return open_data(ours.chat, ours.args)

    return split


def test_held_out_pictures_go_by_their_content_and_by_their_group(split_vlm, tmp_path):
    rows = []
    for number in range(20):
        for question in range(5):  # each has its own copy of the picture
            Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}-{question}.png")
            rows.append({"image": f"{number}-{question}.png", "question": f"{question}?", "answer": "A"})
            rows[-1]["Patient ID"] = number // 4
    data = write_rows(tmp_path / "a.jsonl", rows)
    for flags, size in ([], 1), (["--group-by", "patient id", "--val-fraction", "0.3"], 4):
        parts = split_vlm(data, flags)
        train, val = ({int(x.media[0].files[0].name.split("-")[0]) // size for x in part} for part in parts)
        assert train and val and not train & val and sum(map(len, parts)) == 100
    with pytest.raises(UserError, match="no 'scene' for --group-by"):
        split_vlm(data, "--group-by scene")


def test_held_out_videos_go_by_their_content_and_by_their_group(pipelines, tmp_path):
    rows = []
    for number in range(8):
        film = save_video(tmp_path / f"{number}.mp4", np.full((12, 32, 48, 3), 20 * number, np.uint8), 16)
        for copy in film, shutil.copy(film, tmp_path / f"{number}-copy.mp4"):
            rows.append(clip_row(copy.name, scene=number // 2))
    data = write_rows(tmp_path / "a.jsonl", rows)
    for flags, size in ("", 1), ("--group-by scene", 2):
        found = open_clips(pipelines, data, "--val-fraction 0.4", flags)
        train, val = ({int(clip.video.name[0]) // size for clip in part} for part in (found.train, found.val))
        assert train and val and not train & val and len(found.train) + len(found.val) == 16


@pytest.mark.parametrize("pattern", ["set", "set/*.jsonl", "set/../set"])
def test_held_out_files_among_the_training_files_are_left_out(split_vlm, pipelines, clips, tmp_path, capsys, pattern):
    (tmp_path / "set").mkdir()
    data, held_out = tmp_path / pattern, tmp_path / "set/b.jsonl"

    def write(row_of):
        for name in "ab":
            write_rows(tmp_path / f"set/{name}.jsonl", [row_of(name)])

    write(lambda name: {"text": name * 9})
    assert texts_of(tmp_path, "--data", data, "--val-data", held_out) == [["a" * 9], ["b" * 9]]
    assert texts_of(tmp_path, "--data", held_out, "--val-data", held_out) == [["b" * 9]] * 2
    assert "is both --data and --val-data" in capsys.readouterr().out
    write(lambda name: {"question": name, "answer": name})
    assert [[x.where.partition(",")[0][-7] for x in part] for part in split_vlm(data, "--val-data", held_out)] == [
        ["a"],
        ["b"],
    ]
    write(lambda name: clip_row(str(clips.parent / f"{name}.mp4")))
    found = open_clips(pipelines, data, "--val-data", held_out, "--cache-dir", tmp_path / ".cache")
    assert [[clip.video.stem for clip in part] for part in (found.train, found.val)] == [["a"], ["b"]]


def test_held_out_documents_that_are_trained_on_too_are_not_scored(tmp_path):
    documents = [f"document {number:02}" for number in range(36)]
    documents += [documents[3], "new and rare", documents[5], "the last one"]
    data = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in documents])
    train, val = texts_of(tmp_path, "--val-fraction 0.09 --data", data)
    assert train[:36] == documents[:36] and val == ["new and rare", "the last one"]


@pytest.mark.parametrize("flags", ["", "--val-fraction 0.1", "--val-num 3"])
def test_held_out_text_is_no_part_of_what_a_bpe_learns(gpt2, tmp_path, flags):
    draw = random.Random(0)
    text = " ".join("".join(draw.choices("abcdef", k=4)) for _ in range(4000))
    (tmp_path / "a.txt").write_text(text + " xyzzy" * 40)
    train_gpt2.main(gpt2(tmp_path / "out", "--tokenizer bpe:600 --steps 1 --data", tmp_path / "a.txt", flags))
    learnt = Tokenizer.from_file(str(final(tmp_path / "out") / "tokenizer.json"))
    assert len(learnt.encode("xyzzy").ids) == 5 and len(learnt.encode(text).ids) < len(text) / 2
    assert metric(tmp_path / "out", "val_bpb")


def test_held_out_a_given_set_is_scored_whole_or_not_at_all(gpt2, vlm, video, clips, tmp_path, capsys):
    bad = tmp_path / "bad.jsonl"
    for trainer, argv, row in [
        (train_gpt2, gpt2, {"text": "Rain and tea."}),
        (train_vlm, vlm, {"question": "Q", "answer": "A"}),
        (cog, video, clip_row(str(clips.parent / "a.mp4"))),
    ]:
        write_rows(bad, [row, {"id": 7}, row])
        trainer.main(argv(tmp_path / trainer.__name__, "--steps 1 --data", bad))  # there one bad row may go
        refused = refusal(capsys, trainer, argv(tmp_path / "out", "--skip-limit 1 --val-data", bad))
        assert "1 of 3 samples are unusable, and none may be missing from --val-data" in refused


@pytest.mark.parametrize("more", ["--doc-attention", "--one-source"])
def test_held_out_a_checkpoint_is_scored_again_as_it_was_trained(gpt2, tmp_path, more):
    data = [write_rows(tmp_path / f"{x}.jsonl", [{"text": f"{x} {number}"} for number in range(200)]) for x in "ab"]
    train_gpt2.main(gpt2(tmp_path / "run", more, "--val-fraction 0.2 --data", *data))
    flags = words("--eval-only --dtype fp32 --data", *data, "--cache-dir", tmp_path, "--out-dir", tmp_path / "again")
    train_gpt2.main(words(flags, "--model", tmp_path / "run"))
    assert metric(tmp_path / "again", "val_loss") == pytest.approx(metric(tmp_path / "run", "val_loss")[-1:], rel=1e-6)


def test_held_out_a_file_that_the_shell_or_a_mixture_also_lists_is_left_out(split_vlm, tmp_path):
    a, b = (write_rows(tmp_path / f"{x}.jsonl", [{"text": x * 9, "question": x, "answer": x}]) for x in "ab")
    (mixture := tmp_path / "mix.yaml").write_text("datasets: [{json_path: a.jsonl}, {json_path: b.jsonl}]")
    for data in [a, b], [mixture]:
        assert texts_of(tmp_path, "--data", data, "--val-data", b) == [["a" * 9], ["b" * 9]]
    train, _ = split_vlm(mixture, "--val-data", b)
    assert [sample.where for sample in train] == [f"{a}, row 1"]


def test_held_out_rows_that_a_given_set_repeats_are_not_trained_on(split_vlm, pipelines, clips, tmp_path):
    def write(rows):
        return write_rows(tmp_path / "all.jsonl", rows), "--val-data", write_rows(tmp_path / "val.jsonl", rows[1:2])

    flags = write([{"text": x * 9} for x in "abc"])
    assert texts_of(tmp_path, "--data", *flags) == [["a" * 9, "c" * 9], ["b" * 9]]
    copy = shutil.copy(tmp_path / "all.jsonl", tmp_path / "copy.jsonl")  # all of it, which can only be meant
    assert texts_of(tmp_path, "--data", flags[0], "--val-data", copy) == [["a" * 9, "b" * 9, "c" * 9]] * 2
    train, _ = split_vlm(*write([{"question": x, "answer": x} for x in "abc"]))
    assert [sample.where[-1] for sample in train] == ["1", "3"]
    found = open_clips(pipelines, *write([clip_row(str(clips.parent / f"{x}.mp4")) for x in ("a", "b", "tall")]))
    assert [clip.video.stem for clip in found.train] == ["a", "tall"]


@pytest.mark.parametrize("names", ["train_videos test_videos", "train_set val_set", "clips val"])
def test_held_out_folders_of_clips_may_have_longer_names(clips, tmp_path, names):
    train, held_out = ([tmp_path / name / "a.mp4"] for name in names.split())
    for file in train + held_out:
        file.parent.mkdir()
        shutil.copy(clips.parent / "a.mp4", file)
    assert sorted(clip_folders.splits_in(tmp_path).items(), key=lambda x: x[0] != "train") == [
        ("train", train),
        ("test" if "test" in names else "validation", held_out),
    ]


def test_held_out_a_topic_of_clips_is_no_split(clips, tmp_path):
    for topic in "dog_training", "stress_test":
        (tmp_path / topic).mkdir()
        shutil.copy(clips.parent / "a.mp4", tmp_path / topic)
    assert clip_folders.splits_in(tmp_path) == {"train": sorted(tmp_path.glob("*/a.mp4"))}


def test_held_out_a_weighted_source_that_is_all_held_out_is_refused(tmp_path):
    for name, letters in {"large": "abcd", "small": "e", "val": "ef"}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"text": x * 9} for x in letters])
    (tmp_path / "mix.yaml").write_text("[{json_path: large.jsonl, weight: 1}, {json_path: small.jsonl, weight: 1}]")
    with pytest.raises(UserError, match=r"small\.jsonl has no tokens left"):
        texts_of(tmp_path, "--data", tmp_path / "mix.yaml", "--val-data", tmp_path / "val.jsonl")


def test_held_out_a_folders_own_validation_split_is_scored_whole_if_it_is_given(gpt2, tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", [{"text": "Rain. " * 9}])
    write_rows(folder / "validation.jsonl", [{"text": "Tea."}, {"id": 7}])
    argv = gpt2(tmp_path / "out", "--data", folder, "--val-data", folder)
    assert "none may be missing" in refusal(capsys, train_gpt2, argv)


def write_texts(folder, *names):
    """Each 2,000 bytes, of which no 16 in a row come twice."""
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text("".join(random.Random(name).choices("abcdefghijklmnop", k=2000)))
    return [folder / name for name in names]


@pytest.mark.parametrize("first, second, left", [
    ("--data a.txt", "--eval-only --model RUN --data a.txt --val-fraction 0.3", 100),
    ("--data a.txt", "--resume-from RUN --steps 2 --val-num 20", 100),
    ("--data a.txt --val-fraction 0.02", "--model RUN --steps 1 --data a.txt", 40),
    ("--data a.txt --val-data b.txt", "--model RUN --steps 1 --data copy.txt", 0),
    ("--data a.txt --val-data b.txt", "--eval-only --model RUN --data a.txt", 2000),  # b.txt, as the run did
    ("--data a.txt b.txt --val-fraction 0.02", "--eval-only --model RUN --data ./b.txt", 40),
    ("--data a.txt --val-fraction 0.2", "--eval-only --checkpoint-input-dir RUN --data set/../a.txt", 400),
    ("--data a.txt --val-fraction 0.1 --val_fraction=0.2", "--eval-only --model RUN --data moved/a.txt", 400),
    ("--data set", "--resume-from RUN --steps 2 --data set/train.txt", 0),
    ("--data a.txt --val-fraction 0.02", "--eval-only --model RUN --data b.txt", 100),  # other data, split as usual
    ("--data a.txt --val-fraction 0.02", "--eval-only --model RUN --data set", 2000),
])  # fmt: skip
def test_held_out_a_checkpoint_is_not_scored_on_text_that_it_has_learnt(tmp_path, monkeypatch, first, second, left):
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_texts(tmp_path, "a.txt", "b.txt")[0], "copy.txt")
    write_texts(tmp_path / "set", "train.txt", "val.txt")
    write_texts(tmp_path / "moved", "a.txt")
    parts = []
    load_data = train_gpt2.load_data
    monkeypatch.setattr(train_gpt2, "load_data", lambda *args: parts.append(load_data(*args)) or parts[-1])
    shape = "--model tiny --n-layer 1 --tokenizer byte --seq-len 16 --steps 1 --max-new-tokens 0"
    train_gpt2.main(words(shape, first, "--cache-dir cache --out-dir RUN"))
    train_gpt2.main(words(second, "--cache-dir cache --out-dir next"))
    if "--steps" in second:  # and it splits its data alike when it is resumed
        train_gpt2.main(words("--resume --steps 3 --out-dir next"))
    trained, *scored = (
        bytes(x.read(0, x.size).clip(0, 255).tolist()) if x.size else b""
        for x in [parts[0][0], *(x for _, x in parts[1:])]
    )
    for text in scored:
        assert len(text) == pytest.approx(left, abs=1) and not (text and text[:16] in trained)


def test_held_out_a_branch_cannot_score_what_its_trunk_has_learnt(gpt2, tmp_path, capsys):
    trunk = train_gpt2.main(gpt2(tmp_path / "trunk", "--steps 1"))
    argv = words("--resume-from", trunk.checkpoint, "--steps 2 --val-fraction 0.3 --out-dir", tmp_path / "branch")
    assert "has been trained on" in refusal(capsys, train_gpt2, argv)


def test_held_out_a_file_is_known_though_repeats_were_cut_from_it_and_a_preset_is_no_run(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": f"number {number}"} for number in range(400)]
    data = words("--steps 1 --data", write_rows(tmp_path / "a.jsonl", rows))
    train_gpt2.main(gpt2("tiny", data, "--val-data", write_rows(tmp_path / "b.jsonl", rows[::20])))
    assert "val_loss" not in train_gpt2.main(gpt2("on", data, "--model ./tiny")).metrics[-1]
    assert "val_loss" in train_gpt2.main(gpt2("afresh", data, "--model tiny")).metrics[-1]


def test_held_out_a_checkpoint_that_has_learnt_all_of_the_data_is_not_scored(gpt2, tmp_path, capsys):
    (data,) = write_texts(tmp_path, "a.txt")
    run = train_gpt2.main(gpt2(tmp_path / "run", "--steps 1 --val-fraction 0 --data", data))
    argv = words("--eval-only --val-num 2 --model", run.checkpoint, "--data", data, "--cache-dir", tmp_path)
    assert "too few tokens to validate on" in refusal(capsys, train_gpt2, words(argv, "--out-dir", tmp_path / "again"))


@pytest.mark.parametrize("first, second, is_all_left", [
    ("--val-fraction 0.02", "", True), ("", "--val-fraction 0.5", True), ("--val-fraction 0", "", False),
    ("--group-by patient", "", False), ("", "--group-by patient", False),
    ("--group-by patient", "--group-by patient --val-fraction 0.5", True),
])  # fmt: skip
def test_held_out_a_later_run_holds_out_no_row_that_has_been_learnt(
    tiny_vlm, split_vlm, tmp_path, first, second, is_all_left
):
    data = write_rows(
        tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": "A", "patient": n // 3} for n in range(300)]
    )
    flags = "--steps 1 --lora-rank 2 --max-new-tokens 0 --dtype fp32 --data"
    train_vlm.main(
        words(flags, data, first, "--model", tiny_vlm, "--cache-dir", tmp_path, "--out-dir", tmp_path / "run")
    )
    train_vlm.main(words("--merge --model", tmp_path / "run", "--out-dir", tmp_path / "merged"))
    held_out = {sample.where for sample in split_vlm(data, first)[1]}
    for model in "run", "merged":
        _, val = split_vlm(data, second, "--model", tmp_path / model)
        assert {sample.where for sample in val} == (held_out if is_all_left else set())


def test_held_out_rows_with_several_pictures_that_a_given_set_repeats_are_not_trained_on(split_vlm, tmp_path):
    for number in range(21):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}.png")
    rows = [{"images": [f"{n}.png", f"{n + 1}.png"], "question": "Q", "answer": "A"} for n in range(20)]
    train, _ = split_vlm(
        write_rows(tmp_path / "a.jsonl", rows), "--val-data", write_rows(tmp_path / "b.jsonl", rows[::4])
    )
    assert len(train) == 15


def films_in(folder, count, frames=18):
    return [
        save_video(folder / f"{n}.mp4", np.full((frames, 32, 48, 3), 20 * n, np.uint8), 16).name for n in range(count)
    ]


def test_held_out_a_pair_that_shares_either_video_with_a_given_one_is_not_trained_on(pipelines, tmp_path):
    films = films_in(tmp_path, 12)
    pairs = [clip_row(films[n], rejected=films[(n + 1) % 12]) for n in range(12)]
    data, val = write_rows(tmp_path / "a.jsonl", pairs), write_rows(tmp_path / "b.jsonl", pairs[3:4] + pairs[8:9])
    found = open_clips(pipelines, data, "--stage dpo --training-type lora --val-data", val)
    assert [clip.video.stem for clip in found.train] == ["0", "1", "5", "6", "10", "11"]


@pytest.mark.parametrize("flags", ["--windows 2 --columns caption=other", "--stage dpo --dpo-beta 0.001"])
def test_held_out_a_video_run_is_scored_again_as_it_scored_itself(pipelines, tmp_path, capsys, flags):
    films = films_in(tmp_path, 12)
    rows = [clip_row(film, scene=n // 2, other=f"n {n}") for n, film in enumerate(films)]
    is_dpo = "dpo" in flags
    data = write_rows(
        tmp_path / "a.jsonl", [x | {"rejected": films[n ^ 1]} for n, x in enumerate(rows)] if is_dpo else rows
    )
    base = words("--model", pipelines("1.5-i2v"))
    common = words("--dtype fp32 --train-resolution 9x32x48 --cache-dir", tmp_path, "--data", data, "--out-dir")
    tuning = "--training-type lora --lora-rank 2 --steps 2 --lr 0.01 --val-fraction 0.2 --group-by scene"
    run = cog.main(words(base, common, tmp_path / "run", tuning, flags))
    forms = [words(base, "--adapter", run.checkpoint / "pytorch_lora_weights.safetensors"), ["--model", run.checkpoint]]
    if not is_dpo:
        cog.main(words("--merge --model", run.checkpoint, "--out-dir", tmp_path / "merged"))
        forms.append(["--model", tmp_path / "merged"])
    for number, form in enumerate(forms):
        again = cog.main(words(*form, common, tmp_path / f"{number}", "--eval-only", "--stage dpo" * is_dpo))
        assert again.metrics[-1]["val_loss"] == pytest.approx(run.metrics[-1]["val_loss"], rel=1e-4)
    argv = words("--model", run.checkpoint, "--adapter", run.checkpoint, common, tmp_path / "twice")
    assert "would replace the lora" in refusal(capsys, cog, argv)


def test_held_out_a_dpo_run_is_scored_again_against_its_own_reference(tiny_vlm, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(20)])
    common = words("--stage dpo --dtype fp32 --max-new-tokens 0 --data", data, "--cache-dir", tmp_path, "--out-dir")
    tuning = "--steps 2 --lr 0.01 --dpo-beta 0.5"
    first = train_vlm.main(words(common, tmp_path / "1", tuning, "--lora-rank 2 --model", tiny_vlm))
    second = train_vlm.main(words(common, tmp_path / "2", tuning, "--model", first.checkpoint))
    argv = words(common, tmp_path / "3", "--eval-only --model", second.checkpoint)
    assert f"held close to {first.checkpoint}" in refusal(capsys, train_vlm, argv)
    again = train_vlm.main(words(argv, "--ref-model", first.checkpoint))
    assert again.metrics[-1]["val_loss"] == pytest.approx(second.metrics[-1]["val_loss"], rel=1e-5)


def test_held_out_videos_of_training_clips_get_no_validation_score(pipelines, tmp_path, monkeypatch):
    monkeypatch.setattr(cog.tracking, "report", lambda scores: {"sampson": 1.0} if scores else {})
    data = write_rows(tmp_path / "a.jsonl", list(map(clip_row, films_in(tmp_path, 2, 12))))
    flags = "--steps 1 --control-width 16 --train-resolution 9x32x48 --do-validation --sampling-steps 1 --dtype fp32"
    argv = words(flags, "--model", pipelines("1.5-i2v"), "--data", data, "--cache-dir", tmp_path, "--out-dir")
    run = cog.main(words(argv, tmp_path / "none"))
    assert list(run.folder.glob("samples/*.mp4")) and not any("val_sampson" in row for row in run.metrics)
    assert "val_sampson" in cog.main(words(argv, tmp_path / "one", "--val-fraction 0.5")).metrics[-1]


@pytest.mark.parametrize("command, message", [
    ({"reward": ["--reward", "theirs.py:f"]}, "type that again"),
    ({"top_k": ["--top-k", "1", "--reward", "theirs.py:f"]}, "holds other flags"),
    ({"top_k": ["--reward=theirs.py:f"]}, "holds other flags"),
])  # fmt: skip
def test_held_out_scoring_a_checkpoint_runs_no_file_that_it_names(tmp_path, capsys, command, message):
    write_json(tmp_path / "trainer_state.json", {"format_version": 2, "flags": {"stage": "grpo"}, "command": command})
    assert message in refusal(capsys, train_vlm, words("--eval-only --stage grpo --val-data a.jsonl --model", tmp_path))
