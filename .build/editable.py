"""What `pip install -e .` installs: a finder that looks for plaintrain's modules in the checkout.

A wheel has the top-level files within plaintrain/. Putting the checkout on the path would not give
them those names, and would give every program a `dist` and a `kernels`.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FINDER = """\
import sys
from importlib.machinery import PathFinder


class Checkout:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] == "plaintrain" and name.count(".") < 2:  # deeper ones are found as usual
            return PathFinder.find_spec(name, {folders!a})


sys.meta_path.append(Checkout)  # last, so that a fork's own plaintrain/ comes first
"""


class EditableHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        self.scratch = tempfile.TemporaryDirectory()
        folders = [str(Path(self.root, "plaintrain")), self.root]
        files = {
            "_plaintrain_checkout.py": FINDER.format(folders=folders),
            "_plaintrain_checkout.pth": "import _plaintrain_checkout\n",
        }
        for name, text in files.items():
            Path(self.scratch.name, name).write_text(text)
        build_data["force_include_editable"] = {str(Path(self.scratch.name, name)): name for name in files}
