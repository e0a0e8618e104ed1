"""Families of distinct items that share a design.

Each generator takes a photograph, a `design` generator that is seeded identically for all members, and a
`member` generator with the member's `index`.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from qbli_faiss.evaluation.synthetic.documents import sample_font, sample_text
from qbli_faiss.evaluation.synthetic.edits import rotate_hue, sample_color
from qbli_faiss.evaluation.synthetic.transforms import clip_to_image, resize_long_side, sample_muted_color


def _pick_label(design: Generator, index: int, labels: str) -> str:
    return str(design.permutation(labels.split())[index])


def _draw_colorway(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    """A patterned fabric in another hue."""
    fabric = ImageOps.colorize(
        ImageOps.autocontrast(photo.convert("L")), (20, 20, 70), (250, 235, 200), (200, 60, 50)
    )
    return rotate_hue(Image.blend(photo, fabric, design.uniform(0.5, 1)), design.random() + index / 5)


def _draw_product_color(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    """One object of a scene in another color."""
    mask, (x, y) = Image.new("L", photo.size), design.uniform(0.3, 0.7, 2) * photo.size
    circle = (x, y, min(photo.size) * design.uniform(0.12, 0.35))
    ImageDraw.Draw(mask).regular_polygon(circle, int(design.integers(4, 9)), fill=255)
    painted = ImageOps.colorize(photo.convert("L"), (50, 10, 10), (255, 170, 160), (200, 40, 40))
    return Image.composite(rotate_hue(painted, design.random() + index / 5), photo, mask)


def _draw_package(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    image = Image.new("RGB", (400, 520), "white")
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((40, 30, 360, 490), 20, sample_color(design))
    image.paste(ImageOps.fit(photo, (280, 250)), (60, 130))
    draw.text((200, 80), sample_text(design, 1).upper(), "white", sample_font(design, 36, 50), "mm")
    x = design.uniform(130, 270)
    draw.rounded_rectangle((x - 70, 410, x + 70, 465), 10, "white")
    label = _pick_label(design, index, "100g 250g 300g 400g 500g 750g 1kg 2kg")
    draw.text((x, 438), label, "black", sample_font(design, 22, 40), "mm")
    return image


def _draw_stamp(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    ink, paper = tuple(design.integers(0, 130, 3).tolist()), sample_muted_color(design, 225, 250)
    image = Image.new("RGB", (360, 430), paper)
    image.paste(ImageOps.colorize(ImageOps.fit(photo, (290, 290)).convert("L"), ink, paper), (35, 35))
    draw = ImageDraw.Draw(image)
    draw.rectangle((25, 25, 335, 405), None, ink, 4)
    for offset in range(0, 440, 24):
        for center in ((offset, 0), (offset, 430), (0, offset), (360, offset)):
            draw.circle(center, 7, "black")
    draw.text((45, 365), "POSTAGE", ink, sample_font(design, 24, 32), "lm")
    draw.text(
        (320, 365),
        _pick_label(design, index, "1c 2c 3c 5c 8c 10c 25c 50c"),
        ink,
        sample_font(design, 30, 52),
        "rm",
    )
    return image


def _draw_coin(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    """A relief under raking light, so the year has low contrast."""
    relief, disk = Image.new("L", (400, 400), 100), Image.new("L", (400, 400))
    relief.paste(ImageOps.fit(photo, (200, 200)).convert("L"), (100, 85))
    draw = ImageDraw.Draw(relief)
    draw.circle((200, 200), 180, None, 200, 8)
    draw.text((200, 60), "LIBERTY", 190, sample_font(design, 26, 32), "mm")
    year = 1900 + design.integers(90) + index * design.choice([1, 3, 7])
    draw.text((200, 325), str(year), 200, sample_font(design, 36, 50), "mm", stroke_width=1)
    heights = np.asarray(relief.filter(ImageFilter.GaussianBlur(1.5)), float)
    shading = 0.75 + (sum(np.gradient(heights)) * design.uniform(1.2, 2.5) + 0.15 * (heights - 100)) / 255
    metal = clip_to_image(
        shading[..., None] * [(215, 215, 220), (220, 180, 90), (205, 130, 90)][design.integers(3)]
    )
    ImageDraw.Draw(disk).circle((200, 200), 186, 255)
    return Image.composite(metal, Image.new("RGB", disk.size, str(design.choice(["white", "black"]))), disk)


def _draw_form(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    image, font = Image.new("RGB", (600, 840), "white"), sample_font(design, 14, 22)
    draw, row_height = ImageDraw.Draw(image), int(design.integers(50, 90))
    draw.text((50, 50), sample_text(design, 2).upper(), "black", sample_font(design, 28, 40))
    for top in range(130, 790 - row_height, row_height):
        draw.rectangle((45, top, 555, top + row_height), None, "black", 2)
        draw.text((55, top + 8), sample_text(design, 1), "black", font)
        source = member if top == 130 or design.random() < 0.5 else design
        draw.text((200, top + 20), sample_text(source, int(source.integers(1, 4))), (10, 20, 90), font)
    return image


def _draw_card(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    image = Image.new("RGB", (370, 515), sample_color(design))
    image.paste(
        Image.blend(ImageOps.fit(photo, (340, 485)), Image.new("RGB", (340, 485), "white"), 0.7), (15, 15)
    )
    artwork = ImageOps.fit(photo, (310, 200), centering=tuple(member.random(2)), bleed=0.04 * index)
    image.paste(ImageOps.mirror(artwork) if index % 2 else artwork, (30, 65))
    draw, font = ImageDraw.Draw(image), sample_font(design, 18, 24)
    draw.rectangle((28, 63, 342, 267), None, "gray", 3)
    for top, source in ((30, member), (300, member), (350, design), (400, design), (460, design)):
        draw.text((35, top), sample_text(source, 3)[:24], "black", font)
    return image


def _draw_icon(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    image, size = Image.new("RGB", (256, 256), "white"), int(design.choice([64, 96, 128, 256]))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle(
        (14, 14, 242, 242), int(design.integers(10, 110)), tuple(design.integers(0, 170, 3).tolist())
    )
    glyph = _pick_label(design, index, "B C D E F G H K O P Q R S 3 5 6 8 9")
    draw.text(
        (128, 128), glyph, "white", sample_font(design, 90, 170), "mm", stroke_width=int(design.integers(5))
    )
    return image.resize((size, size))


def _draw_frame(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    """A frame of a sequence: one subject moves."""
    image, size = photo.copy(), round(min(photo.size) * design.uniform(0.18, 0.4))
    subject, mask = (
        ImageOps.autocontrast(ImageOps.flip(photo)).resize((size, size)),
        Image.new("L", (size, size)),
    )
    ImageDraw.Draw(mask).ellipse((size / 5, 0, size * 4 / 5, size), 255)
    x, y = design.uniform(0.1, 0.4, 2) * photo.size + index * design.uniform(0.025, 0.06, 2) * photo.size
    image.paste(subject, (round(x), round(y)), mask)
    return image


def _draw_chart(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    image, color, font = (
        Image.new("RGB", (520, 380), "white"),
        sample_muted_color(design, 20, 170),
        sample_font(design, 12, 16),
    )
    draw = ImageDraw.Draw(image)
    draw.text((260, 25), sample_text(design, 3), "black", sample_font(design, 18, 24), "mm")
    for y in range(60, 341, 56):
        draw.line((50, y, 500, y), "gray")
        draw.text((42, y), str(340 - y), "black", font, "rm")
    for left in range(70, 480, 54):
        height = design.uniform(60, 230) + member.uniform(-45, 45) * (left == 70 or design.random() < 0.5)
        draw.rectangle((left, 340 - height, left + 36, 340), color)
    return image


def _draw_poster(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    """A volume of a series: another title over the same photograph."""
    image = resize_long_side(photo, 480)
    title = "Vol. " + _pick_label(design, index, "One Two Three Four Five Six Seven")
    position, font = tuple(design.uniform([0.35, 0.1], [0.65, 0.9]) * image.size), sample_font(design, 26, 50)
    ImageDraw.Draw(image).text(position, title, "white", font, "mm", stroke_width=2, stroke_fill="black")
    return image


def _draw_banknote(photo: Image.Image, design: Generator, member: Generator, index: int) -> Image.Image:
    ink = tuple(design.integers(0, 120, 3).tolist())
    image = ImageOps.colorize(ImageOps.fit(photo, (560, 260)).convert("L"), ink, (240, 235, 215))
    draw, x, y = ImageDraw.Draw(image), design.uniform(130, 430), int(design.choice([40, 220]))
    draw.rectangle((8, 8, 552, 252), None, ink, 5)
    draw.rectangle((x - 100, y - 20, x + 100, y + 20), (240, 235, 215))
    draw.text((x, y), f"AB {member.integers(10**5, 10**6)}", (150, 20, 20), sample_font(design, 22, 30), "mm")
    return image


FAMILIES: dict[str, Callable[[Image.Image, Generator, Generator, int], Image.Image]] = {
    "colorway": _draw_colorway,
    "product_color": _draw_product_color,
    "package": _draw_package,
    "stamp": _draw_stamp,
    "coin": _draw_coin,
    "form": _draw_form,
    "card": _draw_card,
    "icon": _draw_icon,
    "frame": _draw_frame,
    "chart": _draw_chart,
    "poster": _draw_poster,
    "banknote": _draw_banknote,
}
COLOR_FAMILIES = ("colorway", "product_color")  # whose members differ only in color


def make_family(kind: str, photo: Image.Image, seed: int, member_count: int = 4) -> list[Image.Image]:
    """Return up to five members of a family of one of the kinds in `FAMILIES`, based on an RGB `photo`."""
    return [
        FAMILIES[kind](photo, np.random.default_rng(seed), np.random.default_rng([seed, index + 1]), index)
        for index in range(member_count)
    ]
