"""Reproduction of a print by a phone camera or a scanner, and of a file by the web."""

import io
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
lazy import cv2

from qbli_faiss.evaluation.synthetic.transforms import (
    clip_to_image,
    compress_jpeg,
    get_corners,
    paste_in_perspective,
    resize_long_side,
    sample_muted_color,
)


def recompress_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Resize by a random filter, and compress as JPEG or WebP once or twice."""
    for _ in range(rng.choice([1, 1, 2])):
        scale = max(np.exp(rng.uniform(np.log(0.45), np.log(1.3))), min(1, 96 / max(image.size)))
        size = tuple(max(1, round(side * scale)) for side in image.size)
        resized, buffer = (
            image.resize((size[0], size[1]), int(rng.choice([1, 1, 2, 3, 3, 4, 0]))),
            io.BytesIO(),
        )
        resized.save(
            buffer, "WEBP" if rng.random() < 0.15 else "JPEG", quality=int(rng.integers(25, 95)), method=0
        )
        image = Image.open(buffer).convert("RGB")
    return image


def scan_print(image: Image.Image, rng: Generator) -> Image.Image:
    """Scan slightly askew, with another tone curve, in gray or with a mild color cast."""
    picture = resize_long_side(image, rng.uniform(350, 700)).filter(
        ImageFilter.GaussianBlur(rng.uniform(0.4, 1.5))
    )
    picture = ImageOps.expand(picture, int(rng.integers(0, 40)), "white")
    picture = picture.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR, fillcolor="white")
    pixels = np.asarray(picture, np.float32) / 255
    if rng.random() < 0.5:
        pixels = (pixels @ rng.dirichlet([8, 14, 3]).astype(np.float32))[..., None]
    else:
        pixels = _shift_colors(pixels, rng, 0.07)
    pixels = pixels.clip(0) ** rng.uniform(0.7, 1.4) * rng.uniform(200, 280) + rng.uniform(-10, 25)
    pixels += rng.uniform(0, 6) * rng.standard_normal(pixels.shape, np.float32)
    return compress_jpeg(clip_to_image(pixels.squeeze()), int(rng.integers(50, 90)))


def photograph_print(image: Image.Image, rng: Generator) -> Image.Image:
    """Photograph a curved print in perspective, with a color cast, a shadow and glare."""
    picture = np.asarray(resize_long_side(image, rng.uniform(280, 520)))
    height, width = picture.shape[:2]
    y, x = np.indices((height, width), np.float32)
    bend = rng.normal(0, 0.004, 2) * (width, height)
    x, y = (
        x + bend[0] * np.cos(rng.uniform(2, 5) * y / height),
        y + bend[1] * np.cos(rng.uniform(2, 5) * x / width),
    )
    picture = cv2.remap(
        picture, x.astype(np.float32), y.astype(np.float32), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    print_image, margin = Image.fromarray(picture), rng.uniform(0.08, 0.3)
    size = round(width * (1 + 2 * margin)), round(height * (1 + 2 * margin))
    table = np.add(
        sample_muted_color(rng, 30, 220), rng.normal(0, rng.uniform(0, 25), (rng.integers(2, 40), 4, 1))
    )
    scene = clip_to_image(table).resize(size)
    paste_in_perspective(
        print_image,
        scene,
        get_corners(print_image) + (margin + rng.uniform(-0.07, 0.07, (4, 2))) * (width, height),
    )
    pixels = np.asarray(scene.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.6))), np.float32) / 255
    y, x = np.indices(size[::-1], np.float32) / max(size)
    distance = (x - rng.random()) * np.cos(angle := rng.uniform(0, 6.3)) + (y - rng.random()) * np.sin(angle)
    light = (
        rng.uniform(0.7, 1.1)
        + 0.2 * distance
        - rng.uniform(0, 0.18) * (1 + np.tanh(distance * rng.uniform(3, 25)))
    )
    center, radius = rng.uniform(0.1, 0.9, 2), rng.uniform(0.04, 0.25, 2)
    glare = max(0, rng.uniform(-0.5, 0.8)) * np.exp(
        -(((x - center[0]) / radius[0]) ** 2) - ((y - center[1]) / radius[1]) ** 2
    )
    pixels = _shift_colors(
        pixels * light[..., None].astype(np.float32) + rng.uniform(0, 0.08), rng, 0.16
    ).clip(0) ** rng.uniform(0.8, 1.25)
    pixels = 255 * (pixels + (1 - pixels) * glare[..., None]) + rng.uniform(1, 6) * rng.standard_normal(
        pixels.shape, np.float32
    )
    return compress_jpeg(
        clip_to_image(pixels).filter(ImageFilter.UnsharpMask(2, int(rng.integers(0, 90)), 0)),
        int(rng.integers(45, 90)),
    )


def _shift_colors(pixels: NDArray[Any], rng: Generator, max_cast: float) -> NDArray[Any]:
    """Change the saturation and the white balance, which varies mostly between blue and amber."""
    saturation, warmth = rng.uniform(0.6, 1.3), rng.uniform(-max_cast, max_cast)
    matrix = saturation * np.eye(3) + (1 - saturation) / 3 + rng.normal(0, max_cast / 8, (3, 3))
    matrix *= (1 + warmth, 1 + rng.uniform(-max_cast, max_cast) / 3, 1 - warmth) / matrix.sum(0)
    return np.asarray(pixels @ matrix.astype(np.float32))
