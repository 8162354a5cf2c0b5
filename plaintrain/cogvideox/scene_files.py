"""The files that generating a video starts from, and those that it ends in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from einops import rearrange
from PIL import Image
from torch import Tensor

from plaintrain.caching import atomic
from plaintrain.cli import Args
from plaintrain.decoding import first_frame, write_video
from plaintrain.messages import UserError, say
from plaintrain.reading import media_path, read_lines

if TYPE_CHECKING:
    from train_cogvideox import Scene


def opening_picture(path: Path | None, is_needed: bool, size: tuple[int, int]) -> Image.Image:
    """A text-to-video model gets a blank one, of this width and height."""
    if not is_needed:
        return Image.new("RGB", size)
    if path is None:
        raise UserError("this model starts from a picture: give --image, or --validation-images")
    return first_frame(path)


def validation_prompts(args: Args) -> list[tuple[str, Path | None]]:
    """Each line of --validation-prompts, with its picture."""
    if not args.do_validation or not args.validation_prompts:
        return []
    prompts = [line for _, line in read_lines(args.validation_dir / args.validation_prompts)]
    if not args.validation_images:
        return [(prompt, None) for prompt in prompts]
    listing = args.validation_dir / args.validation_images
    pictures = [media_path(listing.parent, line) for _, line in read_lines(listing)]
    if len(pictures) != len(prompts):
        raise UserError(f"--validation-prompts has {len(prompts)} lines, but --validation-images {len(pictures)}")
    return list(zip(prompts, pictures, strict=True))


def unused_names(folder: Path, count: int) -> list[Path]:
    """Without their endings. Earlier videos are never overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    free = (n for n in itertools.count() if not any(folder.glob(f"video-{n}[.-]*")))
    return [folder / f"video-{n}" for n in itertools.islice(free, count)]


def save_video(name: Path, pixels: Tensor, fps: int) -> None:
    """(3, F, H, W) from -1 to 1, as an .mp4, and nine of its frames as a .png."""
    save_levels(name, (127.5 * (pixels.float() + 1)).round().clamp(0, 255).byte(), fps)


def save_previews(names: Sequence[Path], scenes: Sequence[Scene], fps: int) -> None:
    for name, scene in zip(names, scenes, strict=True):
        if scene.preview:
            save_levels(name.with_name(f"{name.name}-preview"), scene.preview.pixels, fps)
            covered = scene.preview.covered[-1].float().mean()
            say(f"preview: {name}-preview.mp4; the picture covers {covered:.0%} of its last frame")


def save_levels(name: Path, levels: Tensor, fps: int) -> None:
    frames = rearrange(levels, "c f y x -> f y x c").cpu().numpy()
    with atomic(name.with_suffix(".mp4")) as partial:
        write_video(partial, frames, fps)
    shown = frames[np.linspace(0, len(frames) - 1, 9).round().astype(int)]
    sheet = rearrange(shown, "(down across) y x c -> (down y) (across x) c", down=3)
    with atomic(name.with_suffix(".png")) as partial:
        Image.fromarray(sheet).save(partial, "PNG")
