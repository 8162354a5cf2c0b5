"""A resume goes on as the same run, or names what has changed. Damaged caches are made again."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file, save_file

import train_gpt2
import train_vlm
from plaintrain import caching
from plaintrain.checkpoints import checkpoints, resuming, stored_state
from plaintrain.messages import UserError
from plaintrain.sources import find_folder, fingerprints
from plaintrain.vlm import sample_cache

from helpers import (
    TRAINERS,
    assert_same_run,
    final,
    metric,
    refusal,
    save_video,
    slow,
    token_windows,
    words,
    write_rows,
)

# ---- Changed and moved inputs ----------------------------------------------------------------------------------------


def nudge_weights(file):
    """One value, in the middle of the largest tensor."""
    file = next(file.glob("*.safetensors")) if file.is_dir() else file
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    largest = max(tensors.values(), key=lambda x: x.numel())
    largest.view(-1)[largest.numel() // 2] += 0.01
    save_file(tensors, file, {"format": "pt"})


def swap_tokens(file):
    """Two that the data does not use."""
    stored = json.loads(file.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["{"], vocabulary["}"] = vocabulary["}"], vocabulary["{"]
    file.write_text(json.dumps(stored))


def replace_text(old, new):
    return lambda file: file.write_bytes(file.read_bytes().replace(old.encode(), new.encode(), 1))


def flip_picture(file):
    Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)


def other_video(frames, *size):
    return lambda file: save_video(file, np.full((frames, *size, 3), 99, np.uint8))


def move_a_camera(file):
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows[1]["camera_extrinsics"][4][0][3] += 0.01
    write_rows(file, rows)


CHANGES = {  # set-up: [(file, what is done to it, how the message names that)]
    "gpt2": [
        ("base/model.safetensors", nudge_weights, "the base's weights"),
        ("base/tokenizer.json", swap_tokens, "the tokenizer"),
        ("data/text.txt", replace_text("tea", "pea"), "--data"),
    ],
    "vlm": [
        ("base/model.safetensors", nudge_weights, "the base's weights"),
        ("base/tokenizer.json", swap_tokens, "the tokenizer"),
        ("data/chats.jsonl", replace_text("Noise.", "Poise."), "--data"),
        ("data/chats.jsonl", replace_text('"value": "Yes"', '"value": "Yes", "weight": 0.5'), "--data's trained turns"),
        ("data/tall.png", flip_picture, "--data's pictures and videos"),
        ("data/clip.mp4", other_video(40, 32, 48), "--data's pictures and videos"),
    ],
    "grpo": [
        ("reference/model.safetensors", nudge_weights, "the reference's weights"),
        ("data/chats.jsonl", replace_text('"value": "2"', '"value": "3"'), "and right answers"),
    ],
    "video": [
        ("base/transformer", nudge_weights, "the base's weights"),
        ("base/vae", nudge_weights, "the VAE"),
        ("base/text_encoder", nudge_weights, "the text encoder"),
        ("base/tokenizer/spiece.model", replace_text("<unk>", "<knu>"), "the tokenizer"),
        ("base/scheduler/scheduler_config.json", replace_text("0.012", "0.013"), "the scheduler"),
        ("data/b.mp4", other_video(9, 40, 48), "the clips' videos"),
        ("data/clips.jsonl", move_a_camera, "the clips' poses"),
        ("data/clips.jsonl", replace_text("zoom-in", "the floor"), "the clips' captions"),
    ],
    "video-lora": [("base/transformer", nudge_weights, "the base's weights")],
}


@pytest.fixture
def set_up(request, tmp_path, small_gpt2, text, tiny_vlm, chats, pipelines, clips):
    """name -> (trainer, a function from (run, the folder of its inputs) to flags). The inputs are in tmp_path / a."""

    def make(name):
        kind, base, data, flags = {
            "gpt2": ("gpt2", small_gpt2, text, "--lora-rank 2"),
            "vlm": ("vlm", tiny_vlm, chats, "--lora-rank 2"),
            "grpo": ("vlm", tiny_vlm, chats, "--stage grpo --group-size 2"),
            "video": ("video", pipelines("1.5-i2v"), clips, ""),
            "video-lora": ("video", pipelines("1.5-i2v"), clips, "--lora-rank 2"),
        }[name]
        shutil.copytree(base, tmp_path / "a/base", ignore=shutil.ignore_patterns("trainer_state.json"))
        shutil.copytree(base, tmp_path / "a/reference")
        if kind == "gpt2":
            (tmp_path / "a/data").mkdir()
            shutil.copy(data, tmp_path / "a/data")
        else:
            shutil.copytree(data.parent, tmp_path / "a/data")

        def argv(run, inputs="a"):
            folder = tmp_path / inputs
            places = words("--model", folder / "base", "--data", folder / "data" / data.name)
            places += words("--ref-model", folder / "reference") * (name == "grpo")
            given = request.getfixturevalue(kind)(tmp_path / run, flags, places, "--resume --steps 2 --save-every 1")
            if kind == "gpt2":  # the model has its own
                del given[given.index("--tokenizer") : given.index("--tokenizer") + 2]
            return given

        return TRAINERS[kind], argv

    return make


@slow
@pytest.mark.parametrize("name", CHANGES)
def test_resuming_names_every_change_and_follows_every_move(set_up, tmp_path, capsys, name):
    trainer, argv = set_up(name)
    trainer.main(argv("whole"))
    shutil.copytree(tmp_path / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-2"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for file, change, named in CHANGES[name]:
        change(tmp_path / "a" / file)
        message = refusal(capsys, trainer, argv("run")).partition("--resume: ")[2]
        assert named in message and message.count("; ") <= ("clips" in named), (file, message)
        shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "a")
    trainer.main(argv("run", "b"))
    for name in "loss", "grad_norm", "val_loss":
        assert metric(tmp_path / "run", name) == metric(tmp_path / "whole", name)
    assert str(tmp_path / "a") not in "".join(file.read_text() for file in final(tmp_path / "run").glob("[ap]*.json"))


@slow
@pytest.mark.parametrize("name", ["gpt2", "vlm", "video", "video-lora"])
def test_resuming_an_adapter_opens_on_its_moved_base_and_knows_another(set_up, tmp_path, capsys, name):
    def score(out, *flags):
        data = argv("run", "b")[argv("run", "b").index("--resume") - 1]
        return words("--eval-only --dtype fp32 --model", tmp_path / "run", "--val-data", [data], *flags, *places(out))

    def places(out):
        return "--out-dir", tmp_path / out, "--cache-dir", tmp_path / "cache"

    trainer, argv = set_up(name)
    trainer.main(argv("run"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    trainer.main(score("before"))
    nudge_weights(tmp_path / "a" / CHANGES[name][0][0])
    assert "was trained on other weights" in refusal(capsys, trainer, score("changed"))
    trainer.main(score("meant", "--load-base-model", tmp_path / "a/base"))
    assert "was trained on other weights" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "a")
    assert "has moved, say where to with --load-base-model" in refusal(capsys, trainer, score("gone"))
    trainer.main(score("moved", "--load-base-model", tmp_path / "b/base"))
    assert metric(tmp_path / "moved", "val_loss") == metric(tmp_path / "before", "val_loss")
    assert "other weights" not in capsys.readouterr().err


def test_resuming_weights_are_the_same_however_they_are_cut_into_files(small_gpt2, tmp_path):
    tensors = list(load_file(small_gpt2 / "model.safetensors").items())
    for number in range(2):
        save_file(dict(tensors[number::2]), tmp_path / f"{number}.safetensors")
    whole = fingerprints.of_weights([small_gpt2 / "model.safetensors"], tmp_path)
    assert fingerprints.of_weights(sorted(tmp_path.glob("*.safetensors")), tmp_path) == whole
    assert fingerprints.of_weights([tmp_path / "0.safetensors"], tmp_path) != whole


def test_resuming_a_run_may_be_given_its_own_checkpoint_as_the_model(gpt2, small_gpt2, tmp_path):
    for steps, model in enumerate([small_gpt2, tmp_path, small_gpt2], 1):
        train_gpt2.main(gpt2(tmp_path, "--resume --model", model, "--steps", steps))
    assert len({stored_state(path)["identity"][resuming.BASE] for path in checkpoints(tmp_path)}) == 1


def test_resuming_of_many_pictures_an_even_spread_is_watched_and_the_rest_named_when_read(
    vlm, chats, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sample_cache, "MOST_WATCHED", 4)
    for number in range(3):
        shutil.copy(chats.parent / "wide.png", tmp_path / f"{number}.png")
    rows = [{"image": f"{n % 2 if n != 65 else 2}.png", "caption": "a"} for n in range(130)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    argv = vlm(tmp_path / "run", "--resume --image-target-size 32 --batch-size 130 --data", data)
    train_vlm.main(words(argv, "--steps 1"))
    flip_picture(tmp_path / "2.png")
    train_vlm.main(words(argv, "--steps 2"))
    assert "row 66: its picture or video has been touched" in capsys.readouterr().err
    flip_picture(tmp_path / "0.png")
    assert "pictures and videos was" in refusal(capsys, train_vlm, words(argv, "--steps 3"))


# ---- Flags, and branches ---------------------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_resuming_recalls_the_flags_that_are_not_typed(request, tmp_path, kind):
    argv = request.getfixturevalue(kind)(tmp_path / "whole", "--steps 5 --save-every 1 --keep-last 0 --lr 0.0001")
    TRAINERS[kind].main(argv)
    for name, lost in {"late": "checkpoint-[345]", "early": "checkpoint-*"}.items():
        shutil.copytree(tmp_path / "whole", tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns(lost))
        TRAINERS[kind].main(words("--resume --out-dir", tmp_path / name))
        assert_same_run(tmp_path / name, tmp_path / "whole")
        assert len(checkpoints(tmp_path / name)) == 5


def test_resuming_typed_flags_replace_the_stored_ones_and_are_stored_in_turn(gpt2, tmp_path, capsys):
    train_gpt2.main(
        gpt2(tmp_path, "--resume --steps 2 --lr-schedule constant --warmup-steps 0 --time-limit @9999999999")
    )
    assert "starts afresh" in capsys.readouterr().out
    train_gpt2.main(words("--resume --epochs 0.15 --lr 0.5 --out-dir", tmp_path))
    train_gpt2.main(words("--resume --steps 6 --out-dir", tmp_path))
    assert metric(tmp_path, "lr") == [0.003] * 2 + [0.5] * 4 and "time-limit @" not in capsys.readouterr().out


def test_resuming_from_a_checkpoint_branches_with_its_optimizer_on_the_same_or_other_data(gpt2, text, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "trunk", "--save-every 2 --tokenizer char"))
    branch = words("--resume-from", tmp_path / "trunk/checkpoint-2", "--out-dir")
    train_gpt2.main(words(branch, tmp_path / "same"))
    assert metric(tmp_path / "same") == metric(tmp_path / "trunk")[2:]
    (other := tmp_path / "other.txt").write_text("the tea " * 200)
    assert "--resume-from" in refusal(
        capsys, train_gpt2, words("--resume --out-dir", tmp_path / "trunk", "--data", other)
    )
    train_gpt2.main(words(branch, tmp_path / "other", "--data", other))
    state = stored_state(final(tmp_path / "other"))
    assert (state["step"], state["position"]) == (6, 4 * 6)
    assert load_file(final(tmp_path / "other") / "optimizer.safetensors")["counters"][0] == 6
    assert "n_embd" in refusal(capsys, train_gpt2, words(branch, tmp_path / "wider", "--n-embd 64"))
    assert "neither a checkpoint" in refusal(capsys, train_gpt2, gpt2(tmp_path / "none", "--resume-from", text.parent))


# ---- The hub ---------------------------------------------------------------------------------------------------------


def test_resuming_keeps_to_the_hubs_commit_that_the_run_began_with(gpt2, small_gpt2, tmp_path, monkeypatch):
    first, second = (shutil.copytree(small_gpt2, tmp_path / (letter * 40)) for letter in "ab")
    nudge_weights(second / "model.safetensors")
    (second / "trainer_state.json").unlink()
    branches = {None: first, "v2": second, first.name: first, second.name: second}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: branches[revision])

    def train(out, model, steps):
        train_gpt2.main(gpt2(tmp_path / out, "--lora-rank 2 --resume --model", model, "--steps", steps))
        adapter = json.loads((final(tmp_path / out) / "adapter_config.json").read_text())
        return adapter["base_model_name_or_path"], adapter["revision"]

    assert train("run", "some/model", 1) == ("some/model", first.name)
    assert train("pinned", "some/model@v2", 1) == ("some/model", second.name)
    branches[None] = second
    assert train("run", "some/model", 2) == train("onward", tmp_path / "run", 1) == ("some/model", first.name)
    assert stored_state(final(tmp_path / "run"))["revisions"] == {"some/model": first.name}


def test_resuming_a_gated_models_message_keeps_the_part_that_helps(monkeypatch):
    def refuse(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        text = "401 Client Error.\n\nCannot access gated repo.\nAccess to model some/model is restricted."
        raise huggingface_hub.errors.GatedRepoError(text, response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=r"is restricted\. Accept its terms at .*some/model.*HF_TOKEN"):
        find_folder("some/model", "--model")


# ---- The schedule, checkpoints and trackers --------------------------------------------------------------------------


@pytest.mark.parametrize("batches", [(2, 8, 1), (8, 2, 4)])
def test_resuming_with_another_batch_the_rate_follows_the_share_that_is_done(gpt2, tmp_path, batches):
    flags = "--epochs 0.5 --steps 999 --lr-schedule linear --warmup-steps 2 --save-every 3 --keep-last 0 --resume"
    positions = [0]
    for batch in batches:
        train_gpt2.main(gpt2(tmp_path, flags, "--batch-size", batch))
        end = stored_state(final(tmp_path))["position"]
        kept = len(positions) + 2 if batch != batches[-1] else 999
        positions += [positions[-1] + batch * n for n in range(1, 4 if kept < 999 else 999)]
        for path in checkpoints(tmp_path):
            state = stored_state(path)
            if state["step"] > kept:
                shutil.rmtree(path)
    done = np.array([position for position in positions if position < end]) / batches[0]  # in the first batch's steps
    steps = np.ceil(end / batches[0])
    assert metric(tmp_path, "lr") == pytest.approx(
        0.003 * np.minimum((done + 1) / 2, (steps - done) / (steps - 2)).clip(max=1)
    )


def test_resuming_when_every_checkpoint_is_damaged_changes_nothing(gpt2, tmp_path, capsys):
    def everything():
        return {file: file.read_bytes() for file in tmp_path.rglob("[!.]*") if file.is_file()}

    train_gpt2.main(gpt2(tmp_path, "--save-every 2"))
    newest, middle, oldest = checkpoints(tmp_path)
    os.truncate(newest / "model.safetensors", 100)
    (middle / "trainer_state.json").write_text("")
    (oldest / "optimizer.safetensors").unlink()
    before = everything()
    message = refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume"))
    assert "every checkpoint is damaged" in message and message.count("is damaged (") == 3 and everything() == before


@slow
def test_resuming_goes_on_in_the_same_wandb_run(gpt2, tmp_path):
    import wandb

    for steps in 1, 2:
        train_gpt2.main(gpt2(tmp_path, "--report-to wandb --resume --steps", steps))
        wandb.teardown()
        time.sleep(1)  # its folders are named to the second
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name


# ---- Caches ----------------------------------------------------------------------------------------------------------


def flip(file, at):
    """As a disk does it: the file's times stay."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[at % len(content)] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "flipped": lambda file: flip(file, file.stat().st_size // 3),
    "flipped at its end": lambda file: flip(file, -9),
    "flipped at its start": lambda file: flip(file, 2),
}
ENTRIES = {"gpt2": ["tokens"], "vlm": ["samples", "features"], "video": ["clips", "latents", "texts"]}


@slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_resuming_a_damaged_cache_entry_is_made_again_with_one_notice(request, tmp_path, capsys, kind):
    def train(name):
        TRAINERS[kind].main(request.getfixturevalue(kind)(tmp_path / name, "--steps 1 --cache-dir", tmp_path / "cache"))
        return capsys.readouterr().err

    train("clean")
    draw = random.Random(0)
    folders = [tmp_path / "cache/v2" / name for name in ENTRIES[kind]]
    for name, damage in DAMAGE.items():
        for round, ending in enumerate(["", ".json"]):  # an entry, or else its notes
            entries = [sorted(set(x.glob("[!.]*")) - set(x.glob("*.json"))) for x in folders]
            files = [Path(f"{draw.choice(some)}{ending}") for some in entries]
            for file in files:
                damage(file)
            notices = train(f"{name}-{round}")
            assert_same_run(tmp_path / f"{name}-{round}", tmp_path / "clean")
            assert notices.count("was damaged, and is made again") == len(files), (name, files, notices)
    assert "damaged" not in train("mended")


def test_resuming_a_large_entry_is_sampled_unless_it_has_been_written_to(tmp_path, monkeypatch):
    def builds():
        built = []
        with caching.cached(file, "key", lambda partial: built.append(partial.write_bytes(bytes(64_000))) or {}):
            return len(built)

    monkeypatch.setattr(caching, "CHECKED_AT_START", 640)
    file = tmp_path / "a.bin"
    assert [builds(), builds()] == [1, 0]
    flip(file, -1)
    assert builds() == 1
    flip(file, 500)
    assert builds() == 0
    os.utime(file, (1, 1))
    assert builds() == 1


