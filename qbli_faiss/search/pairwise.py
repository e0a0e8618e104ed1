"""Comparison of two images: an `auto` search for one of them, in a snapshot that holds only the other."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qbli_faiss.features.extraction import extract_columns
from qbli_faiss.geometry.quadrilateral import (
    Quadrilateral,
    fit_region_homography,
    get_exif_orientation,
    project_box,
    round_corners,
)
from qbli_faiss.imaging import ImageLike, Picture, get_display_name
from qbli_faiss.imaging.blank_pages import is_blank
from qbli_faiss.imaging.decoder import decode_layers
from qbli_faiss.imaging.transparency import GRAY, change_background, reveal_content
from qbli_faiss.ingest.worker import fetch_image
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.results import Difference, ImageComparison, Verdict
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.models.settings import KEYPOINTS, Settings
from qbli_faiss.schema import build_columns, get_extractor_versions, serialize_settings
from qbli_faiss.search.auto import search_page
from qbli_faiss.search.page_results import merge_page_results
from qbli_faiss.search.preprocessing import QUERY_DECODE_SIZE, QueryPage
from qbli_faiss.storage.memory_snapshot import MemorySnapshot
from qbli_faiss.verification.candidate import EntryFeatures

_SETTINGS = Settings(methods=(KEYPOINTS,))
_VERDICTS_BY_STRENGTH = (Verdict.DIFFERENT, Verdict.POSSIBLE, Verdict.VARIANT, Verdict.EDITED, Verdict.SAME)


@dataclass(frozen=True)
class ComparedImage:
    """One side of a comparison.

    Attributes:
        name: Identifies the image in error messages.
        content: The input, in a form that can be decoded repeatedly.
        picture: Its first page, from `decode_layers` and `reveal_content`.
    """

    name: str
    content: ImageLike
    picture: Picture

    @cached_property
    def color_picture(self) -> Picture:
        """The first page in mode RGB."""
        image = self.picture.color_image or self.picture.image
        return Picture(image.convert("RGB"), self.picture.size, self.picture.page)

    @cached_property
    def snapshot(self) -> MemorySnapshot:
        """A snapshot whose only entry is the first page."""
        (width, height), values = next(extract_columns(self.content, self.name, _SETTINGS))
        return MemorySnapshot(
            [(Entry(self.name, {}, width=width, height=height), values)],
            serialize_settings(_SETTINGS),
            build_columns(_SETTINGS),
            get_extractor_versions(_SETTINGS).items(),
        )


def compare_images(a: ImageLike, b: ImageLike) -> ImageComparison:
    """Compare the first pages of two images, without a collection and without writing to disk.

    Identical images are `same`, even if they are blank. A blank image is `different` from any other.

    Args:
        a: The reference: a path, bytes, a binary file, a Pillow image or an array.
        b: The suspected copy, of any of those types. It is also recognized if `a` is the copy.

    Returns:
        The verdict. `region` and `differences` are in 0..1 of `a`, and `corners` are in pixels of `b`.

    Raises:
        ImageError: An image cannot be decoded. The message starts with "image a" or "image b".
    """
    return compare_loaded_images(load_compared_image(a, "a"), load_compared_image(b, "b"))


def load_compared_image(image: ImageLike, parameter_name: str, file_name: str | None = None) -> ComparedImage:
    """Read and decode `image`, or raise an `ImageError` that has `parameter_name` and the file's name."""
    name = f"image {parameter_name} ({file_name or get_display_name(image)})"
    content = fetch_image(image, name)
    return ComparedImage(name, content, reveal_content(next(decode_layers(content, QUERY_DECODE_SIZE, name))))


