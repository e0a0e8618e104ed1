"""Method dispatch for one query or a batch."""

from collections.abc import Iterable, Iterator
from functools import partial

from qbli_faiss.concurrency import map_ordered, unwrap_keyboard_interrupt
from qbli_faiss.deadline import deadline_scope
from qbli_faiss.errors import DeadlineError, ImageError, QbliError, SourceError
from qbli_faiss.features.extraction import extract_vector, iter_query_pictures
from qbli_faiss.features.global_descriptors.wavelet_signature import (
    SIGNATURE_IMAGE_SIZE,
    compute_query_signature,
)
from qbli_faiss.features.registry import METHODS
from qbli_faiss.imaging import ImageLike, Picture, copy_image_input, get_display_name
from qbli_faiss.models.results import SearchResult, SeenPicture
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.models.settings import SIGNATURES
from qbli_faiss.schema import load_settings
from qbli_faiss.search.knn import Probe, search_nearest
from qbli_faiss.search.page_results import PageResult, PageSearch, PictureHits, merge_page_results
from qbli_faiss.search.scope import VERIFYING_METHODS, SearchScope, restrict_snapshot
from qbli_faiss.sources.object_storage import download_if_url
from qbli_faiss.storage.protocols import SnapshotReader, Storage
lazy from qbli_faiss.search.auto import iter_cascade_searches  # loads OpenCV


@unwrap_keyboard_interrupt()
def search_image(store: Storage, image: ImageLike, scope: SearchScope) -> SearchResult:
    """Search for every page of `image`. Each is decoded first, so that slow input holds no snapshot."""
    options, pages = scope.options, list[PageResult]()
    is_ranking, image = options.method not in VERIFYING_METHODS, download_if_url(image)

    def search_snapshot(search: PageSearch, snapshot: SnapshotReader) -> PageResult:
        return search(restrict_snapshot(scope, snapshot))._replace(missing_shards=snapshot.missing_shards)

    with deadline_scope(options.timeout):
        try:
            for search in (_iter_distance_searches if is_ranking else iter_cascade_searches)(image, options):
                pages.append(store.read(partial(search_snapshot, search), partial=options.allow_partial))
        except DeadlineError:
            pages.append(PageResult((), is_truncated=True))
    return merge_page_results(pages, is_ranking=is_ranking)


def search_images(
    store: Storage, images: Iterable[ImageLike], scope: SearchScope, workers: int
) -> Iterator[SearchResult | QbliError]:
    """Yield in order each image's result, or the error that made it unreadable."""

    def copy_input(image: ImageLike) -> ImageLike | QbliError:
        try:
            # The caller may close it before a worker starts.
            return copy_image_input(image, get_display_name(image))
        except QbliError as error:
            return error

    def search_one(image: ImageLike | QbliError) -> SearchResult | QbliError:
        try:
            return image if isinstance(image, QbliError) else search_image(store, image, scope)
        except (ImageError, SourceError) as error:
            return error

    # Report an unknown field once, instead of once per query.
    store.read(lambda snapshot: restrict_snapshot(scope, snapshot), partial=scope.options.allow_partial)
    return map_ordered(search_one, map(copy_input, images), workers)


def _iter_distance_searches(image: ImageLike, options: SearchOptions) -> Iterator[PageSearch]:
    extractor = METHODS[options.method].extractor if options.method in METHODS else None

    def search_page(page: Picture, snapshot: SnapshotReader) -> PageResult:
        settings, (width, height) = load_settings(snapshot), page.size
        if extractor:
            probe = Probe(extractor.name, 0, extract_vector(extractor, page, settings))
        else:
            vector, percent = compute_query_signature(
                page.grey(SIGNATURE_IMAGE_SIZE, SIGNATURE_IMAGE_SIZE), settings
            )
            probe = Probe(SIGNATURES, settings.get_percent_index(percent), vector)
        picture = SeenPicture(page.page, ((0, 0), (width, 0), (width, height), (0, height)), None)
        return PageResult([PictureHits(picture, search_nearest(snapshot, probe, options, page.page, 0))])

    for page in iter_query_pictures(image, uses_color=bool(extractor and extractor.uses_color)):
        yield partial(search_page, page)
