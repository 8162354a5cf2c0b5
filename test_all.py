"""Every test: `pytest -n 2 --dist worksteal`, or `pytest test_all.py`.

`-m "not slow"` is the quick part, and `-m gpu` needs a card.
They lie in tests/, a file a subject, and each compares with something computed another way.
"""

import importlib
from pathlib import Path

from conftest import *  # noqa: F403

for file in sorted(Path(__file__).with_name("tests").glob("test_*.py")):
    module = importlib.import_module(file.stem)
    globals().update({name: value for name, value in vars(module).items() if not name.startswith("_")})
