"""--plan and --profile."""

import functools
import re

import pytest

import train_cogvideox as cog
import train_gpt2
from plaintrain.reading import read_json

from helpers import TRAINERS, assert_same_run, exit_codes, record_peak_memory, slow, start_ranks, words


def planned(capsys, trainer, argv):
    """flags -> (TFLOP, peak GB, whether it fits), and the best flags."""
    capsys.readouterr()
    trainer.main(words(argv, "--plan"))
    printed = capsys.readouterr().out
    assert printed.count("Estimates") == 1
    rows = re.findall(r"^ *(\S+)(?: +\S+){3} +(\S+)  (yes|no) +(--.*)$", printed, re.MULTILINE)
    return {flags: (float(work), float(peak), fits) for work, peak, fits, flags in rows}, printed.rpartition("best: ")[
        2
    ].strip()


@slow
@pytest.mark.parametrize(("kind", "flags", "ranks", "layout"), [
    ("gpt2", "--n-embd 256 --n-layer 4 --seq-len 256 --batch-size 4", 1, "--shard none"),
    ("gpt2", "--n-embd 256 --n-layer 8 --seq-len 128 --batch-size 8 --grad-accum 2", 2, "--shard full --recompute"),
    ("vlm", "--lora-rank 4 --batch-size 6 --image-target-size 128 --seq-len 1024", 1, "--shard none"),
    ("video", "--train-resolution 9x256x256 --lora-rank 4 --model T2V", 1, "--shard none"),
])  # fmt: skip
def test_plan_is_within_15_percent_of_the_allocators_peak(request, tmp_path, capsys, kind, flags, ranks, layout):
    flags = [request.getfixturevalue("pipelines")("1.5") if word == "T2V" else word for word in flags.split()]
    argv = request.getfixturevalue(kind)(tmp_path, flags, "--steps 2 --num-workers 0")
    if kind == "video":  # the estimate is for training, not for filling the cache
        cog.main(words(argv, "--precompute"))
    estimate = planned(capsys, TRAINERS[kind], words(argv, "--simulated-nproc-per-node", ranks))[0][layout][1]
    sabotage = functools.partial(record_peak_memory, tmp_path / "peak")
    assert exit_codes(start_ranks(ranks, TRAINERS[kind], words(argv, layout), sabotage)) == [0] * ranks
    measured = max(int(path.read_text()) for path in tmp_path.glob("peak*")) / 1e9
    print(f"{kind} {layout}: {estimate} GB estimated, {measured:.3g} measured")
    assert estimate == pytest.approx(measured, rel=0.15)


def test_plan_counts_flops_and_picks_the_fastest_layout_that_fits(capsys):
    flags = words("--n-layer 2 --batch-size 64 --simulated-nnodes 2 --simulated-nproc-per-node 2")
    rows, best = planned(capsys, train_gpt2, flags)
    matmuls, causal_attention = 6 * (2 * 12 * 768 + 50257) * 768, 7 * 2 * 768 * 1024
    assert best == "--shard none" and rows[best][0] == pytest.approx(65536 * (matmuls + causal_attention) / 1e12, 1e-3)
    rows, smaller = planned(capsys, train_gpt2, words(flags, "--gpu-memory", 0.95 * rows[best][1]))
    assert rows[best][2] == "no" and smaller == next(flags for flags, row in rows.items() if row[2] == "yes")


def test_profile_times_each_block_and_changes_nothing(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "plain"))
    train_gpt2.main(gpt2(tmp_path / "timed", "--profile --recompute"))
    assert_same_run(tmp_path / "timed", tmp_path / "plain")
    table, trace = (
        (tmp_path / "timed/profile/table.txt").read_text(),
        read_json(tmp_path / "timed/profile/trace.json"),
    )
    blocks = re.findall(r"^(block \d) +(\S+) +(\S+)$", table, re.MULTILINE)
    in_trace = {event["name"]: event["dur"] / 1e3 for event in trace["traceEvents"] if "dur" in event}
    assert table in capsys.readouterr().out and "aten::" in table and len(blocks) == 2
    for name, forward, backward in blocks:
        assert float(forward) == pytest.approx(in_trace[name], abs=0.01) and float(backward) > 0
