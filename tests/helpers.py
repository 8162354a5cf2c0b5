"""What several test files share: running trainers and ranks, comparing runs, and making small inputs."""

import contextlib
import functools
import importlib.util
import json
import math
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

import dist
import kernels
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import backends, cli
from plaintrain.checkpoints import checkpoints
from plaintrain.cogvideox import files as cogvideox_files
from plaintrain.cogvideox import flags as cogvideox_flags
from plaintrain.cogvideox.files import add_checkpoint, open_pipeline
from plaintrain.gpt2.corpus import choose_files
from plaintrain.gpt2.files import config_fields
from plaintrain.gpt2.vocabularies import byte_vocabulary
from plaintrain.messages import UserError
from plaintrain.shared_flags import context_of
from plaintrain.sources import find_folder, open_model
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.features import ImageFeatures
from plaintrain.vlm.files import stretch_context
from plaintrain.vlm.sample_cache import read_samples
from plaintrain.vlm.tiling import load_tiles
from plaintrain.vlm.tuning import choose_adapter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent
slow = pytest.mark.slow
needs_triton = pytest.mark.skipif(kernels.triton is None, reason="needs Triton")
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Ranks are forked from a server that has done the imports, which saves ten seconds a process.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "helpers"])


# ---- Runs and ranks --------------------------------------------------------------------------------------------------


def words(*parts):
    """Strings are split at spaces; paths and numbers are one word each; lists are taken as they are."""
    split = [part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in parts]
    return [str(word) for part in split for word in part]


def metric(folder, name="loss"):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = [row["step"] for row in rows if name in row]
    assert steps == sorted(set(steps))
    return [row[name] for row in rows if name in row]


def final(folder):
    return checkpoints(folder)[0]


def assert_same_run(ours, reference, tolerance=0.0):
    """Losses and gradient norms agree; with no tolerance, so does every bit of the weights and optimizer state."""
    for name in "loss", "grad_norm", "val_loss", "tokens", "lr":
        assert metric(ours, name) == pytest.approx(metric(reference, name), rel=tolerance, abs=0), (ours.name, name)
    assert metric(ours) and final(ours).name == final(reference).name
    for file in [] if tolerance else final(reference).glob("*.safetensors"):
        assert_close(load_file(final(ours) / file.name), load_file(file), rtol=0, atol=0)


def relative_error(ours, reference):
    return ((ours.double() - reference.double()).abs().max() / reference.double().abs().max()).item()


def refusal(capsys, trainer, argv):
    with pytest.raises(SystemExit) as stopped:
        trainer.main(argv)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def as_rank(rank, size, port, trainer, argv, sabotage):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.cuda.is_available = lambda: False
    backends.interpreted = False
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # under nohup, or in the background, these are ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if sabotage:
        sabotage()
    sys.modules[trainer].main(argv)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(size, trainer, argv, sabotage=None):
    port = free_port()
    jobs = [(rank, size, port, trainer.__name__, ["--timeout", "120", *argv], sabotage) for rank in range(size)]
    ranks = [PROCESSES.Process(target=as_rank, args=job) for job in jobs]
    for rank in ranks:
        rank.start()
    return ranks


def exit_codes(ranks):
    for rank in ranks:
        rank.join(300)
        rank.kill()
    return [rank.exitcode for rank in ranks]


def run_ranks(size, trainer, argv):
    assert exit_codes(start_ranks(size, trainer, argv)) == [0] * size


def signal_at_step(step, kind=signal.SIGTERM):
    """A sabotage: the last rank gets a signal in the middle of this step."""
    schedule = dist.schedule

    def signalling(now, *rest):
        if now == step and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            os.kill(os.getpid(), kind)
        return schedule(now, *rest)

    dist.schedule = signalling


def stop_and_resume(trainer, argv, step, ranks=1, then=None):
    """Interrupt a run at `step`, and finish it: as it was, or on `then` = (ranks, more flags)."""
    stopped = start_ranks(ranks, trainer, argv, functools.partial(signal_at_step, step))
    assert exit_codes(stopped) == [128 + signal.SIGTERM] * ranks
    ranks, flags = then or (ranks, "")
    run_ranks(ranks, trainer, words(argv, flags, "--resume"))


