"""A page to look at, which holds its own pictures, so that it can be sent on alone."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from plaintrain.caching import atomic

STYLE = """
body { font: 15px sans-serif; margin: 2em } table { border-collapse: collapse; width: 100% }
td, th { border-top: 1px solid #ccc; padding: .6em; text-align: left; vertical-align: top; white-space: pre-wrap }
td { overflow-wrap: anywhere; min-width: 12em } td p { margin: 0 0 .3em; padding: .2em } img { margin: 2px }
small { color: #666 } .wrong { background: #fde8e8 } .right { background: #e8f6e8 }
"""


def write(path: Path, lines: Iterable[str], goes_on: bool = False) -> None:
    """Text from the data must have been escaped. With `goes_on`, these follow what the page already holds."""
    head = f'<!DOCTYPE html><meta charset="utf-8"><title>{html.escape(path.stem)}</title><style>{STYLE}</style>'
    start = path.read_text("utf-8") if goes_on else head
    with atomic(path) as partial:
        partial.write_text("\n".join([start, *lines]), encoding="utf-8", errors="replace")


def thumbnail(picture: Image.Image, side: int = 256) -> str:
    small = picture.copy()
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "JPEG")
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
