"""Simulated fax pages: letters with pictures, and cover sheets."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from qbli_faiss.evaluation.synthetic import transforms
from qbli_faiss.evaluation.synthetic.transforms import Binarization, Outline

PAGE_WIDTH, PAGE_HEIGHT = 1728, 2292  # Pixels; A4 at the fax resolution of 204 dpi.
_SAMPLE_TEXT = (
    "please confirm whether the museum holds this work dated circa collection ref Dear Curator "
    "enclosed is a copy of our photograph No. 1874 oil on canvas provenance unknown yours faithfully"
)
_WORDS = _SAMPLE_TEXT.split()
# The installed ones are used in addition to Pillow's default font.
_FONT_NAMES = (
    *("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "DejaVuSans-Bold", "FreeMono", "FreeSerifItalic"),
    *("LiberationSerif-Regular", "LiberationSans-Regular", "LiberationSerif-Bold", "Arial", "Courier New"),
)
_LETTER_BINARIZATIONS: tuple[Binarization, ...] = ("threshold", "threshold", "diffusion", "ordered")

type _Box = tuple[int, int, int, int]  # Left, top, right, bottom.


@cache
def _load_fonts() -> list[FreeTypeFont]:
    fonts = [ImageFont.load_default(10)]
    for name in _FONT_NAMES:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(f"{name}.ttf"))
    return [font for font in fonts if isinstance(font, FreeTypeFont)]


def sample_font(rng: Generator, min_size: float, max_size: float) -> FreeTypeFont:
    """Return a random installed font at a random size, in pixels."""
    fonts = _load_fonts()
    font = fonts[rng.integers(len(fonts))]
    return font.font_variant(size=max(1, round(rng.uniform(min_size, max_size))))


def sample_text(rng: Generator, word_count: int) -> str:
    """Return `word_count` random words, separated by spaces."""
    return " ".join(rng.choice(_WORDS, word_count))


def render_simple_page(image: Image.Image, rng: Generator) -> tuple[Image.Image, list[Outline]]:
    """Render a received fax with a header, up to seven lines of text, `image` and a caption.

    Returns:
        The page in mode 1 with `info["dpi"]` set, and the outline of the picture in square pixels.
    """
    page, draw = _create_page(rng)
    font, line_count = ImageFont.load_default(34), int(rng.integers(0, 8))
    for line_index in range(line_count):
        draw.text((150, 180 + 50 * line_index), sample_text(rng, 10), 0, font)
    long_side = int(rng.integers(600, 1300))
    picture = transforms.binarize_image(
        image, rng, long_side, "diffusion" if rng.random() < 0.4 else "threshold"
    )
    x = int(rng.integers(100, 1628 - picture.width))
    y = int(rng.integers(260 + 50 * line_count, 2100 - picture.height))
    page.paste(picture, (x, y))
    draw.text((x, y + picture.height + int(rng.integers(30, 80))), sample_text(rng, 4), 0, font)
    return _transmit_page(page, [transforms.get_corners(picture, x, y)], rng)


def render_letter(images: Sequence[Image.Image], rng: Generator) -> tuple[Image.Image, list[Outline]]:
    """Render a received fax with a letterhead and text that wraps around up to four RGB `images`.

    Returns:
        The page in mode 1 with `info["dpi"]` set, and the outline of each picture in square pixels.
        Without images, the page is a cover sheet.
    """
    page, draw = _create_page(rng)
    body_top = _draw_letterhead(draw, rng)
    font = sample_font(rng, 24, 42)
    binarization = _LETTER_BINARIZATIONS[rng.integers(len(_LETTER_BINARIZATIONS))]
    outlines, occupied_boxes = [], []
    cells = _compute_grid_cells(len(images), body_top, rng)
    for image, (left, top, right, bottom) in zip(images, cells, strict=False):
        max_long_side = min((right - left) / image.width, (bottom - top) / image.height) * max(image.size)
        long_side = min(max_long_side, 1300) * rng.uniform(0.45 if len(images) == 1 else 0.75, 1)
        picture = transforms.binarize_image(image, rng, long_side, binarization)
        x = int(rng.integers(left, right - picture.width + 1))
        y = int(rng.integers(top, bottom - picture.height + 1))
        page.paste(picture, (x, y))
        outlines.append(transforms.get_corners(picture, x, y))
        margin, end_x, end_y = int(rng.integers(20, 70)), x + picture.width, y + picture.height
        if rng.random() < 0.15:
            padding = margin // 2
            draw.rectangle((x - padding, y - padding, end_x + padding, end_y + padding), None, 0, 3)
        draw.text((x, end_y + margin), "Fig. " + sample_text(rng, 2), 0, font)
        occupied_boxes.append((x - margin, y - margin, end_x + margin, end_y + margin + 60))
    _draw_body_text(draw, rng, font, body_top, occupied_boxes)
    if rng.random() < 0.2:  # A black band, where the scan extends beyond the paper.
        draw.rectangle((PAGE_WIDTH - int(rng.integers(8, 40)), 0, PAGE_WIDTH, PAGE_HEIGHT), 0)
    return _transmit_page(page, outlines, rng)


def _create_page(rng: Generator) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    page = Image.new("L", (PAGE_WIDTH, PAGE_HEIGHT), 255)
    draw = ImageDraw.Draw(page)
    header = f"04/01 10:{rng.integers(10, 60)}  FROM 555 0100      P.01/01"
    draw.text((60, 30), header, 0, ImageFont.load_default(34))
    return page, draw


def _transmit_page(
    page: Image.Image, outlines: list[Outline], rng: Generator
) -> tuple[Image.Image, list[Outline]]:
    """Simulate transmission at standard or fine resolution, occasionally rotated by 180 degrees."""
    if rng.random() < 0.15:
        page, outlines = page.rotate(180), [np.subtract(page.size, outline) for outline in outlines]
    vertical_dpi = int(rng.choice([98, 196]))
    page, outlines = transforms.add_fax_artifacts(page, outlines, rng, max_skew_degrees=3)
    page = page.resize((PAGE_WIDTH, PAGE_HEIGHT * vertical_dpi // 204), Image.Resampling.NEAREST)
    page.info["dpi"] = (204, vertical_dpi)
    return page, outlines


def _draw_letterhead(draw: ImageDraw.ImageDraw, rng: Generator) -> int:
    """Return the y coordinate at which the body starts."""
    style = ("none", "banner", "logo", "text")[rng.integers(4)]
    if style == "none":
        return 160
    if style == "banner":
        draw.rectangle((120, 120, PAGE_WIDTH - 120, 250), 0)
    elif style == "logo":
        draw.regular_polygon((PAGE_WIDTH - 260, 190, 70), int(rng.integers(3, 9)), fill=0)
    draw.text(
        (160, 135), sample_text(rng, 2).upper(), 255 if style == "banner" else 0, sample_font(rng, 50, 90)
    )
    draw.line((120, 280, PAGE_WIDTH - 120, 280), 0, int(rng.integers(2, 8)))
    return 350


def _compute_grid_cells(image_count: int, top: int, rng: Generator) -> list[_Box]:
    column_count = 1 if image_count < 2 or (image_count == 2 and rng.random() < 0.5) else 2
    row_count = max(1, -(-image_count // column_count))
    width, height = (PAGE_WIDTH - 160) // column_count, (PAGE_HEIGHT - 80 - top) // row_count
    origins = [
        (120 + column * width, top + row * height)
        for row in range(row_count)
        for column in range(column_count)
    ]
    return [(x, y, x + width - 80, y + height - 150) for x, y in origins]


def _draw_body_text(
    draw: ImageDraw.ImageDraw, rng: Generator, font: FreeTypeFont, body_top: int, occupied_boxes: list[_Box]
) -> None:
    line_height = round(font.size * rng.uniform(1.2, 1.9))
    for y in range(body_top, int(rng.integers(body_top + 200, PAGE_HEIGHT - 100)), line_height):
        if rng.random() < 0.15:
            continue
        x = 130.0
        line_end = PAGE_WIDTH - 130 if rng.random() < 0.8 else rng.integers(400, PAGE_WIDTH - 130)
        for word in rng.choice(_WORDS, 30):
            word_end = x + font.getlength(word + " ")
            is_unoccupied = all(
                word_end < left or x > right or y + font.size * 1.2 < top or y > bottom
                for left, top, right, bottom in occupied_boxes
            )
            if word_end < line_end and is_unoccupied:
                draw.text((x, y), word, 0, font)
            x = word_end
