"""The pictures of a query with their hits, and their reading order."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from qbli_faiss.geometry.quadrilateral import project_corners
from qbli_faiss.models.results import SeenPicture
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.detections import Detection, build_hits
from qbli_faiss.search.page_results import PictureHits
from qbli_faiss.search.postprocessing import select_hits


def build_picture_hits(context: PageContext, detection: Detection, options: SearchOptions) -> PictureHits:
    """Return the result for `detection`, which no longer references `context`."""
    corners = context.page.to_page_coordinates(project_corners(detection.homography))
    return PictureHits(
        SeenPicture(context.page.page, corners, detection.is_found, detection.is_ambiguous),
        select_hits(partial(build_hits, context, detection), options),
    )


def sort_in_reading_order(pictures: Iterable[PictureHits]) -> list[PictureHits]:
    """Sort the pictures of one page by row from the top, and within a row from the left.

    A row grows from its topmost picture to each one that shares half of the smaller height with the member
    that is horizontally nearest, so it follows a skewed page.
    """
    remaining = sorted(
        ((_Bounds.from_picture(item.picture), item) for item in pictures), key=lambda p: p[0].top
    )
    ordered: list[PictureHits] = []
    while remaining:
        row, others = [remaining[0]], list[tuple[_Bounds, PictureHits]]()
        for bounds, item in sorted(
            remaining[1:], key=lambda p: (abs(p[0].center - row[0][0].center), p[0].top)
        ):
            nearest = min(
                (member for member, _ in row), key=lambda member: abs(member.center - bounds.center)
            )
            (row if bounds.is_beside(nearest) else others).append((bounds, item))
        ordered += [item for _, item in sorted(row, key=lambda pair: pair[0].center)]
        remaining = sorted(others, key=lambda pair: pair[0].top)
    return ordered


class _Bounds(NamedTuple):
    center: float  # horizontal
    top: float
    bottom: float

    @classmethod
    def from_picture(cls, picture: SeenPicture) -> _Bounds:
        xs, ys = zip(*picture.corners, strict=True)
        return cls(sum(xs) / len(xs), min(ys), max(ys))

    def is_beside(self, other: _Bounds) -> bool:
        overlap = min(self.bottom, other.bottom) - max(self.top, other.top)
        return overlap > 0.5 * min(self.bottom - self.top, other.bottom - other.top)
