"""Messy files, limits and faults, as a new user meets them."""

import functools
import io
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import dist
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain.caching import content_hash
from plaintrain.checkpoints import checkpoints
from plaintrain.cogvideox.clip_lists import read_list, read_npz
from plaintrain.cogvideox.pose_files import read_pose_file
from plaintrain.decoding import picture_size, read_picture
from plaintrain.gpt2.token_formats import read_pickle
from plaintrain.messages import UserError, progress, say
from plaintrain.reading import media_path, read_json, read_lines
from plaintrain.sources import open_model
from plaintrain.tensor_files import read_tensors
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.sample_cache import read_samples
from plaintrain.vlm.subsets import subsets_of

from helpers import (
    TRAINERS,
    assert_same_run,
    exit_codes,
    llava,
    mutated,
    open_cog,
    open_vlm,
    photo,
    pose_text,
    record_peak_memory,
    refusal,
    run_ranks,
    slow,
    start_ranks,
    vlm_samples,
    words,
    write_npz,
    write_rows,
)

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n\n").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_faults_files_as_people_save_them_give_the_clean_files_result(tiny_vlm, pipelines, clips, tmp_path, saved_as):
    (media := tmp_path / "mes données").mkdir()
    shutil.copy(clips.parent / "cat.png", media / "é t é.PNG")
    shutil.copy(clips.parent / "a.mp4", media / "é.MP4")
    ours, video = open_vlm(tiny_vlm), open_cog(pipelines("1.5-i2v"), "--cache-dir", tmp_path)
    video.args.control = video.args.do_validation = True

    def read_all(folder, save, slash, role, ending, number):
        (folder := tmp_path / folder).mkdir()
        up, turns = (
            f"..{slash}{media.name}{slash}",
            [{"from": role("human"), "value": "Café <|im_start|>?"}, {"from": role("gpt"), "value": "Oui"}],
        )
        dump = functools.partial(json.dumps, ensure_ascii=False)
        as_lines, as_list = (lambda rows: "\n".join(map(dump, rows))), functools.partial(dump, indent=1)
        rows = as_lines if folder.name == "clean" else as_list  # whatever the name says
        for name, content in {
            "text.jsonl": rows([{"text": "café"}, {"text": "naïve"}]),
            "chats.jsonl": rows([{"conversations": turns, "image": up + "é t é.PNG"}] * 2),
            "mix.yaml": f"datasets:\n- json_path: {ending('chats.jsonl')}\n  source_fps: {number}\n",
            "poses.txt": pose_text("pan-up", " " if folder.name == "clean" else ", "),
            "clips.jsonl": rows([{"video_path": up + "é.MP4", "caption": "café", "pose_file": ending("poses.txt")}]),
            "prompts.txt": "un café\n",
            "images.txt": up + "é t é.PNG\n",
        }.items():
            (folder / ending(name)).write_bytes(save(content))
        video.args.validation_prompts, video.args.validation_images = (
            folder / ending(n) for n in ("prompts.txt", "images.txt")
        )
        (scene,) = cog.listed_scenes(video.pipe, video.args)
        cache = cog.Cache(video.pipe, video.args, video.mesh)
        (clip,) = read_list([folder / ending("clips.jsonl")], "", cog.read_clip, cache, watch=lambda *files: None)
        texts = ["".join(pieces) for _, pieces in train_gpt2.documents([folder / ending("text.jsonl")], 0)]
        chats = [
            (x.tokens.tolist(), content_hash(*x.media[0].files)) for x in vlm_samples(ours, folder / ending("mix.yaml"))
        ]
        return texts, chats, scene.prompt, scene.image.tolist(), clip.caption, clip.content, clip.poses.tolist()

    clean = read_all("clean", str.encode, "/", str.lower, str.lower, 2)
    assert read_all("messy", SAVED_AS[saved_as], "\\", str.upper, str.upper, '"2"') == clean
    assert clean[0] == ["café", "naïve"] and clean[1][0][0].count(ours.chat.special("<|im_start|>")) == 1


@pytest.mark.parametrize(("on_disk", "typed"), [("é", "e\u0301"), ("e\u0301", "é"), ("a/b", " a\\b "), (" a", " a")])
def test_faults_a_file_is_found_however_its_name_was_typed(tmp_path, on_disk, typed):
    (tmp_path / on_disk).mkdir(parents=True)
    assert media_path(tmp_path, typed).samefile(tmp_path / on_disk)


