"""Renditions of a page that has an alpha channel, on uniform gray backgrounds."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageChops

from qbli_faiss.imaging.picture import Picture

BLACK, GRAY, WHITE = 0, 128, 255
MIN_HIDDEN_FRACTION = 0.25  # of both the opaque area and its outline
MAX_HIDDEN_CONTRAST = 16  # gray levels
_ANALYSIS_SIZE = 256


def change_background(picture: Picture, level: int) -> Picture:
    """Return `picture` composited on the gray `level`. An opaque picture is returned unchanged."""
    if picture.alpha is None or level == picture.background_level:
        return picture
    change = level - picture.background_level
    offsets = picture.alpha.point([round(abs(change) * (1 - alpha / 255)) for alpha in range(256)])
    apply_offsets = ImageChops.add if change > 0 else ImageChops.subtract
    return replace(
        picture,
        image=apply_offsets(picture.image, offsets),
        color_image=picture.color_image and apply_offsets(picture.color_image, offsets.convert("RGB")),
        background_level=level,
    )


def reveal_content(picture: Picture) -> Picture:
    """Return `picture`, which must be composited on white, on black if white hides much of its content."""
    if picture.alpha is None:
        return picture
    factor = max(1, min(picture.alpha.size) // _ANALYSIS_SIZE)
    opacity = np.asarray(picture.alpha.reduce(factor), np.float32) / 255
    is_hidden = WHITE - np.asarray(picture.image.reduce(factor)) <= MAX_HIDDEN_CONTRAST * opacity
    padded = np.pad(opacity, 1, "edge")
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    outline = np.maximum(opacity - np.minimum.reduce(neighbors), 0)
    is_white_drawing = all(
        weights[is_hidden].sum() > MIN_HIDDEN_FRACTION * weights.sum() for weights in (opacity, outline)
    )
    return change_background(picture, BLACK) if is_white_drawing else picture


def list_renditions(picture: Picture) -> list[Picture]:
    """Return `picture` on black, gray and white, with its own background last; or only an opaque one."""
    if picture.alpha is None:
        return [picture]
    levels = sorted((GRAY, BLACK, WHITE), key=lambda level: level == picture.background_level)
    return [change_background(picture, level) for level in levels]


def has_transparent_pixels(image: Image.Image) -> bool:
    """Return whether an image in mode RGBA has a pixel that is not fully opaque."""
    return image.getchannel("A").getextrema()[0] != 255
