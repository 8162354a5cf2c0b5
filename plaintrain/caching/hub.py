"""Downloads from the Hugging Face hub, and which commit of each a run has used."""

import re
from pathlib import Path
from typing import Any

from plaintrain.context import context
from plaintrain.messages import UserError, is_watched


def snapshot(name: str, excuse: str, revision: str | None = None, **options: Any) -> Path:
    """The folder in huggingface_hub's cache. `excuse` opens the message if the hub says no.

    A checkpoint stores the commits that its run has used, so that a push to the hub does not change a resume.
    """
    from huggingface_hub import snapshot_download, utils

    if not is_watched():
        utils.disable_progress_bars()
    address = f"{name}@{revision}" if revision else name
    if "repo_type" in options:
        address = f"{options['repo_type']}s/{address}"
    try:
        folder = Path(snapshot_download(name, revision=context.revisions.get(address, revision), **options))
    except Exception as error:  # the hub has many ways to say no
        reason = " ".join(str(error).split())  # its first line is only a status; what to do comes last
        if type(error).__name__ == "GatedRepoError":
            reason += f" Accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
        raise UserError(f"{excuse} the Hugging Face hub says: {reason}") from error
    if re.fullmatch("[0-9a-f]{40}", folder.name):
        context.revisions[address] = folder.name
    return folder


def commit_of(name: str) -> str | None:
    """Of a model that this run has downloaded."""
    commits = context.revisions.items()
    return next((commit for address, commit in commits if address.partition("@")[0] == name), None)


def at_revision(name: str, revision: str | None) -> str:
    """What an adapter's config says of its base, as --model would be given it."""
    return f"{name}@{revision}" if revision and not Path(name).is_dir() else name
