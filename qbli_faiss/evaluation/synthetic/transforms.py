"""Image operations that degradations are composed of: halftoning, fax noise, frames and perspective."""

import io
from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps

type Outline = NDArray[np.float64]  # Shape (4, 2): (x, y) corners, clockwise from the picture's top left.
type Binarization = Literal["threshold", "diffusion", "ordered"]


def get_corners(image: Image.Image, left: float = 0, top: float = 0) -> Outline:
    """Return the corners of `image` when its top left is at (`left`, `top`)."""
    right, bottom = left + image.width, top + image.height
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def clip_to_image(pixels: NDArray[Any]) -> Image.Image:
    """Clip `pixels` to 0..255 and truncate them to an 8-bit image."""
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def resize_long_side(image: Image.Image, long_side: float) -> Image.Image:
    """Scale `image` up or down to a long side of `long_side` pixels."""
    scale = long_side / max(image.size)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def crop_randomly(
    image: Image.Image, rng: Generator, min_fraction: float, max_fraction: float
) -> Image.Image:
    """Remove an independent random fraction of the width or height from each side."""
    left, top, right, bottom = rng.uniform(min_fraction, max_fraction, 4)
    width, height = image.size
    return image.crop(
        (round(width * left), round(height * top), round(width * (1 - right)), round(height * (1 - bottom)))
    )


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Return `image` after a JPEG round trip at `quality`."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).copy()


def sample_muted_color(rng: Generator, low: int = 0, high: int = 256) -> tuple[int, ...]:
    """Return a low-saturation RGB color for a wall or a mat, around a gray level in [`low`, `high`)."""
    return tuple(np.clip(rng.integers(low, high) + rng.integers(-25, 26, 3), 0, 255).tolist())


def binarize_image(
    image: Image.Image, rng: Generator, long_side: float, binarization: Binarization
) -> Image.Image:
    """Simulate a fax scanner: random channel weights, resizing to `long_side`, blur and binarization.

    Returns:
        Mode L, with the values 0 and 255.
    """
    grayscale = clip_to_image(np.asarray(image, float) @ rng.dirichlet([6, 10, 3]))
    blurred = resize_long_side(grayscale, long_side).filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2)))
    pixels = np.asarray(blurred, float)
    if binarization == "threshold":
        low, high = np.percentile(pixels, [2, 98])
        threshold = low + (high - low) * rng.uniform(0.35, 0.7)
        shading = np.linspace(-1, 1, pixels.shape[1]) * rng.uniform(-8, 8)
        return clip_to_image(255 * (pixels + shading + rng.normal(0, 5, pixels.shape) > threshold))
    pixels = (255 * (pixels / 255) ** rng.uniform(0.6, 1.6) - 128) * rng.uniform(1, 1.6) + 128
    if binarization == "diffusion":
        return clip_to_image(pixels).convert("1").convert("L")
    return clip_to_image(255 * (pixels > 255 * _sample_halftone_screen(pixels.shape, rng)))


def _sample_halftone_screen(shape: tuple[int, ...], rng: Generator) -> NDArray[np.float64]:
    """Return thresholds in 0..1 from a Bayer matrix, a clustered-dot screen or a line screen."""
    y, x = np.indices(shape)
    screen_type = ("bayer", "dots", "lines")[rng.integers(3)]
    if screen_type == "bayer":
        bayer = np.zeros((1, 1))
        for _ in range(rng.integers(2, 4)):
            bayer = np.block([[4 * bayer, 4 * bayer + 2], [4 * bayer + 3, 4 * bayer + 1]])
        return np.asarray((bayer[y % len(bayer), x % len(bayer)] + 0.5) / bayer.size)
    angle, frequency = np.radians(rng.choice([0, 15, 45, 75])), 2 * np.pi / rng.uniform(4, 9)
    u = frequency * (x * np.cos(angle) + y * np.sin(angle))
    v = frequency * (y * np.cos(angle) - x * np.sin(angle))
    return np.asarray(0.5 + 0.49 * ((np.cos(u) + np.cos(v)) / 2 if screen_type == "dots" else np.cos(u)))


