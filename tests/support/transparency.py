"""Seeded images with transparency, and their flattened copies."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support.images import encode_image, make_test_image

BACKGROUND_KINDS = ("white", "black", "color", "checkerboard", "stripes", "photo")


def make_cutout(image, seed):
    """Return `image` with an antialiased, random polygon as its alpha channel."""
    rng, size = np.random.default_rng(seed), np.multiply(image.size, 2)
    corner_count = rng.integers(5, 14)
    angles = (np.arange(corner_count) + rng.uniform(0, 0.6, corner_count)) * 2 * np.pi / corner_count
    offsets = np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(0.25, 0.5, (corner_count, 1))
    alpha, cutout = Image.new("L", tuple(size.tolist())), image.convert("RGBA")
    ImageDraw.Draw(alpha).polygon(((0.5 + offsets) * size).ravel().tolist(), 255)
    cutout.putalpha(alpha.reduce(2))
    return cutout


def make_drawing(seed, color="white"):
    """Return random outlines and letters in one `color`, on a transparent background."""
    rng, alpha = np.random.default_rng(seed), Image.new("L", (800, 600))
    draw = ImageDraw.Draw(alpha)
    for corner_count in rng.integers(3, 9, 3).tolist():
        circle = (*rng.uniform((170, 150), (630, 300)).tolist(), rng.uniform(50, 140))
        draw.regular_polygon(
            circle, corner_count, rng.uniform(0, 360), outline=255, width=int(rng.integers(6, 24))
        )
    text = "".join(rng.choice(list("ABEGKMQRSW&237abegk"), 5))
    draw.text((400, 490), text, 255, ImageFont.load_default(int(rng.integers(90, 170))), "mm")
    drawing = Image.new("RGBA", (400, 300), color)
    drawing.putalpha(alpha.reduce(2))
    return drawing


def make_background(kind, size, seed):
    """Return a background of one of `BACKGROUND_KINDS`. Random colors contrast with white."""
    rng = np.random.default_rng(seed)
    colors, period = rng.integers(0, 210, (2, 3), np.uint8), rng.integers(8, 40)
    y, x = np.indices(size[::-1])
    match kind:
        case "color":
            return Image.new("RGB", size, tuple(colors[0].tolist()))
        case "checkerboard":
            return Image.fromarray(colors[(x // period + y // period) % 2])
        case "stripes":
            return Image.fromarray(colors[(x + y) // period % 2])
        case "photo":
            return make_test_image(10_000 + seed).resize(size)
    return Image.new("RGB", size, kind)


def flatten_image(image, background):
    """Return a JPEG file of `image` over `background`, at 80% of its size."""
    flattened = Image.alpha_composite(background.convert("RGBA"), image).convert("RGB")
    return encode_image(flattened.resize((image.width * 4 // 5, image.height * 4 // 5)), "JPEG", quality=85)
