"""The two promises: programs written against a release keep working, and what it stored still opens."""

import json
import shutil
import subprocess

import pytest

import dist
import train_cogvideox as cog
import train_gpt2
import train_vlm

import interface
from helpers import (
    ROOT,
    assert_same_run,
    python,
    slow,
    words,
)

RELEASE = "bf73ac3"
RECORDED = sorted({line for file in ROOT.glob("tests/released/*.txt") for line in file.read_text().splitlines()})


def still_takes(old, new):
    """Whether every call that fitted the `old` arguments fits the `new` ones, and means the same."""

    def by_kind(listed):
        star = next((i for i, argument in enumerate(listed) if argument.startswith("*")), len(listed))
        return listed[:star], set(listed[star:]) - {"*"}

    def same(before, now):
        return now == before or ("=" not in before and now.partition("=")[0] == before)

    (old_placed, old_named), (new_placed, new_named) = by_kind(old), by_kind(new)
    added = {*new_placed[len(old_placed) :], *new_named}
    kept = len(new_placed) >= len(old_placed) and all(map(same, old_placed, new_placed)) and old_named <= added
    return kept and all("=" in argument or argument.startswith("*") for argument in added - old_named)


@pytest.mark.parametrize(("new", "fits"), [
    ("a, b=1, *, c=2", True), ("a, b=1, d=0, *, c=2, e=3", True), ("a=0, b=1, c=2", True),
    ("b, a=1, *, c=2", False), ("a, b=2, *, c=2", False), ("a, b=1", False), ("a, *, b=1, c=2", False),
    ("a, b=1, *, c=2, d", False), ("a, b, *, c=2", False),
])  # fmt: skip
def test_release_check_tells_a_wider_signature_from_a_broken_one(new, fits):
    assert still_takes(["a", "b=1", "*", "c=2"], new.split(", ")) == fits


def test_release_names_and_arguments_are_all_still_there():
    names = [line for line in RECORDED if " --" not in line]
    assert len(names) > 500
    for line in names:
        dotted, is_called, listed = line.removesuffix(")").partition("(")
        found = interface.find(dotted)
        if is_called:
            assert still_takes(listed.split(", ") if listed else [], interface.arguments(found)), line


@pytest.mark.parametrize("trainer", interface.TRAINERS)
def test_release_flags_and_their_choices_are_all_still_there(trainer):
    today = interface.flags(trainer)
    recorded = [line.split() for line in RECORDED if line.startswith(f"{trainer} --")]
    assert len(recorded) > 100
    for _, spelling, *choices in recorded:
        assert set(choices) <= set(today[spelling]), spelling


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's five files, from git."""
    folder = tmp_path_factory.mktemp("release")
    for module in interface.MODULES:
        try:
            source = subprocess.check_output(["git", "show", f"{RELEASE}:{module}.py"], cwd=ROOT)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip(f"needs git and a clone whose history reaches {RELEASE}")
        (folder / f"{module}.py").write_bytes(source)
    return folder


@pytest.fixture(scope="module")
def jobs(gpt2, vlm, video, rewards):
    """name -> (trainer, a function from the folder of all runs to this one's flags)."""
    work = {
        "gpt2": (train_gpt2, gpt2, "--optimizer muon --doc-attention"),
        "vlm": (train_vlm, vlm, "--lora-rank 2 --bits 4"),
        "grpo": (train_vlm, vlm, rewards),
        "video": (cog, video, "--do-validation --sampling-steps 2"),
    }

    def flags(name):
        _, argv, more = work[name]
        return lambda runs: argv(runs / name, more, "--steps 4 --save-every 2 --cache-dir", runs / "cache")

    return {name: (trainer, flags(name)) for name, (trainer, *_) in work.items()}


def train_all(checkout, jobs, runs):
    """With the files in `checkout`, in a process that has seen no others."""
    script = "import json, sys\nfor name, argv in json.loads(sys.argv[1]): __import__(name).main(argv)"
    commands = [(trainer.__name__, argv(runs)) for trainer, argv in jobs.values()]
    python(["-c", script, json.dumps(commands)], cwd=checkout)
    return runs


@pytest.fixture(scope="module")
def released_runs(release, jobs, tmp_path_factory):
    return train_all(release, jobs, tmp_path_factory.mktemp("released-runs"))


@slow
@pytest.mark.parametrize(
    ("name", "caches"), [("gpt2", ["tokens"]), ("vlm", ["features"]), ("video", ["latents", "texts"])]
)
def test_release_checkpoints_and_caches_resume_to_its_losses(released_runs, jobs, tmp_path, name, caches):
    def entries():  # an entry that is made again is a new file, under the same name or another
        return {file: file.stat().st_ino for kind in caches for file in (released_runs / "cache" / kind).iterdir()}

    shutil.copytree(released_runs / name, tmp_path / name)
    shutil.rmtree(tmp_path / name / "checkpoint-4")
    trainer, argv = jobs[name]
    stored = entries()
    trainer.main(words(argv(released_runs), "--resume --out-dir", tmp_path / name))
    assert [path.name for path in dist.checkpoints(tmp_path / name)] == ["checkpoint-4", "checkpoint-2"]
    assert_same_run(tmp_path / name, released_runs / name, 1e-5)
    assert stored and entries() == stored


@slow
def test_release_trainers_run_over_todays_shared_files(release, released_runs, jobs, tmp_path):
    fork = shutil.copytree(release, tmp_path / "fork", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "dist.py", "kernels.py":
        shutil.copy(ROOT / name, fork)
    (fork / "plaintrain").symlink_to(ROOT / "plaintrain")
    runs = train_all(fork, jobs, tmp_path / "runs")
    for name in jobs:
        assert_same_run(runs / name, released_runs / name, 1e-5)
    for name in "gpt2", "vlm":
        assert (runs / name / "samples/step-4.txt").read_text() == (
            released_runs / name / "samples/step-4.txt"
        ).read_text()
