"""Simulated studio photographs of originals: uniform backdrops, color charts and rulers."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageOps

from qbli_faiss.evaluation.synthetic import documents, transforms

_UNIFORM_COLOR_TOLERANCE = 12  # Intensity levels; the JPEG noise in a uniform area.


def crop_isolated_object(image: Image.Image) -> tuple[Image.Image, tuple[int, ...]] | None:
    """Crop `image` to the bounding box of an object on a uniform backdrop.

    Returns:
        The crop and the RGB backdrop color, or None if the border is not uniform or there is no object.
    """
    pixels = np.asarray(image.convert("RGB"), int)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    backdrop_color = np.median(border, 0).astype(int)
    box = Image.fromarray(np.abs(pixels - backdrop_color).max(2) > 2 * _UNIFORM_COLOR_TOLERANCE).getbbox()
    if box is None or (np.abs(border - backdrop_color).max(1) > _UNIFORM_COLOR_TOLERANCE).mean() > 0.05:
        return None
    return image.convert("RGB").crop(box), tuple(backdrop_color.tolist())


def add_backdrop(
    image: Image.Image, color: tuple[int, ...], rng: Generator, min_fraction: float, max_fraction: float
) -> Image.Image:
    """Pad each side with `color`, by an independent random fraction of the width or height."""
    left, top, right, bottom = (
        round(side * rng.uniform(min_fraction, max_fraction)) for side in image.size * 2
    )
    return ImageOps.expand(image, (left, top, right, bottom), color)


def add_color_chart(image: Image.Image, rng: Generator) -> Image.Image:
    """Simulate a copy-stand photograph, with a labeled color chart on one side and a ruler on another."""
    picture = transforms.resize_long_side(image, 600)
    spacing, chart_height = int(rng.integers(12, 40)), int(rng.integers(60, 130))
    side_indexes = rng.permutation(4)[:2].tolist()  # Into (left, top, right, bottom).
    margins = [spacing + int(rng.integers(0, 20)) for _ in range(4)]
    strips = [
        _draw_chart_and_label(picture.size[1 - side_indexes[0] % 2], chart_height, rng),
        _draw_ruler(picture.size[1 - side_indexes[1] % 2]),
    ]
    for side_index, strip in zip(side_indexes, strips, strict=True):
        margins[side_index] += strip.height + spacing
    left, top, right, bottom = margins
    gray_level = int(rng.choice([15, 60, 128, 200, 245]))
    scene = ImageOps.expand(picture, (left, top, right, bottom), (gray_level,) * 3)
    for side_index, strip in zip(side_indexes, strips, strict=True):
        oriented = strip if side_index % 2 else strip.rotate(90, expand=True)
        positions = [
            (left - spacing - oriented.width, top),
            (left, top - spacing - oriented.height),
            (left + picture.width + spacing, top),
            (left, top + picture.height + spacing),
        ]
        scene.paste(oriented, positions[side_index], oriented)
    return scene


def _draw_chart_and_label(width: int, height: int, rng: Generator) -> Image.Image:
    strip = Image.new("RGBA", (width, height))
    draw, row_count = ImageDraw.Draw(strip), int(rng.integers(2, 5))
    cell_size = height // row_count
    column_count = max(2, round(width * rng.uniform(0.35, 0.6)) // cell_size)
    for row in range(row_count):
        for column in range(column_count):
            gray_level = 255 * column // (column_count - 1)
            color = (gray_level,) * 3 if row == 0 else tuple(rng.integers(0, 256, 3).tolist())
            x, y = column * cell_size, row * cell_size
            draw.rectangle((x, y, x + cell_size, y + cell_size), color, "black", 2)
    label_left = min(column_count * cell_size + 20, width)
    draw.rectangle((label_left, 0, width, height * 0.7), "white")
    draw.text((label_left + 8, 6), f"C.{rng.integers(999)}-1901", "black", documents.sample_font(rng, 18, 28))
    return strip


def _draw_ruler(width: int) -> Image.Image:
    strip = Image.new("RGBA", (width, 30), "white")
    draw = ImageDraw.Draw(strip)
    for x in range(0, width, 6):
        draw.line((x, 0, x, 8 if x % 30 else 16), "black")
    for x in range(0, width, 60):
        draw.rectangle((x, 20, x + 30, 30), "black")
    return strip
