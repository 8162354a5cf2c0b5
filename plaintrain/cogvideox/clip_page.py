"""--preview with --data: a page of the first clips as they will be trained on. No weights are loaded."""

import html
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from plaintrain.cogvideox import clip_lists
from plaintrain.cogvideox.clips import Clip
from plaintrain.cogvideox.latent_cache import LatentCache
from plaintrain.cogvideox.t5 import caption_cutter
from plaintrain.decoding import first_frame
from plaintrain.messages import say
from plaintrain.reading import Skips
from plaintrain.rows import check_columns
from plaintrain.runs import pages

MOST_SHOWN = 24  # rows


def write(read_clip: Callable, cache: LatentCache) -> None:
    args = cache.args
    kept_of = caption_cutter(cache.pipe.root / "tokenizer", cache.pipe.config.max_text_seq_length)
    files = clip_lists.list_files(args.data, "--data", args)
    check_columns(file for file in files if not clip_lists.clip_folders.is_ours(file))
    skips = Skips(limit=1)
    rows: list[str] = []
    are_cut = []
    for where, row, root in clip_lists.all_rows(files, skips, args, watch=lambda *_: None):
        with skips.sample(where):
            caption = clip_lists.caption_of(row)
            if len(rows) < MOST_SHOWN:
                clips = clip_lists.clips_of(where, row, root, read_clip, cache, args)
                rows += [table_row(side, cache, kept_of(side.caption)) for clip in clips for side in clip.sides]
            are_cut.append(kept_of(caption) != caption)
    skips.report(len(are_cut))
    summary = f"{len(rows)} clips are shown. {sum(are_cut):,} of {len(are_cut):,} captions are cut."
    head = "<table><tr><th>Source, and its crop</th><th>Frames</th><th>Caption</th><th>Camera, from above</th></tr>"
    path = (args.out_dir or Path("out")) / "preview.html"
    cache.mesh.first(lambda: pages.write(path, [f"<p>{summary}</p>", head, *rows, "</table>"]))
    say(f"preview: {path}. {summary}")


def table_row(clip: Clip, cache: LatentCache, kept: str) -> str:
    crop = clip.crop
    source = first_frame(clip.video).resize((crop.full_width, crop.full_height))
    left, top = crop.corner
    box = (left, top, left + crop.width - 1, top + crop.height - 1)
    ImageDraw.Draw(source).rectangle(box, outline="red", width=max(1, crop.width // 100))
    pixels = cache.pixels(clip).permute(1, 2, 3, 0).numpy()
    shown = np.unique(np.linspace(0, len(pixels) - 1, 5).round().astype(int))
    frames = "".join(pages.thumbnail(Image.fromarray(pixels[number]), 160) for number in shown)
    numbers = ", ".join(str((clip.frames or range(len(pixels)))[number]) for number in shown)
    cells = [
        f"{pages.thumbnail(source, 200)}<br><small>{html.escape(clip.where)}</small>",
        f"{frames}<br><small>{'x'.join(map(str, clip.shape))}; frames {numbers} of the video</small>",
        f'{html.escape(kept)}<del class="wrong">{html.escape(clip.caption[len(kept) :])}</del>',
        path_from_above(clip.poses) if cache.args.control else "",
    ]
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def path_from_above(poses: np.ndarray) -> str:
    """The first camera looks up the page. A short line shows where each one faces."""
    places = poses[:, [0, 2], 3] * [1, -1]
    reach = float(abs(places).max())
    places = 40 * places / (reach or 1)
    ends = places + 16 * poses[:, [0, 2], 2] * [1, -1]
    some = slice(None, None, max(1, len(poses) // 8))
    sights = "".join(
        f"M{x:.1f} {y:.1f}L{u:.1f} {v:.1f}" for (x, y), (u, v) in zip(places[some], ends[some], strict=True)
    )
    route = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    drawing = f'<path d="{sights}" stroke="#999"/><polyline points="{route}" stroke="red" fill="none"/><circle r="3"/>'
    rise = f"; it rises {-poses[-1, 1, 3]:.2g}" if abs(poses[-1, 1, 3]) > 1e-3 else ""
    note = f"from the dot, up to {reach:.2g} away{rise}"
    return f'<svg width="120" viewBox="-60 -60 120 120">{drawing}</svg><br><small>{note}</small>'