def test_resuming_a_token_file_that_is_cut_in_mid_run_is_named(tmp_path):
    np.arange(40_000, dtype="<u2").tofile(tmp_path / "a.bin")
    train, _ = token_windows(tmp_path, "--data", tmp_path / "a.bin")
    os.truncate(tmp_path / "a.bin", 100)
    with pytest.raises(UserError, match=r"a\.bin has been cut short"):
        train.batch([4000])


def test_resuming_clears_the_partial_files_of_dead_runs_and_no_others(vlm, tmp_path):
    argv = vlm(tmp_path / "run", "--resume --steps 1 --cache-dir", tmp_path)
    train_vlm.main(argv)
    dead = ["v2/samples/.a.bin", "v2/features/.0123456789abcdef", "run/.0123456789abcdef", "run/.checkpoint.partial/a"]
    alive = ["v2/samples/.b.bin", "v2/features/.fedcba9876543210"]
    (tmp_path / "run/.checkpoint.partial").mkdir()
    for name in "a", "b":
        caching.lock_file(tmp_path / f"v2/samples/{name}.bin").touch()
    for name in dead + alive:
        (tmp_path / f"{name}.partial").touch()
    os.utime(tmp_path / f"{dead[1]}.partial", (1, 1))
    with FileLock(caching.lock_file(tmp_path / "v2/samples/b.bin")):
        train_vlm.main(argv)
    assert set(tmp_path.rglob("*.partial")) == {Path(f"{tmp_path / name}.partial") for name in alive}


