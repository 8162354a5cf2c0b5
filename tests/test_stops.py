"""However a run is asked to stop, it saves its last whole step, and resuming gives the unbroken run."""

import errno
import fcntl
import functools
import os
import pty
import re
import signal
import sys
import time
from pathlib import Path

import pytest

import dist
import train_cogvideox as cog
import train_gpt2
from plaintrain import checkpoints, generation, shared_flags, stopping
from plaintrain.cogvideox import vae
from plaintrain.gpt2 import token_cache
from plaintrain.messages import UserError, interrupts
from plaintrain.tensor_files import background

from helpers import TRAINERS, assert_same_run, exit_codes, final, metric, run_ranks, slow, start_ranks, words


def is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def send(name):
    if is_last_rank():
        os.kill(os.getpid(), getattr(signal, name))


def close_the_reader(make):
    """stdout and stderr become a pipe, or a terminal, that nobody is at the other end of."""
    theirs, ours = make()
    os.close(theirs)
    for stream in sys.stdout, sys.stderr:
        os.dup2(ours, stream.fileno())


def hang_up():
    close_the_reader(pty.openpty)
    send("SIGHUP")


def run_out_of_time():
    stopping.watch.deadline.end = time.time()


ENDINGS = {  # name: (what happens, the exit status)
    **{name: (functools.partial(send, name), 128 + getattr(signal, name)) for name in interrupts.SIGNALS},
    "closed terminal": (hang_up, 128 + signal.SIGHUP),
    "closed pipe": (lambda: close_the_reader(os.pipe) or print("a fork's own line", flush=True), 128 + signal.SIGPIPE),
    "the clock": (run_out_of_time, 124),
}


