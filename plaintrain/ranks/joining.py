"""Finding the other ranks, and making the groups that they talk in."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as comm
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from plaintrain.messages import UserError, cleanup
from plaintrain.ranks import set_timeout
from plaintrain.ranks.mesh import Mesh


def join(mesh: Mesh, timeout: timedelta) -> None:
    """`init_process_group`, in a way that survives torchrun's restarts."""
    store, *_ = next(comm.rendezvous("env://", timeout=timeout))
    # After a restart torchrun's store still holds the addresses of the ranks that died.
    store = comm.PrefixStore(name_this_attempt(store, mesh, timeout), store)
    mesh.board = store
    backend = "nccl" if mesh.device.type == "cuda" else "gloo"
    with connecting():
        comm.init_process_group(backend, store=store, rank=mesh.rank, world_size=mesh.size, timeout=timeout)
    cleanup.push(leave)


@contextmanager
def connecting() -> Iterator[None]:
    """gloo offers the address that this machine's name has, which on many clusters the others cannot reach."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        advice = "set GLOO_SOCKET_IFNAME to a network interface that all of them reach, such as eth0 or ib0"
        raise UserError(f"the ranks could not connect ({reason}). Beside NCCL they use gloo: {advice}") from error


def host_group(timeout: timedelta) -> Any:
    """Of all ranks' CPUs."""
    with connecting():
        return comm.new_group(backend="gloo", timeout=timeout)


def leave(error: type | None, *_: Any) -> None:
    # After an error the others may be inside a collective, and leaving would hang or bury our message.
    if error in (None, SystemExit):
        comm.destroy_process_group()


def name_this_attempt(store: Any, mesh: Mesh, timeout: timedelta) -> str:
    """A name that only the ranks now alive know. torchrun's count of restarts differs by machine."""
    mine = os.urandom(8).hex()
    if mesh.rank > 0:
        store.set(f"asker/{mesh.rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.add(f"told/{name}", 1)
        return name

    seconds = timeout.total_seconds()
    deadline = time.monotonic() + seconds
    while store.add(f"told/{mine}", 0) < mesh.size - 1:  # at first, some who asked may be the dead
        if time.monotonic() > deadline:
            raise UserError(f"not all {mesh.size} ranks arrived within --timeout {seconds:.0f}")
        for rank in range(1, mesh.size):
            if store.check([f"asker/{rank}"]):
                asker = store.get(f"asker/{rank}").decode()
                store.set(f"answer/{asker}", mine)
        time.sleep(0.01)
    return mine


def fsdp_grid(mesh: Mesh, copies: int, timeout: timedelta) -> DeviceMesh:
    """The ranks as (copies of the model, shards of each)."""
    names = ("copy", "shard")
    grid = init_device_mesh(mesh.device.type, (copies, mesh.size // copies), mesh_dim_names=names)
    for name in names:  # they were made with torch's own timeout
        set_timeout(timeout, grid.get_group(name))
    return grid
