"""Simulated pages with many pictures: contact sheets, collages, scattered prints and web pages."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageOps

from qbli_faiss.evaluation.synthetic.documents import sample_font, sample_text
from qbli_faiss.evaluation.synthetic.transforms import (
    Binarization,
    add_fax_artifacts,
    binarize_image,
    clip_to_image,
    compress_jpeg,
    resize_long_side,
    sample_muted_color,
)

MIN_PICTURE_COUNT, MAX_PICTURE_COUNT = 12, 60
_FAX_BINARIZATIONS: tuple[Binarization, ...] = ("threshold", "diffusion", "diffusion", "ordered")


def render_contact_sheet(images: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """Arrange RGB `images` in a grid, with or without captions, on a plain, graded or mottled background."""
    cell_size = int(rng.integers(110, 380))
    pictures = [resize_long_side(image, cell_size) for image in images]
    return _compress_page(_arrange_grid(pictures, cell_size, rng, _sample_background(rng), 0.01), rng)


def render_faxed_sheet(images: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """Binarize a contact sheet of about the width of a fax, and add skew and transmission artifacts."""
    cell_size = int(rng.uniform(1300, 1900) / math.sqrt(max(len(images), MIN_PICTURE_COUNT)))
    binarization = _FAX_BINARIZATIONS[rng.integers(len(_FAX_BINARIZATIONS))]
    pictures = [binarize_image(image, rng, cell_size, binarization) for image in images]
    page = _arrange_grid(pictures, cell_size, rng, Image.new("RGB", (1, 1), "white"), 0.06)
    page = ImageOps.expand(page.convert("L"), max(page.size) // 25, 255)
    return add_fax_artifacts(page, [], rng, max_skew_degrees=3)[0]


def render_collage(images: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """Fill a page without gaps: justified rows or columns of whole pictures, or a grid of cropped ones."""
    is_transposed, is_cropped = rng.random() < 0.3, rng.random() < 0.35
    if is_transposed:
        images = [image.transpose(Image.Transpose.TRANSPOSE) for image in images]
    row_count = max(1, round(math.sqrt(len(images)) * rng.uniform(0.8, 1.25)))
    width = round(len(images) / row_count * rng.uniform(140, 340))
    strips = []
    for indexes in (row.tolist() for row in np.array_split(np.arange(len(images)), row_count)):
        aspects = np.array([images[index].width / images[index].height for index in indexes])
        if is_cropped:
            aspects = np.full(len(indexes), np.exp(np.log(aspects).mean()))
        edges = np.round(np.cumsum([0, *aspects]) * width / aspects.sum()).astype(int).tolist()
        strip = Image.new("RGB", (width, max(1, round(width / aspects.sum()))))
        for index, left, right in zip(indexes, edges, edges[1:], strict=False):
            strip.paste(ImageOps.fit(images[index], (max(1, right - left), strip.height)), (left, 0))
        strips.append(np.asarray(strip))
    pixels = np.concatenate(strips)
    return _compress_page(Image.fromarray(pixels.swapaxes(0, 1) if is_transposed else pixels), rng)


def render_scattered_prints(images: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """Scatter rotated prints, with or without white borders, so that neighbors may overlap."""
    print_size, column_count = rng.uniform(170, 340), _sample_column_count(len(images), rng)
    pitch, max_degrees = print_size * rng.uniform(0.85, 1.25), rng.choice([8, 25, 180])
    border_width = int(rng.choice([0, 0.03 * print_size]))
    width, height = (
        round((count + 0.8) * pitch) for count in (column_count, -(-len(images) // column_count))
    )
    page = _sample_background(rng).resize((width, height))
    for index in rng.permutation(len(images)).tolist():
        picture = resize_long_side(images[index], print_size * rng.uniform(0.8, 1))
        picture = ImageOps.expand(picture, border_width, "white").convert("RGBA")
        picture = picture.rotate(rng.uniform(-max_degrees, max_degrees), Image.Resampling.BICUBIC, True)
        y, x = (np.add(divmod(index, column_count), 0.9) + rng.uniform(-0.12, 0.12, 2)) * pitch
        page.paste(picture, (round(x - picture.width / 2), round(y - picture.height / 2)), picture)
    return _compress_page(page, rng)


def render_tall_page(images: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """Render a saved web page: a banner, an optional sidebar, and rows of pictures between paragraphs."""
    width, is_dark = int(rng.integers(500, 1300)), rng.random() < 0.25
    background = sample_muted_color(rng, 10, 50) if is_dark else sample_muted_color(rng, 240, 256)
    text_color, font = "white" if is_dark else "black", sample_font(rng, 12, 19)
    sidebar_width, gap = int(rng.choice([0, width // 6])), int(rng.integers(4, 30))
    left, content_width = sidebar_width + 30, width - sidebar_width - 60
    page = Image.new("RGB", (width, 800 * (len(images) + 1)), background)
    draw, top, remaining = ImageDraw.Draw(page), 110, list(images)
    if sidebar_width:
        draw.rectangle((0, 0, sidebar_width, page.height), sample_muted_color(rng))
    draw.rectangle((0, 0, width, 80), sample_muted_color(rng))
    draw.text((30, 20), sample_text(rng, 3), text_color, sample_font(rng, 24, 40))
    while remaining:
        count = int(rng.integers(1, max(2, content_width // 220 + 1)))
        size = int(min(content_width / count - gap, rng.uniform(160, 480)))
        row, remaining = [resize_long_side(image, size) for image in remaining[:count]], remaining[count:]
        for index, picture in enumerate(row):
            page.paste(picture, (left + index * (size + gap), top))
        if count == 1:  # text flows beside a single picture
            for y in range(top, top + row[0].height - 20, 24):
                draw.text((left + row[0].width + 20, y), sample_text(rng, 12), text_color, font)
        top += max(picture.height for picture in row) + gap
        for _ in range(rng.integers(0, 9)):
            draw.text((left, top), sample_text(rng, content_width // 55), text_color, font)
            top += round(1.45 * font.size)
        top += gap
    return _compress_page(page.crop((0, 0, width, top)), rng)


def _arrange_grid(
    pictures: Sequence[Image.Image], cell_size: int, rng: Generator, background: Image.Image, min_gap: float
) -> Image.Image:
    """`background` is stretched to the page, and `min_gap` is a fraction of `cell_size`."""
    column_count = _sample_column_count(len(pictures), rng)
    gap, font = round(cell_size * rng.uniform(min_gap, 0.3)), sample_font(rng, cell_size / 18, cell_size / 11)
    caption_height = round(1.8 * font.size) if rng.random() < 0.6 else 0
    pitch_x, pitch_y = cell_size + gap, cell_size + gap + caption_height
    page = background.resize(
        (column_count * pitch_x + gap, -(-len(pictures) // column_count) * pitch_y + gap)
    )
    draw, alignment = ImageDraw.Draw(page), rng.choice([0, 0.5])
    text_color = "black" if np.asarray(background).mean() > 110 else "white"
    for index, picture in enumerate(pictures):
        left, top = gap + index % column_count * pitch_x, gap + index // column_count * pitch_y
        x, y = (round(alignment * (cell_size - length)) for length in picture.size)
        page.paste(picture, (left + x, top + y))
        if caption_height:
            caption = f"{index + 1} {sample_text(rng, 2)}"[:16]
            draw.text((left, top + y + picture.height + 0.35 * font.size), caption, text_color, font)
    return page


def _sample_column_count(picture_count: int, rng: Generator) -> int:
    return max(1, round(math.sqrt(picture_count) * rng.uniform(0.7, 1.35)))


def _sample_background(rng: Generator) -> Image.Image:
    """Return a small image to stretch: white, black, a color, a gradient or a mottled texture."""
    color = np.array([(255, 255, 255), (0, 0, 0), *[sample_muted_color(rng)] * 3][style := rng.integers(5)])
    size, deviation = {3: (2, 25), 4: (150, 10)}.get(int(style), (1, 0))
    return clip_to_image(color + rng.normal(0, deviation, (size, size, 1)))


def _compress_page(page: Image.Image, rng: Generator) -> Image.Image:
    return compress_jpeg(page, int(rng.integers(50, 95))) if rng.random() < 0.7 else page


# The keys are the documented class names. Each function takes one or more RGB images.
PAGE_RENDERERS: dict[str, Callable[[Sequence[Image.Image], Generator], Image.Image]] = {
    "contact_sheet": render_contact_sheet,
    "faxed_sheet": render_faxed_sheet,
    "collage": render_collage,
    "scattered_prints": render_scattered_prints,
    "tall_page": render_tall_page,
}
