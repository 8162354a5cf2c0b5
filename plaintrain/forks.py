"""The source as it ran, kept with a run as a whole fork, and the command that tries a result."""

from __future__ import annotations

import functools
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from plaintrain.caching import atomic
from plaintrain.messages import cleanup, say

FOLDER = Path(__file__).parent
extra_files: dict[Path, Path] = {}  # a fork's own, by their place in source/
scripts: list[Path] = []  # one that stands in for the trainer


def keep_too(file: str | Path, folder: str = "") -> None:
    """In the source/ of the run that is starting."""
    extra_files[Path(folder, Path(file).name)] = Path(file)
    cleanup.callback(extra_files.clear)


def run_as(script: str, main: Callable) -> Callable:
    """The `main` of a script that changes a trainer from outside. Runs keep that script, and name it at their end."""

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> None:
        keep_too(script, "examples")  # from where it finds the trainer's copy, one folder up
        scripts.append(Path(script))
        cleanup.callback(scripts.clear)
        main(argv)

    return wrapped


def plumbing_files() -> list[Path]:
    """This folder's own modules. A wheel keeps the top-level files here too."""
    files = sorted(FOLDER.glob("*.py"))
    return [file for file in files if not re.fullmatch(r"dist|kernels|train_.*", file.stem)]


def keep_source(folder: Path, top_level: Iterable[Path], step: int) -> None:
    places = {Path(file.name): file for file in top_level}
    places |= {Path("plaintrain", file.name): file for file in plumbing_files()}
    for place, file in (extra_files | places).items():
        content = file.read_bytes()
        copy = folder / place
        if copy.exists() and copy.read_bytes() != content:  # edited since the run began: keep both
            copy = folder / f"from-step-{step}" / place
        if not copy.exists() or copy.read_bytes() != content:
            with atomic(copy) as partial:
                partial.write_bytes(content)


def say_done(result: Path | None, script: str | Path, *flags: str) -> None:
    script = scripts[0] if scripts else Path(script)
    is_activated = shutil.which("python") == str(Path(sys.executable).with_name("python"))
    command = ["python" if is_activated else from_here(sys.executable)]
    if script.with_name("forks.py").exists() and script.parent.name == "plaintrain":  # installed
        command += ["-m", f"plaintrain.{script.stem}"]
    else:
        command.append(from_here(script))
    say(f"done: {result}\ntry:  {shlex.join([*command, *flags])}")


def from_here(path: str | Path) -> str:
    """As one would type it: from the working folder if it lies within that, and in full if not."""
    path = Path(path).absolute()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return str(path)
