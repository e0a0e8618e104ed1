"""Cached transforms from ICC profiles to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# In gray levels. The sRGB profiles of different vendors differ by rounding, and wide gamuts by more than 5.
_MAX_SRGB_MEAN_ERROR = 1
_RGB_MODES = frozenset({"RGB", "RGBA", "RGBa", "RGBX", "P", "PA", "YCbCr"})


def get_rgb_profile(image: Image.Image) -> bytes | None:
    """Return the ICC profile of a color image if it is a valid RGB profile that differs from sRGB."""
    profile = image.info.get("icc_profile")
    if isinstance(profile, bytes) and image.mode in _RGB_MODES and _differs_from_srgb(profile):
        return profile
    return None


@lru_cache(maxsize=16)  # A transform is slow to build, and the files of a collection use few profiles.
def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform for images in `mode` (RGB, RGBA or CMYK), or None if `profile` does not apply."""
    try:
        output_mode = "RGB" if mode == "CMYK" else mode
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, output_mode)
    except ImageCms.PyCMSError:  # Image viewers also ignore an invalid profile.
        return None


@lru_cache(maxsize=16)
def _differs_from_srgb(profile: bytes) -> bool:
    """Compare the effect on a grid of colors, because the names of profiles are arbitrary."""
    if (transform := build_srgb_transform(profile, "RGB")) is None:
        return False
    colors = 51 * np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T
    converted = np.asarray(transform.apply(Image.fromarray(colors)), np.int16)
    return bool(np.abs(converted - colors).mean() > _MAX_SRGB_MEAN_ERROR)
