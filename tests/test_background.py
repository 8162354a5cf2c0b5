"""Checkpoints and features that are written while the loop goes on."""

import errno
import functools
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import dist
import train_gpt2
import train_vlm
from plaintrain import order
from plaintrain.checkpoints import checked_state, checkpoints
from plaintrain.messages import UserError
from plaintrain.tensor_files import background
from plaintrain.vlm import features
from plaintrain.vlm.features import ImageFeatures

from helpers import assert_same_run, exit_codes, metric, refusal, run_ranks, slow, start_ranks

SAVING = "--save-every 2 --keep-last 0 --optimizer muon"


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


def hold_until_step(monkeypatch, owner, name, step):
    """Off the main thread, this function starts only once the loop has come to `step`."""
    function, schedule, reached = getattr(owner, name), dist.schedule, threading.Event()

    def held(*given, **options):
        assert on_main_thread() or reached.wait(30)
        return function(*given, **options)

    monkeypatch.setattr(owner, name, held)
    monkeypatch.setattr(dist, "schedule", lambda now, *rest: (now == step and reached.set()) or schedule(now, *rest))


def record_writes(monkeypatch):
    written, write_file = [], background.write_file
    monkeypatch.setattr(background, "write_file", lambda *file: written.append(on_main_thread()) or write_file(*file))
    return written


@pytest.mark.parametrize("flags", ["", "--offload-optimizer"])
def test_background_checkpoints_hold_their_own_step_though_the_loop_has_gone_on(gpt2, tmp_path, monkeypatch, flags):
    train_gpt2.main(gpt2(tmp_path / "short", SAVING, flags, "--steps 2 --lr-schedule constant"))
    written = record_writes(monkeypatch)
    hold_until_step(monkeypatch, background.Snapshot, "write", step=4)
    with monkeypatch.context() as patch:
        patch.delattr("plaintrain.checkpoints.checksum")  # nothing that was held is read back
        patch.setattr(dist.Run, "save_due", property(lambda run: run.step == 2))
        train_gpt2.main(gpt2(tmp_path / "long", SAVING, flags, "--lr-schedule constant"))
    assert written == [False, False]
    assert len(checked_state(tmp_path / "long/checkpoint-2")["checksums"]) == 2
    for name in "model", "optimizer":
        both = [load_file(tmp_path / run / f"checkpoint-2/{name}.safetensors") for run in ("long", "short")]
        assert_close(*both, rtol=0, atol=0)


@pytest.mark.parametrize(("room", "on_main"), [(0, [True, True]), (150_000, [True, False]), (10**9, [False, False])])
def test_background_files_that_find_no_room_are_written_at_once(gpt2, tmp_path, monkeypatch, room, on_main):
    train_gpt2.main(gpt2(tmp_path / "whole"))
    written = record_writes(monkeypatch)
    monkeypatch.setattr(background, "spare_memory", lambda: room)
    train_gpt2.main(gpt2(tmp_path / "run", "--save-every 3"))
    assert written == [*on_main, True, True]  # the last checkpoint has no loop to hold up
    (tmp_path / "run/checkpoint-6").rename(tmp_path / "gone")
    train_gpt2.main(gpt2(tmp_path / "run", "--resume"))
    assert not list(tmp_path.glob("run/damaged*"))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def fill_disk_at_second_checkpoint(patch=setattr):
    write, calls = background.Snapshot.write, []

    def failing(snapshot):
        calls.append(1)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(snapshot)

    patch(background.Snapshot, "write", failing)


def test_background_a_failed_write_stops_the_run_before_its_next_checkpoint(gpt2, tmp_path, monkeypatch, capsys):
    fill_disk_at_second_checkpoint(monkeypatch.setattr)
    message = refusal(capsys, train_gpt2, gpt2(tmp_path, "--steps 999 --save-every 40"))
    assert "checkpoint-80 ([Errno 28]" in message and "Earlier checkpoints stand" in message
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-40"] and len(metric(tmp_path)) < 120


