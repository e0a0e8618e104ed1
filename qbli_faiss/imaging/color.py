"""Conversion of any Pillow mode to L or RGB: bit depth, ICC profiles and alpha compositing on white."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from qbli_faiss.imaging.bit_depth import STRIP_PIXELS, estimate_sample_range, scale_to_uint8
from qbli_faiss.imaging.profiles import build_srgb_transform, get_rgb_profile

# About an A4 page at 400 dpi. Converting a larger page in one piece takes too much memory.
_MAX_UNREDUCED_PIXELS = 2**24
# A reduced page keeps this short side, so that a later resize hides the artifacts of the box filter.
_MIN_REDUCED_SIDE = 1024
_HIGH_BIT_DEPTH_MODES = frozenset({"I", "F", "I;16", "I;16L", "I;16B", "I;16N"})
NATIVE_MODE = "native"  # Whichever of L, YCbCr, RGB and RGBA keeps the content with the least conversion.


def convert_image(image: Image.Image, mode: str, min_side: int) -> Image.Image:
    """Convert a loaded image to `mode`, and box-reduce it if it exceeds `_MAX_UNREDUCED_PIXELS`.

    Args:
        image: An image in any mode.
        mode: "L", "RGB", "RGBA" or `NATIVE_MODE`.
        min_side: Lower bound on the short side of a reduced result, in pixels.

    Returns:
        `image` itself if it needs no conversion, otherwise a new image.
    """
    is_native = mode == NATIVE_MODE
    mode = _select_native_mode(image) if is_native else mode
    sample_range = None
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        sample_range = estimate_sample_range(np.asarray(strip) for _, strip in _iter_strips(image, 1))
    width, height = image.size
    if width * height <= _MAX_UNREDUCED_PIXELS:
        return _convert_mode(image, mode, sample_range)
    factor = _compute_reduction_factor(image, min_side)
    if is_native and _is_opaque_color(image, mode):
        # Reducing before the conversion to luma would round differently from the grayscale decode.
        _, *chroma = convert_image(image, "RGB", min_side).convert("YCbCr").split()
        return Image.merge("YCbCr", [convert_image(image, "L", min_side), *chroma])
    reduced = Image.new(mode, (-(-width // factor), -(-height // factor)))
    for top, strip in _iter_strips(image, factor):
        reduced.paste(_convert_mode(strip, mode, sample_range).reduce(factor), (0, top // factor))
    return reduced


def convert_to_srgb(image: Image.Image, mode: str, min_side: int) -> Image.Image:
    """Reduce an RGB or RGBA image that has an RGB profile, apply the profile, and convert it to `mode`.

    An image without a profile, or with an sRGB one, is returned unchanged.
    """
    if not ((profile := get_rgb_profile(image)) and (transform := build_srgb_transform(profile, image.mode))):
        return image
    converted = transform.apply(image.reduce(_compute_reduction_factor(image, min_side)))
    converted.info = {}
    return converted if mode == NATIVE_MODE else _convert_mode(converted, mode, None)


def convert_cmyk_to_rgb(image: Image.Image) -> Image.Image:
    """Convert a CMYK image, through its profile if it has a valid one."""
    if (profile := image.info.get("icc_profile")) and (transform := build_srgb_transform(profile, "CMYK")):
        return transform.apply(image)
    return image.convert("RGB")


def _compute_reduction_factor(image: Image.Image, min_side: int) -> int:
    return max(1, min(image.size) // max(min_side, _MIN_REDUCED_SIDE))


def _is_opaque_color(image: Image.Image, native_mode: str) -> bool:
    if image.mode in ("LA", "RGBA"):
        return image.getchannel("A").getextrema()[0] == 255
    return native_mode == "RGB"


def _iter_strips(image: Image.Image, row_alignment: int) -> Iterator[tuple[int, Image.Image]]:
    """Yield (top row, horizontal strip) pairs. Each top row is a multiple of `row_alignment`."""
    row_count = row_alignment * max(1, STRIP_PIXELS // (image.width * row_alignment))
    for top in range(0, image.height, row_count):
        yield top, image.crop((0, top, image.width, min(top + row_count, image.height)))


def _convert_mode(image: Image.Image, mode: str, sample_range: tuple[float, float] | None) -> Image.Image:
    if sample_range:  # Pillow's conversion would clip at 255.
        samples = np.asarray(image)
        grayscale = scale_to_uint8(samples, *sample_range)
        if "transparency" in image.info:
            grayscale[samples == image.info["transparency"]] = 255
        image = Image.fromarray(grayscale)
    elif image.mode == "LAB":  # Pillow converts LAB only to RGB.
        image = image.convert("RGB")
    elif image.mode == "CMYK":
        image = convert_cmyk_to_rgb(image)
    elif image.has_transparency_data:
        if image.mode not in ("LA", "RGBA"):
            image = image.convert("LA" if image.mode == "La" else "RGBA")
        return image.convert(mode) if mode == "RGBA" else composite_on_white(image, mode)
    return image if image.mode == mode else image.convert(mode)


def composite_on_white(image: Image.Image, mode: str) -> Image.Image:
    """Return an LA or RGBA image over a white background, in `mode`."""
    background = Image.new(mode, image.size, "white")
    background.paste(image.convert(mode), mask=image)
    return background


def _select_native_mode(image: Image.Image) -> str:
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        return "L"
    if image.has_transparency_data:
        return "RGBA"
    return {"1": "L", "L": "L", "YCbCr": "YCbCr"}.get(image.mode, "RGB")
