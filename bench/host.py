"""Work of the host that would leave a GPU idle: loading a photo, and saving a checkpoint in mid-run.

    python bench/host.py

A loader thread's time on photos of 2 megapixels stands beside the bare decoding, with the resizing left to a GPU
and without. GPT-2 124M's checkpoint, with AdamW's state, is saved between steps of 4 x 1024.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpt2
import harness
import vlm
from PIL import Image

import dist
import train_gpt2
import train_vlm
from plaintrain.caching import _content_hash
from plaintrain.sources import open_model
from plaintrain.vlm import flags as vlm_flags
from plaintrain.vlm.features import ImageFeatures
from plaintrain.vlm.tiling import Media, picture_media


class FeaturesForGpu(ImageFeatures):
    resizes_on_device = True


def time_loading(options: argparse.Namespace) -> None:
    folder, count = options.folder, 2 if options.small else 40
    vlm.write_model(folder, small=True)  # loading needs no real tower
    vlm.write_photos(folder / "chats.json", count, vlm.TWO_MEGAPIXELS)
    args = train_vlm.parse_args(["--model", str(folder), "--data", "unread", "--cache-dir", str(folder)])
    vlm_flags.choose_defaults(args, source := open_model(args.model))
    model = train_vlm.build_model(source.config, source.weights, None, args, dist.Mesh())
    photos = [picture_media(folder / f"{number}.jpg", 512, 2048) for number in range(count)]

    def decode(media: Media) -> None:
        with Image.open(media.files[0]) as image:
            image.load()

    def on_next(load: Callable, media: Iterator[Media]) -> None:
        _content_hash.cache_clear()  # as in the first epoch, when the feature cache has yet to name the file
        load(next(media))

    loads = decode, FeaturesForGpu(model, args, dist.Mesh()).load, ImageFeatures(model, args, dist.Mesh()).load
    bare, *others = harness.in_turn([functools.partial(on_next, load, iter(photos)) for load in loads], count)
    print(f"A photo of 2 megapixels, on {harness.hardware()}\n  bare decoding: {1e3 * bare:.1f} ms")
    for name, seconds in zip(["for a GPU", "with Pillow's tiles"], others, strict=True):
        print(f"  a loader thread, {name}: {1e3 * seconds:.1f} ms, {seconds / bare:.2f}x the decoding")


def saving(options: argparse.Namespace, steps: harness.Steps) -> None:
    """Only `save` is timed. What it leaves to a thread is finished before the next step."""
    save, turns = dist.Run.save, steps(options.steps)

    def timed(run: Any) -> None:
        if (notes := next(turns, None)) is None:
            raise SystemExit(0)
        start = time.perf_counter()
        save(run)
        harness.wait_for_device()  # the copies keep a card from its next step too
        notes["saving"] = time.perf_counter() - start
        run.files.writer.wait()

    dist.Run.save, dist.Run.eval_due = timed, False  # type: ignore[method-assign, assignment]
    argv = [*gpt2.flags(options, rows=4), "--steps", options.steps + 2, "--save-every", 1, "--keep-last", 1]
    argv += ["--dtype", options.dtype, "--compile", False, "--out-dir", options.folder / "run"]
    train_gpt2.main([*map(str, argv)])


def time_saving(options: argparse.Namespace) -> None:
    (steps,) = harness.race(saving, None, "", options, options.steps)
    stops = ", ".join(f"{step.saving:.2f}" for step in steps)
    print(f"A checkpoint of GPT-2 124M stops the loop for {stops} s, peak {steps[-1].peak / 1e9:.2f} GB")


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        options.folder = Path(name)
        time_loading(options)
        time_saving(options)


if __name__ == "__main__":
    run(harness.parser(__doc__, steps=3).parse_args())
