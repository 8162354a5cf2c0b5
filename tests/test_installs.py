"""Where the code may lie: a wheel, a git URL, an editable install, or a fork that has just its own wing."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from helpers import ROOT, TRAINERS, assert_same_run, python, slow, words

WINGS = {"gpt2": "gpt2", "vlm": "vlm", "video": "cogvideox"}


def copy_checkout(folder):
    folder.mkdir()
    for file in "pyproject.toml", "README.md", *ROOT.glob("*.py"):
        shutil.copy(ROOT / file, folder)
    for name in "plaintrain", ".build":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@slow
def test_installs_all_three_commands_train_from_a_wheel_under_torchrun(request, tmp_path):
    python("-m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir", tmp_path, ROOT)
    python("-m pip install --quiet --no-deps --target", tmp_path / "site", *tmp_path.glob("*.whl"))
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "plaintrain"}
    for kind, command in {
        "gpt2": words("-m plaintrain.train_gpt2"),
        "vlm": words("--no-python", tmp_path / "site/bin/plaintrain-vlm"),
        "video": words("--no-python", tmp_path / "site/bin/plaintrain-cogvideox"),
    }.items():
        argv, torchrun = (
            request.getfixturevalue(kind),
            "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1",
        )
        python(
            torchrun, command, argv(tmp_path / kind, "--batch-size 1"), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")
        )
        TRAINERS[kind].main(argv(tmp_path / f"{kind}-one", "--batch-size 2"))
        assert_same_run(tmp_path / kind, tmp_path / f"{kind}-one", 1e-4)
        kept = [sorted(os.listdir(tmp_path / run / "source/plaintrain")) for run in (kind, f"{kind}-one")]
        assert kept[0] == kept[1]
    fork = shutil.copytree(tmp_path / "gpt2/source", tmp_path / "fork", ignore=shutil.ignore_patterns("plaintrain"))
    argv = request.getfixturevalue("gpt2")(tmp_path / "forked", "--batch-size 2")
    python("train_gpt2.py", argv, cwd=fork, PYTHONPATH=str(tmp_path / "site"))  # three files use what is installed
    assert_same_run(tmp_path / "forked", tmp_path / "gpt2-one", 1e-4)


@slow
def test_installs_three_files_with_no_package_say_what_else_to_copy(tmp_path):
    for name in "train_gpt2.py", "dist.py", "kernels.py":
        shutil.copy(ROOT / name, tmp_path)
    script = "import sys; sys.modules['plaintrain'] = None; import train_gpt2"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "copy the plaintrain/ folder" in done.stderr and "Traceback" not in done.stderr


@slow
def test_installs_an_editable_one_runs_the_checkouts_files_as_they_are_now(gpt2, vlm, video, tmp_path):
    checkout, venv = copy_checkout(tmp_path / "a checkout"), tmp_path / "venv"
    python("-m pip install --quiet --no-deps --no-build-isolation --ignore-installed --prefix", venv, "-e", checkout)
    (site,) = venv.glob("lib/*/site-packages")
    python("-m venv --without-pip", venv)
    installed = venv / "bin/python"

    def run(*argv, cwd=tmp_path):  # with this environment's packages, but not with a plaintrain among them
        done = subprocess.run([installed, *words(*argv)], cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (packages := tmp_path / "packages").mkdir()
    for path in os.scandir(sysconfig.get_path("purelib")):
        if "plaintrain" not in path.name:
            (packages / path.name).symlink_to(path.path)
    (site / "others.pth").write_text(str(packages))
    for file, old, new in (
        ("train_gpt2.py", "sample:", "edited:"),
        ("plaintrain/runs/__init__.py", "plan: ", "changed: "),
    ):
        (checkout / file).write_text((checkout / file).read_text().replace(old, new))
    printed = run(venv / "bin/plaintrain-gpt2", gpt2(tmp_path / "run", "--dtype bf16 --steps 1"))
    assert "edited" in printed and "changed: " in printed
    for command, argv in ("vlm", vlm), ("cogvideox", video):
        assert "changed: " in run(venv / f"bin/plaintrain-{command}", argv(tmp_path / command, "--steps 1"))
    assert "None" in run(["-c", "import importlib.util as u; print(u.find_spec('dist'), u.find_spec('train_gpt2'))"])
    fork = tmp_path / "run/source"  # a fork's own folder still comes first
    assert str(fork) in run(["-c", "from plaintrain import forks; print(forks.FOLDER.resolve())"], cwd=fork)


@slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_installs_a_runs_source_is_a_whole_fork(request, tmp_path, kind):
    argv = request.getfixturevalue(kind)
    TRAINERS[kind].main(argv(tmp_path / "run", "--steps 1"))
    python(f"{TRAINERS[kind].__name__}.py", argv(tmp_path / "again", "--steps 1"), cwd=tmp_path / "run/source")
    assert_same_run(tmp_path / "again", tmp_path / "run", 1e-5)
    kept = {x.relative_to(tmp_path / "again/source") for x in tmp_path.glob("again/source/plaintrain/**/*.py")}
    every = {x.relative_to(ROOT) for x in ROOT.glob("plaintrain/**/*.py")}
    assert kept == {x for x in every if x.parts[1] == WINGS[kind] or x.parts[1] not in WINGS.values()}


@slow
def test_installs_from_a_git_url_the_files_are_those_of_the_checkout(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    for command in "init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm all":
        subprocess.run(["git", *command.split()], cwd=checkout, check=True)
    python(
        "-m pip install --quiet --no-deps --no-build-isolation --target",
        tmp_path / "site",
        [f"git+{checkout.as_uri()}"],
    )
    for file in {*checkout.glob("*.py"), *checkout.glob("plaintrain/**/*.py")} - {checkout / "test_all.py"}:
        place = str(file.relative_to(checkout)).removeprefix("plaintrain/")
        assert (tmp_path / "site/plaintrain" / place).read_bytes() == file.read_bytes()