def compare_loaded_images(a: ComparedImage, b: ComparedImage) -> ImageComparison:
    """Like `compare_images`, for results of `load_compared_image`."""
    if _has_identical_pixels(a.color_picture, b.color_picture) and _has_compatible_alpha(
        a.picture, b.picture
    ):
        width, height = map(float, b.picture.size)
        corners = (0.0, 0.0), (width, 0.0), (width, height), (0.0, height)
        return ImageComparison(Verdict.SAME, 1.0, corners, (), (0.0, 0.0, 1.0, 1.0), 1, False)
    if is_blank(a.picture) or is_blank(b.picture):
        return ImageComparison(Verdict.DIFFERENT, 0.0)
    forward = _search_reference(a, b)
    # Only the better image predicts the worse, so differences from a degraded `a` may be its own artifacts.
    if forward.verdict is Verdict.SAME or (forward.match and not _has_higher_fidelity(b, a)):
        return forward
    reverse = _invert_comparison(_search_reference(b, a), a.picture.size, b.picture.size)
    return max(forward, reverse, key=_get_strength)


def _has_identical_pixels(first: Picture, second: Picture) -> bool:
    """`Image.__eq__` is unsuitable, because it also compares the metadata."""
    return first.size == second.size and np.array_equal(np.asarray(first.image), np.asarray(second.image))


def _has_compatible_alpha(first: Picture, second: Picture) -> bool:
    return first.alpha is None or second.alpha is None or first.alpha.tobytes() == second.alpha.tobytes()


def _get_strength(comparison: ImageComparison) -> int:
    return _VERDICTS_BY_STRENGTH.index(comparison.verdict)


def _search_reference(reference: ComparedImage, query: ComparedImage) -> ImageComparison:
    """If both images have transparency, a background can hide a difference, so gray is tried too."""
    pictures = [query.picture]
    if reference.picture.alpha is not None and query.picture.alpha is not None:
        pictures.append(change_background(query.picture, GRAY))
    comparisons = [_search_picture(reference, picture) for picture in pictures if not is_blank(picture)]
    return min(comparisons, key=_get_strength)


def _search_picture(reference: ComparedImage, picture: Picture) -> ImageComparison:
    page_result = search_page(QueryPage.from_picture(picture), SearchOptions(1), reference.snapshot)
    hit = next(iter(merge_page_results([page_result])), None)
    if hit is None or hit.verdict is None or hit.score is None:
        return ImageComparison(Verdict.DIFFERENT, 0.0)
    if hit.verdict is Verdict.DIFFERENT:  # Its geometry is that of a rejected candidate.
        return ImageComparison(hit.verdict, hit.score)
    return ImageComparison(
        hit.verdict, hit.score, hit.corners, hit.differences, hit.region, hit.orientation, hit.negative
    )


def _has_higher_fidelity(image: ComparedImage, other: ComparedImage) -> bool:
    return EntryFeatures(image.snapshot, 0).fidelity > EntryFeatures(other.snapshot, 0).fidelity


def _invert_comparison(
    comparison: ImageComparison, query_size: tuple[int, int], reference_size: tuple[int, int]
) -> ImageComparison:
    """Exchange the roles of the query and the reference. The sizes are in pixels, before the exchange."""
    if comparison.region is None or comparison.corners is None:
        return comparison
    to_query = fit_region_homography(comparison.region, np.divide(comparison.corners, query_size).tolist())
    region = _compute_clipped_box(project_box(to_query, comparison.region))
    corners = np.asarray(project_box(np.linalg.inv(to_query), region) * reference_size, np.float32)
    return replace(
        comparison,
        corners=round_corners(corners),
        differences=tuple(
            Difference(difference.kind, _compute_clipped_box(project_box(to_query, difference.region)))
            for difference in comparison.differences
        ),
        region=region,
        orientation=get_exif_orientation(corners),
    )


def _compute_clipped_box(corners: Quadrilateral) -> tuple[float, ...]:
    """Return the bounding box of `corners`, clipped to the unit square."""
    box = np.concatenate([corners.min(0), corners.max(0)]).clip(0, 1)
    return tuple(round(value, 4) for value in box.tolist())
