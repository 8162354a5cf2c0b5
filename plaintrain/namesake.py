"""transformers needs a PyPI package called `kernels`, and our kernels.py hides it. So it lends its name."""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def share_name(ours: dict[str, Any]) -> None:
    """The package's modules are found through our __path__, and names we lack in its __init__."""
    if ours["__name__"] != "kernels":  # installed, we are plaintrain.kernels
        return
    elsewhere = [folder for folder in sys.path if not Path(folder, "kernels.py").exists()]
    theirs = importlib.machinery.PathFinder.find_spec("kernels", elsewhere)
    if not (theirs and theirs.origin and theirs.submodule_search_locations):
        return

    def look_up(name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return getattr(importlib.import_module("kernels.__init__"), name)

    class Shared(ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            """Importing one of their modules would put it in the place of anything of ours that has its name."""
            if name not in ours or not (isinstance(value, ModuleType) and value.__name__ == f"kernels.{name}"):
                super().__setattr__(name, value)

    sys.modules["kernels"].__class__ = Shared
    ours["__path__"] = list(theirs.submodule_search_locations)
    ours["__getattr__"] = look_up