def end_at_step(step, ending):
    schedule = dist.schedule
    dist.schedule = lambda now, *rest: (now == step and ENDINGS[ending][0]()) or schedule(now, *rest)


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", TRAINERS)
def test_stops_of_every_kind_save_their_step_and_resume_exactly(request, tmp_path, kind, ranks):
    def argv(name):
        flags = "--resume --eval-every 0 --time-limit 1:00:00 --batch-size 1 --steps", len(ENDINGS) + 1
        return request.getfixturevalue(kind)(tmp_path / name, *flags)

    run_ranks(ranks, TRAINERS[kind], argv("whole"))
    for step, (ending, (_, status)) in enumerate(ENDINGS.items(), 1):
        stopped = start_ranks(ranks, TRAINERS[kind], argv("broken"), functools.partial(end_at_step, step, ending))
        assert exit_codes(stopped) == [status] * ranks, ending
        assert final(tmp_path / "broken").name == f"checkpoint-{step}", ending
    run_ranks(ranks, TRAINERS[kind], argv("broken"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def ignore_hang_ups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    end_at_step(2, "closed terminal")


@slow
def test_stops_a_signal_that_was_ignored_stays_ignored(gpt2, tmp_path):
    assert exit_codes(start_ranks(1, train_gpt2, gpt2(tmp_path), ignore_hang_ups)) == [0]
    assert len(metric(tmp_path)) == 6


LONG_WORK = {  # name: what is called again and again within it
    "validation": (dist.Mesh, "put"),
    "answers": (generation, "choose"),
    "denoising": (cog.Denoiser, "forward"),
    "decoding": (vae.Decoder, "forward"),
}


def stop_within(work, step, calls_file, skip=0):
    """A sabotage: after this step, a signal comes in the midst of long work. Each call from then on is noted."""
    owner, name = LONG_WORK[work]
    function, start, runs, calls = getattr(owner, name), dist.Run.start, [], []

    def noting(*given, **options):
        if runs and runs[0].step == step and stopping.watch.can_stop:
            calls.append(1)
            if len(calls) > skip:
                send("SIGTERM")
                with open(calls_file, "a") as file:
                    file.write(os.environ["RANK"])
                time.sleep(0.4 * (len(calls) < skip + 6))  # so that the work outlasts the news of the signal
        return function(*given, **options)

    setattr(owner, name, noting)
    dist.Run.start = lambda run, *given, **options: runs.append(run) or start(run, *given, **options)


SAMPLES = "--do-validation --sampling-steps 20"
GRPO = "--stage grpo --group-size 2 --max-new-tokens 30 --eval-every 0"


@slow
@pytest.mark.parametrize(("kind", "ranks", "flags", "work", "skip"), [
    ("gpt2", 1, "--val-fraction 0.5", "validation", 0),
    ("gpt2", 2, "--val-fraction 0.5 --save-every 2", "validation", 1),  # the first call is the checkpoint's probe
    ("gpt2", 2, "--max-new-tokens 30", "answers", 0),
    ("gpt2", 2, "--max-new-tokens 30 --pipeline-stages 2", "answers", 0),
    ("vlm", 1, "--max-new-tokens 30", "answers", 0),
    ("vlm", 2, "", "validation", 0),
    ("vlm", 2, f"{GRPO} --balance-tiles --steps-per-rollout 2", "answers", 0),
    ("video", 1, SAMPLES, "denoising", 33),  # the held-out loss makes the first calls
    ("video", 2, f"{SAMPLES} --shard full", "denoising", 20),
    ("video", 2, "--do-validation --sampling-steps 2 --enable-tiling --train-resolution 9x64x64", "decoding", 0),
])  # fmt: skip
def test_stops_do_not_wait_for_long_work_to_end(request, tmp_path, kind, ranks, flags, work, skip):
    def argv(name):
        return request.getfixturevalue(kind)(tmp_path / name, "--resume --steps 4 --eval-every 2 --batch-size 1", flags)

    run_ranks(ranks, TRAINERS[kind], argv("whole"))
    sabotage = functools.partial(stop_within, work, 2, tmp_path / "calls", skip)
    assert exit_codes(start_ranks(ranks, TRAINERS[kind], argv("broken"), sabotage)) == [143] * ranks
    calls = (tmp_path / "calls").read_text()
    assert calls.count(str(ranks - 1)) == 1 and len(calls) < 8 and final(tmp_path / "broken").name == "checkpoint-2"
    run_ranks(ranks, TRAINERS[kind], argv("broken"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    for sample in (tmp_path / "whole").glob("samples/*.[tp]??"):
        assert (tmp_path / "broken/samples" / sample.name).read_bytes() == sample.read_bytes()


def stop_at_second_clip():
    store, calls = cog.Cache.store, []
    cog.Cache.store = lambda *given: (calls and send("SIGUSR1")) or calls.append(1) or store(*given)


@slow
@pytest.mark.parametrize("kind", ["vlm", "video"])
def test_stops_before_the_first_step_keep_the_finished_cache_entries(request, tmp_path, kind):
    def argv(name):
        return request.getfixturevalue(kind)(tmp_path / name, "--resume --batch-size 1 --cache-dir", tmp_path / name)

    def entries():
        return {(file, file.stat().st_ino) for file in tmp_path.glob("broken/v2/[fl]*s/*.safetensors")}

    in_validation = functools.partial(stop_within, "validation", 0, tmp_path / "calls")
    sabotage, status = (in_validation, 143) if kind == "vlm" else (stop_at_second_clip, -signal.SIGUSR1)
    assert exit_codes(start_ranks(1, TRAINERS[kind], argv("broken"), sabotage)) == [status]
    finished = entries()
    for name in "broken", "whole":
        run_ranks(1, TRAINERS[kind], argv(name))
    assert len(finished) == 1 and finished < entries()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def stop_while_tokenising():
    fcntl.flock = lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSYS, "no flock"))
    token_cache.whole_words = lambda pieces: send("SIGUSR1") or pieces


@slow
def test_stops_in_mid_entry_leave_no_lock_and_no_partial_file(gpt2, tmp_path):
    argv = gpt2(tmp_path / "run", "--cache-dir", tmp_path)
    assert exit_codes(start_ranks(1, train_gpt2, argv, stop_while_tokenising)) == [128 + signal.SIGUSR1]
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_stops_by_the_clock_leave_time_for_a_step_and_a_save(gpt2, tmp_path, monkeypatch):
    now = [1_800_000_000]
    for clock in "time", "monotonic":
        monkeypatch.setattr(time, clock, lambda: now[0])
    monkeypatch.setattr(background, "spare_memory", lambda: 0)

    def takes(seconds, name):
        function = getattr(dist.Optimizer, name)
        monkeypatch.setattr(dist.Optimizer, name, lambda *x: now.append(now.pop() + seconds) or function(*x))

    takes(60, "step")
    takes(400, "save")
    with pytest.raises(SystemExit, match="124"):
        train_gpt2.main(gpt2(tmp_path, "--steps 99 --save-every 15 --time-limit 1:00:00"))
    assert 2400 < now[0] - 1_800_000_000 < 3600 and final(tmp_path).name == f"checkpoint-{len(metric(tmp_path))}"


def test_stops_a_time_limit_is_written_as_for_slurm():
    limits = {"90": 5400, "0.5": 30, "4:00:01": 14401, "2-01:30:00": 178200, f"@{int(time.time()) + 500}": 500}
    assert list(map(shared_flags.seconds_left, limits)) == pytest.approx(list(limits.values()), rel=0.1)
    for unclear in "4:00", "4h", "1:75:00":
        with pytest.raises(UserError, match="is not minutes, H:MM:SS"):
            train_gpt2.parse_args(["--time-limit", unclear])


def write_slowly():
    write_file, checksum = background.write_file, checkpoints.checksum
    background.write_file = lambda path, *rest: time.sleep(3 * ("model" in path.name)) or write_file(path, *rest)
    checkpoints.checksum = lambda path: time.sleep(3 * ("model" in path.name)) or checksum(path)


@slow
def test_stops_a_slow_disk_does_not_run_the_others_into_their_timeout(gpt2, tmp_path):
    argv = gpt2(tmp_path, "--shard optimizer --resume --steps 1")
    run_ranks(2, train_gpt2, argv)
    assert exit_codes(start_ranks(2, train_gpt2, words(argv, "--steps 2 --timeout 2"), write_slowly)) == [0, 0]
    assert final(tmp_path).name == "checkpoint-2"


def test_stops_the_docs_script_requeues_after_the_stops_that_a_queue_causes():
    script = (Path(__file__).parent.parent / "docs/clusters.md").read_text()
    (statuses,) = re.findall(r"(\S+)\) scontrol requeue", script)
    assert {int(status) for status in statuses.split("|")} == {128 + signal.SIGUSR1, stopping.OUT_OF_TIME}