def test_faults_a_pose_file_survives_a_spreadsheet(tmp_path):
    (tmp_path / "clean.txt").write_text(pose_text("orbit-left"))
    quoted = [f'"{line}"' for line in pose_text("orbit-left", '";"').splitlines()]
    (tmp_path / "sheet.csv").write_text("\n".join([*quoted[:3], ";;;", *quoted[3:]]))
    assert_close(read_pose_file(tmp_path / "sheet.csv"), read_pose_file(tmp_path / "clean.txt"))


def test_faults_a_terminal_without_unicode_gets_escapes():
    say("Zoë", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert terminal.buffer.getvalue() == b"Zo\\xeb\n"


def refuse_under_a_memory_cap(folder):
    """A sabotage that does its own work, with 1 GB to spare."""
    import resource
    import zipfile
    import zlib

    with open(folder / "line.jsonl", "wb") as file:
        file.writelines([b"a" * 2**20] * 260)
    (folder / "deep.json").write_text("[" * 101 + "]" * 101)
    (folder / "deeper.json").write_text("[" * 10**6)
    laughs = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60))
    (folder / "laughs.yaml").write_text(f"a0: &a0 x\n{laughs}datasets:\n- json_path: *a60\n")
    Image.new("1", (1, 1)).save(folder / "vast.png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 1, 0, 0, 0, 0)
    png = (folder / "vast.png").read_bytes()
    (folder / "vast.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    (folder / "memo.pkl").write_bytes(b"\x80\x04]r\xff\xff\xff\x7f.")
    (folder / "bytes.pkl").write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".")
    member = zipfile.ZipFile(write_npz(folder / "a.npz", [{}])).read("arr_0.npy")
    member = member[:128] + pickle.dumps(np.array([{}]), 3).replace(b"(K\x01K\x01\x85", b"(K\x01J\xff\xff\xff\x7f\x85")
    with zipfile.ZipFile(folder / "shape.npz", "w") as archive:
        archive.writestr("arr_0.npy", member)
    (folder / "vast.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")

    used = 4096 * int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
    for name, read, message in [
        ("line.jsonl", read_lines, "268,435,456 characters at most"),
        ("deep.json", read_json, "100 deep at most"),
        ("deeper.json", read_json, "100 deep at most"),
        ("laughs.yaml", lambda path: subsets_of(path, "--data", None), "a single value"),
        ("vast.png", read_picture, "limit is 300,000,000"),
        ("memo.pkl", read_pickle, "claims a size"),
        ("bytes.pkl", read_pickle, "only 1 remain"),
        ("shape.npz", read_npz, "claims the shape"),
        ("vast.safetensors", read_tensors, "is damaged"),
    ]:
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            list(read(folder / name))
    (folder / "line.jsonl").unlink()
    os._exit(0)


@slow
def test_faults_vast_claims_are_refused_under_a_memory_cap(tmp_path):
    assert exit_codes(start_ranks(1, train_gpt2, [], functools.partial(refuse_under_a_memory_cap, tmp_path))) == [0]


def test_faults_a_200_megapixel_photo_is_within_the_limit(tmp_path):
    Image.new("1", (16320, 12240)).save(tmp_path / "phone.tif", compression="group4")
    assert picture_size(tmp_path / "phone.tif") == (16320, 12240)


MIXTURE = b"datasets:\n- json_path: chats.jsonl\n  path: .\n  sampling_strategy: random:50%\n  source_fps: 2\n"


@settings(max_examples=150)
@given(st.sampled_from(["m.yaml", "sft", "dpo", "grpo"]), st.data())
def test_faults_damaged_mixtures_and_rows_give_samples_or_our_own_error(tiny_vlm, chats, pairs, kind, data):
    path = chats.with_name("damaged.yaml" if kind == "m.yaml" else "damaged.json")
    path.write_bytes(data.draw(mutated({"m.yaml": MIXTURE, "dpo": pairs.read_bytes()}.get(kind, chats.read_bytes()))))
    args = train_vlm.parse_args(words("--data", path, "--stage", "sft" if kind == "m.yaml" else kind))
    vlm_flags.choose_defaults(args, source := open_model(str(tiny_vlm)))
    try:
        assert read_samples(path, "--data", train_vlm.Chat(source, args), args)
    except UserError as error:
        assert "damaged" in str(error)


