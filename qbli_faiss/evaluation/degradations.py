"""The registry of simulated degradations. Equal generator states give identical images.

>>> image = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50)
>>> degrade(image, "fax", np.random.default_rng(1)).image.mode
'1'
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from qbli_faiss.errors import ArgumentError
from qbli_faiss.evaluation.synthetic.capture import photograph_print, recompress_image, scan_print
from qbli_faiss.evaluation.synthetic.compound import (
    combine_edits,
    cover_image,
    crop_part,
    crop_small_part,
    paste_into_scene,
    rotate_image,
)
from qbli_faiss.evaluation.synthetic.documents import (
    render_letter,
    render_simple_page,
    sample_font,
    sample_text,
)
from qbli_faiss.evaluation.synthetic.transforms import (
    Binarization,
    Outline,
    add_fax_artifacts,
    add_frames,
    binarize_image,
    clip_to_image,
    compress_jpeg,
    crop_randomly,
    get_corners,
    paste_in_perspective,
    project_outline,
    resize_long_side,
    rotate_outline,
    sample_muted_color,
    simulate_camera,
)

_MAX_DOMINANT_FRACTION = 0.985  # An image is blank if a larger fraction of its pixels has one gray level.


@dataclass(frozen=True)
class DegradedImage:
    """A simulated copy of an image.

    Attributes:
        image: The copy.
        outlines: The location of the original in square pixels; empty if the original fills `image`.
    """

    image: Image.Image
    outlines: list[Outline] = field(default_factory=list)


def simulate_fax(
    image: Image.Image, rng: Generator, binarization: Binarization = "threshold"
) -> DegradedImage:
    """Crop an RGB image by up to 2% a side, binarize it, and add transmission artifacts."""
    binary = binarize_image(
        crop_randomly(image, rng, 0, 0.02), rng, int(rng.integers(600, 1100)), binarization
    )
    return DegradedImage(add_fax_artifacts(binary, [], rng, max_skew_degrees=1)[0])


def simulate_reproduction(image: Image.Image, rng: Generator) -> DegradedImage:
    """Return a small JPEG, an error-diffused fax or a thresholded fax, with equal probability."""
    variant = ("jpeg", "halftone", "fax")[rng.integers(3)]
    if variant == "jpeg":
        thumbnail = resize_long_side(image, rng.uniform(150, 500))
        return DegradedImage(compress_jpeg(thumbnail, int(rng.integers(15, 60))))
    return simulate_fax(image, rng, "diffusion" if variant == "halftone" else "threshold")


def _change_exposure(image: Image.Image, rng: Generator) -> DegradedImage:
    enhancer = ImageEnhance.Contrast(image) if rng.integers(2) else ImageEnhance.Brightness(image)
    return DegradedImage(enhancer.enhance(float(rng.choice([0.25, 1.75]))))


def _quantize_intensities(image: Image.Image, rng: Generator) -> DegradedImage:
    step = 256 // int(rng.choice([2, 4, 8]))
    return DegradedImage(clip_to_image(np.asarray(image.convert("L")) // step * (255 / (256 // step - 1))))


def _add_gaussian_noise(image: Image.Image, rng: Generator) -> DegradedImage:
    pixels = np.asarray(image.convert("L"), float)
    return DegradedImage(clip_to_image(pixels + rng.normal(0, 255 * 0.02**0.5, pixels.shape)))


def _transpose_randomly(degraded: DegradedImage, rng: Generator) -> DegradedImage:
    """Simulate a page fed in sideways or upside down, or a copy of a mirrored slide."""
    return DegradedImage(degraded.image.transpose(Image.Transpose(int(rng.integers(7)))))


def _simulate_negative(image: Image.Image, rng: Generator) -> DegradedImage:
    return _transpose_randomly(simulate_reproduction(ImageOps.invert(image), rng), rng)


def _add_uniform_border(image: Image.Image, rng: Generator) -> DegradedImage:
    left, top, right, bottom = (int(side * rng.uniform(0.03, 0.25)) for side in image.size * 2)
    gray_level = int(rng.choice([0, 128, 235, 255]))
    padded = ImageOps.expand(image, (left, top, right, bottom), (gray_level,) * 3)
    return DegradedImage(compress_jpeg(padded, 20), [get_corners(image, left, top)])


def _add_nested_frames(image: Image.Image, rng: Generator) -> DegradedImage:
    framed, outline = add_frames(resize_long_side(image, rng.uniform(250, 600)), rng, int(rng.integers(2, 5)))
    if rng.random() < 0.7:
        return DegradedImage(compress_jpeg(framed, int(rng.integers(15, 70))), [outline])
    halftone = binarize_image(framed, rng, 1200, "diffusion")
    outline = outline * halftone.width / framed.width
    return DegradedImage(*add_fax_artifacts(halftone, [outline], rng, max_skew_degrees=1))


def _simulate_table_photo(image: Image.Image, rng: Generator) -> DegradedImage:
    """Simulate a phone photograph of a print on a table."""
    picture, border_width = resize_long_side(image, 600), int(rng.integers(0, 40))
    padded = ImageOps.expand(picture, border_width, "white")
    corners = get_corners(padded) + (0.2 + rng.uniform(-0.08, 0.08, (4, 2))) * padded.size
    table_color = tuple(rng.integers(30, 200, 3).tolist())
    scene = Image.new("RGB", (int(1.4 * padded.width), int(1.4 * padded.height)), table_color)
    homography = paste_in_perspective(padded, scene, corners)
    outline = project_outline(homography, get_corners(picture, border_width, border_width))
    illumination = np.linspace(rng.uniform(0.65, 1.1), rng.uniform(0.65, 1.1), scene.width)
    return DegradedImage(simulate_camera(scene, illumination, rng), [outline])


def _simulate_wall_photo(image: Image.Image, rng: Generator) -> DegradedImage:
    """Simulate a phone photograph of a spotlit painting, with its shadow and label."""
    framed, outline = add_frames(resize_long_side(image, 440), rng, int(rng.integers(0, 4)))
    margin_fractions = rng.uniform(0.1, 0.45, 2)
    corners = get_corners(framed) + (margin_fractions + rng.uniform(-0.06, 0.06, (4, 2))) * framed.size
    width, height = (framed.size * (1 + margin_fractions + rng.uniform(0.1, 0.45, 2))).astype(int).tolist()
    wall_color = sample_muted_color(rng, 90, 240)
    scene = Image.new("RGB", (width, height), wall_color)
    shadow_corners = (corners + rng.uniform([-8, 4], [8, 16])).ravel().tolist()
    ImageDraw.Draw(scene).polygon(shadow_corners, tuple(channel * 2 // 3 for channel in wall_color))
    scene = scene.filter(ImageFilter.GaussianBlur(5))
    draw = ImageDraw.Draw(scene)
    label_x, label_y = corners[2] + rng.uniform([30, -120], [60, -40])
    draw.rectangle((label_x, label_y, label_x + 70, label_y + 44), "white")
    draw.text((label_x + 5, label_y + 8), "Oil on\ncanvas", "black", sample_font(rng, 10, 13))
    if rng.random() < 0.3:
        floor_top = rng.uniform(corners[:, 1].max() + 10, height + 20)
        draw.rectangle((0, floor_top, width, height + 20), sample_muted_color(rng))
    outline = project_outline(paste_in_perspective(framed, scene, corners), outline)
    y, x = np.indices((height, width))
    illumination = 1.1 - rng.uniform(0.2, 0.7) * (
        (x / width - rng.random()) ** 2 + (y / height - rng.random() / 2) ** 2
    )
    return DegradedImage(simulate_camera(scene, illumination, rng), [outline])


def _add_occlusion(image: Image.Image, rng: Generator) -> DegradedImage:
    """Overlay a label, a watermark or glare."""
    picture = resize_long_side(image, rng.uniform(300, 600))
    width, height = picture.size
    overlay = Image.new("RGBA", picture.size)
    draw = ImageDraw.Draw(overlay)
    x, y = rng.uniform(0.15, 0.85, 2) * picture.size
    variant = ("label", "watermark", "glare")[rng.integers(3)]
    font, text = sample_font(rng, width / 16, width / 9), sample_text(rng, 2)
    gray_level = int(rng.choice([20, 235]))
    if variant == "label":
        half_width, half_height = rng.uniform([0.15, 0.04], [0.4, 0.1]) * picture.size
        color = (gray_level,) * 3 + (int(rng.integers(130, 256)),)
        draw.rectangle((x - half_width, y - half_height, x + half_width, y + half_height), color)
        draw.text((x, y), text, (255 - gray_level,) * 3, font, "mm")
    elif variant == "watermark":
        for line_index in range(rng.integers(1, 4)):
            color = (gray_level,) * 3 + (int(rng.integers(90, 256)),)
            draw.text((x, (y + line_index * height / 3) % height), text, color, font, "mm")
        overlay = overlay.rotate(float(rng.choice([0, 30])), Image.Resampling.BILINEAR)
    else:
        rows, columns = np.indices((height, width))
        radius_x, radius_y = rng.uniform(0.05, 0.25, 2) * picture.size
        glare = np.exp(-(((columns - x) / radius_x) ** 2) - ((rows - y) / radius_y) ** 2)
        overlay.paste("white", (0, 0, width, height))
        overlay.putalpha(clip_to_image(glare * rng.uniform(120, 300)))
    picture.paste(overlay, mask=overlay)
    return DegradedImage(compress_jpeg(picture, int(rng.integers(25, 80))))


def _simulate_photocopy(image: Image.Image, rng: Generator) -> DegradedImage:
    """Simulate a skewed photocopy of up to three generations, each adding blur, contrast and noise."""
    picture = resize_long_side(image, rng.uniform(400, 700)).convert("L")
    left, top, right, bottom = (int(side * rng.uniform(0.12, 0.3)) for side in picture.size * 2)
    page, degrees = ImageOps.expand(picture, (left, top, right, bottom), 255), rng.uniform(-12, 12)
    page = page.rotate(degrees, Image.Resampling.BILINEAR, fillcolor=255)
    midtone = float(np.median(np.asarray(picture))) * 0.6 + 50
    for _ in range(rng.integers(1, 4)):
        pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.5))), float)
        page = clip_to_image(
            (pixels - midtone) * rng.uniform(1.1, 1.7) + midtone + rng.normal(0, 9, pixels.shape)
        )
    return DegradedImage(page, [rotate_outline(get_corners(picture, left, top), degrees, page.size)])


def _crop_rotated_detail(image: Image.Image, rng: Generator) -> DegradedImage:
    """Crop a quarter of the area, rotating either the crop window or the crop on a uniform background."""
    degrees, (width, height) = rng.uniform(0, 360), image.size
    cosine, sine = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    half_extent = np.array([width * cosine + height * sine, width * sine + height * cosine]) / 4
    is_window_rotated = rng.random() < 0.5 and (2 * half_extent <= image.size).all()
    half_extent = half_extent if is_window_rotated else np.divide(image.size, 4)
    x, y = rng.uniform(half_extent, image.size - half_extent).round().tolist()
    if is_window_rotated:
        image = image.rotate(degrees, Image.Resampling.BICUBIC, center=(x, y))
    crop = image.crop((x - width / 4, y - height / 4, x + width / 4, y + height / 4))
    crop = resize_long_side(crop, min(max(crop.size) * float(rng.choice([1, rng.uniform(1, 3)])), 1200))
    if not is_window_rotated:
        fill_color = str(rng.choice(["black", "white"]))
        crop = crop.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=fill_color)
    return DegradedImage(compress_jpeg(crop, int(rng.integers(40, 90))))


def _combine_degradations(image: Image.Image, rng: Generator) -> DegradedImage:
    """Crop, optionally stretch to a square, and apply two random degradations."""
    image = crop_randomly(image, rng, 0, 0.08)
    if rng.random() < 0.3:
        image = image.resize((max(image.size),) * 2)
    first_kind = str(rng.choice(["marked", "exposure", "jpeg", "tiny64", "noise", "blur"]))
    second_kind = str(rng.choice(["halftone", "framed", "photo", "wall", "photocopy", "quantised", "marked"]))
    return DEGRADATIONS[second_kind](DEGRADATIONS[first_kind](image, rng).image.convert("RGB"), rng)


def _fax_part(part: Image.Image, rng: Generator) -> DegradedImage:
    return simulate_fax(part, rng, "threshold" if rng.random() < 0.7 else "diffusion")


def _chain_edits(
    *edits: Callable[[Image.Image, Generator], Image.Image],
) -> Callable[[Image.Image, Generator], DegradedImage]:
    """Return a degradation that applies `edits` in order, and then resizes and compresses."""

    def apply_edits(image: Image.Image, rng: Generator) -> DegradedImage:
        for edit in edits:
            image = edit(image, rng)
        return DegradedImage(
            compress_jpeg(
                resize_long_side(image, max(image.size) * rng.uniform(0.7, 1.8)), int(rng.integers(30, 90))
            )
        )

    return apply_edits


# The keys are the documented class names. Each function takes an RGB image.
DEGRADATIONS: dict[str, Callable[[Image.Image, Generator], DegradedImage]] = {
    "fax": simulate_fax,
    "exposure": _change_exposure,
    "jpeg": lambda image, rng: DegradedImage(compress_jpeg(image, int(rng.choice([1, 5])))),
    "tiny32": lambda image, rng: DegradedImage(resize_long_side(image, 32)),
    "tiny64": lambda image, rng: DegradedImage(resize_long_side(image, 64)),
    "quantised": _quantize_intensities,
    "noise": _add_gaussian_noise,
    "blur": lambda image, rng: DegradedImage(image.filter(ImageFilter.BoxBlur(5))),
    "halftone": partial(simulate_fax, binarization="diffusion"),
    "page": lambda image, rng: DegradedImage(*render_simple_page(image, rng)),
    "turned": lambda image, rng: _transpose_randomly(simulate_fax(image, rng), rng),
    "framed": _add_uniform_border,
    "crop": lambda image, rng: simulate_fax(crop_randomly(image, rng, 0.02, 0.12), rng),
    "photo": _simulate_table_photo,
    "letter": lambda image, rng: DegradedImage(*render_letter([image], rng)),
    "screen": partial(simulate_fax, binarization="ordered"),
    "negative": _simulate_negative,
    "nested": _add_nested_frames,
    "wall": _simulate_wall_photo,
    "marked": _add_occlusion,
    "photocopy": _simulate_photocopy,
    "mixed": _combine_degradations,
    "detail": _crop_rotated_detail,
    "recompressed": lambda image, rng: DegradedImage(recompress_image(image, rng)),
    "part": _chain_edits(crop_part),
    "small_part": lambda image, rng: DegradedImage(crop_small_part(image, rng)),
    "faxed_part": lambda image, rng: _fax_part(crop_part(image, rng), rng),
    "covered": _chain_edits(cover_image),
    "covered_part": _chain_edits(crop_part, cover_image),
    "lost_margins": lambda image, rng: _fax_part(crop_randomly(image, rng, 0, 0.2), rng),
    "rotated": _chain_edits(rotate_image),
    "pasted": _chain_edits(paste_into_scene),
    "compound": _chain_edits(combine_edits),
    "scan": lambda image, rng: DegradedImage(scan_print(image, rng)),
    "snapshot": lambda image, rng: DegradedImage(photograph_print(image, rng)),
}
# The default classes: the degradations of Fauzi and Lewis, and the most common forms of a received copy.
CORE_KINDS = tuple(DEGRADATIONS)[: list(DEGRADATIONS).index("photo") + 1]


def validate_kind(kind: str, known_kinds: Sequence[str] = tuple(DEGRADATIONS)) -> None:
    """Raise `ArgumentError` unless `kind` is in `known_kinds`."""
    if kind not in known_kinds:
        raise ArgumentError(f"the degradation class must be one of {', '.join(known_kinds)}, not {kind!r}")


def degrade(image: Image.Image, kind: str, rng: Generator) -> DegradedImage | None:
    """Simulate a degraded copy of `image`.

    Args:
        image: The original, in any mode that converts to RGB. It is not modified.
        kind: A key of `DEGRADATIONS`.
        rng: The source of every random parameter.

    Returns:
        The copy, or None if it is blank.

    Raises:
        ArgumentError: `kind` is unknown.
    """
    validate_kind(kind)
    degraded = DEGRADATIONS[kind](image.convert("RGB"), rng)
    return None if is_blank(degraded.image) else degraded


def is_blank(image: Image.Image) -> bool:
    """Return whether more than `_MAX_DOMINANT_FRACTION` of the pixels have the same gray level."""
    return max(image.convert("L").histogram()) > _MAX_DOMINANT_FRACTION * image.width * image.height
