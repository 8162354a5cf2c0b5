"""Writing tensors to disk in a thread, so that neither the loop nor the device waits for the disk.

The loop only starts a copy into host memory. The thread waits for that copy to arrive, and does the rest.
"""

from __future__ import annotations

import re
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from plaintrain.messages import UserError, cleanup, naming, warn

MOST_UNWRITTEN = 2**29  # bytes. If the disk falls further behind than this, the loop does wait for it


def start_copy(x: Tensor, pin: bool) -> Tensor:
    """x in host memory. With `pin`, a GPU's values are still on their way: read them only in a Writer's thread."""
    pin = pin and x.is_cuda
    if pin or not x.numel():
        copy = torch.empty(x.shape, dtype=x.dtype, pin_memory=pin)
    else:  # numpy asks the system for huge pages, which are filled faster than torch's small ones
        copy = torch.from_numpy(np.empty(x.nbytes, np.uint8)).view(x.dtype).view(x.shape)
    return copy.copy_(x.detach(), non_blocking=pin)


class Writer:
    """One thread that does its jobs in order. A job's error is raised by `wait`, in the thread that calls it."""

    def __init__(self, device: torch.device, pin: bool = True) -> None:
        self.device = device
        self.pin = pin
        self.thread = ThreadPoolExecutor(1, "writer")
        self.jobs: deque[Future] = deque()
        self.unwritten: dict[Hashable, Tensor] = {}  # what `store` was given, until it can be read from disk

    def submit(self, work: Callable[[], None]) -> None:
        """Do `work` once the copies that have been started so far have arrived."""
        if self.device.type == "cuda":
            arrival = torch.cuda.Event(blocking=True)  # the thread sleeps on it, and leaves its core to the loop
            arrival.record()
            self.jobs.append(self.thread.submit(arrival.synchronize))
        self.jobs.append(self.thread.submit(work))

    def store(self, key: Hashable, x: Tensor, write: Callable[[Tensor], None]) -> None:
        """Call `write` with a copy of x in host memory."""
        while self.jobs and (self.jobs[0].done() or self.backlog() > MOST_UNWRITTEN):
            self.jobs.popleft().result()
        self.unwritten[key] = x
        copy = start_copy(x, self.pin)

        def work() -> None:
            write(copy)
            self.unwritten.pop(key, None)

        self.submit(work)

    def backlog(self) -> int:
        return sum(x.nbytes for x in self.unwritten.copy().values())

    def has_failed(self) -> bool:
        return any(job.done() and job.exception() for job in self.jobs)

    def wait(self) -> None:
        while self.jobs:
            self.jobs.popleft().result()

    def wait_at_exit(self) -> None:
        """`main` does not end before the jobs have. A failed one never hides an earlier error."""

        def wait(earlier: type | None, *_: object) -> None:
            try:
                self.wait()
            except UserError as error:
                if earlier is None:
                    raise
                warn(str(error))

        cleanup.push(wait)


class Snapshot:
    """Within this block, the safetensors files of `folder` are held in host memory, for as long as `room` lasts."""

    current: ClassVar[Snapshot | None] = None

    def __init__(self, folder: Path, room: int, pin: bool) -> None:
        self.folder = folder
        self.room = room  # bytes
        self.pin = pin
        self.held: dict[Path, tuple[bytes, list[Tensor]]] = {}

    def __enter__(self) -> None:
        Snapshot.current = self

    def __exit__(self, *_: object) -> None:
        Snapshot.current = None

    def takes(self, path: Path, size: int) -> bool:
        return path.parent == self.folder and path.suffix == ".safetensors" and size < self.room

    def write(self) -> dict[str, int]:
        """Write the files and let go of their memory. Returns their checksums by name."""
        checksums = {}
        for path in list(self.held):
            checksums[path.name] = write_file(path, *self.held.pop(path))
        return checksums


def write_or_hold(path: Path, header: bytes, tensors: Iterable[Tensor], size: int) -> None:
    """Write a file whose tensors come to `size` bytes, unless a Snapshot takes it."""
    snapshot = Snapshot.current
    if snapshot and snapshot.takes(path, size):
        snapshot.held[path] = header, [start_copy(x, snapshot.pin) for x in tensors]
        snapshot.room -= size
    else:
        write_file(path, header, tensors)


def write_file(path: Path, header: bytes, tensors: Iterable[Tensor]) -> int:
    """The header, and then the tensors' bytes end to end. Returns the file's CRC-32."""
    checksum = zlib.crc32(header)
    with naming(path), open(path, "wb") as file:
        file.write(header)
        for x in tensors:
            data = x.cpu().flatten().view(torch.uint8).numpy().data
            file.write(data)
            checksum = zlib.crc32(data, checksum)
    return checksum


def spare_memory(root: Path = Path("/")) -> int:
    """Bytes that a Snapshot may take: a third of what is free, since pinned blocks are rounded up to powers of two.

    0 where the system does not say.
    """
    try:
        found = re.findall(r"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_text())
        return min([1024 * int(found[0]), *left_under_limits(root)]) // 3
    except (OSError, IndexError):
        return 0


def left_under_limits(root: Path) -> Iterable[int]:
    """A container or a cluster's job is killed at its cgroup's limit, however much memory the machine has left."""
    versions = {  # controller: the files of the limit and of the use, and the part of that use that can be dropped
        "": ("memory.max", "memory.current", "inactive_file"),
        "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    }
    for controller, name in re.findall(r"^\d+:(|memory):/(.*)$", (root / "proc/self/cgroup").read_text(), re.M):
        limit_file, use_file, droppable = versions[controller]
        for group in Path(name), *Path(name).parents:
            folder = root / "sys/fs/cgroup" / controller / group
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / use_file).read_text()) - int(statistics.get(droppable, 0))
                yield int(limit) - used