def limit_file_size(size):
    """A sabotage: writes past this size fail, as they do on a full disk."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    save = dist.Run.save

    def save_on_a_full_disk(*given):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        save(*given)

    dist.Run.save = save_on_a_full_disk


@slow
def test_faults_a_full_disk_under_two_ranks_loses_nothing(gpt2, tmp_path):
    flags = "--batch-size 3 --shard full --lr-schedule constant --eval-every 3 --keep-last 1 --resume"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", flags))
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags, "--steps 3"))
    ranks = start_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags), functools.partial(limit_file_size, 200_000))
    assert exit_codes(ranks)[0] == 2 and [path.name for path in tmp_path.glob("hurt/*checkpoint*")] == ["checkpoint-3"]
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


@slow
def test_faults_of_two_runs_given_one_folder_one_is_refused(gpt2, tmp_path):
    run_ranks(1, train_gpt2, gpt2(tmp_path / "alone"))
    rivals = [rank for _ in range(2) for rank in start_ranks(1, train_gpt2, gpt2(tmp_path / "shared"))]
    assert sorted(exit_codes(rivals)) == [0, 2]
    assert_same_run(tmp_path / "shared", tmp_path / "alone")


@slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_faults_two_runs_fill_one_cache(request, tmp_path, kind):
    argv = request.getfixturevalue(kind)
    run_ranks(1, TRAINERS[kind], argv(tmp_path / "alone", "--cache-dir", tmp_path / "own"))
    both = [
        start_ranks(1, TRAINERS[kind], argv(tmp_path / name, "--cache-dir", tmp_path / "shared"))[0] for name in "ab"
    ]
    assert exit_codes(both) == [0, 0] and not list(tmp_path.rglob("*.partial"))
    for name in "ab":
        assert_same_run(tmp_path / name, tmp_path / "alone")


@pytest.mark.parametrize(("kind", "change", "named"), [
    ("vlm", "--image-target-size 32", "--data was"), ("vlm", "--lora-rank 2", "the adapter's settings was"),
    ("vlm", "--stage grpo", "--stage was"), ("video", "--train-resolution 9x32x32", "--train-resolution was"),
])  # fmt: skip
def test_faults_a_resume_with_a_changed_model_or_data_is_refused(request, tmp_path, capsys, kind, change, named):
    TRAINERS[kind].main(argv := request.getfixturevalue(kind)(tmp_path, "--steps 1 --resume"))
    assert named in refusal(capsys, TRAINERS[kind], words(argv, change)) and len(checkpoints(tmp_path)) == 1


@slow
def test_faults_a_bad_sample_on_one_rank_costs_just_that_sample(vlm, tmp_path):
    Image.open(photo("chelsea.png")).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 5000)
    rows = [llava("q", "abc"), llava("<image>", "a", image="cut.jpg")]
    train_vlm.main(vlm(tmp_path / "clean", "--batch-size 1 --data", write_rows(tmp_path / "a.json", rows[:1])))
    flags = "--batch-size 1 --shard full --balance-tiles --data", write_rows(tmp_path / "b.json", rows)
    run_ranks(2, train_vlm, vlm(tmp_path / "hurt", *flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "clean", 1e-4)


def raise_on_last_rank(step):
    schedule = dist.schedule
    dist.schedule = lambda now, *rest: 1 / 0 if (now, os.environ["RANK"]) == (step, "1") else schedule(now, *rest)


@slow
def test_faults_an_exception_on_one_rank_ends_all_and_loses_nothing(gpt2, tmp_path):
    flags = "--pipeline-stages 2 --grad-accum 2 --save-every 2 --resume"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", flags))
    assert exit_codes(
        start_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags), functools.partial(raise_on_last_rank, 4))
    ) == [1, 1]
    run_ranks(2, train_gpt2, gpt2(tmp_path / "hurt", flags))
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def test_faults_with_no_network_local_work_runs_and_a_download_says_why_not(gpt2, tmp_path, monkeypatch, capsys):
    def unreachable(*_, **__):
        raise OSError(101, "Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    monkeypatch.setattr(torch.cuda, "_lazy_init", unreachable)  # nor does the CPU path touch CUDA
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    train_gpt2.main(gpt2(tmp_path / "local"))
    assert "--model nobody/nothing: no such folder, and the Hugging Face hub" in refusal(
        capsys, train_gpt2, gpt2(tmp_path / "out", "--model nobody/nothing")
    )


@pytest.mark.parametrize(
    "fail", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: (_ for _ in ()).throw(torch.OutOfMemoryError())]
)
def test_faults_out_of_memory_names_the_flags_that_help(gpt2, tmp_path, monkeypatch, capsys, fail):
    monkeypatch.setattr(dist.Gradients, "clip", lambda *_: fail())
    assert re.search("out of memory.*--batch-size.*--recompute.*--plan", refusal(capsys, train_gpt2, gpt2(tmp_path)))


@slow
def test_faults_resuming_needs_no_more_memory_than_starting(gpt2, tmp_path):
    for steps in 2, 4:
        argv = gpt2(tmp_path / "run", "--n-embd 256 --num-workers 0 --resume --steps", steps)
        assert exit_codes(
            start_ranks(1, train_gpt2, argv, functools.partial(record_peak_memory, tmp_path / str(steps)))
        ) == [0]
    assert int((tmp_path / "40").read_text()) <= 1.001 * int((tmp_path / "20").read_text())


def test_faults_a_log_gets_plain_lines_and_a_terminal_a_bar(gpt2, tmp_path, monkeypatch, capsys):
    list(progress(range(2), "work", delay=0, mininterval=0))
    train_gpt2.main(gpt2(tmp_path / "log", "--max-new-tokens 0"))
    printed = capsys.readouterr()
    assert re.search(r"^work: 1 of 2, \S+ left$", printed.err, re.MULTILINE) and "\r" not in printed.out + printed.err
    assert re.search(
        r"model: .*\ndata: .*\ndevice: .*\nplan: +6 steps of 6 .*step 5/6: .* left.*done: .*try: ",
        printed.out,
        re.DOTALL,
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train_gpt2.main(gpt2(tmp_path / "watched"))
    assert re.search(r"\rtraining: .*/6 \[.*<", capsys.readouterr().err)


@pytest.mark.parametrize("kind", TRAINERS)
def test_faults_the_command_that_a_run_prints_works(request, tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    TRAINERS[kind].main(request.getfixturevalue(kind)(Path("my run"), "--steps 1"))
    interpreter, script, *flags = shlex.split(capsys.readouterr().out.partition("try: ")[2])
    assert Path(shutil.which(interpreter)).parent == Path(sys.executable).parent and script == TRAINERS[kind].__file__
    TRAINERS[kind].main(words(flags, "--sampling-steps 2" if kind == "video" else "--max-new-tokens 2"))
    printed = capsys.readouterr()
    assert printed.out and not printed.err


@pytest.mark.parametrize(("name", "content", "flags", "named"), [
    ("a.txt", "abc", "--epoch 2 --learning_rat 1", "did you mean --epochs and --learning-rate?"),
    ("a.txt", "abc", "--model .", "start from scratch are: tiny"),
    ("a.docx", "PK\3\4\0", "", "export it as plain text"),
    ("a.json", "title,body\na,b", "", "is not JSON: it starts with 'title,body"),
    ("a.json", '[{"text": "a"},\n]', "", "a comma too many"),
    ("a.jsonl", '{"body": "a"}\n{"body": "b"}', "", "its fields are ['body']\n  a.jsonl, row 2: the same"),
])  # fmt: skip
def test_faults_a_slip_is_named_with_its_remedy(gpt2, tmp_path, monkeypatch, capsys, name, content, flags, named):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(content)
    assert named in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--data", name, flags))


def test_faults_a_run_that_will_disappoint_says_so(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("A title.\n" * 50)
    argv = words("--model tiny --tokenizer byte --max-new-tokens 0 --resume --data", tmp_path / "a.txt")
    argv = words(argv, "--out-dir", tmp_path / "run", "--cache-dir", tmp_path)
    train_gpt2.main(argv)
    assert "so little data" in capsys.readouterr().err
    train_gpt2.main(words(argv, "--dataset text"))
    assert re.fullmatch("warning: this run is over.*\n", capsys.readouterr().err)
    refused = refusal(capsys, train_gpt2, words(argv, "--n-layer 2"))
    assert "the model was {'n_layer': 4} and is now {'n_layer': 2}" in refused and "--n-layer was" in refused


def test_faults_a_resume_names_the_flags_that_changed(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path, "--steps 1 --grad-clip 0.5"))
    train_gpt2.main(gpt2(tmp_path, "--steps 2 --resume --grad-clip 1"))
    changes = re.findall(r"--(\S+) was (\S+) and is now (\S+)", capsys.readouterr().out)
    assert changes == [("grad-clip", "0.5", "1.0"), ("steps", "1", "2")]
