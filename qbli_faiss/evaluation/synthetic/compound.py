"""Partial and compound copies, as images are reused on the web and in print."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from qbli_faiss.evaluation.synthetic.documents import sample_font, sample_text
from qbli_faiss.evaluation.synthetic.edits import (
    add_caption,
    add_stickers,
    add_watermark,
    apply_color_filter,
    sample_color,
)
from qbli_faiss.evaluation.synthetic.transforms import (
    clip_to_image,
    compress_jpeg,
    resize_long_side,
    sample_muted_color,
)


def crop_part(
    image: Image.Image, rng: Generator, min_area: float = 0.25, max_area: float = 0.67
) -> Image.Image:
    """Cut out a random rectangle with the given range of area fractions."""
    area, stretch = rng.uniform(min_area, max_area), np.exp(rng.uniform(-0.35, 0.35))
    size = np.minimum(np.sqrt([area * stretch, area / stretch]), 1) * image.size
    start = rng.uniform(0, image.size - size)
    left, top, right, bottom = np.round([*start, *(start + np.maximum(size, 1))]).astype(int).tolist()
    return image.crop((left, top, right, bottom))


def crop_small_part(image: Image.Image, rng: Generator) -> Image.Image:
    """Cut out a part, and reduce it to a width of about 50 pixels."""
    part, width = crop_part(image, rng, 0.15, 0.6), int(rng.integers(45, 70))
    return compress_jpeg(
        part.resize((width, max(1, round(part.height * width / part.width)))), int(rng.integers(60, 95))
    )


def rotate_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Rotate by any angle on a fill color, most often clipping the corners."""
    fill = [(0, 0, 0), (255, 255, 255), sample_color(rng)][rng.integers(3)]
    degrees = rng.uniform(-180, 180) if rng.random() < 0.6 else rng.uniform(-35, 35)
    return image.rotate(degrees, Image.Resampling.BICUBIC, rng.random() < 0.3, fillcolor=fill)


def cover_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Add large captions, stickers or both."""
    kind = rng.integers(3)
    image = add_caption(image, rng, rng.uniform(1, 1.6)) if kind != 0 else image
    return add_stickers(image, rng, rng.uniform(0.8, 1.4)) if kind != 1 else image


def paste_into_scene(image: Image.Image, rng: Generator) -> Image.Image:
    """Paste at a random position and angle into a cluttered scene of up to six times the area."""
    picture = resize_long_side(image, rng.uniform(200, 420)).convert("RGBA")
    size = np.round(np.multiply(picture.size, rng.uniform(1.25, 2.4, 2))).astype(int)
    scene = draw_clutter((int(size[0]), int(size[1])), rng)
    picture = picture.rotate(float(rng.choice([0, rng.uniform(-30, 30)])), Image.Resampling.BICUBIC, True)
    x, y = np.round(rng.random(2) * (size - picture.size)).astype(int).tolist()
    scene.paste(picture, (x, y), picture)
    return scene


def draw_clutter(size: tuple[int, int], rng: Generator) -> Image.Image:
    """Draw overlapping shapes of all sizes and some text, which has the statistics of a photograph."""
    scene = clip_to_image(rng.integers(0, 256, (4, 4, 3))).resize(size)
    draw = ImageDraw.Draw(scene)
    for radius in np.geomspace(0.3, 0.01, 300) * min(size):
        corners = rng.random(2) * size + rng.uniform(-radius, radius, (rng.integers(3, 7), 2))
        draw.polygon(corners.ravel().tolist(), sample_muted_color(rng))
    draw.text(tuple(rng.random(2) * size), sample_text(rng, 4), "white", sample_font(rng, 12, 40), "mm")
    return scene.filter(ImageFilter.GaussianBlur(0.7))


def combine_edits(image: Image.Image, rng: Generator) -> Image.Image:
    """Apply two to four edits in a random order."""
    edits: list[Callable[[Image.Image, Generator], Image.Image]] = [
        partial(crop_part, min_area=0.4, max_area=0.9),
        rotate_image,
        add_caption,
        add_stickers,
        add_watermark,
        apply_color_filter,
        lambda image, _: ImageOps.mirror(image),
        lambda image, rng: image.resize(
            (max(1, round(image.width * np.exp(rng.uniform(-0.25, 0.25)))), image.height)
        ),
        lambda image, rng: ImageOps.expand(
            image, int(rng.uniform(0.03, 0.2) * min(image.size)), sample_color(rng)
        ),
        lambda image, rng: image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2))),
        lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(0.5, 1.6)),
    ]
    for index in rng.choice(len(edits), rng.integers(2, 5), replace=False):
        image = edits[index](image, rng)
    return image
