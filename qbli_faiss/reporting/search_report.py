"""CSV and self-contained HTML reports of a batch search.

Both headers depend on every outcome (the metadata columns, the status counts). Records are therefore spooled.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from qbli_faiss.collection import Collection
from qbli_faiss.errors import ImageError, QbliError, SourceError
from qbli_faiss.imaging import Picture
from qbli_faiss.imaging.decoder import decode_preview
from qbli_faiss.models.results import Hit, SearchResult, Verdict
from qbli_faiss.models.search_options import Where
from qbli_faiss.reporting.labels import (
    TRUNCATION_NOTICE,
    Status,
    describe_filter,
    format_differences,
    format_skipped_count,
    format_status_counts,
    format_verdict,
    get_picture_status,
    get_query_status,
)
from qbli_faiss.reporting.rendering import (
    ENTRY_PREVIEW_SIZE,
    draw_outlines,
    encode_data_url,
    format_csv_cell,
    format_value,
    load_preview_url,
    load_template,
)
from qbli_faiss.reporting.spooling import Report, Spool, open_spooled_report
from qbli_faiss.sources.object_storage import download_if_url

_QUERY_PREVIEW_SIZE = 420  # Long side, in pixels.
_SKIPPED_CAUSE = "not an image"
_CSV_COLUMNS = (
    "query",
    "status",
    "page",
    "picture",
    "id",
    "score",
    "error",
    "verdict",
    "differences",
    "truncated",
)

type SearchOutcome = SearchResult | QbliError


class SearchReport(Report, Protocol):
    """An accumulator of search outcomes for one output format."""

    def add(self, query: str, outcome: SearchOutcome, pages: Iterable[Picture] | None = None) -> None:
        """Record the result or the error of a query. Without `pages`, `query` is read as a path or URL."""

    def add_skipped(self, path: str) -> None:
        """Record a file that is not an image."""


def open_search_report(
    path: Path,
    collection: Collection,
    *,
    where: Where | None = None,
    text: str | None = None,
    max_preview_side: int = ENTRY_PREVIEW_SIZE,
) -> AbstractContextManager[SearchReport]:
    """Open a report as `open_spooled_report` does, for searches of `collection` with this filter."""
    filter_label = describe_filter(collection, where, text)
    return open_spooled_report(
        path,
        lambda spool: _CsvReport(spool, filter_label),
        lambda spool: _HtmlReport(spool, filter_label, collection, min(max_preview_side, ENTRY_PREVIEW_SIZE)),
    )


def _select_hits(result: SearchResult, picture_index: int) -> list[Hit]:
    """Return the matches of one picture, or else its `variant` and `possible` hits."""
    hits = [hit for hit in result if hit.picture == picture_index and hit.score is not None]
    return [hit for hit in hits if hit.match] or [
        hit for hit in hits if hit.verdict in (Verdict.VARIANT, Verdict.POSSIBLE)
    ]


class _CsvReport:
    """One row per hit of `_select_hits`, and one per picture or file that has none."""

    def __init__(self, spool: Spool, filter_label: str | None) -> None:
        self._spool, self._filter_label = spool, filter_label
        self._columns = (*_CSV_COLUMNS, "filter") if filter_label else _CSV_COLUMNS
        self._metadata_fields: dict[str, None] = {}  # An insertion-ordered set.

    def add(self, query: str, outcome: SearchOutcome, pages: Iterable[Picture] | None = None) -> None:
        if isinstance(outcome, QbliError):
            self._spool_row({"query": query, "status": Status.UNREADABLE, "error": str(outcome)}, {})
            return
        query_cells = {"query": query, "truncated": "true" if outcome.truncated else None}
        if not outcome.pictures:
            self._spool_row(query_cells | {"status": Status.NOT_FOUND}, {})
        for index, picture in enumerate(outcome.pictures):
            status = get_picture_status(outcome, index)
            picture_cells = query_cells | {"status": status, "page": picture.page, "picture": index + 1}
            hits = _select_hits(outcome, index)
            for hit in hits:
                hit_cells = {
                    "id": hit.id,
                    "score": hit.score,
                    "verdict": hit.verdict,
                    "differences": format_differences(hit.differences),
                }
                self._spool_row(picture_cells | hit_cells, hit.metadata)
            if not hits:
                self._spool_row(picture_cells, {})

    def add_skipped(self, path: str) -> None:
        self._spool_row({"query": path, "status": Status.SKIPPED, "error": _SKIPPED_CAUSE}, {})

    def _spool_row(self, cells: Mapping[str, object], metadata: Mapping[str, object]) -> None:
        self._metadata_fields |= dict.fromkeys(metadata)
        self._spool.append([list(map({**cells, "filter": self._filter_label}.get, self._columns)), metadata])

    def write(self, file: IO[str]) -> None:
        writer, fields = csv.writer(file), self._metadata_fields
        metadata_columns = (f"metadata.{name}" if name.lower() in self._columns else name for name in fields)
        writer.writerow(map(format_csv_cell, (*self._columns, *metadata_columns)))
        for cells, metadata in self._spool:
            writer.writerow(map(format_csv_cell, (*cells, *map(metadata.get, fields))))


class _HtmlReport:
    """One section per file. The spooled records are the context of `search_report.html`."""

    def __init__(
        self, spool: Spool, filter_label: str | None, collection: Collection, preview_side: int
    ) -> None:
        self._preview_side = preview_side
        self._spool, self._filter_label, self._collection = spool, filter_label, collection
        self._query_counts: Counter[str] = Counter()
        self._picture_counts: Counter[str] = Counter()
        self._skipped_count = self._truncated_count = 0

    def add(self, query: str, outcome: SearchOutcome, pages: Iterable[Picture] | None = None) -> None:
        status = get_query_status(outcome)
        self._query_counts[status] += 1
        record: dict[str, Any] = {"name": query, "status": status, "error": None, "pages": []}
        if isinstance(outcome, QbliError):
            record["error"] = str(outcome)
        else:
            record["pages"] = self._build_page_records(
                _read_pages(query) if pages is None else pages, outcome
            )
            record["picture_count"] = len(outcome.pictures)
            record["error"] = TRUNCATION_NOTICE if outcome.truncated else None
            self._truncated_count += outcome.truncated
        self._spool.append(record)

    def add_skipped(self, path: str) -> None:
        self._skipped_count += 1
        self._spool.append({"name": path, "status": Status.SKIPPED, "error": _SKIPPED_CAUSE, "pages": []})

    def write(self, file: IO[str]) -> None:
        summary_lines = [
            format_status_counts(self._query_counts, "query", "queries"),
            self._picture_counts and format_status_counts(self._picture_counts, "picture", "pictures"),
            self._truncated_count
            and f"{self._truncated_count:,} of the queries could not be examined in full",
            self._skipped_count and format_skipped_count(self._skipped_count),
            self._filter_label and f"Filter: {self._filter_label}",
        ]
        template = load_template("search_report.html")
        file.writelines(
            template.generate(summary_lines=filter(None, summary_lines), queries=iter(self._spool))
        )

    def _build_page_records(self, pages: Iterable[Picture], result: SearchResult) -> list[dict[str, Any]]:
        indexes_by_page: dict[int, list[int]] = {}
        for index, picture in enumerate(result.pictures):
            indexes_by_page.setdefault(picture.page, []).append(index)
        preview_urls = {}
        with suppress(ImageError, SourceError):  # A pipe cannot be read a second time.
            for page in pages:
                if indexes := indexes_by_page.get(page.page):
                    numbers = [index + 1 for index in indexes if len(result.pictures) > 1]
                    pictures = (result.pictures[index] for index in indexes)
                    image = draw_outlines(page, pictures, _QUERY_PREVIEW_SIZE, numbers)
                    preview_urls[page.page] = encode_data_url(image)
        return [
            {
                "number": page_number,
                "preview_url": preview_urls.get(page_number),
                "pictures": [self._build_picture_record(result, index) for index in indexes],
            }
            for page_number, indexes in indexes_by_page.items()
        ]

    def _build_picture_record(self, result: SearchResult, index: int) -> dict[str, Any]:
        self._picture_counts[status := get_picture_status(result, index)] += 1
        unverified_count = sum(hit.picture == index and hit.score is None for hit in result)
        return {
            "number": index + 1,
            "status": status,
            "hits": [self._build_hit_record(hit, result) for hit in _select_hits(result, index)],
            "unverified_count": 0 if result.pictures[index].found else unverified_count,
        }

    def _build_hit_record(self, hit: Hit, result: SearchResult) -> dict[str, Any]:
        return {
            "id": hit.id,
            "match": hit.match,
            "verdict": format_verdict(hit, result),
            "differences": list(dict.fromkeys(difference.kind for difference in hit.differences)),
            "score": hit.score,
            "preview_url": load_preview_url(self._collection, hit.id, hit.differences, self._preview_side),
            "metadata": {name: format_value(value) for name, value in hit.metadata.items()},
        }


def _read_pages(query: str) -> Iterator[Picture]:
    yield from decode_preview(download_if_url(query), _QUERY_PREVIEW_SIZE)
