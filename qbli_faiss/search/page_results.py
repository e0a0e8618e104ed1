"""The result of one page of a query, and the merge of those into a `SearchResult`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from qbli_faiss.models.results import Hit, SearchResult, SeenPicture
from qbli_faiss.storage.protocols import SnapshotReader


class PictureHits(NamedTuple):
    """A picture and its hits, whose `picture` is 0 until the pictures are numbered."""

    picture: SeenPicture
    hits: list[Hit]


class PageResult(NamedTuple):
    """The pictures of one page, in reading order."""

    pictures: Sequence[PictureHits]
    is_text_only: bool = False  # a cover sheet counts as a picture only if there is no other
    is_truncated: bool = False
    missing_shards: tuple[int, ...] = ()


type PageSearch = Callable[[SnapshotReader], PageResult]


def merge_page_results(pages: Sequence[PageResult], *, is_ranking: bool = False) -> SearchResult:
    """Number the pictures, and sort their hits by distance if `is_ranking`, or else with matches first."""
    items = [*page.pictures for page in pages if not page.is_text_only] or [
        *page.pictures for page in pages[:1]
    ]
    hits = [
        replace(hit, picture=index) if index else hit for index, item in enumerate(items) for hit in item.hits
    ]
    if is_ranking:
        hits.sort(key=lambda hit: hit.distance or 0)
    else:
        hits.sort(key=lambda hit: (not hit.match, hit.score is not None, -(hit.score or 0)))
    return SearchResult(
        tuple(hits),
        tuple(item.picture for item in items),
        missing_shards=tuple(sorted({*page.missing_shards for page in pages})),
        truncated=any(page.is_truncated for page in pages),
    )