@slow
@pytest.mark.parametrize("kind, first", [("gpt2", ""), ("vlm", ""), ("video", "--training-type sft")])
def test_resuming_an_adapter_keeps_hold_of_a_base_that_its_run_deletes(request, tmp_path, kind, first):
    trainer, argv = TRAINERS[kind], request.getfixturevalue(kind)
    base = argv(tmp_path / "base", first, "--keep-last 1 --resume")
    adapter = words("--lora-rank 2 --steps 2 --save-every 1 --model", tmp_path / "base")
    trainer.main(words(base, "--steps 1"))
    trainer.main(argv(tmp_path / "adapter", adapter))
    losses = metric(tmp_path / "adapter"), metric(tmp_path / "adapter", "val_loss")[-1:]
    trainer.main(words(base, "--steps 2"))
    assert not (tmp_path / "base/checkpoint-1").exists()
    shutil.rmtree(tmp_path / "adapter/checkpoint-2")
    trainer.main(words("--resume --out-dir", tmp_path / "adapter"))
    shutil.rmtree(tmp_path / "base")
    moved = (tmp_path / "adapter").rename(tmp_path / "moved")
    trainer.main(argv(tmp_path / "scored", "--eval-only --model", moved))
    assert (metric(moved), metric(tmp_path / "scored", "val_loss")) == losses


