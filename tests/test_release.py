"""The two promises: programs written against a release keep working, and what it stored still opens."""

import functools
import json
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import dist
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import cli, legacy, renaming
from plaintrain.checkpoints import checkpoints
from plaintrain.decoding import read_picture
from plaintrain.messages import UserError

import interface
from helpers import (
    ROOT,
    assert_same_run,
    exit_codes,
    metric,
    photo,
    python,
    slow,
    start_ranks,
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


@pytest.mark.parametrize("module", interface.MODULES)
def test_release_a_star_import_brings_every_old_name(module):
    names = {}
    exec(f"from {module} import *", names)
    recorded = {re.split(r"[.(]", line)[1] for line in RECORDED if line.startswith(f"{module}.")}
    assert recorded and all(names[name] is interface.find(f"{module}.{name}") for name in recorded)
    assert not [name for name, value in names.items() if renaming.is_plumbing(value)]


def test_release_replacing_a_moved_name_reaches_its_callers_until_it_is_undone(tmp_path):
    (tmp_path / "a.txt").write_text("as written")

    def read():
        return ["".join(pieces) for _, pieces in train_gpt2.documents([tmp_path / "a.txt"], 0)]

    with mock.patch.object(dist, "read_text", lambda path: ["replaced"]):
        assert read() == ["replaced"]
    assert read() == ["as written"]
    with mock.patch.object(dist, "MOST_PIXELS", 5), pytest.raises(UserError, match="the limit is 5;"):
        read_picture(photo("chelsea.png"))
    with pytest.warns(UserWarning, match="no longer calls hold_out"), mock.patch.object(dist, "hold_out"):
        pass


def test_release_replacing_a_name_that_a_file_imports_reaches_the_plumbing_too():
    with mock.patch.object(dist, "warn") as warn:
        train_gpt2.parse_args(["--ns-steps", "3"])
    assert warn.call_args.args[0].startswith("--ns-steps: no effect") and cli.warn is dist.warn is not warn


def replace_as_the_release_allowed(calls):
    """A sabotage: subclasses and functions with the release's own arguments."""

    class Gradients(dist.Gradients):
        def __init__(self, model, mesh):
            super().__init__(model, mesh)

        def backward(self, loss, last):
            super().backward(loss, last)
            if last:  # by now they are complete
                torch._foreach_mul_([x.grad for x in self.parameters], 0.5)

        def finish(self):
            if self.mesh.rank == 0:
                calls.write_text(calls.read_text() + "x")
            super().finish()

    class Run(dist.Run):
        def __init__(self, args, mesh, samples, identity, script):
            super().__init__(args, mesh, samples, identity, script)

        def log_step(self, *values):
            super().log_step(*values, earlier=self.recent_tokens + self.mesh.teams)

    dist.Gradients, dist.Run, train_gpt2.default_lr = Gradients, Run, lambda args, config: 0.003


@slow
def test_release_subclasses_still_take_part_in_a_step(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "stock", "--steps 2"))
    (calls := tmp_path / "calls").touch()
    argv = gpt2(tmp_path / "replaced", "--steps 2 --batch-size 3")
    del argv[argv.index("--lr") : argv.index("--lr") + 2]
    assert exit_codes(start_ranks(2, train_gpt2, argv, functools.partial(replace_as_the_release_allowed, calls))) == [
        0,
        0,
    ]
    halves = [norm / 2 for norm in metric(tmp_path / "stock", "grad_norm")]
    assert metric(tmp_path / "replaced", "grad_norm") == pytest.approx(halves, rel=1e-3) and calls.read_text() == "xx"
    assert metric(tmp_path / "replaced", "earlier") == [4, 4]


def test_release_todays_code_and_docs_use_only_todays_names():
    old_members = [old for classes in legacy.OLD_MEMBERS.values() for x in classes.values() for old in x.split()]
    patterns = [rf"\b(mesh|gradients|optimizer|loader)\.{old.partition('=')[0]}\b" for old in old_members]
    for module in interface.MODULES:
        names = interface.find(module)._old_names
        old = "|".join([*names.moved, *names.wrappers])
        patterns.append(rf"(?<![\w./])({module}{'|cog' * ('cog' in module)})\.({old})\b")
        renamed = [old for old, (_, name) in names.moved.items() if old != name]
        patterns += [rf"`{old}`" for old in renamed]
    folders = "*.py *.md plaintrain/*.py docs/*.md bench/*.py examples/*.py tests/*.py"
    files = {file for pattern in folders.split() for file in ROOT.glob(pattern)} - {
        Path(__file__),
        Path(legacy.__file__),
    }
    pattern = re.compile("|".join(patterns))
    assert not [(file.name, match[0]) for file in files for match in pattern.finditer(file.read_text())]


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
        return {file: file.stat().st_ino for kind in caches for file in released_runs.glob(f"cache/{kind}/[!.]*")}

    shutil.copytree(released_runs / name, tmp_path / name)
    shutil.rmtree(tmp_path / name / "checkpoint-4")
    trainer, argv = jobs[name]
    stored = entries()
    trainer.main(words(argv(released_runs), "--resume --out-dir", tmp_path / name))
    assert [path.name for path in checkpoints(tmp_path / name)] == ["checkpoint-4", "checkpoint-2"]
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


