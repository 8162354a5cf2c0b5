"""The benchmarks still run."""

import ast
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernels

from helpers import ROOT, needs_triton, python, slow

SMALL = "--small --steps 1 --compile none --dtype fp32"


@slow
def test_bench_the_gpu_command_runs_every_part_on_a_cpu():
    printed = python("bench/gpu.py", SMALL)
    errors = [float(error) for error in re.findall(r"relative error (\S+)", printed)]
    assert len(errors) == 4 and all(0 < error < 1e-3 for error in errors)  # 0: compared with itself
    speeds = [float(speed) for speed in re.findall(r"(\S+)x as fast", printed)]
    assert all(0 < speed < math.inf for speed in speeds)
    assert len(re.findall(r"ours +forward \S+ ms, backward \S+ ms", printed)) == 4
    assert len(re.findall(r"FlexAttention +forward \S+ ms", printed)) == 4 and printed.count("x as fast") == 5
    assert printed.count("waiting for a batch; no device time was recorded") == 3


def test_bench_stops_at_a_kernel_that_is_wrong(monkeypatch):
    import gpu

    attention = kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda q, k, v, **options: attention(q, 1.01 * k, v, **options))
    with pytest.raises(SystemExit, match="packed attention, head size 64 is wrong"):
        gpu.check_kernels(torch.float32)


@slow
@needs_triton
def test_bench_the_sweep_tries_every_kernel_in_the_interpreter():
    printed = python("bench/gpu.py --sweep", SMALL, TRITON_INTERPRET="1")
    tuned = ast.literal_eval(printed.rpartition(" = ")[2])
    assert set(tuned) == {"forward", "dq", "dkv", "cross_entropy", "gram"} and "cannot be used" not in printed


@slow
@pytest.mark.parametrize(
    ("script", "figure"), [("grpo", "a step|x as fast"), ("host", "x the decoding|stops the loop")]
)
def test_bench_the_hosts_work_is_timed(script, figure):
    assert len(re.findall(figure, python(ROOT / f"bench/{script}.py", SMALL))) == 3


@slow
def test_bench_predict_stands_beside_generate():
    assert re.search(r"the same answer to 8 of 8.*x as fast", python(ROOT / "bench/predict.py", SMALL), re.DOTALL)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))))
def test_bench_a_card_is_busy_while_any_stream_is(spans):
    import feeding

    busy = np.zeros(70, bool)
    for start, length in spans:
        busy[start : start + length] = True
    assert feeding.covered((start, start + length) for start, length in spans) == busy.sum()


@slow
def test_bench_a_quantised_video_step_is_within_15_percent_of_its_plan():
    (ratio,) = re.findall(r"GB: (\S+)x", python(ROOT / "bench/video_memory.py", SMALL))
    assert float(ratio) == pytest.approx(1, abs=0.15)
