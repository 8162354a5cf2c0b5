"""The benchmarks still run."""

import re

from helpers import python, slow


@slow
def test_bench_the_gpu_command_runs_every_part_on_a_cpu():
    printed = python("bench/gpu.py --small --steps 1 --compile none --dtype fp32")
    assert (
        printed.count("relative error") == 4 and len(re.findall(r"ours +forward \S+ ms, backward \S+ ms", printed)) == 4
    )
    assert len(re.findall(r"FlexAttention +forward \S+ ms", printed)) == 4 and printed.count("x as fast") == 5