OLD_CALLS = """
import json, sys, numpy as np, torch
from pathlib import Path
from dist import *
import kernels, train_gpt2 as gpt2, train_vlm as vlm, train_cogvideox as cog

text, model, chats, pipeline, clips, cache = map(Path, sys.argv[1:])
found = [kernels.sample_tokens(logits=torch.arange(9.0)[None], temperature=9, top_k=5, generator=generator(1))]
args = gpt2.parse_args(["--cache-dir", str(cache), "--tokenizer", "char"])
gpt2.check_flags(args=args)
letters = gpt2.load_vocabulary(args=args, source=gpt2.open_source(args=args), files=[text])
found += [gpt2.tokenize(files=[text], vocabulary=letters, args=args).tolist(), gpt2.CRC32C]
found += [repr(gpt2.proto_fields(message=bytes([8, 150, 1, 18, 1, 97, 29, 1, 2, 3, 4]))), gpt2.varint(150, iter([1]))]
found += [hold_out(samples=range(60), args=args, cap=2), deal(range(9), 2, Mesh(1, 2, team=Team())), Mesh(1, 2).teams]

args = vlm.parse_args(["--model", str(model), "--data", str(chats), "--cache-dir", str(cache), "--dtype", "fp32"])
vlm.choose_defaults(args, source := open_model(str(model)))
chat, net = vlm.Chat(source, args), vlm.build_model(source.config, source.weights, None, args, Mesh())
sight, (samples, _) = vlm.Sight(net, args, Mesh()), vlm.load_data(chat=chat, args=args)
loader = vlm.Loader(rows=vlm.plan_rows(samples, args), chat=chat, sight=sight, args=args)
found += [net(loader.sight.look(loader([0, 3]))).item(), len(loader.rows)]
found += [list(map(vars, vlm.read_config(source.config)))]
found += [vlm.generate(model=net, question=samples[0], chat=chat, sight=sight, args=args, mesh=Mesh())]
found += [vlm.count_flops(source.config, samples, args, adapted=True), vlm.in_words(n=121)]
picture = vlm.plan_picture(path=vlm.locate("wide.png", chats.parent, args), side=32, args=args)
found += [picture, vlm.plan_video(chats.parent / "clip.mp4", 32, 1, args), vlm.find_subsets(chats, "", args)]
found += [sight.compute(picture, vlm.load_tiles(picture)).sum().item(), vlm.load_rewards(args)("A.", {"answer": "a"})]

args = cog.parse_args(f"--model {pipeline} --data x --cache-dir {cache} --train-resolution 9x32x48".split())
cog.choose_defaults(args, pipe := cog.open_pipeline(str(pipeline)))
listed = cog.read_clips(path=clips, flag="", cache=cog.Cache(pipe, args, Mesh()), args=args, mesh=Mesh())
found += [[clip.poses.tolist() for clip in listed], cog.camera_path(name="orbit-left", args=args).tolist()]
found += [cog.TRANSFORMER_DEFAULTS, cog.VAE_DEFAULTS, cog.T5_DEFAULTS, vars(pipe.config), vars(pipe.vae)]
print("found", json.dumps(found, default=str))
"""


@slow
def test_release_old_calls_give_what_they_gave(release, text, tiny_vlm, chats, pipelines, clips, tmp_path):
    def results(checkout):
        inputs = text, tiny_vlm, chats, pipelines("1.5-i2v"), clips, tmp_path / checkout.name
        return json.loads(python(["-c", OLD_CALLS], *inputs, cwd=checkout).partition("found ")[2])

    for today, then in zip(results(ROOT), results(release), strict=True):
        assert today == (pytest.approx(then, rel=1e-5) if isinstance(then, float) else then)
