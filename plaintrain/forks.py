"""The source as it ran, kept with a run as a whole fork, and the command that tries a result."""

import functools
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from plaintrain.caching import atomic
from plaintrain.context import context
from plaintrain.messages import say

FOLDER = Path(__file__).parent
WINGS = ["gpt2", "vlm", "cogvideox"]
IN_A_WHEEL = ["dist", "kernels", *(f"train_{wing}" for wing in WINGS)]  # there, the top-level files lie here too


def run_as(script: str, main: Callable) -> Callable:
    """The `main` of a script that changes a trainer from outside. Runs keep that script, and name it at their end."""

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> Any:
        context.script = Path(script)
        return main(argv)

    return wrapped


def plumbing_files(own_code: str) -> list[Path]:
    """This folder's modules, less the wings that `own_code` does not import."""
    others = [wing for wing in WINGS if not re.search(rf"plaintrain(\.| import .*\b){wing}\b", own_code)]
    entries = {file: Path(file.relative_to(FOLDER).parts[0]).stem for file in sorted(FOLDER.rglob("*.py"))}
    return [file for file, entry in entries.items() if entry not in others + IN_A_WHEEL]


def keep_source(folder: Path, top_level: Iterable[Path], step: int) -> list[str]:
    """Returns the files that are not as they were when the run began."""
    edited = []
    places = {Path(file.name): file for file in top_level}
    if context.script:  # from there it finds the trainer's copy, one folder up
        places[Path("examples", context.script.name)] = context.script
    own_code = "".join(file.read_text("utf-8", "replace") for file in places.values())
    places |= {file.relative_to(FOLDER.parent): file for file in plumbing_files(own_code)}
    for place, file in places.items():
        content = file.read_bytes()
        copy = folder / place
        if copy.exists() and copy.read_bytes() != content:  # edited since the run began: keep both
            edited.append(str(place))
            copy = folder / f"from-step-{step}" / place
        if not copy.exists() or copy.read_bytes() != content:
            with atomic(copy) as partial:
                partial.write_bytes(content)
    return edited


def say_done(result: Path | None, script: str | Path, *flags: str) -> None:
    script = context.script or Path(script)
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