@pytest.mark.parametrize("kind", ["gpt2", "vlm", "video"])
def test_resuming_a_damaged_checkpoint_is_no_model_either(request, tmp_path, capsys, kind):
    argv = request.getfixturevalue(kind)
    TRAINERS[kind].main(argv(tmp_path / "run", "--steps 1"))
    file = next(x for x in final(tmp_path / "run").glob("*.safetensors") if x.stem != "optimizer")
    file.write_bytes(file.read_bytes()[:-400] + bytes(range(100)) * 4)
    refused = refusal(capsys, TRAINERS[kind], argv(tmp_path / "out", "--eval-only --model", tmp_path / "run"))
    assert f"is damaged: {file.name}" in refused


@pytest.mark.parametrize("name", ["gpt2", "vlm", "video-lora"])
def test_resuming_a_checkpoint_holds_no_path_that_was_not_typed(set_up, tmp_path, monkeypatch, name):
    trainer, argv = set_up(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    typed = [word.removeprefix(f"{tmp_path}/") for word in argv("run")]
    del typed[typed.index("--cache-dir") : typed.index("--cache-dir") + 2]
    trainer.main(typed)
    assert (tmp_path / "home/.cache/plaintrain").is_dir()
    assert not [file for file in final(tmp_path / "run").iterdir() if bytes(tmp_path) in file.read_bytes()]


def test_resuming_a_checkpoint_is_no_runs_folder(small_gpt2, capsys):
    assert "--resume-from" in refusal(capsys, train_gpt2, words("--resume --out-dir", small_gpt2))


def test_resuming_a_branch_on_new_data_does_not_look_for_its_pictures_among_the_old(vlm, tmp_path):
    for name, color in {"old": "red", "new": "blue"}.items():
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8), color).save(tmp_path / name / "a.png")
        write_rows(tmp_path / name / "a.jsonl", [{"image": "a.png", "question": "Hue?", "answer": "This"}])
    old, new = (["--data", tmp_path / x / "a.jsonl", "--val-data", tmp_path / x / "a.jsonl"] for x in ("old", "new"))
    trunk = train_vlm.main(vlm(tmp_path / "trunk", "--steps 1", old, "--data-folder", tmp_path / "old"))
    for name, more in {"bare": [], "typed": ["--data-folder", tmp_path / "new"]}.items():
        train_vlm.main(words("--resume-from", trunk.checkpoint, "--steps 2", new, more, "--out-dir", tmp_path / name))
    assert_same_run(tmp_path / "bare", tmp_path / "typed")


def test_resuming_a_base_in_a_folder_called_inputs_keeps_the_name_that_was_typed(
    gpt2, small_gpt2, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_gpt2, "inputs/base")
    run = train_gpt2.main(gpt2("out", "--steps 1 --lora-rank 2 --model inputs/base"))
    assert '"inputs/base"' in (run.checkpoint / "adapter_config.json").read_text()