@slow
def test_background_a_failed_write_stops_every_rank_and_loses_nothing(gpt2, tmp_path):
    flags = SAVING, "--batch-size 3 --shard optimizer --resume"
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", *flags))
    argv = gpt2(tmp_path / "hurt", *flags)
    assert exit_codes(start_ranks(2, train_gpt2, argv, fill_disk_at_second_checkpoint)) == [2, 2]
    run_ranks(2, train_gpt2, argv)
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def die_in_mid_write():
    write_file, calls = background.write_file, []

    def dying(path, header, tensors):
        calls.append(path)
        if len(calls) == 4:  # the second checkpoint's second file
            write_file(path, header, tensors[:3])
            os.kill(os.getpid(), signal.SIGKILL)
        return write_file(path, header, tensors)

    background.write_file = dying


@slow
def test_background_a_kill_in_mid_write_loses_nothing(gpt2, tmp_path):
    run_ranks(1, train_gpt2, gpt2(tmp_path / "whole", SAVING))
    argv = gpt2(tmp_path / "hurt", SAVING, "--resume")
    assert exit_codes(start_ranks(1, train_gpt2, argv, die_in_mid_write)) == [-signal.SIGKILL]
    assert [path.name for path in checkpoints(tmp_path / "hurt")] == ["checkpoint-2"]
    run_ranks(1, train_gpt2, argv)
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def test_background_an_error_in_the_loop_waits_for_the_checkpoint_under_way(gpt2, tmp_path, monkeypatch, capsys):
    def refuse(step, *_):
        if step == 3:
            raise UserError("a later fault")
        return 1.0

    monkeypatch.setattr(dist, "schedule", refuse)
    hold_until_step(monkeypatch, background.Snapshot, "write", step=3)
    assert "a later fault" in refusal(capsys, train_gpt2, gpt2(tmp_path, SAVING))
    assert checked_state(tmp_path / "checkpoint-2")["step"] == 2


def test_background_features_serve_later_steps_before_they_reach_the_disk(vlm, tmp_path, monkeypatch):
    train_vlm.main(vlm(tmp_path / "uncached", "--feature-cache-gb 0"))
    tiles, run_frozen = [], ImageFeatures.run_frozen
    monkeypatch.setattr(ImageFeatures, "run_frozen", lambda images, x: tiles.append(len(x)) or run_frozen(images, x))
    hold_until_step(monkeypatch, features, "write_cached", step=4)
    train_vlm.main(vlm(tmp_path / "cached", "--cache-dir", tmp_path))
    assert_same_run(tmp_path / "cached", tmp_path / "uncached")
    stored = [len(load_file(file)["features"]) for file in tmp_path.glob("v2/features/*.safetensors")]
    assert len(stored) == 4 and sum(tiles) == sum(stored)


def test_background_a_slow_disk_bounds_what_waits_in_memory(monkeypatch):
    monkeypatch.setattr(background, "MOST_UNWRITTEN", 1000)
    writer, written, backlogs = background.Writer(torch.device("cpu")), {}, []

    def write(key, x):
        threading.Event().wait(0.002)
        written[key] = x.sum().item()

    for key in range(20):
        writer.store(key, torch.full([100], float(key)), functools.partial(write, key))
        backlogs.append(writer.backlog())
    writer.wait()
    assert max(backlogs) <= 1000 + 400 and written == {key: 100 * key for key in range(20)} and not writer.unwritten


V2, V1 = "sys/fs/cgroup/job/memory.", "sys/fs/cgroup/memory/memory."


@pytest.mark.parametrize(("files", "free"), [
    ({"proc/self/cgroup": "0::/\n"}, 9216),
    ({"proc/self/cgroup": "0::/job\n", V2 + "max": "max\n"}, 9216),
    ({"proc/self/cgroup": "0::/job/step\n", V2 + "max": "6000\n", V2 + "current": "5000\n",
      V2 + "stat": "anon 1\ninactive_file 2000\n"}, 3000),
    ({"proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/a\n", V1 + "limit_in_bytes": "900\n",
      V1 + "usage_in_bytes": "600\n", V1 + "stat": "total_inactive_file 0\n"}, 300),
    ({"proc/meminfo": "MemTotal: 99 kB\n"}, 0),
])  # fmt: skip
def test_background_spare_memory_heeds_a_containers_limit(tmp_path, files, free):
    for name, text in ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   9 kB\n"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert background.spare_memory(tmp_path) == free // 3


def test_background_loader_threads_keep_torch_to_one_thread_and_leave_ours_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    seen = [(theirs, torch.get_num_threads()) for theirs in order.prefetch(lambda _: torch.get_num_threads(), "abc", 2)]
    torch.set_num_threads(before)
    assert seen == [(1, 2)] * 3
