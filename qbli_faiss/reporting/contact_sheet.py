"""Contact sheets: a query and its hits in one image."""

from collections.abc import Sequence
from pathlib import PurePath

from PIL import Image, ImageDraw, ImageFont, ImageOps

from qbli_faiss.collection import Collection
from qbli_faiss.imaging import decode
from qbli_faiss.models.results import SearchResult
from qbli_faiss.reporting.rendering import draw_outlines

# Layout, in pixels.
_CELL_SIZE = 260
_MARGIN = 16
_CAPTION_HEIGHT = 52

_TEXT_COLOR = "#1f2937"
_BACKGROUND_COLOR = "#e5e7eb"


def draw_search_result(query: Image.Image, result: SearchResult, collection: Collection) -> Image.Image:
    """Draw the demo's simulated fax, followed by the preview, rank and score of each verified hit."""
    query_page = next(decode(query, side=1024))
    cells = [(draw_outlines(query_page, result.pictures, 2 * _CELL_SIZE), "Simulated fax")]
    for rank, hit in enumerate(result, 1):
        status = "match" if hit.match else "no match"
        caption = f"{rank}. {PurePath(hit.id).name:.26}\n{status}, score {hit.score:.2f}"
        cells.append((collection.preview(hit.id), caption))
    return draw_contact_sheet(cells)


def draw_contact_sheet(cells: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Draw (image, caption) pairs in one row. A caption can have two lines."""
    column_width = _CELL_SIZE + _MARGIN
    size = (_MARGIN + len(cells) * column_width, _CELL_SIZE + _CAPTION_HEIGHT + 2 * _MARGIN)
    sheet = Image.new("RGB", size, _BACKGROUND_COLOR)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(17)
    for index, (image, caption) in enumerate(cells):
        left = _MARGIN + index * column_width
        padded = ImageOps.pad(
            image.convert("RGB"), (_CELL_SIZE, _CELL_SIZE), Image.Resampling.LANCZOS, _BACKGROUND_COLOR
        )
        sheet.paste(padded, (left, _MARGIN))
        caption_anchor = (left + _CELL_SIZE / 2, _MARGIN + _CELL_SIZE + 10)
        draw.multiline_text(caption_anchor, caption, _TEXT_COLOR, font, "ma", align="center")
    return sheet
