"""What a release stored opens whole: its runs resume to the losses that it had itself."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from test_corpus import bos_tokenizer
from test_rows import store

import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain.checkpoints import checkpoints, stored_state

from helpers import (
    assert_same_run,
    clip_row,
    final,
    llava,
    metric,
    moving_frames,
    python,
    refusal,
    release,
    save_video,
    slow,
    words,
    write_rows,
)

RELEASES = ["bf73ac3", "0f59051"]
pytestmark = slow


@pytest.fixture(scope="module")
def jobs(gpt2, vlm, video, rewards, text, clips, small_gpt2, tmp_path_factory):
    """name -> (trainer, a function from the folder of all runs to this one's flags)."""
    data = tmp_path_factory.mktemp("data")
    (other := data / "b.txt").write_text("red ball " * 200)
    (np.arange(4000, dtype="<u4") % 200).tofile(data / "wide.bin")
    store(data / "set/train", [{"text": "Rain and tea. " * 20}] * 5, "jsonl")
    (data / "set/README.md").write_text("Once read as data.")
    questions = write_rows(data / "many.jsonl", [llava(f"{n % 7}?", f"{n}") for n in range(30)] + [{"id": 1}] * 2)
    films = [clip_row(str(clips.parent / f"{name}.mp4"), move) for name in ("a", "b", "short") for move in cog.MOVES]
    save_video(data / "fast.mp4", moving_frames(30), fps=40)
    films = write_rows(data / "films.jsonl", [*films, clip_row("fast.mp4", poses=30)])

    def unvalidated(argv):
        def flags(*more):
            given = argv(*more)
            return given[: given.index("--val-data")] + given[given.index("--val-data") + 2 :]

        return flags

    work = {
        "bpe": (train_gpt2, gpt2, "--tokenizer bpe:280"),
        "vlm-split": (train_vlm, unvalidated(vlm), "--data", questions),
        "video-split": (cog, unvalidated(video), "--val-fraction 0.2 --batch-size 5 --data", films),
        "gpt2": (train_gpt2, gpt2, "--optimizer muon --doc-attention"),
        "sources": (train_gpt2, gpt2, "--data", text, other),
        "bos": (train_gpt2, gpt2, "--data", other, "--tokenizer", bos_tokenizer(data)),
        "epochs": (train_gpt2, gpt2, "--epochs 0.13"),
        "lora": (train_gpt2, gpt2, "--lora-rank 2 --model", small_gpt2),
        "table": (train_gpt2, gpt2, "--lora-rank 2 --lora-target-modules wte c_attn --lr 0.05 --model", small_gpt2),
        "wide": (train_gpt2, gpt2, "--data", data / "wide.bin"),
        "folder": (train_gpt2, gpt2, "--data", data / "set"),
        "vlm": (train_vlm, vlm, "--lora-rank 2 --bits 4"),
        "grpo": (train_vlm, vlm, rewards),
        "video": (cog, video, "--do-validation --sampling-steps 2"),
        "video-lora": (cog, video, "--lora-rank 2 --allow-switch-hw"),
    }

    def flags(name):
        _, argv, *more = work[name]
        return lambda runs: argv(runs / name, *more, "--steps 4 --save-every 2 --cache-dir", runs / "cache")

    return {name: (trainer, flags(name)) for name, (trainer, *_) in work.items()}


@pytest.fixture(scope="module")
def old_runs(jobs, tmp_path_factory):
    """commit -> the folder of its runs, made in a process that has seen no other code."""
    script = "import json, sys\nfor name, argv in json.loads(sys.argv[1]): __import__(name).main(argv)"
    folders = {commit: tmp_path_factory.mktemp(commit) for commit in RELEASES}
    for commit, runs in folders.items():
        commands = [
            (trainer.__name__, argv(runs))
            for name, (trainer, argv) in jobs.items()
            if (commit, name) != ("bf73ac3", "bpe")
        ]
        python(["-c", script, json.dumps(commands)], cwd=release(commit, tmp_path_factory.mktemp("checkout")))
    return folders


def halfway(run, folder):
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoint-4", "best"))


@pytest.mark.parametrize("is_bare", [False, True])
def test_upgrade_runs_resume_to_the_losses_of_their_release(old_runs, jobs, tmp_path, is_bare):
    for commit, runs in old_runs.items():
        for name, (trainer, argv) in jobs.items():
            if commit == "bf73ac3" and name in ("table", "wide", "folder", "grpo", "bpe"):  # it drew answers otherwise
                continue
            run = halfway(runs / name, tmp_path / commit / name)
            flags = words([] if is_bare else argv(runs), "--resume --save-every 1 --out-dir", run)
            trainer.main(flags)
            assert_same_run(run, runs / name, 1e-5)
            shutil.rmtree(run / "checkpoint-4")  # and again from one of today's, which must have kept all that it needs
            trainer.main(flags)
            assert_same_run(run, runs / name, 1e-5)
            assert [stored_state(path)["format_version"] for path in checkpoints(run)] == [2, 2, 1]


@pytest.mark.parametrize("name", ["wide", "folder"])
def test_upgrade_a_run_on_misread_data_goes_on_as_a_branch(old_runs, tmp_path, capsys, name):
    run = halfway(old_runs["bf73ac3"] / name, tmp_path / "run")
    assert f"--resume-from {run}/checkpoint-2" in refusal(capsys, train_gpt2, words("--resume --out-dir", run))
    train_gpt2.main(words("--resume-from", run, "--out-dir", tmp_path / "branch"))
    assert metric(tmp_path / "branch", "lr") == metric(run, "lr")[2:]


def test_upgrade_an_adapter_that_knows_its_base_only_by_path_is_not_resumed_on_another(old_runs, tmp_path, capsys):
    run = halfway(old_runs["bf73ac3"] / "lora", tmp_path / "run")
    other = final(old_runs["bf73ac3"] / "gpt2")
    assert "--model was" in refusal(capsys, train_gpt2, words("--resume --out-dir", run, "--model", other))


def test_upgrade_an_adapter_that_changed_the_head_opens_merged(old_runs, gpt2, small_gpt2, tmp_path, capsys):
    run = old_runs["bf73ac3"] / "table"
    assert "opens merged" in refusal(capsys, train_gpt2, words("--resume --out-dir", halfway(run, tmp_path / "run")))
    factors = [x for _, x in sorted(load_file(final(run) / "adapter_model.safetensors").items())]
    weights = load_file(shutil.copytree(small_gpt2, tmp_path / "merged") / "model.safetensors")
    for layer, A, B in zip(["h.0.attn.c_attn", "h.1.attn.c_attn", "wte"], factors[::2], factors[1::2], strict=True):
        weights[f"transformer.{layer}.weight"] += 2 * (B @ A).T
    save_file(weights, tmp_path / "merged/model.safetensors", {"format": "pt"})
    (tmp_path / "merged/trainer_state.json").unlink()
    for name, model in {"opened": run, "by hand": tmp_path / "merged"}.items():
        train_gpt2.main(gpt2(tmp_path / name, "--steps 2 --model", model))
    assert metric(tmp_path / "opened", "val_loss")[0] == pytest.approx(metric(run, "val_loss")[-1], rel=1e-5)
    assert_same_run(tmp_path / "opened", tmp_path / "by hand", 1e-5)
