"""Resizing as a GPU does it, run on the CPU, against Pillow."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import train_vlm
from plaintrain.vlm import pictures
from plaintrain.vlm.features import ImageFeatures
from plaintrain.vlm.tiling import Media, cut_tiles, load_for_device, load_tiles, picture_media

from helpers import assert_same_run, moving_frames, photo, save_video

SIZES = st.tuples(st.integers(1, 200), st.integers(1, 200))


def levels_apart(ours, theirs):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype == torch.uint8
    return (ours.int() - theirs.int()).abs().max().item()


@given(SIZES, SIZES, st.sampled_from([2, 256]))
@example((3, 400), (9, 50), 2)
def test_pictures_any_resize_is_within_2_levels_of_pillows(old, new, levels):
    pixels = np.random.default_rng(old).integers(levels, size=(old[1], old[0], 3)) * (255 // (levels - 1))
    image = Image.fromarray(pixels.astype(np.uint8))  # with 2 levels, the filter overshoots everywhere
    with torch.autocast("cpu", torch.bfloat16):
        ours = pictures.resize(pictures.as_tensor(image), new)
    assert levels_apart(ours, torch.tensor(np.array(image.resize(new, Image.Resampling.LANCZOS)))) <= 2


def assert_same_tiles(media):
    decoded = load_for_device(media)
    assert isinstance(decoded, list)
    ours = cut_tiles(media, decoded)
    assert len(ours) == media.tiles and levels_apart(ours, load_tiles(media)) <= 2


@pytest.mark.parametrize("name", ["chelsea.png", "retina.jpg", "text.png", "hubble_deep_field.jpg"])
@pytest.mark.parametrize("edge", [512, 1100, 2048])
def test_pictures_tiles_of_photos_are_within_2_levels_of_pillows(name, edge):
    assert_same_tiles(picture_media(photo(name), 512, edge))


def test_pictures_frames_of_a_turned_video_are_within_2_levels_of_pillows(tmp_path):
    path = save_video(tmp_path / "a.mp4", moving_frames(20), rotation=90)
    assert_same_tiles(Media((path,), side=32, edge=64, frames=(0, 9, 19)))


def test_pictures_tiles_of_a_tall_screenshot_are_within_2_levels_of_pillows(tmp_path):
    page = Image.new("RGB", (1170, 2532), "white")
    ImageDraw.Draw(page).text((9, 9), "Black on white has the sharpest corners.\n" * 40, "black", font_size=56)
    page.save(tmp_path / "a.png")
    assert_same_tiles(picture_media(tmp_path / "a.png", 512, 2048))


def test_pictures_too_long_for_the_device_stay_with_pillow(tmp_path):
    Image.open(photo("chelsea.png")).resize((9000, 100)).save(tmp_path / "a.png")
    media = Media((tmp_path / "a.png",), side=32, edge=64)
    assert torch.equal(load_for_device(media), load_tiles(media))


@pytest.mark.parametrize("flags", ["--lora-rank 2", "--tune-vision-tower"])
def test_pictures_a_run_whose_threads_only_decode_follows_pillows(vlm, tmp_path, monkeypatch, flags):
    train_vlm.main(vlm(tmp_path / "pillow", flags, "--cache-dir", tmp_path / "a"))
    monkeypatch.setattr(ImageFeatures, "resizes_on_device", True)
    monkeypatch.delattr(Image.Image, "resize")
    train_vlm.main(vlm(tmp_path / "device", flags, "--cache-dir", tmp_path / "b"))
    assert_same_run(tmp_path / "device", tmp_path / "pillow", 5e-3)
