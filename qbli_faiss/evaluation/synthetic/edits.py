"""Edits that add, cover or recolor content. Each takes an RGB image and keeps its size."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from qbli_faiss.evaluation.synthetic.documents import sample_font, sample_text
from qbli_faiss.evaluation.synthetic.transforms import clip_to_image

Color = tuple[int, ...]


def sample_color(rng: Generator) -> Color:
    """Return a uniformly distributed RGB color."""
    return tuple(rng.integers(0, 256, 3).tolist())


def rotate_hue(image: Image.Image, turns: float) -> Image.Image:
    """Add a fraction of a full turn to every hue."""
    hsv = np.array(image.convert("HSV"))
    hsv[..., 0] += np.uint8(round(256 * turns) % 256)
    return Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


def add_caption(image: Image.Image, rng: Generator, scale: float = 1) -> Image.Image:
    """Draw one or two lines of outlined text, or text on a bar. `scale` multiplies the font size."""
    result, (width, height) = image.copy(), image.size
    draw = ImageDraw.Draw(result)
    font = sample_font(rng, scale * min(image.size) / 16, scale * min(image.size) / 7)
    rows = [rng.uniform(0.05, 0.2), rng.uniform(0.8, 0.95), rng.uniform(0.2, 0.8)]
    for y in rng.choice(rows, rng.integers(1, 3), replace=False) * height:
        text, x = sample_text(rng, int(rng.integers(2, 4))), width * rng.uniform(0.35, 0.65)
        text = text.upper() if rng.random() < 0.5 else text
        if rng.random() < 0.4:
            level = int(rng.choice([0, 255]))
            draw.rectangle((0, y - 0.7 * font.size, width, y + 0.7 * font.size), (level,) * 3)
            draw.text((x, y), text, (255 - level,) * 3, font, "mm")
        else:
            fill = "white" if rng.random() < 0.7 else sample_color(rng)
            draw.text(
                (x, y), text, fill, font, "mm", stroke_width=max(1, font.size // 14), stroke_fill="black"
            )
    return result


def add_stickers(image: Image.Image, rng: Generator, scale: float = 1) -> Image.Image:
    """Draw one to three opaque shapes. `scale` multiplies their size."""
    result = image.copy()
    draw = ImageDraw.Draw(result)
    for _ in range(rng.integers(1, 4)):
        x, y = (rng.uniform(0.1, 0.9, 2) * image.size).tolist()
        radius = max(2, scale * min(image.size) * rng.uniform(0.05, 0.16))
        side_count, rotation = int(rng.choice([3, 4, 5, 32])), int(rng.integers(90))
        draw.regular_polygon((x, y, radius), side_count, rotation, sample_color(rng), sample_color(rng))
        draw.text(
            (x, y), str(rng.integers(100)), sample_color(rng), sample_font(rng, radius / 2, radius), "mm"
        )
    return result


def add_watermark(image: Image.Image, rng: Generator) -> Image.Image:
    """Blend in translucent text, once or as a rotated pattern."""
    is_tiled, size = rng.random() < 0.5, max(image.size)
    mask, text = Image.new("L", (2 * size, 2 * size)), sample_text(rng, 2)
    draw, opacity = ImageDraw.Draw(mask), int(rng.integers(70, 180))
    font = sample_font(rng, size / 24, size / 12) if is_tiled else sample_font(rng, size / 16, size / 7)
    if is_tiled:
        for y in range(0, 2 * size, max(1, round(font.size * rng.uniform(2.5, 5)))):
            draw.text((-rng.uniform(0, size / 4), y), f"{text}      " * 8, opacity, font)
    else:
        draw.text(tuple(size + rng.uniform(-0.3, 0.3, 2) * image.size), text, opacity, font, "mm")
    left, top = size - image.width // 2, size - image.height // 2
    mask = mask.rotate(int(rng.choice([0, 0, 30, -25])), Image.Resampling.BILINEAR)
    mask = mask.crop((left, top, left + image.width, top + image.height))
    # A watermark is chosen to contrast with what it covers.
    is_bright = np.average(np.asarray(image.convert("L")), weights=np.asarray(mask) + 1e-6) > 165
    return Image.composite(Image.new("RGB", image.size, (40 if is_bright else 255,) * 3), image, mask)


def apply_color_filter(image: Image.Image, rng: Generator) -> Image.Image:
    """Recolor the whole image: a hue rotation, a channel swap, sepia, a duotone or a strong tint."""
    kind, grayscale_image = rng.integers(5), image.convert("L")
    if kind == 0:
        return rotate_hue(image, rng.uniform(0.12, 0.88))
    if kind == 1:
        return clip_to_image(np.asarray(image)[..., [[2, 1, 0], [1, 2, 0], [2, 0, 1]][rng.integers(3)]])
    if kind == 2:
        return ImageOps.colorize(grayscale_image, (35, 18, 5), (255, 240, 205), (160, 120, 80))
    tint = rotate_hue(Image.new("RGB", (1, 1), (230, 70, 50)), rng.random())
    if kind == 3:
        return ImageOps.colorize(grayscale_image, "black", "white", tint.getpixel((0, 0)))  # type: ignore[arg-type]
    tinted_image = Image.blend(image, tint.resize(image.size), rng.uniform(0.3, 0.45))
    return ImageEnhance.Contrast(tinted_image).enhance(1.3)


EDITS = {
    "caption": add_caption,
    "sticker": add_stickers,
    "watermark": add_watermark,
    "filter": apply_color_filter,
}