def python(*argv, cwd=ROOT, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"} | environment
    done = subprocess.run([sys.executable, *words(*argv)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hub(name):
    try:
        return find_folder(name, "--model")
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def parser_of(trainer):
    with mock.patch.object(cli.Parser, "parse", autospec=True, side_effect=StopIteration) as parse:
        with pytest.raises(StopIteration):
            trainer.parse_args([])
        return parse.call_args.args[0]


def release(commit, folder):
    """A checkout of it, from git."""
    try:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history reaches {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


# ---- Kernels ---------------------------------------------------------------------------------------------------------


def attention_in_float64(q, k, v, causal, offsets):
    T, S, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    q, k, v = q.double(), k.double().repeat_interleave(group, 2), v.double().repeat_interleave(group, 2)
    visible = torch.ones(T, S)
    if offsets:
        visible = torch.block_diag(*[torch.ones(n, n) for n in np.diff(offsets)])
    visible = (visible.tril(S - T) if causal else visible).to(q.device)
    scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[3]) + visible.log()
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v), scores.logsumexp(-1)


# ---- Flags and optimizers --------------------------------------------------------------------------------------------


def mutated(data):
    """A strategy: these bytes, with a few overwritten, and perhaps cut short."""

    def apply(edits, length):
        changed = bytearray(data)
        for at, value in edits:
            changed[at] = value
        return bytes(changed[:length])

    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=3)
    return st.builds(apply, edits, st.just(len(data)) | st.integers(0, len(data)))


# ---- GPT-2 -----------------------------------------------------------------------------------------------------------


def open_gpt2(folder):
    args, source = train_gpt2.parse_args([]), open_model(str(folder))
    config = train_gpt2.Config(**config_fields(source.config, folder))
    return train_gpt2.build_model(config, source.weights, source.adapter, args, dist.Mesh()).eval()


def gpt2_logits(model, tokens):
    batch = train_gpt2.Batch(tokens, tokens, tokens, torch.arange(tokens.shape[1])[None])
    return model(batch, score=lambda x, *_: model.logits(x)).unflatten(0, tokens.shape)


ARTICLES = [[5, 300, 7, 256], [20000, 1, 256], list(range(100, 160))]


def token_windows(cache, *flags):
    args = train_gpt2.parse_args(words("--seq-len 8 --cache-dir", cache, *flags))
    with context_of(args):
        files, val_files, _ = choose_files(args)
        return train_gpt2.load_data(files, val_files, byte_vocabulary(), SimpleNamespace(vocab_size=70001), args)


def poison(monkeypatch, bad_steps, factor=math.nan):
    backward, steps = dist.Gradients.backward, iter(range(1, 1000))
    monkeypatch.setattr(
        dist.Gradients,
        "backward",
        lambda self, loss, last: backward(self, loss * (factor if next(steps) in bad_steps else 1), last),
    )


# ---- VLM -------------------------------------------------------------------------------------------------------------


def photo(name):
    import skimage.data

    return Path(skimage.data.__file__).parent / name


def moving_frames(count, height=32, width=48):
    """Frame n has brightness 5n, and a red mark in its top left corner."""
    frames = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.full((height, width, 3), 5, np.uint8)
    frames[:, :8, :8] = 255, 0, 0
    return frames


def save_video(path, frames, fps=10, rotation=0):
    import av

    with av.open(str(path), "w") as container:
        # With mbtree, x264's bytes depend on what was in its memory, and a video's bytes seed its latent.
        stream = container.add_stream("libx264", rate=fps, options={"crf": "10", "g": "7", "x264-params": "mbtree=0"})
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def llava(*turns, **media):
    return {
        "conversations": [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate(turns)],
        **media,
    }


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


class Page(HTMLParser):
    """The tags and texts that a browser would find."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def open_vlm(model, *flags, training=False):
    args = train_vlm.parse_args(words("--model", model, "--dtype fp32 --feature-cache-gb 0 --data unread", *flags))
    args.training, source = training, open_model(args.model)
    vlm_flags.choose_defaults(args, source)
    config = stretch_context(source.config, args.seq_len)
    adapter = choose_adapter(lambda: train_vlm.SmolVLM(config), source, args)
    model = train_vlm.build_model(config, source.weights, adapter, args, dist.Mesh())
    return SimpleNamespace(
        model=model.eval(),
        chat=train_vlm.Chat(source, args),
        images=ImageFeatures(model, args, dist.Mesh()),
        args=args,
    )


def vlm_samples(ours, path):
    return read_samples(path, "--data", ours.chat, ours.args)


def their_vlm_inputs(sample):
    inputs = {"input_ids": torch.tensor(sample.tokens).long()[None], "use_cache": False}
    if sample.media:
        inputs["pixel_values"] = torch.cat([load_tiles(media) for media in sample.media])[None] / 127.5 - 1
    return inputs


def their_vlm(folder, **options):
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


# ---- CogVideoX -------------------------------------------------------------------------------------------------------


ROTARY, V15 = {"use_rotary_positional_embeddings": True}, {"patch_size_t": 2, "patch_bias": False}
VARIANTS = {
    "2b": {},
    "5b": ROTARY,
    "5b-i2v": ROTARY | {"use_learned_positional_embeddings": True},
    "1.5": ROTARY | V15,
    "1.5-i2v": ROTARY | V15 | {"ofs_embed_dim": 512},
}


def clip_row(video, move="orbit-left", poses=12, **changes):
    row = {"video_path": video, "long_caption": f"the camera moves {move}", "camera_intrinsics": [0.5, 0.8, 0.5, 0.5]}
    return row | {"camera_extrinsics": cog.named_path(move, poses).inverse().tolist(), "align_factor": 2.0} | changes


def write_npz(path, rows):
    arrays = [{key: np.float32(v) if isinstance(v, list | float) else v for key, v in row.items()} for row in rows]
    np.savez(path, np.array(arrays))
    return path


def open_cog(folder, *flags):
    args, mesh = (
        cog.parse_args(words("--model", folder, "--prompt x --train-resolution 9x32x48 --sampling-steps 4", *flags)),
        dist.Mesh(),
    )
    pipe = add_checkpoint(open_pipeline(args.model), args.adapter) if args.adapter else open_pipeline(args.model)
    cogvideox_flags.choose_defaults(args, pipe)
    model = cog.build_model(pipe, cogvideox_files.plan_adapter(pipe, args), args, mesh).eval()
    return SimpleNamespace(args=args, pipe=pipe, mesh=mesh, model=model, diffusion=cog.Diffusion(pipe, args, mesh))


def pose_text(move, separator=" "):
    rows = [
        [t, 0.5, 0.8, 0.5, 0.5, 0, 0, *m[:3].flatten().tolist()]
        for t, m in enumerate(cog.named_path(move, 12).inverse())
    ]
    return "\n".join(separator.join(map(str, row)) for row in rows)


class Foreign:
    def __reduce__(self):
        return os.mkdir, ("ran",)


# ---- Layouts and upstream flags --------------------------------------------------------------------------------------


GPT2_DATA = "--n-layer 4 --epochs 0.3 --steps 99"  # 49 windows: the last step has one, so some ranks have none
VLM_DATA = "--epochs 2.2 --steps 99"  # 14 conversations, half of them only text
VIDEO_DATA = "--epochs 2.3 --steps 99"  # 7 clips
LAYOUT_DATA = {"gpt2": GPT2_DATA, "vlm": VLM_DATA, "video": VIDEO_DATA}
RING = "--seq-parallel-ring-size"
LAYOUTS = {  # (trainer, what is trained, global batch): [(ranks, teams, layout)]
    ("gpt2", "--optimizer adamw", 12): [
        (2, 2, "--shard none"), (3, 3, "--shard optimizer --offload-optimizer"), (3, 3, "--shard full"),
        (2, 1, "--pipeline-stages 2"), (4, 1, "--layers-per-ipu 0 3 0 1"), (2, 1, "--pipeline-stages 2 --grad-accum 1"),
        (4, 2, "--ipus-per-replica 2 --virtual-stages 2 --replication-factor 2"),
    ],
    ("gpt2", "--optimizer muon --arch modern", 12): [
        (2, 2, "--shard none"), (3, 3, "--shard optimizer"), (3, 3, "--shard full --offload-optimizer"),
        (4, 2, "--stage-layers 1 3 --shard optimizer"),
    ],
    ("gpt2", "--optimizer lamb --recompute", 12): [
        (2, 2, "--shard optimizer"), (3, 3, "--shard full"), (4, 4, "--shard full --replication-factor 2"),
        (4, 2, "--pipeline-stages 2 --shard optimizer"),
    ],
    ("gpt2", "--optimizer sgd --doc-attention", 12): [
        (2, 2, "--shard full"), (2, 1, "--pipeline-stages 2 --stage-layers 0 1 2 1 --grad-accum 3"),
    ],
    ("gpt2", "--lora-rank 2 --n-layer 2 --model SMALL", 12): [(2, 1, "--layers-per-ipu 0 2")],  # a stage trains nothing
    ("vlm", "--tune-vision-tower --loss-reduction square", 4): [
        (2, 2, "--balance-samples false"), (2, 2, "--shard full --balance-tiles"), (2, 1, "--seq-parallel-size 2"),
        (3, 1, f"{RING} 3 --seq-parallel-ring-type ring_varlen --recompute"),
        (4, 1, f"--seq-parallel-size 4 {RING} 2 --shard full --keep-attention"),
        (4, 2, "--seq-parallel-size 2 --shard full --hetero-parallel --balance-tiles --hetero-encoder-mbs-scale 2"),
        (1, 1, "--grad-accum 4 --hetero-encoder-mbs-scale 3"),
    ],
    ("vlm", "--optimizer muon --recompute --frames-per-clip 2", 4): [
        (2, 2, "--shard optimizer --balance-tiles --feature-cache-gb 0"), (2, 2, "--shard full --hetero-parallel"),
        (4, 2, f"{RING} 2 --shard optimizer --feature-cache-gb 0"),
    ],
    ("vlm", "--lora-rank 2 --use-dora --bits 4 --lora-mixed-training --keep-attention", 4): [
        (2, 2, "--shard full"), (4, 1, "--seq-parallel-size 4 --shard full --replication-factor 2"),
    ],
    ("vlm", "--stage dpo --data PAIRS --val-data PAIRS", 4): [
        (2, 2, "--shard full"), (4, 1, f"--seq-parallel-size 4 {RING} 2"),
    ],
    ("vlm", "GRPO --ref-model TUNED", 4): [
        (2, 2, "--shard none --balance-tiles"), (2, 2, "--shard full --grad-accum 1"),
    ],
    ("video", "--do-validation --sampling-steps 2", 2): [
        (2, 1, "--seq-parallel-size 2 --recompute"), (4, 1, f"--seq-parallel-size 4 {RING} 2 --shard full"),
    ],
    ("video", "--training-type sft", 2): [(3, 1, f"{RING} 3 --shard optimizer --grad-accum 1")],
}  # fmt: skip
TRAINERS = {"gpt2": train_gpt2, "vlm": train_vlm, "video": cog}


def with_fixtures(request, work):
    """The words of `work`, with those in capitals replaced by the fixtures that they stand for."""
    named = {"SMALL": "small_gpt2", "PAIRS": "pairs", "GRPO": "rewards", "TUNED": "tuned_vlm"}
    return [request.getfixturevalue(named[word]) if word in named else word for word in work.split()]


def spread_over(batch, teams, layout):
    """Flags that keep the global batch the same: by default, two micro-steps."""
    micro_steps = int(re.search(r"--grad-accum (\d+)|$", layout)[1] or 2 - batch // teams % 2)
    return words(layout, "--batch-size", batch // teams // micro_steps, "--grad-accum", micro_steps)


def record_peak_memory(path):
    """A sabotage: the CPU allocator's own record of the most bytes that tensors held at once."""

    def measuring(main, argv):
        with torch.profiler.profile(profile_memory=True) as profiler:
            main(argv)
        profiler.export_chrome_trace(trace := f"{path}{os.environ['RANK']}.json")
        events = [e for e in json.loads(Path(trace).read_text())["traceEvents"] if e.get("name") == "[memory]"]
        mapped = {file.stat().st_size for file in path.parent.rglob("*.safetensors")}  # it counts these too
        alive, peak = {}, 0
        for event in sorted(events, key=lambda event: event["ts"]):
            start, size = event["args"]["Addr"], event["args"]["Bytes"]
            # What gloo frees in its own threads is not recorded, and shows only when the place is used again.
            alive = {at: n for at, n in alive.items() if at + n <= start or at >= start + abs(size)}
            if size > 0 and size not in mapped:
                alive[start] = size
                peak = max(peak, sum(alive.values()))
        Path(trace).unlink()
        Path(trace.removesuffix(".json")).write_text(str(peak))

    for trainer in TRAINERS.values():
        trainer.main = functools.partial(measuring, trainer.main)


# ---- Forks -----------------------------------------------------------------------------------------------------------


def fork(folder, *edits, of=train_gpt2):
    """A trainer with each (old, new) text replaced, as a module. In `new`, @@ stands for `old`."""
    source = Path(of.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new.replace("@@", old))
    (folder / "forked.py").write_text(source)
    return import_fork(folder)


def checked(capsys, trainer, flags=""):
    """What --check prints, and the claims that it fails, each with its explanation."""
    capsys.readouterr()
    with contextlib.suppress(SystemExit):
        status = 1
        trainer.main(words("--check", flags))
        status = 0
    printed = capsys.readouterr().out
    failures = dict(re.findall(r"(?m)^FAIL  (.*)\n((?:      .*\n)+)", printed))
    assert status == bool(failures) and printed.startswith("checking with"), printed
    return printed, failures


def import_fork(folder):
    spec = importlib.util.spec_from_file_location("forked", folder / "forked.py")
    sys.modules["forked"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
