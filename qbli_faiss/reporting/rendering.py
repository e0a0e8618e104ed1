"""Template loading, data URLs and overlays for reports."""

import base64
import io
import json
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageDraw
lazy import jinja2

from qbli_faiss.collection import Collection
from qbli_faiss.errors import ArgumentError, QbliError
from qbli_faiss.imaging import Picture
from qbli_faiss.models.results import Difference, SeenPicture

FOUND_COLOR = "#15803d"
NOT_FOUND_COLOR = "#b45309"
REVIEW_COLOR = "#1d4ed8"
DIFFERENCE_COLOR = "#e11d48"
ENTRY_PREVIEW_SIZE = 200  # Long side of an entry's preview, in pixels.


def validate_report_path(path: Path, suffixes: Sequence[str]) -> str:
    """Return the lowercase suffix of `path`. Call this before the work, so that a bad path loses no results.

    Raises:
        ArgumentError: The suffix is not in `suffixes`, or the parent directory does not exist.
    """
    suffix = path.suffix.lower()
    if suffix not in suffixes:
        raise ArgumentError(f"{path}: the report suffix must be {' or '.join(suffixes)}, not {path.suffix!r}")
    if not path.parent.is_dir():
        raise ArgumentError(f"{path}: the directory {path.parent} does not exist")
    return suffix


def format_value(value: object) -> str:
    """Return a string unchanged, None as an empty string, and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def format_csv_cell(value: object) -> str:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    text = format_value(value)
    has_formula_prefix = text.lstrip().startswith(tuple("=+-@")) or text.startswith(("\t", "\r"))
    return "'" + text if isinstance(value, str) and has_formula_prefix else text


def load_template(name: str) -> jinja2.Template:
    """Load an autoescaped template from `templates/`. An undefined variable raises at render time."""
    return _get_environment().get_template(name)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qbli_faiss.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        found_color=FOUND_COLOR, not_found_color=NOT_FOUND_COLOR, review_color=REVIEW_COLOR
    )
    return environment


def encode_jpeg(image: Image.Image) -> bytes:
    """Encode `image` as JPEG without metadata. By default, Pillow copies the comment of the original."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75, comment=b"")
    return buffer.getvalue()


def encode_data_url(image: Image.Image) -> str:
    """Encode `image` as a JPEG `data:` URL."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image)).decode()


def load_preview_url(
    collection: Collection,
    entry_id: str,
    differences: Sequence[Difference] = (),
    max_side: int = ENTRY_PREVIEW_SIZE,
) -> str | None:
    """Return an entry's preview as a data URL, or None if it has only signatures or has been removed."""
    try:
        return encode_data_url(draw_differences(collection.preview(entry_id, max_side), differences))
    except QbliError:
        return None


def draw_differences(image: Image.Image, differences: Iterable[Difference]) -> Image.Image:
    """Return an RGB copy of an entry's `image`, with the region of each difference outlined."""
    image = image.convert("RGB")
    draw, line_width = ImageDraw.Draw(image), 2 + max(image.size) // 400
    for difference in differences:
        box = [value * (length - 1) for value, length in zip(difference.region, image.size * 2, strict=True)]
        draw.rectangle(box, outline="white", width=line_width + 1)  # Visible on any background.
        draw.rectangle(box, outline=DIFFERENCE_COLOR, width=line_width)
    return image


def draw_outlines(
    page: Picture, pictures: Iterable[SeenPicture], max_side: int, labels: Iterable[object] = ()
) -> Image.Image:
    """Return `page` in RGB, at most `max_side` pixels a side, with each picture outlined by its status."""
    image = page.scaled(max_side).convert("RGB")
    draw, scale = ImageDraw.Draw(image), image.width / page.size[0]
    for picture, label in zip_longest(pictures, labels):
        points = [(x * scale, y * scale) for x, y in picture.corners]
        color = REVIEW_COLOR if picture.ambiguous else FOUND_COLOR if picture.found else NOT_FOUND_COLOR
        draw.polygon(points, outline=color, width=1 + max(image.size) // 160)
        if label is not None:
            left, top = (max(0, min(values)) + 5 for values in zip(*points, strict=True))
            draw.text((left, top), str(label), color, font_size=16, stroke_width=2, stroke_fill="white")
    return image
