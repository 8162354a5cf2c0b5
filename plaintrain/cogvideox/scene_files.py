"""The files that generating a video starts from, and those that it ends in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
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
    listing = args.validation_images and args.validation_dir / args.validation_images
    return listed(args.validation_dir / args.validation_prompts, listing, "--validation-prompts", "--validation-images")


def prompts_of(args: Args) -> list[tuple[str, Path | None]]:
    """--prompt, or each line of --prompt-file, with its picture."""
    if not args.prompt_file:
        return [(args.prompt, args.image)]
    listing = args.image if args.image and args.image.suffix.lower() == ".txt" else None
    return [
        (text, picture or args.image) for text, picture in listed(args.prompt_file, listing, "--prompt-file", "--image")
    ]


def listed(file: Path, listing: Path | None, flag: str, listing_flag: str) -> list[tuple[str, Path | None]]:
    prompts = [line for _, line in read_lines(file)]
    if not prompts:
        raise UserError(f"{flag} {file} holds no prompts")
    pictures = (
        [media_path(listing.parent, line) for _, line in read_lines(listing)] if listing else [None] * len(prompts)
    )
    if len(pictures) != len(prompts):
        raise UserError(f"{flag} has {len(prompts)} lines, but {listing_flag} {len(pictures)}")
    return list(zip(prompts, pictures, strict=True))


def unused_names(folder: Path, count: int) -> list[Path]:
    """Without their endings. Earlier videos are never overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    free = (n for n in itertools.count() if not any(folder.glob(f"video-{n}[.-]*")))
    return [folder / f"video-{n}" for n in itertools.islice(free, count)]


def save_video(name: Path, pixels: Tensor, fps: int, beside: Tensor | None = None) -> None:
    """(3, F, H, W) from -1 to 1, as an .mp4, and nine of its frames as a .png. The true clip goes on its right."""
    levels = as_levels(pixels)
    save_levels(name, levels if beside is None else torch.cat([levels, beside], dim=3), fps)


def as_levels(pixels: Tensor) -> Tensor:
    return (127.5 * (pixels.float() + 1)).round().clamp(0, 255).byte().cpu()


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
