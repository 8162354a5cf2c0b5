"""hf:// addresses: fetching just the files that one stands for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from torch.utils._pytree import tree_leaves

from plaintrain.caching import hub
from plaintrain.decoding import kind_of
from plaintrain.messages import UserError
from plaintrain.rows import cards

# As in huggingface_hub, only these two kinds of revision may hold a slash that is not written %2F.
ADDRESS = re.compile(
    r"hf:/+datasets/(?P<repo>[^/@:]+/[^/@:]+)(@(?P<revision>refs/(convert/\w+|pr/\d+)|[^/:]+))?"
    r"(:(?P<config>[^/]+)|/(?P<inside>.*))?"
)
BESIDE = {".bin": [".idx"], ".idx": [".bin"], "": [".bin", ".idx"]}  # by a file's ending, those of the files it needs
CAPTIONS = [".txt", ".caption"]


def fetch(address: str, globs: Iterable[str]) -> Path:
    """The data set's folder on this disk, with the files that these match."""
    parts = parse(address)
    globs = list(dict.fromkeys(globs))
    # The library's * crosses slashes too, so whatever lies deeper than any of the globs is ruled out.
    depth = max(one.count("/") for one in globs)
    too_deep = None if any("**" in one for one in globs) else ["*/" * (depth + 1) + "*"]
    wanted = [one.replace("**/", "*") for one in globs]
    options = {"repo_type": "dataset", "allow_patterns": wanted, "ignore_patterns": too_deep}
    revision = parts["revision"] and unquote(parts["revision"])
    return hub.snapshot(parts["repo"], f"{address} cannot be fetched, as", revision, **options)


def parse(address: str) -> re.Match:
    if parts := ADDRESS.fullmatch(address.rstrip("/")):
        return parts
    form = "hf://datasets/OWNER/NAME, then perhaps @REVISION, and then :CONFIG or a path or glob"
    raise UserError(f"{address} should be {form}")


def download(address: str) -> str:
    """Returns the same file, folder, config or glob on this disk."""
    parts = parse(address)
    if inside := parts["inside"]:
        path = PurePosixPath(inside)
        endings = CAPTIONS if kind_of(inside) else BESIDE.get(path.suffix, [])
        beside = [str(path.with_suffix(ending)) for ending in endings]
        if path.suffix == ".bin":
            beside.append(str(path.with_name("meta.pkl")))
        if path.name in ("videos.txt", "prompts.txt"):
            beside.append(str(path.with_name("*s.txt")))
        if not (path.suffix or glob.has_magic(inside)):  # most likely a folder; the hub warns if nothing matches
            beside.append(f"{inside}/**")
        folder = fetch(address, [inside, *beside])
        if inside.endswith("*") or not any(match.is_file() for match in folder.glob(inside)):  # it names folders
            fetch(address, [f"{inside}/**"])
        return str(folder / inside)
    folder = fetch(address, ["README.md"])
    splits = cards.patterns_of(folder, parts["config"])
    fetch(address, [one for globs in splits.values() for one in globs] or ["**"])
    return f"{folder}:{parts['config']}" if parts["config"] else str(folder)


def fetch_listed(address: str, listed: Iterable[tuple[Path, Any]]) -> None:
    """The pictures, videos and poses that rows name. Each row comes with the folder that its paths start from."""
    globs = set()
    root = fetch(address, ["README.md"])
    for folder, row in listed:
        for name in tree_leaves(row):
            if isinstance(name, str) and len(name) < 999 and (kind_of(name) or name.endswith(".txt")):
                path = Path(os.path.normpath(folder / name.replace("\\", "/")))
                if path.is_relative_to(root) and not path.exists():  # by its folder, as there may be very many
                    globs.add(glob.escape(str(path.parent.relative_to(root) / "_"))[:-1] + f"*{path.suffix}")
    for one in sorted(globs):
        fetch(address, [one])
