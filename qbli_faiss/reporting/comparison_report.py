"""The self-contained HTML report of a comparison of two images."""

from pathlib import Path

from PIL import Image

from qbli_faiss.models.results import ImageComparison
from qbli_faiss.reporting.aligned_pair import render_aligned_pair
from qbli_faiss.reporting.rendering import encode_data_url, load_template
from qbli_faiss.search.pairwise import ComparedImage

_IMAGE_SIZE = 580  # Long side, in pixels.


def write_comparison_report(
    path: Path, a: ComparedImage, b: ComparedImage, comparison: ImageComparison
) -> None:
    """Write `a`, and `b` aligned with it, to the HTML file `path`."""
    images = render_aligned_pair(a.color_picture.scaled(_IMAGE_SIZE), b.color_picture, comparison)
    html = load_template("comparison_report.html").render(
        comparison=comparison,
        names=(a.name, b.name),
        image_urls=list(map(encode_data_url, images)),
        blend_url=encode_data_url(Image.blend(*images, 0.5)) if comparison.corners else None,
        unaligned_url=encode_data_url(b.color_picture.scaled(_IMAGE_SIZE)),
    )
    path.write_text(html, "utf-8", "backslashreplace")
