"""Conversion of decoded sample arrays of any type and color space to 8-bit Pillow images."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.imaging.bit_depth import WHITE_LEVELS, reduce_bit_depth
from qbli_faiss.imaging.color import convert_cmyk_to_rgb

type ColorSpace = Literal["L", "WhiteIsZero", "RGB", "YCbCr", "CMYK", "LAB", "SignedLAB"]

CHANNEL_COUNTS: dict[ColorSpace, int] = {
    "L": 1,
    "WhiteIsZero": 1,
    "RGB": 3,
    "YCbCr": 3,
    "CMYK": 4,
    "LAB": 3,  # a* and b* have an offset of half their range.
    "SignedLAB": 3,  # a* and b* are in two's complement.
}


@dataclass(frozen=True)
class SampleFormat:
    """What a file declares about its samples."""

    color_space: ColorSpace
    bit_count: int
    alpha_index: int | None = None
    is_premultiplied: bool = False
    icc_profile: bytes | None = None


def convert_samples(samples: NDArray[Any], sample_format: SampleFormat) -> Image.Image:
    """Convert `samples` of shape (height, width, channel_count) to an image that `convert_image` accepts.

    The color channels come first. Of the others, only the alpha channel is used.
    """
    color_space = sample_format.color_space
    is_signed = samples.dtype.kind == "i"
    white_level = 1 if samples.dtype.kind == "f" else 2 ** (sample_format.bit_count - is_signed) - 1
    colors = samples[..., : CHANNEL_COUNTS[color_space]]
    if color_space in ("LAB", "SignedLAB"):
        image = _convert_lab(colors, white_level, color_space == "SignedLAB")
    else:
        # Only intensities can be rescaled: low values of ink or chroma are not dim.
        is_range_known = color_space in ("CMYK", "YCbCr") or (
            white_level <= 255 and samples.dtype.kind in "bu"
        )
        pixels = reduce_bit_depth(colors, white_level, is_range_known=is_range_known)
        mode = "L" if color_space == "WhiteIsZero" else color_space
        raw_mode = "L;I" if color_space == "WhiteIsZero" else mode
        image = Image.frombytes(mode, samples.shape[1::-1], pixels.data, "raw", raw_mode)
    if sample_format.icc_profile:
        image.info["icc_profile"] = sample_format.icc_profile
    if sample_format.alpha_index is None:
        return image
    alpha = samples[..., sample_format.alpha_index]
    # The alpha channel of a file with unused high bits can have either range.
    opaque_level = int(alpha.max()) if alpha.max() in WHITE_LEVELS[1:] else white_level
    alpha_image = Image.fromarray(reduce_bit_depth(alpha, opaque_level, is_range_known=True))
    return _add_alpha(image, alpha_image, sample_format.is_premultiplied)


def _convert_lab(samples: NDArray[Any], white_level: int, is_signed: bool) -> Image.Image:
    lightness, chroma = samples[..., 0], samples[..., 1:]
    if samples.dtype.kind == "f":
        white_level, chroma = 100, (chroma + 128).round().clip(0, 255).astype(np.uint8)
    else:
        chroma = (chroma >> (white_level.bit_length() - 8)).astype(np.uint8) ^ (128 if is_signed else 0)
    planes = reduce_bit_depth(lightness, white_level, is_range_known=True), chroma[..., 0], chroma[..., 1]
    return Image.merge("LAB", [Image.fromarray(plane) for plane in planes])


def _add_alpha(image: Image.Image, alpha: Image.Image, is_premultiplied: bool) -> Image.Image:
    if image.mode == "CMYK" and is_premultiplied:
        inks = [_divide_by_alpha([ink], "L", alpha).getchannel(0) for ink in image.split()]
        straight = Image.merge("CMYK", inks)
        straight.info = image.info
        return _add_alpha(straight, alpha, is_premultiplied=False)
    if image.mode not in ("L", "RGB"):
        image = convert_cmyk_to_rgb(image) if image.mode == "CMYK" else image.convert("RGB")
        image.info = {}
    if is_premultiplied:
        straight = _divide_by_alpha(list(image.split()), image.mode, alpha)
        straight.info = image.info
        return straight
    image.putalpha(alpha)
    return image


def _divide_by_alpha(channels: list[Image.Image], mode: str, alpha: Image.Image) -> Image.Image:
    return Image.merge(f"{mode}a", [*channels, alpha]).convert(f"{mode}A")
