"""Tasks that srun or mpirun started, without torchrun: their variables, under the names that torchrun would give."""

import os
import re
import zlib
from collections.abc import Mapping

from plaintrain.messages import UserError, cleanup

MPI_NAMES = [  # of the rank, the number of ranks, and both again for this machine
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
]


def adopt() -> None:
    """WORLD_SIZE=1 keeps each task to itself."""
    if "WORLD_SIZE" in os.environ:
        return
    for name, value in (from_mpi(os.environ) or from_slurm(os.environ)).items():
        set_variable(name, os.environ.get(name, value))


def set_variable(name: str, value: str) -> None:
    """Until `main` ends."""
    if name in os.environ:
        cleanup.callback(os.environ.update, {name: os.environ[name]})
    else:
        cleanup.callback(os.environ.pop, name, None)
    os.environ[name] = value


def from_mpi(given: Mapping[str, str]) -> dict[str, str]:
    names = next((names for names in MPI_NAMES if all(name in given for name in names)), None)
    if not names or given[names[1]] == "1":
        return {}
    rank, size, local_rank, local_size = (given[name] for name in names)
    is_one_machine = size == local_size
    if not is_one_machine and not {"MASTER_ADDR", "MASTER_PORT"} <= given.keys():
        command = "mpirun -x MASTER_ADDR=FIRST_MACHINE -x MASTER_PORT=29500 python ..."
        raise UserError(f"mpirun does not tell its {size} tasks where the first one is; start them with {command}")
    job = given.get("PMIX_NAMESPACE") or str(os.getppid())  # on one machine, the tasks have one parent
    places = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank}
    return places | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port_for(job)}


def from_slurm(given: Mapping[str, str]) -> dict[str, str]:
    """Only srun counts the tasks of its step: in sbatch's own script, or in `srun --pty`'s shell, we are alone."""
    size = given.get("SLURM_STEP_NUM_TASKS", "1")
    if size == "1" or "SLURM_PTY_PORT" in given:
        return {}
    job = f"{given['SLURM_JOB_ID']}.{given['SLURM_STEP_ID']}"
    places = {"RANK": given["SLURM_PROCID"], "WORLD_SIZE": size, "LOCAL_RANK": given["SLURM_LOCALID"]}
    return places | {"MASTER_ADDR": first_host(given["SLURM_STEP_NODELIST"]), "MASTER_PORT": port_for(job)}


def first_host(hosts: str) -> str:
    """rack[2-3]-gpu[07,09-12],login1 -> rack2-gpu07"""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def port_for(job: str) -> str:
    """The same in each of a job's tasks, seldom that of another job, and below those that Linux hands out."""
    return str(20_000 + zlib.crc32(job.encode()) % 12_000)
