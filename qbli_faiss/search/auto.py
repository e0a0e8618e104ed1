"""The verifying methods: run the cascade on a page, and collect the hits of each picture."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial

from qbli_faiss.imaging import Picture
from qbli_faiss.imaging.inputs import ImageLike
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.opencv_threads import single_threaded_opencv
from qbli_faiss.search.cascade import SearchCascade
from qbli_faiss.search.config import CASCADES
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.crowded_pages import CrowdedPageSearch, is_crowded
from qbli_faiss.search.detail_reader import DetailReader, make_rereadable
from qbli_faiss.search.detections import detect_pictures
from qbli_faiss.search.page_results import PageResult, PageSearch
from qbli_faiss.search.picture_hits import build_picture_hits, sort_in_reading_order
from qbli_faiss.search.preprocessing import QueryPage, iter_query_pages
from qbli_faiss.storage.protocols import SnapshotReader


@single_threaded_opencv
def search_page(
    page: QueryPage,
    options: SearchOptions,
    snapshot: SnapshotReader,
    *,
    read_detail: Callable[[], Picture | None] | None = None,
) -> PageResult:
    """Return the pictures of `page` with their hits.

    `read_detail` returns the page at high resolution. Without it, a crowded page is not divided.
    """
    config, context = CASCADES[options.method], PageContext(snapshot, page, k=options.k, exact=options.exact)
    SearchCascade(context, config).run_stages()
    if read_detail and is_crowded(context, config) and not context.check_timeout():
        search = CrowdedPageSearch(context, read_detail(), options, config)
        pictures = search.search_pictures()
        context.is_truncated |= search.is_truncated
        if pictures:
            return PageResult(sort_in_reading_order(pictures), is_truncated=context.is_truncated)
    detections = detect_pictures(context, config)
    is_text_only = context.proposals.has_text and all(
        detection.homography is context.proposals.full_page and not detection.is_found
        for detection in detections
    )
    pictures = [build_picture_hits(context, detection, options) for detection in detections]
    return PageResult(sort_in_reading_order(pictures), is_text_only, context.is_truncated)


def iter_cascade_searches(image: ImageLike, options: SearchOptions) -> Iterator[PageSearch]:
    """Decode each page of `image`, and yield the function that searches a snapshot for it."""
    source, name = make_rereadable(image)
    with closing(DetailReader(source)) as reader:
        for page in iter_query_pages(source, name):
            # A stale snapshot repeats the search, but the reader cannot return to a page.
            yield partial(search_page, page, options, read_detail=cache(partial(reader.read_page, page.page)))
