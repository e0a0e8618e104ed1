"""Draw the stages of one search into the PNG file that the argument names."""

import sys
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw

from qbli_faiss import Collection
from qbli_faiss.evaluation.datasets import list_sample_images
from qbli_faiss.evaluation.synthetic.documents import render_letter
from qbli_faiss.geometry.pyramid import warp_region
from qbli_faiss.geometry.quadrilateral import project_corners
from qbli_faiss.imaging.blank_pages import decode_query_pages
from qbli_faiss.reporting.contact_sheet import draw_contact_sheet
from qbli_faiss.search.cascade import SearchCascade
from qbli_faiss.search.config import CascadeConfig
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.preprocessing import QUERY_DECODE_SIZE, QueryPage
from qbli_faiss.verification.alignment import match_histogram


def draw_regions(pixels, homographies, color):
    image = Image.fromarray(pixels).convert("RGB")
    for homography in homographies:
        ImageDraw.Draw(image).polygon(project_corners(homography).ravel().tolist(), outline=color, width=5)
    return image


def draw_stages(page, snapshot):
    context = PageContext(snapshot, page)
    SearchCascade(context, CascadeConfig()).run_stages()
    best = min(context.results, key=lambda result: result.sort_key)
    entry, box_index, homography, is_negative, *_ = best.candidate
    thumbnail = warp_region(entry.pyramid, entry.boxes[box_index], 128)[0]
    patch, valid_mask = warp_region(context.pyramid, homography, 128)
    squares = (thumbnail, match_histogram(thumbnail, patch, valid_mask, is_negative, 4), patch)
    retrieved, matched, aligned = (Image.fromarray(square.astype(np.uint8)) for square in squares)
    proposals = draw_regions(page.grayscale_image, context.proposals.probable_pictures, "#b45309")
    return [
        (proposals, "1. Proposals on a\nsimulated fax"),
        (retrieved, "2. A retrieved\nthumbnail"),
        (matched, "3. The same, with the\nproposal's histogram"),
        (aligned, "4. The proposal,\naligned to it"),
        (draw_regions(page.grayscale_image, [homography], "#15803d"), f"5. A match,\nscore {best.score:.2f}"),
    ]


def main():
    paths = {path.stem: path for path in list_sample_images()}
    letter, _ = render_letter([Image.open(paths["astronaut"])], np.random.default_rng(11))
    page = QueryPage.from_picture(next(decode_query_pages(letter, QUERY_DECODE_SIZE)))
    with TemporaryDirectory() as directory, Collection.create(directory) as collection:
        collection.add_many(paths.values())
        cells = collection._store.read(partial(draw_stages, page))
    draw_contact_sheet(cells).quantize(128).save(sys.argv[1], optimize=True)


if __name__ == "__main__":
    main()
