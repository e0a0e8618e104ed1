"""The scope of a search: the rows and the columns of a snapshot that its options select."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from qbli_faiss.errors import ArgumentError
from qbli_faiss.features.registry import METHODS, get_search_methods
from qbli_faiss.models.results import SearchResult
from qbli_faiss.models.search_options import OPTION_SPECS, SearchOptions
from qbli_faiss.models.settings import KEYPOINTS, LAYOUTS, SIGNATURES, THUMBNAILS
from qbli_faiss.schema import load_settings, require_current_extractors
from qbli_faiss.storage.filtering.expressions import Filter, parse_filter, validate_filter_fields
from qbli_faiss.storage.protocols import SnapshotReader, Storage

VERIFYING_METHODS = ("auto", KEYPOINTS)  # These classify hits as matches. The others only rank.
# Every other method reads the one column that has its name.
COLUMNS_BY_METHOD = {
    "signature": (SIGNATURES,),
    **dict.fromkeys(VERIFYING_METHODS, (SIGNATURES, THUMBNAILS, LAYOUTS, KEYPOINTS)),
}


@dataclass(frozen=True)
class SearchScope:
    """Validated options with their parsed filter, which all queries of a batch reuse."""

    options: SearchOptions
    row_filter: Filter | None


def create_scope(options: SearchOptions) -> SearchScope:
    """Parse the filter, and validate `options.method`.

    Raises:
        ArgumentError: The filter is malformed, the method is unknown, or an option does not apply to it.
    """
    has_filter = options.where is not None or options.text is not None
    row_filter = parse_filter(options.where, options.text) if has_filter else None
    if options.method not in get_search_methods():
        raise ArgumentError(
            f"method must be one of {', '.join(get_search_methods())}, not {options.method!r}"
        )
    is_verifying = options.method in VERIFYING_METHODS
    method_kind, alternative = ("verifying", "min_score") if is_verifying else ("ranking", "max_distance")
    for name, spec in OPTION_SPECS.items():
        if spec.method_kind not in (None, method_kind) and getattr(options, name) is not None:
            raise ArgumentError(f"{name} does not apply to the method {options.method}; use {alternative}")
    return SearchScope(options, row_filter)


def run_search(
    store: Storage, scope: SearchScope, search: Callable[[SnapshotReader], SearchResult]
) -> SearchResult:
    """Call `search` on the current snapshot restricted to `scope`, and record the unreachable shards."""

    def search_snapshot(snapshot: SnapshotReader) -> SearchResult:
        result = search(restrict_snapshot(scope, snapshot))
        missing_shards = snapshot.missing_shards
        return replace(result, missing_shards=missing_shards) if missing_shards else result

    return store.read(search_snapshot, partial=scope.options.allow_partial)


def restrict_snapshot(scope: SearchScope, snapshot: SnapshotReader) -> SnapshotReader:
    """Return a view of `snapshot` without the rows that are filtered out or excluded.

    Raises:
        ArgumentError: The collection has no index for the method, or a metadata field is unknown.
        CollectionError: A column that the method reads has an outdated extractor version.
    """
    options = scope.options
    if options.method in METHODS and options.method not in load_settings(snapshot).methods:
        raise ArgumentError(
            f"{snapshot.name} has no index for {options.method}. "
            f"Add one with `qbli rebuild --method {options.method}`."
        )
    column_names = COLUMNS_BY_METHOD.get(options.method, (options.method,))
    require_current_extractors(snapshot.name, snapshot.extractor_versions, column_names)
    validate_filter_fields(snapshot, scope.row_filter, options.group_by)
    excluded_row_ids = [row_id for id in options.exclude if (row_id := snapshot.get_row_id(id)) is not None]
    return snapshot.apply_filter(scope.row_filter).exclude_rows(excluded_row_ids)
