"""Deep, transparent and HDR pixels, brought to the 8 bits of sRGB that the models were trained on."""

import functools
import io
import itertools
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageCms

# Files name their transfer curve and their primaries by the numbers of ITU-T H.273.
PQ = 16
HLG = 18
HDR = (PQ, HLG)
BT709 = 1
BT2020 = 9
P3 = 12

WHITE = 203  # nits: a sheet of paper, in an HDR picture
KNEE = 0.75  # of white. Darker colours are left as they are.
LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)  # of BT.2020's red, green and blue
TO_BT709 = {
    BT2020: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}
USUAL_SCALES = {1: 255, 255: 1, 65535: 1 / 256}  # the value of white, and what brings that to 8 bits
TIFF_SAMPLE_FORMAT = 339
UNSIGNED = 1


def in_srgb(image: Image.Image) -> Image.Image:
    """A picture of any mode, in RGB."""
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip
        return Image.fromarray(deep_grey_levels(image)).convert("RGB")
    profile = image.info.get("nclx_profile", {})
    transfer = profile.get("transfer_characteristics")
    primaries = profile.get("color_primaries")
    if transfer in HDR:
        signal = np.asarray(on_white(image)).astype(np.uint16) * 257
        return Image.fromarray(tone_map(signal, transfer, primaries))
    if image.info.get("icc_profile"):
        return on_white(by_its_profile(image))
    return by_its_primaries(on_white(image), primaries)


def by_its_primaries(image: Image.Image, primaries: int) -> Image.Image:
    """Where a number names a wide gamut, and no profile does. The curve is taken to be sRGB's."""
    if primaries not in TO_BT709:
        return image
    signal = np.arange(256, dtype=np.float32) / 255
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)[np.asarray(image)]
    light = (light @ TO_BT709[primaries].T).clip(0, 1)
    return Image.fromarray(srgb_table()[(65535 * light).astype(np.uint16)])


def by_its_profile(image: Image.Image) -> Image.Image:
    """Phones store Display P3, and print shops CMYK. Like a viewer, we pass over a profile that does not fit."""
    profile = image.info["icc_profile"]
    if image.mode == "P" or (image.mode == "RGB" and image.has_transparency_data):
        image = image.convert("RGBA")
    transform = to_srgb(profile, image.mode)
    return transform.apply(image) if transform else image


@functools.lru_cache(maxsize=16)
def to_srgb(stored: bytes, mode: str) -> Any:
    with suppress(OSError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(stored))
        if mode in ("RGB", "RGBA", "CMYK", "L") and not is_srgb(profile):
            return ImageCms.buildTransform(
                profile, ImageCms.createProfile("sRGB"), mode, "RGBA" if mode == "RGBA" else "RGB"
            )
    return None


def is_srgb(profile: Any) -> bool:
    """Most are, and converting those would only cost time."""
    if profile.profile.xcolor_space != "RGB ":
        return False
    probe = Image.fromarray(np.array(list(itertools.product([0, 60, 128, 200, 255], repeat=3)), np.uint8)[None])
    converted = ImageCms.profileToProfile(probe, profile, ImageCms.createProfile("sRGB"))
    return bool(abs(np.asarray(converted).astype(int) - np.asarray(probe)).max() <= 1)


def on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


# ---- Deep grey -----------------------------------------------------------------------------------


def is_16_bit(image: Image.Image) -> bool:
    """Pillow gives some 16-bit files its 32-bit mode, I. Only a TIFF really has more."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")


def is_nearly_black(image: Image.Image) -> bool:
    """As when a 12-bit sensor's values are saved unscaled. It may also just be dark, so it is not brightened."""
    return is_16_bit(image) and bool(0 < np.asarray(image).max() < 1 << 12)


def deep_grey_levels(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if is_16_bit(image):
        return (values >> 8).clip(0, 255).astype(np.uint8)
    if image.mode == "I" and image.getexif().get(TIFF_SAMPLE_FORMAT, UNSIGNED) == UNSIGNED:
        values = values.view(np.uint32)  # Pillow takes all for signed
    return grey_levels(values)


def grey_levels(values: np.ndarray) -> np.ndarray:
    """Floats and 32-bit integers do not say which value is white, so it is judged from the brightest."""
    values = np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)
    darkest = min(0, values.min())
    brightest = values.max()
    for white, factor in USUAL_SCALES.items():
        if darkest == 0 and white / 16 < brightest <= white:
            return (values * factor).astype(np.uint8)
    span = (brightest - darkest) or 1
    shares = (values - darkest) / span
    return (255 * shares).round().astype(np.uint8)


# ---- HDR -----------------------------------------------------------------------------------------


@functools.cache
def light_table(transfer: int) -> np.ndarray:
    """For each 16-bit signal, by ITU-R BT.2100: nits under PQ, and a share of the scene's peak under HLG."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
        light = 10_000 * ratio ** (8192 / 1305)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    return light.astype(np.float32)


@functools.cache
def srgb_table() -> np.ndarray:
    """The 8-bit level of each of 65,536 even steps of light."""
    light = np.linspace(0, 1, 1 << 16)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """(H, W, 3) of HDR in 16 bits -> sRGB. The curve is fixed, so that a video does not flicker."""
    nits = light_table(transfer)[signal]
    if transfer == HLG:  # which leaves the last step to the screen: here, one of 1,000 nits
        luminance = nits @ LUMINANCE
        nits *= 1000 * luminance[..., None] ** 0.2
    light = nits / WHITE
    if primaries != BT709:
        light = (light @ TO_BT709.get(primaries, TO_BT709[BT2020]).T).clip(0)

    # Highlights are squeezed in between the knee and 1. All three channels shrink alike, which keeps the hue.
    red, green, blue = np.moveaxis(light, 2, 0)
    peak = np.maximum(np.maximum(red, green), blue).clip(KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    squeezed = KNEE + (1 - KNEE) * excess / (1 + excess)
    light *= (squeezed / peak)[..., None]
    return srgb_table()[(65535 * light).astype(np.uint16)]