def add_fax_artifacts(
    image: Image.Image, outlines: list[Outline], rng: Generator, max_skew_degrees: float
) -> tuple[Image.Image, list[Outline]]:
    """Add skew, salt-and-pepper noise, vertical streaks and dropped scan lines to a mode L image.

    Returns:
        The image in mode 1, and `outlines` rotated by the skew.
    """
    degrees = rng.uniform(-max_skew_degrees, max_skew_degrees)
    pixels = np.array(image.rotate(degrees, Image.Resampling.BILINEAR, fillcolor=255)) > 127
    pixels ^= rng.random(pixels.shape) < rng.uniform(0, 0.004)
    for x in rng.integers(0, image.width, rng.integers(0, 3)):
        pixels[:, x : x + rng.integers(1, 4)] = False
    for y in rng.integers(0, image.height, rng.integers(0, 4)):
        pixels[y : y + rng.integers(1, 3)] = True
    return Image.fromarray(pixels), [rotate_outline(outline, degrees, image.size) for outline in outlines]


def rotate_outline(outline: Outline, degrees: float, image_size: tuple[int, int]) -> Outline:
    """Apply the transform of `Image.rotate(degrees)` to `outline`."""
    cos, sin, center = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.divide(image_size, 2)
    return np.asarray((outline - center) @ [[cos, -sin], [sin, cos]] + center)


def add_frames(image: Image.Image, rng: Generator, layer_count: int) -> tuple[Image.Image, Outline]:
    """Surround `image` with `layer_count` alternating mats and moldings, the outermost a molding.

    Returns:
        The framed image, and the outline of `image` in it.
    """
    outline, mean_side = get_corners(image), float(np.sqrt(image.width * image.height))
    for layer_index in range(layer_count):
        is_mat = (layer_count - layer_index) % 2 == 0
        width = max(1, round(mean_side * rng.uniform(*((0.04, 0.18) if is_mat else (0.015, 0.08)))))
        bottom_width = round(width * rng.uniform(1, 1.3)) if is_mat else width
        is_light = is_mat and rng.random() < 0.8
        color = sample_muted_color(rng, 150, 256) if is_light else sample_muted_color(rng, 0, 200)
        image = ImageOps.expand(image, (width, width, width, bottom_width), color)
        outline += width
        for inset in () if is_mat else rng.integers(0, width, rng.integers(0, 4)).tolist():
            ridge_color = tuple(round(min(255, channel * rng.uniform(0.5, 1.5))) for channel in color)
            box = (inset, inset, image.width - 1 - inset, image.height - 1 - inset)
            ridge_width = max(1, min(width // 5, width - inset))
            ImageDraw.Draw(image).rectangle(box, outline=ridge_color, width=ridge_width)
    return image, outline


def _solve_homography(source: Outline, target: Outline) -> NDArray[np.float64]:
    rows = []
    for (x, y), (u, v) in zip(source, target, strict=True):
        rows += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.append(np.linalg.solve(rows, target.ravel()), 1).reshape(3, 3)


def project_outline(homography: NDArray[np.float64], outline: Outline) -> Outline:
    """Apply a 3 x 3 homography to `outline`."""
    points = np.c_[outline, np.ones(4)] @ homography.T
    return np.asarray(points[:, :2] / points[:, 2:])


def paste_in_perspective(image: Image.Image, scene: Image.Image, corners: Outline) -> NDArray[np.float64]:
    """Warp `image` onto `corners` of `scene`, in place, and return the image-to-scene homography."""
    scene_to_image = _solve_homography(corners, get_corners(image))
    layer = image.convert("RGBA").transform(
        scene.size,
        Image.Transform.PERSPECTIVE,
        scene_to_image.ravel()[:8].tolist(),
        Image.Resampling.BILINEAR,
    )
    scene.paste(layer, mask=layer)
    return np.asarray(np.linalg.inv(scene_to_image), np.float64)


def simulate_camera(scene: Image.Image, illumination: NDArray[np.float64], rng: Generator) -> Image.Image:
    """Apply blur, uneven illumination, sensor noise and JPEG compression.

    Args:
        scene: Mode RGB.
        illumination: Gain per pixel, broadcastable to (height, width).
        rng: Source of the noise.
    """
    pixels = np.asarray(scene.filter(ImageFilter.GaussianBlur(1.5)), float)
    return compress_jpeg(clip_to_image(pixels * illumination[..., None] + rng.normal(0, 6, pixels.shape)), 50)
