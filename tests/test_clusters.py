"""What a cluster has that one machine lacks: other launchers, disks without locks, several networks, many cards."""

import errno
import fcntl
import functools
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import dist
import train_gpt2
from plaintrain import ranks
from plaintrain.messages import UserError
from plaintrain.ranks import launchers
from plaintrain.runs import metrics

from helpers import (
    RING,
    TRAINERS,
    assert_same_run,
    exit_codes,
    metric,
    python,
    refusal,
    run_ranks,
    slow,
    start_ranks,
    words,
)

# ---- Launchers -------------------------------------------------------------------------------------------------------

SLURM = "SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID={1} SLURM_STEP_ID=0"
LAUNCHERS = {  # what each gives task {0} of job {1}
    "srun": f"{SLURM} SLURM_NTASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2]",
    "Open MPI": "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={0} "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={1} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
    "MPICH": "PMI_RANK={0} PMI_SIZE=2 MPI_LOCALRANKID={0} MPI_LOCALNRANKS=2",
}


def variables(text, *values):
    return dict(pair.split("=") for pair in text.format(*values).split())


def as_if_started_by(launcher):
    rank, _, _, job = (os.environ.pop(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    os.environ.update(variables(LAUNCHERS[launcher], rank, job))


@slow
def test_clusters_tasks_of_srun_and_mpirun_join_as_torchruns_do(gpt2, tmp_path):
    run_ranks(2, train_gpt2, gpt2(tmp_path / "torchrun"))
    for name in LAUNCHERS:
        tasks = start_ranks(2, train_gpt2, gpt2(tmp_path / name), functools.partial(as_if_started_by, name))
        assert exit_codes(tasks) == [0, 0]
        assert_same_run(tmp_path / name, tmp_path / "torchrun")


@pytest.mark.parametrize("given", [
    "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8",  # sbatch's own script
    f"{LAUNCHERS['srun']} SLURM_PTY_PORT=4000",
    f"{LAUNCHERS['srun']} WORLD_SIZE=1",
])  # fmt: skip
def test_clusters_a_task_that_is_meant_to_be_alone_waits_for_no_other(monkeypatch, given):
    for name, value in variables(given, 0, 7).items():
        monkeypatch.setenv(name, value)
    assert dist.setup(train_gpt2.parse_args([])).size == 1


def test_clusters_the_first_machine_is_found_or_asked_for():
    lists = {"gpu7": "gpu7", "gpu[007-010,015]": "gpu007", "a1,b[2-3]": "a1", "r[2-3]-n[07,09],login": "r2-n07"}
    assert {hosts: launchers.first_host(hosts) for hosts in lists} == lists
    with pytest.raises(UserError, match="mpirun -x MASTER_ADDR="):
        launchers.from_mpi(variables(LAUNCHERS["Open MPI"], 0, 7) | {"OMPI_COMM_WORLD_SIZE": "4"})


def test_clusters_a_task_takes_its_own_card_or_the_only_one_that_it_sees(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("LOCAL_RANK", "3")
    for cards, index in (8, 3), (1, 0):
        monkeypatch.setattr(torch.cuda, "device_count", lambda cards=cards: cards)
        assert ranks.take_card().index == index
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="more tasks on this machine than its 2 GPUs"):
        ranks.take_card()


# ---- Networks --------------------------------------------------------------------------------------------------------


def without_an_interface(log):
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
    sys.stderr = open(log, "a", buffering=1)  # noqa: SIM115


@slow
def test_clusters_ranks_that_cannot_connect_name_the_setting(gpt2, tmp_path):
    tasks = start_ranks(
        2, train_gpt2, gpt2(tmp_path / "out"), functools.partial(without_an_interface, tmp_path / "err")
    )
    tasks[0].join(60)
    tasks[1].kill()  # it would repeat the message after a pause
    assert exit_codes(tasks)[0] == 2
    assert re.match("error: the ranks could not connect.*set GLOO_SOCKET_IFNAME", (tmp_path / "err").read_text())


def refuse_crossing_collectives():
    """A sabotage: a collective may start only when all that is in flight is on its own group."""
    in_flight = {}

    class Work:
        def __init__(self, work, group):
            self.work = work
            in_flight[self] = group

        def wait(self):
            in_flight.pop(self, None)
            return self.work.wait()

    def watched(function, *given, **options):
        groups = [x for x in (*given, options.get("group")) if isinstance(x, dist.comm.ProcessGroup)]
        group = groups[0] if groups else dist.comm.group.WORLD
        assert set(in_flight.values()) <= {group}, f"{function.__name__} crosses another group's collective"
        work = function(*given, **options)
        return Work(work, group) if options.get("async_op") else work

    for name in "all_reduce", "all_to_all_single", "broadcast":
        setattr(dist.comm, name, functools.partial(watched, getattr(dist.comm, name)))
    make_buckets = dist.make_buckets

    def one_each(named, mesh, size):  # so that the first sets off early
        buckets, groups = make_buckets(named, mesh, size)
        return [[x] for bucket in buckets for x in bucket], [g for b, g in zip(buckets, groups, strict=True) for _ in b]

    dist.make_buckets = one_each


@slow
@pytest.mark.parametrize(("kind", "size", "flags"), [
    ("vlm", 2, "--seq-parallel-size 2"),
    ("vlm", 2, f"{RING} 2"),
    ("vlm", 2, "--tune-vision-tower --balance-tiles"),
    ("gpt2", 4, "--pipeline-stages 2"),
])  # fmt: skip
def test_clusters_no_two_groups_collectives_are_in_flight_at_once(request, tmp_path, kind, size, flags):
    argv = request.getfixturevalue(kind)(tmp_path, "--steps 1", flags)
    assert exit_codes(start_ranks(size, TRAINERS[kind], argv, refuse_crossing_collectives)) == [0] * size


# ---- Disks -----------------------------------------------------------------------------------------------------------


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_clusters_a_disk_without_flock_still_keeps_two_runs_apart(gpt2, tmp_path, monkeypatch, capsys):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def second_run(*_):
        monkeypatch.setattr(dist, "schedule", schedule)
        with pytest.raises(UserError, match="another run is writing"):
            dist.Run(train_gpt2.parse_args(argv), dist.Mesh(), 1, {}, __file__)
        return 1.0

    schedule = dist.schedule
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(dist, "schedule", second_run)
    train_gpt2.main(argv := gpt2(tmp_path / "run", "--resume --steps 1 --cache-dir", tmp_path))
    train_gpt2.main(words(argv, "--steps 2"))
    assert len(metric(tmp_path / "run")) == 2 and dist.schedule is schedule


@slow
def test_clusters_a_python_without_fcntl_trains(gpt2, tmp_path):
    script = "import sys; sys.modules['fcntl'] = None; import train_gpt2; train_gpt2.main(sys.argv[1:])"
    assert "done:" in python(["-c", script], gpt2(tmp_path / "run", "--steps 1 --cache-dir", tmp_path))


@pytest.mark.parametrize("kind", TRAINERS)
def test_clusters_a_home_that_cannot_be_written_to_names_the_cache_dir(request, tmp_path, monkeypatch, capsys, kind):
    def mkdir(path, *given, **options):
        if path.is_relative_to(tmp_path / "home"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real_mkdir(path, *given, **options)

    real_mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", mkdir)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    argv = request.getfixturevalue(kind)(tmp_path / "out")
    del argv[argv.index("--cache-dir") : argv.index("--cache-dir") + 2]
    assert re.search("Read-only file system: .*home.*--cache-dir names another", refusal(capsys, TRAINERS[kind], argv))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a file that is always full")
@pytest.mark.parametrize("name", ["samples/step-1.txt", "metrics.jsonl"])
def test_clusters_a_full_disk_names_the_file(gpt2, tmp_path, monkeypatch, capsys, name):
    def fill(*_):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).symlink_to("/dev/full")
        return 1.0

    monkeypatch.setattr(dist, "schedule", fill)
    assert f"No space left on device: '{tmp_path / name}'" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--steps 1"))


# ---- Cards -----------------------------------------------------------------------------------------------------------

TERAFLOPS = {
    "A100-SXM4-80GB": 312, "A100 80GB PCIe": 312, "H100 80GB HBM3": 989, "H100 PCIe": 756, "H100 NVL": 835,
    "H800": 989, "H800 PCIe": 756, "H200": 989, "GH200 480GB": 989, "B200": 2250, "L40S": 362,
    "GeForce RTX 4090": 165.2, "RTX A1000": None, "L40": None, "GeForce RTX 4090 Laptop GPU": None,
    "A100-SXM4-40GB MIG 1g.5gb": None,
}  # fmt: skip


def test_clusters_a_card_is_known_by_its_whole_name(monkeypatch):
    mesh = dist.Mesh(device=torch.device("cuda"), dtype=torch.bfloat16)
    for name, peak in TERAFLOPS.items():
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: f"NVIDIA {name}")
        assert metrics.peak_flops(mesh) == (peak and pytest.approx(peak * 1e12)), name
